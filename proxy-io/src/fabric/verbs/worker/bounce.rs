//! Registered slots for what atomics return, and for inline data that the adapter will not take.

use std::io;
use std::sync::Arc;

use mix_proto::model::MAX_INLINE;
use mix_shm::PAGE;

use crate::fabric::verbs::sys::{Buffer, Domain, Sge};

const SLOT: u64 = MAX_INLINE as u64;
/// Buffers double from one page up to this many.
const MAX_PAGES: u64 = 16;

/// A slot that is in use.
#[derive(Clone, Copy)]
pub struct Slot {
    buffer: u32,
    offset: u32,
}

/// The slots of one protection domain. It starts with one page, so that work can always go on, and
/// grows for as long as memory can be pinned.
pub struct Bounce {
    pub domain: Arc<Domain>,
    buffers: Vec<Buffer>,
    free: Vec<Slot>,
    /// Requests for a slot to refuse before trying to grow again.
    back_off: u32,
}

impl Bounce {
    /// Pins the first page.
    pub fn new(domain: Arc<Domain>) -> io::Result<Self> {
        let mut bounce = Self { domain, buffers: Vec::new(), free: Vec::new(), back_off: 0 };
        bounce.grow()?;
        Ok(bounce)
    }

    fn grow(&mut self) -> io::Result<()> {
        let buffer = self.buffers.len() as u32;
        let len = PAGE << buffer.min(MAX_PAGES.ilog2());
        self.buffers.push(Buffer::new(&self.domain, len)?);
        self.free
            .extend((0..len as u32).step_by(SLOT as usize).map(|offset| Slot { buffer, offset }));
        Ok(())
    }

    /// Copies `bytes` into a slot, if there is one.
    pub fn take(&mut self, bytes: &[u8]) -> Option<(Slot, Sge)> {
        if self.free.is_empty() {
            self.back_off = match self.back_off {
                0 => self.grow().map_or(1000, |()| 0),
                left => left - 1,
            };
        }
        let slot = self.free.pop()?;
        let buffer = &self.buffers[slot.buffer as usize];
        buffer.memory().place(slot.offset.into(), bytes);
        Some((slot, buffer.sge(slot.offset.into(), bytes.len() as u32)))
    }

    /// What an atomic has left in a slot.
    pub fn word(&self, slot: Slot) -> u64 {
        let mut word = [0; 8];
        self.buffers[slot.buffer as usize].memory().read(slot.offset.into(), &mut word);
        u64::from_ne_bytes(word)
    }

    /// Frees a slot that the adapter has finished with.
    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}
