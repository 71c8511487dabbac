//! What two sides tell each other in a handshake, in every dialect.

use crate::{Dialect, Kind, QpAddr, Route};

/// The most private data in any dialect.
pub const MAX_PRIVATE_DATA: usize = 68;

/// The consumer's own bytes in a request, a reply or a reject.
pub type PrivateData = arrayvec::ArrayVec<u8, MAX_PRIVATE_DATA>;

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
