//! Registered memory.
//!
//! mlx5 and hns deliver small messages in the completion, and their providers then copy them with
//! the CPU to the address in the local request. So local requests name only the daemon's own
//! addresses, and memory that peers know by another address is registered twice.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use mix_proto::model::Access;
use mix_shm::{Mapping, PAGE};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use proxy_core::fabric::{DomainId, Registration};
use verbs_sys as ffi;

use super::{Domain, Handle, Sge, check_destroyed, explain, verbs};
use crate::Mem;

const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

/// The daemon's address of a byte.
pub fn own_address(memory: &Mem, offset: u64) -> u64 {
    memory.0.at(offset, 0).expose_provenance() as u64
}

/// One registration with the adapter.
struct MemoryRegion(Handle<ffi::ibv_mr>);

impl MemoryRegion {
    /// Ordering is never relaxed, so data lands in order wherever the adapter can do that.
    fn new(
        domain: &Domain,
        what: &Registration<Mem>,
        addr: u64,
        access: Access,
    ) -> io::Result<Self> {
        let rights = [
            (Access::LOCAL_WRITE, ffi::IBV_ACCESS_LOCAL_WRITE),
            (Access::REMOTE_WRITE, ffi::IBV_ACCESS_REMOTE_WRITE),
            (Access::REMOTE_READ, ffi::IBV_ACCESS_REMOTE_READ),
            (Access::REMOTE_ATOMIC, ffi::IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let granted = rights.into_iter().filter(|right| access.contains(right.0));
        let flags = granted.fold(0, |flags, right| flags | right.1) as libc::c_int;
        let (pd, len) = (domain.handle.get(), what.len as usize);
        let start = what.memory.0.at(what.offset, len).cast();
        // SAFETY: the range stays mapped while its `Region` lives, and is never lent as a slice.
        Handle::new(|| unsafe { (verbs().ibv_reg_mr_iova)(pd, start, len, addr, flags) }).map(Self)
    }

    /// The local and the remote key.
    fn keys(&self) -> (u32, u32) {
        // SAFETY: it is registered.
        unsafe { ((*self.0.get()).lkey, (*self.0.get()).rkey) }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: it is registered. A request that still names it fails at the adapter.
        check_destroyed("memory region", unsafe { (verbs().ibv_dereg_mr)(self.0.get()) });
    }
}

/// Registered memory, which it keeps mapped.
pub struct Region {
    _local: MemoryRegion,
    _remote: Option<MemoryRegion>,
    memory: Mem,
    _domain: Arc<Domain>,
    /// The daemon's address of the first byte.
    addr: u64,
    pub len: u64,
    local_key: u32,
    pub remote_key: u32,
}

impl Region {
    /// Pins and registers memory.
    pub fn new(domain: &Arc<Domain>, what: Registration<Mem>) -> io::Result<Self> {
        let (addr, len, mut access) =
            (own_address(&what.memory, what.offset), what.len, what.access);
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        if !domain.context.limits.atomics {
            access -= Access::REMOTE_ATOMIC;
        }
        let twice = what.addr != addr && access.intersects(REMOTE);
        let register = || {
            let remote = twice.then(|| MemoryRegion::new(domain, &what, what.addr, access));
            let (remote, local_access) =
                (remote.transpose()?, if twice { access - REMOTE } else { access });
            Ok((MemoryRegion::new(domain, &what, addr, local_access)?, remote))
        };
        let (local, remote) = register().map_err(|error| {
            // The kernel counts the same pages against the limit for each registration.
            let pinned = (what.offset % PAGE + len).next_multiple_of(PAGE) << u8::from(twice);
            explain(&format!("register {len} bytes"), Some(pinned), &error)
        })?;
        Ok(Self {
            local_key: local.keys().0,
            remote_key: remote.as_ref().unwrap_or(&local).keys().1,
            _local: local,
            _remote: remote,
            memory: what.memory,
            _domain: domain.clone(),
            addr,
            len,
        })
    }

    /// A piece of it, for a request.
    #[inline]
    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        Sge { addr: self.addr + offset, length, lkey: self.local_key }
    }

    /// Puts blank pages in place of its memory in the daemon's mapping, and returns what keeps them
    /// there. A provider's copy checks no key, so a receive that outlives the region needs
    /// somewhere harmless to go.
    pub fn blank(&self) -> Mem {
        let start = self.addr / PAGE * PAGE;
        let len = (self.addr + self.len).next_multiple_of(PAGE) - start;
        if let Some(len) = NonZeroUsize::new(len as usize) {
            let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED | MapFlags::MAP_NORESERVE;
            // SAFETY: the pages lie in `memory`, which lends no slices and unmaps them later.
            let result = unsafe {
                mmap_anonymous(NonZeroUsize::new(start as usize), len, protection, flags)
            };
            if let Err(error) = result {
                tracing::warn!("cannot unmap a deregistered region: {error}");
            }
        }
        self.memory.clone()
    }
}

/// Registered memory of the fabric's own, which no peer can reach.
pub struct Buffer(Region);

impl Buffer {
    /// Allocates and registers `len` bytes.
    pub fn new(domain: &Arc<Domain>, len: u64) -> io::Result<Self> {
        let memory = Mem::from(Mapping::private(len)?);
        let (addr, access) = (own_address(&memory, 0), Access::LOCAL_WRITE);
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
