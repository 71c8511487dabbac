//! What the two sides of a connection tell each other while they replace its transport.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most atomics that a side has unfinished, and so the most results that its peer remembers.
pub const ATOMICS_IN_DOUBT: usize = 64;

/// How far a side has come with a new transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RelinkStep {
    /// It wants to end the old one, or is ending it.
    Stopping,
    /// That is gone. From here on, its statement says how far it got.
    Unlinked,
    /// The side that sent the REQ offers a new one.
    Offered,
    /// The other has connected its own to that.
    Paired,
    /// It moves data.
    Open,
}

/// All that one side has to say. It is repeated until the other has caught up, and one with a later
/// epoch or step replaces all before it, so neither loss nor reordering matters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statement {
    /// The number of the new transport. The handshake made number 0.
    pub epoch: u32,
    /// How far it has come with that.
    pub step: RelinkStep,
    /// How many of the other side's fragments it has carried out, over all transports. It wraps.
    pub executed: u32,
    /// What the last atomics among those found, oldest first.
    pub atomics: Vec<u64>,
    /// The status with which it refused the next one, if it did.
    pub refusal: Option<u8>,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    epoch: U32,
    executed: U32,
    step: u8,
    refusal: u8,
    atomics: u8,
}

impl Statement {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let header = Header {
            epoch: self.epoch.into(),
            executed: self.executed.into(),
            step: self.step as u8,
            refusal: self.refusal.unwrap_or(0),
            atomics: self.atomics.len() as u8,
        };
        out.extend_from_slice(header.as_bytes());
        out.extend(self.atomics.iter().flat_map(|value| value.to_be_bytes()));
    }

    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        use RelinkStep::*;
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (atomics, _) = <[U64]>::ref_from_prefix_with_elems(rest, header.atomics.into()).ok()?;
        Some(Self {
            epoch: header.epoch.get(),
            step: *[Stopping, Unlinked, Offered, Paired, Open].get(usize::from(header.step))?,
            executed: header.executed.get(),
            atomics: atomics.iter().map(|value| value.get()).collect(),
            refusal: Some(header.refusal).filter(|status| *status != 0),
        })
    }
}
