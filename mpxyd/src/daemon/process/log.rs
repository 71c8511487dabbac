//! The log: where it goes, and what `log_level` lets through.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use tracing::{Level, Metadata, warn};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::config::{Config, LogTarget};

/// The `log_level` bit that a line needs, or 0 if it always shows.
fn bit(level: Level, target: &str) -> u32 {
    match (level, target) {
        (Level::ERROR | Level::WARN, _) | (Level::INFO, "life" | "counters") => 0,
        (Level::INFO, _) => 0x01,
        (_, "cm") => 0x02,
        (_, "data") => 0x04,
        (_, "perf") => 0x10,
        (_, "wake") => 0x20,
        (_, "recv") => 0x40,
        _ => 0x08,
    }
}

#[derive(Debug)]
enum Sink {
    Stdout,
    Stderr,
    File(PathBuf, Mutex<File>),
}

#[derive(Debug)]
struct State {
    /// `None` for the journal.
    sink: Option<Sink>,
    bits: AtomicU32,
    /// Until the daemon is ready, whoever started it sees the warnings that go to a file.
    starting: AtomicBool,
}

/// The daemon's log.
#[derive(Clone, Debug)]
pub struct Log(Arc<State>);

/// Takes one whole line with each write.
pub struct LineWriter<'a> {
    sink: Option<&'a Sink>,
    echo: bool,
}

impl Write for LineWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Whatever outside text a message holds, it stays one line.
        let mut line = String::with_capacity(bytes.len());
        for c in String::from_utf8_lossy(bytes).trim_end().chars() {
            if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
        }
        line.push('\n');
        let line = line.as_bytes();
        // A full disk or a closed pipe must not stop the daemon.
        let _ = match self.sink {
            Some(Sink::Stdout) => io::stdout().write_all(line),
            Some(Sink::File(_, file)) if self.echo => {
                file.lock().write_all(line).and(io::stderr().write_all(line))
            }
            Some(Sink::File(_, file)) => file.lock().write_all(line),
            Some(Sink::Stderr) | None => io::stderr().write_all(line),
        };
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> MakeWriter<'a> for Log {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter { sink: self.0.sink.as_ref(), echo: false }
    }

    fn make_writer_for(&'a self, line: &Metadata<'_>) -> LineWriter<'a> {
        let echo = *line.level() == Level::WARN && self.0.starting.load(Relaxed);
        LineWriter { echo, ..self.make_writer() }
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    super::open_own(path, OpenOptions::new().append(true).create(true))
}

/// Whether systemd has connected standard error to the journal.
fn stderr_is_journal() -> bool {
    let Ok(stream) = std::env::var("JOURNAL_STREAM") else { return false };
    nix::sys::stat::fstat(io::stderr())
        .is_ok_and(|s| stream == format!("{}:{}", s.st_dev, s.st_ino))
}

/// The targets to try, best first. Standard error comes after them.
fn choices(config: &Config, detached: bool) -> Vec<LogTarget> {
    let automatic = match detached {
        true => Some(LogTarget::File(config.detached_log())),
        false => stderr_is_journal().then_some(LogTarget::Journal),
    };
    config.log_file.clone().into_iter().chain(automatic).collect()
}

impl Log {
    /// Opens the log, and makes it the process's.
    pub fn start(config: &Config, detached: bool) -> Self {
        let (mut sink, mut journal, mut failures) = (Some(Sink::Stderr), None, Vec::new());
        for target in choices(config, detached) {
            let opened = match target {
                LogTarget::Stdout => Ok(Some(Sink::Stdout)),
                LogTarget::Stderr => Ok(Some(Sink::Stderr)),
                LogTarget::Journal => tracing_journald::layer()
                    .map(|layer| journal = Some(layer))
                    .map(|()| None)
                    .map_err(|error| format!("cannot reach the journal: {error}")),
                LogTarget::File(path) => append_to(&path)
                    .map_err(|error| format!("cannot write the log {}: {error}", path.display()))
                    .map(|file| Some(Sink::File(path, Mutex::new(file)))),
            };
            match opened {
                Ok(opened) => {
                    sink = opened;
                    break;
                }
                Err(failure) => failures.push(failure),
            }
        }
        let bits = AtomicU32::new(config.log_bits());
        let log = Self(Arc::new(State { sink, bits, starting: AtomicBool::new(true) }));
        let state = Arc::clone(&log.0);
        // Each call site asks once and remembers, so a line that is off costs the data path nothing.
        let filter = filter_fn(move |line| {
            let bit = bit(*line.level(), line.target());
            state.bits.load(Relaxed) & bit == bit
        });
        // Another crate of the build may switch the colour feature on.
        let text = tracing_subscriber::fmt::layer().with_ansi(false);
        let text = text.with_target(false).with_thread_names(true);
        let output = match journal {
            Some(journal) => journal.boxed(),
            None => text.with_writer(log.clone()).boxed(),
        };
        tracing_subscriber::registry().with(output).with(filter).init();
        for failure in failures {
            warn!("{failure}; logging to {} instead", log.place());
        }
        log
    }

    fn place(&self) -> String {
        match &self.0.sink {
            None => "the journal".into(),
            Some(Sink::Stdout) => "stdout".into(),
            Some(Sink::Stderr) => "stderr".into(),
            Some(Sink::File(path, _)) => path.display().to_string(),
        }
    }

    /// The file that it goes to, if any.
    pub fn file(&self) -> Option<&Path> {
        match &self.0.sink {
            Some(Sink::File(path, _)) => Some(path),
            _ => None,
        }
    }

    /// From now on, nothing is repeated on standard error.
    pub fn started(&self) {
        self.0.starting.store(false, Relaxed);
    }

    /// Opens the file again, after a rotation.
    pub fn reopen(&self) {
        if let Some(Sink::File(path, file)) = &self.0.sink {
            match append_to(path) {
                Ok(fresh) => *file.lock() = fresh,
                Err(error) => warn!("cannot reopen the log {}: {error}", path.display()),
            }
        }
    }

    /// Changes `log_level`.
    pub fn set_bits(&self, bits: u32) {
        self.0.bits.store(bits, Relaxed);
        tracing::callsite::rebuild_interest_cache();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bit_has_its_lines() {
        let debug = ["cm", "data", "other", "perf", "wake", "recv"].map(|t| bit(Level::DEBUG, t));
        assert_eq!(debug, [0x02, 0x04, 0x08, 0x10, 0x20, 0x40]);
        assert_eq!([Level::ERROR, Level::WARN, Level::INFO].map(|l| bit(l, "cm")), [0, 0, 1]);
    }

    #[test]
    fn a_message_cannot_forge_a_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let sink = Sink::File(file.path().into(), Mutex::new(file.reopen().unwrap()));
        LineWriter { sink: Some(&sink), echo: false }.write_all(b"a\nERROR \x1b[0m\n").unwrap();
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), "a\\nERROR \\u{1b}[0m\n");
    }
}
