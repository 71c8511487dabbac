//! Receive queues, a queue pair's own and shared ones.

use std::collections::VecDeque;

use mix_proto::model::{Access, Completion, Opcode, Segment, Status};
use slab::Slab;

use crate::Fabric;
use crate::context::{Cx, World};
use crate::fabric::{QpId, SrqId};
use crate::regions::{Regions, Sges, Spans};

/// A posted receive.
pub struct Buffer {
    id: u64,
    pub spans: Spans,
    pub capacity: u32,
    /// Why it cannot succeed, if that is known.
    pub status: Status,
    /// The length of what arrived.
    pub len: u32,
    pub immediate: Option<[u8; 4]>,
}

impl Buffer {
    /// Checks a receive. With `direct` landing, the fabric must be able to reach it.
    #[inline]
    pub fn new<M>(
        regions: &mut Regions<M>,
        domain: u32,
        direct: bool,
        id: u64,
        segments: &[Segment],
    ) -> Self {
        let mut spans = Spans::new();
        let (capacity, status) =
            match regions.hold(domain, segments, Access::LOCAL_WRITE, &mut spans) {
                Ok(_) if direct && spans.iter().any(|span| span.fabric.is_none()) => {
                    (0, Status::LOCAL_PROTECTION)
                }
                Ok(capacity) => (u32::try_from(capacity).unwrap_or(u32::MAX), Status::SUCCESS),
                Err(status) => (0, status),
            };
        Self { id, spans, capacity, status, len: 0, immediate: None }
    }

    #[inline]
    pub fn sges(&self) -> Sges {
        self.spans.iter().filter_map(|span| span.sge()).collect()
    }

    /// Completes it with its status.
    #[inline]
    pub fn complete<W: World>(&self, cx: &mut Cx<W>, qp: u32) {
        cx.client.regions.release(&self.spans);
        let (opcode, value, len) = match self.immediate {
            _ if !self.status.is_ok() => (Opcode::Receive, 0, 0),
            Some(bytes) => (Opcode::ReceiveImm, u32::from_le_bytes(bytes).into(), self.len),
            None => (Opcode::Receive, 0, self.len),
        };
        cx.complete(
            &Completion {
                id: self.id,
                value,
                qp,
                len,
                opcode,
                status: self.status,
                flags: Default::default(),
            },
            true,
        );
    }

    /// Completes it as flushed, unless it has failed already.
    pub fn flush<W: World>(mut self, cx: &mut Cx<W>, qp: u32) {
        if self.status.is_ok() {
            self.status = Status::FLUSHED;
        }
        self.complete(cx, qp);
    }
}

/// A shared receive queue.
pub struct Srq {
    pub domain: u32,
    pub depth: u32,
    /// Queue pairs that use it.
    pub users: u32,
    /// Set in a direct domain, where the fabric takes receives and names them by their index.
    pub fabric: Option<SrqId>,
    pub buffers: Slab<Buffer>,
    /// The indices in posting order, in a staged domain.
    pub order: VecDeque<usize>,
    /// Queue pairs that wait for a receive.
    pub waiting: VecDeque<u32>,
}

/// The receives of one queue pair.
pub struct Receives {
    qp: u32,
    pub depth: u32,
    pub srq: Option<u32>,
    posted: VecDeque<Buffer>,
    /// How many of `posted` the fabric has.
    handed_over: usize,
    /// Those that a message has claimed, in order.
    pub taken: VecDeque<Buffer>,
    /// It is in its shared queue's list of those that wait.
    pub waiting: bool,
}

impl Receives {
    pub fn new(qp: u32, depth: u32, srq: Option<u32>) -> Self {
        let (posted, taken) = Default::default();
        Self { qp, depth, srq, posted, handed_over: 0, taken, waiting: false }
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub fn push(&mut self, buffer: Buffer) {
        self.posted.push_back(buffer);
    }

    /// Direct landing: gives the fabric the receives that it does not have yet.
    #[inline]
    pub fn hand_over<F: Fabric + ?Sized>(&mut self, fabric: &mut F, wire: QpId) {
        while let Some(buffer) = self.posted.get(self.handed_over).filter(|b| b.status.is_ok()) {
            fabric.post_receive(wire, 0, &buffer.sges());
            self.handed_over += 1;
        }
    }

    /// The fabric's queue pair is gone, and its receives with it.
    pub fn take_back(&mut self) {
        self.handed_over = 0;
    }

    /// Direct landing: the fabric has used up the receive that it calls `id`.
    #[inline]
    pub fn landed<W: World>(&mut self, cx: &mut Cx<W>, id: u64) -> Option<&mut Buffer> {
        let buffer = match self.srq {
            Some(srq) => cx.client.srqs.get_mut(srq)?.buffers.try_remove(id as usize)?,
            None => {
                self.handed_over = self.handed_over.checked_sub(1)?;
                self.posted.pop_front()?
            }
        };
        self.taken.push_back(buffer);
        self.taken.back_mut()
    }

    /// Proxy-in: claims the next receive. If there is none, the queue pair is driven when one comes.
    #[inline]
    pub fn claim<W: World>(&mut self, cx: &mut Cx<W>) -> bool {
        let buffer = match self.srq.and_then(|srq| cx.client.srqs.get_mut(srq)) {
            Some(srq) => {
                let next = srq.order.pop_front();
                if next.is_none() && !std::mem::replace(&mut self.waiting, true) {
                    srq.waiting.push_back(self.qp);
                }
                next.map(|index| srq.buffers.remove(index))
            }
            None => self.posted.pop_front(),
        };
        buffer.map(|buffer| self.taken.push_back(buffer)).is_some()
    }

    /// Completes the oldest claimed receive.
    #[inline]
    pub fn complete_oldest<W: World>(&mut self, cx: &mut Cx<W>) {
        if let Some(buffer) = self.taken.front() {
            buffer.complete(cx, self.qp);
            self.taken.pop_front();
        }
    }

    /// Ends them all. Nothing may be writing to them.
    pub fn flush<W: World>(&mut self, cx: &mut Cx<W>) {
        self.handed_over = 0;
        for buffer in self.taken.drain(..).chain(self.posted.drain(..)) {
            buffer.flush(cx, self.qp);
        }
    }
}
