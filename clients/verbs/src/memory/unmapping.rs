//! Learning that memory is unmapped, from the calls that do it.
//!
//! `userfaultfd` would tell us more, but containers forbid it, and a range can have only one, which
//! libfabric wants. Where the range is known beforehand, it is given up before the call. No lock is
//! held across a call, since other libraries' hooks run inside it and may deregister memory.

use std::ffi::{c_int, c_long, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{MAP_FAILED, off_t};

use super::interpose::Next;
use super::watch::{is_active, lose, now};

unsafe extern "C" {
    /// The end of the heap.
    safe static __curbrk: AtomicUsize;
}

fn page() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The pages that a call with these arguments acts on: none, if it will refuse them.
fn pages(start: usize, len: usize) -> Range<usize> {
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page()));
    start..end.filter(|_| start.is_multiple_of(page())).unwrap_or(start)
}

fn unmap(start: usize, len: usize) {
    if is_active() {
        lose(pages(start, len), now());
    }
}

fn map(start: usize, len: usize, flags: c_int, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if flags & libc::MAP_FIXED != 0 && flags & libc::MAP_FIXED_NOREPLACE == 0 {
        unmap(start, len);
    }
    let mapped = call();
    // A region that is still here was unmapped in a way that we did not see.
    if mapped != MAP_FAILED {
        unmap(mapped.addr(), len);
    }
    mapped
}

fn remap(
    (start, len): (usize, usize),
    (target, new_len): (usize, usize),
    flags: c_int,
    call: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    if flags & libc::MREMAP_FIXED != 0 {
        unmap(target, new_len);
    }
    let before = now();
    let mapped = call();
    if mapped != MAP_FAILED && is_active() {
        let (old, new) = (pages(start, len), pages(mapped.addr(), new_len));
        if old.start == new.start {
            lose(old.end.min(new.end)..old.end.max(new.end), before);
        } else {
            lose(old, before);
            lose(new, before);
        }
    }
    mapped
}

/// Runs a call that may give the end of the heap back to the system.
#[inline]
fn trim<T>(call: impl FnOnce() -> T) -> T {
    let (before, end) = (now(), __curbrk.load(Relaxed));
    let result = call();
    let new_end = __curbrk.load(Relaxed);
    if new_end < end {
        lose(new_end.next_multiple_of(page())..end.next_multiple_of(page()), before);
    }
    result
}

/// The mapping that glibc's allocator has made for this block alone, if it has. It unmaps those
/// by a call that we cannot stand in for. Other allocators call `munmap`.
///
/// # Safety
/// `block` is null or allocated.
#[inline]
unsafe fn own_mapping(block: *mut c_void) -> Option<Range<usize>> {
    const IS_MAPPED: usize = 2;
    const FLAGS: usize = 7;
    static GLIBC_FREE: Next = Next::new("__libc_free\0");
    if block.is_null() || free::NEXT.address() != GLIBC_FREE.address() {
        return None;
    }
    let header = block.cast::<usize>().wrapping_sub(2);
    // SAFETY: two words come before each of glibc's blocks: if it is mapped the padding, then the
    // size with the flags.
    unsafe {
        let size = header.add(1).read();
        (size & IS_MAPPED != 0)
            .then(|| header.addr() - header.read()..header.addr() + (size & !FLAGS))
    }
}

/// The System V segment that is attached at `start`.
fn segment(start: usize) -> Option<Range<usize>> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut mappings = maps.lines().filter_map(|line| {
        let mut fields = line.split_ascii_whitespace();
        let (from, to) = fields.next()?.split_once('-')?;
        let [from, to, offset] =
            [from, to, fields.nth(1)?].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some((from?, to?, offset?, line.contains("/SYSV")))
    });
    // `mprotect` may have cut it into pieces.
    let last =
        mappings.rfind(|&(from, _, offset, shared)| shared && from.wrapping_sub(offset) == start);
    last.map(|(_, end, ..)| start..end)
}

fn detach(start: usize) {
    if is_active()
        && let Some(range) = segment(start)
    {
        lose(range, now());
    }
}

/// Finds the originals now, so that `free` never has to while regions exist.
pub fn prepare() {
    // SAFETY: a block of one byte is allocated, looked at and freed.
    unsafe {
        let block = libc::malloc(1);
        own_mapping(block);
        libc::free(block);
    }
}

interpose! {
    fn munmap(start: usize, len: usize) -> c_int {
        unmap(start, len);
        next(start, len)
    }

    fn mmap(at: usize, len: usize, rights: c_int, flags: c_int, fd: c_int, offset: off_t)
    -> *mut c_void {
        map(at, len, flags, || next(at, len, rights, flags, fd, offset))
    }

    fn mmap64(at: usize, len: usize, rights: c_int, flags: c_int, fd: c_int, offset: off_t)
    -> *mut c_void {
        map(at, len, flags, || next(at, len, rights, flags, fd, offset))
    }

    fn mremap(start: usize, len: usize, new_len: usize, flags: c_int, target: usize)
    -> *mut c_void {
        remap((start, len), (target, new_len), flags, || next(start, len, new_len, flags, target))
    }

    fn shmdt(start: usize) -> c_int {
        detach(start);
        next(start)
    }

    fn shmat(id: c_int, at: usize, flags: c_int) -> *mut c_void {
        let attached = next(id, at, flags);
        if attached != MAP_FAILED {
            detach(attached.addr());
        }
        attached
    }

    fn brk(end: usize) -> c_int {
        trim(|| next(end))
    }

    fn sbrk(change: isize) -> *mut c_void {
        trim(|| next(change))
    }

    fn malloc_trim(keep: usize) -> c_int {
        trim(|| next(keep))
    }

    fn free(block: *mut c_void) {
        // `dlsym` may itself free something, which is then leaked.
        static LOOKING: AtomicBool = AtomicBool::new(false);
        if !NEXT.is_known() && LOOKING.swap(true, Relaxed) {
            return;
        }
        if !is_active() {
            return next(block);
        }
        if let Some(mapping) = own_mapping(block) {
            lose(mapping, now());
        }
        trim(|| next(block));
    }

    fn realloc(block: *mut c_void, len: usize) -> *mut c_void {
        if !is_active() {
            return next(block, len);
        }
        let (before, old) = (now(), own_mapping(block));
        let moved = trim(|| next(block, len));
        if let Some(old) = old
            && (!moved.is_null() || len == 0)
        {
            let kept = own_mapping(moved).filter(|new| new.start == old.start);
            lose(kept.map_or(old.start, |new| new.end)..old.end, before);
        }
        moved
    }

    /// Other libraries' hooks end in this, in place of the function that they have overwritten.
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize)
    -> *mut c_void {
        let call = || next(number, a, b, c, d, e, f);
        match number {
            libc::SYS_mmap => return map(a, b, d as c_int, call),
            libc::SYS_mremap => return remap((a, b), (e, c), d as c_int, call),
            libc::SYS_munmap => unmap(a, b),
            libc::SYS_shmdt => detach(a),
            _ => {}
        }
        call()
    }
}
