//! Where a connection stands.

use crate::Op;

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
