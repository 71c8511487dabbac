//! Synthetic LIDs, for clients that name a peer by LID alone where the fabric has none.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use mcm_proto::{Gid, Route};

/// Maps LIDs to IP addresses and back. Without an entry, a LID is the low 16 bits of an address
/// whose other bits are ours.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lids(pub Vec<(u16, IpAddr)>);

/// Stands for an address that ends in 16 zero bits, since old clients refuse LID 0. The address
/// that would have this LID is a broadcast address.
const IN_PLACE_OF_ZERO: u16 = 0xffff;

impl Lids {
    /// The LID of the host at `ip`; never 0.
    pub fn lid_of(&self, ip: IpAddr) -> u16 {
        let listed = self.0.iter().find(|entry| entry.1.to_canonical() == ip.to_canonical());
        let low_bits = u128::from_be_bytes(Gid::from(ip).0) as u16;
        match listed.map_or(low_bits, |entry| entry.0) {
            0 => IN_PLACE_OF_ZERO,
            lid => lid,
        }
    }

    /// The host with `lid`, as seen from the host at `own`.
    pub fn host_of(&self, lid: u16, own: IpAddr) -> IpAddr {
        if let Some(entry) = self.0.iter().find(|entry| entry.0 == lid) {
            return entry.1.to_canonical();
        }
        if lid == self.lid_of(own) {
            return own;
        }
        let low = if lid == IN_PLACE_OF_ZERO { 0 } else { lid };
        match own {
            IpAddr::V4(own) => Ipv4Addr::from(own.to_bits() & !0xffff | u32::from(low)).into(),
            IpAddr::V6(own) => Ipv6Addr::from(own.to_bits() & !0xffff | u128::from(low)).into(),
        }
    }

    /// `route` with its GID filled in from its LID, if it had none.
    pub fn complete(&self, route: Route, own: IpAddr) -> Result<Route, String> {
        match route {
            _ if !route.gid.is_zero() => Ok(route),
            Route { lid: 0, .. } => Err("the address has neither a GID nor a LID".into()),
            Route { lid, .. } => Ok(Route { gid: self.host_of(lid, own).into(), ..route }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn a_lid_leads_back_to_its_host() {
        let lids = Lids(vec![(7, ip("198.51.100.9"))]);
        for (own, peer, lid) in [
            ("10.1.2.3", "10.1.4.5", 0x0405),
            ("10.1.2.3", "10.1.0.0", 0xffff),
            ("10.1.2.3", "198.51.100.9", 7),
            ("2001:db8::1", "2001:db8::beef", 0xbeef),
        ] {
            assert_eq!(lids.lid_of(ip(peer)), lid);
            assert_eq!(lids.host_of(lid, ip(own)), ip(peer));
        }
    }

    #[test]
    fn only_a_missing_gid_is_filled_in() {
        let (lids, own) = (Lids::default(), ip("10.1.2.3"));
        let bare = Route { lid: 9, gid: Gid::default(), qpn: 1 };
        assert_eq!(lids.complete(bare, own).unwrap().gid.ip(), ip("10.1.0.9"));
        let full = Route { gid: ip("10.7.7.7").into(), ..bare };
        assert_eq!(lids.complete(full, own), Ok(full));
        assert!(lids.complete(Route { lid: 0, ..bare }, own).is_err());
    }
}
