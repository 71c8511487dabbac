//! A client's staging: registered memory that data passes through on its way to or from the client.
//!
//! It comes in extents. Each belongs to one engine of one connection while anything in it is in
//! flight. Free extents are reused newest first, which keeps them in the cache, and go back to the
//! system once they have lain idle.
//!
//! Extents are normally cut from the area that the client maps, a pool for each direction. A peer
//! that stalls keeps what its connection holds, for any length of time, so the pools can run dry.
//! An engine that holds nothing therefore never waits for them: it gets one *overflow* extent in the
//! daemon's own memory. That is slower, and so no connection depends on another.

mod pool;
mod relay;

use std::time::{Duration, Instant};

use mix_proto::model::{Access, CopyJob, CopyKind, Error, Remote};
use slab::Slab;

use self::pool::Pool;
use self::relay::{Relay, Relayed};
use crate::budget::{Budget, Receipt, Resource};
use crate::env::{Env, PeerWindow, Platform};
use crate::fabric::{DomainId, Fabric, Sge};
use crate::link::Link;
use crate::memory::Memory;
use crate::settings::Settings;
use crate::shared::StagingKind;

const PAGE: u64 = 4096;
/// Small payloads share an extent of this size. Like its rings, one is every connection's due,
/// outside the daemon's budget of locked memory.
pub const SMALLEST: u64 = 16 << 10;
/// What one engine may hold: enough to fill a pipeline, little enough to stay in the cache.
const SHARE: u64 = 4 << 20;
const IDLE: Duration = Duration::from_millis(200);
/// How often to ask again for memory that others hold.
const RETRY: Duration = Duration::from_millis(1);

/// Space for one fragment.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    extent: u32,
    pub len: u32,
    /// Where it is in [`Staging::memory`].
    pub offset: u64,
}

impl Lease {
    /// What is left of it after `bytes`.
    pub fn skip(self, bytes: u32) -> Self {
        Self { len: self.len - bytes, offset: self.offset + u64::from(bytes), ..self }
    }
}

/// What an engine asks for.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub len: u32,
    /// A shorter lease is of no use.
    pub whole: bool,
    /// What the peer may do with the key of the extent itself.
    pub grant: Access,
}

/// Why there is no lease.
pub enum Shortage {
    /// Something that the engine holds must come back first.
    Busy,
    /// Others hold the memory that can be locked. Ask again at this time.
    Until(Instant),
    Refused(Error),
}

/// What an extent can be used for. One that a peer has the key of serves that connection alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    inbound: bool,
    domain: DomainId,
    /// The connection's serial number and the peer's rights, if it has any.
    grant: Option<(u64, Access)>,
}

struct Extent<M> {
    class: Class,
    /// Set for an overflow extent.
    own: Option<(M, Receipt)>,
    _memory: Receipt,
    /// Its part of the locked memory, unless it is exempt.
    charged: Option<StagingKind>,
    offset: u64,
    len: u64,
    registered: PeerWindow,
    leases: u32,
    filled: u64,
    freed: Instant,
}

/// What one engine of one connection holds.
#[derive(Debug)]
pub struct Share {
    connection: u64,
    domain: DomainId,
    inbound: bool,
    /// The extent that it is filling.
    open: Option<u32>,
    held: u64,
    /// What it holds is an overflow extent. It takes no other meanwhile, since copies through the
    /// relay and those in the area could overtake each other.
    overflowed: bool,
    /// Since when it has been refused an overflow extent.
    refused: Option<Instant>,
}

impl Share {
    pub fn new(connection: u64, domain: DomainId, inbound: bool) -> Self {
        Self { connection, domain, inbound, open: None, held: 0, overflowed: false, refused: None }
    }

    pub fn domain(&self) -> DomainId {
        self.domain
    }
}

pub struct Staging<M> {
    area: M,
    budget: Budget,
    extents: Slab<Extent<M>>,
    /// Extents that nobody holds, oldest first.
    free: Vec<u32>,
    /// Outbound and inbound.
    pools: [Pool; 2],
    relay: Relay<M>,
    /// The daemon's count of demands for locked memory, as last seen.
    demands: u32,
}

fn extent_len(settings: &Settings, len: u64) -> u64 {
    let segment = u64::from(settings.segment_size);
    if len > segment {
        len.next_multiple_of(segment)
    } else {
        len.next_power_of_two().max(SMALLEST.min(segment)).max(PAGE)
    }
}

impl<M: Memory> Staging<M> {
    /// `area` may be smaller than [`Settings::staging_size`], and the pools then are too.
    pub fn new(settings: &Settings, area: M, budget: Budget) -> Self {
        let size = area.size().min(settings.staging_size());
        let chunk = u64::from(settings.segment_size).min(size);
        let pool = (size - chunk) / 2 / PAGE * PAGE;
        Self {
            area,
            budget,
            extents: Slab::new(),
            free: Vec::new(),
            pools: [Pool::new(0, pool, true), Pool::new(pool, pool, false)],
            relay: Relay::new(2 * pool, chunk as u32),
            demands: 0,
        }
    }

    /// Bytes that are registered.
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|(_, extent)| extent.len).sum()
    }

    /// The memory that `lease` is in.
    #[inline]
    pub fn memory(&self, lease: Lease) -> &M {
        self.extents[lease.extent as usize].own.as_ref().map_or(&self.area, |(memory, _)| memory)
    }

    #[inline]
    pub fn sge(&self, lease: Lease) -> Sge {
        let extent = &self.extents[lease.extent as usize];
        Sge { region: extent.registered.id, len: lease.len, offset: lease.offset - extent.offset }
    }

    /// What the peer calls a lease that was taken with a grant.
    #[inline]
    pub fn remote(&self, lease: Lease) -> Remote {
        let extent = &self.extents[lease.extent as usize];
        extent.registered.remote.plus(lease.offset - extent.offset)
    }

    /// Starts a copy between `len` bytes of ordinary memory and the start of `lease`.
    #[inline]
    pub fn copy<L: Link<Memory = M> + ?Sized>(
        &mut self,
        link: &mut L,
        token: u64,
        kind: CopyKind,
        (window, len): (u64, u32),
        lease: Lease,
    ) {
        match &self.extents[lease.extent as usize].own {
            None => link.copy(token, &CopyJob { kind, window, staging: lease.offset, len }),
            Some((memory, _)) => {
                let (memory, offset) = (memory.clone(), lease.offset);
                self.relay.push(link, Relayed { token, kind, window, len, memory, offset });
            }
        }
    }

    /// A finished copy, and the error number if it failed.
    #[inline]
    pub fn copied<L: Link<Memory = M> + ?Sized>(
        &mut self,
        link: &mut L,
    ) -> Option<(u64, Result<(), i32>)> {
        loop {
            match link.copied()? {
                (relay::CHUNK, result) => {
                    if let Some(token) = self.relay.chunk_copied(link, result.is_ok()) {
                        return Some((token, result));
                    }
                }
                other => return Some(other),
            }
        }
    }

    /// Takes space. Unless the need is for a whole, the lease may be shorter.
    #[inline]
    pub fn take<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        share: &mut Share,
        need: Need,
    ) -> Result<Lease, Shortage> {
        let grant = (!need.grant.is_empty()).then_some((share.connection, need.grant));
        let class = Class { inbound: share.inbound, domain: share.domain, grant };
        // Leases begin on cache lines.
        let padded = u64::from(need.len).next_multiple_of(64);
        let fits = |index: &u32| {
            let extent = &self.extents[*index as usize];
            extent.class == class && extent.filled + padded <= extent.len
        };
        let index = match share.open.filter(fits) {
            Some(index) => index,
            None => self.open(env, share, class, extent_len(&env.settings, padded), need.whole)?,
        };
        let extent = &mut self.extents[index as usize];
        let len = extent.len.min(need.len.into()) as u32;
        let lease = Lease { extent: index, len, offset: extent.offset + extent.filled };
        extent.filled += padded;
        extent.leases += 1;
        Ok(lease)
    }

    /// Gives `share` another extent to fill.
    fn open<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        share: &mut Share,
        class: Class,
        len: u64,
        whole: bool,
    ) -> Result<u32, Shortage> {
        let first = share.held == 0;
        let demands = env.shared.staging_demands();
        if std::mem::replace(&mut self.demands, demands) != demands {
            // Another client has nothing: make room, and let it come first.
            self.trim(env, |_, _| true);
            if !first {
                return Err(Shortage::Busy);
            }
        }
        let kind = match class.inbound {
            true => StagingKind::Inbound,
            false if whole && len > SMALLEST => StagingKind::Whole,
            false => StagingKind::Outbound,
        };
        let pool = &self.pools[usize::from(class.inbound)];
        // The second half of a pool is kept for connections that have nothing yet.
        let allowed = match first {
            true => pool.held + len <= pool.size,
            false => {
                !share.overflowed
                    && share.held + len <= SHARE.max(2 * len)
                    && pool.held + len <= pool.size / 2
            }
        };
        let pooled = if allowed { self.pooled(env, class, len, kind, first) } else { None };
        let index = match pooled {
            Some(index) => {
                self.pools[usize::from(class.inbound)].held += len;
                index
            }
            None if first => self.overflow(env, share, class, len, kind)?,
            None => return Err(Shortage::Busy),
        };
        share.held += self.extents[index as usize].len;
        (share.open, share.overflowed, share.refused) = (Some(index), pooled.is_none(), None);
        Ok(index)
    }

    /// Takes the newest free extent of this class and length, in the area or of our `own`.
    fn reuse(&mut self, class: Class, len: u64, own: bool) -> Option<u32> {
        let fits = |index: &u32| {
            let extent = &self.extents[*index as usize];
            (extent.class, extent.len, extent.own.is_some()) == (class, len, own)
        };
        Some(self.free.remove(self.free.iter().rposition(fits)?))
    }

    /// An extent in the area. A `first` one may displace those that are free.
    fn pooled<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        class: Class,
        len: u64,
        kind: StagingKind,
        first: bool,
    ) -> Option<u32> {
        let found = self.reuse(class, len, false);
        let found = found.or_else(|| self.create_pooled(env, class, len, kind));
        let in_the_way =
            |extent: &Extent<M>, _| extent.class.inbound == class.inbound && extent.own.is_none();
        if found.is_none() && first && self.trim(env, in_the_way) {
            return self.create_pooled(env, class, len, kind);
        }
        found
    }

    fn create_pooled<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        class: Class,
        len: u64,
        kind: StagingKind,
    ) -> Option<u32> {
        let paid = self.budget.take(Resource::Memory, len).ok()?;
        if !env.shared.stage(kind, len) {
            return None;
        }
        let pool = &mut self.pools[usize::from(class.inbound)];
        if let Some(offset) = pool.allocate(&self.area, len) {
            if class.grant.is_some() {
                // Huge pages keep their contents, which were meant for another peer.
                let zeros = [0; PAGE as usize];
                (offset..offset + len)
                    .step_by(zeros.len())
                    .for_each(|at| self.area.place(at, &zeros));
            }
            match env.open_window(class.domain, &self.area, (offset, len), class.access()) {
                Ok(registered) => {
                    let extent =
                        Extent::new(class, registered, (offset, len), Some(kind), paid, env.now);
                    return Some(self.extents.insert(extent) as u32);
                }
                Err(_) => pool.free(&self.area, offset, len),
            }
        }
        env.shared.unstage(kind, len);
        None
    }

    /// The one extent of an engine that has none, and that the pool has none for.
    #[cold]
    fn overflow<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        share: &mut Share,
        class: Class,
        mut len: u64,
        kind: StagingKind,
    ) -> Result<u32, Shortage> {
        let charged = (kind == StagingKind::Whole).then_some(kind);
        if env.settings.staging_budget.is_some() || self.budget.is_in_demand(Resource::Memory) {
            self.demands = env.shared.demand_staging();
            len = if charged.is_some() { len } else { len.min(SMALLEST) };
        }
        if let Some(index) = self.reuse(class, len, true) {
            return Ok(index);
        }
        self.trim(env, |extent, _| charged.is_some() || extent.own.is_some());
        let retry = Shortage::Until(env.now + RETRY);
        if charged.is_some_and(|kind| !env.shared.stage(kind, len)) {
            return Err(retry);
        }
        self.create_own(env, class, len, charged).map_err(|error| {
            if let Some(kind) = charged {
                env.shared.unstage(kind, len);
            }
            // Others may give back what they hold, unless they too are stuck.
            let give_up = *share.refused.get_or_insert(env.now) + env.settings.peer_timeout;
            let hopeless = env.shared.staging_bytes() == 0 || env.now >= give_up;
            if hopeless { Shortage::Refused(error) } else { retry }
        })
    }

    fn create_own<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        class: Class,
        len: u64,
        charged: Option<StagingKind>,
    ) -> Result<u32, Error> {
        let paid = self.budget.take(Resource::Memory, len)?;
        let mapping = self.budget.take(Resource::Mappings, 1)?;
        let memory = env.fabric.allocate(len)?;
        let registered = env.open_window(class.domain, &memory, (0, len), class.access())?;
        let extent = Extent::new(class, registered, (0, len), charged, paid, env.now);
        Ok(self.extents.insert(Extent { own: Some((memory, mapping)), ..extent }) as u32)
    }

    #[inline]
    pub fn give_back(&mut self, now: Instant, share: &mut Share, lease: Lease) {
        let extent = &mut self.extents[lease.extent as usize];
        extent.leases -= 1;
        if extent.leases == 0 {
            (extent.filled, extent.freed) = (0, now);
            share.open.take_if(|open| *open == lease.extent);
            share.held -= extent.len;
            if extent.own.is_none() {
                self.pools[usize::from(share.inbound)].held -= extent.len;
            }
            self.free.push(lease.extent);
        }
    }

    /// When [`Self::tick`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        Some(self.extents[*self.free.first()? as usize].freed + IDLE)
    }

    /// Gives idle extents back.
    pub fn tick<P: Platform<Memory = M>>(&mut self, env: &mut Env<P>) {
        self.trim(env, |extent, now| extent.freed + IDLE <= now);
    }

    /// Gives back the extents of a domain that has no queue pairs left.
    pub fn forget<P: Platform<Memory = M>>(&mut self, env: &mut Env<P>, domain: DomainId) {
        self.trim(env, |extent, _| extent.class.domain == domain);
    }

    /// Destroys the free extents that are `unwanted`, and says whether there were any.
    fn trim<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        unwanted: impl Fn(&Extent<M>, Instant) -> bool,
    ) -> bool {
        let before = self.free.len();
        self.free.retain(|index| {
            if !unwanted(&self.extents[*index as usize], env.now) {
                return true;
            }
            let extent = self.extents.remove(*index as usize);
            env.fabric.deregister(extent.registered.id);
            if let Some(kind) = extent.charged {
                env.shared.unstage(kind, extent.len);
            }
            if extent.own.is_none() {
                let pool = &mut self.pools[usize::from(extent.class.inbound)];
                pool.free(&self.area, extent.offset, extent.len);
            }
            false
        });
        self.free.len() < before
    }
}

impl Class {
    fn access(self) -> Access {
        self.grant.map_or(Access::empty(), |(_, rights)| rights) | Access::LOCAL_WRITE
    }
}

impl<M> Extent<M> {
    fn new(
        class: Class,
        registered: PeerWindow,
        (offset, len): (u64, u64),
        charged: Option<StagingKind>,
        _memory: Receipt,
        freed: Instant,
    ) -> Self {
        Self {
            class,
            own: None,
            _memory,
            charged,
            offset,
            len,
            registered,
            leases: 0,
            filled: 0,
            freed,
        }
    }
}
