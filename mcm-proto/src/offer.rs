//! What two sides tell each other in a handshake, in every dialect.

use crate::{Dialect, Kind, QpAddr, Route};

/// The most between two bare connection ids: rdma_cm's 196 bytes, and room for its parameters.
pub const MAX_ID_PRIVATE_DATA: usize = 224;

/// The consumer's own bytes in a request, a reply or a reject.
pub type PrivateData = arrayvec::ArrayVec<u8, MAX_ID_PRIVATE_DATA>;

/// What a connection is for. All but `Service` need MCM, and one of our daemons at the other end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Purpose {
    /// A queue pair, through a listener's service number.
    #[default]
    Service,
    /// Two bare connection ids, with service numbers of their own. The offers name no queue pair
    /// and no ring, and private data may take [`MAX_ID_PRIVATE_DATA`] bytes.
    Id,
    /// Joins the queue pair numbered `from` to the one numbered `to`. It has no listener and no
    /// service number: the request goes to [`Owner::of_number`](crate::Owner::of_number).
    Pair { from: u32, to: u32 },
    /// Carries datagrams to the queue pair numbered `to`, and is delivered likewise.
    Datagrams { to: u32 },
}

impl Purpose {
    /// The number of the queue pair that the request goes to, if it goes to no listener.
    pub fn number(self) -> Option<u32> {
        match self {
            Self::Service | Self::Id => None,
            Self::Pair { to, .. } | Self::Datagrams { to } => Some(to),
        }
    }

    /// The most private data that one message carries.
    pub fn max_private_data(self, dialect: Dialect) -> usize {
        if self == Self::Id { MAX_ID_PRIVATE_DATA } else { dialect.max_private_data() }
    }
}

/// Whom a daemon acts for. It vouches for `uid`, `user` and `tenant` to its peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Principal {
    /// The user, as the kernel reports it. Cards count as the daemon's user.
    pub uid: u32,
    /// That user's name; empty if it has none.
    pub user: String,
    /// Empty for the default tenant.
    pub tenant: String,
    /// It is the daemon's own user, in the daemon's network namespace, so the daemon can reach
    /// nothing for it that it could not reach itself. Never sent.
    pub local: bool,
    /// It speaks plain MIX. Never sent.
    pub plain: bool,
}

bitflags::bitflags! {
    /// What a side can do beyond MCM version 1. Empty for an original peer.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u8 {
        /// Ring entries may be short and carry the request's total length, sends may be
        /// segmented, and one WC entry may answer many WR entries.
        const EXTENDED_RINGS = 1;
        /// Proxy-in serves RDMA reads.
        const READ = 2;
        /// Proxy-in serves atomics.
        const ATOMICS = 4;
        /// Two hosts use one pair of queue pairs, their `rx`, for both directions.
        const ONE_QP = 8;
        /// Proxy-in serves sends with immediate, and honours a limit on waiting for a receive.
        const SEND_IMM = 16;
        /// It may cut a write with immediate that lands directly, so it wants a place to state the
        /// whole length.
        const FRAGMENTS_WRITES = 32;
        /// An eager buffer lies behind its WR ring.
        const EAGER = 64;
        /// The connection can outlive its transport; see [`Statement`](crate::Statement).
        const RELINKS = 128;
    }
}

/// Where a WR or WC ring is, as its owner advertised it. Not yet checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingInfo {
    /// The address of slot 0.
    pub addr: u64,
    /// The remote key.
    pub key: u32,
    /// Bytes from slot to slot.
    pub stride: u16,
    /// The number of slots less one.
    pub end: u16,
}

/// One side's half of a connection, as stated in a REQ or REP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The endpoint kind.
    pub kind: Kind,
    /// QP1 (`saddr1`). In SCM and UCM, the only queue pair.
    pub rx: QpAddr,
    /// QP2 (`saddr2`). In SCM and UCM, equal to `rx`.
    pub tx: QpAddr,
    /// A verbs MTU code; 0 if the peer stated none.
    pub mtu: u8,
    /// Reads and atomics accepted at once; `None` if the peer's version has no such field.
    pub reads_in: Option<u8>,
    /// log2 of the segment size; 0 if not stated.
    pub segment_log2: u8,
    /// The WR ring. In our offer, `None` echoes the peer's. A peer's may be an echo of ours.
    pub wr_ring: Option<RingInfo>,
    /// The WC ring, likewise.
    pub wc_ring: Option<RingInfo>,
    /// Extensions. MCM only.
    pub features: Features,
    /// The consumer's bytes.
    pub private: PrivateData,
    /// In a reply, the request's.
    pub purpose: Purpose,
    /// Ours always has one. A peer's has one only if its daemon vouches for it.
    pub principal: Option<Principal>,
}

/// The other side of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The protocol it speaks.
    pub dialect: Dialect,
    /// Its connection service. For SCM, the socket's IP address in the GID; on `tcp`, always with
    /// its daemon's port.
    pub route: Route,
    /// Its service port.
    pub service: u16,
    /// How logs and errors name it.
    pub name: String,
    /// What it stated.
    pub offer: Offer,
    /// The MCM message as received, for plain MIX clients, which are handed it.
    pub image: Option<Box<[u8; 256]>>,
}
