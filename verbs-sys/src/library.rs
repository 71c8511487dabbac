//! The functions of `libibverbs.so.1`, found at run time. Posting and polling are not among them:
//! as in C, those go through [`ibv_context::ops`].

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::{Library as Handle, RTLD_GLOBAL, RTLD_NOW};

use crate::*;

macro_rules! library {
    (
        required { $(fn $name:ident($($argument:ty),* $(,)?) $(-> $result:ty)?;)* }
        optional { $($(#[$meta:meta])* fn $newer:ident($($newer_argument:ty),*) -> c_int;)* }
    ) => {
        /// The loaded library. It is never unloaded.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($(#[$meta])* pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> c_int>,)*
        }

        impl Library {
            /// Loads it, or says which file or function is missing.
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: libibverbs may be loaded at any time, and each function is given the type
                // that it has in the header.
                unsafe {
                    Handle::open(Some("libibverbs.so.1"), RTLD_NOW | RTLD_GLOBAL)?.into_raw();
                    // Looking in the whole process finds what a linked program would call, so
                    // preloaded tracers and test libraries work.
                    let process = Handle::this();
                    Ok(Self {
                        $($name: *process.get(stringify!($name).as_bytes())?,)*
                        $($newer: process.get(stringify!($newer).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }
    };
}

library! {
    required {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_wc_status_str(u32) -> *const c_char;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        fn ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(
            *mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int,
        ) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, u32);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }
    optional {
        /// Missing from older libraries.
        fn ibv_query_qp_data_in_order(*mut ibv_qp, u32, u32) -> c_int;
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    #[ignore = "needs libibverbs1; tests/suites/verbs-layout.sh runs it"]
    fn the_library_has_every_function() {
        let library = Library::load().unwrap();
        assert!(library.ibv_query_qp_data_in_order.is_some());
        // SAFETY: it returns a constant string.
        let text = unsafe { CStr::from_ptr((library.ibv_wc_status_str)(IBV_WC_SUCCESS)) };
        assert_eq!(text, c"success");
    }
}
