//! Scripted runs of the simulation: one scenario a test.

mod deregistering;
mod field;
mod gate;
mod limits;
mod numbers;
mod pairings;
mod refusals;
mod upgrades;
mod vectors;

use std::sync::{Arc, Mutex};

use mcm_proto::{Dialect, Kind, Op};
use mix_proto::model::{Completion, Event, Op as Verb, Status};
use mpxy_sim::endpoint::{Area, Client, Setup, pattern};
use mpxy_sim::host::Host;
use mpxy_sim::link::{Heard, Work};
use mpxy_sim::world::World;
use proxy_core::Settings;

const SERVICE: u16 = 5;
const MIB: u32 = 1 << 20;

/// A card behind daemon 0 that has accepted a scripted host. The host has not sent its RTU.
struct Card {
    world: World,
    client: Client,
    qp: u32,
    area: Area,
    host: Host,
}

impl Card {
    fn awaiting_rtu(seed: u64) -> Self {
        let mut world = World::new(seed, &[Settings::default(), Settings::default()]);
        world.net.borrow_mut().journal = Some(Vec::new());
        let client = Client::open(&mut world, 0, Setup::of(Kind::CrossSocket));
        let (area, qp) =
            (client.register(&mut world, false, 4 << 20), client.create_qp(&mut world, None, None));
        client.listen(&mut world, Dialect::Mcm, SERVICE);
        let mut host = Host::connect(&mut world, SERVICE, 5);
        client.accept(&mut world, qp).unwrap();
        host.take_reply(&mut world);
        Self { world, client, qp, area, host }
    }

    fn connected(seed: u64) -> Self {
        let mut card = Self::awaiting_rtu(seed);
        card.rtu();
        assert!(matches!(card.client.event(&mut card.world), Event::Established { .. }));
        card
    }

    fn rtu(&mut self) {
        self.host.send(&mut self.world, Op::Rtu);
        self.world.settle();
    }

    fn receive(&self, id: u64, offset: u64, len: u32) {
        self.client.receive(&self.world, self.qp, id, &[self.area.segment(offset, len)]);
    }

    /// The statuses of the WC entries that have reached the host.
    fn answers(&mut self) -> Vec<u32> {
        self.world.settle();
        self.host.poll().1.iter().map(|entry| entry.status.get()).collect()
    }
}

/// A client with a connected queue pair and one region.
struct End {
    client: Client,
    qp: u32,
    area: Area,
}

impl End {
    /// Joins a new client of daemon 0 to one of daemon 1. A direct domain gets shared memory.
    fn pair(world: &mut World, setups: [Setup; 2]) -> (Self, Self) {
        let mut clients = [Client::open(world, 0, setups[0]), Client::open(world, 1, setups[1])];
        let [a, b] = clients
            .each_mut()
            .map(|client| client.register(world, client.kind == Kind::Host, 4 << 20));
        let qps = clients[0].join(world, &clients[1]);
        (
            Self { client: clients[0], qp: qps.0, area: a },
            Self { client: clients[1], qp: qps.1, area: b },
        )
    }

    /// Posts fresh data from `offset`, and returns it.
    fn post(&self, world: &World, id: u64, op: Verb, offset: u64, len: u32) -> Vec<u8> {
        let data = pattern(id, len as usize);
        self.area.put(offset, &data);
        self.client.post(world, self.qp, Work::new(id, op, &[self.area.segment(offset, len)]));
        data
    }

    fn receive(&self, world: &World, id: u64, offset: u64, len: u32) {
        self.client.receive(world, self.qp, id, &[self.area.segment(offset, len)]);
    }

    fn succeeds(&self, world: &mut World, id: u64) -> Completion {
        let done = self.client.completion(world);
        assert_eq!((done.id, done.status), (id, Status::SUCCESS));
        done
    }
}

/// Two daemons, each with a full-offload client, connected.
fn cards(settings: &Settings) -> (World, End, End) {
    let mut world = World::new(1, &[settings.clone(), settings.clone()]);
    let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload); 2]);
    (world, a, b)
}

/// The ids and statuses of the completions among `heard`.
fn endings(heard: &[Heard]) -> Vec<(u64, Status)> {
    let ending = |heard: &Heard| match heard {
        Heard::Completion(done) => Some((done.id, done.status)),
        _ => None,
    };
    heard.iter().filter_map(ending).collect()
}

/// What this thread logs during `act`, at every level.
fn logged(act: impl FnOnce()) -> String {
    struct Sink(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    // With one subscriber alone, a thread that has none can switch a line off for all threads.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let text = Arc::new(Mutex::new(Vec::new()));
    let sink = text.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || Sink(sink.clone()));
    tracing::subscriber::with_default(subscriber.finish(), act);
    String::from_utf8(text.lock().unwrap().clone()).unwrap()
}
