//! Devices, their ports and their asynchronous events.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;

use mcm_proto::{DeviceLimits, Gid, LinkLayer};
use rdma_mummy_sys::{self as ffi, ibv_event_type as Type};

use super::{Handle, Plain, check, check_destroyed, explain, set_nonblocking};
use crate::fabric::host::{GidEntry, SYSFS_DEVICES};

/// Calls `visit` with the name of each InfiniBand or RoCE device, and the device.
fn each_device(mut visit: impl FnMut(&str, *mut ffi::ibv_device)) -> io::Result<()> {
    let mut count = 0;
    // SAFETY: it only writes `count`.
    let list = match Handle::new(unsafe { ffi::ibv_get_device_list(&mut count) }) {
        Ok(list) => list,
        // The kernel has no RDMA modules loaded, so far.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            let message = "libibverbs.so.1 cannot be loaded; install libibverbs1 and \
                           ibverbs-providers (rdma-core), or set `fabric tcp`";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Err(error) => return Err(explain("list the RDMA devices", None, &error)),
    };
    // SAFETY: the list has `count` devices with terminated names, valid until it is freed.
    unsafe {
        for &device in std::slice::from_raw_parts(list.get(), count as usize) {
            if (*device).transport_type == ffi::ibv_transport_type::IBV_TRANSPORT_IB {
                visit(&CStr::from_ptr((*device).name.as_ptr()).to_string_lossy(), device);
            }
        }
        ffi::ibv_free_device_list(list.get());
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
pub struct PortState {
    pub active: bool,
    pub link_layer: LinkLayer,
    /// 0 on RoCE.
    pub lid: u16,
    /// A verbs code.
    pub mtu: u8,
    /// In the order of the table.
    pub gids: Vec<GidEntry>,
}

/// Something that happened outside any completion queue.
pub enum AsyncEvent {
    /// The queue pair with this key is in the error state, for this reason.
    QpFailed(u64, &'static str),
    /// The queue pair with this key will take no more receives from its shared queue.
    LastReceive(u64),
    /// The device, or a queue that many depend on, is beyond use.
    Fatal(&'static str),
    /// Perhaps a port's state or address.
    Other,
}

/// An open device.
pub struct Context {
    pub(super) handle: Handle<ffi::ibv_context>,
    pub name: String,
    pub limits: DeviceLimits,
    /// The most entries in a completion queue.
    pub max_completions: u32,
}

impl Context {
    /// Opens the device with this name.
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let mut opened =
            Err(io::Error::new(io::ErrorKind::NotFound, "libibverbs does not list it"));
        each_device(|candidate, device| {
            if candidate == name {
                // SAFETY: the device is valid during the visit, and a context outlives the list.
                opened = Handle::new(unsafe { ffi::ibv_open_device(device) });
            }
        })?;
        let handle = opened.map_err(|error| explain(&format!("open {name}"), None, &error))?;
        let limits = DeviceLimits::default();
        let mut context = Self { handle, name: name.into(), limits, max_completions: 0 };
        set_nonblocking(context.event_fd())?;
        context.query().map_err(|error| explain(&format!("query {name}"), None, &error))?;
        Ok(Arc::new(context))
    }

    fn query(&mut self) -> io::Result<()> {
        let mut device = ffi::ibv_device_attr::zeroed();
        // SAFETY: the context is open, and the verb only fills in `device`.
        check(unsafe { ffi::ibv_query_device(self.handle.get(), &mut device) })?;
        let count = |value: libc::c_int| value.max(0) as u32;
        let firmware = device.fw_ver.iter().take_while(|byte| **byte != 0);
        let node =
            std::fs::read_to_string(format!("{SYSFS_DEVICES}/{}/device/numa_node", self.name));
        self.max_completions = count(device.max_cqe);
        self.limits = DeviceLimits {
            firmware: firmware.map(|byte| char::from(byte.to_ne_bytes()[0])).collect(),
            node_guid: u64::from_be(device.node_guid),
            vendor_id: device.vendor_id,
            vendor_part_id: device.vendor_part_id,
            port_count: device.phys_port_cnt,
            max_mr_size: device.max_mr_size,
            max_qp: count(device.max_qp),
            // Both queues of a queue pair share one completion queue.
            max_qp_wr: count(device.max_qp_wr).min(self.max_completions / 2).saturating_sub(2),
            max_mr: count(device.max_mr),
            max_pd: count(device.max_pd),
            max_srq_wr: count(device.max_srq_wr).min(self.max_completions / 2),
            max_reads_in: device.max_qp_rd_atom.clamp(0, 128) as u8,
            max_reads_out: device.max_qp_init_rd_atom.clamp(0, 128) as u8,
            atomics: device.atomic_cap != ffi::ibv_atomic_cap::IBV_ATOMIC_NONE,
            numa_node: node.ok().and_then(|node| node.trim().parse().ok()),
        };
        Ok(())
    }

    /// Queries a port and its GIDs.
    pub fn port(&self, number: u8) -> io::Result<PortState> {
        let mut port = ffi::ibv_port_attr::zeroed();
        // SAFETY: the context is open, and the verb only fills in `port`.
        check(unsafe { ffi::ibv_query_port(self.handle.get(), number, &mut port) })?;
        let roce = port.link_layer == ffi::IBV_LINK_LAYER_ETHERNET;
        let indexes = (0..=u8::MAX).take(port.gid_tbl_len.max(0) as usize);
        Ok(PortState {
            active: port.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
            link_layer: if roce { LinkLayer::Roce } else { LinkLayer::InfiniBand },
            lid: port.lid,
            mtu: port.active_mtu as u8,
            gids: indexes.filter_map(|index| self.gid(number, index)).collect(),
        })
    }

    fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        const ROCE_V2: u32 = 1;
        let (context, mut gid, mut kind) = (self.handle.get(), ffi::ibv_gid { raw: [0; 16] }, 0u32);
        // SAFETY: the context is open, the verbs fill in a GID and a C enum, and any bytes are a GID.
        unsafe {
            check(ffi::ibv_query_gid(context, port, index.into(), &mut gid)).ok()?;
            // An unused entry on InfiniBand still has the subnet prefix.
            if gid.raw[8..] == [0; 8] {
                return None;
            }
            ffi::ibv_query_gid_type(context, port, index.into(), (&raw mut kind).cast());
            Some(GidEntry { index, gid: Gid(gid.raw), v2: kind == ROCE_V2 })
        }
    }

    /// Readable when [`Self::next_event`] has one.
    pub fn event_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.handle.get()).async_fd }
    }

    /// Takes and acknowledges an event.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        let mut event = MaybeUninit::<ffi::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and the verb fills in `event`.
        match check(unsafe { ffi::ibv_get_async_event(self.handle.get(), event) }) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            Err(_) => return Some(AsyncEvent::Fatal("it was removed")),
        }
        // SAFETY: the type is read as a number, since a newer kernel has more than the enum knows.
        let number = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
        let is = |kind: Type| number == kind as u32;
        // SAFETY: only used for events about a queue pair, which lives until they are acknowledged.
        let key = || unsafe { (*(*event).element.qp).qp_context.addr() as u64 };
        let meaning = if is(Type::IBV_EVENT_QP_FATAL) {
            AsyncEvent::QpFailed(key(), "the adapter reported a fatal error on the queue pair")
        } else if is(Type::IBV_EVENT_QP_REQ_ERR) {
            AsyncEvent::QpFailed(key(), "the peer sent an invalid request")
        } else if is(Type::IBV_EVENT_QP_ACCESS_ERR) {
            AsyncEvent::QpFailed(key(), "the peer used a wrong key, range or right")
        } else if is(Type::IBV_EVENT_QP_LAST_WQE_REACHED) {
            AsyncEvent::LastReceive(key())
        } else if is(Type::IBV_EVENT_CQ_ERR) {
            AsyncEvent::Fatal("a completion queue failed")
        } else if is(Type::IBV_EVENT_DEVICE_FATAL) {
            AsyncEvent::Fatal("it failed or was removed")
        } else {
            AsyncEvent::Other
        };
        // SAFETY: it was received above, and is acknowledged once.
        unsafe { ffi::ibv_ack_async_event(event) };
        Some(meaning)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its children have gone, as each held it.
        check_destroyed("device context", unsafe { ffi::ibv_close_device(self.handle.get()) });
    }
}
