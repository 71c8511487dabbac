//! The UDP socket at the `listen` address.
//!
//! On both fabrics it answers address queries, checks `key_file` proofs, and names what keeps two
//! daemons apart: a closed port, another key, another fabric. On `tcp` it carries the CM messages
//! too.

mod guard;
mod inbound;
mod keyring;
mod keys;
mod lids;
mod peer;
mod queries;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};
use std::{fmt, io};

use mcm_proto::{Dialect, LogLimit, PortId, PortInfo, Route, Target};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use zerocopy::IntoBytes;

use self::guard::{Budget, Clock, Seen};
pub use self::keyring::{KeySet, Keyring};
pub use self::keys::{KeyError, Keys, Origin, PROOF_LEN, Proof};
pub use self::lids::Lids;
use self::peer::Peer;
use self::queries::{Queries, Question};
use self::socket::{Ends, Udp};
use self::wire::{Header, KEYED, Kind, Stamp};
use crate::NetworkEvent;
use crate::fabric::Options;

const MAX_PEERS: usize = 1 << 16;
const MAX_QUEUED: usize = 1 << 16;
const FORGET_PEER_AFTER: Duration = Duration::from_secs(120);
const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// How soon a message is tried again if the socket is full, or its receiver not yet introduced.
const RETRY: Duration = Duration::from_millis(5);

/// The fabric that a gateway serves. The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Carrier {
    Tcp = 1,
    Verbs = 2,
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "tcp" } else { "verbs" })
    }
}

#[derive(Default)]
struct Counters {
    received: u64,
    sent: u64,
    dropped: u64,
    malformed: u64,
    refused: u64,
    replayed: u64,
}

/// This daemon as a sender.
struct Outlet {
    udp: Udp,
    carrier: Carrier,
    keys: Option<Keys>,
    lid: u16,
    clock: Clock,
    sequence: u64,
    datagram: Vec<u8>,
    counters: Counters,
}

impl Outlet {
    /// Fills in our part of `header`, and sends.
    fn send(
        &mut self,
        ends: Ends,
        kind: Kind,
        mut header: Header,
        payload: &[u8],
        now: Instant,
    ) -> Result<(), Errno> {
        (header.kind, header.carrier) = (kind as u8, self.carrier as u8);
        header.flags |= if self.keys.is_some() { KEYED } else { 0 };
        // A refusal goes to a stranger, who is to learn nothing from it.
        let trusted = kind != Kind::Refusal;
        if trusted {
            self.sequence += 1;
            (header.lid, header.sequence) = (self.lid.into(), self.sequence.into());
            header.from = self.clock.read(now);
        }
        self.datagram.clear();
        self.datagram.extend_from_slice(payload);
        wire::seal(&mut self.datagram, header, self.keys.as_ref().filter(|_| trusted));
        self.udp.send(ends, &self.datagram).inspect(|()| self.counters.sent += 1)
    }
}

/// The socket and its protocol. Its methods mirror those of [`Network`](crate::Network).
pub struct Gateway {
    outlet: Outlet,
    listener: Option<TcpListener>,
    registry: Registry,
    token: Token,
    address: IpAddr,
    lids: Lids,
    ports: Vec<PortInfo>,
    peers: HashMap<SocketAddr, Peer>,
    /// The peers with a queue.
    backlog: HashSet<SocketAddr>,
    queued: usize,
    queries: Queries,
    seen: Seen,
    budget: Budget,
    log_limit: LogLimit,
    news: Vec<NetworkEvent>,
    readable: bool,
    nudged: bool,
    swept: Instant,
}

impl Gateway {
    /// Binds `listen`, and registers the socket under `token`.
    pub fn open(
        options: &Options,
        carrier: Carrier,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let (udp, listener) = socket::bind(options.listen, carrier == Carrier::Tcp)?;
        registry.register(&mut SourceFd(&udp.fd()), token, Interest::READABLE)?;
        let epoch = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let (now, address) = (Instant::now(), socket::own_address(options.listen.ip()));
        Ok(Self {
            outlet: Outlet {
                udp,
                carrier,
                keys: Some(options.keys.keys("")).filter(|keys| keys.origin() == Origin::File),
                lid: options.lids.lid_of(address),
                clock: Clock::new(Stamp { epoch: epoch.max(1).into(), clock: 0.into() }, now),
                sequence: 0,
                datagram: Vec::new(),
                counters: Counters::default(),
            },
            listener,
            registry: registry.try_clone()?,
            token,
            address,
            lids: options.lids.clone(),
            ports: Vec::new(),
            peers: HashMap::new(),
            backlog: HashSet::new(),
            queued: 0,
            queries: Queries::default(),
            seen: Seen::default(),
            budget: Budget::default(),
            log_limit: LogLimit::default(),
            news: Vec::new(),
            readable: true,
            nudged: false,
            swept: now,
        })
    }

    /// On `tcp`, once: the non-blocking TCP listener on the same address and port.
    pub fn take_listener(&mut self) -> Option<TcpListener> {
        self.listener.take()
    }

    /// The `listen` address, as bound.
    pub fn listen(&self) -> SocketAddr {
        self.outlet.udp.listen()
    }

    /// This daemon's address on `tcp`. For a wildcard `listen`, its GID is one of the host's.
    pub fn route(&self) -> Route {
        Route { lid: self.outlet.lid, gid: self.address.into(), qpn: self.listen().port().into() }
    }

    /// The `listen` address that a route on `tcp` stands for.
    pub fn socket_addr(&self, route: Route) -> Result<SocketAddr, String> {
        self.locate(Target::Raw(mcm_proto::Addr::published(route, None)))
            .map(|address| self.outlet.udp.scoped(address))
    }

    /// On verbs, sets the ports that queries are answered with, the default one first.
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {
        self.ports = ports;
    }

    fn locate(&self, target: Target) -> Result<SocketAddr, String> {
        let (ip, port) = match target {
            Target::Ip(to) if to.port() == 0 => (to.ip(), self.listen().port()),
            Target::Ip(to) => (to.ip(), to.port()),
            Target::Raw(to) => {
                let port = u16::try_from(to.qp.qpn).ok().filter(|port| *port != 0);
                let port =
                    port.ok_or_else(|| format!("{to} is not an address on the tcp fabric"))?;
                (self.lids.complete(to.qp, self.address)?.gid.ip(), port)
            }
        };
        let ip = match ip.to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let own = self.listen().ip();
        if ip.is_multicast() {
            return Err(format!("{ip} is a multicast address"));
        }
        if own != Ipv6Addr::UNSPECIFIED && own.to_canonical().is_ipv4() != ip.is_ipv4() {
            return Err(format!(
                "{ip} cannot be reached from our `listen` address {own}, which is of the other IP \
                 version; [::] serves both"
            ));
        }
        Ok(SocketAddr::new(ip, port))
    }

    /// Sends a CM message on `tcp`, or queues it.
    pub fn send(&mut self, dialect: Dialect, to: Route, bytes: &[u8]) {
        let now = Instant::now();
        match self.locate(Target::Raw(mcm_proto::Addr::published(to, None))) {
            Err(cause) => self.news.push(NetworkEvent::Unreachable { route: to, cause }),
            Ok(address) => {
                let room = self.queued < MAX_QUEUED;
                let Some(peer) = self.peer(address, to.lid, now).filter(|_| room) else {
                    self.outlet.counters.dropped += 1;
                    return;
                };
                peer.push(Kind::of(dialect), bytes, now);
                self.queued += 1;
                if self.drain(address, now).is_some() {
                    self.backlog.insert(address);
                }
            }
        }
        if !self.backlog.is_empty() || !self.news.is_empty() {
            self.nudge();
        }
    }

    /// Asks the daemon at `target` where it takes a dialect's datagrams from `port`.
    pub fn resolve(&mut self, token: u64, port: PortId, dialect: Dialect, target: Target) {
        match self.locate(target) {
            Ok(to) => self.queries.ask(Question { to, port, dialect }, Some(token), Instant::now()),
            Err(cause) => self.news.push(NetworkEvent::Resolved { token, result: Err(cause) }),
        }
        self.nudge();
    }

    /// Forgets a `resolve`.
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
            let fd = self.outlet.udp.fd();
            // Changing a registration that exists cannot fail.
            let _ = self.registry.reregister(&mut SourceFd(&fd), self.token, interest);
        }
    }

    /// Does its work, and appends the news. Returns when to call it next at the latest.
    pub fn poll(&mut self, now: Instant, events: &mut Vec<NetworkEvent>) -> Option<Instant> {
        self.set_nudged(false);
        if now.saturating_duration_since(self.swept) >= SWEEP_EVERY {
            self.swept = now;
            self.seen.sweep(now);
            self.peers
                .retain(|_, peer| !peer.queue.is_empty() || now < peer.used + FORGET_PEER_AFTER);
        }
        if self.readable {
            self.read(now);
        }
        let mut deadline = self.readable.then_some(now);
        for address in std::mem::take(&mut self.backlog) {
            if let Some(due) = self.drain(address, now) {
                self.backlog.insert(address);
                deadline = Some(deadline.map_or(due, |other| other.min(due)));
            }
        }
        for (question, id) in self.queries.take_due(now) {
            let query = queries::describe(question, id, &self.ports);
            let known = self.peers.get(&question.to);
            let ends = Ends { remote: question.to, local: known.and_then(|peer| peer.local) };
            let to = known.and_then(|peer| peer.clock).map(|clock| clock.read(now));
            let header = Header { to: to.unwrap_or_default(), ..Header::default() };
            if let Err(errno) = self.outlet.send(ends, Kind::Query, header, query.as_bytes(), now) {
                self.note_failure(question.to, errno);
            }
        }
        events.append(&mut self.news);
        deadline.into_iter().chain(self.queries.deadline()).min()
    }

    /// The record of a peer, unless the table is full.
    fn peer(&mut self, address: SocketAddr, lid: u16, now: Instant) -> Option<&mut Peer> {
        if self.peers.len() >= MAX_PEERS && !self.peers.contains_key(&address) {
            // Under a flood of source addresses, drop the records that can be learnt again.
            self.peers.retain(|_, peer| !peer.queue.is_empty());
            if self.peers.len() >= MAX_PEERS {
                return None;
            }
        }
        let peer = self.peers.entry(address).or_insert_with(|| Peer::new(lid, now));
        peer.used = now;
        Some(peer)
    }

    /// Sends what a peer's window allows. Returns when to go on, if anything is left.
    fn drain(&mut self, to: SocketAddr, now: Instant) -> Option<Instant> {
        loop {
            let peer = self.peers.get_mut(&to)?;
            let (kind, bytes) = peer.queue.front()?;
            if now >= peer.expiry() {
                self.drop_queue(to);
                return None;
            }
            if peer.clock.is_none() && self.outlet.keys.is_some() {
                let question = Question { to, port: PortId(0), dialect: Dialect::Mcm };
                self.queries.ask(question, None, now);
                return Some(now + 10 * RETRY);
            }
            // The caller's `now` may be older than that of the last `send`.
            if peer.due() > now.max(Instant::now()) {
                return Some(peer.due());
            }
            let ends = Ends { remote: to, local: peer.local };
            let result = self.outlet.send(ends, *kind, peer.next_header(now), bytes, now);
            if matches!(result, Err(Errno::EAGAIN | Errno::ENOBUFS)) {
                return Some(now + RETRY);
            }
            peer.note_sent(now);
            self.queued -= 1;
            if let Err(errno) = result {
                self.outlet.counters.dropped += 1;
                self.note_failure(to, errno);
            }
        }
    }

    fn drop_queue(&mut self, to: SocketAddr) {
        let dropped = self.peers.get_mut(&to).map_or(0, Peer::reset);
        self.queued -= dropped;
        self.outlet.counters.dropped += dropped as u64;
    }

    /// Reports a failed datagram, unless it was merely lost.
    fn note_failure(&mut self, to: SocketAddr, errno: Errno) {
        let own = self.listen().ip();
        let cause = match errno {
            Errno::ECONNREFUSED => format!("no mpxyd listens at {to} (connection refused)"),
            Errno::EINVAL | Errno::ENETUNREACH if own.is_loopback() => format!(
                "{to} cannot be reached, since our daemon listens on {own} only; set `listen` and \
                 `key_file`"
            ),
            Errno::EINVAL
            | Errno::EACCES
            | Errno::ENETUNREACH
            | Errno::EHOSTUNREACH
            | Errno::EHOSTDOWN
            | Errno::EADDRNOTAVAIL => format!("{to} is unreachable: {}", errno.desc()),
            _ => return,
        };
        self.give_up(to, cause);
    }

    /// Fails all that waits for a daemon.
    fn give_up(&mut self, to: SocketAddr, cause: String) {
        for token in self.queries.abandon(to) {
            self.news.push(NetworkEvent::Resolved { token, result: Err(cause.clone()) });
        }
        self.drop_queue(to);
        if let Some(peer) = self.peers.get_mut(&to) {
            peer.local = None;
            let event = NetworkEvent::Unreachable { route: route_of(to, peer.lid), cause };
            if self.outlet.carrier == Carrier::Tcp && self.news.last() != Some(&event) {
                self.news.push(event);
            }
        }
    }

    /// Its counters: name, meaning and value.
    pub fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        let Counters { received, sent, dropped, malformed, refused, replayed } =
            self.outlet.counters;
        vec![
            ("datagrams_in", "UDP datagrams received at the listen address", received),
            ("datagrams_out", "UDP datagrams sent from the listen address", sent),
            ("datagrams_dropped", "CM messages that could not be sent over UDP", dropped),
            ("datagrams_malformed", "UDP datagrams that were not from an mpxyd", malformed),
            ("datagrams_refused", "UDP datagrams with another key or fabric", refused),
            ("datagrams_replayed", "UDP datagrams that were stale or seen before", replayed),
        ]
    }
}

fn route_of(address: SocketAddr, lid: u16) -> Route {
    Route { lid, gid: address.ip().into(), qpn: address.port().into() }
}
