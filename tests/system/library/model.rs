//! Random mixes of every operation, in both directions at once, against plain byte vectors.
//! `MPXYD_SEED` replays or varies a run.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::harness::scaled;

/// Each region has a part for the peer's requests, a part to send from, and a part for arrivals.
const TARGET: Range<usize> = 0..384 << 10;
const SOURCE: Range<usize> = TARGET.end..768 << 10;
const ARRIVALS: Range<usize> = SOURCE.end..2 << 20;
/// More than two of the daemon's segments.
const LONGEST: usize = 300 << 10;

/// A range of one of a side's two regions.
type Part = (usize, Range<usize>);
/// What a completion must say: id, opcode, length, and an atomic's or an immediate's value.
type Expected = (u64, Opcode, usize, u64);

struct Side {
    landing: Landing,
    /// Shared, then ordinary.
    regions: [Region; 2],
    reference: [Vec<u8>; 2],
    connection: Connection,
    receives: Option<SharedReceives>,
    queue: Queue,
    domain: Domain,
    /// Where the next arrival goes. No two of a round overlap.
    free: usize,
    sends_due: VecDeque<Expected>,
    receives_due: VecDeque<Expected>,
    /// Receives that are posted only after the sends that need them.
    late: Vec<(u64, Vec<Part>)>,
    /// What unfenced reads and atomics may still be looking at, in the peer.
    unfenced: Vec<Part>,
    /// Where the last read of the round lands.
    last_read: Option<Vec<Part>>,
}

fn length(rng: &mut Rng) -> usize {
    match rng.u8(..16) {
        0 => 0,
        1..=6 => rng.usize(1..=64),
        7..=8 => rng.usize(250..=262),
        9..=11 => rng.usize(1..=9000),
        12 => (4096 << rng.u8(..6)) + rng.usize(..3) - 1,
        13 => rng.usize(1..=LONGEST),
        _ => rng.usize(1..=1500),
    }
}

/// `len` cut into 1 to 4 lengths.
fn split(rng: &mut Rng, mut len: usize) -> Vec<usize> {
    let mut lengths = Vec::new();
    for _ in 0..rng.u8(..7).saturating_sub(3) {
        lengths.push(rng.usize(..=len));
        len -= lengths[lengths.len() - 1];
    }
    lengths.push(len);
    lengths
}

impl Side {
    fn new(daemon: &Daemon, landing: Landing, shared_receives: bool, rng: &mut Rng) -> Self {
        let domain = domain(daemon, landing);
        let queue = domain.client().queue().unwrap();
        let ordinary = if landing == Landing::Staged { Access::all() } else { Access::empty() };
        let regions = [(MemoryKind::Shared, Access::all()), (MemoryKind::Ordinary, ordinary)]
            .map(|(kind, access)| domain.region(ARRIVALS.end, kind, access).unwrap());
        let reference = regions.each_ref().map(|region| {
            let mut bytes = vec![0; ARRIVALS.end];
            rng.fill(&mut bytes[..SOURCE.end]);
            region.write(0, &bytes);
            bytes
        });
        let receives = shared_receives.then(|| domain.shared_receives(64, &queue).unwrap());
        let options = ConnectionOptions::default().depths(64, 64).queue(&queue);
        let options = receives.iter().fold(options, ConnectionOptions::shared_receives);
        Self {
            connection: domain.connection(&options).unwrap(),
            free: ARRIVALS.start,
            sends_due: VecDeque::new(),
            receives_due: VecDeque::new(),
            late: Vec::new(),
            unfenced: Vec::new(),
            last_read: None,
            landing,
            regions,
            reference,
            receives,
            queue,
            domain,
        }
    }

    /// A region that the peer's data can reach.
    fn reachable(&self, rng: &mut Rng) -> usize {
        if self.landing == Landing::Staged { rng.usize(..2) } else { 0 }
    }

    /// Often near the start, so that requests overlap.
    fn target(&self, rng: &mut Rng, len: usize, align: usize) -> Part {
        let last = if rng.bool() { 40 } else { TARGET.end - len };
        let start = rng.usize(..=last) / align * align;
        (self.reachable(rng), start..start + len)
    }

    fn source(rng: &mut Rng, len: usize) -> Vec<Part> {
        let lengths = split(rng, len);
        let part = |len| {
            let start = rng.usize(SOURCE.start..=SOURCE.end - len);
            (rng.usize(..2), start..start + len)
        };
        lengths.into_iter().map(part).collect()
    }

    fn arrival(&mut self, rng: &mut Rng, len: usize, receive: bool) -> Vec<Part> {
        let lengths = split(rng, len);
        let part = |len| {
            self.free += rng.usize(..17) + len;
            (if receive { self.reachable(rng) } else { rng.usize(..2) }, self.free - len..self.free)
        };
        lengths.into_iter().map(part).collect()
    }

    fn gather(&self, parts: &[Part]) -> Vec<u8> {
        parts
            .iter()
            .map(|(i, range)| &self.reference[*i][range.clone()])
            .collect::<Vec<_>>()
            .concat()
    }

    fn scatter(&mut self, parts: &[Part], mut bytes: &[u8]) {
        for (i, range) in parts {
            let now = bytes.split_off(..range.len().min(bytes.len())).unwrap();
            self.reference[*i][range.start..][..now.len()].copy_from_slice(now);
        }
    }

    fn slices(&self, parts: &[Part]) -> Vec<Slice<'_>> {
        parts.iter().map(|(i, range)| self.regions[*i].slice(range.clone())).collect()
    }

    fn receive(&self, id: u64, parts: &[Part]) {
        match &self.receives {
            Some(receives) => receives.receive(id, &self.slices(parts)[..]).unwrap(),
            None => self.connection.receive(id, &self.slices(parts)[..]).unwrap(),
        }
    }

    fn expect_arrival(&mut self, rng: &mut Rng, expected: Expected, parts: Vec<Part>) {
        if self.late.is_empty() && rng.u8(..12) != 0 {
            self.receive(expected.0, &parts);
        } else {
            self.late.push((expected.0, parts));
        }
        self.receives_due.push_back(expected);
    }

    /// Posts one random request, and does to the references what it should do.
    fn step(&mut self, peer: &mut Self, rng: &mut Rng, id: u64, last: bool) {
        let kind = rng.u8(..10);
        let crowded = self.free.max(peer.free) + LONGEST + 4096 > ARRIVALS.end;
        let len = if crowded { rng.usize(..64) } else { length(rng) };
        // Now and then, pass on what a read is still bringing.
        let relayed = self.last_read.clone().filter(|_| kind < 6 && !crowded && rng.u8(..6) == 0);
        let mut fence = relayed.is_some() || rng.u8(..16) == 0;
        let mut local = relayed.unwrap_or_else(|| Self::source(rng, len));
        let bytes = self.gather(&local);
        let inline = !fence && len <= 256 && rng.u8(..4) == 0;
        let (len, align) =
            if kind >= 8 { (8, 8) } else { (if kind < 6 { bytes.len() } else { len }, 1) };
        let target = [peer.target(rng, len, align)];
        let (region, range) = &target[0];
        let (remote, before) = (peer.regions[*region].remote(range.start), peer.gather(&target));
        let old = before.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
        let (operand, immediate, hit) = (rng.u64(..), rng.u32(..), rng.bool());

        let clash =
            |(i, other): &Part| i == region && other.start < range.end && range.start < other.end;
        fence |= !matches!(kind, 6 | 7) && self.unfenced.iter().any(clash);
        if fence {
            self.unfenced.clear();
        }
        match kind {
            0..=1 => {
                let room = len + rng.usize(..3) * 7;
                let parts = peer.arrival(rng, room, true);
                peer.scatter(&parts, &bytes);
                peer.expect_arrival(rng, (id, Opcode::Receive, len, 0), parts);
            }
            2..=4 => peer.scatter(&target, &bytes),
            5 => {
                peer.scatter(&target, &bytes);
                peer.expect_arrival(
                    rng,
                    (id, Opcode::ReceiveImm, len, immediate.into()),
                    Vec::new(),
                );
            }
            6..=7 => {
                local = self.arrival(rng, len, false);
                self.scatter(&local, &before);
                self.last_read = Some(local.clone());
            }
            8 => peer.scatter(&target, &old.wrapping_add(operand).to_ne_bytes()),
            _ => peer.scatter(&target, &(if hit { operand } else { old }).to_ne_bytes()),
        }
        if kind >= 6 {
            self.unfenced.push(target[0].clone());
        }

        let slices = self.slices(&local);
        let from = if inline { Local::Bytes(&bytes) } else { Local::Slices(&slices) };
        let (work, opcode, value) = match kind {
            0..=1 => (Work::send(from), Opcode::Send, 0),
            2..=4 => (Work::write(from, remote), Opcode::Write, 0),
            5 => (Work::write_imm(from, remote, immediate), Opcode::WriteImm, 0),
            6..=7 => (Work::read(&slices[..], remote), Opcode::Read, 0),
            8 => (Work::fetch_add(remote, operand), Opcode::FetchAdd, old),
            _ => (
                Work::compare_swap(remote, old ^ u64::from(!hit), operand),
                Opcode::CompareSwap,
                old,
            ),
        };
        let signaled = last || rng.u8(..3) != 0;
        let work = if fence { work.fence() } else { work }.id(id);
        self.connection.post(if signaled { work } else { work.unsignaled() }).unwrap();
        self.sends_due.extend(signaled.then_some((id, opcode, len, value)));
    }

    fn check_completions(&mut self, context: &str) {
        while !(self.sends_due.is_empty() && self.receives_due.is_empty()) {
            let done = match self.queue.wait(patience()) {
                Ok(Event::Completed(done)) if done.status.is_ok() => done,
                Ok(Event::Established { .. }) => continue,
                other => panic!(
                    "{context}: {other:?}; due: {:?} {:?}",
                    self.sends_due, self.receives_due
                ),
            };
            let (due, value) = match done.opcode {
                Opcode::Receive | Opcode::ReceiveImm => {
                    (&mut self.receives_due, done.immediate().map_or(0, u64::from))
                }
                Opcode::FetchAdd | Opcode::CompareSwap => (&mut self.sends_due, done.value),
                _ => (&mut self.sends_due, 0),
            };
            assert_eq!(Some((done.id, done.opcode, done.len, value)), due.pop_front(), "{context}");
            assert_eq!(done.connection, self.connection.id(), "{context}");
        }
    }

    fn check_memory(&mut self, context: &str) {
        for (i, (region, reference)) in self.regions.iter().zip(&self.reference).enumerate() {
            let actual = contents(region);
            if actual != *reference {
                let at = actual.iter().zip(reference).position(|(a, b)| a != b);
                panic!("{context}: region {i} of the {:?} side differs at {at:?}", self.landing);
            }
        }
        (self.free, self.last_read) = (ARRIVALS.start, None);
        self.unfenced.clear();
    }
}

fn run(daemons: [&Daemon; 2], landings: [Landing; 2], salt: u64) {
    let seed = std::env::var("MPXYD_SEED").map_or(1, |seed| seed.parse().expect("MPXYD_SEED"));
    let rng = &mut Rng::with_seed(seed << 8 | salt);
    // Over the pairings, each kind of domain is seen with and without a shared receive queue.
    let [mut a, mut b] = [0, 1].map(|i| Side::new(daemons[i], landings[i], i == 1, rng));
    join(&a.connection, &b.domain, &b.connection);
    for round in 0..scaled(25, 2000) {
        let context = format!("seed {seed}, {landings:?}, round {round}");
        let count = rng.u64(1..=40);
        for step in 0..count {
            a.step(&mut b, rng, round * 100 + step, step + 1 == count);
            b.step(&mut a, rng, round * 100 + step, step + 1 == count);
        }
        for side in [&mut a, &mut b] {
            std::mem::take(&mut side.late).iter().for_each(|(id, parts)| side.receive(*id, parts));
        }
        [&mut a, &mut b].into_iter().for_each(|side| side.check_completions(&context));
        [&mut a, &mut b].into_iter().for_each(|side| side.check_memory(&context));
    }
    a.connection.disconnect().unwrap();
    for side in [a, b] {
        let end = side.queue.wait(patience()).unwrap();
        let orderly = |reason: &Error| reason.kind() == ErrorKind::Disconnected;
        assert!(matches!(&end, Event::Ended { reason, .. } if orderly(reason)), "{end:?}");
    }
}

fn run_pairings(daemons: [&Daemon; 2], salt: u64) {
    for (i, near) in LANDINGS.into_iter().enumerate() {
        for (j, far) in LANDINGS.into_iter().enumerate() {
            run(daemons, [near, far], salt + (2 * i + j) as u64);
        }
    }
}

#[test]
fn two_daemons_match_the_reference() {
    let (near, far) = Daemon::pair();
    run_pairings([&near, &far], 0);
}

#[test]
fn one_daemon_matches_the_reference() {
    let daemon = Daemon::start();
    run_pairings([&daemon, &daemon], 4);
}
