//! `mpxyd doctor`: what this host has and lacks, and how to mend it.

mod adapters;
mod service;
mod sysfs;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use proxy_io::fabric::host::SYSFS_DEVICES;

use crate::config::ConfigArgs;

/// `mpxyd doctor`.
#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The daemon's socket [default: MPXYD_SOCKET, then the one that the settings name]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Ok,
    /// Worth knowing, and nothing to mend.
    Note,
    /// It works, with a drawback.
    Warn,
    /// It keeps the daemon, or this user, from working.
    Fail,
}

/// The findings so far, each with its level, subject, text and perhaps a fix.
#[derive(Debug, Default)]
struct Report(Vec<(Level, String, String, Option<String>)>);

impl Report {
    fn say(&mut self, level: Level, subject: &str, text: impl fmt::Display) {
        self.0.push((level, subject.into(), text.to_string(), None));
    }

    fn advise(
        &mut self,
        level: Level,
        subject: &str,
        text: impl fmt::Display,
        fix: impl fmt::Display,
    ) {
        self.0.push((level, subject.into(), text.to_string(), Some(fix.to_string())));
    }

    fn failures(&self) -> usize {
        self.0.iter().filter(|finding| finding.0 == Level::Fail).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (level, subject, text, fix) in &self.0 {
            let label = match level {
                Level::Ok => "ok",
                Level::Note => "note",
                Level::Warn => "warn",
                Level::Fail => "FAIL",
            };
            writeln!(f, "{label:<5} {subject}: {}", text.replace('\n', "\n      "))?;
            if let Some(fix) = fix {
                writeln!(f, "      fix: {fix}")?;
            }
        }
        Ok(())
    }
}

impl DoctorArgs {
    /// Runs the command. It fails if any finding does.
    pub fn run(self) -> anyhow::Result<()> {
        let mut report = Report::default();
        let config = service::settings(&self.config, &mut report)?;
        let named = self.socket.or(std::env::var_os("MPXYD_SOCKET").map(PathBuf::from));
        let socket = named.filter(|path| !path.as_os_str().is_empty());
        let daemon = service::daemon(&config, socket, &mut report);
        let host = adapters::Host {
            devices: sysfs::devices(Path::new(SYSFS_DEVICES)),
            open: adapters::OPEN,
            running: daemon.as_ref().map(|status| status.fabric.clone()),
        };
        let verbs = adapters::examine(&config, &host, &mut report);
        service::memlock(daemon.as_ref(), verbs, &mut report);
        service::scif(&mut report);
        write!(io::stdout(), "{report}")?;
        match report.failures() {
            0 => Ok(()),
            1 => anyhow::bail!("1 problem needs mending"),
            count => anyhow::bail!("{count} problems need mending"),
        }
    }
}
