//! A session between a scripted client and a core that says yes to everything.

mod connections;
mod messages;
mod transcripts;

use std::collections::VecDeque;
use std::sync::Arc;

use mcm_proto::{Addr, Dialect, Kind, LinkLayer, PortInfo, PrivateData};
use mix_proto::model::{
    Atomic, Completion, CopyJob, Data, Error, Op as WorkOp, Opcode, Opened, PeerInfo, Reply,
    Request, Status,
};
use mix_proto::v5::{self, Header, MAX_MESSAGE, Op, Version};
use proxy_core::{Incoming, Link, Memory, Settings};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Channel::{self, Ev};
use crate::{Card, Profile, Session, Transport};

/// A session moves no payload.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Untouched;

impl Memory for Untouched {
    fn size(&self) -> u64 {
        0
    }
    fn read(&self, _: u64, _: &mut [u8]) {
        unreachable!()
    }
    fn place(&self, _: u64, _: &[u8]) {
        unreachable!()
    }
    fn place_from(&self, _: u64, _: &Self, _: u64, _: usize) {
        unreachable!()
    }
    fn atomic(&self, _: u64, _: Atomic) -> u64 {
        unreachable!()
    }
    fn discard(&self, _: u64, _: u64) {}
}

#[derive(Default)]
struct Wires {
    from_client: [VecDeque<u8>; 2],
    to_client: [Vec<u8>; 2],
    /// `ev` has bytes, but has not been reported ready.
    ev_unnoticed: bool,
    ev_full: bool,
    offers_ring: bool,
    ring: VecDeque<Vec<u8>>,
    hung_up: bool,
}

impl Transport for Wires {
    type Memory = Untouched;

    /// Streams keep no boundaries, so both directions move a few bytes at a time.
    fn read(&mut self, channel: Channel, into: &mut [u8]) -> usize {
        let hidden = channel == Ev && self.ev_unnoticed;
        let len = if hidden { 0 } else { into.len().min(61) };
        std::io::Read::read(&mut self.from_client[channel as usize], &mut into[..len]).unwrap()
    }
    fn recheck(&mut self, channel: Channel) {
        self.ev_unnoticed &= channel != Ev;
    }
    fn write(&mut self, channel: Channel, bytes: &[u8]) -> usize {
        let len = if channel == Ev && self.ev_full { 0 } else { bytes.len().min(97) };
        self.to_client[channel as usize].extend(&bytes[..len]);
        len
    }
    fn hung_up(&self) -> bool {
        self.hung_up
    }
    fn offers_ring(&self) -> bool {
        self.offers_ring
    }
    fn map_ring(&mut self, _: i64) -> Option<i64> {
        Some(1 << 62)
    }
    fn take_from_ring(&mut self, into: &mut [u8; MAX_MESSAGE]) -> bool {
        self.ring.pop_front().map(|slot| into[..slot.len()].copy_from_slice(&slot)).is_some()
    }
    fn staging(&self) -> &Untouched {
        &Untouched
    }
    fn copy(&mut self, _: u64, _: &CopyJob) {}
    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        None
    }
    fn copies_in_order(&self) -> bool {
        true
    }
    fn flush(&mut self) {}
    fn rest(&mut self) -> bool {
        true
    }
    fn resume(&mut self) {}
}

/// What the core was given.
#[derive(Debug, PartialEq, Eq)]
enum Seen {
    Request(Request<Untouched>),
    Post { id: u64, op: WorkOp, len: u32, signaled: bool },
    Receive { id: u64, len: u32 },
    Closed(Option<String>),
}

struct Bench {
    session: Session<Wires>,
    version: Version,
    port: PortInfo,
    regions: u32,
    qps: u32,
    max_qps: u32,
    max_regions: u32,
    /// The answer to the next request, in place of yes.
    refusal: Option<Error>,
}

const LISTENER: u32 = 1;
const WINDOW: u32 = 1000;

impl Bench {
    fn new(settings: Settings, node: u16) -> Self {
        let (card, profile) = (Card { node, numa_node: 0 }, Arc::new(Profile::default()));
        let session = Session::new(Wires::default(), Arc::new(settings), profile, card);
        let link_layer = LinkLayer::InfiniBand;
        let port = PortInfo { link_layer, active: true, lid: 1, mtu: 5, ..PortInfo::default() };
        Self {
            session,
            version: Version::V5,
            port,
            regions: 0,
            qps: 0,
            max_qps: 100,
            max_regions: 100,
            refusal: None,
        }
    }

    /// A client with one completion queue, whose context is 0xc1, and queue pair 1.
    fn opened(version: Version, kind: Kind) -> Self {
        let mut bench = Self { version, ..Self::new(Settings::default(), 1) };
        assert_eq!(bench.open(kind).dev_addr.get().ep_map, kind as u8);
        let cq = bench.create_cq(0xc1);
        bench.create_qp(cq);
        bench
    }

    fn open(&mut self, kind: Kind) -> v5::Open {
        let dev_addr = Addr { ep_map: kind as u8, ..Addr::default() }.into();
        self.call(&v5::Open { hdr: self.header(Op::Open, 0), dev_addr, ..Default::default() })
    }

    fn create_cq(&mut self, context: u64) -> u32 {
        let hdr = self.header(Op::CqCreate, 0);
        let cq = v5::Cq { hdr, cq_ctx: context.into(), ..Default::default() };
        self.call::<v5::Cq>(&cq).cq_id.get()
    }

    fn create_qp(&mut self, cq: u32) -> v5::Qp {
        let mut qp = v5::Qp { hdr: self.header(Op::QpCreate, 0), ..Default::default() };
        (qp.qp_t.scq_id, qp.qp_r.rcq_id) = (cq.into(), cq.into());
        self.call(&qp)
    }

    fn header(&self, op: Op, argument: u32) -> Header {
        Header { req_id: argument.into(), ..Header::request(self.version, op) }
    }

    fn work(&self, op: Op, id: u64) -> v5::Work {
        let mut work = v5::Work { hdr: self.header(op, 0), qp_id: 1.into(), ..Default::default() };
        (work.wr.wr_id, work.wr.opcode) = (id.into(), v5::verbs::WR_SEND.into());
        work
    }

    fn wires(&mut self) -> &mut Wires {
        self.session.transport_mut()
    }

    fn send(&mut self, channel: Channel, message: &(impl IntoBytes + Immutable + ?Sized)) {
        self.wires().from_client[channel as usize].extend(message.as_bytes());
    }

    fn step(&mut self) -> Option<Seen> {
        let total = |segments: &[mix_proto::model::Segment]| {
            assert!(segments.iter().all(|segment| segment.region == WINDOW));
            segments.iter().map(|segment| segment.len).sum()
        };
        Some(match self.session.next()? {
            Incoming::Datagram(_) => panic!("plain MIX has no datagrams"),
            Incoming::Request(request) => Seen::Request(request),
            Incoming::Post(post) => {
                let len = match post.data {
                    Data::Inline(bytes) => bytes.len() as u32,
                    Data::Segments(segments) => total(segments),
                };
                Seen::Post { id: post.id, op: post.op, len, signaled: post.signaled }
            }
            Incoming::Receive(receive) => {
                Seen::Receive { id: receive.id, len: total(receive.segments) }
            }
            Incoming::Closed(why) => Seen::Closed(why),
        })
    }

    /// Runs until the session would sleep.
    fn run(&mut self) -> Vec<Seen> {
        let mut all = Vec::new();
        loop {
            match self.step() {
                Some(seen) => {
                    if let Seen::Request(request) = &seen {
                        let reply = self.refusal.take().map_or_else(|| Ok(self.yes(request)), Err);
                        self.session.reply(reply);
                    }
                    all.push(seen);
                }
                None if self.session.rest() => break,
                None => {}
            }
        }
        self.session.flush();
        all
    }

    fn yes(&mut self, request: &Request<Untouched>) -> Reply {
        let opened = |mut path: mix_proto::model::PathOptions| {
            path.mtu = if path.mtu == 0 { self.port.mtu } else { path.mtu };
            Reply::Opened(Box::new(Opened {
                max_carried: 0,
                principal: None,
                port: self.port.clone(),
                listen: Settings::default().listen,
                path,
                max_message: 16 << 20,
                max_send_depth: 4096,
                max_receive_depth: 4096,
                max_qps: self.max_qps,
                max_regions: self.max_regions,
                max_inline: 256,
            }))
        };
        match request {
            Request::Open { path, .. } => opened(*path),
            Request::Query => opened(Default::default()),
            Request::CreateDomain { .. } | Request::Listen { .. } => Reply::Handle(LISTENER),
            Request::Register { len: u64::MAX, access, .. } => {
                assert_eq!(
                    *access,
                    mix_proto::model::Access::LOCAL_WRITE,
                    "peers could use the window"
                );
                Reply::Region { region: WINDOW, key: WINDOW }
            }
            Request::Register { .. } => {
                self.regions += 1;
                Reply::Region { region: self.regions, key: self.regions }
            }
            Request::CreateQp { .. } => {
                self.qps += 1;
                Reply::Numbered { handle: self.qps, number: 0 }
            }
            _ => Reply::Done,
        }
    }

    /// The next message to the client, with zeros after it.
    fn take<T: FromBytes>(&mut self, channel: Channel) -> T {
        self.session.flush();
        let stream = &mut self.wires().to_client[channel as usize];
        let size = v5::size_to_client(&read(stream)).expect("a message");
        read(stream.drain(..size).as_slice())
    }

    fn is_silent(&mut self, channel: Channel) -> bool {
        self.session.flush();
        self.wires().to_client[channel as usize].is_empty()
    }

    fn call<T: FromBytes>(&mut self, message: &(impl IntoBytes + Immutable + ?Sized)) -> T {
        self.send(Channel::Op, message);
        self.run();
        self.take(Channel::Op)
    }

    fn complete(&mut self, id: u64, opcode: Opcode, status: Status) {
        self.session.complete(&Completion {
            id,
            value: 0,
            qp: 1,
            len: 0,
            opcode,
            status,
            flags: Default::default(),
        });
    }
}

fn read<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(&[bytes, &[0; 512]].concat()).ok().unwrap().0
}

fn peer(image: Option<[u8; 256]>, private: PrivateData) -> PeerInfo {
    PeerInfo {
        principal: None,
        dialect: Dialect::Mcm,
        addr: Addr::default(),
        service: 1,
        name: String::new(),
        can_read: false,
        can_atomic: false,
        private,
        image: image.map(Box::new),
    }
}
