//! SCM: what the events of a socket mean for its connection.

use std::time::Instant;

use super::call::Progress;
use super::carrier::Carrier;
use super::connection::Connection;
use super::context::Context;
use super::counters::Count;
use super::fault::Fault;
use super::state::State;
use crate::dialect::scm::{self, Frame};
use crate::{Op, Phase, Route, StreamEvent};

/// Takes an event of a connection's socket. Returns a new request, for the service to admit or refuse.
pub(super) fn handle(
    connection: &mut Connection,
    cx: &mut Context,
    now: Instant,
    event: StreamEvent,
) -> Option<(Box<Frame>, Route)> {
    let Carrier::Stream(call) = &mut connection.carrier else { return None };
    let (progress, phase) = match event {
        StreamEvent::Connected { local, .. } if connection.state == State::Dialing => {
            call.connected(cx, connection.port, &mut connection.outgoing, local);
            let timer = connection.deadline.is_none().then(|| now + cx.settings.answer_timeout);
            connection.enter(State::AwaitingReply, timer);
            connection.carrier.send(cx, &connection.outgoing, Op::Req);
            return None;
        }
        StreamEvent::Data { bytes, .. } => (call.read(connection.state, &bytes), None),
        StreamEvent::Closed { .. } => (call.closed(connection.state), None),
        StreamEvent::Failed { phase, kind, cause, .. } => {
            (call.failed(connection.state, phase, kind, cause), phase)
        }
        _ => return None,
    };
    match progress {
        Progress::None => {}
        Progress::Begun => connection.timer = Some(now + cx.settings.step_timeout),
        Progress::Message(frame, from) if connection.is_active() => {
            read_reply(connection, cx, now, &frame, from)
        }
        Progress::Message(frame, from) => {
            return read_request(connection, cx, now, &frame).then_some((frame, from));
        }
        Progress::Ready(leaving) => {
            connection.establish(cx, None);
            if let Some(reason) = leaving {
                connection.peer_leaves(cx, now, reason);
            }
        }
        Progress::Leaving(reason) => connection.peer_leaves(cx, now, reason),
        Progress::Setback(setback, cause) => connection.set_back(cx, now, setback, cause),
        Progress::Failed(fault) => {
            connection.fail_while(cx, now, phase.unwrap_or(connection.phase()), fault)
        }
    }
    None
}

fn read_reply(
    connection: &mut Connection,
    cx: &mut Context,
    now: Instant,
    frame: &Frame,
    from: Route,
) {
    match frame.message.op {
        Op::Rep if frame.surplus > 0 => connection.fail(cx, now, Fault::OutOfTurn(frame.surplus)),
        Op::Rep | Op::RejUser | Op::RejCm => connection.receive(cx, now, &frame.message, from),
        op => {
            cx.counters.add(Count::Unexpected);
            connection.fail(cx, now, Fault::Declined(format!("got {op}, expected REP")));
        }
    }
}

/// Says whether `frame` is a request that the listener has not been told of.
fn read_request(
    connection: &mut Connection,
    cx: &mut Context,
    now: Instant,
    frame: &Frame,
) -> bool {
    let m = &frame.message;
    if m.op != Op::Req {
        cx.counters.add(Count::Unexpected);
        let fault = Fault::Declined(format!("got {}, expected REQ", m.op));
        connection.report(cx, now, Phase::ReadingRequest, fault, None);
        connection.close(cx, now, State::Gone);
        return false;
    }
    if frame.surplus > 0 {
        connection.fail_quietly(cx, now, Fault::OutOfTurn(frame.surplus));
        return false;
    }
    if connection.state == State::Requested {
        // Two late bytes show that the REQ was padded, and its data therefore misread.
        if connection.carrier.call().is_some_and(|call| call.fingerprint == m.data_fingerprint()) {
            return false;
        }
        connection.withdraw(cx);
        connection.id = cx.next_id();
    }
    scm::answer(&mut connection.outgoing.draft, m);
    if let Carrier::Stream(call) = &mut connection.carrier {
        (call.fingerprint, call.padded) = (m.data_fingerprint(), frame.old);
    }
    true
}
