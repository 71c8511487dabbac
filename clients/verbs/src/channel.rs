//! What completion channels, rdma_cm's channels and a context's asynchronous events are made of.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

use crate::export::{Errno, Result};

unsafe extern "C-unwind" {
    /// Declared anew, since `pthread_cancel` unwinds out of it.
    fn read(fd: c_int, into: *mut c_void, len: usize) -> isize;
}

/// Events behind a descriptor that is readable while one waits. The program may poll the
/// descriptor, and decides with `O_NONBLOCK` whether taking an event blocks.
pub struct Channel<T> {
    /// Counts the events.
    semaphore: File,
    events: Mutex<VecDeque<T>>,
}

impl<T> Channel<T> {
    pub fn new() -> Result<Self> {
        let semaphore = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_SEMAPHORE)?;
        let semaphore = File::from(mix_shm::above_stdio(semaphore.into())?);
        Ok(Self { semaphore, events: Mutex::default() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.semaphore.as_raw_fd()
    }

    pub fn push(&self, event: T) {
        let mut events = self.events.lock();
        events.push_back(event);
        let _ = (&self.semaphore).write(&1u64.to_ne_bytes());
    }

    /// Takes the next event. `claim` sees it before [`Self::withdraw`] can miss it. Signals and
    /// cancellation act as they do on the kernel's channels, since this too is a `read`.
    pub fn take(&self, claim: impl Fn(&T)) -> Result<T> {
        loop {
            let mut count = 0u64;
            // SAFETY: the buffer has 8 bytes.
            Errno::result(unsafe { read(self.descriptor(), (&raw mut count).cast(), 8) })?;
            let mut events = self.events.lock();
            if let Some(event) = events.pop_front() {
                claim(&event);
                return Ok(event);
            }
        }
    }

    /// Takes back the events that `chosen` picks, in order.
    pub fn withdraw(&self, chosen: impl Fn(&T) -> bool) -> VecDeque<T> {
        let mut events = self.events.lock();
        let withdrawn: VecDeque<T>;
        (withdrawn, *events) = events.drain(..).partition(chosen);
        for _ in &withdrawn {
            let mut count = 0u64;
            let buffer = libc::iovec { iov_base: (&raw mut count).cast(), iov_len: 8 };
            // It must not block: a thread in `take` may hold this count, and will go round again.
            // SAFETY: the buffer has 8 bytes.
            unsafe { libc::preadv2(self.descriptor(), &buffer, 1, -1, libc::RWF_NOWAIT) };
        }
        withdrawn
    }
}

/// How many events about an object the program has taken and not acknowledged. Destroying the
/// object waits for them, so that a thread that handles one can rely on it.
#[derive(Default)]
pub struct Unacknowledged {
    count: Mutex<u32>,
    settled: Condvar,
}

impl Unacknowledged {
    pub fn add(&self) {
        *self.count.lock() += 1;
    }

    pub fn acknowledge(&self, events: u32) {
        let mut count = self.count.lock();
        *count = count.saturating_sub(events);
        self.settled.notify_all();
    }

    pub fn is_settled(&self) -> bool {
        *self.count.lock() == 0
    }

    pub fn wait(&self) {
        self.settled.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}
