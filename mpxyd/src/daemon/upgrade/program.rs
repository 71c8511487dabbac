//! How the daemon was started, so that its successor can be started the same way.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

/// The flag of a process that replaces a daemon.
const SUCCESSOR: &str = "--successor";

/// Who waits for the daemon's process.
#[derive(Debug)]
pub enum Supervision {
    /// Nobody.
    Detached,
    /// Systemd, which can be told to follow another.
    Systemd,
    /// Its parent, which must not see it end.
    Foreground,
    /// A [keeper](super::keeper), which has the other end of this socket.
    Kept(OwnedFd),
}

impl Supervision {
    /// That of a daemon that replaces none.
    pub fn find(detached: bool) -> Self {
        // Without one of these the socket may be that of a service which has merely started us.
        let ours = |name| env::var(name).is_ok_and(|pid| pid.parse() == Ok(std::process::id()));
        let main = ours("SYSTEMD_EXEC_PID") || ours("WATCHDOG_PID");
        match detached {
            true => Self::Detached,
            false if main && env::var_os("NOTIFY_SOCKET").is_some() => Self::Systemd,
            false => Self::Foreground,
        }
    }
}

/// The daemon's command line.
#[derive(Clone, Debug)]
pub struct Program {
    pub path: PathBuf,
    args: Vec<OsString>,
    /// Relative paths in the arguments and the settings start here.
    directory: Option<PathBuf>,
}

impl Program {
    /// Call it at the start, before the file can have been replaced.
    pub fn current() -> Self {
        let mut args = env::args_os();
        let (named, file) =
            (PathBuf::from(args.next().unwrap_or_default()), env::current_exe().ok());
        // If it was started through a link, an upgrade may be that link's pointing elsewhere.
        let search = env::var_os("PATH").filter(|_| named.components().count() == 1);
        let folders = search.iter().flat_map(env::split_paths).chain([PathBuf::new()]);
        let mut paths = folders.filter_map(|folder| std::path::absolute(folder.join(&named)).ok());
        let path = paths.find(|path| file.is_none() || path.canonicalize().ok() == file);
        let args = args.filter(|arg| arg != SUCCESSOR).collect();
        Self { path: path.or(file).unwrap_or(named), args, directory: env::current_dir().ok() }
    }

    /// Starts it again, with `channel` as its standard input.
    pub fn spawn(&self, channel: OwnedFd, own_group: bool) -> io::Result<std::process::Child> {
        let mut command = Command::new(&self.path);
        command.arg(SUCCESSOR).args(&self.args).stdin(channel);
        // It names this process, and without it the watchdog is that of whoever reads it.
        command.env_remove("WATCHDOG_PID");
        if let Some(directory) = self.directory.as_ref().filter(|directory| directory.is_dir()) {
            command.current_dir(directory);
        }
        if own_group {
            command.process_group(0);
        }
        command.spawn()
    }
}
