//! Refused requests.

/// The kind of a refusal. The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorCode {
    /// A bad argument, an unknown handle or the wrong state.
    Invalid = 1,
    /// No such device, or its port is down.
    NoDevice = 2,
    /// The service is taken.
    InUse = 3,
    /// Something still uses the object.
    Busy = 4,
    /// A configured limit is reached.
    Limit = 5,
    /// The system is out of something: memory, locked memory, descriptors.
    NoResources = 6,
    /// This daemon, device, domain or peer cannot do that.
    Unsupported = 7,
    /// The memory cannot be served: a device's, or an unsealed descriptor.
    UnservableMemory = 8,
    /// The daemon is draining or stopping.
    ShuttingDown = 9,
    /// The client may not do that.
    Denied = 10,
    /// The connection failed while in use.
    Broken = 11,
    /// The peer ended the connection on purpose, without waiting for what was outstanding. For a
    /// queue pair that connects by number: a request failed, though the peer is still there.
    Aborted = 12,
}

/// A refusal, with its cause in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// For programs.
    pub code: ErrorCode,
    /// For people.
    pub message: String,
}

impl Error {
    /// Makes one.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}
