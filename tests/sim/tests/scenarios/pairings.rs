//! Every pairing of endpoint kinds, active and passive, with each of the original's operations.

use mcm_proto::mcm::Message;
use mcm_proto::{Dialect, Kind, PortId, QpAddr};
use mix_proto::model::{Access, Event, Op, PathOptions, Remote, Request, Status};
use mpxy_sim::endpoint::{Area, Client, Setup, pattern};
use mpxy_sim::fabric::SimFabric;
use mpxy_sim::link::Work;
use mpxy_sim::memory::Bytes;
use mpxy_sim::world::{World, port_of};
use proxy_core::fabric::{self, Path, QpId, QpSpec, Receives, Registered, Registration, Sge};
use proxy_core::{Fabric, Settings};

use crate::SERVICE;

const KINDS: [Kind; 4] = [Kind::Host, Kind::SameSocket, Kind::CrossSocket, Kind::FullOffload];
const SIZE: u64 = 1 << 20;

/// The verbs that an MSS card drives by itself.
struct OwnVerbs {
    fabric: SimFabric,
    qp: QpId,
    memory: Bytes,
    region: Registered,
}

struct Side {
    client: Client,
    qp: u32,
    source: Area,
    inbox: Area,
    own: Option<OwnVerbs>,
}

impl Side {
    fn new(world: &mut World, daemon: usize, kind: Kind) -> Self {
        let client =
            Client::open(world, daemon, Setup { plain: kind != Kind::Host, ..Setup::of(kind) });
        let own = (kind == Kind::SameSocket).then(|| {
            let (mut fabric, memory) = (SimFabric::new(&world.net, 8), Bytes::new(SIZE));
            let domain = fabric.create_domain(PortId(0)).unwrap();
            let what = Registration {
                domain,
                memory: memory.clone(),
                offset: 0,
                len: SIZE,
                addr: 0,
                access: Access::all(),
            };
            let region = fabric.register(what).unwrap();
            let spec = QpSpec {
                token: 0,
                domain,
                send_depth: 1,
                receives: Receives::Own(8),
                options: PathOptions::default(),
            };
            OwnVerbs { qp: fabric.create_qp(&spec).unwrap().0, fabric, memory, region }
        });
        let card_qp = own.as_ref().map(|own| QpAddr { qpn: own.qp.0, ..QpAddr::default() });
        let [source, inbox] = [(); 2].map(|()| client.register(world, kind == Kind::Host, SIZE));
        Self { qp: client.create_qp(world, None, card_qp), client, source, inbox, own }
    }

    /// An MSS card connects its own queue pair to the sending one in the peer's message.
    fn meet(&mut self, image: Option<Box<[u8; 256]>>) {
        let Some(own) = &mut self.own else { return };
        let remote = Message::from_bytes(&*image.unwrap()).unwrap().offer().unwrap().tx;
        let (route, local_gid) = (remote, port_of(0).gid);
        let path = Path {
            tenant: String::new(),
            remote,
            route,
            local_gid,
            active: false,
            mtu: 5,
            reads_in: 16,
            reads_out: 16,
        };
        own.fabric.connect_qp(own.qp, &path).unwrap();
    }

    fn target(&self) -> Remote {
        self.own
            .as_ref()
            .map_or(self.inbox.remote(0), |own| Remote { addr: 0, key: own.region.key })
    }

    fn receive(&mut self, world: &World) {
        match &mut self.own {
            Some(own) => own.fabric.post_receive(
                own.qp,
                0,
                &[Sge { region: own.region.id, len: SIZE as u32, offset: 0 }],
            ),
            None => self.client.receive(
                world,
                self.qp,
                0,
                &[self.inbox.segment(0, 7), self.inbox.segment(7, SIZE as u32 - 7)],
            ),
        }
    }

    /// The length of what used up its receive.
    fn received(&mut self, world: &mut World) -> u32 {
        let Some(own) = &mut self.own else { return self.client.completion(world).len };
        let mut events = Vec::new();
        own.fabric.poll(&mut events);
        let [fabric::Event::Received { status: Status::SUCCESS, len, .. }] = events[..] else {
            panic!("{events:?}")
        };
        len
    }

    fn holds(&self, data: &[u8]) -> bool {
        self.own.as_ref().map_or_else(|| self.inbox.holds(0, data), |own| own.memory.holds(0, data))
    }

    fn talk_to(&self, world: &mut World, peer: &mut Side) {
        for (id, len) in (1..).zip([1, 95, 96, 256, 4000, 300_000]) {
            let ops = [Op::Send, Op::Write(peer.target()), Op::WriteImm(peer.target(), [1; 4])];
            for (op, data) in (0..).zip(ops).map(|(n, op)| (op, pattern(id * 3 + n, len as usize)))
            {
                self.source.put(0, &data);
                let receives = !matches!(op, Op::Write(_));
                if receives {
                    peer.receive(world);
                }
                let segments = [
                    self.source.segment(0, len / 3),
                    self.source.segment((len / 3).into(), len - len / 3),
                ];
                self.client.post(world, self.qp, Work::new(id, op, &segments));
                assert_eq!(self.client.completion(world).status, Status::SUCCESS);
                assert!(peer.holds(&data), "{op:?} of {len} bytes");
                assert!(!receives || peer.received(world) == len);
            }
        }
    }
}

fn pair(active: Kind, passive: Kind, plain: bool) {
    println!("{active:?} connects to {passive:?}");
    let mut world = World::new(1, &[Settings::default(), Settings::default()]);
    world.weather.plain = plain;
    let (mut a, mut b) = (Side::new(&mut world, 0, active), Side::new(&mut world, 1, passive));
    b.client.listen(&mut world, Dialect::Mcm, SERVICE);
    a.client.connect(&world, a.qp, Dialect::Mcm, 1, SERVICE);
    world.reply(a.client.id).unwrap();
    let Event::Request { request, peer, .. } = b.client.event(&mut world) else { panic!() };
    assert_eq!(peer.addr.ep_map, active as u8);
    b.meet(peer.image);
    world
        .request(
            b.client.id,
            Request::Accept { request, qp: b.qp, private: Default::default(), card_qp: None },
        )
        .unwrap();
    if active != Kind::Host {
        let Event::Replied { peer, .. } = a.client.event(&mut world) else { panic!() };
        a.meet(peer.image);
        world.request(a.client.id, Request::Ready { qp: a.qp }).unwrap();
    }
    for side in [&a, &b] {
        assert!(matches!(side.client.event(&mut world), Event::Established { .. }));
    }
    a.talk_to(&mut world, &mut b);
    b.talk_to(&mut world, &mut a);
    world.close_and_check_for_leaks();
}

#[test]
fn between_two_of_ours() {
    KINDS
        .into_iter()
        .for_each(|active| KINDS.into_iter().for_each(|passive| pair(active, passive, false)));
}

#[test]
fn as_between_originals() {
    KINDS
        .into_iter()
        .for_each(|active| KINDS.into_iter().for_each(|passive| pair(active, passive, true)));
}
