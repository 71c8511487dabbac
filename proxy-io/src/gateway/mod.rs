//! The UDP socket at the `listen` address, and the encrypted channels between daemons.
//!
//! On both fabrics the socket answers address queries, and names what keeps two daemons apart: a
//! closed port, another key, fabric or release. On `tcp` it carries the CM messages too. On verbs
//! those go over the adapter, through [`AdapterChannels`].

mod adapter;
mod budget;
mod channel;
mod event;
mod keyring;
mod keys;
mod lids;
mod locator;
mod peer;
mod peer_table;
mod published;
mod queries;
mod socket;
#[cfg(test)]
mod tests;
mod version1;
mod wire;

use std::collections::HashSet;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use mcm_proto::{
    Addr, Dialect, Extension, LogLimit, PortId, PortInfo, Route, Target, Tenant, limited,
};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

pub use self::adapter::{AdapterChannels, Hop};
use self::budget::Budget;
pub use self::channel::{Carrier, Channels, Dial, Mismatch, Received};
pub use self::event::NetworkEvent;
pub use self::keyring::{KeySet, Keyring};
pub use self::keys::{KeyError, Keys, Origin};
pub use self::lids::Lids;
use self::locator::Locator;
use self::peer_table::{PeerTable, Remote};
use self::published::Published;
pub use self::queries::Sizes;
use self::queries::{Queries, Question};
use self::socket::{Ends, Udp};
use self::wire::{ACK_WANTED, Answer, Kind, Message, Query};
use crate::fabric::Options;

const MAX_DATAGRAM: usize = 65_000;
/// Datagrams read in one call, so that a flood leaves the control thread time for the rest.
const BATCH: usize = 512;
/// How soon a message is tried again if the socket is full.
const RETRY: Duration = Duration::from_millis(5);
/// After this many unanswered Hellos, the peer may be of the release that ignores them.
const PROBE_AFTER: u32 = 2;

#[derive(Default)]
struct Counters {
    received: u64,
    sent: u64,
    dropped: u64,
    malformed: u64,
    refused: u64,
    replayed: u64,
}

/// Why a message did not leave.
enum Unsent {
    /// Its channel is not open.
    Closed,
    Failed(Errno),
}

/// The socket and its protocol. Its methods mirror those of [`Network`](crate::Network).
pub struct Gateway {
    udp: Udp,
    listener: Option<TcpListener>,
    registry: Registry,
    token: Token,
    carrier: Carrier,
    keyring: Keyring,
    channels: Channels<SocketAddr>,
    published: Published,
    locator: Locator,
    ports: Vec<PortInfo>,
    peers: PeerTable,
    /// The peers with a queue.
    backlog: HashSet<Remote>,
    queries: Queries,
    /// For answers to daemons of the first version.
    budget: Budget,
    counters: Counters,
    log_limit: LogLimit,
    events: Vec<NetworkEvent>,
    buffer: Vec<u8>,
    readable: bool,
    nudged: bool,
}

impl Gateway {
    /// Binds `listen`, and registers the socket under `token`.
    pub fn open(
        options: &Options,
        carrier: Carrier,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let (udp, listener) = match &options.inherited {
            Some(sockets) => socket::inherit(sockets)?,
            None => socket::bind(options.listen, carrier == Carrier::Tcp)?,
        };
        registry.register(&mut SourceFd(&udp.fd()), token, Interest::READABLE)?;
        Ok(Self {
            listener,
            registry: registry.try_clone()?,
            token,
            carrier,
            keyring: options.keys.clone(),
            channels: Channels::new(options.keys.clone(), carrier, options.encrypt),
            published: Published::new(options.listen.ip(), registry, token),
            locator: Locator { listen: udp.listen(), lids: options.lids.clone() },
            udp,
            ports: Vec::new(),
            peers: PeerTable::new(Instant::now()),
            backlog: HashSet::new(),
            queries: Queries::default(),
            budget: Budget::default(),
            counters: Counters::default(),
            log_limit: LogLimit::default(),
            events: Vec::new(),
            buffer: vec![0; MAX_DATAGRAM],
            readable: true,
            nudged: false,
        })
    }

    /// On `tcp`, once: the non-blocking TCP listener on the same address and port.
    pub fn take_listener(&mut self) -> Option<TcpListener> {
        self.listener.take()
    }

    /// The `listen` address, as bound.
    pub fn listen(&self) -> SocketAddr {
        self.udp.listen()
    }

    /// The UDP socket.
    pub fn fd(&self) -> std::os::fd::RawFd {
        self.udp.fd()
    }

    /// The fabric that it serves.
    pub fn carrier(&self) -> Carrier {
        self.carrier
    }

    /// The keys that peers must prove.
    pub fn keyring(&self) -> &Keyring {
        &self.keyring
    }

    /// This daemon's address on `tcp`. For a wildcard `listen` its GID is one of the host's, and a
    /// change of it is announced by [`NetworkEvent::PortsChanged`].
    pub fn route(&self) -> Route {
        let address = self.published.address();
        Route {
            lid: self.locator.lids.lid_of(address),
            gid: address.into(),
            qpn: self.listen().port().into(),
        }
    }

    /// The `listen` address that a route on `tcp` stands for.
    pub fn socket_addr(&self, route: Route) -> Result<SocketAddr, String> {
        self.locate(Target::Raw(Addr::published(route, None)))
    }

    /// Where the daemon named by `target` listens.
    pub fn locate(&self, target: Target) -> Result<SocketAddr, String> {
        self.locator.locate(target, self.published.address())
    }

    /// On verbs, sets the ports that queries are answered with, the default one first.
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {
        self.ports = ports;
    }

    /// On `tcp`, sends or queues a CM message of the default tenant, with no extension.
    pub fn send(&mut self, dialect: Dialect, to: Route, bytes: &[u8]) {
        self.enqueue(to, Tenant::default(), Message::new(Kind::of(dialect), bytes));
    }

    /// The same with an extension, for that extension's tenant.
    pub fn send_extended(
        &mut self,
        dialect: Dialect,
        to: Route,
        bytes: &[u8],
        extension: &Extension,
    ) {
        let mut message = Message::new(Kind::of(dialect), bytes);
        extension.encode(&mut message.rest);
        self.enqueue(to, extension.tenant, message);
    }

    fn enqueue(&mut self, to: Route, tenant: Tenant, message: Message) {
        let now = Instant::now();
        match self.socket_addr(to) {
            Err(cause) => self.events.push(NetworkEvent::Unreachable { route: to, cause }),
            Ok(address) => {
                let remote = (address, tenant);
                if !self.peers.push(remote, message, now) {
                    self.counters.dropped += 1;
                    return;
                }
                if self.drain(remote, now).is_some() {
                    self.backlog.insert(remote);
                }
            }
        }
        if !self.backlog.is_empty() || !self.events.is_empty() {
            self.nudge();
        }
    }

    /// Asks the daemon at `target` where it takes a dialect's datagrams from `port`.
    pub fn resolve(&mut self, token: u64, port: PortId, dialect: Dialect, target: Target) {
        self.query(token, port, dialect, target, Tenant::default(), Sizes::default());
    }

    /// The same with a tenant's key, and in datagrams that are padded to `sizes`.
    pub fn query(
        &mut self,
        token: u64,
        port: PortId,
        dialect: Dialect,
        target: Target,
        tenant: Tenant,
        sizes: Sizes,
    ) {
        match self.locate(target) {
            Ok(to) => self.queries.ask(
                Question { to, tenant, port, dialect, sizes },
                token,
                Instant::now(),
            ),
            Err(cause) => self.events.push(NetworkEvent::Resolved { token, result: Err(cause) }),
        }
        self.nudge();
    }

    /// Forgets a `resolve` or a `query`.
    pub fn cancel(&mut self, token: u64) {
        self.queries.cancel(token);
    }

    /// Notes an event under its token.
    pub fn ready(&mut self) {
        self.readable = true;
    }

    /// Wakes the event loop, which may have taken its deadline from `poll` already. The socket is
    /// nearly always writable.
    pub(crate) fn nudge(&mut self) {
        self.set_nudged(true);
    }

    fn set_nudged(&mut self, nudged: bool) {
        if std::mem::replace(&mut self.nudged, nudged) != nudged {
            let interest =
                if nudged { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            // Changing a registration that exists cannot fail.
            let _ = self.registry.reregister(&mut SourceFd(&self.udp.fd()), self.token, interest);
        }
    }

    /// Does its work, and appends its events. Returns when to call it next at the latest.
    pub fn poll(&mut self, now: Instant, events: &mut Vec<NetworkEvent>) -> Option<Instant> {
        self.set_nudged(false);
        self.peers.sweep(now);
        if self.readable {
            if self.published.refresh() {
                tracing::info!(target: "life", "this daemon's address is now {}", self.published.address());
                self.events.push(NetworkEvent::PortsChanged);
            }
            self.read(now);
        }
        let mut deadline = self.readable.then_some(now);
        for remote in std::mem::take(&mut self.backlog) {
            if let Some(due) = self.drain(remote, now) {
                self.backlog.insert(remote);
                deadline = Some(deadline.map_or(due, |other| other.min(due)));
            }
        }
        for (question, id) in self.queries.take_due(now) {
            let query = queries::describe(question, id, &self.ports);
            let message = padded(Message::new(Kind::Query, query.as_bytes()), question.sizes.query);
            let remote = (question.to, question.tenant);
            match self.transmit(remote, &message.to_bytes(self.route().lid), now) {
                Ok(()) => {}
                Err(Unsent::Closed) => {
                    let due = self.dial(remote, now);
                    self.queries.postpone(question, due);
                }
                Err(Unsent::Failed(errno)) => self.note_failure(question.to, errno),
            }
        }
        events.append(&mut self.events);
        [deadline, self.queries.deadline(), self.channels.expire(now)].into_iter().flatten().min()
    }

    fn ends(&self, remote: Remote) -> Ends {
        Ends { remote: remote.0, local: self.peers.local(remote) }
    }

    fn send_datagram(&mut self, ends: Ends, bytes: &[u8]) -> Result<(), Errno> {
        self.udp.send(ends, bytes).inspect(|()| self.counters.sent += 1)
    }

    /// Sends a message through its channel.
    fn transmit(&mut self, remote: Remote, message: &[u8], now: Instant) -> Result<(), Unsent> {
        let frames = self.channels.seal(now, remote.0, remote.1, message, MAX_DATAGRAM);
        for frame in frames.ok_or(Unsent::Closed)? {
            self.send_datagram(self.ends(remote), &frame).map_err(Unsent::Failed)?;
        }
        Ok(())
    }

    /// Works on opening a channel. Returns when to go on.
    fn dial(&mut self, remote: Remote, now: Instant) -> Instant {
        let Dial { hello, unanswered, number, due } = self.channels.dial(now, remote.0, remote.1);
        let probe = (hello.is_some() && unanswered >= PROBE_AFTER).then(|| version1::probe(number));
        for datagram in hello.into_iter().chain(probe) {
            if let Err(errno) = self.send_datagram(self.ends(remote), &datagram) {
                self.note_failure(remote.0, errno);
            }
        }
        due
    }

    /// Sends what a peer's window allows. Returns when to go on, if anything is left.
    fn drain(&mut self, remote: Remote, now: Instant) -> Option<Instant> {
        let lid = self.route().lid;
        loop {
            let peer = self.peers.waiting(remote)?;
            if now >= peer.expiry() {
                self.counters.dropped += self.peers.drop_queue(remote) as u64;
                return None;
            }
            // With the caller's time, which may be old, every probe would seem due.
            let now = now.max(Instant::now());
            if peer.due() > now {
                return Some(peer.due());
            }
            let message = peer.front()?.to_bytes(lid);
            let failure = match self.transmit(remote, &message, now) {
                Ok(()) => None,
                Err(Unsent::Closed) => return Some(self.dial(remote, now)),
                Err(Unsent::Failed(Errno::EAGAIN | Errno::ENOBUFS)) => return Some(now + RETRY),
                Err(Unsent::Failed(errno)) => Some(errno),
            };
            self.peers.note_sent(remote, now);
            if let Some(errno) = failure {
                self.counters.dropped += 1;
                self.note_failure(remote.0, errno);
            }
        }
    }

    /// Reports a failed datagram, unless it was merely lost.
    fn note_failure(&mut self, to: SocketAddr, errno: Errno) {
        let own = self.listen().ip();
        let cause = match errno {
            Errno::ECONNREFUSED => format!(
                "no mpxyd listens at {to} (UDP connection refused); if one runs there, its port \
                 must be open or mapped for UDP as well as for TCP"
            ),
            Errno::EINVAL | Errno::ENETUNREACH if own.is_loopback() => format!(
                "{to} cannot be reached, since our daemon listens on {own} only; set `listen` and \
                 `key_file`"
            ),
            Errno::EINVAL
            | Errno::EACCES
            | Errno::ENODEV
            | Errno::ENETUNREACH
            | Errno::EHOSTUNREACH
            | Errno::EHOSTDOWN
            | Errno::EADDRNOTAVAIL => format!("{to} is unreachable by UDP: {}", errno.desc()),
            _ => return,
        };
        self.channels.abandon_all(to);
        if self.give_up(to, None, &cause) {
            let event = NetworkEvent::Unreachable { route: self.locator.route(to, 0), cause };
            if self.events.last() != Some(&event) {
                self.events.push(event);
            }
        }
    }

    /// Fails all that waits for a daemon that has turned a tenant's Hello down.
    fn note_refusal(&mut self, to: SocketAddr, tenant: Tenant, why: Mismatch) {
        let cause = why.describe(format_args!("{to}{tenant}"));
        if self.give_up(to, Some(tenant), &cause) {
            self.events.push(NetworkEvent::Refused {
                route: self.locator.route(to, 0),
                tenant,
                cause,
            });
        }
    }

    /// Ends the queries and drops the messages for a daemon, or for one tenant of it. Says whether
    /// the connection service may be waiting for it too.
    fn give_up(&mut self, to: SocketAddr, tenant: Option<Tenant>, cause: &str) -> bool {
        let meant = |remote: Remote| remote.0 == to && tenant.is_none_or(|only| only == remote.1);
        for token in self.queries.abandon(|question| meant((question.to, question.tenant))) {
            self.events.push(NetworkEvent::Resolved { token, result: Err(cause.to_owned()) });
        }
        let dropped = self.peers.abandon(meant);
        self.counters.dropped += dropped.unwrap_or(0) as u64;
        self.carrier == Carrier::Tcp && dropped.is_some()
    }

    /// Reads a batch of errors and datagrams, and notes whether more may wait.
    fn read(&mut self, now: Instant) {
        let mut budget = BATCH;
        while budget > 0 {
            let Some((to, errno)) = self.udp.take_error() else { break };
            self.note_failure(to, errno);
            budget -= 1;
        }
        let mut buffer = std::mem::take(&mut self.buffer);
        for _ in 0..BATCH {
            match self.udp.receive(&mut buffer) {
                Ok((len, ends)) => self.receive(&buffer[..len], ends, now),
                Err(Errno::EAGAIN) => {
                    self.readable = budget == 0;
                    break;
                }
                Err(_) => budget = 0,
            }
        }
        self.buffer = buffer;
    }

    fn receive(&mut self, bytes: &[u8], ends: Ends, now: Instant) {
        self.counters.received += 1;
        let from = ends.remote;
        let received = match self.channels.receive(now, from, bytes) {
            Received::Malformed => self.receive_version1(bytes, from, now),
            received => received,
        };
        let answer = match received {
            Received::Malformed => return self.counters.malformed += 1,
            Received::Nothing | Received::Invited => return,
            Received::Message(tenant, message) => return self.accept(&message, ends, tenant, now),
            Received::Changed(tenant) => return self.queries.hasten(from, tenant, now),
            Received::Reset(tenant) => {
                self.events.push(NetworkEvent::Reset(self.locator.route(from, 0)));
                return self.queries.hasten(from, tenant, now);
            }
            Received::Refused(tenant, why) => return self.note_refusal(from, tenant, why),
            Received::Answer(answer) => Some(answer),
            Received::Stale(answer) => {
                self.counters.replayed += 1;
                answer
            }
            Received::Refusing(why, answer) => {
                self.counters.refused += 1;
                limited!(self.log_limit, now, warn, "refused a peer: {}", why.describe(from));
                answer
            }
        };
        if let Some(answer) = answer {
            // If it is lost, the peer asks again.
            let _ = self.send_datagram(ends, &answer);
        }
    }

    fn receive_version1(&mut self, bytes: &[u8], from: SocketAddr, now: Instant) -> Received {
        let why = Mismatch::Version { theirs: 1 };
        match version1::parse(bytes) {
            None => Received::Malformed,
            Some(version1::Datagram::Other) => Received::Nothing,
            Some(version1::Datagram::Call(refusal)) => {
                Received::Refusing(why, self.budget.allow(now).then_some(refusal))
            }
            Some(version1::Datagram::Refusal(number)) => {
                let tenant = self.channels.abandon(from, number);
                tenant.map_or(Received::Stale(None), |tenant| Received::Refused(tenant, why))
            }
        }
    }

    /// Acts on a message that is authentic and new.
    fn accept(&mut self, bytes: &[u8], ends: Ends, tenant: Tenant, now: Instant) {
        let remote = (ends.remote, tenant);
        let Some((message, lid)) = Message::parse(bytes) else {
            return self.counters.malformed += 1;
        };
        if let Some(peer) = self.peers.touch(remote, now) {
            peer.local = ends.local;
            if message.kind == Kind::Ack {
                peer.acknowledge(message.count, now);
            }
        }
        let answer = match message.kind {
            Kind::Mcm | Kind::Ucm if self.carrier == Carrier::Tcp => {
                let ack = Message { count: message.count, ..Message::new(Kind::Ack, &[]) };
                let ack = (message.flags & ACK_WANTED != 0).then_some(ack);
                self.pass_on(message, self.locator.route(ends.remote, lid), tenant);
                ack
            }
            Kind::Query => self.answer(&message, ends),
            Kind::Answer => return self.take_answer(&message, remote),
            _ => None,
        };
        if let Some(answer) = answer
            && let Err(Unsent::Closed) =
                self.transmit(remote, &answer.to_bytes(self.route().lid), now)
        {
            // The session has just grown too old for us. The peer asks again, on a new one.
            self.dial(remote, now);
        }
    }

    fn pass_on(&mut self, message: Message, from: Route, tenant: Tenant) {
        let dialect = if message.kind == Kind::Mcm { Dialect::Mcm } else { Dialect::Ucm };
        let (port, from, bytes) = (PortId(0), Some(from), message.body);
        // A peer speaks only for the tenant whose key it has proved.
        match Extension::decode(&message.rest) {
            Ok(extension) if extension.tenant == tenant => {
                let extension = Box::new(extension);
                self.events.push(NetworkEvent::Extended { port, dialect, from, bytes, extension });
            }
            _ if message.rest.is_empty() && tenant.is_default() => {
                self.events.push(NetworkEvent::Datagram { port, dialect, from, bytes });
            }
            _ => self.counters.malformed += 1,
        }
    }

    fn answer(&mut self, message: &Message, ends: Ends) -> Option<Message> {
        let Ok((query, _)) = Query::read_from_prefix(&message.body) else {
            self.counters.malformed += 1;
            return None;
        };
        let route = if self.carrier == Carrier::Tcp {
            Some(self.route())
        } else {
            // With a single `listen` address, the one asked says nothing about the port meant.
            let named = ends.local.filter(|_| self.listen().ip().is_unspecified());
            let dialect = if query.kind == Kind::Ucm as u8 { Dialect::Ucm } else { Dialect::Mcm };
            queries::choose(&query, named, &self.ports).map(|port| port.route(dialect))
        };
        let answer = Message::new(Kind::Answer, Answer::new(query.id, route).as_bytes());
        Some(padded(answer, query.answer_size.get()))
    }

    fn take_answer(&mut self, message: &Message, (from, tenant): Remote) {
        let Ok((answer, _)) = Answer::read_from_prefix(&message.body) else { return };
        let Some(tokens) = self.queries.finish(from, tenant, answer.id.get()) else { return };
        let result = match answer.route() {
            // The daemon may have many addresses; this one is known to work.
            Some(route) if self.carrier == Carrier::Tcp => Ok(self.locator.route(from, route.lid)),
            Some(route) => Ok(route),
            None => Err(format!(
                "the daemon at {from} has no active port on our link layer; run `mpxyd doctor` there"
            )),
        };
        let resolved = |token| NetworkEvent::Resolved { token, result: result.clone() };
        self.events.extend(tokens.into_iter().map(resolved));
    }

    /// Whether any datagram of an mpxyd has come, even a refusal.
    pub fn has_heard(&self) -> bool {
        self.counters.received > self.counters.malformed
    }

    /// Its counters: name, meaning and value.
    pub fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        let Counters { received, sent, dropped, malformed, refused, replayed } = self.counters;
        vec![
            ("datagrams_in", "UDP datagrams received at the listen address", received),
            ("datagrams_out", "UDP datagrams sent from the listen address", sent),
            ("datagrams_dropped", "CM messages that could not be sent over UDP", dropped),
            ("datagrams_malformed", "UDP datagrams that were not from an mpxyd", malformed),
            ("datagrams_refused", "UDP datagrams with another key, fabric or version", refused),
            (
                "datagrams_replayed",
                "UDP datagrams that were stale, altered or seen before",
                replayed,
            ),
        ]
    }
}

/// `message`, padded so that its datagram has at least `size` bytes.
fn padded(mut message: Message, size: u16) -> Message {
    let bare = channel::OVERHEAD + Message::HEADER + message.body.len();
    message.rest = vec![0; usize::from(size).min(MAX_DATAGRAM).saturating_sub(bare)];
    message
}
