//! Registered memory, and the checks that an adapter makes before it touches any.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::io;

use mix_proto::model::{Access, Error, ErrorCode, Remote};
use mix_shm::Mapping;
use proxy_core::fabric::{DomainId, Event, RegionId, Registered, Registration, Sge};
use slab::Slab;

use crate::Mem;

/// Numbers that cannot be guessed, of which none repeats until all have been used.
pub(super) struct Shuffle {
    secret: [u8; blake3::KEY_LEN],
    half_bits: u32,
    count: u32,
}

impl Shuffle {
    /// For numbers of `bits` bits, an even count up to 32.
    pub fn new(bits: u32) -> io::Result<Self> {
        Ok(Self { secret: super::random()?, half_bits: bits / 2, count: 0 })
    }

    /// The next number that is neither 0 nor `taken`: a counter, through a Feistel network.
    pub fn draw(&mut self, taken: impl Fn(u32) -> bool) -> u32 {
        let mask = (1 << self.half_bits) - 1;
        loop {
            self.count = self.count.wrapping_add(1);
            let (mut left, mut right) = (self.count >> self.half_bits & mask, self.count & mask);
            for round in 0..10 {
                let hash = blake3::keyed_hash(&self.secret, &(round << 16 | right).to_le_bytes());
                let [low, high, ..] = *hash.as_bytes();
                (left, right) = (right, left ^ u32::from(u16::from_le_bytes([low, high])) & mask);
            }
            let number = left << self.half_bits | right;
            if number != 0 && !taken(number) {
                return number;
            }
        }
    }
}

/// Enough of a hash for keys that we drew at random.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u32(u32::from(*byte)));
    }

    #[inline]
    fn write_u32(&mut self, key: u32) {
        self.0 = (self.0 ^ u64::from(key)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// Checked bytes of a region.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub memory: &'a Mem,
    /// Within `memory`.
    pub offset: u64,
    pub len: usize,
}

impl Span<'_> {
    #[inline]
    pub fn mapping(&self) -> &Mapping {
        &self.memory.0
    }

    /// Its first `len` bytes, or all if it has fewer.
    #[inline]
    pub fn first(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }
}

enum Life {
    Registered,
    /// Deregistered, but a stream still reads it. The token is for the event.
    Retiring(Option<u64>),
}

struct Region {
    what: Registration<Mem>,
    key: u32,
    /// Frames whose payload a stream may still read from it.
    loans: u32,
    life: Life,
}

impl Region {
    #[inline]
    fn span(&self, start: u64, len: u32) -> Option<Span<'_>> {
        let inside = start <= self.what.len && u64::from(len) <= self.what.len - start;
        let (memory, len) = (&self.what.memory, len as usize);
        inside.then(|| Span { memory, offset: self.what.offset + start, len })
    }

    #[inline]
    fn allows(&self, domain: DomainId, access: Access) -> bool {
        self.what.domain == domain && self.what.access.contains(access)
    }
}

/// A worker's registrations.
pub(super) struct Regions {
    regions: Slab<Region>,
    by_key: HashMap<u32, RegionId, BuildHasherDefault<KeyHasher>>,
    keys: Shuffle,
    domains: Slab<()>,
}

impl Regions {
    pub fn new() -> io::Result<Self> {
        let keys = Shuffle::new(32)?;
        Ok(Self { regions: Slab::new(), by_key: HashMap::default(), keys, domains: Slab::new() })
    }

    pub fn create_domain(&mut self) -> DomainId {
        DomainId(self.domains.insert(()) as u32)
    }

    pub fn destroy_domain(&mut self, domain: DomainId) {
        self.domains.try_remove(domain.0 as usize);
    }

    pub fn register(&mut self, what: Registration<Mem>) -> Result<Registered, Error> {
        let inside =
            what.offset.checked_add(what.len).is_some_and(|end| end <= what.memory.0.size());
        if what.len == 0 || !inside || what.addr.checked_add(what.len - 1).is_none() {
            let why = "the range to register is empty, or ends past its memory";
            return Err(Error::new(ErrorCode::Invalid, why));
        }
        let key = self.keys.draw(|key| self.by_key.contains_key(&key));
        let region = Region { what, key, loans: 0, life: Life::Registered };
        let id = RegionId(self.regions.insert(region) as u32);
        self.by_key.insert(key, id);
        Ok(Registered { id, key })
    }

    /// Makes the key fail at once. Returns true if the rest must wait for loans.
    pub fn deregister(
        &mut self,
        id: RegionId,
        token: Option<u64>,
        events: &mut Vec<Event>,
    ) -> bool {
        let Some(region) = self.regions.get_mut(id.0 as usize) else {
            events.extend(token.map(|token| Event::Deregistered { token }));
            return false;
        };
        self.by_key.remove(&region.key);
        region.life = Life::Retiring(token);
        !self.free_if_unused(id, events)
    }

    fn free_if_unused(&mut self, id: RegionId, events: &mut Vec<Event>) -> bool {
        let region = &self.regions[id.0 as usize];
        let (Life::Retiring(token), 0) = (&region.life, region.loans) else { return false };
        events.extend(token.map(|token| Event::Deregistered { token }));
        self.regions.remove(id.0 as usize);
        true
    }

    /// The key that a region has or had. It tells the region from a later one with the same id.
    pub fn key_of(&self, id: RegionId) -> Option<u32> {
        self.regions.get(id.0 as usize).map(|region| region.key)
    }

    /// Keeps the region from ending until [`Self::take_back`].
    pub fn lend(&mut self, id: RegionId) {
        self.regions[id.0 as usize].loans += 1;
    }

    pub fn take_back(&mut self, id: RegionId, events: &mut Vec<Event>) {
        self.regions[id.0 as usize].loans -= 1;
        self.free_if_unused(id, events);
    }

    /// Bytes of a region that is lent, so still there.
    pub fn lent(&self, sge: Sge) -> Span<'_> {
        self.regions[sge.region.0 as usize].span(sge.offset, sge.len).expect("checked when lent")
    }

    /// The memory that a local request names, if it may use it.
    #[inline]
    pub fn local(&self, domain: DomainId, sge: Sge, access: Access) -> Option<Span<'_>> {
        let region = self.regions.get(sge.region.0 as usize)?;
        let usable = region.allows(domain, access) && matches!(region.life, Life::Registered);
        region.span(sge.offset, sge.len).filter(|_| usable)
    }

    /// The memory that a peer names, if it may use it, and what to call it locally.
    #[inline]
    pub fn remote(
        &self,
        domain: DomainId,
        remote: Remote,
        len: u32,
        access: Access,
    ) -> Option<(Sge, Span<'_>)> {
        let id = *self.by_key.get(&remote.key)?;
        let region =
            self.regions.get(id.0 as usize).filter(|region| region.allows(domain, access))?;
        let offset = remote.addr.checked_sub(region.what.addr)?;
        Some((Sge { region: id, len, offset }, region.span(offset, len)?))
    }
}

/// What is left of the piece of `sges` that holds byte `at` of their whole.
pub(super) fn piece_at(sges: &[Sge], mut at: u32) -> Option<Sge> {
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
pub(super) fn total_len(sges: &[Sge]) -> u32 {
    sges.iter().fold(0, |sum, sge| sum.saturating_add(sge.len))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_shuffle_gives_every_number_once_in_an_order_of_its_own() {
        let lap = || {
            let mut shuffle = Shuffle::new(10).unwrap();
            (1..1024).map(|_| shuffle.draw(|_| false)).collect::<Vec<_>>()
        };
        assert_eq!(lap().into_iter().collect::<HashSet<_>>(), (1..1024).collect());
        assert_ne!(lap(), lap());
    }
}
