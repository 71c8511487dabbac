//! A queue pair's own requests: from posting, through their frames, to their completion.
//!
//! A stream loses nothing, so a request that has left is only a number, unless it awaits data or
//! the peer's receives are shared. Such a peer may ask for requests again.

use std::collections::VecDeque;
use std::iter::once;

use mix_proto::model::{Access, Op, Remote, Status};
use proxy_core::Memory;
use proxy_core::fabric::{DomainId, Event, Payload, QpSpec, Sge, Work};

use crate::context::Context;
use crate::credits::{SendCredits, needs_credit};
use crate::frame::{Ack, Frame, Header, MAX_READS, Request, WholeWrite};
use crate::idle;
use crate::output::{CHUNK, Output};
use crate::regions::{RegionTable, Sges, sge_at, total_len};
use crate::stop::{Step, Stop};
use crate::transport::Span;

const BAD_BUFFER: &str = "a request names local memory that is not registered for it";

#[inline]
fn awaits_data(op: &Op) -> bool {
    matches!(op, Op::Read(_) | Op::Atomic(..))
}

struct Queued {
    request: Request,
    /// None for inline data, which waits in [`SendQueue::inline`].
    sges: Sges,
}

impl Queued {
    fn inline_len(&self) -> usize {
        if self.sges.is_empty() { self.request.total as usize } else { 0 }
    }
}

/// The requests that have not wholly left, after those that have and are kept for a rewind.
#[derive(Default)]
struct SendQueue {
    requests: VecDeque<Queued>,
    inline: VecDeque<u8>,
    /// How much of each is only kept.
    kept: usize,
    kept_inline: usize,
    /// Bytes of the next request that have left.
    sent: u32,
}

impl SendQueue {
    #[inline]
    fn next(&self) -> Option<&Queued> {
        self.requests.get(self.kept)
    }

    /// Copies the next request's inline data.
    fn read_inline(&self, into: &mut [u8]) {
        // The bytes may wrap around the end of the ring.
        let (front, back) = self.inline.as_slices();
        let skipped = self.kept_inline.min(front.len());
        let (front, back) = (&front[skipped..], &back[self.kept_inline - skipped..]);
        let (first, second) = into.split_at_mut(front.len().min(into.len()));
        first.copy_from_slice(&front[..first.len()]);
        second.copy_from_slice(&back[..second.len()]);
    }

    /// The next request has wholly left.
    fn advance(&mut self) {
        self.kept_inline += self.requests[self.kept].inline_len();
        (self.kept, self.sent) = (self.kept + 1, 0);
    }

    /// Keeps only the last `count` of those that have left.
    #[inline]
    fn keep(&mut self, count: usize) {
        while self.kept > count
            && let Some(oldest) = self.requests.pop_front()
        {
            self.inline.drain(..oldest.inline_len());
            self.kept_inline -= oldest.inline_len();
            self.kept -= 1;
        }
    }
}

/// A read or atomic that has left.
struct Awaited {
    /// Its place among all requests.
    number: u64,
    atomic: bool,
    sges: Sges,
    total: u32,
    landed: u32,
}

pub struct Requester {
    token: u64,
    domain: DomainId,
    depth: u32,
    queue: SendQueue,
    awaited: VecDeque<Awaited>,
    credits: SendCredits,
    /// Requests posted, wholly framed, and completed, since the start.
    posted: u64,
    framed: u64,
    completed: u64,
    /// `posted` after the last request that someone waits for.
    urgent: u64,
    /// The next request names bad memory, and fails once those before it have completed.
    faulted: bool,
}

impl Requester {
    pub fn new(spec: &QpSpec) -> Self {
        Self {
            token: spec.token,
            domain: spec.domain,
            depth: spec.send_depth,
            queue: SendQueue::default(),
            awaited: VecDeque::new(),
            credits: SendCredits::default(),
            posted: 0,
            framed: 0,
            completed: 0,
            urgent: 0,
            faulted: false,
        }
    }

    /// Whether someone waits for a request to complete.
    pub fn is_waiting(&self) -> bool {
        self.urgent > self.completed
    }

    pub fn has_outstanding(&self) -> bool {
        self.posted > self.completed
    }

    /// Whether a request has not wholly left.
    #[inline]
    pub fn has_queued(&self) -> bool {
        self.posted > self.framed
    }

    /// Whether someone waits for a request that has left.
    pub fn awaits_answer(&self) -> bool {
        self.is_waiting() && self.framed > self.completed
    }

    /// Whether the next request cannot leave until the peer posts a receive.
    pub fn lacks_credit(&self) -> bool {
        let next = self.queue.next().filter(|_| self.queue.sent == 0);
        next.is_some_and(|next| !self.credits.allow(&next.request.op))
    }

    /// The Want to send now.
    #[inline]
    pub fn take_want(&mut self) -> Option<Frame> {
        self.credits.take_want()
    }

    /// Returns whether the request is quiet: lazy, and with room left behind it.
    #[inline(always)]
    fn count_posted(&mut self, lazy: bool) -> bool {
        self.posted += 1;
        let quiet = lazy && (self.posted - self.completed) * 2 < u64::from(self.depth);
        if !quiet {
            self.urgent = self.posted;
        }
        quiet
    }

    /// Counts and frames a plain write for which the way is clear.
    #[inline(always)]
    pub fn put_write(&mut self, output: &mut Output, remote: Remote, payload: &[u8], lazy: bool) {
        let quiet = self.count_posted(lazy);
        output.put_write(&WholeWrite { remote, immediate: None, quiet, payload });
        self.framed += 1;
    }

    /// Counts a request in. [`Self::put_at_once`] or [`Self::enqueue`] follows.
    #[inline]
    pub fn admit(&mut self, work: &Work<'_>) -> Request {
        let quiet = self.count_posted(work.lazy && !awaits_data(&work.op));
        self.credits.expect(&work.op);
        let total = match work.payload {
            _ if matches!(work.op, Op::Atomic(..)) => 0,
            Payload::Inline(_) if awaits_data(&work.op) => 0,
            Payload::Inline(bytes) => bytes.len() as u32,
            Payload::Sges(sges) => total_len(sges),
        };
        Request { op: work.op, total, quiet, solicited: work.solicited && needs_credit(&work.op) }
    }

    /// Whether a request can leave without passing through the queue.
    #[inline]
    pub fn is_clear_for(&self, op: &Op) -> bool {
        self.queue.requests.is_empty()
            && !awaits_data(op)
            && self.credits.allow(op)
            && !self.credits.must_ask()
    }

    /// Frames a request for which the way is clear, if one frame will do. Returns whether it did.
    #[inline(always)]
    pub fn put_at_once<M: Memory>(
        &mut self,
        cx: &mut Context<M>,
        output: &mut Output,
        request: Request,
        payload: Payload<'_>,
    ) -> bool {
        let frame = Frame::Request(request);
        match payload {
            Payload::Inline(bytes) => {
                output.put_copied(frame, request.total).copy_from_slice(bytes)
            }
            Payload::Sges(&[sge]) if sge.len <= CHUNK => {
                let Some(span) = cx.regions.local(self.domain, sge, Access::empty()) else {
                    return false;
                };
                if output.put(frame, sge, span) {
                    cx.regions.lend(sge.region);
                }
            }
            Payload::Sges(_) => return false,
        }
        self.credits.spend(&request.op);
        self.framed += 1;
        true
    }

    pub fn enqueue(&mut self, request: Request, payload: Payload<'_>) {
        let sges = match payload {
            Payload::Inline(bytes) => {
                self.queue.inline.extend(&bytes[..request.total as usize]);
                Sges::new()
            }
            Payload::Sges(sges) => Sges::from_slice(sges),
        };
        self.queue.requests.push_back(Queued { request, sges });
    }

    /// Whether [`Self::put_next`] has something to do.
    #[inline]
    pub fn has_frame(&self) -> bool {
        let Some(Queued { request: Request { op, .. }, .. }) = self.queue.next() else {
            return false;
        };
        if self.faulted {
            return self.completed == self.framed;
        }
        self.queue.sent > 0
            || (self.credits.allow(op) && (self.awaited.len() < MAX_READS || !awaits_data(op)))
    }

    /// Makes the next frame of the queued requests.
    pub fn put_next<M: Memory>(&mut self, cx: &mut Context<M>, output: &mut Output) -> Step {
        if self.faulted {
            return Err(Stop::local(Status::LOCAL_PROTECTION, BAD_BUFFER));
        }
        let Some(&Queued { request, ref sges }) = self.queue.next() else { return Ok(()) };
        let (Request { op, total, .. }, sent) = (request, self.queue.sent);
        let frame = if sent == 0 { Frame::Request(request) } else { Frame::More };
        let mut len = total;
        if awaits_data(&op) {
            let (number, atomic, sges) = (self.framed, matches!(op, Op::Atomic(..)), sges.clone());
            self.awaited.push_back(Awaited { number, atomic, sges, total, landed: 0 });
            output.put_bare(frame);
        } else if let Some(mut sge) = sge_at(sges, sent) {
            len = sge.len.min(CHUNK).min(total - sent);
            sge.len = len;
            let Some(span) = cx.regions.local(self.domain, sge, Access::empty()) else {
                // Those before it may be quiet, and then the peer would not acknowledge them.
                self.credits.prompt();
                self.faulted = true;
                return Ok(());
            };
            if output.put(frame, sge, span) {
                cx.regions.lend(sge.region);
            }
        } else {
            self.queue.read_inline(output.put_copied(frame, total));
        }
        if sent == 0 {
            self.credits.spend(&op);
        }
        self.queue.sent += len;
        if self.queue.sent == total {
            self.framed += 1;
            self.queue.advance();
            self.release();
        }
        Ok(())
    }

    /// Forgets the requests that the peer cannot ask for again.
    #[inline]
    fn release(&mut self) {
        let unanswered = (self.framed - self.completed) as usize;
        self.queue.keep(if self.credits.must_ask() { unanswered } else { 0 });
    }

    pub fn handle_ack(&mut self, events: &mut Vec<Event>, ack: &Ack) -> Step {
        let limit = self.awaited.front().map_or(self.framed, |awaited| awaited.number);
        if u64::from(ack.done) > limit - self.completed {
            return Err(Stop::broken_protocol("an acknowledgement of more than it was sent"));
        }
        self.credits.handle_ack(ack);
        self.complete(events, ack.done);
        Ok(())
    }

    fn complete(&mut self, events: &mut Vec<Event>, done: u32) {
        self.completed += u64::from(done);
        self.release();
        match events.last_mut() {
            Some(Event::Done { qp, count }) if *qp == self.token => *count += done,
            _ if done > 0 => events.push(Event::Done { qp: self.token, count: done }),
            _ => {}
        }
    }

    /// The peer has no receive for our oldest request, and has dropped it and all that followed.
    pub fn handle_rewind(&mut self) -> Step {
        let queue = &mut self.queue;
        let all_kept = queue.kept as u64 == self.framed - self.completed;
        let begun = queue.requests.front().filter(|_| queue.kept > 0 || queue.sent > 0);
        let waits = begun.is_some_and(|oldest| needs_credit(&oldest.request.op));
        if !(self.credits.must_ask() && all_kept && waits) {
            return Err(Stop::broken_protocol("a rewind to no message"));
        }
        (queue.kept, queue.kept_inline, queue.sent) = (0, 0, 0);
        let wanted = queue.requests.iter().filter(|queued| needs_credit(&queued.request.op));
        self.credits.rewind(wanted.count() as u32);
        self.awaited.clear();
        (self.framed, self.faulted) = (self.completed, false);
        Ok(())
    }

    /// The oldest request, if it is a read or an atomic as said.
    fn oldest_awaited(&self, atomic: bool) -> Option<&Awaited> {
        let oldest = self.awaited.front()?;
        (oldest.number == self.completed && oldest.atomic == atomic).then_some(oldest)
    }

    pub fn handle_found(&mut self, events: &mut Vec<Event>, value: u64) -> Step {
        self.oldest_awaited(true).ok_or_else(|| Stop::broken_protocol("a result for no atomic"))?;
        self.awaited.pop_front();
        self.completed += 1;
        self.release();
        events.push(Event::AtomicDone { qp: self.token, value });
        Ok(())
    }

    /// Checks that a read awaits `len` more bytes.
    pub fn expect_response(&self, len: u32) -> Step {
        match self.oldest_awaited(false) {
            Some(read) if len <= read.total - read.landed => Ok(()),
            _ => Err(Stop::broken_protocol("data that no read asked for")),
        }
    }

    /// Where the next bytes of an expected response go.
    pub fn response_target<'a, M: Memory>(&self, cx: &'a Context<M>) -> Step<Span<'a, M>> {
        let read = &self.awaited[0];
        sge_at(&read.sges, read.landed)
            .and_then(|sge| cx.regions.local(self.domain, sge, Access::LOCAL_WRITE))
            .ok_or_else(|| Stop::local(Status::LOCAL_PROTECTION, BAD_BUFFER))
    }

    /// See [`crate::input::FrameSink::relaxed_targets`]. Each is all that its read lacks.
    pub fn relaxed_targets<'a, M: Memory>(
        &self,
        regions: &'a RegionTable<M>,
        left: u32,
        upcoming: impl Iterator<Item = Header>,
    ) -> impl Iterator<Item = Span<'a, M>> {
        // The peer's own requests have no order with our reads.
        let responses = upcoming
            .filter(|next| next.lent || !matches!(next.frame, Frame::Request(_)))
            .map_while(|next| (next.lent && next.frame == Frame::Response).then_some(next.len));
        once(left).chain(responses).zip(&self.awaited).map_while(|(len, read)| {
            let rest = |sge: &Sge| sge.len == len && read.total - read.landed == len;
            let sge = sge_at(&read.sges, read.landed).filter(rest)?;
            let span = regions.local(self.domain, sge, Access::LOCAL_WRITE)?;
            regions.is_relaxed(sge.region).then_some(span)
        })
    }

    /// Notes that `len` bytes of an expected response have landed.
    pub fn response_landed(&mut self, events: &mut Vec<Event>, len: u32) {
        let read = &mut self.awaited[0];
        read.landed += len;
        if read.landed == read.total {
            self.awaited.pop_front();
            self.complete(events, 1);
        }
    }

    /// Forgets all requests, which are then flushed.
    pub fn abandon(&mut self) {
        (self.queue, self.awaited, self.credits) = Default::default();
    }

    pub fn trim(&mut self) {
        idle::trim(&mut self.queue.requests);
        idle::trim(&mut self.queue.inline);
        idle::trim(&mut self.awaited);
    }
}
