//! The safe API. All handles are Send + Sync. Timeouts take a `Duration` or `None`.
use crate::*;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Client;
impl Client {
    pub fn open() -> Result<Self> {
        unimplemented!()
    }
    pub fn open_with(options: &OpenOptions) -> Result<Self> {
        unimplemented!()
    }
    pub fn info(&self) -> &Opened {
        unimplemented!()
    }
    pub fn socket(&self) -> &std::path::Path {
        unimplemented!()
    }
    pub fn domain(&self, landing: Landing) -> Result<Domain> {
        unimplemented!()
    }
    pub fn queue(&self) -> Result<Queue> {
        unimplemented!()
    }
}
#[derive(Clone, Debug)]
pub struct Domain;
impl Domain {
    pub fn client(&self) -> &Client {
        unimplemented!()
    }
    /// Zeroed memory that peers cannot name.
    pub fn buffer(&self, len: usize, kind: MemoryKind) -> Result<Buffer> {
        unimplemented!()
    }
    pub fn register(&self, bytes: Vec<u8>) -> Result<Buffer> {
        unimplemented!()
    }
    /// Zeroed memory that peers may use as `access` says. LOCAL_WRITE is implied, except for ordinary memory in a direct domain.
    pub fn region(&self, len: usize, kind: MemoryKind, access: Access) -> Result<Region> {
        unimplemented!()
    }
    /// Not connected yet: post receives, then connect or accept.
    pub fn connection(&self, options: &ConnectionOptions) -> Result<Connection> {
        unimplemented!()
    }
    pub fn shared_receives(&self, depth: u32, queue: &Queue) -> Result<SharedReceives> {
        unimplemented!()
    }
    pub fn listen(&self, service: u16, options: &ListenOptions) -> Result<Listener> {
        unimplemented!()
    }
}
/// Owned bytes; posting moves it into the library and its completion gives it back.
#[derive(Debug)]
pub struct Buffer;
impl Buffer {
    pub fn capacity(&self) -> usize {
        unimplemented!()
    }
    /// Up to the capacity; the contents stay.
    pub fn set_len(&mut self, len: usize) {
        unimplemented!()
    }
    pub fn split_off(&mut self, at: usize) -> Buffer {
        unimplemented!()
    }
    pub fn into_chunks(self, size: usize) -> Vec<Buffer> {
        unimplemented!()
    }
}
impl Deref for Buffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &[]
    }
}
impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut []
    }
}
/// Memory that may change at any time, so it is reached by copies, atomics and descriptors. Out of range panics.
#[derive(Clone, Debug)]
pub struct Region;
impl Region {
    pub fn size(&self) -> usize {
        unimplemented!()
    }
    pub fn remote(&self, offset: usize) -> Remote {
        unimplemented!()
    }
    /// As the local side of any number of requests at once, at no cost per request.
    pub fn slice(&self, range: Range<usize>) -> Slice<'_> {
        unimplemented!()
    }
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        unimplemented!()
    }
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        unimplemented!()
    }
    /// An acquiring load, for polling a write's last byte.
    pub fn byte(&self, offset: usize) -> u8 {
        unimplemented!()
    }
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        unimplemented!()
    }
    /// One read(2) straight into the range.
    pub fn read_from(&self, file: impl AsFd, range: Range<usize>) -> std::io::Result<usize> {
        unimplemented!()
    }
    /// Writes all of the range.
    pub fn write_to(&self, file: impl AsFd, range: Range<usize>) -> std::io::Result<()> {
        unimplemented!()
    }
    pub fn deregister(&self) -> Result<()> {
        unimplemented!()
    }
}
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a>(&'a ());
/// From `Buffer`, `Vec<Buffer>` (up to 4), `Slice`, `()` for no bytes, or to send, up to 256 bytes of `&[u8]`.
#[derive(Debug)]
pub struct Local<'a>(&'a ());
impl From<Buffer> for Local<'_> {
    fn from(_: Buffer) -> Self {
        Self(&())
    }
}
impl From<Vec<Buffer>> for Local<'_> {
    fn from(_: Vec<Buffer>) -> Self {
        Self(&())
    }
}
impl From<()> for Local<'_> {
    fn from(_: ()) -> Self {
        Self(&())
    }
}
impl<'a> From<Slice<'a>> for Local<'a> {
    fn from(_: Slice<'a>) -> Self {
        Self(&())
    }
}
impl<'a> From<&'a [u8]> for Local<'a> {
    fn from(_: &'a [u8]) -> Self {
        Self(&())
    }
}
impl<'a, const N: usize> From<&'a [u8; N]> for Local<'a> {
    fn from(_: &'a [u8; N]) -> Self {
        Self(&())
    }
}
#[derive(Debug)]
pub struct Work<'a>(&'a ());
impl<'a> Work<'a> {
    pub fn send(from: impl Into<Local<'a>>) -> Self {
        unimplemented!()
    }
    pub fn write(from: impl Into<Local<'a>>, to: Remote) -> Self {
        unimplemented!()
    }
    pub fn write_imm(from: impl Into<Local<'a>>, to: Remote, immediate: u32) -> Self {
        unimplemented!()
    }
    pub fn read(into: impl Into<Local<'a>>, from: Remote) -> Self {
        unimplemented!()
    }
    pub fn fetch_add(at: Remote, add: u64) -> Self {
        unimplemented!()
    }
    pub fn compare_swap(at: Remote, expected: u64, new: u64) -> Self {
        unimplemented!()
    }
    pub fn id(self, id: u64) -> Self {
        unimplemented!()
    }
    /// No completion on success. Ignored where a `Buffer` has to come back.
    pub fn unsignaled(self) -> Self {
        unimplemented!()
    }
    pub fn fence(self) -> Self {
        unimplemented!()
    }
}
/// A refused post. `?` turns it into `Error`.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    pub error: Error,
    pub buffers: Vec<Buffer>,
}
impl From<Refused> for Error {
    fn from(r: Refused) -> Self {
        r.error
    }
}
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    pub id: u64,
    pub connection: u32,
    pub opcode: Opcode,
    pub status: Status,
    pub len: usize,
    /** An atomic's old value. */
    pub value: u64,
    pub buffer: Option<Buffer>,
    pub more_buffers: Vec<Buffer>,
}
impl Completion {
    pub fn ok(self) -> Result<Self> {
        unimplemented!()
    }
    pub fn immediate(&self) -> Option<u32> {
        unimplemented!()
    }
    /// The bytes of `buffer` that were moved.
    pub fn data(&self) -> &[u8] {
        unimplemented!()
    }
}
/// Defaults: depths of 256, a queue of its own.
#[derive(Clone, Debug, Default)]
pub struct ConnectionOptions;
impl ConnectionOptions {
    pub fn depths(self, send: u32, receive: u32) -> Self {
        unimplemented!()
    }
    pub fn queue(self, queue: &Queue) -> Self {
        unimplemented!()
    }
    /// Implies their queue.
    pub fn shared_receives(self, receives: &SharedReceives) -> Self {
        unimplemented!()
    }
}
#[derive(Debug)]
pub struct Connection;
impl Connection {
    pub fn id(&self) -> u32 {
        unimplemented!()
    }
    pub fn connect(
        &self,
        target: impl ToTarget,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<PeerInfo> {
        unimplemented!()
    }
    pub fn start_connect(
        &self,
        target: impl ToTarget,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<()> {
        unimplemented!()
    }
    pub fn wait_connected(&self, timeout: impl Into<Option<Duration>>) -> Result<PeerInfo> {
        unimplemented!()
    }
    pub fn post(&self, work: Work<'_>) -> Result<(), Refused> {
        unimplemented!()
    }
    pub fn receive<'a>(&self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        unimplemented!()
    }
    /// What is posted through it is published when it is dropped.
    pub fn batch(&self) -> Batch<'_> {
        unimplemented!()
    }
    /// These three need a queue of its own. After the last completion they give `Disconnected`, `Broken` or `DaemonGone`.
    pub fn poll(&self) -> Result<Option<Completion>> {
        unimplemented!()
    }
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        unimplemented!()
    }
    /// Appends up to `max`, waiting for the first; `Ok(0)` on timeout.
    pub fn take(
        &self,
        into: &mut Vec<Completion>,
        max: usize,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<usize> {
        unimplemented!()
    }
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        unimplemented!()
    }
    /// Drains what was posted, and waits for the end. Dropping ends it at once.
    pub fn disconnect(&self) -> Result<()> {
        unimplemented!()
    }
}
#[derive(Debug)]
pub struct Batch<'a>(&'a ());
impl Batch<'_> {
    pub fn post(&mut self, work: Work<'_>) -> Result<(), Refused> {
        unimplemented!()
    }
    pub fn receive<'a>(&mut self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        unimplemented!()
    }
}
/// `Target`, `SocketAddr`, `Addr`, or text: `HOST[:PORT]` (no port: our daemon's) or `mcm:...`.
pub trait ToTarget {
    fn to_target(&self) -> Result<Target> {
        unimplemented!()
    }
}
impl ToTarget for Target {}
impl ToTarget for std::net::SocketAddr {}
impl ToTarget for Addr {}
impl ToTarget for &str {}
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    Completed(Completion),
    Established {
        connection: u32,
        peer: Box<PeerInfo>,
    },
    /** Kind `Disconnected` if in order. */
    Ended {
        connection: u32,
        reason: Error,
    },
}
#[derive(Clone, Debug)]
pub struct Queue;
impl Queue {
    pub fn poll(&self) -> Result<Option<Event>> {
        unimplemented!()
    }
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        unimplemented!()
    }
    pub fn take(
        &self,
        into: &mut Vec<Event>,
        max: usize,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<usize> {
        unimplemented!()
    }
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        unimplemented!()
    }
}
#[derive(Clone, Debug)]
pub struct SharedReceives;
impl SharedReceives {
    pub fn receive<'a>(&self, id: u64, into: impl Into<Local<'a>>) -> Result<(), Refused> {
        unimplemented!()
    }
}
#[derive(Debug)]
pub struct Listener;
impl Listener {
    pub fn poll(&self) -> Result<Option<Incoming>> {
        unimplemented!()
    }
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Incoming> {
        unimplemented!()
    }
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        unimplemented!()
    }
}
/// Dropping it rejects it.
#[derive(Debug)]
pub struct Incoming;
impl Incoming {
    pub fn peer(&self) -> &PeerInfo {
        unimplemented!()
    }
    /// Waits until established.
    pub fn accept(self, connection: &Connection, private: &[u8]) -> Result<PeerInfo> {
        unimplemented!()
    }
    pub fn start_accept(self, connection: &Connection, private: &[u8]) -> Result<()> {
        unimplemented!()
    }
    pub fn reject(self, private: &[u8]) -> Result<()> {
        unimplemented!()
    }
}
