//! The client and its protection domains.

use std::path::Path;
use std::sync::Arc;

use super::connection::{Connection, ConnectionOptions, SharedReceives};
use super::datagram::DatagramEndpoint;
use super::listener::Listener;
use super::memory::{Buffer, Region};
use super::protection::Protection;
use super::queue::Queue;
use crate::error::Result;
use crate::options::{Landing, ListenOptions, MemoryKind, OpenOptions};
use crate::{Access, Opened, raw};

/// An attachment to the daemon. Threads can share one.
#[derive(Clone, Debug)]
pub struct Client(pub(super) raw::Client);

impl Client {
    /// Attaches to the daemon at `MPXYD_SOCKET`, the user's own, or the system's.
    pub fn open() -> Result<Self> {
        Self::open_with(&OpenOptions::default())
    }

    /// Attaches with a choice of socket, device and name.
    pub fn open_with(options: &OpenOptions) -> Result<Self> {
        raw::Client::open(options).map(Self)
    }

    /// The daemon's address, port and limits, as they were when the client was opened.
    pub fn info(&self) -> &Opened {
        self.0.info()
    }

    /// The same as they are now.
    pub fn query(&self) -> Result<Opened> {
        self.0.query()
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        self.0.socket()
    }

    /// Creates a protection domain.
    pub fn domain(&self, landing: Landing) -> Result<Domain> {
        Ok(Domain { client: self.clone(), inner: Protection::new(&self.0, landing)? })
    }

    /// Creates a queue that several connections can share.
    pub fn queue(&self) -> Result<Queue> {
        Queue::new(&self.0)
    }
}

/// A protection domain: its connections, and their peers, can use its memory and no other.
#[derive(Clone, Debug)]
pub struct Domain {
    client: Client,
    inner: Arc<Protection>,
}

impl Domain {
    /// Its client.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Allocates zeroed memory that peers cannot name, for sends, receives and the local side of
    /// reads and writes. Registering takes a round trip: allocate once, and split.
    pub fn buffer(&self, len: usize, kind: MemoryKind) -> Result<Buffer> {
        Buffer::allocate(&self.inner, len, kind)
    }

    /// Registers the program's own bytes as a buffer of ordinary memory, without copying them.
    pub fn register(&self, bytes: Vec<u8>) -> Result<Buffer> {
        Buffer::register(&self.inner, bytes)
    }

    /// Allocates zeroed memory that peers may use as `access` says, and that local requests may
    /// always read and write. In a direct domain, only shared memory takes remote rights.
    pub fn region(&self, len: usize, kind: MemoryKind, access: Access) -> Result<Region> {
        Region::allocate(&self.inner, len, kind, access)
    }

    /// Creates a connection that is not connected yet: post receives, then connect, accept or pair.
    pub fn connection(&self, options: &ConnectionOptions) -> Result<Connection> {
        Connection::new(&self.inner, options)
    }

    /// Creates a pool of up to `depth` receives, whose connections all report to `queue`.
    pub fn shared_receives(&self, depth: u32, queue: &Queue) -> Result<SharedReceives> {
        SharedReceives::new(&self.inner, depth, queue)
    }

    /// Creates an endpoint for datagrams, which takes those that are sent to it with `qkey`.
    pub fn datagram_endpoint(
        &self,
        qkey: u32,
        options: &ConnectionOptions,
    ) -> Result<DatagramEndpoint> {
        DatagramEndpoint::new(&self.inner, qkey, options)
    }

    /// Listens on `service`. SCM and UCM need a direct domain.
    pub fn listen(&self, service: u16, options: &ListenOptions) -> Result<Listener> {
        Listener::new(&self.inner, service, options)
    }
}
