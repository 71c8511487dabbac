//! The calls that turn numbers into words and rates.

use std::ffi::{CStr, c_char, c_int};

const NODE_TYPES: &[&CStr] = &[
    c"unknown",
    c"InfiniBand channel adapter",
    c"InfiniBand switch",
    c"InfiniBand router",
    c"iWARP NIC",
    c"usNIC",
    c"usNIC UDP",
    c"unspecified",
];

const PORT_STATES: &[&CStr] =
    &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"];

const EVENTS: &[&CStr] = &[
    c"CQ error",
    c"local work queue catastrophic error",
    c"invalid request local work queue error",
    c"local access violation work queue error",
    c"communication established",
    c"send queue drained",
    c"path migrated",
    c"path migration request error",
    c"local catastrophic error",
    c"port active",
    c"port error",
    c"LID change",
    c"P_Key change",
    c"SM change",
    c"SRQ catastrophic error",
    c"SRQ limit reached",
    c"last WQE reached",
    c"client reregistration",
    c"GID table change",
    c"WQ fatal",
];

const STATUSES: &[&CStr] = &[
    c"success",
    c"local length error",
    c"local QP operation error",
    c"local EE context operation error",
    c"local protection error",
    c"Work Request Flushed Error",
    c"memory management operation error",
    c"bad response error",
    c"local access error",
    c"remote invalid request error",
    c"remote access error",
    c"remote operation error",
    c"transport retry counter exceeded",
    c"RNR retry counter exceeded",
    c"local RDD violation error",
    c"remote invalid RD request",
    c"aborted error",
    c"invalid EE context number",
    c"invalid EE context state",
    c"fatal error",
    c"response timeout error",
    c"general error",
    c"TM error",
    c"TM software rendezvous",
];

const CM_EVENTS: &[&CStr] = &[
    c"RDMA_CM_EVENT_ADDR_RESOLVED",
    c"RDMA_CM_EVENT_ADDR_ERROR",
    c"RDMA_CM_EVENT_ROUTE_RESOLVED",
    c"RDMA_CM_EVENT_ROUTE_ERROR",
    c"RDMA_CM_EVENT_CONNECT_REQUEST",
    c"RDMA_CM_EVENT_CONNECT_RESPONSE",
    c"RDMA_CM_EVENT_CONNECT_ERROR",
    c"RDMA_CM_EVENT_UNREACHABLE",
    c"RDMA_CM_EVENT_REJECTED",
    c"RDMA_CM_EVENT_ESTABLISHED",
    c"RDMA_CM_EVENT_DISCONNECTED",
    c"RDMA_CM_EVENT_DEVICE_REMOVAL",
    c"RDMA_CM_EVENT_MULTICAST_JOIN",
    c"RDMA_CM_EVENT_MULTICAST_ERROR",
    c"RDMA_CM_EVENT_ADDR_CHANGE",
    c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
];

/// Each rate's code, its Mbit/s, and its multiple of 2.5 Gbit/s or -1.
const RATES: &[[c_int; 3]] = &[
    [2, 2_500, 1],
    [3, 10_000, 4],
    [4, 30_000, 12],
    [5, 5_000, 2],
    [6, 20_000, 8],
    [7, 40_000, 16],
    [8, 60_000, 24],
    [9, 80_000, 32],
    [10, 120_000, 48],
    [11, 14_062, -1],
    [12, 56_250, -1],
    [13, 112_500, -1],
    [14, 168_750, -1],
    [15, 25_781, -1],
    [16, 103_125, -1],
    [17, 206_250, -1],
    [18, 309_375, -1],
    [19, 28_125, 11],
    [20, 53_125, 20],
    [21, 425_000, 160],
    [22, 637_500, 240],
    [23, 850_000, 320],
    [24, 1_275_000, 480],
];
const CODE: usize = 0;
const MBPS: usize = 1;
const MULTIPLE: usize = 2;

fn convert(value: c_int, from: usize, to: usize) -> Option<c_int> {
    RATES.iter().find(|rate| value > 0 && rate[from] == value).map(|rate| rate[to])
}

fn name(names: &[&'static CStr], number: u32) -> *const c_char {
    names.get(number as usize).unwrap_or(&c"unknown").as_ptr()
}

export! {
    "IBVERBS_1.1" fn ibv_node_type_str(kind: u32) -> *const c_char { name(NODE_TYPES, kind) }
    "IBVERBS_1.1" fn ibv_port_state_str(state: u32) -> *const c_char { name(PORT_STATES, state) }
    "IBVERBS_1.1" fn ibv_event_type_str(event: u32) -> *const c_char { name(EVENTS, event) }
    "IBVERBS_1.1" fn ibv_wc_status_str(status: u32) -> *const c_char { name(STATUSES, status) }

    "RDMACM_1.0" fn rdma_event_str(event: u32) -> *const c_char {
        CM_EVENTS.get(event as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr()
    }

    "IBVERBS_1.0" fn ibv_rate_to_mult(rate: c_int) -> c_int {
        convert(rate, CODE, MULTIPLE).unwrap_or(-1)
    }

    "IBVERBS_1.0" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
        convert(multiple, MULTIPLE, CODE).unwrap_or(0)
    }

    "IBVERBS_1.1" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
        convert(rate, CODE, MBPS).unwrap_or(-1)
    }

    "IBVERBS_1.1" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
        convert(mbps, MBPS, CODE).unwrap_or(0)
    }
}
