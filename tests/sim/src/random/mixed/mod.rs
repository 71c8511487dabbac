//! Clients talk over several connections while things go wrong around them.
//!
//! It checks that every request ends exactly once and in order, that data is right and shows last
//! byte last, that nothing moves before the RTU, that whatever no fault has touched succeeds, and
//! that an end reported as orderly has flushed no request that the daemon had accepted.

mod check;
mod pair;
mod side;

use std::time::Duration;

use fastrand::Rng;
use mix_proto::model::{Completion, Error, ErrorCode, Event, QpState, Reply, Request};
use proxy_core::Resource;

use super::cluster::{self, pick};
use super::tally::Tally;
use crate::endpoint::{Client, Setup, connect_request};
use crate::link::Heard;
use crate::net::OUTLASTS_WEATHER;
use crate::world::{Weather, World};
use pair::{Pair, Way};
use side::{Side, State};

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
    /// A region of this pair and side.
    Deregister(usize, usize, u32),
    /// The move of this pair and side to the error state.
    Error(usize, usize),
    /// A step towards a connection, by this pair and side.
    Connect(usize, usize),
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
            settings.peer_timeout = OUTLASTS_WEATHER;
        });
        let plain = rng.u8(..4) == 0;
        // An original daemon knows no tenants.
        let tenants =
            pick::<&[_]>(rng, if plain { &[&[""]] } else { &[&[""], &["red"], &["", "red"]] });
        let clients: Vec<_> = (0..rng.usize(2..=4))
            .map(|_| {
                let setup = Setup {
                    window: 8 * side::ORDINARY,
                    tenant: pick(rng, tenants),
                    ..Setup::of(cluster::kind(rng))
                };
                cluster::client_of(&mut world, rng.usize(..daemons), setup)
            })
            .collect();
        let pairs = (1..=rng.u16(1..=4))
            .map(|service| {
                let first = pick(rng, &clients);
                let colleagues: Vec<_> =
                    clients.iter().filter(|client| client.tenant == first.tenant).collect();
                let ends = [first, *pick(rng, &colleagues)];
                Pair::new(rng, &mut world, ends, service, plain)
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
        world.set_link_rate((rng.u8(..8) == 0).then_some(50_000));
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
        let pair = &self.pairs[index];
        let (side, peer) = (&pair.sides[which], &pair.sides[1 - which]);
        let client = side.client;
        if self.is_dead(side) {
            return false;
        }
        let peer_gone = self.is_dead(peer) || matches!(peer.state, State::Leaving | State::Ended);
        let (state, request) = match (pair.way, side.state) {
            (Way::Listener { dialect, service, .. }, State::New) if which == 0 => {
                (State::Connecting, connect_request(side.qp, dialect, peer.client.daemon, service))
            }
            (Way::Numbers { .. }, State::New) => {
                (State::Connecting, pair.modify(which, QpState::ReadyToReceive))
            }
            // As on an adapter, it would wait for ever.
            (Way::Numbers { .. }, State::Connecting) if peer_gone && pair.disturbed => {
                return self.leave(index, which, false);
            }
            (_, State::Deserted) => return self.leave(index, which, false),
            _ => return self.work_as(index, which),
        };
        self.pairs[index].sides[which].state = state;
        self.ask(client.id, request, Asked::Connect(index, which));
        true
    }

    /// Has a side that has begun to connect post something, or leave once all is done.
    fn work_as(&mut self, index: usize, which: usize) -> bool {
        let pair = &mut self.pairs[index];
        let by_number = pair.is_by_number();
        let [side, peer] = pair.sides.get_disjoint_mut([which, 1 - which]).unwrap();
        let unready =
            by_number && !side.ready_to_send && matches!(side.state, State::Connecting | State::Up);
        if !(unready && self.world.rng.u8(..4) == 0) && side.post(&mut self.world, peer) {
            return true;
        }
        if unready {
            side.ready_to_send = true;
            let (client, request) = (side.client.id, pair.modify(which, QpState::ReadyToSend));
            self.ask(client, request, Asked::Connect(index, which));
            return true;
        }
        // An eager completion does not say that a write has arrived. Only a disconnect drains.
        let arrived = |side: &Side| side.target.holds(0, &side.model);
        let peer_done = peer.state == State::Ended
            || (peer.is_finished()
                && side.is_finished()
                && arrived(side)
                && (!by_number || arrived(peer)));
        let leaves =
            side.state == State::Up && (pair.disturbed || (side.is_finished() && peer_done));
        leaves && self.leave(index, which, false)
    }

    fn leave(&mut self, index: usize, which: usize, abrupt: bool) -> bool {
        let pair = &mut self.pairs[index];
        let asked = if pair.is_by_number() { Asked::Error(index, which) } else { Asked::Other };
        let (client, request) =
            (pair.sides[which].client.id, pair.leave(which, abrupt, &self.world));
        self.ask(client, request, asked);
        true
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
                    (Ok(Reply::Done), Asked::Deregister(index, which, region)) => {
                        self.pairs[index].sides[which].revoked(region)
                    }
                    (Ok(Reply::Done), Asked::Error(index, which)) => {
                        self.pairs[index].sides[which].state = State::Ended
                    }
                    (Ok(Reply::Done), _) => {}
                    // A request that the peer has withdrawn cannot be accepted.
                    (Err(error), Asked::Accept(index)) if error.message.contains("gave up") => {
                        self.pairs[index].sides[1].state = State::New;
                    }
                    (Err(error), Asked::Accept(index)) if self.pairs[index].disturbed => {
                        self.refused(index, 1, &error)
                    }
                    (Err(error), Asked::Connect(index, which)) if self.pairs[index].disturbed => {
                        self.refused(index, which, &error)
                    }
                    (Err(error), _) if error.code == ErrorCode::ShuttingDown => {}
                    (other, _) => panic!("unexpected reply {other:?}"),
                }
            }
            // A shared queue has refused a receive.
            Heard::Completion(Completion { qp: 0, id, status, .. }) => {
                let (index, which) =
                    self.side_of(client, |side| side.receives.iter().any(|(own, _)| *own == id));
                assert!(
                    !status.is_ok() && self.pairs[index].disturbed,
                    "a receive ended with {status}"
                );
                self.pairs[index].sides[which].receives.retain(|(own, _)| *own != id);
            }
            Heard::Completion(completion) => {
                let (index, which) = self.side_of(client, |side| side.qp == completion.qp);
                check::completion(&mut self.pairs[index], which, &completion, &self.world);
            }
            Heard::Datagram(packet) => panic!("unexpected {packet:?}"),
            Heard::Event(Event::Closing(_)) => self.world.kill_client(client),
            Heard::Event(Event::Request { listener, request, .. }) => {
                let mine = |pair: &Pair| {
                    matches!(pair.way, Way::Listener { listener: own, .. } if own == listener)
                        && pair.sides[1].client.id == client
                };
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

    /// A side whose daemon will not connect it gives its queue pair up.
    fn refused(&mut self, index: usize, which: usize, error: &Error) {
        let pair = &mut self.pairs[index];
        // A queue pair that has failed meanwhile is in the wrong state.
        let expected =
            matches!(error.code, ErrorCode::Limit | ErrorCode::Broken | ErrorCode::ShuttingDown)
                || (error.code == ErrorCode::Invalid && pair.is_by_number());
        assert!(expected, "unexpected refusal: {error:?}");
        if pair.sides[which].state != State::Ended {
            pair.sides[which].state = State::Leaving;
            let (client, request) =
                (pair.sides[which].client.id, pair.modify(which, QpState::Error));
            self.ask(client, request, Asked::Error(index, which));
        }
    }

    fn disturb(&mut self, affected: impl Fn(&Side) -> bool) {
        for pair in self.pairs.iter_mut().filter(|pair| pair.sides.iter().any(&affected)) {
            pair.disturb(&self.world);
        }
    }

    fn fault(&mut self) {
        let rng = &mut self.world.rng;
        let (index, which, kind) = (rng.usize(..self.pairs.len()), rng.usize(..2), rng.u8(..11));
        let side = &mut self.pairs[index].sides[which];
        let client = side.client;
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
            5 | 6 => {
                let area = if kind == 5 {
                    side.target.clone()
                } else {
                    side.own_area(rng.usize(..3)).clone()
                };
                if !side.revoking.contains(&area.region) {
                    side.revoking.push(area.region);
                    let request =
                        Request::Deregister { region: area.region, force: kind == 6 || rng.bool() };
                    self.ask(client.id, request, Asked::Deregister(index, which, area.region));
                }
            }
            9 => {
                self.world.shut_down(client.daemon);
                self.disturb(|side| side.client.daemon == client.daemon);
            }
            10 => {
                // Whatever the daemon needs next may be refused.
                let (resource, room) = pick(
                    rng,
                    &[
                        (Resource::Memory, 0),
                        (Resource::Memory, 20_000),
                        (Resource::Mappings, 0),
                        (Resource::Descriptors, 1),
                        (Resource::AdapterQueues, 0),
                    ],
                );
                let budget = &self.world.daemons[client.daemon].budget;
                budget.set_caps(budget.caps().with(resource, budget.held(resource) + room));
                self.disturb(|side| side.client.daemon == client.daemon);
            }
            _ if matches!(side.state, State::New | State::Ended) => {}
            _ => _ = self.leave(index, which, kind == 7),
        }
        if kind >= 4 {
            self.pairs[index].disturb(&self.world);
        }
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
