//! Two hosts, as network namespaces, and a network that fails them.

mod addresses;
mod keys;

use std::net::SocketAddr;
use std::time::Duration;

use crate::harness::{
    Builder, Bystander, Daemon, MEMORIES, Netns, Process, Scratch, assert_same_file, mpxyd, run,
    wait_until,
};

/// Matches a sealed MCM message that names no user, as a REQ and a REP do: in these tests, the RTU.
const RTU: &str = "udp length 336";

fn daemons(hosts: [&Netns; 2], settings: impl Fn(Builder) -> Builder) -> [Daemon; 2] {
    hosts.map(|host| settings(Daemon::builder().on(host)).start())
}

#[test]
fn a_key_and_one_open_port_are_all_that_two_hosts_need() {
    let Some((a, b)) = Netns::pair() else { return };
    let folder = Scratch::new();
    let key = folder.path("key");
    run(mpxyd().arg("keygen").arg(&key)).succeeds();
    let [near, far] = [&a, &b].map(|host| {
        host.drop_input("iif eth0 udp dport != 7468");
        host.drop_input("iif eth0 tcp flags == syn tcp dport != 7468");
        let listen = SocketAddr::new(host.ip(), 7468);
        Daemon::builder().on(host).set("listen", listen).set("key_file", key.display()).start()
    });
    let (source, target) = (folder.file("source", 3 << 20), folder.path("target"));
    for memory in MEMORIES {
        let receiver = far.recv(1, &["--memory", memory], &target);
        let mut send = near.tool("send");
        send.args(["--to", "192.0.2.2", "--service", "1", "--memory", memory]).arg(&source);
        run(a.place(&mut send)).succeeds();
        receiver.finish().succeeds();
        assert_same_file(&source, &target);
    }
    assert_eq!((a.dropped(), b.dropped()), (0, 0));
}

#[test]
fn a_different_key_is_named_as_the_cause() {
    let Some((a, b)) = Netns::pair() else { return };
    let folder = Scratch::new();
    let [near, far] = [("one", &a), ("other", &b)].map(|(name, host)| {
        run(mpxyd().arg("keygen").arg(folder.path(name))).succeeds();
        Daemon::builder().on(host).set("key_file", folder.path(name).display()).start()
    });
    let mut receiver = far.recv(1, &[], &folder.path("target"));
    run(near.send(&far, 1).args(["--timeout", "600", "/dev/null"])).fails_with("key");
    assert!(receiver.is_running() && !receiver.stderr().contains("connected"));
}

#[test]
fn data_that_overtakes_a_lost_rtu_waits_for_it_and_arrives_whole() {
    let Some((a, b)) = Netns::pair() else { return };
    let [near, far] = daemons([&a, &b], |daemon| daemon.set("mcm_rep_timeout_ms", 150));
    let folder = Scratch::new();
    let (source, target) = (folder.file("source", 5 << 20), folder.path("target"));
    for from in MEMORIES {
        let (paused, bytes) = (far.counter("paused_before_rtu"), far.counter("bytes_in"));
        b.drop_input(RTU);
        let receiver = far.recv(1, &["--memory", "ordinary"], &target);
        let sender = Process::spawn(near.send(&far, 1).args(["--memory", from]).arg(&source));
        if from == "ordinary" {
            wait_until("the pause", || far.counter("paused_before_rtu") > paused);
        }
        wait_until("a repeated RTU", || b.dropped() >= 2);
        assert_eq!(far.counter("bytes_in"), bytes);
        assert!(!receiver.stderr().contains("connected"));
        b.heal();
        sender.finish().succeeds();
        receiver.finish().succeeds();
        assert_same_file(&source, &target);
        std::fs::remove_file(&target).unwrap();
    }
    assert!(far.counter("cm_retries") > 0);
}

#[test]
fn a_transfer_survives_a_partition_of_five_seconds() {
    let Some((a, b)) = Netns::pair() else { return };
    let [near, far] = daemons([&a, &b], |daemon| daemon);
    let transfers = [(1, "shared"), (2, "ordinary")]
        .map(|(service, memory)| Bystander::start(&near, &far, service, memory));
    for host in [&a, &b] {
        host.drop_input("iif eth0");
    }
    let before = transfers.each_ref().map(Bystander::blocks);
    std::thread::sleep(Duration::from_secs(5));
    for (transfer, before) in transfers.iter().zip(before) {
        assert!(transfer.blocks() <= before + 1, "data crossed the partition");
    }
    a.heal();
    b.heal();
    transfers.into_iter().for_each(Bystander::finish);
}

#[test]
fn a_peer_that_vanishes_without_a_word_is_noticed_busy_or_idle() {
    let Some((a, b)) = Netns::pair() else { return };
    let [near, far] = daemons([&a, &b], |daemon| daemon.set("peer_timeout_ms", 3000));
    let busy = Bystander::start(&near, &far, 1, "ordinary").into_ends();
    let mut receiver = far.recv(2, &[], "/dev/null".as_ref());
    let sender = Process::spawn_with(near.send(&far, 2).arg("-"), None, None);
    receiver.wait_for_text("connected");
    for host in [&a, &b] {
        host.drop_input("iif eth0");
    }
    for (sender, receiver) in [busy, (sender, receiver)] {
        sender.finish().fails_with("lost the receiver");
        receiver.finish().fails_with("lost the sender");
    }
    a.heal();
    b.heal();
    near.transfer(&far, 1, &[], 1000);
}
