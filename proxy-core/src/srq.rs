//! Shared receive queues.

use std::collections::VecDeque;

use slab::Slab;

use crate::budget::Receipt;
use crate::fabric::{Fabric, SrqId};
use crate::posted_receive::PostedReceive;
use crate::regions::SPANS_HEAP;
use crate::table::Table;

pub struct Srq {
    pub domain: u32,
    pub depth: u32,
    /// Queue pairs that use it.
    pub users: u32,
    /// A receive whose memory is in no region is queued, and fails when a send claims it.
    pub follows_verbs: bool,
    /// Set in a direct domain, where the fabric takes receives and names them by their index.
    pub fabric: Option<SrqId>,
    pub receives: Slab<PostedReceive>,
    /// Their indices in posting order.
    order: VecDeque<usize>,
    /// Queue pairs that wait for a receive. The first gets the next one, and then goes to the back
    /// if it wants another, so senders take turns.
    line: VecDeque<u32>,
    /// The most heap that one receive has taken.
    each: usize,
    memory: Receipt,
    _adapter: Receipt,
}

impl Srq {
    /// What one holds before it has receives.
    pub const FOOTPRINT: u64 = 512;

    pub fn new(
        domain: u32,
        depth: u32,
        fabric: Option<SrqId>,
        memory: Receipt,
        _adapter: Receipt,
    ) -> Self {
        let (receives, order, line) = Default::default();
        Self {
            domain,
            depth,
            users: 0,
            follows_verbs: false,
            fabric,
            receives,
            order,
            line,
            each: 0,
            memory,
            _adapter,
        }
    }

    /// Pays for the room that one more receive needs, in steps that double.
    #[inline]
    pub fn charge(&mut self, receive: &PostedReceive) -> bool {
        let spans = usize::from(receive.spans.spilled()) * SPANS_HEAP;
        self.each = self.each.max(size_of::<PostedReceive>() + spans);
        let heap = (self.receives.len() + 1).next_power_of_two() * self.each;
        self.memory
            .grow((Self::FOOTPRINT + heap as u64).saturating_sub(self.memory.amount()))
            .is_ok()
    }

    /// Takes back, as the next, a receive that it has had before. Returns one that the fabric
    /// refuses.
    pub fn repost<F: Fabric + ?Sized>(
        &mut self,
        fabric: &mut F,
        receive: PostedReceive,
    ) -> Result<(), Box<PostedReceive>> {
        let index = self.receives.vacant_key();
        if let Some(id) = self.fabric
            && fabric.return_to_srq(id, index as u64, &receive.sges()).is_err()
        {
            return Err(Box::new(receive));
        }
        self.order.push_front(self.receives.insert(receive));
        Ok(())
    }

    /// Takes out a receive that the fabric has used up.
    #[inline]
    pub fn remove(&mut self, index: usize) -> Option<PostedReceive> {
        // The fabric uses them in order, so only messages that are still arriving come before it.
        self.order.remove(self.order.iter().position(|posted| *posted == index)?);
        Some(self.receives.remove(index))
    }

    pub fn save(&self) -> saved_state::Srq {
        let Self { domain, depth, users, follows_verbs, .. } = *self;
        let receives = self.order.iter().map(|index| self.receives[*index].save()).collect();
        saved_state::Srq { domain, depth, users, follows_verbs, receives }
    }

    /// Whether some queue pair waits for a receive.
    pub fn is_starved(&self) -> bool {
        !self.line.is_empty()
    }
}

/// A client's shared queues.
#[derive(Default)]
pub struct SharedQueues {
    pub table: Table<Srq>,
    /// Queue pairs whose turn has come, and which must be driven.
    pub due: Vec<u32>,
}

impl SharedQueues {
    /// Adds a receive at the index that `receives.vacant_key()` gave.
    #[inline]
    pub fn post(&mut self, handle: u32, receive: PostedReceive) {
        let Some(srq) = self.table.get_mut(handle) else { return };
        srq.order.push_back(srq.receives.insert(receive));
        if srq.fabric.is_some() {
            self.due.extend(&srq.line);
        } else {
            self.due.extend(srq.line.front());
        }
    }

    /// Puts back, as the next, a receive that was claimed and not used.
    pub fn put_back(&mut self, handle: u32, receive: PostedReceive) {
        let Some(srq) = self.table.get_mut(handle) else { return };
        srq.order.push_front(srq.receives.insert(receive));
        self.due.extend(srq.line.front());
    }

    /// Gives `qp` a receive if it is its turn. It has `claimed` unfinished ones, and `in_line` says
    /// whether it waits.
    #[inline]
    pub fn claim(
        &mut self,
        handle: u32,
        qp: u32,
        claimed: usize,
        in_line: &mut bool,
    ) -> Option<PostedReceive> {
        let srq = self.table.get_mut(handle)?;
        if claimed > 0 && claimed >= srq.order.len() {
            // A peer that stalls keeps what it has claimed, so it never gets more than it leaves.
            // It needs no place in line: it is driven when one of its own finishes.
            self.leave_line(handle, qp, in_line);
            return None;
        }
        if srq.order.is_empty() || srq.line.front().is_some_and(|first| *first != qp) {
            self.join_line(handle, qp, in_line);
            return None;
        }
        let receive = srq.receives.remove(srq.order.pop_front()?);
        self.leave_line(handle, qp, in_line);
        Some(receive)
    }

    pub fn join_line(&mut self, handle: u32, qp: u32, in_line: &mut bool) {
        if !std::mem::replace(in_line, true)
            && let Some(srq) = self.table.get_mut(handle)
        {
            srq.line.push_back(qp);
        }
    }

    #[inline]
    pub fn leave_line(&mut self, handle: u32, qp: u32, in_line: &mut bool) {
        if std::mem::take(in_line)
            && let Some(srq) = self.table.get_mut(handle)
            && let Some(place) = srq.line.iter().position(|waiting| *waiting == qp)
        {
            srq.line.remove(place);
            self.due.extend(srq.line.front().filter(|_| !srq.order.is_empty()));
        }
    }
}
