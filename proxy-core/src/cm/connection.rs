//! One connection of a queue pair, from its handshake to its end.
//!
//! An orderly end drains, tells the peer, serves the peer until it has drained too, stops the fabric
//! and waits until nothing uses the client's memory. Any other end goes straight to stopping.

use std::time::{Duration, Instant};

use mcm_proto::{
    Command, ConnectError, Dialect, DisconnectReason, Notice, Offer, Outcome, Owner, Peer, Phase,
    Principal, PrivateData, Purpose, RequestId, RingInfo, Target, limited,
};
use mix_proto::model::{Error, ErrorCode, Event, PeerInfo, QpState, Status};
use saved_state as saved;

use super::drain::ProgressWatch;
use super::peers::{check_dialect, check_private, departure, peer_info, peer_relinks};
use super::relink::{LEAST_PATIENCE, Relink, Side};
use super::state::{Ending, State};
use crate::context::Context;
use crate::env::{Owned, Platform};
use crate::fabric::{Fabric, PathError};
use crate::handover::Cause;
use crate::link::Link;
use crate::proxy_in::Serving;
use crate::qp::{DataPath, Failure, LocalEnd, Needs, QueuePair};
use crate::traffic::{Fault, Stage};

/// How long our requests get once a peer that serves no more has said that it is leaving.
const LAST_ACKNOWLEDGEMENTS: Duration = Duration::from_millis(500);
/// An original peer sends its DREQ without draining, so entries may still be on their way.
const STRAGGLERS: Duration = Duration::from_millis(50);
/// A peer that leaves on purpose may close its queue pair before its DREQ reaches us.
const FAREWELL: Duration = Duration::from_millis(250);
/// The same where mistaking that for a death would flush receives: time for a second DREQ.
const FAREWELL_BY_NUMBER: Duration = Duration::from_millis(1500);
/// An adapter would have sent what a program posts just before it destroys its queue pair.
const LAST_REQUESTS: Duration = Duration::from_millis(50);
/// How long it may wait for an upgrade to end first.
const LAST_REQUESTS_PAUSED: Duration = Duration::from_secs(5);
/// The connection service stops waiting for a DREP at some time after this.
const PROMPT_DREP: Duration = Duration::from_secs(2);

/// Whom to call, and how.
pub struct Dial {
    pub dialect: Dialect,
    pub target: Target,
    pub service: u16,
    pub purpose: Purpose,
    pub private: PrivateData,
    pub timeout: Option<Duration>,
}

/// What a connection needs next.
pub enum Step {
    /// To be driven when something happens, or at this time.
    Wait(Option<Instant>),
    /// Nothing: it is over, and the queue pair has no data path. Unfinished work is still queued.
    Ended(Box<Ending>),
}

pub struct Connection {
    owner: Owner,
    pub dialect: Dialect,
    /// We sent the REQ.
    pub active: bool,
    /// Its queue pair's program moves that through the verbs states, and not we.
    pub by_number: bool,
    pub peer_principal: Option<Principal>,
    state: State,
    /// The first cause of its end.
    ending: Option<Box<Ending>>,
    to_itself: bool,
    /// It can outlive its transport, unless the REP will say otherwise.
    can_relink: bool,
    relink: Option<Box<Relink>>,
}

type Qp<P> = QueuePair<<P as Platform>::Memory>;

fn peer_name<P: Platform>(qp: &Qp<P>) -> &str {
    qp.path.as_ref().map_or("the peer", |path| &path.peer)
}

fn broken(peer: &str, phase: Phase, cause: String) -> ConnectError {
    let (outcome, peer, private) = (Outcome::Broken, peer.into(), PrivateData::new());
    ConnectError { outcome, phase, peer, cause, private }
}

impl Connection {
    fn new<P: Platform>(
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        dialect: Dialect,
        purpose: Purpose,
        state: State,
    ) -> Self {
        let owner = cx.env.new_owner(Owned::Connection(cx.object(qp.config.handle)));
        let (active, by_number) = (matches!(state, State::Connecting), purpose != Purpose::Service);
        if !by_number {
            qp.state = if active { QpState::Init } else { QpState::ReadyToReceive };
        }
        cx.client.connections += 1;
        let can_relink = qp.config.can_relink(cx, dialect);
        let (peer_principal, ending, to_itself, relink) = Default::default();
        Self {
            owner,
            dialect,
            active,
            by_number,
            peer_principal,
            state,
            ending,
            to_itself,
            can_relink,
            relink,
        }
    }

    /// Sends a REQ for a queue pair that has no data path.
    pub fn connect<P: Platform>(
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        dial: Dial,
    ) -> Result<Self, Error> {
        let Dial { dialect, target, service, purpose, private, timeout } = dial;
        let config = qp.config;
        check_dialect(dialect, config.domain.landing)?;
        check_private(dialect, purpose, &private)?;
        let port = cx.env.active_port(config.port)?;
        let host = match target {
            Target::Ip(addr) => addr.to_string(),
            Target::Raw(_) if dialect == Dialect::Scm => {
                return Err(Error::new(
                    ErrorCode::Invalid,
                    "an scm peer is named by its IP address",
                ));
            }
            Target::Raw(addr) => format!("lid {} qp {:#x}", addr.qp.lid, addr.qp.qpn),
        };
        let (needs, name) = match purpose.number() {
            Some(number) => (Needs::STAGED, format!("{host} queue pair {number:#x}")),
            None => (
                Needs::of(cx.env, config.domain.landing, dialect, None),
                format!("{host} service {service}"),
            ),
        };
        let end = LocalEnd { port: &port, gid: port.route(dialect).gid, active: true };
        let offer = qp.prepare(cx, needs, name)?.transport.offer(cx, &config, dialect, end);
        let connection = Self::new(cx, qp, dialect, purpose, State::Connecting);
        let (owner, port, offer) = (connection.owner, port.id, Offer { private, purpose, ..offer });
        cx.env.command(Command::Connect { owner, port, dialect, target, service, offer, timeout });
        Ok(connection)
    }

    /// Sends a REP, likewise. After an error the request is still to be rejected.
    pub fn accept<P: Platform>(
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        (request, peer): (RequestId, &Peer),
        private: PrivateData,
    ) -> Result<Self, Error> {
        let (config, dialect, purpose) = (qp.config, peer.dialect, peer.offer.purpose);
        check_dialect(dialect, config.domain.landing)?;
        check_private(dialect, purpose, &private)?;
        let port = cx.env.active_port(config.port)?;
        let needs = Needs::of(cx.env, config.domain.landing, dialect, Some(&peer.offer));
        let end = LocalEnd { port: &port, gid: port.gid_towards(peer.offer.tx.gid), active: false };
        let offer =
            qp.prepare(cx, needs, peer.name.clone())?.transport.offer(cx, &config, dialect, end);
        let mtu = Self::pair_or_release(cx, qp, peer, needs, end)?;
        let state =
            State::Completing { peer: peer_info(peer, Some(&port), cx.client.plain), leave: None };
        let mut connection = Self::new(cx, qp, dialect, purpose, state);
        connection.can_relink &= peer_relinks(peer);
        let offer = Offer { private, purpose, mtu, ..offer };
        cx.env.command(Command::Accept { owner: connection.owner, request, offer });
        Ok(connection)
    }

    /// Connects a staged queue pair to itself, which takes no handshake.
    pub fn to_itself<P: Platform>(cx: &mut Context<P>, qp: &mut Qp<P>) -> Result<Self, Error> {
        let (port, dialect) = (cx.env.active_port(qp.config.port)?, Dialect::Mcm);
        let peer = qp.pair_with_itself(cx).inspect_err(|_| qp.release(cx))?;
        let state = State::Completing { peer: peer_info(&peer, Some(&port), false), leave: None };
        let mut connection =
            Self::new(cx, qp, dialect, Purpose::Pair { from: qp.number, to: qp.number }, state);
        connection.to_itself = true;
        cx.env.forget(connection.owner);
        connection.establish(cx, qp, None);
        Ok(connection)
    }

    fn pair_or_release<P: Platform>(
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        peer: &Peer,
        needs: Needs,
        end: LocalEnd,
    ) -> Result<u8, Error> {
        qp.pair(cx, peer, needs, end).map_err(|PathError { phase, cause }| {
            let error = Self::log_broken(cx, qp, phase, cause);
            qp.release(cx);
            Error::new(ErrorCode::Broken, error.to_string())
        })
    }

    fn log_broken<P: Platform>(
        cx: &mut Context<P>,
        qp: &Qp<P>,
        phase: Phase,
        cause: String,
    ) -> ConnectError {
        let error = broken(peer_name::<P>(qp), phase, cause);
        limited!(cx.env.log.failure, cx.env.now, warn, "{error}");
        error
    }

    /// Takes a notice of the connection service.
    pub fn notice<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>, notice: Notice) {
        if matches!(notice, Notice::Failed { .. } | Notice::Disconnected) {
            cx.env.forget(self.owner);
        }
        match (notice, &mut self.state) {
            (Notice::Reply { peer }, State::Connecting) => self.replied(cx, qp, &peer),
            (Notice::Established { wc_ring }, _) => self.establish(cx, qp, wc_ring),
            (Notice::Relink { .. }, State::Stopping) => {}
            (Notice::Relink { statement, peer }, _) if self.can_relink => {
                let side = self.side();
                let relink =
                    self.relink.get_or_insert_with(|| Relink::new(cx.env.now, false).into());
                relink.hear(cx, qp, side, statement, peer);
            }
            (Notice::Failed { mut error, image }, state) => {
                if let (State::Replied { tcp_port, .. }, Outcome::TimedOut) = (state, error.outcome)
                    && !cx.client.plain
                {
                    let cause = &error.cause;
                    error.cause = format!(
                        "the peer replied, but its TCP stream got {cause}; is TCP port {tcp_port} open?"
                    );
                }
                self.end(cx, qp, Ending::Refused(error, image), DisconnectReason::Broken);
            }
            // The peer may still be draining, in which case the fabric will tell us of its end.
            (Notice::Disconnected, State::Leaving { watch })
                if watch.began + PROMPT_DREP <= cx.env.now
                    && self.relink.as_ref().is_none_or(|relink| relink.is_linked()) => {}
            (Notice::Disconnected, _) => {
                self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Orderly)
            }
            (Notice::DisconnectRequested(reason), _) => self.peer_leaves(cx, qp, reason),
            _ => {}
        }
    }

    fn replied<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>, peer: &Peer) {
        let port = cx.env.port(qp.config.port).cloned();
        let needs = Needs::of(cx.env, qp.config.domain.landing, peer.dialect, Some(&peer.offer));
        self.can_relink &= peer_relinks(peer);
        let paired = match &port {
            Some(_) if self.is_paused() && !self.can_relink => Err(PathError {
                phase: Phase::ReadingReply,
                cause: "an upgrade came between the request and the reply; connect again".into(),
            }),
            // The transport that the REQ offered is gone, which the RTU will say.
            Some(port) if self.is_paused() => Ok(port.mtu),
            Some(port) => qp.pair(
                cx,
                peer,
                needs,
                LocalEnd { port, gid: port.route(peer.dialect).gid, active: true },
            ),
            None => Err(PathError { phase: Phase::QueryingPort, cause: "the port is gone".into() }),
        };
        let mtu = match paired {
            Ok(mtu) => mtu,
            Err(PathError { phase, cause }) => {
                self.note(Ending::SetupFailed(broken(&peer.name, phase, cause.clone())));
                return cx.env.command(Command::Fail { owner: self.owner, phase, cause });
            }
        };
        let (tcp_port, peer) = (peer.route.qpn, peer_info(peer, port.as_ref(), cx.client.plain));
        self.state = State::Replied { peer: peer.clone(), mtu, tcp_port };
        if cx.client.plain {
            cx.client.channel.link.event(Event::Replied { qp: qp.config.handle, peer: *peer });
        } else {
            self.ready_once_open(cx, qp);
        }
    }

    fn ready_once_open<P: Platform>(&mut self, cx: &mut Context<P>, qp: &Qp<P>) {
        let mut ours = qp.path.iter().flat_map(|path| path.transport.qps.iter().flatten());
        // Nobody waits for a connection by number to be made.
        if self.by_number || self.is_paused() || ours.all(|qp| cx.env.fabric.await_open(qp.id)) {
            self.ready(cx);
        }
    }

    /// Has the RTU sent, if that is what the connection waits for.
    pub fn ready<P: Platform>(&mut self, cx: &mut Context<P>) {
        self.state = match std::mem::replace(&mut self.state, State::Stopping) {
            State::Replied { peer, mtu, .. } => {
                cx.env.command(Command::Ready { owner: self.owner, mtu });
                State::Completing { peer, leave: None }
            }
            other => other,
        };
    }

    fn establish<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        in_rtu: Option<RingInfo>,
    ) {
        let paused = self.is_paused();
        let (State::Completing { peer, leave }, Some(path)) = (&self.state, &mut qp.path) else {
            return;
        };
        if let Some(relink) = &mut self.relink {
            relink.prompt(cx.env.now);
        }
        if !paused && let Err(error) = path.open(cx.env, &qp.config, in_rtu) {
            return self.abandon(cx, qp, Phase::AwaitingRtu, error.to_string());
        }
        tracing::info!("client {} is connected to {}", cx.client.identity.id, path.peer);
        let (peer, leave) = (PeerInfo::clone(peer), *leave);
        (self.state, self.peer_principal) = (State::Established, peer.principal.clone());
        path.established = true;
        if !self.by_number {
            qp.state = QpState::ReadyToSend;
        }
        cx.client.channel.counters.connections_established += 1;
        cx.client.channel.link.event(Event::Established { qp: qp.config.handle, peer });
        if let Some(reason) = leave {
            self.drain(cx, qp, reason);
        }
    }

    /// Ends it in order: what has been posted is carried out first.
    pub fn drain<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        reason: DisconnectReason,
    ) {
        match (&mut self.state, &qp.path) {
            (State::Established, Some(path)) => {
                self.state = State::Draining { reason, watch: ProgressWatch::new(cx.env, path) };
            }
            (State::Completing { leave, .. }, _) if self.active => *leave = leave.or(Some(reason)),
            (State::Connecting | State::Replied { .. } | State::Completing { .. }, _) => {
                // No drain is possible, and the peer may think itself connected already.
                let unfinished =
                    reason == DisconnectReason::Orderly && !qp.queues.sends.is_drained();
                return self.end(
                    cx,
                    qp,
                    Self::own_ending(reason),
                    if unfinished { DisconnectReason::Abrupt } else { reason },
                );
            }
            _ => {}
        }
        qp.draining = true;
    }

    /// What our own client is told of an end for our own `reason`.
    fn own_ending(reason: DisconnectReason) -> Ending {
        match reason {
            DisconnectReason::Stopping => {
                Ending::Broken(Error::new(ErrorCode::ShuttingDown, "the daemon is stopping"))
            }
            _ => Ending::Asked,
        }
    }

    /// Ends it without waiting for what has been posted.
    pub fn abort<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) {
        match self.state {
            State::Established if self.by_number => {
                (self.state, qp.draining) =
                    (State::Closing { until: cx.env.now + LAST_REQUESTS }, true);
                self.ending.get_or_insert(Box::new(Ending::Asked));
            }
            State::Closing { .. } => {}
            _ => self.end(cx, qp, Ending::Asked, DisconnectReason::Abrupt),
        }
    }

    fn peer_leaves<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        reason: DisconnectReason,
    ) {
        let ending = match (reason, departure(reason, peer_name::<P>(qp))) {
            (DisconnectReason::Died | DisconnectReason::Stopping, Some(error)) => {
                Ending::Broken(error)
            }
            (_, error) => Ending::PeerLeft(error),
        };
        let (State::Established | State::Draining { .. }, Some(path)) = (&self.state, &qp.path)
        else {
            return self.end(cx, qp, ending, DisconnectReason::Orderly);
        };
        let ours = self.can_relink || path.routes().is_some_and(|routes| routes.route.extended);
        let peer_serves =
            ours && matches!(reason, DisconnectReason::Orderly | DisconnectReason::Stopping);
        self.state = State::PeerLeaving { peer_serves, watch: ProgressWatch::new(cx.env, path) };
        self.note(ending);
        qp.draining = true;
    }

    /// Keeps `ending` unless an earlier one says as much. Whatever is wrong outranks an orderly end.
    fn note(&mut self, ending: Ending) {
        let outranks = match self.ending.as_deref() {
            None => true,
            Some(Ending::PeerLeft(None)) => !matches!(ending, Ending::PeerLeft(None)),
            Some(Ending::Asked) => matches!(ending, Ending::Broken(_)),
            Some(_) => false,
        };
        if outranks && !matches!(self.state, State::Stopping) {
            self.ending = Some(Box::new(ending));
        }
    }

    /// Logs a fault, and keeps it as the cause of the end.
    fn report<P: Platform>(&mut self, cx: &mut Context<P>, qp: &Qp<P>, fault: &Fault) {
        let (Some(path), false) =
            (&qp.path, matches!(self.ending.as_deref(), Some(Ending::Broken(_))))
        else {
            return;
        };
        let (client, env) = (&cx.client.identity, &mut *cx.env);
        let text = format!("the connection with {} failed in {fault}", path.peer);
        limited!(
            env.log.failure,
            env.now,
            error,
            "client {} ({:?}): {text}; vendor error {:#x}; {}",
            client.id,
            client.name,
            fault.vendor_error,
            path.describe(&qp.queues.sends)
        );
        if !matches!(self.state, State::Stopping) {
            cx.client.channel.counters.connections_broken += u64::from(path.is_open());
            // By number, a failed request is the queue pair's own affair, and no loss of the peer.
            let lost =
                matches!(fault.stage, Stage::Fabric | Stage::AwaitingPeer | Stage::Relinking);
            let code = if self.by_number && !lost { ErrorCode::Aborted } else { ErrorCode::Broken };
            self.ending = Some(Box::new(Ending::Broken(Error::new(code, text))));
        }
    }

    /// Ends it for a fault.
    pub fn fail<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>, fault: &Fault) {
        // A request that the peer flushes means only that the peer is leaving.
        if (fault.stage, fault.status) != (Stage::PeerProxyIn, Status::FLUSHED) {
            self.report(cx, qp, fault);
        }
        self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Broken);
    }

    /// Fails a handshake from our side.
    fn abandon<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        phase: Phase,
        cause: String,
    ) {
        let error = Self::log_broken(cx, qp, phase, cause);
        self.end(cx, qp, Ending::SetupFailed(error), DisconnectReason::Broken);
    }

    /// Leaves the rest to the connection service.
    fn release<P: Platform>(&mut self, cx: &mut Context<P>, qp: &Qp<P>, reason: DisconnectReason) {
        if let Some(mut relink) = self.relink.take() {
            relink.conclude(cx, qp, self.side());
        }
        cx.env.release(self.owner, reason);
    }

    /// Tells the peer `reason`, unless it has been told, and stops the fabric.
    fn end<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        ending: Ending,
        reason: DisconnectReason,
    ) {
        self.note(ending);
        if matches!(std::mem::replace(&mut self.state, State::Stopping), State::Stopping) {
            return;
        }
        self.release(cx, qp, reason);
        qp.queues.receives.leave_line(&mut cx.client.srqs);
        // By number another handshake may follow, and what is posted meanwhile waits for that.
        qp.draining |= !self.by_number || qp.path.as_ref().is_some_and(|path| path.is_open());
        if let Some(path) = &mut qp.path {
            path.stop(cx.env);
        }
    }

    /// Does all that can be done now.
    #[inline]
    pub fn drive<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) -> Step {
        let mut repeat = None;
        if cx.is_held() || self.relink.as_ref().is_some_and(|relink| !relink.is_linked()) {
            repeat = self.drive_relink(cx, qp);
            if self.is_paused() {
                return Step::Wait(repeat);
            }
        }
        if !matches!(self.state, State::Stopping)
            && let Err(failure) = qp.run(cx)
        {
            self.take_failure(cx, qp, failure);
        }
        let Some(path) = &mut qp.path else { return self.finish(cx, qp) };
        let retry = path.traffic.retry_at.take().into_iter().chain(repeat).min();
        if matches!(self.state, State::Established) && path.lost.is_none() {
            return Step::Wait(retry);
        }
        if matches!(self.state, State::Replied { .. }) && !cx.client.plain {
            self.ready_once_open(cx, qp);
        }
        let deadline = self.wind_down(cx, qp);
        let settled = matches!(self.state, State::Stopping)
            && qp.path.as_mut().is_none_or(|path| path.settle(cx, &mut qp.queues.sends));
        if settled {
            self.finish(cx, qp)
        } else {
            Step::Wait(deadline.into_iter().chain(retry).min())
        }
    }

    #[cold]
    fn take_failure<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>, failure: Failure) {
        match failure {
            Failure::Fatal(fault) => self.fail(cx, qp, &fault),
            Failure::Refused(fault) => {
                self.report(cx, qp, &fault);
                self.drain(cx, qp, DisconnectReason::Broken);
            }
        }
    }

    /// Whether it is between two transports. Its state then stands still.
    pub fn is_paused(&self) -> bool {
        self.relink.as_ref().is_some_and(|relink| relink.is_paused()) && !self.is_stopping()
    }

    /// Whether it is that, and its handshake is over.
    pub fn awaits_transport(&self) -> bool {
        self.is_paused() && self.state.is_established()
    }

    fn side(&self) -> Side {
        let Self { owner, active, to_itself, .. } = *self;
        Side { owner, active, to_itself, established: self.state.is_established() }
    }

    /// Ends its transport for an upgrade at either side, and makes the next. Returns when to go on.
    #[cold]
    fn drive_relink<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
    ) -> Option<Instant> {
        let reachable = self.to_itself || cx.env.owners.contains_key(&self.owner.id);
        if self.is_stopping() || !self.can_relink || !reachable {
            return None;
        }
        let (now, side, was_paused) = (cx.env.now, self.side(), self.is_paused());
        let unused = matches!(self.state, State::Connecting);
        let relink = self.relink.get_or_insert_with(|| Relink::new(now, unused).into());
        let repeat = relink.drive(cx, qp, side);
        let (is_unlinked, age) = (relink.is_unlinked(), now - relink.began);
        let repeat = repeat.unwrap_or_else(|failure| {
            if matches!(&failure, Failure::Fatal(fault) if fault.stage == Stage::Relinking) {
                qp.queues.sends.blame_oldest(Status::RETRIES_EXCEEDED);
            }
            self.take_failure(cx, qp, failure);
            Some(now)
        });
        if !self.is_paused() {
            if let Some(path) = qp.path.as_deref_mut().filter(|_| was_paused) {
                self.resume(cx, path);
            }
            return repeat;
        }
        // An end that has nothing left to send needs no new transport: its DREQ or DREP says what arrived.
        let drained = qp.queues.sends.is_drained();
        let over = match self.state {
            State::Replied { .. } => {
                self.ready(cx);
                false
            }
            State::Connecting | State::Completing { .. } | State::Established => false,
            State::PeerLeaving { peer_serves, .. } if is_unlinked && (drained || !peer_serves) => {
                true
            }
            State::Closing { .. } => (is_unlinked && drained) || age >= LAST_REQUESTS_PAUSED,
            _ => age >= LEAST_PATIENCE,
        };
        if over {
            self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Abrupt);
        }
        repeat
    }

    /// It has a new transport, and the pause does not count against an end that is under way.
    fn resume<P: Platform>(&mut self, cx: &mut Context<P>, path: &mut DataPath<P::Memory>) {
        if let State::Leaving { .. } = self.state {
            path.restrict(Serving::WithoutWaiting);
        }
        match &mut self.state {
            State::Draining { watch, .. }
            | State::Leaving { watch }
            | State::PeerLeaving { watch, .. } => *watch = ProgressWatch::new(cx.env, path),
            State::Closing { until } => *until = cx.env.now + LAST_REQUESTS,
            _ => {}
        }
    }

    /// Takes a connection that is not simply up one step further. Returns when to look again.
    fn wind_down<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) -> Option<Instant> {
        let path = qp.path.as_deref_mut()?;
        let (now, patience) = (cx.env.now, cx.env.settings.drain_timeout);
        let drained = qp.queues.sends.is_drained();
        let deadline = match (&mut self.state, &path.lost) {
            (State::Stopping, _) => return None,
            (State::Closing { until }, _) => {
                Some(*until).filter(|until| now < *until && (!drained || path.is_placing()))
            }
            (State::Leaving { .. } | State::PeerLeaving { .. }, Some((at, _))) => {
                Some(*at + FAREWELL).filter(|until| now < *until && path.is_placing())
            }
            (_, Some((at, fault))) => {
                let until =
                    *at + if self.by_number && drained { FAREWELL_BY_NUMBER } else { FAREWELL };
                if until <= now {
                    let fault = fault.clone();
                    self.give_up(cx, qp, fault);
                }
                return Some(until).filter(|until| now < *until);
            }
            (&mut State::Draining { reason, ref mut watch }, None) => {
                if !drained && let Some(deadline) = watch.deadline(cx.env, path, patience) {
                    return Some(deadline);
                }
                return self.leave(cx, qp, reason);
            }
            (State::Leaving { watch }, None) => {
                // Plain clients spin until their receives are flushed, so that does not wait for the DREP.
                if cx.client.plain && path.proxy_in().is_some_and(|inbound| inbound.is_idle()) {
                    qp.queues.receives.flush(cx.client);
                }
                watch.deadline(cx.env, path, patience)
            }
            (State::PeerLeaving { peer_serves, watch }, None) => {
                let ours = path.routes().is_some_and(|routes| routes.route.extended);
                let original = !ours && self.dialect == Dialect::Mcm;
                let answering = path
                    .proxy_in()
                    .is_some_and(|inbound| path.backlog() > 0 || !inbound.has_answered());
                if (answering || !drained) && (*peer_serves || !ours) {
                    let brief = !*peer_serves && !answering;
                    watch.deadline(
                        cx.env,
                        path,
                        if brief { patience.min(LAST_ACKNOWLEDGEMENTS) } else { patience },
                    )
                } else if answering || !drained {
                    watch.quiet_at(now, path, patience.min(LAST_ACKNOWLEDGEMENTS))
                } else {
                    watch.quiet_at(now, path, STRAGGLERS).filter(|_| original)
                }
            }
            (
                State::Connecting
                | State::Replied { .. }
                | State::Completing { .. }
                | State::Established,
                None,
            ) => return None,
        };
        if deadline.is_none() {
            self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Abrupt);
        }
        deadline
    }

    /// Sends the DREQ, at the end of our drain.
    fn leave<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        reason: DisconnectReason,
    ) -> Option<Instant> {
        let patience = cx.env.settings.drain_timeout;
        if !qp.queues.sends.is_drained() {
            let detail =
                format!("nothing moved for {} ms (drain_timeout_ms)", patience.as_millis());
            self.report(cx, qp, &Fault::new(Stage::Draining, Status::FLUSHED, detail));
            let reason = if reason == DisconnectReason::Stopping {
                reason
            } else {
                DisconnectReason::Broken
            };
            self.end(cx, qp, Ending::Asked, reason);
            return None;
        }
        self.note(Self::own_ending(reason));
        let path = qp.path.as_deref_mut()?;
        // An original peer does not drain, and a plain client's receives are flushed at once.
        let drains = !cx.client.plain && path.routes().is_some_and(|routes| routes.route.extended);
        path.restrict(if drains { Serving::WithoutWaiting } else { Serving::None });
        self.state = State::Leaving { watch: ProgressWatch::new(cx.env, path) };
        cx.env.command(Command::Disconnect { owner: self.owner, reason });
        // At once, since an entry may be waiting for a receive that will now never come.
        Some(cx.env.now)
    }

    /// The fabric has lost the peer, and the peer has not said why.
    fn give_up<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>, fault: Fault) {
        if !qp.path.as_ref().is_some_and(|path| path.is_open()) {
            let phase = if self.active { Phase::SendingRtu } else { Phase::AwaitingRtu };
            return self.abandon(cx, qp, phase, fault.detail);
        }
        self.report(cx, qp, &fault);
        if let Some(path) = &mut qp.path {
            path.fail_undelivered(
                &mut qp.queues.sends,
                &Fault { status: Status::RETRIES_EXCEEDED, ..fault },
            );
        }
        self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Broken);
    }

    fn finish<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) -> Step {
        tracing::info!(
            "client {} is disconnected from {}",
            cx.client.identity.id,
            peer_name::<P>(qp)
        );
        let cut_short = qp.queues.sends.unfinished();
        let ending = match self.ending.take().map_or(Ending::Asked, |ending| *ending) {
            Ending::PeerLeft(None) if cut_short > 0 => {
                let text = format!(
                    "{} disconnected before {cut_short} requests were carried out",
                    peer_name::<P>(qp)
                );
                Ending::PeerLeft(Some(Error::new(ErrorCode::Aborted, text)))
            }
            ending => ending,
        };
        qp.release(cx);
        cx.client.connections -= 1;
        Step::Ended(Box::new(ending))
    }

    /// Frees everything at once, for a client that is gone.
    pub fn destroy<P: Platform>(
        mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        reason: DisconnectReason,
    ) {
        self.release(cx, qp, reason);
        qp.release(cx);
        cx.client.connections -= 1;
    }

    /// What keeps it from being saved.
    pub fn obstacle<P: Platform>(&self, cx: &Context<P>, qp: &Qp<P>) -> Option<Cause> {
        let peer = peer_name::<P>(qp).to_owned();
        match &self.relink {
            _ if self.is_stopping() => Some(Cause::Ending(peer)),
            _ if !self.can_relink && cx.env.settings.eager_completion => {
                Some(Cause::EagerCompletion(peer))
            }
            _ if !self.can_relink => Some(Cause::FixedPeer(peer)),
            Some(relink) => relink
                .obstacle(cx, qp, peer.clone())
                .or_else(|| self.state.save().is_none().then_some(Cause::Ending(peer))),
            None => Some(Cause::Ending(peer)),
        }
    }

    /// Cuts its transport even if the peer has not answered.
    pub fn insist(&mut self) {
        if let Some(relink) = &mut self.relink {
            relink.insist();
        }
    }

    /// `None` while it has an [obstacle](Self::obstacle).
    pub fn save<P: Platform>(&self, cx: &Context<P>, qp: &Qp<P>) -> Option<saved::Connection> {
        let (Self { owner, active, by_number, to_itself, .. }, path) = (self, qp.path.as_ref()?);
        Some(saved::Connection {
            owner: owner.id,
            active: *active,
            by_number: *by_number,
            to_itself: *to_itself,
            peer: path.peer.clone(),
            peer_principal: self.peer_principal.clone().map(Into::into),
            state: self.state.save()?,
            ending: self.ending.as_deref().and_then(Ending::save),
            relink: self.relink.as_ref()?.save(cx, qp),
            bytes_in: path.traffic.bytes_in,
            bytes_out: path.traffic.bytes_out,
        })
    }

    pub fn restore<P: Platform>(
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        saved: saved::Connection,
    ) -> Self {
        let saved::Connection { active, by_number, to_itself, .. } = saved;
        let path = qp.path.insert(DataPath::between_transports(saved.peer, cx.env.now).into());
        (path.traffic.bytes_in, path.traffic.bytes_out) = (saved.bytes_in, saved.bytes_out);
        let state = State::restore(saved.state, ProgressWatch::new(cx.env, path));
        path.established = state.is_established();
        let owner =
            cx.env.restore_owner(saved.owner, Owned::Connection(cx.object(qp.config.handle)));
        if to_itself {
            cx.env.forget(owner);
        }
        cx.client.connections += 1;
        Self {
            owner,
            dialect: Dialect::Mcm,
            active,
            by_number,
            peer_principal: saved.peer_principal.map(Into::into),
            state,
            ending: saved.ending.map(|ending| Ending::restore(ending).into()),
            to_itself,
            can_relink: true,
            relink: Some(Relink::restore(cx.env.now, saved.relink).into()),
        }
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.state, State::Stopping)
    }

    /// For `status`.
    pub fn state_name(&self) -> &'static str {
        match self.state {
            State::Established => "connected",
            State::Completing { .. } if !self.active => "accepting",
            State::Connecting | State::Replied { .. } | State::Completing { .. } => "connecting",
            _ => "disconnecting",
        }
    }
}
