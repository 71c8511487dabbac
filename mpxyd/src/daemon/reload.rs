//! Reading the settings again, on a thread of its own: files, names and groups can all be slow.

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, ensure};
use proxy_io::gateway::KeySet;
use tracing::warn;

use super::process::socket::{self, Listener};
use crate::config::{Config, ConfigArgs, Environment, Loaded, needing_restart, reloaded};

/// New settings, with all that could fail already done.
#[derive(Debug)]
pub struct Reloaded {
    pub config: Config,
    pub keys: KeySet,
    /// The sockets that are new.
    pub sockets: Vec<Listener>,
}

/// Where the settings came from at the start.
#[derive(Clone, Debug)]
pub struct Source {
    args: ConfigArgs,
    environment: Environment,
    /// As they were read, before flags and systemd had their say.
    first: Config,
    had_file: bool,
}

impl Source {
    /// Reads the settings for the first time, and remembers how.
    pub fn read(mut args: ConfigArgs) -> anyhow::Result<(Self, Loaded)> {
        args.file = args.file.map(std::path::absolute).transpose()?;
        let (loaded, had_file) = (args.read()?, args.path().exists());
        let first = loaded.config.clone();
        Ok((Self { args, environment: Environment::current(), first, had_file }, loaded))
    }

    /// Whether they are still there to be read again.
    pub fn check(&self) -> anyhow::Result<()> {
        // Either would read as an empty file, and so remove every tenant and key.
        match self.args.path().metadata() {
            Ok(found) => ensure!(!found.file_type().is_fifo(), "they came through a pipe"),
            Err(error) if self.had_file => {
                return Err(error).context(format!("cannot read {}", self.args.path().display()));
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Reads them again, for a daemon that runs with `running` and has the sockets `open`.
    fn reload(&self, running: &Config, open: &[PathBuf]) -> anyhow::Result<Box<Reloaded>> {
        self.check()?;
        let Loaded { config: new, warnings } = self.args.read_in(&self.environment)?;
        let config = reloaded(running, &new);
        config.validate()?;
        let keys = config.keys()?;
        let (kept, fresh): (Vec<_>, Vec<_>) =
            config.tenant_sockets().partition(|socket| open.contains(&socket.path));
        let sockets = fresh.iter().map(socket::open_for_tenant).collect::<anyhow::Result<_>>()?;
        // Last, since nothing undoes it.
        socket::change_access(&kept)?;

        warnings.iter().for_each(|warning| warn!("{warning}"));
        let ignored = needing_restart(&self.first, &new);
        if !ignored.is_empty() {
            warn!("only a restart changes {}", ignored.join(", "));
        }
        Ok(Box::new(Reloaded { config, keys, sockets }))
    }
}

/// Runs one reload at a time. A signal that comes meanwhile causes one more.
#[derive(Debug)]
pub struct Reloader {
    pub source: Source,
    requested: bool,
    running: bool,
}

impl Reloader {
    pub fn new(source: Source) -> Self {
        Self { source, requested: false, running: false }
    }

    /// Notes a SIGHUP.
    pub fn request(&mut self) {
        self.requested = true;
    }

    /// Whether to call `begin`.
    pub fn is_due(&self) -> bool {
        self.requested && !self.running
    }

    /// Starts a reload, whose thread calls `done`. Then call `finished`.
    pub fn begin(
        &mut self,
        running: &Config,
        open: Vec<PathBuf>,
        done: impl FnOnce(anyhow::Result<Box<Reloaded>>) + Send + 'static,
    ) {
        let (source, running) = (self.source.clone(), running.clone());
        let work = move || done(source.reload(&running, &open));
        let spawned = thread::Builder::new().name("reload".into()).spawn(work);
        (self.requested, self.running) = (false, spawned.is_ok());
        if let Err(error) = spawned {
            warn!("the settings stay as they were: cannot start a thread: {error}");
        }
    }

    pub fn is_running(&self) -> bool {
        self.running
    }

    /// Notes that the reload has ended.
    pub fn finished(&mut self) {
        self.running = false;
    }
}
