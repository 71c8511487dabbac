//! The daemon: its start, its threads and its end.

mod control;
pub(crate) mod fabric;
mod mail;
mod pacing;
mod process;
mod worker;

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getuid, setsid};
use sd_notify::NotifyState;
use tracing::{error, info, warn};

use self::control::{Control, STOP_GRACE};
use self::process::lock::{self, Lock, LockError};
use self::process::log::Log;
use self::process::{detach, socket};
use crate::config::{Config, ConfigArgs, Loaded, LogTarget};

/// The daemon's flags.
#[derive(Debug, clap::Args)]
pub struct DaemonArgs {
    /// Stay in the foreground
    #[arg(short = 'P', long)]
    foreground: bool,
    /// Stay in the foreground, with the log /tmp/mpxyd.log.pid.UID and the lock /tmp/mpxyd.pid.UID
    #[arg(short, long)]
    debug: bool,
    /// Stop the daemon that these settings describe, and wait for its end
    #[arg(short, long)]
    kill: bool,
    #[command(flatten)]
    config: ConfigArgs,
    /// This is the child of a daemon that detaches
    #[arg(long, hide = true)]
    detached: bool,
}

/// Tells systemd, if it listens.
fn notify(news: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, news) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// Takes our signals out of the hands of this thread, and of all that it starts.
fn catch_signals() -> nix::Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

/// With one thread gone, the others would leave their clients hanging; an exit tells them all.
fn abort_on_panic(log: &Log) {
    let (report, to_file) = (std::panic::take_hook(), log.file().is_some());
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if to_file {
            error!("{panic}");
        }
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

impl DaemonArgs {
    /// Runs the daemon, starts it in the background, or stops it.
    pub fn run(mut self) -> anyhow::Result<()> {
        if !(self.foreground || self.debug || self.kill || self.detached) {
            return detach::spawn();
        }
        self.config.file = self.config.file.map(std::path::absolute).transpose()?;
        let Loaded { mut config, warnings } = self.config.read()?;
        if self.debug {
            let uid = getuid();
            config.log_file = Some(LogTarget::File(format!("/tmp/mpxyd.log.pid.{uid}").into()));
            config.lock_file = Some(format!("/tmp/mpxyd.pid.{uid}").into());
        }
        if self.kill {
            let drain = Duration::from_millis(config.drain_timeout_ms.into());
            return lock::stop_holder(&config, drain + 6 * STOP_GRACE);
        }
        config.validate()?;
        if self.detached {
            setsid()?;
        }
        let signals = catch_signals()?;
        let inherited = socket::inherit(&mut config)?;
        socket::make_directory(&config)?;
        let log = Log::start(&config, self.detached);
        abort_on_panic(&log);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        self.serve(&config, &log, inherited, signals).inspect_err(|failure| {
            if log.file().is_some() {
                error!("{failure:#}");
            }
        })
    }

    fn serve(
        &self,
        config: &Config,
        log: &Log,
        inherited: Option<UnixListener>,
        signals: SignalFd,
    ) -> anyhow::Result<()> {
        process::raise_limits();
        let _locks = take_locks(config)?;
        let (listener, _socket_file) = socket::open(config, inherited)?;
        let control = Control::start(config, listener, signals)?;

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
        notify(&[NotifyState::Ready, NotifyState::Status("running")]);

        control.run(|| self.reload(log))?;
        info!(target: "life", "stopped");
        Ok(())
    }

    /// SIGHUP.
    fn reload(&self, log: &Log) {
        log.reopen();
        let found = self.config.file.as_ref().and_then(|file| file.metadata().ok());
        if found.is_some_and(|found| found.file_type().is_fifo()) {
            return warn!("log_level stays as it was: the settings came through a pipe");
        }
        match self.config.read() {
            Ok(Loaded { config, .. }) => {
                log.set_bits(config.log_bits());
                info!(target: "life", "reopened the log; log_level is {:#x}", config.log_bits());
            }
            Err(error) => warn!("log_level stays as it was: {error:#}"),
        }
    }
}
