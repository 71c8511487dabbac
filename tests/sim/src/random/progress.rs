//! A connection whose peer is ready makes progress, whatever the others wait for.
//!
//! One client has many connections that are stuck, and then a healthy one. So has a neighbour on
//! its daemon. Both must finish while the rest still wait, and the rest once they may. Some of the
//! stuck ones may have lost the race for a shared queue's last receive.

use std::time::Duration;

use fastrand::Rng;

use super::cluster::{self, MAX_MESSAGE, pick};
use super::connection::{Connection, Plan, Verb};
use super::crowd::Crowd;
use super::tally::Tally;
use crate::world::World;

const MOST_STUCK: usize = 12;
const WINDOW: u64 = (MOST_STUCK as u64 + 2) * 5 * MAX_MESSAGE as u64;
/// Far more than the work takes, and less than any timeout that could end a stuck connection.
const PATIENCE: Duration = Duration::from_secs(5);
/// The daemon that may be stopped.
const FAR: usize = 2;

/// Why a connection does not move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Obstacle {
    PeerPostsNoReceive,
    OwnReceiveMissing,
    StoppedClient,
    StoppedDaemon,
}

pub fn run(rng: &mut Rng) -> Tally {
    use Obstacle::*;
    let obstacles = pick::<&[_]>(
        rng,
        &[
            &[PeerPostsNoReceive],
            &[PeerPostsNoReceive, OwnReceiveMissing],
            &[StoppedClient],
            &[StoppedDaemon],
            &[PeerPostsNoReceive, OwnReceiveMissing, StoppedClient, StoppedDaemon],
        ],
    );
    let original = rng.u8(..6) == 0;
    let medium = cluster::medium(rng);
    let world = &mut cluster::daemons(rng, medium, FAR + 1, |_| {});
    let limited = world.daemons.iter().any(|daemon| daemon.settings.staging_budget.is_some());
    world.weather.plain = original;
    let verbs = if original { Verb::ORIGINAL } else { Verb::ALL };
    let [hub, neighbour, peer, sleeper, far] = [0, 0, rng.usize(..FAR), rng.usize(..FAR), FAR]
        .map(|daemon| cluster::client(world, daemon, cluster::kind(rng), WINDOW));

    let mut stuck: Vec<_> = (0..pick(rng, &[1, 2, 3, 5, MOST_STUCK]))
        .map(|_| {
            let (why, count) = (pick(rng, obstacles), rng.usize(1..=2));
            let mut plan = |verbs| Plan::random(rng, verbs, count);
            let (other, plans) = match why {
                PeerPostsNoReceive => (peer, [plan(Verb::MESSAGES), Plan::default()]),
                OwnReceiveMissing => (peer, [Plan::default(), plan(Verb::MESSAGES)]),
                StoppedClient => (sleeper, [plan(verbs), plan(verbs)]),
                StoppedDaemon => (far, [plan(verbs), plan(verbs)]),
            };
            (why, Connection::new(world, [hub, other], plans))
        })
        .collect();
    let mut healthy = [hub, neighbour].map(|client| {
        let plans = [2, rng.usize(..3)].map(|count| Plan::random(rng, verbs, count));
        let connect = pick::<fn(&mut World, _, _) -> _>(
            rng,
            &[Connection::new, Connection::with_shared_queues],
        );
        connect(world, [client, peer], plans)
    });
    let (server, senders) = (rng.usize(..=FAR), pick(rng, &[0, 0, 3, 6]));
    let mut crowd = (senders > 0).then(|| Crowd::new(rng, world, hub, server, senders));

    if let Some(crowd) = &mut crowd {
        crowd.post_receives(world, senders as usize - rng.usize(1..=2));
        crowd.post(world);
    }
    for (why, connection) in &stuck {
        connection.post(world);
        if matches!(why, StoppedClient | StoppedDaemon) {
            post_receives(world, connection);
        }
    }
    // They stop in the middle of their work.
    world.run_steps(pick(rng, &[0, 10, 40, 150]));
    world.set_client_stopped(sleeper.id, true);
    world.daemons[FAR].stopped = true;
    world.run_for(pick(rng, &[Duration::ZERO, Duration::from_millis(20)]));
    for connection in &healthy {
        connection.post(world);
        post_receives(world, connection);
    }
    world.run_for(PATIENCE);
    // An original peer takes a message only whole, and a posted send cannot be taken back. Where
    // stuck ones hold all that such messages may lock, they are failed one by one. Nothing else
    // waits.
    for connection in &mut healthy {
        connection.collect(world);
        let long = connection.ends.iter().any(|end| end.plan.locks_a_message());
        assert!(
            connection.has_succeeded() || (original && limited && long),
            "a ready connection waits for others, which have {:?}:\n{connection}{}",
            stuck.iter().map(|(why, _)| why).collect::<Vec<_>>(),
            world.describe()
        );
    }
    let mut overtime = 0;
    while !all_succeed(world, &mut healthy) {
        assert!(
            overtime <= 2 * stuck.len() + senders as usize,
            "a ready connection waits for others without end:\n{}",
            world.describe()
        );
        world.run_for(world.daemons[0].settings.peer_timeout + PATIENCE);
        overtime += 1;
    }

    world.set_client_stopped(sleeper.id, false);
    world.daemons[FAR].stopped = false;
    for (why, connection) in &stuck {
        if matches!(why, PeerPostsNoReceive | OwnReceiveMissing) {
            post_receives(world, connection);
        }
    }
    crowd.iter_mut().for_each(|crowd| crowd.post_receives(world, 0));
    world.run_for(PATIENCE);
    assert!(
        crowd.is_none_or(|crowd| crowd.has_succeeded(world)) || overtime > 0,
        "a connection does not resume at a shared queue:\n{}",
        world.describe()
    );
    for (why, connection) in &mut stuck {
        connection.collect(world);
        assert!(
            connection.has_succeeded() || (overtime > 0 && connection.has_failed()),
            "a connection does not resume after {why:?}:\n{connection}{}",
            world.describe()
        );
    }
    Tally::close(world)
}

fn all_succeed(world: &World, connections: &mut [Connection]) -> bool {
    connections.iter_mut().for_each(|connection| connection.collect(world));
    connections.iter().all(Connection::has_succeeded)
}

fn post_receives(world: &World, connection: &Connection) {
    (0..2).for_each(|which| connection.post_receives(world, which));
}
