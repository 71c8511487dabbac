//! One piece of staging, and its registration with the fabric, which is what locks it.

use std::time::Instant;

use mix_proto::model::{Access, Error};

use crate::budget::Receipt;
use crate::env::{Env, PeerWindow, Platform};
use crate::fabric::{DomainId, Fabric};
use crate::locked_memory::StagingKind;
use crate::memory::Memory;

/// What an extent can be used for. One that a peer has the key of serves that connection alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub kind: StagingKind,
    pub domain: DomainId,
    /// The connection's serial number and the peer's rights, if it has any.
    pub grant: Option<(u64, Access)>,
}

impl Class {
    /// The index of its pool.
    #[inline]
    pub fn direction(self) -> usize {
        usize::from(self.kind == StagingKind::Inbound)
    }
}

pub struct Extent<M> {
    pub class: Class,
    /// Set for an overflow extent.
    pub own: Option<(M, Receipt)>,
    _memory: Receipt,
    pub offset: u64,
    pub len: u64,
    /// A whole message's extent may go without until it is posted.
    pub registered: Option<PeerWindow>,
    /// It holds a whole message that the fabric has not been given yet.
    pub unposted: bool,
    pub leases: u32,
    pub filled: u64,
    /// When it was last taken, or became free.
    pub since: Instant,
}

impl<M: Memory> Extent<M> {
    /// One that is free, and not registered.
    pub fn new(class: Class, (offset, len): (u64, u64), _memory: Receipt, since: Instant) -> Self {
        let (own, registered, unposted, leases, filled) = Default::default();
        Self { class, own, _memory, offset, len, registered, unposted, leases, filled, since }
    }

    /// Whether it counts as locked memory while it is registered. A connection's minimum does not.
    fn is_charged(&self) -> bool {
        self.own.is_none() || self.class.kind.is_whole()
    }

    /// Registers it. The caller has taken its charge, which is given back if this fails.
    pub fn register<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        area: &M,
    ) -> Result<(), Error> {
        let memory = self.own.as_ref().map_or(area, |(memory, _)| memory);
        let rights = self.class.grant.map_or(Access::empty(), |(_, rights)| rights);
        let range = (self.offset, self.len);
        let window =
            env.open_window(self.class.domain, memory, range, rights | Access::LOCAL_WRITE);
        let window = window.inspect_err(|_| self.give_charge_back(env))?;
        env.fabric.relax_order(window.id);
        self.registered = Some(window);
        Ok(())
    }

    /// Unlocks it. Its contents stay.
    pub fn deregister<P: Platform>(&mut self, env: &mut Env<P>) {
        if let Some(window) = self.registered.take() {
            env.fabric.deregister(window.id);
            self.give_charge_back(env);
        }
    }

    fn give_charge_back<P: Platform>(&self, env: &Env<P>) {
        if self.is_charged() {
            env.shared.locked.give_back(self.class.kind, self.len);
        }
    }

    /// Its registration, which it has from the time that the fabric may use it.
    #[inline]
    pub fn window(&self) -> PeerWindow {
        self.registered.expect("it is locked before it is posted")
    }
}
