//! The active side of the handshake, run by the worker that owns the queue pair.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use socket2::{Domain, Type};
use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{self, Ends, Initiator, Reply, Request};
use super::site::Site;
use super::socket::{Socket, TcpStream};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

enum State {
    /// A busy listener has dropped the last stream. The next is opened at this time.
    Pausing(Instant),
    Connecting(Socket),
    AwaitingReply(Socket, Box<Exchange>),
}

struct Exchange {
    initiator: Initiator,
    ends: Ends,
    reply: Reply,
    /// Bytes that have come of it.
    filled: usize,
}

pub struct Dial {
    address: SocketAddr,
    request: Request,
    token: Token,
    state: State,
    pause: Duration,
    give_up: Instant,
}

impl Dial {
    /// For a stream to the daemon at `address`. Its socket's events come under `token`. Nothing
    /// happens before the first [`Self::advance`].
    pub fn new(address: SocketAddr, request: Request, token: Token, timeout: Duration) -> Self {
        let now = Instant::now();
        let state = State::Pausing(now);
        Self { address, request, token, state, pause: FIRST_PAUSE, give_up: now + timeout }
    }

    /// When to call [`Self::advance`], if no event comes first.
    pub fn deadline(&self) -> Instant {
        match self.state {
            State::Pausing(until) => until.min(self.give_up),
            _ => self.give_up,
        }
    }

    /// Goes as far as it can. Gives the stream, which is not registered, or why there is none.
    pub fn advance(
        &mut self,
        site: &Site,
        registry: &Registry,
        now: Instant,
    ) -> Option<Result<TcpStream, String>> {
        let why = match self.step(site, registry, now) {
            Ok(Some(stream)) => return Some(Ok(stream)),
            Ok(None) if now < self.give_up => return None,
            Ok(None) => {
                let hint = match self.state {
                    State::Connecting(_) => "is that TCP port open?",
                    _ => "it took the connection, but is its daemon stopped or overloaded?",
                };
                format!("no answer within {:?}; {hint}", site.peer_timeout)
            }
            Err(error) => error.to_string(),
        };
        Some(Err(format!("cannot open a TCP stream to {}: {why}", self.address)))
    }

    fn step(
        &mut self,
        site: &Site,
        registry: &Registry,
        now: Instant,
    ) -> io::Result<Option<TcpStream>> {
        let result = match std::mem::replace(&mut self.state, State::Pausing(now)) {
            State::Pausing(until) if now < until || now >= self.give_up => {
                self.state = State::Pausing(until);
                Ok(None)
            }
            State::Pausing(_) => self.connect(site, registry).map(|()| None),
            State::Connecting(socket) => self.greet(site, registry, socket),
            State::AwaitingReply(socket, exchange) => self.confirm(registry, socket, exchange),
        };
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match result {
            Err(error) if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
                self.state = State::Pausing(now + self.pause.mul_f32(0.5 + fastrand::f32()));
                self.pause = (self.pause * 2).min(LONGEST_PAUSE);
                Ok(None)
            }
            result => result,
        }
    }

    fn connect(&mut self, site: &Site, registry: &Registry) -> io::Result<()> {
        let domain = Domain::for_address(self.address);
        let socket = Socket::new(socket2::Socket::new(domain, Type::STREAM.nonblocking(), None)?);
        socket.configure(site.peer_timeout)?;
        if self.address.ip().to_canonical().is_loopback() {
            super::kernel::prefer_reno(socket.inner());
        }
        match socket.inner().connect(&self.address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => socket.register(registry, self.token)?,
        }
        self.state = State::Connecting(socket);
        Ok(())
    }

    /// Sends the opening, if the socket has connected.
    fn greet(
        &mut self,
        site: &Site,
        registry: &Registry,
        socket: Socket,
    ) -> io::Result<Option<TcpStream>> {
        if let Some(error) = socket.inner().take_error()? {
            return Err(error);
        }
        let Ok((dialer, listener)) = socket.addresses() else {
            // It is still connecting, or has failed just now, which another event will tell.
            self.state = State::Connecting(socket);
            return Ok(None);
        };
        let (keys, ends) = (site.keys.keys(&self.request.tenant), Ends { dialer, listener });
        let (initiator, opening) = Initiator::new(&keys, site.encrypt, &self.request, ends);
        socket.send_whole(opening.as_bytes())?;
        let exchange = Exchange { initiator, ends, reply: Reply::new_zeroed(), filled: 0 };
        // The other end may have spoken or closed already, and no event would say so again.
        self.confirm(registry, socket, Box::new(exchange))
    }

    /// Reads the reply, and confirms it once it is all there.
    fn confirm(
        &mut self,
        registry: &Registry,
        socket: Socket,
        mut exchange: Box<Exchange>,
    ) -> io::Result<Option<TcpStream>> {
        let read = socket.fill(exchange.reply.as_mut_bytes(), &mut exchange.filled);
        handshake::check_start(&exchange.reply.as_bytes()[..exchange.filled])
            .map_err(io::Error::other)?;
        if read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.state = State::AwaitingReply(socket, exchange);
            return Ok(None);
        }
        read?;
        let Exchange { initiator, ends, reply, .. } = *exchange;
        let (confirmation, cipher) = initiator.finish(&reply).map_err(io::Error::other)?;
        socket.send_whole(&confirmation)?;
        socket.deregister(registry)?;
        Ok(Some(TcpStream::new(socket, ends, cipher)))
    }
}
