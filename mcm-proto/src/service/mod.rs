//! The connection service: one state machine for MCM, SCM and UCM.
//!
//! `commands` and `messages` hold its transitions, `timers` its waits and `ending` its ways out.
//! `datagrams` and `streams` carry messages, and find the record that each belongs to.

mod commands;
mod counters;
mod datagrams;
mod ending;
mod fault;
mod listeners;
mod messages;
mod record;
mod streams;
mod table;
mod timers;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::time::Instant;

use self::counters::{Count, Counters};
use self::listeners::Listeners;
use self::record::{Carrier, Host, Record};
use self::table::Table;
use crate::dialect::scm;
use crate::{
    Action, Extension, LogLimit, Notice, Op, Owner, PortId, PortInfo, ServiceSettings, StreamAction,
};

/// The connection service of one daemon, for all its ports and dialects.
///
/// It does no I/O and reads no clock. After any `handle_*` call, carry out what
/// [`poll_action`](Self::poll_action) returns until that is `None`; then call
/// [`handle_timeout`](Self::handle_timeout) at [`poll_deadline`](Self::poll_deadline). The same
/// seed and the same calls give the same actions. The work for an event grows with the logarithm
/// of the number of connections.
#[derive(Debug)]
pub struct Service {
    settings: ServiceSettings,
    ports: Vec<PortInfo>,
    listeners: Listeners,
    table: Table,
    actions: VecDeque<Action>,
    rng: fastrand::Rng,
    last_id: u64,
    /// The ephemeral port that was given out last.
    last_port: u16,
    /// For each host that has a queue, the service that was served last.
    turns: HashMap<Host, u16>,
    counters: Counters,
    failure_log: LogLimit,
    /// Apart from `failure_log`, so that noise cannot crowd failures out.
    noise_log: LogLimit,
}

impl Service {
    /// A service without ports. `seed` decides jitter, ephemeral ports and connection numbers, and
    /// should differ from one start of the daemon to the next.
    pub fn new(settings: ServiceSettings, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            settings,
            ports: Vec::new(),
            listeners: Listeners::default(),
            table: Table::default(),
            actions: VecDeque::new(),
            last_port: rng.u16(..),
            rng,
            last_id: 0,
            turns: HashMap::new(),
            counters: Counters::default(),
            failure_log: LogLimit::default(),
            noise_log: LogLimit::default(),
        }
    }

    /// Says which ports there are now. Listeners and connections stay until they are released.
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {
        self.ports = ports;
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn poll_deadline(&self) -> Option<Instant> {
        self.table.timers.first().map(|(at, _)| *at)
    }

    /// Each counter's name, meaning and value.
    pub fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        self.counters.list()
    }

    /// How many handshakes and connections it holds, those that linger aside.
    pub fn connections(&self) -> usize {
        self.table.len() - self.lingering()
    }

    /// How many ended handshakes and connections it still remembers.
    pub fn lingering(&self) -> usize {
        self.table.lingering.len()
    }

    fn port(&self, id: PortId) -> Option<&PortInfo> {
        self.ports.iter().find(|port| port.id == id)
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Changes a record, if there is one.
    fn update(&mut self, now: Instant, id: Option<u64>, f: impl FnOnce(&mut Self, &mut Record)) {
        let Some(mut record) = id.and_then(|id| self.table.take(id)) else { return };
        let before = record.key();
        f(self, &mut record);
        let key = before.or(record.key());
        self.keep(record);
        if let Some(key) = key {
            self.fill_window(now, key.host);
        }
    }

    fn keep(&mut self, record: Box<Record>) {
        self.table.put(record);
        if self.table.lingering.len() > self.settings.max_lingering
            && let Some(&(_, oldest)) = self.table.lingering.first()
        {
            self.table.take(oldest);
        }
    }

    fn tell(&mut self, owner: Option<Owner>, notice: Notice) {
        self.actions.extend(owner.map(|owner| Action::Notice { owner, notice }));
    }

    fn send(&mut self, record: &Record, op: Op) {
        self.actions.extend(match &record.carrier {
            Carrier::None => None,
            Carrier::Datagram { key, to } => {
                let (bytes, mut extension) = (record.draft.encode(op), record.extension.clone());
                if !op.has_data() {
                    extension.private.clear();
                }
                if !matches!(op, Op::Req | Op::Rep) {
                    (extension.uid, extension.user) = Default::default();
                }
                let (port, dialect, reach) = (key.port, key.dialect, record.reach);
                Some(Action::Send { port, dialect, to: *to, bytes, extension, reach })
            }
            Carrier::Stream(call) => call.stream.map(|stream| {
                let bytes =
                    scm::encode(&record.draft, op, call.padded, record.extension.reason).to_vec();
                Action::Stream(StreamAction::Send { stream, bytes })
            }),
        });
    }

    /// Tells the requester that its REQ has arrived, and may have to wait for long.
    fn send_receipt(&mut self, record: &Record) {
        let Carrier::Datagram { key, to } = record.carrier else { return };
        let (bytes, reach) = (record.draft.encode(Op::Rep), record.reach);
        let extension = Extension { receipt: true, ..record.extension.clone() };
        let (port, dialect) = (key.port, key.dialect);
        self.actions.push_back(Action::Send { port, dialect, to, bytes, extension, reach });
    }

    fn resend(&mut self, record: &mut Record, op: Op) {
        self.counters.add(Count::Retries);
        record.draft.count_resend();
        self.send(record, op);
    }

    /// Warns of something that ends no connection of ours.
    fn note(&mut self, now: Instant, what: fmt::Arguments<'_>) {
        warn(&mut self.noise_log, now, what);
    }
}

fn warn(limit: &mut LogLimit, now: Instant, what: fmt::Arguments<'_>) {
    match limit.allow(now) {
        Some(0) => tracing::warn!("{what}"),
        Some(held) => tracing::warn!("{what} ({held} earlier warnings were left out)"),
        None => {}
    }
}
