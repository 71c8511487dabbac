//! What we make of a peer's half of a handshake, and check of our own.

use mcm_proto::{
    Addr, Dialect, DisconnectReason, Features, Gid, Peer, PortInfo, PrivateData, Purpose, QpAddr,
    Target,
};
use mix_proto::model::{Error, ErrorCode, PeerInfo};

use crate::domain::Landing;
use crate::memory::Memory;
use crate::qp::{DataPath, QueuePair, peer_serves};

/// What the client is told about a peer. A `plain` one is handed the message itself too.
pub fn peer_info(peer: &Peer, port: Option<&PortInfo>, plain: bool) -> Box<PeerInfo> {
    let (can_read, can_atomic) = port.map_or((false, false), |port| peer_serves(peer, port));
    Box::new(PeerInfo {
        dialect: peer.dialect,
        addr: Addr::published(peer.route, Some(peer.offer.kind)),
        service: peer.service,
        name: peer.name.clone(),
        can_read,
        can_atomic,
        private: peer.offer.private.clone(),
        principal: peer.offer.principal.clone(),
        image: peer.image.clone().filter(|_| plain),
    })
}

/// What messages call the peer of `qp`.
pub fn peer_name<M>(qp: &QueuePair<M>) -> &str {
    qp.path.as_ref().map_or("the peer", |path| &path.peer)
}

/// Whether `path` is staged, and leads to one of our daemons and not to an original.
pub fn is_extended<M: Memory>(path: &DataPath<M>) -> bool {
    path.routes().is_some_and(|routes| routes.route.extended)
}

/// Whether a connection with `peer` can outlive its transport, as far as the peer goes.
pub fn peer_relinks(peer: &Peer) -> bool {
    // Statements go only to a daemon that has proved the key, and such a one names its user.
    peer.offer.features.contains(Features::RELINKS) && peer.offer.principal.is_some()
}

/// What the client is told of the reason that its peer gave for leaving.
pub fn departure(reason: DisconnectReason, peer: &str) -> Option<Error> {
    let (code, what) = match reason {
        DisconnectReason::Orderly => return None,
        DisconnectReason::Abrupt => (ErrorCode::Aborted, "the peer disconnected abruptly"),
        DisconnectReason::Died => {
            (ErrorCode::Broken, "the peer's program died, or left without disconnecting")
        }
        DisconnectReason::Stopping => (ErrorCode::Broken, "the peer's daemon is stopping"),
        DisconnectReason::Broken => {
            (ErrorCode::Broken, "a request or the drain failed at the peer")
        }
    };
    Some(Error::new(code, format!("the connection with {peer} has ended: {what}")))
}

/// Whether a domain with this landing can serve a dialect's peers.
pub fn check_dialect(dialect: Dialect, landing: Landing) -> Result<(), Error> {
    if dialect == Dialect::Mcm || landing == Landing::Direct {
        return Ok(());
    }
    let text = format!(
        "{} peers reach memory themselves, so they need a direct domain; this one is staged",
        dialect.name()
    );
    Err(Error::new(ErrorCode::Unsupported, text))
}

/// Whether a dialect's messages have room for this private data.
pub fn check_private(
    dialect: Dialect,
    purpose: Purpose,
    private: &PrivateData,
) -> Result<(), Error> {
    let (name, most) = (dialect.name(), purpose.max_private_data(dialect));
    if private.len() <= most {
        return Ok(());
    }
    let text = format!("{} bytes of private data: {name} carries at most {most}", private.len());
    Err(Error::new(ErrorCode::Invalid, text))
}

/// How programs name a daemon, beside a queue pair's number. A daemon states its own as the private
/// data of a request by number, where no client can choose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostName {
    pub gid: Gid,
    pub lid: u16,
}

impl HostName {
    pub fn of(port: &PortInfo) -> Self {
        Self { gid: port.host, lid: port.host_lid }
    }

    /// The one that `peer` has stated.
    pub fn stated_by(peer: &Peer) -> Option<Self> {
        let (gid, rest) = peer.offer.private.split_first_chunk()?;
        Some(Self { gid: Gid(*gid), lid: u16::from_be_bytes(*rest.first_chunk()?) })
    }

    pub fn to_private(self) -> PrivateData {
        self.gid.0.into_iter().chain(self.lid.to_be_bytes()).collect()
    }

    /// Whether `address` is on this daemon.
    pub fn has(self, address: QpAddr) -> bool {
        if address.gid.is_zero() { address.lid == self.lid } else { address.gid == self.gid }
    }

    /// The daemon that `address` is on. Its port is that of ours.
    pub fn target(address: QpAddr) -> Target {
        match address.gid.is_zero() {
            true => Target::Raw(Addr::published(QpAddr { qpn: 0, ..address }, None)),
            false => Target::Ip((address.gid.ip(), 0).into()),
        }
    }
}
