//! Requests that succeed.

use std::time::{Duration, Instant};

use mix_proto::model::{Atomic, CompletionFlags, Op, Remote, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Payload, Receives, Registration, Work};

use super::rig::{A, B, DEPTH, Rig, Subject, pattern, require};

const SIZES: [u32; 9] = [1, 7, 256, 257, 4095, 4097, 32 << 10, 100_001, 1 << 20];
const NOTHING: Payload<'_> = Payload::Inline(&[]);

pub fn writes_and_reads_move_exactly_their_bytes(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (qp, _) = rig.connect();
    // On an adapter each counts twice against memlock, and both must fit the usual 8 MiB.
    let (local, remote) = (rig.a().area(1028 << 10), rig.b().area(1028 << 10));
    for (seed, len) in (1..).zip(SIZES) {
        let (data, size) = (pattern(seed, len as usize), len as usize);
        let framed = [&[0][..], &data, &[0]].concat();
        local.memory.place(3, &data);
        rig.a().post(qp, Op::Write(remote.at(5)), Payload::Sges(&[local.sge(3, len)]));
        rig.expect_done(A, 1);
        assert!(remote.bytes(4, size + 2) == framed, "a write of {len}");
        local.memory.place(3, &vec![0; size]);
        rig.a().post(qp, Op::Read(remote.at(5)), Payload::Sges(&[local.sge(3, len)]));
        rig.expect_done(A, 1);
        assert!(local.bytes(2, size + 2) == framed, "a read of {len}");
    }
    assert_eq!(rig.b().events, []);
}

pub fn sends_fill_receives_in_order_both_ways(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let areas = [rig.a().area(1 << 20), rig.b().area(1 << 20)];
    for (from, to, sender, receiver) in [(B, A, b, a), (A, B, a, b)] {
        for (seed, len) in (1..).zip(SIZES) {
            let (data, id) = (pattern(seed, len as usize), u64::MAX - u64::from(seed));
            areas[from].memory.place(0, &data);
            rig.sides[to].fabric.post_receive(receiver, id, &[areas[to].sge(0, 1 << 20)]);
            rig.sides[from].post(sender, Op::Send, Payload::Sges(&[areas[from].sge(0, len)]));
            assert_eq!(rig.expect_receive(to), (id, len, None));
            assert!(areas[to].bytes(0, data.len()) == data, "a send of {len}");
            rig.expect_done(from, 1);
        }
    }
}

pub fn four_pieces_are_gathered_and_scattered(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let (source, target) = (rig.a().area(64 << 10), rig.b().area(64 << 10));
    source.memory.place(0, &pattern(1, 64 << 10));
    let gather = [(9000, 1), (100, 5000), (20_000, 40_000), (7, 3)];
    let scatter = [(60_000, 4), (0, 4097), (5000, 1), (6000, 40_902)];
    let whole = |area: &super::rig::Area, pieces: [(u64, u32); 4]| {
        pieces.map(|(offset, len)| area.bytes(offset, len as usize)).concat()
    };
    let (data, from) = (whole(&source, gather), gather.map(|(at, len)| source.sge(at, len)));
    rig.b().fabric.post_receive(b, 1, &scatter.map(|(at, len)| target.sge(at, len)));
    rig.a().post(a, Op::Send, Payload::Sges(&from));
    assert_eq!(rig.expect_receive(B), (1, 45_004, None));
    assert!(whole(&target, scatter) == data);

    let back = rig.a().area(64 << 10);
    rig.a().post(a, Op::Write(target.at(0)), Payload::Sges(&from));
    rig.a().post(
        a,
        Op::Read(target.at(0)),
        Payload::Sges(&scatter.map(|(at, len)| back.sge(at, len))),
    );
    rig.expect_done(A, 3);
    assert!(target.bytes(0, data.len()) == data && whole(&back, scatter) == data);
}

pub fn inline_data_is_copied_during_the_call(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (qp, _) = rig.connect();
    let target = rig.b().area(u64::from(DEPTH) * 256);
    for round in 0..3 {
        let data = |index: u32| pattern(round + index as u8, 256 - 4 * index as usize);
        for index in 0..DEPTH {
            let to = target.at(u64::from(index) * 256);
            rig.a().post(qp, Op::Write(to), Payload::Inline(&data(index)));
        }
        rig.expect_done(A, DEPTH);
        for index in 0..DEPTH {
            assert_eq!(target.bytes(u64::from(index) * 256, data(index).len()), data(index));
        }
    }
}

pub fn requests_without_data_need_no_key(subject: Subject) {
    let mut rig = Rig::new(subject);
    let ((a, b), nowhere) = (rig.connect(), Remote { addr: 1, key: 0 });
    (1..=2).for_each(|id| rig.b().fabric.post_receive(b, id, &[]));
    for op in [Op::Write(nowhere), Op::Read(nowhere), Op::Send, Op::WriteImm(nowhere, *b"abcd")] {
        rig.a().post(a, op, NOTHING);
    }
    rig.expect_done(A, 4);
    assert_eq!(rig.expect_receive(B), (1, 0, None));
    assert_eq!(rig.expect_receive(B), (2, 0, Some(*b"abcd")));
}

pub fn an_immediate_follows_its_data_and_leaves_the_receive_alone(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let (source, target, data) = (rig.a().area(70_000), rig.b().area(80_000), pattern(1, 70_000));
    source.memory.place(0, &data);
    rig.b().fabric.post_receive(b, 9, &[target.sge(79_000, 8)]);
    rig.a().post(
        a,
        Op::WriteImm(target.at(0), [1, 2, 3, 4]),
        Payload::Sges(&[source.sge(0, 70_000)]),
    );
    assert_eq!(rig.expect_receive(B), (9, 70_000, Some([1, 2, 3, 4])));
    assert!(target.bytes(0, 70_000) == data && target.bytes(79_000, 8) == [0; 8]);
}

pub fn a_send_may_carry_an_immediate_and_be_solicited(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let (source, target) = (rig.a().area(128 << 10), rig.b().area(128 << 10));
    for (seed, len) in [(1, 0), (2, 9), (3, 100_001)] {
        let (data, sges) = (pattern(seed, len as usize), [source.sge(0, len)]);
        source.memory.place(0, &data);
        rig.b().fabric.post_receive(b, 1, &[target.sge(0, 128 << 10)]);
        let payload = if len == 0 { NOTHING } else { Payload::Sges(&sges) };
        let op = Op::SendImm([seed, 0, 0, 9]);
        rig.a().fabric.post(a, &Work { op, payload, solicited: true, lazy: false });
        let (status, immediate) = (Status::SUCCESS, Some([seed, 0, 0, 9]));
        let flags = CompletionFlags::IMMEDIATE | CompletionFlags::SOLICITED;
        assert_eq!(rig.next(B), Event::Received { qp: 1, id: 1, status, len, immediate, flags });
        assert!(target.bytes(0, data.len()) == data, "a send of {len}");
        rig.expect_done(A, 1);
    }
}

pub fn a_queue_for_immediates_restocks_itself(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (qp, _) = rig.connect_with(1, Receives::Immediates(8));
    let target = rig.b().area(4096);
    for index in 0..DEPTH {
        let data = index.to_le_bytes();
        rig.a().post(
            qp,
            Op::WriteImm(target.at(u64::from(index) * 4), data),
            Payload::Inline(&data),
        );
    }
    for index in 0..DEPTH {
        assert_eq!(rig.next(B), Event::Immediate { qp: 1, data: index.to_le_bytes() });
        assert_eq!(target.bytes(u64::from(index) * 4, 4), index.to_le_bytes());
    }
    rig.expect_done(A, DEPTH);
}

pub fn atomics_return_the_old_value_in_order(subject: Subject) {
    let mut rig = Rig::new(subject);
    require(rig.has_atomics(), "atomics");
    let (qp, _) = rig.connect();
    let target = rig.b().area(4096);
    let swap = |expected, new| Op::Atomic(target.at(8), Atomic::CompareSwap { expected, new });
    rig.a().post(qp, Op::Write(target.at(8)), Payload::Inline(&100u64.to_ne_bytes()));
    (0..40).for_each(|_| rig.a().post(qp, Op::Atomic(target.at(8), Atomic::FetchAdd(3)), NOTHING));
    rig.a().post(qp, swap(1, 2), NOTHING);
    rig.a().post(qp, swap(220, u64::MAX), NOTHING);
    rig.a().post(qp, Op::Write(target.at(0)), Payload::Inline(b"x"));
    rig.expect_done(A, 1);
    for value in (100..=220).step_by(3).chain([220]) {
        assert_eq!(rig.next(A), Event::AtomicDone { qp: 1, value });
    }
    rig.expect_done(A, 1);
    assert_eq!(target.bytes(8, 8), [0xff; 8]);
}

pub fn more_reads_than_the_peer_accepts_are_queued(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (qp, _) = rig.connect();
    let len = u64::from(DEPTH) * 1000;
    let (local, remote, data) = (rig.a().area(len), rig.b().area(len), pattern(1, len as usize));
    remote.memory.place(0, &data);
    for offset in (0..len).step_by(1000) {
        rig.a().post(qp, Op::Read(remote.at(offset)), Payload::Sges(&[local.sge(offset, 1000)]));
    }
    rig.expect_done(A, DEPTH);
    assert!(local.bytes(0, data.len()) == data);
}

pub fn a_send_waits_for_a_receive_and_holds_up_only_what_follows(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let (near, far) = (rig.a().area(4096), rig.b().area(4096));
    rig.a().post(a, Op::Write(far.at(0)), Payload::Inline(b"1"));
    rig.a().post(a, Op::Send, Payload::Inline(b"2"));
    rig.a().post(a, Op::Write(far.at(2)), Payload::Inline(b"3"));
    rig.expect_done(A, 1);
    rig.b().post(b, Op::Write(near.at(0)), Payload::Inline(b"the other way"));
    rig.expect_done(B, 1);
    rig.idle(Duration::from_millis(50));
    assert_eq!((far.bytes(0, 3), rig.a().events.len()), (b"1\0\0".to_vec(), 0));
    rig.b().fabric.post_receive(b, 1, &[far.sge(1, 1)]);
    rig.expect_done(A, 2);
    assert_eq!(far.bytes(0, 3), b"123");
}

pub fn lazy_requests_are_sent_at_once_and_never_fill_the_queue(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (qp, _) = rig.connect();
    let (target, mut outstanding) = (rig.b().area(4096), 0);
    for value in 1..=3 * DEPTH + 3 {
        while outstanding == DEPTH {
            let Event::Done { count, .. } = rig.next(A) else { panic!("a request failed") };
            outstanding -= count;
        }
        let (op, bytes) = (Op::Write(target.at(0)), value.to_le_bytes());
        let work = Work { op, payload: Payload::Inline(&bytes), solicited: false, lazy: true };
        rig.a().fabric.post(qp, &work);
        outstanding += 1;
        rig.until(|_| (target.bytes(0, 4) == bytes).then_some(()));
    }
    rig.a().post(qp, Op::Write(target.at(0)), NOTHING);
    rig.expect_done(A, outstanding + 1);
}

pub fn a_shared_receive_queue_serves_several_connections(subject: Subject) {
    let mut rig = Rig::new(subject);
    require(rig.b().port.limits.max_srq_wr > 0, "shared receive queues");
    let (area, domain) = (rig.b().area(4096), rig.b().domain);
    let srq = rig.b().fabric.create_srq(domain, 4).unwrap();
    let pairs = [1, 2].map(|token| rig.connect_with(token, Receives::Shared(srq)));
    for round in 0..10 {
        for (token, (qp, _)) in (1..).zip(pairs) {
            rig.a().post(qp, Op::Send, Payload::Inline(&[token, round]));
        }
    }
    let mut rounds = [0; 3];
    for id in 0..20 {
        rig.b().fabric.post_srq(srq, id, &[area.sge(id * 2, 2)]).unwrap();
        let Event::Received { qp, id: used, status: Status::SUCCESS, len: 2, .. } = rig.next(B)
        else {
            panic!("not a receive")
        };
        assert_eq!((used, area.bytes(id * 2, 2)), (id, vec![qp as u8, rounds[qp as usize]]));
        rounds[qp as usize] += 1;
    }
    rig.expect_done(A, 20);
    // The receives that a stopped queue pair had not taken stay for the others.
    rig.b().fabric.post_srq(srq, 99, &[]).unwrap();
    rig.b().fabric.stop_qp(pairs[0].1);
    assert_eq!(rig.expect_stop(B), Status::FLUSHED);
    rig.a().post(pairs[1].0, Op::Send, NOTHING);
    assert_eq!(rig.expect_receive(B), (99, 0, None));
    pairs.iter().for_each(|pair| rig.b().fabric.destroy_qp(pair.1));
    rig.b().fabric.destroy_srq(srq);
}

pub fn a_region_may_start_anywhere_in_its_memory(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let whole = rig.b().registration(16 << 10, mix_proto::model::Access::all());
    let area = rig.b().register(Registration { offset: 4100, len: 5000, addr: 0x1_0004, ..whole });
    rig.b().fabric.post_receive(b, 1, &[area.sge(0, 4)]);
    rig.a().post(a, Op::Write(area.at(4996)), Payload::Inline(b"last"));
    rig.a().post(a, Op::Send, Payload::Inline(b"head"));
    rig.expect_receive(B);
    assert_eq!([area.bytes(4100, 4), area.bytes(9096, 4)], [b"head", b"last"]);
}

pub fn no_completion_is_lost_when_every_queue_is_full(subject: Subject) {
    // More than a first completion queue holds.
    const CONNECTIONS: u32 = 80;
    let mut rig = Rig::new(subject);
    for token in 0..CONNECTIONS {
        let (a, b) = rig.connect_with(token.into(), Receives::Own(DEPTH));
        for id in 0..DEPTH {
            rig.b().fabric.post_receive(b, id.into(), &[]);
            rig.a().post(a, Op::Send, NOTHING);
        }
        rig.a().fabric.flush();
    }
    rig.expect_done(A, CONNECTIONS * DEPTH);
    let mut expected = [0; CONNECTIONS as usize];
    for _ in 0..CONNECTIONS * DEPTH {
        let Event::Received { qp, id, status: Status::SUCCESS, .. } = rig.next(B) else {
            panic!("not a receive")
        };
        assert_eq!(id, expected[qp as usize]);
        expected[qp as usize] += 1;
    }
}

pub fn a_full_queue_behind_the_fabrics_own_probe_loses_nothing(subject: Subject) {
    let timeout = Duration::from_secs(60);
    let mut rig = Rig::with_peer_timeout(subject, timeout);
    let (a, b) = rig.connect();
    // Two rounds of silence make a probe due. Its completion is not taken before the queue fills.
    for round in 1..=2 {
        rig.a().fabric.tick(Instant::now() + timeout / 5 * round);
    }
    for id in 0..DEPTH {
        rig.b().fabric.post_receive(b, id.into(), &[]);
        rig.a().post(a, Op::Send, NOTHING);
    }
    rig.a().fabric.flush();
    rig.expect_done(A, DEPTH);
}
