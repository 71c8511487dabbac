//! Public and reserved service points, and the connection requests that arrive at them.

use mix_client::raw::{Client, Object};
use mix_client::{ListenOptions, PeerInfo};
use mix_proto::MAX_PRIVATE_DATA;

use super::endpoints::Ep;
use super::events::{Events, event};
use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{ArrivalData, EpParam, EventData, Pointer};
use crate::address::Address;
use crate::attributes;
use crate::error::{Result, freed};
use crate::handle::{Header, Pool};

#[derive(Clone, Copy)]
pub struct ServicePoint {
    /// A reserved one has none after its request.
    pub listener: Option<u32>,
    pub service: u64,
    pub evd: Handle,
    pub flags: u32,
    /// Null for a public one.
    pub ep: Handle,
}

pub struct Cr {
    pub request: u32,
    pub service: u64,
    pub remote: Address,
    pub remote_service: u64,
    /// The reserved endpoint, one that we made, or null.
    pub ep: Handle,
    /// The consumer may write to it.
    pub private: [u8; MAX_PRIVATE_DATA],
    pub private_len: usize,
}

pub struct ServicePoints {
    client: Client,
    /// Where the IA's address is, which each request points to.
    local_address: Pointer,
    pub psps: Pool<ServicePoint>,
    pub rsps: Pool<ServicePoint>,
    pub crs: Pool<Cr>,
}

impl ServicePoints {
    pub fn new(pattern: &Header, client: Client, local_address: Pointer) -> Self {
        Self {
            client,
            local_address,
            psps: Pool::new(pattern, HANDLE_TYPE_PSP, INVALID_HANDLE_PSP),
            rsps: Pool::new(pattern, HANDLE_TYPE_RSP, INVALID_HANDLE_RSP),
            crs: Pool::new(pattern, HANDLE_TYPE_CR, INVALID_HANDLE_CR),
        }
    }

    /// Starts listening for `point`, with its requests going to the library's `queue`.
    pub fn listen(
        &mut self,
        point: ServicePoint,
        options: &ListenOptions,
        queue: u32,
    ) -> Result<Handle> {
        // The wire has 16 bits, and programs that use their process id count on the cut.
        let listener = self.client.listen(None, point.service as u16, options, queue)?;
        let pool = if point.ep == Handle::NULL { &mut self.psps } else { &mut self.rsps };
        let handle = pool.insert(ServicePoint { listener: Some(listener), ..point })?;
        self.client.set_context(Object::Listener(listener), handle.0 as u64)?;
        Ok(handle)
    }

    pub fn listeners(&self) -> impl Iterator<Item = u32> {
        self.psps.iter().chain(self.rsps.iter()).filter_map(|(_, point)| point.listener)
    }

    /// Tells the consumer of a request. It fails if its service point has gone or has no room.
    pub fn announce(
        &mut self,
        (listener, request): (u32, u32),
        peer: &PeerInfo,
        eps: &mut Pool<Ep>,
        events: &mut Events,
    ) -> Result {
        let sp_handle = Handle(self.client.context(Object::Listener(listener))? as usize);
        let point = *self.psps.get(sp_handle).or_else(|_| self.rsps.get(sp_handle))?;
        events.has_room(point.evd)?;
        let mut ep = point.ep;
        if ep != Handle::NULL {
            freed(self.client.unlisten(listener))?;
            self.rsps.get_mut(sp_handle)?.listener = None;
            eps.get_mut(ep)?.param.ep_state = EP_STATE_PASSIVE_CONNECTION_PENDING;
        } else if point.flags == PSP_PROVIDER_FLAG {
            ep = eps.insert(Ep::new(EpParam {
                ep_state: EP_STATE_TENTATIVE_CONNECTION_PENDING,
                ep_attr: attributes::of_new_ep(self.client.info()),
                ..EpParam::default()
            }))?;
        }
        let mut private = [0; MAX_PRIVATE_DATA];
        private[..peer.private.len()].copy_from_slice(&peer.private);
        let cr_handle = self.crs.insert(Cr {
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
            local_ia_address_ptr: self.local_address,
            conn_qual: point.service,
            cr_handle,
            truncate_flag: 0,
        };
        events.deliver(point.evd, event(CONNECTION_REQUEST_EVENT, EventData { arrival }));
        Ok(())
    }
}
