//! The ports and addresses of the machines, which follow from their numbers.

use std::net::Ipv6Addr;

use mcm_proto::{DeviceLimits, Gid, LinkLayer, PortId, PortInfo, QpAddr, Target};

pub fn port_of(machine: usize) -> PortInfo {
    let gid = Gid([machine as u8 + 1; 16]);
    PortInfo {
        host: gid,
        host_lid: machine as u16 + 1,
        id: PortId(0),
        device: "sim0".into(),
        number: 1,
        link_layer: LinkLayer::InfiniBand,
        active: true,
        lid: machine as u16 + 1,
        gid,
        stock_gid: gid,
        gids: vec![gid],
        mcm_qpn: 0x12,
        ucm_qpn: 0x13,
        mtu: 5,
        limits: DeviceLimits {
            max_qp_wr: 16384,
            max_reads_in: 16,
            max_reads_out: 16,
            atomics: true,
            ..DeviceLimits::default()
        },
    }
}

/// How a program names queue pair `qpn` of a machine: by its GID, or else by its LID.
pub fn address_of(machine: usize, qpn: u32, by_gid: bool) -> QpAddr {
    let (port, nowhere) = (port_of(machine), QpAddr { qpn, ..QpAddr::default() });
    if by_gid {
        QpAddr { gid: port.host, ..nowhere }
    } else {
        QpAddr { lid: port.host_lid, ..nowhere }
    }
}

/// A machine's IP address.
pub fn target_of(machine: usize) -> Target {
    Target::Ip((Ipv6Addr::from(port_of(machine).host.0), 0).into())
}
