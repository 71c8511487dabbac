//! The tcp fabric's streams between two hosts: what shows on the wire, and why one does not move.

use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use mix_client::{ConnectOptions, Landing, MemoryKind, Work};
use nix::sys::signal::Signal;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockProtocol, SockType, setsockopt, socket, sockopt,
};
use serde_json::Value;

use crate::harness::{
    Builder, Daemon, MEMORIES, Netns, Process, Scratch, assert_same_file, mpxyd, need_programs,
    patience, pattern, run, wait_until, which,
};
use crate::stalls::stalled;

/// A daemon on each host, with one key.
fn keyed(hosts: [&Netns; 2], folder: &Scratch, set: impl Fn(Builder) -> Builder) -> [Daemon; 2] {
    let key = folder.path("key");
    run(mpxyd().arg("keygen").arg(&key)).succeeds();
    hosts.map(|host| {
        let builder = Daemon::builder().on(host).set("listen", SocketAddr::new(host.ip(), 7468));
        set(builder.set("fabric", "tcp").set("key_file", key.display())).start()
    })
}

/// Every packet that `host` sends or receives during `work`.
fn capture(host: &Netns, work: impl FnOnce()) -> Vec<u8> {
    let (family, flags) = (AddressFamily::Packet, SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC);
    let tap = host.enter(|| socket(family, SockType::Raw, flags, SockProtocol::EthAll)).unwrap();
    setsockopt(&tap, sockopt::RcvBufForce, &(16 << 20)).unwrap();
    work();
    let (mut tap, mut packet, mut all) = (File::from(tap), vec![0; 1 << 17], Vec::new());
    while let Ok(len) = tap.read(&mut packet) {
        all.extend_from_slice(&packet[..len]);
    }
    all
}

#[test]
fn a_capture_holds_no_payload_unless_both_turn_encryption_off() {
    const SECRET: &[u8] = b"a secret line. ";
    for encryption in [None, Some("off")] {
        let Some((a, b)) = Netns::pair() else { return };
        let folder = Scratch::new();
        let [near, far] = keyed([&a, &b], &folder, |daemon| match encryption {
            Some(setting) => daemon.set("encryption", setting),
            None => daemon,
        });
        let (source, target) = (folder.path("source"), folder.path("target"));
        std::fs::write(&source, SECRET.repeat(10_000)).unwrap();
        for memory in MEMORIES {
            let packets = capture(&b, || {
                let receiver = far.recv(1, &["--memory", memory], &target);
                run(near.send(&far, 1).args(["--memory", memory]).arg(&source)).succeeds();
                receiver.finish().succeeds();
            });
            assert_same_file(&source, &target);
            assert!(packets.len() > 10_000 * SECRET.len(), "the capture missed the transfer");
            let readable = packets.windows(SECRET.len()).any(|bytes| bytes == SECRET);
            assert_eq!(readable, encryption.is_some(), "from {memory} memory");
        }
    }
}

#[test]
fn with_tcp_blocked_a_connect_fails_in_its_own_time_and_names_the_port() {
    let Some((a, b)) = Netns::pair() else { return };
    let folder = Scratch::new();
    let [near, far] = keyed([&a, &b], &folder, |daemon| daemon.set("peer_timeout_ms", 600_000));
    b.drop_input("iif eth0 meta l4proto tcp");
    let _receiver = far.recv(1, &[], "/dev/null".as_ref());
    let sender = Process::spawn(near.send(&far, 1).args(["--timeout", "600", "/dev/null"]));
    stalled(&near, "the TCP stream to the peer has not opened");
    stalled(&far, "the peer has not opened its TCP stream");
    drop(sender);

    let (_receiver, began) = (far.recv(2, &[], "/dev/null".as_ref()), Instant::now());
    let output = run(near.send(&far, 2).args(["--timeout", "3", "/dev/null"]));
    assert!(!output.fails_with("is TCP port 7468 open?").stderr.contains("connected to"));
    assert!(began.elapsed() < Duration::from_secs(15));
    b.heal();
    near.transfer(&far, 3, &[], 1000);
}

/// A transfer that has moved `before` bytes meets `fault`, and then has more to send. The sender's
/// daemon must give `reason`, and the transfer must end well after `cure`. Returns that status.
fn stall_of(
    before: usize,
    fault: impl FnOnce(&Netns, &mut Daemon),
    reason: &str,
    cure: impl FnOnce(&Netns, &mut Daemon),
) -> Option<Value> {
    let (a, b) = Netns::pair()?;
    let folder = Scratch::new();
    let [near, mut far] = keyed([&a, &b], &folder, |daemon| daemon.set("peer_timeout_ms", 120_000));
    let (data, target) = (pattern(1, before + 30_000), folder.path("target"));
    let mut receiver = far.recv(1, &["--memory", "shared"], &target);
    let mut send = near.send(&far, 1);
    let mut sender = Process::spawn_with(send.args(["--memory", "shared", "-"]), None, None);
    let mut input = sender.take_stdin();
    receiver.wait_for_text("connected");
    input.write_all(&data[..before]).unwrap();
    wait_until("the first bytes", || far.counter("bytes_in") >= before as u64);
    assert!(!near.connections()[0]["stall_reason"].as_str().unwrap().contains(reason));

    fault(&b, &mut far);
    input.write_all(&data[before..]).unwrap();
    drop(input);
    let status = stalled(&near, reason);
    assert!(status["rtt_us"].as_u64().unwrap() > 0);
    cure(&b, &mut far);
    sender.finish().succeeds();
    receiver.finish().succeeds();
    assert!(std::fs::read(&target).unwrap() == data);
    Some(status)
}

#[test]
fn dropped_tcp_is_named_and_its_retransmissions_are_counted() {
    let drop_all = |host: &Netns, _: &mut Daemon| host.drop_input("iif eth0 meta l4proto tcp");
    let reason = "TCP packets to the peer are being dropped";
    let Some(status) = stall_of(30_000, drop_all, reason, |host, _| host.heal()) else { return };
    assert!(status["retransmissions"].as_u64().unwrap() >= 2);
}

#[test]
fn an_mtu_black_hole_is_named() {
    let drop_large = |host: &Netns, _: &mut Daemon| host.drop_input("iif eth0 meta length > 1400");
    stall_of(100, drop_large, "MTU black hole", |host, _| host.heal());
}

#[test]
fn a_stopped_daemon_is_named() {
    let signal = |signal| move |_: &Netns, daemon: &mut Daemon| daemon.signal(signal);
    stall_of(100, signal(Signal::SIGSTOP), "is it stopped?", signal(Signal::SIGCONT));
}

#[test]
fn an_orderly_disconnect_outlasts_a_send_that_crawls_over_a_slow_link() {
    // It takes over 4 s, and most of it fits into the sender's socket at once.
    const LEN: usize = 256 << 10;
    let Some((a, b)) = Netns::pair().filter(|_| need_programs(&["tc"])) else { return };
    let shape = "qdisc add dev eth0 root tbf rate 500kbit burst 4kb limit 1mb";
    run(a.place(Command::new(which("tc").unwrap()).args(shape.split(' ')))).succeeds();
    let folder = Scratch::new();
    let [near, far] = keyed([&a, &b], &folder, |daemon| daemon);
    let [ours, theirs] =
        [&near, &far].map(|daemon| daemon.attach().unwrap().domain(Landing::Direct).unwrap());
    let [active, passive] =
        [&ours, &theirs].map(|domain| domain.connection(&Default::default()).unwrap());
    let [mut source, target] =
        [&ours, &theirs].map(|domain| domain.buffer(LEN, MemoryKind::Shared).unwrap());
    source.copy_from_slice(&pattern(1, LEN));
    passive.receive(1, target).unwrap();
    let listener = theirs.listen(1, &Default::default()).unwrap();
    active.start_connect(far.listen(), 1, &ConnectOptions::default().timeout(patience())).unwrap();
    listener.wait(patience()).unwrap().accept(&passive, &[]).unwrap();
    active.wait_connected(patience()).unwrap();

    let began = Instant::now();
    active.post(Work::send(source)).unwrap();
    active.disconnect().unwrap();
    assert!(began.elapsed() > Duration::from_secs(3), "the link was not slow");
    assert!(active.wait(patience()).unwrap().status.is_ok());
    let received = passive.wait(patience()).unwrap();
    assert!(received.status.is_ok() && *received.buffer.unwrap() == pattern(1, LEN));
}
