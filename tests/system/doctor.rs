//! `mpxyd doctor` on this host. Its findings about adapters are tested beside it, and in the VM.

use std::path::Path;
use std::process::Command;

use crate::harness::*;

fn doctor(socket: &Path, settings: &[&str]) -> Command {
    let mut command = mpxyd();
    command.args(["doctor", "-O", "/dev/null", "--socket"]).arg(socket);
    for setting in ["listen=127.0.0.1:0", &format!("fabric={}", fabric())].iter().chain(settings) {
        command.args(["--set", setting]);
    }
    command
}

#[track_caller]
fn assert_has(report: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(report.contains(phrase), "no {phrase:?} in:\n{report}");
    }
}

#[test]
fn a_healthy_host_passes_with_or_without_a_daemon() {
    let daemon = Daemon::start();
    let report = run(&mut doctor(daemon.socket(), &[])).succeeds().stdout;
    let listen = format!("is running on {}", daemon.listen());
    assert_has(&report, &[&listen, "ok    socket: you may use", "fabric:", "memlock:", "SCIF:"]);
    let report = run(&mut doctor(&daemon.folder().path("new/sock"), &[])).succeeds().stdout;
    assert_has(&report, &["none is running", "ok    socket: it can be made", "ok    listen"]);
}

#[test]
fn a_running_daemons_settings_are_reported_and_used() {
    let daemon = Daemon::builder().set("mcm_depth", 777).start();
    // With our own settings, the device that is not there would fail the examination.
    let report =
        run(&mut doctor(daemon.socket(), &["fabric=verbs", "device=absent0"])).succeeds().stdout;
    let theirs = report.lines().find(|line| line.contains("the daemon runs with")).unwrap();
    assert!(theirs.contains("mcm_depth 777") && !theirs.contains("absent0"), "{report}");
}

#[test]
fn every_obstacle_to_a_start_is_named_at_once() {
    let daemon = Daemon::start();
    let file = daemon.folder().file("plain", 1);
    let (taken, key) =
        (format!("listen={}", daemon.listen()), format!("key_file={}", file.display()));
    let report = run(&mut doctor(&file, &[&taken, &key])).fails_with("3 problems").stdout;
    assert_has(&report, &["is not a socket", "mpxyd keygen", "is another mpxyd running?"]);
}

#[test]
fn a_bad_setting_does_not_end_the_examination() {
    let daemon = Daemon::start();
    let report = run(&mut doctor(daemon.socket(), &["workers=many"])).fails_with("mending").stdout;
    assert_has(&report, &["FAIL  settings", "workers", "SCIF:"]);
}
