//! Every state of MCM and UCM, with each message and each command that can meet it.

use std::time::Duration;

use mcm_proto::*;

use crate::rig::*;

fn all_but(ops: &[Op]) -> Vec<Op> {
    Op::ALL.into_iter().filter(|op| !ops.contains(op)).collect()
}

#[test]
fn a_handshake_carries_both_offers() {
    for link in [LinkLayer::InfiniBand, LinkLayer::Roce, LinkLayer::Tcp] {
        let mut pair = Pair::with(link, Dialect::Mcm, &ServiceSettings::default());
        let ring = |addr| Some(RingInfo { addr, key: 7, stride: 256, end: 511 });
        let staged = |node: &Node, addr: u64| Offer {
            kind: Kind::FullOffload,
            wr_ring: ring(addr),
            wc_ring: ring(addr + 1),
            features: Features::all(),
            principal: Some(Principal { uid: addr as u32, ..Principal::default() }),
            ..node.offer(&[addr as u8; 64])
        };
        let (asked, answered) = (staged(&pair.active, 10), staged(&pair.passive, 20));
        let target = pair.passive.target(Dialect::Mcm);
        pair.active.connect_with(Dialect::Mcm, target, SERVICE, asked.clone());
        assert_eq!(pair.forth(Op::Req).to, pair.passive.port.route(Dialect::Mcm));
        let (request, peer) = pair.passive.request();
        assert_eq!((peer.offer, peer.route), (asked, pair.active.port.route(Dialect::Mcm)));

        pair.passive.command(Command::Accept { owner: SERVER, request, offer: answered.clone() });
        pair.back(Op::Rep);
        let peer = pair.active.reply();
        assert_eq!((peer.offer, peer.service), (answered, SERVICE));
        pair.active.quiet();
        pair.active.command(Command::Ready { owner: CLIENT, mtu: 3 });
        pair.active.established(CLIENT);
        assert_eq!(pair.forth(Op::Rtu).bytes[27], 3);
        assert_eq!(pair.passive.notice(SERVER), Notice::Established { wc_ring: ring(11) });
        for node in [&pair.active, &pair.passive] {
            assert_eq!((node.service.poll_deadline(), node.counter("cm_established")), (None, 1));
        }
        assert_eq!(log(), [""; 0]);
    }
}

#[test]
fn rule_13_only_the_consumer_rejects_as_user_and_a_lost_reject_is_repeated() {
    let user = (Refusal::User(data(b"no")), Op::RejUser, Outcome::PeerRejected, &b"no"[..]);
    let provider = (Refusal::Provider, Op::RejCm, Outcome::NonPeerRejected, &b""[..]);
    for (refusal, op, outcome, private) in [user, provider] {
        for mut pair in Pair::each() {
            let request = pair.requested();
            pair.passive.command(Command::Reject { request, refusal: refusal.clone() });
            assert_eq!(pair.passive.lose(), [op]);
            pair.forge_forth(Op::Req);
            pair.back(op);
            assert_eq!(
                pair.active.failure(CLIENT, outcome, Phase::AwaitingReply).private[..],
                *private
            );
            pair.finished();
        }
    }
}

#[test]
fn rule_14_a_provider_reject_is_warned_of_and_a_user_reject_is_not() {
    for mut pair in Pair::originals() {
        let request = pair.requested();
        pair.passive.command(Command::Reject { request, refusal: Refusal::User(data(b"")) });
        pair.back(Op::RejUser);
        pair.active.failure(CLIENT, Outcome::PeerRejected, Phase::AwaitingReply);
        assert_eq!(log(), [""; 0]);

        pair.passive.command(Command::Release { owner: LISTENER, reason: Default::default() });
        pair.start(None);
        let sent = pair.forth(Op::Req);
        logged_once(&["refused lid 1", "nothing listens"]);
        pair.back(Op::RejCm);
        let sport = u16::from_be_bytes([sent.bytes[4], sent.bytes[5]]);
        let here = format!("lid 1 qp {:#x} port {sport}", pair.active.port.route(pair.dialect).qpn);
        logged_once(&[
            "WARN",
            "REJ_CM",
            "awaiting the reply",
            "lid 2 qp 0x",
            "service 45248",
            &here,
        ]);
        pair.active.failure(CLIENT, Outcome::NonPeerRejected, Phase::AwaitingReply);
        assert_eq!((pair.active.service.lingering(), pair.active.counter("cm_failures")), (0, 1));
        pair.finished();
    }
}

#[test]
fn awaiting_the_consumer_a_repeated_request_is_seen_once() {
    for mut pair in Pair::each() {
        let request = pair.requested();
        for op in all_but(&[Op::RejUser, Op::RejCm]) {
            pair.forge_forth(op);
        }
        pair.passive.quiet();
        assert_eq!(
            (pair.passive.counter("cm_duplicates"), pair.passive.counter("cm_unexpected")),
            (1, 4)
        );
        pair.passive.accept(request);
        pair.passive.only(Op::Rep);
    }
}

#[test]
fn an_unexpected_message_is_logged_with_its_op_state_and_sender_at_a_limited_rate() {
    for mut pair in Pair::originals() {
        pair.connected();
        pair.forge_back(Op::Drep);
        let qpn = pair.passive.port.route(pair.dialect).qpn;
        logged_once(&["DREP", "\"connected\"", &format!("port 45248 qpn {qpn:#x} lid 2")]);
        (0..99).for_each(|_| pair.forge_back(Op::Drep));
        assert_eq!((log().len(), pair.active.counter("cm_unexpected")), (9, 100));
    }
}

#[test]
fn a_request_that_is_given_up_is_withdrawn_and_accepting_it_fails() {
    for mut pair in Pair::each() {
        let request = pair.requested();
        pair.active.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        assert_eq!(pair.active.notice(CLIENT), Notice::Disconnected);
        pair.forth(Op::RejCm);
        assert_eq!(pair.passive.notice(LISTENER), Notice::Withdrawn { request });
        pair.passive.command(Command::Reject { request, refusal: Refusal::Provider });
        pair.passive.accept(request);
        pair.passive.failure(SERVER, Outcome::Broken, Phase::Accepting);
        logged_once(&["lid 1", "accepting", "gave up"]);
        pair.finished();
    }
}

#[test]
fn a_request_that_nobody_answers_does_not_live_for_ever() {
    for mut pair in Pair::each() {
        let request = pair.requested();
        assert_eq!(pair.passive.until_notice(), Duration::from_secs(300));
        assert_eq!(pair.passive.notice(LISTENER), Notice::Withdrawn { request });
        pair.back(Op::RejCm);
        pair.active.failure(CLIENT, Outcome::NonPeerRejected, Phase::AwaitingReply);
        pair.finished();
    }
}

#[test]
fn too_much_private_data_for_mcm_is_refused_on_both_sides() {
    let mut pair = Pair::new(Dialect::Mcm);
    let offer = pair.active.offer(&[1; 65]);
    pair.active.connect_with(
        Dialect::Mcm,
        pair.passive.target(Dialect::Mcm),
        SERVICE,
        offer.clone(),
    );
    let error = pair.active.failure(CLIENT, Outcome::Broken, Phase::SendingRequest);
    assert!(error.cause.contains("65 bytes"));

    let request = pair.requested();
    pair.passive.command(Command::Accept { owner: SERVER, request, offer });
    pair.passive.failure(SERVER, Outcome::Broken, Phase::SendingReply);
    pair.back(Op::RejCm);
    pair.active.failure(CLIENT, Outcome::NonPeerRejected, Phase::AwaitingReply);
    pair.finished();
}

#[test]
fn awaiting_the_reply_only_a_reply_or_a_reject_counts() {
    for mut pair in Pair::each() {
        pair.accepted();
        let reply = pair.passive.only(Op::Rep);
        for op in [Op::Req, Op::Rtu, Op::Dreq, Op::Drep] {
            pair.give_active(&reply.as_op(op));
        }
        pair.active.command(Command::Ready { owner: CLIENT, mtu: 5 });
        pair.active.quiet();
        pair.give_active(&reply);
        assert_eq!(pair.active.reply().offer.private[..], *b"welcome");
    }
}

#[test]
fn rule_18_nothing_is_sent_between_the_reply_and_the_queue_pairs_being_ready() {
    for mut pair in Pair::each() {
        pair.replied();
        Op::ALL.into_iter().for_each(|op| pair.forge_back(op));
        pair.active.pass(Duration::from_secs(200));
        pair.active.quiet();
        pair.active.until_notice();
        pair.active.failure(CLIENT, Outcome::TimedOut, Phase::SendingRtu);
        pair.active.only(Op::RejCm);
    }
}

#[test]
fn a_queue_pair_that_fails_after_the_reply_ends_both_sides() {
    for mut pair in Pair::each() {
        pair.replied();
        let (phase, cause) = (Phase::MovingToRtr, "Invalid argument".to_owned());
        pair.active.command(Command::Fail { owner: CLIENT, phase, cause });
        pair.active.failure(CLIENT, Outcome::Broken, phase);
        logged_once(&["lid 2", "moving to RTR", "Invalid argument"]);
        pair.forth(Op::RejCm);
        pair.passive.failure(SERVER, Outcome::Broken, Phase::AwaitingRtu);
        logged_once(&["lid 1", "awaiting the RTU", "REJ_CM"]);
        pair.finished();
    }
}

#[test]
fn awaiting_the_rtu_nothing_else_is_mistaken_for_it() {
    for mut pair in Pair::originals() {
        pair.ready();
        pair.forge_forth(Op::Rep);
        pair.forge_forth(Op::Drep);
        pair.passive.quiet();
        pair.forge_forth(Op::Dreq);
        pair.passive.only(Op::Drep);
        pair.passive.failure(SERVER, Outcome::Broken, Phase::AwaitingRtu);
        pair.passive.finished();
    }
}

#[test]
fn a_repeated_request_brings_the_reply_again_except_from_an_original_mcm_peer() {
    for mut pair in Pair::each() {
        pair.accepted();
        pair.passive.lose();
        pair.forge_forth(Op::Req);
        let ignored = pair.original && pair.dialect == Dialect::Mcm;
        assert_eq!(pair.passive.lose(), if ignored { vec![] } else { vec![Op::Rep] });
    }
}

#[test]
fn a_lost_rtu_is_repeated_and_a_repeated_one_dropped() {
    for mut pair in Pair::each() {
        pair.ready();
        pair.active.lose();
        pair.passive.pass(ms(if pair.dialect == Dialect::Mcm { 2300 } else { 950 }));
        pair.back(Op::Rep);
        pair.forth(Op::Rtu);
        pair.passive.established(SERVER);
        all_but(&[Op::Dreq]).into_iter().for_each(|op| pair.forge_forth(op));
        all_but(&[Op::Dreq, Op::Rep]).into_iter().for_each(|op| pair.forge_back(op));
        for node in [&pair.active, &pair.passive] {
            node.quiet();
            assert_eq!(node.counter("cm_retries"), 1);
        }
    }
}

#[test]
fn between_our_daemons_a_connection_survives_its_dreq_overtaking_the_rtu() {
    for sender_gave_up in [false, true] {
        let mut pair = Pair::new(Dialect::Mcm);
        pair.ready();
        pair.active.lose();
        pair.active.command(Command::Release { owner: CLIENT, reason: Default::default() });
        pair.forth(Op::Dreq);
        if sender_gave_up {
            pair.active.pass(Duration::from_secs(80));
            pair.active.lose();
        }
        pair.back(Op::Rep);
        pair.active.pass(ms(1200));
        for sent in std::mem::take(&mut pair.active.sent) {
            pair.give_passive(&sent);
        }
        let notices: Vec<_> = pair.passive.notices.drain(..).map(|(_, notice)| notice).collect();
        assert_eq!(
            notices,
            [
                Notice::Established { wc_ring: None },
                Notice::DisconnectRequested(Default::default())
            ]
        );
    }
}

#[test]
fn dreqs_without_an_rtu_are_not_put_off_for_ever() {
    let mut pair = Pair::new(Dialect::Mcm);
    pair.replied();
    (0..6).for_each(|_| pair.forge_forth(Op::Dreq));
    assert_eq!(pair.passive.lose(), [[Op::Rep; 5].as_slice(), &[Op::Drep]].concat());
    pair.passive.failure(SERVER, Outcome::Broken, Phase::AwaitingRtu);
}

#[test]
fn a_passive_side_that_leaves_before_the_rtu_strands_nobody() {
    for mut pair in Pair::each() {
        pair.ready();
        pair.passive.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        assert_eq!(pair.passive.notice(SERVER), Notice::Disconnected);
        assert_eq!(pair.passive.lose(), [Op::RejCm, Op::Dreq]);
        pair.forth(Op::Rtu);
        pair.back(Op::Dreq);
        assert_eq!(pair.active.notice(CLIENT), Notice::DisconnectRequested(Default::default()));
    }
}

#[test]
fn the_drep_waits_for_the_drain_and_is_repeated_when_lost() {
    for mut pair in Pair::each() {
        pair.connected();
        pair.passive.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        pair.passive.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        pair.back(Op::Dreq);
        assert_eq!(pair.active.notice(CLIENT), Notice::DisconnectRequested(Default::default()));
        pair.forge_back(Op::Dreq);
        pair.active.quiet();
        pair.active.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        assert_eq!(pair.active.notice(CLIENT), Notice::Disconnected);
        pair.active.only(Op::Drep);
        all_but(&[Op::Dreq, Op::Drep]).into_iter().for_each(|op| pair.forge_forth(op));
        pair.passive.quiet();

        // Once from the record that lingers, and once without any.
        pair.forge_back(Op::Dreq);
        pair.active.only(Op::Drep);
        pair.active.finished();
        pair.forge_back(Op::Dreq);
        pair.forth(Op::Drep);
        assert_eq!(pair.passive.notice(SERVER), Notice::Disconnected);
        pair.finished();
    }
}

#[test]
fn crossing_dreqs_answer_each_other() {
    for mut pair in Pair::each() {
        pair.connected();
        pair.active.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        pair.passive.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        let crossing = pair.passive.only(Op::Dreq);
        pair.forth(Op::Dreq);
        pair.give_active(&crossing);
        assert_eq!(pair.active.notice(CLIENT), Notice::Disconnected);
        assert_eq!(pair.passive.notice(SERVER), Notice::Disconnected);
        pair.forth(Op::Drep);
        pair.back(Op::Drep);
        pair.finished();
    }
}

#[test]
fn an_owner_that_is_gone_disconnects_and_hears_nothing() {
    for mut pair in Pair::each() {
        pair.connected();
        pair.active.command(Command::Release { owner: CLIENT, reason: Default::default() });
        pair.forth(Op::Dreq);
        assert_eq!(pair.passive.notice(SERVER), Notice::DisconnectRequested(Default::default()));
        pair.passive.command(Command::Release { owner: SERVER, reason: Default::default() });
        pair.back(Op::Drep);
        pair.finished();
    }
}

#[test]
fn an_owner_that_never_drains_is_disconnected_in_the_end() {
    for mut pair in Pair::each() {
        pair.connected();
        pair.forge_forth(Op::Dreq);
        pair.passive.notice(SERVER);
        assert_eq!(pair.passive.until_notice(), Duration::from_secs(300));
        assert_eq!(pair.passive.notice(SERVER), Notice::Disconnected);
        pair.passive.only(Op::Drep);
    }
}
