//! The client's end of the local link: finding the daemon and being let in.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mix_proto::ext::{Hello, Role, VERSION, Welcome};
use mix_proto::model::Error;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt,
};
use nix::unistd::geteuid;

use crate::area::Area;
use crate::descriptor::{above_stdio, wait_readable};
use crate::engine::CopyEngine;
use crate::socket::{Received, send_all};

/// Where the system's daemon listens.
pub const SYSTEM_SOCKET: &str = "/run/mpxyd/mpxyd.sock";

/// How long a daemon may take to let a client in. Only one that is stopped or stuck needs longer.
const PATIENCE: Duration = Duration::from_secs(20);

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where this user's daemon listens by default: the system's socket for root, else
/// `$XDG_RUNTIME_DIR/mpxyd/mpxyd.sock` or `/tmp/mpxyd-UID/mpxyd.sock`.
pub fn user_socket() -> PathBuf {
    match variable("XDG_RUNTIME_DIR") {
        _ if geteuid().is_root() => SYSTEM_SOCKET.into(),
        Some(folder) => folder.join("mpxyd/mpxyd.sock"),
        None => format!("/tmp/mpxyd-{}/mpxyd.sock", geteuid()).into(),
    }
}

/// The socket of a client that names none: `MPXYD_SOCKET` if it is set, the user's own if the
/// user's daemon answers there, else the system's.
pub fn find_socket() -> PathBuf {
    variable("MPXYD_SOCKET")
        .or_else(|| own_daemon().map(|(_, path)| path))
        .unwrap_or_else(|| SYSTEM_SOCKET.into())
}

fn own_daemon() -> Option<(UnixStream, PathBuf)> {
    let path = user_socket();
    let stream = (path != Path::new(SYSTEM_SOCKET)).then(|| reach(&path, PATIENCE))?.ok()?;
    // Anyone can create the folder under /tmp, and a daemon can read its clients' data.
    let owner = getsockopt(&stream, sockopt::PeerCredentials).ok()?.uid();
    (owner == geteuid().as_raw()).then_some((stream, path))
}

fn reach(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = UnixStream::from(above_stdio(fd)?);
    let deadline = Instant::now() + timeout;
    loop {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        // It bounds the wait for a place in a full backlog, and starts anew with each call.
        stream.set_write_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        match connect(stream.as_raw_fd(), &UnixAddr::new(path)?) {
            Err(nix::Error::EINTR) => {}
            result => break result?,
        }
    }
    stream.set_write_timeout(None)?;
    Ok(stream)
}

fn explain(path: &Path, error: &io::Error, searched: bool) -> io::Error {
    let mut places = path.display().to_string();
    if searched && user_socket() != path {
        places = format!("{} or {places}", user_socket().display());
    }
    let message = match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => format!(
            "no daemon at {places} ({error}): start mpxyd, or name its socket in MPXYD_SOCKET"
        ),
        ErrorKind::PermissionDenied => format!(
            "no right to use mpxyd's socket {places} ({error}): join its group, or change the \
             daemon's socket_group or socket_mode"
        ),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("mpxyd at {places} does not answer: is it stopped?")
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
            format!("mpxyd at {places} hung up without an answer: see its log")
        }
        _ => format!("cannot attach to mpxyd at {places}: {error}"),
    };
    io::Error::new(error.kind(), message)
}

/// Connects to `socket`, or as [`find_socket`] says, and sends the Hello. Errors name the socket.
pub fn dial(socket: Option<&Path>, role: Role, name: &str) -> io::Result<(UnixStream, PathBuf)> {
    let named = socket.map(PathBuf::from).or_else(|| variable("MPXYD_SOCKET"));
    let searched = named.is_none();
    let (stream, path) = match searched.then(own_daemon).flatten() {
        Some(found) => found,
        None => {
            let path = named.unwrap_or_else(|| SYSTEM_SOCKET.into());
            (reach(&path, PATIENCE).map_err(|error| explain(&path, &error, searched))?, path)
        }
    };
    let hello = Hello { version: VERSION, role, name: name.into() };
    match send_all(&stream, &hello.to_bytes(), &[]) {
        // A daemon may refuse before it reads. Its reason is then waiting to be read.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(explain(&path, &error, false)),
        _ => Ok((stream, path)),
    }
}

/// Why a client could not attach.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    /// No daemon was reached.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The daemon said no.
    #[error(transparent)]
    Refused(Error),
}

/// A client's end of the link. The sockets block, and are close-on-exec.
#[derive(Debug)]
pub struct Attachment {
    /// The daemon's socket.
    pub path: PathBuf,
    /// The stream for requests.
    pub op: UnixStream,
    /// A plain client's event stream; a ring client's doorbell.
    pub ev: UnixStream,
    /// The shared memory.
    pub area: Area,
    /// The copy engine, which owns `tx`.
    pub engine: CopyEngine,
}

impl Attachment {
    /// Attaches as a ring client or a plain one.
    pub fn open(socket: Option<&Path>, role: Role, name: &str) -> Result<Self, AttachError> {
        let (op, path) = dial(socket, role, name)?;
        let explain = |error| explain(&path, &error, false);
        let (welcome, received) = read_welcome(&op, PATIENCE).map_err(explain)?;
        let layout = welcome.answer.map_err(|refusal| {
            let message = format!("mpxyd at {} refuses this client: {refusal}", path.display());
            AttachError::Refused(Error::new(refusal.code, message))
        })?;
        let [memory, ev, tx] = <[OwnedFd; 3]>::try_from(received.fds).map_err(|_| {
            explain(io::Error::other("its descriptors did not arrive: raise ulimit -n"))
        })?;
        let area = Area::map(memory, layout, false).map_err(explain)?;
        let engine = CopyEngine::new(&area, tx.into());
        Ok(Self { path, op, ev: ev.into(), area, engine })
    }
}

fn read_welcome(op: &UnixStream, timeout: Duration) -> io::Result<(Welcome, Received)> {
    let (deadline, mut received) = (Instant::now() + timeout, Received::default());
    let mut fill = |mut rest: &mut [u8]| {
        while !rest.is_empty() {
            wait_readable(op, deadline)?;
            match received.read(op, rest)? {
                0 => return Err(io::Error::from(ErrorKind::UnexpectedEof)),
                len => rest = &mut rest[len..],
            }
        }
        Ok(())
    };
    let mut header = [0; Welcome::HEADER_LEN];
    fill(&mut header)?;
    let mut body = vec![0; Welcome::body_len(&header).map_err(io::Error::other)?];
    fill(&mut body)?;
    Ok((Welcome::from_bytes(&header, &body).map_err(io::Error::other)?, received))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
    use nix::sys::socket::{Backlog, bind, listen};

    use super::*;

    const SHORT: Duration = Duration::from_millis(200);

    /// Runs `wait` on a thread that gets a signal every 5 ms, and returns how it failed.
    fn under_signals(wait: impl FnOnce() -> io::Error + Send + 'static) -> ErrorKind {
        use std::os::unix::thread::JoinHandleExt;
        extern "C" fn ignore(_: libc::c_int) {}
        let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing.
        unsafe { signal::sigaction(Signal::SIGUSR1, &action) }.unwrap();
        let (start, thread) = (Instant::now(), std::thread::spawn(wait));
        while !thread.is_finished() {
            assert!(start.elapsed() < Duration::from_secs(30), "the wait has no end");
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGUSR1) };
            std::thread::sleep(Duration::from_millis(5));
        }
        assert!(start.elapsed() >= SHORT / 2, "a signal ended the wait");
        thread.join().unwrap().kind()
    }

    #[test]
    fn the_wait_for_a_welcome_keeps_its_deadline_across_signals() {
        for sent in [&b""[..], b"MPXY", b"MPXY\x01\0\0\0\x50\0\0\0"] {
            let (ours, mut daemons) = UnixStream::pair().unwrap();
            daemons.write_all(sent).unwrap();
            let failure = under_signals(move || read_welcome(&ours, SHORT).unwrap_err());
            assert_eq!(failure, ErrorKind::TimedOut);
        }
    }

    #[test]
    fn the_wait_for_a_place_in_the_backlog_keeps_its_deadline_across_signals() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::empty(), None).unwrap();
        bind(fd.as_raw_fd(), &UnixAddr::new(&path).unwrap()).unwrap();
        listen(&fd, Backlog::new(0).unwrap()).unwrap();
        let _first = reach(&path, SHORT).unwrap();
        let failure = under_signals(move || reach(&path, SHORT).unwrap_err());
        assert!(matches!(failure, ErrorKind::TimedOut | ErrorKind::WouldBlock), "{failure}");
    }
}
