//! What the engines work with: the worker's belongings, and the client's.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Instant;

use mcm_proto::{Command, LogLimit, Owner, PortId, PortInfo};
use mix_proto::model::{Completion, CopyJob, CopyKind, Opcode, Status};

use crate::receives::Srq;
use crate::regions::{Regions, Span};
use crate::staging::Staging;
use crate::status::Counters;
use crate::table::Table;
use crate::{Fabric, Identity, Link, Memory, Output, Quotas, Settings};

/// A fabric and a link that share a kind of memory, as one type parameter.
pub trait World {
    type Memory: Memory;
    type Fabric: Fabric<Memory = Self::Memory> + ?Sized;
    type Link: Link<Memory = Self::Memory> + ?Sized;
}

pub struct Parts<F: ?Sized, L: ?Sized>(PhantomData<(Box<F>, Box<L>)>);

impl<F: Fabric + ?Sized, L: Link<Memory = F::Memory> + ?Sized> World for Parts<F, L> {
    type Memory = F::Memory;
    type Fabric = F;
    type Link = L;
}

/// What an [`Owner`] stands for within a client.
#[derive(Clone, Copy, Debug)]
pub enum Holder {
    Qp(u32),
    Listener(u32),
}

/// One limit for each kind of line, so that a flood of one does not hide another.
#[derive(Default)]
pub struct LogLimits {
    pub failure: LogLimit,
    pub pause: LogLimit,
    pub client: LogLimit,
    pub stray: LogLimit,
}

/// Logs at a limited rate.
macro_rules! limited {
    ($env:expr, $kind:ident, $level:ident, $($text:tt)*) => {
        match $env.log.$kind.allow($env.now) {
            Some(0) => tracing::$level!($($text)*),
            Some(held) => {
                tracing::$level!("{} ({held} such lines were left out)", format_args!($($text)*))
            }
            None => {}
        }
    };
}
pub(crate) use limited;

/// What all clients of a worker share.
pub struct Env<W: World> {
    pub index: u16,
    pub now: Instant,
    pub settings: Arc<Settings>,
    pub quotas: Arc<Quotas>,
    pub fabric: Box<W::Fabric>,
    pub ports: Vec<PortInfo>,
    pub outputs: VecDeque<Output>,
    /// The client's slot and its object, by [`Owner::id`].
    pub owners: HashMap<u64, (usize, Holder)>,
    /// When to look at a client's slot, and at which queue pair (0 for none). Early is harmless.
    pub timers: BinaryHeap<Reverse<(Instant, usize, u32)>>,
    pub log: LogLimits,
    pub seed: u64,
    pub serial: u64,
}

impl<W: World> Env<W> {
    pub fn port(&self, id: PortId) -> Option<&PortInfo> {
        self.ports.iter().find(|port| port.id == id)
    }

    pub fn command(&mut self, command: Command) {
        self.outputs.push_back(Output::Cm(command));
    }

    pub fn new_owner(&mut self, slot: usize, holder: Holder) -> Owner {
        self.serial += 1;
        self.owners.insert(self.serial, (slot, holder));
        Owner { worker: self.index, id: self.serial }
    }

    /// Tells the connection service that `owner` is gone, once.
    pub fn release(&mut self, owner: Owner) {
        if self.owners.remove(&owner.id).is_some() {
            self.command(Command::Release { owner, reason: Default::default() });
        }
    }

    /// A key that those seen before do not give away: SipHash of the secret seed and a count.
    pub fn random_key(&mut self) -> u32 {
        self.serial += 1;
        let mut hasher = DefaultHasher::new();
        (self.seed, self.serial).hash(&mut hasher);
        (hasher.finish() as u32).max(1)
    }
}

/// Keeps one object from filling the timer heap.
#[derive(Debug, Default)]
pub struct Alarm(Option<Instant>);

impl Alarm {
    pub fn set<W: World>(&mut self, env: &mut Env<W>, at: Instant, slot: usize, qp: u32) {
        if self.0.is_none_or(|set| set <= env.now || at < set) {
            self.0 = Some(at);
            env.timers.push(Reverse((at, slot, qp)));
        }
    }
}

/// What all queue pairs of a client share.
pub struct Holdings<W: World> {
    pub slot: usize,
    pub identity: Identity,
    pub link: Box<W::Link>,
    /// Whether it speaks plain MIX.
    pub plain: bool,
    pub regions: Regions<W::Memory>,
    pub srqs: Table<Srq>,
    pub staging: Staging,
    pub counters: Counters,
    /// Work requests and receives that have not ended.
    pub pending: u32,
    /// Queue pairs that have a connection, in any state.
    pub connections: u32,
}

/// Names a copy: the queue pair, the engine, and the piece's number there.
#[derive(Clone, Copy, Debug)]
pub struct CopyToken {
    pub qp: u32,
    pub inbound: bool,
    pub piece: u32,
}

impl CopyToken {
    const PIECE_MASK: u32 = u32::MAX >> 1;

    pub fn pack(self) -> u64 {
        u64::from(self.qp) << 32 | u64::from(self.piece << 1 | u32::from(self.inbound))
    }

    pub fn unpack(token: u64) -> Self {
        Self { qp: (token >> 32) as u32, inbound: token & 1 == 1, piece: token as u32 >> 1 }
    }

    /// The piece's index in a queue whose front has the number `front`.
    pub fn index(self, front: u32) -> usize {
        (self.piece.wrapping_sub(front) & Self::PIECE_MASK) as usize
    }
}

/// Both of the above, for one call.
pub struct Cx<'a, W: World> {
    pub env: &'a mut Env<W>,
    pub client: &'a mut Holdings<W>,
}

impl<W: World> Cx<'_, W> {
    /// Ends a work request or a receive. An unsignalled success is only counted.
    #[inline]
    pub fn complete(&mut self, completion: &Completion, signaled: bool) {
        let counters = &mut self.client.counters;
        let receive = matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveImm);
        match completion.status {
            Status::SUCCESS if receive => counters.receives += 1,
            Status::SUCCESS => counters.requests += 1,
            Status::FLUSHED => counters.flushed_requests += 1,
            _ => counters.failed_requests += 1,
        }
        if receive {
            tracing::debug!(target: "recv", "client {}: {completion:?}", self.client.identity.id);
        } else {
            tracing::debug!(target: "data", "client {}: {completion:?}", self.client.identity.id);
        }
        self.client.pending -= 1;
        if signaled || !completion.status.is_ok() {
            self.client.link.complete(completion);
        }
    }

    /// Moves a span's bytes to or from staging. Shared memory is done at once; for ordinary
    /// memory, this starts a copy and returns true.
    pub fn transfer(&mut self, kind: CopyKind, span: Span, staging: u64, token: CopyToken) -> bool {
        self.client.counters.bytes_staged += u64::from(span.len);
        let Some((memory, offset)) = self.client.regions.memory(span) else {
            let job = CopyJob { kind, window: span.at, staging, len: span.len };
            self.client.link.copy(token.pack(), &job);
            return true;
        };
        let (area, len) = (self.client.link.staging(), span.len as usize);
        match kind {
            CopyKind::Fetch => area.place_from(staging, memory, offset, len),
            CopyKind::Place | CopyKind::PlaceLast => memory.place_from(offset, area, staging, len),
            CopyKind::Atomic(atomic) => {
                area.place(staging, &memory.atomic(offset, atomic).to_ne_bytes());
            }
        }
        false
    }
}
