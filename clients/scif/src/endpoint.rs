//! Endpoints, and the call-back by which a MIX client expects to get two of its three.
//!
//! The local link hands over all three at `scif_connect`. The client then sends the port that it
//! listens on; those four bytes go no further, and make `ev` and `tx` appear at that listener.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use mix_proto::ext::Role;
use mix_shm::{Attachment, CopyEngine};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{self, MsgFlags, Shutdown};
use parking_lot::Mutex;

use crate::windows::Windows;

/// The first port that is handed out unasked.
const FIRST_PORT: u16 = 1088;

/// Taken before any endpoint's own lock.
static ENDPOINTS: Mutex<BTreeMap<RawFd, Arc<Endpoint>>> = Mutex::new(BTreeMap::new());

enum State {
    Unconnected,
    Listening(VecDeque<Endpoint>),
    Connected(Windows),
    Closed,
}

/// `ev` and `tx`, until the client has said where it wants them.
struct CallBack {
    port: Vec<u8>,
    endpoints: [Endpoint; 2],
}

pub struct Endpoint {
    /// A socket for `op` and `ev`; otherwise a counter of waiting connections, so that `poll` works.
    fd: OwnedFd,
    port: Mutex<Option<u16>>,
    state: Mutex<State>,
    /// Held for the whole of a send.
    sending: Mutex<Option<Box<CallBack>>>,
}

fn counter() -> nix::Result<OwnedFd> {
    let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_SEMAPHORE;
    Ok(EventFd::from_flags(flags)?.into())
}

impl Endpoint {
    fn new(mut fd: OwnedFd, state: State) -> nix::Result<Self> {
        // Clients take endpoint 0 to mean that there is no daemon.
        if fd.as_raw_fd() == 0 {
            let moved = fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(3))?;
            // SAFETY: the descriptor is new.
            fd = unsafe { OwnedFd::from_raw_fd(moved) };
        }
        Ok(Self { fd, port: Mutex::new(None), state: state.into(), sending: Mutex::new(None) })
    }

    fn publish(self) -> RawFd {
        let epd = self.fd.as_raw_fd();
        if let Some(stale) = ENDPOINTS.lock().insert(epd, Arc::new(self)) {
            // The program closed it behind our back, and its number is no longer its to close.
            std::mem::forget(stale);
        }
        epd
    }

    pub fn open() -> nix::Result<RawFd> {
        Ok(Self::new(counter()?, State::Unconnected)?.publish())
    }

    pub fn find(epd: RawFd) -> nix::Result<Arc<Self>> {
        ENDPOINTS.lock().get(&epd).cloned().ok_or(Errno::EBADF)
    }

    pub fn close(epd: RawFd) -> nix::Result<()> {
        let endpoint = ENDPOINTS.lock().remove(&epd).ok_or(Errno::EBADF)?;
        let was = std::mem::replace(&mut *endpoint.state.lock(), State::Closed);
        // Another thread may be blocked on it, and holds it open until it wakes.
        if Arc::strong_count(&endpoint) > 1 {
            match was {
                State::Listening(_) => endpoint.count_up(),
                _ => drop(socket::shutdown(epd, Shutdown::Both)),
            }
        }
        Ok(())
    }

    fn count_up(&self) {
        // It cannot overflow: each count stands for an endpoint.
        let _ = nix::unistd::write(&self.fd, &1u64.to_ne_bytes());
    }

    /// Ports belong to this process alone, so none needs privilege.
    pub fn bind(&self, wanted: u16) -> nix::Result<u16> {
        let all = ENDPOINTS.lock();
        if !matches!(*self.state.lock(), State::Unconnected) {
            return Err(Errno::EISCONN);
        }
        let free = |port: &u16| all.values().all(|other| *other.port.lock() != Some(*port));
        let port = match wanted {
            _ if self.port.lock().is_some() => return Err(Errno::EINVAL),
            0 => (FIRST_PORT..=u16::MAX).find(free).ok_or(Errno::ENOSPC)?,
            port => Some(port).filter(free).ok_or(Errno::EINVAL)?,
        };
        *self.port.lock() = Some(port);
        Ok(port)
    }

    pub fn listen(&self) -> nix::Result<()> {
        let mut state = self.state.lock();
        match *state {
            State::Unconnected if self.port.lock().is_none() => return Err(Errno::EINVAL),
            State::Unconnected => *state = State::Listening(VecDeque::new()),
            _ => return Err(Errno::EISCONN),
        }
        Ok(())
    }

    pub fn accept(&self, block: bool) -> nix::Result<RawFd> {
        loop {
            let waiting = match &mut *self.state.lock() {
                State::Listening(waiting) => waiting.pop_front(),
                _ => return Err(Errno::EINVAL),
            };
            match waiting {
                Some(endpoint) => {
                    nix::unistd::read(&self.fd, &mut [0; 8])?;
                    return Ok(endpoint.publish());
                }
                None if block => {
                    let mut fds = [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)];
                    restart(|| poll(&mut fds, PollTimeout::NONE))?;
                }
                None => return Err(Errno::EAGAIN),
            }
        }
    }

    pub fn connect(&self) -> nix::Result<u16> {
        let mut sending = self.sending.lock();
        match *self.state.lock() {
            State::Unconnected => {}
            State::Listening(_) => return Err(Errno::EOPNOTSUPP),
            _ => return Err(Errno::EISCONN),
        }
        let bound = *self.port.lock();
        let port = bound.map_or_else(|| self.bind(0), Ok)?;
        let program = std::env::current_exe().unwrap_or_default();
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let Attachment { op, ev, engine, .. } = Attachment::open(None, Role::Plain, &name)
            .map_err(|error| {
                // An error number cannot say which socket was tried, or why the daemon refused.
                let _ = writeln!(std::io::stderr(), "libscif (mpxyd): {error}");
                Errno::ECONNREFUSED
            })?;
        let connected = |engine: Option<CopyEngine>| State::Connected(Windows::new(engine));
        let ev = Self::new(ev.into(), connected(None))?;
        let tx = Self::new(counter()?, connected(Some(engine)))?;
        // SAFETY: both are ours. The endpoint keeps its number, and becomes the socket.
        Errno::result(unsafe { libc::dup3(op.as_raw_fd(), self.fd.as_raw_fd(), libc::O_CLOEXEC) })?;
        *self.state.lock() = connected(None);
        *sending = Some(Box::new(CallBack { port: Vec::new(), endpoints: [ev, tx] }));
        Ok(port)
    }

    pub fn require_connected(&self) -> nix::Result<()> {
        self.windows(|_| Ok(()))
    }

    pub fn windows<T>(&self, with: impl FnOnce(&mut Windows) -> nix::Result<T>) -> nix::Result<T> {
        match &mut *self.state.lock() {
            State::Connected(windows) => with(windows),
            _ => Err(Errno::ENOTCONN),
        }
    }

    pub fn send(&self, bytes: &[u8], block: bool) -> nix::Result<usize> {
        self.require_connected()?;
        let mut sending = self.sending.lock();
        let mut sent = 0;
        if let Some(call_back) = &mut *sending {
            sent = bytes.len().min(size_of::<u32>() - call_back.port.len());
            call_back.port.extend(&bytes[..sent]);
            if let Some(call_back) = sending.take_if(|it| it.port.len() == size_of::<u32>()) {
                call_back.deliver();
            }
        }
        let flags = MsgFlags::MSG_NOSIGNAL | dont_wait(block);
        pump(sent, bytes.len(), |done| socket::send(self.fd.as_raw_fd(), &bytes[done..], flags))
    }

    pub fn receive(&self, room: &mut [u8], block: bool) -> nix::Result<usize> {
        self.require_connected()?;
        let (fd, flags) = (self.fd.as_raw_fd(), dont_wait(block));
        pump(0, room.len(), |done| socket::recv(fd, &mut room[done..], flags))
    }
}

impl CallBack {
    /// With no such listener they are dropped, and the daemon closes `op`, as it would on a card.
    fn deliver(self) {
        let named = self.port.iter().rev().fold(0, |port, byte| port << 8 | u32::from(*byte));
        let all = ENDPOINTS.lock();
        if let Some(listener) = all.values().find(|it| it.port.lock().map(u32::from) == Some(named))
            && let State::Listening(waiting) = &mut *listener.state.lock()
        {
            for endpoint in self.endpoints {
                waiting.push_back(endpoint);
                listener.count_up();
            }
        }
    }
}

fn dont_wait(block: bool) -> MsgFlags {
    if block { MsgFlags::empty() } else { MsgFlags::MSG_DONTWAIT }
}

/// Clients never retry, so a signal must not fail a call.
fn restart<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// Repeats `step` until `total` bytes have moved or it would block.
fn pump(
    mut done: usize,
    total: usize,
    mut step: impl FnMut(usize) -> nix::Result<usize>,
) -> nix::Result<usize> {
    while done < total {
        match restart(|| step(done)) {
            Ok(moved @ 1..) => done += moved,
            Err(Errno::EAGAIN) => break,
            _ if done > 0 => break,
            Ok(0) | Err(Errno::EPIPE) => return Err(Errno::ECONNRESET),
            // `tx` carries no bytes.
            Err(Errno::ENOTSOCK) => return Err(Errno::EOPNOTSUPP),
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}
