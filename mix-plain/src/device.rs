//! What IA_OPEN settles, and the answers to a client's queries.

use std::sync::Arc;

use mcm_proto::{Addr, Dialect, Kind, LinkLayer, QpAddr};
use mix_proto::model::{
    Access, Backing, Error, ErrorCode, KeyChoice, Opened, PathOptions, Reply, Request,
};
use mix_proto::v5::{self, Header, Version, flag, ring, status};
use proxy_core::Settings;

use crate::profile::{Card, Profile};
use crate::work::MAX_SEGMENTS;

/// The verbs codes of two MTUs.
const MTU_2048: u8 = 4;
const MTU_4096: u8 = 5;
/// A completion queue is only an id here, so this need only be more than any client asks for.
const MAX_CQE: u32 = 1 << 20;

fn clamp(value: impl TryInto<i32>) -> u32 {
    // The client keeps most limits in an `int`.
    value.try_into().unwrap_or(i32::MAX).unsigned_abs()
}

fn path_options(open: &v5::Open) -> PathOptions {
    let asked = &open.dev_attr;
    let mtu_forced = open.hdr.flags & flag::MTU != 0 || asked.mtu != MTU_2048;
    let (mtu, mtu_forced) = match asked.mtu {
        1..=MTU_4096 if mtu_forced => (asked.mtu, true),
        MTU_2048 if open.hdr.flags & flag::SET == 0 => (MTU_2048, false),
        _ => (0, false),
    };
    PathOptions {
        ack_timer: asked.ack_timer,
        ack_retry: asked.ack_retry,
        rnr_timer: asked.rnr_timer,
        rnr_retry: asked.rnr_retry,
        global: asked.global != 0,
        hop_limit: asked.hop_limit,
        traffic_class: asked.tclass,
        service_level: asked.sl,
        pkey_index: asked.pkey_idx,
        mtu,
        mtu_forced,
    }
}

/// The core's request for an IA_OPEN.
pub fn open_request<M>(open: &v5::Open, profile: &Profile) -> Request<M> {
    let (device, port) = if profile.any_device {
        (String::new(), 0)
    } else {
        let name = open.name.split(|byte| *byte == 0).next().unwrap_or_default();
        (String::from_utf8_lossy(name).into(), open.port.get().try_into().unwrap_or(u8::MAX))
    };
    Request::Open { device, port, path: path_options(open), plain: true }
}

/// The device as one client has opened it.
pub struct Device {
    pub settings: Arc<Settings>,
    pub opened: Opened,
    /// That of the IA_OPEN, which every later message must state too.
    pub version: Version,
    pub kind: Kind,
    /// The core's domain for all of the client's objects; 0 until it is created.
    pub domain: u32,
    /// The core's region for the local side of its work; 0 until it is registered.
    pub window: u32,
    /// The address of the client's own adapter.
    pub adapter: QpAddr,
    attributes: v5::PathAttributes,
}

impl Device {
    /// Chooses the client's mode, once the core has opened the port.
    pub fn new(
        open: &v5::Open,
        opened: Opened,
        settings: Arc<Settings>,
        profile: &Profile,
        card: Card,
    ) -> Result<Self, Error> {
        let version = Version::from_wire(open.hdr.ver).unwrap_or(Version::V5);
        let (own, port, path) = (open.dev_addr.get(), &opened.port, opened.path);
        let Some(kind) = profile.mode(version, &own, card, port) else {
            let why = "a MIX version 4 client receives on an adapter of its own, which the tcp \
                       fabric cannot reach";
            return Err(Error::new(ErrorCode::Unsupported, why));
        };
        // Over ibscif the card is a node of its own.
        let own_address = port.device.starts_with("scif") && !kind.uses_rings();
        let adapter = if own_address { own.qp } else { port.route(Dialect::Mcm) };
        let attributes = v5::PathAttributes {
            tclass: path.traffic_class,
            sl: path.service_level,
            mtu: path.mtu,
            rd_atom_in: port.limits.max_reads_in,
            rd_atom_out: port.limits.max_reads_out,
            ..open.dev_attr
        };
        Ok(Self { settings, opened, version, kind, domain: 0, window: 0, adapter, attributes })
    }

    pub fn domain_request<M>(&self) -> Request<M> {
        Request::CreateDomain { kind: self.kind }
    }

    /// Work names bare window addresses, which the copy engine checks. One region that spans them
    /// all, and gives peers no right, stands for them in the core.
    pub fn window_request<M>(&self) -> Request<M> {
        Request::Register {
            domain: self.domain,
            addr: 0,
            len: u64::MAX,
            access: Access::LOCAL_WRITE,
            backing: Backing::Window(0),
            key: KeyChoice::Daemon,
        }
    }

    /// The core's limit, less the region of [`Self::window_request`].
    pub fn max_regions(&self) -> u32 {
        self.opened.max_regions.saturating_sub(1)
    }

    /// The answer to the IA_OPEN.
    pub fn open_reply(&self, open: v5::Open) -> v5::Open {
        let route = QpAddr { qpn: self.opened.port.mcm_qpn, ..self.adapter };
        v5::Open {
            hdr: Header { req_id: self.domain.into(), ..open.hdr.reply(status::SUCCESS) },
            dev_attr: self.attributes,
            dev_addr: Addr::published(route, Some(self.kind)).into(),
            ..open
        }
    }

    /// Two completion queues for each queue pair, and one for a resize.
    pub fn max_cqs(&self) -> u32 {
        self.opened.max_qps.saturating_mul(2).saturating_add(1)
    }

    pub fn provider_attributes(
        &self,
        header: Header,
        profile: &Profile,
        offers_ring: bool,
    ) -> v5::Attributes {
        let settings = &self.settings;
        let attr = v5::ProviderAttributes {
            max_msg_sz: self.opened.max_message.into(),
            max_tx_dtos: settings.tx_depth.into(),
            max_rx_dtos: settings.ring_slots.into(),
            max_tx_pool: clamp(settings.pool_size).into(),
            max_rx_pool: clamp(settings.pool_size).into(),
            tx_segment_sz: settings.segment_size.into(),
            rx_segment_sz: settings.segment_size.into(),
            cm_retry: profile.retries.max(1).into(),
            cm_disc_retry: 5.into(),
            cm_rep_time_ms: clamp(profile.request_timeout.as_millis()).into(),
            cm_rtu_time_ms: clamp(profile.reply_timeout.as_millis()).into(),
            cm_drep_time_ms: 1000.into(),
            dev_attr: self.attributes,
            system_guid: self.opened.port.limits.node_guid.into(),
            cpu_family: profile.cpu.0.max(1).into(),
            cpu_model: profile.cpu.1.into(),
            cap: if offers_ring { ring::CAPABILITY } else { 0 },
            ..v5::ProviderAttributes::default()
        };
        v5::Attributes { hdr: header.reply(status::SUCCESS), attr }
    }

    /// The limits are those that the client will meet here, not the adapter's.
    pub fn device_attributes(&self, header: Header) -> v5::DeviceAttributes {
        let opened = &self.opened;
        let device = &opened.port.limits;
        let limit = |value: u32| u64::from(clamp(value)).into();
        let mut reply = v5::DeviceAttributes {
            hdr: header.reply(status::SUCCESS),
            node_guid: device.node_guid.into(),
            sys_image_guid: device.node_guid.into(),
            max_mr_size: u64::from(u32::MAX).into(),
            page_size_cap: 4096.into(),
            max_qp: limit(opened.max_qps),
            max_qp_wr: limit(opened.max_send_depth.min(opened.max_receive_depth)),
            max_sge: limit(MAX_SEGMENTS as u32),
            max_cq: limit(self.max_cqs()),
            max_cqe: limit(MAX_CQE),
            max_mr: limit(self.max_regions()),
            max_pd: limit(opened.max_qps),
            max_qp_rd_atom: limit(device.max_reads_in.into()),
            max_res_rd_atom: limit(device.max_reads_in.into()),
            max_qp_init_rd_atom: limit(device.max_reads_out.into()),
            vendor_id: device.vendor_id.into(),
            vendor_part_id: device.vendor_part_id.into(),
            max_pkeys: 1.into(),
            phys_port_cnt: device.port_count.max(1),
            ..v5::DeviceAttributes::default()
        };
        for (to, from) in reply.fw_ver[..63].iter_mut().zip(device.firmware.bytes()) {
            *to = from;
        }
        reply
    }
}

/// The answer to a QUERY_PORT, from the core's to a query.
pub fn port_attributes(header: Header, reply: Result<Reply, Error>) -> v5::PortAttributes {
    let Ok(Reply::Opened(opened)) = reply else {
        return v5::PortAttributes { hdr: header.reply(status::FAULT), ..Default::default() };
    };
    let port = &opened.port;
    v5::PortAttributes {
        hdr: header.reply(status::SUCCESS),
        gid_tbl_len: 1.into(),
        max_msg_sz: opened.max_message.into(),
        pkey_tbl_len: 1.into(),
        lid: port.lid.into(),
        max_vl_num: 1,
        active_width: 1,
        active_speed: 1,
        // In verbs' numbers: link up or polling, active or down, InfiniBand or Ethernet.
        phys_state: if port.active { 5 } else { 2 },
        state: if port.active { 4 } else { 1 },
        link_layer: if port.link_layer == LinkLayer::InfiniBand { 1 } else { 2 },
        max_mtu: MTU_4096,
        active_mtu: port.mtu,
        ..Default::default()
    }
}
