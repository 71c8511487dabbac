//! Mapping a client's shared regions, within its share of the daemon's mappings and descriptors.

use std::io::ErrorKind;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use mix_proto::ext::Extent;
use mix_proto::model::{Error, ErrorCode};
use mix_shm::{Mapping, Piece};
use nix::sys::resource::{Resource, getrlimit};

use super::socket::{Dropped, Passed};
use crate::Mem;

/// Regions from this size up keep their memfds open, which lets the tcp fabric use sendfile.
const LARGE: u64 = 256 << 10;
/// From this size up, freeing a dead client's pages would hold the others up for milliseconds.
const HUGE: u64 = 32 << 20;
/// The memfds that one client's regions keep open.
const FILES_PER_CLIENT: usize = 16;

#[derive(Debug)]
struct Budget {
    used: AtomicUsize,
    limit: usize,
}

/// A part of a budget, given back on drop.
struct Share(Arc<Budget>, usize);

impl Budget {
    fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    fn take(self: &Arc<Self>, count: usize) -> Option<Share> {
        let add = |used| Some(used + count).filter(|total| *total <= self.limit);
        self.used.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Share(self.clone(), count))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}

/// A process that runs out of mappings cannot even allocate, so clients get three quarters.
static ALL_MAPPINGS: LazyLock<Arc<Budget>> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    Budget::new(limit.trim().parse().unwrap_or(65530) / 4 * 3)
});

static ALL_FILES: LazyLock<Arc<Budget>> = LazyLock::new(|| {
    Budget::new(getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| (soft / 8) as usize))
});

fn refusal(dropped: Dropped) -> Error {
    match dropped {
        Dropped::NoRoom => Error::new(
            ErrorCode::NoResources,
            "the daemon is out of descriptors: try again, or raise its LimitNOFILE",
        ),
        Dropped::NotMemfd => Error::new(
            ErrorCode::UnservableMemory,
            "this memory cannot be mapped for reading and writing: the descriptor is not a memfd",
        ),
        Dropped::Barred => Error::new(
            ErrorCode::Limit,
            "the daemon is still closing files that this user passed in place of memfds",
        ),
    }
}

/// One client's budgets.
#[derive(Debug)]
pub(super) struct Regions {
    mappings: Arc<Budget>,
    files: Arc<Budget>,
}

impl Regions {
    pub(super) fn new() -> Self {
        Self { mappings: Budget::new(ALL_MAPPINGS.limit / 4), files: Budget::new(FILES_PER_CLIENT) }
    }

    /// Maps `extents` of the `passed` memfds end to end.
    pub(super) fn map(&self, extents: &[Extent], passed: Passed) -> Result<Mem, Error> {
        let count = extents.len();
        if let Some(dropped) = passed.dropped {
            return Err(refusal(dropped));
        }
        if passed.memfds.len() != count {
            let why = format!("{count} pieces came with {} descriptors", passed.memfds.len());
            return Err(Error::new(ErrorCode::Invalid, why));
        }
        let mappings =
            self.mappings.take(count).zip(ALL_MAPPINGS.take(count)).ok_or_else(|| {
                let why = format!(
                    "too many pieces of shared memory ({} for a client, {} in all): register fewer \
                 and larger regions, or raise vm.max_map_count",
                    self.mappings.limit, ALL_MAPPINGS.limit
                );
                Error::new(ErrorCode::Limit, why)
            })?;
        let piece = |(fd, &Extent { offset, len })| Piece { fd, offset, len };
        let pieces = passed.memfds.into_iter().zip(extents).map(piece).collect();
        let mut mapping = Mapping::shared(pieces).map_err(|error| {
            let code = match error.kind() {
                ErrorKind::OutOfMemory => ErrorCode::NoResources,
                _ => ErrorCode::UnservableMemory,
            };
            Error::new(
                code,
                format!("this memory cannot be mapped for reading and writing: {error}"),
            )
        })?;
        let large = mapping.size() >= LARGE;
        let files = large.then(|| self.files.take(count).zip(ALL_FILES.take(count))).flatten();
        if files.is_none() {
            mapping.close_files();
        }
        if mapping.size() >= HUGE {
            mapping.unmap_aside();
        }
        mapping.hold((mappings, files));
        Ok(mapping.into())
    }
}
