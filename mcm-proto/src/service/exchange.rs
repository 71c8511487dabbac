//! MCM and UCM: one connection's datagrams, where they go, and when they are sent again.

use std::time::{Duration, Instant};

use super::context::{Context, WAITS};
use super::counters::Count;
use super::outgoing::Outgoing;
use super::ports::Host;
use crate::{
    Action, Dialect, Extension, LinkLayer, Op, Packet, PortId, Purpose, Reach, Route,
    ServiceSettings, Target, Tenant,
};

/// What a datagram must agree with to belong to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub port: PortId,
    pub dialect: Dialect,
    pub host: Host,
    pub local_port: u16,
    pub peer_port: u32,
    pub tenant: Tenant,
    /// Unless it is for a service: the requester's name for it, and whether we are the requester.
    serial: Option<(u64, bool)>,
}

impl Key {
    /// The key of a connection between these two ports, whose messages we send with `ours`.
    pub fn new(
        port: PortId,
        dialect: Dialect,
        host: Host,
        (local_port, peer_port): (u16, u32),
        ours: &Extension,
    ) -> Self {
        let serial =
            (ours.purpose != Purpose::Service).then_some((ours.serial, ours.from_requester));
        Self { port, dialect, host, local_port, peer_port, tenant: ours.tenant, serial }
    }
}

/// A REQ's or DREQ's place in the window towards its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Outside,
    Queued,
    /// It takes up a place until it is answered, or until then.
    Fresh(Instant),
}

/// How a message is resent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    first: Duration,
    longest: Duration,
    /// How often it is sent, the first time included.
    pub sends: u32,
}

impl Schedule {
    /// The one for `op`. `patience` is the whole of the owner's, if it has a deadline.
    pub fn new(
        settings: &ServiceSettings,
        dialect: Dialect,
        op: Op,
        patience: Option<Duration>,
    ) -> Self {
        let retries = if dialect == Dialect::Ucm { &settings.ucm } else { &settings.mcm };
        let (first, sends) = match op {
            Op::Req => (retries.request, retries.sends),
            Op::Rep => (retries.reply, retries.sends),
            _ => (retries.disconnect, retries.disconnect_sends),
        };
        let whole = doubled(first, dialect.doublings(sends.saturating_add(1)));
        match patience {
            // The deadline would cut the tries short: fit a dozen in, and let it decide.
            Some(wait) if op == Op::Req && wait < whole => {
                Self { first: first.min(wait / 32), longest: wait / 8, sends: u32::MAX }
            }
            _ => Self { first, longest: WAITS.1, sends },
        }
    }

    /// The wait after the `sent`-th copy.
    pub fn wait(&self, dialect: Dialect, sent: u32) -> Duration {
        doubled(self.first, dialect.doublings(sent)).min(self.longest)
    }
}

fn doubled(wait: Duration, times: u32) -> Duration {
    wait.saturating_mul(2u32.saturating_pow(times))
}

/// The datagrams between us and one peer for one connection.
#[derive(Debug)]
pub(super) struct Exchange {
    pub key: Key,
    pub to: Route,
    /// On an adapter, an upgrade gives the peer's service a new queue pair. This says which.
    pub peer_daemon: Option<Target>,
    /// It is being asked.
    pub asking: bool,
    /// Who may be sent its messages, and so whose are heeded.
    pub reach: Reach,
    /// Whether the peer is a daemon like this one.
    pub sibling: bool,
    /// Of the REQ, on the passive side.
    pub fingerprint: u64,
    /// Copies of the outstanding message that have left.
    pub sends: u32,
    /// DREQs that came before the RTU.
    pub early_dreqs: u32,
    pub pace: Pace,
}

impl Exchange {
    pub fn new(key: Key, to: Route, reach: Reach) -> Self {
        Self {
            key,
            to,
            peer_daemon: None,
            asking: false,
            reach,
            sibling: false,
            fingerprint: 0,
            sends: 0,
            early_dreqs: 0,
            pace: Pace::Outside,
        }
    }

    fn post(&self, cx: &mut Context, (bytes, mut extension): (Packet, Extension)) {
        let Self { key: Key { port, dialect, .. }, to, reach, .. } = *self;
        let adapter = cx.ports.get(port).filter(|port| port.link_layer != LinkLayer::Tcp);
        extension.daemon = adapter.map(|port| (port.host.ip(), cx.settings.listen.port()).into());
        cx.actions.push_back(Action::Send { port, dialect, to, bytes, extension, reach });
    }

    pub fn send(&self, cx: &mut Context, outgoing: &Outgoing, op: Op) {
        self.post(cx, outgoing.encode(op));
    }

    pub fn resend(&self, cx: &mut Context, outgoing: &mut Outgoing, op: Op) {
        cx.counters.add(Count::Retries);
        outgoing.draft.count_resend();
        self.send(cx, outgoing, op);
    }

    /// Sends the statement in `outgoing`, and nothing else.
    pub fn send_statement(&self, cx: &mut Context, outgoing: &Outgoing) {
        let (bytes, extension) = outgoing.encode(Op::Rep);
        self.post(cx, (bytes, Extension { statement_only: true, ..extension }));
    }

    /// Notes where a message of one of our daemons on an adapter came from.
    pub fn heard_from(&mut self, from: Route, extension: Option<&Extension>) {
        if let Some(daemon) = extension.and_then(|extension| extension.daemon) {
            self.to.qpn = from.qpn;
            self.peer_daemon.get_or_insert(Target::Ip(daemon));
        }
    }

    /// After a silence, asks the peer's daemon where it takes messages now.
    pub fn ask_for_route(&mut self, cx: &mut Context, token: u64) {
        let Key { port, dialect, tenant, .. } = self.key;
        if let Some(target) = self.peer_daemon
            && !std::mem::replace(&mut self.asking, true)
        {
            cx.actions.push_back(Action::Resolve { token, port, dialect, target, tenant });
        }
    }

    /// Tells the requester that its REQ has arrived, and may have to wait for long.
    pub fn send_receipt(&self, cx: &mut Context, outgoing: &Outgoing) {
        let (bytes, extension) = outgoing.encode(Op::Rep);
        self.post(cx, (bytes, Extension { receipt: true, ..extension }));
    }
}
