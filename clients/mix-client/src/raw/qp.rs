//! What the library knows of one queue pair or bare connection id.

use mix_proto::model::{self, Completion, Event, PeerInfo, QpState as VerbsState, ReceiveQueue};

use super::datagram::Datagrams;
use super::queue::{Entry, Item, Slot};
use super::work_queue::{Posted, Receives, SendQueue};
use crate::error::{Error, ErrorKind, Result};

/// What a queue pair is made of. Its three queues may be the same, and shared with others.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    /// Requests that may be outstanding; at least 1 is granted.
    pub send_depth: u32,
    /// The same for receives, unless they come from `srq`.
    pub receive_depth: u32,
    /// A shared receive queue of the same domain.
    pub srq: Option<u32>,
    /// Where the send queue's completions go.
    pub send_queue: u32,
    /// Where those of receives go.
    pub receive_queue: u32,
    /// Where `Established`, `Failed` and `Disconnected` go.
    pub event_queue: u32,
}

impl QpOptions {
    pub(super) fn queues(&self) -> [u32; 3] {
        [self.send_queue, self.receive_queue, self.event_queue]
    }
}

/// How far a queue pair's connection has come.
#[derive(Clone, Debug)]
pub enum QpState {
    /// It has had none.
    Idle,
    /// A handshake is under way.
    Connecting,
    /// It is established.
    Connected(Box<PeerInfo>),
    /// It failed or is over, with the kind `Disconnected` if in order. It can connect again.
    Ended(Error),
}

/// The error that stands for the end of a connection, in order or not.
pub(crate) fn end_reason(error: Option<model::Error>) -> Error {
    error.map_or(Error::new(ErrorKind::Disconnected, "the connection has been closed"), Error::from)
}

/// What it carries.
pub(super) enum Transport {
    Reliable,
    Datagram(Datagrams),
    /// A bare connection id.
    None,
}

/// What moves it through the states of verbs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Driver {
    /// Its connection, by `connect` and `accept`.
    Handshake,
    /// `modify_qp`. Sends before `ReadyToSend` wait.
    Program,
    /// `modify_qp`, by the rules of verbs: sends before `ReadyToSend` are refused.
    Verbs,
}

pub(super) struct Qp {
    pub handle: u32,
    pub number: u32,
    pub domain: u32,
    pub context: u64,
    pub options: QpOptions,
    pub transport: Transport,
    pub driver: Driver,
    pub verbs_state: VerbsState,
    pub state: QpState,
    /// The peer of a connection that has ended; `None` if its handshake failed.
    pub last_peer: Option<Box<PeerInfo>>,
    /// The peer that has accepted a bare id's current handshake.
    pub replied: Option<Box<PeerInfo>>,
    /// Handshakes that have ended, either way.
    pub handshakes: u32,
    pub sends: SendQueue,
    pub receives: Receives,
    /// The daemon has been asked to destroy or reset it, and would not answer for later work.
    pub closed_to_work: bool,
    /// Its completions are dropped as they arrive.
    pub discarding: bool,
}

impl Qp {
    pub fn new(domain: u32, options: QpOptions, transport: Transport, driver: Driver) -> Self {
        Self {
            handle: 0,
            number: 0,
            domain,
            context: 0,
            options,
            transport,
            driver,
            verbs_state: if driver == Driver::Verbs { VerbsState::Reset } else { VerbsState::Init },
            state: QpState::Idle,
            last_peer: None,
            replied: None,
            handshakes: 0,
            sends: SendQueue::new(options.send_depth),
            receives: Receives::new(options.receive_depth),
            closed_to_work: false,
            discarding: false,
        }
    }

    /// Refuses work in a state that takes none.
    #[inline]
    pub fn check_open(&self, to_send: bool) -> Result<()> {
        let why = match self.verbs_state {
            _ if self.closed_to_work => "the queue pair is being destroyed or reset",
            _ if matches!(self.transport, Transport::None) => "a connection id takes no work",
            VerbsState::Reset => "the queue pair is in the reset state",
            VerbsState::Init | VerbsState::ReadyToReceive
                if to_send && self.driver == Driver::Verbs =>
            {
                "the queue pair is not ready to send yet"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(why))
    }

    pub fn check_transition(&self, to: VerbsState) -> Result<()> {
        use VerbsState::{Error as Failed, Init, ReadyToReceive, ReadyToSend, Reset};
        match (self.verbs_state, to) {
            _ if matches!(self.transport, Transport::None) => {
                Err(Error::invalid("a connection id has no queue pair states"))
            }
            (_, Reset | Failed) | (Reset, Init) | (Init, ReadyToReceive) => Ok(()),
            (ReadyToReceive, ReadyToSend) => Ok(()),
            (from, to) if from == to => Ok(()),
            (from, to) => {
                Err(Error::invalid(format!("a queue pair cannot go from {from:?} to {to:?}")))
            }
        }
    }

    /// Notes that the daemon has started a handshake. `before` is [`Self::handshakes`] as it was
    /// before the request, since the handshake's end may have overtaken the reply.
    pub fn begin_handshake(&mut self, before: u32) {
        if self.handshakes == before {
            (self.state, self.verbs_state) = (QpState::Connecting, VerbsState::Init);
        }
        if self.driver == Driver::Program {
            self.driver = Driver::Handshake;
        }
    }

    /// Notes that `modify_qp` has succeeded; `before` is as above.
    pub fn enter(&mut self, to: VerbsState, before: u32) {
        if self.driver == Driver::Handshake {
            self.driver = Driver::Program;
        }
        let reliable = matches!(self.transport, Transport::Reliable);
        match (to, self.verbs_state) {
            (VerbsState::Reset, _) => {
                self.sends.clear();
                (self.state, self.last_peer) = (QpState::Idle, None);
            }
            (VerbsState::Error, _) if !matches!(self.state, QpState::Ended(_)) => {
                self.set_state(QpState::Ended(end_reason(None)));
            }
            // A failure has overtaken the reply.
            (_, VerbsState::Error) => return,
            (VerbsState::ReadyToReceive, VerbsState::Init)
                if reliable && self.handshakes == before =>
            {
                self.state = QpState::Connecting;
            }
            _ => {}
        }
        self.verbs_state = to;
    }

    /// Follows an event of its connection.
    pub fn observe(&mut self, event: &Event) {
        let by_handshake = self.driver == Driver::Handshake;
        let (state, failed) = match event {
            Event::Established { peer, .. } => (QpState::Connected(Box::new(peer.clone())), false),
            Event::Failed { error, .. } => (QpState::Ended(error.clone().into()), true),
            // As on an adapter, a peer that leaves on purpose changes no state.
            Event::Disconnected { error, .. } => {
                (QpState::Ended(end_reason(error.clone())), by_handshake || error.is_some())
            }
            Event::Replied { peer, .. } => return self.replied = Some(Box::new(peer.clone())),
            _ => return,
        };
        if let Event::Established { .. } = event {
            self.sends.first_failed = None;
        }
        if failed {
            self.verbs_state = VerbsState::Error;
        } else if by_handshake {
            self.verbs_state = VerbsState::ReadyToSend;
        }
        self.set_state(state);
    }

    fn set_state(&mut self, state: QpState) {
        self.replied = None;
        self.last_peer = match std::mem::replace(&mut self.state, state) {
            QpState::Connected(peer) => Some(peer),
            _ => {
                self.handshakes = self.handshakes.wrapping_add(1);
                None
            }
        };
    }

    /// Why its connection ended, if it has and no completion is still to come.
    #[inline]
    pub fn settled(&self) -> Option<Error> {
        let QpState::Ended(reason) = &self.state else { return None };
        (self.receives.used == 0 && !self.sends.awaits_completion()).then(|| reason.clone())
    }

    #[inline]
    pub fn entry(&self, item: Item) -> Entry {
        Entry { context: self.context, qp_number: self.number, ..Entry::new(item) }
    }

    /// The entry for the end of a request, which holds a slot until it is taken.
    #[inline]
    pub fn send_entry(&mut self, done: Completion, tag: u32) -> Entry {
        self.sends.untaken += 1;
        Entry { tag, slot: Some(Slot::Send(self.handle)), ..self.entry(Item::Completion(done)) }
    }

    /// The same for a receive that was posted to `from`.
    #[inline]
    pub fn receive_entry(&self, done: Completion, posted: Posted, from: ReceiveQueue) -> Entry {
        let item = Item::Completion(Completion { id: posted.id, ..done });
        Entry { tag: posted.tag, slot: Some(Slot::Receive(from)), ..self.entry(item) }
    }
}
