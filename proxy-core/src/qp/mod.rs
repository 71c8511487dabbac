//! A client's queue pair and its connection.
//!
//! News from the client, the fabric and the connection service only changes state here and puts
//! the queue pair on its client's list. [`Qp::drive`] then does all that has become possible.

mod ending;
mod news;
mod setup;

use std::time::Instant;

use mcm_proto::{ConnectError, Dialect, Kind, Owner, PortId, QpAddr};
use mix_proto::model::{Error, PathOptions, PeerInfo};

use crate::Fabric;
use crate::context::{Alarm, Cx, Env, World};
use crate::fabric::DomainId;
use crate::proxy_in::{ProxyIn, Surroundings};
use crate::proxy_out::{ProxyOut, Route};
use crate::receives::Receives;
use crate::rings::Rings;
use crate::status::ConnectionStatus;
use crate::traffic::{Fault, Traffic};
use crate::wire::{Role, Wire};
pub use setup::{check_dialect, check_private, peer_info};

/// What a queue pair inherits from its domain and its client.
#[derive(Clone, Copy, Debug)]
pub struct Home {
    pub domain: u32,
    pub fabric: DomainId,
    pub kind: Kind,
    pub port: PortId,
    pub path: PathOptions,
}

pub struct Qp<M> {
    pub handle: u32,
    pub home: Home,
    /// An MSS client's own receive queue pair.
    pub card_qp: Option<QpAddr>,
    pub send_depth: u32,
    pub out: ProxyOut,
    pub receives: Receives,
    connection: Option<Box<Connection<M>>>,
    /// Its last connection has ended, so what is posted now is flushed.
    ended: bool,
    /// It is on its client's list.
    pub scheduled: bool,
    alarm: Alarm,
}

struct Connection<M> {
    owner: Owner,
    dialect: Dialect,
    active: bool,
    stage: Stage,
    /// How logs name the peer.
    name: String,
    /// What the client is told at establishment.
    peer: Option<PeerInfo>,
    /// By [`Role`].
    wires: [Option<Wire>; 2],
    rings: Option<Rings<M>>,
    /// Set once the queue pairs are connected.
    paths: Option<Paths>,
    /// Where inbound data passes through our WR ring.
    inbound: ProxyIn,
    /// The RTU has been sent or received. Until then nothing moves.
    open: bool,
    paused: bool,
    /// A fault that the engines have not seen.
    fault: Option<Fault>,
    /// The fabric has lost the peer, whose own word may still come before this time.
    lost: Option<(Instant, Fault)>,
    /// The client disconnected while its RTU was on the way out.
    leave_when_open: bool,
    /// What will be reported as the cause of the end.
    error: Option<Error>,
    traffic: Traffic,
}

/// How the two directions run.
#[derive(Clone, Copy, Debug)]
struct Paths {
    out: Role,
    route: Route,
    /// `None` where a card receives by itself.
    inbound: Option<Role>,
    peer_kind: Kind,
    /// The peer's WC ring as stated in its REQ or REP.
    wc_ring: Option<mcm_proto::RingInfo>,
    mtu: u8,
}

enum Stage {
    /// The REQ is out.
    Connecting,
    /// A plain client has been shown the REP.
    Replied,
    /// Our REP or RTU is on its way.
    Completing,
    Connected,
    /// Finishing accepted work before the DREQ, or before the DREP if the peer `asked`.
    Draining {
        asked: bool,
        progress: u64,
        since: Instant,
    },
    /// The DREQ is out. The queue pairs live on until this time, for the peer to drain.
    Leaving(Instant),
    /// Waiting until neither the fabric nor a copy uses the client's memory.
    Stopping(Option<Handshake>),
}

/// A failed handshake, and the reject that caused it.
type Handshake = Box<(ConnectError, Option<Box<[u8; 256]>>)>;

impl<M: crate::Memory> Qp<M> {
    pub fn new(
        handle: u32,
        home: Home,
        card_qp: Option<QpAddr>,
        send_depth: u32,
        receives: Receives,
    ) -> Self {
        Self {
            handle,
            home,
            card_qp,
            send_depth,
            out: ProxyOut::new(handle, home.fabric),
            receives,
            connection: None,
            ended: false,
            scheduled: false,
            alarm: Alarm::default(),
        }
    }

    pub fn has_connection(&self) -> bool {
        self.connection.is_some()
    }

    /// Whether proxy-in, still running, has a piece in flight on a region.
    pub fn visits(&self, region: u32) -> bool {
        let running = self.connection.as_ref().filter(|c| !matches!(c.stage, Stage::Stopping(_)));
        running.and_then(|c| c.inbound.engine.as_ref()).is_some_and(|engine| engine.visits(region))
    }

    /// Whether new work comes too late to be carried out.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.connection.as_ref().map_or(self.ended, |connection| {
            connection.leave_when_open
                || matches!(
                    connection.stage,
                    Stage::Draining { .. } | Stage::Leaving(_) | Stage::Stopping(_)
                )
        })
    }

    /// Does all that can be done now.
    #[inline]
    pub fn drive<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) {
        let Some(connection) = &self.connection else {
            if self.ended {
                self.flush(cx);
            }
            return;
        };
        if !matches!(connection.stage, Stage::Stopping(_)) {
            self.move_data(cx);
        }
        let quiet = |c: &Connection<M>| matches!(c.stage, Stage::Connected) && c.lost.is_none();
        if !self.connection.as_deref().is_some_and(quiet) {
            self.wind_down(cx);
        }
    }

    #[inline]
    fn move_data<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>) {
        let Some(connection) = self.connection.as_deref_mut() else { return };
        let Some(paths) = &connection.paths else { return };
        let mut refused = Ok(());
        if let Some(wire) = paths.inbound.and_then(|role| connection.wires[role as usize].as_mut())
        {
            if self.home.kind == Kind::Host {
                self.receives.hand_over(&mut *cx.env.fabric, wire.id);
                while connection.open && !self.receives.taken.is_empty() {
                    self.receives.complete_oldest(cx);
                }
            } else if let Some(rings) = &connection.rings {
                let (receives, traffic) = (&mut self.receives, &mut connection.traffic);
                refused = connection
                    .inbound
                    .run(cx, &mut Surroundings { rings, wire, receives, traffic });
            }
        }
        let wire = connection.wires[paths.out as usize].as_mut();
        let Some(wire) = wire.filter(|_| connection.open) else { return };
        let sent = self.out.run(cx, &paths.route, wire, &mut connection.traffic);
        if let Some(fault) = sent.err().or_else(|| connection.fault.take()) {
            self.fail(cx, &fault);
        } else if let Err(fault) = refused {
            self.report(cx, &fault);
            self.disconnect(cx, false);
        }
    }

    /// Frees what the fabric holds for a connection.
    fn dismantle<W: World<Memory = M>>(connection: &mut Connection<M>, env: &mut Env<W>) {
        for wire in connection.wires.iter_mut().filter_map(Option::take) {
            env.fabric.destroy_qp(wire.id);
        }
        if let Some(rings) = connection.rings.take() {
            rings.destroy(&mut *env.fabric);
        }
    }

    /// Bytes in and out that the fabric has moved on its own.
    pub fn unaided_bytes<W: World>(&self, env: &Env<W>) -> (u64, u64) {
        let connection = self.connection.as_ref().filter(|_| self.home.kind == Kind::Host);
        let wire = connection.and_then(|connection| connection.wires[Role::Rx as usize].as_ref());
        wire.map_or((0, 0), |wire| env.fabric.unaided_bytes(wire.id))
    }

    pub fn status<W: World>(&self, env: &Env<W>, client: u64) -> Option<ConnectionStatus> {
        let connection = self.connection.as_ref()?;
        let state = match connection.stage {
            Stage::Connected => "connected",
            Stage::Draining { .. } | Stage::Leaving(_) | Stage::Stopping(_) => "disconnecting",
            _ if connection.active => "connecting",
            _ => "accepting",
        };
        let name =
            |rings: Option<bool>| rings.map_or("", |rings| if rings { "rings" } else { "direct" });
        let (traffic, unaided) = (&connection.traffic, self.unaided_bytes(env));
        Some(ConnectionStatus {
            client,
            qp: self.handle,
            peer: connection.name.clone(),
            dialect: connection.dialect.name().into(),
            state: state.into(),
            path_out: name(connection.paths.map(|paths| paths.peer_kind.uses_rings())).into(),
            path_in: name(connection.paths.map(|_| self.home.kind.uses_rings())).into(),
            bytes_in: traffic.bytes_in + unaided.0,
            bytes_out: traffic.bytes_out + unaided.1,
            stalls: traffic.stalls,
            stall_reason: traffic.last_stall.map_or("", |stall| stall.reason()).into(),
        })
    }
}
