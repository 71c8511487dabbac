//! Listeners, handshakes and bare connection ids.

use std::ffi::{c_char, c_int, c_void};

use mix_client::{ConnectOptions, Dialect, ListenOptions, PeerInfo, Result};

use crate::client::{MPXY_CAP_ATOMIC, MPXY_CAP_READ, mpxy_client, with};
use crate::edge::{self, Growable, Place, fixed, or, padded, timeout};
use crate::error::invalid;

/// The proxy's own connection protocol, with 64 bytes of private data.
pub const MPXY_MCM: u32 = 0;
/// uDAPL's socket protocol, with 68. It needs a direct domain.
pub const MPXY_SCM: u32 = 1;
/// uDAPL's datagram protocol, likewise.
pub const MPXY_UCM: u32 = 2;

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
    /// Not 0 if its daemon vouches for the next three. The tenant is empty for the default one.
    vouched: u32,
    uid: u32,
    user: [c_char; 64],
    tenant: [c_char; 64],
    /// All of an id's private data, of which `private_data` has the start.
    id_private_data: [u8; 224],
}
impl Growable for mpxy_peer {
    const LEAST: usize = 280;
}

const DIALECTS: [(u32, Dialect); 3] =
    [(MPXY_MCM, Dialect::Mcm), (MPXY_SCM, Dialect::Scm), (MPXY_UCM, Dialect::Ucm)];

fn dialect(number: u32) -> Result<Dialect> {
    let found = DIALECTS.iter().find(|(known, _)| *known == number).map(|(_, dialect)| *dialect);
    found.ok_or_else(|| invalid("dialect is MPXY_MCM, MPXY_SCM or MPXY_UCM"))
}

fn describe(peer: &PeerInfo) -> mpxy_peer {
    let principal = peer.principal.clone().unwrap_or_default();
    mpxy_peer {
        size: 0,
        dialect: DIALECTS.iter().find(|(_, known)| *known == peer.dialect).map_or(0, |pair| pair.0),
        service: peer.service.into(),
        capabilities: (u32::from(peer.can_read) * MPXY_CAP_READ)
            | (u32::from(peer.can_atomic) * MPXY_CAP_ATOMIC),
        private_len: peer.private.len() as u32,
        private_data: padded(&peer.private),
        address: fixed(peer.addr.to_string()),
        name: fixed(&peer.name),
        vouched: peer.principal.is_some().into(),
        uid: principal.uid,
        user: fixed(&principal.user),
        tenant: fixed(&principal.tenant),
        id_private_data: padded(&peer.private),
    }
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
        let target = client.raw.resolve(&*edge::text(target).to_string_lossy())?;
        client.raw.connect(qp, target, service, &options)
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
        let found = describe(&client.raw.request_peer(request)?);
        // SAFETY: the caller's contract.
        unsafe { Place::new(peer) }.map(|mut place| place.put(&found))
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
    // SAFETY: the caller's contract.
    let private = unsafe { edge::slice(private_data.cast(), private_len) };
    with(client, |client| client.raw.accept(request, qp, private?))
}

/// Rejects a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_reject(
    client: Option<&mpxy_client>,
    request: u32,
    private_data: *const c_void,
    private_len: usize,
) -> c_int {
    // SAFETY: the caller's contract.
    let private = unsafe { edge::slice(private_data.cast(), private_len) };
    with(client, |client| client.raw.reject(request, true, private?))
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
        if let Some(mut place) = place {
            place.put(&describe(&found));
        }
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

/// Creates a bare connection id, which carries no work and only exchanges up to 224 bytes of private
/// data with another. It stands for `qp` in the calls above and in `mpxy_qp_query` and
/// `mpxy_qp_destroy`, and its events go to `queue`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_id_create(
    client: Option<&mpxy_client>,
    queue: u32,
    id: *mut u32,
) -> c_int {
    // SAFETY: the caller's contract.
    with(client, |client| unsafe { edge::give(id, || client.raw.create_id(queue)) })
}

/// Listens for bare ids, which have service numbers of their own. If `*service` is 0, it gets a
/// free one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_id_listen(
    client: Option<&mpxy_client>,
    service: Option<&mut u16>,
    queue: u32,
    listener: *mut u32,
) -> c_int {
    with(client, |client| {
        let service = service.ok_or_else(|| invalid("service is null"))?;
        let listen = || {
            let backlog = ListenOptions::default().backlog;
            let (listener, chosen) = client.raw.listen_for_ids(*service, backlog, queue)?;
            *service = chosen;
            Ok(listener)
        };
        // SAFETY: the caller's contract.
        unsafe { edge::give(listener, listen) }
    })
}

/// Who has accepted an id that has had `MPXY_EVENT_REPLIED`, and with what private data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_id_query_reply(
    client: Option<&mpxy_client>,
    id: u32,
    peer: *mut mpxy_peer,
) -> c_int {
    with(client, |client| {
        let found = describe(&client.raw.replying_peer(id)?);
        // SAFETY: the caller's contract.
        unsafe { Place::new(peer) }.map(|mut place| place.put(&found))
    })
}

/// Completes the handshake of an id that has had `MPXY_EVENT_REPLIED`.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_id_ready(client: Option<&mpxy_client>, id: u32) -> c_int {
    with(client, |client| client.raw.ready(id))
}
