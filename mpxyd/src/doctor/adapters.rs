//! Findings about the fabric, its devices, their ports and their GIDs.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::path::Path;

use proxy_io::fabric::host::{is_selected, rank_gids};
use proxy_io::fabric::verbs::NoUsablePort;

use super::report::{Level, Report};
use super::sysfs::{Device, Port};
use crate::config::Config;
use crate::daemon::fabric::Choice;

/// What there is to examine.
pub struct Host<'a> {
    pub devices: Vec<Device>,
    /// Opens a device as the fabric would.
    pub open: &'a dyn Fn(&str) -> io::Result<()>,
    /// Looks for a usable port as the daemon would.
    pub find_port: &'a dyn Fn() -> Result<(), NoUsablePort>,
    /// The fabric of the daemon, if one runs.
    pub running: Option<String>,
}

/// Reports on the fabric, and says whether it is verbs.
pub fn examine(config: &Config, host: &Host, report: &mut Report) -> bool {
    let has_adapter = host.devices.iter().any(|device| device.usable);
    let choice = Choice::new(config, has_adapter, host.find_port);
    let verbs = fabric(&choice, host, report);
    let passed_over = matches!(choice, Choice::UnusableAdapter(_));
    let selected = |device: &&Device| is_selected(config.device.as_deref(), &device.name, None);
    let (mut served, mut working) = (0, 0);
    for device in host.devices.iter().filter(selected) {
        if !device.usable {
            report.say(Level::Note, &device.name, "neither InfiniBand nor RoCE, so it is not used");
            continue;
        }
        let opens = !(verbs || passed_over) || access(device, host, report);
        let chosen =
            |port: &&Port| is_selected(config.device.as_deref(), &device.name, Some(port.number));
        for port in device.ports.iter().filter(chosen) {
            served += 1;
            working += usize::from(self::port(config, device, port, report) && opens);
        }
    }
    if verbs && working == 0 {
        let names: Vec<_> = host.devices.iter().map(|device| device.name.as_str()).collect();

        match &config.device {
            Some(wanted) if names.is_empty() => report.advise(
                Level::Fail,
                "device",
                format!("there is no {wanted}, nor any other RDMA device; the daemon waits for it"),
                "load the adapter's driver, or remove the `device` setting",
            ),
            None if names.is_empty() => report.advise(
                Level::Fail,
                "device",
                "this host has no RDMA device; the daemon waits for one",
                "load the adapter's driver, add Soft-RoCE with `rdma link add rxe0 type rxe netdev \
                 eth0`, or set `fabric tcp`",
            ),
            Some(wanted) if served == 0 => report.advise(
                Level::Fail,
                "device",
                format!("there is no {wanted}; the daemon waits for it"),
                format!("set `device` to one of {}, or to all", names.join(", ")),
            ),
            _ => report.advise(
                Level::Fail,
                "device",
                "no port can carry traffic; the daemon waits for one",
                "mend one as said above, or set `fabric tcp`",
            ),
        }
    }
    verbs
}

fn fabric(choice: &Choice, host: &Host, report: &mut Report) -> bool {
    match (host.running.as_deref(), choice) {
        // This user may well be unable to open what the daemon can.
        (Some("verbs"), Choice::UnusableAdapter(_)) => {
            report.say(Level::Ok, "fabric", "verbs, as the running daemon has found");
            return true;
        }
        (Some(running), _) if (running == "verbs") != choice.is_verbs() => {
            let text = format!("the running daemon uses {running}; these settings give {choice}");
            let fix = "restart it, or give doctor the daemon's own -O and --set";
            report.advise(Level::Warn, "fabric", text, fix);
            return running == "verbs";
        }
        (_, Choice::UnusableAdapter(_)) => {
            let fix = "mend a port as said below, or set `fabric tcp`";
            report.advise(Level::Warn, "fabric", choice, fix);
        }
        _ => report.say(Level::Ok, "fabric", choice),
    }
    choice.is_verbs()
}

/// Says whether the daemon can use the device.
fn access(device: &Device, host: &Host, report: &mut Report) -> bool {
    let Err(error) = (host.open)(&device.name) else { return true };
    if host.running.as_deref() == Some("verbs") {
        let text = format!("{error}; only the daemon needs to open it, and its clients do not");
        report.say(Level::Note, &device.name, text);
        return true;
    }
    let node = device.node.as_ref().map(|node| Path::new("/dev/infiniband").join(node));
    let fix = match (node, error.kind()) {
        // These name their own fix, or have none.
        (_, ErrorKind::Unsupported | ErrorKind::OutOfMemory) => {
            report.say(Level::Warn, &device.name, error);
            return false;
        }
        (None, _) => "load the kernel's verbs interface: `modprobe ib_uverbs`".into(),
        (Some(node), _) if !node.exists() => {
            format!("{} is missing; in a container, pass /dev/infiniband in", node.display())
        }
        (Some(node), ErrorKind::PermissionDenied) => {
            format!("let the daemon's user read and write {}", node.display())
        }
        _ => "install its user-space driver (ibverbs-providers), and try `ibv_devinfo`".into(),
    };
    report.advise(Level::Warn, &device.name, error, fix);
    false
}

/// Says whether the port can carry traffic.
fn port(config: &Config, device: &Device, port: &Port, report: &mut Report) -> bool {
    let subject = &format!("{} port {}", device.name, port.number);
    let interface = port.interface.as_deref().unwrap_or("INTERFACE");
    if port.state != "ACTIVE" {
        let fix = match port.state.as_str() {
            "INIT" | "ARMED" if !port.roce => "start a subnet manager, such as opensm".into(),
            _ if port.roce => format!("`ip link set {interface} up`, and check the cable"),
            _ => "check the cable and the switch port".into(),
        };
        report.advise(Level::Warn, subject, format!("its state is {}", port.state), fix);
        return false;
    }
    let is_in = |wanted: u16| port.pkeys.iter().any(|pkey| (pkey ^ wanted) & 0x7fff == 0);
    if let Some(wanted) = config.pkey.filter(|wanted| !is_in(*wanted)) {
        let text = format!("it is not in the partition of `pkey` {wanted:#06x}");
        let known: Vec<_> = port.pkeys.iter().map(|pkey| format!("{pkey:#06x}")).collect();
        let fix = format!("have the subnet manager add it, or set one of {}", known.join(", "));
        report.advise(Level::Warn, subject, text, fix);
        return false;
    }
    let mut gids = port.gids.clone();
    gids.retain(|entry| config.gid_index.is_none_or(|index| index == entry.index));
    if port.roce {
        rank_gids(&mut gids, config.listen.ip());
    }
    let add_address =
        format!("give it an address: `ip address add ADDRESS/LENGTH dev {interface}`");
    let Some(best) = gids.first() else {
        let indexes: Vec<_> = port.gids.iter().map(|entry| entry.index).collect();
        match config.gid_index {
            Some(index) if !indexes.is_empty() => {
                let fix = format!("set `gid_index` to one of {indexes:?}, or to auto");
                report.advise(Level::Warn, subject, format!("it has no GID at index {index}"), fix);
            }
            _ => report.advise(Level::Warn, subject, "it has no GID", add_address),
        }
        return false;
    };
    let (ip, index, rate) = (best.gid.ip(), best.index, &port.rate);
    if !port.roce {
        report.say(
            Level::Ok,
            subject,
            format!("active, InfiniBand, {rate}, LID {}, GID {ip}", port.lid),
        );
        return true;
    }
    let version = if best.v2 { 2 } else { 1 };
    let text = format!("active, RoCE v{version} on {interface}, {rate}, GID {ip} (index {index})");
    if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) && config.gid_index.is_none() {
        let text = format!("{text}; it is link-local, so peers with an IP address cannot answer");
        report.advise(Level::Warn, subject, text, add_address);
    } else {
        report.say(Level::Ok, subject, text);
    }
    true
}
