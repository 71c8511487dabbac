//! Reading and writing what C passes. Each function takes pointers under the caller's contract.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use mix_client::{Error, ErrorKind, Result};

use crate::error::invalid;

/// A struct that starts with its size, has no padding, and is valid whatever its bytes are.
pub(crate) trait Growable: Copy {
    /// Its size in the first release. Pin this when a field is added.
    const LEAST: usize = size_of::<Self>();
}

pub(crate) fn zeroed<T: Growable>() -> T {
    // SAFETY: any bytes are valid.
    unsafe { std::mem::zeroed() }
}

fn null() -> Error {
    invalid("a pointer that the call needs is null")
}

pub(crate) fn check_size<T: Growable>(size: usize) -> Result<usize> {
    if !(T::LEAST..=1 << 16).contains(&size) {
        return Err(invalid("a struct's size is not set: initialise it with MPXY_NEW"));
    }
    Ok(size)
}

/// The size that the program's version of the struct has.
pub(crate) unsafe fn stated_size<T: Growable>(at: *const T) -> Result<usize> {
    // SAFETY: the caller's contract, and the size comes first.
    check_size::<T>(*unsafe { at.cast::<u32>().as_ref() }.ok_or_else(null)? as usize)
}

/// Fields that the program does not know are zero, and those that we do not know must be.
pub(crate) unsafe fn read<T: Growable>(from: *const T) -> Result<T> {
    // SAFETY: the caller's contract covers the stated size.
    let given = unsafe { slice(from.cast::<u8>(), stated_size(from)?) }?;
    let (known, newer) = given.split_at(given.len().min(size_of::<T>()));
    if newer.iter().any(|byte| *byte != 0) {
        let why = "a struct sets a field that this libmpxy does not have: upgrade it";
        return Err(Error::new(ErrorKind::Unsupported, why));
    }
    let mut value = zeroed::<T>();
    // SAFETY: `known` is no longer than a `T`, and any bytes are valid.
    unsafe { (&raw mut value).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len()) };
    Ok(value)
}

/// The same for options, where null means all the defaults.
pub(crate) unsafe fn read_options<T: Growable>(from: *const T) -> Result<T> {
    // SAFETY: the caller's contract.
    if from.is_null() { Ok(zeroed()) } else { unsafe { read(from) } }
}

/// A place for a struct, checked before the call does anything that it would have to undo.
pub(crate) struct Place<T> {
    at: *mut T,
    size: usize,
}

impl<T: Growable> Place<T> {
    pub(crate) unsafe fn new(at: *mut T) -> Result<Self> {
        // SAFETY: the caller's contract.
        Ok(Self { at, size: unsafe { stated_size(at) }? })
    }

    /// The first of an array.
    pub(crate) unsafe fn with_size(at: *mut T, size: usize) -> Result<Self> {
        if at.is_null() { Err(null()) } else { Ok(Self { at, size: check_size::<T>(size)? }) }
    }

    /// Writes as much as the program knows of, zeroes what only it knows, and moves to the next.
    pub(crate) fn put(&mut self, value: &T) {
        let known = self.size.min(size_of::<T>());
        let to = self.at.cast::<u8>();
        // SAFETY: the constructors' callers vouch for `size` bytes at each place that they fill.
        unsafe {
            to.copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), known);
            to.add(known).write_bytes(0, self.size - known);
            to.cast::<u32>().write_unaligned(self.size as u32);
        }
        self.at = self.at.wrapping_byte_add(self.size);
    }
}

/// Stores what `make` gives, which runs only if there is somewhere to store it.
pub(crate) unsafe fn give<T>(to: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if to.is_null() {
        return Err(null());
    }
    // SAFETY: the caller's contract.
    make().map(|value| unsafe { to.write(value) })
}

pub(crate) unsafe fn slice<'a, T>(at: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if at.is_null() => Err(null()),
        _ if len > isize::MAX as usize / size_of::<T>() => Err(invalid("a length is impossible")),
        // SAFETY: the caller's contract.
        _ => Ok(unsafe { std::slice::from_raw_parts(at, len) }),
    }
}

/// Null is empty.
pub(crate) unsafe fn text<'a>(at: *const c_char) -> &'a CStr {
    // SAFETY: the caller's contract.
    if at.is_null() { c"" } else { unsafe { CStr::from_ptr(at) } }
}

/// Cut to fit, and always terminated.
pub(crate) fn fixed<const N: usize>(text: impl AsRef<[u8]>) -> [c_char; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.as_ref()).for_each(|(to, byte)| *to = *byte as c_char);
    array
}

/// Cut to fit, or filled with zeros.
pub(crate) fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

/// Zero asks for the default.
pub(crate) fn or(value: u32, default: u32) -> u32 {
    if value == 0 { default } else { value }
}

pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that has grown from two words to three.
    impl Growable for [u32; 3] {
        const LEAST: usize = 8;
    }

    fn read_words(words: &[u32]) -> Result<[u32; 3], ErrorKind> {
        // SAFETY: each case is as long as it states.
        unsafe { read(words.as_ptr().cast()) }.map_err(|error| error.kind())
    }

    #[test]
    fn older_and_newer_structs_are_read() {
        assert_eq!(read_words(&[8, 1, 9]), Ok([8, 1, 0]));
        assert_eq!(read_words(&[16, 1, 2, 0]), Ok([16, 1, 2]));
        assert_eq!(read_words(&[16, 1, 2, 3]), Err(ErrorKind::Unsupported));
        assert_eq!(read_words(&[0, 1, 2]), Err(ErrorKind::Invalid));
    }

    #[test]
    fn older_and_newer_structs_are_written() {
        for (size, expected) in [(8, [8, 1, 9, 9]), (16, [16, 1, 2, 0])] {
            let mut words = [size, 9, 9, 9];
            // SAFETY: the array is at least as long as it states.
            unsafe { Place::new(words.as_mut_ptr().cast()) }.unwrap().put(&[0, 1, 2]);
            assert_eq!(words, expected);
        }
    }
}
