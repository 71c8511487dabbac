//! The client socket's place in the file system.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::sys::socket::{Backlog, listen};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Group, geteuid};

use crate::config::Config;

/// The socket's file, if it is ours to remove at the end.
#[derive(Debug)]
pub struct SocketFile(Option<(PathBuf, u64)>);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.0
            && path.symlink_metadata().is_ok_and(|found| found.ino() == *inode)
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// Takes the socket that systemd passed, if it did, and puts its path into `config`.
pub fn inherit(config: &mut Config) -> anyhow::Result<Option<UnixListener>> {
    let listener = listenfd::ListenFd::from_env().take_unix_listener(0);
    let listener = listener.context("cannot use the socket that systemd passed")?;
    if let Some(listener) = &listener {
        let address = listener.local_addr()?;
        let path = address.as_pathname().context("the socket that systemd passed has no path")?;
        config.socket_path = Some(path.into());
    }
    Ok(listener)
}

/// Runs `make` under another umask. No other thread exists yet.
fn with_umask<T>(mask: u32, make: impl FnOnce() -> T) -> T {
    let old = umask(Mode::from_bits_truncate(mask));
    let made = make();
    umask(old);
    made
}

/// Makes the socket's directory. It is never removed, so that containers can mount it.
pub fn make_directory(config: &Config) -> anyhow::Result<()> {
    let socket = config.socket();
    let dir = socket.parent().context("socket_path names no file")?;
    let private = config.socket_path.is_none() && config.mode() & 0o077 == 0;
    let mode = if private { 0o700 } else { 0o755 };
    with_umask(0, || DirBuilder::new().recursive(true).mode(mode).create(dir))
        .with_context(|| format!("cannot make {}, the directory of socket_path", dir.display()))?;
    if config.socket_path.is_none() && !geteuid().is_root() {
        // The default may be in /tmp, where another user could have got there first.
        let found = dir.symlink_metadata()?;
        ensure!(
            found.is_dir() && found.uid() == geteuid().as_raw(),
            "{} belongs to another user; set socket_path",
            dir.display()
        );
    }
    Ok(())
}

/// Removes a socket that a crash left, and nothing else.
fn clear(path: &Path) -> anyhow::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    ensure!(found.file_type().is_socket(), "it exists, and is not a socket");
    match mio::net::UnixStream::connect(path).map_err(|error| error.kind()) {
        Err(ErrorKind::ConnectionRefused) => Ok(fs::remove_file(path)?),
        Ok(_) | Err(ErrorKind::WouldBlock) => bail!("another mpxyd is running there"),
        Err(kind) => bail!("it exists, and cannot be tried: {kind}"),
    }
}

fn set_group(path: &Path, name: &str) -> anyhow::Result<()> {
    let named = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    let gid = named.or(name.parse().ok()).context("there is no such group")?;
    if path.metadata()?.gid() != gid {
        chown(path, None, Some(gid)).context("the daemon's user must belong to it")?;
    }
    Ok(())
}

/// Listens on the socket, or adopts the `inherited` one, and sets who may attach.
pub fn open(
    config: &Config,
    inherited: Option<UnixListener>,
) -> anyhow::Result<(mio::net::UnixListener, SocketFile)> {
    let path = config.socket();
    let set_mode =
        inherited.is_none() || config.socket_mode.is_some() || config.socket_group.is_some();
    let (listener, file) = match inherited {
        Some(listener) => (listener, SocketFile(None)),
        None => {
            let listener = clear(&path)
                .and_then(|()| Ok(with_umask(0o177, || UnixListener::bind(&path))?))
                .with_context(|| format!("cannot listen on {}", path.display()))?;
            listen(&listener, Backlog::MAXALLOWABLE)?;
            (listener, SocketFile(Some((path.clone(), path.symlink_metadata()?.ino()))))
        }
    };
    if let Some(group) = &config.socket_group {
        set_group(&path, group).with_context(|| format!("cannot use socket_group {group}"))?;
    }
    if set_mode {
        fs::set_permissions(&path, Permissions::from_mode(config.mode()))
            .with_context(|| format!("cannot set the mode of {}", path.display()))?;
    }
    listener.set_nonblocking(true)?;
    Ok((mio::net::UnixListener::from_std(listener), file))
}
