//! What runs did, to show that they are not empty, and that a seed replays.

use crate::world::World;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub runs: u64,
    /// Runs on the software fabric.
    pub soft_runs: u64,
    pub steps: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub paused: u64,
    pub stalls: u64,
    pub upgrades: u64,
}

impl Tally {
    /// Ends a run: counts it, closes its clients and checks for leaks.
    pub(super) fn close(world: &mut World) -> Self {
        let soft_runs = world.is_soft().into();
        let mut tally = Self { runs: 1, soft_runs, steps: world.steps_taken, ..Self::default() };
        tally.upgrades = world.upgrades.done;
        for counters in (0..world.daemons.len()).map(|daemon| world.counters(daemon)) {
            tally.succeeded += counters.requests;
            tally.failed += counters.failed_requests + counters.flushed_requests;
            tally.paused += counters.paused_before_rtu;
            tally.stalls += counters.stalls;
        }
        world.close_and_check_for_leaks();
        tally
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.runs += other.runs;
        self.soft_runs += other.soft_runs;
        self.steps += other.steps;
        self.succeeded += other.succeeded;
        self.failed += other.failed;
        self.paused += other.paused;
        self.stalls += other.stalls;
        self.upgrades += other.upgrades;
    }
}
