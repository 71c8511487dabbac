//! Service points and connection requests.

use std::ops::Range;

use mix_client::ListenOptions;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{CrParam, Pointer, PspParam, RspParam};
use crate::argument::{In, Out};
use crate::error::{Code, Result, freed};
use crate::ia::Ia;
use crate::state::State;
use crate::state::service_points::ServicePoint;

/// Where `dat_psp_create_any` looks: below the kernel's own ports, since SCM listens on TCP.
const ANY_SERVICES: Range<u64> = 1024..31_000;

fn listen(
    ia: &Ia,
    state: &mut State,
    service: u64,
    evd: Handle,
    flags: u32,
    ep: Handle,
) -> Result<Handle> {
    state.events.check(evd, EVD_CR_FLAG, INVALID_HANDLE_EVD_CR)?;
    let options = ListenOptions::default().dialect(ia.dialect).backlog(4096);
    let point = ServicePoint { listener: None, service, evd, flags, ep };
    let handle = state.service_points.listen(point, &options, ia.queue)?;
    state.events.use_evds(&[evd], 1);
    Ok(handle)
}

pub fn psp_create(ia: Handle, service: u64, evd: Handle, flags: u32, out: Out<Handle>) -> Result {
    out.require(5)?;
    if flags > PSP_PROVIDER_FLAG {
        return Err(Code::argument(4));
    }
    let ia = Ia::named_by(ia)?;
    out.put(5, listen(&ia, &mut ia.lock(), service, evd, flags, Handle::NULL)?)
}

pub fn psp_create_any(
    ia: Handle,
    chosen: Out<u64>,
    evd: Handle,
    flags: u32,
    out: Out<Handle>,
) -> Result {
    chosen.require(2)?;
    // Processes start in different places, so that each finds a free one soon.
    let first = ANY_SERVICES.start
        + u64::from(std::process::id()) * 61 % (ANY_SERVICES.end - ANY_SERVICES.start);
    for service in (first..ANY_SERVICES.end).chain(ANY_SERVICES.start..first) {
        match psp_create(ia, service, evd, flags, out) {
            Err(code) if code == Code::new(CONN_QUAL_IN_USE, 0) => {}
            done => return done.and_then(|()| chosen.put(2, service)),
        }
    }
    Err(Code::new(CONN_QUAL_UNAVAILABLE, 0))
}

pub fn psp_query(handle: Handle, _mask: u32, out: Out<PspParam>) -> Result {
    let ia = Ia::of(handle)?;
    let ServicePoint { service: conn_qual, evd: evd_handle, flags: psp_flags, .. } =
        *ia.lock().service_points.psps.get(handle)?;
    out.put(3, PspParam { ia_handle: ia.consumer_handle(), conn_qual, evd_handle, psp_flags })
}

pub fn psp_free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let point = state.service_points.psps.remove(handle)?;
    state.close_service_point(point)
}

pub fn rsp_create(ia: Handle, service: u64, ep: Handle, evd: Handle, out: Out<Handle>) -> Result {
    out.require(5)?;
    let ia = Ia::named_by(ia)?;
    let mut state = ia.lock();
    state.reset_ep(ep)?;
    let handle = listen(&ia, &mut state, service, evd, 0, ep)?;
    state.endpoints.eps.get_mut(ep)?.param.ep_state = EP_STATE_RESERVED;
    out.put(5, handle)
}

pub fn rsp_query(handle: Handle, _mask: u32, out: Out<RspParam>) -> Result {
    let ia = Ia::of(handle)?;
    let ServicePoint { service: conn_qual, evd: evd_handle, ep: ep_handle, .. } =
        *ia.lock().service_points.rsps.get(handle)?;
    out.put(3, RspParam { ia_handle: ia.consumer_handle(), conn_qual, evd_handle, ep_handle })
}

pub fn rsp_free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let point = state.service_points.rsps.remove(handle)?;
    state.close_service_point(point)
}

pub fn cr_query(handle: Handle, _mask: u32, out: Out<CrParam>) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let cr = state.service_points.crs.get_mut(handle)?;
    let param = CrParam {
        remote_ia_address_ptr: cr.remote.pointer(),
        remote_port_qual: cr.remote_service,
        private_data_size: cr.private_len as i32,
        private_data: cr.private.as_mut_ptr() as Pointer,
        local_ep_handle: cr.ep,
    };
    out.put(3, param)
}

pub fn cr_reject(handle: Handle, size: i32, data: In<u8>) -> Result {
    let ia = Ia::of(handle)?;
    // It may lie in the request itself.
    let private = ia.private(size, &data, 3)?.to_vec();
    let mut state = ia.lock();
    let cr = state.service_points.crs.remove(handle)?;
    let rejected = freed(ia.client.reject(cr.request, true, &private));
    state.release_ep(cr.ep)?;
    Ok(rejected?)
}
