//! The work requests of one queue pair, from posting to completion.

use std::collections::VecDeque;

use mix_proto::model::{
    Access, Completion, CompletionFlags, Data, MAX_CARRIED, Op, Post, Remote, Status,
};
use saved_state as saved;

use crate::carried::{Kept, LongBuffer, Payloads};
use crate::context::ClientResources;
use crate::env::Platform;
use crate::handover::Saves;
use crate::regions::{RegionTable, SPANS_HEAP, Spans, save_spans};

const SMALL: usize = 32;

/// A work request, checked.
pub struct WorkRequest {
    id: u64,
    pub op: Op,
    pub spans: Spans,
    /// Carried bytes that fit here; longer ones are `kept` in [`SendQueue::payloads`].
    small: [u8; SMALL],
    kept: Option<Kept>,
    /// 0 for an atomic.
    pub len: u32,
    /// Its data came inside the request.
    pub carried: bool,
    pub signaled: bool,
    pub fence: bool,
    pub solicited: bool,
    /// It was posted when its connection was already ending.
    late: bool,
    /// The peer carried it out over an earlier transport, when it had this length. It only waits
    /// for its turn to complete.
    pub executed: Option<u32>,
    /// Why it cannot succeed, if that is known.
    pub status: Status,
    /// An atomic's result, or a failure's vendor error.
    pub value: u64,
}

impl WorkRequest {
    /// Its data, if that was carried and is short enough to be kept here.
    #[inline]
    pub fn small_data(&self) -> Option<&[u8]> {
        self.small.get(..self.len as usize).filter(|_| self.carried)
    }

    /// Whether data comes back for it.
    #[inline]
    pub fn reads(&self) -> bool {
        matches!(self.op, Op::Read(_) | Op::Atomic(..))
    }

    /// Whether it uses up one of the peer's receives.
    #[inline]
    pub fn needs_receive(&self) -> bool {
        matches!(self.wire_op(), Op::Send | Op::SendImm(_) | Op::WriteImm(..))
    }

    /// What the peer is asked to do. A write without data does nothing, and keeps its place in line.
    #[inline]
    pub fn wire_op(&self) -> Op {
        if self.executed.is_some() { Op::Write(Remote::default()) } else { self.op }
    }

    /// Forgets its payload, which is the oldest of `payloads`.
    #[inline]
    fn drop_payload(&mut self, payloads: &mut Payloads, long: &mut LongBuffer) {
        if let Some(kept) = self.kept.take() {
            payloads.pop(kept, self.len as usize, long);
        }
    }

    #[inline]
    fn complete<P: Platform>(&self, client: &mut ClientResources<P>, qp: u32, status: Status) {
        client.regions.count_posted(&self.spans, -1);
        let len = match self.op {
            _ if !status.is_ok() => 0,
            Op::Atomic(..) => 8,
            _ => self.executed.unwrap_or(self.len),
        };
        let (id, value, opcode) = (self.id, self.value, self.op.opcode());
        let flags = CompletionFlags::empty();
        let completion = Completion { id, value, qp, len, opcode, status, flags };
        client.channel.complete(&completion, self.signaled);
    }
}

pub struct SendQueue {
    qp: u32,
    pub depth: u32,
    pub requests: VecDeque<WorkRequest>,
    /// The number of the front request.
    first: u32,
    /// Requests at the front that have completed eagerly.
    reported: usize,
    payloads: Payloads,
    /// Some request has had more spans than fit in place.
    wide: bool,
}

impl SendQueue {
    pub fn new(qp: u32, depth: u32) -> Self {
        let (requests, payloads) = Default::default();
        Self { qp, depth, requests, first: 0, reported: 0, payloads, wide: false }
    }

    /// The most that it holds of the heap.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        let each = size_of::<WorkRequest>() + usize::from(self.wide) * SPANS_HEAP;
        self.requests.capacity() * each + self.payloads.heap_bytes()
    }

    /// Whether nothing is left that could still succeed.
    pub fn is_drained(&self) -> bool {
        self.requests.front().is_none_or(|request| request.late)
    }

    /// Requests that came in time and have not been delivered.
    pub fn unfinished(&self) -> usize {
        self.requests.iter().filter(|request| !request.late).count()
    }

    /// Requests that came too late, and will only be flushed.
    pub fn late(&self) -> usize {
        self.requests.len() - self.unfinished()
    }

    /// The number of the request at `index`, which stays the same as those before it complete.
    #[inline]
    pub fn number(&self, index: usize) -> u32 {
        self.first.wrapping_add(index as u32)
    }

    #[inline]
    pub fn index(&self, number: u32) -> usize {
        number.wrapping_sub(self.first) as usize
    }

    /// Checks and queues a request. A `late` one will only be flushed.
    #[inline]
    pub fn push<M>(
        &mut self,
        regions: &mut RegionTable<M>,
        long_buffer: &mut LongBuffer,
        domain: u32,
        max_message: u32,
        post: &Post,
        late: bool,
    ) {
        let &Post { id, op, signaled, fence, solicited, .. } = post;
        // Filled in place: moving it just after these small stores would stall the processor.
        let request = self.requests.push_back_mut(WorkRequest {
            id,
            op,
            spans: Spans::new(),
            small: [0; SMALL],
            kept: None,
            len: 0,
            carried: false,
            signaled,
            fence,
            solicited,
            late,
            executed: None,
            status: Status::SUCCESS,
            value: 0,
        });
        let len = match post.data {
            _ if late => Err(Status::FLUSHED),
            Data::Inline([]) => Ok(0),
            Data::Inline(_) if request.reads() => Err(Status::LOCAL_OPERATION),
            Data::Inline(bytes) if bytes.len() > MAX_CARRIED.min(max_message as usize) => {
                Err(Status::LOCAL_LENGTH)
            }
            Data::Inline(bytes) => {
                request.carried = true;
                match request.small.get_mut(..bytes.len()) {
                    Some(small) => small.copy_from_slice(bytes),
                    None => request.kept = Some(self.payloads.push(bytes, long_buffer)),
                }
                Ok(bytes.len() as u64)
            }
            Data::Segments(segments) => {
                let need = if request.reads() { Access::LOCAL_WRITE } else { Access::empty() };
                let len = regions.check(domain, segments, need, &mut request.spans);
                regions.count_posted(&request.spans, 1);
                self.wide |= request.spans.spilled();
                len
            }
        };
        match (op, len) {
            (_, Err(status)) => request.status = status,
            (Op::Atomic(..), Ok(0)) => {}
            (Op::Atomic(..), Ok(8)) if request.spans.len() == 1 => {}
            (Op::Atomic(..), _) => request.status = Status::LOCAL_LENGTH,
            (_, Ok(len)) if len <= max_message.into() => request.len = len as u32,
            _ => request.status = Status::LOCAL_LENGTH,
        }
    }

    /// Hands `take` the next `len` carried bytes, those from `offset` of the request at `index`, in
    /// one or two parts. Bytes must be taken in order, once.
    #[inline]
    pub fn take_carried(
        &mut self,
        index: usize,
        offset: u32,
        len: u32,
        mut take: impl FnMut(&[u8]),
    ) {
        let (request, offset, len) = (&self.requests[index], offset as usize, len as usize);
        match request.kept {
            None => take(&request.small[offset..][..len]),
            Some(kept) => self.payloads.take(kept, offset, len, take),
        }
    }

    /// Reports the request at `index` ahead of its delivery, if all before it have been.
    pub fn complete_eagerly<P: Platform>(&mut self, client: &mut ClientResources<P>, index: usize) {
        if index == self.reported {
            self.requests[index].complete(client, self.qp, Status::SUCCESS);
            self.reported += 1;
        }
    }

    /// The front request has succeeded.
    #[inline(always)]
    pub fn retire<P: Platform>(&mut self, client: &mut ClientResources<P>) {
        match self.reported.checked_sub(1) {
            Some(rest) => self.reported = rest,
            None => self.requests[0].complete(client, self.qp, Status::SUCCESS),
        }
        self.requests[0].drop_payload(&mut self.payloads, &mut client.long_buffer);
        self.requests.pop_front();
        self.first = self.first.wrapping_add(1);
    }

    /// The transport is gone, so each request that is left starts again from its first byte.
    pub fn rewind(&mut self) {
        self.payloads.rewind();
    }

    /// After that, the peer says that it had carried out the first `count`, whose atomics found the
    /// last of `values`. Only reads are then done again. False if a value is missing.
    pub fn note_executed<P: Platform>(
        &mut self,
        client: &mut ClientResources<P>,
        count: usize,
        values: &[u64],
    ) -> bool {
        let is_unmarked = |request: &WorkRequest| {
            request.executed.is_none() && !matches!(request.op, Op::Read(_))
        };
        for request in self.requests.iter_mut().take(count) {
            request.drop_payload(&mut self.payloads, &mut client.long_buffer);
        }
        let mut values = values.iter().rev();
        for request in
            self.requests.iter_mut().take(count).rev().filter(|request| is_unmarked(request))
        {
            if let Op::Atomic(..) = request.op {
                let Some(value) = values.next() else { return false };
                request.value = *value;
            } else {
                client.regions.count_posted(&std::mem::take(&mut request.spans), -1);
            }
            (request.executed, request.len, request.carried) = (Some(request.len), 0, false);
        }
        true
    }

    /// Completes the executed requests at the front that have no result to store.
    pub fn retire_executed<P: Platform>(&mut self, client: &mut ClientResources<P>) {
        let is_over = |request: &WorkRequest| {
            request.executed.is_some() && request.spans.is_empty() && request.status.is_ok()
        };
        while self.requests.front().is_some_and(is_over) {
            self.retire(client);
        }
    }

    pub fn save(&self) -> saved::SendQueue {
        let mut payload = self.payloads.reader();
        let save = |request: &WorkRequest| {
            let WorkRequest {
                id,
                op,
                ref spans,
                small,
                kept,
                len,
                carried,
                signaled,
                fence,
                solicited,
                late,
                executed,
                status,
                value,
            } = *request;
            let carried = carried.then(|| match kept {
                None => small[..len as usize].to_vec(),
                Some(kept) => payload(kept, len as usize),
            });
            let (op, spans, status) = (op.save(), save_spans(spans), status.0);
            saved::WorkRequest {
                id,
                op,
                spans,
                carried,
                len,
                signaled,
                fence,
                solicited,
                late,
                executed,
                status,
                value,
            }
        };
        saved::SendQueue { depth: self.depth, requests: self.requests.iter().map(save).collect() }
    }

    pub fn restore<M>(qp: u32, regions: &mut RegionTable<M>, saved: saved::SendQueue) -> Self {
        let mut queue = Self::new(qp, saved.depth);
        let restore = |request| {
            let saved::WorkRequest {
                id,
                op,
                spans,
                carried,
                len,
                signaled,
                fence,
                solicited,
                late,
                executed,
                status,
                value,
            } = request;
            let (op, spans, status) =
                (Op::restore(op), regions.restore_spans(&spans), Status(status));
            regions.count_posted(&spans, 1);
            queue.wide |= spans.spilled();
            let (bytes, mut small) = (carried.as_deref().unwrap_or_default(), [0; SMALL]);
            let mut kept = None;
            match small.get_mut(..bytes.len()) {
                Some(small) => small.copy_from_slice(bytes),
                None => kept = Some(queue.payloads.enqueue(bytes)),
            }
            let carried = carried.is_some();
            WorkRequest {
                id,
                op,
                spans,
                small,
                kept,
                len,
                carried,
                signaled,
                fence,
                solicited,
                late,
                executed,
                status,
                value,
            }
        };
        queue.requests = saved.requests.into_iter().map(restore).collect();
        queue
    }

    /// Makes the oldest unreported request end with `status`, unless some request has failed.
    pub fn blame_oldest(&mut self, status: Status) {
        let blameless =
            |request: &WorkRequest| matches!(request.status, Status::SUCCESS | Status::FLUSHED);
        if self.requests.iter().all(blameless)
            && let Some(request) = self.requests.get_mut(self.reported)
        {
            request.status = status;
        }
    }

    /// The index of the oldest unreported request that names `region`.
    pub fn first_naming(&self, region: u32) -> Option<usize> {
        let names =
            |index: &usize| self.requests[*index].spans.iter().any(|span| span.region == region);
        (self.reported..self.requests.len()).find(names)
    }

    /// Makes that request end with a protection error.
    pub fn blame_region(&mut self, region: u32) {
        if let Some(index) = self.first_naming(region) {
            self.requests[index].status = Status::LOCAL_PROTECTION;
        }
    }

    /// Ends every request. Neither the fabric nor a copy may still be using them.
    pub fn flush<P: Platform>(&mut self, client: &mut ClientResources<P>) {
        for request in &mut self.requests {
            request.drop_payload(&mut self.payloads, &mut client.long_buffer);
        }
        for request in self.requests.drain(..).skip(std::mem::take(&mut self.reported)) {
            let status = if request.status.is_ok() { Status::FLUSHED } else { request.status };
            request.complete(client, self.qp, status);
        }
    }
}

/// What it moves from where to where, for the log. Never its payload.
impl std::fmt::Display for WorkRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let spans = self.spans.iter().map(|s| format!("region {:#x} at {:#x}", s.region, s.at));
        let local = spans.reduce(|a, b| format!("{a} and {b}")).unwrap_or("inline".into());
        let remote = match self.op {
            Op::Send | Op::SendImm(_) => "the peer's receive".into(),
            Op::Write(at) | Op::WriteImm(at, _) | Op::Read(at) | Op::Atomic(at, _) => {
                format!("{:#x} with key {:#x}", at.addr, at.key)
            }
        };
        let (source, destination) = if self.reads() { (remote, local) } else { (local, remote) };
        let (opcode, len) = (self.op.opcode(), self.len);
        write!(f, "{opcode:?} of {len} bytes, source {source}, destination {destination}")
    }
}
