//! Whatever fails, the surviving end of `send` and `recv` says so at once, and leaves no file.
//!
//! Connects get ten minutes, so an error that arrives within a test's patience is not a timeout.

use std::fs;
use std::io::Write;
use std::net::UdpSocket;
use std::path::Path;
use std::process::Command;

use mix_client::{ConnectOptions, ConnectionOptions, Landing, ListenOptions, Remote, Work};
use nix::sys::signal::Signal;

use crate::harness::{
    Daemon, MEMORIES, Process, Scratch, assert_same_file, ip, mpxyd, need_programs, need_root,
    patience, run, wait_until,
};

const PATIENT: [&str; 2] = ["--timeout", "600"];
const EMPTY: &str = "/dev/null";

#[test]
fn no_daemon_names_the_socket() {
    let folder = Scratch::new();
    let socket = folder.path("absent.sock");
    for words in [&["send", "--to", "127.0.0.1"][..], &["recv"]] {
        let mut command = mpxyd();
        command.args(words).args(["--service", "1", "--socket"]).arg(&socket).arg(EMPTY);
        run(&mut command).fails_with("absent.sock");
    }
}

#[test]
fn a_bad_file_or_device_or_a_taken_service_is_named() {
    let daemon = Daemon::start();
    run(daemon.send(&daemon, 1).arg("/no/such/file")).fails_with("cannot read \"/no/such/file\"");
    run(daemon.send(&daemon, 1).arg("/")).fails_with("directory");
    run(daemon.tool("recv").args(["--service", "1", "/no/such/file"])).fails_with("cannot write");
    let _first = daemon.recv(77, &[], EMPTY.as_ref());
    run(daemon.tool("recv").args(["--service", "77", EMPTY])).fails_with("77");
}

#[test]
fn no_listener_is_a_reject_that_names_the_peer() {
    let (near, far) = Daemon::pair();
    let failure = run(near.send(&far, 1).args(PATIENT).arg(EMPTY)).fails_with("listen");
    failure.fails_with(&far.listen().to_string());
}

#[test]
fn a_reject_is_shown_with_its_reason() {
    let (near, far) = Daemon::pair();
    let domain = far.attach().unwrap().domain(Landing::Staged).unwrap();
    let listener = domain.listen(1, &ListenOptions::default()).unwrap();
    let sender = Process::spawn(near.send(&far, 1).args(PATIENT).arg(EMPTY));
    listener.wait(patience()).unwrap().reject(b"not today").unwrap();
    sender.finish().fails_with("reject").fails_with("not today");
}

#[test]
fn a_closed_port_is_reported_at_once_and_a_silent_one_at_the_deadline() {
    let (near, mut far) = Daemon::pair();
    let silent = UdpSocket::bind((ip(), 0)).unwrap();
    let to = silent.local_addr().unwrap().to_string();
    let mut send = near.tool("send");
    run(send.args(["--to", &to, "--service", "1", "--timeout", "0.2", EMPTY])).fails_with(&to);

    far.kill();
    run(near.send(&far, 1).args(PATIENT).arg(EMPTY)).fails_with(&far.listen().to_string());
}

#[test]
fn recv_turns_a_stranger_away_and_goes_on_listening() {
    let (near, far) = Daemon::pair();
    let folder = Scratch::new();
    let (source, target) = (folder.file("source", 100), folder.path("target"));
    let receiver = far.recv(1, &[], &target);
    let mut bench = near.tool("bench");
    bench.args(["--to", &far.listen().to_string(), "--service", "1"]).args(PATIENT);
    run(&mut bench).fails_with("this service is `mpxyd recv`");
    run(near.send(&far, 1).args(PATIENT).arg(&source)).succeeds();
    receiver.finish().succeeds();
    assert_same_file(&source, &target);
}

/// Runs a transfer from a pipe that has fallen silent, over an older file, and lets `harm` end it.
fn interrupted(harm: impl Fn([&mut Daemon; 2], Process, Process)) {
    for memory in MEMORIES {
        let (mut near, mut far) = Daemon::pair();
        let folder = Scratch::new();
        let target = folder.path("target");
        fs::write(&target, "older").unwrap();
        let mut receiver = far.recv(1, &["--memory", memory], &target);
        let mut send = near.send(&far, 1);
        let mut sender = Process::spawn_with(send.args(["--memory", memory, "-"]), None, None);
        let mut input = sender.take_stdin();
        input.write_all(&[1; 50_000]).unwrap();
        receiver.wait_for_text("connected");
        wait_until("the first bytes", || near.counter("bytes_out") >= 50_000);
        harm([&mut near, &mut far], sender, receiver);
        assert_eq!(fs::read(&target).unwrap(), b"older");
        assert_eq!(folder.names(), ["target"]);
    }
}

#[test]
fn a_dead_sender_fails_the_receiver() {
    interrupted(|_, mut sender, receiver| {
        sender.kill();
        receiver.finish().fails_with("lost the sender");
    });
}

#[test]
fn a_dead_receiver_fails_a_sender_that_waits_for_input() {
    interrupted(|_, sender, mut receiver| {
        receiver.signal(Signal::SIGKILL);
        sender.finish().fails_with("lost the receiver");
    });
}

#[test]
fn a_dead_daemon_fails_its_client_and_the_peer() {
    interrupted(|[near, _], sender, receiver| {
        near.kill();
        sender.finish().fails_with("lost mpxyd at");
        receiver.finish().fails_with("lost the sender");
    });
    interrupted(|[_, far], sender, receiver| {
        far.kill();
        sender.finish().fails_with("lost the receiver");
        receiver.finish().fails_with("lost mpxyd at");
    });
}

#[test]
fn after_a_restart_old_clients_fail_and_new_ones_are_served() {
    let (near, mut far) = Daemon::pair();
    near.transfer(&far, 1, &[], 1000);
    let (receiver, client) = (far.recv(1, &[], EMPTY.as_ref()), far.attach().unwrap());
    far.restart();
    receiver.finish().fails_with("lost mpxyd at");
    assert_eq!(
        client.domain(Landing::Staged).unwrap_err().kind(),
        mix_client::ErrorKind::DaemonGone
    );
    near.transfer(&far, 1, &[], 1 << 20);
}

#[test]
fn a_wrong_checksum_or_length_leaves_no_file() {
    let (near, far) = Daemon::pair();
    let folder = Scratch::new();
    let domain = near.attach().unwrap().domain(Landing::Staged).unwrap();
    for (stated, complaint) in [(4u64, "checksums differ"), (5, "4 bytes arrived, but 5 were sent")]
    {
        let receiver = far.recv(1, &[], &folder.path("target"));
        let connection = domain.connection(&ConnectionOptions::default()).unwrap();
        let options = ConnectOptions::default().private(b"mpxyfil1\0\0\0\0\0\0\0\0");
        let reply =
            connection.connect(far.listen(), 1, &options.timeout(patience())).unwrap().private;
        let addr = u64::from_le_bytes(reply[8..16].try_into().unwrap());
        let key = u32::from_le_bytes(reply[16..20].try_into().unwrap());
        connection.post(Work::write_imm(b"data", Remote { addr, key }, 4)).unwrap();
        let end = [&[2][..], &stated.to_le_bytes(), &[0; 16]].concat();
        connection.post(Work::send(&end[..])).unwrap();
        for _ in 0..2 {
            connection.wait(patience()).unwrap().ok().unwrap();
        }
        drop(connection);
        receiver.finish().fails_with(complaint);
        assert!(folder.names().is_empty());
    }
}

#[test]
fn a_device_with_no_space_fails_both_ends() {
    let (near, far) = Daemon::pair();
    let folder = Scratch::new();
    let source = folder.file("source", 8 << 20);
    for memory in MEMORIES {
        let receiver = far.recv(1, &["--memory", memory], Path::new("/dev/full"));
        let sent = run(near.send(&far, 1).args(["--memory", memory]).arg(&source));
        sent.fails_with("the receiver failed: cannot write the file: No space left");
        receiver.finish().fails_with("No space left");
    }
}

#[test]
fn a_full_disk_fails_both_ends_and_keeps_nothing() {
    if !(need_root() && need_programs(&["unshare", "mount"])) {
        return;
    }
    if !run(Command::new("unshare").args(["--mount", "true"])).status.success() {
        return crate::harness::skip("it needs the right to make a mount namespace");
    }
    let (near, far) = Daemon::pair();
    let (folder, disk) = (Scratch::new(), Scratch::new());
    let script = r#"mount -t tmpfs -o size=1m disk "$0" && "$@"; s=$?; ls -A "$0"; exit $s"#;
    let recv = far.tool("recv");
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(disk.root()).arg(recv.get_program());
    command.args(recv.get_args()).args(["--service", "1"]).arg(disk.path("target"));
    let mut receiver = Process::spawn(&mut command);
    receiver.wait_for_text("listening");
    run(near.send(&far, 1).arg(folder.file("source", 4 << 20))).fails_with("No space left");
    assert_eq!(receiver.finish().fails_with("No space left").stdout, "");
}
