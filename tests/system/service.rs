//! The daemon as a service: systemd's protocols, draining, stopping, and who gets in.

use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use mix_client::{Connection, Domain, Landing, MemoryKind, Work};
use nix::sys::resource::{Resource, setrlimit};

use crate::harness::*;
use crate::lifecycle::attach;

/// Two ends of a connection, each of a client of its own, the first at `from`.
pub fn connect(from: &Daemon, to: &Daemon) -> [(Domain, Connection); 2] {
    let domain =
        |daemon: &Daemon| attach(daemon.socket()).unwrap().domain(Landing::Staged).unwrap();
    let (near, far) = (domain(from), domain(to));
    let listener = far.listen(7, &Default::default()).unwrap();
    let [active, passive] = [&near, &far].map(|end| end.connection(&Default::default()).unwrap());
    active.start_connect(to.listen(), 7, &Default::default()).unwrap();
    listener.wait(patience()).unwrap().accept(&passive, &[]).unwrap();
    active.wait_connected(patience()).unwrap();
    [(near, active), (far, passive)]
}

fn refusal(daemon: &Daemon) -> String {
    attach(daemon.socket()).expect_err("a refusal").to_string()
}

#[test]
fn systemd_hears_of_readiness_life_and_the_stop() {
    let folder = Scratch::new();
    let path = folder.path("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(patience())).unwrap();
    let watched = move |command: &mut Command| {
        // WATCHDOG_PID must be the daemon's own, so a shell sets it and then becomes the daemon.
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#]);
        shell.arg(command.get_program()).args(command.get_args());
        shell.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "300000");
        *command = shell;
    };
    let (heard, messages) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut message = [0; 256];
        while let Ok(len) = systemd.recv(&mut message) {
            let _ = heard.send(String::from_utf8_lossy(&message[..len]).into_owned());
        }
    });
    let mut daemon = Daemon::builder().prepare(watched).start();
    assert!(messages.recv().unwrap().contains("READY=1"));
    assert!((0..3).all(|_| messages.recv().unwrap().contains("WATCHDOG=1")));
    assert!(daemon.stop().success());
    assert!(messages.iter().any(|message| message.contains("STOPPING=1")));
}

#[test]
fn a_socket_from_systemd_is_served_and_outlives_the_daemon() {
    let folder = Scratch::new();
    let path = folder.path("activated.sock");
    let listener = UnixListener::bind(&path).unwrap();
    for _ in 0..2 {
        // It asks before the daemon runs, as the client that causes an activation does.
        let early = Process::spawn(mpxyd().args(["status", "--json", "--socket"]).arg(&path));
        let mut command = Command::new("sh");
        command.args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" "$@" 3<&0 </dev/null"#]);
        command.arg(program()).args(["-P", "-O", "/dev/null"]);
        command.args(["--set", "listen=127.0.0.1:0", "--set", "fabric=tcp", "--set"]);
        command.arg(format!("socket_path={}", folder.path("unused.sock").display()));
        let socket = std::os::fd::OwnedFd::from(listener.try_clone().unwrap());
        let mut daemon = Process::spawn_with(&mut command, Some(socket.into()), None);
        assert_eq!(early.finish().json()["pid"], daemon.pid());
        attach(&path).unwrap();
        daemon.signal(nix::sys::signal::Signal::SIGTERM);
        daemon.finish().succeeds();
        assert_eq!(folder.names(), ["activated.sock"]);
    }
}

#[test]
fn the_journal_gets_each_line_with_its_priority() {
    if !need_root() || !need_programs(&["unshare", "mount"]) {
        return;
    }
    if !run(Command::new("unshare").args(["--mount", "true"])).status.success() {
        return skip("it needs a mount namespace");
    }
    // In a mount namespace of its own, this folder stands in for /run.
    let run_dir = Scratch::new();
    std::fs::create_dir_all(run_dir.path("systemd/journal")).unwrap();
    let journal = UnixDatagram::bind(run_dir.path("systemd/journal/socket")).unwrap();
    journal.set_read_timeout(Some(patience())).unwrap();
    let script = r#"mount --bind "$1" /run && shift &&
        JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh"]).arg(run_dir.root()).arg(program());
    command.args(["-P", "-O", "/dev/null"]);
    for setting in
        ["socket_path=/run/sock", "listen=127.0.0.1:0", "fabric=tcp", "proxy_tx_depth=500"]
    {
        command.args(["--set", setting]);
    }
    let daemon = Process::spawn(&mut command);
    let entry_with = |text: &str| loop {
        let mut entry = [0; 4096];
        let len = journal.recv(&mut entry).unwrap();
        let entry = String::from_utf8_lossy(&entry[..len]).into_owned();
        if entry.contains(text) {
            break entry;
        }
    };
    let priority = |digit| format!("PRIORITY={digit}\n");
    assert!(entry_with("is taken as 512").contains(&priority(4)));
    assert!(entry_with("is ready").contains(&priority(5)));
    assert_eq!(daemon.stderr(), "");
}

#[test]
fn sigterm_delivers_what_was_posted_and_then_disconnects() {
    const MESSAGES: u64 = 32;
    const LEN: usize = 64 << 10;
    let (mut leaving, staying) =
        (Daemon::builder().set("drain_timeout_ms", 60000).start(), Daemon::start());
    let [(near, sender), (far, receiver)] = connect(&leaving, &staying);
    for id in 0..MESSAGES {
        let buffer = near.register(pattern(id, LEN)).unwrap();
        sender.post(Work::send(buffer).id(id)).unwrap();
    }
    wait_until("the daemon to take the work", || {
        leaving.clients()[0]["pending_requests"] == MESSAGES
    });
    leaving.signal(nix::sys::signal::Signal::SIGTERM);
    wait_until("the stop to begin", || leaving.status()["state"] == "stopping");
    assert!(refusal(&leaving).contains("stopping"));

    for id in 0..MESSAGES {
        receiver.receive(id, far.buffer(LEN, MemoryKind::Ordinary).unwrap()).unwrap();
        assert!(receiver.wait(patience()).unwrap().ok().unwrap().data() == pattern(id, LEN));
        assert_eq!(sender.wait(patience()).unwrap().ok().unwrap().id, id);
    }
    let end = receiver.wait(patience()).unwrap_err();
    assert!(
        end.kind() == mix_client::ErrorKind::Broken && end.to_string().contains("stop"),
        "{end}"
    );
    assert!(leaving.wait().success() && !leaving.socket().exists());
    assert_eq!(staying.counter("connections_broken"), 0);
}

#[test]
fn drain_refuses_newcomers_and_waits_for_the_rest() {
    let daemon = Daemon::start();
    let old = attach(daemon.socket()).unwrap();
    run(daemon.tool("drain").args(["--timeout", "0.1"])).fails_with("1 still attached");
    assert_eq!(daemon.status()["state"], "draining");
    assert!(refusal(&daemon).contains("draining"));
    drop(old.domain(Landing::Staged).expect("an old client is still served"));

    let mut drain = Process::spawn(&mut daemon.tool("drain"));
    drain.wait_for_text("waiting for 1");
    drop(old);
    drain.finish().succeeds();
    run(daemon.tool("drain").arg("--cancel")).succeeds();
    attach(daemon.socket()).unwrap();
}

#[test]
fn drain_tells_idle_servers_and_refuses_new_connections_but_ends_none() {
    let (near, far) = Daemon::pair();
    let transfer = Bystander::start(&near, &far, 1, "shared");
    let idle = far.recv(2, &[], "/dev/null".as_ref());
    let stubborn = far.attach().unwrap().domain(Landing::Staged).unwrap();
    let listener = stubborn.listen(3, &Default::default()).unwrap();
    run(far.tool("drain").args(["--timeout", "0"])).fails_with("still attached");
    idle.finish().fails_with("draining");
    assert_eq!(listener.wait(patience()).unwrap_err().kind(), mix_client::ErrorKind::ShuttingDown);
    let send = || Process::spawn(near.send(&far, 3).args(["--timeout", "600", "/dev/null"]));
    send().finish().fails_with(&far.listen().to_string());
    assert!(listener.poll().unwrap().is_none());
    transfer.finish();

    run(far.tool("drain").arg("--cancel")).succeeds();
    let _sender = send();
    listener.wait(patience()).unwrap();
}

#[test]
fn during_a_rotation_a_daemon_with_both_keys_reaches_those_with_either() {
    let keys = Scratch::new();
    let [old, new] = ["old", "new"].map(|name| {
        run(mpxyd().arg("keygen").arg(keys.path(name))).succeeds();
        std::fs::read_to_string(keys.path(name)).unwrap()
    });
    std::fs::write(keys.path("both"), old + &new).unwrap();
    let [old, both, new] = ["old", "both", "new"]
        .map(|name| Daemon::builder().set("key_file", keys.path(name).display()).start());
    old.transfer(&both, 1, &[], 1000);
    both.transfer(&new, 1, &[], 1000);
    run(old.send(&new, 1).arg(keys.file("data", 1))).fails_with("key");
}

#[test]
fn a_user_has_a_limit_of_clients_but_can_always_ask_for_the_status() {
    let daemon = Daemon::builder().set("max_clients_per_user", 2).start();
    let mut clients = vec![attach(daemon.socket()).unwrap(), attach(daemon.socket()).unwrap()];
    assert!(refusal(&daemon).contains("max_clients_per_user"));
    assert_eq!(daemon.counter("clients_refused"), 1);
    clients.pop();
    wait_until("room for another", || attach(daemon.socket()).is_ok());
}

#[test]
fn out_of_descriptors_it_refuses_newcomers_and_recovers() {
    // Every remainder of the descriptors that a client takes.
    for limit in 64..70 {
        let daemon =
            Daemon::builder().set("fabric", "tcp").limit(Resource::RLIMIT_NOFILE, limit).start();
        let attempts = (0..40).map(|_| attach(daemon.socket()));
        let (clients, refusals): (Vec<_>, Vec<_>) = attempts.partition(Result::is_ok);
        assert!(refusals.len() >= 20);
        for why in refusals.into_iter().filter_map(Result::err) {
            assert!(why.to_string().contains("descriptors"), "{why}");
        }
        let clients: Vec<_> = clients.into_iter().flatten().collect();
        wait_until("the status", || daemon.clients().len() == clients.len());
        clients[0].domain(Landing::Staged).expect("an old client is still served");
        drop(clients);
        daemon.wait_for_clients(0);
        attach(daemon.socket()).unwrap();
    }
}

#[test]
fn the_soft_limits_are_raised() {
    let lowered = |command: &mut Command| {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_NOFILE, 100, 900)?)) };
    };
    let daemon = Daemon::builder().prepare(lowered).start();
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", daemon.pid())).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(Vec::from_iter(line.split_whitespace()), ["900", "900", "files"]);
}

#[test]
fn silence_and_garbage_on_the_socket_are_dropped_and_logged_at_a_limited_rate() {
    let daemon = Daemon::builder().set("hello_timeout_ms", 1000).start();
    let began = std::time::Instant::now();
    let mut streams: Vec<_> =
        (0..100).map(|_| UnixStream::connect(daemon.socket()).unwrap()).collect();
    for (stream, seed) in streams.iter_mut().zip(0..50) {
        let _ = stream.write_all(&pattern(seed, 1 + 20 * seed as usize));
    }
    attach(daemon.socket()).unwrap();
    for mut stream in streams {
        stream.set_read_timeout(Some(patience())).unwrap();
        let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert_ne!(end, Err(std::io::ErrorKind::WouldBlock));
    }
    assert_eq!(daemon.counter("bad_hellos"), 100);
    let allowed = 10 * (1 + began.elapsed().as_secs() as usize / 5);
    assert!((1..=allowed).contains(&daemon.log().matches("dropped a connection").count()));
}
