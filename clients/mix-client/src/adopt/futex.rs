//! Sleeping on a word, which signal and fork handlers may do.

use std::sync::atomic::AtomicU32;

fn futex(word: &AtomicU32, op: i32, value: u32) {
    let op = op | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: waiting and waking only read the word.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), op, value, 0usize) };
}

pub(super) fn wait_while(word: &AtomicU32, value: u32) {
    futex(word, libc::FUTEX_WAIT, value);
}

pub(super) fn wake_all(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX as u32);
}
