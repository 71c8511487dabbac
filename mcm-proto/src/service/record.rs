//! All that is known about one handshake or connection.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::dialect::{Draft, scm};
use crate::{
    Dialect, Extension, Gid, Offer, Op, Owner, Phase, PortId, PrivateData, Purpose, Reach, Route,
    StreamId, Tenant,
};

/// Where a connection stands. The same states serve every dialect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Active: the peer's route is being looked up.
    Resolving,
    /// Active, SCM: the socket is connecting, or about to again.
    Dialing,
    /// Active: the REQ is out, or queued.
    AwaitingReply,
    /// Active: the owner has the REP.
    Replied,
    /// Passive, SCM: the socket is accepted.
    AwaitingRequest,
    /// Passive: the listener has the REQ.
    Requested,
    /// Passive: the REP is out.
    AwaitingRtu,
    Connected,
    /// The owner has the peer's DREQ, and drains.
    PeerLeaving,
    /// Our DREQ is out, or queued.
    AwaitingDrep,
    /// Passive, lingering: the handshake ended, and a repeated REQ gets this reject.
    Rejected(Op),
    /// Lingering: the connection ended.
    TimeWait,
    /// To be forgotten.
    Gone,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Resolving => "resolving",
            Self::Dialing => "connecting",
            Self::AwaitingReply => "awaiting the reply",
            Self::Replied => "replied",
            Self::AwaitingRequest => "awaiting the request",
            Self::Requested => "awaiting the consumer",
            Self::AwaitingRtu => "awaiting the RTU",
            Self::Connected => "connected",
            Self::PeerLeaving => "draining",
            Self::AwaitingDrep => "awaiting the DREP",
            Self::Rejected(_) => "rejected",
            Self::TimeWait => "time-wait",
            Self::Gone => "closed",
        }
    }

    /// The message that is resent until this state ends.
    pub fn outstanding(self) -> Option<Op> {
        match self {
            Self::AwaitingReply => Some(Op::Req),
            Self::AwaitingRtu => Some(Op::Rep),
            Self::AwaitingDrep => Some(Op::Dreq),
            _ => None,
        }
    }

    pub fn lingers(self) -> bool {
        matches!(self, Self::Rejected(_) | Self::TimeWait)
    }
}

/// A peer's connection service, reduced to what identifies it on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Host {
    Lid(u16, u32),
    Gid(Gid, u32),
}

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
    pub serial: Option<(u64, bool)>,
}

/// An SCM connection's socket.
#[derive(Debug)]
pub(super) struct Call {
    pub stream: Option<StreamId>,
    pub peer: SocketAddr,
    /// Our end, once the socket is connected.
    pub local: Option<SocketAddr>,
    /// What has arrived of the message that is due.
    pub inbox: Vec<u8>,
    /// Whether we send the longer header.
    pub padded: bool,
}

impl Call {
    pub fn new(stream: Option<StreamId>, peer: SocketAddr) -> Self {
        Self { stream, peer, local: None, inbox: Vec::new(), padded: false }
    }
}

/// How messages reach the peer.
#[derive(Debug)]
pub(super) enum Carrier {
    /// They do not: not yet, or no more.
    None,
    Datagram {
        key: Key,
        to: Route,
    },
    Stream(Call),
}

/// A REQ's or DREQ's place in the window towards its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Outside,
    Queued,
    /// It takes up a place until it is answered, or until then.
    Fresh(Instant),
}

#[derive(Debug)]
pub(super) struct Record {
    /// Also its `RequestId`, and the token of its address query.
    pub id: u64,
    pub port: PortId,
    pub dialect: Dialect,
    pub active: bool,
    pub state: State,
    /// Who is told of it.
    pub owner: Option<Owner>,
    /// Until it is accepted, the listener that it came to.
    pub listener: Option<Owner>,
    /// The listener's service number.
    pub service: u16,
    /// How logs and errors name the peer.
    pub name: String,
    /// The endpoint kind in the target's address.
    pub hint: u8,
    pub carrier: Carrier,
    pub draft: Draft,
    /// What goes beside `draft`.
    pub extension: Extension,
    /// Who may be sent its messages, and so whose are heeded.
    pub reach: Reach,
    /// Of the REQ, on the passive side.
    pub fingerprint: u64,
    /// Whether the peer is a daemon like this one.
    pub sibling: bool,
    /// Copies of the outstanding message that have left; for SCM, connects.
    pub sends: u32,
    /// DREQs that came before the RTU.
    pub early_dreqs: u32,
    pub pace: Pace,
    /// When the state's own wait ends.
    pub timer: Option<Instant>,
    /// When the owner's patience ends, and how long it was.
    pub deadline: Option<(Instant, Duration)>,
}

impl Record {
    pub fn new(id: u64, port: PortId, dialect: Dialect, service: u16, draft: Draft) -> Box<Self> {
        Box::new(Self {
            id,
            port,
            dialect,
            active: false,
            state: State::Gone,
            owner: None,
            listener: None,
            service,
            name: String::new(),
            hint: 0,
            carrier: Carrier::None,
            draft,
            extension: Extension::default(),
            reach: Reach::Bare,
            fingerprint: 0,
            sibling: false,
            sends: 0,
            early_dreqs: 0,
            pace: Pace::Outside,
            timer: None,
            deadline: None,
        })
    }

    /// Puts our offer into the outgoing message. See [`Draft::state`] for `keep_lid`.
    pub fn state(&mut self, offer: &Offer, keep_lid: bool) {
        self.draft.state(offer, keep_lid);
        self.set_private(&offer.private);
        if let Some(principal) = &offer.principal {
            (self.extension.uid, self.extension.user) = (principal.uid, principal.user.clone());
        }
    }

    pub fn set_private(&mut self, data: &PrivateData) {
        if self.extension.purpose == Purpose::Id {
            self.extension.private.clone_from(data);
            self.draft.set_private(&[]);
        } else {
            self.draft.set_private(data);
        }
    }

    /// Whether it joins queue pairs by number, and so has no listener.
    pub fn is_numbered(&self) -> bool {
        self.extension.purpose.number().is_some()
    }

    /// Moves to `state`, whose wait ends at `timer`.
    pub fn enter(&mut self, state: State, timer: Option<Instant>) {
        (self.state, self.timer, self.pace) = (state, timer, Pace::Outside);
    }

    /// When it next needs attention.
    pub fn wake(&self) -> Option<Instant> {
        let fresh = if let Pace::Fresh(until) = self.pace { Some(until) } else { None };
        [self.timer, self.deadline.map(|(at, _)| at), fresh].into_iter().flatten().min()
    }

    pub fn key(&self) -> Option<Key> {
        if let Carrier::Datagram { key, .. } = self.carrier { Some(key) } else { None }
    }

    pub fn call(&mut self) -> Option<&mut Call> {
        if let Carrier::Stream(call) = &mut self.carrier { Some(call) } else { None }
    }

    pub fn stream(&self) -> Option<StreamId> {
        if let Carrier::Stream(call) = &self.carrier { call.stream } else { None }
    }

    /// What the handshake is busy with.
    pub fn phase(&self) -> Phase {
        let inbox =
            if let Carrier::Stream(call) = &self.carrier { Some(&call.inbox) } else { None };
        match (self.state, inbox) {
            (State::Resolving, _) => Phase::Resolving,
            (State::AwaitingReply, Some(inbox)) => scm::phase(inbox, Phase::ReadingReply),
            (State::AwaitingReply, None) if self.sends == 0 => Phase::SendingRequest,
            (State::AwaitingReply, None) => Phase::AwaitingReply,
            (State::Replied, _) => Phase::SendingRtu,
            (State::AwaitingRequest, Some(inbox)) => scm::phase(inbox, Phase::ReadingRequest),
            (State::Requested, _) => Phase::Accepting,
            (State::AwaitingRtu, _) => Phase::AwaitingRtu,
            _ => Phase::Connecting,
        }
    }
}
