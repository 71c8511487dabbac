//! What a receive reports, and requests whose memory has been deregistered.

use mix_proto::model::{CompletionFlags, Op, Status};
use proxy_core::Fabric;
use proxy_core::fabric::{Event, Payload, Receives, Work};

use crate::rig::{DEPTH, Rig};

#[test]
fn a_receive_tells_the_immediate_and_the_flags_of_its_message() {
    let mut rig = Rig::new(2);
    let ((near, far), area) = (rig.connect(1, Receives::Own(DEPTH)), rig.workers[0].area(8));
    let cases = [
        (Op::Send, None, CompletionFlags::empty()),
        (Op::SendImm(*b"abcd"), Some(*b"abcd"), CompletionFlags::IMMEDIATE),
        (Op::WriteImm(area.at(0), *b"efgh"), Some(*b"efgh"), CompletionFlags::empty()),
    ];
    for solicited in [false, true] {
        for (op, immediate, mut flags) in cases {
            rig.workers[0].fabric.post_receive(far, 7, &[area.sge(0, 8)]);
            let work = Work { op, payload: Payload::Inline(b"xyz"), solicited, lazy: false };
            rig.workers[1].fabric.post(near, &work);
            rig.settle();
            flags.set(CompletionFlags::SOLICITED, solicited);
            let (status, event) = (Status::SUCCESS, rig.workers[0].events.pop_front());
            assert_eq!(
                event,
                Some(Event::Received { qp: 1, id: 7, status, len: 3, immediate, flags })
            );
        }
    }
}

#[test]
fn a_request_whose_region_has_ended_fails_after_those_before_it_succeed() {
    let mut rig = Rig::new(2);
    let (near, far) = rig.connect(1, Receives::Own(DEPTH));
    let (source, target) = (rig.workers[1].area(8), rig.workers[0].area(8));
    let sender = &mut rig.workers[1];
    let (op, payload) = (Op::Send, Payload::Inline(&[]));
    sender.fabric.post(near, &Work { op, payload, solicited: false, lazy: true });
    sender.post(near, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, 8)]));
    sender.post(near, Op::Write(target.at(0)), Payload::Inline(b"behind"));
    sender.fabric.deregister(source.registered.id);
    sender.area(8);
    rig.workers[0].fabric.post_receive(far, 0, &[]);
    rig.settle();
    let events = rig.workers[1].events.make_contiguous();
    let [Event::Done { count: 1, .. }, Event::Stopped { status, .. }] = events else {
        panic!("{events:?}")
    };
    assert_eq!((*status, target.memory.get(0, 8)), (Status::LOCAL_PROTECTION, vec![0; 8]));
}
