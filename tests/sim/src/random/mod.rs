//! A random run: clients talk over several connections while things go wrong around them.
//!
//! It checks that every request ends exactly once and in order, that data is right and shows last
//! byte last, that nothing moves before the RTU, that whatever no fault has touched succeeds, and
//! that nothing leaks.

mod check;
mod side;

use std::time::Duration;

use fastrand::Rng;
use mcm_proto::{Dialect, Kind};
use mix_proto::model::{Event, Reply, Request, Status};
use proxy_core::Settings;

use crate::endpoint::{Client, Setup};
use crate::link::Heard;
use crate::world::{Weather, World};
use side::{Side, State};

/// What a run did, to show that the runs are not empty, and that a seed replays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub steps: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub paused: u64,
    pub stalls: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.succeeded += other.succeeded;
        self.failed += other.failed;
        self.paused += other.paused;
        self.stalls += other.stalls;
    }
}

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

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn settings(rng: &mut Rng) -> Settings {
    Settings {
        max_message: side::MAX_MESSAGE,
        segment_size: pick(rng, &[4096, 4096, 8192]),
        pool_size: pick(rng, &[4096, 16 << 10, 64 << 10]),
        tx_depth: pick(rng, &[2, 16, 64]),
        ring_slots: pick(rng, &[2, 4, 16, 64]),
        max_pending_reads: pick(rng, &[1, 3, 40]),
        eager_completion: rng.u8(..8) == 0,
        staging_budget: pick(rng, &[None, None, Some(16 << 10), Some(128 << 10)]),
        ..Settings::default()
    }
}

/// Makes the run for `seed`, and panics if the daemons break a promise.
pub fn run(seed: u64) -> Tally {
    let mut run = Run::new(seed);
    let rng = &mut run.world.rng;
    let mut faults: Vec<u64> =
        (0..pick(rng, &[0, 0, 1, 1, 2, 3])).map(|_| 1 << rng.u32(..11)).collect();
    faults.iter_mut().for_each(|at| *at += rng.u64(..*at));
    let (calm_after, eagerness) =
        (run.world.now + Duration::from_secs(20), pick(rng, &[2, 10, 60]));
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
        assert!(moved, "no progress:\n{}", run.describe());
        run.listen();
        run.pairs.iter_mut().for_each(|pair| check::memory(pair, &run.world));
    }
    run.finish(steps)
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let all: Vec<_> = (0..rng.usize(1..=3)).map(|_| settings(&mut rng)).collect();
        let mut world = World::new(rng.u64(..), &all);
        let mut clients: Vec<_> = (0..rng.usize(2..=4))
            .map(|_| {
                let kind = pick(
                    &mut rng,
                    &[
                        Kind::Host,
                        Kind::Host,
                        Kind::FullOffload,
                        Kind::FullOffload,
                        Kind::CrossSocket,
                    ],
                );
                let client = world.open(
                    rng.usize(..all.len()),
                    Setup { window: 8 * side::ORDINARY, ..Setup::of(kind) },
                );
                world.channel(client.id).in_order = rng.bool();
                client
            })
            .collect();
        let plain = rng.u8(..4) == 0;
        let pairs = (1..=rng.u16(1..=4))
            .map(|service| {
                let ends = [(); 2].map(|()| rng.usize(..clients.len()));
                let direct = ends.iter().all(|end| clients[*end].kind == Kind::Host);
                let dialect = if direct && rng.bool() { Dialect::Ucm } else { Dialect::Mcm };
                let sides = ends.map(|end| Side::new(&mut world, &mut clients[end]));
                let listener = sides[1].client.listen(&mut world, dialect, service);
                Pair { sides, service, dialect, listener, disturbed: false }
            })
            .collect();
        let rate = |rng: &mut Rng| pick(rng, &[0, 0, 10, 40]);
        world.weather = Weather {
            lost: rate(&mut rng),
            repeated: rate(&mut rng),
            delayed: rate(&mut rng),
            plain,
            withhold: None,
        };
        world.weights = [(); 8].map(|()| pick(&mut rng, &[1, 4, 4, 20]));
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
                let mut net = self.world.net.borrow_mut();
                let here: Vec<_> = net
                    .qps
                    .iter()
                    .filter(|(_, qp)| net.seats[qp.fabric].machine == client.daemon)
                    .map(|(qpn, _)| *qpn)
                    .collect();
                if let Some(qpn) = rng.choice(here) {
                    net.stop(
                        qpn,
                        pick(rng, &[Status::GENERAL, Status::RETRIES_EXCEEDED, Status::FLUSHED]),
                    );
                }
                drop(net);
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
                    Request::Deregister { region },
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

    fn finish(mut self, steps: u64) -> Tally {
        self.world.run_for(Duration::from_secs(10));
        self.listen();
        self.pairs.iter().for_each(|pair| check::outcome(pair, &self.world));
        let mut tally = Tally { steps, ..Tally::default() };
        for counters in (0..self.world.daemons.len()).map(|daemon| self.world.counters(daemon)) {
            tally.succeeded += counters.requests;
            tally.failed += counters.failed_requests + counters.flushed_requests;
            tally.paused += counters.paused_before_rtu;
            tally.stalls += counters.stalls;
        }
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
        self.world.close_and_check_for_leaks();
        tally
    }

    fn describe(&self) -> String {
        let sides = self.pairs.iter().flat_map(|pair| {
            pair.sides.iter().map(|side| format!("{side} disturbed={}", pair.disturbed))
        });
        let daemons = (0..self.world.daemons.len())
            .map(|daemon| format!("{:?}", self.world.snapshot(daemon).connections));
        sides.chain(daemons).collect::<Vec<_>>().join("\n")
    }
}
