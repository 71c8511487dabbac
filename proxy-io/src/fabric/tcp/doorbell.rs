//! How other threads wake a worker, and tell it which of its loopback pipes to look at.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use crossbeam::queue::{ArrayQueue, SegQueue};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::eventfd::{EfdFlags, EventFd};
use proxy_core::fabric::QpId;

/// Rings that wait without allocating. Each pipe has at most one waiting.
const RINGS: usize = 4096;

pub struct Doorbell {
    rung: ArrayQueue<QpId>,
    overflow: SegQueue<QpId>,
    resting: AtomicBool,
    waker: EventFd,
}

impl Doorbell {
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        // Each write is a new edge, so the counter is never read.
        registry.register(&mut SourceFd(&waker.as_raw_fd()), token, Interest::READABLE)?;
        let (rung, overflow) = (ArrayQueue::new(RINGS), SegQueue::new());
        Ok(Self { rung, overflow, resting: AtomicBool::new(false), waker })
    }

    /// Has the worker look at a queue pair's pipe.
    pub fn ring(&self, qp: QpId) {
        if self.rung.push(qp).is_err() {
            self.overflow.push(qp);
        }
        self.wake();
    }

    /// Wakes the worker if it rests, for something that it will then find.
    pub fn wake(&self) {
        // With the fence in `rest`: either the worker finds it, or we see the worker resting.
        fence(Ordering::SeqCst);
        if self.resting.load(Ordering::Relaxed) && self.resting.swap(false, Ordering::Relaxed) {
            // It fails only when the counter is full, after 2^64 wake-ups.
            let _ = self.waker.write(1);
        }
    }

    /// Asks to be woken, and says whether there is still no ring.
    pub fn rest(&self) -> bool {
        self.resting.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.rung.is_empty() && self.overflow.is_empty()
    }

    /// The next ring. The worker is awake, and needs no waking until it rests again.
    #[inline]
    pub fn next(&self) -> Option<QpId> {
        if self.resting.load(Ordering::Relaxed) {
            self.resting.store(false, Ordering::Relaxed);
        }
        // Popping an empty queue costs a fence, and looking does not.
        if !self.overflow.is_empty() {
            return self.overflow.pop();
        }
        if self.rung.is_empty() { None } else { self.rung.pop() }
    }
}
