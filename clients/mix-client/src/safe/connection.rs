//! Connections, batches and shared receive queues.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::protection::Protection;
use super::queue::{Completion, Event, Queue};
use super::work::{Local, Refused, Work};
use crate::error::{Error, Result, timed_out};
use crate::options::ConnectOptions;
use crate::raw::{self, QpAttributes, QpOptions, ReceiveQueue};
use crate::target::ToTarget;
use crate::{PeerInfo, QpAddr};

/// What a connection is made of.
#[derive(Clone, Debug)]
pub struct ConnectionOptions {
    depths: (u32, u32),
    queue: Option<Queue>,
    receives: Option<SharedReceives>,
}

impl Default for ConnectionOptions {
    /// Depths of 256, and a queue of its own.
    fn default() -> Self {
        Self { depths: (256, 256), queue: None, receives: None }
    }
}

impl ConnectionOptions {
    /// Sets how many requests and receives may be outstanding, until their completions are taken.
    pub fn depths(self, send: u32, receive: u32) -> Self {
        Self { depths: (send, receive), ..self }
    }

    /// Sends its completions and events to a shared queue.
    pub fn queue(self, queue: &Queue) -> Self {
        Self { queue: Some(queue.clone()), ..self }
    }

    /// Takes its receives from a shared pool. It then reports to that pool's queue.
    pub fn shared_receives(self, receives: &SharedReceives) -> Self {
        Self { receives: Some(receives.clone()), ..self }
    }
}

/// Receives that several connections draw from.
#[derive(Clone, Debug)]
pub struct SharedReceives(Arc<Srq>);

#[derive(Debug)]
struct Srq {
    handle: u32,
    queue: Queue,
    domain: Arc<Protection>,
}

impl Drop for Srq {
    fn drop(&mut self) {
        let _ = self.domain.client.destroy_srq(self.handle);
    }
}

impl SharedReceives {
    pub(super) fn new(domain: &Arc<Protection>, depth: u32, queue: &Queue) -> Result<Self> {
        let handle =
            domain.client.create_srq(domain.handle, depth, queue.handle_in(&domain.client)?)?;
        Ok(Self(Arc::new(Srq { handle, queue: queue.clone(), domain: domain.clone() })))
    }

    /// Posts a receive for whichever connection gets a message first.
    #[inline]
    pub fn receive<'a>(&self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        self.0.queue.receive(ReceiveQueue::Shared(self.0.handle), id, into.into(), true)
    }
}

/// A reliable connection to one peer. Dropping it ends it at once.
#[derive(Debug)]
pub struct Connection {
    qp: u32,
    pub(super) queue: Queue,
    own_queue: bool,
    _receives: Option<SharedReceives>,
    domain: Arc<Protection>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.raw().destroy_qp(self.qp);
        self.domain.reap();
    }
}

impl Connection {
    pub(super) fn new(domain: &Arc<Protection>, options: &ConnectionOptions) -> Result<Self> {
        Self::with_qp(domain, options, |options| domain.client.create_qp(domain.handle, options))
    }

    pub(super) fn with_qp(
        domain: &Arc<Protection>,
        options: &ConnectionOptions,
        create: impl FnOnce(&QpOptions) -> Result<u32>,
    ) -> Result<Self> {
        let ConnectionOptions { depths: (send_depth, receive_depth), queue, receives } =
            options.clone();
        let shared = receives.as_ref().map(|receives| receives.0.queue.clone()).or(queue);
        let own_queue = shared.is_none();
        let queue = shared.map_or_else(|| Queue::new(&domain.client), Ok)?;
        let [send_queue, receive_queue, event_queue] = [queue.handle_in(&domain.client)?; 3];
        let srq = receives.as_ref().map(|receives| receives.0.handle);
        let options =
            QpOptions { send_depth, receive_depth, srq, send_queue, receive_queue, event_queue };
        let qp = create(&options)?;
        Ok(Self { qp, queue, own_queue, _receives: receives, domain: domain.clone() })
    }

    #[inline]
    pub(super) fn raw(&self) -> &raw::Client {
        &self.domain.client
    }

    /// What completions and events call it.
    pub fn id(&self) -> u32 {
        self.qp
    }

    /// Connects to whoever listens on `service` behind the daemon at `target`. A connection that
    /// has failed or ended can connect again.
    pub fn connect(
        &self,
        target: impl ToTarget,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<PeerInfo> {
        self.start_connect(target, service, options)?;
        self.wait_connected(None)
    }

    /// The same without waiting. It ends in [`Event::Established`] or [`Event::Ended`].
    pub fn start_connect(
        &self,
        target: impl ToTarget,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<()> {
        self.raw().connect(self.qp, self.raw().resolve(target)?, service, options)
    }

    /// What a peer passes to [`Self::pair`].
    pub fn address(&self) -> Result<QpAddr> {
        self.raw().qp_address(self.qp)
    }

    /// Connects a new connection of a staged domain to the one at `peer`, which may be itself, with
    /// no listener. It returns at once, and is established when the peer has paired with it too.
    pub fn pair(&self, peer: QpAddr) -> Result<()> {
        self.pair_with(&QpAttributes { peer, ..QpAttributes::default() })
    }

    /// The same with a choice of what the peer may do, and of how long a send waits for a receive.
    pub fn pair_with(&self, attributes: &QpAttributes) -> Result<()> {
        self.raw().make_ready(self.qp, attributes)
    }

    /// Waits for the outcome of the handshake. It takes nothing from the queue.
    pub fn wait_connected(&self, timeout: impl Into<Option<Duration>>) -> Result<PeerInfo> {
        self.raw().wait_connected(self.qp, timeout.into())
    }

    /// Posts a request. Before the connection is established it waits; after its end it is flushed.
    ///
    /// # Errors
    /// `QueueFull` at the queue's depth; `TooLong`; `Unsupported` for what the peer cannot do.
    #[inline]
    pub fn post(&self, work: Work<'_>) -> Result<(), Refused> {
        self.submit(work, true)
    }

    #[inline(always)]
    fn submit(&self, work: Work<'_>, publish: bool) -> Result<(), Refused> {
        self.queue.post(self.qp, work, |client, post, tag| client.post_tagged(post, tag, publish))
    }

    /// Posts a receive, for one send or one write with immediate; the latter needs only `()`.
    #[inline]
    pub fn receive<'a>(&self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        self.queue.receive(ReceiveQueue::Qp(self.qp), id, into.into(), true)
    }

    /// Begins a batch, which the daemon is shown at the latest when it is dropped.
    #[inline]
    pub fn batch(&self) -> Batch<'_> {
        Batch(self)
    }

    /// The next completion, if there is one.
    ///
    /// # Errors
    /// After the last completion, why the connection ended: `Disconnected` if in order. `Invalid`
    /// if it reports to a shared queue. So it is with `wait` and `take`.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        self.next(Some(Duration::ZERO))
    }

    /// The next completion, or `TimedOut`.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        self.next(timeout.into())?.ok_or_else(timed_out)
    }

    #[inline]
    fn next(&self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        let mut next = None;
        self.drain(1, timeout, |completion| next = Some(completion))?;
        Ok(next)
    }

    /// Appends up to `max` completions, waiting for the first. `Ok(0)` on timeout.
    pub fn take(
        &self,
        into: &mut Vec<Completion>,
        max: usize,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<usize> {
        self.drain(max, timeout.into(), |completion| into.push(completion))
    }

    pub(super) fn check_own_queue(&self) -> Result<()> {
        let why = "this connection reports to a shared queue: take its completions there";
        if self.own_queue { Ok(()) } else { Err(Error::invalid(why)) }
    }

    #[inline]
    fn drain(
        &self,
        max: usize,
        mut timeout: Option<Duration>,
        mut sink: impl FnMut(Completion),
    ) -> Result<usize> {
        self.check_own_queue()?;
        let (mut count, mut since) =
            (0, timeout.filter(|time| !time.is_zero()).map(|_| Instant::now()));
        loop {
            let taken = self.queue.drain(max, timeout, Some(self.qp), |event| {
                if let Event::Completed(completion) = event {
                    count += 1;
                    sink(completion);
                }
            })?;
            if count > 0 || taken == 0 {
                return Ok(count);
            }
            // They were only events.
            let spent = since.replace(Instant::now()).map(|since| since.elapsed());
            timeout = timeout.map(|time| time.saturating_sub(spent.unwrap_or_default()));
        }
    }

    /// A descriptor for `epoll`. When it is readable, call [`Self::poll`] until that gives nothing.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.queue.descriptor()
    }

    /// Lets what was posted finish, disconnects, and waits for the end. Completions stay to be
    /// taken. Fails with the cause if the connection broke instead, or if the peer left too soon for
    /// some of that work.
    pub fn disconnect(&self) -> Result<()> {
        self.start_disconnect()?;
        self.raw().wait_disconnected(self.qp, None)
    }

    /// The same without waiting. It ends in [`Event::Ended`].
    pub fn start_disconnect(&self) -> Result<()> {
        self.raw().disconnect(self.qp, false)
    }
}

/// Requests that share one look at whether the daemon must be woken.
#[derive(Debug)]
pub struct Batch<'a>(&'a Connection);

impl Batch<'_> {
    /// As [`Connection::post`].
    #[inline]
    pub fn post(&mut self, work: Work<'_>) -> Result<(), Refused> {
        self.0.submit(work, false)
    }

    /// As [`Connection::receive`].
    #[inline]
    pub fn receive<'a>(&mut self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        self.0.queue.receive(ReceiveQueue::Qp(self.0.qp), id, into.into(), false)
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.0.raw().publish();
    }
}

#[cfg(feature = "tokio")]
impl Connection {
    /// The next completion; as [`Self::wait`].
    pub async fn wait_async(&self) -> Result<Completion> {
        self.queue.inbox().until(|| self.poll()).await
    }

    /// As [`Self::connect`], for a connection with a queue of its own.
    pub async fn connect_async(
        &self,
        target: impl ToTarget,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<PeerInfo> {
        self.check_own_queue()?;
        self.start_connect(target, service, options)?;
        self.connected().await
    }

    pub(super) async fn connected(&self) -> Result<PeerInfo> {
        let inbox = self.queue.inbox();
        let outcome = || {
            // What an earlier connection left in the queue must not hide the next edge.
            inbox.client.want_edge(inbox.handle)?;
            match self.wait_connected(Duration::ZERO) {
                Err(error) if error.kind() == crate::ErrorKind::TimedOut => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        inbox.until(outcome).await
    }
}
