//! The calls of libscif that the daemon makes, behind safe types.

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::OnceLock;

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use mix_shm::{Mapping, PAGE};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

const READ_WRITE: c_int = 3;
const MAP_FIXED: c_int = 0x10;
/// `SCIF_FENCE_INIT_SELF | SCIF_SIGNAL_LOCAL`.
const SIGNAL_OWN_TRANSFERS: c_int = 0x11;
/// Copy with the processor, and return when done.
pub const RMA_AT_ONCE: c_int = 1 | 4;
/// Make the last cache line visible last.
pub const RMA_ORDERED: c_int = 8;

/// A node and a port on it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Address {
    pub node: u16,
    pub port: u16,
}

macro_rules! library {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// libscif, which stays loaded.
        #[allow(non_snake_case)]
        pub struct Library {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: its initialiser only asks the driver for its version, and each symbol
                // has the type that scif.h declares.
                unsafe {
                    let loaded = libloading::Library::new("libscif.so.0")?;
                    Ok(Self {
                        $($name: *loaded.get(concat!("scif_", stringify!($name)).as_bytes())?,)*
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

type Epd = c_int;
type Bytes = *mut c_void;
type Peer = *mut Address;

library! {
    get_nodeIDs(*mut u16, c_int, *mut u16) -> c_int;
    open() -> Epd;
    close(Epd) -> c_int;
    bind(Epd, u16) -> c_int;
    listen(Epd, c_int) -> c_int;
    connect(Epd, Peer) -> c_int;
    accept(Epd, Peer, *mut Epd, c_int) -> c_int;
    send(Epd, Bytes, c_int, c_int) -> c_int;
    recv(Epd, Bytes, c_int, c_int) -> c_int;
    register(Epd, Bytes, usize, i64, c_int, c_int) -> i64;
    unregister(Epd, i64, usize) -> c_int;
    mmap(Bytes, usize, c_int, c_int, Epd, i64) -> Bytes;
    munmap(Bytes, usize) -> c_int;
    readfrom(Epd, i64, usize, i64, c_int) -> c_int;
    writeto(Epd, i64, usize, i64, c_int) -> c_int;
    fence_signal(Epd, i64, u64, i64, u64, c_int) -> c_int;
}

fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Library {
    /// Loads it, once.
    pub fn get() -> Result<&'static Self, &'static libloading::Error> {
        static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref()
    }

    /// The node that we run on.
    pub fn own_node(&self) -> io::Result<u16> {
        let mut node = 0;
        // SAFETY: no list is asked for, and `node` is writable.
        check(unsafe { (self.get_nodeIDs)(std::ptr::null_mut(), 0, &mut node) }).map(|_| node)
    }

    /// A new endpoint.
    pub fn endpoint(&'static self) -> io::Result<Endpoint> {
        // SAFETY: it takes nothing.
        Ok(Endpoint { library: self, epd: check(unsafe { (self.open)() })? })
    }
}

/// An open endpoint. Reads and writes never block.
pub struct Endpoint {
    library: &'static Library,
    epd: Epd,
}

impl Endpoint {
    /// Listens on `port`, or any for 0, and says on which.
    pub fn listen(&self, port: u16, backlog: u32) -> io::Result<u16> {
        // SAFETY: neither takes a pointer.
        unsafe {
            let port = check((self.library.bind)(self.epd, port))?;
            check((self.library.listen)(self.epd, backlog.try_into().unwrap_or(c_int::MAX)))?;
            Ok(port as u16)
        }
    }

    /// Takes a waiting connection, or fails with `WouldBlock`.
    pub fn accept(&self) -> io::Result<(Self, Address)> {
        let (mut peer, mut epd) = (Address::default(), -1);
        // SAFETY: both pointers are writable.
        check(unsafe { (self.library.accept)(self.epd, &mut peer, &mut epd, 0) })?;
        Ok((Self { library: self.library, epd }, peer))
    }

    /// Starts or continues connecting, and says whether that is done. If not, it becomes writable
    /// when it is worth calling again.
    pub fn connect(&self, mut to: Address) -> io::Result<bool> {
        // SAFETY: an endpoint is a descriptor, and this one stays open meanwhile.
        let fd = unsafe { BorrowedFd::borrow_raw(self.epd) };
        fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // SAFETY: the pointer is valid.
        if let Err(error) = check(unsafe { (self.library.connect)(self.epd, &mut to) }) {
            match error.raw_os_error() {
                Some(libc::EINPROGRESS | libc::EALREADY | libc::EINTR) => return Ok(false),
                Some(libc::EISCONN) => {}
                _ => return Err(error),
            }
        }
        fcntl(fd, FcntlArg::F_SETFL(OFlag::empty()))?;
        Ok(true)
    }

    /// Makes whole pages of `memory` a window, at the address `at` or at any.
    ///
    /// # Safety
    /// `memory` must stay mapped until the window is unregistered or the endpoint closed.
    pub unsafe fn register(
        &self,
        memory: &Mapping,
        offset: u64,
        len: usize,
        at: Option<i64>,
    ) -> io::Result<i64> {
        let (start, flags) = (memory.at(offset, len).cast(), at.map_or(0, |_| MAP_FIXED));
        let at = at.unwrap_or(0);
        // SAFETY: the range is inside the mapping, whose bytes may change at any time.
        check(unsafe { (self.library.register)(self.epd, start, len, at, READ_WRITE, flags) })
    }

    /// Ends a window.
    pub fn unregister(&self, window: i64, len: usize) -> io::Result<()> {
        // SAFETY: it takes no pointer.
        check(unsafe { (self.library.unregister)(self.epd, window, len) }).map(drop)
    }

    /// Maps a page of the peer's.
    pub fn map_page(&self, window: i64) -> io::Result<PeerPage> {
        let (hint, len) = (std::ptr::null_mut(), PAGE as usize);
        // SAFETY: without MAP_FIXED it takes an unused range.
        let page = unsafe { (self.library.mmap)(hint, len, READ_WRITE, 0, self.epd, window) };
        check(page as isize)?;
        let page = NonNull::new(page).ok_or(ErrorKind::AddrNotAvailable)?;
        Ok(PeerPage { library: self.library, page })
    }

    /// Starts a copy between a window of ours and one of the peer's. The driver checks both.
    pub fn transfer(
        &self,
        to_peer: bool,
        ours: i64,
        theirs: i64,
        len: usize,
        flags: c_int,
    ) -> io::Result<()> {
        let call = if to_peer { self.library.writeto } else { self.library.readfrom };
        // SAFETY: it touches only windows, which `register`'s caller keeps mapped.
        check(unsafe { call(self.epd, ours, len, theirs, flags) }).map(drop)
    }

    /// Has `value` stored at `ours` once every copy started so far is done.
    pub fn signal(&self, ours: i64, value: u64) -> io::Result<()> {
        // SAFETY: as in `transfer`.
        check(unsafe {
            (self.library.fence_signal)(self.epd, ours, value, 0, 0, SIGNAL_OWN_TRANSFERS)
        })
        .map(drop)
    }
}

/// Without the blocking flag, 0 means that nothing could be moved yet.
fn moved(result: c_int) -> io::Result<usize> {
    match check(result)? {
        0 => Err(ErrorKind::WouldBlock.into()),
        count => Ok(count as usize),
    }
}

impl Read for Endpoint {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the buffer is writable for that length.
        moved(unsafe { (self.library.recv)(self.epd, into.as_mut_ptr().cast(), len, 0) })
    }
}

impl Write for Endpoint {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the buffer is that long, and is only read.
        moved(unsafe { (self.library.send)(self.epd, bytes.as_ptr().cast_mut().cast(), len, 0) })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRawFd for Endpoint {
    fn as_raw_fd(&self) -> RawFd {
        self.epd
    }
}

impl Source for Endpoint {
    fn register(&mut self, registry: &Registry, token: Token, what: Interest) -> io::Result<()> {
        SourceFd(&self.epd).register(registry, token, what)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, what: Interest) -> io::Result<()> {
        SourceFd(&self.epd).reregister(registry, token, what)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        SourceFd(&self.epd).deregister(registry)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        unsafe { (self.library.close)(self.epd) };
    }
}

/// A page of the peer's memory, mapped here.
pub struct PeerPage {
    library: &'static Library,
    page: NonNull<c_void>,
}

// SAFETY: it owns the mapping, which belongs to no thread.
unsafe impl Send for PeerPage {}

impl PeerPage {
    /// Stores its first word.
    pub fn store(&self, value: u32) {
        // SAFETY: the page is mapped and aligned. It may be across a bus, hence volatile.
        unsafe { self.page.cast::<u32>().write_volatile(value.to_le()) }
    }
}

impl Drop for PeerPage {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        unsafe { (self.library.munmap)(self.page.as_ptr(), PAGE as usize) };
    }
}
