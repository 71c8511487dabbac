//! Registering and deregistering memory.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use mix_proto::ext::{Extent, MAX_PIECES};
use mix_proto::model::{self, Access, KeyChoice, Reply, Request};
use mix_shm::{Accessor, Mapping, Piece, Window};
use nix::errno::Errno;

use super::region::{Backing, Region, RegionInfo};
use super::session::{Session, wrong_reply};
use crate::adopt::Adoption;
use crate::error::{Error, ErrorKind, Result};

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

impl<'a> From<&'a Piece> for SharedPiece<'a> {
    fn from(piece: &'a Piece) -> Self {
        Self { fd: piece.fd.as_fd(), offset: piece.offset, len: piece.len }
    }
}

/// How to register ordinary memory.
#[derive(Clone, Debug, Default)]
pub struct RegionOptions {
    /// Its rights.
    pub access: Access,
    /// What peers call its first byte, if not its address.
    pub iova: Option<u64>,
    /// Makes every access to the range, which the library then neither touches nor checks.
    pub accessor: Option<Arc<dyn Accessor>>,
}

/// Has the kernel fault a range in as an adapter's driver would, which it refuses for memory that
/// is not mapped, lacks the rights, or is a device's.
pub fn check_servable(addr: usize, len: usize, writable: bool) -> Result<()> {
    // SAFETY: it has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = std::ptr::without_provenance_mut(addr / page * page);
    let len = len.saturating_add(addr % page);
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: none of these calls changes what the memory holds.
    let outcome = Errno::result(unsafe {
        let outcome = libc::madvise(start, len, advice);
        let errno = Errno::last();
        let own_stack = std::ptr::without_provenance_mut((&raw const page).addr() / page * page);
        if outcome != 0 && errno == Errno::EINVAL && libc::madvise(own_stack, page, advice) != 0 {
            // Before Linux 5.14 and under gVisor, only holes can be found.
            libc::msync(start, len, libc::MS_ASYNC)
        } else {
            errno.set();
            outcome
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

fn is_writable(access: Access) -> bool {
    !(access - Access::REMOTE_READ).is_empty()
}

fn register(
    session: &Session,
    info: RegionInfo,
    (memory, fds): (model::Backing<Vec<Extent>>, &[RawFd]),
    window: Option<Window>,
    backing: Backing,
) -> Result<Registered> {
    let RegionInfo { domain, iova: addr, len, access } = info;
    let key = KeyChoice::Daemon;
    let request = Request::Register { domain, addr, len, access, backing: memory, key };
    let turn = session.turn()?;
    let Reply::Region { region, key } = turn.call(&request, fds, |_, _| {})? else {
        return Err(wrong_reply());
    };
    session.objects.regions.insert(region, Region { info, window, backing, context: 0 });
    Ok(Registered { region, key })
}

/// # Safety
/// As for [`Window::new`], until the region is deregistered or the session has ended.
pub(super) unsafe fn register_ordinary(
    session: &Session,
    domain: u32,
    (addr, len): (*mut u8, usize),
    options: &RegionOptions,
    mapping: Option<Arc<Mapping>>,
) -> Result<Registered> {
    session.check_process()?;
    let RegionOptions { access, iova, accessor } = options.clone();
    if len == 0 || addr.addr().checked_add(len).is_none_or(|end| end > isize::MAX as usize) {
        return Err(Error::invalid(format!("{len} bytes at {addr:p} are no range of memory")));
    }
    if accessor.is_none() {
        check_servable(addr.addr(), len, is_writable(access))?;
    }
    // SAFETY: as the caller promises; both copies of the window go with the region.
    let window = unsafe { Window::new(addr, len, is_writable(access), accessor) };
    let engine = &session.attachment.engine;
    let at = engine.insert(window.clone());
    let at = at.map_err(|error| Error::resources("register ordinary memory", error))?;
    let iova = iova.unwrap_or(addr.addr() as u64);
    let info = RegionInfo { domain, iova, len: len as u64, access };
    let backing = Backing { engine_window: Some(at), mapping, adoption: None };
    register(session, info, (model::Backing::Window(at), &[]), Some(window), backing)
        .inspect_err(|_| _ = engine.remove_window(at))
}

pub(super) fn register_shared(
    session: &Session,
    info: RegionInfo,
    (pieces, offset): (&[SharedPiece<'_>], u64),
    window: Option<Window>,
    backing: Backing,
) -> Result<Registered> {
    if !(1..=MAX_PIECES).contains(&pieces.len()) {
        return Err(Error::invalid("a shared region has 1 to 250 pieces"));
    }
    let split = |piece: &SharedPiece<'_>| {
        (piece.fd.as_raw_fd(), Extent { offset: piece.offset, len: piece.len })
    };
    let (fds, memory): (Vec<_>, _) = pieces.iter().map(split).unzip();
    register(session, info, (model::Backing::Shared { memory, offset }, &fds), window, backing)
}

pub(super) fn register_mapping(
    session: &Session,
    domain: u32,
    mut mapping: Mapping,
    len: usize,
    access: Access,
) -> Result<(Registered, Arc<Mapping>)> {
    if len as u64 > mapping.size() {
        return Err(Error::invalid("a region cannot be longer than its mapping"));
    }
    let (addr, pieces, mapping) = (mapping.at(0, len), mapping.take_pieces(), Arc::new(mapping));
    let kept = Some(mapping.clone());
    let registered = if pieces.is_empty() {
        let options = RegionOptions { access, ..RegionOptions::default() };
        // SAFETY: the region keeps the mapping.
        unsafe { register_ordinary(session, domain, (addr, len), &options, kept) }
    } else {
        let info = RegionInfo { domain, iova: addr.addr() as u64, len: len as u64, access };
        let pieces: Vec<_> = pieces.iter().map(SharedPiece::from).collect();
        // SAFETY: as above.
        let window = unsafe { Window::new(addr, len, is_writable(access), None) };
        let backing = Backing { mapping: kept, ..Backing::default() };
        register_shared(session, info, (&pieces, 0), Some(window), backing)
    };
    Ok((registered?, mapping))
}

/// # Safety
/// As for [`Adoption::new`], and the range stays mapped while requests name the region.
pub(super) unsafe fn adopt(
    session: &Session,
    domain: u32,
    (addr, len): (*mut u8, usize),
    access: Access,
) -> Result<Registered> {
    session.check_process()?;
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidInput => Error::new(ErrorKind::UnservableMemory, error.to_string()),
        _ => Error::resources("adopt the memory", error),
    };
    // SAFETY: as the caller promises.
    let (adoption, window) = unsafe {
        let adoption = Adoption::new(addr, len).map_err(explain)?;
        (adoption, Window::new(addr, len, is_writable(access), None))
    };
    let (piece, offset) = (adoption.piece().map_err(explain)?, adoption.offset());
    let info = RegionInfo { domain, iova: addr.addr() as u64, len: len as u64, access };
    let backing = Backing { adoption: Some(adoption), ..Backing::default() };
    register_shared(session, info, (&[(&piece).into()], offset), Some(window), backing)
}

/// With `force`, requests that name the region fail. Without, they make it `Busy`.
pub(super) fn deregister(session: &Session, region: u32, force: bool) -> Result<()> {
    let turn = session.turn()?;
    turn.free(&Request::Deregister { region, force })?;
    let region = session.objects.regions.remove(region);
    // Adopted pages move back, and mappings go, without holding up other requests.
    drop(turn);
    if let Some(window) = region.as_ref().and_then(|region| region.backing.engine_window) {
        session.attachment.engine.remove_window(window);
    }
    Ok(())
}
