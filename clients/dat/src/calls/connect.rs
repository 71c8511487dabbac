//! Making and ending connections.

use mix_client::ConnectOptions;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::address::Address;
use crate::argument::In;
use crate::error::{Code, Result, freed};
use crate::ia::{Ia, duration};
use crate::state::State;

/// The queue pair of an endpoint that can start a connection now.
fn idle_qp(state: &mut State, handle: Handle, reserved: bool) -> Result<u32> {
    if !reserved {
        state.reset_ep(handle)?;
    }
    let ep = state.endpoints.eps.get(handle)?;
    let evd = ep.param.connect_evd_handle.given();
    state.events.has_room(evd.ok_or(Code::state(INVALID_STATE_EP_EVD_CONNECT))?)?;
    ep.qp()
}

fn start(ia: &Ia, handle: Handle, to: (Address, u64), timeout: u32, private: &[u8]) -> Result {
    let (mut state, (address, service)) = (ia.lock(), to);
    state.dispatch();
    let qp = idle_qp(&mut state, handle, false)?;
    let options = ConnectOptions::default().dialect(ia.dialect).private(private);
    let options = options.timeout(duration(timeout));
    ia.client.connect(qp, address.target(ia.dialect), service as u16, &options)?;
    let ep = state.endpoints.eps.get_mut(handle)?;
    ep.remote = address;
    ep.param.remote_port_qual = service;
    ep.param.ep_state = EP_STATE_ACTIVE_CONNECTION_PENDING;
    Ok(())
}

#[allow(clippy::too_many_arguments, reason = "DAT's signature")]
pub fn connect(
    handle: Handle,
    address: In<u8>,
    service: u64,
    timeout: u32,
    size: i32,
    data: In<u8>,
    _qos: u32,
    flags: u32,
) -> Result {
    let ia = Ia::of(handle)?;
    if flags & CONNECT_MULTIPATH_REQUIRED_FLAG != 0 {
        return Err(Code::new(MODEL_NOT_SUPPORTED, 0));
    }
    start(&ia, handle, (Address::read(address, 2)?, service), timeout, ia.private(size, &data, 6)?)
}

pub fn dup_connect(handle: Handle, model: Handle, timeout: u32, size: i32, data: In<u8>) -> Result {
    let ia = Ia::of(handle)?;
    let to = match ia.lock().endpoints.eps.get(model)? {
        ep if ep.param.ep_state == EP_STATE_CONNECTED => (ep.remote, ep.param.remote_port_qual),
        ep => return Err(ep.wrong_state()),
    };
    start(&ia, handle, to, timeout, ia.private(size, &data, 5)?)
}

pub fn accept(handle: Handle, given: Handle, size: i32, data: In<u8>) -> Result {
    let ia = Ia::of(handle)?;
    // It may lie in the request itself.
    let private = ia.private(size, &data, 4)?.to_vec();
    let mut state = ia.lock();
    state.dispatch();
    let reserved = state.service_points.crs.get(handle)?.ep.given();
    let ep_handle = given.given().or(reserved).unwrap_or_default();
    let qp = idle_qp(&mut state, ep_handle, reserved == Some(ep_handle))?;
    let cr = state.service_points.crs.remove(handle)?;
    let accepted = ia.client.accept(cr.request, qp, &private);
    if accepted.is_err() || reserved != Some(ep_handle) {
        state.release_ep(cr.ep)?;
    }
    accepted?;
    let ep = state.endpoints.eps.get_mut(ep_handle)?;
    ep.remote = cr.remote;
    ep.param.remote_port_qual = cr.remote_service;
    ep.param.local_port_qual = cr.service;
    ep.param.ep_state = EP_STATE_COMPLETION_PENDING;
    Ok(())
}

pub fn disconnect(handle: Handle, flags: u32) -> Result {
    if flags != CLOSE_ABRUPT_FLAG && flags != CLOSE_GRACEFUL_FLAG {
        return Err(Code::argument(2));
    }
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    state.dispatch();
    match state.endpoints.eps.get_mut(handle)? {
        ep if ep.param.ep_state == EP_STATE_DISCONNECTED => Ok(()),
        ep if ep.is_live() => {
            freed(ia.client.disconnect(ep.qp()?, flags == CLOSE_ABRUPT_FLAG))?;
            ep.param.ep_state = EP_STATE_DISCONNECT_PENDING;
            Ok(())
        }
        ep => Err(ep.wrong_state()),
    }
}
