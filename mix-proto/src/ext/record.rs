//! Records of the submission, job and result rings. A record's first word holds its length in
//! words (bits 0 to 15), its type (16 to 23), flags (24 to 31) and an argument (32 to 63).

use zerocopy::IntoBytes;

use super::wire::{Malformed, Parsed};
use crate::model::{
    Atomic, CopyJob, CopyKind, Data, Datagram, MAX_CARRIED, MAX_DATAGRAM, MAX_SEGMENTS, Op, Post,
    Receive, ReceiveQueue, Remote, Segment,
};
use crate::{Gid, QpAddr};

/// The longest record of the submission ring.
pub const MAX_SUBMISSION_WORDS: usize = carrying_words(MAX_CARRIED);
/// The longest record of a datagram, in either ring.
pub const MAX_DATAGRAM_WORDS: usize = 5 + MAX_DATAGRAM / 8;
/// The length of a copy job.
pub const JOB_WORDS: usize = 5;

const SEND: u8 = 1;
const WRITE: u8 = 2;
const WRITE_IMM: u8 = 3;
const READ: u8 = 4;
const FETCH_ADD: u8 = 5;
const COMPARE_SWAP: u8 = 6;
const RECEIVE: u8 = 7;
const RECEIVE_SHARED: u8 = 8;
const SEND_IMM: u8 = 9;
pub(super) const DATAGRAM: u8 = 10;

const SIGNALED: u8 = 1;
const FENCE: u8 = 2;
const SOLICITED: u8 = 4;
const INLINE: u8 = 8;
/// Of a datagram.
const IMMEDIATE: u8 = 16;

const FETCH: u8 = 1;
const PLACE: u8 = 2;
const PLACE_LAST: u8 = 3;
const RESULT: u8 = 1;

/// The length of a request or datagram that carries `bytes`.
pub const fn carrying_words(bytes: usize) -> usize {
    5 + bytes.div_ceil(8)
}

/// The length of the record that begins with `first`.
#[inline]
pub fn record_words(first: u64) -> usize {
    usize::from(first as u16)
}

#[inline]
pub(super) fn first_word(words: usize, kind: u8, flags: u8, argument: u32) -> u64 {
    pair(words as u32 | u32::from(kind) << 16 | u32::from(flags) << 24, argument)
}

/// A first word's type, flags and argument.
#[inline]
pub(super) fn split_first(first: u64) -> (u8, u8, u32) {
    ((first >> 16) as u8, (first >> 24) as u8, (first >> 32) as u32)
}

#[inline]
pub(super) fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline]
fn put_segments(segments: &[Segment], out: &mut [u64]) -> usize {
    for (segment, words) in segments.iter().zip(out.as_chunks_mut().0) {
        *words = [pair(segment.region, segment.len), segment.offset];
    }
    2 * segments.len()
}

/// An atomic's type and operands.
#[inline]
fn split_atomic(atomic: Atomic) -> (u8, u64, u64) {
    match atomic {
        Atomic::FetchAdd(add) => (FETCH_ADD, add, 0),
        Atomic::CompareSwap { expected, new } => (COMPARE_SWAP, expected, new),
    }
}

#[inline]
fn join_atomic(kind: u8, first: u64, new: u64) -> Atomic {
    match kind {
        FETCH_ADD => Atomic::FetchAdd(first),
        _ => Atomic::CompareSwap { expected: first, new },
    }
}

/// Writes the first four words of a request's record, and returns its length.
#[inline(always)]
fn put_header(post: &Post<'_>, words: usize, inline: bool, out: &mut [u64]) -> usize {
    let flags = (u8::from(inline) * INLINE)
        | (u8::from(post.signaled) * SIGNALED)
        | (u8::from(post.fence) * FENCE)
        | (u8::from(post.solicited) * SOLICITED);
    let (kind, remote, immediate) = match post.op {
        Op::Send => (SEND, Remote::default(), 0),
        Op::SendImm(bytes) => (SEND_IMM, Remote::default(), u32::from_le_bytes(bytes)),
        Op::Write(remote) => (WRITE, remote, 0),
        Op::WriteImm(remote, bytes) => (WRITE_IMM, remote, u32::from_le_bytes(bytes)),
        Op::Read(remote) => (READ, remote, 0),
        Op::Atomic(remote, atomic) => (split_atomic(atomic).0, remote, 0),
    };
    let first = first_word(words, kind, flags, post.qp);
    out[..4].copy_from_slice(&[first, post.id, remote.addr, pair(remote.key, immediate)]);
    words
}

/// Writes the record of `post`, whose data is within the model's limits, and returns its length.
#[inline(always)]
pub fn encode_post(post: &Post<'_>, out: &mut [u64]) -> usize {
    let words = match (post.op, post.data) {
        (Op::Atomic(_, atomic), data) => {
            (_, out[4], out[5]) = split_atomic(atomic);
            match data {
                Data::Segments(segments) => 6 + put_segments(segments, &mut out[6..]),
                Data::Inline(_) => 6,
            }
        }
        (_, Data::Segments(segments)) => 4 + put_segments(segments, &mut out[4..]),
        (_, Data::Inline(bytes)) => {
            let (words, room) = encode_carrying(post, bytes.len(), out);
            room.copy_from_slice(bytes);
            return words;
        }
    };
    put_header(post, words, false, out)
}

/// The same for a send or write that carries `len` bytes in place of its data. Also returns where
/// the caller is to put them.
#[inline(always)]
pub fn encode_carrying<'a>(
    post: &Post<'_>,
    len: usize,
    out: &'a mut [u64],
) -> (usize, &'a mut [u8]) {
    let words = put_header(post, carrying_words(len), true, out);
    // The padding. With no bytes that is the word of the count, so it comes first.
    out[words - 1] = 0;
    out[4] = len as u64;
    (words, &mut out[5..].as_mut_bytes()[..len])
}

/// The same for a receive.
#[inline]
pub fn encode_receive(receive: &Receive<'_>, out: &mut [u64]) -> usize {
    let words = 2 + put_segments(receive.segments, &mut out[2..]);
    out[0] = match receive.queue {
        ReceiveQueue::Qp(qp) => first_word(words, RECEIVE, 0, qp),
        ReceiveQueue::Shared(srq) => first_word(words, RECEIVE_SHARED, 0, srq),
    };
    out[1] = receive.id;
    words
}

/// Writes the record of a datagram, the same in both rings, and returns its length. `out` has room
/// for [`MAX_DATAGRAM_WORDS`].
pub fn encode_datagram(datagram: &Datagram<'_>, out: &mut [u64]) -> usize {
    let &Datagram { qp, peer, qkey, immediate, solicited, bytes } = datagram;
    let words = carrying_words(bytes.len());
    let flags = (u8::from(solicited) * SOLICITED) | (u8::from(immediate.is_some()) * IMMEDIATE);
    out[words - 1] = 0;
    out[0] = first_word(words, DATAGRAM, flags, qp);
    out[1] = pair(peer.qpn, u32::from(peer.lid) | (bytes.len() as u32) << 16);
    out[2] = pair(qkey, immediate.map_or(0, u32::from_le_bytes));
    out[3..5].as_mut_bytes().copy_from_slice(&peer.gid.0);
    out[5..].as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    words
}

/// Reads that record.
pub fn decode_datagram(record: &[u64]) -> Parsed<Datagram<'_>> {
    const BAD: Malformed = Malformed("a datagram has a bad length");
    let &[first, peer, keys, high, low, ref rest @ ..] = record else { return Err(BAD) };
    let (_, flags, qp) = split_first(first);
    let len = Some((peer >> 48) as usize).filter(|len| *len <= MAX_DATAGRAM).ok_or(BAD)?;
    let gid = Gid(zerocopy::transmute!([high, low]));
    Ok(Datagram {
        qp,
        peer: QpAddr { lid: (peer >> 32) as u16, gid, qpn: peer as u32 },
        qkey: keys as u32,
        immediate: (flags & IMMEDIATE != 0).then_some(((keys >> 32) as u32).to_le_bytes()),
        solicited: flags & SOLICITED != 0,
        bytes: rest.as_bytes().get(..len).ok_or(BAD)?,
    })
}

/// Where a decoded submission keeps its segments.
pub type Scratch = [Segment; MAX_SEGMENTS];

/// A record of the submission ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Submission<'a> {
    Post(Post<'a>),
    Receive(Receive<'a>),
    Datagram(Datagram<'a>),
}

#[inline]
fn get_segments<'a>(words: &[u64], scratch: &'a mut Scratch) -> Parsed<&'a [Segment]> {
    let (pairs, odd) = words.as_chunks();
    if pairs.len() > MAX_SEGMENTS || !odd.is_empty() {
        return Err(Malformed("a request has a bad list of segments"));
    }
    for (segment, &[both, offset]) in scratch.iter_mut().zip(pairs) {
        *segment = Segment { region: both as u32, len: (both >> 32) as u32, offset };
    }
    Ok(&scratch[..pairs.len()])
}

impl<'a> Submission<'a> {
    /// Reads a private copy of one whole record.
    #[inline]
    pub fn decode(record: &'a [u64], scratch: &'a mut Scratch) -> Parsed<Self> {
        const SHORT: Malformed = Malformed("a request in the ring is too short");
        let &[first, id, ref rest @ ..] = record else { return Err(SHORT) };
        let (kind, flags, qp) = split_first(first);
        if kind == DATAGRAM {
            return decode_datagram(record).map(Self::Datagram);
        }
        if let RECEIVE | RECEIVE_SHARED = kind {
            let queue =
                if kind == RECEIVE { ReceiveQueue::Qp(qp) } else { ReceiveQueue::Shared(qp) };
            return Ok(Self::Receive(Receive {
                queue,
                id,
                segments: get_segments(rest, scratch)?,
            }));
        }
        let &[addr, both, ref rest @ ..] = rest else { return Err(SHORT) };
        let remote = Remote { addr, key: both as u32 };
        let op = match (kind, rest) {
            _ if flags >= 2 * INLINE => return Err(Malformed("a request has unknown flags")),
            (SEND, _) => Op::Send,
            (SEND_IMM, _) => Op::SendImm(((both >> 32) as u32).to_le_bytes()),
            (WRITE, _) => Op::Write(remote),
            (WRITE_IMM, _) => Op::WriteImm(remote, ((both >> 32) as u32).to_le_bytes()),
            (READ, _) if flags & INLINE == 0 => Op::Read(remote),
            (FETCH_ADD | COMPARE_SWAP, &[a, b, ..]) => Op::Atomic(remote, join_atomic(kind, a, b)),
            _ => return Err(Malformed("a request in the ring is of no known type and shape")),
        };
        let data = match (op, rest) {
            (Op::Atomic(..), _) => Data::Segments(get_segments(&rest[2..], scratch)?),
            _ if flags & INLINE == 0 => Data::Segments(get_segments(rest, scratch)?),
            (_, [len, bytes @ ..]) if *len <= MAX_CARRIED.min(8 * bytes.len()) as u64 => {
                Data::Inline(&bytes.as_bytes()[..*len as usize])
            }
            _ => return Err(Malformed("a request has a bad inline length")),
        };
        let (signaled, fence) = (flags & SIGNALED != 0, flags & FENCE != 0);
        let solicited = flags & SOLICITED != 0;
        Ok(Self::Post(Post { qp, id, op, data, signaled, fence, solicited }))
    }
}

/// The record of a copy job.
#[inline]
pub fn encode_job(job: &CopyJob) -> [u64; JOB_WORDS] {
    let (kind, a, b) = match job.kind {
        CopyKind::Fetch => (FETCH, 0, 0),
        CopyKind::Place => (PLACE, 0, 0),
        CopyKind::PlaceLast => (PLACE_LAST, 0, 0),
        CopyKind::Atomic(atomic) => split_atomic(atomic),
    };
    [first_word(JOB_WORDS, kind, 0, job.len), job.window, job.staging, a, b]
}

/// Reads a copy job; `None` for one of a later version.
#[inline]
pub fn decode_job(record: &[u64]) -> Option<CopyJob> {
    let &[first, window, staging, a, b, ..] = record else { return None };
    let (kind, _, len) = split_first(first);
    let kind = match kind {
        FETCH => CopyKind::Fetch,
        PLACE => CopyKind::Place,
        PLACE_LAST => CopyKind::PlaceLast,
        FETCH_ADD | COMPARE_SWAP => CopyKind::Atomic(join_atomic(kind, a, b)),
        _ => return None,
    };
    Some(CopyJob { kind, window, staging, len })
}

/// The one-word record that answers the oldest unanswered job, with an error number if it failed.
#[inline]
pub fn encode_result(result: Result<(), i32>) -> u64 {
    first_word(1, RESULT, 0, result.err().unwrap_or(0) as u32)
}

/// Reads a job's result.
#[inline]
pub fn decode_result(word: u64) -> Parsed<Result<(), i32>> {
    match split_first(word) {
        (RESULT, 0, 0) => Ok(Ok(())),
        (RESULT, 0, errno) => Ok(Err(errno as i32)),
        _ => Err(Malformed("a copy's result is of no known type")),
    }
}
