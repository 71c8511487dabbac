//! The writing end of a ring for any number of threads, with no lock among them.
//!
//! A thread reserves room and counts itself in with one compare-and-swap, writes its record, and
//! counts itself out. Whoever is last out knows that all reserved room is written, and moves the tail.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use mix_proto::ext::Malformed;

use crate::cells::AtomicU64;
use crate::ring::Ring;

// The state word holds the low half of the reserved position above these.
/// Set if one of the current writers wants the tail moved.
const PUBLISH: u64 = 1 << 31;
/// The count of current writers.
const WRITERS: u64 = PUBLISH - 1;

/// What became of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    /// It did not fit.
    Full,
    /// It is in the ring, and the tail is left to a later call or to another thread.
    Written,
    /// It is in the ring and the tail has moved: wake the consumer if it sleeps.
    Published,
}

/// The writing end. No record may be longer than three quarters of the ring.
#[derive(Debug)]
pub struct SharedProducer {
    ring: Ring,
    state: AtomicU64,
    /// The consumer's head as last seen.
    head: AtomicU64,
}

/// The position whose low half is in `state`, given one that is less than 2^32 words before it.
#[inline]
fn position(state: u64, before: u64) -> u64 {
    before + u64::from(((state >> 32) as u32).wrapping_sub(before as u32))
}

impl SharedProducer {
    /// The writing end of an unused ring.
    pub fn new(ring: Ring) -> Self {
        Self { ring, state: AtomicU64::new(0), head: AtomicU64::new(0) }
    }

    /// The position after the last record that any thread has begun.
    pub fn reserved(&self) -> u64 {
        let head = self.head.load(Acquire);
        position(self.state.load(Acquire), head)
    }

    /// The position up to which the consumer has been shown records.
    pub fn published(&self) -> u64 {
        self.ring.published()
    }

    /// Writes a record if it fits. With `publish`, the consumer sees it and all before it as soon as
    /// no thread is in the middle of a record. An empty record only does that.
    #[inline(always)]
    pub fn push(&self, record: &[u64], publish: bool) -> Result<Pushed, Malformed> {
        let Some(start) = self.reserve(record.len() as u64, publish)? else {
            return Ok(Pushed::Full);
        };
        self.ring.write(start, record);
        // AcqRel: the last one out passes on what all the others wrote.
        let state = self.state.fetch_sub(1, AcqRel);
        if state & (PUBLISH | WRITERS) != PUBLISH | 1 {
            return Ok(Pushed::Written);
        }
        // A later last one out may have been quicker, and the tail must not move back.
        let end = position(state, start);
        let moved = self.ring.tail[0].fetch_max(end, Release) < end;
        Ok(if moved { Pushed::Published } else { Pushed::Written })
    }

    #[inline(always)]
    fn reserve(&self, words: u64, publish: bool) -> Result<Option<u64>, Malformed> {
        loop {
            // In this order, so that the head is not past the position.
            let head = self.head.load(Acquire);
            let state = self.state.load(Relaxed);
            let start = position(state, head);
            if start + words - head > self.ring.slots.len() as u64 {
                if self.reload_head()? == head {
                    return Ok(None);
                }
                continue;
            }
            // With no writer left, the last one out has seen to the earlier wishes.
            let kept = if state & WRITERS == 0 { state & !PUBLISH } else { state };
            let next = (kept.wrapping_add(words << 32) + 1) | if publish { PUBLISH } else { 0 };
            if self.state.compare_exchange(state, next, Relaxed, Relaxed).is_ok() {
                return Ok(Some(start));
            }
        }
    }

    #[cold]
    fn reload_head(&self) -> Result<u64, Malformed> {
        // Acquire: the consumer has finished with the slots that it gave back.
        let head = self.ring.head[0].load(Acquire);
        if head > self.ring.published() {
            return Err(Malformed("a ring's head is out of range"));
        }
        Ok(self.head.fetch_max(head, AcqRel).max(head))
    }
}
