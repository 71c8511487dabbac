//! The peer's requests: checking them, carrying them out and answering them.

use std::collections::VecDeque;
use std::iter::once;
use std::time::Instant;

use mix_proto::model::{Access, Atomic, CompletionFlags, Op, Remote, Status};
use proxy_core::Budget;
use proxy_core::Memory;
use proxy_core::fabric::{DomainId, Event, Executed, QpSpec};

use crate::acks::Acks;
use crate::context::Context;
use crate::credits::{ReceiveCredits, Taken, needs_credit};
use crate::frame::{Ack, Frame, Header, MAX_READS, Request, WholeWrite};
use crate::idle;
use crate::output::{CHUNK, Output};
use crate::regions::{RegionTable, sge_at, total_len};
use crate::shared_queue::Receive;
use crate::stop::{Close, Step, Stop};
use crate::transport::Span;

/// Bytes of a response between two looks at a rate limit. They leave before they are paid for.
const PACED_CHUNK: u32 = 64 << 10;

/// A send or write that has begun to arrive.
struct Message {
    request: Request,
    landed: u32,
    /// The receive that it uses up.
    receive: Option<Receive>,
}

enum State {
    /// Between two requests.
    Ready,
    Arriving(Message),
    /// A message found no receive. Requests are dropped until the peer says that it has gone back
    /// to that message.
    Rewinding,
    /// It takes no more requests. The queue pair stops so when its responses have left.
    Refusing(Box<Stop>),
    Stopped,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Response {
    /// What is left to send of a read.
    Data(Remote, u32),
    Found(u64),
    Rewind,
}

pub struct Responder {
    token: u64,
    domain: DomainId,
    state: State,
    responses: VecDeque<Response>,
    pub credits: ReceiveCredits,
    pub acks: Acks,
    pub executed: Executed,
    /// Bytes that the peer has written, and read, without using a receive.
    unaided: (u64, u64),
    /// Whose rates the peer's reads count against, and until when they have used those up.
    read_budget: Option<Budget>,
    paused_until: Option<Instant>,
}

impl Responder {
    pub fn new(spec: &QpSpec, slot: usize) -> Self {
        Self {
            token: spec.token,
            domain: spec.domain,
            state: State::Ready,
            responses: VecDeque::new(),
            credits: ReceiveCredits::new(spec.receives, slot),
            acks: Acks::default(),
            executed: Executed::default(),
            unaided: (0, 0),
            read_budget: None,
            paused_until: None,
        }
    }

    pub fn unaided_bytes(&self) -> (u64, u64) {
        self.unaided
    }

    #[inline]
    pub fn has_response(&self) -> bool {
        !self.responses.is_empty()
    }

    pub fn pace_reads(&mut self, budget: Budget) {
        self.read_budget = Some(budget);
    }

    /// Until when the next response waits for a rate limit, if it does.
    #[inline]
    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        let until = self.paused_until.filter(|until| *until > now)?;
        matches!(self.responses.front(), Some(Response::Data(..))).then_some(until)
    }

    #[inline]
    pub fn is_refusing(&self) -> bool {
        matches!(self.state, State::Refusing(_))
    }

    /// The reason to stop, once nothing is left to answer.
    #[inline]
    pub fn take_refusal(&mut self) -> Option<Box<Stop>> {
        if !self.is_refusing() || self.has_response() {
            return None;
        }
        match std::mem::replace(&mut self.state, State::Stopped) {
            State::Refusing(stop) => Some(stop),
            _ => None,
        }
    }

    /// Frames whatever is owed to the peer.
    #[inline(always)]
    pub fn put_ack(&mut self, output: &mut Output) {
        let mut ack = Ack::default();
        self.credits.grant(&mut ack);
        if self.acks.take(&mut ack) {
            output.put_bare(Frame::Ack(ack));
        }
    }

    /// Enters `next`, and returns the receive of the message that was part way in.
    fn interrupt(&mut self, next: State) -> Option<Receive> {
        match std::mem::replace(&mut self.state, next) {
            State::Arriving(message) => message.receive,
            _ => None,
        }
    }

    fn fail_receive(&self, events: &mut Vec<Event>, receive: Receive, status: Status) {
        let (qp, id, flags) = (self.token, receive.id, CompletionFlags::empty());
        events.push(Event::Received { qp, id, status, len: 0, immediate: None, flags });
    }

    /// Enters `next` for good. A shared receive that is half filled is reported as flushed. Our
    /// own are flushed by the core.
    fn end<M>(&mut self, cx: &mut Context<M>, next: State) {
        let receive = self.interrupt(next);
        let Some((queue, slot)) = self.credits.shared(&mut cx.shared_queues) else { return };
        queue.forget(slot);
        if let Some(receive) = receive {
            self.fail_receive(&mut cx.events, receive, Status::FLUSHED);
        }
    }

    /// Takes no more requests, and stops with `stop` once the earlier ones are answered.
    pub fn refuse<M>(&mut self, cx: &mut Context<M>, stop: Box<Stop>) {
        self.end(cx, State::Refusing(stop));
    }

    /// Ends all work for the peer.
    pub fn abandon<M>(&mut self, cx: &mut Context<M>) {
        self.end(cx, State::Stopped);
        self.credits.cancel(&mut cx.shared_queues);
        self.drop_responses();
    }

    fn drop_responses(&mut self) {
        self.responses = VecDeque::new();
        self.acks.responses_dropped();
    }

    /// Has the peer send its present message again, and all that follows it. A shared receive that
    /// the message has begun to fill goes back to its queue.
    pub fn rewind<M>(&mut self, cx: &mut Context<M>) {
        self.give_back(cx, State::Rewinding);
        self.credits.cancel(&mut cx.shared_queues);
        self.respond(Response::Rewind);
    }

    /// For a queue pair that may report nothing any more.
    pub fn disown<M>(&mut self, cx: &mut Context<M>) {
        self.give_back(cx, State::Stopped);
    }

    fn give_back<M>(&mut self, cx: &mut Context<M>, next: State) {
        if let Some(receive) = self.interrupt(next)
            && let Some((queue, _)) = self.credits.shared(&mut cx.shared_queues)
        {
            queue.put_back(receive);
        }
    }

    /// Refuses the peer's present request, which fails with `status`.
    #[cold]
    fn fail<M>(&mut self, cx: &mut Context<M>, status: Status, what: &str) {
        let cause = format!("the peer's request was refused: {what}");
        self.refuse(cx, Stop::new(Status::FLUSHED, cause, Close::Notify(status)));
    }

    #[cold]
    fn deny<M>(&mut self, cx: &mut Context<M>, verb: &str, remote: Remote, len: u32) {
        let addr = remote.addr;
        let what =
            format!("its key, range or rights do not let it {verb} {len} bytes at {addr:#x}");
        self.fail(cx, Status::REMOTE_ACCESS, &what);
    }

    /// Fails the present send, and the receive that it has taken.
    #[cold]
    fn fail_send<M>(&mut self, cx: &mut Context<M>, ours: Status, theirs: Status, what: &str) {
        if let Some(receive) = self.interrupt(State::Ready) {
            self.fail_receive(&mut cx.events, receive, ours);
        }
        self.fail(cx, theirs, what);
    }

    /// Tells a shared queue that the peer is not stalled.
    #[inline]
    pub fn heard<M>(&self, cx: &mut Context<M>) {
        if let Some((queue, slot)) = self.credits.shared(&mut cx.shared_queues) {
            let filling = matches!(self.state, State::Arriving(Message { receive: Some(_), .. }));
            queue.heard_from(slot, filling);
        }
    }

    pub fn handle_want<M>(&mut self, cx: &mut Context<M>, count: u32, rewound: bool) -> Step {
        match self.state {
            State::Refusing(_) | State::Stopped => return Ok(()),
            // It asked before it saw our Rewind, and will ask again.
            State::Rewinding if !rewound => return Ok(()),
            State::Rewinding if self.responses.back() != Some(&Response::Rewind) => {
                self.state = State::Ready;
            }
            _ if rewound => return Err(Stop::broken_protocol("an answer to no rewind")),
            _ => {}
        }
        self.acks.prompted();
        if let Some((queue, slot)) = self.credits.shared(&mut cx.shared_queues) {
            queue.want(slot, count);
        }
        Ok(())
    }

    /// Carries out a write that needs no receive, if nothing speaks against it. This is the short
    /// way for what [`Self::handle_request`] also does.
    #[inline(always)]
    pub fn write_whole<M: Memory>(&mut self, cx: &mut Context<M>, write: &WholeWrite<'_>) -> bool {
        if !matches!(self.state, State::Ready) {
            return false;
        }
        let len = write.payload.len() as u32;
        let target = cx.regions.remote(self.domain, write.remote, len, Access::REMOTE_WRITE);
        let Some((_, span)) = target else { return false };
        match write.immediate {
            None => self.unaided.0 += u64::from(len),
            Some(_) if !self.credits.take_without_receive() => return false,
            Some(data) => cx.events.push(Event::Immediate { qp: self.token, data }),
        }
        span.memory.place(span.offset, write.payload);
        self.count_executed();
        self.acks.carried_out(write.quiet, cx.now);
        true
    }

    /// Begins a request. Its payload, if it is wanted, goes to [`Self::target`].
    pub fn handle_request<M: Memory>(&mut self, cx: &mut Context<M>, request: Request) -> Step {
        match self.state {
            State::Ready => {}
            State::Arriving(_) => {
                return Err(Stop::broken_protocol("a request in the middle of another"));
            }
            State::Rewinding | State::Refusing(_) | State::Stopped => return Ok(()),
        }
        let Request { op, total, .. } = request;
        match op {
            Op::Read(remote) => return self.begin_read(cx, remote, total),
            Op::Atomic(remote, atomic) => return self.apply(cx, remote, atomic),
            Op::Write(remote) | Op::WriteImm(remote, _)
                if total > 0
                    && cx
                        .regions
                        .remote(self.domain, remote, total, Access::REMOTE_WRITE)
                        .is_none() =>
            {
                self.deny(cx, "write", remote, total);
                return Ok(());
            }
            _ => {}
        }
        let mut receive = None;
        if needs_credit(&op) {
            match self.credits.take(&mut cx.shared_queues)? {
                Taken::Receive(taken) => receive = Some(taken),
                Taken::Unneeded => {}
                Taken::Nothing => {
                    self.rewind(cx);
                    return Ok(());
                }
            }
        }
        let room = receive.as_ref().map(|receive| total_len(&receive.sges));
        self.state = State::Arriving(Message { request, landed: 0, receive });
        if matches!(op, Op::Send | Op::SendImm(_)) && room.is_none_or(|room| room < total) {
            let what = format!("a send of {total} bytes met a receive of {}", room.unwrap_or(0));
            self.fail_send(cx, Status::LOCAL_LENGTH, Status::REMOTE_INVALID_REQUEST, &what);
        }
        Ok(())
    }

    /// Checks that a message awaits `len` more bytes, unless requests are being dropped.
    pub fn expect_more(&self, len: u32) -> Step {
        match &self.state {
            State::Arriving(message) if len <= message.request.total - message.landed => Ok(()),
            State::Rewinding | State::Refusing(_) | State::Stopped => Ok(()),
            _ => Err(Stop::broken_protocol("data that belongs to no message")),
        }
    }

    /// Where the next bytes of the arriving message go, if there is one. It is looked up for each
    /// step, so that a deregistration takes effect at once, and fails the message.
    #[inline]
    pub fn target<'a, M: Memory>(&mut self, cx: &'a mut Context<M>) -> Option<Span<'a, M>> {
        if self.find_target(cx).is_none() {
            self.lose_target(cx);
            return None;
        }
        // The borrow checker does not let the first answer outlive the other branch.
        self.find_target(cx)
    }

    /// Stores as many of `bytes` there as fit, and returns how many. Without a target, all are
    /// dropped.
    #[inline]
    pub fn place<M: Memory>(&mut self, cx: &mut Context<M>, bytes: &[u8]) -> usize {
        let placed = self.find_target(cx).map(|span| span.fill(bytes));
        placed.unwrap_or_else(|| {
            self.lose_target(cx);
            bytes.len()
        })
    }

    #[inline]
    fn find_target<'a, M: Memory>(&self, cx: &'a Context<M>) -> Option<Span<'a, M>> {
        let State::Arriving(Message { request, landed, receive }) = &self.state else {
            return None;
        };
        match request.op {
            Op::Write(remote) | Op::WriteImm(remote, _) => {
                let (remote, len) = (remote.plus((*landed).into()), request.total - landed);
                Some(cx.regions.remote(self.domain, remote, len, Access::REMOTE_WRITE)?.1)
            }
            _ => {
                let sge = sge_at(&receive.as_ref()?.sges, *landed)?;
                cx.regions.local(self.domain, sge, Access::LOCAL_WRITE)
            }
        }
    }

    /// See [`crate::input::FrameSink::relaxed_targets`]. Each is all that a plain write lacks, so
    /// none can fail and keep the next from being carried out.
    pub fn relaxed_targets<'a, M: Memory>(
        &self,
        regions: &'a RegionTable<M>,
        left: u32,
        upcoming: impl Iterator<Item = Header>,
    ) -> impl Iterator<Item = Span<'a, M>> {
        let rest_of = |request: Request, landed: u32, len: u32| match request.op {
            Op::Write(at) if request.total - landed == len => Some((at.plus(landed.into()), len)),
            _ => None,
        };
        let present = match &self.state {
            State::Arriving(message) => rest_of(message.request, message.landed, left),
            _ => None,
        };
        let later = upcoming.map(move |next| match next.frame {
            Frame::Request(request) if next.lent => rest_of(request, 0, next.len),
            _ => None,
        });
        once(present).chain(later).map_while(|write| {
            let (remote, len) = write?;
            let (sge, span) = regions.remote(self.domain, remote, len, Access::REMOTE_WRITE)?;
            regions.is_relaxed(sge.region).then_some(span)
        })
    }

    #[cold]
    fn lose_target<M>(&mut self, cx: &mut Context<M>) {
        let State::Arriving(Message { request, .. }) = self.state else { return };
        if let Op::Write(remote) | Op::WriteImm(remote, _) = request.op {
            return self.deny(cx, "write", remote, request.total);
        }
        let what = "its receive names memory that is not registered for it";
        self.fail_send(cx, Status::LOCAL_PROTECTION, Status::REMOTE_OPERATION, what);
    }

    /// Notes that `len` bytes of the arriving message, if there is one, have landed.
    #[inline]
    pub fn landed<M>(&mut self, cx: &mut Context<M>, len: u32) {
        let State::Arriving(message) = &mut self.state else { return };
        message.landed += len;
        let Request { op, total: len, quiet, solicited } = message.request;
        if message.landed < len {
            return;
        }
        let qp = self.token;
        match (&message.receive, op) {
            (&Some(Receive { id, .. }), _) => {
                let (status, mut flags) = (Status::SUCCESS, CompletionFlags::empty());
                flags.set(CompletionFlags::SOLICITED, solicited);
                flags.set(CompletionFlags::IMMEDIATE, matches!(op, Op::SendImm(_)));
                let immediate = match op {
                    Op::SendImm(data) | Op::WriteImm(_, data) => Some(data),
                    _ => None,
                };
                cx.events.push(Event::Received { qp, id, status, len, immediate, flags });
            }
            (None, Op::WriteImm(_, data)) => cx.events.push(Event::Immediate { qp, data }),
            (None, _) => self.unaided.0 += u64::from(len),
        }
        self.acks.carried_out(quiet, cx.now);
        self.count_executed();
        self.state = State::Ready;
    }

    #[inline]
    fn count_executed(&mut self) {
        self.executed.count = self.executed.count.wrapping_add(1);
    }

    fn begin_read<M: Memory>(&mut self, cx: &mut Context<M>, remote: Remote, len: u32) -> Step {
        self.check_read_window()?;
        if len > 0 && cx.regions.remote(self.domain, remote, len, Access::REMOTE_READ).is_none() {
            self.deny(cx, "read", remote, len);
        } else {
            self.respond(Response::Data(remote, len));
            self.count_executed();
        }
        Ok(())
    }

    fn apply<M: Memory>(&mut self, cx: &mut Context<M>, remote: Remote, atomic: Atomic) -> Step {
        self.check_read_window()?;
        let target = cx.regions.remote(self.domain, remote, 8, Access::REMOTE_ATOMIC);
        let aligned = remote.addr.is_multiple_of(8);
        match target {
            Some((_, span)) if aligned && span.offset.is_multiple_of(8) => {
                let value = span.memory.atomic(span.offset, atomic);
                self.respond(Response::Found(value));
                self.executed.found(value);
                self.count_executed();
            }
            None if aligned => self.deny(cx, "apply an atomic to", remote, 8),
            _ => {
                self.fail(cx, Status::REMOTE_INVALID_REQUEST, "an atomic is not aligned to 8 bytes")
            }
        }
        Ok(())
    }

    fn check_read_window(&self) -> Step {
        if self.responses.len() < MAX_READS {
            return Ok(());
        }
        Err(Stop::broken_protocol("too many reads and atomics at once"))
    }

    fn respond(&mut self, response: Response) {
        self.acks.response_queued();
        self.responses.push_back(response);
    }

    /// Makes the next frame of the responses.
    pub fn put_next<M: Memory>(&mut self, cx: &mut Context<M>, output: &mut Output) {
        let Some(&response) = self.responses.front() else { return };
        self.put_ack(output);
        match response {
            Response::Found(value) => output.put_bare(Frame::Found(value)),
            Response::Rewind => output.put_bare(Frame::Rewind),
            Response::Data(_, 0) => output.put_bare(Frame::Response),
            Response::Data(remote, left) => {
                let budget = self.read_budget.as_ref().filter(|budget| budget.has_rates());
                let len = left.min(if budget.is_some() { PACED_CHUNK } else { CHUNK });
                let source = cx.regions.remote(self.domain, remote, len, Access::REMOTE_READ);
                let Some((sge, span)) = source else {
                    self.drop_responses();
                    return self.deny(cx, "read", remote, left);
                };
                if output.put(Frame::Response, sge, span) {
                    cx.regions.lend(sge.region);
                }
                self.paused_until = budget.and_then(|budget| budget.spend(cx.now, len.into(), 0));
                self.unaided.1 += u64::from(len);
                if len < left {
                    self.responses[0] = Response::Data(remote.plus(len.into()), left - len);
                    return;
                }
            }
        }
        self.responses.pop_front();
        self.acks.response_sent();
    }

    pub fn trim(&mut self) {
        idle::trim(&mut self.responses);
        self.credits.trim();
        self.acks.trim();
    }
}
