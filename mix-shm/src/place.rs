//! Storing into memory that a program may be polling.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

use mix_proto::model::Atomic;

/// Copies `len` bytes so that the last one becomes visible last, which `memcpy` does not promise.
///
/// # Safety
/// Both ranges must be mapped, and `to` writable. They may overlap.
#[inline]
pub unsafe fn place(to: *mut u8, from: *const u8, len: usize) {
    let Some(body) = len.checked_sub(1) else { return };
    // SAFETY: every access lies within the two ranges that the caller vouches for.
    unsafe {
        let last = from.add(body).read_volatile();
        std::ptr::copy(from, to, body);
        fence(Ordering::Release);
        AtomicU8::from_ptr(to.add(body)).store(last, Ordering::Release);
    }
}

/// Applies `atomic` to `word`, and returns the old value.
#[inline]
pub fn apply_atomic(word: &AtomicU64, atomic: Atomic) -> u64 {
    match atomic {
        Atomic::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
        Atomic::CompareSwap { expected, new } => word
            .compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst)
            .unwrap_or_else(|found| found),
    }
}
