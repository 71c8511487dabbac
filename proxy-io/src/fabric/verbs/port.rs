//! A port as the control thread last saw it, and the paths that lead from it.

use std::collections::HashMap;
use std::sync::Arc;

use mcm_proto::{Gid, LinkLayer, PortId, PortInfo, QpAddr};
use mix_proto::model::PathOptions;
use parking_lot::RwLock;

use super::sys::{Context, Destination, GlobalRoute, PortState};
use crate::fabric::Options;
use crate::fabric::host::{GidEntry, rank_gids};
use crate::gateway::Lids;

/// The ports that are present. Workers read it only to create a domain or to connect.
pub type PortTable = Arc<RwLock<HashMap<PortId, Arc<Port>>>>;

/// A port.
#[derive(Debug, PartialEq)]
pub struct Port {
    pub info: PortInfo,
    /// Tells its device from one that had the same name before.
    pub serial: u64,
    /// Best first.
    gids: Vec<GidEntry>,
    /// The index of `info.stock_gid`.
    stock_index: u8,
}

impl Port {
    /// Describes a port, given what names it: its handle, number and datagram queue pairs.
    pub fn new(
        names: PortInfo,
        serial: u64,
        context: &Context,
        state: PortState,
        options: &Options,
    ) -> Self {
        let PortState { active, link_layer, lid, mtu, mut gids } = state;
        gids.retain(|entry| options.gid_index.is_none_or(|index| index == entry.index));
        let stock = gids.first().copied();
        if link_layer == LinkLayer::Roce {
            rank_gids(&mut gids, options.listen.ip());
        }
        let gid = gids.first().map(|entry| entry.gid).unwrap_or_default();
        let real_lid = link_layer == LinkLayer::InfiniBand && lid != 0;
        let info = PortInfo {
            device: context.name.clone(),
            link_layer,
            active: active && !gids.is_empty(),
            lid: if real_lid { lid } else { options.lids.lid_of(gid.ip()) },
            gid,
            stock_gid: stock.map(|entry| entry.gid).unwrap_or_default(),
            gids: gids.iter().map(|entry| entry.gid).collect(),
            mtu,
            limits: context.limits.clone(),
            ..names
        };
        Self { info, serial, gids, stock_index: stock.map_or(0, |entry| entry.index) }
    }

    /// `to`, with what the link layer addresses by filled in.
    pub fn complete(&self, to: QpAddr, lids: &Lids) -> Result<QpAddr, String> {
        match self.info.link_layer {
            LinkLayer::InfiniBand if to.lid == 0 => Err("the address has no LID".into()),
            LinkLayer::InfiniBand => Ok(to),
            _ => lids.complete(to, self.info.gid.ip()),
        }
    }

    /// The path to a complete address, from the GID `from` if the port has it.
    pub fn destination(&self, to: QpAddr, from: Gid, options: &PathOptions) -> Destination {
        let roce = self.info.link_layer == LinkLayer::Roce;
        let from =
            if self.info.gids.contains(&from) { from } else { self.info.gid_towards(to.gid) };
        // A GID can be in the table twice, for RoCE v1 and v2. Stock peers use the first entry.
        let best = self.gids.iter().find(|entry| entry.gid == from).map_or(0, |entry| entry.index);
        let for_stock_peer = from == self.info.stock_gid && from != self.info.gid;
        let global = GlobalRoute {
            gid: to.gid,
            source_index: if for_stock_peer { self.stock_index } else { best },
            hop_limit: options.hop_limit.max(1),
            traffic_class: options.traffic_class,
        };
        Destination {
            port: self.info.number,
            lid: if roce { 0 } else { to.lid },
            service_level: options.service_level,
            global: (roce || options.global && !to.gid.is_zero()).then_some(global),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    /// A port with the table of a ConnectX adapter: each address for RoCE v1, then for v2.
    fn port(link_layer: LinkLayer) -> Port {
        let table = [(3, "10.0.0.1"), (1, "fe80::1"), (2, "10.0.0.1"), (0, "fe80::1")];
        let gids = table.map(|(index, ip)| GidEntry { index, gid: gid(ip), v2: index % 2 == 1 });
        let info = PortInfo {
            number: 1,
            link_layer,
            gid: gid("10.0.0.1"),
            stock_gid: gid("fe80::1"),
            gids: gids.map(|entry| entry.gid).into(),
            ..PortInfo::default()
        };
        Port { info, serial: 0, gids: gids.into(), stock_index: 0 }
    }

    #[test]
    fn infiniband_goes_by_lid_and_has_a_grh_only_if_asked() {
        let (port, mut options) = (port(LinkLayer::InfiniBand), PathOptions::default());
        let to = QpAddr { lid: 7, gid: gid("fe80::2"), qpn: 9 };
        let path = port.destination(to, port.info.gid, &options);
        assert_eq!((path.lid, path.global), (7, None));
        options.global = true;
        assert_eq!(port.destination(to, port.info.gid, &options).global.unwrap().gid, to.gid);
        assert!(port.complete(QpAddr { lid: 0, ..to }, &Lids::default()).is_err());
    }

    #[test]
    fn roce_uses_v2_except_towards_stock_peers() {
        let port = port(LinkLayer::Roce);
        let index = |to| {
            let to = port.complete(to, &Lids::default()).unwrap();
            let path = port.destination(to, Gid::default(), &PathOptions::default());
            path.global.map(|route| (path.lid, route.gid, route.source_index)).unwrap()
        };
        assert_eq!(index(QpAddr { lid: 2, gid: Gid::default(), qpn: 9 }), (0, gid("10.0.0.2"), 3));
        assert_eq!(index(QpAddr { lid: 0, gid: gid("fe80::2"), qpn: 9 }), (0, gid("fe80::2"), 0));
    }
}
