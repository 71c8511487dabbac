//! Messages and notices that wait, at either end, and the credits that bound them.

use std::collections::VecDeque;

use super::error::{Error, Result};
use super::frame::{cost, cost_of};
use super::memory::Memory;
use super::promise::Promise;
use crate::MemoryKind;

/// The most that one side holds of the other's untaken messages, and again of its notices.
const WINDOW: u64 = 4 << 20;

/// What is known of a message before it is received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Names it to `receive` and `refuse`.
    pub id: u64,
    /// As the sender gave it.
    pub label: Vec<u8>,
    /// The message's length. The peer chose it: bound it before you allocate.
    pub len: u64,
}

/// A message or notice that has come.
pub(super) struct Arrival {
    pub id: u64,
    /// The label, which takes `label` bytes, and then a short message.
    pub body: Vec<u8>,
    pub label: usize,
    pub len: u64,
    /// Where an offered message waits.
    pub source: Option<MemoryKind>,
}

impl Arrival {
    /// The message itself, unless it is only offered.
    pub fn data(&self) -> Option<&[u8]> {
        Some(&self.body[self.label..]).filter(|data| data.len() as u64 == self.len)
    }

    pub fn envelope(&self) -> Envelope {
        Envelope { id: self.id, label: self.body[..self.label].to_vec(), len: self.len }
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    arrivals: VecDeque<Arrival>,
    /// The window that the peer has used, and the part of it that is free again.
    used: u64,
    freed: u64,
    /// Shared by all who wait for an arrival.
    pub awaited: Option<Promise>,
}

impl Inbox {
    pub fn push(&mut self, arrival: Arrival) -> Result<()> {
        self.used += cost(arrival.body.len());
        if self.used > WINDOW {
            return Err(Error::Protocol("it sent more than it had credit for"));
        }
        self.arrivals.push_back(arrival);
        Ok(())
    }

    pub fn front(&self) -> Option<&Arrival> {
        self.arrivals.front()
    }

    /// Takes out the first that `wanted` picks.
    pub fn remove(&mut self, wanted: impl Fn(&Arrival) -> bool) -> Option<Arrival> {
        let arrival = self.arrivals.remove(self.arrivals.iter().position(wanted)?)?;
        self.freed += cost(arrival.body.len());
        Some(arrival)
    }

    /// What is held back stays below this, which leaves the peer room for any frame.
    pub fn owes_credit(&self) -> bool {
        self.freed >= WINDOW / 4
    }

    pub fn take_credit(&mut self) -> u64 {
        self.used -= self.freed;
        std::mem::take(&mut self.freed)
    }
}

/// A frame that needs credit, and what its delivery settles.
pub(super) struct Letter {
    pub frame: Vec<u8>,
    pub promise: Promise,
    /// The id, if it is an offer. Then it is not the delivery that settles it.
    pub offer: Option<u64>,
    /// What a notice's transfer has used, to be let go as that is settled.
    pub memory: Option<Memory>,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub letters: VecDeque<Letter>,
    used: u64,
}

impl Outbox {
    /// The next letter, if the peer has room for it.
    pub fn admit(&mut self) -> Option<Letter> {
        let letter =
            self.letters.pop_front_if(|next| self.used + cost_of(&next.frame) <= WINDOW)?;
        self.used += cost_of(&letter.frame);
        Some(letter)
    }

    pub fn credit(&mut self, amount: u64) -> Result<()> {
        let used = self.used.checked_sub(amount);
        self.used = used.ok_or(Error::Protocol("it gave back credit that was never used"))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame::{Header, MAX_LABEL, MAX_SHORT};
    use super::*;

    fn arrival(len: usize) -> Arrival {
        Arrival { source: None, id: 0, body: vec![0; len], label: 0, len: len as u64 }
    }

    #[test]
    fn a_sender_stops_exactly_where_its_receiver_would_object() {
        let (mut outbox, mut inbox, len) =
            (Outbox::default(), Inbox::default(), MAX_LABEL + MAX_SHORT);
        outbox.letters.extend((0..40).map(|_| Letter {
            frame: Header::Notice.encode(&[], len),
            promise: Promise::default(),
            offer: None,
            memory: None,
        }));
        while outbox.admit().is_some() {
            inbox.push(arrival(len)).unwrap();
        }
        while !inbox.owes_credit() {
            inbox.remove(|_| true).unwrap();
        }
        outbox.credit(inbox.take_credit()).unwrap();
        let waiting = outbox.letters.len();
        while outbox.admit().is_some() {
            inbox.push(arrival(len)).unwrap();
        }
        assert!((1..waiting).contains(&outbox.letters.len()));
        assert!(matches!(inbox.push(arrival(len)), Err(Error::Protocol(_))));
        assert!(matches!(outbox.credit(WINDOW + 1), Err(Error::Protocol(_))));
    }
}
