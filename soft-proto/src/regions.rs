//! Registered memory, and the checks that an adapter makes before it touches any.
//!
//! A region's id is its key, which is drawn at random. So one table serves local and remote
//! requests, and a receive that outlives its region does not find that region's successor.

use std::time::{Duration, Instant};

use mix_proto::model::{Access, Error, ErrorCode, Remote};
use proxy_core::Memory;
use proxy_core::fabric::{DomainId, Event, MAX_SGES, RegionId, Registered, Registration, Sge};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::transport::Span;

/// A scatter or gather list.
pub type Sges = SmallVec<[Sge; MAX_SGES]>;

enum State {
    Registered,
    /// Deregistered, but a stream still reads it. The token is for the event.
    Retiring(Option<u64>),
}

struct Region<M> {
    what: Registration<M>,
    /// Frames whose payload a stream may still read from it.
    loans: u32,
    state: State,
    /// See [`proxy_core::Fabric::relax_order`].
    relaxed: bool,
}

impl<M> Region<M> {
    #[inline]
    fn span(&self, start: u64, len: u32) -> Option<Span<'_, M>> {
        let inside = start <= self.what.len && u64::from(len) <= self.what.len - start;
        let (memory, len) = (&self.what.memory, len as usize);
        inside.then(|| Span { memory, offset: self.what.offset + start, len })
    }
}

/// A worker's registrations.
pub struct RegionTable<M> {
    by_key: FxHashMap<u32, Region<M>>,
    /// Those that are retiring, and when [`Self::overdue`] first saw them so.
    retiring: Vec<(RegionId, Option<Instant>)>,
}

impl<M: Memory> RegionTable<M> {
    pub fn new() -> Self {
        Self { by_key: FxHashMap::default(), retiring: Vec::new() }
    }

    pub fn register(
        &mut self,
        what: Registration<M>,
        mut random: impl FnMut() -> Result<u32, Error>,
    ) -> Result<Registered, Error> {
        let inside = what.offset.checked_add(what.len).is_some_and(|end| end <= what.memory.size());
        if what.len == 0 || !inside || what.addr.checked_add(what.len - 1).is_none() {
            let why = "the range to register is empty, or ends past its memory";
            return Err(Error::new(ErrorCode::Invalid, why));
        }
        let mut key = 0;
        while key == 0 || self.by_key.contains_key(&key) {
            key = random()?;
        }
        self.by_key
            .insert(key, Region { what, loans: 0, state: State::Registered, relaxed: false });
        Ok(Registered { id: RegionId(key), key })
    }

    pub fn relax_order(&mut self, id: RegionId) {
        if let Some(region) = self.by_key.get_mut(&id.0) {
            region.relaxed = true;
        }
    }

    pub fn is_relaxed(&self, id: RegionId) -> bool {
        self.by_key.get(&id.0).is_some_and(|region| region.relaxed)
    }

    /// Makes every new use fail at once. The event waits for the region's loans.
    pub fn deregister(&mut self, id: RegionId, token: Option<u64>, events: &mut Vec<Event>) {
        match self.by_key.get_mut(&id.0) {
            Some(region) if region.loans > 0 => {
                region.state = State::Retiring(token);
                self.retiring.push((id, None));
            }
            _ => self.free(id, token, events),
        }
    }

    fn free(&mut self, id: RegionId, token: Option<u64>, events: &mut Vec<Event>) {
        self.by_key.remove(&id.0);
        events.extend(token.map(|token| Event::Deregistered { token }));
    }

    /// Whether a deregistration may be waiting for loans.
    pub fn any_retiring(&self) -> bool {
        !self.retiring.is_empty()
    }

    /// The regions whose deregistration has been seen waiting for `limit`.
    pub fn overdue(&mut self, now: Instant, limit: Duration) -> Vec<RegionId> {
        let waits = |region: &Region<M>| matches!(region.state, State::Retiring(_));
        self.retiring.retain(|(id, _)| self.by_key.get(&id.0).is_some_and(waits));
        let late = |(id, since): &mut (RegionId, Option<Instant>)| {
            (*since.get_or_insert(now) + limit <= now).then_some(*id)
        };
        self.retiring.iter_mut().filter_map(late).collect()
    }

    /// Keeps the region from ending until [`Self::take_back`].
    pub fn lend(&mut self, id: RegionId) {
        self.by_key.get_mut(&id.0).expect("it has just been checked").loans += 1;
    }

    pub fn take_back(&mut self, id: RegionId, events: &mut Vec<Event>) {
        let region = self.by_key.get_mut(&id.0).expect("a loan keeps its region");
        region.loans -= 1;
        if let (&State::Retiring(token), 0) = (&region.state, region.loans) {
            self.free(id, token, events);
        }
    }

    /// Bytes of a region that is lent, so still there.
    pub fn lent(&self, sge: Sge) -> Span<'_, M> {
        self.by_key[&sge.region.0].span(sge.offset, sge.len).expect("checked when lent")
    }

    #[inline(always)]
    fn find(&self, key: u32, domain: DomainId, access: Access) -> Option<&Region<M>> {
        self.by_key.get(&key).filter(|region| {
            matches!(region.state, State::Registered)
                && region.what.domain == domain
                && region.what.access.contains(access)
        })
    }

    /// The memory that a local request names, if it may use it.
    #[inline]
    pub fn local(&self, domain: DomainId, sge: Sge, access: Access) -> Option<Span<'_, M>> {
        self.find(sge.region.0, domain, access)?.span(sge.offset, sge.len)
    }

    /// The memory that a peer names, if it may use it, and what to call it locally.
    #[inline]
    pub fn remote(
        &self,
        domain: DomainId,
        remote: Remote,
        len: u32,
        access: Access,
    ) -> Option<(Sge, Span<'_, M>)> {
        let region = self.find(remote.key, domain, access)?;
        let offset = remote.addr.checked_sub(region.what.addr)?;
        Some((Sge { region: RegionId(remote.key), len, offset }, region.span(offset, len)?))
    }
}

/// What is left of the piece of `sges` that holds byte `at` of their whole.
#[inline]
pub fn sge_at(sges: &[Sge], mut at: u32) -> Option<Sge> {
    for sge in sges {
        if at < sge.len {
            return Some(Sge { len: sge.len - at, offset: sge.offset + u64::from(at), ..*sge });
        }
        at -= sge.len;
    }
    None
}

/// Bytes in `sges`, or the most that a message can have.
#[inline]
pub fn total_len(sges: &[Sge]) -> u32 {
    sges.iter().fold(0, |sum, sge| sum.saturating_add(sge.len))
}
