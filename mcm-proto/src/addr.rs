//! Addresses of connection services and queue pairs.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// What kind of endpoint a side is (`ep_map`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// HST: inbound data lands directly. Every SCM and UCM peer is one.
    Host = 1,
    /// MSS: a card that receives on a queue pair of its own.
    SameSocket = 2,
    /// MXS: a card with verbs, whose inbound data passes through proxy-in.
    CrossSocket = 3,
    /// MFO: no verbs at all.
    FullOffload = 4,
}

impl Kind {
    /// The kind with this `ep_map`, if there is one.
    pub fn from_wire(ep_map: u8) -> Option<Self> {
        [Self::Host, Self::SameSocket, Self::CrossSocket, Self::FullOffload]
            .into_iter()
            .find(|kind| *kind as u8 == ep_map)
    }

    /// Whether data reaches this kind through the WR and WC rings.
    pub fn uses_rings(self) -> bool {
        matches!(self, Self::CrossSocket | Self::FullOffload)
    }
}

const LINK_LOCAL: [u8; 4] = [0xfe, 0x80, 0, 0];

/// A port's global identifier. On the `tcp` fabric it holds an IP address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Whether no GID is stated.
    pub fn is_zero(self) -> bool {
        self.0 == [0; 16]
    }

    /// The GID of a daemon on `tcp`. A link-local address means nothing without its interface, so
    /// the interface's index goes in bytes 4 to 7, which such an address leaves zero. The result is
    /// of use on this host only, and [`QpAddr::socket_addr`] takes it apart again.
    pub fn scoped(address: SocketAddr) -> Self {
        let mut gid = Self::from(address.ip());
        if let SocketAddr::V6(address) = address
            && gid.0.starts_with(&LINK_LOCAL)
        {
            gid.0[4..8].copy_from_slice(&address.scope_id().to_be_bytes());
        }
        gid
    }

    /// The GID as an IP address; IPv4 if it is a mapped one.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

/// A queue pair on the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QpAddr {
    /// The port's LID; synthetic off InfiniBand.
    pub lid: u16,
    /// The port's GID; zero if not known.
    pub gid: Gid,
    /// The queue pair's number.
    pub qpn: u32,
}

impl QpAddr {
    /// The `listen` address that a route on `tcp` stands for, if it is one.
    pub fn socket_addr(self) -> Option<SocketAddr> {
        let port = u16::try_from(self.qpn).ok().filter(|port| *port != 0 && !self.gid.is_zero())?;
        let mut octets = self.gid.0;
        if !octets.starts_with(&LINK_LOCAL) {
            return Some(SocketAddr::new(self.gid.ip(), port));
        }
        let scope = u32::from_be_bytes([4, 5, 6, 7].map(|at| std::mem::take(&mut octets[at])));
        Some(SocketAddrV6::new(octets.into(), port, 0, scope).into())
    }
}

/// Where a connection service takes datagrams. On `tcp`, `qpn` is its UDP and TCP port.
pub type Route = QpAddr;

/// The 28-byte address that programs exchange out of band.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Addr {
    /// 10 in a published address, 0 inside a message.
    pub family: u16,
    /// The queue pair.
    pub qp: QpAddr,
    /// 0 in practice.
    pub port: u8,
    /// A [`Kind`], or anything else for unknown.
    pub ep_map: u8,
    /// Service level; unused.
    pub sl: u8,
    /// 2 for RC, 4 for UD.
    pub qp_type: u8,
}

impl Addr {
    /// Size on the wire.
    pub const LEN: usize = 28;

    /// The address to publish for the connection service at `route`.
    pub fn published(route: Route, kind: Option<Kind>) -> Self {
        let ep_map = kind.map_or(0, |kind| kind as u8);
        Self { family: 10, qp: route, port: 0, ep_map, sl: 0, qp_type: 4 }
    }

    /// Reads the wire form.
    pub fn from_bytes(b: &[u8; Self::LEN]) -> Self {
        let mut gid = Gid::default();
        gid.0.copy_from_slice(&b[8..24]);
        let lid = u16::from_be_bytes([b[2], b[3]]);
        let qpn = u32::from_be_bytes([b[4], b[5], b[6], b[7]]);
        Self {
            family: u16::from_le_bytes([b[0], b[1]]),
            qp: QpAddr { lid, gid, qpn },
            port: b[24],
            ep_map: b[25],
            sl: b[26],
            qp_type: b[27],
        }
    }

    /// The wire form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut b = [0; Self::LEN];
        b[..2].copy_from_slice(&self.family.to_le_bytes());
        b[2..4].copy_from_slice(&self.qp.lid.to_be_bytes());
        b[4..8].copy_from_slice(&self.qp.qpn.to_be_bytes());
        b[8..24].copy_from_slice(&self.qp.gid.0);
        b[24..].copy_from_slice(&[self.port, self.ep_map, self.sl, self.qp_type]);
        b
    }

    /// Reads the text form that `Display` writes: `mcm:` and 56 hexadecimal digits.
    pub fn from_text(text: &str) -> Option<Self> {
        let mut bytes = [0; Self::LEN];
        hex::decode_to_slice(text.strip_prefix("mcm:")?, &mut bytes).ok()?;
        Some(Self::from_bytes(&bytes))
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mcm:{}", hex::encode(self.to_bytes()))
    }
}

/// Whom to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// A daemon's `listen` address, where port 0 means our own daemon's port. For SCM, a host:
    /// the port is ignored.
    Ip(SocketAddr),
    /// A published address. MCM and UCM only. With queue pair 0 it names only a host, on any link
    /// by a synthetic LID, and that host's daemon is asked as for `Ip`.
    Raw(Addr),
}

impl Target {
    /// Whether the peer's daemon must be asked, by UDP, where it takes connection messages.
    pub fn needs_query(self) -> bool {
        match self {
            Self::Ip(_) => true,
            Self::Raw(addr) => addr.qp.qpn == 0 && addr.qp.lid != 0,
        }
    }
}
