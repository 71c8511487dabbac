//! Random daemons and clients, with settings so small that every queue fills.

use fastrand::Rng;
use mcm_proto::Kind;
use mix_proto::model::Request;
use proxy_core::{Caps, Settings};

use crate::endpoint::{Client, Setup};
use crate::medium::Medium;
use crate::world::{Weather, World};

pub const MAX_MESSAGE: u32 = 20_000;
pub const DIRECT: Kind = Kind::Host;
pub const STAGED: Kind = Kind::FullOffload;

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn settings(rng: &mut Rng) -> Settings {
    Settings {
        max_message: MAX_MESSAGE,
        segment_size: pick(rng, &[4096, 4096, 8192]),
        pool_size: pick(rng, &[4096, 16 << 10, 64 << 10]),
        tx_depth: pick(rng, &[2, 16, 64]),
        ring_slots: pick(rng, &[2, 4, 16, 64]),
        max_pending_reads: pick(rng, &[1, 3, 40]),
        eager_completion: rng.u8(..8) == 0,
        // The smaller one has room for just one of the longest messages.
        staging_budget: pick(rng, &[None, None, Some(40 << 10), Some(128 << 10)]),
        ..Settings::default()
    }
}

pub fn medium(rng: &mut Rng) -> Medium {
    pick(rng, &[Medium::Adapter, Medium::Soft])
}

/// `count` daemons with random settings, which `adjust` may then change.
pub fn daemons(
    rng: &mut Rng,
    medium: Medium,
    count: usize,
    adjust: impl Fn(&mut Settings),
) -> World {
    let mut all: Vec<_> = (0..count).map(|_| settings(rng)).collect();
    for settings in &mut all {
        // Only an adapter locks memory.
        settings.staging_budget = settings.staging_budget.filter(|_| medium == Medium::Adapter);
        adjust(settings);
    }
    let mut world = World::on(medium, rng.u64(..), &all);
    for daemon in &mut world.daemons {
        // Low enough to make work wait, and high enough that it waits for well under a second.
        daemon.client_caps =
            pick(rng, &[Caps::NONE, Caps::NONE, Caps::NONE, Caps::NONE.with_rates(400_000, 200)]);
    }
    // Where there is a budget, registering locks memory.
    let locks = all.iter().any(|settings| settings.staging_budget.is_some());
    world.net.borrow_mut().registers_slowly = locks || rng.bool();
    world.weights = [(); 8].map(|()| pick(rng, &[1, 4, 4, 20]));
    world
}

pub fn kind(rng: &mut Rng) -> Kind {
    pick(rng, &[DIRECT, DIRECT, STAGED, STAGED, Kind::CrossSocket])
}

/// A client with `window` bytes of ordinary memory, whose copies may end out of order.
pub fn client(world: &mut World, daemon: usize, kind: Kind, window: u64) -> Client {
    client_of(world, daemon, Setup { window, ..Setup::of(kind) })
}

pub fn client_of(world: &mut World, daemon: usize, setup: Setup) -> Client {
    let client = Client::open(world, daemon, setup);
    world.channel(client.id).in_order = world.rng.bool();
    if world.rng.bool() {
        world.request(client.id, Request::TakeDeliveries).unwrap();
    }
    client
}

/// Repeats and delays datagrams, and loses so few that a handshake's retries make up for it.
pub fn mild_weather(rng: &mut Rng) -> Weather {
    let (repeated, delayed) = (pick(rng, &[0, 40]), pick(rng, &[0, 40]));
    Weather { lost: pick(rng, &[0, 0, 5]), repeated, delayed, ..Weather::default() }
}
