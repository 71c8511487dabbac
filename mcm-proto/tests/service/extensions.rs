//! What only our own daemons say to each other: purposes, principals and reasons.

use std::time::Duration;

use mcm_proto::*;

use crate::rig::*;

fn principal(user: &str, tenant: &str) -> Principal {
    Principal { uid: 1000, user: user.into(), tenant: tenant.into(), ..Principal::default() }
}

fn offer(node: &Node, purpose: Purpose, principal: &Principal, private: &[u8]) -> Offer {
    Offer { purpose, principal: Some(principal.clone()), ..node.offer(private) }
}

fn listen(node: &mut Node, owner: Owner, purpose: Purpose, tenant: &str, service: u16) -> u16 {
    let (port, dialect, principal) = (PORT, Dialect::Mcm, principal("", tenant));
    node.command(Command::Listen { owner, port, dialect, service, backlog: 8, purpose, principal });
    match node.notice(owner) {
        Notice::Listening(Ok(service)) => service,
        other => panic!("{other:?}"),
    }
}

fn call(pair: &mut Pair, service: u16, purpose: Purpose, tenant: &str, private: &[u8]) {
    let offer = offer(&pair.active, purpose, &principal("ann", tenant), private);
    pair.active.connect_with(pair.dialect, pair.passive.target(pair.dialect), service, offer);
}

#[track_caller]
fn request(node: &mut Node, owner: Owner) -> (RequestId, Peer) {
    match node.notice(owner) {
        Notice::Request { request, peer } => (request, peer),
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_end_learns_the_others_user_and_an_original_vouches_for_nobody() {
    for mut pair in Pair::each().chain([Pair::new(Dialect::Ucm)]) {
        let vouched = |user| (!pair.original).then(|| principal(user, ""));
        let (ann, bob) = (vouched("ann"), vouched("bob"));
        call(&mut pair, SERVICE, Purpose::Service, "", b"");
        pair.forth(Op::Req);
        let (request, peer) = pair.passive.request();
        assert_eq!(peer.offer.principal, ann);
        // What a daemon knows of its own client's standing is not sent.
        let ours = Principal { local: true, plain: true, ..principal("bob", "") };
        let offer = offer(&pair.passive, Purpose::Service, &ours, b"");
        pair.passive.command(Command::Accept { owner: SERVER, request, offer });
        pair.back(Op::Rep);
        assert_eq!(pair.active.reply().offer.principal, bob);
    }
}

#[test]
fn a_tenant_has_its_own_services_and_reaches_only_its_namesake() {
    let mut pair = Pair::new(Dialect::Mcm);
    listen(&mut pair.passive, owner(20), Purpose::Service, "red", SERVICE);
    call(&mut pair, SERVICE, Purpose::Service, "blue", b"");
    pair.forth(Op::Req);
    pair.back(Op::RejCm);
    pair.active.failure(CLIENT, Outcome::NonPeerRejected, Phase::AwaitingReply);

    call(&mut pair, SERVICE, Purpose::Service, "red", b"");
    pair.forth(Op::Req);
    let (_, peer) = request(&mut pair.passive, owner(20));
    assert_eq!(peer.offer.principal, Some(principal("ann", "red")));
    // Neither a stranger nor another tenant can withdraw it.
    let mut forged = pair.forth.clone().unwrap().as_op(Op::RejCm);
    forged.extension.as_mut().unwrap().tenant = Tenant::default();
    pair.give_passive(&forged);
    pair.give_passive(&Sent { extension: None, ..forged });
    pair.passive.quiet();
    pair.forge_forth(Op::RejCm);
    assert!(matches!(pair.passive.notice(owner(20)), Notice::Withdrawn { .. }));
}

#[test]
fn a_bare_message_does_not_touch_a_connection_with_a_proven_peer() {
    let mut pair = Pair::new(Dialect::Mcm);
    pair.connected();
    let dreq = pair.forth.clone().unwrap().as_op(Op::Dreq);
    pair.give_passive(&Sent { extension: None, ..dreq.clone() });
    pair.passive.quiet();
    pair.give_passive(&dreq);
    assert!(matches!(pair.passive.notice(SERVER), Notice::DisconnectRequested(_)));
}

#[test]
fn bare_ids_have_their_own_services_and_room_for_224_bytes() {
    let mut pair = Pair::new(Dialect::Mcm);
    let picked = [20, 21].map(|id| listen(&mut pair.passive, owner(id), Purpose::Id, "", 0));
    assert!(picked[0] != picked[1] && !picked.contains(&0));
    listen(&mut pair.passive, owner(22), Purpose::Id, "", SERVICE);

    call(&mut pair, SERVICE, Purpose::Id, "", &[1; 224]);
    pair.forth(Op::Req);
    let (id, peer) = request(&mut pair.passive, owner(22));
    assert_eq!((peer.offer.purpose, &peer.offer.private[..]), (Purpose::Id, &[1; 224][..]));
    pair.passive.command(Command::Reject { request: id, refusal: Refusal::User(data(&[2; 224])) });
    pair.back(Op::RejUser);
    let error = pair.active.failure(CLIENT, Outcome::PeerRejected, Phase::AwaitingReply);
    assert_eq!(error.private[..], [2; 224]);

    call(&mut pair, picked[0], Purpose::Id, "", b"");
    pair.forth(Op::Req);
    let (id, _) = request(&mut pair.passive, owner(20));
    let offer = offer(&pair.passive, Purpose::Id, &principal("bob", ""), &[3; 224]);
    pair.passive.command(Command::Accept { owner: SERVER, request: id, offer });
    pair.back(Op::Rep);
    assert_eq!(pair.active.reply().offer.private[..], [3; 224]);
}

#[test]
fn a_request_by_number_waits_for_hours_but_not_for_a_requester_that_vanished() {
    let settings = ServiceSettings { workers: 4, ..ServiceSettings::default() };
    let mut pair = Pair::with(LinkLayer::Tcp, Dialect::Mcm, &settings);
    let (purpose, receiver) = (Purpose::Pair { from: 9, to: 7 }, Owner::of_number(7, 4));
    call(&mut pair, 0, purpose, "red", b"");
    pair.forth(Op::Req);
    let (id, peer) = request(&mut pair.passive, receiver);
    assert_eq!(peer.offer.purpose, purpose);
    pair.back(Op::Rep);
    for _ in 0..3 * 3600 {
        pair.active.pass(ms(1000));
        pair.passive.pass(ms(1000));
        if !pair.active.sent.is_empty() {
            pair.forth(Op::Req);
            pair.back(Op::Rep);
        }
        pair.active.quiet();
        pair.passive.quiet();
    }
    pair.passive.accept(id);
    pair.back(Op::Rep);
    assert_eq!(pair.active.reply().offer.purpose, purpose);
    pair.active.command(Command::Release { owner: CLIENT, reason: DisconnectReason::Abrupt });
    pair.forth(Op::RejCm);
    pair.passive.failure(SERVER, Outcome::Broken, Phase::AwaitingRtu);

    call(&mut pair, 0, Purpose::Datagrams { to: 7 }, "", b"");
    pair.forth(Op::Req);
    let (id, _) = request(&mut pair.passive, receiver);
    assert_eq!(pair.passive.until_notice(), Duration::from_secs(300));
    assert_eq!(pair.passive.notice(receiver), Notice::Withdrawn { request: id });
}

#[test]
fn an_all_to_all_of_256_local_ranks_waits_and_connects_with_no_time_passing() {
    let mut node = Node::on(LinkLayer::Tcp, 1);
    let (port, dialect, target) = (node.port.clone(), Dialect::Mcm, node.target(Dialect::Mcm));
    let count = 256 * 255;
    for n in 0..count {
        let offer = offer(&node, Purpose::Pair { from: n, to: n }, &principal("", ""), b"");
        let owner = owner(10 + u64::from(n));
        node.command(Command::Connect {
            owner,
            port: PORT,
            dialect,
            target,
            service: 0,
            offer,
            timeout: None,
        });
    }
    let carry = |node: &mut Node| {
        while !node.sent.is_empty() {
            for sent in std::mem::take(&mut node.sent) {
                node.take(&port, &sent);
            }
        }
        std::mem::take(&mut node.notices)
    };
    let requests = carry(&mut node);
    assert_eq!(requests.len(), count as usize);
    // The last to come is served though all the others still wait.
    let Some((_, Notice::Request { request, .. })) = requests.last() else { panic!() };
    node.accept(*request);
    let [(owner, Notice::Reply { .. })] = carry(&mut node)[..] else { panic!("no reply") };
    node.command(Command::Ready { owner, mtu: 5 });
    carry(&mut node);
    assert_eq!((node.counter("cm_established"), node.counter("cm_retries")), (2, 0));
}

#[test]
fn a_disconnect_says_why() {
    use DisconnectReason::*;
    for reason in [Orderly, Abrupt, Died, Stopping, Broken] {
        for mut pair in Pair::each().chain([Pair::new(Dialect::Ucm)]) {
            pair.connected();
            pair.active.command(Command::Release { owner: CLIENT, reason });
            pair.forth(Op::Dreq);
            let heard = if pair.original { Orderly } else { reason };
            assert_eq!(pair.passive.notice(SERVER), Notice::DisconnectRequested(heard));
        }
    }
}
