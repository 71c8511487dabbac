//! Plain MIX over the local link: what a client gets that asks for no extensions.
//!
//! The post ring is not offered. It has no doorbell, so a worker could never sleep.

mod streams;

use std::io;
use std::sync::Arc;

use mio::event::Event;
use mio::{Registry, Token};
use mix_plain::{Card, Channel, Session, Transport};
use mix_proto::model::CopyJob;
use proxy_core::Settings;

pub use mix_plain::Profile;
pub(super) use streams::Streams;

use super::local::{self, ClientSocket, Copier};
use crate::{LinkDriver, Mem};

/// Makes the link of a client that has been welcomed as a plain one.
pub fn link(
    channel: local::Channel,
    settings: Arc<Settings>,
    profile: Arc<Profile>,
) -> Box<dyn LinkDriver> {
    let transport = Local { streams: Streams::new(channel.op, channel.ev), copier: channel.copier };
    // Our libscif tells its programs that they run on the first card.
    Box::new(Session::new(transport, settings, profile, Card { node: 1, numa_node: 0 }))
}

/// A transport's part of [`LinkDriver`].
pub(super) trait Driven: Transport<Memory = Mem> + Send {
    fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()>;
    fn ready(&mut self, index: usize, event: &Event);
}

impl<T: Driven> LinkDriver for Session<T> {
    fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()> {
        self.transport_mut().register(registry, first)
    }

    fn ready(&mut self, index: usize, event: &Event) {
        self.transport_mut().ready(index, event);
    }
}

struct Local {
    streams: Streams<ClientSocket>,
    copier: Copier,
}

impl Driven for Local {
    fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()> {
        self.streams.register(registry, first)?;
        self.copier.register(registry, Token(first.0 + streams::TOKENS))
    }

    fn ready(&mut self, index: usize, event: &Event) {
        if !self.streams.ready(index, event) {
            self.copier.ready(event);
        }
    }
}

impl Transport for Local {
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
        self.streams.hung_up() || self.copier.closed().is_some()
    }

    fn staging(&self) -> &Mem {
        self.copier.staging()
    }

    fn copy(&mut self, token: u64, job: &CopyJob) {
        self.copier.copy(token, job);
    }

    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        self.copier.copied()
    }

    fn copies_in_order(&self) -> bool {
        true
    }

    fn flush(&mut self) {
        self.copier.flush();
    }

    fn rest(&mut self) -> bool {
        self.copier.rest()
    }

    fn resume(&mut self) {
        self.copier.resume();
    }
}
