//! The way out: small frames gathered into one buffer, large payloads straight from their memory.

use std::collections::VecDeque;
use std::io;

use mix_proto::model::Status;
use proxy_core::fabric::{RegionId, Sge};

use super::frame::{Frame, Header};
use super::qp::{Context, End, Qp, Step, trim, trim_bytes};
use super::regions::Span;
use super::turns::Turn;
use super::{BATCH, MAX_LOANS};

/// Frames on their way to the wire.
#[derive(Default)]
pub(super) struct Output {
    pub bytes: Vec<u8>,
    /// How many of them the wire has taken.
    written: usize,
    /// What is left of a lent payload, which follows the bytes.
    tail: Option<Sge>,
    /// The region of each lent frame that the peer has not returned, oldest first.
    loans: VecDeque<RegionId>,
    /// The least payload that is lent. 0 until there is a wire.
    pub lend_from: u32,
    /// The wire may take more.
    pub writable: bool,
    /// A response has the next turn, not a request.
    respond_next: bool,
    /// The last frame, until it is made.
    pub close: Option<Status>,
    /// The wire takes nothing any more, for this reason.
    pub failure: Option<io::Error>,
}

impl Output {
    /// Whether another frame may be made now.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.tail.is_none()
            && self.bytes.len() < BATCH
            && self.loans.len() < MAX_LOANS
            && self.lend_from != 0
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.tail.is_none()
    }

    pub fn loans(&self) -> &VecDeque<RegionId> {
        &self.loans
    }

    /// Makes a frame whose payload is `span`, which is `sge`. Returns whether that is lent.
    #[inline]
    pub fn put(&mut self, frame: Frame, sge: Sge, span: Span<'_>) -> bool {
        let lent = sge.len >= self.lend_from;
        Header { frame, len: sge.len, lent }.put(&mut self.bytes);
        if lent {
            self.tail = Some(sge);
            self.loans.push_back(sge.region);
            return true;
        }
        let from = span.mapping().at(span.offset, span.len);
        self.bytes.reserve(span.len);
        // SAFETY: `at` checked the source, there is room for it, and the copy fills that room.
        unsafe {
            std::ptr::copy_nonoverlapping(
                from,
                self.bytes.as_mut_ptr().add(self.bytes.len()),
                span.len,
            );
            self.bytes.set_len(self.bytes.len() + span.len);
        }
        false
    }

    /// The peer has finished with its oldest `count` loans.
    pub fn take_back(&mut self, cx: &mut Context, count: u32) -> Step {
        if count as usize > self.loans.len() - usize::from(self.tail.is_some()) {
            return Err(End::broken_protocol("back more than it was lent"));
        }
        for region in self.loans.drain(..count as usize) {
            cx.regions.take_back(region, &mut cx.events);
        }
        Ok(())
    }

    /// Forgets everything, once the wire is gone.
    pub fn abandon(&mut self, cx: &mut Context) {
        for region in std::mem::take(self).loans {
            cx.regions.take_back(region, &mut cx.events);
        }
    }

    pub fn trim(&mut self) {
        trim_bytes(&mut self.bytes);
        trim(&mut self.loans);
    }

    /// The wire has taken `len` more bytes.
    fn advance(&mut self, len: usize) {
        let gathered = len.min(self.bytes.len() - self.written);
        self.written += gathered;
        if self.written == self.bytes.len() {
            self.bytes.clear();
            self.written = 0;
        }
        if let Some(tail) = &mut self.tail {
            tail.offset += (len - gathered) as u64;
            tail.len -= (len - gathered) as u32;
        }
        self.tail.take_if(|tail| tail.len == 0);
    }
}

impl Qp {
    /// Frames whatever is owed to the peer.
    #[inline]
    pub fn put_ack(&mut self) {
        if let Some(ack) = self.acks.take(self.responder.before_response()) {
            Header::bare(Frame::Ack(ack)).put(&mut self.output.bytes);
        }
    }

    /// Makes frames until the output is full, requests and responses in turn.
    fn fill(&mut self, cx: &mut Context, resting: bool) -> Step {
        while self.output.has_room() {
            let requests = !self.responder.is_refusing();
            let made = (self.output.respond_next && self.put_response(cx))
                || (requests && self.put_request(cx)?)
                || self.put_response(cx);
            if !made {
                break;
            }
            self.output.respond_next ^= true;
        }
        if let Some(end) = self.responder.take_refusal() {
            return Err(end);
        }
        if self.output.tail.is_some() || (self.output.bytes.len() >= BATCH && !self.output.writable)
        {
            return Ok(());
        }
        if let Some(status) = self.output.close.take() {
            self.put_ack();
            Header::bare(Frame::Close(status)).put(&mut self.output.bytes);
        } else if !self.is_stopped() {
            if let Some(count) = self.requester.take_wish() {
                Header::bare(Frame::Want(count)).put(&mut self.output.bytes);
            }
            let waiting = self.requester.is_waiting();
            if !self.output.bytes.is_empty() || self.acks.is_due(cx.now, waiting, resting) {
                self.put_ack();
            }
        }
        Ok(())
    }

    /// Takes one turn at sending. A side that is `resting` holds no acknowledgement back.
    pub fn transmit(&mut self, cx: &mut Context, resting: bool) -> Step<Turn> {
        let mut moved = 0;
        while self.wire.is_some() && self.output.failure.is_none() {
            self.fill(cx, resting)?;
            let (Some(wire), output) = (&mut self.wire, &mut self.output) else { break };
            if output.is_empty() || !output.writable {
                break;
            }
            if moved >= cx.turn {
                return Ok(Turn { moved, unfinished: true });
            }
            let tail = output.tail.map(|sge| cx.regions.lent(sge).first(cx.turn));
            match wire.send(&output.bytes[output.written..], tail) {
                Ok(len) => {
                    output.advance(len);
                    moved += len;
                    self.spoke = true;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => output.writable = false,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Acknowledgements may still wait to be read, so the reading side ends it.
                Err(error) => output.failure = Some(error),
            }
        }
        Ok(Turn { moved, unfinished: false })
    }
}
