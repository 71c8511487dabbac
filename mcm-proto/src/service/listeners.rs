//! Who listens on which service.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use crate::{Dialect, Owner, PortId, Purpose, StreamId, Tenant};

/// Where a bare id that names no service gets one: Linux's ephemeral ports, as in rdma_cm.
const PICKED: RangeInclusive<u16> = 32768..=60999;

/// Service numbers that have nothing to do with those of another space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Space {
    pub port: PortId,
    pub dialect: Dialect,
    pub purpose: Purpose,
    pub tenant: Tenant,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Listener {
    pub owner: Owner,
    pub space: Space,
    pub service: u16,
    pub backlog: usize,
    /// Whether its client speaks plain MIX.
    pub plain: bool,
    pub socket: Option<StreamId>,
}

#[derive(Debug, Default)]
pub(super) struct Listeners {
    by_owner: HashMap<Owner, Listener>,
    by_service: HashMap<(Space, u16), Owner>,
    by_socket: HashMap<StreamId, Owner>,
}

impl Listeners {
    pub fn of(&self, owner: Owner) -> Option<Listener> {
        self.by_owner.get(&owner).copied()
    }

    pub fn all(&self) -> impl Iterator<Item = &Listener> {
        self.by_owner.values()
    }

    pub fn at(&self, space: Space, service: u16) -> Option<Listener> {
        self.of(*self.by_service.get(&(space, service))?)
    }

    pub fn on(&self, socket: StreamId) -> Option<Listener> {
        self.of(*self.by_socket.get(&socket)?)
    }

    /// A service that nobody listens on.
    pub fn pick(&self, space: Space, rng: &mut fastrand::Rng) -> Option<u16> {
        let first = rng.u16(PICKED);
        let mut services = (first..=*PICKED.end()).chain(*PICKED.start()..first);
        services.find(|service| !self.by_service.contains_key(&(space, *service)))
    }

    pub fn insert(&mut self, listener: Listener) {
        let Listener { owner, space, service, socket, .. } = listener;
        self.by_owner.insert(owner, listener);
        self.by_service.insert((space, service), owner);
        self.by_socket.extend(socket.map(|socket| (socket, owner)));
    }

    pub fn remove(&mut self, owner: Owner) -> Option<Listener> {
        let listener = self.by_owner.remove(&owner)?;
        self.by_service.remove(&(listener.space, listener.service));
        if let Some(socket) = listener.socket {
            self.by_socket.remove(&socket);
        }
        Some(listener)
    }
}
