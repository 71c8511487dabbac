//! All that is under way with one peer.
//!
//! Nothing here waits for the daemon. After any other call, `flush` posts what has become possible,
//! and `take_effects` gives what the engine must do.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::attachment::Attachment;
use super::blocks::{Block, Token, plan, split};
use super::causes::Causes;
use super::error::{Error, Result};
use super::frame::{Header, MAX_LABEL, MAX_NOTICE, MAX_SHORT};
use super::greeting::{CONNECTIONS, Greeting, PeerUser};
use super::lane::{Action, Job, Lane};
use super::mailbox::{Arrival, Envelope, Inbox, Letter, Outbox};
use super::memory::{Memory, Region};
use super::promise::Promise;
use super::stream::Stream;
use crate::raw::Completion;
use crate::{ConnectError, ErrorKind, MemoryKind, Opcode, PeerInfo, Status};

/// The longest request. Each one of a message wakes its receiver.
const MAX_CHUNK: u32 = 16 << 20;
/// The same for a send from ordinary to shared memory, which a daemon has to stage whole.
const MAX_STAGED_CHUNK: u64 = 1 << 20;

/// What a conversation needs done outside its lock, or by the daemon.
pub(super) enum Effect {
    /// Let go of the memory, and then settle.
    Settle(Promise, Result<()>, Option<Memory>),
    /// Register it for this lane, and call `registered`. Answers must keep their order.
    Register(Option<Memory>, MemoryKind),
    /// End every connection in order.
    Disconnect,
    /// Destroy the queue pairs, hand over their last completions, and call `destroyed`.
    Destroy,
}

/// The two kinds of things that arrive.
#[derive(Clone, Copy)]
pub(super) enum Tray {
    Messages,
    Notices,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Connecting,
    Open,
    /// Our `Bye` is on its way.
    Leaving,
    /// Nothing more is posted.
    Disconnecting,
    Destroying,
    Ended,
}

/// The connections of a conversation.
pub(super) struct Channels {
    pub stream: Stream,
    pub shared: Lane,
    pub ordinary: Lane,
}

impl Channels {
    fn lane(&mut self, target: MemoryKind) -> &mut Lane {
        match target {
            MemoryKind::Shared => &mut self.shared,
            MemoryKind::Ordinary => &mut self.ordinary,
        }
    }
}

/// A long message that the peer has yet to answer. A withdrawn one has no memory.
struct Offer {
    len: u64,
    source: MemoryKind,
    memory: Option<Memory>,
    promise: Promise,
}

/// A long message on its way in. Its data and its `Done` may come in either order.
#[derive(Default)]
struct Landing {
    job: Option<Job>,
    intact: Option<bool>,
}

pub(super) struct Conversation {
    attachment: Arc<Attachment>,
    phase: Phase,
    /// The program has closed it.
    closed: bool,
    /// Connections that are established, and those that have ended.
    up: usize,
    down: usize,
    causes: Causes,
    peer_user: PeerUser,
    pub peer: Option<PeerInfo>,
    chunk: u64,
    /// Until the queue pairs are destroyed.
    channels: Option<Channels>,
    /// Jobs that wait for their registration, or behind one that does.
    registering: VecDeque<Job>,
    /// By [`Tray`].
    inboxes: [Inbox; 2],
    outboxes: [Outbox; 2],
    offers: FxHashMap<u64, Offer>,
    landings: FxHashMap<u64, Landing>,
    /// The id of our next message, and the least that the peer's next may have.
    next_id: u64,
    their_next_id: u64,
    /// Letters in the stream, by where they end.
    deliveries: VecDeque<(u64, Letter)>,
    /// Where the last credit ends in the stream.
    credited: u64,
    pub established: Promise,
    pub ended: Promise,
    effects: Vec<Effect>,
}

impl Conversation {
    pub fn new(attachment: Arc<Attachment>, channels: Channels, peer_user: PeerUser) -> Self {
        Self {
            chunk: attachment.client.info().max_message.min(MAX_CHUNK).into(),
            attachment,
            phase: Phase::Connecting,
            closed: false,
            up: 0,
            down: 0,
            causes: Causes::default(),
            peer_user,
            peer: None,
            channels: Some(channels),
            registering: VecDeque::new(),
            inboxes: Default::default(),
            outboxes: Default::default(),
            offers: FxHashMap::default(),
            landings: FxHashMap::default(),
            next_id: 0,
            their_next_id: 0,
            deliveries: VecDeque::new(),
            credited: 0,
            established: Promise::default(),
            ended: Promise::default(),
            effects: Vec::new(),
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    fn settle(&mut self, promise: Promise, outcome: Result<()>, memory: Option<Memory>) {
        self.effects.push(Effect::Settle(promise, outcome, memory));
    }

    /// Queues a frame that needs no credit, and says where it ends in the stream.
    fn say(&mut self, header: Header, body: &[u8]) -> u64 {
        self.channels.as_mut().map_or(0, |channels| channels.stream.push(header.encode(body, 0)))
    }

    // What the program asks for.

    /// Work is taken until the conversation has ended, and then fails with the cause, which is known only then.
    fn check_usable(&self) -> Result<()> {
        match self.phase {
            _ if self.closed => Err(Error::Closed),
            Phase::Ended => Err(self.causes.verdict()),
            _ if self.peer.is_none() => {
                Err(Error::invalid("the connection is not established yet"))
            }
            _ => Ok(()),
        }
    }

    pub fn send(&mut self, label: &[u8], memory: &Memory) -> Result<Promise> {
        self.check_usable()?;
        check_len("a label", label, MAX_LABEL)?;
        let (id, size, promise) = (self.next_id, memory.size(), Promise::default());
        let len = size as u64;
        self.next_id += 1;
        let (frame, offer) = if size <= MAX_SHORT {
            let mut frame = Header::Message { id, len }.encode(label, size);
            let start = frame.len() - size;
            memory.read(0, &mut frame[start..]);
            (frame, None)
        } else {
            let offer = Offer {
                len,
                source: memory.kind(),
                memory: Some(memory.clone()),
                promise: promise.clone(),
            };
            self.offers.insert(id, offer);
            (Header::Offer { id, len, kind: memory.kind() }.encode(label, 0), Some(id))
        };
        let letter = Letter { frame, promise: promise.clone(), offer, memory: None };
        self.outboxes[Tray::Messages as usize].letters.push_back(letter);
        Ok(promise)
    }

    pub fn withdraw(&mut self, promise: &Promise) -> bool {
        let letters = &mut self.outboxes[Tray::Messages as usize].letters;
        let unsent = letters.iter().position(|letter| letter.promise.is(promise));
        let mut offers = self.offers.iter_mut();
        let memory = if let Some(letter) = unsent.and_then(|at| letters.remove(at)) {
            letter.offer.and_then(|id| self.offers.remove(&id)?.memory)
        } else if let Some((&id, offer)) = offers.find(|(_, offer)| offer.promise.is(promise)) {
            let memory = offer.memory.take();
            self.say(Header::Withdraw { id }, &[]);
            memory
        } else {
            let lanes = self
                .channels
                .iter_mut()
                .flat_map(|it| it.shared.sends().chain(it.ordinary.sends()));
            let moving =
                self.registering.iter_mut().chain(lanes).find(|job| job.promise.is(promise));
            let Some(job @ Job { action: Action::Send(_), .. }) = moving else { return false };
            // It is settled when the daemon has finished with what was posted.
            job.outcome = Err(Error::Withdrawn);
            return true;
        };
        self.settle(promise.clone(), Err(Error::Withdrawn), memory);
        true
    }

    /// Fails if the tray is empty and will stay so.
    fn front(&self, tray: Tray) -> Result<Option<&Arrival>> {
        match self.inboxes[tray as usize].front() {
            _ if self.closed => Err(Error::Closed),
            None if self.phase == Phase::Ended => Err(self.causes.verdict()),
            front => Ok(front),
        }
    }

    /// Settles when looking into the tray gives something, or an error.
    pub fn arrival(&mut self, tray: Tray) -> Promise {
        self.inboxes[tray as usize].awaited.get_or_insert_default().clone()
    }

    pub fn peek(&self) -> Result<Option<Envelope>> {
        Ok(self.front(Tray::Messages)?.map(Arrival::envelope))
    }

    pub fn take_notice(&mut self) -> Result<Option<Vec<u8>>> {
        self.front(Tray::Notices)?;
        Ok(self.inboxes[Tray::Notices as usize].remove(|_| true).map(|notice| notice.body))
    }

    fn take_message(&mut self, id: u64) -> Result<Arrival> {
        self.inboxes[Tray::Messages as usize].remove(|next| next.id == id).ok_or(Error::Withdrawn)
    }

    pub fn receive(&mut self, id: u64, into: &Memory) -> Result<Promise> {
        into.check_writable()?;
        let next = self.front(Tray::Messages)?.filter(|next| next.id == id);
        let (len, size) = (next.ok_or(Error::Withdrawn)?.len, into.size());
        if len != size as u64 {
            return Err(Error::invalid(format!("the message has {len} bytes, the memory {size}")));
        }
        let (message, promise) = (self.take_message(id)?, Promise::default());
        if let Some(data) = message.data() {
            into.write(0, data);
            promise.settle(Ok(()));
        } else {
            self.check_usable()?;
            let (action, requests) =
                (Action::Receive(id), self.chunks(len, message.source, into.kind()));
            self.start(Job::new(
                action,
                into.kind(),
                requests,
                Some(into.clone()),
                promise.clone(),
            ));
        }
        Ok(promise)
    }

    pub fn refuse(&mut self, id: u64, why: &str) -> Result<()> {
        check_len("a reason", why.as_bytes(), MAX_LABEL)?;
        if self.take_message(id)?.data().is_none() {
            self.say(Header::Refuse { id }, why.as_bytes());
        }
        Ok(())
    }

    /// Reads or writes a list of blocks.
    pub fn access(
        &mut self,
        action: Action,
        local: &Memory,
        token: &Token,
        blocks: &[Block],
        notice: Option<&[u8]>,
    ) -> Result<Promise> {
        self.check_usable()?;
        check_len("a notice", notice.unwrap_or_default(), MAX_NOTICE)?;
        let requests = plan(blocks, local.size() as u64, token.size, self.chunk)?;
        let (promise, notice) = (Promise::default(), notice.map(<[u8]>::to_vec));
        let job = Job::new(action, token.kind, requests, Some(local.clone()), promise.clone());
        let job = Job { notice, ..job };
        if job.requests.is_empty() {
            self.finish(job);
        } else {
            self.start(job);
        }
        Ok(promise)
    }

    /// Takes no more work, lets the rest finish, and then disconnects.
    pub fn close(&mut self) {
        if self.phase == Phase::Connecting && self.peer.is_none() {
            self.abort(Error::Closed);
        }
        self.closed = true;
    }

    pub fn abort(&mut self, cause: Error) {
        self.closed |= cause == Error::Closed;
        if self.phase < Phase::Ended {
            self.causes.error.get_or_insert(cause);
        }
        self.destroy();
    }

    fn destroy(&mut self) {
        if self.phase < Phase::Destroying {
            self.phase = Phase::Destroying;
            self.effects.push(Effect::Destroy);
        }
    }

    fn disconnect(&mut self) {
        if self.phase < Phase::Disconnecting {
            self.phase = Phase::Disconnecting;
            self.effects.push(Effect::Disconnect);
        }
    }

    // The life of a job.

    /// The requests of a message. Both ends must come to the same.
    fn chunks(&self, len: u64, source: Option<MemoryKind>, target: MemoryKind) -> Vec<Block> {
        let staged_whole = (source, target) == (Some(MemoryKind::Ordinary), MemoryKind::Shared);
        let chunk = if staged_whole { self.chunk.min(MAX_STAGED_CHUNK) } else { self.chunk };
        split(Block { local: 0, remote: 0, len }, chunk).collect()
    }

    /// Both ends must put messages on a lane in the order of the `Ready` frames, so no job
    /// overtakes one that is being registered.
    fn start(&mut self, job: Job) {
        let domain = self.attachment.domain(job.target);
        let known =
            job.memory.as_ref().and_then(|memory| memory.registered(&self.attachment, domain));
        if known.is_some() && self.registering.is_empty() {
            self.enqueue(job, Ok(known));
        } else {
            self.effects.push(Effect::Register(job.memory.clone(), job.target));
            self.registering.push_back(job);
        }
    }

    pub fn registered(&mut self, region: Result<Option<Arc<Region>>>) {
        if let Some(job) = self.registering.pop_front() {
            self.enqueue(job, region);
        }
    }

    fn enqueue(&mut self, mut job: Job, region: Result<Option<Arc<Region>>>) {
        match (region, job.action) {
            (Ok(region), action) => {
                if let Action::Receive(id) = action {
                    self.landings.insert(id, Landing::default());
                    self.say(Header::Ready { id, kind: job.target }, &[]);
                }
                job.region = region;
            }
            (Err(error), Action::Send(_)) => job.outcome = Err(error),
            (Err(error), action) => {
                if let Action::Receive(id) = action {
                    self.say(Header::Refuse { id }, error.to_string().as_bytes());
                }
                return self.settle(job.promise, Err(error), job.memory);
            }
        }
        if let Some(channels) = &mut self.channels {
            channels.lane(job.target).push(job);
        }
    }

    /// All of its requests have succeeded.
    fn finish(&mut self, job: Job) {
        if let Action::Receive(id) = job.action {
            self.landings.entry(id).or_default().job = Some(job);
            return self.land(id);
        }
        let Job { action, notice, promise, outcome, memory, .. } = job;
        let letter = |frame, promise, memory| Letter { frame, promise, offer: None, memory };
        match (action, notice) {
            (Action::Send(id), _) if outcome.is_ok() => {
                let end = self.say(Header::Done { id, intact: true }, &[]);
                self.deliveries.push_back((end, letter(Vec::new(), promise, memory)));
            }
            (Action::Send(id), _) => {
                self.say(Header::Done { id, intact: false }, &[]);
                self.settle(promise, outcome, memory);
            }
            (_, Some(notice)) => {
                let letter = letter(Header::Notice.encode(&notice, 0), promise, memory);
                self.outboxes[Tray::Notices as usize].letters.push_back(letter);
            }
            (_, None) => self.settle(promise, outcome, memory),
        }
    }

    /// Ends a receive, if both its data and its `Done` have come.
    fn land(&mut self, id: u64) {
        if let Some(Landing { job: Some(_), intact: Some(_) }) = self.landings.get(&id)
            && let Some(Landing { job: Some(job), intact }) = self.landings.remove(&id)
        {
            let outcome = if intact == Some(true) { job.outcome } else { Err(Error::Withdrawn) };
            self.settle(job.promise, outcome, job.memory);
        }
    }

    // What the daemon and the peer say.

    /// `enough` if the conversation counts as established without the other connections.
    pub fn connected(&mut self, peer: PeerInfo, enough: bool) {
        let ours = self.attachment.client.info().principal.as_ref();
        let greeting = self.peer_user.check(ours, peer.principal.as_ref()).and_then(|()| {
            let foreign = Error::Protocol("what listens there is another kind of program");
            Greeting::decode(&peer.private).ok_or(foreign)
        });
        match greeting {
            Ok(greeting) => self.chunk = self.chunk.min(greeting.max_message.into()),
            Err(error) => return self.abort(error),
        }
        self.up += 1;
        if enough || (self.up == CONNECTIONS && self.causes.error.is_none()) {
            self.peer = Some(peer);
            self.phase = self.phase.max(Phase::Open);
            self.settle(self.established.clone(), Ok(()), None);
        }
    }

    pub fn not_connected(&mut self, error: ConnectError) {
        let reason = error.private.split(|byte| *byte == 0).next().unwrap_or_default();
        self.abort(match reason {
            [] => crate::Error::from(error).into(),
            reason => Error::Refused(String::from_utf8_lossy(reason).into()),
        });
    }

    pub fn disconnected(&mut self, error: Option<crate::Error>) {
        self.down += 1;
        match error {
            Some(error) => self.abort(error.into()),
            None if self.down == CONNECTIONS || self.up < CONNECTIONS => self.destroy(),
            None => self.disconnect(),
        }
    }

    /// `lane` is `None` for the stream.
    pub fn completed(&mut self, lane: Option<MemoryKind>, completion: Completion) {
        let Completion { id, len, opcode, status, .. } = completion;
        let Some(channels) = &mut self.channels else { return };
        if !status.is_ok() {
            // The event that ends the connection follows.
            self.causes.status =
                self.causes.status.or((status != Status::FLUSHED).then_some(status));
            return;
        }
        let ended = match (lane, opcode) {
            (_, Opcode::ReceiveImm) => return self.abort(Error::Protocol("it sent an immediate")),
            (Some(lane), Opcode::Receive) => channels.lane(lane).received(id, len),
            (Some(lane), _) => channels.lane(lane).sent(id),
            (None, Opcode::Receive) => {
                let frames = channels.stream.received(id as usize, len as usize);
                let handled = frames.and_then(|frames| {
                    frames.into_iter().try_for_each(|(header, body)| self.handle(header, body))
                });
                return handled.unwrap_or_else(|error| self.abort(error));
            }
            (None, _) => {
                channels.stream.sent();
                let delivered = channels.stream.delivered();
                while let Some((_, letter)) =
                    self.deliveries.pop_front_if(|(end, _)| *end <= delivered)
                {
                    self.settle(letter.promise, Ok(()), letter.memory);
                }
                None
            }
        };
        if let Some(job) = ended {
            self.finish(job);
        }
    }

    fn handle(&mut self, header: Header, body: Vec<u8>) -> Result<()> {
        if matches!(self.causes.error, Some(Error::Protocol(_) | Error::WrongUser { .. })) {
            // What follows a bad frame is not made of frames.
            return Ok(());
        }
        if let Header::Message { id, .. } | Header::Offer { id, .. } = header {
            let next = id.checked_add(1).filter(|_| id >= self.their_next_id);
            self.their_next_id = next.ok_or(Error::Protocol("it used a message's id again"))?;
        }
        let [messages, notices] = &mut self.inboxes;
        let stray = Error::Protocol("it answered an offer that was not made");
        match header {
            Header::Message { id, len } => {
                messages.push(Arrival {
                    id,
                    label: body.len() - len as usize,
                    len,
                    body,
                    source: None,
                })?;
            }
            Header::Offer { id, len, kind } => {
                messages.push(Arrival { id, label: body.len(), len, body, source: Some(kind) })?
            }
            Header::Notice => {
                notices.push(Arrival { id: 0, label: body.len(), len: 0, body, source: None })?
            }
            Header::Ready { id, kind } => {
                let Offer { len, source, memory, promise } =
                    self.offers.remove(&id).ok_or(stray)?;
                let outcome = memory.as_ref().map(drop).ok_or(Error::Withdrawn);
                let job = Job::new(
                    Action::Send(id),
                    kind,
                    self.chunks(len, Some(source), kind),
                    memory,
                    promise,
                );
                self.start(Job { outcome, ..job });
            }
            Header::Refuse { id } => {
                let Offer { memory, promise, .. } = self.offers.remove(&id).ok_or(stray)?;
                let error = match &body[..] {
                    _ if memory.is_none() => Error::Withdrawn,
                    [] => Error::PeerClosed,
                    why => Error::Refused(String::from_utf8_lossy(why).into()),
                };
                self.settle(promise, Err(error), memory);
            }
            Header::Done { id, intact } => {
                let unasked = Error::Protocol("it ended a message that was not asked for");
                self.landings.get_mut(&id).ok_or(unasked)?.intact = Some(intact);
                self.land(id);
            }
            // If it is gone, it has had its answer.
            Header::Withdraw { id } => _ = self.refuse(id, ""),
            Header::Credit { messages, notices } => {
                self.outboxes[Tray::Messages as usize].credit(messages)?;
                self.outboxes[Tray::Notices as usize].credit(notices)?;
            }
            Header::Bye => self.causes.peer_said_bye = true,
        }
        Ok(())
    }

    /// Nothing touches this conversation's memory any more. `daemon` is an error if that is gone.
    pub fn destroyed(&mut self, daemon: crate::Result<()>) {
        let Some(channels) = self.channels.take() else { return };
        if let Err(gone) = daemon {
            self.causes.error = Some(gone.into());
        }
        self.phase = Phase::Ended;
        let cause = self.causes.verdict();
        let jobs = channels.shared.into_jobs().chain(channels.ordinary.into_jobs());
        let jobs = jobs.chain(self.landings.drain().filter_map(|(_, landing)| landing.job));
        let jobs = jobs.chain(self.registering.drain(..)).map(|job| (job.promise, job.memory));
        let offers = self.offers.drain().map(|(_, offer)| (offer.promise, offer.memory));
        let letters = self.outboxes.iter_mut().flat_map(|outbox| outbox.letters.drain(..));
        let letters = letters.chain(self.deliveries.drain(..).map(|(_, letter)| letter));
        let letters = letters.filter(|letter| letter.offer.is_none());
        let letters = letters.map(|letter| (letter.promise, letter.memory));
        let handshake = (self.established.clone(), None);
        for (promise, memory) in jobs.chain(offers).chain(letters).chain([handshake]) {
            self.effects.push(Effect::Settle(promise, Err(cause.clone()), memory));
        }
        self.settle(self.ended.clone(), Ok(()), None);
    }

    // What follows from all that.

    pub fn flush(&mut self) {
        if self.closed {
            // A peer that closes too must not wait for us to make room, or to answer.
            while let Some(id) = self.inboxes[Tray::Messages as usize].front().map(|next| next.id) {
                let _ = self.refuse(id, "");
            }
            while self.inboxes[Tray::Notices as usize].remove(|_| true).is_some() {}
        }
        for tray in [Tray::Messages, Tray::Notices] {
            if !matches!(self.front(tray), Ok(None))
                && let Some(promise) = self.inboxes[tray as usize].awaited.take()
            {
                self.settle(promise, Ok(()), None);
            }
        }
        if self.phase < Phase::Disconnecting
            && let Err(error) = self.post()
        {
            self.abort(error);
        }
    }

    fn post(&mut self) -> Result<()> {
        let Some(channels) = &mut self.channels else { return Ok(()) };
        let stream = &mut channels.stream;
        // One credit at a time: a peer that does not read gets no more, so our answers are bounded.
        if self.inboxes.iter().any(Inbox::owes_credit) && stream.delivered() >= self.credited {
            let [messages, notices] = self.inboxes.each_mut().map(Inbox::take_credit);
            self.credited = stream.push(Header::Credit { messages, notices }.encode(&[], 0));
        }
        for outbox in &mut self.outboxes {
            while let Some(mut letter) = outbox.admit() {
                let end = stream.push(std::mem::take(&mut letter.frame));
                if letter.offer.is_none() {
                    self.deliveries.push_back((end, letter));
                }
            }
        }
        if self.closed
            && self.phase == Phase::Open
            && self.outboxes.iter().all(|outbox| outbox.letters.is_empty())
            && self.offers.values().all(|offer| offer.memory.is_none())
            && self.registering.is_empty()
            && self.landings.is_empty()
            && channels.shared.is_idle()
            && channels.ordinary.is_idle()
        {
            self.phase = Phase::Leaving;
            channels.stream.push(Header::Bye.encode(&[], 0));
        }
        // The lanes come first, so that receives are there before the peer hears `Ready`.
        let client = &self.attachment.client;
        channels.shared.flush(client)?;
        channels.ordinary.flush(client)?;
        channels.stream.flush(client)?;
        if self.phase == Phase::Leaving && channels.stream.is_idle() {
            self.causes.error.get_or_insert(Error::Closed);
            self.disconnect();
        }
        Ok(())
    }
}

fn check_len(what: &str, bytes: &[u8], most: usize) -> Result<()> {
    match bytes.len() {
        len if len > most => {
            Err(Error::of_kind(ErrorKind::TooLong, format!("{what} has {len} bytes; {most} fit")))
        }
        _ => Ok(()),
    }
}
