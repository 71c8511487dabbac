//! What happens to an id as the program takes its events.

use std::ffi::c_int;
use std::net::{Ipv6Addr, SocketAddr};

use verbs_sys::*;

use super::handshake::{fail, handle_reply, learn};
use super::header::{Header, Request, Room};
use super::id::{Id, Locked, Phase};
use super::manager::refuse;
use super::route::{CmEvent, EventChannel, PendingEvent};
use crate::address::address_of;

use crate::export::{Errno, Failure, Result, minus_one, pointer, require, uncancelled};

fn set(event: &mut CmEvent, kind: u32, status: c_int) {
    (event.c.event, event.c.status) = (kind, status);
}

fn carry(event: &mut CmEvent, id: &Id, peer: Option<Header>, private: &[u8], room: usize) {
    let len = private.len().min(room);
    event.private[..len].copy_from_slice(&private[..len]);
    let (private_data, private_data_len) = (event.private.as_ptr().cast(), room as u8);
    let terms = peer.map(|peer| peer.terms()).unwrap_or_default();
    match peer {
        Some(peer) if id.is_datagram() => {
            let (ah_attr, qp_num, qkey) = (address_of(peer.daemon()), terms.qp_num, RDMA_UDP_QKEY);
            event.c.param.ud =
                rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
        }
        _ => event.c.param.conn = rdma_conn_param { private_data, private_data_len, ..terms },
    }
}

/// Makes the id for a request.
fn admit(event: &mut CmEvent, listener: &Locked<'_>, request: &Request) -> Result<()> {
    let port = listener.state.source.filter(|_| listener.state.phase == Phase::Listening);
    let port = port.ok_or(Errno::ECONNABORTED)?.port();
    let channel = if listener.synchronous { std::ptr::null_mut() } else { listener.c.channel };
    // SAFETY: the listener's channel is ours, and so is the new id.
    let mut id = unsafe {
        Id::lock(Id::create(listener.manager, channel.cast(), listener.c.context, listener.c.ps)?)
    };
    let (ours, daemon) = (request.addressing.destination(), request.header.daemon());
    let theirs = if request.local { ours } else { Ipv6Addr::from(daemon.raw).to_canonical() };
    id.attach()?;
    id.set_source(SocketAddr::new(ours, port));
    id.set_destination(SocketAddr::new(theirs, request.addressing.source_port.get()), daemon);
    id.set_path();
    learn(&mut id, request.header);
    id.state.retry_count = request.header.terms().retry_count;
    id.state.phase = Phase::Requested(request.handle);
    (event.c.id, event.c.listen_id) = (id.as_c(), listener.as_c());
    set(event, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    carry(event, &id, Some(request.header), &request.private, Room::of(id.c.ps).request);
    Ok(())
}

/// Acts on an event, and describes it. False if it is none for the program.
fn absorb(event: &mut CmEvent, id: &mut Locked<'_>, pending: PendingEvent) -> bool {
    let (phase, room) = (id.state.phase, Room::of(id.c.ps));
    let under_way = matches!(phase, Phase::Connecting | Phase::Responded | Phase::Accepting);
    match pending {
        PendingEvent::Plain(kind, status) => set(event, kind, status),
        PendingEvent::Request(request) => {
            let made = admit(event, id, &request);
            return made.inspect_err(|_| refuse(id.manager.client(), request.handle)).is_ok();
        }
        PendingEvent::Reply(header, private) if phase == Phase::Connecting => {
            carry(event, id, Some(header), &private, room.reply);
            match handle_reply(id, header) {
                Ok(kind) => set(event, kind, 0),
                Err(Failure(errno)) => {
                    return absorb(
                        event,
                        id,
                        PendingEvent::Failed(RDMA_CM_EVENT_CONNECT_ERROR, errno),
                    );
                }
            }
        }
        PendingEvent::Established if phase == Phase::Accepting => {
            id.state.phase = Phase::Connected;
            set(event, RDMA_CM_EVENT_ESTABLISHED, 0);
        }
        PendingEvent::Rejected(reason, private) if under_way => {
            fail(id);
            carry(event, id, None, &private, room.reject);
            match (id.is_datagram(), reason) {
                (false, _) => set(event, RDMA_CM_EVENT_REJECTED, reason),
                // InfiniBand's statuses for "no such service" and "rejected".
                (true, 8) => set(event, RDMA_CM_EVENT_UNREACHABLE, 1),
                (true, _) => set(event, RDMA_CM_EVENT_UNREACHABLE, 2),
            }
        }
        PendingEvent::Failed(kind, errno) if under_way => {
            fail(id);
            set(event, kind, -(errno as c_int));
        }
        PendingEvent::Disconnected if under_way => {
            return absorb(
                event,
                id,
                PendingEvent::Failed(RDMA_CM_EVENT_CONNECT_ERROR, Errno::ECONNRESET),
            );
        }
        // It went through, and then ended before the peer's last word came.
        PendingEvent::Disconnected | PendingEvent::Failed(..) | PendingEvent::Rejected(..)
            if phase == Phase::Connected =>
        {
            id.state.phase = Phase::Disconnected;
            set(event, RDMA_CM_EVENT_DISCONNECTED, 0);
        }
        _ => return false,
    }
    true
}

/// Waits for the next event, unless the program has made the channel non-blocking.
///
/// # Safety
/// The channel is one of ours.
pub unsafe fn next_event(channel: *mut EventChannel) -> Result<*mut CmEvent> {
    loop {
        // SAFETY: as the caller promises.
        let (mut event, pending) = unsafe { (*channel).take() }?;
        let id = event.c.id.cast();
        // SAFETY: the id is not freed while this event exists.
        if uncancelled(|| absorb(&mut event, &mut unsafe { Id::lock(id) }, pending)) {
            return Ok(Box::into_raw(event));
        }
    }
}

/// Ends a call that leads to an event. A synchronous id waits for it, and fails if it is an error.
///
/// # Safety
/// The id is one of ours, and not locked.
pub unsafe fn complete(id: *mut Id) -> Result<()> {
    // SAFETY: as the caller promises.
    let event = unsafe {
        if !(*id).synchronous {
            return Ok(());
        }
        Id::release_event(id);
        (*id).c.event = next_event((*id).c.channel.cast())?.cast();
        &*(*id).c.event
    };
    match event.status {
        0 => Ok(()),
        ..0 => Err(Errno::from_raw(-event.status).into()),
        _ => Err(Errno::ECONNREFUSED.into()),
    }
}

export! {
    "RDMACM_1.0" fn rdma_create_event_channel() -> *mut EventChannel {
        pointer(|| super::manager::Manager::get().and_then(|_| EventChannel::create()))
    }

    "RDMACM_1.0" fn rdma_destroy_event_channel(channel: *mut EventChannel) {
        uncancelled(|| drop(Box::from_raw(channel)));
    }

    "RDMACM_1.0" fn rdma_get_cm_event(channel: *mut EventChannel, event: *mut *mut CmEvent) -> c_int {
        let next = require(!event.is_null()).and_then(|()| next_event(channel));
        minus_one(|| next.map(|next| event.write(next)))
    }

    "RDMACM_1.0" fn rdma_ack_cm_event(event: *mut CmEvent) -> c_int {
        minus_one(|| {
            require(!event.is_null())?;
            drop(Box::from_raw(event));
            Ok(())
        })
    }
}
