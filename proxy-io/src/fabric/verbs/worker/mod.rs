//! A worker's side: the core's `Fabric` on verbs objects.

mod adapter;
mod bounce;
mod completions;
mod ids;
mod queue;
mod sends;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;
use mcm_proto::PortId;
use mio::{Registry, Token};
use mix_proto::model::{Error, ErrorCode, MAX_DIRECT_SEGMENTS, MAX_INLINE};
use mix_shm::Mapping;
use proxy_core::Fabric;
use proxy_core::fabric::{
    DomainId, Event, Path, PathError, Payload, QpId, QpSpec, RegionId, Registered, Registration,
    Sge, SrqId, Work,
};
use slab::Slab;

use self::adapter::Adapter;
use self::bounce::Bounce;
use self::ids::{Key, Source};
use self::queue::Queue;
use super::port::{Port, PortTable};
use super::side::{Mailbox, Pool, Sending};
use super::sys::{self, Chain, Completion, SendData, SharedQueue};
use crate::fabric::Options;
use crate::{FABRIC_TOKENS, FabricDriver, Mem};

/// Each device has two tokens after this one.
const MAILBOX: Token = Token(FABRIC_TOKENS);
/// Pinning more than this could hold up other clients, so a side thread does it.
const PIN_AT_ONCE: u64 = 1 << 20;

/// What other threads tell a worker.
pub enum Message {
    Registered {
        token: u64,
        serial: u64,
        result: io::Result<sys::Region>,
    },
    Deregistered {
        token: u64,
    },
    /// The control thread has given up the device with this port serial.
    DeviceLost(u64),
}

// The verbs objects in these three are `None` once their device has gone. `serial` names the
// opening of the device that they were made on.

struct Domain {
    bounce: Option<Bounce>,
    port: Arc<Port>,
    adapter: usize,
    serial: u64,
}

struct Region {
    region: Option<sys::Region>,
    serial: u64,
}

struct Shared {
    queue: Option<Arc<SharedQueue>>,
    key: Key,
    depth: u32,
    /// The caller's ids of the receives that are posted.
    ids: Slab<u64>,
    serial: u64,
}

/// The verbs fabric of one worker.
pub struct VerbsFabric {
    queues: Slab<Queue>,
    shared: Slab<Shared>,
    regions: Slab<Region>,
    domains: Slab<Domain>,
    adapters: Slab<Adapter>,
    last_serial: u64,
    generation: u16,
    /// The queue pairs with requests to post.
    dirty: Vec<Key>,
    stopping: Vec<Key>,
    next_probes: Option<Instant>,
    /// Tokens that are ready, counted from [`MAILBOX`].
    ready: Vec<usize>,
    news: Vec<Event>,
    chain: Chain,
    room: Vec<Completion>,
    mailbox: Mailbox<Message>,
    pinning: Pool,
    table: PortTable,
    options: Options,
    registry: Registry,
}

fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the RDMA device is gone")
}

fn refusal(error: io::Error) -> Error {
    let code = match error.kind() {
        io::ErrorKind::NotFound => ErrorCode::NoDevice,
        io::ErrorKind::InvalidInput => ErrorCode::Invalid,
        io::ErrorKind::Unsupported => ErrorCode::Unsupported,
        _ => ErrorCode::NoResources,
    };
    Error::new(code, error.to_string())
}

/// The queue pair with this key, unless it has stopped or is destroyed.
#[inline]
fn live(queues: &mut Slab<Queue>, key: Key) -> Option<&mut Queue> {
    queues.get_mut(key.slot()).filter(|queue| queue.key == key && !queue.released)
}

/// A list for the adapter, unless a region's device has gone.
#[inline]
fn translate(
    regions: &Slab<Region>,
    sges: &[Sge],
) -> Option<ArrayVec<sys::Sge, MAX_DIRECT_SEGMENTS>> {
    let region = |sge: &Sge| regions.get(sge.region.0 as usize)?.region.as_ref();
    sges.iter().map(|sge| Some(region(sge)?.sge(sge.offset, sge.len))).collect()
}

impl VerbsFabric {
    /// Makes one. Devices are opened when a domain first needs them.
    pub fn new(
        options: &Options,
        table: &PortTable,
        pinning: &Pool,
        registry: &Registry,
    ) -> io::Result<Self> {
        Ok(Self {
            queues: Slab::new(),
            shared: Slab::new(),
            regions: Slab::new(),
            domains: Slab::new(),
            adapters: Slab::new(),
            last_serial: 0,
            generation: 0,
            dirty: Vec::new(),
            stopping: Vec::new(),
            next_probes: None,
            ready: Vec::new(),
            news: Vec::new(),
            chain: Chain::default(),
            room: vec![Completion::default(); completions::BATCH],
            mailbox: Mailbox::new(registry, MAILBOX)?,
            pinning: pinning.clone(),
            table: table.clone(),
            options: options.clone(),
            registry: registry.try_clone()?,
        })
    }

    /// The way to send it messages.
    pub fn sending(&self) -> Sending<Message> {
        self.mailbox.sending.clone()
    }

    fn adapter_of(&self, port_serial: u64) -> Option<usize> {
        self.adapters.iter().find(|(_, open)| open.port_serial == port_serial).map(|found| found.0)
    }

    fn open_domain(&mut self, port: PortId) -> io::Result<usize> {
        let port = self.table.read().get(&port).cloned().ok_or_else(gone)?;
        let adapter = match self.adapter_of(port.serial) {
            Some(adapter) => adapter,
            None => {
                self.last_serial += 1;
                let token = Token(MAILBOX.0 + 1 + 2 * self.adapters.vacant_key());
                let inline_size = self.options.inline_size.min(MAX_INLINE as u32);
                let open =
                    Adapter::open(&port, self.last_serial, inline_size, &self.registry, token)?;
                self.adapters.insert(open)
            }
        };
        let open = &self.adapters[adapter];
        let bounce = Some(Bounce::new(sys::Domain::new(&open.channel.context)?)?);
        Ok(self.domains.insert(Domain { bounce, port, adapter, serial: open.serial }))
    }

    /// A domain's verbs object, and the serial of its device.
    fn domain(&self, id: DomainId) -> io::Result<(Arc<sys::Domain>, u64)> {
        let domain = &self.domains[id.0 as usize];
        Ok((domain.bounce.as_ref().ok_or_else(gone)?.domain.clone(), domain.serial))
    }

    fn keep_region(
        &mut self,
        serial: u64,
        made: io::Result<sys::Region>,
    ) -> Result<Registered, Error> {
        let region = made.map_err(refusal)?;
        if !self.adapters.iter().any(|(_, open)| open.serial == serial) {
            return Err(refusal(gone()));
        }
        let key = region.remote_key;
        let id = RegionId(self.regions.insert(Region { region: Some(region), serial }) as u32);
        Ok(Registered { id, key })
    }

    fn read_mail(&mut self) {
        while let Some(message) = self.mailbox.take() {
            match message {
                Message::Registered { token, serial, result } => {
                    let result = self.keep_region(serial, result);
                    self.news.push(Event::Registered { token, result });
                }
                Message::Deregistered { token } => self.news.push(Event::Deregistered { token }),
                Message::DeviceLost(port_serial) => {
                    if let Some(adapter) = self.adapter_of(port_serial) {
                        self.close_adapter(adapter, "it failed or was removed");
                    }
                }
            }
        }
    }

    fn flush_all(&mut self) {
        let mut dirty = std::mem::take(&mut self.dirty);
        dirty.retain(|key| self.flush_queue(*key));
        self.dirty = dirty;
    }

    /// Gathers news, and says whether anything moved.
    fn gather(&mut self) -> bool {
        while let Some(token) = self.ready.pop() {
            match token.checked_sub(1).map(|index| (index / 2, index % 2)) {
                None => self.read_mail(),
                Some((adapter, 0)) => {
                    self.adapters.get_mut(adapter).map_or((), Adapter::take_wake_ups)
                }
                Some((adapter, _)) => self.read_events(adapter),
            }
        }
        let moved = self.poll_lanes();
        if !self.stopping.is_empty() {
            self.finish_stops();
        }
        moved || !self.news.is_empty()
    }
}

impl Fabric for VerbsFabric {
    type Memory = Mem;

    fn allocate(&mut self, len: u64) -> Result<Mem, Error> {
        Mapping::private(len).map(Mem::from).map_err(refusal)
    }

    fn create_domain(&mut self, port: PortId) -> Result<DomainId, Error> {
        self.open_domain(port).map(|slot| DomainId(slot as u32)).map_err(refusal)
    }

    fn destroy_domain(&mut self, domain: DomainId) {
        self.domains.remove(domain.0 as usize);
    }

    fn register(&mut self, what: Registration<Mem>) -> Result<Registered, Error> {
        let (domain, serial) = self.domain(what.domain).map_err(refusal)?;
        self.keep_region(serial, sys::Region::new(&domain, what))
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.remove(region.0 as usize);
    }

    fn begin_register(&mut self, token: u64, what: Registration<Mem>) {
        match self.domain(what.domain) {
            Ok((domain, serial)) if what.len > PIN_AT_ONCE => {
                self.pinning.run(&self.mailbox.sending, move || Message::Registered {
                    token,
                    serial,
                    result: sys::Region::new(&domain, what),
                });
            }
            _ => {
                let result = self.register(what);
                self.news.push(Event::Registered { token, result });
            }
        }
    }

    fn begin_deregister(&mut self, token: u64, region: RegionId) {
        let region = self.regions.remove(region.0 as usize).region;
        match region.filter(|region| region.len > PIN_AT_ONCE) {
            Some(region) => self.pinning.run(&self.mailbox.sending, move || {
                drop(region);
                Message::Deregistered { token }
            }),
            None => self.news.push(Event::Deregistered { token }),
        }
    }

    fn create_srq(&mut self, domain: DomainId, depth: u32) -> Result<SrqId, Error> {
        let key = self.new_key(self.shared.vacant_key()).map_err(refusal)?;
        let ((domain, serial), depth) = (self.domain(domain).map_err(refusal)?, depth.max(1));
        let queue = Some(SharedQueue::new(&domain, depth).map_err(refusal)?);
        Ok(SrqId(self.shared.insert(Shared { queue, key, depth, ids: Slab::new(), serial }) as u32))
    }

    fn destroy_srq(&mut self, srq: SrqId) {
        self.shared.remove(srq.0 as usize);
    }

    fn post_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        let shared = &mut self.shared[srq.0 as usize];
        let usable = shared.queue.as_ref().zip(translate(&self.regions, sges));
        let (queue, sges) = usable.ok_or_else(|| refusal(gone()))?;
        let index = shared.ids.vacant_key() as u32;
        queue.post(shared.key.request_id(Source::Shared, index), &sges).map_err(|error| {
            Error::new(ErrorCode::NoResources, format!("the adapter refused a receive: {error}"))
        })?;
        shared.ids.insert(id);
        Ok(())
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, u32), Error> {
        self.create_queue(spec).map(|(slot, number)| (QpId(slot as u32), number)).map_err(refusal)
    }

    fn connect_qp(&mut self, qp: QpId, path: &Path) -> Result<(), PathError> {
        self.connect_queue(qp.0 as usize, path)
    }

    #[inline]
    fn post(&mut self, qp: QpId, work: &Work<'_>) {
        let queue = &mut self.queues[qp.0 as usize];
        if queue.ending.is_some() || queue.released {
            return;
        }
        let data = match work.payload {
            Payload::Inline(bytes) => Some(queue.sends.stash(bytes)),
            Payload::Sges(sges) => translate(&self.regions, sges).map(SendData::Sges),
        };
        let key = queue.key;
        let Some(data) = data else {
            self.begin_stop(key, "a request names memory that is not registered");
            return;
        };
        if !queue.sends.has_queued() {
            self.dirty.push(key);
        }
        queue.sends.push(work.op, data, work.solicited, work.lazy);
    }

    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) {
        let queue = &mut self.queues[qp.0 as usize];
        let (Some(pair), None, key) = (&queue.pair, &queue.ending, queue.key) else { return };
        let sges = translate(&self.regions, sges).ok_or_else(gone);
        match sges.and_then(|sges| pair.post_receive(key.request_id(Source::Receive, 0), &sges)) {
            Ok(()) => queue.receive_ids.push_back(id),
            Err(error) => {
                self.begin_stop(key, &format!("the adapter refused a receive: {error}"));
            }
        }
    }

    fn stop_qp(&mut self, qp: QpId) {
        self.begin_stop(self.queues[qp.0 as usize].key, "it was stopped on this side");
    }

    fn destroy_qp(&mut self, qp: QpId) {
        let slot = qp.0 as usize;
        let number = self.queues[slot].pair.take().map(|pair| pair.number);
        self.release_queue(slot, number);
        let token = self.queues.remove(slot).token;
        self.news.retain(|event| match event {
            Event::Done { qp, .. }
            | Event::AtomicDone { qp, .. }
            | Event::Received { qp, .. }
            | Event::Immediate { qp, .. }
            | Event::Stopped { qp, .. } => *qp != token,
            Event::Registered { .. } | Event::Deregistered { .. } => true,
        });
    }

    fn flush(&mut self) {
        if !self.dirty.is_empty() {
            self.flush_all();
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let moved = self.gather();
        events.append(&mut self.news);
        moved
    }
}

impl FabricDriver for VerbsFabric {
    fn ready(&mut self, event: &mio::event::Event) {
        self.ready.extend(event.token().0.checked_sub(MAILBOX.0));
    }

    fn rest(&mut self) -> bool {
        // A queue pair may have been waiting for the bounce slots that another has just freed.
        self.flush();
        for (_, adapter) in &mut self.adapters {
            for (_, lane) in &mut adapter.lanes {
                if !std::mem::replace(&mut lane.armed, true) {
                    lane.queue.arm();
                }
            }
        }
        let arms_were_spent = !self.ready.is_empty();
        !(self.gather() || arms_were_spent)
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self.next_probes.is_some_and(|due| due <= now) {
            self.probe(now);
        }
        self.next_probes.into_iter().chain(self.next_finish()).min()
    }
}
