//! A daemon faces scripted UCM peers.

use std::time::{Duration, Instant};

use mcm_proto::{Route, Target};
use mio::{Events, Poll, Token};
use mix_client::{Dialect, Outcome, Phase};
use proxy_io::NetworkEvent;
use proxy_io::fabric::Options;
use proxy_io::gateway::{Carrier, Gateway, Keyring, Keys};

use super::script::{HEADER, QP_TYPE, REJ_CM, REJ_USER, REP, REQ, Script};
use super::{Host, disconnected, failure};
use crate::harness::{patience, wait_for};

const RTU: u8 = 5;
const DREQ: u8 = 6;
const DREP: u8 = 7;
const RTNS: usize = 31;
const SERVICE: u16 = 77;

/// A script that borrows the daemon's gateway to carry its datagrams.
struct Peer {
    gateway: Gateway,
    poll: Poll,
    script: Script,
    events: Vec<NetworkEvent>,
    daemon: Route,
    /// The script's port and the daemon's.
    ports: (u16, u16),
}

impl Peer {
    fn facing(host: &Host) -> Self {
        let poll = Poll::new().unwrap();
        let keys = Keyring::new(Keys::implicit(false).unwrap());
        let options =
            Options { listen: "127.0.0.1:0".parse().unwrap(), keys, ..Options::default() };
        let mut gateway = Gateway::open(&options, Carrier::Tcp, poll.registry(), Token(0)).unwrap();
        let (script, daemon) = (Script::at(gateway.take_listener().unwrap()), Route::default());
        let mut peer = Self { gateway, poll, script, events: Vec::new(), daemon, ports: (0, 0) };
        peer.gateway.resolve(0, Default::default(), Dialect::Ucm, Target::Ip(host.daemon.listen()));
        let NetworkEvent::Resolved { result, .. } = peer.next() else { panic!("no address") };
        peer.daemon = result.unwrap();
        peer
    }

    #[track_caller]
    fn next(&mut self) -> NetworkEvent {
        wait_for("a datagram", || {
            self.poll.poll(&mut Events::with_capacity(1), Some(Duration::ZERO)).unwrap();
            self.gateway.ready();
            self.gateway.poll(Instant::now(), &mut self.events);
            (!self.events.is_empty()).then(|| self.events.remove(0))
        })
    }

    fn message(&self, version: u8, op: u8, data: &[u8]) -> Vec<u8> {
        let mut bytes = self.script.message(9, op, data);
        bytes[1] = version;
        bytes[4..6].copy_from_slice(&self.ports.0.to_be_bytes());
        bytes[6..8].copy_from_slice(&self.ports.1.to_be_bytes());
        bytes
    }

    fn send(&mut self, bytes: &[u8]) {
        self.gateway.send(Dialect::Ucm, self.daemon, bytes);
    }

    fn say(&mut self, version: u8, op: u8, data: &[u8]) {
        self.send(&self.message(version, op, data));
    }

    /// Hears a message with this op and data, and addresses what follows to its sender.
    #[track_caller]
    fn expect(&mut self, op: u8, data: &[u8]) -> Vec<u8> {
        let (NetworkEvent::Datagram { bytes, .. } | NetworkEvent::Extended { bytes, .. }) =
            self.next()
        else {
            panic!("not a datagram")
        };
        assert_eq!((&bytes[..4], &bytes[HEADER..]), (&[0, 9, 0, op][..], data));
        let port = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        self.ports = (port(6), port(4));
        bytes
    }

    /// Hears a DREQ and its one repeat, which ends the connection without an answer.
    fn expect_dreqs(&mut self) {
        let copies = [self.expect(DREQ, b""), self.expect(DREQ, b"")];
        assert_eq!(copies[1][RTNS], copies[0][RTNS] + 1);
    }
}

/// A daemon that resends nothing of its own accord while a test lasts.
fn unhurried() -> Host {
    let hour = 3_600_000;
    Host::with(Host::scripted().set("ucm_req_timeout_ms", hour).set("ucm_rep_timeout_ms", hour))
}

impl Host {
    fn call_peer(&self, peer: &Peer) -> mix_client::Connection {
        let connection = self.connection();
        let options = mix_client::ConnectOptions::default().dialect(Dialect::Ucm).timeout(None);
        connection
            .start_connect(peer.gateway.listen(), SERVICE, &options.private(b"may I?"))
            .unwrap();
        connection
    }
}

#[test]
fn clients_of_versions_6_to_10_are_accepted_once_though_they_repeat_themselves() {
    let host = unhurried();
    let (mut peer, (listener, service)) = (Peer::facing(&host), host.listen(Dialect::Ucm));
    for version in 6..=10 {
        peer.ports = (version.into(), service);
        peer.say(version, REQ, &[version; 68]);
        let (request, connection) = (listener.wait(patience()).unwrap(), host.connection());
        assert_eq!(request.peer().private[..], [version; 68]);
        request.start_accept(&connection, b"yes").unwrap();
        assert_eq!(peer.expect(REP, b"yes")[RTNS], 0);
        peer.say(version, REQ, &[version; 68]);
        assert_eq!(peer.expect(REP, b"yes")[RTNS], 1);
        peer.say(version, RTU, b"");
        connection.wait_connected(patience()).unwrap();
        peer.say(version, DREQ, b"");
        disconnected(&connection);
        peer.expect(DREP, b"");
    }
    assert!(listener.poll().unwrap().is_none());
}

#[test]
fn servers_of_versions_6_to_10_accept_and_reject() {
    let host = unhurried();
    let mut peer = Peer::facing(&host);
    for version in 6..=10 {
        let connection = host.call_peer(&peer);
        peer.expect(REQ, b"may I?");
        for _ in 0..2 {
            peer.say(version, REP, &[version; 68]);
            peer.expect(RTU, b"");
        }
        assert_eq!(connection.wait_connected(patience()).unwrap().private[..], [version; 68]);
        connection.disconnect().unwrap();
        peer.expect_dreqs();

        for (op, data, outcome) in
            [(REJ_USER, &b"no"[..], Outcome::PeerRejected), (REJ_CM, b"", Outcome::NonPeerRejected)]
        {
            let connection = host.call_peer(&peer);
            peer.expect(REQ, b"may I?");
            peer.say(version, op, data);
            let error =
                failure(connection.wait_connected(patience()), outcome, Phase::AwaitingReply);
            assert_eq!(error.private[..], *data);
        }
    }
    assert_eq!(host.logged(&["REJ_CM", &peer.gateway.listen().to_string()]), 5);
}

#[test]
fn requests_that_cannot_be_served_are_refused_or_dropped() {
    let host = unhurried();
    let (mut peer, (listener, service)) = (Peer::facing(&host), host.listen(Dialect::Ucm));
    peer.ports = (1, service);
    peer.say(5, REQ, b"");
    peer.say(9, REQ, &[0; 69]);
    peer.say(9, RTU, b"");
    let mut datagram_endpoint = peer.message(9, REQ, b"");
    datagram_endpoint[QP_TYPE] = 4;
    peer.send(&datagram_endpoint);
    assert_eq!(peer.expect(REJ_CM, b"")[QP_TYPE], 4);
    peer.ports = (1, service + 1);
    peer.say(9, REQ, b"");
    assert_eq!(peer.expect(REJ_CM, b"")[QP_TYPE], 2);

    assert!(listener.poll().unwrap().is_none());
    assert_eq!((host.daemon.counter("cm_malformed"), host.daemon.counter("cm_unexpected")), (2, 1));
    host.logged(&["unexpected RTU", "no connection", "port 1 qpn", "lid"]);
}

#[test]
fn a_silent_peer_gets_the_configured_number_of_copies() {
    let settings = Host::scripted().set("ucm_retry_count", 3);
    let host = Host::with(settings.set("ucm_req_timeout_ms", 20).set("ucm_rep_timeout_ms", 20));
    let (mut peer, (listener, service)) = (Peer::facing(&host), host.listen(Dialect::Ucm));
    let connection = host.call_peer(&peer);
    assert_eq!([(); 3].map(|()| peer.expect(REQ, b"may I?")[RTNS]), [0, 1, 2]);
    peer.expect(REJ_CM, b"");
    failure(connection.wait_connected(patience()), Outcome::Unreachable, Phase::AwaitingReply);

    peer.ports = (1, service);
    peer.say(9, REQ, b"");
    let connection = host.connection();
    listener.wait(patience()).unwrap().start_accept(&connection, b"").unwrap();
    assert_eq!([(); 3].map(|()| peer.expect(REP, b"")[RTNS]), [0, 1, 2]);
    peer.expect(REJ_CM, b"");
    failure(connection.wait_connected(patience()), Outcome::Broken, Phase::AwaitingRtu);
}
