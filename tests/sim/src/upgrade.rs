//! When daemons are upgraded, and how that goes. A daemon is held, saved, written as JSON, and then
//! replaced by what is restored from that, or else let go again.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

thread_local! {
    static EVERYWHERE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `workload`, and has the daemons of every world that it makes upgraded at random moments.
pub fn at_random<T>(workload: impl FnOnce() -> T) -> T {
    EVERYWHERE.set(true);
    let result = workload();
    EVERYWHERE.set(false);
    result
}

/// Where one daemon's upgrade stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upgrade {
    /// It is given up at this time.
    Held(Instant),
    /// Neither process runs until then.
    Frozen(Instant),
}

/// When upgrades begin by themselves, and how they have gone.
pub struct Upgrades {
    rng: fastrand::Rng,
    /// The chance of one, in each step, is one in this many.
    rarity: u32,
    pub left: u32,
    /// Of ten that get as far as the new process, how many that fails.
    pub failing: u8,
    pub done: u64,
}

impl Upgrades {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let (left, failing) = if EVERYWHERE.get() { (rng.u32(1..12), 2) } else { (0, 0) };
        Self { rarity: 8 << rng.u32(..7), rng, left, failing, done: 0 }
    }

    /// Now and then, which of so many `daemons` to upgrade: one, or all at once.
    pub(crate) fn pick(&mut self, daemons: usize) -> Option<Range<usize>> {
        if self.left == 0 || self.rng.u32(..self.rarity) != 0 {
            return None;
        }
        self.left -= 1;
        let (one, all) = (self.rng.usize(..daemons), self.rng.u8(..4) == 0);
        Some(if all { 0..daemons } else { one..one + 1 })
    }

    /// How long neither process runs.
    pub(crate) fn pause(&mut self) -> Duration {
        Duration::from_micros(1 << self.rng.u32(..21))
    }

    /// Decides whether a new process takes over, and counts it if so.
    pub(crate) fn succeeds(&mut self) -> bool {
        let succeeds = self.rng.u8(..10) >= self.failing;
        self.done += u64::from(succeeds);
        succeeds
    }
}
