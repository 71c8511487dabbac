//! The standard streams and the limits that the program was started with.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};

fn duplicate(stream: BorrowedFd<'_>, name: &str) -> io::Result<File> {
    if proxy_io::was_closed_at_start(stream.as_raw_fd()) {
        return Err(io::Error::other(format!("standard {name} is closed")));
    }
    Ok(stream.try_clone_to_owned()?.into())
}

/// Standard input, unless it is closed.
pub fn input() -> io::Result<File> {
    duplicate(io::stdin().as_fd(), "input")
}

/// Standard output, unless it is closed.
pub fn output() -> io::Result<File> {
    duplicate(io::stdout().as_fd(), "output")
}

/// Makes a write past `ulimit -f` fail, in this thread and in those that it starts, where it would
/// have killed the process.
pub fn survive_file_size_limit() -> nix::Result<()> {
    SigSet::from(Signal::SIGXFSZ).thread_block()
}
