//! The queue pair and the other queues that an id may own.

use std::ffi::c_int;
use std::mem::take;

use verbs_sys::*;

use super::id::{Id, Locked};
use crate::address::address_of;
use crate::cq::{ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq};
use crate::export::{INVALID, Result, done, made, minus_one, require};
use crate::post::batch;
use crate::qp::{ibv_destroy_qp, ibv_modify_qp};
use crate::query::PORT;
use crate::srq::{self, ibv_destroy_srq};

/// What to move a queue pair to `state` with, and the mask.
fn qp_attributes(id: &Locked<'_>, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
    require(!id.c.verbs.is_null())?;
    let peer = id.state.peer.map(|peer| peer.terms());
    let attributes = ibv_qp_attr {
        qp_state,
        port_num: PORT,
        qkey: RDMA_UDP_QKEY,
        qp_access_flags: IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_ATOMIC,
        ah_attr: address_of(id.c.route.addr.addr.dgid),
        path_mtu: IBV_MTU_4096,
        dest_qp_num: peer.map_or(0, |peer| peer.qp_num),
        max_dest_rd_atomic: id.state.responder_resources,
        max_rd_atomic: id.state.initiator_depth,
        timeout: id.state.ack_timeout.unwrap_or(19),
        retry_cnt: id.state.retry_count,
        // Each side says how long the other is to wait for its receives.
        rnr_retry: peer.map_or(7, |peer| peer.rnr_retry_count),
        ..Default::default()
    };
    let mask = match (qp_state, id.is_datagram()) {
        (IBV_QPS_INIT, true) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        (IBV_QPS_INIT, false) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        (IBV_QPS_RTR, true) | (IBV_QPS_ERR, _) => 0,
        (IBV_QPS_RTS, true) => IBV_QP_SQ_PSN,
        (IBV_QPS_RTR, false) if peer.is_some() => {
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER
        }
        (IBV_QPS_RTS, false) if peer.is_some() => {
            IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_SQ_PSN
                | IBV_QP_MAX_QP_RD_ATOMIC
        }
        _ => return Err(INVALID),
    };
    Ok((attributes, mask | IBV_QP_STATE))
}

/// Takes its queue pair, if it has one, through these states.
pub fn move_qp(id: &Locked<'_>, states: &[u32]) -> Result<()> {
    states.iter().filter(|_| !id.c.qp.is_null()).try_for_each(|state| {
        let (attributes, mask) = qp_attributes(id, *state)?;
        // SAFETY: the program keeps the queue pair that is in an id.
        done(unsafe { ibv_modify_qp(id.c.qp.cast(), &attributes, mask) })
    })
}

/// The program's domain, or else the id's.
fn domain(id: &Locked<'_>, given: *mut ibv_pd) -> Result<*mut ibv_pd> {
    require(!id.c.verbs.is_null())?;
    // SAFETY: the program passes its own domain, or null.
    match unsafe { given.as_ref() } {
        Some(domain) => require(domain.context == id.c.verbs).map(|()| given),

        None => Ok(id.c.pd),
    }
}

/// Makes a completion queue with a channel, for a program that brings none.
fn supply_cq(id: &Locked<'_>, depth: u32) -> Result<(*mut ibv_cq, *mut ibv_comp_channel)> {
    // SAFETY: the context is open.
    unsafe {
        let channel = made(ibv_create_comp_channel(id.c.verbs))?;
        let cq = ibv_create_cq(id.c.verbs, depth.max(1), id.as_c().cast(), channel.cast(), 0);
        let cq = made(cq).inspect_err(|_| _ = ibv_destroy_comp_channel(channel))?;
        Ok((cq.cast(), channel.cast()))
    }
}

fn destroy_qp(id: &mut Locked<'_>) {
    let c = id.public();
    // SAFETY: each is null or an object of ours, which the id forgets here.
    unsafe {
        if !c.qp.is_null() {
            ibv_destroy_qp(take(&mut c.qp).cast());
        }
        for (cq, channel) in
            [(&mut c.send_cq, &mut c.send_cq_channel), (&mut c.recv_cq, &mut c.recv_cq_channel)]
        {
            if !cq.is_null() && !channel.is_null() {
                ibv_destroy_cq(take(cq).cast());
                ibv_destroy_comp_channel(take(channel).cast());
            }
        }
    }
}

/// # Safety
/// The pointers in `with` are as `rdma_create_qp_ex` wants them.
unsafe fn create_qp(id: &mut Locked<'_>, with: *mut ibv_qp_init_attr_ex) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        let given = if (*with).comp_mask & IBV_QP_INIT_ATTR_PD == 0 {
            std::ptr::null_mut()
        } else {
            (*with).pd
        };
        (*with).pd = domain(id, given)?;
        (*with).comp_mask |= IBV_QP_INIT_ATTR_PD;
        if (*with).send_cq.is_null() {
            (id.public().send_cq, id.public().send_cq_channel) =
                supply_cq(id, (*with).cap.max_send_wr)?;
            (*with).send_cq = id.c.send_cq;
        }
        if (*with).recv_cq.is_null() {
            (id.public().recv_cq, id.public().recv_cq_channel) =
                supply_cq(id, (*with).cap.max_recv_wr)?;
            (*with).recv_cq = id.c.recv_cq;
        }
        if (*with).srq.is_null() {
            (*with).srq = id.c.srq;
        }
        id.public().qp = made(batch::create_qp(id.c.verbs, with))?;
        id.public().pd = (*with).pd;
    }
    let ready = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
    move_qp(id, if id.is_datagram() { &ready } else { &ready[..1] })
}

export! {
    "RDMACM_1.2" fn rdma_init_qp_attr(id: *mut Id, attributes: *mut ibv_qp_attr, mask: *mut u32) -> c_int {
        minus_one(|| {
            (*attributes, *mask) = qp_attributes(&Id::lock(id), (*attributes).qp_state)?;
            Ok(())
        })
    }

    "RDMACM_1.0" fn rdma_create_qp_ex(id: *mut Id, with: *mut ibv_qp_init_attr_ex) -> c_int {
        minus_one(|| {
            let mut id = Id::lock(id);
            require(id.c.qp.is_null())?;
            create_qp(&mut id, with).inspect_err(|_| destroy_qp(&mut id))
        })
    }

    "RDMACM_1.0" fn rdma_create_qp(id: *mut Id, pd: *mut ibv_pd, with: &mut ibv_qp_init_attr) -> c_int {
        let mut extended = ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..Default::default() };
        // The one structure starts with the fields of the other.
        let len = std::mem::offset_of!(ibv_qp_init_attr_ex, comp_mask);
        let (short, long) = (std::ptr::from_mut(with).cast::<u8>(), &raw mut extended);
        long.cast::<u8>().copy_from(short, len);
        let outcome = rdma_create_qp_ex(id, long);
        if outcome == 0 {
            short.copy_from(long.cast(), len);
        }
        outcome
    }

    "RDMACM_1.0" fn rdma_destroy_qp(id: *mut Id) {
        destroy_qp(&mut Id::lock(id));
    }

    "RDMACM_1.0" fn rdma_create_srq_ex(id: *mut Id, with: *mut ibv_srq_init_attr_ex) -> c_int {
        minus_one(|| {
            let mut id = Id::lock(id);
            require(id.c.srq.is_null())?;
            let given = if (*with).comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { std::ptr::null_mut() } else { (*with).pd };
            (*with).pd = domain(&id, given)?;
            (*with).comp_mask |= IBV_SRQ_INIT_ATTR_PD;
            id.public().srq = made(srq::create_ex(id.c.verbs, with))?;
            id.public().pd = (*with).pd;
            Ok(())
        })
    }

    "RDMACM_1.0" fn rdma_create_srq(id: *mut Id, pd: *mut ibv_pd, with: &mut ibv_srq_init_attr) -> c_int {
        let (srq_context, attr, comp_mask) = (with.srq_context, with.attr, IBV_SRQ_INIT_ATTR_PD);
        let mut extended = ibv_srq_init_attr_ex { srq_context, attr, comp_mask, pd, ..Default::default() };
        let outcome = rdma_create_srq_ex(id, &mut extended);
        with.attr = extended.attr;
        outcome
    }

    "RDMACM_1.0" fn rdma_destroy_srq(id: *mut Id) {
        let srq = take(&mut Id::lock(id).public().srq);
        if !srq.is_null() {
            ibv_destroy_srq(srq.cast());
        }
    }
}
