//! UCM: the shared message in datagrams.

use super::dcm::{self, Draft};
use super::message::{Envelope, Inbound};
use crate::dcm::Header;
use crate::{Addr, Malformed, Op, QpAddr, Route};

pub(super) fn parse(bytes: &[u8]) -> Result<Inbound, Malformed> {
    let (header, rest) = Header::parse(bytes)?;
    let size = match Op::from_wire(header.op.get())? {
        Op::Req => dcm::private_size(&header)?,
        // Stock leaves the REQ's size in later messages that have no data.
        op if op.has_data() => rest.len().min(header.p_size.get().into()),
        _ => 0,
    };
    let short = Malformed::Length { got: bytes.len(), expected: Header::LEN + size };
    dcm::inbound(header, rest.get(..size).ok_or(short)?)
}

pub(super) fn address(draft: &mut Draft, Envelope { sport, sqpn, dport, target }: Envelope) {
    draft.fields = Header {
        sport: sport.into(),
        dport: dport.into(),
        sqpn: sqpn.into(),
        dqpn: target.qp.qpn.into(),
        s_id: u32::from(sport).into(),
        daddr: Addr::published(QpAddr { qpn: 0, ..target.qp }, None).into(),
        ..draft.fields
    };
}

pub(super) fn answering(message: &Header, local: Route, random: u64) -> Draft {
    // Stock knows us by the LID that it addressed, and picks its event by the `qp_type`.
    let qp = QpAddr { lid: message.daddr.get().qp.lid, gid: local.gid, qpn: 0 };
    let saddr = Addr { qp, qp_type: message.saddr.get().qp_type, ..Addr::default() };
    let fields = Header {
        sport: message.dport,
        dport: message.sport,
        sportx: message.dportx,
        dportx: message.sportx,
        sqpn: message.dqpn,
        dqpn: message.sqpn,
        s_id: u32::from(random as u16).max(1).into(),
        d_id: message.s_id,
        rd_in: message.rd_in,
        mtu: message.mtu,
        saddr: saddr.into(),
        daddr: message.saddr,
        ..Header::new(Op::Rep)
    };
    Draft { fields, ..Draft::default() }
}

pub(super) fn learn(draft: &mut Draft, reply: &Header) {
    draft.fields.d_id = reply.s_id;
    draft.fields.daddr = reply.saddr;
}
