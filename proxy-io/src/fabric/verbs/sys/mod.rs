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

use nix::fcntl::{FcntlArg, OFlag, fcntl};
pub use rdma_mummy_sys::ibv_sge as Sge;

pub use self::address::{AddressHandle, Destination, GlobalRoute};
pub use self::completion::{Channel, Completion, CompletionQueue};
pub use self::context::{AsyncEvent, Context, PortState, device_names};
pub use self::domain::Domain;
pub use self::queue_pair::{Chain, Link, QueuePair, SendData, SendRequest, Shape, Transport};
pub use self::region::{Buffer, Region};
pub use self::shared_queue::SharedQueue;
use crate::fabric::host::{MEMLOCK_FIX, memlock_limit, pinned_bytes};

/// A verbs object, which its wrapper owns.
struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs lets any thread call any verb on any object at any time.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a verb that returns null and sets `errno`.
    fn new(object: *mut T) -> io::Result<Self> {
        NonNull::new(object).map(Self).ok_or_else(io::Error::last_os_error)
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
        // Expected of a device that has been removed.
        tracing::debug!(target: "verbs", "cannot destroy a {what}: {error}");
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

/// The C structures of verbs, whose fields are integers and pointers.
trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: all zeros is a value of each type that this is implemented for.
        unsafe { std::mem::zeroed() }
    }
}

impl Plain for rdma_mummy_sys::ibv_ah_attr {}
impl Plain for rdma_mummy_sys::ibv_device_attr {}
impl Plain for rdma_mummy_sys::ibv_port_attr {}
impl Plain for rdma_mummy_sys::ibv_qp_attr {}
impl Plain for rdma_mummy_sys::ibv_send_wr {}
impl Plain for rdma_mummy_sys::ibv_wc {}

fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: callers pass a descriptor of an object that they hold.
    fcntl(unsafe { BorrowedFd::borrow_raw(fd) }, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}
