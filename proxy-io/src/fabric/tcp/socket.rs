//! A queue pair's TCP stream.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use proxy_core::fabric::StreamStatus;
use socket2::TcpKeepalive;
use soft_proto::{MAX_SPANS, Readiness, Span, Stream};

use super::handshake::{Cipher, Ends};
use super::kernel;
use super::records::Records;
use crate::Mem;

/// `TCP_RTO_MAX_MS`, known to Linux since 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// The receive window of a bulk stream, at least. It takes memory only while data waits in it.
const BULK_WINDOW: libc::c_int = 4 << 20;
/// A write of this size needs a packet of Ethernet's full size.
const FULL_PACKET: u64 = 1500;
/// What the kernel calls a user from outside our user namespace.
const UNMAPPED_USER: u32 = 65534;

/// A TCP socket that does not block.
pub struct Socket {
    inner: socket2::Socket,
    /// Bytes written since the handshake, and before the first write of a [`FULL_PACKET`].
    written: u64,
    first_full_packet: Option<u64>,
}

impl Socket {
    pub fn new(inner: socket2::Socket) -> Self {
        Self { inner, written: 0, first_full_packet: None }
    }

    pub fn inner(&self) -> &socket2::Socket {
        &self.inner
    }

    /// Our address and the peer's. It fails until the socket is connected.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        let ip = |address: socket2::SockAddr| address.as_socket().ok_or(io::ErrorKind::InvalidData);
        Ok((ip(self.inner.local_addr()?)?, ip(self.inner.peer_addr()?)?))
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
        kernel::prefer(&self.inner, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, longest);
        Ok(())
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

    /// Counts the result of a write.
    #[inline]
    fn wrote(&mut self, len: usize) -> usize {
        if len as u64 >= FULL_PACKET {
            self.first_full_packet.get_or_insert(self.written);
        }
        self.written += len as u64;
        len
    }

    /// Bytes of `written` that the peer's host has confirmed.
    fn delivered(&self) -> u64 {
        self.written.saturating_sub(kernel::unconfirmed(&self.inner))
    }

    /// Why the peer's host confirms no more than `delivered` of our bytes, if it has stalled.
    fn stall(&self, info: &libc::tcp_info, delivered: u64) -> Option<&'static str> {
        // One timeout can be chance.
        if info.tcpi_retransmits > 1 || info.tcpi_probes > 1 {
            // That write's packet may begin with some bytes of the write before.
            let at_first_full = |first: u64| first.abs_diff(delivered) < FULL_PACKET;
            return Some(if self.first_full_packet.is_some_and(at_first_full) {
                "small TCP packets reached the peer, but no large one has; is there an MTU black hole?"
            } else {
                "TCP packets to the peer are being dropped"
            });
        }
        let window_shut = info.tcpi_unacked == 0 && info.tcpi_last_data_sent > 1000;
        window_shut.then_some("the peer's daemon does not read its TCP stream; is it stopped?")
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.inner.send_with_flags(bytes, libc::MSG_NOSIGNAL)?;
        Ok(self.wrote(len))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether the kernel may be given the pages of lent memory, in place of a copy.
///
/// On one host it passes those very pages to the receiver's socket, and leaves them there even
/// after a reset. A receiver that kept them unread could see what they hold later. So they go
/// only to a socket of our own user or root, who can see them anyway.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pages {
    /// The peer is on this host, and nothing has been lent yet.
    Undecided,
    Given,
    Copied,
}

/// A socket whose handshake has succeeded.
pub struct TcpStream {
    pub socket: Socket,
    records: Option<Box<Records>>,
    pages: Pages,
    /// The kernel holds back a last packet that is not full, until the next `flush`.
    corked: bool,
    /// The kernel has been given pages, so closing resets the stream, which drops them.
    resets: bool,
    /// The peer has closed or reset it, and no further event will say so.
    ended: bool,
    /// It was reset when that was noted.
    was_reset: bool,
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn iovec(base: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: base.cast_mut().cast(), iov_len: len }
}

fn iovec_of(span: Span<'_, Mem>) -> libc::iovec {
    iovec(span.memory.0.at(span.offset, span.len), span.len)
}

fn message(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros is a message without address, parts or control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_mut_ptr();
    message.msg_iovlen = parts.len() as _;
    message
}

/// The first of `spans`, joined with those that continue it in memory, as staged fragments do.
#[inline]
fn first_run<'a>(spans: &[Span<'a, Mem>]) -> Option<Span<'a, Mem>> {
    let adjacent = |a: &Span<'_, Mem>, b: &Span<'_, Mem>| {
        Arc::ptr_eq(&a.memory.0, &b.memory.0) && a.offset + a.len as u64 == b.offset
    };
    let run = spans.chunk_by(adjacent).next()?;
    Some(Span { len: run.iter().map(|span| span.len).sum(), ..run[0] })
}

/// The memfd that holds the start of `span`, the place in it, and how much of the span is there.
fn file_behind(span: Span<'_, Mem>) -> Option<(BorrowedFd<'_>, i64, usize)> {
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

impl TcpStream {
    pub fn new(socket: Socket, ends: Ends, cipher: Cipher) -> Self {
        if ends.are_local() {
            kernel::prefer_reno(&socket.inner);
        }
        Self {
            socket,
            records: cipher.map(|cipher| Box::new(Records::new(cipher))),
            pages: if ends.are_local() { Pages::Undecided } else { Pages::Given },
            corked: false,
            resets: false,
            ended: false,
            was_reset: false,
        }
    }

    fn gives_pages(&mut self) -> bool {
        if self.pages == Pages::Undecided {
            let owner =
                self.socket.addresses().and_then(|(ours, theirs)| kernel::owner(theirs, ours));
            let us = nix::unistd::geteuid().as_raw();
            let trusted =
                owner.is_ok_and(|owner| owner == 0 || (owner == us && us != UNMAPPED_USER));
            self.pages = if trusted { Pages::Given } else { Pages::Copied };
        }
        self.pages == Pages::Given
    }

    /// Each call would otherwise end in a short packet, and `sendfile` makes one for every 64 KiB.
    #[inline]
    fn set_corked(&mut self, corked: bool) -> io::Result<()> {
        match std::mem::replace(&mut self.corked, corked) == corked {
            true => Ok(()),
            false => self.socket.inner.set_tcp_cork(corked),
        }
    }

    fn send_lent(&mut self, bytes: &[u8], span: Span<'_, Mem>) -> io::Result<usize> {
        let file = file_behind(span).filter(|_| self.gives_pages());
        self.set_corked(true)?;
        let socket = &self.socket.inner;
        let Some((file, mut offset, len)) = file else {
            let (fd, mut parts) =
                (socket.as_raw_fd(), [iovec(bytes.as_ptr(), bytes.len()), iovec_of(span)]);
            // SAFETY: both parts are mapped during the call, which only reads them.
            return count(unsafe { libc::sendmsg(fd, &message(&mut parts), libc::MSG_NOSIGNAL) });
        };
        if !bytes.is_empty() {
            return socket.send_with_flags(bytes, libc::MSG_NOSIGNAL);
        }
        if !self.resets {
            socket.set_linger(Some(Duration::ZERO))?;
            self.resets = true;
        }
        match nix::sys::sendfile::sendfile64(socket, file, Some(&mut offset), len)? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            len => Ok(len),
        }
    }
}

impl Stream for TcpStream {
    type Memory = Mem;

    fn lend_threshold(&self) -> u32 {
        16 << 10
    }

    fn send(&mut self, bytes: &[u8], lent: &[Span<'_, Mem>]) -> io::Result<usize> {
        match (&mut self.records, first_run(lent)) {
            (Some(records), run) => records.send(&mut self.socket, bytes, run),
            (None, None) => self.socket.write(bytes),
            (None, Some(span)) => self.send_lent(bytes, span).map(|len| self.socket.wrote(len)),
        }
    }

    #[inline]
    fn flush(&mut self) -> io::Result<()> {
        match &mut self.records {
            Some(records) => records.flush(&mut self.socket),
            None => self.set_corked(false),
        }
    }

    /// Each read has the kernel tell the peer of its new window. Records are read in bulk anyway.
    fn scatters(&self) -> bool {
        self.records.is_none()
    }

    fn receive(
        &mut self,
        direct: &[Span<'_, Mem>],
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        let (socket, room) = (&mut self.socket.inner, scratch.len());
        let (len, drained) = match (&mut self.records, direct) {
            (Some(records), _) => records.receive(socket, direct.first().copied(), scratch)?,
            (None, []) => socket.read(scratch).map(|len| (len, len < room))?,
            (None, spans) => {
                let mut parts: ArrayVec<_, { MAX_SPANS + 1 }> =
                    spans.iter().copied().map(iovec_of).collect();
                parts.push(iovec(scratch.as_mut_ptr(), room));
                let room: usize = parts.iter().map(|part| part.iov_len).sum();
                // SAFETY: all parts are mapped and writable during the call, and no reference to
                // a span's bytes exists.
                let result =
                    unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(&mut parts), 0) };
                count(result).map(|len| (len, len < room))?
            }
        };
        Ok((len, drained && !self.ended))
    }

    fn finish(&mut self, nothing_lent: bool) {
        // Both fail only if the stream is dead already, which reading will show.
        if nothing_lent && std::mem::take(&mut self.resets) {
            let _ = self.socket.inner.set_linger(None);
        }
        let _ = self.socket.inner.shutdown(Shutdown::Write);
    }

    fn notify(&mut self, readiness: Readiness) {
        if readiness.hung_up {
            (self.ended, self.was_reset) = (true, self.is_reset());
        }
    }

    /// Asks the kernel, which still hands out the data that came before a reset. An encrypted
    /// stream's sender made a copy while its loan lasted.
    fn is_reset(&self) -> bool {
        let mut fds = [PollFd::new(self.socket.inner.as_fd(), PollFlags::empty())];
        self.records.is_none() && poll(&mut fds, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
    }

    fn is_known_reset(&self) -> bool {
        self.was_reset
    }

    fn progress(&self) -> u64 {
        self.socket.delivered() + self.records.as_ref().map_or(0, |records| records.bytes_read())
    }

    /// `TCP_USER_TIMEOUT` would not do: it also ends a stream whose peer answers, but keeps its
    /// window shut.
    fn silence(&self) -> Option<Duration> {
        if kernel::unconfirmed(&self.socket.inner) == 0 {
            return None;
        }
        let info = kernel::tcp_info(&self.socket.inner);
        let unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        let since = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        Some(Duration::from_millis(if unanswered { since.into() } else { 0 }))
    }

    fn status(&self) -> StreamStatus {
        let (info, delivered) = (kernel::tcp_info(&self.socket.inner), self.socket.delivered());
        let stall = self.socket.stall(&info, delivered).filter(|_| delivered < self.socket.written);
        StreamStatus { rtt_us: info.tcpi_rtt, retransmissions: info.tcpi_total_retrans, stall }
    }

    /// Makes room for [`BULK_WINDOW`]. The kernel sizes the window by the round trip, but a worker
    /// reads in turns, which are much further apart. With the window shut the sender stalls, and
    /// on one host its sending is then done on the receiver's core.
    ///
    /// A passing low-water mark grows the buffer within `tcp_rmem`. Unlike `SO_RCVBUF` it is not
    /// cut to `rmem_max`, and lets the kernel grow the buffer further for a long path.
    fn expect_bulk(&mut self) {
        kernel::prefer(&self.socket.inner, libc::SOL_SOCKET, libc::SO_RCVLOWAT, BULK_WINDOW);
        kernel::prefer(&self.socket.inner, libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1);
    }

    fn trim(&mut self) {
        if let Some(records) = &mut self.records {
            records.trim();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use mix_shm::{Mapping, PAGE, Piece, sealed_memfd};
    use proxy_core::Memory;

    use super::*;

    fn pair(listen: &str) -> (TcpStream, std::net::TcpStream) {
        let listener = TcpListener::bind(listen).unwrap();
        let peer = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Socket::new(listener.accept().unwrap().0.into());
        let (listener, dialer) = socket.addresses().unwrap();
        (TcpStream::new(socket, Ends { dialer, listener }, None), peer)
    }

    #[test]
    fn a_bulk_stream_has_more_room_and_still_tells_of_one_byte() {
        let (mut stream, mut peer) = pair("127.0.0.1:0");
        let before = stream.socket.inner.recv_buffer_size().unwrap();
        stream.expect_bulk();
        assert!(stream.socket.inner.recv_buffer_size().unwrap() > before);

        peer.write_all(b"x").unwrap();
        let mut fds = [PollFd::new(stream.socket.inner.as_fd(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut fds, 10_000u16), Ok(1));
    }

    /// Whether a peer whose socket belongs to `owner` sees a store made after a page was sent.
    fn sees_later_stores(owner: Option<u32>) -> bool {
        let (mut stream, mut peer) = pair("127.0.0.1:0");
        std::os::unix::fs::fchown(&peer, owner, None).unwrap();
        let piece = Piece { fd: sealed_memfd(c"lent", PAGE).unwrap(), offset: 0, len: PAGE };
        let memory = Mem::from(Mapping::shared(vec![piece]).unwrap());
        memory.place(0, b"public");
        stream.send(&[], &[Span { memory: &memory, offset: 0, len: PAGE as usize }]).unwrap();
        stream.flush().unwrap();
        memory.place(0, b"secret");
        let mut seen = [0; 6];
        peer.read_exact(&mut seen).unwrap();
        seen == *b"secret"
    }

    #[test]
    fn pages_are_given_to_our_own_user_and_copied_for_another() {
        assert!(sees_later_stores(None));
        if !nix::unistd::geteuid().is_root() {
            assert!(std::env::var_os("CI").is_none(), "this test needs root");
            return eprintln!("SKIPPED: only root can give a socket to another user");
        }
        assert!(!sees_later_stores(Some(1234)));
    }
}
