//! The calls of libscif that a MIX client makes.

use std::ffi::c_int;
use std::path::Path;

/// A node and a port.
pub type Address = [u16; 2];

macro_rules! calls {
    ($($name:ident $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Scif {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Scif {
            pub fn load(path: &Path) -> &'static Self {
                // SAFETY: it is one of our two libraries, and is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(path).unwrap()));
                    Box::leak(Box::new(Self { $($name: *library.get($symbol).unwrap(),)* }))
                }
            }
        }
    };
}

calls! {
    open b"scif_open" () -> c_int;
    close b"scif_close" (c_int) -> c_int;
    bind b"scif_bind" (c_int, u16) -> c_int;
    listen b"scif_listen" (c_int, c_int) -> c_int;
    connect b"scif_connect" (c_int, &Address) -> c_int;
    accept b"scif_accept" (c_int, &mut Address, &mut c_int, c_int) -> c_int;
    send b"scif_send" (c_int, *const u8, c_int, c_int) -> c_int;
    recv b"scif_recv" (c_int, *mut u8, c_int, c_int) -> c_int;
    register b"scif_register" (c_int, *mut u8, usize, i64, c_int, c_int) -> i64;
    unregister b"scif_unregister" (c_int, i64, usize) -> c_int;
    mmap b"scif_mmap" (*mut u8, usize, c_int, c_int, c_int, i64) -> *mut u8;
}

/// An endpoint, closed when dropped. Failures are error numbers.
pub struct Endpoint {
    scif: &'static Scif,
    pub epd: c_int,
}

fn check<T: PartialEq + From<i8>>(result: T) -> nix::Result<T> {
    if result == T::from(-1) { Err(nix::errno::Errno::last()) } else { Ok(result) }
}

impl Endpoint {
    pub fn open(scif: &'static Scif) -> Self {
        // SAFETY: it takes nothing.
        Self { scif, epd: check(unsafe { (scif.open)() }).unwrap() }
    }

    pub fn listen(&self) -> u32 {
        // SAFETY: neither takes a pointer.
        unsafe {
            let port = check((self.scif.bind)(self.epd, 0)).unwrap();
            check((self.scif.listen)(self.epd, 2)).unwrap();
            port.cast_unsigned()
        }
    }

    pub fn connect(&self, port: u16) -> nix::Result<c_int> {
        // SAFETY: the address is valid.
        check(unsafe { (self.scif.connect)(self.epd, &[0, port]) })
    }

    pub fn accept(&self) -> Self {
        self.wait();
        let mut epd = 0;
        // SAFETY: both are writable.
        assert_eq!(unsafe { (self.scif.accept)(self.epd, &mut [0; 2], &mut epd, 1) }, 0);
        Self { scif: self.scif, epd }
    }

    /// What `poll` says within this many milliseconds.
    pub fn poll(&self, timeout: c_int) -> i16 {
        let mut fd = libc::pollfd { fd: self.epd, events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one.
        unsafe { libc::poll(&mut fd, 1, timeout) };
        fd.revents
    }

    /// Waits until it is readable or hung up.
    #[track_caller]
    pub fn wait(&self) -> i16 {
        let events = self.poll(crate::harness::patience().as_millis() as c_int);
        assert_ne!(events, 0, "nothing came");
        events
    }

    pub fn send(&self, bytes: &[u8]) -> nix::Result<c_int> {
        // SAFETY: there are that many bytes.
        check(unsafe { (self.scif.send)(self.epd, bytes.as_ptr(), bytes.len() as c_int, 1) })
    }

    #[track_caller]
    pub fn receive(&self, into: &mut [u8]) -> nix::Result<c_int> {
        self.wait();
        // SAFETY: there is room for that many bytes.
        check(unsafe { (self.scif.recv)(self.epd, into.as_mut_ptr(), into.len() as c_int, 1) })
    }

    /// The memory must outlive the window.
    pub fn register(&self, memory: *mut u8, len: usize) -> nix::Result<i64> {
        // SAFETY: callers leak the memory, or expect a failure.
        check(unsafe { (self.scif.register)(self.epd, memory, len, 0, 3, 0) })
    }

    pub fn unregister(&self, window: i64, len: usize) -> nix::Result<c_int> {
        // SAFETY: it takes no pointer.
        check(unsafe { (self.scif.unregister)(self.epd, window, len) })
    }

    pub fn map_page(&self, window: i64) -> nix::Result<*mut u8> {
        // SAFETY: it takes an unused range.
        let page = unsafe { (self.scif.mmap)(std::ptr::null_mut(), 4096, 3, 0, self.epd, window) };
        check(page as isize).map(|_| page)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { (self.scif.close)(self.epd) };
    }
}
