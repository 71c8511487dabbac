//! Completion queues, and the channel that wakes a thread for them.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::{io, ptr};

use mix_proto::model::Status;
use verbs_sys as ffi;

use super::{Context, Handle, check, check_destroyed, explain, operation, set_nonblocking, verbs};

/// A completion channel.
pub struct Channel {
    handle: Handle<ffi::ibv_comp_channel>,
    pub context: Arc<Context>,
}

impl Channel {
    /// Creates a non-blocking one.
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let handle =
            Handle::new(|| unsafe { (verbs().ibv_create_comp_channel)(context.handle.get()) })
                .map_err(|error| explain("create a completion channel", None, &error))?;
        let channel = Self { handle, context: context.clone() };
        set_nonblocking(channel.fd())?;
        Ok(Arc::new(channel))
    }

    /// Readable when an armed queue has a completion.
    pub fn fd(&self) -> RawFd {
        // SAFETY: the channel exists.
        unsafe { (*self.handle.get()).fd }
    }

    /// Takes a wake-up, and returns the key of the queue that is now no longer armed.
    pub fn next_wake_up(&self) -> Option<usize> {
        let (mut queue, mut key) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel exists, and a queue lives until its events are acknowledged.
        unsafe {
            check((verbs().ibv_get_cq_event)(self.handle.get(), &mut queue, &mut key)).ok()?;
            (verbs().ibv_ack_cq_events)(queue, 1);
        }
        Some(key.addr())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queues have gone, as each held it.
        let code = unsafe { (verbs().ibv_destroy_comp_channel)(self.handle.get()) };
        check_destroyed("completion channel", code);
    }
}

/// A work completion. After a failure, only its id, status, vendor error and queue pair are valid.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Completion(pub ffi::ibv_wc);

impl Completion {
    /// How the request ended.
    pub fn status(&self) -> Status {
        u8::try_from(self.0.status).map_or(Status::GENERAL, Status)
    }

    /// Whether a write, and not a send, has used up this receive.
    pub fn is_write(&self) -> bool {
        self.status().is_ok() && self.0.opcode == ffi::IBV_WC_RECV_RDMA_WITH_IMM
    }

    /// The immediate of the write or send that has used up this receive.
    pub fn immediate(&self) -> Option<[u8; 4]> {
        let flagged = self.status().is_ok() && self.0.wc_flags & ffi::IBV_WC_WITH_IMM != 0;
        (flagged || self.is_write()).then_some(self.0.imm_data.to_ne_bytes())
    }

    /// Whether a datagram came with a global route header.
    pub fn has_route_header(&self) -> bool {
        self.0.wc_flags & ffi::IBV_WC_GRH != 0
    }
}

/// A completion queue.
pub struct CompletionQueue {
    pub(super) handle: Handle<ffi::ibv_cq>,
    _channel: Arc<Channel>,
}

impl CompletionQueue {
    /// Creates one that `key` names in wake-ups.
    pub fn new(channel: &Arc<Channel>, entries: u32, key: usize) -> io::Result<Arc<Self>> {
        let (context, key) = (channel.context.handle.get(), ptr::without_provenance_mut(key));
        // SAFETY: context and channel exist, and the key is never followed.
        let create = || unsafe {
            let vector = fastrand::i32(0..(*context).num_comp_vectors.max(1));
            (verbs().ibv_create_cq)(context, entries as i32, key, channel.handle.get(), vector)
        };
        let handle = Handle::new(create).map_err(|error| {
            explain("create a completion queue", Some(u64::from(entries) * 64), &error)
        })?;
        Ok(Arc::new(Self { handle, _channel: channel.clone() }))
    }

    /// Takes as many completions as fit. A broken queue has none, and raises an event.
    #[inline]
    pub fn poll<'a>(&self, into: &'a mut [Completion]) -> &'a [Completion] {
        let (room, first) = (into.len() as i32, into.as_mut_ptr().cast());
        // SAFETY: the queue exists, and a `Completion` is an `ibv_wc`.
        let count = unsafe { operation!(self.handle.get(), poll_cq(room, first)) };
        &into[..count.max(0) as usize]
    }

    /// Asks for a wake-up at the next completion. It fails only on a dead device.
    pub fn arm(&self) {
        // SAFETY: the queue exists.
        unsafe { operation!(self.handle.get(), req_notify_cq(0)) };
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs have gone, as each held it, and its events are acknowledged.
        check_destroyed("completion queue", unsafe { (verbs().ibv_destroy_cq)(self.handle.get()) });
    }
}
