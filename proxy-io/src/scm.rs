//! The TCP sockets of SCM: carries out [`StreamAction`]s and reports [`StreamEvent`]s.
//!
//! Nothing here blocks, and nothing is buffered: a handshake writes a few hundred bytes in all, so
//! a socket that cannot take them at once has failed.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::{Duration, Instant};

use mcm_proto::{ListenError, LogLimit, Phase, StreamAction, StreamEvent, StreamId};
use mio::event::Event;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::IpBindAddressNoPort;
use slab::Slab;
use socket2::{Domain, Socket, Type};

/// More than any handshake sends. A peer that has sent this much is not read again.
const MOST_BYTES: usize = 1024;
/// Sockets accepted in one go, so that a flood of them leaves time for other work.
const ACCEPT_BATCH: usize = 64;
/// The pause after `accept` has failed, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 4096;

#[derive(Debug)]
enum State {
    Listening(TcpListener),
    Stream { socket: TcpStream, connected: bool, read: usize },
}

/// Every SCM socket of a daemon.
///
/// Pass it each [`StreamAction`], and each event whose token it [owns](Self::owns); then call
/// [`poll`](Self::poll), and give what that appends to the service.
#[derive(Debug)]
pub struct Sockets {
    registry: Registry,
    tokens: Range<usize>,
    sockets: Slab<(StreamId, State)>,
    slots: HashMap<StreamId, usize>,
    next_accepted: StreamId,
    /// Listeners that may have connections waiting.
    backlogged: Vec<StreamId>,
    paused_until: Option<Instant>,
    events: Vec<StreamEvent>,
    log: LogLimit,
}

impl Sockets {
    /// Sockets that register under `tokens`, one token each.
    pub fn new(registry: &Registry, tokens: Range<usize>) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            tokens,
            sockets: Slab::new(),
            slots: HashMap::new(),
            next_accepted: StreamId::FIRST_ACCEPTED,
            backlogged: Vec::new(),
            paused_until: None,
            events: Vec::new(),
            log: LogLimit::default(),
        })
    }

    /// Whether events under `token` are for [`ready`](Self::ready).
    pub fn owns(&self, token: Token) -> bool {
        self.tokens.contains(&token.0)
    }

    /// Carries out an order.
    pub fn apply(&mut self, action: StreamAction) {
        match action {
            StreamAction::Listen { listener, at } => {
                let result = listen(at).and_then(|l| self.insert(listener, State::Listening(l)));
                let result = result.map_err(|error| match error.kind() {
                    ErrorKind::AddrInUse => ListenError::InUse(at.port()),
                    _ => ListenError::Other(format!("listening on {at} failed: {error}")),
                });
                self.events.push(StreamEvent::Listening { listener, result });
            }
            StreamAction::Connect { stream, from, to } => {
                if let Err((phase, error)) = self.connect(stream, from, to) {
                    self.fail(stream, Some(phase), &error);
                }
            }
            StreamAction::Send { stream, bytes } => {
                let Some(State::Stream { socket, .. }) = self.state(stream) else { return };
                match socket.write(&bytes) {
                    Ok(sent) if sent == bytes.len() => {}
                    Ok(sent) => {
                        let cause = format!("wrote {sent} bytes of {}", bytes.len());
                        self.fail(stream, None, &io::Error::other(cause));
                    }
                    Err(error) => self.fail(stream, None, &error),
                }
            }
            StreamAction::Close { stream } => self.close(stream),
        }
    }

    /// Serves the socket that `event` is for.
    pub fn ready(&mut self, event: &Event) {
        let slot = event.token().0.wrapping_sub(self.tokens.start);
        let Some((id, state)) = self.sockets.get_mut(slot) else { return };
        let id = *id;
        match state {
            State::Listening(_) if self.backlogged.contains(&id) => {}
            State::Listening(_) => self.backlogged.push(id),
            State::Stream { connected: true, .. } => self.read(id),
            State::Stream { socket, connected, .. } => match established(socket) {
                Ok(Some(local)) => {
                    *connected = true;
                    self.events.push(StreamEvent::Connected { stream: id, local });
                    self.read(id);
                }
                Ok(None) => {}
                Err(error) => self.fail(id, None, &error),
            },
        }
    }

    /// Accepts what waits, and appends its events. Returns when to call it next at the latest.
    pub fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> Option<Instant> {
        self.paused_until.take_if(|until| *until <= now);
        if self.paused_until.is_none() {
            let mut backlogged = std::mem::take(&mut self.backlogged);
            backlogged.retain(|listener| self.accept(now, *listener));
            self.backlogged = backlogged;
        }
        events.append(&mut self.events);
        (!self.backlogged.is_empty()).then(|| self.paused_until.unwrap_or(now))
    }

    fn state(&mut self, id: StreamId) -> Option<&mut State> {
        Some(&mut self.sockets[*self.slots.get(&id)?].1)
    }

    fn insert(&mut self, id: StreamId, mut state: State) -> io::Result<()> {
        let slot = self.sockets.vacant_key();
        if slot >= self.tokens.len() {
            return Err(io::Error::other("too many SCM sockets"));
        }
        let (token, readable) = (Token(self.tokens.start + slot), Interest::READABLE);
        match &mut state {
            State::Listening(socket) => self.registry.register(socket, token, readable),
            State::Stream { socket, connected: true, .. } => {
                self.registry.register(socket, token, readable)
            }
            State::Stream { socket, .. } => {
                self.registry.register(socket, token, readable | Interest::WRITABLE)
            }
        }?;
        self.slots.insert(id, self.sockets.insert((id, state)));
        Ok(())
    }

    fn connect(
        &mut self,
        id: StreamId,
        from: Option<IpAddr>,
        to: SocketAddr,
    ) -> Result<(), (Phase, io::Error)> {
        let opening = |error| (Phase::OpeningSocket, error);
        let socket = socket_for(to).map_err(opening)?;
        if let Some(ip) = from {
            // Leaves the choice of a port to `connect`, which can use one for many peers.
            setsockopt(&socket, IpBindAddressNoPort, &true)
                .map_err(|errno| opening(errno.into()))?;
            // A link-local source needs an interface, which is the peer's.
            let mut source = to;
            source.set_ip(ip);
            source.set_port(0);
            socket.bind(&source.into()).map_err(opening)?;
        }
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err((Phase::Connecting, error))
            }
            _ => {
                let socket = TcpStream::from_std(socket.into());
                self.insert(id, State::Stream { socket, connected: false, read: 0 })
                    .map_err(opening)
            }
        }
    }

    /// True if the listener may have more connections waiting.
    fn accept(&mut self, now: Instant, listener: StreamId) -> bool {
        for _ in 0..ACCEPT_BATCH {
            let Some(State::Listening(socket)) = self.state(listener) else { return false };
            let at = socket.local_addr();
            let stream = socket.accept().and_then(|(socket, peer)| {
                let (stream, local) = (self.next_accepted, socket.local_addr()?);
                self.next_accepted.0 += 1;
                self.insert(stream, State::Stream { socket, connected: true, read: 0 })?;
                Ok(StreamEvent::Accepted { listener, stream, local, peer })
            });
            match stream {
                Ok(event) => self.events.push(event),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if let Ok(at) = at {
                        mcm_proto::limited!(
                            self.log,
                            now,
                            warn,
                            "SCM on {at} failed while accepting: {error}"
                        );
                    }
                    self.paused_until = Some(now + ACCEPT_PAUSE);
                    break;
                }
            }
        }
        true
    }

    fn read(&mut self, stream: StreamId) {
        let Some(State::Stream { socket, read, .. }) = self.state(stream) else { return };
        let mut bytes = Vec::new();
        let room = MOST_BYTES - *read;
        let result = Read::take(socket, room as u64).read_to_end(&mut bytes);
        *read += bytes.len();
        let flooded = *read == MOST_BYTES;
        if !bytes.is_empty() {
            self.events.push(StreamEvent::Data { stream, bytes });
        }
        match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => self.fail(stream, None, &error),
            Ok(_) if flooded => {
                self.fail(stream, None, &io::Error::other("the peer sent more than a handshake"));
            }
            Ok(_) => {
                self.close(stream);
                self.events.push(StreamEvent::Closed { stream });
            }
        }
    }

    fn fail(&mut self, stream: StreamId, phase: Option<Phase>, error: &io::Error) {
        self.close(stream);
        let (kind, cause) = (error.kind(), error.to_string());
        self.events.push(StreamEvent::Failed { stream, phase, kind, cause });
    }

    fn close(&mut self, id: StreamId) {
        let Some(slot) = self.slots.remove(&id) else { return };
        if let (_, State::Stream { mut socket, .. }) = self.sockets.remove(slot) {
            // Unread bytes would turn the close into a reset, which can destroy our last message.
            let _ = socket.read(&mut [0; MOST_BYTES]);
        }
    }
}

fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

fn listen(at: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(at)?;
    socket.set_reuse_address(true)?;
    socket.bind(&at.into())?;
    socket.listen(BACKLOG)?;
    Ok(TcpListener::from_std(socket.into()))
}

/// The local address, once the connection stands.
fn established(socket: &TcpStream) -> io::Result<Option<SocketAddr>> {
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    match (socket.peer_addr(), socket.local_addr()?) {
        // A connect to a closed local port can be given that very port, and then meets itself.
        (Ok(peer), local) if peer == local => Err(io::Error::from_raw_os_error(libc::ECONNREFUSED)),
        (Ok(_), local) => Ok(Some(local)),
        (Err(error), _) if error.kind() == ErrorKind::NotConnected => Ok(None),
        (Err(error), _) => Err(error),
    }
}
