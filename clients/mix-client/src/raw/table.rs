//! Objects by handle. Finding one takes no lock, and each has a lock of its own.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, RwLock, RwLockReadGuard, RwLockWriteGuard,
};

/// Slots that one handle may take in each level.
const BUCKET: usize = 4;
/// Level `n` has 4^(n+1) buckets, so the last has one for every handle.
const LEVELS: usize = 16;

pub(super) type Locked<'a, T> = MappedRwLockWriteGuard<'a, T>;

/// On cache lines of its own, so that threads that use neighbours do not slow each other.
#[repr(align(128))]
struct Place<T>(RwLock<Option<(u32, T)>>);

/// Nothing of a slot is freed before the table, so a reader needs no protection from a removal.
struct Slot<T> {
    /// 0 while it is free. Only a hint: the handle under the lock decides.
    handle: AtomicU32,
    place: OnceLock<Box<Place<T>>>,
}

/// A hash table that grows by adding a larger level, and never moves an entry.
pub(super) struct Table<T> {
    levels: [OnceLock<Box<[Slot<T>]>>; LEVELS],
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { levels: [const { OnceLock::new() }; LEVELS] }
    }
}

#[inline]
fn bucket<T>(level: &[Slot<T>], handle: u32) -> &[Slot<T>] {
    // Fibonacci hashing, scaled to the number of buckets.
    let hash = u64::from(handle.wrapping_mul(0x9e37_79b9));
    let index = (hash * (level.len() / BUCKET) as u64) >> 32;
    &level[index as usize * BUCKET..][..BUCKET]
}

impl<T> Table<T> {
    /// `handle` is not 0, and not in the table.
    pub fn insert(&self, handle: u32, value: T) {
        let empty = |_| Slot { handle: AtomicU32::new(0), place: OnceLock::new() };
        let levels = self.levels.iter().zip(1..);
        let slot = levels
            .map(|(level, n)| level.get_or_init(|| (0..BUCKET << (2 * n)).map(empty).collect()))
            .flat_map(|level| bucket(level, handle))
            .find(|slot| slot.handle.compare_exchange(0, handle, Acquire, Relaxed).is_ok())
            .expect("the last level has a bucket for every handle");
        let place = slot.place.get_or_init(|| Box::new(Place(RwLock::new(None))));
        *place.0.write() = Some((handle, value));
    }

    #[inline(always)]
    fn slot(&self, handle: u32) -> Option<&Slot<T>> {
        for level in &self.levels {
            for slot in bucket(level.get()?, handle) {
                if slot.handle.load(Relaxed) == handle {
                    return Some(slot);
                }
            }
        }
        None
    }

    /// Whether it had the object a moment ago.
    #[inline]
    pub fn contains(&self, handle: u32) -> bool {
        handle != 0 && self.slot(handle).is_some()
    }

    #[inline(always)]
    pub fn read(&self, handle: u32) -> Option<MappedRwLockReadGuard<'_, T>> {
        RwLockReadGuard::try_map(self.slot(handle)?.place.get()?.0.read(), |entry| {
            entry.as_ref().filter(|entry| entry.0 == handle).map(|entry| &entry.1)
        })
        .ok()
    }

    #[inline(always)]
    pub fn lock(&self, handle: u32) -> Option<Locked<'_, T>> {
        RwLockWriteGuard::try_map(self.slot(handle)?.place.get()?.0.write(), |entry| {
            entry.as_mut().filter(|entry| entry.0 == handle).map(|entry| &mut entry.1)
        })
        .ok()
    }

    /// Takes an object out, once nobody holds its lock.
    pub fn remove(&self, handle: u32) -> Option<T> {
        self.remove_if(handle, |_| true)
    }

    pub fn remove_if(&self, handle: u32, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let slot = self.slot(handle)?;
        let mut entry = slot.place.get()?.0.write();
        let (_, value) = entry.take_if(|entry| entry.0 == handle && wanted(&entry.1))?;
        slot.handle.store(0, Release);
        Some(value)
    }

    /// The handles in it, in order.
    pub fn handles(&self) -> Vec<u32> {
        let slots = self.levels.iter().map_while(OnceLock::get).flatten();
        let mut handles: Vec<_> =
            slots.map(|slot| slot.handle.load(Relaxed)).filter(|handle| *handle != 0).collect();
        handles.sort_unstable();
        handles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handles_of_any_pattern_are_found_in_few_levels_until_they_are_removed() {
        for stride in [1, 64, 1 << 16] {
            let (table, handles) = (Table::default(), (1..=20_000).map(|n| n * stride));
            handles.clone().for_each(|handle| table.insert(handle, handle + 1));
            assert!(table.levels[8].get().is_none(), "stride {stride}");
            assert!(table.handles().into_iter().eq(handles.clone()));
            for handle in handles {
                assert_eq!(table.read(handle).as_deref(), Some(&(handle + 1)));
                assert_eq!(table.remove(handle), Some(handle + 1));
                assert!(table.lock(handle).is_none() && table.lock(0).is_none());
            }
        }
    }

    #[test]
    fn one_objects_lock_holds_up_no_other() {
        let table = Table::default();
        table.insert(1, 0);
        let _held = table.lock(1);
        for handle in 2..1000 {
            table.insert(handle, 0);
            *table.lock(handle).unwrap() += 1;
            assert_eq!(table.remove(handle), Some(1));
        }
    }
}
