//! The fabric's queue pairs and the rings of one connection, and how they pair with the peer's.
//!
//! Each direction has its own pair: our QP2 sends to the peer's QP1. Two sides with rings use one
//! pair for both, their QP2s; so do two hosts that are both ours, and SCM and UCM peers, their QP1s.

use mcm_proto::ring::{BadRing, PeerRing};
use mcm_proto::{Dialect, Features, Gid, Offer, Peer, Phase, PortId, PortInfo, QpAddr, RingInfo};
use mix_proto::model::{Error, PathOptions};

use crate::bypass::Bypass;
use crate::context::Context;
use crate::domain::{Domain, Landing};
use crate::env::{Env, Platform};
use crate::fabric::{self, Fabric, Path, PathError, QpSpec};
use crate::fabric_qp::{FabricQp, QpToken, Role};
use crate::mailbox::MailboxReceiver;
use crate::memory::Memory;
use crate::proxy_out::Route;
use crate::receive_queue::ReceiveQueue;
use crate::rings::Rings;

/// The reads that an original daemon keeps on the wire, and accepts.
const MCM_READS: u8 = 16;
/// 2048 bytes, which a peer that states no MTU uses.
const DEFAULT_MTU: u8 = 4;

/// What a queue pair inherits from its domain and its client.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub handle: u32,
    pub domain: Domain,
    pub port: PortId,
    pub path: PathOptions,
    /// With external landing, the client's own queue pair.
    pub external: Option<QpAddr>,
}

impl QpConfig {
    /// Whether our side of a connection in this dialect can outlive its transport. A request that
    /// has completed eagerly could not be sent again.
    pub fn can_relink<P: Platform>(&self, cx: &Context<P>, dialect: Dialect) -> bool {
        let countable = match self.domain.landing {
            Landing::Staged => true,
            Landing::Direct => cx.env.fabric.can_hand_over(),
            Landing::External => false,
        };
        countable
            && dialect == Dialect::Mcm
            && !cx.client.plain
            && !cx.env.settings.eager_completion
    }
}

/// What a connection needs on our side.
#[derive(Clone, Copy)]
pub struct Needs {
    /// By [`Role`].
    qps: [bool; 2],
    rings: bool,
}

impl Needs {
    /// Between two staged sides.
    pub const STAGED: Self = Self { qps: [false, true], rings: true };
    /// A staged side that is its own peer: its QP2 sends to its QP1.
    pub const ITSELF: Self = Self { qps: [true, true], rings: true };

    /// `peer` is `None` until the REP, and then we prepare for any answer.
    pub fn of<P: Platform>(
        env: &Env<P>,
        landing: Landing,
        dialect: Dialect,
        peer: Option<&Offer>,
    ) -> Self {
        let peer_landing = peer.map(|peer| Landing::of(peer.kind));
        let peer_rings = peer_landing.is_none_or(|theirs| theirs == Landing::Staged);
        let one_qp = peer_landing == Some(Landing::Direct)
            && peer.is_some_and(|peer| peer.features.contains(Features::ONE_QP));
        let qps = match landing {
            _ if dialect != Dialect::Mcm => return Self { qps: [true, false], rings: false },
            Landing::Direct => [true, !one_qp],
            Landing::External => [false, true],
            Landing::Staged => [peer_landing != Some(Landing::Staged), true],
        };
        let mailbox = peer.is_some_and(|peer| mailboxes(env, landing, peer) != (false, false));
        Self { qps, rings: landing == Landing::Staged || peer_rings || mailbox }
    }
}

/// Whether we use the peer's mailbox, and it ours.
fn mailboxes<P: Platform>(env: &Env<P>, landing: Landing, peer: &Offer) -> (bool, bool) {
    let has_one =
        Landing::of(peer.kind) == Landing::Direct && peer.features.contains(Features::SEND_IMM);
    let wants_one = peer.features.contains(Features::FRAGMENTS_WRITES);
    (has_one && env.settings.staging_budget.is_some(), landing == Landing::Direct && wants_one)
}

/// The reads and atomics that we may have on the wire to `peer`.
fn reads_out(peer: &Peer, port: &PortInfo) -> u8 {
    // An original MCM peer accepts 16 whatever it says.
    let binding = peer.dialect != Dialect::Mcm || !peer.offer.features.is_empty();
    let theirs = if binding { peer.offer.reads_in.unwrap_or(1) } else { MCM_READS };
    theirs.min(port.limits.max_reads_out)
}

/// Whether `peer` serves our reads, and our atomics.
pub fn peer_serves(peer: &Peer, port: &PortInfo) -> (bool, bool) {
    let features = peer.offer.features;
    if Landing::of(peer.offer.kind) == Landing::Staged {
        return (features.contains(Features::READ), features.contains(Features::ATOMICS));
    }
    let reads = reads_out(peer, port) > 0;
    (reads, reads && port.limits.atomics)
}

/// How the two directions run.
#[derive(Clone, Copy, Debug)]
pub struct Routes {
    pub out: Role,
    pub route: Route,
    /// `None` with external landing.
    pub inbound: Option<Role>,
    /// The peer's WC ring as stated in its REQ or REP; an active host states it only in its RTU.
    pub wc_ring: Option<RingInfo>,
    pub wc_ring_in_rtu: bool,
    /// The peer uses our mailbox.
    pub serves_mailbox: bool,
    pub mtu: u8,
}

/// Our end of a handshake.
#[derive(Clone, Copy)]
pub struct LocalEnd<'a> {
    pub port: &'a PortInfo,
    pub gid: Gid,
    /// It sends the REQ.
    pub active: bool,
}

pub struct Transport<M> {
    /// QP1 and QP2, by [`Role`].
    pub qps: [Option<FabricQp>; 2],
    /// Wherever a mailbox is in use.
    pub bypass: Option<Box<Bypass>>,
    pub rings: Option<Rings<M>>,
}

impl<M: Memory> Transport<M> {
    /// What a connection has between two transports.
    pub const NONE: Self = Self { qps: [None, None], bypass: None, rings: None };

    /// Every queue pair that it has.
    pub fn all_qps(&self) -> impl Iterator<Item = &FabricQp> {
        self.qps.iter().chain(self.bypass.iter().map(|bypass| &bypass.qp)).flatten()
    }

    #[inline]
    pub fn qp_mut(&mut self, role: Role) -> Option<&mut FabricQp> {
        match role {
            Role::Rx | Role::Tx => self.qps[role as usize].as_mut(),
            Role::Bypass => self.bypass.as_mut()?.qp.as_mut(),
        }
    }

    pub fn create<P: Platform<Memory = M>>(
        cx: &mut Context<P>,
        config: &QpConfig,
        receives: &ReceiveQueue,
        needs: Needs,
    ) -> Result<Self, Error> {
        let mut transport = Self::NONE;
        match transport.provide(cx, config, receives, needs) {
            Ok(()) => Ok(transport),
            Err(error) => {
                transport.destroy(cx.env);
                Err(error)
            }
        }
    }

    fn provide<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        config: &QpConfig,
        receives: &ReceiveQueue,
        needs: Needs,
    ) -> Result<(), Error> {
        let Domain { fabric: domain, landing, .. } = config.domain;
        if needs.rings {
            let budget = &cx.client.identity.budget;
            let rings = Rings::create(cx.env, budget, domain, landing == Landing::Staged)?;
            if landing == Landing::Direct && receives.srq.is_some() {
                MailboxReceiver::share(&rings);
            }
            self.rings = Some(rings);
        }
        let slots = self.rings.as_ref().map_or(2, |rings| u32::from(rings.end) + 1);
        let device_depth = cx.env.port(config.port).map_or(0, |port| port.limits.max_qp_wr).max(16);
        for role in [Role::Rx, Role::Tx].into_iter().filter(|role| needs.qps[*role as usize]) {
            let shared = receives.srq.and_then(|srq| cx.client.srqs.table.get(srq)?.fabric);
            let spec = QpSpec {
                token: QpToken { object: cx.object(config.handle), role }.pack(),
                domain,
                send_depth: cx.env.settings.tx_depth.clamp(16, device_depth),
                receives: match (landing, role, shared) {
                    (Landing::Direct, Role::Rx, Some(srq)) => fabric::Receives::Shared(srq),
                    (Landing::Direct, Role::Rx, None) => fabric::Receives::Own(receives.depth),
                    _ => fabric::Receives::Immediates(slots.min(device_depth)),
                },
                options: config.path,
            };
            self.qps[role as usize] = Some(FabricQp::create(&mut *cx.env.fabric, &spec)?);
        }
        Ok(())
    }

    /// Our half of the handshake, with no private data and the ordinary purpose.
    pub fn offer<P: Platform>(
        &self,
        cx: &Context<P>,
        config: &QpConfig,
        dialect: Dialect,
        end: LocalEnd,
    ) -> Offer {
        let (lid, gid) = (end.port.lid, end.gid);
        let address =
            |role: Role| Some(QpAddr { lid, gid, qpn: self.qps[role as usize].as_ref()?.qpn });
        let external = config.external.filter(|_| config.domain.landing == Landing::External);
        let external = external.map(|qp| QpAddr {
            lid: if qp.lid == 0 { lid } else { qp.lid },
            gid: if qp.gid.is_zero() { gid } else { qp.gid },
            qpn: qp.qpn,
        });
        let (rx, tx) = (external.or(address(Role::Rx)), address(Role::Tx));
        let mut features = Features::EXTENDED_RINGS | Features::ONE_QP;
        // Plain MIX conveys no access rights, so its clients' memory is open to writes alone.
        features.set(Features::READ | Features::ATOMICS | Features::SEND_IMM, !cx.client.plain);
        features.set(Features::FRAGMENTS_WRITES, cx.env.settings.staging_budget.is_some());
        features.set(Features::RELINKS, config.can_relink(cx, dialect));
        features.set(Features::EAGER, self.rings.as_ref().is_some_and(|rings| rings.has_eager));
        Offer {
            kind: config.domain.advertised,
            rx: rx.or(tx).unwrap_or_default(),
            tx: tx.or(rx).unwrap_or_default(),
            mtu: config.path.mtu.min(end.port.mtu),
            reads_in: Some(end.port.limits.max_reads_in.min(MCM_READS)),
            segment_log2: cx.env.settings.segment_size.ilog2() as u8,
            wr_ring: self.rings.as_ref().and_then(Rings::wr_info),
            wc_ring: self.rings.as_ref().map(Rings::wc_info),
            features: if dialect == Dialect::Mcm { features } else { Features::empty() },
            private: Default::default(),
            purpose: Default::default(),
            principal: Some(cx.client.identity.principal.clone()),
        }
    }

    /// Drops what this peer does not need, and connects the rest to the peer's.
    pub fn pair<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        config: &QpConfig,
        receives: &mut ReceiveQueue,
        (peer, needs): (&Peer, Needs),
        end: LocalEnd,
    ) -> Result<Routes, PathError> {
        self.keep_only(cx.env, needs);
        let routes = self.routes(cx.env, config, peer, end).map_err(|error| PathError {
            phase: if end.active { Phase::ReadingReply } else { Phase::ReadingRequest },
            cause: error.to_string(),
        })?;
        let (landing, theirs) = (config.domain.landing, &peer.offer);
        let one_pair = needs.qps != [true, true] && landing != Landing::External;
        let to_itself = self.qps[Role::Tx as usize]
            .as_ref()
            .is_some_and(|tx| theirs.tx == QpAddr { lid: end.port.lid, gid: end.gid, qpn: tx.qpn });
        let tenant = cx.client.identity.principal.tenant.clone();
        let path_to = |remote, active| Path {
            tenant: tenant.clone(),
            remote,
            route: peer.route,
            local_gid: end.gid,
            active,
            mtu: routes.mtu,
            reads_in: end.port.limits.max_reads_in,
            reads_out: reads_out(peer, end.port),
        };
        if routes.route.mailbox || routes.serves_mailbox {
            let spec = QpSpec {
                token: QpToken { object: cx.object(config.handle), role: Role::Bypass }.pack(),
                domain: config.domain.fabric,
                // It carries one message at a time, and the fabric's probes.
                send_depth: 4,
                receives: fabric::Receives::Own(1),
                options: config.path,
            };
            self.bypass = Some(Box::new(Bypass::new(spec, path_to(theirs.tx, end.active))));
        }
        for role in [Role::Rx, Role::Tx] {
            let Some(qp) = &mut self.qps[role as usize] else { continue };
            if (landing, role) == (Landing::Direct, Role::Rx) {
                receives.hand_over(cx, qp.id);
                cx.env.fabric.pace_reads(qp.id, cx.client.identity.budget.clone());
            }
            let remote = if (role == Role::Rx) == one_pair { theirs.rx } else { theirs.tx };
            let path = path_to(remote, if to_itself { role == Role::Tx } else { end.active });
            qp.connect(&mut *cx.env.fabric, &cx.client.identity.budget, &path)?;
        }
        Ok(routes)
    }

    fn routes<P: Platform>(
        &self,
        env: &Env<P>,
        config: &QpConfig,
        peer: &Peer,
        end: LocalEnd,
    ) -> Result<Routes, BadRing> {
        let (landing, theirs) = (config.domain.landing, &peer.offer);
        let peer_landing = Landing::of(theirs.kind);
        let ring =
            (peer_landing == Landing::Staged).then(|| PeerRing::wr(theirs.wr_ring)).transpose()?;
        let wc_ring_in_rtu = !end.active && peer_landing == Landing::Direct;
        if landing == Landing::Staged && !wc_ring_in_rtu {
            PeerRing::wc(theirs.wc_ring)?;
        }
        let own_mtu = config.path.mtu.min(end.port.mtu);
        let mtu = match theirs.mtu {
            stated @ 1..=5 => own_mtu.min(stated),
            _ if config.path.mtu_forced => own_mtu,
            _ => own_mtu.min(DEFAULT_MTU),
        };
        let (can_read, can_atomic) = peer_serves(peer, end.port);
        let (mailbox, serves_mailbox) = mailboxes(env, landing, theirs);
        let first_of = |roles: [Role; 2]| roles[usize::from(self.qps[roles[0] as usize].is_none())];
        Ok(Routes {
            out: first_of([Role::Tx, Role::Rx]),
            route: Route {
                ring,
                wc_end: self.rings.as_ref().map_or(0, |rings| rings.end),
                extended: theirs.features.contains(Features::EXTENDED_RINGS),
                eager: theirs.features.contains(Features::EAGER),
                mailbox,
                can_read,
                can_atomic,
                // An adapter that receives unaided takes one from anybody.
                can_send_imm: ring.is_none() || theirs.features.contains(Features::SEND_IMM),
            },
            inbound: (landing != Landing::External).then(|| first_of([Role::Rx, Role::Tx])),
            wc_ring: theirs.wc_ring,
            wc_ring_in_rtu,
            serves_mailbox,
            mtu,
        })
    }

    fn keep_only<P: Platform>(&mut self, env: &mut Env<P>, needs: Needs) {
        for (qp, needed) in self.qps.iter_mut().zip(needs.qps) {
            if let Some(qp) = qp.take_if(|_| !needed) {
                env.fabric.destroy_qp(qp.id);
            }
        }
        if let Some(rings) = self.rings.take_if(|_| !needs.rings) {
            rings.destroy(&mut *env.fabric);
        }
    }

    pub fn destroy<P: Platform>(mut self, env: &mut Env<P>) {
        if let Some(qp) = self.qp_mut(Role::Bypass) {
            env.fabric.destroy_qp(qp.id);
        }
        self.keep_only(env, Needs { qps: [false; 2], rings: false });
    }
}
