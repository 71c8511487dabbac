//! MIX version 5, as uDAPL's MCM provider speaks it, and version 4 where it differs.
//!
//! A client has two byte streams with no length prefix, `op` and `ev`, and perhaps a post ring.
//! Clients leave many fields uninitialised, so only what gives a message its size is checked here.

mod frame;
mod layout;

pub use frame::{FromClient, Malformed, Version, size_to_client};
pub use layout::*;

/// The daemon's usual SCIF port.
pub const SCIF_PORT: u16 = 68;
/// The longest message from a client: an inline SEND.
pub const MAX_MESSAGE: usize = size_of::<Work>() + crate::model::MAX_INLINE;

/// Bits of [`Header::flags`].
pub mod flag {
    /// A request or an event.
    pub const REQUEST: u8 = 0x01;
    /// A reply.
    pub const REPLY: u8 = 0x02;
    /// A SEND whose data follows it.
    pub const INLINE: u8 = 0x10;
    /// IA_OPEN: the daemon may choose the MTU. PROV_ATTR: attributes follow.
    pub const SET: u8 = 0x20;
    /// IA_OPEN: the client insists on its MTU.
    pub const MTU: u8 = 0x40;
}

/// Values of [`Header::status`]. A reply to QP_CREATE holds a Linux error number instead.
#[allow(missing_docs)]
pub mod status {
    pub const SUCCESS: u8 = 0;
    pub const FAULT: u8 = 1;
    pub const NO_MEMORY: u8 = 2;
    pub const INVALID: u8 = 3;
    pub const NO_DEVICE: u8 = 5;
    pub const IN_USE: u8 = 9;
}

/// The values of [`CmEvent::event`] that a client acts on. It ignores DAT's other failures.
pub mod event {
    /// The connection is over.
    pub const DISCONNECTED: u32 = 0x4005;
    /// The handshake failed.
    pub const TIMED_OUT: u32 = 0x4007;
}

/// Numbers from verbs, in [`Wr`] and [`Wc`].
#[allow(missing_docs)]
pub mod verbs {
    pub const WR_WRITE: u32 = 0;
    pub const WR_WRITE_IMM: u32 = 1;
    pub const WR_SEND: u32 = 2;
    pub const SEND_FENCE: u32 = 1;
    pub const SEND_SIGNALED: u32 = 2;
    pub const SEND_SOLICITED: u32 = 4;
    pub const WC_WITH_IMM: u32 = 2;
}

/// The post ring: one page of the daemon's, which a client fills with SENDs. It has no doorbell.
pub mod ring {
    /// The bit of `ProviderAttributes::cap` that offers it.
    pub const CAPABILITY: u8 = 1;
    /// Slots in it, of which one is always empty.
    pub const SLOTS: usize = 8;
    /// Bytes from slot to slot.
    pub const STRIDE: usize = size_of::<super::RingSlot>();
    /// Where a slot's 32-bit flag is. It is 1 when the slot is full.
    pub const FLAG: usize = std::mem::offset_of!(super::RingSlot, flags);
}

macro_rules! ops {
    ($($name:ident = $code:literal,)*) => {
        /// An op code that one side or the other acts on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum Op {
            $($name = $code,)*
        }

        impl Op {
            /// The op with this code, if there is one.
            pub fn from_wire(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

ops! {
    Open = 2,
    Listen = 4,
    ListenFree = 5,
    MrCreate = 6,
    MrFree = 7,
    QpCreate = 8,
    QpModify = 9,
    QpFree = 10,
    CqCreate = 11,
    CqFree = 12,
    CqPoll = 13,
    CmRequest = 15,
    CmReply = 16,
    CmAccept = 17,
    CmReject = 18,
    CmRtu = 19,
    CmEstablished = 20,
    CmDisconnect = 21,
    CmEvent = 23,
    DtoEvent = 24,
    Send = 25,
    ProviderAttributes = 27,
    Receive = 28,
    CmRejectUser = 29,
    PzCreate = 30,
    PzFree = 31,
    QueryDevice = 32,
    QueryPort = 33,
    MmapAlloc = 34,
    MmapFree = 35,
}

impl Header {
    /// The header of a request or an event.
    pub fn request(version: Version, op: Op) -> Self {
        Self { ver: version as u8, op: op as u8, flags: flag::REQUEST, status: 0, req_id: 0.into() }
    }

    /// The header of the reply to this one.
    #[must_use]
    pub fn reply(self, status: u8) -> Self {
        Self { flags: flag::REPLY, status, ..self }
    }
}
