//! Registered memory: owned buffers, and regions that peers may change.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use mix_shm::{Mapping, copy_racy, prefer_huge_pages};
use nix::errno::Errno;
use parking_lot::Mutex;

use super::protection::{Protection, Storage};
use crate::error::{Error, Result};
use crate::options::MemoryKind;
use crate::raw::{self, Registered, Segment};
use crate::{Access, Remote};

#[derive(Debug)]
struct Registration {
    domain: Arc<Protection>,
    names: Registered,
    start: NonNull<u8>,
    len: usize,
    storage: Option<Storage>,
    registered: Mutex<bool>,
}

// SAFETY: `start` points into `storage`, which it owns; its users arrange the access to the bytes.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(storage) = self.storage.take().filter(|_| *self.registered.get_mut()) {
            self.domain.retire(self.names.region, storage);
        }
    }
}

fn map(len: u64, kind: MemoryKind) -> io::Result<Mapping> {
    match kind {
        MemoryKind::Ordinary => Mapping::private(len),
        MemoryKind::Shared => Mapping::new_shared(c"mpxy-region", len).inspect(|mapping| {
            mapping.pieces().iter().for_each(|piece| prefer_huge_pages(&piece.fd, 0, piece.len));
        }),
    }
}

impl Registration {
    fn allocate(
        domain: &Arc<Protection>,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Arc<Self>> {
        if len == 0 {
            return Err(Error::invalid("a region cannot be empty"));
        }
        domain.reap();
        let mapping = map(len as u64, kind)
            .map_err(|error| Error::resources(&format!("allocate {len} bytes"), error))?;
        let (start, access) = (mapping.at(0, len), access | Access::LOCAL_WRITE);
        let (names, mapping) =
            domain.client.register_mapping(domain.handle, mapping, len, access)?;
        Ok(Self::new(domain, names, start, len, Storage::Mapped(mapping)))
    }

    fn new(
        domain: &Arc<Protection>,
        names: Registered,
        start: *mut u8,
        len: usize,
        storage: Storage,
    ) -> Arc<Self> {
        let start = NonNull::new(start).expect("nothing is allocated at 0");
        let (domain, storage, registered) = (domain.clone(), Some(storage), Mutex::new(true));
        Arc::new(Self { domain, names, start, len, storage, registered })
    }
}

/// Registered bytes with one owner. Posting moves the buffer into the library, and its completion
/// gives it back, so it cannot be touched in flight:
///
/// ```compile_fail,E0382
/// # use mix_client::*;
/// fn misuse(connection: &Connection, mut buffer: Buffer) -> Result<()> {
///     connection.post(Work::send(buffer))?;
///     buffer[0] = 1;
///     Ok(())
/// }
/// ```
///
/// Nor can a view of it outlive the post:
///
/// ```compile_fail,E0505
/// # use mix_client::*;
/// fn misuse(connection: &Connection, buffer: Buffer) -> Result<u8> {
///     let view = &buffer[..];
///     connection.receive(1, buffer)?;
///     Ok(view[0])
/// }
/// ```
///
/// ```
/// # use mix_client::*;
/// fn right(connection: &Connection, buffer: Buffer) -> Result<u8> {
///     connection.receive(1, buffer)?;
///     Ok(connection.wait(None)?.ok()?.data()[0])
/// }
/// ```
#[derive(Debug)]
pub struct Buffer {
    memory: Arc<Registration>,
    offset: usize,
    len: usize,
    capacity: usize,
}

impl Buffer {
    pub(super) fn allocate(domain: &Arc<Protection>, len: usize, kind: MemoryKind) -> Result<Self> {
        Ok(Self::whole(Registration::allocate(domain, len.max(1), kind, Access::empty())?, len))
    }

    pub(super) fn register(domain: &Arc<Protection>, mut bytes: Vec<u8>) -> Result<Self> {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        if len == 0 {
            return Self::allocate(domain, 0, MemoryKind::Ordinary);
        }
        // SAFETY: the registration owns the bytes until the region is gone.
        let names =
            unsafe { domain.client.register(domain.handle, start, len, Access::LOCAL_WRITE) }?;
        let storage = Storage::Heap { _bytes: bytes };
        Ok(Self::whole(Registration::new(domain, names, start, len, storage), len))
    }

    fn whole(memory: Arc<Registration>, len: usize) -> Self {
        Self { memory, offset: 0, len, capacity: len }
    }

    /// The most that its length can be.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets how many bytes it shows, sends and receives. The contents stay.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity, "{len} bytes exceed the buffer's {}", self.capacity);
        self.len = len;
    }

    /// Gives the bytes from `at` on an owner of their own, with no new registration.
    ///
    /// # Panics
    /// If `at` exceeds the length.
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.len, "cannot split {} bytes at {at}", self.len);
        let (offset, len, capacity) = (self.offset + at, self.len - at, self.capacity - at);
        (self.len, self.capacity) = (at, at);
        Self { memory: self.memory.clone(), offset, len, capacity }
    }

    /// Splits it into buffers of `size` bytes; the last may be shorter.
    ///
    /// # Panics
    /// If `size` is 0.
    pub fn into_chunks(mut self, size: usize) -> Vec<Self> {
        let starts = (0..self.len).step_by(size).rev();
        let mut chunks: Vec<_> = starts.map(|at| self.split_off(at)).collect();
        chunks.reverse();
        chunks
    }

    /// Moves a buffer of shared memory to a private copy. A daemon that the client has lost did not
    /// say that it had finished with the memory, and may only be stuck.
    #[cold]
    pub(super) fn unshare(&mut self) {
        if !matches!(&self.memory.storage, Some(Storage::Mapped(mapping)) if mapping.is_shared()) {
            return;
        }
        let Registration { domain, names, start, .. } = &*self.memory;
        let mut bytes = vec![0; self.capacity];
        // SAFETY: the first range is this buffer's, and the second the vector's.
        unsafe { copy_racy(bytes.as_mut_ptr(), start.as_ptr().add(self.offset), self.capacity) };
        let (start, storage) = (bytes.as_mut_ptr(), Storage::Heap { _bytes: bytes });
        let copy = Registration::new(domain, *names, start, self.capacity, storage);
        *copy.registered.lock() = false;
        (self.memory, self.offset) = (copy, 0);
    }

    #[inline]
    pub(super) fn slice(&self) -> Slice<'_> {
        Slice { memory: &self.memory, offset: self.offset, len: self.len }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: these bytes are this buffer's alone, no peer may write them, and no request names
        // them while the program has it.
        unsafe { std::slice::from_raw_parts(self.memory.start.as_ptr().add(self.offset), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe {
            std::slice::from_raw_parts_mut(self.memory.start.as_ptr().add(self.offset), self.len)
        }
    }
}

/// Registered memory that peers and requests may change at any time. It is reached by copies,
/// atomics and descriptors, and hands out no `&[u8]`:
///
/// ```compile_fail,E0608
/// fn misuse(region: &mix_client::Region) -> u8 {
///     region[0]
/// }
/// ```
///
/// A copy that races with a write may see part of it; see [`Region::byte`] for the order. Its
/// methods panic on a range that is not inside. If requests still name it when the last clone is
/// dropped, it is freed later, when its domain next allocates or loses a connection.
#[derive(Clone, Debug)]
pub struct Region(Arc<Registration>);

/// Part of a [`Region`], as the local side of a request.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    memory: &'a Registration,
    offset: usize,
    len: usize,
}

impl Slice<'_> {
    #[inline]
    pub(super) fn segment(self, client: &raw::Client) -> Result<Segment> {
        if !self.memory.domain.client.is(client) {
            return Err(Error::invalid("the memory was registered with another client"));
        }
        let len = u32::try_from(self.len).unwrap_or(u32::MAX);
        Ok(Segment { region: self.memory.names.region, len, offset: self.offset as u64 })
    }
}

impl Region {
    pub(super) fn allocate(
        domain: &Arc<Protection>,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Self> {
        Registration::allocate(domain, len, kind, access).map(Self)
    }

    /// Bytes in it.
    pub fn size(&self) -> usize {
        self.0.len
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        let size = self.size();
        assert!(offset <= size && len <= size - offset, "{len} bytes at {offset} of {size}");
        self.0.start.as_ptr().wrapping_add(offset)
    }

    /// What a peer needs to name the byte at `offset`.
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.at(offset, 0) as u64, key: self.0.names.key }
    }

    /// Names a range. Any number of requests can use it at once, signaled or not.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Slice<'_> {
        self.at(range.start, range.len());
        Slice { memory: &self.0, offset: range.start, len: range.len() }
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checks the range, and all that reaches a region does so as atomics do.
        unsafe { copy_racy(into.as_mut_ptr(), self.at(offset, into.len()), into.len()) };
        fence(Ordering::Acquire);
    }

    /// Copies bytes in, the last one last.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as for `read`.
        unsafe { mix_shm::place(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len()) }
    }

    /// One byte. Once it shows a write's last byte, the rest of that write can be read: always
    /// in a staged domain, and in a direct one if the port's `limits.in_order` is set.
    #[inline]
    pub fn byte(&self, offset: usize) -> u8 {
        // Not an `AtomicU8`, which may not race with a use of the same bytes through `word`.
        let mut byte = [0];
        self.read(offset, &mut byte);
        byte[0]
    }

    /// The word at a multiple of 8. Local updates are atomic with peers' atomics, except where an
    /// adapter does those: in a direct domain on verbs.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8), "a word at {offset} is misaligned");
        // SAFETY: as for `read`; it stays mapped while `self` is borrowed, and starts on a page.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// One `read(2)` straight into the range. 0 is the end of the file.
    pub fn read_from(&self, file: impl AsFd, range: Range<usize>) -> io::Result<usize> {
        let (fd, to) = (file.as_fd().as_raw_fd(), self.at(range.start, range.len()));
        // SAFETY: `at` checked the range.
        retry(|| unsafe { libc::read(fd, to.cast(), range.len()) })
    }

    /// Writes all of the range straight to a file.
    pub fn write_to(&self, file: impl AsFd, mut range: Range<usize>) -> io::Result<()> {
        while !range.is_empty() {
            let (fd, from) = (file.as_fd().as_raw_fd(), self.at(range.start, range.len()));
            // SAFETY: `at` checked the range.
            match retry(|| unsafe { libc::write(fd, from.cast(), range.len()) })? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => range.start += written,
            }
        }
        Ok(())
    }

    /// Takes it away from peers and requests: once this succeeds, only the program touches the
    /// memory, and the key fails. Busy while a posted request names it.
    pub fn deregister(&self) -> Result<()> {
        self.withdraw(raw::Client::deregister)
    }

    /// The same, whatever names it. An unfinished request that does fails with `LOCAL_PROTECTION`
    /// and ends its connection; so does a receive, once a message claims it.
    pub fn revoke(&self) -> Result<()> {
        self.withdraw(raw::Client::revoke)
    }

    fn withdraw(&self, how: fn(&raw::Client, u32) -> Result<()>) -> Result<()> {
        let mut registered = self.0.registered.lock();
        if *registered {
            how(&self.0.domain.client, self.0.names.region)?;
            *registered = false;
        }
        Ok(())
    }
}

fn retry(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        match Errno::result(call()) {
            Err(Errno::EINTR) => {}
            result => return Ok(result? as usize),
        }
    }
}
