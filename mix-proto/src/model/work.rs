//! Work requests and their completions.

use crate::QpAddr;

/// Segments in one request.
pub const MAX_SEGMENTS: usize = 16;
/// Segments in a receive of a direct domain, which the fabric fills unaided.
pub const MAX_DIRECT_SEGMENTS: usize = 4;
/// Bytes that a program can give as inline data.
pub const MAX_INLINE: usize = 256;
/// Bytes that can travel inside a request. Up to here, a lone message from ordinary memory does
/// better to be copied into the ring than to wait for a copy job.
pub const MAX_CARRIED: usize = 64 << 10;
/// Up to here, so do the first messages of a stream.
pub const SHORT_MESSAGE: usize = 8 << 10;
/// Bytes in a datagram.
pub const MAX_DATAGRAM: usize = 4096;

/// A piece of the client's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The region that it is in.
    pub region: u32,
    /// Bytes.
    pub len: u32,
    /// From the region's first byte.
    pub offset: u64,
}

/// A scatter or gather list.
pub type Segments = arrayvec::ArrayVec<Segment, MAX_SEGMENTS>;

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer.
    pub addr: u64,
    /// The key of its region.
    pub key: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[must_use]
    pub fn plus(self, bytes: u64) -> Self {
        Self { addr: self.addr.wrapping_add(bytes), ..self }
    }

    /// A form to hand to a peer: the address, then the key, little-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.addr.to_le_bytes());
        bytes[8..].copy_from_slice(&self.key.to_le_bytes());
        bytes
    }

    /// Reads that form from the start of `bytes`, if they are long enough.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (addr, rest) = bytes.split_first_chunk()?;
        Some(Self {
            addr: u64::from_le_bytes(*addr),
            key: u32::from_le_bytes(*rest.first_chunk()?),
        })
    }
}

/// An operation on 8 aligned bytes. Its completion carries the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

/// What a request on the send queue does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Op {
    Send,
    /// Fails with `LOCAL_OPERATION` where the peer is a client of an original uDAPL daemon.
    SendImm([u8; 4]),
    Write(Remote),
    /// The immediate is opaque: its bytes are never reordered end to end.
    WriteImm(Remote, [u8; 4]),
    Read(Remote),
    /// Takes no segment, or one of 8 bytes, in which the old value is stored too.
    Atomic(Remote, Atomic),
}

/// The local side of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data<'a> {
    /// The bytes themselves, at most [`MAX_CARRIED`]. Not for reads and atomics.
    Inline(&'a [u8]),
    /// At most [`MAX_SEGMENTS`].
    Segments(&'a [Segment]),
}

/// A request for the send queue. One posted before the connection is established waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Post<'a> {
    /// The queue pair.
    pub qp: u32,
    /// The client's name for it; any value.
    pub id: u64,
    /// What to do.
    pub op: Op,
    /// With what.
    pub data: Data<'a>,
    /// Report success too. Failure is always reported.
    pub signaled: bool,
    /// Start only once earlier reads and atomics have completed.
    pub fence: bool,
    /// The receive that it uses up reports [`CompletionFlags::SOLICITED`].
    pub solicited: bool,
}

/// A message between datagram queue pairs. It travels whole in the rings, so the daemon has no
/// completion and no receive for it: those, and the Q_Key's check, are the library's. It is dropped
/// if its destination does not exist or is far behind in reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    /// The local queue pair's handle.
    pub qp: u32,
    /// Where it goes or came from, as in [`QpAttributes::peer`](super::QpAttributes::peer). On
    /// arrival all three fields are set.
    pub peer: QpAddr,
    /// The sender's Q_Key.
    pub qkey: u32,
    /// Opaque.
    pub immediate: Option<[u8; 4]>,
    /// The verbs flag.
    pub solicited: bool,
    /// At most [`MAX_DATAGRAM`].
    pub bytes: &'a [u8],
}

/// Where a receive is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveQueue {
    /// A queue pair's own.
    Qp(u32),
    /// A shared one.
    Shared(u32),
}

/// A buffer for one send, or the slot that one write with immediate uses up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receive<'a> {
    /// The queue.
    pub queue: ReceiveQueue,
    /// The client's name for it; any value.
    pub id: u64,
    /// At most [`MAX_SEGMENTS`].
    pub segments: &'a [Segment],
}

/// How a request ended, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Status(pub u8);

#[allow(missing_docs)]
impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const LOCAL_LENGTH: Self = Self(1);
    pub const LOCAL_OPERATION: Self = Self(2);
    pub const LOCAL_PROTECTION: Self = Self(4);
    pub const FLUSHED: Self = Self(5);
    pub const BAD_RESPONSE: Self = Self(7);
    pub const REMOTE_INVALID_REQUEST: Self = Self(9);
    pub const REMOTE_ACCESS: Self = Self(10);
    pub const REMOTE_OPERATION: Self = Self(11);
    pub const RETRIES_EXCEEDED: Self = Self(12);
    pub const RNR_RETRIES_EXCEEDED: Self = Self(13);
    pub const GENERAL: Self = Self(21);

    /// Whether the request did what it was asked to.
    pub fn is_ok(self) -> bool {
        self == Self::SUCCESS
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = match *self {
            Self::SUCCESS => "success",
            Self::LOCAL_LENGTH => "the message is too long for its buffer or for the daemon",
            Self::LOCAL_OPERATION => "the connection cannot do this operation",
            Self::LOCAL_PROTECTION => "the local buffer is not in a region that allows this",
            Self::FLUSHED => "the connection ended first",
            Self::BAD_RESPONSE => "the peer broke the protocol",
            Self::REMOTE_INVALID_REQUEST => {
                "the peer found the request invalid: too long for its receive, or misaligned"
            }
            Self::REMOTE_ACCESS => "the peer refused access: wrong key, range or rights",
            Self::REMOTE_OPERATION => "the peer could not carry the request out",
            Self::RETRIES_EXCEEDED => "the peer is gone or does not answer",
            Self::RNR_RETRIES_EXCEEDED => "the peer posted no receive",
            _ => "the fabric or the daemon failed",
        };
        write!(f, "{text} (status {})", self.0)
    }
}

/// What a completed request was. The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Opcode {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    WriteImm = 5,
    Receive = 128,
    /// A receive used up by a write with immediate.
    ReceiveImm = 129,
}

impl Op {
    /// The opcode of its completion.
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send | Self::SendImm(_) => Opcode::Send,
            Self::Write(_) => Opcode::Write,
            Self::WriteImm(..) => Opcode::WriteImm,
            Self::Read(_) => Opcode::Read,
            Self::Atomic(_, Atomic::FetchAdd(_)) => Opcode::FetchAdd,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => Opcode::CompareSwap,
        }
    }
}

bitflags::bitflags! {
    /// More about a successful receive.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        /// Its sender set the solicited flag.
        const SOLICITED = 1;
        /// It holds a send with immediate. Its opcode is `Receive`, and its value the immediate.
        const IMMEDIATE = 2;
    }
}

/// The end of a request. Each queue completes in posting order, but for a shared receive queue,
/// which does so per queue pair. Any failure ends the connection and flushes what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// As posted.
    pub id: u64,
    /// An atomic's old value; an immediate's four bytes, read as little-endian; or for a failure,
    /// the vendor's error number.
    pub value: u64,
    /// The queue pair; 0 for a receive flushed from a shared queue.
    pub qp: u32,
    /// Bytes moved in all; 0 on failure.
    pub len: u32,
    /// What it was.
    pub opcode: Opcode,
    /// How it ended.
    pub status: Status,
    /// Empty but for receives.
    pub flags: CompletionFlags,
}
