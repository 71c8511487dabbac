//! Registered memory.

use std::io;
use std::sync::Arc;

use mix_proto::model::Access;
use mix_shm::{Mapping, PAGE};
use proxy_core::fabric::{DomainId, Registration};
use rdma_mummy_sys::{self as ffi, ibv_access_flags as Flags};

use super::{Domain, Handle, Sge, check_destroyed, explain};
use crate::Mem;

/// A registration, which keeps its memory mapped.
pub struct Region {
    handle: Handle<ffi::ibv_mr>,
    memory: Mem,
    _domain: Arc<Domain>,
    /// The adapter's address for the first byte, in local requests too.
    pub addr: u64,
    pub len: u64,
    pub local_key: u32,
    pub remote_key: u32,
}

impl Region {
    /// Pins and registers memory. Ordering is never relaxed, so the last byte lands last.
    pub fn new(domain: &Arc<Domain>, what: Registration<Mem>) -> io::Result<Self> {
        let Registration { memory, offset, len, addr, access, .. } = what;
        let rights = [
            (Access::LOCAL_WRITE, Flags::IBV_ACCESS_LOCAL_WRITE),
            (Access::REMOTE_WRITE, Flags::IBV_ACCESS_REMOTE_WRITE),
            (Access::REMOTE_READ, Flags::IBV_ACCESS_REMOTE_READ),
            (Access::REMOTE_ATOMIC, Flags::IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let mut access = access;
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        if !domain.context.limits.atomics {
            access -= Access::REMOTE_ATOMIC;
        }
        let granted = rights.into_iter().filter(|right| access.contains(right.0));
        let flags = granted.fold(0, |flags, right| flags | right.1.0) as libc::c_int;
        let (pd, start) = (domain.handle.get(), memory.0.at(offset, len as usize).cast());
        // SAFETY: the range stays mapped while `memory` is held, and is never lent as a slice.
        let region = unsafe { ffi::ibv_reg_mr_iova(pd, start, len as usize, addr, flags) };
        let handle = Handle::new(region).map_err(|error| {
            let pages = (offset % PAGE + len).next_multiple_of(PAGE);
            explain(&format!("register {len} bytes"), Some(pages), &error)
        })?;
        // SAFETY: it was just created.
        let (local_key, remote_key) = unsafe { ((*region).lkey, (*region).rkey) };
        Ok(Self { handle, memory, _domain: domain.clone(), addr, len, local_key, remote_key })
    }

    /// A piece of it, for a request.
    #[inline]
    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        Sge { addr: self.addr.wrapping_add(offset), length, lkey: self.local_key }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is registered. A request that still names it fails at the adapter.
        check_destroyed("memory region", unsafe { ffi::ibv_dereg_mr(self.handle.get()) });
    }
}

/// Registered memory of the fabric's own, which no peer can reach.
pub struct Buffer(Region);

impl Buffer {
    /// Allocates and registers `len` bytes.
    pub fn new(domain: &Arc<Domain>, len: u64) -> io::Result<Self> {
        let memory = Mem::from(Mapping::private(len)?);
        let (addr, access) = (memory.0.at(0, 0).addr() as u64, Access::LOCAL_WRITE);
        let what = Registration { domain: DomainId(0), memory, offset: 0, len, addr, access };
        Region::new(domain, what).map(Self)
    }

    /// Its bytes.
    pub fn memory(&self) -> &Mapping {
        &self.0.memory.0
    }

    /// A piece of it, for a request.
    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        self.0.sge(offset, length)
    }
}
