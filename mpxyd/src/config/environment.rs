//! What the settings take from the host that they are read on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::path::PathBuf;

/// Where relative paths start, and how host names are looked up.
#[derive(Clone, Debug)]
pub struct Environment {
    /// The working directory of whoever started us. A detached daemon has left it by a SIGHUP.
    pub(super) directory: PathBuf,
    /// The socket that `MPXYD_SOCKET` names, if any.
    pub socket: Option<PathBuf>,
    pub(super) look_up: fn(&str) -> io::Result<Vec<SocketAddr>>,
}

/// It knows no host names, so reading settings in it touches no network.
impl Default for Environment {
    fn default() -> Self {
        Self { directory: PathBuf::new(), socket: None, look_up: |_| Ok(Vec::new()) }
    }
}

impl Environment {
    /// This process's working directory, and the system's resolver.
    pub fn current() -> Self {
        Self {
            directory: std::env::current_dir().unwrap_or_default(),
            socket: std::env::var_os("MPXYD_SOCKET")
                .and_then(|path| std::path::absolute(path).ok()),
            look_up: |name| Ok((name, 0).to_socket_addrs()?.collect()),
        }
    }

    /// The address of `host`: a name, or an IP address with or without brackets and a `%zone`.
    ///
    /// # Errors
    /// In words that name the host.
    pub fn resolve(&self, host: &str, port: u16) -> Result<SocketAddr, String> {
        let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok((ip, port).into());
        }
        if let Some((Ok(ip), zone)) = host.split_once('%').map(|(ip, zone)| (ip.parse(), zone)) {
            let index = zone.parse().or_else(|_| nix::net::if_::if_nametoindex(zone));
            let index = index.map_err(|_| format!("this host has no interface {zone:?}"))?;
            return Ok(SocketAddrV6::new(ip, port, 0, index).into());
        }
        if host.eq_ignore_ascii_case("localhost") {
            return Ok((Ipv4Addr::LOCALHOST, port).into());
        }
        // The resolver would take a bare port, or 10.1.2, for an address.
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        if !host.chars().all(in_name) || !host.contains(char::is_alphabetic) || host.len() > 253 {
            return Err("the host is neither a name nor an IP address".into());
        }
        let found = (self.look_up)(host).map_err(|error| format!("cannot find {host}: {error}"))?;
        // Debian lists a host's own name under 127.0.1.1, which peers cannot reach.
        let best =
            found.into_iter().min_by_key(|found| (found.ip().is_loopback(), found.is_ipv6()));
        let mut address = best.ok_or_else(|| format!("cannot find {host}"))?;
        address.set_port(port);
        Ok(address)
    }
}
