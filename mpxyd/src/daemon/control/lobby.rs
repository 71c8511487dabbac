//! The client socket, up to each connection's Hello.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use mcm_proto::LogLimit;
use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry, Token};
use mix_proto::model::{Error, ErrorCode};
use nix::errno::Errno;
use proxy_io::link::local::{Greeting, Hello};
use tracing::{debug, warn};

use super::tokens;
use super::waiting::Waiting;
use crate::daemon::process::descriptor_limit;

/// Descriptors held back, so that a daemon that has run out can still say so, and show its status.
const RESERVE: usize = 4;
const ACCEPTS_PER_PASS: usize = 64;
/// The pause after a failed accept.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A connection, and who made it.
pub struct Visitor {
    pub greeting: Greeting,
    pub uid: u32,
    pub pid: u32,
}

/// Accepts connections, and reads their Hellos.
pub struct Lobby {
    listener: UnixListener,
    /// When to accept next; `None` once the backlog was found empty.
    accept_at: Option<Instant>,
    silent: Waiting<Visitor>,
    reserve: Vec<OwnedFd>,
    arrivals: Vec<(Visitor, Hello)>,
    log_limit: LogLimit,
    /// Connections dropped for a bad or missing Hello.
    pub bad_hellos: u64,
}

/// The refusal of a daemon that has no descriptors left.
pub fn out_of_descriptors() -> Error {
    let why = format!(
        "the daemon is out of descriptors (its limit is {}); try again later, or raise the limit \
         with `ulimit -n` or LimitNOFILE",
        descriptor_limit()
    );
    Error::new(ErrorCode::NoResources, why)
}

impl Lobby {
    pub fn new(
        mut listener: UnixListener,
        registry: &Registry,
        timeout: Duration,
    ) -> io::Result<Self> {
        registry.register(&mut listener, tokens::CLIENT_SOCKET, Interest::READABLE)?;
        let capacity = (descriptor_limit() / 8).clamp(RESERVE as u64, 1024) as usize;
        let mut lobby = Self {
            listener,
            accept_at: None,
            silent: Waiting::new(tokens::GREETINGS.start, capacity, timeout),
            reserve: Vec::new(),
            arrivals: Vec::new(),
            log_limit: LogLimit::default(),
            bad_hellos: 0,
        };
        lobby.refill();
        Ok(lobby)
    }

    /// Tops up the reserve. False if descriptors are too short for that, and so for a client.
    pub fn refill(&mut self) -> bool {
        while self.reserve.len() < RESERVE {
            let Ok(spare) = self.listener.as_fd().try_clone_to_owned() else { return false };
            self.reserve.push(spare);
        }
        true
    }

    /// Serves an event of the listener or of a connection.
    pub fn ready(&mut self, now: Instant, registry: &Registry, token: Token) {
        if token == tokens::CLIENT_SOCKET {
            self.accept_at.get_or_insert(now);
            return;
        }
        let Some(visitor) = self.silent.get_mut(token) else { return };
        let Some(hello) = visitor.greeting.read().transpose() else { return };
        let Some(mut visitor) = self.silent.remove(token) else { return };
        let _ = registry.deregister(visitor.greeting.stream_mut());
        match hello {
            Ok(hello) => self.arrivals.push((visitor, hello)),
            // A probe, such as that of a second daemon.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => debug!("no Hello: {error}"),
            Err(error) => self.turn_away(now, &visitor, &error.to_string()),
        }
    }

    /// Accepts and times out, and returns the connections whose Hello is whole.
    pub fn poll(&mut self, now: Instant, registry: &Registry) -> Vec<(Visitor, Hello)> {
        while let Some(visitor) = self.silent.pop_expired(now) {
            self.turn_away(now, &visitor, "it said nothing in time (hello_timeout_ms)");
        }
        for _ in 0..ACCEPTS_PER_PASS {
            if self.accept_at.is_none_or(|at| at > now) {
                break;
            }
            match self.listener.accept() {
                Ok((stream, _)) => self.enter(now, registry, stream),
                Err(error) => self.accept_failed(now, &error),
            }
        }
        std::mem::take(&mut self.arrivals)
    }

    /// When `poll` is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.accept_at.into_iter().chain(self.silent.deadline()).min()
    }

    fn enter(&mut self, now: Instant, registry: &Registry, stream: UnixStream) {
        let greeting = Greeting::new(stream);
        let Ok((uid, pid)) = greeting.credentials() else { return };
        let (token, visitor) = self.silent.insert(now, Some(uid), Visitor { greeting, uid, pid });
        match registry.register(visitor.greeting.stream_mut(), token, Interest::READABLE) {
            Ok(()) => self.ready(now, registry, token),
            Err(_) => drop(self.silent.remove(token)),
        }
    }

    fn accept_failed(&mut self, now: Instant, error: &io::Error) {
        match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
            Errno::EAGAIN => self.accept_at = None,
            Errno::EINTR | Errno::ECONNABORTED => {}
            Errno::EMFILE | Errno::ENFILE if self.reserve.pop().is_some() => {}
            _ => {
                if let Some(visitor) = self.silent.evict() {
                    visitor.greeting.refuse(&out_of_descriptors());
                }
                // Those who have arrived are about to give their descriptors back.
                let pause =
                    if self.arrivals.is_empty() { ACCEPT_RETRY } else { Duration::from_millis(1) };
                self.accept_at = Some(now + pause);
                if self.log_limit.allow(now).is_some() {
                    warn!("cannot accept a client: {error}");
                }
            }
        }
    }

    fn turn_away(&mut self, now: Instant, Visitor { uid, pid, .. }: &Visitor, why: &str) {
        self.bad_hellos += 1;
        if let Some(held) = self.log_limit.allow(now) {
            let held = super::held_back(held);
            warn!("dropped a connection of user {uid}, process {pid}: {why}{held}");
        }
    }
}
