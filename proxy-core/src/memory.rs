//! Memory that others may change at any time.

use mix_proto::model::Atomic;

/// A handle to mapped memory, which stays mapped while any clone lives. Every range given to it
/// has been checked by the caller; one out of bounds is a bug and panics.
pub trait Memory: Clone {
    /// Bytes in it.
    fn size(&self) -> u64;
    /// Copies bytes out.
    fn read(&self, offset: u64, into: &mut [u8]);
    /// Copies bytes in, the last one last.
    fn place(&self, offset: u64, bytes: &[u8]);
    /// Copies from other memory, the last byte last.
    fn place_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize);
    /// Applies `atomic` at a multiple of 8, and returns the old value.
    fn atomic(&self, offset: u64, atomic: Atomic) -> u64;
    /// Gives whole pages back to the system. Their contents are lost.
    fn discard(&self, offset: u64, len: u64);
    /// Whether another process can be given this shared memory.
    fn can_hand_over(&self) -> bool {
        true
    }

    /// Hints that an unused range, in steps of 2 MiB, is about to be sent from again and again.
    fn prefer_huge_pages(&self, _offset: u64, _len: u64) {}
}
