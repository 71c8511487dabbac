//! The thread-safe, verbs-like layer. Handles are `u32`, never 0.
use crate::*;
pub use mix_proto::model::{
    Atomic, Completion, Data, Event, MAX_INLINE, MAX_SEGMENTS, Op, Post, Receive, ReceiveQueue,
    Segment,
};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::time::Duration;

/// What comes out of a queue. `Event(None-like)` news goes to the queue of `set_news_queue`.
#[derive(Clone, Debug)]
pub enum Item {
    Completion(Completion),
    Event(Box<Event>),
    /** From `Client::notify`. */
    User(u64),
}
#[derive(Clone, Copy, Debug)]
pub struct Registered {
    pub region: u32,
    pub key: u32,
}
/// Whole pages of a memfd that has `F_SEAL_SHRINK`.
#[derive(Clone, Copy, Debug)]
pub struct SharedPiece<'a> {
    pub fd: BorrowedFd<'a>,
    pub offset: u64,
    pub len: u64,
}
/// The three queues may be the same, and shared with other queue pairs.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub srq: Option<u32>,
    pub send_queue: u32,
    pub receive_queue: u32,
    pub event_queue: u32,
}
#[derive(Clone, Debug)]
pub enum QpState {
    Idle,
    Connecting,
    Connected(Box<PeerInfo>),
    /** Kind `Disconnected` if in order. */
    Ended(Error),
}
/// Clones share one link; the last one closes it and joins its threads.
#[derive(Clone, Debug)]
pub struct Client;
impl Client {
    pub fn open(options: &OpenOptions) -> Result<Self> {
        unimplemented!()
    }
    pub fn info(&self) -> &Opened {
        unimplemented!()
    }
    pub fn query(&self) -> Result<Opened> {
        unimplemented!()
    }
    pub fn socket(&self) -> &Path {
        unimplemented!()
    }
    /// Fails once the daemon is gone, or in a forked child.
    pub fn check(&self) -> Result<()> {
        unimplemented!()
    }
    pub fn create_domain(&self, landing: Landing) -> Result<u32> {
        unimplemented!()
    }
    pub fn destroy_domain(&self, domain: u32) -> Result<()> {
        unimplemented!()
    }
    /// # Safety
    /// The range stays mapped until `deregister` succeeds or the client is closed.
    pub unsafe fn register(
        &self,
        domain: u32,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registered> {
        unimplemented!()
    }
    /// The region is `len` bytes from `offset` into the pieces laid end to end; peers call its first byte `addr`.
    pub fn register_shared(
        &self,
        domain: u32,
        addr: u64,
        len: u64,
        access: Access,
        pieces: &[SharedPiece<'_>],
        offset: u64,
    ) -> Result<Registered> {
        unimplemented!()
    }
    pub fn deregister(&self, region: u32) -> Result<()> {
        unimplemented!()
    }
    pub fn create_queue(&self) -> Result<u32> {
        unimplemented!()
    }
    /// Busy while something reports to it. Its waiters get `Invalid`.
    pub fn destroy_queue(&self, queue: u32) -> Result<()> {
        unimplemented!()
    }
    /// Where `Event::Port` and `Event::Closing` go.
    pub fn set_news_queue(&self, queue: Option<u32>) -> Result<()> {
        unimplemented!()
    }
    /// `queue` gets the receives that are flushed with no queue pair.
    pub fn create_srq(&self, domain: u32, depth: u32, queue: u32) -> Result<u32> {
        unimplemented!()
    }
    pub fn destroy_srq(&self, srq: u32) -> Result<()> {
        unimplemented!()
    }
    pub fn create_qp(&self, domain: u32, options: &QpOptions) -> Result<u32> {
        unimplemented!()
    }
    pub fn destroy_qp(&self, qp: u32) -> Result<()> {
        unimplemented!()
    }
    pub fn qp_state(&self, qp: u32) -> Result<QpState> {
        unimplemented!()
    }
    pub fn listen(
        &self,
        domain: Option<u32>,
        service: u16,
        options: &ListenOptions,
        queue: u32,
    ) -> Result<u32> {
        unimplemented!()
    }
    pub fn unlisten(&self, listener: u32) -> Result<()> {
        unimplemented!()
    }
    /// Ends in `Event::Established` or `Event::Failed`, as does `accept`.
    pub fn connect(
        &self,
        qp: u32,
        target: Target,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<()> {
        unimplemented!()
    }
    pub fn accept(&self, request: u32, qp: u32, private: &[u8]) -> Result<()> {
        unimplemented!()
    }
    pub fn reject(&self, request: u32, user: bool, private: &[u8]) -> Result<()> {
        unimplemented!()
    }
    pub fn disconnect(&self, qp: u32, abrupt: bool) -> Result<()> {
        unimplemented!()
    }
    pub fn wait_connected(&self, qp: u32, timeout: Option<Duration>) -> Result<PeerInfo> {
        unimplemented!()
    }
    /// A slot is free again once its completion is taken. Unsignaled slots free themselves.
    pub fn post(&self, post: &Post<'_>) -> Result<()> {
        unimplemented!()
    }
    /// On failure, how many were posted.
    pub fn post_batch(&self, posts: &[Post<'_>]) -> Result<(), (usize, Error)> {
        unimplemented!()
    }
    pub fn post_receive(&self, receive: &Receive<'_>) -> Result<()> {
        unimplemented!()
    }
    pub fn post_receive_batch(&self, receives: &[Receive<'_>]) -> Result<(), (usize, Error)> {
        unimplemented!()
    }
    /// Once the daemon is gone: the flushes, `Disconnected` or `Failed`, then `DaemonGone`.
    pub fn poll(&self, queue: u32) -> Result<Option<Item>> {
        unimplemented!()
    }
    pub fn wait(&self, queue: u32, timeout: Option<Duration>) -> Result<Item> {
        unimplemented!()
    }
    /// Appends up to `max` items, waiting for the first. `Ok(0)` on timeout; a zero timeout polls.
    pub fn take(
        &self,
        queue: u32,
        into: &mut Vec<Item>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        unimplemented!()
    }
    /// Takes nothing. Waits until one of `queues` holds `count` items, and returns it; else `TimedOut`.
    pub fn wait_any(&self, queues: &[u32], count: usize, timeout: Option<Duration>) -> Result<u32> {
        unimplemented!()
    }
    pub fn queue_len(&self, queue: u32) -> Result<usize> {
        unimplemented!()
    }
    /// Appends `Item::User(value)`, which wakes the queue's waiters.
    pub fn notify(&self, queue: u32, value: u64) -> Result<()> {
        unimplemented!()
    }
    /// Readable while the queue holds something or the daemon is gone. The queue owns it.
    pub fn descriptor(&self, queue: u32) -> Result<RawFd> {
        unimplemented!()
    }
}
