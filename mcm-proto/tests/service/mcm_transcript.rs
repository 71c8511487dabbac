//! The service takes each side's part in the MCM exchanges of the original programs.

use std::collections::BTreeMap;

use mcm_proto::mcm::Message;
use mcm_proto::*;

use crate::rig::*;
use crate::vectors::rows;

fn runs() -> BTreeMap<String, Vec<Message>> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for row in rows("mcm-transcript.tsv").iter().filter(|row| row[4].starts_with("MCM_")) {
        let bytes = hex::decode(&row[5]).unwrap();
        let (op, message) = Message::parse(&bytes).unwrap();
        assert!(row[4].starts_with(&format!("MCM_{op} ")));
        assert_eq!(message.to_bytes()[..], bytes);
        runs.entry(row[0].split(':').next().unwrap().to_owned()).or_default().push(message);
    }
    runs
}

fn handshakes() -> Vec<[Message; 5]> {
    let whole: Vec<_> = runs().into_values().filter_map(|run| run.try_into().ok()).collect();
    assert_eq!(whole.len(), 7);
    whole
}

/// A service in the place of whoever sent `message`.
fn stand_in(message: &Message) -> Node {
    let QpAddr { lid, gid, .. } = message.saddr2.get().qp;
    let port = PortInfo { lid, gid, mcm_qpn: message.sqpn.get(), ..port(LinkLayer::InfiniBand, 1) };
    Node::new(port, ServiceSettings::default())
}

/// What the sender of `message` offered.
fn offered(message: &Message) -> Offer {
    Offer { rx: message.saddr1.get().qp, reads_in: Some(message.rd_in), ..message.offer().unwrap() }
}

/// Compares all but our choice of numbers and the original's stale private data.
#[track_caller]
fn same(ours: &Sent, theirs: Message) {
    let sent = Message::from_bytes(&ours.bytes).unwrap();
    let mut theirs = Message { s_id: sent.s_id, sys_guid: sent.sys_guid, ..theirs };
    theirs.set_private(&theirs.private());
    assert_eq!((ours.bytes.len(), sent), (256, theirs));
    assert_ne!(sent.sys_guid, [0; 8]);
    assert_eq!((ours.to.lid, ours.to.qpn), (sent.daddr1.get().qp.lid, sent.dqpn.get()));
}

#[test]
fn as_the_passive_side() {
    for [req, rep, rtu, dreq, drep] in handshakes() {
        // A daemon with no receive queue pair leaves `qp_type` out too. We state it always.
        let saddr1 = Addr { qp_type: 2, ..rep.saddr1.get() }.into();
        let mut node = stand_in(&rep);
        node.listen(Dialect::Mcm, 1);
        node.datagram(Dialect::Mcm, None, &req.to_bytes());
        let (request, peer) = node.request();
        assert_eq!(peer.offer.private[..], (1..=48).collect::<Vec<u8>>());
        assert_eq!((peer.service, peer.image), (req.sport.get(), Some(req.to_bytes().into())));
        assert_eq!((peer.offer.features, peer.offer.reads_in), (Features::empty(), None));

        let mut offer = offered(&rep);
        offer.wr_ring.take_if(|_| !offer.kind.uses_rings());
        node.command(Command::Accept { owner: SERVER, request, offer });
        same(&node.only(Op::Rep), Message { saddr1, ..rep });
        node.datagram(Dialect::Mcm, None, &rtu.to_bytes());
        assert_eq!(node.notice(SERVER), Notice::Established { wc_ring: rtu.wc.get() });
        node.datagram(Dialect::Mcm, None, &dreq.to_bytes());
        assert_eq!(node.notice(SERVER), Notice::DisconnectRequested(Default::default()));
        node.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        same(&node.only(Op::Drep), Message { saddr1, ..drep });
    }
}

#[test]
fn as_the_active_side() {
    for [req, rep, rtu, dreq, drep] in handshakes() {
        let mut node = stand_in(&req);
        let mut target = req.daddr1.get();
        target.qp.qpn = req.dqpn.get();
        let mut offer = offered(&req);
        if offer.kind == Kind::Host {
            offer.wc_ring = rtu.wc.get();
        }
        let wc = offer.wc_ring.map_or(rep.wc, Into::into);
        node.connect_with(Dialect::Mcm, Target::Raw(target), SERVICE, offer.clone());
        let sent = node.only(Op::Req);
        let sport = Message::from_bytes(&sent.bytes).unwrap().sport;
        let first_wc = if offer.kind == Kind::Host { wc } else { req.wc };
        same(&sent, Message { sport, daddr2: req.daddr1, wc: first_wc, ..req });

        node.datagram(Dialect::Mcm, None, &Message { dport: sport, ..rep }.to_bytes());
        let stated = node.reply().offer;
        assert_eq!((stated.tx, stated.rx.gid), (rep.saddr2.get().qp, stated.tx.gid));
        assert_eq!((stated.wr_ring, stated.mtu, stated.segment_log2), (rep.wr.get(), 5, 17));
        // Where the original daemon echoes rings that nobody reads, we repeat our own.
        let wr = offer.wr_ring.map_or(rep.wr, Into::into);
        node.command(Command::Ready { owner: CLIENT, mtu: 5 });
        node.established(CLIENT);
        same(&node.only(Op::Rtu), Message { sport, wr, wc, ..rtu });
        node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        same(&node.only(Op::Dreq), Message { sport, wr, wc, ..dreq });
        node.datagram(Dialect::Mcm, None, &Message { dport: sport, ..drep }.to_bytes());
        assert_eq!(node.notice(CLIENT), Notice::Disconnected);
    }
}

#[test]
fn a_request_without_a_listener() {
    let [req, reject] = runs()["refused"][..] else { panic!() };
    let mut node = stand_in(&reject);
    node.datagram(Dialect::Mcm, None, &req.to_bytes());
    same(&node.only(Op::RejCm), reject);
    node.finished();

    node.connect(CLIENT, Dialect::Mcm, node.target(Dialect::Mcm), None);
    let sport = Message::from_bytes(&node.only(Op::Req).bytes).unwrap().sport;
    let reject = Message { sport: SERVICE.into(), dport: sport, ..reject }.to_bytes();
    node.datagram(Dialect::Mcm, None, &reject);
    let Notice::Failed { error, image } = node.notice(CLIENT) else { panic!() };
    assert_eq!((error.outcome, image), (Outcome::NonPeerRejected, Some(reject.into())));
}
