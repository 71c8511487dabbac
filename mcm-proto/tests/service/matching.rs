//! Service ports, and which connection a datagram belongs to.

use std::collections::HashSet;

use mcm_proto::mcm::Message;
use mcm_proto::*;

use crate::rig::*;
use crate::vectors::patched;

#[test]
fn a_service_has_one_listener_in_each_dialect() {
    let mut node = Node::on(LinkLayer::Tcp, 1);
    let mut listen = |id, dialect, service| {
        node.try_listen(owner(id), dialect, service, 1);
        node.notice(owner(id))
    };
    assert_eq!(listen(1, Dialect::Mcm, 65535), Notice::Listening(Ok(65535)));
    assert_eq!(listen(2, Dialect::Ucm, 65535), Notice::Listening(Ok(65535)));
    assert_eq!(listen(3, Dialect::Mcm, 65535), Notice::Listening(Err(ListenError::InUse(65535))));
    assert_eq!(listen(4, Dialect::Mcm, 0), Notice::Listening(Err(ListenError::Reserved)));
    for (released, expected) in [(3, Err(ListenError::InUse(65535))), (1, Ok(65535))] {
        node.command(Command::Release { owner: owner(released), reason: Default::default() });
        node.try_listen(owner(10 + released), Dialect::Mcm, 65535, 1);
        assert_eq!(node.notice(owner(10 + released)), Notice::Listening(expected));
    }
}

#[test]
fn requests_outlive_their_listener_and_a_listener_its_connections() {
    let mut pair = Pair::new(Dialect::Mcm);
    pair.connected();
    pair.passive.command(Command::Release { owner: SERVER, reason: Default::default() });
    pair.back(Op::Dreq);
    pair.active.notice(CLIENT);
    pair.active.command(Command::Release { owner: CLIENT, reason: Default::default() });
    pair.forth(Op::Drep);

    let request = pair.requested();
    pair.passive.command(Command::Release { owner: LISTENER, reason: Default::default() });
    pair.passive.accept(request);
    pair.back(Op::Rep);
    pair.active.reply();
}

#[test]
fn ephemeral_ports_go_round_and_avoid_listeners_and_live_connections() {
    let mut node = Node::on(LinkLayer::InfiniBand, 1);
    let target = Node::on(LinkLayer::InfiniBand, 2).target(Dialect::Ucm);
    node.try_listen(LISTENER, Dialect::Ucm, 2000, 1);
    let mut next = |id, release| {
        node.connect(owner(id), Dialect::Ucm, target, None);
        let sent = node.only(Op::Req);
        if release {
            node.command(Command::Release { owner: owner(id), reason: Default::default() });
            node.sent.clear();
        }
        u16::from_be_bytes([sent.bytes[4], sent.bytes[5]])
    };
    let held = next(10, false);
    let lap: Vec<u16> = (0..64_509).map(|n| next(11 + n, true)).collect();
    let distinct: HashSet<u16> = lap.iter().copied().collect();
    assert_eq!(distinct.len(), lap.len());
    assert!([held, 2000, SERVICE, 0].iter().all(|port| !distinct.contains(port)));
    assert_eq!(next(5, true), lap[0]);
}

#[test]
fn on_infiniband_ports_queue_pairs_and_the_first_lid_must_agree() {
    for mut pair in Pair::originals() {
        pair.ready();
        let rtu = pair.active.only(Op::Rtu);
        let lid = if pair.dialect == Dialect::Mcm { 34 } else { 38 };
        for offset in [4, 6, 8, 12, lid] {
            let bytes = patched(&rtu.bytes, offset, &[rtu.bytes[offset] ^ 1]);
            pair.give_passive(&Sent { bytes, ..rtu.clone() });
        }
        pair.passive.quiet();
        assert_eq!(pair.passive.counter("cm_unexpected"), 5);
        // MCM's second LID, or UCM's unused alternate address.
        let spare = if pair.dialect == Dialect::Mcm { 62 } else { 94 };
        pair.give_passive(&Sent { bytes: patched(&rtu.bytes, spare, &[9, 9]), ..rtu });
        pair.passive.established(SERVER);
    }
}

#[test]
fn rule_19_off_infiniband_the_real_source_is_matched_and_answered() {
    for dialect in DATAGRAM_DIALECTS {
        let mut pair = Pair::with(LinkLayer::Roce, dialect, &ServiceSettings::default());
        pair.start(None);
        let request = pair.active.only(Op::Req);
        // The same bytes from two hosts, neither of which is the one that they name.
        let [first, second] = [7, 8].map(|host| port(LinkLayer::Roce, host));
        let mut answers = Vec::new();
        for (source, server) in [(&first, owner(70)), (&second, owner(80))] {
            let node = &mut pair.passive;
            node.take(source, &request);
            let (request, peer) = node.request();
            node.command(Command::Accept { owner: server, request, offer: node.offer(b"") });
            answers.push(node.only(Op::Rep).to);
            assert_eq!(peer.route, source.route(dialect));
        }
        assert_eq!(answers, [first.route(dialect), second.route(dialect)]);
        pair.passive.take(&pair.active.port, &request.as_op(Op::Rtu));
        pair.passive.quiet();
        pair.passive.take(&second, &request.as_op(Op::Rtu));
        pair.passive.established(owner(80));
    }
}

#[test]
fn a_new_request_from_an_old_port_replaces_the_connection_that_the_peer_forgot() {
    let [mut pair, _] = Pair::originals();
    pair.connected();
    let old = pair.forth.clone().unwrap().as_op(Op::Req);
    pair.give_passive(&Sent { bytes: patched(&old.bytes, 39, &[0x77]), ..old });
    assert_eq!(
        pair.passive.notices.remove(0),
        (SERVER, Notice::DisconnectRequested(Default::default()))
    );
    let (request, _) = pair.passive.request();
    // A DREP would reach the new connection.
    pair.passive.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
    assert_eq!(pair.passive.notice(SERVER), Notice::Disconnected);
    pair.passive.command(Command::Accept {
        owner: owner(4),
        request,
        offer: pair.passive.offer(b""),
    });
    pair.passive.only(Op::Rep);
}

#[test]
fn a_late_copy_of_a_request_is_not_a_new_one() {
    for mut pair in Pair::each() {
        let id = pair.requested();
        let request = pair.forth.clone().unwrap();
        pair.passive.accept(id);
        pair.forge_forth(Op::Rtu);
        pair.forge_forth(Op::Dreq);
        pair.passive.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        (pair.passive.notices, pair.passive.sent) = Default::default();
        pair.give_passive(&request);
        pair.passive.quiet();
        // An original MCM peer uses the same port for its next connection.
        pair.passive.pass(ms(1000));
        pair.give_passive(&request);
        let reused = pair.original && pair.dialect == Dialect::Mcm;
        assert_eq!(pair.passive.notices.len(), usize::from(reused));
    }
}

#[test]
fn a_message_for_an_earlier_connection_between_the_same_ports_is_not_taken() {
    let mut pair = Pair::new(Dialect::Mcm);
    pair.connected();
    let mut dreq = Message::from_bytes(&pair.forth.clone().unwrap().as_op(Op::Dreq).bytes).unwrap();
    dreq.d_id = (dreq.d_id.get() ^ 1).into();
    pair.give_passive(&Sent { bytes: dreq.to_bytes().into(), ..pair.forth.clone().unwrap() });
    pair.passive.only(Op::Drep);
    pair.passive.quiet();
}

#[test]
fn a_stray_reply_is_rejected_only_if_one_of_our_daemons_sent_it() {
    for mut pair in Pair::each() {
        pair.accepted();
        pair.active.command(Command::Release { owner: CLIENT, reason: Default::default() });
        pair.active.lose();
        pair.back(Op::Rep);
        if !pair.original {
            pair.forth(Op::RejCm);
            pair.passive.failure(SERVER, Outcome::Broken, Phase::AwaitingRtu);
        }
        pair.active.finished();
    }
}

#[test]
fn an_unknown_endpoint_kind_is_refused_in_a_request_and_in_a_reply() {
    let mut pair = Pair::new(Dialect::Mcm);
    pair.start(None);
    let request = pair.active.only(Op::Req);
    pair.passive.datagram(Dialect::Mcm, None, &patched(&request.bytes, 57, &[9]));
    pair.passive.only(Op::RejCm);
    pair.passive.finished();

    pair.give_passive(&request);
    let (request, _) = pair.passive.request();
    pair.passive.accept(request);
    let reply = patched(&pair.passive.only(Op::Rep).bytes, 57, &[0]);
    pair.active.datagram(Dialect::Mcm, None, &reply);
    pair.active.only(Op::RejCm);
    let error = pair.active.failure(CLIENT, Outcome::Broken, Phase::AwaitingReply);
    assert!(error.cause.contains("endpoint kind"));
}

#[test]
fn rule_17_on_roce_a_stock_peer_is_called_from_gid_0_and_answered_in_its_own_family() {
    let gid = |text: &str| Gid::from(text.parse::<std::net::IpAddr>().unwrap());
    let gids = vec![gid("192.0.2.1"), gid("2001:db8::1"), gid("fe80::1")];
    let port = PortInfo { stock_gid: gids[2], gids, ..port(LinkLayer::Roce, 1) };
    assert_eq!([Dialect::Scm, Dialect::Ucm].map(|cm| port.route(cm).gid), [gid("fe80::1"); 2]);
    for (peer, ours) in
        [("fe80::9", "fe80::1"), ("2001:db8::9", "2001:db8::1"), ("192.0.2.9", "192.0.2.1")]
    {
        assert_eq!(port.gid_towards(gid(peer)), gid(ours));
    }
}
