//! Copies between ordinary memory and staging that the client has not mapped.
//!
//! They pass, a chunk at a time, through one buffer at the end of the staging area. That buffer is
//! held only while the client itself copies, so no peer can keep it from the others.

use std::collections::VecDeque;

use mix_proto::model::{CopyJob, CopyKind};

use crate::link::Link;
use crate::memory::Memory;

/// The link's token for a chunk. No engine's token is 0, since no handle is.
pub const CHUNK: u64 = 0;

/// What is left of a copy.
pub struct Relayed<M> {
    pub token: u64,
    pub kind: CopyKind,
    pub window: u64,
    pub len: u32,
    pub memory: M,
    pub offset: u64,
}

pub struct Relay<M> {
    /// Where the buffer is in the area.
    buffer: u64,
    chunk: u32,
    /// The first has a chunk with the client.
    copies: VecDeque<Relayed<M>>,
}

impl<M: Memory> Relay<M> {
    pub fn new(buffer: u64, chunk: u32) -> Self {
        Self { buffer, chunk, copies: VecDeque::new() }
    }

    pub fn push<L: Link<Memory = M> + ?Sized>(&mut self, link: &mut L, copy: Relayed<M>) {
        self.copies.push_back(copy);
        if self.copies.len() == 1 {
            self.start_chunk(link);
        }
    }

    fn start_chunk<L: Link<Memory = M> + ?Sized>(&self, link: &mut L) {
        let Some(copy) = self.copies.front() else { return };
        let len = copy.len.min(self.chunk);
        if matches!(copy.kind, CopyKind::Place | CopyKind::PlaceLast) {
            link.staging().place_from(self.buffer, &copy.memory, copy.offset, len as usize);
        }
        let kind = match copy.kind {
            CopyKind::PlaceLast if len < copy.len => CopyKind::Place,
            kind => kind,
        };
        link.copy(CHUNK, &CopyJob { kind, window: copy.window, staging: self.buffer, len });
    }

    /// A chunk has ended. Returns the token of the copy that ends with it, if one does.
    pub fn chunk_copied<L: Link<Memory = M> + ?Sized>(
        &mut self,
        link: &mut L,
        ok: bool,
    ) -> Option<u64> {
        let copy = self.copies.front_mut()?;
        let len = copy.len.min(self.chunk);
        if ok && matches!(copy.kind, CopyKind::Fetch | CopyKind::Atomic(_)) {
            copy.memory.place_from(copy.offset, link.staging(), self.buffer, len as usize);
        }
        copy.len -= len;
        (copy.window, copy.offset) = (copy.window + u64::from(len), copy.offset + u64::from(len));
        let ended = self.copies.pop_front_if(|copy| !ok || copy.len == 0);
        self.start_chunk(link);
        ended.map(|copy| copy.token)
    }
}
