//! The thread that sorts notices while the program makes no call, so that descriptors become
//! readable, notifiers run and datagrams land.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mix_shm::{preempt_when_woken, spawn_helper};
use parking_lot::Mutex;

use super::queue::Demand;
use super::session::Session;
use super::wakeups::Topics;
use crate::error::{Error, Result};

/// How often it looks in while the program polls. Asleep on the doorbell, it would be woken for
/// every completion, and take a core from the program each time.
const NAP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct EventThread {
    pub demand: Demand,
    /// Whether the program has taken from a queue since the thread last looked.
    polled: Arc<AtomicBool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl EventThread {
    /// Starts it, if it does not run yet. It ends with the session.
    pub fn start(&self, session: &Arc<Session>) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let (session, polled, demand) =
                (session.clone(), self.polled.clone(), Arc::downgrade(&self.demand));
            // One reference is our own.
            let run = move || run(&session, &polled, || demand.strong_count() > 1);
            let started = spawn_helper("mpxy-events", run);
            *thread = Some(started.map_err(|error| Error::resources("start a thread", error))?);
        }
        Ok(())
    }

    #[inline]
    pub fn note_poll(&self) {
        // Threads that poll side by side must not take the cache line from each other.
        if !self.polled.load(Relaxed) {
            self.polled.store(true, Relaxed);
        }
    }

    pub fn take_handle(&mut self) -> Option<JoinHandle<()>> {
        self.thread.get_mut().take()
    }
}

fn run(session: &Session, polled: &AtomicBool, in_demand: impl Fn() -> bool) {
    preempt_when_woken();
    let may_nap = || (!in_demand() && polled.swap(false, Relaxed)).then_some(());
    while session.alive().is_ok() && session.block(Topics::NONE, false, None, may_nap).is_ok() {
        let ticket = session.wakeups.ticket(Topics::DEMAND);
        // Pairs with the ticket: either we see a new demand, or its maker sees us.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if !in_demand() {
            session.wakeups.sleep(ticket, Some(Instant::now() + NAP));
        }
    }
}
