//! Queues of completions and events. They live in the library, and any number of queue pairs and
//! listeners can report to one. The depths of those bound what a queue holds.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::eventfd::EventFd;

use super::link::event_fd;
use super::state::{State, unknown};
use super::{Client, Completion, Event, QpState, ReceiveQueue};
use crate::{Error, ErrorKind, Result};

/// The most items in a queue that still takes [`Client::notify`].
const NOTIFY_LIMIT: usize = 1 << 20;

/// What comes out of a queue.
#[derive(Clone, Debug)]
pub enum Item {
    /// The end of a request.
    Completion(Completion),
    /// News of a connection, a listener or the port.
    Event(Box<Event>),
    /// From [`Client::notify`].
    User(u64),
}

/// The slot that is free again once an item is taken.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    None,
    Send(u32),
    Receive(ReceiveQueue),
}

pub(super) struct Entry {
    pub item: Item,
    /// The safe API's own mark on the request; otherwise 0.
    pub tag: u32,
    pub slot: Slot,
}

impl Entry {
    pub fn plain(item: Item) -> Self {
        Self { item, tag: 0, slot: Slot::None }
    }
}

#[derive(Default)]
pub(super) struct Queue {
    entries: VecDeque<Entry>,
    /// How many things report to it.
    users: u32,
    descriptor: Option<EventFd>,
    raised: bool,
    /// Whether the next item must write to the descriptor in any case.
    fresh_edge: bool,
}

impl Queue {
    /// Makes its descriptor readable, if it has one.
    #[inline]
    pub fn raise(&mut self) {
        if let Some(descriptor) = &self.descriptor
            && (!std::mem::replace(&mut self.raised, true) | std::mem::take(&mut self.fresh_edge))
        {
            let _ = descriptor.write(1);
        }
    }

    #[inline]
    fn lower(&mut self) {
        if let Some(descriptor) = &self.descriptor
            && std::mem::take(&mut self.raised)
        {
            let _ = descriptor.read();
        }
    }
}

impl State {
    pub(super) fn queue(&mut self, queue: u32) -> Result<&mut Queue> {
        self.queues.get_mut(&queue).ok_or_else(|| unknown("queue", queue))
    }

    /// Counts something that begins (1) or ceases (-1) to report to `queues`.
    pub(super) fn count_users(&mut self, queues: &[u32], change: i32) {
        for queue in queues {
            if let Some(queue) = self.queues.get_mut(queue) {
                queue.users = queue.users.saturating_add_signed(change);
            }
        }
    }

    #[inline]
    pub(super) fn deliver(&mut self, queue: u32, entry: Entry) {
        if let Some(queue) = self.queues.get_mut(&queue) {
            queue.entries.push_back(entry);
            queue.raise();
        }
    }

    /// Hands up to `max` items to `sink`, and frees their slots.
    #[inline]
    fn drain(&mut self, queue: u32, max: usize, sink: &mut impl FnMut(Item, u32)) -> Result<usize> {
        let queue = self.queues.get_mut(&queue).ok_or_else(|| unknown("queue", queue))?;
        let count = max.min(queue.entries.len());
        for Entry { item, tag, slot } in queue.entries.drain(..count) {
            let taken = match slot {
                Slot::None => None,
                Slot::Send(qp) => self.qps.get_mut(&qp).map(|qp| &mut qp.untaken),
                Slot::Receive(ReceiveQueue::Qp(qp)) => {
                    self.qps.get_mut(&qp).map(|qp| &mut qp.receives)
                }
                Slot::Receive(ReceiveQueue::Shared(srq)) => {
                    self.srqs.get_mut(&srq).map(|srq| &mut srq.receives)
                }
            };
            taken.into_iter().for_each(|count| *count -= 1);
            sink(item, tag);
        }
        if queue.entries.is_empty() && self.gone.is_none() {
            queue.lower();
        }
        Ok(count)
    }

    /// Why a queue pair's connection ended, if it has and no completion is still to come.
    #[inline]
    fn settled(&self, qp: u32) -> Option<Error> {
        let qp = self.qps.get(&qp)?;
        let QpState::Ended(reason) = &qp.state else { return None };
        (qp.receives == 0 && !qp.sent.iter().any(|sent| sent.signaled)).then(|| reason.clone())
    }
}

pub(crate) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "nothing arrived before the timeout")
}

impl Client {
    /// Creates a queue.
    pub fn create_queue(&self) -> Result<u32> {
        let mut state = self.link().lock()?;
        state.alive()?;
        let handle = state.last_queue.checked_add(1);
        let handle =
            handle.ok_or(Error::new(ErrorKind::Limit, "this client has used up its queues"))?;
        state.last_queue = handle;
        state.queues.insert(handle, Queue::default());
        Ok(handle)
    }

    /// Destroys a queue and its items. Busy while something reports to it. Its waiters get `Invalid`.
    pub fn destroy_queue(&self, queue: u32) -> Result<()> {
        let mut state = self.link().lock()?;
        if state.queue(queue)?.users > 0 {
            let why =
                "a queue pair, a shared receive queue or a listener still reports to the queue";
            return Err(Error::new(ErrorKind::Busy, why));
        }
        state.drain(queue, usize::MAX, &mut |_, _| {})?;
        state.queues.remove(&queue);
        self.link().wake_all(&state);
        Ok(())
    }

    /// Says where [`Event::Port`] and [`Event::Closing`] go; at first, nowhere.
    pub fn set_news_queue(&self, queue: Option<u32>) -> Result<()> {
        let mut state = self.link().lock()?;
        queue.map(|queue| state.queue(queue)).transpose()?;
        state.news_queue = queue;
        Ok(())
    }

    /// The next item, if there is one. Once the daemon is gone come the flushes, an event that ends
    /// each connection, and then `DaemonGone`; so it is with every way to take items.
    #[inline]
    pub fn poll(&self, queue: u32) -> Result<Option<Item>> {
        self.next(queue, Some(Duration::ZERO))
    }

    /// The next item, or `TimedOut`.
    pub fn wait(&self, queue: u32, timeout: Option<Duration>) -> Result<Item> {
        self.next(queue, timeout)?.ok_or_else(timed_out)
    }

    #[inline]
    fn next(&self, queue: u32, timeout: Option<Duration>) -> Result<Option<Item>> {
        let mut next = None;
        self.take_tagged(queue, 1, timeout, None, |item, _| next = Some(item))?;
        Ok(next)
    }

    /// Appends up to `max` items, waiting for the first. `Ok(0)` on timeout; a zero timeout polls.
    pub fn take(
        &self,
        queue: u32,
        into: &mut Vec<Item>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.take_tagged(queue, max, timeout, None, |item, _| into.push(item))
    }

    /// The same, for a `sink` that runs under the lock. It fails once nothing more can come from
    /// the queue pair `only`.
    #[inline]
    pub(crate) fn take_tagged(
        &self,
        queue: u32,
        max: usize,
        timeout: Option<Duration>,
        only: Option<u32>,
        mut sink: impl FnMut(Item, u32),
    ) -> Result<usize> {
        let taken =
            self.link().wait_until(timeout, |state| match state.drain(queue, max, &mut sink) {
                Ok(0) if max > 0 => only.and_then(|qp| state.settled(qp)).map(Err),
                taken => Some(taken),
            })?;
        taken.unwrap_or(Ok(0))
    }

    /// Takes nothing. Waits until one of `queues` holds `count` items and returns it, or `TimedOut`.
    pub fn wait_any(&self, queues: &[u32], count: usize, timeout: Option<Duration>) -> Result<u32> {
        let found = self.link().wait_until(timeout, |state| {
            queues.iter().find_map(|handle| match state.queue(*handle) {
                Ok(queue) => (queue.entries.len() >= count).then_some(Ok(*handle)),
                Err(error) => Some(Err(error)),
            })
        })?;
        found.ok_or_else(timed_out)?
    }

    /// How many items a queue holds.
    pub fn queue_len(&self, queue: u32) -> Result<usize> {
        let mut state = self.link().lock()?;
        self.link().pump(&mut state);
        Ok(state.queue(queue)?.entries.len())
    }

    /// Appends [`Item::User`], which wakes the queue's waiters.
    pub fn notify(&self, queue: u32, value: u64) -> Result<()> {
        let mut state = self.link().lock()?;
        if state.queue(queue)?.entries.len() >= NOTIFY_LIMIT {
            return Err(Error::new(ErrorKind::QueueFull, "the queue is full: take its items"));
        }
        state.deliver(queue, Entry::plain(Item::User(value)));
        self.link().wake_all(&state);
        Ok(())
    }

    /// Makes the next item write to the descriptor even if that is readable already.
    #[cfg(feature = "tokio")]
    pub(crate) fn rearm(&self, queue: u32) {
        if let Ok(mut state) = self.link().lock()
            && let Ok(queue) = state.queue(queue)
        {
            queue.fresh_edge = true;
        }
    }

    /// A descriptor for `epoll`, readable while the queue holds something or the daemon is gone.
    /// Do not read or close it: it lasts as long as the queue. The first one starts a thread.
    pub fn descriptor(&self, queue: u32) -> Result<RawFd> {
        self.link().check_process()?;
        self.owner.start_watcher()?;
        let mut state = self.link().lock()?;
        let gone = state.gone.is_some();
        let queue = state.queue(queue)?;
        let descriptor = queue.descriptor.take().map_or_else(event_fd, Ok)?;
        let fd = queue.descriptor.insert(descriptor).as_raw_fd();
        if gone || !queue.entries.is_empty() {
            queue.raise();
        }
        Ok(fd)
    }
}
