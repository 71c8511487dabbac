//! Reading and filling the message that SCM and UCM share.

use super::message::{Fields, Inbound, RC};
use crate::dcm::Header;
use crate::{Addr, MAX_PRIVATE_DATA, Malformed, Offer, Op, Packet, PrivateData, QpAddr, Route};

/// The message's `p_size`, if that much private data is allowed.
pub(super) fn private_size(header: &Header) -> Result<usize, Malformed> {
    match usize::from(header.p_size.get()) {
        size @ 0..=MAX_PRIVATE_DATA => Ok(size),
        size => Err(Malformed::PrivateData { size, most: MAX_PRIVATE_DATA }),
    }
}

pub(super) fn inbound(header: Header, data: &[u8]) -> Result<Inbound, Malformed> {
    let private: PrivateData = data.iter().copied().take(MAX_PRIVATE_DATA).collect();
    let saddr = header.saddr.get();
    let high_port = if header.ver.get() >= 8 { header.sportx } else { 0 };
    Ok(Inbound {
        op: Op::from_wire(header.op.get())?,
        sport: u32::from(high_port) << 16 | u32::from(header.sport.get()),
        dport: header.dport.get(),
        dqpn: header.dqpn.get(),
        claimed: Route { qpn: header.sqpn.get(), ..saddr.qp },
        sender_id: header.s_id.get(),
        our_id: None,
        from_sibling: false,
        offer: match saddr.qp_type {
            RC => Ok(header.offer(private.clone())),
            _ => Err("its endpoint is not a reliable connection"),
        },
        private,
        extension: None,
        fields: Fields::Dcm(header),
    })
}

#[derive(Clone, Debug)]
pub(crate) struct Draft {
    pub(super) fields: Header,
    pub(super) private: PrivateData,
}

impl Default for Draft {
    fn default() -> Self {
        Self { fields: Header::new(Op::Req), private: PrivateData::new() }
    }
}

impl Draft {
    pub(super) fn lid(&self) -> u16 {
        self.fields.saddr.get().qp.lid
    }

    pub(super) fn state(&mut self, offer: &Offer, addr: impl Fn(QpAddr) -> Addr) {
        self.fields.rd_in = offer.reads_in.unwrap_or(0);
        self.fields.mtu = offer.mtu;
        self.fields.saddr = addr(offer.rx).into();
        self.set_private(&offer.private);
    }

    pub(super) fn set_private(&mut self, data: &[u8]) {
        self.private = data.iter().copied().take(MAX_PRIVATE_DATA).collect();
    }

    /// The header, `filler` zeros, and the private data.
    pub(super) fn encode(&self, op: Op, filler: usize) -> Packet {
        let data = if op.has_data() { &self.private[..] } else { &[] };
        let (op, p_size) = ((op as u16).into(), (data.len() as u16).into());
        let header = Header { op, p_size, ..self.fields }.to_bytes();
        header.iter().chain(std::iter::repeat_n(&0, filler)).chain(data).copied().collect()
    }
}
