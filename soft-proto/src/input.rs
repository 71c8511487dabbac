//! The way in: small frames parsed in bulk, large payloads straight into their target.

use std::io;

use arrayvec::ArrayVec;

use crate::frame::{Frame, Header, MAX_HEADER, WholeWrite};
use crate::schedule::Turn;
use crate::stop::{Step, Stop};
use crate::train::Train;
use crate::transport::{Span, Spans, Stream};

/// The least payload that is worth reading straight into its target.
const DIRECT_FROM: u32 = 256;
/// After a frame of this size, the next is likely to be large too.
const LARGE: u32 = 16 << 10;
/// Then only this much is read ahead, since it will have to be copied.
const READ_AHEAD: usize = 1 << 10;

/// What the frames of a stream are given to.
pub trait FrameSink<M> {
    /// Carries out a write by a short way, if it can. Returns whether it did.
    fn whole_write(&mut self, write: &WholeWrite<'_>) -> bool;
    /// Begins a frame.
    fn begin_frame(&mut self, header: &Header) -> Step;
    /// Where the next bytes of the present frame go. Without a target, they are dropped.
    fn target(&mut self) -> Step<Option<Span<'_, M>>>;
    /// Stores or drops the first of `bytes`, as many as that target takes, and returns how many.
    fn place(&mut self, bytes: &[u8]) -> Step<usize>;
    /// Where the `left` bytes of the present frame go, and then the lent payloads of the `upcoming`
    /// ones, for as long as that is certain and the memory has relaxed order, up to `limit` bytes.
    fn relaxed_targets(
        &self,
        left: u32,
        upcoming: impl Iterator<Item = Header>,
        limit: usize,
    ) -> Spans<'_, M>;
    /// Notes that `len` bytes have been placed or dropped, and whether they end a lent frame.
    fn landed(&mut self, len: u32, ends_loan: bool);
}

/// Where the stream stands between two reads.
#[derive(Default)]
pub struct Input {
    /// The start of a header.
    carry: ArrayVec<u8, MAX_HEADER>,
    payload: Payload,
    train: Train,
    /// Large frames are coming.
    large: bool,
    /// The stream may have more.
    pub readable: bool,
}

/// The present frame's payload.
#[derive(Default)]
struct Payload {
    /// Bytes that are still to come.
    left: u32,
    lent: bool,
}

/// What one read gave.
#[derive(Default)]
struct Received {
    /// Bytes that went straight to their targets, and then those in the scratch buffer.
    landed: usize,
    buffered: usize,
}

fn withdrawn() -> Box<Stop> {
    Stop::lost("the peer broke the stream off in the middle of a message")
}

pub fn broken(error: &io::Error) -> Box<Stop> {
    Stop::lost(format!("the stream to the peer broke: {error}"))
}

/// Deals with the whole writes that `bytes` begin with, and returns the rest if there were any.
#[inline]
fn small_writes<'a, M>(sink: &mut impl FrameSink<M>, mut bytes: &'a [u8]) -> Option<&'a [u8]> {
    let before = bytes.len();
    while let Some((write, rest)) = WholeWrite::parse(bytes)
        && sink.whole_write(&write)
    {
        bytes = rest;
    }
    (bytes.len() < before).then_some(bytes)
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
            let Received { landed, buffered } = match self.payload.left > DIRECT_FROM {
                true => self.receive_payload(stream, sink, scratch, turn)?,
                false if self.large => {
                    let room = scratch.len().min(READ_AHEAD + self.train.missing());
                    self.receive(stream, &[], &mut scratch[carried..room])?
                }
                false => self.receive(stream, &[], &mut scratch[carried..])?,
            };
            if landed > 0 {
                self.count_landed(stream, sink, landed)?;
            }
            if buffered > 0 {
                self.parse(stream, sink, &scratch[..carried + buffered])?;
            }
            moved += landed + buffered;
            // Parsing small frames takes longer than copying large ones.
            work += landed + 4 * buffered;
        }
        Ok(Turn { moved, unfinished: self.readable })
    }

    /// Reads the present payload straight into place, and those behind it if they need no order.
    fn receive_payload<S: Stream>(
        &mut self,
        stream: &mut S,
        sink: &mut impl FrameSink<S::Memory>,
        scratch: &mut [u8],
        turn: usize,
    ) -> Step<Received> {
        let left = self.payload.left;
        // Small frames are cheaper to copy out of one read than to fetch by a read each.
        if self.large && stream.scatters() {
            let targets = sink.relaxed_targets(left, self.train.upcoming(), turn);
            if !targets.is_empty() {
                return self.receive(stream, &targets, &mut scratch[..READ_AHEAD]);
            }
        }
        // A payload that is being dropped needs no care.
        let Some(span) = sink.target()? else { return self.receive(stream, &[], scratch) };
        // The last byte goes through the scratch buffer, so that it is stored last.
        let body = left as usize - 1;
        let span = span.first(body.min(turn));
        let room = match span.len < body {
            true => 0,
            false if self.large => READ_AHEAD,
            false => scratch.len(),
        };
        self.receive(stream, &[span], &mut scratch[..room])
    }

    #[inline]
    fn receive<S: Stream>(
        &mut self,
        stream: &mut S,
        targets: &[Span<'_, S::Memory>],
        scratch: &mut [u8],
    ) -> Step<Received> {
        if !targets.is_empty() && self.payload.lent && stream.is_known_reset() {
            return Err(withdrawn());
        }
        let (len, drained) = match stream.receive(targets, scratch) {
            Ok((0, _)) => return Err(Stop::lost("the peer closed the stream without a word")),
            Ok(received) => received,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => (0, true),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => (0, false),
            Err(error) => return Err(broken(&error)),
        };
        self.readable = !drained;
        let landed = len.min(targets.iter().map(|span| span.len).sum());
        Ok(Received { landed, buffered: len - landed })
    }

    /// Goes through the frames whose payloads a read has put in place.
    fn count_landed<S: Stream>(
        &mut self,
        stream: &S,
        sink: &mut impl FrameSink<S::Memory>,
        mut len: usize,
    ) -> Step {
        if self.payload.is_stale(stream, len) {
            return Err(withdrawn());
        }
        while len > 0 {
            let part = len.min(self.payload.left as usize);
            self.payload.advance(sink, part as u32);
            len -= part;
            self.run_train(stream, sink)?;
        }
        Ok(())
    }

    /// Deals with the train's frames, up to one whose payload is still to come.
    fn run_train<S: Stream>(&mut self, stream: &S, sink: &mut impl FrameSink<S::Memory>) -> Step {
        while self.payload.left == 0
            && let Some((header, mut copied)) = self.train.next_frame()?
        {
            self.payload.begin(stream, sink, &header, &mut copied)?;
        }
        Ok(())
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
            if self.payload.left > 0 {
                self.payload.place(stream, sink, &mut bytes)?;
                self.run_train(stream, sink)?;
                continue;
            }
            if self.train.missing() > 0 {
                self.train.gather(&mut bytes);
                self.run_train(stream, sink)?;
                continue;
            }
            if let Some(rest) = small_writes(sink, bytes) {
                (self.large, bytes) = (false, rest);
                continue;
            }
            let parsed = Header::parse(bytes).map_err(|bad| Stop::broken_protocol(bad.0))?;
            let Some((header, size)) = parsed else {
                self.carry.extend(bytes.iter().copied());
                break;
            };
            bytes = &bytes[size..];
            if matches!(header.frame, Frame::Train) {
                self.large = true;
                self.train.expect(header.len);
            } else {
                self.large = header.len >= LARGE;
                self.payload.begin(stream, sink, &header, &mut bytes)?;
            }
        }
        Ok(())
    }

    /// Whether some frames of a train have ended, and the payload of another is on its way.
    #[inline]
    pub fn is_mid_train(&self) -> bool {
        self.payload.left > 0 && self.train.lent_taken() > 1
    }

    pub fn trim(&mut self) {
        self.train.trim();
    }
}

impl Payload {
    /// Begins a frame, and takes what there is of its payload from the front of `bytes`.
    fn begin<S: Stream>(
        &mut self,
        stream: &S,
        sink: &mut impl FrameSink<S::Memory>,
        header: &Header,
        bytes: &mut &[u8],
    ) -> Step {
        sink.begin_frame(header)?;
        if header.frame.may_have_payload() {
            *self = Self { left: header.len, lent: header.lent };
            if header.len == 0 {
                self.advance(sink, 0);
            } else if !bytes.is_empty() {
                self.place(stream, sink, bytes)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn advance<M>(&mut self, sink: &mut impl FrameSink<M>, len: u32) {
        self.left -= len;
        sink.landed(len, self.left == 0 && self.lent);
    }

    /// Whether `len` bytes that were just read may be wrong. A sender that has broken off may have
    /// reused its memory, so a lent payload counts only if the stream was whole after its end.
    #[inline]
    fn is_stale(&self, stream: &impl Stream, len: usize) -> bool {
        let last = len >= self.left as usize;
        self.lent && if last { stream.is_reset() } else { stream.is_known_reset() }
    }

    /// Copies what belongs to it from the front of `bytes` to its target.
    fn place<S: Stream>(
        &mut self,
        stream: &S,
        sink: &mut impl FrameSink<S::Memory>,
        bytes: &mut &[u8],
    ) -> Step {
        let mut ours;
        (ours, *bytes) = bytes.split_at(bytes.len().min(self.left as usize));
        let stale = self.is_stale(stream, ours.len());
        while !ours.is_empty() {
            if stale && sink.target()?.is_some() {
                return Err(withdrawn());
            }
            let len = sink.place(ours)?;
            self.advance(sink, len as u32);
            ours = &ours[len..];
        }
        Ok(())
    }
}
