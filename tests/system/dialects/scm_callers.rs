//! Scripted SCM clients connect to a daemon.

use mix_client::{Dialect, ErrorKind, ListenOptions, Outcome, Phase};

use super::script::*;
use super::{Host, disconnected, failure};
use crate::harness::{patience, wait_until};

#[test]
fn clients_of_versions_6_to_10_are_accepted() {
    let (host, script) = (Host::new(), Script::new());
    let (listener, service) = host.listen(Dialect::Scm);
    for version in 6..=10 {
        let (mut line, connection) = (Line::to(service), host.connection());
        line.stammer(&script.message(version, REQ, &[version; 68]), 37);
        let request = listener.wait(patience()).unwrap();
        assert_eq!(request.peer().private[..], [version; 68]);
        assert!(request.peer().name.contains(&line.local().to_string()));
        request.start_accept(&connection, b"yes").unwrap();
        // The script states 1024 bytes, in a field that only version 9 has.
        let reply = line.expect(REP, header_len(version), b"yes");
        assert_eq!(reply[MTU], if version < 9 { 4 } else { 3 });
        line.stammer(&[0, version, 0, 5], 1);
        connection.wait_connected(patience()).unwrap();
        if version % 2 == 0 {
            line.say(&DISC);
            disconnected(&connection);
        } else {
            connection.disconnect().unwrap();
        }
        assert_eq!(line.hear(), DISC);
        line.expect_close();
    }
}

#[test]
fn clients_of_versions_6_to_10_are_rejected_by_the_consumer_or_by_us() {
    let (host, script) = (Host::new(), Script::new());
    let (listener, service) = host.listen(Dialect::Scm);
    for version in 6..=10 {
        let mut message = script.message(version, REQ, b"may I?");
        let mut line = Line::to(service);
        line.say(&message);
        listener.wait(patience()).unwrap().reject(b"no").unwrap();
        line.expect(REJ_USER, header_len(version), b"no");
        line.expect_close();

        message[QP_TYPE] = 4;
        let mut line = Line::to(service);
        line.say(&message);
        line.expect(REJ_CM, header_len(version), b"");
        line.expect_close();
    }
    assert!(listener.poll().unwrap().is_none());
}

#[test]
fn a_stock_clients_padded_request_is_read_right() {
    let (host, script) = (Host::new(), Script::new());
    let (listener, service) = host.listen(Dialect::Scm);
    let (mut line, connection) = (Line::to(service), host.connection());
    let mut message = script.message(7, REQ, b"shifted");
    (message[1], message[RD_IN]) = (9, 0);
    line.say(&message);
    let request = listener.wait(patience()).unwrap();
    // It also accepts no reads, so none may be sent to it.
    assert_eq!((&request.peer().private[..], request.peer().can_read), (&b"shifted"[..], false));
    request.start_accept(&connection, b"").unwrap();
    line.expect(REP, HEADER, b"");
    line.say(&RTU);
    connection.wait_connected(patience()).unwrap();
}

#[test]
fn a_bad_request_is_closed_without_an_event_and_leaves_nothing() {
    let (host, script) = (Host::new(), Script::new());
    let (listener, service) = host.listen(Dialect::Scm);
    let descriptors = host.daemon.descriptors();
    for (bytes, cause) in [
        (script.message(5, REQ, b""), "version 5"),
        (script.message(9, REQ, &[0; 69]), "69 bytes of private data"),
        (script.message(7, REQ, &[0; 118]), "118 bytes of private data"),
        (script.message(9, REP, b""), "got REP, expected REQ"),
        (vec![0xff; 5000], "65535 bytes of private data"),
    ] {
        let mut line = Line::to(service);
        let peer = line.local().to_string();
        line.say(&bytes);
        line.expect_close();
        assert_eq!(host.logged(&[&peer, "failed while reading", cause]), 1);
    }
    let mut line = Line::to(service);
    line.say(&[0; 100]);
    line.close();
    host.logged(&["reading the request", "got 100 bytes, expected 148"]);
    assert!(listener.poll().unwrap().is_none());
    wait_until("the sockets to be closed", || host.daemon.descriptors() <= descriptors);
}

#[test]
fn a_client_that_leaves_instead_of_its_rtu_is_a_non_peer_reject() {
    let (host, script) = (Host::new(), Script::new());
    let (listener, service) = host.listen(Dialect::Scm);
    let endings: [fn(Line); 3] = [Line::close, Line::reset, |mut line| line.say(&DISC)];
    for end in endings {
        let (mut line, connection) = (Line::to(service), host.connection());
        line.say(&script.message(9, REQ, b""));
        listener.wait(patience()).unwrap().start_accept(&connection, b"").unwrap();
        line.expect(REP, HEADER, b"");
        let peer = line.local().to_string();
        end(line);
        let result = connection.wait_connected(patience());
        assert!(failure(result, Outcome::NonPeerRejected, Phase::AwaitingRtu).peer.contains(&peer));
    }
}

#[test]
fn silent_and_stalled_clients_delay_nobody() {
    let (host, script) =
        (Host::with(Host::scripted().set("cm_step_timeout_ms", 600_000)), Script::new());
    let (listener, service) = host.listen(Dialect::Scm);
    let message = script.message(9, REQ, b"slow");
    let mut stalled: Vec<_> = (0..50).map(|_| Line::to(service)).collect();
    stalled.iter_mut().zip((0..150).step_by(3)).for_each(|(line, len)| line.say(&message[..len]));

    let mut line = Line::to(service);
    line.say(&script.message(9, REQ, b"quick"));
    assert_eq!(listener.wait(patience()).unwrap().peer().private[..], *b"quick");
    stalled[49].say(&message[147..]);
    assert_eq!(listener.wait(patience()).unwrap().peer().private[..], *b"slow");
}

#[test]
fn silent_and_stalled_clients_are_timed_out() {
    let (host, script) =
        (Host::with(Host::scripted().set("cm_step_timeout_ms", 100)), Script::new());
    let (_listener, service) = host.listen(Dialect::Scm);
    let (silent, mut stalled) = (Line::to(service), Line::to(service));
    stalled.say(&script.message(9, REQ, b"withheld")[..HEADER]);
    for line in [silent, stalled] {
        let peer = line.local().to_string();
        line.expect_close();
        host.logged(&[&peer, "failed while reading", "no answer within 100"]);
    }
}

#[test]
fn a_service_whose_tcp_port_is_taken_is_in_use() {
    let (host, taken) = (Host::new(), Server::new());
    let options = ListenOptions::default().dialect(Dialect::Scm);
    let error = host.domain.listen(super::service_at(taken.address()), &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InUse, "{error}");
}
