//! Queue pairs that connect by number can be reset and used again, whatever their earlier attempts
//! have left on the way, and no message of those reaches a receive of the new connection.

use std::time::Duration;

use fastrand::Rng;
use mix_proto::model::{Event, Op, QpAttributes, QpState, Request, Status};

use super::cluster::{self, STAGED, pick};
use super::tally::Tally;
use crate::endpoint::{Area, Client};
use crate::link::{Heard, Work};
use crate::net::OUTLASTS_WEATHER;
use crate::world::{World, address_of};

const LEN: u32 = 300;

struct Qp {
    client: Client,
    handle: u32,
    number: u32,
    inbox: Area,
    /// What it last moved to. The daemon may have moved it to `Error` since.
    state: QpState,
    /// Requests and receives that have not ended.
    unfinished: usize,
}

impl Qp {
    fn new(world: &mut World, daemon: usize) -> Self {
        let client = cluster::client(world, daemon, STAGED, LEN.into());
        let (handle, number) = client.create_numbered_qp(world);
        let shared = world.rng.bool();
        let inbox = client.register(world, shared, LEN.into());
        Self { client, handle, number, inbox, state: QpState::Init, unfinished: 0 }
    }

    fn attributes(&self, rng: &mut Rng) -> QpAttributes {
        QpAttributes {
            peer: address_of(self.client.daemon, self.number, rng.bool()),
            ..QpAttributes::default()
        }
    }

    /// Returns whether the daemon agrees.
    fn modify(&mut self, world: &mut World, state: QpState, attributes: QpAttributes) -> bool {
        self.state = state;
        world
            .request(self.client.id, Request::ModifyQp { qp: self.handle, state, attributes })
            .is_ok()
    }

    /// Takes the next step towards `ReadyToSend`.
    fn advance(&mut self, world: &mut World, attributes: QpAttributes) -> bool {
        let next = match self.state {
            QpState::Error => QpState::Reset,
            QpState::Reset => QpState::Init,
            QpState::Init => QpState::ReadyToReceive,
            QpState::ReadyToReceive | QpState::ReadyToSend => QpState::ReadyToSend,
        };
        self.modify(world, next, attributes)
    }

    /// Posts a receive, and a send that is full of `byte`.
    fn exchange(&mut self, world: &World, byte: u8) {
        self.client.receive(world, self.handle, 0, &[self.inbox.segment(0, LEN)]);
        self.client.post(world, self.handle, Work::inline(0, Op::Send, &[byte; LEN as usize]));
        self.unfinished += 2;
    }

    /// Takes what it has heard.
    fn collect(&mut self, world: &World) -> Vec<Heard> {
        let heard = self.client.heard(world);
        let ended = heard.iter().filter(|heard| matches!(heard, Heard::Completion(_))).count();
        self.unfinished = self.unfinished.checked_sub(ended).expect("a request ended twice");
        heard
    }
}

pub fn run(rng: &mut Rng) -> Tally {
    let medium = cluster::medium(rng);
    let world = &mut cluster::daemons(rng, medium, 2, |settings| {
        settings.peer_timeout = OUTLASTS_WEATHER;
    });
    let mut qps = [(); 3].map(|()| Qp::new(world, rng.usize(..2)));
    world.weather = cluster::mild_weather(rng);

    for _ in 0..pick(rng, &[4, 12, 40]) {
        // Mostly the first two name each other, but any may name any, itself too.
        let own = pick(rng, &[0, 0, 1, 1, 2]);
        let peer = if own < 2 && rng.u8(..4) > 0 { 1 - own } else { rng.usize(..3) };
        let (attributes, qp) = (qps[peer].attributes(rng), &mut qps[own]);
        match rng.u8(..10) {
            0 => {
                assert!(qp.modify(world, pick(rng, &[QpState::Reset, QpState::Error]), attributes))
            }
            1 | 2 if qp.state != QpState::Reset => qp.exchange(world, 1),
            _ if qp.advance(world, attributes) => {}
            _ => qp.state = QpState::Error,
        }
        match rng.u8(..12) {
            0 => world.run_for(Duration::from_secs(6)),
            _ => world.run_steps(pick(rng, &[0, 0, 3, 30])),
        }
    }

    let [a, b, _] = &mut qps;
    let attributes = [b.attributes(rng), a.attributes(rng)];
    let mut pair = [a, b];
    for qp in &mut pair {
        assert!(qp.modify(world, QpState::Reset, QpAttributes::default()));
        qp.collect(world);
        assert_eq!(qp.unfinished, 0, "a reset has left work behind");
    }
    while pair.iter().any(|qp| qp.state != QpState::ReadyToSend) {
        let which = rng.usize(..2);
        assert!(pair[which].advance(world, attributes[which]), "a fresh queue pair is refused");
        world.run_steps(pick(rng, &[0, 0, 3, 30]));
    }
    pair.iter_mut().for_each(|qp| qp.exchange(world, 2));
    world.run_for(OUTLASTS_WEATHER);
    for qp in &mut pair {
        let heard = qp.collect(world);
        let fine = |heard: &Heard| match heard {
            Heard::Completion(done) => done.status == Status::SUCCESS,
            other => matches!(other, Heard::Event(Event::Established { .. })),
        };
        assert!(
            heard.len() == 3 && heard.iter().all(fine),
            "an earlier attempt spoils a new one: {heard:?}\n{}",
            world.describe()
        );
        assert!(qp.inbox.holds(0, &[2; LEN as usize]), "a message has outlived a reset");
    }
    Tally::close(world)
}
