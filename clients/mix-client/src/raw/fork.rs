//! Keeping a forked child away from its parent's sessions.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// The forks between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// The sockets of every session. A child closes them, or the daemon would not see the parent die.
static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    /// Held across the fork by the thread that forks.
    static HELD: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

fn sockets() -> MutexGuard<'static, Vec<RawFd>> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn prepare() {
    let _ = HELD.try_with(|held| held.set(Some(sockets())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Ok(Some(mut sockets)) = HELD.try_with(Cell::take) {
        for socket in sockets.drain(..) {
            // SAFETY: its owner sees the new generation, and neither uses nor closes it again.
            unsafe { libc::close(socket) };
        }
    }
}

/// Ties a session's sockets to this process.
#[derive(Debug)]
pub(super) struct ForkGuard {
    generation: u64,
    sockets: [RawFd; 3],
}

impl ForkGuard {
    /// Drop it before the sockets are closed, and in a child, leak them.
    pub(super) fn new(ours: [RawFd; 3]) -> Self {
        static HOOKS: Once = Once::new();
        // SAFETY: the handlers only lock, unlock and close, which a forked child may do.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child));
        });
        sockets().extend(ours);
        Self { generation: GENERATION.load(Relaxed), sockets: ours }
    }

    #[inline]
    pub(super) fn is_child(&self) -> bool {
        GENERATION.load(Relaxed) != self.generation
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        sockets().retain(|socket| !self.sockets.contains(socket));
    }
}
