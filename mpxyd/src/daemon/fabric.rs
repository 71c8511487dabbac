//! Choosing and opening the fabric.

use anyhow::Context;
use mio::Registry;
use proxy_io::Network;
use proxy_io::fabric::{self, Options, host, verbs_adapter_present};

use crate::config::{Config, FabricChoice};

const BUILD_WITH_VERBS: &str = "use the Debian package, or build with `--features verbs`";

/// Opens the fabric that `config` asks for.
pub fn open(config: &Config, registry: &Registry) -> anyhow::Result<Box<dyn Network>> {
    let options = config.fabric_options()?;
    let adapter = config.fabric == FabricChoice::Auto && verbs_adapter_present();
    if config.fabric == FabricChoice::Verbs || (adapter && cfg!(feature = "verbs")) {
        return open_verbs(&options, registry).context("cannot open the verbs fabric");
    }
    if adapter {
        tracing::warn!(
            "this host has an RDMA adapter, but this mpxyd was built without verbs and uses tcp; \
             {BUILD_WITH_VERBS}"
        );
    }
    fabric::tcp::open(&options, registry).context("cannot open the tcp fabric")
}

#[cfg(feature = "verbs")]
fn open_verbs(options: &Options, registry: &Registry) -> anyhow::Result<Box<dyn Network>> {
    Ok(fabric::verbs::open(options, registry)?)
}

#[cfg(not(feature = "verbs"))]
fn open_verbs(_: &Options, _: &Registry) -> anyhow::Result<Box<dyn Network>> {
    anyhow::bail!("this mpxyd was built without it; {BUILD_WITH_VERBS}")
}

/// Staging may take half of a memlock limit. The rest is for queues, rings and shared memory.
pub fn staging_budget(network: &dyn Network) -> Option<u64> {
    host::memlock_limit().filter(|_| network.name() == "verbs").map(|limit| limit / 2)
}
