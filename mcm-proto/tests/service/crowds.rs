//! Many connections at once: pacing, limits, loss.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mcm_proto::*;

use crate::rig::*;

/// Owners of accepted connections start here.
const SERVERS: u64 = 1 << 32;

/// A pair whose owners answer everything, over a link that takes a millisecond.
struct Crowd {
    pair: Pair,
    rng: fastrand::Rng,
    /// Out of a hundred datagrams, how many are lost; as many again are repeated late.
    loss: u32,
    /// Requests that the listener accepts in a millisecond.
    accepts: usize,
    requests: VecDeque<RequestId>,
    late: Vec<(bool, Sent)>,
    /// The last that each owner heard.
    heard: BTreeMap<Owner, Notice>,
    /// The most datagrams that were on the link at once.
    burst: usize,
    trace: Vec<Vec<u8>>,
}

impl Crowd {
    fn new(dialect: Dialect, settings: &ServiceSettings, count: u64, timeout: Duration) -> Self {
        let mut pair = Pair::with(LinkLayer::Tcp, dialect, settings);
        let target = pair.passive.target(dialect);
        (0..count).for_each(|n| pair.active.connect(owner(10 + n), dialect, target, Some(timeout)));
        let (requests, late, heard, trace) = Default::default();
        let rng = fastrand::Rng::with_seed(count);
        Self { pair, rng, loss: 0, accepts: usize::MAX, requests, late, heard, burst: 0, trace }
    }

    fn carry(&mut self) {
        let forth = self.pair.active.sent.drain(..).map(|sent| (true, sent));
        let mut link: Vec<_> =
            forth.chain(self.pair.passive.sent.drain(..).map(|s| (false, s))).collect();
        self.burst = self.burst.max(link.len());
        link.extend(self.late.extract_if(.., |_| self.rng.u32(..20) == 0));
        for (forth, sent) in link {
            self.trace.push(sent.bytes.clone());
            match self.rng.u32(..100) {
                roll if roll < self.loss => continue,
                roll if roll < 2 * self.loss => self.late.push((forth, sent.clone())),
                _ => {}
            }
            if forth { self.pair.give_passive(&sent) } else { self.pair.give_active(&sent) }
        }
    }

    fn step(&mut self) {
        self.carry();
        for node in [&mut self.pair.active, &mut self.pair.passive] {
            node.pass(ms(1));
            while !node.notices.is_empty() {
                for (owner, notice) in std::mem::take(&mut node.notices) {
                    match notice {
                        Notice::Request { request, .. } => self.requests.push_back(request),
                        Notice::Reply { .. } => node.command(Command::Ready { owner, mtu: 5 }),
                        Notice::DisconnectRequested(_) => {
                            node.command(Command::Disconnect { owner, reason: Default::default() })
                        }
                        _ => {}
                    }
                    let last = self.heard.insert(owner, notice);
                    assert!(!matches!(last, Some(Notice::Failed { .. } | Notice::Disconnected)));
                }
            }
        }
        for request in self.requests.drain(..self.accepts.min(self.requests.len())) {
            let (owner, offer) = (owner(SERVERS + request.0), self.pair.passive.offer(b""));
            self.pair.passive.command(Command::Accept { owner, request, offer });
        }
    }

    fn run(&mut self, millis: u32) {
        (0..millis).for_each(|_| self.step());
    }

    /// How many clients and how many servers are connected.
    fn established(&self) -> (usize, usize) {
        let up =
            self.heard.iter().filter(|(_, notice)| matches!(notice, Notice::Established { .. }));
        let (clients, servers): (Vec<_>, Vec<_>) = up.partition(|(owner, _)| owner.id < SERVERS);
        (clients.len(), servers.len())
    }

    fn disconnect_all(&mut self) {
        for &owner in self.heard.keys().filter(|owner| (10..SERVERS).contains(&owner.id)) {
            self.pair.active.command(Command::Disconnect { owner, reason: Default::default() });
        }
    }
}

#[test]
fn ten_thousand_at_once_need_no_retry_and_no_burst() {
    let settings = ServiceSettings { max_lingering: 100, ..ServiceSettings::default() };
    let mut crowd = Crowd::new(Dialect::Mcm, &settings, 10_000, Duration::from_secs(10));
    crowd.accepts = 10;
    crowd.run(1100);
    assert_eq!(crowd.established(), (10_000, 10_000));
    crowd.disconnect_all();
    crowd.run(400);
    assert!(crowd.burst <= 2 * settings.window, "{}", crowd.burst);
    for node in [&crowd.pair.active, &crowd.pair.passive] {
        assert_eq!((node.counter("cm_retries"), node.service.lingering()), (0, 100));
    }
    crowd.pair.finished();
}

#[test]
fn over_the_backlog_a_request_is_dropped_and_comes_again() {
    for dialect in DATAGRAM_DIALECTS {
        let mut crowd =
            Crowd::new(dialect, &ServiceSettings::default(), 300, Duration::from_secs(10));
        crowd.accepts = 0;
        crowd.run(1000);
        assert_eq!(crowd.requests.len(), 128);
        crowd.accepts = 100;
        crowd.run(3000);
        assert_eq!(crowd.established(), (300, 300));
        assert!(crowd.pair.passive.counter("cm_requests_deferred") >= 172);
        assert_eq!(crowd.pair.passive.counter("cm_rejects_sent"), 0);
    }
}

#[test]
fn past_the_half_open_limit_a_request_is_refused_until_an_rtu_makes_room() {
    let settings = ServiceSettings { max_half_open: 1, ..ServiceSettings::default() };
    let mut pair = Pair::with(LinkLayer::Tcp, Dialect::Mcm, &settings);
    pair.ready();
    let rtu = pair.active.only(Op::Rtu);
    pair.active.connect(owner(9), Dialect::Mcm, pair.passive.target(Dialect::Mcm), None);
    pair.forth(Op::Req);
    pair.passive.only(Op::RejCm);
    logged_once(&["refused", "max_half_open"]);
    pair.give_passive(&rtu);
    pair.passive.established(SERVER);
    pair.forge_forth(Op::Req);
    pair.passive.request();
}

#[test]
fn a_crowd_at_one_service_does_not_hold_up_another() {
    let mut crowd =
        Crowd::new(Dialect::Mcm, &ServiceSettings::default(), 1000, Duration::from_secs(10));
    let (node, target) = (&mut crowd.pair.active, crowd.pair.passive.target(Dialect::Mcm));
    node.connect_with(Dialect::Mcm, target, 50_000, node.offer(b""));
    assert_eq!(node.lose().len(), 64);
    node.pass(ms(50));
    assert!(node.sent[..2].iter().any(|sent| sent.bytes[6..8] == 50_000u16.to_be_bytes()));
}

#[test]
fn an_unreachable_peer_fails_what_is_queued_without_sending_it() {
    let mut crowd =
        Crowd::new(Dialect::Mcm, &ServiceSettings::default(), 1000, Duration::from_secs(10));
    let (node, route) = (&mut crowd.pair.active, crowd.pair.passive.port.route(Dialect::Mcm));
    node.lose();
    node.with(|service, now| service.handle_unreachable(now, route, "port closed"));
    assert_eq!((std::mem::take(&mut node.notices).len(), log().len()), (1000, 10));
    node.finished();
}

fn lossy(dialect: Dialect) -> Crowd {
    let (request, reply, disconnect) = (ms(10), ms(10), ms(10));
    let short = Retries { request, reply, sends: 10, disconnect, disconnect_sends: 10 };
    let settings = ServiceSettings { mcm: short, ucm: short, ..ServiceSettings::default() };
    let mut crowd = Crowd::new(dialect, &settings, 1000, Duration::from_secs(20));
    crowd.loss = 20;
    crowd.run(12_000);
    crowd
}

#[test]
fn a_fifth_of_the_datagrams_lost_and_a_fifth_repeated_costs_nothing() {
    for dialect in DATAGRAM_DIALECTS {
        let mut crowd = lossy(dialect);
        assert_eq!((crowd.established(), crowd.heard.len()), ((1000, 1000), 2001));
        crowd.disconnect_all();
        crowd.run(12_000);
        assert_eq!(
            crowd.heard.values().filter(|last| **last == Notice::Disconnected).count(),
            2000
        );
        crowd.pair.finished();
    }
}

#[test]
fn the_same_seed_gives_the_same_datagrams() {
    assert!(lossy(Dialect::Mcm).trace == lossy(Dialect::Mcm).trace);
}
