//! Mapping a client's shared regions, within its share of the daemon's mappings and descriptors.

use std::io::ErrorKind;
use std::sync::LazyLock;

use mix_proto::ext::Extent;
use mix_proto::model::{Error, ErrorCode};
use mix_shm::{Mapping, Piece};
use nix::sys::resource::{Resource as Rlimit, getrlimit};
use proxy_core::{Budget, Caps, Level, Resource};

use super::socket::{Dropped, Passed};
use crate::Mem;

/// Regions from this size up keep their memfds open, which lets the tcp fabric use sendfile.
const LARGE: u64 = 256 << 10;
/// From this size up, freeing a dead client's pages would hold the others up for milliseconds.
const HUGE: u64 = 32 << 20;
/// The memfds that one client's regions keep open.
const FILES_PER_CLIENT: u64 = 16;

/// Open memfds only make sending faster, so most descriptors are left for connections.
static ALL_FILES: LazyLock<Budget> = LazyLock::new(|| {
    let most = getrlimit(Rlimit::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 8);
    Budget::new(Caps::NONE.with(Resource::Descriptors, most))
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

/// Maps one client's shared memory.
#[derive(Debug)]
pub(super) struct SharedMemoryMapper {
    budget: Budget,
    /// The part of it that memfds may take.
    files: Budget,
}

impl SharedMemoryMapper {
    pub(super) fn new(budget: Budget) -> Self {
        let caps = Caps::NONE.with(Resource::Descriptors, FILES_PER_CLIENT);
        Self { files: budget.child(Level::Client, caps), budget }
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
        let mappings = self.budget.take(Resource::Mappings, count as u64)?;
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
        let keep = |budget: &Budget| budget.take(Resource::Descriptors, count as u64).ok();
        let files = large.then(|| keep(&self.files).zip(keep(&ALL_FILES))).flatten();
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
