//! `mpxyd upgrade`, under clients that must notice nothing.

mod failures;
mod supervision;
mod traffic;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use mix_client::*;
use nix::sys::signal::Signal;

use self::traffic::{Traffic, connect, domain, exchange, listen, next};
use crate::harness::{
    Builder, Daemon, Output, Process, Scratch, fabric, mpxyd, patience, program, respawn, role,
    run, scaled, wait_until,
};

/// Two daemons on one port where that can be, as in a cluster, since a GID names none.
fn cluster(builder: impl Fn() -> Builder) -> [Daemon; 2] {
    let near = builder().start();
    let far = match fabric() == "tcp" && near.listen().ip().is_loopback() {
        true => builder().set("listen", format!("127.0.0.2:{}", near.listen().port())),
        false => builder(),
    };
    [near, far.start()]
}

fn share_a_port(near: &Domain, far: &Domain) -> bool {
    near.client().info().listen.port() == far.client().info().listen.port()
}

fn start_upgrade(daemon: &Daemon, flags: &[&str]) -> Process {
    let timeout = if flags.contains(&"--timeout") { &[][..] } else { &["--timeout", "25"] };
    Process::spawn(daemon.tool("upgrade").args(timeout).args(flags))
}

#[track_caller]
fn try_upgrade(daemon: &Daemon, flags: &[&str]) -> Output {
    start_upgrade(daemon, flags).finish()
}

/// The process that serves now.
fn pid(daemon: &Daemon) -> u64 {
    daemon.status()["pid"].as_u64().unwrap()
}

#[track_caller]
fn upgrade(daemon: &Daemon) {
    let before = pid(daemon);
    try_upgrade(daemon, &[]).succeeds();
    assert_ne!(pid(daemon), before);
}

/// What a daemon without clients holds: its budgets, descriptors, threads and memfds.
fn holdings(daemon: &Daemon) -> (Vec<u64>, [usize; 3]) {
    let (status, process) = (daemon.status(), PathBuf::from(format!("/proc/{}", pid(daemon))));
    let held =
        status["resources"].as_object().unwrap().values().map(|it| it["held"].as_u64().unwrap());
    let count = |folder| std::fs::read_dir(process.join(folder)).unwrap().count();
    let memfds = std::fs::read_to_string(process.join("maps")).unwrap().matches("memfd:").count();
    (held.collect(), [count("fd"), count("task"), memfds])
}

/// Upgrades either daemon or both at random moments, under traffic of every kind.
fn upgrade_at_random(daemons: &[Daemon; 2], count: u32) {
    daemons.iter().for_each(upgrade);
    let before = daemons.each_ref().map(holdings);
    Traffic::run(daemons.each_ref(), |traffic| {
        for turn in 0..count {
            std::thread::sleep(Duration::from_millis(fastrand::u64(..60)));
            let chosen = [&daemons[..1], &daemons[1..], &daemons[..]][turn as usize % 3];
            let commands: Vec<_> = chosen.iter().map(|daemon| start_upgrade(daemon, &[])).collect();
            commands.into_iter().for_each(|command| drop(command.finish().succeeds()));
            // Mostly the next one comes while connections are still resuming.
            if turn % 4 == 3 {
                traffic.wait_for_a_round();
            }
        }
    });
    for (daemon, (held, mut counts)) in daemons.iter().zip(before) {
        // Each of the two workers opens the adapter at its first use, with three descriptors.
        counts[0] += if fabric() == "tcp" { 0 } else { 6 };
        wait_until("all to be given back", || {
            let now = holdings(daemon);
            now.0 == held && now.1.iter().zip(counts).all(|(now, before)| *now <= before)
        });
        assert_eq!(daemon.counter("connections_broken") + daemon.counter("failed_requests"), 0);
    }
}

#[test]
fn upgrades_at_random_moments_lose_repeat_and_leak_nothing() {
    let quick = if fabric() == "tcp" { 9 } else { 3 };
    upgrade_at_random(&cluster(Daemon::builder), scaled(quick, 100));
}

#[test]
fn so_it_is_with_a_key_and_encrypted_streams() {
    if fabric() != "tcp" {
        return;
    }
    let folder = Scratch::new();
    run(mpxyd().arg("keygen").arg(folder.path("key"))).succeeds();
    upgrade_at_random(
        &cluster(|| Daemon::builder().set("key_file", folder.path("key").display())),
        scaled(3, 100),
    );
}

#[test]
fn handshakes_and_sends_that_wait_for_a_program_go_on_waiting() {
    let daemons = cluster(|| Daemon::builder().set("peer_timeout_ms", patience().as_millis()));
    let [near, far] = daemons.each_ref().map(|daemon| domain(daemon, Landing::Staged));
    let new = |domain: &Domain| domain.connection(&Default::default()).unwrap();
    let (listener, service) = listen(&far);
    let (caller, callee) = (new(&near), new(&far));
    caller
        .start_connect(daemons[1].listen(), service, &ConnectOptions::default().timeout(patience()))
        .unwrap();
    let request = listener.wait(patience()).unwrap();
    // Whichever has the lower number sends a request that the other holds.
    let halves = [(); 2].map(|()| new(&near));
    halves[0].pair(halves[1].address().unwrap()).unwrap();
    let (own, [sender, receiver]) = (new(&near), connect(&near, &far));
    own.pair(own.address().unwrap()).unwrap();
    let early = [&caller, &halves[0], &own, &sender];
    early.iter().for_each(|from| from.post(Work::send(b"early")).unwrap());

    daemons.iter().chain(&daemons).for_each(upgrade);

    request.accept(&callee, &[]).unwrap();
    halves[1].pair(halves[0].address().unwrap()).unwrap();
    for (from, (domain, to)) in early.into_iter().zip([
        (&far, &callee),
        (&near, &halves[1]),
        (&near, &own),
        (&far, &receiver),
    ]) {
        assert!(from.poll().unwrap().is_none(), "a send has ended without a receive");
        to.receive(1, domain.buffer(5, MemoryKind::Ordinary).unwrap()).unwrap();
        assert_eq!(next(to).data(), b"early");
        next(from);
    }
}

#[test]
fn a_client_that_is_stopped_in_the_middle_of_its_copies_holds_up_neither_daemon() {
    const LEN: usize = 2 << 20;
    if let Some(role) = role() {
        let client = Client::open_with(&OpenOptions::default().socket(role)).unwrap();
        let domain = client.domain(Landing::Staged).unwrap();
        let region = domain.region(8 + LEN, MemoryKind::Ordinary, Access::all()).unwrap();
        let (listener, connection) = (
            domain.listen(7, &Default::default()).unwrap(),
            domain.connection(&Default::default()).unwrap(),
        );
        connection.receive(1, domain.buffer(20_000, MemoryKind::Ordinary).unwrap()).unwrap();
        println!("listening");
        listener
            .wait(patience())
            .unwrap()
            .accept(&connection, &region.remote(0).to_bytes())
            .unwrap();
        assert!(next(&connection).data() == [5; 20_000]);
        assert_eq!(
            (region.word(0).load(std::sync::atomic::Ordering::SeqCst), region.byte(7 + LEN)),
            (2, 5)
        );
        return drop(connection.wait(patience()).unwrap_err());
    }
    let daemons = cluster(Daemon::builder);
    let mut target = Process::spawn(&mut respawn(daemons[1].socket().to_str().unwrap()));
    target.wait_for_text("listening");
    let near = domain(&daemons[0], Landing::Staged);
    let connection = near.connection(&Default::default()).unwrap();
    let remote = Remote::from_bytes(
        &connection.connect(daemons[1].listen(), 7, &Default::default()).unwrap().private,
    )
    .unwrap();
    let source = near.region(LEN, MemoryKind::Ordinary, Access::empty()).unwrap();
    source.write(0, &vec![5; LEN]);
    target.signal(Signal::SIGSTOP);
    let work = [
        Work::fetch_add(remote, 1),
        Work::write(source.slice(0..LEN), remote.plus(8)),
        Work::fetch_add(remote, 1),
        Work::send(source.slice(0..20_000)),
    ];
    work.into_iter().for_each(|work| connection.post(work).unwrap());
    wait_until("copies to wait", || daemons[1].counter("bytes_staged") > LEN as u64 / 2);

    [1, 0, 1].into_iter().for_each(|which| upgrade(&daemons[which]));

    assert!(connection.poll().unwrap().is_none());
    assert_eq!(daemons[0].connections()[0]["stall_reason"], "an upgrade, here or at the peer");
    target.signal(Signal::SIGCONT);
    assert_eq!([(); 4].map(|()| next(&connection).value), [0, 0, 1, 0]);
    connection.disconnect().unwrap();
    target.finish().succeeds();
}

#[test]
fn the_settings_are_read_again_and_tenants_and_a_drain_are_kept() {
    let settings = "tenant.red.socket_path $DIR/red.sock\nmetrics_listen 127.0.0.1:0\n";
    let daemon = Daemon::builder().file(settings).start();
    let open = |name| Client::open_with(&OpenOptions::default().socket(daemon.folder().path(name)));
    let [near, far] = [(); 2].map(|()| open("red.sock").unwrap().domain(Landing::Staged).unwrap());
    let ([from, to], before) = (connect(&near, &far), daemon.status());
    let (listener, service) = listen(&far);
    run(daemon.tool("drain").args(["--timeout", "0"])).fails_with("timed out");
    let more = format!("{settings}tenant.blue.socket_path $DIR/blue.sock\nmax_message_mb 3\n");
    std::fs::write(
        daemon.folder().path("mpxyd.conf"),
        more.replace("$DIR", daemon.folder().root().to_str().unwrap()),
    )
    .unwrap();

    upgrade(&daemon);

    exchange(&from, (&far, &to), b"kept");
    assert_eq!(near.client().query().unwrap().max_message, 3 << 20);
    let after = daemon.status();
    assert_eq!(
        (&after["state"], &after["metrics_listen"]),
        (&"draining".into(), &before["metrics_listen"])
    );
    // A drain refuses new clients, and new connections to the listeners of the old.
    assert_eq!(open("blue.sock").unwrap_err().kind(), ErrorKind::ShuttingDown);
    let caller = near.connection(&Default::default()).unwrap();
    assert!(
        caller
            .connect(daemon.listen(), service, &Default::default())
            .unwrap_err()
            .to_string()
            .contains("refused")
    );
    assert_eq!(listener.poll().unwrap_err().kind(), ErrorKind::ShuttingDown);
    run(daemon.tool("drain").arg("--cancel")).succeeds();
    assert_eq!(open("blue.sock").unwrap().info().principal.as_ref().unwrap().tenant, "blue");
}

/// It prints both times, and the long form makes a thousand.
#[test]
fn many_connections_are_made_and_then_carried_over() {
    let (count, daemons) = (scaled(50, 1000), cluster(Daemon::builder));
    let [near, far] = daemons.each_ref().map(|daemon| domain(daemon, Landing::Staged));
    let greet_all = |pairs: &[[Connection; 2]]| {
        for [from, to] in pairs {
            to.receive(0, ()).unwrap();
            from.post(Work::send(())).unwrap();
        }
        pairs.iter().flatten().for_each(|end| drop(next(end)));
    };
    let (began, service) = (Instant::now(), 7);
    let listener = far.listen(service, &ListenOptions::default().backlog(count)).unwrap();
    let pairs: Vec<_> = (0..count)
        .map(|_| [&near, &far].map(|domain| domain.connection(&Default::default()).unwrap()))
        .collect();
    let options = ConnectOptions::default().timeout(patience());
    pairs.iter().for_each(|[active, _]| {
        active.start_connect(daemons[1].listen(), service, &options).unwrap()
    });
    pairs.iter().for_each(|[_, passive]| {
        listener.wait(patience()).unwrap().start_accept(passive, &[]).unwrap()
    });
    greet_all(&pairs);
    let making = began.elapsed();
    for daemon in &daemons {
        let began = Instant::now();
        try_upgrade(daemon, &[]).succeeds();
        greet_all(&pairs);
        let pause = began.elapsed();
        println!(
            "{count} connections: made in {making:.0?}, upgraded and all in use again in {pause:.0?}"
        );
    }
}

/// A daemon whose program is a link, which [`Replaceable::replace`] turns into a script.
struct Replaceable {
    daemon: Daemon,
    folder: Scratch,
}

impl Replaceable {
    fn start(builder: Builder) -> Self {
        let folder = Scratch::new();
        let link = folder.path("mpxyd");
        std::os::unix::fs::symlink(program(), &link).unwrap();
        Self { daemon: builder.prepare(move |command| _ = command.arg0(&link)).start(), folder }
    }

    /// In the script, `$REAL` is the program.
    fn replace(&self, script: &str) {
        // A child writes it, so that no fork of ours holds it open while it is to be run.
        let text = format!("#!/bin/bash\nREAL='{}'\n{script}\n", program().display());
        let write = r#"rm -f "$1" && printf %s "$2" >"$1" && chmod +x "$1""#;
        run(std::process::Command::new("sh")
            .args(["-c", write, "sh"])
            .arg(self.folder.path("mpxyd"))
            .arg(text))
        .succeeds();
    }
}
