//! Pointers that the consumer passes in.
//!
//! Only C can make these, and DAT requires each to be null or valid for the length of the call.
//! That is the reason for every `unsafe` block here, and what lets the calls be safe Rust.

use std::ffi::{CStr, c_char};

use crate::error::{Code, Result};

/// One value or more to read. Methods take the argument's position, to name it in an error.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn optional(&self) -> Option<T> {
        // SAFETY: see the module.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    pub fn get(&self, position: u32) -> Result<T> {
        self.optional().ok_or(Code::argument(position))
    }

    /// `count` is the argument before this one.
    pub fn slice(&self, count: i32, position: u32) -> Result<&[T]> {
        match usize::try_from(count) {
            Err(_) => Err(Code::argument(position - 1)),
            Ok(0) => Ok(&[]),
            Ok(_) if self.0.is_null() || !self.0.is_aligned() => Err(Code::argument(position)),
            // SAFETY: see the module.
            Ok(count) => Ok(unsafe { std::slice::from_raw_parts(self.0, count) }),
        }
    }
}

/// A place for a result.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub const NOWHERE: Self = Self(std::ptr::null_mut());

    /// Refuses a null pointer, before anything is done that would have to be undone.
    pub fn require(&self, position: u32) -> Result {
        if self.0.is_null() { Err(Code::argument(position)) } else { Ok(()) }
    }

    /// Does nothing if the consumer did not ask.
    pub fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: see the module.
            unsafe { self.0.write_unaligned(value) }
        }
    }

    pub fn put(&self, position: u32, value: T) -> Result {
        self.require(position).map(|()| self.set(value))
    }

    /// For an argument that goes both ways.
    pub fn as_input(&self) -> In<T> {
        In(self.0)
    }
}

/// A C string.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Option<&CStr> {
        // SAFETY: see the module.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}
