//! Which settings a running daemon can change.

use super::{Config, KEYS};

/// `config`, with those of `new` that SIGHUP can change.
#[must_use]
pub fn reloaded(config: &Config, new: &Config) -> Config {
    Config {
        log_level: new.log_level,
        mcm_perf_profile: new.mcm_perf_profile,
        key_file: new.key_file.clone(),
        tenants: new.tenants.clone(),
        max_clients: new.max_clients,
        max_clients_per_user: new.max_clients_per_user,
        max_pinned_total: new.max_pinned_total,
        max_pinned_per_user: new.max_pinned_per_user,
        max_memory_per_client: new.max_memory_per_client,
        max_daemon_memory: new.max_daemon_memory,
        max_regions_per_client: new.max_regions_per_client,
        max_qps_per_client: new.max_qps_per_client,
        max_requests_per_client: new.max_requests_per_client,
        max_bytes_per_second: new.max_bytes_per_second,
        max_operations_per_second: new.max_operations_per_second,
        ..config.clone()
    }
}

/// The keys in which `new` differs from `config`, and which only a restart changes.
pub fn needing_restart(config: &Config, new: &Config) -> Vec<&'static str> {
    let reloaded = reloaded(config, new);
    let differing = KEYS.iter().filter(|key| (key.show)(&reloaded) != (key.show)(new));
    differing.map(|key| key.name).collect()
}
