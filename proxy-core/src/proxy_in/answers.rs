//! Our side of the peer's WC ring.

use mcm_proto::ring::{Doorbell, PeerRing};
use mix_proto::model::{Op, Remote};

pub struct AnswerRing {
    ring: PeerRing,
    /// The last slot written, and the last that the peer has handled.
    head: u16,
    tail: u16,
}

impl AnswerRing {
    pub fn new(ring: PeerRing) -> Self {
        Self { ring, head: 0, tail: 0 }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.head.wrapping_add(1) & self.ring.info().end == self.tail
    }

    /// Learns how far the peer has read. A tail past what we wrote is ignored.
    #[inline]
    pub fn note_tail(&mut self, tail: u32) {
        let end = self.ring.info().end;
        let distance = |to: u16| to.wrapping_sub(self.tail) & end;
        if tail <= end.into() && distance(tail as u16) <= distance(self.head) {
            self.tail = tail as u16;
        }
    }

    /// Takes the next slot, and returns the verb that fills it.
    #[inline]
    pub fn next_slot(&mut self) -> Op {
        self.head = self.head.wrapping_add(1) & self.ring.info().end;
        let target = Remote { addr: self.ring.slot_addr(self.head), key: self.ring.info().key };
        Op::WriteImm(target, Doorbell::Wc(self.head).to_bytes())
    }
}

impl std::fmt::Display for AnswerRing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x?}, head {}, tail {}", self.ring.info(), self.head, self.tail)
    }
}
