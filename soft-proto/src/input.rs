//! The way in: small frames parsed in bulk, large payloads straight into their target.

use std::io;

use arrayvec::ArrayVec;
use proxy_core::Memory;

use crate::frame::{Header, MAX_HEADER};
use crate::schedule::Turn;
use crate::stop::{Step, Stop};
use crate::transport::{Span, Stream};

/// The least payload that is worth reading straight into its target.
const DIRECT_FROM: u32 = 256;
/// After a frame of this size, the next is likely to be large too.
const LARGE: u32 = 16 << 10;
/// Then only this much is read ahead, since it will have to be copied.
const READ_AHEAD: usize = 512;

/// What the frames of a stream are given to.
pub trait FrameSink<M> {
    /// Deals with a frame whose payload is all there, if it has a short way to. Returns whether it
    /// did.
    fn whole_frame(&mut self, header: &Header, payload: &[u8]) -> bool;
    /// Begins a frame.
    fn begin_frame(&mut self, header: &Header) -> Step;
    /// Where the next bytes of the present frame go. Without a target, they are dropped.
    fn target(&mut self) -> Step<Option<Span<'_, M>>>;
    /// Notes that `len` bytes have been placed or dropped, and whether they end a lent frame.
    fn landed(&mut self, len: u32, ends_loan: bool);
}

/// Where the stream stands between two reads.
#[derive(Default)]
pub struct Input {
    /// The start of a header.
    carry: ArrayVec<u8, MAX_HEADER>,
    /// Bytes of the present frame's payload that are still to come.
    left: u32,
    lent: bool,
    /// Large frames are coming.
    large: bool,
    /// The stream may have more.
    pub readable: bool,
}

fn withdrawn() -> Box<Stop> {
    Stop::lost("the peer broke the stream off in the middle of a message")
}

pub fn broken(error: &io::Error) -> Box<Stop> {
    Stop::lost(format!("the stream to the peer broke: {error}"))
}

impl Input {
    /// Takes one turn at receiving, of about `turn` bytes.
    #[inline]
    pub fn read_from<S: Stream>(
        &mut self,
        stream: &mut S,
        sink: &mut impl FrameSink<S::Memory>,
        scratch: &mut [u8],
        turn: usize,
    ) -> Step<Turn> {
        let (mut moved, mut work) = (0, 0);
        while self.readable && work < turn {
            let carried = self.carry.len();
            scratch[..carried].copy_from_slice(&self.carry);
            let direct = if self.left > DIRECT_FROM { sink.target()? } else { None };
            // The last byte goes through the scratch buffer, so that it is stored last.
            let body = self.left.saturating_sub(1) as usize;
            let direct = direct.map(|span| span.first(body.min(turn)));
            let direct_len = direct.map_or(0, |span| span.len);
            let room = match direct {
                Some(span) if span.len < body => 0,
                // A payload that is being dropped needs no care.
                None if self.left > DIRECT_FROM => scratch.len(),
                _ if self.large => READ_AHEAD,
                _ => scratch.len(),
            };
            if direct.is_some() && self.lent && stream.is_known_reset() {
                return Err(withdrawn());
            }
            let (len, drained) = match stream.receive(direct, &mut scratch[carried..room]) {
                Ok((0, _)) => return Err(Stop::lost("the peer closed the stream without a word")),
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => (0, true),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(broken(&error)),
            };
            self.readable = !drained;
            let landed = len.min(direct_len);
            if landed > 0 {
                self.advance(sink, landed as u32);
            }
            if len > landed {
                self.large &= self.left > 0;
                self.parse(stream, sink, &scratch[..carried + len - landed])?;
            }
            moved += len;
            // Parsing small frames takes longer than copying large ones.
            work += landed + 4 * (len - landed);
        }
        Ok(Turn { moved, unfinished: self.readable })
    }

    #[inline]
    fn advance<M>(&mut self, sink: &mut impl FrameSink<M>, len: u32) {
        self.left -= len;
        sink.landed(len, self.left == 0 && self.lent);
    }

    /// Deals with the next bytes of the stream, which begin with the carried ones.
    fn parse<S: Stream>(
        &mut self,
        stream: &S,
        sink: &mut impl FrameSink<S::Memory>,
        mut bytes: &[u8],
    ) -> Step {
        self.carry.clear();
        while !bytes.is_empty() {
            if self.left > 0 {
                let (payload, rest) = bytes.split_at(bytes.len().min(self.left as usize));
                self.place(stream, sink, payload)?;
                bytes = rest;
                continue;
            }
            let parsed = Header::parse(bytes).map_err(|bad| Stop::broken_protocol(bad.0))?;
            let Some((header, size)) = parsed else {
                self.carry.extend(bytes.iter().copied());
                break;
            };
            bytes = &bytes[size..];
            if let Some((payload, rest)) = bytes.split_at_checked(header.len as usize)
                && !header.lent
                && sink.whole_frame(&header, payload)
            {
                self.large = false;
                bytes = rest;
                continue;
            }
            sink.begin_frame(&header)?;
            if header.frame.may_have_payload() {
                (self.left, self.lent) = (header.len, header.lent);
                self.large = header.len >= LARGE;
                if header.len == 0 {
                    self.advance(sink, 0);
                }
            }
        }
        Ok(())
    }

    /// Copies bytes of the present frame to their target.
    fn place<S: Stream>(
        &mut self,
        stream: &S,
        sink: &mut impl FrameSink<S::Memory>,
        mut bytes: &[u8],
    ) -> Step {
        // A sender that has broken off may have reused its memory, so what was read from there
        // counts only if the stream was whole afterwards.
        let last = bytes.len() == self.left as usize;
        let stale = self.lent && if last { stream.is_reset() } else { stream.is_known_reset() };
        while !bytes.is_empty() {
            let mut len = bytes.len();
            if let Some(span) = sink.target()? {
                if stale {
                    return Err(withdrawn());
                }
                len = len.min(span.len);
                span.memory.place(span.offset, &bytes[..len]);
            }
            self.advance(sink, len as u32);
            bytes = &bytes[len..];
        }
        Ok(())
    }
}
