//! One fragment of a request, and its form on the wire: the verb itself, or a WR entry.

use mcm_proto::ring::{Doorbell, Flags, PeerRing, RingSge, WR_HEADER, WrEntry, opcode};
use mix_proto::model::{Atomic, MAX_INLINE, Op, Remote};
use zerocopy::{FromZeros, IntoBytes};

use super::route::Transfer;
use crate::context::Context;
use crate::env::{PeerWindow, Platform};
use crate::fabric::{Payload, Work};
use crate::fabric_qp::{FabricQp, Poster};
use crate::memory::Memory;
use crate::regions::{Sges, parts};
use crate::rings;
use crate::send_queue::{SendQueue, WorkRequest};
use crate::staging::Lease;

/// One fabric request, or one WR entry.
#[derive(Clone, Copy)]
pub struct Fragment {
    /// Its request's number.
    pub request: u32,
    pub offset: u32,
    pub len: u32,
    pub last: bool,
    /// Copies that are running for it.
    pub copies: u8,
    pub transfer: Transfer,
    /// Its place in the peer's eager buffer.
    pub eager_offset: u32,
    pub lease: Option<Lease>,
    pub window: Option<PeerWindow>,
}

/// What a WR entry says besides its fragment.
pub struct EntryHeader {
    pub ring: PeerRing,
    /// The fragment's number on this connection, from 0. Fragment n goes in slot n + 1.
    pub number: u32,
    pub wc_tail: u16,
    pub extended: bool,
    pub rnr_tries: u32,
}

impl Fragment {
    /// One that holds nothing yet.
    #[inline]
    pub fn new(request: u32, offset: u32, len: u32, transfer: Transfer) -> Self {
        let (last, copies, eager_offset, lease, window) = Default::default();
        Self { request, offset, len, last, copies, transfer, eager_offset, lease, window }
    }

    /// Its part of `op`.
    #[inline]
    fn op(&self, op: Op) -> Op {
        let shift = |at: Remote| Remote { addr: at.addr.saturating_add(self.offset.into()), ..at };
        match op {
            Op::WriteImm(at, immediate) if self.last => Op::WriteImm(shift(at), immediate),
            Op::Write(at) | Op::WriteImm(at, _) => Op::Write(shift(at)),
            Op::Read(at) => Op::Read(shift(at)),
            Op::Send | Op::SendImm(_) | Op::Atomic(..) => op,
        }
    }

    /// Moves carried data into the lease, if it has one.
    #[inline]
    pub fn stage_carried<P: Platform>(&self, cx: &Context<P>, queue: &mut SendQueue) {
        let index = queue.index(self.request);
        if let Some(lease) = self.lease.filter(|_| queue.requests[index].carried) {
            let (memory, mut at) = (cx.client.staging.memory(lease), lease.offset);
            queue.take_carried(index, self.offset, self.len, |bytes| {
                memory.place(at, bytes);
                at += bytes.len() as u64;
            });
        }
    }

    /// Copies its data into `into`, from wherever that is.
    #[inline]
    fn gather<P: Platform>(&self, cx: &Context<P>, queue: &mut SendQueue, into: &mut [u8]) {
        let (index, mut at) = (queue.index(self.request), 0);
        if let Some(lease) = self.lease {
            cx.client.staging.memory(lease).read(lease.offset, into);
        } else if queue.requests[index].carried {
            queue.take_carried(index, self.offset, self.len, |bytes| {
                into[at..][..bytes.len()].copy_from_slice(bytes);
                at += bytes.len();
            });
        } else {
            for span in parts(&queue.requests[index].spans, self.offset, self.len) {
                let (memory, offset) = cx.client.regions.memory(span).expect("planned as shared");
                memory.read(offset, &mut into[at..][..span.len as usize]);
                at += span.len as usize;
            }
        }
    }

    /// Posts a verb whose local side is its data.
    #[inline]
    fn post_data<P: Platform>(
        &self,
        cx: &mut Context<P>,
        queue: &mut SendQueue,
        qp: &mut FabricQp,
        (poster, op): (Poster, Op),
    ) {
        let request = &queue.requests[queue.index(self.request)];
        let lazy = poster == Poster::Prelude;
        let solicited = request.solicited && self.last && !lazy;
        let (mut sges, mut carried) = (Sges::new(), None);
        let payload = if self.len == 0 {
            Payload::Inline(&[])
        } else if let Some(lease) = self.lease {
            sges.push(cx.client.staging.sge(lease));
            Payload::Sges(&sges)
        } else if let Some(bytes) = request.small_data() {
            Payload::Inline(&bytes[self.offset as usize..][..self.len as usize])
        } else if request.carried {
            let bytes = &mut carried.insert([0; MAX_INLINE])[..self.len as usize];
            self.gather(cx, queue, bytes);
            Payload::Inline(bytes)
        } else {
            sges.extend(parts(&request.spans, self.offset, self.len).filter_map(|span| span.sge()));
            Payload::Sges(&sges)
        };
        qp.post(&mut *cx.env.fabric, poster, &Work { op, payload, solicited, lazy });
    }

    /// Sends it to a peer whose data lands directly.
    #[inline]
    pub fn post_verb<P: Platform>(
        &self,
        cx: &mut Context<P>,
        queue: &mut SendQueue,
        qp: &mut FabricQp,
        poster: Poster,
    ) {
        let op = self.op(queue.requests[queue.index(self.request)].wire_op());
        self.post_data(cx, queue, qp, (poster, op));
    }

    /// Writes it into the peer's WR ring.
    #[inline]
    pub fn post_entry<P: Platform>(
        &self,
        cx: &mut Context<P>,
        queue: &mut SendQueue,
        qp: &mut FabricQp,
        header: &EntryHeader,
    ) {
        let ring = header.ring;
        let mut entry = self.entry(&queue.requests[queue.index(self.request)], header);
        let (mut entry_len, mut data) = (WR_HEADER, Remote::default());
        match (self.transfer, self.window, self.lease) {
            _ if self.len == 0 => {}
            (Transfer::Inline, ..) => {
                self.gather(cx, queue, &mut entry.inline[..self.len as usize]);
                entry.flags |= Flags::INLINE.bits();
                entry_len += self.len as usize;
            }
            (Transfer::Eager, ..) => {
                data.addr = self.eager_offset.into();
                let op = Op::Write(rings::behind(ring.info()).plus(data.addr));
                self.post_data(cx, queue, qp, (Poster::Prelude, op));
                entry.flags |= Flags::EAGER.bits();
            }
            (_, Some(window), _) => data = window.remote,
            (_, None, lease) => data = cx.client.staging.remote(lease.expect("it has no window")),
        }
        if self.len > 0 {
            entry.sge_count = 1.into();
            entry.sges[0] =
                RingSge { addr: data.addr.into(), len: self.len.into(), key: data.key.into() };
        }
        if !header.extended {
            entry_len = size_of::<WrEntry>().min(ring.info().stride.into());
        }
        let slot = header.number.wrapping_add(1) as u16 & ring.info().end;
        let target = Remote { addr: ring.slot_addr(slot), key: ring.info().key };
        let work = Work {
            op: Op::WriteImm(target, Doorbell::Wr(slot).to_bytes()),
            payload: Payload::Inline(&entry.as_bytes()[..entry_len]),
            solicited: false,
            lazy: true,
        };
        qp.post(&mut *cx.env.fabric, Poster::Prelude, &work);
        cx.client.channel.counters.ring_entries_out += 1;
    }

    /// Its WR entry, but for the data.
    #[inline]
    fn entry(&self, request: &WorkRequest, header: &EntryHeader) -> WrEntry {
        let mut entry = WrEntry::new_zeroed();
        let (code, remote) = match self.op(request.wire_op()) {
            Op::Send => (opcode::SEND, Remote::default()),
            Op::SendImm(immediate) => {
                entry.set_immediate(immediate);
                (opcode::SEND_IMM, Remote::default())
            }
            Op::Write(at) => (opcode::WRITE, at),
            Op::WriteImm(at, immediate) => {
                entry.set_immediate(immediate);
                (opcode::WRITE_IMM, at)
            }
            Op::Read(at) => (opcode::READ, at),
            Op::Atomic(at, Atomic::FetchAdd(add)) => {
                entry.operands[0] = add.into();
                (opcode::FETCH_ADD, at)
            }
            Op::Atomic(at, Atomic::CompareSwap { expected, new }) => {
                entry.operands = [expected.into(), new.into()];
                (opcode::COMPARE_SWAP, at)
            }
        };
        entry.opcode = code.into();
        entry.remote_addr = remote.addr.into();
        entry.remote_key = remote.key.into();
        entry.token = (u64::from(header.number) + 1).into();
        entry.wc_tail = u32::from(header.wc_tail).into();
        entry.rnr_tries = header.rnr_tries.into();
        let mut flags = Flags::ANSWER | Flags::PROXY_IN | Flags::STAGED;
        flags.set(Flags::FIRST, self.offset == 0);
        flags.set(Flags::LAST, self.last);
        flags.set(Flags::SIGNALED, self.last && request.signaled);
        flags.set(Flags::CLIENT_INLINE, request.carried);
        entry.flags = flags.bits().into();
        if self.last {
            let bits = [request.fence, request.signaled, request.solicited].map(u32::from);
            entry.send_flags = (bits[0] | bits[1] << 1 | bits[2] << 2).into();
        }
        if header.extended && self.offset == 0 {
            entry.total_len = u64::from(request.len).into();
        }
        entry
    }
}
