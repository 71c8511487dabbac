//! Small private memory, cut from large mappings.
//!
//! Each connection has rings, and a process may have only about 65,000 mappings.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use mix_shm::{Mapping, PAGE};
use parking_lot::Mutex;

/// The address space of one slab. Only the pages that are touched take memory.
const SLAB: u64 = 16 << 20;

/// A mapping that is cut into blocks of one size.
#[derive(Debug)]
struct Slab {
    memory: Arc<Mapping>,
    /// The offsets of the blocks that nobody has. They read as zeros.
    free: Vec<u64>,
}

/// The slabs that have a free block, by block size and then by address. A full one is kept alive by
/// its blocks, and an empty one is unmapped.
static PARTIAL: Mutex<BTreeMap<(u64, usize), Slab>> = Mutex::new(BTreeMap::new());

/// Gives a block back when it is dropped.
struct Lease {
    memory: Arc<Mapping>,
    offset: u64,
    len: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The next user may be another client's connection.
        self.memory.discard(self.offset, self.len);
        let key = (self.len, self.memory.at(0, 0).addr());
        let mut partial = PARTIAL.lock();
        let slab = partial
            .entry(key)
            .or_insert_with(|| Slab { memory: self.memory.clone(), free: vec![] });
        slab.free.push(self.offset);
        if slab.free.len() as u64 == self.memory.size() / self.len {
            partial.remove(&key);
        }
    }
}

/// Zeroed private memory of `len` bytes, rounded up to whole pages.
pub fn allocate(len: u64) -> io::Result<Mapping> {
    // Some kernels have larger pages, and only whole ones can be discarded.
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.map_or(PAGE, |n| n as u64);
    let wanted = len.max(1).next_multiple_of(page);
    // Few sizes, so that few slabs are partly used.
    let len = wanted.next_multiple_of(page.max(wanted.next_power_of_two() / 8));
    let mut partial = PARTIAL.lock();
    let key = match partial.range((len, 0)..=(len, usize::MAX)).next() {
        Some((key, _)) => *key,
        None => {
            let blocks = (SLAB / len).max(1);
            let memory = Arc::new(Mapping::private(blocks * len)?);
            let key = (len, memory.at(0, 0).addr());
            let free = (0..blocks).rev().map(|block| block * len).collect();
            partial.insert(key, Slab { memory, free });
            key
        }
    };
    let slab = partial.get_mut(&key).expect("found or made above");
    let (memory, offset) = (slab.memory.clone(), slab.free.pop().expect("it has a free block"));
    if slab.free.is_empty() {
        partial.remove(&key);
    }
    let mut block = memory.part(offset, wanted);
    block.hold(Lease { memory, offset, len });
    Ok(block)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn blocks_share_mappings_but_no_bytes_and_come_back_zeroed() {
        // A size that no other test of this process uses.
        const LEN: u64 = 5 << 19;
        let mut blocks: Vec<_> = (0..20).map(|_| allocate(LEN).unwrap()).collect();
        let starts = BTreeSet::from_iter(blocks.iter().map(|block| block.at(0, 0).addr()));
        let gaps: Vec<_> = starts.iter().zip(starts.iter().skip(1)).map(|(a, b)| b - a).collect();
        assert!(starts.len() == 20 && gaps.iter().all(|gap| *gap >= LEN as usize));
        assert!(gaps.iter().filter(|gap| **gap == LEN as usize).count() >= 16);

        blocks[3].place(LEN - 1, &[7]);
        let used = blocks.remove(3).at(0, 0);
        let again = [(); 5].map(|()| allocate(LEN).unwrap());
        let mut byte = [9];
        again.iter().find(|block| block.at(0, 0) == used).unwrap().read(LEN - 1, &mut byte);
        assert_eq!(byte, [0]);
        drop((blocks, again));
        assert!(PARTIAL.lock().keys().all(|(len, _)| *len != LEN));
    }
}
