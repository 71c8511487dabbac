//! Copies between ordinary client memory and staging.

use super::Atomic;

/// What a copy does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKind {
    /// From the window to staging.
    Fetch,
    /// From staging to the window.
    Place,
    /// The same, with the last byte stored last.
    PlaceLast,
    /// Applies to the 8 bytes in the window, and stores their old value in staging.
    Atomic(Atomic),
}

/// A job for the link's copy engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyJob {
    /// What to do.
    pub kind: CopyKind,
    /// An address in the client's window space. It comes from the client, and the engine checks it.
    pub window: u64,
    /// An offset in the client's staging area.
    pub staging: u64,
    /// Bytes; never 0.
    pub len: u32,
}
