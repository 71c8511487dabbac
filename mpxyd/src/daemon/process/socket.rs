//! The client sockets' places in the file system.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::fcntl::{OFlag, open};
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket,
};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::{Group, getegid, geteuid, getgroups};
use proxy_io::handover::Incoming;

use crate::config::{Config, SocketSettings};

/// A socket that clients attach to.
#[derive(Debug)]
pub struct Listener {
    pub socket: mio::net::UnixListener,
    pub path: PathBuf,
    /// Empty for the default tenant.
    pub tenant: String,
    /// That of its file, if the file is ours to remove at the end.
    pub inode: Option<u64>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        remove_own(&self.path, self.inode);
    }
}

fn remove_own(path: &Path, inode: Option<u64>) {
    if path.symlink_metadata().is_ok_and(|found| Some(found.ino()) == inode) {
        let _ = fs::remove_file(path);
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

/// Makes the directories of `dir` that are missing, each with `mode` whatever the umask.
fn make_missing(dir: &Path, mode: u32) -> io::Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
    DirBuilder::new().recursive(true).mode(mode).create(dir)?;
    missing.iter().try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(mode)))
}

/// Makes a socket's directory. It is never removed, so that containers can mount it.
fn make_parent(socket: &Path, mode: u32) -> anyhow::Result<&Path> {
    let dir = socket.parent().with_context(|| format!("{} names no file", socket.display()))?;
    make_missing(dir, mode)
        .with_context(|| format!("cannot make the directory of the socket {}", socket.display()))?;
    Ok(dir)
}

/// Makes the directory of the main socket, which may hold the log and the lock too.
pub fn make_directory(config: &Config) -> anyhow::Result<()> {
    let socket = config.socket();
    let private = config.socket_path.is_none() && config.mode() & 0o077 == 0;
    let dir = make_parent(&socket, if private { 0o700 } else { 0o755 })?;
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

/// Listens where only our own user can connect, so far.
fn create(SocketSettings { tenant, path, .. }: &SocketSettings) -> anyhow::Result<Listener> {
    let create = || {
        clear(path)?;
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // The file gets this mode. The umask would serve too, but other threads share it.
        fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
        bind(fd.as_raw_fd(), &UnixAddr::new(path)?).map_err(io::Error::from)?;
        listen(&fd, Backlog::MAXALLOWABLE)?;
        let (socket, inode) = (fd.into(), Some(path.symlink_metadata()?.ino()));
        anyhow::Ok(Listener { socket, path: path.clone(), tenant: tenant.clone(), inode })
    };
    create().with_context(|| format!("cannot listen on {}", path.display()))
}

/// The number of the socket's group, if it is to have one that we can give it.
fn group_of(socket: &SocketSettings) -> anyhow::Result<Option<u32>> {
    let Some(name) = &socket.group else { return Ok(None) };
    let find = || {
        let named = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
        let gid = named.or(name.parse().ok()).context("there is no such group")?;
        let ours = getgroups()?.into_iter().chain([getegid()]).any(|own| own.as_raw() == gid);
        let has_it = socket.path.metadata()?.gid() == gid;
        ensure!(ours || has_it || geteuid().is_root(), "the daemon's user must belong to it");
        Ok(Some(gid))
    };
    find().with_context(|| format!("cannot use {} {name}", socket.key("socket_group")))
}

/// Gives sockets that exist their groups and modes. A bad group stops it before any changes.
pub fn change_access(sockets: &[SocketSettings]) -> anyhow::Result<()> {
    let groups = sockets.iter().map(group_of).collect::<anyhow::Result<Vec<_>>>()?;
    for (SocketSettings { path, mode, .. }, gid) in sockets.iter().zip(groups) {
        let change = || {
            // A tenant that can write the directory could put a link there at any moment, so the
            // file is checked and changed through one descriptor, where /proc allows that.
            let file = File::from(open(
                path,
                OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?);
            let found = file.metadata()?;
            ensure!(found.file_type().is_socket(), "it is no longer a socket");
            let pinned = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
            let path = if pinned.exists() { &pinned } else { path };
            if gid.is_some_and(|gid| gid != found.gid()) {
                chown(path, None, gid)?;
            }
            Ok(fs::set_permissions(path, Permissions::from_mode(*mode))?)
        };
        change().with_context(|| format!("cannot set the group and mode of {}", path.display()))?;
    }
    Ok(())
}

/// Listens on the main socket, or adopts the `inherited` one, and sets who may attach.
pub fn open_main(config: &Config, inherited: Option<UnixListener>) -> anyhow::Result<Listener> {
    let settings = config.main_socket();
    let set_access =
        inherited.is_none() || config.socket_mode.is_some() || config.socket_group.is_some();
    let listener = match inherited {
        None => create(&settings)?,
        Some(socket) => {
            socket.set_nonblocking(true)?;
            let socket = mio::net::UnixListener::from_std(socket);
            Listener { socket, path: settings.path.clone(), tenant: String::new(), inode: None }
        }
    };
    if set_access {
        change_access(&[settings])?;
    }
    Ok(listener)
}

/// Listens on every socket that `config` names, and takes those that an earlier process `kept` as
/// they are. Their files are not ours to remove yet.
pub fn reopen_all(
    config: &Config,
    kept: &[saved_state::ClientSocket],
    descriptors: &mut Incoming,
) -> anyhow::Result<Vec<Listener>> {
    let reopen = |settings: SocketSettings| {
        let Some(kept) = kept.iter().find(|kept| kept.path == settings.path) else {
            return open_for_tenant(&settings);
        };
        group_of(&settings)?;
        let socket = descriptors.take(kept.socket)?.into();
        Ok(Listener { socket, path: settings.path, tenant: settings.tenant, inode: None })
    };
    [config.main_socket()].into_iter().chain(config.tenant_sockets()).map(reopen).collect()
}

/// Makes the `kept` ones ours: gives them their access, and removes the files of those not `open`.
pub fn adopt<'a>(
    config: &Config,
    kept: Vec<saved_state::ClientSocket>,
    open: impl Iterator<Item = &'a mut Listener>,
) -> anyhow::Result<()> {
    let mut inodes: HashMap<_, _> = kept.into_iter().map(|kept| (kept.path, kept.inode)).collect();
    let mut ours = config.socket_mode.is_some() || config.socket_group.is_some();
    for listener in open {
        listener.inode = listener.inode.or(inodes.remove(&listener.path).flatten());
        ours |= listener.tenant.is_empty() && listener.inode.is_some();
    }
    inodes.iter().for_each(|(path, inode)| remove_own(path, *inode));
    change_access(
        &config.tenant_sockets().chain(ours.then(|| config.main_socket())).collect::<Vec<_>>(),
    )
}

/// Listens on a tenant's socket, and sets who may attach.
pub fn open_for_tenant(settings: &SocketSettings) -> anyhow::Result<Listener> {
    make_parent(&settings.path, 0o755)?;
    let listener = create(settings)?;
    change_access(std::slice::from_ref(settings))?;
    Ok(listener)
}
