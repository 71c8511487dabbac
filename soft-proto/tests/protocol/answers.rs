//! An answer waits for the reply only in a ping-pong, and never for long.

use std::time::Duration;

use mix_proto::model::Op;
use proxy_core::Fabric;
use proxy_core::fabric::{Payload, QpId, Receives, Work};

use crate::rig::{Area, DEPTH, Rig};

struct Answerer {
    rig: Rig,
    qp: QpId,
    target: Area,
}

impl Answerer {
    fn new() -> Self {
        let mut rig = Rig::new(2);
        let (qp, _) = rig.connect(1, Receives::Own(DEPTH));
        Self { target: rig.workers[0].area(1), rig, qp }
    }

    fn work<'a>(&self, byte: &'a [u8]) -> Work<'a> {
        let (op, payload) = (Op::Write(self.target.at(0)), Payload::Inline(byte));
        Work { op, payload, solicited: false, lazy: true }
    }

    /// What the peer has after a pass of each worker.
    fn arrived(&mut self) -> u8 {
        self.rig.pass();
        self.rig.network.deliver_all();
        self.rig.pass();
        self.target.memory.get(0, 1)[0]
    }

    /// Returns whether it left at once.
    fn answer(&mut self) -> bool {
        let work = self.work(b"a");
        self.rig.workers[1].fabric.post_answer(self.qp, &work);
        self.arrived() == b'a'
    }

    fn reply(&mut self) {
        let work = self.work(b"r");
        self.rig.workers[1].fabric.post(self.qp, &work);
        assert_eq!(self.arrived(), b'r');
    }

    /// One that holds an answer.
    fn holding() -> Self {
        let mut answerer = Self::new();
        for at_once in [true, true, false, false] {
            assert_eq!(answerer.answer(), at_once);
            answerer.reply();
        }
        assert!(!answerer.answer());
        answerer
    }
}

#[test]
fn a_held_answer_leaves_when_its_time_is_up() {
    let mut answerer = Answerer::holding();
    answerer.rig.now += Duration::from_micros(80);
    assert_eq!(answerer.arrived(), b'a');
}

#[test]
fn a_held_answer_leaves_before_the_worker_sleeps() {
    let mut answerer = Answerer::holding();
    answerer.rig.workers[1].fabric.rest();
    assert_eq!(answerer.arrived(), b'a');
}

#[test]
fn a_held_answer_leaves_before_its_queue_pair_ends() {
    for end in [Fabric::stop_qp, Fabric::destroy_qp] {
        let mut answerer = Answerer::holding();
        end(&mut answerer.rig.workers[1].fabric, answerer.qp);
        assert_eq!(answerer.arrived(), b'a');
    }
}
