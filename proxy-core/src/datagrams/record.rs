//! A datagram as it travels between daemons: a header, then its bytes. One message of a carrier
//! holds as many as fit.

use mcm_proto::QpAddr;
use mix_proto::model::{Datagram, MAX_DATAGRAM};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::cm::HostName;

const IMMEDIATE: u8 = 1;
const SOLICITED: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    len: U16,
    flags: u8,
    _reserved: u8,
    /// The sender's queue pair number.
    from: U32,
    qkey: U32,
    immediate: [u8; 4],
}

/// The bytes that the record of `datagram` takes.
pub fn len(datagram: &Datagram) -> usize {
    size_of::<Header>() + datagram.bytes.len()
}

/// Appends the record of a datagram that is sent `from` a queue pair.
pub fn encode(datagram: &Datagram, from: u32, out: &mut Vec<u8>) {
    let header = Header {
        len: (datagram.bytes.len() as u16).into(),
        flags: (u8::from(datagram.immediate.is_some()) * IMMEDIATE)
            | (u8::from(datagram.solicited) * SOLICITED),
        _reserved: 0,
        from: from.into(),
        qkey: datagram.qkey.into(),
        immediate: datagram.immediate.unwrap_or_default(),
    };
    out.extend_from_slice(header.as_bytes());
    out.extend_from_slice(datagram.bytes);
}

/// Reads the first record of `bytes`, which came from `host` for the queue pair with handle `qp`.
pub fn decode(bytes: &[u8], host: HostName, qp: u32) -> Option<Datagram<'_>> {
    let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
    Some(Datagram {
        qp,
        peer: QpAddr { lid: host.lid, gid: host.gid, qpn: header.from.get() },
        qkey: header.qkey.get(),
        immediate: (header.flags & IMMEDIATE != 0).then_some(header.immediate),
        solicited: header.flags & SOLICITED != 0,
        bytes: rest.get(..header.len.get().into()).filter(|bytes| bytes.len() <= MAX_DATAGRAM)?,
    })
}
