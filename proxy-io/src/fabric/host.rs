//! What the host says about its adapters and its locked-memory limit. Needs no RDMA library.

use std::fs;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// Where the kernel lists RDMA devices.
pub const SYSFS_DEVICES: &str = "/sys/class/infiniband";

/// How to raise the locked-memory limit, for the end of a message.
pub const MEMLOCK_FIX: &str = "raise it with `ulimit -l unlimited` before starting mpxyd, \
    LimitMEMLOCK=infinity in its systemd unit, or memlock in /etc/security/limits.conf";

const CAP_IPC_LOCK: u64 = 1 << 14;

/// Whether the host has an InfiniBand or RoCE device, whatever the state of its ports.
pub fn verbs_adapter_present() -> bool {
    let Ok(devices) = fs::read_dir(SYSFS_DEVICES) else { return false };
    devices.flatten().any(|device| is_channel_adapter(&device.path()))
}

/// Whether the device at this sysfs path is one that MCM can run on. iWARP, usNIC and EFA devices
/// lack either datagrams or reliable queue pairs, and have other node types.
pub fn is_channel_adapter(device: &Path) -> bool {
    fs::read_to_string(device.join("node_type")).is_ok_and(|kind| kind.starts_with("1:"))
}

/// The bytes that this process may register with an adapter; `None` if there is no limit.
pub fn memlock_limit() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let capabilities = own_status("CapEff").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    // Only a capability in the first user namespace, which maps every user, lifts the limit.
    let first_namespace =
        fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"));
    let exempt = first_namespace && capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0);
    (soft != RLIM_INFINITY && !exempt).then_some(soft)
}

/// The bytes that this process has registered, as the kernel counts them against the limit.
pub fn pinned_bytes() -> Option<u64> {
    Some(own_status("VmPin")?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn own_status(field: &str) -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}
