//! A client's staging area.
//!
//! The area is cut into extents on demand. Each is registered for one domain and one use, and
//! belongs to one engine of one connection while anything in it is in flight, so a stalled
//! connection pins only its own. Free extents are reused newest first, which keeps them in the
//! cache, and go back to the system once they have lain idle.
//!
//! The two sides never draw on each other. Proxy-in takes space only for work that needs nothing
//! more from any client, so its side always drains, and with it every peer's outbound side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mix_proto::model::{Access, Error, Remote};
use slab::Slab;

use crate::context::{Cx, Env, World};
use crate::fabric::{DomainId, Registered, Registration, Sge};
use crate::{Fabric, Link, Memory, Settings};

const PAGE: u64 = 4096;
/// Small payloads share an extent of this size.
const SMALLEST: u64 = 16 << 10;
/// What one engine may hold: enough to fill a pipeline, little enough to stay in the cache.
const SHARE: u64 = 4 << 20;
/// Outbound extents from this size up are worth huge pages, which are far cheaper to send from.
const BULK: u64 = 64 << 10;
const HUGE_PAGE: u64 = 2 << 20;
const IDLE: Duration = Duration::from_millis(200);
/// How often to ask again for a budget that other clients hold.
const RETRY: Duration = Duration::from_millis(1);
/// What peers call the area's first byte.
const BASE: u64 = 1 << 44;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Out,
    In,
}

/// What an extent is for, which fixes what peers may do to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Outbound data, which the peer's proxy-in reads.
    Source,
    /// The result of our read, which the peer's proxy-in writes.
    Landing,
    /// Proxy-in's own.
    Inbound,
}

impl Use {
    fn access(self) -> Access {
        match self {
            Self::Source => Access::REMOTE_READ,
            Self::Landing => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Self::Inbound => Access::LOCAL_WRITE,
        }
    }

    fn side(self) -> Side {
        if self == Self::Inbound { Side::In } else { Side::Out }
    }
}

/// Space for one piece.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    extent: u32,
    /// Where it is in the area.
    pub offset: u64,
}

struct Extent {
    offset: u64,
    len: u64,
    purpose: Use,
    domain: DomainId,
    registered: Registered,
    leases: u32,
    filled: u64,
    freed: Instant,
}

/// What one engine of one connection holds.
#[derive(Debug)]
pub struct Share {
    qp: u32,
    domain: DomainId,
    /// The extent that it is filling.
    open: Option<u32>,
    held: u64,
    queued: bool,
}

impl Share {
    pub fn new(qp: u32, domain: DomainId) -> Self {
        Self { qp, domain, open: None, held: 0, queued: false }
    }
}

#[derive(Default)]
struct Pool {
    /// The offsets and ends of its extents, in order.
    ranges: Vec<(u64, u64)>,
    /// Huge pages were asked for up to here. They go back to the system only whole.
    huge_end: u64,
    /// Extents that nobody holds, oldest first.
    free: Vec<u32>,
    held: u64,
    /// Queue pairs that hold nothing and wait, in order.
    waiting: VecDeque<u32>,
    /// The first of them should try again.
    changed: bool,
    /// It waits for the daemon's budget, and may try again at this time.
    starving: Option<Instant>,
}

#[derive(Default)]
pub struct Staging {
    extents: Slab<Extent>,
    pools: [Pool; 2],
}

fn extent_len(settings: &Settings, len: u64) -> u64 {
    let segment = u64::from(settings.segment_size);
    if len > segment {
        len.next_multiple_of(segment)
    } else {
        len.next_power_of_two().max(SMALLEST.min(segment)).max(PAGE)
    }
}

impl Staging {
    /// Bytes that are registered.
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|(_, extent)| extent.len).sum()
    }

    #[inline]
    pub fn sge(&self, lease: Lease, len: u32) -> Sge {
        let extent = &self.extents[lease.extent as usize];
        Sge { region: extent.registered.id, len, offset: lease.offset - extent.offset }
    }

    #[inline]
    pub fn remote(&self, lease: Lease) -> Remote {
        Remote {
            addr: BASE + lease.offset,
            key: self.extents[lease.extent as usize].registered.key,
        }
    }

    /// Takes space, or returns `None`, and the queue pair is driven again when there may be some.
    /// An error means that there never will be.
    #[inline]
    pub fn take<W: World>(
        cx: &mut Cx<W>,
        share: &mut Share,
        purpose: Use,
        len: u32,
    ) -> Result<Option<Lease>, Error> {
        let len = u64::from(len).next_multiple_of(64);
        let fits = |index: &u32| {
            let extent = &cx.client.staging.extents[*index as usize];
            extent.purpose == purpose && extent.filled + len <= extent.len
        };
        let index = match share.open.filter(fits) {
            Some(index) => index,
            None => match Self::open(cx, share, purpose, extent_len(&cx.env.settings, len))? {
                Some(index) => *share.open.insert(index),
                None => return Ok(None),
            },
        };
        let extent = &mut cx.client.staging.extents[index as usize];
        let lease = Lease { extent: index, offset: extent.offset + extent.filled };
        extent.filled += len;
        extent.leases += 1;
        Ok(Some(lease))
    }

    fn open<W: World>(
        cx: &mut Cx<W>,
        share: &mut Share,
        purpose: Use,
        len: u64,
    ) -> Result<Option<u32>, Error> {
        let (side, first) = (purpose.side(), share.held == 0);
        let pool = &cx.client.staging.pools[side as usize];
        let pool_size = cx.env.settings.pool_size;
        // Half the pool is kept for connections that have nothing yet.
        let allowed = if first {
            pool.waiting.front().is_none_or(|next| *next == share.qp)
                && (pool.held == 0 || pool.held + len <= pool_size)
        } else {
            pool.waiting.is_empty()
                && share.held + len <= SHARE.max(2 * len)
                && pool.held + len <= pool_size / 2
        };
        let found = if allowed { Self::find(cx, share.domain, purpose, len, first)? } else { None };
        let staging = &mut cx.client.staging;
        if found.is_some() {
            staging.leave(cx.env, share, side);
            share.held += len;
            staging.pools[side as usize].held += len;
        } else if first && !share.queued {
            share.queued = true;
            staging.pools[side as usize].waiting.push_back(share.qp);
        }
        Ok(found)
    }

    /// A free extent that fits, or a new one.
    fn find<W: World>(
        cx: &mut Cx<W>,
        domain: DomainId,
        purpose: Use,
        len: u64,
        first: bool,
    ) -> Result<Option<u32>, Error> {
        let (env, side) = (&mut *cx.env, purpose.side());
        let (staging, area) = (&mut cx.client.staging, cx.client.link.staging());
        let pool = &mut staging.pools[side as usize];
        if env.quotas.is_contended(side) && pool.starving.is_none_or(|retry| env.now < retry) {
            // Others were waiting first: join them.
            staging.trim_where(env, area, side, |_, _| true);
            if first {
                staging.starve(env, side);
            }
            return Ok(None);
        }
        let fits = |index: &u32| {
            let extent = &staging.extents[*index as usize];
            (extent.len, extent.purpose, extent.domain) == (len, purpose, domain)
        };
        if let Some(at) = pool.free.iter().rposition(fits) {
            return Ok(Some(pool.free.remove(at)));
        }
        match staging.create(env, area, domain, purpose, len, first) {
            Ok(Some(index)) => Ok(Some(index)),
            _ if !first => Ok(None),
            _ => {
                staging.trim_where(env, area, side, |_, _| true);
                staging.create(env, area, domain, purpose, len, first)
            }
        }
    }

    fn create<W: World>(
        &mut self,
        env: &mut Env<W>,
        area: &W::Memory,
        domain: DomainId,
        purpose: Use,
        len: u64,
        first: bool,
    ) -> Result<Option<u32>, Error> {
        let side = purpose.side();
        let half = env.settings.staging_size() / 2;
        let ranges = &self.pools[side as usize].ranges;
        let (mut offset, mut position) = (half * side as u64, 0);
        while let Some((_, end)) = ranges.get(position).filter(|(start, _)| start - offset < len) {
            (offset, position) = (*end, position + 1);
        }
        if offset + len > half * (side as u64 + 1) {
            return Ok(None);
        }
        let huge_end = &mut self.pools[side as usize].huge_end;
        let wanted = (offset + len).next_multiple_of(HUGE_PAGE);
        if purpose == Use::Source && len >= BULK && (*huge_end + 1..=half).contains(&wanted) {
            area.prefer_huge_pages(*huge_end, wanted - *huge_end);
            *huge_end = wanted;
        }
        if env.quotas.stage(side, len, first) {
            let (memory, addr, access) = (area.clone(), BASE + offset, purpose.access());
            match env.fabric.register(Registration { domain, memory, offset, len, addr, access }) {
                Ok(registered) => {
                    self.pools[side as usize].ranges.insert(position, (offset, offset + len));
                    let freed = env.now;
                    let extent = Extent {
                        offset,
                        len,
                        purpose,
                        domain,
                        registered,
                        leases: 0,
                        filled: 0,
                        freed,
                    };
                    return Ok(Some(self.extents.insert(extent) as u32));
                }
                Err(error) if env.quotas.unstage(side, len) == 0 => return Err(error),
                Err(_) => {}
            }
        }
        if first {
            self.starve(env, side);
        }
        Ok(None)
    }

    fn starve<W: World>(&mut self, env: &Env<W>, side: Side) {
        let starving = &mut self.pools[side as usize].starving;
        if starving.is_none() {
            env.quotas.set_starving(side, true);
        }
        if starving.is_none_or(|retry| retry <= env.now) {
            *starving = Some(env.now + RETRY);
        }
    }

    #[inline]
    pub fn give_back(&mut self, now: Instant, share: &mut Share, lease: Lease) {
        let extent = &mut self.extents[lease.extent as usize];
        extent.leases -= 1;
        if extent.leases == 0 {
            (extent.filled, extent.freed) = (0, now);
            share.open.take_if(|open| *open == lease.extent);
            share.held -= extent.len;
            let pool = &mut self.pools[extent.purpose.side() as usize];
            pool.held -= extent.len;
            pool.free.push(lease.extent);
            pool.changed = true;
        }
    }

    /// Takes a share out of the line of those that wait.
    pub fn leave<W: World>(&mut self, env: &Env<W>, share: &mut Share, side: Side) {
        let pool = &mut self.pools[side as usize];
        if std::mem::take(&mut share.queued) {
            pool.waiting.iter().position(|qp| *qp == share.qp).map(|at| pool.waiting.remove(at));
            pool.changed = true;
        }
        if pool.waiting.is_empty() && pool.starving.take().is_some() {
            env.quotas.set_starving(side, false);
        }
    }

    /// A waiting queue pair that should try again.
    #[inline]
    pub fn next_to_retry(&mut self) -> Option<u32> {
        let mut changed = self.pools.iter_mut().filter_map(|pool| pool.changed.then_some(pool));
        changed.find_map(|pool| {
            pool.changed = false;
            pool.waiting.front().copied()
        })
    }

    /// When [`Self::tick`] is next due.
    #[inline]
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let due = |pool: &Pool| {
            let retry = pool.starving.map(|at| if at > now { at } else { now + RETRY });
            retry.or_else(|| Some(self.extents[*pool.free.first()? as usize].freed + IDLE))
        };
        self.pools.iter().filter_map(due).min()
    }

    /// Gives idle extents back, and lets those that wait try again.
    pub fn tick<W: World>(&mut self, env: &mut Env<W>, area: &W::Memory) {
        for side in [Side::Out, Side::In] {
            self.trim_where(env, area, side, |extent, now| extent.freed + IDLE <= now);
            self.pools[side as usize].changed = true;
        }
    }

    /// Gives back the extents of a domain that has no queue pairs left.
    pub fn forget<W: World>(&mut self, env: &mut Env<W>, area: &W::Memory, domain: DomainId) {
        for side in [Side::Out, Side::In] {
            self.trim_where(env, area, side, |extent, _| extent.domain == domain);
        }
    }

    fn trim_where<W: World>(
        &mut self,
        env: &mut Env<W>,
        area: &W::Memory,
        side: Side,
        unwanted: impl Fn(&Extent, Instant) -> bool,
    ) {
        let Pool { free, ranges, huge_end, .. } = &mut self.pools[side as usize];
        free.retain(|index| {
            if !unwanted(&self.extents[*index as usize], env.now) {
                return true;
            }
            let extent = self.extents.remove(*index as usize);
            env.fabric.deregister(extent.registered.id);
            env.quotas.unstage(side, extent.len);
            if extent.offset + extent.len > *huge_end {
                area.discard(extent.offset, extent.len);
            }
            ranges.retain(|(start, _)| *start != extent.offset);
            false
        });
        let needed = ranges.last().map_or(0, |(_, end)| end.next_multiple_of(HUGE_PAGE));
        if needed < *huge_end {
            area.discard(needed, *huge_end - needed);
            *huge_end = needed;
        }
    }
}
