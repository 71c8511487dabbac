//! Posting requests, and turning completions into DTO events.

use mix_client::raw::{Completion, Data, Op, Post};
use mix_client::{Access, ErrorKind, Opcode, Remote, Status, adopt};

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{
    DtoData, EXTENSION_IMMEDIATE, EXTENSION_STATUS, EXTENSION_TYPE, Event, EventData, LmrTriplet,
    RmrTriplet,
};
use crate::argument::In;
use crate::error::{Code, Result};
use crate::evd::event;
use crate::ia::{Ia, State};

/// The library returns an atomic's old value in its completion; DAT wants it in memory.
pub struct PendingAtomic {
    result: LmrTriplet,
    suppressed: bool,
}

fn dto_status(status: Status) -> u32 {
    match status {
        Status::SUCCESS => DTO_SUCCESS,
        Status::FLUSHED => DTO_ERR_FLUSHED,
        Status::LOCAL_LENGTH => DTO_ERR_LOCAL_LENGTH,
        Status::LOCAL_OPERATION => DTO_ERR_LOCAL_EP,
        Status::LOCAL_PROTECTION => DTO_ERR_LOCAL_PROTECTION,
        Status::BAD_RESPONSE => DTO_ERR_BAD_RESPONSE,
        Status::REMOTE_ACCESS => DTO_ERR_REMOTE_ACCESS,
        Status::REMOTE_INVALID_REQUEST | Status::REMOTE_OPERATION => DTO_ERR_REMOTE_RESPONDER,
        Status::RNR_RETRIES_EXCEEDED => DTO_ERR_RECEIVER_NOT_READY,
        _ => DTO_ERR_TRANSPORT,
    }
}

/// The event for `completion`, whose `id` is the consumer's cookie.
pub fn dto_event(ep_handle: Handle, completion: &Completion) -> Event {
    let (operation, extension) = match completion.opcode {
        Opcode::Send => (DTO_SEND, None),
        Opcode::Write => (DTO_RDMA_WRITE, None),
        Opcode::Read => (DTO_RDMA_READ, None),
        Opcode::Receive => (DTO_RECEIVE, None),
        Opcode::WriteImm => (IB_DTO_RDMA_WRITE_IMMED, Some(IB_RDMA_WRITE_IMMED)),
        Opcode::ReceiveImm => (IB_DTO_RECV_IMMED, Some(IB_RDMA_WRITE_IMMED_DATA)),
        Opcode::FetchAdd => (IB_DTO_FETCH_ADD, Some(IB_FETCH_AND_ADD)),
        Opcode::CompareSwap => (IB_DTO_CMP_SWAP, Some(IB_CMP_AND_SWAP)),
    };
    let dto = DtoData {
        ep_handle,
        user_cookie: completion.id,
        status: dto_status(completion.status),
        transfered_length: completion.len,
        operation,
        rmr_context: 0,
    };
    let mut event = event(DTO_COMPLETION_EVENT, EventData { dto });
    if let Some(kind) = extension {
        event.event_number = IB_DTO_EVENT;
        event.event_extension_data[EXTENSION_TYPE] = kind;
        event.event_extension_data[EXTENSION_STATUS] = dto.status;
        let immediate = (completion.value as u32).to_le_bytes();
        event.event_extension_data[EXTENSION_IMMEDIATE] = u32::from_ne_bytes(immediate);
    }
    event
}

impl Ia {
    pub fn completed(&self, state: &mut State, completion: &Completion) -> Result {
        let handle = state.by_qp.get(&completion.qp).copied().unwrap_or_default();
        if matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveImm) {
            return self.received(state, handle, completion);
        }
        let ep = state.eps.get_mut(handle)?;
        ep.requests = ep.requests.saturating_sub(1);
        let (evd, pz) = (ep.param.request_evd_handle, ep.param.pz_handle);
        let is_atomic = matches!(completion.opcode, Opcode::FetchAdd | Opcode::CompareSwap);
        let atomic = if is_atomic { ep.atomics.pop_front() } else { None };
        let mut completion = *completion;
        if let Some(PendingAtomic { result, suppressed }) =
            atomic.filter(|_| completion.status.is_ok())
        {
            if state.segment(pz, &result, Access::LOCAL_WRITE).is_err() {
                completion.status = Status::LOCAL_PROTECTION;
            } else {
                // SAFETY: the 8 bytes are in a writable region that is still registered.
                unsafe { (result.virtual_address as *mut u64).write_unaligned(completion.value) };
                completion.len = result.segment_length;
                if suppressed {
                    return Ok(());
                }
            }
        }
        self.deliver(state, evd, dto_event(handle, &completion));
        Ok(())
    }

    /// The library frees a queue's slots as completions are taken, which may be overdue.
    pub fn with_room(
        &self,
        state: &mut State,
        post: impl Fn() -> mix_client::Result<()>,
    ) -> Result {
        match post() {
            Err(error) if error.kind() == ErrorKind::QueueFull => {
                self.dispatch(state);
                Ok(post()?)
            }
            posted => Ok(posted?),
        }
    }
}

/// Posts `op`. The `local` side of an atomic is the place for its result.
pub fn request(handle: Handle, op: Op, local: &[LmrTriplet], cookie: u64, flags: u32) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let ep = state.eps.get(handle)?;
    if !ep.is_live() && ep.param.ep_state != EP_STATE_DISCONNECTED {
        return Err(ep.wrong_state());
    }
    let (qp, evd) = (ep.qp()?, ep.param.request_evd_handle.given());
    state.has_room(evd.ok_or(Code::state(INVALID_STATE_EP_EVD_REQUEST))?)?;
    let outbound = !matches!(op, Op::Read(_) | Op::Atomic(..));
    let needed = if outbound { Access::empty() } else { Access::LOCAL_WRITE };
    let segments = state.segments(ep.param.pz_handle, local, needed)?;
    let suppressed = flags & COMPLETION_SUPPRESS_FLAG != 0;
    let mut atomic = None;
    let data = match (op, local) {
        (Op::Atomic(..), [result]) if result.segment_length >= 8 => {
            let result = LmrTriplet { segment_length: 8, ..*result };
            atomic = Some(PendingAtomic { result, suppressed });
            Data::Segments(&[])
        }
        (Op::Atomic(..), _) => return Err(Code::new(LENGTH_ERROR, 0)),
        _ => Data::Segments(&segments),
    };
    let post = Post {
        qp,
        id: cookie,
        op,
        data,
        signaled: !suppressed || atomic.is_some(),
        fence: flags & COMPLETION_BARRIER_FENCE_FLAG != 0,
        solicited: flags & COMPLETION_SOLICITED_WAIT_FLAG != 0,
    };
    adopt::wait_for_fork();
    ia.with_room(&mut state, || ia.client.post(&post))?;
    let ep = state.eps.get_mut(handle)?;
    ep.requests += usize::from(post.signaled);
    ep.atomics.extend(atomic);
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
