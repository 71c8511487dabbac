//! The commands that ask a running daemon: `status`, `drain` and `upgrade`.
//!
//! After its Hello, an admin connection sends a few words and a newline. The daemon answers with one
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
/// The most that one step of an upgrade may take. Peers wait for 30 s.
pub(crate) const LONGEST_UPGRADE_STEP: Duration = Duration::from_secs(25);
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

/// The answer to `upgrade`, from the old process as it ends.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Upgraded {
    pub version: String,
    pub pid: u32,
    pub clients: usize,
    /// For how long it had held its clients by then.
    pub pause_ms: u64,
}

fn ask<T: DeserializeOwned>(socket: Option<&Path>, request: &str) -> anyhow::Result<T> {
    ask_within(TIMEOUT, socket, request)
}

fn ask_within<T: DeserializeOwned>(
    timeout: Duration,
    socket: Option<&Path>,
    request: &str,
) -> anyhow::Result<T> {
    let (mut stream, path) = mix_shm::dial(socket, Role::Admin, request)?;
    let daemon = format!("the daemon at {}", path.display());
    stream.set_read_timeout(Some(timeout))?;
    let mut line = Vec::new();
    let exchange = stream
        .write_all(format!("{request}\n").as_bytes())
        .and_then(|()| BufReader::new(stream).read_until(b'\n', &mut line));
    if exchange.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        bail!("{daemon} did not answer in {} s", timeout.as_secs());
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

fn upgrade_step(text: &str) -> Result<Duration, String> {
    let fits = |step: &Duration| (Duration::from_millis(1)..=LONGEST_UPGRADE_STEP).contains(step);
    let most = LONGEST_UPGRADE_STEP.as_secs();
    Some(seconds(text)?)
        .filter(fits)
        .ok_or(format!("expected more than 0 and at most {most} seconds"))
}

/// `mpxyd upgrade`.
#[derive(Debug, Args)]
pub struct UpgradeArgs {
    #[command(flatten)]
    daemon: Daemon,
    /// End the connections and clients that cannot be carried over
    #[arg(long)]
    force: bool,
    /// Give up if the new process, or the pausing of connections, takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = upgrade_step)]
    timeout: Duration,
}

impl UpgradeArgs {
    /// Runs the command.
    pub fn run(self) -> anyhow::Result<()> {
        let (socket, how) =
            (self.daemon.socket.as_deref(), if self.force { "force" } else { "gently" });
        let request = format!("upgrade {how} {}", self.timeout.as_millis());
        let Upgraded { version, pid, clients, pause_ms } =
            ask_within(TIMEOUT + 6 * self.timeout, socket, &request)?;
        ask::<Census>(socket, "count")
            .context("the old process has ended, and the new one does not serve")?;
        let kept = format!("{clients} clients were handed over in {pause_ms} ms");
        Ok(writeln!(std::io::stdout(), "upgraded to mpxyd {version}, process {pid}; {kept}")?)
    }
}
