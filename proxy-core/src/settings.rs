//! What the core needs from the configuration.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use mcm_proto::Principal;

use crate::budget::Budget;

/// Bounds on the objects of one client, beside its [`Budget`]. Past one, a request is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Regions of one client.
    pub regions_per_client: u32,
    /// Queue pairs of one client. Domains, shared queues and listeners each have this bound too.
    pub qps_per_client: u32,
    /// Work requests and receives that one client has outstanding. Past it, they fail.
    pub requests_per_client: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { regions_per_client: 16384, qps_per_client: 16384, requests_per_client: 1 << 20 }
    }
}

/// The default step. Any other is the user's choice, and is kept in streams too.
const SEGMENT: u32 = 128 << 10;

/// The core's settings, the same for every worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The daemon's `listen` address, as bound.
    pub listen: SocketAddr,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// Bytes of staging for each direction of one client.
    pub pool_size: u64,
    /// Bytes in a pipeline step: a power of two from 4 KiB to 8 MiB.
    pub segment_size: u32,
    /// The most bytes that clients are told to send inline, at most 256.
    pub inline_threshold: u32,
    /// Segments outstanding on one queue pair (`proxy_tx_depth`).
    pub tx_depth: u32,
    /// Slots in the WR and WC rings, a power of two (`proxy_rx_depth`).
    pub ring_slots: u32,
    /// Reads that proxy-in has outstanding on one queue pair.
    pub max_pending_reads: u32,
    /// Complete a write or send from staging once it is posted, not once it is delivered.
    pub eager_completion: bool,
    /// Log a client's counters when it closes.
    pub log_counters: bool,
    /// Overrides what clients ask for.
    pub traffic_class: Option<u8>,
    /// Likewise.
    pub service_level: Option<u8>,
    /// Likewise, as a verbs code.
    pub mtu: Option<u8>,
    /// How long a disconnect waits for work that makes no progress.
    pub drain_timeout: Duration,
    /// How long a request waits for a peer that connects by number.
    pub peer_timeout: Duration,
    /// How many workers the daemon has.
    pub workers: u16,
    /// Bytes of staging for the whole daemon; `None` where registering locks no memory.
    pub staging_budget: Option<u64>,
}

impl Settings {
    /// Bytes in a step of a stream between our daemons on a fabric of packets. Each step costs
    /// packets of its own, but a lone message needs short ones, which overlap sooner.
    pub fn stream_segment_size(&self) -> u32 {
        let grows = self.segment_size == SEGMENT && self.pool_size >= 16 * u64::from(SEGMENT);
        if grows { 4 * SEGMENT } else { self.segment_size }
    }

    /// The size of one client's staging area: two pools and the relay's buffer. Only what is in use takes memory.
    pub fn staging_size(&self) -> u64 {
        let segment = u64::from(self.segment_size);
        2 * self.pool_size.max(segment).next_multiple_of(segment) + segment
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7468).into(),
            max_message: 1 << 30,
            pool_size: 32 << 20,
            segment_size: SEGMENT,
            inline_threshold: 256,
            tx_depth: 512,
            ring_slots: 512,
            max_pending_reads: 40,
            eager_completion: false,
            log_counters: false,
            traffic_class: None,
            service_level: None,
            mtu: None,
            drain_timeout: Duration::from_secs(2),
            peer_timeout: Duration::from_secs(30),
            workers: 1,
            staging_budget: None,
        }
    }
}

/// Who a client is.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Its number, unique in this daemon.
    pub id: u64,
    /// Its user and tenant.
    pub principal: Principal,
    /// Its own, at [`Level::Client`](crate::Level::Client).
    pub budget: Budget,
    /// Those of its tenant.
    pub limits: Limits,
    /// Its process, or 0 if not known.
    pub pid: u32,
    /// What it calls itself. Untrusted text.
    pub name: String,
    /// `local` or `scif`.
    pub link: &'static str,
}
