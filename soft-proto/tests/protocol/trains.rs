//! Trains, and many payloads in one read, leave what single frames would.

use mix_proto::model::{Op, Status};
use proxy_core::fabric::{Event, Payload, QpId, Receives};
use proxy_core::{Fabric, Memory};

use crate::rig::{Area, DEPTH, Rig, pattern};

const SIZE: u32 = 64 << 10;
const BLOCK: u32 = 4096;

/// Worker 1 with a filled area, connected to worker 0 with an empty one.
struct Pair {
    rig: Rig,
    qp: QpId,
    near: Area,
    far: Area,
}

impl Pair {
    fn new(relaxed: bool) -> Self {
        let mut rig = Rig::new(2);
        let (qp, _) = rig.connect(1, Receives::Own(DEPTH));
        let [far, near] = [0, 1].map(|index| {
            let area = rig.workers[index].area(SIZE.into());
            if relaxed {
                rig.workers[index].fabric.relax_order(area.registered.id);
            }
            area
        });
        near.memory.place(0, &pattern(1, SIZE));
        Self { rig, qp, near, far }
    }

    fn post(&mut self, op: Op, offset: u32, len: u32) {
        let sges = [self.near.sge(offset.into(), len)];
        self.rig.workers[1].post(self.qp, op, Payload::Sges(&sges));
    }

    /// Writes the block of this number to the same place.
    fn write_block(&mut self, number: u32) {
        self.post(Op::Write(self.far.at((number * BLOCK).into())), number * BLOCK, BLOCK);
    }

    /// Runs until all is done, while bytes arrive in pieces of any size.
    fn trickle(&mut self, rng: &mut fastrand::Rng) {
        for _ in 0..200 {
            self.rig.pass();
            for lane in self.rig.network.in_flight() {
                self.rig.network.deliver(lane, 1 << rng.u8(..17));
            }
        }
        self.rig.settle();
    }
}

#[test]
fn overlapping_writes_and_reads_of_any_size_leave_the_bytes_of_the_last() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut pair, reading) = (Pair::new(rng.u8(..4) > 0), rng.bool());
        let (source, mut expected) = (pattern(1, SIZE), vec![0; SIZE as usize]);
        if reading {
            pair.far.memory.place(0, &source);
            pair.near.memory.place(0, &expected);
        }
        for _ in 0..DEPTH {
            let len = if rng.u8(..5) == 0 { rng.u32(1..1024) } else { rng.u32(1024..8192) };
            let [from, to] = [(); 2].map(|()| rng.u32(..SIZE - len));
            match reading {
                true => pair.post(Op::Read(pair.far.at(from.into())), to, len),
                false => pair.post(Op::Write(pair.far.at(to.into())), from, len),
            }
            let len = len as usize;
            expected[to as usize..][..len].copy_from_slice(&source[from as usize..][..len]);
        }
        pair.trickle(rng);
        assert_eq!(pair.rig.workers[1].done(), DEPTH, "seed {seed}");
        let target = if reading { &pair.near } else { &pair.far };
        assert!(target.memory.get(0, SIZE) == expected, "seed {seed}");
    }
}

#[test]
fn relaxed_memory_takes_a_train_in_two_reads_and_other_memory_needs_one_for_each_write() {
    for (relaxed, reads) in [(true, 2..=2), (false, 12..=24)] {
        let mut pair = Pair::new(relaxed);
        // The first bytes of a stream are read without knowing what they are.
        pair.write_block(15);
        pair.rig.settle();
        (0..12).for_each(|number| pair.write_block(number));
        pair.rig.pass();
        pair.rig.network.deliver_all();
        let before = pair.rig.network.reads();
        pair.rig.workers[0].pass(pair.rig.now);
        assert!(pair.far.memory.get(0, 12 * BLOCK) == pattern(1, 12 * BLOCK));
        let made = pair.rig.network.reads() - before;
        assert!(reads.contains(&made), "{made} reads");
    }
}

#[test]
fn nothing_behind_a_refused_write_of_a_train_is_placed() {
    for bad_len in [8, BLOCK] {
        let mut pair = Pair::new(true);
        pair.write_block(15);
        pair.rig.settle();
        (0..3).for_each(|number| pair.write_block(number));
        pair.post(Op::Write(pair.far.at(u64::from(SIZE) - 1)), 0, bad_len);
        (3..6).for_each(|number| pair.write_block(number));
        pair.rig.settle();
        let expected = [pattern(1, 3 * BLOCK), vec![0; 3 * BLOCK as usize]].concat();
        assert!(pair.far.memory.get(0, 6 * BLOCK) == expected);
        let last = pair.rig.workers[1].events.pop_back();
        assert!(matches!(last, Some(Event::Stopped { status: Status::REMOTE_ACCESS, .. })));
        assert_eq!(pair.rig.workers[1].done(), 4);
    }
}
