//! The library's errors as the exceptions of `mpxy._errors`.

use mix_client::transfer::{Error, Result};
use mix_client::{ErrorKind, Outcome};
use pyo3::exceptions::PyValueError;
use pyo3::marker::Ungil;
use pyo3::prelude::*;

fn class(error: &Error) -> Option<&'static str> {
    let client = match error {
        Error::Client(client) => client,
        Error::Closed | Error::PeerClosed => return Some("Closed"),
        Error::PeerVanished => return Some("ConnectionLost"),
        Error::Withdrawn => return Some("Withdrawn"),
        Error::Refused(_) | Error::WrongUser { .. } => return Some("Refused"),
        Error::Protocol(_) => return Some("ProtocolError"),
        _ => return Some("Error"),
    };
    Some(match (client.kind(), client.connect_error().map(|failure| failure.outcome)) {
        (ErrorKind::Invalid | ErrorKind::TooLong, _) => return None,
        (_, Some(Outcome::PeerRejected | Outcome::NonPeerRejected)) => "Refused",
        (ErrorKind::TimedOut, _) | (_, Some(Outcome::TimedOut)) => "Timeout",
        (ErrorKind::NoDaemon | ErrorKind::DaemonGone, _) => "NoDaemon",
        (ErrorKind::Connect | ErrorKind::Broken | ErrorKind::Failed(_), _) => "ConnectionLost",
        (ErrorKind::Forked, _) => "Forked",
        _ => "Error",
    })
}

pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    let Some(class) = class(&error) else { return PyValueError::new_err(error.to_string()) };
    let made = || py.import("mpxy._errors")?.call_method1(class, (error.to_string(),));
    made().map_or_else(|failure| failure, PyErr::from_value)
}

/// Makes a call into the library, without the GIL.
pub fn call<T>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Ungil) -> PyResult<T>
where
    Result<T>: Ungil,
{
    py.detach(call).map_err(|error| exception(py, error))
}
