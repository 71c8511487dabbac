//! Admitting a peer's request, or refusing it.

use std::time::Instant;

use super::carrier::Carrier;
use super::connection::Connection;
use super::context::Context;
use super::counters::Count;
use super::exchange::{Exchange, Key};
use super::listeners::Space;
use super::outgoing::Outgoing;
use super::policy;
use super::table::Table;
use crate::dialect::Inbound;
use crate::{Extension, LinkLayer, Op, Owner, Refusal, Route};

/// The most requests by number that wait in one tenant: an all-to-all of 512 ranks.
const MAX_NUMBERED: usize = 1 << 18;

/// Takes a datagram with a REQ that is no repeat. `for_us` says whether it names our queue pair.
pub(super) fn admit_request(
    cx: &mut Context,
    table: &mut Table,
    now: Instant,
    mut exchange: Exchange,
    outgoing: Outgoing,
    m: &Inbound,
    (from, for_us): (Route, bool),
) {
    let Key { port, dialect, local_port: service, tenant, .. } = exchange.key;
    let Extension { purpose, from_requester, .. } = outgoing.extension;
    let space = Space { port, dialect, purpose, tenant };
    let name = format!("{} {} port {}", cx.ports.host_name(port, from), dialect.name(), m.sport);
    let listener = cx.listeners.at(space, service);
    // Who is asked, and whether it has room for one more request.
    let receiver = match purpose.number() {
        Some(number) => Some((
            Owner::of_number(number, cx.settings.workers),
            table.numbered(tenant) < MAX_NUMBERED,
        )),
        None => listener.map(|listener| (listener.owner, table.has_room(&listener))),
    };
    let stranger = m.extension.is_none() && !cx.ports.is(port, LinkLayer::Tcp);
    let plain = listener.is_some_and(|listener| listener.plain);
    let barred = policy::bars_stranger(cx.key_policy, plain).filter(|_| stranger);
    let why = match (receiver.filter(|_| for_us && !from_requester), &m.offer) {
        (None, _) => "nothing listens on it",
        (_, Err(why)) => why,
        _ if let Some(why) = barred.or(policy::misfit(space)) => why,
        _ if let Some(why) = saturation(cx, table).filter(|_| purpose.number().is_none()) => why,
        (Some((_, false)), Ok(_)) => return cx.counters.add(Count::RequestsDeferred),
        (Some((owner, true)), Ok(offer)) => {
            (exchange.fingerprint, exchange.sibling) = (m.fingerprint(), m.from_sibling);
            let mut connection = Connection::new(cx, port, dialect, service, name, outgoing);
            (connection.listener, connection.carrier) = (Some(owner), Carrier::Datagram(exchange));
            connection.requested(cx, now, m, offer, from);
            return table.put(connection);
        }
    };
    cx.counters.add(Count::RejectsSent);
    cx.note(now, format_args!("refused {name} its request for service {service}{tenant}: {why}"));
    exchange.send(cx, &outgoing, Op::RejCm);
}

/// Why the daemon as a whole takes no more requests, if it does not.
fn saturation(cx: &Context, table: &Table) -> Option<&'static str> {
    let full = table.half_open >= cx.settings.max_half_open;
    full.then_some("too many handshakes are in progress (see `max_half_open`)")
}

/// Takes the REQ that has come on such a socket.
pub(super) fn admit_call(
    cx: &mut Context,
    table: &Table,
    now: Instant,
    connection: &mut Connection,
    m: &Inbound,
    from: Route,
) {
    let why = match (connection.listener.and_then(|owner| cx.listeners.of(owner)), &m.offer) {
        (None, _) => "the listener has closed",
        (_, Err(why)) => why,
        _ if let Some(why) = saturation(cx, table) => why,
        (Some(listener), _) if !table.has_room(&listener) => "the listener's backlog is full",
        (Some(_), Ok(offer)) => {
            return connection.requested(cx, now, m, offer, from);
        }
    };
    cx.note(now, format_args!("refused the request of {}: {why}", connection.name));
    connection.reject(cx, now, &Refusal::Provider);
}
