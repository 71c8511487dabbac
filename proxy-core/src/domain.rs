//! A client's protection domains.

use mcm_proto::{Kind, PortId};
use mix_proto::model::{Error, ErrorCode};

use crate::fabric::{DomainId, Fabric};
use crate::handover::damaged;
use crate::table::{Table, unknown_handle};

/// Who puts inbound data in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// The fabric, unaided.
    Direct,
    /// Proxy-in, from entries in our WR ring.
    Staged,
    /// A queue pair that the client drives itself. Only outbound data passes through us.
    External,
}

impl Landing {
    /// The landing of a side that presents itself to peers as `kind`.
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Host => Self::Direct,
            Kind::SameSocket => Self::External,
            Kind::CrossSocket | Kind::FullOffload => Self::Staged,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Domain {
    pub handle: u32,
    pub fabric: DomainId,
    pub landing: Landing,
    /// What its handshakes call it.
    pub advertised: Kind,
}

/// The domains, each with the count of its regions, queue pairs and shared queues.
#[derive(Default)]
pub struct Domains(Table<(Domain, u32)>);

impl Domains {
    pub fn create<F: Fabric + ?Sized>(
        &mut self,
        fabric: &mut F,
        port: PortId,
        advertised: Kind,
        limit: u32,
    ) -> Result<u32, Error> {
        self.0.check_room(limit, "domains")?;
        let (fabric, landing) = (fabric.create_domain(port)?, Landing::of(advertised));
        Ok(self.0.insert(|handle| (Domain { handle, fabric, landing, advertised }, 0)))
    }

    pub fn get(&self, handle: u32) -> Result<Domain, Error> {
        self.0
            .get(handle)
            .map(|(domain, _)| *domain)
            .ok_or_else(|| unknown_handle("domain", handle))
    }

    pub fn add_user(&mut self, handle: u32) {
        if let Some((_, users)) = self.0.get_mut(handle) {
            *users += 1;
        }
    }

    pub fn remove_user(&mut self, handle: u32) {
        if let Some((_, users)) = self.0.get_mut(handle) {
            *users -= 1;
        }
    }

    /// Removes an unused domain. The caller destroys the fabric's.
    pub fn remove(&mut self, handle: u32) -> Result<DomainId, Error> {
        let domain = self.get(handle)?;
        if let Some((_, users @ 1..)) = self.0.get(handle) {
            let text = format!("the domain still has {users} regions and queues");
            return Err(Error::new(ErrorCode::Busy, text));
        }
        self.0.remove(handle);
        Ok(domain.fabric)
    }

    /// Whether the fabric lands the data of any.
    pub fn any_direct(&self) -> bool {
        self.0.values().any(|(domain, _)| domain.landing != Landing::Staged)
    }

    pub fn save(&self) -> saved_state::Table<saved_state::Domain> {
        self.0.save(|&(domain, users)| saved_state::Domain { kind: domain.advertised as u8, users })
    }

    pub fn restore<F: Fabric + ?Sized>(
        fabric: &mut F,
        port: PortId,
        saved: saved_state::Table<saved_state::Domain>,
    ) -> Result<Self, Error> {
        let restore = |handle, saved_state::Domain { kind, users }| {
            let advertised = Kind::from_wire(kind).ok_or_else(damaged)?;
            let (fabric, landing) = (fabric.create_domain(port)?, Landing::of(advertised));
            Ok((Domain { handle, fabric, landing, advertised }, users))
        };
        Table::restore(saved, restore).map(Self)
    }

    /// Removes them all, likewise.
    pub fn take_all(&mut self) -> impl Iterator<Item = DomainId> + use<> {
        self.0.take_all().map(|(domain, _)| domain.fabric)
    }
}
