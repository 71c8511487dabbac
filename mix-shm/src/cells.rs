//! Words of shared memory: all that rings and wake-ups are built on, so that loom can stand in.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
pub(crate) use std::sync::atomic::fence;

use crate::Mapping;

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
