//! What keys hide and whom they keep out, each beside a control that is let in.

use std::io::Read;
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::process::Command;

use mcm_proto::Route;
use mix_client::{
    Addr, Client, ConnectOptions, Connection, ConnectionOptions, Dialect, Domain, Landing,
    ListenOptions, MemoryKind, OpenOptions, PeerInfo, ToTarget, Work,
};
use nix::sys::signal::Signal;

use crate::harness::{
    Builder, Daemon, Netns, Process, Scratch, fabric, ip, mpxyd, need_programs, need_root,
    patience, run, wait_for, wait_until, which,
};

const ANN: u32 = 60011;
const BOB: u32 = 60012;

/// The key file of this name, which is made if need be.
fn key(folder: &Scratch, name: &str) -> PathBuf {
    let path = folder.path(name);
    if !path.exists() {
        run(mpxyd().arg("keygen").arg(&path)).succeeds();
    }
    path
}

fn keyed(folder: &Scratch, name: &str) -> Builder {
    Daemon::builder().set("key_file", key(folder, name).display())
}

fn domain_at(socket: impl Into<PathBuf>) -> Domain {
    let client = Client::open_with(&OpenOptions::default().socket(socket.into())).unwrap();
    client.domain(Landing::Direct).unwrap()
}

fn domain(daemon: &Daemon) -> Domain {
    domain_at(daemon.socket())
}

fn connection(domain: &Domain) -> Connection {
    domain.connection(&ConnectionOptions::default()).unwrap()
}

/// Connects two domains, with private data both ways. Returns the two ends and what the listener
/// was told of the caller, or else the caller's error.
fn join(
    from: &Domain,
    to: &Domain,
    target: impl ToTarget,
    dialect: Dialect,
) -> Result<([Connection; 2], PeerInfo), String> {
    let listener = to.listen(5, &ListenOptions::default().dialect(dialect)).unwrap();
    let (caller, callee) = (connection(from), connection(to));
    let options = ConnectOptions::default().dialect(dialect).private(b"secret question");
    caller.start_connect(target, 5, &options.timeout(patience())).unwrap();
    let request = wait_for("a request or a refusal", || match caller.poll() {
        Err(error) => Some(Err(error.to_string())),
        Ok(_) => listener.poll().unwrap().map(Ok),
    })?;
    let peer = request.accept(&callee, b"secret answer").unwrap();
    assert_eq!(peer.private[..], *b"secret question");
    assert_eq!(caller.wait_connected(patience()).unwrap().private[..], *b"secret answer");
    Ok(([caller, callee], peer))
}

#[track_caller]
fn passes_a_message([caller, callee]: &[Connection; 2], to: &Domain) {
    callee.receive(0, to.buffer(64, MemoryKind::Shared).unwrap()).unwrap();
    caller.post(Work::send(b"secret payload")).unwrap();
    assert_eq!(callee.wait(patience()).unwrap().data(), b"secret payload");
}

fn holds(bytes: &[u8], text: &[u8]) -> bool {
    bytes.windows(text.len()).any(|part| part == text)
}

fn send_as(uid: u32, daemon: &Daemon) -> Command {
    let mut command = daemon.tool_of(uid, "mpxyd.sock", "send");
    command.arg("/dev/null");
    command
}

#[test]
fn a_capture_holds_no_private_data_no_names_and_no_payload() {
    let Some((a, b)) = Netns::pair() else { return };
    let folder = Scratch::new();
    let [near, far] =
        [&a, &b].map(|host| keyed(&folder, "key").on(host).set("allow_scm", 1).start());
    let (from, to) = (domain(&near), domain(&far));
    let all_protocols = i32::from((libc::ETH_P_ALL as u16).to_be());
    let tap = b.enter(|| {
        socket2::Socket::new(
            socket2::Domain::PACKET,
            socket2::Type::RAW.nonblocking(),
            Some(all_protocols.into()),
        )
    });
    let mut tap = tap.unwrap();
    for dialect in [Dialect::Mcm, Dialect::Ucm, Dialect::Scm] {
        let (ends, _) = join(&from, &to, far.listen(), dialect).unwrap();
        passes_a_message(&ends, &to);
        let (mut captured, mut packet) = (Vec::new(), [0; 4096]);
        while let Ok(len) = tap.read(&mut packet) {
            captured.extend_from_slice(&packet[..len]);
        }
        assert!(captured.len() > 1000 && !holds(&captured, b"secret payload"));
        // The control: SCM's handshake is uDAPL's, in the clear.
        for text in [&b"secret question"[..], b"secret answer"] {
            assert_eq!(holds(&captured, text), dialect == Dialect::Scm, "{dialect:?}");
        }
        assert!(!holds(&captured, b"root"));
    }
}

#[test]
fn encryption_must_be_the_same_at_both_ends() {
    let folder = Scratch::new();
    let start =
        |setting| keyed(&folder, "key").set("fabric", "tcp").set("encryption", setting).start();
    let (on, off, also_off) = (start("on"), start("off"), start("off"));
    for (from, to) in [(&on, &off), (&off, &on)] {
        run(from.send(to, 1).arg("/dev/null")).fails_with("encryption mismatch");
        assert!(to.log().contains("encryption mismatch"));
    }
    off.transfer(&also_off, 1, &[], 100_000);
}

#[test]
fn without_a_key_file_a_users_daemons_reach_each_other_and_nobody_elses_can() {
    if !need_root() {
        return;
    }
    let of = |user| Daemon::builder().user(user).set("fabric", "tcp").set("listen", "127.0.0.1:0");
    let elsewhere = of(ANN).prepare(|command| _ = command.env("XDG_RUNTIME_DIR", "/nonexistent"));
    let (anns, anns_other, bobs) = (of(ANN).start(), elsewhere.start(), of(BOB).start());
    anns_other.transfer(&anns, 1, &[], 100_000);

    // Not even if the intruder's own daemon is open to all.
    let bobs_open = of(BOB).set("allow_unauthenticated", 1).start();
    for intruder in [&bobs, &bobs_open] {
        let error =
            join(&domain(intruder), &domain(&anns), anns.listen(), Dialect::Mcm).unwrap_err();
        assert!(error.contains("another user's") && error.contains("key_file"), "{error}");
    }
    assert_eq!(anns.counter("cm_established"), 1);
    bobs_open.transfer(&of(ANN).set("allow_unauthenticated", 1).start(), 1, &[], 100_000);
}

#[test]
fn a_daemon_vouches_for_the_user_that_the_kernel_names() {
    if !need_root() {
        return;
    }
    let start = || Daemon::builder().user(ANN).set("socket_mode", "0666").start();
    let (near, far) = (start(), start());
    let listener = domain(&far).listen(5, &ListenOptions::default()).unwrap();
    for (uid, user) in [(0, "root"), (BOB, "")] {
        let to = far.listen().to_string();
        let _sender = Process::spawn(send_as(uid, &near).args(["--to", &to, "--service", "5"]));
        let peer = listener.wait(patience()).unwrap().peer().principal.clone().unwrap();
        assert_eq!((peer.uid, &peer.user[..], &peer.tenant[..]), (uid, user, ""));
    }
}

#[test]
fn a_client_cannot_borrow_the_daemons_network_for_tcp() {
    let Some(sandbox) = Netns::new().filter(|_| need_programs(&["setpriv"])) else { return };
    let start = |allowed: u8| {
        let daemon = Daemon::builder().user(ANN).set("fabric", "tcp").set("listen", "127.0.0.1:0");
        daemon.set("socket_mode", "0666").set("allow_scm", allowed).start()
    };
    let (closed, open) = (start(0), start(1));
    for (daemon, user, confined, let_in) in [
        (&closed, BOB, false, false),
        (&closed, ANN, true, false),
        (&closed, ANN, false, true),
        (&open, BOB, true, true),
    ] {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        server.set_nonblocking(true).unwrap();
        let service = (server.local_addr().unwrap().port() - 1000).to_string();
        // Only root can enter the namespace, so the user is changed after that.
        let mut send = Command::new(which("setpriv").unwrap());
        send.args([format!("--reuid={user}"), format!("--regid={user}"), "--clear-groups".into()]);
        let tool = send_as(user, daemon);
        send.arg(tool.get_program()).args(tool.get_args());
        send.args(["--cm", "scm", "--to", "127.0.0.1", "--service", &service]);
        let sender = Process::spawn(if confined { sandbox.place(&mut send) } else { &mut send });
        if let_in {
            wait_until("the call", || server.accept().is_ok());
        } else {
            sender.finish().fails_with("allow_scm");
            server.accept().unwrap_err();
        }
    }
}

#[test]
fn an_address_that_has_proved_no_key_is_sent_nothing_that_the_client_chose() {
    let daemon = Daemon::builder().set("fabric", "tcp").start();
    let server = UdpSocket::bind((ip(), 0)).unwrap();
    server.set_read_timeout(Some(patience())).unwrap();
    let port = server.local_addr().unwrap().port();
    let raw = Addr::published(Route { lid: 1, gid: ip().into(), qpn: port.into() }, None);
    let caller = connection(&domain(&daemon));
    caller.start_connect(raw, 5, &ConnectOptions::default().private(&[b'x'; 64])).unwrap();
    for _ in 0..4 {
        let mut bytes = [0; 2048];
        let len = server.recv(&mut bytes).unwrap();
        // No message would fit, in the clear or not: these are handshakes.
        assert!(len < 256 && !holds(&bytes, b"xxxxxx"));
    }
}

#[test]
fn a_raw_address_gets_past_the_key_only_on_verbs_and_only_if_allowed() {
    let folder = Scratch::new();
    let start =
        |name, allowed: u8| keyed(&folder, name).set("allow_unauthenticated", allowed).start();
    let (friend, stranger) = (start("key", 0), start("other", 0));
    for (allowed, dialect) in
        [0, 1].into_iter().flat_map(|allowed| [(allowed, Dialect::Mcm), (allowed, Dialect::Ucm)])
    {
        let daemon = start("key", allowed);
        let status = daemon.status();
        let raw = status["ports"][0][format!("{}_address", dialect.name())].as_str().unwrap();
        let to = domain(&daemon);
        let (ends, peer) = join(&domain(&friend), &to, raw, dialect).unwrap();
        assert_eq!(peer.principal.map(|peer| peer.uid), Some(nix::unistd::geteuid().as_raw()));
        passes_a_message(&ends, &to);

        let outcome = join(&domain(&stranger), &to, raw, dialect).map(|(_, peer)| peer.principal);
        match (&fabric()[..], allowed) {
            ("verbs", 1) => assert_eq!(outcome, Ok(None)),
            ("verbs", _) => {
                assert!(outcome.is_err() && daemon.log().contains("not proved the key"))
            }
            _ => assert!(outcome.unwrap_err().contains("key mismatch")),
        }
    }
}

#[test]
fn a_tenants_key_is_its_own_and_can_be_changed_under_a_connection() {
    let folder = Scratch::new();
    let start = |name: &str, own: &str, red: &str| {
        let copy = folder.path(&format!("{name}.key"));
        std::fs::copy(key(&folder, red), &copy).unwrap();
        let socket = folder.path(&format!("{name}.sock"));
        let daemon = keyed(&folder, own).set("tenant.red.socket_path", socket.display());
        (daemon.set("tenant.red.key_file", copy.display()).start(), domain_at(socket))
    };
    let (mut far, far_red) = start("far", "main", "red");
    // One has only the tenant's key in common with it, and one only the daemon's.
    let ((tenants, tenants_red), (operators, operators_red)) =
        (start("a", "other", "red"), start("b", "main", "main"));
    let (to, far_default) = (far.listen(), domain(&far));
    let refused = |from: &Domain, domain: &Domain| {
        join(from, domain, to, Dialect::Mcm).is_err_and(|error| error.contains("key mismatch"))
    };
    let (old, peer) = join(&tenants_red, &far_red, to, Dialect::Mcm).unwrap();
    assert_eq!(peer.principal.unwrap().tenant, "red");
    passes_a_message(&old, &far_red);
    join(&domain(&operators), &far_default, to, Dialect::Mcm).unwrap();
    assert!(refused(&domain(&tenants), &far_default) && refused(&operators_red, &far_red));

    std::fs::copy(key(&folder, "main"), folder.path("far.key")).unwrap();
    far.signal(Signal::SIGHUP);
    wait_until("the new key", || join(&operators_red, &far_red, to, Dialect::Mcm).is_ok());
    assert!(refused(&tenants_red, &far_red));
    passes_a_message(&old, &far_red);
}
