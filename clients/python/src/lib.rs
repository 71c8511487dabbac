//! `mpxy._native`: the `transfer` module of the client library, for the Python code beside this.
//!
//! Every call into the library is made without the GIL, and the library's threads never take it.
//! When they drop a Python object, PyO3 puts that off until a Python thread next comes by.

mod dlpack;
mod endpoint;
mod error;
mod memory;
mod peer;
mod pending;

// The table in `memory` needs the GIL to be safe across `fork`.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::dlpack::Tensor;
    #[pymodule_export]
    use super::endpoint::{Endpoint, Exposure, Listener, read_token};
    #[pymodule_export]
    use super::memory::{Allocation, Registration};
    #[pymodule_export]
    use super::peer::Peer;
    #[pymodule_export]
    use super::pending::{Bell, Pending};
}
