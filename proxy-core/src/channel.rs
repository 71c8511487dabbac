//! A client's link, with the count of what has passed through it.

use mix_proto::model::{Completion, Opcode, Status};

use crate::link::Link;
use crate::status::Counters;

pub struct Channel<L: ?Sized> {
    /// The client's number, for the log.
    client: u64,
    pub link: Box<L>,
    pub counters: Counters,
    /// Work requests and receives that have not ended.
    pub outstanding: u32,
}

impl<L: Link + ?Sized> Channel<L> {
    pub fn new(client: u64, link: Box<L>) -> Self {
        Self { client, link, counters: Counters::default(), outstanding: 0 }
    }

    /// Ends a work request or a receive. An unsignalled success is only counted.
    #[inline]
    pub fn complete(&mut self, completion: &Completion, signaled: bool) {
        self.count(completion);
        if signaled || !completion.status.is_ok() {
            self.link.complete(completion);
        }
    }

    /// Ends a receive whose bytes the client itself stores at `window`.
    #[inline]
    pub fn deliver(&mut self, completion: &Completion, window: u64, bytes: &[u8]) {
        self.count(completion);
        self.link.deliver(completion, window, bytes);
    }

    #[inline]
    fn count(&mut self, completion: &Completion) {
        let receive = matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveImm);
        match completion.status {
            Status::SUCCESS if receive => self.counters.receives += 1,
            Status::SUCCESS => self.counters.requests += 1,
            Status::FLUSHED => self.counters.flushed_requests += 1,
            _ => self.counters.failed_requests += 1,
        }
        if receive {
            tracing::debug!(target: "recv", "client {}: {completion:?}", self.client);
        } else {
            tracing::debug!(target: "data", "client {}: {completion:?}", self.client);
        }
        self.outstanding -= 1;
    }
}
