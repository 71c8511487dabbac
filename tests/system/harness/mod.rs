//! What the whole-system tests share: daemons, processes, files, namespaces and waiting.
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `MPXYD_TEST_FABRIC` | The daemons' fabric; `tcp` by default |
//! | `MPXYD_TEST_IP` | Their `listen` address; 127.0.0.1 by default |
//! | `MPXYD_BIN_DIR` | Where `mpxyd` is; beside the tests by default |
//! | `MPXYD_LONG` | `1` runs the full-size forms |
//! | `CI` | A test that cannot run fails instead of being skipped |

mod bystander;
mod daemon;
mod files;
mod netns;
mod process;

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use bystander::Bystander;
pub use daemon::{Builder, Daemon};
pub use files::{Scratch, assert_same_file, pattern};
pub use netns::Netns;
pub use process::{Output, Process, mpxyd, program, respawn, role, run};

/// The words for `--memory`.
pub const MEMORIES: [&str; 2] = ["shared", "ordinary"];

/// How long any one wait may take. Only a failing test waits this long.
pub fn patience() -> Duration {
    Duration::from_secs(if is_long() { 600 } else { 90 })
}

/// The fabric under test.
pub fn fabric() -> String {
    std::env::var("MPXYD_TEST_FABRIC").unwrap_or_else(|_| "tcp".into())
}

/// The address that daemons listen on.
pub fn ip() -> IpAddr {
    std::env::var("MPXYD_TEST_IP")
        .map_or(Ipv4Addr::LOCALHOST.into(), |ip| ip.parse().expect("MPXYD_TEST_IP"))
}

/// Whether the full-size forms were asked for.
pub fn is_long() -> bool {
    std::env::var_os("MPXYD_LONG").is_some_and(|value| value == "1")
}

/// `long` under `MPXYD_LONG=1`, else `quick`.
pub fn scaled<T>(quick: T, long: T) -> T {
    if is_long() { long } else { quick }
}

/// Asks `probe` until it has an answer, and panics, naming `what`, if none comes.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience();
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(answer) = probe() {
            return answer;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(50));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Says, past the test runner's capture, that this test cannot run here. The caller then returns.
#[track_caller]
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let name = thread.name().unwrap_or("a test");
    assert!(std::env::var_os("CI").is_none(), "{name} cannot run, and CI is set: {reason}");
    let _ = writeln!(std::io::stderr(), "\n*** SKIPPED {name}: {reason} ***");
}

/// Whether the test runs as root. If not, it is [skipped](skip).
#[must_use]
#[track_caller]
pub fn need_root() -> bool {
    let root = nix::unistd::geteuid().is_root();
    if !root {
        skip("it needs root");
    }
    root
}

/// Whether all these programs are installed. If not, the test is [skipped](skip).
#[must_use]
#[track_caller]
pub fn need_programs(names: &[&str]) -> bool {
    let missing = names.iter().find(|name| which(name).is_none());
    if let Some(name) = missing {
        skip(&format!("it needs the program {name}"));
    }
    missing.is_none()
}

/// Finds a program on the path or in the system's own folders.
pub fn which(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
}
