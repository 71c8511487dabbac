//! The daemon's ports, and how peers are told apart and named on each.

use crate::{Gid, LinkLayer, PortId, PortInfo, Route};

/// A peer's connection service, reduced to what identifies it on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Host {
    Lid(u16, u32),
    Gid(Gid, u32),
}

#[derive(Debug, Default)]
pub(super) struct Ports(pub Vec<PortInfo>);

impl Ports {
    pub fn get(&self, id: PortId) -> Option<&PortInfo> {
        self.0.iter().find(|port| port.id == id)
    }

    /// Whether the port is there, and on such a link.
    pub fn is(&self, id: PortId, link: LinkLayer) -> bool {
        self.get(id).is_some_and(|port| port.link_layer == link)
    }

    pub fn host(&self, port: PortId, route: Route) -> Host {
        match self.is(port, LinkLayer::InfiniBand) {
            true => Host::Lid(route.lid, route.qpn),
            false => Host::Gid(route.gid, route.qpn),
        }
    }

    /// How logs name the connection service at `route`.
    pub fn host_name(&self, port: PortId, route: Route) -> String {
        let Route { lid, gid, qpn } = route;
        match route.socket_addr() {
            Some(address) if self.is(port, LinkLayer::Tcp) => address.to_string(),
            _ if self.is(port, LinkLayer::InfiniBand) || gid.is_zero() => {
                format!("lid {lid} qp {qpn:#x}")
            }
            _ => format!("gid {} qp {qpn:#x}", gid.ip()),
        }
    }
}
