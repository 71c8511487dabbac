//! Routes what the daemon says to conversations and listeners, and carries out what they ask for.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::acceptor::{Acceptor, Rejection, Requests};
use super::attachment::{Attachment, spawn};
use super::conversation::{Channels, Conversation, Effect};
use super::error::{Error, Result};
use super::greeting::{CONNECTIONS, Greeting, PeerUser};
use super::lane::Lane;
use super::memory::Memory;
use super::promise::{Promise, lock};
use super::stream::{self, Stream};
use super::turns::Turns;
use crate::raw::{Event, Item, QpOptions};
use crate::{MemoryKind, OpenOptions};

/// The most requests in flight on a lane: 16 MiB of typical blocks.
const DEPTH: u32 = 512;

/// What each of a peer's connections carries: the stream, or data for a kind of memory.
const LANES: [Option<MemoryKind>; CONNECTIONS] =
    [None, Some(MemoryKind::Shared), Some(MemoryKind::Ordinary)];

/// A conversation, and what can be known of it without its lock.
pub(super) struct Session {
    pub qps: [u32; CONNECTIONS],
    pub established: Promise,
    pub ended: Promise,
    /// The listener that accepted it.
    listener: Option<u32>,
    conversation: Mutex<Conversation>,
}

pub(super) type SharedAcceptor = Arc<Mutex<Acceptor<Arc<Session>>>>;

pub(super) struct Engine {
    pub attachment: Arc<Attachment>,
    /// By queue pair.
    sessions: Mutex<FxHashMap<u32, Arc<Session>>>,
    /// Held while a listener is made, so that its first request finds it.
    pub listening: Mutex<()>,
    pub listeners: Mutex<FxHashMap<u32, SharedAcceptor>>,
    scratch: Memory,
    turns: Turns,
    /// Marks put into the queue, and the last one taken out: `u64::MAX` once the daemon is gone.
    marks: AtomicU64,
    reached: AtomicU64,
    /// The program holds no handle any more.
    abandoned: AtomicBool,
}

/// The program's hold on an engine. Without it, the threads end once the last conversation has.
pub(super) struct User(pub Arc<Engine>);

impl Drop for User {
    fn drop(&mut self) {
        self.0.later(|engine| {
            engine.abandoned.store(true, SeqCst);
            engine.wake();
        });
    }
}

impl Engine {
    pub fn start(options: &OpenOptions) -> Result<Arc<Self>> {
        let engine = Arc::new(Self {
            attachment: Arc::new(Attachment::open(options)?),
            sessions: Mutex::default(),
            listening: Mutex::default(),
            listeners: Mutex::default(),
            scratch: Memory::shared(1)?,
            turns: Turns::default(),
            marks: AtomicU64::new(0),
            reached: AtomicU64::new(0),
            abandoned: AtomicBool::new(false),
        });
        let this = engine.clone();
        spawn("mpxy-progress", move || {
            let finished = || this.abandoned.load(SeqCst) && lock(&this.sessions).is_empty();
            this.turns.stand_in(finished, |timeout| this.work(timeout));
        })?;
        Ok(engine)
    }

    /// Runs `errand` on the errand thread.
    pub fn later(self: &Arc<Self>, errand: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let engine = self.clone();
        self.attachment.later(move |_| errand(&engine));
    }

    /// Moves work along until `ready`, and says whether that came in time.
    pub fn wait(self: &Arc<Self>, timeout: Option<Duration>, ready: impl Fn() -> bool) -> bool {
        self.turns.wait(timeout, ready, |timeout| self.work(timeout))
    }

    fn wake(&self) {
        if self.turns.wake(self.abandoned.load(SeqCst)) {
            let _ = self.attachment.client.notify(self.attachment.queue, 0);
        }
    }

    /// Settles `promise` once the errands so far are done, such as deregistering.
    pub fn settle_later(self: &Arc<Self>, promise: Promise, outcome: Result<()>) {
        self.later(move |engine| {
            promise.settle(outcome);
            engine.wake();
        });
    }

    /// Changes a conversation, and does all that follows from it.
    pub fn update<T>(
        self: &Arc<Self>,
        session: &Arc<Session>,
        f: impl FnOnce(&mut Conversation) -> T,
    ) -> T {
        let (result, settled) = self.change(session, f);
        if settled {
            self.wake();
        }
        result
    }

    /// Also says whether it settled something, which waiters have yet to hear.
    fn change<T>(
        self: &Arc<Self>,
        session: &Arc<Session>,
        f: impl FnOnce(&mut Conversation) -> T,
    ) -> (T, bool) {
        let mut conversation = lock(&session.conversation);
        let result = f(&mut conversation);
        conversation.flush();
        let mut outcomes = Vec::new();
        // Errands are queued under the conversation's lock, which keeps them in its order.
        for effect in conversation.take_effects() {
            let errand = |errand: fn(&Arc<Self>, &Arc<Session>)| {
                let session = session.clone();
                self.later(move |engine| errand(engine, &session));
            };
            match effect {
                Effect::Settle(promise, outcome, Some(memory)) if memory.is_last_borrower() => {
                    // Its owner may free it as soon as the caller hears, so the daemon lets go first.
                    drop(memory);
                    self.settle_later(promise, outcome);
                }
                Effect::Settle(promise, outcome, _) => outcomes.push((promise, outcome)),
                Effect::Register(memory, lane) => self.register(session.clone(), memory, lane),
                Effect::Disconnect => errand(Self::disconnect),
                Effect::Destroy => errand(Self::destroy),
            }
        }
        drop(conversation);
        let settled = !outcomes.is_empty();
        for (promise, outcome) in outcomes {
            promise.settle(outcome);
        }
        (result, settled)
    }

    /// Takes from the queue once. False if nothing more can come.
    fn work(self: &Arc<Self>, timeout: Option<Duration>) -> bool {
        let Attachment { client, queue, .. } = &*self.attachment;
        let mut items = Vec::new();
        let Err(gone) = client.take(*queue, &mut items, 256, timeout) else {
            items.into_iter().for_each(|item| self.route(item));
            return true;
        };
        self.reached.store(u64::MAX, SeqCst);
        let sessions: Vec<_> = lock(&self.sessions).values().cloned().collect();
        for session in sessions {
            self.change(&session, |conversation| conversation.abort(gone.clone().into()));
        }
        let listeners: Vec<_> = lock(&self.listeners).values().cloned().collect();
        for acceptor in listeners {
            lock(&acceptor).end(gone.clone().into());
            self.review(&acceptor);
        }
        false
    }

    fn route(self: &Arc<Self>, item: Item) {
        let find = |qp| lock(&self.sessions).get(&qp).cloned();
        let event = match item {
            Item::Event(event) => *event,
            Item::User(mark) => {
                self.reached.fetch_max(mark, SeqCst);
                return;
            }
            Item::Completion(completion) => {
                if let Some(session) = find(completion.qp) {
                    let index = session.qps.iter().position(|qp| *qp == completion.qp);
                    let lane = index.and_then(|index| LANES[index]);
                    self.change(&session, |conversation| conversation.completed(lane, completion));
                }
                return;
            }
        };
        match event {
            Event::Request { listener, request, peer, .. } => {
                drop(lock(&self.listening));
                let Some(acceptor) = lock(&self.listeners).get(&listener).cloned() else {
                    return self.reject(vec![(request, "")]);
                };
                let ours = self.attachment.client.info().principal.as_ref();
                self.reject(lock(&acceptor).request(Instant::now(), request, &peer, ours));
                if lock(&acceptor).is_due() {
                    self.accept_later(listener, acceptor);
                }
            }
            Event::Established { qp, peer, .. } => {
                if let Some(session) = find(qp) {
                    // The connecting side may send and leave before we hear the other RTUs, and
                    // what it was told has arrived must reach the program.
                    let enough = session.listener.is_some() && qp == session.qps[0];
                    self.change(&session, |conversation| conversation.connected(peer, enough));
                    self.tell_listener(&session);
                }
            }
            Event::Failed { qp, error, .. } => {
                if let Some(session) = find(qp) {
                    self.change(&session, |conversation| conversation.not_connected(error));
                }
            }
            Event::Disconnected { qp, error, .. } => {
                if let Some(session) = find(qp) {
                    self.change(&session, |conversation| {
                        conversation.disconnected(error.map(Into::into))
                    });
                }
            }
            _ => {}
        }
    }

    fn register(self: &Arc<Self>, session: Arc<Session>, memory: Option<Memory>, lane: MemoryKind) {
        self.later(move |engine| {
            let (attachment, domain) = (&engine.attachment, engine.attachment.domain(lane));
            let region = memory.map(|memory| memory.register(attachment, domain)).transpose();
            engine.update(&session, |conversation| conversation.registered(region));
        });
    }

    /// Makes a conversation, and has `handshake` start each of its connections. On the errand thread.
    pub fn create(
        self: &Arc<Self>,
        peer_user: PeerUser,
        listener: Option<u32>,
        group: u64,
        mut handshake: impl FnMut(usize, u32, &[u8]) -> crate::Result<()>,
    ) -> Result<Arc<Session>> {
        let client = &self.attachment.client;
        let mut qps = [0; CONNECTIONS];
        let channels = self.create_channels(&mut qps).inspect_err(|_| {
            qps.iter().filter(|qp| **qp != 0).for_each(|qp| _ = client.destroy_qp(*qp));
        })?;
        let conversation = Conversation::new(self.attachment.clone(), channels, peer_user);
        let (established, ended) = (conversation.established.clone(), conversation.ended.clone());
        let session = Arc::new(Session {
            qps,
            established,
            ended,
            listener,
            conversation: Mutex::new(conversation),
        });
        lock(&self.sessions).extend(qps.map(|qp| (qp, session.clone())));
        // This posts the stream's receives.
        self.update(&session, |_| {});
        for (index, qp) in qps.into_iter().enumerate() {
            let greeting = Greeting { group, index, max_message: client.info().max_message };
            if let Err(error) = handshake(index, qp, &greeting.encode()) {
                self.update(&session, |conversation| conversation.abort(error.into()));
                break;
            }
        }
        Ok(session)
    }

    fn create_channels(&self, qps: &mut [u32; CONNECTIONS]) -> Result<Channels> {
        let attachment = &self.attachment;
        let Attachment { client, queue, .. } = &**attachment;
        let mut create = |index: usize, domain, send_depth, receive_depth| {
            let [send_queue, receive_queue, event_queue] = [*queue; 3];
            let options = QpOptions {
                send_depth,
                receive_depth,
                srq: None,
                send_queue,
                receive_queue,
                event_queue,
            };
            client.create_qp(domain, &options).inspect(|qp| qps[index] = *qp)
        };
        let sends = DEPTH.min(client.info().max_send_depth);
        let receives = DEPTH.min(client.info().max_receive_depth);

        let (direct, slots) =
            (attachment.domain(MemoryKind::Shared), Memory::shared(stream::MEMORY)?);
        let region = slots.register(attachment, direct)?;
        let count = sends.min(receives).min(stream::SLOTS as u32);
        let stream = Stream::new(create(0, direct, count, count)?, count as usize, slots, region);

        let mut lane = |index, target| -> Result<Lane> {
            let domain = attachment.domain(target);
            let scratch = self.scratch.segment(&*self.scratch.register(attachment, domain)?, 0, 1);
            Ok(Lane::new(create(index, domain, sends, receives)?, sends, receives, scratch))
        };
        let (shared, ordinary) = (lane(1, MemoryKind::Shared)?, lane(2, MemoryKind::Ordinary)?);
        Ok(Channels { stream, shared, ordinary })
    }

    fn disconnect(self: &Arc<Self>, session: &Arc<Session>) {
        let client = &self.attachment.client;
        if let Err(error) = session.qps.iter().try_for_each(|qp| client.disconnect(*qp, false)) {
            self.update(session, |conversation| conversation.abort(error.into()));
        }
    }

    fn destroy(self: &Arc<Self>, session: &Arc<Session>) {
        for qp in session.qps {
            let _ = self.attachment.client.destroy_qp(qp);
        }
        self.catch_up();
        lock(&self.sessions).retain(|_, other| !Arc::ptr_eq(other, session));
        let daemon = self.attachment.client.check();
        self.update(session, |conversation| conversation.destroyed(daemon));
        self.tell_listener(session);
    }

    /// Waits until all that is in the queue now has been handled. On the errand thread, which so
    /// makes nothing new while old items may still name the same handle.
    pub fn catch_up(self: &Arc<Self>) {
        let mark = self.marks.fetch_add(1, SeqCst) + 1;
        if self.attachment.client.notify(self.attachment.queue, mark).is_ok() {
            self.wait(None, || self.reached.load(SeqCst) >= mark);
        }
    }

    pub fn reject(self: &Arc<Self>, rejections: Vec<Rejection>) {
        for (request, why) in rejections {
            let reject = move |client: &crate::raw::Client| {
                let _ = client.reject(request, !why.is_empty(), why.as_bytes());
            };
            self.attachment.later(reject);
        }
    }

    /// Accepts the peers that there is room for.
    pub fn accept_later(self: &Arc<Self>, listener: u32, acceptor: SharedAcceptor) {
        self.later(move |engine| {
            let next = || lock(&acceptor).take_due();
            while let Some(requests) = next() {
                match engine.accept(listener, requests) {
                    Ok(session) => lock(&acceptor).accepted.push(session),
                    Err(error) => lock(&acceptor).failure = Some(error),
                }
                engine.review(&acceptor);
            }
        });
    }

    fn accept(self: &Arc<Self>, listener: u32, requests: Requests) -> Result<Arc<Session>> {
        let mut answered = 0;
        // The acceptor has checked the user of each request.
        let session = self.create(PeerUser::Any, Some(listener), 0, |index, qp, greeting| {
            answered = index + 1;
            self.attachment.client.accept(requests[index], qp, greeting)
        });
        let why = "the listener is out of resources";
        self.reject(requests[answered..].iter().map(|request| (*request, why)).collect());
        session
    }

    fn tell_listener(self: &Arc<Self>, session: &Session) {
        let Some(listener) = session.listener else { return };
        let Some(acceptor) = lock(&self.listeners).get(&listener).cloned() else { return };
        self.review(&acceptor);
        if lock(&acceptor).is_due() {
            self.accept_later(listener, acceptor);
        }
    }

    /// Forgets failed handshakes, and wakes whoever waits for the listener if it has a peer or an error.
    pub fn review(&self, acceptor: &SharedAcceptor) {
        let mut acceptor = lock(acceptor);
        acceptor.accepted.retain(|session| !matches!(session.established.outcome(), Some(Err(_))));
        let ready = acceptor.accepted.iter().any(|session| session.established.outcome().is_some());
        let error: Option<&Error> = acceptor.failure.as_ref().or(acceptor.ended.as_ref());
        if (ready || error.is_some())
            && let Some(promise) = acceptor.awaited.take()
        {
            drop(acceptor);
            promise.settle(Ok(()));
            self.wake();
        }
    }
}
