//! Two workers on a fabric, driven from one thread through the traits alone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::fabric::Options;
use crate::{FabricDriver, Mem, Network, NetworkEvent};
use mcm_proto::{Dialect, PortInfo, QpAddr};
use mio::{Events, Poll};
use mix_proto::model::{Access, Op, PathOptions, Remote, Status};
use mix_shm::{Mapping, PAGE, Piece, sealed_memfd};
use proxy_core::Memory;
use proxy_core::fabric::{
    DomainId, Event, Path, Payload, QpId, QpSpec, Receives, Registered, Registration, Sge, Work,
};

/// The send depth of every queue pair.
pub const DEPTH: u32 = 64;
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A fabric to test.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub open: &'a Open<'a>,
    /// Whether both workers belong to one daemon.
    pub one_daemon: bool,
}

/// Opens a fabric.
pub type Open<'a> = dyn Fn(&Options, &mio::Registry) -> std::io::Result<Box<dyn Network>> + 'a;

/// What a case unwinds with when the device lacks the optional feature that it is about.
pub struct Lacks(pub &'static str);

/// Ends the case unless the device has `feature`.
pub fn require(present: bool, feature: &'static str) {
    if !present {
        std::panic::resume_unwind(Box::new(Lacks(feature)));
    }
}

/// A daemon's control thread.
pub struct Control {
    pub network: Box<dyn Network>,
    pub events: VecDeque<NetworkEvent>,
    poll: Poll,
}

/// A worker, with one domain.
pub struct Side {
    pub fabric: Box<dyn FabricDriver>,
    pub port: PortInfo,
    pub domain: DomainId,
    pub events: VecDeque<Event>,
    pub poll: Poll,
}

/// Registered memory, at an address that is not the daemon's own.
pub struct Area {
    pub memory: Mem,
    pub registered: Registered,
    pub addr: u64,
}

impl Area {
    pub fn sge(&self, offset: u64, len: u32) -> Sge {
        Sge { region: self.registered.id, len, offset }
    }

    pub fn at(&self, offset: u64) -> Remote {
        Remote { addr: self.addr + offset, key: self.registered.key }
    }

    pub fn bytes(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes);
        bytes
    }
}

/// Bytes that differ with `seed` and do not repeat at a power of two.
pub fn pattern(seed: u8, len: usize) -> Vec<u8> {
    let mut bytes = (1..=251).map(|byte: u8| byte ^ seed).collect::<Vec<_>>().repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// Memory as a client would share it.
pub fn shared_memory(len: u64) -> Mem {
    let len = len.next_multiple_of(PAGE);
    let fd = sealed_memfd(c"conformance", len).unwrap();
    Mapping::shared(vec![Piece { fd, offset: 0, len }]).unwrap().into()
}

impl Side {
    pub fn registration(&self, len: u64, access: Access) -> Registration<Mem> {
        let (domain, memory) = (self.domain, shared_memory(len));
        Registration { domain, memory, offset: 0, len, addr: 0x7000_0000_0000, access }
    }

    pub fn register(&mut self, what: Registration<Mem>) -> Area {
        let (memory, addr) = (what.memory.clone(), what.addr);
        Area { memory, addr, registered: self.fabric.register(what).unwrap() }
    }

    /// Zeroed memory with every right.
    pub fn area(&mut self, len: u64) -> Area {
        self.register(self.registration(len, Access::all()))
    }

    pub fn create_qp(&mut self, token: u64, receives: Receives) -> (QpId, u32) {
        let (domain, options) = (self.domain, PathOptions::default());
        self.fabric
            .create_qp(&QpSpec { token, domain, send_depth: DEPTH, receives, options })
            .unwrap()
    }

    pub fn post(&mut self, qp: QpId, op: Op, payload: Payload<'_>) {
        self.fabric.post(qp, &Work { op, payload, solicited: false, lazy: false });
    }

    /// One pass of its event loop, after waiting for at most `wait`. Says whether anything moved.
    pub fn step(&mut self, wait: Duration) -> bool {
        let (mut ready, mut events) = (Events::with_capacity(64), Vec::new());
        self.poll.poll(&mut ready, Some(wait)).unwrap();
        ready.iter().for_each(|event| self.fabric.ready(event));
        self.fabric.tick(Instant::now());
        let moved = self.fabric.poll(&mut events);
        self.fabric.flush();
        self.events.extend(events);
        moved || !ready.is_empty()
    }

    /// Whether a descriptor would wake its thread.
    pub fn is_woken(&mut self) -> bool {
        let mut ready = Events::with_capacity(64);
        self.poll.poll(&mut ready, Some(Duration::ZERO)).unwrap();
        ready.iter().for_each(|event| self.fabric.ready(event));
        !ready.is_empty()
    }
}

/// Side `A` connects to side `B`.
pub const A: usize = 0;
pub const B: usize = 1;

pub struct Rig {
    pub sides: Vec<Side>,
    pub controls: Vec<Control>,
}

impl Rig {
    pub fn new(subject: Subject) -> Self {
        Self::with_peer_timeout(subject, 2 * PATIENCE)
    }

    pub fn with_peer_timeout(subject: Subject, peer_timeout: Duration) -> Self {
        let listen = ([127, 0, 0, 1], 0).into();
        let options = Options { listen, peer_timeout, ..Options::default() };
        let mut rig = Self { sides: Vec::new(), controls: Vec::new() };
        for index in 0..2 {
            if index == 0 || !subject.one_daemon {
                let poll = Poll::new().unwrap();
                let network = (subject.open)(&options, poll.registry()).unwrap();
                rig.controls.push(Control { network, events: VecDeque::new(), poll });
            }
            let (network, poll) =
                (&mut rig.controls.last_mut().unwrap().network, Poll::new().unwrap());
            let port =
                network.ports().into_iter().find(|port| port.active).expect("an active port");
            let mut fabric = network.worker(index, poll.registry()).unwrap();
            let domain = fabric.create_domain(port.id).unwrap();
            rig.sides.push(Side { fabric, port, domain, events: VecDeque::new(), poll });
        }
        rig
    }

    pub fn a(&mut self) -> &mut Side {
        &mut self.sides[A]
    }

    pub fn b(&mut self) -> &mut Side {
        &mut self.sides[B]
    }

    pub fn has_atomics(&self) -> bool {
        self.sides.iter().all(|side| side.port.limits.atomics)
    }

    /// Connects two queue pairs, the passive one first.
    pub fn join(&mut self, a: (QpId, u32), b: (QpId, u32)) {
        for (own, qp, other, qpn) in [(B, b.0, A, a.1), (A, a.0, B, b.1)] {
            let route = self.sides[other].port.route(Dialect::Mcm);
            let side = &mut self.sides[own];
            let path = Path {
                tenant: String::new(),
                remote: QpAddr { qpn, ..route },
                route,
                local_gid: side.port.gid,
                active: own == A,
                mtu: side.port.mtu,
                reads_in: 4,
                reads_out: 4,
            };
            side.fabric.connect_qp(qp, &path).unwrap();
        }
    }

    /// A connection whose queue pairs both have `token`.
    pub fn connect_with(&mut self, token: u64, receives_of_b: Receives) -> (QpId, QpId) {
        let a = self.a().create_qp(token, Receives::Own(DEPTH));
        let b = self.b().create_qp(token, receives_of_b);
        self.join(a, b);
        (a.0, b.0)
    }

    /// A connection with token 1 and receive queues of its own.
    pub fn connect(&mut self) -> (QpId, QpId) {
        self.connect_with(1, Receives::Own(DEPTH))
    }

    pub fn step_controls(&mut self) {
        for Control { network, events, poll } in &mut self.controls {
            let (mut ready, mut fresh) = (Events::with_capacity(64), Vec::new());
            poll.poll(&mut ready, Some(Duration::ZERO)).unwrap();
            ready.iter().for_each(|event| network.ready(event));
            network.poll(Instant::now(), &mut fresh);
            events.extend(fresh);
        }
    }

    pub fn step(&mut self) {
        self.step_controls();
        if self.sides.iter_mut().fold(false, |moved, side| side.step(Duration::ZERO) | moved) {
            return;
        }
        std::thread::sleep(Duration::from_micros(200));
    }

    /// Runs everything until `found` gives something.
    #[track_caller]
    pub fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(value) = found(self) {
                return value;
            }
            let events: Vec<_> = self.sides.iter().map(|side| &side.events).collect();
            assert!(Instant::now() < deadline, "waited in vain; unread events: {events:?}");
            self.step();
        }
    }

    /// Runs everything for long enough that what should not happen probably would have.
    pub fn idle(&mut self, time: Duration) {
        let end = Instant::now() + time;
        self.until(|_| (Instant::now() > end).then_some(()));
    }

    #[track_caller]
    pub fn next(&mut self, side: usize) -> Event {
        self.until(|rig| rig.sides[side].events.pop_front())
    }

    /// Expects exactly `wanted` requests to succeed next, however they are grouped.
    #[track_caller]
    pub fn expect_done(&mut self, side: usize, wanted: u32) {
        let mut done = 0;
        while done < wanted {
            match self.next(side) {
                Event::Done { count, .. } if count > 0 => done += count,
                other => panic!("after {done} of {wanted} requests: {other:?}"),
            }
        }
        assert_eq!(done, wanted);
    }

    #[track_caller]
    pub fn expect_stop(&mut self, side: usize) -> Status {
        match self.next(side) {
            Event::Stopped { status, cause, .. } if !cause.is_empty() => status,
            other => panic!("not a stop with a cause: {other:?}"),
        }
    }

    /// Expects a successful receive, and returns its id, length and immediate.
    #[track_caller]
    pub fn expect_receive(&mut self, side: usize) -> (u64, u32, Option<[u8; 4]>) {
        match self.next(side) {
            Event::Received { id, status: Status::SUCCESS, len, immediate, .. } => {
                (id, len, immediate)
            }
            other => panic!("not a successful receive: {other:?}"),
        }
    }
}
