//! A daemon connects to scripted SCM servers.

use std::net::SocketAddr;
use std::time::Duration;

use mix_client::{ConnectOptions, Connection, Dialect, ErrorKind, Outcome, Phase};
use socket2::{Domain, Socket, Type};

use super::script::*;
use super::{Host, disconnected, failure, service_at};
use crate::harness::{patience, wait_for};

const ASKED: &[u8] = b"may I?";

impl Host {
    fn call(&self, to: SocketAddr) -> Connection {
        self.start_connect(Dialect::Scm, to, service_at(to), ASKED)
    }
}

/// A port that refuses connects, and that no other test can take.
fn closed_port() -> (Socket, SocketAddr) {
    wait_for("a free port", || {
        // Only a port that is bound by its number stays with a socket that stops listening.
        let address = Server::new().address();
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&address.into()).is_ok().then_some((socket, address))
    })
}

/// Hears the REQ as a server of `version` would: an old one cannot read the first, and closes.
fn request(server: &Server, version: u8) -> Line {
    let mut line = server.answer();
    line.expect(REQ, HEADER, ASKED);
    if version < 8 {
        line.close();
        line = server.answer();
        line.expect(REQ, HEADER + 2, ASKED);
    }
    line
}

#[test]
fn servers_of_versions_6_to_10_accept() {
    let (host, server, script) = (Host::new(), Server::new(), Script::new());
    for version in 6..=10 {
        let connection = host.call(server.address());
        let mut line = request(&server, version);
        line.stammer(&script.message(version, REP, &[version; 68]), 37);
        assert_eq!(line.hear(), RTU);
        assert_eq!(connection.wait_connected(patience()).unwrap().private[..], [version; 68]);
        if version % 2 == 0 {
            connection.disconnect().unwrap();
        } else {
            line.say(&DISC);
            disconnected(&connection);
        }
        assert_eq!(line.hear(), DISC);
        line.expect_close();
    }
    assert_eq!((host.daemon.counter("cm_retries"), server.is_called()), (2, false));
    assert_eq!(host.logged(&["127.0.0.1", "version 7", "attempts left: 4"]), 2);
}

#[test]
fn servers_of_versions_6_to_10_reject() {
    let (host, server, script) = (Host::new(), Server::new(), Script::new());
    for version in 6..=10 {
        for (op, data, outcome) in
            [(REJ_USER, &b"no"[..], Outcome::PeerRejected), (REJ_CM, b"", Outcome::NonPeerRejected)]
        {
            let connection = host.call(server.address());
            let mut line = request(&server, version);
            line.say(&script.message(version, op, data));
            let error =
                failure(connection.wait_connected(patience()), outcome, Phase::ReadingReply);
            assert_eq!(error.private[..], *data);
            line.expect_close();
        }
    }
    assert_eq!(host.logged(&["REJ_CM", "127.0.0.1"]), 5);
    assert!(!host.daemon.log().contains("rejected the request"));
}

#[test]
fn a_closed_port_is_tried_five_times() {
    let (host, (_held, address)) = (Host::new(), closed_port());
    for call in 1..=2 {
        let result = host.call(address).wait_connected(patience());
        let error = failure(result, Outcome::NonPeerRejected, Phase::Connecting);
        assert!(error.cause.contains("refused") && error.cause.contains("5 of 5"), "{error}");
        assert_eq!(error.peer, format!("127.0.0.1 scm service {}", service_at(address)));
        assert_eq!(
            (host.daemon.counter("cm_retries"), host.daemon.counter("cm_failures")),
            (4 * call, call)
        );
    }
    assert_eq!(host.logged(&["refused", "attempts left"]), 8);
}

#[test]
fn a_server_that_always_resets_sees_five_requests() {
    let (host, server) = (Host::new(), Server::new());
    let connection = host.call(server.address());
    (0..5).for_each(|_| request(&server, 9).reset());
    let error =
        failure(connection.wait_connected(patience()), Outcome::Broken, Phase::ReadingReply);
    assert!(error.cause.contains("reset"), "{error}");
    assert_eq!((host.logged(&[&error.to_string()]), server.is_called()), (1, false));
}

#[test]
fn the_fifth_attempt_can_succeed_and_resets_cause_no_padding() {
    let (host, server, script) = (Host::new(), Server::new(), Script::new());
    let connection = host.call(server.address());
    (0..4).for_each(|_| request(&server, 9).reset());
    let mut line = request(&server, 9);
    line.say(&script.message(9, REP, b""));
    assert!(connection.wait_connected(patience()).unwrap().private.is_empty());
    assert_eq!(line.hear(), RTU);
    line.close();
    disconnected(&connection);
    assert_eq!(host.daemon.counter("cm_failures"), 0);
}

#[test]
fn resets_a_close_and_refusals_draw_on_one_count() {
    let host = Host::new();
    let (socket, address) = closed_port();
    socket.listen(8).unwrap();
    let server = Server::from(std::net::TcpListener::from(socket.try_clone().unwrap()));
    let connection = host.call(address);
    request(&server, 9).reset();
    let last = request(&server, 7);
    // Stops listening, and keeps the port.
    socket.shutdown(std::net::Shutdown::Read).unwrap();
    last.reset();
    failure(connection.wait_connected(patience()), Outcome::NonPeerRejected, Phase::Connecting);
    assert_eq!(
        (host.daemon.counter("cm_retries"), host.logged(&["refused", "attempts left"])),
        (4, 1)
    );
}

#[test]
fn a_server_that_closes_twice_sees_two_requests() {
    let (host, server, script) = (Host::new(), Server::new(), Script::new());
    let connection = host.call(server.address());
    let mut line = request(&server, 7);
    line.say(&script.message(9, REP, b"cut short")[..150]);
    line.close();
    let result = connection.wait_connected(patience());
    let error = failure(result, Outcome::Broken, Phase::ReadingPrivateData);
    assert!(error.cause.contains("got 150 bytes, expected 157"), "{error}");
    assert!(!server.is_called());
}

#[test]
fn oversize_private_data_is_refused_both_ways() {
    let (host, server, script) = (Host::new(), Server::new(), Script::new());
    let (address, options) = (server.address(), ConnectOptions::default().dialect(Dialect::Scm));
    let refused =
        host.connection().connect(address, service_at(address), &options.private(&[0; 69]));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);

    let connection = host.call(address);
    let mut line = request(&server, 9);
    line.say(&script.message(9, REP, &[0; 69]));
    let result = connection.wait_connected(patience());
    let error = failure(result, Outcome::Broken, Phase::ReadingPrivateData);
    assert!(error.cause.contains("69 bytes"), "{error}");
    line.expect_close();
    assert!(!server.is_called());
}

#[test]
fn a_silent_server_is_timed_out_and_delays_nobody() {
    let (host, silent, server, script) = (Host::new(), Server::new(), Server::new(), Script::new());
    let _waiting = (host.call(silent.address()), request(&silent, 9));

    let connection = host.call(server.address());
    let mut line = request(&server, 9);
    line.say(&script.message(9, REP, b""));
    connection.wait_connected(patience()).unwrap();

    let (address, options) = (silent.address(), ConnectOptions::default().dialect(Dialect::Scm));
    let options = options.timeout(Duration::from_millis(300));
    let error = host.connection().connect(address, service_at(address), &options).unwrap_err();
    assert_eq!(error.connect_error().unwrap().outcome, Outcome::TimedOut, "{error}");
}
