//! Queue pairs that connect by number, with no listener.

use std::time::Duration;

use mcm_proto::Kind;
use mix_proto::model::{
    Access, Atomic, Error, ErrorCode, Event, Op, QpAttributes, QpState, Reply, Request, Status,
};
use mpxy_sim::endpoint::{Client, Setup};
use mpxy_sim::link::{Heard, Work};
use mpxy_sim::medium::Medium;
use mpxy_sim::world::{World, address_of};
use proxy_core::Settings;

use crate::{End, endings};

const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// A queue pair, and what it will set with its next state.
struct Qp {
    end: End,
    number: u32,
    attributes: QpAttributes,
}

impl Qp {
    fn open(world: &mut World, daemon: usize, tenant: &'static str) -> Self {
        let setup = Setup { window: 1 << 20, tenant, ..Setup::of(Kind::FullOffload) };
        let client = Client::open(world, daemon, setup);
        Self::of(world, client)
    }

    fn of(world: &mut World, client: Client) -> Self {
        let (qp, number) = client.create_numbered_qp(world);
        assert!((2..1 << 24).contains(&number), "{number:#x} is special, or too long for verbs");
        let shared = world.rng.bool();
        let area = client.register(world, shared, 256 << 10);
        Self { end: End { client, qp, area }, number, attributes: QpAttributes::default() }
    }

    fn try_modify(&self, world: &mut World, state: QpState) -> Result<Reply, Error> {
        let (qp, attributes) = (self.end.qp, self.attributes);
        world.request(self.end.client.id, Request::ModifyQp { qp, state, attributes })
    }

    fn modify(&self, world: &mut World, state: QpState) {
        self.try_modify(world, state).unwrap();
    }

    /// Becomes ready to receive from a peer, and to send.
    fn name(&mut self, world: &mut World, daemon: usize, number: u32) {
        self.attributes.peer = address_of(daemon, number, world.rng.bool());
        self.modify(world, QpState::ReadyToReceive);
        self.modify(world, QpState::ReadyToSend);
    }

    fn aim(&mut self, world: &mut World, peer: &Self) {
        self.name(world, peer.end.client.daemon, peer.number);
    }

    fn established(&self, world: &mut World) {
        let event = self.end.client.event(world);
        assert!(matches!(event, Event::Established { qp, .. } if qp == self.end.qp), "{event:?}");
    }

    fn disconnected(&self, world: &mut World) -> Option<Error> {
        match self.end.client.event(world) {
            Event::Disconnected { qp, error } if qp == self.end.qp => error,
            other => panic!("{other:?}"),
        }
    }

    fn sends_to(&self, world: &mut World, peer: &Self) {
        let id = world.rng.u64(..);
        peer.end.receive(world, id, 0, 200_000);
        let data = self.end.post(world, id, Op::Send, 0, 200_000);
        self.end.succeeds(world, id);
        peer.end.succeeds(world, id);
        assert!(peer.end.area.holds(0, &data));
    }

    /// The status of its next completion, and how long that took.
    fn outcome(&self, world: &mut World) -> (Status, Duration) {
        let start = world.now;
        (self.end.client.completion(world).status, world.now - start)
    }

    fn is_silent(&self, world: &mut World) -> bool {
        world.settle();
        self.end.client.heard(world).is_empty()
    }
}

fn join(world: &mut World, a: &mut Qp, b: &mut Qp) {
    a.aim(world, b);
    b.aim(world, a);
    a.established(world);
    b.established(world);
}

/// Plays a scenario on each fabric, within one daemon and between two, with either as the first.
fn play(scenario: impl Fn(&mut World, Qp, Qp)) {
    for medium in Medium::ALL {
        for (seed, daemons) in (0..).zip([[0, 1], [1, 0], [0, 0], [1, 1]]) {
            println!("{medium:?}, daemons {daemons:?}");
            let settings = Settings { peer_timeout: PEER_TIMEOUT, ..Settings::default() };
            let world = &mut World::on(medium, seed, &[settings.clone(), settings]);
            let [a, b] = daemons.map(|daemon| Qp::open(world, daemon, ""));
            // The order of the numbers may decide who starts the handshake.
            if seed % 2 == 0 {
                scenario(world, a, b)
            } else {
                scenario(world, b, a)
            }
            world.close_and_check_for_leaks();
        }
    }
}

#[test]
fn data_waits_for_a_peer_that_is_not_ready_to_receive() {
    play(|world, mut a, mut b| {
        a.aim(world, &b);
        b.end.receive(world, 1, 0, 100);
        let data = a.end.post(world, 1, Op::Write(b.end.area.remote(100)), 0, 5000);
        a.end.post(world, 2, Op::Send, 5000, 100);
        world.run_for(PEER_TIMEOUT / 2);
        assert!(a.is_silent(world) && b.is_silent(world) && b.end.area.is_untouched());
        b.aim(world, &a);
        (1..=2).for_each(|id| _ = a.end.succeeds(world, id));
        assert_eq!(b.end.succeeds(world, 1).len, 100);
        assert!(b.end.area.holds(100, &data));
    });
}

#[test]
fn an_idle_queue_pair_waits_for_its_peer_without_limit() {
    play(|world, mut a, mut b| {
        a.aim(world, &b);
        world.run_for(100 * PEER_TIMEOUT);
        assert!(a.is_silent(world));
        b.aim(world, &a);
        a.sends_to(world, &b);
        b.sends_to(world, &a);
    });
}

#[test]
fn ready_to_receive_serves_the_peer_but_sends_nothing() {
    play(|world, mut a, mut b| {
        a.aim(world, &b);
        b.attributes.peer = address_of(a.end.client.daemon, a.number, true);
        b.modify(world, QpState::ReadyToReceive);
        b.end.post(world, 7, Op::Write(a.end.area.remote(250_000)), 250_000, 10);
        a.sends_to(world, &b);
        world.settle();
        assert!(a.end.area.holds(250_000, &[0; 10]));
        b.modify(world, QpState::ReadyToSend);
        b.end.succeeds(world, 7);
    });
}

#[test]
fn a_queue_pair_connects_to_itself() {
    play(|world, mut a, _| {
        a.name(world, a.end.client.daemon, a.number);
        a.end.receive(world, 1, 100_000, 50_000);
        let data = a.end.post(world, 2, Op::Send, 0, 50_000);
        let back = a.end.area.segment(200_000, 50_000);
        a.end.client.post(world, a.end.qp, Work::new(3, Op::Read(a.end.area.remote(0)), &[back]));
        world.settle();
        let mut ended = endings(&a.end.client.heard(world));
        ended.sort_by_key(|(id, _)| *id);
        assert_eq!(ended, [1, 2, 3].map(|id| (id, Status::SUCCESS)));
        assert!(a.end.area.holds(100_000, &data) && a.end.area.holds(200_000, &data));
    });
}

#[test]
fn a_request_for_nobody_fails_within_the_peer_timeout() {
    play(|world, mut a, b| {
        let daemon = b.end.client.daemon;
        // No such number, no such daemon, and a peer that never names us.
        for (daemon, number) in [
            (daemon, 0xff_fff0),
            (daemon, 0xff_fff1),
            (daemon, 2),
            (7, b.number),
            (daemon, b.number),
        ] {
            if number == a.number {
                continue;
            }
            a.name(world, daemon, number);
            a.end.receive(world, 1, 0, 10);
            a.end.post(world, 2, Op::Send, 0, 10);
            a.end.post(world, 3, Op::Send, 0, 10);
            let start = world.now;
            assert!(a.disconnected(world).is_some());
            assert!(world.now - start < PEER_TIMEOUT + Duration::from_secs(1));
            let mut ended = endings(&a.end.client.heard(world));
            ended.sort_by_key(|(id, _)| *id);
            assert_eq!(
                ended,
                [(1, Status::FLUSHED), (2, Status::RETRIES_EXCEEDED), (3, Status::FLUSHED)]
            );
            a.modify(world, QpState::Reset);
            a.modify(world, QpState::Init);
        }
        assert!(b.is_silent(world));
    });
}

#[test]
fn a_pair_is_joined_only_if_each_names_the_other() {
    play(|world, mut a, mut b| {
        for daemon in 0..2 {
            let mut third = Qp::open(world, daemon, "");
            third.aim(world, &b);
            third.end.post(world, 1, Op::Write(b.end.area.remote(250_000)), 0, 10);
        }
        world.settle();
        join(world, &mut a, &mut b);
        a.sends_to(world, &b);
        world.run_for(2 * PEER_TIMEOUT);
        assert!(b.is_silent(world) && b.end.area.holds(250_000, &[0; 10]));
        b.sends_to(world, &a);
    });
}

#[test]
fn numbers_do_not_reach_across_tenants() {
    play(|world, mut a, b| {
        let mut stranger = Qp::open(world, b.end.client.daemon, "other");
        a.aim(world, &stranger);
        stranger.aim(world, &a);
        a.end.post(world, 1, Op::Write(stranger.end.area.remote(0)), 0, 10);
        stranger.end.post(world, 1, Op::Write(a.end.area.remote(100)), 100, 10);
        for qp in [&a, &stranger] {
            assert_eq!(qp.outcome(world).0, Status::RETRIES_EXCEEDED);
        }
        assert!(stranger.end.area.holds(0, &[0; 10]) && a.end.area.holds(100, &[0; 10]));

        let mut colleague = Qp::open(world, a.end.client.daemon, "other");
        let mut second = Qp::of(world, stranger.end.client);
        second.end.client.heard(world);
        join(world, &mut colleague, &mut second);
        colleague.sends_to(world, &second);
    });
}

#[test]
fn a_reset_queue_pair_is_used_again_with_the_same_peer_or_another() {
    play(|world, mut a, mut b| {
        let mut c = Qp::open(world, b.end.client.daemon, "");
        for round in 0..5 {
            let peer = if round == 3 { &mut c } else { &mut b };
            join(world, &mut a, peer);
            a.sends_to(world, peer);
            peer.sends_to(world, &a);
            a.end.receive(world, 1, 0, 10);
            a.modify(world, QpState::Reset);
            assert_eq!(endings(&a.end.client.heard(world)), [(1, Status::FLUSHED)]);
            // The peer may or may not have heard of it by the time that it resets too.
            world.run_steps(round * 10);
            peer.modify(world, QpState::Reset);
            peer.end.client.heard(world);
            [&a, peer].iter().for_each(|qp| qp.modify(world, QpState::Init));
        }
    });
}

#[test]
fn states_come_in_the_order_of_verbs() {
    play(|world, mut a, b| {
        let refused = |world: &mut World, qp: &Qp, state| {
            assert_eq!(qp.try_modify(world, state).unwrap_err().code, ErrorCode::Invalid);
        };
        refused(world, &a, QpState::ReadyToSend);
        a.aim(world, &b);
        a.modify(world, QpState::ReadyToSend);
        refused(world, &a, QpState::ReadyToReceive);
        refused(world, &a, QpState::Init);
        a.end.post(world, 1, Op::Send, 0, 10);
        a.modify(world, QpState::Error);
        assert_eq!(endings(&a.end.client.heard(world)), [(1, Status::FLUSHED)]);
        a.end.post(world, 2, Op::Send, 0, 10);
        assert_eq!(a.outcome(world).0, Status::FLUSHED);
        refused(world, &a, QpState::Init);
        a.modify(world, QpState::Reset);
        refused(world, &a, QpState::ReadyToReceive);
        assert!(a.is_silent(world));
    });
}

#[test]
fn a_peer_that_leaves_on_purpose_fails_only_the_next_request() {
    for way in [Some(QpState::Error), Some(QpState::Reset), None] {
        play(|world, mut a, mut b| {
            join(world, &mut a, &mut b);
            a.end.receive(world, 1, 0, 10);
            match way {
                Some(state) => b.modify(world, state),
                None => {
                    _ = world.request(b.end.client.id, Request::DestroyQp { qp: b.end.qp }).unwrap()
                }
            }
            assert_eq!(a.disconnected(world), None);
            world.run_for(2 * PEER_TIMEOUT);
            assert!(a.is_silent(world) && b.is_silent(world));
            a.end.post(world, 2, Op::Send, 0, 10);
            world.run_for(2 * PEER_TIMEOUT);
            let ended = endings(&a.end.client.heard(world));
            assert_eq!(ended, [(2, Status::RETRIES_EXCEEDED), (1, Status::FLUSHED)]);
        });
    }
}

#[test]
fn a_peer_or_a_daemon_that_dies_flushes_the_receives() {
    for whole_daemon in [false, true] {
        play(|world, mut a, mut b| {
            join(world, &mut a, &mut b);
            a.end.receive(world, 1, 0, 10);
            if whole_daemon && a.end.client.daemon != b.end.client.daemon {
                world.kill_daemon(b.end.client.daemon);
            } else {
                world.kill_client(b.end.client.id);
            }
            assert!(a.disconnected(world).is_some());
            assert_eq!(endings(&a.end.client.heard(world)), [(1, Status::FLUSHED)]);
        });
    }
}

#[test]
fn a_message_waits_for_a_receive_only_as_long_as_rnr_retry_says() {
    for (op, len) in [(Op::Send, 10), (Op::SendImm([1; 4]), 200_000)] {
        play(|world, mut a, mut b| {
            // Three more tries, 491.52 ms apart.
            (a.attributes.rnr_retry, b.attributes.rnr_timer) = (3, 31);
            join(world, &mut a, &mut b);
            a.end.post(world, 1, op, 0, len);
            world.run_for(Duration::from_secs(1));
            b.end.receive(world, 1, 0, len);
            a.end.succeeds(world, 1);
            b.end.succeeds(world, 1);

            // The other direction has no limit.
            b.end.post(world, 2, op, 0, len);
            world.run_for(10 * PEER_TIMEOUT);
            a.end.receive(world, 2, 0, len);
            b.end.succeeds(world, 2);
            a.end.succeeds(world, 2);

            a.end.post(world, 3, op, 0, len);
            let (status, took) = a.outcome(world);
            assert_eq!(status, Status::RNR_RETRIES_EXCEEDED);
            assert!((1400..3000).contains(&took.as_millis()), "{took:?}");
        });
    }
}

#[test]
fn without_rnr_retries_a_message_waits_only_the_least_time() {
    play(|world, mut a, mut b| {
        a.attributes.rnr_retry = 0;
        join(world, &mut a, &mut b);
        b.end.receive(world, 1, 0, 10);
        world.settle();
        a.end.post(world, 1, Op::Send, 0, 10);
        a.end.succeeds(world, 1);
        a.end.post(world, 2, Op::WriteImm(b.end.area.remote(0), [0; 4]), 0, 10);
        let (status, took) = a.outcome(world);
        assert!(
            status == Status::RNR_RETRIES_EXCEEDED && took.as_millis() < 600,
            "{status} after {took:?}"
        );
    });
}

#[test]
fn a_queue_pair_allows_only_its_own_access_whatever_the_region_does() {
    for right in [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC] {
        play(|world, mut a, mut b| {
            b.attributes.access = Access::all() - right;
            join(world, &mut a, &mut b);
            let at = b.end.area.remote(0);
            let op = match right {
                Access::REMOTE_WRITE => Op::Write(at),
                Access::REMOTE_READ => Op::Read(at),
                _ => Op::Atomic(at, Atomic::FetchAdd(1)),
            };
            a.end.post(world, 1, op, 0, 8);
            assert_eq!(a.outcome(world).0, Status::REMOTE_ACCESS);
            assert!(b.end.area.is_untouched());
        });
    }
}

#[test]
fn numbers_are_unique_in_a_daemon() {
    let world = &mut World::new(1, &[Settings::default()]);
    let mut numbers = std::collections::BTreeSet::new();
    for _ in 0..8 {
        let qp = Qp::open(world, 0, "");
        assert!(numbers.insert(qp.number));
        assert!(numbers.insert(world.numbered(qp.end.client.id, Request::CreateDatagramQp).1));
        assert_eq!(qp.end.client.heard(world), Vec::<Heard>::new());
    }
}

/// In these random runs a queue pair accepts a request whose caller has been reset since.
#[test]
fn an_old_request_does_not_fail_the_queue_pair_that_answers_it() {
    for seed in [512, 3045, 3607, 5192, 6792, 7585, 9422] {
        mpxy_sim::random::numbers::run(&mut fastrand::Rng::with_seed(seed));
    }
}
