//! The process and the host that users really have: closed streams, a log that nobody reads,
//! `ulimit -f`, cgroups and scoped addresses.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Command;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::Resource;
use nix::sys::stat::Mode;

use crate::harness::*;

/// `command` by way of a shell script, in which it is `"$@"`.
fn in_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "sh"]).arg(command.get_program()).args(command.get_args());
    shell
}

#[test]
fn a_closed_stream_is_an_error_and_dev_null_is_not() {
    let daemon = Daemon::start();
    let recv = |redirect: &str, file: &str| {
        let script = format!(r#"exec "$@" {redirect}"#);
        Process::spawn(&mut in_shell(&script, daemon.tool("recv").args(["--service", "1", file])))
    };
    recv(">&-", "-").finish().fails_with("standard output is closed");
    recv(">&-", "/dev/stdout").finish().fails_with("cannot write");
    run(&mut in_shell(r#"exec "$@" >&-"#, &daemon.tool("status"))).fails_with("output is closed");

    // Opened for reading too, as Python's `DEVNULL` is, and as a runtime fills a closed stream.
    let mut receiver = recv("1<>/dev/null <&-", "-");
    receiver.wait_for_text("listening");
    let mut send = daemon.send(&daemon, 1);
    run(&mut in_shell(r#"exec "$@" <&-"#, send.arg("-"))).fails_with("standard input is closed");
    run(&mut in_shell(r#"echo data | "$@" >&- 2>&-"#, &send)).succeeds();
    assert!(receiver.finish().succeeds().stderr.contains("received 5 B"));
}

#[test]
fn a_daemon_without_standard_streams_logs_into_no_socket() {
    let closed = |command: &mut Command| *command = in_shell(r#"exec "$@" <&- >&- 2>&-"#, command);
    let mut daemon = Daemon::builder().set("log_level", 1).prepare(closed).start();
    for memory in MEMORIES {
        daemon.transfer(&daemon, 1, &["--memory", memory], 100_000);
    }
    for fd in 0..3 {
        assert_eq!(
            fs::read_link(format!("/proc/{}/fd/{fd}", daemon.pid())).unwrap(),
            PathBuf::from("/")
        );
    }
    assert!(daemon.stop().success());
}

#[test]
fn a_log_that_nobody_reads_holds_nothing_up_and_its_losses_are_counted() {
    let folder = Scratch::new();
    let path = folder.path("log");
    nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
    let mut pipe = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).unwrap();
    fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(4096)).unwrap();
    let script = format!(r#"exec "$@" >{} 2>&1"#, path.display());
    let piped = move |command: &mut Command| *command = in_shell(&script, command);
    let mut daemon = Daemon::builder().set("log_level", "0x7f").prepare(piped).start();
    let [(_near, sender), (_far, receiver)] = crate::service::connect(&daemon, &daemon);
    let overflow = |daemon: &Daemon| {
        let before = daemon.counter("log_lines_dropped");
        wait_until("lines to be dropped", || {
            for id in 0..500 {
                receiver.receive(id, ()).unwrap();
                sender.post(mix_client::Work::send(())).unwrap();
                assert_eq!(receiver.wait(patience()).unwrap().ok().unwrap().id, id);
                sender.wait(patience()).unwrap().ok().unwrap();
            }
            daemon.counter("log_lines_dropped") > before
        });
    };
    overflow(&daemon);
    daemon.transfer(&daemon, 1, &[], 100_000);

    fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(1 << 16)).unwrap();
    let mut text = Vec::new();
    wait_until("word of the loss", || {
        let _ = pipe.read_to_end(&mut text);
        String::from_utf8_lossy(&text).contains("lines were dropped")
    });
    overflow(&daemon);
    assert!(daemon.stop().success());
}

#[test]
fn under_a_file_size_limit_it_works_or_says_why_not() {
    let far = Daemon::builder().limit(Resource::RLIMIT_FSIZE, 8 << 20).start();
    assert!(far.log().contains("ulimit -f"));
    let near = Daemon::start();
    for memory in MEMORIES {
        near.transfer(&far, 1, &["--memory", memory], 10 << 20);
    }

    let folder = Scratch::new();
    let mut daemon = mpxyd();
    daemon.args(["-P", "-O", "/dev/null", "--set", "listen=127.0.0.1:0", "--set", "fabric=tcp"]);
    daemon.arg("--set").arg(format!("socket_path={}", folder.path("sock").display()));
    run(&mut in_shell(r#"ulimit -f 64; exec "$@""#, &daemon)).fails_with("`ulimit -f`");

    let mut recv = near.tool("recv");
    recv.args(["--service", "1"]).arg(folder.path("target"));
    let mut receiver = Process::spawn(&mut in_shell(r#"ulimit -f 1024; exec "$@""#, &recv));
    receiver.wait_for_text("listening");
    run(near.send(&near, 1).arg(folder.file("source", 2 << 20))).fails_with("File too large");
    receiver.finish().fails_with("File too large");
    assert_eq!(folder.names(), ["source"]);
}

fn pinning_limits(command: &mut Command) -> [u64; 3] {
    let settings = run(command).succeeds().stdout;
    ["max_pinned_total ", "max_pinned_per_user ", "max_memory_per_client "].map(|key| {
        settings.lines().find_map(|line| line.strip_prefix(key)).unwrap().parse().unwrap()
    })
}

#[test]
fn the_default_pinning_limits_follow_the_hosts_memory_and_the_cgroup() {
    let check = || {
        let mut command = mpxyd();
        command.args(["check-config", "-O", "/dev/null"]);
        command
    };
    let [total, user, client] = pinning_limits(&mut check());
    let memory = nix::sys::sysinfo::sysinfo().unwrap().ram_total();
    assert!(client < user && user < total && total < memory);

    if !need_root() || !need_programs(&["unshare", "mount"]) {
        return;
    }
    // In a mount namespace of its own, a folder stands in for either version's hierarchy.
    let groups = Scratch::new();
    fs::create_dir(groups.path("memory")).unwrap();
    for file in ["memory.max", "memory/memory.limit_in_bytes"] {
        fs::write(groups.path(file), "268435456\n").unwrap();
    }
    let script = format!(
        r#"exec unshare --mount sh -c 'mount --bind {} /sys/fs/cgroup && exec "$@"' sh "$@""#,
        groups.root().display()
    );
    assert_eq!(pinning_limits(&mut in_shell(&script, &check())), [192 << 20, 160 << 20, 128 << 20]);
}

#[test]
fn a_link_local_address_is_named_with_its_interface() {
    let Some((a, b)) = Netns::pair() else { return };
    let [near, far] = [(&a, 1), (&b, 2)].map(|(host, number)| {
        host.run_ip(&format!("addr add fe80::{number}/64 dev eth0 nodad"));
        Daemon::builder().on(host).set("listen", format!("[fe80::{number}%eth0]:7468")).start()
    });
    assert!(far.listen().to_string().starts_with("[fe80::2%"));
    let folder = Scratch::new();
    let (source, target) = (folder.file("source", 100_000), folder.path("target"));
    for to in ["[fe80::2%eth0]:7468", "fe80::2%eth0"] {
        let receiver = far.recv(1, &[], &target);
        run(a.place(near.tool("send").args(["--to", to, "--service", "1"]).arg(&source)))
            .succeeds();
        receiver.finish().succeeds();
        assert_same_file(&source, &target);
    }
}

#[test]
fn no_error_of_a_tool_blames_what_the_user_never_gave() {
    let daemon = Daemon::builder().set("max_message_mb", 1).start();
    run(daemon.tool("recv").args(["--service", "0", "-"])).fails_with("services run from 1 to");
    let to = daemon.listen().to_string();
    let failure =
        run(daemon.tool("bench").args(["--to", &to, "--size", "2M"])).fails_with("--size");
    assert!(!failure.stderr.contains("max_message_mb"));

    let deep = daemon.folder().path(&"x".repeat(120));
    fs::create_dir(&deep).unwrap();
    let failure = run(mpxyd().arg("bench").env("TMPDIR", deep)).fails_with("set TMPDIR");
    assert!(!failure.stderr.contains("socket_path"));
}
