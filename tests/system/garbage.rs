//! Garbage, truncated messages, silence and false proofs change nothing for a bystander.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use mcm_proto::{Addr, Dialect, PortId, Route, mcm};
use mix_client::{ConnectOptions, ConnectionOptions, Landing, ListenOptions, Listener};
use mix_proto::ext::{Hello, Role};
use nix::sys::resource::{Resource, setrlimit};
use proxy_io::fabric::Options;
use proxy_io::fabric::tcp::{self, handshake};
use proxy_io::gateway::Keys;
use zerocopy::{FromZeros, IntoBytes};

use crate::harness::{
    Builder, Bystander, Daemon, Scratch, ip, patience, pattern, scaled, wait_for, wait_until,
};

fn on_tcp() -> Builder {
    Daemon::builder().set("fabric", "tcp")
}

/// Does `harm` to a daemon that a bystander's transfer passes through, and checks that it then
/// has no more descriptors than before and takes new work.
fn beside_a_bystander(builder: impl Fn() -> Builder, harm: impl FnOnce(&Daemon, &Bystander)) {
    let (peer, daemon) = (builder().start(), builder().start());
    let bystander = Bystander::start(&peer, &daemon, 1, "ordinary");
    let descriptors = daemon.descriptors();
    harm(&daemon, &bystander);
    wait_until("the descriptors to be closed", || daemon.descriptors() <= descriptors);
    peer.transfer(&daemon, 2, &[], 100_000);
    bystander.finish();
}

/// Random bytes, every prefix of `message`, and `message` with one byte changed.
fn spoiled(message: &[u8]) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut all: Vec<_> = (0..message.len()).map(|len| message[..len].to_vec()).collect();
    for seed in 0..scaled(60, 5000) {
        all.push(pattern(seed, random.usize(1..1400)));
        let mut changed = message.to_vec();
        changed[random.usize(..message.len())] ^= random.u8(1..);
        all.push(changed);
    }
    all
}

/// Reads until the daemon closes the stream. A read timeout fails the test.
#[track_caller]
fn expect_close(mut stream: impl Read) {
    if let Err(error) = std::io::copy(&mut stream, &mut std::io::sink()) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

fn dial(daemon: &Daemon) -> TcpStream {
    let stream = TcpStream::connect(daemon.listen()).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    stream
}

fn route_to(address: SocketAddr) -> Route {
    Route { lid: 1, gid: address.ip().into(), qpn: address.port().into() }
}

fn listen(daemon: &Daemon, service: u16) -> Listener {
    let domain = daemon.attach().unwrap().domain(Landing::Staged).unwrap();
    domain.listen(service, &ListenOptions::default()).unwrap()
}

#[test]
fn on_the_client_socket() {
    let builder = || Daemon::builder().set("hello_timeout_ms", 3000);
    beside_a_bystander(builder, |daemon, bystander| {
        let open = |bytes: &[u8]| {
            let mut stream = UnixStream::connect(daemon.socket()).unwrap();
            stream.set_read_timeout(Some(patience())).unwrap();
            // The daemon may close it before all has been written.
            let _ = stream.write_all(bytes);
            stream
        };
        let hello = |role| Hello { version: 1, role, name: "\n\u{1b}[2J".into() }.to_bytes();
        let silent: Vec<_> = (0..Hello::LEN).map(|len| open(&hello(Role::Rings)[..len])).collect();
        bystander.advance();
        for bytes in spoiled(&hello(Role::Rings)) {
            open(&bytes);
        }
        for seed in 0..scaled(30, 3000) {
            let role = [Role::Rings, Role::Plain, Role::Admin][seed as usize % 3];
            let stream =
                open(&[&hello(role)[..], &pattern(seed, 1 + 37 * seed as usize % 900)].concat());
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            expect_close(stream);
        }
        bystander.advance();
        silent.into_iter().for_each(expect_close);
        daemon.wait_for_clients(1);
        assert!(!daemon.log().contains('\u{1b}'));
    });
}

/// Begins the handshake of a stream between two queue pairs that do not exist.
fn initiate(keys: &Keys, daemon: &Daemon) -> (handshake::Initiator, handshake::Opening) {
    let request = handshake::Request { from: 1, to: 2, tenant: String::new() };
    let ends = handshake::Ends { dialer: daemon.listen(), listener: daemon.listen() };
    handshake::Initiator::new(keys, true, &request, ends)
}

fn exchange(stream: &mut TcpStream, opening: &handshake::Opening) -> handshake::Reply {
    let mut reply = handshake::Reply::new_zeroed();
    stream.write_all(opening.as_bytes()).unwrap();
    stream.read_exact(reply.as_mut_bytes()).unwrap();
    reply
}

#[test]
fn on_the_tcp_port() {
    beside_a_bystander(on_tcp, |daemon, bystander| {
        let (_, opening) = initiate(&Keys::implicit(false).unwrap(), daemon);
        let opening = [opening.as_bytes(), &handshake::Confirmation::default()].concat();
        let open = |bytes: &[u8]| {
            let mut stream = dial(daemon);
            let _ = stream.write_all(bytes);
            stream
        };
        let lens = (0..72).chain(opening.len() - 32..opening.len());
        let silent: Vec<_> = lens.map(|len| open(&opening[..len])).collect();
        bystander.advance();
        for bytes in spoiled(&opening) {
            let stream = open(&bytes);
            let _ = stream.shutdown(std::net::Shutdown::Write);
            expect_close(stream);
        }
        // A good handshake that names no queue pair, and garbage for frames.
        let (mut stream, initiated) =
            (dial(daemon), initiate(&Keys::implicit(false).unwrap(), daemon));
        let confirmation = initiated.0.finish(&exchange(&mut stream, &initiated.1)).unwrap().0;
        let _ = stream.write_all(&[&confirmation[..], &pattern(1, 5000)].concat());
        expect_close(stream);
        bystander.advance();
        assert!(daemon.counter("tcp_streams_refused") >= opening.len() as u64);
        if scaled(false, true) {
            silent.into_iter().for_each(expect_close);
        }
    });
}

#[test]
fn silent_streams_cannot_use_up_the_descriptors() {
    let builder = || {
        on_tcp().prepare(|command| {
            // SAFETY: between fork and exec it makes one system call.
            unsafe { command.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_NOFILE, 160, 160)?)) };
        })
    };
    beside_a_bystander(builder, |daemon, bystander| {
        let silent: Vec<_> = (0..170).map(|_| dial(daemon)).collect();
        bystander.advance();
        on_tcp().start().transfer(daemon, 3, &[], 100_000);
        assert!(daemon.counter("tcp_streams_timed_out") > 100);
        drop(silent);
    });
}

#[test]
fn on_the_udp_port() {
    beside_a_bystander(on_tcp, |daemon, bystander| {
        // A gateway of our own puts good trailers on bad messages.
        let mut poll = mio::Poll::new().unwrap();
        let options = Options { listen: (ip(), 0).into(), ..Options::default() };
        let mut network = tcp::open(&options, poll.registry()).unwrap();
        let mut send = |to, dialect, bytes: &[u8]| {
            let mut ready = mio::Events::with_capacity(8);
            network.send(PortId(0), dialect, route_to(to), bytes);
            poll.poll(&mut ready, Some(Duration::ZERO)).unwrap();
            ready.iter().for_each(|event| network.ready(event));
            network.poll(Instant::now(), &mut Vec::new());
        };
        let raw = UdpSocket::bind((ip(), 0)).unwrap();
        let mut whole = vec![0; 2048];
        let request = mcm::Message::new(mcm_proto::Op::Req).to_bytes();
        send(raw.local_addr().unwrap(), Dialect::Mcm, &request);
        let len = raw.recv(&mut whole).unwrap();

        let before = daemon.counter("datagrams_in");
        for (count, bytes) in spoiled(&whole[..len]).iter().enumerate() {
            raw.send_to(bytes, daemon.listen()).unwrap();
            let dialect = [Dialect::Mcm, Dialect::Ucm][count % 2];
            send(daemon.listen(), dialect, &bytes[..bytes.len().min(mcm::Message::LEN)]);
            if count % 64 == 0 {
                bystander.advance();
            }
        }
        raw.send_to(&pattern(1, 60_000), daemon.listen()).unwrap();
        bystander.advance();
        assert!(daemon.counter("datagrams_malformed") > 0);
        assert!(daemon.counter("datagrams_in") > before + 100);
        assert_eq!(daemon.connections().len(), 1);
        assert!(daemon.log().lines().count() < 200 * scaled(1, 20), "the log is flooded");
    });
}

#[test]
fn a_wrong_or_replayed_proof_opens_no_stream() {
    let folder = Scratch::new();
    let (right, wrong) =
        (Keys::create_file(&folder.path("key")).unwrap(), Keys::generate().unwrap());
    let builder = || on_tcp().set("key_file", folder.path("key").display());
    beside_a_bystander(builder, |daemon, _| {
        let counts =
            || ["accepted", "refused"].map(|what| daemon.counter(&format!("tcp_streams_{what}")));
        // Returns what it sent.
        let shake = |keys| {
            let (mut stream, (initiator, opening)) = (dial(daemon), initiate(keys, daemon));
            let finished = initiator.finish(&exchange(&mut stream, &opening));
            let confirmation = finished.map(|(confirmation, _)| confirmation).unwrap_or_default();
            let _ = stream.write_all(&confirmation);
            expect_close(stream);
            (opening, confirmation)
        };
        let [accepted, _] = counts();
        let (opening, recorded) = shake(&right);
        assert_eq!(counts(), [accepted + 1, 0]);
        for confirmation in [recorded, Default::default()] {
            let mut stream = dial(daemon);
            exchange(&mut stream, &opening);
            stream.write_all(&confirmation).unwrap();
            expect_close(stream);
        }
        shake(&wrong);
        shake(&Keys::public());
        assert_eq!(counts(), [accepted + 1, 4]);
        assert!(daemon.log().contains("key mismatch"));
    });
}

#[test]
fn a_wrong_or_replayed_proof_delivers_no_request() {
    let folder = Scratch::new();
    let keyed = |name| {
        let path = folder.path(name);
        if !path.exists() {
            Keys::create_file(&path).unwrap();
        }
        on_tcp().set("key_file", path.display()).start()
    };
    let (friend, stranger, mut daemon) = (keyed("key"), keyed("other"), keyed("key"));
    let listener = listen(&daemon, 5);
    let connect = |from: &Daemon, to| {
        let domain = from.attach().unwrap().domain(Landing::Staged).unwrap();
        let connection = domain.connection(&ConnectionOptions::default()).unwrap();
        let target = Addr::published(route_to(to), None);
        connection
            .start_connect(target, 5, &ConnectOptions::default().timeout(patience()))
            .unwrap();
        connection
    };
    let error = connect(&stranger, daemon.listen()).wait_connected(None).unwrap_err();
    assert!(error.to_string().contains("key"), "{error}");
    assert!(listener.poll().unwrap().is_none());

    // A relay of our own records what it passes on, until the friend's request has arrived.
    let relay = UdpSocket::bind((ip(), 0)).unwrap();
    relay.set_nonblocking(true).unwrap();
    let _connection = connect(&friend, relay.local_addr().unwrap());
    let (mut recorded, mut bytes) = (Vec::new(), [0; 2048]);
    let request = wait_for("the request", || {
        while let Ok((len, from)) = relay.recv_from(&mut bytes) {
            let inbound = from != daemon.listen();
            relay
                .send_to(&bytes[..len], if inbound { daemon.listen() } else { friend.listen() })
                .unwrap();
            recorded.extend(inbound.then(|| bytes[..len].to_vec()));
        }
        listener.poll().unwrap()
    });
    drop((request, listener));

    // Not even a daemon that remembers nothing takes it again.
    daemon.restart();
    let (listener, bystander) =
        (listen(&daemon, 5), Bystander::start(&friend, &daemon, 1, "shared"));
    let before = daemon.counter("datagrams_replayed");
    for bytes in &recorded {
        relay.send_to(bytes, daemon.listen()).unwrap();
    }
    wait_until("the replay", || daemon.counter("datagrams_replayed") > before);
    bystander.finish();
    assert!(listener.poll().unwrap().is_none());
}
