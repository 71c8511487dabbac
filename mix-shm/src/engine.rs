//! The client's copy engine, which plays the part of a DMA engine for ordinary memory.
//!
//! A helper thread does the daemon's copy jobs, so that data moves while the program makes no call.
//! A thread that polls or waits anyway does them instead: while there is one, the helper asks for
//! no wake-ups and only looks in now and then. A program may also poll for its own request and then
//! spin on memory for the answer. So once the helper has had to do a lone job, it stays on call.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mix_proto::ext::{JOB_WORDS, Malformed, control, decode_job, encode_result};
use nix::poll::{PollFd, PollFlags, ppoll};
use parking_lot::Mutex;

use crate::area::Area;
use crate::mapping::Mapping;
use crate::ring::{Consumer, Producer, Ring, SleepFlag};
use crate::socket::{ring_bell, silence_bell};
use crate::spin::{Patience, preempt_when_woken, spawn_helper};
use crate::windows::{Window, Windows};

/// The helper's naps. The longest bounds the delay of a job when the program stops polling.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Lone jobs in a row for which it stays on call, before it tries again to leave them to a poller.
const ON_CALL: u32 = 64;
/// Results are published after this many bytes, so that the daemon works while we copy.
const PUBLISH_BYTES: u64 = 32 << 10;

#[derive(Debug)]
struct Copier {
    jobs: Consumer,
    results: Producer,
    windows: Windows,
}

/// Whoever reads the notice ring. A message that came there with its completion must be stored
/// before a later job touches the same bytes.
pub trait NoticeReader: std::fmt::Debug + Send + Sync {
    /// Returns once all notices that have been published are dealt with. Any thread may call it.
    fn catch_up(&self);
}

#[derive(Debug)]
struct Engine {
    notices: OnceLock<Box<dyn NoticeReader>>,
    copier: Mutex<Copier>,
    jobs: Ring,
    /// The consumer's position, for a look without the lock.
    done: AtomicU64,
    /// Whether a thread of the program has looked for jobs since the helper last did.
    attended: AtomicBool,
    stopped: AtomicBool,
    staging: Arc<Mapping>,
    daemon: SleepFlag,
    helper: SleepFlag,
    tx: UnixStream,
}

/// Does one client's copies. Its thread starts with the first window, and is joined on drop.
#[derive(Debug)]
pub struct CopyEngine {
    engine: Arc<Engine>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl CopyEngine {
    pub(crate) fn new(area: &Area, tx: UnixStream) -> Self {
        let copier = Copier {
            jobs: Consumer::new(area.ring(control::JOBS)),
            results: Producer::new(area.ring(control::RESULTS)),
            windows: Windows::default(),
        };
        let engine = Engine {
            notices: OnceLock::new(),
            copier: Mutex::new(copier),
            jobs: area.ring(control::JOBS),
            done: AtomicU64::new(0),
            attended: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            staging: area.staging().clone(),
            daemon: area.flag(control::DAEMON_ASLEEP),
            helper: area.flag(control::COPIER_ASLEEP),
            tx,
        };
        Self { engine: Arc::new(engine), thread: Mutex::new(None) }
    }

    /// Has each job wait for the notices that were published before it. Only the first call counts.
    pub fn follow(&self, notices: impl NoticeReader + 'static) {
        let _ = self.engine.notices.set(Box::new(notices));
    }

    /// Lets the daemon have a range copied. Returns its window address: page-aligned, never 0.
    ///
    /// # Safety
    /// The range stays mapped, and writable if so stated, until [`Self::remove_window`] or
    /// [`Self::stop`] returns or the engine is dropped. Until then it may change at any time.
    pub unsafe fn add_window(&self, addr: *mut u8, len: usize, writable: bool) -> io::Result<u64> {
        // SAFETY: as the caller promises.
        self.insert(unsafe { Window::new(addr, len, writable, None) })
    }

    /// The same for a window that has been made already.
    pub fn insert(&self, window: Window) -> io::Result<u64> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let engine = self.engine.clone();
            *thread = Some(spawn_helper("mpxy-copy", move || engine.serve())?);
        }
        self.engine.copier.lock().windows.add(window)
    }

    /// Forgets a window, after any copy in progress. False if there is none at this address.
    pub fn remove_window(&self, window: u64) -> bool {
        self.engine.copier.lock().windows.remove(window)
    }

    /// The `tx` socket.
    pub fn tx(&self) -> &UnixStream {
        &self.engine.tx
    }

    /// Wakes the daemon if it sleeps. Call it after moving an index of any ring.
    #[inline]
    pub fn wake_daemon(&self) {
        self.engine.wake_daemon();
    }

    /// Whether jobs are waiting.
    #[inline]
    pub fn has_jobs(&self) -> bool {
        self.engine.has_jobs()
    }

    /// Does the waiting jobs on this thread, unless another is at it. True if it did any.
    #[inline]
    pub fn attend(&self) -> bool {
        let engine = &*self.engine;
        // Threads that poll side by side must not take the cache line from each other.
        if !engine.attended.load(Relaxed) {
            engine.attended.store(true, Relaxed);
        }
        engine.has_jobs() && engine.try_run().is_some_and(|words| words > 0)
    }

    /// Makes sure that the jobs waiting now get done. For a thread that the daemon may have woken
    /// in place of the helper.
    pub fn catch_up(&self) -> bool {
        self.has_jobs() && {
            let end = self.engine.clear_the_way();
            self.engine.run(&mut self.engine.copier.lock(), end) > 0
        }
    }

    /// Hangs up `tx`. Once it returns, no window is touched again.
    pub fn stop(&self) {
        self.engine.stop();
        drop(self.engine.copier.lock());
    }

    /// Stops it, and waits for its thread to end.
    pub fn join(&self) {
        self.engine.stop();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for CopyEngine {
    fn drop(&mut self) {
        self.join();
    }
}

impl Engine {
    #[inline]
    fn has_jobs(&self) -> bool {
        self.jobs.published() != self.done.load(Relaxed) && !self.stopped.load(Relaxed)
    }

    #[inline]
    fn wake_daemon(&self) {
        if self.daemon.claim() {
            ring_bell(&self.tx);
        }
    }

    fn stop(&self) {
        self.stopped.store(true, Relaxed);
        let _ = self.tx.shutdown(Shutdown::Both);
    }

    /// Returns the end of the jobs that no notice stands in front of any more. It comes before the
    /// copier's lock, which whoever reads notices takes to stop us.
    #[inline]
    fn clear_the_way(&self) -> u64 {
        let end = self.jobs.published();
        if let Some(notices) = self.notices.get().filter(|_| end != self.done.load(Relaxed)) {
            notices.catch_up();
        }
        end
    }

    /// Does the jobs that are there now, unless another thread is at it.
    #[inline]
    fn try_run(&self) -> Option<usize> {
        let end = self.clear_the_way();
        self.copier.try_lock().map(|mut copier| self.run(&mut copier, end))
    }

    /// Does the jobs before `end`, and returns their words. If the rings are corrupt it hangs up,
    /// which ends the link.
    fn run(&self, copier: &mut Copier, end: u64) -> usize {
        let before = copier.jobs.position();
        if !self.stopped.load(Relaxed) && self.work(copier, end).is_err() {
            self.stop();
        }
        self.done.store(copier.jobs.position(), Relaxed);
        (copier.jobs.position() - before) as usize
    }

    fn work(&self, copier: &mut Copier, end: u64) -> Result<(), Malformed> {
        let (mut record, mut bytes) = ([0; 32], 0);
        copier.jobs.refresh()?;
        while copier.jobs.position() < end
            && let Some(record) = copier.jobs.pop(&mut record)?
        {
            let result = decode_job(record).ok_or(libc::ENOSYS).and_then(|job| {
                bytes += u64::from(job.len);
                copier.windows.copy(&job, &self.staging)
            });
            if !copier.results.push(&[encode_result(result)])? {
                return Err(Malformed("more copy jobs than there is room for results"));
            }
            if bytes >= PUBLISH_BYTES || copier.jobs.position() >= end {
                bytes = 0;
                copier.jobs.release();
                copier.results.publish();
                self.wake_daemon();
            }
        }
        Ok(())
    }

    /// The helper thread.
    fn serve(&self) {
        preempt_when_woken();
        // By default the kernel would double the shortest nap.
        let _ = nix::sys::prctl::set_timerslack(1000);
        let (mut nap, mut patience, mut on_call) = (SHORTEST_NAP, Patience::default(), 0u32);
        while !self.stopped.load(Relaxed) {
            let attended = self.attended.swap(false, Relaxed);
            let left_to_poller = attended && on_call == 0 && !self.jobs_are_neglected();
            let words = if left_to_poller { None } else { self.try_run() };
            let (worked, lone) = (words.map(|words| words > 0), words == Some(JOB_WORDS));
            on_call = if lone { on_call.checked_sub(1).unwrap_or(ON_CALL) } else { 0 };
            if (attended && on_call == 0) || worked.is_none() {
                nap = if worked == Some(true) { SHORTEST_NAP } else { LONGEST_NAP.min(nap * 2) };
                self.sleep(Some(nap));
                continue;
            }
            nap = SHORTEST_NAP;
            let mut spin = patience.begin(Instant::now());
            let idle = || !self.has_jobs() && !self.attended.load(Relaxed);
            while worked == Some(true) && idle() && spin.pause() {}
            if idle() || on_call > 0 {
                self.helper.arm();
                if !self.has_jobs() {
                    self.sleep(None);
                }
                self.helper.disarm();
                spin.tick();
            }
            patience.learn(&spin);
        }
    }

    /// Whether jobs still wait after a nap. A poller that is only between two looks is quicker than
    /// a hand-off to us.
    fn jobs_are_neglected(&self) -> bool {
        let done = self.done.load(Relaxed);
        self.has_jobs() && {
            self.sleep(Some(SHORTEST_NAP));
            self.done.load(Relaxed) == done
        }
    }

    fn sleep(&self, timeout: Option<Duration>) {
        let mut fds = [PollFd::new(self.tx.as_fd(), PollFlags::POLLIN)];
        if ppoll(&mut fds, timeout.map(Into::into), None) == Ok(1) && !silence_bell(&self.tx) {
            self.stopped.store(true, Relaxed);
        }
    }
}
