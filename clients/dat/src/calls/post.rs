//! Posting requests and receives.

use mix_client::raw::{Data, Op, Post};
use mix_client::{Access, Remote};

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{LmrTriplet, RmrTriplet};
use crate::argument::In;
use crate::error::{Code, Result};
use crate::ia::Ia;

/// Posts `op`. The `local` side of an atomic is the place for its result.
pub fn request(handle: Handle, op: Op, local: &[LmrTriplet], cookie: u64, flags: u32) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let ep = state.endpoints.eps.get(handle)?;
    if !ep.is_live() && ep.param.ep_state != EP_STATE_DISCONNECTED {
        return Err(ep.wrong_state());
    }
    let (qp, evd) = (ep.qp()?, ep.param.request_evd_handle.given());
    state.events.has_room(evd.ok_or(Code::state(INVALID_STATE_EP_EVD_REQUEST))?)?;
    let outbound = !matches!(op, Op::Read(_) | Op::Atomic(..));
    let needed = if outbound { Access::empty() } else { Access::LOCAL_WRITE };
    let mut segments = state.memory.segments(ep.param.pz_handle, local, needed)?;
    match (op, &mut segments[..]) {
        (Op::Atomic(..), [result]) if result.len >= 8 => result.len = 8,
        (Op::Atomic(..), _) => return Err(Code::new(LENGTH_ERROR, 0)),
        _ => {}
    }
    let post = Post {
        qp,
        id: cookie,
        op,
        data: Data::Segments(&segments),
        signaled: flags & COMPLETION_SUPPRESS_FLAG == 0,
        fence: flags & COMPLETION_BARRIER_FENCE_FLAG != 0,
        solicited: flags & COMPLETION_SOLICITED_WAIT_FLAG != 0,
    };
    state.with_room(|client| client.post(&post))?;
    state.endpoints.eps.get_mut(handle)?.requests += usize::from(post.signaled);
    Ok(())
}

pub fn remote(triplet: In<RmrTriplet>) -> Result<Remote> {
    triplet.get(5).map(|triplet| Remote { addr: triplet.virtual_address, key: triplet.rmr_context })
}

pub fn send(ep: Handle, count: i32, local: In<LmrTriplet>, cookie: u64, flags: u32) -> Result {
    request(ep, Op::Send, local.slice(count, 3)?, cookie, flags)
}

pub fn send_with_invalidate(
    ep: Handle,
    count: i32,
    local: In<LmrTriplet>,
    cookie: u64,
    flags: u32,
    invalidate: u32,
) -> Result {
    if invalidate != 0 {
        return Err(Code::new(NOT_IMPLEMENTED, 0));
    }
    send(ep, count, local, cookie, flags)
}

pub fn write(
    ep: Handle,
    count: i32,
    local: In<LmrTriplet>,
    cookie: u64,
    to: In<RmrTriplet>,
    flags: u32,
) -> Result {
    request(ep, Op::Write(remote(to)?), local.slice(count, 3)?, cookie, flags)
}

pub fn read(
    ep: Handle,
    count: i32,
    local: In<LmrTriplet>,
    cookie: u64,
    from: In<RmrTriplet>,
    flags: u32,
) -> Result {
    request(ep, Op::Read(remote(from)?), local.slice(count, 3)?, cookie, flags)
}

pub fn receive(handle: Handle, count: i32, local: In<LmrTriplet>, cookie: u64) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let ep = state.endpoints.eps.get(handle)?;
    let evd = ep.param.recv_evd_handle.given().filter(|_| ep.param.srq_handle == Handle::NULL);
    state.events.has_room(evd.ok_or(Code::state(INVALID_STATE_EP_EVD_RECV))?)?;
    let segments =
        state.memory.segments(ep.param.pz_handle, local.slice(count, 3)?, Access::LOCAL_WRITE)?;
    state.post_receive(handle, cookie, segments)
}

pub fn receive_shared(handle: Handle, count: i32, local: In<LmrTriplet>, cookie: u64) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let pz = state.endpoints.srqs.get(handle)?.pz;
    let segments = state.memory.segments(pz, local.slice(count, 3)?, Access::LOCAL_WRITE)?;
    state.post_receive(handle, cookie, segments)
}
