//! What the daemon's event loops need from fabrics and links, beyond the core's traits.

use std::io;
use std::os::fd::RawFd;
use std::time::Instant;

use mcm_proto::{Dialect, PortId, PortInfo, Route, Target};
use mio::event::Event;
use mio::{Registry, Token};
use proxy_core::handover::Export;
use proxy_core::{Fabric, Link};
use saved_state as saved;

use crate::Mem;
use crate::gateway::Gateway;
pub use crate::gateway::NetworkEvent;
use crate::handover::Outgoing;

/// In every event loop, tokens from here up belong to the fabric.
pub const FABRIC_TOKENS: usize = 1 << 62;
/// The consecutive tokens that one link may use.
pub const TOKENS_PER_LINK: usize = 4;

/// A worker's fabric. It wakes its thread through descriptors of its own in the registry.
pub trait FabricDriver: Fabric<Memory = Mem> + Send {
    /// Notes that one of its descriptors is ready; the work is done in `poll`.
    fn ready(&mut self, event: &Event);
    /// Whether the present pass may have sent anything to a peer.
    fn has_sent(&self) -> bool {
        true
    }
    /// Whether the next `poll` would find the answer to that, though no descriptor is reported.
    fn look_for_answer(&mut self) -> bool {
        true
    }
    /// The thread wants to sleep: arms wake-ups, then looks once more. False if `poll` has work.
    fn rest(&mut self) -> bool;
    /// Runs its timers, and says when they are next due. Called on every pass, so cheap.
    fn tick(&mut self, now: Instant) -> Option<Instant>;
}

/// A client's link.
pub trait LinkDriver: Link<Memory = Mem> + Send {
    /// Registers its descriptors under `first` and the tokens after it.
    fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()>;
    /// Notes that the descriptor under `first + index` is ready.
    fn ready(&mut self, index: usize, event: &Event);

    /// Its state, for the process that replaces this one. A plain client's is never asked for.
    fn save(&self, _descriptors: &mut Outgoing) -> saved_state::Link {
        saved_state::Link::default()
    }
}

/// The control thread's side of a fabric: its ports, CM datagrams and the `listen` address.
pub trait Network {
    /// `tcp` or `verbs`.
    fn name(&self) -> &'static str;
    /// The `listen` address, as bound.
    fn listen(&self) -> std::net::SocketAddr;
    /// The UDP socket at that address.
    fn gateway(&mut self) -> &mut Gateway;
    /// The TCP listener at that address, on a fabric that has one.
    fn stream_listener(&self) -> Option<RawFd> {
        None
    }

    /// The ports that are present, active or not.
    fn ports(&self) -> Vec<PortInfo>;
    /// Makes the fabric for worker `index`, whose event loop has `registry`.
    fn worker(&mut self, index: u16, registry: &Registry) -> io::Result<Box<dyn FabricDriver>>;

    /// Sends a CM datagram. It may be lost, but a burst is queued.
    fn send(&mut self, port: PortId, dialect: Dialect, to: Route, bytes: &[u8]);
    /// Finds where `target` takes a dialect's datagrams. Keeps trying until it has an answer or is
    /// cancelled.
    fn resolve(&mut self, token: u64, port: PortId, dialect: Dialect, target: Target);
    /// Forgets a `resolve`.
    fn cancel(&mut self, token: u64);

    /// Notes that one of its descriptors is ready.
    fn ready(&mut self, event: &Event);
    /// Does its work and timers, and appends its events. Returns when to call it next at the latest.
    fn poll(&mut self, now: Instant, events: &mut Vec<NetworkEvent>) -> Option<Instant>;
    /// Its counters: name, meaning and value.
    fn counters(&self) -> Vec<(&'static str, &'static str, u64)>;
}

impl Export<Mem, dyn LinkDriver> for Outgoing {
    fn link(&mut self, link: &(dyn LinkDriver + 'static)) -> saved::Link {
        link.save(self)
    }

    fn memory(&mut self, memory: &Mem) -> Vec<saved::Piece> {
        let pieces = memory.0.pieces().iter();
        pieces
            .map(|piece| saved::Piece {
                memfd: self.add(&piece.fd),
                offset: piece.offset,
                len: piece.len,
            })
            .collect()
    }
}
