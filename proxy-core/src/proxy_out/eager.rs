//! The sender's account of the peer's eager buffer.
//!
//! A payload that is written there ahead of its entry saves the round trip of a read. Space is taken
//! and given back in order, as in a ring, but a payload never wraps around.

/// Longer payloads move faster by reads, which the buffer's size does not limit.
const WAITS_UP_TO: u32 = 1 << 10;

pub struct EagerBuffer {
    size: u32,
    /// Where the newest payload ends, and where the last one that was given back did.
    head: u32,
    tail: u32,
    payloads: u32,
}

fn padded(len: u32) -> u32 {
    len.next_multiple_of(64)
}

impl EagerBuffer {
    pub fn new(size: u32) -> Self {
        Self { size, head: 0, tail: 0, payloads: 0 }
    }

    /// The longest payload that fits now. The head stays a step short of the tail, so that they are
    /// equal only when the buffer is empty.
    #[inline]
    pub fn room(&self) -> u32 {
        match self.head >= self.tail {
            true => (self.size - self.head).max(self.tail.saturating_sub(64)),
            false => self.tail - self.head - 64,
        }
    }

    /// Whether a payload of `len` bytes had better wait until earlier ones have made room. A read
    /// for each costs a stream of short ones two thirds of its rate.
    #[inline]
    pub fn is_worth_a_wait(&self, len: u32) -> bool {
        len <= WAITS_UP_TO.min(self.size / 8) && self.payloads > 0 && len > self.room()
    }

    /// Takes space for at most [`Self::room`] bytes, and returns its offset.
    #[inline]
    pub fn take(&mut self, len: u32) -> u32 {
        let offset = if self.head + len > self.size { 0 } else { self.head };
        (self.head, self.payloads) = (offset + padded(len), self.payloads + 1);
        offset
    }

    /// Gives the oldest payload's space back.
    #[inline]
    pub fn give_back(&mut self, offset: u32, len: u32) {
        (self.tail, self.payloads) = (offset + padded(len), self.payloads - 1);
        if self.payloads == 0 {
            // Starting over keeps a ping-pong within the same few cache lines.
            (self.head, self.tail) = (0, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn payloads_never_overlap_or_leave_the_buffer() {
        let (mut buffer, mut held) = (EagerBuffer::new(16384), VecDeque::new());
        let (mut rng, mut wraps) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..100_000 {
            let len = rng.u32(1..=6000);
            if len <= buffer.room() && rng.u8(..4) > 0 {
                let at = buffer.take(len);
                assert!(at + len <= 16384);
                assert!(held.iter().all(|(start, n)| at >= start + n || at + len <= *start));
                wraps += u32::from(at == 0 && !held.is_empty());
                held.push_back((at, len));
            } else if let Some((at, len)) = held.pop_front() {
                buffer.give_back(at, len);
            }
        }
        assert!(wraps > 1000);
    }
}
