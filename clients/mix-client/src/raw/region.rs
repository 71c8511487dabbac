//! A client's regions, and the copies that the library itself makes from and to them.

use std::sync::Arc;

use mix_proto::model::{Access, Segment, Status};
use mix_shm::{Mapping, Window, split_window_address};
use parking_lot::MappedRwLockReadGuard;

use super::table::{Locked, Table};
use crate::adopt::Adoption;

/// What the daemon knows of a region, and the library's own way to its bytes.
pub(super) struct Region {
    pub info: RegionInfo,
    /// `None` for shared memory that the program need not have mapped.
    pub window: Option<Window>,
    pub backing: Backing,
    pub context: u64,
}

/// What a region was registered with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionInfo {
    /// Its domain.
    pub domain: u32,
    /// What peers and [`Client::segment`](super::Client::segment) call its first byte.
    pub iova: u64,
    /// Bytes.
    pub len: u64,
    /// Its rights.
    pub access: Access,
}

/// What has to live as long as a region.
#[derive(Default)]
pub(super) struct Backing {
    /// Of ordinary memory: its address in the copy engine.
    pub engine_window: Option<u64>,
    #[expect(dead_code, reason = "it is held to be dropped")]
    pub mapping: Option<Arc<Mapping>>,
    pub adoption: Option<Adoption>,
}

/// The two kinds are apart, so that a post from shared memory takes no region's lock.
#[derive(Default)]
pub(super) struct RegionTable {
    ordinary: Table<Region>,
    shared: Table<Region>,
    /// Ordinary memory by the number of its window, as the daemon names it. The copy engine has the
    /// same, under a lock that it holds through long copies.
    windows: Table<Window>,
}

type Found<'a> = Option<MappedRwLockReadGuard<'a, Region>>;

impl Region {
    #[inline]
    fn window_in(&self, domain: u32) -> Option<&Window> {
        self.window.as_ref().filter(|_| self.info.domain == domain)
    }
}

impl RegionTable {
    pub fn insert(&self, handle: u32, region: Region) {
        match (region.backing.engine_window, &region.window) {
            (Some(address), Some(window)) => {
                self.windows.insert(split_window_address(address).0, window.clone());
                self.ordinary.insert(handle, region);
            }
            _ => self.shared.insert(handle, region),
        }
    }

    /// Takes a region out, after any copy of ours that is in progress.
    pub fn remove(&self, handle: u32) -> Option<Region> {
        let region = self.ordinary.remove(handle).or_else(|| self.shared.remove(handle))?;
        if let Some(address) = region.backing.engine_window {
            self.windows.remove(split_window_address(address).0);
        }
        Some(region)
    }

    #[inline]
    pub fn read(&self, handle: u32) -> Found<'_> {
        self.ordinary.read(handle).or_else(|| self.shared.read(handle))
    }

    pub fn lock(&self, handle: u32) -> Option<Locked<'_, Region>> {
        self.ordinary.lock(handle).or_else(|| self.shared.lock(handle))
    }

    pub fn adopted(&self) -> Vec<u32> {
        let mut handles = self.shared.handles();
        handles.retain(|handle| self.read(*handle).is_some_and(|it| it.backing.adoption.is_some()));
        handles
    }

    #[inline]
    pub fn is_ordinary(&self, handle: u32) -> bool {
        self.ordinary.contains(handle)
    }

    /// The bytes of `segments`, if they fit and all are valid ordinary memory of `domain`.
    #[inline]
    pub fn gather_ordinary<'a>(
        &self,
        domain: u32,
        segments: &[Segment],
        into: &'a mut [u8],
    ) -> Option<&'a [u8]> {
        gather(|handle| self.ordinary.read(handle), domain, segments, into)
    }

    /// The same from memory of either kind.
    pub fn gather<'a>(
        &self,
        domain: u32,
        segments: &[Segment],
        into: &'a mut [u8],
    ) -> Option<&'a [u8]> {
        gather(|handle| self.read(handle), domain, segments, into)
    }

    /// Stores the bytes of a message that came with its completion. False if they cannot be.
    #[inline]
    pub fn place(&self, address: u64, bytes: &[u8]) -> bool {
        let (number, offset) = split_window_address(address);
        // SAFETY: `bytes` is a slice of that length.
        let write = |window: &Window| unsafe { window.write(offset, bytes.as_ptr(), bytes.len()) };
        self.windows.read(number).is_some_and(|window| write(&window).is_ok())
    }

    /// Stores `parts`, laid end to end, in `segments`.
    pub fn scatter(&self, domain: u32, segments: &[Segment], parts: [&[u8]; 2]) -> Status {
        let room: u64 = segments.iter().map(|segment| u64::from(segment.len)).sum();
        if room < (parts[0].len() + parts[1].len()) as u64 {
            return Status::LOCAL_LENGTH;
        }
        let (mut segments, mut rest) = (segments.iter(), Segment::default());
        let mut store = |mut part: &[u8]| {
            while !part.is_empty() {
                while rest.len == 0 {
                    rest = *segments.next()?;
                }
                let (now, later) = part.split_at(part.len().min(rest.len as usize));
                let region = self.read(rest.region)?;
                // SAFETY: `now` is a slice of that length.
                unsafe { region.window_in(domain)?.write(rest.offset, now.as_ptr(), now.len()) }
                    .ok()?;
                (rest.offset, rest.len) =
                    (rest.offset + now.len() as u64, rest.len - now.len() as u32);
                part = later;
            }
            Some(())
        };
        parts
            .into_iter()
            .try_for_each(&mut store)
            .map_or(Status::LOCAL_PROTECTION, |()| Status::SUCCESS)
    }
}

#[inline]
fn gather<'a, 'r>(
    find: impl Fn(u32) -> Found<'r>,
    domain: u32,
    segments: &[Segment],
    into: &'a mut [u8],
) -> Option<&'a [u8]> {
    let mut filled = 0;
    for &Segment { region, len, offset } in segments {
        let to = into.get_mut(filled..filled + len as usize)?;
        // SAFETY: `to` is a slice of that length.
        unsafe { find(region)?.window_in(domain)?.read(offset, to.as_mut_ptr(), to.len()) }.ok()?;
        filled += to.len();
    }
    Some(&into[..filled])
}
