//! Work requests and their completions.

use std::ffi::{c_int, c_void};

use crate::{ibv_ah, ibv_gid, ibv_mr};

structures! {
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        /// In network order. C's `invalidate_rkey` shares its place.
        imm_data: u32,
        wr: ibv_send_target,
        /// C's `qp_type.xrc.remote_srqn`.
        qp_type: u32,
        /// C's `tso` shares its place.
        bind_mw: ibv_send_bind_mw,
    }

    union ibv_send_target as "typeof(((struct ibv_send_wr *)0)->wr)" {
        rdma: ibv_send_rdma,
        atomic: ibv_send_atomic,
        ud: ibv_send_ud,
    }

    struct ibv_send_rdma as "typeof(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_send_atomic as "typeof(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_send_ud as "typeof(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    struct ibv_send_bind_mw as "typeof(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: *mut c_void,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        /// In network order. C's `invalidated_rkey` shares its place.
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    struct ibv_grh {
        version_tclass_flow: u32,
        paylen: u16,
        next_hdr: u8,
        hop_limit: u8,
        sgid: ibv_gid,
        dgid: ibv_gid,
    }
}
