//! Takes over a DLPack capsule. NumPy's own reader refuses bfloat16 and float8.

use std::ffi::c_void;
use std::ptr::NonNull;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

#[repr(C)]
struct Managed {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: Deleter,
}

#[repr(C)]
struct ManagedVersioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: DlTensor,
}

const READ_ONLY: u64 = 1;
/// Writing to a copy would be lost.
const IS_COPIED: u64 = 2;

/// The duty to tell the producer when its tensor is no longer used.
struct Loan(NonNull<c_void>, Deleter);

// SAFETY: DLPack lets any thread call the deleter, which is all that is done with the pointer.
unsafe impl Send for Loan {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for Loan {}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(deleter) = self.1 {
            // SAFETY: the capsule was renamed, so this is the only call.
            unsafe { deleter(self.0.as_ptr()) }
        }
    }
}

/// A tensor's description, which keeps its memory alive.
#[pyclass(frozen, module = "mpxy._native")]
pub struct Tensor {
    _loan: Loan,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    read_only: bool,
    #[pyo3(get)]
    device: i32,
    /// Code, bits and lanes.
    #[pyo3(get)]
    element: (u8, u8, u16),
    #[pyo3(get)]
    shape: Vec<i64>,
    /// In elements; none for C order.
    #[pyo3(get)]
    strides: Option<Vec<i64>>,
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let versioned = capsule.is_valid_checked(Some(c"dltensor_versioned"));
        let (name, used) = if versioned {
            (c"dltensor_versioned", c"used_dltensor_versioned")
        } else {
            (c"dltensor", c"used_dltensor")
        };
        let pointer = capsule.pointer_checked(Some(name))?;
        // SAFETY: DLPack gives the capsule's name this layout, until the deleter is called. The
        // fields that are read first are the same in every version.
        let (tensor, deleter, flags) = unsafe {
            if versioned {
                let managed = pointer.cast::<ManagedVersioned>().as_ptr();
                if (*managed).major != 1 {
                    return Err(PyBufferError::new_err("only version 1 of DLPack is known"));
                }
                (&(*managed).tensor, (*managed).deleter, (*managed).flags)
            } else {
                let managed = pointer.cast::<Managed>().as_ref();
                (&managed.tensor, managed.deleter, 0)
            }
        };
        // SAFETY: it is a capsule, and the name is static.
        if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) } != 0 {
            return Err(PyErr::fetch(capsule.py()));
        }
        let axes = |values: *const i64| {
            let count = usize::try_from(tensor.ndim).ok().filter(|_| !values.is_null())?;
            // SAFETY: each of the two arrays has one value for each axis.
            Some(unsafe { std::slice::from_raw_parts(values, count) }.to_vec())
        };
        Ok(Self {
            _loan: Loan(pointer, deleter),
            address: tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize),
            read_only: flags & (READ_ONLY | IS_COPIED) != 0,
            device: tensor.device_type,
            element: (tensor.code, tensor.bits, tensor.lanes),
            shape: axes(tensor.shape).unwrap_or_default(),
            strides: axes(tensor.strides),
        })
    }
}
