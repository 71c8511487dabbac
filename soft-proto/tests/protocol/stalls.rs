//! What counts as progress, and what a queue pair says when it makes none.

use std::time::Duration;

use mix_proto::model::Op;
use proxy_core::Fabric;
use proxy_core::fabric::{Event, Path, Payload, Receives};
use proxy_core::{Budget, Caps};

use crate::rig::{DEPTH, PEER_TIMEOUT, Rig, path};

#[test]
fn bytes_that_crawl_out_of_the_stream_are_progress_and_waiting_for_a_receive_is_not() {
    let mut rig = Rig::new(2);
    let (near, _) = rig.connect(1, Receives::Own(DEPTH));
    let (source, target) = (rig.workers[1].area(900), rig.workers[0].area(900));
    rig.workers[1].post(near, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, 900)]));
    rig.workers[1].post(near, Op::Send, Payload::Inline(&[]));
    rig.pass();
    let [lane] = rig.network.in_flight()[..] else { panic!("only the write has left") };
    for _ in 0..90 {
        let before = rig.workers[1].fabric.progress(near);
        rig.network.deliver(lane, 10);
        assert_ne!(rig.workers[1].fabric.progress(near), before);
    }
    rig.settle();
    let stuck = rig.workers[1].fabric.progress(near);
    rig.wait(Duration::from_secs(5));
    assert_eq!(rig.workers[1].fabric.progress(near), stuck);
    assert_eq!(rig.workers[1].stall(near), "the peer has posted no receive");
}

#[test]
fn a_connection_that_waits_for_its_turn_at_either_end_does_not_look_stuck() {
    const LEN: u32 = 16 << 20;
    let mut rig = Rig::new(2);
    rig.network.tune(2 << 20, 1 << 10);
    let (source, target) = (rig.workers[1].area(LEN.into()), rig.workers[0].area(LEN.into()));
    let qps: Vec<_> = (0..24).map(|_| rig.connect(1, Receives::Own(DEPTH))).collect();
    for (near, _) in &qps {
        rig.workers[1].post(*near, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, LEN)]));
    }
    // First the sender is slow, then the receiver: a round of turns takes that one over 4 s.
    for slow in [1, 0] {
        (rig.workers[slow].stopped, rig.workers[1 - slow].stopped) = (true, false);
        for _ in 0..4 {
            let progress = |rig: &mut Rig| -> Vec<_> {
                let [far, near] = &mut rig.workers[..] else { unreachable!() };
                qps.iter()
                    .flat_map(|qp| [near.fabric.progress(qp.0), far.fabric.progress(qp.1)])
                    .collect()
            };
            let before = progress(&mut rig);
            for _ in 0..4 {
                rig.now += Duration::from_millis(200);
                rig.workers[slow].pass(rig.now);
                rig.settle();
            }
            let after = progress(&mut rig);
            let stuck: Vec<_> = (0..after.len()).filter(|&at| after[at] == before[at]).collect();
            assert_eq!(stuck, [], "while worker {slow} is slow");
        }
    }
    assert_eq!(rig.workers[1].done(), 0);
}

#[test]
fn reads_share_a_rate_limit_which_is_named_and_is_no_lack_of_progress() {
    const LEN: u32 = 500_000;
    let mut rig = Rig::new(3);
    let budget = Budget::new(Caps::NONE.with_rates(100_000, 0));
    let source = rig.workers[0].area(LEN.into());
    let qps = [1, 2].map(|from| {
        let (near, far) = rig.connect(from, Receives::Own(DEPTH));
        rig.workers[0].fabric.pace_reads(far, budget.clone());
        let sges = [rig.workers[from].area(LEN.into()).sge(0, LEN)];
        rig.workers[from].post(near, Op::Read(source.at(0)), Payload::Sges(&sges));
        (near, far)
    });
    for _ in 0..16 {
        let before = rig.workers[1].fabric.progress(qps[0].0);
        rig.wait(Duration::from_millis(500));
        assert_ne!(rig.workers[1].fabric.progress(qps[0].0), before);
        assert_eq!([rig.workers[1].done(), rig.workers[2].done()], [0, 0]);
    }
    assert!(rig.workers[0].stall(qps[0].1).contains("rate limit"));
    rig.wait(Duration::from_secs(2));
    assert_eq!([rig.workers[1].done(), rig.workers[2].done()], [1, 1]);
}

#[test]
fn a_stopped_peer_is_named_until_it_answers() {
    let mut rig = Rig::new(2);
    let (near, _) = rig.connect(1, Receives::Own(DEPTH));
    rig.workers[0].stopped = true;
    rig.wait(Duration::from_secs(3));
    assert_eq!(rig.workers[1].stall(near), "");
    rig.workers[1].post(near, Op::Write(Default::default()), Payload::Inline(&[]));
    rig.settle();
    assert_eq!(rig.workers[1].stall(near), "");
    rig.wait(Duration::from_secs(3));
    assert!(rig.workers[1].stall(near).contains("is it stopped?"));
    rig.workers[0].stopped = false;
    rig.settle();
    assert_eq!((rig.workers[1].done(), rig.workers[1].stall(near)), (1, ""));
}

#[test]
fn a_stream_from_another_tenant_is_not_taken_and_the_wait_for_one_is_named() {
    let mut rig = Rig::new(2);
    let [far, near] = [0, 1].map(|index| rig.workers[index].create_qp(1, Receives::Own(1)));
    let red = Path { tenant: "red".into(), ..path(near.1, false) };
    rig.workers[0].fabric.connect_qp(far.0, &red).unwrap();
    rig.workers[1].fabric.connect_qp(near.0, &path(far.1, true)).unwrap();
    rig.settle();
    assert!(matches!(rig.workers[1].events.pop_front(), Some(Event::Stopped { .. })));
    assert_eq!(rig.workers[0].stall(far.0), "the peer has not opened its TCP stream");
    rig.wait(PEER_TIMEOUT);
    match rig.workers[0].events.pop_front() {
        Some(Event::Stopped { cause, .. }) if cause.contains("TCP port 7468") => {}
        other => panic!("{other:?}"),
    }
    assert_eq!(rig.network.open_streams(), 0);
}
