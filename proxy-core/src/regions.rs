//! A client's registered memory, and the checks on each use of it.

use std::collections::HashMap;

use arrayvec::ArrayVec;
use mix_proto::model::{Access, MAX_DIRECT_SEGMENTS, Remote, Segment, Status};

use crate::fabric::{RegionId, Registered, Sge};
use crate::table::Table;

pub enum Store<M> {
    /// `exposed` is what the fabric's key allows, which in a staged domain is not the client's wish.
    Shared {
        memory: M,
        offset: u64,
        fabric: Registered,
        exposed: Access,
    },
    Window(u64),
}

pub struct Region<M> {
    pub domain: u32,
    pub addr: u64,
    pub len: u64,
    pub access: Access,
    pub key: u32,
    pub store: Store<M>,
    /// Spans of posted requests that name it.
    pub posted: u32,
    /// Pieces of peers' requests that are in flight.
    pub visited: u32,
    /// It is being deregistered.
    pub revoked: bool,
}

/// Checked client memory; never empty.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// 0 for a bare window address.
    pub region: u32,
    pub len: u32,
    /// An offset in a shared region, or else a window address.
    pub at: u64,
    /// Set for shared memory.
    pub fabric: Option<RegionId>,
}

pub type Spans = ArrayVec<Span, MAX_DIRECT_SEGMENTS>;
pub type Sges = ArrayVec<Sge, MAX_DIRECT_SEGMENTS>;

impl Span {
    #[inline]
    pub fn sge(self) -> Option<Sge> {
        Some(Sge { region: self.fabric?, len: self.len, offset: self.at })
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

pub struct Regions<M> {
    pub table: Table<Region<M>>,
    /// Regions by domain and key, while peers may use them.
    keys: HashMap<(u32, u32), u32>,
    recent: Option<((u32, u32), u32)>,
    /// Bytes of shared memory.
    pub shared_bytes: u64,
}

impl<M> Default for Regions<M> {
    fn default() -> Self {
        Self { table: Table::default(), keys: HashMap::new(), recent: None, shared_bytes: 0 }
    }
}

impl<M> Region<M> {
    pub fn new(
        domain: u32,
        (addr, len): (u64, u64),
        access: Access,
        key: u32,
        store: Store<M>,
    ) -> Self {
        Self { domain, addr, len, access, key, store, posted: 0, visited: 0, revoked: false }
    }

    #[inline]
    fn span(&self, region: u32, offset: u64, len: u32) -> Span {
        match &self.store {
            Store::Shared { fabric, .. } => {
                Span { region, len, at: offset, fabric: Some(fabric.id) }
            }
            Store::Window(start) => Span { region, len, at: start + offset, fabric: None },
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

impl<M> Regions<M> {
    pub fn has_key(&self, domain: u32, key: u32) -> bool {
        self.keys.contains_key(&(domain, key))
    }

    /// Lets proxy-in find a region by its key.
    pub fn publish(&mut self, domain: u32, key: u32, region: u32) {
        self.keys.insert((domain, key), region);
    }

    /// Makes every new use of a region fail, the peers' and the client's own.
    pub fn revoke(&mut self, region: u32, domain: u32, key: u32) {
        self.table.get_mut(region).into_iter().for_each(|region| region.revoked = true);
        self.keys.remove(&(domain, key));
        self.recent = None;
    }

    /// Checks a request's segments, appends them to `spans` and holds their regions until
    /// [`Self::release`]. Returns their length.
    #[inline]
    pub fn hold(
        &mut self,
        domain: u32,
        segments: &[Segment],
        need: Access,
        spans: &mut Spans,
    ) -> Result<u64, Status> {
        if segments.len() > MAX_DIRECT_SEGMENTS {
            return Err(Status::LOCAL_OPERATION);
        }
        let mut total = 0;
        for &Segment { region: handle, len, offset } in segments.iter().filter(|s| s.len > 0) {
            spans.push(match self.table.get_mut(handle) {
                Some(region)
                    if region.domain == domain && region.allows(offset, len.into(), need) =>
                {
                    region.posted += 1;
                    region.span(handle, offset, len)
                }
                None if handle == 0 && offset.checked_add(len.into()).is_some() => {
                    Span { region: 0, len, at: offset, fabric: None }
                }
                _ => return Err(Status::LOCAL_PROTECTION),
            });
            total += u64::from(len);
        }
        Ok(total)
    }

    #[inline]
    pub fn release(&mut self, spans: &[Span]) {
        for span in spans {
            if let Some(region) = self.table.get_mut(span.region) {
                region.posted -= 1;
            }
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

    /// Counts a peer's piece into or out of a region.
    #[inline]
    pub fn visit(&mut self, region: u32, change: i32) {
        if let Some(region) = self.table.get_mut(region) {
            region.visited = region.visited.wrapping_add_signed(change);
        }
    }

    /// Where a span of shared memory is mapped.
    #[inline]
    pub fn memory(&self, span: Span) -> Option<(&M, u64)> {
        match &self.table.get(span.region)?.store {
            Store::Shared { memory, offset, .. } => Some((memory, offset + span.at)),
            Store::Window(_) => None,
        }
    }

    /// How the peer's daemon names a span, if the fabric gives it the right to.
    #[inline]
    pub fn exposed(&self, span: Span, need: Access) -> Option<Remote> {
        let region = self.table.get(span.region)?;
        match &region.store {
            Store::Shared { fabric, exposed, .. } if exposed.contains(need) => {
                Some(Remote { addr: region.addr + span.at, key: fabric.key })
            }
            _ => None,
        }
    }
}
