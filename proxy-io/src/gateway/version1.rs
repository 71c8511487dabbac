//! Just enough of the protocol's first version to tell that a peer speaks it.
//!
//! Release 0.1.0 drops our frames in silence, but refuses a datagram in its own format whose proof
//! is wrong. That format is a payload and a trailer.

use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

const END: [u8; 6] = *b"\x4e\x01mpxy";
const QUERY: u8 = 3;
const REFUSAL: u8 = 6;
const KEYED: u8 = 1;
/// A flag that version 1 ignores. By it, daemons like this one know a probe and ignore that.
const PROBE: u8 = 0x80;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Trailer {
    kind: u8,
    carrier: u8,
    flags: u8,
    _numbers: [u8; 13],
    /// Any number. A refusal echoes it in `to`.
    from: U64,
    _from_clock: [u8; 4],
    to: U64,
    _to_clock_and_proof: [u8; 36],
    end: [u8; 6],
}

/// A datagram in that format.
#[derive(Debug, PartialEq, Eq)]
pub enum Datagram {
    /// An old daemon calls. This refusal makes it give up at once.
    Call(Vec<u8>),
    /// An old daemon answers the probe with this number.
    Refusal(u32),
    /// A new daemon's probe, or its refusal.
    Other,
}

/// Draws a refusal from an old daemon.
pub fn probe(number: u32) -> Vec<u8> {
    let from = u64::from(number).into();
    let trailer = Trailer {
        kind: QUERY,
        carrier: 1,
        flags: KEYED | PROBE,
        from,
        end: END,
        ..Trailer::new_zeroed()
    };
    trailer.as_bytes().to_vec()
}

/// Reads a datagram, if it is in that format.
pub fn parse(bytes: &[u8]) -> Option<Datagram> {
    let (_, theirs) =
        Trailer::ref_from_suffix(bytes).ok().filter(|(_, trailer)| trailer.end == END)?;
    Some(match theirs.kind {
        _ if theirs.flags & PROBE != 0 => Datagram::Other,
        REFUSAL => theirs.to.get().try_into().map_or(Datagram::Other, Datagram::Refusal),
        _ => {
            let (carrier, to) = (theirs.carrier, theirs.from);
            let refusal = Trailer {
                kind: REFUSAL,
                carrier,
                flags: KEYED | PROBE,
                to,
                end: END,
                ..Trailer::new_zeroed()
            };
            Datagram::Call(refusal.as_bytes().to_vec())
        }
    })
}
