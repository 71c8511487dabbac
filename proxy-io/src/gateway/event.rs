//! What a network reports to the control thread.

use mcm_proto::{Dialect, Extension, PortId, Route, Tenant};

/// Something that has happened on the network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum NetworkEvent {
    /// A CM datagram, without GRH. On `tcp` its sender has proved the default tenant's key; on an
    /// adapter, nothing. `from` is where it really came from, given off InfiniBand, where replies
    /// go there and not where the payload says.
    Datagram { port: PortId, dialect: Dialect, from: Option<Route>, bytes: Vec<u8> },
    /// The same from a daemon that has proved the key of the extension's tenant. It has `from` on
    /// InfiniBand too.
    Extended {
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: Vec<u8>,
        extension: Box<Extension>,
    },
    /// Ends a `resolve` or a `query`. The error names the cause: nothing listens there, a key or a
    /// fabric mismatch, an unknown LID.
    Resolved { token: u64, result: Result<Route, String> },
    /// Datagrams to `route` are being refused, for a cause as above.
    Unreachable { route: Route, cause: String },
    /// The daemon at `route` will open no channel for this tenant.
    Refused { route: Route, tenant: Tenant, cause: String },
    /// The daemon at this route has lost a channel to us, and what was last sent through it.
    Reset(Route),
    /// The ports, or the published address, have changed.
    PortsChanged,
    /// The port's device is gone, and all that was created on it is dead.
    PortLost(PortId),
}
