//! A client's listeners, and the requests that have reached them and await its answer.

use std::collections::HashMap;

use mcm_proto::{
    Command, Dialect, DisconnectReason, ListenError, Owner, Peer, PortId, Purpose, Refusal,
    RequestId, restore_request, save_request,
};
use mix_proto::model::{Error, ErrorCode, Event, Reply};
use saved_state as saved;

use super::peers::{check_private, peer_info};
use crate::budget::{Receipt, Resource};
use crate::context::Context;
use crate::env::{Env, Owned, Platform};
use crate::handover::damaged;
use crate::link::Link;
use crate::table::{Table, unknown_handle};

/// Requests that one client may leave unanswered, over all its listeners, past and present.
const UNANSWERED: u32 = 1 << 16;

/// What to listen for.
#[derive(Clone, Copy)]
pub struct Listen {
    pub port: PortId,
    pub dialect: Dialect,
    pub purpose: Purpose,
    pub service: u16,
    pub backlog: u32,
}

struct Listener {
    owner: Owner,
    what: Listen,
    /// Its client has asked to stop, and is shown no more requests.
    stopping: bool,
    /// SCM's listening socket.
    _descriptor: Receipt,
}

#[derive(Default)]
pub struct Listeners {
    listeners: Table<Listener>,
    requests: Table<(RequestId, Peer)>,
    request_handles: HashMap<RequestId, u32>,
}

impl Listeners {
    /// Asks the connection service, whose answer goes to [`Self::listening`].
    pub fn listen<P: Platform>(&mut self, cx: &mut Context<P>, what: Listen) -> Result<u32, Error> {
        let identity = &cx.client.identity;
        self.listeners.check_room(identity.limits.qps_per_client, "listeners")?;
        let _descriptor =
            identity.budget.take(Resource::Descriptors, (what.dialect == Dialect::Scm).into())?;
        let (Listen { port, dialect, purpose, service, backlog }, principal) =
            (what, identity.principal.clone());
        Ok(self.listeners.insert(|handle| {
            let owner = cx.env.new_owner(Owned::Listener(cx.object(handle)));
            cx.env.command(Command::Listen {
                owner,
                port,
                dialect,
                service,
                backlog,
                purpose,
                principal,
            });
            Listener { owner, what, stopping: false, _descriptor }
        }))
    }

    /// The reply to the request that made `handle`.
    pub fn listening<P: Platform>(
        &mut self,
        env: &mut Env<P>,
        handle: u32,
        result: Result<u16, ListenError>,
    ) -> Result<Reply, Error> {
        let listener =
            self.listeners.get_mut(handle).ok_or_else(|| unknown_handle("listener", handle))?;
        let error = match result {
            Ok(service) if listener.what.purpose == Purpose::Id => {
                listener.what.service = service;
                return Ok(Reply::Numbered { handle, number: service.into() });
            }
            Ok(_) => return Ok(Reply::Handle(handle)),
            Err(error) => error,
        };
        self.remove(env, handle);
        let code = match error {
            ListenError::InUse(_) => ErrorCode::InUse,
            ListenError::Reserved => ErrorCode::Invalid,
            ListenError::Other(_) => ErrorCode::Denied,
        };
        Err(Error::new(code, error.to_string()))
    }

    /// Asks the connection service to free a listener's service. Until it has, a listener on
    /// another worker would find that in use.
    pub fn unlisten<P: Platform>(&mut self, env: &mut Env<P>, handle: u32) -> Result<(), Error> {
        let listener =
            self.listeners.get_mut(handle).ok_or_else(|| unknown_handle("listener", handle))?;
        listener.stopping = true;
        env.command(Command::Unlisten { owner: listener.owner });
        Ok(())
    }

    /// Forgets a listener that the connection service does not have.
    pub fn remove<P: Platform>(&mut self, env: &mut Env<P>, handle: u32) {
        if let Some(listener) = self.listeners.remove(handle) {
            env.forget(listener.owner);
        }
    }

    /// Shows the client a request that has reached `listener`, unless it has too many already.
    pub fn requested<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        listener: u32,
        id: RequestId,
        peer: Peer,
    ) {
        let channel = &mut cx.client.channel;
        let listening = self.listeners.get(listener).filter(|listener| !listener.stopping);
        let port = listening.map(|listener| listener.what.port);
        if port.is_none()
            || self.requests.len() >= UNANSWERED
            || !self.requests.has_room()
            || channel.is_congested()
        {
            return cx.env.command(Command::Reject { request: id, refusal: Refusal::Provider });
        }
        let info = peer_info(&peer, port.and_then(|port| cx.env.port(port)), cx.client.plain);
        let request = self.requests.insert(|_| (id, peer));
        self.request_handles.insert(id, request);
        channel.link.event(Event::Request { listener, request, peer: *info });
    }

    pub fn withdrawn(&mut self, request: RequestId) {
        if let Some(handle) = self.request_handles.remove(&request) {
            self.requests.remove(handle);
        }
    }

    /// Takes a request, which the caller must then accept or reject.
    pub fn take_request(&mut self, handle: u32) -> Result<(RequestId, Peer), Error> {
        let text = "the connection request has been answered already, or the peer gave up";
        let (id, peer) =
            self.requests.remove(handle).ok_or(Error::new(ErrorCode::Invalid, text))?;
        self.request_handles.remove(&id);
        Ok((id, peer))
    }

    pub fn reject<P: Platform>(
        &mut self,
        env: &mut Env<P>,
        handle: u32,
        refusal: Refusal,
    ) -> Result<(), Error> {
        if let (Refusal::User(data), Some((_, peer))) = (&refusal, self.requests.get(handle)) {
            check_private(peer.dialect, peer.offer.purpose, data)?;
        }
        let (request, _) = self.take_request(handle)?;
        env.command(Command::Reject { request, refusal });
        Ok(())
    }

    /// Stops listening, and refuses what has not been answered.
    pub fn close<P: Platform>(&mut self, env: &mut Env<P>) {
        for listener in self.listeners.take_all() {
            env.release(listener.owner, DisconnectReason::Orderly);
        }
        self.request_handles.clear();
        for (request, _) in self.requests.take_all() {
            env.command(Command::Reject { request, refusal: Refusal::Provider });
        }
    }

    /// The peers whose requests await an answer, and cannot be saved.
    pub fn stock_requesters(&self) -> impl Iterator<Item = &str> {
        let peers = self.requests.values().map(|(_, peer)| peer);
        peers.filter(|peer| peer.dialect != Dialect::Mcm).map(|peer| &*peer.name)
    }

    /// Refuses those.
    pub fn reject_stock_requesters<P: Platform>(&mut self, env: &mut Env<P>) {
        for handle in self.requests.handles() {
            if self.requests.get(handle).is_some_and(|(_, peer)| peer.dialect != Dialect::Mcm)
                && let Ok((request, _)) = self.take_request(handle)
            {
                env.command(Command::Reject { request, refusal: Refusal::Provider });
            }
        }
    }

    pub fn save(&self) -> saved::Listeners {
        let save = |&Listener {
                        owner,
                        what: Listen { port, dialect, purpose, service, backlog },
                        ..
                    }: &Listener| {
            let (dialect, purpose) = (dialect.into(), purpose.into());
            saved::Listener { owner: owner.id, port: port.0, dialect, purpose, service, backlog }
        };
        let requests = self.requests.save(|(request, peer)| save_request(*request, peer));
        saved::Listeners { listeners: self.listeners.save(save), requests }
    }

    pub fn restore<P: Platform>(
        cx: &mut Context<P>,
        saved: saved::Listeners,
    ) -> Result<Self, Error> {
        let listeners = Table::restore(saved.listeners, |handle, saved| {
            let saved::Listener { owner, port, dialect, purpose, service, backlog } = saved;
            let (port, dialect, purpose) = (PortId(port), dialect.into(), purpose.into());
            let _descriptor = cx
                .client
                .identity
                .budget
                .take(Resource::Descriptors, (dialect == Dialect::Scm).into())?;
            let owner = cx.env.restore_owner(owner, Owned::Listener(cx.object(handle)));
            Ok(Listener {
                owner,
                what: Listen { port, dialect, purpose, service, backlog },
                stopping: false,
                _descriptor,
            })
        })?;
        let mut request_handles = HashMap::new();
        let requests = Table::restore(saved.requests, |handle, saved| {
            let (request, peer) = restore_request(saved).ok_or_else(damaged)?;
            request_handles.insert(request, handle);
            Ok((request, peer))
        })?;
        Ok(Self { listeners, requests, request_handles })
    }

    pub fn services(&self) -> Vec<u16> {
        self.listeners.values().map(|listener| listener.what.service).collect()
    }
}
