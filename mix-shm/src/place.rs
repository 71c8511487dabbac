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
    #[cfg(target_arch = "x86_64")]
    if stalls_string_copy(to.addr(), from.addr(), len) {
        // SAFETY: the caller vouches for the ranges, which are long enough and apart.
        return unsafe { copy_by_vectors(to, from, len) };
    }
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

/// Whether these separate ranges are ones that `memmove` may copy at a quarter of its speed. It uses
/// `rep movsb` from about 2 KiB on, which AMD's Zen runs slowly if the target is 1 to 31 bytes further
/// into its page than the source. Staging starts a page, and `malloc`'s large blocks 16 bytes in.
#[cfg(target_arch = "x86_64")]
#[inline]
fn stalls_string_copy(to: usize, from: usize, len: usize) -> bool {
    len >= 2048 && (1..32).contains(&(to.wrapping_sub(from) % 4096)) && to.abs_diff(from) >= len
}

/// [`copy_racy`] for ranges of at least 64 bytes that do not overlap. It stores each byte once.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_by_vectors(to: *mut u8, from: *const u8, len: usize) {
    let (whole, rest) = (len / 64 * 64, len % 64);
    // SAFETY: the loop stays within the first `whole` bytes of each range, and the call within the rest.
    unsafe {
        std::arch::asm!(
            "2:",
            "movups {a}, [{from} + {at}]",
            "movups {b}, [{from} + {at} + 16]",
            "movups {c}, [{from} + {at} + 32]",
            "movups {d}, [{from} + {at} + 48]",
            "movups [{to} + {at}], {a}",
            "movups [{to} + {at} + 16], {b}",
            "movups [{to} + {at} + 32], {c}",
            "movups [{to} + {at} + 48], {d}",
            "add {at}, 64",
            "cmp {at}, {whole}",
            "jb 2b",
            to = in(reg) to, from = in(reg) from, whole = in(reg) whole, at = inout(reg) 0_usize => _,
            a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
            options(nostack),
        );
        copy_racy(to.add(whole), from.add(whole), rest);
    }
}

/// Copies `len` bytes so that the last one becomes visible last, which `memcpy` does not promise.
///
/// # Safety
/// As for [`copy_racy`].
#[inline]
pub unsafe fn place(to: *mut u8, from: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len == 8 && to.cast::<u64>().is_aligned() {
        // Flags and counters are such words. As from an adapter, one shows whole or not at all.
        // SAFETY: the caller vouches for both words. Stores are not reordered on this processor.
        return unsafe {
            std::arch::asm!(
                "mov {word}, [{from}]", "mov [{to}], {word}",
                word = out(reg) _, from = in(reg) from, to = in(reg) to, options(nostack, preserves_flags),
            );
        };
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_at_any_distance_in_a_page_with_or_without_overlap() {
        let before: Vec<u8> = (0..32_000).map(|at| (at % 251) as u8).collect();
        for to in
            [0, 8_192, 16_384].into_iter().flat_map(|page| [0, 1, 16, 31, 32].map(|at| page + at))
        {
            for len in [2047, 2048, 2049, 2111, 8_176, 9_000] {
                let (mut found, mut expected) = (before.clone(), before.clone());
                expected.copy_within(8_192..8_192 + len, to);
                let start = found.as_mut_ptr();
                // SAFETY: both ranges are inside `found`.
                unsafe { copy_racy(start.add(to), start.add(8_192), len) };
                assert!(found == expected, "{len} bytes to {to}");
            }
        }
    }
}
