//! The ranges of ordinary memory that the daemon may ask to have copied, and the copying itself.

use std::io;
use std::sync::atomic::AtomicU64;

use mix_proto::model::{CopyJob, CopyKind};
use slab::Slab;

use crate::{Mapping, apply_atomic, place};

/// The low bits of a window address are the offset; the rest is the window's number, from 1.
const OFFSET_BITS: u32 = 40;
/// Keeps window addresses positive, for those who hold them in an `off_t`.
const MAX_WINDOWS: usize = (1 << (63 - OFFSET_BITS)) - 1;

#[derive(Debug)]
struct Window {
    addr: usize,
    len: u64,
    writable: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Windows(Slab<Window>);

fn slot(address: u64) -> usize {
    ((address >> OFFSET_BITS) as usize).wrapping_sub(1)
}

impl Windows {
    /// # Safety
    /// The range stays mapped, with these rights, for as long as jobs may name it.
    pub(crate) unsafe fn add(
        &mut self,
        addr: *mut u8,
        len: usize,
        writable: bool,
    ) -> io::Result<u64> {
        if len as u64 >= 1 << OFFSET_BITS || self.0.len() == MAX_WINDOWS {
            let why = "ordinary memory is limited to 8 million ranges of less than 1 TiB each";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let window = Window { addr: addr.expose_provenance(), len: len as u64, writable };
        Ok((self.0.insert(window) as u64 + 1) << OFFSET_BITS)
    }

    pub(crate) fn remove(&mut self, window: u64) -> bool {
        window.trailing_zeros() >= OFFSET_BITS && self.0.try_remove(slot(window)).is_some()
    }

    /// Checks a job and does it. The error is an error number.
    #[inline]
    pub(crate) fn copy(&self, job: &CopyJob, staging: &Mapping) -> Result<(), i32> {
        let window = self.0.get(slot(job.window)).ok_or(libc::ENXIO)?;
        let offset = job.window & ((1 << OFFSET_BITS) - 1);
        let len = if let CopyKind::Atomic(_) = job.kind { 8 } else { u64::from(job.len) };
        if offset + len > window.len || job.staging.saturating_add(len) > staging.size() {
            return Err(libc::ENXIO);
        }
        if job.kind != CopyKind::Fetch && !window.writable {
            return Err(libc::EACCES);
        }
        let len = len as usize;
        let ours = std::ptr::with_exposed_provenance_mut::<u8>(window.addr + offset as usize);
        let staged = staging.at(job.staging, len);
        // SAFETY: both ranges were checked above, and `add`'s caller keeps the window mapped.
        unsafe {
            match job.kind {
                CopyKind::Fetch => std::ptr::copy(ours, staged, len),
                CopyKind::Place => std::ptr::copy(staged, ours, len),
                CopyKind::PlaceLast => place(ours, staged, len),
                CopyKind::Atomic(_) if !ours.addr().is_multiple_of(8) => return Err(libc::EINVAL),
                CopyKind::Atomic(atomic) => {
                    let old = apply_atomic(AtomicU64::from_ptr(ours.cast()), atomic);
                    staging.place(job.staging, &old.to_ne_bytes());
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mix_proto::model::Atomic;

    use super::*;

    #[test]
    fn a_job_reaches_only_its_window_and_only_with_its_rights() {
        let (memory, staging) = (Mapping::private(4096).unwrap(), Mapping::private(4096).unwrap());
        let mut windows = Windows::default();
        // SAFETY: `memory` outlives `windows`.
        let [open, constant] =
            [true, false].map(|w| unsafe { windows.add(memory.at(8, 16), 16, w) }.unwrap());
        staging.place(0, &[1; 32]);
        let add = CopyKind::Atomic(Atomic::FetchAdd(2));
        for (kind, window, at, len, errno) in [
            (CopyKind::Place, open + 1, 0, 16, libc::ENXIO),
            (CopyKind::Place, open - 1, 0, 1, libc::ENXIO),
            (CopyKind::Place, u64::MAX, 0, 1, libc::ENXIO),
            (CopyKind::Fetch, open, 4090, 8, libc::ENXIO),
            (CopyKind::Fetch, open, u64::MAX, 8, libc::ENXIO),
            (add, open + 16, 0, 0, libc::ENXIO),
            (add, open + 4, 0, 8, libc::EINVAL),
            (add, constant, 0, 8, libc::EACCES),
            (CopyKind::PlaceLast, constant, 0, 8, libc::EACCES),
        ] {
            let job = CopyJob { kind, window, staging: at, len };
            assert_eq!(windows.copy(&job, &staging), Err(errno), "{job:?}");
        }
        let words =
            || [0, 8, 16, 24].map(|at| memory.word(at).load(std::sync::atomic::Ordering::Relaxed));
        assert_eq!(words(), [0; 4]);

        let job = CopyJob { kind: add, window: open + 8, staging: 0, len: 8 };
        assert_eq!(windows.copy(&job, &staging), Ok(()));
        assert_eq!(words(), [0, 0, 2, 0]);
        assert!(!windows.remove(open + 8) && windows.remove(open));
        assert_eq!(windows.copy(&job, &staging), Err(libc::ENXIO));
    }
}
