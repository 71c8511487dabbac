//! What the library knows of one client's resources, and how the daemon's notices change it.

use std::collections::VecDeque;
use std::time::Instant;

use mix_proto::ext::{MAX_NOTICE_WORDS, Malformed, Notice, control};
use mix_proto::model::{self, ErrorCode, Reply};
use mix_proto::{ConnectError, Outcome, Phase, PrivateData};
use mix_shm::{Area, Consumer, Patience, Producer};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::memory::Ordinary;
use super::post::Outgoing;
use super::queue::{Entry, Queue, Slot};
use super::{Completion, Event, Item, QpOptions, QpState, ReceiveQueue};
use crate::{Error, ErrorKind, Opcode, PeerInfo, Result, Status};

/// What to do, in order with the notices, when a request succeeds.
pub(super) type Effect = Box<dyn FnOnce(&mut State, &Reply) + Send>;

#[derive(Default)]
pub(super) enum Call {
    #[default]
    Idle,
    Pending(Effect),
    Answered(Result<Reply, model::Error>),
}

/// A request on a send queue. The daemon knows it by its position.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub id: u64,
    pub tag: u32,
    pub opcode: Opcode,
    pub signaled: bool,
}

/// A posted receive. The daemon knows it by its key in [`State::receives`].
#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub id: u64,
    pub tag: u32,
    pub queue: ReceiveQueue,
    pub order: u64,
}

pub(super) struct Qp {
    pub domain: u32,
    pub options: QpOptions,
    pub state: QpState,
    /// The peer of a connection that has ended; `None` if its handshake failed.
    pub last_peer: Option<Box<PeerInfo>>,
    /// Handshakes that have ended, either way.
    pub handshakes: u32,
    /// Requests not known to have ended; the first has position `retired`.
    pub sent: VecDeque<Sent>,
    pub retired: u64,
    /// Requests since the last one that the daemon will report.
    pub silent: u32,
    /// Completions of the send queue that the program has yet to take.
    pub untaken: u32,
    /// Receives whose completions the program has yet to take.
    pub receives: u32,
}

impl Qp {
    pub fn new(domain: u32, options: QpOptions) -> Self {
        Self {
            domain,
            options,
            state: QpState::Idle,
            last_peer: None,
            handshakes: 0,
            sent: VecDeque::new(),
            retired: 0,
            silent: 0,
            untaken: 0,
            receives: 0,
        }
    }
}

pub(super) struct Srq {
    pub depth: u32,
    pub queue: u32,
    pub receives: u32,
}

pub(super) struct State {
    pub submissions: Producer,
    pub notices: Consumer,
    record: Option<Box<[u64; MAX_NOTICE_WORDS]>>,
    pub outgoing: Outgoing,
    pub call: Call,
    pub qps: FxHashMap<u32, Qp>,
    pub srqs: FxHashMap<u32, Srq>,
    /// The queue of each listener.
    pub listeners: FxHashMap<u32, u32>,
    pub ordinary: FxHashMap<u32, Ordinary>,
    pub queues: FxHashMap<u32, Queue>,
    pub last_queue: u32,
    pub news_queue: Option<u32>,
    pub receives: Slab<Posted>,
    pub receives_posted: u64,
    /// Whether a thread sleeps on the doorbell, or is about to.
    pub led: bool,
    pub patience: Patience,
    pub next_probe: Instant,
    /// Why the daemon said it would close the link.
    pub farewell: Option<String>,
    pub gone: Option<Error>,
}

const STRAY: Malformed = Malformed("a completion names no outstanding request");

impl State {
    pub fn new(area: &Area) -> Self {
        Self {
            submissions: Producer::new(area.ring(control::SUBMISSIONS)),
            notices: Consumer::new(area.ring(control::NOTICES)),
            record: None,
            outgoing: [0; _],
            call: Call::Idle,
            qps: FxHashMap::default(),
            srqs: FxHashMap::default(),
            listeners: FxHashMap::default(),
            ordinary: FxHashMap::default(),
            queues: FxHashMap::default(),
            last_queue: 0,
            news_queue: None,
            receives: Slab::new(),
            receives_posted: 0,
            led: false,
            patience: Patience::default(),
            next_probe: Instant::now(),
            farewell: None,
            gone: None,
        }
    }

    #[inline]
    pub fn alive(&self) -> Result<()> {
        self.gone.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Sorts the notices that have arrived. True if there were any.
    #[inline]
    pub fn read_notices(&mut self) -> Result<bool, Malformed> {
        if !self.notices.has_record()? {
            return Ok(false);
        }
        let mut buffer = self.record.take().unwrap_or_else(|| Box::new([0; MAX_NOTICE_WORDS]));
        while let Some(record) = self.notices.pop(&mut *buffer)? {
            match Notice::decode(record)? {
                Notice::Completion(completion) => self.complete(completion)?,
                Notice::Reply(reply) => self.answer(reply)?,
                Notice::Event(event) => self.event(event),
                Notice::Datagram(_) | Notice::Unknown => {}
            }
        }
        self.record = Some(buffer);
        Ok(true)
    }

    fn answer(&mut self, reply: Result<Reply, model::Error>) -> Result<(), Malformed> {
        let Call::Pending(effect) = std::mem::take(&mut self.call) else {
            return Err(Malformed("a reply came without a request"));
        };
        if let Ok(reply) = &reply {
            effect(self, reply);
        }
        self.call = Call::Answered(reply);
        Ok(())
    }

    #[inline]
    fn complete(&mut self, completion: Completion) -> Result<(), Malformed> {
        if let Opcode::Receive | Opcode::ReceiveImm = completion.opcode {
            return self.complete_receive(completion);
        }
        let qp = self.qps.get_mut(&completion.qp).ok_or(STRAY)?;
        // Those before it were unsignaled, and have succeeded.
        let index = completion.id.wrapping_sub(qp.retired) as usize;
        let Sent { id, tag, signaled, .. } = *qp.sent.get(index).ok_or(STRAY)?;
        qp.sent.drain(..=index);
        qp.retired = completion.id + 1;
        if signaled || !completion.status.is_ok() {
            qp.untaken += 1;
            let (queue, item) =
                (qp.options.send_queue, Item::Completion(Completion { id, ..completion }));
            self.deliver(queue, Entry { item, tag, slot: Slot::Send(completion.qp) });
        }
        Ok(())
    }

    #[inline]
    fn complete_receive(&mut self, completion: Completion) -> Result<(), Malformed> {
        let Posted { id, tag, queue: from, .. } =
            self.receives.try_remove(completion.id as usize).ok_or(STRAY)?;
        let queue = match (self.qps.get(&completion.qp), from) {
            (Some(qp), _) => qp.options.receive_queue,
            (None, ReceiveQueue::Shared(srq)) => self.srqs.get(&srq).ok_or(STRAY)?.queue,
            (None, ReceiveQueue::Qp(_)) => return Err(STRAY),
        };
        let item = Item::Completion(Completion { id, ..completion });
        self.deliver(queue, Entry { item, tag, slot: Slot::Receive(from) });
        Ok(())
    }

    fn event(&mut self, event: Box<Event>) {
        let queue = match &*event {
            Event::Request { listener, .. } => self.listeners.get(listener).copied(),
            Event::Established { qp, peer } => {
                self.enter(*qp, QpState::Connected(Box::new(peer.clone())))
            }
            Event::Failed { qp, error, .. } => {
                self.enter(*qp, QpState::Ended(error.clone().into()))
            }
            Event::Disconnected { qp, error } => {
                self.enter(*qp, QpState::Ended(end_reason(error.clone())))
            }
            Event::Closing(why) => {
                self.farewell = Some(why.message.clone());
                self.news_queue
            }
            Event::Port { .. } | Event::Replied { .. } => self.news_queue,
        };
        if let Some(queue) = queue {
            self.deliver(queue, Entry::plain(Item::Event(event)));
        }
    }

    /// Changes a queue pair's state, and returns where its events go.
    fn enter(&mut self, qp: u32, state: QpState) -> Option<u32> {
        let qp = self.qps.get_mut(&qp)?;
        qp.last_peer = match std::mem::replace(&mut qp.state, state) {
            QpState::Connected(peer) => Some(peer),
            _ => {
                qp.handshakes = qp.handshakes.wrapping_add(1);
                None
            }
        };
        Some(qp.options.event_queue)
    }

    /// Does what a dead daemon no longer can: flushes every request and ends every connection.
    pub fn abandon(&mut self, error: Error) {
        let flush = |qp, id, opcode| Completion {
            id,
            value: 0,
            qp,
            len: 0,
            opcode,
            status: Status::FLUSHED,
            flags: Default::default(),
        };
        let mut flushes = Vec::new();
        for (handle, qp) in &self.qps {
            flushes.extend(
                qp.sent.iter().zip(qp.retired..).map(|(sent, id)| flush(*handle, id, sent.opcode)),
            );
        }
        let mut receives: Vec<_> = self.receives.iter().collect();
        receives.sort_by_key(|(_, posted)| posted.order);
        flushes.extend(receives.into_iter().map(|(key, posted)| {
            let qp = if let ReceiveQueue::Qp(qp) = posted.queue { qp } else { 0 };
            flush(qp, key as u64, Opcode::Receive)
        }));
        for completion in flushes {
            let _ = self.complete(completion);
        }
        let cause = model::Error::new(ErrorCode::Broken, error.to_string());
        for handle in self.qps.keys().copied().collect::<Vec<_>>() {
            let event = match self.qps[&handle].state {
                QpState::Connected(_) => {
                    Event::Disconnected { qp: handle, error: Some(cause.clone()) }
                }
                QpState::Connecting => {
                    let (outcome, phase, private) =
                        (Outcome::Broken, Phase::Connecting, PrivateData::new());
                    let (peer, cause) = ("the peer".into(), error.to_string());
                    let error = ConnectError { outcome, phase, peer, cause, private };
                    Event::Failed { qp: handle, error, image: None }
                }
                QpState::Idle | QpState::Ended(_) => continue,
            };
            self.event(Box::new(event));
            self.qps.entry(handle).and_modify(|qp| qp.state = QpState::Ended(error.clone()));
        }
        self.queues.values_mut().for_each(Queue::raise);
        self.gone = Some(error);
    }
}

/// The error that stands for the end of a connection, in order or not.
pub(crate) fn end_reason(error: Option<model::Error>) -> Error {
    error.map_or(Error::new(ErrorKind::Disconnected, "the connection has been closed"), Error::from)
}

pub(super) fn unknown(what: &str, handle: u32) -> Error {
    Error::invalid(format!("there is no {what} {handle}"))
}
