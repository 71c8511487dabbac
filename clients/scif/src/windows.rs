//! An endpoint's windows onto the program's memory.

use std::collections::BTreeMap;

use mix_shm::{CopyEngine, PAGE};
use nix::errno::Errno;

const READ: i32 = 1;
const WRITE: i32 = 2;

struct Window {
    addr: usize,
    len: usize,
    writable: bool,
}

pub struct Windows {
    /// `tx` has one. The daemon never looks through the windows of `op` and `ev`.
    engine: Option<CopyEngine>,
    open: BTreeMap<i64, Window>,
}

impl Windows {
    pub fn new(engine: Option<CopyEngine>) -> Self {
        Self { engine, open: BTreeMap::new() }
    }

    /// # Safety
    /// The range must stay mapped while the window is open.
    pub unsafe fn open(&mut self, addr: *mut u8, len: usize, protection: i32) -> nix::Result<i64> {
        let whole_pages = len > 0 && (addr as usize | len).is_multiple_of(PAGE as usize);
        if !whole_pages || protection == 0 || protection & !(READ | WRITE) != 0 {
            return Err(Errno::EINVAL);
        }
        let writable = protection & WRITE != 0;
        fault_in(addr, len, writable)?;
        let window = match &self.engine {
            // SAFETY: the caller keeps it mapped, and `close` removes it from the engine.
            Some(engine) => unsafe { engine.add_window(addr, len, writable) }
                .map_err(|error| error.raw_os_error().map_or(Errno::EFAULT, Errno::from_raw))?
                .cast_signed(),
            None => self.open.last_key_value().map_or(1 << 62, |(at, last)| at + last.len as i64),
        };
        self.open.insert(window, Window { addr: addr as usize, len, writable });
        Ok(window)
    }

    /// Closes the windows that a range covers, which must be whole ones.
    pub fn close(&mut self, start: i64, len: usize) -> nix::Result<()> {
        let end = start.checked_add_unsigned(len as u64).filter(|_| start >= 0);
        let end = end.ok_or(Errno::EINVAL)?;
        let touched = self.open.range(..end).rev().map(|(at, it)| (*at, at + it.len as i64));
        let touched: Vec<_> = touched.take_while(|(_, its_end)| *its_end > start).collect();
        if touched.is_empty() {
            return Err(Errno::ENXIO);
        }
        if touched.iter().any(|(its_start, its_end)| *its_start < start || *its_end > end) {
            return Err(Errno::EINVAL);
        }
        for (window, _) in touched {
            self.open.remove(&window);
            if let Some(engine) = &self.engine {
                engine.remove_window(window.cast_unsigned());
            }
        }
        Ok(())
    }

    /// Stores a word at a window address.
    pub fn store(&self, at: i64, value: u64) -> nix::Result<()> {
        if at % 4 != 0 {
            return Err(Errno::EINVAL);
        }
        let (start, window) = self.open.range(..=at).next_back().ok_or(Errno::ENXIO)?;
        let (offset, bytes) = ((at - start) as usize, value.to_ne_bytes());
        if !window.writable || offset > window.len - bytes.len() {
            return Err(Errno::ENXIO);
        }
        // SAFETY: it lies inside an open, writable window.
        unsafe { mix_shm::place((window.addr + offset) as *mut u8, bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

/// Fails where pinning would: on memory that is not there, or cannot be written. A peer's write
/// to it would otherwise kill the program.
fn fault_in(addr: *mut u8, len: usize, writable: bool) -> nix::Result<()> {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: no call changes any contents.
    let mapped = unsafe {
        // Before Linux 5.14 the advice is unknown, even for no bytes, and only holes are found.
        match libc::madvise(addr.cast(), 0, advice) {
            0 => libc::madvise(addr.cast(), len, advice),
            _ => libc::msync(addr.cast(), len, libc::MS_ASYNC),
        }
    };
    if mapped == 0 { Ok(()) } else { Err(Errno::EFAULT) }
}
