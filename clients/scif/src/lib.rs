//! `libscif.so.0` for a machine with no coprocessor: the calls of Intel's libscif, carried to
//! mpxyd over its local link.
//!
//! The program finds itself on node 1. Any port of node 0 is the daemon that `MPXYD_SOCKET`
//! names. The daemon opens no windows, so only it can start a transfer. Every call fails as
//! libscif's do, with -1 and `errno`.
//!
//! # Safety
//! Pointers must be valid as `scif.h` describes. Registered memory is not pinned, so it must stay
//! mapped until it is unregistered or its endpoint closed.
#![allow(clippy::missing_safety_doc)]

mod endpoint;
mod windows;

use std::ffi::{c_int, c_long, c_uint, c_void};

use nix::errno::Errno;

use endpoint::Endpoint;

/// The daemon's node, and ours.
const NODES: [u16; 2] = [0, 1];
/// The one flag of `scif_accept`, `scif_send` and `scif_recv`.
const BLOCK: c_int = 1;
const FENCE_SIDES: c_int = 0x03;
const SIGNAL_LOCAL: c_int = 0x10;
const SIGNAL_REMOTE: c_int = 0x20;

/// `struct scif_portID`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PortId {
    node: u16,
    port: u16,
}

fn call<T: From<i8>>(body: impl FnOnce() -> nix::Result<T>) -> T {
    body().unwrap_or_else(|errno| {
        errno.set();
        T::from(-1)
    })
}

fn require(condition: bool) -> nix::Result<()> {
    if condition { Ok(()) } else { Err(Errno::EINVAL) }
}

/// Whatever names the peer's windows fails, since it has none.
fn no_such_window<T: From<i8>>(epd: c_int) -> T {
    call(|| Endpoint::find(epd)?.require_connected().and(Err(Errno::ENXIO)))
}

/// Lists the nodes, and says which is ours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_get_nodeIDs(nodes: *mut u16, len: c_int, own: *mut u16) -> c_int {
    call(|| {
        let count = NODES.len().min(len.try_into().unwrap_or(0));
        if own.is_null() || (count > 0 && nodes.is_null()) {
            return Err(Errno::EFAULT);
        }
        // SAFETY: the caller gives room for `len` nodes, and for its own.
        unsafe {
            (0..count).for_each(|index| nodes.add(index).write(NODES[index]));
            own.write(NODES[1]);
        }
        Ok(NODES.len() as c_int)
    })
}

/// Creates an endpoint, which is a descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn scif_open() -> c_int {
    call(Endpoint::open)
}

/// Closes an endpoint and its windows.
#[unsafe(no_mangle)]
pub extern "C" fn scif_close(epd: c_int) -> c_int {
    call(|| Endpoint::close(epd).map(|()| 0))
}

/// Gives an endpoint a port, any for 0, and returns it.
#[unsafe(no_mangle)]
pub extern "C" fn scif_bind(epd: c_int, port: u16) -> c_int {
    call(|| Endpoint::find(epd)?.bind(port).map(c_int::from))
}

/// Lets the daemon connect to a bound endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn scif_listen(epd: c_int, _backlog: c_int) -> c_int {
    call(|| Endpoint::find(epd)?.listen().map(|()| 0))
}

/// Connects to the daemon, and returns the local port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_connect(epd: c_int, to: *const PortId) -> c_int {
    call(|| {
        // SAFETY: it is null or valid.
        match unsafe { to.as_ref() }.ok_or(Errno::EINVAL)?.node {
            0 => Endpoint::find(epd)?.connect().map(c_int::from),
            1 => Err(Errno::ECONNREFUSED),
            _ => Err(Errno::ENODEV),
        }
    })
}

/// Takes a connection from the daemon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_accept(
    epd: c_int,
    peer: *mut PortId,
    new: *mut c_int,
    flags: c_int,
) -> c_int {
    call(|| {
        require(!peer.is_null() && !new.is_null() && flags & !BLOCK == 0)?;
        let accepted = Endpoint::find(epd)?.accept(flags == BLOCK)?;
        // SAFETY: the caller gives room for both.
        unsafe {
            peer.write(PortId { node: NODES[0], port: mix_proto::v5::SCIF_PORT });
            new.write(accepted);
        }
        Ok(0)
    })
}

/// Checks the arguments of a send or a receive, and gives the length.
fn length(data: *const c_void, len: c_int, flags: c_int) -> nix::Result<usize> {
    require(flags & !BLOCK == 0)?;
    match usize::try_from(len) {
        Ok(1..) if data.is_null() => Err(Errno::EFAULT),
        len => len.or(Err(Errno::EINVAL)),
    }
}

/// Sends bytes: all of them if blocking, else what fits. Two threads' bytes do not mingle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_send(
    epd: c_int,
    data: *const c_void,
    len: c_int,
    flags: c_int,
) -> c_int {
    call(|| {
        let bytes = match length(data, len, flags)? {
            0 => &[],
            // SAFETY: the caller gives that many bytes.
            len => unsafe { std::slice::from_raw_parts(data.cast(), len) },
        };
        Endpoint::find(epd)?.send(bytes, flags == BLOCK).map(|sent| sent as c_int)
    })
}

/// Receives bytes: all of them if blocking, else what has come. It never reads ahead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_recv(
    epd: c_int,
    data: *mut c_void,
    len: c_int,
    flags: c_int,
) -> c_int {
    call(|| {
        let room = match length(data, len, flags)? {
            0 => &mut [],
            // SAFETY: the caller gives room for that many bytes, which are only written.
            len => unsafe { std::slice::from_raw_parts_mut(data.cast(), len) },
        };
        Endpoint::find(epd)?.receive(room, flags == BLOCK).map(|got| got as c_int)
    })
}

/// Opens a window onto whole pages, and returns its address, which the caller cannot choose.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_register(
    epd: c_int,
    addr: *mut c_void,
    len: usize,
    _hint: i64,
    protection: c_int,
    flags: c_int,
) -> i64 {
    call(|| {
        require(flags == 0)?;
        // SAFETY: the caller keeps the memory mapped.
        Endpoint::find(epd)?
            .windows(|windows| unsafe { windows.open(addr.cast(), len, protection) })
    })
}

/// Closes the windows in a range. Nothing touches their memory afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn scif_unregister(epd: c_int, window: i64, len: usize) -> c_int {
    call(|| Endpoint::find(epd)?.windows(|windows| windows.close(window, len)).map(|()| 0))
}

/// Would map a window of the daemon's.
#[unsafe(no_mangle)]
pub extern "C" fn scif_mmap(
    _addr: *mut c_void,
    _len: usize,
    _protection: c_int,
    _flags: c_int,
    epd: c_int,
    _window: i64,
) -> *mut c_void {
    no_such_window::<isize>(epd) as *mut c_void
}

/// Unmaps memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_munmap(addr: *mut c_void, len: usize) -> c_int {
    // SAFETY: the caller is done with the range.
    unsafe { libc::munmap(addr, len) }
}

macro_rules! transfers {
    ($($name:ident($local:ty)),*) => {$(
        /// Would copy from or to a window of the daemon's.
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(epd: c_int, _: $local, _len: usize, _: i64, _: c_int) -> c_int {
            no_such_window(epd)
        }
    )*};
}

transfers!(
    scif_readfrom(i64),
    scif_writeto(i64),
    scif_vreadfrom(*mut c_void),
    scif_vwriteto(*mut c_void)
);

/// Marks the transfers in progress. The program can start none, and learns of the daemon's from MIX.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_fence_mark(epd: c_int, flags: c_int, mark: *mut c_int) -> c_int {
    call(|| {
        require(matches!(flags, 1 | 2) && !mark.is_null())?;
        Endpoint::find(epd)?.require_connected()?;
        // SAFETY: the caller gives room for it.
        unsafe { mark.write(0) };
        Ok(0)
    })
}

/// Waits for marked transfers.
#[unsafe(no_mangle)]
pub extern "C" fn scif_fence_wait(epd: c_int, _mark: c_int) -> c_int {
    call(|| Endpoint::find(epd)?.require_connected().map(|()| 0))
}

/// Stores `value` in a local window once the transfers in progress are done.
#[unsafe(no_mangle)]
pub extern "C" fn scif_fence_signal(
    epd: c_int,
    local: i64,
    value: u64,
    _remote: i64,
    _remote_value: u64,
    flags: c_int,
) -> c_int {
    call(|| {
        require(matches!(flags & FENCE_SIDES, 1 | 2))?;
        match flags & !FENCE_SIDES {
            SIGNAL_LOCAL => Endpoint::find(epd)?.windows(|all| all.store(local, value)).map(|()| 0),
            where_to if where_to & !SIGNAL_LOCAL == SIGNAL_REMOTE => Ok(no_such_window(epd)),
            _ => Err(Errno::EINVAL),
        }
    })
}

/// `poll`, whose structure `scif_pollepd` copies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scif_poll(
    epds: *mut libc::pollfd,
    count: c_uint,
    timeout: c_long,
) -> c_int {
    let timeout = timeout.clamp(-1, c_int::MAX.into()) as c_int;
    // SAFETY: the caller gives that many.
    unsafe { libc::poll(epds, count.into(), timeout) }
}

// Programs ask for each call at this version. The directive must be in the module of the calls.
#[cfg(all(symbol_versions, not(test)))]
std::arch::global_asm!(
    ".irp name, open, close, bind, listen, connect, accept, send, recv, register, unregister, \
     mmap, munmap, readfrom, writeto, vreadfrom, vwriteto, fence_mark, fence_wait, fence_signal, \
     get_nodeIDs, poll",
    r".symver scif_\name, scif_\name@@@SCIF_0.0",
    ".endr",
);
