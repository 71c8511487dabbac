//! Words of shared memory: all that rings and wake-ups are built on, so that loom can stand in.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
pub(crate) use std::sync::atomic::{AtomicU64, fence};

use crate::mapping::Mapping;
use crate::place::copy_racy;

/// Up to this many words, a loop is quicker than a call.
const FEW: usize = 16;

/// Relaxed stores of `words` to as many `cells`.
#[inline(always)]
pub(crate) fn store(cells: &[AtomicU64], words: &[u64]) {
    assert_eq!(cells.len(), words.len());
    if words.len() <= FEW {
        return cells.iter().zip(words).for_each(|(cell, word)| cell.store(*word, Relaxed));
    }
    // SAFETY: both are as long, and atomics may be changed through a shared reference.
    unsafe { copy_racy(cells.as_ptr() as *mut u8, words.as_ptr().cast(), size_of_val(words)) }
}

/// Relaxed loads of `words` from as many `cells`.
#[inline]
pub(crate) fn load(cells: &[AtomicU64], words: &mut [u64]) {
    assert_eq!(cells.len(), words.len());
    if words.len() <= FEW {
        return cells.iter().zip(words).for_each(|(cell, word)| *word = cell.load(Relaxed));
    }
    // SAFETY: both are as long, and any bytes are a valid word.
    unsafe { copy_racy(words.as_mut_ptr().cast(), cells.as_ptr().cast(), size_of_val(words)) }
}

/// A run of words in a mapping, which it keeps alive.
#[derive(Clone, Debug)]
pub(crate) struct Cells {
    words: NonNull<[AtomicU64]>,
    _mapping: Arc<Mapping>,
}

// SAFETY: it is a shared reference to atomics, together with what keeps them mapped.
unsafe impl Send for Cells {}
// SAFETY: as above.
unsafe impl Sync for Cells {}

impl Cells {
    /// The words in `len` bytes at `offset`. Panics if they are misaligned or outside.
    pub(crate) fn new(mapping: &Arc<Mapping>, offset: u64, len: u64) -> Self {
        assert!(offset.is_multiple_of(8), "misaligned words");
        let first = NonNull::new(mapping.at(offset, len as usize)).expect("nothing is mapped at 0");
        let words = NonNull::slice_from_raw_parts(first.cast(), len as usize / 8);
        Self { words, _mapping: mapping.clone() }
    }
}

impl Deref for Cells {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: `new` checked range and alignment, and atomics may change at any time.
        unsafe { self.words.as_ref() }
    }
}
