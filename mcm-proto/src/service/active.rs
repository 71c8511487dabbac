//! Starting a connection to a peer.

use std::net::SocketAddr;
use std::time::Instant;

use super::call::Call;
use super::carrier::Carrier;
use super::connection::Connection;
use super::context::Context;
use super::exchange::{Exchange, Key};
use super::fault::Fault;
use super::listeners::Space;
use super::policy;
use super::ports::Host;
use super::state::State;
use super::table::Table;
use crate::dialect::{Envelope, scm};
use crate::{
    Action, Addr, Dialect, Kind, LinkLayer, ListenError, Offer, Phase, PortId, Purpose, Reach,
    Route, Target, Tenant,
};

pub(super) fn callee_name(
    cx: &Context,
    port: PortId,
    dialect: Dialect,
    target: Target,
    service: u16,
    purpose: Purpose,
) -> String {
    let host = match target {
        Target::Ip(at) if dialect == Dialect::Scm || at.port() == 0 => at.ip().to_string(),
        Target::Ip(at) => at.to_string(),
        Target::Raw(addr) => cx.ports.host_name(port, addr.qp),
    };
    match purpose {
        Purpose::Service => format!("{host} {} service {service}", dialect.name()),
        Purpose::Id => format!("{host} port {service}"),
        Purpose::Pair { to, .. } | Purpose::Datagrams { to } => {
            format!("{host} queue pair {to:#x}")
        }
    }
}

/// Starts a new active connection, or says why it cannot start.
pub(super) fn connect(
    cx: &mut Context,
    table: &mut Table,
    now: Instant,
    connection: &mut Connection,
    target: Target,
    offer: &Offer,
) -> Result<(), (Phase, Fault)> {
    let Connection { id: token, port, dialect, service, .. } = *connection;
    let purpose = offer.purpose;
    let client = offer.principal.clone().unwrap_or_default();
    let link = match cx.ports.get(port) {
        Some(info) if info.active => info.link_layer,
        Some(info) => {
            return broken(
                Phase::QueryingPort,
                format!("port {} of {} is down", info.number, info.device),
            );
        }
        None => return broken(Phase::QueryingPort, "the local port is gone"),
    };
    if let Some(fault) = connection.oversize(offer) {
        return Err((Phase::SendingRequest, fault));
    }
    if service == 0 && !connection.is_numbered() {
        return broken(Phase::Connecting, ListenError::Reserved);
    }
    let tenant = Tenant::new(&client.tenant).or_else(|error| broken(Phase::Connecting, error))?;
    if let Some(why) = policy::misfit(Space { port, dialect, purpose, tenant }) {
        return broken(Phase::Connecting, why);
    }
    connection.outgoing.state(offer, false);
    connection.outgoing.extension.tenant = tenant;
    if purpose != Purpose::Service {
        connection.outgoing.extension.serial = cx.rng.u64(..);
    }

    if dialect == Dialect::Scm {
        let (mut peer, tcp_port) = match (target, scm::tcp_port(service)) {
            _ if let Some(why) = policy::bars_scm(&cx.settings, &client) => {
                return broken(Phase::Connecting, why);
            }
            (Target::Raw(_), _) => {
                return broken(
                    Phase::Resolving,
                    "SCM needs the peer's IP address, not a raw address",
                );
            }
            (_, None) => return broken(Phase::Resolving, "that service would be TCP port 0"),
            (Target::Ip(peer), Some(tcp_port)) => (peer, tcp_port),
        };
        peer.set_port(tcp_port);
        if let (SocketAddr::V6(peer), SocketAddr::V6(listen)) = (&mut peer, cx.settings.listen)
            && peer.scope_id() == 0
        {
            peer.set_scope_id(listen.scope_id());
        }
        connection.carrier = Carrier::Stream(Call::new(None, peer));
        connection.dial(cx, now);
        return Ok(());
    }

    // On `tcp` every peer has proved a key, and on an adapter so has one that answers a query.
    let may_be_bare = link == LinkLayer::Tcp
        || (!target.needs_query() && policy::may_call_strangers(cx.key_policy, &client));
    let original = purpose == Purpose::Service && tenant.is_default();
    let reach = if original && may_be_bare { Reach::Either } else { Reach::Proven };
    connection.carrier = Carrier::Unresolved { target, reach };
    match target {
        _ if target.needs_query() => {
            let udp_port = match target {
                Target::Ip(at) if at.port() != 0 => at.port(),
                _ => cx.settings.listen.port(),
            };
            connection.silence =
                Some(format!("UDP port {udp_port} may be blocked, or the host down"));
        }
        Target::Raw(addr) if link == LinkLayer::InfiniBand || !addr.qp.gid.is_zero() => {
            return start_request(cx, table, now, connection, addr.qp);
        }
        // The fabric finds the GID that goes with the LID.
        _ => {}
    }
    let timer = connection.deadline.is_none().then(|| now + cx.settings.step_timeout);
    connection.enter(State::Resolving, timer);
    cx.actions.push_back(Action::Resolve { token, port, dialect, target, tenant });
    Ok(())
}

/// Queues the first REQ to the connection service at `to`.
pub(super) fn start_request(
    cx: &mut Context,
    table: &mut Table,
    now: Instant,
    connection: &mut Connection,
    to: Route,
) -> Result<(), (Phase, Fault)> {
    let Connection { port, dialect, service, .. } = *connection;
    let Carrier::Unresolved { target, reach } = connection.carrier else { return Ok(()) };
    let ep_map = if let Target::Raw(addr) = target { addr.ep_map } else { 0 };
    let peer_daemon =
        Some(target).filter(|_| target.needs_query() && !cx.ports.is(port, LinkLayer::Tcp));
    let (host, ours) = (cx.ports.host(port, to), &connection.outgoing.extension);
    if matches!(host, Host::Lid(0, _)) {
        return broken(Phase::Resolving, "the address has no LID");
    }
    let Some(sqpn) = cx.ports.get(port).map(|info| info.route(dialect).qpn) else {
        return broken(Phase::QueryingPort, "the local port is gone");
    };
    let space = Space { port, dialect, purpose: ours.purpose, tenant: ours.tenant };
    let Some(key) = table.ephemeral(
        &cx.listeners,
        space,
        Key::new(port, dialect, host, (0, service.into()), ours),
    ) else {
        return broken(Phase::Connecting, "every local port is in use");
    };
    let (sport, target) = (key.local_port, Addr::published(to, Kind::from_wire(ep_map)));
    connection.outgoing.draft.address(Envelope { sport, sqpn, dport: service, target });
    connection.carrier =
        Carrier::Datagram(Exchange { peer_daemon, ..Exchange::new(key, to, reach) });
    // Only a query sets `silence` before this, and a daemon that has answered one is ours.
    let unknown = connection.silence.take().is_none() && !cx.ports.is(port, LinkLayer::Tcp);
    if unknown
        && reach == Reach::Proven
        && space.purpose == Purpose::Service
        && space.tenant.is_default()
    {
        connection.silence = Some(
            "this client reaches a peer without the key only with `allow_unauthenticated 1`".into(),
        );
    }
    connection.await_answer(cx, now, State::AwaitingReply);
    Ok(())
}

fn broken<T>(phase: Phase, cause: impl ToString) -> Result<T, (Phase, Fault)> {
    Err((phase, Fault::Broken(cause.to_string())))
}
