//! Clients talk over several connections while things go wrong around them.
//!
//! It checks that every request ends exactly once and in order, that data is right and shows last
//! byte last, that nothing moves before the RTU, that whatever no fault has touched succeeds, and
//! that nothing leaks.

mod check;
mod side;

use std::time::Duration;

use fastrand::Rng;
use mcm_proto::{Dialect, Kind};
use mix_proto::model::{Event, Reply, Request};

use super::cluster::{self, pick};
use super::tally::Tally;
use crate::endpoint::Client;
use crate::link::Heard;
use crate::world::{Weather, World};
use side::{Side, State};

/// Two sides; the first is the active one.
struct Pair {
    sides: [Side; 2],
    service: u16,
    dialect: Dialect,
    listener: u32,
    /// A fault has touched it, so it may fail.
    disturbed: bool,
}

struct Run {
    world: World,
    clients: Vec<Client>,
    pairs: Vec<Pair>,
    /// For each client, its unanswered requests.
    asked: Vec<std::collections::VecDeque<Asked>>,
}

#[derive(Clone, Copy)]
enum Asked {
    /// By the passive side of this pair.
    Accept(usize),
    /// The target of this pair and side.
    Deregister(usize, usize),
    Other,
}

pub fn run(rng: &mut Rng) -> Tally {
    let mut run = Run::new(rng);
    let rng = &mut run.world.rng;
    let mut faults: Vec<u64> =
        (0..pick(rng, &[0, 0, 1, 1, 2, 3])).map(|_| 1 << rng.u32(..11)).collect();
    faults.iter_mut().for_each(|at| *at += rng.u64(..*at));
    let (calm_after, eagerness) =
        (run.world.now + Duration::from_secs(20), pick(rng, &[2, 10, 60]));
    // Timers that repeat would keep a run going in which nothing else moves.
    let deadline = run.world.now + Duration::from_secs(20_000);
    let mut steps = 0;
    while !run.is_over() {
        steps += 1;
        assert!(steps < 2_000_000, "something spins");
        if faults.contains(&steps) {
            run.fault();
            continue;
        }
        if run.world.now > calm_after {
            run.world.weather.lost = 0;
        }
        // Timers wait for the clients, unless they have nothing to do.
        let now = run.world.now;
        let moved = (run.world.rng.u8(..100) < eagerness && run.act())
            || run.world.step(now)
            || run.act()
            || run.world.step(now + Duration::from_secs(100_000));
        assert!(moved && run.world.now < deadline, "no progress:\n{}", run.describe());
        run.listen();
        run.pairs.iter_mut().for_each(|pair| check::memory(pair, &run.world));
    }
    run.finish()
}

impl Run {
    fn new(rng: &mut Rng) -> Self {
        let (medium, daemons) = (cluster::medium(rng), rng.usize(1..=3));
        let mut world = cluster::daemons(rng, medium, daemons, |settings| {
            // Longer than the weather can hold a handshake up.
            settings.peer_timeout = Duration::from_secs(1000);
        });
        let clients: Vec<_> = (0..rng.usize(2..=4))
            .map(|_| {
                cluster::client(
                    &mut world,
                    rng.usize(..daemons),
                    cluster::kind(rng),
                    8 * side::ORDINARY,
                )
            })
            .collect();
        let plain = rng.u8(..4) == 0;
        let pairs = (1..=rng.u16(1..=4))
            .map(|service| {
                let ends = [(); 2].map(|()| rng.usize(..clients.len()));
                let direct = ends.iter().all(|end| clients[*end].kind == Kind::Host);
                let dialect = if direct && rng.bool() { Dialect::Ucm } else { Dialect::Mcm };
                let sides = ends.map(|end| Side::new(&mut world, &clients[end]));
                let listener = sides[1].client.listen(&mut world, dialect, service);
                Pair { sides, service, dialect, listener, disturbed: false }
            })
            .collect();
        let rate = |rng: &mut Rng| pick(rng, &[0, 0, 10, 40]);
        world.weather = Weather {
            lost: rate(rng),
            repeated: rate(rng),
            delayed: rate(rng),
            plain,
            withhold: None,
        };
        Self { asked: vec![Default::default(); clients.len()], world, clients, pairs }
    }

    fn ask(&mut self, client: usize, request: Request<crate::memory::Bytes>, asked: Asked) {
        self.asked[client].push_back(asked);
        self.world.ask(client, request);
    }

    fn is_dead(&self, side: &Side) -> bool {
        self.world.channel(side.client.id).dead
    }

    fn is_over(&self) -> bool {
        self.pairs.iter().all(|Pair { sides: [active, passive], .. }| {
            let done = |side: &Side| {
                self.is_dead(side) || (side.state == State::Ended && side.is_settled())
            };
            done(active) && (done(passive) || passive.state == State::New)
        })
    }

    /// Lets one side do something. Returns false if none wants to.
    fn act(&mut self) -> bool {
        let count = self.pairs.len() * 2;
        let first = self.world.rng.usize(..count);
        (first..first + count).any(|at| self.act_as(at % count / 2, at % 2))
    }

    fn act_as(&mut self, index: usize, which: usize) -> bool {
        let Pair { sides, service, dialect, disturbed, .. } = &mut self.pairs[index];
        let [side, peer] = sides.get_disjoint_mut([which, 1 - which]).unwrap();
        let (client, qp) = (side.client, side.qp);
        if self.world.channel(client.id).dead {
            return false;
        }
        if which == 0 && side.state == State::New {
            side.state = State::Connecting;
            self.asked[client.id].push_back(Asked::Other);
            client.connect(&self.world, qp, *dialect, peer.client.daemon, *service);
            return true;
        }
        if side.post(&mut self.world, peer) {
            return true;
        }
        // An eager completion does not say that a write has arrived.
        let arrived = || side.target.holds(0, &side.model);
        let peer_done = (peer.is_finished() && side.is_finished() && arrived())
            || *disturbed
            || peer.state == State::Ended;
        let leaves = side.state == State::Up && (side.is_finished() || *disturbed) && peer_done;
        if leaves {
            side.state = State::Leaving;
            self.ask(client.id, Request::Disconnect { qp, abrupt: false }, Asked::Other);
        }
        leaves
    }

    /// Has every client take what its daemon has told it.
    fn listen(&mut self) {
        for client in 0..self.clients.len() {
            while let Some(heard) = { self.world.channel(client).heard.pop_front() } {
                if !self.world.channel(client).dead {
                    self.hear(client, heard);
                }
            }
        }
    }

    fn side_of(&self, client: usize, matches: impl Fn(&Side) -> bool) -> (usize, usize) {
        let mut all = (0..self.pairs.len()).flat_map(|index| [(index, 0), (index, 1)]);
        let found = all.find(|(index, which)| {
            let side = &self.pairs[*index].sides[*which];
            side.client.id == client && matches(side)
        });
        found.expect("the daemon names something that the client does not have")
    }

    fn hear(&mut self, client: usize, heard: Heard) {
        match heard {
            Heard::Reply(reply) => {
                let asked = self.asked[client].pop_front().expect("a reply without a request");
                match (reply, asked) {
                    (Ok(Reply::Done), Asked::Deregister(index, which)) => {
                        self.pairs[index].sides[which].revoked()
                    }
                    (Ok(Reply::Done), _) => {}
                    // A request that the peer has withdrawn cannot be accepted.
                    (Err(error), Asked::Accept(index)) if error.message.contains("gave up") => {
                        self.pairs[index].sides[1].state = State::New;
                    }
                    (other, _) => panic!("unexpected reply {other:?}"),
                }
            }
            Heard::Completion(completion) => {
                let (index, which) = self.side_of(client, |side| side.qp == completion.qp);
                check::completion(&mut self.pairs[index], which, &completion, &self.world);
            }
            Heard::Datagram(packet) => panic!("unexpected {packet:?}"),
            Heard::Event(Event::Request { listener, request, .. }) => {
                let mine =
                    |pair: &Pair| pair.listener == listener && pair.sides[1].client.id == client;
                let index = self.pairs.iter().position(mine).expect("an unknown listener");
                let side = &mut self.pairs[index].sides[1];
                let (qp, private) = (side.qp, Default::default());
                if side.state == State::New {
                    side.state = State::Accepting;
                    self.ask(
                        client,
                        Request::Accept { request, qp, private, card_qp: None },
                        Asked::Accept(index),
                    );
                } else {
                    self.ask(
                        client,
                        Request::Reject { request, user: true, private },
                        Asked::Other,
                    );
                }
            }
            Heard::Event(event) => {
                let (Event::Established { qp, .. }
                | Event::Failed { qp, .. }
                | Event::Disconnected { qp, .. }) = event
                else {
                    panic!("unexpected {event:?}");
                };
                let (index, which) = self.side_of(client, |side| side.qp == qp);
                check::event(&mut self.pairs[index], which, &event, &self.world);
            }
        }
    }

    fn disturb(&mut self, affected: impl Fn(&Side) -> bool) {
        self.pairs.iter_mut().for_each(|pair| pair.disturbed |= pair.sides.iter().any(&affected));
    }

    fn fault(&mut self) {
        let rng = &mut self.world.rng;
        let (index, which, kind) = (rng.usize(..self.pairs.len()), rng.usize(..2), rng.u8(..8));
        let side = &mut self.pairs[index].sides[which];
        let (client, qp) = (side.client, side.qp);
        match kind {
            0 => {
                self.world.kill_client(client.id);
                self.disturb(|side| side.client.id == client.id);
            }
            1 => {
                self.world.kill_daemon(client.daemon);
                self.disturb(|side| side.client.daemon == client.daemon);
            }
            2 => {
                self.world.break_one(client.daemon);
                self.disturb(|side| side.client.daemon == client.daemon);
            }
            3 => {
                if !self.world.channel(client.id).copies.is_empty() {
                    self.world.channel(client.id).copy(0, true);
                }
                self.disturb(|side| side.client.id == client.id);
            }
            4 => side.sabotage = true,
            5 if !std::mem::replace(&mut side.revoking, true) => {
                let region = side.target.region;
                self.ask(
                    client.id,
                    Request::Deregister { region, force: false },
                    Asked::Deregister(index, which),
                );
            }
            _ if matches!(side.state, State::New | State::Ended) => {}
            _ => {
                side.state = State::Leaving;
                self.ask(client.id, Request::Disconnect { qp, abrupt: kind == 6 }, Asked::Other);
            }
        }
        self.pairs[index].disturbed |= kind >= 4;
    }

    fn finish(mut self) -> Tally {
        self.world.run_for(Duration::from_secs(10));
        self.listen();
        self.pairs.iter().for_each(|pair| check::outcome(pair, &self.world));
        for pair in self
            .pairs
            .iter()
            .filter(|pair| pair.sides.iter().all(|side| side.state == State::Ended))
        {
            for side in pair
                .sides
                .iter()
                .filter(|side| !self.world.clients[side.client.id].channel.borrow().dead)
            {
                assert!(side.is_settled(), "work never ended");
            }
        }
        for daemon in
            (0..self.world.daemons.len()).filter(|daemon| self.world.daemons[*daemon].alive)
        {
            let snapshot = self.world.snapshot(daemon);
            assert!(
                snapshot.clients.iter().all(|client| client.staging_bytes == 0),
                "idle clients hold staging"
            );
        }
        Tally::close(&mut self.world)
    }

    fn describe(&self) -> String {
        let sides = self.pairs.iter().flat_map(|pair| {
            pair.sides.iter().map(|side| format!("{side} disturbed={}", pair.disturbed))
        });
        sides.chain([self.world.describe()]).collect::<Vec<_>>().join("\n")
    }
}
