//! Putting pieces on the wire: as the verbs themselves, or as entries in the peer's WR ring.

use mcm_proto::ring::{Doorbell, Flags, PeerRing, RingSge, WR_HEADER, WrEntry, opcode};
use mix_proto::model::{Access, Atomic, MAX_INLINE, Op, Remote, Status};
use zerocopy::{FromZeros, IntoBytes};

use super::{Piece, ProxyOut, Request, Route, SMALL};
use crate::context::{Cx, World};
use crate::fabric::{Payload, Work};
use crate::regions::{Sges, parts};
use crate::traffic::{Stall, Traffic};
use crate::wire::{Poster, Wire};
use crate::{Link, Memory};

/// What one piece of a request does.
#[inline]
fn piece_op(op: Op, piece: &Piece) -> Op {
    let shift = |at: Remote| Remote { addr: at.addr.saturating_add(piece.offset.into()), ..at };
    match op {
        Op::WriteImm(at, immediate) if piece.last => Op::WriteImm(shift(at), immediate),
        Op::Write(at) | Op::WriteImm(at, _) => Op::Write(shift(at)),
        Op::Read(at) => Op::Read(shift(at)),
        Op::Send | Op::SendImm(_) | Op::Atomic(..) => op,
    }
}

impl ProxyOut {
    #[inline]
    pub(super) fn transmit<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        route: &Route,
        wire: &mut Wire,
        traffic: &mut Traffic,
    ) {
        let mut long = [0; MAX_INLINE];
        while let Some(&piece) = self.pieces.get(self.transmitted).filter(|piece| piece.copies == 0)
        {
            let index = self.request_index(&piece);
            let request = &self.requests[index];
            let after_failure =
                |(number, _): &(u32, _)| piece.request.wrapping_sub(*number) as i32 >= 0;
            if self.fault.as_ref().is_some_and(after_failure) {
                return;
            }
            if !wire.has_room() {
                return traffic.stall(&mut cx.client.counters, Stall::SendQueue);
            }
            // Keeping within our WC ring too means that the peer never waits for room to answer.
            let on_wire = self.transmitted - self.delivered;
            if route.ring.is_some_and(|ring| on_wire >= ring.info().end.min(route.wc_end).into()) {
                return traffic.stall(&mut cx.client.counters, Stall::PeerRing);
            }
            let len = piece.len as usize;
            let inline = match request.inline {
                false => &[][..],
                true if len <= SMALL => &request.small[..len],
                true => {
                    std::io::Read::read_exact(&mut self.inline, &mut long[..len])
                        .expect("queued with it");
                    &long[..len]
                }
            };
            match route.ring {
                None => post_direct(cx, wire, request, &piece, inline),
                Some(ring) => self.post_entry(cx, route, ring, wire, &piece, inline),
            }
            self.transmitted += 1;
            if cx.env.settings.eager_completion && piece.last {
                self.complete_eagerly(cx, index);
            }
        }
    }

    /// Reports a request whose source is no longer needed, if all before it have been.
    fn complete_eagerly<W: World>(&mut self, cx: &mut Cx<W>, index: usize) {
        let request = &self.requests[index];
        let in_place = request.spans.iter().any(|span| span.fabric.is_some());
        if index == self.reported && !request.reads() && !in_place {
            request.complete(cx, self.qp, Status::SUCCESS);
            self.reported += 1;
        }
    }

    fn post_entry<W: World>(
        &self,
        cx: &mut Cx<W>,
        route: &Route,
        ring: PeerRing,
        wire: &mut Wire,
        piece: &Piece,
        inline: &[u8],
    ) {
        let request = &self.requests[self.request_index(piece)];
        let number = self.first_piece.wrapping_add(self.transmitted as u32);
        let mut entry = describe(request, piece, route.extended);
        entry.token = (u64::from(number) + 1).into();
        entry.wc_tail = u32::from(self.wc_tail).into();

        let (client, len) = (&*cx.client, piece.len as usize);
        let mut source = None;
        let mut entry_len = WR_HEADER;
        if len > 0 && route.inlines(piece.len) && !request.reads() {
            let into = &mut entry.inline[..len];
            match piece.lease {
                Some(lease) => client.link.staging().read(lease.offset, into),
                None if request.inline => into.copy_from_slice(inline),
                None => {
                    let mut at = 0;
                    for span in parts(&request.spans, piece.offset, piece.len) {
                        let (memory, offset) =
                            client.regions.memory(span).expect("planned as shared");
                        memory.read(offset, &mut into[at..][..span.len as usize]);
                        at += span.len as usize;
                    }
                }
            }
            entry.flags |= Flags::INLINE.bits();
            entry_len += len;
        } else if let Some(lease) = piece.lease {
            if request.inline {
                client.link.staging().place(lease.offset, inline);
            }
            source = Some(client.staging.remote(lease));
        } else if let Some(span) = parts(&request.spans, piece.offset, piece.len).next() {
            source = client.regions.exposed(span, Access::empty());
        }
        if len > 0 {
            let Remote { addr, key } = source.unwrap_or_default();
            entry.sge_count = 1.into();
            entry.sges[0] = RingSge { addr: addr.into(), len: piece.len.into(), key: key.into() };
        }
        if !route.extended {
            entry_len = size_of::<WrEntry>().min(ring.info().stride.into());
        }

        let slot = number.wrapping_add(1) as u16 & ring.info().end;
        let target = Remote { addr: ring.slot_addr(slot), key: ring.info().key };
        let work = Work {
            op: Op::WriteImm(target, Doorbell::Wr(slot).to_bytes()),
            payload: Payload::Inline(&entry.as_bytes()[..entry_len]),
            solicited: false,
            lazy: true,
        };
        wire.post(&mut *cx.env.fabric, Poster::Ring, &work);
        cx.client.counters.ring_entries_out += 1;
    }
}

#[inline]
fn post_direct<W: World>(
    cx: &mut Cx<W>,
    wire: &mut Wire,
    request: &Request,
    piece: &Piece,
    inline: &[u8],
) {
    let mut sges = Sges::new();
    match piece.lease {
        Some(lease) => sges.push(cx.client.staging.sge(lease, piece.len)),
        None => sges.extend(request.spans.iter().filter_map(|span| span.sge())),
    }
    let work = Work {
        op: piece_op(request.op, piece),
        payload: if sges.is_empty() { Payload::Inline(inline) } else { Payload::Sges(&sges) },
        solicited: request.solicited && piece.last,
        lazy: false,
    };
    wire.post(&mut *cx.env.fabric, Poster::Direct, &work);
}

/// A WR entry with the operation and the flags filled in.
#[inline]
fn describe(request: &Request, piece: &Piece, extended: bool) -> WrEntry {
    let mut entry = WrEntry::new_zeroed();
    let (code, remote) = match piece_op(request.op, piece) {
        Op::Send => (opcode::SEND, Remote::default()),
        Op::SendImm(_) => (opcode::SEND_IMM, Remote::default()),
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
    let mut flags = Flags::ANSWER | Flags::PROXY_IN | Flags::STAGED;
    flags.set(Flags::FIRST, piece.offset == 0);
    flags.set(Flags::LAST, piece.last);
    flags.set(Flags::SIGNALED, piece.last && request.signaled);
    flags.set(Flags::CLIENT_INLINE, request.inline);
    entry.flags = flags.bits().into();
    if piece.last {
        let bits = [request.fence, request.signaled, request.solicited].map(u32::from);
        entry.send_flags = (bits[0] | bits[1] << 1 | bits[2] << 2).into();
    }
    if extended && piece.offset == 0 {
        entry.total_len = u64::from(request.len).into();
    }
    entry
}
