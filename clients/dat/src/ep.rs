//! Endpoints: their creation, settings and queue pairs.

use std::collections::VecDeque;

use mix_client::raw::QpOptions;
use mix_proto::MAX_PRIVATE_DATA;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{EpAttr, EpParam};
use crate::address::Address;
use crate::argument::{In, Out};
use crate::attributes;
use crate::error::{Code, Result, freed};
use crate::ia::{Ia, State};
use crate::post::PendingAtomic;

pub struct Ep {
    /// All but the IA and the addresses.
    pub param: EpParam,
    /// It has none while it has no protection zone.
    pub qp: Option<u32>,
    pub remote: Address,
    /// What its last connection event points to.
    pub private: [u8; MAX_PRIVATE_DATA],
    /// Requests whose completions are due.
    pub requests: usize,
    pub receives: usize,
    pub atomics: VecDeque<PendingAtomic>,
}

impl Ep {
    pub fn new(param: EpParam) -> Self {
        let (remote, private, atomics) =
            (Address::default(), [0; MAX_PRIVATE_DATA], VecDeque::new());
        Self { param, qp: None, remote, private, requests: 0, receives: 0, atomics }
    }

    pub fn qp(&self) -> Result<u32> {
        self.qp.ok_or(Code::state(INVALID_STATE_EP_PZ))
    }

    /// Whether it has a connection, or the start or the end of one.
    pub fn is_live(&self) -> bool {
        matches!(
            self.param.ep_state,
            EP_STATE_ACTIVE_CONNECTION_PENDING
                | EP_STATE_COMPLETION_PENDING
                | EP_STATE_CONNECTED
                | EP_STATE_DISCONNECT_PENDING
        )
    }

    /// The error for a call that its state does not allow.
    pub fn wrong_state(&self) -> Code {
        Code::state(match self.param.ep_state {
            EP_STATE_UNCONNECTED => INVALID_STATE_EP_UNCONNECTED,
            EP_STATE_RESERVED => INVALID_STATE_EP_RESERVED,
            EP_STATE_PASSIVE_CONNECTION_PENDING => INVALID_STATE_EP_PASSCONNPENDING,
            EP_STATE_ACTIVE_CONNECTION_PENDING => INVALID_STATE_EP_ACTCONNPENDING,
            EP_STATE_TENTATIVE_CONNECTION_PENDING => INVALID_STATE_EP_TENTCONNPENDING,
            EP_STATE_COMPLETION_PENDING => INVALID_STATE_EP_COMPLPENDING,
            EP_STATE_CONNECTED => INVALID_STATE_EP_CONNECTED,
            EP_STATE_DISCONNECT_PENDING => INVALID_STATE_EP_DISCPENDING,
            _ => INVALID_STATE_EP_DISCONNECTED,
        })
    }
}

fn evds(param: &EpParam) -> [Handle; 3] {
    [param.recv_evd_handle, param.request_evd_handle, param.connect_evd_handle]
}

/// The peer's answer can arrive before the completion of what it answers, which is rare with an
/// adapter. The extra room keeps a program that counts by answers from finding the queue full.
fn depth(asked: i32, most: u32) -> u32 {
    (asked as u32).saturating_mul(2).saturating_add(16).min(most)
}

impl Ia {
    /// `position` is that of the attributes among the call's arguments.
    fn check_ep(&self, state: &State, param: &EpParam, position: u32) -> Result {
        let roles = [
            (EVD_DTO_FLAG, INVALID_HANDLE_EVD_RECV),
            (EVD_DTO_FLAG, INVALID_HANDLE_EVD_REQUEST),
            (EVD_CONNECTION_FLAG, INVALID_HANDLE_EVD_CONN),
        ];
        for (evd, (flag, subtype)) in evds(param).into_iter().zip(roles) {
            evd.given().map(|evd| state.check_evd(evd, flag, subtype)).transpose()?;
        }
        param.pz_handle.given().map(|pz| state.pzs.get(pz)).transpose()?;
        let srq = param.srq_handle.given().map(|srq| state.srqs.get(srq)).transpose()?;
        if srq.is_some_and(|srq| srq.pz != param.pz_handle) {
            return Err(Code::new(MODEL_NOT_SUPPORTED, 0));
        }
        let (attr, daemon) = (&param.ep_attr, self.client.info());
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

    /// Gives an endpoint the queue pair that its settings ask for.
    pub fn open_qp(&self, state: &mut State, handle: Handle) -> Result {
        let (param, daemon) = (state.eps.get(handle)?.param, self.client.info());
        let Some(pz) = param.pz_handle.given() else { return Ok(()) };
        let options = QpOptions {
            send_depth: depth(param.ep_attr.max_request_dtos, daemon.max_send_depth),
            receive_depth: depth(param.ep_attr.max_recv_dtos, daemon.max_receive_depth),
            srq: state.srqs.get(param.srq_handle).ok().map(|srq| srq.id),
            send_queue: self.queue,
            receive_queue: self.queue,
            event_queue: self.queue,
        };
        let qp = self.client.create_qp(state.pzs.get(pz)?.domain, &options)?;
        state.by_qp.insert(qp, handle);
        state.eps.get_mut(handle)?.qp = Some(qp);
        Ok(())
    }

    /// Destroys an endpoint's queue pair, and delivers what that flushes.
    pub fn close_qp(&self, state: &mut State, handle: Handle) -> Result {
        let Some(qp) = state.eps.get(handle)?.qp else { return Ok(()) };
        freed(self.client.destroy_qp(qp))?;
        state.eps.get_mut(handle)?.qp = None;
        self.dispatch(state);
        state.by_qp.remove(&qp);
        self.forget_receives(state, handle)?;
        Ok(())
    }

    /// Makes a disconnected endpoint as good as new.
    pub fn reset(&self, state: &mut State, handle: Handle) -> Result {
        match state.eps.get(handle)? {
            ep if ep.param.ep_state == EP_STATE_UNCONNECTED => Ok(()),
            ep if ep.param.ep_state == EP_STATE_DISCONNECTED => {
                // The old queue pair would flush receives posted for the next connection.
                self.close_qp(state, handle)?;
                self.open_qp(state, handle)?;
                state.eps.get_mut(handle)?.param.ep_state = EP_STATE_UNCONNECTED;
                Ok(())
            }
            ep => Err(ep.wrong_state()),
        }
    }

    pub fn free_ep(&self, state: &mut State, handle: Handle) -> Result {
        self.close_qp(state, handle)?;
        let ep = state.eps.remove(handle)?;
        state.use_evds(&evds(&ep.param), -1);
        Ok(())
    }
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
    ia.check_ep(&state, &param, 6 + u32::from(srq.given().is_some()))?;
    let handle = state.eps.insert(Ep::new(param))?;
    state.use_evds(&evds(&param), 1);
    ia.open_qp(&mut state, handle).or_else(|code| ia.free_ep(&mut state, handle).and(Err(code)))?;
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
    let ia = handle.ia()?;
    let mut state = ia.lock();
    ia.dispatch(&mut state);
    Ok(look(&ia, state.eps.get(handle)?))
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
    let ia = handle.ia()?;
    let mut state = ia.lock();
    ia.dispatch(&mut state);
    let ep = state.eps.get(handle)?;
    let (old, new) = (ep.param, merged(ep.param, &wanted.get(3)?, mask)?);
    if ep.is_live() || old.ep_state == EP_STATE_DISCONNECTED {
        return Err(ep.wrong_state());
    }
    ia.check_ep(&state, &new, 3)?;
    let keeps_receives = new.pz_handle == old.pz_handle
        && new.recv_evd_handle.given().is_some()
        && new.ep_attr.max_recv_dtos >= old.ep_attr.max_recv_dtos.min(ep.receives as i32);
    if ep.receives > 0 && !keeps_receives {
        return Err(Code::state(INVALID_STATE_EP_EVD_RECV));
    }
    state.use_evds(&evds(&old), -1);
    state.use_evds(&evds(&new), 1);
    state.eps.get_mut(handle)?.param = new;
    ia.rebuild(&mut state, handle, None)
}

pub fn reset(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    ia.dispatch(&mut state);
    ia.reset(&mut state, handle)
}

pub fn free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let ep = state.eps.get(handle)?;
    match ep.param.ep_state {
        // A service point or a request refers to it.
        EP_STATE_RESERVED
        | EP_STATE_PASSIVE_CONNECTION_PENDING
        | EP_STATE_TENTATIVE_CONNECTION_PENDING => Err(ep.wrong_state()),
        _ => ia.free_ep(&mut state, handle),
    }
}
