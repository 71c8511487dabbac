//! The messages, field for field, under the names that uDAPL gives the fields.

use mcm_proto::WireAddr;
use mcm_proto::mcm::Message;
use zerocopy::big_endian as be;
use zerocopy::little_endian::{I64, U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $c_name:literal { $($($field:ident),+: $type:ty;)* })*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("(`", $c_name, "`)")]
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
            #[repr(C)]
            #[allow(missing_docs)]
            pub struct $name {
                $($(pub $field: $type,)+)*
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::new_zeroed()
                }
            }
        )*

        /// Every struct, field, offset and size, as in the table of measured layouts.
        #[cfg(test)]
        const LAYOUTS: &[(&str, &str, usize, usize)] = &[$(
            ($c_name, "sizeof", 0, size_of::<$name>()),
            $($((
                $c_name,
                stringify!($field),
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            ),)+)*
        )*];
    };
}

layouts! {
    /// What every message starts with. `req_id` is an argument for some ops, and junk otherwise.
    Header = "dat_mix_hdr_t" {
        ver, op, flags, status: u8;
        req_id: U32;
    }

    /// How a client wants its paths set up.
    PathAttributes = "dat_mix_dev_attr_t" {
        ack_timer, ack_retry, rnr_timer, rnr_retry, global, hop_limit, tclass, sl, mtu: u8;
        rd_atom_in, rd_atom_out, pkey_idx: u8;
        pkey: be::U16;
        max_inline: U16;
    }

    /// IA_OPEN and its reply.
    Open = "dat_mix_open_t" {
        hdr: Header;
        name: [u8; 64];
        port: U16;
        dev_attr: PathAttributes;
        dev_addr: WireAddr;
    }

    /// The daemon's settings. A client breaks if `cm_retry` or `cpu_family` is 0.
    ProviderAttributes = "dat_mix_prov_attr_t" {
        max_msg_sz, max_tx_dtos, max_rx_dtos, max_tx_pool, max_rx_pool: U32;
        tx_segment_sz, rx_segment_sz, cm_retry, cm_disc_retry: U32;
        cm_rep_time_ms, cm_rtu_time_ms, cm_drep_time_ms, log_level, counters: U32;
        dev_attr: PathAttributes;
        system_guid: be::U64;
        gid_idx: u8;
        cpu_model, cpu_family: U32;
        cap: u8;
        resv: [u8; 30];
    }

    /// The reply to PROV_ATTR.
    Attributes = "dat_mix_attr_t" {
        hdr: Header;
        attr: ProviderAttributes;
    }

    /// The reply to QUERY_DEVICE.
    DeviceAttributes = "dat_mix_device_attr_t" {
        hdr: Header;
        fw_ver: [u8; 64];
        node_guid, sys_image_guid: be::U64;
        max_mr_size, page_size_cap, max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd: U64;
        max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom: U64;
        max_qp_init_rd_atom, max_ee_init_rd_atom, max_ee, max_rdd, max_mw: U64;
        max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp, max_mcast_qp_attach: U64;
        max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr: U64;
        max_srq, max_srq_wr, max_srq_sge: U64;
        vendor_id, vendor_part_id, hw_ver: U32;
        max_pkeys: U16;
        local_ca_ack_delay, phys_port_cnt, atomic_cap: u8;
    }

    /// The reply to QUERY_PORT.
    PortAttributes = "dat_mix_port_attr_t" {
        hdr: Header;
        gid_tbl_len: U64;
        port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr: U32;
        pkey_tbl_len, lid, sm_lid: U16;
        lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width, active_speed: u8;
        phys_state, link_layer, state, max_mtu, active_mtu: u8;
    }

    /// PZ_CREATE, PZ_FREE and their replies.
    Pz = "dat_mix_pz_t" {
        hdr: Header;
        ctx, ib_pd: U64;
    }

    /// MR_CREATE, its reply, and MR_FREE. The first byte is at window address `sci_addr + sci_off`.
    Mr = "dat_mix_mr_t" {
        hdr: Header;
        ctx: U64;
        mr_id, mr_len, ib_lkey, ib_rkey: U32;
        ib_addr, sci_addr: U64;
        sci_off: U32;
    }

    /// MR_CREATE and its reply in version 4.
    OldMr = "dat_mix_mr_compat_t" {
        hdr: Header;
        mr_id, len: U32;
        off, ctx: U64;
    }

    /// CQ_CREATE and its reply.
    Cq = "dat_mix_cq_t" {
        hdr: Header;
        cq_ctx: U64;
        cq_len, cq_id: U32;
        wr_id: U64;
        status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags: U32;
    }

    /// One direction of a queue pair.
    QpAttributes = "dat_mix_qp_attr_t" {
        qp_type, state, cur_state, sq_sig_all: u8;
        qp_num, qkey, max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data: U32;
        qp_id, scq_id, rcq_id: U32;
        ctx: U64;
    }

    /// QP_CREATE and its reply. `qp_t` sends and `qp_r` receives.
    Qp = "dat_mix_qp_t" {
        hdr: Header;
        qp_t, qp_r: QpAttributes;
        m_off, wr_off: U64;
        m_len, m_seg, wr_len, m_inline: U32;
    }

    /// LISTEN and its reply.
    Listen = "dat_mix_listen_t" {
        hdr: Header;
        sp_ctx: U64;
        sid, backlog: U16;
    }

    /// A step of a handshake, in either direction. Version 4 lacks the last 48 bytes.
    Cm = "dat_mix_cm_t" {
        hdr: Header;
        sp_ctx, cm_ctx: U64;
        cm_id, qp_id: U32;
        msg: Message;
    }

    /// CM_EVENT.
    CmEvent = "dat_mix_cm_event_t" {
        hdr: Header;
        cm_ctx, qp_ctx: U64;
        cm_id, qp_id, event: U32;
    }

    /// A piece of the client's memory. `addr` is a window address.
    Sge = "dat_mix_sge_t" {
        addr: U64;
        length, lkey: U32;
    }

    /// The target of a write.
    Remote = "dat_mix_wr_t.wr.rdma" {
        remote_addr: U64;
        rkey: U32;
        unused: [u8; 20];
    }

    /// A work request.
    Wr = "dat_mix_wr_t" {
        wr_id: U64;
        num_sge, opcode, send_flags: U32;
        imm_data: [u8; 4];
        wr: Remote;
    }

    /// SEND, which also carries writes, and RECV.
    Work = "dat_mix_sr_t" {
        hdr: Header;
        qp_ctx: U64;
        qp_id, len: U32;
        wr: Wr;
        sge: [Sge; 4];
    }

    /// A completion.
    Wc = "dat_mix_wc_t" {
        wr_id: U64;
        status, opcode, vendor_err, byte_len: U32;
        imm_data: [u8; 4];
        qp_num, src_qp, wc_flags: U32;
        pkey_index, slid: U16;
        sl, dlid_path_bits: u8;
    }

    /// DTO_EVENT: one to four completions for one queue.
    Completions = "dat_mix_dto_comp_t" {
        hdr: Header;
        cq_ctx: U64;
        cq_id, wc_cnt: U32;
        wc: [Wc; 4];
    }

    /// MMAP_ALLOC, MMAP_FREE and their replies. `addr` is a window address on `op`.
    Mmap = "dat_mix_mmap_addr_t" {
        hdr: Header;
        addr: I64;
    }

    /// A slot of the post ring.
    RingSlot = "dat_mix_mmap_wr_t" {
        msg: Work;
        inline_data: [u8; 256];
        flags: U32;
        tpad: [u8; 44];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v5::Version;

    #[test]
    fn every_measured_field_is_where_we_have_it() {
        let find = |name: &str, field: &str| {
            let row = LAYOUTS.iter().find(|row| (row.0, row.1) == (name, field));
            row.map(|row| (row.2, row.3))
        };
        let mut checked = 0;
        for line in include_str!("../../../tests/vectors/mix-layout.tsv").lines() {
            let [name, field, offset, size] = line.split('\t').collect::<Vec<_>>()[..] else {
                panic!("bad row: {line}")
            };
            let ours = match (name, field.strip_prefix("wr.rdma.")) {
                ("dat_mix_cm_compat_t", _) => match field {
                    "sizeof" => Some((0, Version::V4.cm_size())),
                    "msg" => Some((std::mem::offset_of!(Cm, msg), Message::COMPAT_LEN)),
                    _ => find("dat_mix_cm_t", field),
                },
                (_, Some(inner)) => find("dat_mix_wr_t.wr.rdma", inner)
                    .map(|(offset, size)| (offset + std::mem::offset_of!(Wr, wr), size)),
                // No client sends the union's other arms, and MCM's structs have their own test.
                _ if field.starts_with("wr.") || !name.starts_with("dat_mix_") => continue,
                _ => find(name, field),
            };
            assert_eq!(ours, Some((offset.parse().unwrap(), size.parse().unwrap())), "{line}");
            checked += 1;
        }
        assert!(checked > 240, "only {checked} rows");
    }
}
