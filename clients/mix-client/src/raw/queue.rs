//! A queue of completions and events. It lives in the library, and any number of queue pairs and
//! listeners can report to it. The depths of those bound what it holds.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use mix_proto::model::{Completion, CompletionFlags, Event, ReceiveQueue};
use mix_proto::{Gid, QpAddr};
use nix::sys::eventfd::EventFd;

use super::wakeups::event_fd;
use crate::error::{Error, Result};

/// What comes out of a queue.
#[derive(Clone, Debug)]
pub enum Item {
    /// The end of a request.
    Completion(Completion),
    /// An event of a connection, a listener or the port.
    Event(Box<Event>),
    /// From [`Client::notify`](super::Client::notify).
    User(u64),
}

/// The sender of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Its queue pair's number.
    pub qp_number: u32,
    /// Its daemon's LID.
    pub lid: u16,
    /// Its daemon's GID.
    pub gid: Gid,
}

impl From<Source> for QpAddr {
    fn from(Source { qp_number: qpn, lid, gid }: Source) -> Self {
        Self { lid, gid, qpn }
    }
}

/// The place in a send or receive queue that is free again once an entry is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Slot {
    Send(u32),
    Receive(ReceiveQueue),
}

/// An item, with what the library knew of its object when it arrived.
#[derive(Debug)]
pub struct Entry {
    /// The item.
    pub item: Item,
    /// The context of its queue pair, connection id or listener, or for a receive that no queue pair
    /// took, of its shared receive queue.
    pub context: u64,
    /// Its queue pair's number, or 0.
    pub qp_number: u32,
    /// For a datagram that has arrived.
    pub source: Option<Source>,
    /// The safe API's own mark on the request; otherwise 0.
    pub(crate) tag: u32,
    pub(super) slot: Option<Slot>,
}

impl Entry {
    pub(super) fn new(item: Item) -> Self {
        Self { item, context: 0, qp_number: 0, source: None, tag: 0, slot: None }
    }

    fn is_solicited(&self) -> bool {
        let Item::Completion(done) = &self.item else { return true };
        !done.status.is_ok() || done.flags.contains(CompletionFlags::SOLICITED)
    }
}

/// Which new entries a queue's notifier is called for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    /// The next solicited receive, failure or event, once.
    Solicited,
    /// The next entry, once.
    Next,
    /// Every entry. One may be up to 1 ms late when the program has just stopped polling.
    Always,
}

/// Called for the entries that a queue is armed for, under the queue's lock and on any thread. It
/// must not call the client.
pub type Notifier = Box<dyn Fn(&Entry) + Send + Sync>;

/// A clone of this is held for as long as somebody may be asleep, outside the library, for a queue.
pub(super) type Demand = Arc<()>;

/// A descriptor that is readable while the queue holds something.
struct Descriptor {
    fd: EventFd,
    raised: bool,
    /// Whether the next entry must write to it in any case.
    fresh_edge: bool,
    _demand: Demand,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: VecDeque<Entry>,
    /// How many things report to it.
    pub users: u32,
    descriptor: Option<Descriptor>,
    notifier: Option<Notifier>,
    armed: Option<(Arm, Option<Demand>)>,
    /// The daemon is gone, so the descriptor stays readable.
    closed: bool,
}

impl Queue {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        // First, so that it is built in place.
        let entry = self.entries.push_back_mut(entry);
        if let (Some((arm, _)), Some(notifier)) = (&self.armed, &self.notifier)
            && (*arm != Arm::Solicited || entry.is_solicited())
        {
            notifier(entry);
            self.armed.take_if(|(arm, _)| *arm != Arm::Always);
        }
        self.raise();
    }

    /// Moves up to `max` entries out.
    #[inline]
    pub fn take(&mut self, max: usize, mut into: impl FnMut(Entry)) {
        if !self.entries.is_empty() {
            std::iter::from_fn(|| self.entries.pop_front()).take(max).for_each(&mut into);
            self.lower_if_empty();
        }
    }

    /// Drops the completions of a queue pair, and returns the slots that they held.
    pub fn discard(&mut self, qp: u32) -> Vec<Slot> {
        let mut slots = Vec::new();
        self.entries.retain(|entry| {
            let discarded = matches!(&entry.item, Item::Completion(done) if done.qp == qp);
            slots.extend(entry.slot.filter(|_| discarded));
            !discarded
        });
        self.lower_if_empty();
        slots
    }

    /// Returns the old one, to be dropped without the lock.
    pub fn set_notifier(&mut self, notifier: Option<Notifier>) -> Option<Notifier> {
        self.armed.take_if(|_| notifier.is_none());
        std::mem::replace(&mut self.notifier, notifier)
    }

    /// As in verbs, a narrower request does not replace a wider one.
    pub fn arm(&mut self, arm: Arm, demand: &Demand) -> Result<()> {
        if self.notifier.is_none() {
            return Err(Error::invalid("the queue has no notifier to arm"));
        }
        if self.armed.as_ref().is_none_or(|(before, _)| *before < arm) {
            self.armed = Some((arm, (arm != Arm::Always).then(|| demand.clone())));
        }
        Ok(())
    }

    pub fn descriptor(&mut self, demand: &Demand) -> Result<RawFd> {
        let descriptor = match self.descriptor.take() {
            Some(descriptor) => descriptor,
            None => {
                let _demand = demand.clone();
                Descriptor { fd: event_fd()?, raised: false, fresh_edge: false, _demand }
            }
        };
        let fd = self.descriptor.insert(descriptor).fd.as_raw_fd();
        if self.closed || !self.entries.is_empty() {
            self.raise();
        }
        Ok(fd)
    }

    /// Makes the next entry write to the descriptor even if that is readable already.
    pub fn want_edge(&mut self) {
        if let Some(descriptor) = &mut self.descriptor {
            descriptor.fresh_edge = true;
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.raise();
    }

    #[inline]
    fn raise(&mut self) {
        if let Some(Descriptor { fd, raised, fresh_edge, .. }) = &mut self.descriptor
            && (!std::mem::replace(raised, true) | std::mem::take(fresh_edge))
        {
            let _ = fd.write(1);
        }
    }

    #[inline]
    fn lower_if_empty(&mut self) {
        if let Some(Descriptor { fd, raised, .. }) = &mut self.descriptor
            && self.entries.is_empty()
            && !self.closed
            && std::mem::take(raised)
        {
            let _ = fd.read();
        }
    }
}
