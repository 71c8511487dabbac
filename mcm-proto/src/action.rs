//! What the connection service asks of the world around it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::{
    Dialect, Extension, ListenError, Notice, Owner, Packet, Phase, PortId, Reach, Route, Target,
    Tenant,
};

/// Something that the caller of [`Service`](crate::Service) must do, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Action {
    /// Tell an owner.
    Notice { owner: Owner, notice: Notice },
    /// Send a datagram. `reach` says who may get it, and whether `extension` goes with it.
    Send {
        port: PortId,
        dialect: Dialect,
        to: Route,
        bytes: Packet,
        extension: Extension,
        reach: Reach,
    },
    /// Find the target's route, and answer with `handle_resolved`.
    Resolve { token: u64, port: PortId, dialect: Dialect, target: Target, tenant: Tenant },
    /// Forget a `Resolve`.
    CancelResolve { token: u64 },
    /// Work a TCP socket.
    Stream(StreamAction),
}

/// Names a TCP socket of SCM, listening or not. Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub u64);

impl StreamId {
    /// Whoever accepts a socket names it, from here up. The service's own names stay below.
    pub const FIRST_ACCEPTED: Self = Self(1 << 63);
}

/// An order for SCM's sockets. One for a socket that has gone is ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum StreamAction {
    /// Answered by `Listening`.
    Listen { listener: StreamId, at: SocketAddr },
    /// Answered by `Connected` or `Failed`. `from` is the source address, where that matters.
    Connect { stream: StreamId, from: Option<IpAddr>, to: SocketAddr },
    /// Write the bytes with one call.
    Send { stream: StreamId, bytes: Vec<u8> },
    /// Close a stream or a listener.
    Close { stream: StreamId },
}

/// What an SCM socket reports. After `Closed` or `Failed` the socket is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum StreamEvent {
    Listening {
        listener: StreamId,
        result: Result<(), ListenError>,
    },
    Accepted {
        listener: StreamId,
        stream: StreamId,
        local: SocketAddr,
        peer: SocketAddr,
    },
    Connected {
        stream: StreamId,
        local: SocketAddr,
    },
    /// All that could be read at once.
    Data {
        stream: StreamId,
        bytes: Vec<u8>,
    },
    /// The peer closed in good order.
    Closed {
        stream: StreamId,
    },
    /// `phase` is given where the socket knows better than the service what was being done.
    Failed {
        stream: StreamId,
        phase: Option<Phase>,
        kind: io::ErrorKind,
        cause: String,
    },
}
