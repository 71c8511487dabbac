//! The C edge: exporting a function under its version, and the ways in which calls report failure.

use std::ffi::{c_char, c_int};
use std::io::Write;

use mix_client::ErrorKind;
pub use nix::errno::Errno;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// A failed call, as C sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(pub Errno);

pub const INVALID: Failure = Failure(Errno::EINVAL);
pub const UNSUPPORTED: Failure = Failure(Errno::EOPNOTSUPP);

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(errno)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))
    }
}

impl From<mix_client::Error> for Failure {
    #[cold]
    fn from(error: mix_client::Error) -> Self {
        let (errno, puzzling) = match error.kind() {
            ErrorKind::QueueFull => (Errno::ENOMEM, false),
            ErrorKind::InUse => (Errno::EADDRINUSE, false),
            ErrorKind::Busy => (Errno::EBUSY, false),
            ErrorKind::UnservableMemory => (Errno::EFAULT, false),
            ErrorKind::Unsupported => (Errno::EOPNOTSUPP, false),
            ErrorKind::DaemonGone | ErrorKind::Forked => (Errno::EIO, false),
            ErrorKind::Limit | ErrorKind::NoResources => (Errno::ENOMEM, true),
            ErrorKind::Denied => (Errno::EACCES, true),
            ErrorKind::NoDaemon | ErrorKind::NoDevice | ErrorKind::ShuttingDown => {
                (Errno::ENODEV, true)
            }
            _ => (Errno::EINVAL, false),
        };
        // An error number cannot name the daemon's limit or rule that is in the way.
        if puzzling || std::env::var_os("MPXYD_VERBS_DEBUG").is_some() {
            tell(&error);
        }
        Self(errno)
    }
}

/// Writes one line for the program's user, unless it is the same as the last.
pub fn tell(what: &dyn std::fmt::Display) {
    static LAST: parking_lot::Mutex<String> = parking_lot::Mutex::new(String::new());
    let line = format!("mpxyd: {what}\n");
    if let Some(mut last) = LAST.try_lock()
        && *last != line
    {
        let _ = std::io::stderr().write_all(line.as_bytes());
        *last = line;
    }
}

/// `EINVAL` unless the condition holds.
#[inline]
pub fn require(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(INVALID) }
}

/// The convention of most verbs: 0, or the error number.
#[inline]
pub fn number(call: impl FnOnce() -> Result<()>) -> c_int {
    let Err(Failure(errno)) = uncancelled(call) else { return 0 };
    errno.set();
    errno as c_int
}

/// The convention of rdma_cm: 0, or -1 and `errno`.
pub fn minus_one(call: impl FnOnce() -> Result<()>) -> c_int {
    -c_int::from(number(call) != 0)
}

/// The convention of calls that create: a pointer, or null and `errno`.
pub fn pointer<T>(call: impl FnOnce() -> Result<*mut T>) -> *mut T {
    uncancelled(call).unwrap_or_else(|Failure(errno)| {
        errno.set();
        std::ptr::null_mut()
    })
}

/// Undoes [`pointer`], for our own use of an exported call.
pub fn made<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(Errno::last().into()) } else { Ok(pointer) }
}

/// Undoes [`number`] and [`minus_one`].
pub fn done(outcome: c_int) -> Result<()> {
    if outcome == 0 { Ok(()) } else { Err(Errno::last().into()) }
}

/// Holds `pthread_cancel` off. Programs cancel threads that use verbs, and expect that to strike
/// only where they wait for an event, not at a system call that we make under a lock.
#[inline]
pub fn uncancelled<T>(call: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    }
    let mut before = 0;
    pthread_setcancelstate(DISABLE, &mut before);
    let result = call();
    pthread_setcancelstate(before, &mut 0);
    result
}

/// Text in a C array, cut to fit.
pub fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    array
}

/// A C array, which may be null if it is empty.
///
/// # Safety
/// `first` points to `len` elements, which stay unchanged for `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, len: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, len) } }
}

/// Defines exported functions. Each is `unsafe` with the contract of its manual page: pointers are
/// valid, and objects are ones that this library made and the program has not destroyed. Their
/// bodies rely on that throughout.
macro_rules! export {
    ($(
        $(#[$meta:meta])*
        $version:literal fn $name:ident($($argument:tt)*) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        pub unsafe extern "C" fn $name($($argument)*) $(-> $result)? $body

        #[cfg(symbol_versions)]
        std::arch::global_asm!(concat!(
            ".symver ", stringify!($name), ", ", stringify!($name), "@@@", $version
        ));
    )*};
}

/// Defines functions that programs reach through a table, with the same contract.
macro_rules! operations {
    ($(
        $(#[$meta:meta])*
        $visibility:vis fn $name:ident($($argument:tt)*) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$meta])*
        #[allow(unsafe_op_in_unsafe_fn)]
        $visibility unsafe extern "C" fn $name($($argument)*) $(-> $result)? $body
    )*};
}
