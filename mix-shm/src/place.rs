//! Copying to and from memory that other threads and processes use at the same time.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use mix_proto::model::Atomic;

/// Copies `len` bytes, each as if by a relaxed atomic load and store. So a race with another access
/// gives a mix of old and new bytes, where with `ptr::copy` it is undefined.
///
/// # Safety
/// Both ranges must be mapped, and `to` writable. They may overlap.
#[inline]
pub unsafe fn copy_racy(to: *mut u8, from: *const u8, len: usize) {
    // Rust has no atomic `memmove`. The compiler cannot see into a call from assembly, so it can
    // assume no more of it than of the loop below.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an ordinary C call, on ranges that the caller vouches for.
    unsafe {
        std::arch::asm!(
            "call {}", in(reg) libc::memmove as *const (),
            in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!(
            "blr {}", in(reg) libc::memmove as *const (),
            in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    for step in 0..len {
        use std::sync::atomic::AtomicU8;
        let at = if to.addr() <= from.addr() { step } else { len - 1 - step };
        // SAFETY: both bytes are within the ranges that the caller vouches for.
        unsafe {
            let byte = AtomicU8::from_ptr(from.add(at).cast_mut()).load(Ordering::Relaxed);
            AtomicU8::from_ptr(to.add(at)).store(byte, Ordering::Relaxed);
        }
    }
}

/// Copies `len` bytes so that the last one becomes visible last, which `memcpy` does not promise.
///
/// # Safety
/// As for [`copy_racy`].
#[inline]
pub unsafe fn place(to: *mut u8, from: *const u8, len: usize) {
    let Some(body) = len.checked_sub(1) else { return };
    // SAFETY: every access lies within the two ranges that the caller vouches for.
    unsafe {
        let last = from.add(body).read_volatile();
        copy_racy(to, from, body);
        fence(Ordering::Release);
        store_byte(to.add(body), last);
    }
}

/// Stores one byte, exactly once. An `AtomicU8` may not race with an atomic of another size, and the
/// program may be using the word around it as one.
#[inline]
unsafe fn store_byte(to: *mut u8, byte: u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller vouches for the byte.
    unsafe {
        std::arch::asm!("mov [{}], {}", in(reg) to, in(reg_byte) byte, options(nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("strb {:w}, [{}]", in(reg) u32::from(byte), in(reg) to, options(nostack));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: as above.
    unsafe {
        copy_racy(to, &byte, 1);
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
