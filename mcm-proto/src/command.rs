//! What the connection service is told, and what it tells back.
//!
//! Active: `Connect` → `Reply` → `Ready` → `Established`. Passive: `Request` → `Accept` →
//! `Established`. `Failed` can take the place of any notice before `Established`. `Failed` and
//! `Disconnected` are final: the owner hears nothing more. Commands and notices cross in flight,
//! so a command that no longer fits the state is ignored, except that `Accept` of a request that
//! has gone is answered with `Failed`.

use std::time::Duration;

use crate::{
    Cause, ConnectError, Dialect, Offer, Peer, Phase, PortId, Principal, PrivateData, Purpose,
    RingInfo, Statement, Target,
};

/// Names a listener or a connection. Chosen by the caller, and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    /// The worker that holds it.
    pub worker: u16,
    /// Its number there.
    pub id: u64,
}

impl Owner {
    /// Who gets the requests for the queue pair with this number. It is no listener, has no
    /// backlog, and checks the tenant itself.
    pub fn of_number(number: u32, workers: u16) -> Self {
        Self { worker: (number % u32::from(workers.max(1))) as u16, id: 0 }
    }
}

/// Why a side ends a connection. Our daemons say so in the DREQ; any other peer's is `Orderly`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DisconnectReason {
    /// Its program asked, and all that it had posted was carried out.
    #[default]
    Orderly,
    /// Its program asked, or destroyed the queue pair, without waiting for what it had posted.
    Abrupt,
    /// Its program is gone.
    Died,
    /// Its daemon is stopping.
    Stopping,
    /// A request failed, or a drain gave up.
    Broken,
}

impl DisconnectReason {
    const ALL: [Self; 5] = [Self::Orderly, Self::Abrupt, Self::Died, Self::Stopping, Self::Broken];

    /// Its number.
    pub fn to_wire(self) -> u8 {
        self as u8
    }

    /// A reason that only a later release knows is at least no orderly end.
    pub fn from_wire(number: u8) -> Self {
        Self::ALL.get(usize::from(number)).copied().unwrap_or(Self::Broken)
    }
}

/// Names an inbound request that awaits an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

/// Who turns a request down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The consumer: REJ_USER.
    User(PrivateData),
    /// We do: REJ_CM.
    Provider,
}

/// Why a service cannot be listened on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListenError {
    /// It is taken.
    #[error("service {0} is in use")]
    InUse(u16),
    /// It is 0.
    #[error("service 0 is reserved: services run from 1 to 65535")]
    Reserved,
    /// Anything else, in words.
    #[error("{0}")]
    Other(String),
}

/// An order to the connection service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Command {
    /// Answered by `Listening`. At most `backlog` requests await an answer at once. `purpose` is
    /// `Service` or `Id`; with `Id`, service 0 picks a free one. Each tenant has its own numbers.
    Listen {
        owner: Owner,
        port: PortId,
        dialect: Dialect,
        service: u16,
        backlog: u32,
        purpose: Purpose,
        principal: Principal,
    },
    /// Answered by `Unlistened`. Requests that the listener was told of still await `Accept` or
    /// `Reject`.
    Unlisten {
        owner: Owner,
    },
    /// Without a `timeout`, the dialect's retries alone decide when to give up.
    Connect {
        owner: Owner,
        port: PortId,
        dialect: Dialect,
        target: Target,
        service: u16,
        offer: Offer,
        timeout: Option<Duration>,
    },
    /// The queue pairs are connected: send the RTU. `mtu` is the agreed one.
    Ready {
        owner: Owner,
        mtu: u8,
    },
    /// The queue pairs are connected: send the REP.
    Accept {
        owner: Owner,
        request: RequestId,
        offer: Offer,
    },
    Reject {
        request: RequestId,
        refusal: Refusal,
    },
    /// The owner cannot go on after `Reply`. The peer is told, and the owner gets `Failed`.
    Fail {
        owner: Owner,
        phase: Phase,
        cause: Cause,
    },
    /// Sends a statement once, with the `offer` that its step has. From now on it goes with every
    /// other message of the connection too.
    Relink {
        owner: Owner,
        statement: Statement,
        offer: Option<Offer>,
    },
    /// The owner has drained. Sends the DREQ, or the DREP after `DisconnectRequested`, or abandons
    /// a handshake. Ends in `Disconnected`.
    Disconnect {
        owner: Owner,
        reason: DisconnectReason,
    },
    /// The owner is gone and hears nothing more. A connection is disconnected as above. A listener
    /// stops as for `Unlisten`.
    Release {
        owner: Owner,
        reason: DisconnectReason,
    },
}

impl Command {
    /// It in words for the log, without its private data.
    pub(crate) fn summary(&self) -> String {
        match self {
            Self::Connect { owner, dialect, target, service, offer, .. } => {
                format!(
                    "Connect {owner:?} {dialect:?} {target:?} {:?} service {service}",
                    offer.purpose
                )
            }
            Self::Accept { owner, request, .. } => format!("Accept {owner:?} {request:?}"),
            Self::Relink { owner, statement, .. } => {
                format!("Relink {owner:?} {} {:?}", statement.epoch, statement.step)
            }
            Self::Reject { request, .. } => format!("Reject {request:?}"),
            other => format!("{other:?}"),
        }
    }
}

/// What an [`Owner`] is told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Notice {
    /// With the service number.
    Listening(Result<u16, ListenError>),
    /// Its service is free, and it hears nothing more.
    Unlistened,
    /// To a listener.
    Request {
        request: RequestId,
        peer: Peer,
    },
    /// To a listener: the requester gave up, or nobody answered in time.
    Withdrawn {
        request: RequestId,
    },
    /// The peer accepted. Answer with `Ready` or `Fail`.
    Reply {
        peer: Peer,
    },
    /// The RTU was sent or received. `wc_ring` is what a received RTU held, echo or not.
    Established {
        wc_ring: Option<RingInfo>,
    },
    /// Already logged. `image` is the MCM reject as received, if that was the cause.
    Failed {
        error: ConnectError,
        image: Option<Box<[u8; 256]>>,
    },
    /// The peer's statement. It precedes the notice of any message that it came with.
    Relink {
        statement: Statement,
        peer: Option<Peer>,
    },
    /// The peer is leaving. Drain, then answer with `Disconnect`.
    DisconnectRequested(DisconnectReason),
    Disconnected,
}
