//! Proxy-out: one queue pair's send queue.
//!
//! Requests are cut into pieces, which pass four cursors in order: cut, transmitted, delivered,
//! and landed (a read's copy to the client has started). A piece at the front that has passed them
//! all, and has no copy running, retires; with a request's last piece, the request completes.

mod cut;
mod transmit;

use std::collections::VecDeque;

use mcm_proto::ring::{PeerRing, WcEntry};
use mix_proto::model::{Access, Completion, CopyKind, Data, MAX_INLINE, Op, Post, Status};

use crate::Link;
use crate::context::{CopyToken, Cx, World};
use crate::fabric::DomainId;
use crate::regions::{Regions, Spans, parts};
use crate::staging::{Lease, Share, Side};
use crate::traffic::{Fault, Traffic};
use crate::wire::Wire;

/// A work request, checked.
pub struct Request {
    id: u64,
    op: Op,
    spans: Spans,
    /// Inline bytes that fit here; longer ones are in [`ProxyOut::inline`].
    small: [u8; SMALL],
    len: u32,
    inline: bool,
    signaled: bool,
    fence: bool,
    solicited: bool,
    /// It is too long to be staged whole.
    split: bool,
    /// Why it cannot succeed, if that is known.
    status: Status,
    /// An atomic's result, or a failure's vendor error.
    value: u64,
}

const SMALL: usize = 32;

impl Request {
    fn reads(&self) -> bool {
        matches!(self.op, Op::Read(_) | Op::Atomic(..))
    }

    #[inline]
    fn complete<W: World>(&self, cx: &mut Cx<W>, qp: u32, status: Status) {
        cx.client.regions.release(&self.spans);
        let len = match self.op {
            _ if !status.is_ok() => 0,
            Op::Atomic(..) => 8,
            _ => self.len,
        };
        let (id, value, opcode) = (self.id, self.value, self.op.opcode());
        cx.complete(
            &Completion { id, value, qp, len, opcode, status, flags: Default::default() },
            self.signaled,
        );
    }
}

/// One fabric request, or one WR entry.
#[derive(Clone, Copy)]
struct Piece {
    /// Its request's number.
    request: u32,
    offset: u32,
    len: u32,
    last: bool,
    copies: u8,
    lease: Option<Lease>,
}

/// The way to the peer.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The peer's WR ring; `None` on a direct path.
    pub ring: Option<PeerRing>,
    /// The number of slots in our WC ring, less one.
    pub wc_end: u16,
    /// The peer is one of ours.
    pub extended: bool,
    pub can_read: bool,
    pub can_atomic: bool,
}

pub struct ProxyOut {
    qp: u32,
    requests: VecDeque<Request>,
    /// The number of the front request.
    first_request: u32,
    /// Requests at the front that have completed eagerly.
    reported: usize,
    /// The longer inline payloads of requests not yet transmitted, in order.
    inline: VecDeque<u8>,
    /// The request being cut, and how far.
    cutting: usize,
    cut_bytes: u32,
    pieces: VecDeque<Piece>,
    /// The number of the front piece. On a ring, piece n is in slot n + 1.
    first_piece: u32,
    transmitted: usize,
    delivered: usize,
    landed: usize,
    /// Pieces of reads and atomics, and those among them that pass through staging.
    reads: u32,
    staged_reads: u32,
    copies: u32,
    landing_copies: u32,
    /// The last WC slot handled.
    wc_tail: u16,
    share: Share,
    /// The first failure, which ends the connection once all before it has completed.
    fault: Option<(u32, Fault)>,
}

impl ProxyOut {
    pub fn new(qp: u32, domain: DomainId) -> Self {
        Self {
            qp,
            requests: VecDeque::new(),
            first_request: 0,
            reported: 0,
            inline: VecDeque::new(),
            cutting: 0,
            cut_bytes: 0,
            pieces: VecDeque::new(),
            first_piece: 0,
            transmitted: 0,
            delivered: 0,
            landed: 0,
            reads: 0,
            staged_reads: 0,
            copies: 0,
            landing_copies: 0,
            wc_tail: 0,
            share: Share::new(qp, domain),
            fault: None,
        }
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// Whether all that may still succeed has.
    pub fn is_drained(&self) -> bool {
        self.pieces.is_empty() && self.requests.front().is_none_or(|r| r.status == Status::FLUSHED)
    }

    /// Whether a copy is running.
    pub fn is_copying(&self) -> bool {
        self.copies > 0
    }

    /// Checks and queues a request, and returns its length. A `late` one will only be flushed.
    #[inline]
    pub fn push<M>(
        &mut self,
        regions: &mut Regions<M>,
        domain: u32,
        max_message: u32,
        post: &Post,
        late: bool,
    ) -> u32 {
        let &Post { id, op, signaled, fence, solicited, .. } = post;
        let mut request = Request {
            id,
            op,
            spans: Spans::new(),
            small: [0; SMALL],
            len: 0,
            inline: false,
            signaled,
            fence,
            solicited,
            split: false,
            status: Status::SUCCESS,
            value: 0,
        };
        let len = match (op, post.data) {
            _ if late => Err(Status::FLUSHED),
            (Op::Atomic(..), _) | (_, Data::Inline([])) => Ok(0),
            (Op::Read(_), Data::Inline(_)) => Err(Status::LOCAL_OPERATION),
            (_, Data::Inline(bytes)) if bytes.len() > MAX_INLINE => Err(Status::LOCAL_LENGTH),
            (_, Data::Inline(bytes)) => {
                request.inline = true;
                match request.small.get_mut(..bytes.len()) {
                    Some(small) => small.copy_from_slice(bytes),
                    None => self.inline.extend(bytes),
                }
                Ok(bytes.len() as u64)
            }
            (_, Data::Segments(segments)) => {
                let need = if request.reads() { Access::LOCAL_WRITE } else { Access::empty() };
                regions.hold(domain, segments, need, &mut request.spans)
            }
        };
        match len {
            Ok(len) if len <= max_message.into() => request.len = len as u32,
            Ok(_) => request.status = Status::LOCAL_LENGTH,
            Err(status) => request.status = status,
        }
        let len = request.len;
        self.requests.push_back(request);
        len
    }

    #[inline]
    fn request_index(&self, piece: &Piece) -> usize {
        piece.request.wrapping_sub(self.first_request) as usize
    }

    fn copy_token(&self, index: usize) -> CopyToken {
        CopyToken {
            qp: self.qp,
            inbound: false,
            piece: self.first_piece.wrapping_add(index as u32),
        }
    }

    /// Marks a request as the one that failed, unless an earlier one has.
    fn fail(&mut self, index: usize, fault: Fault) {
        let earlier =
            |(number, _): &(u32, _)| number.wrapping_sub(self.first_request) as usize <= index;
        if self.fault.as_ref().is_some_and(earlier) {
            return;
        }
        if let Some(request) = self.requests.get_mut(index) {
            (request.status, request.value) = (fault.status, fault.vendor_error.into());
            self.fault = Some((self.first_request.wrapping_add(index as u32), fault));
        }
    }

    /// The oldest request on the wire has failed. Returns false if there is none.
    pub fn fail_undelivered(&mut self, fault: &Fault) -> bool {
        let oldest = self.pieces.get(self.delivered).filter(|_| self.delivered < self.transmitted);
        let index = oldest.map(|piece| self.request_index(piece));
        index.map(|index| self.fail(index, fault.clone())).is_some()
    }

    /// The oldest `count` pieces on the wire are at the target. The last found `value` there.
    #[inline]
    pub fn deliver(&mut self, count: usize, value: Option<u64>) {
        self.delivered = self.transmitted.min(self.delivered + count);
        let last = self.delivered.checked_sub(1).map(|index| &self.pieces[index]);
        if let (Some(value), Some(piece)) = (value, last) {
            let index = self.request_index(piece);
            if matches!(self.requests[index].op, Op::Atomic(..)) {
                self.requests[index].value = value;
            }
        }
    }

    /// Takes the peer's WC entry in `slot`.
    pub fn answered(&mut self, route: &Route, slot: u16, entry: &WcEntry) -> Result<(), Fault> {
        let stage = "reading the peer's WC entry";
        let end = u32::from(route.ring.map_or(0, |ring| ring.info().end));
        let in_order = slot == self.wc_tail.wrapping_add(1) & route.wc_end;
        self.wc_tail = slot;
        if self.fault.as_ref().is_some_and(|(_, fault)| fault.stage == PEER_STAGE) {
            return Ok(());
        }
        let answered = self.first_piece.wrapping_add(self.delivered as u32);
        let count = (entry.slot.get().wrapping_sub(answered) & end) as usize;
        if !in_order
            || entry.slot.get() > end
            || count == 0
            || self.delivered + count > self.transmitted
        {
            let detail = format!("WC slot {slot} answers WR slot {}, out of turn", entry.slot);
            return Err(Fault::new(stage, Status::BAD_RESPONSE, detail));
        }
        if entry.status.get() == 0 {
            self.deliver(count, Some(entry.value.get()));
        } else {
            self.deliver(count - 1, None);
            let status = u8::try_from(entry.status.get()).map_or(Status::GENERAL, Status);
            let detail = if status == Status::FLUSHED { "the peer is disconnecting" } else { "" };
            let vendor_error = entry.vendor_error.get();
            self.fail_undelivered(&Fault {
                vendor_error,
                ..Fault::new(PEER_STAGE, status, detail)
            });
        }
        Ok(())
    }

    pub fn copied(&mut self, token: CopyToken, result: Result<(), i32>) {
        let index = token.index(self.first_piece);
        let Some(piece) = self.pieces.get_mut(index).filter(|piece| piece.copies > 0) else {
            return;
        };
        piece.copies -= 1;
        self.copies -= 1;
        self.landing_copies -= u32::from(index < self.landed);
        if let Err(errno) = result {
            let fault = Fault::new("copying the client's memory", Status::GENERAL, "");
            let request = self.request_index(&self.pieces[index]);
            self.fail(request, Fault { vendor_error: errno.unsigned_abs(), ..fault });
        }
    }

    /// Does all that can be done now.
    #[inline]
    pub fn run<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        route: &Route,
        wire: &mut Wire,
        traffic: &mut Traffic,
    ) -> Result<(), Fault> {
        if self.requests.is_empty() {
            return Ok(());
        }
        self.settle(cx, traffic);
        self.cut(cx, route, traffic);
        self.transmit(cx, route, wire, traffic);
        match &self.fault {
            Some((number, fault)) if *number == self.first_request => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    /// Lands and retires what has been delivered.
    #[inline]
    pub fn settle<W: World>(&mut self, cx: &mut Cx<W>, traffic: &mut Traffic) {
        if self.staged_reads == 0 {
            self.landed = self.delivered;
        }
        while self.landed < self.delivered && self.land(cx) {
            self.landed += 1;
        }
        while let Some(&piece) = self.pieces.front().filter(|p| self.landed > 0 && p.copies == 0) {
            let request = &self.requests[0];
            if !request.status.is_ok() {
                break;
            }
            if let Some(lease) = piece.lease {
                cx.client.staging.give_back(cx.env.now, &mut self.share, lease);
            }
            if request.reads() {
                self.reads -= 1;
                self.staged_reads -= u32::from(piece.lease.is_some());
            }
            traffic.moved(&mut cx.client.counters, request.reads(), piece.len.into());
            self.pieces.pop_front();
            self.first_piece = self.first_piece.wrapping_add(1);
            self.transmitted -= 1;
            self.delivered -= 1;
            self.landed -= 1;
            if piece.last {
                match self.reported.checked_sub(1) {
                    Some(rest) => self.reported = rest,
                    None => request.complete(cx, self.qp, Status::SUCCESS),
                }
                self.requests.pop_front();
                self.first_request = self.first_request.wrapping_add(1);
                self.cutting -= 1;
            }
        }
    }

    /// Starts the copy of a staged read to the client. False if it must wait for earlier ones.
    fn land<W: World>(&mut self, cx: &mut Cx<W>) -> bool {
        let piece = self.pieces[self.landed];
        let request = &self.requests[self.request_index(&piece)];
        let Some(lease) = piece.lease.filter(|_| request.reads()) else { return true };
        let Some(span) = parts(&request.spans, piece.offset, piece.len).next() else { return true };
        if self.landing_copies > 0 && (span.fabric.is_some() || !cx.client.link.copies_in_order()) {
            return false;
        }
        let kind = if piece.last { CopyKind::PlaceLast } else { CopyKind::Place };
        if cx.transfer(kind, span, lease.offset, self.copy_token(self.landed)) {
            self.pieces[self.landed].copies = 1;
            self.copies += 1;
            self.landing_copies += 1;
        }
        true
    }

    /// Where the oldest unfinished request was going, for the log. Never its payload.
    pub fn describe(&self, route: &Route) -> String {
        let counts = format!(
            "{} requests and {} segments outstanding, {} on the wire",
            self.requests.len(),
            self.pieces.len(),
            self.transmitted - self.delivered
        );
        let ring = route.ring.map_or("none".into(), |ring| {
            let slot = self.first_piece.wrapping_add(self.delivered as u32 + 1);
            format!("{:x?}, slot {}", ring.info(), slot & u32::from(ring.info().end))
        });
        let Some(request) = self.requests.front() else {
            return format!("{counts}; peer's WR ring {ring}");
        };
        let local: Vec<_> = request
            .spans
            .iter()
            .map(|s| format!("region {:#x} at {:#x}", s.region, s.at))
            .collect();
        let local = if local.is_empty() { "inline".into() } else { local.join(" and ") };
        let remote = match request.op {
            Op::Send | Op::SendImm(_) => "the peer's receive".into(),
            Op::Write(at) | Op::WriteImm(at, _) | Op::Read(at) | Op::Atomic(at, _) => {
                format!("{:#x} with key {:#x}", at.addr, at.key)
            }
        };
        let (source, destination) = if request.reads() { (remote, local) } else { (local, remote) };
        let (opcode, len) = (request.op.opcode(), request.len);
        format!(
            "{counts}; peer's WR ring {ring}; {opcode:?} of {len} bytes, source {source}, destination {destination}"
        )
    }

    /// Stops waiting for staging.
    pub fn leave_staging<W: World>(&mut self, cx: &mut Cx<W>) {
        cx.client.staging.leave(cx.env, &mut self.share, Side::Out);
    }

    /// Ends every request. Neither the fabric nor a copy may still be using them.
    pub fn flush<W: World>(&mut self, cx: &mut Cx<W>, domain: DomainId) {
        for lease in self.pieces.iter().filter_map(|piece| piece.lease) {
            cx.client.staging.give_back(cx.env.now, &mut self.share, lease);
        }
        self.leave_staging(cx);
        for request in self.requests.iter().skip(self.reported) {
            let status = if request.status.is_ok() { Status::FLUSHED } else { request.status };
            request.complete(cx, self.qp, status);
        }
        *self = Self::new(self.qp, domain);
    }
}

const PEER_STAGE: &str = "the peer's proxy-in";
