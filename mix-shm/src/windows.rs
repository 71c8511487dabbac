//! The ranges of ordinary memory that the daemon may ask to have copied, and the copying itself.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use mix_proto::model::{Atomic, CopyJob, CopyKind};
use slab::Slab;

use crate::mapping::Mapping;
use crate::place::{apply_atomic, copy_racy, place};

/// The low bits of a window address are the offset; the rest is the window's number, from 1.
const OFFSET_BITS: u32 = 40;
/// Keeps window addresses positive, for those who hold them in an `off_t`.
const MAX_WINDOWS: usize = (1 << (63 - OFFSET_BITS)) - 1;

/// Makes every access to a window in place of a plain copy, for memory that may be unmapped while
/// it is registered. Any thread may call it. An error is an error number, and fails the request.
///
/// The pointer into the window has been checked against its range and rights, and the other one is
/// valid for `len` bytes: that is each method's safety contract.
#[allow(clippy::missing_safety_doc, reason = "all share the contract above")]
pub trait Accessor: Debug + Send + Sync {
    /// Copies out of the window.
    unsafe fn read(&self, from: *const u8, to: *mut u8, len: usize) -> Result<(), i32>;
    /// Copies into the window, the last byte last.
    unsafe fn write(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), i32>;
    /// Applies `op` to an aligned word of the window, and returns its old value.
    unsafe fn atomic(&self, at: *mut u64, op: Atomic) -> Result<u64, i32>;
}

/// A range of this process's memory that requests may read, and perhaps write. Errors are error
/// numbers.
#[derive(Clone, Debug)]
pub struct Window {
    addr: usize,
    len: u64,
    writable: bool,
    accessor: Option<Arc<dyn Accessor>>,
}

impl Window {
    /// Makes one.
    ///
    /// # Safety
    /// Without an `accessor`, the range stays mapped, and writable if so stated, for as long as the
    /// window or a clone is used. Until then its bytes may change at any time.
    pub unsafe fn new(
        addr: *mut u8,
        len: usize,
        writable: bool,
        accessor: Option<Arc<dyn Accessor>>,
    ) -> Self {
        Self { addr: addr.expose_provenance(), len: len as u64, writable, accessor }
    }

    #[inline]
    fn at(&self, offset: u64, len: usize, to_write: bool) -> Result<*mut u8, i32> {
        if offset.saturating_add(len as u64) > self.len {
            return Err(libc::ENXIO);
        }
        if to_write && !self.writable {
            return Err(libc::EACCES);
        }
        Ok(std::ptr::with_exposed_provenance_mut(self.addr + offset as usize))
    }

    /// Copies bytes out.
    ///
    /// # Safety
    /// `to` can be written for `len` bytes.
    #[inline]
    pub unsafe fn read(&self, offset: u64, to: *mut u8, len: usize) -> Result<(), i32> {
        let from = self.at(offset, len, false)?;
        // SAFETY: `at` checked our range, which `new`'s caller or the accessor answers for.
        unsafe {
            match &self.accessor {
                Some(accessor) => accessor.read(from, to, len)?,
                None => copy_racy(to, from, len),
            }
        }
        Ok(())
    }

    /// Copies bytes in, the last one last.
    ///
    /// # Safety
    /// `from` can be read for `len` bytes.
    #[inline]
    pub unsafe fn write(&self, offset: u64, from: *const u8, len: usize) -> Result<(), i32> {
        let to = self.at(offset, len, true)?;
        // SAFETY: as for `read`.
        unsafe {
            match &self.accessor {
                Some(accessor) => accessor.write(to, from, len)?,
                None => place(to, from, len),
            }
        }
        Ok(())
    }

    fn atomic(&self, offset: u64, op: Atomic) -> Result<u64, i32> {
        let at = self.at(offset, 8, true)?.cast::<u64>();
        if !at.is_aligned() {
            return Err(libc::EINVAL);
        }
        // SAFETY: as for `read`, and the word is aligned.
        unsafe {
            match &self.accessor {
                Some(accessor) => accessor.atomic(at, op),
                None => Ok(apply_atomic(AtomicU64::from_ptr(at), op)),
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Windows(Slab<Window>);

/// The number of the window that an address lies in, which is never 0, and the offset there.
#[inline]
pub fn split_window_address(address: u64) -> (u32, u64) {
    ((address >> OFFSET_BITS) as u32, address & ((1 << OFFSET_BITS) - 1))
}

fn slot(address: u64) -> usize {
    (split_window_address(address).0 as usize).wrapping_sub(1)
}

impl Windows {
    pub(crate) fn add(&mut self, window: Window) -> io::Result<u64> {
        if window.len >= 1 << OFFSET_BITS || self.0.len() == MAX_WINDOWS {
            let why = "ordinary memory is limited to 8 million ranges of less than 1 TiB each";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        Ok((self.0.insert(window) as u64 + 1) << OFFSET_BITS)
    }

    pub(crate) fn remove(&mut self, window: u64) -> bool {
        window.trailing_zeros() >= OFFSET_BITS && self.0.try_remove(slot(window)).is_some()
    }

    /// Checks a job and does it. The error is an error number.
    #[inline]
    pub(crate) fn copy(&self, job: &CopyJob, staging: &Mapping) -> Result<(), i32> {
        let window = self.0.get(slot(job.window)).ok_or(libc::ENXIO)?;
        let (_, offset) = split_window_address(job.window);
        let len = if let CopyKind::Atomic(_) = job.kind { 8 } else { job.len as usize };
        if job.staging.saturating_add(len as u64) > staging.size() {
            return Err(libc::ENXIO);
        }
        let staged = staging.at(job.staging, len);
        match job.kind {
            // SAFETY: `staged` is `len` bytes of staging.
            CopyKind::Fetch => unsafe { window.read(offset, staged, len) },
            // SAFETY: as above.
            CopyKind::Place | CopyKind::PlaceLast => unsafe { window.write(offset, staged, len) },
            CopyKind::Atomic(op) => {
                window.atomic(offset, op).map(|old| staging.place(job.staging, &old.to_ne_bytes()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_reaches_only_its_window_and_only_with_its_rights() {
        let (memory, staging) = (Mapping::private(4096).unwrap(), Mapping::private(4096).unwrap());
        let mut windows = Windows::default();
        // SAFETY: `memory` outlives `windows`.
        let window = |writable| unsafe { Window::new(memory.at(8, 16), 16, writable, None) };
        let [open, constant] = [true, false].map(|writable| windows.add(window(writable)).unwrap());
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
