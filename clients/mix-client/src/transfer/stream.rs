//! A byte stream over one connection, copied through slots of shared memory.

use std::collections::VecDeque;
use std::sync::Arc;

use super::error::Result;
use super::frame::{Assembler, Header};
use super::memory::{Memory, Region};
use crate::raw::{self, Data, Op, Post, Receive, ReceiveQueue};

/// The most slots in each direction.
pub(super) const SLOTS: usize = 16;
const SLOT: usize = 32 << 10;
/// The slots to send from, and then those to receive into.
pub(super) const MEMORY: usize = 2 * SLOTS * SLOT;

pub(super) struct Stream {
    qp: u32,
    /// Slots in use in each direction.
    slots: usize,
    memory: Memory,
    region: Arc<Region>,
    /// What is not in a slot yet, but for the first `taken` bytes.
    backlog: VecDeque<Vec<u8>>,
    taken: usize,
    /// The lengths of the slots in flight. They are used in turn, and `next` is the first free one.
    in_flight: VecDeque<usize>,
    next: usize,
    /// Bytes ever pushed, and those of them that have reached the peer.
    pushed: u64,
    delivered: u64,
    /// Slots to post receives for.
    vacant: Vec<usize>,
    assembler: Assembler,
}

impl Stream {
    pub fn new(qp: u32, slots: usize, memory: Memory, region: Arc<Region>) -> Self {
        Self {
            qp,
            slots,
            memory,
            region,
            backlog: VecDeque::new(),
            taken: 0,
            in_flight: VecDeque::new(),
            next: 0,
            pushed: 0,
            delivered: 0,
            vacant: (slots..2 * slots).collect(),
            assembler: Assembler::default(),
        }
    }

    /// Queues a frame. It has arrived once [`Self::delivered`] reaches the result.
    pub fn push(&mut self, frame: Vec<u8>) -> u64 {
        self.pushed += frame.len() as u64;
        self.backlog.push_back(frame);
        self.pushed
    }

    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    pub fn is_idle(&self) -> bool {
        self.delivered == self.pushed
    }

    /// Posts all that it can.
    pub fn flush(&mut self, client: &raw::Client) -> Result<()> {
        while !self.backlog.is_empty() && self.in_flight.len() < self.slots {
            let start = self.next * SLOT;
            let len = self.fill(start);
            let segments = [self.memory.segment(&self.region, start as u64, len as u64)];
            let (op, data, [fence, solicited]) = (Op::Send, Data::Segments(&segments), [false; 2]);
            client.post(&Post {
                qp: self.qp,
                id: 0,
                op,
                data,
                signaled: true,
                fence,
                solicited,
            })?;
            self.in_flight.push_back(len);
            self.next = (self.next + 1) % self.slots;
        }
        for slot in self.vacant.drain(..) {
            let segments = &[self.memory.segment(&self.region, (slot * SLOT) as u64, SLOT as u64)];
            let queue = ReceiveQueue::Qp(self.qp);
            client.post_receive(&Receive { queue, id: slot as u64, segments })?;
        }
        Ok(())
    }

    /// Moves backlog into the slot at `start`, and says how much.
    fn fill(&mut self, start: usize) -> usize {
        let mut len = 0;
        while let Some(frame) = self.backlog.front().filter(|_| len < SLOT) {
            let part = (frame.len() - self.taken).min(SLOT - len);
            self.memory.write(start + len, &frame[self.taken..][..part]);
            len += part;
            self.taken += part;
            if self.taken == frame.len() {
                self.backlog.pop_front();
                self.taken = 0;
            }
        }
        len
    }

    /// The oldest slot in flight has arrived.
    pub fn sent(&mut self) {
        self.delivered += self.in_flight.pop_front().unwrap_or(0) as u64;
    }

    /// Empties the slot of a finished receive, and gives the frames that end in it.
    pub fn received(&mut self, slot: usize, len: usize) -> Result<Vec<(Header, Vec<u8>)>> {
        let (mut at, end, mut frames) = (slot * SLOT, slot * SLOT + len.min(SLOT), Vec::new());
        while at < end {
            let room = self.assembler.room();
            let part = room.len().min(end - at);
            self.memory.read(at, &mut room[..part]);
            at += part;
            frames.extend(self.assembler.advance(part)?);
        }
        self.vacant.push(slot);
        Ok(frames)
    }
}
