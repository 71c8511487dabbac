//! A worker that expects an answer finds it without word from its event loop.

use mix_proto::model::Op;
use proxy_core::fabric::{Payload, QpId, Receives};
use soft_proto::Transport;

use crate::rig::{DEPTH, Rig};

/// Has worker 0 write to worker `to`, whose acknowledgement then comes back unannounced.
fn write(rig: &mut Rig, qp: QpId, to: usize) {
    let target = rig.workers[to].area(1);
    rig.workers[0].post(qp, Op::Write(target.at(0)), Payload::Inline(b"x"));
    for worker in [0, to] {
        rig.workers[worker].pass(rig.now);
        rig.network.deliver_all();
    }
    while rig.workers[0].fabric.transport_mut().poll_event().is_some() {}
}

fn completions_of_a_pass(rig: &mut Rig) -> u32 {
    rig.workers[0].pass(rig.now);
    rig.workers[0].done()
}

#[test]
fn only_a_stream_that_keeps_sending_is_read_unannounced() {
    let mut rig = Rig::new(3);
    let [first, second] = [1, 2].map(|from| rig.connect(from, Receives::Own(DEPTH)).1);
    write(&mut rig, first, 1);
    write(&mut rig, second, 2);
    assert!(!rig.workers[0].fabric.look_for_answer());
    assert_eq!(completions_of_a_pass(&mut rig), 0);

    write(&mut rig, second, 2);
    assert_eq!(completions_of_a_pass(&mut rig), 0);
    assert!(rig.workers[0].fabric.look_for_answer());
    assert_eq!(completions_of_a_pass(&mut rig), 2);
}
