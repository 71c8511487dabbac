//! What the host can spare, and how the settings divide it among tenants, users and clients.

use std::fs;
use std::path::Path;

use nix::sys::resource::{Resource as Rlimit, getrlimit};
use proxy_core::{Caps, Limits, Resource};

use super::{Config, Tenant, tenant_label};

/// What the kernel lets this process have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostLimits {
    /// Bytes: the least of the host's memory, its cgroups' limits and its address space.
    pub memory: u64,
    /// Entries of its memory map.
    pub mappings: u64,
    /// Descriptors that it may still open for clients.
    pub descriptors: u64,
    /// Queue pairs of its smallest adapter; `None` until one is known.
    pub adapter_queues: Option<u64>,
}

fn number_in(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The lowest memory limit of the cgroups in `membership`, which is `/proc/PID/cgroup`, and of
/// those above them, in the hierarchies mounted under `root`.
fn cgroup_memory(root: &Path, membership: &str) -> Option<u64> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.into(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // In a container the mount's root may be the group itself. The walk ends there.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| number_in(&mount.join(group).join(file))).min()
    });
    limits.min()
}

impl HostLimits {
    /// Looks at the system, and keeps `reserved` descriptors for the daemon's own needs.
    pub fn measure(reserved: u64) -> Self {
        let soft = |limit| getrlimit(limit).ok().map(|(soft, _)| soft);
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let memory = [
            nix::sys::sysinfo::sysinfo().ok().map(|system| system.ram_total()),
            cgroup_memory(Path::new("/sys/fs/cgroup"), &membership),
            soft(Rlimit::RLIMIT_AS),
        ];
        let open = fs::read_dir("/proc/self/fd").map_or(64, |files| files.count() as u64);
        Self {
            memory: memory.into_iter().flatten().min().unwrap_or(u64::MAX),
            adapter_queues: None,
            mappings: number_in(Path::new("/proc/sys/vm/max_map_count")).unwrap_or(65530),
            descriptors: soft(Rlimit::RLIMIT_NOFILE)
                .unwrap_or(1024)
                .saturating_sub(open + reserved),
        }
    }

    fn eighths_of_memory(&self, count: u64) -> u64 {
        (self.memory / 8 * count).min(1 << 50)
    }
}

/// The bounds of one tenant, of each of its users, and of each of their clients.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TenantLimits {
    pub tenant: Caps,
    pub user: Caps,
    pub client: Caps,
    pub per_client: Limits,
    pub clients: Option<u32>,
    pub clients_per_user: u32,
}

/// No bound but on pinned memory.
fn pinning(bytes: Option<u64>) -> Caps {
    Caps::NONE.with(Resource::Pinned, bytes.unwrap_or(u64::MAX))
}

/// `config`, with a number for each amount of memory that is `auto`.
#[must_use]
pub(super) fn sized_for(config: &Config, host: &HostLimits) -> Config {
    let or = |given: Option<u64>, eighths| given.or(Some(host.eighths_of_memory(eighths)));
    Config {
        max_pinned_total: or(config.max_pinned_total, 6),
        max_pinned_per_user: or(config.max_pinned_per_user, 5),
        max_memory_per_client: or(config.max_memory_per_client, 4),
        max_daemon_memory: or(config.max_daemon_memory, 2),
        ..config.clone()
    }
}

/// The bounds of all clients together.
pub fn daemon_caps(config: &Config, host: &HostLimits) -> Caps {
    let sized = sized_for(config, host);
    pinning(sized.max_pinned_total)
        .with(Resource::Memory, sized.max_daemon_memory.unwrap_or(u64::MAX))
        // A process without a mapping to spare cannot even allocate, so a quarter is kept.
        .with(Resource::Mappings, host.mappings / 4 * 3)
        .with(Resource::Descriptors, host.descriptors)
        // The kernel and other programs need some too.
        .with(Resource::AdapterQueues, host.adapter_queues.map_or(u64::MAX, |all| all - all / 8))
}

/// The bounds within each tenant, by name. The default tenant's is empty.
pub fn tenant_limits(config: &Config, host: &HostLimits) -> Vec<(String, TenantLimits)> {
    let (sized, unset) = (sized_for(config, host), Tenant::default());
    let names = config.tenant_sockets().map(|socket| socket.tenant).chain([String::new()]);
    let with_limits = |name: String| {
        let limits = limits_of(&sized, config.tenants.get(tenant_label(&name)).unwrap_or(&unset));
        (name, limits)
    };
    names.map(with_limits).collect()
}

fn limits_of(config: &Config, own: &Tenant) -> TenantLimits {
    let tenant = pinning(own.max_pinned_total)
        .with(Resource::Memory, own.max_daemon_memory.unwrap_or(u64::MAX))
        .with_rates(own.max_bytes_per_second, own.max_operations_per_second);
    let client = pinning(own.max_memory_per_client.or(config.max_memory_per_client))
        .with_rates(config.max_bytes_per_second, config.max_operations_per_second);
    TenantLimits {
        tenant,
        user: pinning(own.max_pinned_per_user.or(config.max_pinned_per_user)),
        client,
        per_client: Limits {
            regions_per_client: own.max_regions_per_client.unwrap_or(config.max_regions_per_client),
            qps_per_client: own.max_qps_per_client.unwrap_or(config.max_qps_per_client),
            requests_per_client: own
                .max_requests_per_client
                .unwrap_or(config.max_requests_per_client),
        },
        clients: own.max_clients,
        clients_per_user: own.max_clients_per_user.unwrap_or(config.max_clients_per_user),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    #[test]
    fn the_lowest_limit_above_a_cgroup_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/memory.max", "4096\n"),
            ("a/b/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9000\n"),
            ("memory/c/memory.limit_in_bytes", "700\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let limit = |membership| cgroup_memory(root.path(), membership);
        assert_eq!(limit("0::/a/b\n"), Some(4096));
        assert_eq!(limit("5:cpu:/a\n4:memory:/c\n0::/\n"), Some(700));
        assert_eq!(limit("4:memory:/not/seen/in/a/container\n"), Some(9000));
        assert_eq!(limit("0::/\n"), None);
    }

    #[test]
    fn memory_limits_follow_the_host_unless_they_are_set() {
        let text = b"max_pinned_per_user 1M\ntenant.red.socket_path /r\ntenant.red.max_memory_per_client 8K";
        let config = parse("f", text, &[]).unwrap().config;
        let host = HostLimits {
            memory: 8 << 30,
            mappings: 1000,
            descriptors: 10,
            adapter_queues: Some(80),
        };
        let all = daemon_caps(&config, &host);
        assert_eq!((all.of(Resource::Pinned), all.of(Resource::Memory)), (6 << 30, 2 << 30));
        assert_eq!(all.of(Resource::AdapterQueues), 70);
        let pinned = tenant_limits(&config, &host).into_iter().map(|(name, limits)| {
            (name, limits.user.of(Resource::Pinned), limits.client.of(Resource::Pinned))
        });
        let expected = [("red".into(), 1 << 20, 8 << 10), (String::new(), 1 << 20, 4 << 30)];
        assert_eq!(Vec::from_iter(pinned), expected);
    }
}
