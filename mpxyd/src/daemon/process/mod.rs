//! What makes the daemon a good citizen of its host: its files, log, limits and start.

pub mod affinity;
pub mod detach;
pub mod lock;
pub mod log;
pub mod socket;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::ensure;
use mix_proto::ext::Layout;
use nix::fcntl::OFlag;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use proxy_core::Settings;
use sd_notify::NotifyState;

/// Tells systemd, if it listens.
pub fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// Shrinks staging until a client's shared area, which is a file, fits `ulimit -f`.
pub fn fit_file_size_limit(settings: &mut Settings) -> anyhow::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
    let size = |settings: &Settings| {
        let staging = Layout::new(settings.staging_size()).staging;
        staging.offset + staging.len
    };
    let wanted = settings.pool_size;
    while size(settings) > limit && settings.pool_size > settings.segment_size.into() {
        settings.pool_size /= 2;
    }
    ensure!(
        size(settings) <= limit,
        "the limit on file size is {} KiB, and the memory shared with each client needs {} KiB; \
         raise it with `ulimit -f` or LimitFSIZE",
        limit >> 10,
        size(settings) >> 10
    );
    if settings.pool_size < wanted {
        tracing::warn!(
            "staging is {} KiB in each direction, not {} KiB, to fit the limit on file size \
             (`ulimit -f`)",
            settings.pool_size >> 10,
            wanted >> 10
        );
    }
    Ok(())
}

/// Raises the soft limits on descriptors and locked memory to the hard ones.
pub fn raise_limits() {
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        let raised = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
        if let Err(error) = raised {
            tracing::warn!("cannot raise {resource:?}: {error}");
        }
    }
}

/// The most descriptors that the process may have.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft)
}

/// Opens a log or a lock. In a directory that anyone may write, such as `/tmp`, another user could
/// have planted a link or a file of their own there, so only a plain file of ours will do.
fn open_own(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let public =
        path.parent().and_then(|dir| dir.metadata().ok()).is_some_and(|m| m.mode() & 2 != 0);
    if public {
        options.custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits());
    }
    let file = options.mode(0o640).open(path)?;
    let found = file.metadata()?;
    if public && !(found.is_file() && found.uid() == geteuid().as_raw() && found.nlink() <= 1) {
        let why = "it is in a public directory, and is not a plain file of this user";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    }
    Ok(file)
}
