//! Devices, their ports and their asynchronous events.

use std::ffi::CStr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{fs, io};

use mcm_proto::{DeviceLimits, Gid, LinkLayer};
use proxy_core::fabric::MAX_SGES;
use verbs_sys as ffi;

use super::{Handle, check, check_destroyed, explain, load, set_nonblocking, verbs};
use crate::fabric::host::{GidEntry, SYSFS_DEVICES};

/// Calls `visit` with the name of each InfiniBand or RoCE device, and the device.
fn each_device(mut visit: impl FnMut(&str, *mut ffi::ibv_device)) -> io::Result<()> {
    let (library, mut count) = (load()?, 0);
    // SAFETY: it only writes `count`.
    let list = match Handle::new(|| unsafe { (library.ibv_get_device_list)(&mut count) }) {
        Ok(list) => list,
        // The kernel has no RDMA modules loaded, so far.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(()),
        Err(error) => return Err(explain("list the RDMA devices", None, &error)),
    };
    // SAFETY: the list has `count` devices with terminated names, valid until it is freed.
    unsafe {
        for &device in std::slice::from_raw_parts(list.get(), count as usize) {
            if (*device).transport_type == ffi::IBV_TRANSPORT_IB {
                visit(&CStr::from_ptr((*device).name.as_ptr()).to_string_lossy(), device);
            }
        }
        (library.ibv_free_device_list)(list.get());
    }
    Ok(())
}

/// The InfiniBand and RoCE devices that libibverbs has a driver for, sorted.
pub fn device_names() -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    each_device(|name, _| names.push(name.to_owned()))?;
    names.sort();
    Ok(names)
}

/// What a port is doing now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortState {
    pub active: bool,
    /// Whether its link is up, and it only waits for a subnet manager.
    pub initialising: bool,
    pub link_layer: LinkLayer,
    /// Whether every packet needs a global route header, as on InfiniBand's virtual functions.
    pub grh_required: bool,
    /// 0 on RoCE.
    pub lid: u16,
    /// A verbs code.
    pub mtu: u8,
    pub gid_table_len: usize,
    pub pkey_table_len: u16,
}

/// Why the adapter has put a queue pair in the error state.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum QpFault {
    #[error("the adapter reported a fatal error on the queue pair")]
    Fatal,
    #[error("the peer sent an invalid request")]
    InvalidRequest,
    #[error("the peer used a wrong key, range or right")]
    Access,
}

/// Why a device is beyond use.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum DeviceFault {
    #[error("it was removed")]
    Removed,
    #[error("it failed or was removed")]
    Fatal,
    #[error("a completion queue failed")]
    CompletionQueue,
    #[error("it no longer answers")]
    Silent,
}

/// Something that happened outside any completion queue.
pub enum AsyncEvent {
    /// The queue pair with this key is in the error state.
    QpFailed(u64, QpFault),
    /// The queue pair with this key will take no more receives from its shared queue.
    LastReceive(u64),
    /// The device, or a queue that many depend on, is beyond use.
    Fatal(DeviceFault),
    /// Perhaps a port's state or address.
    Other,
}

/// The vendors whose providers report a failure on the request at fault, so that the unsignalled
/// ones before it are known to have succeeded: Mellanox (by its two numbers), Huawei and Soft-RoCE.
/// bnxt_re and irdma report it on the oldest request that they have not reaped.
const EXACT_BLAME: [u32; 4] = [0x02c9, 0x15b3, 0x19e5, 0xff_ffff];

/// An open device.
pub struct Context {
    pub(super) handle: Handle<ffi::ibv_context>,
    pub name: String,
    pub limits: DeviceLimits,
    /// The most entries in a completion queue.
    pub max_completions: u32,
    /// The most pieces in any request or receive, up to what the core uses.
    pub max_sges: u32,
}

impl Context {
    /// Opens the device with this name.
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let mut opened =
            Err(io::Error::new(io::ErrorKind::NotFound, "libibverbs has no provider for it"));
        each_device(|candidate, device| {
            if candidate == name {
                // SAFETY: the device is valid during the visit, and a context outlives the list.
                opened = Handle::new(|| unsafe { (verbs().ibv_open_device)(device) });
            }
        })?;
        let handle = opened.map_err(|error| explain(&format!("open {name}"), None, &error))?;
        let limits = DeviceLimits::default();
        let mut context =
            Self { handle, name: name.into(), limits, max_completions: 0, max_sges: 0 };
        set_nonblocking(context.event_fd())?;
        context.query().map_err(|error| explain(&format!("query {name}"), None, &error))?;
        Ok(Arc::new(context))
    }

    fn query(&mut self) -> io::Result<()> {
        let mut device = ffi::ibv_device_attr::default();
        // SAFETY: the context is open, and the verb only fills in `device`.
        check(unsafe { (verbs().ibv_query_device)(self.handle.get(), &mut device) })?;
        let count = |value: libc::c_int| value.max(0) as u32;
        let firmware = device.fw_ver.iter().take_while(|byte| **byte != 0);
        let node = fs::read_to_string(format!("{SYSFS_DEVICES}/{}/device/numa_node", self.name));
        self.max_completions = count(device.max_cqe);
        // A device leaves the limit of a feature that it lacks at 0.
        let sges = [device.max_sge, device.max_sge_rd, device.max_srq_sge].map(count);
        self.max_sges = sges.into_iter().filter(|most| *most > 0).fold(MAX_SGES as u32, u32::min);
        let max_srq_wr = if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 };
        self.limits = DeviceLimits {
            firmware: firmware.map(|byte| char::from(byte.to_ne_bytes()[0])).collect(),
            node_guid: u64::from_be(device.node_guid),
            vendor_id: device.vendor_id,
            vendor_part_id: device.vendor_part_id,
            port_count: device.phys_port_cnt,
            max_mr_size: device.max_mr_size,
            max_qp: count(device.max_qp),
            // Both queues of a queue pair share one completion queue.
            max_qp_wr: count(device.max_qp_wr).min(self.max_completions / 2),
            max_mr: count(device.max_mr),
            max_pd: count(device.max_pd),
            max_srq_wr: max_srq_wr.min(self.max_completions / 2),
            max_reads_in: device.max_qp_rd_atom.clamp(0, 128) as u8,
            max_reads_out: device.max_qp_init_rd_atom.clamp(0, 128) as u8,
            atomics: device.atomic_cap != ffi::IBV_ATOMIC_NONE,
            // Each port finds out for itself.
            in_order: false,
            numa_node: node.ok().and_then(|node| node.trim().parse().ok()),
        };
        Ok(())
    }

    /// The entries for a queue of this depth: the next power of two, if the device has that many.
    pub fn queue_size(&self, depth: u32) -> u32 {
        depth.checked_next_power_of_two().unwrap_or(depth).min(self.limits.max_qp_wr).max(depth)
    }

    /// Whether requests may go unsignalled without blurring which of them have succeeded.
    pub fn blames_exactly(&self) -> bool {
        EXACT_BLAME.contains(&self.limits.vendor_id)
    }

    /// Queries a port.
    pub fn port(&self, number: u8) -> io::Result<PortState> {
        let mut port = ffi::ibv_port_attr::default();
        // SAFETY: the context is open, and the verb only fills in `port`.
        check(unsafe { (verbs().ibv_query_port)(self.handle.get(), number, &mut port) })?;
        let roce = port.link_layer == ffi::IBV_LINK_LAYER_ETHERNET;
        Ok(PortState {
            active: matches!(port.state, ffi::IBV_PORT_ACTIVE | ffi::IBV_PORT_ACTIVE_DEFER),
            initialising: !roce && matches!(port.state, ffi::IBV_PORT_INIT | ffi::IBV_PORT_ARMED),
            link_layer: if roce { LinkLayer::Roce } else { LinkLayer::InfiniBand },
            grh_required: roce || port.flags & ffi::IBV_QPF_GRH_REQUIRED != 0,
            lid: port.lid,
            mtu: port.active_mtu as u8,
            gid_table_len: port.gid_tbl_len.max(0) as usize,
            pkey_table_len: port.pkey_tbl_len,
        })
    }

    /// An entry of a port's GID table, if it is in use.
    pub fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let mut gid = ffi::ibv_gid::default();
        // SAFETY: the context is open, and the verb only fills in `gid`.
        check(unsafe { (verbs().ibv_query_gid)(self.handle.get(), port, index.into(), &mut gid) })
            .ok()?;
        // An unused entry on InfiniBand still has the subnet prefix.
        if gid.raw[8..] == [0; 8] {
            return None;
        }
        // Older libraries have no public verb for the type.
        let kind = format!("{SYSFS_DEVICES}/{}/ports/{port}/gid_attrs/types/{index}", self.name);
        let v2 = fs::read_to_string(kind).is_ok_and(|kind| kind.trim_end().ends_with("v2"));
        Some(GidEntry { index, gid: Gid(gid.raw), v2 })
    }

    /// An entry of a port's partition table; 0 if it is not in use.
    pub fn pkey(&self, port: u8, index: u16) -> u16 {
        let (context, mut pkey) = (self.handle.get(), 0);
        // SAFETY: the context is open, and the verb only fills in `pkey`.
        let code = unsafe { (verbs().ibv_query_pkey)(context, port, index.into(), &mut pkey) };
        check(code).map_or(0, |()| u16::from_be(pkey))
    }

    /// Readable when [`Self::next_event`] has one.
    pub fn event_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.handle.get()).async_fd }
    }

    /// Takes and acknowledges an event.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        let mut event = ffi::ibv_async_event::default();
        // SAFETY: the context is open, and the verb fills in `event`.
        match check(unsafe { (verbs().ibv_get_async_event)(self.handle.get(), &mut event) }) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            Err(_) => return Some(AsyncEvent::Fatal(DeviceFault::Removed)),
        }
        // SAFETY: only used for events about a queue pair, which lives until they are acknowledged.
        let key = || unsafe { (*event.element.qp).qp_context.addr() as u64 };
        let meaning = match event.event_type {
            ffi::IBV_EVENT_QP_FATAL => AsyncEvent::QpFailed(key(), QpFault::Fatal),
            ffi::IBV_EVENT_QP_REQ_ERR => AsyncEvent::QpFailed(key(), QpFault::InvalidRequest),
            ffi::IBV_EVENT_QP_ACCESS_ERR => AsyncEvent::QpFailed(key(), QpFault::Access),
            ffi::IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastReceive(key()),
            ffi::IBV_EVENT_CQ_ERR => AsyncEvent::Fatal(DeviceFault::CompletionQueue),
            ffi::IBV_EVENT_DEVICE_FATAL => AsyncEvent::Fatal(DeviceFault::Fatal),
            _ => AsyncEvent::Other,
        };
        // SAFETY: it was received above, and is acknowledged once.
        unsafe { (verbs().ibv_ack_async_event)(&mut event) };
        Some(meaning)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its children have gone, as each held it.
        check_destroyed("device context", unsafe { (verbs().ibv_close_device)(self.handle.get()) });
    }
}
