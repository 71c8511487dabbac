//! Naming the peer's daemon.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::{Addr, Error, Result, Target};

/// What names a peer's daemon: a [`Target`], a `SocketAddr`, a published [`Addr`], or text.
///
/// Text is `HOST[:PORT]`, where no port means that of our own daemon, or an address's `mcm:...`.
/// Host names are resolved by the client, which may block.
pub trait ToTarget {
    /// The target.
    fn to_target(&self) -> Result<Target>;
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

impl ToTarget for str {
    fn to_target(&self) -> Result<Target> {
        if let Some(addr) = Addr::from_text(self) {
            return addr.to_target();
        }
        let bare = self.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let found = match bare {
            None if self.matches(':').count() == 1 || self.contains("]:") => self.to_socket_addrs(),
            _ => (bare.unwrap_or(self), 0).to_socket_addrs(),
        };
        let bad = |why: &dyn std::fmt::Display| {
            Error::invalid(format!("{self:?} is not HOST[:PORT] or an mcm: address: {why}"))
        };
        // Daemons listen on IPv4 unless told otherwise.
        let best = found.map_err(|error| bad(&error))?.min_by_key(SocketAddr::is_ipv6);
        best.map(Target::Ip).ok_or_else(|| bad(&"the host has no address"))
    }
}

impl ToTarget for String {
    fn to_target(&self) -> Result<Target> {
        self.as_str().to_target()
    }
}

impl<T: ToTarget + ?Sized> ToTarget for &T {
    fn to_target(&self) -> Result<Target> {
        T::to_target(self)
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
        ] {
            assert_eq!(text.to_target(), Ok(Target::Ip(addr.parse().unwrap())), "{text}");
        }
        let addr = Addr { family: 10, ..Addr::default() };
        assert_eq!(addr.to_string().to_target(), Ok(Target::Raw(addr)));
        let error = "192.0.2.1:port".to_target().unwrap_err();
        assert!(error.to_string().contains("HOST[:PORT]"), "{error}");
    }
}
