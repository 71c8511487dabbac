//! A ring of variable-length records with one producer and one consumer, neither of which trusts
//! the other, and the flag by which either can sleep.
//!
//! Indices count words and never wrap; a record may run over the ring's end. Each side keeps its
//! own index privately and a cached copy of the other's, which it checks whenever it reloads it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use mix_proto::ext::{Malformed, record_words};

use crate::cells::{self, Cells, fence};

/// The shared words of one ring. The number of slots is a power of two.
#[derive(Clone, Debug)]
pub struct Ring {
    pub(crate) slots: Cells,
    pub(crate) tail: Cells,
    pub(crate) head: Cells,
}

impl Ring {
    /// How many words the producer claims to have published, for a look without a [`Consumer`].
    #[inline]
    pub fn published(&self) -> u64 {
        self.tail[0].load(Acquire)
    }

    /// The slot of `position`, and how many of `len` words fit between it and the ring's end.
    #[inline]
    fn span(&self, position: u64, len: usize) -> (usize, usize) {
        let slot = position as usize & (self.slots.len() - 1);
        (slot, len.min(self.slots.len() - slot))
    }

    #[inline(always)]
    pub(crate) fn write(&self, position: u64, words: &[u64]) {
        let (slot, len) = self.span(position, words.len());
        cells::store(&self.slots[slot..slot + len], &words[..len]);
        if len < words.len() {
            cells::store(&self.slots[..words.len() - len], &words[len..]);
        }
    }

    #[inline(always)]
    fn read(&self, position: u64, words: &mut [u64]) {
        let (slot, len) = self.span(position, words.len());
        cells::load(&self.slots[slot..slot + len], &mut words[..len]);
        if len < words.len() {
            cells::load(&self.slots[..words.len() - len], &mut words[len..]);
        }
    }
}

/// The writing end. No record may be longer than three quarters of the ring, since the consumer
/// may keep the rest.
#[derive(Debug)]
pub struct Producer {
    ring: Ring,
    tail: u64,
    published: u64,
    head: u64,
}

impl Producer {
    /// The writing end of an unused ring.
    pub fn new(ring: Ring) -> Self {
        Self { ring, tail: 0, published: 0, head: 0 }
    }

    /// The writing end of a ring that another has left at these [indices](Self::indices).
    pub fn resume(ring: Ring, (tail, head): (u64, u64)) -> Self {
        Self { ring, tail, published: tail, head }
    }

    /// Its tail, which must be published, and the head as it last saw it.
    pub fn indices(&self) -> (u64, u64) {
        (self.tail, self.head)
    }

    /// Whether a record of `words` fits now.
    #[inline]
    pub fn has_room(&mut self, words: usize) -> Result<bool, Malformed> {
        let (end, size) = (self.tail + words as u64, self.ring.slots.len() as u64);
        if end - self.head > size {
            // Acquire: the consumer has finished with the slots that it gave back.
            let head = self.ring.head[0].load(Acquire);
            if head < self.head || head > self.published {
                return Err(Malformed("a ring's head is out of range"));
            }
            self.head = head;
        }
        Ok(end - self.head <= size)
    }

    /// Writes a record if it fits. The consumer sees it after [`Self::publish`].
    #[inline(always)]
    pub fn push(&mut self, record: &[u64]) -> Result<bool, Malformed> {
        if !self.has_room(record.len())? {
            return Ok(false);
        }
        self.ring.write(self.tail, record);
        self.tail += record.len() as u64;
        Ok(true)
    }

    /// Shows the consumer what was pushed. If true, there was something: wake it if it sleeps.
    #[inline]
    pub fn publish(&mut self) -> bool {
        if self.published == self.tail {
            return false;
        }
        self.published = self.tail;
        self.ring.tail[0].store(self.tail, Release);
        true
    }
}

/// The reading end.
#[derive(Debug)]
pub struct Consumer {
    ring: Ring,
    head: u64,
    released: u64,
    tail: u64,
}

impl Consumer {
    /// The reading end of an unused ring.
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: 0, released: 0, tail: 0 }
    }

    /// The reading end of a ring that another has left at these [indices](Self::indices).
    pub fn resume(ring: Ring, (head, released): (u64, u64)) -> Self {
        Self { ring, head, released, tail: head }
    }

    /// Its position, and how far it has given slots back.
    pub fn indices(&self) -> (u64, u64) {
        (self.head, self.released)
    }

    /// Words read so far.
    #[inline]
    pub fn position(&self) -> u64 {
        self.head
    }

    /// Looks for new records, and returns the position after the last one.
    #[inline]
    pub fn refresh(&mut self) -> Result<u64, Malformed> {
        let tail = self.ring.published();
        if tail < self.tail || tail - self.released > self.ring.slots.len() as u64 {
            return Err(Malformed("a ring's tail is out of range"));
        }
        self.tail = tail;
        Ok(tail)
    }

    /// Whether there is a record to pop. Looks for new ones only when the known ones are used up.
    #[inline]
    pub fn has_record(&mut self) -> Result<bool, Malformed> {
        Ok(self.head != self.tail || self.head != self.refresh()?)
    }

    /// Copies out the next of the records known so far. Each shared word is read once.
    #[inline(always)]
    pub fn pop<'a>(&mut self, into: &'a mut [u64]) -> Result<Option<&'a [u64]>, Malformed> {
        self.pop_with(into.len(), |_| into)
    }

    /// The same into a buffer that grows as needed, for records of up to `most` words.
    #[inline(always)]
    pub fn pop_growing<'a>(
        &mut self,
        into: &'a mut Vec<u64>,
        most: usize,
    ) -> Result<Option<&'a [u64]>, Malformed> {
        self.pop_with(most, |len| {
            if into.len() < len {
                into.resize(len, 0);
            }
            into
        })
    }

    #[inline(always)]
    fn pop_with<'a>(
        &mut self,
        most: usize,
        buffer: impl FnOnce(usize) -> &'a mut [u64],
    ) -> Result<Option<&'a [u64]>, Malformed> {
        if self.head == self.tail {
            return Ok(None);
        }
        let first = self.ring.slots[self.ring.span(self.head, 1).0].load(Relaxed);
        let len = record_words(first);
        if len == 0 || len > most || len as u64 > self.tail - self.head {
            return Err(Malformed("a record in a ring has an impossible length"));
        }
        let record = &mut buffer(len)[..len];
        record[0] = first;
        self.ring.read(self.head + 1, &mut record[1..]);
        self.head += len as u64;
        Ok(Some(record))
    }

    /// Gives slots back once a quarter of the ring has been read, which a producer that waits for
    /// room is sure to see. If true, it did: wake the producer if it sleeps.
    #[inline]
    pub fn release(&mut self) -> bool {
        if self.head - self.released < self.ring.slots.len() as u64 / 4 {
            return false;
        }
        self.released = self.head;
        self.ring.head[0].store(self.head, Release);
        true
    }
}

/// A side's request to be woken when the other moves any index.
///
/// The sleeper arms, looks at its rings once more, and sleeps. The other side moves an index, then
/// claims the flag. With a full fence on each side, at least one of them sees the other's store.
#[derive(Clone, Debug)]
pub struct SleepFlag(pub(crate) Cells);

impl SleepFlag {
    /// Asks for a wake-up. Look once more afterwards.
    #[inline]
    pub fn arm(&self) {
        // A swap, since loom does not order a plain store against the swaps of others.
        self.0[0].swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Withdraws the request. Whatever was published by one who claimed it is now visible.
    #[inline]
    pub fn disarm(&self) {
        self.0[0].swap(0, Acquire);
    }

    /// Called after moving an index. If true, the caller must wake the sleeper.
    #[inline]
    pub fn claim(&self) -> bool {
        fence(SeqCst);
        self.0[0].load(Relaxed) != 0 && self.0[0].swap(0, Release) != 0
    }
}
