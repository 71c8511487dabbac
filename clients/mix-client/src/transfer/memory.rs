//! Memory that stays alive for as long as anything may touch it, and its registrations.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use mix_shm::{Mapping, PAGE, Piece, copy_racy, prefer_huge_pages};

use super::attachment::{Attachment, random};
use super::error::{Error, Result};
use crate::raw::{self, Segment, SharedPiece};
use crate::{Access, ErrorKind, MemoryKind, Remote};

enum Backing {
    Shared(Mapping),
    Ordinary { _owner: Box<dyn Send + Sync> },
}

struct Storage {
    start: *mut u8,
    len: usize,
    writable: bool,
    backing: Backing,
}

// SAFETY: `start` points into what `backing` owns, and no reference to those bytes is ever made.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

struct Whole {
    storage: Arc<Storage>,
    /// For local use, one in each domain that has needed it. Only ever tried, never waited for: a
    /// miss costs one registration, and a forked child cannot hang.
    regions: Mutex<Vec<Arc<Region>>>,
}

/// Bytes that transfers read and write. Clones and slices name the same bytes.
///
/// It belongs to no daemon. It is registered when a transfer first needs it, and stays so until
/// the last clone is dropped: keep one to register only once.
#[derive(Clone)]
pub struct Memory {
    whole: Arc<Whole>,
    offset: usize,
    len: usize,
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Memory({} bytes, {:?})", self.len, self.kind())
    }
}

impl From<Vec<u8>> for Memory {
    /// Ordinary memory, without a copy.
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: the vector owns the bytes, and nothing else can reach it.
        unsafe { Self::borrowed(bytes.as_mut_ptr(), bytes.len(), true, bytes) }
    }
}

impl Memory {
    /// Allocates zeroed shared memory, which is not copied on the way. It holds one descriptor.
    pub fn shared(len: usize) -> Result<Self> {
        let map = || {
            let mapping = Mapping::new_shared(c"mpxy-memory", len.max(1) as u64)?;
            for Piece { fd, offset, len } in mapping.pieces() {
                prefer_huge_pages(fd, *offset, *len);
            }
            std::io::Result::Ok(mapping)
        };
        let mapping = map().map_err(|error| {
            Error::resources(&format!("allocate {len} bytes of shared memory"), error)
        })?;
        let start = mapping.at(0, len);
        Ok(Self::new(Storage { start, len, writable: true, backing: Backing::Shared(mapping) }))
    }

    /// Names ordinary memory that `owner` keeps alive. Any thread may drop `owner`.
    ///
    /// # Safety
    /// The range stays mapped, and writable if `writable`, until `owner` is dropped. Other threads
    /// read and write it: hold no Rust reference to it.
    pub unsafe fn borrowed(
        start: *mut u8,
        len: usize,
        writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let backing = Backing::Ordinary { _owner: Box::new(owner) };
        Self::new(Storage { start, len, writable, backing })
    }

    fn new(storage: Storage) -> Self {
        let len = storage.len;
        let whole = Whole { storage: Arc::new(storage), regions: Mutex::default() };
        Self { whole: Arc::new(whole), offset: 0, len }
    }

    /// Bytes in it.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Shared or ordinary.
    pub fn kind(&self) -> MemoryKind {
        match self.whole.storage.backing {
            Backing::Shared(_) => MemoryKind::Shared,
            Backing::Ordinary { .. } => MemoryKind::Ordinary,
        }
    }

    /// Whether data may land in it.
    pub fn is_writable(&self) -> bool {
        self.whole.storage.writable
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.whole.storage.start.wrapping_add(self.offset)
    }

    /// Part of it, if the range is inside.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        let len = range.end.checked_sub(range.start).filter(|_| range.end <= self.len)?;
        Some(Self { whole: self.whole.clone(), offset: self.offset + range.start, len })
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        let size = self.len;
        assert!(offset <= size && len <= size - offset, "{len} bytes at {offset} of {size}");
        self.as_ptr().wrapping_add(offset)
    }

    /// Copies bytes out. A copy that races with a transfer may see part of it.
    ///
    /// # Panics
    /// If the range is not inside.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checks the range, which stays mapped while `self` is borrowed.
        unsafe { copy_racy(into.as_mut_ptr(), self.at(offset, into.len()), into.len()) }
    }

    /// Copies bytes in.
    ///
    /// # Panics
    /// If the range is not inside, or the memory is read-only.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(self.is_writable(), "the memory is read-only");
        // SAFETY: as for `read`.
        unsafe { copy_racy(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len()) }
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes);
        bytes
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.is_writable() { Ok(()) } else { Err(Error::invalid("the memory is read-only")) }
    }

    /// Whether dropping this gives borrowed bytes back to their owner.
    pub(super) fn is_last_borrower(&self) -> bool {
        self.kind() == MemoryKind::Ordinary && Arc::strong_count(&self.whole) == 1
    }

    /// Names a range of it to the daemon, through a region that `register` gave.
    pub(super) fn segment(&self, region: &Region, offset: u64, len: u64) -> Segment {
        Segment { region: region.handle, len: len as u32, offset: self.offset as u64 + offset }
    }

    /// Its registration for local use in `domain`, if it has one.
    pub(super) fn registered(
        &self,
        attachment: &Arc<Attachment>,
        domain: u32,
    ) -> Option<Arc<Region>> {
        let regions = self.whole.regions.try_lock().ok()?;
        let ours = |region: &&Arc<Region>| {
            region.domain == domain && region.attachment.as_ptr() == Arc::as_ptr(attachment)
        };
        regions.iter().find(ours).cloned()
    }

    /// Registers the whole that it is part of, once, with no rights for peers. It may block.
    pub(super) fn register(
        &self,
        attachment: &Arc<Attachment>,
        domain: u32,
    ) -> Result<Arc<Region>> {
        if let Some(region) = self.registered(attachment, domain) {
            return Ok(region);
        }
        let storage = &self.whole.storage;
        let access = if storage.writable { Access::LOCAL_WRITE } else { Access::empty() };
        let region = Arc::new(Region::new(attachment, domain, storage, 0..storage.len, access)?);
        if let Ok(mut regions) = self.whole.regions.try_lock() {
            regions.retain(|region| region.attachment.strong_count() > 0);
            regions.push(region.clone());
        }
        Ok(region)
    }

    /// Registers exactly these bytes for peers, and says on which lane they reach them. It may block.
    pub(super) fn expose(
        &self,
        attachment: &Arc<Attachment>,
        access: Access,
    ) -> Result<(Region, MemoryKind)> {
        let on = |lane| {
            let (domain, range) = (attachment.domain(lane), self.offset..self.offset + self.len);
            Ok((Region::new(attachment, domain, &self.whole.storage, range, access)?, lane))
        };
        match on(self.kind()) {
            // Under a rate limit, a daemon on an adapter lets peers read only a staged domain.
            Err(Error::Client(error))
                if error.kind() == ErrorKind::Unsupported && self.kind() == MemoryKind::Shared =>
            {
                on(MemoryKind::Ordinary)
            }
            exposed => exposed,
        }
    }
}

/// A registration. Dropping it deregisters on the errand thread, which keeps the bytes until then.
pub(super) struct Region {
    attachment: Weak<Attachment>,
    domain: u32,
    handle: u32,
    /// What peers call its first byte.
    pub remote: Remote,
    storage: Arc<Storage>,
}

impl Region {
    fn new(
        attachment: &Arc<Attachment>,
        domain: u32,
        storage: &Arc<Storage>,
        range: Range<usize>,
        access: Access,
    ) -> Result<Self> {
        let client = &attachment.client;
        let (addr, raw::Registered { region, key }) = match &storage.backing {
            Backing::Shared(mapping) => {
                let (start, end) = (range.start as u64, range.end as u64);
                let skip = start % PAGE;
                let pieces = pieces_of(mapping, start - skip..end.next_multiple_of(PAGE));
                // An adapter's keys can be guessed, so the address is a secret too. It keeps its
                // place in a huge page.
                let addr = random()? >> 30 << 21 | (start % (1 << 21));
                (addr, client.register_shared(domain, addr, end - start, access, &pieces, skip)?)
            }
            Backing::Ordinary { .. } => {
                let start = storage.start.wrapping_add(range.start);
                // SAFETY: `storage` is held until the region is gone, and hands out no reference.
                (start as u64, unsafe { client.register(domain, start, range.len(), access) }?)
            }
        };
        let (attachment, storage) = (Arc::downgrade(attachment), storage.clone());
        let this =
            Self { attachment, domain, handle: region, remote: Remote { addr, key }, storage };
        if matches!(this.storage.backing, Backing::Shared(_)) {
            client.relax_order(region)?;
        }
        Ok(this)
    }
}

/// The files behind some pages of a mapping. There are several under a limit on file size.
fn pieces_of(mapping: &Mapping, pages: Range<u64>) -> Vec<SharedPiece<'_>> {
    let (mut pieces, mut at) = (Vec::new(), 0);
    for piece in mapping.pieces() {
        let (start, end) = (pages.start.max(at), pages.end.min(at + piece.len));
        if start < end {
            let (fd, offset) = (piece.fd.as_fd(), piece.offset + start - at);
            pieces.push(SharedPiece { fd, offset, len: end - start });
        }
        at += piece.len;
    }
    pieces
}

impl Drop for Region {
    fn drop(&mut self) {
        // Without its attachment there is no connection left that could reach the bytes.
        let Some(attachment) = self.attachment.upgrade() else { return };
        let (handle, storage) = (self.handle, self.storage.clone());
        attachment.later(move |client| {
            if client.deregister(handle).is_err() {
                std::mem::forget(storage);
            }
        });
    }
}
