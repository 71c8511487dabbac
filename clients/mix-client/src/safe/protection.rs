//! What everything in a protection domain keeps alive.

use std::sync::Arc;

use mix_shm::Mapping;
use parking_lot::Mutex;

use crate::error::{ErrorKind, Result};
use crate::options::Landing;
use crate::raw;

/// What owns a region's bytes.
#[derive(Debug)]
pub(super) enum Storage {
    Mapped(Arc<Mapping>),
    Heap { _bytes: Vec<u8> },
}

/// A raw domain, destroyed on drop.
#[derive(Debug)]
pub(super) struct Protection {
    pub(super) client: raw::Client,
    pub(super) handle: u32,
    /// Regions that were dropped while requests named them.
    orphans: Mutex<Vec<(u32, Storage)>>,
}

impl Protection {
    pub(super) fn new(client: &raw::Client, landing: Landing) -> Result<Arc<Self>> {
        let handle = client.create_domain(landing)?;
        Ok(Arc::new(Self { client: client.clone(), handle, orphans: Mutex::default() }))
    }

    /// Whether the region is gone, so that its memory can be freed.
    fn deregister(&self, region: u32) -> bool {
        self.client.deregister(region).err().is_none_or(|error| error.kind() == ErrorKind::Forked)
    }

    /// Deregisters a region and frees its memory, now or as soon as no request names it.
    pub(super) fn retire(&self, region: u32, storage: Storage) {
        if !self.deregister(region) {
            self.orphans.lock().push((region, storage));
        }
    }

    /// Retries those that had to wait.
    pub(super) fn reap(&self) {
        // In a forked child, another thread may have held the lock.
        if let Some(mut orphans) = self.orphans.try_lock() {
            orphans.retain(|(region, _)| !self.deregister(*region));
        }
    }
}

impl Drop for Protection {
    fn drop(&mut self) {
        // Only another domain's connection can still name one, and that request fails anyway.
        for (region, storage) in self.orphans.get_mut().drain(..) {
            if self.client.revoke(region).is_err() {
                std::mem::forget(storage);
            }
        }
        let _ = self.client.destroy_domain(self.handle);
    }
}
