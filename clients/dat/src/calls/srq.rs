//! Shared receive queues.

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{SrqAttr, SrqParam};
use crate::argument::{In, Out};
use crate::attributes::SEGMENTS;
use crate::error::{Code, Result};
use crate::ia::Ia;
use crate::state::endpoints::Srq;

/// The daemon's queue cannot grow while it is in use, so it starts at least this deep.
const LEAST_ROOM: u32 = 1024;

fn room_for(ia: &Ia, depth: i32) -> Option<u32> {
    let most = ia.client.info().max_receive_depth;
    let depth = u32::try_from(depth).ok().filter(|depth| (1..=most).contains(depth))?;
    Some(depth.max(LEAST_ROOM).min(most))
}

pub fn create(ia: Handle, pz: Handle, attr: In<SrqAttr>, out: Out<Handle>) -> Result {
    out.require(4)?;
    let (ia, attr) = (Ia::named_by(ia)?, attr.get(3)?);
    if attr.low_watermark != 0 {
        return Err(Code::new(NOT_IMPLEMENTED, 0));
    }
    let room = room_for(&ia, attr.max_recv_dtos).ok_or(Code::argument(3))?;
    let mut state = ia.lock();
    let id = ia.client.create_srq(state.memory.pzs.get(pz)?.domain, room, ia.queue)?;
    out.put(
        4,
        state.endpoints.srqs.insert(Srq {
            id,
            pz,
            room,
            depth: attr.max_recv_dtos,
            receives: 0,
        })?,
    )
}

pub fn query(handle: Handle, _mask: u32, out: Out<SrqParam>) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    state.dispatch();
    let srq = state.endpoints.srqs.get(handle)?;
    let param = SrqParam {
        ia_handle: ia.consumer_handle(),
        srq_state: SRQ_STATE_OPERATIONAL,
        pz_handle: srq.pz,
        max_recv_dtos: srq.depth,
        max_recv_iov: SEGMENTS,
        low_watermark: 0,
        available_dto_count: srq.receives as i32,
        outstanding_dto_count: srq.receives as i32,
    };
    out.put(3, param)
}

pub fn resize(handle: Handle, depth: i32) -> Result {
    let ia = Ia::of(handle)?;
    let room = room_for(&ia, depth).ok_or(Code::argument(2))?;
    let mut state = ia.lock();
    state.dispatch();
    let idle = state.endpoints.is_idle(handle);
    let srq = state.endpoints.srqs.get_mut(handle)?;
    if srq.receives > depth as usize || (room > srq.room && !idle) {
        return Err(Code::state(INVALID_STATE_SRQ_IN_USE));
    }
    srq.depth = depth;
    if room <= srq.room {
        return Ok(());
    }
    srq.room = room;
    state.rebuild(handle, None)
}

pub fn free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    state.endpoints.srqs.get(handle)?;
    if state.endpoints.eps.any(|ep| ep.param.srq_handle == handle) {
        return Err(Code::state(INVALID_STATE_SRQ_IN_USE));
    }
    state.free_srq(handle)
}
