//! The way out: small frames gathered into one buffer, large payloads straight from their memory.

use std::collections::VecDeque;
use std::io;

use proxy_core::Memory;
use proxy_core::fabric::{RegionId, Sge};

use crate::context::Context;
use crate::frame::{Frame, Header, MAX_HEADER, MAX_LOANS};
use crate::idle;
use crate::regions::RegionTable;
use crate::stop::{Step, Stop};
use crate::transport::{Span, Stream};

/// Bytes of small frames that are gathered for one system call.
pub const BATCH: usize = 64 << 10;
/// The most payload that we put in a frame. Acknowledgements and responses pass between frames.
pub const CHUNK: u32 = 1 << 20;

/// Frames on their way to the stream.
#[derive(Default)]
pub struct Output {
    /// It keeps its length when it is emptied, so that room in it need not be zeroed again.
    buffer: Vec<u8>,
    /// How much of it holds frames, and how much of that the stream has taken.
    filled: usize,
    written: usize,
    /// What is left of a lent payload, which follows the buffer.
    tail: Option<Sge>,
    /// The region of each lent frame that the peer has not returned, oldest first.
    loans: VecDeque<RegionId>,
    /// The least payload that is lent. 0 until there is a stream.
    lend_threshold: u32,
}

impl Output {
    pub fn new(lend_threshold: u32) -> Self {
        Self { lend_threshold, ..Self::default() }
    }

    /// Whether another frame with a payload may be made now.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.tail.is_none()
            && self.filled < BATCH
            && self.loans.len() < MAX_LOANS
            && self.lend_threshold != 0
    }

    /// Whether one without may. Those pass the limit on loans, since they return the peer's.
    #[inline]
    pub fn has_room_for_header(&self, writable: bool) -> bool {
        self.tail.is_none() && (self.filled < BATCH || writable)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.filled == 0 && self.tail.is_none()
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn has_lent(&self, region: RegionId) -> bool {
        self.loans.contains(&region)
    }

    /// Appends a header, and `copied` bytes after it for the caller to fill.
    #[inline(always)]
    fn append(&mut self, header: Header, copied: usize) -> &mut [u8] {
        let end = self.filled + MAX_HEADER + copied;
        if end > self.buffer.len() {
            self.buffer.resize(end, 0);
        }
        let room = &mut self.buffer[self.filled..end];
        let size = header.write(room.first_chunk_mut().expect("there is room for a header"));
        self.filled += size + copied;
        &mut room[size..size + copied]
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
        let lent = sge.len >= self.lend_threshold;
        if lent {
            self.append(Header { frame, len: sge.len, lent }, 0);
            self.tail = Some(sge);
            self.loans.push_back(sge.region);
        } else {
            span.memory.read(span.offset, self.put_copied(frame, sge.len));
        }
        lent
    }

    /// Offers the stream the buffer, and at most `limit` bytes of a lent payload. Returns how much
    /// it took.
    #[inline]
    pub fn write_to<S: Stream>(
        &mut self,
        stream: &mut S,
        regions: &RegionTable<S::Memory>,
        limit: usize,
    ) -> io::Result<usize> {
        let tail = self.tail.map(|sge| regions.lent(sge).first(limit));
        let len = stream.send(&self.buffer[self.written..self.filled], tail)?;
        let gathered = len.min(self.filled - self.written);
        self.written += gathered;
        if self.written == self.filled {
            (self.written, self.filled) = (0, 0);
        }
        if let Some(tail) = &mut self.tail {
            tail.offset += (len - gathered) as u64;
            tail.len -= (len - gathered) as u32;
        }
        self.tail.take_if(|tail| tail.len == 0);
        Ok(len)
    }

    /// The peer has finished with its oldest `count` loans.
    pub fn take_back<M: Memory>(&mut self, cx: &mut Context<M>, count: u32) -> Step {
        // It cannot have finished with the one that we are still sending.
        if count as usize > self.loans.len() - usize::from(self.tail.is_some()) {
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
        idle::trim(&mut self.loans);
    }
}
