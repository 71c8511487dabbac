//! Which registered memory has lost its mapping.
//!
//! [`lose`] runs inside `munmap`, perhaps under an allocator's locks. So nothing
//! allocates or frees while it holds a lock of this module, and the locks are the standard
//! library's, which never allocate.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, RwLock};

use arrayvec::ArrayVec;
use mix_client::raw::{Accessor, Atomic};

use super::faults;

type Registry = Mutex<Vec<Entry>>;

/// Null until the first region, and again in a forked child, which has none of its parent's.
static REGISTRY: AtomicPtr<Registry> = AtomicPtr::new(std::ptr::null_mut());
/// While it is set, no access begins.
static IS_PAUSED: AtomicBool = AtomicBool::new(false);

struct Entry {
    range: Range<usize>,
    holes: Arc<Holes>,
}

/// Whether this process has ever registered memory.
#[inline]
pub fn is_active() -> bool {
    !REGISTRY.load(Relaxed).is_null()
}

fn entries() -> Option<MutexGuard<'static, Vec<Entry>>> {
    // SAFETY: a registry is never freed.
    let registry = unsafe { REGISTRY.load(Acquire).as_ref() }?;
    Some(registry.lock().unwrap_or_else(PoisonError::into_inner))
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Whether a region has any of `range`.
pub fn is_watched(range: &Range<usize>) -> bool {
    entries().is_some_and(|entries| entries.iter().any(|entry| overlap(&entry.range, range)))
}

fn bar(entries: &[Entry], range: &Range<usize>) {
    for entry in entries.iter().filter(|entry| overlap(&entry.range, range)) {
        entry.holes.add(range.clone());
    }
}

/// Bars today's regions from `range`, once the copies under way have ended.
pub fn lose(range: Range<usize>) {
    if let Some(entries) = entries() {
        bar(&entries, &range);
    }
}

/// The same for the range that `find` returns. No region is accessed or added meanwhile.
pub fn lose_while_paused(find: impl FnOnce() -> Option<Range<usize>>) {
    let Some(entries) = entries() else { return };
    IS_PAUSED.store(true, Relaxed);
    for entry in entries.iter() {
        // Whoever had the lock has finished, and whoever takes it next sees the flag.
        drop(entry.holes.0.write());
    }
    if let Some(range) = find() {
        bar(&entries, &range);
    }
    IS_PAUSED.store(false, Release);
}

/// The parts of one region whose memory has gone. Every access to the region passes through it.
#[derive(Debug, Default)]
pub struct Holes(RwLock<ArrayVec<Range<usize>, 8>>);

impl Holes {
    fn add(&self, new: Range<usize>) {
        let mut holes = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let gap =
            |hole: &Range<usize>| hole.start.max(new.start).saturating_sub(hole.end.min(new.end));
        let full = holes.is_full();
        match holes.iter_mut().min_by_key(|hole| gap(hole)) {
            // With no room left, what lies between it and the nearest hole is given up too.
            Some(hole) if full || gap(hole) == 0 => {
                *hole = hole.start.min(new.start)..hole.end.max(new.end);
            }
            _ => holes.push(new),
        }
    }

    #[inline]
    fn access<T>(&self, at: usize, len: usize, work: impl FnOnce() -> Option<T>) -> Result<T, i32> {
        let holes = loop {
            let holes = self.0.read().unwrap_or_else(PoisonError::into_inner);
            if !IS_PAUSED.load(Acquire) {
                break holes;
            }
            // The pause lasts for as long as the registry is locked.
            drop(holes);
            drop(entries());
        };
        if holes.iter().any(|hole| overlap(hole, &(at..at + len))) {
            return Err(libc::EFAULT);
        }
        work().ok_or(libc::EFAULT)
    }
}

impl Accessor for Holes {
    unsafe fn read(&self, from: *const u8, to: *mut u8, len: usize) -> Result<(), i32> {
        // SAFETY: `to` is the caller's buffer, and `from` is still the program's region.
        self.access(from.addr(), len, || unsafe { faults::copy(to, from, len) })
    }

    unsafe fn write(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), i32> {
        // SAFETY: likewise, the other way round.
        self.access(to.addr(), len, || unsafe { faults::copy(to, from, len) })
    }

    unsafe fn atomic(&self, at: *mut u64, operation: Atomic) -> Result<u64, i32> {
        // SAFETY: the word is aligned, and still the program's region.
        self.access(at.addr(), 8, || unsafe { faults::atomic(at, operation) })
    }
}

/// Keeps a region's [`Holes`] current, until it is dropped.
pub struct Watch(Arc<Holes>);

impl Watch {
    pub fn new(range: Range<usize>) -> Self {
        let holes = Arc::new(Holes::default());
        let mut larger = Vec::new();
        while let Some(mut entries) = entries() {
            if entries.len() == entries.capacity() && larger.capacity() > entries.len() {
                larger.append(&mut entries);
                std::mem::swap(&mut *entries, &mut larger);
            }
            if entries.len() < entries.capacity() {
                entries.push(Entry { range, holes: holes.clone() });
                break;
            }
            let wanted = 2 * entries.len() + 16;
            drop(entries);
            larger = Vec::with_capacity(wanted);
        }
        Self(holes)
    }

    pub fn has_holes(&self) -> bool {
        !self.0.0.read().unwrap_or_else(PoisonError::into_inner).is_empty()
    }

    pub fn accessor(&self) -> Arc<dyn Accessor> {
        self.0.clone()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(mut entries) = entries()
            && let Some(at) = entries.iter().rposition(|entry| Arc::ptr_eq(&entry.holes, &self.0))
        {
            entries.swap_remove(at);
        }
    }
}

/// Comes before the first [`Watch`].
pub fn start() {
    extern "C" fn in_child() {
        REGISTRY.store(std::ptr::null_mut(), Relaxed);
        IS_PAUSED.store(false, Relaxed);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        faults::catch();
        // SAFETY: the handler only stores two words.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    if !is_active() {
        let new = Box::into_raw(Box::default());
        let _ = REGISTRY.compare_exchange(std::ptr::null_mut(), new, AcqRel, Acquire);
    }
}
