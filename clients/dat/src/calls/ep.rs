//! Endpoints: their creation and settings.

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{EpAttr, EpParam};
use crate::argument::{In, Out};
use crate::attributes;
use crate::error::{Code, Result};
use crate::ia::Ia;
use crate::state::State;
use crate::state::endpoints::{Ep, evds};

/// `position` is that of the attributes among the call's arguments.
fn check_ep(ia: &Ia, state: &State, param: &EpParam, position: u32) -> Result {
    let roles = [
        (EVD_DTO_FLAG, INVALID_HANDLE_EVD_RECV),
        (EVD_DTO_FLAG, INVALID_HANDLE_EVD_REQUEST),
        (EVD_CONNECTION_FLAG, INVALID_HANDLE_EVD_CONN),
    ];
    for (evd, (flag, subtype)) in evds(param).into_iter().zip(roles) {
        evd.given().map(|evd| state.events.check(evd, flag, subtype)).transpose()?;
    }
    param.pz_handle.given().map(|pz| state.memory.pzs.get(pz)).transpose()?;
    let srq = param.srq_handle.given().map(|srq| state.endpoints.srqs.get(srq)).transpose()?;
    if srq.is_some_and(|srq| srq.pz != param.pz_handle) {
        return Err(Code::new(MODEL_NOT_SUPPORTED, 0));
    }
    let (attr, daemon) = (&param.ep_attr, ia.client.info());
    if attr.service_type != SERVICE_TYPE_RC {
        return Err(Code::new(NOT_IMPLEMENTED, 0));
    }
    let fits = |asked, most| u32::try_from(asked).is_ok_and(|asked| asked <= most);
    if !fits(attr.max_request_dtos, daemon.max_send_depth)
        || (srq.is_none() && !fits(attr.max_recv_dtos, daemon.max_receive_depth))
    {
        return Err(Code::argument(position));
    }
    Ok(())
}

/// Without the pointers into the consumer's memory.
fn own_copy(attr: EpAttr) -> EpAttr {
    EpAttr {
        ep_transport_specific_count: 0,
        ep_transport_specific: 0,
        ep_provider_specific_count: 0,
        ep_provider_specific: 0,
        ..attr
    }
}

fn create_ep(
    ia: Handle,
    [pz, receive, request, connect, srq]: [Handle; 5],
    attr: In<EpAttr>,
) -> Result<Handle> {
    let ia = Ia::named_by(ia)?;
    let param = EpParam {
        pz_handle: pz,
        recv_evd_handle: receive,
        request_evd_handle: request,
        connect_evd_handle: connect,
        srq_handle: srq,
        ep_attr: attr.optional().map_or_else(|| attributes::of_new_ep(ia.client.info()), own_copy),
        ..EpParam::default()
    };
    let mut state = ia.lock();
    check_ep(&ia, &state, &param, 6 + u32::from(srq.given().is_some()))?;
    let handle = state.endpoints.eps.insert(Ep::new(param))?;
    state.events.use_evds(&evds(&param), 1);
    state.open_qp(handle).or_else(|code| state.free_ep(handle).and(Err(code)))?;
    Ok(handle)
}

pub fn create(
    ia: Handle,
    pz: Handle,
    receive: Handle,
    request: Handle,
    connect: Handle,
    attr: In<EpAttr>,
    out: Out<Handle>,
) -> Result {
    out.require(7)?;
    out.put(7, create_ep(ia, [pz, receive, request, connect, Handle::NULL], attr)?)
}

#[allow(clippy::too_many_arguments, reason = "DAT's signature")]
pub fn create_with_srq(
    ia: Handle,
    pz: Handle,
    receive: Handle,
    request: Handle,
    connect: Handle,
    srq: Handle,
    attr: In<EpAttr>,
    out: Out<Handle>,
) -> Result {
    out.require(8)?;
    let srq = srq.given().ok_or(Code::new(INVALID_HANDLE, INVALID_HANDLE_SRQ))?;
    out.put(8, create_ep(ia, [pz, receive, request, connect, srq], attr)?)
}

/// Looks at an endpoint once all that has happened to it is known.
fn inspect<T>(handle: Handle, look: impl FnOnce(&Ia, &Ep) -> T) -> Result<T> {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    state.dispatch();
    Ok(look(&ia, state.endpoints.eps.get(handle)?))
}

pub fn query(handle: Handle, _mask: u64, out: Out<EpParam>) -> Result {
    let param = inspect(handle, |ia, ep| EpParam {
        ia_handle: ia.consumer_handle(),
        comm: [ia.address.family().into(), libc::SOCK_STREAM, 0],
        local_ia_address_ptr: ia.address.pointer(),
        remote_ia_address_ptr: ep.remote.pointer(),
        ..ep.param
    })?;
    out.put(3, param)
}

pub fn get_status(
    handle: Handle,
    state: Out<u32>,
    no_receives: Out<u32>,
    no_requests: Out<u32>,
) -> Result {
    inspect(handle, |_, ep| {
        state.set(ep.param.ep_state);
        no_receives.set((ep.receives == 0).into());
        no_requests.set((ep.requests == 0).into());
    })
}

pub fn recv_query(handle: Handle, allocated: Out<i32>, span: Out<i32>) -> Result {
    inspect(handle, |_, ep| [allocated, span].iter().for_each(|out| out.set(ep.receives as i32)))
}

/// `old`, with the fields of `new` that `mask` names.
fn merged(mut old: EpParam, new: &EpParam, mask: u64) -> Result<EpParam> {
    let mut left = mask;
    let mut named = |bit: u32| {
        left &= !u64::from(bit);
        mask & u64::from(bit) != 0
    };
    // Each list is in the order of its bits.
    macro_rules! take {
        ($first:expr, $last:expr; $($($field:ident).+),*) => {
            let mut bits = (0..).map(|shift| $first << shift);
            $(if bits.next().is_some_and(&mut named) { old.$($field).+ = new.$($field).+; })*
            debug_assert_eq!(bits.next(), Some($last << 1));
        };
    }
    take!(EP_FIELD_PZ_HANDLE, EP_FIELD_CONNECT_EVD_HANDLE;
        pz_handle, recv_evd_handle, request_evd_handle, connect_evd_handle);
    take!(EP_FIELD_EP_ATTR_SERVICE_TYPE, EP_FIELD_EP_ATTR_MAX_RDMA_WRITE_IOV;
        ep_attr.service_type, ep_attr.max_message_size, ep_attr.max_rdma_size, ep_attr.qos,
        ep_attr.recv_completion_flags, ep_attr.request_completion_flags, ep_attr.max_recv_dtos,
        ep_attr.max_request_dtos, ep_attr.max_recv_iov, ep_attr.max_request_iov,
        ep_attr.max_rdma_read_in, ep_attr.max_rdma_read_out, ep_attr.srq_soft_hw,
        ep_attr.max_rdma_read_iov, ep_attr.max_rdma_write_iov);
    if left & !u64::from(EP_FIELD_EP_ATTR_ALL) == 0 { Ok(old) } else { Err(Code::argument(2)) }
}

pub fn modify(handle: Handle, mask: u64, wanted: In<EpParam>) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    state.dispatch();
    let ep = state.endpoints.eps.get(handle)?;
    let (old, new) = (ep.param, merged(ep.param, &wanted.get(3)?, mask)?);
    if ep.is_live() || old.ep_state == EP_STATE_DISCONNECTED {
        return Err(ep.wrong_state());
    }
    check_ep(&ia, &state, &new, 3)?;
    let keeps_receives = new.pz_handle == old.pz_handle
        && new.recv_evd_handle.given().is_some()
        && new.ep_attr.max_recv_dtos >= old.ep_attr.max_recv_dtos.min(ep.receives as i32);
    if ep.receives > 0 && !keeps_receives {
        return Err(Code::state(INVALID_STATE_EP_EVD_RECV));
    }
    state.events.use_evds(&evds(&old), -1);
    state.events.use_evds(&evds(&new), 1);
    state.endpoints.eps.get_mut(handle)?.param = new;
    state.rebuild(handle, None)
}

pub fn reset(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    state.dispatch();
    state.reset_ep(handle)
}

pub fn free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let ep = state.endpoints.eps.get(handle)?;
    match ep.param.ep_state {
        // A service point or a request refers to it.
        EP_STATE_RESERVED
        | EP_STATE_PASSIVE_CONNECTION_PENDING
        | EP_STATE_TENTATIVE_CONNECTION_PENDING => Err(ep.wrong_state()),
        _ => state.free_ep(handle),
    }
}
