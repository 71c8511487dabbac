//! The table of functions that libdat2 calls, and the guard that keeps panics out of C.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::Handle;
use crate::abi::constants::{INTERNAL_ERROR, NOT_IMPLEMENTED};
use crate::abi::structs::{Pointer, Table};
use crate::calls::{cno, connect, ep, evd, extension, ia, listen, memory, post, srq};
use crate::error::{Code, Result};
use crate::handle;

/// Runs `body`, and gives what DAT returns for it.
pub fn guard(body: impl FnOnce() -> Result) -> u32 {
    let result = catch_unwind(AssertUnwindSafe(body));
    result.unwrap_or(Err(Code::new(INTERNAL_ERROR, 0))).map_or_else(|code| code.0, |()| 0)
}

/// A function whose arguments are those of a DAT call.
trait Entry<Arguments> {
    /// The address of a C function that calls it under [`guard`].
    fn entry(self) -> Pointer;
}

macro_rules! entries {
    () => {};
    ($first:ident $($rest:ident)*) => {
        entries!(@one $first $($rest)*);
        entries!($($rest)*);
    };
    (@one $($arg:ident)*) => {
        #[allow(non_snake_case)]
        impl<Body: Fn($($arg),*) -> Result + Copy, $($arg),*> Entry<($($arg,)*)> for Body {
            fn entry(self) -> Pointer {
                extern "C" fn call<Body: Fn($($arg),*) -> Result, $($arg),*>($($arg: $arg),*) -> u32 {
                    const { assert!(size_of::<Body>() == 0) };
                    // SAFETY: the type has no bytes, is `Copy`, and `entry` was given a value of it.
                    let body: Body = unsafe { std::mem::zeroed() };
                    guard(|| body($($arg),*))
                }
                call::<Body, $($arg),*> as *const () as Pointer
            }
        }
    };
}

entries!(A B C D E F G H I J K L);

/// C callers clear their own arguments away, so this can stand for a function with more.
fn not_implemented(_: Handle) -> Result {
    Err(Code::new(NOT_IMPLEMENTED, 0))
}

/// The table for the IA whose name is at `device_name`.
pub fn table(device_name: Pointer) -> Table {
    Table {
        device_name,
        extension: 0,
        ia_open_func: ia::open.entry(),
        ia_query_func: ia::query.entry(),
        ia_close_func: ia::close.entry(),
        set_consumer_context_func: handle::set_context.entry(),
        get_consumer_context_func: handle::context.entry(),
        get_handle_type_func: handle::kind.entry(),
        cno_create_func: cno::create.entry(),
        cno_modify_agent_func: cno::modify_agent.entry(),
        cno_query_func: cno::query.entry(),
        cno_free_func: cno::free.entry(),
        cno_wait_func: cno::wait.entry(),
        cr_query_func: listen::cr_query.entry(),
        cr_accept_func: connect::accept.entry(),
        cr_reject_func: listen::cr_reject.entry(),
        cr_handoff_func: not_implemented.entry(),
        evd_create_func: evd::create.entry(),
        evd_query_func: evd::query.entry(),
        evd_modify_cno_func: evd::modify_cno.entry(),
        evd_enable_func: evd::enable.entry(),
        evd_disable_func: evd::disable.entry(),
        evd_wait_func: evd::wait.entry(),
        evd_resize_func: evd::resize.entry(),
        evd_post_se_func: evd::post_se.entry(),
        evd_dequeue_func: evd::dequeue.entry(),
        evd_free_func: evd::free.entry(),
        ep_create_func: ep::create.entry(),
        ep_query_func: ep::query.entry(),
        ep_modify_func: ep::modify.entry(),
        ep_connect_func: connect::connect.entry(),
        ep_dup_connect_func: connect::dup_connect.entry(),
        ep_disconnect_func: connect::disconnect.entry(),
        ep_post_send_func: post::send.entry(),
        ep_post_recv_func: post::receive.entry(),
        ep_post_rdma_read_func: post::read.entry(),
        ep_post_rdma_write_func: post::write.entry(),
        ep_get_status_func: ep::get_status.entry(),
        ep_free_func: ep::free.entry(),
        lmr_create_func: memory::lmr_create.entry(),
        lmr_query_func: memory::lmr_query.entry(),
        lmr_free_func: memory::lmr_free.entry(),
        rmr_create_func: not_implemented.entry(),
        rmr_query_func: not_implemented.entry(),
        rmr_bind_func: not_implemented.entry(),
        rmr_free_func: not_implemented.entry(),
        psp_create_func: listen::psp_create.entry(),
        psp_query_func: listen::psp_query.entry(),
        psp_free_func: listen::psp_free.entry(),
        rsp_create_func: listen::rsp_create.entry(),
        rsp_query_func: listen::rsp_query.entry(),
        rsp_free_func: listen::rsp_free.entry(),
        pz_create_func: memory::pz_create.entry(),
        pz_query_func: memory::pz_query.entry(),
        pz_free_func: memory::pz_free.entry(),
        psp_create_any_func: listen::psp_create_any.entry(),
        ep_reset_func: ep::reset.entry(),
        evd_set_unwaitable_func: evd::set_unwaitable.entry(),
        evd_clear_unwaitable_func: evd::clear_unwaitable.entry(),
        lmr_sync_rdma_read_func: memory::sync.entry(),
        lmr_sync_rdma_write_func: memory::sync.entry(),
        ep_create_with_srq_func: ep::create_with_srq.entry(),
        ep_recv_query_func: ep::recv_query.entry(),
        ep_set_watermark_func: not_implemented.entry(),
        srq_create_func: srq::create.entry(),
        srq_free_func: srq::free.entry(),
        srq_post_recv_func: post::receive_shared.entry(),
        srq_query_func: srq::query.entry(),
        srq_resize_func: srq::resize.entry(),
        srq_set_lw_func: not_implemented.entry(),
        csp_create_func: not_implemented.entry(),
        csp_query_func: not_implemented.entry(),
        csp_free_func: not_implemented.entry(),
        ep_common_connect_func: not_implemented.entry(),
        rmr_create_for_ep_func: not_implemented.entry(),
        ep_post_send_with_invalidate_func: post::send_with_invalidate.entry(),
        ep_post_rdma_read_to_rmr_func: not_implemented.entry(),
        cno_fd_create_func: cno::fd_create.entry(),
        cno_trigger_func: cno::trigger.entry(),
        ia_ha_related_func: ia::ha_related.entry(),
        handle_extendedop_func: extension::operate.entry(),
    }
}
