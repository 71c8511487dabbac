//! The calls that connect, accept, reject and disconnect.

use std::ffi::{c_int, c_void};

use verbs_sys::rdma_conn_param;

use super::event::complete;
use super::handshake::{accept, connect, disconnect, establish, fail};
use super::header::Room;
use super::id::{Id, Phase};
use crate::export::{INVALID, Result, array, minus_one, require};

/// # Safety
/// `data` is null, or has `len` bytes.
unsafe fn private<'a>(data: *const c_void, len: u8, room: usize) -> Result<&'a [u8]> {
    let len = if data.is_null() { 0 } else { len.into() };
    // SAFETY: as the caller promises.
    require(len <= room).map(|()| unsafe { array(data.cast(), len) })
}

export! {
    "RDMACM_1.0" fn rdma_connect(id: *mut Id, given: Option<&rdma_conn_param>) -> c_int {
        minus_one(|| {
            let terms = given.copied().unwrap_or_default();
            let room = Room::of((*id).c.ps).request;
            connect(&mut Id::lock(id), given, private(terms.private_data, terms.private_data_len, room)?)?;
            complete(id)
        })
    }

    "RDMACM_1.2" fn rdma_establish(id: *mut Id) -> c_int {
        minus_one(|| establish(&mut Id::lock(id)))
    }

    "RDMACM_1.0" fn rdma_accept(id: *mut Id, given: Option<&rdma_conn_param>) -> c_int {
        minus_one(|| {
            let terms = given.copied().unwrap_or_default();
            let room = Room::of((*id).c.ps).reply;
            accept(&mut Id::lock(id), given, private(terms.private_data, terms.private_data_len, room)?)?;
            if (*id).is_datagram() { Ok(()) } else { complete(id) }
        })
    }

    "RDMACM_1.0" fn rdma_reject(id: *mut Id, data: *const c_void, len: u8) -> c_int {
        minus_one(|| {
            let mut id = Id::lock(id);
            let private = private(data, len, Room::of(id.c.ps).reject)?;
            match id.state.phase {
                Phase::Requested(request) => {
                    id.state.phase = Phase::Failed;
                    // A request that its sender has withdrawn is as good as rejected.
                    let _ = id.manager.client().reject(request, true, private);
                }
                Phase::Responded => fail(&mut id),
                _ => return Err(INVALID),
            }
            Ok(())
        })
    }

    "RDMACM_1.3" fn rdma_reject_ece(id: *mut Id, data: *const c_void, len: u8) -> c_int {
        rdma_reject(id, data, len)
    }

    "RDMACM_1.0" fn rdma_disconnect(id: *mut Id) -> c_int {
        minus_one(|| {
            let awaited = disconnect(&mut Id::lock(id))?;
            if awaited { complete(id) } else { Ok(()) }
        })
    }
}
