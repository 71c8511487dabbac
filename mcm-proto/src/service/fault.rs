//! The one table of what can end a handshake, how that reads, and which event it is.

use std::time::Duration;

use crate::{Cause, ConnectError, Malformed, Op, Outcome, Phase, PrivateData};

/// Why a handshake ends.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("the peer's program rejected the request")]
    UserReject(Box<PrivateData>),
    /// The words name both ends.
    #[error("the peer refused: nothing listens on that service, or it has no room ({0})")]
    ProviderReject(String),
    #[error("{0} (attempt {1} of {1})")]
    Refused(Cause, u32),
    #[error("{0}")]
    CannotConnect(Cause),
    /// An SCM peer sent something other than what the handshake calls for, or nothing.
    #[error("{0}")]
    Declined(Cause),
    #[error("no answer within {0:.1?}")]
    Deadline(Duration),
    #[error("{0} (attempt {1} of {1})")]
    TcpTimeout(Cause, u32),
    #[error("the local program did not answer within {0:.1?}")]
    LocalSilence(Duration),
    #[error("no answer after {0} tries")]
    NoReply(u32),
    #[error("{0}")]
    Unreachable(Cause),
    #[error("no answer after {0} tries")]
    NoRtu(u32),
    #[error("the peer gave up ({0})")]
    GaveUp(Op),
    #[error("the peer has begun another connection from the same port")]
    Superseded,
    #[error("the request was withdrawn before it was accepted")]
    Withdrawn,
    #[error("{0}")]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Broken(Cause),
    #[error("the peer sent {0} bytes out of turn")]
    OutOfTurn(usize),
    /// Another, with what is likely to lie behind it.
    #[error("{0}; {1}")]
    Explained(Box<Fault>, String),
}

impl Fault {
    pub fn into_error(self, phase: Phase, peer: String) -> ConnectError {
        let (outcome, cause) = (self.outcome(), self.to_string());
        let private = if let Self::UserReject(data) = self { *data } else { PrivateData::new() };
        ConnectError { outcome, phase, peer, cause, private }
    }

    fn outcome(&self) -> Outcome {
        match self {
            Self::UserReject(_) => Outcome::PeerRejected,
            Self::ProviderReject(_)
            | Self::Refused(..)
            | Self::CannotConnect(_)
            | Self::Declined(_) => Outcome::NonPeerRejected,
            Self::Deadline(_) | Self::TcpTimeout(..) | Self::LocalSilence(_) => Outcome::TimedOut,
            Self::NoReply(_) | Self::Unreachable(_) => Outcome::Unreachable,
            Self::NoRtu(_)
            | Self::GaveUp(_)
            | Self::Superseded
            | Self::Withdrawn
            | Self::Malformed(_)
            | Self::OutOfTurn(_)
            | Self::Broken(_) => Outcome::Broken,
            Self::Explained(fault, _) => fault.outcome(),
        }
    }
}
