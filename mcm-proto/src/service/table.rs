//! The connections, and every index on them.
//!
//! A connection is changed only while it is taken out. Each index is a function of the connection,
//! so taking it out and putting it back keeps them all right.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::time::Instant;

use super::connection::Connection;
use super::exchange::{Key, Pace};
use super::listeners::{Listener, Listeners, Space};
use super::ports::Host;
use super::state::State;
use crate::{Owner, StreamId, Tenant};

/// Ephemeral ports are this one and all above it.
const FIRST_EPHEMERAL: u16 = 1024;

#[derive(Debug, Default)]
pub(super) struct Table {
    connections: HashMap<u64, Box<Connection>>,
    pub by_owner: HashMap<Owner, u64>,
    pub by_key: HashMap<Key, u64>,
    pub by_stream: HashMap<StreamId, u64>,
    pub timers: BTreeSet<(Instant, u64)>,
    /// Connections that wait for a datagram from a host.
    pub waiting: BTreeSet<(Host, u64)>,
    /// Connections that wait for room in a host's window, by service.
    queued: BTreeSet<(Host, u16, u64)>,
    /// Places taken in each host's window.
    fresh: HashMap<Host, usize>,
    /// For each host that has a queue, the service that was served last.
    turns: HashMap<Host, u16>,
    /// Requests that each listener has yet to answer.
    backlog: HashMap<Owner, usize>,
    /// Inbound handshakes between the REQ and the RTU, those by number aside.
    pub half_open: usize,
    /// Those by number, for each tenant.
    numbered: HashMap<Tenant, usize>,
    /// Accepted sockets that have yet to send a REQ, oldest first.
    pub silent: BTreeSet<u64>,
    /// Lingering connections, by the time that they end.
    pub lingering: BTreeSet<(Option<Instant>, u64)>,
    max_lingering: usize,
    /// The ephemeral port that was given out last.
    pub last_port: u16,
}

fn mark<T: Ord>(set: &mut BTreeSet<T>, item: Option<T>, present: bool) {
    match item {
        Some(item) if present => set.insert(item),
        Some(item) => set.remove(&item),
        None => false,
    };
}

fn point<K: Hash + Eq>(map: &mut HashMap<K, u64>, key: Option<K>, id: u64, present: bool) {
    match key {
        Some(key) if present => map.insert(key, id),
        Some(key) => map.remove(&key),
        None => None,
    };
}

fn tally<K: Hash + Eq + Copy>(map: &mut HashMap<K, usize>, key: Option<K>, present: bool) {
    let Some(key) = key else { return };
    let count = map.entry(key).or_default();
    *count = if present { *count + 1 } else { *count - 1 };
    if *count == 0 {
        map.remove(&key);
    }
}

impl Table {
    pub fn new(max_lingering: usize, last_port: u16) -> Self {
        Self { max_lingering, last_port, ..Self::default() }
    }

    /// The next port down that makes `key` new. Ports go round, so that a peer has long forgotten
    /// a connection when its port comes up again.
    pub fn ephemeral(&mut self, listeners: &Listeners, space: Space, mut key: Key) -> Option<Key> {
        (FIRST_EPHEMERAL..=u16::MAX).find_map(|_| {
            let last = self.last_port;
            self.last_port = if last > FIRST_EPHEMERAL { last - 1 } else { u16::MAX };
            key.local_port = self.last_port;
            let taken = u32::from(key.local_port) == key.peer_port
                || listeners.at(space, key.local_port).is_some()
                || self.by_key.contains_key(&key);
            (!taken).then_some(key)
        })
    }

    /// Whether one more request may await this listener's answer.
    pub fn has_room(&self, listener: &Listener) -> bool {
        self.backlog.get(&listener.owner).copied().unwrap_or(0) < listener.backlog
    }

    /// How many inbound handshakes by number a tenant has.
    pub fn numbered(&self, tenant: Tenant) -> usize {
        self.numbered.get(&tenant).copied().unwrap_or(0)
    }

    /// Takes the connection that is next for a host's window of `size` places, if there is room.
    /// The host's services take turns.
    pub fn take_queued(&mut self, host: Host, size: usize) -> Option<Box<Connection>> {
        if self.fresh.get(&host).is_some_and(|fresh| *fresh >= size) {
            return None;
        }
        let from = |service| self.queued.range((host, service, 0)..=(host, !0, !0)).next();
        let turn = self.turns.get(&host).map_or(0, |last| last.wrapping_add(1));
        let Some(&(_, service, id)) = from(turn).or_else(|| from(0)) else {
            self.turns.remove(&host);
            return None;
        };
        self.turns.insert(host, service);
        self.take(id)
    }

    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Connection> {
        self.connections.values().map(Box::as_ref)
    }

    pub fn get(&self, id: u64) -> Option<&Connection> {
        self.connections.get(&id).map(Box::as_ref)
    }

    pub fn take(&mut self, id: u64) -> Option<Box<Connection>> {
        let connection = self.connections.remove(&id)?;
        self.index(&connection, false);
        Some(connection)
    }

    /// Keeps the connection, unless it is gone.
    pub fn put(&mut self, connection: Box<Connection>) {
        if connection.state != State::Gone {
            self.index(&connection, true);
            self.connections.insert(connection.id, connection);
        }
        if self.lingering.len() > self.max_lingering
            && let Some(&(_, oldest)) = self.lingering.first()
        {
            self.take(oldest);
        }
    }

    fn index(&mut self, connection: &Connection, present: bool) {
        let (id, state, pace) = (connection.id, connection.state, connection.carrier.pace());
        let host = connection.carrier.key().map(|key| key.host);
        point(&mut self.by_owner, connection.owner, id, present);
        point(&mut self.by_key, connection.carrier.key(), id, present);
        point(&mut self.by_stream, connection.carrier.stream(), id, present);
        mark(&mut self.timers, connection.due().map(|at| (at, id)), present);
        mark(&mut self.waiting, state.outstanding().and(host).map(|host| (host, id)), present);
        let queued = host.filter(|_| pace == Pace::Queued);
        mark(&mut self.queued, queued.map(|host| (host, connection.service, id)), present);
        mark(&mut self.silent, (state == State::AwaitingRequest).then_some(id), present);
        mark(&mut self.lingering, state.lingers().then_some((connection.timer, id)), present);
        tally(&mut self.fresh, host.filter(|_| matches!(pace, Pace::Fresh(_))), present);
        tally(
            &mut self.backlog,
            connection.listener.filter(|_| state == State::Requested),
            present,
        );
        let half_open = matches!(state, State::Requested | State::AwaitingRtu);
        if half_open && connection.is_numbered() {
            tally(&mut self.numbered, Some(connection.outgoing.extension.tenant), present);
        } else if half_open {
            self.half_open = if present { self.half_open + 1 } else { self.half_open - 1 };
        }
    }
}
