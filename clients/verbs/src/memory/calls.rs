//! Redirecting the calls that a loaded library makes to a function of its own.
//!
//! No symbol is looked up for those, so a preloaded library cannot stand in for them. UCX, libfabric
//! and Open MPI overwrite the start of the function. We change the calls and leave the function
//! alone, so both work, in any order.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use nix::errno::Errno;

pub fn page() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The executable segment of a loaded library.
pub struct Code(Range<usize>);

impl Code {
    pub fn around(address: usize) -> Option<Self> {
        unsafe extern "C" fn visit(
            object: *mut libc::dl_phdr_info,
            _: usize,
            wanted: *mut c_void,
        ) -> c_int {
            // SAFETY: the dynamic linker passes its description of an object, and our pointer.
            let (object, wanted) = unsafe { (&*object, &mut *wanted.cast::<Range<usize>>()) };
            // SAFETY: as above.
            let headers =
                unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
            let code = headers.iter().filter(|header| {
                header.p_type == libc::PT_LOAD && header.p_flags == libc::PF_R | libc::PF_X
            });
            let mut ranges = code.map(|header| {
                let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            });
            let found = ranges.find(|range| range.contains(&wanted.start));
            found.map(|range| *wanted = range).is_some().into()
        }
        let mut range = address..address;
        // SAFETY: `visit` takes a pointer to a range.
        let found = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut range).cast()) };
        (found != 0).then_some(Self(range))
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the segment is readable, and the libraries that we look at are never unloaded.
        unsafe {
            std::slice::from_raw_parts(
                std::ptr::with_exposed_provenance(self.0.start),
                self.0.len(),
            )
        }
    }

    /// Where a `munmap` that has no symbol may begin: at its system call, or at a landing pad
    /// before that.
    pub fn unnamed_munmap(&self) -> Option<[usize; 2]> {
        let at = self.bytes().windows(arch::MUNMAP.len()).position(|code| code == arch::MUNMAP)?;
        Some([self.0.start + at, self.0.start + at - 4])
    }

    /// Makes each call or jump to the first address of a pair go to the second.
    ///
    /// # Safety
    /// The second is a function that does what the first does.
    pub unsafe fn redirect(&self, pairs: &[(usize, usize)]) -> Result<(), Errno> {
        // Bytes that are no instruction would have to spell the exact distance to a function.
        let mut changes = Vec::new();
        for (site, target) in arch::calls(self.bytes(), self.0.start) {
            if let Some((_, new)) = pairs.iter().find(|(old, _)| *old == target) {
                changes.push((site, arch::distance(site, *new).ok_or(Errno::ERANGE)?));
            }
        }
        if changes.is_empty() {
            return Err(Errno::ENOENT);
        }
        let start = self.0.start / page() * page();
        let protect = |rights| {
            let at = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: the code stays readable and executable.
            Errno::result(unsafe {
                libc::mprotect(at, self.0.end - start, libc::PROT_READ | libc::PROT_EXEC | rights)
            })
        };
        protect(libc::PROT_WRITE)?;
        for (site, distance) in changes {
            // SAFETY: it is a call, and writable now. The caller vouches for its new target.
            unsafe { arch::retarget(std::ptr::with_exposed_provenance_mut(site), distance) };
        }
        protect(0).map(drop)
    }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    /// `mov eax, 11; syscall`
    pub const MUNMAP: &[u8] = &[0xb8, 11, 0, 0, 0, 0x0f, 0x05];
    const LEN: usize = 5;

    /// The place and the target of each `call` or `jmp` with a distance of 32 bits.
    pub fn calls(code: &[u8], start: usize) -> impl Iterator<Item = (usize, usize)> {
        code.array_windows::<LEN>().zip(start..).filter_map(|(code, site)| {
            let [0xe8 | 0xe9, distance @ ..] = *code else { return None };
            Some((site, (site + LEN).wrapping_add_signed(i32::from_le_bytes(distance) as isize)))
        })
    }

    pub fn distance(site: usize, target: usize) -> Option<i32> {
        (target.wrapping_sub(site + LEN) as isize).try_into().ok()
    }

    /// Other threads may be running this code, and a store is whole only within a cache line.
    pub unsafe fn retarget(site: *mut u8, distance: i32) {
        const JUMP_TO_ITSELF: u16 = 0xfeeb;
        // SAFETY: the five bytes are the caller's instruction.
        unsafe {
            if (site.addr() + 1) % 64 <= 60 {
                return std::arch::asm!("mov [{} + 1], {:e}", in(reg) site, in(reg) distance);
            }
            // The line ends inside the distance, so the first two bytes are together. They hold
            // any thread until the rest is written.
            let head = u16::from_le_bytes([site.read(), distance as u8]);
            std::arch::asm!(
                "mov word ptr [{site}], {hold}",
                "mov [{site} + 2], {middle}",
                "mov [{site} + 3], {tail:x}",
                "mov [{site}], {head:x}",
                site = in(reg) site,
                hold = const JUMP_TO_ITSELF,
                middle = in(reg_byte) (distance >> 8) as u8,
                tail = in(reg) (distance >> 16) as u16,
                head = in(reg) head,
            );
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    /// `mov x8, #215; svc #0`
    pub const MUNMAP: &[u8] = &[0xe8, 0x1a, 0x80, 0xd2, 0x01, 0, 0, 0xd4];
    const DISTANCE: u32 = (1 << 26) - 1;

    /// The place and the target of each `bl` or `b`.
    pub fn calls(code: &[u8], start: usize) -> impl Iterator<Item = (usize, usize)> {
        code.as_chunks().0.iter().zip((start..).step_by(4)).filter_map(|(code, site)| {
            let code = u32::from_le_bytes(*code);
            let target = site.wrapping_add_signed(((code << 6) as i32 >> 4) as isize);
            (code >> 26 & 0x1f == 5).then_some((site, target))
        })
    }

    pub fn distance(site: usize, target: usize) -> Option<i32> {
        let words = i32::try_from(target.wrapping_sub(site) as isize / 4).ok()?;
        (-(1 << 25)..1 << 25).contains(&words).then_some(words)
    }

    /// The architecture allows a branch to be changed while other threads run it.
    pub unsafe fn retarget(site: *mut u8, distance: i32) {
        let site = site.cast::<u32>();
        // SAFETY: the word is the caller's instruction.
        unsafe {
            site.write_volatile(site.read() & !DISTANCE | distance as u32 & DISTANCE);
            std::arch::asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) site);
        }
    }
}
