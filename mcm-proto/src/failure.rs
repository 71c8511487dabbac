//! The one table of connection errors, for all dialects.

use std::fmt;

use crate::PrivateData;

/// What a handshake was doing when it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Phase {
    Resolving,
    OpeningSocket,
    QueryingPort,
    Connecting,
    SendingRequest,
    AwaitingReply,
    ReadingReply,
    ReadingPrivateData,
    MovingToRtr,
    MovingToRts,
    SendingRtu,
    Listening,
    Accepting,
    ReadingRequest,
    SendingReply,
    AwaitingRtu,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Resolving => "asking for its daemon",
            Self::OpeningSocket => "opening the socket",
            Self::QueryingPort => "querying the local port",
            Self::Connecting => "connecting",
            Self::SendingRequest => "sending the request",
            Self::AwaitingReply => "awaiting the reply",
            Self::ReadingReply => "reading the reply",
            Self::ReadingPrivateData => "reading private data",
            Self::MovingToRtr => "moving to RTR",
            Self::MovingToRts => "moving to RTS",
            Self::SendingRtu => "sending the RTU",
            Self::Listening => "listening",
            Self::Accepting => "accepting",
            Self::ReadingRequest => "reading the request",
            Self::SendingReply => "sending the reply",
            Self::AwaitingRtu => "awaiting the RTU",
        })
    }
}

/// How a failed handshake ended. The values are DAT's connection event numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The peer's consumer said no.
    PeerRejected = 0x4002,
    /// The peer's provider said no, or nothing listens.
    NonPeerRejected = 0x4003,
    /// One of the two sides failed.
    Broken = 0x4006,
    /// Time ran out.
    TimedOut = 0x4007,
    /// The peer cannot be reached.
    Unreachable = 0x4008,
}

/// Why a handshake failed, in words.
pub type Cause = String;

/// A failed handshake.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("connection with {peer} failed while {phase}: {cause}")]
pub struct ConnectError {
    /// The kind of ending.
    pub outcome: Outcome,
    /// What was being done.
    pub phase: Phase,
    /// With whom.
    pub peer: String,
    /// What went wrong.
    pub cause: Cause,
    /// The data of a consumer's reject.
    pub private: PrivateData,
}
