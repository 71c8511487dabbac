//! Plain MIX over Intel's SCIF, for programs on a Xeon Phi card. libscif is loaded at run time.

mod library;
mod listener;
mod post_ring;
mod rma;

use std::io;

use mio::event::Event;
use mio::{Registry, Token};
use mix_plain::{Channel, Transport};
use mix_proto::model::CopyJob;
use mix_proto::v5::MAX_MESSAGE;

pub use listener::{Arrival, Listener, OpenError, Options};

use super::plain::{Driven, Streams};
use crate::Mem;
use library::Endpoint;
use post_ring::PostRing;
use rma::Rma;

struct Scif {
    /// Before the streams, since it is mapped through `op`.
    ring: Option<PostRing>,
    offers_ring: bool,
    streams: Streams<Endpoint>,
    rma: Rma,
}

impl Driven for Scif {
    fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()> {
        self.streams.register(registry, first)
    }

    fn ready(&mut self, index: usize, event: &Event) {
        self.streams.ready(index, event);
    }
}

impl Transport for Scif {
    type Memory = Mem;

    fn read(&mut self, channel: Channel, into: &mut [u8]) -> usize {
        self.streams.read(channel, into)
    }

    fn recheck(&mut self, channel: Channel) {
        self.streams.recheck(channel);
    }

    fn write(&mut self, channel: Channel, bytes: &[u8]) -> usize {
        self.streams.write(channel, bytes)
    }

    fn hung_up(&self) -> bool {
        self.streams.hung_up()
    }

    fn offers_ring(&self) -> bool {
        self.offers_ring
    }

    fn map_ring(&mut self, tail: i64) -> Option<i64> {
        self.unmap_ring();
        let ring = PostRing::new(self.streams.get(Channel::Op), tail);
        let ring = ring.inspect_err(|error| tracing::debug!("no post ring: {error}")).ok()?;
        Some(self.ring.insert(ring).window())
    }

    fn unmap_ring(&mut self) {
        if let Some(ring) = self.ring.take() {
            ring.withdraw(self.streams.get(Channel::Op));
        }
    }

    fn take_from_ring(&mut self, into: &mut [u8; MAX_MESSAGE]) -> bool {
        self.ring.as_mut().is_some_and(|ring| ring.take(into, !self.streams.hung_up()))
    }

    fn staging(&self) -> &Mem {
        self.rma.staging()
    }

    fn copy(&mut self, token: u64, job: &CopyJob) {
        self.rma.copy(token, job);
    }

    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        self.rma.copied(self.streams.hung_up())
    }

    fn copies_in_order(&self) -> bool {
        false
    }

    fn flush(&mut self) {
        self.rma.fence();
    }

    /// Neither a fence nor the ring can wake us.
    fn rest(&mut self) -> bool {
        self.rma.is_idle() && (self.ring.is_none() || self.streams.hung_up())
    }

    fn resume(&mut self) {}
}
