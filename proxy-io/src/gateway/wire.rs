//! The messages inside a channel to the `listen` address. Numbers are big-endian.

use mcm_proto::{Addr, Dialect, Gid, LinkLayer, Route};
use zerocopy::byteorder::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// In [`Message::flags`]: the sender waits for an [`Kind::Ack`].
pub const ACK_WANTED: u8 = 1;

/// What the body is.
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
    /// Nothing: all up to [`Message::count`] has been read.
    Ack = 5,
}

impl Kind {
    /// The kind that carries a dialect's messages.
    pub fn of(dialect: Dialect) -> Self {
        if dialect == Dialect::Mcm { Self::Mcm } else { Self::Ucm }
    }

    fn from_wire(kind: u8) -> Option<Self> {
        let all = [Self::Mcm, Self::Ucm, Self::Query, Self::Answer, Self::Ack];
        all.into_iter().find(|known| *known as u8 == kind)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    kind: u8,
    flags: u8,
    lid: U16,
    count: U16,
    body_len: U16,
}

/// One message.
#[derive(Clone, Debug)]
pub struct Message {
    pub kind: Kind,
    /// [`ACK_WANTED`]. Others are ignored.
    pub flags: u8,
    /// Numbers the CM messages to this receiver, for pacing.
    pub count: u16,
    pub body: Vec<u8>,
    /// After a CM message its extension, if it has one. After any other, padding.
    pub rest: Vec<u8>,
}

impl Message {
    /// The bytes before the body.
    pub const HEADER: usize = size_of::<Header>();

    pub fn new(kind: Kind, body: &[u8]) -> Self {
        Self { kind, flags: 0, count: 0, body: body.to_vec(), rest: Vec::new() }
    }

    /// The wire form, from a daemon with this synthetic LID.
    pub fn to_bytes(&self, lid: u16) -> Vec<u8> {
        let header = Header {
            kind: self.kind as u8,
            flags: self.flags,
            lid: lid.into(),
            count: self.count.into(),
            body_len: (self.body.len() as u16).into(),
        };
        [header.as_bytes(), &self.body, &self.rest].concat()
    }

    /// Reads a message and its sender's LID.
    pub fn parse(bytes: &[u8]) -> Option<(Self, u16)> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (body, rest) = rest.split_at_checked(header.body_len.get().into())?;
        let (kind, flags, count) =
            (Kind::from_wire(header.kind)?, header.flags, header.count.get());
        Some((
            Self { kind, flags, count, body: body.to_vec(), rest: rest.to_vec() },
            header.lid.get(),
        ))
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
    /// The size that the answer's datagram is to be padded to.
    pub answer_size: U16,
}

/// The number of a link layer in a [`Query`].
pub fn link_layer_code(link_layer: LinkLayer) -> u8 {
    match link_layer {
        LinkLayer::Tcp => 0,
        LinkLayer::InfiniBand => 1,
        LinkLayer::Roce => 2,
    }
}

/// Answers a [`Query`].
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
