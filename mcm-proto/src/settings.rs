//! The timers and limits of the connection service.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

/// How a datagram dialect resends. Each wait is twice the one before, give or take an eighth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retries {
    /// The first wait for a REP (`mcm_req_timeout_ms`).
    pub request: Duration,
    /// The first wait for an RTU (`mcm_rep_timeout_ms`).
    pub reply: Duration,
    /// How often a REQ or REP is sent, the first time included (`mcm_retry_count`).
    pub sends: u32,
    /// The first wait for a DREP.
    pub disconnect: Duration,
    /// How often a DREQ is sent.
    pub disconnect_sends: u32,
}

/// What decides, on an adapter, who may deal with a peer that proves no key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyPolicy {
    /// The daemon has a `key_file`, which keeps such peers from plain MIX clients too.
    pub keyed: bool,
    /// Every client of the default tenant may.
    pub allow_unauthenticated: bool,
}

/// What an operator can set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceSettings {
    /// The daemon's `listen` address, as bound. SCM listens on its IP address.
    pub listen: SocketAddr,
    /// Whether SCM, which has no authentication, is open to every client and off loopback.
    pub allow_scm: bool,
    /// MCM's timers.
    pub mcm: Retries,
    /// UCM's timers.
    pub ucm: Retries,
    /// How long an SCM peer may take over one step of the handshake, and an address query over
    /// its answer, when the connect has no deadline of its own.
    pub step_timeout: Duration,
    /// How long a local client may take to answer a request, a reply or a disconnect.
    pub answer_timeout: Duration,
    /// How long an ended handshake or connection is remembered, so that repeats are known as such.
    pub linger: Duration,
    /// The most inbound handshakes in progress, over all listeners. More are rejected.
    pub max_half_open: usize,
    /// The most records that linger. The oldest goes first.
    pub max_lingering: usize,
    /// The most REQs and DREQs that are fresh on their way to one peer. The others queue.
    pub window: usize,
    /// How many workers the daemon has, for [`Owner::of_number`](crate::Owner::of_number).
    pub workers: u16,
}

impl Default for ServiceSettings {
    fn default() -> Self {
        let ms = Duration::from_millis;
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7468).into(),
            allow_scm: false,
            mcm: Retries {
                request: ms(4000),
                reply: ms(2000),
                sends: 10,
                disconnect: ms(1000),
                disconnect_sends: 6,
            },
            ucm: Retries {
                request: ms(800),
                reply: ms(800),
                sends: 10,
                disconnect: ms(200),
                disconnect_sends: 2,
            },
            step_timeout: ms(30_000),
            answer_timeout: ms(300_000),
            linger: ms(60_000),
            max_half_open: 16_384,
            max_lingering: 16_384,
            window: 64,
            workers: 1,
        }
    }
}
