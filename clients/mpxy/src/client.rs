//! Opening a client, and asking what it can do.

use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use mix_client::raw::{Client, MAX_DATAGRAM, MAX_INLINE, MAX_SEGMENTS};
use mix_client::{Addr, Dialect, OpenOptions, PathOptions, Result};
use mix_proto::LinkLayer;

use crate::edge::{self, Growable, Place, fixed};
use crate::error::{call, invalid};

/// Rises when calls, fields or constants are added. Nothing is ever removed from `libmpxy.so.1`.
pub const MPXY_API_VERSION: u32 = 2;

/// RDMA reads.
pub const MPXY_CAP_READ: u32 = 1;
/// Atomics in a staged domain; of a peer, atomics at all.
pub const MPXY_CAP_ATOMIC: u32 = 2;
/// Atomics in a direct domain, which the device has to do.
pub const MPXY_CAP_DIRECT_ATOMIC: u32 = 4;
/// Shared receive queues.
pub const MPXY_CAP_SRQ: u32 = 8;
/// The port is an RDMA adapter's, and not the tcp fabric.
pub const MPXY_CAP_ADAPTER: u32 = 16;
/// A write's last byte lands last in a direct domain too. In a staged one it always does.
pub const MPXY_CAP_IN_ORDER: u32 = 32;

/// One attachment to the daemon.
pub struct mpxy_client {
    pub(crate) raw: Client,
}

/// Runs the body of a call on a client.
pub(crate) fn with(
    client: Option<&mpxy_client>,
    body: impl FnOnce(&mpxy_client) -> Result<()>,
) -> c_int {
    call(|| body(required(client)?))
}

pub(crate) fn required(client: Option<&mpxy_client>) -> Result<&mpxy_client> {
    client.ok_or_else(|| invalid("the client is null"))
}

/// Timers and path settings, numbered as in verbs. The daemon's config overrides them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_path {
    size: u32,
    ack_timer: u8,
    ack_retry: u8,
    rnr_timer: u8,
    rnr_retry: u8,
    /// Not 0 to use a GRH on InfiniBand too.
    global: u8,
    hop_limit: u8,
    traffic_class: u8,
    service_level: u8,
    pkey_index: u8,
    /// 0 for the port's.
    mtu: u8,
    /// Not 0 to apply `mtu` also to a peer that states none.
    mtu_forced: u8,
    reserved: u8,
}
impl Growable for mpxy_path {}

/// Copies the plain fields that the two path types share.
macro_rules! convert_path {
    ($from:ident => $to:ident { $($rest:tt)* }) => {
        $to {
            ack_timer: $from.ack_timer,
            ack_retry: $from.ack_retry,
            rnr_timer: $from.rnr_timer,
            rnr_retry: $from.rnr_retry,
            hop_limit: $from.hop_limit,
            traffic_class: $from.traffic_class,
            service_level: $from.service_level,
            pkey_index: $from.pkey_index,
            mtu: $from.mtu,
            $($rest)*
        }
    };
}

/// How to reach the daemon, and which of its ports to use.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_open_options {
    size: u32,
    /// The port on the device; 0 for the first active one.
    port: u32,
    /// Null for `MPXYD_SOCKET`, the user's own default, then `/run/mpxyd/mpxyd.sock`.
    socket: *const c_char,
    /// Null for the first active one.
    device: *const c_char,
    /// What `mpxyd status` calls this client; null for the program's name.
    name: *const c_char,
    /// Null for what `mpxy_default_path` gives.
    path: *const mpxy_path,
}
impl Growable for mpxy_open_options {}

/// What the daemon and its port can do.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mpxy_info {
    size: u32,
    /// `MPXY_CAP` bits.
    capabilities: u32,
    /// Bytes.
    max_message: u32,
    /// Bytes of `inline_data`.
    max_inline: u32,
    max_segments: u32,
    max_send_depth: u32,
    max_receive_depth: u32,
    max_qps: u32,
    max_regions: u32,
    /// The port's number on its device.
    port: u32,
    /// Whether its link is up.
    active: u32,
    /// Bytes.
    mtu: u32,
    device: [c_char; 64],
    /// The daemon's `ADDR:PORT`, which peers connect to.
    listen: [c_char; 80],
    /// The port's raw addresses, which peers can connect to as well.
    mcm_address: [c_char; 64],
    ucm_address: [c_char; 64],
    socket: [c_char; 112],
    /// Bytes in a datagram.
    max_datagram: u32,
    /// Whom the daemon takes this client for. The tenant is empty for the default one.
    uid: u32,
    user: [c_char; 64],
    tenant: [c_char; 64],
}
impl Growable for mpxy_info {
    const LEAST: usize = 432;
}

/// The `MPXY_API_VERSION` of the library that is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_api_version() -> u32 {
    MPXY_API_VERSION
}

/// Fills in the default path settings, for changing some.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_default_path(path: *mut mpxy_path) -> c_int {
    let usual = PathOptions::default();
    let (global, mtu_forced) = (usual.global.into(), usual.mtu_forced.into());
    let usual = convert_path!(usual => mpxy_path { global, mtu_forced, size: 0, reserved: 0 });
    // SAFETY: the caller's contract.
    call(|| unsafe { Place::new(path) }.map(|mut place| place.put(&usual)))
}

unsafe fn open_options(given: *const mpxy_open_options) -> Result<OpenOptions> {
    let mut options = OpenOptions::default();
    // SAFETY: the caller's contract, which covers the pointers in the struct.
    unsafe {
        let given = edge::read_options(given)?;
        let socket = OsStr::from_bytes(edge::text(given.socket).to_bytes());
        options.socket = (!socket.is_empty()).then(|| socket.into());
        options.device = edge::text(given.device).to_string_lossy().into_owned();
        options.name = edge::text(given.name).to_string_lossy().into_owned();
        options.port = given.port.try_into().map_err(|_| invalid("a port is 0 to 255"))?;
        if !given.path.is_null() {
            let path = edge::read(given.path)?;
            let (global, mtu_forced) = (path.global != 0, path.mtu_forced != 0);
            options.path = convert_path!(path => PathOptions { global, mtu_forced });
        }
    }
    Ok(options)
}

/// Attaches to the daemon. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_open(
    options: *const mpxy_open_options,
    client: *mut *mut mpxy_client,
) -> c_int {
    // SAFETY: the caller's contract.
    call(|| unsafe {
        edge::give(client, || {
            let raw = Client::open(&open_options(options)?)?;
            Ok(Box::into_raw(Box::new(mpxy_client { raw })))
        })
    })
}

/// Ends the client's connections at once and frees all that it has, memory from `mpxy_alloc`
/// included. Your memory is not touched afterwards. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_close(client: *mut mpxy_client) {
    if client.is_null() {
        return;
    }
    call(|| {
        // SAFETY: it came from `mpxy_open`, and no other call is using it.
        drop(unsafe { Box::from_raw(client) });
        Ok(())
    });
}

/// Fails once the daemon is gone, or in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn mpxy_check(client: Option<&mpxy_client>) -> c_int {
    with(client, |client| client.raw.check())
}

/// Asks the daemon for its capabilities, limits and addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpxy_query(client: Option<&mpxy_client>, info: *mut mpxy_info) -> c_int {
    with(client, |client| {
        // SAFETY: the caller's contract.
        let mut place = unsafe { Place::new(info) }?;
        let daemon = client.raw.query()?;
        let (port, principal) = (&daemon.port, daemon.principal.clone().unwrap_or_default());
        let address = |dialect| fixed(Addr::published(port.route(dialect), None).to_string());
        place.put(&mpxy_info {
            size: 0,
            capabilities: MPXY_CAP_READ
                | MPXY_CAP_ATOMIC
                | MPXY_CAP_SRQ
                | (u32::from(port.limits.atomics) * MPXY_CAP_DIRECT_ATOMIC)
                | (u32::from(port.limits.in_order) * MPXY_CAP_IN_ORDER)
                | (u32::from(port.link_layer != LinkLayer::Tcp) * MPXY_CAP_ADAPTER),
            max_message: daemon.max_message,
            max_inline: MAX_INLINE as u32,
            max_segments: MAX_SEGMENTS as u32,
            max_send_depth: daemon.max_send_depth,
            max_receive_depth: daemon.max_receive_depth,
            max_qps: daemon.max_qps,
            max_regions: daemon.max_regions,
            port: port.number.into(),
            active: port.active.into(),
            mtu: 128 << daemon.path.mtu.clamp(1, 5),
            device: fixed(&port.device),
            listen: fixed(daemon.listen.to_string()),
            mcm_address: address(Dialect::Mcm),
            ucm_address: address(Dialect::Ucm),
            socket: fixed(client.raw.socket().as_os_str().as_bytes()),
            max_datagram: MAX_DATAGRAM as u32,
            uid: principal.uid,
            user: fixed(&principal.user),
            tenant: fixed(&principal.tenant),
        });
        Ok(())
    })
}
