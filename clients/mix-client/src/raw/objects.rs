//! One client's objects, and how the daemon's notices reach them.
//!
//! Locks nest in this order: a queue pair, a shared receive queue, then a queue or a region. What
//! delivers an entry returns the topics whose waiters must be woken once the locks are released.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use mix_proto::ext::Malformed;
use mix_proto::model::{
    self, Completion, Datagram, ErrorCode, Event, Opcode, PeerInfo, QpState as VerbsState,
    ReceiveQueue, Status,
};
use mix_proto::{ConnectError, Gid, Outcome, Phase, PrivateData, QpAddr};

use super::datagram::Waiting;
use super::qp::{Qp, QpState, Transport};
use super::queue::{Entry, Item, Queue, Slot, Source};
use super::region::RegionTable;
use super::table::{Locked, Table};
use super::wakeups::Topics;
use super::work_queue::{Receives, receive_id, split_receive_id};
use crate::error::{Error, Result};

const STRAY: Malformed = Malformed("a completion names no outstanding request");

/// Something that can be given a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    /// A queue pair, or a bare connection id.
    Qp(u32),
    /// A shared receive queue.
    Srq(u32),
    /// A listener of either kind.
    Listener(u32),
    /// A region.
    Region(u32),
}

pub(super) struct Srq {
    pub domain: u32,
    pub queue: u32,
    pub context: u64,
    pub receives: Receives,
    /// The library matches datagrams to receives, and the daemon all else. So a queue for verbs
    /// holds its receives here, until a reliable queue pair first uses it.
    pub held: Option<Waiting>,
    /// The queue pairs that take receives from it.
    pub users: u32,
    /// As for a queue pair.
    pub closed_to_work: bool,
}

pub(super) struct Listener {
    pub queue: u32,
    pub context: u64,
    /// Whether its queue gets `Event::Draining` too.
    pub hears_of_draining: bool,
}

#[derive(Default)]
pub(super) struct Objects {
    pub domains: Table<()>,
    pub regions: RegionTable,
    pub queues: Table<Queue>,
    pub qps: Table<Qp>,
    pub srqs: Table<Srq>,
    pub listeners: Table<Listener>,
    /// The peers of connection requests that have not been answered.
    pub requests: Table<PeerInfo>,
    /// Where the events of the port and the daemon go, or 0.
    pub port_queue: AtomicU32,
}

#[cold]
pub(super) fn unknown(what: &str, handle: u32) -> Error {
    Error::invalid(format!("there is no {what} {handle}"))
}

pub(super) fn completion(qp: u32, id: u64, opcode: Opcode, status: Status) -> Completion {
    Completion { id, value: 0, qp, len: 0, opcode, status, flags: Default::default() }
}

impl Objects {
    #[inline(always)]
    pub fn queue(&self, queue: u32) -> Result<Locked<'_, Queue>> {
        self.queues.lock(queue).ok_or_else(|| unknown("queue", queue))
    }

    #[inline(always)]
    pub fn qp(&self, qp: u32) -> Result<Locked<'_, Qp>> {
        self.qps.lock(qp).ok_or_else(|| unknown("queue pair", qp))
    }

    #[inline]
    pub fn srq(&self, srq: u32) -> Result<Locked<'_, Srq>> {
        self.srqs.lock(srq).ok_or_else(|| unknown("shared receive queue", srq))
    }

    /// Lets `access` at an object's context, under the object's lock.
    pub fn with_context<T>(&self, object: Object, access: impl FnOnce(&mut u64) -> T) -> Result<T> {
        Ok(match object {
            Object::Qp(qp) => access(&mut self.qp(qp)?.context),
            Object::Srq(srq) => access(&mut self.srq(srq)?.context),
            Object::Listener(handle) => {
                let listener = self.listeners.lock(handle);
                access(&mut listener.ok_or_else(|| unknown("listener", handle))?.context)
            }
            Object::Region(handle) => {
                let region = self.regions.lock(handle);
                access(&mut region.ok_or_else(|| unknown("region", handle))?.context)
            }
        })
    }

    /// Keeps `queues` from being destroyed, for something that is about to report to them.
    pub fn hold_queues(&self, queues: &[u32]) -> Result<()> {
        for (index, queue) in queues.iter().enumerate() {
            let held = self.queue(*queue).map(|mut queue| queue.users += 1);
            held.inspect_err(|_| self.release_queues(&queues[..index]))?;
        }
        Ok(())
    }

    pub fn release_queues(&self, queues: &[u32]) {
        for mut queue in queues.iter().filter_map(|queue| self.queues.lock(*queue)) {
            queue.users -= 1;
        }
    }

    #[inline(always)]
    pub fn deliver(&self, to: u32, entry: Entry) -> Topics {
        let Some(mut queue) = self.queues.lock(to) else { return Topics::NONE };
        queue.push(entry);
        Topics::queue(to)
    }

    /// Frees the slots of entries that have left their queue. Neighbours share one lock.
    #[inline]
    pub fn free_slots(&self, slots: impl Iterator<Item = Slot>) {
        let mut slots = slots.peekable();
        while let Some(slot) = slots.next() {
            let count = 1 + std::iter::from_fn(|| slots.next_if_eq(&slot)).count() as u32;
            match slot {
                Slot::Send(qp) => self.qps.lock(qp).map(|mut qp| qp.sends.untaken -= count),
                Slot::Receive(ReceiveQueue::Qp(qp)) => {
                    self.qps.lock(qp).map(|mut qp| qp.receives.used -= count)
                }
                Slot::Receive(ReceiveQueue::Shared(srq)) => {
                    self.srqs.lock(srq).map(|mut srq| srq.receives.used -= count)
                }
            };
        }
    }

    /// Drops a queue pair's completions: those in its queues, and those still to come.
    pub fn discard_completions(&self, handle: u32) -> Result<()> {
        let mut qp = self.qp(handle)?;
        qp.discarding = true;
        let queues = [qp.options.send_queue, qp.options.receive_queue];
        drop(qp);
        for queue in queues {
            let slots = self.queue(queue)?.discard(handle);
            self.free_slots(slots.into_iter());
        }
        Ok(())
    }

    /// Sorts a completion, which names its request as the daemon knows it.
    #[inline]
    pub fn complete(&self, done: Completion) -> Result<Topics, Malformed> {
        match (self.qps.lock(done.qp), done.opcode) {
            (Some(mut qp), opcode) => {
                // The event follows only after the flushes.
                if !done.status.is_ok() && done.status != Status::FLUSHED {
                    qp.verbs_state = VerbsState::Error;
                }
                if let Opcode::Receive | Opcode::ReceiveImm = opcode {
                    return self.complete_receive(&mut qp, done, None);
                }
                let sent = qp.sends.retire(done.id).ok_or(STRAY)?;
                if !done.status.is_ok() {
                    qp.sends.first_failed.get_or_insert(done.id);
                }
                let done = Completion { id: sent.id, ..done };
                Ok(self.complete_send(&mut qp, done, sent.signaled, sent.tag))
            }
            (None, Opcode::Receive | Opcode::ReceiveImm) => self.complete_unclaimed(done),
            (None, _) => Err(STRAY),
        }
    }

    /// Reports the end of a request, which `done` names as the program does.
    #[inline]
    pub fn complete_send(&self, qp: &mut Qp, done: Completion, signaled: bool, tag: u32) -> Topics {
        if qp.discarding || (!signaled && done.status.is_ok()) {
            return Topics::NONE;
        }
        self.deliver(qp.options.send_queue, qp.send_entry(done, tag))
    }

    #[inline(always)]
    fn complete_receive(
        &self,
        qp: &mut Qp,
        done: Completion,
        source: Option<Source>,
    ) -> Result<Topics, Malformed> {
        let (srq, key) = split_receive_id(done.id);
        let discarded = u32::from(qp.discarding);
        let claim =
            |receives: &mut Receives| receives.remove(key).inspect(|_| receives.used -= discarded);
        let (posted, from) = match srq {
            0 => (claim(&mut qp.receives), ReceiveQueue::Qp(qp.handle)),
            _ => {
                (claim(&mut self.srqs.lock(srq).ok_or(STRAY)?.receives), ReceiveQueue::Shared(srq))
            }
        };
        let entry = Entry { source, ..qp.receive_entry(done, posted.ok_or(STRAY)?, from) };
        Ok(if qp.discarding { Topics::NONE } else { self.deliver(qp.options.receive_queue, entry) })
    }

    /// A receive of a shared queue that no queue pair took.
    fn complete_unclaimed(&self, done: Completion) -> Result<Topics, Malformed> {
        let (handle, key) = split_receive_id(done.id);
        let mut srq = self.srqs.lock(handle).ok_or(STRAY)?;
        let posted = srq.receives.remove(key).ok_or(STRAY)?;
        let entry = Entry {
            context: srq.context,
            tag: posted.tag,
            slot: Some(Slot::Receive(ReceiveQueue::Shared(handle))),
            ..Entry::new(Item::Completion(Completion { id: posted.id, ..done }))
        };
        Ok(self.deliver(srq.queue, entry))
    }

    /// Matches a datagram to a receive, or drops it.
    pub fn land(&self, datagram: &Datagram<'_>, our_gid: Gid) -> Option<Topics> {
        let qp = &mut *self.qps.lock(datagram.qp)?;
        let (Transport::Datagram(datagrams), VerbsState::ReadyToReceive | VerbsState::ReadyToSend) =
            (&mut qp.transport, qp.verbs_state)
        else {
            return None;
        };
        let mut srq = qp.options.srq.and_then(|srq| self.srqs.lock(srq));
        let shared = srq.as_mut().and_then(|srq| srq.held.as_mut());
        let mut done = datagrams.land(shared, datagram, &self.regions, qp.domain, our_gid)?;
        drop(srq);
        done.id = receive_id(qp.options.srq.unwrap_or(0), done.id as u32);
        let QpAddr { lid, gid, qpn: qp_number } = datagram.peer;
        let source = Source { qp_number, lid, gid };
        let mut topics = self.complete_receive(qp, done, Some(source)).ok()?;
        // Any stranger can send one that is too long, so that alone must not end the queue pair.
        if done.status == Status::LOCAL_PROTECTION {
            qp.verbs_state = VerbsState::Error;
            topics |= self.flush_receives(qp);
        }
        Some(topics)
    }

    /// Flushes a queue pair's own receives, where the daemon will not.
    pub fn flush_receives(&self, qp: &mut Qp) -> Topics {
        if let Transport::Datagram(datagrams) = &mut qp.transport {
            datagrams.waiting.clear();
        }
        let mut topics = Topics::NONE;
        for key in qp.receives.outstanding() {
            let flush = completion(qp.handle, key.into(), Opcode::Receive, Status::FLUSHED);
            topics |= self.complete_receive(qp, flush, None).unwrap_or_default();
        }
        topics
    }

    /// Flushes the receives of a shared queue, where the daemon will not.
    pub fn flush_shared(&self, handle: u32) -> Topics {
        let Some(mut srq) = self.srqs.lock(handle) else { return Topics::NONE };
        if let Some(held) = &mut srq.held {
            held.clear();
        }
        let keys = srq.receives.outstanding();
        drop(srq);
        let mut topics = Topics::NONE;
        for key in keys {
            let flush = completion(0, receive_id(handle, key), Opcode::Receive, Status::FLUSHED);
            topics |= self.complete_unclaimed(flush).unwrap_or_default();
        }
        topics
    }

    /// Sorts an event.
    pub fn route(&self, event: Box<Event>) -> Topics {
        match &*event {
            Event::Request { listener, request, peer } => {
                let Some(listener) = self.listeners.read(*listener) else { return Topics::NONE };
                self.requests.insert(*request, peer.clone());
                let entry = Entry { context: listener.context, ..Entry::new(Item::Event(event)) };
                self.deliver(listener.queue, entry)
            }
            Event::Replied { qp, .. }
            | Event::Established { qp, .. }
            | Event::Failed { qp, .. }
            | Event::Disconnected { qp, .. } => match self.qps.lock(*qp) {
                Some(mut qp) => self.report(&mut qp, event),
                None => Topics::NONE,
            },
            Event::Draining => {
                let listeners =
                    self.listeners.handles().into_iter().filter_map(|it| self.listeners.read(it));
                let queues = listeners.filter(|it| it.hears_of_draining).map(|it| it.queue);
                queues.chain([self.port_queue.load(Relaxed)]).fold(Topics::NONE, |topics, queue| {
                    topics | self.deliver(queue, Entry::new(Item::Event(event.clone())))
                })
            }
            Event::Port { .. } | Event::Closing(_) => {
                self.deliver(self.port_queue.load(Relaxed), Entry::new(Item::Event(event)))
            }
        }
    }

    fn report(&self, qp: &mut Qp, event: Box<Event>) -> Topics {
        qp.observe(&event);
        self.deliver(qp.options.event_queue, qp.entry(Item::Event(event))) | Topics::CONNECTIONS
    }

    /// Does what a dead daemon no longer can: flushes every request and ends every connection.
    pub fn abandon(&self, error: &Error) {
        for mut qp in self.qps.handles().into_iter().filter_map(|qp| self.qps.lock(qp)) {
            for (position, opcode) in qp.sends.outstanding() {
                let Some(sent) = qp.sends.retire(position) else { continue };
                let flush = completion(qp.handle, sent.id, opcode, Status::FLUSHED);
                self.complete_send(&mut qp, flush, true, sent.tag);
            }
            self.flush_receives(&mut qp);
        }
        for srq in self.srqs.handles() {
            self.flush_shared(srq);
        }
        for mut qp in self.qps.handles().into_iter().filter_map(|qp| self.qps.lock(qp)) {
            qp.verbs_state = VerbsState::Error;
            if let Some(event) = last_event(&qp, error) {
                self.report(&mut qp, Box::new(event));
                qp.state = QpState::Ended(error.clone());
            }
        }
    }
}

/// The event that ends a connection whose daemon is gone.
fn last_event(qp: &Qp, error: &Error) -> Option<Event> {
    let cause = error.to_string();
    match qp.state {
        QpState::Connected(_) => {
            let error = Some(model::Error::new(ErrorCode::Broken, cause));
            Some(Event::Disconnected { qp: qp.handle, error })
        }
        QpState::Connecting => {
            let (outcome, phase, private) =
                (Outcome::Broken, Phase::Connecting, PrivateData::new());
            let error = ConnectError { outcome, phase, peer: "the peer".into(), cause, private };
            Some(Event::Failed { qp: qp.handle, error, image: None })
        }
        QpState::Idle | QpState::Ended(_) => None,
    }
}
