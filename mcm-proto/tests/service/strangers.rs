//! Who may deal with a peer that proves no key.

use mcm_proto::*;

use crate::rig::*;

fn node(link: LinkLayer, host: u8, allowed: bool) -> Node {
    let mut node =
        Node::new(port(link, host), ServiceSettings { allow_scm: allowed, ..Default::default() });
    node.service.set_key_policy(KeyPolicy { keyed: false, allow_unauthenticated: allowed });
    node
}

fn connect(node: &mut Node, dialect: Dialect, target: Target, client: &Principal) {
    let offer = Offer { principal: Some(client.clone()), ..node.offer(b"chosen") };
    node.connect_with(dialect, target, SERVICE, offer);
}

fn listen(node: &mut Node, dialect: Dialect, principal: Principal) {
    let (owner, port, service, purpose) = (LISTENER, PORT, SERVICE, Purpose::Service);
    node.command(Command::Listen { owner, port, dialect, service, backlog: 8, purpose, principal });
}

fn red() -> Principal {
    Principal { tenant: "red".into(), ..local() }
}

#[test]
fn scm_is_for_the_daemons_own_user_unless_allowed_and_never_for_a_tenant() {
    let guest = Principal::default();
    for (client, allowed, refusal) in [
        (guest.clone(), false, "allow_scm"),
        (guest, true, ""),
        (local(), false, ""),
        (red(), true, "tenant"),
    ] {
        let mut node = node(LinkLayer::Tcp, 1, allowed);
        connect(&mut node, Dialect::Scm, Target::Ip("192.0.2.2:0".parse().unwrap()), &client);
        listen(&mut node, Dialect::Scm, client);
        if refusal.is_empty() {
            assert!(matches!(
                node.streams[..],
                [StreamAction::Connect { .. }, StreamAction::Listen { .. }]
            ));
            continue;
        }
        assert_eq!((&node.streams[..], node.notices.len()), (&[][..], 2));
        assert!(node.notices.iter().all(|notice| format!("{notice:?}").contains(refusal)));
    }
}

#[test]
fn a_request_goes_bare_on_an_adapter_only_for_the_daemons_own_user_or_if_allowed() {
    let guest = Principal::default();
    for (client, allowed, expected) in [
        (&guest, false, Reach::Proven),
        (&guest, true, Reach::Either),
        (&local(), false, Reach::Either),
        (&red(), true, Reach::Proven),
    ] {
        let mut node = node(LinkLayer::InfiniBand, 1, allowed);
        let offer = Offer { principal: Some(client.clone()), ..node.offer(b"") };
        let (owner, port, dialect, target) =
            (CLIENT, PORT, Dialect::Mcm, node.target(Dialect::Mcm));
        let connect =
            Command::Connect { owner, port, dialect, target, service: 1, offer, timeout: None };
        node.service.handle_command(node.now, connect);
        assert!(
            matches!(node.service.poll_action(), Some(Action::Send { reach, .. }) if reach == expected)
        );
    }
    let mut node = node(LinkLayer::InfiniBand, 1, false);
    let target = node.target(Dialect::Mcm);
    connect(&mut node, Dialect::Mcm, target, &guest);
    node.until_notice();
    let error = node.failure(CLIENT, Outcome::Unreachable, Phase::AwaitingReply);
    assert!(error.cause.contains("allow_unauthenticated"), "{error}");
}

#[test]
fn a_bare_request_on_an_adapter_reaches_only_plain_clients_of_a_keyless_daemon_unless_allowed() {
    for (dialect, bits) in DATAGRAM_DIALECTS.into_iter().flat_map(|d| (0..16).map(move |n| (d, n)))
    {
        let [keyed, plain, allowed, proven] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let (mut caller, mut callee) =
            (node(LinkLayer::Roce, 1, true), node(LinkLayer::Roce, 2, allowed));
        callee.service.set_key_policy(KeyPolicy { keyed, allow_unauthenticated: allowed });
        listen(&mut callee, dialect, Principal { plain, ..local() });
        callee.notice(LISTENER);
        connect(&mut caller, dialect, callee.target(dialect), &local());
        let mut request = caller.only(Op::Req);
        request.extension.take_if(|_| !proven);
        callee.take(&caller.port, &request);
        if proven || allowed || (plain && !keyed) {
            callee.request();
        } else {
            callee.only(Op::RejCm);
            callee.quiet();
            logged_once(&["refused", "allow_unauthenticated"]);
        }
    }
}

#[test]
fn the_last_release_is_refused_by_name_on_an_adapter() {
    let mut pair = Pair::new(Dialect::Mcm);
    let aged = |mut sent: Sent| {
        sent.bytes[18] = 0xd7;
        Sent { extension: None, ..sent }
    };
    pair.start(None);
    let request = pair.active.only(Op::Req);
    pair.give_passive(&aged(request.clone()));
    pair.passive.only(Op::RejCm);
    logged_once(&["refused", "release 0.1.0"]);

    pair.give_passive(&request);
    let (id, _) = pair.passive.request();
    pair.passive.accept(id);
    let reply = pair.passive.only(Op::Rep);
    pair.give_active(&aged(reply));
    let error = pair.active.failure(CLIENT, Outcome::Broken, Phase::AwaitingReply);
    assert!(error.cause.contains("release 0.1.0"), "{error}");
}

#[test]
fn a_refused_channel_fails_only_its_own_tenants_handshakes() {
    let mut node = node(LinkLayer::Tcp, 1, false);
    let (target, route) = (node.target(Dialect::Mcm), node.port.route(Dialect::Mcm));
    node.connect(owner(9), Dialect::Mcm, target, None);
    connect(&mut node, Dialect::Mcm, target, &red());
    let tenant = Tenant::new("red").unwrap();
    node.with(|service, now| service.handle_refused(now, route, tenant, "key mismatch"));
    assert_eq!(
        node.failure(CLIENT, Outcome::Unreachable, Phase::AwaitingReply).cause,
        "key mismatch"
    );
    assert_eq!(node.service.connections(), 1);
}
