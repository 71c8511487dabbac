//! The promises, checked from where the clients stand.

use mcm_proto::Kind;
use mix_proto::model::{Completion, Event, Op, Opcode};

use super::pair::Pair;
use super::side::{Side, State};
use crate::world::World;

fn is_eager(side: &Side, world: &World) -> bool {
    world.daemons[side.client.daemon].settings.eager_completion
}

/// After every step: writes show in order and last byte last, and not before the RTU.
pub fn memory(pair: &mut Pair, world: &World) {
    for which in 0..2 {
        let gated = pair.awaits_rtu(which, world);
        let side = &mut pair.sides[which];
        let shows = |probe: &super::side::Probe| {
            !side.target.holds(probe.offset + probe.data.len() as u64 - 1, &[0])
        };
        let Some(newest) = side.probes.iter().rposition(shows) else { continue };
        assert!(!gated || side.client.kind == Kind::Host, "data moved before the RTU");
        for probe in side.probes.drain(..=newest) {
            // What follows a failed copy may already have been on its way.
            assert!(
                side.target.holds(probe.offset, &probe.data) || pair.disturbed,
                "a last byte showed before the rest"
            );
        }
    }
}

pub fn event(pair: &mut Pair, which: usize, event: &Event, world: &World) {
    let (awaits_rtu, by_number) = (pair.awaits_rtu(which, world), pair.is_by_number());
    let side = &mut pair.sides[which];
    assert_ne!(side.state, State::Ended, "an event after the last: {event:?}");
    if let Event::Established { peer, .. } = event {
        assert!(!awaits_rtu, "established before the RTU");
        assert!(!std::mem::replace(&mut side.established, true), "established twice");
        side.peer_serves_reads = peer.can_read && peer.can_atomic;
        side.state = if side.state == State::Leaving { State::Leaving } else { State::Up };
        return;
    }
    let orderly = matches!(event, Event::Disconnected { error: None, .. });
    // A lost DREQ makes an orderly end look like a loss, once all work is done.
    assert!(
        orderly || pair.disturbed || side.is_finished(),
        "{event:?}, though nothing touched the connection"
    );
    if by_number {
        side.state = if side.state == State::Leaving { State::Leaving } else { State::Deserted };
        return;
    }
    assert!(
        !(orderly && side.established && side.cut_short) || side.abrupt,
        "an orderly end has cut a request short: {side}"
    );
    side.state = State::Ended;
}

pub fn completion(pair: &mut Pair, which: usize, done: &Completion, world: &World) {
    memory(pair, world);
    let [side, peer] = pair.sides.get_disjoint_mut([which, 1 - which]).unwrap();
    let ok = done.status.is_ok();
    assert!(ok || pair.disturbed, "{done:?}, though nothing touched the connection");
    assert!(!ok || side.established, "a completion before the connection was reported");
    if matches!(done.opcode, Opcode::Receive | Opcode::ReceiveImm) {
        return receive(side, done);
    }
    let sent = loop {
        let sent = side.sent.pop_front().expect("a request ended twice");
        let message = matches!(sent.work.op, Op::Send | Op::SendImm(_) | Op::WriteImm(..));
        if sent.work.id == done.id {
            side.delivered += u32::from(message && ok);
            break sent;
        }
        assert!(
            !sent.work.signaled && !side.failed,
            "request {} never ended, or not in order",
            sent.work.id
        );
        side.delivered += u32::from(message);
    };
    assert_eq!(done.opcode, sent.work.op.opcode());
    assert!(!ok || !side.failed, "a success after a failure");
    side.failed = !ok;
    side.cut_short |= !ok && side.accepted.is_some_and(|last| done.id <= last);
    if ok {
        assert!(sent.work.signaled, "an unsignalled success was reported");
        match sent.work.op {
            Op::Atomic(..) => {
                assert_eq!(
                    (&done.value.to_ne_bytes()[..], done.len),
                    (&sent.expected[..], 8),
                    "an atomic's result is wrong"
                );
                let stored = side.gather(&sent.work.segments);
                assert!(
                    stored.is_empty() || stored == sent.expected,
                    "an atomic's stored result is wrong"
                );
            }
            Op::Read(_) => {
                assert!(side.gather(&sent.work.segments) == sent.expected, "a read's data is wrong")
            }
            _ => assert_eq!(done.len, sent.len),
        }
        let arrived = !sent.doomed && peer.probes.front().is_none_or(|probe| probe.id > done.id);
        assert!(arrived || is_eager(side, world), "success, but the data is not at the target");
    }
    // The buffer is the client's again.
    if ok || !pair.disturbed {
        let len: u32 = sent.work.segments.iter().map(|segment| segment.len).sum();
        side.scatter(&sent.work.segments, &vec![0xee; len as usize]);
    }
}

fn receive(side: &mut Side, done: &Completion) {
    let (id, segments) = side.receives.pop_front().expect("a receive ended twice");
    assert_eq!(id, done.id, "receives ended out of order");
    assert!(!done.status.is_ok() || !side.receive_failed, "a receive succeeded after a failure");
    // One that is refused before there is a connection has none to end.
    side.receive_failed = !done.status.is_ok() && side.established;
    if done.status.is_ok() {
        let message = side.messages.pop_front().expect("a message that nobody sent");
        assert_eq!((done.len, done.opcode == Opcode::ReceiveImm), (message.len, message.write));
        if let Some(immediate) = message.immediate {
            assert_eq!((done.value as u32).to_le_bytes(), immediate);
        }
        // An original peer does not pass the solicited flag on.
        assert!(
            done.flags == message.flags || !side.extended,
            "{done:?} lacks the flags {:?}",
            message.flags
        );
        let found = side.gather(&segments);
        let (data, rest) = found.split_at(message.data.len());
        assert!(
            data == message.data && rest.iter().all(|byte| *byte == 0),
            "a message's data is wrong"
        );
        side.received += 1;
    }
}

/// At the end.
pub fn outcome(pair: &Pair, world: &World) {
    for (side, peer) in [(&pair.sides[0], &pair.sides[1]), (&pair.sides[1], &pair.sides[0])] {
        if !pair.disturbed {
            assert!(side.is_finished(), "work was left undone: {side}");
            assert!(side.target.holds(0, &side.model), "the target's contents are wrong");
        }
        let alive = side.established && !world.channel(side.client.id).dead;
        assert!(
            !alive || is_eager(peer, world) || side.received >= peer.delivered,
            "a delivered message was lost"
        );
        for (area, contents) in &side.frozen {
            assert!(area.holds(0, contents), "a deregistered region was touched");
        }
    }
}
