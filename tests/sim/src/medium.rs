//! What the daemons' queue pairs run on: the pretend adapter, or the real software fabric over pipes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use proxy_core::Fabric;
use soft_proto::SoftFabric;
use soft_proto::pipes::{LaneId, Network, Port};

use crate::memory::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Adapter,
    Soft,
}

impl Medium {
    pub const ALL: [Self; 2] = [Self::Adapter, Self::Soft];
}

/// A fabric, and what a worker's event loop asks of it.
pub trait Driver: Fabric<Memory = Bytes> {
    /// Tells it the time before a pass, and returns when it next needs one.
    fn tick(&mut self, _now: Instant) -> Option<Instant> {
        None
    }
    /// Whether the worker may sleep.
    fn rest(&mut self) -> bool {
        true
    }
    /// Whether it would wake a worker that sleeps.
    fn has_event(&mut self) -> bool;
}

impl Driver for SoftFabric<Port<Bytes>> {
    fn tick(&mut self, now: Instant) -> Option<Instant> {
        Self::tick(self, now)
    }

    fn rest(&mut self) -> bool {
        Self::rest(self)
    }

    fn has_event(&mut self) -> bool {
        self.transport_mut().has_event()
    }
}

/// The streams of the software fabric. Their bytes arrive in pieces of any size.
pub struct Pipes {
    pub network: Network<Bytes>,
    /// For each lane that has carried anything, when it can carry more.
    free_at: BTreeMap<LaneId, Instant>,
}

impl Pipes {
    pub fn new(rng: &mut Rng) -> Self {
        let network = Network::new(rng.u64(..), Bytes::new);
        let window = [2000, 16 << 10, 256 << 10][rng.usize(..3)];
        network.tune(window, [1, 1 << 10, u32::MAX][rng.usize(..3)]);
        Self { network, free_at: BTreeMap::new() }
    }

    /// The lanes that have something to deliver, and the time that each must wait for.
    pub fn in_flight(&self) -> impl Iterator<Item = (LaneId, Option<Instant>)> {
        self.network.in_flight().into_iter().map(|lane| (lane, self.free_at.get(&lane).copied()))
    }

    /// Lets some of a lane's bytes arrive, at no more than `rate` bytes a second.
    pub fn deliver(&mut self, rng: &mut Rng, now: Instant, lane: LaneId, rate: Option<u64>) {
        let limit = match rng.u8(..8) {
            // Within a header.
            0 => rng.usize(1..32),
            _ if rate.is_some() => rng.usize(1..1000),
            1 | 2 => rng.usize(1..5000),
            _ => usize::MAX,
        };
        self.network.deliver(lane, limit);
        let micros = rate.map_or(0, |rate| limit as u64 * 1_000_000 / rate);
        self.free_at.insert(lane, now + Duration::from_micros(micros));
    }

    /// Resets one of the streams that a worker in `workers` reads, if there is any.
    pub fn reset_one(&self, rng: &mut Rng, workers: std::ops::Range<u16>) {
        let here =
            |lane: &&LaneId| self.network.ends(**lane).is_some_and(|(_, to)| workers.contains(&to));
        if let Some(lane) = rng.choice(self.free_at.keys().filter(here).collect::<Vec<_>>()) {
            self.network.reset(*lane);
        }
    }
}
