//! The log: where it goes, and what `log_level` lets through.
//!
//! One thread writes it. The others queue their lines, and drop them if the queue is full, so a pipe
//! that nobody reads or a stalled disk holds up no client.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam::channel::{Receiver, Sender, bounded};
use tracing::{Level, Metadata, warn};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::config::{Config, LogTarget};

/// The lines that may wait to be written.
const QUEUE: usize = 4096;
/// How long the start and the end wait for them.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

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
    Journal(UnixDatagram),
    File(PathBuf, File),
}

impl Sink {
    fn open(target: LogTarget) -> Result<Self, String> {
        match target {
            LogTarget::Stdout => Ok(Self::Stdout),
            LogTarget::Stderr => Ok(Self::Stderr),
            LogTarget::Journal => UnixDatagram::unbound()
                .and_then(|socket| {
                    socket.send_to(&[], JOURNAL_SOCKET).map(|_| Self::Journal(socket))
                })
                .map_err(|error| format!("cannot reach the journal: {error}")),
            LogTarget::File(path) => append_to(&path)
                .map_err(|error| format!("cannot write the log {}: {error}", path.display()))
                .map(|file| Self::File(path, file)),
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Stdout => "stdout".into(),
            Self::Stderr => "stderr".into(),
            Self::Journal(_) => "the journal".into(),
            Self::File(path, _) => path.display().to_string(),
        }
    }

    /// Writes one line, which ends in its only newline.
    fn write(&mut self, level: Level, line: &str) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(line.as_bytes()),
            Self::Stderr => io::stderr().write_all(line.as_bytes()),
            Self::File(_, file) => file.write_all(line.as_bytes()),
            Self::Journal(socket) => {
                let priority = match level {
                    Level::ERROR => 3,
                    Level::WARN => 4,
                    Level::INFO => 5,
                    _ => 6,
                };
                let entry = format!("PRIORITY={priority}\nSYSLOG_IDENTIFIER=mpxyd\nMESSAGE={line}");
                socket.send_to(entry.as_bytes(), JOURNAL_SOCKET).map(drop)
            }
        }
    }

    fn reopen(&mut self) {
        if let Self::File(path, file) = self {
            match append_to(path) {
                Ok(fresh) => *file = fresh,
                Err(error) => warn!("cannot reopen the log {}: {error}", path.display()),
            }
        }
    }
}

/// For the thread that writes.
#[derive(Debug)]
enum Message {
    Line(Level, Vec<u8>),
    /// Dropped when all before it is written.
    Flush(Sender<()>),
}

#[derive(Debug, Default)]
struct Shared {
    bits: AtomicU32,
    dropped: AtomicU64,
    /// Until the daemon is ready, whoever started it sees the warnings that go to a file.
    started: AtomicBool,
    /// A flag, since a message could be lost to a full queue.
    must_reopen: AtomicBool,
}

/// Whatever outside text a message holds, it stays one line.
fn one_line(message: &[u8]) -> String {
    let mut line = String::with_capacity(message.len());
    for c in String::from_utf8_lossy(message).trim_end().chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line + "\n"
}

fn write_all(messages: &Receiver<Message>, mut sink: Sink, shared: &Shared) {
    let mut told = 0;
    for message in messages {
        if shared.must_reopen.swap(false, Relaxed) {
            sink.reopen();
        }
        let (level, line) = match message {
            Message::Line(level, text) => (level, one_line(&text)),
            Message::Flush(_written) => continue,
        };
        if level == Level::WARN && matches!(sink, Sink::File(..)) && !shared.started.load(Relaxed) {
            let _ = Sink::Stderr.write(level, &line);
        }
        if sink.write(level, &line).is_err() {
            shared.dropped.fetch_add(1, Relaxed);
        } else if messages.is_empty() {
            let dropped = shared.dropped.load(Relaxed);
            if dropped > told {
                warn!("{} lines were dropped: the log did not take them in time", dropped - told);
                told = dropped;
            }
        }
    }
}

/// The daemon's log.
#[derive(Clone, Debug)]
pub struct Log {
    queue: Sender<Message>,
    shared: Arc<Shared>,
    file: Option<PathBuf>,
}

/// Takes one whole line with each write.
pub struct LineWriter<'a>(&'a Log, Level);

impl Write for LineWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(log, level) = self;
        if log.queue.try_send(Message::Line(*level, bytes.into())).is_err() {
            log.shared.dropped.fetch_add(1, Relaxed);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> MakeWriter<'a> for Log {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter(self, Level::INFO)
    }

    fn make_writer_for(&'a self, line: &Metadata<'_>) -> LineWriter<'a> {
        LineWriter(self, *line.level())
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
    pub fn start(config: &Config, detached: bool) -> anyhow::Result<Self> {
        let mut failures = Vec::new();
        let open = |target| Sink::open(target).map_err(|failure| failures.push(failure)).ok();
        let sink = choices(config, detached).into_iter().find_map(open).unwrap_or(Sink::Stderr);
        let (name, to_journal) = (sink.name(), matches!(sink, Sink::Journal(_)));
        let file = if let Sink::File(path, _) = &sink { Some(path.clone()) } else { None };
        let (queue, messages) = bounded(QUEUE);
        let log = Self { queue, shared: Arc::default(), file };
        log.set_bits(config.log_bits());

        let shared = Arc::clone(&log.shared);
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || write_all(&messages, sink, &shared))
            .context("cannot start the log's thread")?;
        let shared = Arc::clone(&log.shared);
        // Each call site asks once and remembers, so a line that is off costs the data path nothing.
        let filter = filter_fn(move |line| {
            let bit = bit(*line.level(), line.target());
            shared.bits.load(Relaxed) & bit == bit
        });
        // Another crate of the build may switch the colour feature on.
        let text = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false);
        let text = text.with_writer(log.clone());
        // The journal has fields of its own for the time and the level.
        let output = match to_journal {
            true => text.without_time().with_level(false).boxed(),
            false => text.with_thread_names(true).boxed(),
        };
        tracing_subscriber::registry().with(output).with(filter).init();
        for failure in failures {
            warn!("{failure}; logging to {name} instead");
        }
        Ok(log)
    }

    /// The file that it goes to, if any.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// How many lines were lost.
    pub fn dropped(&self) -> u64 {
        self.shared.dropped.load(Relaxed)
    }

    /// Waits, though not for long, until the lines so far are written.
    pub fn flush(&self) {
        let (deadline, (marker, written)) = (Instant::now() + FLUSH_TIMEOUT, bounded(0));
        if self.queue.send_deadline(Message::Flush(marker), deadline).is_ok() {
            let _ = written.recv_deadline(deadline);
        }
    }

    /// Flushes. From now on, nothing is repeated on standard error.
    pub fn started(&self) {
        self.flush();
        self.shared.started.store(true, Relaxed);
    }

    /// Has the file opened again before the next line, after a rotation.
    pub fn reopen(&self) {
        self.shared.must_reopen.store(true, Relaxed);
    }

    /// Changes `log_level`.
    pub fn set_bits(&self, bits: u32) {
        self.shared.bits.store(bits, Relaxed);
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
        assert_eq!(one_line(b"a\nERROR \x1b[0m\n"), "a\\nERROR \\u{1b}[0m\n");
    }
}
