//! Requests, and the memory that they take along.

use mix_proto::model::Segments;

use super::memory::{Buffer, Slice};
use crate::Remote;
use crate::error::{Error, Result};
use crate::raw::{self, Atomic, MAX_SEGMENTS, Op};

/// The local side of a request. It is made from:
///
/// | | |
/// | --- | --- |
/// | [`Buffer`], or a `Vec` of up to 16 | owned by the library until the completion returns them |
/// | [`Slice`], or an array of up to 16 | part of a region, which the program may go on using |
/// | `&[u8]` | up to 256 bytes to send or write, copied when posted |
/// | `()` | no bytes |
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Local<'a> {
    Nothing,
    Bytes(&'a [u8]),
    Slice(Slice<'a>),
    Slices(&'a [Slice<'a>]),
    Buffer(Buffer),
    Buffers(Vec<Buffer>),
}

macro_rules! local_from {
    ($([$($generics:tt)*] $from:ty => $make:expr;)*) => {$(
        impl<'a, $($generics)*> From<$from> for Local<'a> {
            #[inline]
            fn from(from: $from) -> Self {
                $make(from)
            }
        }
    )*};
}

local_from! {
    [] () => |()| Self::Nothing;
    [] &'a [u8] => Self::Bytes;
    [const N: usize] &'a [u8; N] => Self::Bytes;
    [] Slice<'a> => Self::Slice;
    [] &'a [Slice<'a>] => Self::Slices;
    [const N: usize] &'a [Slice<'a>; N] => Self::Slices;
    [] Buffer => Self::Buffer;
    [] Vec<Buffer> => Self::Buffers;
}

/// The buffers of one request in flight: the first, and the others.
pub(super) type Loan = (Option<Buffer>, Vec<Buffer>);

impl Local<'_> {
    /// Lists its registered memory.
    #[inline(always)]
    pub(super) fn list(&self, client: &raw::Client, segments: &mut Segments) -> Result<()> {
        let mut add = |slice: Slice<'_>| {
            let too_many =
                |_| Error::invalid(format!("a request has at most {MAX_SEGMENTS} parts"));
            segments.try_push(slice.segment(client)?).map_err(too_many)
        };
        match self {
            Self::Nothing | Self::Bytes(_) => Ok(()),
            Self::Slice(slice) => add(*slice),
            Self::Slices(slices) => slices.iter().copied().try_for_each(add),
            Self::Buffer(buffer) => add(buffer.slice()),
            Self::Buffers(buffers) => buffers.iter().map(Buffer::slice).try_for_each(add),
        }
    }

    #[inline]
    pub(super) fn into_loan(self) -> Option<Loan> {
        match self {
            Self::Buffer(buffer) => Some((Some(buffer), Vec::new())),
            Self::Buffers(mut buffers) if !buffers.is_empty() => {
                Some((Some(buffers.remove(0)), buffers))
            }
            _ => None,
        }
    }
}

/// A request for a connection's send queue. Requests start and complete in the order of posting.
#[derive(Debug)]
#[must_use = "it does nothing until it is posted"]
pub struct Work<'a> {
    pub(super) op: Op,
    pub(super) local: Local<'a>,
    pub(super) id: u64,
    pub(super) signaled: bool,
    pub(super) fence: bool,
    pub(super) solicited: bool,
}

impl<'a> Work<'a> {
    #[inline]
    fn new(op: Op, local: impl Into<Local<'a>>) -> Self {
        Self { op, local: local.into(), id: 0, signaled: true, fence: false, solicited: false }
    }

    /// Sends a message into the peer's next receive, and waits for one if there is none.
    #[inline]
    pub fn send(from: impl Into<Local<'a>>) -> Self {
        Self::new(Op::Send, from)
    }

    /// The same, and the receive's completion has `immediate`, sent in network order.
    #[inline]
    pub fn send_imm(from: impl Into<Local<'a>>, immediate: u32) -> Self {
        Self::new(Op::SendImm(immediate.to_be_bytes()), from)
    }

    /// Writes the peer's memory.
    #[inline]
    pub fn write(from: impl Into<Local<'a>>, to: Remote) -> Self {
        Self::new(Op::Write(to), from)
    }

    /// The same, and completes the peer's next receive with `immediate`, sent in network order.
    #[inline]
    pub fn write_imm(from: impl Into<Local<'a>>, to: Remote, immediate: u32) -> Self {
        Self::new(Op::WriteImm(to, immediate.to_be_bytes()), from)
    }

    /// Reads the peer's memory.
    #[inline]
    pub fn read(into: impl Into<Local<'a>>, from: Remote) -> Self {
        Self::new(Op::Read(from), into)
    }

    /// Adds to 8 aligned bytes of the peer's memory. The completion has their old value.
    #[inline]
    pub fn fetch_add(at: Remote, add: u64) -> Self {
        Self::new(Op::Atomic(at, Atomic::FetchAdd(add)), ())
    }

    /// Replaces them if they hold `expected`. The completion has their old value.
    #[inline]
    pub fn compare_swap(at: Remote, expected: u64, new: u64) -> Self {
        Self::new(Op::Atomic(at, Atomic::CompareSwap { expected, new }), ())
    }

    /// Has an atomic store the old value in 8 local bytes too.
    ///
    /// # Panics
    /// If it is no atomic.
    #[inline]
    pub fn old_value_into(self, into: impl Into<Local<'a>>) -> Self {
        assert!(matches!(self.op, Op::Atomic(..)), "only an atomic has an old value");
        Self { local: into.into(), ..self }
    }

    /// Marks the completion of the receive that it uses up as solicited.
    #[inline]
    pub fn solicited(self) -> Self {
        Self { solicited: true, ..self }
    }

    /// Names it in its completion; 0 by default.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Asks for no completion on success. Ignored where a [`Buffer`] has to come back. Signal one
    /// request in every queue's depth, to have something to wait for when the queue is full.
    #[inline]
    pub fn unsignaled(self) -> Self {
        Self { signaled: false, ..self }
    }

    /// Holds it back until earlier reads and atomics have completed.
    #[inline]
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }
}

/// A request that was not posted. `?` turns it into its [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    /// Why not.
    pub error: Error,
    /// The buffers that it had.
    pub buffers: Vec<Buffer>,
}

impl Refused {
    #[cold]
    pub(super) fn new(error: Error, loan: Option<Loan>) -> Self {
        let (first, others) = loan.unwrap_or_default();
        Self { error, buffers: first.into_iter().chain(others).collect() }
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}
