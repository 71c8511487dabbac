//! The peer's requests: checking them, carrying them out and answering them.

use std::collections::VecDeque;

use mix_proto::model::{Access, Atomic, Op, Remote, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Receives, Sge, SrqId};

use super::frame::{Frame, Header};
use super::qp::{Context, End, Parting, Qp, Receive, Sges, Step, trim};
use super::regions::{Span, piece_at, total_len};
use super::{CHUNK, MAX_READS};

/// A send or write that has begun to arrive.
struct Arriving {
    op: Op,
    quiet: bool,
    total: u32,
    landed: u32,
    /// The receive that it uses up.
    receive: Option<Receive>,
}

#[derive(Clone, Copy)]
enum Answer {
    /// What is left to send of a read.
    Data(Remote, u32),
    Found(u64),
}

struct Response {
    /// Sends and writes that came between the last response and this one, not yet acknowledged.
    before: u32,
    answer: Answer,
}

pub(super) struct Responder {
    source: Receives,
    receives: VecDeque<Receive>,
    arriving: Option<Arriving>,
    responses: VecDeque<Response>,
    /// Set once it takes no more requests. The queue pair stops so when its responses have left.
    refusal: Option<Box<End>>,
    /// Credits that the peer has asked for and not been given.
    pub wanted: u32,
    /// It has a place in its shared queue's line.
    pub in_line: bool,
    /// Bytes that the peer has written, and read, without using a receive.
    pub unaided: (u64, u64),
}

impl Responder {
    pub fn new(source: Receives) -> Self {
        Self {
            source,
            receives: VecDeque::new(),
            arriving: None,
            responses: VecDeque::new(),
            refusal: None,
            wanted: 0,
            in_line: false,
            unaided: (0, 0),
        }
    }

    pub fn srq(&self) -> Option<SrqId> {
        match self.source {
            Receives::Shared(srq) => Some(srq),
            _ => None,
        }
    }

    /// Whether it has nothing to send.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.responses.is_empty() && self.refusal.is_none()
    }

    #[inline]
    pub fn is_refusing(&self) -> bool {
        self.refusal.is_some()
    }

    /// The requests that may be acknowledged ahead of the first response, if there is one.
    #[inline]
    pub fn before_response(&mut self) -> Option<&mut u32> {
        self.responses.front_mut().map(|response| &mut response.before)
    }

    /// The reason to stop, once nothing is left to answer.
    pub fn take_refusal(&mut self) -> Option<Box<End>> {
        self.refusal.take_if(|_| self.responses.is_empty())
    }

    pub fn trim(&mut self) {
        trim(&mut self.receives);
        trim(&mut self.responses);
    }
}

fn immediate_of(op: Op) -> Option<[u8; 4]> {
    match op {
        Op::WriteImm(_, immediate) => Some(immediate),
        _ => None,
    }
}

fn advanced(remote: Remote, by: u32) -> Remote {
    Remote { addr: remote.addr.wrapping_add(by.into()), ..remote }
}

impl Qp {
    pub fn post_receive(&mut self, id: u64, sges: &[Sge]) -> Step {
        let responder = &mut self.responder;
        match (responder.source, Sges::try_from(sges)) {
            (Receives::Own(depth), Ok(sges)) if responder.receives.len() < depth as usize => {
                responder.receives.push_back(Receive { id, sges });
                self.acks.owed.credits += 1;
                Ok(())
            }
            _ => {
                let cause = "a receive does not fit the queue pair's receive queue";
                Err(End::new(Status::FLUSHED, cause, Parting::Tell(Status::SUCCESS)))
            }
        }
    }

    /// Takes no more requests, and stops with `end` once the earlier ones are answered.
    pub fn refuse(&mut self, cx: &mut Context, end: Box<End>) {
        self.abandon_arrival(cx);
        self.responder.refusal = Some(end);
    }

    /// Refuses the peer's present request, which fails with `status`.
    #[cold]
    fn fail(&mut self, cx: &mut Context, status: Status, what: &str) {
        let cause = format!("the peer's request was refused: {what}");
        self.refuse(cx, End::new(Status::FLUSHED, cause, Parting::Tell(status)));
    }

    #[cold]
    fn deny(&mut self, cx: &mut Context, verb: &str, remote: Remote, len: u32) {
        let addr = remote.addr;
        let what =
            format!("its key, range or rights do not let it {verb} {len} bytes at {addr:#x}");
        self.fail(cx, Status::REMOTE_ACCESS, &what);
    }

    /// Fails the receive that the present send has taken, and the send.
    #[cold]
    fn fail_receive(&mut self, cx: &mut Context, ours: Status, theirs: Status, what: &str) {
        if let Some(Arriving { receive: Some(Receive { id, .. }), .. }) =
            self.responder.arriving.take()
        {
            let qp = self.token;
            cx.events.push(Event::Received {
                qp,
                id,
                status: ours,
                len: 0,
                immediate: None,
                flags: Default::default(),
            });
        }
        self.fail(cx, theirs, what);
    }

    /// Drops a message that is part way in. A shared receive that it took is reported as flushed,
    /// or goes back to its queue if nothing may be reported.
    fn abandon_arrival(&mut self, cx: &mut Context) {
        self.input.skip_request();
        let taken = self.responder.arriving.take().and_then(|arriving| arriving.receive);
        let (Some(receive), Some(srq)) = (taken, self.responder.srq()) else { return };
        if self.destroyed {
            cx.srqs[srq.0 as usize].receives.push_front(receive);
        } else {
            let (qp, id, status) = (self.token, receive.id, Status::FLUSHED);
            cx.events.push(Event::Received {
                qp,
                id,
                status,
                len: 0,
                immediate: None,
                flags: Default::default(),
            });
        }
    }

    /// Ends all work for the peer. What followed an unanswered request cannot be acknowledged.
    pub fn abandon_responses(&mut self, cx: &mut Context) {
        self.abandon_arrival(cx);
        if let Some(first) = self.responder.responses.front() {
            self.acks.owed.done = first.before;
        }
        (self.responder.responses, self.responder.receives) = Default::default();
        self.responder.refusal = None;
    }

    /// Uses up one of the peer's credits. There is no receive behind it if they are endless.
    #[inline]
    fn take_receive(&mut self, cx: &mut Context) -> Step<Option<Receive>> {
        let Some(granted) = self.acks.granted.checked_sub(1) else {
            return Err(End::broken_protocol("a message that it had no credit for"));
        };
        self.acks.granted = granted;
        Ok(match self.responder.source {
            Receives::Own(_) => self.responder.receives.pop_front(),
            Receives::Shared(srq) => {
                let srq = &mut cx.srqs[srq.0 as usize];
                srq.promised -= 1;
                srq.receives.pop_front()
            }
            Receives::Immediates(_) => {
                self.acks.owed.credits += 1;
                None
            }
        })
    }

    /// Carries out a plain write that is all in `bytes`, if nothing speaks against it. This is the
    /// short way for what [`Self::begin_request`] also does.
    #[inline]
    pub fn write_whole(&mut self, cx: &Context, remote: Remote, bytes: &[u8], quiet: bool) -> bool {
        if self.responder.arriving.is_some() || self.responder.is_refusing() {
            return false;
        }
        let target =
            cx.regions.remote(self.domain, remote, bytes.len() as u32, Access::REMOTE_WRITE);
        let Some((_, span)) = target else { return false };
        span.mapping().place(span.offset, bytes);
        self.responder.unaided.0 += bytes.len() as u64;
        self.acks.carried_out(quiet, cx.now);
        true
    }

    /// Begins a request. Returns whether its payload is wanted.
    pub fn begin_request(
        &mut self,
        cx: &mut Context,
        op: Op,
        total: u32,
        quiet: bool,
    ) -> Step<bool> {
        if self.responder.is_refusing() {
            return Ok(false);
        }
        if self.responder.arriving.is_some() {
            return Err(End::broken_protocol("a request in the middle of another"));
        }
        match op {
            Op::Read(remote) => return self.begin_read(cx, remote, total).map(|()| false),
            Op::Atomic(remote, atomic) => return self.apply(cx, remote, atomic).map(|()| false),
            Op::Write(remote) | Op::WriteImm(remote, _)
                if total > 0
                    && cx
                        .regions
                        .remote(self.domain, remote, total, Access::REMOTE_WRITE)
                        .is_none() =>
            {
                self.deny(cx, "write", remote, total);
                return Ok(false);
            }
            _ => {}
        }
        let receive = if matches!(op, Op::Write(_)) { None } else { self.take_receive(cx)? };
        let room = receive.as_ref().map(|receive| total_len(&receive.sges));
        self.responder.arriving = Some(Arriving { op, quiet, total, landed: 0, receive });
        if op == Op::Send && room.is_none_or(|room| room < total) {
            let what = format!("a send of {total} bytes met a receive of {}", room.unwrap_or(0));
            self.fail_receive(cx, Status::LOCAL_LENGTH, Status::REMOTE_INVALID_REQUEST, &what);
            return Ok(false);
        }
        Ok(true)
    }

    /// Checks that a message awaits `len` more bytes. Returns whether they are wanted.
    pub fn expect_more(&self, len: u32) -> Step<bool> {
        match &self.responder.arriving {
            Some(arriving) if len <= arriving.total - arriving.landed => Ok(true),
            None if self.responder.is_refusing() => Ok(false),
            _ => Err(End::broken_protocol("data that belongs to no message")),
        }
    }

    /// Where the next bytes of the arriving message go. It is looked up for each step, so that a
    /// deregistration takes effect at once; then [`Self::fail_arrival`] is due.
    #[inline]
    pub fn request_target<'a>(&self, cx: &'a Context) -> Option<Span<'a>> {
        let Arriving { op, total, landed, receive, .. } = self.responder.arriving.as_ref()?;
        match *op {
            Op::Write(remote) | Op::WriteImm(remote, _) => {
                let (remote, len) = (advanced(remote, *landed), total - landed);
                Some(cx.regions.remote(self.domain, remote, len, Access::REMOTE_WRITE)?.1)
            }
            _ => {
                let sge = piece_at(&receive.as_ref()?.sges, *landed)?;
                cx.regions.local(self.domain, sge, Access::LOCAL_WRITE)
            }
        }
    }

    /// Fails the arriving message, whose target is gone.
    #[cold]
    pub fn fail_arrival(&mut self, cx: &mut Context) {
        if let Some(Arriving { op: Op::Write(remote) | Op::WriteImm(remote, _), total, .. }) =
            self.responder.arriving
        {
            return self.deny(cx, "write", remote, total);
        }
        let what = "its receive names memory that is not registered for it";
        self.fail_receive(cx, Status::LOCAL_PROTECTION, Status::REMOTE_OPERATION, what);
    }

    /// Notes that `len` bytes of the arriving message have landed.
    #[inline]
    pub fn request_landed(&mut self, cx: &mut Context, len: u32) {
        let Some(arriving) = &mut self.responder.arriving else { return };
        arriving.landed += len;
        if arriving.landed < arriving.total {
            return;
        }
        let (qp, len, immediate) = (self.token, arriving.total, immediate_of(arriving.op));
        match (&arriving.receive, immediate) {
            (Some(Receive { id, .. }), _) => {
                let status = Status::SUCCESS;
                cx.events.push(Event::Received {
                    qp,
                    id: *id,
                    status,
                    len,
                    immediate,
                    flags: Default::default(),
                });
            }
            (None, Some(data)) => cx.events.push(Event::Immediate { qp, data }),
            (None, None) => self.responder.unaided.0 += u64::from(len),
        }
        self.acks.carried_out(arriving.quiet, cx.now);
        self.responder.arriving = None;
    }

    fn begin_read(&mut self, cx: &mut Context, remote: Remote, len: u32) -> Step {
        self.check_read_window()?;
        if len > 0 && cx.regions.remote(self.domain, remote, len, Access::REMOTE_READ).is_none() {
            self.deny(cx, "read", remote, len);
        } else {
            self.respond(Answer::Data(remote, len));
        }
        Ok(())
    }

    fn apply(&mut self, cx: &mut Context, remote: Remote, atomic: Atomic) -> Step {
        self.check_read_window()?;
        let target = cx.regions.remote(self.domain, remote, 8, Access::REMOTE_ATOMIC);
        let aligned = remote.addr.is_multiple_of(8);
        match target {
            Some((_, span)) if aligned && span.offset.is_multiple_of(8) => {
                self.respond(Answer::Found(span.memory.atomic(span.offset, atomic)));
            }
            None if aligned => self.deny(cx, "apply an atomic to", remote, 8),
            _ => {
                self.fail(cx, Status::REMOTE_INVALID_REQUEST, "an atomic is not aligned to 8 bytes")
            }
        }
        Ok(())
    }

    fn check_read_window(&self) -> Step {
        if self.responder.responses.len() < MAX_READS {
            return Ok(());
        }
        Err(End::broken_protocol("too many reads and atomics at once"))
    }

    fn respond(&mut self, answer: Answer) {
        self.responder.responses.push_back(Response { before: self.acks.take_done(), answer });
    }

    /// Makes the next frame of the responses. Returns false if there is none to make.
    pub fn put_response(&mut self, cx: &mut Context) -> bool {
        let Some(&Response { answer, .. }) = self.responder.responses.front() else { return false };
        self.put_ack();
        match answer {
            Answer::Found(value) => Header::bare(Frame::Found(value)).put(&mut self.output.bytes),
            Answer::Data(_, 0) => Header::bare(Frame::Response).put(&mut self.output.bytes),
            Answer::Data(remote, left) => {
                let len = left.min(CHUNK);
                let source = cx.regions.remote(self.domain, remote, len, Access::REMOTE_READ);
                let Some((sge, span)) = source else {
                    self.abandon_responses(cx);
                    self.deny(cx, "read", remote, left);
                    return true;
                };
                if self.output.put(Frame::Response, sge, span) {
                    cx.regions.lend(sge.region);
                }
                self.responder.unaided.1 += u64::from(len);
                if len < left {
                    self.responder.responses[0].answer =
                        Answer::Data(advanced(remote, len), left - len);
                    return true;
                }
            }
        }
        self.responder.responses.pop_front();
        true
    }
}
