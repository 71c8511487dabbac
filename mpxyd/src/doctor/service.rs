//! Findings about the settings, the socket, the `listen` address, locked memory and SCIF.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, Gid, Group, Uid, User, access};
use proxy_io::fabric::Options;
use proxy_io::fabric::host::{MEMLOCK_FIX, memlock_limit, memlock_limit_of};
use proxy_io::gateway::{Carrier, Gateway, Keys};
use proxy_io::link::scif;

use super::report::{Level, Report};
use crate::config::{Config, ConfigArgs, FabricChoice, Loaded};
use crate::status::Status;

/// Below this, a single transfer may not fit.
const MEMLOCK_NEEDED: u64 = 5 << 20;
/// Below this, clients will run into the limit when they share memory.
const MEMLOCK_AMPLE: u64 = 1 << 30;

/// Reports on the settings. Bad ones are replaced by the defaults, so that the rest can be checked.
pub fn settings(args: &ConfigArgs, report: &mut Report) -> anyhow::Result<Config> {
    let before = report.failures();
    let Loaded { config, warnings } = args.read().or_else(|error| {
        let fix = "correct that; the checks below use the defaults";
        report.advise(Level::Fail, "settings", format!("{error:#}"), fix);
        crate::config::parse("defaults", b"", &[])
    })?;
    for warning in warnings {
        report.say(Level::Warn, "settings", warning);
    }
    if let Err(error) = config.validate() {
        report.say(Level::Fail, "settings", error);
    }
    if report.failures() == before {
        report.say(
            Level::Ok,
            "settings",
            format!("for a start from here, changed from the defaults: {}", config.changes()),
        );
    }
    Ok(config)
}

/// Reports on the running daemon, returns its status, and puts its settings into `config`. If none
/// runs, reports whether one could start.
pub fn daemon(config: &mut Config, named: Option<PathBuf>, report: &mut Report) -> Option<Status> {
    let found =
        config.socket_path.is_none().then(mix_shm::find_socket).filter(|path| path.exists());
    let socket = named.or(found).unwrap_or_else(|| config.socket());
    let error = match crate::admin::status(&socket) {
        Ok(status) => {
            running(&status, &socket, report);
            adopt_settings(config, &socket, report);
            return Some(status);
        }
        Err(error) => error,
    };
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::NotADirectory) => {
            report.say(Level::Note, "daemon", format!("none is running at {}", socket.display()));
            could_start(config, &socket, report);
        }
        Some(ErrorKind::PermissionDenied) => report.advise(
            Level::Fail,
            "socket",
            format!("you may not use {} ({})", socket.display(), rights(&socket)),
            "join its group, or change the daemon's `socket_group` or `socket_mode`",
        ),
        _ => report.say(Level::Fail, "daemon", format!("{error:#}")),
    }
    None
}

fn running(status: &Status, socket: &Path, report: &mut Report) {
    let Status { version, pid, state, listen, .. } = status;
    report.say(Level::Ok, "daemon", format!("mpxyd {version}, pid {pid}, is {state} on {listen}"));
    if version != env!("CARGO_PKG_VERSION") {
        let text = format!("{} is installed, and {version} still runs", env!("CARGO_PKG_VERSION"));
        report.advise(Level::Note, "daemon", text, "`mpxyd drain`, then restart it");
    }
    report.say(
        Level::Ok,
        "socket",
        format!("you may use {} ({})", socket.display(), rights(socket)),
    );
}

fn adopt_settings(config: &mut Config, socket: &Path, report: &mut Report) {
    let theirs = crate::admin::settings(socket).and_then(|lines| {
        Ok(crate::config::parse("the daemon", lines.join("\n").as_bytes(), &[])?)
    });
    match theirs {
        Ok(Loaded { config: theirs, .. }) => {
            report.say(
                Level::Ok,
                "settings",
                format!("the daemon runs with: {}", theirs.changes()),
            );
            *config = theirs;
        }
        Err(error) => {
            let text = format!("the checks below use ours, not the daemon's: {error:#}");
            report.say(Level::Note, "settings", text);
        }
    }
}

/// The owner, group and mode of a socket, or of the folder that hides it.
fn rights(socket: &Path) -> String {
    let visible = socket.ancestors().find_map(|path| Some((path, fs::metadata(path).ok()?)));
    let Some((path, found)) = visible else { return "it cannot be seen".into() };
    let user = User::from_uid(Uid::from_raw(found.uid())).ok().flatten().map(|user| user.name);
    let group = Group::from_gid(Gid::from_raw(found.gid())).ok().flatten().map(|group| group.name);
    format!(
        "{}owner {}, group {}, mode {:04o}",
        if path == socket { String::new() } else { format!("{} has ", path.display()) },
        user.unwrap_or(found.uid().to_string()),
        group.unwrap_or(found.gid().to_string()),
        found.mode() & 0o7777,
    )
}

fn could_start(config: &Config, socket: &Path, report: &mut Report) {
    let absolute = std::path::absolute(socket).unwrap_or(socket.into());
    let folder = absolute.ancestors().skip(1).find(|path| path.exists()).unwrap_or(Path::new("/"));
    let elsewhere = "set `socket_path` to another place";
    if socket.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket()) {
        let text = format!("{} exists, and is not a socket", socket.display());
        report.advise(Level::Fail, "socket", text, elsewhere);
    } else if !folder.is_dir() || access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_err() {
        let text = format!("a daemon of yours could not make its socket in {}", folder.display());
        report.advise(
            Level::Fail,
            "socket",
            text,
            format!("start the service instead, or {elsewhere}"),
        );
    } else {
        report.say(Level::Ok, "socket", format!("it can be made, with mode {:04o}", config.mode()));
    }

    match config.key_file.as_deref().map(Keys::load) {
        Some(Ok(keys)) if keys.count() == 1 => report.say(Level::Ok, "key", "one key"),
        Some(Ok(_)) => {
            report.say(Level::Note, "key", "two keys; remove the old one after the rotation")
        }
        Some(Err(error)) => report.say(Level::Fail, "key", error),
        None => {}
    }

    let options = Options { listen: config.listen, ..Options::default() };
    let carrier = if config.fabric == FabricChoice::Verbs { Carrier::Verbs } else { Carrier::Tcp };
    let bound = mio::Poll::new()
        .and_then(|poll| Gateway::open(&options, carrier, poll.registry(), mio::Token(0)));
    match bound {
        Ok(_) if config.listen.ip().is_loopback() => {
            let text = format!("{} is free; other hosts cannot reach loopback", config.listen);
            report.say(Level::Ok, "listen", text);
        }
        Ok(_) => report.say(Level::Ok, "listen", format!("{} is free", config.listen)),
        Err(error) => report.say(Level::Fail, "listen", error),
    }
}

/// Reports on the limit of the running daemon, or else on that of one started from here.
pub fn memlock(daemon: Option<&Status>, verbs: bool, report: &mut Report) {
    if !verbs {
        return report.say(Level::Ok, "memlock", "the tcp fabric locks no memory");
    }
    match daemon.map(|status| memlock_limit_of(&status.pid.to_string())) {
        None => judge_memlock("a daemon started here", memlock_limit(), report),
        Some(Ok(limit)) => judge_memlock("the daemon", limit, report),
        Some(Err(_)) => {
            report.say(Level::Note, "memlock", "the daemon's limit cannot be seen from here")
        }
    }
}

pub(super) fn judge_memlock(who: &str, limit: Option<u64>, report: &mut Report) {
    let Some(limit) = limit else {
        return report.say(Level::Ok, "memlock", format!("{who} has no limit"));
    };
    let text = format!("{who} may lock {} KiB", limit >> 10);
    if limit < MEMLOCK_NEEDED {
        let text = format!("{text}, and needs at least {} KiB", MEMLOCK_NEEDED >> 10);
        report.advise(Level::Fail, "memlock", text, MEMLOCK_FIX);
    } else if limit < MEMLOCK_AMPLE {
        let text = format!("{text}, for its staging and the shared memory of all clients together");
        report.advise(Level::Warn, "memlock", text, MEMLOCK_FIX);
    } else {
        report.say(Level::Ok, "memlock", text);
    }
}

/// Reports on SCIF, which only hosts with a Xeon Phi card need.
pub fn scif(report: &mut Report) {
    let has_card = fs::read_dir("/sys/class/mic").is_ok_and(|mut cards| cards.next().is_some());
    match scif::Listener::probe() {
        Ok(()) => report.say(Level::Ok, "SCIF", "libscif works, so programs on cards can attach"),
        Err(error) if has_card => report.advise(
            Level::Warn,
            "SCIF",
            format!("{error}; programs on this host's Xeon Phi cards cannot attach"),
            "install and start Intel MPSS, and let the daemon's user open /dev/mic/scif",
        ),
        Err(error) => {
            report.say(Level::Note, "SCIF", format!("{error}; only a Xeon Phi card needs it"))
        }
    }
}
