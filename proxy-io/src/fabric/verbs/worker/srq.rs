//! A shared receive queue, and the receives in it.

use std::io;
use std::sync::Arc;

use proxy_core::fabric::Sge;
use slab::Slab;

use super::ids::{Key, Source};
use super::regions::{PostedReceive, RegionTable};
use crate::fabric::verbs::sys::{Domain, SharedQueue, gone};

/// A shared receive queue.
pub struct Srq {
    /// `None` once its device has gone.
    pub queue: Option<Arc<SharedQueue>>,
    pub key: Key,
    pub depth: u32,
    /// The opening of the device that it was made on.
    pub serial: u64,
    /// They complete in any order, so a request's number is its place here.
    posted: Slab<PostedReceive>,
}

impl Srq {
    /// Creates one.
    pub fn new(domain: &Arc<Domain>, key: Key, depth: u32, serial: u64) -> io::Result<Self> {
        let queue = Some(SharedQueue::new(domain, depth)?);
        Ok(Self { queue, key, depth, serial, posted: Slab::new() })
    }

    /// Posts a receive.
    pub fn post(&mut self, id: u64, sges: &[Sge], regions: &mut RegionTable) -> io::Result<()> {
        let (queue, list) = self.queue.as_ref().zip(regions.translate(sges)).ok_or_else(gone)?;
        let request = self.key.request_id(Source::Shared, self.posted.vacant_key() as u32);
        queue
            .post(request, &list)
            .map_err(|error| io::Error::other(format!("the adapter refused a receive: {error}")))?;
        self.posted.insert(regions.hold(id, sges));
        Ok(())
    }

    /// Takes the receive that a completion names.
    pub fn take(&mut self, number: u32) -> Option<PostedReceive> {
        self.posted.try_remove(number as usize)
    }

    /// Destroys the adapter's queue, which no queue pair uses any more.
    pub fn close(&mut self, regions: &mut RegionTable) {
        self.queue = None;
        for receive in self.posted.drain() {
            regions.release(receive);
        }
    }
}
