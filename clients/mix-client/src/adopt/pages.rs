//! Scratch mappings, and finding out what is mapped where without `/proc`.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;

use nix::errno::Errno;

pub(super) const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub(super) fn unservable(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("the memory cannot be adopted: {why}"))
}

pub(super) fn page_size() -> usize {
    // SAFETY: it only reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A mapping that is unmapped on drop, unless it has been moved elsewhere and forgotten.
#[derive(Debug)]
pub(super) struct Pages(pub(super) Range<usize>);

impl Pages {
    fn map(len: usize, flags: i32, fd: i32, offset: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused range.
        let at =
            unsafe { libc::mmap(std::ptr::null_mut(), len, READ_WRITE, flags, fd, offset as _) };
        if at == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(at as usize..at as usize + len))
    }

    pub(super) fn private(len: usize) -> io::Result<Self> {
        Self::map(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    /// The part of the memfd that stands for `range`. No child inherits it.
    pub(super) fn shared(file: BorrowedFd, range: &Range<usize>) -> io::Result<Self> {
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
        let pages = Self::map(range.len(), flags, file.as_raw_fd(), range.start)?;
        advise(&pages.0, libc::MADV_DONTFORK)?;
        Ok(pages)
    }

    pub(super) fn split_front(&mut self, len: usize) -> Self {
        self.0.start += len;
        Self(self.0.start - len..self.0.start)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the range is ours, and nothing points into it any more.
            unsafe { libc::munmap(self.0.start as _, self.0.len()) };
        }
    }
}

/// For advice that changes no contents.
fn advise(range: &Range<usize>, advice: i32) -> nix::Result<()> {
    // SAFETY: every caller passes advice that only sets flags of the mapping.
    Errno::result(unsafe { libc::madvise(range.start as _, range.len(), advice) }).map(drop)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Unmapped,
    /// Private and anonymous.
    Anonymous,
    /// A file's or a device's, shared or not.
    File,
}

/// Only private anonymous memory takes `MADV_WIPEONFORK`. The table's lock keeps forks away.
fn kind(range: &Range<usize>) -> Kind {
    let taken = advise(range, libc::MADV_WIPEONFORK);
    if taken.is_ok() || range.len() > page_size() {
        let _ = advise(range, libc::MADV_KEEPONFORK);
    }
    match taken {
        Ok(()) => Kind::Anonymous,
        Err(Errno::ENOMEM) => Kind::Unmapped,
        Err(_) => Kind::File,
    }
}

fn each_page(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let size = page_size();
    range.step_by(size).map(move |start| start..start + size)
}

/// Splits an adopted range into the runs that still map their part of `file`, and the others, which
/// the program has unmapped, and perhaps used for something else.
pub(super) fn sort(file: BorrowedFd, range: Range<usize>) -> io::Result<[Vec<Range<usize>>; 2]> {
    let ours = Pages::map(range.len(), libc::MAP_SHARED, file.as_raw_fd(), range.start)?;
    let mut runs: [Vec<Range<usize>>; 2] = Default::default();
    for (page, expected) in each_page(range).zip(each_page(ours.0.clone())) {
        // The kernel may have put our own mapping into the very hole that the program left.
        let same = !ours.0.contains(&page.start) && is_same_page(&page, expected.start)?;
        let runs = &mut runs[usize::from(!same)];
        match runs.last_mut() {
            Some(run) if run.end == page.start => run.end = page.end,
            _ => runs.push(page),
        }
    }
    Ok(runs)
}

/// Fails where the kernel cannot tell [`sort`] what it needs.
pub(super) fn check_sortable(file: BorrowedFd) -> io::Result<()> {
    let map = || Pages::map(page_size(), libc::MAP_SHARED, file.as_raw_fd(), 0);
    let (one, other) = (map()?, map()?);
    if is_same_page(&one.0, other.0.start)? {
        return Ok(());
    }
    Err(io::Error::other("adopting memory needs a kernel with priority-inheriting futexes"))
}

/// Whether `page` maps the same page of the same file as the shared mapping at `other`. It changes
/// nothing of `page`, which may be anybody's.
fn is_same_page(page: &Range<usize>, other: usize) -> io::Result<bool> {
    let twin = match twin_of(page) {
        Ok(twin) => twin,
        Err(Errno::EINVAL | Errno::EFAULT) => return Ok(false),
        Err(errno) => return Err(errno.into()),
    };
    // A futex call on a writable mapping would dirty a stranger's file.
    // SAFETY: the twin is ours.
    if unsafe { libc::mprotect(twin.0.start as _, twin.0.len(), libc::PROT_READ) } != 0 {
        return Ok(false);
    }
    // The kernel names a shared futex by its file and offset, and refuses to requeue one onto
    // itself. Between two others it fails on a value that the word is all but sure not to hold.
    let (op, unlikely) = (libc::FUTEX_CMP_REQUEUE_PI, 0x7a5c_91e3u32);
    // SAFETY: it only reads the first word, and has no waiter to move.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, twin.0.start, op, 1, 0usize, other, unlikely) };
    Ok(Errno::result(result) == Err(Errno::EINVAL))
}

/// A second mapping of a shared page. A private one gives `EINVAL`, a hole or a device's `EFAULT`.
fn twin_of(page: &Range<usize>) -> nix::Result<Pages> {
    // SAFETY: with an old size of 0 nothing moves.
    match unsafe { libc::mremap(page.start as _, 0, page.len(), libc::MREMAP_MAYMOVE) } {
        libc::MAP_FAILED => Err(Errno::last()),
        twin => Ok(Pages(twin as usize..twin as usize + page.len())),
    }
}

/// Checks that a private copy can stand in for `range`, and faults its pages in.
pub(super) fn check_adoptable(range: &Range<usize>) -> io::Result<()> {
    if kind(range) != Kind::Anonymous {
        for page in each_page(range.clone()) {
            match kind(&page) {
                Kind::Anonymous => {}
                Kind::Unmapped => return Err(unservable("part of it is not mapped")),
                Kind::File => check_private_file(&page)?,
            }
        }
    }
    if !each_page(range.clone()).all(|page| is_writable(page.start)) {
        return Err(unservable("part of it is not writable"));
    }
    Ok(())
}

fn check_private_file(page: &Range<usize>) -> io::Result<()> {
    // Advice for one small page has to split the mapping, which huge pages refuse.
    if advise(page, libc::MADV_RANDOM).is_err() {
        return Err(unservable("it is made of hugetlbfs pages"));
    }
    let _ = advise(page, libc::MADV_NORMAL);
    match twin_of(page) {
        Ok(_) => Err(unservable("it is a shared mapping, which would stop being shared")),
        Err(Errno::EINVAL) => Ok(()),
        Err(_) => Err(unservable("it belongs to a device")),
    }
}

/// Has the kernel add 0 to the word at `addr` atomically, which fails where a store would.
fn is_writable(addr: usize) -> bool {
    let nobody = AtomicU32::new(0);
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x7a5);
    let op = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: no value changes. At worst a waiter wakes early, which futex users must bear.
    unsafe { libc::syscall(libc::SYS_futex, nobody.as_ptr(), op, 0, 0usize, addr, add_zero) >= 0 }
}

/// Splits the mapping after the page at `start`. `mremap` cannot grow two mappings, so `realloc`
/// copies an adopted block, and does not carry our memfd to another address.
pub(super) fn forbid_resizing(start: usize) {
    let _ = advise(&(start..start + page_size()), libc::MADV_RANDOM);
}

/// Makes sure that the main stack has a page below any that the caller's data is on: only that
/// lowest part of it keeps growing.
#[inline(never)]
pub(super) fn grow_stack() {
    std::hint::black_box(&mut [0u8; 8192]);
}
