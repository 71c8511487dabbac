//! What the provider says about itself and about the daemon's port.

use std::ffi::CString;

use mix_client::{Dialect, Opened};
use mix_proto::LinkLayer;
use mix_proto::model::MAX_DIRECT_SEGMENTS;

use crate::abi::constants::*;
use crate::abi::structs::{EpAttr, IaAttr, NamedAttr, Pointer, ProviderAttr, ProviderInfo};
use crate::address::Address;
use crate::handle::MAX_OBJECTS;

/// The most events in an EVD that still takes new work.
pub const MAX_EVENTS: usize = 1 << 20;
pub const SEGMENTS: i32 = MAX_DIRECT_SEGMENTS as i32;

pub fn count(value: u32) -> i32 {
    i32::try_from(value).unwrap_or(i32::MAX)
}

/// The provider-specific attributes. Programs skip what is not listed as `TRUE`.
pub struct Named {
    list: Vec<NamedAttr>,
    _text: Vec<[CString; 2]>,
}

impl Named {
    pub fn new(daemon: &Opened, dialect: Dialect) -> Self {
        let port = &daemon.port;
        let truth = |value| if value { "TRUE" } else { "FALSE" }.to_owned();
        let atomics = dialect == Dialect::Mcm || port.limits.atomics;
        let link = match port.link_layer {
            LinkLayer::Tcp => "TCP",
            LinkLayer::InfiniBand => "InfiniBand",
            LinkLayer::Roce => "Ethernet",
        };
        let text = [
            ("DAT_EXTENSION_INTERFACE", truth(true)),
            ("DAT_IB_RDMA_READ", truth(true)),
            ("DAT_IB_IMMED_DATA", truth(true)),
            ("DAT_IB_FETCH_AND_ADD", truth(atomics)),
            ("DAT_IB_CMP_AND_SWAP", truth(atomics)),
            ("DAT_IB_TRANSPORT_MTU", (128u32 << daemon.path.mtu.clamp(1, 5)).to_string()),
            ("DAT_IB_CONNECTIVITY_MODE", format!("mpxyd {}", dialect.name())),
            ("DAT_IB_DEVICE_NAME", port.device.clone()),
            ("DAT_IB_PORT_NUM", port.number.to_string()),
            ("DAT_IB_LINK_LAYER", link.to_owned()),
        ];
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let text = Vec::from(text.map(|(name, value)| [c_string(name), c_string(&value)]));
        let point = |[name, value]: &[CString; 2]| NamedAttr {
            name: name.as_ptr() as Pointer,
            value: value.as_ptr() as Pointer,
        };
        Self { list: text.iter().map(point).collect(), _text: text }
    }
}

/// The daemon queues reads beyond what its device takes at once, so these are only advice.
fn reads(limit: u8) -> i32 {
    i32::from(limit.max(1))
}

pub fn of_ia(daemon: &Opened, address: &Address) -> IaAttr {
    let limits = &daemon.port.limits;
    let mut firmware = limits.firmware.split('.').map(|part| part.parse().unwrap_or(0));
    let endpoints = count(daemon.max_qps);
    IaAttr {
        adapter_name: daemon.port.device.as_str().into(),
        vendor_name: "mpxyd".into(),
        hardware_version_major: limits.vendor_part_id,
        firmware_version_major: firmware.next().unwrap_or(0),
        firmware_version_minor: firmware.next().unwrap_or(0),
        ia_address_ptr: address.pointer(),
        max_eps: endpoints,
        max_dto_per_ep: count(daemon.max_send_depth.min(daemon.max_receive_depth)),
        max_rdma_read_per_ep_in: reads(limits.max_reads_in),
        max_rdma_read_per_ep_out: reads(limits.max_reads_out),
        max_evds: MAX_OBJECTS as i32,
        max_evd_qlen: MAX_EVENTS as i32,
        max_iov_segments_per_dto: SEGMENTS,
        max_lmrs: count(daemon.max_regions),
        max_lmr_block_size: u32::try_from(limits.max_mr_size).unwrap_or(u32::MAX),
        max_lmr_virtual_address: u64::MAX,
        max_pzs: count(limits.max_pd),
        max_message_size: daemon.max_message,
        max_rdma_size: daemon.max_message,
        max_rmr_target_address: u64::MAX,
        max_srqs: endpoints,
        max_ep_per_srq: endpoints,
        max_recv_per_srq: count(daemon.max_receive_depth),
        max_iov_segments_per_rdma_read: SEGMENTS,
        max_iov_segments_per_rdma_write: SEGMENTS,
        max_rdma_read_in: endpoints.saturating_mul(reads(limits.max_reads_in)),
        max_rdma_read_out: endpoints.saturating_mul(reads(limits.max_reads_out)),
        max_rdma_read_per_ep_in_guaranteed: 1,
        max_rdma_read_per_ep_out_guaranteed: 1,
        extension_supported: EXTENSION_IB,
        extension_version: IB_EXTENSION_VERSION as i32,
        ..IaAttr::default()
    }
}

pub fn of_provider(line: &ProviderInfo, dialect: Dialect, named: &Named) -> ProviderAttr {
    ProviderAttr {
        provider_name: "mpxyd".into(),
        provider_version_major: env!("CARGO_PKG_VERSION_MAJOR").parse().unwrap_or(0),
        provider_version_minor: env!("CARGO_PKG_VERSION_MINOR").parse().unwrap_or(0),
        // libdat2 finds the line to unload by these three.
        dapl_version_major: line.dapl_version_major,
        dapl_version_minor: line.dapl_version_minor,
        is_thread_safe: line.is_thread_safe,
        lmr_mem_types_supported: MEM_TYPE_VIRTUAL | MEM_TYPE_LMR,
        completion_flags_supported: COMPLETION_SUPPRESS_FLAG
            | COMPLETION_SOLICITED_WAIT_FLAG
            | COMPLETION_BARRIER_FENCE_FLAG,
        max_private_data_size: dialect.max_private_data() as i32,
        ep_creator: PSP_CREATES_EP_IFASKED,
        optimal_buffer_alignment: OPTIMAL_ALIGNMENT,
        evd_stream_merging_supported: [[1; 6]; 6],
        srq_supported: 1,
        srq_info_supported: 1,
        ep_recv_info_supported: 1,
        num_provider_specific_attr: named.list.len() as i32,
        provider_specific_attr: named.list.as_ptr() as Pointer,
        ..ProviderAttr::default()
    }
}

/// For an endpoint whose creator states none.
pub fn of_new_ep(daemon: &Opened) -> EpAttr {
    EpAttr {
        max_message_size: daemon.max_message,
        max_rdma_size: daemon.max_message,
        max_recv_dtos: count(daemon.max_receive_depth.min(256)),
        max_request_dtos: count(daemon.max_send_depth.min(256)),
        max_recv_iov: SEGMENTS,
        max_request_iov: SEGMENTS,
        max_rdma_read_in: reads(daemon.port.limits.max_reads_in),
        max_rdma_read_out: reads(daemon.port.limits.max_reads_out),
        max_rdma_read_iov: SEGMENTS,
        max_rdma_write_iov: SEGMENTS,
        ..EpAttr::default()
    }
}
