//! A queue pair's own requests: from posting, through their frames, to their completion.
//!
//! A stream loses nothing, so a request that has left is only a number, unless it awaits data.

use std::collections::VecDeque;
use std::mem::take;

use mix_proto::model::{Access, Op, Status};
use proxy_core::fabric::{Event, Payload, Sge, Work};

use super::frame::{Ack, Frame, Header};
use super::qp::{Context, End, Parting, Qp, Sges, Step, trim};
use super::regions::{Span, piece_at, total_len};
use super::{CHUNK, MAX_READS};

/// A request that has not left, or not all of it.
struct Queued {
    op: Op,
    quiet: bool,
    /// None for inline data, which waits in [`Requester::inline`].
    sges: Sges,
    total: u32,
    /// Bytes that have left.
    sent: u32,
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

#[derive(Default)]
pub(super) struct Requester {
    depth: u32,
    queued: VecDeque<Queued>,
    inline: VecDeque<u8>,
    awaited: VecDeque<Awaited>,
    /// Requests posted, wholly framed, and completed, since the start.
    posted: u64,
    framed: u64,
    completed: u64,
    /// `posted` after the last request that someone waits for.
    urgent: u64,
    credits: u32,
    /// The peer gives credits only on request.
    must_ask: bool,
    /// Requests that need a credit and have not asked for one.
    unasked: u32,
}

fn needs_credit(op: &Op) -> bool {
    matches!(op, Op::Send | Op::WriteImm(..))
}

fn awaits_data(op: &Op) -> bool {
    matches!(op, Op::Read(_) | Op::Atomic(..))
}

impl Requester {
    pub fn new(depth: u32) -> Self {
        Self { depth, ..Self::default() }
    }

    /// Whether someone waits for a request to complete.
    pub fn is_waiting(&self) -> bool {
        self.urgent > self.completed
    }

    pub fn has_outstanding(&self) -> bool {
        self.posted > self.completed
    }

    /// The credits to ask for now.
    pub fn take_wish(&mut self) -> Option<u32> {
        (self.must_ask && self.unasked > 0).then(|| take(&mut self.unasked))
    }

    #[inline]
    fn may_begin(&self, op: &Op) -> bool {
        (self.credits > 0 || !needs_credit(op))
            && (self.awaited.len() < MAX_READS || !awaits_data(op))
    }

    /// Forgets all requests, which are then flushed.
    pub fn abandon(&mut self) {
        (self.queued, self.inline, self.awaited) = Default::default();
        self.unasked = 0;
    }

    pub fn trim(&mut self) {
        trim(&mut self.queued);
        trim(&mut self.inline);
        trim(&mut self.awaited);
    }
}

impl Qp {
    /// Frames a request at once if nothing is in its way, and queues it otherwise.
    #[inline]
    pub fn post(&mut self, cx: &mut Context, work: &Work<'_>) -> Step {
        let requester = &mut self.requester;
        requester.posted += 1;
        let quiet = work.lazy
            && !awaits_data(&work.op)
            && (requester.posted - requester.completed) * 2 < u64::from(requester.depth);
        if !quiet {
            requester.urgent = requester.posted;
        }
        let op = work.op;
        if needs_credit(&op) {
            requester.unasked = requester.unasked.saturating_add(1);
        }
        let clear = requester.queued.is_empty()
            && requester.may_begin(&op)
            && self.output.has_room()
            && self.responder.is_idle();
        let (sges, total) = match work.payload {
            Payload::Inline(bytes) if clear && !awaits_data(&op) => {
                self.begin_inline(cx, op, bytes.len() as u32, quiet);
                self.output.bytes.extend_from_slice(bytes);
                return Ok(());
            }
            Payload::Sges(&[sge]) if clear && !awaits_data(&op) && sge.len <= CHUNK => {
                self.begin(cx, &op);
                self.put_piece(cx, Frame::Request { op, total: sge.len, quiet }, sge)?;
                self.requester.framed += 1;
                return Ok(());
            }
            Payload::Inline(_) if awaits_data(&op) => (Sges::new(), 0),
            Payload::Inline(bytes) => {
                requester.inline.extend(bytes);
                (Sges::new(), bytes.len() as u32)
            }
            Payload::Sges(sges) => match Sges::try_from(sges) {
                Ok(list) => (list, total_len(sges)),
                Err(_) => return Err(self.bad_buffer(self.requester.posted - 1)),
            },
        };
        requester.queued.push_back(Queued { op, quiet, sges, total, sent: 0 });
        Ok(())
    }

    #[inline]
    fn begin(&mut self, cx: &Context, op: &Op) {
        self.requester.credits -= u32::from(needs_credit(op));
        self.acks.requesting(cx.now);
        self.put_ack();
    }

    /// Frames a whole request, but for its `len` bytes of payload.
    #[inline]
    fn begin_inline(&mut self, cx: &Context, op: Op, len: u32, quiet: bool) {
        self.begin(cx, &op);
        let frame = Frame::Request { op, total: len, quiet };
        Header { frame, len, lent: false }.put(&mut self.output.bytes);
        self.requester.framed += 1;
    }

    #[inline]
    fn put_piece(&mut self, cx: &mut Context, frame: Frame, sge: Sge) -> Step {
        let Some(span) = cx.regions.local(self.domain, sge, Access::empty()) else {
            return Err(self.bad_buffer(self.requester.framed));
        };
        if self.output.put(frame, sge, span) {
            cx.regions.lend(sge.region);
        }
        Ok(())
    }

    /// Makes the next frame of the queued requests. Returns false if there is none to make.
    pub fn put_request(&mut self, cx: &mut Context) -> Step<bool> {
        let Some(next) = self.requester.queued.front() else { return Ok(false) };
        let &Queued { op, quiet, total, sent, .. } = next;
        if sent == 0 && !self.requester.may_begin(&op) {
            return Ok(false);
        }
        if awaits_data(&op) {
            let (sges, atomic) = (next.sges.clone(), matches!(op, Op::Atomic(..)));
            let total = if atomic { 0 } else { total };
            let number = self.requester.framed;
            self.requester.awaited.push_back(Awaited { number, atomic, sges, total, landed: 0 });
            self.begin(cx, &op);
            Header::bare(Frame::Request { op, total, quiet }).put(&mut self.output.bytes);
            self.requester.framed += 1;
        } else if let Some(mut sge) = piece_at(&next.sges, sent) {
            sge.len = sge.len.min(CHUNK).min(total - sent);
            let frame = if sent == 0 {
                self.begin(cx, &op);
                Frame::Request { op, total, quiet }
            } else {
                self.put_ack();
                Frame::More
            };
            self.put_piece(cx, frame, sge)?;
            if sent + sge.len < total {
                self.requester.queued[0].sent += sge.len;
                return Ok(true);
            }
            self.requester.framed += 1;
        } else {
            self.begin_inline(cx, op, total, quiet);
            let (front, back) = self.requester.inline.as_slices();
            let (len, split) = (total as usize, front.len().min(total as usize));
            self.output.bytes.extend_from_slice(&front[..split]);
            self.output.bytes.extend_from_slice(&back[..len - split]);
            self.requester.inline.drain(..len);
        }
        self.requester.queued.pop_front();
        Ok(true)
    }

    /// The end for a request, the one with this `number`, that names memory it may not use.
    #[cold]
    fn bad_buffer(&self, number: u64) -> Box<End> {
        let oldest = number == self.requester.completed;
        let status = if oldest { Status::LOCAL_PROTECTION } else { Status::FLUSHED };
        let cause = "a request names local memory that is not registered for it";
        End::new(status, cause, Parting::Tell(Status::SUCCESS))
    }

    pub fn handle_ack(&mut self, cx: &mut Context, ack: Ack) -> Step {
        let requester = &mut self.requester;
        let limit = requester.awaited.front().map_or(requester.framed, |awaited| awaited.number);
        if u64::from(ack.done) > limit - requester.completed {
            return Err(End::broken_protocol("an acknowledgement of more than it was sent"));
        }
        requester.credits = requester.credits.saturating_add(ack.credits);
        requester.must_ask |= ack.ask;
        self.output.take_back(cx, ack.returned)?;
        self.complete(cx, ack.done);
        Ok(())
    }

    fn complete(&mut self, cx: &mut Context, done: u32) {
        self.requester.completed += u64::from(done);
        match cx.events.last_mut() {
            Some(Event::Done { qp, count }) if *qp == self.token => *count += done,
            _ if done > 0 => cx.events.push(Event::Done { qp: self.token, count: done }),
            _ => {}
        }
    }

    /// The oldest request, if it is a read or an atomic as said.
    fn oldest_awaited(&self, atomic: bool) -> Option<&Awaited> {
        let oldest = self.requester.awaited.front()?;
        (oldest.number == self.requester.completed && oldest.atomic == atomic).then_some(oldest)
    }

    pub fn handle_found(&mut self, cx: &mut Context, value: u64) -> Step {
        self.oldest_awaited(true).ok_or_else(|| End::broken_protocol("a result for no atomic"))?;
        self.requester.awaited.pop_front();
        self.requester.completed += 1;
        cx.events.push(Event::AtomicDone { qp: self.token, value });
        Ok(())
    }

    /// Checks that a read awaits `len` more bytes.
    pub fn expect_response(&self, len: u32) -> Step {
        match self.oldest_awaited(false) {
            Some(read) if len <= read.total - read.landed => Ok(()),
            _ => Err(End::broken_protocol("data that no read asked for")),
        }
    }

    /// Where the next bytes of a response go.
    pub fn response_target<'a>(&self, cx: &'a Context) -> Step<Span<'a>> {
        let read = &self.requester.awaited[0];
        piece_at(&read.sges, read.landed)
            .and_then(|sge| cx.regions.local(self.domain, sge, Access::LOCAL_WRITE))
            .ok_or_else(|| self.bad_buffer(read.number))
    }

    /// Notes that `len` bytes of a response have landed.
    pub fn response_landed(&mut self, cx: &mut Context, len: u32) {
        let read = &mut self.requester.awaited[0];
        read.landed += len;
        if read.landed == read.total {
            self.requester.awaited.pop_front();
            self.complete(cx, 1);
        }
    }
}
