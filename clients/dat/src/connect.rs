//! Making and ending connections, and the events that come of it.

use mix_client::{ConnectError, ConnectOptions, PeerInfo};
use mix_proto::model;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{ConnectionData, EventData, Pointer};
use crate::address::Address;
use crate::argument::In;
use crate::dispatch::duration;
use crate::ep::Ep;
use crate::error::{Code, Result, explain, freed};
use crate::evd::event;
use crate::ia::{Ia, State};

impl State {
    /// The endpoint of a queue pair, unless that is being destroyed.
    fn owner(&mut self, qp: u32) -> Result<(Handle, &mut Ep)> {
        let handle = self.by_qp.get(&qp).copied().unwrap_or_default();
        let ep = self.eps.get_mut(handle)?;
        ep.qp()?;
        Ok((handle, ep))
    }
}

impl Ia {
    /// Private data from the arguments before and at `position`.
    pub fn private<'a>(&self, size: i32, data: &'a In<u8>, position: u32) -> Result<&'a [u8]> {
        if size > self.dialect.max_private_data() as i32 {
            return Err(Code::argument(position - 1));
        }
        data.slice(size, position)
    }

    /// The queue pair of an endpoint that can start a connection now.
    fn idle_qp(&self, state: &mut State, handle: Handle, reserved: bool) -> Result<u32> {
        if !reserved {
            self.reset(state, handle)?;
        }
        let ep = state.eps.get(handle)?;
        let evd = ep.param.connect_evd_handle.given();
        state.has_room(evd.ok_or(Code::state(INVALID_STATE_EP_EVD_CONNECT))?)?;
        ep.qp()
    }

    fn connect(&self, handle: Handle, to: (Address, u64), timeout: u32, private: &[u8]) -> Result {
        let (mut state, (address, service)) = (self.lock(), to);
        self.dispatch(&mut state);
        let qp = self.idle_qp(&mut state, handle, false)?;
        let options = ConnectOptions::default().dialect(self.dialect).private(private);
        let options = options.timeout(duration(timeout));
        self.client.connect(qp, address.target(self.dialect), service as u16, &options)?;
        let ep = state.eps.get_mut(handle)?;
        ep.remote = address;
        ep.param.remote_port_qual = service;
        ep.param.ep_state = EP_STATE_ACTIVE_CONNECTION_PENDING;
        Ok(())
    }

    fn announce(
        &self,
        state: &mut State,
        ep_handle: Handle,
        number: u32,
        private: &[u8],
    ) -> Result {
        let ep = state.eps.get_mut(ep_handle)?;
        ep.private[..private.len()].copy_from_slice(private);
        let connection = ConnectionData {
            ep_handle,
            private_data_size: private.len() as i32,
            private_data: if private.is_empty() { 0 } else { ep.private.as_mut_ptr() as Pointer },
        };
        let evd = ep.param.connect_evd_handle;
        self.deliver(state, evd, event(number, EventData { connection }));
        Ok(())
    }

    pub fn established(&self, state: &mut State, qp: u32, peer: &PeerInfo) -> Result {
        let (handle, ep) = state.owner(qp)?;
        // The passive side has seen the peer's data in the request.
        let passive = ep.param.ep_state == EP_STATE_COMPLETION_PENDING;
        if ep.param.ep_state != EP_STATE_DISCONNECT_PENDING {
            ep.param.ep_state = EP_STATE_CONNECTED;
        }
        let private = if passive { &[] } else { &peer.private[..] };
        self.announce(state, handle, CONNECTION_EVENT_ESTABLISHED, private)
    }

    pub fn failed(&self, state: &mut State, qp: u32, error: &ConnectError) -> Result {
        explain(error);
        let (handle, ep) = state.owner(qp)?;
        let number = match std::mem::replace(&mut ep.param.ep_state, EP_STATE_DISCONNECTED) {
            EP_STATE_DISCONNECT_PENDING => CONNECTION_EVENT_DISCONNECTED,
            EP_STATE_COMPLETION_PENDING => CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
            _ => error.outcome as u32,
        };
        self.announce(state, handle, number, &error.private)
    }

    pub fn disconnected(&self, state: &mut State, qp: u32, error: Option<model::Error>) -> Result {
        let (handle, ep) = state.owner(qp)?;
        let asked = ep.param.ep_state == EP_STATE_DISCONNECT_PENDING;
        let broken = error.inspect(|error| explain(error)).is_some() && !asked;
        let shares_receives = ep.param.srq_handle.given().is_some();
        ep.param.ep_state = EP_STATE_DISCONNECTED;
        ep.requests = 0;
        let number = if broken { CONNECTION_EVENT_BROKEN } else { CONNECTION_EVENT_DISCONNECTED };
        self.announce(state, handle, number, &[])?;
        if shares_receives {
            // This is how programs learn that it will take nothing more from the SRQ.
            self.raise(state, ASYNC_ERROR_EP_BROKEN, Some(handle), EP_OTHER_ERROR);
        }
        Ok(())
    }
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
    let ia = handle.ia()?;
    if flags & CONNECT_MULTIPATH_REQUIRED_FLAG != 0 {
        return Err(Code::new(MODEL_NOT_SUPPORTED, 0));
    }
    ia.connect(handle, (Address::read(address, 2)?, service), timeout, ia.private(size, &data, 6)?)
}

pub fn dup_connect(handle: Handle, model: Handle, timeout: u32, size: i32, data: In<u8>) -> Result {
    let ia = handle.ia()?;
    let to = match ia.lock().eps.get(model)? {
        ep if ep.param.ep_state == EP_STATE_CONNECTED => (ep.remote, ep.param.remote_port_qual),
        ep => return Err(ep.wrong_state()),
    };
    ia.connect(handle, to, timeout, ia.private(size, &data, 5)?)
}

pub fn accept(handle: Handle, given: Handle, size: i32, data: In<u8>) -> Result {
    let ia = handle.ia()?;
    // It may lie in the request itself.
    let private = ia.private(size, &data, 4)?.to_vec();
    let mut state = ia.lock();
    ia.dispatch(&mut state);
    let reserved = state.crs.get(handle)?.ep.given();
    let ep_handle = given.given().or(reserved).unwrap_or_default();
    let qp = ia.idle_qp(&mut state, ep_handle, reserved == Some(ep_handle))?;
    let cr = state.crs.remove(handle)?;
    let accepted = ia.client.accept(cr.request, qp, &private);
    if accepted.is_err() || reserved != Some(ep_handle) {
        ia.release_ep(&mut state, cr.ep)?;
    }
    accepted?;
    let ep = state.eps.get_mut(ep_handle)?;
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
    let ia = handle.ia()?;
    let mut state = ia.lock();
    ia.dispatch(&mut state);
    match state.eps.get_mut(handle)? {
        ep if ep.param.ep_state == EP_STATE_DISCONNECTED => Ok(()),
        ep if ep.is_live() => {
            freed(ia.client.disconnect(ep.qp()?, flags == CLOSE_ABRUPT_FLAG))?;
            ep.param.ep_state = EP_STATE_DISCONNECT_PENDING;
            Ok(())
        }
        ep => Err(ep.wrong_state()),
    }
}
