//! The receives that are posted, on an endpoint or an SRQ.
//!
//! DAT lets a program resize an idle queue, which the daemon cannot, and flushes the receives that
//! name a freed LMR. So each receive is remembered, and can be posted again on a new queue.

use mix_proto::model::Segments;
use slab::Slab;

use crate::abi::Handle;

pub struct Posted {
    /// An endpoint or an SRQ.
    pub owner: Handle,
    pub cookie: u64,
    pub segments: Segments,
}

impl Posted {
    pub fn names(&self, region: u32) -> bool {
        self.segments.iter().any(|segment| segment.region == region)
    }
}

/// By the id that they were posted with, each with its place in the order of posting.
#[derive(Default)]
pub struct Receives {
    posted: Slab<(u64, Posted)>,
    ever: u64,
}

impl Receives {
    pub fn insert(&mut self, posted: Posted) -> u64 {
        self.ever += 1;
        self.posted.insert((self.ever, posted)) as u64
    }

    pub fn remove(&mut self, id: u64) -> Option<Posted> {
        self.posted.try_remove(id as usize).map(|(_, posted)| posted)
    }

    /// Takes out those of `owner`, oldest first.
    pub fn remove_all(&mut self, owner: Handle) -> Vec<Posted> {
        let owned = self.posted.iter().filter(|(_, (_, posted))| posted.owner == owner);
        let mut ids: Vec<_> = owned.map(|(id, (order, _))| (*order, id)).collect();
        ids.sort_unstable();
        ids.into_iter().map(|(_, id)| self.posted.remove(id).1).collect()
    }

    /// The endpoints and SRQs with a receive that names `region`.
    pub fn owners_naming(&self, region: u32) -> Vec<Handle> {
        let naming = self.posted.iter().filter(|(_, (_, posted))| posted.names(region));
        let mut owners: Vec<Handle> = naming.map(|(_, (_, posted))| posted.owner).collect();
        owners.sort_unstable();
        owners.dedup();
        owners
    }
}
