//! A client's link, with the count of what has passed through it.

use mix_proto::model::{Completion, Opcode, Status};
use tracing::Level;

use crate::budget::{Receipt, Resource};
use crate::link::Link;
use crate::settings::Identity;
use crate::status::Counters;

pub struct Channel<L: ?Sized> {
    /// The client's number, for the log.
    client: u64,
    pub link: Box<L>,
    pub counters: Counters,
    /// Work requests and receives that have not ended.
    pub outstanding: u32,
    /// For the link's backlog.
    backlog: Receipt,
    /// That has outgrown the budget. No notice may be dropped, so the client is held back until it
    /// has read enough.
    overdrawn: bool,
}

impl<L: Link + ?Sized> Channel<L> {
    pub fn new(identity: &Identity, link: Box<L>) -> Self {
        let (counters, outstanding, overdrawn) = Default::default();
        let backlog = identity.budget.nothing(Resource::Memory);
        Self { client: identity.id, link, counters, outstanding, backlog, overdrawn }
    }

    /// Publishes what was queued, and pays for what has to wait. Returns whether there was anything.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let published = self.link.flush();
        self.check_backlog();
        published
    }

    /// As [`Link::rest`], which may publish too.
    pub fn rest(&mut self) -> bool {
        let quiet = self.link.rest();
        self.check_backlog();
        quiet
    }

    #[inline]
    fn check_backlog(&mut self) {
        let waiting = self.link.backlog();
        if waiting > 0 || self.backlog.amount() > 0 {
            self.charge_backlog(waiting);
        }
    }

    #[cold]
    fn charge_backlog(&mut self, waiting: usize) {
        // A backlog's buffer doubles as it grows.
        let bytes = if waiting == 0 { 0 } else { waiting.next_power_of_two() as u64 };
        if bytes < self.backlog.amount() {
            self.backlog.shrink_to(bytes);
            self.overdrawn = false;
        } else if bytes > self.backlog.amount() {
            self.overdrawn = !self.backlog.overdraw(bytes - self.backlog.amount());
        }
    }

    /// Whether the client is so far behind in reading that it should cause no more notices.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.overdrawn || self.link.congested()
    }

    /// Ends a work request or a receive. An unsignalled success is only counted.
    #[inline(always)]
    pub fn complete(&mut self, completion: &Completion, signaled: bool) {
        self.count(completion);
        if signaled || !completion.status.is_ok() {
            self.link.complete(completion);
        }
    }

    /// Ends a receive whose bytes the client itself stores at `window`.
    #[inline]
    pub fn deliver(&mut self, completion: &Completion, window: u64, from: (&L::Memory, u64)) {
        self.count(completion);
        self.link.deliver(completion, window, from);
    }

    #[inline(always)]
    fn count(&mut self, completion: &Completion) {
        let receive = matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveImm);
        match completion.status {
            Status::SUCCESS if receive => self.counters.receives += 1,
            Status::SUCCESS => self.counters.requests += 1,
            Status::FLUSHED => self.counters.flushed_requests += 1,
            _ => self.counters.failed_requests += 1,
        }
        let logged = match receive {
            true => tracing::enabled!(target: "recv", Level::DEBUG),
            false => tracing::enabled!(target: "data", Level::DEBUG),
        };
        if logged {
            self.log(*completion, receive);
        }
        self.outstanding -= 1;
    }

    #[cold]
    fn log(&self, completion: Completion, receive: bool) {
        if receive {
            tracing::debug!(target: "recv", "client {}: {completion:?}", self.client);
        } else {
            tracing::debug!(target: "data", "client {}: {completion:?}", self.client);
        }
    }
}
