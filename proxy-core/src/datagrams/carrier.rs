//! The reliable connection under a stream of datagrams, and its buffers. It runs one way.

use mcm_proto::{Features, Gid, Kind, Offer, Peer, PortInfo, Purpose, QpAddr};
use mix_proto::model::{Access, Error, Op, PathOptions};

use crate::budget::{Budget, Receipt, Resource};
use crate::cm::HostName;
use crate::env::{Env, ObjectId, Platform};
use crate::fabric::{
    DomainId, Fabric, Path, PathError, Payload, QpSpec, Receives, RegionId, Sge, Work,
};
use crate::fabric_qp::{FabricQp, Poster, QpToken, Role};
use crate::memory::Memory;
use crate::settings::Identity;

/// The longest message, and how many may be on their way.
pub const SLOT: usize = 16 << 10;
pub const SLOTS: u32 = 4;

pub struct Carrier<M> {
    domain: DomainId,
    pub qp: FabricQp,
    memory: M,
    region: RegionId,
    budget: Budget,
    tenant: String,
    /// Messages sent so far.
    sent: u32,
    _receipt: Receipt,
}

impl<M: Memory> Carrier<M> {
    /// Makes one at the expense of `identity`, in a domain of its own.
    pub fn create<P: Platform<Memory = M>>(
        env: &mut Env<P>,
        identity: &Identity,
        port: &PortInfo,
        object: ObjectId,
    ) -> Result<Self, Error> {
        let len = SLOT as u64 * u64::from(SLOTS);
        let _receipt = identity.budget.take(Resource::Memory, len)?;
        let memory = env.fabric.allocate(len)?;
        let domain = env.fabric.create_domain(port.id)?;
        let region = env.open_window(domain, &memory, (0, len), Access::LOCAL_WRITE);
        let region = region.inspect_err(|_| env.fabric.destroy_domain(domain))?.id;
        let spec = QpSpec {
            token: QpToken { object, role: Role::Rx }.pack(),
            domain,
            send_depth: SLOTS,
            receives: Receives::Own(SLOTS),
            options: PathOptions {
                traffic_class: env.settings.traffic_class.unwrap_or(0),
                service_level: env.settings.service_level.unwrap_or(0),
                ..PathOptions::default()
            },
        };
        let qp = FabricQp::create(&mut *env.fabric, &spec).inspect_err(|_| {
            env.fabric.deregister(region);
            env.fabric.destroy_domain(domain);
        })?;
        let (budget, tenant) = (identity.budget.clone(), identity.principal.tenant.clone());
        Ok(Self { domain, qp, memory, region, budget, tenant, sent: 0, _receipt })
    }

    /// Our half of the handshake for datagrams `to` a queue pair.
    pub fn offer(&self, identity: &Identity, port: &PortInfo, gid: Gid, to: u32) -> Offer {
        let address = QpAddr { lid: port.lid, gid, qpn: self.qp.qpn };
        Offer {
            kind: Kind::Host,
            rx: address,
            tx: address,
            mtu: port.mtu,
            reads_in: Some(0),
            segment_log2: 0,
            wr_ring: None,
            wc_ring: None,
            features: Features::EXTENDED_RINGS | Features::ONE_QP,
            private: HostName::of(port).to_private(),
            purpose: Purpose::Datagrams { to },
            principal: Some(identity.principal.clone()),
        }
    }

    /// Returns the agreed MTU.
    pub fn connect<P: Platform>(
        &mut self,
        env: &mut Env<P>,
        (port, gid): (&PortInfo, Gid),
        peer: &Peer,
        active: bool,
    ) -> Result<u8, PathError> {
        let path = Path {
            tenant: self.tenant.clone(),
            remote: peer.offer.rx,
            route: peer.route,
            local_gid: gid,
            active,
            mtu: port.mtu.min(peer.offer.mtu.max(1)),
            reads_in: 1,
            reads_out: 1,
        };
        self.qp.connect(&mut *env.fabric, &self.budget, &path).map(|()| path.mtu)
    }

    fn sge(&self, slot: u32, len: usize) -> Sge {
        Sge { region: self.region, len: len as u32, offset: u64::from(slot) * SLOT as u64 }
    }

    /// Sends a message. Its queue pair has room, so the oldest slot is free.
    pub fn send<P: Platform>(&mut self, env: &mut Env<P>, message: &[u8]) {
        let sges = [self.sge(self.sent % SLOTS, message.len())];
        self.memory.place(sges[0].offset, message);
        self.sent = self.sent.wrapping_add(1);
        let work =
            Work { op: Op::Send, payload: Payload::Sges(&sges), solicited: false, lazy: false };
        self.qp.post(&mut *env.fabric, Poster::Direct, &work);
    }

    pub fn post_receive<P: Platform>(&mut self, env: &mut Env<P>, slot: u32) {
        env.fabric.post_receive(self.qp.id, slot.into(), &[self.sge(slot, SLOT)]);
    }

    /// The message of `len` bytes that has come into `slot`.
    pub fn read(&self, slot: u32, len: u32) -> Vec<u8> {
        let mut message = vec![0; SLOT.min(len as usize)];
        self.memory.read(self.sge(slot, message.len()).offset, &mut message);
        message
    }

    pub fn destroy<P: Platform>(self, env: &mut Env<P>) {
        env.fabric.destroy_qp(self.qp.id);
        env.fabric.deregister(self.region);
        env.fabric.destroy_domain(self.domain);
    }
}
