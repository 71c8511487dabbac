//! The client and its protection domains.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::Storage;
use crate::{ErrorKind, Landing, OpenOptions, Opened, Queue, Result, raw};

/// An attachment to the daemon. Threads can share one, or each open their own and share no lock.
#[derive(Clone, Debug)]
pub struct Client(pub(super) raw::Client);

impl Client {
    /// Attaches to the daemon at `MPXYD_SOCKET`, the user's own, or the system's.
    pub fn open() -> Result<Self> {
        Self::open_with(&OpenOptions::default())
    }

    /// Attaches with a choice of socket, device and name.
    pub fn open_with(options: &OpenOptions) -> Result<Self> {
        raw::Client::open(options).map(Self)
    }

    /// The daemon's address, port and limits, as they were when the client was opened.
    pub fn info(&self) -> &Opened {
        self.0.info()
    }

    /// The same as they are now.
    pub fn query(&self) -> Result<Opened> {
        self.0.query()
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        self.0.socket()
    }

    /// Creates a protection domain.
    pub fn domain(&self, landing: Landing) -> Result<Domain> {
        let handle = self.0.create_domain(landing)?;
        Ok(Domain(Arc::new(Inner { client: self.clone(), handle, orphans: Mutex::default() })))
    }

    /// Creates a queue that several connections can share.
    pub fn queue(&self) -> Result<Queue> {
        Queue::new(&self.0)
    }
}

/// A protection domain: its connections, and their peers, can use its memory and no other.
#[derive(Clone, Debug)]
pub struct Domain(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    client: Client,
    handle: u32,
    /// Regions that were dropped while requests named them.
    orphans: Mutex<Vec<(u32, Storage)>>,
}

impl Inner {
    /// Whether the region is gone, so that its memory can be freed.
    fn deregister(&self, region: u32) -> bool {
        self.client
            .0
            .deregister(region)
            .map_or_else(|error| error.kind() == ErrorKind::Forked, |()| true)
    }

    fn reap(&self) {
        // In a forked child, another thread may have held the lock.
        if let Some(mut orphans) = self.orphans.try_lock() {
            orphans.retain(|(region, _)| !self.deregister(*region));
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.reap();
        // What is still in use, by another domain's connection, is never freed.
        self.orphans.get_mut().drain(..).for_each(std::mem::forget);
        let _ = self.client.0.destroy_domain(self.handle);
    }
}

impl Domain {
    /// Its client.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    #[inline]
    pub(super) fn raw(&self) -> &raw::Client {
        &self.0.client.0
    }

    pub(super) fn handle(&self) -> u32 {
        self.0.handle
    }

    /// Deregisters a region and frees its memory, now or as soon as no request names it.
    pub(super) fn retire(&self, region: u32, storage: Storage) {
        if !self.0.deregister(region) {
            self.0.orphans.lock().push((region, storage));
        }
    }

    /// Retries those that had to wait.
    pub(super) fn reap(&self) {
        self.0.reap();
    }
}
