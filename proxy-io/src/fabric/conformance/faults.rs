//! Protection, and the ways in which a queue pair ends.

use std::time::Duration;

use mix_proto::model::{Access, Atomic, Op, Remote, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Payload, Receives, Registration, Work};

use super::rig::{A, Area, B, DEPTH, Rig, Subject, require};

const MOMENT: Duration = Duration::from_millis(30);

/// Posts a good write, `op` on 8 bytes and another write, on a new connection. Returns how `op` fails.
fn failure_of(rig: &mut Rig, op: Op) -> Status {
    let (a, b) = rig.connect();
    let (local, witness) = (rig.a().area(4096), rig.b().area(4096));
    local.memory.place(0, &[0xee; 8]);
    let sges = [local.sge(0, 8)];
    let payload = if let Op::Atomic(..) = op { Payload::Inline(&[]) } else { Payload::Sges(&sges) };
    rig.a().post(a, Op::Write(witness.at(0)), Payload::Inline(b"before"));
    rig.a().post(a, op, payload);
    rig.a().post(a, Op::Write(witness.at(8)), Payload::Inline(b"behind"));
    rig.expect_done(A, 1);
    let status = rig.expect_stop(A);
    assert_eq!(witness.bytes(0, 14), b"before\0\0\0\0\0\0\0\0");
    assert_eq!(local.bytes(0, 8), [0xee; 8]);
    rig.a().fabric.destroy_qp(a);
    rig.b().fabric.destroy_qp(b);
    rig.b().events.clear();
    status
}

/// Each kind of request that the device has, with the right that it needs.
fn accesses(rig: &Rig, at: Remote) -> Vec<(Op, Access)> {
    let mut all = vec![
        (Op::Write(at), Access::REMOTE_WRITE),
        (Op::Read(at), Access::REMOTE_READ),
        (Op::Atomic(at, Atomic::FetchAdd(1)), Access::REMOTE_ATOMIC),
    ];
    all.retain(|(op, _)| rig.has_atomics() || !matches!(op, Op::Atomic(..)));
    all
}

fn assert_refused(rig: &mut Rig, area: &Area, at: Remote) {
    for (op, _) in accesses(rig, at) {
        assert_eq!(failure_of(rig, op), Status::REMOTE_ACCESS, "{op:?}");
    }
    assert!(area.bytes(0, area.memory.size() as usize).iter().all(|byte| *byte == 0));
}

pub fn a_wrong_key_or_range_is_refused(subject: Subject) {
    let mut rig = Rig::new(subject);
    let whole = rig.b().registration(4096, Access::all());
    let area =
        rig.b().register(Registration { offset: 8, len: 100, addr: whole.addr + 8, ..whole });
    let Remote { addr, key } = area.at(0);
    for (addr, key) in [(addr, key ^ 1), (addr - 8, key), (addr + 96, key), (u64::MAX - 7, key)] {
        assert_refused(&mut rig, &area, Remote { addr, key });
    }
}

pub fn each_right_is_needed(subject: Subject) {
    let mut rig = Rig::new(subject);
    for (index, (_, right)) in accesses(&rig, Remote::default()).into_iter().enumerate() {
        let what = rig.b().registration(4096, Access::all() - right);
        let area = rig.b().register(what);
        let op = accesses(&rig, area.at(0))[index].0;
        assert_eq!(failure_of(&mut rig, op), Status::REMOTE_ACCESS);
        assert_eq!(area.bytes(0, 8), [0; 8]);
    }
}

pub fn another_domains_memory_is_out_of_reach(subject: Subject) {
    let mut rig = Rig::new(subject);
    let port = rig.b().port.id;
    let domain = rig.b().fabric.create_domain(port).unwrap();
    let what = Registration { domain, ..rig.b().registration(4096, Access::all()) };
    let area = rig.b().register(what);
    assert_refused(&mut rig, &area, area.at(0));
    rig.b().fabric.deregister(area.registered.id);
    rig.b().fabric.destroy_domain(domain);
}

pub fn a_key_dies_with_its_registration(subject: Subject) {
    let mut rig = Rig::new(subject);
    // A fabric may handle small and large regions differently.
    for len in [4096, 2 << 20] {
        let what = rig.b().registration(len, Access::all());
        rig.b().fabric.begin_register(5, what.clone());
        let Event::Registered { token: 5, result: Ok(registered) } = rig.next(B) else {
            panic!("not registered")
        };
        let old = Area { memory: what.memory.clone(), registered, addr: what.addr };
        let (a, b) = rig.connect();
        rig.a().post(a, Op::Write(old.at(len - 1)), Payload::Inline(&[0]));
        rig.expect_done(A, 1);
        rig.a().fabric.destroy_qp(a);
        rig.b().fabric.destroy_qp(b);
        rig.b().fabric.begin_deregister(6, registered.id);
        assert_eq!(rig.next(B), Event::Deregistered { token: 6 });
        let new = rig.b().register(what);
        assert_eq!(failure_of(&mut rig, Op::Write(old.at(0))), Status::REMOTE_ACCESS);
        assert_eq!(new.bytes(0, 8), [0; 8]);
    }
}

pub fn a_misaligned_atomic_is_invalid(subject: Subject) {
    let mut rig = Rig::new(subject);
    require(rig.has_atomics(), "atomics");
    let area = rig.b().area(4096);
    let op = Op::Atomic(area.at(4), Atomic::FetchAdd(1));
    assert_eq!(failure_of(&mut rig, op), Status::REMOTE_INVALID_REQUEST);
}

pub fn a_send_longer_than_its_receive_fails_both_ends(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let area = rig.b().area(4096);
    (1..=2).for_each(|id| rig.b().fabric.post_receive(b, id, &[area.sge(0, 4)]));
    rig.a().post(a, Op::Send, Payload::Inline(b"12345"));
    // Soft-RoCE reports both ends' errors as operation errors.
    let status = rig.expect_stop(A);
    assert!(
        [Status::REMOTE_INVALID_REQUEST, Status::REMOTE_OPERATION].contains(&status),
        "{status}"
    );
    let Event::Received { id: 1, status, .. } = rig.next(B) else { panic!("no receive") };
    assert!([Status::LOCAL_LENGTH, Status::LOCAL_OPERATION].contains(&status), "{status}");
    rig.expect_stop(B);
    assert_eq!(area.bytes(4, 1), [0]);
}

pub fn a_stop_reports_what_has_succeeded_and_nothing_after(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    let (near, far) = (rig.a().area(4096), rig.b().area(4096));
    (1..=2).for_each(|id| rig.a().fabric.post_receive(a, id, &[near.sge(0, 8)]));
    let (op, payload) = (Op::Write(far.at(0)), Payload::Inline(b"lazy"));
    rig.a().fabric.post(a, &Work { op, payload, solicited: false, lazy: true });
    rig.until(|_| (far.bytes(0, 4) == b"lazy").then_some(()));
    // By the time that this has been answered, the write has been too.
    rig.b().post(b, Op::Send, Payload::Inline(b"first"));
    rig.expect_done(B, 1);
    rig.a().post(a, Op::Send, Payload::Inline(b"never"));
    rig.idle(MOMENT);

    rig.a().fabric.stop_qp(a);
    rig.a().post(a, Op::Write(far.at(8)), Payload::Inline(b"late"));
    let (mut done, mut received) = (0, 0);
    loop {
        match rig.next(A) {
            Event::Done { count, .. } => done += count,
            Event::Received { id: 1, status: Status::SUCCESS, .. } => received += 1,
            Event::Stopped { status: Status::FLUSHED, .. } => break,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!((done, received), (1, 1));
    rig.b().post(b, Op::Send, Payload::Inline(b"second"));
    rig.a().fabric.stop_qp(a);
    rig.idle(MOMENT);
    assert_eq!((near.bytes(0, 5), far.bytes(8, 4)), (b"first".to_vec(), vec![0; 4]));
    assert_eq!(rig.a().events, []);
}

pub fn a_queue_pair_that_never_connected_can_be_stopped(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (qp, _) = rig.a().create_qp(1, Receives::Own(DEPTH));
    rig.a().fabric.post_receive(qp, 1, &[]);
    rig.a().fabric.stop_qp(qp);
    assert_eq!(rig.expect_stop(A), Status::FLUSHED);
    rig.a().fabric.destroy_qp(qp);
}

pub fn a_destroyed_queue_pair_says_no_more(subject: Subject) {
    let mut rig = Rig::new(subject);
    let far = rig.b().area(4096);
    for token in 0..20 {
        let (a, b) = rig.connect_with(token, Receives::Own(DEPTH));
        rig.a().post(a, Op::Write(far.at(0)), Payload::Inline(b"x"));
        assert_eq!(rig.next(A), Event::Done { qp: token, count: 1 });
        (0..DEPTH).for_each(|_| rig.a().post(a, Op::Write(far.at(0)), Payload::Inline(b"y")));
        rig.a().fabric.flush();
        rig.a().fabric.destroy_qp(a);
        rig.b().fabric.destroy_qp(b);
    }
    rig.idle(MOMENT);
    assert!(rig.sides.iter().all(|side| side.events.is_empty()));
}

pub fn a_vanished_peer_is_noticed_even_when_idle(subject: Subject) {
    let mut rig = Rig::with_peer_timeout(subject, Duration::from_secs(3));
    let (a, b) = rig.connect();
    rig.a().post(a, Op::Write(Remote::default()), Payload::Inline(&[]));
    rig.expect_done(A, 1);
    rig.b().fabric.destroy_qp(b);
    assert!(!rig.expect_stop(A).is_ok());
}
