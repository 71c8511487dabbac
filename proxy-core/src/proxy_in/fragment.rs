//! The part of a WR entry that has one destination, and what is done with its data.

use mcm_proto::ring::{Flags, WcEntry};
use mix_proto::model::{Atomic, Remote, Status};

use super::checker::Entry;
use crate::context::Context;
use crate::env::Platform;
use crate::memory::Memory;
use crate::regions::Span;
use crate::staging::Lease;

#[derive(Clone, Copy)]
pub enum Action {
    /// An empty request, or one that is refused.
    Nothing,
    /// The fabric reads straight into shared memory.
    Pull(Span),
    /// The data is in staging, or will be once the fabric has read it.
    Place(Span),
    /// The data is at this offset of the rings' memory, and goes to shared memory.
    Store(Span, u64),
    /// The same, but it is a whole message that goes to the client with its completion.
    Carry(Span, u64),
    /// Serves a read: the data goes to this place in the peer.
    Push(Span, Remote),
    Atomic(Span, Atomic),
}

impl Action {
    #[inline]
    pub fn span(self) -> Option<Span> {
        match self {
            Self::Nothing => None,
            Self::Pull(span)
            | Self::Place(span)
            | Self::Store(span, _)
            | Self::Carry(span, _)
            | Self::Push(span, _)
            | Self::Atomic(span, _) => Some(span),
        }
    }
}

pub struct Fragment {
    pub action: Action,
    pub lease: Option<Lease>,
    /// It may go on once this many of our fabric requests are done.
    pub after: u64,
    pub copying: bool,
    /// It holds the first or the last byte of a request.
    pub first: bool,
    pub last: bool,
    pub ends_entry: bool,
    /// It belongs to the oldest claimed receive.
    pub receives: bool,
    pub status: Status,
    pub answer: WcEntry,
}

impl Fragment {
    /// One that does nothing, and ends its entry with `status`.
    #[inline]
    pub fn new(entry: &Entry, status: Status) -> Self {
        Self {
            action: Action::Nothing,
            lease: None,
            after: 0,
            copying: false,
            first: entry.done == 0 && entry.wr.flags().contains(Flags::FIRST),
            last: false,
            ends_entry: true,
            receives: entry.started && entry.uses_receive(),
            status,
            answer: WcEntry::answering(&entry.wr, entry.slot),
        }
    }

    /// Its answer, with what an atomic on ordinary memory has left in staging.
    #[inline]
    pub fn answer_with_value<P: Platform>(&self, cx: &Context<P>) -> WcEntry {
        let mut answer = self.answer;
        if let (Action::Atomic(..), Some(lease)) = (self.action, self.lease) {
            let mut value = [0; 8];
            cx.client.staging.memory(lease).read(lease.offset, &mut value);
            answer.value = u64::from_ne_bytes(value).into();
        }
        answer
    }
}
