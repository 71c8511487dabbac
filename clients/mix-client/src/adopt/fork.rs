//! Giving a forked child its own copy of adopted pages.
//!
//! No child inherits the shared mapping. Pages wholly inside a registered range are copied before
//! the fork, and the child maps the copy in their place. A page on the edge of a range may also
//! hold stack frames or allocator state, which the child uses before any handler runs. Such a page
//! is private for the length of the fork, and the parent then merges its changes back.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{MutexGuard, OnceLock};
use std::time::Duration;

use super::counts::Counts;
use super::futex::{wait_while, wake_all};
use super::pages::{self, Pages};
use super::swap::{Mover, Transfer};
use super::table::{Table, table};

/// 1 while edge pages are private.
static FORKING: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static IN_PROGRESS: RefCell<Option<Fork>> = const { RefCell::new(None) };
}

struct Fork {
    table: MutexGuard<'static, Table>,
    mover: Option<Mover>,
    /// With the address that each belongs at.
    copies: Vec<(usize, Pages)>,
    edges: Vec<Edge>,
}

struct Edge {
    range: Range<usize>,
    /// Its contents when it became private.
    baseline: Pages,
    /// Mapped beforehand, so that going back needs no memory.
    shared: Pages,
}

/// Waits while another thread's `fork` has adopted pages out of step with the daemon.
///
/// Call it before posting from adopted memory, and between taking a completion and reading its
/// data. Otherwise it costs one load.
#[inline]
pub fn wait_for_fork() {
    while FORKING.load(Ordering::SeqCst) != 0 {
        wait_while(&FORKING, 1);
    }
}

pub(super) fn install_handlers() -> io::Result<()> {
    static RESULT: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handlers are plain functions, which libc forgets if this library is unloaded.
    let install = || unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
    match *RESULT.get_or_init(install) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

fn copy_of(range: &Range<usize>) -> io::Result<Pages> {
    let copy = Pages::private(range.len())?;
    // SAFETY: both are mapped and as long, and any bytes will do.
    unsafe { std::ptr::copy(range.start as *const u8, copy.0.start as *mut u8, range.len()) };
    Ok(copy)
}

fn make_private(mover: &Mover, file: BorrowedFd, range: Range<usize>) -> io::Result<Edge> {
    let (baseline, shared) = (Pages::private(range.len())?, Pages::shared(file, &range)?);
    let transfer = Transfer::CopyWithBaseline(baseline.0.start);
    mover.swap(&range, Pages::private(range.len())?, transfer).map_err(|failed| failed.error)?;
    Ok(Edge { range, baseline, shared })
}

/// A fork cannot be refused from here. Where memory runs out, the child lacks those pages.
extern "C" fn prepare() {
    let mut fork = Fork { table: table(), mover: None, copies: Vec::new(), edges: Vec::new() };
    if let Some(file) = &fork.table.file {
        FORKING.store(1, Ordering::SeqCst);
        fork.mover = Mover::new().ok();
        let adopted = fork.table.users.parts(&(0..usize::MAX)).into_iter();
        let adopted = adopted.filter(|(_, users)| *users > 0);
        let sorted = adopted.flat_map(|(range, _)| pages::sort(file.as_fd(), range));
        let present = sorted.flat_map(|[still_ours, _]| still_ours);
        for (range, edges) in present.flat_map(|range| fork.table.edges.parts(&range)) {
            match &fork.mover {
                Some(mover) if edges > 0 => {
                    fork.edges.extend(make_private(mover, file.as_fd(), range));
                }
                _ => fork.copies.extend(copy_of(&range).map(|copy| (range.start, copy))),
            }
        }
    }
    IN_PROGRESS.set(Some(fork));
}

extern "C" fn parent() {
    let Some(Fork { table, mover, edges, .. }) = IN_PROGRESS.take() else { return };
    if let Some(mover) = mover {
        for Edge { range, baseline, mut shared } in edges {
            // It fails only while no thread can be started. Giving up would cut the region off.
            while let Err(failed) = mover.swap(&range, shared, Transfer::Changes(baseline.0.start))
            {
                shared = failed.target;
                std::thread::sleep(Duration::from_millis(1));
            }
            pages::forbid_resizing(range.start);
        }
    }
    if FORKING.swap(0, Ordering::SeqCst) != 0 {
        wake_all(&FORKING);
    }
    drop(table);
}

extern "C" fn child() {
    let Some(Fork { mut table, copies, edges, .. }) = IN_PROGRESS.take() else { return };
    for (at, copy) in copies {
        let (len, flags) = (copy.0.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: the copy is ours, and it fills the hole that the shared mapping left.
        if unsafe { libc::mremap(copy.0.start as _, len, len, flags, at) } != libc::MAP_FAILED {
            std::mem::forget(copy);
        }
    }
    // These mappings were not inherited, so their addresses are not ours to unmap.
    edges.into_iter().for_each(|edge| std::mem::forget(edge.shared));
    *table =
        Table { file: None, users: Counts::new(), edges: Counts::new(), epoch: table.epoch + 1 };
    FORKING.store(0, Ordering::SeqCst);
}
