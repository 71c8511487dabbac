//! Going into the background. The program starts itself again, and waits on the child's standard
//! input, a socket, for word that it is ready.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, bail};
use nix::unistd::{chdir, dup2_stderr, dup2_stdin, dup2_stdout, write};

/// In the parent: returns once the daemon is ready, or has failed and said why.
pub fn spawn() -> anyhow::Result<()> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut args = std::env::args_os();
    let mut child = Command::new(std::env::current_exe().context("cannot find our own program")?)
        .arg0(args.next().unwrap_or_default())
        .arg("--detached")
        .args(args)
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .context("cannot start the daemon")?;
    if ours.read_exact(&mut [0]).is_err() {
        bail!("the daemon did not start ({})", child.wait()?);
    }
    Ok(())
}

/// In the child: lets go of the terminal and the working directory, and releases the parent.
pub fn finish() -> std::io::Result<()> {
    let null = OpenOptions::new().read(true).write(true).open("/dev/null")?;
    chdir("/")?;
    dup2_stdout(&null)?;
    dup2_stderr(&null)?;
    // The parent may have been killed; the daemon runs all the same.
    let _ = write(std::io::stdin(), b"+");
    Ok(dup2_stdin(&null)?)
}
