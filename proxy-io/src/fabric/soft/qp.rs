//! The state of one queue pair.

use std::collections::VecDeque;
use std::time::Instant;

use arrayvec::ArrayVec;
use mix_proto::model::{MAX_DIRECT_SEGMENTS, Status};
use proxy_core::fabric::{DomainId, Event, QpSpec, Receives, Sge};
use slab::Slab;

use super::acks::Acks;
use super::mailbox::Offer;
use super::receive::Input;
use super::regions::Regions;
use super::requester::Requester;
use super::responder::Responder;
use super::transmit::Output;
use super::wire::Wire;
use crate::fabric::tcp::Dial;

/// Credits for a queue pair that never runs out of receives.
const ENDLESS_CREDITS: u32 = 1 << 30;
/// Bytes of room that a queue of an idle queue pair keeps.
const IDLE_ROOM: usize = 512;

pub(super) type Sges = ArrayVec<Sge, MAX_DIRECT_SEGMENTS>;

/// A posted receive.
pub(super) struct Receive {
    pub id: u64,
    pub sges: Sges,
}

/// A shared receive queue. Credits for it are given only on request, so that no receive is
/// promised to a queue pair that has nothing to send.
pub(super) struct Srq {
    pub depth: u32,
    pub receives: VecDeque<Receive>,
    /// How many of them are promised to peers.
    pub promised: u32,
    /// The queue pairs whose peers want credits, in turn.
    pub waiting: VecDeque<usize>,
}

/// What the queue pairs of one worker have in common.
pub(super) struct Context {
    pub regions: Regions,
    pub srqs: Slab<Srq>,
    pub events: Vec<Event>,
    pub now: Instant,
    /// Bytes that a queue pair may move in a turn.
    pub turn: usize,
}

/// Why a queue pair stops.
pub(super) struct End {
    /// For our oldest request.
    pub status: Status,
    pub cause: String,
    pub parting: Parting,
}

/// What becomes of the stream when a queue pair stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parting {
    /// We tell the peer, with this status for its oldest request.
    Tell(Status),
    /// The peer has stopped on purpose.
    PeerLeft,
    /// There is no one to tell.
    Lost,
}

impl End {
    #[cold]
    pub fn new(status: Status, cause: impl Into<String>, parting: Parting) -> Box<Self> {
        Box::new(Self { status, cause: cause.into(), parting })
    }

    #[cold]
    pub fn lost(cause: impl Into<String>) -> Box<Self> {
        Self::new(Status::RETRIES_EXCEEDED, cause, Parting::Lost)
    }

    #[cold]
    pub fn broken_protocol(what: &str) -> Box<Self> {
        let cause = format!("the peer broke the protocol: it sent {what}");
        Self::new(Status::BAD_RESPONSE, cause, Parting::Tell(Status::REMOTE_OPERATION))
    }
}

/// The result of a step that may stop the queue pair.
pub(super) type Step<T = ()> = Result<T, Box<End>>;

/// Where a queue pair is in its life.
pub(super) enum Phase {
    /// Not connected. Streams that name it wait here.
    Created(Vec<Offer>),
    /// Waits for a stream from this queue pair number.
    Awaiting(u32),
    Dialing(Box<Dial>),
    Open,
    /// Stopped. It may still have its wire, to say goodbye, and its event may still be to come.
    Stopped(Option<Box<End>>),
}

pub(super) struct Qp {
    pub token: u64,
    pub number: u32,
    pub domain: DomainId,
    pub phase: Phase,
    pub wire: Option<Wire>,
    pub requester: Requester,
    pub responder: Responder,
    pub acks: Acks,
    pub input: Input,
    pub output: Output,
    /// When the present phase runs out of time.
    pub deadline: Option<Instant>,
    /// Its owner has let go; it lives on only to close its wire.
    pub destroyed: bool,
    /// Since the last sweep, bytes have come.
    pub heard: bool,
    /// Likewise, bytes have left.
    pub spoke: bool,
    /// Until when it counts as a bulk stream.
    pub bulk_until: Option<Instant>,
}

impl Qp {
    pub fn new(spec: &QpSpec, number: u32) -> Self {
        let mut acks = Acks::default();
        match spec.receives {
            Receives::Own(_) => {}
            Receives::Shared(_) => acks.owed.ask = true,
            Receives::Immediates(_) => acks.owed.credits = ENDLESS_CREDITS,
        }
        Self {
            token: spec.token,
            number,
            domain: spec.domain,
            phase: Phase::Created(Vec::new()),
            wire: None,
            requester: Requester::new(spec.send_depth),
            responder: Responder::new(spec.receives),
            acks,
            input: Input::default(),
            output: Output::default(),
            deadline: None,
            destroyed: false,
            heard: false,
            spoke: false,
            bulk_until: None,
        }
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped(_))
    }

    /// Gives back the room that past traffic took.
    pub fn trim(&mut self) {
        self.requester.trim();
        self.responder.trim();
        self.output.trim();
        if let Some(wire) = &mut self.wire {
            wire.trim();
        }
    }
}

/// Shrinks a queue to what an idle queue pair keeps.
pub(super) fn trim<T>(queue: &mut VecDeque<T>) {
    queue.shrink_to(IDLE_ROOM / size_of::<T>());
}

/// The same for a buffer.
pub(super) fn trim_bytes(bytes: &mut Vec<u8>) {
    bytes.shrink_to(IDLE_ROOM);
}
