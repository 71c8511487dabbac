//! Shared receive queues, and the promises that divide them among their senders.
//!
//! A peer asks for a credit for each message that it has ready. Each credit promises it a receive,
//! and peers get them in turn. A promise is not binding, or a peer that is stopped would keep its
//! receives from everyone: it lapses while its holder is silent and others wait. A message that
//! then finds the queue empty is sent again later.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use mix_proto::model::{Error, ErrorCode};
use proxy_core::fabric::SrqId;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::regions::Sges;
use crate::schedule::SlotQueue;

/// How often the holders of a queue's receives are looked at, while others wait for them.
pub const REVIEW_PERIOD: Duration = Duration::from_millis(100);
/// Silent periods after which promises lapse. The first may have only just begun.
const PROMISE_PERIODS: u32 = 2;
/// The same for a receive that is half filled. That costs its sender the message, so it must
/// outlast a few retransmissions.
const FILLING_PERIODS: u32 = 20;

/// A posted receive.
pub struct Receive {
    pub id: u64,
    pub sges: Sges,
}

/// What one queue pair's peer wants and holds of a shared queue.
#[derive(Default)]
struct Claim {
    /// Credits that it has asked for and not been given.
    wanted: u32,
    /// Unused credits that count against the queue.
    promised: u32,
    /// Unused credits that do not, until it is heard from. Meanwhile it gets no more.
    lapsed: u32,
    /// A message of its own has taken a receive and is not all in.
    filling: bool,
    /// It is in [`SharedQueue::waiting`].
    waiting: bool,
    /// Reviews since it was heard from or first held something.
    silent: u32,
}

impl Claim {
    fn holds_any(&self) -> bool {
        self.promised > 0 || self.filling
    }
}

/// Queue pairs are known by their slots.
pub struct SharedQueue {
    depth: u32,
    receives: VecDeque<Receive>,
    /// The sum over `claims`. After a lapse it can exceed the receives.
    promised: u32,
    claims: FxHashMap<usize, Claim>,
    /// Those whose peers want credits, in turn.
    waiting: VecDeque<usize>,
}

impl SharedQueue {
    pub fn new(depth: u32) -> Self {
        let (receives, claims, waiting) = Default::default();
        Self { depth, receives, promised: 0, claims, waiting }
    }

    pub fn post(&mut self, receive: Receive) -> Result<(), Error> {
        if self.receives.len() >= self.depth as usize {
            return Err(Error::new(ErrorCode::Limit, "the shared receive queue is full"));
        }
        self.receives.push_back(receive);
        Ok(())
    }

    /// Takes a receive for a message, which has used up a credit.
    pub fn take(&mut self, slot: usize) -> Option<Receive> {
        if let Some(claim) = self.claims.get_mut(&slot) {
            if claim.promised > 0 {
                claim.promised -= 1;
                self.promised -= 1;
            } else {
                claim.lapsed = claim.lapsed.saturating_sub(1);
            }
        }
        self.receives.pop_front()
    }

    /// Takes back a receive whose message will not complete.
    pub fn put_back(&mut self, receive: Receive) {
        self.receives.push_front(receive);
    }

    /// The peer asks for more credits. [`Self::heard_from`] follows.
    pub fn want(&mut self, slot: usize, count: u32) {
        let claim = self.claims.entry(slot).or_default();
        claim.wanted = claim.wanted.saturating_add(count);
    }

    /// Notes that bytes have come from a peer, and whether they left a receive half filled.
    pub fn heard_from(&mut self, slot: usize, filling: bool) {
        let Some(claim) = self.claims.get_mut(&slot) else { return };
        let revived = take(&mut claim.lapsed);
        claim.promised += revived;
        self.promised += revived;
        (claim.filling, claim.silent) = (filling, 0);
        if claim.wanted > 0 && !claim.waiting {
            claim.waiting = true;
            self.waiting.push_back(slot);
        } else if claim.wanted == 0 && !claim.holds_any() {
            self.claims.remove(&slot);
        }
    }

    /// Forgets what a peer wants and has been promised.
    pub fn forget(&mut self, slot: usize) {
        let Some(claim) = self.claims.remove(&slot) else { return };
        self.promised -= claim.promised;
        if claim.waiting {
            self.waiting.retain(|waiting| *waiting != slot);
        }
    }

    /// Promises a free receive to the peer whose turn it is, and says which that is.
    pub fn promise_next(&mut self) -> Option<usize> {
        if self.promised as usize >= self.receives.len() {
            return None;
        }
        let slot = self.waiting.pop_front()?;
        let claim = self.claims.get_mut(&slot).expect("whoever waits has a claim");
        if !claim.holds_any() {
            claim.silent = 0;
        }
        self.promised += 1;
        claim.promised += 1;
        claim.wanted -= 1;
        claim.waiting = claim.wanted > 0;
        if claim.waiting {
            self.waiting.push_back(slot);
        }
        Some(slot)
    }

    /// Whether a peer waits for a credit, so that reviews are due.
    pub fn is_contended(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether a review could free a receive.
    pub fn has_holders(&self) -> bool {
        self.claims.values().any(Claim::holds_any)
    }

    /// Lets the promises to silent peers lapse. Returns the queue pairs that must give up the
    /// receive that they have half filled.
    pub fn review(&mut self) -> Vec<usize> {
        let mut stalled = Vec::new();
        for (&slot, claim) in self.claims.iter_mut().filter(|(_, claim)| claim.holds_any()) {
            claim.silent += 1;
            if claim.silent >= PROMISE_PERIODS && claim.promised > 0 {
                self.promised -= claim.promised;
                claim.lapsed += take(&mut claim.promised);
                claim.waiting = false;
            }
            if claim.silent >= FILLING_PERIODS && claim.filling {
                stalled.push(slot);
            }
        }
        self.waiting.retain(|slot| self.claims[slot].waiting);
        stalled
    }
}

/// A worker's shared queues. It remembers which have been changed, since those may have receives
/// to promise.
#[derive(Default)]
pub struct SharedQueues {
    queues: Slab<SharedQueue>,
    changed: SlotQueue,
}

impl SharedQueues {
    pub fn create(&mut self, depth: u32) -> SrqId {
        SrqId(self.queues.insert(SharedQueue::new(depth)) as u32)
    }

    pub fn destroy(&mut self, id: SrqId) {
        self.queues.try_remove(id.0 as usize);
    }

    pub fn change(&mut self, id: SrqId) -> Option<&mut SharedQueue> {
        let queue = self.queues.get_mut(id.0 as usize)?;
        self.changed.push(id.0 as usize);
        Some(queue)
    }

    pub fn any_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    #[inline]
    pub fn next_changed(&mut self) -> Option<(SrqId, &mut SharedQueue)> {
        let index = std::iter::from_fn(|| self.changed.pop()).find(|i| self.queues.contains(*i))?;
        Some((SrqId(index as u32), &mut self.queues[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue_with(receives: u64, wishes: &[(usize, u32)]) -> SharedQueue {
        let mut queue = SharedQueue::new(16);
        (0..receives).for_each(|id| queue.post(Receive { id, sges: Sges::new() }).unwrap());
        for &(slot, count) in wishes {
            queue.want(slot, count);
            queue.heard_from(slot, false);
        }
        queue
    }

    fn promises(queue: &mut SharedQueue) -> Vec<usize> {
        std::iter::from_fn(|| queue.promise_next()).collect()
    }

    #[test]
    fn senders_take_turns_until_every_receive_is_promised() {
        let mut queue = queue_with(6, &[(1, 9), (2, 1), (3, 9)]);
        assert_eq!(promises(&mut queue), [1, 2, 3, 1, 3, 1]);
        queue.forget(3);
        assert_eq!(promises(&mut queue), [1, 1]);
    }

    #[test]
    fn promises_lapse_only_while_their_holder_is_silent() {
        let mut queue = queue_with(2, &[(1, 9)]);
        assert_eq!(promises(&mut queue), [1, 1]);
        queue.want(2, 1);
        queue.heard_from(2, false);
        for _ in 0..50 {
            queue.heard_from(1, true);
            assert_eq!((queue.review(), promises(&mut queue)), (vec![], vec![]));
        }
        queue.review();
        assert_eq!(promises(&mut queue), [2]);
        // Its credits count again, so it is promised nothing that it has a credit for already.
        queue.heard_from(1, false);
        assert_eq!(promises(&mut queue), []);
    }
}
