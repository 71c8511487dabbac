//! Queue pairs and shared receive queues.

use std::ffi::{c_char, c_int};

use mix_client::raw::{QpOptions, QpState, VerbsState};
use mix_client::{Access, Outcome, QpAttributes, Result};

use crate::address::mpxy_address;
use crate::client::{mpxy_client, with};
use crate::edge::{self, Growable, Place, fixed, or, padded};
use crate::error::{code, invalid};

/// A queue pair with one peer, to which every request arrives in order or fails.
pub const MPXY_RELIABLE: u32 = 0;
/// One that sends datagrams to any other of its kind, and is ready when created. A datagram is
/// dropped if it finds no receive or has the wrong Q_Key.
pub const MPXY_DATAGRAM: u32 = 1;
/// The bytes in front of a datagram in its receive, which count in the length: an IPv6 header.
pub const MPXY_DATAGRAM_HEADER: u32 = 40;

/// The states of verbs. A reliable queue pair is created in `MPXY_STATE_INIT`.
pub const MPXY_STATE_RESET: u32 = 0;
pub const MPXY_STATE_INIT: u32 = 1;
pub const MPXY_STATE_READY_TO_RECEIVE: u32 = 2;
pub const MPXY_STATE_READY_TO_SEND: u32 = 3;
pub const MPXY_STATE_ERROR: u32 = 4;

/// In the order of their numbers.
const STATES: [VerbsState; 5] = [
    VerbsState::Reset,
    VerbsState::Init,
    VerbsState::ReadyToReceive,
    VerbsState::ReadyToSend,
    VerbsState::Error,
];

const _: () = assert!(MPXY_DATAGRAM_HEADER as usize == mix_client::raw::DATAGRAM_HEADER);

/// The queue pair has had no connection.
pub const MPXY_QP_IDLE: u32 = 0;
/// A handshake is under way.
pub const MPXY_QP_CONNECTING: u32 = 1;
/// It is established.
pub const MPXY_QP_CONNECTED: u32 = 2;
/// Its connection failed or is over. It can connect again.
pub const MPXY_QP_ENDED: u32 = 3;

/// The peer's program rejected the request.
pub const MPXY_OUTCOME_REJECTED: u32 = 1;
/// The peer's daemon refused it, or nothing listens.
pub const MPXY_OUTCOME_REFUSED: u32 = 2;
/// One of the two sides failed.
pub const MPXY_OUTCOME_BROKEN: u32 = 3;
/// Time ran out.
pub const MPXY_OUTCOME_TIMED_OUT: u32 = 4;
/// The peer cannot be reached.
pub const MPXY_OUTCOME_UNREACHABLE: u32 = 5;
/// With `MPXY_EBROKEN`: the peer is still there, and ended the connection abruptly.
pub const MPXY_OUTCOME_ABORTED: u32 = 6;

/// What a queue pair is made of.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_qp_options {
    size: u32,
    /// Where its completions and events go.
    queue: u32,
    /// Another queue for the completions of receives.
    receive_queue: u32,
    /// Another queue for the events of its connection.
    event_queue: u32,
    /// Requests that may be outstanding; 0 for 256.
    send_depth: u32,
    receive_depth: u32,
    /// A shared receive queue of the same domain, to take receives from.
    srq: u32,
    /// `MPXY_RELIABLE` or `MPXY_DATAGRAM`.
    transport: u32,
    /// The Q_Key of the datagrams that it takes.
    qkey: u32,
}
impl Growable for mpxy_qp_options {
    const LEAST: usize = 28;
}

/// How a reliable queue pair connects by number.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_qp_attributes {
    size: u32,
    /// From the peer's `mpxy_qp_query`. It may be the queue pair's own.
    peer: mpxy_address,
    /// The `MPXY_REMOTE` rights that the peer lacks through this queue pair, whatever regions allow.
    denied: u32,
    /// How often a send looks for a receive before it fails, up to 7; 0 for ever.
    rnr_tries: u32,
    /// The verbs code, 1 to 31, for how long the peer's sends wait between tries; 0 for 0.64 ms.
    rnr_timer: u32,
}
impl Growable for mpxy_qp_attributes {}

/// How far a queue pair's connection has come.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_qp_state {
    size: u32,
    /// An `MPXY_QP` value. The next five fields are set only for `MPXY_QP_ENDED`.
    state: u32,
    /// `MPXY_EDISCONNECTED` if it ended in order.
    error: c_int,
    /// For `MPXY_ECONNECT` and an abort, an `MPXY_OUTCOME` value.
    outcome: u32,
    private_len: u32,
    /// What the peer gave to `mpxy_reject`.
    private_data: [u8; 68],
    /// The cause, with the peer and the phase of a handshake.
    message: [c_char; 512],
    /// An `MPXY_STATE` value.
    verbs_state: u32,
    /// What peers pair with, or send datagrams to.
    address: mpxy_address,
    /// All of a rejected id's private data, of which `private_data` has the start.
    id_private_data: [u8; 224],
}
impl Growable for mpxy_qp_state {
    const LEAST: usize = 600;
}

/// Creates a shared receive queue. `queue` gets the receives that are flushed when it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_srq_create(
    client: Option<&mpxy_client>,
    domain: u32,
    depth: u32,
    queue: u32,
    srq: *mut u32,
) -> c_int {
    // SAFETY: the caller's contract.
    with(client, |client| unsafe {
        edge::give(srq, || client.raw.create_srq(domain, depth, queue))
    })
}

/// `MPXY_EBUSY` while a queue pair uses it.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_srq_destroy(client: Option<&mpxy_client>, srq: u32) -> c_int {
    with(client, |client| client.raw.destroy_srq(srq))
}

/// Creates a queue pair. Post receives on it, then connect, accept or pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_qp_create(
    client: Option<&mpxy_client>,
    domain: u32,
    options: *const mpxy_qp_options,
    qp: *mut u32,
) -> c_int {
    with(client, |client| {
        // SAFETY: the caller's contract.
        let (given, daemon) = (unsafe { edge::read(options) }?, client.raw.info());
        let options = QpOptions {
            send_depth: or(given.send_depth, daemon.max_send_depth.min(256)),
            receive_depth: or(given.receive_depth, daemon.max_receive_depth.min(256)),
            srq: (given.srq != 0).then_some(given.srq),
            send_queue: given.queue,
            receive_queue: or(given.receive_queue, given.queue),
            event_queue: or(given.event_queue, given.queue),
        };
        let raw = &client.raw;
        let make = || match given.transport {
            MPXY_RELIABLE => raw.create_qp(domain, &options),
            MPXY_DATAGRAM => {
                let qp = raw.create_verbs_qp(domain, &options, true)?;
                raw.set_qkey(qp, given.qkey)?;
                raw.make_ready(qp, &QpAttributes::default()).map(|()| qp)
            }
            _ => Err(invalid("transport is MPXY_RELIABLE or MPXY_DATAGRAM")),
        };
        // SAFETY: the caller's contract.
        unsafe { edge::give(qp, make) }
    })
}

/// Ends its connection at once and destroys it. Its flushes are in their queues on return.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_qp_destroy(client: Option<&mpxy_client>, qp: u32) -> c_int {
    with(client, |client| client.raw.destroy_qp(qp))
}

/// The state of its connection, which may be ahead of the events that have been taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_qp_query(
    client: Option<&mpxy_client>,
    qp: u32,
    state: *mut mpxy_qp_state,
) -> c_int {
    with(client, |client| {
        // SAFETY: the caller's contract.
        let (mut place, mut out) = (unsafe { Place::new(state) }?, edge::zeroed::<mpxy_qp_state>());
        out.state = match client.raw.qp_state(qp)? {
            QpState::Idle => MPXY_QP_IDLE,
            QpState::Connecting => MPXY_QP_CONNECTING,
            QpState::Connected(_) => MPXY_QP_CONNECTED,
            QpState::Ended(error) => {
                (out.error, out.message) = (code(error.kind()), fixed(error.to_string()));
                if error.is_abort() {
                    out.outcome = MPXY_OUTCOME_ABORTED;
                }
                if let Some(failure) = error.connect_error() {
                    out.private_len = failure.private.len() as u32;
                    (out.private_data, out.id_private_data) =
                        (padded(&failure.private), padded(&failure.private));
                    out.outcome = match failure.outcome {
                        Outcome::PeerRejected => MPXY_OUTCOME_REJECTED,
                        Outcome::NonPeerRejected => MPXY_OUTCOME_REFUSED,
                        Outcome::Broken => MPXY_OUTCOME_BROKEN,
                        Outcome::TimedOut => MPXY_OUTCOME_TIMED_OUT,
                        Outcome::Unreachable => MPXY_OUTCOME_UNREACHABLE,
                    };
                }
                MPXY_QP_ENDED
            }
        };
        let verbs_state = client.raw.verbs_state(qp)?;
        out.verbs_state = STATES.iter().take_while(|state| **state != verbs_state).count() as u32;
        out.address = client.raw.qp_address(qp)?.into();
        place.put(&out);
        Ok(())
    })
}

unsafe fn attributes(given: *const mpxy_qp_attributes) -> Result<QpAttributes> {
    // SAFETY: the caller's contract.
    let (given, usual) = (unsafe { edge::read_options(given) }?, QpAttributes::default());
    let denied = Access::from_bits(given.denied).ok_or_else(|| invalid("unknown access bits"))?;
    if given.rnr_tries > 7 || given.rnr_timer > 31 {
        return Err(invalid("rnr_tries is at most 7, and rnr_timer at most 31"));
    }
    Ok(QpAttributes {
        peer: given.peer.into(),
        access: usual.access - denied,
        rnr_retry: given.rnr_tries.checked_sub(1).map_or(usual.rnr_retry, |retries| retries as u8),
        rnr_timer: or(given.rnr_timer, usual.rnr_timer.into()) as u8,
    })
}

/// Connects a new queue pair of a staged domain by number, with no listener. It returns at once.
/// `MPXY_EVENT_ESTABLISHED` comes when the peer has named this one too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_qp_pair(
    client: Option<&mpxy_client>,
    qp: u32,
    options: *const mpxy_qp_attributes,
) -> c_int {
    // SAFETY: the caller's contract.
    with(client, |client| client.raw.make_ready(qp, &unsafe { attributes(options) }?))
}

/// The same step by step: moves it to an `MPXY_STATE` value. A state may follow itself or the one
/// before it. `MPXY_STATE_ERROR`, which flushes its work, may follow any; so may `MPXY_STATE_RESET`,
/// which drops its work and its completions. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_qp_modify(
    client: Option<&mpxy_client>,
    qp: u32,
    state: u32,
    options: *const mpxy_qp_attributes,
) -> c_int {
    with(client, |client| {
        let state =
            STATES.get(state as usize).ok_or_else(|| invalid("state is no MPXY_STATE value"))?;
        // SAFETY: the caller's contract.
        client.raw.modify_qp(qp, *state, &unsafe { attributes(options) }?)
    })
}
