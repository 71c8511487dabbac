//! What libibverbs offers only to its own providers and tools. perftest, libfabric and UCX link the
//! vendors' libraries, which do not load without these names. They have no version, so that they
//! serve every release. No vendor's library finds a device of its own, so few are ever called.

use std::ffi::{c_char, c_int, c_void};

use verbs_sys::ibv_context;

use crate::export::{UNSUPPORTED, minus_one, number, pointer};
use crate::query::check_gid;

macro_rules! unversioned {
    ($result:ty = $body:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            $body
        }
    )*};
}

unversioned! { () = () =>
    __verbs_log ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free verbs_init_cq verbs_register_driver_34
    verbs_register_driver_57 verbs_register_driver_59 verbs_register_driver_64
    verbs_register_driver_65 verbs_set_ops verbs_uninit_context
}

unversioned! { *mut c_void = pointer(|| Err(UNSUPPORTED)) =>
    _verbs_init_and_alloc_context ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init
    verbs_open_device
}

unversioned! { c_int = minus_one(|| Err(UNSUPPORTED)) => ibv_read_ibdev_sysfs_file }

unversioned! { *const c_char = c"unknown".as_ptr() => ibv_wr_opcode_str }

unversioned! { c_int = number(|| Err(UNSUPPORTED)) =>
    __ioctl_final_num_attrs execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_dmah
    ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd ibv_cmd_create_ah
    ibv_cmd_create_comp_cntr ibv_cmd_create_counters ibv_cmd_create_cq ibv_cmd_create_cq_ex
    ibv_cmd_create_cq_ex2 ibv_cmd_create_flow ibv_cmd_create_flow_action_esp ibv_cmd_create_qp
    ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq
    ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd ibv_cmd_dereg_mr
    ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters ibv_cmd_destroy_cq
    ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp
    ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast
    ibv_cmd_export_dmabuf_fd ibv_cmd_free_dm ibv_cmd_free_dmah ibv_cmd_get_context
    ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp
    ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp
    ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
    ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context
    ibv_cmd_query_device ibv_cmd_query_device_any ibv_cmd_query_device_ex ibv_cmd_query_mr
    ibv_cmd_query_port ibv_cmd_query_port_speed ibv_cmd_query_qp ibv_cmd_query_srq
    ibv_cmd_read_comp_cntr ibv_cmd_read_counters ibv_cmd_read_err_comp_cntr ibv_cmd_reg_dm_mr
    ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq ibv_cmd_rereg_mr
    ibv_cmd_resize_cq ibv_cmd_set_comp_cntr ibv_cmd_set_err_comp_cntr
}

// UCX passes over a device unless this function of its own finds a node for it in /dev. Being
// preloaded, ours is called in its place.
unversioned! { c_int = 1 => uct_ib_device_is_accessible }

#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: bool = false;

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(_: &ibv_context, port: u8, index: u32, kind: &mut u32) -> c_int {
    const SYSFS_ROCE_V2: u32 = 1;
    minus_one(|| check_gid(port.into(), index).map(|()| *kind = SYSFS_ROCE_V2))
}
