//! Learning that memory is about to be unmapped, from the calls that do it: the program's, and
//! those inside the C library and the dynamic linker.
//!
//! A range is given up before the call. No lock is held across a call, since other libraries' hooks
//! run inside it and may deregister memory.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Once, OnceLock};

use libc::{MAP_FAILED, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE, off_t};
use nix::errno::Errno;

use super::calls::{Code, page};
use super::monitor;
use super::watch::{is_active, is_watched, lose};
use crate::export::tell;

unsafe extern "C" {
    /// The end of the heap.
    safe static __curbrk: AtomicUsize;
}

/// The pages that a call with these arguments acts on: none, if it will refuse them.
fn pages(start: usize, len: usize) -> Range<usize> {
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page()));
    start..end.filter(|_| start.is_multiple_of(page())).unwrap_or(start)
}

fn unmap(start: usize, len: usize) {
    if is_active() {
        lose(pages(start, len));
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

/// `call` takes the flags.
fn remap(
    (start, len): (usize, usize),
    (target, new_len): (usize, usize),
    flags: c_int,
    call: impl Fn(c_int) -> *mut c_void,
) -> *mut c_void {
    if !is_active() {
        return call(flags);
    }
    let (old, new) = (pages(start, len), pages(start, new_len));
    let mut mapped = MAP_FAILED;
    if flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) != 0 {
        lose(old.clone());
        if flags & MREMAP_FIXED != 0 {
            unmap(target, new_len);
        }
    } else if !new.is_empty() && new.end < old.end {
        lose(new.end..old.end);
    } else if flags & MREMAP_MAYMOVE != 0 && is_watched(&old) {
        // Regions go on if it can grow in place. If not, they must be barred before it moves.
        mapped = call(flags & !MREMAP_MAYMOVE);
        if mapped == MAP_FAILED && Errno::last() == Errno::ENOMEM {
            lose(old.clone());
        }
    }
    if mapped == MAP_FAILED {
        mapped = call(flags);
    }
    if mapped.addr() == start {
        lose(old.end..new.end);
    } else if mapped != MAP_FAILED {
        unmap(mapped.addr(), new_len);
    }
    mapped
}

/// The heap is about to end here. 0 only asks where it ends.
fn set_break(end: usize) {
    let old = __curbrk.load(Relaxed);
    if is_active() && (1..old).contains(&end) {
        lose(end.next_multiple_of(page())..old.next_multiple_of(page()));
    }
}

fn move_break(change: isize) {
    set_break(__curbrk.load(Relaxed).saturating_add_signed(change));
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
        lose(range);
    }
}

/// Makes one for the monitor, which must not give way to itself.
pub fn userfaultfd(flags: c_int) -> c_int {
    // SAFETY: it only makes a descriptor.
    unsafe { syscall::next(libc::SYS_userfaultfd, flags as usize, 0, 0, 0, 0, 0) }.addr() as c_int
}

/// The C library's own functions. Its allocator and its threads must not end up in the stand-ins of
/// some library that follows us.
struct Originals {
    munmap: extern "C" fn(usize, usize) -> c_int,
    mmap: extern "C" fn(usize, usize, c_int, c_int, c_int, off_t) -> *mut c_void,
    mremap: extern "C" fn(usize, usize, usize, c_int, usize) -> *mut c_void,
    sbrk: extern "C" fn(isize) -> *mut c_void,
}

static ORIGINALS: OnceLock<Originals> = OnceLock::new();

extern "C" fn inner_munmap(start: usize, len: usize) -> c_int {
    unmap(start, len);
    (ORIGINALS.wait().munmap)(start, len)
}

extern "C" fn inner_mmap(
    at: usize,
    len: usize,
    rights: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    map(at, len, flags, || (ORIGINALS.wait().mmap)(at, len, rights, flags, fd, offset))
}

extern "C" fn inner_mremap(
    start: usize,
    len: usize,
    new_len: usize,
    flags: c_int,
    target: usize,
) -> *mut c_void {
    let call = |flags| (ORIGINALS.wait().mremap)(start, len, new_len, flags, target);
    remap((start, len), (target, new_len), flags, call)
}

extern "C" fn inner_sbrk(change: isize) -> *mut c_void {
    move_break(change);
    (ORIGINALS.wait().sbrk)(change)
}

/// Other libraries' hooks do not expect to run under the dynamic linker's lock.
extern "C" fn linker_munmap(start: usize, len: usize) -> c_int {
    unmap(start, len);
    // SAFETY: the dynamic linker asked for it.
    unsafe { syscall::next(libc::SYS_munmap, start, len, 0, 0, 0, 0) }.addr() as c_int
}

#[allow(clippy::missing_transmute_annotations, reason = "`Originals` has the types")]
fn redirect_inner_calls() -> Result<(), Errno> {
    // SAFETY: the names are C strings, the functions have the signatures that `Originals` states,
    // and each of ours does what the one that it replaces does.
    unsafe {
        let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |name: &CStr| {
            Some(libc::dlsym(libc, name.as_ptr())).filter(|it| !it.is_null()).ok_or(Errno::ENOENT)
        };
        let (munmap, mmap, mremap, sbrk) =
            (find(c"munmap")?, find(c"mmap")?, find(c"mremap")?, find(c"sbrk")?);
        ORIGINALS.get_or_init(|| Originals {
            munmap: std::mem::transmute(munmap),
            mmap: std::mem::transmute(mmap),
            mremap: std::mem::transmute(mremap),
            sbrk: std::mem::transmute(sbrk),
        });
        Code::around(munmap.addr()).ok_or(Errno::ENOENT)?.redirect(&[
            (munmap.addr(), inner_munmap as *const () as usize),
            (mmap.addr(), inner_mmap as *const () as usize),
            (mremap.addr(), inner_mremap as *const () as usize),
            (sbrk.addr(), inner_sbrk as *const () as usize),
        ])?;
        let linker = Code::around(find(c"__tls_get_addr")?.addr()).ok_or(Errno::ENOENT)?;
        let starts = linker.unnamed_munmap().ok_or(Errno::ENOENT)?;
        linker.redirect(&starts.map(|start| (start, linker_munmap as *const () as usize)))
    }
}

/// Comes before the first region.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // Our locks wait through it, and a lookup from inside the allocator could allocate.
        syscall::NEXT.address();
        if let Err(error) = redirect_inner_calls() {
            tell(&format_args!(
                "cannot follow the C library's own unmappings ({error}): deregister memory \
                 before you free it"
            ));
        }
    });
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
        let call = |flags| next(start, len, new_len, flags, target);
        remap((start, len), (target, new_len), flags, call)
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
        set_break(end);
        next(end)
    }

    fn sbrk(change: isize) -> *mut c_void {
        move_break(change);
        next(change)
    }

    /// Other libraries' hooks end in this, in place of the function that they have overwritten.
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize)
    -> *mut c_void {
        let call = |d| next(number, a, b, c, d, e, f);
        match number {
            libc::SYS_mmap => return map(a, b, d as c_int, || call(d)),
            libc::SYS_mremap => {
                return remap((a, b), (e, c), d as c_int, |flags| call(flags as usize));
            }
            libc::SYS_munmap => unmap(a, b),
            libc::SYS_brk => set_break(a),
            libc::SYS_shmdt => detach(a),
            libc::SYS_userfaultfd => monitor::give_way(),
            _ => {}
        }
        call(d)
    }
}
