//! The daemon's state as `status --json` prints it. Fields are only ever added.

pub(crate) mod metrics;
mod overview;
mod text;

use std::collections::BTreeMap;

use mcm_proto::{Addr, Dialect, LinkLayer, PortInfo};
pub(crate) use overview::{Overview, Viewer};
pub use proxy_core::status::{ClientStatus, ConnectionStatus};
use proxy_core::{Budget, Resource};
use serde::{Deserialize, Serialize};
pub use text::render;

use crate::config::{SocketSettings, tenant_label};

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
    /// Totals since the start: of the daemon, or of the tenant whose socket was asked.
    pub counters: BTreeMap<String, u64>,
    /// What clients make the daemon hold, likewise.
    pub resources: BTreeMap<String, Usage>,
    /// The tenants that the asker may see.
    pub tenants: Vec<TenantStatus>,
}

/// How much of something finite is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Usage {
    pub held: u64,
    pub limit: Option<u64>,
}

/// What is held within `budget`.
pub(crate) fn resources(budget: Option<&Budget>) -> BTreeMap<String, Usage> {
    let usage = |resource| {
        let name = match resource {
            Resource::Pinned => "shared_bytes",
            Resource::Memory => "daemon_bytes",
            Resource::Mappings => "mappings",
            Resource::Descriptors => "descriptors",
            Resource::AdapterQueues => "adapter_queues",
        };
        let limit = Some(budget?.caps().of(resource)).filter(|limit| *limit < u64::MAX);
        Some((name.into(), Usage { held: budget?.held(resource), limit }))
    };
    Resource::ALL.into_iter().filter_map(usage).collect()
}

/// One tenant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TenantStatus {
    /// `default` for that of the main socket.
    pub name: String,
    /// Its socket.
    pub socket: String,
    /// How many clients it has.
    pub clients: usize,
    /// The totals of its data path.
    pub counters: BTreeMap<String, u64>,
    /// What its clients make the daemon hold.
    pub resources: BTreeMap<String, Usage>,
}

impl TenantStatus {
    pub(crate) fn new(socket: &SocketSettings, budget: Option<&Budget>) -> Self {
        let (name, socket) =
            (tenant_label(&socket.tenant).into(), socket.path.display().to_string());
        Self { name, socket, resources: resources(budget), ..Self::default() }
    }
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
    /// Whether data that lands directly is known to land in order, its last byte last.
    pub in_order: bool,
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
            in_order: port.limits.in_order,
            mcm_address: address(Dialect::Mcm),
            ucm_address: address(Dialect::Ucm),
        }
    }
}
