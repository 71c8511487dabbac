//! What the queue pairs of one worker have in common.

use std::time::Instant;

use proxy_core::fabric::Event;

use crate::regions::RegionTable;
use crate::shared_queue::SharedQueues;

pub struct Context<M> {
    pub regions: RegionTable<M>,
    pub shared_queues: SharedQueues,
    /// For the core's next poll.
    pub events: Vec<Event>,
    /// As of the last tick.
    pub now: Instant,
}
