//! The MCM message, version 1.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Features, Kind, Malformed, Offer, Op, PrivateData, RingInfo, WireAddr};

/// The only version.
pub const VERSION: u16 = 1;
/// The Q_Key of MCM datagrams.
pub const QKEY: u32 = 0x7865_5322;

/// The first two reserved bytes of a REQ and of a REP whose third holds [`Features`]. They differ
/// because an original peer copies a REQ's reserved bytes into its REP.
const REQ_MARK: [u8; 2] = [0xd7, 0x51];
const REP_MARK: [u8; 2] = [0xd7, 0x50];

/// One half of `p_proxy`: a WR or WC ring.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct WireRing {
    /// The address of slot 0.
    pub addr: U64,
    /// The remote key.
    pub rkey: U32,
    /// The ring's size in bytes, which receivers ignore.
    pub len: U32,
    /// Bytes from slot to slot.
    pub sz: U16,
    /// The number of slots less one.
    pub end: U16,
}

impl WireRing {
    /// The ring, unless its address is 0.
    pub fn get(self) -> Option<RingInfo> {
        let (addr, key) = (self.addr.get(), self.rkey.get());
        (addr != 0).then(|| RingInfo { addr, key, stride: self.sz.get(), end: self.end.get() })
    }
}

impl From<RingInfo> for WireRing {
    fn from(ring: RingInfo) -> Self {
        Self {
            addr: ring.addr.into(),
            rkey: ring.key.into(),
            len: (u32::from(ring.stride) * (u32::from(ring.end) + 1)).into(),
            sz: ring.stride.into(),
            end: ring.end.into(),
        }
    }
}

/// `dat_mcm_msg`, field for field.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Message {
    /// [`VERSION`].
    pub ver: U16,
    /// An [`Op`].
    pub op: U16,
    /// The sender's service port.
    pub sport: U16,
    /// The receiver's service port.
    pub dport: U16,
    /// The sender's datagram queue pair.
    pub sqpn: U32,
    /// The receiver's datagram queue pair.
    pub dqpn: U32,
    /// Valid bytes in `p_data`.
    pub p_size: U16,
    /// A host provider's process id. For diagnosis only.
    pub s_id: U32,
    /// The peer's `s_id`, echoed.
    pub d_id: U32,
    /// The sender's limit on inbound reads.
    pub rd_in: u8,
    /// A verbs MTU code, or 0.
    pub mtu: u8,
    /// Reserved by the original; see [`Message::features`].
    pub rsvd: [u8; 3],
    /// log2 of the segment size, or 0.
    pub seg_sz: u8,
    /// The sender's receive queue pair.
    pub saddr1: WireAddr,
    /// The sender's transmit queue pair.
    pub saddr2: WireAddr,
    /// The receiver's receive queue pair, as far as the sender knows it.
    pub daddr1: WireAddr,
    /// The receiver's transmit queue pair, likewise.
    pub daddr2: WireAddr,
    /// The consumer's bytes.
    pub p_data: [u8; 64],
    /// The first half of `p_proxy`.
    pub wr: WireRing,
    /// The second half of `p_proxy`.
    pub wc: WireRing,
    /// Random and not 0 when sent, ignored when received.
    pub sys_guid: [u8; 8],
}

impl Message {
    /// Size on the fabric.
    pub const LEN: usize = 256;
    /// Size of the form that MIX version 4 uses.
    pub const COMPAT_LEN: usize = 208;

    /// A message that is zero but for its version and op.
    pub fn new(op: Op) -> Self {
        Self { ver: VERSION.into(), op: (op as u16).into(), ..Self::new_zeroed() }
    }

    /// Reads 208 to 256 bytes, and checks nothing else. What is missing reads as zero, and so do
    /// the bytes that the 208-byte form reserves.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Malformed> {
        let got = bytes.len();
        if !(Self::COMPAT_LEN..=Self::LEN).contains(&got) {
            return Err(Malformed::Length { got, expected: Self::LEN });
        }
        let mut message = Self::new_zeroed();
        message.as_mut_bytes()[..got].copy_from_slice(bytes);
        Ok(if got == Self::COMPAT_LEN { message.without_later_fields() } else { message })
    }

    /// Reads a datagram, and checks its length, version, op and private data size.
    pub fn parse(bytes: &[u8]) -> Result<(Op, Self), Malformed> {
        let message = Self::from_bytes(bytes)?;
        if message.ver != VERSION {
            return Err(Malformed::Version(message.ver.get()));
        }
        let (size, most) = (usize::from(message.p_size.get()), message.p_data.len());
        if size > most {
            return Err(Malformed::PrivateData { size, most });
        }
        Ok((Op::from_wire(message.op.get())?, message))
    }

    /// The 256-byte form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(*self)
    }

    /// The 208-byte form.
    pub fn to_compat_bytes(&self) -> [u8; Self::COMPAT_LEN] {
        let bytes = self.without_later_fields().to_bytes();
        std::array::from_fn(|i| bytes[i])
    }

    fn without_later_fields(self) -> Self {
        Self { mtu: 0, rsvd: [0; 3], seg_sz: 0, ..self }
    }

    /// The private data, cut to the 64 bytes that there is room for.
    pub fn private(&self) -> PrivateData {
        self.p_data.iter().copied().take(self.p_size.get().into()).collect()
    }

    /// Stores up to 64 bytes of private data, and clears the rest of the field.
    pub fn set_private(&mut self, data: &[u8]) {
        let size = data.len().min(self.p_data.len());
        self.p_data = [0; 64];
        self.p_data[..size].copy_from_slice(&data[..size]);
        self.p_size = (size as u16).into();
    }

    /// The message as its receiver would send it: ports, queue pairs, ids and addresses swapped.
    #[must_use]
    pub fn turned_around(&self) -> Self {
        Self {
            sport: self.dport,
            dport: self.sport,
            sqpn: self.dqpn,
            dqpn: self.sqpn,
            s_id: self.d_id,
            d_id: self.s_id,
            saddr1: self.daddr1,
            saddr2: self.daddr2,
            daddr1: self.saddr1,
            daddr2: self.saddr2,
            ..*self
        }
    }

    fn mark(&self) -> Option<[u8; 2]> {
        match Op::from_wire(self.op.get()) {
            Ok(Op::Req) => Some(REQ_MARK),
            Ok(Op::Rep) => Some(REP_MARK),
            _ => None,
        }
    }

    /// The extensions that the sender of a REQ or REP has.
    pub fn features(&self) -> Features {
        let [first, second, bits] = self.rsvd;
        let marked = self.mark() == Some([first, second]);
        Features::from_bits_truncate(if marked { bits } else { 0 })
    }

    /// States the sender's extensions. Set `op` first.
    pub fn set_features(&mut self, features: Features) {
        self.rsvd = match self.mark() {
            Some([first, second]) if !features.is_empty() => [first, second, features.bits()],
            _ => [0; 3],
        };
    }

    /// What the sender of a REQ or REP states; `None` if its endpoint kind is unknown.
    ///
    /// An original daemon that has no receive queue pair leaves the GID out of `saddr1`. The one
    /// in `saddr2` then stands in.
    pub fn offer(&self) -> Option<Offer> {
        let (first, tx) = (self.saddr1.get(), self.saddr2.get().qp);
        let mut rx = first.qp;
        if rx.gid.is_zero() {
            rx.gid = tx.gid;
        }
        Some(Offer {
            purpose: Default::default(),
            principal: None,
            kind: Kind::from_wire(first.ep_map)?,
            rx,
            tx,
            mtu: if self.mtu <= 5 { self.mtu } else { 0 },
            // The original never applies `rd_in`, and its daemon leaves it 0 in a REQ.
            reads_in: (!self.features().is_empty()).then_some(self.rd_in),
            segment_log2: self.seg_sz,
            wr_ring: self.wr.get(),
            wc_ring: self.wc.get(),
            features: self.features(),
            private: self.private(),
        })
    }
}
