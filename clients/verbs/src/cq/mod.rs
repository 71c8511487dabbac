//! Completion queues and their channels.

pub mod extended;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mix_client::Opcode;
use mix_client::raw::{Arm, Entry, Item};
use mix_proto::model::CompletionFlags;
use parking_lot::Mutex;
use verbs_sys::*;

use crate::channel::{Channel, Unacknowledged};
use crate::context::{Context, freed};
use crate::export::{Errno, Failure, Result, minus_one, number, pointer, require, uncancelled};
use crate::query::MAX_CQE;

#[repr(C)]
pub struct CompletionChannel {
    // `ibv_comp_channel`, with a count that threads can share.
    context: *mut ibv_context,
    fd: c_int,
    users: AtomicI32,
    /// The addresses of the queues that have fired.
    events: Arc<Channel<usize>>,
}

const _: () =
    assert!(std::mem::offset_of!(CompletionChannel, events) == size_of::<ibv_comp_channel>());

#[repr(C)]
pub struct Cq {
    /// It starts like an `ibv_cq`.
    c: ibv_cq_ex,
    unacknowledged: Unacknowledged,
    /// Held from `ibv_start_poll` to `ibv_end_poll`, with the completion that is being read.
    current: Mutex<ibv_wc>,
}

#[inline]
fn translate(entry: &Entry) -> Option<ibv_wc> {
    let Item::Completion(completion) = &entry.item else { return None };
    let mut wc = ibv_wc {
        wr_id: completion.id,
        status: completion.status.0.into(),
        byte_len: completion.len,
        qp_num: entry.qp_number,
        opcode: match completion.opcode {
            Opcode::Send => IBV_WC_SEND,
            Opcode::Write | Opcode::WriteImm => IBV_WC_RDMA_WRITE,
            Opcode::Read => IBV_WC_RDMA_READ,
            Opcode::CompareSwap => IBV_WC_COMP_SWAP,
            Opcode::FetchAdd => IBV_WC_FETCH_ADD,
            Opcode::Receive => IBV_WC_RECV,
            Opcode::ReceiveImm => IBV_WC_RECV_RDMA_WITH_IMM,
        },
        ..Default::default()
    };
    if !completion.status.is_ok() {
        wc.vendor_err = completion.value as u32;
    } else if completion.opcode == Opcode::ReceiveImm
        || completion.flags.contains(CompletionFlags::IMMEDIATE)
    {
        wc.wc_flags = IBV_WC_WITH_IMM;
        wc.imm_data = u32::from_ne_bytes((completion.value as u32).to_le_bytes());
    }
    if let Some(source) = &entry.source {
        wc.wc_flags |= IBV_WC_GRH;
        (wc.src_qp, wc.slid) = (source.qp_number, source.lid);
    }
    Some(wc)
}

impl Cq {
    fn create(
        context: *mut ibv_context,
        with: &ibv_cq_init_attr_ex,
        operations: ibv_cq_ex,
    ) -> Result<*mut Self> {
        let cqe = with.cqe as c_int;
        require((1..=MAX_CQE).contains(&cqe) && with.comp_vector == 0)?;
        // SAFETY: the program passes its open context, and a channel or null.
        let (client, channel) = unsafe {
            (&Context::of(context).client, with.channel.cast::<CompletionChannel>().as_ref())
        };
        let handle = client.create_queue()?;
        let c = ibv_cq_ex {
            context,
            channel: with.channel,
            cq_context: with.cq_context,
            handle,
            cqe,
            ..operations
        };
        let mut cq = Box::new(Self {
            c,
            unacknowledged: Unacknowledged::default(),
            current: Mutex::default(),
        });
        if let Some(channel) = channel {
            let (events, address) = (channel.events.clone(), (&raw mut *cq).expose_provenance());
            client
                .set_notifier(handle, Some(Box::new(move |_| events.push(address))))
                .inspect_err(|_| _ = client.destroy_queue(handle))?;
            channel.users.fetch_add(1, Relaxed);
        }
        Ok(Box::into_raw(cq))
    }

    #[inline]
    fn context(&self) -> &Context {
        // SAFETY: a context outlives the use of its objects.
        unsafe { Context::of(self.c.context) }
    }

    fn channel(&self) -> Option<&CompletionChannel> {
        // SAFETY: a channel cannot be destroyed while a queue uses it.
        unsafe { self.c.channel.cast::<CompletionChannel>().as_ref() }
    }

    /// Hands up to `max` completions to `sink`, with their places.
    #[inline]
    fn take(&self, max: usize, mut sink: impl FnMut(usize, ibv_wc)) -> Result<usize> {
        let (context, mut count) = (self.context(), 0);
        let outcome = context.client.take_each(self.c.handle, max, Some(Duration::ZERO), |entry| {
            let Some(wc) = translate(&entry) else { return };
            if let Some(traffic) = &context.traffic
                && wc.opcode & IBV_WC_RECV != 0
                && wc.status == IBV_WC_SUCCESS
            {
                traffic.received.add(wc.byte_len.into());
            }
            sink(count, wc);
            count += 1;
        });
        // Once the daemon is gone and all is flushed, this fails. A program that waits for a peer
        // would otherwise spin for ever.
        if outcome.is_err() && !context.is_inherited() {
            crate::exit::end_stuck_rank();
        }
        outcome?;
        Ok(count)
    }
}

operations! {
    pub fn poll(cq: *mut ibv_cq, max: c_int, into: *mut ibv_wc) -> c_int {
        let store = |at: usize, wc| into.add(at).write(wc);
        match uncancelled(|| (*cq.cast::<Cq>()).take(max.max(0) as usize, store)) {
            Ok(count) => count as c_int,
            Err(Failure(errno)) => -(errno as c_int),
        }
    }

    pub fn request_notification(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
        let arm = if solicited_only == 0 { Arm::Next } else { Arm::Solicited };
        number(|| Ok(Context::of((*cq).context).client.arm((*cq).handle, arm)?))
    }
}

export! {
    "IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut CompletionChannel {
        pointer(|| {
            let events = Arc::new(Channel::new()?);
            let (fd, users) = (events.descriptor(), AtomicI32::new(0));
            Ok(Box::into_raw(Box::new(CompletionChannel { context, fd, users, events })))
        })
    }

    "IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut CompletionChannel) -> c_int {
        number(|| {
            if (*channel).users.load(Relaxed) > 0 {
                return Err(Errno::EBUSY.into());
            }
            drop(Box::from_raw(channel));
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_create_cq(
        context: *mut ibv_context,
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
    ) -> *mut Cq {
        let with = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
        pointer(|| Cq::create(context, &with, ibv_cq_ex::default()))
    }

    /// A queue grows as needed, so its size is only a number.
    "IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
        number(|| {
            let held = Context::of((*cq).context).client.queue_len((*cq).handle)?;
            require((1..=MAX_CQE).contains(&cqe) && cqe as usize >= held)?;
            (*cq).cqe = cqe;
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_destroy_cq(pointer: *mut Cq) -> c_int {
        number(|| {
            let cq = &*pointer;
            let ours = freed(cq.context().client.destroy_queue(cq.c.handle))?;
            if let Some(channel) = cq.channel() {
                if ours {
                    channel.events.withdraw(|address| *address == pointer.addr());
                    cq.unacknowledged.wait();
                }
                channel.users.fetch_sub(1, Relaxed);
            }
            drop(Box::from_raw(pointer));
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_get_cq_event(
        channel: *mut CompletionChannel,
        cq: *mut *mut Cq,
        cq_context: *mut *mut c_void,
    ) -> c_int {
        let queue = std::ptr::with_exposed_provenance_mut::<Cq>;
        let fired = (*channel).events.take(|address| (*queue(*address)).unacknowledged.add());
        minus_one(|| {
            let fired = queue(fired?);
            cq.write(fired);
            cq_context.write((*fired).c.cq_context);
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_ack_cq_events(cq: *mut Cq, events: u32) {
        (*cq).unacknowledged.acknowledge(events);
    }
}
