//! Who takes from the queue. One thread at a time does, so that what it takes is handled in order.
//!
//! A program's thread that waits takes the turn itself, which saves a wake-up for each message. The
//! progress thread takes it only when no such thread has been by for a while.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::promise::lock;

/// How long the progress thread stays away after a waiter has left.
const GRACE: Duration = Duration::from_millis(1);

#[derive(Default)]
struct State {
    taken: bool,
    /// Nothing more will come, so nobody takes a turn.
    over: bool,
    waiters: usize,
    /// Waiters that sleep on `changed`.
    followers: usize,
    /// How often a waiter has left.
    departures: u64,
    /// The progress thread sleeps until the next does.
    parked: bool,
}

#[derive(Default)]
pub(super) struct Turns {
    state: Mutex<State>,
    changed: Condvar,
    departed: Condvar,
}

impl Turns {
    /// Waits for `ready`, and says whether it came in time. `work` takes from the queue, waiting as
    /// long as it is told, and says whether more can come.
    pub fn wait(
        &self,
        timeout: Option<Duration>,
        ready: impl Fn() -> bool,
        work: impl Fn(Option<Duration>) -> bool,
    ) -> bool {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = lock(&self.state);
        state.waiters += 1;
        let mut last_look = false;
        while !ready() && !last_look {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            last_look = left == Some(Duration::ZERO);
            if !state.taken && !state.over {
                state = self.take_turn(state, || work(left));
            } else if !last_look {
                state.followers += 1;
                state = sleep(&self.changed, state, left);
                state.followers -= 1;
            }
        }
        state.waiters -= 1;
        state.departures += 1;
        if std::mem::take(&mut state.parked) {
            self.departed.notify_one();
        }
        ready()
    }

    fn take_turn<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        work: impl FnOnce() -> bool,
    ) -> MutexGuard<'a, State> {
        state.taken = true;
        drop(state);
        let more = work();
        let mut state = lock(&self.state);
        (state.taken, state.over) = (false, !more);
        if state.followers > 0 {
            self.changed.notify_all();
        }
        state
    }

    /// The progress thread, until `finished`.
    pub fn stand_in(&self, finished: impl Fn() -> bool, work: impl Fn(Option<Duration>) -> bool) {
        let mut state = lock(&self.state);
        let mut seen = state.departures;
        while !state.over && !finished() {
            state = if std::mem::replace(&mut seen, state.departures) != seen {
                sleep(&self.departed, state, Some(GRACE))
            } else if state.waiters > 0 {
                state.parked = true;
                sleep(&self.departed, state, None)
            } else {
                self.take_turn(state, || work(None))
            };
        }
    }

    /// Has the waiters look again, after a change that did not come through the queue. True if the
    /// caller must also interrupt a thread that is taking from it.
    pub fn wake(&self, even_the_stand_in: bool) -> bool {
        let state = lock(&self.state);
        if state.followers > 0 {
            self.changed.notify_all();
        }
        state.taken && (even_the_stand_in || state.waiters > 0)
    }
}

fn sleep<'a>(
    condvar: &Condvar,
    state: MutexGuard<'a, State>,
    timeout: Option<Duration>,
) -> MutexGuard<'a, State> {
    match timeout {
        Some(time) => condvar.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0,
        None => condvar.wait(state).unwrap_or_else(PoisonError::into_inner),
    }
}
