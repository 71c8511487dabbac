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
//!
//! Locked memory may be scarce, and a message that cannot be fragmented needs much of it. So such a
//! message can be copied into an extent that is not locked yet, and one whose client does not copy
//! loses its lock. Only what the fabric is using keeps one.

mod extent;
mod pool;
mod relay;

use std::time::{Duration, Instant};

use mix_proto::model::{Access, CopyJob, CopyKind, Error, ErrorCode, Remote};
use slab::Slab;

use self::extent::{Class, Extent};
use self::pool::Pool;
use self::relay::{Relay, Relayed};
use crate::budget::{Budget, Resource};
use crate::env::{Env, Platform};
use crate::fabric::{DomainId, Fabric, Sge};
use crate::link::Link;
use crate::locked_memory::{Claim, RECLAIM_PERIOD, RETRY, StagingKind};
use crate::memory::Memory;
use crate::settings::Settings;

const PAGE: u64 = 4096;
/// Small payloads share an extent of this size. Like its rings, one is every connection's due,
/// outside the daemon's budget of locked memory.
pub const SMALLEST: u64 = 16 << 10;
/// What one engine may hold: enough to fill a pipeline, little enough to stay in the cache.
const SHARE: u64 = 4 << 20;
const IDLE: Duration = Duration::from_millis(200);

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

/// What one engine of one connection holds.
#[derive(Debug)]
pub struct Share {
    connection: u64,
    domain: DomainId,
    inbound: bool,
    /// The peer has a receive for each whole message by the time that it is posted.
    pub assured: bool,
    /// The extent that it is filling.
    open: Option<u32>,
    held: u64,
    /// It takes no other extent until it holds nothing. After an overflow extent, copies through
    /// the relay and those in the area could overtake each other. After one that has lost its
    /// lock, a later one could take the memory that this waits for.
    closed: bool,
    /// Since when it has been refused an overflow extent, or a lock.
    refused: Option<Instant>,
    /// Its posted messages that the peer may have no receive for, and since when none has moved.
    unassured: Option<(u32, Instant)>,
}

impl Share {
    pub fn new(connection: u64, domain: DomainId, inbound: bool) -> Self {
        let (assured, open, held, closed, refused, unassured) = Default::default();
        Self { connection, domain, inbound, assured, open, held, closed, refused, unassured }
    }

    pub fn domain(&self) -> DomainId {
        self.domain
    }

    /// Fails if its messages that wait at the peer must make way. Otherwise says when to ask again.
    #[inline]
    pub fn check_unassured<P: Platform>(&self, env: &Env<P>) -> Result<Option<Instant>, String> {
        let Some((_, since)) = self.unassured else { return Ok(None) };
        let patience = env.settings.peer_timeout;
        if env.now >= since + patience && env.shared.locked.reclaims(env.now, patience) {
            return Err(format!(
                "the peer took no send for {patience:?}, while others waited for its locked memory; \
                 raise the daemon's memlock limit"
            ));
        }
        Ok(Some((since + patience).max(env.now + RECLAIM_PERIOD)))
    }

    /// The length of the next extent of a stream. Fragments that lie end to end leave in one call,
    /// and from huge pages.
    fn run_len<P: Platform>(&self, env: &Env<P>, kind: StagingKind) -> Option<u64> {
        let len = u64::from(env.settings.stream_segment_size());
        let plenty = env.settings.staging_budget.is_none() && env.fabric.registers_cheaply();
        (plenty && !kind.is_whole() && self.held >= len / 2).then_some(len)
    }

    /// What to do about memory that the system refuses. Others may give back what they hold,
    /// unless they too are stuck.
    fn wait_or_fail<P: Platform>(&mut self, env: &Env<P>, error: Error) -> Shortage {
        let give_up = *self.refused.get_or_insert(env.now) + env.settings.peer_timeout;
        let hopeless = env.shared.locked.held() == 0 || env.now >= give_up;
        if hopeless { Shortage::Refused(error) } else { Shortage::Until(env.now + RETRY) }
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
    /// When to look for whole messages that keep a lock and are not posted.
    review: Option<Instant>,
}

fn extent_len(settings: &Settings, len: u64) -> u64 {
    let segment = u64::from(settings.segment_size);
    if len > segment {
        len.next_multiple_of(segment)
    } else {
        len.next_power_of_two().max(SMALLEST.min(segment)).max(PAGE)
    }
}

#[cold]
fn too_long(most: u64) -> Shortage {
    let why = format!(
        "a message to a stock peer may lock {most} bytes, a quarter of the daemon's memlock limit; \
         raise that, or send from shared memory"
    );
    Shortage::Refused(Error::new(ErrorCode::Limit, why))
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
            pools: [Pool::new(0, pool), Pool::new(pool, pool)],
            relay: Relay::new(2 * pool, chunk as u32),
            demands: 0,
            review: None,
        }
    }

    /// Bytes of its extents.
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|(_, extent)| extent.len).sum()
    }

    /// Whether `lease` is in the area that the client maps.
    pub fn is_in_area(&self, lease: Lease) -> bool {
        self.extents[lease.extent as usize].own.is_none()
    }

    /// The memory that `lease` is in.
    #[inline]
    pub fn memory(&self, lease: Lease) -> &M {
        self.extents[lease.extent as usize].own.as_ref().map_or(&self.area, |(memory, _)| memory)
    }

    #[inline]
    pub fn sge(&self, lease: Lease) -> Sge {
        let extent = &self.extents[lease.extent as usize];
        Sge { region: extent.window().id, len: lease.len, offset: lease.offset - extent.offset }
    }

    /// What the peer calls a lease that was taken with a grant.
    #[inline]
    pub fn remote(&self, lease: Lease) -> Remote {
        let extent = &self.extents[lease.extent as usize];
        extent.window().remote.plus(lease.offset - extent.offset)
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
        // Leases begin on cache lines.
        let padded = u64::from(need.len).next_multiple_of(64);
        let kind = match need.whole && padded > SMALLEST {
            _ if share.inbound => StagingKind::Inbound,
            false => StagingKind::Outbound,
            true if share.assured => StagingKind::Whole,
            true => StagingKind::Unassured,
        };
        let class = Class { kind, domain: share.domain, grant };
        let fits = |index: &u32| {
            let extent = &self.extents[*index as usize];
            extent.class == class && extent.filled + padded <= extent.len
        };
        let index = match share.open.filter(fits) {
            Some(index) => index,
            None => {
                if let Some(most) = env.shared.locked.longest(kind).filter(|most| padded > *most) {
                    return Err(too_long(most));
                }
                let len = extent_len(&env.settings, padded);
                let len = share.run_len(env, kind).map_or(len, |run| run.max(len));
                self.open(env, share, class, len)?
            }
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
    ) -> Result<u32, Shortage> {
        let first = share.held == 0;
        let demands = env.shared.locked.demands();
        if std::mem::replace(&mut self.demands, demands) != demands {
            // Another connection has nothing: make room, and let it come first.
            self.trim(env, |_, _| true);
            if !first {
                return Err(Shortage::Busy);
            }
        }
        let pool = &self.pools[class.direction()];
        // The second half of a pool is kept for connections that have nothing yet.
        let allowed = match first {
            true => pool.held + len <= pool.size,
            false => {
                !share.closed
                    && share.held + len <= SHARE.max(2 * len)
                    && pool.held + len <= pool.size / 2
            }
        };
        let pooled = if allowed { self.pooled(env, class, len, first) } else { None };
        let index = match pooled {
            Some(index) => {
                self.pools[class.direction()].held += len;
                index
            }
            None if first => self.overflow(env, share, class, len)?,
            None => return Err(Shortage::Busy),
        };
        let (extent, whole) = (&mut self.extents[index as usize], class.kind.is_whole());
        (extent.since, extent.unposted) = (env.now, whole);
        if whole && env.settings.staging_budget.is_some() {
            self.review.get_or_insert(env.now + IDLE);
        }
        share.held += extent.len;
        // A whole message has its extent to itself, so that the two are locked and posted together.
        (share.open, share.closed) = ((!whole).then_some(index), pooled.is_none());
        share.refused.take_if(|_| first);
        Ok(index)
    }

    /// Takes the newest free extent of this class and length, in the area or of our `own`.
    fn reuse(&mut self, class: Class, len: u64, own: bool) -> Option<u32> {
        let fits = |index: &u32| {
            let extent = &self.extents[*index as usize];
            (extent.class, extent.len, extent.own.is_some()) == (class, len, own)
                && extent.registered.is_some()
        };
        Some(self.free.remove(self.free.iter().rposition(fits)?))
    }

    /// An extent in the area. A `first` one may displace those that are free.
    fn pooled<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        class: Class,
        len: u64,
        first: bool,
    ) -> Option<u32> {
        let claim = if first { Claim::First } else { Claim::Further };
        let found = self.reuse(class, len, false);
        let found = found.or_else(|| self.create_pooled(env, class, len, claim));
        let in_the_way = |extent: &Extent<M>, _| {
            extent.class.direction() == class.direction() && extent.own.is_none()
        };
        if found.is_none() && first && self.trim(env, in_the_way) {
            return self.create_pooled(env, class, len, claim);
        }
        found
    }

    fn create_pooled<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        class: Class,
        len: u64,
        claim: Claim,
    ) -> Option<u32> {
        let paid = self.budget.take(Resource::Memory, len).ok()?;
        env.shared.locked.take(env.now, class.kind, len, claim).ok()?;
        let pool = &mut self.pools[class.direction()];
        let Some(offset) = pool.allocate(&self.area, len) else {
            env.shared.locked.give_back(class.kind, len);
            return None;
        };
        if class.grant.is_some() {
            // Huge pages keep their contents, which were meant for another peer.
            let zeros = [0; PAGE as usize];
            for at in (offset..offset + len).step_by(zeros.len()) {
                self.area.place(at, &zeros);
            }
        }
        let mut extent = Extent::new(class, (offset, len), paid, env.now);
        if extent.register(env, &self.area).is_err() {
            pool.free(&self.area, offset, len);
            return None;
        }
        Some(self.extents.insert(extent) as u32)
    }

    /// The one extent of an engine that has none, and that the pool has none for.
    #[cold]
    fn overflow<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        share: &mut Share,
        class: Class,
        mut len: u64,
    ) -> Result<u32, Shortage> {
        if env.settings.staging_budget.is_some() || self.budget.is_in_demand(Resource::Memory) {
            self.demands = env.shared.locked.demand();
            len = if class.kind.is_whole() { len } else { len.min(SMALLEST) };
        }
        if let Some(index) = self.reuse(class, len, true) {
            return Ok(index);
        }
        self.trim(env, |extent, _| class.kind.is_whole() || extent.own.is_some());
        self.create_own(env, class, len).map_err(|error| share.wait_or_fail(env, error))
    }

    fn create_own<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        class: Class,
        len: u64,
    ) -> Result<u32, Error> {
        let paid = self.budget.take(Resource::Memory, len)?;
        let mapping = self.budget.take(Resource::Mappings, 1)?;
        let mut extent = Extent::new(class, (0, len), paid, env.now);
        extent.own = Some((env.fabric.allocate(len)?, mapping));
        if !class.kind.is_whole() {
            extent.register(env, &self.area)?;
        }
        Ok(self.extents.insert(extent) as u32)
    }

    /// Readies an outbound lease for the fabric. It then stays locked until it is given back.
    #[inline]
    pub fn lock<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        share: &mut Share,
        lease: Lease,
    ) -> Result<(), Shortage> {
        if self.extents[lease.extent as usize].registered.is_none() {
            self.lock_late(env, share, lease)?;
        }
        let extent = &mut self.extents[lease.extent as usize];
        if std::mem::take(&mut extent.unposted)
            && extent.class.kind == StagingKind::Unassured
            && env.settings.staging_budget.is_some()
        {
            share.unassured.get_or_insert((0, env.now)).0 += 1;
        }
        Ok(())
    }

    /// Unlocks a whole message that is not posted yet.
    pub fn unlock<P: Platform<Memory = M>>(&mut self, env: &mut Env<P>, lease: Lease) {
        self.extents[lease.extent as usize].deregister(env);
    }

    #[cold]
    fn lock_late<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        share: &mut Share,
        lease: Lease,
    ) -> Result<(), Shortage> {
        share.closed = true;
        self.trim(env, |extent, _| extent.class.kind.is_whole());
        let extent = &mut self.extents[lease.extent as usize];
        let since = *share.refused.get_or_insert(env.now);
        let taken =
            env.shared.locked.take(env.now, extent.class.kind, extent.len, Claim::Ready(since));
        let shortage = match taken.map(|()| extent.register(env, &self.area)) {
            Ok(Ok(())) => {
                share.refused = None;
                return Ok(());
            }
            Ok(Err(error)) => share.wait_or_fail(env, error),
            Err(again) => Shortage::Until(again),
        };
        env.shared.locked.demand();
        Err(shortage)
    }

    #[inline]
    pub fn give_back(&mut self, now: Instant, share: &mut Share, lease: Lease) {
        let extent = &mut self.extents[lease.extent as usize];
        extent.leases -= 1;
        if let Some((count, _)) = share.unassured {
            let ended = extent.class.kind == StagingKind::Unassured && !extent.unposted;
            share.unassured = Some((count - u32::from(ended), now)).filter(|(count, _)| *count > 0);
        }
        if extent.leases == 0 {
            (extent.filled, extent.unposted, extent.since) = (0, false, now);
            share.open.take_if(|open| *open == lease.extent);
            share.held -= extent.len;
            if extent.own.is_none() {
                self.pools[extent.class.direction()].held -= extent.len;
            }
            self.free.push(lease.extent);
        }
    }

    /// When [`Self::tick`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let idle = self.free.first().map(|index| self.extents[*index as usize].since + IDLE);
        idle.into_iter().chain(self.review).min()
    }

    /// Gives idle extents back, and unlocks those of whole messages that are slow to be posted.
    pub fn tick<P: Platform<Memory = M>>(&mut self, env: &mut Env<P>) {
        self.trim(env, |extent, now| extent.since + IDLE <= now);
        if self.review.take_if(|at| *at <= env.now).is_none() {
            return;
        }
        for (_, extent) in self.extents.iter_mut().filter(|(_, extent)| extent.unposted) {
            let due = extent.since + IDLE;
            if due <= env.now {
                extent.deregister(env);
            } else {
                self.review = Some(self.review.map_or(due, |at| at.min(due)));
            }
        }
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
            let mut extent = self.extents.remove(*index as usize);
            extent.deregister(env);
            if extent.own.is_none() {
                let pool = &mut self.pools[extent.class.direction()];
                pool.free(&self.area, extent.offset, extent.len);
            }
            false
        });
        self.free.len() < before
    }
}
