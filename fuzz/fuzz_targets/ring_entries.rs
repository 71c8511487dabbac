//! Arbitrary WR entries at proxy-in, and arbitrary WC entries at proxy-out, beside honest traffic.
//! Nothing may panic or leak, and a region that gives peers no right stays as it is.
#![no_main]

use mcm_proto::Kind;
use mix_proto::model::{Access, Op};
use mpxy_fuzz::{small, steps};
use mpxy_sim::endpoint::{Client, Setup};
use mpxy_sim::link::Work;
use mpxy_sim::world::World;

/// Changes a ring entry that a machine has posted, if there is one. `changes` are pairs of an
/// offset and the bits to flip; the last four offsets stand for the immediate.
fn tamper(world: &World, machine: usize, changes: &[u8]) -> bool {
    let net = &mut *world.net.borrow_mut();
    let here = net.qps.values_mut().filter(|qp| net.seats[qp.fabric].machine == machine);
    let Some(posted) = here.flat_map(|qp| &mut qp.queue).find(|posted| !posted.inline.is_empty())
    else {
        return false;
    };
    for &[offset, bits] in changes.as_chunks().0 {
        let len = posted.inline.len();
        match (&mut posted.op, usize::from(offset)) {
            (Op::WriteImm(_, doorbell), at @ 252..) => doorbell[at - 252] ^= bits,
            (_, at) => posted.inline[at % len] ^= bits,
        }
    }
    true
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut world = World::new(0, &[small(), small()]);
    world.weather.plain = input.len() % 4 == 3;
    let ends = [0, 1].map(|daemon| {
        Client::open(&mut world, daemon, Setup { window: 64 << 10, ..Setup::of(Kind::FullOffload) })
    });
    let source = ends[0].register(&mut world, false, 16 << 10);
    let target = ends[1].register(&mut world, input.len().is_multiple_of(2), 16 << 10);
    let closed = ends[1].try_register(&mut world, true, 4096, Access::LOCAL_WRITE).unwrap();
    source.put(0, &[0xaa; 16 << 10]);
    let qps = ends[0].join(&mut world, &ends[1]);
    for (id, (kind, changes)) in (0..24).zip(steps(input)) {
        let at = if kind & 4 == 0 { target.remote(0) } else { closed.remote(0) };
        let op = [Op::Send, Op::Write(at), Op::WriteImm(at, [1; 4]), Op::Read(at)]
            [usize::from(kind & 3)];
        ends[1].receive(&world, qps.1, id, &[target.segment(0, 100), target.segment(200, 9000)]);
        ends[0].post(
            &world,
            qps.0,
            Work::new(id, op, &[source.segment(0, 2 << (kind >> 4).min(12))]),
        );
        for _ in 0..200 {
            if !world.step(world.now) || tamper(&world, usize::from(kind >> 3 & 1), changes) {
                break;
            }
        }
    }
    world.settle();
    assert!(closed.is_untouched());
    world.close_and_check_for_leaks();
});
