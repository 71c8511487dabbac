//! The client sockets, up to each connection's Hello.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use mcm_proto::{LogLimit, limited};
use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
use mix_proto::model::{Error, ErrorCode};
use nix::errno::Errno;
use proxy_io::link::local::{Greeting, Hello};
use tracing::debug;

use super::pending::PendingTable;
use super::tokens;
use crate::config::SocketSettings;
use crate::daemon::process::descriptor_limit;
use crate::daemon::process::socket::Listener;

/// Descriptors held back, so that a daemon that has run out can still say so, and show its status.
const RESERVE: usize = 4;
const ACCEPTS_PER_PASS: usize = 64;
/// The pause after a failed accept.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A connection, and who made it.
pub struct Newcomer {
    pub greeting: Greeting,
    pub uid: u32,
    pub pid: u32,
    /// That of the socket which it came to.
    pub tenant: String,
}

/// A client socket.
struct Socket {
    listener: Listener,
    /// When to accept next; `None` once the backlog was found empty.
    accept_at: Option<Instant>,
}

/// Accepts connections, and reads their Hellos.
pub struct Acceptor {
    sockets: BTreeMap<Token, Socket>,
    next_token: usize,
    silent: PendingTable<Newcomer>,
    reserve: Vec<File>,
    arrivals: Vec<(Newcomer, Hello)>,
    log_limit: LogLimit,
    /// New connections are left in the backlog, for whichever process serves after an upgrade.
    pub paused: bool,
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

/// The most connections that may be waiting to send their Hello.
pub fn greeting_capacity() -> usize {
    (descriptor_limit() / 8).clamp(RESERVE as u64, 1024) as usize
}

impl Acceptor {
    /// One without sockets. A connection has `timeout` for its Hello.
    pub fn new(timeout: Duration) -> Self {
        let mut acceptor = Self {
            sockets: BTreeMap::new(),
            next_token: tokens::CLIENT_SOCKETS.start,
            silent: PendingTable::new(tokens::GREETINGS.start, greeting_capacity(), timeout),
            reserve: Vec::new(),
            arrivals: Vec::new(),
            log_limit: LogLimit::default(),
            paused: false,
            bad_hellos: 0,
        };
        acceptor.refill();
        acceptor
    }

    /// Accepts on one more socket.
    pub fn add(&mut self, mut listener: Listener, registry: &Registry) -> io::Result<()> {
        let token = Token(self.next_token);
        self.next_token += 1;
        registry.register(&mut listener.socket, token, Interest::READABLE)?;
        self.sockets.insert(token, Socket { listener, accept_at: None });
        Ok(())
    }

    pub fn listeners(&mut self) -> impl Iterator<Item = &mut Listener> {
        self.sockets.values_mut().map(|socket| &mut socket.listener)
    }

    /// Whether no connection has yet to send its Hello.
    pub fn is_idle(&self) -> bool {
        self.silent.is_empty()
    }

    /// The paths of its sockets.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.sockets.values().map(|socket| socket.listener.path.clone()).collect()
    }

    /// Closes the tenants' sockets that are not `wanted`, and gives the others to their tenants.
    pub fn keep_only(&mut self, wanted: &[SocketSettings]) {
        self.sockets.retain(|_, Socket { listener, .. }| {
            let settings = wanted.iter().find(|settings| settings.path == listener.path);
            if let Some(settings) = settings {
                listener.tenant.clone_from(&settings.tenant);
            }
            settings.is_some() || listener.tenant.is_empty()
        });
    }

    /// Tops up the reserve. False if descriptors are too short for that, and so for a client.
    pub fn refill(&mut self) -> bool {
        while self.reserve.len() < RESERVE {
            let Ok(spare) = File::open("/") else { return false };
            self.reserve.push(spare);
        }
        true
    }

    /// Serves an event of a socket or of a connection.
    pub fn ready(&mut self, now: Instant, registry: &Registry, token: Token) {
        if let Some(socket) = self.sockets.get_mut(&token) {
            socket.accept_at.get_or_insert(now);
            return;
        }
        let Some(newcomer) = self.silent.get_mut(token) else { return };
        let Some(hello) = newcomer.greeting.read().transpose() else { return };
        let Some(mut newcomer) = self.silent.remove(token) else { return };
        let _ = registry.deregister(newcomer.greeting.stream_mut());
        match hello {
            Ok(hello) => self.arrivals.push((newcomer, hello)),
            // A probe, such as that of a second daemon.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => debug!("no Hello: {error}"),
            Err(error) => self.drop_bad(now, &newcomer, &error.to_string()),
        }
    }

    /// Accepts and times out, and returns the connections whose Hello is whole.
    pub fn poll(&mut self, now: Instant, registry: &Registry) -> Vec<(Newcomer, Hello)> {
        while let Some(newcomer) = self.silent.pop_expired(now) {
            self.drop_bad(now, &newcomer, "it said nothing in time (hello_timeout_ms)");
        }
        let due =
            self.sockets.iter().filter(|(_, socket)| socket.accept_at.is_some() && !self.paused);
        for token in due.map(|(token, _)| *token).collect::<Vec<_>>() {
            self.accept(now, registry, token);
        }
        std::mem::take(&mut self.arrivals)
    }

    /// When `poll` is next due.
    pub fn deadline(&self) -> Option<Instant> {
        let accepts =
            self.sockets.values().filter_map(|socket| socket.accept_at).filter(|_| !self.paused);
        accepts.chain(self.silent.deadline()).min()
    }

    fn accept(&mut self, now: Instant, registry: &Registry, token: Token) {
        let mut accept_at = self.sockets[&token].accept_at;
        for _ in 0..ACCEPTS_PER_PASS {
            if accept_at.is_none_or(|at| at > now) {
                break;
            }
            let listener = &self.sockets[&token].listener;
            match listener.socket.accept() {
                Ok((stream, _)) => self.enter(now, registry, stream, listener.tenant.clone()),
                Err(error) => accept_at = self.accept_failed(now, &error),
            }
        }
        self.sockets.entry(token).and_modify(|socket| socket.accept_at = accept_at);
    }

    fn enter(&mut self, now: Instant, registry: &Registry, stream: UnixStream, tenant: String) {
        let greeting = Greeting::new(stream);
        let Ok((uid, pid)) = greeting.credentials() else { return };
        let (token, newcomer) =
            self.silent.insert(now, Some(uid), Newcomer { greeting, uid, pid, tenant });
        match registry.register(newcomer.greeting.stream_mut(), token, Interest::READABLE) {
            Ok(()) => self.ready(now, registry, token),
            Err(_) => drop(self.silent.remove(token)),
        }
    }

    /// Returns when to try again.
    fn accept_failed(&mut self, now: Instant, error: &io::Error) -> Option<Instant> {
        match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
            Errno::EAGAIN => None,
            Errno::EINTR | Errno::ECONNABORTED => Some(now),
            Errno::EMFILE | Errno::ENFILE if self.reserve.pop().is_some() => Some(now),
            _ => {
                if let Some(newcomer) = self.silent.evict() {
                    newcomer.greeting.refuse(&out_of_descriptors());
                }
                // Those who have arrived are about to give their descriptors back.
                let pause =
                    if self.arrivals.is_empty() { ACCEPT_RETRY } else { Duration::from_millis(1) };
                limited!(self.log_limit, now, warn, "cannot accept a client: {error}");
                Some(now + pause)
            }
        }
    }

    fn drop_bad(&mut self, now: Instant, Newcomer { uid, pid, .. }: &Newcomer, why: &str) {
        self.bad_hellos += 1;
        let limit = &mut self.log_limit;
        limited!(limit, now, warn, "dropped a connection of user {uid}, process {pid}: {why}");
    }
}
