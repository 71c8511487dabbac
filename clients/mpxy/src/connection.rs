//! Queue pairs, shared receive queues, listeners and handshakes.

use std::ffi::{c_char, c_int, c_void};

use mix_client::raw::{QpOptions, QpState};
use mix_client::{ConnectOptions, Dialect, ListenOptions, Outcome, PeerInfo, Result, ToTarget};

use crate::client::{MPXY_CAP_ATOMIC, MPXY_CAP_READ, mpxy_client, with};
use crate::edge::{self, Growable, Place, fixed, timeout};
use crate::error::{code, invalid};

/// The proxy's own connection protocol, with 64 bytes of private data.
pub const MPXY_MCM: u32 = 0;
/// uDAPL's socket protocol, with 68. It needs a direct domain.
pub const MPXY_SCM: u32 = 1;
/// uDAPL's datagram protocol, likewise.
pub const MPXY_UCM: u32 = 2;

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
}
impl Growable for mpxy_qp_options {}

/// How to listen.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_listen_options {
    size: u32,
    /// `MPXY_MCM`, `MPXY_SCM` or `MPXY_UCM`.
    dialect: u32,
    /// Requests that may wait for an answer; 0 for 1024.
    backlog: u32,
}
impl Growable for mpxy_listen_options {}

/// How to connect.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_connect_options {
    size: u32,
    /// `MPXY_MCM`, `MPXY_SCM` or `MPXY_UCM`.
    dialect: u32,
    /// When to give up: 0 for 10 s, or negative for when the protocol's retries run out.
    timeout_ms: c_int,
    private_len: u32,
    /// Bytes for the listener.
    private_data: *const c_void,
}
impl Growable for mpxy_connect_options {}

/// The other end of a connection or a request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_peer {
    size: u32,
    dialect: u32,
    service: u32,
    /// `MPXY_CAP_READ` and `MPXY_CAP_ATOMIC`, if it serves them.
    capabilities: u32,
    private_len: u32,
    /// What it gave to `mpxy_connect` or `mpxy_accept`.
    private_data: [u8; 68],
    /// Its daemon's raw address.
    address: [c_char; 64],
    /// How logs name it.
    name: [c_char; 128],
}
impl Growable for mpxy_peer {}

/// How far a queue pair's connection has come.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_qp_state {
    size: u32,
    /// An `MPXY_QP` value. The rest is set only for `MPXY_QP_ENDED`.
    state: u32,
    /// `MPXY_EDISCONNECTED` if it ended in order.
    error: c_int,
    /// For `MPXY_ECONNECT`, an `MPXY_OUTCOME` value.
    outcome: u32,
    private_len: u32,
    /// What the peer gave to `mpxy_reject`.
    private_data: [u8; 68],
    /// The cause, with the peer and the phase of a handshake.
    message: [c_char; 512],
}
impl Growable for mpxy_qp_state {}

const DIALECTS: [(u32, Dialect); 3] =
    [(MPXY_MCM, Dialect::Mcm), (MPXY_SCM, Dialect::Scm), (MPXY_UCM, Dialect::Ucm)];

fn dialect(number: u32) -> Result<Dialect> {
    let found = DIALECTS.iter().find(|(known, _)| *known == number).map(|(_, dialect)| *dialect);
    found.ok_or_else(|| invalid("dialect is MPXY_MCM, MPXY_SCM or MPXY_UCM"))
}

fn or(value: u32, default: u32) -> u32 {
    if value == 0 { default } else { value }
}

fn private(bytes: &[u8]) -> (u32, [u8; 68]) {
    (bytes.len() as u32, std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
}

fn describe(peer: &PeerInfo) -> mpxy_peer {
    let (private_len, private_data) = private(&peer.private);
    mpxy_peer {
        size: 0,
        dialect: DIALECTS.iter().find(|(_, known)| *known == peer.dialect).map_or(0, |pair| pair.0),
        service: peer.service.into(),
        capabilities: (u32::from(peer.can_read) * MPXY_CAP_READ)
            | (u32::from(peer.can_atomic) * MPXY_CAP_ATOMIC),
        private_len,
        private_data,
        address: fixed(peer.addr.to_string()),
        name: fixed(&peer.name),
    }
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
    with(client, |client| {
        let make = || client.raw.create_srq(domain, depth, queue);
        // SAFETY: the caller's contract.
        unsafe { edge::give(srq, || make().inspect(|srq| _ = client.held().srqs.insert(*srq))) }
    })
}

/// `MPXY_EBUSY` while a queue pair uses it.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_srq_destroy(client: Option<&mpxy_client>, srq: u32) -> c_int {
    with(client, |client| client.raw.destroy_srq(srq).map(|()| _ = client.held().srqs.remove(&srq)))
}

/// Creates a queue pair. Post receives on it, then connect or accept.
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
        let make = || client.raw.create_qp(domain, &options);
        // SAFETY: the caller's contract.
        unsafe { edge::give(qp, || make().inspect(|qp| _ = client.held().qps.insert(*qp))) }
    })
}

/// Ends its connection at once and destroys it. Its flushes are in their queues on return.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_qp_destroy(client: Option<&mpxy_client>, qp: u32) -> c_int {
    with(client, |client| client.raw.destroy_qp(qp).map(|()| _ = client.held().qps.remove(&qp)))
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
                if let Some(failure) = error.connect_error() {
                    (out.private_len, out.private_data) = private(&failure.private);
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
        place.put(&out);
        Ok(())
    })
}

/// Listens. `queue` gets an `MPXY_EVENT_REQUEST` for each peer. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_listen(
    client: Option<&mpxy_client>,
    service: u16,
    queue: u32,
    options: *const mpxy_listen_options,
    listener: *mut u32,
) -> c_int {
    // SAFETY: the caller's contract.
    with(client, |client| unsafe {
        let given = edge::read_options(options)?;
        let mut options = ListenOptions::default().dialect(dialect(given.dialect)?);
        options.backlog = or(given.backlog, options.backlog);
        edge::give(listener, || client.raw.listen(None, service, &options, queue))
    })
}

/// Stops listening. Requests not yet answered stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_unlisten(client: Option<&mpxy_client>, listener: u32) -> c_int {
    with(client, |client| client.raw.unlisten(listener))
}

/// Starts connecting, which ends in `MPXY_EVENT_ESTABLISHED` or `MPXY_EVENT_ENDED`. `target` is the
/// peer's daemon: `HOST[:PORT]`, where no port means our daemon's, or a raw address. `options` may
/// be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_connect(
    client: Option<&mpxy_client>,
    qp: u32,
    target: *const c_char,
    service: u16,
    options: *const mpxy_connect_options,
) -> c_int {
    // SAFETY: the caller's contract, which covers the pointer in the struct.
    with(client, |client| unsafe {
        let given = edge::read_options(options)?;
        let private = edge::slice(given.private_data.cast(), given.private_len as usize)?;
        let mut options =
            ConnectOptions::default().dialect(dialect(given.dialect)?).private(private);
        if given.timeout_ms != 0 {
            options.timeout = timeout(given.timeout_ms);
        }
        client.raw.connect(qp, edge::text(target).to_string_lossy().to_target()?, service, &options)
    })
}

/// Who made a request that has not been answered yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_request_query(
    client: Option<&mpxy_client>,
    request: u32,
    peer: *mut mpxy_peer,
) -> c_int {
    with(client, |client| {
        client.raw.check()?;
        let found = client.held().requests.get(&request).map(describe);
        let found = found.ok_or_else(|| invalid("no such request waits for an answer"))?;
        // SAFETY: the caller's contract.
        unsafe { Place::new(peer) }.map(|mut place| place.put(&found))
    })
}

unsafe fn answer(
    client: Option<&mpxy_client>,
    request: u32,
    (data, len): (*const c_void, usize),
    send: impl FnOnce(&mpxy_client, &[u8]) -> Result<()>,
) -> c_int {
    with(client, |client| {
        client.raw.check()?;
        // SAFETY: the caller's contract.
        let private = unsafe { edge::slice(data.cast(), len) }?;
        client.held().requests.remove(&request);
        send(client, private)
    })
}

/// Starts accepting a request, which ends as connecting does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_accept(
    client: Option<&mpxy_client>,
    request: u32,
    qp: u32,
    private_data: *const c_void,
    private_len: usize,
) -> c_int {
    let accept = |client: &mpxy_client, private: &[u8]| client.raw.accept(request, qp, private);
    // SAFETY: the caller's contract.
    unsafe { answer(client, request, (private_data, private_len), accept) }
}

/// Rejects a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_reject(
    client: Option<&mpxy_client>,
    request: u32,
    private_data: *const c_void,
    private_len: usize,
) -> c_int {
    let reject = |client: &mpxy_client, private: &[u8]| client.raw.reject(request, true, private);
    // SAFETY: the caller's contract.
    unsafe { answer(client, request, (private_data, private_len), reject) }
}

/// Waits for the handshake, and takes no event. It succeeds if the connection was established, even
/// if that has ended since. `peer` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_wait_connected(
    client: Option<&mpxy_client>,
    qp: u32,
    timeout_ms: c_int,
    peer: *mut mpxy_peer,
) -> c_int {
    with(client, |client| {
        // SAFETY: the caller's contract.
        let place = (!peer.is_null()).then(|| unsafe { Place::new(peer) }).transpose()?;
        let found = client.raw.wait_connected(qp, timeout(timeout_ms))?;
        place.into_iter().for_each(|mut place| place.put(&describe(&found)));
        Ok(())
    })
}

/// Finishes what was posted unless `abrupt`, flushes the rest, and ends in `MPXY_EVENT_ENDED`. Does
/// nothing where there is no connection.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_disconnect(client: Option<&mpxy_client>, qp: u32, abrupt: c_int) -> c_int {
    with(client, |client| client.raw.disconnect(qp, abrupt != 0))
}

/// Waits until there is no connection, and takes no event. Fails with the cause if the last one did
/// not end in order.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_wait_disconnected(
    client: Option<&mpxy_client>,
    qp: u32,
    timeout_ms: c_int,
) -> c_int {
    with(client, |client| client.raw.wait_disconnected(qp, timeout(timeout_ms)))
}
