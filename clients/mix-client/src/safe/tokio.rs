//! Waiting within a tokio runtime that has its I/O driver enabled.
//!
//! The waits are cancel-safe, so `tokio::time::timeout` and `select!` lose nothing. All other calls
//! stay synchronous: posting does not block, and the rest take one round trip to the daemon.

use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::connection::Connection;
use super::datagram::DatagramEndpoint;
use super::listener::{Incoming, Listener};
use super::queue::{Completion, Event, Inbox, Queue};
use crate::PeerInfo;
use crate::error::{Error, ErrorKind, Result};
use crate::options::ConnectOptions;
use crate::target::ToTarget;

impl Inbox {
    fn watched(&self) -> Result<&AsyncFd<std::os::fd::RawFd>> {
        // Two tasks must not both register the descriptor.
        static REGISTERING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        if let Some(watched) = self.watched.get() {
            return Ok(watched);
        }
        let _turn = REGISTERING.lock();
        if let Some(watched) = self.watched.get() {
            return Ok(watched);
        }
        let fd = self.client.descriptor(self.handle)?;
        // SAFETY: it stays open until the queue is destroyed, which our drop does after this goes.
        let watched = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let watched =
            watched.map_err(|error| Error::resources("register with the runtime", error))?;
        Ok(self.watched.get_or_init(|| watched))
    }

    /// Calls `poll`, which leaves the queue empty if it gives nothing, until it gives something.
    async fn until<T>(&self, poll: impl Fn() -> Result<Option<T>>) -> Result<T> {
        loop {
            if let Some(value) = poll()? {
                return Ok(value);
            }
            let ready = self.watched()?.readable().await;
            let mut ready =
                ready.map_err(|error| Error::resources("wait in the runtime", error))?;
            if let Some(value) = poll()? {
                return Ok(value);
            }
            ready.clear_ready();
        }
    }
}

impl Queue {
    /// The next event.
    pub async fn wait_async(&self) -> Result<Event> {
        self.inbox().until(|| self.poll()).await
    }
}

impl Listener {
    /// The next request.
    pub async fn wait_async(&self) -> Result<Incoming> {
        self.inbox.until(|| self.poll()).await
    }
}

impl DatagramEndpoint {
    /// The next completion; as [`Self::wait`].
    pub async fn wait_async(&self) -> Result<Completion> {
        self.0.wait_async().await
    }
}

impl Connection {
    /// The next completion; as [`Self::wait`].
    pub async fn wait_async(&self) -> Result<Completion> {
        self.queue.inbox().until(|| self.poll()).await
    }

    /// As [`Self::connect`], for a connection with a queue of its own.
    pub async fn connect_async(
        &self,
        target: impl ToTarget,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<PeerInfo> {
        self.check_own_queue()?;
        self.start_connect(target, service, options)?;
        self.connected().await
    }

    async fn connected(&self) -> Result<PeerInfo> {
        let inbox = self.queue.inbox();
        let outcome = || {
            // What an earlier connection left in the queue must not hide the next edge.
            inbox.client.want_edge(inbox.handle)?;
            match self.wait_connected(Duration::ZERO) {
                Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        inbox.until(outcome).await
    }
}

impl Incoming {
    /// As [`Self::accept`], for a connection with a queue of its own.
    pub async fn accept_async(self, connection: &Connection, private: &[u8]) -> Result<PeerInfo> {
        connection.check_own_queue()?;
        self.start_accept(connection, private)?;
        connection.connected().await
    }
}
