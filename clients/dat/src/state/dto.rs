//! Turning completions into DTO events.

use mix_client::raw::Completion;
use mix_client::{Opcode, Status};

use super::events::event;
use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{
    DtoData, EXTENSION_IMMEDIATE, EXTENSION_STATUS, EXTENSION_TYPE, Event, EventData,
};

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
