//! Queues, and the completions and events that come out of them.

use std::ffi::{c_int, c_void};

use mix_client::raw::{Arm, CompletionFlags, Entry, Event, Item, Notifier};
use mix_client::{Error, Opcode, QpAddr, Status};

use crate::address::mpxy_address;
use crate::client::{mpxy_client, required, with};
use crate::edge::{self, Growable, Place, timeout};
use crate::error::{MPXY_ECONNECT, MPXY_EDISCONNECTED, code, counting, invalid};

/// A request has ended. Any failure ends the connection and flushes what follows.
pub const MPXY_EVENT_COMPLETION: u32 = 1;
/// A peer wants to connect: answer with `mpxy_accept` or `mpxy_reject`.
pub const MPXY_EVENT_REQUEST: u32 = 2;
/// A queue pair is connected.
pub const MPXY_EVENT_ESTABLISHED: u32 = 3;
/// Its handshake failed, or its connection is over. This follows its flushes.
pub const MPXY_EVENT_ENDED: u32 = 4;
/// The port's link came up or went down.
pub const MPXY_EVENT_PORT: u32 = 5;
/// The daemon is about to drop this client, or has died.
pub const MPXY_EVENT_CLOSING: u32 = 6;
/// From `mpxy_queue_notify`.
pub const MPXY_EVENT_USER: u32 = 7;
/// The peer has accepted a bare id: answer with `mpxy_id_ready`.
pub const MPXY_EVENT_REPLIED: u32 = 8;
/// The daemon waits for its clients to leave, and listeners get no more requests.
pub const MPXY_EVENT_DRAINING: u32 = 9;

/// A receive's `value` is an immediate.
pub const MPXY_WITH_IMMEDIATE: u32 = 1;
/// Its sender set `MPXY_SOLICITED`.
pub const MPXY_WAS_SOLICITED: u32 = 2;

/// Call back once, for the next event.
pub const MPXY_ARM_NEXT: u32 = 0;
/// The same, but not for a successful completion unless it is of a solicited receive.
pub const MPXY_ARM_SOLICITED: u32 = 1;

/// A completion's status, numbered as in verbs. `mpxy_strstatus` explains each.
pub const MPXY_STATUS_SUCCESS: u32 = 0;
pub const MPXY_STATUS_LOCAL_LENGTH: u32 = 1;
pub const MPXY_STATUS_LOCAL_OPERATION: u32 = 2;
pub const MPXY_STATUS_LOCAL_PROTECTION: u32 = 4;
pub const MPXY_STATUS_FLUSHED: u32 = 5;
pub const MPXY_STATUS_BAD_RESPONSE: u32 = 7;
pub const MPXY_STATUS_REMOTE_INVALID_REQUEST: u32 = 9;
pub const MPXY_STATUS_REMOTE_ACCESS: u32 = 10;
pub const MPXY_STATUS_REMOTE_OPERATION: u32 = 11;
pub const MPXY_STATUS_RETRIES_EXCEEDED: u32 = 12;
pub const MPXY_STATUS_RNR_RETRIES_EXCEEDED: u32 = 13;
pub const MPXY_STATUS_GENERAL: u32 = 21;

const _: () = {
    assert!(MPXY_STATUS_SUCCESS == Status::SUCCESS.0 as u32);
    assert!(MPXY_STATUS_LOCAL_LENGTH == Status::LOCAL_LENGTH.0 as u32);
    assert!(MPXY_STATUS_LOCAL_OPERATION == Status::LOCAL_OPERATION.0 as u32);
    assert!(MPXY_STATUS_LOCAL_PROTECTION == Status::LOCAL_PROTECTION.0 as u32);
    assert!(MPXY_STATUS_FLUSHED == Status::FLUSHED.0 as u32);
    assert!(MPXY_STATUS_BAD_RESPONSE == Status::BAD_RESPONSE.0 as u32);
    assert!(MPXY_STATUS_REMOTE_INVALID_REQUEST == Status::REMOTE_INVALID_REQUEST.0 as u32);
    assert!(MPXY_STATUS_REMOTE_ACCESS == Status::REMOTE_ACCESS.0 as u32);
    assert!(MPXY_STATUS_REMOTE_OPERATION == Status::REMOTE_OPERATION.0 as u32);
    assert!(MPXY_STATUS_RETRIES_EXCEEDED == Status::RETRIES_EXCEEDED.0 as u32);
    assert!(MPXY_STATUS_RNR_RETRIES_EXCEEDED == Status::RNR_RETRIES_EXCEEDED.0 as u32);
    assert!(MPXY_STATUS_GENERAL == Status::GENERAL.0 as u32);
};

/// What comes out of a queue. Fields that its type does not use are 0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_event {
    size: u32,
    /// An `MPXY_EVENT` value. Skip those that you do not know.
    kind: u32,
    /// A completion's, as posted; or what `mpxy_queue_notify` was given.
    id: u64,
    /// An atomic's old value, a receive's immediate, a failure's vendor error, or whether the port
    /// is up.
    value: u64,
    /// 0 for a receive flushed from a shared queue.
    qp: u32,
    /// A completion's `MPXY_OP` value.
    op: u32,
    /// A completion's `MPXY_STATUS` value.
    status: u32,
    /// The bytes that it moved.
    len: u32,
    /// For `MPXY_EVENT_REQUEST`.
    listener: u32,
    request: u32,
    /// For `MPXY_EVENT_ENDED` and `MPXY_EVENT_CLOSING`: why, as an `MPXY_E` code.
    error: c_int,
    reserved: u32,
    /// A receive's `MPXY_WITH_IMMEDIATE` and `MPXY_WAS_SOLICITED`.
    flags: u32,
    reserved2: u32,
    /// The sender of a datagram.
    source: mpxy_address,
}
impl Growable for mpxy_event {
    const LEAST: usize = 56;
}

fn op(opcode: Opcode) -> u32 {
    use crate::work::*;
    match opcode {
        Opcode::Send => MPXY_OP_SEND,
        Opcode::Write => MPXY_OP_WRITE,
        Opcode::WriteImm => MPXY_OP_WRITE_IMM,
        Opcode::Read => MPXY_OP_READ,
        Opcode::FetchAdd => MPXY_OP_FETCH_ADD,
        Opcode::CompareSwap => MPXY_OP_COMPARE_SWAP,
        Opcode::Receive => MPXY_OP_RECEIVE,
        Opcode::ReceiveImm => MPXY_OP_RECEIVE_IMM,
    }
}

fn flags(done: &mix_client::raw::Completion) -> u32 {
    let immediate = done.flags.contains(CompletionFlags::IMMEDIATE)
        || (done.opcode == Opcode::ReceiveImm && done.status.is_ok());
    (u32::from(immediate) * MPXY_WITH_IMMEDIATE)
        | (u32::from(done.flags.contains(CompletionFlags::SOLICITED)) * MPXY_WAS_SOLICITED)
}

fn translate(Entry { item, source, .. }: Entry) -> mpxy_event {
    let blank = edge::zeroed();
    let why = |error| code(Error::from(error).kind());
    let ended = |qp, error| mpxy_event { kind: MPXY_EVENT_ENDED, qp, error, ..blank };
    match item {
        Item::Completion(done) => mpxy_event {
            kind: MPXY_EVENT_COMPLETION,
            id: done.id,
            value: done.value,
            qp: done.qp,
            op: op(done.opcode),
            status: done.status.0.into(),
            len: done.len,
            flags: flags(&done),
            source: source.map(QpAddr::from).unwrap_or_default().into(),
            ..blank
        },
        Item::User(id) => mpxy_event { kind: MPXY_EVENT_USER, id, ..blank },
        Item::Event(event) => match *event {
            Event::Request { listener, request, .. } => {
                mpxy_event { kind: MPXY_EVENT_REQUEST, listener, request, ..blank }
            }
            Event::Established { qp, .. } => {
                mpxy_event { kind: MPXY_EVENT_ESTABLISHED, qp, ..blank }
            }
            Event::Failed { qp, .. } => ended(qp, MPXY_ECONNECT),
            Event::Disconnected { qp, error } => ended(qp, error.map_or(MPXY_EDISCONNECTED, why)),
            Event::Port { active } => {
                mpxy_event { kind: MPXY_EVENT_PORT, value: active.into(), ..blank }
            }
            Event::Closing(error) => {
                mpxy_event { kind: MPXY_EVENT_CLOSING, error: why(error), ..blank }
            }
            Event::Draining => mpxy_event { kind: MPXY_EVENT_DRAINING, ..blank },
            Event::Replied { qp, .. } => mpxy_event { kind: MPXY_EVENT_REPLIED, qp, ..blank },
        },
    }
}

/// Creates a queue. Any number of queue pairs and listeners can report to it, and it never
/// overflows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_queue_create(client: Option<&mpxy_client>, queue: *mut u32) -> c_int {
    // SAFETY: the caller's contract.
    with(client, |client| unsafe { edge::give(queue, || client.raw.create_queue()) })
}

/// `MPXY_EBUSY` while something reports to it. Its waiters get `MPXY_EINVAL`.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_queue_destroy(client: Option<&mpxy_client>, queue: u32) -> c_int {
    with(client, |client| client.raw.destroy_queue(queue))
}

/// Says where `MPXY_EVENT_PORT`, `MPXY_EVENT_DRAINING` and `MPXY_EVENT_CLOSING` go. At first, and
/// with 0, nowhere.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_queue_news(client: Option<&mpxy_client>, queue: u32) -> c_int {
    with(client, |client| client.raw.set_news_queue((queue != 0).then_some(queue)))
}

/// Appends an `MPXY_EVENT_USER`, which wakes the queue's waiters.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_queue_notify(client: Option<&mpxy_client>, queue: u32, id: u64) -> c_int {
    with(client, |client| client.raw.notify(queue, id))
}

/// Returns how many events the queue holds.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_queue_len(client: Option<&mpxy_client>, queue: u32) -> c_int {
    counting(|| Ok(required(client)?.raw.queue_len(queue)?.try_into().unwrap_or(c_int::MAX)))
}

/// Returns a descriptor for epoll, readable while the queue holds something or the daemon is gone.
/// Do not read or close it. The first one starts a thread.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_queue_fd(client: Option<&mpxy_client>, queue: u32) -> c_int {
    counting(|| required(client)?.raw.descriptor(queue))
}

/// Has `callback` called once when a new event arrives, with no call by the program. `which` is an
/// `MPXY_ARM` value. It runs on any thread, and must not call the library. A null `callback`
/// disarms the queue, and an earlier one never runs after this returns. The first starts a thread.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_queue_arm(
    client: Option<&mpxy_client>,
    queue: u32,
    which: u32,
    callback: Option<extern "C" fn(argument: *mut c_void)>,
    argument: *mut c_void,
) -> c_int {
    with(client, |client| {
        let arm = match which {
            MPXY_ARM_NEXT => Arm::Next,
            MPXY_ARM_SOLICITED => Arm::Solicited,
            _ => return Err(invalid("which is MPXY_ARM_NEXT or MPXY_ARM_SOLICITED")),
        };
        let Some(callback) = callback else { return client.raw.set_notifier(queue, None) };
        let argument = argument.expose_provenance();
        let notifier: Notifier =
            Box::new(move |_| callback(std::ptr::with_exposed_provenance_mut(argument)));
        client.raw.set_notifier(queue, Some(notifier))?;
        client.raw.arm(queue, arm)
    })
}

/// Takes up to `max` events, waiting for the first. Returns how many: 0 if time ran out.
/// `event_size` is `sizeof *events`. Once the daemon is gone come the flushes, the end of each
/// connection, and then `MPXY_EGONE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_poll(
    client: Option<&mpxy_client>,
    queue: u32,
    events: *mut mpxy_event,
    event_size: usize,
    max: c_int,
    timeout_ms: c_int,
) -> c_int {
    counting(|| {
        let client = required(client)?;
        let max = usize::try_from(max).map_err(|_| invalid("max is negative"))?;
        // SAFETY: the caller's contract; at most `max` places are filled.
        let mut place = unsafe { Place::with_size(events, event_size) }?;
        let put = |entry| place.put(&translate(entry));
        Ok(client.raw.take_each(queue, max, timeout(timeout_ms), put)? as c_int)
    })
}

/// Takes nothing. Waits until one of `count` queues holds `least` events, and returns its index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_wait_any(
    client: Option<&mpxy_client>,
    queues: *const u32,
    count: usize,
    least: usize,
    timeout_ms: c_int,
) -> c_int {
    counting(|| {
        // SAFETY: the caller's contract.
        let queues = unsafe { edge::slice(queues, count) }?;
        let found = required(client)?.raw.wait_any(queues, least, timeout(timeout_ms))?;
        Ok(queues.iter().take_while(|queue| **queue != found).count() as c_int)
    })
}
