//! What carries plain MIX.

use mix_proto::model::CopyJob;
use mix_proto::v5::MAX_MESSAGE;
use proxy_core::Memory;

/// One of a client's two byte streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// Requests, their replies, and work.
    Op = 0,
    /// Events; and from the client, its RTU and its rejects.
    Ev = 1,
}

/// A client's streams, post ring and copy engine. No call blocks.
///
/// The methods from `staging` on are those of [`proxy_core::Link`].
pub trait Transport {
    /// The memory that it maps.
    type Memory: Memory;

    /// Reads what has come, and says how much. When nothing can have, it makes no system call.
    fn read(&mut self, channel: Channel, into: &mut [u8]) -> usize;
    /// Makes the next `read` look, whether or not the stream has been reported ready.
    fn recheck(&mut self, channel: Channel);
    /// Writes what fits, and says how much. If not all does, the link is woken once more fits.
    fn write(&mut self, channel: Channel, bytes: &[u8]) -> usize;
    /// Whether the client has closed an endpoint.
    fn hung_up(&self) -> bool;

    /// Whether the client may ask for the post ring.
    fn offers_ring(&self) -> bool {
        false
    }
    /// Sets up an empty ring that reports its progress at the client's window address `tail`, and
    /// returns the ring's own window address.
    fn map_ring(&mut self, _tail: i64) -> Option<i64> {
        None
    }
    /// Ends the ring, if there is one.
    fn unmap_ring(&mut self) {}
    /// Copies the ring's next message out and frees its slot. False if there is none.
    fn take_from_ring(&mut self, _into: &mut [u8; MAX_MESSAGE]) -> bool {
        false
    }

    /// The staging area.
    fn staging(&self) -> &Self::Memory;
    /// Starts a copy.
    fn copy(&mut self, token: u64, job: &CopyJob);
    /// A finished copy.
    fn copied(&mut self) -> Option<(u64, Result<(), i32>)>;
    /// Whether each copy finishes before the next one starts.
    fn copies_in_order(&self) -> bool;
    /// Publishes the copies that were started.
    fn flush(&mut self);
    /// Asks to be woken for finished copies and the ring. False if it must still be polled.
    fn rest(&mut self) -> bool;
    /// It is being polled again.
    fn resume(&mut self);
}
