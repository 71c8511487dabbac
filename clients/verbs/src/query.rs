//! What the device and its port say about themselves.

use std::ffi::c_int;
use std::mem::offset_of;

use mix_client::Opened;
use mix_client::raw::MAX_SEGMENTS;
use verbs_sys::*;

use crate::context::Context;

use crate::export::{Errno, Result, c_text, minus_one, number, require};

pub const PORT: u8 = 1;
pub const PKEY: u16 = 0xffff;
pub const MAX_INLINE: usize = 1024;
pub const MAX_CQE: c_int = (1 << 22) - 1;
/// Reads and atomics at once. The daemon has no such limit, but programs want a number.
pub const MAX_READS: u8 = 128;
/// Domains, completion queues, shared receive queues and address handles.
const MAX_OBJECTS: c_int = 1 << 20;

/// In network order. It is made from the address, and marked as locally administered.
pub fn guid(info: &Opened) -> u64 {
    let mut guid = [2; 8];
    guid[1..].copy_from_slice(&info.port.host.0[9..]);
    u64::from_ne_bytes(guid)
}

pub fn gid(info: &Opened) -> ibv_gid {
    ibv_gid { raw: info.port.host.0 }
}

pub fn check_gid(port: u32, index: u32) -> Result<()> {
    require(port == PORT.into() && index == 0)
}

fn device_attributes(info: &Opened) -> ibv_device_attr {
    let limit = |value: u32| c_int::try_from(value).unwrap_or(c_int::MAX);
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: guid(info),
        sys_image_guid: guid(info),
        max_mr_size: (1 << 40) - 1,
        page_size_cap: !0xfff,
        // No vendor's. Programs change their ways for those that they know, and reject 0.
        vendor_id: 0x02_6d70,
        vendor_part_id: 0x7879,
        max_qp: limit(info.max_qps),
        max_qp_wr: limit(info.max_send_depth.min(info.max_receive_depth)),
        device_cap_flags: IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN,
        max_sge: MAX_SEGMENTS as c_int,
        max_sge_rd: MAX_SEGMENTS as c_int,
        max_cq: MAX_OBJECTS,
        max_cqe: MAX_CQE,
        max_mr: limit(info.max_regions),
        max_pd: MAX_OBJECTS,
        max_qp_rd_atom: MAX_READS.into(),
        max_res_rd_atom: limit(info.max_qps.saturating_mul(MAX_READS.into())),
        max_qp_init_rd_atom: MAX_READS.into(),
        atomic_cap: IBV_ATOMIC_HCA,
        max_ah: MAX_OBJECTS,
        max_srq: limit(info.max_qps),
        max_srq_wr: limit(info.max_receive_depth),
        max_srq_sge: MAX_SEGMENTS as c_int,
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

fn port_attributes(context: &Context, port: u8) -> Result<ibv_port_attr> {
    const LINK_UP: u8 = 5;
    const DISABLED: u8 = 3;
    require(port == PORT)?;
    let info = context.client.query()?;
    let (state, phys_state) =
        if info.port.active { (IBV_PORT_ACTIVE, LINK_UP) } else { (IBV_PORT_DOWN, DISABLED) };
    Ok(ibv_port_attr {
        state,
        phys_state,
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_4096,
        gid_tbl_len: 1,
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: info.max_message,
        pkey_tbl_len: 1,
        lid: info.port.host_lid,
        max_vl_num: 1,
        // Four lanes of 10 Gbit/s: nominal.
        active_width: 2,
        active_speed: 4,
        link_layer: IBV_LINK_LAYER_ETHERNET,
        ..Default::default()
    })
}

fn gid_entry(context: &Context) -> ibv_gid_entry {
    let (gid, port_num) = (gid(context.info()), PORT.into());
    ibv_gid_entry { gid, port_num, gid_type: IBV_GID_TYPE_ROCE_V2, ..Default::default() }
}

/// Fills a structure that is `size` bytes in the program's version of the header.
///
/// # Safety
/// `to` has that many bytes.
unsafe fn store<T>(value: &T, to: *mut T, size: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

operations! {
    pub fn port_ex(context: *mut ibv_context, port: u8, to: *mut ibv_port_attr, size: usize) -> c_int {
        number(|| port_attributes(Context::of(context), port).map(|port| store(&port, to, size)))
    }

    pub fn device_ex(
        context: *mut ibv_context,
        input: *const ibv_query_device_ex_input,
        to: *mut ibv_device_attr_ex,
        size: usize,
    ) -> c_int {
        number(|| {
            require(input.as_ref().is_none_or(|input| input.comp_mask == 0))?;
            let orig_attr = device_attributes(Context::of(context).info());
            let device_cap_flags_ex = orig_attr.device_cap_flags.into();
            let attributes = ibv_device_attr_ex {
                orig_attr,
                device_cap_flags_ex,
                phys_port_cnt_ex: 1,
                ..Default::default()
            };
            store(&attributes, to, size);
            Ok(())
        })
    }
}

export! {
    "IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, to: *mut ibv_device_attr) -> c_int {
        to.write(device_attributes(Context::of(context).info()));
        0
    }

    /// Callers of this name may have the structure of old, which is shorter.
    "IBVERBS_1.1" fn ibv_query_port(context: *mut ibv_context, port: u8, to: *mut ibv_port_attr) -> c_int {
        port_ex(context, port, to, offset_of!(ibv_port_attr, port_cap_flags2))
    }

    /// In units of 100 Mbit/s.
    "IBVERBS_1.16" fn ibv_query_port_speed(_: *mut ibv_context, port: u32, to: *mut u64) -> c_int {
        number(|| require(port == PORT.into()).map(|()| to.write(400)))
    }

    "IBVERBS_1.1" fn ibv_query_gid(
        context: *mut ibv_context,
        port: u8,
        index: u32,
        to: *mut ibv_gid,
    ) -> c_int {
        let gid = gid(Context::of(context).info());
        minus_one(|| check_gid(port.into(), index).map(|()| to.write_unaligned(gid)))
    }

    "IBVERBS_1.11" fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        to: *mut ibv_gid_entry,
        flags: u32,
        size: usize,
    ) -> c_int {
        number(|| {
            require(flags == 0 && size >= size_of::<ibv_gid_entry>())?;
            check_gid(port, index).map(|()| store(&gid_entry(Context::of(context)), to, size))
        })
    }

    "IBVERBS_1.11" fn _ibv_query_gid_table(
        context: *mut ibv_context,
        to: *mut ibv_gid_entry,
        room: usize,
        flags: u32,
        size: usize,
    ) -> isize {
        if room == 0 || flags != 0 || size < size_of::<ibv_gid_entry>() {
            return -(Errno::EINVAL as isize);
        }
        store(&gid_entry(Context::of(context)), to, size);
        1
    }

    "IBVERBS_1.1" fn ibv_query_pkey(_: *mut ibv_context, port: u8, index: c_int, to: *mut u16) -> c_int {
        minus_one(|| require(port == PORT && index == 0).map(|()| to.write(PKEY)))
    }

    "IBVERBS_1.5" fn ibv_get_pkey_index(_: *mut ibv_context, port: u8, pkey: u16) -> c_int {
        minus_one(|| require(port == PORT && pkey == PKEY))
    }

    /// The last byte of a message is stored last, but the others in any order.
    "IBVERBS_1.14" fn ibv_query_qp_data_in_order() -> c_int {
        0
    }
}
