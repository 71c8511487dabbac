//! A worker's state, for `status` and the metrics. The field names are part of `status --json`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Buckets of a [`Histogram`], the last of which has no bound.
const BUCKETS: usize = 25;

/// Durations, counted in buckets whose bounds double from 2 µs to 17 s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    counts: [u64; BUCKETS],
    sum: Duration,
}

impl Histogram {
    /// Counts one.
    pub fn record(&mut self, time: Duration) {
        let micros = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).div_ceil(1000);
        let bucket = (micros.max(2) - 1).ilog2() as usize;
        self.counts[bucket.min(BUCKETS - 1)] += 1;
        self.sum = self.sum.saturating_add(time);
    }

    /// Each bucket's longest duration, and how many fell into it.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bound =
            |bucket: usize| (bucket < BUCKETS - 1).then(|| Duration::from_micros(2_u64 << bucket));
        self.counts.iter().enumerate().map(move |(bucket, count)| (bound(bucket), *count))
    }

    /// All of them together.
    pub fn sum(&self) -> Duration {
        self.sum
    }
}

impl std::ops::AddAssign for Histogram {
    fn add_assign(&mut self, other: Self) {
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count += more;
        }
        self.sum = self.sum.saturating_add(other.sum);
    }
}

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        /// Totals of the data path.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Counters {
            $(#[doc = $help] pub $name: u64,)*
            /// For a sample of the work requests, the time from their intake to their success.
            pub latency: Histogram,
        }

        impl Counters {
            pub(crate) fn save(&self) -> saved_state::Counters {
                self.each().map(|(name, _, value)| (name.into(), value)).collect()
            }

            pub(crate) fn restore(saved: &saved_state::Counters) -> Self {
                let mut counters = Self::default();
                $(counters.$name = saved.get(stringify!($name)).copied().unwrap_or(0);)*
                counters
            }

            /// Each counter's name, meaning and value.
            pub fn each(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> + use<> {
                [$((stringify!($name), $help, self.$name),)*].into_iter()
            }
        }

        impl std::ops::AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
                self.latency += other.latency;
            }
        }
    };
}

counters! {
    bytes_in: "Payload bytes placed in clients' memory",
    bytes_out: "Payload bytes delivered from clients' memory",
    bytes_staged: "Payload bytes copied into or out of staging",
    requests: "Work requests that succeeded",
    receives: "Receives that succeeded",
    failed_requests: "Work requests and receives that failed, flushes aside",
    flushed_requests: "Work requests and receives that were flushed",
    ud_messages_in: "Datagrams handed to clients",
    ud_messages_out: "Datagrams taken from clients",
    ring_entries_in: "WR entries received",
    ring_entries_out: "WR entries sent",
    paused_before_rtu: "Connections that held inbound work until the RTU",
    stalls: "Times that work had to wait",
    connections_established: "Connections established",
    connections_broken: "Established connections that ended in an error",
    refusals: "Requests refused at a limit",
    clients_dropped: "Clients dropped for breaking the protocol",
}

/// One client.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct ClientStatus {
    pub id: u64,
    pub uid: u32,
    /// Its user's name; empty if that has none.
    pub user: String,
    /// Empty for the default tenant.
    pub tenant: String,
    pub pid: u32,
    pub name: String,
    pub link: String,
    pub worker: u16,
    pub device: String,
    pub regions: u32,
    pub queue_pairs: u32,
    /// The services that it listens on.
    pub listening: Vec<u16>,
    pub shared_bytes: u64,
    pub staging_bytes: u64,
    pub pending_requests: u32,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// One connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct ConnectionStatus {
    /// Its client's `id`.
    pub client: u64,
    pub qp: u32,
    /// The queue pair's number.
    pub number: u32,
    pub peer: String,
    /// The peer's user, by name or else by number, and its tenant, if its daemon vouches for them.
    pub peer_user: Option<String>,
    pub peer_tenant: Option<String>,
    pub dialect: String,
    /// `connecting`, `accepting`, `connected` or `disconnecting`.
    pub state: String,
    /// `direct` or `rings`; empty until it is known.
    pub path_out: String,
    pub path_in: String,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub stalls: u64,
    /// What it waits for now, or last waited for; empty if it never did.
    pub stall_reason: String,
    /// For how long it has had work and not moved; 0 while it moves or is idle.
    pub stalled_ms: u64,
    /// Of its TCP streams, if it has any.
    pub rtt_us: Option<u32>,
    pub retransmissions: Option<u32>,
}

/// Everything that a worker can show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Snapshot {
    pub clients: Vec<ClientStatus>,
    pub connections: Vec<ConnectionStatus>,
    /// Since the start, closed clients included.
    pub counters: Counters,
    /// The same by tenant.
    pub tenants: BTreeMap<String, Counters>,
}

impl Snapshot {
    /// Adds to the totals, and to those of `tenant`.
    pub fn count(&mut self, tenant: &str, counters: Counters) {
        self.counters += counters;
        *self.tenants.entry(tenant.into()).or_default() += counters;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_falls_into_the_first_bucket_whose_bound_it_does_not_pass() {
        let bound_of = |time| {
            let mut histogram = Histogram::default();
            histogram.record(time);
            let (bound, _) = histogram.buckets().find(|(_, count)| *count == 1).unwrap();
            bound.map(|bound| bound.as_micros())
        };
        let nanos = [0, 2000, 2001, 4000, 4001, 1000 << 24, (1000 << 24) + 1, u64::MAX];
        let bounds = [Some(2), Some(2), Some(4), Some(4), Some(8), Some(1 << 24), None, None];
        assert_eq!(nanos.map(Duration::from_nanos).map(bound_of), bounds);
    }
}
