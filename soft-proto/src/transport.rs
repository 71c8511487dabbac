//! What the protocol needs from the world: byte streams, memory and random numbers.

use std::io;
use std::time::Duration;

use arrayvec::ArrayVec;
use mix_proto::model::Error;
use proxy_core::Memory;
use proxy_core::fabric::{Path, QpCost, QpId, StreamStatus};

/// The most spans that a stream is given in one call.
pub const MAX_SPANS: usize = 32;

/// Checked bytes of a region.
#[derive(Debug)]
pub struct Span<'a, M> {
    /// What holds them.
    pub memory: &'a M,
    /// Within `memory`.
    pub offset: u64,
    /// Bytes.
    pub len: usize,
}

impl<M> Clone for Span<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Span<'_, M> {}

impl<M> Span<'_, M> {
    /// Its first `len` bytes, or all if it has fewer.
    #[inline]
    #[must_use]
    pub fn first(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }
}

impl<M: Memory> Span<'_, M> {
    /// Stores as many of `bytes` as fit, and returns how many.
    #[inline]
    pub(crate) fn fill(self, bytes: &[u8]) -> usize {
        let len = self.len.min(bytes.len());
        self.memory.place(self.offset, &bytes[..len]);
        len
    }
}

/// Those of one call.
pub type Spans<'a, M> = ArrayVec<Span<'a, M>, MAX_SPANS>;

/// As many of `spans` as one call takes, up to `limit` bytes.
#[inline]
pub fn first_spans<'a, M>(
    spans: impl Iterator<Item = Span<'a, M>>,
    mut limit: usize,
) -> Spans<'a, M> {
    let within_limit = |span: Span<'a, M>| {
        let span = (limit > 0).then(|| span.first(limit))?;
        limit -= span.len;
        Some(span)
    };
    spans.map_while(within_limit).take(MAX_SPANS).collect()
}

/// What may have changed about a stream.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    /// Bytes may have come.
    pub readable: bool,
    /// It may take more.
    pub writable: bool,
    /// The peer has closed or reset it, which is said only once.
    pub hung_up: bool,
}

impl Readiness {
    /// It is worth trying in both directions.
    pub const BOTH: Self = Self { readable: true, writable: true, hung_up: false };
}

/// An ordered, reliable stream to the peer's queue pair. No call blocks: after `WouldBlock`, the
/// fabric waits to be told that the stream is ready. Dropping it takes back what it was lent.
pub trait Stream {
    /// The memory that it sends from and receives into.
    type Memory: Memory;

    /// The least payload that is cheaper to lend than to copy: 1 byte to 32 KiB, or `u32::MAX` for none.
    fn lend_threshold(&self) -> u32;

    /// Sends `bytes` and then the spans of `lent`, which it may go on reading until the peer has
    /// taken them. Returns how much it took, which need not be all that it could.
    fn send(&mut self, bytes: &[u8], lent: &[Span<'_, Self::Memory>]) -> io::Result<usize>;

    /// Passes on what `send` took and still holds.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Whether [`Transport::poll_event`] tells when it is ready, and not the worker's event loop.
    fn is_polled(&self) -> bool {
        false
    }

    /// Whether each `receive` costs so much that it should be given more than one span.
    fn scatters(&self) -> bool {
        false
    }

    /// Fills the spans of `direct` and then `scratch`. Returns how much came, which is 0 at the end
    /// of the stream, and whether that was all until it is next ready.
    fn receive(
        &mut self,
        direct: &[Span<'_, Self::Memory>],
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)>;

    /// Ends our direction. With `nothing_lent`, what was sent is delivered even after a drop.
    fn finish(&mut self, nothing_lent: bool);

    /// The fabric has been told that it is ready, and will try it.
    fn notify(&mut self, _readiness: Readiness) {}

    /// Whether the peer has taken its loans back by force, so that the lent bytes which `receive`
    /// still gives may be wrong. A stream that refuses to give those never says so.
    fn is_reset(&self) -> bool {
        false
    }

    /// The same, as far as is known without a system call.
    fn is_known_reset(&self) -> bool {
        false
    }

    /// A count that grows as bytes move out of the fabric's sight: those that `send` took reach the
    /// peer's host, or some come that `receive` cannot give yet.
    fn progress(&self) -> u64 {
        0
    }

    /// While the peer's host has not confirmed all that was sent, for how long it has failed to
    /// answer. That is zero for a peer that is merely slow.
    fn silence(&self) -> Option<Duration> {
        None
    }

    /// What it knows of its path, if it has one.
    fn status(&self) -> StreamStatus {
        StreamStatus::default()
    }

    /// It has begun to carry bulk data.
    fn expect_bulk(&mut self) {}

    /// It has gone idle, and should give back the room that past traffic took.
    fn trim(&mut self) {}
}

/// A stream from a peer, which has said which queue pairs it joins.
#[derive(Debug)]
pub struct Offer<S> {
    /// The stream.
    pub stream: S,
    /// The number of the queue pair that dialled.
    pub from: u32,
    /// The number of ours.
    pub to: u32,
    /// The tenant that it has proved to come from.
    pub tenant: String,
}

/// What a transport has to tell.
#[derive(Debug)]
pub enum TransportEvent<S> {
    /// A peer has opened a stream. Dropping it refuses it.
    Offered(Offer<S>),
    /// Ends [`Transport::dial`]. The error names the cause.
    Dialed(QpId, Result<S, String>),
    /// The stream of this queue pair is ready.
    Ready(QpId, Readiness),
}

/// One worker's way to its peers.
pub trait Transport {
    /// The memory that its streams use.
    type Memory: Memory;
    /// Its streams.
    type Stream: Stream<Memory = Self::Memory>;

    /// See [`proxy_core::Fabric::allocate`].
    fn allocate(&mut self, len: u64) -> Result<Self::Memory, Error>;

    /// A number that no peer can predict, for a key or a queue pair.
    fn random(&mut self) -> Result<u32, Error>;

    /// What a stream along `path` would hold.
    fn cost(&self, path: &Path) -> QpCost;

    /// Begins to open a stream from `qp`, whose number is `from`, to the queue pair at the end of
    /// `path`. Unless it fails at once, [`TransportEvent::Dialed`] follows within the peer timeout.
    fn dial(&mut self, qp: QpId, from: u32, path: &Path) -> Result<(), String>;

    /// Forgets the dial of `qp`, if there is one. No event ends it.
    fn cancel_dial(&mut self, qp: QpId);

    /// From now on, reports the readiness of `stream` under `qp`.
    fn watch(&mut self, qp: QpId, stream: &mut Self::Stream) -> io::Result<()>;

    /// The next thing that it has to tell. Called on every pass, so cheap.
    fn poll_event(&mut self) -> Option<TransportEvent<Self::Stream>>;
}
