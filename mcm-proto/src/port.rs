//! What is known about a local port of the fabric.

use crate::{Dialect, Gid, Route};

/// Names a device port for the life of the daemon, also while the device is away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId(pub u16);

/// What carries a port's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkLayer {
    /// The embedded fabric.
    #[default]
    Tcp,
    /// Addressed by LID.
    InfiniBand,
    /// Addressed by GID.
    Roce,
}

/// A device's limits and identity, named as in verbs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct DeviceLimits {
    pub firmware: String,
    pub node_guid: u64,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub port_count: u8,
    pub max_mr_size: u64,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_srq_wr: u32,
    /// Reads and atomics that one queue pair accepts at once.
    pub max_reads_in: u8,
    /// Reads and atomics that one queue pair can have on the wire.
    pub max_reads_out: u8,
    pub atomics: bool,
    /// Whether a message's last byte is sure to land last in a direct domain. In a staged one it
    /// always does.
    pub in_order: bool,
    /// `None` where the system does not say.
    pub numa_node: Option<u16>,
}

/// A local port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortInfo {
    /// Its handle.
    pub id: PortId,
    /// The device's name; `tcp` for the embedded fabric.
    pub device: String,
    /// The port's number on the device, from 1.
    pub number: u8,
    /// What carries its traffic.
    pub link_layer: LinkLayer,
    /// Whether the link is up.
    pub active: bool,
    /// Never 0: synthetic off InfiniBand.
    pub lid: u16,
    /// The GID for MCM.
    pub gid: Gid,
    /// The daemon's published IP address, as a GID, by which programs name its queue pairs. On
    /// `tcp` it equals `gid`.
    pub host: Gid,
    /// The synthetic LID of `host`, by which programs may name it instead. On `tcp` it equals `lid`.
    pub host_lid: u16,
    /// The GID for connecting to stock SCM and UCM peers: index 0 unless one is configured.
    pub stock_gid: Gid,
    /// Every usable GID, best first.
    pub gids: Vec<Gid>,
    /// The queue pair that takes MCM datagrams. On `tcp`, the port number.
    pub mcm_qpn: u32,
    /// The same for UCM.
    pub ucm_qpn: u32,
    /// The active MTU as a verbs code: 1 is 256 bytes, 5 is 4096.
    pub mtu: u8,
    /// The device.
    pub limits: DeviceLimits,
}

impl PortInfo {
    /// Where this port takes a dialect's datagrams.
    pub fn route(&self, dialect: Dialect) -> Route {
        match dialect {
            Dialect::Mcm => Route { lid: self.lid, gid: self.gid, qpn: self.mcm_qpn },
            Dialect::Scm | Dialect::Ucm => {
                Route { lid: self.lid, gid: self.stock_gid, qpn: self.ucm_qpn }
            }
        }
    }

    /// The GID to answer `peer` from. RoCE needs both ends in one family, and of several VLANs
    /// the one that shares the longest prefix with the peer is most likely its own.
    pub fn gid_towards(&self, peer: Gid) -> Gid {
        let family = |gid: Gid| (gid.ip().is_ipv4(), gid.0[..2] == [0xfe, 0x80]);
        if self.link_layer != LinkLayer::Roce || peer.is_zero() {
            return self.gid;
        }
        let differing = |gid: &Gid| {
            let bits = u128::from_be_bytes(gid.0) ^ u128::from_be_bytes(peer.0);
            u128::BITS - bits.leading_zeros()
        };
        let known = [self.gid].into_iter().chain(self.gids.iter().copied());
        known.filter(|gid| family(*gid) == family(peer)).min_by_key(differing).unwrap_or(self.gid)
    }
}
