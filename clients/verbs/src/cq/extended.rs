//! Polling with `ibv_start_poll` and its companions.

use std::ffi::c_int;

use verbs_sys::*;

use super::Cq;
use crate::export::{Errno, UNSUPPORTED, number, pointer, require};

/// The fields that a program may ask for: all but timestamps and those of raw packets and tags.
const FIELDS: u64 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP as u64 - 1;

/// # Safety
/// The queue is ours, and this thread is between its `start_poll` and `end_poll`.
unsafe fn current(cq: *mut ibv_cq_ex) -> *mut ibv_wc {
    // SAFETY: as the caller promises.
    unsafe { (*cq.cast::<Cq>()).current.data_ptr() }
}

operations! {
    pub fn create(context: *mut ibv_context, with: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex {
        pointer(|| {
            if (*with).wc_flags & !FIELDS != 0 || (*with).comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 {
                return Err(UNSUPPORTED);
            }
            require((*with).comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0)?;
            // The program's structure may be shorter than ours.
            let (cqe, cq_context) = ((*with).cqe, (*with).cq_context);
            let (channel, comp_vector) = ((*with).channel, (*with).comp_vector);
            let with = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
            Ok(Cq::create(context, &with, operations())?.cast())
        })
    }

    fn start(cq: *mut ibv_cq_ex, _: *mut ibv_poll_cq_attr) -> c_int {
        std::mem::forget((*cq.cast::<Cq>()).current.lock());
        let outcome = next(cq);
        if outcome != 0 {
            end(cq);
        }
        outcome
    }

    fn next(cq: *mut ibv_cq_ex) -> c_int {
        number(|| {
            if (*cq.cast::<Cq>()).take(1, |_, wc| current(cq).write(wc))? == 0 {
                return Err(Errno::ENOENT.into());
            }
            ((*cq).status, (*cq).wr_id) = ((*current(cq)).status, (*current(cq)).wr_id);
            Ok(())
        })
    }

    fn end(cq: *mut ibv_cq_ex) {
        (*cq.cast::<Cq>()).current.force_unlock();
    }
}

/// A queue with only its functions filled in.
fn operations() -> ibv_cq_ex {
    macro_rules! reader {
        ($field:ident: $type:ty) => {{
            operations! {
                fn read(cq: *mut ibv_cq_ex) -> $type { (*current(cq)).$field.into() }
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(start),
        next_poll: Some(next),
        end_poll: Some(end),
        read_opcode: reader!(opcode: u32),
        read_vendor_err: reader!(vendor_err: u32),
        read_byte_len: reader!(byte_len: u32),
        read_imm_data: reader!(imm_data: u32),
        read_qp_num: reader!(qp_num: u32),
        read_src_qp: reader!(src_qp: u32),
        read_wc_flags: reader!(wc_flags: u32),
        read_slid: reader!(slid: u32),
        read_sl: reader!(sl: u8),
        read_dlid_path_bits: reader!(dlid_path_bits: u8),
        ..Default::default()
    }
}
