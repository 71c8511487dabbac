//! Posting work requests.

pub mod batch;

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use mix_client::Remote;
use mix_client::raw::{
    Atomic, Client, Data, Destination, MAX_SEGMENTS, Op, Post, Receive, ReceiveQueue, Segment,
};
use mix_proto::QpAddr;
use verbs_sys::*;

use crate::address::AddressHandle;
use crate::context::Context;
use crate::export::{INVALID, Result, array, number, require};
use crate::qp::Qp;
use crate::query::MAX_INLINE;
use crate::srq::Srq;

/// UCX 1.22 flushes a connection by reading 8 bytes from here, though that is its own mark for "no
/// key", and ignores the data. A read of nothing waits for earlier requests just as well.
const UCX_FLUSH: Remote = Remote { addr: 0, key: 0xff };

/// Shows the daemon a chain of requests at once, however its posting ends.
struct Publish<'a>(&'a Client);

impl Drop for Publish<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.publish();
    }
}

#[inline]
fn segments(client: &Client, list: &[ibv_sge]) -> ArrayVec<Segment, MAX_SEGMENTS> {
    // An empty one needs no valid key.
    let list = list.iter().filter(|sge| sge.length > 0);
    list.map(|sge| client.segment(sge.lkey, sge.addr, sge.length)).collect()
}

#[inline]
fn operation(request: &ibv_send_wr) -> Result<Op> {
    // SAFETY: both views are plain numbers. The opcode says which has a meaning.
    let (rdma, atomic) = unsafe { (request.wr.rdma, request.wr.atomic) };
    let remote = Remote { addr: rdma.remote_addr, key: rdma.rkey };
    let word = Remote { addr: atomic.remote_addr, key: atomic.rkey };
    let immediate = request.imm_data.to_ne_bytes();
    Ok(match request.opcode {
        IBV_WR_SEND => Op::Send,
        IBV_WR_SEND_WITH_IMM => Op::SendImm(immediate),
        IBV_WR_RDMA_WRITE => Op::Write(remote),
        IBV_WR_RDMA_WRITE_WITH_IMM => Op::WriteImm(remote, immediate),
        IBV_WR_RDMA_READ => Op::Read(remote),
        IBV_WR_ATOMIC_FETCH_AND_ADD => Op::Atomic(word, Atomic::FetchAdd(atomic.compare_add)),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Op::Atomic(word, Atomic::CompareSwap { expected: atomic.compare_add, new: atomic.swap })
        }
        _ => return Err(INVALID),
    })
}

/// Checks what can be checked of a request before it is posted. Returns its length too.
#[inline]
fn check(qp: &Qp, request: &ibv_send_wr, list: &[ibv_sge]) -> Result<(Op, u64)> {
    require(matches!(qp.state.load(Relaxed), IBV_QPS_RTS | IBV_QPS_ERR))?;
    let (op, len) = (operation(request)?, list.iter().map(|sge| u64::from(sge.length)).sum());
    require(match op {
        // SAFETY: the view is a pointer and numbers.
        Op::Send | Op::SendImm(_) => !qp.is_datagram() || !unsafe { request.wr.ud.ah }.is_null(),
        _ if qp.is_datagram() => false,
        Op::Atomic(word, _) => len >= 8 && word.addr.is_multiple_of(8),
        _ => true,
    })?;
    require(!is_inline(request, op) || len <= qp.cap.max_inline_data.into())?;
    Ok((op, len))
}

/// The flag means nothing where data comes back.
#[inline]
fn is_inline(request: &ibv_send_wr, op: Op) -> bool {
    request.send_flags & IBV_SEND_INLINE != 0 && !matches!(op, Op::Read(_) | Op::Atomic(..))
}

/// # Safety
/// The request's address handle and inline data are valid, and `list` fits the queue pair.
#[inline]
unsafe fn send_one(qp: &Qp, request: &ibv_send_wr, list: &[ibv_sge]) -> Result<()> {
    let ((op, len), context) = (check(qp, request, list)?, qp.context());
    let (mut gathered, mut named);
    let data = if is_inline(request, op) {
        // SAFETY: as the caller promises.
        let bytes = |sge: &ibv_sge| unsafe {
            array(std::ptr::with_exposed_provenance::<u8>(sge.addr as usize), sge.length as usize)
        };
        Data::Inline(if let [only] = list {
            bytes(only)
        } else {
            gathered = ArrayVec::<u8, MAX_INLINE>::new();
            for sge in list {
                gathered.try_extend_from_slice(bytes(sge)).map_err(|_| INVALID)?;
            }
            &gathered
        })
    } else {
        named = segments(&context.client, list);
        if let (Op::Atomic(..), Some(first)) = (op, named.first_mut()) {
            first.len = first.len.min(8);
            named.truncate(1);
        }
        if op == Op::Read(UCX_FLUSH) && len == 8 {
            named.clear();
        }
        Data::Segments(&named)
    };
    let has = |flag| request.send_flags & flag != 0;
    let post = Post {
        qp: qp.handle(),
        id: request.wr_id,
        op,
        data,
        signaled: qp.signals_all || has(IBV_SEND_SIGNALED),
        fence: has(IBV_SEND_FENCE),
        solicited: has(IBV_SEND_SOLICITED),
    };
    if qp.is_datagram() {
        // SAFETY: as the caller promises.
        let (to, daemon) =
            unsafe { (request.wr.ud, (*request.wr.ud.ah.cast::<AddressHandle>()).daemon) };
        let peer = QpAddr { qpn: to.remote_qpn & 0xff_ffff, ..daemon };
        context.client.post_datagram(&post, &Destination { peer, qkey: to.remote_qkey })?;
    } else {
        context.client.post_deferred(&post)?;
    }
    if let Some(traffic) = &context.traffic {
        traffic.posted.add(len);
    }
    Ok(())
}

/// Posts a chain of receives with up to `most` segments each.
///
/// # Safety
/// The pointers are as `ibv_post_recv` wants them.
#[inline]
unsafe fn receive_chain(
    client: &Client,
    queue: Result<ReceiveQueue>,
    most: u32,
    mut next: *mut ibv_recv_wr,
    failed: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as the caller promises.
    unsafe {
        let outcome = number(|| {
            let _publish = Publish(client);
            while let Some(request) = next.as_ref() {
                require(request.num_sge as u32 <= most)?;
                let segments = &segments(client, array(request.sg_list, request.num_sge as usize));
                client.post_receive_deferred(&Receive {
                    queue: queue?,
                    id: request.wr_id,
                    segments,
                })?;
                next = request.next;
            }
            Ok(())
        });
        if outcome != 0 && !failed.is_null() {
            failed.write(next);
        }
        outcome
    }
}

operations! {
    pub fn send(qp: *mut ibv_qp, mut next: *mut ibv_send_wr, failed: *mut *mut ibv_send_wr) -> c_int {
        let qp = &*qp.cast::<Qp>();
        let outcome = number(|| {
            let _publish = Publish(&qp.context().client);
            while let Some(request) = next.as_ref() {
                // Inline data is only copied, so it may be in any number of pieces.
                let inline = is_inline(request, operation(request)?) && request.num_sge >= 0;
                require(inline || request.num_sge as u32 <= qp.cap.max_send_sge)?;
                send_one(qp, request, array(request.sg_list, request.num_sge as usize))?;
                next = request.next;
            }
            Ok(())
        });
        if outcome != 0 && !failed.is_null() {
            failed.write(next);
        }
        outcome
    }

    pub fn receive(qp: *mut ibv_qp, first: *mut ibv_recv_wr, failed: *mut *mut ibv_recv_wr) -> c_int {
        let qp = &*qp.cast::<Qp>();
        let ready = qp.state.load(Relaxed) != IBV_QPS_RESET && qp.c.qp_base.srq.is_null();
        let queue = require(ready).map(|()| ReceiveQueue::Qp(qp.handle()));
        receive_chain(&qp.context().client, queue, qp.cap.max_recv_sge, first, failed)
    }

    pub fn shared_receive(srq: *mut ibv_srq, first: *mut ibv_recv_wr, failed: *mut *mut ibv_recv_wr) -> c_int {
        let srq = &*srq.cast::<Srq>();
        let (client, queue) = (&Context::of(srq.c.context).client, ReceiveQueue::Shared(srq.c.handle));
        receive_chain(client, Ok(queue), srq.attributes.max_sge, first, failed)
    }
}
