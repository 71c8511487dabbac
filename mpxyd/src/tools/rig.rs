//! Daemons and client processes for `bench` and `demo`, which vanish however the tool ends.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use crossbeam::channel::{Receiver, RecvTimeoutError, unbounded};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::{Pid, getppid};
use parking_lot::Mutex;

use crate::admin;

/// How long a process may take to start, or overrun its time.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Becomes `mpxyd ARGUMENTS`, to be killed by the kernel when `parent` ends.
pub fn exec_tied(parent: i32, arguments: &[OsString]) -> Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid().as_raw() == parent, "process {parent} is not the parent");
    SigSet::empty().thread_set_mask()?;
    Err(Command::new(env::current_exe()?).args(arguments).exec().into())
}

/// What must not be left behind.
struct Cleanup {
    folder: PathBuf,
    children: Vec<process::Child>,
}

impl Cleanup {
    fn clear(&mut self) {
        for child in self.children.iter_mut().rev() {
            let _ = child.kill();
        }
        for mut child in self.children.drain(..) {
            let _ = child.wait();
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// A temporary folder and the processes that work in it.
pub struct Rig {
    folder: PathBuf,
    cleanup: Arc<Mutex<Cleanup>>,
    ports: Mutex<HashSet<u16>>,
}

impl Rig {
    /// Call it once, before any other thread starts: it takes over the signals that end a tool.
    pub fn new() -> Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        signals.thread_block()?;
        let folder = tempfile::Builder::new().prefix("mpxyd-").tempdir();
        let folder = folder.context("cannot make a temporary folder")?.keep();
        let cleanup =
            Arc::new(Mutex::new(Cleanup { folder: folder.clone(), children: Vec::new() }));
        let shared = cleanup.clone();
        thread::spawn(move || {
            if let Ok(signal) = signals.wait() {
                // The lock is kept, so that nothing more is started.
                let mut cleanup = shared.lock();
                cleanup.clear();
                let _ = signals.thread_unblock().and_then(|()| raise(signal));
                process::exit(128 + signal as i32);
            }
        });
        Ok(Self { folder, cleanup, ports: Mutex::default() })
    }

    /// A name in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A service number that is new in this rig, and whose SCM port is free too.
    pub fn free_service(&self) -> Result<u16> {
        loop {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
            if self.ports.lock().insert(port) {
                return Ok(port - 1000);
            }
        }
    }

    /// Starts `mpxyd ARGUMENTS`. Errors call it `name`.
    pub fn spawn(&self, name: &str, arguments: &[&dyn AsRef<OsStr>]) -> Result<Child> {
        let (output, writer) = io::pipe()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(["tied", &process::id().to_string(), "--"]).args(arguments);
        command.env_remove("NOTIFY_SOCKET").process_group(0);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let mut cleanup = self.cleanup.lock();
        let mut process = command.spawn().with_context(|| format!("cannot start the {name}"))?;
        let (pid, input) = (Pid::from_raw(process.id().cast_signed()), process.stdin.take());
        cleanup.children.push(process);
        let (sender, lines) = unbounded();
        thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.map(|line| String::from_utf8_lossy(&line).into_owned()).try_for_each(|line| {
                // Nobody reads a running daemon's log, so it must not pile up.
                if sender.len() < 10_000 { sender.send(line) } else { Ok(()) }
            })
        });
        Ok(Child { name: name.into(), pid, input, lines })
    }

    /// Starts a daemon at `listen`, and waits until it serves. `settings` are
    /// `KEY=VALUE`, and override ours.
    pub fn daemon(&self, name: &str, listen: SocketAddr, settings: &[String]) -> Result<Daemon> {
        let socket = self.path(&format!("{name}.sock"));
        ensure!(
            std::os::unix::net::SocketAddr::from_pathname(&socket).is_ok(),
            "{} is too long for a socket; set TMPDIR to a shorter folder",
            socket.display()
        );
        let mut all = vec![
            format!("socket_path={}", socket.display()),
            format!("lock_file={}", self.path(&format!("{name}.pid")).display()),
            format!("listen={listen}"),
            "log_file=stderr".into(),
            // Two daemons would choose the same cores.
            "mcm_affinity=0".into(),
        ];
        if !listen.ip().is_loopback() {
            let key = self.path("key");
            if !key.exists() {
                proxy_io::gateway::Keys::create_file(&key)?;
            }
            all.push(format!("key_file={}", key.display()));
        }
        let mut arguments: Vec<&dyn AsRef<OsStr>> = vec![&"-P", &"-O", &"/dev/null"];
        for setting in all.iter().chain(settings) {
            arguments.extend([&"--set" as &dyn AsRef<OsStr>, setting]);
        }
        let process = self.spawn(&format!("{name} daemon"), &arguments)?;
        let deadline = Instant::now() + PATIENCE;
        let mut said = Vec::new();
        loop {
            match admin::status(&socket) {
                Ok(status) => {
                    return Ok(Daemon { process, socket, listen: status.listen.parse()? });
                }
                Err(error) if Instant::now() > deadline => return Err(error),
                Err(_) => {}
            }
            match process.lines.recv_timeout(Duration::from_millis(2)) {
                Ok(line) => said.push(line),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(process.failure("ended", &said)),
            }
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.cleanup.lock().clear();
    }
}

/// A daemon of a [`Rig`].
pub struct Daemon {
    /// Its process.
    pub process: Child,
    /// Its client socket.
    pub socket: PathBuf,
    /// The address that it bound.
    pub listen: SocketAddr,
}

/// A process of a [`Rig`], with both its output streams as lines.
pub struct Child {
    name: String,
    pid: Pid,
    input: Option<ChildStdin>,
    lines: Receiver<String>,
}

impl Child {
    /// Waits for a line that starts with `prefix`, and returns the rest of it.
    pub fn expect(&self, prefix: &str, patience: Duration) -> Result<String> {
        let deadline = Instant::now() + patience;
        let mut said = Vec::new();
        loop {
            match self.lines.recv_deadline(deadline) {
                Ok(line) => match line.strip_prefix(prefix) {
                    Some(rest) => return Ok(rest.into()),
                    None => said.push(line),
                },
                Err(RecvTimeoutError::Timeout) => return Err(self.failure("is stuck", &said)),
                Err(RecvTimeoutError::Disconnected) => return Err(self.failure("ended", &said)),
            }
        }
    }

    /// Writes an empty line to its input.
    pub fn nudge(&self) -> Result<()> {
        match self.input.as_ref().map(|mut input| input.write_all(b"\n")) {
            Some(Ok(())) => Ok(()),
            _ => bail!(self.failure("ended", &Vec::from_iter(self.lines.try_iter()))),
        }
    }

    /// The processor time that it has used.
    pub fn cpu_time(&self) -> Result<Duration> {
        let time = clock_getcpuclockid(self.pid).and_then(clock_gettime);
        Ok(time.with_context(|| format!("cannot read the {}'s CPU time", self.name))?.into())
    }

    fn failure(&self, how: &str, said: &[String]) -> anyhow::Error {
        match said.last() {
            Some(last) => {
                anyhow!("the {} {how}: {}", self.name, last.trim_start_matches("mpxyd: "))
            }
            None => anyhow!("the {} {how}", self.name),
        }
    }
}
