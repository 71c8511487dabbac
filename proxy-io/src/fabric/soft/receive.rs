//! The way in: small frames parsed in bulk, large payloads straight into their target.

use std::io;

use arrayvec::ArrayVec;
use mix_proto::model::{Op, Status};

use super::frame::{Frame, Header, MAX_HEADER};
use super::qp::{Context, End, Parting, Qp, Step};
use super::regions::Span;
use super::turns::Turn;

/// The least payload that is worth reading straight into its target.
const DIRECT_FROM: u32 = 256;
/// After a frame of this size, the next is likely to be large too.
const LARGE: u32 = 16 << 10;
/// Then only this much is read ahead, since it will have to be copied.
const READ_AHEAD: usize = 512;

/// What the payload of the present frame belongs to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sink {
    #[default]
    Nothing,
    Request,
    Response,
}

/// Where the stream stands between two reads.
#[derive(Default)]
pub(super) struct Input {
    /// The start of a header.
    carry: ArrayVec<u8, MAX_HEADER>,
    /// Bytes of the present frame's payload that are still to come.
    left: u32,
    sink: Sink,
    lent: bool,
    /// Large frames are coming.
    large: bool,
    /// The wire may have more.
    pub readable: bool,
}

impl Input {
    /// Lets the rest of the present frame go by, if it is a request's.
    pub fn skip_request(&mut self) {
        if self.sink == Sink::Request {
            self.sink = Sink::Nothing;
        }
    }
}

fn withdrawn() -> Box<End> {
    End::lost("the peer broke the stream off in the middle of a message")
}

impl Qp {
    /// Takes one turn at receiving.
    pub fn receive(&mut self, cx: &mut Context, scratch: &mut [u8]) -> Step<Turn> {
        let (mut moved, mut work, turn) = (0, 0, cx.turn);
        while self.input.readable && work < turn {
            let carried = self.input.carry.len();
            scratch[..carried].copy_from_slice(&self.input.carry);
            let direct = if self.input.left > DIRECT_FROM { self.target(cx)? } else { None };
            // The last byte goes through the scratch buffer, so that it is stored last.
            let body = self.input.left.saturating_sub(1) as usize;
            let direct = direct.map(|span| span.first(body.min(turn)));
            let direct_len = direct.map_or(0, |span| span.len);
            let room = match direct {
                Some(span) if span.len < body => 0,
                _ if self.input.large => READ_AHEAD,
                _ => scratch.len(),
            };
            let Some(wire) = &mut self.wire else { break };
            if direct.is_some() && self.input.lent && wire.is_known_broken() {
                return Err(withdrawn());
            }
            let (len, drained) = match wire.receive(direct, &mut scratch[carried..room]) {
                Ok((0, _)) => return Err(End::lost("the peer closed the stream without a word")),
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => (0, true),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => {
                    return Err(End::lost(format!("the stream to the peer broke: {error}")));
                }
            };
            self.input.readable = !drained;
            let landed = len.min(direct_len);
            if landed > 0 {
                self.landed(cx, landed as u32);
            }
            if len > landed {
                self.input.large &= self.input.left > 0;
                self.parse(cx, &scratch[..carried + len - landed])?;
            }
            moved += len;
            // Parsing small frames takes longer than copying large ones.
            work += landed + 4 * (len - landed);
        }
        self.heard |= moved > 0;
        match &self.output.failure {
            Some(error) if !self.input.readable => {
                Err(End::lost(format!("the stream to the peer broke: {error}")))
            }
            _ => Ok(Turn { moved, unfinished: self.input.readable }),
        }
    }

    /// Where the next bytes of the present frame go, if anywhere.
    #[inline]
    fn target<'a>(&mut self, cx: &'a mut Context) -> Step<Option<Span<'a>>> {
        if self.input.sink == Sink::Request && self.request_target(cx).is_none() {
            self.fail_arrival(cx);
        }
        Ok(match self.input.sink {
            Sink::Nothing => None,
            Sink::Request => self.request_target(cx),
            Sink::Response => Some(self.response_target(cx)?),
        })
    }

    /// Notes that `len` bytes of the present frame have been dealt with.
    #[inline]
    fn landed(&mut self, cx: &mut Context, len: u32) {
        self.input.left -= len;
        if self.input.left == 0 && self.input.lent {
            self.acks.owed.returned = self.acks.owed.returned.saturating_add(1);
        }
        match self.input.sink {
            Sink::Nothing => {}
            Sink::Request => self.request_landed(cx, len),
            Sink::Response => self.response_landed(cx, len),
        }
    }

    /// Deals with the next bytes of the stream, which begin with the carried ones.
    fn parse(&mut self, cx: &mut Context, mut bytes: &[u8]) -> Step {
        self.input.carry.clear();
        while !bytes.is_empty() {
            if self.input.left > 0 {
                let (payload, rest) = bytes.split_at(bytes.len().min(self.input.left as usize));
                self.place(cx, payload)?;
                bytes = rest;
                continue;
            }
            let parsed = Header::parse(bytes).map_err(|bad| End::broken_protocol(bad.0))?;
            let Some((header, size)) = parsed else {
                self.input.carry.extend(bytes.iter().copied());
                break;
            };
            bytes = &bytes[size..];
            if let Frame::Request { op: Op::Write(remote), total, quiet } = header.frame
                && total == header.len
                && !header.lent
                && let Some((payload, rest)) = bytes.split_at_checked(total as usize)
                && self.write_whole(cx, remote, payload, quiet)
            {
                self.input.large = false;
                bytes = rest;
            } else {
                self.begin_frame(cx, header)?;
            }
        }
        Ok(())
    }

    /// Copies bytes of the present frame to their target.
    fn place(&mut self, cx: &mut Context, mut bytes: &[u8]) -> Step {
        if self.input.lent && self.input.sink != Sink::Nothing {
            // A sender that has broken off may have reused its memory, so what was read from there
            // counts only if the wire was whole afterwards.
            let last = bytes.len() == self.input.left as usize;
            let whole = self
                .wire
                .as_ref()
                .is_some_and(|wire| if last { !wire.is_broken() } else { !wire.is_known_broken() });
            if !whole {
                return Err(withdrawn());
            }
        }
        while !bytes.is_empty() {
            let mut len = bytes.len();
            if let Some(span) = self.target(cx)? {
                len = len.min(span.len);
                span.mapping().place(span.offset, &bytes[..len]);
            }
            self.landed(cx, len as u32);
            bytes = &bytes[len..];
        }
        Ok(())
    }

    fn begin_frame(&mut self, cx: &mut Context, header: Header) -> Step {
        let request_if = |wanted| if wanted { Sink::Request } else { Sink::Nothing };
        let sink = match header.frame {
            Frame::Request { op, total, quiet } => {
                request_if(self.begin_request(cx, op, total, quiet)?)
            }
            Frame::More => request_if(self.expect_more(header.len)?),
            Frame::Response => self.expect_response(header.len).map(|()| Sink::Response)?,
            Frame::Found(value) => return self.handle_found(cx, value),
            Frame::Ack(ack) => return self.handle_ack(cx, ack),
            Frame::Want(count) => {
                self.responder.wanted = self.responder.wanted.saturating_add(count);
                return Ok(());
            }
            Frame::Close(status) => return Err(closed_by_peer(status)),
        };
        let input = &mut self.input;
        (input.sink, input.left, input.lent) = (sink, header.len, header.lent);
        input.large = header.len >= LARGE;
        if header.len == 0 {
            self.landed(cx, 0);
        }
        Ok(())
    }
}

fn closed_by_peer(status: Status) -> Box<End> {
    match status {
        Status::SUCCESS => {
            End::new(Status::RETRIES_EXCEEDED, "the peer stopped its queue pair", Parting::PeerLeft)
        }
        Status::REMOTE_ACCESS | Status::REMOTE_INVALID_REQUEST | Status::REMOTE_OPERATION => {
            End::new(status, status.to_string(), Parting::Lost)
        }
        _ => {
            End::new(Status::REMOTE_OPERATION, format!("the peer gave up: {status}"), Parting::Lost)
        }
    }
}
