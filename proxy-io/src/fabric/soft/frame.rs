//! The frames of a stream, version 1. `docs/tcp-fabric.md` describes them.
//!
//! A frame is a header and then `len` bytes of payload. This module knows only headers, and keeps
//! no state.

use mix_proto::model::{Atomic, Op, Remote, Status};

/// Bytes in the longest header.
pub const MAX_HEADER: usize = 32;
/// The most payload that one frame can carry.
pub const MAX_PAYLOAD: u32 = (1 << 24) - 1;

const SEND: u8 = 1;
const WRITE: u8 = 2;
const WRITE_IMM: u8 = 3;
const READ: u8 = 4;
const FETCH_ADD: u8 = 5;
const COMPARE_SWAP: u8 = 6;
const MORE: u8 = 7;
const RESPONSE: u8 = 8;
const FOUND: u8 = 9;
const ACK: u8 = 10;
const WANT: u8 = 11;
const CLOSE: u8 = 12;

const KIND: u8 = 0x0f;
const QUIET: u8 = 0x10;
const TOTAL: u8 = 0x20;
const LENT: u8 = 0x40;
const ASK: u8 = 0x80;

/// What a side has to tell since its last acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// Sends and writes that it has carried out.
    pub done: u32,
    /// Receives that the other side may now use up.
    pub credits: u32,
    /// Lent frames that it has finished with.
    pub returned: u32,
    /// Its receives are shared, so credits come only in answer to [`Frame::Want`].
    pub ask: bool,
}

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Frame {
    /// Begins a request.
    Request {
        /// What to do.
        op: Op,
        /// Bytes in the whole message, or to be read.
        total: u32,
        /// Its acknowledgement may wait for other traffic.
        quiet: bool,
    },
    /// Continues the send or write that has begun.
    More,
    /// Data for the oldest request, a read. The frame that fills it completes it.
    Response,
    /// Completes the oldest request, an atomic, with the old value.
    Found(u64),
    /// An acknowledgement.
    Ack(Ack),
    /// Asks for this many more credits.
    Want(u32),
    /// The last frame. Unless it is a success, the status belongs to the oldest request.
    Close(Status),
}

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What it says.
    pub frame: Frame,
    /// Bytes of payload that follow.
    pub len: u32,
    /// The payload is read from the sender's memory on its way, so the sender must be told when
    /// it has been taken.
    pub lent: bool,
}

/// Bytes that cannot begin a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadFrame(pub &'static str);

/// Takes little-endian fields off the front of a slice.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    #[inline(always)]
    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline(always)]
    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline(always)]
    fn remote(&mut self) -> Option<Remote> {
        Some(Remote { key: self.u32()?, addr: self.u64()? })
    }

    /// The fields that follow a first byte which [`check`] has passed.
    #[inline(always)]
    fn frame(&mut self, first: u8, len: u32) -> Option<Frame> {
        let op = match first & KIND {
            SEND => Op::Send,
            WRITE => Op::Write(self.remote()?),
            WRITE_IMM => Op::WriteImm(self.remote()?, self.array()?),
            READ => Op::Read(self.remote()?),
            FETCH_ADD => Op::Atomic(self.remote()?, Atomic::FetchAdd(self.u64()?)),
            COMPARE_SWAP => Op::Atomic(
                self.remote()?,
                Atomic::CompareSwap { expected: self.u64()?, new: self.u64()? },
            ),
            MORE => return Some(Frame::More),
            RESPONSE => return Some(Frame::Response),
            FOUND => return Some(Frame::Found(self.u64()?)),
            ACK => {
                let (done, credits, returned) = (self.u32()?, self.u32()?, self.u32()?);
                return Some(Frame::Ack(Ack { done, credits, returned, ask: first & ASK != 0 }));
            }
            WANT => return Some(Frame::Want(self.u32()?)),
            _ => return Some(Frame::Close(Status(self.array::<1>()?[0]))),
        };
        let total = if first & TOTAL != 0 { self.u32()? } else { len };
        Some(Frame::Request { op, total, quiet: first & QUIET != 0 })
    }
}

#[inline(always)]
fn check(first: u8, len: u32) -> Result<(), BadFrame> {
    let (flags, has_payload) = match first & KIND {
        SEND | WRITE | WRITE_IMM => (QUIET | TOTAL | LENT, true),
        MORE | RESPONSE => (LENT, true),
        READ => (TOTAL, false),
        ACK => (ASK, false),
        FETCH_ADD | COMPARE_SWAP | FOUND | WANT | CLOSE => (0, false),
        _ => return Err(BadFrame("a frame of an unknown kind")),
    };
    if first & !(KIND | flags) != 0 {
        return Err(BadFrame("a frame with a flag that its kind cannot have"));
    }
    if len != 0 && !has_payload {
        return Err(BadFrame("a payload on a frame that cannot have one"));
    }
    Ok(())
}

impl Header {
    /// The header of a frame without payload.
    pub fn bare(frame: Frame) -> Self {
        Self { frame, len: 0, lent: false }
    }

    /// Reads the header at the start of `bytes` and gives its size, or `None` if it is not all
    /// there yet. [`MAX_HEADER`] bytes are always enough.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, BadFrame> {
        let mut fields = Fields(bytes);
        let Some(word) = fields.u32() else { return Ok(None) };
        let (first, len) = (word as u8, word >> 8);
        check(first, len)?;
        let Some(frame) = fields.frame(first, len) else { return Ok(None) };
        if matches!(frame, Frame::Request { total, .. } if total < len) {
            return Err(BadFrame("a frame that is longer than its message"));
        }
        Ok(Some((Self { frame, len, lent: first & LENT != 0 }, bytes.len() - fields.0.len())))
    }

    /// Appends the header to `out`.
    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>) {
        debug_assert!(self.len <= MAX_PAYLOAD);
        let word = |first: u8| {
            let lent = if self.lent { LENT } else { 0 };
            (u32::from(first | lent) | self.len << 8).to_le_bytes()
        };
        let put_remote = |out: &mut Vec<u8>, first: u8, remote: Remote| {
            let mut bytes = [0; 16];
            bytes[..4].copy_from_slice(&word(first));
            bytes[4..8].copy_from_slice(&remote.key.to_le_bytes());
            bytes[8..].copy_from_slice(&remote.addr.to_le_bytes());
            out.extend_from_slice(&bytes);
        };
        match self.frame {
            Frame::Request { op, total, quiet } => {
                let long = if total == self.len { 0 } else { TOTAL };
                let flags = long | if quiet { QUIET } else { 0 };
                match op {
                    Op::Send | Op::SendImm(_) => out.extend(word(SEND | flags)),
                    Op::Write(remote) => put_remote(out, WRITE | flags, remote),
                    Op::WriteImm(remote, immediate) => {
                        put_remote(out, WRITE_IMM | flags, remote);
                        out.extend(immediate);
                    }
                    Op::Read(remote) => put_remote(out, READ | long, remote),
                    Op::Atomic(remote, Atomic::FetchAdd(add)) => {
                        put_remote(out, FETCH_ADD, remote);
                        out.extend(add.to_le_bytes());
                    }
                    Op::Atomic(remote, Atomic::CompareSwap { expected, new }) => {
                        put_remote(out, COMPARE_SWAP, remote);
                        out.extend(expected.to_le_bytes());
                        out.extend(new.to_le_bytes());
                    }
                }
                if long != 0 {
                    out.extend(total.to_le_bytes());
                }
            }
            Frame::More => out.extend(word(MORE)),
            Frame::Response => out.extend(word(RESPONSE)),
            Frame::Found(value) => {
                out.extend(word(FOUND));
                out.extend(value.to_le_bytes());
            }
            Frame::Ack(Ack { done, credits, returned, ask }) => {
                out.extend(word(ACK | if ask { ASK } else { 0 }));
                out.extend_from_slice(
                    [done, credits, returned].map(u32::to_le_bytes).as_flattened(),
                );
            }
            Frame::Want(count) => {
                out.extend(word(WANT));
                out.extend(count.to_le_bytes());
            }
            Frame::Close(status) => {
                out.extend(word(CLOSE));
                out.push(status.0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_of(header: Header) -> Vec<u8> {
        let mut out = Vec::new();
        header.put(&mut out);
        out
    }

    #[test]
    fn version_1_is_these_bytes() {
        let remote = Remote { key: 0x0403_0201, addr: 0x11 };
        let request = |op, total, quiet| Frame::Request { op, total, quiet };
        let swap = Atomic::CompareSwap { expected: 1, new: 2 };
        let ack = Ack { done: 1, credits: 2, returned: 3, ask: true };
        let at = "010203041100000000000000";
        let cases = [
            (request(Op::Send, 8, false), 8, false, "01080000".into()),
            (request(Op::Write(remote), 8, true), 8, false, format!("12080000{at}")),
            (
                request(Op::WriteImm(remote, *b"abcd"), 9, false),
                8,
                true,
                format!("63080000{at}6162636409000000"),
            ),
            (request(Op::Read(remote), 5, false), 0, false, format!("24000000{at}05000000")),
            (
                request(Op::Atomic(remote, Atomic::FetchAdd(7)), 0, false),
                0,
                false,
                format!("05000000{at}0700000000000000"),
            ),
            (
                request(Op::Atomic(remote, swap), 0, false),
                0,
                false,
                format!("06000000{at}01000000000000000200000000000000"),
            ),
            (Frame::More, 0x01_0203, true, "47030201".into()),
            (Frame::Response, 1, false, "08010000".into()),
            (Frame::Found(6), 0, false, "090000000600000000000000".into()),
            (Frame::Ack(ack), 0, false, "8a000000010000000200000003000000".into()),
            (Frame::Want(4), 0, false, "0b00000004000000".into()),
            (Frame::Close(Status::REMOTE_ACCESS), 0, false, "0c0000000a".into()),
        ];
        for (frame, len, lent, digits) in cases {
            let header = Header { frame, len, lent };
            let bytes = bytes_of(header);
            assert_eq!(hex::encode(&bytes), digits);
            assert_eq!(Header::parse(&bytes), Ok(Some((header, bytes.len()))));
            assert!((0..bytes.len()).all(|cut| Header::parse(&bytes[..cut]) == Ok(None)));
        }
    }

    #[test]
    fn any_bytes_are_refused_or_survive_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut kinds = std::collections::HashSet::new();
        for _ in 0..50_000 {
            let mut bytes = [0; MAX_HEADER];
            random.fill(&mut bytes);
            if random.bool() {
                bytes[1..4].fill(0);
            }
            let Ok(parsed) = Header::parse(&bytes) else { continue };
            let (header, _) = parsed.expect("the longest header fits");
            assert_eq!(Header::parse(&bytes_of(header)).unwrap().unwrap().0, header);
            kinds.insert(bytes[0] & KIND);
        }
        assert_eq!(kinds.len(), usize::from(CLOSE));
    }
}
