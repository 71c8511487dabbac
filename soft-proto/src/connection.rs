//! One queue pair's side of the protocol: its requester and responder, joined to a stream.

use std::io;
use std::time::Instant;

use mix_proto::model::{Op, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Payload, QpSpec, RegionId, Work};

use crate::acks::Urgency;
use crate::context::Context;
use crate::frame::{Frame, Header, WholeWrite};
use crate::input::{self, FrameSink, Input};
use crate::output::Output;
use crate::requester::Requester;
use crate::responder::Responder;
use crate::schedule::Turn;
use crate::stop::{Step, Stop};
use crate::transport::{Span, Spans, Stream, first_spans};

/// How the sending direction stands.
#[derive(Default)]
enum Flow {
    /// The stream takes nothing until it is ready.
    #[default]
    Blocked,
    Writable,
    /// It takes nothing any more, for this reason.
    Failed(io::Error),
}

/// Which frames are made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Framing {
    Open,
    /// Only the last, with this status.
    Closing(Status),
    Closed,
}

pub struct Connection {
    pub requester: Requester,
    pub responder: Responder,
    input: Input,
    output: Output,
    flow: Flow,
    framing: Framing,
    /// The frame that is coming in is a response, not a request.
    in_response: bool,
    /// A response has the next turn at going out, not a request.
    respond_next: bool,
    /// The one queued request is an answer, which waits with the acknowledgement for a reply.
    holds_answer: bool,
}

impl Connection {
    pub fn new(spec: &QpSpec, slot: usize) -> Self {
        Self {
            requester: Requester::new(spec),
            responder: Responder::new(spec, slot),
            input: Input::default(),
            output: Output::default(),
            flow: Flow::Blocked,
            framing: Framing::Open,
            in_response: false,
            respond_next: false,
            holds_answer: false,
        }
    }

    /// Lets it make frames, which it could not do without knowing the stream.
    pub fn open(&mut self, stream: &impl Stream) {
        self.output = Output::new(stream.lend_threshold());
    }

    pub fn set_readable(&mut self) {
        self.input.readable = true;
    }

    /// Returns whether it was blocked.
    pub fn set_writable(&mut self) -> bool {
        let blocked = matches!(self.flow, Flow::Blocked);
        if blocked {
            self.flow = Flow::Writable;
        }
        blocked
    }

    pub fn cannot_send(&self) -> bool {
        matches!(self.flow, Flow::Failed(_))
    }

    /// Whether the stream has taken and passed on every frame that was made.
    #[inline]
    fn is_flushed(&self) -> bool {
        self.output.is_empty() && matches!(self.flow, Flow::Writable)
    }

    pub fn has_sent_close(&self) -> bool {
        self.framing == Framing::Closed && self.is_flushed()
    }

    /// Whether only its clock keeps an acknowledgement from leaving.
    #[inline]
    pub fn holds_ack(&self) -> bool {
        self.responder.acks.is_held() && self.framing == Framing::Open && self.is_flushed()
    }

    pub fn has_loans(&self) -> bool {
        self.output.has_loans()
    }

    pub fn has_lent(&self, region: RegionId) -> bool {
        self.output.has_lent(region)
    }

    /// Frames a request at once if nothing is in its way, and queues it otherwise.
    #[inline(always)]
    pub fn post<M: Memory>(&mut self, cx: &mut Context<M>, work: &Work<'_>) {
        self.release_answer(cx);
        let clear = self.requester.is_clear_for(&work.op)
            && self.output.has_room()
            && !self.responder.has_response()
            && !self.responder.is_refusing();
        if clear {
            self.before_request(cx);
            if let (Op::Write(remote), Payload::Inline(bytes)) = (&work.op, work.payload) {
                return self.requester.put_write(&mut self.output, *remote, bytes, work.lazy);
            }
        }
        let request = self.requester.admit(work);
        if !(clear && self.requester.put_at_once(cx, &mut self.output, request, work.payload)) {
            self.requester.enqueue(request, work.payload);
        }
    }

    /// Queues a request that leaves when an acknowledgement would, unless others are on their way.
    #[inline]
    pub fn post_answer<M: Memory>(&mut self, cx: &mut Context<M>, work: &Work<'_>) {
        if !self.output.is_empty() || self.requester.has_queued() {
            return self.post(cx, work);
        }
        let request = self.requester.admit(work);
        self.requester.enqueue(request, work.payload);
        self.responder.acks.ask(cx.now);
        self.holds_answer = true;
    }

    /// Lets an answer that is held go.
    #[inline]
    fn release_answer<M: Memory>(&mut self, cx: &mut Context<M>) {
        if std::mem::take(&mut self.holds_answer)
            && self.requester.has_frame()
            && self.output.has_room()
        {
            self.responder.put_ack(&mut self.output);
            // Only a request with bad memory fails here, and an answer names none.
            let _ = self.requester.put_next(cx, &mut self.output);
        }
    }

    #[inline]
    fn can_request(&self) -> bool {
        !self.holds_answer && self.requester.has_frame() && !self.responder.is_refusing()
    }

    #[inline]
    fn is_ack_due(&mut self, now: Instant, resting: bool) -> bool {
        let Responder { credits, acks, .. } = &mut self.responder;
        let (waiting, mid_train) = (self.requester.is_waiting(), self.input.is_mid_train());
        let urgency = Urgency { credits: credits.are_needed(), waiting, resting, mid_train };
        !self.output.is_empty() || credits.must_announce() || acks.is_due(now, urgency)
    }

    /// The acknowledgement goes first, so that a message completes before its reply arrives.
    #[inline]
    fn before_request<M>(&mut self, cx: &Context<M>) {
        self.responder.acks.requesting(cx.now);
        self.responder.put_ack(&mut self.output);
    }

    /// Makes frames until the output is full, requests and responses in turn.
    fn fill<M: Memory>(&mut self, cx: &mut Context<M>, resting: bool) -> Step {
        if self.holds_answer && (self.responder.has_response() || self.is_ack_due(cx.now, resting))
        {
            self.release_answer(cx);
        }
        while self.output.has_room() {
            let request = self.can_request();
            let response =
                self.responder.has_response() && self.responder.paused_until(cx.now).is_none();
            if response && (self.respond_next || !request) {
                self.responder.put_next(cx, &mut self.output);
            } else if request {
                self.before_request(cx);
                self.requester.put_next(cx, &mut self.output)?;
            } else {
                break;
            }
            self.respond_next ^= true;
        }
        if let Some(stop) = self.responder.take_refusal() {
            return Err(stop);
        }
        if !self.output.has_room_for_header(matches!(self.flow, Flow::Writable)) {
            return Ok(());
        }
        match self.framing {
            Framing::Open => {
                if let Some(want) = self.requester.take_want() {
                    self.output.put_bare(want);
                }
                if self.is_ack_due(cx.now, resting) {
                    self.release_answer(cx);
                    self.responder.put_ack(&mut self.output);
                }
            }
            Framing::Closing(status) => {
                self.responder.put_ack(&mut self.output);
                self.output.put_bare(Frame::Close(status));
                self.framing = Framing::Closed;
            }
            Framing::Closed => {}
        }
        Ok(())
    }

    /// Takes one turn at sending, of about `turn` bytes. A side that is `resting` holds no
    /// acknowledgement back.
    pub fn send<S: Stream>(
        &mut self,
        cx: &mut Context<S::Memory>,
        stream: &mut S,
        turn: usize,
        resting: bool,
    ) -> Step<Turn> {
        let mut moved = 0;
        while !self.cannot_send() {
            self.fill(cx, resting)?;
            if !matches!(self.flow, Flow::Writable) {
                break;
            }
            let unfinished = !self.output.is_empty();
            let result = if !unfinished || moved >= turn {
                match stream.flush() {
                    Ok(()) => return Ok(Turn { moved, unfinished }),
                    Err(error) => Err(error),
                }
            } else {
                self.output.write_to(stream, &cx.regions, turn)
            };
            match result {
                Ok(len) => moved += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.flow = Flow::Blocked;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Acknowledgements may still wait to be read, so the reading side ends it.
                Err(error) => self.flow = Flow::Failed(error),
            }
        }
        Ok(Turn { moved, unfinished: false })
    }

    /// Takes one turn at receiving, of about `turn` bytes.
    pub fn receive<S: Stream>(
        &mut self,
        cx: &mut Context<S::Memory>,
        stream: &mut S,
        scratch: &mut [u8],
        turn: usize,
    ) -> Step<Turn> {
        let Self { requester, responder, output, in_response, .. } = self;
        let mut sink = Dispatch { cx, requester, responder, output, in_response };
        let turn = self.input.read_from(stream, &mut sink, scratch, turn)?;
        if turn.moved > 0 {
            self.responder.heard(cx);
        }
        match &self.flow {
            Flow::Failed(error) if !turn.unfinished => Err(input::broken(error)),
            _ => Ok(turn),
        }
    }

    /// Takes no more of the peer's requests, and reads on only for the sake of our own.
    pub fn prepare_stop<M: Memory>(&mut self, cx: &mut Context<M>) {
        self.release_answer(cx);
        if !self.responder.is_refusing() {
            self.responder.refuse(cx, Stop::requested());
        }
        self.input.readable = self.requester.has_outstanding();
    }

    /// Ends all work. The frames that are made still leave, and then a Close with `status`.
    pub fn stop<M: Memory>(&mut self, cx: &mut Context<M>, status: Option<Status>) {
        self.release_answer(cx);
        self.requester.abandon();
        self.responder.abandon(cx);
        self.framing = status.map_or(Framing::Closed, Framing::Closing);
    }

    /// The stream is gone, and so are the loans to it.
    pub fn hang_up<M: Memory>(&mut self, cx: &mut Context<M>) {
        self.output.abandon(cx);
    }

    /// Gives back the room that past traffic took.
    pub fn trim(&mut self) {
        self.requester.trim();
        self.responder.trim();
        self.input.trim();
        self.output.trim();
    }
}

/// Gives each incoming frame to the part that it is for.
struct Dispatch<'a, M> {
    cx: &'a mut Context<M>,
    requester: &'a mut Requester,
    responder: &'a mut Responder,
    output: &'a mut Output,
    in_response: &'a mut bool,
}

impl<M: Memory> FrameSink<M> for Dispatch<'_, M> {
    #[inline(always)]
    fn whole_write(&mut self, write: &WholeWrite<'_>) -> bool {
        self.responder.write_whole(self.cx, write)
    }

    #[inline]
    fn begin_frame(&mut self, header: &Header) -> Step {
        *self.in_response = matches!(header.frame, Frame::Response);
        match header.frame {
            Frame::Request(request) => self.responder.handle_request(self.cx, request),
            Frame::More => self.responder.expect_more(header.len),
            Frame::Response => self.requester.expect_response(header.len),
            Frame::Found(value) => self.requester.handle_found(&mut self.cx.events, value),
            Frame::Ack(ack) => {
                self.output.take_back(self.cx, ack.returned)?;
                self.requester.handle_ack(&mut self.cx.events, &ack)
            }
            Frame::Want { count, rewound } => self.responder.handle_want(self.cx, count, rewound),
            Frame::Rewind => self.requester.handle_rewind(),
            Frame::Close(status) => Err(Stop::closed_by_peer(status)),
            Frame::Train => Err(Stop::broken_protocol("a train inside another")),
        }
    }

    #[inline]
    fn target(&mut self) -> Step<Option<Span<'_, M>>> {
        if *self.in_response {
            return self.requester.response_target(self.cx).map(Some);
        }
        Ok(self.responder.target(self.cx))
    }

    #[inline]
    fn place(&mut self, bytes: &[u8]) -> Step<usize> {
        if *self.in_response {
            return Ok(self.requester.response_target(self.cx)?.fill(bytes));
        }
        Ok(self.responder.place(self.cx, bytes))
    }

    fn relaxed_targets(
        &self,
        left: u32,
        upcoming: impl Iterator<Item = Header>,
        limit: usize,
    ) -> Spans<'_, M> {
        // These change nothing that the targets depend on.
        let upcoming =
            upcoming.filter(|header| !matches!(header.frame, Frame::Ack(_) | Frame::Want { .. }));
        let regions = &self.cx.regions;
        match *self.in_response {
            true => first_spans(self.requester.relaxed_targets(regions, left, upcoming), limit),
            false => first_spans(self.responder.relaxed_targets(regions, left, upcoming), limit),
        }
    }

    #[inline]
    fn landed(&mut self, len: u32, ends_loan: bool) {
        if ends_loan {
            self.responder.acks.loan_returned();
        }
        if *self.in_response {
            self.requester.response_landed(&mut self.cx.events, len);
        } else {
            self.responder.landed(self.cx, len);
        }
    }
}
