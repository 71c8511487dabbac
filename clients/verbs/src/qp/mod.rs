//! Queue pairs.

mod batch;
mod transition;

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use mix_client::Access;
use mix_client::raw::{MAX_SEGMENTS, QpOptions};
use mix_proto::QpAddr;
use mix_proto::model::{QpAttributes, QpState};
use parking_lot::Mutex;
use verbs_sys::*;

pub use self::batch::Batch;
use crate::address::daemon_at;
use crate::context::{Context, freed};
use crate::export::{Result, UNSUPPORTED, number, pointer, require};
use crate::memory::Domain;
use crate::query::MAX_INLINE;

#[repr(C)]
pub struct Qp {
    /// It starts with an `ibv_qp`.
    pub c: ibv_qp_ex,
    pub cap: ibv_qp_cap,
    pub signals_all: bool,
    /// For the data path. The program can write to the state in `c`.
    pub state: AtomicU32,
    attributes: Mutex<ibv_qp_attr>,
    /// Only for those made to be used with `ibv_wr_start`, which locks it until the batch ends.
    pub batch: Option<Mutex<Batch>>,
}

impl Qp {
    /// An `extended` one has these operations.
    pub fn create(
        domain: &Domain,
        with: &mut ibv_qp_init_attr,
        extended: Option<ibv_qp_ex>,
    ) -> Result<*mut Self> {
        let (context, shares) = (domain.context(), !with.srq.is_null());
        if !matches!(with.qp_type, IBV_QPT_RC | IBV_QPT_UD) {
            return Err(UNSUPPORTED);
        }
        // SAFETY: the program passes its own objects, or null.
        let (queues, srq) =
            unsafe { ([with.send_cq.as_ref(), with.recv_cq.as_ref()], with.srq.as_ref()) };
        let [Some(send_cq), Some(recv_cq)] = queues else { return Err(crate::export::INVALID) };
        let owners =
            [send_cq.context, recv_cq.context, srq.map_or(domain.c.context, |srq| srq.context)];
        require(owners == [domain.c.context; 3])?;
        let cap = grant(context, with.cap, shares)?;
        let options = QpOptions {
            send_depth: cap.max_send_wr,
            receive_depth: cap.max_recv_wr,
            srq: srq.map(|srq| srq.handle),
            send_queue: send_cq.handle,
            receive_queue: recv_cq.handle,
            event_queue: context.events.queue,
        };
        let client = &context.client;
        let handle =
            client.create_verbs_qp(domain.c.handle, &options, with.qp_type == IBV_QPT_UD)?;
        let qp_base = ibv_qp {
            context: domain.c.context,
            qp_context: with.qp_context,
            pd: domain.as_c(),
            send_cq: with.send_cq,
            recv_cq: with.recv_cq,
            srq: with.srq,
            handle,
            qp_num: client.qp_number(handle)?,
            state: IBV_QPS_RESET,
            qp_type: with.qp_type,
            ..Default::default()
        };
        let qp = Box::into_raw(Box::new(Self {
            c: ibv_qp_ex { qp_base, ..extended.unwrap_or_default() },
            cap,
            signals_all: with.sq_sig_all != 0,
            state: AtomicU32::new(IBV_QPS_RESET),
            attributes: Mutex::new(ibv_qp_attr { cap, ..Default::default() }),
            batch: extended.map(|_| Mutex::default()),
        }));
        if with.qp_type == IBV_QPT_RC {
            context.live.handles.lock().insert(handle);
        }
        if shares {
            context.events.add_sharer(handle, qp.cast());
        }
        with.cap = cap;
        Ok(qp)
    }

    #[inline]
    pub fn context(&self) -> &Context {
        // SAFETY: a context outlives the use of its objects.
        unsafe { Context::of(self.c.qp_base.context) }
    }

    #[inline]
    pub fn handle(&self) -> u32 {
        self.c.qp_base.handle
    }

    #[inline]
    pub fn is_datagram(&self) -> bool {
        self.c.qp_base.qp_type == IBV_QPT_UD
    }

    /// Notices that it has failed by itself.
    fn refresh(&self, attributes: &mut ibv_qp_attr) -> Result<()> {
        if self.context().client.verbs_state(self.handle())? == QpState::Error {
            attributes.qp_state = IBV_QPS_ERR;
            self.state.store(IBV_QPS_ERR, Relaxed);
        }
        Ok(())
    }

    /// Returns the new state.
    fn modify(&self, given: &ibv_qp_attr, mask: u32) -> Result<u32> {
        let mut attributes = self.attributes.lock();
        self.refresh(&mut attributes)?;
        let mut new = transition::apply(self.is_datagram(), &attributes, given, mask)?;
        let state = match new.qp_state {
            IBV_QPS_RESET => QpState::Reset,
            IBV_QPS_INIT => QpState::Init,
            IBV_QPS_RTR => QpState::ReadyToReceive,
            IBV_QPS_RTS => QpState::ReadyToSend,
            _ => QpState::Error,
        };
        let wanted = QpAttributes {
            peer: QpAddr { qpn: new.dest_qp_num, ..daemon_at(&new.ah_attr).unwrap_or_default() },
            access: Access::from_bits_truncate(new.qp_access_flags),
            rnr_retry: new.rnr_retry.min(7),
            rnr_timer: new.min_rnr_timer & 31,
        };
        self.context().client.modify_qp(self.handle(), state, &wanted)?;
        if mask & IBV_QP_QKEY != 0 {
            self.context().client.set_qkey(self.handle(), new.qkey)?;
        }
        match state {
            QpState::Reset => new = ibv_qp_attr { cap: self.cap, ..Default::default() },
            QpState::Error if attributes.qp_state != IBV_QPS_ERR => {
                self.context().events.qp_failed(self.handle());
            }
            _ => {}
        }
        *attributes = new;
        self.state.store(new.qp_state, Relaxed);
        Ok(new.qp_state)
    }
}

/// The sizes that a queue pair gets.
fn grant(context: &Context, asked: ibv_qp_cap, shares: bool) -> Result<ibv_qp_cap> {
    let (info, segments) = (context.info(), MAX_SEGMENTS as u32);
    require(asked.max_send_wr <= info.max_send_depth && asked.max_send_sge <= segments)?;
    require(asked.max_inline_data as usize <= MAX_INLINE)?;
    let sending = ibv_qp_cap {
        max_send_wr: asked.max_send_wr.max(1),
        max_send_sge: asked.max_send_sge.max(1),
        max_inline_data: asked.max_inline_data.max(64),
        ..Default::default()
    };
    if shares {
        return Ok(sending);
    }
    require(asked.max_recv_wr <= info.max_receive_depth && asked.max_recv_sge <= segments)?;
    let (max_recv_wr, max_recv_sge) = (asked.max_recv_wr.max(1), asked.max_recv_sge.max(1));
    Ok(ibv_qp_cap { max_recv_wr, max_recv_sge, ..sending })
}

export! {
    "IBVERBS_1.1" fn ibv_create_qp(domain: &Domain, with: &mut ibv_qp_init_attr) -> *mut Qp {
        pointer(|| Qp::create(domain, with, None))
    }

    "IBVERBS_1.6" fn ibv_qp_to_qp_ex(qp: *mut Qp) -> *mut Qp {
        if (*qp).batch.is_some() { qp } else { std::ptr::null_mut() }
    }

    "IBVERBS_1.1" fn ibv_modify_qp(qp: *mut Qp, given: &ibv_qp_attr, mask: u32) -> c_int {
        number(|| (*qp).modify(given, mask).map(|state| (*qp).c.qp_base.state = state))
    }

    "IBVERBS_1.1" fn ibv_query_qp(
        qp: *mut Qp,
        to: *mut ibv_qp_attr,
        _mask: u32,
        made_with: *mut ibv_qp_init_attr,
    ) -> c_int {
        number(|| {
            let mut attributes = (*qp).attributes.lock();
            (*qp).refresh(&mut attributes)?;
            (*qp).c.qp_base.state = attributes.qp_state;
            to.write(ibv_qp_attr { cur_qp_state: attributes.qp_state, ..*attributes });
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = (*qp).c.qp_base;
            let (cap, sq_sig_all) = ((*qp).cap, (*qp).signals_all.into());
            made_with.write(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all });
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut Qp) -> c_int {
        number(|| {
            let (context, handle) = ((*qp).context(), (*qp).handle());
            if freed(context.client.discard_completions(handle))? {
                context.live.handles.lock().remove(&handle);
                context.client.destroy_qp(handle)?;
                context.events.forget_qp(handle);
                drop(Box::from_raw(qp));
            }
            Ok(())
        })
    }
}
