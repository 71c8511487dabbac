//! The transitions that a peer's messages cause.

use std::time::Instant;

use super::Service;
use super::counters::Count;
use super::fault::Fault;
use super::record::{Record, State};
use crate::dialect::Inbound;
use crate::{Notice, Offer, Op, Peer, Reach, RequestId, Route};

/// How often a DREQ that has overtaken the RTU is answered by asking for that RTU.
const EARLY_DREQS: u32 = 5;

impl Service {
    /// Takes a message for a connection. `from` is the peer's connection service.
    pub(super) fn receive(&mut self, now: Instant, record: &mut Record, m: &Inbound, from: Route) {
        use State::*;
        tracing::debug!(target: "cm", "{} from {} while {}", m.op, record.name, record.state.name());
        let (receipt, reason) =
            m.extension.as_ref().map(|more| (more.receipt, more.reason)).unwrap_or_default();
        match (record.state, m.op) {
            (AwaitingReply, Op::Rep) if receipt => self.await_long(now, record),
            _ if receipt => self.counters.add(Count::Duplicates),
            (Requested, Op::Req) if record.is_numbered() => {
                record.timer = Some(now + self.settings.answer_timeout);
                self.send_receipt(record);
            }

            (AwaitingReply, Op::Rep) => self.replied(now, record, m, from),
            (AwaitingReply, Op::RejUser | Op::RejCm) => self.rejected(now, record, m),

            (Requested | AwaitingRtu, Op::RejUser | Op::RejCm) => {
                self.fail_quietly(now, record, Fault::GaveUp(m.op));
            }
            (AwaitingRtu, Op::Rtu) => {
                self.establish(record, m.offer.as_ref().ok().and_then(|offer| offer.wc_ring));
            }
            (AwaitingRtu, Op::Req) if record.sibling || record.dialect.repeats_reply() => {
                self.counters.add(Count::Duplicates);
                self.resend(record, Op::Rep);
            }
            // The peer has connected, used the connection and left. What it sent must not be lost
            // with the RTU, and a daemon like this one still answers a REP.
            (AwaitingRtu, Op::Dreq) if record.sibling && record.early_dreqs < EARLY_DREQS => {
                record.early_dreqs += 1;
                self.resend(record, Op::Rep);
            }
            (AwaitingRtu, Op::Dreq) => {
                self.send(record, Op::Drep);
                self.fail_quietly(now, record, Fault::GaveUp(m.op));
            }

            (Connected | PeerLeaving | AwaitingDrep | TimeWait, Op::Rep) if record.active => {
                self.resend(record, Op::Rtu);
                if record.sibling && record.state == TimeWait {
                    self.send(record, Op::Dreq);
                }
            }
            (Connected, Op::Dreq) => self.peer_leaves(now, record, reason),
            (AwaitingDrep, Op::Dreq) => {
                self.send(record, Op::Drep);
                self.finish(now, record);
            }
            (AwaitingDrep, Op::Drep) => self.finish(now, record),

            (Rejected(_) | TimeWait, Op::Dreq) => self.send(record, Op::Drep),
            (Rejected(reject), Op::Req) => {
                self.counters.add(Count::Duplicates);
                self.send(record, reject);
            }
            (Rejected(_), Op::Rtu) => self.send(record, Op::Dreq),

            (Connected | PeerLeaving | AwaitingDrep | TimeWait, Op::Rtu) | (_, Op::Req)
                if !record.active =>
            {
                self.counters.add(Count::Duplicates);
            }
            (Replied, Op::Rep)
            | (PeerLeaving, Op::Dreq)
            | (TimeWait, Op::Drep)
            | (Rejected(_), Op::Drep | Op::RejCm) => self.counters.add(Count::Duplicates),
            (state, _) => self.unexpected(now, m, from, state.name()),
        }
    }

    pub(super) fn unexpected(&mut self, now: Instant, m: &Inbound, from: Route, state: &str) {
        self.counters.add(Count::Unexpected);
        let (op, port, qpn, lid) = (m.op, m.sport, from.qpn, m.claimed.lid);
        let sender = format_args!("port {port} qpn {qpn:#x} lid {lid} gid {}", from.gid.ip());
        self.note(now, format_args!("unexpected {op} in state \"{state}\" from {sender}"));
    }

    /// Hands a new request to its listener.
    pub(super) fn requested(&mut self, now: Instant, record: &mut Record, peer: Peer) {
        record.enter(State::Requested, Some(now + self.settings.answer_timeout));
        self.tell(record.listener, Notice::Request { request: RequestId(record.id), peer });
    }

    /// The sender of a REQ or REP that states `offer`.
    pub(super) fn peer(record: &Record, m: &Inbound, offer: &Offer, route: Route) -> Peer {
        let mut offer = offer.clone();
        if record.key().is_some() {
            for qp in [&mut offer.rx, &mut offer.tx].into_iter().filter(|qp| qp.gid.is_zero()) {
                qp.gid = route.gid;
            }
        }
        let service = if record.active { record.service } else { m.sport as u16 };
        let (dialect, name) = (record.dialect, record.name.clone());
        Peer { dialect, route, service, name, offer, image: m.image() }
    }

    fn replied(&mut self, now: Instant, record: &mut Record, m: &Inbound, from: Route) {
        if record.key().is_some() {
            record.draft.learn(m);
        }
        record.sibling = m.from_sibling;
        record.reach = if m.extension.is_some() { Reach::Proven } else { Reach::Bare };
        match &m.offer {
            Ok(offer) => {
                record.enter(State::Replied, Some(now + self.settings.answer_timeout));
                self.tell(record.owner, Notice::Reply { peer: Self::peer(record, m, offer, from) });
            }
            Err(why) => self.fail(now, record, Fault::Broken(format!("in the reply, {why}"))),
        }
    }

    fn rejected(&mut self, now: Instant, record: &mut Record, m: &Inbound) {
        self.counters.add(Count::RejectsReceived);
        let fault = match (m.op, record.key()) {
            (Op::RejUser, _) => Fault::UserReject(m.private.clone()),
            (op, Some(key)) => {
                let here = self.port(key.port).map(|port| port.route(key.dialect));
                let here = self.host_name(key.port, here.unwrap_or_default());
                Fault::ProviderReject(format!("{op} to {here} port {}", key.local_port))
            }
            (op, None) => {
                let here = record.call().and_then(|call| call.local);
                let here = here.map_or(String::new(), |local| format!(" to {local}"));
                Fault::ProviderReject(format!("{op}{here}"))
            }
        };
        self.report(now, record, record.phase(), fault, m.image());
        self.close(now, record, State::Gone);
    }
}
