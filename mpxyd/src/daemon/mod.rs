//! The daemon: its start, its threads and its end.

mod control;
pub(crate) mod fabric;
mod mail;
mod pacing;
mod process;
mod reload;
mod upgrade;
mod worker;

use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getuid, setsid};
use saved_state::Introduction;
use sd_notify::NotifyState;
use tracing::{error, info, warn};

use self::control::{Control, Process, STOP_GRACE};
use self::process::lock::{self, Lock, LockError};
use self::process::log::Log;
use self::process::{detach, notify, socket};
use self::reload::{Reloader, Source};
use self::upgrade::{Inheritance, Predecessor, Program, Supervision, keeper};
use crate::config::{Config, ConfigArgs, Environment, Loaded, LogTarget};

/// The daemon's flags.
#[derive(Debug, clap::Args)]
pub struct DaemonArgs {
    /// Stay in the foreground
    #[arg(short = 'P', long)]
    foreground: bool,
    /// Stay in the foreground, with the log /tmp/mpxyd.log.pid.UID and the lock /tmp/mpxyd.pid.UID
    #[arg(short, long)]
    debug: bool,
    /// Stop the daemon that these flags or MPXYD_SOCKET describe, and wait for its end
    #[arg(short, long)]
    kill: bool,
    #[command(flatten)]
    config: ConfigArgs,
    /// This is the child of a daemon that detaches
    #[arg(long, hide = true)]
    detached: bool,
    /// This process is to replace the daemon at the other end of its standard input
    #[arg(long, hide = true)]
    successor: bool,
    /// This process stands in for the daemon in this process group
    #[arg(long, hide = true, value_name = "GROUP")]
    keeper: Option<i32>,
}

/// Takes our signals out of the hands of this thread, and of all that it starts.
fn catch_signals() -> nix::Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

/// With one thread gone, the others would leave their clients hanging; an exit tells them all.
fn abort_on_panic(log: &Log) {
    let (report, log) = (std::panic::take_hook(), log.clone());
    std::panic::set_hook(Box::new(move |panic| {
        // Standard error may be a pipe that nobody reads.
        let _ = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(STOP_GRACE);
            std::process::abort();
        });
        if log.file().is_some() {
            error!("{panic}");
        }
        log.flush();
        report(panic);
        std::process::abort();
    }));
}

/// Locks the socket's lock and `lock_file`. One that cannot be written is only a warning.
fn take_locks(config: &Config) -> Result<Vec<Lock>, LockError> {
    let mut locks = Vec::new();
    let own = config.socket_lock();
    for path in [&own].into_iter().chain(config.lock_file.as_ref().filter(|path| **path != own)) {
        match Lock::take(path) {
            Ok(lock) => locks.push(lock),
            Err(held @ LockError::Held { .. }) => return Err(held),
            Err(error) if locks.is_empty() => warn!("{error}"),
            Err(error) => warn!("{error}; using {} instead", own.display()),
        }
    }
    Ok(locks)
}

/// The same after an upgrade. The old process's locks go a moment after its socket has closed.
fn inherit_locks(config: &Config) -> Vec<Lock> {
    let deadline = Instant::now() + STOP_GRACE;
    loop {
        match take_locks(config) {
            Ok(locks) => return locks,
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(1)),
            // The clients are ours by now, and matter more.
            Err(error) => {
                warn!("{error}");
                return Vec::new();
            }
        }
    }
}

/// Where a daemon's sockets come from.
enum Origin<'a> {
    /// It makes them, but for the one that systemd may have made.
    Start(Option<UnixListener>),
    Upgrade(Introduction, &'a mut Predecessor),
}

fn open(
    config: &Config,
    mut process: Process,
    activated: Option<UnixListener>,
) -> anyhow::Result<(Control, Vec<Lock>)> {
    let locks = take_locks(config)?;
    process.socket_activated = activated.is_some();
    let mut sockets = vec![socket::open_main(config, activated)?];
    for settings in config.tenant_sockets() {
        sockets.push(socket::open_for_tenant(&settings)?);
    }
    Ok((Control::start(config, process, sockets, None)?, locks))
}

fn take_over(
    config: &Config,
    mut process: Process,
    introduction: Introduction,
    predecessor: &mut Predecessor,
) -> anyhow::Result<(Control, Vec<Lock>)> {
    let mut inheritance = predecessor.inherit()?;
    let Inheritance { state, descriptors } = &mut inheritance;
    process.socket_activated = introduction.socket_activated;
    process.supervision = match state.keeper {
        Some(lifeline) => Supervision::Kept(descriptors.take(lifeline)?),
        None if introduction.under_systemd => Supervision::Systemd,
        None => Supervision::Detached,
    };
    let kept = std::mem::take(&mut state.client_sockets);
    let sockets = socket::reopen_all(config, &kept, descriptors)?;
    let mut control = Control::start(config, process, sockets, Some(inheritance))?;
    predecessor.outlive()?;
    control.take_over(kept);
    Ok((control, inherit_locks(config)))
}

impl DaemonArgs {
    /// Runs the daemon, starts it in the background, or stops it.
    pub fn run(self) -> anyhow::Result<()> {
        if let Some(group) = self.keeper {
            return keeper::run(group);
        }
        if !(self.foreground || self.debug || self.kill || self.detached) {
            return detach::spawn();
        }
        if !self.successor {
            return self.start(None);
        }
        let mut predecessor = Predecessor::on_stdin()?;
        self.start(Some(&mut predecessor)).inspect_err(|why| predecessor.fail(why))
    }

    fn start(&self, predecessor: Option<&mut Predecessor>) -> anyhow::Result<()> {
        let (source, Loaded { mut config, warnings }) = Source::read(self.config.clone())?;
        if self.debug {
            let uid = getuid();
            config.log_file = Some(LogTarget::File(format!("/tmp/mpxyd.log.pid.{uid}").into()));
            config.lock_file = Some(format!("/tmp/mpxyd.pid.{uid}").into());
        }
        if self.kill {
            return self.stop(config);
        }
        config.validate()?;
        if self.detached {
            setsid()?;
        }
        crate::stdio::survive_file_size_limit()?;
        let signals = catch_signals()?;
        let origin = match predecessor {
            Some(predecessor) => Origin::Upgrade(predecessor.agree(&mut config)?, predecessor),
            None => Origin::Start(socket::inherit(&mut config)?),
        };
        socket::make_directory(&config)?;
        let log = Log::start(&config, self.detached)?;
        abort_on_panic(&log);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let process = Process {
            signals,
            reloader: Reloader::new(source),
            log: log.clone(),
            program: Program::current(),
            supervision: Supervision::find(self.detached),
            socket_activated: false,
        };
        process::raise_limits();
        let opened = match origin {
            Origin::Start(activated) => open(&config, process, activated),
            Origin::Upgrade(introduction, predecessor) => {
                take_over(&config, process, introduction, predecessor)
            }
        };
        let served = opened.and_then(|(control, _locks)| self.serve(&config, &log, control));
        if let (Err(failure), Some(_)) = (&served, log.file()) {
            error!("{failure:#}");
        }
        log.flush();
        served
    }

    /// `-k`.
    fn stop(&self, mut config: Config) -> anyhow::Result<()> {
        // As for every tool, the variable outranks the system's file, and flags outrank both.
        let flagged = self.debug || self.config.file.is_some() || !self.config.set.is_empty();
        if let Some(socket) = Environment::current().socket.filter(|_| !flagged) {
            (config.socket_path, config.lock_file) = (Some(socket), None);
        }
        let drain = Duration::from_millis(config.drain_timeout_ms.into());
        lock::stop_holder(&config, drain + 6 * STOP_GRACE)
    }

    fn serve(&self, config: &Config, log: &Log, control: Control) -> anyhow::Result<()> {
        let network = control.network();
        info!(
            target: "life",
            "mpxyd {} is ready: fabric {}, listen {}, socket {}, workers {}",
            env!("CARGO_PKG_VERSION"),
            network.name(),
            network.listen(),
            config.socket().display(),
            config.worker_count(),
        );
        info!(target: "life", "settings that are not the default: {}", config.changes());
        if let Some(file) = log.file().filter(|_| self.debug) {
            eprintln!("mpxyd: logging to {}", file.display());
        }
        log.started();
        if self.detached {
            detach::finish()?;
        }
        notify(&[NotifyState::Ready, NotifyState::Status(control.state())]);

        control.run()?;
        info!(target: "life", "stopped");
        Ok(())
    }
}
