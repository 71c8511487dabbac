//! What can go wrong between two peers.

use crate::ErrorKind;

/// The result of a call to this module.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, of the layers below or of this one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// From the library or the daemon, with their cause. Also bad arguments and timeouts.
    #[error(transparent)]
    Client(#[from] crate::Error),
    /// This side has closed the connection, or the listener.
    #[error("it has been closed")]
    Closed,
    /// The peer has closed the connection in order.
    #[error("the peer has closed the connection")]
    PeerClosed,
    /// The connection ended, and the peer had not closed it.
    #[error("the peer went away without closing the connection")]
    PeerVanished,
    /// The message is not there any more: its sender took it back, or another thread has it.
    #[error("the message was withdrawn")]
    Withdrawn,
    /// The peer will not take this message, or this connection, for the reason that it gave.
    #[error("the peer refused: {0:?}")]
    Refused(String),
    /// The peer is not the user who was asked for.
    #[error("the peer is {found}, not {wanted}: choose another peer user, or any")]
    WrongUser {
        /// Who it is, in words.
        found: String,
        /// Who it should be.
        wanted: String,
    },
    /// The peer sent what this module never does.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
}

impl Error {
    pub(super) fn of_kind(kind: ErrorKind, message: impl Into<String>) -> Self {
        crate::Error::new(kind, message.into()).into()
    }

    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::of_kind(ErrorKind::Invalid, message)
    }

    pub(super) fn resources(doing: &str, cause: impl std::fmt::Display) -> Self {
        Self::of_kind(ErrorKind::NoResources, format!("cannot {doing}: {cause}"))
    }
}
