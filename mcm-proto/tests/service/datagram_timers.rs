//! When MCM and UCM resend and give up, and how they find a peer or fail to.

use std::time::{Duration, Instant};

use mcm_proto::*;

use crate::rig::*;

/// Lets `node` run into its next notice. Checks that the `op`s sent, and then the notice, came
/// after `waits` milliseconds each, give or take an eighth.
#[track_caller]
fn follows(node: &mut Node, op: Op, waits: impl IntoIterator<Item = u64>) {
    node.until_notice();
    let copies = node.sent.drain(..).filter(|sent| sent.op() == op);
    let times: Vec<Instant> = copies.map(|sent| sent.at).chain([node.now]).collect();
    let (seen, waits): (Vec<_>, Vec<_>) = (
        times.windows(2).map(|pair| pair[1] - pair[0]).collect(),
        waits.into_iter().map(ms).collect(),
    );
    let near = |(seen, wait): (&Duration, &Duration)| seen.abs_diff(*wait) <= *wait / 8;
    assert!(
        seen.len() == waits.len() && seen.iter().zip(&waits).all(near),
        "{seen:?}, not {waits:?}"
    );
    assert_ne!(seen, waits, "there is no jitter");
}

fn waits(dialect: Dialect, mcm_base: u64) -> Vec<u64> {
    match dialect {
        Dialect::Mcm => (0..10).map(|n| mcm_base << n).collect(),
        _ => [800].into_iter().chain((0..9).map(|n| 800 << n)).collect(),
    }
}

#[test]
fn a_request_is_sent_ten_times() {
    for mut pair in Pair::originals() {
        pair.start(None);
        follows(&mut pair.active, Op::Req, waits(pair.dialect, 4000));
        let error = pair.active.failure(CLIENT, Outcome::Unreachable, Phase::AwaitingReply);
        assert_eq!(error.cause, "no answer after 10 tries");
        logged_once(&[&error.to_string()]);
        assert_eq!(pair.active.counter("cm_retries"), 9);
        pair.finished();
    }
}

#[test]
fn a_reply_is_sent_ten_times() {
    for mut pair in Pair::originals() {
        pair.accepted();
        follows(&mut pair.passive, Op::Rep, waits(pair.dialect, 2000));
        pair.passive.failure(SERVER, Outcome::Broken, Phase::AwaitingRtu);
        pair.passive.finished();
    }
}

#[test]
fn an_mcm_dreq_is_sent_six_times_but_its_owner_waits_five_seconds() {
    let mut pair = Pair::new(Dialect::Mcm);
    pair.connected();
    pair.active.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
    assert_eq!(pair.active.until_notice(), Duration::from_secs(5));
    assert_eq!(pair.active.notice(CLIENT), Notice::Disconnected);
    pair.active.pass(Duration::from_secs(70));
    assert_eq!(pair.active.lose(), [Op::Dreq; 6]);
    pair.active.finished();
}

#[test]
fn a_ucm_dreq_is_sent_twice_and_the_second_is_not_waited_for() {
    let mut pair = Pair::new(Dialect::Ucm);
    pair.connected();
    pair.active.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
    follows(&mut pair.active, Op::Dreq, [200, 0]);
    assert_eq!(pair.active.notice(CLIENT), Notice::Disconnected);
    pair.active.finished();
}

#[test]
fn a_deadline_is_kept_exactly_and_has_room_for_many_tries() {
    for timeout in [ms(300), ms(10_000), ms(120_000)] {
        for mut pair in Pair::originals() {
            pair.start(Some(timeout));
            assert_eq!(pair.active.until_notice(), timeout);
            pair.active.failure(CLIENT, Outcome::TimedOut, Phase::AwaitingReply);
            let mut ops = pair.active.lose();
            assert_eq!(ops.pop(), Some(Op::RejCm));
            assert!((9..=14).contains(&ops.len()), "{ops:?}");
            pair.finished();
        }
    }
}

#[test]
fn short_timers_run_out_before_a_long_deadline() {
    let mut settings = ServiceSettings::default();
    settings.mcm = Retries { request: ms(100), sends: 3, ..settings.mcm };
    for timeout in [Duration::from_secs(10), Duration::MAX] {
        let mut pair = Pair::with(LinkLayer::Tcp, Dialect::Mcm, &settings);
        pair.start(Some(timeout));
        follows(&mut pair.active, Op::Req, [100, 200, 400]);
        pair.active.failure(CLIENT, Outcome::Unreachable, Phase::AwaitingReply);
    }
}

/// Starts a connect to `target`, and returns the token of the query that this must cause.
fn resolving(node: &mut Node, dialect: Dialect, target: Target, timeout: Option<Duration>) -> u64 {
    node.connect(CLIENT, dialect, target, timeout);
    node.quiet();
    let Some(Action::Resolve { token, target: asked, .. }) = node.lookups.pop() else { panic!() };
    assert_eq!(asked, target);
    token
}

fn by_ip() -> Target {
    Target::Ip("192.0.2.2:7468".parse().unwrap())
}

#[test]
fn an_ip_address_and_a_raw_one_without_a_gid_are_resolved() {
    let lid_only = Target::Raw(Addr::published(Route { lid: 2, qpn: 9, ..Route::default() }, None));
    for (link, target) in [(LinkLayer::InfiniBand, by_ip()), (LinkLayer::Roce, lid_only)] {
        for dialect in DATAGRAM_DIALECTS {
            let (mut node, route) = (Node::on(link, 1), port(link, 2).route(dialect));
            let token = resolving(&mut node, dialect, target, None);
            for _ in 0..2 {
                node.with(|service, now| service.handle_resolved(now, token, Ok(route)));
            }
            assert_eq!(node.only(Op::Req).to, route);
        }
    }
}

#[test]
fn a_failed_query_fails_the_connect_with_its_cause() {
    let mut node = Node::on(LinkLayer::Tcp, 1);
    let token = resolving(&mut node, Dialect::Mcm, by_ip(), None);
    node.with(|service, now| service.handle_resolved(now, token, Err("keys differ".into())));
    let error = node.failure(CLIENT, Outcome::Unreachable, Phase::Resolving).to_string();
    assert_eq!(
        error,
        "connection with 192.0.2.2:7468 mcm service 45248 failed while asking for its daemon: \
         keys differ"
    );
    node.finished();
}

#[test]
fn a_query_that_nobody_waits_for_is_cancelled() {
    let mut node = Node::on(LinkLayer::Tcp, 1);
    for (timeout, outcome) in [(Some(ms(50_000)), Outcome::TimedOut), (None, Outcome::Unreachable)]
    {
        let token = resolving(&mut node, Dialect::Mcm, by_ip(), timeout);
        assert_eq!(node.until_notice(), timeout.unwrap_or(ms(30_000)));
        let cause = node.failure(CLIENT, outcome, Phase::Resolving).cause;
        assert!(cause.ends_with("; UDP port 7468 may be blocked, or the host down"), "{cause}");
        assert_eq!(node.lookups.pop(), Some(Action::CancelResolve { token }));
    }
    let token = resolving(&mut node, Dialect::Mcm, by_ip(), None);
    node.command(Command::Release { owner: CLIENT, reason: Default::default() });
    assert_eq!(node.lookups, [Action::CancelResolve { token }]);
    node.finished();
}

#[test]
fn an_unreachable_peer_ends_handshakes_and_disconnects_at_once_and_nothing_else() {
    let mut pair = Pair::with(LinkLayer::Tcp, Dialect::Mcm, &ServiceSettings::default());
    pair.connected();
    let route = Route { lid: 0, ..pair.passive.port.route(Dialect::Mcm) };
    let node = &mut pair.active;
    let refuse = |node: &mut Node, route| {
        node.with(|service, now| service.handle_unreachable(now, route, "port closed"));
    };
    node.connect(owner(9), Dialect::Mcm, pair.passive.target(Dialect::Mcm), None);
    node.only(Op::Req);
    refuse(node, Route { qpn: 1, ..route });
    node.quiet();
    refuse(node, route);
    assert_eq!(
        node.failure(owner(9), Outcome::Unreachable, Phase::AwaitingReply).cause,
        "port closed"
    );

    node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
    node.only(Op::Dreq);
    refuse(node, route);
    assert_eq!(node.notice(CLIENT), Notice::Disconnected);
    node.finished();
}

#[test]
fn a_connect_that_cannot_start_says_why() {
    let mut node = Node::on(LinkLayer::InfiniBand, 1);
    let mut cause = |ports: Vec<PortInfo>, lid, service, phase| {
        node.service.set_ports(ports);
        let target = Target::Raw(Addr::published(Route { lid, ..Route::default() }, None));
        node.connect_with(Dialect::Mcm, target, service, node.offer(b""));
        let cause = node.failure(CLIENT, Outcome::Broken, phase).cause;
        node.finished();
        cause
    };
    let up = port(LinkLayer::InfiniBand, 1);
    let down = PortInfo { active: false, ..up.clone() };
    assert_eq!(cause(vec![down], 2, 1, Phase::QueryingPort), "port 1 of dev is down");
    assert_eq!(cause(vec![], 2, 1, Phase::QueryingPort), "the local port is gone");
    assert_eq!(cause(vec![up.clone()], 0, 1, Phase::Resolving), "the address has no LID");
    assert_eq!(
        cause(vec![up], 2, 0, Phase::Connecting),
        "service 0 is reserved: services run from 1 to 65535"
    );
}
