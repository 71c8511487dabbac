//! One connection of a queue pair, from its handshake to its end.
//!
//! An orderly end drains, tells the peer, serves the peer until it has drained too, stops the
//! fabric and waits until nothing uses the client's memory. Any other end goes straight to
//! stopping.

use std::time::Instant;

use mcm_proto::{
    Command, Dialect, DisconnectReason, Notice, Offer, Outcome, Owner, Peer, Phase, Principal,
    PrivateData, Purpose, RequestId, RingInfo,
};
use mix_proto::model::{Error, Event, PeerInfo, QpState, Status};
use saved_state as saved;

use super::drain::ProgressWatch;
use super::ending::{EndCause, Ending};
use super::handshake::{self, Dial, broken, log_broken};
use super::peers::{is_extended, peer_info, peer_name, peer_relinks};
use super::relink::{Relink, Side};
use super::state::State;
use super::teardown::{Teardown, farewell};
use crate::context::Context;
use crate::env::{Owned, Platform};
use crate::fabric::{Fabric, PathError};
use crate::handover::Cause;
use crate::link::Link;
use crate::proxy_in::Serving;
use crate::qp::{DataPath, Failure, QueuePair};
use crate::traffic::{Fault, Stage};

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
    cause: EndCause,
    to_itself: bool,
    /// It can outlive its transport, unless the REP will say otherwise.
    can_relink: bool,
    relink: Option<Box<Relink>>,
}

type Qp<P> = QueuePair<<P as Platform>::Memory>;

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
        let (peer_principal, cause, to_itself, relink) = Default::default();
        Self {
            owner,
            dialect,
            active,
            by_number,
            peer_principal,
            state,
            cause,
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
        let (port, offer) = dial.prepare(cx, qp)?;
        let Dial { dialect, target, service, purpose, private, timeout } = dial;
        let connection = Self::new(cx, qp, dialect, purpose, State::Connecting);
        let (owner, offer) = (connection.owner, Offer { private, purpose, ..offer });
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
        let (offer, info) = handshake::prepare_reply(cx, qp, peer, private)?;
        let state = State::Completing { peer: info, leave: None };
        let mut connection = Self::new(cx, qp, peer.dialect, peer.offer.purpose, state);
        connection.can_relink &= peer_relinks(peer);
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
            (Notice::Disconnected, State::Teardown(teardown))
                if teardown.is_drep_overdue(cx.env.now)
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
        self.can_relink &= peer_relinks(peer);
        let paired = match &port {
            Some(_) if self.is_paused() && !self.can_relink => Err(PathError {
                phase: Phase::ReadingReply,
                cause: "an upgrade came between the request and the reply; connect again".into(),
            }),
            // The transport that the REQ offered is gone, which the RTU will say.
            Some(port) if self.is_paused() => Ok(port.mtu),
            Some(port) => handshake::pair_with_reply(cx, qp, peer, port),
            None => Err(PathError { phase: Phase::QueryingPort, cause: "the port is gone".into() }),
        };
        let mtu = match paired {
            Ok(mtu) => mtu,
            Err(PathError { phase, cause }) => {
                self.cause.note(Ending::SetupFailed(broken(&peer.name, phase, cause.clone())));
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
                let watch = ProgressWatch::new(cx.env, path);
                self.state = State::Teardown(Teardown::Draining { reason, watch });
            }
            (State::Completing { leave, .. }, _) if self.active => *leave = leave.or(Some(reason)),
            (State::Connecting | State::Replied { .. } | State::Completing { .. }, _) => {
                // No drain is possible, and the peer may think itself connected already.
                let unfinished =
                    reason == DisconnectReason::Orderly && !qp.queues.sends.is_drained();
                return self.end(
                    cx,
                    qp,
                    Ending::ours(reason),
                    if unfinished { DisconnectReason::Abrupt } else { reason },
                );
            }
            // The peer's DREQ has overtaken requests that our client now asks us to finish.
            _ if reason == DisconnectReason::Orderly => {
                self.cause.cut_short(qp.queues.sends.late(), peer_name(qp));
            }
            _ => {}
        }
        qp.draining = true;
    }

    /// Ends it without waiting for what has been posted.
    pub fn abort<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) {
        match self.state {
            State::Established if self.by_number => {
                (self.state, qp.draining) = (State::Teardown(Teardown::closing(cx.env.now)), true);
                self.cause.note(Ending::Asked);
            }
            State::Teardown(Teardown::Closing { .. }) => {}
            _ => self.end(cx, qp, Ending::Asked, DisconnectReason::Abrupt),
        }
    }

    fn peer_leaves<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        reason: DisconnectReason,
    ) {
        let ending = Ending::theirs(reason, peer_name(qp));
        let (State::Established | State::Teardown(Teardown::Draining { .. }), Some(path)) =
            (&self.state, &qp.path)
        else {
            return self.end(cx, qp, ending, DisconnectReason::Orderly);
        };
        let ours = self.can_relink || is_extended(path);
        let peer_serves =
            ours && matches!(reason, DisconnectReason::Orderly | DisconnectReason::Stopping);
        let watch = ProgressWatch::new(cx.env, path);
        self.state = State::Teardown(Teardown::PeerLeaving { peer_serves, watch });
        self.cause.note(ending);
        qp.draining = true;
    }

    /// Ends it for a fault.
    pub fn fail<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>, fault: &Fault) {
        // A request that the peer flushes means only that the peer is leaving.
        if (fault.stage, fault.status) != (Stage::PeerProxyIn, Status::FLUSHED) {
            self.cause.report(cx, qp, fault, self.by_number);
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
        let error = log_broken(cx, qp, phase, cause);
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
        self.cause.note(ending);
        self.cause.seal();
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
                self.cause.report(cx, qp, &fault, self.by_number);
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
            if was_paused
                && let (State::Teardown(teardown), Some(path)) = (&mut self.state, &mut qp.path)
            {
                teardown.resume(cx.env, path);
            }
            return repeat;
        }
        match &self.state {
            State::Replied { .. } => self.ready(cx),
            State::Teardown(teardown)
                if teardown.ends_in_pause(is_unlinked, qp.queues.sends.is_drained(), age) =>
            {
                self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Abrupt)
            }
            _ => {}
        }
        repeat
    }

    /// Takes a connection that is not simply up one step further. Returns when to look again.
    fn wind_down<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) -> Option<Instant> {
        match (&mut self.state, &qp.path.as_ref()?.lost) {
            (State::Teardown(teardown), lost) if lost.is_none() || teardown.expects_loss() => {
                if let Some(deadline) = teardown.deadline(cx, qp, self.dialect) {
                    return Some(deadline);
                }
                if let Teardown::Draining { reason, .. } = *teardown {
                    return self.leave(cx, qp, reason);
                }
                self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Abrupt);
            }
            (State::Stopping, _) | (_, None) => {}
            (_, Some((at, fault))) => {
                let until = *at + farewell(self.by_number, qp.queues.sends.is_drained());
                if cx.env.now < until {
                    return Some(until);
                }
                let fault = fault.clone();
                self.give_up(cx, qp, fault);
            }
        }
        None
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
            let fault = Fault::new(Stage::Draining, Status::FLUSHED, detail);
            self.cause.report(cx, qp, &fault, self.by_number);
            let reason = if reason == DisconnectReason::Stopping {
                reason
            } else {
                DisconnectReason::Broken
            };
            self.end(cx, qp, Ending::Asked, reason);
            return None;
        }
        self.cause.note(Ending::ours(reason));
        let path = qp.path.as_deref_mut()?;
        // An original peer does not drain, and a plain client's receives are flushed at once.
        let drains = !cx.client.plain && is_extended(path);
        path.restrict(if drains { Serving::WithoutWaiting } else { Serving::None });
        let watch = ProgressWatch::new(cx.env, path);
        self.state = State::Teardown(Teardown::Leaving { watch });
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
        self.cause.report(cx, qp, &fault, self.by_number);
        if let Some(path) = &mut qp.path {
            path.fail_undelivered(
                &mut qp.queues.sends,
                &Fault { status: Status::RETRIES_EXCEEDED, ..fault },
            );
        }
        self.end(cx, qp, Ending::PeerLeft(None), DisconnectReason::Broken);
    }

    fn finish<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) -> Step {
        let peer = peer_name(qp);
        tracing::info!("client {} is disconnected from {peer}", cx.client.identity.id);
        self.cause.cut_short(qp.queues.sends.unfinished(), peer);
        let ending = self.cause.take();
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
        let peer = peer_name(qp).to_owned();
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
            ending: self.cause.save(),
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
            cause: EndCause::restore(saved.ending),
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
