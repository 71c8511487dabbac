//! What an IA's lock guards, and the steps that involve several of its parts: sorting the library's
//! one queue into EVDs, and replacing a queue pair.

mod dto;
pub mod endpoints;
pub mod events;
pub mod memory;
mod receives;
pub mod service_points;
mod waiters;

use std::time::Duration;

use mix_client::raw::{Client, Completion, Entry, Event, Item, Object, QpOptions, Receive};
use mix_client::{ErrorKind, Opcode, Status};
use mix_proto::model::Segments;

use self::dto::dto_event;
use self::endpoints::{Endpoints, evds};
use self::events::Events;
use self::memory::Memory;
use self::receives::{Posted, Receives};
use self::service_points::{ServicePoint, ServicePoints};
use self::waiters::Waiters;
use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::Pointer;
use crate::error::{Code, Result, freed, report};
use crate::handle::Header;

/// The peer's answer can arrive before the completion of what it answers, which is rare with an
/// adapter. The extra room keeps a program that counts by answers from finding the queue full.
fn depth(asked: i32, most: u32) -> u32 {
    (asked as u32).saturating_mul(2).saturating_add(16).min(most)
}

pub struct State {
    client: Client,
    /// The library's queue that everything reports to. A queue pair's context is its endpoint.
    queue: u32,
    pub events: Events,
    pub memory: Memory,
    pub endpoints: Endpoints,
    pub service_points: ServicePoints,
    receives: Receives,
    /// Kept for its capacity.
    entries: Vec<Entry>,
    /// No more events will come: the daemon is gone, or the IA is closed.
    pub over: bool,
}

impl State {
    pub fn new(ia: &Header, client: &Client, queue: u32, local_address: Pointer) -> Self {
        Self {
            client: client.clone(),
            queue,
            events: Events::new(ia.handle(), ia, Waiters::new(client.clone())),
            memory: Memory::new(ia, client.clone()),
            endpoints: Endpoints::new(ia),
            service_points: ServicePoints::new(ia, client.clone(), local_address),
            receives: Receives::default(),
            entries: Vec::new(),
            over: false,
        }
    }

    /// Whether the consumer has anything left to free. The rest hangs on these.
    pub fn is_in_use(&self) -> bool {
        self.memory.pzs.count() + self.endpoints.eps.count() > 0 || self.events.is_in_use()
    }

    /// Frees whatever would let the daemon reach the program's memory or its services. The rest
    /// goes with the link.
    pub fn close(&mut self) {
        self.over = true;
        self.events.waiters.wake_all();
        let client = &self.client;
        self.service_points.listeners().for_each(|listener| _ = client.unlisten(listener));
        self.endpoints
            .eps
            .iter()
            .filter_map(|(_, ep)| ep.qp)
            .for_each(|qp| _ = client.destroy_qp(qp));
        self.endpoints.srqs.iter().for_each(|(_, srq)| _ = client.destroy_srq(srq.id));
        self.memory.lmrs.iter().for_each(|(_, lmr)| _ = client.revoke(lmr.lmr_context));
    }

    /// Turns all that has arrived into DAT events.
    pub fn dispatch(&mut self) {
        const NOW: Option<Duration> = Some(Duration::ZERO);
        if self.over {
            return;
        }
        let mut entries = std::mem::take(&mut self.entries);
        // A look comes first, since an empty poll may yield, and we hold the IA's lock.
        let taken = self.client.wait_any(&[self.queue], 1, NOW).and_then(|queue| {
            self.client.take_each(queue, usize::MAX, NOW, |entry| entries.push(entry))
        });
        for Entry { item, context, .. } in entries.drain(..) {
            // It fails only for an object that the consumer has freed meanwhile.
            let _ = match item {
                Item::Completion(done) => self.completed(Handle(context as usize), &done),
                Item::Event(event) => self.happened(Handle(context as usize), &event),
                Item::User(_) => Ok(()),
            };
        }
        self.entries = entries;
        if let Some(error) = taken.err().filter(|error| error.kind() != ErrorKind::TimedOut) {
            report(error);
            self.events.raise(ASYNC_ERROR_IA_CATASTROPHIC, None, IA_CATASTROPHIC_ERROR);
            self.over = true;
            self.events.waiters.wake_all();
        }
    }

    fn completed(&mut self, handle: Handle, done: &Completion) -> Result {
        if let Opcode::Receive | Opcode::ReceiveImm = done.opcode {
            let Some(posted) = self.receives.remove(done.id) else { return Ok(()) };
            *self.endpoints.receive_queue(posted.owner)?.1 -= 1;
            let evd = self.endpoints.eps.get(handle)?.param.recv_evd_handle;
            self.events.deliver(evd, dto_event(handle, &Completion { id: posted.cookie, ..*done }));
        } else {
            let ep = self.endpoints.eps.get_mut(handle)?;
            ep.requests = ep.requests.saturating_sub(1);
            self.events.deliver(ep.param.request_evd_handle, dto_event(handle, done));
        }
        Ok(())
    }

    fn happened(&mut self, handle: Handle, event: &Event) -> Result {
        let (eps, events) = (&mut self.endpoints.eps, &mut self.events);
        match *event {
            Event::Request { listener, request, ref peer } => {
                let announced =
                    self.service_points.announce((listener, request), peer, eps, events);
                announced.inspect_err(|_| drop(self.client.reject(request, false, &[])))?;
            }
            Event::Port { active: false } => {
                events.raise(ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, None, IA_OTHER_ERROR);
            }
            Event::Port { .. } | Event::Draining | Event::Closing(_) => {}
            _ => {
                let ep = eps.get_mut(handle)?;
                // It has none while its queue pair is being destroyed.
                ep.qp()?;
                ep.observe(handle, event, events);
            }
        }
        Ok(())
    }

    /// The library frees a queue's slots as completions are taken, which may be overdue.
    pub fn with_room(&mut self, post: impl Fn(&Client) -> mix_client::Result<()>) -> Result {
        match post(&self.client) {
            Err(error) if error.kind() == ErrorKind::QueueFull => {
                self.dispatch();
                Ok(post(&self.client)?)
            }
            posted => Ok(posted?),
        }
    }

    /// `owner` is an endpoint or an SRQ.
    pub fn post_receive(&mut self, owner: Handle, cookie: u64, segments: Segments) -> Result {
        let queue = self.endpoints.receive_queue(owner)?.0.ok_or(Code::state(0))?;
        let id = self.receives.insert(Posted { owner, cookie, segments: segments.clone() });
        let posted = self
            .with_room(|client| client.post_receive(&Receive { queue, id, segments: &segments }));
        posted.inspect_err(|_| drop(self.receives.remove(id)))?;
        *self.endpoints.receive_queue(owner)?.1 += 1;
        Ok(())
    }

    /// Takes out the records of `owner`, oldest first. Its queue must be destroyed and dispatched
    /// before any other receive is posted, since their ids are free again.
    fn forget_receives(&mut self, owner: Handle) -> Result<Vec<Posted>> {
        let count = std::mem::take(self.endpoints.receive_queue(owner)?.1);
        Ok(if count == 0 { Vec::new() } else { self.receives.remove_all(owner) })
    }

    /// Gives an endpoint the queue pair that its settings ask for.
    pub fn open_qp(&mut self, handle: Handle) -> Result {
        let (param, daemon) = (self.endpoints.eps.get(handle)?.param, self.client.info());
        let Some(pz) = param.pz_handle.given() else { return Ok(()) };
        let options = QpOptions {
            send_depth: depth(param.ep_attr.max_request_dtos, daemon.max_send_depth),
            receive_depth: depth(param.ep_attr.max_recv_dtos, daemon.max_receive_depth),
            srq: self.endpoints.srqs.get(param.srq_handle).ok().map(|srq| srq.id),
            send_queue: self.queue,
            receive_queue: self.queue,
            event_queue: self.queue,
        };
        let qp = self.client.create_qp(self.memory.pzs.get(pz)?.domain, &options)?;
        self.endpoints.eps.get_mut(handle)?.qp = Some(qp);
        Ok(self.client.set_context(Object::Qp(qp), handle.0 as u64)?)
    }

    /// Destroys an endpoint's queue pair, and delivers what that flushes.
    fn close_qp(&mut self, handle: Handle) -> Result {
        let ep = self.endpoints.eps.get_mut(handle)?;
        let Some(qp) = ep.qp else { return Ok(()) };
        freed(self.client.destroy_qp(qp))?;
        ep.qp = None;
        self.dispatch();
        self.forget_receives(handle).map(drop)
    }

    /// Makes a disconnected endpoint as good as new.
    pub fn reset_ep(&mut self, handle: Handle) -> Result {
        match self.endpoints.eps.get(handle)? {
            ep if ep.param.ep_state == EP_STATE_UNCONNECTED => Ok(()),
            ep if ep.param.ep_state == EP_STATE_DISCONNECTED => {
                // The old queue pair would flush receives posted for the next connection.
                self.close_qp(handle)?;
                self.open_qp(handle)?;
                self.endpoints.eps.get_mut(handle)?.param.ep_state = EP_STATE_UNCONNECTED;
                Ok(())
            }
            ep => Err(ep.wrong_state()),
        }
    }

    pub fn free_ep(&mut self, handle: Handle) -> Result {
        self.close_qp(handle)?;
        let ep = self.endpoints.eps.remove(handle)?;
        self.events.use_evds(&evds(&ep.param), -1);
        Ok(())
    }

    /// Lets go of the endpoint, if any, that was held for a request and is not going to take it.
    pub fn release_ep(&mut self, handle: Handle) -> Result {
        match self.endpoints.eps.get_mut(handle) {
            Ok(ep) if ep.param.ep_state == EP_STATE_TENTATIVE_CONNECTION_PENDING => {
                return self.free_ep(handle);
            }
            Ok(ep) => ep.param.ep_state = EP_STATE_UNCONNECTED,
            Err(_) => {}
        }
        Ok(())
    }

    pub fn free_srq(&mut self, handle: Handle) -> Result {
        freed(self.client.destroy_srq(self.endpoints.srqs.get(handle)?.id))?;
        self.dispatch();
        self.forget_receives(handle)?;
        self.endpoints.srqs.remove(handle).map(drop)
    }

    /// For one that has been taken out of its pool.
    pub fn close_service_point(&mut self, point: ServicePoint) -> Result {
        self.events.use_evds(&[point.evd], -1);
        let Some(listener) = point.listener else { return Ok(()) };
        self.release_ep(point.ep)?;
        freed(self.client.unlisten(listener))?;
        // Rejects the requests that were on their way.
        self.dispatch();
        Ok(())
    }

    /// Replaces the queue of an idle endpoint or SRQ, and posts its receives again. Those that name
    /// the region `without` are flushed instead.
    pub fn rebuild(&mut self, owner: Handle, without: Option<u32>) -> Result {
        let receives = self.forget_receives(owner)?;
        let eps = self.endpoints.eps_on(owner);
        eps.iter().try_for_each(|ep| self.close_qp(*ep))?;
        if let Ok(srq) = self.endpoints.srqs.get(owner) {
            freed(self.client.destroy_srq(srq.id))?;
            self.dispatch();
            let srq = self.endpoints.srqs.get_mut(owner)?;
            srq.id = self.client.create_srq(
                self.memory.pzs.get(srq.pz)?.domain,
                srq.room,
                self.queue,
            )?;
        }
        eps.iter().try_for_each(|ep| self.open_qp(*ep))?;
        for posted in receives {
            if !without.is_some_and(|region| posted.names(region)) {
                self.post_receive(owner, posted.cookie, posted.segments)?;
            } else if let Ok(ep) = self.endpoints.eps.get(owner) {
                let (id, opcode, status) = (posted.cookie, Opcode::Receive, Status::FLUSHED);
                let (value, qp, len, flags) = Default::default();
                let flush = Completion { id, value, qp, len, opcode, status, flags };
                self.events.deliver(ep.param.recv_evd_handle, dto_event(owner, &flush));
            }
        }
        Ok(())
    }

    /// Takes the receives that name `region` off every idle queue. Says whether there were any.
    pub fn withdraw_receives(&mut self, region: u32) -> Result<bool> {
        self.dispatch();
        let mut owners = self.receives.owners_naming(region);
        owners.retain(|owner| self.endpoints.is_idle(*owner));
        owners.iter().try_for_each(|owner| self.rebuild(*owner, Some(region)))?;
        Ok(!owners.is_empty())
    }
}
