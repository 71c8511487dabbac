//! Taking a service for a listener.

use std::time::Instant;

use super::context::Context;
use super::listeners::Listener;
use super::policy;
use crate::dialect::scm;
use crate::{Dialect, ListenError, Notice, Owner, Principal, Purpose, StreamAction, StreamId};

/// Takes a service for a listener. Its owner is told at once, or for SCM when it is bound.
pub(super) fn listen(
    cx: &mut Context,
    mut listener: Listener,
    client: &Principal,
) -> Result<(), ListenError> {
    let space = listener.space;
    let other = |why: &str| ListenError::Other(why.to_owned());
    if listener.service == 0 && space.purpose == Purpose::Id {
        listener.service =
            cx.listeners.pick(space, &mut cx.rng).ok_or_else(|| other("no service is free"))?;
    }
    let service = listener.service;
    match policy::misfit(space) {
        _ if service == 0 => return Err(ListenError::Reserved),
        _ if cx.listeners.at(space, service).is_some() => {
            return Err(ListenError::InUse(service));
        }
        _ if cx.ports.get(space.port).is_none() => return Err(other("the local port is gone")),
        _ if space.purpose.number().is_some() => {
            return Err(other("a queue pair's number has no listener"));
        }
        Some(why) => return Err(other(why)),
        None => {}
    }
    if space.dialect == Dialect::Scm {
        let ip = cx.settings.listen.ip();
        let port = scm::tcp_port(service)
            .ok_or_else(|| other(&format!("SCM service {service} would be TCP port 0")))?;
        if !cx.settings.allow_scm && !ip.to_canonical().is_loopback() {
            return Err(other(&format!(
                "SCM has no authentication, so the daemon listens for it on {ip} only with \
                 `allow_scm 1` in its configuration"
            )));
        }
        if let Some(why) = policy::bars_scm(&cx.settings, client) {
            return Err(other(why));
        }
        // All of `listen` but its port, since a link-local address needs its interface.
        let (socket, mut at) = (StreamId(cx.next_id()), cx.settings.listen);
        at.set_port(port);
        listener.socket = Some(socket);
        cx.stream(StreamAction::Listen { listener: socket, at });
    } else {
        cx.tell(Some(listener.owner), Notice::Listening(Ok(service)));
    }
    cx.listeners.insert(listener);
    Ok(())
}

/// Frees the service of `owner`, if it is a listener.
pub(super) fn unlisten(cx: &mut Context, owner: Owner) {
    if let Some(Listener { socket: Some(stream), .. }) = cx.listeners.remove(owner) {
        cx.stream(StreamAction::Close { stream });
    }
}

/// An SCM listener's socket is bound, or could not be.
pub(super) fn bound(
    cx: &mut Context,
    now: Instant,
    socket: StreamId,
    result: Result<(), ListenError>,
) {
    let Some(Listener { owner, service, .. }) = cx.listeners.on(socket) else { return };
    let result = result.map(|()| service).map_err(|error| {
        cx.note(now, format_args!("listening on scm service {service} failed: {error}"));
        cx.listeners.remove(owner);
        // The socket knows only its TCP port.
        if let ListenError::InUse(_) = error { ListenError::InUse(service) } else { error }
    });
    cx.tell(Some(owner), Notice::Listening(result));
}
