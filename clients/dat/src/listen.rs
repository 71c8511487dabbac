//! Public and reserved service points, and the connection requests that arrive at them.

use std::ops::Range;

use mix_client::{ListenOptions, PeerInfo};
use mix_proto::MAX_PRIVATE_DATA;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{ArrivalData, CrParam, EpParam, EventData, Pointer, PspParam, RspParam};
use crate::address::Address;
use crate::argument::{In, Out};
use crate::attributes;
use crate::ep::Ep;
use crate::error::{Code, Result, freed};
use crate::evd::event;
use crate::ia::{Ia, State};

/// Where `dat_psp_create_any` looks: below the kernel's own ports, since SCM listens on TCP.
const ANY_SERVICES: Range<u64> = 1024..31_000;

#[derive(Clone, Copy)]
pub struct ServicePoint {
    /// A reserved one has none after its request.
    listener: Option<u32>,
    service: u64,
    evd: Handle,
    flags: u32,
    /// Null for a public one.
    ep: Handle,
}

pub struct Cr {
    pub request: u32,
    pub service: u64,
    pub remote: Address,
    pub remote_service: u64,
    /// The reserved endpoint, one that we made, or null.
    pub ep: Handle,
    /// The consumer may write to it.
    private: [u8; MAX_PRIVATE_DATA],
    private_len: usize,
}

impl Ia {
    fn listen(
        &self,
        state: &mut State,
        service: u64,
        evd: Handle,
        flags: u32,
        ep: Handle,
    ) -> Result<Handle> {
        state.check_evd(evd, EVD_CR_FLAG, INVALID_HANDLE_EVD_CR)?;
        let options = ListenOptions::default().dialect(self.dialect).backlog(4096);
        // The wire has 16 bits, and programs that use their process id count on the cut.
        let listener = self.client.listen(None, service as u16, &options, self.queue)?;
        let pool = if ep == Handle::NULL { &mut state.psps } else { &mut state.rsps };
        let handle =
            pool.insert(ServicePoint { listener: Some(listener), service, evd, flags, ep })?;
        state.by_listener.insert(listener, handle);
        state.use_evds(&[evd], 1);
        Ok(handle)
    }

    fn unlisten(&self, state: &mut State, listener: u32) -> Result {
        state.by_listener.remove(&listener);
        Ok(freed(self.client.unlisten(listener))?)
    }

    pub fn requested(
        &self,
        state: &mut State,
        listener: u32,
        request: u32,
        peer: &PeerInfo,
    ) -> Result {
        let announced = self.announce_request(state, listener, request, peer);
        announced.inspect_err(|_| drop(self.client.reject(request, false, &[])))
    }

    fn announce_request(
        &self,
        state: &mut State,
        listener: u32,
        request: u32,
        peer: &PeerInfo,
    ) -> Result {
        let sp_handle = state.by_listener.get(&listener).copied().unwrap_or_default();
        let point = *state.psps.get(sp_handle).or_else(|_| state.rsps.get(sp_handle))?;
        state.has_room(point.evd)?;
        let mut ep = point.ep;
        if ep != Handle::NULL {
            self.unlisten(state, listener)?;
            state.rsps.get_mut(sp_handle)?.listener = None;
            state.eps.get_mut(ep)?.param.ep_state = EP_STATE_PASSIVE_CONNECTION_PENDING;
        } else if point.flags == PSP_PROVIDER_FLAG {
            ep = state.eps.insert(Ep::new(EpParam {
                ep_state: EP_STATE_TENTATIVE_CONNECTION_PENDING,
                ep_attr: attributes::of_new_ep(self.client.info()),
                ..EpParam::default()
            }))?;
        }
        let mut private = [0; MAX_PRIVATE_DATA];
        private[..peer.private.len()].copy_from_slice(&peer.private);
        let cr_handle = state.crs.insert(Cr {
            request,
            service: point.service,
            remote: Address::remote(self.client.info(), peer),
            remote_service: peer.service.into(),
            ep,
            private,
            private_len: peer.private.len(),
        })?;
        let arrival = ArrivalData {
            sp_handle,
            local_ia_address_ptr: self.address.pointer(),
            conn_qual: point.service,
            cr_handle,
            truncate_flag: 0,
        };
        self.deliver(state, point.evd, event(CONNECTION_REQUEST_EVENT, EventData { arrival }));
        Ok(())
    }

    /// Lets go of the endpoint, if any, that was held for a request and is not going to take it.
    pub fn release_ep(&self, state: &mut State, handle: Handle) -> Result {
        match state.eps.get_mut(handle) {
            Ok(ep) if ep.param.ep_state == EP_STATE_TENTATIVE_CONNECTION_PENDING => {
                return self.free_ep(state, handle);
            }
            Ok(ep) => ep.param.ep_state = EP_STATE_UNCONNECTED,
            Err(_) => {}
        }
        Ok(())
    }

    fn close_point(&self, state: &mut State, point: ServicePoint) -> Result {
        state.use_evds(&[point.evd], -1);
        let Some(listener) = point.listener else { return Ok(()) };
        self.release_ep(state, point.ep)?;
        self.unlisten(state, listener)?;
        // Rejects the requests that were on their way.
        self.dispatch(state);
        Ok(())
    }
}

pub fn psp_create(ia: Handle, service: u64, evd: Handle, flags: u32, out: Out<Handle>) -> Result {
    out.require(5)?;
    if flags > PSP_PROVIDER_FLAG {
        return Err(Code::argument(4));
    }
    let ia = Ia::named_by(ia)?;
    out.put(5, ia.listen(&mut ia.lock(), service, evd, flags, Handle::NULL)?)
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
    let ia = handle.ia()?;
    let ServicePoint { service: conn_qual, evd: evd_handle, flags: psp_flags, .. } =
        *ia.lock().psps.get(handle)?;
    out.put(3, PspParam { ia_handle: ia.consumer_handle(), conn_qual, evd_handle, psp_flags })
}

pub fn psp_free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let point = state.psps.remove(handle)?;
    ia.close_point(&mut state, point)
}

pub fn rsp_create(ia: Handle, service: u64, ep: Handle, evd: Handle, out: Out<Handle>) -> Result {
    out.require(5)?;
    let ia = Ia::named_by(ia)?;
    let mut state = ia.lock();
    ia.reset(&mut state, ep)?;
    let handle = ia.listen(&mut state, service, evd, 0, ep)?;
    state.eps.get_mut(ep)?.param.ep_state = EP_STATE_RESERVED;
    out.put(5, handle)
}

pub fn rsp_query(handle: Handle, _mask: u32, out: Out<RspParam>) -> Result {
    let ia = handle.ia()?;
    let ServicePoint { service: conn_qual, evd: evd_handle, ep: ep_handle, .. } =
        *ia.lock().rsps.get(handle)?;
    out.put(3, RspParam { ia_handle: ia.consumer_handle(), conn_qual, evd_handle, ep_handle })
}

pub fn rsp_free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let point = state.rsps.remove(handle)?;
    ia.close_point(&mut state, point)
}

pub fn cr_query(handle: Handle, _mask: u32, out: Out<CrParam>) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let cr = state.crs.get_mut(handle)?;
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
    let ia = handle.ia()?;
    // It may lie in the request itself.
    let private = ia.private(size, &data, 3)?.to_vec();
    let mut state = ia.lock();
    let cr = state.crs.remove(handle)?;
    let rejected = freed(ia.client.reject(cr.request, true, &private));
    ia.release_ep(&mut state, cr.ep)?;
    Ok(rejected?)
}
