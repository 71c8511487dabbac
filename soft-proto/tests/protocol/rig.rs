//! Workers on a network of pipes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mcm_proto::{PortId, QpAddr, Route};
use mix_proto::model::{Access, Atomic, Op, PathOptions, Remote, Status};
use proxy_core::fabric::{
    DomainId, Event, Path, Payload, QpId, QpSpec, Receives, Registered, Registration, Sge, Work,
};
use proxy_core::{Fabric, Memory};
use soft_proto::SoftFabric;
use soft_proto::pipes::{Network, Port};

pub const DEPTH: u32 = 64;
pub const PEER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Bytes(Rc<RefCell<Vec<u8>>>);

impl Bytes {
    fn new(len: u64) -> Self {
        Self(Rc::new(RefCell::new(vec![0; len as usize])))
    }

    pub fn get(&self, offset: u64, len: u32) -> Vec<u8> {
        self.0.borrow()[offset as usize..][..len as usize].to_vec()
    }
}

impl Memory for Bytes {
    fn size(&self) -> u64 {
        self.0.borrow().len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0.borrow()[offset as usize..][..into.len()]);
    }

    fn place(&self, offset: u64, bytes: &[u8]) {
        self.0.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn place_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize) {
        self.place(offset, &source.get(source_offset, len as u32));
    }

    fn atomic(&self, offset: u64, atomic: Atomic) -> u64 {
        let Atomic::FetchAdd(add) = atomic else { panic!("no test swaps") };
        let old = u64::from_ne_bytes(self.get(offset, 8).try_into().unwrap());
        self.place(offset, &(old + add).to_ne_bytes());
        old
    }

    fn discard(&self, _offset: u64, _len: u64) {}
}

pub struct Area {
    pub memory: Bytes,
    pub registered: Registered,
}

impl Area {
    pub fn sge(&self, offset: u64, len: u32) -> Sge {
        Sge { region: self.registered.id, len, offset }
    }

    pub fn at(&self, addr: u64) -> Remote {
        Remote { addr, key: self.registered.key }
    }
}

pub struct Worker {
    pub fabric: SoftFabric<Port<Bytes>>,
    pub domain: DomainId,
    pub events: VecDeque<Event>,
    /// It gets no passes, as if its daemon had been sent SIGSTOP.
    pub stopped: bool,
}

impl Worker {
    pub fn area(&mut self, len: u64) -> Area {
        let (domain, memory, access) = (self.domain, Bytes::new(len), Access::all());
        let what = Registration { domain, memory: memory.clone(), offset: 0, len, addr: 0, access };
        Area { memory, registered: self.fabric.register(what).unwrap() }
    }

    pub fn create_qp(&mut self, token: u64, receives: Receives) -> (QpId, u32) {
        let (domain, options) = (self.domain, PathOptions::default());
        let spec = QpSpec { token, domain, send_depth: DEPTH, receives, options };
        self.fabric.create_qp(&spec).unwrap()
    }

    pub fn post(&mut self, qp: QpId, op: Op, payload: Payload<'_>) {
        self.fabric.post(qp, &Work { op, payload, solicited: false, lazy: false });
    }

    pub fn pass(&mut self, now: Instant) {
        let mut events = Vec::new();
        self.fabric.tick(now);
        self.fabric.poll(&mut events);
        self.fabric.flush();
        self.events.extend(events);
    }

    /// Takes its events, and returns how many requests they complete.
    pub fn done(&mut self) -> u32 {
        let count = |event| match event {
            Event::Done { count, .. } => count,
            other => panic!("{other:?}"),
        };
        self.events.drain(..).map(count).sum()
    }

    /// Takes its events, and returns the queue pair, id and length of each receive that they use.
    pub fn received(&mut self) -> Vec<(u64, u64, u32)> {
        let receive = |event| match event {
            Event::Received { qp, id, status: Status::SUCCESS, len, .. } => (qp, id, len),
            other => panic!("{other:?}"),
        };
        self.events.drain(..).map(receive).collect()
    }

    pub fn stall(&self, qp: QpId) -> &'static str {
        self.fabric.stream_status(qp).unwrap().stall.unwrap_or_default()
    }
}

pub fn path(qpn: u32, active: bool) -> Path {
    Path {
        tenant: String::new(),
        remote: QpAddr { qpn, ..QpAddr::default() },
        route: Route::default(),
        local_gid: Default::default(),
        active,
        mtu: 5,
        reads_in: 4,
        reads_out: 4,
    }
}

pub struct Rig {
    pub network: Network<Bytes>,
    pub workers: Vec<Worker>,
    pub now: Instant,
}

impl Rig {
    pub fn new(workers: u16) -> Self {
        let (network, now) = (Network::new(1, Bytes::new), Instant::now());
        let worker = |index| {
            let mut fabric = network.fabric(index, PEER_TIMEOUT, now);
            let domain = fabric.create_domain(PortId(0)).unwrap();
            Worker { fabric, domain, events: VecDeque::new(), stopped: false }
        };
        Self { workers: (0..workers).map(worker).collect(), network, now }
    }

    /// Connects worker `from` to worker 0, by queue pairs whose token is `from`.
    pub fn connect(&mut self, from: usize, receives_of_0: Receives) -> (QpId, QpId) {
        let near = self.workers[from].create_qp(from as u64, Receives::Own(DEPTH));
        let far = self.workers[0].create_qp(from as u64, receives_of_0);
        self.workers[0].fabric.connect_qp(far.0, &path(near.1, false)).unwrap();
        self.workers[from].fabric.connect_qp(near.0, &path(far.1, true)).unwrap();
        self.settle();
        (near.0, far.0)
    }

    /// Gives each running worker a pass.
    pub fn pass(&mut self) {
        for worker in self.workers.iter_mut().filter(|worker| !worker.stopped) {
            worker.pass(self.now);
        }
    }

    /// Runs until nothing more can happen without time passing.
    pub fn settle(&mut self) {
        loop {
            self.pass();
            let mut running = self.workers.iter_mut().filter(|worker| !worker.stopped);
            let asleep = running
                .all(|Worker { fabric, .. }| fabric.rest() && !fabric.transport_mut().has_event());
            if !self.network.deliver_all() && asleep {
                return;
            }
        }
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.settle();
        while self.now < end {
            self.now += Duration::from_millis(50);
            self.settle();
        }
    }
}

/// Bytes that differ with `seed` and do not repeat at a power of two.
pub fn pattern(seed: u8, len: u32) -> Vec<u8> {
    (1..=251).cycle().take(len as usize).map(|byte: u8| byte ^ seed).collect()
}
