//! The passive side of the handshake, run by the control thread.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mcm_proto::LogLimit;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::resource::{Resource, getrlimit};
use soft_proto::Offer;
use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{self, Confirmation, Ends, Mismatch, Opening, Request, Responder};
use super::site::Site;
use super::socket::{Socket, TcpStream};
use super::stream::AnyStream;

/// The longest that a stream may take to say who it is.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// When there is no room, a stream that has been silent for this long gives way to a new one.
const PATIENCE: Duration = Duration::from_millis(500);
/// The pause in accepting while there is no room and no stream is that old.
const PAUSE: Duration = Duration::from_millis(20);
/// Streams accepted in one pass.
const ACCEPTS_PER_PASS: usize = 128;

/// A stream whose handshake is not over.
struct HalfOpen {
    socket: Socket,
    ends: Ends,
    since: Instant,
    opening: Opening,
    /// Once the opening has been answered.
    responder: Option<Responder>,
    confirmation: Confirmation,
    /// Bytes that have come of the message being read.
    filled: usize,
}

impl HalfOpen {
    /// Goes as far as the socket allows. Succeeds once the confirmation has come.
    fn advance(&mut self, site: &Site) -> io::Result<()> {
        if self.responder.is_none() {
            let read = self.socket.fill(self.opening.as_mut_bytes(), &mut self.filled);
            if let Err(mismatch) = handshake::check_start(&self.opening.as_bytes()[..self.filled]) {
                if mismatch == Mismatch::Version {
                    let reply = Responder::refuse_version(&site.keys.current());
                    self.socket.send_whole(reply.as_bytes())?;
                }
                return Err(io::Error::other(mismatch));
            }
            read?;
            let (reply, responder) =
                Responder::new(&site.keys.current(), site.encrypt, &self.opening, self.ends);
            let sent = self.socket.send_whole(reply.as_bytes());
            (self.responder, self.filled) = (Some(responder.map_err(io::Error::other)?), 0);
            sent?;
        }
        self.socket.fill(&mut self.confirmation, &mut self.filled)
    }
}

#[derive(Default)]
struct Counters {
    accepted: u64,
    refused: u64,
    timed_out: u64,
    accept_failures: u64,
}

pub struct Listener {
    socket: socket2::Socket,
    site: Site,
    registry: Registry,
    /// The listening socket's. Half-open streams have those above it.
    token: Token,
    limit: usize,
    /// By token, so oldest first.
    half_open: BTreeMap<usize, HalfOpen>,
    last_token: usize,
    ready: Vec<usize>,
    /// Streams may be waiting to be accepted.
    backlog: bool,
    log: LogLimit,
    counters: Counters,
}

impl Listener {
    pub fn new(
        socket: std::net::TcpListener,
        site: Site,
        half_open_limit: usize,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
        // Half-open streams must leave most descriptors to clients and connections.
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let limit = half_open_limit.min(usize::try_from(descriptors / 4).unwrap_or(usize::MAX));
        Ok(Self {
            socket: socket.into(),
            site,
            registry: registry.try_clone()?,
            token,
            limit: limit.max(1),
            half_open: BTreeMap::new(),
            last_token: token.0,
            ready: Vec::new(),
            backlog: true,
            log: LogLimit::default(),
            counters: Counters::default(),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn ready(&mut self, token: Token) {
        if token == self.token {
            self.backlog = true;
        } else {
            self.ready.push(token.0);
        }
    }

    /// Does its work, and says when to call it next at the latest.
    pub fn poll(&mut self, now: Instant) -> Option<Instant> {
        while let Some(token) = self.ready.pop() {
            self.advance(token, now);
        }
        let timeout = HANDSHAKE_TIMEOUT.min(self.site.peer_timeout);
        while self.evict(now, timeout) {}
        let again = if self.backlog { self.accept(now) } else { None };
        let expiry = self.half_open.values().next().map(|oldest| oldest.since + timeout);
        again.into_iter().chain(expiry).min()
    }

    /// Accepts what waits. Returns when to go on, if something is left.
    fn accept(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..ACCEPTS_PER_PASS {
            if self.half_open.len() >= self.limit && !self.evict(now, PATIENCE) {
                return Some(now + PAUSE);
            }
            let accepted = self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
            let error = match accepted.and_then(|(socket, from)| self.admit(socket, &from, now)) {
                Ok(()) => continue,
                Err(error) => error,
            };
            match error.kind() {
                io::ErrorKind::WouldBlock => {
                    self.backlog = false;
                    return None;
                }
                io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted => {}
                _ => {
                    self.counters.accept_failures += 1;
                    if let Some(suppressed) = self.log.allow(now) {
                        tracing::warn!(suppressed, "cannot accept a TCP stream for now: {error}");
                    }
                    if !self.evict(now, PATIENCE) {
                        return Some(now + PAUSE);
                    }
                }
            }
        }
        Some(now)
    }

    fn admit(
        &mut self,
        socket: socket2::Socket,
        from: &socket2::SockAddr,
        now: Instant,
    ) -> io::Result<()> {
        let socket = Socket::new(socket);
        self.last_token += 1;
        socket.register(&self.registry, Token(self.last_token))?;
        let address =
            |end: &socket2::SockAddr| end.as_socket().ok_or(io::ErrorKind::ConnectionAborted);
        let ends =
            Ends { dialer: address(from)?, listener: address(&socket.inner().local_addr()?)? };
        let stream = HalfOpen {
            socket,
            ends,
            since: now,
            opening: Opening::new_zeroed(),
            responder: None,
            confirmation: Confirmation::default(),
            filled: 0,
        };
        self.half_open.insert(self.last_token, stream);
        Ok(())
    }

    fn advance(&mut self, token: usize, now: Instant) {
        let Some(stream) = self.half_open.get_mut(&token) else { return };
        let result = stream.advance(&self.site);
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return;
        }
        let Some(stream) = self.half_open.remove(&token) else { return };
        let address = stream.ends.dialer;
        match result.and_then(|()| self.hand_over(stream)) {
            Ok(()) => self.counters.accepted += 1,
            Err(error) => {
                self.counters.refused += 1;
                if let Some(suppressed) = self.log.allow(now) {
                    tracing::warn!(suppressed, "refused a TCP stream from {address}: {error}");
                }
            }
        }
    }

    fn hand_over(&self, stream: HalfOpen) -> io::Result<()> {
        let HalfOpen { socket, ends, responder, confirmation, .. } = stream;
        let responder = responder.expect("the confirmation is read after the opening is answered");
        let (Request { from, to, tenant }, cipher) =
            responder.finish(&confirmation).map_err(io::Error::other)?;
        let owner = self.site.directory.owner_of(to);
        let owner = owner.ok_or_else(|| io::Error::other("it names no queue pair of ours"))?;
        socket.deregister(&self.registry)?;
        socket.configure(self.site.peer_timeout)?;
        let stream = AnyStream::Tcp(TcpStream::new(socket, ends, cipher));
        owner.offer(Offer { stream, from, to, tenant });
        Ok(())
    }

    /// Ends the oldest stream's wait if it has lasted for `age`. Returns whether it did.
    fn evict(&mut self, now: Instant, age: Duration) -> bool {
        let oldest = self.half_open.first_key_value();
        let Some((&token, _)) = oldest.filter(|(_, oldest)| oldest.since + age <= now) else {
            return false;
        };
        // Its answer may have come while we were busy.
        self.advance(token, now);
        if let Some(HalfOpen { ends: Ends { dialer: address, .. }, .. }) =
            self.half_open.remove(&token)
        {
            self.counters.timed_out += 1;
            if let Some(suppressed) = self.log.allow(now) {
                tracing::warn!(
                    suppressed,
                    "closed a TCP stream from {address}: no handshake in {age:?}"
                );
            }
        }
        true
    }

    pub fn counters(&self) -> [(&'static str, &'static str, u64); 4] {
        let Counters { accepted, refused, timed_out, accept_failures } = self.counters;
        [
            ("tcp_streams_accepted", "TCP streams that passed the handshake", accepted),
            ("tcp_streams_refused", "TCP streams that failed the handshake", refused),
            (
                "tcp_streams_timed_out",
                "TCP streams that were too slow over the handshake",
                timed_out,
            ),
            ("tcp_accept_failures", "Times that no TCP stream could be accepted", accept_failures),
        ]
    }
}
