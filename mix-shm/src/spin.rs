//! The short wait before a thread sleeps, and threads that stay out of the program's way.

use std::cell::{Cell, RefCell};
use std::io;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::hold::{Hold, UNCONTESTED};

/// As long as a worker polls, and enough for a round trip of 128 KiB through ordinary memory.
const LONGEST: Duration = Duration::from_micros(400);
/// A yield that returns later gave a whole time slice away, where a sleeper would have preempted.
const HOGGED: Duration = Duration::from_micros(900);
/// Looks between two yields on a core of one's own.
const LOOKS: u32 = 32;
/// Waits that go straight to sleep after the core was hogged: at first, and if that goes on.
const SHORTEST_RESPITE: u32 = 16;
const LONGEST_RESPITE: u32 = 4096;

/// What a thread has learned about its waits: spinning pays while they are short and cores yield.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    budget: Duration,
    respite: u32,
    /// The length of the last respite. It fades as yields come back in time.
    penalty: u32,
}

impl Default for Patience {
    fn default() -> Self {
        Self::new()
    }
}

impl Patience {
    /// That of a thread that has not waited yet.
    pub const fn new() -> Self {
        Self { budget: Duration::from_micros(50), respite: 0, penalty: 0 }
    }

    /// Begins a wait.
    pub fn begin(&self, now: Instant) -> Spin {
        let budget = if self.respite == 0 { self.budget } else { Duration::ZERO };
        Spin { start: now, now, budget, looks: 0, fresh: true, hogged: false }
    }

    /// Learns from a wait that has ended, as does this thread's hold.
    pub fn learn(&mut self, spin: &Spin) {
        HOLD.with_borrow_mut(Hold::answered);
        if spin.hogged {
            self.penalty = (self.penalty * 4).clamp(SHORTEST_RESPITE, LONGEST_RESPITE);
            self.respite = self.penalty;
        } else if self.respite > 0 {
            self.respite -= 1;
        } else {
            self.penalty -= self.penalty.div_ceil(8);
        }
        self.budget = if spin.now <= spin.start + LONGEST { LONGEST } else { self.budget / 2 };
    }
}

/// One wait.
#[derive(Debug)]
pub struct Spin {
    start: Instant,
    now: Instant,
    budget: Duration,
    looks: u32,
    /// It has only just begun, so `now` is still right.
    fresh: bool,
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
        let before = if std::mem::take(&mut self.fresh) { self.now } else { self.tick() };
        if before >= self.start + self.budget {
            return false;
        }
        let took = offer_core(before);
        self.now += took;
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
}

/// Empty polls in a row that do not yield. A program that goes round a few queues, as UCX does, has
/// looked at them all before it gives the core away.
const FREE_POLLS: u32 = 3;

thread_local! {
    /// The empty polls that this thread has left before it yields.
    static POLLS_LEFT: Cell<u32> = const { Cell::new(FREE_POLLS) };
    static HOLD: RefCell<Hold> = const { RefCell::new(Hold::new()) };
}

/// Yields, unless this thread does better to hold the core. Returns how long it was away.
#[inline]
fn offer_core(now: Instant) -> Duration {
    if HOLD.with_borrow_mut(|hold| hold.keeps_core(now)) {
        return Duration::ZERO;
    }
    std::thread::yield_now();
    let took = now.elapsed();
    HOLD.with_borrow_mut(|hold| hold.yielded(took));
    took
}

/// Notes that a poll found nothing. A thread that spins may be keeping the daemon, which it waits
/// for, off the core, so it yields: often while others want the core, and seldom otherwise.
#[inline]
pub fn poll_missed() {
    POLLS_LEFT.set(POLLS_LEFT.get().checked_sub(1).unwrap_or_else(|| {
        if offer_core(Instant::now()) < UNCONTESTED { LOOKS } else { FREE_POLLS }
    }));
}

/// Notes that this thread had something to do.
#[inline]
pub fn poll_succeeded() {
    POLLS_LEFT.set(FREE_POLLS);
    HOLD.with_borrow_mut(Hold::answered);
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

/// Asks for the shortest time slice for this thread. From Linux 6.12 it then takes the core from a
/// thread that spins as soon as it is woken; it needs no rights, and older kernels ignore it.
pub fn preempt_when_woken() {
    const SLICE_NS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeros are a valid `sched_attr`, and each call is given one of the stated size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        // The policy and the nice value stay the program's.
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has one wait lose the core, and counts the waits after it that do not spin.
    fn respite_after_a_hog(patience: &mut Patience) -> usize {
        let now = Instant::now();
        patience.learn(&Spin { hogged: true, ..patience.begin(now) });
        let sleeping = std::iter::from_fn(|| {
            let spin = patience.begin(now);
            spin.budget.is_zero().then(|| patience.learn(&spin))
        });
        sleeping.count()
    }

    #[test]
    fn a_core_that_stays_hogged_is_tried_ever_more_seldom_until_it_is_free() {
        let mut patience = Patience::default();
        let respites = [(); 6].map(|()| respite_after_a_hog(&mut patience));
        assert_eq!(respites, [16, 64, 256, 1024, 4096, 4096]);
        for _ in 0..100 {
            patience.learn(&patience.begin(Instant::now()));
        }
        assert_eq!(respite_after_a_hog(&mut patience), 16);
    }
}
