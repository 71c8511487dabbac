//! The memory that one client shares with the daemon.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mix_proto::ext::{Layout, control};

use crate::cells::Cells;
use crate::mapping::{Mapping, Piece};
use crate::ring::{Ring, SleepFlag};

/// A client's control page, rings and staging, mapped.
#[derive(Debug)]
pub struct Area {
    layout: Layout,
    rings: Arc<Mapping>,
    staging: Arc<Mapping>,
}

impl Area {
    /// Maps the daemon's memfd. With `keep_file`, staging keeps it open as its one piece.
    pub fn map(fd: OwnedFd, layout: Layout, keep_file: bool) -> io::Result<Self> {
        let piece = Piece { fd: fd.try_clone()?, offset: 0, len: layout.staging.offset };
        let mut rings = Mapping::trusted(vec![piece])?;
        rings.close_files();
        let piece = Piece { fd, offset: layout.staging.offset, len: layout.staging.len };
        let mut staging = Mapping::trusted(vec![piece])?;
        if !keep_file {
            staging.close_files();
        }
        Ok(Self { layout, rings: Arc::new(rings), staging: Arc::new(staging) })
    }

    /// One of the rings that [`control`] numbers.
    pub fn ring(&self, ring: usize) -> Ring {
        let extent = self.layout.rings[ring];
        Ring {
            slots: Cells::new(&self.rings, extent.offset, extent.len),
            tail: Cells::new(&self.rings, control::tail(ring), 8),
            head: Cells::new(&self.rings, control::head(ring), 8),
        }
    }

    /// One of the flags that [`control`] places.
    pub fn flag(&self, offset: u64) -> SleepFlag {
        SleepFlag(Cells::new(&self.rings, offset, 8))
    }

    /// The control page and the rings, as bytes.
    pub fn rings(&self) -> &Arc<Mapping> {
        &self.rings
    }

    /// The staging area.
    pub fn staging(&self) -> &Arc<Mapping> {
        &self.staging
    }
}
