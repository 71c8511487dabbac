//! From Python's buffers to the library's memory.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mix_client::transfer::Memory;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyWeakrefReference};
use pyo3::{ffi, intern};

use crate::error::call;

/// How far to follow views of views. Any object can have a `base`, which may lead in a circle.
const MAX_BASES: usize = 16;

/// Shared and registered memory, by address and a serial number. An array is looked up by where it
/// lies, so every view of such memory is recognised, whichever library made it.
///
/// It is locked only under the GIL, and so never at a `fork`.
static KNOWN: Mutex<BTreeMap<(usize, u64), Memory>> = Mutex::new(BTreeMap::new());

fn known() -> MutexGuard<'static, BTreeMap<(usize, u64), Memory>> {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A place in [`KNOWN`].
struct Entry((usize, u64));

impl Entry {
    fn new(memory: Memory) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let key = (memory.as_ptr().addr(), SERIAL.fetch_add(1, Ordering::Relaxed));
        known().insert(key, memory);
        Self(key)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Not dropped under the lock: its owner's finalizer may be any Python code.
        let _memory = known().remove(&self.0);
    }
}

/// Holds a buffer, which keeps its object alive and at its size. As a Python object, any thread can
/// drop it without waiting for the GIL.
#[pyclass(frozen)]
struct Export {
    _buffers: Vec<PyUntypedBuffer>,
    _watchers: Vec<Py<PyWeakrefReference>>,
}

impl Export {
    /// NumPy holds the object under an array, but not its buffer, so an `mmap` could be closed. And
    /// only a weak reference stops `resize(refcheck=False)`. So both are taken all the way down.
    fn new(object: &Bound<'_, PyAny>, buffer: PyUntypedBuffer) -> PyResult<Self> {
        let (py, mut buffers, mut watchers) = (object.py(), vec![buffer], Vec::new());
        let mut link = object.clone();
        for _ in 0..MAX_BASES {
            let under = if link.is_instance_of::<PyMemoryView>() {
                link.getattr_opt(intern!(py, "obj"))?
            } else {
                link.getattr_opt(intern!(py, "base"))?
            };
            watchers.extend(PyWeakrefReference::new(&link).map(Bound::unbind));
            let Some(under) = under.filter(|under| !under.is_none()) else { break };
            buffers.extend(PyUntypedBuffer::get(&under));
            link = under;
        }
        Ok(Self { _buffers: buffers, _watchers: watchers })
    }
}

/// The memory of a contiguous buffer.
pub fn memory_of(object: &Bound<'_, PyAny>) -> PyResult<Memory> {
    let buffer = PyUntypedBuffer::get(object)?;
    if !buffer.is_c_contiguous() {
        return Err(PyValueError::new_err("the buffer is not contiguous"));
    }
    let (start, len) = (buffer.buf_ptr().cast::<u8>(), buffer.len_bytes());
    let writable = !buffer.readonly();
    let around =
        known().range(..=(start.addr(), u64::MAX)).rev().find_map(|((base, _), memory)| {
            let offset = start.addr() - base;
            memory.slice(offset..offset + len).filter(|memory| memory.is_writable() || !writable)
        });
    if let Some(memory) = around {
        return Ok(memory);
    }
    let owner = Py::new(object.py(), Export::new(object, buffer)?)?;
    // SAFETY: the buffer protocol keeps the range as it is until `owner` releases it.
    Ok(unsafe { Memory::borrowed(start, len, writable, owner) })
}

/// Shared memory, as a buffer of bytes.
#[pyclass(frozen, module = "mpxy._native")]
pub struct Allocation {
    memory: Memory,
    _entry: Entry,
}

#[pymethods]
impl Allocation {
    #[new]
    fn new(py: Python<'_>, size: usize) -> PyResult<Self> {
        let memory = call(py, || Memory::shared(size))?;
        Ok(Self { _entry: Entry::new(memory.clone()), memory })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = &this.get().memory;
        let (start, len) = (memory.as_ptr().cast(), memory.size() as isize);
        // SAFETY: Python gives a view to fill, which then holds `this`, and so the mapping.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// While it lives, transfers within the buffer share their registrations.
#[pyclass(frozen, module = "mpxy._native")]
pub struct Registration {
    _entry: Entry,
}

#[pymethods]
impl Registration {
    #[new]
    fn new(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { _entry: Entry::new(memory_of(buffer)?) })
    }
}
