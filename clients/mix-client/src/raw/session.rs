//! One session with the daemon: its rings, requests with their replies, waiting, and its end.

use std::cell::Cell;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use mix_proto::Gid;
use mix_proto::ext::{Role, WireRequest, control, encode_request};
use mix_proto::model::{self, ErrorCode, Event, Reply};
use mix_shm::{
    AttachError, Attachment, NoticeReader, Patience, Pushed, Ring, SharedProducer, SleepFlag, Spin,
    send_all, silence_bell,
};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::time::{ClockId, clock_gettime};
use parking_lot::{Mutex, MutexGuard};

use super::fork::ForkGuard;
use super::notices::{Call, Notices};
use super::objects::Objects;
use super::records::LongRecord;
use super::wakeups::{Topics, Wakeups};
use crate::error::{Error, ErrorKind, Result};
use crate::options::OpenOptions;

/// How often a program that only polls has the socket checked for a dead daemon.
const PROBES_PER_SECOND: u64 = 50;
/// How long a daemon that we give up on gets to let go of our memory.
const PARTING: Duration = Duration::from_secs(2);
/// While the daemon is silent, a thread that spins asks whether it is done once in this many pauses.
const PAUSES_PER_LOOK: u32 = 8;
/// A leader that is woken this often for the sake of other threads leaves the doorbell to them, and
/// only looks in after each [`NAP`]. One that waits for connections would wake for every message.
const PASSED_OVER: u32 = 16;
/// The sleep of a thread that others sort the notices for, in case they stop.
pub(super) const NAP: Duration = Duration::from_millis(1);

thread_local! {
    static PATIENCE: Cell<Patience> = const { Cell::new(Patience::new()) };
}

pub(super) struct Session {
    /// First, so that it is dropped before the sockets.
    fork: ForkGuard,
    /// Before the objects, so that the copy thread stops before their memory goes.
    pub attachment: Attachment,
    pub objects: Objects,
    pub wakeups: Wakeups,
    pub long_record: LongRecord,
    submissions: SharedProducer,
    notices: Mutex<Notices>,
    notice_ring: Ring,
    /// How far the notices have been sorted, for a look without their lock.
    sorted: AtomicU64,
    asleep: SleepFlag,
    /// Whether a thread has polled or begun to wait since a leader last cleared this.
    attended: AtomicBool,
    /// One request at a time.
    turn: Mutex<()>,
    call: Mutex<Call>,
    /// The [`probe_period`] of the last probe.
    probed: AtomicU64,
    /// Set first when the session ends: no more work is taken.
    lost: OnceLock<Error>,
    /// Set last: everything has been flushed.
    flushed: AtomicBool,
}

/// The right to make requests. While it is held, no object is created or destroyed.
pub(super) struct Turn<'a> {
    session: &'a Session,
    _guard: MutexGuard<'a, ()>,
}

/// The right to sleep on the doorbell.
struct Lead<'a>(&'a Session);

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        self.0.asleep.disarm();
        self.0.wakeups.resign();
        // The daemon may have woken us in place of the copy thread.
        self.0.attachment.engine.catch_up();
    }
}

/// The copy engine's way to the notices. Weak, since the session owns the engine.
#[derive(Debug)]
struct Sorter(Weak<Session>);

impl NoticeReader for Sorter {
    fn catch_up(&self) {
        if let Some(session) = self.0.upgrade() {
            session.catch_up();
        }
    }
}

pub(super) fn wrong_reply() -> Error {
    Error::new(ErrorKind::Unsupported, "the daemon gave the wrong kind of reply")
}

/// The time in steps of one probe. Each empty poll asks, so it comes from the cheaper clock.
#[inline]
fn probe_period() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).expect("Linux has this clock");
    now.tv_sec() as u64 * PROBES_PER_SECOND
        + now.tv_nsec() as u64 * PROBES_PER_SECOND / 1_000_000_000
}

fn client_name(options: &OpenOptions) -> String {
    let program = std::env::args_os().next().map(std::path::PathBuf::from);
    match program.as_ref().and_then(|path| path.file_name()) {
        _ if !options.name.is_empty() => options.name.clone(),
        Some(name) => name.to_string_lossy().into(),
        None => nix::sys::prctl::get_name().unwrap_or_default().to_string_lossy().into(),
    }
}

impl Session {
    pub fn attach(options: &OpenOptions) -> Result<Self> {
        let attached =
            Attachment::open(options.socket.as_deref(), Role::Rings, &client_name(options));
        let attachment = attached.map_err(|error| match error {
            AttachError::Refused(refusal) => refusal.into(),
            AttachError::Io(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                Error::new(ErrorKind::Denied, error.to_string())
            }
            AttachError::Io(error) => Error::new(ErrorKind::NoDaemon, error.to_string()),
        })?;
        let (area, sockets) =
            (&attachment.area, [&attachment.op, &attachment.ev, attachment.engine.tx()]);
        Ok(Self {
            wakeups: Wakeups::new()?,
            fork: ForkGuard::new(sockets.map(AsRawFd::as_raw_fd)),
            objects: Objects::default(),
            long_record: LongRecord::default(),
            submissions: SharedProducer::new(area.ring(control::SUBMISSIONS)),
            notices: Mutex::new(Notices::new(area.ring(control::NOTICES))),
            notice_ring: area.ring(control::NOTICES),
            sorted: AtomicU64::new(0),
            asleep: area.flag(control::WAITER_ASLEEP),
            attended: AtomicBool::new(false),
            turn: Mutex::new(()),
            call: Mutex::default(),
            probed: AtomicU64::new(u64::MAX),
            lost: OnceLock::new(),
            flushed: AtomicBool::new(false),
            attachment,
        })
    }

    /// Makes it ready for the notices of an open port.
    pub fn opened(self: &Arc<Self>, gid: Gid) {
        self.attachment.engine.follow(Sorter(Arc::downgrade(self)));
        self.notices.lock().our_gid = gid;
    }

    /// Comes before any lock is taken: in a forked child, one may be held for ever.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.fork.is_child() {
            let why = "this client belongs to the parent process: open a new one after fork";
            return Err(Error::new(ErrorKind::Forked, why));
        }
        Ok(())
    }

    /// The objects, except in a forked child.
    #[inline]
    pub fn objects(&self) -> Result<&Objects> {
        self.check_process().map(|()| &self.objects)
    }

    /// The objects, with all that the daemon has said so far.
    pub fn current_objects(&self) -> Result<&Objects> {
        self.objects().inspect(|_| self.catch_up())
    }

    /// Fails once the session has ended. Work that passes this under its object's lock gets flushed.
    #[inline]
    pub fn alive(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Writes a record to the submission ring. After `Published`, call [`Self::wake_daemon`].
    #[inline(always)]
    pub fn push(&self, record: &[u64], publish: bool) -> Pushed {
        // A daemon that corrupts the ring is like one that never empties it.
        self.submissions.push(record, publish).unwrap_or(Pushed::Full)
    }

    #[inline]
    pub fn wake_daemon(&self) {
        self.attachment.engine.wake_daemon();
    }

    /// Shows the daemon what was pushed without that.
    #[inline]
    pub fn publish(&self) {
        if self.submissions.reserved() != self.submissions.published()
            && self.push(&[], true) == Pushed::Published
        {
            self.wake_daemon();
        }
    }

    /// Sorts the notices that have arrived, unless another thread is at it.
    #[inline]
    pub fn pump(&self) {
        if self.has_notices()
            && let Some(notices) = self.notices.try_lock()
        {
            self.sort(notices);
        }
    }

    /// Returns once all notices that have arrived are sorted, by whichever thread.
    pub fn catch_up(&self) {
        if self.has_notices() {
            self.sort(self.notices.lock());
        }
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        self.notice_ring.published() != self.sorted.load(Acquire)
    }

    #[inline]
    fn sort(&self, mut notices: MutexGuard<'_, Notices>) {
        if self.lost.get().is_some() {
            return;
        }
        let topics = match notices.sort(&self.objects, &self.call) {
            Ok(topics) => topics,
            Err(fault) => {
                return self.give_up(notices, &format!("it broke the protocol ({fault})"));
            }
        };
        self.sorted.store(notices.ring.position(), Release);
        let released = notices.ring.release();
        drop(notices);
        if released {
            self.wake_daemon();
        }
        self.wakeups.wake_followers(topics);
    }

    /// Hangs up, and waits for the daemon to do the same: until then it may use our shared memory.
    #[cold]
    fn give_up(&self, notices: MutexGuard<'_, Notices>, cause: &str) {
        let _ = self.attachment.op.shutdown(Shutdown::Both);
        let (ev, deadline) = (&self.attachment.ev, Instant::now() + PARTING);
        while Instant::now() < deadline
            && mix_shm::wait_readable(ev, deadline).is_ok()
            && silence_bell(ev)
        {}
        self.end(notices, cause);
    }

    #[cold]
    fn hung_up(&self) {
        self.catch_up();
        self.end(self.notices.lock(), "it has exited, or dropped this client (see its log)");
    }

    pub fn close(&self) {
        let _ = self.attachment.op.shutdown(Shutdown::Both);
        self.end(self.notices.lock(), "the client was closed");
        // The copy thread must not be left with the last reference to us.
        self.attachment.engine.join();
    }

    /// No memory is touched again, everything is flushed and every waiter woken.
    fn end(&self, notices: MutexGuard<'_, Notices>, cause: &str) {
        if self.lost.get().is_some() {
            return;
        }
        self.attachment.engine.stop();
        let (socket, farewell) = (self.attachment.path.display(), notices.farewell.as_deref());
        let cause = farewell.unwrap_or(cause);
        let message = format!("lost mpxyd at {socket}: {cause}; open a new client once it is back");
        let error = self.lost.get_or_init(|| Error::new(ErrorKind::DaemonGone, message));
        self.objects.abandon(error);
        if farewell.is_none() {
            let why = model::Error::new(ErrorCode::Broken, error.to_string());
            self.objects.route(Box::new(Event::Closing(why)));
        }
        self.flushed.store(true, SeqCst);
        let queues = &self.objects.queues;
        for mut queue in queues.handles().into_iter().filter_map(|queue| queues.lock(queue)) {
            queue.close();
        }
        self.wakeups.wake(Topics::ALL);
    }

    /// Checks for a hang-up, and leaves the doorbell's bytes to the leader.
    pub fn probe(&self) {
        let mut fds = [PollFd::new(self.attachment.ev.as_fd(), PollFlags::empty())];
        if ppoll(&mut fds, Some(Duration::ZERO.into()), None) == Ok(1) {
            self.hung_up();
        }
    }

    pub fn turn(&self) -> Result<Turn<'_>> {
        self.check_process()?;
        Ok(Turn { session: self, _guard: self.turn.lock() })
    }

    /// Makes a request that changes no object.
    pub fn request(&self, request: &WireRequest) -> Result<Reply> {
        self.turn()?.call(request, &[], |_, _| {})
    }

    /// Waits until `ready` gives something; `None` on timeout. Fails if the daemon is gone first.
    /// Whatever changes its answer wakes one of `topics`.
    #[inline]
    pub fn wait_until<T>(
        &self,
        topics: Topics,
        timeout: Option<Duration>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        self.check_process()?;
        // Threads that poll side by side must not take the cache line from each other.
        if !self.attended.load(Relaxed) {
            self.attended.store(true, Relaxed);
        }
        self.attachment.engine.attend();
        self.pump();
        let seen = self.sorted.load(Acquire);
        if let Some(value) = ready() {
            return Ok(Some(value));
        }
        self.publish();
        let period = probe_period();
        if self.probed.load(Relaxed) != period {
            self.probed.store(period, Relaxed);
            self.probe();
        }
        if timeout == Some(Duration::ZERO) {
            return if self.flushed.load(SeqCst) { self.look(&mut ready) } else { Ok(None) };
        }
        let now = Instant::now();
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        self.block(topics, Some(seen), (now, deadline), ready)
    }

    /// Asks `ready`, and fails if it can never give anything.
    #[inline]
    fn look<T>(&self, ready: &mut impl FnMut() -> Option<T>) -> Result<Option<T>> {
        // Read first: if it is set, `ready` sees all the flushes.
        let flushed = self.flushed.load(SeqCst);
        match ready() {
            None if flushed => self.alive().map(|()| None),
            value => Ok(value),
        }
    }

    /// Pauses until the daemon has something beyond `seen` in the notices, or a copy, or it is time
    /// to look anyway. False if it is time to sleep instead.
    #[inline]
    fn pause(&self, spin: &mut Spin, seen: u64) -> bool {
        for _ in 0..PAUSES_PER_LOOK {
            if self.notice_ring.published() != seen || self.attachment.engine.has_jobs() {
                break;
            }
            if !spin.pause() {
                return false;
            }
        }
        true
    }

    /// The same as [`Self::wait_until`], after a first look that has `seen` the notices up to there.
    /// Without one, it spins only between copies.
    pub fn block<T>(
        &self,
        topics: Topics,
        seen: Option<u64>,
        (now, deadline): (Instant, Option<Instant>),
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        let mut patience = PATIENCE.get();
        let mut spin = patience.begin(now);
        let mut spinning = seen.is_some_and(|seen| self.pause(&mut spin, seen));
        let (mut lead, mut copied, mut sleeps) = (None, false, 0u32);
        let value = loop {
            if std::mem::take(&mut copied) | self.attachment.engine.attend() {
                // More copies are likely to follow, so this counts as a wait that has ended.
                patience.learn(&spin);
                (spin, spinning, lead) = (patience.begin(Instant::now()), true, None);
            }
            self.pump();
            let seen = self.sorted.load(Acquire);
            let value = self.look(&mut ready)?;
            if value.is_some() || deadline.is_some_and(|deadline| spin.now() >= deadline) {
                break value;
            }
            spinning = spinning && self.pause(&mut spin, seen);
            if spinning {
                continue;
            }
            sleeps = sleeps.saturating_add(1);
            if sleeps > PASSED_OVER && topics != Topics::NONE && self.attended.swap(false, Relaxed)
            {
                lead = None;
                let ticket = self.wakeups.ticket(topics);
                if let Some(value) = self.look(&mut ready)? {
                    break Some(value);
                }
                self.wakeups.sleep(ticket, deadline.into_iter().chain([spin.tick() + NAP]).min());
                spin.tick();
                continue;
            }
            let try_lead = || self.wakeups.try_lead(topics).then(|| Lead(self));
            lead = lead.or_else(try_lead);
            let ticket = lead.is_none().then(|| self.wakeups.follow(topics));
            // The leader may have resigned just before we had our ticket.
            lead = lead.or_else(try_lead);
            if lead.is_some() {
                // What the daemon did before this rang no bell, so it is seen to now.
                self.asleep.arm();
                self.catch_up();
                self.wakeups.wake_followers(Topics::ROOM);
            }
            if let Some(value) = self.look(&mut ready)? {
                break Some(value);
            }
            match ticket.filter(|_| lead.is_none()) {
                Some(ticket) => self.wakeups.sleep(ticket, deadline),
                None => copied = self.sleep_as_leader(deadline),
            }
            spin.tick();
        };
        patience.learn(&spin);
        PATIENCE.set(patience);
        Ok(value)
    }

    /// True if it did copies, for which the daemon wakes the leader in place of the copy thread.
    fn sleep_as_leader(&self, deadline: Option<Instant>) -> bool {
        let (ev, engine) = (&self.attachment.ev, &self.attachment.engine);
        let mut fds =
            [ev.as_fd(), self.wakeups.kick()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if !engine.has_jobs() && ppoll(&mut fds, timeout.map(Into::into), None).is_ok() {
            let [rung, kicked] = fds.map(|fd| fd.any().unwrap_or(true));
            if kicked {
                self.wakeups.clear_kick();
            }
            if rung && !silence_bell(ev) {
                self.hung_up();
            }
        }
        self.asleep.disarm();
        engine.catch_up()
    }
}

impl Turn<'_> {
    /// Makes a request. If it succeeds, `effect` runs before any later notice is looked at.
    pub fn call(
        &self,
        request: &WireRequest,
        fds: &[RawFd],
        effect: impl FnOnce(&Objects, &Reply) + Send + 'static,
    ) -> Result<Reply> {
        let session = self.session;
        let bytes = encode_request(request).expect("the library makes no plain requests");
        // The daemon serves a request after the work that was published before it. A post that has
        // returned can still be hidden behind a record that another thread is writing.
        let posted = session.submissions.reserved();
        session.publish();
        while session.submissions.published() < posted {
            std::thread::yield_now();
        }
        session.pump();
        if session.lost.get().is_none() {
            *session.call.lock() = Call::Pending(Box::new(effect));
            match send_all(&session.attachment.op, &bytes, fds)
                .map_err(|it| (it.raw_os_error(), it))
            {
                Ok(()) => {}
                Err((Some(libc::EPIPE | libc::ECONNRESET), _)) => session.hung_up(),
                Err((Some(libc::EBADF), _)) => {
                    return Err(Error::invalid("a descriptor is not open"));
                }
                Err((_, error)) => {
                    return Err(Error::resources("send a request to the daemon", error));
                }
            }
        }
        let answer = session.wait_until(Topics::REPLY, None, || session.call.lock().take_answer());
        Ok(answer?.ok_or_else(wrong_reply)??)
    }

    /// Makes a request that creates something. Gives `effect`, and returns, its handle and number.
    pub fn create(
        &self,
        request: &WireRequest,
        effect: impl FnOnce(&Objects, u32, u32) + Send + 'static,
    ) -> Result<(u32, u32)> {
        let names = |reply: &Reply| match *reply {
            Reply::Handle(handle) => Some((handle, 0)),
            Reply::Numbered { handle, number } => Some((handle, number)),
            _ => None,
        };
        let reply = self.call(request, &[], move |objects, reply| {
            if let Some((handle, number)) = names(reply) {
                effect(objects, handle, number);
            }
        })?;
        names(&reply).ok_or_else(wrong_reply)
    }

    /// Makes a request that frees something, which also succeeds once the daemon is gone.
    pub fn free(&self, request: &WireRequest) -> Result<()> {
        match self.call(request, &[], |_, _| {}) {
            Err(error) if error.kind() != ErrorKind::DaemonGone => Err(error),
            _ => Ok(()),
        }
    }
}
