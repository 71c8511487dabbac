//! Memory as a plain vector.

use std::cell::RefCell;
use std::rc::Rc;

use mix_proto::model::Atomic;
use proxy_core::Memory;

#[derive(Clone, Debug)]
pub struct Bytes(Rc<RefCell<Vec<u8>>>);

impl Bytes {
    pub fn new(len: u64) -> Self {
        Self(Rc::new(RefCell::new(vec![0; len as usize])))
    }

    pub fn get(&self, offset: u64, len: u32) -> Vec<u8> {
        self.0.borrow()[offset as usize..][..len as usize].to_vec()
    }

    pub fn holds(&self, offset: u64, bytes: &[u8]) -> bool {
        self.0.borrow()[offset as usize..][..bytes.len()] == *bytes
    }

    pub fn fill(&self, offset: u64, len: u64, byte: u8) {
        self.0.borrow_mut()[offset as usize..][..len as usize].fill(byte);
    }
}

pub fn apply(atomic: Atomic, old: u64) -> u64 {
    match atomic {
        Atomic::FetchAdd(add) => old.wrapping_add(add),
        Atomic::CompareSwap { expected, new } if old == expected => new,
        Atomic::CompareSwap { .. } => old,
    }
}

impl Memory for Bytes {
    fn size(&self) -> u64 {
        self.0.borrow().len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0.borrow()[offset as usize..][..into.len()]);
    }

    fn place(&self, offset: u64, bytes: &[u8]) {
        self.0.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn place_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize) {
        self.place(offset, &source.get(source_offset, len as u32));
    }

    fn atomic(&self, offset: u64, atomic: Atomic) -> u64 {
        assert!(offset.is_multiple_of(8), "misaligned atomic");
        let mut old = [0; 8];
        self.read(offset, &mut old);
        self.place(offset, &apply(atomic, u64::from_ne_bytes(old)).to_ne_bytes());
        u64::from_ne_bytes(old)
    }

    fn discard(&self, offset: u64, len: u64) {
        self.fill(offset, len, 0);
    }
}
