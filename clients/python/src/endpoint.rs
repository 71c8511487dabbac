//! The daemon, listeners and exposed memory.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use mix_client::OpenOptions;
use mix_client::transfer::{self, PeerUser, Token};
use pyo3::prelude::*;

use crate::error::{call, exception};
use crate::memory::memory_of;
use crate::peer::Peer;
use crate::pending::Pending;

fn rule(peer_user: Option<String>) -> PeerUser {
    match peer_user {
        None => PeerUser::Same,
        Some(name) if name == "any" => PeerUser::Any,
        Some(name) => PeerUser::Named(name),
    }
}

/// The size of the memory that a token names, and whether it may be written.
#[pyfunction]
pub fn read_token(py: Python<'_>, token: &[u8]) -> PyResult<(u64, bool)> {
    let token = Token::from_bytes(token).map_err(|error| exception(py, error))?;
    Ok((token.size(), token.is_writable()))
}

/// An attachment to a daemon. Its calls wait for the daemon, and Ctrl-C does not end them.
#[pyclass(frozen, weakref, module = "mpxy._native")]
pub struct Endpoint(transfer::Endpoint);

#[pymethods]
impl Endpoint {
    #[new]
    fn new(py: Python<'_>, socket: Option<PathBuf>, name: String) -> PyResult<Self> {
        let mut options = OpenOptions::default().name(name);
        options.socket = socket;
        call(py, || transfer::Endpoint::open(&options)).map(Self)
    }

    #[getter]
    fn socket(&self) -> OsString {
        self.0.socket().into()
    }

    #[getter]
    fn address(&self) -> String {
        let info = self.0.info();
        match info.listen {
            any if any.ip().is_unspecified() => SocketAddr::new(info.port.host.ip(), any.port()),
            listen => listen,
        }
        .to_string()
    }

    fn is_alive(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.check().is_ok())
    }

    fn connect(
        &self,
        py: Python<'_>,
        host: &str,
        service: u16,
        peer_user: Option<String>,
        seconds: f64,
    ) -> PyResult<Peer> {
        let timeout = Duration::try_from_secs_f64(seconds).ok();
        call(py, || self.0.connect(host, service, &rule(peer_user), timeout)).map(Peer)
    }

    fn listen(
        &self,
        py: Python<'_>,
        service: u16,
        peer_user: Option<String>,
    ) -> PyResult<Listener> {
        call(py, || self.0.listen(service, &rule(peer_user))).map(Listener)
    }

    fn expose(&self, buffer: &Bound<'_, PyAny>, writable: bool) -> PyResult<Exposure> {
        let memory = memory_of(buffer)?;
        call(buffer.py(), move || self.0.expose(&memory, writable)).map(Exposure)
    }
}

#[pyclass(frozen, module = "mpxy._native")]
pub struct Listener(transfer::Listener);

#[pymethods]
impl Listener {
    fn try_accept(&self, py: Python<'_>) -> PyResult<Option<Peer>> {
        Ok(call(py, || self.0.try_accept())?.map(Peer))
    }

    fn arrival(&self, py: Python<'_>) -> PyResult<Pending> {
        call(py, || self.0.arrival()).map(Pending)
    }

    fn close(&self, py: Python<'_>) -> Pending {
        Pending(py.detach(|| self.0.close()))
    }
}

#[pyclass(frozen, module = "mpxy._native")]
pub struct Exposure(transfer::Exposure);

#[pymethods]
impl Exposure {
    fn token(&self) -> [u8; Token::LEN] {
        self.0.token().to_bytes()
    }

    fn revoke(&self, py: Python<'_>) -> Pending {
        Pending(py.detach(|| self.0.revoke()))
    }
}
