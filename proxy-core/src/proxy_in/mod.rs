//! Proxy-in: serves the entries that a peer writes into our WR ring.
//!
//! Entries are cut into pieces, each with one destination. A piece is pulled from the peer, placed
//! in the client, pushed back if it is a read, and then retired: its receive completes and the peer
//! gets its answer. Every stage keeps ring order.
//!
//! Nothing moves before the RTU. Until then an entry is only counted, and stays in the ring: the
//! [`Engine`] that would serve it does not exist, since it cannot be made without the peer's WC
//! ring.

mod cut;
mod place;

use std::collections::VecDeque;

use mcm_proto::ring::{Doorbell, Flags, PeerRing, WR_INLINE, WcEntry};
use mix_proto::model::{Atomic, Op, Remote, Status};
use zerocopy::IntoBytes;

use crate::context::{CopyToken, Cx, World};
use crate::fabric::{Payload, Work};
use crate::receives::Receives;
use crate::regions::Span;
use crate::rings::Rings;
use crate::staging::{Lease, Share, Side};
use crate::traffic::{Fault, Stall, Traffic};
use crate::wire::{Poster, Wire};
use crate::{Link, Memory};

/// One connection's WR ring.
#[derive(Default)]
pub struct ProxyIn {
    /// Entries that have arrived. Entry n, from 0, is in slot n + 1.
    arrived: u32,
    /// `Some` once the gate is open. It never closes again.
    pub engine: Option<Box<Engine>>,
}

impl ProxyIn {
    /// Notes the entry in `slot` of a ring with `end + 1` slots.
    #[inline]
    pub fn arrive(&mut self, slot: u16, end: u16) -> Result<(), Fault> {
        let retired = self.engine.as_ref().map_or(0, |engine| engine.retired_entries);
        let expected = self.arrived.wrapping_add(1) as u16 & end;
        if slot != expected || self.arrived.wrapping_sub(retired) >= end.into() {
            let detail =
                format!("the peer wrote WR slot {slot} out of turn; the next is {expected}");
            return Err(Fault::new("proxy-in", Status::BAD_RESPONSE, detail));
        }
        self.arrived = self.arrived.wrapping_add(1);
        Ok(())
    }

    /// Entries that have arrived and are not finished.
    pub fn backlog(&self) -> u32 {
        self.arrived.wrapping_sub(self.engine.as_ref().map_or(0, |engine| engine.retired_entries))
    }

    /// Does all that can be done now. A fault is returned once, after the peer has been told.
    #[inline]
    pub fn run<W: World>(&mut self, cx: &mut Cx<W>, at: &mut Surroundings<W>) -> Result<(), Fault> {
        let Some(engine) = self.engine.as_mut().filter(|e| e.retired_entries != self.arrived)
        else {
            return Ok(());
        };
        loop {
            engine.cut(cx, at, self.arrived);
            engine.place(cx);
            engine.push(cx, at);
            if !engine.retire(cx, at) {
                return engine.answered_fault.take().map_or(Ok(()), Err);
            }
        }
    }
}

/// The parts of the connection that proxy-in works with.
pub struct Surroundings<'a, W: World> {
    pub rings: &'a Rings<W::Memory>,
    pub wire: &'a mut Wire,
    pub receives: &'a mut Receives,
    pub traffic: &'a mut Traffic,
}

#[derive(Clone, Copy)]
enum Action {
    /// An empty request, or one that is refused.
    Nothing,
    /// The fabric reads straight into shared memory.
    Pull(Span),
    /// The data is in staging, or will be once the fabric has read it.
    Place(Span),
    /// The data came in the entry, and goes to shared memory.
    Store(Span, [u8; WR_INLINE]),
    /// Serves a read: the data goes to this place in the peer.
    Push(Span, Remote),
    Atomic(Span, Atomic),
}

struct Piece {
    action: Action,
    lease: Option<Lease>,
    /// It may go on once this many of our fabric requests are done.
    after: u64,
    copying: bool,
    /// It holds the first or the last byte of a request.
    first: bool,
    last: bool,
    ends_entry: bool,
    /// It belongs to the oldest claimed receive.
    receives: bool,
    status: Status,
    answer: WcEntry,
}

impl Piece {
    #[inline]
    fn span(&self) -> Option<Span> {
        match self.action {
            Action::Nothing => None,
            Action::Pull(span)
            | Action::Place(span)
            | Action::Store(span, _)
            | Action::Push(span, _)
            | Action::Atomic(span, _) => Some(span),
        }
    }
}

/// Proxy-in with its gate open.
pub struct Engine {
    qp: u32,
    domain: u32,
    /// The peer is one of ours.
    extended: bool,
    wc_ring: PeerRing,
    wc_head: u16,
    wc_tail: u16,
    decoded_entries: u32,
    retired_entries: u32,
    current: Option<cut::Entry>,
    /// Bytes so far of a request that spans entries.
    message: Option<cut::Message>,
    pieces: VecDeque<Piece>,
    /// The number of the front piece.
    first_piece: u32,
    placed: usize,
    pushed: usize,
    /// Pieces that are not pulled straight into place.
    indirect: u32,
    copies: u32,
    /// Our fabric requests so far, and how many of them are done.
    posted: u64,
    done: u64,
    /// The values of `posted` after each read that is on the wire.
    pulls: VecDeque<u64>,
    share: Share,
    /// No new entry is served; each is answered as flushed.
    refusing: bool,
    /// A copy has failed, so nothing more is placed.
    halted: bool,
    /// The status of the entry being retired, once a piece has failed.
    failed: Option<Status>,
    fault: Option<Fault>,
    answered_fault: Option<Fault>,
}

impl Engine {
    pub fn open(
        qp: u32,
        domain: u32,
        share: Share,
        wc_ring: PeerRing,
        extended: bool,
    ) -> Box<Self> {
        Box::new(Self {
            qp,
            domain,
            extended,
            wc_ring,
            wc_head: 0,
            wc_tail: 0,
            decoded_entries: 0,
            retired_entries: 0,
            current: None,
            message: None,
            pieces: VecDeque::new(),
            first_piece: 0,
            placed: 0,
            pushed: 0,
            indirect: 0,
            copies: 0,
            posted: 0,
            done: 0,
            pulls: VecDeque::new(),
            share,
            refusing: false,
            halted: false,
            failed: None,
            fault: None,
            answered_fault: None,
        })
    }

    /// Stops serving new entries.
    pub fn refuse<W: World>(&mut self, cx: &mut Cx<W>) {
        self.refusing = true;
        cx.client.staging.leave(cx.env, &mut self.share, Side::In);
    }

    /// Whether it uses no client memory, and will use none without a new entry or receive.
    pub fn is_idle(&self) -> bool {
        self.pieces.iter().all(|piece| piece.span().is_none() && !piece.receives)
    }

    /// Whether a peer that cannot wait for its answers has them all.
    pub fn has_answered(&self) -> bool {
        self.extended || self.done == self.posted
    }

    pub fn visits(&self, region: u32) -> bool {
        self.pieces.iter().filter_map(Piece::span).any(|span| span.region == region)
    }

    pub fn is_copying(&self) -> bool {
        self.copies > 0
    }

    #[inline]
    pub fn fabric_done(&mut self, count: u32) {
        self.done += u64::from(count);
        while self.pulls.pop_front_if(|after| *after <= self.done).is_some() {}
    }

    pub fn copied(&mut self, token: CopyToken, result: Result<(), i32>) {
        let index = token.index(self.first_piece);
        let Some(piece) = self.pieces.get_mut(index).filter(|piece| piece.copying) else { return };
        piece.copying = false;
        self.copies -= 1;
        if let Err(errno) = result {
            piece.status = Status::REMOTE_ACCESS;
            piece.answer.vendor_error = errno.unsigned_abs().into();
            let fault = Fault::new("proxy-in, copying the client's memory", piece.status, "");
            self.fault.get_or_insert(Fault { vendor_error: errno.unsigned_abs(), ..fault });
            (self.refusing, self.halted) = (true, true);
        }
    }

    #[inline]
    fn post<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        wire: &mut Wire,
        op: Op,
        payload: Payload,
        lazy: bool,
    ) -> u64 {
        wire.post(
            &mut *cx.env.fabric,
            Poster::ProxyIn,
            &Work { op, payload, solicited: false, lazy },
        );
        self.posted += 1;
        self.posted
    }

    /// Learns how far the peer has read its WC ring. A tail past what we wrote is ignored.
    #[inline]
    fn note_wc_tail(&mut self, tail: u32) {
        let distance = |to: u16| to.wrapping_sub(self.wc_tail) & self.wc_ring.info().end;
        if tail <= self.wc_ring.info().end.into() && distance(tail as u16) <= distance(self.wc_head)
        {
            self.wc_tail = tail as u16;
        }
    }

    fn answer<W: World>(&mut self, cx: &mut Cx<W>, wire: &mut Wire, entry: &WcEntry) {
        let ring = self.wc_ring;
        self.wc_head = self.wc_head.wrapping_add(1) & ring.info().end;
        let target = Remote { addr: ring.slot_addr(self.wc_head), key: ring.info().key };
        let op = Op::WriteImm(target, Doorbell::Wc(self.wc_head).to_bytes());
        self.post(cx, wire, op, Payload::Inline(entry.as_bytes()), self.extended);
    }

    /// Finishes the pieces at the front, and returns whether there were any.
    #[inline]
    fn retire<W: World>(&mut self, cx: &mut Cx<W>, at: &mut Surroundings<W>) -> bool {
        let before = self.first_piece;
        // Our own peers take one WC entry for a whole run of plain successes.
        let mut run = None;
        while let Some(piece) = self.pieces.front().filter(|_| self.pushed > 0) {
            if piece.copying || piece.after > self.done {
                break;
            }
            let status = self.failed.unwrap_or(piece.status);
            let first_failure =
                !status.is_ok() && (status != Status::FLUSHED || self.failed.is_none());
            let wanted = Flags::from_bits_truncate(piece.answer.flags.get()).wants_answer();
            let due = piece.ends_entry && (wanted || first_failure);
            let ring_full = self.wc_head.wrapping_add(1) & self.wc_ring.info().end == self.wc_tail;
            if due && (ring_full || !at.wire.has_room()) {
                let stall = if ring_full { Stall::PeerRing } else { Stall::SendQueue };
                at.traffic.stall(&mut cx.client.counters, stall);
                break;
            }
            let (mut answer, ends_entry) = (piece.answer, piece.ends_entry);
            let atomic = matches!(piece.action, Action::Atomic(..));
            if let Some(lease) = piece.lease.filter(|_| atomic) {
                let mut value = [0; 8];
                cx.client.link.staging().read(lease.offset, &mut value);
                answer.value = u64::from_ne_bytes(value).into();
            }
            if status.is_ok() {
                let bytes = piece.span().filter(|_| !atomic).map_or(0, |span| span.len.into());
                let inbound = !matches!(piece.action, Action::Push(..));
                at.traffic.moved(&mut cx.client.counters, inbound, bytes);
                if piece.receives && piece.last {
                    at.receives.complete_oldest(cx);
                }
            } else {
                if first_failure && status != Status::FLUSHED && piece.receives {
                    let buffer =
                        at.receives.taken.front_mut().filter(|buffer| buffer.status.is_ok());
                    buffer.into_iter().for_each(|buffer| buffer.status = Status::LOCAL_PROTECTION);
                }
                self.failed = Some(if ends_entry { Status::FLUSHED } else { status });
            }
            self.drop_front(cx);
            self.retired_entries = self.retired_entries.wrapping_add(ends_entry.into());
            if due && self.extended && status.is_ok() && !atomic {
                run = Some(answer);
            } else if due {
                run = None;
                answer.status = u32::from(status.0).into();
                self.answer(cx, at.wire, &answer);
                if !status.is_ok() && self.answered_fault.is_none() {
                    self.answered_fault = self.fault.take();
                }
            }
        }
        if let Some(answer) = run {
            self.answer(cx, at.wire, &answer);
        }
        self.first_piece != before
    }

    #[inline]
    fn drop_front<W: World>(&mut self, cx: &mut Cx<W>) {
        let Some(piece) = self.pieces.front() else { return };
        if let Some(lease) = piece.lease {
            cx.client.staging.give_back(cx.env.now, &mut self.share, lease);
        }
        if let Some(span) = piece.span() {
            cx.client.regions.visit(span.region, -1);
        }
        self.indirect -= u32::from(!matches!(piece.action, Action::Pull(_)));
        self.pieces.pop_front();
        self.first_piece = self.first_piece.wrapping_add(1);
        self.placed = self.placed.saturating_sub(1);
        self.pushed = self.pushed.saturating_sub(1);
    }

    /// Its state, for the log.
    pub fn describe(&self) -> String {
        format!(
            "{} inbound segments and {} reads outstanding; peer's WC ring {:x?}, head {}, tail {}",
            self.pieces.len(),
            self.pulls.len(),
            self.wc_ring.info(),
            self.wc_head,
            self.wc_tail
        )
    }

    /// Discards what is left. Neither the fabric nor a copy may still be using it.
    pub fn close<W: World>(mut self: Box<Self>, cx: &mut Cx<W>) {
        while !self.pieces.is_empty() {
            self.drop_front(cx);
        }
        self.refuse(cx);
    }
}
