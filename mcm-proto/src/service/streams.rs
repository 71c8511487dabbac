//! SCM: a socket for each connection, the attempts to get one, and messages out of its bytes.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Service;
use super::counters::Count;
use super::fault::Fault;
use super::listeners::Listener;
use super::record::{Call, Carrier, Record, State};
use crate::dialect::Draft;
use crate::dialect::scm::{self, ATTEMPTS, Frame, Read};
use crate::{
    Action, Cause, Dialect, DisconnectReason, Gid, LinkLayer, Malformed, Op, Phase, Refusal, Route,
    StreamAction, StreamEvent, StreamId, Target,
};

/// The pause after the first attempt. It doubles, which gives a listener that is late 150 ms.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// What ended an attempt, where another may follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setback {
    Refused,
    TimedOut,
    Reset,
    /// The peer closed, or its version is unknown: it may be an old one.
    NotUnderstood,
}

impl Service {
    /// Takes news from SCM's sockets.
    pub fn handle_stream(&mut self, now: Instant, event: StreamEvent) {
        let stream = match event {
            StreamEvent::Listening { listener, result } => {
                let Some(listener) = self.listeners.on(listener) else { return };
                if let Err(error) = &result {
                    let service = listener.service;
                    self.note(
                        now,
                        format_args!("listening on scm service {service} failed: {error}"),
                    );
                }
                return self.bound(listener, result);
            }
            StreamEvent::Accepted { listener, stream, local, peer } => {
                return match self.listeners.on(listener) {
                    Some(listener) => self.accepted(now, listener, stream, local, peer),
                    None => self.actions.push_back(Action::Stream(StreamAction::Close { stream })),
                };
            }
            StreamEvent::Connected { stream, .. }
            | StreamEvent::Data { stream, .. }
            | StreamEvent::Closed { stream }
            | StreamEvent::Failed { stream, .. } => stream,
        };
        self.update(now, self.table.by_stream.get(&stream).copied(), |this, record| match event {
            StreamEvent::Connected { local, .. } => this.dialed(now, record, local),
            StreamEvent::Data { bytes, .. } => this.arrived(now, record, &bytes),
            StreamEvent::Failed { phase, kind, cause, .. } => {
                this.cut_off(now, record, phase, Some(kind), cause);
            }
            _ => {
                let cause = closed_cause(record);
                this.cut_off(now, record, None, None, cause);
            }
        });
    }

    pub(super) fn start_call(&mut self, now: Instant, record: &mut Record, target: Target) {
        let cause = match (target, scm::tcp_port(record.service)) {
            (Target::Raw(_), _) => "SCM needs the peer's IP address, not a raw address",
            (_, None) => "that service would be TCP port 0",
            (Target::Ip(mut peer), Some(port)) => {
                peer.set_port(port);
                record.carrier = Carrier::Stream(Call::new(None, peer));
                return self.dial(now, record);
            }
        };
        self.report(now, record, Phase::Resolving, Fault::Broken(cause.to_owned()), None);
    }

    fn dial(&mut self, now: Instant, record: &mut Record) {
        let stream = StreamId(self.next_id());
        record.sends += 1;
        record.enter(State::Dialing, Some(now + self.settings.step_timeout));
        let on_tcp = self.port(record.port).is_some_and(|port| port.link_layer == LinkLayer::Tcp);
        let Some(call) = record.call() else { return };
        call.stream = Some(stream);
        // On `tcp` the peer takes the socket's source for our daemon's address.
        let (own, to) = (self.settings.listen.ip(), call.peer);
        let usable = own.is_ipv4() == to.is_ipv4() && (to.ip().is_loopback() || !own.is_loopback());
        let from = (on_tcp && usable && !own.is_unspecified()).then_some(own);
        self.actions.push_back(Action::Stream(StreamAction::Connect { stream, from, to }));
    }

    /// Either the pause before an attempt is over, or the attempt has taken too long.
    pub(super) fn dial_expired(&mut self, now: Instant, record: &mut Record) {
        if record.stream().is_none() {
            return self.dial(now, record);
        }
        let cause = format!("no answer within {:.1?}", self.settings.step_timeout);
        self.set_back(now, record, Setback::TimedOut, cause);
    }

    fn dialed(&mut self, now: Instant, record: &mut Record, local: SocketAddr) {
        if record.state == State::Dialing {
            self.name_our_end(record, local);
            let timer = record.deadline.is_none().then(|| now + self.settings.answer_timeout);
            record.enter(State::AwaitingReply, timer);
            self.send(record, Op::Req);
        }
    }

    fn name_our_end(&self, record: &mut Record, local: SocketAddr) {
        let tcp = self.port(record.port).filter(|port| port.link_layer == LinkLayer::Tcp);
        scm::address(&mut record.draft, local, tcp.map_or(0, |port| port.mcm_qpn));
        if let Some(call) = record.call() {
            call.local = Some(local);
        }
    }

    /// An attempt has failed: makes another, or ends the call.
    fn set_back(&mut self, now: Instant, record: &mut Record, setback: Setback, cause: Cause) {
        let (phase, attempts) = (record.phase(), record.sends);
        let Some(call) = record.call() else { return };
        let pad = setback == Setback::NotUnderstood;
        if attempts >= ATTEMPTS || (pad && call.padded) {
            let fault = match setback {
                Setback::Refused => Fault::Refused(cause, attempts),
                Setback::TimedOut => Fault::TcpTimeout(cause, attempts),
                Setback::Reset | Setback::NotUnderstood => Fault::Broken(cause),
            };
            return self.fail(now, record, fault);
        }
        call.padded |= pad;
        call.inbox.clear();
        self.hang_up(record);
        self.counters.add(Count::Retries);
        let (peer, left) = (&record.name, ATTEMPTS - attempts);
        let how = if pad { " in the size of SCM version 7" } else { "" };
        let next = format_args!("trying again{how}, attempts left: {left}");
        self.note(
            now,
            format_args!("attempt to reach {peer} ended while {phase}: {cause}; {next}"),
        );
        let pause = self.jittered(FIRST_PAUSE * (1 << (attempts - 1)));
        record.enter(State::Dialing, Some(now + pause));
    }

    /// Closes the record's socket, if it has one.
    pub(super) fn hang_up(&mut self, record: &mut Record) {
        if let Some(stream) = record.call().and_then(|call| call.stream.take()) {
            self.actions.push_back(Action::Stream(StreamAction::Close { stream }));
        }
    }

    fn accepted(
        &mut self,
        now: Instant,
        Listener { owner, space, service, .. }: Listener,
        stream: StreamId,
        local: SocketAddr,
        peer: SocketAddr,
    ) {
        // The oldest silent socket makes way, so that silent ones cannot keep others out.
        if self.table.strangers.len() >= self.settings.max_half_open.div_ceil(4) {
            self.update(now, self.table.strangers.first().copied(), |this, oldest| {
                let cause = "too many sockets have yet to send a request, and this is the oldest";
                this.fail(now, oldest, Fault::Broken(cause.to_owned()));
            });
        }
        let draft = Draft::new(Dialect::Scm, 0);
        let mut record = Record::new(self.next_id(), space.port, Dialect::Scm, service, draft);
        record.carrier = Carrier::Stream(Call::new(Some(stream), peer));
        record.listener = Some(owner);
        record.name = format!("{peer} on scm service {service}");
        record.enter(State::AwaitingRequest, Some(now + self.settings.step_timeout));
        self.name_our_end(&mut record, local);
        self.keep(record);
    }

    fn arrived(&mut self, now: Instant, record: &mut Record, bytes: &[u8]) {
        let state = record.state;
        let Some(call) = record.call() else { return };
        let first = call.inbox.is_empty();
        match state {
            State::Connected => return self.peer_leaves(now, record, scm::read_disc(bytes)),
            State::Replied => return self.fail(now, record, spoke_out_of_turn(bytes.len())),
            State::PeerLeaving | State::Dialing => return,
            _ => call.inbox.extend_from_slice(bytes),
        }
        if state == State::AwaitingRtu {
            return match scm::read_rtu(&call.inbox) {
                Read::Partial(_) => {}
                Read::Bad(error) => self.fail(now, record, Fault::Declined(error.to_string())),
                Read::Whole(surplus) => {
                    let reason = scm::read_disc(&call.inbox[call.inbox.len() - surplus..]);
                    self.establish(record, None);
                    if surplus > 0 {
                        self.peer_leaves(now, record, reason);
                    }
                }
            };
        }
        let active = state == State::AwaitingReply;
        match scm::read(&call.inbox) {
            Read::Partial(_) if active && first => {
                record.timer = Some(now + self.settings.step_timeout);
            }
            Read::Partial(_) => {}
            Read::Whole(frame) => {
                let from = Route { gid: Gid::scoped(call.peer), ..frame.message.claimed };
                match active {
                    true => self.read_reply(now, record, &frame, from),
                    false => self.read_request(now, record, &frame, from),
                }
            }
            Read::Bad(error @ Malformed::Version(_)) if active => {
                self.set_back(now, record, Setback::NotUnderstood, error.to_string());
            }
            Read::Bad(error @ Malformed::Op(_)) if active => {
                call.inbox.clear();
                self.fail(now, record, Fault::Declined(error.to_string()));
            }
            Read::Bad(error) => self.fail(now, record, error.into()),
        }
    }

    fn read_reply(&mut self, now: Instant, record: &mut Record, frame: &Frame, from: Route) {
        if let Some(call) = record.call() {
            call.inbox = Vec::new();
        }
        match frame.message.op {
            Op::Rep if frame.surplus > 0 => {
                self.fail(now, record, spoke_out_of_turn(frame.surplus))
            }
            Op::Rep | Op::RejUser | Op::RejCm => self.receive(now, record, &frame.message, from),
            op => {
                self.counters.add(Count::Unexpected);
                self.fail(now, record, Fault::Declined(format!("got {op}, expected REP")));
            }
        }
    }

    fn read_request(&mut self, now: Instant, record: &mut Record, frame: &Frame, from: Route) {
        let m = &frame.message;
        if m.op != Op::Req {
            self.counters.add(Count::Unexpected);
            let fault = Fault::Declined(format!("got {}, expected REQ", m.op));
            self.report(now, record, Phase::ReadingRequest, fault, None);
            return self.close(now, record, State::Gone);
        }
        if frame.surplus > 0 {
            return self.fail_quietly(now, record, spoke_out_of_turn(frame.surplus));
        }
        if record.state == State::Requested {
            // Two late bytes show that the REQ was padded, and its data therefore misread.
            if record.fingerprint == m.data_fingerprint() {
                return;
            }
            self.withdraw(record);
            record.id = self.next_id();
        }
        record.fingerprint = m.data_fingerprint();
        scm::answer(&mut record.draft, m);
        if let Some(call) = record.call() {
            call.padded = frame.old;
        }
        let why = match (record.listener.and_then(|owner| self.listeners.of(owner)), &m.offer) {
            (None, _) => "the listener has closed",
            (_, Err(why)) => why,
            _ if let Some(why) = self.saturation() => why,
            (Some(listener), _) if !self.has_room(&listener) => "the listener's backlog is full",
            (Some(_), Ok(offer)) => {
                let peer = Self::peer(record, m, offer, from);
                return self.requested(now, record, peer);
            }
        };
        self.note(now, format_args!("refused the request of {}: {why}", record.name));
        self.reject(now, record, &Refusal::Provider);
    }

    /// The socket is gone: through an error of this `kind`, or else by an orderly close.
    fn cut_off(
        &mut self,
        now: Instant,
        record: &mut Record,
        phase: Option<Phase>,
        kind: Option<ErrorKind>,
        cause: Cause,
    ) {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        if let Some(call) = record.call() {
            call.stream = None;
        }
        let setback = match kind {
            None => Some(Setback::NotUnderstood),
            Some(ErrorKind::ConnectionRefused) => Some(Setback::Refused),
            Some(ErrorKind::TimedOut) => Some(Setback::TimedOut),
            Some(ConnectionReset | ConnectionAborted | BrokenPipe) => Some(Setback::Reset),
            Some(_) => None,
        };
        let fault = match (record.state, setback) {
            (State::Connected, _) => {
                return self.peer_leaves(now, record, DisconnectReason::Orderly);
            }
            (State::PeerLeaving, _) => return,
            (State::Dialing | State::AwaitingReply, Some(setback)) => {
                return self.set_back(now, record, setback, cause);
            }
            (State::Dialing, None) if phase != Some(Phase::OpeningSocket) => {
                Fault::CannotConnect(cause)
            }
            (State::AwaitingRtu, _) => Fault::Declined(cause),
            _ => Fault::Broken(cause),
        };
        self.report(now, record, phase.unwrap_or(record.phase()), fault, None);
        self.close(now, record, State::Gone);
    }
}

fn spoke_out_of_turn(bytes: usize) -> Fault {
    Fault::Broken(format!("the peer sent {bytes} bytes out of turn"))
}

/// Says that the peer closed the socket, and how far it had got.
fn closed_cause(record: &mut Record) -> Cause {
    let state = record.state;
    let short = record.call().and_then(|call| match state {
        State::AwaitingRtu => scm::read_rtu(&call.inbox).missing(),
        State::AwaitingReply | State::AwaitingRequest => scm::read(&call.inbox).missing(),
        _ => None,
    });
    match short {
        Some(short) => format!("the peer closed the socket: {short}"),
        None => "the peer closed the socket".to_owned(),
    }
}
