//! The settings that clients and connections rely on, and that an upgrade must therefore keep.

use anyhow::ensure;
use proxy_io::gateway::KeySet;
use saved_state::{Introduction, VERSION};

use crate::config::{Config, FabricChoice, tenant_label};

fn fingerprints(keys: &KeySet, tenant: &str) -> Vec<String> {
    keys.keys(tenant).secrets("mpxyd upgrade key fingerprint").map(hex::encode).collect()
}

/// The terms of a daemon that runs with `config` and `keys`, but for who supervises it.
pub fn introduce(config: &Config, keys: &KeySet, on_verbs: bool, workers: u16) -> Introduction {
    let tenants = config.tenants.keys().cloned().chain([String::new()]);
    Introduction {
        version: VERSION,
        under_systemd: false,
        socket_activated: false,
        socket: config.socket(),
        listen: config.listen,
        on_verbs,
        encryption: config.encryption,
        eager_completion: config.mcm_eager_completion,
        workers,
        tenants: tenants.map(|name| (name.clone(), fingerprints(keys, &name))).collect(),
    }
}

/// Checks new settings against those terms, and settles what they leave open.
pub fn meet(config: &mut Config, old: &Introduction) -> anyhow::Result<()> {
    if old.socket_activated {
        config.socket_path = Some(old.socket.clone());
    }
    let fabric = if old.on_verbs { FabricChoice::Verbs } else { FabricChoice::Tcp };
    let kept = [
        ("socket_path", config.socket() == old.socket),
        ("listen", config.listen == old.listen),
        ("fabric", [FabricChoice::Auto, fabric].contains(&config.fabric)),
        ("workers", config.workers.is_none_or(|workers| workers == old.workers)),
        ("encryption", config.encryption == old.encryption),
        ("mcm_eager_completion", old.eager_completion || !config.mcm_eager_completion),
    ];
    let changed: Vec<_> = kept.iter().filter(|(_, kept)| !kept).map(|(key, _)| *key).collect();
    ensure!(changed.is_empty(), "only a restart changes {}", changed.join(", "));
    if config.worker_count() != old.workers {
        config.workers = Some(old.workers);
    }
    let keys = config.keys()?;
    for (name, known) in &old.tenants {
        let label = tenant_label(name);
        ensure!(
            name.is_empty() || config.tenants.contains_key(name),
            "tenant {label} is no longer in the settings; reload them first, which closes its clients"
        );
        ensure!(
            fingerprints(&keys, name).iter().any(|key| known.contains(key)),
            "tenant {label} has none of its keys any more, so its connections could not resume; reload the settings first"
        );
    }
    Ok(())
}
