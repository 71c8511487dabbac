//! Binding, listening and resolving.
//!
//! A program may be in a container whose addresses lead nowhere. It may bind any of them, and is
//! told the daemon's, so what it passes on to its peers leads back to it.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use mix_proto::Gid;
use verbs_sys::*;

use super::event::complete;
use super::id::{Id, Locked, Phase};
use super::manager::{Binding, Manager};
use super::route::PendingEvent;
use super::sockaddr::{self, is_own, is_taken};
use crate::export::{Errno, Result, minus_one, require};

/// The address that peers know this program by, in the family of `like`.
pub fn published(manager: &Manager, like: IpAddr) -> IpAddr {
    match (like, manager.host()) {
        _ if like.is_loopback() => like,
        (IpAddr::V6(_), IpAddr::V4(host)) => host.to_ipv6_mapped().into(),
        (_, host) => host,
    }
}

/// A source port for an id that has bound none. Nothing is sent to it, so it is only a label.
fn passing_port() -> u16 {
    static COUNT: AtomicU16 = AtomicU16::new(0);
    let start = (std::process::id() as u16).wrapping_mul(251);
    0x8000 | start.wrapping_add(COUNT.fetch_add(1, Relaxed))
}

/// What the program is told that it has bound.
fn source_for(id: &Locked<'_>, ip: IpAddr) -> Result<IpAddr> {
    let (plain, host) = (ip.to_canonical(), id.manager.host());
    if plain.is_unspecified() || plain.is_loopback() {
        Ok(ip)
    } else if plain == host || plain.is_ipv4() == host.is_ipv4() && is_own(plain) {
        Ok(published(id.manager, ip))
    } else {
        Err(Errno::EADDRNOTAVAIL.into())
    }
}

fn bind(id: &mut Locked<'_>, address: SocketAddr) -> Result<()> {
    require(id.state.phase == Phase::Idle)?;
    let (source, ip) = (source_for(id, address.ip())?, address.ip().to_canonical());
    let binding = Binding { route: id.route.clone(), port_space: id.c.ps, ip, listening: false };
    let (listener, port) = id.manager.bind(address.port(), binding)?;
    (id.state.listener, id.state.phase) = (Some(listener), Phase::Bound);
    id.set_source(SocketAddr::new(source, port));
    // As in Linux, loopback has no device. libfabric would else publish that address.
    if ip == id.manager.host() || !ip.is_unspecified() && !ip.is_loopback() {
        id.attach()?;
    }
    Ok(())
}

fn resolve(
    id: &mut Locked<'_>,
    source: Option<SocketAddr>,
    mut destination: SocketAddr,
) -> Result<()> {
    require(matches!(id.state.phase, Phase::Idle | Phase::Bound))?;
    let source = match (id.state.source, source) {
        (None, Some(asked)) => Some(SocketAddr::new(source_for(id, asked.ip())?, asked.port())),
        (bound, _) => bound,
    };
    require(source.is_none_or(|source| source.is_ipv4() == destination.is_ipv4()))?;
    match destination.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => destination.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => destination.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let (plain, host) = (destination.ip().to_canonical(), id.manager.host());
    // An address of this namespace means our daemon, unless it has a daemon of its own.
    let gateway = SocketAddr::new(plain, id.manager.context().info().listen.port());
    let ours = plain == host || is_own(plain) && !is_taken(gateway);
    let daemon = if ours { host } else { plain };
    let port = source.map(|source| source.port()).filter(|port| *port != 0);
    let ip = published(id.manager, destination.ip());
    // It can no longer listen.
    id.unbind();
    id.attach()?;
    id.set_source(SocketAddr::new(ip, port.unwrap_or_else(passing_port)));
    id.set_destination(destination, ibv_gid { raw: Gid::from(daemon).0 });
    id.state.phase = Phase::AddressResolved;
    id.route.tell(PendingEvent::Plain(RDMA_CM_EVENT_ADDR_RESOLVED, 0));
    Ok(())
}

export! {
    "RDMACM_1.0" fn rdma_bind_addr(id: *mut Id, address: *const libc::sockaddr) -> c_int {
        minus_one(|| bind(&mut Id::lock(id), sockaddr::read(address)?))
    }

    "RDMACM_1.0" fn rdma_listen(id: *mut Id, _backlog: c_int) -> c_int {
        minus_one(|| {
            let mut id = Id::lock(id);
            if id.state.phase == Phase::Idle {
                bind(&mut id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
            }
            require(id.state.phase == Phase::Bound)?;
            id.state.phase = Phase::Listening;
            if let Some(listener) = id.state.listener {
                id.manager.listen(listener, &id.route);
            }
            Ok(())
        })
    }

    /// Every address resolves. One that leads nowhere shows when connecting.
    "RDMACM_1.0" fn rdma_resolve_addr(
        id: *mut Id,
        source: *const libc::sockaddr,
        destination: *const libc::sockaddr,
        _timeout: c_int,
    ) -> c_int {
        minus_one(|| {
            let given = source.as_ref().filter(|source| source.sa_family != 0);
            let source = given.map(|_| sockaddr::read(source)).transpose()?;
            resolve(&mut Id::lock(id), source, sockaddr::read(destination)?)?;
            complete(id)
        })
    }

    "RDMACM_1.0" fn rdma_resolve_route(id: *mut Id, _timeout: c_int) -> c_int {
        minus_one(|| {
            let mut locked = Id::lock(id);
            require(locked.state.phase == Phase::AddressResolved)?;
            locked.set_path();
            locked.state.phase = Phase::RouteResolved;
            locked.route.tell(PendingEvent::Plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
            drop(locked);
            complete(id)
        })
    }
}
