//! Upgrades that come to nothing, after which the old process serves on.

use super::*;
use crate::harness::need_programs;

/// A verdict as the real program gives it, on the socket that is standard input.
const READY: &str = r#"read -r _; echo '{"Ready":{"release":"9"}}' >&0"#;

/// Runs `attempts` under traffic. Each must leave the same process serving.
fn survives(attempts: impl FnOnce(&Replaceable, &dyn Fn(&[&str], &str))) {
    let old = Replaceable::start(Daemon::builder());
    let (peer, before) = (Daemon::start(), pid(&old.daemon));
    Traffic::run([&old.daemon, &peer], |traffic| {
        attempts(&old, &|flags, why| {
            try_upgrade(&old.daemon, flags).fails_with(why);
            assert_eq!(pid(&old.daemon), before);
            traffic.wait_for_a_round();
        });
        old.replace(r#"exec "$REAL" "$@""#);
        upgrade(&old.daemon);
    });
}

#[test]
fn a_program_that_is_missing_fails_hangs_or_cannot_read_the_state() {
    survives(|old, fails| {
        std::fs::remove_file(old.folder.path("mpxyd")).unwrap();
        fails(&[], "cannot start");
        old.replace("exit 3");
        fails(&[], "ended while checking the settings (exit status: 3)");
        old.replace("exec sleep 100");
        fails(&["--timeout", "0.2"], "did not finish checking the settings in 200ms");
        old.replace(&format!("{READY}; exec sleep 100"));
        fails(&["--timeout", "3"], " in 3s");
        old.replace(&format!(r#"{READY}; echo '{{"Failed":{{"why":"no such field"}}}}' >&0"#));
        fails(&[], "failed while taking over the state: no such field");
    });
}

#[test]
fn the_new_process_is_killed_at_each_step() {
    if !need_programs(&["strace"]) {
        return;
    }
    // Its main thread reads the introduction, gives a verdict, reads the descriptors and the state,
    // starts the workers, maps the clients' memory, and gives another verdict.
    let steps = [
        ("recvmsg", 1, "checking the settings"),
        ("sendmsg", 1, "checking the settings"),
        ("recvmsg", 4, "taking over the state"),
        ("epoll_create1", 2, "taking over the state"),
        ("fstatfs", 3, "taking over the state"),
        ("sendmsg", 2, "taking over the state"),
    ];
    survives(|old, fails| {
        for (call, nth, step) in steps {
            old.replace(&format!(r#"exec strace -o /dev/null -e trace={call} -e inject={call}:error=EIO:signal=KILL:when={nth} "$REAL" "$@""#));
            fails(&[], &format!("the new process ended while {step} (signal: 9"));
        }
    });
}

#[test]
fn settings_that_are_wrong_or_that_connections_rely_on() {
    let daemon = Daemon::builder().file("tenant.red.socket_path $DIR/red.sock").start();
    let [near, far] = [(); 2].map(|()| domain(&daemon, Landing::Staged));
    let ([from, to], file) = (connect(&near, &far), daemon.folder().path("mpxyd.conf"));
    let (kept, key) = (std::fs::read_to_string(&file).unwrap(), daemon.folder().path("key"));
    run(mpxyd().arg("keygen").arg(&key)).succeeds();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (text, why) in [
        (format!("{kept}\nmax_clients many"), "max_clients"),
        (format!("{kept}\nencryption off"), "only a restart changes encryption"),
        (format!("{kept}\nkey_file {}", key.display()), "has none of its keys any more"),
        (format!("{kept}\nmetrics_listen {}", taken.local_addr().unwrap()), "metrics_listen"),
        (String::new(), "tenant red is no longer in the settings"),
    ] {
        std::fs::write(&file, text).unwrap();
        try_upgrade(&daemon, &[]).fails_with(why);
        exchange(&from, (&far, &to), why.as_bytes());
    }
    std::fs::remove_file(&file).unwrap();
    try_upgrade(&daemon, &[]).fails_with("the settings cannot be read again");
    assert!(daemon.folder().path("red.sock").exists());
    assert_eq!(pid(&daemon), u64::from(daemon.pid()));
}

#[test]
fn a_state_of_a_later_version_is_refused_by_number() {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    std::io::Write::write_all(&mut &ours, b"{\"version\":1000}\n").unwrap();
    let input = Some(std::os::fd::OwnedFd::from(theirs).into());
    let successor =
        Process::spawn_with(mpxyd().args(["--successor", "-P", "-O", "/dev/null"]), input, None);
    successor.finish().fails_with("and the daemon's is of version 1000");
}

#[test]
fn what_cannot_be_carried_over_is_listed_and_force_ends_only_that() {
    let (daemon, eager) =
        (Daemon::start(), Daemon::builder().set("mcm_eager_completion", 1).start());
    let [near, far, fixed] =
        [&daemon, &daemon, &eager].map(|daemon| domain(daemon, Landing::Staged));
    let ([from, to], [doomed, _peer]) = (connect(&near, &far), connect(&near, &fixed));
    let _plain =
        mix_shm::Attachment::open(Some(daemon.socket()), mix_proto::ext::Role::Plain, "card")
            .unwrap();
    let direct = domain(&daemon, Landing::Direct);

    let refusal = try_upgrade(&daemon, &[]).fails_with("--force ends them").stderr;
    assert!(
        refusal.contains("(\"card\", process ") && refusal.contains("speaks plain MIX"),
        "{refusal}"
    );
    assert!(refusal.contains(", which cannot pause"), "{refusal}");
    assert_eq!(
        refusal.contains("a direct domain on an adapter\n"),
        fabric() == "verbs",
        "{refusal}"
    );
    try_upgrade(&eager, &[]).fails_with("with `mcm_eager_completion 1`");
    assert!(doomed.poll().unwrap().is_none());

    try_upgrade(&daemon, &["--force"]).succeeds();
    assert!(doomed.wait(patience()).unwrap_err().to_string().contains("forced upgrade"));
    assert_eq!(direct.client().query().is_ok(), fabric() == "tcp");
    assert!(daemon.clients().iter().all(|client| client["name"] != "card"));
    exchange(&from, (&far, &to), b"kept");
}

#[test]
fn a_peer_whose_daemon_is_stopped_is_named_and_loses_nothing() {
    let [daemon, mut peer] = cluster(Daemon::builder);
    let [near, far] = [&daemon, &peer].map(|daemon| domain(daemon, Landing::Staged));
    let [from, to] = connect(&near, &far);
    to.receive(1, far.buffer(4, MemoryKind::Ordinary).unwrap()).unwrap();
    peer.signal(Signal::SIGSTOP);
    from.post(Work::send(b"once")).unwrap();
    wait_until("the refusal to name the peer", || {
        try_upgrade(&daemon, &["--timeout", "1"])
            .fails_with("")
            .stderr
            .contains("whose daemon does not answer")
    });
    peer.signal(Signal::SIGCONT);
    assert_eq!(next(&to).data(), b"once");
    next(&from);
    exchange(&from, (&far, &to), b"next");
}

#[test]
fn a_region_whose_memfd_the_daemon_had_to_close_is_named() {
    let daemon = Daemon::builder().limit(nix::sys::resource::Resource::RLIMIT_NOFILE, 256).start();
    let near = domain(&daemon, Landing::Staged);
    let mut regions: Vec<_> =
        (0..40).map(|_| near.region(8, MemoryKind::Shared, Access::all()).unwrap()).collect();
    try_upgrade(&daemon, &[]).fails_with("ulimit -n");
    regions.truncate(20);
    upgrade(&daemon);
    upgrade(&daemon);
}
