//! The daemon's end of the post ring.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use mix_proto::v5::{MAX_MESSAGE, ring};
use mix_shm::{Mapping, PAGE};

use super::library::{Endpoint, PeerPage};

pub struct PostRing {
    slots: Mapping,
    window: i64,
    tail: PeerPage,
    next: usize,
}

impl PostRing {
    /// It must be withdrawn, or dropped just before `op` is closed.
    pub fn new(op: &Endpoint, tail: i64) -> io::Result<Self> {
        let (slots, tail) = (Mapping::private(PAGE)?, op.map_page(tail)?);
        // SAFETY: the window is withdrawn with the mapping, and we start no transfer on `op`.
        let window = unsafe { op.register(&slots, 0, PAGE as usize, None) }?;
        tail.store(0);
        Ok(Self { slots, window, tail, next: 0 })
    }

    /// Its address for the client.
    pub fn window(&self) -> i64 {
        self.window
    }

    pub fn withdraw(self, op: &Endpoint) {
        // This fails only on a closed connection, whose windows are gone anyway.
        let _ = op.unregister(self.window, PAGE as usize);
    }

    /// Copies the next message out. A client that has left has freed its tail page, so progress is
    /// only reported if `report`.
    pub fn take(&mut self, into: &mut [u8; MAX_MESSAGE], report: bool) -> bool {
        let slot = (self.next * ring::STRIDE) as u64;
        // SAFETY: the word is aligned and inside the mapping, which outlives this call.
        let full =
            unsafe { AtomicU32::from_ptr(self.slots.at(slot + ring::FLAG as u64, 4).cast()) };
        if full.load(Ordering::Acquire) == 0 {
            return false;
        }
        self.slots.read(slot, into);
        full.store(0, Ordering::Release);
        self.next = (self.next + 1) % ring::SLOTS;
        if report {
            // The client may refill the slot once it sees the tail, so the flag is cleared first.
            fence(Ordering::SeqCst);
            self.tail.store(self.next as u32);
            // The page is write-combined: this pushes the store out.
            fence(Ordering::SeqCst);
        }
        true
    }
}
