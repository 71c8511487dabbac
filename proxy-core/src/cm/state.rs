//! Where a connection stands, and how it has ended.

use std::time::Instant;

use mcm_proto::{ConnectError, DisconnectReason};
use mix_proto::model::{Error, PeerInfo};
use saved_state as saved;

use super::drain::ProgressWatch;
use crate::handover::Saves;

/// How a connection has ended.
pub enum Ending {
    /// The peer rejected the handshake, with this message if it sent one, or did not answer.
    Refused(ConnectError, Option<Box<[u8; 256]>>),
    /// Our own side could not be set up, or its fabric broke before the handshake was over.
    SetupFailed(ConnectError),
    /// Our client asked for it. Its work may have been cut short if it asked for that too.
    Asked,
    /// The peer's program asked for it, or failed a request of its own. The error says how, unless
    /// that was in order.
    PeerLeft(Option<Error>),
    Broken(Error),
}

impl Ending {
    /// A handshake that has failed is stopping, and so is never saved.
    pub fn save(&self) -> Option<saved::Ending> {
        match self {
            Self::Refused(..) | Self::SetupFailed(_) => None,
            Self::Asked => Some(saved::Ending::Asked),
            Self::PeerLeft(error) => Some(saved::Ending::PeerLeft(error.as_ref().map(Error::save))),
            Self::Broken(error) => Some(saved::Ending::Broken(error.save())),
        }
    }

    pub fn restore(saved: saved::Ending) -> Self {
        match saved {
            saved::Ending::Asked => Self::Asked,
            saved::Ending::PeerLeft(error) => Self::PeerLeft(error.map(Error::restore)),
            saved::Ending::Broken(error) => Self::Broken(Error::restore(error)),
        }
    }
}

pub enum State {
    /// The REQ is out.
    Connecting,
    /// The REP is in. The RTU waits for a plain client's word, or else for the fabric's streams, so
    /// that a connection which can carry nothing fails within the connect's own time.
    Replied {
        peer: Box<PeerInfo>,
        mtu: u8,
        /// Where those streams go, on tcp.
        tcp_port: u32,
    },
    /// Our REP or RTU is on its way. The client may have asked to leave meanwhile.
    Completing {
        peer: Box<PeerInfo>,
        leave: Option<DisconnectReason>,
    },
    Established,
    /// Finishing our work before the DREQ.
    Draining {
        reason: DisconnectReason,
        watch: ProgressWatch,
    },
    /// The DREQ is out. The peer is served until it has drained too.
    Leaving {
        watch: ProgressWatch,
    },
    /// The peer's DREQ is in. Finishing our work and its own before the DREP.
    PeerLeaving {
        peer_serves: bool,
        watch: ProgressWatch,
    },
    /// An abrupt end by number, which gives work that is nearly done until then.
    Closing {
        until: Instant,
    },
    /// Waiting until neither the fabric nor a copy uses the client's memory.
    Stopping,
}

impl State {
    /// Whether the handshake is over.
    pub fn is_established(&self) -> bool {
        !matches!(self, Self::Connecting | Self::Replied { .. } | Self::Completing { .. })
    }

    /// `None` for those that pass in a moment once the transport is gone.
    pub fn save(&self) -> Option<saved::ConnectionState> {
        use saved::ConnectionState as Saved;
        Some(match self {
            Self::Connecting => Saved::Connecting,
            Self::Completing { peer, leave } => {
                Saved::Completing { peer: peer.save(), leave: leave.map(DisconnectReason::to_wire) }
            }
            Self::Established => Saved::Established,
            Self::Draining { reason, .. } => Saved::Draining { reason: reason.to_wire() },
            Self::Leaving { .. } => Saved::Leaving,
            Self::PeerLeaving { peer_serves: true, .. } => Saved::PeerLeaving,
            Self::Closing { .. } => Saved::Closing,
            Self::Replied { .. } | Self::PeerLeaving { .. } | Self::Stopping => return None,
        })
    }

    pub fn restore(saved: saved::ConnectionState, watch: ProgressWatch) -> Self {
        use saved::ConnectionState as Saved;
        match saved {
            Saved::Connecting => Self::Connecting,
            Saved::Completing { peer, leave } => Self::Completing {
                peer: Saves::restore(peer),
                leave: leave.map(DisconnectReason::from_wire),
            },
            Saved::Established => Self::Established,
            Saved::Draining { reason } => {
                Self::Draining { reason: DisconnectReason::from_wire(reason), watch }
            }
            Saved::Leaving => Self::Leaving { watch },
            Saved::PeerLeaving => Self::PeerLeaving { peer_serves: true, watch },
            Saved::Closing => Self::Closing { until: watch.began },
        }
    }
}
