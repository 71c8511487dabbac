//! Shared receive queues whose senders stall.

use std::collections::VecDeque;
use std::time::Duration;

use mix_proto::model::{Atomic, Op, Status};
use proxy_core::fabric::{Event, Payload, QpId, Receives, SrqId, Work};
use proxy_core::{Fabric, Memory};

use crate::rig::{Area, DEPTH, Rig, pattern};

const LEN: u32 = 200_000;

/// Workers 1 and up, each connected to one shared queue of worker 0.
fn senders(count: u16) -> (Rig, SrqId, Vec<QpId>) {
    let mut rig = Rig::new(count + 1);
    let domain = rig.workers[0].domain;
    let srq = rig.workers[0].fabric.create_srq(domain, 16).unwrap();
    let qps = (1..=count).map(|from| rig.connect(from.into(), Receives::Shared(srq)).0).collect();
    (rig, srq, qps)
}

#[test]
fn senders_take_turns() {
    let (mut rig, srq, qps) = senders(3);
    for (worker, qp) in rig.workers[1..].iter_mut().zip(qps) {
        (0..10).for_each(|_| worker.post(qp, Op::Send, Payload::Inline(&[])));
    }
    rig.settle();
    for id in 0..30 {
        rig.workers[0].fabric.post_srq(srq, id, &[]).unwrap();
        rig.wait(Duration::from_millis(300));
        assert_eq!(rig.workers[0].received(), [(1 + id % 3, id, 0)]);
    }
}

#[test]
fn a_stopped_peer_strands_no_promised_receive_and_loses_no_message() {
    let (mut rig, srq, qps) = senders(2);
    let area = rig.workers[0].area(32);
    let post = |rig: &mut Rig, id| rig.workers[0].fabric.post_srq(srq, id, &[area.sge(id, 1)]);
    (0..16).for_each(|byte| rig.workers[1].post(qps[0], Op::Send, Payload::Inline(&[byte])));
    rig.settle();
    rig.workers[1].stopped = true;
    (0..16).for_each(|id| post(&mut rig, id).unwrap());
    rig.settle();
    (0..16).for_each(|_| rig.workers[2].post(qps[1], Op::Send, Payload::Inline(&[99])));
    rig.wait(Duration::from_millis(300));
    assert_eq!(rig.workers[2].done(), 16);
    assert_eq!(rig.workers[0].received().len(), 16);

    // Its credits now stand for nothing. What goes the other way is not held up by that.
    rig.workers[1].stopped = false;
    rig.settle();
    let (target, back) = (rig.workers[1].area(1), QpId(0));
    rig.workers[0].post(back, Op::Write(target.at(0)), Payload::Inline(&[1]));
    rig.settle();
    assert_eq!((rig.workers[0].done(), rig.workers[1].done()), (1, 0));
    (16..32).for_each(|id| post(&mut rig, id).unwrap());
    rig.settle();
    assert_eq!(rig.workers[1].done(), 16);
    assert_eq!(area.memory.get(0, 32), [vec![99; 16], (0..16).collect()].concat());
}

#[test]
fn a_receive_that_a_stopped_peer_has_half_filled_goes_to_another() {
    let (mut rig, srq, qps) = senders(2);
    let (source, target) = (rig.workers[1].area(LEN.into()), rig.workers[0].area(LEN.into()));
    source.memory.place(0, &pattern(1, LEN));
    rig.workers[0].fabric.post_srq(srq, 1, &[target.sge(0, LEN)]).unwrap();
    rig.workers[1].post(qps[0], Op::Send, Payload::Sges(&[source.sge(0, LEN)]));
    while target.memory.get(1, 1) == [0] {
        rig.pass();
        rig.network.deliver_all();
    }
    rig.workers[1].stopped = true;
    rig.workers[2].post(qps[1], Op::Send, Payload::Inline(b"hello"));
    rig.wait(Duration::from_secs(1));
    assert_eq!(rig.workers[0].received(), []);
    rig.wait(Duration::from_secs(2));
    assert_eq!(rig.workers[0].received(), [(2, 1, 5)]);

    rig.workers[1].stopped = false;
    rig.settle();
    assert_eq!(target.memory.get(0, 5), b"hello");
    rig.workers[0].fabric.post_srq(srq, 2, &[target.sge(0, LEN)]).unwrap();
    rig.settle();
    assert_eq!((rig.workers[0].received(), rig.workers[1].done()), (vec![(1, 2, LEN)], 1));
    assert!(target.memory.get(0, LEN) == pattern(1, LEN));
}

/// The most bytes in a random message.
const SLOT: u32 = 3000;
const REQUESTS: u32 = 40;

/// A sender of random requests, and what must come of them.
struct Sender {
    qp: QpId,
    source: Area,
    posted: u32,
    completed: u32,
    /// The messages that have not arrived.
    expected: VecDeque<Vec<u8>>,
    /// Atomics completed. Each adds 1 to a word that is this sender's alone.
    added: u64,
}

impl Sender {
    fn post(&mut self, random: &mut fastrand::Rng, counter: mix_proto::model::Remote) -> Posted {
        let (offset, len) = (u64::from(self.posted * SLOT), random.u32(1..=SLOT));
        self.posted += 1;
        let data = pattern(random.u8(..), len);
        self.source.memory.place(offset, &data);
        let split = random.u32(..len);
        let sges = [(0, split), (split, len - split)]
            .into_iter()
            .filter(|(_, len)| *len > 0)
            .map(|(at, len)| self.source.sge(offset + u64::from(at), len))
            .collect();
        match random.u8(..6) {
            0 => Posted::Inline(Op::Atomic(counter, Atomic::FetchAdd(1)), Vec::new()),
            1 => Posted::Sges(Op::Read(counter), vec![self.source.sge(offset, 8)]),
            2 => Posted::Inline(Op::Write(counter.plus(8)), vec![1; 8]),
            3 => {
                let data = data[..data.len().min(200)].to_vec();
                self.expected.push_back(data.clone());
                Posted::Inline(Op::Send, data)
            }
            _ => {
                self.expected.push_back(data);
                Posted::Sges(Op::Send, sges)
            }
        }
    }
}

enum Posted {
    Inline(Op, Vec<u8>),
    Sges(Op, Vec<proxy_core::fabric::Sge>),
}

/// Three senders stop and go at random, on links that deliver in fits, to a queue that is mostly
/// empty. So promises lapse, and messages are rewound whole and half sent.
fn run_with_stalls(seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut rig = Rig::new(4);
    rig.network.tune(random.usize(100..8000), random.u32(1..SLOT));
    let (domain, target) = (rig.workers[0].domain, rig.workers[0].area(u64::from(4 * SLOT)));
    let counters = rig.workers[0].area(64);
    let srq = rig.workers[0].fabric.create_srq(domain, 4).unwrap();
    let mut senders = Vec::new();
    for from in 1..4 {
        let qp = rig.connect(from, Receives::Shared(srq)).0;
        let (source, expected) =
            (rig.workers[from].area((REQUESTS * SLOT).into()), VecDeque::new());
        senders.push(Sender { qp, source, posted: 0, completed: 0, expected, added: 0 });
    }
    let mut free: Vec<u64> = (0..4).collect();
    for step in 0.. {
        assert!(step < 200_000, "seed {seed} makes no progress");
        let index = random.usize(..3);
        let (sender, worker) = (&mut senders[index], &mut rig.workers[index + 1]);
        match random.u8(..20) {
            0 => worker.stopped = random.u8(..3) == 0,
            1 => rig.now += Duration::from_millis(100),
            2 => (0..random.u8(..25)).for_each(|_| {
                rig.now += Duration::from_millis(100);
                rig.workers[0].pass(rig.now);
            }),
            3 | 4 if sender.posted < REQUESTS && sender.posted - sender.completed < DEPTH => {
                let posted = sender.post(random, counters.at(16 * index as u64));
                let (op, payload) = match &posted {
                    Posted::Inline(op, bytes) => (*op, Payload::Inline(bytes)),
                    Posted::Sges(op, sges) => (*op, Payload::Sges(sges)),
                };
                let lazy = random.bool() && sender.posted < REQUESTS;
                worker.fabric.post(sender.qp, &Work { op, payload, solicited: false, lazy });
            }
            5 if !free.is_empty() => {
                let id = free.swap_remove(random.usize(..free.len()));
                let sges = [target.sge(id * u64::from(SLOT), SLOT)];
                rig.workers[0].fabric.post_srq(srq, id, &sges).unwrap();
            }
            6..13 => rig.pass(),
            _ => {
                if let Some(lane) = random.choice(rig.network.in_flight()) {
                    rig.network.deliver(lane, random.usize(1..4000));
                }
            }
        }
        for event in rig.workers[0].events.drain(..) {
            let Event::Received { qp, id, status: Status::SUCCESS, len, .. } = event else {
                panic!("seed {seed}: {event:?}")
            };
            let message = target.memory.get(id * u64::from(SLOT), len);
            assert!(senders[qp as usize - 1].expected.pop_front() == Some(message), "seed {seed}");
            free.push(id);
        }
        for (sender, worker) in senders.iter_mut().zip(&mut rig.workers[1..]) {
            for event in worker.events.drain(..) {
                match event {
                    Event::Done { count, .. } => sender.completed += count,
                    Event::AtomicDone { value, .. } if value == sender.added => {
                        (sender.completed, sender.added) = (sender.completed + 1, value + 1);
                    }
                    other => panic!("seed {seed}: {other:?}"),
                }
            }
        }
        if senders.iter().all(|sender| sender.completed == REQUESTS) {
            break;
        }
    }
    for (index, sender) in (0..).zip(&senders) {
        assert!(sender.expected.is_empty(), "seed {seed}");
        assert_eq!(counters.memory.get(16 * index, 8), sender.added.to_ne_bytes(), "seed {seed}");
    }
}

#[test]
fn through_any_stalls_each_request_is_carried_out_once_and_in_order() {
    (0..40).for_each(run_with_stalls);
}
