//! What the messages of all dialects have in common.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Addr;

/// The bytes of one message, in any dialect.
pub type Packet = arrayvec::ArrayVec<u8, 256>;

/// What a message asks for. The numbers are the same in every dialect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A request to connect.
    Req = 1,
    /// Its acceptance.
    Rep = 2,
    /// Its rejection by the consumer.
    RejUser = 3,
    /// Its rejection by the provider.
    RejCm = 4,
    /// Ready to use.
    Rtu = 5,
    /// A request to disconnect.
    Dreq = 6,
    /// Its answer.
    Drep = 7,
}

impl Op {
    /// Every op, in the order of their numbers.
    pub const ALL: [Self; 7] =
        [Self::Req, Self::Rep, Self::RejUser, Self::RejCm, Self::Rtu, Self::Dreq, Self::Drep];

    /// The op with this number.
    pub fn from_wire(number: u16) -> Result<Self, Malformed> {
        Self::ALL.into_iter().find(|op| *op as u16 == number).ok_or(Malformed::Op(number))
    }

    /// Whether messages with this op carry private data.
    pub fn has_data(self) -> bool {
        matches!(self, Self::Req | Self::Rep | Self::RejUser)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 7] = ["REQ", "REP", "REJ_USER", "REJ_CM", "RTU", "DREQ", "DREP"];
        f.write_str(NAMES[*self as usize - 1])
    }
}

/// Why bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Malformed {
    #[error("got {got} bytes, expected {expected}")]
    Length { got: usize, expected: usize },
    #[error("version {0} is not supported")]
    Version(u16),
    #[error("unknown op {0}")]
    Op(u16),
    #[error("{size} bytes of private data, where the most is {most}")]
    PrivateData { size: usize, most: usize },
    #[error("its extension cannot be read")]
    Extension,
}

/// An [`Addr`] as it lies in a message.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct WireAddr(pub [u8; Addr::LEN]);

impl WireAddr {
    /// The address.
    pub fn get(self) -> Addr {
        Addr::from_bytes(&self.0)
    }
}

impl From<Addr> for WireAddr {
    fn from(addr: Addr) -> Self {
        Self(addr.to_bytes())
    }
}

impl fmt::Debug for WireAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
