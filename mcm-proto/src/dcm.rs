//! The message that SCM and UCM share, versions 6 to 9.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Features, Kind, Malformed, Offer, Op, PrivateData, WireAddr};

/// The version that we send. A later one is read as this one.
pub const VERSION: u16 = 9;
/// The oldest version that we accept.
pub const OLDEST_VERSION: u16 = 6;
/// The Q_Key of UCM datagrams.
pub const UCM_QKEY: u32 = 0x7865_4321;

/// The MTU code of 2048 bytes, which a peer that states none is taken to use.
const DEFAULT_MTU: u8 = 4;

/// `ib_cm_msg` up to its private data, field for field.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Header {
    /// The sender's version.
    pub ver: U16,
    /// An [`Op`].
    pub op: U16,
    /// UCM: the low 16 bits of the sender's port.
    pub sport: U16,
    /// UCM: the low 16 bits of the receiver's port.
    pub dport: U16,
    /// UCM: the sender's datagram queue pair. SCM on the `tcp` fabric: its daemon's port.
    pub sqpn: U32,
    /// UCM: the receiver's datagram queue pair.
    pub dqpn: U32,
    /// Bytes of private data.
    pub p_size: U16,
    /// Zero.
    pub padding: [u8; 2],
    /// UCM: the sender's number for the connection.
    pub s_id: U32,
    /// UCM: the receiver's, or 0.
    pub d_id: U32,
    /// Reads and atomics that the sender accepts at once. From version 7.
    pub rd_in: u8,
    /// Bits 16 to 23 of `sport`. From version 8.
    pub sportx: u8,
    /// Bits 16 to 23 of `dport`. From version 8.
    pub dportx: u8,
    /// UCM: resends so far. From version 8.
    pub rtns: u8,
    /// A verbs MTU code. From version 9.
    pub mtu: u8,
    /// Zero.
    pub resv: [u8; 3],
    /// The sender's data queue pair.
    pub saddr: WireAddr,
    /// UCM: the receiver's address. SCM: the sender's own end of the socket.
    pub daddr: WireAddr,
    /// Zero.
    pub saddr_alt: WireAddr,
    /// Zero.
    pub daddr_alt: WireAddr,
}

impl Header {
    /// Size on the wire.
    pub const LEN: usize = size_of::<Self>();

    /// A header that is zero but for its version and op.
    pub fn new(op: Op) -> Self {
        Self { ver: VERSION.into(), op: (op as u16).into(), ..Self::new_zeroed() }
    }

    /// Splits a header of a known version off the front of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let short = Malformed::Length { got: bytes.len(), expected: Self::LEN };
        let (header, rest) = Self::read_from_prefix(bytes).map_err(|_| short)?;
        match header.ver.get() {
            OLDEST_VERSION.. => Ok((header, rest)),
            version => Err(Malformed::Version(version)),
        }
    }

    /// The wire form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(*self)
    }

    /// What the sender of a REQ or REP states, as far as its version goes.
    pub fn offer(&self, private: PrivateData) -> Offer {
        let (qp, version) = (self.saddr.get().qp, self.ver.get());
        let states_mtu = version >= 9 && (1..=5).contains(&self.mtu);
        Offer {
            purpose: Default::default(),
            principal: None,
            kind: Kind::Host,
            rx: qp,
            tx: qp,
            mtu: if states_mtu { self.mtu } else { DEFAULT_MTU },
            reads_in: (version >= 7).then_some(self.rd_in),
            segment_log2: 0,
            wr_ring: None,
            wc_ring: None,
            features: Features::empty(),
            private,
        }
    }
}
