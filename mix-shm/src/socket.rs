//! Descriptors and doorbells on Unix stream sockets. Nothing here raises SIGPIPE.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use mix_proto::ext::MAX_PIECES;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, recv, send, sendmsg};

use crate::descriptor::above_stdio;

/// Sends all of `bytes`, with `fds` on the first of them. Blocks if the socket does.
pub fn send_all(socket: impl AsFd, mut bytes: &[u8], mut fds: &[RawFd]) -> io::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    while !bytes.is_empty() {
        let rights = [ControlMessage::ScmRights(fds)];
        let rights = &rights[..usize::from(!fds.is_empty())];
        match sendmsg::<()>(socket, &[IoSlice::new(bytes)], rights, MsgFlags::MSG_NOSIGNAL, None) {
            Ok(sent) => (bytes, fds) = (&bytes[sent..], &[]),
            Err(Errno::EINTR) => {}
            Err(Errno::EINVAL) if !fds.is_empty() => {
                let why =
                    "this system passes no shared memory out, as under gVisor: use ordinary memory";
                return Err(io::Error::new(io::ErrorKind::Unsupported, why));
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// Descriptors that came over a socket.
#[derive(Debug, Default)]
pub struct Received {
    /// At most [`MAX_PIECES`], close-on-exec.
    pub fds: Vec<OwnedFd>,
    /// Whether any was lost: there were too many, or this process can open no more.
    pub lost: bool,
}

impl Received {
    /// Reads some bytes, and collects the descriptors that come with them. 0 is the end.
    pub fn read(&mut self, socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
        // nix gives no access to a truncated list, whose descriptors would then leak.
        let mut space = [0u64; 2 + MAX_PIECES / 2];
        let mut data = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        // SAFETY: all zeros is an empty message header.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = &raw mut data;
        message.msg_iovlen = 1;
        message.msg_control = space.as_mut_ptr().cast();
        message.msg_controllen = size_of_val(&space) as _;
        let socket = socket.as_fd().as_raw_fd();
        let len = loop {
            // SAFETY: the header points to buffers that outlive the call, with their true sizes.
            match Errno::result(unsafe {
                libc::recvmsg(socket, &mut message, libc::MSG_CMSG_CLOEXEC)
            }) {
                Err(Errno::EINTR) => {}
                result => break result? as usize,
            }
        };
        // SAFETY: the kernel has filled `space` with whole control messages, and each descriptor in
        // them is new and ours.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(&message);
            while let Some(header) = next.as_ref() {
                if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                    let first = libc::CMSG_DATA(next).cast::<RawFd>();
                    let count = (header.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
                    for fd in (0..count).map(|i| OwnedFd::from_raw_fd(first.add(i).read())) {
                        match above_stdio(fd) {
                            Ok(fd) => self.fds.push(fd),
                            Err(_) => self.lost = true,
                        }
                    }
                }
                next = libc::CMSG_NXTHDR(&message, next);
            }
        }
        self.lost |= message.msg_flags & libc::MSG_CTRUNC != 0 || self.fds.len() > MAX_PIECES;
        self.fds.truncate(MAX_PIECES);
        Ok(len)
    }
}

/// Wakes whoever sleeps on the other end. It never blocks: a full socket is readable already, and
/// a closed one is noticed by reading.
pub fn ring_bell(socket: impl AsFd) {
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    let _ = send(socket.as_fd().as_raw_fd(), &[1], flags);
}

/// Discards the bytes of [`ring_bell`] without blocking. False if the other end has gone.
pub fn silence_bell(socket: impl AsFd) -> bool {
    match recv(socket.as_fd().as_raw_fd(), &mut [0; 512], MsgFlags::MSG_DONTWAIT) {
        Ok(len) => len > 0,
        Err(errno) => matches!(errno, Errno::EAGAIN | Errno::EINTR),
    }
}
