//! A scripted peer that behaves as the original host provider does: it speaks MCM itself, describes
//! its WC ring only in the RTU, and writes ring entries that point into its own memory.

use mcm_proto::mcm::Message;
use mcm_proto::ring::{Doorbell, Flags, PeerRing, RingSge, WcEntry, WrEntry};
use mcm_proto::{Addr, Dialect, Kind, Op, PortId, QpAddr, RingInfo};
use mix_proto::model::{self, Access, PathOptions, Remote};
use proxy_core::fabric::{Event, Path, Payload, QpId, QpSpec, Receives, Registration, Work};
use proxy_core::{Fabric, Memory};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::fabric::SimFabric;
use crate::memory::Bytes;
use crate::world::{World, port_of};

/// A machine number that no daemon has.
pub const MACHINE: usize = 9;
const BASE: u64 = 0x5000_0000;
const WC_RING: u64 = 512 * 128;

pub struct Host {
    fabric: SimFabric,
    /// QP1 and QP2.
    qps: [QpId; 2],
    /// The WC ring, and then the data.
    memory: Bytes,
    key: u32,
    used: u64,
    /// The message image, as the original keeps one.
    pub message: Message,
    wr_ring: Option<PeerRing>,
    head: u16,
    wc_tail: u16,
}

impl Host {
    /// Sends a REQ to a service of daemon 0.
    pub fn connect(world: &mut World, service: u16, mtu: u8) -> Self {
        let (mut fabric, memory) = (SimFabric::new(&world.net, MACHINE), Bytes::new(16 << 20));
        let domain = fabric.create_domain(PortId(0)).unwrap();
        let what = Registration {
            domain,
            memory: memory.clone(),
            offset: 0,
            len: memory.size(),
            addr: BASE,
            access: Access::all(),
        };
        let key = fabric.register(what).unwrap().key;
        let qps = [0, 1].map(|token| {
            let (receives, options) = (Receives::Immediates(512), PathOptions::default());
            fabric
                .create_qp(&QpSpec { token, domain, send_depth: 1024, receives, options })
                .unwrap()
                .0
        });
        let (own, daemon) = (port_of(MACHINE), port_of(0).route(Dialect::Mcm));
        let address = |qp: QpId| {
            let qp = QpAddr { lid: own.lid, gid: own.gid, qpn: qp.0 };
            Addr { qp, ep_map: Kind::Host as u8, qp_type: 2, ..Addr::default() }.into()
        };
        let mut message = Message::new(Op::Req);
        (message.sport, message.dport) = ((60_000 + qps[0].0 as u16).into(), service.into());
        (message.sqpn, message.dqpn) = (own.mcm_qpn.into(), daemon.qpn.into());
        (message.saddr1, message.saddr2, message.mtu) = (address(qps[0]), address(qps[1]), mtu);
        message.daddr1 = Addr::published(daemon, None).into();
        message.daddr2 = message.daddr1;
        let host = Self {
            fabric,
            qps,
            memory,
            key,
            used: WC_RING,
            message,
            wr_ring: None,
            head: 0,
            wc_tail: 0,
        };
        host.send(world, Op::Req);
        host
    }

    pub fn send(&self, world: &mut World, op: Op) {
        let message = Message { op: (op as u16).into(), ..self.message };
        world.send(Dialect::Mcm, port_of(0).route(Dialect::Mcm), &message.to_bytes());
    }

    /// Takes the messages with this op that have come for it.
    pub fn messages(&self, world: &mut World, op: Op) -> Vec<Message> {
        let mine = world.withheld.extract_if(.., |datagram| {
            datagram.is(op) && datagram.service() == self.message.sport.get()
        });
        mine.map(|datagram| Message::from_bytes(&datagram.bytes).unwrap()).collect()
    }

    /// Reads the REP and connects its queue pairs, but sends no RTU.
    pub fn take_reply(&mut self, world: &mut World) -> Message {
        world.settle();
        let reply = self.messages(world, Op::Rep).pop().expect("no REP has come");
        let offer = reply.offer().unwrap();
        for (qp, remote) in self.qps.into_iter().zip([offer.tx, offer.rx]) {
            let (route, local_gid) = (port_of(0).route(Dialect::Mcm), port_of(MACHINE).gid);
            let path = Path {
                tenant: String::new(),
                remote,
                route,
                local_gid,
                active: true,
                mtu: offer.mtu,
                reads_in: 16,
                reads_out: 16,
            };
            self.fabric.connect_qp(qp, &path).unwrap();
        }
        self.wr_ring = Some(PeerRing::wr(offer.wr_ring).unwrap());
        (self.message.daddr1, self.message.daddr2, self.message.wr) =
            (reply.saddr1, reply.saddr2, reply.wr);
        self.message.wc = self.wc_ring().into();
        reply
    }

    pub fn wc_ring(&self) -> RingInfo {
        RingInfo { addr: BASE, key: self.key, stride: 128, end: 511 }
    }

    /// A whole, signalled request whose source is a fresh copy of `data`.
    pub fn entry(&mut self, opcode: u32, target: Remote, data: &[u8]) -> WrEntry {
        self.memory.place(self.used, data);
        let mut entry = WrEntry::new_zeroed();
        (entry.opcode, entry.remote_addr, entry.remote_key) =
            (opcode.into(), target.addr.into(), target.key.into());
        entry.sges[0] = RingSge {
            addr: (BASE + self.used).into(),
            len: (data.len() as u32).into(),
            key: self.key.into(),
        };
        // The count is its consumer's, and says nothing about the entry.
        entry.sge_count = 3.into();
        entry.token = (0x1000 + self.used).into();
        let mut flags = Flags::SIGNALED
            | Flags::ANSWER
            | Flags::FIRST
            | Flags::LAST
            | Flags::PROXY_IN
            | Flags::DIRECT;
        if data.len() < entry.inline.len() {
            entry.inline[..data.len()].copy_from_slice(data);
            flags |= Flags::INLINE;
        }
        entry.flags = flags.bits().into();
        self.used += data.len() as u64 + 1;
        entry
    }

    /// Writes an entry into the next slot.
    pub fn write(&mut self, mut entry: WrEntry) {
        let ring = self.wr_ring.expect("no REP yet");
        self.head = (self.head + 1) & ring.info().end;
        entry.wc_tail = u32::from(self.wc_tail).into();
        self.ring(self.head, Doorbell::Wr(self.head).to_bytes(), &entry);
    }

    pub fn ring(&mut self, slot: u16, immediate: [u8; 4], entry: &WrEntry) {
        let ring = self.wr_ring.expect("no REP yet");
        let op = model::Op::WriteImm(
            Remote { addr: ring.slot_addr(slot), key: ring.info().key },
            immediate,
        );
        self.fabric.post(
            self.qps[1],
            &Work { op, payload: Payload::Inline(entry.as_bytes()), solicited: false, lazy: false },
        );
    }

    pub fn post(&mut self, opcode: u32, target: Remote, data: &[u8]) {
        let entry = self.entry(opcode, target, data);
        self.write(entry);
    }

    /// The ring writes that have succeeded, and the WC entries that have come, since the last call.
    pub fn poll(&mut self) -> (u32, Vec<WcEntry>) {
        let (mut events, mut written, mut answers) = (Vec::new(), 0, Vec::new());
        self.fabric.poll(&mut events);
        for event in events {
            match event {
                Event::Done { count, .. } => written += count,
                Event::Immediate { data, .. } => {
                    self.wc_tail = (self.wc_tail + 1) & 511;
                    assert_eq!(Doorbell::from_bytes(data), Some(Doorbell::Wc(self.wc_tail)));
                    let bytes = self.memory.get(u64::from(self.wc_tail) * 128, 80);
                    answers.push(WcEntry::read_from_bytes(&bytes).unwrap());
                }
                _ => {}
            }
        }
        (written, answers)
    }

    /// Whether its queue pairs have met no error.
    pub fn is_healthy(&self, world: &World) -> bool {
        self.qps.iter().all(|qp| !world.net.borrow().qps[&qp.0].stopped)
    }
}
