//! Who listens on which service.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::Service;
use crate::dialect::scm;
use crate::{
    Action, Dialect, ListenError, Notice, Owner, PortId, Purpose, StreamAction, StreamId, Tenant,
};

/// Where a bare id that names no service gets one: Linux's ephemeral ports, as in rdma_cm.
const PICKED: std::ops::RangeInclusive<u16> = 32768..=60999;

/// Service numbers that have nothing to do with those of another space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Space {
    pub port: PortId,
    pub dialect: Dialect,
    pub purpose: Purpose,
    pub tenant: Tenant,
}

type Place = (Space, u16);

/// Why a dialect cannot serve this purpose or tenant, if it cannot.
pub(super) fn misfit(dialect: Dialect, purpose: Purpose, tenant: Tenant) -> Option<&'static str> {
    if dialect != Dialect::Mcm && purpose != Purpose::Service {
        Some("only MCM connects bare ids and numbered queue pairs")
    } else if dialect == Dialect::Scm && !tenant.is_default() {
        Some("SCM cannot keep tenants apart, so only the default tenant may use it")
    } else {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Listener {
    pub owner: Owner,
    pub space: Space,
    pub service: u16,
    pub backlog: usize,
    pub socket: Option<StreamId>,
}

#[derive(Debug, Default)]
pub(super) struct Listeners {
    by_owner: HashMap<Owner, Listener>,
    by_place: HashMap<Place, Owner>,
    by_socket: HashMap<StreamId, Owner>,
}

impl Listeners {
    pub fn of(&self, owner: Owner) -> Option<Listener> {
        self.by_owner.get(&owner).copied()
    }

    pub fn at(&self, place: Place) -> Option<Listener> {
        self.of(*self.by_place.get(&place)?)
    }

    pub fn on(&self, socket: StreamId) -> Option<Listener> {
        self.of(*self.by_socket.get(&socket)?)
    }

    fn insert(&mut self, listener: Listener) {
        let Listener { owner, space, service, socket, .. } = listener;
        self.by_owner.insert(owner, listener);
        self.by_place.insert((space, service), owner);
        self.by_socket.extend(socket.map(|socket| (socket, owner)));
    }

    fn remove(&mut self, owner: Owner) -> Option<Listener> {
        let listener = self.by_owner.remove(&owner)?;
        self.by_place.remove(&(listener.space, listener.service));
        if let Some(socket) = listener.socket {
            self.by_socket.remove(&socket);
        }
        Some(listener)
    }
}

impl Service {
    pub(super) fn listen(&mut self, mut listener: Listener) {
        if listener.service == 0 && listener.space.purpose == Purpose::Id {
            let first = self.rng.u16(PICKED);
            let mut services = (first..=*PICKED.end()).chain(*PICKED.start()..first);
            let free =
                services.find(|service| self.listeners.at((listener.space, *service)).is_none());
            listener.service = free.unwrap_or(first);
        }
        let notice = match self.check(&listener) {
            Err(error) => Some(Err(error)),
            Ok(None) => Some(Ok(())),
            Ok(Some(at)) => {
                let socket = StreamId(self.next_id());
                listener.socket = Some(socket);
                self.actions
                    .push_back(Action::Stream(StreamAction::Listen { listener: socket, at }));
                None
            }
        };
        if !matches!(notice, Some(Err(_))) {
            self.listeners.insert(listener);
        }
        if let Some(result) = notice {
            self.tell(Some(listener.owner), Notice::Listening(result.map(|()| listener.service)));
        }
    }

    /// Whether the service is to be had, and where its socket goes if it needs one.
    fn check(&self, listener: &Listener) -> Result<Option<SocketAddr>, ListenError> {
        let Listener { space, service, .. } = *listener;
        let Space { port, dialect, purpose, tenant } = space;
        let ip = self.settings.listen.ip();
        if service == 0 {
            return Err(ListenError::Reserved);
        }
        if self.listeners.at((space, service)).is_some() {
            return Err(ListenError::InUse(service));
        }
        let refusal = match scm::tcp_port(service) {
            _ if self.port(port).is_none() => "the local port is gone".to_owned(),
            _ if purpose.number().is_some() => "a queue pair's number has no listener".to_owned(),
            _ if let Some(why) = misfit(dialect, purpose, tenant) => why.to_owned(),
            _ if dialect != Dialect::Scm => return Ok(None),
            None => format!("SCM service {service} would be TCP port 0"),
            Some(tcp_port) if self.settings.allow_scm || ip.to_canonical().is_loopback() => {
                return Ok(Some(SocketAddr::new(ip, tcp_port)));
            }
            Some(_) => format!(
                "SCM has no authentication, so the daemon listens for it on {ip} only with \
                 `allow_scm 1` in its configuration"
            ),
        };
        Err(ListenError::Other(refusal))
    }

    /// An SCM listener's socket is bound, or could not be.
    pub(super) fn bound(&mut self, listener: Listener, result: Result<(), ListenError>) {
        let result = result.map_err(|error| {
            self.listeners.remove(listener.owner);
            match error {
                ListenError::InUse(_) => ListenError::InUse(listener.service),
                other => other,
            }
        });
        self.tell(Some(listener.owner), Notice::Listening(result.map(|()| listener.service)));
    }

    pub(super) fn stop_listening(&mut self, owner: Owner) {
        if let Some(Listener { socket: Some(stream), .. }) = self.listeners.remove(owner) {
            self.actions.push_back(Action::Stream(StreamAction::Close { stream }));
        }
    }

    /// Whether one more request may await this listener's answer.
    pub(super) fn has_room(&self, listener: &Listener) -> bool {
        let pending = self.table.backlog.get(&listener.owner).copied().unwrap_or(0);
        pending < listener.backlog
    }

    /// Why the daemon as a whole takes no more requests, if it does not.
    pub(super) fn saturation(&self) -> Option<&'static str> {
        let full = self.table.half_open >= self.settings.max_half_open;
        full.then_some("too many handshakes are in progress (see `max_half_open`)")
    }
}
