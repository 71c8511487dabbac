//! The settings that only plain clients meet, and the choice of their mode.

use std::time::Duration;

use mcm_proto::{Addr, Kind, LinkLayer, PortInfo};
use mix_proto::v5::Version;

/// The daemon's settings for plain clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Whatever device a client names, it gets the first one. Set on the `tcp` fabric.
    pub any_device: bool,
    /// `mcm_proxy_in`: without it, every card that has verbs receives by itself.
    pub proxy_in: bool,
    /// `mcm_mic0_mss` and `mcm_mic1_mss`: that card is MSS if the adapter's NUMA node is unknown.
    pub same_socket: [bool; 2],
    /// `mcm_retry_count`, to report.
    pub retries: u32,
    /// `mcm_req_timeout_ms`, to report.
    pub request_timeout: Duration,
    /// `mcm_rep_timeout_ms`, to report.
    pub reply_timeout: Duration,
    /// The host's CPU family and model, to report.
    pub cpu: (u32, u32),
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            any_device: false,
            proxy_in: true,
            same_socket: [true, false],
            retries: 10,
            request_timeout: Duration::from_secs(4),
            reply_timeout: Duration::from_secs(2),
            cpu: (0, 0),
        }
    }
}

/// Where a client runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its SCIF node: 0 is the host, 1 the first card.
    pub node: u16,
    /// The card's NUMA node; 0 if not known.
    pub numa_node: u16,
}

impl Profile {
    /// The mode for a client that opened `port` stating the address `own`; `None` if it can only
    /// be MSS, and the fabric has no adapter for it to receive on.
    pub(crate) fn mode(
        &self,
        version: Version,
        own: &Addr,
        card: Card,
        port: &PortInfo,
    ) -> Option<Kind> {
        let same_socket = match port.link_layer {
            LinkLayer::Tcp if version == Version::V4 => return None,
            _ if version == Version::V4 => true,
            _ if own.ep_map == Kind::FullOffload as u8 => return Some(Kind::FullOffload),
            LinkLayer::Tcp => false,
            _ if !self.proxy_in || port.device.starts_with("scif") => true,
            // The card connects from its GID 0, which peers can reach only if it is ours too.
            LinkLayer::Roce if own.qp.gid != port.gid => false,
            _ => match (port.limits.numa_node, card.node) {
                (Some(node), _) => node == card.numa_node,
                (None, node @ (1 | 2)) => self.same_socket[usize::from(node) - 1],
                (None, _) => false,
            },
        };
        Some(if same_socket { Kind::SameSocket } else { Kind::CrossSocket })
    }
}

#[cfg(test)]
mod tests {
    use mcm_proto::Gid;

    use super::*;

    #[test]
    fn the_mode_follows_the_client_the_fabric_and_the_topology() {
        use {Kind::*, LinkLayer::*, Version::*};
        let (ours, other) = (Gid([1; 16]), Gid([2; 16]));
        #[rustfmt::skip]
        let cases = [
            // version, asked, card's GID, node, link, device, adapter's NUMA node, proxy_in
            (V5, 4, ours, 1, InfiniBand, "qib0", Some(0), false, Some(FullOffload)),
            (V5, 4, ours, 1, Tcp, "tcp", None, true, Some(FullOffload)),
            (V5, 0, ours, 1, Tcp, "tcp", None, false, Some(CrossSocket)),
            (V4, 0, ours, 1, Tcp, "tcp", None, true, None),
            (V4, 0, ours, 2, InfiniBand, "mlx4_0", Some(1), true, Some(SameSocket)),
            (V5, 0, ours, 2, InfiniBand, "mlx4_0", Some(1), false, Some(SameSocket)),
            (V5, 0, other, 2, InfiniBand, "scif0", Some(1), true, Some(SameSocket)),
            (V5, 0, ours, 2, InfiniBand, "mlx4_0", Some(0), true, Some(SameSocket)),
            (V5, 0, ours, 1, InfiniBand, "mlx4_0", Some(1), true, Some(CrossSocket)),
            (V5, 0, ours, 1, InfiniBand, "mlx4_0", None, true, Some(SameSocket)),
            (V5, 0, ours, 2, InfiniBand, "mlx4_0", None, true, Some(CrossSocket)),
            (V5, 1, ours, 0, InfiniBand, "mlx4_0", None, true, Some(CrossSocket)),
            (V5, 0, ours, 1, Roce, "rxe0", None, true, Some(SameSocket)),
            (V5, 0, other, 1, Roce, "rxe0", None, true, Some(CrossSocket)),
        ];
        for case in cases {
            let (version, ep_map, gid, node, link_layer, device, numa, proxy_in, expected) = case;
            let mut own = Addr { ep_map, ..Addr::default() };
            own.qp.gid = gid;
            let device = device.to_owned();
            let mut port = PortInfo { device, link_layer, gid: ours, ..PortInfo::default() };
            port.limits.numa_node = numa;
            let profile = Profile { proxy_in, ..Profile::default() };
            let card = Card { node, numa_node: 0 };
            assert_eq!(profile.mode(version, &own, card, &port), expected, "{case:?}");
        }
    }
}
