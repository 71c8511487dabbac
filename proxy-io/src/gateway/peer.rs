//! What the gateway keeps about another daemon's tenant, and the pacing of CM messages to it.
//!
//! An ordinary user's UDP receive buffer holds some 200 datagrams. So only [`WINDOW`] are sent
//! beyond the last one that the peer has acknowledged. Nothing is ever sent twice: loss is still
//! the connection manager's business.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::wire::{ACK_WANTED, Message};

const WINDOW: u16 = 96;
const ACK_EVERY: u16 = 16;
/// With the window shut, one message goes out this often, in case the acknowledgements were lost.
const PROBE_EVERY: Duration = Duration::from_millis(25);
/// A queue that makes no progress for this long is dropped.
const PATIENCE: Duration = Duration::from_secs(5);

/// One tenant of another daemon.
pub struct Peer {
    /// The address of ours that it last sent to.
    pub local: Option<IpAddr>,
    /// When it was last sent to or heard from.
    pub used: Instant,
    /// The messages that wait.
    pub queue: VecDeque<Message>,
    sent: u16,
    acknowledged: u16,
    last_sent: Instant,
    progress: Instant,
}

impl Peer {
    /// One that nothing is known about.
    pub fn new(now: Instant) -> Self {
        Self {
            local: None,
            used: now,
            queue: VecDeque::new(),
            sent: 0,
            acknowledged: 0,
            last_sent: now,
            progress: now,
        }
    }

    /// Adds a message to the queue.
    pub fn push(&mut self, message: Message, now: Instant) {
        if self.queue.is_empty() {
            self.progress = now;
        }
        self.queue.push_back(message);
    }

    fn is_shut(&self) -> bool {
        self.sent.wrapping_sub(self.acknowledged) >= WINDOW
    }

    /// When the next message may go.
    pub fn due(&self) -> Instant {
        self.last_sent + if self.is_shut() { PROBE_EVERY } else { Duration::ZERO }
    }

    /// The next message, with its place in the window filled in.
    pub fn front(&mut self) -> Option<&Message> {
        let count = self.sent.wrapping_add(1);
        let ask = self.is_shut() || count.is_multiple_of(ACK_EVERY);
        let message = self.queue.front_mut()?;
        (message.count, message.flags) = (count, if ask { ACK_WANTED } else { 0 });
        Some(message)
    }

    /// Notes that the next message has gone.
    pub fn note_sent(&mut self, now: Instant) {
        self.queue.pop_front();
        (self.sent, self.last_sent) = (self.sent.wrapping_add(1), now);
        if self.queue.is_empty() {
            self.queue.shrink_to(usize::from(WINDOW));
        }
    }

    /// Notes that the peer has read up to `count`.
    pub fn acknowledge(&mut self, count: u16, now: Instant) {
        if count.wrapping_sub(self.acknowledged) <= self.sent.wrapping_sub(self.acknowledged) {
            (self.acknowledged, self.progress) = (count, now);
        }
    }

    /// When to give up on the queue.
    pub fn expiry(&self) -> Instant {
        self.progress + PATIENCE
    }

    /// Drops the queue and opens the window. Returns how many messages that cost.
    pub fn reset(&mut self) -> usize {
        self.acknowledged = self.sent;
        std::mem::take(&mut self.queue).len()
    }
}
