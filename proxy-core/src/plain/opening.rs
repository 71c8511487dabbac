//! IA_OPEN, the queries, and the post ring's set-up.

use mcm_proto::{Addr, Dialect, LinkLayer, QpAddr};
use mix_proto::model::{Error, ErrorCode, MAX_DIRECT_SEGMENTS, PathOptions, Reply, Request};
use mix_proto::v5::{self, Header, flag, ring, status};

use super::{Client, Pending, Session, Step, Transport};

/// The verbs codes of two MTUs.
const MTU_2048: u8 = 4;
const MTU_4096: u8 = 5;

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

impl<T: Transport> Session<T> {
    pub(super) fn open(&mut self, open: v5::Open) -> Step<T::Memory> {
        let (device, port) = if self.profile.any_device {
            (String::new(), 0)
        } else {
            let name = open.name.split(|byte| *byte == 0).next().unwrap_or_default();
            (String::from_utf8_lossy(name).into(), open.port.get().try_into().unwrap_or(u8::MAX))
        };
        let request = Request::Open { device, port, path: path_options(&open), plain: true };
        Step::Ask(request, Pending::Open(open))
    }

    pub(super) fn opened(&mut self, open: v5::Open, reply: Result<Reply, Error>) {
        let Ok(Reply::Opened(opened)) = reply else { return self.refuse_open(open, reply.err()) };
        let (own, port, path) = (open.dev_addr.get(), &opened.port, opened.path);
        let Some(kind) = self.profile.mode(self.version, &own, self.card, port) else {
            let why = "a MIX version 4 client receives on an adapter of its own, which the tcp \
                       fabric cannot reach";
            return self.refuse_open(open, Some(Error::new(ErrorCode::Unsupported, why)));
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
        let client = Box::new(Client { opened: *opened, kind, domain: 0, adapter, attributes });
        self.errands.push_back((Request::CreateDomain { kind }, Pending::Domain(open, client)));
    }

    pub(super) fn domain_created(
        &mut self,
        open: v5::Open,
        mut client: Box<Client>,
        reply: Result<Reply, Error>,
    ) {
        let Ok(Reply::Handle(domain)) = reply else { return self.refuse_open(open, reply.err()) };
        let route = QpAddr { qpn: client.opened.port.mcm_qpn, ..client.adapter };
        self.outbox.reply(&v5::Open {
            hdr: Header { req_id: domain.into(), ..open.hdr.reply(status::SUCCESS) },
            dev_attr: client.attributes,
            dev_addr: Addr::published(route, Some(client.kind)).into(),
            ..open
        });
        client.domain = domain;
        self.client = Some(client);
    }

    /// The client learns only that it failed, so the cause goes with the end of the link.
    fn refuse_open(&mut self, open: v5::Open, error: Option<Error>) {
        self.outbox.reply(&v5::Open { hdr: open.hdr.reply(status::NO_DEVICE), ..open });
        self.end(error.map(|error| format!("its IA_OPEN failed: {error}")));
    }

    pub(super) fn provider_attributes(&mut self, header: Header) -> Step<T::Memory> {
        let Some(client) = self.client.as_ref().filter(|_| header.flags & flag::SET == 0) else {
            self.outbox.reply(&header.reply(status::INVALID));
            return Step::Done;
        };
        let (settings, profile) = (&self.settings, &self.profile);
        let attr = v5::ProviderAttributes {
            max_msg_sz: client.opened.max_message.into(),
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
            dev_attr: client.attributes,
            system_guid: client.opened.port.limits.node_guid.into(),
            cpu_family: profile.cpu.0.max(1).into(),
            cpu_model: profile.cpu.1.into(),
            cap: if self.transport.offers_ring() { ring::CAPABILITY } else { 0 },
            ..v5::ProviderAttributes::default()
        };
        self.outbox.reply(&v5::Attributes { hdr: header.reply(status::SUCCESS), attr });
        Step::Done
    }

    /// The limits are those that the client will meet here, not the adapter's.
    pub(super) fn query_device(&mut self, header: Header) -> Step<T::Memory> {
        let Some(Client { opened, .. }) = self.client.as_deref() else { return Step::Done };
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
            max_sge: limit(MAX_DIRECT_SEGMENTS as u32),
            max_cq: limit(self.most_queues()),
            max_cqe: limit(self.settings.limits.requests_per_client),
            max_mr: limit(opened.max_regions),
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
        self.outbox.reply(&reply);
        Step::Done
    }

    pub(super) fn port_queried(&mut self, header: Header, reply: Result<Reply, Error>) {
        let mut answer =
            v5::PortAttributes { hdr: header.reply(status::FAULT), ..Default::default() };
        if let Ok(Reply::Opened(opened)) = reply {
            let port = &opened.port;
            answer = v5::PortAttributes {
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
                ..answer
            };
        }
        self.outbox.reply(&answer);
    }

    pub(super) fn map_ring(&mut self, mmap: v5::Mmap) -> Step<T::Memory> {
        let (status, addr) = if self.transport.offers_ring() {
            let ring = self.transport.map_ring(mmap.addr.get());
            ring.map_or((status::INVALID, -1), |addr| (status::SUCCESS, addr))
        } else {
            (status::NO_MEMORY, -1)
        };
        self.outbox.reply(&v5::Mmap { hdr: mmap.hdr.reply(status), addr: addr.into() });
        Step::Done
    }

    pub(super) fn unmap_ring(&mut self, mmap: v5::Mmap) -> Step<T::Memory> {
        self.transport.unmap_ring();
        self.outbox.reply(&v5::Mmap { hdr: mmap.hdr.reply(status::SUCCESS), ..mmap });
        Step::Done
    }
}
