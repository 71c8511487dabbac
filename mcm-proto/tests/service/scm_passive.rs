//! The side of SCM that listens.

use std::net::SocketAddr;
use std::time::Duration;

use mcm_proto::*;

use crate::rig::*;
use crate::scm::*;
use crate::vectors::{patched, scenario};

const PEER: &str = "192.0.2.9:5555";

struct Server {
    node: Node,
    listener: StreamId,
    local: SocketAddr,
    last: StreamId,
}

/// Listens, and returns the socket that the service asks for.
fn listen(node: &mut Node, backlog: u32) -> (StreamId, SocketAddr) {
    node.try_listen(LISTENER, Dialect::Scm, SERVICE, backlog);
    let Some(StreamAction::Listen { listener, at }) = node.streams.pop() else { panic!() };
    node.quiet();
    (listener, at)
}

fn request() -> Vec<u8> {
    scenario("scm.tsv", "connect").remove(0)
}

impl Server {
    fn with(link: LinkLayer, settings: ServiceSettings) -> Self {
        let mut node = Node::new(port(link, 2), settings);
        let (listener, local) = listen(&mut node, 2);
        node.stream(StreamEvent::Listening { listener, result: Ok(()) });
        assert_eq!(node.notice(LISTENER), Notice::Listening(Ok(SERVICE)));
        Self { node, listener, local, last: StreamId::FIRST_ACCEPTED }
    }

    fn new() -> Self {
        Self::with(LinkLayer::Roce, ServiceSettings::default())
    }

    /// A client connects and sends `bytes`.
    fn called(&mut self, bytes: &[u8]) -> StreamId {
        self.last.0 += 1;
        let Self { listener, local, last: stream, .. } = *self;
        self.node.stream(StreamEvent::Accepted {
            listener,
            stream,
            local,
            peer: PEER.parse().unwrap(),
        });
        self.node.feed(stream, bytes);
        stream
    }

    /// Accepts with the offer of the stock `reply`. Returns the peer and what was sent.
    fn accept_as(&mut self, reply: &[u8], filler: usize) -> (Peer, Vec<u8>) {
        let (request, peer) = self.node.request();
        let offer = offered(&[&reply[..148], &reply[148 + filler..]].concat());
        self.node.command(Command::Accept { owner: SERVER, request, offer });
        (peer, self.node.written())
    }

    fn awaiting_rtu(&mut self) -> StreamId {
        let stream = self.called(&request());
        self.accept_as(&request(), 0);
        stream
    }
}

#[test]
fn a_stock_client_is_answered_as_stock_would() {
    for name in ["connect", "max_pdata", "no_pdata_passive_disconnects"] {
        let (mut server, messages) = (Server::new(), scenario("scm.tsv", name));
        server.local = own_end(&messages[1]);
        let stream = server.called(&messages[0]);
        let (peer, reply) = server.accept_as(&messages[1], 0);
        assert_eq!(hex::encode(reply), hex::encode(&messages[1]));
        assert_eq!(
            (peer.offer, peer.route.gid.ip().to_string()),
            (offered(&messages[0]), "192.0.2.9".into())
        );
        for byte in &messages[2] {
            server.node.quiet();
            server.node.feed(stream, &[*byte]);
        }
        server.node.established(SERVER);
        server.node.feed(stream, &messages[3]);
        assert_eq!(server.node.notice(SERVER), Notice::DisconnectRequested(Default::default()));
        server.node.command(Command::Disconnect { owner: SERVER, reason: Default::default() });
        assert_eq!(server.node.written(), messages[4]);
    }
}

#[test]
fn rules_1_to_3_and_16_the_reply_is_sized_by_the_clients_version_and_holds_the_agreed_mtu() {
    for version in 6..=10 {
        let (name, filler) =
            if version < 8 { ("from_v7_client", 2) } else { ("from_v8_client", 0) };
        let (mut server, stock) = (Server::new(), scenario("scm.tsv", name).remove(0));
        server.local = own_end(&stock);
        let bytes = in_version(&request(), version);
        let stream = server.called(&bytes[..1]);
        bytes[1..].iter().for_each(|byte| server.node.feed(stream, &[*byte]));
        let (peer, reply) = server.accept_as(&stock, filler);
        assert_eq!(
            (&peer.offer.private[..], hex::encode(reply)),
            (&request()[148..], hex::encode(stock))
        );
        server.node.feed(stream, &[0, version, 0, 5]);
        server.node.established(SERVER);
    }
}

#[test]
fn rules_3_and_13_rejects_are_sized_likewise() {
    let messages = scenario("scm.tsv", "user_reject");
    let user = (Refusal::User(data(&messages[1][148..])), messages[1].clone());
    let provider = patched(&patched(&messages[1][..148], 3, &[4]), 17, &[0]);
    for (refusal, stock) in [user, (Refusal::Provider, provider)] {
        for (version, expected) in [(9, stock.clone()), (7, padded(&stock))] {
            let mut server = Server::new();
            server.local = own_end(&stock);
            let stream = server.called(&in_version(&messages[0], version));
            let (request, _) = server.node.request();
            server.node.command(Command::Reject { request, refusal: refusal.clone() });
            assert_eq!(hex::encode(server.node.written()), hex::encode(expected));
            server.node.closed(stream);
            server.node.finished();
        }
    }
}

#[test]
fn rule_5_a_stock_clients_padded_second_attempt_is_read_right_however_it_is_split() {
    let messages = scenario("scm.tsv", "refused_once");
    for split in 1..=messages[0].len() {
        let mut server = Server::new();
        server.local = own_end(&messages[1]);
        let stream = server.called(&messages[0][..split]);
        // Cut just there, it looks whole, and has to be taken back.
        let early = (split == 156).then(|| server.node.request().0);
        server.node.feed(stream, &messages[0][split..]);
        if let Some(request) = early {
            assert_eq!(server.node.notices.remove(0), (LISTENER, Notice::Withdrawn { request }));
        }
        let (peer, reply) = server.accept_as(&messages[1], 0);
        assert_eq!(
            (&peer.offer.private[..], &reply),
            (&[1, 2, 3, 4, 5, 6, 7, 8][..], &messages[1])
        );
        server.node.feed(stream, &messages[2]);
        server.node.established(SERVER);
    }
}

#[test]
fn rules_1_and_15_a_bad_request_gets_no_reply_and_one_report() {
    for (bytes, phase, cause) in [
        (patched(&request(), 1, &[5]), "reading the request", "version 5"),
        (patched(&request(), 17, &[69]), "reading private data", "69 bytes of private data"),
        (patched(&request(), 3, &[2]), "reading the request", "got REP, expected REQ"),
        ([&request()[..], &[0; 5]].concat(), "reading private data", "out of turn"),
    ] {
        let mut server = Server::new();
        let stream = server.called(&bytes);
        server.node.closed(stream);
        logged_once(&[PEER, phase, cause]);
        server.node.finished();
    }
    let mut server = Server::new();
    let stream = server.called(&request()[..150]);
    server.node.stream(StreamEvent::Closed { stream });
    logged_once(&[PEER, "reading private data", "got 150 bytes, expected 156"]);
    server.node.finished();
}

#[test]
fn rule_13_what_we_refuse_is_a_cm_reject_without_data() {
    let mut server = Server::new();
    let refused = |server: &mut Server, stream| {
        let reject = server.node.written();
        assert_eq!((reject.len(), reject[3], reject[17]), (148, 4, 0));
        server.node.closed(stream);
    };
    let datagram_endpoint = server.called(&patched(&request(), 63, &[4]));
    refused(&mut server, datagram_endpoint);
    server.node.finished();

    let late = server.called(&[]);
    for _ in 0..2 {
        server.called(&request());
        server.node.request();
    }
    let over_backlog = server.called(&request());
    refused(&mut server, over_backlog);

    server.node.command(Command::Release { owner: LISTENER, reason: Default::default() });
    server.node.closed(server.listener);
    server.node.feed(late, &request());
    refused(&mut server, late);
    let unwanted = server.called(&[]);
    server.node.closed(unwanted);
}

#[test]
fn a_client_that_leaves_withdraws_its_request() {
    let mut server = Server::new();
    let stream = server.called(&request());
    let (request, _) = server.node.request();
    server.node.stream(StreamEvent::Closed { stream });
    assert_eq!(server.node.notice(LISTENER), Notice::Withdrawn { request });
    server.node.accept(request);
    server.node.failure(SERVER, Outcome::Broken, Phase::Accepting);
    server.node.finished();
}

#[test]
fn anything_but_an_rtu_is_a_non_peer_reject() {
    let mut server = Server::new();
    for bytes in [&DISC[..], &[0, 5, 0, 5], &RTU[..3]] {
        let stream = server.awaiting_rtu();
        server.node.feed(stream, bytes);
        server.node.stream(StreamEvent::Closed { stream });
        server.node.failure(SERVER, Outcome::NonPeerRejected, Phase::AwaitingRtu);
        logged_once(&[PEER, "awaiting the RTU"]);
        server.node.streams.clear();
    }
    let stream = server.awaiting_rtu();
    server.node.feed(stream, &[RTU, DISC].concat());
    assert_eq!(
        server.node.notices.pop(),
        Some((SERVER, Notice::DisconnectRequested(Default::default())))
    );
    server.node.established(SERVER);
}

#[test]
fn a_silent_or_dripping_client_is_timed_out() {
    let mut server = Server::new();
    let stream = server.called(&[]);
    for byte in &request()[..30] {
        server.node.quiet();
        server.node.feed(stream, &[*byte]);
        server.node.pass(Duration::from_secs(1));
    }
    server.node.closed(stream);
    logged_once(&[PEER, "reading the request", "no answer within 30"]);

    let stream = server.awaiting_rtu();
    assert_eq!(server.node.until_notice(), Duration::from_secs(30));
    server.node.failure(SERVER, Outcome::TimedOut, Phase::AwaitingRtu);
    server.node.closed(stream);
    server.node.finished();
}

#[test]
fn silent_clients_make_way_for_new_ones() {
    let settings = ServiceSettings { max_half_open: 12, ..ServiceSettings::default() };
    let mut server = Server::with(LinkLayer::Roce, settings);
    let silent: Vec<_> = (0..3).map(|_| server.called(&[])).collect();
    server.called(&request());
    server.node.closed(silent[0]);
    server.node.request();
}

#[test]
fn on_tcp_each_side_learns_the_other_daemons_port() {
    let mut server = Server::with(LinkLayer::Tcp, ServiceSettings::default());
    server.called(&patched(&request(), 8, &9000u32.to_be_bytes()));
    let (peer, reply) = server.accept_as(&request(), 0);
    assert_eq!((peer.route.qpn, &reply[8..12]), (9000, &7468u32.to_be_bytes()[..]));
}

#[test]
fn it_listens_on_the_daemons_address_and_off_loopback_only_when_allowed() {
    let node = |listen: &str, allow_scm| {
        let settings =
            ServiceSettings { listen: listen.parse().unwrap(), allow_scm, ..Default::default() };
        Node::new(port(LinkLayer::Tcp, 1), settings)
    };
    assert_eq!(listen(&mut node("[::1]:7468", false), 1).1.to_string(), "[::1]:46248");
    assert_eq!(listen(&mut node("192.0.2.1:7468", true), 1).1.to_string(), "192.0.2.1:46248");
    for address in ["192.0.2.1:7468", "0.0.0.0:7468"] {
        let mut node = node(address, false);
        node.try_listen(LISTENER, Dialect::Scm, SERVICE, 1);
        let Notice::Listening(Err(error)) = node.notice(LISTENER) else { panic!() };
        assert!(error.to_string().contains("allow_scm"));
        node.quiet();
    }
}

#[test]
fn a_tcp_port_that_is_taken_is_a_service_in_use_and_can_be_tried_again() {
    let mut node = Node::on(LinkLayer::Tcp, 1);
    for _ in 0..2 {
        let (listener, at) = listen(&mut node, 1);
        node.stream(StreamEvent::Listening {
            listener,
            result: Err(ListenError::InUse(at.port())),
        });
        assert_eq!(node.notice(LISTENER), Notice::Listening(Err(ListenError::InUse(SERVICE))));
    }
}
