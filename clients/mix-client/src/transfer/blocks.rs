//! Naming a peer's memory, and turning a list of blocks into requests.

use super::error::{Error, Result};
use crate::{MemoryKind, Remote};

/// What a peer needs to reach exposed memory. Whoever is connected and holds it has the access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub(super) start: Remote,
    pub(super) size: u64,
    pub(super) kind: MemoryKind,
    pub(super) writable: bool,
}

const TOKEN_VERSION: u8 = 1;

impl Token {
    /// The length of [`Self::to_bytes`].
    pub const LEN: usize = 23;

    /// Bytes of the memory.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether it allows writes as well as reads.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// A form to hand to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let shared = self.kind == MemoryKind::Shared;
        bytes[..3].copy_from_slice(&[TOKEN_VERSION, shared.into(), self.writable.into()]);
        bytes[3..11].copy_from_slice(&self.size.to_le_bytes());
        bytes[11..].copy_from_slice(&self.start.to_bytes());
        bytes
    }

    /// Reads that form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let [TOKEN_VERSION, shared @ 0..=1, writable @ 0..=1, rest @ ..] = bytes else {
                return None;
            };
            let (size, start) = rest.split_first_chunk().filter(|_| bytes.len() == Self::LEN)?;
            let kind = if *shared == 1 { MemoryKind::Shared } else { MemoryKind::Ordinary };
            let (start, size) = (Remote::from_bytes(start)?, u64::from_le_bytes(*size));
            Some(Self { start, size, kind, writable: *writable == 1 })
        };
        read().ok_or_else(|| Error::invalid("these bytes are not a token"))
    }
}

/// One range to move, by its offsets into the local memory and the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Block {
    pub local: u64,
    pub remote: u64,
    pub len: u64,
}

/// Checks every block, joins neighbours, and cuts them into requests of at most `chunk` bytes.
pub(super) fn plan(blocks: &[Block], local: u64, remote: u64, chunk: u64) -> Result<Vec<Block>> {
    let mut requests = Vec::<Block>::with_capacity(blocks.len());
    for (index, &(mut block)) in blocks.iter().enumerate() {
        let len = block.len;
        for (side, at, size) in [("local", block.local, local), ("peer's", block.remote, remote)] {
            if at.checked_add(len).is_none_or(|end| end > size) {
                return Err(Error::invalid(format!(
                    "block {index} has {len} bytes at {at}, and the {side} memory only {size} in all"
                )));
            }
        }
        if let Some(last) = requests.pop_if(|last| {
            last.local + last.len == block.local && last.remote + last.len == block.remote
        }) {
            block = Block { len: last.len + len, ..last };
        }
        requests.extend(split(block, chunk));
    }
    Ok(requests)
}

pub(super) fn split(block: Block, chunk: u64) -> impl Iterator<Item = Block> {
    (0..block.len).step_by(chunk as usize).map(move |at| Block {
        local: block.local + at,
        remote: block.remote + at,
        len: chunk.min(block.len - at),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(triples: &[(u64, u64, u64)]) -> Vec<Block> {
        triples.iter().map(|&(local, remote, len)| Block { local, remote, len }).collect()
    }

    #[test]
    fn only_neighbours_on_both_sides_are_joined_and_none_exceeds_the_chunk() {
        let list = blocks(&[(0, 50, 6), (6, 56, 6), (12, 0, 3), (40, 3, 0), (20, 3, 21)]);
        let requests =
            [(0, 50, 10), (10, 60, 2), (12, 0, 3), (20, 3, 10), (30, 13, 10), (40, 23, 1)];
        assert_eq!(plan(&list, 41, 62, 10), Ok(blocks(&requests)));
    }

    #[test]
    fn a_block_outside_either_memory_is_named() {
        for (bad, side) in
            [((7, 0, 4), "local"), ((0, 17, 4), "peer's"), ((u64::MAX, 0, 2), "local")]
        {
            let error = plan(&blocks(&[(6, 16, 4), bad]), 10, 20, 100).unwrap_err().to_string();
            assert!(error.contains("block 1") && error.contains(side), "{error}");
        }
    }

    #[test]
    fn a_token_survives_its_bytes_and_nothing_else_is_one() {
        let start = Remote { addr: 1 << 50, key: 77 };
        let token = Token { start, size: 5 << 32, kind: MemoryKind::Shared, writable: false };
        let bytes = token.to_bytes();
        assert_eq!(Token::from_bytes(&bytes), Ok(token));
        for bad in [&bytes[..22], &[&bytes[..], &[0]].concat(), &[2; 23], &[]] {
            assert!(Token::from_bytes(bad).is_err(), "{bad:?}");
        }
    }
}
