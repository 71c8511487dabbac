//! The service's listeners and records, to and from the state that an upgrade hands over.

use std::time::{Duration, Instant};

use saved_state as saved;

use super::carrier::Carrier;
use super::connection::Connection;
use super::context::Context;
use super::exchange::{Exchange, Key};
use super::listeners::{Listener, Space};
use super::outgoing::Outgoing;
use super::ports::Host;
use super::state::State;
use super::table::Table;
use crate::dialect::{Draft, scm};
use crate::{Dialect, Extension, Op, PortId, Route, StreamAction, StreamId, Tenant};

/// The states of an MCM record, and their saved twins.
const STATES: [(State, saved::RecordState); 11] = {
    use saved::RecordState as Saved;
    [
        (State::Resolving, Saved::Resolving),
        (State::AwaitingReply, Saved::AwaitingReply),
        (State::Replied, Saved::Replied),
        (State::Requested, Saved::Requested),
        (State::AwaitingRtu, Saved::AwaitingRtu),
        (State::Connected, Saved::Connected),
        (State::PeerLeaving, Saved::PeerLeaving),
        (State::AwaitingDrep, Saved::AwaitingDrep),
        (State::Rejected(Op::RejUser), Saved::Rejected { by_user: true }),
        (State::Rejected(Op::RejCm), Saved::Rejected { by_user: false }),
        (State::TimeWait, Saved::TimeWait),
    ]
};

pub(super) fn save(cx: &Context, table: &Table, now: Instant) -> saved::Service {
    let listener = |listener: &Listener| saved::ServiceListener {
        owner: listener.owner.into(),
        port: listener.space.port.0,
        dialect: listener.space.dialect.into(),
        purpose: listener.space.purpose.into(),
        tenant: listener.space.tenant.as_str().into(),
        service: listener.service,
        backlog: listener.backlog as u32,
    };
    let mut listeners: Vec<_> = cx.listeners.all().map(listener).collect();
    let mut records: Vec<_> = table.all().filter_map(|each| save_record(each, now)).collect();
    // So that the same service gives the same state.
    listeners.sort_by_key(|listener| (listener.owner.0, listener.owner.1));
    records.sort_by_key(|record| record.id);
    saved::Service { last_id: cx.last_id, last_port: table.last_port, listeners, records }
}

/// Those of stock peers are left out: their owners have ended them.
fn save_record(connection: &Connection, now: Instant) -> Option<saved::Record> {
    let carrier = match &connection.carrier {
        Carrier::Stream(_) => return None,
        _ if connection.dialect != Dialect::Mcm => return None,
        Carrier::None => saved::Carrier::None,
        &Carrier::Unresolved { target, reach } => {
            saved::Carrier::Unresolved { target: target.into(), reach: reach.into() }
        }
        Carrier::Datagram(exchange) => {
            let (Host::Lid(_, first_qpn) | Host::Gid(_, first_qpn)) = exchange.key.host;
            saved::Carrier::Datagram(saved::Exchange {
                to: exchange.to.into(),
                first_qpn,
                peer_daemon: exchange.peer_daemon.map(Into::into),
                local_port: exchange.key.local_port,
                peer_port: exchange.key.peer_port,
                reach: exchange.reach.into(),
                sibling: exchange.sibling,
                fingerprint: exchange.fingerprint,
            })
        }
    };
    let left = |at: Instant| at.saturating_duration_since(now).as_millis() as u64;
    let mut extension = Vec::new();
    connection.outgoing.extension.encode(&mut extension);
    Some(saved::Record {
        id: connection.id,
        port: connection.port.0,
        state: STATES.iter().find(|(state, _)| *state == connection.state)?.1,
        owner: connection.owner.map(Into::into),
        listener: connection.listener.map(Into::into),
        service: connection.service,
        name: connection.name.clone(),
        silence: connection.silence.clone(),
        carrier,
        message: connection.outgoing.draft.encode(Op::Req).to_vec(),
        extension,
        timer_ms: connection.timer.map(left),
        deadline_ms: connection.deadline.map(|(at, whole)| (left(at), whole.as_millis() as u64)),
    })
}

/// Enters the listeners, and returns the records.
pub(super) fn restore(
    cx: &mut Context,
    table: &mut Table,
    now: Instant,
    saved: saved::Service,
) -> Option<impl Iterator<Item = Box<Connection>> + use<>> {
    (cx.last_id, table.last_port) = (saved.last_id, saved.last_port);
    for saved in saved.listeners {
        let space = Space {
            port: PortId(saved.port),
            dialect: saved.dialect.into(),
            purpose: saved.purpose.into(),
            tenant: Tenant::new(&saved.tenant).ok()?,
        };
        let mut socket = None;
        if space.dialect == Dialect::Scm {
            let (listener, mut at) = (StreamId(cx.next_id()), cx.settings.listen);
            at.set_port(scm::tcp_port(saved.service)?);
            cx.stream(StreamAction::Listen { listener, at });
            socket = Some(listener);
        }
        let (owner, service, backlog) = (saved.owner.into(), saved.service, saved.backlog as usize);
        cx.listeners.insert(Listener { owner, space, service, backlog, plain: false, socket });
    }
    let records = saved.records.into_iter().map(|record| restore_record(cx, now, record));
    Some(records.collect::<Option<Vec<_>>>()?.into_iter().map(Box::new))
}

fn restore_record(cx: &Context, now: Instant, saved: saved::Record) -> Option<Connection> {
    let (port, dialect) = (PortId(saved.port), Dialect::Mcm);
    let extension = Extension::decode(&saved.extension).ok()?;
    let carrier = match saved.carrier {
        saved::Carrier::None => Carrier::None,
        saved::Carrier::Unresolved { target, reach } => {
            Carrier::Unresolved { target: target.into(), reach: reach.into() }
        }
        saved::Carrier::Datagram(saved) => {
            let to = Route::from(saved.to);
            let host = cx.ports.host(port, Route { qpn: saved.first_qpn, ..to });
            let key =
                Key::new(port, dialect, host, (saved.local_port, saved.peer_port), &extension);
            Carrier::Datagram(Exchange {
                peer_daemon: saved.peer_daemon.map(Into::into),
                sibling: saved.sibling,
                fingerprint: saved.fingerprint,
                ..Exchange::new(key, to, saved.reach.into())
            })
        }
    };
    let ms = Duration::from_millis;
    Some(Connection {
        id: saved.id,
        port,
        dialect,
        state: STATES.iter().find(|(_, state)| *state == saved.state)?.0,
        owner: saved.owner.map(Into::into),
        listener: saved.listener.map(Into::into),
        service: saved.service,
        name: saved.name,
        silence: saved.silence,
        carrier,
        outgoing: Outgoing { draft: Draft::of_request(&saved.message).ok()?, extension },
        timer: saved.timer_ms.map(|left| now + ms(left)),
        deadline: saved.deadline_ms.map(|(left, whole)| (now + ms(left), ms(whole))),
    })
}
