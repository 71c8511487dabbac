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

/// From this size up, freeing a dead client's pages would hold the others up for milliseconds.
const HUGE: u64 = 32 << 20;

/// An open memfd lets the tcp fabric use sendfile, and an upgrade hand the region over. A region
/// works without it, so most descriptors are left for connections.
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
    /// Its share of `ALL_FILES`.
    files: Budget,
}

impl SharedMemoryMapper {
    pub(super) fn new(budget: Budget) -> Self {
        Self { files: ALL_FILES.child(Level::Client, Caps::NONE), budget }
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

        let keep = |budget: &Budget| budget.take(Resource::Descriptors, count as u64).ok();
        let files = keep(&self.files).zip(keep(&self.budget));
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
