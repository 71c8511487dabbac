//! Protection domains and registered memory.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use mix_proto::ext::{Extent, MAX_PIECES};
use mix_proto::model::{Backing, KeyChoice, Reply, Request};
use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::link::wrong_reply;
use super::{Client, MAX_INLINE, Segment};
use crate::{Access, Error, ErrorKind, Landing, Result};

/// A new region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registered {
    /// Its handle, for segments.
    pub region: u32,
    /// What peers name it by.
    pub key: u32,
}

/// Whole pages of a memfd that has `F_SEAL_SHRINK`.
#[derive(Clone, Copy, Debug)]
pub struct SharedPiece<'a> {
    /// The memfd, which may be closed after the registration.
    pub fd: BorrowedFd<'a>,
    /// Where the piece starts in it.
    pub offset: u64,
    /// Bytes.
    pub len: u64,
}

/// A region of ordinary memory.
#[derive(Clone, Copy)]
pub(super) struct Ordinary {
    domain: u32,
    addr: usize,
    len: u64,
    window: u64,
}

/// The bytes of `segments`, if all are valid ordinary memory of `domain`.
#[inline]
pub(super) fn gather<'a>(
    regions: &FxHashMap<u32, Ordinary>,
    domain: u32,
    segments: &[Segment],
    into: &'a mut [MaybeUninit<u8>; MAX_INLINE],
) -> Option<&'a [u8]> {
    let mut filled = 0;
    for &Segment { region, len, offset } in segments {
        let region = regions.get(&region).filter(|region| region.domain == domain)?;
        region.len.checked_sub(offset)?.checked_sub(len.into())?;
        let to = into.get_mut(filled..filled + len as usize)?;
        let from = std::ptr::with_exposed_provenance(region.addr + offset as usize);
        // SAFETY: the range lies in a registered region, which its owner keeps mapped.
        unsafe { std::ptr::copy_nonoverlapping(from, to.as_mut_ptr(), to.len()) };
        filled += to.len();
    }
    // SAFETY: the loop has written these bytes.
    Some(unsafe { into[..filled].assume_init_ref() })
}

/// Has the kernel fault a range in as an adapter's driver would, which it refuses for memory that
/// is not mapped, lacks the rights, or is a device's.
fn check_servable(addr: usize, len: usize, writable: bool) -> Result<()> {
    // SAFETY: it has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = std::ptr::without_provenance_mut(addr / page * page);
    let len = len + addr % page;
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: none of these calls changes what the memory holds.
    let outcome = Errno::result(unsafe {
        match libc::madvise(start, 0, advice) {
            0 => libc::madvise(start, len, advice),
            // Before Linux 5.14, only holes can be found.
            _ => libc::msync(start, len, libc::MS_ASYNC),
        }
    });
    let why = match outcome {
        Ok(_) => return Ok(()),
        Err(Errno::ENOMEM) => "part of it is not mapped, or memory has run out",
        Err(Errno::EFAULT) => "part of it lies past the end of its file",
        Err(_) if writable => "it is read-only, or a device's",
        Err(_) => "it is not readable, or a device's",
    };
    let message = format!("the memory at {addr:#x} cannot be served: {why}");
    Err(Error::new(ErrorKind::UnservableMemory, message))
}

fn registered(reply: Reply) -> Result<Registered> {
    match reply {
        Reply::Region { region, key } => Ok(Registered { region, key }),
        _ => Err(wrong_reply()),
    }
}

impl Client {
    /// Creates a protection domain.
    pub fn create_domain(&self, landing: Landing) -> Result<u32> {
        self.link().create(&Request::CreateDomain { kind: landing.into() }, |_, _| {})
    }

    /// Destroys one. Busy while it has regions, queue pairs or shared receive queues.
    pub fn destroy_domain(&self, domain: u32) -> Result<()> {
        self.link().free(&Request::DestroyDomain { domain }, |_| {})
    }

    /// Registers any range as ordinary memory, which peers name by its address. In a direct domain
    /// it takes no remote rights and no receives. The first one starts the copy thread.
    ///
    /// # Safety
    /// The range stays mapped with the same rights until [`Self::deregister`] succeeds or the client
    /// is dropped. Requests that name it, and peers as far as `access` allows, read and write it
    /// from other threads: hold no Rust reference to bytes that they may change.
    pub unsafe fn register(
        &self,
        domain: u32,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registered> {
        let (link, start) = (self.link(), addr.expose_provenance());
        link.check_process()?;
        if len == 0 || start.checked_add(len).is_none_or(|end| end > isize::MAX as usize) {
            return Err(Error::invalid(format!("{len} bytes at {addr:p} are no range of memory")));
        }
        let writable = !(access - Access::REMOTE_READ).is_empty();
        check_servable(start, len, writable)?;
        let engine = &link.attachment.engine;
        // SAFETY: as the caller promises; the window is removed with the region.
        let window = unsafe { engine.add_window(addr, len, writable) }
            .map_err(|error| Error::resources("register ordinary memory", error))?;
        let (len, backing, key) = (len as u64, Backing::Window(window), KeyChoice::Daemon);
        let request = Request::Register { domain, addr: start as u64, len, access, backing, key };
        let reply = link.call(&request, &[], move |state, reply| {
            if let Reply::Region { region, .. } = reply {
                state.ordinary.insert(*region, Ordinary { domain, addr: start, len, window });
            }
        });
        reply.and_then(registered).inspect_err(|_| _ = engine.remove_window(window))
    }

    /// Registers shared memory: `len` bytes from `offset` into 1 to 250 `pieces` laid end to end.
    /// Peers call its first byte `addr`, which must lie as far into its page as `offset` does.
    pub fn register_shared(
        &self,
        domain: u32,
        addr: u64,
        len: u64,
        access: Access,
        pieces: &[SharedPiece<'_>],
        offset: u64,
    ) -> Result<Registered> {
        if !(1..=MAX_PIECES).contains(&pieces.len()) {
            return Err(Error::invalid("a shared region has 1 to 250 pieces"));
        }
        let split = |piece: &SharedPiece<'_>| {
            (piece.fd.as_raw_fd(), Extent { offset: piece.offset, len: piece.len })
        };
        let (fds, memory): (Vec<_>, _) = pieces.iter().map(split).unzip();
        let (backing, key) = (Backing::Shared { memory, offset }, KeyChoice::Daemon);
        let request = Request::Register { domain, addr, len, access, backing, key };
        registered(self.link().call(&request, &fds, |_, _| {})?)
    }

    /// Once it succeeds, the memory is never touched again and its key fails. Busy while a posted
    /// request names the region.
    pub fn deregister(&self, region: u32) -> Result<()> {
        let link = self.link();
        link.free(&Request::Deregister { region }, |_| {})?;
        let ordinary = link.lock()?.ordinary.remove(&region);
        ordinary.map(|ordinary| link.attachment.engine.remove_window(ordinary.window));
        Ok(())
    }
}
