//! The pages that this process has adopted, and moving them into the memfd and back.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mix_shm::{file_size_limit, sealed_memfd};
use nix::fcntl::{FallocateFlags, fallocate};

use super::counts::Counts;
use super::pages::{self, Pages};
use super::swap::{Mover, Transfer};

/// The size of the one sparse memfd, in which each page's offset is its address. So any range is a
/// single piece, however adoptions overlap.
pub(super) const FILE_SIZE: u64 = 1 << 57;

/// The most bytes that are closed to writers, and held twice, at a time.
const STEP: usize = 2 << 20;

/// Everything that this process has adopted.
pub(super) struct Table {
    /// Open while anything is adopted.
    pub(super) file: Option<OwnedFd>,
    /// How many adoptions cover each page.
    pub(super) users: Counts,
    /// How many cover each page in part only, so that it may hold other data too.
    pub(super) edges: Counts,
    /// Rises in a forked child, where the parent's adoptions mean nothing.
    pub(super) epoch: u64,
}

// The standard mutex is one futex word, so a forked child can unlock it.
static TABLE: Mutex<Table> =
    Mutex::new(Table { file: None, users: Counts::new(), edges: Counts::new(), epoch: 0 });

pub(super) fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn steps(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(STEP).map(move |start| start..end.min(start + STEP))
}

/// Frees the pages of `file` that stand for `range`.
fn punch(file: &OwnedFd, range: &Range<usize>) -> nix::Result<()> {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(file, mode, range.start as i64, range.len() as i64)
}

impl Table {
    fn file(&mut self) -> io::Result<&OwnedFd> {
        let file = match self.file.take() {
            Some(file) => file,
            None if file_size_limit() < FILE_SIZE => {
                return Err(io::Error::other(
                    "adopting memory needs a sparse memfd: lift the file size limit (ulimit -f)",
                ));
            }
            None => {
                let file = sealed_memfd(c"mpxy-adopted", FILE_SIZE)?;
                pages::check_sortable(file.as_fd())?;
                // The check has used the first page.
                punch(&file, &(0..pages::page_size()))?;
                file
            }
        };
        Ok(self.file.insert(file))
    }

    /// Moves whatever part of `range` is not in the memfd into it.
    pub(super) fn move_in(&mut self, range: &Range<usize>) -> io::Result<()> {
        let mut wanted = Vec::new();
        for (part, users) in self.users.parts(range) {
            // Pages that were freed under an adoption, and mapped anew, have to move again.
            match &self.file {
                Some(file) if users > 0 => {
                    let [_, replaced] = pages::sort(file.as_fd(), part)?;
                    wanted.extend(replaced);
                }
                _ => wanted.push(part),
            }
        }
        wanted.iter().try_for_each(pages::check_adoptable)?;
        self.users.add(range);
        let moved = wanted.into_iter().try_for_each(|part| self.fill(part));
        if moved.is_err() {
            self.release(range);
        }
        moved
    }

    fn fill(&mut self, range: Range<usize>) -> io::Result<()> {
        let mover = Mover::new()?;
        for step in steps(range.clone()) {
            let target = Pages::shared(self.file()?.as_fd(), &step)?;
            mover.swap(&step, target, Transfer::Copy).map_err(|failed| failed.error)?;
        }
        pages::forbid_resizing(range.start);
        Ok(())
    }

    /// Ends one use of `range`, and moves back the pages that have no other.
    pub(super) fn release(&mut self, range: &Range<usize>) {
        self.users.remove(range);
        for (part, _) in self.users.parts(range).into_iter().filter(|(_, users)| *users == 0) {
            if self.move_out(&part).is_err() {
                // The pages work where they are, so they stay there, and fork still knows of them.
                self.users.add(&part);
                self.edges.add(&part);
            }
        }
        if self.users.is_empty() {
            self.file = None;
        }
    }

    fn move_out(&self, range: &Range<usize>) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let mover = Mover::new()?;
        let [still_ours, _] = pages::sort(file.as_fd(), range.clone())?;
        for part in still_ours {
            // Cut from one mapping, the steps merge into one again.
            let mut fresh = Pages::private(part.len())?;
            for step in steps(part) {
                let target = fresh.split_front(step.len());
                mover.swap(&step, target, Transfer::Copy).map_err(|failed| failed.error)?;
                punch(file, &step)?;
            }
        }
        Ok(punch(file, range)?)
    }
}
