//! A count for every address, kept as the places where it changes.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each entry gives the count from its address up to the next entry. It is 0 before the first.
#[derive(Debug)]
pub(super) struct Counts(BTreeMap<usize, usize>);

impl Counts {
    pub(super) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn at(&self, addr: usize) -> usize {
        self.0.range(..=addr).next_back().map_or(0, |(_, count)| *count)
    }

    pub(super) fn add(&mut self, range: &Range<usize>) {
        self.change(range, |count| count + 1);
    }

    pub(super) fn remove(&mut self, range: &Range<usize>) {
        self.change(range, |count| count - 1);
    }

    fn change(&mut self, range: &Range<usize>, by: fn(usize) -> usize) {
        for bound in [range.start, range.end] {
            self.0.insert(bound, self.at(bound));
        }
        self.0.range_mut(range.clone()).for_each(|(_, count)| *count = by(*count));
        for bound in [range.start, range.end] {
            if self.at(bound) == bound.checked_sub(1).map_or(0, |before| self.at(before)) {
                self.0.remove(&bound);
            }
        }
    }

    /// Cuts `range` where the count changes.
    pub(super) fn parts(&self, range: &Range<usize>) -> Vec<(Range<usize>, usize)> {
        let cuts = self.0.range(range.start + 1..range.end).map(|(addr, _)| *addr);
        let mut start = range.start;
        cuts.chain([range.end])
            .map(|end| {
                let part = std::mem::replace(&mut start, end)..end;
                (part.clone(), self.at(part.start))
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_ranges_add_up_and_leave_nothing_behind() {
        let mut counts = Counts::new();
        let ranges = [10..30, 20..40, 40..50];
        ranges.iter().for_each(|range| counts.add(range));
        let expected = [(0..10, 0), (10..20, 1), (20..30, 2), (30..50, 1), (50..60, 0)];
        assert_eq!(counts.parts(&(0..60)), expected);
        assert_eq!(counts.parts(&(22..25)), [(22..25, 2)]);
        ranges.iter().for_each(|range| counts.remove(range));
        assert!(counts.is_empty());
    }
}
