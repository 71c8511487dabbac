//! Standing in for functions of the C library, in a process that has preloaded us.
//!
//! Each stand-in has glibc's symbol version, but not as its default. A program's calls so bind to
//! it, while `dlsym` passes over it. That matters: UCX, libfabric and Open MPI look `munmap` up to
//! patch its code, and must get the C library's, which its own `free` calls too.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

/// The definition of a symbol that follows ours.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    fn is_known(&self) -> bool {
        !self.address.load(Relaxed).is_null()
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        if !self.is_known() {
            // SAFETY: the name is a C string. Where we were loaded after the C library, nothing
            // follows us, and the default is not ours.
            let found = [libc::RTLD_NEXT, libc::RTLD_DEFAULT]
                .into_iter()
                .map(|scope| unsafe { libc::dlsym(scope, self.name.as_ptr()) })
                .find(|address| !address.is_null());
            self.address.store(found.unwrap_or_default(), Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// Defines stand-ins, with the contracts of the originals. `NAME::next` calls the original.
macro_rules! interpose {
    ($(
        $(#[$meta:meta])*
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )*) => {$(
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            pub static NEXT: $crate::memory::interpose::Next =
                $crate::memory::interpose::Next::new(concat!(stringify!($name), "\0"));

            #[inline]
            pub unsafe fn next($($argument: $type),*) $(-> $result)? {
                type Original = unsafe extern "C-unwind" fn($($type),*) $(-> $result)?;
                // SAFETY: the C library has this function, with this signature.
                unsafe {
                    std::mem::transmute::<*mut std::ffi::c_void, Original>(NEXT.address())(
                        $($argument),*
                    )
                }
            }

            $(#[$meta])*
            #[unsafe(export_name = concat!("mpxy_", stringify!($name)))]
            #[allow(unsafe_op_in_unsafe_fn)]
            unsafe extern "C-unwind" fn stand_in($($argument: $type),*) $(-> $result)? $body

            #[cfg(symbol_versions)]
            std::arch::global_asm!(concat!(
                ".symver mpxy_", stringify!($name), ", ", stringify!($name), "@", env!("GLIBC_BASE")
            ));
        }
    )*};
}
