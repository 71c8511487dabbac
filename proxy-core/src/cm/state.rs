//! Where a connection stands.

use mcm_proto::DisconnectReason;
use mix_proto::model::PeerInfo;
use saved_state as saved;

use super::drain::ProgressWatch;
use super::teardown::Teardown;
use crate::handover::Saves;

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
    /// Established, and on its way down.
    Teardown(Teardown),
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
            Self::Teardown(Teardown::Draining { reason, .. }) => {
                Saved::Draining { reason: reason.to_wire() }
            }
            Self::Teardown(Teardown::Leaving { .. }) => Saved::Leaving,
            Self::Teardown(Teardown::PeerLeaving { peer_serves: true, .. }) => Saved::PeerLeaving,
            Self::Teardown(Teardown::Closing { .. }) => Saved::Closing,
            Self::Replied { .. }
            | Self::Teardown(Teardown::PeerLeaving { .. })
            | Self::Stopping => return None,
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
            Saved::Draining { reason } => Self::Teardown(Teardown::Draining {
                reason: DisconnectReason::from_wire(reason),
                watch,
            }),
            Saved::Leaving => Self::Teardown(Teardown::Leaving { watch }),
            Saved::PeerLeaving => {
                Self::Teardown(Teardown::PeerLeaving { peer_serves: true, watch })
            }
            Saved::Closing => Self::Teardown(Teardown::Closing { until: watch.began }),
        }
    }
}
