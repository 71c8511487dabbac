//! One worker's fabric: its queue pairs, and the passes that give them their turns.

use std::mem::take;
use std::time::{Duration, Instant};

use mcm_proto::{Phase, PortId};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::Budget;
use proxy_core::Fabric;
use proxy_core::fabric::{
    DomainId, Event, Executed, Path, PathError, QpCost, QpId, QpSpec, Receives, RegionId,
    Registered, Registration, Sge, SrqId, StreamStatus, Work,
};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::context::Context;
use crate::output::BATCH;
use crate::queue_pair::{Env, QueuePair};
use crate::regions::{RegionTable, Sges};
use crate::schedule::{BULK_FROM, KEEP_ALIVE_PERIOD, Schedule};
use crate::shared_queue::{REVIEW_PERIOD, Receive, SharedQueues};
use crate::stop::Stop;
use crate::timers::Timer;
use crate::transport::{Offer, Readiness, Transport, TransportEvent};

/// The random low bits of a queue pair's number. The rest is its worker's index.
const NUMBER_BITS: u32 = 22;
/// The most workers of one daemon.
pub const MAX_WORKERS: u16 = 1 << (u32::BITS - NUMBER_BITS);
/// The most queue pairs of one worker. It leaves most numbers unused.
pub const MAX_QPS: u32 = 1 << 20;
/// What one pass takes of the transport's events.
const EVENTS_PER_PASS: usize = 512;

/// The index of the worker that has the queue pair with this number.
pub fn worker_of(number: u32) -> u16 {
    (number >> NUMBER_BITS) as u16
}

fn sweep_period(peer_timeout: Duration) -> Duration {
    (peer_timeout / 10).clamp(Duration::from_millis(20), Duration::from_secs(1))
}

fn no_shared_queue() -> Error {
    Error::new(ErrorCode::Invalid, "there is no such shared receive queue")
}

/// The settings of a [`SoftFabric`].
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Its worker's index, below [`MAX_WORKERS`].
    pub worker: u16,
    /// A peer that has vanished is noticed within this time.
    pub peer_timeout: Duration,
    /// Where peers open their streams, for messages.
    pub listen_port: u16,
}

/// One worker's part of the software fabric.
///
/// Each pass of the worker calls [`tick`](Self::tick), then [`Fabric::poll`], and [`Fabric::flush`]
/// after its posts. The worker may sleep if [`rest`](Self::rest) says so, until the time that
/// `tick` gave or until the transport has an event.
pub struct SoftFabric<T: Transport> {
    transport: T,
    env: Env<T::Memory>,
    worker: u16,
    domains: Slab<()>,
    /// By slot, which is their id.
    qps: Slab<QueuePair<T::Stream>>,
    slots_by_number: FxHashMap<u32, usize>,
    next_keep_alive: Instant,
    /// `flush` was called since the last `poll`.
    flushed: bool,
    /// Something moved that `poll` has not reported.
    moved: bool,
    /// Bytes have left since the last `tick`.
    sent: bool,
    /// The slots of the two queue pairs that sent last, which may be the same.
    last_senders: [Option<usize>; 2],
}

impl<T: Transport> SoftFabric<T> {
    /// One without queue pairs or regions.
    pub fn new(transport: T, config: Config, now: Instant) -> Self {
        let Config { worker, peer_timeout, listen_port } = config;
        assert!(worker < MAX_WORKERS, "a queue pair's number has no room for worker {worker}");
        let (regions, shared_queues) = (RegionTable::new(), SharedQueues::default());
        let cx = Context { regions, shared_queues, events: Vec::new(), now };
        let (schedule, scratch) = (Schedule::default(), Box::new([0; BATCH]));
        Self {
            transport,
            env: Env { cx, schedule, scratch, peer_timeout, listen_port },
            worker,
            domains: Slab::new(),
            qps: Slab::new(),
            slots_by_number: FxHashMap::default(),
            next_keep_alive: now,
            flushed: false,
            moved: false,
            sent: false,
            last_senders: [None; 2],
        }
    }

    /// Its transport.
    pub fn transport_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    /// The same as [`TransportEvent::Ready`], for what comes through the worker's event loop.
    pub fn handle_ready(&mut self, qp: QpId, readiness: Readiness) {
        self.with_qp(qp.0 as usize, |qp, env| qp.ready(env, readiness));
    }

    /// Tells it the time, and runs its timers. Returns when they are next due.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        (self.env.cx.now, self.sent) = (self.env.cx.now.max(now), false);
        if now >= self.next_keep_alive {
            self.next_keep_alive = now + KEEP_ALIVE_PERIOD;
            self.keep_alive();
        }
        loop {
            let Schedule { watched, timers, .. } = &mut self.env.schedule;
            if !watched.is_empty() && !timers.is_set(Timer::Sweep) {
                timers.set(Timer::Sweep, sweep_period(self.env.peer_timeout));
            }
            match timers.next_expired(now) {
                Some(Timer::State(slot)) => self.with_qp(slot, QueuePair::expire),
                Some(Timer::Pause(slot)) => self.with_qp(slot, QueuePair::resume),
                Some(Timer::Loans) => self.recall_loans(),
                Some(Timer::Review(srq)) => self.review(SrqId(srq)),
                Some(Timer::Sweep) => self.sweep(),
                None if self.env.cx.events.is_empty() => return timers.next_deadline(),
                None => return Some(now),
            }
        }
    }

    /// Whether the present pass has sent anything.
    pub fn has_sent(&self) -> bool {
        self.sent
    }

    /// Has the next pass look at the stream that it last sent on, without word from the event loop.
    /// False if several take turns, so that there is no telling where the next bytes come.
    #[inline]
    pub fn look_for_answer(&mut self) -> bool {
        let [before, Some(slot)] = self.last_senders else { return false };
        self.with_qp(slot, |qp, env| qp.look_for_answer(env, before == Some(slot)))
    }

    /// The worker wants to sleep: sends what it has held back. False if it needs another pass.
    pub fn rest(&mut self) -> bool {
        self.release_acks(true);
        let Env { cx, schedule, .. } = &self.env;
        schedule.readers.is_empty()
            && schedule.writers.is_empty()
            && !schedule.timers.any_starting()
            && (schedule.watched.is_empty() || schedule.timers.is_set(Timer::Sweep))
            && !cx.shared_queues.any_changed()
            && cx.events.is_empty()
    }

    /// Acts on a queue pair if there is one in `slot`, and frees the slot if that was its end.
    #[inline]
    fn with_qp<R: Default>(
        &mut self,
        slot: usize,
        act: impl FnOnce(&mut QueuePair<T::Stream>, &mut Env<T::Memory>) -> R,
    ) -> R {
        let Some(qp) = self.qps.get_mut(slot) else { return R::default() };
        let result = act(qp, &mut self.env);
        if qp.is_finished() {
            self.qps.remove(slot);
        }
        result
    }

    fn receive_pass(&mut self) {
        for _ in 0..EVENTS_PER_PASS {
            let Some(event) = self.transport.poll_event() else { break };
            self.moved = true;
            match event {
                TransportEvent::Ready(qp, readiness) => self.handle_ready(qp, readiness),
                TransportEvent::Offered(offer) => self.handle_offer(offer),
                TransportEvent::Dialed(qp, result) => self.handle_dialed(qp.0 as usize, result),
            }
        }
        let mut pass = self.env.schedule.readers.begin();
        while let Some(slot) = self.env.schedule.readers.next(&mut pass) {
            let turn = self.with_qp(slot, QueuePair::receive_turn);
            pass.moved += turn.moved;
            if turn.unfinished {
                self.env.schedule.readers.unfinished(slot);
            }
        }
        self.moved |= pass.moved > 0;
    }

    fn send_pass(&mut self) {
        self.share_receives();
        self.release_acks(false);
        let mut pass = self.env.schedule.writers.begin();
        while let Some(slot) = self.env.schedule.writers.next(&mut pass) {
            let moved = self.with_qp(slot, |qp, env| qp.send_turn(env, false));
            pass.moved += moved;
            if moved > 0 {
                (self.sent, self.last_senders) = (true, [self.last_senders[1], Some(slot)]);
            }
            // Whatever caused a small message was reported as work already.
            self.moved |= moved > BULK_FROM;
        }
    }

    /// Sends the held acknowledgements whose time has come.
    fn release_acks(&mut self, resting: bool) {
        for _ in 0..self.env.schedule.holding.len() {
            let Some(slot) = self.env.schedule.holding.pop() else { break };
            if !self.env.schedule.writers.contains(slot) {
                self.with_qp(slot, |qp, env| qp.send_turn(env, resting));
            }
        }
    }

    /// Takes a stream if it joins the two queue pairs that were agreed on, and closes it otherwise.
    fn handle_offer(&mut self, offer: Offer<T::Stream>) {
        let Some(&slot) = self.slots_by_number.get(&offer.to) else { return };
        if let Some(stream) = self.qps[slot].consider(offer) {
            self.open(slot, stream);
        }
    }

    fn handle_dialed(&mut self, slot: usize, result: Result<T::Stream, String>) {
        match result {
            _ if !self.qps.get(slot).is_some_and(QueuePair::is_dialing) => {}
            Ok(stream) => self.open(slot, stream),
            Err(cause) => self.qps[slot].stop(&mut self.env, Stop::lost(cause)),
        }
    }

    fn open(&mut self, slot: usize, mut stream: T::Stream) {
        let (qp, env) = (&mut self.qps[slot], &mut self.env);
        match self.transport.watch(QpId(slot as u32), &mut stream) {
            Ok(()) => qp.open(env, stream),
            Err(error) => qp.stop(env, Stop::lost(format!("cannot watch the stream: {error}"))),
        }
    }

    /// Promises the free receives of shared queues to the peers that want them.
    #[inline]
    fn share_receives(&mut self) {
        let Env { cx, schedule, .. } = &mut self.env;
        while let Some((id, queue)) = cx.shared_queues.next_changed() {
            while let Some(slot) = queue.promise_next() {
                self.qps[slot].connection.responder.credits.promise();
                schedule.writers.ready(slot);
            }
            let timer = Timer::Review(id.0);
            if queue.is_contended() && !schedule.timers.is_set(timer) && queue.has_holders() {
                schedule.timers.set(timer, REVIEW_PERIOD);
            }
        }
    }

    /// Takes a shared queue's receives away from the peers that have stalled.
    fn review(&mut self, srq: SrqId) {
        let Some(queue) = self.env.cx.shared_queues.change(srq) else { return };
        for slot in queue.review() {
            self.qps[slot].connection.responder.rewind(&mut self.env.cx);
            self.env.schedule.writers.ready(slot);
        }
    }

    fn keep_alive(&mut self) {
        let Schedule { readers, writers, .. } = &self.env.schedule;
        if readers.is_empty() && writers.is_empty() {
            return;
        }
        let only_readers = readers.waiting().filter(|slot| !writers.contains(*slot));
        for slot in only_readers.chain(writers.waiting()).collect::<Vec<_>>() {
            self.with_qp(slot, QueuePair::keep_alive);
        }
    }

    /// The peer timeout, less one period until a wait is first seen and one until it is acted on.
    fn patience(&self) -> Duration {
        self.env.peer_timeout.saturating_sub(2 * sweep_period(self.env.peer_timeout))
    }

    fn sweep(&mut self) {
        let limit = self.patience();
        for _ in 0..self.env.schedule.watched.len() {
            let Some(slot) = self.env.schedule.watched.pop() else { break };
            self.with_qp(slot, |qp, env| qp.sweep(env, limit));
        }
    }

    fn retire(&mut self, region: RegionId, token: Option<u64>) {
        self.env.cx.regions.deregister(region, token, &mut self.env.cx.events);
        self.watch_loans();
    }

    fn watch_loans(&mut self) {
        let Env { cx, schedule, peer_timeout, .. } = &mut self.env;
        if cx.regions.any_retiring() && !schedule.timers.is_set(Timer::Loans) {
            schedule.timers.set(Timer::Loans, sweep_period(*peer_timeout));
        }
    }

    /// Resets the streams that have kept a deregistered region's pages for too long.
    fn recall_loans(&mut self) {
        let limit = self.patience();
        for region in self.env.cx.regions.overdue(self.env.cx.now, limit) {
            let holders = self.qps.iter().filter(|(_, qp)| qp.connection.has_lent(region));
            for slot in holders.map(|(slot, _)| slot).collect::<Vec<_>>() {
                self.with_qp(slot, |qp, env| {
                    qp.stop(env, Stop::lost("the peer does not take the data that it asked for"));
                    qp.hang_up(env);
                });
            }
        }
        self.watch_loans();
    }
}

impl<T: Transport> Fabric for SoftFabric<T> {
    type Memory = T::Memory;

    fn allocate(&mut self, len: u64) -> Result<T::Memory, Error> {
        self.transport.allocate(len)
    }

    fn create_domain(&mut self, port: PortId) -> Result<DomainId, Error> {
        if port != PortId(0) {
            return Err(Error::new(ErrorCode::NoDevice, "the tcp fabric has only one port"));
        }
        Ok(DomainId(self.domains.insert(()) as u32))
    }

    fn destroy_domain(&mut self, domain: DomainId) {
        self.domains.try_remove(domain.0 as usize);
    }

    fn register(&mut self, what: Registration<T::Memory>) -> Result<Registered, Error> {
        self.env.cx.regions.register(what, || self.transport.random())
    }

    fn relax_order(&mut self, region: RegionId) {
        self.env.cx.regions.relax_order(region);
    }

    fn can_hand_over(&self) -> bool {
        true
    }

    fn register_as(
        &mut self,
        what: Registration<T::Memory>,
        key: u32,
    ) -> Result<Registered, Error> {
        let mut key = Some(key);
        let taken = || Error::new(ErrorCode::InUse, "the key is 0 or in use");
        self.env.cx.regions.register(what, || key.take().ok_or_else(taken))
    }

    fn executed(&self, qp: QpId) -> Executed {
        self.qps
            .get(qp.0 as usize)
            .map(|qp| qp.connection.responder.executed.clone())
            .unwrap_or_default()
    }

    fn deregister(&mut self, region: RegionId) {
        self.retire(region, None);
    }

    fn begin_register(&mut self, token: u64, what: Registration<T::Memory>) {
        let result = self.register(what);
        self.env.cx.events.push(Event::Registered { token, result });
    }

    fn begin_deregister(&mut self, token: u64, region: RegionId) {
        self.retire(region, Some(token));
    }

    fn create_srq(&mut self, _domain: DomainId, depth: u32) -> Result<SrqId, Error> {
        Ok(self.env.cx.shared_queues.create(depth))
    }

    fn destroy_srq(&mut self, srq: SrqId) {
        self.env.cx.shared_queues.destroy(srq);
        self.env.schedule.timers.cancel(Timer::Review(srq.0));
    }

    fn post_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        let queue = self.env.cx.shared_queues.change(srq).ok_or_else(no_shared_queue)?;
        queue.post(Receive { id, sges: Sges::from_slice(sges) })
    }

    fn return_to_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        let queue = self.env.cx.shared_queues.change(srq).ok_or_else(no_shared_queue)?;
        queue.put_back(Receive { id, sges: Sges::from_slice(sges) });
        Ok(())
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, u32), Error> {
        if let Receives::Shared(srq) = spec.receives {
            self.env.cx.shared_queues.change(srq).ok_or_else(no_shared_queue)?;
        }
        if self.qps.len() >= MAX_QPS as usize {
            let why = format!("a worker of the tcp fabric has at most {MAX_QPS} queue pairs");
            return Err(Error::new(ErrorCode::Limit, why));
        }
        let mut number = 0;
        while number == 0 || self.slots_by_number.contains_key(&number) {
            let low = self.transport.random()? % (1 << NUMBER_BITS);
            number = u32::from(self.worker) << NUMBER_BITS | low;
        }
        let slot = self.qps.vacant_key();
        self.qps.insert(QueuePair::new(spec, slot, number));
        self.slots_by_number.insert(number, slot);
        Ok((QpId(slot as u32), number))
    }

    fn connect_qp(&mut self, id: QpId, path: &Path) -> Result<(), PathError> {
        let fail = |cause| PathError { phase: Phase::MovingToRtr, cause };
        let qp = self.qps.get_mut(id.0 as usize).filter(|qp| qp.is_new());
        let qp = qp.ok_or_else(|| fail("the queue pair is connected or stopped already".into()))?;
        if path.active {
            self.transport.dial(id, qp.number, path).map_err(fail)?;
        }
        for offer in qp.connect(&mut self.env, path) {
            self.handle_offer(offer);
        }
        Ok(())
    }

    fn await_open(&mut self, qp: QpId) -> bool {
        self.with_qp(qp.0 as usize, |qp, _| qp.await_open())
    }

    #[inline]
    fn post(&mut self, id: QpId, work: &Work<'_>) {
        let slot = id.0 as usize;
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| !qp.is_stopped()) else { return };
        qp.connection.post(&mut self.env.cx, work);
        self.env.schedule.writers.ready(slot);
    }

    #[inline]
    fn post_answer(&mut self, id: QpId, work: &Work<'_>) {
        let slot = id.0 as usize;
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| !qp.is_stopped()) else { return };
        qp.connection.post_answer(&mut self.env.cx, work);
        self.env.schedule.writers.ready(slot);
    }

    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) {
        let slot = qp.0 as usize;
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| !qp.is_stopped()) else { return };
        match qp.connection.responder.credits.post(Receive { id, sges: Sges::from_slice(sges) }) {
            Ok(()) => self.env.schedule.writers.ready(slot),
            Err(stop) => qp.stop(&mut self.env, stop),
        }
    }

    fn stop_qp(&mut self, qp: QpId) {
        self.transport.cancel_dial(qp);
        self.with_qp(qp.0 as usize, QueuePair::stop_on_request);
    }

    fn destroy_qp(&mut self, id: QpId) {
        let slot = id.0 as usize;
        let Some(qp) = self.qps.get(slot).filter(|qp| !qp.is_destroyed()) else { return };
        self.slots_by_number.remove(&qp.number);
        self.transport.cancel_dial(id);
        self.with_qp(slot, QueuePair::destroy);
    }

    fn unaided_bytes(&self, qp: QpId) -> (u64, u64) {
        self.qps.get(qp.0 as usize).map_or((0, 0), |qp| qp.connection.responder.unaided_bytes())
    }

    fn progress(&mut self, id: QpId) -> u64 {
        let slot = id.0 as usize;
        let Some(qp) = self.qps.get_mut(slot) else { return 0 };
        let Schedule { readers, writers, .. } = &self.env.schedule;
        // A post alone makes it a writer, whether or not anything can leave.
        qp.progress(readers.contains(slot) || writers.is_unfinished(slot))
    }

    fn qp_cost(&self, _qp: QpId, path: &Path) -> QpCost {
        self.transport.cost(path)
    }

    fn pace_reads(&mut self, qp: QpId, budget: Budget) {
        self.with_qp(qp.0 as usize, |qp, _| qp.connection.responder.pace_reads(budget));
    }

    fn stream_status(&self, qp: QpId) -> Option<StreamStatus> {
        self.qps.get(qp.0 as usize)?.status(self.env.cx.now)
    }

    fn flush(&mut self) {
        self.send_pass();
        self.flushed = true;
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        if !take(&mut self.flushed) {
            self.send_pass();
        }
        self.receive_pass();
        let moved = take(&mut self.moved) || !self.env.cx.events.is_empty();
        events.append(&mut self.env.cx.events);
        moved
    }
}
