//! What every connection needs of its service, and where its effects go.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use super::counters::{Count, Counters};
use super::listeners::Listeners;
use super::ports::Ports;
use crate::dialect::Inbound;
use crate::{Action, KeyPolicy, LogLimit, Notice, Owner, Route, ServiceSettings, StreamAction};

/// No wait is shorter than the first or longer than the second, whatever the settings say.
pub(super) const WAITS: (Duration, Duration) =
    (Duration::from_millis(1), Duration::from_secs(86_400));

#[derive(Debug)]
pub(super) struct Context {
    pub settings: ServiceSettings,
    pub key_policy: KeyPolicy,
    pub ports: Ports,
    pub listeners: Listeners,
    pub actions: VecDeque<Action>,
    pub counters: Counters,
    pub rng: fastrand::Rng,
    pub failure_log: LogLimit,
    /// Apart from `failure_log`, so that noise cannot crowd failures out.
    noise_log: LogLimit,
    pub last_id: u64,
}

impl Context {
    pub fn new(settings: ServiceSettings, rng: fastrand::Rng) -> Self {
        let (ports, listeners, actions, counters, failure_log, noise_log) = Default::default();
        Self {
            settings,
            key_policy: KeyPolicy::default(),
            ports,
            listeners,
            actions,
            counters,
            rng,
            failure_log,
            noise_log,
            last_id: 0,
        }
    }

    /// A number for a connection or a socket, which no other has had.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn tell(&mut self, owner: Option<Owner>, notice: Notice) {
        self.actions.extend(owner.map(|owner| Action::Notice { owner, notice }));
    }

    pub fn stream(&mut self, action: StreamAction) {
        self.actions.push_back(Action::Stream(action));
    }

    /// Warns of something that ends no connection of ours.
    pub fn note(&mut self, now: Instant, what: fmt::Arguments<'_>) {
        crate::limited!(self.noise_log, now, warn, "{what}");
    }

    /// Counts and logs a message that fits no connection, or not its `state`.
    pub fn unexpected(&mut self, now: Instant, m: &Inbound, from: Route, state: &str) {
        self.counters.add(Count::Unexpected);
        let (op, port, qpn, lid) = (m.op, m.sport, from.qpn, m.claimed.lid);
        let sender = format_args!("port {port} qpn {qpn:#x} lid {lid} gid {}", from.gid.ip());
        self.note(now, format_args!("unexpected {op} in state \"{state}\" from {sender}"));
    }

    /// `wait`, give or take an eighth, so that senders that began together drift apart.
    pub fn jittered(&mut self, wait: Duration) -> Duration {
        wait.clamp(WAITS.0, WAITS.1) * self.rng.u32(896..=1152) / 1024
    }
}
