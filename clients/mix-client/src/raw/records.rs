//! Where records of the submission ring are built.

use std::cell::RefCell;
use std::sync::Arc;

use mix_proto::ext::carrying_words;
use mix_proto::model::SHORT_MESSAGE;
use parking_lot::Mutex;

thread_local! {
    /// No longer, since every thread of the program gives it out of its stack.
    static SHORT: RefCell<[u64; carrying_words(SHORT_MESSAGE)]> = const { RefCell::new([0; _]) };
}

/// Lends room for any record but one with a long payload.
#[inline(always)]
pub(super) fn with_short<T>(build: impl FnOnce(&mut [u64]) -> T) -> T {
    // Inside `with`, `build` would not be inlined, and all that it uses would be copied for it.
    // SAFETY: it has no destructor, so it lives as long as this thread.
    let record = unsafe { &*SHORT.with(std::ptr::from_ref) };
    build(&mut *record.borrow_mut())
}

/// Room for a record with a payload beyond [`SHORT_MESSAGE`]. A client has one such request
/// outstanding at a time: carrying costs copies, which a stream would not win back, and the daemon
/// has one buffer for it.
#[derive(Default)]
pub(super) struct LongRecord(Mutex<(Vec<u64>, Arc<()>)>);

/// Held for as long as that request is outstanding.
pub(super) struct LongTurn(#[expect(dead_code, reason = "it is held to be dropped")] Arc<()>);

impl LongRecord {
    /// Lends it for `bytes` of payload, if nobody has the turn. `build` says whether it posted.
    pub fn try_with(
        &self,
        bytes: usize,
        build: impl FnOnce(&mut [u64]) -> bool,
    ) -> Option<LongTurn> {
        let mut guard = self.0.try_lock().filter(|guard| Arc::strong_count(&guard.1) == 1)?;
        let (record, turn) = &mut *guard;
        record.resize(record.len().max(carrying_words(bytes)), 0);
        build(record).then(|| LongTurn(turn.clone()))
    }
}
