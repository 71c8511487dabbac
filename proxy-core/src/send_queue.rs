//! The work requests of one queue pair, from posting to completion.

use std::collections::VecDeque;

use mix_proto::model::{Access, Completion, CompletionFlags, Data, MAX_CARRIED, Op, Post, Status};

use crate::context::ClientResources;
use crate::env::Platform;
use crate::regions::{RegionTable, SPANS_HEAP, Spans};

const SMALL: usize = 32;

/// A work request, checked.
pub struct WorkRequest {
    id: u64,
    pub op: Op,
    pub spans: Spans,
    /// Carried bytes that fit here; longer ones are in [`SendQueue::carried`].
    small: [u8; SMALL],
    /// 0 for an atomic.
    pub len: u32,
    /// Its data came inside the request.
    pub carried: bool,
    pub signaled: bool,
    pub fence: bool,
    pub solicited: bool,
    /// It was posted when its connection was already ending.
    late: bool,
    /// Why it cannot succeed, if that is known.
    pub status: Status,
    /// An atomic's result, or a failure's vendor error.
    pub value: u64,
}

impl WorkRequest {
    /// Whether data comes back for it.
    #[inline]
    pub fn reads(&self) -> bool {
        matches!(self.op, Op::Read(_) | Op::Atomic(..))
    }

    /// Whether it uses up one of the peer's receives.
    #[inline]
    pub fn needs_receive(&self) -> bool {
        matches!(self.op, Op::Send | Op::SendImm(_) | Op::WriteImm(..))
    }

    #[inline]
    fn complete<P: Platform>(&self, client: &mut ClientResources<P>, qp: u32, status: Status) {
        client.regions.count_posted(&self.spans, -1);
        let len = match self.op {
            _ if !status.is_ok() => 0,
            Op::Atomic(..) => 8,
            _ => self.len,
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
    /// The longer carried payloads that have not been taken, in order.
    carried: VecDeque<u8>,
    /// Some request has had more spans than fit in place.
    wide: bool,
}

impl SendQueue {
    pub fn new(qp: u32, depth: u32) -> Self {
        let (requests, carried) = Default::default();
        Self { qp, depth, requests, first: 0, reported: 0, carried, wide: false }
    }

    /// The most that it holds of the heap.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        let each = size_of::<WorkRequest>() + usize::from(self.wide) * SPANS_HEAP;
        self.requests.capacity() * each + self.carried.capacity()
    }

    /// Whether nothing is left that could still succeed.
    pub fn is_drained(&self) -> bool {
        self.requests.front().is_none_or(|request| request.late)
    }

    /// Requests that came in time and have not been delivered.
    pub fn unfinished(&self) -> usize {
        self.requests.iter().filter(|request| !request.late).count()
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
        domain: u32,
        max_message: u32,
        post: &Post,
        late: bool,
    ) {
        let &Post { id, op, signaled, fence, solicited, .. } = post;
        let mut request = WorkRequest {
            id,
            op,
            spans: Spans::new(),
            small: [0; SMALL],
            len: 0,
            carried: false,
            signaled,
            fence,
            solicited,
            late,
            status: Status::SUCCESS,
            value: 0,
        };
        let len = match post.data {
            _ if late => Err(Status::FLUSHED),
            Data::Inline([]) => Ok(0),
            Data::Inline(_) if request.reads() => Err(Status::LOCAL_OPERATION),
            Data::Inline(bytes) if bytes.len() > MAX_CARRIED => Err(Status::LOCAL_LENGTH),
            Data::Inline(bytes) => {
                request.carried = true;
                match request.small.get_mut(..bytes.len()) {
                    Some(small) => small.copy_from_slice(bytes),
                    None => self.carried.extend(bytes),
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
        self.requests.push_back(request);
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
        let (request, len) = (&self.requests[index], len as usize);
        if request.len as usize <= SMALL {
            return take(&request.small[offset as usize..][..len]);
        }
        let (front, back) = self.carried.as_slices();
        let split = len.min(front.len());
        take(&front[..split]);
        if split < len {
            take(&back[..len - split]);
        }
        self.carried.drain(..len);
    }

    /// Reports the request at `index` ahead of its delivery, if all before it have been.
    pub fn complete_eagerly<P: Platform>(&mut self, client: &mut ClientResources<P>, index: usize) {
        if index == self.reported {
            self.requests[index].complete(client, self.qp, Status::SUCCESS);
            self.reported += 1;
        }
    }

    /// The front request has succeeded.
    #[inline]
    pub fn retire<P: Platform>(&mut self, client: &mut ClientResources<P>) {
        match self.reported.checked_sub(1) {
            Some(rest) => self.reported = rest,
            None => self.requests[0].complete(client, self.qp, Status::SUCCESS),
        }
        self.requests.pop_front();
        self.first = self.first.wrapping_add(1);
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
        for request in self.requests.drain(..).skip(std::mem::take(&mut self.reported)) {
            let status = if request.status.is_ok() { Status::FLUSHED } else { request.status };
            request.complete(client, self.qp, status);
        }
        self.carried.clear();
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
