//! Shared receive queues.

use std::sync::Arc;
use std::{io, ptr};

use verbs_sys as ffi;

use super::{Domain, Handle, Sge, check, check_destroyed, explain, operation, verbs};

pub(super) fn receive_request(wr_id: u64, sges: &[Sge]) -> ffi::ibv_recv_wr {
    let (sg_list, num_sge) = (sges.as_ptr().cast_mut(), sges.len() as i32);
    ffi::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge }
}

/// A shared receive queue.
pub struct SharedQueue {
    pub(super) handle: Handle<ffi::ibv_srq>,
    _domain: Arc<Domain>,
}

impl SharedQueue {
    /// Creates one.
    pub fn new(domain: &Arc<Domain>, depth: u32) -> io::Result<Arc<Self>> {
        let context = &domain.context;
        if context.limits.max_srq_wr == 0 {
            let message =
                format!("{} has no shared receive queues; use a staged domain", context.name);
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let attr = ffi::ibv_srq_attr { max_wr: depth, max_sge: context.max_sges, srq_limit: 0 };
        let mut attributes = ffi::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain exists.
        let create = || unsafe { (verbs().ibv_create_srq)(domain.handle.get(), &mut attributes) };
        let handle = Handle::new(create).map_err(|error| {
            explain("create a shared receive queue", Some(u64::from(depth) * 128), &error)
        })?;
        Ok(Arc::new(Self { handle, _domain: domain.clone() }))
    }

    /// Posts a receive.
    pub fn post(&self, id: u64, sges: &[Sge]) -> io::Result<()> {
        let mut request = receive_request(id, sges);
        // SAFETY: the queue exists, the request is only read, and the adapter checks the keys.
        check(unsafe {
            operation!(self.handle.get(), post_srq_recv(&mut request, &mut ptr::null_mut()))
        })
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs have gone, as each held it.
        check_destroyed("shared receive queue", unsafe {
            (verbs().ibv_destroy_srq)(self.handle.get())
        });
    }
}
