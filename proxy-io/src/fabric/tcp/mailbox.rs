//! How a new stream reaches the worker whose queue pair it names.

use std::sync::Arc;

use crossbeam::queue::SegQueue;
use parking_lot::RwLock;
use soft_proto::{Offer, worker_of};

use super::doorbell::Doorbell;
use super::stream::AnyStream;

pub struct Mailbox {
    pub doorbell: Arc<Doorbell>,
    offers: SegQueue<Offer<AnyStream>>,
}

impl Mailbox {
    pub fn new(doorbell: Doorbell) -> Self {
        Self { doorbell: Arc::new(doorbell), offers: SegQueue::new() }
    }

    pub fn offer(&self, offer: Offer<AnyStream>) {
        self.offers.push(offer);
        self.doorbell.wake();
    }

    #[inline]
    pub fn next_offer(&self) -> Option<Offer<AnyStream>> {
        if self.offers.is_empty() { None } else { self.offers.pop() }
    }

    /// Asks to be woken, and says whether there is still nothing to find.
    pub fn rest(&self) -> bool {
        self.doorbell.rest() && self.offers.is_empty()
    }
}

/// The mailboxes of a daemon's workers. Used only to set connections up.
#[derive(Clone, Default)]
pub struct Directory(Arc<RwLock<Vec<Option<Arc<Mailbox>>>>>);

impl Directory {
    pub fn insert(&self, worker: u16, mailbox: Arc<Mailbox>) {
        let (mut all, worker) = (self.0.write(), usize::from(worker));
        if all.len() <= worker {
            all.resize(worker + 1, None);
        }
        all[worker] = Some(mailbox);
    }

    /// The mailbox of the worker that a queue pair's number names.
    pub fn owner_of(&self, number: u32) -> Option<Arc<Mailbox>> {
        self.0.read().get(usize::from(worker_of(number)))?.clone()
    }
}
