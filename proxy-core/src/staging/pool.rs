//! Address space in one half of a client's staging area.

use crate::memory::Memory;

/// Extents from this size up are worth huge pages, which halve the cost of sending from them.
/// Inbound ones are sent from too, when the peer reads.
const BULK: u64 = 64 << 10;
const HUGE_PAGE: u64 = 2 << 20;

pub struct Pool {
    start: u64,
    pub size: u64,
    /// Bytes of its extents that engines hold.
    pub held: u64,
    /// The offsets and ends of its extents, in order.
    ranges: Vec<(u64, u64)>,
    /// Huge pages were asked for up to here. They go back to the system only whole.
    huge_end: u64,
}

impl Pool {
    pub fn new(start: u64, size: u64) -> Self {
        Self { start, size, held: 0, ranges: Vec::new(), huge_end: start }
    }

    /// The offset of the first gap of `len` bytes, which is then taken.
    pub fn allocate<M: Memory>(&mut self, area: &M, len: u64) -> Option<u64> {
        let (mut offset, mut position) = (self.start, 0);
        while let Some((_, end)) =
            self.ranges.get(position).filter(|(start, _)| start - offset < len)
        {
            (offset, position) = (*end, position + 1);
        }
        let limit = self.start + self.size;
        if offset + len > limit {
            return None;
        }
        let wanted = (offset + len).next_multiple_of(HUGE_PAGE);
        if len >= BULK && (self.huge_end + 1..=limit).contains(&wanted) {
            area.prefer_huge_pages(self.huge_end, wanted - self.huge_end);
            self.huge_end = wanted;
        }
        self.ranges.insert(position, (offset, offset + len));
        Some(offset)
    }

    /// Gives a range back, and its pages to the system.
    pub fn free<M: Memory>(&mut self, area: &M, offset: u64, len: u64) {
        if offset + len > self.huge_end {
            area.discard(offset, len);
        }
        self.ranges.retain(|(start, _)| *start != offset);
        let needed =
            self.ranges.last().map_or(self.start, |(_, end)| end.next_multiple_of(HUGE_PAGE));
        if needed < self.huge_end {
            area.discard(needed, self.huge_end - needed);
            self.huge_end = needed;
        }
    }
}
