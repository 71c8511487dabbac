//! A small safe layer over libibverbs, one module for each object. A child keeps its parent alive,
//! so things are destroyed in the right order.

mod address;
mod completion;
mod context;
mod domain;
mod queue_pair;
mod region;
mod shared_queue;

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use verbs_sys::Library;
pub use verbs_sys::ibv_sge as Sge;

pub use self::address::{AddressHandle, Destination, GlobalRoute};
pub use self::completion::{Channel, Completion, CompletionQueue};
pub use self::context::{AsyncEvent, Context, DeviceFault, PortState, QpFault, device_names};
pub use self::domain::Domain;
pub use self::queue_pair::{
    Chain, PathAttributes, QpAttributes, QpSize, QueuePair, SendData, SendRequest, Transport,
};
pub use self::region::{Buffer, Region, own_address};
pub use self::shared_queue::SharedQueue;
use crate::fabric::host::{MEMLOCK_FIX, memlock_limit, pinned_bytes};

static LIBRARY: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(Library::load);

/// Without this variable, libibverbs refuses to destroy the objects of a device that was removed,
/// and their memory and descriptors stay for good. It is set before `main`, as only then is it
/// certain that no other thread reads the environment.
#[used]
#[unsafe(link_section = ".init_array")]
static ALLOW_DESTROY_AFTER_REMOVAL: extern "C" fn() = {
    extern "C" fn set() {
        // SAFETY: the process has one thread.
        unsafe { std::env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1") }
    }
    set
};

/// Loads libibverbs, the first time.
fn load() -> io::Result<&'static Library> {
    LIBRARY.as_ref().map_err(|error| {
        let message = format!(
            "libibverbs cannot be loaded ({error}); install libibverbs1 and ibverbs-providers \
             (rdma-core), or set `fabric tcp`"
        );
        io::Error::new(io::ErrorKind::Unsupported, message)
    })
}

/// The library, for whoever holds one of its objects.
fn verbs() -> &'static Library {
    load().expect("an object of the library exists")
}

/// Calls an operation of a context's table, as the header's inline functions do.
macro_rules! operation {
    ($object:expr, $name:ident($($argument:expr),*)) => {{
        let object = $object;
        match (*(*object).context).ops.$name {
            Some(operation) => operation(object, $($argument),*),
            None => -libc::EOPNOTSUPP,
        }
    }};
}
use operation;

/// A verbs object, which its wrapper owns.
struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs lets any thread call any verb on any object at any time.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Calls a verb that returns null and sets `errno`. Where bnxt_re and hns refuse an argument
    /// themselves they set none, which counts as `EINVAL`.
    fn new(verb: impl FnOnce() -> *mut T) -> io::Result<Self> {
        Errno::clear();
        NonNull::new(verb()).map(Self).ok_or_else(|| match Errno::last_raw() {
            0 => Errno::EINVAL.into(),
            code => io::Error::from_raw_os_error(code),
        })
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a verb that returns an error number, or -1 and sets `errno`.
fn check(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Logs the failure of a verb that destroys something, as nothing else can be done about it.
fn check_destroyed(what: &str, code: libc::c_int) {
    if let Err(error) = check(code) {
        tracing::warn!(target: "verbs", "cannot destroy a {what}: {error}");
    }
}

/// Says what failed. Queues and regions pin memory, so running out names the limit, the `need` if
/// it is known, and the fix.
fn explain(action: &str, need: Option<u64>, error: &io::Error) -> io::Error {
    let short = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN));
    let Some(limit) = short.then(memlock_limit).flatten() else {
        return io::Error::new(error.kind(), format!("cannot {action}: {error}"));
    };
    let need = need.map_or("more".into(), |need| format!("{} KiB more", need.div_ceil(1024)));
    let message = format!(
        "cannot {action}: the daemon's memlock limit is {} KiB, it has pinned {} KiB and needs \
         {need}; {MEMLOCK_FIX}",
        limit >> 10,
        pinned_bytes().unwrap_or(0) >> 10,
    );
    io::Error::new(io::ErrorKind::OutOfMemory, message)
}

fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: callers pass a descriptor of an object that they hold.
    fcntl(unsafe { BorrowedFd::borrow_raw(fd) }, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// The error for something whose device has been given up.
pub fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the RDMA device is gone")
}
