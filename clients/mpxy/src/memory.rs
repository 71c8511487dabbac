//! Protection domains and regions.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;

use mix_client::raw::{Registered, SharedPiece};
use mix_client::{Access, Error, ErrorKind, Landing, Result};
use mix_shm::{Mapping, PAGE};

use crate::client::{mpxy_client, with};
use crate::edge::{self, Growable, Place};
use crate::error::invalid;

/// Inbound data passes through the daemon. Any memory can receive and be a peer's target.
pub const MPXY_STAGED: u32 = 0;
/// The fabric places inbound data, in shared memory only. The fastest, and what SCM and UCM need.
pub const MPXY_DIRECT: u32 = 1;

/// Memory that the daemon maps too. It is never copied on the way, and no forked child has it.
pub const MPXY_SHARED: u32 = 0;
/// Private memory, which the library copies to and from the daemon.
pub const MPXY_ORDINARY: u32 = 1;

/// Receives and reads may land in the region. The next and the last imply it.
pub const MPXY_LOCAL_WRITE: u32 = 1;
/// Peers may write it.
pub const MPXY_REMOTE_WRITE: u32 = 2;
/// Peers may read it.
pub const MPXY_REMOTE_READ: u32 = 4;
/// Peers may apply atomics to it.
pub const MPXY_REMOTE_ATOMIC: u32 = 8;

/// Registered memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_region {
    size: u32,
    /// For segments and `mpxy_deregister`.
    id: u32,
    /// With `(uintptr_t)addr`, what a peer needs to reach it.
    key: u32,
    reserved: u32,
    addr: *mut c_void,
    len: usize,
}
impl Growable for mpxy_region {}

/// Whole pages of a memfd that has `F_SEAL_SHRINK`. This struct will not grow.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_piece {
    offset: u64,
    len: u64,
    /// It may be closed after the registration.
    fd: c_int,
    reserved: u32,
}

pub(crate) fn rights(bits: u32) -> Result<Access> {
    let access = Access::from_bits(bits).ok_or_else(|| invalid("unknown access bits"))?;
    let stores = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    Ok(if stores { access | Access::LOCAL_WRITE } else { access })
}

fn shared_mapping(len: u64) -> io::Result<Mapping> {
    let mapping = Mapping::new_shared(c"mpxy", len)?;
    // SAFETY: the range is the mapping's, and the advice changes no contents.
    match unsafe {
        libc::madvise(mapping.at(0, 0).cast(), mapping.size() as usize, libc::MADV_DONTFORK)
    } {
        0 => Ok(mapping),
        _ => Err(io::Error::last_os_error()),
    }
}

type Made = (Registered, *mut c_void);

/// The part that all four ways to make a region share.
unsafe fn make_region(
    client: Option<&mpxy_client>,
    len: usize,
    access: u32,
    region: *mut mpxy_region,
    make: impl FnOnce(&mpxy_client, Access) -> Result<Made>,
) -> c_int {
    with(client, |client| {
        // SAFETY: the caller's contract.
        let mut place = unsafe { Place::new(region) }?;
        if len == 0 {
            return Err(invalid("a region cannot be empty"));
        }
        let (Registered { region: id, key }, addr) = make(client, rights(access)?)?;
        place.put(&mpxy_region { size: 0, id, key, reserved: 0, addr, len });
        Ok(())
    })
}

/// Creates a protection domain. `landing` is `MPXY_STAGED` or `MPXY_DIRECT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_domain_create(
    client: Option<&mpxy_client>,
    landing: u32,
    domain: *mut u32,
) -> c_int {
    with(client, |client| {
        let landing = match landing {
            MPXY_STAGED => Landing::Staged,
            MPXY_DIRECT => Landing::Direct,
            _ => return Err(invalid("landing is MPXY_STAGED or MPXY_DIRECT")),
        };
        // SAFETY: the caller's contract.
        unsafe { edge::give(domain, || client.raw.create_domain(landing)) }
    })
}

/// `MPXY_EBUSY` while it has regions, queue pairs or shared receive queues.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_domain_destroy(client: Option<&mpxy_client>, domain: u32) -> c_int {
    with(client, |client| client.raw.destroy_domain(domain))
}

/// Allocates and registers zeroed, page-aligned memory. `kind` is `MPXY_SHARED` or `MPXY_ORDINARY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_alloc(
    client: Option<&mpxy_client>,
    domain: u32,
    kind: u32,
    len: usize,
    access: u32,
    region: *mut mpxy_region,
) -> c_int {
    let make = |client: &mpxy_client, access| {
        let mapping = match kind {
            MPXY_SHARED => shared_mapping(len as u64),
            MPXY_ORDINARY => Mapping::private(len as u64),
            _ => return Err(invalid("kind is MPXY_SHARED or MPXY_ORDINARY")),
        };
        let mapping = mapping.map_err(|error| {
            Error::new(ErrorKind::NoResources, format!("cannot allocate {len} bytes: {error}"))
        })?;
        let (registered, mapping) = client.raw.register_mapping(domain, mapping, len, access)?;
        Ok((registered, mapping.at(0, len).cast()))
    };
    // SAFETY: the caller's contract.
    unsafe { make_region(client, len, access, region, make) }
}

/// Registers any range as ordinary memory. Keep it mapped until it is deregistered. In a direct
/// domain it takes no remote rights and no receives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_register(
    client: Option<&mpxy_client>,
    domain: u32,
    addr: *mut c_void,
    len: usize,
    access: u32,
    region: *mut mpxy_region,
) -> c_int {
    // SAFETY: the caller's contract, and it keeps the range mapped.
    unsafe {
        make_region(client, len, access, region, |client, access| {
            Ok((client.raw.register(domain, addr.cast(), len, access)?, addr))
        })
    }
}

/// Turns private, writable memory into shared memory in place, and registers it. Deregistering
/// turns it back. Read the limits in the manual first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_adopt(
    client: Option<&mpxy_client>,
    domain: u32,
    addr: *mut c_void,
    len: usize,
    access: u32,
    region: *mut mpxy_region,
) -> c_int {
    let make = |client: &mpxy_client, access| {
        // SAFETY: the caller keeps the range mapped until it is deregistered.
        Ok((unsafe { client.raw.adopt(domain, addr.cast(), len, access) }?, addr))
    };
    // SAFETY: the caller's contract.
    unsafe { make_region(client, len, access, region, make) }
}

/// Registers memfds of your own as shared memory: `len` bytes of `count` pieces laid end to end.
/// Peers call the first byte `addr`, and it lies as far into the first page as `addr` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_register_pieces(
    client: Option<&mpxy_client>,
    domain: u32,
    pieces: *const mpxy_piece,
    count: usize,
    addr: *mut c_void,
    len: usize,
    access: u32,
    region: *mut mpxy_region,
) -> c_int {
    let borrow = |&mpxy_piece { fd, offset, len, .. }| {
        // SAFETY: asking for a descriptor's flags is harmless, and one that is open stays so for
        // the length of the call.
        let fd =
            unsafe { (libc::fcntl(fd, libc::F_GETFD) >= 0).then(|| BorrowedFd::borrow_raw(fd)) };
        Ok(SharedPiece {
            fd: fd.ok_or_else(|| invalid("a piece's descriptor is not open"))?,
            offset,
            len,
        })
    };
    let make = |client: &mpxy_client, access| {
        // SAFETY: the caller's contract.
        let pieces = unsafe { edge::slice(pieces, count) }?;
        let pieces: Vec<_> = pieces.iter().map(borrow).collect::<Result<_>>()?;
        let (start, len) = (addr as u64, len as u64);
        Ok((client.raw.register_shared(domain, start, len, access, &pieces, start % PAGE)?, addr))
    };
    // SAFETY: the caller's contract.
    unsafe { make_region(client, len, access, region, make) }
}

/// Once it succeeds, the memory is never touched again and its key fails; memory from `mpxy_alloc`
/// is freed. `MPXY_EBUSY` while a posted request names the region.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_deregister(client: Option<&mpxy_client>, region: u32) -> c_int {
    with(client, |client| client.raw.deregister(region))
}

/// The same, whatever names the region. An unfinished request that does fails with
/// `MPXY_STATUS_LOCAL_PROTECTION` and ends its connection; so does a receive, once a message claims
/// it.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_revoke(client: Option<&mpxy_client>, region: u32) -> c_int {
    with(client, |client| client.raw.revoke(region))
}
