//! What a work request id says.
//!
//! A failed completion has no opcode, and one may outlive its queue. So the id holds the kind of
//! queue (2 bits), its slot (22), the slot's generation (16) and the request's number (24).

use std::io;

/// The bits of a request's number.
pub const INDEX_MASK: u32 = (1 << 24) - 1;
/// The most queue pairs, and shared queues, of one worker.
const MAX_SLOTS: usize = 1 << 22;

/// Hands out keys.
#[derive(Default)]
pub struct Generations(u16);

impl Generations {
    /// A key for a new queue in `slot`.
    pub fn next_key(&mut self, slot: usize) -> io::Result<Key> {
        if slot >= MAX_SLOTS {
            return Err(io::Error::other(format!("a worker has at most {MAX_SLOTS} queues")));
        }
        self.0 = self.0.wrapping_add(1);
        Ok(Key::new(slot, self.0))
    }
}

/// The kind of queue that a request was posted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Send = 0,
    Receive = 1,
    Shared = 2,
}

/// Names a queue pair or a shared queue, and not a later one in the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    fn new(slot: usize, generation: u16) -> Self {
        Self((slot as u64) << 16 | u64::from(generation))
    }

    /// Its slot.
    pub fn slot(self) -> usize {
        (self.0 >> 16) as usize
    }

    /// The id of one of its requests.
    pub fn request_id(self, source: Source, number: u32) -> u64 {
        (source as u64) << 62 | self.0 << 24 | u64::from(number & INDEX_MASK)
    }

    /// Undoes `request_id`.
    pub fn split(id: u64) -> (Self, Source, u32) {
        let source = match id >> 62 {
            0 => Source::Send,
            1 => Source::Receive,
            _ => Source::Shared,
        };
        (Self(id << 2 >> 26), source, id as u32 & INDEX_MASK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_fields_do_not_overlap() {
        let key = Key::new(MAX_SLOTS - 1, u16::MAX);
        for source in [Source::Send, Source::Receive, Source::Shared] {
            assert_eq!(Key::split(key.request_id(source, u32::MAX)), (key, source, INDEX_MASK));
        }
        assert_eq!(key.slot(), MAX_SLOTS - 1);
    }
}
