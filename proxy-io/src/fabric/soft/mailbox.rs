//! How other threads reach a worker: with new streams, and with news of its loopback pipes.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use crossbeam::queue::{ArrayQueue, SegQueue};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::RwLock;

use super::NUMBER_BITS;
use super::wire::Wire;

/// Rings that wait without allocating. Each pipe has at most one waiting.
const BELLS: usize = 4096;

/// A stream that has said which queue pairs it joins.
pub(crate) struct Offer {
    pub wire: Wire,
    /// The number of the queue pair that dialled.
    pub from: u32,
    /// The number of ours.
    pub to: u32,
}

pub(crate) struct Mailbox {
    offers: SegQueue<Offer>,
    bells: ArrayQueue<u32>,
    more_bells: SegQueue<u32>,
    resting: AtomicBool,
    waker: EventFd,
}

impl Mailbox {
    pub(super) fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        // Each write is a new edge, so the counter is never read.
        registry.register(&mut SourceFd(&waker.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self {
            offers: SegQueue::new(),
            bells: ArrayQueue::new(BELLS),
            more_bells: SegQueue::new(),
            resting: AtomicBool::new(false),
            waker,
        })
    }

    pub fn offer(&self, offer: Offer) {
        self.offers.push(offer);
        self.wake();
    }

    /// Has the worker look at the queue pair in `slot`.
    pub fn ring(&self, slot: u32) {
        if self.bells.push(slot).is_err() {
            self.more_bells.push(slot);
        }
        self.wake();
    }

    fn wake(&self) {
        // With the fence in `rest`: either the worker sees the mail, or we see it resting.
        fence(Ordering::SeqCst);
        if self.resting.load(Ordering::Relaxed) && self.resting.swap(false, Ordering::Relaxed) {
            // It fails only when the counter is full, after 2^64 wake-ups.
            let _ = self.waker.write(1);
        }
    }

    /// Asks to be woken, and says whether the box is still empty.
    pub(super) fn rest(&self) -> bool {
        self.resting.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.is_empty()
    }

    /// The worker is awake, and will look by itself.
    pub(super) fn stir(&self) {
        if self.resting.load(Ordering::Relaxed) {
            self.resting.store(false, Ordering::Relaxed);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bells.is_empty() && self.offers.is_empty() && self.more_bells.is_empty()
    }

    pub(super) fn next_offer(&self) -> Option<Offer> {
        self.offers.pop()
    }

    pub(super) fn next_bell(&self) -> Option<usize> {
        self.bells.pop().or_else(|| self.more_bells.pop()).map(|slot| slot as usize)
    }
}

/// The mailboxes of a daemon's workers. Used only to set connections up.
#[derive(Clone, Default)]
pub(crate) struct Directory(Arc<RwLock<Vec<Option<Arc<Mailbox>>>>>);

impl Directory {
    pub(super) fn insert(&self, worker: u16, mailbox: Arc<Mailbox>) {
        let (mut all, worker) = (self.0.write(), usize::from(worker));
        if all.len() <= worker {
            all.resize(worker + 1, None);
        }
        all[worker] = Some(mailbox);
    }

    /// The mailbox of the worker that a queue pair's number names.
    pub fn owner_of(&self, number: u32) -> Option<Arc<Mailbox>> {
        self.0.read().get((number >> NUMBER_BITS) as usize)?.clone()
    }
}
