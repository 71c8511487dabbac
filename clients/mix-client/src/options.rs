//! The choices made when opening, creating and connecting.

use std::path::PathBuf;
use std::time::Duration;

use mix_proto::model::PathOptions;
use mix_proto::{Dialect, Kind};

/// How to reach the daemon, and which of its ports to use.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The daemon's socket. Without one: `MPXYD_SOCKET`, the user's own default, then
    /// `/run/mpxyd/mpxyd.sock`.
    pub socket: Option<PathBuf>,
    /// The device; empty for the first active one.
    pub device: String,
    /// The port on the device; 0 for the first active one.
    pub port: u8,
    /// What `mpxyd status` calls this client; empty for the program's name.
    pub name: String,
    /// Timers and path settings of its queue pairs.
    pub path: PathOptions,
}

impl OpenOptions {
    /// Sets the socket.
    pub fn socket(self, socket: impl Into<PathBuf>) -> Self {
        Self { socket: Some(socket.into()), ..self }
    }

    /// Sets the device and its port.
    pub fn device(self, device: impl Into<String>, port: u8) -> Self {
        Self { device: device.into(), port, ..self }
    }

    /// Sets the name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

/// How inbound data reaches the memory of a protection domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// Through the daemon. Any memory can receive and be a peer's target.
    Staged,
    /// By the fabric alone, into shared memory only. The fastest, and what SCM and UCM need.
    Direct,
}

impl From<Landing> for Kind {
    fn from(landing: Landing) -> Self {
        match landing {
            Landing::Staged => Self::FullOffload,
            Landing::Direct => Self::Host,
        }
    }
}

/// What memory to allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// A sealed memfd that the daemon maps too. It is never copied on the way.
    Shared,
    /// Private memory, which the library copies to and from staging.
    Ordinary,
}

/// How to connect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// The connection protocol; MCM by default.
    pub dialect: Dialect,
    /// Bytes for the listener: at most 64 in MCM, 68 in SCM and UCM.
    pub private: Vec<u8>,
    /// When to give up; 10 s by default. With `None`, when the protocol's retries run out.
    pub timeout: Option<Duration>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self { dialect: Dialect::Mcm, private: Vec::new(), timeout: Some(Duration::from_secs(10)) }
    }
}

impl ConnectOptions {
    /// Sets the dialect.
    pub fn dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    /// Sets the private data.
    pub fn private(self, private: &[u8]) -> Self {
        Self { private: private.to_vec(), ..self }
    }

    /// Sets the timeout.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }
}

/// How to listen.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListenOptions {
    /// The connection protocol; MCM by default.
    pub dialect: Dialect,
    /// Requests that may wait for an answer; 1024 by default.
    pub backlog: u32,
}

impl Default for ListenOptions {
    fn default() -> Self {
        Self { dialect: Dialect::Mcm, backlog: 1024 }
    }
}

impl ListenOptions {
    /// Sets the dialect.
    pub fn dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    /// Sets the backlog.
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog, ..self }
    }
}
