//! What the core needs from the configuration.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use mcm_proto::Principal;

use crate::Budget;

/// Bounds on what clients may hold. Past one, a request is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of shared memory that one user's clients have registered.
    pub pinned_per_user: u64,
    /// The same for all users.
    pub pinned_total: u64,
    /// Bytes of shared memory that one client has registered.
    pub memory_per_client: u64,
    /// Regions of one client.
    pub regions_per_client: u32,
    /// Queue pairs of one client. Domains, shared queues and listeners each have this bound too.
    pub qps_per_client: u32,
    /// Work requests and receives that one client has outstanding. Past it, they fail.
    pub requests_per_client: u32,
    /// Bytes a second that one client may post; 0 for no limit. Past it, work waits.
    pub bytes_per_second: u64,
    /// The same for requests.
    pub operations_per_second: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            pinned_per_user: 256 << 30,
            pinned_total: 1 << 40,
            memory_per_client: 128 << 30,
            regions_per_client: 16384,
            qps_per_client: 16384,
            requests_per_client: 1 << 20,
            bytes_per_second: 0,
            operations_per_second: 0,
        }
    }
}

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
    /// Quotas.
    pub limits: Limits,
}

impl Settings {
    /// The size of one client's staging area. Only what is in use takes memory.
    pub fn staging_size(&self) -> u64 {
        let segment = u64::from(self.segment_size);
        let whole_message = u64::from(self.max_message).next_multiple_of(segment);
        2 * (self.pool_size.max(segment).next_multiple_of(segment) + whole_message)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7468).into(),
            max_message: 16 << 20,
            pool_size: 32 << 20,
            segment_size: 128 << 10,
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
            limits: Limits::default(),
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
    /// Its process, or 0 if not known.
    pub pid: u32,
    /// What it calls itself. Untrusted text.
    pub name: String,
    /// `local` or `scif`.
    pub link: &'static str,
}
