//! Waiting, by a thread or by an event loop.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use mix_client::transfer;
use pyo3::prelude::*;

use crate::error::exception;

/// How long a wait goes without running Python's signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Something that ends once.
#[pyclass(frozen, module = "mpxy._native")]
pub struct Pending(pub transfer::Pending);

#[pymethods]
impl Pending {
    fn done(&self) -> bool {
        self.0.outcome().is_some()
    }

    /// Raises its error, if it has ended with one.
    fn result(&self, py: Python<'_>) -> PyResult<()> {
        self.0.outcome().unwrap_or(Ok(())).map_err(|error| exception(py, error))
    }

    /// Whether it has ended within `seconds`, which may be infinite.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let timeout = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let began = Instant::now();
        while !self.done() {
            let left = timeout.saturating_sub(began.elapsed());
            py.detach(|| self.0.wait_for(left.min(SIGNAL_INTERVAL)));
            py.check_signals()?;
            if left <= SIGNAL_INTERVAL {
                break;
            }
        }
        Ok(self.done())
    }

    /// Whether it has ended. If not, `bell` rings when it does.
    fn watch(&self, bell: &Bell) -> bool {
        std::pin::pin!(self.0.clone()).poll(&mut Context::from_waker(&bell.waker)).is_ready()
    }
}

/// Holds both ends, so that ringing never meets a closed socket.
struct Sockets {
    rung: UnixStream,
    heard: UnixStream,
}

impl Wake for Sockets {
    fn wake(self: Arc<Self>) {
        // A full socket is readable already.
        let _ = (&self.rung).write(&[0]);
    }
}

/// A descriptor that any thread can make readable, without the GIL.
#[pyclass(frozen, module = "mpxy._native")]
pub struct Bell {
    sockets: Arc<Sockets>,
    waker: Waker,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (rung, heard) = UnixStream::pair()?;
        rung.set_nonblocking(true)?;
        heard.set_nonblocking(true)?;
        let sockets = Arc::new(Sockets { rung, heard });
        Ok(Self { waker: sockets.clone().into(), sockets })
    }

    fn fileno(&self) -> RawFd {
        self.sockets.heard.as_raw_fd()
    }

    fn silence(&self) {
        let _ = (&self.sockets.heard).read(&mut [0; 4096]);
    }
}
