//! Adoption: turning ordinary pages into shared memory in place.
//!
//! In a direct domain the fabric itself stores into a region, so the daemon has to map it. An
//! [`Adoption`] moves the pages under any private, writable range (heap, static data or stack) into
//! a memfd, with their contents and addresses kept, and moves them back when it is dropped.
//!
//! * Adoptions may overlap. A page moves back when the last one that covers it ends.
//! * A thread that writes to a page while it moves waits for the move, and loses nothing. Where
//!   `userfaultfd` is not allowed, and for initialised static data, that takes a `SIGSEGV` handler,
//!   which then stays installed and passes other faults on.
//! * A forked child gets a private copy. After a raw `clone`, which runs no fork handlers, the
//!   child lacks the pages.
//!
//! # Limits
//! * `realloc`, `free` or `munmap` of adopted memory leaves the region on the old pages.
//! * `MADV_DONTNEED` does not zero adopted pages.
//! * A driver that pinned the pages before they moved keeps the old ones.
//! * `mlock`, `madvise` settings and execute permission are not carried along.
//! * Unless the process may use `userfaultfd` on kernel faults, another thread's system call that
//!   stores into a page during the move fails with `EFAULT`, and another running thread's stack
//!   must not be adopted.
//! * Where the `SIGSEGV` handler is used, a thread that writes to the pages must not block that
//!   signal.
//! * While `fork` runs, other threads and peers see each other's stores to a partly registered page
//!   late, and so possibly after later stores to other pages.

mod counts;
mod faults;
mod fork;
mod pages;
mod swap;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mix_shm::{Piece, sealed_memfd};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::resource::{Resource, getrlimit};

use counts::Counts;
pub use fork::wait_for_fork;
use pages::{Pages, page_size};
use swap::{Mover, Transfer};

/// The size of the one sparse memfd, in which each page's offset is its address. So any range is a
/// single piece, however adoptions overlap.
const FILE_SIZE: u64 = 1 << 57;

/// The most bytes that are closed to writers, and held twice, at a time.
const STEP: usize = 2 << 20;

/// Everything that this process has adopted.
struct Table {
    /// Open while anything is adopted.
    file: Option<OwnedFd>,
    /// How many adoptions cover each page.
    users: Counts,
    /// How many cover each page in part only, so that it may hold other data too.
    edges: Counts,
    /// Rises in a forked child, where the parent's adoptions mean nothing.
    epoch: u64,
}

// The standard mutex is one futex word, so a forked child can unlock it.
static TABLE: Mutex<Table> =
    Mutex::new(Table { file: None, users: Counts::new(), edges: Counts::new(), epoch: 0 });

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unservable(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("the memory cannot be adopted: {why}"))
}

fn steps(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(STEP).map(move |start| start..end.min(start + STEP))
}

impl Table {
    fn file(&mut self) -> io::Result<&OwnedFd> {
        let file = match self.file.take() {
            Some(file) => file,
            None if getrlimit(Resource::RLIMIT_FSIZE)?.0 < FILE_SIZE => {
                return Err(io::Error::other(
                    "adopting memory needs a sparse memfd: lift the file size limit (ulimit -f)",
                ));
            }
            None => sealed_memfd(c"mpxy-adopted", FILE_SIZE)?,
        };
        Ok(self.file.insert(file))
    }

    /// Moves whatever part of `range` is not in the memfd into it.
    fn move_in(&mut self, range: &Range<usize>) -> io::Result<()> {
        let mut wanted = Vec::new();
        for (part, users) in self.users.parts(range) {
            // Pages that were freed under an adoption, and mapped anew, have to move again.
            wanted.extend(if users == 0 { vec![part] } else { pages::replaced(part) });
        }
        wanted.iter().try_for_each(pages::check_adoptable)?;
        self.users.add(range);
        let moved = wanted.into_iter().try_for_each(|part| self.fill(part));
        if moved.is_err() {
            self.release(range);
        }
        moved
    }

    fn fill(&mut self, range: Range<usize>) -> io::Result<()> {
        let mover = Mover::new()?;
        for step in steps(range.clone()) {
            let target = Pages::shared(self.file()?.as_fd(), &step)?;
            mover.swap(&step, target, Transfer::Copy).map_err(|failed| failed.error)?;
        }
        pages::forbid_resizing(range.start);
        Ok(())
    }

    /// Ends one use of `range`, and moves back the pages that have no other.
    fn release(&mut self, range: &Range<usize>) {
        self.users.remove(range);
        for (part, _) in self.users.parts(range).into_iter().filter(|(_, users)| *users == 0) {
            if self.move_out(&part).is_err() {
                // The pages work where they are, so they stay there, and fork still knows of them.
                self.users.add(&part);
                self.edges.add(&part);
            }
        }
        if self.users.is_empty() {
            self.file = None;
        }
    }

    fn move_out(&self, range: &Range<usize>) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let mover = Mover::new()?;
        let punch = |range: &Range<usize>| {
            let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(file, mode, range.start as i64, range.len() as i64)
        };
        for part in pages::still_shared(range.clone()) {
            // Cut from one mapping, the steps merge into one again.
            let mut fresh = Pages::private(part.len())?;
            for step in steps(part) {
                let target = fresh.split_front(step.len());
                mover.swap(&step, target, Transfer::Copy).map_err(|failed| failed.error)?;
                punch(&step)?;
            }
        }
        Ok(punch(range)?)
    }
}

/// A range of ordinary memory whose pages are in a memfd for as long as this lives.
///
/// Deregister every region made from it before dropping it.
#[derive(Debug)]
pub struct Adoption {
    bytes: Range<usize>,
    epoch: u64,
}

impl Adoption {
    /// Adopts the pages under `len` bytes at `addr`.
    ///
    /// # Errors
    /// `InvalidInput` if the range is empty, unmapped, read-only, a shared mapping or a device's.
    ///
    /// # Safety
    /// The range must stay mapped until this returns, and must not be unmapped while the adoption
    /// is being dropped. The [limits](self#limits) apply to all that shares its pages.
    pub unsafe fn new(addr: *mut u8, len: usize) -> io::Result<Self> {
        let start = addr as usize;
        let end = start.checked_add(len).filter(|end| len > 0 && (*end as u64) < FILE_SIZE);
        let bytes = start..end.ok_or_else(|| unservable("its range is empty or impossible"))?;
        fork::install_handlers()?;
        pages::grow_stack();
        let mut table = table();
        table.move_in(&whole_pages(&bytes))?;
        edge_pages(&bytes).for_each(|edge| table.edges.add(&edge));
        Ok(Self { bytes, epoch: table.epoch })
    }

    /// Its whole pages, to hand to the daemon.
    pub fn piece(&self) -> io::Result<Piece> {
        let table = table();
        let file = table.file.as_ref().filter(|_| table.epoch == self.epoch);
        let file = file.ok_or_else(|| unservable("it was adopted by the parent process"))?;
        let pages = whole_pages(&self.bytes);
        Ok(Piece { fd: file.try_clone()?, offset: pages.start as u64, len: pages.len() as u64 })
    }

    /// Where its first byte is in [`Self::piece`].
    pub fn offset(&self) -> u64 {
        (self.bytes.start % page_size()) as u64
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        let mut table = table();
        if table.epoch == self.epoch {
            edge_pages(&self.bytes).for_each(|edge| table.edges.remove(&edge));
            table.release(&whole_pages(&self.bytes));
        }
    }
}

fn whole_pages(bytes: &Range<usize>) -> Range<usize> {
    bytes.start - bytes.start % page_size()..bytes.end.next_multiple_of(page_size())
}

/// The pages that `bytes` begins or ends in the middle of.
fn edge_pages(bytes: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    [bytes.start, bytes.end]
        .into_iter()
        .filter(|at| !at.is_multiple_of(page_size()))
        .map(|at| whole_pages(&(at..at + 1)))
}
