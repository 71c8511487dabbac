//! The frames of a stream, version 2. `docs/tcp-fabric.md` describes them.
//!
//! A frame is a header and then `len` bytes of payload. This module knows only headers, and keeps
//! no state.

use mix_proto::model::{Atomic, Op, Remote, Status};

/// Bytes in the longest header.
pub const MAX_HEADER: usize = 32;
/// The most payload that one frame can carry.
pub const MAX_PAYLOAD: u32 = (1 << 24) - 1;
/// Reads and atomics that a side may have unanswered.
pub const MAX_READS: usize = 256;
/// Lent frames that a side may have out at once.
pub const MAX_LOANS: usize = 1024;
/// The most bytes of frames in a [`Frame::Train`].
pub const MAX_TRAIN: u32 = 64 << 10;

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
const SEND_IMM: u8 = 13;
const REWIND: u8 = 14;
const TRAIN: u8 = 15;

const KIND: u8 = 0x0f;
const QUIET: u8 = 0x10;
const TOTAL: u8 = 0x20;
const LENT: u8 = 0x40;
// The last flag's meaning depends on the kind.
const SOLICITED: u8 = 0x80;
const ASK: u8 = 0x80;
const REWOUND: u8 = 0x80;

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

/// What the first frame of a request says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// What to do.
    pub op: Op,
    /// Bytes in the whole message, or to be read.
    pub total: u32,
    /// Its acknowledgement may wait for other traffic.
    pub quiet: bool,
    /// The verbs flag, for a message that uses a receive.
    pub solicited: bool,
}

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Begins a request.
    Request(Request),
    /// Continues the send or write that has begun.
    More,
    /// Data for the oldest request, a read. The frame that fills it completes it.
    Response,
    /// Completes the oldest request, an atomic, with the old value.
    Found(u64),
    /// An acknowledgement.
    Ack(Ack),
    /// Asks for more credits, and for the acknowledgement of quiet requests.
    Want {
        /// How many.
        count: u32,
        /// It answers a [`Frame::Rewind`]: the requests that follow count again.
        rewound: bool,
    },
    /// The oldest request found no receive. It and all that follow were dropped, and all credits
    /// and wishes are cancelled.
    Rewind,
    /// The last frame. Unless it is a success, the status belongs to the oldest request.
    Close(Status),
    /// Its payload is whole frames, without their lent payloads. Those follow it, in order.
    Train,
}

impl Frame {
    /// Whether it is of a kind that carries data, even if this one has none.
    #[inline]
    pub fn may_have_payload(&self) -> bool {
        match self {
            Self::Request(request) => !matches!(request.op, Op::Read(_) | Op::Atomic(..)),
            Self::More | Self::Response | Self::Train => true,
            _ => false,
        }
    }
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

/// A write in one frame, with its payload. Millions a second come as that, ring entries too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct WholeWrite<'a> {
    pub remote: Remote,
    pub immediate: Option<[u8; 4]>,
    pub quiet: bool,
    pub payload: &'a [u8],
}

impl<'a> WholeWrite<'a> {
    /// The one that `bytes` begin with, if all of it is there, and what follows it.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let mut fields = Fields(bytes);
        let word = fields.u32()?;
        let (remote, immediate) = match word as u8 & !QUIET {
            WRITE => (fields.remote()?, None),
            WRITE_IMM => (fields.remote()?, Some(fields.array()?)),
            _ => return None,
        };
        let (payload, rest) = fields.0.split_at_checked(word as usize >> 8)?;
        Some((Self { remote, immediate, quiet: word as u8 & QUIET != 0, payload }, rest))
    }

    /// Writes its header at the start of `out`, and gives its size.
    #[inline(always)]
    pub fn write_header(&self, out: &mut [u8; MAX_HEADER]) -> usize {
        let &Self { remote, immediate, quiet, payload } = self;
        let op = immediate.map_or(Op::Write(remote), |data| Op::WriteImm(remote, data));
        let len = payload.len() as u32;
        let frame = Frame::Request(Request { op, total: len, quiet, solicited: false });
        Header { frame, len, lent: false }.write(out)
    }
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
            SEND_IMM => Op::SendImm(self.array()?),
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
            WANT => return Some(Frame::Want { count: self.u32()?, rewound: first & REWOUND != 0 }),
            REWIND => return Some(Frame::Rewind),
            TRAIN => return Some(Frame::Train),
            _ => return Some(Frame::Close(Status(self.array::<1>()?[0]))),
        };
        let total = if first & TOTAL != 0 { self.u32()? } else { len };
        let (quiet, solicited) = (first & QUIET != 0, first & SOLICITED != 0);
        Some(Frame::Request(Request { op, total, quiet, solicited }))
    }
}

/// Appends little-endian fields to the first word of a header.
struct FieldWriter<'a> {
    out: &'a mut [u8; MAX_HEADER],
    len: usize,
}

impl FieldWriter<'_> {
    #[inline(always)]
    fn array<const N: usize>(&mut self, field: [u8; N]) -> &mut Self {
        self.out[self.len..][..N].copy_from_slice(&field);
        self.len += N;
        self
    }

    #[inline(always)]
    fn u32(&mut self, field: u32) -> &mut Self {
        self.array(field.to_le_bytes())
    }

    #[inline(always)]
    fn u64(&mut self, field: u64) -> &mut Self {
        self.array(field.to_le_bytes())
    }

    #[inline(always)]
    fn remote(&mut self, remote: Remote) -> &mut Self {
        self.u32(remote.key).u64(remote.addr)
    }

    /// Writes an operation's fields, and returns its kind.
    #[inline(always)]
    fn op(&mut self, op: Op) -> u8 {
        let (kind, _) = match op {
            Op::Send => (SEND, self),
            Op::SendImm(immediate) => (SEND_IMM, self.array(immediate)),
            Op::Write(remote) => (WRITE, self.remote(remote)),
            Op::WriteImm(remote, immediate) => (WRITE_IMM, self.remote(remote).array(immediate)),
            Op::Read(remote) => (READ, self.remote(remote)),
            Op::Atomic(remote, Atomic::FetchAdd(add)) => (FETCH_ADD, self.remote(remote).u64(add)),
            Op::Atomic(remote, Atomic::CompareSwap { expected, new }) => {
                (COMPARE_SWAP, self.remote(remote).u64(expected).u64(new))
            }
        };
        kind
    }

    /// Writes the fields of a frame with `len` bytes of payload, and returns its kind and flags.
    #[inline(always)]
    fn frame(&mut self, frame: Frame, len: u32) -> u8 {
        let (first, _) = match frame {
            Frame::Request(Request { op, total, quiet, solicited }) => {
                let first = self.op(op) | flag(quiet, QUIET) | flag(solicited, SOLICITED);
                if total == len { (first, self) } else { (first | TOTAL, self.u32(total)) }
            }
            Frame::More => (MORE, self),
            Frame::Response => (RESPONSE, self),
            Frame::Found(value) => (FOUND, self.u64(value)),
            Frame::Ack(Ack { done, credits, returned, ask }) => {
                (ACK | flag(ask, ASK), self.u32(done).u32(credits).u32(returned))
            }
            Frame::Want { count, rewound } => (WANT | flag(rewound, REWOUND), self.u32(count)),
            Frame::Rewind => (REWIND, self),
            Frame::Train => (TRAIN, self),
            Frame::Close(status) => (CLOSE, self.array([status.0])),
        };
        first
    }
}

#[inline(always)]
fn flag(set: bool, flag: u8) -> u8 {
    if set { flag } else { 0 }
}

#[inline(always)]
fn check(first: u8, len: u32) -> Result<(), BadFrame> {
    let (flags, has_payload) = match first & KIND {
        SEND | SEND_IMM | WRITE_IMM => (QUIET | TOTAL | LENT | SOLICITED, true),
        WRITE => (QUIET | TOTAL | LENT, true),
        MORE | RESPONSE => (LENT, true),
        TRAIN if len > MAX_TRAIN => return Err(BadFrame("a train that is too long")),
        TRAIN => (0, true),
        READ => (TOTAL, false),
        ACK => (ASK, false),
        WANT => (REWOUND, false),
        FETCH_ADD | COMPARE_SWAP | FOUND | REWIND | CLOSE => (0, false),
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
        if matches!(frame, Frame::Request(request) if request.total < len) {
            return Err(BadFrame("a frame that is longer than its message"));
        }
        Ok(Some((Self { frame, len, lent: first & LENT != 0 }, bytes.len() - fields.0.len())))
    }

    /// Writes the header at the start of `out`, and gives its size.
    #[inline(always)]
    pub fn write(&self, out: &mut [u8; MAX_HEADER]) -> usize {
        debug_assert!(self.len <= MAX_PAYLOAD);
        let mut fields = FieldWriter { out, len: 4 };
        let first = fields.frame(self.frame, self.len) | flag(self.lent, LENT);
        fields.out[..4].copy_from_slice(&(u32::from(first) | self.len << 8).to_le_bytes());
        fields.len
    }

    /// Appends the header to `out`.
    pub fn put(&self, out: &mut Vec<u8>) {
        let mut bytes = [0; MAX_HEADER];
        let size = self.write(&mut bytes);
        out.extend_from_slice(&bytes[..size]);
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
    fn version_2_is_these_bytes() {
        let remote = Remote { key: 0x0403_0201, addr: 0x11 };
        let request =
            |op, total, quiet| Frame::Request(Request { op, total, quiet, solicited: false });
        let solicited =
            Request { op: Op::SendImm(*b"abcd"), total: 1, quiet: false, solicited: true };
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
            (Frame::Want { count: 4, rewound: false }, 0, false, "0b00000004000000".into()),
            (Frame::Want { count: 4, rewound: true }, 0, false, "8b00000004000000".into()),
            (Frame::Request(solicited), 1, false, "8d01000061626364".into()),
            (Frame::Rewind, 0, false, "0e000000".into()),
            (Frame::Close(Status::REMOTE_ACCESS), 0, false, "0c0000000a".into()),
            (Frame::Train, 32, false, "0f200000".into()),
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
    fn the_short_way_of_a_whole_write_has_the_same_bytes() {
        let (remote, mut out) = (Remote { key: 1 << 30, addr: 1 << 60 }, [0; MAX_HEADER]);
        let kinds = [(Op::Write(remote), None), (Op::WriteImm(remote, *b"data"), Some(*b"data"))];
        for ((op, immediate), quiet) in kinds.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let request = Request { op, total: 3, quiet, solicited: false };
            let mut header = Header { frame: Frame::Request(request), len: 3, lent: false };
            let write = WholeWrite { remote, immediate, quiet, payload: b"abc" };
            let size = write.write_header(&mut out);
            assert_eq!(out[..size], bytes_of(header));
            let stream = [&out[..size], b"abcd"].concat();
            assert_eq!(WholeWrite::parse(&stream), Some((write, &b"d"[..])));
            assert_eq!(WholeWrite::parse(&stream[..size + 2]), None);
            header.lent = true;
            assert_eq!(WholeWrite::parse(&[&bytes_of(header)[..], b"abc"].concat()), None);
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
        assert_eq!(kinds.len(), usize::from(TRAIN));
    }
}
