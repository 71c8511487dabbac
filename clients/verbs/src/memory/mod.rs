//! Protection domains and regions.
//!
//! An adapter pins a region's pages, so a program may unmap the memory first and deregister it
//! later, as every registration cache does. We reach memory by its address instead. [`unmapping`]
//! and [`monitor`] learn that it has gone, [`watch`] keeps a region away from what is mapped there
//! next, and [`faults`] keeps an access that fails from ending the process.

#[macro_use]
mod interpose;

mod buffer;
mod calls;
mod faults;
mod monitor;
mod unmapping;
mod watch;

use std::ffi::{c_int, c_void};

use mix_client::raw::{RegionOptions, check_servable};
use mix_client::{Access, Landing};
use verbs_sys::*;

use self::watch::Watch;
use crate::context::{Context, freed};
use crate::export::{Errno, INVALID, Result, UNSUPPORTED, number, pointer, require};

#[repr(C)]
pub struct Domain {
    pub c: ibv_pd,
}

impl Domain {
    pub fn as_c(&self) -> *mut ibv_pd {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    pub fn context(&self) -> &Context {
        // SAFETY: a context outlives the use of its objects.
        unsafe { Context::of(self.c.context) }
    }
}

#[repr(C)]
pub struct Region {
    c: ibv_mr,
    iova: u64,
    flags: u32,
    watch: Watch,
}

fn access(flags: u32) -> Result<Access> {
    const HARMLESS: u32 = IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB;
    if flags & IBV_ACCESS_ON_DEMAND != 0 {
        return Err(UNSUPPORTED);
    }
    let access =
        Access::from_bits(flags & !(IBV_ACCESS_OPTIONAL_RANGE | HARMLESS)).ok_or(INVALID)?;
    let remotely_written = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    require(!remotely_written || access.contains(Access::LOCAL_WRITE))?;
    Ok(access)
}

fn register(
    domain: &Domain,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> Result<Region> {
    let access = access(flags)?;
    let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
    let range = addr.addr()..addr.addr().checked_add(length).ok_or(INVALID)?;
    unmapping::prepare();
    watch::start();
    // The core has no empty regions. One byte in the page that is never mapped serves as well.
    let (start, len) =
        if length == 0 { (std::ptr::dangling_mut(), 1) } else { (addr.cast(), length) };
    if length > 0 {
        // Write access to constant data is granted, since MPI libraries ask for it only to send.
        check_servable(addr.expose_provenance(), len, false)?;
        monitor::follow(range.clone(), unmapping::userfaultfd);
    }
    let watch = Watch::new(range);
    let options = RegionOptions { access, iova: Some(iova), accessor: Some(watch.accessor()) };
    // SAFETY: the core reaches the range only through the accessor, which checks it.
    let made =
        unsafe { domain.context().client.register_with(domain.c.handle, start, len, &options) }?;
    let (context, pd, handle) = (domain.c.context, domain.as_c(), made.region);
    let c = ibv_mr { context, pd, addr, length, handle, lkey: handle, rkey: made.key };
    Ok(Region { c, iova, flags, watch })
}

/// `struct ibv_mr_init_attr` , as far as it is read.
#[repr(C)]
pub struct RegionAttributes {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
}

export! {
    "IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut Domain {
        pointer(|| {
            let handle = Context::of(context).client.create_domain(Landing::Staged)?;
            Ok(Box::into_raw(Box::new(Domain { c: ibv_pd { context, handle } })))
        })
    }

    "IBVERBS_1.1" fn ibv_dealloc_pd(domain: *mut Domain) -> c_int {
        number(|| {
            if freed((*domain).context().client.destroy_domain((*domain).c.handle))? {
                drop(Box::from_raw(domain));
            }
            Ok(())
        })
    }

    "IBVERBS_1.8" fn ibv_reg_mr_iova2(
        domain: &Domain,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        flags: u32,
    ) -> *mut Region {
        pointer(|| Ok(Box::into_raw(Box::new(register(domain, addr, length, iova, flags)?))))
    }

    "IBVERBS_1.7" fn ibv_reg_mr_iova(
        domain: &Domain,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        flags: u32,
    ) -> *mut Region {
        ibv_reg_mr_iova2(domain, addr, length, iova, flags)
    }

    "IBVERBS_1.1" fn ibv_reg_mr(domain: &Domain, addr: *mut c_void, length: usize, flags: u32) -> *mut Region {
        ibv_reg_mr_iova2(domain, addr, length, addr.addr() as u64, flags)
    }

    "IBVERBS_1.15" fn ibv_reg_mr_ex(domain: &Domain, with: &RegionAttributes) -> *mut Region {
        const IOVA: u64 = 1;
        const ADDR: u64 = 2;
        // It says that the memory is from `ibv_alloc_buf`, which is like any other.
        const BUFFER: u64 = 32;
        if with.comp_mask & !(IOVA | BUFFER) != ADDR {
            return pointer(|| Err(UNSUPPORTED));
        }
        let iova = if with.comp_mask & IOVA == 0 { with.addr.addr() as u64 } else { with.iova };
        ibv_reg_mr_iova2(domain, with.addr, with.length, iova, with.access)
    }

    /// The region gets new keys. After a failure the old one is still valid.
    "IBVERBS_1.1" fn ibv_rereg_mr(
        region: &mut Region,
        changes: u32,
        domain: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        flags: u32,
    ) -> c_int {
        crate::export::minus_one(|| {
            require(changes & !IBV_REREG_MR_FLAGS_SUPPORTED == 0)?;
            let changed = |what| changes & what != 0;
            // Peers would expect their key to last.
            if changes == IBV_REREG_MR_CHANGE_ACCESS {
                return Err(UNSUPPORTED);
            }
            let domain = if changed(IBV_REREG_MR_CHANGE_PD) { domain } else { region.c.pd };
            require(!domain.is_null() && (*domain).context == region.c.context)?;
            let flags = if changed(IBV_REREG_MR_CHANGE_ACCESS) { flags } else { region.flags };
            let (addr, length, iova) = if changed(IBV_REREG_MR_CHANGE_TRANSLATION) {
                require(!addr.is_null() && length > 0)?;
                (addr, length, addr.addr() as u64)
            } else if region.watch.has_holes() {
                return Err(Errno::EFAULT.into());
            } else {
                (region.c.addr, region.c.length, region.iova)
            };
            let new = register(&*domain.cast(), addr, length, iova, flags)?;
            let old = std::mem::replace(region, new);
            Ok(Context::of(old.c.context).client.revoke(old.c.handle)?)
        })
    }

    "IBVERBS_1.1" fn ibv_dereg_mr(region: *mut Region) -> c_int {
        number(|| {
            if freed(Context::of((*region).c.context).client.revoke((*region).c.handle))? {
                drop(Box::from_raw(region));
            }
            Ok(())
        })
    }
}
