//! The transport between two queue pairs of one daemon, on the same worker or on two.
//!
//! It carries the frames that a TCP stream would, so semantics and errors are the same. A lent
//! payload travels as a reference, and the receiving worker copies it once, from region to region.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering, fence};

use crossbeam::queue::ArrayQueue;
use proxy_core::fabric::QpId;
use soft_proto::{Readiness, Span, Stream};

use super::doorbell::Doorbell;
use crate::Mem;

/// Chunks on their way in one direction.
const CHUNKS: usize = 32;
/// Emptied buffers that are kept for the next frames.
const BUFFERS: usize = CHUNKS;

/// The reader is copying from lent memory.
const COPYING: u8 = 1;
/// The writer has taken its loans back.
const WITHDRAWN: u8 = 2;

enum Chunk {
    Bytes(Vec<u8>),
    Lent { memory: Mem, offset: u64, len: usize },
}

/// One direction.
struct Lane {
    chunks: ArrayQueue<Chunk>,
    /// Emptied buffers, on their way back to the writer.
    spare: ArrayQueue<Vec<u8>>,
    gate: AtomicU8,
    finished: AtomicBool,
    /// The writer found it full, and waits for a ring.
    blocked: AtomicBool,
    reader: Arc<Doorbell>,
    /// The reader's queue pair.
    qp: AtomicU32,
    /// The reader has been rung and has not looked yet, or has not named it yet.
    rung: AtomicBool,
}

impl Lane {
    fn new(reader: Arc<Doorbell>) -> Self {
        Self {
            chunks: ArrayQueue::new(CHUNKS),
            spare: ArrayQueue::new(BUFFERS),
            gate: AtomicU8::new(0),
            finished: AtomicBool::new(false),
            blocked: AtomicBool::new(false),
            reader,
            qp: AtomicU32::new(0),
            rung: AtomicBool::new(true),
        }
    }

    fn ring(&self) {
        if !self.rung.swap(true, Ordering::AcqRel) {
            self.reader.ring(QpId(self.qp.load(Ordering::Relaxed)));
        }
    }

    /// Runs `copy` unless the writer has withdrawn its memory, which it cannot do meanwhile.
    fn while_lent(&self, copy: impl FnOnce()) -> io::Result<()> {
        let open = self.gate.fetch_or(COPYING, Ordering::Acquire) & WITHDRAWN == 0;
        if open {
            copy();
        }
        self.gate.fetch_and(!COPYING, Ordering::Release);
        if open { Ok(()) } else { Err(io::ErrorKind::ConnectionReset.into()) }
    }
}

/// One end of a loopback stream.
pub struct Pipe {
    incoming: Arc<Lane>,
    outgoing: Arc<Lane>,
    /// The chunk being read, and how much of it has been.
    current: Option<(Chunk, usize)>,
}

impl Pipe {
    /// Both ends, for the workers with these doorbells.
    pub fn pair(first: Arc<Doorbell>, second: Arc<Doorbell>) -> (Self, Self) {
        let (a, b) = (Arc::new(Lane::new(first)), Arc::new(Lane::new(second)));
        let end = |incoming, outgoing| Self { incoming, outgoing, current: None };
        (end(a.clone(), b.clone()), end(b, a))
    }

    /// Says which queue pair to ring, from the first [`Stream::notify`] on.
    pub fn attach(&self, qp: QpId) {
        self.incoming.qp.store(qp.0, Ordering::Relaxed);
    }

    /// Returns how much it copied, and whether it ran out of chunks.
    fn copy_out(
        &mut self,
        direct: Option<Span<'_, Mem>>,
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        let lane = &self.incoming;
        let direct_len = direct.map_or(0, |span| span.len);
        let mut done = 0;
        while done < direct_len + scratch.len() {
            if self.current.is_none() {
                self.current = lane.chunks.pop().map(|chunk| (chunk, 0));
            }
            let Some((chunk, at)) = &mut self.current else { return Ok((done, true)) };
            let target = direct.filter(|_| done < direct_len);
            let size = match chunk {
                Chunk::Bytes(bytes) => bytes.len(),
                // Once its header is parsed, the next call will know where it goes.
                Chunk::Lent { .. } if target.is_none() && done > 0 && *at == 0 => break,
                Chunk::Lent { len, .. } => *len,
            };
            let room =
                if target.is_some() { direct_len } else { direct_len + scratch.len() } - done;
            let len = room.min(size - *at);
            match (&*chunk, target) {
                (Chunk::Bytes(bytes), Some(span)) => {
                    span.memory.0.place(span.offset + done as u64, &bytes[*at..][..len]);
                }
                (Chunk::Bytes(bytes), None) => {
                    scratch[done - direct_len..][..len].copy_from_slice(&bytes[*at..][..len]);
                }
                (Chunk::Lent { memory, offset, .. }, Some(span)) => lane.while_lent(|| {
                    let to = span.offset + done as u64;
                    span.memory.0.place_from(to, &memory.0, offset + *at as u64, len);
                })?,
                (Chunk::Lent { memory, offset, .. }, None) => lane.while_lent(|| {
                    memory.0.read(offset + *at as u64, &mut scratch[done - direct_len..][..len]);
                })?,
            }
            done += len;
            *at += len;
            if *at == size
                && let Some((Chunk::Bytes(mut buffer), _)) = self.current.take()
            {
                buffer.clear();
                let _ = lane.spare.push(buffer);
            }
        }
        Ok((done, false))
    }
}

impl Stream for Pipe {
    type Memory = Mem;

    fn lend_threshold(&self) -> u32 {
        1 << 10
    }

    fn is_polled(&self) -> bool {
        true
    }

    /// Lets it ring again.
    fn notify(&mut self, _readiness: Readiness) {
        self.incoming.rung.swap(false, Ordering::AcqRel);
    }

    fn send(&mut self, bytes: &[u8], lent: &[Span<'_, Mem>]) -> io::Result<usize> {
        let lane = &self.outgoing;
        let full = || lane.chunks.len() + 2 > CHUNKS;
        if full() {
            lane.blocked.store(true, Ordering::Relaxed);
            // With the fence in `receive`: either we see room, or the reader sees us blocked.
            fence(Ordering::SeqCst);
            if full() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
        let gathered = (!bytes.is_empty()).then(|| {
            let mut buffer = lane.spare.pop().unwrap_or_default();
            buffer.extend_from_slice(bytes);
            Chunk::Bytes(buffer)
        });
        let lent = &lent[..lent.len().min(CHUNKS - 1 - lane.chunks.len())];
        let references = lent.iter().map(|&Span { memory, offset, len }| Chunk::Lent {
            memory: memory.clone(),
            offset,
            len,
        });
        for chunk in gathered.into_iter().chain(references) {
            assert!(lane.chunks.push(chunk).is_ok(), "only this end adds chunks");
        }
        lane.ring();
        Ok(bytes.len() + lent.iter().map(|span| span.len).sum::<usize>())
    }

    fn receive(
        &mut self,
        direct: &[Span<'_, Mem>],
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        let finished = self.incoming.finished.load(Ordering::Acquire);
        let (len, empty) = self.copy_out(direct.first().copied(), scratch)?;
        if len == 0 && !finished {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        fence(Ordering::SeqCst);
        let blocked = &self.incoming.blocked;
        if blocked.load(Ordering::Relaxed) && blocked.swap(false, Ordering::Relaxed) {
            self.outgoing.ring();
        }
        Ok((len, empty && !finished))
    }

    fn finish(&mut self, _nothing_lent: bool) {
        if !self.outgoing.finished.swap(true, Ordering::Release) {
            self.outgoing.ring();
        }
    }

    fn trim(&mut self) {
        while self.outgoing.spare.pop().is_some() {}
        while self.incoming.spare.pop().is_some() {}
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let gate = &self.outgoing.gate;
        gate.fetch_or(WITHDRAWN, Ordering::AcqRel);
        // The other worker is inside one bounded copy at most.
        while gate.load(Ordering::Acquire) & COPYING != 0 {
            std::thread::yield_now();
        }
        self.finish(false);
    }
}
