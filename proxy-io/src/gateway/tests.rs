//! Gateways talking to each other on loopback.

use std::net::UdpSocket;

use mio::{Events, Poll};
use proptest::prelude::*;

use super::*;

const MESSAGE: [u8; 256] = [0x5a; 256];

struct Daemon {
    gateway: Gateway,
    poll: Poll,
    news: Vec<NetworkEvent>,
}

fn key(digits: &str) -> Option<Keys> {
    Keys::parse(&digits.chars().map(|d| d.to_string().repeat(64) + "\n").collect::<String>()).ok()
}

impl Daemon {
    fn at(listen: &str, keys: &str, carrier: Carrier) -> io::Result<Self> {
        let options = Options {
            listen: listen.parse().unwrap(),
            keys: key(keys).map(Keyring::new).unwrap_or_default(),
            ..Options::default()
        };
        let poll = Poll::new()?;
        let gateway = Gateway::open(&options, carrier, poll.registry(), Token(0))?;
        Ok(Self { gateway, poll, news: Vec::new() })
    }

    fn new(keys: &str) -> Self {
        Self::at("127.0.0.1:0", keys, Carrier::Tcp).unwrap()
    }

    fn step(&mut self) {
        let mut events = Events::with_capacity(4);
        self.poll.poll(&mut events, Some(Duration::from_micros(1))).unwrap();
        if !events.is_empty() {
            self.gateway.ready();
        }
        self.gateway.poll(Instant::now(), &mut self.news);
    }

    fn resolve(&mut self, to: SocketAddr, other: &mut Self) -> Result<Route, String> {
        self.gateway.resolve(7, PortId(0), Dialect::Mcm, Target::Ip(to));
        run(self, other, |asker, _| !asker.news.is_empty());
        match self.news.drain(..).next() {
            Some(NetworkEvent::Resolved { token: 7, result }) => result,
            other => panic!("{other:?}"),
        }
    }

    /// The datagram that `send` would put on the wire for `to`, which must be known.
    fn sealed_for(&mut self, to: &Self) -> Vec<u8> {
        let tap = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (now, mut bytes) = (Instant::now(), vec![0; 1024]);
        let header = self.gateway.peers[&to.gateway.listen()].next_header(now);
        let ends = Ends { remote: tap.local_addr().unwrap(), local: None };
        self.gateway.outlet.send(ends, Kind::Mcm, header, &MESSAGE, now).unwrap();
        let len = tap.recv(&mut bytes).unwrap();
        bytes[..len].to_vec()
    }

    /// How many messages it passes on, given `bytes` from `from` at `now`.
    fn accepts(&mut self, bytes: &[u8], from: &UdpSocket, now: Instant) -> usize {
        self.gateway.handle(bytes, Ends { remote: from.local_addr().unwrap(), local: None }, now);
        self.gateway.news.drain(..).count()
    }
}

fn run(a: &mut Daemon, b: &mut Daemon, done: impl Fn(&Daemon, &Daemon) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done(a, b) {
        assert!(Instant::now() < deadline, "{} and {} events", a.news.len(), b.news.len());
        a.step();
        b.step();
    }
}

#[test]
fn a_message_arrives_unchanged_with_its_true_source() {
    for (ours, theirs) in [("", ""), ("a", "a"), ("ab", "b")] {
        let (mut a, mut b) = (Daemon::new(ours), Daemon::new(theirs));
        a.gateway.send(Dialect::Ucm, b.gateway.route(), &MESSAGE);
        run(&mut a, &mut b, |_, b| !b.news.is_empty());
        let (from, bytes) = (Some(a.gateway.route()), MESSAGE.to_vec());
        let sent = NetworkEvent::Datagram { port: PortId(0), dialect: Dialect::Ucm, from, bytes };
        assert_eq!(b.news, [sent]);
    }
}

#[test]
fn a_burst_of_ten_thousand_survives_a_small_receive_buffer() {
    let (mut a, mut b) = (Daemon::new("a"), Daemon::new("a"));
    // SAFETY: the gateway keeps the socket open.
    let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(b.gateway.outlet.udp.fd()) };
    socket2::SockRef::from(&socket).set_recv_buffer_size(212_992).unwrap();
    for number in 0..10_000u32 {
        a.gateway.send(Dialect::Mcm, b.gateway.route(), &number.to_be_bytes().repeat(64));
    }
    run(&mut a, &mut b, |_, b| b.news.len() == 10_000);
    assert_eq!(a.gateway.queued, 0);
}

#[test]
fn each_mismatch_is_named() {
    for (ours, theirs, carrier, words) in [
        ("a", "b", Carrier::Tcp, "key mismatch: the daemon at"),
        ("a", "", Carrier::Tcp, "has no key and ours has one"),
        ("", "a", Carrier::Tcp, "has a key and ours has none"),
        ("a", "a", Carrier::Verbs, "uses verbs and ours uses tcp"),
    ] {
        let (mut a, mut b) =
            (Daemon::new(ours), Daemon::at("127.0.0.1:0", theirs, carrier).unwrap());
        let cause = a.resolve(b.gateway.listen(), &mut b).unwrap_err();
        assert!(cause.contains(words), "{cause}");
        a.gateway.send(Dialect::Mcm, b.gateway.route(), &MESSAGE);
        run(&mut a, &mut b, |a, _| !a.news.is_empty());
        assert_eq!(a.news[0], NetworkEvent::Unreachable { route: b.gateway.route(), cause });
        assert_eq!(b.news, []);
    }
}

#[test]
fn a_closed_port_is_noticed_at_once() {
    let (mut a, mut b) = (Daemon::new(""), Daemon::new(""));
    // Holding the port on another address keeps other tests from taking it.
    let closed = SocketAddr::from(([127, 0, 0, 2], b.gateway.listen().port()));
    assert!(a.resolve(closed, &mut b).unwrap_err().contains("no mpxyd listens at 127.0.0.2"));
    assert_eq!(a.resolve(b.gateway.listen(), &mut b), Ok(b.gateway.route()));
}

#[test]
fn a_wildcard_answers_from_the_address_that_was_asked() {
    // A wildcard is open to the network while the test runs, so it has a key.
    for wildcard in ["0.0.0.0:0", "[::]:0"] {
        let Ok(mut b) = Daemon::at(wildcard, "a", Carrier::Tcp) else {
            eprintln!("SKIPPED for {wildcard}: this host has no IPv6");
            continue;
        };
        let mut a = Daemon::new("a");
        let asked = SocketAddr::from(([127, 0, 0, 9], b.gateway.listen().port()));
        let route = a.resolve(asked, &mut b).unwrap();
        assert_eq!(a.gateway.socket_addr(route), Ok(asked));
        a.gateway.send(Dialect::Mcm, route, &MESSAGE);
        run(&mut a, &mut b, |_, b| !b.news.is_empty());
        b.gateway.send(Dialect::Mcm, a.gateway.route(), &MESSAGE);
        run(&mut a, &mut b, |a, _| !a.news.is_empty());
        assert!(matches!(a.news[0], NetworkEvent::Datagram { from, .. } if from == Some(route)));
    }
}

#[test]
fn an_address_of_the_other_ip_version_is_explained() {
    let (mut a, mut b) = (Daemon::new(""), Daemon::new(""));
    assert!(a.resolve("[::1]:9".parse().unwrap(), &mut b).unwrap_err().contains("IP version"));
}

#[test]
fn a_replayed_or_altered_datagram_is_not_passed_on() {
    let (mut a, mut b) = (Daemon::new("a"), Daemon::new("a"));
    a.resolve(b.gateway.listen(), &mut b).unwrap();
    let (from, now) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Instant::now());
    let (first, second) = (a.sealed_for(&b), a.sealed_for(&b));
    assert_eq!(first[..256], MESSAGE);
    for index in 0..256 + size_of::<Header>() {
        let mut altered = first.clone();
        altered[index] ^= 1;
        assert_eq!(b.accepts(&altered, &from, now), 0);
    }
    assert_eq!(b.accepts(&first, &from, now), 1);
    assert_eq!(b.accepts(&first, &from, now), 0);
    assert_eq!(b.accepts(&second, &from, now + Duration::from_secs(120)), 0);
    assert_eq!(Daemon::new("a").accepts(&second, &from, now), 0);
}

#[test]
fn a_restarted_peer_is_learnt_again() {
    let (mut a, mut b) = (Daemon::new("a"), Daemon::new("a"));
    let route = a.resolve(b.gateway.listen(), &mut b).unwrap();
    b.gateway.outlet.clock = Clock::new(Stamp { epoch: 5.into(), clock: 0.into() }, Instant::now());
    a.gateway.send(Dialect::Mcm, route, &MESSAGE);
    run(&mut a, &mut b, |a, _| a.gateway.outlet.counters.received > 1);
    a.gateway.send(Dialect::Mcm, route, &MESSAGE);
    run(&mut a, &mut b, |_, b| !b.news.is_empty());
}

#[test]
fn strangers_get_short_answers_and_not_too_many() {
    let (mut b, stranger) = (Daemon::new("a"), UdpSocket::bind("127.0.0.1:0").unwrap());
    let header = Header { kind: Kind::Query as u8, carrier: 1, ..Header::default() };
    let (mut question, now) = (Vec::new(), Instant::now());
    wire::seal(&mut question, header, None);
    for _ in 0..3000 {
        b.accepts(&question, &stranger, now);
    }
    assert_eq!(b.gateway.outlet.counters.sent, 1000);
    assert!(stranger.recv(&mut [0; 1024]).unwrap() <= question.len());
    assert!(b.gateway.peers.is_empty());
}

#[test]
fn a_taken_port_is_explained() {
    let a = Daemon::new("");
    let error = Daemon::at(&a.gateway.listen().to_string(), "", Carrier::Tcp).err().unwrap();
    assert!(error.to_string().contains("another mpxyd"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn without_the_key_nothing_gets_in(
        mut bytes in proptest::collection::vec(any::<u8>(), 0..400),
        kind in 0..8u8,
        len: u8,
    ) {
        let (mut b, from) = (Daemon::new("a"), UdpSocket::bind("127.0.0.1:0").unwrap());
        let to = b.gateway.outlet.clock.read(Instant::now());
        prop_assert_eq!(b.accepts(&bytes, &from, Instant::now()), 0);
        let header = Header { kind, carrier: 1, flags: KEYED, to, ..Header::default() };
        wire::seal(&mut bytes, header, key("b").as_ref());
        let len_field = bytes.len() - 6;
        bytes[len_field] = len;
        prop_assert_eq!(b.accepts(&bytes, &from, Instant::now()), 0);
    }
}
