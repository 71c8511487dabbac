//! Objects behind generation-checked 32-bit handles, which is all the room that MIX has.

use mix_proto::model::{Error, ErrorCode};

use crate::handover::damaged;

const INDEX_BITS: u32 = 20;
const INDEX_MASK: u32 = (1 << INDEX_BITS) - 1;
const GENERATION: u32 = 1 << INDEX_BITS;

/// A handle is never 0, and never names a second object.
pub struct Table<T> {
    slots: Vec<(u32, Option<T>)>,
    free: Vec<u32>,
    len: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new(), len: 0 }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether `insert` may be called.
    pub fn has_room(&self) -> bool {
        !self.free.is_empty() || self.slots.len() <= INDEX_MASK as usize
    }

    /// Refuses one more of `what` where the client has as many as it may.
    pub fn check_room(&self, limit: u32, what: &str) -> Result<(), Error> {
        if self.len < limit && self.has_room() {
            return Ok(());
        }
        let text = format!("the daemon's limit of {limit} {what} per client is reached");
        Err(Error::new(ErrorCode::Limit, text))
    }

    /// The handle that `insert` will give next.
    pub fn next_handle(&self) -> u32 {
        self.free.last().copied().unwrap_or(GENERATION | self.slots.len() as u32)
    }

    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> u32 {
        let handle = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0, None));
            GENERATION | (self.slots.len() as u32 - 1)
        });
        self.slots[(handle & INDEX_MASK) as usize] = (handle, Some(make(handle)));
        self.len += 1;
        handle
    }

    #[inline]
    pub fn get(&self, handle: u32) -> Option<&T> {
        let (current, value) = self.slots.get((handle & INDEX_MASK) as usize)?;
        value.as_ref().filter(|_| *current == handle)
    }

    #[inline]
    pub fn get_mut(&mut self, handle: u32) -> Option<&mut T> {
        let (current, value) = self.slots.get_mut((handle & INDEX_MASK) as usize)?;
        value.as_mut().filter(|_| *current == handle)
    }

    pub fn remove(&mut self, handle: u32) -> Option<T> {
        self.get(handle)?;
        // A slot that has run out of generations is left empty for good.
        self.free.extend(handle.checked_add(GENERATION));
        self.len -= 1;
        self.slots[(handle & INDEX_MASK) as usize].1.take()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|(_, value)| value.as_ref())
    }

    pub fn handles(&self) -> Vec<u32> {
        self.slots.iter().filter(|(_, value)| value.is_some()).map(|(handle, _)| *handle).collect()
    }

    pub fn save<S>(&self, mut save: impl FnMut(&T) -> S) -> saved_state::Table<S> {
        let used = self.slots.iter().filter_map(|(handle, value)| Some((*handle, value.as_ref()?)));
        let entries = used.map(|(handle, value)| (handle, save(value))).collect();
        saved_state::Table { slots: self.slots.len() as u32, entries, free: self.free.clone() }
    }

    /// Makes one whose handles, past and future, are those of `saved`.
    pub fn restore<S>(
        saved: saved_state::Table<S>,
        mut restore: impl FnMut(u32, S) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let mut slots: Vec<_> = (0..saved.slots).map(|_| (0, None)).collect();
        let len = saved.entries.len() as u32;
        for (handle, value) in saved.entries {
            let slot = slots.get_mut((handle & INDEX_MASK) as usize).ok_or_else(damaged)?;
            *slot = (handle, Some(restore(handle, value)?));
        }
        Ok(Self { slots, free: saved.free, len })
    }

    /// Empties it for good.
    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(self).slots.into_iter().filter_map(|(_, value)| value)
    }
}

pub fn unknown_handle(what: &str, handle: u32) -> Error {
    Error::new(ErrorCode::Invalid, format!("this client has no {what} {handle:#x}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_never_comes_back() {
        let (mut table, mut seen) = (Table::default(), std::collections::HashSet::new());
        for round in 0..10_000 {
            let handle = table.insert(|_| round);
            assert!(handle != 0 && seen.insert(handle));
            assert_eq!(table.remove(handle), Some(round));
            assert_eq!(table.get(handle), None);
        }
        assert_eq!(table.slots.len(), 3);
    }
}
