//! A client's queues, as its program uses them: their handles, taking entries, and waiting for
//! those in a call, on a descriptor or through a notifier.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::event_thread::EventThread;
use super::queue::{Arm, Entry, Item, Notifier, Queue};
use super::session::Session;
use super::wakeups::Topics;
use crate::error::{Error, ErrorKind, Result, timed_out};

/// The most items in a queue that still takes [`Queues::notify`].
const NOTIFY_LIMIT: usize = 1 << 20;
/// Entries that leave a queue under one hold of its lock.
const TAKEN_AT_ONCE: usize = 16;

pub(super) struct Queues {
    session: Arc<Session>,
    /// Told of every poll and arming, by which it decides whether to sleep on the doorbell.
    events: EventThread,
    /// The daemon knows nothing of queues, so their handles are ours. None is used twice.
    last_handle: AtomicU32,
}

impl Queues {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, events: EventThread::default(), last_handle: AtomicU32::new(0) }
    }

    pub fn create(&self) -> Result<u32> {
        let objects = self.session.objects()?;
        let last = self.last_handle.try_update(Relaxed, Relaxed, |last| last.checked_add(1));
        let used_up = |_| Error::new(ErrorKind::Limit, "this client has used up its queues");
        let handle = last.map_err(used_up)? + 1;
        objects.queues.insert(handle, Queue::default());
        // Afterwards, so that the end of the session cannot miss a queue that is handed out.
        self.session.alive().inspect_err(|_| drop(objects.queues.remove(handle)))?;
        Ok(handle)
    }

    pub fn destroy(&self, handle: u32) -> Result<()> {
        let objects = self.session.objects()?;
        let Some(mut queue) = objects.queues.remove_if(handle, |queue| queue.users == 0) else {
            let why =
                "a queue pair, a shared receive queue or a listener still reports to the queue";
            return objects.queue(handle).and(Err(Error::new(ErrorKind::Busy, why)));
        };
        let mut entries = Vec::new();
        queue.take(usize::MAX, |entry| entries.push(entry));
        objects.free_slots(entries.iter().filter_map(|entry| entry.slot));
        self.session.wakeups.wake(Topics::queue(handle));
        Ok(())
    }

    /// Waits for an entry, and gives `sink` up to `max` with no lock held. Fails once nothing more
    /// can come from the queue pair `only`.
    #[inline]
    pub fn take(
        &self,
        queue: u32,
        max: usize,
        timeout: Option<Duration>,
        only: Option<u32>,
        mut sink: impl FnMut(Entry),
    ) -> Result<usize> {
        let objects = self.session.objects()?;
        self.events.note_poll();
        let mut entries = ArrayVec::<Entry, TAKEN_AT_ONCE>::new();
        let fill = |entries: &mut ArrayVec<_, TAKEN_AT_ONCE>, max: usize| {
            let max = max.min(TAKEN_AT_ONCE);
            objects.queue(queue).map(|mut queue| queue.take(max, |entry| entries.push(entry)))
        };
        let ready = || {
            let mut settled = None;
            loop {
                match fill(&mut entries, max) {
                    Ok(()) if entries.is_empty() && max > 0 => {}
                    filled => return Some(filled),
                }
                if settled.is_some() {
                    return settled.map(Err);
                }
                // Its last completions may have been queued since, so that takes another look.
                settled = Some(objects.qps.read(only?)?.settled()?);
            }
        };
        let topics = Topics::queue(queue) | only.map_or(Topics::NONE, |_| Topics::CONNECTIONS);
        let Some(()) = self.session.wait_until(topics, timeout, ready)?.transpose()? else {
            mix_shm::poll_missed();
            return Ok(0);
        };
        mix_shm::poll_succeeded();
        crate::adopt::wait_for_fork();
        let mut count = 0;
        loop {
            let more = entries.is_full();
            count += entries.len();
            objects.free_slots(entries.iter().filter_map(|entry| entry.slot));
            entries.drain(..).for_each(&mut sink);
            if !more || count == max || fill(&mut entries, max - count).is_err() {
                return Ok(count);
            }
        }
    }

    pub fn wait_any(&self, queues: &[u32], count: usize, timeout: Option<Duration>) -> Result<u32> {
        let objects = self.session.objects()?;
        self.events.note_poll();
        let topics = queues.iter().fold(Topics::NONE, |all, queue| all | Topics::queue(*queue));
        let found = self.session.wait_until(topics, timeout, || {
            queues.iter().find_map(|handle| match objects.queue(*handle) {
                Ok(queue) => (queue.len() >= count).then_some(Ok(*handle)),
                Err(error) => Some(Err(error)),
            })
        })?;
        found.ok_or_else(timed_out)?
    }

    pub fn notify(&self, handle: u32, value: u64) -> Result<()> {
        let mut queue = self.session.objects()?.queue(handle)?;
        if queue.len() >= NOTIFY_LIMIT {
            return Err(Error::new(ErrorKind::QueueFull, "the queue is full: take its items"));
        }
        queue.push(Entry::new(Item::User(value)));
        drop(queue);
        self.session.wakeups.wake(Topics::queue(handle));
        Ok(())
    }

    pub fn descriptor(&self, queue: u32) -> Result<RawFd> {
        let objects = self.session.objects()?;
        self.start_event_thread()?;
        let fd = objects.queue(queue)?.descriptor(&self.events.descriptors)?;
        self.rouse_event_thread();
        Ok(fd)
    }

    pub fn set_notifier(&self, queue: u32, notifier: Option<Notifier>) -> Result<()> {
        let objects = self.session.objects()?;
        if notifier.is_some() {
            self.start_event_thread()?;
        }
        let _old = objects.queue(queue)?.set_notifier(notifier);
        Ok(())
    }

    pub fn arm(&self, queue: u32, arm: Arm) -> Result<()> {
        self.session.current_objects()?.queue(queue)?.arm(arm, &self.events.armed)?;
        self.events.note_arming();
        self.rouse_event_thread();
        Ok(())
    }

    fn rouse_event_thread(&self) {
        // Either the thread sees the new demand before it naps, or we see it napping.
        std::sync::atomic::fence(SeqCst);
        self.session.wakeups.wake_followers(Topics::DEMAND);
    }

    /// Has notices sorted from now on, even while the program makes no call.
    pub fn start_event_thread(&self) -> Result<()> {
        self.events.start(&self.session)
    }

    /// The thread to join once the session is closed, if it was started.
    pub fn take_event_thread(&mut self) -> Option<JoinHandle<()>> {
        self.events.take_handle()
    }
}
