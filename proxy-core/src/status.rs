//! A worker's state, for `status` and the metrics. The field names are part of `status --json`.

use serde::{Deserialize, Serialize};

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        /// Totals of the data path.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Counters {
            $(#[doc = $help] pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name, meaning and value.
            pub fn each(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> + use<> {
                [$((stringify!($name), $help, self.$name),)*].into_iter()
            }
        }

        impl std::ops::AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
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
    pub peer: String,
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
}

/// Everything that a worker can show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Snapshot {
    pub clients: Vec<ClientStatus>,
    pub connections: Vec<ConnectionStatus>,
    /// Since the start, closed clients included.
    pub counters: Counters,
}
