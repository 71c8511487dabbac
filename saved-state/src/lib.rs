//! What a daemon hands to the process that replaces it: plain data, written as JSON.
//!
//! Nothing is in flight by then, so it holds no fragment, stream, cipher or adapter object. Most
//! types here mirror a live one, which says what the fields mean, and has `save` and `restore`.
//! Enumerations that a protocol numbers are kept as those numbers.
//!
//! Each release reads the state of the one before. So a new field needs `#[serde(default)]`, and any
//! other change a new [`VERSION`] and a conversion. A test reads `tests/sim/tests/state-1.json`.
#![forbid(unsafe_code)]
#![allow(missing_docs)]

/// Declares types of the model.
macro_rules! model {
    ($($item:item)*) => {
        $(#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)] $item)*
    };
}

mod clients;
mod connections;
mod queues;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use clients::*;
pub use connections::*;
pub use queues::*;

/// The version that this release writes.
pub const VERSION: u32 = 1;
/// The oldest that it reads.
pub const OLDEST_VERSION: u32 = 1;

/// One of the descriptors that come with the state, by the number that it had in the old process.
pub type Descriptor = i32;
/// Totals by name.
pub type Counters = BTreeMap<String, u64>;

model! {
    /// What the new process is told first, while the old one still serves.
    pub struct Introduction {
        /// That of the state, which includes this.
        pub version: u32,
        /// Systemd follows the daemon from process to process.
        pub under_systemd: bool,
        /// Systemd has made the main socket, whatever the settings say.
        pub socket_activated: bool,
        /// The settings that connections rely on.
        pub socket: PathBuf,
        pub listen: SocketAddr,
        pub on_verbs: bool,
        pub encryption: bool,
        pub eager_completion: bool,
        pub workers: u16,
        /// For each tenant, a hash of each of its keys. The default tenant's name is empty.
        pub tenants: BTreeMap<String, Vec<String>>,
    }

    /// What the new process says after that, and again after the state.
    pub enum Verdict {
        Ready { release: String },
        Failed { why: String },
    }

    /// The state.
    pub struct Daemon {
        pub draining: bool,
        pub client_sockets: Vec<ClientSocket>,
        /// The UDP socket at the `listen` address, and on tcp the listener.
        pub udp: Descriptor,
        pub tcp: Option<Descriptor>,
        /// With `metrics_listen` as it was set.
        pub metrics: Option<(SocketAddr, Descriptor)>,
        /// The socket whose other end is with the process that stands in for a foreground daemon.
        pub keeper: Option<Descriptor>,
        pub ports: Vec<Port>,
        pub last_client: u64,
        pub clients_attached: u64,
        pub service: Service,
        pub workers: Vec<Worker>,
    }

    pub struct ClientSocket {
        pub socket: Descriptor,
        pub path: PathBuf,
        /// That of its file, if the file is the daemon's to remove at the end.
        pub inode: Option<u64>,
    }

    /// What a port's id stands for.
    pub struct Port {
        pub id: u16,
        pub device: String,
        pub number: u8,
    }

    pub struct Worker {
        /// The last id that it gave to an owner.
        pub serial: u64,
        pub next_qp_number: u32,
        pub clients: Vec<Client>,
        pub unsent_datagrams: Vec<UnsentDatagrams>,
        /// Peers that want to send datagrams, and have had no answer.
        pub datagram_requests: Vec<Request>,
        /// The totals of clients that are gone, by tenant.
        pub departed: BTreeMap<String, Counters>,
    }

    pub struct UnsentDatagrams {
        /// The client that pays for them, unless it has gone, and then another of the tenant does.
        pub client: u64,
        pub tenant: String,
        pub port: u16,
        pub destination: Address,
        pub messages: Vec<Vec<u8>>,
    }
}
