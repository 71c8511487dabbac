//! The thread that sorts notices while the program makes no call, so that descriptors become
//! readable, notifiers run and datagrams land.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mix_shm::{preempt_when_woken, spawn_helper};
use parking_lot::Mutex;

use super::queue::Demand;
use super::session::{NAP, Session};
use super::wakeups::Topics;
use crate::error::{Error, Result};

/// A program that still polls this long after it last armed a queue is not about to sleep on that.
/// UCX keeps one armed for ever.
const STALE: Duration = Duration::from_millis(10);

/// What the program has done since the thread last looked.
#[derive(Default)]
struct Activity {
    polled: AtomicBool,
    armed: AtomicBool,
}

#[derive(Default)]
pub(super) struct EventThread {
    /// Held by each queue with a descriptor, and by each that is armed for one entry.
    pub descriptors: Demand,
    pub armed: Demand,
    activity: Arc<Activity>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl EventThread {
    /// Starts it, if it does not run yet. It ends with the session.
    pub fn start(&self, session: &Arc<Session>) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let (session, activity) = (session.clone(), self.activity.clone());
            let (descriptors, armed) =
                (Arc::downgrade(&self.descriptors), Arc::downgrade(&self.armed));
            let mut sleepers = Sleepers { activity, descriptors, armed, armed_at: Instant::now() };
            let run = move || run(&session, &mut sleepers);
            let started = spawn_helper("mpxy-events", run);
            *thread = Some(started.map_err(|error| Error::resources("start a thread", error))?);
        }
        Ok(())
    }

    #[inline]
    pub fn note_poll(&self) {
        // Threads that poll side by side must not take the cache line from each other.
        if !self.activity.polled.load(Relaxed) {
            self.activity.polled.store(true, Relaxed);
        }
    }

    pub fn note_arming(&self) {
        self.activity.armed.store(true, Relaxed);
    }

    pub fn take_handle(&mut self) -> Option<JoinHandle<()>> {
        self.thread.get_mut().take()
    }
}

/// The thread's view of who may be asleep, outside the library, for a queue.
struct Sleepers {
    activity: Arc<Activity>,
    descriptors: Weak<()>,
    armed: Weak<()>,
    armed_at: Instant,
}

impl Sleepers {
    fn are_likely(&mut self, now: Instant) -> bool {
        if self.activity.armed.swap(false, Relaxed) {
            self.armed_at = now;
        }
        // One reference to each is the `EventThread`'s own.
        self.descriptors.strong_count() > 1
            || (self.armed.strong_count() > 1 && now < self.armed_at + STALE)
    }

    fn allow_nap(&mut self, now: Instant) -> bool {
        !self.are_likely(now) && self.activity.polled.swap(false, Relaxed)
    }
}

/// It naps while the program polls. Asleep on the doorbell, it would be woken for every completion,
/// and take a core from the program each time.
fn run(session: &Session, sleepers: &mut Sleepers) {
    preempt_when_woken();
    while session.alive().is_ok() {
        let may_nap = || sleepers.allow_nap(Instant::now()).then_some(());
        if session.block(Topics::NONE, None, (Instant::now(), None), may_nap).is_err() {
            return;
        }
        let ticket = session.wakeups.ticket(Topics::DEMAND);
        // Pairs with the ticket: either we see a new demand, or its maker sees us.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if !sleepers.are_likely(Instant::now()) {
            session.wakeups.sleep(ticket, Some(Instant::now() + NAP));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_naps_only_while_the_program_polls_and_has_not_armed_lately() {
        let (thread, now) = (EventThread::default(), Instant::now());
        let (descriptors, armed) =
            (Arc::downgrade(&thread.descriptors), Arc::downgrade(&thread.armed));
        let mut sleepers =
            Sleepers { activity: thread.activity.clone(), descriptors, armed, armed_at: now };
        let _queue = thread.armed.clone();
        thread.note_poll();
        assert!(!sleepers.allow_nap(now + STALE / 2));
        assert!(sleepers.allow_nap(now + STALE));
        assert!(!sleepers.allow_nap(now + STALE), "it has stopped polling");

        thread.note_poll();
        thread.note_arming();
        assert!(!sleepers.allow_nap(now + STALE * 2));
        let _descriptor = thread.descriptors.clone();
        assert!(!sleepers.allow_nap(now + STALE * 9));
    }
}
