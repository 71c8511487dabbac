//! Whoever started the daemon keeps its hold on it.

use std::os::unix::net::UnixDatagram;

use super::*;
use crate::harness::wait_for;

fn has_ended(pid: u64) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_foreground_process_stays_and_passes_signals_and_the_end_on() {
    let mut daemon = Daemon::start();
    upgrade(&daemon);
    let second = pid(&daemon);
    upgrade(&daemon);
    wait_until("the second process to go", || has_ended(second));
    assert!(daemon.is_running());
    assert!(daemon.reload("max_clients 7").contains("max_clients 7"));
    let last = pid(&daemon);
    assert!(daemon.stop().success());
    assert!(has_ended(last) && !daemon.socket().exists());
}

#[test]
fn killing_either_it_or_its_successor_ends_both() {
    let [mut first, mut second] = [(); 2].map(|()| Daemon::start());
    [&first, &second].into_iter().for_each(upgrade);
    let successor = pid(&first);
    first.kill();
    wait_until("the successor to end", || has_ended(successor));
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid(&second) as i32), Signal::SIGKILL)
        .unwrap();
    assert_eq!(second.wait().code(), Some(128 + 9));
}

/// Stops a daemon that is no child of ours.
struct Stopper<'a>(&'a Scratch);

impl Stopper<'_> {
    fn command(&self, flags: &[&str]) -> std::process::Command {
        let mut command = mpxyd();
        command.current_dir(self.0.root()).args(flags).args(["-O", "mpxyd.conf"]);
        command
    }

    fn new(folder: &Scratch) -> Stopper<'_> {
        let [socket, lock, log] =
            ["sock", "pid", "log"].map(|name| folder.path(name).display().to_string());
        let settings = format!(
            "socket_path {socket}\nlock_file {lock}\nlog_file {log}\nlisten 127.0.0.1:0\nfabric tcp\n"
        );
        std::fs::write(folder.path("mpxyd.conf"), settings).unwrap();
        Stopper(folder)
    }

    fn locker(&self) -> u64 {
        std::fs::read_to_string(self.0.path("pid")).unwrap().parse().unwrap()
    }

    /// Upgrades it under a client, and returns the process that it was.
    fn upgrade(&self) -> u64 {
        let client =
            Client::open_with(&OpenOptions::default().socket(self.0.path("sock"))).unwrap();
        let old = self.locker();
        let said =
            run(mpxyd().args(["upgrade", "--timeout", "25", "--socket"]).arg(self.0.path("sock")))
                .succeeds()
                .stdout;
        assert!(said.contains(&format!("process {}; 1 clients", self.locker())), "{said}");
        client.query().unwrap();
        wait_until("the old process to end", || has_ended(old));
        old
    }
}

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        run(&mut self.command(&["-k"]));
    }
}

#[test]
fn a_detached_daemon_leaves_only_its_successor_which_has_the_lock() {
    let folder = Scratch::new();
    let daemon = Stopper::new(&folder);
    run(&mut daemon.command(&[])).succeeds();
    assert_ne!(daemon.upgrade(), daemon.upgrade());
    run(&mut daemon.command(&["-k"])).succeeds();
    assert!(!folder.path("sock").exists() && !folder.path("pid").exists());
}

#[test]
fn systemd_is_told_the_new_main_process_which_feeds_the_watchdog() {
    let folder = Scratch::new();
    let (daemon, systemd) =
        (Stopper::new(&folder), UnixDatagram::bind(folder.path("notify")).unwrap());
    systemd.set_read_timeout(Some(patience())).unwrap();
    let hear = |what: &str| {
        wait_for(what, || {
            let mut text = [0; 256];
            let len = systemd.recv(&mut text).unwrap();
            String::from_utf8_lossy(&text[..len]).lines().any(|line| line == what).then_some(())
        })
    };
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", r#"WATCHDOG_PID=$$ exec "$0" -P -O mpxyd.conf"#])
        .arg(program())
        .current_dir(folder.root());
    let first = Process::spawn(
        shell.env("NOTIFY_SOCKET", folder.path("notify")).env("WATCHDOG_USEC", "6000000"),
    );
    hear("READY=1");
    for _ in 0..2 {
        daemon.upgrade();
        hear(&format!("MAINPID={}", daemon.locker()));
        hear("WATCHDOG=1");
    }
    first.finish().succeeds();
}
