//! What becomes of a receive whose memory is deregistered.

use mix_proto::model::{Access, Op, Status};
use mix_shm::{Mapping, PAGE, Piece, sealed_memfd};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Payload, QpId, Receives, Registration, Sge};

use super::rig::{B, DEPTH, Rig, Subject, require};
use crate::Mem;

/// Has `post` post three receives, and deregisters their memory after the first message.
fn outlive_region(rig: &mut Rig, a: QpId, mut post: impl FnMut(&mut Rig, u64, Sge)) {
    // The client has its own mapping of the pages, and the daemon's goes with the region.
    let fd = sealed_memfd(c"conformance", PAGE).unwrap();
    let [clients, daemons] = [fd.try_clone().unwrap(), fd]
        .map(|fd| Mem::from(Mapping::shared(vec![Piece { fd, offset: 0, len: PAGE }]).unwrap()));
    let what = Registration { memory: daemons, ..rig.b().registration(PAGE, Access::LOCAL_WRITE) };
    let region = rig.b().fabric.register(what).unwrap().id;
    for id in 0..3 {
        post(rig, id, Sge { region, len: 4, offset: id * 4 });
    }
    rig.a().post(a, Op::Send, Payload::Inline(b"kept"));
    assert_eq!(rig.expect_receive(B), (0, 4, None));
    rig.b().fabric.begin_deregister(5, region);
    assert_eq!(rig.next(B), Event::Deregistered { token: 5 });

    // This may get the same handle, and must not stand in for the old region.
    let other = rig.b().area(PAGE);
    rig.a().post(a, Op::WriteImm(other.at(100), *b"abcd"), Payload::Inline(b"x"));
    assert_eq!(rig.expect_receive(B), (1, 1, Some(*b"abcd")));
    rig.a().post(a, Op::Send, Payload::Inline(b"lost"));
    let failed = rig.next(B);
    assert!(
        matches!(failed, Event::Received { id: 2, status: Status::LOCAL_PROTECTION, .. }),
        "{failed:?}"
    );
    rig.expect_stop(B);
    let mut bytes = [0; 12];
    clients.read(0, &mut bytes);
    assert_eq!((&bytes, other.bytes(0, 12)), (b"kept\0\0\0\0\0\0\0\0", vec![0; 12]));
}

pub fn a_receive_that_outlives_its_region_fails_and_touches_nothing(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect_with(1, Receives::Own(DEPTH));
    outlive_region(&mut rig, a, |rig, id, sge| rig.b().fabric.post_receive(b, id, &[sge]));
}

pub fn a_shared_receive_that_outlives_its_region_does_likewise(subject: Subject) {
    let mut rig = Rig::new(subject);
    require(rig.b().port.limits.max_srq_wr > 0, "shared receive queues");
    let domain = rig.b().domain;
    let srq = rig.b().fabric.create_srq(domain, 4).unwrap();
    let (a, _) = rig.connect_with(1, Receives::Shared(srq));
    outlive_region(&mut rig, a, |rig, id, sge| rig.b().fabric.post_srq(srq, id, &[sge]).unwrap());
}
