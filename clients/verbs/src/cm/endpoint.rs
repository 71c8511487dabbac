//! The short way to a connection: `rdma_getaddrinfo`, `rdma_create_ep` and `rdma_get_request`.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::ptr::null_mut;

use verbs_sys::*;

use super::address::{published, rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use super::event::{next_event, rdma_ack_cm_event};
use super::id::{Id, rdma_destroy_id};
use super::manager::Manager;
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::sockaddr;
use crate::export::{Errno, Result, done, minus_one, require, uncancelled};

/// The system's first answer for a name, or the error of `getaddrinfo`.
///
/// # Safety
/// Each of `node` and `service` is a C string or null.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<SocketAddr, c_int> {
    let flag = |ours, systems| if hints.ai_flags & ours == 0 { 0 } else { systems };
    // SAFETY: as the caller promises. All zeros are hints, and the list is freed once.
    unsafe {
        let asked = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut found = null_mut();
        match libc::getaddrinfo(node, service, &asked, &mut found) {
            0 => {
                let address = sockaddr::read((*found).ai_addr);
                libc::freeaddrinfo(found);
                address.map_err(|_| libc::EAI_FAMILY)
            }
            error => Err(error),
        }
    }
}

/// Programs replace and free these addresses themselves, so they come from `malloc`.
fn allocate(address: Option<SocketAddr>) -> (*mut libc::sockaddr, libc::socklen_t) {
    let Some((storage, len)) = address.map(sockaddr::storage) else { return (null_mut(), 0) };
    // SAFETY: the block is checked, and has the size of what is written.
    unsafe {
        let block = libc::malloc(size_of_val(&storage)).cast::<libc::sockaddr_storage>();
        if block.is_null() {
            std::alloc::handle_alloc_error(std::alloc::Layout::for_value(&storage));
        }
        block.write(storage);
        (block.cast(), len)
    }
}

/// # Safety
/// The addresses in `hints` are valid.
unsafe fn describe(named: Option<SocketAddr>, hints: &rdma_addrinfo) -> Result<rdma_addrinfo> {
    let manager = Manager::get()?;
    // SAFETY: as the caller promises.
    let hinted = |address, len| (len > 0).then(|| unsafe { sockaddr::read(address) }).transpose();
    let mut source = hinted(hints.ai_src_addr, hints.ai_src_len)?;
    let mut destination = hinted(hints.ai_dst_addr, hints.ai_dst_len)?;
    if hints.ai_flags & RAI_PASSIVE == 0 {
        destination = named.or(destination);
        source = source.or(destination.map(|to| SocketAddr::new(published(manager, to.ip()), 0)));
    } else {
        source = named.or(source);
    }
    let family =
        |address: SocketAddr| if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let datagram = hints.ai_qp_type == IBV_QPT_UD || hints.ai_port_space == RDMA_PS_UDP;
    let (qp_type, port_space) =
        if datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    let ((ai_src_addr, ai_src_len), (ai_dst_addr, ai_dst_len)) =
        (allocate(source), allocate(destination));
    Ok(rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: destination.or(source).map_or(hints.ai_family, family),
        ai_qp_type: if hints.ai_qp_type == 0 { qp_type } else { hints.ai_qp_type },
        ai_port_space: if hints.ai_port_space == 0 { port_space } else { hints.ai_port_space },
        ai_src_len,
        ai_dst_len,
        ai_src_addr,
        ai_dst_addr,
        ..Default::default()
    })
}

export! {
    "RDMACM_1.0" fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
        found: *mut *mut rdma_addrinfo,
    ) -> c_int {
        let (is_named, given) = (!node.is_null() || !service.is_null(), hints.copied().unwrap_or_default());
        let named = match is_named.then(|| uncancelled(|| look_up(node, service, &given))).transpose() {
            Ok(named) => named,
            Err(error) => return error,
        };
        minus_one(|| {
            require(is_named || hints.is_some())?;
            found.write(Box::into_raw(Box::new(describe(named, &given)?)));
            Ok(())
        })
    }

    "RDMACM_1.0" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
        while !list.is_null() {
            let first = Box::from_raw(list);
            libc::free(first.ai_src_addr.cast());
            libc::free(first.ai_dst_addr.cast());
            list = first.ai_next;
        }
    }

    "RDMACM_1.0" fn rdma_create_ep(
        made: *mut *mut Id,
        addresses: &rdma_addrinfo,
        pd: *mut ibv_pd,
        mut with: Option<&mut ibv_qp_init_attr>,
    ) -> c_int {
        if let Some(with) = &mut with {
            with.qp_type = addresses.ai_qp_type;
        }
        let prepare = |id: *mut Id| {
            if addresses.ai_flags & RAI_PASSIVE != 0 {
                done(rdma_bind_addr(id, addresses.ai_src_addr))?;
                let mut listener = Id::lock(id);
                listener.state.template = with.copied();
if !pd.is_null() { listener.public().pd = pd; }
                return Ok(());
            }
            done(rdma_resolve_addr(id, addresses.ai_src_addr, addresses.ai_dst_addr, 0))?;
            done(rdma_resolve_route(id, 0))?;
            with.map_or(Ok(()), |with| done(rdma_create_qp(id, pd, with)))
        };
        minus_one(|| {
            let id = Id::create(Manager::get()?, null_mut(), null_mut(), addresses.ai_port_space)?;
            prepare(id).map(|()| made.write(id)).inspect_err(|_| rdma_destroy_ep(id))
        })
    }

    "RDMACM_1.0" fn rdma_destroy_ep(id: *mut Id) {
        rdma_destroy_qp(id);
        rdma_destroy_srq(id);
        rdma_destroy_id(id);
    }

    "RDMACM_1.0" fn rdma_get_request(listener: *mut Id, made: *mut *mut Id) -> c_int {
        let event = require((*listener).synchronous).and_then(|()| next_event((*listener).c.channel.cast()));
        minus_one(|| {
            let event = event?;
            if (*event).c.event != RDMA_CM_EVENT_CONNECT_REQUEST {
                rdma_ack_cm_event(event);
                return Err(Errno::ENODEV.into());
            }
            let id = (*event).c.id.cast::<Id>();
            (*id).c.event = event.cast();
            let template = Id::lock(listener).state.template;
            if let Some(mut with) = template {
                done(rdma_create_qp(id, (*listener).c.pd, &mut with)).inspect_err(|_| rdma_destroy_ep(id))?;
            }
            made.write(id);
            Ok(())
        })
    }
}
