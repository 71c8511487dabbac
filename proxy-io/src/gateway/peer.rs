//! What the gateway keeps about another daemon, and the pacing of CM messages to it.
//!
//! An ordinary user's UDP receive buffer holds some 300 datagrams. So only [`WINDOW`] are sent
//! beyond the last one that the peer has acknowledged. Nothing is ever sent twice: loss is still
//! the connection manager's business.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::guard::Clock;
use super::wire::{ACK_WANTED, Header, Kind};

const WINDOW: u16 = 96;
const ACK_EVERY: u16 = 16;
/// With the window shut, one message goes out this often, in case the acknowledgements were lost.
const PROBE_EVERY: Duration = Duration::from_millis(25);
/// A queue that makes no progress for this long is dropped.
const PATIENCE: Duration = Duration::from_secs(5);

/// Another daemon.
pub struct Peer {
    /// Its clock, once it has shown it.
    pub clock: Option<Clock>,
    /// The address of ours that it last sent to.
    pub local: Option<IpAddr>,
    /// Its synthetic LID.
    pub lid: u16,
    /// When it was last sent to or heard from.
    pub used: Instant,
    /// The messages that wait.
    pub queue: VecDeque<(Kind, Vec<u8>)>,
    sent: u16,
    acknowledged: u16,
    last_sent: Instant,
    progress: Instant,
}

impl Peer {
    /// One that nothing is known about.
    pub fn new(lid: u16, now: Instant) -> Self {
        Self {
            clock: None,
            local: None,
            lid,
            used: now,
            queue: VecDeque::new(),
            sent: 0,
            acknowledged: 0,
            last_sent: now,
            progress: now,
        }
    }

    /// Adds a message to the queue.
    pub fn push(&mut self, kind: Kind, bytes: &[u8], now: Instant) {
        if self.queue.is_empty() {
            self.progress = now;
        }
        self.queue.push_back((kind, bytes.to_vec()));
    }

    fn is_shut(&self) -> bool {
        self.sent.wrapping_sub(self.acknowledged) >= WINDOW
    }

    /// When the next message may go.
    pub fn due(&self) -> Instant {
        self.last_sent + if self.is_shut() { PROBE_EVERY } else { Duration::ZERO }
    }

    /// The peer's part of the next message's header.
    pub fn next_header(&self, now: Instant) -> Header {
        let count = self.sent.wrapping_add(1);
        let ask = self.is_shut() || count.is_multiple_of(ACK_EVERY);
        Header {
            flags: if ask { ACK_WANTED } else { 0 },
            count: count.into(),
            to: self.clock.map(|clock| clock.read(now)).unwrap_or_default(),
            ..Header::default()
        }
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
