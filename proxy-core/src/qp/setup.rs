//! Making a connection: which queue pairs and rings it needs, and how they pair with the peer's.
//!
//! Each direction has its own pair: our QP2 sends to the peer's QP1. Two sides with rings use one
//! pair for both, their QP2s; so do two hosts that are both ours, and SCM and UCM peers, their QP1s.

use std::time::Duration;

use mcm_proto::ring::PeerRing;
use mcm_proto::{
    Addr, Command, ConnectError, Dialect, Features, Gid, Kind, Offer, Outcome, Peer, Phase,
    PortInfo, PrivateData, QpAddr, RequestId, Target,
};
use mix_proto::model::{Error, ErrorCode, Event, PeerInfo};

use super::{Connection, Paths, Qp, Stage};
use crate::context::{Cx, Holder, World, limited};
use crate::fabric::{self, Path, PathError, QpSpec};
use crate::proxy_in::ProxyIn;
use crate::proxy_out::Route;
use crate::rings::Rings;
use crate::traffic::Traffic;
use crate::wire::{Role, Wire, WireToken};
use crate::{Fabric, Link, Memory};

/// The reads that an original daemon keeps on the wire, and accepts.
const MCM_READS: u8 = 16;
/// 2048 bytes, which a peer that states no MTU uses.
const DEFAULT_MTU: u8 = 4;

/// What a connection needs on our side.
#[derive(Clone, Copy)]
struct Needs {
    wires: [bool; 2],
    rings: bool,
}

impl Needs {
    /// `peer` is `None` until the REP, and then we prepare for any answer.
    fn of(kind: Kind, dialect: Dialect, peer: Option<&Offer>) -> Self {
        let peer_rings = peer.is_none_or(|peer| peer.kind.uses_rings());
        let one_qp =
            |peer: &Offer| peer.kind == Kind::Host && peer.features.contains(Features::ONE_QP);
        let wires = match kind {
            _ if dialect != Dialect::Mcm => return Self { wires: [true, false], rings: false },
            Kind::Host => [true, !peer.is_some_and(one_qp)],
            Kind::SameSocket => [false, true],
            _ => [peer.is_none() || !peer_rings, true],
        };
        Self { wires, rings: kind.uses_rings() || peer_rings }
    }
}

/// What the client is told about a peer.
pub fn peer_info(peer: &Peer, port: Option<&PortInfo>, plain: bool) -> PeerInfo {
    let offer = &peer.offer;
    let (can_read, can_atomic) = if offer.kind.uses_rings() {
        (offer.features.contains(Features::READ), offer.features.contains(Features::ATOMICS))
    } else {
        let reads = port.is_some_and(|port| reads_out(peer, port) > 0);
        (reads, reads && port.is_some_and(|port| port.limits.atomics))
    };
    PeerInfo {
        dialect: peer.dialect,
        addr: Addr::published(peer.route, Some(offer.kind)),
        service: peer.service,
        name: peer.name.clone(),
        can_read,
        can_atomic,
        private: offer.private.clone(),
        principal: offer.principal.clone(),
        image: peer.image.clone().filter(|_| plain),
    }
}

fn reads_out(peer: &Peer, port: &PortInfo) -> u8 {
    // An original MCM peer accepts 16 whatever it says.
    let binding = peer.dialect != Dialect::Mcm || !peer.offer.features.is_empty();
    let theirs = if binding { peer.offer.reads_in.unwrap_or(1) } else { MCM_READS };
    theirs.min(port.limits.max_reads_out)
}

impl<M: Memory> Qp<M> {
    fn check<W: World>(
        &self,
        cx: &Cx<W>,
        dialect: Dialect,
        private: &PrivateData,
    ) -> Result<PortInfo, Error> {
        if self.connection.is_some() {
            return Err(Error::new(ErrorCode::Invalid, "the queue pair already has a connection"));
        }
        check_dialect(dialect, self.home.kind)?;
        check_private(dialect, private)?;
        let port = cx.env.port(self.home.port).filter(|port| port.active).cloned();
        port.ok_or_else(|| Error::new(ErrorCode::NoDevice, "the port is down"))
    }

    /// Creates the connection's record, queue pairs and rings.
    fn prepare<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        dialect: Dialect,
        peer: Option<&Peer>,
        name: String,
    ) -> Result<Box<Connection<M>>, Error> {
        let mut connection = Box::new(Connection {
            owner: cx.env.new_owner(cx.client.slot, Holder::Qp(self.handle)),
            dialect,
            active: peer.is_none(),
            stage: if peer.is_none() { Stage::Connecting } else { Stage::Completing },
            name,
            peer: None,
            wires: [None, None],
            rings: None,
            paths: None,
            inbound: ProxyIn::default(),
            open: false,
            paused: false,
            fault: None,
            lost: None,
            leave_when_open: false,
            error: None,
            traffic: Traffic::default(),
        });
        let needs = Needs::of(self.home.kind, dialect, peer.map(|peer| &peer.offer));
        match self.furnish(cx, &mut connection, needs) {
            Ok(()) => Ok(connection),
            Err(error) => {
                self.discard(cx, connection);
                Err(error)
            }
        }
    }

    fn furnish<W: World<Memory = M>>(
        &self,
        cx: &mut Cx<W>,
        connection: &mut Connection<M>,
        needs: Needs,
    ) -> Result<(), Error> {
        let (settings, home) = (&cx.env.settings, &self.home);
        let device_depth = cx.env.port(home.port).map_or(0, |port| port.limits.max_qp_wr).max(16);
        for role in [Role::Rx, Role::Tx].into_iter().filter(|role| needs.wires[*role as usize]) {
            let shared = self.receives.srq.and_then(|srq| cx.client.srqs.get(srq)?.fabric);
            let receives = match (home.kind, role) {
                (Kind::Host, Role::Rx) => shared
                    .map_or(fabric::Receives::Own(self.receives.depth), fabric::Receives::Shared),
                _ => fabric::Receives::Immediates(settings.ring_slots.min(device_depth)),
            };
            let spec = QpSpec {
                token: WireToken { slot: cx.client.slot, qp: self.handle, role }.pack(),
                domain: home.fabric,
                send_depth: settings.tx_depth.clamp(16, device_depth),
                receives,
                options: home.path,
            };
            connection.wires[role as usize] = Some(Wire::create(&mut *cx.env.fabric, &spec)?);
        }
        if needs.rings {
            let (slots, has_wr) = (settings.ring_slots, home.kind.uses_rings());
            connection.rings =
                Some(Rings::create(&mut *cx.env.fabric, home.fabric, slots, has_wr)?);
        }
        Ok(())
    }

    /// Undoes `prepare`, before the connection service has heard of it.
    fn discard<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        mut connection: Box<Connection<M>>,
    ) {
        Self::dismantle(&mut connection, cx.env);
        cx.env.owners.remove(&connection.owner.id);
        self.receives.take_back();
    }

    fn install<W: World>(&mut self, cx: &mut Cx<W>, connection: Box<Connection<M>>) {
        self.connection = Some(connection);
        self.ended = false;
        cx.client.connections += 1;
    }

    fn offer<W: World>(
        &self,
        cx: &Cx<W>,
        connection: &Connection<M>,
        port: &PortInfo,
        gid: Gid,
        private: PrivateData,
    ) -> Offer {
        let address = |role: Role| {
            let wire = connection.wires[role as usize].as_ref()?;
            Some(QpAddr { lid: port.lid, gid, qpn: wire.qpn })
        };
        let card = self.card_qp.filter(|_| self.home.kind == Kind::SameSocket).map(|card| QpAddr {
            lid: if card.lid == 0 { port.lid } else { card.lid },
            gid: if card.gid.is_zero() { gid } else { card.gid },
            qpn: card.qpn,
        });
        let (rx, tx) = (card.or(address(Role::Rx)), address(Role::Tx));
        let mcm = connection.dialect == Dialect::Mcm;
        // Plain MIX conveys no access rights, so its clients' memory is open to writes alone.
        let served =
            if cx.client.plain { Features::empty() } else { Features::READ | Features::ATOMICS };
        Offer {
            kind: self.home.kind,
            rx: rx.or(tx).unwrap_or_default(),
            tx: tx.or(rx).unwrap_or_default(),
            mtu: connection.paths.map_or(self.home.path.mtu, |paths| paths.mtu),
            reads_in: Some(port.limits.max_reads_in.min(MCM_READS)),
            segment_log2: cx.env.settings.segment_size.ilog2() as u8,
            wr_ring: connection.rings.as_ref().and_then(Rings::wr_info),
            wc_ring: connection.rings.as_ref().map(Rings::wc_info),
            features: if mcm {
                Features::EXTENDED_RINGS | Features::ONE_QP | served
            } else {
                Features::empty()
            },
            private,
            purpose: Default::default(),
            principal: Some(cx.client.identity.principal.clone()),
        }
    }

    /// Pairs our queue pairs with the peer's, and drops what this peer does not need.
    fn pair<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        connection: &mut Connection<M>,
        peer: &Peer,
        port: &PortInfo,
        gid: Gid,
    ) -> Result<(), PathError> {
        let (kind, theirs) = (self.home.kind, &peer.offer);
        let needs = Needs::of(kind, peer.dialect, Some(theirs));
        for (wire, needed) in connection.wires.iter_mut().zip(needs.wires) {
            wire.take_if(|_| !needed)
                .into_iter()
                .for_each(|wire| cx.env.fabric.destroy_qp(wire.id));
        }
        if let Some(rings) = connection.rings.take_if(|_| !needs.rings) {
            rings.destroy(&mut *cx.env.fabric);
        }

        let phase = if connection.active { Phase::ReadingReply } else { Phase::ReadingRequest };
        let bad_ring =
            |error: mcm_proto::ring::BadRing| PathError { phase, cause: error.to_string() };
        let ring = theirs
            .kind
            .uses_rings()
            .then(|| PeerRing::wr(theirs.wr_ring))
            .transpose()
            .map_err(bad_ring)?;
        // An active host describes its WC ring only in the RTU.
        if kind.uses_rings() && (connection.active || theirs.kind != Kind::Host) {
            PeerRing::wc(theirs.wc_ring).map_err(bad_ring)?;
        }

        let own = self.home.path;
        let mtu = match theirs.mtu {
            stated @ 1..=5 => own.mtu.min(stated),
            _ if own.mtu_forced => own.mtu,
            _ => own.mtu.min(DEFAULT_MTU),
        };
        let one_pair = !needs.wires.iter().all(|needed| *needed) && kind != Kind::SameSocket;
        for role in [Role::Rx, Role::Tx] {
            let Some(wire) = &connection.wires[role as usize] else { continue };
            if (kind, role) == (Kind::Host, Role::Rx) {
                self.receives.hand_over(&mut *cx.env.fabric, wire.id);
            }
            let path = Path {
                tenant: cx.client.identity.principal.tenant.clone(),
                remote: if (role == Role::Rx) == one_pair { theirs.rx } else { theirs.tx },
                route: peer.route,
                local_gid: gid,
                active: connection.active,
                mtu,
                reads_in: port.limits.max_reads_in,
                reads_out: reads_out(peer, port),
            };
            cx.env.fabric.connect_qp(wire.id, &path)?;
        }

        let info = peer_info(peer, Some(port), cx.client.plain);
        let first_of = |roles: [Role; 2]| roles[usize::from(!needs.wires[roles[0] as usize])];
        connection.paths = Some(Paths {
            out: first_of([Role::Tx, Role::Rx]),
            route: Route {
                ring,
                wc_end: connection.rings.as_ref().map_or(0, |rings| rings.end),
                extended: theirs.features.contains(Features::EXTENDED_RINGS),
                can_read: info.can_read,
                can_atomic: info.can_atomic,
            },
            inbound: (kind != Kind::SameSocket).then(|| first_of([Role::Rx, Role::Tx])),
            peer_kind: theirs.kind,
            wc_ring: theirs.wc_ring,
            mtu,
        });
        connection.name.clone_from(&peer.name);
        connection.peer = Some(info);
        Ok(())
    }

    pub fn connect<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        dialect: Dialect,
        (target, service): (Target, u16),
        private: PrivateData,
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        let port = self.check(cx, dialect, &private)?;
        let name = match target {
            Target::Ip(addr) => format!("{addr} service {service}"),
            Target::Raw(_) if dialect == Dialect::Scm => {
                return Err(Error::new(
                    ErrorCode::Invalid,
                    "an scm peer is named by its IP address",
                ));
            }
            Target::Raw(Addr { qp, .. }) => {
                format!("lid {} qp {:#x} service {service}", qp.lid, qp.qpn)
            }
        };
        let connection = self.prepare(cx, dialect, None, name)?;
        let offer = self.offer(cx, &connection, &port, port.route(dialect).gid, private);
        let (owner, port) = (connection.owner, port.id);
        cx.env.command(Command::Connect { owner, port, dialect, target, service, offer, timeout });
        self.install(cx, connection);
        Ok(())
    }

    pub fn accept<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        request: RequestId,
        peer: &Peer,
        private: PrivateData,
    ) -> Result<(), Error> {
        let port = self.check(cx, peer.dialect, &private)?;
        let mut connection = self.prepare(cx, peer.dialect, Some(peer), peer.name.clone())?;
        let gid = port.gid_towards(peer.offer.tx.gid);
        if let Err(PathError { phase, cause }) = self.pair(cx, &mut connection, peer, &port, gid) {
            self.discard(cx, connection);
            let (outcome, peer, private) = (Outcome::Broken, peer.name.clone(), PrivateData::new());
            let error = ConnectError { outcome, phase, peer, cause, private };
            limited!(cx.env, failure, warn, "{error}");
            return Err(Error::new(ErrorCode::Broken, error.to_string()));
        }
        let offer = self.offer(cx, &connection, &port, gid, private);
        cx.env.command(Command::Accept { owner: connection.owner, request, offer });
        self.install(cx, connection);
        Ok(())
    }

    /// The peer has accepted.
    pub(super) fn replied<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, peer: &Peer) {
        let waiting =
            |connection: &mut Box<Connection<M>>| matches!(connection.stage, Stage::Connecting);
        let Some(mut connection) = self.connection.take_if(waiting) else { return };
        let paired = match cx.env.port(self.home.port).cloned() {
            Some(port) => self.pair(cx, &mut connection, peer, &port, port.route(peer.dialect).gid),
            None => Err(PathError { phase: Phase::QueryingPort, cause: "the port is gone".into() }),
        };
        let (owner, info) = (connection.owner, connection.peer.clone());
        let connection = self.connection.insert(connection);
        match (paired, info) {
            (Err(PathError { phase, cause }), _) => {
                cx.env.command(Command::Fail { owner, phase, cause })
            }
            (Ok(()), Some(peer)) if cx.client.plain => {
                connection.stage = Stage::Replied;
                cx.client.link.event(Event::Replied { qp: self.handle, peer });
            }
            (Ok(()), _) => {
                connection.stage = Stage::Replied;
                self.ready(cx);
            }
        }
    }

    /// Has the RTU sent, if that is what the connection waits for.
    pub fn ready<W: World>(&mut self, cx: &mut Cx<W>) {
        let Some(connection) = &mut self.connection else { return };
        if let (Stage::Replied, Some(paths)) = (&connection.stage, connection.paths) {
            connection.stage = Stage::Completing;
            cx.env.command(Command::Ready { owner: connection.owner, mtu: paths.mtu });
        }
    }
}

/// Whether a domain of this kind can serve a dialect's peers.
pub fn check_dialect(dialect: Dialect, kind: Kind) -> Result<(), Error> {
    if dialect == Dialect::Mcm || kind == Kind::Host {
        return Ok(());
    }
    let text = format!(
        "{} peers reach memory themselves, so they need a direct domain; this one is staged",
        dialect.name()
    );
    Err(Error::new(ErrorCode::Unsupported, text))
}

/// Whether a dialect's messages have room for this private data.
pub fn check_private(dialect: Dialect, private: &PrivateData) -> Result<(), Error> {
    let (name, most) = (dialect.name(), dialect.max_private_data());
    if private.len() <= most {
        return Ok(());
    }
    let text = format!("{} bytes of private data: {name} carries at most {most}", private.len());
    Err(Error::new(ErrorCode::Invalid, text))
}
