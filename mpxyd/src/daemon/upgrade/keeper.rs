//! What is left of a foreground daemon after an upgrade.
//!
//! Whoever started it waits for its process, and signals that. So the process stays, and stands in
//! for all that succeed it: it passes signals on, and ends as the last of them does. They are in a
//! process group of their own, and end at once if it is killed.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const SIGNALS: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD];

/// Turns this process into the keeper of `successor`, whose daemons watch `lifeline`. Starting a
/// program anew ends every thread and closes every socket, and shuts none down.
pub fn become_keeper(successor: u32, lifeline: &OwnedFd, program: &Path) -> std::io::Error {
    if let Err(errno) = fcntl(lifeline.as_fd(), FcntlArg::F_SETFD(FdFlag::empty()))
        .and_then(|_| prctl::set_child_subreaper(true))
    {
        return errno.into();
    }
    // The file at the program's path may have been replaced once more.
    let running = PathBuf::from(format!("/proc/{successor}/exe"));
    let file = if running.exists() { &running } else { program };
    Command::new(file).arg0(program).arg(format!("--keeper={successor}")).exec()
}

/// Runs until the process group of the daemons is empty, and exits as the last of them did.
pub fn run(group: i32) -> anyhow::Result<()> {
    let (group, signals) = (Pid::from_raw(group), SigSet::from_iter(SIGNALS));
    signals.thread_block()?;
    prctl::set_name(c"mpxyd-keeper")?;
    let mut code = 0;
    loop {
        // A daemon that was replaced has exited with 0, and its successor has become our child.
        match waitpid(Pid::from_raw(-group.as_raw()), Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(_, status)) => code = code.max(status),
            Ok(WaitStatus::Signaled(_, signal, _)) => code = 128 + signal as i32,
            Ok(_) => match signals.wait()? {
                Signal::SIGCHLD => {}
                signal => drop(killpg(group, signal)),
            },
            Err(_) => std::process::exit(code),
        }
    }
}
