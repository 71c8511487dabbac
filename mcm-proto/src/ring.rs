//! The entries of the WR and WC rings, through which data reaches a proxy-in.
//!
//! A sender writes a [`WrEntry`] into the receiver's WR ring, and the receiver answers with a
//! [`WcEntry`] in the sender's WC ring. Each is one RDMA write whose immediate is a [`Doorbell`].

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::RingInfo;

/// Bytes of a WR entry before its inline data.
pub const WR_HEADER: usize = 160;
/// The room for inline data. Senders use at most one byte less.
pub const WR_INLINE: usize = 96;
/// The stride of our WR rings.
pub const WR_STRIDE: u16 = 256;
/// The stride of our WC rings.
pub const WC_STRIDE: u16 = 128;

/// The bit of [`WrEntry::send_flags`] that asks for a solicited event.
pub const SOLICITED: u32 = 4;

/// The immediate data of a ring write: which ring, and which slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Doorbell {
    Wr(u16),
    Wc(u16),
}

impl Doorbell {
    /// Reads the four bytes in wire order.
    pub fn from_bytes([_, ring, high, low]: [u8; 4]) -> Option<Self> {
        let slot = u16::from_be_bytes([high, low]);
        match ring {
            1 => Some(Self::Wr(slot)),
            2 => Some(Self::Wc(slot)),
            _ => None,
        }
    }

    /// The four bytes in wire order.
    pub fn to_bytes(self) -> [u8; 4] {
        let (ring, [high, low]) = match self {
            Self::Wr(slot) => (1, slot.to_be_bytes()),
            Self::Wc(slot) => (2, slot.to_be_bytes()),
        };
        [0, ring, high, low]
    }
}

/// The values of [`WrEntry::opcode`]. Those above `SEND` need [`crate::Features`].
#[allow(missing_docs)]
pub mod opcode {
    pub const WRITE: u32 = 0;
    pub const WRITE_IMM: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_IMM: u32 = 3;
    /// The receiver writes the data to the entry's first SGE before it answers.
    pub const READ: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
    pub const FETCH_ADD: u32 = 6;
}

bitflags::bitflags! {
    /// The flags of a WR entry, which its WC entry echoes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// The consumer wants a completion (CN_SIG).
        const SIGNALED = 0x2;
        /// The sender wants a WC entry (MP_SIG).
        const ANSWER = 0x8;
        /// A request's first segment.
        const FIRST = 0x10;
        /// A request's last segment.
        const LAST = 0x20;
        /// Always set.
        const PROXY_IN = 0x40;
        /// The data came inside the client's request.
        const CLIENT_INLINE = 0x80;
        /// Set by a daemon, and ignored.
        const STAGED = 0x1_0000;
        /// Sent by a host from its consumer's memory. Only the first SGE is filled.
        const DIRECT = 0x2_0000;
        /// The payload is in the entry.
        const INLINE = 0x4_0000;
        /// Extension: the payload is in the eager buffer, at the offset that the first SGE gives.
        const EAGER = 0x8_0000;
    }
}

impl Flags {
    /// Whether the entry is due a WC entry even if it succeeds.
    pub fn wants_answer(self) -> bool {
        self.contains(Self::ANSWER) || (self.contains(Self::LAST) && !self.contains(Self::DIRECT))
    }
}

/// Memory of the sender.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RingSge {
    pub addr: U64,
    pub len: U32,
    pub key: U32,
}

/// One segment of a request.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct WrEntry {
    _wr_id: U64,
    /// The SGEs filled, unless the entry is [`Flags::DIRECT`].
    pub sge_count: U32,
    /// One of [`opcode`].
    pub opcode: U32,
    /// The verbs flags; receivers heed only [`SOLICITED`].
    pub send_flags: U32,
    immediate: [u8; 4],
    /// The target of this segment.
    pub remote_addr: U64,
    /// The key of the target's region.
    pub remote_key: U32,
    /// Extension: 0 to wait for a receive without end, or else one more than the number of retries.
    pub rnr_tries: U32,
    /// Extension: what an atomic adds or expects, and what it stores.
    pub operands: [U64; 2],
    /// The source; for a read, where the data goes.
    pub sges: [RingSge; 4],
    /// The sender's name for it, never 0.
    pub token: U64,
    /// Extension: the length of the whole request, in its first entry.
    pub total_len: U64,
    _m_idx: U32,
    /// The last WC slot that the sender has handled.
    pub wc_tail: U32,
    _s_idx: U32,
    /// [`Flags`].
    pub flags: U32,
    _statistics: [U32; 2],
    /// The payload, with [`Flags::INLINE`].
    pub inline: [u8; WR_INLINE],
}

impl WrEntry {
    /// The flags that are not a side's private state.
    pub fn flags(&self) -> Flags {
        Flags::from_bits_truncate(self.flags.get())
    }

    /// The consumer's immediate, which this entry alone holds reversed.
    pub fn immediate(&self) -> [u8; 4] {
        u32::from_be_bytes(self.immediate).to_le_bytes()
    }

    /// Stores the consumer's immediate.
    pub fn set_immediate(&mut self, bytes: [u8; 4]) {
        self.immediate = u32::from_le_bytes(bytes).to_be_bytes();
    }

    /// The SGEs in use, or `None` if it claims more than there are.
    pub fn used_sges(&self) -> Option<&[RingSge]> {
        let direct = self.flags().contains(Flags::DIRECT);
        self.sges.get(..if direct { 1 } else { self.sge_count.get() as usize })
    }

    /// The payload's length, or `None` if the SGEs or the inline data do not add up.
    pub fn payload_len(&self) -> Option<u32> {
        let mut sges = self.used_sges()?.iter();
        let len = sges.try_fold(0u32, |sum, sge| {
            sge.addr.get().checked_add(sge.len.get().into())?;
            sum.checked_add(sge.len.get())
        })?;
        (!self.flags().contains(Flags::INLINE) || len as usize <= WR_INLINE).then_some(len)
    }
}

/// The answer to a WR entry, and to all before it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct WcEntry {
    /// The WR entry's token.
    pub token: U64,
    /// A verbs status.
    pub status: U32,
    opcode: U32,
    /// The receiver's error number.
    pub vendor_error: U32,
    /// The segment's length.
    pub len: U32,
    _unused: [U32; 3],
    wc_flags: U32,
    _rest: [u8; 14],
    /// Extension: an atomic's old value.
    pub value: U64,
    /// The WR slot answered.
    pub slot: U32,
    /// The new WR tail, which is the same.
    pub wr_tail: U32,
    /// The WR entry's flags.
    pub flags: U32,
    _reserved: [u8; 6],
}

impl WcEntry {
    /// The successful answer to `entry`, which came in `slot`.
    pub fn answering(entry: &WrEntry, slot: u16) -> Self {
        let opcode = entry.opcode.get();
        Self {
            token: entry.token,
            opcode: u32::from(opcode != opcode::SEND).into(),
            len: entry.payload_len().unwrap_or(0).into(),
            wc_flags: if opcode == opcode::WRITE_IMM { 2 } else { 0 }.into(),
            slot: u32::from(slot).into(),
            wr_tail: u32::from(slot).into(),
            flags: entry.flags().bits().into(),
            ..Self::new_zeroed()
        }
    }
}

/// A peer's ring whose description makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerRing(RingInfo);

/// A ring that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer's {name} ring {fault} ({info:x?})")]
pub struct BadRing {
    name: &'static str,
    fault: &'static str,
    info: Option<RingInfo>,
}

impl PeerRing {
    /// Checks a WR ring.
    pub fn wr(info: Option<RingInfo>) -> Result<Self, BadRing> {
        Self::check("WR", info, WR_HEADER)
    }

    /// Checks a WC ring.
    pub fn wc(info: Option<RingInfo>) -> Result<Self, BadRing> {
        Self::check("WC", info, size_of::<WcEntry>())
    }

    fn check(name: &'static str, info: Option<RingInfo>, entry: usize) -> Result<Self, BadRing> {
        let ring = info.unwrap_or_default();
        let slots = u64::from(ring.end) + 1;
        let fault = if ring.addr == 0 {
            "is missing"
        } else if slots < 2 || !slots.is_power_of_two() {
            "does not have a power of two slots"
        } else if usize::from(ring.stride) < entry {
            "has slots too small for an entry"
        } else if ring.addr.checked_add(slots * u64::from(ring.stride)).is_none() {
            "runs past the end of memory"
        } else {
            return Ok(Self(ring));
        };
        Err(BadRing { name, fault, info })
    }

    /// As advertised.
    pub fn info(self) -> RingInfo {
        self.0
    }

    /// The address of a slot.
    pub fn slot_addr(self, slot: u16) -> u64 {
        self.0.addr + u64::from(slot & self.0.end) * u64::from(self.0.stride)
    }
}
