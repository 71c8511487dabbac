//! Posting requests and receives.

use std::ffi::{c_int, c_void};

use mix_client::raw::{Atomic, Client, Data, Op, Post, Receive, ReceiveQueue, Segment};
use mix_client::{Destination, Remote, Result};
use mix_proto::model::Segments;

use crate::address::mpxy_address;
use crate::client::{mpxy_client, with};
use crate::edge::{self, Growable};
use crate::error::invalid;

pub const MPXY_OP_SEND: u32 = 0;
pub const MPXY_OP_WRITE: u32 = 1;
/// A write that also uses up one of the peer's receives, to deliver 32 bits.
pub const MPXY_OP_WRITE_IMM: u32 = 2;
pub const MPXY_OP_READ: u32 = 3;
/// The atomics work on 8 aligned bytes, and complete with the old value. Given one segment of 8
/// bytes, they store it there too.
pub const MPXY_OP_FETCH_ADD: u32 = 4;
pub const MPXY_OP_COMPARE_SWAP: u32 = 5;
/// A send that also delivers 32 bits. It completes as `MPXY_OP_SEND`.
pub const MPXY_OP_SEND_IMM: u32 = 6;
/// These two appear only in completions.
pub const MPXY_OP_RECEIVE: u32 = 128;
pub const MPXY_OP_RECEIVE_IMM: u32 = 129;

/// Report the request only if it fails.
pub const MPXY_UNSIGNALED: u32 = 1;
/// Start it only once earlier reads and atomics have completed.
pub const MPXY_FENCE: u32 = 2;
/// The receive that it uses up reports `MPXY_WAS_SOLICITED`.
pub const MPXY_SOLICITED: u32 = 4;

/// A piece of a region. This struct will not grow.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_segment {
    region: u32,
    len: u32,
    /// From the region's first byte.
    offset: u64,
}

/// A request for the send queue.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_work {
    size: u32,
    qp: u32,
    /// Your name for it; any value.
    id: u64,
    /// An `MPXY_OP` value.
    op: u32,
    /// `MPXY_UNSIGNALED`, `MPXY_FENCE` and `MPXY_SOLICITED`.
    flags: u32,
    /// The local memory: up to 16 segments.
    segments: *const mpxy_segment,
    /// Or for a send or write, up to 256 bytes from anywhere, which are copied at once.
    inline_data: *const c_void,
    segment_count: u32,
    inline_len: u32,
    remote_addr: u64,
    remote_key: u32,
    immediate: u32,
    /// What to add, or to swap in.
    operand: u64,
    /// What to compare with.
    expected: u64,
    /// Where a datagram goes. Its Q_Key is `remote_key`.
    destination: *const mpxy_address,
}
impl Growable for mpxy_work {
    const LEAST: usize = 80;
}

/// A buffer for one send, or the slot that one write with immediate uses up.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_receive {
    size: u32,
    /// Set one of these two.
    qp: u32,
    srq: u32,
    segment_count: u32,
    segments: *const mpxy_segment,
    /// Your name for it; any value.
    id: u64,
}
impl Growable for mpxy_receive {}

unsafe fn read_segments(at: *const mpxy_segment, count: u32, into: &mut Segments) -> Result<()> {
    if count as usize > into.capacity() {
        return Err(invalid("a request has at most 16 segments"));
    }
    // SAFETY: the caller's contract.
    for &mpxy_segment { region, len, offset } in unsafe { edge::slice(at, count as usize) }? {
        if region == 0 {
            return Err(invalid("a segment names no region"));
        }
        into.push(Segment { region, len, offset });
    }
    Ok(())
}

unsafe fn post(client: &Client, work: mpxy_work) -> Result<()> {
    let remote = Remote { addr: work.remote_addr, key: work.remote_key };
    let op = match work.op {
        MPXY_OP_SEND => Op::Send,
        MPXY_OP_SEND_IMM => Op::SendImm(work.immediate.to_le_bytes()),
        MPXY_OP_WRITE => Op::Write(remote),
        MPXY_OP_WRITE_IMM => Op::WriteImm(remote, work.immediate.to_le_bytes()),
        MPXY_OP_READ => Op::Read(remote),
        MPXY_OP_FETCH_ADD => Op::Atomic(remote, Atomic::FetchAdd(work.operand)),
        MPXY_OP_COMPARE_SWAP => {
            Op::Atomic(remote, Atomic::CompareSwap { expected: work.expected, new: work.operand })
        }
        _ => return Err(invalid("op is not one that can be posted")),
    };
    if work.flags & !(MPXY_UNSIGNALED | MPXY_FENCE | MPXY_SOLICITED) != 0 {
        return Err(invalid("unknown flags"));
    }
    let mut segments = Segments::new();
    // SAFETY: the caller's contract.
    unsafe { read_segments(work.segments, work.segment_count, &mut segments) }?;
    let data = match work.inline_len as usize {
        0 => Data::Segments(&segments),
        len if segments.is_empty() => {
            // SAFETY: the caller's contract.
            Data::Inline(unsafe { edge::slice(work.inline_data.cast(), len) }?)
        }
        _ => return Err(invalid("give segments or inline data, not both")),
    };
    let has = |flag| work.flags & flag != 0;
    let (signaled, fence, solicited) =
        (!has(MPXY_UNSIGNALED), has(MPXY_FENCE), has(MPXY_SOLICITED));
    let post = Post { qp: work.qp, id: work.id, op, data, signaled, fence, solicited };
    // SAFETY: the caller's contract.
    match unsafe { work.destination.as_ref() } {
        Some(&peer) => {
            client.post_datagram(&post, &Destination { peer: peer.into(), qkey: remote.key })
        }
        None => client.post_deferred(&post),
    }
}

unsafe fn post_receive(client: &Client, receive: mpxy_receive) -> Result<()> {
    let queue = match (receive.qp, receive.srq) {
        (qp, 0) => ReceiveQueue::Qp(qp),
        (0, srq) => ReceiveQueue::Shared(srq),
        _ => return Err(invalid("a receive is for a qp or an srq, not both")),
    };
    let mut segments = Segments::new();
    // SAFETY: the caller's contract.
    unsafe { read_segments(receive.segments, receive.segment_count, &mut segments) }?;
    client.post_receive_deferred(&Receive { queue, id: receive.id, segments: &segments })
}

/// Posts an array. All before the first bad element is posted.
unsafe fn post_all<T: Growable>(
    client: Option<&mpxy_client>,
    (array, count): (*const T, usize),
    posted: *mut usize,
    post: unsafe fn(&Client, T) -> Result<()>,
) -> c_int {
    let mut done = 0;
    let result = with(client, |client| {
        let outcome = (0..count).try_for_each(|at| {
            // SAFETY: the caller's contract covers `count` elements of the size that the first
            // states, and the pointers in them.
            unsafe {
                post(&client.raw, edge::read(array.byte_add(at * edge::stated_size(array)?))?)
            }?;
            done += 1;
            // The daemon starts on a long array while we post the rest.
            if done % 32 == 0 {
                client.raw.publish();
            }
            Ok(())
        });
        client.raw.publish();
        outcome
    });
    if !posted.is_null() {
        // SAFETY: the caller's contract.
        unsafe { posted.write(done) };
    }
    result
}

/// Posts `count` requests in order. One posted before the connection is established waits for it,
/// and one posted after its end is flushed. `posted`, which may be null, gets how many were taken,
/// also on failure. A bad range or key is reported by the completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_post(
    client: Option<&mpxy_client>,
    work: *const mpxy_work,
    count: usize,
    posted: *mut usize,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { post_all(client, (work, count), posted, post) }
}

/// Posts `count` receives likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_post_receive(
    client: Option<&mpxy_client>,
    receives: *const mpxy_receive,
    count: usize,
    posted: *mut usize,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { post_all(client, (receives, count), posted, post_receive) }
}
