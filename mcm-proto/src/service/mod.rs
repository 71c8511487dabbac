//! The connection service: one state machine for MCM, SCM and UCM.
//!
//! [`Service`] finds the `Connection` that each command, datagram, socket event or timer is for.
//! That makes the transitions, and reaches its peer through a `Carrier`: an `Exchange` of datagrams
//! or an SCM `Call`. `active` and `passive` decide whether a new one may begin.

mod active;
mod call;
mod carrier;
mod connection;
mod context;
mod counters;
mod exchange;
mod fault;
mod handover;
mod listeners;
mod listening;
mod outgoing;
mod passive;
mod policy;
mod ports;
mod socket_events;
mod state;
mod table;

use std::net::SocketAddr;
use std::time::Instant;

use self::call::Call;
use self::carrier::Carrier;
use self::connection::Connection;
use self::context::Context;
use self::counters::Count;
use self::exchange::{Exchange, Key};
use self::fault::Fault;
use self::listeners::{Listener, Space};
use self::outgoing::Outgoing;
use self::ports::Host;
use self::state::State;
use self::table::Table;
use crate::dialect::{self, Draft, Inbound};
use crate::{
    Action, Command, Dialect, Extension, KeyPolicy, LinkLayer, ListenError, Notice, Op, Owner,
    Phase, PortId, PortInfo, Reach, RequestId, Route, ServiceSettings, StreamAction, StreamEvent,
    StreamId, Tenant,
};

/// A saved state holds something that cannot be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the saved state is damaged")]
pub struct Damaged;

/// The connection service of one daemon, for all its ports and dialects.
///
/// It does no I/O and reads no clock. After any `handle_*` call, carry out what
/// [`poll_action`](Self::poll_action) returns until that is `None`; then call
/// [`handle_timeout`](Self::handle_timeout) at [`poll_deadline`](Self::poll_deadline). The same
/// seed and the same calls give the same actions. The work for an event grows with the logarithm
/// of the number of connections.
#[derive(Debug)]
pub struct Service {
    cx: Context,
    table: Table,
}

impl Service {
    /// A service without ports. `seed` decides jitter, ephemeral ports and connection numbers, and
    /// should differ from one start of the daemon to the next.
    pub fn new(settings: ServiceSettings, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let table = Table::new(settings.max_lingering, rng.u16(..));
        Self { cx: Context::new(settings, rng), table }
    }

    /// Says which ports there are now. Listeners and connections stay until they are released.
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {
        self.cx.ports.0 = ports;
    }

    /// Says who may deal with peers that prove no key, from now on.
    pub fn set_key_policy(&mut self, policy: KeyPolicy) {
        self.cx.key_policy = policy;
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn poll_deadline(&self) -> Option<Instant> {
        self.table.timers.first().map(|(at, _)| *at)
    }

    /// Each counter's name, meaning and value.
    pub fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        self.cx.counters.list()
    }

    /// How many handshakes and connections it holds, those that linger aside.
    pub fn connections(&self) -> usize {
        self.table.len() - self.lingering()
    }

    /// How many ended handshakes and connections it still remembers.
    pub fn lingering(&self) -> usize {
        self.table.lingering.len()
    }

    /// Does what is due by `now`. It may be called at any time.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.table.timers.first().filter(|(at, _)| *at <= now) {
            self.update(now, Some(id), |this, connection| connection.wake(&mut this.cx, now));
        }
    }

    /// Takes an owner's order.
    pub fn handle_command(&mut self, now: Instant, command: Command) {
        tracing::debug!(target: "cm", "{}", command.summary());
        match command {
            Command::Listen { owner, port, dialect, service, backlog, purpose, principal } => {
                let listening = Tenant::new(&principal.tenant)
                    .map_err(|error| ListenError::Other(error.to_string()))
                    .and_then(|tenant| {
                        let (space, backlog) =
                            (Space { port, dialect, purpose, tenant }, backlog.max(1) as usize);
                        listening::listen(
                            &mut self.cx,
                            Listener {
                                owner,
                                space,
                                service,
                                backlog,
                                plain: principal.plain,
                                socket: None,
                            },
                            &principal,
                        )
                    });
                if let Err(error) = listening {
                    self.cx.tell(Some(owner), Notice::Listening(Err(error)));
                }
            }
            Command::Unlisten { owner } => {
                listening::unlisten(&mut self.cx, owner);
                self.cx.tell(Some(owner), Notice::Unlistened);
            }
            Command::Connect { owner, port, dialect, target, service, offer, timeout } => {
                let name =
                    active::callee_name(&self.cx, port, dialect, target, service, offer.purpose);
                let draft = Draft::new(dialect, self.cx.rng.u64(..));
                let extension = Extension {
                    purpose: offer.purpose,
                    from_requester: true,
                    ..Extension::default()
                };
                let mut connection = Connection::new(
                    &mut self.cx,
                    port,
                    dialect,
                    service,
                    name,
                    Outgoing { draft, extension },
                );
                connection.owner = Some(owner);
                connection.deadline = timeout.and_then(|wait| Some((now.checked_add(wait)?, wait)));
                if let Err((phase, fault)) = active::connect(
                    &mut self.cx,
                    &mut self.table,
                    now,
                    &mut connection,
                    target,
                    &offer,
                ) {
                    connection.fail_while(&mut self.cx, now, phase, fault);
                }
                self.keep(now, connection, None);
            }
            Command::Ready { owner, mtu } => {
                self.update_owned(now, owner, |cx, connection| connection.ready(cx, mtu));
            }
            Command::Accept { owner, request, offer } => match self.pending(request) {
                // The requester's leaving has been logged, so this only answers the owner.
                None => {
                    let peer = self.table.get(request.0).map_or("the requester", |gone| &gone.name);
                    let error = Fault::Withdrawn.into_error(Phase::Accepting, peer.to_owned());
                    self.cx.tell(Some(owner), Notice::Failed { error, image: None });
                }
                id => self.update(now, id, |this, connection| {
                    connection.accept(&mut this.cx, now, owner, &offer)
                }),
            },
            Command::Reject { request, refusal } => {
                self.update(now, self.pending(request), |this, connection| {
                    connection.reject(&mut this.cx, now, &refusal)
                });
            }
            Command::Fail { owner, phase, cause } => {
                self.update_owned(now, owner, |cx, connection| {
                    if matches!(connection.state, State::Replied | State::AwaitingRtu) {
                        connection.fail_while(cx, now, phase, Fault::Broken(cause));
                    }
                })
            }
            Command::Relink { owner, statement, offer } => {
                self.update_owned(now, owner, |cx, connection| {
                    connection.relink(cx, statement, offer.as_ref())
                });
            }
            Command::Disconnect { owner, reason } => {
                self.update_owned(now, owner, |cx, connection| {
                    connection.disconnect(cx, now, reason)
                });
            }
            Command::Release { owner, reason } => {
                listening::unlisten(&mut self.cx, owner);
                self.update_owned(now, owner, |cx, connection| {
                    connection.owner = None;
                    connection.disconnect(cx, now, reason);
                });
            }
        }
    }

    /// Ends an [`Action::Resolve`]. The error is the cause, in words.
    pub fn handle_resolved(&mut self, now: Instant, token: u64, result: Result<Route, String>) {
        self.update(now, Some(token), |this, connection| match result {
            result if connection.state != State::Resolving => {
                connection.rerouted(&mut this.cx, result.ok())
            }
            Ok(route) => {
                // The query is over, and there is none to cancel.
                connection.enter(State::Gone, None);
                if let Err((phase, fault)) =
                    active::start_request(&mut this.cx, &mut this.table, now, connection, route)
                {
                    connection.fail_while(&mut this.cx, now, phase, fault);
                }
            }
            Err(cause) => connection.fail_quietly(&mut this.cx, now, Fault::Unreachable(cause)),
        });
    }

    /// Says that datagrams to `route` are being refused. Handshakes with it fail for that cause,
    /// and disconnects from it are complete. Established connections are left to the fabric.
    pub fn handle_unreachable(&mut self, now: Instant, route: Route, cause: &str) {
        self.give_up(now, route, cause, |_| true);
    }

    /// Says that the daemon at `route` has lost its channel to ours, as an upgrade makes it, and so
    /// what was sent to it lately.
    pub fn handle_reset(&mut self, now: Instant, route: Route) {
        let host = Host::Gid(route.gid, route.qpn);
        let waiting = self.table.waiting.range((host, 0)..=(host, !0)).map(|(_, id)| *id);
        for id in waiting.collect::<Vec<_>>() {
            self.update(now, Some(id), |this, connection| connection.hasten(&mut this.cx));
        }
    }

    /// Its listeners and its MCM records, for the process that replaces this one.
    pub fn save(&self, now: Instant) -> saved_state::Service {
        handover::save(&self.cx, &self.table, now)
    }

    /// Takes those on, in a new service that has its ports. What they had outstanding is sent again.
    pub fn restore(&mut self, now: Instant, saved: saved_state::Service) -> Result<(), Damaged> {
        for mut connection in
            handover::restore(&mut self.cx, &mut self.table, now, saved).ok_or(Damaged)?
        {
            match (&connection.carrier, connection.state.outstanding()) {
                (&Carrier::Unresolved { target, .. }, _) => {
                    let Connection { id: token, port, dialect, .. } = *connection;
                    let tenant = connection.outgoing.extension.tenant;
                    self.cx.actions.push_back(Action::Resolve {
                        token,
                        port,
                        dialect,
                        target,
                        tenant,
                    });
                }
                (_, Some(_)) => connection.await_answer(&mut self.cx, now, connection.state),
                _ => {}
            }
            self.keep(now, connection, None);
        }
        Ok(())
    }

    /// Says that the daemon at `route` and ours have no channel for `tenant`. It is as unreachable,
    /// for all of that tenant's that needs one.
    pub fn handle_refused(&mut self, now: Instant, route: Route, tenant: Tenant, cause: &str) {
        let on_tcp = self.cx.ports.0.iter().all(|port| port.link_layer == LinkLayer::Tcp);
        self.give_up(now, route, cause, |exchange| {
            exchange.key.tenant == tenant && (on_tcp || exchange.reach == Reach::Proven)
        });
    }

    /// Takes a datagram that arrived on `port` with no extension. On `tcp` its sender has proved
    /// the default tenant's key; on an adapter it may be anyone. Off InfiniBand, `from` is where it
    /// really came from: it is matched by that and answered there, whatever it says of itself.
    pub fn handle_datagram(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: &[u8],
    ) {
        if let Some(message) = self.parse(dialect, from, bytes) {
            self.dispatch(now, port, dialect, from, &message);
        }
    }

    /// The same for one from a daemon that has proved the key of the extension's tenant.
    pub fn handle_extended(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: &[u8],
        extension: &Extension,
    ) {
        if let Some(mut message) = self.parse(dialect, from, bytes) {
            message.extend(extension);
            self.dispatch(now, port, dialect, from, &message);
        }
    }

    /// Takes an event of SCM's sockets.
    pub fn handle_stream(&mut self, now: Instant, event: StreamEvent) {
        let stream = match event {
            StreamEvent::Listening { listener, result } => {
                return listening::bound(&mut self.cx, now, listener, result);
            }
            StreamEvent::Accepted { listener, stream, local, peer } => {
                return match self.cx.listeners.on(listener) {
                    Some(listener) => self.accepted(now, listener, stream, local, peer),
                    None => self.cx.stream(StreamAction::Close { stream }),
                };
            }
            StreamEvent::Connected { stream, .. }
            | StreamEvent::Data { stream, .. }
            | StreamEvent::Closed { stream }
            | StreamEvent::Failed { stream, .. } => stream,
        };
        self.update(now, self.table.by_stream.get(&stream).copied(), |this, connection| {
            if let Some((frame, from)) = socket_events::handle(connection, &mut this.cx, now, event)
            {
                passive::admit_call(
                    &mut this.cx,
                    &this.table,
                    now,
                    connection,
                    &frame.message,
                    from,
                );
            }
        });
    }

    /// Changes a connection, if there is one.
    fn update(
        &mut self,
        now: Instant,
        id: Option<u64>,
        change: impl FnOnce(&mut Self, &mut Connection),
    ) {
        let Some(mut connection) = id.and_then(|id| self.table.take(id)) else { return };
        let before = connection.carrier.key();
        change(self, &mut connection);
        self.keep(now, connection, before);
    }

    fn update_owned(
        &mut self,
        now: Instant,
        owner: Owner,
        change: impl FnOnce(&mut Context, &mut Connection),
    ) {
        let id = self.table.by_owner.get(&owner).copied();
        self.update(now, id, |this, connection| change(&mut this.cx, connection));
    }

    /// Puts a connection in the table. It may have joined its peer's window or made room there,
    /// also under the key that it had `before`.
    fn keep(&mut self, now: Instant, connection: Box<Connection>, before: Option<Key>) {
        let key = before.or(connection.carrier.key());
        self.table.put(connection);
        if let Some(key) = key {
            self.fill_window(now, key.host);
        }
    }

    fn fill_window(&mut self, now: Instant, host: Host) {
        while let Some(mut connection) = self.table.take_queued(host, self.cx.settings.window) {
            connection.take_turn(&mut self.cx, now);
            self.table.put(connection);
        }
    }

    fn pending(&self, RequestId(id): RequestId) -> Option<u64> {
        self.table.get(id).filter(|connection| connection.state == State::Requested).map(|_| id)
    }

    fn give_up(
        &mut self,
        now: Instant,
        route: Route,
        cause: &str,
        meant: impl Fn(&Exchange) -> bool,
    ) {
        for host in [Host::Gid(route.gid, route.qpn), Host::Lid(route.lid, route.qpn)] {
            let waiting = self.table.waiting.range((host, 0)..=(host, !0)).map(|(_, id)| *id);
            let is_meant = |id: &u64| {
                self.table.get(*id).and_then(|found| found.carrier.exchange()).is_some_and(&meant)
            };
            for id in waiting.filter(is_meant).collect::<Vec<_>>() {
                // Not `update`, which would send what is queued behind it.
                let Some(mut connection) = self.table.take(id) else { continue };
                match connection.state {
                    State::AwaitingDrep => connection.finish(&mut self.cx, now),
                    _ => connection.fail_quietly(
                        &mut self.cx,
                        now,
                        Fault::Unreachable(cause.to_owned()),
                    ),
                }
                self.table.put(connection);
            }
            self.fill_window(now, host);
        }
    }

    fn parse(&mut self, dialect: Dialect, from: Option<Route>, bytes: &[u8]) -> Option<Inbound> {
        let parsed = dialect::parse(dialect, bytes).inspect_err(|error| {
            self.cx.counters.add(Count::Malformed);
            tracing::debug!(target: "cm", "dropped a datagram from {from:?}: {error}");
        });
        parsed.ok().filter(|_| dialect != Dialect::Scm)
    }

    /// Gives a datagram to its connection, or answers for the one that there is not.
    fn dispatch(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        m: &Inbound,
    ) {
        let Some(local) = self.cx.ports.get(port).map(|info| info.route(dialect)) else { return };
        let infiniband = self.cx.ports.is(port, LinkLayer::InfiniBand);
        let source = from;
        let mut from = match from.filter(|_| !infiniband) {
            Some(from) if from.lid == 0 => Route { lid: m.claimed.lid, ..from },
            from => from.unwrap_or(m.claimed),
        };
        // An upgrade gives a daemon on an adapter a new queue pair. Its connections keep the old
        // one as their name, and are answered at the new one.
        let (mut name, movable) =
            (from, m.extension.as_ref().is_some_and(|more| more.daemon.is_some()));
        if movable {
            (name.qpn, from.qpn) = (m.claimed.qpn, source.unwrap_or(from).qpn);
        }
        let extension = m.extension.as_ref().map(Extension::turned_around).unwrap_or_default();
        let key =
            Key::new(port, dialect, self.cx.ports.host(port, name), (m.dport, m.sport), &extension);
        // Elsewhere a port may be mapped on the way, and the datagram's arrival is proof enough.
        let for_us = !infiniband || m.dqpn == local.qpn || movable;
        let found =
            self.table.by_key.get(&key).filter(|_| for_us).and_then(|id| self.table.get(*id));
        match found.and_then(|connection| Some((connection, connection.carrier.exchange()?))) {
            // Anyone could have sent it, so it must not touch what a proven peer is part of.
            Some((_, exchange)) if exchange.reach == Reach::Proven && m.extension.is_none() => {
                return self.cx.unexpected(now, m, from, "with a peer that has proved the key");
            }
            Some((old, exchange))
                if m.op == Op::Req
                    && !old.is_active()
                    && exchange.fingerprint != m.fingerprint() =>
            {
                self.update(now, Some(old.id), |this, old| old.supersede(&mut this.cx, now));
            }
            Some((connection, _))
                if m.our_id.is_none_or(|id| id == connection.outgoing.draft.id()) =>
            {
                return self.update(now, Some(connection.id), |this, connection| {
                    connection.receive(&mut this.cx, now, m, from)
                });
            }
            Some(_) if m.op == Op::Req => return self.cx.counters.add(Count::Duplicates),
            _ => {}
        }
        let outgoing =
            Outgoing { draft: Draft::answering(m, local, self.cx.rng.u64(..)), extension };
        let mut exchange = Exchange::new(key, from, m.reach());
        exchange.heard_from(from, m.extension.as_ref());
        match m.op {
            _ if m.extension.as_ref().is_some_and(|more| more.statement_only) => {}
            Op::Req => passive::admit_request(
                &mut self.cx,
                &mut self.table,
                now,
                exchange,
                outgoing,
                m,
                (from, for_us),
            ),
            Op::Dreq => exchange.send(&mut self.cx, &outgoing, Op::Drep),
            // An original daemon would mistake the reject for an RTU.
            Op::Rep if m.from_sibling => exchange.send(&mut self.cx, &outgoing, Op::RejCm),
            _ => self.cx.unexpected(now, m, from, "no connection"),
        }
    }

    /// Takes a socket that an SCM listener has accepted.
    fn accepted(
        &mut self,
        now: Instant,
        listener: Listener,
        stream: StreamId,
        local: SocketAddr,
        peer: SocketAddr,
    ) {
        // The oldest silent socket makes way, so that silent ones cannot keep others out.
        if self.table.silent.len() >= self.cx.settings.max_half_open.div_ceil(4) {
            self.update(now, self.table.silent.first().copied(), |this, oldest| {
                let cause = "too many sockets have yet to send a request, and this is the oldest";
                oldest.fail(&mut this.cx, now, Fault::Broken(cause.to_owned()));
            });
        }
        let (Listener { owner, space: Space { port, dialect, .. }, service, .. }, cx) =
            (listener, &mut self.cx);
        let mut outgoing =
            Outgoing { draft: Draft::new(dialect, 0), extension: Extension::default() };
        let mut call = Call::new(Some(stream), peer);
        call.connected(cx, port, &mut outgoing, local);
        let name = format!("{peer} on scm service {service}");
        let mut connection = Connection::new(cx, port, dialect, service, name, outgoing);
        (connection.listener, connection.carrier) = (Some(owner), Carrier::Stream(call));
        connection.enter(State::AwaitingRequest, Some(now + cx.settings.step_timeout));
        self.table.put(connection);
    }
}
