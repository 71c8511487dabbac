//! What all clients of one worker share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Instant;

use mcm_proto::{Command, DisconnectReason, LogLimit, Owner, PortId, PortInfo};
use mix_proto::model::{Access, Error, ErrorCode, Remote};

use crate::fabric::{DomainId, Fabric, RegionId, Registration};
use crate::link::Link;
use crate::memory::Memory;
use crate::qp_numbers::QpNumbers;
use crate::settings::Settings;
use crate::shared::Shared;

/// A fabric and a link that share a kind of memory, as one type parameter.
pub trait Platform {
    type Memory: Memory;
    type Fabric: Fabric<Memory = Self::Memory> + ?Sized;
    type Link: Link<Memory = Self::Memory> + ?Sized;
}

pub struct PlatformOf<F: ?Sized, L: ?Sized>(PhantomData<(Box<F>, Box<L>)>);

impl<F: Fabric + ?Sized, L: Link<Memory = F::Memory> + ?Sized> Platform for PlatformOf<F, L> {
    type Memory = F::Memory;
    type Fabric = F;
    type Link = L;
}

/// What a worker has for the control thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant)]
pub enum Output {
    /// For the connection service.
    Cm(Command),
    /// A client is gone, with all that it held.
    Detached {
        /// Its [`Identity::id`](crate::Identity::id).
        client: u64,
    },
}

/// Names an object of a worker: the slot of its client, and its handle there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    pub slot: usize,
    /// 0 for the client itself.
    pub handle: u32,
}

/// What an [`Owner`] stands for.
#[derive(Clone, Copy, Debug)]
pub enum Owned {
    Connection(ObjectId),
    Listener(ObjectId),
}

/// One limit for each kind of line, so that a flood of one does not hide another.
#[derive(Default)]
pub struct LogLimits {
    pub failure: LogLimit,
    pub pause: LogLimit,
    pub client: LogLimit,
    pub stray: LogLimit,
}

/// A registration that lets the peer reach just the bytes of one fragment, while it is in flight.
#[derive(Clone, Copy, Debug)]
pub struct PeerWindow {
    pub id: RegionId,
    pub remote: Remote,
}

pub struct Env<P: Platform> {
    pub index: u16,
    pub now: Instant,
    pub settings: Arc<Settings>,
    pub shared: Arc<Shared>,
    pub fabric: Box<P::Fabric>,
    pub ports: Vec<PortInfo>,
    pub outputs: VecDeque<Output>,
    pub numbers: QpNumbers<ObjectId>,
    /// By [`Owner::id`].
    pub owners: HashMap<u64, Owned>,
    /// When to look at an object. Early is harmless.
    pub timers: BinaryHeap<Reverse<(Instant, ObjectId)>>,
    pub log: LogLimits,
    /// An upgrade is under way: nothing new is taken from clients, and connections stay without a
    /// transport.
    pub held: bool,
    /// The present pass has given a client a notice or a copy job.
    pub told_client: bool,
    seed: u64,
    pub serial: u64,
}

fn secret_hash(seed: u64, serial: u64) -> u32 {
    let mut hasher = DefaultHasher::new();
    (seed, serial).hash(&mut hasher);
    hasher.finish() as u32
}

impl<P: Platform> Env<P> {
    pub fn new(
        now: Instant,
        index: u16,
        settings: Arc<Settings>,
        shared: Arc<Shared>,
        fabric: Box<P::Fabric>,
        seed: u64,
    ) -> Self {
        let numbers = QpNumbers::new(index, settings.workers, secret_hash(seed, 0));
        let (ports, outputs, owners, timers, log) = Default::default();
        Self {
            index,
            now,
            settings,
            shared,
            fabric,
            ports,
            outputs,
            numbers,
            owners,
            timers,
            log,
            held: false,
            told_client: false,
            seed,
            serial: 0,
        }
    }

    pub fn port(&self, id: PortId) -> Option<&PortInfo> {
        self.ports.iter().find(|port| port.id == id)
    }

    pub fn active_port(&self, id: PortId) -> Result<PortInfo, Error> {
        let port = self.port(id).filter(|port| port.active).cloned();
        port.ok_or_else(|| Error::new(ErrorCode::NoDevice, "the port is down"))
    }

    pub fn command(&mut self, command: Command) {
        self.outputs.push_back(Output::Cm(command));
    }

    /// A number that this worker has not given before; never 0.
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn new_owner(&mut self, owned: Owned) -> Owner {
        let id = self.next_serial();
        self.owners.insert(id, owned);
        Owner { worker: self.index, id }
    }

    /// Takes on an owner that an earlier process made.
    pub fn restore_owner(&mut self, id: u64, owned: Owned) -> Owner {
        self.owners.insert(id, owned);
        Owner { worker: self.index, id }
    }

    /// Forgets an owner that the connection service has finished with, or never heard of.
    pub fn forget(&mut self, owner: Owner) {
        self.owners.remove(&owner.id);
    }

    /// Tells the connection service that `owner` is gone, once.
    pub fn release(&mut self, owner: Owner, reason: DisconnectReason) {
        if self.owners.remove(&owner.id).is_some() {
            self.command(Command::Release { owner, reason });
        }
    }

    /// A key that those seen before do not give away: SipHash of the secret seed and a count.
    pub fn random_key(&mut self) -> u32 {
        secret_hash(self.seed, self.next_serial()).max(1)
    }

    /// A registration of `memory` whose address is the core's to choose.
    pub fn registration(
        &self,
        domain: DomainId,
        memory: &P::Memory,
        (offset, len): (u64, u64),
        access: Access,
    ) -> Registration<P::Memory> {
        // Any page-aligned base will do but 0, which a peer takes for "no ring".
        const BASE: u64 = 1 << 44;
        let addr = self.fabric.own_address(memory, offset).unwrap_or(BASE + offset);
        Registration { domain, memory: memory.clone(), offset, len, addr, access }
    }

    /// Registers `range` of `memory` at once, and says what peers call it.
    pub fn open_window(
        &mut self,
        domain: DomainId,
        memory: &P::Memory,
        range: (u64, u64),
        access: Access,
    ) -> Result<PeerWindow, Error> {
        let what = self.registration(domain, memory, range, access);
        let addr = what.addr;
        let registered = self.fabric.register(what)?;
        Ok(PeerWindow { id: registered.id, remote: Remote { addr, key: registered.key } })
    }
}

/// Keeps one object from filling the timer heap.
#[derive(Debug, Default)]
pub struct Alarm(Option<Instant>);

impl Alarm {
    pub fn set<P: Platform>(&mut self, env: &mut Env<P>, at: Instant, object: ObjectId) {
        if self.0.is_none_or(|set| set <= env.now || at < set) {
            self.0 = Some(at);
            env.timers.push(Reverse((at, object)));
        }
    }
}
