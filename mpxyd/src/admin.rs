//! The commands that ask a running daemon: `status` and `drain`.
//!
//! After its Hello, an admin connection sends one word and a newline. The daemon answers with one
//! line of JSON, `{"ok": ...}` or `{"error": "..."}`, and closes it.

use std::io::{BufRead, BufReader, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use mix_proto::ext::Role;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::status::{Status, render};

/// How long either end of an admin connection waits for the other.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_POLL: Duration = Duration::from_millis(50);

/// The daemon's line.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Answer<T> {
    Ok(T),
    Error(String),
}

/// The answer to `drain`, `resume` and `count`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Census {
    pub draining: bool,
    pub clients: usize,
}

fn ask<T: DeserializeOwned>(socket: Option<&Path>, request: &str) -> anyhow::Result<T> {
    let (mut stream, path) = mix_shm::dial(socket, Role::Admin, request)?;
    let daemon = format!("the daemon at {}", path.display());
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut line = Vec::new();
    let exchange = stream
        .write_all(format!("{request}\n").as_bytes())
        .and_then(|()| BufReader::new(stream).read_until(b'\n', &mut line));
    if exchange.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        bail!("{daemon} did not answer in {} s", TIMEOUT.as_secs());
    }
    ensure!(exchange.is_ok() && line.ends_with(b"\n"), "{daemon} hung up without an answer");
    match serde_json::from_slice(&line).with_context(|| format!("cannot understand {daemon}"))? {
        Answer::Ok(answer) => Ok(answer),
        Answer::Error(why) => Err(anyhow!("{daemon} refused: {why}")),
    }
}

/// Asks the daemon at `socket` for its status.
pub fn status(socket: &Path) -> anyhow::Result<Status> {
    ask(Some(socket), "status")
}

/// Asks the daemon at `socket` for its settings that are not the default, as lines of a file.
pub(crate) fn settings(socket: &Path) -> anyhow::Result<Vec<String>> {
    ask(Some(socket), "settings")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| *seconds <= 1e9);
    seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).ok_or("expected a number of seconds")
}

/// Which daemon to ask.
#[derive(Debug, Args)]
struct Daemon {
    /// The daemon's socket [default: MPXYD_SOCKET, your own daemon's, then the system's]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

/// `mpxyd status`.
#[derive(Debug, Args)]
pub struct StatusArgs {
    #[command(flatten)]
    daemon: Daemon,
    /// Print one JSON object; with --watch, one a line
    #[arg(long)]
    json: bool,
    /// Keep printing, with rates, at this interval
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1")]
    #[arg(value_parser = seconds)]
    watch: Option<Duration>,
}

impl StatusArgs {
    /// Runs the command.
    pub fn run(self) -> anyhow::Result<()> {
        let mut out = std::io::stdout().lock();
        let mut earlier = None;
        loop {
            // Kept as it came, so that the fields of a newer daemon are printed too.
            let json: serde_json::Value = ask(self.daemon.socket.as_deref(), "status")?;
            match (self.json, self.watch) {
                (true, None) => writeln!(out, "{json:#}")?,
                (true, Some(_)) => writeln!(out, "{json}")?,
                (false, watch) => {
                    let status = Status::deserialize(json)?;
                    let (before, after) = match watch {
                        Some(_) if out.is_terminal() => ("\x1b[H\x1b[2J", ""),
                        Some(_) => ("", "\n"),
                        None => ("", ""),
                    };
                    write!(out, "{before}{}{after}", render(&status, earlier.as_ref()))?;
                    earlier = Some(status);
                }
            }
            let Some(interval) = self.watch else { return Ok(()) };
            std::thread::sleep(interval.max(Duration::from_millis(10)));
        }
    }
}

/// `mpxyd drain`.
#[derive(Debug, Args)]
pub struct DrainArgs {
    #[command(flatten)]
    daemon: Daemon,
    /// Fail if clients remain after this long [default: wait for ever]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Take new clients again
    #[arg(long, conflicts_with = "timeout")]
    cancel: bool,
}

impl DrainArgs {
    /// Runs the command.
    pub fn run(self) -> anyhow::Result<()> {
        let (socket, began) = (self.daemon.socket.as_deref(), Instant::now());
        let mut out = std::io::stdout();
        if self.cancel {
            ask::<Census>(socket, "resume")?;
            return Ok(writeln!(out, "taking new clients again")?);
        }
        let mut census: Census = ask(socket, "drain")?;
        if census.clients > 0 {
            eprintln!("refusing new clients; waiting for {} to leave", census.clients);
        }
        while census.clients > 0 {
            ensure!(
                self.timeout.is_none_or(|timeout| began.elapsed() < timeout),
                "timed out with {} still attached; new clients are refused until a restart or \
                 `mpxyd drain --cancel`",
                census.clients
            );
            std::thread::sleep(DRAIN_POLL);
            census = ask(socket, "count")?;
            ensure!(census.draining, "the drain was cancelled, or the daemon restarted");
        }
        Ok(writeln!(out, "drained: no clients are left, and new ones are refused")?)
    }
}
