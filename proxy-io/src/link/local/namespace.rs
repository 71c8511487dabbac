//! Telling whether a client shares the daemon's network namespace.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

/// A network namespace, by each of the names that this system gives it.
#[derive(Clone, Copy, Debug)]
pub struct NetworkNamespace {
    /// From Linux 5.14 on.
    cookie: Option<u64>,
    file: Option<(u64, u64)>,
}

fn cookie(socket: BorrowedFd<'_>) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    let result =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &raw mut len) };
    (result == 0).then_some(cookie)
}

fn file(process: &str) -> Option<(u64, u64)> {
    let found = std::fs::metadata(format!("/proc/{process}/ns/net")).ok()?;
    Some((found.dev(), found.ino()))
}

impl NetworkNamespace {
    /// This process's.
    pub fn current() -> Self {
        let cookie = UnixDatagram::unbound().ok().and_then(|socket| cookie(socket.as_fd()));
        Self { cookie, file: file("self") }
    }

    /// Whether the process `pid`, which connected to our `accepted` socket, is known to be in it.
    pub(super) fn holds(&self, accepted: BorrowedFd<'_>, pid: u32) -> bool {
        match self.cookie {
            // The accepted end of a Unix stream is made in the namespace of the end that connects.
            Some(ours) => cookie(accepted) == Some(ours),
            None => self.file.is_some() && file(&pid.to_string()) == self.file,
        }
    }
}
