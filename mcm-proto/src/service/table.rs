//! The records, and every index on them.
//!
//! A record is changed only while it is taken out. Each index is a function of the record, so
//! taking it out and putting it back keeps them all right.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::time::Instant;

use super::record::{Host, Key, Pace, Record, State};
use crate::{Owner, StreamId, Tenant};

#[derive(Debug, Default)]
pub(super) struct Table {
    records: HashMap<u64, Box<Record>>,
    pub by_owner: HashMap<Owner, u64>,
    pub by_key: HashMap<Key, u64>,
    pub by_stream: HashMap<StreamId, u64>,
    pub timers: BTreeSet<(Instant, u64)>,
    /// Records that wait for a datagram from a host.
    pub waiting: BTreeSet<(Host, u64)>,
    /// Records that wait for room in a host's window, by service.
    pub queued: BTreeSet<(Host, u16, u64)>,
    /// Places taken in each host's window.
    pub fresh: HashMap<Host, usize>,
    /// Requests that each listener has yet to answer.
    pub backlog: HashMap<Owner, usize>,
    /// Inbound handshakes between the REQ and the RTU, those by number aside.
    pub half_open: usize,
    /// Those by number, for each tenant.
    pub numbered: HashMap<Tenant, usize>,
    /// Accepted sockets that have yet to send a REQ, oldest first.
    pub strangers: BTreeSet<u64>,
    /// Lingering records, by the time that they end.
    pub lingering: BTreeSet<(Option<Instant>, u64)>,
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
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn get(&self, id: u64) -> Option<&Record> {
        self.records.get(&id).map(Box::as_ref)
    }

    pub fn take(&mut self, id: u64) -> Option<Box<Record>> {
        let record = self.records.remove(&id)?;
        self.index(&record, false);
        Some(record)
    }

    /// Keeps the record, unless it is gone.
    pub fn put(&mut self, record: Box<Record>) {
        if record.state != State::Gone {
            self.index(&record, true);
            self.records.insert(record.id, record);
        }
    }

    fn index(&mut self, record: &Record, present: bool) {
        let Record { id, state, pace, .. } = *record;
        let host = record.key().map(|key| key.host);
        point(&mut self.by_owner, record.owner, id, present);
        point(&mut self.by_key, record.key(), id, present);
        point(&mut self.by_stream, record.stream(), id, present);
        mark(&mut self.timers, record.wake().map(|at| (at, id)), present);
        mark(&mut self.waiting, state.outstanding().and(host).map(|host| (host, id)), present);
        let queued = host.filter(|_| pace == Pace::Queued);
        mark(&mut self.queued, queued.map(|host| (host, record.service, id)), present);
        mark(&mut self.strangers, (state == State::AwaitingRequest).then_some(id), present);
        mark(&mut self.lingering, state.lingers().then_some((record.timer, id)), present);
        tally(&mut self.fresh, host.filter(|_| matches!(pace, Pace::Fresh(_))), present);
        tally(&mut self.backlog, record.listener.filter(|_| state == State::Requested), present);
        let half_open = matches!(state, State::Requested | State::AwaitingRtu);
        if half_open && record.is_numbered() {
            tally(&mut self.numbered, Some(record.extension.tenant), present);
        } else if half_open {
            self.half_open = if present { self.half_open + 1 } else { self.half_open - 1 };
        }
    }
}
