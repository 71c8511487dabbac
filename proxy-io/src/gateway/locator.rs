//! From targets and routes to the socket addresses of daemons, and back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use mcm_proto::{Gid, Route, Target};

use super::lids::Lids;

/// What is needed for that.
pub struct Locator {
    /// Our `listen` address, as bound.
    pub listen: SocketAddr,
    pub lids: Lids,
}

fn scope(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

impl Locator {
    /// Where the daemon named by `target` listens. `own` is our published address.
    pub fn locate(&self, target: Target, own: IpAddr) -> Result<SocketAddr, String> {
        let named = match target {
            Target::Ip(to) => to,
            // A host that is named by its synthetic LID alone.
            Target::Raw(to) if to.qp.qpn == 0 => {
                (self.lids.complete(to.qp, own)?.gid.ip(), 0).into()
            }
            Target::Raw(to) => self
                .lids
                .complete(to.qp, own)?
                .socket_addr()
                .ok_or_else(|| format!("{to} is not an address on the tcp fabric"))?,
        };
        let ip = match named.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let port = if named.port() == 0 { self.listen.port() } else { named.port() };
        let listen = self.listen.ip();
        if ip.is_multicast() {
            return Err(format!("{ip} is a multicast address"));
        }
        if listen != Ipv6Addr::UNSPECIFIED && listen.to_canonical().is_ipv4() != ip.is_ipv4() {
            return Err(format!(
                "{ip} cannot be reached from our `listen` address {listen}, which is of the other \
                 IP version; [::] serves both"
            ));
        }
        match (ip, scope(named), scope(self.listen)) {
            (IpAddr::V6(ip), theirs, ours) if ip.is_unicast_link_local() => match (theirs, ours) {
                (0, 0) => {
                    Err(format!("{ip} is link-local, so it needs an interface, as in {ip}%eth0"))
                }
                (1.., 1..) if theirs != ours => Err(format!(
                    "{ip}%{theirs} is on another interface than our `listen` address {}",
                    self.listen
                )),
                _ => Ok(SocketAddrV6::new(ip, port, 0, theirs.max(ours)).into()),
            },
            _ => Ok(SocketAddr::new(ip, port)),
        }
    }

    /// The route that [`Self::locate`] turns into `address`.
    pub fn route(&self, address: SocketAddr, lid: u16) -> Route {
        // Where `listen` names the interface, the GID stays the one that the peer publishes.
        let gid = if scope(self.listen) == 0 { Gid::scoped(address) } else { address.ip().into() };
        Route { lid, gid, qpn: address.port().into() }
    }
}

#[cfg(test)]
mod tests {
    use mcm_proto::Addr;

    use super::*;

    fn locate(listen: &str, to: &str) -> Result<String, String> {
        let locator = Locator { listen: listen.parse().unwrap(), lids: Lids::default() };
        let own = locator.listen.ip();
        let address = locator.locate(Target::Ip(to.parse().unwrap()), own)?;
        let raw = Target::Raw(Addr::published(locator.route(address, 1), None));
        assert_eq!(locator.locate(raw, own), Ok(address));
        Ok(address.to_string())
    }

    #[test]
    fn a_lid_alone_leads_to_our_port_on_its_host() {
        let locator = Locator { listen: "0.0.0.0:7".parse().unwrap(), lids: Lids::default() };
        let target = Target::Raw(Addr::published(Route { lid: 0x0203, ..Route::default() }, None));
        let found = locator.locate(target, "10.1.9.9".parse().unwrap());
        assert_eq!(found, Ok("10.1.2.3:7".parse().unwrap()));
    }

    #[test]
    fn a_link_local_address_keeps_its_interface() {
        assert_eq!(locate("[::]:7", "[fe80::2%3]:0").unwrap(), "[fe80::2%3]:7");
        assert_eq!(locate("[fe80::1%3]:7", "[fe80::2]:8").unwrap(), "[fe80::2%3]:8");
        assert_eq!(locate("[::]:7", "[2001:db8::2%3]:8").unwrap(), "[2001:db8::2]:8");
        assert_eq!(locate("[::]:7", "[::ffff:192.0.2.2]:8").unwrap(), "192.0.2.2:8");
        assert!(locate("[::]:7", "[fe80::2]:8").unwrap_err().contains("fe80::2%eth0"));
        assert!(
            locate("[fe80::1%3]:7", "[fe80::2%4]:8").unwrap_err().contains("another interface")
        );
    }
}
