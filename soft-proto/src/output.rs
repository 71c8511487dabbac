//! The way out: small frames gathered into one buffer, large payloads straight from their memory.
//!
//! A lent payload begins a train. Later frames join that until the stream is offered it, and all
//! their lent payloads then follow the buffer.

use std::collections::VecDeque;
use std::io;

use proxy_core::Memory;
use proxy_core::fabric::{RegionId, Sge};

use crate::context::Context;
use crate::frame::{Frame, Header, MAX_HEADER, MAX_LOANS, MAX_TRAIN, WholeWrite};
use crate::idle;
use crate::regions::RegionTable;
use crate::stop::{Step, Stop};
use crate::transport::{MAX_SPANS, Span, Stream, first_spans};

/// Bytes of small frames that are gathered for one system call.
pub const BATCH: usize = 64 << 10;
/// The most payload that we put in a frame. Acknowledgements and responses pass between frames.
pub const CHUNK: u32 = 1 << 20;

/// A train of this many bytes takes no more frames. With the one that it took last, and that one's
/// copied payload, it stays within [`MAX_TRAIN`].
const FULL_TRAIN: usize = MAX_TRAIN as usize / 8;

/// The train that frames are joining.
#[derive(Clone, Copy)]
struct OpenTrain {
    /// Where its header is in the buffer, and where its frames begin.
    header: usize,
    frames: usize,
    /// Bytes of its lent payloads.
    lent: u32,
}

/// Frames on their way to the stream.
#[derive(Default)]
pub struct Output {
    /// It keeps its length when it is emptied, so that room in it need not be zeroed again.
    buffer: Vec<u8>,
    /// How much of it holds frames, and how much of that the stream has taken.
    filled: usize,
    written: usize,
    /// What is left of the lent payloads that follow the buffer.
    tails: VecDeque<Sge>,
    train: Option<OpenTrain>,
    /// The region of each lent frame that the peer has not returned, oldest first.
    loans: VecDeque<RegionId>,
    /// The least payload of a stream that is lent. 0 until there is a stream.
    lend_threshold: u32,
}

impl Output {
    pub fn new(lend_threshold: u32) -> Self {
        Self { lend_threshold, ..Self::default() }
    }

    /// Whether another frame with a payload may be made now.
    #[inline]
    pub fn has_room(&self) -> bool {
        (self.tails.is_empty() || self.train_takes_payload())
            && self.filled < BATCH
            && self.loans.len() < MAX_LOANS
            && self.lend_threshold != 0
    }

    /// Whether one without may. Those pass the limit on loans, since they return the peer's.
    #[inline]
    pub fn has_room_for_header(&self, writable: bool) -> bool {
        (self.tails.is_empty() || self.roomy_train().is_some()) && (self.filled < BATCH || writable)
    }

    fn roomy_train(&self) -> Option<OpenTrain> {
        self.train.filter(|train| self.filled - train.frames < FULL_TRAIN)
    }

    fn train_takes_payload(&self) -> bool {
        self.tails.len() < MAX_SPANS && self.roomy_train().is_some_and(|train| train.lent < CHUNK)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.filled == 0 && self.tails.is_empty()
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn has_lent(&self, region: RegionId) -> bool {
        self.loans.contains(&region)
    }

    /// Appends what `header` writes, and `copied` bytes after it for the caller to fill.
    #[inline(always)]
    fn append_with(
        &mut self,
        header: impl FnOnce(&mut [u8; MAX_HEADER]) -> usize,
        copied: usize,
    ) -> &mut [u8] {
        let end = self.filled + MAX_HEADER + copied;
        if end > self.buffer.len() {
            self.buffer.resize(end, 0);
        }
        let room = &mut self.buffer[self.filled..end];
        let size = header(room.first_chunk_mut().expect("there is room for a header"));
        self.filled += size + copied;
        &mut room[size..size + copied]
    }

    #[inline(always)]
    fn append(&mut self, header: Header, copied: usize) -> &mut [u8] {
        self.append_with(|out| header.write(out), copied)
    }

    #[inline(always)]
    pub fn put_write(&mut self, write: &WholeWrite<'_>) {
        let room = self.append_with(|out| write.write_header(out), write.payload.len());
        room.copy_from_slice(write.payload);
    }

    /// Makes a frame without payload.
    #[inline(always)]
    pub fn put_bare(&mut self, frame: Frame) {
        self.append(Header::bare(frame), 0);
    }

    /// Makes a frame, and returns its `len` bytes of payload for the caller to fill.
    #[inline(always)]
    pub fn put_copied(&mut self, frame: Frame, len: u32) -> &mut [u8] {
        self.append(Header { frame, len, lent: false }, len as usize)
    }

    /// Makes a frame whose payload is `span`, which is `sge`. Returns whether that is lent, which
    /// the caller must tell its region.
    #[inline(always)]
    #[must_use]
    pub fn put<M: Memory>(&mut self, frame: Frame, sge: Sge, span: Span<'_, M>) -> bool {
        // A loan takes more system calls than a copy, unless a stream of them shares those.
        let streaming = self.has_loans() || self.filled >= self.lend_threshold as usize;
        let lent = sge.len / if streaming { 1 } else { 4 } >= self.lend_threshold;
        if lent {
            self.put_lent(frame, sge);
        } else {
            span.memory.read(span.offset, self.put_copied(frame, sge.len));
        }
        lent
    }

    fn put_lent(&mut self, frame: Frame, sge: Sge) {
        let train = self.train.unwrap_or_else(|| {
            let header = self.filled;
            self.put_bare(Frame::Train);
            OpenTrain { header, frames: self.filled, lent: 0 }
        });
        self.train = Some(OpenTrain { lent: train.lent + sge.len, ..train });
        self.append(Header { frame, len: sge.len, lent: true }, 0);
        self.tails.push_back(sge);
        self.loans.push_back(sge.region);
    }

    /// Writes a train's length into its header, now that it is known.
    fn close_train(&mut self, OpenTrain { header, frames, .. }: OpenTrain) {
        let (len, mut bytes) = ((self.filled - frames) as u32, [0; MAX_HEADER]);
        let size = Header { frame: Frame::Train, len, lent: false }.write(&mut bytes);
        self.buffer[header..frames].copy_from_slice(&bytes[..size]);
    }

    /// Offers the stream the buffer, and at most `limit` bytes of lent payloads. Returns how much
    /// it took.
    #[inline]
    pub fn write_to<S: Stream>(
        &mut self,
        stream: &mut S,
        regions: &RegionTable<S::Memory>,
        limit: usize,
    ) -> io::Result<usize> {
        if let Some(train) = self.train.take() {
            self.close_train(train);
        }
        let tails = first_spans(self.tails.iter().map(|sge| regions.lent(*sge)), limit);
        let len = stream.send(&self.buffer[self.written..self.filled], &tails)?;
        let gathered = len.min(self.filled - self.written);
        self.written += gathered;
        if self.written == self.filled {
            (self.written, self.filled) = (0, 0);
        }
        let mut taken = (len - gathered) as u32;
        while let Some(tail) = self.tails.pop_front_if(|tail| tail.len <= taken) {
            taken -= tail.len;
        }
        if let Some(tail) = self.tails.front_mut() {
            (tail.offset, tail.len) = (tail.offset + u64::from(taken), tail.len - taken);
        }
        Ok(len)
    }

    /// The peer has finished with its oldest `count` loans.
    pub fn take_back<M: Memory>(&mut self, cx: &mut Context<M>, count: u32) -> Step {
        // It cannot have finished with those that we are still sending.
        if count as usize > self.loans.len() - self.tails.len() {
            return Err(Stop::broken_protocol("back more than it was lent"));
        }
        for region in self.loans.drain(..count as usize) {
            cx.regions.take_back(region, &mut cx.events);
        }
        Ok(())
    }

    /// Forgets everything, once the stream is gone.
    pub fn abandon<M: Memory>(&mut self, cx: &mut Context<M>) {
        for region in std::mem::take(self).loans {
            cx.regions.take_back(region, &mut cx.events);
        }
    }

    pub fn trim(&mut self) {
        self.buffer.truncate(self.filled);
        self.buffer.shrink_to(idle::ROOM);
        idle::trim(&mut self.tails);
        idle::trim(&mut self.loans);
    }
}
