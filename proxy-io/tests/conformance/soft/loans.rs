//! Payloads that the stream reads from the sender's memory, and peers that are slow to take them.

use std::time::Duration;

use mix_proto::model::{Op, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Payload, Receives};

use super::{BOTH, alone, alone_for, settled};
use proxy_io::fabric::conformance::rig::{A, Area, B, Rig, pattern};

/// Is lent on both transports, and fits into a socket.
const LEN: u32 = 64 << 10;
const BIG: u32 = 24 << 20;
const MOMENT: Duration = Duration::from_millis(30);

fn filled(rig: &mut Rig, side: usize, len: u32) -> Area {
    let area = rig.sides[side].area(len.into());
    area.memory.place(0, &pattern(1, len as usize));
    area
}

/// Has `A` read all of a region of `B`, which begins to answer while `A` does not look.
fn lend_by_read(rig: &mut Rig, len: u32) -> (Area, Area) {
    let (a, b) = settled(rig);
    let (target, source) = (rig.a().area(len.into()), filled(rig, B, len));
    rig.a().post(a, Op::Read(source.at(0)), Payload::Sges(&[target.sge(0, len)]));
    rig.a().fabric.flush();
    alone(rig, B, |rig| rig.b().fabric.unaided_bytes(b).1 > 0);
    rig.b().fabric.begin_deregister(7, source.registered.id);
    (target, source)
}

#[test]
fn deregistration_waits_until_the_reader_has_its_data() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (target, source) = lend_by_read(&mut rig, LEN);
        alone_for(&mut rig, B, MOMENT);
        assert_eq!(rig.b().events.front(), None);
        assert_eq!(rig.next(B), Event::Deregistered { token: 7 });
        source.memory.place(0, &vec![0; LEN as usize]);
        rig.expect_done(A, 1);
        assert!(target.bytes(0, LEN as usize) == pattern(1, LEN as usize));
    }
}

#[test]
fn a_read_fails_if_its_region_ends_half_way() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        lend_by_read(&mut rig, BIG);
        assert_eq!(rig.expect_stop(A), Status::REMOTE_ACCESS);
        rig.until(|rig| rig.b().events.contains(&Event::Deregistered { token: 7 }).then_some(()));
    }
}

#[test]
fn a_reader_that_never_looks_cannot_keep_a_region_alive() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (target, source) = lend_by_read(&mut rig, LEN);
        let mut now = std::time::Instant::now();
        alone(&mut rig, B, |rig| {
            now += Duration::from_secs(60);
            rig.b().fabric.tick(now);
            rig.b().events.contains(&Event::Deregistered { token: 7 })
        });
        source.memory.place(0, &pattern(2, LEN as usize));
        assert_eq!(rig.expect_stop(A), Status::RETRIES_EXCEEDED);
        assert!(target.bytes(0, LEN as usize) == vec![0; LEN as usize]);
    }
}

#[test]
fn a_write_fails_and_goes_no_further_once_its_region_has_ended() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (a, _) = settled(&mut rig);
        let (source, target) = (filled(&mut rig, A, BIG), rig.b().area(BIG.into()));
        rig.a().post(a, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, BIG)]));
        rig.until(|_| (target.bytes(1, 1) != [0]).then_some(()));
        rig.b().fabric.begin_deregister(7, target.registered.id);
        let then = target.bytes(0, BIG as usize);
        assert_eq!(rig.next(B), Event::Deregistered { token: 7 });
        assert_eq!(rig.expect_stop(A), Status::REMOTE_ACCESS);
        assert!(target.bytes(0, BIG as usize) == then);
    }
}

#[test]
fn a_buffer_that_is_reused_after_a_stop_reaches_no_one() {
    for (subject, destroy) in BOTH.into_iter().flat_map(|s| [(s, false), (s, true)]) {
        let mut rig = Rig::new(subject);
        let (a, _) = settled(&mut rig);
        let (source, target) = (filled(&mut rig, A, LEN), rig.b().area(LEN.into()));
        rig.a().post(a, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, LEN)]));
        rig.a().fabric.flush();
        if destroy {
            rig.a().fabric.destroy_qp(a);
        } else {
            rig.a().fabric.stop_qp(a);
            alone(&mut rig, A, |rig| !rig.a().events.is_empty());
            assert_eq!(rig.expect_stop(A), Status::FLUSHED);
        }
        source.memory.place(0, &pattern(2, LEN as usize));
        rig.expect_stop(B);
        assert!(target.bytes(0, LEN as usize) == vec![0; LEN as usize]);
    }
}

#[test]
fn a_slow_peer_outlasts_the_peer_timeout() {
    let mut rig = Rig::with_peer_timeout(super::TCP, Duration::from_secs(2));
    let (a, _) = settled(&mut rig);
    let (source, target) = (filled(&mut rig, A, BIG), rig.b().area(BIG.into()));
    rig.a().post(a, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, BIG)]));
    alone_for(&mut rig, A, Duration::from_secs(3));
    rig.expect_done(A, 1);
    assert!(target.bytes(0, BIG as usize) == pattern(1, BIG as usize));
}

#[test]
fn a_shared_receive_goes_to_another_connection_when_its_sender_dies() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let domain = rig.b().domain;
        let srq = rig.b().fabric.create_srq(domain, 4).unwrap();
        let (first, _) = rig.connect_with(1, Receives::Shared(srq));
        let (second, _) = rig.connect_with(2, Receives::Shared(srq));
        rig.a().post(first, Op::Send, Payload::Inline(&[]));
        rig.idle(MOMENT);
        rig.b().fabric.post_srq(srq, 5, &[]).unwrap();
        rig.a().fabric.destroy_qp(first);
        rig.a().post(second, Op::Send, Payload::Inline(&[]));
        let received = rig.until(|rig| match rig.b().events.pop_front()? {
            Event::Received { qp, id, status, .. } => Some((qp, id, status)),
            _ => None,
        });
        assert_eq!(received, (2, 5, Status::SUCCESS));
    }
}

#[test]
fn a_small_message_passes_a_bulk_stream() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (bulk, _) = rig.connect_with(2, Receives::Own(1));
        let (small, _) = settled(&mut rig);
        let (source, target) = (filled(&mut rig, A, BIG), rig.b().area(BIG.into()));
        rig.a().post(bulk, Op::Write(target.at(0)), Payload::Sges(&[source.sge(0, BIG)]));
        rig.until(|_| (target.bytes(1, 1) != [0]).then_some(()));
        rig.a().post(small, Op::Write(target.at(0)), Payload::Inline(&[9]));
        assert_eq!(rig.next(A), Event::Done { qp: 1, count: 1 });
        assert_eq!(target.bytes(u64::from(BIG / 2), 8), [0; 8]);
    }
}
