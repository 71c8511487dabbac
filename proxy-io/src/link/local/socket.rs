//! The daemon's end of a socket to a client, which may attach any file to any byte that it sends.
//!
//! A plain `read` or `close` drops those files on the calling thread, and waits for each.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use mio::event::Source;
use mio::net::UnixStream;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use mix_proto::ext::MAX_PIECES;
use mix_shm::Received;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{MsgFlags, recvmsg, setsockopt, sockopt};
use proxy_core::Receipt;

use super::interrupt::without_lingering;
use super::leftovers::{Leftovers, Unread};

/// Why some of the descriptors that came with a request were not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dropped {
    /// There were too many, or the daemon can open no more.
    NoRoom,
    NotMemfd,
    /// Files that the user passed earlier are still closing.
    Barred,
}

/// The memfds that came with a request.
#[derive(Debug, Default)]
pub(super) struct Passed {
    pub memfds: Vec<OwnedFd>,
    pub dropped: Option<Dropped>,
}

/// A stream that does not block, whatever its client sends.
#[derive(Debug)]
pub struct ClientSocket {
    /// `None` only while it is dropped.
    stream: Option<UnixStream>,
    /// The event loop that watches it.
    epoll: Option<RawFd>,
    /// Its user's account, once descriptors have been sent on it.
    account: Option<(Leftovers, u32)>,
    /// For its own descriptor, which may outlive the client.
    receipt: Option<Receipt>,
    /// Until it is registered, the process that we may replace still serves it.
    borrowed: bool,
}

impl ClientSocket {
    /// Takes a socket that does not block.
    pub fn new(stream: UnixStream) -> Self {
        // Otherwise a read would drop an urgent byte, and its files, that a peek does not show.
        let _ = setsockopt(&stream, sockopt::OobInline, &true);
        Self { stream: Some(stream), epoll: None, account: None, receipt: None, borrowed: false }
    }

    /// Takes one from the process that this one may replace.
    pub(super) fn inherit(fd: OwnedFd) -> Self {
        Self { stream: Some(fd.into()), epoll: None, account: None, receipt: None, borrowed: true }
    }

    fn stream(&self) -> &UnixStream {
        self.stream.as_ref().expect("not dropped")
    }

    /// Charges what passes on this socket to `uid`, and keeps `receipt` while it is open.
    pub(super) fn charge_to(&mut self, leftovers: Leftovers, uid: u32, receipt: Receipt) {
        (self.account, self.receipt) = (Some((leftovers, uid)), Some(receipt));
    }

    /// How many bytes the next read gives, and whether files come with them.
    fn peek(&self, into: &mut [u8]) -> io::Result<(usize, bool)> {
        let parts = &mut [io::IoSliceMut::new(into)];
        let seen = recvmsg::<()>(self.as_raw_fd(), parts, None, MsgFlags::MSG_PEEK)?;
        Ok((seen.bytes, seen.flags.contains(MsgFlags::MSG_CTRUNC)))
    }

    /// Reads some bytes, and adds the memfds that come with them to `passed`. 0 is the end.
    pub(super) fn receive(&mut self, into: &mut [u8], passed: &mut Passed) -> io::Result<usize> {
        let (len, files) = self.peek(into)?;
        let into = &mut into[..len];
        if !files {
            return self.stream().read(into);
        }
        let account = self.account.as_ref().filter(|(all, uid)| all.takes_files_from(*uid));
        let Some((leftovers, uid)) = account else {
            passed.dropped = Some(Dropped::Barred);
            return without_lingering(|| self.stream().read(into));
        };
        let mut received = Received::default();
        let len = without_lingering(|| received.read(self.stream(), into))?;
        // Unlike `fstat`, this asks no file system.
        let (memfds, others): (Vec<_>, Vec<_>) =
            received.fds.into_iter().partition(|fd| fcntl(fd, FcntlArg::F_GET_SEALS).is_ok());
        passed.memfds.extend(memfds);
        if received.lost || passed.memfds.len() > MAX_PIECES {
            passed.memfds.clear();
            passed.dropped = Some(Dropped::NoRoom);
        }
        if !others.is_empty() {
            leftovers.close_aside(*uid, others);
            passed.dropped = Some(Dropped::NotMemfd);
        }
        Ok(len)
    }

    fn queued(&self, request: libc::Ioctl) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: both requests that are used write one integer.
        unsafe { libc::ioctl(self.as_raw_fd(), request, &raw mut bytes) == 0 && bytes > 0 }
    }
}

impl Unread for ClientSocket {
    fn has_unread_output(&self) -> bool {
        self.queued(libc::TIOCOUTQ)
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        if self.borrowed {
            return;
        }
        // From here on nothing more can arrive.
        let _ = self.stream().shutdown(Shutdown::Both);
        if let Some((leftovers, uid)) = self.account.take().filter(|_| self.has_unread_output()) {
            if let Some(epoll) = self.epoll {
                // Its token is about to be another client's.
                // SAFETY: this takes no pointer. Were the loop gone, it would only fail.
                unsafe {
                    let none = std::ptr::null_mut();
                    libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, self.as_raw_fd(), none);
                }
            }
            let (stream, receipt) = (self.stream.take(), self.receipt.take());
            let kept = Self { stream, epoll: None, account: None, receipt, borrowed: false };
            leftovers.keep_unread(uid, Box::new(kept));
        } else if self.queued(libc::FIONREAD) {
            without_lingering(|| self.stream = None);
        }
    }
}

/// Drops the files that come with the bytes.
impl Read for ClientSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (len, files) = self.peek(into)?;
        let mut read = || self.stream().read(&mut into[..len]);
        if files { without_lingering(read) } else { read() }
    }
}

impl Write for ClientSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for ClientSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream().as_fd()
    }
}

impl AsRawFd for ClientSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream().as_raw_fd()
    }
}

impl Source for ClientSocket {
    fn register(&mut self, registry: &Registry, token: Token, what: Interest) -> io::Result<()> {
        (self.epoll, self.borrowed) = (Some(registry.as_raw_fd()), false);
        SourceFd(&self.as_raw_fd()).register(registry, token, what)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, what: Interest) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).reregister(registry, token, what)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.epoll = None;
        SourceFd(&self.as_raw_fd()).deregister(registry)
    }
}
