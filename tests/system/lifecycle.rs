//! Starting and stopping the daemon: flags, the configuration file, locks, logs and signals.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use mix_client::{Client, OpenOptions};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};

use crate::harness::*;

/// The keys and values of the file that uDAPL 2.1.10 ships, but for its two paths.
const UDAPL_SETTINGS: &str = "log_level 0,scif_port_id 68,scif_listen_qlen 240,mcm_affinity 1,\
    mcm_op_poll 1,mcm_affinity_base_mic 0,mcm_depth 500,mcm_rw_signal_rate 1,mcm_rr_signal_rate 1,\
    mcm_rr_max_pending 40,max_message_mb 16,buffer_pool_shared 1,buffer_pool_mb 32,\
    buffer_segment_size 131072,buffer_alignment 64,buffer_inline_threshold 256,proxy_tx_depth 512,\
    proxy_rx_depth 512,mcm_req_timeout_ms 4000,mcm_rep_timeout_ms 2000,mcm_retry_count 10,\
    mcm_perf_profile 0,mcm_eager_completion 1,mcm_counters 0,mcm_proxy_in 1";

/// A folder with a configuration file. A daemon that is left running there is stopped at the end.
struct Site(Scratch);

impl Site {
    fn new(settings: &str) -> Self {
        let site = Self(Scratch::new());
        site.configure(settings);
        site
    }

    fn configure(&self, settings: &str) {
        let base = "socket_path run/sock\nlisten 127.0.0.1:0\nfabric tcp\nworkers 2";
        fs::write(self.0.path("conf"), format!("{base}\n{settings}\n")).unwrap();
    }

    fn mpxyd(&self, args: &[&str]) -> Command {
        let mut command = mpxyd();
        command.current_dir(self.0.root()).args(args).args(["-O", "conf"]);
        command
    }

    fn socket(&self) -> PathBuf {
        self.0.path("run/sock")
    }

    fn pid(&self) -> Pid {
        let status = run(mpxyd().args(["status", "--json", "--socket"]).arg(self.socket())).json();
        Pid::from_raw(status["pid"].as_i64().unwrap().try_into().unwrap())
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path(name)).unwrap_or_default()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.configure("");
        let _ = self.mpxyd(&["-k"]).output();
    }
}

/// Attaches to the daemon at `socket`.
pub fn attach(socket: &Path) -> mix_client::Result<Client> {
    Client::open_with(&OpenOptions::default().socket(socket))
}

#[test]
fn without_flags_it_detaches_once_ready_and_k_stops_it() {
    let site = Site::new("lock_file lock");
    run(&mut site.mpxyd(&[])).succeeds();
    let pid = site.pid();
    assert_eq!(site.text("lock"), pid.to_string());
    assert_eq!(getsid(Some(pid)).unwrap(), pid);
    let target = |name| fs::read_link(format!("/proc/{pid}/{name}")).unwrap();
    assert_eq!(
        ["cwd", "fd/1", "fd/2"].map(target),
        ["/", "/dev/null", "/dev/null"].map(PathBuf::from)
    );

    run(&mut site.mpxyd(&["-k"])).succeeds();
    assert!(site.text("run/sock.log").ends_with("stopped\n"));
    assert!(!site.socket().exists() && !site.0.path("lock").exists());
    run(&mut site.mpxyd(&["-k"])).fails_with("no mpxyd is running");
}

#[test]
fn the_daemon_and_k_follow_the_variable_that_clients_follow() {
    let folder = Scratch::new();
    let with_variable = |name: &str, args: &[&str]| {
        let mut command = mpxyd();
        command.env("MPXYD_SOCKET", folder.path(name)).args(args);
        command
    };
    let flags = ["-P", "-O", "/dev/null", "--set", "listen=127.0.0.1:0", "--set", "fabric=tcp"];
    let [mut meant, mut other] =
        ["meant", "other"].map(|name| Process::spawn(&mut with_variable(name, &flags)));
    meant.wait_for_text("is ready");
    other.wait_for_text("is ready");
    run(&mut with_variable("meant", &["-k"])).succeeds();
    meant.finish().succeeds();
    run(&mut with_variable("meant", &["-k"])).fails_with("meant.pid");
    assert_eq!(run(&mut with_variable("other", &["status", "--json"])).json()["pid"], other.pid());
}

#[test]
fn a_detached_daemon_reads_relative_paths_as_it_did_at_its_start() {
    let site = Site::new("log_file log");
    run(&mut site.mpxyd(&[])).succeeds();
    run(mpxyd().arg("keygen").arg(site.0.path("key"))).succeeds();
    site.configure("log_file log\nkey_file key\ntenant.red.socket_path run/red");
    kill(site.pid(), Signal::SIGHUP).unwrap();
    wait_until("the reload", || site.text("log").contains("read the settings again"));
    attach(&site.0.path("run/red")).unwrap();
    assert!(!site.text("log").contains("WARN"), "{}", site.text("log"));
}

#[test]
fn a_failed_start_fails_the_parent_with_the_cause() {
    let other = Daemon::builder().set("listen", "127.0.0.1:0").set("fabric", "tcp").start();
    let site = Site::new(&format!("listen {}", other.listen()));
    run(&mut site.mpxyd(&[])).fails_with("in use");
    assert!(site.text("run/sock.log").contains("in use"));
    assert!(!site.socket().exists());

    for (setting, cause) in [
        ("mcm_depth many", "conf:5: mcm_depth: bad value \"many\"; it must be 16 to 65536"),
        ("listen 192.0.2.1:7468", "set key_file"),
        ("key_file missing.key", "missing.key"),
        ("socket_group no-such-group-here", "no such group"),
    ] {
        site.configure(setting);
        run(&mut site.mpxyd(&[])).fails_with(cause);
    }
    run(mpxyd().args(["-P", "-O"]).arg(site.0.path("absent"))).fails_with("absent");
}

#[test]
fn check_config_prints_sorted_settings_and_a_typo_stops_it_and_the_start() {
    let site = Site::new("MCM_DEPTH = 600 # more");
    let output = run(&mut site.mpxyd(&["check-config", "--set", "mtu=2048"])).succeeds();
    let lines: Vec<_> = output.stdout.lines().collect();
    assert!(lines.is_sorted() && lines.len() == mpxyd::config::KEYS.len());
    assert!(["mcm_depth 600", "mtu 2048", "workers 2"].iter().all(|line| lines.contains(line)));
    site.configure("soket_mode 0600");
    for args in [&["check-config"][..], &["-P"], &[]] {
        run(&mut site.mpxyd(args))
            .fails_with("conf:5: unknown key \"soket_mode\"; the nearest is socket_mode");
    }
    assert_eq!(site.0.names(), ["conf"]);
}

#[test]
fn the_shipped_documents_match_the_keys_and_the_command_line() {
    for (path, args) in [
        ("etc/mpxyd.conf", ["generate", "config"]),
        ("docs/configuration.md", ["generate", "keys"]),
        ("packaging/generated/mpxyd.8", ["generate", "man8"]),
        ("packaging/generated/mpxyd.conf.5", ["generate", "man5"]),
        ("packaging/generated/completion.bash", ["completions", "bash"]),
        ("packaging/generated/completion.zsh", ["completions", "zsh"]),
        ("packaging/generated/completion.fish", ["completions", "fish"]),
    ] {
        let shipped =
            fs::read_to_string(format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let fresh = run(mpxyd().args(args)).succeeds().stdout;
        assert!(
            !fresh.is_empty() && shipped.ends_with(&fresh),
            "{path} is stale: run etc/regenerate"
        );
    }
}

#[test]
fn keygen_makes_a_private_key_and_replaces_nothing() {
    let site = Site::new("listen 192.0.2.1\nkey_file key");
    let key = site.0.path("key");
    run(mpxyd().arg("keygen").arg(&key)).succeeds();
    let first = site.text("key");
    assert_eq!(key.metadata().unwrap().mode() & 0o777, 0o600);
    run(&mut site.mpxyd(&["check-config"])).succeeds();
    run(mpxyd().arg("keygen").arg(&key)).fails_with("exists");
    assert_eq!(site.text("key"), first);
}

#[test]
fn udapls_file_starts_it_and_paths_that_cannot_be_written_fall_back() {
    let settings = UDAPL_SETTINGS.replace(',', "\n");
    let site = Site::new(&format!("{settings}\nlog_file no/log\nlock_file no/lock"));
    let warnings = run(&mut site.mpxyd(&[])).succeeds().stderr;
    assert!(
        warnings.contains("cannot write the log") && warnings.contains("cannot write the lock")
    );
    assert_eq!(warnings.lines().count(), 2, "{warnings}");
    assert!(site.text("run/sock.log").contains("mcm_eager_completion 1"));
    assert_eq!(site.text("run/sock.pid"), site.pid().to_string());
    run(&mut site.mpxyd(&["-k"])).succeeds();
}

#[test]
fn what_a_crash_leaves_blocks_no_start() {
    let mut daemon = Daemon::start();
    daemon.kill();
    assert!(daemon.socket().exists() && daemon.folder().path("mpxyd.pid").exists());
    daemon.restart();
    attach(daemon.socket()).unwrap();
}

#[test]
fn k_never_signals_the_pid_in_a_stale_lock() {
    let mut bystander = Process::spawn(Command::new("sleep").arg("600"));
    let site = Site::new("lock_file lock");
    fs::write(site.0.path("lock"), bystander.pid().to_string()).unwrap();
    run(&mut site.mpxyd(&["-k"])).fails_with("no mpxyd is running");
    assert!(bystander.is_running());
}

#[test]
fn a_second_daemon_takes_nothing_that_is_in_use() {
    let site = Site::new("lock_file lock");
    run(&mut site.mpxyd(&[])).succeeds();
    let pid = site.pid();
    let held = format!("process {pid} holds");
    run(&mut site.mpxyd(&["-P", "--set", "lock_file=other"])).fails_with(&held);
    run(&mut site.mpxyd(&["-P", "--set", "socket_path=other"])).fails_with(&held);
    assert_eq!((site.pid(), site.text("lock")), (pid, pid.to_string()));

    let _listener = UnixListener::bind(site.0.path("live")).unwrap();
    for (path, cause) in [("live", "another mpxyd is running"), ("conf", "is not a socket")] {
        let socket = format!("socket_path={path}");
        run(&mut site.mpxyd(&["-P", "--set", "lock_file=auto", "--set", &socket]))
            .fails_with(cause);
        assert!(site.0.path(path).exists());
    }
}

#[test]
fn a_link_planted_in_a_public_directory_is_not_followed() {
    let site = Site::new("log_file public/log\nlock_file public/lock");
    let (public, precious) = (site.0.path("public"), site.0.file("precious", 100));
    fs::create_dir(&public).unwrap();
    fs::set_permissions(&public, fs::Permissions::from_mode(0o1777)).unwrap();
    std::os::unix::fs::symlink(&precious, public.join("log")).unwrap();
    fs::hard_link(&precious, public.join("lock")).unwrap();
    run(&mut site.mpxyd(&[])).succeeds();
    assert_eq!(precious.metadata().unwrap().len(), 100);
}

#[test]
fn d_stays_in_the_foreground_with_a_log_and_a_lock_in_tmp() {
    if !need_root() {
        return;
    }
    // The paths hold only the uid, so this test takes one that nobody else has.
    let uid = 40_000 + std::process::id() % 10_000;
    let mut daemon = Daemon::builder().user(uid).prepare(|command| _ = command.arg("-d")).start();
    let (log, lock) = (format!("/tmp/mpxyd.log.pid.{uid}"), format!("/tmp/mpxyd.pid.{uid}"));
    assert_eq!(fs::read_to_string(&lock).unwrap(), daemon.pid().to_string());
    assert!(daemon.stop().success() && !Path::new(&lock).exists());
    assert!(fs::read_to_string(&log).unwrap().contains("is ready"));
    fs::remove_file(log).unwrap();
}

#[test]
fn the_defaults_work_for_a_user_who_is_not_root() {
    if !need_root() {
        return;
    }
    use std::os::unix::process::CommandExt;
    let home = Scratch::new();
    run(Command::new("cp").arg(program()).arg(home.path("mpxyd"))).succeeds();
    std::os::unix::fs::chown(home.root(), Some(65534), Some(65534)).unwrap();
    let as_user = |args: &[&str]| {
        let mut command = Command::new(home.path("mpxyd"));
        command.env_clear().env("XDG_RUNTIME_DIR", home.path("run")).uid(65534).gid(65534);
        command.args(args);
        command
    };
    let flags = ["-P", "-O", "/dev/null", "--set", "listen=127.0.0.1:0", "--set", "fabric=tcp"];
    let mut daemon = Process::spawn(&mut as_user(&flags));
    daemon.wait_for_text("is ready");
    assert_eq!(run(&mut as_user(&["status", "--json"])).json()["pid"], daemon.pid());
    assert_eq!(home.path("run/mpxyd/mpxyd.sock").metadata().unwrap().mode() & 0o777, 0o600);
    run(&mut as_user(&["-k", "-O", "/dev/null"])).succeeds();
    assert!(!daemon.finish().succeeds().stderr.contains("WARN"));
}

#[test]
fn the_socket_gets_its_group_and_mode() {
    let gid = nix::unistd::getegid().as_raw() + u32::from(nix::unistd::geteuid().is_root());
    let daemon = Daemon::builder().set("socket_group", gid).start();
    let socket = daemon.socket().metadata().unwrap();
    assert_eq!((socket.gid(), socket.mode() & 0o777), (gid, 0o660));
    let daemon = Daemon::builder().set("socket_mode", "0666").start();
    assert_eq!(daemon.socket().metadata().unwrap().mode() & 0o777, 0o666);
}

#[test]
fn sighup_reopens_the_log_and_rereads_its_level() {
    let site = Site::new("log_file log");
    run(&mut site.mpxyd(&[])).succeeds();
    let pid = site.pid();
    let reload = |settings: &str, outcome: &str| {
        site.configure(settings);
        kill(pid, Signal::SIGHUP).unwrap();
        wait_until(outcome, || site.text("log").contains(outcome));
    };
    fs::rename(site.0.path("log"), site.0.path("log.1")).unwrap();
    reload("log_level 0x20", "log_level is 0x20");
    wait_until("a wake-up in the log", || site.pid() == pid && site.text("log").contains("woken"));
    assert!(!site.text("log.1").contains("woken") && !site.text("log").contains("awake for"));

    reload("log_level loud", "the settings stay as they were");
    assert_eq!(site.pid(), pid);
}

#[test]
fn each_log_level_bit_adds_its_own_lines() {
    let texts = [
        "is connected to",
        "connected with",
        "opcode: Send",
        "goes to worker",
        "awake for",
        "woken after",
        "opcode: Receive",
    ];
    for bit in 0..texts.len() {
        let mut daemon = Daemon::builder().set("log_level", 1 << bit).start();
        daemon.transfer(&daemon, 1, &[], 10);
        daemon.wait_for_text(texts[bit]);
        daemon.stop();
        assert_eq!(
            Vec::from_iter(texts.iter().filter(|t| daemon.log().contains(*t))),
            [&texts[bit]]
        );
    }
}

#[test]
fn counters_are_logged_when_a_client_closes_if_asked() {
    let (mut counting, quiet) = (Daemon::builder().set("mcm_counters", 1).start(), Daemon::start());
    counting.transfer(&quiet, 1, &[], 1000);
    counting.wait_for_text("bytes_out");
    quiet.wait_for_clients(0);
    assert!(!quiet.log().contains("bytes_in"));
}

/// The `/proc` status of each thread whose name starts with `name`.
fn threads(daemon: &Daemon, name: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let all = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
    all.filter(|status| field(status, "Name").starts_with(name)).collect()
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap()
}

#[test]
fn workers_are_pinned_within_the_inherited_cpus() {
    let ours = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let allowed: Vec<_> = (0..CpuSet::count()).filter(|cpu| ours.is_set(*cpu).unwrap()).collect();
    let (first, last) = (allowed[0], allowed[allowed.len() - 1]);
    let cpus = |mode: u8, base: usize| {
        let daemon = Daemon::builder().set("mcm_affinity", mode).set("mcm_affinity_base_mic", base);
        let workers = threads(&daemon.start(), "worker-");
        let cpu = |status: &String| field(status, "Cpus_allowed_list").parse::<usize>().unwrap();
        let mut cpus: Vec<_> = workers.iter().map(cpu).collect();
        cpus.sort_unstable();
        cpus
    };
    assert_eq!(cpus(1, last), [first, last]);
    assert_eq!(cpus(2, last), [last, last]);
    assert_eq!(cpus(2, 60000), [first, first]);
}

/// Whether no thread of the daemon runs for a whole 200 ms.
fn is_still(daemon: &Daemon) -> bool {
    let look = || -> Vec<_> {
        let fields = ["State", "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
        threads(daemon, "").iter().map(|s| fields.map(|name| field(s, name).to_owned())).collect()
    };
    let before = look();
    std::thread::sleep(std::time::Duration::from_millis(200));
    before.iter().all(|[state, ..]| state.starts_with('S')) && look() == before
}

#[test]
fn workers_sleep_unless_told_to_poll_for_a_client() {
    let sleeper = Daemon::start();
    let _client = attach(sleeper.socket()).unwrap();
    wait_until("an idle daemon to lie still", || is_still(&sleeper));

    let poller = Daemon::builder().set("mcm_op_poll", 1).start();
    let client = attach(poller.socket()).unwrap();
    assert!(!is_still(&poller) && !is_still(&poller));
    drop(client);
    wait_until("polling to end with the last client", || is_still(&poller));
}
