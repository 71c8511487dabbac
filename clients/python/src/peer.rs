//! Messages, block lists and notices.

use mix_client::transfer::{self, Block, Memory, Token};
use pyo3::buffer::PyBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::call;
use crate::memory::memory_of;
use crate::pending::Pending;

#[pyclass(frozen, module = "mpxy._native")]
pub struct Peer(pub transfer::Peer);

/// Reads rows of local offset, remote offset and length.
fn blocks_of(rows: &Bound<'_, PyAny>) -> PyResult<Vec<Block>> {
    let words = PyBuffer::<u64>::get(rows)?.to_vec(rows.py())?;
    Ok(words
        .as_chunks()
        .0
        .iter()
        .map(|&[local, remote, len]| Block { local, remote, len })
        .collect())
}

#[pymethods]
impl Peer {
    fn established(&self) -> Pending {
        Pending(self.0.established())
    }

    /// Its daemon's name, and its user if that vouches for one.
    fn identity(&self, py: Python<'_>) -> (String, Option<String>) {
        let Some(info) = py.detach(|| self.0.info()) else { return Default::default() };
        let user = info.principal.map(|principal| match principal.user {
            name if name.is_empty() => principal.uid.to_string(),
            name => name,
        });
        (info.name, user)
    }

    fn send(&self, label: &[u8], buffer: &Bound<'_, PyAny>) -> PyResult<Pending> {
        let memory = memory_of(buffer)?;
        call(buffer.py(), || self.0.send(label, memory)).map(Pending)
    }

    fn withdraw(&self, py: Python<'_>, send: &Pending) -> PyResult<bool> {
        call(py, || self.0.withdraw(&send.0))
    }

    fn peek(&self, py: Python<'_>) -> PyResult<Option<(u64, Vec<u8>, u64)>> {
        Ok(call(py, || self.0.peek())?.map(|next| (next.id, next.label, next.len)))
    }

    fn message_arrival(&self, py: Python<'_>) -> PyResult<Pending> {
        call(py, || self.0.message_arrival()).map(Pending)
    }

    fn receive(&self, id: u64, buffer: &Bound<'_, PyAny>) -> PyResult<Pending> {
        let memory = memory_of(buffer)?;
        call(buffer.py(), || self.0.receive(id, memory)).map(Pending)
    }

    /// Receives straight into a new `bytes`, which nobody may look at unless that succeeds.
    fn receive_bytes<'py>(
        &self,
        py: Python<'py>,
        id: u64,
        size: isize,
    ) -> PyResult<(Pending, Bound<'py, PyAny>)> {
        // SAFETY: with no source, Python makes a new object for its creator to fill. It has `size`
        // bytes, which stay where they are while `memory` holds it.
        let (bytes, memory) = unsafe {
            let bytes = ffi::PyBytes_FromStringAndSize(std::ptr::null(), size);
            let bytes = Bound::from_owned_ptr_or_err(py, bytes)?;
            let start = ffi::PyBytes_AsString(bytes.as_ptr()).cast();
            (bytes.clone(), Memory::borrowed(start, size as usize, true, bytes.unbind()))
        };
        Ok((Pending(call(py, || self.0.receive(id, memory))?), bytes))
    }

    fn refuse(&self, py: Python<'_>, id: u64, why: &str) -> PyResult<()> {
        call(py, || self.0.refuse(id, why))
    }

    fn write(
        &self,
        buffer: &Bound<'_, PyAny>,
        token: &[u8],
        blocks: &Bound<'_, PyAny>,
        notice: Option<&[u8]>,
    ) -> PyResult<Pending> {
        let (memory, blocks) = (memory_of(buffer)?, blocks_of(blocks)?);
        let write = || self.0.write(memory, &Token::from_bytes(token)?, &blocks, notice);
        call(buffer.py(), write).map(Pending)
    }

    fn read(
        &self,
        buffer: &Bound<'_, PyAny>,
        token: &[u8],
        blocks: &Bound<'_, PyAny>,
        notice: Option<&[u8]>,
    ) -> PyResult<Pending> {
        let (memory, blocks) = (memory_of(buffer)?, blocks_of(blocks)?);
        let read = || self.0.read(memory, &Token::from_bytes(token)?, &blocks, notice);
        call(buffer.py(), read).map(Pending)
    }

    fn take_notice(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        call(py, || self.0.take_notice())
    }

    fn notice_arrival(&self, py: Python<'_>) -> PyResult<Pending> {
        call(py, || self.0.notice_arrival()).map(Pending)
    }

    fn close(&self, py: Python<'_>) -> Pending {
        Pending(py.detach(|| self.0.close()))
    }

    fn abort(&self, py: Python<'_>) -> Pending {
        Pending(py.detach(|| self.0.abort()))
    }
}
