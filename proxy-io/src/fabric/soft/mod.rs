//! The software fabric: verbs semantics over a byte stream for each queue pair.
//!
//! One protocol engine serves both transports, [`super::tcp`] and [`super::loopback`]. Each worker
//! has a [`SoftFabric`] of its own and shares nothing with the others but its mailbox.
//!
//! Large payloads are *lent*: the stream reads them from the sender's memory for as long as the
//! peer has not taken them. The peer counts them back in its acknowledgements. A region ends, and a
//! queue pair reports that it has stopped, only when its loans are back or its stream is reset.

mod acks;
mod api;
mod driver;
pub mod frame;
mod life;
mod mailbox;
mod qp;
mod receive;
mod regions;
mod requester;
mod responder;
mod transmit;
mod turns;
mod wire;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use mio::{Registry, Token};
use proxy_core::fabric::RegionId;
use slab::Slab;

pub(crate) use mailbox::{Directory, Mailbox, Offer};
pub(crate) use regions::Span;
pub(crate) use wire::Wire;

use super::tcp::Site;
use crate::FABRIC_TOKENS;
use qp::{Context, Qp};
use regions::{Regions, Shuffle};
use turns::{Line, Turns};

/// Reads and atomics that a side may have unanswered. Part of the protocol.
const MAX_READS: usize = 256;
/// Lent frames that may be out at once.
const MAX_LOANS: usize = 1024;
/// The most payload that we put in a frame. Acknowledgements and responses pass between frames.
const CHUNK: u32 = 1 << 20;
/// Bytes of small frames that are gathered for one system call.
const BATCH: usize = 64 << 10;
/// Bytes that a queue pair moves in one direction before the next has its turn.
const TURN: usize = 256 << 10;
/// The same while no small messages would wait for it. Longer turns cost less for each byte.
const LONG_TURN: usize = 1 << 20;
/// The random low bits of a queue pair's number. The rest is its worker's index.
const NUMBER_BITS: u32 = 22;
/// The most queue pairs of one worker. It leaves most numbers unused.
pub(crate) const MAX_QPS: u32 = 1 << 20;

const MAILBOX_TOKEN: Token = Token(FABRIC_TOKENS);
const FIRST_QP_TOKEN: usize = FABRIC_TOKENS + 1;

/// Bytes from the system's secure generator.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// One worker's part of the software fabric.
pub(crate) struct SoftFabric {
    cx: Context,
    qps: Slab<Qp>,
    by_number: HashMap<u32, usize>,
    numbers: Shuffle,
    index: u16,
    site: Site,
    registry: Registry,
    mailbox: Arc<Mailbox>,
    /// Where small frames are read to.
    scratch: Box<[u8]>,
    readers: Turns,
    writers: Turns,
    /// Queue pairs that hold an acknowledgement back.
    holding: Line,
    /// Queue pairs that have had traffic lately, for the next sweep.
    watched: Line,
    next_sweep: Option<Instant>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// Regions whose deregistration waits for loans: until when, which, and its key.
    retiring: VecDeque<(Instant, RegionId, u32)>,
    /// Until when turns are short, for the sake of a queue pair with small messages.
    short_turns_until: Instant,
    /// `flush` was called since the last `poll`.
    flushed: bool,
    /// A timer has been set that the last `tick` did not know of.
    retimed: bool,
    /// Something moved that `poll` has not reported.
    moved: bool,
}

impl SoftFabric {
    /// Makes the fabric of worker `index`, and enters it in the site's directory.
    pub fn new(index: u16, site: Site, registry: &Registry) -> io::Result<Self> {
        let workers = 1 << (u32::BITS - NUMBER_BITS);
        if index >= workers {
            return Err(io::Error::other(format!(
                "the tcp fabric serves at most {workers} workers"
            )));
        }
        let mailbox = Arc::new(Mailbox::new(registry, MAILBOX_TOKEN)?);
        site.directory.insert(index, mailbox.clone());
        let (regions, now) = (Regions::new()?, Instant::now());
        Ok(Self {
            cx: Context { regions, srqs: Slab::new(), events: Vec::new(), now, turn: TURN },
            qps: Slab::new(),
            by_number: HashMap::new(),
            numbers: Shuffle::new(NUMBER_BITS)?,
            index,
            site,
            registry: registry.try_clone()?,
            mailbox,
            scratch: vec![0; BATCH].into(),
            readers: Turns::default(),
            writers: Turns::default(),
            holding: Line::default(),
            watched: Line::default(),
            next_sweep: None,
            deadlines: BTreeSet::new(),
            retiring: VecDeque::new(),
            short_turns_until: now,
            flushed: false,
            retimed: false,
            moved: false,
        })
    }

    /// Reads the clock, since the thread may have slept after the last tick.
    fn clock(&mut self) -> Instant {
        self.cx.now = self.cx.now.max(Instant::now());
        self.cx.now
    }
}
