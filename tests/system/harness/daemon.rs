//! Real daemons, each in a temporary folder on a port of its own.

use std::fmt::Display;
use std::fs;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{Netns, Process, Scratch, fabric, ip, mpxyd, program, run, wait_for, wait_until};

type Prepare = Box<dyn Fn(&mut Command) + Send + Sync>;

/// The settings of a daemon that is yet to start.
pub struct Builder {
    folder: Scratch,
    settings: Vec<(String, String)>,
    user: Option<u32>,
    prepare: Vec<Prepare>,
}

impl Builder {
    /// Sets a configuration key, in place of any earlier value.
    pub fn set(mut self, key: &str, value: impl Display) -> Self {
        self.put(key, value);
        self
    }

    fn put(&mut self, key: &str, value: impl Display) {
        self.settings.retain(|(known, _)| known != key);
        self.settings.push((key.into(), value.to_string()));
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.settings.iter().find(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }

    /// Runs it on `host`, on the `tcp` fabric at the host's address.
    pub fn on(self, host: &Netns) -> Self {
        let (listen, host) = (SocketAddr::new(host.ip(), 0), host.clone());
        self.set("listen", listen).set("fabric", "tcp").prepare(move |command| {
            host.place(command);
        })
    }

    /// Runs it as this user and group, from a copy of the program that the user can reach.
    pub fn user(mut self, id: u32) -> Self {
        self.public_program();
        std::os::unix::fs::chown(self.folder.root(), Some(id), Some(id)).unwrap();
        self.user = Some(id);
        self
    }

    /// A copy of the program that every user can run.
    fn public_program(&self) -> PathBuf {
        let copy = self.folder.path("mpxyd");
        if !copy.exists() {
            // A child makes the copy: a descriptor open for writing here could leak into another
            // test's fork, and make the file too busy to run.
            run(Command::new("cp").arg(program()).arg(&copy)).succeeds();
        }
        copy
    }

    /// Gives it this configuration file, in which `$DIR` stands for its folder.
    pub fn file(self, text: &str) -> Self {
        self.write_file(text);
        self
    }

    fn write_file(&self, text: &str) {
        let text = text.replace("$DIR", self.folder.root().to_str().unwrap());
        fs::write(self.folder.path("mpxyd.conf"), text).unwrap();
    }

    /// Runs it under this soft and hard limit.
    pub fn limit(self, resource: Resource, value: u64) -> Self {
        self.prepare(move |command| {
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(move || Ok(setrlimit(resource, value, value)?)) };
        })
    }

    /// Changes its command at each start, for environment variables or resource limits.
    pub fn prepare(mut self, change: impl Fn(&mut Command) + Send + Sync + 'static) -> Self {
        self.prepare.push(Box::new(change));
        self
    }

    /// Starts it, and waits until it answers. Off loopback it runs unauthenticated, unless
    /// `key_file` or `allow_unauthenticated` was set.
    #[track_caller]
    pub fn start(mut self) -> Daemon {
        // Until it answers with the address that it bound, only whether that is loopback matters.
        let named = SocketAddr::from(([0; 4], 0));
        let listen = self.get("listen").unwrap().parse().unwrap_or(named);
        let chosen = self.get("key_file").or(self.get("allow_unauthenticated")).is_some();
        if !listen.ip().is_loopback() && !chosen {
            self.put("allow_unauthenticated", 1);
        }
        let socket = self.get("socket_path").unwrap().into();
        let mut daemon = Daemon { process: self.spawn(), socket, listen, builder: self };
        daemon.wait_until_ready();
        daemon
    }

    #[track_caller]
    fn spawn(&self) -> Process {
        let mut command = mpxyd();
        if let Some(id) = self.user {
            command = Command::new(self.folder.path("mpxyd"));
            command.env_clear().uid(id).gid(id);
        }
        command.arg("-P").arg("-O").arg(self.folder.path("mpxyd.conf"));
        for (key, value) in &self.settings {
            command.arg("--set").arg(format!("{key}={value}"));
        }
        self.prepare.iter().for_each(|change| change(&mut command));
        Process::spawn(&mut command)
    }
}

/// A running daemon. It is a [`Process`] too: killed when dropped, its log shown on failure.
pub struct Daemon {
    process: Process,
    socket: PathBuf,
    listen: SocketAddr,
    builder: Builder,
}

impl Daemon {
    /// Starts one with the defaults of [`builder`](Self::builder).
    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Starts two.
    #[track_caller]
    pub fn pair() -> (Self, Self) {
        (Self::start(), Self::start())
    }

    /// The fabric and address under test, any free port, two workers, and no CPU affinity.
    pub fn builder() -> Builder {
        let folder = Scratch::new();
        fs::write(folder.path("mpxyd.conf"), "").unwrap();
        let (socket, lock) = (folder.path("mpxyd.sock"), folder.path("mpxyd.pid"));
        Builder { folder, settings: Vec::new(), user: None, prepare: Vec::new() }
            .set("socket_path", socket.display())
            .set("lock_file", lock.display())
            .set("log_file", "stderr")
            .set("listen", SocketAddr::new(ip(), 0))
            .set("fabric", fabric())
            .set("workers", 2)
            .set("mcm_affinity", 0)
    }

    #[track_caller]
    fn wait_until_ready(&mut self) {
        let status = wait_for("the daemon to answer", || {
            assert!(self.process.is_running(), "the daemon ended at its start");
            let output = self.socket.exists().then(|| run(self.tool("status").arg("--json")))?;
            output.status.success().then(|| output.json())
        });
        self.listen = status["listen"].as_str().expect("listen in the status").parse().unwrap();
    }

    /// Its client socket.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// The address that it bound.
    pub fn listen(&self) -> SocketAddr {
        self.listen
    }

    /// Its folder, which holds an empty `mpxyd.conf`.
    pub fn folder(&self) -> &Scratch {
        &self.builder.folder
    }

    /// Attaches a client in this process.
    pub fn attach(&self) -> mix_client::Result<mix_client::Client> {
        mix_client::Client::open_with(&mix_client::OpenOptions::default().socket(&self.socket))
    }

    /// `mpxyd NAME --socket PATH`.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = mpxyd();
        command.arg(name).arg("--socket").arg(&self.socket);
        command
    }

    /// The same as this user and group, through the socket of this name in its folder.
    pub fn tool_of(&self, id: u32, socket: &str, name: &str) -> Command {
        let mut command = Command::new(self.builder.public_program());
        command.env_clear().uid(id).gid(id).args([name, "--socket"]);
        command.arg(self.folder().path(socket));
        command
    }

    /// Replaces its configuration file as [`Builder::file`] does, and sends SIGHUP. Returns what
    /// it logged up to the outcome.
    #[track_caller]
    pub fn reload(&mut self, text: &str) -> String {
        self.builder.write_file(text);
        let before = self.log().len();
        self.process.signal(Signal::SIGHUP);
        wait_for("the outcome of the reload", || {
            let said = self.log().split_off(before);
            (said.contains("read the settings again") || said.contains("stay as they were"))
                .then_some(said)
        })
    }

    /// `mpxyd send` through this daemon to `peer`. Options and the file are yet to be added.
    pub fn send(&self, peer: &Self, service: u16) -> Command {
        let mut command = self.tool("send");
        command.args(["--to", &peer.listen.to_string(), "--service", &service.to_string()]);
        command
    }

    /// Starts `mpxyd recv` into `file`, and waits until it listens.
    #[track_caller]
    pub fn recv(&self, service: u16, options: &[&str], file: &Path) -> Process {
        let mut command = self.tool("recv");
        command.args(["--service", &service.to_string()]).args(options).arg(file);
        let mut process = Process::spawn(&mut command);
        process.wait_for_text("listening");
        process
    }

    /// Sends a file of `len` bytes to `peer`, with `options` on both sides, and checks it.
    #[track_caller]
    pub fn transfer(&self, peer: &Self, service: u16, options: &[&str], len: usize) {
        let folder = Scratch::new();
        let (source, target) = (folder.file("source", len), folder.path("target"));
        let receiver = peer.recv(service, options, &target);
        run(self.send(peer, service).args(options).arg(&source)).succeeds();
        receiver.finish().succeeds();
        super::assert_same_file(&source, &target);
    }

    /// `status --json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        run(self.tool("status").arg("--json")).json()
    }

    /// One of the status's `counters`.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        self.status()["counters"][name].as_u64().unwrap_or_else(|| panic!("no counter {name}"))
    }

    /// The status's `clients`.
    #[track_caller]
    pub fn clients(&self) -> Vec<Value> {
        self.status()["clients"].as_array().expect("clients").clone()
    }

    /// The status's `connections`.
    #[track_caller]
    pub fn connections(&self) -> Vec<Value> {
        self.status()["connections"].as_array().expect("connections").clone()
    }

    /// Waits until it has exactly `count` clients.
    #[track_caller]
    pub fn wait_for_clients(&self, count: usize) {
        wait_until(&format!("{count} clients"), || self.clients().len() == count);
    }

    /// Its log since its last start, with every line that it had queued before this call.
    pub fn log(&self) -> String {
        wait_until("the log to be written", || !self.process.is_busy("log"));
        self.process.stderr()
    }

    /// SIGTERM, and waits for its end.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.process.signal(Signal::SIGTERM);
        self.process.wait()
    }

    /// Kills it if it still runs, and starts it again with the same socket and port.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        self.builder.put("listen", self.listen);
        self.process = self.builder.spawn();
        self.wait_until_ready();
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert!(!self.log().contains("panicked at"), "the daemon panicked");
        }
    }
}
