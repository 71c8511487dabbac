//! Error codes and their text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use mix_client::{Error, ErrorKind, Result, Status};

/// A bad argument, an unknown handle or the wrong state.
pub const MPXY_EINVAL: c_int = -1;
/// No such device, or its port is down.
pub const MPXY_ENODEVICE: c_int = -2;
/// The service is taken.
pub const MPXY_EINUSE: c_int = -3;
/// Something still uses the object.
pub const MPXY_EBUSY: c_int = -4;
/// One of the daemon's limits is reached.
pub const MPXY_ELIMIT: c_int = -5;
/// The system is out of memory, locked memory, descriptors or threads.
pub const MPXY_ERESOURCES: c_int = -6;
/// This daemon, device, domain, peer or library cannot do that.
pub const MPXY_EUNSUPPORTED: c_int = -7;
/// The memory cannot be served: unmapped, a device's, or an unsealed descriptor.
pub const MPXY_EMEMORY: c_int = -8;
/// The daemon is draining or stopping.
pub const MPXY_ESHUTDOWN: c_int = -9;
/// This user may not do that.
pub const MPXY_EDENIED: c_int = -10;
/// The connection failed while in use.
pub const MPXY_EBROKEN: c_int = -11;
/// No daemon answers at the socket.
pub const MPXY_ENODAEMON: c_int = -12;
/// The daemon has died or dropped this client. Close it, and open a new one.
pub const MPXY_EGONE: c_int = -13;
/// The client belongs to the parent of this forked process.
pub const MPXY_EFORKED: c_int = -14;
/// A wait ran out of time.
pub const MPXY_ETIMEDOUT: c_int = -15;
/// The send or receive queue holds as many requests as its depth.
pub const MPXY_EFULL: c_int = -16;
/// The message is longer than the daemon allows.
pub const MPXY_ETOOLONG: c_int = -17;
/// A handshake failed; see `mpxy_qp_query`.
pub const MPXY_ECONNECT: c_int = -18;
/// The connection ended in order.
pub const MPXY_EDISCONNECTED: c_int = -19;
/// A defect in the library.
pub const MPXY_EINTERNAL: c_int = -20;

const CODES: [(c_int, ErrorKind, &CStr); 19] = [
    (MPXY_EINVAL, ErrorKind::Invalid, c"invalid argument or state"),
    (MPXY_ENODEVICE, ErrorKind::NoDevice, c"no such device"),
    (MPXY_EINUSE, ErrorKind::InUse, c"service in use"),
    (MPXY_EBUSY, ErrorKind::Busy, c"object in use"),
    (MPXY_ELIMIT, ErrorKind::Limit, c"daemon limit reached"),
    (MPXY_ERESOURCES, ErrorKind::NoResources, c"out of system resources"),
    (MPXY_EUNSUPPORTED, ErrorKind::Unsupported, c"not supported"),
    (MPXY_EMEMORY, ErrorKind::UnservableMemory, c"memory cannot be served"),
    (MPXY_ESHUTDOWN, ErrorKind::ShuttingDown, c"daemon shutting down"),
    (MPXY_EDENIED, ErrorKind::Denied, c"permission denied"),
    (MPXY_EBROKEN, ErrorKind::Broken, c"connection broken"),
    (MPXY_ENODAEMON, ErrorKind::NoDaemon, c"no daemon"),
    (MPXY_EGONE, ErrorKind::DaemonGone, c"daemon gone"),
    (MPXY_EFORKED, ErrorKind::Forked, c"client belongs to the parent process"),
    (MPXY_ETIMEDOUT, ErrorKind::TimedOut, c"timed out"),
    (MPXY_EFULL, ErrorKind::QueueFull, c"queue full"),
    (MPXY_ETOOLONG, ErrorKind::TooLong, c"message too long"),
    (MPXY_ECONNECT, ErrorKind::Connect, c"handshake failed"),
    (MPXY_EDISCONNECTED, ErrorKind::Disconnected, c"disconnected"),
];

thread_local! {
    /// With its terminating zero. It keeps its capacity, so a full queue costs no allocation.
    static LAST: RefCell<String> = const { RefCell::new(String::new()) };
}

pub(crate) fn invalid(why: &'static str) -> Error {
    Error::new(ErrorKind::Invalid, why)
}

pub(crate) fn code(kind: ErrorKind) -> c_int {
    CODES.iter().find(|(_, known, _)| *known == kind).map_or(MPXY_EINTERNAL, |(code, ..)| *code)
}

fn remember(cause: &dyn std::fmt::Display) {
    let _ = LAST.try_with(|last| {
        let mut last = last.borrow_mut();
        last.clear();
        let _ = std::fmt::write(&mut *last, format_args!("{cause}\0"));
    });
}

/// Runs the body of a call that returns a count, and lets no panic out.
pub(crate) fn counting(body: impl FnOnce() -> Result<c_int>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(count)) => count,
        Ok(Err(error)) => {
            remember(&error);
            code(error.kind())
        }
        Err(_) => {
            remember(&"libmpxy has a defect: please report what it printed to standard error");
            MPXY_EINTERNAL
        }
    }
}

/// The same for a call that returns 0.
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> c_int {
    counting(|| body().map(|()| 0))
}

/// Why this thread's last failed call failed, and where there is one, the remedy. The text lasts
/// until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_last_error() -> *const c_char {
    let text = |last: &RefCell<String>| {
        last.try_borrow().ok().filter(|last| !last.is_empty()).map(|last| last.as_ptr().cast())
    };
    LAST.try_with(text).ok().flatten().unwrap_or(c"".as_ptr())
}

/// A few words for an `MPXY_E` code. The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_strerror(code: c_int) -> *const c_char {
    let other = match code {
        0.. => c"success",
        MPXY_EINTERNAL => c"internal error",
        _ => c"unknown error",
    };
    CODES.iter().find(|(known, ..)| *known == code).map_or(other, |(.., text)| text).as_ptr()
}

/// What a completion's status means. The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_strstatus(status: u32) -> *const c_char {
    static TEXTS: LazyLock<Vec<CString>> = LazyLock::new(|| {
        let text = |status| CString::new(Status(status).to_string()).unwrap_or_default();
        (0..=u8::MAX).map(text).collect()
    });
    TEXTS.get(status as usize).map_or(c"unknown status", |text| text).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(call(|| panic!("on purpose")), MPXY_EINTERNAL);
        assert!(LAST.with_borrow(|last| last.contains("defect")));
    }

    #[test]
    fn every_code_has_its_own_kind() {
        for (known, kind, _) in CODES {
            assert_eq!(call(|| Err(Error::new(kind, "why"))), known);
        }
        assert!(LAST.with_borrow(|last| last == "why\0"));
    }
}
