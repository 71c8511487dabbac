//! What travels to and from the `listen` address: a payload, then a trailer. Numbers are big-endian.

use mcm_proto::{Addr, Dialect, Gid, LinkLayer, Route};
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Carrier, Keys, Proof};

/// Longer datagrams are not ours.
pub const MAX_DATAGRAM: usize = 1024;

const MAGIC: [u8; 4] = *b"mpxy";
const VERSION: u8 = 1;
const PURPOSE: &str = "mpxyd datagram 1";

/// In [`Header::flags`]: the sender has a key.
pub const KEYED: u8 = 1;
/// In [`Header::flags`]: the sender waits for an [`Kind::Ack`].
pub const ACK_WANTED: u8 = 2;

/// What the payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An MCM message.
    Mcm = 1,
    /// A UCM message.
    Ucm = 2,
    /// A [`Query`].
    Query = 3,
    /// An [`Answer`].
    Answer = 4,
    /// Nothing: all up to [`Header::count`] has been read. Also tells the sender's epoch and clock.
    Ack = 5,
    /// Nothing, and no proof: the keys or the fabrics differ, as the header shows.
    Refusal = 6,
}

impl Kind {
    /// The kind that carries a dialect's messages.
    pub fn of(dialect: Dialect) -> Self {
        if dialect == Dialect::Mcm { Self::Mcm } else { Self::Ucm }
    }

    fn from_wire(kind: u8) -> Option<Self> {
        let all = [Self::Mcm, Self::Ucm, Self::Query, Self::Answer, Self::Ack, Self::Refusal];
        all.into_iter().find(|known| *known as u8 == kind)
    }
}

/// A moment in the life of one daemon.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Stamp {
    /// Random, and new at each start.
    pub epoch: U64,
    /// Seconds since that start.
    pub clock: U32,
}

/// The part of the trailer that the proof covers, along with all before it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    /// A [`Kind`].
    pub kind: u8,
    /// The sender's [`Carrier`].
    pub carrier: u8,
    /// [`KEYED`] and [`ACK_WANTED`]. Others are ignored.
    pub flags: u8,
    /// 0.
    pub reserved: u8,
    /// The sender's synthetic LID.
    pub lid: U16,
    /// Numbers the CM messages to this receiver, for pacing.
    pub count: U16,
    /// Numbers all of the sender's datagrams, against replay.
    pub sequence: U64,
    /// The sender's time.
    pub from: Stamp,
    /// The receiver's time, as far as the sender knows it.
    pub to: Stamp,
}

/// Read from the end, so a later release can put more fields in front and raise `len`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Trailer {
    header: Header,
    proof: Proof,
    len: u8,
    version: u8,
    magic: [u8; 4],
}

/// Appends the trailer to the payload in `datagram`.
pub fn seal(datagram: &mut Vec<u8>, header: Header, keys: Option<&Keys>) {
    let proof = keys.map(|keys| keys.prove(PURPOSE, &[datagram, header.as_bytes()]));
    let (proof, len) = (proof.unwrap_or_default(), size_of::<Trailer>() as u8);
    let trailer = Trailer { header, proof, len, version: VERSION, magic: MAGIC };
    datagram.extend_from_slice(trailer.as_bytes());
}

/// A datagram in our format, not yet trusted.
pub struct Datagram<'a> {
    /// What it carries.
    pub kind: Kind,
    /// The sender's fabric.
    pub carrier: Carrier,
    /// The rest of the trailer.
    pub header: Header,
    /// What comes before the trailer.
    pub payload: &'a [u8],
    proved: &'a [u8],
    proof: Proof,
}

impl<'a> Datagram<'a> {
    /// Splits a datagram, if it is one of ours.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (proved, trailer) = Trailer::ref_from_suffix(bytes).ok()?;
        let extra = usize::from(trailer.len).checked_sub(size_of::<Trailer>())?;
        if (trailer.magic, trailer.version) != (MAGIC, VERSION) {
            return None;
        }
        let carriers = [Carrier::Tcp, Carrier::Verbs];
        Some(Self {
            kind: Kind::from_wire(trailer.header.kind)?,
            carrier: carriers.into_iter().find(|known| *known as u8 == trailer.header.carrier)?,
            header: trailer.header,
            payload: &proved[..proved.len().checked_sub(extra)?],
            proved,
            proof: trailer.proof,
        })
    }

    /// Whether the sender says that it has a key.
    pub fn is_keyed(&self) -> bool {
        self.header.flags & KEYED != 0
    }

    /// Whether the sender has one of `keys`, or like us has none.
    pub fn agrees_with(&self, keys: Option<&Keys>) -> bool {
        keys.map_or(!self.is_keyed(), |keys| {
            keys.verify(PURPOSE, &[self.proved, self.header.as_bytes()], &self.proof)
        })
    }
}

/// Asks where a daemon takes CM datagrams, and describes the port that they would come from.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Query {
    /// Echoed in the answer.
    pub id: U64,
    /// [`Kind::Mcm`] or [`Kind::Ucm`].
    pub kind: u8,
    /// See [`link_layer_code`].
    pub link_layer: u8,
    /// 1 if the port is the one that the asker's clients get when they name none.
    pub is_default: u8,
    /// The port's number.
    pub number: u8,
    /// The port's GID.
    pub gid: [u8; 16],
    /// The device's name, cut or padded with zeros.
    pub device: [u8; 32],
}

/// The number of a link layer in a [`Query`].
pub fn link_layer_code(link_layer: LinkLayer) -> u8 {
    match link_layer {
        LinkLayer::Tcp => 0,
        LinkLayer::InfiniBand => 1,
        LinkLayer::Roce => 2,
    }
}

/// Answers a [`Query`], and is shorter than one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Answer {
    /// The query's.
    pub id: U64,
    /// A published address; all zeros if the daemon has no active port on the asker's link layer.
    address: [u8; Addr::LEN],
}

impl Answer {
    /// Makes one.
    pub fn new(id: U64, route: Option<Route>) -> Self {
        let publish = |route| Self { id, address: Addr::published(route, None).to_bytes() };
        route.map_or(Self { id, ..Self::new_zeroed() }, publish)
    }

    /// Where the daemon takes the datagrams.
    pub fn route(&self) -> Option<Route> {
        Some(Addr::from_bytes(&self.address).qp).filter(|route| route.qpn != 0)
    }
}

/// Whether two GIDs are likely to share a subnet: a /24 in IPv4, else a /64.
pub fn near(a: Gid, b: Gid) -> bool {
    let prefix = if a.ip().is_ipv4() { 15 } else { 8 };
    a.0[..prefix] == b.0[..prefix]
}
