//! Lock files. The kernel's lock is what counts, so a file that a crash left blocks nothing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::config::Config;

/// The lock that `lockf` takes, so that uDAPL's daemon and ours see each other's.
const WHOLE_FILE: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as libc::c_short,
    l_whence: libc::SEEK_SET as libc::c_short,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

/// Why a lock was not taken.
#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another mpxyd is running: process {pid} holds {}", path.display())]
    Held { path: PathBuf, pid: i32 },
    #[error("cannot write the lock file {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
}

/// A held lock file, removed when dropped.
#[derive(Debug)]
pub struct Lock {
    path: PathBuf,
    file: File,
}

/// The process that holds the lock; 0 if it is in another PID namespace.
fn holder(file: &File) -> Option<i32> {
    let mut lock = WHOLE_FILE;
    fcntl(file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |found: fs::Metadata| (found.dev(), found.ino());
    path.metadata().is_ok_and(|named| file.metadata().map(identity).ok() == Some(identity(named)))
}

impl Lock {
    /// Locks `path`, and writes our pid there.
    pub fn take(path: &Path) -> Result<Self, LockError> {
        let unwritable = |cause| LockError::Unwritable { path: path.into(), cause };
        let held = |pid| LockError::Held { path: path.into(), pid };
        loop {
            let opened = super::open_own(path, OpenOptions::new().write(true).create(true));
            let mut file = opened.map_err(unwritable)?;
            if !file.metadata().is_ok_and(|found| found.is_file()) {
                return Err(unwritable(io::Error::other("it is not a plain file")));
            }
            match fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE)) {
                Err(Errno::EAGAIN | Errno::EACCES) => return Err(held(holder(&file).unwrap_or(0))),
                Err(error) => return Err(unwritable(error.into())),
                // Its last holder removed it between our open and our lock.
                Ok(_) if !is_at(&file, path) => {}
                Ok(_) => {
                    let written = file.set_len(0).and_then(|()| write!(file, "{}", Pid::this()));
                    return written.map(|()| Self { path: path.into(), file }).map_err(unwritable);
                }
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The lock of the daemon that `config` describes, and its pid.
fn find(config: &Config) -> anyhow::Result<(File, i32)> {
    let mut paths: Vec<_> = config.lock_file.iter().cloned().collect();
    paths.push(config.socket_lock());
    for path in &paths {
        match File::open(path) {
            Ok(file) => match holder(&file) {
                Some(pid) => return Ok((file, pid)),
                None => continue,
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => bail!("cannot read {}: {error}", path.display()),
        }
    }
    bail!("no mpxyd is running: nothing holds {}", paths[0].display())
}

/// `mpxyd -k`: sends SIGTERM to the holder of the lock, and waits until it lets go.
pub fn stop_holder(config: &Config, patience: Duration) -> anyhow::Result<()> {
    let (file, pid) = find(config)?;
    ensure!(pid > 0, "the daemon runs in another PID namespace; stop it from there");
    kill(Pid::from_raw(pid), Signal::SIGTERM).with_context(|| format!("cannot signal {pid}"))?;
    let deadline = Instant::now() + patience;
    while holder(&file) == Some(pid) {
        ensure!(Instant::now() < deadline, "process {pid} was told to stop, but still runs");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
