//! The records of all peers, with bounds on their number and on the messages that they queue.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mcm_proto::Tenant;

use super::peer::Peer;
use super::wire::Message;

const MAX_PEERS: usize = 1 << 16;
const MAX_QUEUED: usize = 1 << 16;
/// Longer than a session is sent on, so that one keeps its source address.
const FORGET_PEER_AFTER: Duration = Duration::from_secs(180);
const SWEEP_EVERY: Duration = Duration::from_secs(30);

/// Names a channel: the other daemon, and the tenant at both ends.
pub type Remote = (SocketAddr, Tenant);

/// Messages enter and leave the peers' queues only through this, which counts them.
pub struct PeerTable {
    peers: HashMap<Remote, Peer>,
    queued: usize,
    swept: Instant,
}

impl PeerTable {
    /// An empty one.
    pub fn new(now: Instant) -> Self {
        Self { peers: HashMap::new(), queued: 0, swept: now }
    }

    /// The messages that wait, for all peers.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// The record of a peer that is in use, made if need be, unless the table is full.
    pub fn touch(&mut self, remote: Remote, now: Instant) -> Option<&mut Peer> {
        if self.peers.len() >= MAX_PEERS && !self.peers.contains_key(&remote) {
            // Under a flood of source addresses, drop the records that can be learnt again.
            self.peers.retain(|_, peer| !peer.queue.is_empty());
            if self.peers.len() >= MAX_PEERS {
                return None;
            }
        }
        let peer = self.peers.entry(remote).or_insert_with(|| Peer::new(now));
        peer.used = now;
        Some(peer)
    }

    /// The address of ours that a peer last sent to.
    pub fn local(&self, remote: Remote) -> Option<IpAddr> {
        self.peers.get(&remote)?.local
    }

    /// The record of a peer, if messages wait for it.
    pub fn waiting(&mut self, remote: Remote) -> Option<&mut Peer> {
        self.peers.get_mut(&remote).filter(|peer| !peer.queue.is_empty())
    }

    /// Queues a message. Returns false if there is no room for it, or for its peer.
    pub fn push(&mut self, remote: Remote, message: Message, now: Instant) -> bool {
        let room = self.queued() < MAX_QUEUED;
        let Some(peer) = self.touch(remote, now).filter(|_| room) else { return false };
        peer.push(message, now);
        self.queued += 1;
        true
    }

    /// Notes that a peer's next message has gone.
    pub fn note_sent(&mut self, remote: Remote, now: Instant) {
        if let Some(peer) = self.waiting(remote) {
            peer.note_sent(now);
            self.queued -= 1;
        }
    }

    /// Drops a peer's queue. Returns how many messages that cost.
    pub fn drop_queue(&mut self, remote: Remote) -> usize {
        let dropped = self.peers.get_mut(&remote).map_or(0, Peer::reset);
        self.queued -= dropped;
        dropped
    }

    /// The same for all peers that are `meant`, which cannot be reached. `None` if there are none.
    pub fn abandon(&mut self, meant: impl Fn(Remote) -> bool) -> Option<usize> {
        let mut dropped = None;
        for (_, peer) in self.peers.iter_mut().filter(|(remote, _)| meant(**remote)) {
            *dropped.get_or_insert(0) += peer.reset();
            // The address that we answered from may be what has gone.
            peer.local = None;
        }
        self.queued -= dropped.unwrap_or(0);
        dropped
    }

    /// Now and then forgets the peers that have long been idle.
    pub fn sweep(&mut self, now: Instant) {
        if now.saturating_duration_since(self.swept) >= SWEEP_EVERY {
            self.swept = now;
            self.peers
                .retain(|_, peer| !peer.queue.is_empty() || now < peer.used + FORGET_PEER_AFTER);
        }
    }
}
