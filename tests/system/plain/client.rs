//! A client that behaves as uDAPL's MCM provider does.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use mcm_proto::{Addr, Kind};
use mix_proto::v5::{self, Header, Op, Version, flag, ring, verbs};
use mix_shm::Mapping;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::library::Endpoint;
use super::{Host, set_variable};
use crate::harness::wait_until;

/// The client's "pointers".
pub const CQ: u64 = 0xc9;
pub const LISTENER: u64 = 0x59;
pub const CONNECTION: u64 = 0xc0;

/// Reads a message, or the start of one.
pub fn read<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(&[bytes, &[0; 512]].concat()).ok().unwrap().0
}

pub fn header(op: Op, argument: u32) -> Header {
    Header { req_id: argument.into(), ..Header::request(Version::V5, op) }
}

fn leak(len: usize) -> &'static Mapping {
    Box::leak(Box::new(Mapping::private(len as u64).unwrap()))
}

/// Memory in a window on `tx`.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub memory: &'static Mapping,
    pub window: u64,
    /// What peers call it, once it is a region.
    pub key: u32,
}

impl Buffer {
    pub fn addr(&self) -> u64 {
        self.memory.at(0, 0) as u64
    }

    pub fn bytes(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes);
        bytes
    }
}

struct Ring {
    slots: *mut u8,
    tail: &'static Mapping,
    head: usize,
}

pub struct Client {
    pub op: Endpoint,
    pub tx: Endpoint,
    pub ev: Endpoint,
    ring: Option<Ring>,
    pub address: Addr,
    pub cq: u32,
    pub qp: u32,
    cm_id: u32,
    /// Read from `ev`, and not yet asked for.
    pub completions: VecDeque<(u64, v5::Wc)>,
    events: VecDeque<Vec<u8>>,
}

impl Client {
    /// Brings the three endpoints up.
    pub fn dial(host: &Host) -> Self {
        set_variable("MPXYD_SOCKET", host.daemon.socket());
        let (listener, op) = (Endpoint::open(host.scif), Endpoint::open(host.scif));
        let port = listener.listen();
        op.connect(host.scif_port).unwrap();
        op.send(&port.to_le_bytes()).unwrap();
        let (ev, tx) = (listener.accept(), listener.accept());
        let (completions, events, address) = Default::default();
        Self { op, tx, ev, ring: None, address, cq: 0, qp: 0, cm_id: 0, completions, events }
    }

    pub fn open_message(kind: Kind) -> v5::Open {
        let ep_map = if kind == Kind::FullOffload { kind as u8 } else { 0 };
        let mut open = v5::Open { hdr: header(Op::Open, 0), port: 1.into(), ..Default::default() };
        let device = if crate::harness::fabric() == "tcp" { "mlx4_0" } else { "rxe0" };
        open.name[..device.len()].copy_from_slice(device.as_bytes());
        open.hdr.flags |= flag::SET;
        let path = &mut open.dev_attr;
        (path.ack_timer, path.ack_retry, path.rnr_timer, path.rnr_retry) = (20, 7, 12, 7);
        (path.hop_limit, path.mtu) = (255, 4);
        v5::Open { dev_addr: Addr { ep_map, ..Addr::default() }.into(), ..open }
    }

    /// An open client with one completion queue and one queue pair.
    pub fn open(host: &Host, kind: Kind) -> Self {
        let mut client = Self::dial(host);
        client.address = client.call(&Self::open_message(kind)).dev_addr.get();
        assert_eq!(client.address.ep_map, kind as u8);
        client.send(&header(Op::ProviderAttributes, 0));
        if read::<v5::Attributes>(&client.reply()).attr.cap & ring::CAPABILITY != 0 {
            client.map_ring();
        }
        let cq = v5::Cq { hdr: header(Op::CqCreate, 0), cq_ctx: CQ.into(), ..Default::default() };
        client.cq = client.call(&cq).cq_id.get();
        client.create_qp();
        client
    }

    fn map_ring(&mut self) {
        let tail = leak(4096);
        let addr = self.op.register(tail.at(0, 0), 4096).unwrap().into();
        let granted = self.call(&v5::Mmap { hdr: header(Op::MmapAlloc, 0), addr });
        self.ring =
            Some(Ring { slots: self.op.map_page(granted.addr.get()).unwrap(), tail, head: 0 });
    }

    /// What a client does that cannot map the ring it was granted.
    pub fn give_ring_up(&mut self) {
        let hdr = Header { status: v5::status::NO_MEMORY, ..header(Op::MmapFree, 0) };
        self.call(&v5::Mmap { hdr, addr: 0.into() });
        self.ring = None;
    }

    pub fn has_ring(&self) -> bool {
        self.ring.is_some()
    }

    pub fn create_qp(&mut self) {
        let mut qp = v5::Qp { hdr: header(Op::QpCreate, 0), ..Default::default() };
        (qp.qp_t.scq_id, qp.qp_r.rcq_id) = (self.cq.into(), self.cq.into());
        self.qp = self.call(&qp).qp_t.qp_id.get();
    }

    pub fn send(&self, message: &(impl IntoBytes + Immutable + ?Sized)) {
        self.op.send(message.as_bytes()).unwrap();
    }

    #[track_caller]
    fn next(from: &Endpoint, flags: u8) -> Vec<u8> {
        let mut bytes = vec![0; size_of::<Header>()];
        from.receive(&mut bytes).unwrap();
        let header: Header = read(&bytes);
        assert_eq!(header.flags, flags);
        bytes.resize(v5::size_to_client(&header).unwrap(), 0);
        if let body @ [_, ..] = &mut bytes[size_of::<Header>()..] {
            assert_eq!(from.receive(body), Ok(body.len() as i32));
        }
        bytes
    }

    #[track_caller]
    pub fn reply(&self) -> Vec<u8> {
        Self::next(&self.op, flag::REPLY)
    }

    /// Makes a request that must succeed.
    #[track_caller]
    pub fn call<T: FromBytes + IntoBytes + Immutable>(&self, request: &T) -> T {
        self.send(request);
        let reply = self.reply();
        assert_eq!((reply[1], reply[3]), (request.as_bytes()[1], 0), "op and status");
        read(&reply)
    }

    /// Reads one message from `ev`.
    #[track_caller]
    pub fn pump(&mut self) {
        let event = Self::next(&self.ev, flag::REQUEST);
        if event[1] != Op::DtoEvent as u8 {
            return self.events.push_back(event);
        }
        let batch: v5::Completions = read(&event);
        let all = batch.wc[..batch.wc_cnt.get() as usize].iter();
        self.completions.extend(all.map(|wc| (batch.cq_ctx.get(), *wc)));
    }

    /// The next event, which must have this op.
    #[track_caller]
    pub fn event<T: FromBytes>(&mut self, op: Op) -> T {
        while self.events.is_empty() {
            self.pump();
        }
        let event = self.events.pop_front().unwrap();
        assert_eq!(Op::from_wire(event[1]), Some(op), "{event:x?}");
        read(&event)
    }

    /// Waits for the completion with this id, and returns it with its queue's context.
    #[track_caller]
    pub fn find_completion(&mut self, id: u64) -> (u64, v5::Wc) {
        loop {
            match self.completions.iter().position(|(_, wc)| wc.wr_id == id) {
                Some(index) => return self.completions.remove(index).unwrap(),
                None => self.pump(),
            }
        }
    }

    /// The same, for one that must have this status.
    #[track_caller]
    pub fn completed(&mut self, id: u64, status: u32) -> v5::Wc {
        let (cq, wc) = self.find_completion(id);
        assert_eq!((cq, wc.status.get()), (CQ, status), "request {id}");
        wc
    }

    #[track_caller]
    pub fn ended(&mut self, event: u32) {
        let got: v5::CmEvent = self.event(Op::CmEvent);
        assert_eq!((got.cm_ctx.get(), got.event.get()), (CONNECTION, event));
    }

    pub fn window(&self, len: usize) -> Buffer {
        let (len, key) = (len.next_multiple_of(4096), 0);
        let memory = leak(len);
        Buffer { memory, window: self.tx.register(memory.at(0, 0), len).unwrap() as u64, key }
    }

    /// Memory that peers can write.
    pub fn region(&self, len: usize) -> Buffer {
        let buffer = self.window(len);
        let own_key = (buffer.window >> 12) as u32 | 1 << 31;
        let mr = self.call(&v5::Mr {
            hdr: header(Op::MrCreate, 0),
            mr_len: (len as u32).into(),
            ib_rkey: own_key.into(),
            ib_addr: buffer.addr().into(),
            sci_addr: buffer.window.into(),
            ..Default::default()
        });
        let offloaded = self.address.ep_map == Kind::FullOffload as u8;
        Buffer { key: if offloaded { mr.mr_id.get() } else { own_key }, ..buffer }
    }

    fn work(&self, op: Op, id: u64, buffer: &Buffer, pieces: &[(u64, usize)]) -> v5::Work {
        let mut work = v5::Work { hdr: header(op, 0), qp_id: self.qp.into(), ..Default::default() };
        (work.wr.wr_id, work.wr.num_sge) = (id.into(), (pieces.len() as u32).into());
        for (sge, &(offset, len)) in work.sge.iter_mut().zip(pieces) {
            (sge.addr, sge.length) = ((buffer.window + offset).into(), (len as u32).into());
            work.len += len as u32;
        }
        work
    }

    pub fn receive(&self, id: u64, into: &Buffer, pieces: &[(u64, usize)]) {
        self.send(&self.work(Op::Receive, id, into, pieces));
    }

    /// Posts a signalled request. A write goes to `offset` in `target`, and an immediate is `id`.
    pub fn post(
        &mut self,
        (id, opcode): (u64, u32),
        from: &Buffer,
        pieces: &[(u64, usize)],
        target: Option<(&Buffer, u64)>,
    ) {
        let mut work = self.work(Op::Send, id, from, pieces);
        (work.wr.opcode, work.wr.send_flags) = (opcode.into(), verbs::SEND_SIGNALED.into());
        work.wr.imm_data = (id as u32).to_be_bytes();
        if let Some((to, offset)) = target {
            (work.wr.wr.remote_addr, work.wr.wr.rkey) =
                ((to.addr() + offset).into(), to.key.into());
        }
        let mut data = Vec::new();
        if work.len <= 256 {
            work.hdr.flags |= flag::INLINE;
            data.extend(pieces.iter().flat_map(|&(offset, len)| from.bytes(offset, len)));
        }
        let message = [work.as_bytes(), &data].concat();
        let Some(Ring { slots, tail, head }) = &mut self.ring else {
            return self.send(&message[..]);
        };
        let next = (*head + 1) % ring::SLOTS;
        wait_until("a free slot", || tail.word(0).load(Ordering::Acquire) != next as u64);
        // SAFETY: the slot is inside the mapped page, and is ours until its flag is set.
        unsafe {
            let slot = slots.add(*head * ring::STRIDE);
            slot.copy_from(message.as_ptr(), message.len());
            AtomicU32::from_ptr(slot.add(ring::FLAG).cast()).store(1, Ordering::Release);
        }
        *head = next;
    }

    pub fn listen_message(service: u16) -> v5::Listen {
        let (hdr, sp_ctx) = (header(Op::Listen, 0), LISTENER.into());
        v5::Listen { hdr, sp_ctx, sid: service.into(), backlog: 64.into() }
    }

    fn cm(&self, op: Op) -> v5::Cm {
        let (cm_ctx, cm_id, qp_id) = (CONNECTION.into(), self.cm_id.into(), self.qp.into());
        v5::Cm { hdr: header(op, 0), cm_ctx, cm_id, qp_id, ..Default::default() }
    }

    /// Like `dtest`, it knows the peer's LID and not its GID.
    pub fn aim(request: &mut v5::Cm, peer: Addr) {
        let mut known = Addr { ep_map: peer.ep_map, ..Addr::default() };
        known.qp.lid = peer.qp.lid;
        (request.msg.daddr1, request.msg.dqpn) = (known.into(), peer.qp.qpn.into());
    }

    pub fn request(&mut self, peer: Addr, service: u16) {
        let mut request = self.cm(Op::CmRequest);
        Self::aim(&mut request, peer);
        request.msg.dport = service.into();
        request.msg.set_private(b"knock");
        self.cm_id = self.call(&request).cm_id.get();
    }

    pub fn asked(&mut self) -> v5::Cm {
        let request: v5::Cm = self.event(Op::CmRequest);
        assert_eq!((request.sp_ctx.get(), &request.msg.private()[..]), (LISTENER, &b"knock"[..]));
        request
    }

    /// Connects to `server`, which listens.
    pub fn connect(&mut self, server: &mut Self, service: u16) {
        self.request(server.address, service);
        let (hdr, sp_ctx, qp_id) = (header(Op::CmAccept, 0), CONNECTION.into(), server.qp.into());
        let mut accept = v5::Cm { hdr, sp_ctx, qp_id, ..server.asked() };
        accept.msg.set_private(b"come in");
        server.send(&accept);
        let reply: v5::Cm = self.event(Op::CmReply);
        assert_eq!((reply.cm_ctx.get(), &reply.msg.private()[..]), (CONNECTION, &b"come in"[..]));
        self.ev.send(self.cm(Op::CmRtu).as_bytes()).unwrap();
        assert_eq!(server.event::<v5::Cm>(Op::CmRtu).cm_ctx, CONNECTION);
        server.cm_id = 0;
    }

    pub fn disconnect(&self) {
        self.send(&self.cm(Op::CmDisconnect));
    }
}
