//! The public calls for what the device does not advertise. Each fails in its own convention.

use std::ffi::{c_int, c_void};

use crate::export::{UNSUPPORTED, minus_one, number, pointer};

macro_rules! all {
    ($result:ty = $body:expr => $($version:literal: $($name:ident)*;)*) => {
        export! { $($($version fn $name() -> $result { $body })*)* }
    };
}

all! { *mut c_void = pointer(|| Err(UNSUPPORTED)) =>
    "IBVERBS_1.10": ibv_import_device ibv_import_mr ibv_import_pd;
    "IBVERBS_1.12": ibv_reg_dmabuf_mr;
    "IBVERBS_1.13": ibv_import_dm;
    "IBVERBS_1.15": ibv_alloc_dmah;
    "IBVERBS_1.18": ibv_create_comp_cntr;
}

all! { c_int = number(|| Err(UNSUPPORTED)) =>
    "IBVERBS_1.1": ibv_attach_mcast ibv_detach_mcast ibv_resolve_eth_l2_from_gid;
    "IBVERBS_1.10": ibv_query_ece ibv_set_ece;
    "IBVERBS_1.15": ibv_dealloc_dmah;
    "IBVERBS_1.18": _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_inc_comp_cntr
        ibv_inc_err_comp_cntr ibv_qp_attach_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr
        ibv_set_comp_cntr ibv_set_err_comp_cntr;
}

// Some of them return a `ssize_t` or an `off_t`, so the -1 fills the register.
all! { isize = minus_one(|| Err(UNSUPPORTED)) as isize =>
    "IBVERBS_1.16": ibv_dm_export_dmabuf_fd;
    "IBVERBS_1.18": ibv_export_buf_dmabuf_fd;
    "RDMACM_1.0": rdma_join_multicast rdma_leave_multicast raccept rbind rclose rconnect rfcntl
        rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite rlisten rread rreadv rrecv
        rrecvfrom rrecvmsg rsend rsendmsg rsendto rsetsockopt rshutdown rsocket rwrite rwritev;
    "RDMACM_1.1": rdma_join_multicast_ex;
    "RDMACM_1.3": rdma_get_remote_ece rdma_set_local_ece;
    "RDMACM_1.4": rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event;
    "RDMACM_1.5": repoll_create repoll_ctl repoll_wait;
}

// These act on what nothing here can make, or convert the kernel's structures.
all! { () = () =>
    "IBVERBS_1.0": ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern;
    "IBVERBS_1.1": ibv_copy_ah_attr_from_kern ibv_register_driver;
    "IBVERBS_1.10": ibv_unimport_mr ibv_unimport_pd;
    "IBVERBS_1.13": ibv_unimport_dm;

}

// Declared anew, since `pthread_cancel` unwinds out of them.
unsafe extern "C-unwind" {
    fn poll(fds: *mut c_void, count: libc::nfds_t, timeout: c_int) -> c_int;
    fn select(
        count: c_int,
        r: *mut c_void,
        w: *mut c_void,
        x: *mut c_void,
        t: *mut c_void,
    ) -> c_int;
}

// With no rsockets, every descriptor is an ordinary one.
export! {
    "RDMACM_1.0" fn rpoll(fds: *mut c_void, count: libc::nfds_t, timeout: c_int) -> c_int {
        poll(fds, count, timeout)
    }

    "RDMACM_1.0" fn rselect(
        count: c_int,
        readable: *mut c_void,
        writable: *mut c_void,
        exceptional: *mut c_void,
        timeout: *mut c_void,
    ) -> c_int {
        select(count, readable, writable, exceptional, timeout)
    }
}
