//! Choosing and opening the fabric.

use std::sync::Arc;

use anyhow::Context;
use mio::Registry;
use proxy_io::Network;
use proxy_io::fabric::verbs::{self, NoUsablePort};
use proxy_io::fabric::{Options, host, tcp, verbs_adapter_present};
use proxy_io::handover::BoundSockets;

use crate::config::{Config, FabricChoice};

/// The fabric that the settings come to on a host, and why.
#[derive(Debug, thiserror::Error)]
pub enum Choice {
    #[error("verbs, as set")]
    VerbsSet,
    #[error("verbs, since `device` names {0}")]
    DeviceNamed(String),
    #[error("verbs, since this host has an RDMA adapter")]
    UsableAdapter,
    #[error("tcp, as set")]
    TcpSet,
    #[error("tcp, since this host has no RDMA adapter")]
    NoAdapter,
    #[error("tcp, since no port of this host's RDMA adapters can be used: {0}")]
    UnusableAdapter(NoUsablePort),
}

impl Choice {
    /// Decides. `find_port` is called only if the answer depends on it.
    pub fn new(
        config: &Config,
        has_adapter: bool,
        find_port: impl FnOnce() -> Result<(), NoUsablePort>,
    ) -> Self {
        match (config.fabric, &config.device) {
            (FabricChoice::Verbs, _) => Self::VerbsSet,
            (FabricChoice::Tcp, _) => Self::TcpSet,
            (FabricChoice::Auto, Some(device)) => Self::DeviceNamed(device.clone()),
            (FabricChoice::Auto, None) if !has_adapter => Self::NoAdapter,
            (FabricChoice::Auto, None) => {
                find_port().map_or_else(Self::UnusableAdapter, |()| Self::UsableAdapter)
            }
        }
    }

    /// Whether it is verbs.
    pub fn is_verbs(&self) -> bool {
        matches!(self, Self::VerbsSet | Self::DeviceNamed(_) | Self::UsableAdapter)
    }
}

/// Opens the fabric that `config` asks for, or else the one that the `inherited` sockets are of.
pub fn open(
    config: &Config,
    inherited: Option<BoundSockets>,
    registry: &Registry,
) -> anyhow::Result<Box<dyn Network>> {
    let options = Options { inherited: inherited.map(Arc::new), ..config.fabric_options()? };
    let choice = match &options.inherited {
        Some(sockets) if sockets.tcp.is_some() => Choice::TcpSet,
        Some(_) => Choice::VerbsSet,
        None => Choice::new(config, verbs_adapter_present(), || verbs::find_usable_port(&options)),
    };
    if let Choice::UnusableAdapter(_) = choice {
        tracing::warn!("the fabric is {choice}. Set `fabric verbs` to wait for a port instead");
    }
    let open = if choice.is_verbs() { verbs::open } else { tcp::open };
    let name = if choice.is_verbs() { "verbs" } else { "tcp" };
    open(&options, registry).with_context(|| match choice {
        Choice::DeviceNamed(device) => {
            format!("cannot open the {name} fabric for `device` {device}")
        }
        _ => format!("cannot open the {name} fabric"),
    })
}

/// Staging may take half of a memlock limit. The rest is for queues, rings and shared memory.
pub fn staging_budget(network: &dyn Network) -> Option<u64> {
    host::memlock_limit().filter(|_| network.name() == "verbs").map(|limit| limit / 2)
}
