//! The short wait before a thread sleeps, and threads that stay out of the program's way.

use std::io;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// About the cost of a sleep and a wake-up, several times over.
const LONGEST: Duration = Duration::from_micros(200);
/// A yield that returns sooner found nobody else who wanted the core.
const UNCONTESTED: Duration = Duration::from_nanos(800);
/// A yield that returns later gave a whole time slice away, where a sleeper would have preempted.
const HOGGED: Duration = Duration::from_micros(900);
/// Looks between two yields on a core of one's own.
const LOOKS: u32 = 32;
/// Waits that go straight to sleep after the core was hogged.
const RESPITE: u32 = 16;

/// What a thread has learned about its waits: spinning pays while they are short and cores yield.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    budget: Duration,
    respite: u32,
}

impl Default for Patience {
    fn default() -> Self {
        Self { budget: LONGEST / 4, respite: 0 }
    }
}

impl Patience {
    /// Begins a wait.
    pub fn begin(&self, now: Instant) -> Spin {
        let budget = if self.respite == 0 { self.budget } else { Duration::ZERO };
        Spin { start: now, now, budget, looks: 0, hogged: false }
    }

    /// Learns from a wait that has ended.
    pub fn learn(&mut self, spin: &Spin) {
        self.respite = if spin.hogged { RESPITE } else { self.respite.saturating_sub(1) };
        self.budget = if spin.now - spin.start <= LONGEST { LONGEST } else { self.budget / 2 };
    }
}

/// One wait.
#[derive(Debug)]
pub struct Spin {
    start: Instant,
    now: Instant,
    budget: Duration,
    looks: u32,
    hogged: bool,
}

impl Spin {
    /// Pauses before the next look. False if it is time to sleep instead.
    #[inline]
    pub fn pause(&mut self) -> bool {
        if self.looks > 0 {
            self.looks -= 1;
            std::hint::spin_loop();
            return true;
        }
        let before = self.tick();
        if before - self.start >= self.budget {
            return false;
        }
        std::thread::yield_now();
        let took = self.tick() - before;
        self.looks = if took < UNCONTESTED { LOOKS } else { 0 };
        self.hogged |= took > HOGGED;
        true
    }

    /// Reads the clock; call it after a sleep.
    pub fn tick(&mut self) -> Instant {
        self.now = Instant::now();
        self.now
    }

    /// The time as last read.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Starts the budget anew, since there was progress.
    pub fn restart(&mut self) {
        self.start = self.tick();
    }
}

/// Starts a thread that takes none of the program's signals, only its own faults.
pub fn spawn_helper(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGSEGV);
    blocked.remove(Signal::SIGBUS);
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(run);
    before.thread_set_mask()?;
    thread
}
