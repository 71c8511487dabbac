//! Shared receive queues.

use std::ffi::c_int;

use mix_client::raw::MAX_SEGMENTS;
use verbs_sys::*;

use crate::context::{Context, freed};
use crate::export::{UNSUPPORTED, number, pointer, require};
use crate::memory::Domain;

#[repr(C)]
pub struct Srq {
    pub c: ibv_srq,
    pub attributes: ibv_srq_attr,
    /// Takes the flushes of its receives, which verbs does not report.
    discard: u32,
}

operations! {
    pub fn create_ex(_: *mut ibv_context, with: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq {
        pointer(|| {
            let mask = (*with).comp_mask;
            if mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && (*with).srq_type != IBV_SRQT_BASIC {
                return Err(UNSUPPORTED);
            }
            require(mask & IBV_SRQ_INIT_ATTR_PD != 0 && !(*with).pd.is_null())?;
            // The one structure starts with the other.
            Ok(ibv_create_srq(&*(*with).pd.cast(), &mut *with.cast()).cast())
        })
    }
}

export! {
    "IBVERBS_1.1" fn ibv_create_srq(domain: &Domain, with: &mut ibv_srq_init_attr) -> *mut Srq {
        pointer(|| {
            let (client, ibv_srq_attr { max_wr, max_sge, .. }) = (&domain.context().client, with.attr);
            require((1..=client.info().max_receive_depth).contains(&max_wr))?;
            require(max_sge as usize <= MAX_SEGMENTS)?;
            with.attr.max_sge = max_sge.max(1);
            let discard = client.create_queue()?;
            let handle = client
                .create_verbs_srq(domain.c.handle, max_wr, discard)
                .inspect_err(|_| _ = client.destroy_queue(discard))?;
            let (context, srq_context, pd) = (domain.c.context, with.srq_context, domain.as_c());
            let c = ibv_srq { context, srq_context, pd, handle, ..Default::default() };
            let attributes = ibv_srq_attr { srq_limit: 0, ..with.attr };
            Ok(Box::into_raw(Box::new(Srq { c, attributes, discard })))
        })
    }

    /// It can be neither resized nor given a limit.
    "IBVERBS_1.1" fn ibv_modify_srq(_: *mut Srq, to: &ibv_srq_attr, mask: u32) -> c_int {
        let changes = mask & !IBV_SRQ_LIMIT != 0 || mask != 0 && to.srq_limit != 0;
        number(|| if changes { Err(UNSUPPORTED) } else { Ok(()) })
    }

    "IBVERBS_1.1" fn ibv_query_srq(srq: &Srq, to: *mut ibv_srq_attr) -> c_int {
        to.write(srq.attributes);
        0
    }

    "IBVERBS_1.1" fn ibv_destroy_srq(srq: *mut Srq) -> c_int {
        number(|| {
            let client = &Context::of((*srq).c.context).client;
            if freed(client.destroy_srq((*srq).c.handle))? {
                client.destroy_queue(Box::from_raw(srq).discard)?;
            }
            Ok(())
        })
    }
}
