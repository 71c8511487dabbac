//! Posting with `ibv_wr_start` and its companions. Requests are collected until `ibv_wr_complete`.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use parking_lot::Mutex;
use verbs_sys::*;

use super::{Publish, check, send_one};
use crate::export::{Errno, Result, array, number, require};
use crate::qp::Qp;

/// Locked from `ibv_wr_start` to the end of the batch. Its vectors keep their room between batches.
#[derive(Default)]
pub struct Batch(Mutex<Collected>);

#[derive(Default)]
struct Collected {
    /// Each with its part of `segments`.
    requests: Vec<(ibv_send_wr, Range<usize>)>,
    /// The address of one with inline data is its place in `bytes`, until the batch is complete.
    segments: Vec<ibv_sge>,
    bytes: Vec<u8>,
    invalid: bool,
}

impl Collected {
    fn set_data(&mut self, list: &[ibv_sge], flags: u32) {
        let Some((request, range)) = self.requests.last_mut() else { return self.invalid = true };
        request.send_flags |= flags;
        *range = self.segments.len()..self.segments.len() + list.len();
        self.segments.extend_from_slice(list);
    }

    /// # Safety
    /// The address handles in it are valid.
    unsafe fn post(&mut self, qp: &Qp) -> Result<()> {
        require(!self.invalid)?;
        if self.requests.len() > qp.cap.max_send_wr as usize {
            return Err(Errno::ENOMEM.into());
        }
        for (request, range) in &self.requests {
            if request.send_flags & IBV_SEND_INLINE != 0 {
                self.segments[range.start].addr += self.bytes.as_ptr().expose_provenance() as u64;
            }
            require(range.len() <= qp.cap.max_send_sge as usize)?;
            check(qp, request, &self.segments[range.clone()])?;
        }
        let _publish = Publish(&qp.context().client);
        self.requests.iter().try_for_each(|(request, range)| {
            // SAFETY: as the caller promises, and the inline data is ours.
            unsafe { send_one(qp, request, &self.segments[range.clone()]) }
        })
    }
}

/// # Safety
/// The queue pair came from `ibv_qp_to_qp_ex`, and lives for `'a`.
unsafe fn lock<'a>(qp: *mut ibv_qp_ex) -> &'a Mutex<Collected> {
    // SAFETY: as the caller promises.
    let batch = unsafe { (*qp.cast::<Qp>()).batch.as_ref() };
    &batch.expect("ibv_qp_to_qp_ex gives only queue pairs that have a batch").0
}

/// # Safety
/// The same, and this thread has started a batch.
unsafe fn collected<'a>(qp: *mut ibv_qp_ex) -> &'a mut Collected {
    // SAFETY: as the caller promises.
    unsafe { &mut *lock(qp).data_ptr() }
}

fn rdma(rkey: u32, remote_addr: u64) -> ibv_send_target {
    let mut target = ibv_send_target::default();
    target.rdma = ibv_send_rdma { remote_addr, rkey };
    target
}

operations! {
    fn add(qp: *mut ibv_qp_ex, opcode: u32, wr: ibv_send_target, imm_data: u32) {
        let (wr_id, send_flags) = ((*qp).wr_id, (*qp).wr_flags & !IBV_SEND_INLINE);
        let request = ibv_send_wr { wr_id, opcode, send_flags, imm_data, wr, ..Default::default() };
        collected(qp).requests.push((request, 0..0));
    }

    fn send(qp: *mut ibv_qp_ex) {
        add(qp, IBV_WR_SEND, Default::default(), 0);
    }

    fn send_imm(qp: *mut ibv_qp_ex, immediate: u32) {
        add(qp, IBV_WR_SEND_WITH_IMM, Default::default(), immediate);
    }

    fn read(qp: *mut ibv_qp_ex, rkey: u32, addr: u64) {
        add(qp, IBV_WR_RDMA_READ, rdma(rkey, addr), 0);
    }

    fn write(qp: *mut ibv_qp_ex, rkey: u32, addr: u64) {
        add(qp, IBV_WR_RDMA_WRITE, rdma(rkey, addr), 0);
    }

    fn write_imm(qp: *mut ibv_qp_ex, rkey: u32, addr: u64, immediate: u32) {
        add(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rdma(rkey, addr), immediate);
    }

    fn compare_swap(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) {
        let atomic = ibv_send_atomic { remote_addr, compare_add, swap, rkey };
        add(qp, IBV_WR_ATOMIC_CMP_AND_SWP, ibv_send_target { atomic }, 0);
    }

    fn fetch_add(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare_add: u64) {
        let atomic = ibv_send_atomic { remote_addr, compare_add, swap: 0, rkey };
        add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, ibv_send_target { atomic }, 0);
    }

    fn set_address(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) {
        let collected = collected(qp);
        match collected.requests.last_mut() {
            Some((request, _)) => request.wr.ud = ibv_send_ud { ah, remote_qpn, remote_qkey },
            None => collected.invalid = true,
        }
    }

    fn set_segment(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
        collected(qp).set_data(&[ibv_sge { addr, length, lkey }], 0);
    }

    fn set_segments(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
        collected(qp).set_data(array(list, count), 0);
    }

    fn set_inline(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
        set_inline_list(qp, 1, &ibv_data_buf { addr, length });
    }

    fn set_inline_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
        let (collected, list) = (collected(qp), array(list, count));
        let length = list.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.length));
        if length > (*qp.cast::<Qp>()).cap.max_inline_data as usize {
            return collected.invalid = true;
        }
        let place = ibv_sge { addr: collected.bytes.len() as u64, length: length as u32, lkey: 0 };
        for piece in list {
            collected.bytes.extend_from_slice(array(piece.addr.cast(), piece.length));
        }
        collected.set_data(&[place], IBV_SEND_INLINE);
    }

    fn start(qp: *mut ibv_qp_ex) {
        std::mem::forget(lock(qp).lock());
    }

    fn complete(qp: *mut ibv_qp_ex) -> c_int {
        let outcome = number(|| collected(qp).post(&*qp.cast()));
        end(qp);
        outcome
    }

    fn end(qp: *mut ibv_qp_ex) {
        let collected = collected(qp);
        collected.requests.clear();
        collected.segments.clear();
        collected.bytes.clear();
        collected.invalid = false;
        lock(qp).force_unlock();
    }
}

/// A queue pair with only its functions filled in.
pub fn batch_operations() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_rdma_read: Some(read),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_imm),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_set_ud_addr: Some(set_address),
        wr_set_inline_data: Some(set_inline),
        wr_set_inline_data_list: Some(set_inline_list),
        wr_set_sge: Some(set_segment),
        wr_set_sge_list: Some(set_segments),
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(end),
        ..Default::default()
    }
}
