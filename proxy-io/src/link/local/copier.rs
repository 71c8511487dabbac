//! The daemon's end of a client's copy engine.

use std::collections::VecDeque;
use std::io::{self, Read};

use mio::event::Event;
use mio::{Interest, Registry, Token};
use mix_proto::ext::{Malformed, control, decode_job, decode_result, encode_job};
use mix_proto::model::{CopyJob, CopyKind};
use mix_shm::{Area, Consumer, Producer, SleepFlag, ring_bell};
use proxy_core::Receipt;
use saved_state as saved;

use super::ClientSocket;
use crate::Mem;
use crate::handover::Outgoing;

/// Jobs that the client has at once. Their records fit three quarters of either ring.
const WINDOW: usize = 256;
/// Each doorbell byte is an edge of its own, so they are read only now and then, before resting.
const BELLS_PER_READ: u32 = 16;

/// The token of a job that copies nothing; see [`Copier::prompt`]. No handle has all bits set.
const PROMPT: u64 = u64::MAX;
/// The token of a job that an earlier process began.
const INHERITED: u64 = PROMPT - 1;

/// Staging, the two copy rings and the `tx` socket. Its methods are those of `Link`, and its copies
/// finish in order.
#[derive(Debug)]
pub struct Copier {
    tx: ClientSocket,
    staging: Mem,
    jobs: Producer,
    results: Consumer,
    asleep: SleepFlag,
    helper: SleepFlag,
    /// Of every unfinished job, oldest first. The client never sees them.
    tokens: VecDeque<u64>,
    /// The newest of those jobs, which are not in the ring yet. Staging bounds their number.
    waiting: VecDeque<CopyJob>,
    bells: u32,
    closed: Option<Option<&'static str>>,
    /// For the link's sockets and its shared area, which last as long as this does.
    _receipts: [Receipt; 3],
}

impl Copier {
    pub(super) fn new(area: &Area, tx: ClientSocket, receipts: [Receipt; 3]) -> Self {
        Self {
            tx,
            staging: Mem(area.staging().clone()),
            jobs: Producer::new(area.ring(control::JOBS)),
            results: Consumer::new(area.ring(control::RESULTS)),
            asleep: area.flag(control::DAEMON_ASLEEP),
            helper: area.flag(control::COPIER_ASLEEP),
            tokens: VecDeque::new(),
            waiting: VecDeque::new(),
            bells: 0,
            closed: None,
            _receipts: receipts,
        }
    }

    /// Adds its part to a saved link.
    pub(super) fn save(&self, link: &mut saved::Link, descriptors: &mut Outgoing) {
        link.tx = descriptors.add(&self.tx);
        link.area = descriptors.add(&self.staging.0.pieces()[0].fd);
        (link.jobs, link.results) = (self.jobs.indices(), self.results.indices());
        link.prompted = self.tokens.front() == Some(&PROMPT);
        link.copies = self.issued() as u32;
        link.waiting_copies = self.waiting.iter().map(|job| encode_job(job).to_vec()).collect();
    }

    /// Takes that on, in a new one.
    pub(super) fn restore(&mut self, area: &Area, link: &saved::Link) {
        // The bells that each process leaves unread would in time fill the socket, and silence it.
        self.bells = BELLS_PER_READ;
        self.jobs = Producer::resume(area.ring(control::JOBS), link.jobs);
        self.results = Consumer::resume(area.ring(control::RESULTS), link.results);
        self.waiting = link.waiting_copies.iter().filter_map(|job| decode_job(job)).collect();
        self.tokens = vec![INHERITED; link.copies as usize + self.waiting.len()].into();
        if let Some(first) = self.tokens.front_mut().filter(|_| link.prompted) {
            *first = PROMPT;
        }
    }

    /// Whether copies that an earlier process began have yet to end. No later one is behind them.
    pub(super) fn has_inherited_copies(&self) -> bool {
        self.tokens.back() == Some(&INHERITED)
    }

    /// Registers `tx`, on which the client wakes us.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.tx, token, Interest::READABLE)
    }

    /// Notes that `tx` is ready.
    pub fn ready(&mut self, event: &Event) {
        self.bells = self.bells.saturating_add(1);
        if event.is_read_closed() || event.is_error() {
            self.close(None);
        }
    }

    /// Whether the client has hung up (`Some(None)`) or corrupted a ring. All copies then fail.
    pub fn closed(&self) -> Option<Option<&str>> {
        self.closed
    }

    /// Gives the client up. The first cause is kept.
    pub(super) fn close(&mut self, fault: Option<Malformed>) {
        self.closed.get_or_insert(fault.map(|fault| fault.0));
    }

    /// The staging area.
    pub fn staging(&self) -> &Mem {
        &self.staging
    }

    /// Starts a copy.
    #[inline]
    pub fn copy(&mut self, token: u64, job: &CopyJob) {
        self.tokens.push_back(token);
        self.waiting.push_back(*job);
    }

    /// A finished copy, and the error number if it failed.
    #[inline]
    pub fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        if self.tokens.is_empty() {
            return None;
        }
        let result = match self.next_result() {
            Ok(Some(result)) => result,
            Ok(None) if self.closed.is_none() => return None,
            Ok(None) => Err(libc::EPIPE),
            Err(fault) => {
                self.close(Some(fault));
                Err(libc::EPROTO)
            }
        };
        if self.issued() == 0 {
            self.waiting.pop_front();
        }
        let token = self.tokens.pop_front()?;
        if token == INHERITED && result.is_err() {
            self.close(Some(Malformed("a copy failed during an upgrade of the daemon")));
        }
        (token < INHERITED).then_some((token, result))
    }

    fn issued(&self) -> usize {
        self.tokens.len() - self.waiting.len()
    }

    fn next_result(&mut self) -> Result<Option<Result<(), i32>>, Malformed> {
        if self.closed.is_some() || self.issued() == 0 || !self.results.has_record()? {
            return Ok(None);
        }
        let result = self.results.pop(&mut [0])?.map(|record| decode_result(record[0]));
        // The client never waits for room here: see `WINDOW`.
        self.results.release();
        result.transpose()
    }

    /// Publishes the new jobs. True if there were any, and somebody must be woken to do them.
    pub(super) fn publish(&mut self) -> bool {
        while let Some(job) = self.waiting.front()
            && self.issued() < WINDOW
            && self.closed.is_none()
        {
            match self.jobs.push(&encode_job(job)) {
                Ok(true) => drop(self.waiting.pop_front()),
                Ok(false) => break,
                Err(fault) => self.close(Some(fault)),
            }
        }
        self.jobs.publish()
    }

    /// In place of [`Self::publish`], while the new jobs must wait for notices that have no room yet.
    /// A client reads its notices before each job, so one that names no window gets it to make room.
    pub(super) fn prompt(&mut self) -> bool {
        if self.issued() == 0 && !self.waiting.is_empty() && self.closed.is_none() {
            let job = CopyJob { kind: CopyKind::Fetch, window: 0, staging: 0, len: 1 };
            match self.jobs.push(&encode_job(&job)) {
                Ok(true) => self.tokens.push_front(PROMPT),
                Ok(false) => {}
                Err(fault) => self.close(Some(fault)),
            }
        }
        self.jobs.publish()
    }

    pub(super) fn wake_helper(&self) {
        if self.helper.claim() {
            ring_bell(&self.tx);
        }
    }

    /// Publishes the new jobs, and wakes the client's helper thread if it sleeps.
    pub fn flush(&mut self) {
        if self.publish() {
            self.wake_helper();
        }
    }

    /// Asks to be woken when the client moves any index. False if [`Self::copied`] has something.
    pub fn rest(&mut self) -> bool {
        self.arm();
        self.flush();
        self.is_idle()
    }

    pub(super) fn arm(&mut self) {
        if self.bells >= BELLS_PER_READ {
            self.bells = 0;
            // A hang-up raises an event of its own.
            let _ = self.tx.read(&mut [0; 512]);
        }
        self.asleep.arm();
    }

    pub(super) fn is_idle(&mut self) -> bool {
        if self.closed.is_some() {
            return self.tokens.is_empty();
        }
        self.issued() == 0 || self.results.has_record() == Ok(false)
    }

    /// Withdraws that request.
    pub fn resume(&mut self) {
        self.asleep.disarm();
    }
}
