//! The library's one error type.

use std::borrow::Cow;
use std::io;

use mix_proto::ConnectError;
use mix_proto::model::{self, ErrorCode, Status};

/// The result of a call to this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad argument, an unknown handle or the wrong state.
    Invalid,
    /// No such device, or its port is down.
    NoDevice,
    /// The service is taken.
    InUse,
    /// Something still uses the object.
    Busy,
    /// One of the daemon's limits is reached.
    Limit,
    /// The system is out of memory, locked memory, descriptors or threads.
    NoResources,
    /// This daemon, device, domain or peer cannot do that.
    Unsupported,
    /// The memory cannot be served: unmapped, a device's, or an unsealed descriptor.
    UnservableMemory,
    /// The daemon is draining or stopping.
    ShuttingDown,
    /// This user may not do that.
    Denied,
    /// The connection failed while in use.
    Broken,
    /// No daemon answers at the socket.
    NoDaemon,
    /// The daemon has died or dropped this client. Open a new one.
    DaemonGone,
    /// The client belongs to the parent of this forked process.
    Forked,
    /// A wait ran out of time.
    TimedOut,
    /// The send or receive queue holds as many requests as its depth.
    QueueFull,
    /// The message is longer than the daemon allows.
    TooLong,
    /// A handshake failed; see [`Error::connect_error`].
    Connect,
    /// The connection ended in order.
    Disconnected,
    /// A request completed with this status.
    Failed(Status),
}

/// A failure, with its cause and, where there is one, its remedy in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    connect: Option<Box<ConnectError>>,
    aborted: bool,
}

impl Error {
    /// Makes one. With a literal message it allocates nothing.
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), connect: None, aborted: false }
    }

    /// The kind, for programs.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The outcome, phase, peer and reject data of a failed handshake.
    pub fn connect_error(&self) -> Option<&ConnectError> {
        self.connect.as_deref()
    }

    /// Whether a `Broken` connection was ended abruptly by a peer that is still there, and not by a
    /// death or a lost link.
    pub fn is_abort(&self) -> bool {
        self.aborted
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn resources(doing: &str, cause: impl Into<io::Error>) -> Self {
        Self::new(ErrorKind::NoResources, format!("cannot {doing}: {}", cause.into()))
    }
}

pub(crate) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "nothing arrived before the timeout")
}

impl From<model::Error> for Error {
    fn from(error: model::Error) -> Self {
        let kind = match error.code {
            ErrorCode::NoDevice => ErrorKind::NoDevice,
            ErrorCode::InUse => ErrorKind::InUse,
            ErrorCode::Busy => ErrorKind::Busy,
            ErrorCode::Limit => ErrorKind::Limit,
            ErrorCode::NoResources => ErrorKind::NoResources,
            ErrorCode::Unsupported => ErrorKind::Unsupported,
            ErrorCode::UnservableMemory => ErrorKind::UnservableMemory,
            ErrorCode::ShuttingDown => ErrorKind::ShuttingDown,
            ErrorCode::Denied => ErrorKind::Denied,
            ErrorCode::Broken | ErrorCode::Aborted => ErrorKind::Broken,
            _ => ErrorKind::Invalid,
        };
        Self { aborted: error.code == ErrorCode::Aborted, ..Self::new(kind, error.message) }
    }
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        let message = error.to_string().into();
        Self { kind: ErrorKind::Connect, message, connect: Some(Box::new(error)), aborted: false }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Invalid | ErrorKind::TooLong => io::ErrorKind::InvalidInput,
            ErrorKind::InUse => io::ErrorKind::AddrInUse,
            ErrorKind::Denied => io::ErrorKind::PermissionDenied,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::NoDaemon | ErrorKind::Connect => io::ErrorKind::ConnectionRefused,
            ErrorKind::Broken | ErrorKind::DaemonGone => io::ErrorKind::ConnectionReset,
            ErrorKind::Disconnected => io::ErrorKind::NotConnected,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
