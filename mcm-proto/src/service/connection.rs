//! The state machine of one handshake or connection, for every dialect.

use std::time::{Duration, Instant};

use super::call::Setback;
use super::carrier::Carrier;
use super::context::Context;
use super::counters::Count;
use super::exchange::{Exchange, Pace, Schedule};
use super::fault::Fault;
use super::outgoing::Outgoing;
use super::state::State;
use crate::dialect::{Inbound, scm};
use crate::{
    Action, Dialect, DisconnectReason, LinkLayer, Malformed, Notice, Offer, Op, Outcome, Owner,
    Peer, Phase, PortId, Reach, Refusal, RequestId, RingInfo, Route, Statement,
};

/// How long an unanswered REQ or DREQ keeps its place in the window. It bounds the delay that a
/// slow listener causes those behind it.
const FRESH: Duration = Duration::from_millis(50);
/// How often a request that is known to wait at the peer is repeated, to show that both ends live.
const REMINDER: Duration = Duration::from_secs(30);
/// How long an owner waits for a DREP. The DREQ is resent after that too, but to nobody's cost.
const DISCONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// How long a closed connection is remembered if its peer may reuse the port at once. A REQ that
/// is mistaken for a repeat in this time succeeds when it is sent again.
const SHORT_TIME_WAIT: Duration = Duration::from_secs(1);
/// The same for a rejected request: long enough for such a peer to repeat its REQ once.
const SHORT_REJECTED: Duration = Duration::from_secs(7);
/// How often a DREQ that has overtaken the RTU is answered by asking for that RTU.
const EARLY_DREQS: u32 = 5;

#[derive(Debug)]
pub(super) struct Connection {
    /// Also its `RequestId`, and the token of its address query.
    pub id: u64,
    pub port: PortId,
    pub dialect: Dialect,
    pub state: State,
    /// Who is told of it.
    pub owner: Option<Owner>,
    /// Until it is accepted, who was asked.
    pub listener: Option<Owner>,
    /// The listener's service number.
    pub service: u16,
    /// How logs and errors name the peer.
    pub name: String,
    /// What it would suggest if the peer never answered.
    pub silence: Option<String>,
    pub carrier: Carrier,
    pub outgoing: Outgoing,
    /// When the state's own wait ends.
    pub timer: Option<Instant>,
    /// When the owner's patience ends, and how long it was.
    pub deadline: Option<(Instant, Duration)>,
}

impl Connection {
    /// One that is forgotten unless it enters another state.
    pub fn new(
        cx: &mut Context,
        port: PortId,
        dialect: Dialect,
        service: u16,
        name: String,
        outgoing: Outgoing,
    ) -> Box<Self> {
        let (owner, listener, silence, timer, deadline) = Default::default();
        let (id, state, carrier) = (cx.next_id(), State::Gone, Carrier::None);
        Box::new(Self {
            id,
            port,
            dialect,
            state,
            owner,
            listener,
            service,
            name,
            silence,
            carrier,
            outgoing,
            timer,
            deadline,
        })
    }

    /// Whether we are the side that sent the REQ.
    pub fn is_active(&self) -> bool {
        self.outgoing.extension.from_requester
    }

    /// Whether it joins queue pairs by number, and so has no listener.
    pub fn is_numbered(&self) -> bool {
        self.outgoing.extension.purpose.number().is_some()
    }

    /// When it next needs attention.
    pub fn due(&self) -> Option<Instant> {
        let fresh = if let Pace::Fresh(until) = self.carrier.pace() { Some(until) } else { None };
        [self.timer, self.deadline.map(|(at, _)| at), fresh].into_iter().flatten().min()
    }

    /// What the handshake is busy with.
    pub fn phase(&self) -> Phase {
        match (self.state, &self.carrier) {
            (State::Resolving, _) => Phase::Resolving,
            (State::AwaitingReply, Carrier::Stream(call)) => {
                scm::phase(&call.inbox, Phase::ReadingReply)
            }
            (State::AwaitingReply, Carrier::Datagram(Exchange { sends: 0, .. })) => {
                Phase::SendingRequest
            }
            (State::AwaitingReply, _) => Phase::AwaitingReply,
            (State::Replied, _) => Phase::SendingRtu,
            (State::AwaitingRequest, Carrier::Stream(call)) => {
                scm::phase(&call.inbox, Phase::ReadingRequest)
            }
            (State::Requested, _) => Phase::Accepting,
            (State::AwaitingRtu, _) => Phase::AwaitingRtu,
            _ => Phase::Connecting,
        }
    }

    /// Why `offer` does not fit a message, if it does not.
    pub fn oversize(&self, offer: &Offer) -> Option<Fault> {
        let size = offer.private.len();
        let most = self.outgoing.extension.purpose.max_private_data(self.dialect);
        (size > most).then(|| Malformed::PrivateData { size, most }.into())
    }

    /// The sender of a REQ or REP that states `offer`.
    fn peer(&self, m: &Inbound, offer: &Offer, route: Route) -> Peer {
        let mut offer = offer.clone();
        if self.carrier.exchange().is_some() {
            for qp in [&mut offer.rx, &mut offer.tx].into_iter().filter(|qp| qp.gid.is_zero()) {
                qp.gid = route.gid;
            }
        }
        let service = if self.is_active() { self.service } else { m.sport as u16 };
        Peer {
            dialect: self.dialect,
            route,
            service,
            name: self.name.clone(),
            offer,
            image: m.image(),
        }
    }

    // Sending and waiting.

    /// Moves to `state`, whose wait ends at `timer`.
    pub fn enter(&mut self, state: State, timer: Option<Instant>) {
        (self.state, self.timer) = (state, timer);
        self.carrier.set_pace(Pace::Outside);
    }

    fn send(&self, cx: &mut Context, op: Op) {
        self.carrier.send(cx, &self.outgoing, op);
    }

    /// Enters a state in which a datagram is sent until it is answered. A REQ or DREQ waits for
    /// room in the window first, so that a burst of them overruns no receive queue.
    pub fn await_answer(&mut self, cx: &mut Context, now: Instant, state: State) {
        self.enter(state, None);
        let Some(exchange) = self.carrier.exchange_mut() else { return };
        exchange.sends = 0;
        match state {
            State::AwaitingRtu => self.transmit(cx, now),
            _ => exchange.pace = Pace::Queued,
        }
    }

    /// There is room in the window.
    pub fn take_turn(&mut self, cx: &mut Context, now: Instant) {
        self.carrier.set_pace(Pace::Fresh(now + FRESH));
        self.transmit(cx, now);
    }

    fn schedule(&self, cx: &Context, op: Op) -> Schedule {
        Schedule::new(&cx.settings, self.dialect, op, self.deadline.map(|(_, wait)| wait))
    }

    /// Sends the outstanding datagram, for the first time or again.
    fn transmit(&mut self, cx: &mut Context, now: Instant) {
        let Some(op) = self.state.outstanding() else { return };
        let schedule = self.schedule(cx, op);
        let Carrier::Datagram(exchange) = &mut self.carrier else { return };
        match exchange.sends {
            0 => exchange.send(cx, &self.outgoing, op),
            _ => {
                exchange.resend(cx, &mut self.outgoing, op);
                exchange.ask_for_route(cx, self.id);
            }
        }
        exchange.sends += 1;
        if op == Op::Dreq && exchange.sends >= schedule.sends && !self.dialect.awaits_last_dreq() {
            return self.finish(cx, now);
        }
        self.timer = Some(now + cx.jittered(schedule.wait(self.dialect, exchange.sends)));
    }

    /// Sends the outstanding datagram again at once: the peer cannot have had the last copy.
    pub fn hasten(&mut self, cx: &mut Context) {
        let sent = self.carrier.exchange().is_some_and(|exchange| exchange.sends > 0);
        if let Some(op) = self.state.outstanding().filter(|_| sent) {
            self.carrier.resend(cx, &mut self.outgoing, op);
        }
    }

    /// Takes the answer to [`Exchange::ask_for_route`].
    pub fn rerouted(&mut self, cx: &mut Context, route: Option<Route>) {
        let Some(Exchange { to, asking, .. }) = self.carrier.exchange_mut() else { return };
        *asking = false;
        let same_port = |route: &Route| route.lid == to.lid || route.gid == to.gid;
        if let Some(route) = route.filter(same_port)
            && std::mem::replace(&mut to.qpn, route.qpn) != route.qpn
        {
            self.hasten(cx);
        }
    }

    /// Makes SCM's next attempt.
    pub fn dial(&mut self, cx: &mut Context, now: Instant) {
        self.enter(State::Dialing, Some(now + cx.settings.step_timeout));
        if let Carrier::Stream(call) = &mut self.carrier {
            call.dial(cx, self.port);
        }
    }

    /// Does what is [due](Self::due).
    pub fn wake(&mut self, cx: &mut Context, now: Instant) {
        if matches!(self.carrier.pace(), Pace::Fresh(until) if until <= now) {
            self.carrier.set_pace(Pace::Outside);
        }
        if let Some((_, wait)) = self.deadline.take_if(|(at, _)| *at <= now) {
            match self.state {
                State::AwaitingDrep => cx.tell(self.owner.take(), Notice::Disconnected),
                _ => self.time_out(cx, now, Fault::Deadline(wait)),
            }
        } else if self.timer.take_if(|at| *at <= now).is_some() {
            self.expire(cx, now);
        }
    }

    /// The state's own wait is over.
    fn expire(&mut self, cx: &mut Context, now: Instant) {
        let (step, answer) = (cx.settings.step_timeout, cx.settings.answer_timeout);
        let sends = self.carrier.exchange().map(|exchange| exchange.sends);
        if let Some((op, sends)) = self.state.outstanding().zip(sends)
            && sends < self.schedule(cx, op).sends
        {
            return self.transmit(cx, now);
        }
        let silent = self.carrier.call().is_some_and(|call| call.inbox.is_empty());
        let fault = match (self.state, sends) {
            // Either the pause before an attempt is over, or the attempt has taken too long.
            (State::Dialing, _) if self.carrier.stream().is_none() => return self.dial(cx, now),
            (State::Dialing, _) => {
                return self.set_back(
                    cx,
                    now,
                    Setback::TimedOut,
                    Fault::Deadline(step).to_string(),
                );
            }
            (State::PeerLeaving, _) => return self.disconnect(cx, now, DisconnectReason::Broken),
            (State::AwaitingDrep, _) => return self.finish(cx, now),
            (State::Rejected(_) | State::TimeWait | State::Gone, _) => {
                return self.enter(State::Gone, None);
            }
            (State::Connected, _) => return,
            (State::Resolving, _) => Fault::Unreachable(Fault::Deadline(step).to_string()),
            (State::Replied | State::Requested, _) => Fault::LocalSilence(answer),
            (State::AwaitingReply, Some(sends)) => Fault::NoReply(sends),
            (State::AwaitingRtu, Some(sends)) => Fault::NoRtu(sends),
            (State::AwaitingReply, None) if silent => Fault::Deadline(answer),
            (State::AwaitingReply | State::AwaitingRequest | State::AwaitingRtu, _) => {
                Fault::Deadline(step)
            }
        };
        self.time_out(cx, now, fault);
    }

    fn time_out(&mut self, cx: &mut Context, now: Instant, fault: Fault) {
        match self.silence.take() {
            Some(advice) => self.fail(cx, now, Fault::Explained(Box::new(fault), advice)),
            None => self.fail(cx, now, fault),
        }
    }

    // The transitions that its owner causes.

    pub fn accept(&mut self, cx: &mut Context, now: Instant, owner: Owner, offer: &Offer) {
        (self.owner, self.listener) = (Some(owner), None);
        if let Some(fault) = self.oversize(offer) {
            return self.fail_while(cx, now, Phase::SendingReply, fault);
        }
        self.outgoing.state(offer, self.keeps_lid(cx));
        if let Carrier::Stream(call) = &mut self.carrier {
            call.inbox.clear();
            self.enter(State::AwaitingRtu, Some(now + cx.settings.step_timeout));
            self.send(cx, Op::Rep);
        } else {
            self.await_answer(cx, now, State::AwaitingRtu);
        }
    }

    pub fn reject(&mut self, cx: &mut Context, now: Instant, refusal: &Refusal) {
        let op = match refusal {
            Refusal::User(data) => {
                self.outgoing.set_private(data);
                Op::RejUser
            }
            Refusal::Provider => Op::RejCm,
        };
        cx.counters.add(Count::RejectsSent);
        self.send(cx, op);
        self.close(cx, now, State::Rejected(op));
    }

    pub fn ready(&mut self, cx: &mut Context, mtu: u8) {
        if self.state == State::Replied {
            self.outgoing.draft.set_mtu(mtu);
            self.send(cx, Op::Rtu);
            self.establish(cx, None);
        }
    }

    pub fn relink(&mut self, cx: &mut Context, statement: Statement, offer: Option<&Offer>) {
        let earlier = self.outgoing.extension.statement.replace(statement.into());
        let repeated = earlier == self.outgoing.extension.statement;
        let mut outgoing = self.outgoing.clone();
        if let Some(offer) = offer {
            outgoing.state(offer, self.keeps_lid(cx));
        }
        let Carrier::Datagram(exchange) = &mut self.carrier else { return };
        if exchange.reach == Reach::Proven {
            exchange.send_statement(cx, &outgoing);
        }
        if repeated {
            exchange.ask_for_route(cx, self.id);
        }
    }

    /// Off InfiniBand a LID is only a name, and the requester matches on the one that it used.
    fn keeps_lid(&self, cx: &Context) -> bool {
        !self.is_active()
            && self.carrier.exchange().is_some()
            && !cx.ports.is(self.port, LinkLayer::InfiniBand)
    }

    pub fn disconnect(&mut self, cx: &mut Context, now: Instant, reason: DisconnectReason) {
        if self.state == State::AwaitingDrep {
            return;
        }
        // An answer gives no reason: the end is the peer's doing.
        if self.state != State::PeerLeaving {
            self.outgoing.extension.reason = reason;
        }
        match self.state {
            State::Connected if self.carrier.exchange().is_some() => {
                self.deadline = Some((now + DISCONNECT_PATIENCE, DISCONNECT_PATIENCE));
                self.await_answer(cx, now, State::AwaitingDrep);
            }
            // SCM's DISC is both request and answer, and nobody waits for it.
            State::Connected | State::PeerLeaving => {
                self.send(cx, Op::Drep);
                self.finish(cx, now);
            }
            _ => {
                cx.tell(self.owner.take(), Notice::Disconnected);
                self.abandon(cx, now);
            }
        }
    }

    // The transitions that its peer causes.

    /// Hands a new request to its listener.
    pub fn requested(
        &mut self,
        cx: &mut Context,
        now: Instant,
        m: &Inbound,
        offer: &Offer,
        from: Route,
    ) {
        self.enter(State::Requested, Some(now + cx.settings.answer_timeout));
        let peer = self.peer(m, offer, from);
        cx.tell(self.listener, Notice::Request { request: RequestId(self.id), peer });
        self.send_receipt(cx);
    }

    fn send_receipt(&self, cx: &mut Context) {
        if let Some(exchange) = self.carrier.exchange().filter(|_| self.is_numbered()) {
            exchange.send_receipt(cx, &self.outgoing);
        }
    }

    /// Takes a message. `from` is the peer's connection service.
    pub fn receive(&mut self, cx: &mut Context, now: Instant, m: &Inbound, from: Route) {
        use State::*;
        tracing::debug!(target: "cm", "{} from {} while {}", m.op, self.name, self.state.name());
        self.silence = None;
        if self.take_extension(cx, m, from) {
            return;
        }
        let (receipt, reason) =
            m.extension.as_ref().map(|more| (more.receipt, more.reason)).unwrap_or_default();
        let (active, sibling) = (self.is_active(), self.carrier.has_sibling());
        match (self.state, m.op) {
            (AwaitingReply, Op::Rep) if receipt => {
                // The peer answers when its queue pair is ready, which may take any time. So the
                // request leaves the window, and only tries without a receipt are counted.
                let wait = cx.jittered(REMINDER.min(cx.settings.answer_timeout / 4));
                self.enter(AwaitingReply, Some(now + wait));
                if let Some(exchange) = self.carrier.exchange_mut() {
                    exchange.sends = 1;
                }
            }
            _ if receipt => cx.counters.add(Count::Duplicates),
            (Requested, Op::Req) if self.is_numbered() => {
                self.timer = Some(now + cx.settings.answer_timeout);
                self.send_receipt(cx);
            }

            (AwaitingReply, Op::Rep) => self.replied(cx, now, m, from),
            (AwaitingReply, Op::RejUser | Op::RejCm) => self.rejected(cx, now, m),

            (Requested | AwaitingRtu, Op::RejUser | Op::RejCm) => {
                self.fail_quietly(cx, now, Fault::GaveUp(m.op))
            }
            (AwaitingRtu, Op::Rtu) => {
                self.establish(cx, m.offer.as_ref().ok().and_then(|offer| offer.wc_ring))
            }
            (AwaitingRtu, Op::Req) if sibling || self.dialect.repeats_reply() => {
                cx.counters.add(Count::Duplicates);
                self.carrier.resend(cx, &mut self.outgoing, Op::Rep);
            }
            (AwaitingRtu, Op::Dreq) => match self.carrier.exchange_mut() {
                // The peer has connected, used the connection and left. What it sent must not be
                // lost with the RTU, and a daemon like this one still answers a REP.
                Some(exchange) if sibling && exchange.early_dreqs < EARLY_DREQS => {
                    exchange.early_dreqs += 1;
                    self.carrier.resend(cx, &mut self.outgoing, Op::Rep);
                }
                _ => {
                    self.send(cx, Op::Drep);
                    self.fail_quietly(cx, now, Fault::GaveUp(m.op));
                }
            },

            (Connected | PeerLeaving | AwaitingDrep | TimeWait, Op::Rep) if active => {
                self.carrier.resend(cx, &mut self.outgoing, Op::Rtu);
                if sibling && self.state == TimeWait {
                    self.send(cx, Op::Dreq);
                }
            }
            (Connected, Op::Dreq) => self.peer_leaves(cx, now, reason),
            (AwaitingDrep, Op::Dreq) => {
                self.send(cx, Op::Drep);
                self.finish(cx, now);
            }
            (AwaitingDrep, Op::Drep) => self.finish(cx, now),

            (Rejected(_) | TimeWait, Op::Dreq) => self.send(cx, Op::Drep),
            (Rejected(reject), Op::Req) => {
                cx.counters.add(Count::Duplicates);
                self.send(cx, reject);
            }
            (Rejected(_), Op::Rtu) => self.send(cx, Op::Dreq),

            (Connected | PeerLeaving | AwaitingDrep | TimeWait, Op::Rtu) | (_, Op::Req)
                if !active =>
            {
                cx.counters.add(Count::Duplicates);
            }
            (Replied, Op::Rep)
            | (PeerLeaving, Op::Dreq)
            | (TimeWait, Op::Drep)
            | (Rejected(_), Op::Drep | Op::RejCm) => {
                cx.counters.add(Count::Duplicates);
            }
            (state, _) => cx.unexpected(now, m, from, state.name()),
        }
    }

    /// Takes what may come with any message of our daemons. True if there is no more to it.
    fn take_extension(&mut self, cx: &mut Context, m: &Inbound, from: Route) -> bool {
        let Some((exchange, extension)) = self.carrier.exchange_mut().zip(m.extension.as_ref())
        else {
            return false;
        };
        exchange.heard_from(from, Some(extension));
        if let Some(statement) = extension.statement.clone() {
            exchange.reach = Reach::Proven;
            let offer = m.offer.as_ref().ok().filter(|_| extension.statement_only);
            let peer = offer.map(|offer| self.peer(m, offer, from));
            cx.tell(self.owner, Notice::Relink { statement: *statement, peer });
        }
        extension.statement_only
    }

    fn replied(&mut self, cx: &mut Context, now: Instant, m: &Inbound, from: Route) {
        if let Carrier::Datagram(exchange) = &mut self.carrier {
            self.outgoing.draft.learn(m);
            (exchange.sibling, exchange.reach) = (m.from_sibling, m.reach());
        }
        match &m.offer {
            Ok(offer) => {
                self.enter(State::Replied, Some(now + cx.settings.answer_timeout));
                cx.tell(self.owner, Notice::Reply { peer: self.peer(m, offer, from) });
            }
            Err(why) => self.fail(cx, now, Fault::Broken(format!("in the reply, {why}"))),
        }
    }

    fn rejected(&mut self, cx: &mut Context, now: Instant, m: &Inbound) {
        cx.counters.add(Count::RejectsReceived);
        let here =
            self.carrier.local_name(cx).map(|name| format!(" to {name}")).unwrap_or_default();
        let fault = match m.op {
            Op::RejUser => Fault::UserReject(Box::new(m.private.clone())),
            op => Fault::ProviderReject(format!("{op}{here}")),
        };
        self.report(cx, now, self.phase(), fault, m.image());
        self.close(cx, now, State::Gone);
    }

    /// The peer has forgotten this connection, and its ports now name another.
    pub fn supersede(&mut self, cx: &mut Context, now: Instant) {
        let proven =
            self.carrier.exchange().is_some_and(|exchange| exchange.reach == Reach::Proven);
        self.carrier = Carrier::None;
        match self.state {
            State::Requested | State::AwaitingRtu => self.fail(cx, now, Fault::Superseded),
            State::Connected if proven => self.peer_leaves(cx, now, DisconnectReason::Broken),
            State::Connected => self.peer_leaves(cx, now, DisconnectReason::Orderly),
            State::PeerLeaving => {}
            _ => self.finish(cx, now),
        }
    }

    /// An attempt of SCM has failed: pauses before another, or ends the call.
    pub fn set_back(&mut self, cx: &mut Context, now: Instant, setback: Setback, cause: String) {
        let phase = self.phase();
        let Carrier::Stream(call) = &mut self.carrier else { return };
        match call.retry(cx, now, (&self.name, phase), setback, cause) {
            Ok(pause) => self.enter(State::Dialing, Some(now + pause)),
            Err(fault) => self.fail(cx, now, fault),
        }
    }

    // How it ends: who is told, what the peer is sent, what lingers.

    pub fn establish(&mut self, cx: &mut Context, wc_ring: Option<RingInfo>) {
        tracing::debug!(target: "cm", "connected with {}", self.name);
        cx.counters.add(Count::Established);
        self.deadline = None;
        self.enter(State::Connected, None);
        cx.tell(self.owner, Notice::Established { wc_ring });
    }

    /// Logs a failed handshake, and tells whoever knows of it. They hear nothing after this.
    pub fn report(
        &mut self,
        cx: &mut Context,
        now: Instant,
        phase: Phase,
        fault: Fault,
        image: Option<Box<[u8; 256]>>,
    ) {
        let error = fault.into_error(phase, self.name.clone());
        if error.outcome == Outcome::PeerRejected {
            tracing::debug!(target: "cm", "{error}");
        } else {
            cx.counters.add(Count::Failures);
            crate::limited!(cx.failure_log, now, warn, "{error}");
        }
        self.withdraw(cx);
        cx.tell(self.owner.take(), Notice::Failed { error, image });
    }

    /// Takes a request back from its listener.
    pub fn withdraw(&self, cx: &mut Context) {
        let listener =
            self.listener.filter(|owner| self.is_numbered() || cx.listeners.of(*owner).is_some());
        if self.state == State::Requested {
            cx.tell(listener, Notice::Withdrawn { request: RequestId(self.id) });
        }
    }

    /// Ends a handshake that the peer may still believe in.
    pub fn fail(&mut self, cx: &mut Context, now: Instant, fault: Fault) {
        self.fail_while(cx, now, self.phase(), fault);
    }

    pub fn fail_while(&mut self, cx: &mut Context, now: Instant, phase: Phase, fault: Fault) {
        self.outgoing.extension.reason = DisconnectReason::Broken;
        self.report(cx, now, phase, fault, None);
        self.abandon(cx, now);
    }

    /// Ends a handshake that the peer has left already.
    pub fn fail_quietly(&mut self, cx: &mut Context, now: Instant, fault: Fault) {
        self.report(cx, now, self.phase(), fault, None);
        self.close_handshake(cx, now);
    }

    /// Tells the peer that the handshake is off. For SCM, closing the socket mostly says so.
    fn abandon(&mut self, cx: &mut Context, now: Instant) {
        match (self.state, self.carrier.exchange().map(|exchange| exchange.sends)) {
            (State::Resolving, _) => cx.actions.push_back(Action::CancelResolve { token: self.id }),
            (State::AwaitingReply | State::Replied, Some(1..)) | (State::Requested, _) => {
                self.send(cx, Op::RejCm)
            }
            // The peer takes the first if our REP was lost, and the second if its RTU was.
            (State::AwaitingRtu, Some(_)) => {
                self.send(cx, Op::RejCm);
                self.send(cx, Op::Dreq);
            }
            _ => {}
        }
        self.close_handshake(cx, now);
    }

    fn close_handshake(&mut self, cx: &mut Context, now: Instant) {
        self.close(
            cx,
            now,
            if self.is_active() { State::Gone } else { State::Rejected(Op::RejCm) },
        );
    }

    /// The peer is leaving: the owner drains, and then disconnects.
    pub fn peer_leaves(&mut self, cx: &mut Context, now: Instant, reason: DisconnectReason) {
        self.enter(State::PeerLeaving, Some(now + cx.settings.answer_timeout));
        cx.tell(self.owner, Notice::DisconnectRequested(reason));
    }

    /// Ends a connection that was established.
    pub fn finish(&mut self, cx: &mut Context, now: Instant) {
        tracing::debug!(target: "cm", "disconnected from {}", self.name);
        cx.tell(self.owner.take(), Notice::Disconnected);
        self.close(cx, now, State::TimeWait);
    }

    /// Frees what it holds. It lingers in state `next` only if datagrams can still come.
    pub fn close(&mut self, cx: &mut Context, now: Instant, next: State) {
        if let Carrier::Stream(call) = &mut self.carrier {
            call.hang_up(cx);
        }
        if self.carrier.exchange_mut().is_some_and(|exchange| std::mem::take(&mut exchange.asking))
        {
            cx.actions.push_back(Action::CancelResolve { token: self.id });
        }
        (self.owner, self.listener, self.deadline) = (None, None, None);
        let mut linger = cx.settings.linger;
        if self.dialect.reuses_ports() && !self.carrier.has_sibling() {
            linger =
                linger.min(if next == State::TimeWait { SHORT_TIME_WAIT } else { SHORT_REJECTED });
        }
        self.enter(
            if self.carrier.exchange().is_some() { next } else { State::Gone },
            Some(now + linger),
        );
    }
}
