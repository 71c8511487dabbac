//! Datagrams, address queries and sleeping.

use std::time::Duration;

use crate::NetworkEvent;
use mcm_proto::{Addr, Dialect, Gid, LinkLayer, Route, Target};
use mix_proto::model::Op;
use proxy_core::fabric::Payload;

use super::rig::{A, B, Rig, Subject, pattern};

fn next(rig: &mut Rig, control: usize) -> NetworkEvent {
    rig.until(|rig| rig.controls[control].events.pop_front())
}

pub fn datagrams_arrive_unchanged_and_can_be_answered(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (ours, theirs, far) = (rig.a().port.clone(), rig.b().port.clone(), rig.controls.len() - 1);
    for (dialect, len) in [(Dialect::Mcm, 256), (Dialect::Ucm, 216)] {
        let sent = |index| pattern(index, len);
        for index in 0..200 {
            rig.controls[0].network.send(ours.id, dialect, theirs.route(dialect), &sent(index));
        }
        let expected_from = (ours.link_layer != LinkLayer::InfiniBand).then(|| ours.route(dialect));
        let arrival =
            |port, from, index| NetworkEvent::Datagram { port, dialect, from, bytes: sent(index) };
        for index in 0..200 {
            assert_eq!(next(&mut rig, far), arrival(theirs.id, expected_from, index));
        }
        rig.controls[far].network.send(theirs.id, dialect, ours.route(dialect), &sent(7));
        assert_eq!(
            next(&mut rig, 0),
            arrival(ours.id, expected_from.map(|_| theirs.route(dialect)), 7)
        );
    }
}

pub fn a_listen_address_and_a_bare_lid_both_lead_to_the_daemon(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (port, theirs) = (rig.a().port.id, rig.b().port.clone());
    let listen = rig.controls.last().unwrap().network.listen();
    for dialect in [Dialect::Mcm, Dialect::Ucm] {
        let route = theirs.route(dialect);
        let bare = Addr::published(Route { gid: Gid::default(), ..route }, None);
        for target in [Target::Ip(listen), Target::Raw(bare)] {
            rig.controls[0].network.resolve(3, port, dialect, target);
            assert_eq!(next(&mut rig, 0), NetworkEvent::Resolved { token: 3, result: Ok(route) });
        }
    }
    rig.controls[0].network.resolve(4, port, Dialect::Mcm, Target::Ip(listen));
    rig.controls[0].network.cancel(4);
    rig.idle(Duration::from_millis(30));
    assert_eq!(rig.controls[0].events, []);
}

pub fn a_sleeping_worker_is_woken_for_each_message(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (a, b) = rig.connect();
    for id in 0..20 {
        rig.b().fabric.post_receive(b, id, &[]);
        rig.until(|rig| {
            rig.b().fabric.flush();
            (!rig.b().is_woken() && rig.b().fabric.rest()).then_some(())
        });
        rig.a().post(a, Op::Send, Payload::Inline(&[]));
        // Side B runs only when a descriptor wakes it, and then until it may sleep again.
        let deadline = std::time::Instant::now() + super::rig::PATIENCE;
        while rig.b().events.is_empty() {
            assert!(std::time::Instant::now() < deadline, "message {id} woke nobody");
            rig.step_controls();
            rig.a().step(Duration::from_millis(1));
            if rig.b().is_woken() {
                while rig.b().step(Duration::ZERO) || !rig.b().fabric.rest() {}
            }
        }
        assert_eq!(rig.expect_receive(B), (id, 0, None));
        rig.expect_done(A, 1);
    }
}
