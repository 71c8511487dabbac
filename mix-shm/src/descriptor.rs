//! Descriptors that stay out of the program's way, and waiting for them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// Moves a new descriptor above 2. In a program that was started with one of its standard streams
/// closed, the kernel hands out that number, and the next `printf` would write to our file.
pub fn above_stdio(fd: OwnedFd) -> io::Result<OwnedFd> {
    // `try_clone` duplicates to 3 or higher, close-on-exec.
    if fd.as_raw_fd() > libc::STDERR_FILENO { Ok(fd) } else { fd.try_clone() }
}

/// A new eventfd that does not block and is close-on-exec.
pub fn event_fd() -> io::Result<EventFd> {
    let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    // SAFETY: it is still an eventfd.
    above_stdio(fd.into()).map(|fd| unsafe { EventFd::from_owned_fd(fd) })
}

/// Waits until `fd` is readable or at its end. `TimedOut` at `deadline`, whatever signals arrive.
pub fn wait_readable(fd: impl AsFd, deadline: Instant) -> io::Result<()> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match ppoll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], Some(left.into()), None) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Ok(_) => return Ok(()),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}
