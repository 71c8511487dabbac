//! What the host says about its adapters and its locked-memory limit. Needs no RDMA library.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use mcm_proto::Gid;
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
    memlock_limit_of("self").unwrap_or_else(|_| {
        getrlimit(Resource::RLIMIT_MEMLOCK)
            .ok()
            .map(|limits| limits.0)
            .filter(|soft| *soft != RLIM_INFINITY)
    })
}

/// The same for the process with this name in `/proc`.
pub fn memlock_limit_of(process: &str) -> io::Result<Option<u64>> {
    let soft = first_word(process, "limits", "Max locked memory")?.parse().ok();
    let capabilities = u64::from_str_radix(&first_word(process, "status", "CapEff:")?, 16);
    // Only a capability in the first user namespace, which maps every user, lifts the limit.
    let map = fs::read_to_string(format!("/proc/{process}/uid_map"));
    let first_namespace = map.map_or(true, |map| map.contains("4294967295"));
    let exempt = first_namespace && capabilities.is_ok_and(|mask| mask & CAP_IPC_LOCK != 0);
    Ok(soft.filter(|_| !exempt))
}

/// The bytes that this process has registered, as the kernel counts them against the limit.
pub fn pinned_bytes() -> Option<u64> {
    Some(first_word("self", "status", "VmPin:").ok()?.parse::<u64>().ok()? << 10)
}

/// What follows `label` in a file of a process.
fn first_word(process: &str, file: &str, label: &str) -> io::Result<String> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}"))?;
    let word = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(word.ok_or(io::ErrorKind::InvalidData)?.to_owned())
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// Its value; never zero.
    pub gid: Gid,
    /// Whether it is for RoCE v2, which routers forward.
    pub v2: bool,
}

/// Sorts a RoCE port's GIDs, best first: RoCE v2, then the `listen` address, then IPv4, then other
/// routable addresses.
pub fn rank_gids(gids: &mut [GidEntry], listen: IpAddr) {
    gids.sort_by_key(|entry| {
        let ip = entry.gid.ip();
        let link_local = match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        (!entry.v2, ip != listen.to_canonical(), ip.is_ipv6(), link_local, entry.index)
    });
}

/// Whether the `device` setting, `name` or `name:port`, includes a port or, for `None`, a device.
pub fn is_selected(setting: Option<&str>, device: &str, port: Option<u8>) -> bool {
    let Some(setting) = setting else { return true };
    match setting.split_once(':') {
        None => setting == device,
        Some((name, number)) => {
            name == device && port.is_none_or(|port| number.parse() == Ok(port))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_v2_gid_of_the_listen_address_comes_first() {
        let table = ["fe80::1", "2001:db8::1", "10.0.0.1", "10.0.1.1"].repeat(2);
        let entry = |(index, ip): (u8, &str)| GidEntry {
            index,
            gid: ip.parse::<IpAddr>().unwrap().into(),
            v2: index >= 4,
        };
        let mut gids: Vec<_> = (0..).zip(table).map(entry).collect();
        let mut order = |listen: &str| {
            rank_gids(&mut gids, listen.parse().unwrap());
            gids.iter().take(5).map(|entry| entry.index).collect::<Vec<_>>()
        };
        assert_eq!(order("10.0.1.1"), [7, 6, 5, 4, 3]);
        assert_eq!(order("2001:db8::1"), [5, 6, 7, 4, 1]);
        assert_eq!(order("127.0.0.1"), [6, 7, 5, 4, 2]);
    }

    #[test]
    fn the_device_setting_names_a_device_or_one_port() {
        assert!(is_selected(None, "mlx5_0", Some(1)));
        assert!(is_selected(Some("mlx5_0"), "mlx5_0", Some(2)));
        assert!(is_selected(Some("mlx5_0:2"), "mlx5_0", None));
        assert!(!is_selected(Some("mlx5_0:2"), "mlx5_0", Some(1)));
        assert!(!is_selected(Some("mlx5_0"), "mlx5_1", None));
    }
}
