//! Listening, accepting and rejecting.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::connection::Connection;
use super::protection::Protection;
use super::queue::Inbox;
use crate::PeerInfo;
use crate::error::{Error, ErrorKind, Result, timed_out};
use crate::options::ListenOptions;
use crate::raw::{self, Item};

const DRAINING: &str = "the daemon is draining, and passes on no more connection requests";

/// Takes the connection requests for one service. Dropping it refuses those that wait.
#[derive(Debug)]
pub struct Listener {
    handle: u32,
    pub(super) inbox: Inbox,
}

impl Listener {
    pub(super) fn new(domain: &Protection, service: u16, options: &ListenOptions) -> Result<Self> {
        let inbox = Inbox::new(&domain.client)?;
        let handle =
            domain.client.listen_with(Some(domain.handle), service, options, inbox.handle, true)?;
        Ok(Self { handle, inbox })
    }

    /// The next request, if there is one.
    ///
    /// # Errors
    /// `ShuttingDown`, once, when the daemon begins to drain. So it is with `wait`.
    pub fn poll(&self) -> Result<Option<Incoming>> {
        self.next(Some(Duration::ZERO))
    }

    /// The next request, or `TimedOut`.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Incoming> {
        self.next(timeout.into())?.ok_or_else(timed_out)
    }

    fn next(&self, timeout: Option<Duration>) -> Result<Option<Incoming>> {
        let (Inbox { client, handle, .. }, mut next) = (&self.inbox, None);
        client.take_each(*handle, 1, timeout, |entry| {
            let Item::Event(event) = entry.item else { return };
            next = match *event {
                raw::Event::Request { request, peer, .. } => {
                    Some(Ok(Incoming { client: client.clone(), request, peer, answered: false }))
                }
                _ => Some(Err(Error::new(ErrorKind::ShuttingDown, DRAINING))),
            };
        })?;
        next.transpose()
    }

    /// A descriptor for `epoll`, readable while a request waits. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inbox.descriptor()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.inbox.client.unlisten(self.handle);
        // Each request is refused as it is dropped.
        while self.poll().map_or_else(|it| it.kind() == ErrorKind::ShuttingDown, |it| it.is_some())
        {
        }
    }
}

/// A peer that wants to connect. Dropping it refuses the peer as if nobody had listened.
#[derive(Debug)]
pub struct Incoming {
    client: raw::Client,
    request: u32,
    peer: PeerInfo,
    answered: bool,
}

impl Incoming {
    /// Who it is, with its user and tenant if its daemon vouches for them, and its private data.
    pub fn peer(&self) -> &PeerInfo {
        &self.peer
    }

    /// Accepts it on an unconnected connection of the same client, and waits until that is
    /// established. The peer gets `private`: at most 64 bytes in MCM, 68 in SCM and UCM.
    pub fn accept(self, connection: &Connection, private: &[u8]) -> Result<PeerInfo> {
        self.start_accept(connection, private)?;
        connection.wait_connected(None)
    }

    /// The same without waiting. It ends in an event on the connection's queue.
    pub fn start_accept(mut self, connection: &Connection, private: &[u8]) -> Result<()> {
        if !connection.raw().is(&self.client) {
            return Err(Error::invalid("the connection is another client's than the listener"));
        }
        self.client.accept(self.request, connection.id(), private).map(|()| self.answered = true)
    }

    /// Says no. The peer's error carries `private`.
    pub fn reject(mut self, private: &[u8]) -> Result<()> {
        self.client.reject(self.request, true, private).map(|()| self.answered = true)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if !self.answered {
            let _ = self.client.reject(self.request, false, &[]);
        }
    }
}

#[cfg(feature = "tokio")]
impl Listener {
    /// The next request.
    pub async fn wait_async(&self) -> Result<Incoming> {
        self.inbox.until(|| self.poll()).await
    }
}

#[cfg(feature = "tokio")]
impl Incoming {
    /// As [`Self::accept`], for a connection with a queue of its own.
    pub async fn accept_async(self, connection: &Connection, private: &[u8]) -> Result<PeerInfo> {
        connection.check_own_queue()?;
        self.start_accept(connection, private)?;
        connection.connected().await
    }
}
