//! Extended queue pairs: making one, and posting with `ibv_wr_start` and its companions.

use std::ffi::{c_int, c_void};

use parking_lot::Mutex;
use verbs_sys::*;

use super::{Publish, check, send_one};
use crate::export::{Errno, Result, UNSUPPORTED, array, number, pointer, require};
use crate::qp::{Batch, Qp};

/// # Safety
/// The address handles in it are valid.
unsafe fn post(batch: &mut Batch, qp: &Qp) -> Result<()> {
    require(!batch.invalid)?;
    if batch.requests.len() > qp.cap.max_send_wr as usize {
        return Err(Errno::ENOMEM.into());
    }
    for (request, range) in &batch.requests {
        if request.send_flags & IBV_SEND_INLINE != 0 {
            batch.segments[range.start].addr += batch.bytes.as_ptr().expose_provenance() as u64;
        }
        require(range.len() <= qp.cap.max_send_sge as usize)?;
        check(qp, request, &batch.segments[range.clone()])?;
    }
    let _publish = Publish(&qp.context().client);
    batch.requests.iter().try_for_each(|(request, range)| {
        // SAFETY: as the caller promises, and the inline data is ours.
        unsafe { send_one(qp, request, &batch.segments[range.clone()]) }
    })
}

/// # Safety
/// The queue pair came from `ibv_qp_to_qp_ex`, and lives for `'a`.
unsafe fn lock<'a>(qp: *mut ibv_qp_ex) -> &'a Mutex<Batch> {
    // SAFETY: as the caller promises.
    let batch = unsafe { (*qp.cast::<Qp>()).batch.as_ref() };
    batch.expect("ibv_qp_to_qp_ex gives only queue pairs that have a batch")
}

/// # Safety
/// The same, and this thread has started a batch.
unsafe fn collected<'a>(qp: *mut ibv_qp_ex) -> &'a mut Batch {
    // SAFETY: as the caller promises.
    unsafe { &mut *lock(qp).data_ptr() }
}

fn rdma(rkey: u32, remote_addr: u64) -> ibv_send_target {
    let mut target = ibv_send_target::default();
    target.rdma = ibv_send_rdma { remote_addr, rkey };
    target
}

operations! {
    pub fn create_qp(_: *mut ibv_context, with: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        const KNOWN: u32 =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        pointer(|| {
            // The program's structure may end after the last field that its mask names.
            let has = |field| (*with).comp_mask & field != 0;
            let offered = match (*with).qp_type {
                IBV_QPT_UD => IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
                _ => IBV_QP_EX_WITH_LOCAL_INV - 1,
            };
            let extended = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
            if has(!KNOWN)
                || has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*with).create_flags != 0
                || extended && (*with).send_ops_flags & !u64::from(offered) != 0
            {
                return Err(UNSUPPORTED);
            }
            require(has(IBV_QP_INIT_ATTR_PD) && !(*with).pd.is_null())?;
            // The one structure starts with the other.
            Ok(Qp::create(&*(*with).pd.cast(), &mut *with.cast(), extended.then(operations))?.cast())
        })
    }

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
        let outcome = number(|| post(collected(qp), &*qp.cast()));
        end(qp);
        outcome
    }

    fn end(qp: *mut ibv_qp_ex) {
        collected(qp).clear();
        lock(qp).force_unlock();
    }
}

/// A queue pair with only its functions filled in.
fn operations() -> ibv_qp_ex {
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
