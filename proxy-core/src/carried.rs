//! The payloads that came inside a send queue's requests, until those end.

use std::collections::VecDeque;

use mix_proto::model::SHORT_MESSAGE;

/// A client's buffer for one long payload. Its queues borrow it in turn, since each would
/// otherwise grow to that size for good.
pub struct LongBuffer(Option<Vec<u8>>);

impl Default for LongBuffer {
    fn default() -> Self {
        Self(Some(Vec::new()))
    }
}

/// Where a request's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    /// Behind those of earlier requests.
    Queued,
    /// In the client's [`LongBuffer`].
    Borrowed,
}

#[derive(Default)]
pub struct Payloads {
    queued: VecDeque<u8>,
    /// How many of those bytes proxy-out has taken.
    taken: usize,
    borrowed: Option<Vec<u8>>,
}

impl Payloads {
    /// What it holds of the heap. The client has paid for its own buffer.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.queued.capacity()
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8], long: &mut LongBuffer) -> Kept {
        let Some(mut buffer) = long.0.take_if(|_| bytes.len() > SHORT_MESSAGE) else {
            return self.enqueue(bytes);
        };
        buffer.clear();
        buffer.reserve_exact(bytes.len());
        buffer.extend_from_slice(bytes);
        self.borrowed = Some(buffer);
        Kept::Borrowed
    }

    #[inline]
    pub fn enqueue(&mut self, bytes: &[u8]) -> Kept {
        self.queued.extend(bytes);
        Kept::Queued
    }

    /// Hands `take` the `len` bytes from `offset` of a payload, in one or two parts. Queued bytes
    /// must be taken in order, once.
    #[inline]
    pub fn take(&mut self, kept: Kept, offset: usize, len: usize, mut take: impl FnMut(&[u8])) {
        if let (Kept::Borrowed, Some(buffer)) = (kept, &self.borrowed) {
            return take(&buffer[offset..][..len]);
        }
        let (front, back) = self.queued.as_slices();
        let (start, end) = (self.taken, self.taken + len);
        if start < front.len() {
            take(&front[start..end.min(front.len())]);
        }
        if end > front.len() {
            take(&back[start.saturating_sub(front.len())..end - front.len()]);
        }
        self.taken = end;
    }

    /// All are to be taken again.
    pub fn rewind(&mut self) {
        self.taken = 0;
    }

    /// Forgets the oldest payload, of `len` bytes.
    #[inline]
    pub fn pop(&mut self, kept: Kept, len: usize, long: &mut LongBuffer) {
        match kept {
            Kept::Borrowed => long.0 = self.borrowed.take(),
            Kept::Queued => {
                self.queued.drain(..len);
                // After a rewind, one that the peer already has goes without being taken.
                self.taken = self.taken.saturating_sub(len);
            }
        }
    }

    /// Returns a function that copies each payload in turn, given where it is and its length.
    pub fn reader(&self) -> impl FnMut(Kept, usize) -> Vec<u8> {
        let mut queued = self.queued.iter().copied();
        move |kept, len| match kept {
            Kept::Queued => queued.by_ref().take(len).collect(),
            Kept::Borrowed => self.borrowed.clone().unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_take_turns_with_the_long_buffer_and_keep_none_of_it() {
        let (mut long, bytes) = (LongBuffer::default(), [7; SHORT_MESSAGE + 1]);
        let (mut first, mut second) = (Payloads::default(), Payloads::default());
        assert_eq!(first.push(&bytes, &mut long), Kept::Borrowed);
        assert_eq!(first.push(&[1; 100], &mut long), Kept::Queued);
        assert_eq!(second.push(&bytes, &mut long), Kept::Queued);
        {
            let mut read = first.reader();
            assert_eq!(read(Kept::Borrowed, bytes.len()), bytes);
            assert_eq!(read(Kept::Queued, 100), [1; 100]);
        }
        first.pop(Kept::Borrowed, bytes.len(), &mut long);
        assert!(first.heap_bytes() < SHORT_MESSAGE);
        assert_eq!(second.push(&bytes, &mut long), Kept::Borrowed);
    }
}
