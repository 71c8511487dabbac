//! A queue pair's TCP stream.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::TcpKeepalive;

use crate::fabric::soft::Span;

/// `TCP_RTO_MAX_MS`, known to Linux since 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// The receive window of a bulk stream, at least. It takes memory only while data waits in it.
const BULK_WINDOW: libc::c_int = 4 << 20;

pub(crate) struct Socket {
    inner: socket2::Socket,
    /// The kernel has been given pages, so closing resets the stream, which drops them.
    resets: bool,
    /// The peer has closed or reset it, and no further event will say so.
    ended: bool,
    /// It was reset when that was noted.
    failed: bool,
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn iovec(base: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: base.cast_mut().cast(), iov_len: len }
}

fn iovec_of(span: Span<'_>) -> libc::iovec {
    iovec(span.mapping().at(span.offset, span.len), span.len)
}

fn message(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros is a message without address, parts or control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_mut_ptr();
    message.msg_iovlen = parts.len() as _;
    message
}

impl Socket {
    /// Wraps a socket that does not block.
    pub fn new(inner: socket2::Socket) -> Self {
        Self { inner, resets: false, ended: false, failed: false }
    }

    pub fn inner(&self) -> &socket2::Socket {
        &self.inner
    }

    /// Sets it up for frames. The kernel probes an idle peer from half of `peer_timeout` on, and
    /// gives up before all of it has passed.
    pub fn configure(&self, peer_timeout: Duration) -> io::Result<()> {
        self.inner.set_tcp_nodelay(true)?;
        let seconds = peer_timeout.as_secs().clamp(2, 32767);
        let (idle, interval) = (seconds / 2, (seconds / 10).max(1));
        let probes = ((seconds - idle - 1) / interval).clamp(1, 4);
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(idle))
            .with_interval(Duration::from_secs(interval))
            .with_retries(probes as u32);
        self.inner.set_tcp_keepalive(&keepalive)?;
        // Where the kernel has it, this keeps retransmissions and window probes frequent enough
        // for a quick recovery and a timely verdict.
        let longest = (seconds * 125).clamp(1000, 120_000) as libc::c_int;
        self.prefer(libc::IPPROTO_TCP, TCP_RTO_MAX_MS, longest);
        Ok(())
    }

    /// Sets an option that the stream also works without.
    fn prefer(&self, level: libc::c_int, option: libc::c_int, value: libc::c_int) {
        let (fd, size) = (self.inner.as_raw_fd(), size_of_val(&value) as _);
        // SAFETY: the value is an integer of the stated size.
        unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), size) };
    }

    /// Makes room for [`BULK_WINDOW`]. The kernel sizes the window by the round trip, but a worker
    /// reads in turns, which are much further apart. With the window shut the sender stalls, and
    /// on one host its sending is then done on the receiver's core.
    ///
    /// A passing low-water mark grows the buffer within `tcp_rmem`. Unlike `SO_RCVBUF` it is not
    /// cut to `rmem_max`, and lets the kernel grow the buffer further for a long path.
    pub fn widen(&self) {
        self.prefer(libc::SOL_SOCKET, libc::SO_RCVLOWAT, BULK_WINDOW);
        self.prefer(libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1);
    }

    /// A stream that stays on this host meets no congestion, so pacing it, as BBR does, only costs
    /// timers: a third of the processor time of a bulk transfer. Others keep the system's choice.
    pub fn unpace_if_local(&self) {
        let ip = |address: io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.ip());
        let (ours, theirs) = (ip(self.inner.local_addr()), ip(self.inner.peer_addr()));
        if theirs.is_some_and(|theirs| theirs.to_canonical().is_loopback() || Some(theirs) == ours)
        {
            // Reno is always built in and allowed. Without it the stream works as before.
            let _ = self.inner.set_tcp_congestion(b"reno");
        }
    }

    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&self.inner.as_raw_fd()), token, interest)
    }

    pub fn deregister(&self, registry: &Registry) -> io::Result<()> {
        registry.deregister(&mut SourceFd(&self.inner.as_raw_fd()))
    }

    /// Sends a message of the handshake, for which a new socket always has room.
    pub fn send_whole(&self, bytes: &[u8]) -> io::Result<()> {
        match self.inner.send_with_flags(bytes, libc::MSG_NOSIGNAL)? {
            len if len == bytes.len() => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// Reads on into `message`, of which `filled` bytes have come, and no further.
    pub fn fill(&self, message: &mut [u8], filled: &mut usize) -> io::Result<()> {
        while *filled < message.len() {
            match (&self.inner).read(&mut message[*filled..])? {
                0 => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "it closed the stream",
                    ));
                }
                len => *filled += len,
            }
        }
        Ok(())
    }

    pub fn send(&mut self, bytes: &[u8], lent: Option<Span<'_>>) -> io::Result<usize> {
        let Some(span) = lent else { return self.inner.send_with_flags(bytes, libc::MSG_NOSIGNAL) };
        let fd = self.inner.as_raw_fd();
        let Some((file, mut offset, len)) = file_behind(span) else {
            let mut parts = [iovec(bytes.as_ptr(), bytes.len()), iovec_of(span)];
            // SAFETY: both parts are mapped during the call, which only reads them.
            return count(unsafe { libc::sendmsg(fd, &message(&mut parts), libc::MSG_NOSIGNAL) });
        };
        if !bytes.is_empty() {
            return self.inner.send_with_flags(bytes, libc::MSG_NOSIGNAL | libc::MSG_MORE);
        }
        if !self.resets {
            self.inner.set_linger(Some(Duration::ZERO))?;
            self.resets = true;
        }
        match nix::sys::sendfile::sendfile64(&self.inner, file, Some(&mut offset), len)? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            len => Ok(len),
        }
    }

    pub fn receive(
        &mut self,
        direct: Option<Span<'_>>,
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        let room = scratch.len() + direct.map_or(0, |span| span.len);
        let len = match direct {
            None => (&self.inner).read(scratch)?,
            Some(span) => {
                let mut parts = [iovec_of(span), iovec(scratch.as_mut_ptr(), scratch.len())];
                // SAFETY: both parts are mapped and writable during the call, and no reference to
                // the first exists.
                count(unsafe {
                    libc::recvmsg(self.inner.as_raw_fd(), &mut message(&mut parts), 0)
                })?
            }
        };
        Ok((len, len < room && !self.ended))
    }

    /// Notes an event that says that the peer has closed or reset the stream.
    pub fn note_end(&mut self) {
        self.ended = true;
        self.failed = self.is_reset();
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Asks the kernel, which still hands out the data that came before a reset.
    pub fn is_reset(&self) -> bool {
        let mut fds = [PollFd::new(self.inner.as_fd(), PollFlags::empty())];
        poll(&mut fds, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
    }

    pub fn finish(&mut self, nothing_lent: bool) {
        // Both fail only if the stream is dead already, which reading will show.
        if nothing_lent && std::mem::take(&mut self.resets) {
            let _ = self.inner.set_linger(None);
        }
        let _ = self.inner.shutdown(Shutdown::Write);
    }

    /// See [`crate::fabric::soft::Wire::silence`]. `TCP_USER_TIMEOUT` would not do: it also ends a
    /// stream whose peer answers, but keeps its window shut.
    pub fn silence(&self) -> Option<Duration> {
        let fd = self.inner.as_raw_fd();
        let mut unconfirmed: libc::c_int = 0;
        // SAFETY: the request writes one integer.
        if unsafe { libc::ioctl(fd, libc::TIOCOUTQ, &raw mut unconfirmed) } != 0 || unconfirmed == 0
        {
            return None;
        }
        // SAFETY: the struct is plain integers, and the kernel writes at most `size` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut size = size_of_val(&info) as libc::socklen_t;
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut size,
            );
            info
        };
        let unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        let since = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        Some(Duration::from_millis(if unanswered { since.into() } else { 0 }))
    }
}

/// The memfd that holds the start of `span`, the place in it, and how much of the span is there.
fn file_behind(span: Span<'_>) -> Option<(std::os::fd::BorrowedFd<'_>, i64, usize)> {
    let mut at = span.offset;
    for piece in span.memory.0.pieces() {
        if at < piece.len {
            let len = (piece.len - at).min(span.len as u64) as usize;
            return Some((piece.fd.as_fd(), (piece.offset + at) as i64, len));
        }
        at -= piece.len;
    }
    None
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_widened_stream_has_more_room_and_still_tells_of_one_byte() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Socket::new(listener.accept().unwrap().0.into());
        let before = socket.inner.recv_buffer_size().unwrap();
        socket.widen();
        assert!(socket.inner.recv_buffer_size().unwrap() > before);

        peer.write_all(b"x").unwrap();
        let mut fds = [PollFd::new(socket.inner.as_fd(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut fds, 10_000u16), Ok(1));
    }
}
