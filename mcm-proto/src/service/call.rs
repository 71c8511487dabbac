//! SCM: one connection's socket, the attempts to get one, and messages out of its bytes.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::context::Context;
use super::counters::Count;
use super::fault::Fault;
use super::outgoing::Outgoing;
use super::state::State;
use crate::dialect::scm::{self, ATTEMPTS, Frame, Read};
use crate::{
    Cause, DisconnectReason, Gid, LinkLayer, Malformed, Op, Phase, PortId, Route, StreamAction,
    StreamId,
};

/// The pause after the first attempt. It doubles, which gives a listener that is late 150 ms.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// What ended an attempt, where another may follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    Refused,
    TimedOut,
    Reset,
    /// The peer closed, or its version is unknown: it may be an old one.
    NotUnderstood,
}

/// What has happened on the socket, as it bears on the connection.
#[derive(Debug)]
pub(super) enum Progress {
    None,
    /// The reply has begun to arrive.
    Begun,
    /// A REQ, a REP or a reject, and its sender's connection service.
    Message(Box<Frame>, Route),
    /// The RTU, and perhaps a DISC behind it.
    Ready(Option<DisconnectReason>),
    Leaving(DisconnectReason),
    Setback(Setback, Cause),
    Failed(Fault),
}

/// An SCM connection's socket.
#[derive(Debug)]
pub(super) struct Call {
    pub stream: Option<StreamId>,
    peer: SocketAddr,
    /// Our end, once the socket is connected.
    pub local: Option<SocketAddr>,
    /// What has arrived of the message that is due.
    pub inbox: Vec<u8>,
    /// Whether we send the longer header.
    pub padded: bool,
    /// Of the REQ's private data, on the passive side.
    pub fingerprint: u64,
    attempts: u32,
}

impl Call {
    pub fn new(stream: Option<StreamId>, peer: SocketAddr) -> Self {
        Self {
            stream,
            peer,
            local: None,
            inbox: Vec::new(),
            padded: false,
            fingerprint: 0,
            attempts: 0,
        }
    }

    /// Makes the next attempt.
    pub fn dial(&mut self, cx: &mut Context, port: PortId) {
        let stream = StreamId(cx.next_id());
        (self.stream, self.attempts) = (Some(stream), self.attempts + 1);
        // On `tcp` the peer takes the socket's source for our daemon's address.
        let (own, to) = (cx.settings.listen.ip(), self.peer);
        let usable = own.is_ipv4() == to.is_ipv4() && (to.ip().is_loopback() || !own.is_loopback());
        let from =
            (cx.ports.is(port, LinkLayer::Tcp) && usable && !own.is_unspecified()).then_some(own);
        cx.stream(StreamAction::Connect { stream, from, to });
    }

    /// Notes our end of the socket, and names it in our messages.
    pub fn connected(
        &mut self,
        cx: &Context,
        port: PortId,
        outgoing: &mut Outgoing,
        local: SocketAddr,
    ) {
        let tcp = cx.ports.get(port).filter(|port| port.link_layer == LinkLayer::Tcp);
        scm::address(&mut outgoing.draft, local, tcp.map_or(0, |port| port.mcm_qpn));
        self.local = Some(local);
    }

    pub fn send(&self, cx: &mut Context, outgoing: &Outgoing, op: Op) {
        if let Some(stream) = self.stream {
            let bytes = scm::encode(&outgoing.draft, op, self.padded, outgoing.extension.reason);
            cx.stream(StreamAction::Send { stream, bytes: bytes.to_vec() });
        }
    }

    /// Closes the socket, if there is one.
    pub fn hang_up(&mut self, cx: &mut Context) {
        if let Some(stream) = self.stream.take() {
            cx.stream(StreamAction::Close { stream });
        }
    }

    /// An attempt to reach the peer of this `name` has failed. Returns the pause before the next.
    pub fn retry(
        &mut self,
        cx: &mut Context,
        now: Instant,
        (name, phase): (&str, Phase),
        setback: Setback,
        cause: Cause,
    ) -> Result<Duration, Fault> {
        let (attempts, pad) = (self.attempts, setback == Setback::NotUnderstood);
        if attempts >= ATTEMPTS || (pad && self.padded) {
            return Err(match setback {
                Setback::Refused => Fault::Refused(cause, attempts),
                Setback::TimedOut => Fault::TcpTimeout(cause, attempts),
                Setback::Reset | Setback::NotUnderstood => Fault::Broken(cause),
            });
        }
        self.padded |= pad;
        self.inbox.clear();
        self.hang_up(cx);
        cx.counters.add(Count::Retries);
        let how = if pad { " in the size of SCM version 7" } else { "" };
        let next = format_args!("trying again{how}, attempts left: {}", ATTEMPTS - attempts);
        cx.note(now, format_args!("attempt to reach {name} ended while {phase}: {cause}; {next}"));
        Ok(cx.jittered(FIRST_PAUSE * (1 << (attempts - 1))))
    }

    /// Takes bytes that arrive while the connection is in `state`.
    pub fn read(&mut self, state: State, bytes: &[u8]) -> Progress {
        let first = self.inbox.is_empty();
        match state {
            State::Connected => return Progress::Leaving(scm::read_disc(bytes)),
            State::Replied => return Progress::Failed(Fault::OutOfTurn(bytes.len())),
            State::PeerLeaving | State::Dialing => return Progress::None,
            _ => self.inbox.extend_from_slice(bytes),
        }
        if state == State::AwaitingRtu {
            return match scm::read_rtu(&self.inbox) {
                Read::Partial(_) => Progress::None,
                Read::Bad(error) => Progress::Failed(Fault::Declined(error.to_string())),
                Read::Whole(0) => Progress::Ready(None),
                Read::Whole(surplus) => {
                    Progress::Ready(Some(scm::read_disc(&self.inbox[self.inbox.len() - surplus..])))
                }
            };
        }
        let active = state == State::AwaitingReply;
        match scm::read(&self.inbox) {
            Read::Partial(_) if active && first => Progress::Begun,
            Read::Partial(_) => Progress::None,
            Read::Whole(frame) => {
                // A REQ stays, since two more bytes may yet change its meaning.
                if active {
                    self.inbox = Vec::new();
                }
                let from = Route { gid: Gid::scoped(self.peer), ..frame.message.claimed };
                Progress::Message(Box::new(frame), from)
            }
            Read::Bad(error @ Malformed::Version(_)) if active => {
                Progress::Setback(Setback::NotUnderstood, error.to_string())
            }
            Read::Bad(error @ Malformed::Op(_)) if active => {
                self.inbox.clear();
                Progress::Failed(Fault::Declined(error.to_string()))
            }
            Read::Bad(error) => Progress::Failed(error.into()),
        }
    }

    /// The peer has closed the socket in good order.
    pub fn closed(&mut self, state: State) -> Progress {
        let short = match state {
            State::AwaitingRtu => scm::read_rtu(&self.inbox).missing(),
            State::AwaitingReply | State::AwaitingRequest => scm::read(&self.inbox).missing(),
            _ => None,
        };
        let cause = match short {
            Some(short) => format!("the peer closed the socket: {short}"),
            None => "the peer closed the socket".to_owned(),
        };
        self.lost(state, None, Some(Setback::NotUnderstood), cause)
    }

    /// The socket has failed. `phase` is given where it knows better what was being done.
    pub fn failed(
        &mut self,
        state: State,
        phase: Option<Phase>,
        kind: ErrorKind,
        cause: Cause,
    ) -> Progress {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        let setback = match kind {
            ErrorKind::ConnectionRefused => Some(Setback::Refused),
            ErrorKind::TimedOut => Some(Setback::TimedOut),
            ConnectionReset | ConnectionAborted | BrokenPipe => Some(Setback::Reset),
            _ => None,
        };
        self.lost(state, phase, setback, cause)
    }

    fn lost(
        &mut self,
        state: State,
        phase: Option<Phase>,
        setback: Option<Setback>,
        cause: Cause,
    ) -> Progress {
        self.stream = None;
        match (state, setback) {
            (State::Connected, _) => Progress::Leaving(DisconnectReason::Orderly),
            (State::PeerLeaving, _) => Progress::None,
            (State::Dialing | State::AwaitingReply, Some(setback)) => {
                Progress::Setback(setback, cause)
            }
            (State::Dialing, None) if phase != Some(Phase::OpeningSocket) => {
                Progress::Failed(Fault::CannotConnect(cause))
            }
            (State::AwaitingRtu, _) => Progress::Failed(Fault::Declined(cause)),
            _ => Progress::Failed(Fault::Broken(cause)),
        }
    }
}
