//! What all threads know of their daemon.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use mcm_proto::Route;
use proxy_core::fabric::Path;

use super::mailbox::Directory;
use crate::gateway::Keyring;

#[derive(Clone)]
pub struct Site {
    pub listen: SocketAddr,
    pub keys: Keyring,
    /// The `encryption` setting.
    pub encrypt: bool,
    pub peer_timeout: Duration,
    pub directory: Directory,
}

impl Site {
    /// Where the daemon at the end of `path` takes streams.
    pub fn address_of(&self, path: &Path) -> Result<SocketAddr, String> {
        let gid = if path.route.gid.is_zero() { path.remote.gid } else { path.route.gid };
        let mut address = Route { gid, ..path.route }
            .socket_addr()
            .ok_or("the peer's address is no IP address and port; is it on another fabric?")?;
        if let (SocketAddr::V6(address), SocketAddr::V6(listen)) = (&mut address, self.listen)
            && address.scope_id() == 0
        {
            address.set_scope_id(listen.scope_id());
        }
        Ok(address)
    }

    /// Whether a stream to `address` would reach this very daemon.
    pub fn is_ours(&self, address: SocketAddr) -> bool {
        let (ours, theirs) = (self.listen.ip().to_canonical(), address.ip());
        // The system sends to an address of its own from that address. Connecting sends nothing.
        let source = || {
            let probe = UdpSocket::bind((ours, 0))?;
            probe.connect(address)?;
            probe.local_addr()
        };
        let on_this_host = || source().is_ok_and(|source| source.ip().to_canonical() == theirs);
        address.port() == self.listen.port()
            && (ours == theirs || (ours.is_unspecified() && on_this_host()))
    }
}
