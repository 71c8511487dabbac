//! SCM: the shared message on a TCP stream, in its old and its new size.

use std::net::SocketAddr;

use super::message::{Fields, Inbound};
use super::{Draft, dcm};
use crate::dcm::{Header, OLDEST_VERSION, VERSION};
use crate::{DisconnectReason, Malformed, Op, Packet, Phase, WireAddr};

/// Connects that one call may make, whatever ends them.
pub const ATTEMPTS: u32 = 5;

/// The bytes by which the header was longer before version 8.
const FILLER: usize = 2;
const RTU: [u8; 4] = [0, VERSION as u8, 0, Op::Rtu as u8];
/// Stock takes any bytes for a DISC, so its second one is free to say why.
const DISC: [u8; 4] = [0, 0, 0xde, 0xad];

/// The TCP port of a service; `None` for the two that have none.
pub fn tcp_port(service: u16) -> Option<u16> {
    Some(service.wrapping_add(1000)).filter(|port| service != 0 && *port != 0)
}

/// What the bytes that have arrived so far amount to.
#[derive(Debug)]
pub enum Read<T> {
    Whole(T),
    /// More must come. If it does not, this is what is wrong.
    Partial(Malformed),
    Bad(Malformed),
}

impl<T> Read<T> {
    /// What is wrong if no more comes.
    pub fn missing(self) -> Option<Malformed> {
        if let Self::Partial(short) = self { Some(short) } else { None }
    }
}

/// A REQ, a REP or a reject.
#[derive(Debug)]
pub struct Frame {
    pub message: Inbound,
    /// Whether the sender's version has the longer header.
    pub old: bool,
    /// Bytes that came after the message.
    pub surplus: usize,
}

/// Reads a REQ, a REP or a reject.
pub fn read(bytes: &[u8]) -> Read<Frame> {
    let (header, rest) = match Header::parse(bytes) {
        Ok(parts) => parts,
        Err(short @ Malformed::Length { .. }) => return Read::Partial(short),
        Err(error) => return Read::Bad(error),
    };
    let size = match dcm::private_size(&header) {
        Ok(size) => size,
        Err(error) => return Read::Bad(error),
    };
    let old = header.ver.get() < 8;
    // A stock client that had to connect twice pads its REQ, though its version says otherwise.
    let padded = header.op == Op::Req as u16 && rest.len() > size;
    let start = if old || padded { FILLER } else { 0 };
    let Some(data) = rest.get(start..start + size) else {
        let expected = Header::LEN + start + size;
        return Read::Partial(Malformed::Length { got: bytes.len(), expected });
    };
    match dcm::inbound(header, data) {
        Ok(message) => Read::Whole(Frame { message, old, surplus: rest.len() - start - size }),
        Err(error) => Read::Bad(error),
    }
}

/// What reading a message that stopped after `bytes` was busy with.
pub fn phase(bytes: &[u8], header_phase: Phase) -> Phase {
    let in_data = Header::parse(bytes).is_ok_and(|(header, _)| header.p_size != 0);
    if in_data { Phase::ReadingPrivateData } else { header_phase }
}

/// Reads an RTU, and says how many bytes came after it.
pub fn read_rtu(bytes: &[u8]) -> Read<usize> {
    let Some(([v0, v1, o0, o1], rest)) = bytes.split_first_chunk() else {
        return Read::Partial(Malformed::Length { got: bytes.len(), expected: RTU.len() });
    };
    match (u16::from_be_bytes([*v0, *v1]), u16::from_be_bytes([*o0, *o1])) {
        (OLDEST_VERSION.., op) if op == Op::Rtu as u16 => Read::Whole(rest.len()),
        (version, op) if op == Op::Rtu as u16 => Read::Bad(Malformed::Version(version)),
        (_, op) => Read::Bad(Malformed::Op(op)),
    }
}

/// Why the peer that sent these bytes on an established connection is leaving.
pub fn read_disc(bytes: &[u8]) -> DisconnectReason {
    match *bytes {
        [0, reason, 0xde, 0xad, ..] => DisconnectReason::from_wire(reason),
        _ => DisconnectReason::Orderly,
    }
}

/// Names our end of the socket in a message. `daemon_port` is 0 unless the fabric is `tcp`.
pub fn address(draft: &mut Draft, local: SocketAddr, daemon_port: u32) {
    let Draft::Dcm(draft) = draft else { return };
    let mut sockaddr = WireAddr::default();
    if let SocketAddr::V4(local) = local {
        sockaddr.0[..2].copy_from_slice(&2u16.to_le_bytes());
        sockaddr.0[2..4].copy_from_slice(&local.port().to_be_bytes());
        sockaddr.0[4..8].copy_from_slice(&local.ip().octets());
    }
    draft.fields.daddr = sockaddr;
    draft.fields.sqpn = daemon_port.into();
}

/// Gives a reject the requester's address, from which stock picks its event.
pub fn answer(draft: &mut Draft, request: &Inbound) {
    if let (Draft::Dcm(draft), Fields::Dcm(request)) = (draft, &request.fields) {
        let Header { saddr, rd_in, mtu, .. } = *request;
        draft.fields = Header { saddr, rd_in, mtu, ..draft.fields };
    }
}

/// The bytes for an op, with the longer header if `padded`.
pub fn encode(draft: &Draft, op: Op, padded: bool, reason: DisconnectReason) -> Packet {
    match (op, draft) {
        (Op::Rtu, _) => RTU.into_iter().collect(),
        (Op::Dreq | Op::Drep, _) => {
            [DISC[0], reason.to_wire(), DISC[2], DISC[3]].into_iter().collect()
        }
        (_, Draft::Dcm(draft)) if padded => draft.encode(op, FILLER),
        _ => draft.encode(op),
    }
}
