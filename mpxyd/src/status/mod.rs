//! The daemon's state as `status --json` prints it. Fields are only ever added.

pub(crate) mod metrics;
mod text;

use std::collections::{BTreeMap, HashSet};

use mcm_proto::{Addr, Dialect, LinkLayer, PortInfo};
pub use proxy_core::status::{ClientStatus, ConnectionStatus};
use serde::{Deserialize, Serialize};
pub use text::render;

/// Rises only if a field changes its meaning.
pub const FORMAT: u32 = 1;

/// A counter's name, meaning and value.
pub(crate) type Counter = (&'static str, &'static str, u64);

/// One look at a daemon.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// [`FORMAT`].
    pub format: u32,
    /// The version that is running, which may be older than the one installed.
    pub version: String,
    /// The daemon's process.
    pub pid: u32,
    /// Since it started.
    pub uptime_ms: u64,
    /// `running`, `draining` or `stopping`.
    pub state: String,
    /// `tcp` or `verbs`.
    pub fabric: String,
    /// The `listen` address, as bound.
    pub listen: String,
    /// The `metrics_listen` address, as bound.
    pub metrics_listen: Option<String>,
    /// Worker threads.
    pub workers: u16,
    /// The ports that are present.
    pub ports: Vec<PortStatus>,
    /// The clients that the asking user may see.
    pub clients: Vec<ClientStatus>,
    /// The number of other clients.
    pub hidden_clients: usize,
    /// The connections of `clients`.
    pub connections: Vec<ConnectionStatus>,
    /// Totals since the start, for all users.
    pub counters: BTreeMap<String, u64>,
}

/// One port of the fabric.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct PortStatus {
    pub device: String,
    pub number: u8,
    /// `tcp`, `infiniband` or `roce`.
    pub link_layer: String,
    pub active: bool,
    pub lid: u16,
    pub gid: String,
    /// In bytes.
    pub mtu: u32,
    /// The text form that `--to` takes.
    pub mcm_address: String,
    /// The same, with `--cm ucm`.
    pub ucm_address: String,
}

impl From<&PortInfo> for PortStatus {
    fn from(port: &PortInfo) -> Self {
        let address = |dialect| Addr::published(port.route(dialect), None).to_string();
        let link_layer = match port.link_layer {
            LinkLayer::Tcp => "tcp",
            LinkLayer::InfiniBand => "infiniband",
            LinkLayer::Roce => "roce",
        };
        Self {
            device: port.device.clone(),
            number: port.number,
            link_layer: link_layer.into(),
            active: port.active,
            lid: port.lid,
            gid: port.gid.ip().to_string(),
            mtu: 128 << port.mtu.min(5),
            mcm_address: address(Dialect::Mcm),
            ucm_address: address(Dialect::Ucm),
        }
    }
}

impl Status {
    /// What a user who is neither root nor the daemon's may see.
    pub fn seen_by(&self, uid: u32) -> Self {
        let mut seen = self.clone();
        seen.clients.retain(|client| client.uid == uid);
        seen.hidden_clients += self.clients.len() - seen.clients.len();
        let own: HashSet<u64> = seen.clients.iter().map(|client| client.id).collect();
        seen.connections.retain(|connection| own.contains(&connection.client));
        seen
    }
}
