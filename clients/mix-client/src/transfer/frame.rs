//! The frames of the control stream.
//!
//! Each has three little-endian words, then a body: its kind and the body's length in the low and
//! high half of the first, and two arguments.

use super::error::{Error, Result};
use crate::MemoryKind;

/// The longest message that is copied, and sent without waiting for the peer to receive it.
pub const MAX_SHORT: usize = 128 << 10;
/// The longest label of a message.
pub const MAX_LABEL: usize = 64 << 10;
/// The longest notice.
pub const MAX_NOTICE: usize = 64 << 10;

const HEADER: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    /// A short message. The body is its label, and then its `len` bytes.
    Message { id: u64, len: u64 },
    /// A long one waits in this kind of memory. The body is its label. Exactly one `Ready` or `Refuse` answers it.
    Offer { id: u64, len: u64, kind: MemoryKind },
    /// Receives are posted on the connection for this kind of memory.
    Ready { id: u64, kind: MemoryKind },
    /// The body says why; it is empty if the receiver closes, or the offer was withdrawn.
    Refuse { id: u64 },
    /// The sender takes an offer back. If `Ready` crosses this, it sends empty chunks.
    Withdraw { id: u64 },
    /// Follows the last chunk, and only with it does a long message count. It is not `intact` if
    /// its sender gave up, and so may have changed the memory while that was being read.
    Done { id: u64, intact: bool },
    /// The body is the notice.
    Notice,
    /// Gives back room, in the unit of [`cost`].
    Credit { messages: u64, notices: u64 },
    /// The last frame of a side that closes in order.
    Bye,
}

/// What holding a frame with so long a body counts against a window.
pub(super) fn cost(body: usize) -> u64 {
    body as u64 + 256
}

/// The [`cost`] of an encoded frame.
pub(super) fn cost_of(frame: &[u8]) -> u64 {
    cost(frame.len() - HEADER)
}

impl Header {
    /// The frame whose body is `body`, and then `room` bytes for the caller to fill.
    pub fn encode(self, body: &[u8], room: usize) -> Vec<u8> {
        let (kind, a, b) = match self {
            Self::Message { id, len } => (1, id, len),
            Self::Offer { id, len, kind: MemoryKind::Ordinary } => (2, id, len),
            Self::Offer { id, len, kind: MemoryKind::Shared } => (10, id, len),
            Self::Ready { id, kind } => (3, id, (kind == MemoryKind::Shared).into()),
            Self::Refuse { id } => (4, id, 0),
            Self::Withdraw { id } => (5, id, 0),
            Self::Notice => (6, 0, 0),
            Self::Credit { messages, notices } => (7, messages, notices),
            Self::Bye => (8, 0, 0),
            Self::Done { id, intact } => (9, id, intact.into()),
        };
        let len = body.len() + room;
        let mut frame = vec![0; HEADER + len];
        let words = [kind | (len as u64) << 32, a, b].map(u64::to_le_bytes);
        frame[..HEADER].copy_from_slice(words.as_flattened());
        frame[HEADER..][..body.len()].copy_from_slice(body);
        frame
    }

    /// Also gives the body's length, which it has bounded.
    fn decode(bytes: &[u8]) -> Result<(Self, usize)> {
        let [first, a, b] = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        let (header, least, slack) = match (first as u32, b) {
            (1, len) if len <= MAX_SHORT as u64 => (Self::Message { id: a, len }, len, MAX_LABEL),
            (code @ (2 | 10), len) if len > MAX_SHORT as u64 => {
                let kind = if code == 2 { MemoryKind::Ordinary } else { MemoryKind::Shared };
                (Self::Offer { id: a, len, kind }, 0, MAX_LABEL)
            }
            (3, 0) => (Self::Ready { id: a, kind: MemoryKind::Ordinary }, 0, 0),
            (3, 1) => (Self::Ready { id: a, kind: MemoryKind::Shared }, 0, 0),
            (4, _) => (Self::Refuse { id: a }, 0, MAX_LABEL),
            (5, _) => (Self::Withdraw { id: a }, 0, 0),
            (6, _) => (Self::Notice, 0, MAX_NOTICE),
            (7, _) => (Self::Credit { messages: a, notices: b }, 0, 0),
            (8, _) => (Self::Bye, 0, 0),
            (9, 0..=1) => (Self::Done { id: a, intact: b == 1 }, 0, 0),
            _ => return Err(Error::Protocol("a frame is of no known kind")),
        };
        let len = first >> 32;
        if !(least..=least + slack as u64).contains(&len) {
            return Err(Error::Protocol("a frame has a length that its kind cannot have"));
        }
        Ok((header, len as usize))
    }
}

/// Puts frames together from bytes that arrive cut anywhere.
#[derive(Default)]
pub(super) struct Assembler {
    header: Option<Header>,
    /// The body if there is a header, otherwise the header; `filled` bytes of it have come.
    part: Vec<u8>,
    filled: usize,
}

impl Assembler {
    /// Where the next bytes go. It is never empty.
    pub fn room(&mut self) -> &mut [u8] {
        if self.header.is_none() {
            self.part.resize(HEADER, 0);
        }
        &mut self.part[self.filled..]
    }

    /// Counts `len` bytes of that room as filled.
    pub fn advance(&mut self, len: usize) -> Result<Option<(Header, Vec<u8>)>> {
        self.filled += len;
        if self.header.is_none() && self.filled == HEADER {
            let (header, len) = Header::decode(&self.part)?;
            *self = Self { header: Some(header), part: vec![0; len], filled: 0 };
        }
        let Some(header) = self.header.filter(|_| self.filled == self.part.len()) else {
            return Ok(None);
        };
        Ok(Some((header, std::mem::take(self).part)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble(mut bytes: &[u8], step: usize) -> Result<Vec<(Header, Vec<u8>)>> {
        let (mut assembler, mut frames) = (Assembler::default(), Vec::new());
        while !bytes.is_empty() {
            let room = assembler.room();
            let len = room.len().min(step).min(bytes.len());
            room[..len].copy_from_slice(&bytes[..len]);
            bytes = &bytes[len..];
            frames.extend(assembler.advance(len)?);
        }
        Ok(frames)
    }

    #[test]
    fn frames_come_out_as_they_went_in_however_they_are_cut() {
        let frames = [
            (Header::Message { id: 1, len: 2 }, &b"label.."[..]),
            (Header::Offer { id: 2, len: 1 << 40, kind: MemoryKind::Shared }, b"label"),
            (Header::Ready { id: 3, kind: MemoryKind::Shared }, b""),
            (Header::Ready { id: 4, kind: MemoryKind::Ordinary }, b""),
            (Header::Refuse { id: 5 }, b"why"),
            (Header::Withdraw { id: 6 }, b""),
            (Header::Notice, b""),
            (Header::Credit { messages: 7, notices: 8 }, b""),
            (Header::Done { id: 9, intact: true }, b""),
            (Header::Done { id: 9, intact: false }, b""),
            (Header::Bye, b""),
        ]
        .map(|(header, body)| (header, body.to_vec()));
        let bytes: Vec<_> =
            frames.iter().flat_map(|(header, body)| header.encode(body, 0)).collect();
        for step in [1, 5, 24, 1000] {
            assert_eq!(assemble(&bytes, step).unwrap(), frames, "{step}");
        }
    }

    #[test]
    fn a_header_that_lies_is_refused_before_anything_is_allocated() {
        let short = MAX_SHORT as u64;
        for words in [
            [0, 0, 0],
            [10, 0, 0],
            [1 | u64::MAX << 32, 0, 0],
            [1 | 3 << 32, 0, 4],
            [1 | (short + 1) << 32, 0, short + 1],
            [2, 0, 0],
            [3, 0, 2],
            [6 | (MAX_NOTICE as u64 + 1) << 32, 0, 0],
            [8 | 1 << 32, 0, 0],
        ] {
            let outcome = assemble(words.map(u64::to_le_bytes).as_flattened(), 24);
            assert!(matches!(outcome, Err(Error::Protocol(_))), "{words:?}");
        }
    }
}
