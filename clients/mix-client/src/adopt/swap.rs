//! Replacing live pages: close them to writers, copy them, map the copy over them, let writers on.
//!
//! The pages may hold the caller's own stack, its thread-local data or the allocator's state. So a
//! short-lived bare thread does the work on a stack of its own, while `CLONE_VFORK` keeps the
//! caller asleep in the kernel. That thread stores to nothing but its stack and the copy.

use std::ffi::{c_int, c_long, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{UFFD_API, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::faults;
use super::pages::{Pages, READ_WRITE};

const STACK: usize = 128 << 10;
const WRITEPROTECT_MODE_WP: u64 = 1;

/// How the replacement gets its contents.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    /// It becomes a copy.
    Copy,
    /// The same, and so does the baseline at this address.
    CopyWithBaseline(usize),
    /// It takes only the bytes that differ from the baseline at this address.
    Changes(usize),
}

/// A swap that left the old pages in place.
pub(super) struct Failed {
    pub(super) error: io::Error,
    pub(super) target: Pages,
}

struct Job {
    start: usize,
    len: usize,
    target: usize,
    transfer: Transfer,
    /// Without one, writers are held by [`faults`].
    uffd: Option<c_int>,
    /// What the last system call returned: negative for an error number.
    result: isize,
}

/// What swaps need.
pub(super) struct Mover {
    stack: Pages,
    uffd: Option<OwnedFd>,
}

impl Mover {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { stack: Pages::private(STACK)?, uffd: open_userfaultfd() })
    }

    /// Fills `target` from `range`, which is as long, and maps it there.
    pub(super) fn swap(
        &self,
        range: &Range<usize>,
        target: Pages,
        transfer: Transfer,
    ) -> Result<(), Failed> {
        let job = |uffd| Job {
            start: range.start,
            len: range.len(),
            target: target.0.start,
            transfer,
            uffd,
            result: 0,
        };
        let swapped = match &self.uffd {
            Some(uffd) if self.run(job(Some(uffd.as_raw_fd()))).is_ok() => Ok(()),
            _ => faults::install_handler().and_then(|()| self.run(job(None))),
        };
        match swapped {
            Ok(()) => {
                std::mem::forget(target);
                Ok(())
            }
            Err(error) => Err(Failed { error, target }),
        }
    }

    fn run(&self, mut job: Job) -> io::Result<()> {
        let flags = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_SYSVSEM
            | libc::CLONE_VFORK;
        // The thread inherits the mask, so none of the program's handlers runs on it.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the stack is ours and idle. `job` outlives the thread, since this one sleeps
        // until it has exited; for the same reason it may borrow our thread-local storage.
        let id = unsafe { libc::clone(enter, self.stack.0.end as _, flags, (&raw mut job).cast()) };
        let started = if id < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
        let _ = mask.thread_set_mask();
        started?;
        if job.result < 0 { Err(io::Error::from_raw_os_error(-job.result as i32)) } else { Ok(()) }
    }
}

/// Prefers a descriptor that also holds up the kernel's stores.
fn open_userfaultfd() -> Option<OwnedFd> {
    let fd = [0, UFFD_USER_MODE_ONLY as c_int].into_iter().find_map(|mode| {
        let fd = call(libc::SYS_userfaultfd, [(libc::O_CLOEXEC | mode) as usize, 0, 0, 0, 0]);
        // SAFETY: the call made this descriptor, and nothing else owns it.
        (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as c_int) })
    })?;
    let fd = mix_shm::above_stdio(fd).ok()?;
    (ioctl(fd.as_raw_fd(), UFFDIO_API, [UFFD_API.into(), 0, 0, 0]) == 0).then_some(fd)
}

extern "C" fn enter(job: *mut c_void) -> c_int {
    let job = job.cast::<Job>();
    // SAFETY: `run` passes a job that nothing else uses now. The result is stored only once the
    // pages, which the job may be on, can be written again.
    unsafe { (*job).result = (*job).replace() };
    0
}

impl Job {
    fn replace(&self) -> isize {
        let mut result = self.freeze();
        if result >= 0 {
            self.transfer();
            let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
            result = call(libc::SYS_mremap, [self.target, self.len, self.len, flags, self.start]);
        }
        self.thaw(result >= 0);
        result
    }

    fn control(&self, uffd: c_int, request: u32, mode: u64) -> isize {
        ioctl(uffd, request, [self.start as u64, self.len as u64, mode, 0])
    }

    fn protect(&self, protection: c_int) -> isize {
        call(libc::SYS_mprotect, [self.start, self.len, protection as usize, 0, 0])
    }

    fn freeze(&self) -> isize {
        let Some(uffd) = self.uffd else {
            faults::hold_writers();
            return self.protect(libc::PROT_READ);
        };
        match self.control(uffd, UFFDIO_REGISTER, UFFDIO_REGISTER_MODE_WP.into()) {
            0 => self.control(uffd, UFFDIO_WRITEPROTECT, WRITEPROTECT_MODE_WP),
            error => error,
        }
    }

    fn thaw(&self, replaced: bool) {
        let Some(uffd) = self.uffd else {
            if !replaced {
                self.protect(READ_WRITE);
            }
            return faults::release_writers();
        };
        if !replaced {
            self.control(uffd, UFFDIO_WRITEPROTECT, 0);
            self.control(uffd, UFFDIO_UNREGISTER, 0);
        }
        self.control(uffd, UFFDIO_WAKE, 0);
    }

    fn transfer(&self) {
        let (from, to) = (self.start as *const u8, self.target as *mut u8);
        // SAFETY: the source, the target and the baseline are separate mappings of `len` bytes,
        // and nothing can write to the source now.
        unsafe {
            match self.transfer {
                Transfer::Copy => to.copy_from_nonoverlapping(from, self.len),
                Transfer::CopyWithBaseline(baseline) => {
                    (baseline as *mut u8).copy_from_nonoverlapping(from, self.len);
                    to.copy_from_nonoverlapping(baseline as *const u8, self.len);
                }
                Transfer::Changes(baseline) => {
                    for at in 0..self.len {
                        if *from.add(at) != *(baseline as *const u8).add(at) {
                            to.add(at).write_volatile(*from.add(at));
                        }
                    }
                }
            }
        }
    }
}

fn ioctl(fd: c_int, request: u32, mut argument: [u64; 4]) -> isize {
    call(libc::SYS_ioctl, [fd as usize, request as usize, argument.as_mut_ptr() as usize, 0, 0])
}

/// A system call that returns its negated error number, and leaves `errno` alone: that may be on
/// a frozen page.
#[cfg(target_arch = "x86_64")]
fn call(number: c_long, args: [usize; 5]) -> isize {
    let result;
    // SAFETY: this module's calls name only its own buffers and the range being replaced.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// A system call that returns its negated error number.
#[cfg(not(target_arch = "x86_64"))]
fn call(number: c_long, args: [usize; 5]) -> isize {
    // SAFETY: this module's calls name only its own buffers and the range being replaced.
    match unsafe { libc::syscall(number, args[0], args[1], args[2], args[3], args[4]) } {
        -1 => -(nix::errno::Errno::last_raw() as isize),
        result => result as isize,
    }
}
