//! What `send` and `recv` agree on.
//!
//! The connection request carries an [`Offer`], and the reply a [`Window`]: a ring of slots in the
//! receiver's memory. The sender writes each piece of the file into the next slot, with its length
//! as the immediate, and gets a credit back once the slot is free. Its last note has the length and
//! the checksum, and the receiver answers once the file is in place.

use std::fs::File;
use std::time::Instant;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use mix_client::Remote;
use nix::fcntl::{FcntlArg, fcntl};
use xxhash_rust::xxh3::Xxh3Default;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::endpoint::rate;

/// Names the protocol and its version.
const MAGIC: [u8; 8] = *b"mpxyfil1";
/// Bytes in a slot.
pub const SLOT_SIZE: usize = 512 << 10;
/// Slots in the ring. Together they fit well within a memlock limit of 8 MiB.
pub const SLOTS: usize = 4;
/// The depth of each queue: the slots, their credits and the last notes, with room to spare.
pub const DEPTH: u32 = 4 * SLOTS as u32;

/// The sender's private data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    magic: [u8; 8],
    size: U64,
}

impl Offer {
    /// Announces a file that is expected to have this size.
    pub fn new(size: Option<u64>) -> Self {
        Self { magic: MAGIC, size: size.unwrap_or(u64::MAX).into() }
    }

    /// `None` if the peer is something else.
    pub fn parse(private: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(private).ok()?.0).filter(|offer| offer.magic == MAGIC)
    }

    /// The size, for the progress bar.
    pub fn size(&self) -> Option<u64> {
        Some(self.size.get()).filter(|size| *size != u64::MAX)
    }
}

/// The receiver's private data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    magic: [u8; 8],
    addr: U64,
    key: U32,
}

impl Window {
    /// Describes the ring that starts at `ring`.
    pub fn new(ring: Remote) -> Self {
        Self { magic: MAGIC, addr: ring.addr.into(), key: ring.key.into() }
    }

    /// `None` if the peer is something else.
    pub fn parse(private: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(private).ok()?.0).filter(|window| window.magic == MAGIC)
    }

    /// Where piece number `piece` goes.
    pub fn slot(&self, piece: usize) -> Remote {
        let addr = self.addr.get().wrapping_add(slot_offset(piece) as u64);
        Remote { addr, key: self.key.get() }
    }
}

/// Where piece number `piece` is in the ring.
pub fn slot_offset(piece: usize) -> usize {
    piece % SLOTS * SLOT_SIZE
}

/// Lets a pipe hold whole pieces. Anything else refuses, which is fine.
pub fn widen_pipe(file: &File) {
    let _ = fcntl(file, FcntlArg::F_SETPIPE_SZ(2 * SLOT_SIZE as i32));
}

/// Counts and hashes the bytes that have passed, and shows their progress on a terminal.
pub struct Progress {
    bytes: u64,
    hasher: Box<Xxh3Default>,
    began: Instant,
    bar: ProgressBar,
}

impl Progress {
    /// Starts the clock.
    pub fn new(size: Option<u64>, quiet: bool) -> Self {
        let (bar, template) = match size {
            _ if quiet => (ProgressBar::hidden(), ""),
            Some(size) => (
                ProgressBar::new(size),
                "{wide_bar} {bytes} of {total_bytes}, {decimal_bytes_per_sec}, {eta} left",
            ),
            None => (ProgressBar::no_length(), "{spinner} {bytes}, {decimal_bytes_per_sec}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bytes: 0, hasher: Box::default(), began: Instant::now(), bar }
    }

    /// Adds a piece.
    pub fn add(&mut self, piece: &[u8]) {
        self.hasher.update(piece);
        self.bytes += piece.len() as u64;
        self.bar.set_position(self.bytes);
    }

    /// The bytes so far, and their checksum.
    pub fn total(&self) -> (u64, u128) {
        (self.bytes, self.hasher.digest128())
    }

    /// Clears the bar, and sums the transfer up.
    pub fn finish(self) -> String {
        let seconds = self.began.elapsed().as_secs_f64();
        let (bytes, checksum) = self.total();
        let speed = rate(bytes as f64 / seconds);
        format!("{} in {seconds:.2} s ({speed}), xxh128 {checksum:032x}", HumanBytes(bytes))
    }
}
