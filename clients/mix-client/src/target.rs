//! Naming the peer's daemon.

use std::net::{SocketAddr, ToSocketAddrs};

use mix_proto::{Addr, Target};

use crate::error::{Error, Result};

/// What names a peer's daemon: a [`Target`], a `SocketAddr`, a published [`Addr`], or text.
///
/// Text is `HOST[:PORT]`, where no port means that of our own daemon, or an address's `mcm:...`.
/// An IPv6 address takes brackets if it has a port, and may have a zone: `[fe80::2%eth0]:7468`.
/// Host names and zones are resolved by the client, which may block.
pub trait ToTarget {
    /// The target; for a name with several addresses, the first of [`Self::to_targets`].
    fn to_target(&self) -> Result<Target>;

    /// Every address that it may be reached at, IPv4 first.
    fn to_targets(&self) -> Result<Vec<Target>> {
        Ok(vec![self.to_target()?])
    }
}

impl ToTarget for Target {
    fn to_target(&self) -> Result<Target> {
        Ok(*self)
    }
}

impl ToTarget for SocketAddr {
    fn to_target(&self) -> Result<Target> {
        Ok(Target::Ip(*self))
    }
}

impl ToTarget for Addr {
    fn to_target(&self) -> Result<Target> {
        Ok(Target::Raw(*self))
    }
}

/// The host, and the port if there is one.
fn split(text: &str) -> Result<(&str, Option<&str>), &'static str> {
    match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
        Some(Some((host, ""))) => Ok((host, None)),
        Some(Some((host, rest))) if rest.starts_with(':') => Ok((host, Some(&rest[1..]))),
        Some(_) => Err("its brackets are misplaced"),
        None => Ok(match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        }),
    }
}

fn resolve(text: &str) -> Result<Vec<SocketAddr>, String> {
    let (host, port) = split(text)?;
    let port = port.map_or(Ok(0), str::parse::<u16>).map_err(|_| "its port is not 0 to 65535")?;
    let Some((ip, zone)) = host.split_once('%') else {
        return Ok((host, port).to_socket_addrs().map_err(|error| error.to_string())?.collect());
    };
    let ip = ip.parse().map_err(|_| "only an IPv6 address has a zone")?;
    let named = |zone| nix::net::if_::if_nametoindex(zone).ok();
    // In a URL, as curl takes it, the sign is written `%25`.
    let scope = named(zone).or_else(|| named(zone.strip_prefix("25")?)).or(zone.parse().ok());
    let scope = scope.ok_or_else(|| format!("there is no network interface {zone:?}"))?;
    Ok(vec![std::net::SocketAddrV6::new(ip, port, 0, scope).into()])
}

impl ToTarget for str {
    fn to_target(&self) -> Result<Target> {
        Ok(self.to_targets()?[0])
    }

    fn to_targets(&self) -> Result<Vec<Target>> {
        if let Some(addr) = Addr::from_text(self) {
            return addr.to_targets();
        }
        let bad =
            |why| Error::invalid(format!("{self:?} is not HOST[:PORT] or an mcm: address: {why}"));
        let mut found = resolve(self).map_err(bad)?;
        if found.is_empty() {
            return Err(bad("the host has no address".into()));
        }
        // Daemons listen on IPv4 unless told otherwise.
        found.sort_by_key(SocketAddr::is_ipv6);
        found.dedup();
        Ok(found.into_iter().map(Target::Ip).collect())
    }
}

impl ToTarget for String {
    fn to_target(&self) -> Result<Target> {
        self.as_str().to_target()
    }

    fn to_targets(&self) -> Result<Vec<Target>> {
        self.as_str().to_targets()
    }
}

impl<T: ToTarget + ?Sized> ToTarget for &T {
    fn to_target(&self) -> Result<Target> {
        T::to_target(self)
    }

    fn to_targets(&self) -> Result<Vec<Target>> {
        T::to_targets(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_in_every_form() {
        for (text, addr) in [
            ("192.0.2.1", "192.0.2.1:0"),
            ("192.0.2.1:9", "192.0.2.1:9"),
            ("::1", "[::1]:0"),
            ("[::1]", "[::1]:0"),
            ("[::1]:9", "[::1]:9"),
            ("localhost:9", "127.0.0.1:9"),
            // The loopback interface is the first of every network namespace.
            ("fe80::2%lo", "[fe80::2%1]:0"),
            ("[fe80::2%lo]", "[fe80::2%1]:0"),
            ("[fe80::2%lo]:7468", "[fe80::2%1]:7468"),
            ("[fe80::2%25lo]:7468", "[fe80::2%1]:7468"),
            ("[fe80::2%7]:7468", "[fe80::2%7]:7468"),
        ] {
            assert_eq!(text.to_target(), Ok(Target::Ip(addr.parse().unwrap())), "{text}");
        }
        let addr = Addr { family: 10, ..Addr::default() };
        assert_eq!(addr.to_string().to_target(), Ok(Target::Raw(addr)));
        let error = "192.0.2.1:port".to_target().unwrap_err();
        assert!(error.to_string().contains("HOST[:PORT]"), "{error}");
        for (text, why) in [
            ("[fe80::2%nonesuch]:1", "no network interface \"nonesuch\""),
            ("192.0.2.1%lo", "only an IPv6 address"),
            ("[::1]7468", "brackets"),
            ("[::1", "brackets"),
            ("[::1]:65536", "its port"),
        ] {
            let error = text.to_target().unwrap_err();
            assert!(error.to_string().contains(why), "{error}");
        }
    }
}
