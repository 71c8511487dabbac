//! A client's registered memory, and the checks on each use of it.

use std::collections::HashMap;

use arrayvec::ArrayVec;
use mix_proto::model::{Access, MAX_SEGMENTS, Remote, Segment, Status};
use smallvec::SmallVec;

use crate::budget::Receipt;
use crate::fabric::{MAX_SGES, RegionId, Sge};
use crate::table::Table;

pub enum Store<M> {
    Shared {
        memory: M,
        offset: u64,
        fabric: RegionId,
        pinned: Receipt,
        /// See [`crate::Fabric::relax_order`].
        relaxed: bool,
    },
    /// Ordinary memory, from this address in the client's window space.
    Ordinary(u64),
}

pub struct Region<M> {
    pub domain: u32,
    pub addr: u64,
    pub len: u64,
    pub access: Access,
    pub key: u32,
    pub store: Store<M>,
    /// Spans of requests in send queues that name it, and of receives.
    pub posted: u32,
    pub receiving: u32,
    /// Fragments of peers' requests that are in flight.
    pub visited: u32,
    /// It is being deregistered.
    pub revoked: bool,
    _footprint: Receipt,
}

/// What a client says of a region, or is told.
#[derive(Clone, Copy)]
pub struct RegionInfo {
    pub domain: u32,
    pub addr: u64,
    pub len: u64,
    pub access: Access,
    pub key: u32,
}

/// Checked client memory; never empty.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub region: u32,
    pub len: u32,
    /// An offset in a shared region, or else a window address.
    pub at: u64,
    /// Set for shared memory.
    pub fabric: Option<RegionId>,
}

/// Nearly every request has one or two, and only the others pay for more.
pub type Spans = SmallVec<[Span; 2]>;
/// The most that [`Spans`] takes from the heap.
pub const SPANS_HEAP: usize = MAX_SEGMENTS * size_of::<Span>();
pub type Sges = ArrayVec<Sge, MAX_SGES>;

pub fn save_spans(spans: &[Span]) -> Vec<saved_state::Span> {
    spans.iter().map(|span| saved_state::Span(span.region, span.at, span.len)).collect()
}

impl Span {
    #[inline]
    pub fn sge(self) -> Option<Sge> {
        Some(Sge { region: self.fabric?, len: self.len, offset: self.at })
    }

    #[inline]
    pub fn is_shared(self) -> bool {
        self.fabric.is_some()
    }
}

/// The parts of `spans` that hold the `len` bytes from `offset`.
#[inline]
pub fn parts(spans: &[Span], mut offset: u32, mut len: u32) -> impl Iterator<Item = Span> {
    spans.iter().filter_map(move |span| {
        let skipped = offset.min(span.len);
        let taken = len.min(span.len - skipped);
        (offset, len) = (offset - skipped, len - taken);
        (taken > 0).then(|| Span { len: taken, at: span.at + u64::from(skipped), ..*span })
    })
}

pub struct RegionTable<M> {
    pub table: Table<Region<M>>,
    /// Regions by domain and key, while peers may use them.
    keys: HashMap<(u32, u32), u32>,
    /// The last entry of `keys` that was looked up.
    recent: Option<((u32, u32), u32)>,
}

impl<M> Default for RegionTable<M> {
    fn default() -> Self {
        Self { table: Table::default(), keys: HashMap::new(), recent: None }
    }
}

impl<M> Region<M> {
    /// One that no request names yet.
    pub fn new(info: RegionInfo, store: Store<M>, _footprint: Receipt) -> Self {
        let RegionInfo { domain, addr, len, access, key } = info;
        let (posted, receiving, visited, revoked) = Default::default();
        Self {
            domain,
            addr,
            len,
            access,
            key,
            store,
            posted,
            receiving,
            visited,
            revoked,
            _footprint,
        }
    }

    #[inline]
    fn span(&self, region: u32, offset: u64, len: u32) -> Span {
        match &self.store {
            Store::Shared { fabric, .. } => Span { region, len, at: offset, fabric: Some(*fabric) },
            Store::Ordinary(start) => Span { region, len, at: start + offset, fabric: None },
        }
    }

    #[inline]
    fn allows(&self, offset: u64, len: u64, need: Access) -> bool {
        !self.revoked
            && self.access.contains(need)
            && offset <= self.len
            && len <= self.len - offset
    }
}

impl<M> RegionTable<M> {
    pub fn has_key(&self, domain: u32, key: u32) -> bool {
        self.keys.contains_key(&(domain, key))
    }

    /// Lets proxy-in find a region by its key.
    pub fn publish(&mut self, domain: u32, key: u32, region: u32) {
        self.keys.insert((domain, key), region);
    }

    /// Makes every new use of a region fail, the peers' and the client's own.
    pub fn revoke(&mut self, handle: u32) {
        let Some(region) = self.table.get_mut(handle) else { return };
        region.revoked = true;
        self.keys.remove(&(region.domain, region.key));
        self.recent = None;
    }

    /// Whether the region of a span that was checked earlier may still be used.
    #[inline]
    pub fn is_live(&self, span: Span) -> bool {
        self.table.get(span.region).is_some_and(|region| !region.revoked)
    }

    /// The reverse of [`save_spans`]. A receive may name a region that is gone.
    pub fn restore_spans(&self, saved: &[saved_state::Span]) -> Spans {
        let restore = |&saved_state::Span(region, at, len)| {
            let fabric = match self.table.get(region).map(|region| &region.store) {
                Some(Store::Shared { fabric, .. }) => Some(*fabric),
                Some(Store::Ordinary(_)) => None,
                None => Some(RegionId(0)),
            };
            Span { region, len, at, fabric }
        };
        saved.iter().map(restore).collect()
    }

    /// Bytes of shared memory.
    pub fn shared_bytes(&self) -> u64 {
        let pinned = |region: &Region<M>| match &region.store {
            Store::Shared { pinned, .. } => pinned.amount(),
            Store::Ordinary(_) => 0,
        };
        self.table.values().map(pinned).sum()
    }

    /// Checks a request's segments, appends them to `spans`, and returns their length.
    #[inline]
    pub fn check(
        &self,
        domain: u32,
        segments: &[Segment],
        need: Access,
        spans: &mut Spans,
    ) -> Result<u64, Status> {
        if segments.len() > MAX_SEGMENTS {
            return Err(Status::LOCAL_OPERATION);
        }
        let mut total = 0;
        for &Segment { region: handle, len, offset } in segments.iter().filter(|s| s.len > 0) {
            let fits = |region: &&Region<M>| {
                region.domain == domain && region.allows(offset, len.into(), need)
            };
            let region = self.table.get(handle).filter(fits).ok_or(Status::LOCAL_PROTECTION)?;
            spans.push(region.span(handle, offset, len));
            total += u64::from(len);
        }
        Ok(total)
    }

    /// Counts a request of a send queue into (1) or out of (-1) the regions that it names.
    #[inline]
    pub fn count_posted(&mut self, spans: &[Span], change: i32) {
        for span in spans {
            if let Some(region) = self.table.get_mut(span.region) {
                region.posted = region.posted.wrapping_add_signed(change);
            }
        }
    }

    /// The same for a receive. It does not keep a region from going, so it is checked when used.
    #[inline]
    pub fn count_receive(&mut self, spans: &[Span], change: i32) {
        for span in spans {
            if let Some(region) = self.table.get_mut(span.region) {
                region.receiving = region.receiving.wrapping_add_signed(change);
            }
        }
    }

    /// The same for a fragment of a peer's request.
    #[inline]
    pub fn count_visit(&mut self, span: Span, change: i32) {
        if let Some(region) = self.table.get_mut(span.region) {
            region.visited = region.visited.wrapping_add_signed(change);
        }
    }

    /// Checks a peer's access to `extent` bytes at `remote`, and gives the first `len` of them.
    #[inline]
    pub fn find(
        &mut self,
        domain: u32,
        remote: Remote,
        extent: u64,
        len: u32,
        need: Access,
    ) -> Option<Span> {
        let name = (domain, remote.key);
        let handle = match self.recent {
            Some((recent, handle)) if recent == name => handle,
            _ => self.recent.insert((name, *self.keys.get(&name)?)).1,
        };
        let region = self.table.get(handle)?;
        let offset = remote.addr.checked_sub(region.addr)?;
        region
            .allows(offset, extent.max(len.into()), need)
            .then(|| region.span(handle, offset, len))
    }

    /// Where a span of shared memory is mapped.
    #[inline]
    pub fn memory(&self, span: Span) -> Option<(&M, u64)> {
        match &self.table.get(span.region)?.store {
            Store::Shared { memory, offset, .. } => Some((memory, offset + span.at)),
            Store::Ordinary(_) => None,
        }
    }
}
