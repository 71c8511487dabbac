//! The side of SCM that connects.

use std::io::ErrorKind;
use std::time::Duration;

use mcm_proto::*;

use crate::rig::*;
use crate::scm::*;
use crate::vectors::{patched, scenario};

/// A service that is in the course of sending a stock client's REQ.
struct Caller {
    node: Node,
    request: Vec<u8>,
    /// What stock sent in the scenario, from the reply on.
    rest: Vec<Vec<u8>>,
}

fn host() -> Target {
    Target::Ip("192.0.2.2:1".parse().unwrap())
}

impl Caller {
    fn new(name: &str) -> Self {
        let mut rest = scenario("scm.tsv", name);
        let mut caller = Self { node: Node::on(LinkLayer::Roce, 1), request: rest.remove(0), rest };
        caller.call();
        caller
    }

    fn call(&mut self) {
        self.node.connect_with(Dialect::Scm, host(), SERVICE, offered(&self.request));
    }

    /// Waits for the next attempt.
    #[track_caller]
    fn dialing(&mut self) -> StreamId {
        self.node.streams.retain(|action| !matches!(action, StreamAction::Close { .. }));
        self.node.pass(ms(100));
        assert!(self.node.notices.is_empty(), "{:?}", self.node.notices);
        let [StreamAction::Connect { stream, from: None, to }] = self.node.streams[..] else {
            panic!()
        };
        assert_eq!(to.to_string(), "192.0.2.2:46248");
        self.node.streams.clear();
        stream
    }

    /// Lets the next attempt connect, and checks its REQ.
    #[track_caller]
    fn sent(&mut self, pad: bool) -> StreamId {
        let stream = self.dialing();
        self.node.stream(StreamEvent::Connected { stream, local: own_end(&self.request) });
        let expected = if pad { padded(&self.request) } else { self.request.clone() };
        assert_eq!(hex::encode(self.node.written()), hex::encode(expected));
        stream
    }

    fn connected(&mut self) -> StreamId {
        let stream = self.sent(false);
        self.node.feed(stream, &self.rest[0]);
        assert_eq!(self.node.reply().offer, offered(&self.rest[0]));
        self.node.quiet();
        self.node.command(Command::Ready { owner: CLIENT, mtu: 5 });
        self.node.established(CLIENT);
        assert_eq!(self.node.written(), self.rest[1]);
        stream
    }

    /// Exactly one event ends the call, and nothing is left.
    #[track_caller]
    fn ends(&mut self, outcome: Outcome, phase: Phase) -> ConnectError {
        let error = self.node.failure(CLIENT, outcome, phase);
        self.node.streams.retain(|action| !matches!(action, StreamAction::Close { .. }));
        assert_eq!(self.node.service.lingering(), 0);
        self.node.finished();
        error
    }
}

#[test]
fn rules_7_and_8_each_message_is_one_write_and_the_socket_is_silent_until_disc() {
    for name in ["connect", "max_pdata", "no_pdata_passive_disconnects"] {
        let mut caller = Caller::new(name);
        let stream = caller.connected();
        caller.node.pass(Duration::from_secs(100_000));
        caller.node.quiet();
        caller.node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        assert_eq!(caller.node.written(), caller.rest[2]);
        assert_eq!(caller.node.notice(CLIENT), Notice::Disconnected);
        caller.node.closed(stream);
        caller.node.finished();
    }
}

#[test]
fn any_byte_close_or_error_disconnects() {
    for ending in 0..3 {
        let mut caller = Caller::new("connect");
        let (stream, node) = (caller.connected(), &mut caller.node);
        match ending {
            0 => (0..2).for_each(|_| node.feed(stream, &[1])),
            1 => node.stream(StreamEvent::Closed { stream }),
            _ => node.break_stream(stream, ErrorKind::ConnectionReset),
        }
        assert_eq!(node.notice(CLIENT), Notice::DisconnectRequested(Default::default()));
        node.command(Command::Disconnect { owner: CLIENT, reason: Default::default() });
        assert_eq!(node.notice(CLIENT), Notice::Disconnected);
        if ending == 0 {
            assert_eq!(node.written(), DISC);
            node.closed(stream);
        }
        node.finished();
    }
}

#[test]
fn rules_1_2_6_and_7_a_reply_of_any_version_is_read_in_any_two_pieces() {
    for (version, reads_in, mtu) in
        [(6, None, 4), (7, Some(2), 4), (8, Some(2), 4), (10, Some(2), 5)]
    {
        let mut caller = Caller::new("connect");
        let reply = in_version(&caller.rest[0], version);
        for split in 1..reply.len() {
            let stream = caller.sent(false);
            caller.node.feed(stream, &reply[..split]);
            caller.node.quiet();
            caller.node.feed(stream, &reply[split..]);
            assert_eq!(
                caller.node.reply().offer,
                Offer { reads_in, mtu, ..offered(&caller.rest[0]) }
            );
            caller.node.command(Command::Ready { owner: CLIENT, mtu });
            assert_eq!(caller.node.written(), RTU);
            caller.node.command(Command::Release { owner: CLIENT, reason: Default::default() });
            (caller.node.notices, caller.node.streams) = Default::default();
            caller.call();
        }
    }
}

#[test]
fn rules_2_and_14_rejects_of_any_version() {
    for (name, version) in [("user_reject", 9), ("user_reject", 7), ("user_reject_no_pdata", 9)] {
        let mut caller = Caller::new(name);
        let stream = caller.sent(false);
        caller.node.feed(stream, &in_version(&caller.rest[0], version));
        caller.node.closed(stream);
        let error = caller.ends(Outcome::PeerRejected, Phase::ReadingReply);
        assert_eq!((&error.private[..], log().len()), (&caller.rest[0][148..], 0));
    }
    let mut caller = Caller::new("provider_reject_rsp_used");
    let stream = caller.sent(false);
    caller.node.feed(stream, &caller.rest[1]);
    caller.ends(Outcome::NonPeerRejected, Phase::ReadingReply);
    logged_once(&[
        "WARN",
        "REJ_CM to 192.0.2.1:40094",
        "192.0.2.2 scm service 45248",
        "reading the reply",
    ]);
}

#[test]
fn rule_4_a_close_brings_one_padded_request() {
    let reply = &scenario("scm.tsv", "connect")[1];
    for before_close in [&[][..], &reply[..100], &reply[..150], &patched(reply, 1, &[5])] {
        let mut caller = Caller::new("to_v7_server");
        let stream = caller.sent(false);
        caller.node.feed(stream, before_close);
        caller.node.stream(StreamEvent::Closed { stream });
        logged_once(&["WARN", "192.0.2.2", "version 7", "attempts left: 4"]);
        let stream = caller.sent(true);
        caller.node.feed(stream, &in_version(reply, 7));
        assert_eq!(caller.node.reply().offer.private[..], reply[148..]);
    }
}

#[test]
fn rule_4_a_second_close_fails() {
    let mut caller = Caller::new("connect");
    for pad in [false, true] {
        let stream = caller.sent(pad);
        caller.node.feed(stream, &caller.rest[0][..10]);
        caller.node.stream(StreamEvent::Closed { stream });
    }
    let error = caller.ends(Outcome::Broken, Phase::ReadingReply);
    assert_eq!(error.cause, "the peer closed the socket: got 10 bytes, expected 148");
}

/// Ends attempts as `script` says: Refused, Timed out, reSet, or Closed.
fn suffer(caller: &mut Caller, script: &str) {
    let mut pad = false;
    for step in script.chars() {
        let stream = if "RT".contains(step) { caller.dialing() } else { caller.sent(pad) };
        match step {
            'R' => caller.node.break_stream(stream, ErrorKind::ConnectionRefused),
            'T' => caller.node.break_stream(stream, ErrorKind::TimedOut),
            'S' => caller.node.break_stream(stream, ErrorKind::ConnectionReset),
            _ => caller.node.stream(StreamEvent::Closed { stream }),
        }
        pad |= step == 'C';
    }
}

#[test]
fn rules_10_to_12_five_attempts_in_any_mix_and_then_one_event() {
    let mut caller = Caller::new("connect");
    for (script, outcome, phase) in [
        ("RRRRR", Outcome::NonPeerRejected, Phase::Connecting),
        ("TTTTT", Outcome::TimedOut, Phase::Connecting),
        ("SSSSS", Outcome::Broken, Phase::ReadingReply),
        ("RSRST", Outcome::TimedOut, Phase::Connecting),
        ("TSCSR", Outcome::NonPeerRejected, Phase::Connecting),
        ("RRRRC", Outcome::Broken, Phase::ReadingReply),
    ] {
        let retries = caller.node.counter("cm_retries");
        suffer(&mut caller, script);
        let error = caller.ends(outcome, phase);
        assert_eq!(caller.node.counter("cm_retries"), retries + 4);
        let lines = log();
        assert_eq!(lines.len(), 5, "{lines:#?}");
        for (line, left) in lines.iter().zip([4, 3, 2, 1]) {
            assert!(
                line.contains("192.0.2.2") && line.ends_with(&format!("left: {left}")),
                "{line}"
            );
        }
        assert!(lines[4].ends_with(&error.to_string()));
        caller.call();
    }
    suffer(&mut caller, "RTSR");
    caller.connected();
}

#[test]
fn a_connect_that_hangs_is_an_attempt_that_timed_out() {
    let mut caller = Caller::new("connect");
    caller.node.until_notice();
    let streams = std::mem::take(&mut caller.node.streams);
    let connects = streams.iter().filter(|action| matches!(action, StreamAction::Connect { .. }));
    assert_eq!((connects.count(), streams.len()), (5, 10));
    caller.ends(Outcome::TimedOut, Phase::Connecting);
}

#[test]
fn a_silent_or_stalled_server_is_timed_out() {
    for (bytes, wait, phase) in [
        (0, 300, Phase::ReadingReply),
        (9, 30, Phase::ReadingReply),
        (150, 30, Phase::ReadingPrivateData),
    ] {
        let mut caller = Caller::new("connect");
        let stream = caller.sent(false);
        if bytes > 0 {
            caller.node.feed(stream, &caller.rest[0][..bytes]);
        }
        assert_eq!(caller.node.until_notice(), Duration::from_secs(wait));
        caller.node.closed(stream);
        caller.ends(Outcome::TimedOut, phase);
    }
    let mut node = Node::on(LinkLayer::Tcp, 1);
    node.connect(CLIENT, Dialect::Scm, host(), Some(ms(500)));
    assert_eq!(node.until_notice(), ms(500));
    node.failure(CLIENT, Outcome::TimedOut, Phase::Connecting);
}

#[test]
fn rule_15_a_bad_reply_names_what_was_wrong() {
    let reply = &scenario("scm.tsv", "connect")[1];
    let (broken, rejected, reading) =
        (Outcome::Broken, Outcome::NonPeerRejected, Phase::ReadingReply);
    for (bytes, outcome, phase, cause) in [
        (patched(reply, 17, &[69]), broken, Phase::ReadingPrivateData, "69 bytes of private data"),
        (patched(reply, 3, &[5]), rejected, reading, "got RTU, expected REP"),
        (patched(reply, 3, &[99]), rejected, reading, "unknown op 99"),
        (patched(reply, 63, &[4]), broken, reading, "not a reliable connection"),
        ([reply, &DISC[..]].concat(), broken, reading, "4 bytes out of turn"),
    ] {
        let mut caller = Caller::new("connect");
        let stream = caller.sent(false);
        caller.node.feed(stream, &bytes);
        caller.node.closed(stream);
        caller.ends(outcome, phase);
        logged_once(&["192.0.2.2 scm service 45248", &phase.to_string(), cause]);
    }
}

#[test]
fn rule_15_other_socket_errors_end_the_call_at_once() {
    let mut caller = Caller::new("connect");
    let stream = caller.dialing();
    caller.node.break_stream(stream, ErrorKind::HostUnreachable);
    assert_eq!(caller.ends(Outcome::NonPeerRejected, Phase::Connecting).cause, "host unreachable");

    caller.call();
    let (stream, phase, cause) = (caller.dialing(), Phase::OpeningSocket, "no descriptors".into());
    let kind = ErrorKind::Other;
    caller.node.stream(StreamEvent::Failed { stream, phase: Some(phase), kind, cause });
    caller.ends(Outcome::Broken, phase);
}

#[test]
fn rule_18_a_queue_pair_that_fails_sends_no_rtu() {
    let mut caller = Caller::new("connect");
    let stream = caller.sent(false);
    caller.node.feed(stream, &caller.rest[0]);
    caller.node.reply();
    let phase = Phase::MovingToRts;
    caller.node.command(Command::Fail { owner: CLIENT, phase, cause: "Invalid argument".into() });
    caller.node.closed(stream);
    caller.ends(Outcome::Broken, phase);
}

#[test]
fn targets_that_scm_cannot_dial() {
    let mut node = Node::on(LinkLayer::Tcp, 1);
    for (target, service, cause) in
        [(node.target(Dialect::Ucm), 1, "IP address"), (host(), 64536, "port 0")]
    {
        node.connect_with(Dialect::Scm, target, service, node.offer(b""));
        assert!(node.failure(CLIENT, Outcome::Broken, Phase::Resolving).cause.contains(cause));
        node.finished();
    }
    node.connect_with(Dialect::Scm, host(), 65535, node.offer(b""));
    assert!(matches!(node.streams[..], [StreamAction::Connect { to, .. }] if to.port() == 999));
}
