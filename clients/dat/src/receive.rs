//! Receives, on an endpoint or an SRQ.
//!
//! DAT lets a program change an idle queue, or free a region that its receives name. The daemon
//! does neither, so each receive is remembered, and can be posted again on a new queue.

use mix_client::raw::{Completion, Receive, ReceiveQueue};
use mix_client::{Access, Opcode, Status};
use mix_proto::model::Segments;

use crate::abi::Handle;
use crate::abi::constants::INVALID_STATE_EP_EVD_RECV;
use crate::abi::structs::LmrTriplet;
use crate::argument::In;
use crate::error::{Code, Result, freed};
use crate::ia::{Ia, State};
use crate::post::dto_event;

pub struct Posted {
    /// An endpoint or an SRQ.
    owner: Handle,
    /// Its place in the order of posting.
    number: u64,
    cookie: u64,
    segments: Segments,
}

impl Posted {
    fn names(&self, region: u32) -> bool {
        self.segments.iter().any(|segment| segment.region == region)
    }
}

impl State {
    /// The queue of an endpoint or an SRQ, and the count of its receives.
    fn receive_queue(&mut self, owner: Handle) -> Result<(Option<ReceiveQueue>, &mut usize)> {
        match self.srqs.get_mut(owner) {
            Ok(srq) => Ok((Some(ReceiveQueue::Shared(srq.id)), &mut srq.receives)),
            Err(_) => {
                self.eps.get_mut(owner).map(|ep| (ep.qp.map(ReceiveQueue::Qp), &mut ep.receives))
            }
        }
    }
}

impl Ia {
    fn post_receive(
        &self,
        state: &mut State,
        owner: Handle,
        cookie: u64,
        segments: Segments,
    ) -> Result {
        let queue = state.receive_queue(owner)?.0.ok_or(Code::state(0))?;
        state.receives_ever += 1;
        let posted =
            Posted { owner, number: state.receives_ever, cookie, segments: segments.clone() };
        let id = state.receives.insert(posted);
        let receive = Receive { queue, id: id as u64, segments: &segments };
        let posted = self.with_room(state, || self.client.post_receive(&receive));
        posted.inspect_err(|_| drop(state.receives.remove(id)))?;
        *state.receive_queue(owner)?.1 += 1;
        Ok(())
    }

    pub fn received(&self, state: &mut State, ep: Handle, completion: &Completion) -> Result {
        let Some(posted) = state.receives.try_remove(completion.id as usize) else { return Ok(()) };
        *state.receive_queue(posted.owner)?.1 -= 1;
        let evd = state.eps.get(ep)?.param.recv_evd_handle;
        self.deliver(state, evd, dto_event(ep, &Completion { id: posted.cookie, ..*completion }));
        Ok(())
    }

    /// Takes out the records of `owner`, oldest first. Its queue must be destroyed and dispatched
    /// before any other receive is posted, since their ids are free again.
    pub fn forget_receives(&self, state: &mut State, owner: Handle) -> Result<Vec<Posted>> {
        if std::mem::take(state.receive_queue(owner)?.1) == 0 {
            return Ok(Vec::new());
        }
        let owned = state.receives.iter().filter(|(_, posted)| posted.owner == owner);
        let ids: Vec<usize> = owned.map(|(id, _)| id).collect();
        let mut taken: Vec<Posted> = ids.into_iter().map(|id| state.receives.remove(id)).collect();
        taken.sort_by_key(|posted| posted.number);
        Ok(taken)
    }

    /// Replaces the queue of an idle endpoint or SRQ, and posts its receives again. Those that name
    /// the region `without` are flushed instead.
    pub fn rebuild(&self, state: &mut State, owner: Handle, without: Option<u32>) -> Result {
        let receives = self.forget_receives(state, owner)?;
        let eps = state.eps_on(owner);
        eps.iter().try_for_each(|ep| self.close_qp(state, *ep))?;
        if let Ok(srq) = state.srqs.get(owner) {
            freed(self.client.destroy_srq(srq.id))?;
            self.dispatch(state);
            let srq = state.srqs.get_mut(owner)?;
            srq.id = self.client.create_srq(state.pzs.get(srq.pz)?.domain, srq.room, self.queue)?;
        }
        eps.iter().try_for_each(|ep| self.open_qp(state, *ep))?;
        for posted in receives {
            if !without.is_some_and(|region| posted.names(region)) {
                self.post_receive(state, owner, posted.cookie, posted.segments)?;
            } else if let Ok(evd) = state.eps.get(owner).map(|ep| ep.param.recv_evd_handle) {
                let (opcode, status) = (Opcode::Receive, Status::FLUSHED);
                let flush = Completion {
                    id: posted.cookie,
                    value: 0,
                    qp: 0,
                    len: 0,
                    opcode,
                    status,
                    flags: Default::default(),
                };
                self.deliver(state, evd, dto_event(owner, &flush));
            }
        }
        Ok(())
    }

    /// Takes the receives that name `region` off every idle queue. Says whether there were any.
    pub fn withdraw_receives(&self, state: &mut State, region: u32) -> Result<bool> {
        self.dispatch(state);
        let naming = state.receives.iter().filter(|(_, posted)| posted.names(region));
        let mut owners: Vec<Handle> = naming.map(|(_, posted)| posted.owner).collect();
        owners.sort_unstable();
        owners.dedup();
        owners.retain(|owner| state.is_idle(*owner));
        owners.iter().try_for_each(|owner| self.rebuild(state, *owner, Some(region)))?;
        Ok(!owners.is_empty())
    }
}

impl State {
    /// The endpoints that use an SRQ, or an endpoint itself.
    fn eps_on(&self, owner: Handle) -> Vec<Handle> {
        match self.srqs.get(owner) {
            Ok(_) => self.eps.handles(|ep| ep.param.srq_handle == owner),
            Err(_) => vec![owner],
        }
    }

    /// Whether no connection takes receives from this endpoint or SRQ.
    pub fn is_idle(&self, owner: Handle) -> bool {
        self.eps_on(owner).into_iter().all(|ep| self.eps.get(ep).is_ok_and(|ep| !ep.is_live()))
    }
}

pub fn post_to_ep(handle: Handle, count: i32, local: In<LmrTriplet>, cookie: u64) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let ep = state.eps.get(handle)?;
    let evd = ep.param.recv_evd_handle.given().filter(|_| ep.param.srq_handle == Handle::NULL);
    state.has_room(evd.ok_or(Code::state(INVALID_STATE_EP_EVD_RECV))?)?;
    let segments =
        state.segments(ep.param.pz_handle, local.slice(count, 3)?, Access::LOCAL_WRITE)?;
    ia.post_receive(&mut state, handle, cookie, segments)
}

pub fn post_to_srq(handle: Handle, count: i32, local: In<LmrTriplet>, cookie: u64) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let pz = state.srqs.get(handle)?.pz;
    let segments = state.segments(pz, local.slice(count, 3)?, Access::LOCAL_WRITE)?;
    ia.post_receive(&mut state, handle, cookie, segments)
}
