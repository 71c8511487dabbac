//! The one device: finding it, opening it, and its table of operations.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use mix_client::OpenOptions;
use mix_client::raw::Client;
use verbs_sys::*;

use crate::context::{Context, Observer};
use crate::export::{Errno, Result, c_text, minus_one, pointer, tell, uncancelled};
use crate::{cq, post, query, srq};

/// Stands for sysfs. It does not exist, so nobody takes a real adapter's files for ours.
const SYSFS: &CStr = c"/nonexistent/mpxyd";

#[repr(C)]
struct Device {
    c: ibv_device,
    /// Vendors' libraries read what follows a device, to recognise their own.
    foreign: [usize; 32],
    guid: u64,
}

// SAFETY: it never changes, and its pointers are null.
unsafe impl Send for Device {}
// SAFETY: likewise.
unsafe impl Sync for Device {}

fn device(client: &Client) -> *mut ibv_device {
    static DEVICE: OnceLock<Device> = OnceLock::new();
    let device = DEVICE.get_or_init(|| {
        let sysfs = SYSFS.to_string_lossy();
        let c = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text("mpxy0"),
            dev_name: c_text("mpxy0"),
            dev_path: c_text(&format!("{sysfs}/class/infiniband_verbs/mpxy0")),
            ibdev_path: c_text(&format!("{sysfs}/class/infiniband/mpxy0")),
            ..Default::default()
        };
        Device { c, foreign: [0; _], guid: query::guid(client.info()) }
    });
    std::ptr::from_ref(device).cast_mut().cast()
}

/// Attaches to the daemon, or tells the user why there is no device.
fn attach() -> Result<Client> {
    Client::open(&OpenOptions::default()).map_err(|error| {
        tell(&format_args!("no RDMA device: {error}"));
        Errno::ENODEV.into()
    })
}

pub fn open(observer: Option<Observer>) -> Result<*mut ibv_context> {
    let client = attach()?;
    let ops = ibv_context_ops {
        poll_cq: Some(cq::poll),
        req_notify_cq: Some(cq::request_notification),
        post_send: Some(post::send),
        post_recv: Some(post::receive),
        post_srq_recv: Some(post::shared_receive),
        ..Default::default()
    };
    let table = verbs_context {
        query_port: Some(query::port_ex),
        query_device_ex: Some(query::device_ex),
        create_cq_ex: Some(cq::extended::create),
        create_qp_ex: Some(post::batch::create_qp),
        create_srq_ex: Some(srq::create_ex),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device: device(&client),
            ops,

            num_comp_vectors: 1,
            abi_compat: VERBS_ABI_IS_EXTENDED,
            ..Default::default()
        },
        ..Default::default()
    };
    Ok(Context::new(table, client, observer)?.into_c())
}

/// A list of one element or none, which ends with null.
pub fn list<T>(only: Option<*mut T>, count: Option<&mut c_int>) -> *mut *mut T {
    if let Some(count) = count {
        *count = only.is_some().into();
    }
    Box::into_raw(Box::new([only.unwrap_or_default(), std::ptr::null_mut()])).cast()
}

/// # Safety
/// It is null, or came from [`list`].
pub unsafe fn free_list<T>(list: *mut *mut T) {
    if !list.is_null() {
        // SAFETY: as the caller promises.
        drop(unsafe { Box::from_raw(list.cast::<[*mut T; 2]>()) });
    }
}

export! {
    "IBVERBS_1.1" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
        list(uncancelled(|| attach().ok().as_ref().map(device)), count)
    }

    "IBVERBS_1.1" fn ibv_free_device_list(list: *mut *mut ibv_device) {
        free_list(list);
    }

    "IBVERBS_1.1" fn ibv_get_device_name(device: Option<&ibv_device>) -> *const c_char {
        device.map_or(std::ptr::null(), |device| device.name.as_ptr())
    }

    "IBVERBS_1.1" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
        (*device.cast::<Device>()).guid
    }

    /// The kernel has no index for it.
    "IBVERBS_1.9" fn ibv_get_device_index() -> c_int {
        -1
    }

    "IBVERBS_1.1" fn ibv_open_device(_: *mut ibv_device) -> *mut ibv_context {
        pointer(|| open(None))
    }

    "IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int {
        minus_one(|| {
            if !Context::of(context).is_inherited() {
                drop(Box::from_raw(Context::behind(context)));
            }
            Ok(())
        })
    }

    "IBVERBS_1.0" fn ibv_get_sysfs_path() -> *const c_char {
        SYSFS.as_ptr()
    }

    "IBVERBS_1.0" fn ibv_read_sysfs_file() -> c_int {
        minus_one(|| Err(Errno::ENOENT.into()))
    }

    // Nothing is pinned, so a fork needs no preparation.
    "IBVERBS_1.13" fn ibv_is_fork_initialized() -> u32 { IBV_FORK_UNNEEDED }
    "IBVERBS_1.1" fn ibv_fork_init() -> c_int { 0 }
    "IBVERBS_1.1" fn ibv_dontfork_range() -> c_int { 0 }
    "IBVERBS_1.1" fn ibv_dofork_range() -> c_int { 0 }
}
