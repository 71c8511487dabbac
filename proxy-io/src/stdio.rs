//! Remembers which standard streams were closed when the process started.
//!
//! Rust's runtime opens `/dev/null` in their place before `main`, after which data written there is
//! lost without an error. This runs earlier, and puts a directory there: it keeps the number from
//! being used again just as well, but cannot be read or written, not even as `/dev/stdout`.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

extern "C" fn look() {
    for (fd, closed) in (0..).zip(&CLOSED) {
        // SAFETY: the only pointer is to a constant string. `open` takes the lowest free number,
        // which is `fd`, since those below it are open by now.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == -1 {
                closed.store(true, Relaxed);
                libc::open(c"/".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
            }
        }
    }
}

// SAFETY: the section holds functions of this type, and `look` needs nothing of Rust's runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static LOOK: extern "C" fn() = look;

/// Whether `fd` is a standard stream that the process was started without.
pub fn was_closed_at_start(fd: RawFd) -> bool {
    usize::try_from(fd)
        .ok()
        .and_then(|fd| CLOSED.get(fd))
        .is_some_and(|closed| closed.load(Relaxed))
}
