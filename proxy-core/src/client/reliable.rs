//! A reliable queue pair together with what connects it: a client's handshake, or a rendezvous.
//!
//! What it hears from the client, the fabric and the connection service only changes state.
//! [`Reliable::drive`] then does all that has become possible.

use std::time::{Duration, Instant};

use mcm_proto::{DisconnectReason, Notice, Peer, PrivateData, RequestId, limited};
use mix_proto::model::{Error, ErrorCode, Event, QpAttributes, QpState, Status};

use crate::cm::{Connection, Dial, Ending, Rendezvous, Step};
use crate::context::Context;
use crate::domain::{Domains, Landing};
use crate::env::{Alarm, Env, Platform};
use crate::fabric::Fabric;
use crate::handover::Cause;
use crate::link::Link;
use crate::qp::QueuePair;
use crate::status::ConnectionStatus;
use crate::traffic::{Fault, Stage};

/// A connection with work that has not moved for this long counts as stalled.
const STALLED: Duration = Duration::from_millis(100);

pub struct Reliable<P: Platform> {
    pub qp: QueuePair<P::Memory>,
    connection: Option<Connection>,
    pub rendezvous: Rendezvous,
    /// It is on its client's list of those to drive.
    pub scheduled: bool,
    alarm: Alarm,
}

impl<P: Platform> Reliable<P> {
    pub fn new(qp: QueuePair<P::Memory>) -> Self {
        let (connection, rendezvous, scheduled, alarm) = Default::default();
        Self { qp, connection, rendezvous, scheduled, alarm }
    }

    pub fn has_connection(&self) -> bool {
        self.connection.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::is_stopping)
    }

    /// Whether it is connected, and an upgrade at either side has taken its transport.
    pub fn awaits_transport(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::awaits_transport)
    }

    fn check_unconnected(&self) -> Result<(), Error> {
        if self.has_connection() || self.rendezvous.is_named() {
            return Err(Error::new(ErrorCode::Invalid, "the queue pair already has a connection"));
        }
        Ok(())
    }

    pub fn connect(&mut self, cx: &mut Context<P>, dial: Dial) -> Result<(), Error> {
        self.check_unconnected()?;
        self.connection = Some(Connection::connect(cx, &mut self.qp, dial)?);
        Ok(())
    }

    pub fn accept(
        &mut self,
        cx: &mut Context<P>,
        request: (RequestId, &Peer),
        private: PrivateData,
    ) -> Result<(), Error> {
        self.check_unconnected()?;
        self.connection = Some(Connection::accept(cx, &mut self.qp, request, private)?);
        Ok(())
    }

    pub fn ready(&mut self, cx: &mut Context<P>) {
        if let Some(connection) = &mut self.connection {
            connection.ready(cx);
        }
    }

    pub fn notice(&mut self, cx: &mut Context<P>, notice: Notice) {
        if let Some(connection) = &mut self.connection {
            connection.notice(cx, &mut self.qp, notice);
        }
    }

    /// Ends its connection, if it has one, after a drain unless the reason is `Abrupt`.
    pub fn disconnect(&mut self, cx: &mut Context<P>, reason: DisconnectReason) {
        match &mut self.connection {
            Some(connection) if reason == DisconnectReason::Abrupt => {
                connection.abort(cx, &mut self.qp)
            }
            Some(connection) => connection.drain(cx, &mut self.qp, reason),
            None if reason == DisconnectReason::Stopping => self.rendezvous.forget_peer(),
            None => {}
        }
    }

    /// Heads for the error state, which it has reached once it has no connection.
    pub fn close(&mut self, cx: &mut Context<P>) {
        self.rendezvous.forget_peer();
        match &mut self.connection {
            Some(connection) => connection.abort(cx, &mut self.qp),
            None => self.qp.flush(cx),
        }
    }

    /// The same for a fault.
    pub fn fail(&mut self, cx: &mut Context<P>, fault: &Fault) {
        match &mut self.connection {
            Some(connection) => connection.fail(cx, &mut self.qp, fault),
            None if self.rendezvous.is_named() => {
                self.break_off(cx, Error::new(ErrorCode::Broken, fault.to_string()))
            }
            None => self.qp.flush(cx),
        }
    }

    /// Moves to `Init`, `ReadyToReceive` or `ReadyToSend`.
    pub fn modify(
        &mut self,
        cx: &mut Context<P>,
        state: QpState,
        attributes: QpAttributes,
    ) -> Result<(), Error> {
        let invalid = |text: String| Err(Error::new(ErrorCode::Invalid, text));
        let from = self.qp.state;
        match (from, state) {
            (QpState::Init, QpState::ReadyToReceive) => {
                self.check_unconnected()?;
                if self.qp.config.domain.landing != Landing::Staged {
                    let text = "only the queue pairs of a staged domain connect by number";
                    return Err(Error::new(ErrorCode::Unsupported, text));
                }
                let peer = attributes.peer;
                if peer.qpn >= 1 << 24 || (peer.gid.is_zero() && peer.lid == 0) {
                    return invalid("the peer needs a 24-bit number, and a GID or a LID".into());
                }
                self.rendezvous.name(peer, cx.env.now);
                let met = self.rendezvous.meet(cx, &mut self.qp);
                self.connection = met.inspect_err(|_| self.rendezvous.forget_peer())?;
            }
            (QpState::ReadyToReceive, QpState::ReadyToSend) if self.rendezvous.is_named() => {}
            (QpState::Reset, QpState::Init) => {}
            _ if from == state => {}
            _ => return invalid(format!("a queue pair cannot move from {from:?} to {state:?}")),
        }
        (self.qp.state, self.qp.attributes) = (state, attributes);
        self.qp.follows_verbs = self.qp.config.domain.landing == Landing::Staged;
        Ok(())
    }

    /// Does all that can be done now.
    #[inline]
    pub fn drive(&mut self, cx: &mut Context<P>) {
        let mut wake = self.drive_connection(cx);
        if self.rendezvous.is_named()
            && !self.qp.path.as_ref().is_some_and(|path| path.is_open())
            && !self.awaits_transport()
        {
            wake = wake.into_iter().chain(self.drive_rendezvous(cx)).min();
        }
        if self.qp.queues.receives.srq.is_some() && !self.qp.queues.receives.claimed.is_empty() {
            wake = wake.into_iter().chain(self.watch_shared_receives(cx)).min();
        }
        if self.connection.is_none() && self.qp.state == QpState::Error {
            self.qp.flush(cx);
        }
        if let Some(at) = wake {
            let object = cx.object(self.qp.config.handle);
            self.alarm.set(cx.env, at, object);
        }
    }

    #[inline]
    fn drive_connection(&mut self, cx: &mut Context<P>) -> Option<Instant> {
        match self.connection.as_mut()?.drive(cx, &mut self.qp) {
            Step::Wait(at) => at,
            Step::Ended(ending) => {
                let connection = self.connection.take()?;
                match connection.by_number {
                    true => self.ended_by_number(cx, *ending, connection.active),
                    false => self.ended(cx, *ending),
                }
                None
            }
        }
    }

    fn ended(&mut self, cx: &mut Context<P>, ending: Ending) {
        self.qp.flush(cx);
        let qp = self.qp.config.handle;
        cx.client.channel.link.event(match ending {
            Ending::Refused(error, image) => {
                Event::Failed { qp, error, image: image.filter(|_| cx.client.plain) }
            }
            Ending::SetupFailed(error) => Event::Failed { qp, error, image: None },
            Ending::Asked => Event::Disconnected { qp, error: None },
            Ending::PeerLeft(error) => Event::Disconnected { qp, error },
            Ending::Broken(error) => Event::Disconnected { qp, error: Some(error) },
        });
    }

    /// An adapter never hears that its peer has left, so neither do the receives here.
    fn ended_by_number(&mut self, cx: &mut Context<P>, ending: Ending, we_called: bool) {
        match ending {
            _ if !self.rendezvous.is_named() => self.qp.flush(cx),
            // Waiting will not mend this, and a program that only receives would never hear of it.
            Ending::SetupFailed(error) if we_called => {
                self.break_off(cx, Error::new(ErrorCode::Broken, error.to_string()))
            }
            // The side that answers also loses its fabric when the caller has long gone.
            Ending::Refused(error, _) | Ending::SetupFailed(error) => {
                self.rendezvous.handshake_failed(cx.env.now, we_called, error.to_string())
            }
            Ending::PeerLeft(error) => {
                let text =
                    error.map_or("the peer's queue pair is gone".into(), |error| error.message);
                self.rendezvous.peer_left(Error::new(ErrorCode::Broken, text));
                self.qp.queues.receives.unclaim(&mut cx.client.srqs);
                if self.qp.queues.sends.requests.is_empty() {
                    cx.client
                        .channel
                        .link
                        .event(Event::Disconnected { qp: self.qp.config.handle, error: None });
                }
            }
            Ending::Asked => {
                self.rendezvous.forget_peer();
                self.ended(cx, Ending::Asked);
            }
            Ending::Broken(error) => self.break_off(cx, error),
        }
    }

    /// Moves a queue pair that connects by number, and has no connection, to the error state.
    fn break_off(&mut self, cx: &mut Context<P>, error: Error) {
        self.rendezvous.forget_peer();
        self.qp.queues.sends.blame_oldest(Status::RETRIES_EXCEEDED);
        self.ended(cx, Ending::Broken(error));
    }

    /// Looks after a queue pair that has named its peer and is not joined to it.
    #[cold]
    fn drive_rendezvous(&mut self, cx: &mut Context<P>) -> Option<Instant> {
        if self.connection.is_none() {
            match self.rendezvous.meet(cx, &mut self.qp) {
                // One that begins during an upgrade must be driven, to give its transport up.
                Ok(Some(connection)) if cx.is_held() => {
                    self.connection = Some(connection);
                    return Some(cx.env.now);
                }
                Ok(connection) => self.connection = connection,
                Err(error) => self.break_off(cx, error),
            }
        }
        if self.qp.state != QpState::ReadyToSend || self.qp.queues.sends.requests.is_empty() {
            return None;
        }
        match (self.rendezvous.patience(cx.env), &mut self.connection) {
            (Ok(until), _) => return Some(until),
            (Err(_), Some(connection)) if connection.is_stopping() => {}
            (Err(error), Some(connection)) => {
                connection.fail(
                    cx,
                    &mut self.qp,
                    &Fault::new(Stage::AwaitingPeer, Status::FLUSHED, error.message),
                );
                return Some(cx.env.now);
            }
            (Err(error), None) => {
                let (env, client) = (&mut *cx.env, &cx.client.identity);
                limited!(
                    env.log.failure,
                    env.now,
                    warn,
                    "client {} ({:?}): {error}",
                    client.id,
                    client.name
                );
                self.break_off(cx, error);
            }
        }
        None
    }

    /// A peer that stalls in mid-message keeps receives of a shared queue. Once others have waited
    /// for those as long as for a peer that is gone, it loses its connection.
    fn watch_shared_receives(&mut self, cx: &mut Context<P>) -> Option<Instant> {
        let reserved = self.qp.queues.receives.reserved().is_some();
        let path = self.qp.path.as_ref().filter(|path| !path.is_placing());
        let path = path.filter(|path| reserved || path.proxy_in().is_some())?;
        let connection = self
            .connection
            .as_mut()
            .filter(|connection| !connection.is_stopping() && !connection.is_paused())?;
        let (now, timeout) = (cx.env.now, cx.env.settings.peer_timeout);
        if now < path.traffic.moved_at + timeout {
            return Some(path.traffic.moved_at + timeout);
        }
        if !self.qp.queues.receives.holds_up_others(&cx.client.srqs) {
            return Some(now + timeout);
        }
        let detail = "it stalled while it held receives of a shared queue that others wait for";
        connection.fail(
            cx,
            &mut self.qp,
            &Fault::new(Stage::Receiving, Status::RETRIES_EXCEEDED, detail),
        );
        Some(now)
    }

    /// Whether proxy-in, still running, has a fragment in flight on a region.
    pub fn visits(&self, region: u32) -> bool {
        let inbound = self.qp.path.as_ref().and_then(|path| path.proxy_in());
        !self.is_stopping() && inbound.is_some_and(|inbound| inbound.visits(region))
    }

    /// Frees everything at once.
    pub fn destroy(mut self, cx: &mut Context<P>, reason: DisconnectReason) {
        self.rendezvous.reject_all(cx.env);
        if let Some(connection) = self.connection.take() {
            connection.destroy(cx, &mut self.qp, reason);
        }
        self.qp.flush(cx);
        cx.env.numbers.free(self.qp.number);
    }

    /// What keeps it from being saved.
    pub fn obstacle(&self, cx: &Context<P>) -> Option<Cause> {
        self.connection.as_ref()?.obstacle(cx, &self.qp)
    }

    /// See [`Connection::insist`].
    pub fn insist(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.insist();
        }
    }

    pub fn save(&self, cx: &Context<P>) -> saved_state::Reliable {
        let (rendezvous, held_requests) = self.rendezvous.save(cx.env.now);
        let connection =
            self.connection.as_ref().and_then(|connection| connection.save(cx, &self.qp));
        saved_state::Reliable { qp: self.qp.save(), connection, rendezvous, held_requests }
    }

    pub fn restore(
        cx: &mut Context<P>,
        handle: u32,
        domains: &Domains,
        saved: saved_state::Reliable,
    ) -> Result<Self, Error> {
        let mut qp = QueuePair::restore(cx, handle, domains.get(saved.qp.domain)?, saved.qp)?;
        cx.env.numbers.reassign(qp.number, cx.object(handle));
        let connection = saved.connection.map(|saved| Connection::restore(cx, &mut qp, saved));
        let rendezvous = Rendezvous::restore(cx.env.now, saved.rendezvous, saved.held_requests)?;
        Ok(Self { connection, rendezvous, ..Self::new(qp) })
    }

    pub fn status(&self, env: &Env<P>, now: Instant, client: u64) -> Option<ConnectionStatus> {
        let (connection, path) = (self.connection.as_ref()?, self.qp.path.as_ref()?);
        let name = |rings: bool| if rings { "rings" } else { "direct" };
        let (traffic, unaided) = (&path.traffic, path.unaided_bytes(env, &self.qp.config));
        let streams: Vec<_> = path
            .transport
            .qps
            .iter()
            .flatten()
            .filter_map(|qp| env.fabric.stream_status(qp.id))
            .collect();
        // A handshake is work too.
        let has_work =
            !self.qp.queues.sends.requests.is_empty() || path.backlog() > 0 || !path.is_open();
        let idle = now.saturating_duration_since(traffic.moved_at);
        let stalled = has_work && idle >= STALLED;
        let stream_stall = streams.iter().find_map(|stream| stream.stall);
        let last_stall = traffic.last_stall.map(|stall| stall.reason());
        let principal = connection.peer_principal.as_ref();
        Some(ConnectionStatus {
            client,
            qp: self.qp.config.handle,
            number: self.qp.number,
            peer: path.peer.clone(),
            peer_user: principal.map(|peer| {
                if peer.user.is_empty() { peer.uid.to_string() } else { peer.user.clone() }
            }),
            peer_tenant: principal.map(|peer| peer.tenant.clone()),
            dialect: connection.dialect.name().into(),
            state: connection.state_name().into(),
            path_out: path.routes().map_or("", |routes| name(routes.route.ring.is_some())).into(),
            path_in: path
                .routes()
                .map_or("", |_| name(self.qp.config.domain.landing == Landing::Staged))
                .into(),
            bytes_in: traffic.bytes_in + unaided.0,
            bytes_out: traffic.bytes_out + unaided.1,
            stalls: traffic.stalls,
            stall_reason: connection
                .is_paused()
                .then_some("an upgrade, here or at the peer")
                .or(stream_stall)
                .or(stalled.then(|| path.why_stalled()))
                .or(last_stall)
                .unwrap_or("")
                .into(),
            stalled_ms: if stalled { idle.as_millis() as u64 } else { 0 },
            rtt_us: streams.iter().map(|stream| stream.rtt_us).max(),
            retransmissions: streams
                .iter()
                .map(|stream| stream.retransmissions)
                .reduce(u32::saturating_add),
        })
    }
}
