//! The enumerations and flags of librdmacm.

use std::ffi::c_int;

constants! {
    // `enum rdma_cm_event_type`
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ADDR_ERROR: u32 = 1;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_ROUTE_ERROR: u32 = 3;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
    RDMA_CM_EVENT_CONNECT_ERROR: u32 = 6;
    RDMA_CM_EVENT_UNREACHABLE: u32 = 7;
    RDMA_CM_EVENT_REJECTED: u32 = 8;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
    RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
    RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11;

    // `enum rdma_port_space`
    RDMA_PS_IPOIB: u32 = 0x0002;
    RDMA_PS_TCP: u32 = 0x0106;
    RDMA_PS_UDP: u32 = 0x0111;
    RDMA_PS_IB: u32 = 0x013f;

    RDMA_UDP_QKEY: u32 = 0x0123_4567;
    RDMA_MAX_RESP_RES: u8 = 0xff;

    // `rdma_addrinfo::ai_flags`
    RAI_PASSIVE: c_int = 1;
    RAI_NUMERICHOST: c_int = 2;
    RAI_FAMILY: c_int = 8;

    // The levels and names of `rdma_set_option`
    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_TOS: c_int = 0;
    RDMA_OPTION_ID_REUSEADDR: c_int = 1;
    RDMA_OPTION_ID_AFONLY: c_int = 2;
    RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;
}
