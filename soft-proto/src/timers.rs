//! What runs out when.
//!
//! The worker may have slept since it last told the time, so a timer starts at the next tick.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The present state of the queue pair in this slot.
    State(usize),
    /// The pause that a rate limit gives the responses of the queue pair in this slot.
    Pause(usize),
    /// The next look at the loans of deregistered regions.
    Loans,
    /// The next review of the shared queue with this id.
    Review(u32),
    /// The next look at the queue pairs that have had traffic.
    Sweep,
}

#[derive(Default)]
pub struct Timers {
    starting: BTreeMap<Timer, Duration>,
    running: BTreeMap<Timer, Instant>,
    /// The running ones, soonest first.
    order: BTreeSet<(Instant, Timer)>,
    /// What each pass asks, kept apart so that it need not visit the trees.
    next: Option<Instant>,
    sweeping: bool,
}

impl Timers {
    /// Starts a timer anew.
    pub fn set(&mut self, timer: Timer, after: Duration) {
        self.cancel(timer);
        self.starting.insert(timer, after);
        self.sweeping |= timer == Timer::Sweep;
    }

    #[inline]
    pub fn is_set(&self, timer: Timer) -> bool {
        match timer {
            Timer::Sweep => self.sweeping,
            _ => self.running.contains_key(&timer) || self.starting.contains_key(&timer),
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        self.sweeping &= timer != Timer::Sweep;
        self.starting.remove(&timer);
        if let Some(deadline) = self.running.remove(&timer) {
            self.order.remove(&(deadline, timer));
            self.next = self.order.first().map(|(deadline, _)| *deadline);
        }
    }

    /// Whether one waits for the next tick, so that the last deadline given is out of date.
    pub fn any_starting(&self) -> bool {
        !self.starting.is_empty()
    }

    /// Starts those that were set, and takes one that has run out.
    #[inline]
    pub fn next_expired(&mut self, now: Instant) -> Option<Timer> {
        if self.starting.is_empty() && self.next.is_none_or(|next| now < next) {
            return None;
        }
        self.start_and_take(now)
    }

    #[cold]
    fn start_and_take(&mut self, now: Instant) -> Option<Timer> {
        while let Some((timer, after)) = self.starting.pop_first() {
            self.running.insert(timer, now + after);
            self.order.insert((now + after, timer));
        }
        self.next = self.order.first().map(|(deadline, _)| *deadline);
        let &(_, timer) = self.order.first().filter(|(deadline, _)| *deadline <= now)?;
        self.cancel(timer);
        Some(timer)
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next
    }
}
