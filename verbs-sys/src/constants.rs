//! The enumerations and flags. They are plain numbers, since a newer library or kernel may hand
//! over values that are not listed here.

use std::ffi::c_int;

constants! {
    // `enum ibv_node_type`
    IBV_NODE_UNKNOWN: c_int = -1;
    IBV_NODE_CA: c_int = 1;
    IBV_NODE_SWITCH: c_int = 2;
    IBV_NODE_ROUTER: c_int = 3;
    IBV_NODE_RNIC: c_int = 4;
    IBV_NODE_USNIC: c_int = 5;
    IBV_NODE_USNIC_UDP: c_int = 6;
    IBV_NODE_UNSPECIFIED: c_int = 7;

    // `enum ibv_transport_type`
    IBV_TRANSPORT_UNKNOWN: c_int = -1;
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_TRANSPORT_IWARP: c_int = 1;
    IBV_TRANSPORT_USNIC: c_int = 2;
    IBV_TRANSPORT_USNIC_UDP: c_int = 3;
    IBV_TRANSPORT_UNSPECIFIED: c_int = 4;

    // `enum ibv_device_cap_flags`
    IBV_DEVICE_RESIZE_MAX_WR: u32 = 1 << 0;
    IBV_DEVICE_BAD_PKEY_CNTR: u32 = 1 << 1;
    IBV_DEVICE_BAD_QKEY_CNTR: u32 = 1 << 2;
    IBV_DEVICE_RAW_MULTI: u32 = 1 << 3;
    IBV_DEVICE_AUTO_PATH_MIG: u32 = 1 << 4;
    IBV_DEVICE_CHANGE_PHY_PORT: u32 = 1 << 5;
    IBV_DEVICE_UD_AV_PORT_ENFORCE: u32 = 1 << 6;
    IBV_DEVICE_CURR_QP_STATE_MOD: u32 = 1 << 7;
    IBV_DEVICE_SHUTDOWN_PORT: u32 = 1 << 8;
    IBV_DEVICE_INIT_TYPE: u32 = 1 << 9;
    IBV_DEVICE_PORT_ACTIVE_EVENT: u32 = 1 << 10;
    IBV_DEVICE_SYS_IMAGE_GUID: u32 = 1 << 11;
    IBV_DEVICE_RC_RNR_NAK_GEN: u32 = 1 << 12;
    IBV_DEVICE_SRQ_RESIZE: u32 = 1 << 13;
    IBV_DEVICE_N_NOTIFY_CQ: u32 = 1 << 14;
    IBV_DEVICE_MEM_WINDOW: u32 = 1 << 17;
    IBV_DEVICE_UD_IP_CSUM: u32 = 1 << 18;
    IBV_DEVICE_XRC: u32 = 1 << 20;
    IBV_DEVICE_MEM_MGT_EXTENSIONS: u32 = 1 << 21;
    IBV_DEVICE_MEM_WINDOW_TYPE_2A: u32 = 1 << 23;
    IBV_DEVICE_MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
    IBV_DEVICE_RC_IP_CSUM: u32 = 1 << 25;
    IBV_DEVICE_RAW_IP_CSUM: u32 = 1 << 26;
    IBV_DEVICE_MANAGED_FLOW_STEERING: u32 = 1 << 29;

    // `enum ibv_atomic_cap`
    IBV_ATOMIC_NONE: u32 = 0;
    IBV_ATOMIC_HCA: u32 = 1;
    IBV_ATOMIC_GLOB: u32 = 2;

    // `enum ibv_fork_status`
    IBV_FORK_DISABLED: u32 = 0;
    IBV_FORK_ENABLED: u32 = 1;
    IBV_FORK_UNNEEDED: u32 = 2;

    // `enum ibv_gid_type`
    IBV_GID_TYPE_IB: u32 = 0;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;

    // `enum ibv_mtu`
    IBV_MTU_256: u32 = 1;
    IBV_MTU_512: u32 = 2;
    IBV_MTU_1024: u32 = 3;
    IBV_MTU_2048: u32 = 4;
    IBV_MTU_4096: u32 = 5;

    // `enum ibv_port_state`
    IBV_PORT_NOP: u32 = 0;
    IBV_PORT_DOWN: u32 = 1;
    IBV_PORT_INIT: u32 = 2;
    IBV_PORT_ARMED: u32 = 3;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_PORT_ACTIVE_DEFER: u32 = 5;

    // `enum ibv_port_cap_flags`
    IBV_PORT_SM: u32 = 1 << 1;
    IBV_PORT_NOTICE_SUP: u32 = 1 << 2;
    IBV_PORT_TRAP_SUP: u32 = 1 << 3;
    IBV_PORT_OPT_IPD_SUP: u32 = 1 << 4;
    IBV_PORT_AUTO_MIGR_SUP: u32 = 1 << 5;
    IBV_PORT_SL_MAP_SUP: u32 = 1 << 6;
    IBV_PORT_MKEY_NVRAM: u32 = 1 << 7;
    IBV_PORT_PKEY_NVRAM: u32 = 1 << 8;
    IBV_PORT_LED_INFO_SUP: u32 = 1 << 9;
    IBV_PORT_SYS_IMAGE_GUID_SUP: u32 = 1 << 11;
    IBV_PORT_PKEY_SW_EXT_PORT_TRAP_SUP: u32 = 1 << 12;
    IBV_PORT_EXTENDED_SPEEDS_SUP: u32 = 1 << 14;
    IBV_PORT_CAP_MASK2_SUP: u32 = 1 << 15;
    IBV_PORT_CM_SUP: u32 = 1 << 16;
    IBV_PORT_SNMP_TUNNEL_SUP: u32 = 1 << 17;
    IBV_PORT_REINIT_SUP: u32 = 1 << 18;
    IBV_PORT_DEVICE_MGMT_SUP: u32 = 1 << 19;
    IBV_PORT_VENDOR_CLASS_SUP: u32 = 1 << 20;
    IBV_PORT_DR_NOTICE_SUP: u32 = 1 << 21;
    IBV_PORT_CAP_MASK_NOTICE_SUP: u32 = 1 << 22;
    IBV_PORT_BOOT_MGMT_SUP: u32 = 1 << 23;
    IBV_PORT_LINK_LATENCY_SUP: u32 = 1 << 24;
    IBV_PORT_CLIENT_REG_SUP: u32 = 1 << 25;
    IBV_PORT_IP_BASED_GIDS: u32 = 1 << 26;

    // `enum ibv_event_type`
    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_QP_FATAL: u32 = 1;
    IBV_EVENT_QP_REQ_ERR: u32 = 2;
    IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    IBV_EVENT_COMM_EST: u32 = 4;
    IBV_EVENT_SQ_DRAINED: u32 = 5;
    IBV_EVENT_PATH_MIG: u32 = 6;
    IBV_EVENT_PATH_MIG_ERR: u32 = 7;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_LID_CHANGE: u32 = 11;
    IBV_EVENT_PKEY_CHANGE: u32 = 12;
    IBV_EVENT_SM_CHANGE: u32 = 13;
    IBV_EVENT_SRQ_ERR: u32 = 14;
    IBV_EVENT_SRQ_LIMIT_REACHED: u32 = 15;
    IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;
    IBV_EVENT_CLIENT_REREGISTER: u32 = 17;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    IBV_EVENT_WQ_FATAL: u32 = 19;

    // `enum ibv_wc_status`
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_LOC_LEN_ERR: u32 = 1;
    IBV_WC_LOC_QP_OP_ERR: u32 = 2;
    IBV_WC_LOC_EEC_OP_ERR: u32 = 3;
    IBV_WC_LOC_PROT_ERR: u32 = 4;
    IBV_WC_WR_FLUSH_ERR: u32 = 5;
    IBV_WC_MW_BIND_ERR: u32 = 6;
    IBV_WC_BAD_RESP_ERR: u32 = 7;
    IBV_WC_LOC_ACCESS_ERR: u32 = 8;
    IBV_WC_REM_INV_REQ_ERR: u32 = 9;
    IBV_WC_REM_ACCESS_ERR: u32 = 10;
    IBV_WC_REM_OP_ERR: u32 = 11;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
    IBV_WC_RNR_RETRY_EXC_ERR: u32 = 13;
    IBV_WC_LOC_RDD_VIOL_ERR: u32 = 14;
    IBV_WC_REM_INV_RD_REQ_ERR: u32 = 15;
    IBV_WC_REM_ABORT_ERR: u32 = 16;
    IBV_WC_INV_EECN_ERR: u32 = 17;
    IBV_WC_INV_EEC_STATE_ERR: u32 = 18;
    IBV_WC_FATAL_ERR: u32 = 19;
    IBV_WC_RESP_TIMEOUT_ERR: u32 = 20;
    IBV_WC_GENERAL_ERR: u32 = 21;
    IBV_WC_TM_ERR: u32 = 22;
    IBV_WC_TM_RNDV_INCOMPLETE: u32 = 23;

    // `enum ibv_wc_opcode`
    IBV_WC_SEND: u32 = 0;
    IBV_WC_RDMA_WRITE: u32 = 1;
    IBV_WC_RDMA_READ: u32 = 2;
    IBV_WC_COMP_SWAP: u32 = 3;
    IBV_WC_FETCH_ADD: u32 = 4;
    IBV_WC_BIND_MW: u32 = 5;
    IBV_WC_LOCAL_INV: u32 = 6;
    IBV_WC_TSO: u32 = 7;
    IBV_WC_ATOMIC_WRITE: u32 = 9;
    IBV_WC_RECV: u32 = 128;
    IBV_WC_RECV_RDMA_WITH_IMM: u32 = 129;
    IBV_WC_TM_ADD: u32 = 130;
    IBV_WC_TM_DEL: u32 = 131;
    IBV_WC_TM_SYNC: u32 = 132;
    IBV_WC_TM_RECV: u32 = 133;
    IBV_WC_TM_NO_TAG: u32 = 134;
    IBV_WC_DRIVER1: u32 = 135;
    IBV_WC_DRIVER2: u32 = 136;
    IBV_WC_DRIVER3: u32 = 137;

    // `enum ibv_wc_flags`
    IBV_WC_GRH: u32 = 1 << 0;
    IBV_WC_WITH_IMM: u32 = 1 << 1;
    IBV_WC_IP_CSUM_OK: u32 = 1 << 2;
    IBV_WC_WITH_INV: u32 = 1 << 3;
    IBV_WC_TM_SYNC_REQ: u32 = 1 << 4;
    IBV_WC_TM_MATCH: u32 = 1 << 5;
    IBV_WC_TM_DATA_VALID: u32 = 1 << 6;

    // `enum ibv_create_cq_wc_flags`
    IBV_WC_EX_WITH_BYTE_LEN: u32 = 1 << 0;
    IBV_WC_EX_WITH_IMM: u32 = 1 << 1;
    IBV_WC_EX_WITH_QP_NUM: u32 = 1 << 2;
    IBV_WC_EX_WITH_SRC_QP: u32 = 1 << 3;
    IBV_WC_EX_WITH_SLID: u32 = 1 << 4;
    IBV_WC_EX_WITH_SL: u32 = 1 << 5;
    IBV_WC_EX_WITH_DLID_PATH_BITS: u32 = 1 << 6;
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: u32 = 1 << 7;
    IBV_WC_EX_WITH_CVLAN: u32 = 1 << 8;
    IBV_WC_EX_WITH_FLOW_TAG: u32 = 1 << 9;
    IBV_WC_EX_WITH_TM_INFO: u32 = 1 << 10;
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK: u32 = 1 << 11;

    // `enum ibv_cq_init_attr_mask`
    IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1 << 0;
    IBV_CQ_INIT_ATTR_MASK_PD: u32 = 1 << 1;

    // `enum ibv_create_cq_attr_flags`
    IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1 << 0;
    IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN: u32 = 1 << 1;

    // `enum ibv_access_flags`
    IBV_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
    IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    IBV_ACCESS_MW_BIND: u32 = 1 << 4;
    IBV_ACCESS_ZERO_BASED: u32 = 1 << 5;
    IBV_ACCESS_ON_DEMAND: u32 = 1 << 6;
    IBV_ACCESS_HUGETLB: u32 = 1 << 7;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

    // `enum ibv_rereg_mr_flags`
    IBV_REREG_MR_CHANGE_TRANSLATION: u32 = 1 << 0;
    IBV_REREG_MR_CHANGE_PD: u32 = 1 << 1;
    IBV_REREG_MR_CHANGE_ACCESS: u32 = 1 << 2;
    IBV_REREG_MR_FLAGS_SUPPORTED: u32 = 7;

    // `enum ibv_srq_attr_mask`
    IBV_SRQ_MAX_WR: u32 = 1 << 0;
    IBV_SRQ_LIMIT: u32 = 1 << 1;

    // `enum ibv_srq_type`
    IBV_SRQT_BASIC: u32 = 0;
    IBV_SRQT_XRC: u32 = 1;
    IBV_SRQT_TM: u32 = 2;

    // `enum ibv_srq_init_attr_mask`
    IBV_SRQ_INIT_ATTR_TYPE: u32 = 1 << 0;
    IBV_SRQ_INIT_ATTR_PD: u32 = 1 << 1;
    IBV_SRQ_INIT_ATTR_XRCD: u32 = 1 << 2;
    IBV_SRQ_INIT_ATTR_CQ: u32 = 1 << 3;
    IBV_SRQ_INIT_ATTR_TM: u32 = 1 << 4;
    IBV_SRQ_INIT_ATTR_RESERVED: u32 = 1 << 5;

    // `enum ibv_qp_type`
    IBV_QPT_RC: u32 = 2;
    IBV_QPT_UC: u32 = 3;
    IBV_QPT_UD: u32 = 4;
    IBV_QPT_RAW_PACKET: u32 = 8;
    IBV_QPT_XRC_SEND: u32 = 9;
    IBV_QPT_XRC_RECV: u32 = 10;
    IBV_QPT_DRIVER: u32 = 255;

    // `enum ibv_qp_init_attr_mask`
    IBV_QP_INIT_ATTR_PD: u32 = 1 << 0;
    IBV_QP_INIT_ATTR_XRCD: u32 = 1 << 1;
    IBV_QP_INIT_ATTR_CREATE_FLAGS: u32 = 1 << 2;
    IBV_QP_INIT_ATTR_MAX_TSO_HEADER: u32 = 1 << 3;
    IBV_QP_INIT_ATTR_IND_TABLE: u32 = 1 << 4;
    IBV_QP_INIT_ATTR_RX_HASH: u32 = 1 << 5;
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;

    // `enum ibv_qp_create_send_ops_flags`
    IBV_QP_EX_WITH_RDMA_WRITE: u32 = 1 << 0;
    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u32 = 1 << 1;
    IBV_QP_EX_WITH_SEND: u32 = 1 << 2;
    IBV_QP_EX_WITH_SEND_WITH_IMM: u32 = 1 << 3;
    IBV_QP_EX_WITH_RDMA_READ: u32 = 1 << 4;
    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP: u32 = 1 << 5;
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD: u32 = 1 << 6;
    IBV_QP_EX_WITH_LOCAL_INV: u32 = 1 << 7;
    IBV_QP_EX_WITH_BIND_MW: u32 = 1 << 8;
    IBV_QP_EX_WITH_SEND_WITH_INV: u32 = 1 << 9;
    IBV_QP_EX_WITH_TSO: u32 = 1 << 10;
    IBV_QP_EX_WITH_ATOMIC_WRITE: u32 = 1 << 12;

    // `enum ibv_qp_attr_mask`
    IBV_QP_STATE: u32 = 1 << 0;
    IBV_QP_CUR_STATE: u32 = 1 << 1;
    IBV_QP_EN_SQD_ASYNC_NOTIFY: u32 = 1 << 2;
    IBV_QP_ACCESS_FLAGS: u32 = 1 << 3;
    IBV_QP_PKEY_INDEX: u32 = 1 << 4;
    IBV_QP_PORT: u32 = 1 << 5;
    IBV_QP_QKEY: u32 = 1 << 6;
    IBV_QP_AV: u32 = 1 << 7;
    IBV_QP_PATH_MTU: u32 = 1 << 8;
    IBV_QP_TIMEOUT: u32 = 1 << 9;
    IBV_QP_RETRY_CNT: u32 = 1 << 10;
    IBV_QP_RNR_RETRY: u32 = 1 << 11;
    IBV_QP_RQ_PSN: u32 = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    IBV_QP_ALT_PATH: u32 = 1 << 14;
    IBV_QP_MIN_RNR_TIMER: u32 = 1 << 15;
    IBV_QP_SQ_PSN: u32 = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    IBV_QP_PATH_MIG_STATE: u32 = 1 << 18;
    IBV_QP_CAP: u32 = 1 << 19;
    IBV_QP_DEST_QPN: u32 = 1 << 20;
    IBV_QP_RATE_LIMIT: u32 = 1 << 25;

    // `enum ibv_qp_state`
    IBV_QPS_RESET: u32 = 0;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_SQD: u32 = 4;
    IBV_QPS_SQE: u32 = 5;
    IBV_QPS_ERR: u32 = 6;
    IBV_QPS_UNKNOWN: u32 = 7;

    // `enum ibv_mig_state`
    IBV_MIG_MIGRATED: u32 = 0;
    IBV_MIG_REARM: u32 = 1;
    IBV_MIG_ARMED: u32 = 2;

    // `enum ibv_wr_opcode`
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
    IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
    IBV_WR_LOCAL_INV: u32 = 7;
    IBV_WR_BIND_MW: u32 = 8;
    IBV_WR_SEND_WITH_INV: u32 = 9;
    IBV_WR_TSO: u32 = 10;
    IBV_WR_DRIVER1: u32 = 11;
    IBV_WR_ATOMIC_WRITE: u32 = 15;

    // `enum ibv_send_flags`
    IBV_SEND_FENCE: u32 = 1 << 0;
    IBV_SEND_SIGNALED: u32 = 1 << 1;
    IBV_SEND_SOLICITED: u32 = 1 << 2;
    IBV_SEND_INLINE: u32 = 1 << 3;
    IBV_SEND_IP_CSUM: u32 = 1 << 4;

    // `ibv_port_attr::link_layer`
    IBV_LINK_LAYER_UNSPECIFIED: u8 = 0;
    IBV_LINK_LAYER_INFINIBAND: u8 = 1;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;

    // `ibv_port_attr::flags`
    IBV_QPF_GRH_REQUIRED: u8 = 1;

    // The access flags that a provider may ignore
    IBV_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff0_0000;

    // The lengths of the names in `ibv_device`
    IBV_SYSFS_NAME_MAX: usize = 64;
    IBV_SYSFS_PATH_MAX: usize = 256;
}
