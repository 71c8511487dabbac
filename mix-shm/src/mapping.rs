//! Mapped memory that another process may change at any time.

use std::any::Any;
use std::ffi::CStr;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use mix_proto::ext::MAX_PIECES;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::descriptor::above_stdio;
use crate::place::{copy_racy, place};
use crate::spin::spawn_helper;

/// The page size that the protocol counts in.
pub const PAGE: u64 = 4096;

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// The largest memfd that this process may create: `ulimit -f` applies to those too.
pub fn file_size_limit() -> u64 {
    getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Creates a memfd of `len` bytes whose size cannot change. Past [`file_size_limit`] it fails with
/// `FileTooLarge`, where the kernel would end the process with `SIGXFSZ`.
pub fn sealed_memfd(name: &CStr, len: u64) -> io::Result<OwnedFd> {
    let limit = file_size_limit();
    if len > limit {
        let why = format!(
            "{len} bytes of shared memory exceed the file size limit of {limit}: raise ulimit -f"
        );
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    let fd = above_stdio(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?)?;
    nix::unistd::ftruncate(&fd, i64::try_from(len).map_err(|_| invalid("the size is too large"))?)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&fd, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(fd)
}

/// Asks the kernel to back `len` unused bytes of a memfd with huge pages, which more than
/// halves the cost of sending from it. They are resident from then on, so a memfd that is very
/// large, and may be meant to stay sparse, is left as it is. So is any that the kernel refuses.
pub fn prefer_huge_pages(fd: &OwnedFd, offset: u64, len: u64) {
    const HUGE: usize = 2 << 20;
    const MOST: u64 = 256 << 20;
    const MADV_COLLAPSE: i32 = 25;
    let whole = NonZeroUsize::new(len as usize / HUGE * HUGE).filter(|_| len <= MOST);
    let Some(whole) = whole else { return };
    let Ok(room) = Mapping::reserve(len + HUGE as u64, ProtFlags::PROT_NONE) else { return };
    let aligned = NonZeroUsize::new((room.base.as_ptr() as usize).next_multiple_of(HUGE));
    let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
    // SAFETY: it replaces part of `room`, which nothing else uses and which unmaps it again.
    let Ok(base) = (unsafe { mmap(aligned, whole, READ_WRITE, flags, fd, offset as i64) }) else {
        return;
    };
    for offset in (0..whole.get()).step_by(HUGE) {
        // The kernel collapses no range that is all hole.
        // SAFETY: the range is inside that mapping, and neither advice changes its contents.
        unsafe {
            let at = base.as_ptr().byte_add(offset);
            if nix::libc::madvise(at, PAGE as usize, nix::libc::MADV_POPULATE_READ) != 0
                || nix::libc::madvise(at, HUGE, MADV_COLLAPSE) != 0
            {
                return;
            }
        }
    }
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// Whole pages of a memfd.
#[derive(Debug)]
pub struct Piece {
    /// The memfd.
    pub fd: OwnedFd,
    /// Where the piece starts in it.
    pub offset: u64,
    /// Bytes.
    pub len: u64,
}

impl Piece {
    /// Refuses whatever could raise SIGBUS or stall in a page fault.
    fn check(&self) -> io::Result<()> {
        let seals = fcntl(&self.fd, FcntlArg::F_GET_SEALS)
            .map_err(|_| invalid("the descriptor is not a memfd"))?;
        if !SealFlag::from_bits_retain(seals).contains(SealFlag::F_SEAL_SHRINK) {
            return Err(invalid("the memfd is not sealed: add F_SEAL_SHRINK"));
        }
        if fstatfs(&self.fd)?.filesystem_type() != TMPFS_MAGIC {
            return Err(invalid("the memfd is backed by hugetlbfs, whose page faults can fail"));
        }
        if self.len == 0 || !self.len.is_multiple_of(PAGE) || !self.offset.is_multiple_of(PAGE) {
            return Err(invalid("a piece of shared memory is not whole pages"));
        }
        let size = u64::try_from(fstat(&self.fd)?.st_size).unwrap_or(0);
        match self.offset.checked_add(self.len) {
            Some(end) if end <= size => Ok(()),
            _ => Err(invalid("a piece of shared memory ends past its memfd")),
        }
    }
}

/// A readable and writable mapping. It hands out no slices, since its bytes can change under us.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    shared: bool,
    keep_pages: bool,
    unmap_aside: bool,
    pieces: Vec<Piece>,
    held: Option<Box<dyn Any + Send + Sync>>,
    /// The mapping that this is a part of, which unmaps it.
    whole: Option<Arc<Mapping>>,
}

// SAFETY: it owns its address range, and all access goes through raw pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory.
    pub fn private(len: u64) -> io::Result<Self> {
        Self::reserve(len, READ_WRITE)
    }

    fn reserve(len: u64, protection: ProtFlags) -> io::Result<Self> {
        let len = usize::try_from(len).ok().and_then(NonZeroUsize::new);
        let len = len.ok_or_else(|| invalid("a mapping cannot be empty"))?;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel picks an unused range.
        let base = unsafe { mmap_anonymous(None, len, protection, flags) }?;
        // A huge page would make one touched slot of a ring cost 2 MiB. Kernels without them refuse.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { madvise(base, len.get(), MmapAdvise::MADV_NOHUGEPAGE) };
        Ok(Self {
            base: base.cast(),
            len: len.get(),
            shared: false,
            keep_pages: false,
            unmap_aside: false,
            pieces: Vec::new(),
            held: None,
            whole: None,
        })
    }

    /// A view of whole pages, which keeps all of the mapping alive. It has no pieces.
    pub fn part(self: &Arc<Self>, offset: u64, len: u64) -> Self {
        assert!(offset.is_multiple_of(PAGE) && len.is_multiple_of(PAGE), "not whole pages");
        Self {
            base: NonNull::new(self.at(offset, len as usize)).expect("nothing is mapped at 0"),
            len: len as usize,
            shared: self.shared,
            keep_pages: self.keep_pages,
            unmap_aside: false,
            pieces: Vec::new(),
            held: None,
            whole: Some(self.clone()),
        }
    }

    /// Whether other processes can map the same pages.
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// Zeroed shared memory, in as few new memfds as [`file_size_limit`] allows.
    pub fn new_shared(name: &CStr, len: u64) -> io::Result<Self> {
        let len = len.checked_next_multiple_of(PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let most = file_size_limit() / PAGE * PAGE;
        // Where a region's pieces are too few, making a single one says why it cannot be done.
        let step = if most.saturating_mul(MAX_PIECES as u64) < len { len } else { most };
        let piece = |start: u64| {
            let len = step.min(len - start);
            Ok(Piece { fd: sealed_memfd(name, len)?, offset: 0, len })
        };
        Self::shared((0..len).step_by(step.max(1) as usize).map(piece).collect::<io::Result<_>>()?)
    }

    /// Maps `pieces` end to end. One that cannot be served gives `InvalidInput`.
    pub fn shared(pieces: Vec<Piece>) -> io::Result<Self> {
        pieces.iter().try_for_each(Piece::check)?;
        Self::trusted(pieces)
    }

    /// The same for memory that the daemon made. Under gVisor a client cannot read its seals.
    pub(crate) fn trusted(pieces: Vec<Piece>) -> io::Result<Self> {
        let mut total = 0u64;
        for piece in &pieces {
            total = total.checked_add(piece.len).ok_or_else(|| invalid("the size is too large"))?;
        }
        let mut mapping = Self::reserve(total, ProtFlags::PROT_NONE)?;
        let mut at = mapping.base.as_ptr() as usize;
        for piece in &pieces {
            let len =
                NonZeroUsize::new(piece.len as usize).ok_or_else(|| invalid("a piece is empty"))?;
            let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
            let offset = piece.offset as i64;
            // SAFETY: it replaces part of the range reserved above, which nothing uses yet.
            unsafe { mmap(NonZeroUsize::new(at), len, READ_WRITE, flags, &piece.fd, offset) }?;
            at += len.get();
        }
        mapping.shared = true;
        mapping.pieces = pieces;
        Ok(mapping)
    }

    /// The memfds behind it, in order; none for private memory or after [`Self::close_files`].
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// Gives its memfds away. The memory stays mapped.
    pub fn take_pieces(&mut self) -> Vec<Piece> {
        std::mem::take(&mut self.pieces)
    }

    /// Closes its descriptors. The memory stays mapped.
    pub fn close_files(&mut self) {
        self.pieces = Vec::new();
    }

    /// Keeps `value`, such as a share of a quota, until the memory is unmapped.
    pub fn hold(&mut self, value: impl Any + Send + Sync) {
        self.held = Some(Box::new(value));
    }

    /// Has a thread of its own unmap it when it is dropped, and so free the pages that nobody else
    /// maps any more.
    pub fn unmap_aside(&mut self) {
        self.unmap_aside = true;
    }

    /// Bytes in it.
    pub fn size(&self) -> u64 {
        self.len as u64
    }

    /// The address of `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they are not all inside. So do the other methods.
    #[inline]
    pub fn at(&self, offset: u64, len: usize) -> *mut u8 {
        assert!(offset <= self.size() && len <= self.len - offset as usize, "outside the mapping");
        self.base.as_ptr().wrapping_add(offset as usize)
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: u64, into: &mut [u8]) {
        let from = self.at(offset, into.len());
        // SAFETY: `at` checked the range, and any bytes are valid.
        unsafe { copy_racy(into.as_mut_ptr(), from, into.len()) }
    }

    /// Copies bytes in, the last one last.
    #[inline]
    pub fn place(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { place(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len()) }
    }

    /// Copies from a mapping, the last byte last.
    #[inline]
    pub fn place_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize) {
        // SAFETY: `at` checks both ranges.
        unsafe { place(self.at(offset, len), source.at(source_offset, len), len) }
    }

    /// The word at `offset`, a multiple of 8.
    #[inline]
    pub fn word(&self, offset: u64) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8), "misaligned word");
        // SAFETY: in bounds, aligned, and mapped for as long as `self` is borrowed.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// Makes [`Self::discard`] do nothing, for memory whose pages a device holds on to.
    pub fn keep_pages(&mut self) {
        self.keep_pages = true;
    }

    /// Gives whole pages back to the system, if it will take them. They then read as zeros.
    pub fn discard(&self, offset: u64, len: u64) {
        if self.keep_pages {
            return;
        }
        let Some(start) = NonNull::new(self.at(offset, len as usize)) else { return };
        let advice = if self.shared { MmapAdvise::MADV_REMOVE } else { MmapAdvise::MADV_DONTNEED };
        // SAFETY: the range is ours and stays mapped. Failing only leaves the pages in use.
        let _ = unsafe { madvise(start.cast(), len as usize, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.whole.is_some() {
            return;
        }
        if std::mem::take(&mut self.unmap_aside) {
            let (pieces, held) = (std::mem::take(&mut self.pieces), self.held.take());
            let heir = Self { pieces, held, whole: None, ..*self };
            // Without a thread, the heir is dropped here.
            let _ = spawn_helper("unmap", move || drop(heir));
            return;
        }
        // SAFETY: the range is ours, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_unmapped_aside_leaves_the_dropping_thread_free() {
        struct Witness(std::sync::mpsc::Sender<std::thread::ThreadId>);
        impl Drop for Witness {
            fn drop(&mut self) {
                self.0.send(std::thread::current().id()).unwrap();
            }
        }
        let (mut mapping, (sender, dropped_by)) =
            (Mapping::private(PAGE).unwrap(), std::sync::mpsc::channel());
        mapping.hold(Witness(sender));
        mapping.unmap_aside();
        drop(mapping);
        assert_ne!(dropped_by.recv().unwrap(), std::thread::current().id());
    }

    #[test]
    fn kept_pages_survive_a_discard() {
        for (keep, expected) in [(false, 0), (true, 7)] {
            let (mut mapping, mut byte) = (Mapping::private(PAGE).unwrap(), [9]);
            if keep {
                mapping.keep_pages();
            }
            mapping.place(0, &[7]);
            mapping.discard(0, PAGE);
            mapping.read(0, &mut byte);
            assert_eq!(byte, [expected]);
        }
    }
}
