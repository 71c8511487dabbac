//! `mpxyd bench` and `mpxyd demo` do their work, and leave nothing behind. No test asserts a speed.

use std::fs;
use std::process::Command;

use mix_client::{Access, ConnectionOptions, Landing, ListenOptions, MemoryKind};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{
    Daemon, MEMORIES, Process, Scratch, fabric, ip, mpxyd, patience, run, wait_until,
};

const BRIEF: &str = "--seconds 0.05 --json";

/// A tool whose temporary folder is made in `folder`.
fn tool(folder: &Scratch, words: &str) -> Command {
    let mut command = mpxyd();
    command.env("TMPDIR", folder.root()).args(words.split_whitespace());
    command
}

/// The processes whose command lines mention `folder`.
fn processes_in(folder: &Scratch) -> usize {
    let lines = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("cmdline")).ok());
    lines.filter(|line| line.contains(folder.root().to_str().unwrap())).count()
}

#[track_caller]
fn bench(options: &str) -> Value {
    let folder = Scratch::new();
    let words = format!("bench {BRIEF} --fabric {} --listen {} {options}", fabric(), ip());
    let report = run(&mut tool(&folder, &words)).json();
    assert_eq!((folder.names(), processes_in(&folder)), (Vec::new(), 0));
    report
}

#[track_caller]
fn positive(report: &Value, name: &str) -> f64 {
    report[name].as_f64().filter(|value| *value > 0.0).unwrap_or_else(|| panic!("{name}: {report}"))
}

#[test]
fn every_operation_streams_with_each_memory() {
    let cases =
        [("write", 1 << 20), ("write", 8), ("send", 300_001), ("send", 12), ("read", 70_000)];
    for memory in MEMORIES {
        for (op, size) in cases.into_iter().chain([("fetch-add", 8)]) {
            let report = bench(&format!("--op {op} --size {size} --memory {memory}"));
            let per_message =
                positive(&report, "bytes_per_second") / positive(&report, "messages_per_second");
            assert_eq!(per_message.round(), f64::from(size));
            assert_eq!(report["landing"], if memory == "shared" { "direct" } else { "staged" });
            positive(&report, "cpu_seconds_per_gib");
        }
    }
}

#[test]
fn every_operation_has_a_latency_with_each_memory() {
    for memory in MEMORIES {
        for op in ["write", "write --size 5000", "send", "read", "fetch-add"] {
            let report = bench(&format!("--latency --op {op} --memory {memory}"));
            assert!(positive(&report, "p50_us") <= positive(&report, "p99_us"));
            assert_eq!(positive(&report, "round_trip_p50_us"), 2.0 * positive(&report, "p50_us"));
        }
    }
}

#[test]
fn crowds_and_baselines_are_reported() {
    let report = bench("--clients 3 --idle 4 --size 64K --staged");
    assert_eq!(report["client_bytes_per_second"].as_array().unwrap().len(), 3);
    assert!(positive(&report, "slowest_share") <= 1.001);
    positive(&bench("--same-host"), "memcpy_bytes_per_second");
    positive(&bench("--latency --beside-bulk"), "bulk_bytes_per_second");
    for cm in ["scm", "ucm"] {
        positive(&bench(&format!("--cm {cm} --size 4K")), "bytes_per_second");
    }
}

#[test]
fn an_idle_daemon_with_open_connections_uses_no_cpu() {
    let report =
        run(&mut tool(&Scratch::new(), "bench --clients 0 --idle 4 --seconds 2 --json")).json();
    assert!(report["daemon_cpu_share"].as_f64().unwrap() < 0.005, "{report}");
}

#[test]
fn settings_reach_the_daemons_and_mistakes_are_named() {
    let folder = Scratch::new();
    let cases = [
        ("--set max_message_mb=1 --size 2M", "longest message, 1048576 bytes"),
        ("--set workers=none", "workers"),
        ("--op fetch-add --size 16", "8 bytes"),
        ("--size 0", "expected 1 to"),
        ("--cm scm --memory ordinary", "direct landing"),
    ];
    for (options, complaint) in cases {
        run(&mut tool(&folder, &format!("bench {options}"))).fails_with(complaint);
        assert!(folder.names().is_empty());
    }
}

#[test]
fn the_two_host_form_uses_running_daemons() {
    let (near, far) = Daemon::pair();
    let mut server = Process::spawn(far.tool("bench").arg("--serve"));
    server.wait_for_text("listening");
    for options in ["--clients 2 --idle 2", "--op send --memory ordinary", "--latency"] {
        let before = near.counter("bytes_out");
        let words = format!("{BRIEF} --timeout 60 --to {} {options}", far.listen());
        let report = run(near.tool("bench").args(words.split(' '))).json();
        let claimed = positive(&report, "messages") * positive(&report, "size");
        assert!((near.counter("bytes_out") - before) as f64 >= claimed);
    }
    wait_until("the connections to go", || far.connections().is_empty());
    assert_eq!(server.stderr().lines().count(), 1, "{}", server.stderr());
}

#[test]
fn wrong_data_fails_the_bench() {
    let (near, far) = Daemon::pair();
    let domain = far.attach().unwrap().domain(Landing::Direct).unwrap();
    let listener = domain.listen(1, &ListenOptions::default()).unwrap();
    let zeros = domain.region(4 << 20, MemoryKind::Shared, Access::REMOTE_READ).unwrap();
    let words = format!("--op read --timeout 60 --service 1 --to {}", far.listen());
    let bench = Process::spawn(near.tool("bench").args(words.split(' ')));
    let incoming = listener.wait(patience()).unwrap();
    let (plan, place) = (incoming.peer().private[..20].to_vec(), zeros.remote(0));
    let reply = [&plan[..], &place.key.to_le_bytes(), &place.addr.to_le_bytes()].concat();
    let connection = domain.connection(&ConnectionOptions::default()).unwrap();
    incoming.start_accept(&connection, &reply).unwrap();
    bench.finish().fails_with("wrong data");
}

#[test]
fn an_interrupted_bench_leaves_no_process() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let folder = Scratch::new();
        let mut bench =
            Process::spawn(&mut tool(&folder, "bench --seconds 600 --clients 0 --idle 1"));
        wait_until("two daemons and two clients", || processes_in(&folder) == 4);
        bench.signal(signal);
        assert!(!bench.wait().success());
        wait_until("its processes to go", || processes_in(&folder) == 0);
        assert!(signal == Signal::SIGKILL || folder.names().is_empty());
    }
}

#[test]
fn the_demo_moves_a_file_and_tells_of_handshake_path_and_speed() {
    let (folder, files) = (Scratch::new(), Scratch::new());
    let summary = run(tool(&folder, "demo").arg(files.file("source", 3 << 20))).succeeds().stdout;
    for words in ["3.00 MiB", "handshake", "direct landing", "staging", "B/s", "identical", "µs"] {
        assert!(summary.contains(words), "no {words:?} in:\n{summary}");
    }
    run(&mut tool(&folder, "demo /no/such/file")).fails_with("cannot read");
    assert_eq!((folder.names(), processes_in(&folder)), (Vec::new(), 0));
}
