//! A scripted client's steps: open, register, listen, connect, post.

use mcm_proto::{Addr, Dialect, Kind, QpAddr, Target};
use mix_proto::model::{
    Access, Backing, Completion, Error, Event, KeyChoice, PathOptions, ReceiveQueue, Remote, Reply,
    Request, Segment,
};
use proxy_core::Memory;

use crate::link::{Heard, Submission, Work};
use crate::memory::Bytes;
use crate::world::{World, port_of};

/// A registered region, and the memory behind it.
#[derive(Clone)]
pub struct Area {
    pub region: u32,
    pub key: u32,
    pub len: u64,
    memory: Bytes,
    base: u64,
}

/// What peers call a region's first byte.
const ADDR: u64 = 0x7000_0000;

impl Area {
    pub fn segment(&self, offset: u64, len: u32) -> Segment {
        Segment { region: self.region, offset, len }
    }

    pub fn remote(&self, offset: u64) -> Remote {
        Remote { addr: ADDR + offset, key: self.key }
    }

    pub fn put(&self, offset: u64, bytes: &[u8]) {
        self.memory.place(self.base + offset, bytes);
    }

    pub fn get(&self, offset: u64, len: u32) -> Vec<u8> {
        self.memory.get(self.base + offset, len)
    }

    pub fn holds(&self, offset: u64, bytes: &[u8]) -> bool {
        self.memory.holds(self.base + offset, bytes)
    }

    pub fn is_untouched(&self) -> bool {
        self.holds(0, &vec![0; self.len as usize])
    }
}

/// A client with one domain.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub id: usize,
    pub daemon: usize,
    pub kind: Kind,
    pub domain: u32,
    pub tenant: &'static str,
}

/// How a client is set up.
#[derive(Clone, Copy)]
pub struct Setup {
    pub kind: Kind,
    pub window: u64,
    pub plain: bool,
    pub path: PathOptions,
    pub tenant: &'static str,
}

impl Setup {
    pub fn of(kind: Kind) -> Self {
        Self { kind, window: 8 << 20, plain: false, path: PathOptions::default(), tenant: "" }
    }
}

/// Bytes that are never 0, and differ from place to place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len {
        bytes.extend_from_slice(&(rng.u64(..) | 0x0101_0101_0101_0101).to_ne_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// Asks for a connection to a service of a machine.
pub fn connect_request(qp: u32, dialect: Dialect, machine: usize, service: u16) -> Request<Bytes> {
    let target = Target::Raw(Addr::published(port_of(machine).route(dialect), None));
    Request::Connect { qp, dialect, target, service, private: Default::default(), timeout: None }
}

impl Client {
    pub fn open(world: &mut World, daemon: usize, setup: Setup) -> Self {
        let Setup { kind, window, plain, path, tenant } = setup;
        let id = world.attach(daemon, window, tenant);
        world.request(id, Request::Open { device: String::new(), port: 0, path, plain }).unwrap();
        Self { id, daemon, kind, tenant, domain: world.handle(id, Request::CreateDomain { kind }) }
    }

    pub fn try_register(
        &self,
        world: &mut World,
        shared: bool,
        len: u64,
        access: Access,
    ) -> Result<Area, Error> {
        let (memory, base) = if shared {
            (Bytes::new(len), 0)
        } else {
            let mut channel = world.channel(self.id);
            let base = channel.window_used;
            channel.window_used += len.next_multiple_of(8);
            (channel.window.clone(), base)
        };
        let backing = if shared {
            Backing::Shared { memory: memory.clone(), offset: 0 }
        } else {
            Backing::Window(base)
        };
        let (domain, key) = (self.domain, KeyChoice::Daemon);
        match world
            .request(self.id, Request::Register { domain, addr: ADDR, len, access, backing, key })?
        {
            Reply::Region { region, key } => Ok(Area { region, key, len, memory, base }),
            other => panic!("expected a region, got {other:?}"),
        }
    }

    /// Registers memory with every right that the domain allows for it.
    pub fn register(&self, world: &mut World, shared: bool, len: u64) -> Area {
        let access =
            if shared || self.kind != Kind::Host { Access::all() } else { Access::LOCAL_WRITE };
        self.try_register(world, shared, len, access).unwrap()
    }

    pub fn create_qp(&self, world: &mut World, srq: Option<u32>, card_qp: Option<QpAddr>) -> u32 {
        let domain = self.domain;
        world.handle(
            self.id,
            Request::CreateQp { domain, send_depth: 1024, receive_depth: 1024, srq, card_qp },
        )
    }

    /// The handle and the number of a new queue pair with short queues.
    pub fn create_numbered_qp(&self, world: &mut World) -> (u32, u32) {
        let (domain, srq, card_qp) = (self.domain, None, None);
        let request = Request::CreateQp { domain, send_depth: 64, receive_depth: 64, srq, card_qp };
        world.numbered(self.id, request)
    }

    pub fn listen(&self, world: &mut World, dialect: Dialect, service: u16) -> u32 {
        world.handle(
            self.id,
            Request::Listen { dialect, service, backlog: 64, domain: Some(self.domain) },
        )
    }

    /// Asks for a connection to a machine, and does not wait for the reply.
    pub fn connect(&self, world: &World, qp: u32, dialect: Dialect, machine: usize, service: u16) {
        world.ask(self.id, connect_request(qp, dialect, machine, service));
    }

    /// Waits for a request, and accepts it.
    pub fn accept(&self, world: &mut World, qp: u32) -> Result<Reply, Error> {
        let Event::Request { request, .. } = self.event(world) else {
            panic!("expected a request")
        };
        world.request(
            self.id,
            Request::Accept { request, qp, private: Default::default(), card_qp: None },
        )
    }

    pub fn event(&self, world: &mut World) -> Event {
        world.wait(self.id, |heard| {
            if let Heard::Event(event) = heard { Some(event.clone()) } else { None }
        })
    }

    pub fn completion(&self, world: &mut World) -> Completion {
        world.wait(
            self.id,
            |heard| if let Heard::Completion(done) = heard { Some(*done) } else { None },
        )
    }

    pub fn post(&self, world: &World, qp: u32, work: Work) {
        world.submit(self.id, Submission::Post(qp, work));
    }

    pub fn receive(&self, world: &World, qp: u32, id: u64, segments: &[Segment]) {
        world.submit(self.id, Submission::Receive(ReceiveQueue::Qp(qp), id, segments.to_vec()));
    }

    /// Takes all that it has heard.
    pub fn heard(&self, world: &World) -> Vec<Heard> {
        world.channel(self.id).heard.drain(..).collect()
    }

    /// Connects a new queue pair to a new one of `passive`, and returns both.
    pub fn join(&self, world: &mut World, passive: &Client) -> (u32, u32) {
        let qps = (self.create_qp(world, None, None), passive.create_qp(world, None, None));
        self.join_qps(world, passive, qps);
        qps
    }

    /// Connects one of its queue pairs to one of `passive`.
    pub fn join_qps(&self, world: &mut World, passive: &Client, qps: (u32, u32)) {
        let listener = passive.listen(world, Dialect::Mcm, 7);
        self.connect(world, qps.0, Dialect::Mcm, passive.daemon, 7);
        world.reply(self.id).unwrap();
        passive.accept(world, qps.1).unwrap();
        for client in [self, passive] {
            assert!(matches!(client.event(world), Event::Established { .. }));
        }
        world.request(passive.id, Request::Unlisten { listener }).unwrap();
    }
}
