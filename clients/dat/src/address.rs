//! IA addresses: a `sockaddr_in`, a `sockaddr_in6`, or uDAPL's fabric address in place of the latter.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use mix_client::{Addr, Dialect, Opened, PeerInfo, Target};
use mix_proto::LinkLayer;

use crate::abi::constants::{INVALID_ADDRESS, INVALID_ADDRESS_UNSUPPORTED};
use crate::abi::structs::Pointer;
use crate::argument::In;
use crate::error::{Code, Result};

const INET: u16 = libc::AF_INET as u16;
const INET6: u16 = libc::AF_INET6 as u16;

/// Room for any of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Address([u8; Addr::LEN]);

impl Address {
    /// What the program hands to its peers.
    pub fn local(daemon: &Opened, dialect: Dialect) -> Self {
        match dialect {
            Dialect::Ucm => Addr::published(daemon.port.route(dialect), None).into(),
            _ if daemon.listen.ip().is_unspecified() && daemon.port.host.ip().is_ipv4() => {
                SocketAddr::new(daemon.port.host.ip(), daemon.listen.port()).into()
            }
            _ => daemon.listen.into(),
        }
    }

    /// An address at which `peer` can be called back.
    pub fn remote(daemon: &Opened, peer: &PeerInfo) -> Self {
        let (ip, port) = (peer.addr.qp.gid.ip(), peer.addr.qp.qpn as u16);
        match peer.dialect {
            Dialect::Scm => SocketAddr::new(ip, 0).into(),
            Dialect::Mcm if daemon.port.link_layer == LinkLayer::Tcp => {
                SocketAddr::new(ip, port).into()
            }
            _ => peer.addr.into(),
        }
    }

    /// Reads no further than the family says that the consumer's address reaches.
    pub fn read(from: In<u8>, position: u32) -> Result<Self> {
        let mut address = Self::default();
        address.0[..2].copy_from_slice(from.slice(2, position)?);
        let len = match address.family() {
            INET => 8,
            INET6 => Addr::LEN,
            _ => return Err(Code::new(INVALID_ADDRESS, INVALID_ADDRESS_UNSUPPORTED)),
        };
        address.0[..len].copy_from_slice(from.slice(len as i32, position)?);
        Ok(address)
    }

    pub fn family(&self) -> u16 {
        u16::from_ne_bytes([self.0[0], self.0[1]])
    }

    pub fn pointer(&self) -> Pointer {
        std::ptr::from_ref(self) as Pointer
    }

    pub fn target(&self, dialect: Dialect) -> Target {
        let [_, _, high, low, a, b, c, d, .., s0, s1, s2, s3] = self.0;
        let (port, fabric) = (u16::from_be_bytes([high, low]), Addr::from_bytes(&self.0));
        if self.family() == INET {
            Target::Ip(SocketAddr::from(([a, b, c, d], port)))
        } else if dialect != Dialect::Scm && fabric.qp.qpn != 0 {
            // A fabric address has its queue pair where IPv6 has a flow label.
            Target::Raw(fabric)
        } else {
            let (ip, scope) =
                (Ipv6Addr::from(fabric.qp.gid.0), u32::from_ne_bytes([s0, s1, s2, s3]));
            Target::Ip(SocketAddrV6::new(ip, port, 0, scope).into())
        }
    }
}

impl From<Addr> for Address {
    fn from(addr: Addr) -> Self {
        let mut bytes = addr.to_bytes();
        bytes[..2].copy_from_slice(&INET6.to_ne_bytes());
        Self(bytes)
    }
}

impl From<SocketAddr> for Address {
    fn from(addr: SocketAddr) -> Self {
        let mut bytes = [0; Addr::LEN];
        match addr {
            SocketAddr::V4(addr) => bytes[4..8].copy_from_slice(&addr.ip().octets()),
            SocketAddr::V6(addr) => {
                bytes[8..24].copy_from_slice(&addr.ip().octets());
                bytes[24..].copy_from_slice(&addr.scope_id().to_ne_bytes());
            }
        }
        bytes[..2].copy_from_slice(&if addr.is_ipv4() { INET } else { INET6 }.to_ne_bytes());
        bytes[2..4].copy_from_slice(&addr.port().to_be_bytes());
        Self(bytes)
    }
}

#[cfg(test)]
mod tests {
    use mix_proto::QpAddr;

    use super::*;

    #[test]
    fn each_form_of_address_becomes_its_target() {
        for text in ["192.0.2.1:7468", "192.0.2.1:0", "[2001:db8::1]:7468", "[fe80::1%3]:7468"] {
            let addr: SocketAddr = text.parse().unwrap();
            assert_eq!(Address::from(addr).target(Dialect::Mcm), Target::Ip(addr));
        }
        let fabric = Addr::published(QpAddr { lid: 7, qpn: 0x48, ..QpAddr::default() }, None);
        assert_eq!(Address::from(fabric).target(Dialect::Ucm), Target::Raw(fabric));
    }
}
