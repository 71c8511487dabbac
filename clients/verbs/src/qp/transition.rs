//! Which changes of a queue pair verbs allows, and the attributes that each takes.

use verbs_sys::*;

use crate::address::daemon_at;
use crate::export::{INVALID, Result, UNSUPPORTED, require};
use crate::query::{MAX_READS, PORT};

/// The attributes that a change must have, and those that it may.
fn masks(datagram: bool, from: u32, to: u32) -> Result<(u32, u32)> {
    let guard = if datagram { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS };
    let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard;
    let paths = IBV_QP_MIN_RNR_TIMER | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
    let running = IBV_QP_CUR_STATE | guard | if datagram { 0 } else { paths };
    Ok(match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (initial, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, initial),
        (IBV_QPS_INIT, IBV_QPS_RTR) if datagram => (0, IBV_QP_PKEY_INDEX | guard),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER,
            IBV_QP_ALT_PATH | IBV_QP_PKEY_INDEX | guard,
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) if datagram => (IBV_QP_SQ_PSN, running),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (
            IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_SQ_PSN
                | IBV_QP_MAX_QP_RD_ATOMIC,
            running,
        ),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => return Err(UNSUPPORTED),
        _ => return Err(INVALID),
    })
}

/// The attributes after `ibv_modify_qp`, if it is allowed.
pub fn apply(
    datagram: bool,
    old: &ibv_qp_attr,
    given: &ibv_qp_attr,
    mask: u32,
) -> Result<ibv_qp_attr> {
    let has = |attribute| mask & attribute != 0;
    let qp_state = if has(IBV_QP_STATE) { given.qp_state } else { old.qp_state };
    let (required, optional) = masks(datagram, old.qp_state, qp_state)?;
    require(mask & required == required && mask & !(required | optional | IBV_QP_STATE) == 0)?;
    require(!has(IBV_QP_CUR_STATE) || given.cur_qp_state == old.qp_state)?;
    if has(IBV_QP_ALT_PATH) {
        return Err(UNSUPPORTED);
    }

    let mut new = ibv_qp_attr { qp_state, ..*old };
    macro_rules! take {
        ($($attribute:ident: $field:ident $(in $range:expr)?,)*) => {$(
            if has($attribute) {
                $(require($range.contains(&given.$field))?;)?
                new.$field = given.$field;
            }
        )*};
    }
    take! {
        IBV_QP_ACCESS_FLAGS: qp_access_flags,
        IBV_QP_PKEY_INDEX: pkey_index in [0],
        IBV_QP_PORT: port_num in [PORT],
        IBV_QP_QKEY: qkey,
        IBV_QP_AV: ah_attr,
        IBV_QP_PATH_MTU: path_mtu in (IBV_MTU_256..=IBV_MTU_4096),
        IBV_QP_TIMEOUT: timeout in (0..32),
        IBV_QP_RETRY_CNT: retry_cnt,
        IBV_QP_RNR_RETRY: rnr_retry,
        IBV_QP_RQ_PSN: rq_psn,
        IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic in (0..=MAX_READS),
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in (0..=MAX_READS),
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
        IBV_QP_DEST_QPN: dest_qp_num in (0..1 << 24),
    }
    if has(IBV_QP_AV) {
        daemon_at(&new.ah_attr)?;
    }
    new.rq_psn &= 0xff_ffff;
    new.sq_psn &= 0xff_ffff;
    Ok(new)
}
