//! Real memory behind the core's trait.

use std::sync::Arc;

use mix_proto::model::Atomic;
use mix_shm::Mapping;
use proxy_core::Memory;

/// A shared handle to a mapping.
#[derive(Clone, Debug)]
pub struct Mem(pub Arc<Mapping>);

impl Mem {
    /// Zeroed private memory of at least `len` bytes, which costs no mapping of its own.
    pub fn allocate(len: u64) -> std::io::Result<Self> {
        crate::pool::allocate(len).map(Self::from)
    }
}

impl From<Mapping> for Mem {
    fn from(mapping: Mapping) -> Self {
        Self(Arc::new(mapping))
    }
}

impl Memory for Mem {
    #[inline]
    fn size(&self) -> u64 {
        self.0.size()
    }

    #[inline]
    fn read(&self, offset: u64, into: &mut [u8]) {
        self.0.read(offset, into);
    }

    #[inline]
    fn place(&self, offset: u64, bytes: &[u8]) {
        self.0.place(offset, bytes);
    }

    #[inline]
    fn place_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize) {
        self.0.place_from(offset, &source.0, source_offset, len);
    }

    #[inline]
    fn atomic(&self, offset: u64, atomic: Atomic) -> u64 {
        mix_shm::apply_atomic(self.0.word(offset), atomic)
    }

    fn discard(&self, offset: u64, len: u64) {
        self.0.discard(offset, len);
    }

    fn can_hand_over(&self) -> bool {
        !self.0.pieces().is_empty()
    }

    fn prefer_huge_pages(&self, offset: u64, len: u64) {
        if let [piece] = self.0.pieces() {
            mix_shm::prefer_huge_pages(&piece.fd, piece.offset + offset, len);
        }
    }
}
