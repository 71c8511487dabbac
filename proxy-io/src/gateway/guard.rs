//! Replay protection without synchronised clocks, and the budget for answering strangers.
//!
//! A datagram states the *receiver's* epoch and clock, which the sender has learnt from it. One
//! from another epoch, or more than [`MAX_AGE`] off, is stale. Within that time, the sender's
//! sequence numbers are remembered.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::wire::{Header, Stamp};

/// How far the clock in a datagram may be from ours, in seconds.
const MAX_AGE: u32 = 60;
/// By then, all that a sender has sent is stale.
const FORGET_AFTER: Duration = Duration::from_secs(2 * MAX_AGE as u64 + 2);
/// How many later datagrams may overtake one.
const REORDERING: usize = 256;
const MAX_SENDERS: usize = 1 << 16;

const ANSWERS_PER_SECOND: u32 = 1000;

/// A daemon's clock: our own, or our estimate of a peer's.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    stamp: Stamp,
    at: Instant,
}

impl Clock {
    /// The clock that showed `stamp` at this time.
    pub fn new(stamp: Stamp, at: Instant) -> Self {
        Self { stamp, at }
    }

    /// What it shows.
    pub fn read(&self, now: Instant) -> Stamp {
        let passed = now.saturating_duration_since(self.at).as_secs() as u32;
        Stamp { clock: self.stamp.clock.get().wrapping_add(passed).into(), ..self.stamp }
    }

    /// Whether `stamp` is about what it shows.
    pub fn agrees_with(&self, stamp: Stamp, now: Instant) -> bool {
        let own = self.read(now);
        own.epoch == stamp.epoch && own.clock.get().abs_diff(stamp.clock.get()) <= MAX_AGE
    }
}

struct Sender {
    heard: Instant,
    /// The highest sequence numbers seen, ascending.
    seen: VecDeque<u64>,
}

/// The recent datagrams of those who have proved a key.
#[derive(Default)]
pub struct Seen {
    senders: HashMap<u64, Sender>,
}

impl Seen {
    /// Notes a datagram that is not stale, and says whether it is new.
    pub fn is_new(&mut self, header: &Header, now: Instant) -> bool {
        let (epoch, sequence) = (header.from.epoch.get(), header.sequence.get());
        if self.senders.len() >= MAX_SENDERS && !self.senders.contains_key(&epoch) {
            return false;
        }
        let sender =
            self.senders.entry(epoch).or_insert(Sender { heard: now, seen: VecDeque::new() });
        let full = sender.seen.len() == REORDERING;
        match sender.seen.binary_search(&sequence) {
            Ok(_) => return false,
            Err(0) if full => return false,
            Err(place) => sender.seen.insert(place, sequence),
        }
        if full {
            sender.seen.pop_front();
        }
        sender.heard = now;
        true
    }

    /// Forgets the senders whose datagrams are all stale by now.
    pub fn sweep(&mut self, now: Instant) {
        self.senders.retain(|_, sender| now.saturating_duration_since(sender.heard) < FORGET_AFTER);
    }
}

/// Limits the answers to datagrams that anyone could have sent, with any source address.
#[derive(Default)]
pub struct Budget {
    since: Option<Instant>,
    spent: u32,
}

impl Budget {
    /// Whether one more may go out.
    pub fn allow(&mut self, now: Instant) -> bool {
        if self.since.is_none_or(|since| now.saturating_duration_since(since).as_secs() > 0) {
            *self = Self { since: Some(now), spent: 0 };
        }
        self.spent = self.spent.saturating_add(1);
        self.spent <= ANSWERS_PER_SECOND
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_number_counts_once_in_any_order() {
        let (mut seen, now) = (Seen::default(), Instant::now());
        let mut is_new =
            |n: u64| seen.is_new(&Header { sequence: n.into(), ..Header::default() }, now);
        assert!(is_new(5) && is_new(3) && is_new(4) && !is_new(3) && !is_new(5));
        assert!((100..1000).all(&mut is_new));
        assert!(!is_new(5) && !is_new(100) && !is_new(999));
    }

    #[test]
    fn a_sender_is_forgotten_only_once_its_datagrams_are_stale() {
        let start = Instant::now();
        let (own, mut seen) = (Clock::new(Stamp::default(), start), Seen::default());
        let early =
            Header { to: Stamp { clock: MAX_AGE.into(), ..Stamp::default() }, ..Header::default() };
        assert!(own.agrees_with(early.to, start) && seen.is_new(&early, start));
        for seconds in 0..300 {
            let now = start + Duration::from_secs(seconds);
            seen.sweep(now);
            assert!(!(own.agrees_with(early.to, now) && seen.is_new(&early, now)));
        }
        assert!(seen.senders.is_empty());
    }

    #[test]
    fn strangers_get_a_thousand_answers_a_second() {
        let (mut budget, now) = (Budget::default(), Instant::now());
        assert_eq!((0..5000).filter(|_| budget.allow(now)).count(), 1000);
        assert!(budget.allow(now + Duration::from_secs(1)));
    }
}
