//! The InfiniBand extensions: immediate data, atomics and query-only opens.

use std::mem::transmute_copy;

use mix_client::raw::{Atomic, Op};

use super::ia;
use super::post::{remote, request};
use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::LmrTriplet;
use crate::argument::{In, Out, Text};
use crate::error::{Code, Result};
use crate::ia::Ia;

/// A C `va_list` as a function receives it. Stable Rust has none, so this follows each 64-bit
/// little-endian ABI for the one case needed: arguments that travel as integers.
#[repr(transparent)]
pub struct VaList(*mut u8);

impl VaList {
    /// The address of the next argument's 8-byte slot.
    #[cfg(target_arch = "x86_64")]
    unsafe fn advance(&mut self) -> *const u8 {
        #[repr(C)]
        struct List {
            used: u32,
            used_for_floats: u32,
            stack: *const u8,
            registers: *const u8,
        }
        // SAFETY: on this ABI a `va_list` points to such a struct, which the callee may change.
        let list = unsafe { &mut *self.0.cast::<List>() };
        if list.used < 48 {
            list.used += 8;
            list.registers.wrapping_add(list.used as usize - 8)
        } else {
            list.stack = list.stack.wrapping_add(8);
            list.stack.wrapping_sub(8)
        }
    }

    #[cfg(target_arch = "aarch64")]
    unsafe fn advance(&mut self) -> *const u8 {
        #[repr(C)]
        struct List {
            stack: *const u8,
            registers_end: *const u8,
            floats_end: *const u8,
            offset: i32,
        }
        // SAFETY: on this ABI the callee gets the address of its own copy of such a struct.
        let list = unsafe { &mut *self.0.cast::<List>() };
        if list.offset < 0 {
            list.offset += 8;
            list.registers_end.wrapping_offset(list.offset as isize - 8)
        } else {
            list.stack = list.stack.wrapping_add(8);
            list.stack.wrapping_sub(8)
        }
    }

    /// On POWER and RISC-V the list is a pointer to the slots.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unsafe fn advance(&mut self) -> *const u8 {
        self.0 = self.0.wrapping_add(8);
        self.0.wrapping_sub(8)
    }

    /// # Safety
    /// The caller passed a `T` next, as an integer or a pointer.
    unsafe fn next<T>(&mut self) -> T {
        // SAFETY: the slot holds a `T` in its first bytes.
        unsafe { self.advance().cast::<T>().read() }
    }
}

pub fn operate(handle: Handle, operation: u32, mut list: VaList) -> Result {
    // SAFETY: these are the arguments, in order, that DAT's macro for each operation passes.
    unsafe {
        match operation {
            IB_RDMA_WRITE_IMMED_OP => {
                let (count, local): (i32, In<LmrTriplet>) = (list.next(), list.next());
                let (cookie, to) = (list.next(), remote(list.next())?);
                // Stock providers put it on the wire in the host's byte order.
                let op = Op::WriteImm(to, list.next::<u32>().to_ne_bytes());
                request(handle, op, local.slice(count, 3)?, cookie, list.next())
            }
            IB_FETCH_AND_ADD_OP | IB_CMP_AND_SWAP_OP => {
                let atomic = match operation {
                    IB_FETCH_AND_ADD_OP => Atomic::FetchAdd(list.next()),
                    _ => Atomic::CompareSwap { expected: list.next(), new: list.next() },
                };
                let result = list.next::<In<LmrTriplet>>().get(4)?;
                let (cookie, at) = (list.next(), remote(list.next())?);
                request(handle, Op::Atomic(at, atomic), &[result], cookie, list.next())
            }
            IB_OPEN_QUERY_OP => {
                // libdat2 puts the IA's name where the handle would be.
                let name: Text = transmute_copy(&handle);
                let out: Out<Handle> = list.next();
                out.require(2)?;
                let handle = Ia::open(name.get().ok_or(Code::argument(1))?)?.handle();
                out.set(handle);
                ia::query(handle, Out::NOWHERE, list.next(), list.next(), list.next(), list.next())
            }
            IB_CLOSE_QUERY_OP => ia::close(handle, CLOSE_ABRUPT_FLAG),
            _ => Err(Code::new(NOT_IMPLEMENTED, 0)),
        }
    }
}
