//! Reading and filling MCM messages.

use super::message::{Envelope, Fields, Inbound};
use crate::mcm::{Message, WireRing};
use crate::{Addr, Features, Malformed, Offer, Op, Packet, QpAddr, Route};

/// The top byte of our `s_id`. The original puts 0 or a process id there, and echoes ours.
const ID_MARK: u32 = 0xd8;
/// The same in release 0.1.0, whose rings ours no longer agree with.
const OLD_ID_MARK: u32 = 0xd7;

fn is_marked(id: u32) -> bool {
    id >> 24 == ID_MARK
}

pub(super) fn parse(bytes: &[u8]) -> Result<Inbound, Malformed> {
    let (op, message) = Message::parse(bytes)?;
    let (first, second) = (message.saddr1.get().qp, message.saddr2.get().qp);
    let gid = if second.gid.is_zero() { first.gid } else { second.gid };
    Ok(Inbound {
        op,
        sport: message.sport.get().into(),
        dport: message.dport.get(),
        dqpn: message.dqpn.get(),
        claimed: Route { lid: first.lid, gid, qpn: message.sqpn.get() },
        sender_id: message.s_id.get(),
        our_id: Some(message.d_id.get()).filter(|id| is_marked(*id)),
        from_sibling: is_marked(message.s_id.get()),
        offer: match message.s_id.get() >> 24 {
            OLD_ID_MARK => Err("version mismatch: its daemon is of release 0.1.0; upgrade it"),
            _ => message.offer().ok_or("its endpoint kind is unknown"),
        },
        private: message.private(),
        extension: None,
        fields: Fields::Mcm(message),
    })
}

#[derive(Clone, Debug)]
pub(crate) struct Draft {
    pub(super) fields: Message,
    features: Features,
}

impl Draft {
    pub(super) fn new(random: u64) -> Self {
        let mut fields = Message::new(Op::Req);
        fields.s_id = (ID_MARK << 24 | random as u32 >> 8).into();
        // An original daemon that met its own GUID here would take us for itself.
        fields.sys_guid = (random >> 33 | 1).to_le_bytes();
        Self { fields, features: Features::empty() }
    }

    pub(super) fn of_request(fields: Message) -> Self {
        Self { fields, features: fields.features() }
    }

    pub(super) fn answering(message: &Message, local: Route, random: u64) -> Self {
        let Message { s_id, sys_guid, .. } = Self::new(random).fields;
        let mut fields = Message { s_id, sys_guid, ..message.turned_around() };
        fields.set_private(&[]);
        // The daemon matches on the first LID and the host provider on the second.
        let (mut first, mut second) = (fields.saddr1.get(), fields.saddr2.get());
        if first.qp.lid == 0 {
            first.qp.lid = local.lid;
        }
        second.qp = QpAddr { lid: first.qp.lid, gid: local.gid, ..second.qp };
        (fields.saddr1, fields.saddr2) = (first.into(), second.into());
        Self { fields, features: Features::empty() }
    }

    pub(super) fn lid(&self) -> u16 {
        self.fields.saddr1.get().qp.lid
    }

    pub(super) fn address(&mut self, Envelope { sport, sqpn, dport, target }: Envelope) {
        let daddr = Addr { qp: QpAddr { qpn: 0, ..target.qp }, ..target }.into();
        self.fields = Message {
            sport: sport.into(),
            dport: dport.into(),
            sqpn: sqpn.into(),
            dqpn: target.qp.qpn.into(),
            daddr1: daddr,
            daddr2: daddr,
            ..self.fields
        };
    }

    pub(super) fn state(&mut self, offer: &Offer, addr: impl Fn(QpAddr) -> Addr) {
        let addr = |qp| Addr { ep_map: offer.kind as u8, ..addr(qp) }.into();
        self.features = offer.features;
        self.fields = Message {
            rd_in: offer.reads_in.unwrap_or(0),
            mtu: offer.mtu,
            seg_sz: offer.segment_log2,
            saddr1: addr(offer.rx),
            saddr2: addr(offer.tx),
            wr: offer.wr_ring.map_or(self.fields.wr, WireRing::from),
            wc: offer.wc_ring.map_or(self.fields.wc, WireRing::from),
            ..self.fields
        };
        self.fields.set_private(&offer.private);
    }

    pub(super) fn learn(&mut self, reply: &Message) {
        let ours_or = |ours: WireRing, echo| if ours.get().is_some() { ours } else { echo };
        self.fields = Message {
            d_id: reply.s_id,
            daddr1: reply.saddr1,
            daddr2: reply.saddr2,
            wr: ours_or(self.fields.wr, reply.wr),
            wc: ours_or(self.fields.wc, reply.wc),
            ..self.fields
        };
    }

    pub(super) fn encode(&self, op: Op) -> Packet {
        let mut message = Message { op: (op as u16).into(), ..self.fields };
        message.set_features(self.features);
        if !op.has_data() {
            message.set_private(&[]);
        }
        if matches!(op, Op::RejUser | Op::RejCm) {
            let (wr, wc) = Default::default();
            message = Message { rd_in: 0, mtu: 0, seg_sz: 0, wr, wc, ..message };
        }
        message.to_bytes().into()
    }
}
