//! The link to the daemon: its life, and requests with their replies.

use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use mix_proto::ext::{Role, WireRequest, control, encode_request};
use mix_proto::model::Reply;
use mix_shm::{AttachError, Attachment, SleepFlag, send_all, spawn_helper};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::fork::ForkGuard;
use super::state::{Call, State};
use crate::{Error, ErrorKind, OpenOptions, Result};

pub(super) struct Link {
    /// First, so that it is dropped before the sockets.
    fork: ForkGuard,
    pub(super) attachment: Attachment,
    pub(super) state: Mutex<State>,
    /// Wakes the waiters that leave the sleeping on `ev` to another.
    pub(super) changed: Condvar,
    /// Wakes the one that sleeps on `ev`, for causes within this process.
    pub(super) kick: EventFd,
    pub(super) asleep: SleepFlag,
    /// One request at a time.
    control: Mutex<()>,
}

/// What the program's handles share. The library's own threads hold only the [`Link`].
pub(super) struct Owner {
    link: Arc<Link>,
    watcher: Mutex<Option<JoinHandle<()>>>,
}

pub(super) fn event_fd() -> Result<EventFd> {
    EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
        .map_err(|errno| Error::resources("create an eventfd", errno))
}

pub(super) fn wrong_reply() -> Error {
    Error::new(ErrorKind::Unsupported, "the daemon gave the wrong kind of reply")
}

fn program_name() -> String {
    nix::sys::prctl::get_name().map(|name| name.to_string_lossy().into()).unwrap_or_default()
}

impl Owner {
    pub(super) fn attach(options: &OpenOptions) -> Result<Self> {
        let program = std::env::args_os().next().map(std::path::PathBuf::from);
        let name = match program.as_ref().and_then(|path| path.file_name()) {
            _ if !options.name.is_empty() => options.name.clone(),
            Some(name) => name.to_string_lossy().into(),
            None => program_name(),
        };
        let attached = Attachment::open(options.socket.as_deref(), Role::Rings, &name);
        let attachment = attached.map_err(|error| match error {
            AttachError::Refused(refusal) => refusal.into(),
            AttachError::Io(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                Error::new(ErrorKind::Denied, error.to_string())
            }
            AttachError::Io(error) => Error::new(ErrorKind::NoDaemon, error.to_string()),
        })?;
        let sockets = [&attachment.op, &attachment.ev, attachment.engine.tx()];
        let link = Link {
            kick: event_fd()?,
            fork: ForkGuard::new(sockets.map(AsRawFd::as_raw_fd)),
            state: Mutex::new(State::new(&attachment.area)),
            changed: Condvar::new(),
            asleep: attachment.area.flag(control::WAITER_ASLEEP),
            control: Mutex::new(()),
            attachment,
        };
        Ok(Self { link: Arc::new(link), watcher: Mutex::new(None) })
    }

    #[inline]
    pub(super) fn link(&self) -> &Link {
        &self.link
    }

    /// Starts the thread that keeps the queues' descriptors current, if it does not run yet.
    pub(super) fn start_watcher(&self) -> Result<()> {
        let mut watcher = self.watcher.lock();
        if watcher.is_none() {
            let link = self.link.clone();
            let thread = spawn_helper("mpxy-events", move || link.watch());
            *watcher = Some(thread.map_err(|error| Error::resources("start a thread", error))?);
        }
        Ok(())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let watcher = self.watcher.get_mut().take();
        if self.link.fork.is_child() {
            // The sockets are closed already, and the threads stayed with the parent.
            return std::mem::forget((self.link.clone(), watcher));
        }
        let _ = self.link.attachment.op.shutdown(Shutdown::Both);
        self.link.give_up(&mut self.link.state.lock(), "the client was closed");
        if let Some(watcher) = watcher {
            let _ = watcher.join();
        }
    }
}

impl Link {
    #[inline]
    pub(super) fn check_process(&self) -> Result<()> {
        if self.fork.is_child() {
            let why = "this client belongs to the parent process: open a new one after fork";
            return Err(Error::new(ErrorKind::Forked, why));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.check_process()?;
        Ok(self.state.lock())
    }

    /// Ends the link: no memory is touched again, everything is flushed and every waiter woken.
    #[cold]
    pub(super) fn give_up(&self, state: &mut State, cause: &str) {
        if state.gone.is_none() {
            self.attachment.engine.stop();
            let cause = state.farewell.take().unwrap_or_else(|| cause.into());
            let socket = self.attachment.path.display();
            let message =
                format!("lost mpxyd at {socket}: {cause}; open a new client once it is back");
            state.abandon(Error::new(ErrorKind::DaemonGone, message));
            self.wake_all(state);
        }
    }

    pub(super) fn request(&self, request: &WireRequest) -> Result<Reply> {
        self.call(request, &[], |_, _| {})
    }

    /// Makes a request. If it succeeds, `effect` runs before any later notice is looked at.
    pub(super) fn call(
        &self,
        request: &WireRequest,
        fds: &[RawFd],
        effect: impl FnOnce(&mut State, &Reply) + Send + 'static,
    ) -> Result<Reply> {
        self.check_process()?;
        let bytes = encode_request(request).expect("the library makes no plain requests");
        let _turn = self.control.lock();
        let mut state = self.state.lock();
        self.pump(&mut state);
        state.alive()?;
        state.call = Call::Pending(Box::new(effect));
        drop(state);
        if let Err(error) = send_all(&self.attachment.op, &bytes, fds) {
            match error.raw_os_error() {
                Some(libc::EPIPE | libc::ECONNRESET) => self.hung_up(&mut self.state.lock()),
                Some(libc::EBADF) => return Err(Error::invalid("a descriptor is not open")),
                _ => return Err(Error::resources("send a request to the daemon", error)),
            }
        }
        let answer = |state: &mut State| match std::mem::take(&mut state.call) {
            Call::Answered(reply) => Some(reply),
            call => {
                state.call = call;
                None
            }
        };
        Ok(self.wait_until(None, answer)?.ok_or_else(wrong_reply)??)
    }

    /// Makes a request that creates something, and gives `effect` its handle.
    pub(super) fn create(
        &self,
        request: &WireRequest,
        effect: impl FnOnce(&mut State, u32) + Send + 'static,
    ) -> Result<u32> {
        let handle = |reply: &Reply| {
            if let Reply::Handle(handle) | Reply::Numbered { handle, .. } = reply {
                Some(*handle)
            } else {
                None
            }
        };
        let reply = self.call(request, &[], move |state, reply| {
            if let Some(handle) = handle(reply) {
                effect(state, handle);
            }
        })?;
        handle(&reply).ok_or_else(wrong_reply)
    }

    /// Makes a request that frees something, which also succeeds once the daemon is gone.
    pub(super) fn free(
        &self,
        request: &WireRequest,
        effect: impl Fn(&mut State) + Copy + Send + 'static,
    ) -> Result<()> {
        match self.call(request, &[], move |state, _| effect(state)) {
            Err(error) if error.kind() != ErrorKind::DaemonGone => return Err(error),
            Err(_) => effect(&mut self.state.lock()),
            Ok(_) => {}
        }
        Ok(())
    }
}
