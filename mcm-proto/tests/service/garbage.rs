//! Whatever peers and owners do, in whatever order: no panic, nothing after the end, no leak.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::time::Duration;

use mcm_proto::*;

use crate::rig::*;
use crate::scm::{DISC, RTU};

const DIALECTS: [Dialect; 3] = [Dialect::Mcm, Dialect::Scm, Dialect::Ucm];

/// One service that talks to itself through a link that mangles.
struct Chaos {
    node: Node,
    rng: fastrand::Rng,
    next: u64,
    scm_listener: StreamId,
    open: Vec<StreamId>,
    datagrams: Vec<Sent>,
    writes: Vec<Vec<u8>>,
    requests: Vec<RequestId>,
    owners: Vec<Owner>,
    ended: HashSet<Owner>,
}

/// One of the last few items.
fn recent<T: Clone>(rng: &mut fastrand::Rng, items: &[T]) -> Option<T> {
    rng.choice(&items[items.len().saturating_sub(4)..]).cloned()
}

impl Chaos {
    fn new(seed: u64) -> Self {
        let settings =
            ServiceSettings { window: 2, max_half_open: 9, max_lingering: 4, ..Default::default() };
        let mut node = Node::new(port(LinkLayer::Tcp, 1), settings);
        for dialect in DIALECTS {
            node.try_listen(owner(dialect as u64), dialect, SERVICE, 3);
        }
        let Some(StreamAction::Listen { listener, .. }) = node.streams.pop() else { panic!() };
        let (open, datagrams, requests, owners, ended) = Default::default();
        let (rng, writes) = (fastrand::Rng::with_seed(seed), vec![RTU.into(), DISC.into()]);
        Self {
            node,
            rng,
            next: 10,
            scm_listener: listener,
            open,
            datagrams,
            writes,
            requests,
            owners,
            ended,
        }
    }

    fn mangled(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        let at = self.rng.usize(..bytes.len());
        match self.rng.u8(..12) {
            0 => bytes[at] = self.rng.u8(..),
            1 => bytes.truncate(at),
            2 => bytes[3] = self.rng.u8(..9),
            _ => {}
        }
        bytes
    }

    fn act(&mut self) -> Option<()> {
        self.next += 1;
        let (new, local) = (owner(self.next), "127.0.0.1:1".parse().unwrap());
        let old = recent(&mut self.rng, &self.owners);
        let request = recent(&mut self.rng, &self.requests);
        let stream = recent(&mut self.rng, &self.open);
        let node = &mut self.node;
        match self.rng.u8(..32) {
            0..=1 => {
                let dialect = self.rng.choice(DIALECTS)?;
                let target =
                    if dialect == Dialect::Scm { Target::Ip(local) } else { node.target(dialect) };
                node.connect(new, dialect, target, self.rng.bool().then_some(ms(3000)));
                self.owners.push(new);
            }
            2..=3 => {
                node.command(Command::Accept {
                    owner: new,
                    request: request?,
                    offer: node.offer(b""),
                });
                self.owners.push(new);
            }
            4 => node.command(Command::Reject { request: request?, refusal: Refusal::Provider }),
            5..=7 => node.command(Command::Ready { owner: old?, mtu: 1 }),
            8 => node.command(Command::Disconnect { owner: old?, reason: Default::default() }),
            9 => node.command(Command::Fail {
                owner: old?,
                phase: Phase::MovingToRtr,
                cause: "x".into(),
            }),
            10 => {
                self.ended.insert(old?);
                node.command(Command::Release { owner: old?, reason: Default::default() });
            }
            11 => node.pass(ms(1 << self.rng.u8(..16))),
            12 => {
                let stream = StreamId(StreamId::FIRST_ACCEPTED.0 + self.next);
                self.open.push(stream);
                node.stream(StreamEvent::Accepted {
                    listener: self.scm_listener,
                    stream,
                    local,
                    peer: local,
                });
            }
            13 => node.stream(StreamEvent::Connected { stream: stream?, local }),
            14 => {
                self.open.retain(|open| Some(*open) != stream);
                match self.rng.bool() {
                    true => node.stream(StreamEvent::Closed { stream: stream? }),
                    false => node.break_stream(stream?, ErrorKind::ConnectionReset),
                }
            }
            15..=18 => {
                let bytes = self.rng.choice(&self.writes)?.clone();
                let bytes = self.mangled(bytes);
                self.node.feed(stream?, &bytes);
            }
            19 if self.rng.u8(..8) == 0 => {
                let route = node.port.route(Dialect::Mcm);
                node.with(|service, now| service.handle_unreachable(now, route, "x"));
            }
            _ => {
                let sent = recent(&mut self.rng, &self.datagrams)?;
                let bytes = self.mangled(sent.bytes);
                self.node.datagram(sent.dialect, Some(sent.to), &bytes);
            }
        }
        Some(())
    }

    fn observe(&mut self) {
        self.datagrams.append(&mut self.node.sent);
        for action in self.node.streams.drain(..) {
            match action {
                StreamAction::Connect { stream, .. } => self.open.push(stream),
                StreamAction::Send { bytes, .. } => self.writes.push(bytes),
                StreamAction::Close { stream } => self.open.retain(|open| *open != stream),
                StreamAction::Listen { .. } => unreachable!(),
            }
        }
        for (owner, notice) in self.node.notices.drain(..) {
            assert!(!self.ended.contains(&owner), "{notice:?} after the end");
            match notice {
                Notice::Request { request, .. } => self.requests.push(request),
                Notice::Failed { .. } | Notice::Disconnected => drop(self.ended.insert(owner)),
                _ => {}
            }
        }
        assert!(self.node.service.lingering() <= 4);
    }
}

#[test]
fn every_owner_hears_one_end_and_every_socket_is_closed() {
    let mut established = 0;
    for seed in 0..100 {
        let mut chaos = Chaos::new(seed);
        for _ in 0..2000 {
            chaos.act();
            chaos.observe();
        }
        for &owner in &chaos.owners {
            chaos.node.command(Command::Disconnect { owner, reason: Default::default() });
        }
        chaos.node.pass(Duration::from_secs(1000));
        chaos.observe();
        assert_eq!((chaos.ended.len(), chaos.open.len()), (chaos.owners.len(), 0), "seed {seed}");
        chaos.node.finished();
        established += chaos.node.counter("cm_established");
    }
    assert!(established > 100, "only {established} handshakes got through");
}
