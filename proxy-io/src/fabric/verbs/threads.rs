//! Threads for the verbs that take long, and the way back from them to an event loop.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender, unbounded};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;

type Job = Box<dyn FnOnce() + Send>;

/// A few threads, which end with the last clone of this. Their users bound the jobs that wait.
#[derive(Clone)]
pub struct ThreadPool(Sender<Job>);

impl ThreadPool {
    /// Starts them. They take the caller's CPU affinity, so the caller should not be a worker.
    pub fn new(name: &str, threads: usize) -> io::Result<Self> {
        let (sender, receiver) = unbounded::<Job>();
        for _ in 0..threads {
            let jobs = receiver.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || {
                let _ = SigSet::all().thread_block();
                for job in jobs {
                    job();
                }
            })?;
        }
        Ok(Self(sender))
    }

    /// Runs `job` on one of them, and posts its result.
    pub fn run<T: Send + 'static>(
        &self,
        to: &MailboxSender<T>,
        job: impl FnOnce() -> T + Send + 'static,
    ) {
        let to = to.clone();
        // The threads outlive this handle.
        let _ = self.0.send(Box::new(move || to.send(job())));
    }
}

/// The sending end of a [`Mailbox`].
pub struct MailboxSender<T>(Sender<T>, Arc<EventFd>);

impl<T> Clone for MailboxSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<T> MailboxSender<T> {
    /// Posts a message, and wakes the owner if it is still there.
    pub fn send(&self, message: T) {
        if self.0.send(message).is_ok() {
            let _ = self.1.write(1);
        }
    }
}

/// Messages for an event loop.
pub struct Mailbox<T> {
    receiver: Receiver<T>,
    pub sender: MailboxSender<T>,
}

impl<T> Mailbox<T> {
    /// Makes one that raises `token` for each message.
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        registry.register(&mut SourceFd(&bell.as_raw_fd()), token, Interest::READABLE)?;
        let (sender, receiver) = unbounded();
        Ok(Self { receiver, sender: MailboxSender(sender, Arc::new(bell)) })
    }

    /// Takes a message. The bell is never reset: each ring is an edge all the same.
    pub fn take(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }
}
