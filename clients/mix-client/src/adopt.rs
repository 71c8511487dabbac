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
//! * `realloc`, `free` or `munmap` of adopted memory leaves the region on the old pages. Whatever
//!   is mapped there later is not touched.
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
mod futex;
mod pages;
mod swap;
mod table;

use std::io;
use std::ops::Range;

pub use fork::wait_for_fork;
use mix_shm::Piece;
use pages::{page_size, unservable};
use table::{FILE_SIZE, table};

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
