//! Readying a queue pair's transport for a handshake, and what our REQ or REP then offers.

use std::time::Duration;

use mcm_proto::{
    ConnectError, Dialect, Offer, Outcome, Peer, Phase, PortId, PortInfo, PrivateData, Purpose,
    Target, limited,
};
use mix_proto::model::{Error, ErrorCode, PeerInfo};

use super::peers::{check_dialect, check_private, peer_info, peer_name};
use crate::context::Context;
use crate::env::Platform;
use crate::fabric::PathError;
use crate::qp::{LocalEnd, Needs, QueuePair};

type Qp<P> = QueuePair<<P as Platform>::Memory>;

/// Whom to call, and how.
pub struct Dial {
    pub dialect: Dialect,
    pub target: Target,
    pub service: u16,
    pub purpose: Purpose,
    pub private: PrivateData,
    pub timeout: Option<Duration>,
}

impl Dial {
    /// Gives `qp` a transport. Returns the port to call from, and the offer of that transport.
    pub(super) fn prepare<P: Platform>(
        &self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
    ) -> Result<(PortId, Offer), Error> {
        let Self { dialect, target, service, purpose, .. } = *self;
        let config = qp.config;
        check_dialect(dialect, config.domain.landing)?;
        check_private(dialect, purpose, &self.private)?;
        let port = cx.env.active_port(config.port)?;
        let host = match target {
            Target::Ip(addr) => addr.to_string(),
            Target::Raw(_) if dialect == Dialect::Scm => {
                return Err(Error::new(
                    ErrorCode::Invalid,
                    "an scm peer is named by its IP address",
                ));
            }
            Target::Raw(addr) => format!("lid {} qp {:#x}", addr.qp.lid, addr.qp.qpn),
        };
        let (needs, name) = match purpose.number() {
            Some(number) => (Needs::STAGED, format!("{host} queue pair {number:#x}")),
            None => (
                Needs::of(cx.env, config.domain.landing, dialect, None),
                format!("{host} service {service}"),
            ),
        };
        let end = LocalEnd { port: &port, gid: port.route(dialect).gid, active: true };
        let offer = qp.prepare(cx, needs, name)?.transport.offer(cx, &config, dialect, end);
        Ok((port.id, offer))
    }
}

/// Gives `qp` a transport that is paired with the one in `peer`'s REQ. Returns the offer for the
/// REP, and what the client is told of the peer. After an error `qp` has no transport.
pub fn prepare_reply<P: Platform>(
    cx: &mut Context<P>,
    qp: &mut Qp<P>,
    peer: &Peer,
    private: PrivateData,
) -> Result<(Offer, Box<PeerInfo>), Error> {
    let (config, dialect, purpose) = (qp.config, peer.dialect, peer.offer.purpose);
    check_dialect(dialect, config.domain.landing)?;
    check_private(dialect, purpose, &private)?;
    let port = cx.env.active_port(config.port)?;
    let needs = Needs::of(cx.env, config.domain.landing, dialect, Some(&peer.offer));
    let end = LocalEnd { port: &port, gid: port.gid_towards(peer.offer.tx.gid), active: false };
    let offer =
        qp.prepare(cx, needs, peer.name.clone())?.transport.offer(cx, &config, dialect, end);
    let mtu = qp.pair(cx, peer, needs, end).map_err(|PathError { phase, cause }| {
        let error = log_broken(cx, qp, phase, cause);
        qp.release(cx);
        Error::new(ErrorCode::Broken, error.to_string())
    })?;
    Ok((Offer { private, purpose, mtu, ..offer }, peer_info(peer, Some(&port), cx.client.plain)))
}

/// Pairs the transport that our REQ offered with the one in `peer`'s REP. Returns the MTU.
pub fn pair_with_reply<P: Platform>(
    cx: &mut Context<P>,
    qp: &mut Qp<P>,
    peer: &Peer,
    port: &PortInfo,
) -> Result<u8, PathError> {
    let needs = Needs::of(cx.env, qp.config.domain.landing, peer.dialect, Some(&peer.offer));
    qp.pair(cx, peer, needs, LocalEnd { port, gid: port.route(peer.dialect).gid, active: true })
}

/// The error of a handshake that has failed at our side.
pub fn broken(peer: &str, phase: Phase, cause: String) -> ConnectError {
    let (outcome, peer, private) = (Outcome::Broken, peer.into(), PrivateData::new());
    ConnectError { outcome, phase, peer, cause, private }
}

/// The same, and logs it.
pub fn log_broken<P: Platform>(
    cx: &mut Context<P>,
    qp: &Qp<P>,
    phase: Phase,
    cause: String,
) -> ConnectError {
    let error = broken(peer_name(qp), phase, cause);
    limited!(cx.env.log.failure, cx.env.now, warn, "{error}");
    error
}
