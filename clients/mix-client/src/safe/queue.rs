//! Where completions arrive, and where buffers stay while they are in flight.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use mix_proto::model::Segments;
use parking_lot::Mutex;
use slab::Slab;

use super::memory::Buffer;
use super::work::{Loan, Local, Refused, Work};
use crate::error::{Error, ErrorKind, Result, timed_out};
use crate::raw::{
    self, CompletionFlags, DATAGRAM_HEADER, Data, Item, Post, Receive, ReceiveQueue, end_reason,
};
use crate::{Opcode, PeerInfo, QpAddr, Status};

/// The end of a request. A failure ends its connection, and what follows is flushed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// As posted.
    pub id: u64,
    /// The [`crate::Connection::id`] of its connection; 0 for a receive flushed from a shared queue.
    pub connection: u32,
    /// What it was.
    pub opcode: Opcode,
    /// How it ended. Success means that the data is at the target.
    pub status: Status,
    /// Bytes moved.
    pub len: usize,
    /// An atomic's old value.
    pub value: u64,
    /// The request's buffer, or the first of several.
    pub buffer: Option<Buffer>,
    /// The others.
    pub more_buffers: Vec<Buffer>,
    /// The sender, if it is a datagram's receive.
    pub source: Option<QpAddr>,
    flags: CompletionFlags,
}

impl Completion {
    /// Itself if the request succeeded; otherwise an error, and its buffers are dropped.
    #[inline]
    pub fn ok(self) -> Result<Self> {
        if self.status.is_ok() {
            return Ok(self);
        }
        let message = format!("{:?} request {} failed: {}", self.opcode, self.id, self.status);
        Err(Error::new(ErrorKind::Failed(self.status), message))
    }

    /// The immediate, if a send or a write with one used this receive up.
    pub fn immediate(&self) -> Option<u32> {
        let carried =
            self.opcode == Opcode::ReceiveImm || self.flags.contains(CompletionFlags::IMMEDIATE);
        let arrived = carried && self.status.is_ok();
        arrived.then(|| u32::from_be_bytes((self.value as u32).to_le_bytes()))
    }

    /// Whether the request that used this receive up was [solicited](Work::solicited).
    pub fn is_solicited(&self) -> bool {
        self.flags.contains(CompletionFlags::SOLICITED)
    }

    /// The bytes of `buffer` that were moved; of a datagram, without its header.
    pub fn data(&self) -> &[u8] {
        match &self.buffer {
            Some(buffer) if self.opcode != Opcode::ReceiveImm => {
                let start = self.source.map_or(0, |_| DATAGRAM_HEADER);
                buffer.get(start..self.len.min(buffer.len())).unwrap_or_default()
            }
            _ => &[],
        }
    }
}

/// What comes out of a [`Queue`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A request has ended.
    Completed(Completion),
    /// A handshake has succeeded. It comes before the connection's completions.
    Established {
        /// The connection's id.
        connection: u32,
        /// The other end.
        peer: Box<PeerInfo>,
    },
    /// A handshake has failed or a connection is over. It comes after the flushes.
    Ended {
        /// The connection's id.
        connection: u32,
        /// Why; of the kind `Disconnected` if it ended in order.
        reason: Error,
    },
}

/// A raw queue, destroyed on drop.
#[derive(Debug)]
pub(super) struct Inbox {
    pub(super) client: raw::Client,
    pub(super) handle: u32,
    /// The descriptor's registration with the first runtime that waited on it.
    #[cfg(feature = "tokio")]
    pub(super) watched: std::sync::OnceLock<tokio::io::unix::AsyncFd<std::os::fd::RawFd>>,
}

impl Inbox {
    pub(super) fn new(client: &raw::Client) -> Result<Self> {
        Ok(Self {
            handle: client.create_queue()?,
            client: client.clone(),
            #[cfg(feature = "tokio")]
            watched: std::sync::OnceLock::new(),
        })
    }

    pub(super) fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let fd = self.client.descriptor(self.handle)?;
        // SAFETY: it stays open until the queue is destroyed, which only our drop does.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        #[cfg(feature = "tokio")]
        self.watched.take();
        let _ = self.client.destroy_queue(self.handle);
    }
}

/// The completions and events of any number of connections, in order.
#[derive(Clone, Debug)]
pub struct Queue(Arc<(Inbox, Mutex<Slab<Loan>>)>);

impl Queue {
    pub(super) fn new(client: &raw::Client) -> Result<Self> {
        Ok(Self(Arc::new((Inbox::new(client)?, Mutex::default()))))
    }

    #[inline]
    pub(super) fn inbox(&self) -> &Inbox {
        &self.0.0
    }

    pub(super) fn handle_in(&self, client: &raw::Client) -> Result<u32> {
        let ours = self.inbox().client.is(client);
        ours.then_some(self.inbox().handle).ok_or(Error::invalid("the queue is another client's"))
    }

    /// The next event, if there is one.
    #[inline]
    pub fn poll(&self) -> Result<Option<Event>> {
        self.next(Some(Duration::ZERO))
    }

    /// The next event, or `TimedOut`.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        self.next(timeout.into())?.ok_or_else(timed_out)
    }

    fn next(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let mut next = None;
        self.drain(1, timeout, None, |event| next = Some(event))?;
        Ok(next)
    }

    /// Appends up to `max` events, waiting for the first. `Ok(0)` on timeout; a zero timeout polls.
    pub fn take(
        &self,
        into: &mut Vec<Event>,
        max: usize,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<usize> {
        self.drain(max, timeout.into(), None, |event| into.push(event))
    }

    /// A descriptor for `epoll`, readable while there is something to take. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inbox().descriptor()
    }

    #[inline]
    pub(super) fn drain(
        &self,
        max: usize,
        timeout: Option<Duration>,
        only: Option<u32>,
        mut sink: impl FnMut(Event),
    ) -> Result<usize> {
        let Inbox { client, handle, .. } = self.inbox();
        client.take_until_settled(*handle, max, timeout, only, |entry| match entry.item {
            Item::Completion(raw::Completion { id, value, qp, len, opcode, status, flags }) => {
                let (mut buffer, mut more_buffers) = self.reclaim(entry.tag).unwrap_or_default();
                if status == Status::FLUSHED && client.is_lost() {
                    buffer.iter_mut().chain(&mut more_buffers).for_each(Buffer::unshare);
                }
                let (connection, len, source) = (qp, len as usize, entry.source.map(QpAddr::from));
                let completion = Completion {
                    id,
                    connection,
                    opcode,
                    status,
                    len,
                    value,
                    buffer,
                    more_buffers,
                    source,
                    flags,
                };
                sink(Event::Completed(completion));
            }
            Item::Event(event) => match *event {
                raw::Event::Established { qp, peer } => {
                    sink(Event::Established { connection: qp, peer: Box::new(peer) });
                }
                raw::Event::Failed { qp, error, .. } => {
                    sink(Event::Ended { connection: qp, reason: error.into() });
                }
                raw::Event::Disconnected { qp, error } => {
                    sink(Event::Ended { connection: qp, reason: end_reason(error) });
                }
                _ => {}
            },
            Item::User(_) => {}
        })
    }

    #[inline]
    fn reclaim(&self, tag: u32) -> Option<Loan> {
        tag.checked_sub(1).map(|key| self.0.1.lock().remove(key as usize))
    }

    /// Keeps the buffers of `local` for a request that `post` makes, with a tag unless there are none.
    ///
    /// It is inlined with its closures, since each call on the way would copy the request.
    #[inline(always)]
    fn lend(
        &self,
        local: Local<'_>,
        post: impl FnOnce(&raw::Client, Data<'_>, u32) -> Result<()>,
    ) -> Result<(), Refused> {
        let (client, mut segments) = (&self.inbox().client, Segments::new());
        if let Err(error) = local.list(client, &mut segments) {
            return Err(Refused::new(error, local.into_loan()));
        }
        let data = if let Local::Bytes(bytes) = local {
            Data::Inline(bytes)
        } else {
            Data::Segments(&segments)
        };
        let tag = local.into_loan().map_or(0, |loan| self.0.1.lock().insert(loan) as u32 + 1);
        post(client, data, tag).map_err(|error| Refused::new(error, self.reclaim(tag)))
    }

    #[inline(always)]
    pub(super) fn post(
        &self,
        qp: u32,
        work: Work<'_>,
        post: impl FnOnce(&raw::Client, &Post<'_>, u32) -> Result<()>,
    ) -> Result<(), Refused> {
        let Work { op, local, id, signaled, fence, solicited } = work;
        self.lend(
            local,
            #[inline(always)]
            |client, data, tag| {
                // A buffer comes back only with a completion.
                let signaled = signaled || tag != 0;
                post(client, &Post { qp, id, op, data, signaled, fence, solicited }, tag)
            },
        )
    }

    #[inline]
    pub(super) fn receive(
        &self,
        queue: ReceiveQueue,
        id: u64,
        into: Local<'_>,
        publish: bool,
    ) -> Result<(), Refused> {
        self.lend(
            into,
            #[inline(always)]
            |client, data, tag| match data {
                Data::Segments(segments) => {
                    client.receive_tagged(&Receive { queue, id, segments }, tag, publish)
                }
                Data::Inline(_) => {
                    Err(Error::invalid("a receive needs registered memory to land in"))
                }
            },
        )
    }
}

#[cfg(feature = "tokio")]
impl Inbox {
    fn watched(&self) -> Result<&tokio::io::unix::AsyncFd<std::os::fd::RawFd>> {
        use tokio::io::{Interest, unix::AsyncFd};
        // Two tasks must not both register the descriptor.
        static REGISTERING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        if let Some(watched) = self.watched.get() {
            return Ok(watched);
        }
        let _turn = REGISTERING.lock();
        if let Some(watched) = self.watched.get() {
            return Ok(watched);
        }
        let fd = self.client.descriptor(self.handle)?;
        // SAFETY: it stays open until the queue is destroyed, which our drop does after this goes.
        let watched = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let watched =
            watched.map_err(|error| Error::resources("register with the runtime", error))?;
        Ok(self.watched.get_or_init(|| watched))
    }

    /// Calls `poll`, which leaves the queue empty if it gives nothing, until it gives something.
    pub(super) async fn until<T>(&self, poll: impl Fn() -> Result<Option<T>>) -> Result<T> {
        loop {
            if let Some(value) = poll()? {
                return Ok(value);
            }
            let ready = self.watched()?.readable().await;
            let mut ready =
                ready.map_err(|error| Error::resources("wait in the runtime", error))?;
            if let Some(value) = poll()? {
                return Ok(value);
            }
            ready.clear_ready();
        }
    }
}

#[cfg(feature = "tokio")]
impl Queue {
    /// The next event.
    pub async fn wait_async(&self) -> Result<Event> {
        self.inbox().until(|| self.poll()).await
    }
}
