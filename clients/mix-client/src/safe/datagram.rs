//! Unreliable datagrams.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, ConnectionOptions};
use super::protection::Protection;
use super::queue::Completion;
use super::work::{Local, Refused, Work};
use crate::QpAddr;
use crate::error::Result;
use crate::raw::{self, Destination};

/// Sends messages of up to 4,096 bytes to any other endpoint, with no connection. One that finds no
/// receive posted, or has the wrong Q_Key, is dropped.
#[derive(Debug)]
pub struct DatagramEndpoint(pub(super) Connection);

impl DatagramEndpoint {
    /// The bytes that a receive needs in front of its message. [`Completion::data`] skips them.
    pub const HEADER: usize = raw::DATAGRAM_HEADER;

    pub(super) fn new(
        domain: &Arc<Protection>,
        qkey: u32,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        let client = &domain.client;
        let create = |options: &_| client.create_verbs_qp(domain.handle, options, true);
        let endpoint = Self(Connection::with_qp(domain, options, create)?);
        client.set_qkey(endpoint.id(), qkey)?;
        client.make_ready(endpoint.id(), &Default::default())?;
        Ok(endpoint)
    }

    /// What completions call it.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Where peers send to.
    pub fn address(&self) -> Result<QpAddr> {
        self.0.address()
    }

    /// Posts a [`Work::send`] or [`Work::send_imm`]. It completes at once, which says nothing of the
    /// datagram's arrival.
    pub fn post(&self, work: Work<'_>, to: &Destination) -> Result<(), Refused> {
        self.0
            .queue
            .post(self.id(), work, |client, post, tag| client.datagram_tagged(post, to, tag))
    }

    /// Posts a receive, for [`Self::HEADER`] and one message. Its completion names the sender.
    pub fn receive<'a>(&self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        self.0.receive(id, into)
    }

    /// The next completion, if there is one. `Invalid` if it reports to a shared queue.
    pub fn poll(&self) -> Result<Option<Completion>> {
        self.0.poll()
    }

    /// The next completion, or `TimedOut`.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        self.0.wait(timeout)
    }

    /// A descriptor for `epoll`, readable while there is something to take. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor()
    }
}

#[cfg(feature = "tokio")]
impl DatagramEndpoint {
    /// The next completion; as [`Self::wait`].
    pub async fn wait_async(&self) -> Result<Completion> {
        self.0.wait_async().await
    }
}
