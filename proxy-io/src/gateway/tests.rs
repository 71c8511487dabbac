//! Gateways talking to each other on loopback.

use std::net::UdpSocket;

use mio::{Events, Poll};

use super::*;

const MESSAGE: [u8; 256] = [0x5a; 256];

struct Daemon {
    gateway: Gateway,
    poll: Poll,
    events: Vec<NetworkEvent>,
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
        Ok(Self { gateway, poll, events: Vec::new() })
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
        self.gateway.poll(Instant::now(), &mut self.events);
    }

    fn resolve(&mut self, to: SocketAddr, other: &mut Self) -> Result<Route, String> {
        self.gateway.resolve(7, PortId(0), Dialect::Mcm, Target::Ip(to));
        // A reset comes ahead of the answer, and stays for the test to see.
        run(self, other, |asker, _| {
            !matches!(asker.events.last(), None | Some(NetworkEvent::Reset(_)))
        });
        match self.events.pop() {
            Some(NetworkEvent::Resolved { token: 7, result }) => result,
            other => panic!("{other:?}"),
        }
    }
}

fn run(a: &mut Daemon, b: &mut Daemon, done: impl Fn(&Daemon, &Daemon) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done(a, b) {
        assert!(Instant::now() < deadline, "{} and {} events", a.events.len(), b.events.len());
        a.step();
        b.step();
    }
}

#[test]
fn a_message_arrives_unchanged_with_its_true_source() {
    for (ours, theirs) in [("", ""), ("a", "a"), ("ab", "b")] {
        let (mut a, mut b) = (Daemon::new(ours), Daemon::new(theirs));
        a.gateway.send(Dialect::Ucm, b.gateway.route(), &MESSAGE);
        run(&mut a, &mut b, |_, b| !b.events.is_empty());
        let (from, bytes) = (Some(a.gateway.route()), MESSAGE.to_vec());
        let sent = NetworkEvent::Datagram { port: PortId(0), dialect: Dialect::Ucm, from, bytes };
        assert_eq!(b.events, [sent]);
    }
}

#[test]
fn a_burst_of_ten_thousand_survives_a_small_receive_buffer() {
    let (mut a, mut b) = (Daemon::new("a"), Daemon::new("a"));
    // SAFETY: the gateway keeps the socket open.
    let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(b.gateway.udp.fd()) };
    socket2::SockRef::from(&socket).set_recv_buffer_size(212_992).unwrap();
    for number in 0..10_000u32 {
        a.gateway.send(Dialect::Mcm, b.gateway.route(), &number.to_be_bytes().repeat(64));
    }
    run(&mut a, &mut b, |_, b| b.events.len() == 10_000);
    assert_eq!(a.gateway.peers.queued(), 0);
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
        run(&mut a, &mut b, |a, _| !a.events.is_empty());
        let (route, tenant) = (Route { lid: 0, ..b.gateway.route() }, Tenant::default());
        assert_eq!(a.events[0], NetworkEvent::Refused { route, tenant, cause });
        assert_eq!(b.events, []);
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
        run(&mut a, &mut b, |_, b| !b.events.is_empty());
        b.gateway.send(Dialect::Mcm, a.gateway.route(), &MESSAGE);
        run(&mut a, &mut b, |a, _| !a.events.is_empty());
        assert!(matches!(a.events[0], NetworkEvent::Datagram { from, .. } if from == Some(route)));
    }
}

#[test]
fn an_address_of_the_other_ip_version_is_explained() {
    let (mut a, mut b) = (Daemon::new(""), Daemon::new(""));
    assert!(a.resolve("[::1]:9".parse().unwrap(), &mut b).unwrap_err().contains("IP version"));
}

#[test]
fn a_restarted_peer_is_learnt_again() {
    let (mut a, mut b) = (Daemon::new("a"), Daemon::new("a"));
    let route = a.resolve(b.gateway.listen(), &mut b).unwrap();
    b.gateway.channels = Channels::new(b.gateway.keyring.clone(), Carrier::Tcp, true);
    assert_eq!(a.resolve(b.gateway.listen(), &mut b), Ok(route));
    assert!(b.gateway.counters.replayed > 0);
    assert!(matches!(a.events[..], [NetworkEvent::Reset(_), ..]));
}

#[test]
fn an_extension_is_passed_on_only_for_the_tenant_whose_channel_it_came_through() {
    let (mut a, mut b) = (Daemon::new("a"), Daemon::new("a"));
    let [red, blue] = ["red", "blue"].map(|name| Tenant::new(name).unwrap());
    let extension = Extension { tenant: red, uid: 7, ..Extension::default() };
    let mut message = Message::new(Kind::Mcm, &MESSAGE);
    a.gateway.enqueue(b.gateway.route(), blue, message.clone());
    extension.encode(&mut message.rest);
    a.gateway.enqueue(b.gateway.route(), blue, message);
    run(&mut a, &mut b, |_, b| b.gateway.counters.malformed == 2);
    a.gateway.send_extended(Dialect::Mcm, b.gateway.route(), &MESSAGE, &extension);
    run(&mut a, &mut b, |_, b| !b.events.is_empty());
    assert!(
        matches!(&b.events[..], [NetworkEvent::Extended { extension: got, .. }] if **got == extension)
    );
}

#[test]
fn a_daemon_of_the_first_release_is_named_whoever_calls() {
    // What that release sends as a query, and as a refusal of the epoch at `to`.
    let trailer = |kind: u8, from: &[u8], to: &[u8]| {
        [&[kind, 1, 1][..], &[0; 13], from, &[0; 4], to, &[0; 36], b"\x4e\x01mpxy"].concat()
    };
    let (mut a, old) = (Daemon::new("a"), UdpSocket::bind("127.0.0.1:0").unwrap());
    old.set_nonblocking(true).unwrap();
    let (listen, mut bytes) = (a.gateway.listen(), [0; 1024]);
    let mut next = |a: &mut Daemon| {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            assert!(Instant::now() < deadline);
            a.step();
            match old.recv(&mut bytes) {
                Ok(len) if bytes[..len].ends_with(b"mpxy") => return bytes[..len].to_vec(),
                _ => {}
            }
        }
    };
    old.send_to(&trailer(3, &[9; 8], &[0; 8]), listen).unwrap();
    let refusal = next(&mut a);
    assert_eq!((refusal[0], &refusal[28..36], a.gateway.counters.refused), (6, &[9; 8][..], 1));

    a.gateway.resolve(7, PortId(0), Dialect::Mcm, Target::Ip(old.local_addr().unwrap()));
    let probe = next(&mut a);
    old.send_to(&trailer(6, &[0; 8], &probe[16..24]), listen).unwrap();
    run(&mut a, &mut Daemon::new(""), |a, _| !a.events.is_empty());
    let NetworkEvent::Resolved { result: Err(cause), .. } = &a.events[0] else { panic!() };
    assert!(cause.contains("version mismatch") && cause.contains("release 0.1.0"), "{cause}");
}

#[test]
fn a_taken_port_is_explained() {
    let a = Daemon::new("");
    let error = Daemon::at(&a.gateway.listen().to_string(), "", Carrier::Tcp).err().unwrap();
    assert!(error.to_string().contains("another mpxyd"), "{error}");
}
