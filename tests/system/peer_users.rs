//! A file goes only to the user that it is meant for, and comes only from that user.

use std::process::Command;

use crate::harness::*;

/// `nobody`, and a user who has no name.
const NAMED: u32 = 65534;
const NAMELESS: u32 = 60_003;

fn open_pair() -> [Daemon; 2] {
    [(); 2].map(|()| Daemon::builder().set("socket_mode", "0666").start())
}

fn tool(daemon: &Daemon, uid: u32, name: &str, words: &str) -> Command {
    let mut command = daemon.tool_of(uid, "mpxyd.sock", name);
    command.args(words.split_whitespace());
    command
}

#[test]
fn send_and_recv_take_only_their_own_user_unless_told_otherwise() {
    if !need_root() {
        return;
    }
    let [near, far] = open_pair();
    let secret = near.folder().path("secret");
    std::fs::write(&secret, "the secret").unwrap();
    let recv = |uid, flags: &str| {
        let mut receiver =
            Process::spawn(&mut tool(&far, uid, "recv", &format!("--service 1 - {flags}")));
        receiver.wait_for_text("listening");
        receiver
    };
    let send = |uid, flags: &str| {
        let words = format!("--to {} --service 1 {flags}", far.listen());
        run(tool(&near, uid, "send", &words).arg(&secret))
    };

    // A stranger is turned away, and the receiver goes on waiting for its own user.
    for (own, stranger) in [(NAMED, NAMELESS), (NAMELESS, 0)] {
        let mut receiver = recv(own, "");
        send(stranger, "--peer-user any").fails_with("--peer-user NAME|any");
        receiver.wait_for_text("--peer-user NAME|any");
        send(own, "").succeeds();
        assert_eq!(receiver.finish().succeeds().stdout, "the secret");
    }

    // Whoever holds the service number, and would take anything, gets nothing.
    let thief = recv(NAMED, "--peer-user any");
    send(0, "").fails_with("is of user nobody, not root").fails_with("--peer-user NAME|any");
    assert_eq!(thief.finish().fails_with("the sender failed").stdout, "");

    let receiver = recv(NAMED, &format!("--peer-user {NAMELESS}"));
    send(NAMED, "").fails_with("--peer-user");
    send(NAMELESS, "--peer-user nobody").succeeds();
    assert_eq!(receiver.finish().succeeds().stdout, "the secret");
}

#[test]
fn bench_does_likewise() {
    if !need_root() {
        return;
    }
    let [near, far] = open_pair();
    let mut target = Process::spawn(&mut tool(&far, NAMED, "bench", "--serve --peer-user root"));
    target.wait_for_text("listening");
    let bench = |uid, flags: &str| {
        let words = format!("--to {} --size 8 --depth 2 --seconds 0.01 {flags}", far.listen());
        run(&mut tool(&near, uid, "bench", &words))
    };
    bench(NAMED, "").fails_with("it does not take your user");
    bench(0, "").fails_with("is of user nobody, not root");
    bench(0, "--peer-user nobody").succeeds();
}

#[test]
fn the_status_shows_the_user_at_each_end() {
    if !need_root() {
        return;
    }
    let [near, far] = open_pair();
    let mut receiver =
        Process::spawn(&mut tool(&far, NAMED, "recv", "--service 1 --peer-user any -"));
    receiver.wait_for_text("listening");
    let mut send = near.send(&far, 1);
    let mut sender = Process::spawn_with(send.args(["--peer-user", "any", "-"]), None, None);
    sender.wait_for_text("connected");
    for (daemon, own, peer) in [(&near, "root", "nobody"), (&far, "nobody", "root")] {
        assert_eq!(daemon.clients()[0]["user"], own);
        let connection = &daemon.connections()[0];
        assert!(connection["peer_user"] == peer && connection["peer_tenant"] == "default");
        assert!(run(&mut daemon.tool("status")).stdout.contains(peer));
    }
}
