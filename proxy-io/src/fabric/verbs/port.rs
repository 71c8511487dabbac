//! A port as the control thread last saw it, and the paths that lead from it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use mcm_proto::{Gid, LinkLayer, PortId, PortInfo, QpAddr};
use mix_proto::model::PathOptions;
use parking_lot::RwLock;
use proxy_core::fabric::Path;

use super::sys::{Context, Destination, GlobalRoute, PathAttributes, PortState};
use crate::fabric::Options;
use crate::fabric::host::{GidEntry, rank_gids};
use crate::gateway::Lids;

/// The bit of a P_Key that makes a port a full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;
/// Soft-RoCE takes 7 retries to mean for ever.
const MAX_RETRIES: u8 = 6;

/// The ports that are present. Workers read it only to create something or to connect.
pub type PortTable = Arc<RwLock<HashMap<PortId, Arc<Port>>>>;

/// The bytes that a verbs MTU code stands for.
pub fn mtu_bytes(code: u8) -> u32 {
    128 << code.min(5)
}

/// Why a port carries no traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum PortProblem {
    #[error("is down")]
    Down,
    #[error("waits for a subnet manager")]
    Initialising,
    #[error("has no GID")]
    NoGid,
    #[error("has no GID at `gid_index` {0}")]
    NoGidAt(u8),
    #[error("has only the GID {}, which is not an address of this host (is IPv6 off?)", .0.ip())]
    GidUnassigned(Gid),
    #[error("is not in the partition of `pkey` {0:#06x}")]
    NotInPartition(u16),
}

/// Why there is no path to an address.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoPath {
    #[error("the address has no LID")]
    NoLid,
    #[error("the address has no GID, which this port needs, as a virtual function's does")]
    NoGid,
    #[error(
        "GID {} cannot be reached from our GID {}, which is of the other IP version; give both \
         ports addresses of one kind, or set `gid_index`", .to.ip(), .from.ip()
    )]
    OtherFamily { to: Gid, from: Gid },
    #[error("{0}")]
    UnknownLid(String),
}

/// What a device and the host say about a port.
pub struct PortFacts {
    pub state: PortState,
    /// In the order of the table.
    gids: Vec<GidEntry>,
    pkeys: Vec<u16>,
    /// The host's IP addresses.
    addresses: Vec<IpAddr>,
}

impl PortFacts {
    /// Asks them.
    pub fn query(context: &Context, port: u8) -> io::Result<Self> {
        let state = context.port(port)?;
        let indexes = (0..=u8::MAX).take(state.gid_table_len);
        let addresses = nix::ifaddrs::getifaddrs()?
            .filter_map(|interface| Some(interface.address?.as_sockaddr_in6()?.ip().into()));
        Ok(Self {
            state,
            gids: indexes.filter_map(|index| context.gid(port, index)).collect(),
            pkeys: (0..state.pkey_table_len).map(|index| context.pkey(port, index)).collect(),
            addresses: addresses.collect(),
        })
    }

    /// The GIDs that can be used, in the order of the table.
    fn usable_gids(&self, wanted: Option<u8>) -> Result<Vec<GidEntry>, PortProblem> {
        let mut gids = self.gids.clone();
        gids.retain(|entry| wanted.is_none_or(|index| index == entry.index));
        let first = *gids.first().ok_or(wanted.map_or(PortProblem::NoGid, PortProblem::NoGidAt))?;
        // The kernel lists a link-local GID made from the MAC address even where the interface has
        // no such address, and RoCE v2 cannot route without it.
        gids.retain(|entry| {
            let ip = entry.gid.ip();
            let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            let routed = entry.v2 && self.state.link_layer == LinkLayer::Roce;
            !(routed && link_local) || self.addresses.contains(&ip)
        });
        if gids.is_empty() { Err(PortProblem::GidUnassigned(first.gid)) } else { Ok(gids) }
    }

    /// The first entry for the `wanted` partition, or for any, preferring full membership.
    fn pkey_index(&self, wanted: Option<u16>) -> Result<u16, PortProblem> {
        let partition = |pkey: u16| pkey & !FULL_MEMBER;
        let fits =
            |pkey| partition(pkey) != 0 && wanted.is_none_or(|w| partition(w) == partition(pkey));
        let entries = (0..).zip(&self.pkeys).filter(|(_, pkey)| fits(**pkey));
        match (entries.min_by_key(|(_, pkey)| *pkey & FULL_MEMBER == 0), wanted) {
            (Some((index, _)), _) => Ok(index),
            (None, Some(wanted)) => Err(PortProblem::NotInPartition(wanted)),
            (None, None) => Ok(0),
        }
    }
}

/// A port.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// What clients are told.
    pub info: PortInfo,
    /// Why it is not active.
    pub problem: Option<PortProblem>,
    /// The inline data that its device grants, up to the setting.
    pub inline_size: u32,
    /// The partition of its datagrams.
    pub pkey: u16,
    pub(super) pkey_index: u16,
    /// Whether the settings hold connections to that partition too.
    pkey_is_set: bool,
    /// Tells its device from one that had the same name before.
    pub(super) serial: u64,
    pub(super) state: PortState,
    /// Best first.
    gids: Vec<GidEntry>,
    /// The index of `info.stock_gid`.
    stock_index: u8,
}

impl Port {
    /// Describes a port. `info` has what the facts do not: its names and its device's limits.
    pub(super) fn new(
        info: PortInfo,
        (serial, inline_size): (u64, u32),
        facts: &PortFacts,
        options: &Options,
    ) -> Self {
        let state @ PortState { link_layer, lid, mtu, .. } = facts.state;
        let (gids, pkey_index) =
            (facts.usable_gids(options.gid_index), facts.pkey_index(options.pkey));
        let problem = match state {
            PortState { initialising: true, .. } => Some(PortProblem::Initialising),
            PortState { active: false, .. } => Some(PortProblem::Down),
            _ => gids.as_ref().err().copied().or(pkey_index.err()),
        };
        let (mut gids, pkey_index) = (gids.unwrap_or_default(), pkey_index.unwrap_or(0));
        let stock = gids.first().copied();
        if link_layer == LinkLayer::Roce {
            rank_gids(&mut gids, options.listen.ip());
        }
        let gid = gids.first().map(|entry| entry.gid).unwrap_or_default();
        let real_lid = link_layer == LinkLayer::InfiniBand && lid != 0;
        let info = PortInfo {
            link_layer,
            active: problem.is_none(),
            lid: if real_lid { lid } else { options.lids.lid_of(gid.ip()) },
            gid,
            stock_gid: stock.map(|entry| entry.gid).unwrap_or_default(),
            gids: gids.iter().map(|entry| entry.gid).collect(),
            mtu,
            ..info
        };
        Self {
            info,
            problem,
            inline_size,
            pkey: facts.pkeys.get(usize::from(pkey_index)).copied().unwrap_or(0),
            pkey_index,
            pkey_is_set: options.pkey.is_some(),
            serial,
            state,
            gids,
            stock_index: stock.map_or(0, |entry| entry.index),
        }
    }

    /// The entry of the GID that it uses for MCM.
    pub fn gid_entry(&self) -> Option<GidEntry> {
        self.gids.first().copied()
    }

    /// Whether its packets all have a global route header.
    pub fn grh_required(&self) -> bool {
        self.state.grh_required
    }

    /// The partition of a connection. To a client, index 0 means "the usual one".
    pub(super) fn pkey_index_for(&self, options: &PathOptions) -> u16 {
        match options.pkey_index {
            index @ 1.. if !self.pkey_is_set => index.into(),
            _ => self.pkey_index,
        }
    }

    /// `to`, with what the link layer addresses by filled in.
    pub(super) fn complete(&self, to: QpAddr, lids: &Lids) -> Result<QpAddr, NoPath> {
        match self.info.link_layer {
            LinkLayer::InfiniBand if to.lid == 0 => Err(NoPath::NoLid),
            LinkLayer::InfiniBand if self.state.grh_required && to.gid.is_zero() => {
                Err(NoPath::NoGid)
            }
            LinkLayer::InfiniBand => Ok(to),
            _ => lids.complete(to, self.info.gid.ip()).map_err(NoPath::UnknownLid),
        }
    }

    /// The path to a complete address, from the GID `from` if the port has it.
    pub(super) fn destination(
        &self,
        to: QpAddr,
        from: Gid,
        options: &PathOptions,
    ) -> Result<Destination, NoPath> {
        let roce = self.info.link_layer == LinkLayer::Roce;
        let from =
            if self.info.gids.contains(&from) { from } else { self.info.gid_towards(to.gid) };
        if roce && from.ip().is_ipv4() != to.gid.ip().is_ipv4() {
            return Err(NoPath::OtherFamily { to: to.gid, from });
        }
        // A GID can be in the table twice, for RoCE v1 and v2. Stock peers use the first entry.
        let best = self.gids.iter().find(|entry| entry.gid == from).map_or(0, |entry| entry.index);
        let for_stock_peer = from == self.info.stock_gid && from != self.info.gid;
        let global = GlobalRoute {
            gid: to.gid,
            source: from,
            source_index: if for_stock_peer { self.stock_index } else { best },
            hop_limit: options.hop_limit.max(1),
            traffic_class: options.traffic_class,
        };
        let with_grh = self.state.grh_required || options.global && !to.gid.is_zero();
        Ok(Destination {
            port: self.info.number,
            lid: if roce { 0 } else { to.lid },
            service_level: options.service_level,
            global: with_grh.then_some(global),
        })
    }

    /// What a queue pair of a client with these `options` is connected with.
    pub(super) fn path(
        &self,
        path: &Path,
        options: &PathOptions,
        settings: &Options,
    ) -> Result<PathAttributes, NoPath> {
        let remote = QpAddr {
            lid: if path.remote.lid == 0 { path.route.lid } else { path.remote.lid },
            gid: if path.remote.gid.is_zero() { path.route.gid } else { path.remote.gid },
            qpn: path.remote.qpn,
        };
        let (remote, info) = (self.complete(remote, &settings.lids)?, &self.info);
        let ack_retry = options.ack_retry.min(MAX_RETRIES);
        Ok(PathAttributes {
            to: self.destination(remote, path.local_gid, options)?,
            qpn: remote.qpn,
            mtu: if path.mtu == 0 { info.mtu } else { path.mtu.min(info.mtu) },
            reads_in: path.reads_in.max(1).min(info.limits.max_reads_in),
            reads_out: path.reads_out.max(1).min(info.limits.max_reads_out),
            timers: PathOptions {
                ack_timer: ack_timer(options, settings.peer_timeout),
                ack_retry,
                ..*options
            },
        })
    }
}

/// The client's ACK timer, cut so that all retries fit in a third of `peer_timeout`. Adapters may
/// take twice as long as they are told to, and the last third is for the probe to be sent.
fn ack_timer(options: &PathOptions, peer_timeout: Duration) -> u8 {
    let one_try =
        peer_timeout.as_nanos() / 3 / (u128::from(options.ack_retry.min(MAX_RETRIES)) + 1);
    let longest = (one_try / 4096).max(2).ilog2().min(31) as u8;
    // 0 means for ever.
    if options.ack_timer == 0 { longest } else { options.ack_timer.min(longest) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    /// The table of a ConnectX adapter: each address for RoCE v1, then for v2.
    fn facts(link_layer: LinkLayer) -> PortFacts {
        let roce = link_layer == LinkLayer::Roce;
        let table = (0..).zip(["fe80::1", "fe80::1", "10.0.0.1", "10.0.0.1"]);
        let gids = table.map(|(index, ip)| GidEntry { index, gid: gid(ip), v2: index % 2 == 1 });
        PortFacts {
            state: PortState {
                active: true,
                initialising: false,
                link_layer,
                grh_required: roce,
                lid: 0,
                mtu: 5,
                gid_table_len: 256,
                pkey_table_len: 4,
            },
            gids: gids.take(if roce { 4 } else { 1 }).collect(),
            pkeys: vec![0x7fff, 0, 0x0012, 0x8012],
            addresses: vec![gid("fe80::1").ip()],
        }
    }

    fn port(facts: &PortFacts, options: Options) -> Port {
        Port::new(PortInfo { number: 1, ..PortInfo::default() }, (0, 0), facts, &options)
    }

    #[test]
    fn infiniband_goes_by_lid_and_has_a_grh_if_asked_or_required() {
        let (mut facts, usual) = (facts(LinkLayer::InfiniBand), PathOptions::default());
        let to = QpAddr { lid: 7, gid: gid("fe80::2"), qpn: 9 };
        let bare = QpAddr { gid: Gid::default(), ..to };
        let path = |port: &Port, options| {
            let path = port.destination(to, port.info.gid, &options).unwrap();
            (path.lid, path.global.map(|route| route.gid))
        };
        let physical = port(&facts, Options::default());
        assert_eq!(path(&physical, usual), (7, None));
        assert_eq!(path(&physical, PathOptions { global: true, ..usual }), (7, Some(to.gid)));
        assert_eq!(
            physical.complete(QpAddr { lid: 0, ..to }, &Lids::default()),
            Err(NoPath::NoLid)
        );
        assert_eq!(physical.complete(bare, &Lids::default()), Ok(bare));

        facts.state.grh_required = true;
        let function = port(&facts, Options::default());
        assert_eq!(path(&function, usual), (7, Some(to.gid)));
        assert_eq!(function.complete(bare, &Lids::default()), Err(NoPath::NoGid));
    }

    #[test]
    fn roce_uses_v2_except_towards_stock_peers() {
        let port = port(&facts(LinkLayer::Roce), Options::default());
        let index = |to| {
            let to = port.complete(to, &Lids::default()).unwrap();
            let path = port.destination(to, Gid::default(), &PathOptions::default()).unwrap();
            path.global.map(|route| (path.lid, route.gid, route.source_index)).unwrap()
        };
        assert_eq!(index(QpAddr { lid: 2, gid: Gid::default(), qpn: 9 }), (0, gid("10.0.0.2"), 3));
        assert_eq!(index(QpAddr { lid: 0, gid: gid("fe80::2"), qpn: 9 }), (0, gid("fe80::2"), 0));
    }

    #[test]
    fn without_ipv6_the_link_local_gid_is_passed_over_or_named() {
        let mut facts = facts(LinkLayer::Roce);
        facts.gids.retain(|entry| entry.v2);
        facts.addresses.clear();
        let auto = port(&facts, Options::default());
        assert_eq!((auto.problem, auto.info.stock_gid), (None, gid("10.0.0.1")));
        let to = QpAddr { lid: 0, gid: gid("fe80::2"), qpn: 9 };
        let error = auto.destination(to, Gid::default(), &PathOptions::default());
        assert_eq!(error, Err(NoPath::OtherFamily { to: to.gid, from: gid("10.0.0.1") }));
        let set = port(&facts, Options { gid_index: Some(1), ..Options::default() });
        assert_eq!(set.problem, Some(PortProblem::GidUnassigned(gid("fe80::1"))));
    }

    #[test]
    fn full_membership_is_preferred_and_the_setting_binds_clients() {
        let with =
            |pkey| port(&facts(LinkLayer::InfiniBand), Options { pkey, ..Options::default() });
        let asks = |pkey_index| PathOptions { pkey_index, ..PathOptions::default() };
        assert_eq!([0, 2].map(|index| with(None).pkey_index_for(&asks(index))), [3, 2]);
        assert_eq!(with(Some(0x0012)).pkey, 0x8012);
        assert_eq!(with(Some(0xffff)).pkey_index_for(&asks(2)), 0);
        let outside = with(Some(0x8013));
        assert_eq!(outside.problem, Some(PortProblem::NotInPartition(0x8013)));
        assert!(!outside.info.active);
    }

    #[test]
    fn retries_end_well_within_the_peer_timeout() {
        let timer = |ack_timer, seconds| {
            let options = PathOptions { ack_timer, ..PathOptions::default() };
            super::ack_timer(&options, Duration::from_secs(seconds))
        };
        // 7 tries of 4.096 µs × 2^18 take 7.5 s, which outlasts a short partition.
        assert_eq!([timer(20, 30), timer(0, 30), timer(14, 30)], [18, 18, 14]);
        assert_eq!([timer(20, 600), timer(20, 0)], [20, 1]);
    }
}
