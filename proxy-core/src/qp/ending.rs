//! Ending a connection: drain, tell the peer, stop the fabric, flush, tell the client.

use std::time::{Duration, Instant};

use mcm_proto::{Command, ConnectError, Kind, Outcome, Phase, PrivateData};
use mix_proto::model::{Error, ErrorCode, Event, Status};

use super::{Connection, Handshake, Qp, Stage};
use crate::context::{Cx, World, limited};
use crate::traffic::Fault;
use crate::{Fabric, Link, Memory};

/// How long our requests get once the peer has said that it is leaving.
const LAST_ACKNOWLEDGEMENTS: Duration = Duration::from_millis(500);
/// An original peer sends its DREQ without draining, so entries may still be on their way.
const STRAGGLERS: Duration = Duration::from_millis(50);

impl<M: Memory> Qp<M> {
    /// The client's wish to end the connection.
    pub fn disconnect<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, abrupt: bool) {
        let Some(connection) = &mut self.connection else { return };
        match connection.stage {
            _ if abrupt => self.stop(cx, None),
            Stage::Connected => self.drain(cx, false),
            Stage::Completing if connection.active => connection.leave_when_open = true,
            Stage::Connecting | Stage::Replied | Stage::Completing => self.stop(cx, None),
            Stage::Draining { .. } | Stage::Leaving(_) | Stage::Stopping(_) => {}
        }
    }

    /// Ends the connection, if there is one, and flushes what is posted from now on.
    pub fn close<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) {
        self.ended = true;
        self.stop(cx, None);
    }

    pub(super) fn drain<W: World>(&mut self, cx: &mut Cx<W>, asked: bool) {
        if let Some(connection) = &mut self.connection {
            let progress = connection.traffic.progress;
            connection.stage = Stage::Draining { asked, progress, since: cx.env.now };
        }
    }

    /// Logs a fault, and keeps it as the cause of the end.
    pub(super) fn report<W: World>(&mut self, cx: &mut Cx<W>, fault: &Fault) {
        let client = &cx.client.identity;
        let Some(connection) = self.connection.as_deref_mut().filter(|c| c.error.is_none()) else {
            return;
        };
        let route = connection.paths.map(|paths| paths.route);
        let outbound = route.map(|route| self.out.describe(&route)).unwrap_or_default();
        let inbound = connection.inbound.engine.as_ref().map(|engine| engine.describe());
        let posted: u32 = connection.wires.iter().flatten().map(|wire| wire.outstanding()).sum();
        let text = format!("the connection with {} failed in {fault}", connection.name);
        limited!(
            cx.env,
            failure,
            error,
            "client {} ({:?}): {text}; vendor error {:#x}; {posted} fabric requests outstanding; {outbound}; {}",
            client.id,
            client.name,
            fault.vendor_error,
            inbound.as_deref().unwrap_or("no proxy-in")
        );
        connection.error = Some(Error::new(ErrorCode::Broken, text));
    }

    /// Ends the connection, if there is one, for a fault.
    pub fn fail<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, fault: &Fault) {
        // A flushed request means only that the peer is leaving.
        if fault.status != Status::FLUSHED {
            self.report(cx, fault);
        }
        self.close(cx);
    }

    /// Fails a handshake from our side.
    pub(super) fn abandon<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        phase: Phase,
        cause: String,
    ) {
        let Some(connection) = &self.connection else { return };
        let (outcome, peer, private) =
            (Outcome::Broken, connection.name.clone(), PrivateData::new());
        let error = ConnectError { outcome, phase, peer, cause, private };
        limited!(cx.env, failure, warn, "{error}");
        self.stop(cx, Some(Box::new((error, None))));
    }

    pub(super) fn stop<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        handshake: Option<Handshake>,
    ) {
        let running =
            |connection: &&mut Connection<M>| !matches!(connection.stage, Stage::Stopping(_));
        let Some(connection) = self.connection.as_deref_mut().filter(running) else { return };
        connection.stage = Stage::Stopping(handshake);
        cx.env.release(connection.owner);
        for wire in connection.wires.iter().flatten().filter(|wire| !wire.stopped) {
            cx.env.fabric.stop_qp(wire.id);
        }
        if let Some(engine) = &mut connection.inbound.engine {
            engine.refuse(cx);
        }
        self.out.leave_staging(cx);
    }

    /// Takes a connection that is not simply up one step further towards its end.
    pub(super) fn wind_down<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) {
        let Some(connection) = self.connection.as_deref() else { return };
        let now = cx.env.now;
        let wake = match (&connection.stage, connection.lost.clone()) {
            (Stage::Stopping(_), _) => None,
            (Stage::Leaving(_) | Stage::Draining { asked: true, .. }, Some(_))
                if self.is_placed() =>
            {
                self.stop(cx, None);
                None
            }
            (_, Some((until, fault))) if until <= now => {
                self.give_up(cx, fault);
                None
            }
            (_, Some((until, _))) => Some(until),
            (Stage::Draining { .. }, None) => self.keep_draining(cx),
            (&Stage::Leaving(until), None) => self.keep_leaving(cx, until),
            _ => None,
        };
        match wake {
            Some(at) => self.alarm.set(cx.env, at, cx.client.slot, self.handle),
            None => self.finish(cx),
        }
    }

    /// Whether proxy-in has no copy running.
    fn is_placed(&self) -> bool {
        let engine = self.connection.as_ref().and_then(|c| c.inbound.engine.as_ref());
        engine.is_none_or(|engine| !engine.is_copying())
    }

    /// The fabric has lost the peer, and the peer has not said why.
    fn give_up<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, fault: Fault) {
        match self.connection.as_deref() {
            Some(Connection { open: true, .. }) => {
                self.report(cx, &fault);
                self.out.fail_undelivered(&Fault { status: Status::RETRIES_EXCEEDED, ..fault });
                self.stop(cx, None);
            }
            Some(Connection { active: true, .. }) => {
                self.abandon(cx, Phase::SendingRtu, fault.detail)
            }
            _ => self.abandon(cx, Phase::AwaitingRtu, fault.detail),
        }
    }

    /// Returns when to look again, unless the connection is stopping.
    fn keep_draining<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) -> Option<Instant> {
        let connection = self.connection.as_deref_mut()?;
        let Stage::Draining { asked, progress, since } = &mut connection.stage else { return None };
        let (now, patience) = (cx.env.now, cx.env.settings.drain_timeout);
        if std::mem::replace(progress, connection.traffic.progress) != *progress {
            *since = now;
        }
        let backlog = connection.inbound.backlog();
        let engine = connection.inbound.engine.as_deref_mut();
        if !*asked {
            if !self.out.is_drained() && now < *since + patience {
                return Some(*since + patience);
            }
            engine.into_iter().for_each(|engine| engine.refuse(cx));
            connection.stage = Stage::Leaving(now + patience);
            cx.env.command(Command::Disconnect {
                owner: connection.owner,
                reason: Default::default(),
            });
            return self.keep_leaving(cx, now + patience);
        }
        let foreign = connection.paths.is_some_and(|paths| !paths.route.extended);
        let wait = match engine {
            Some(engine) if backlog > 0 || !engine.has_answered() => patience,
            _ if !self.out.is_drained() => patience.min(LAST_ACKNOWLEDGEMENTS),
            _ if foreign && connection.dialect == mcm_proto::Dialect::Mcm => STRAGGLERS,
            _ => Duration::ZERO,
        };
        if now < *since + wait {
            return Some(*since + wait);
        }
        self.stop(cx, None);
        None
    }

    fn keep_leaving<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        until: Instant,
    ) -> Option<Instant> {
        let connection = self.connection.as_deref()?;
        if until <= cx.env.now {
            self.stop(cx, None);
            return None;
        }
        // Plain clients spin until their receives are flushed, so that does not wait for the DREP.
        if connection.inbound.engine.as_ref().is_some_and(|engine| engine.is_idle()) {
            self.receives.flush(cx);
        }
        Some(until)
    }

    /// Completes the end of a stopping connection, once nothing uses the client's memory.
    fn finish<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) {
        let Some(connection) = self.connection.as_deref_mut() else { return };
        let stopped = connection.wires.iter().flatten().all(|wire| wire.stopped);
        if !matches!(connection.stage, Stage::Stopping(_)) || !stopped {
            return;
        }
        self.out.settle(cx, &mut connection.traffic);
        if self.out.is_copying() || !self.is_placed() {
            return;
        }
        let Some(connection) = self.let_go(cx) else { return };
        if self.home.kind == Kind::Host && connection.open {
            // The peer has been told that these arrived.
            while !self.receives.taken.is_empty() {
                self.receives.complete_oldest(cx);
            }
        }
        self.ended = true;
        self.flush(cx);
        let qp = self.handle;
        cx.client.counters.connections_broken +=
            u64::from(connection.open && connection.error.is_some());
        tracing::info!("client {} is disconnected from {}", cx.client.identity.id, connection.name);
        cx.client.link.event(match connection.stage {
            Stage::Stopping(Some(handshake)) => {
                let (error, image) = *handshake;
                Event::Failed { qp, error, image: image.filter(|_| cx.client.plain) }
            }
            _ => Event::Disconnected { qp, error: connection.error },
        });
    }

    /// Frees the connection and all that it holds.
    fn let_go<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) -> Option<Box<Connection<M>>> {
        let (bytes_in, bytes_out) = self.unaided_bytes(cx.env);
        let mut connection = self.connection.take()?;
        cx.client.counters.bytes_in += bytes_in;
        cx.client.counters.bytes_out += bytes_out;
        cx.client.connections -= 1;
        cx.env.release(connection.owner);
        Self::dismantle(&mut connection, cx.env);
        if let Some(engine) = connection.inbound.engine.take() {
            engine.close(cx);
        }
        Some(connection)
    }

    pub(super) fn flush<W: World>(&mut self, cx: &mut Cx<W>) {
        self.out.flush(cx, self.home.fabric);
        self.receives.flush(cx);
    }

    /// Frees everything at once, for a client that is gone.
    pub fn destroy<W: World<Memory = M>>(mut self, cx: &mut Cx<W>) {
        self.let_go(cx);
        self.flush(cx);
    }
}
