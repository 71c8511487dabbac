//! Endpoints, with the states of their connections, and the SRQs that they may share.

use mix_client::raw::{self, ReceiveQueue};
use mix_proto::MAX_PRIVATE_DATA;
use mix_proto::model::ErrorCode;

use super::events::{Events, event};
use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{ConnectionData, EpParam, EventData, Pointer};
use crate::address::Address;
use crate::error::{Code, Result, explain};
use crate::handle::{Header, Pool};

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
}

impl Ep {
    pub fn new(param: EpParam) -> Self {
        let (remote, private) = (Address::default(), [0; MAX_PRIVATE_DATA]);
        Self { param, qp: None, remote, private, requests: 0, receives: 0 }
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

    /// Follows an event of its connection, and tells the consumer.
    pub fn observe(&mut self, handle: Handle, event: &raw::Event, events: &mut Events) {
        let asked_to_end = self.param.ep_state == EP_STATE_DISCONNECT_PENDING;
        let passive = self.param.ep_state == EP_STATE_COMPLETION_PENDING;
        match event {
            raw::Event::Established { peer, .. } => {
                if !asked_to_end {
                    self.param.ep_state = EP_STATE_CONNECTED;
                }
                // The passive side has seen the peer's data in the request.
                let private = if passive { &[] } else { &peer.private[..] };
                self.announce(handle, CONNECTION_EVENT_ESTABLISHED, private, events);
            }
            raw::Event::Failed { error, .. } => {
                explain(error);
                self.param.ep_state = EP_STATE_DISCONNECTED;
                let number = match (asked_to_end, passive) {
                    (true, _) => CONNECTION_EVENT_DISCONNECTED,
                    (_, true) => CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
                    _ => error.outcome as u32,
                };
                self.announce(handle, number, &error.private, events);
            }
            raw::Event::Disconnected { error, .. } => {
                // To DAT, an abrupt disconnect is an ordinary one.
                let error = error.as_ref().inspect(|error| explain(error));
                let broken = !asked_to_end && error.is_some_and(|it| it.code != ErrorCode::Aborted);
                (self.param.ep_state, self.requests) = (EP_STATE_DISCONNECTED, 0);
                let number =
                    if broken { CONNECTION_EVENT_BROKEN } else { CONNECTION_EVENT_DISCONNECTED };
                self.announce(handle, number, &[], events);
                if self.param.srq_handle.given().is_some() {
                    // This is how programs learn that it will take nothing more from the SRQ.
                    events.raise(ASYNC_ERROR_EP_BROKEN, Some(handle), EP_OTHER_ERROR);
                }
            }
            _ => {}
        }
    }

    fn announce(&mut self, ep_handle: Handle, number: u32, private: &[u8], events: &mut Events) {
        self.private[..private.len()].copy_from_slice(private);
        let connection = ConnectionData {
            ep_handle,
            private_data_size: private.len() as i32,
            private_data: if private.is_empty() { 0 } else { self.private.as_mut_ptr() as Pointer },
        };
        events.deliver(self.param.connect_evd_handle, event(number, EventData { connection }));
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

pub fn evds(param: &EpParam) -> [Handle; 3] {
    [param.recv_evd_handle, param.request_evd_handle, param.connect_evd_handle]
}

pub struct Srq {
    pub id: u32,
    pub pz: Handle,
    /// The depth of the daemon's queue.
    pub room: u32,
    /// The depth that the consumer asked for.
    pub depth: i32,
    pub receives: usize,
}

pub struct Endpoints {
    pub eps: Pool<Ep>,
    pub srqs: Pool<Srq>,
}

impl Endpoints {
    pub fn new(pattern: &Header) -> Self {
        Self {
            eps: Pool::new(pattern, HANDLE_TYPE_EP, INVALID_HANDLE_EP),
            srqs: Pool::new(pattern, HANDLE_TYPE_SRQ, INVALID_HANDLE_SRQ),
        }
    }

    /// The queue of an endpoint or an SRQ, and the count of its receives.
    pub fn receive_queue(&mut self, owner: Handle) -> Result<(Option<ReceiveQueue>, &mut usize)> {
        match self.srqs.get_mut(owner) {
            Ok(srq) => Ok((Some(ReceiveQueue::Shared(srq.id)), &mut srq.receives)),
            Err(_) => {
                self.eps.get_mut(owner).map(|ep| (ep.qp.map(ReceiveQueue::Qp), &mut ep.receives))
            }
        }
    }

    /// The endpoints that use an SRQ, or an endpoint itself.
    pub fn eps_on(&self, owner: Handle) -> Vec<Handle> {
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
