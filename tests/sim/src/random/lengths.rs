//! A write with immediate reports its whole length, however little memory its sender can lock.
//! Where the peer is not ours and cannot be told, it fails.

use std::time::Duration;

use fastrand::Rng;

use super::cluster::{self, DIRECT, MAX_MESSAGE, STAGED, pick};
use super::connection::{Connection, Plan, Verb};
use super::tally::Tally;
use crate::medium::Medium;

pub fn run(rng: &mut Rng) -> Tally {
    // Only an adapter locks memory.
    let lockable = pick(rng, &[8 << 10, 12 << 10, 16 << 10]);
    let budget = Some(lockable);
    let world = &mut cluster::daemons(rng, Medium::Adapter, 2, |settings| {
        (settings.staging_budget, settings.segment_size) = (budget, 4096);
    });
    world.net.borrow_mut().registers_slowly = true;
    let original = rng.u8(..4) == 0;
    world.weather.plain = original;
    let kinds = [cluster::kind(rng), pick(rng, &[DIRECT, DIRECT, DIRECT, STAGED])];
    let clients =
        [0, 1].map(|at| cluster::client(world, at, kinds[at], 5 * u64::from(MAX_MESSAGE)));
    let mut plan = Plan { shared_target: true, ..Plan::default() };
    for _ in 0..rng.usize(1..=4) {
        let any = rng.u32(1..=MAX_MESSAGE);
        let verb = pick(rng, &[Verb::WriteImm, Verb::WriteImm, Verb::Write]);
        plan.push(verb, pick(rng, &[3, 16 << 10, (16 << 10) + 3, any]));
    }
    let mut connection = Connection::new(world, clients, [plan, Plan::default()]);
    let locked = world.net.borrow().registered_bytes(0);
    world.net.borrow_mut().memlock = Some(locked + lockable);
    connection.post(world);
    world.run_steps(pick(rng, &[0, 300]));
    connection.post_receives(world, 1);
    world.run_for(Duration::from_secs(10));

    // This compares each length.
    connection.collect(world);
    let sender = &connection.ends[0];
    let refused = original
        && sender.statuses.len() == sender.plan.transfers.len()
        && matches!(sender.ended, Some(Err(_)));
    assert!(connection.has_succeeded() || refused, "with {lockable} bytes to lock:\n{connection}");
    // Plain writes pass an adapter unseen.
    let messages = sender.plan.transfers.iter().filter(|transfer| transfer.uses_receive());
    let bytes: u64 = messages.map(|message| u64::from(message.len)).sum();
    assert!(refused || world.counters(1).bytes_in >= bytes, "bytes_in is short:\n{connection}");
    Tally::close(world)
}
