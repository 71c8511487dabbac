//! Whose turn it is. Nothing here costs anything for a queue pair that is idle.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::timers::Timers;

/// Bytes that a queue pair moves in one direction before the next has its turn.
pub const SHORT_TURN: usize = 256 << 10;
/// The same while no small messages would wait for it. Longer turns cost less for each byte.
const LONG_TURN: usize = 1 << 20;
/// A queue pair that moves more than this in a turn is a bulk stream.
pub const BULK_FROM: usize = 16 << 10;
/// How long a turn says something about those to come.
pub const LATELY: Duration = Duration::from_millis(100);

/// How soon the next small message of an exchange comes. A lone one does not slow streams for long.
const EXCHANGE: Duration = Duration::from_millis(1);

/// How often a queue pair that only waits for its turn or for a rate limit is kept alive.
pub const KEEP_ALIVE_PERIOD: Duration = Duration::from_millis(200);

/// When each of a worker's queue pairs, known by its slot, is next looked at.
#[derive(Default)]
pub struct Schedule {
    pub readers: Turns,
    pub writers: Turns,
    /// Those that hold an acknowledgement back.
    pub holding: SlotQueue,
    /// Those that have had traffic lately, for the next sweep.
    pub watched: SlotQueue,
    pub timers: Timers,
    /// Until when turns are short, for the sake of a queue pair with small messages.
    short_turns_until: Option<Instant>,
}

impl Schedule {
    #[inline]
    pub fn shorten_turns(&mut self, now: Instant) {
        self.short_turns_until = Some(now + EXCHANGE);
    }

    /// Bytes that a queue pair may move in a turn.
    #[inline]
    pub fn turn(&self, now: Instant) -> usize {
        if self.short_turns_until.is_some_and(|until| now < until) { SHORT_TURN } else { LONG_TURN }
    }
}

/// What a queue pair did with its turn.
#[derive(Clone, Copy, Default)]
pub struct Turn {
    /// Bytes.
    pub moved: usize,
    /// It stopped only because its turn was over.
    pub unfinished: bool,
}

/// Slots in order of arrival, each at most once.
#[derive(Default)]
pub struct SlotQueue {
    order: VecDeque<u32>,
    present: Vec<bool>,
}

impl SlotQueue {
    #[inline]
    pub fn push(&mut self, slot: usize) {
        if slot >= self.present.len() {
            self.present.resize(slot + 1, false);
        }
        if !std::mem::replace(&mut self.present[slot], true) {
            self.order.push_back(slot as u32);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<usize> {
        let slot = self.order.pop_front()? as usize;
        self.present[slot] = false;
        Some(slot)
    }

    #[inline]
    pub fn contains(&self, slot: usize) -> bool {
        self.present.get(slot) == Some(&true)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

/// Turns for the queue pairs that have just become ready in one pass.
const QUICK_TURNS: usize = 256;

/// The queue pairs with work in one direction. Those that have just become ready go first, so a
/// small message waits for at most one turn of a bulk stream, however many of those there are.
#[derive(Default)]
pub struct Turns {
    quick: SlotQueue,
    bulk: SlotQueue,
}

/// How far one pass has come.
pub struct Pass {
    quick: usize,
    bulk: bool,
    /// Bytes moved in it so far.
    pub moved: usize,
}

impl Turns {
    #[inline]
    pub fn ready(&mut self, slot: usize) {
        if !self.bulk.contains(slot) {
            self.quick.push(slot);
        }
    }

    /// Sends a queue pair that has used up its turn to the back.
    pub fn unfinished(&mut self, slot: usize) {
        self.bulk.push(slot);
    }

    pub fn contains(&self, slot: usize) -> bool {
        self.quick.contains(slot) || self.bulk.contains(slot)
    }

    pub fn is_unfinished(&self, slot: usize) -> bool {
        self.bulk.contains(slot)
    }

    pub fn is_empty(&self) -> bool {
        self.quick.is_empty() && self.bulk.is_empty()
    }

    /// All that wait for a turn.
    pub fn waiting(&self) -> impl Iterator<Item = usize> {
        self.quick.order.iter().chain(&self.bulk.order).map(|slot| *slot as usize)
    }

    #[inline]
    pub fn begin(&self) -> Pass {
        Pass { quick: self.quick.len().min(QUICK_TURNS), bulk: !self.bulk.is_empty(), moved: 0 }
    }

    /// Who is next in this pass: the quick until they have moved two turns' worth, then one other.
    #[inline]
    pub fn next(&mut self, pass: &mut Pass) -> Option<usize> {
        if pass.quick > 0 && pass.moved < 2 * SHORT_TURN {
            pass.quick -= 1;
            if let Some(slot) = self.quick.pop() {
                return Some(slot);
            }
        }
        std::mem::take(&mut pass.bulk).then(|| self.bulk.pop())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_goes_before_bulk_streams_which_rotate() {
        let mut turns = Turns::default();
        (0..3).for_each(|slot| turns.unfinished(slot));
        for bulk in [0, 1, 2, 0] {
            turns.ready(9);
            turns.ready(bulk);
            let mut pass = turns.begin();
            let served: Vec<_> = std::iter::from_fn(|| turns.next(&mut pass)).collect();
            assert_eq!(served, [9, bulk]);
            turns.unfinished(bulk);
        }
    }
}
