//! The service takes each side's part in the exchanges of stock UCM peers.

use mcm_proto::dcm::Header;
use mcm_proto::*;

use crate::rig::*;
use crate::vectors::{patched, scenario};

const UCM: Dialect = Dialect::Ucm;

fn header(bytes: &[u8]) -> Header {
    Header::parse(bytes).unwrap().0
}

/// A service in the place of whoever sent `bytes`, and the offer that they made.
fn stand_in(bytes: &[u8]) -> (Node, Offer) {
    let header = header(bytes);
    let QpAddr { lid, gid, .. } = header.saddr.get().qp;
    // Where every LID is 0 the port is RoCE, and has a synthetic LID of its own.
    let link = if lid == 0 { LinkLayer::Roce } else { LinkLayer::InfiniBand };
    let port = PortInfo { stock_gid: gid, ucm_qpn: header.sqpn.get(), ..port(link, 1) };
    (Node::new(port, ServiceSettings::default()), header.offer(data(&bytes[Header::LEN..])))
}

fn deliver(node: &mut Node, bytes: &[u8]) {
    let header = header(bytes);
    let from = Route { qpn: header.sqpn.get(), ..header.saddr.get().qp };
    node.datagram(UCM, (node.port.link_layer == LinkLayer::Roce).then_some(from), bytes);
}

/// Checks that the only datagram sent is `stock`, with our number for the connection and the true
/// size of the private data.
#[track_caller]
fn sent_as(node: &mut Node, stock: &[u8]) {
    let ours = node.only(Op::from_wire(stock[3].into()).unwrap());
    let size = (stock.len() - Header::LEN) as u16;
    let stock = patched(&patched(stock, 16, &size.to_be_bytes()), 20, &ours.bytes[20..24]);
    assert_eq!(hex::encode(ours.bytes), hex::encode(stock));
}

/// The passive side of a scenario, up to its REP.
fn passive(name: &str) -> (Node, Vec<Vec<u8>>) {
    let messages = scenario("ucm.tsv", name);
    let (mut node, mut offer) = stand_in(&messages[1]);
    node.listen(UCM, 1);
    deliver(&mut node, &messages[0]);
    let (request, peer) = node.request();
    assert_eq!(peer.offer, stand_in(&messages[0]).1);
    assert_eq!(
        (peer.offer.kind, peer.offer.rx, peer.offer.reads_in),
        (Kind::Host, peer.offer.tx, Some(4))
    );
    offer.rx.lid = node.port.lid;
    node.command(Command::Accept { owner: SERVER, request, offer });
    sent_as(&mut node, &messages[1]);
    (node, messages)
}

/// The active side of a scenario, up to its REQ. The messages are moved to the port that it chose.
fn active(name: &str) -> (Node, Vec<Vec<u8>>) {
    let messages = scenario("ucm.tsv", name);
    let first = header(&messages[0]);
    let (mut node, offer) = stand_in(&messages[0]);
    let route = Route { qpn: first.dqpn.get(), ..first.daddr.get().qp };
    node.connect_with(UCM, Target::Raw(Addr::published(route, None)), first.dport.get(), offer);
    let port = node.sent[0].bytes[4..6].to_vec();
    assert_eq!(
        header(&node.sent[0].bytes).s_id.get(),
        header(&node.sent[0].bytes).sport.get().into()
    );
    let moved = |m: &Vec<u8>| patched(m, if header(m).sqpn == first.sqpn { 4 } else { 6 }, &port);
    let messages: Vec<_> = messages.iter().map(moved).collect();
    sent_as(&mut node, &messages[0]);
    (node, messages)
}

fn ready(node: &mut Node, reply: &[u8], rtu: &[u8]) {
    deliver(node, reply);
    assert_eq!(node.reply().offer, stand_in(reply).1);
    node.command(Command::Ready { owner: CLIENT, mtu: 5 });
    node.established(CLIENT);
    sent_as(node, rtu);
}

const WHOLE: [&str; 5] =
    ["connect", "connect_lid0", "max_pdata", "longer_reply", "empty_reply_stale_size"];

#[test]
fn as_the_passive_side() {
    for name in WHOLE {
        let (mut node, messages) = passive(name);
        deliver(&mut node, &messages[2]);
        node.established(SERVER);
        deliver(&mut node, &messages[3]);
        assert_eq!(node.notice(SERVER), Notice::DisconnectRequested(Default::default()));
        node.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        sent_as(&mut node, &messages[4]);
    }
}

#[test]
fn as_the_active_side() {
    for name in WHOLE {
        let (mut node, messages) = active(name);
        ready(&mut node, &messages[1], &messages[2]);
        node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        sent_as(&mut node, &messages[3]);
        deliver(&mut node, &messages[4]);
        assert_eq!(node.notice(CLIENT), Notice::Disconnected);
    }
}

#[test]
fn the_passive_side_disconnects() {
    let (mut node, messages) = passive("no_pdata_passive_disconnects");
    deliver(&mut node, &messages[2]);
    node.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
    sent_as(&mut node, &messages[3]);

    let (mut node, messages) = active("no_pdata_passive_disconnects");
    ready(&mut node, &messages[1], &messages[2]);
    deliver(&mut node, &messages[3]);
    node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
    sent_as(&mut node, &messages[4]);
}

#[test]
fn user_rejects() {
    for name in ["user_reject", "user_reject_no_pdata"] {
        let (mut node, messages) = active(name);
        let private = data(&messages[1][Header::LEN..]);
        deliver(&mut node, &messages[1]);
        assert_eq!(
            node.failure(CLIENT, Outcome::PeerRejected, Phase::AwaitingReply).private,
            private
        );

        let (mut node, _) = stand_in(&messages[1]);
        node.listen(UCM, 1);
        deliver(&mut node, &messages[0]);
        let (request, _) = node.request();
        node.command(Command::Reject { request, refusal: Refusal::User(private) });
        sent_as(&mut node, &patched(&messages[1], 24, &messages[0][20..24]));
    }
}

#[test]
fn a_no_listener_reject_is_understood_and_ours_has_the_requesters_type() {
    let (mut node, messages) = active("provider_reject_no_listener");
    deliver(&mut node, &messages[1]);
    node.failure(CLIENT, Outcome::NonPeerRejected, Phase::AwaitingReply);

    let (mut node, _) = stand_in(&messages[1]);
    deliver(&mut node, &messages[0]);
    let (ours, stock) = (node.only(Op::RejCm).bytes, &messages[1]);
    assert_eq!(
        (&ours[..20], &ours[38..63], &ours[64..]),
        (&stock[..20], &stock[38..63], &stock[64..])
    );
    assert_eq!((ours[63], stock[63]), (2, 4));
}

#[test]
fn rule_13_a_request_for_a_ud_endpoint_is_refused_and_leaves_nothing() {
    let messages = scenario("ucm.tsv", "connect");
    let (mut node, _) = stand_in(&messages[1]);
    node.listen(UCM, 1);
    deliver(&mut node, &patched(&messages[0], 63, &[4]));
    assert_eq!(header(&node.only(Op::RejCm).bytes).saddr.get().qp_type, 4);
    assert_eq!(node.service.lingering(), 0);
    node.finished();
}

#[test]
fn rule_9_resent_messages_are_numbered() {
    let (mut node, messages) = active("req_exhausted_retry3");
    for copy in &messages[1..] {
        node.pass(ms(if copy[31] == 1 { 920 } else { 900 }));
        sent_as(&mut node, copy);
    }

    let (mut node, messages) = passive("lost_rep");
    deliver(&mut node, &messages[2]);
    sent_as(&mut node, &messages[3]);

    let (mut node, messages) = active("lost_rtu");
    ready(&mut node, &messages[1], &messages[2]);
    deliver(&mut node, &messages[3]);
    sent_as(&mut node, &messages[4]);

    let (mut node, messages) = active("lost_drep");
    ready(&mut node, &messages[1], &messages[2]);
    node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
    sent_as(&mut node, &messages[3]);
    node.until_notice();
    sent_as(&mut node, &messages[5]);
}

#[test]
fn rule_9_a_twin_is_found_whatever_its_number_and_told_apart_by_all_24_bits_of_its_port() {
    let messages = scenario("ucm.tsv", "connect");
    let (mut node, _) = stand_in(&messages[1]);
    node.listen(UCM, 8);
    deliver(&mut node, &messages[0]);
    node.request();
    deliver(&mut node, &messages[0]);
    deliver(&mut node, &patched(&messages[0], 31, &[3]));
    node.quiet();
    deliver(&mut node, &patched(&messages[0], 29, &[5]));
    let (request, _) = node.request();
    node.accept(request);
    assert_eq!(header(&node.only(Op::Rep).bytes).dportx, 5);
}

#[test]
fn rules_1_and_6_versions_from_6_up_are_read_for_what_they_hold() {
    let messages = scenario("ucm.tsv", "connect");
    let cases = [(6, 5, None, 4), (7, 5, Some(4), 4), (8, 5, Some(4), 4), (9, 0, Some(4), 4)];
    for (version, stated, reads_in, mtu) in cases.into_iter().chain([(10, 3, Some(4), 3)]) {
        let (mut node, _) = stand_in(&messages[1]);
        node.listen(UCM, 1);
        deliver(&mut node, &patched(&patched(&messages[0], 1, &[version]), 32, &[stated]));
        let (request, Peer { offer, .. }) = node.request();
        assert_eq!(
            (offer.reads_in, offer.mtu, &offer.private[..]),
            (reads_in, mtu, &messages[0][148..])
        );
        node.accept(request);
        assert_eq!(node.only(Op::Rep).bytes[..2], [0, 9]);
    }
}

#[test]
fn what_is_not_a_request_is_dropped_and_counted() {
    let messages = scenario("ucm.tsv", "connect");
    let (mut node, _) = stand_in(&messages[1]);
    node.listen(UCM, 1);
    let request = &messages[0];
    let oversize = [&patched(request, 17, &[69])[..], &[0; 61]].concat();
    let (old, unknown) = (patched(request, 1, &[5]), patched(request, 3, &[9]));
    for bytes in [&old[..], &unknown, &oversize, &request[..147], &request[..155]] {
        node.datagram(UCM, None, bytes);
    }
    assert_eq!(node.counter("cm_malformed"), 5);
    node.finished();
}
