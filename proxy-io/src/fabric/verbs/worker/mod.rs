//! A worker's side: the core's `Fabric` on verbs objects. This file only leads each call and each
//! completion to the object that it is about.

mod adapter;
mod bounce;
mod ids;
mod qp;
mod qp_table;
mod regions;
mod send_queue;
mod srq;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use mcm_proto::{Phase, PortId};
use mio::{Registry, Token};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::Fabric;
use proxy_core::fabric::{
    DomainId, Event, Path, PathError, QpCost, QpId, QpSpec, Receives, RegionId, Registered,
    Registration, Sge, SrqId, Work,
};
use slab::Slab;

use self::adapter::Adapter;
use self::bounce::Bounce;
use self::ids::{Generations, Key, Source};
use self::qp::{Cause, Placement, Qp};
use self::qp_table::QpTable;
use self::regions::RegionTable;
use self::srq::Srq;
use super::port::{Port, PortTable};
use super::sys::{self, AsyncEvent, Chain, Completion, DeviceFault, gone};
use super::threads::{Mailbox, MailboxSender, ThreadPool};
use crate::fabric::Options;
use crate::{FABRIC_TOKENS, FabricDriver, Mem};

/// Each device has two tokens after this one.
const MAILBOX: Token = Token(FABRIC_TOKENS);
/// Pinning more than this could hold up other clients, so a side thread does it.
const PIN_AT_ONCE: u64 = 1 << 20;
/// Completions taken from a queue at once.
const BATCH: usize = 64;
/// More batches than any completion queue holds, in case others fill it as fast as we empty it.
const MAX_BATCHES: usize = 1 << 13;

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
    DeviceLost(u64, DeviceFault),
    /// The [`PortTable`] has changed.
    PortsChanged,
}

struct Domain {
    /// `None` once its device has gone.
    bounce: Option<Bounce>,
    /// As it was when the domain was made.
    port: Arc<Port>,
    adapter: usize,
    /// The opening of the device that it was made on.
    serial: u64,
}

impl Domain {
    fn verbs(&self) -> io::Result<&Arc<sys::Domain>> {
        Ok(&self.bounce.as_ref().ok_or_else(gone)?.domain)
    }

    /// Its port as it is now: addresses, partitions and the MTU all change.
    fn current_port(&self, table: &PortTable) -> Arc<Port> {
        let table = table.read();
        let current = table.get(&self.port.info.id).filter(|port| port.serial == self.port.serial);
        current.unwrap_or(&self.port).clone()
    }
}

/// The verbs fabric of one worker.
pub struct VerbsFabric {
    qps: QpTable,
    srqs: Slab<Srq>,
    regions: RegionTable,
    domains: Slab<Domain>,
    adapters: Slab<Adapter>,
    last_serial: u64,
    generations: Generations,
    next_probes: Option<Instant>,
    /// Tokens that are ready, counted from [`MAILBOX`].
    ready: Vec<usize>,
    events: Vec<Event>,
    chain: Chain,
    batch: Box<[Completion; BATCH]>,
    mailbox: Mailbox<Message>,
    pinning: ThreadPool,
    table: PortTable,
    options: Options,
    registry: Registry,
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

impl VerbsFabric {
    /// Makes one. Devices are opened when a domain first needs them.
    pub fn new(
        options: &Options,
        table: &PortTable,
        pinning: &ThreadPool,
        registry: &Registry,
    ) -> io::Result<Self> {
        Ok(Self {
            qps: QpTable::default(),
            srqs: Slab::new(),
            regions: RegionTable::default(),
            domains: Slab::new(),
            adapters: Slab::new(),
            last_serial: 0,
            generations: Generations::default(),
            next_probes: None,
            ready: Vec::new(),
            events: Vec::new(),
            chain: Chain::default(),
            batch: Box::new([Completion::default(); BATCH]),
            mailbox: Mailbox::new(registry, MAILBOX)?,
            pinning: pinning.clone(),
            table: table.clone(),
            options: options.clone(),
            registry: registry.try_clone()?,
        })
    }

    /// The way to send it messages.
    pub fn sender(&self) -> MailboxSender<Message> {
        self.mailbox.sender.clone()
    }

    fn adapter_of(&self, port_serial: u64) -> Option<usize> {
        self.adapters.iter().find(|(_, open)| open.port_serial == port_serial).map(|found| found.0)
    }

    fn open_domain(&mut self, port: PortId) -> io::Result<DomainId> {
        let port = self.table.read().get(&port).cloned().ok_or_else(gone)?;
        let adapter = match self.adapter_of(port.serial) {
            Some(adapter) => adapter,
            None => {
                self.last_serial += 1;
                let token = Token(MAILBOX.0 + 1 + 2 * self.adapters.vacant_key());
                self.adapters.insert(Adapter::open(&port, self.last_serial, &self.registry, token)?)
            }
        };
        let open = &self.adapters[adapter];
        let bounce = Some(Bounce::new(sys::Domain::new(&open.channel.context)?)?);
        let domain = Domain { bounce, port, adapter, serial: open.serial };
        Ok(DomainId(self.domains.insert(domain) as u32))
    }

    fn open_qp(&mut self, spec: &QpSpec) -> io::Result<(QpId, u32)> {
        let key = self.generations.next_key(self.qps.vacant_slot())?;
        let domain = &self.domains[spec.domain.0 as usize];
        let (port, verbs) = (domain.current_port(&self.table), domain.verbs()?);
        let adapter = (domain.adapter, &mut self.adapters[domain.adapter]);
        let srq = match spec.receives {
            Receives::Shared(id) => Some(&self.srqs[id.0 as usize]),
            Receives::Own(_) | Receives::Immediates(_) => None,
        };
        let qp = Qp::new(key, spec, (&port, verbs), adapter, srq, self.options.signal_rate)?;
        let number = qp.number;
        self.qps.insert(qp);
        Ok((QpId(key.slot() as u32), number))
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
        Ok(self.regions.insert(region, serial))
    }

    fn read_mail(&mut self) {
        while let Some(message) = self.mailbox.take() {
            match message {
                Message::Registered { token, serial, result } => {
                    let result = self.keep_region(serial, result);
                    self.events.push(Event::Registered { token, result });
                }
                Message::Deregistered { token } => self.events.push(Event::Deregistered { token }),
                Message::DeviceLost(port_serial, fault) => {
                    if let Some(adapter) = self.adapter_of(port_serial) {
                        self.close_adapter(adapter, fault);
                    }
                }
                Message::PortsChanged => {
                    for key in self.qps.keys(Qp::is_connected) {
                        let port = |qp: &Qp| self.domains[qp.domain].current_port(&self.table);
                        self.qps.update(key, |qp| qp.follow(&port(qp)));
                    }
                }
            }
        }
    }

    /// Takes a device's asynchronous events.
    fn read_events(&mut self, adapter: usize) {
        while let Some(event) =
            self.adapters.get(adapter).and_then(|open| open.channel.context.next_event())
        {
            match event {
                AsyncEvent::QpFailed(key, fault) => {
                    self.qps.update(Key(key), |qp| qp.stop(Cause::Adapter(fault)));
                }
                AsyncEvent::LastReceive(key) => {
                    self.qps.update(Key(key), Qp::took_last_receive);
                }
                AsyncEvent::Fatal(fault) => self.close_adapter(adapter, fault),
                AsyncEvent::Other => {}
            }
        }
    }

    /// Takes up to `batches` from every completion queue, and says whether there was anything.
    #[inline]
    fn poll_cqs(&mut self, batches: usize) -> bool {
        let mut moved = false;
        for adapter in 0..self.adapters.capacity() {
            for cq in 0..self.adapters.get(adapter).map_or(0, |open| open.cqs.capacity()) {
                moved |= self.poll_cq(adapter, cq, batches);
            }
        }
        moved
    }

    #[inline]
    fn poll_cq(&mut self, adapter: usize, cq: usize, batches: usize) -> bool {
        let Self { adapters, qps, srqs, regions, domains, events, batch, .. } = self;
        let Adapter { cqs, sharing, .. } = &mut adapters[adapter];
        let Some(cq) = cqs.get_mut(cq) else { return false };
        let mut moved = false;
        for _ in 0..batches {
            let batch = cq.queue.poll(&mut batch[..]);
            moved |= !batch.is_empty();
            for completion in batch {
                match Key::split(completion.0.wr_id) {
                    (key, Source::Send, number) => qps.update(key, |qp| {
                        if let Some(bounce) = &mut domains[qp.domain].bounce {
                            qp.sent(number, completion, bounce, events);
                        }
                    }),
                    (key, Source::Receive, _) => {
                        qps.update(key, |qp| qp.received(completion, regions, events))
                    }
                    (key, Source::Shared, number) => {
                        let srq = srqs.get_mut(key.slot()).filter(|srq| srq.key == key);
                        let Some(receive) = srq.and_then(|srq| srq.take(number)) else { continue };
                        let Some(taker) = sharing.get(&completion.0.qp_num) else {
                            regions.release(receive);
                            continue;
                        };
                        qps.update(*taker, |qp| qp.used_up(receive, completion, regions, events))
                    }
                };
            }
            if batch.len() < BATCH {
                cq.drained();
                break;
            }
        }
        moved
    }

    /// Destroys a stopping queue pair, and reports it.
    fn finish_stop(&mut self, key: Key) {
        let Some(Placement { adapter, cq, .. }) = self.qps.live(key).and_then(|qp| qp.placement)
        else {
            return;
        };
        // Some drivers discard completions along with the queue pair, and others add some.
        self.poll_cq(adapter, cq, MAX_BATCHES);
        self.qps.update(key, Qp::destroy);
        self.poll_cq(adapter, cq, MAX_BATCHES);
        let stopped = self.release_qp(key.slot());
        self.events.extend(stopped);
    }

    /// Gives back what a destroyed queue pair held, and returns its last event.
    fn release_qp(&mut self, slot: usize) -> Option<Event> {
        self.qps.update_at(slot, |qp| {
            let Placement { adapter, cq, reservation } = qp.placement.take()?;
            self.adapters[adapter].release(cq, reservation);
            self.adapters[adapter].sharing.remove(&qp.number);
            qp.release(self.domains[qp.domain].bounce.as_mut(), &mut self.regions)
        })
    }

    /// Destroys all that was made on a device, and closes it. The handles stay valid, and dead.
    fn close_adapter(&mut self, adapter: usize, fault: DeviceFault) {
        let open = &self.adapters[adapter];
        let (name, serial) = (open.channel.context.name.clone(), open.serial);
        for key in self.qps.keys(|qp| qp.placement.is_some_and(|at| at.adapter == adapter)) {
            self.qps.update(key, |qp| qp.stop(Cause::DeviceGone(name.clone(), fault)));
            self.finish_stop(key);
        }
        for (_, srq) in self.srqs.iter_mut().filter(|(_, srq)| srq.serial == serial) {
            srq.close(&mut self.regions);
        }
        self.regions.lose(serial);
        for (_, domain) in self.domains.iter_mut().filter(|(_, domain)| domain.serial == serial) {
            domain.bounce = None;
        }
        self.adapters.remove(adapter).deregister(&self.registry);
    }

    /// Gathers events, and says whether anything moved.
    fn gather(&mut self) -> bool {
        while let Some(token) = self.ready.pop() {
            match token.checked_sub(1).map(|index| (index / 2, index % 2)) {
                None => self.read_mail(),
                Some((adapter, 0)) => {
                    if let Some(adapter) = self.adapters.get_mut(adapter) {
                        adapter.take_wake_ups();
                    }
                }
                Some((adapter, _)) => self.read_events(adapter),
            }
        }
        let moved = self.poll_cqs(1);
        for key in self.qps.take_finished() {
            self.finish_stop(key);
        }
        moved || !self.events.is_empty()
    }
}

impl Fabric for VerbsFabric {
    type Memory = Mem;

    fn allocate(&mut self, len: u64) -> Result<Mem, Error> {
        Mem::allocate(len).map_err(refusal)
    }

    fn own_address(&self, memory: &Mem, offset: u64) -> Option<u64> {
        Some(sys::own_address(memory, offset))
    }

    fn registers_cheaply(&self) -> bool {
        false
    }

    fn paces_reads(&self) -> bool {
        false
    }

    fn create_domain(&mut self, port: PortId) -> Result<DomainId, Error> {
        self.open_domain(port).map_err(refusal)
    }

    fn destroy_domain(&mut self, domain: DomainId) {
        self.domains.remove(domain.0 as usize);
    }

    fn register(&mut self, what: Registration<Mem>) -> Result<Registered, Error> {
        let domain = &self.domains[what.domain.0 as usize];
        let made = domain.verbs().and_then(|verbs| sys::Region::new(verbs, what));
        self.keep_region(domain.serial, made)
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.remove(region);
    }

    fn begin_register(&mut self, token: u64, what: Registration<Mem>) {
        let domain = &self.domains[what.domain.0 as usize];
        match (domain.verbs().cloned(), domain.serial) {
            (Ok(verbs), serial) if what.len > PIN_AT_ONCE => {
                self.pinning.run(&self.mailbox.sender, move || Message::Registered {
                    token,
                    serial,
                    result: sys::Region::new(&verbs, what),
                });
            }
            _ => {
                let result = self.register(what);
                self.events.push(Event::Registered { token, result });
            }
        }
    }

    fn begin_deregister(&mut self, token: u64, region: RegionId) {
        // Messages that have arrived already are delivered.
        if self.regions.has_receives(region) {
            self.poll_cqs(MAX_BATCHES);
        }
        match self.regions.remove(region).filter(|region| region.len > PIN_AT_ONCE) {
            Some(region) => self.pinning.run(&self.mailbox.sender, move || {
                drop(region);
                Message::Deregistered { token }
            }),
            None => self.events.push(Event::Deregistered { token }),
        }
    }

    fn create_srq(&mut self, domain: DomainId, depth: u32) -> Result<SrqId, Error> {
        let key = self.generations.next_key(self.srqs.vacant_key()).map_err(refusal)?;
        let domain = &self.domains[domain.0 as usize];
        let srq =
            domain.verbs().and_then(|verbs| Srq::new(verbs, key, depth.max(1), domain.serial));
        Ok(SrqId(self.srqs.insert(srq.map_err(refusal)?) as u32))
    }

    fn destroy_srq(&mut self, srq: SrqId) {
        self.srqs.remove(srq.0 as usize).close(&mut self.regions);
    }

    fn post_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        self.srqs[srq.0 as usize].post(id, sges, &mut self.regions).map_err(refusal)
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, u32), Error> {
        self.open_qp(spec).map_err(refusal)
    }

    fn connect_qp(&mut self, qp: QpId, path: &Path) -> Result<(), PathError> {
        self.qps.update_at(qp.0 as usize, |qp| {
            let port = self.domains[qp.domain].current_port(&self.table);
            let attributes = port.path(path, &qp.options, &self.options).map_err(|error| {
                PathError { phase: Phase::MovingToRtr, cause: error.to_string() }
            })?;
            qp.connect(&port, &attributes)
        })?;
        self.next_probes.get_or_insert_with(|| Instant::now() + self.options.peer_timeout / 6);
        Ok(())
    }

    #[inline]
    fn post(&mut self, qp: QpId, work: &Work<'_>) {
        self.qps.update_at(qp.0 as usize, |qp| qp.post(work, &self.regions));
    }

    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) {
        self.qps.update_at(qp.0 as usize, |qp| qp.post_receive(id, sges, &mut self.regions));
    }

    fn stop_qp(&mut self, qp: QpId) {
        self.qps.update_at(qp.0 as usize, |qp| qp.stop(Cause::Asked));
    }

    fn destroy_qp(&mut self, qp: QpId) {
        let slot = qp.0 as usize;
        self.qps.update_at(slot, Qp::destroy);
        self.release_qp(slot);
        let token = self.qps.remove(slot).token;
        self.events.retain(|event| match event {
            Event::Done { qp, .. }
            | Event::AtomicDone { qp, .. }
            | Event::Received { qp, .. }
            | Event::Immediate { qp, .. }
            | Event::Opened { qp }
            | Event::Stopped { qp, .. } => *qp != token,
            Event::Registered { .. } | Event::Deregistered { .. } => true,
        });
    }

    fn progress(&mut self, qp: QpId) -> u64 {
        self.qps.update_at(qp.0 as usize, Qp::progress)
    }

    fn qp_cost(&self, qp: QpId, _path: &Path) -> QpCost {
        self.qps.at(qp.0 as usize).cost
    }

    fn flush(&mut self) {
        self.qps.flush(|qp| {
            if let Some(bounce) = &mut self.domains[qp.domain].bounce {
                qp.flush(bounce, &mut self.chain);
            }
        });
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let moved = self.gather();
        events.append(&mut self.events);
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
            for (_, cq) in &mut adapter.cqs {
                if !std::mem::replace(&mut cq.armed, true) {
                    cq.queue.arm();
                }
            }
        }
        let arms_were_spent = !self.ready.is_empty();
        !(self.gather() || arms_were_spent)
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self.next_probes.is_some_and(|due| due <= now) {
            let connected = self.qps.keys(Qp::is_connected);
            self.next_probes = (!connected.is_empty()).then(|| now + self.options.peer_timeout / 6);
            for key in connected {
                self.qps.update(key, Qp::probe);
            }
            self.flush();
        }
        self.next_probes.into_iter().chain(self.qps.next_finish()).min()
    }
}
