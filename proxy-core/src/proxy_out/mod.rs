//! Proxy-out: carries one connection's send queue to the peer.
//!
//! Requests are split into fragments, which pass four cursors in order: made, transmitted,
//! delivered, and landed (a read's copy to the client has started). A fragment at the front that
//! has passed them all, and has no copy running, retires; with its last, a request completes.

mod eager;
mod fragment;
mod reservation;
mod route;

use std::collections::VecDeque;
use std::time::Instant;

use mcm_proto::ATOMICS_IN_DOUBT;
use mcm_proto::ring::WcEntry;
use mix_proto::model::{Access, CopyKind, Op, Status};

use self::eager::EagerBuffer;
use self::fragment::{EntryHeader, Fragment};
use self::reservation::Reservation;
pub use self::route::Route;
use self::route::{Conditions, Plan, Transfer};
use crate::bypass::Bypass;
use crate::context::{Context, CopyToken};
use crate::env::Platform;
use crate::fabric::{Fabric, Payload, Work};
use crate::fabric_qp::{FabricQp, Poster};
use crate::link::Link;
use crate::mailbox::{Backoff, MailboxSender};
use crate::memory::Memory;
use crate::pacer::Pacer;
use crate::regions::parts;
use crate::rings::{self, Rings};
use crate::send_queue::{SendQueue, WorkRequest};
use crate::staging::{Need, SMALLEST, Share, Shortage};
use crate::traffic::{Blocked, Fault, Stage, Stall, Traffic};

/// The parts of the queue pair that proxy-out works with.
pub struct Outbound<'a, P: Platform> {
    pub queue: &'a mut SendQueue,
    pub qp: &'a mut FabricQp,
    pub rings: Option<&'a Rings<P::Memory>>,
    pub bypass: Option<&'a mut Bypass>,
    pub traffic: &'a mut Traffic,
    pub rnr_retry: u8,
}

pub struct ProxyOut {
    handle: u32,
    route: Route,
    /// The index of the request being split, and how far.
    splitting: usize,
    split_bytes: u32,
    fragments: VecDeque<Fragment>,
    /// The number of the front fragment.
    first_fragment: u32,
    transmitted: usize,
    delivered: usize,
    landed: usize,
    /// Fragments of reads and atomics, and those among them that pass through staging.
    reads: u32,
    staged_reads: u32,
    /// Fragments whose data the peer moves.
    by_peer: u32,
    copies: u32,
    landing_copies: u32,
    /// The last WC slot handled.
    wc_tail: u16,
    eager: EagerBuffer,
    pub mailbox: Option<MailboxSender>,
    /// How many requests that use up a receive have been split.
    messages_split: u32,
    /// Set while it waits for the peer to post a receive.
    credit_wait: Option<Backoff>,
    reservation: Reservation,
    share: Share,
    pub pacer: Pacer,
    /// The first failure and its request's number. It ends the connection once all before that
    /// request have completed.
    fault: Option<(u32, Fault)>,
}

#[inline]
fn blocked_by(shortage: Shortage) -> Blocked {
    match shortage {
        Shortage::Busy => Blocked::Stalled(Stall::Staging, None),
        Shortage::Until(at) => Blocked::Stalled(Stall::Staging, Some(at)),
        Shortage::Refused(error) => {
            Blocked::Failed(Fault::new(Stage::StagingRequest, Status::GENERAL, error.message))
        }
    }
}

impl ProxyOut {
    pub fn new(handle: u32, route: Route, share: Share, mailbox: Option<MailboxSender>) -> Self {
        let eager_ring = route.ring.filter(|_| route.eager);
        Self {
            handle,
            route: Route { mailbox: mailbox.is_some(), ..route },
            splitting: 0,
            split_bytes: 0,
            fragments: VecDeque::new(),
            first_fragment: 0,
            transmitted: 0,
            delivered: 0,
            landed: 0,
            reads: 0,
            staged_reads: 0,
            by_peer: 0,
            copies: 0,
            landing_copies: 0,
            wc_tail: 0,
            eager: EagerBuffer::new(eager_ring.map_or(0, |ring| rings::eager_len(ring.info().end))),
            mailbox,
            messages_split: 0,
            credit_wait: None,
            reservation: Reservation::None,
            share,
            pacer: Pacer::default(),
            fault: None,
        }
    }

    pub fn is_copying(&self) -> bool {
        self.copies > 0
    }

    /// Whether something has gone out that the peer has not confirmed.
    pub fn awaits_peer(&self) -> bool {
        self.delivered < self.transmitted
    }

    /// Whether all that it has on the wire is its question whether the peer has a receive.
    pub fn only_asks_for_credit(&self) -> bool {
        (self.credit_wait.is_some() || self.reservation.is_pending()) && !self.awaits_peer()
    }

    /// Does all that can be done now.
    #[inline]
    pub fn run<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Outbound<P>,
    ) -> Result<(), Fault> {
        if at.queue.requests.is_empty() {
            return Ok(());
        }
        self.settle(cx, at.queue, at.traffic);
        while self.splitting < at.queue.requests.len() && self.fault.is_none() {
            if let Err(blocked) = self.make_fragment(cx, at) {
                self.block(cx, at, self.splitting, blocked);
                break;
            }
        }
        self.transmit(cx, at);
        match self.share.check_unassured(cx.env) {
            Ok(again) => at.traffic.run_again(again),
            Err(why) => {
                let fault = Fault::new(Stage::StagingRequest, Status::RNR_RETRIES_EXCEEDED, why);
                self.fail_undelivered(at.queue, &fault);
            }
        }
        match &self.fault {
            Some((number, fault)) if at.queue.index(*number) == 0 => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    /// The short way for a write whose few bytes are in the request, to a peer where it lands
    /// directly: it needs no plan, staging or credit. False if the next request is anything else.
    #[inline(always)]
    fn post_small_write<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Outbound<P>,
    ) -> Result<bool, Blocked> {
        let request = &at.queue.requests[self.splitting];
        let (&Op::Write(remote), Some(bytes)) = (&request.op, request.small_data()) else {
            return Ok(false);
        };
        let plain =
            self.route.ring.is_none() && !cx.client.paced && !cx.env.settings.eager_completion;
        let caught_up = self.transmitted == self.fragments.len() && self.split_bytes == 0;
        let may_overtake = matches!(self.reservation, Reservation::InUse);
        if !plain || !caught_up || may_overtake || request.fence || !request.status.is_ok() {
            return Ok(false);
        }
        if self.is_full(cx) || !at.qp.has_room(2) {
            return Err(Blocked::Stalled(Stall::SendQueue, None));
        }
        let (op, payload) = (Op::Write(remote), Payload::Inline(bytes));
        let work = Work { op, payload, solicited: false, lazy: false };
        at.qp.post(&mut *cx.env.fabric, Poster::Direct, &work);
        let whole = Fragment::new(at.queue.number(self.splitting), 0, request.len, Transfer::Verb);
        self.fragments.push_back(Fragment { last: true, ..whole });
        (self.splitting, self.transmitted) = (self.splitting + 1, self.transmitted + 1);
        Ok(true)
    }

    #[inline]
    fn is_full<P: Platform>(&self, cx: &Context<P>) -> bool {
        self.fragments.len() >= cx.env.settings.tx_depth.max(1) as usize
    }

    /// The request at `index` cannot go on.
    #[inline]
    fn block<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Outbound<P>,
        index: usize,
        blocked: Blocked,
    ) {
        match blocked {
            Blocked::Busy => {}
            Blocked::Stalled(stall, retry) => {
                at.traffic.stall_until(&mut cx.client.channel.counters, stall, retry);
            }
            Blocked::Failed(fault) => self.fail(at.queue, index, fault),
        }
    }

    /// Whether a request may begin.
    #[inline]
    fn check(&self, request: &WorkRequest) -> Result<(), Blocked> {
        let fail =
            |status, why| Err(Blocked::Failed(Fault::new(Stage::CheckingRequest, status, why)));
        match (request.status, self.route.refusal(request.op)) {
            (Status::FLUSHED, _) => Err(Blocked::Busy),
            (Status::SUCCESS, None) if request.fence && self.reads > 0 => Err(Blocked::Busy),
            (Status::SUCCESS, None)
                if self.reads as usize >= ATOMICS_IN_DOUBT
                    && matches!(request.op, Op::Atomic(..)) =>
            {
                Err(Blocked::Busy)
            }
            (Status::SUCCESS, None) => Ok(()),
            (Status::SUCCESS, Some(why)) => fail(Status::LOCAL_OPERATION, why),
            (status, _) => fail(status, ""),
        }
    }

    #[inline]
    fn make_fragment<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Outbound<P>,
    ) -> Result<(), Blocked> {
        if self.post_small_write(cx, at)? {
            return Ok(());
        }
        let (request, offset) = (&at.queue.requests[self.splitting], self.split_bytes);
        if offset == 0 {
            self.check(request)?;
        }
        if self.is_full(cx) {
            return Err(Blocked::Stalled(Stall::SendQueue, None));
        }
        let plan = self.route.plan(request, offset, || Conditions {
            segment_size: cx.env.settings.segment_size,
            stream_segment_size: cx.env.settings.stream_segment_size(),
            cheap_windows: cx.env.fabric.registers_cheaply(),
            paced: cx.client.paced,
            // The peer drains its pipeline between eager payloads and those that it reads, so a
            // stream that has outgrown the buffer stays with reads.
            eager_room: if self.by_peer == 0 { self.eager.room() } else { 0 },
            streaming: self.fragments.len() >= 4,
            backlog: at.queue.requests.len() > 1,
        });
        let outgrown = plan.transfer == Transfer::ByPeer && plan.staged && !request.reads();
        if outgrown && self.by_peer == 0 && self.eager.is_worth_a_wait(request.len) {
            return Err(Blocked::Busy);
        }
        if !plan.staged && self.staged_reads > 0 && matches!(request.op, Op::Read(_)) {
            // It would land ahead of an earlier read that is still in staging.
            return Err(Blocked::Busy);
        }
        // One that may be fragmented takes a slot of the mailbox, which its credit keeps free.
        let divisible = offset == 0 && !plan.whole && request.needs_receive();
        if divisible || (plan.staged && plan.whole && u64::from(plan.len) > SMALLEST) {
            self.await_credit(cx, at.qp, at.rings)?;
        }
        self.pacer.admit_outbound(cx, plan.len, offset == 0)?;
        let mut fragment =
            Fragment::new(at.queue.number(self.splitting), offset, plan.len, plan.transfer);
        if plan.staged || plan.transfer == Transfer::ByPeer {
            self.provide(cx, request, plan, &mut fragment)?;
        }
        match plan.transfer {
            Transfer::Eager => fragment.eager_offset = self.eager.take(fragment.len),
            Transfer::ByPeer => self.by_peer += 1,
            Transfer::Verb | Transfer::Inline => {}
        }
        if request.reads() {
            self.reads += 1;
            self.staged_reads += u32::from(plan.staged);
        }
        self.pacer.used(fragment.len);
        self.split_bytes += fragment.len;
        fragment.last = self.split_bytes == request.len;
        if fragment.last {
            (self.splitting, self.split_bytes) = (self.splitting + 1, 0);
            self.messages_split = self.messages_split.wrapping_add(request.needs_receive().into());
        }
        self.fragments.push_back(fragment);
        Ok(())
    }

    /// Where locked memory is scarce, a whole message is staged only once the peer has a receive.
    #[inline]
    fn await_credit<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut FabricQp,
        rings: Option<&Rings<P::Memory>>,
    ) -> Result<(), Blocked> {
        let (Some(mailbox), Some(rings)) = (&mut self.mailbox, rings) else { return Ok(()) };
        if mailbox.has_credit(self.messages_split) || !self.route.can_read {
            (self.credit_wait, self.share.assured) = (None, self.route.can_read);
            return Ok(());
        }
        let backoff = self.credit_wait.get_or_insert(Backoff::new(cx.env.now));
        if backoff.is_due(cx.env.now) {
            mailbox.ask(&mut *cx.env.fabric, qp, rings);
        }
        Err(Blocked::Stalled(Stall::PeerReceive, Some(backoff.next)))
    }

    /// Gives a fragment its staging, and the peer a way to just the bytes that it is to move.
    fn provide<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        request: &WorkRequest,
        plan: Plan,
        fragment: &mut Fragment,
    ) -> Result<(), Blocked> {
        let failed = |error| blocked_by(Shortage::Refused(error));
        let rights = match plan.transfer {
            Transfer::ByPeer if request.reads() => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Transfer::ByPeer => Access::REMOTE_READ,
            _ => Access::empty(),
        };
        let (domain, windows) = (self.share.domain(), cx.env.fabric.registers_cheaply());
        let source = || parts(&request.spans, fragment.offset, plan.len).next();
        if !plan.staged {
            let shared = source().and_then(|span| cx.client.regions.memory(span));
            let (memory, offset) = shared.expect("planned as shared");
            let window = cx.env.open_window(domain, memory, (offset, plan.len.into()), rights);
            fragment.window = Some(window.map_err(failed)?);
            return Ok(());
        }
        let atomic = matches!(request.op, Op::Atomic(..));
        let grant = if windows { Access::empty() } else { rights };
        let need = Need { len: if atomic { 8 } else { plan.len }, whole: plan.whole, grant };
        let lease = cx.client.staging.take(cx.env, &mut self.share, need).map_err(blocked_by)?;
        if windows && !rights.is_empty() {
            let (memory, range) =
                (cx.client.staging.memory(lease), (lease.offset, lease.len.into()));
            let window = cx.env.open_window(domain, memory, range, rights);
            let give_back = |_: &_| cx.client.staging.give_back(cx.env.now, &mut self.share, lease);
            let window = fragment.window.insert(window.inspect_err(give_back).map_err(failed)?);
            if request.reads() {
                cx.env.fabric.relax_order(window.id);
            }
        }
        (fragment.lease, fragment.len) = (Some(lease), plan.len.min(lease.len));
        if !request.reads() {
            let (token, mut rest) = (self.copy_token(self.fragments.len()), lease);
            for span in parts(&request.spans, fragment.offset, fragment.len) {
                fragment.copies += u8::from(cx.transfer(CopyKind::Fetch, span, rest, token));
                rest = rest.skip(span.len);
            }
            self.copies += u32::from(fragment.copies);
        }
        Ok(())
    }

    #[inline]
    fn transmit<P: Platform>(&mut self, cx: &mut Context<P>, at: &mut Outbound<P>) {
        while let Some(fragment) = self.fragments.get(self.transmitted).filter(|f| f.copies == 0) {
            let index = at.queue.index(fragment.request);
            if self.fault.as_ref().is_some_and(|(failed, _)| at.queue.index(*failed) <= index) {
                return;
            }
            // One more for what may go ahead of it.
            if !at.qp.has_room(2) {
                return at.traffic.stall(&mut cx.client.channel.counters, Stall::SendQueue);
            }
            // Keeping within our WC ring too means that the peer never waits for room to answer.
            let (on_wire, wc_end) = (self.transmitted - self.delivered, self.route.wc_end);
            if self.route.ring.is_some_and(|ring| on_wire >= ring.info().end.min(wc_end).into()) {
                return at.traffic.stall(&mut cx.client.channel.counters, Stall::PeerRing);
            }
            if let Some(mailbox) = &mut self.mailbox {
                if matches!(self.reservation, Reservation::InUse) {
                    return;
                }
                let send = matches!(at.queue.requests[index].op, Op::Send | Op::SendImm(_));
                let long = fragment.lease.filter(|lease| u64::from(lease.len) > SMALLEST);
                if let Some(lease) = long.filter(|_| mailbox.shared && send)
                    && let (Some(rings), Some(bypass)) = (at.rings, &mut at.bypass)
                    && let Err(blocked) =
                        self.reservation.advance(cx, mailbox, (at.qp, rings, bypass), lease)
                {
                    return self.block(cx, at, index, blocked);
                }
            }
            if let Some(lease) = fragment.lease
                && let Err(shortage) = cx.client.staging.lock(cx.env, &mut self.share, lease)
            {
                return self.block(cx, at, index, blocked_by(shortage));
            }
            fragment.stage_carried(cx, at.queue);
            if let Some(ring) = self.route.ring {
                let header = EntryHeader {
                    ring,
                    number: self.first_fragment.wrapping_add(self.transmitted as u32),
                    wc_tail: self.wc_tail,
                    extended: self.route.extended,
                    rnr_tries: if at.rnr_retry < 7 { u32::from(at.rnr_retry) + 1 } else { 0 },
                };
                fragment.post_entry(cx, at.queue, at.qp, &header);
            } else if self.reservation.is_pending() {
                let bypass = at.bypass.as_mut().and_then(|bypass| bypass.qp.as_mut());
                fragment.post_verb(cx, at.queue, bypass.expect("it is connected"), Poster::Bypass);
                self.reservation = Reservation::InUse;
            } else {
                let request = &at.queue.requests[index];
                if let Some(mailbox) = &mut self.mailbox
                    && fragment.last
                    && request.needs_receive()
                {
                    let len = (fragment.offset > 0).then_some(request.len);
                    mailbox.announce(&mut *cx.env.fabric, at.qp, len);
                }
                fragment.post_verb(cx, at.queue, at.qp, Poster::Direct);
            }
            self.transmitted += 1;
            if cx.env.settings.eager_completion && fragment.last {
                let request = &at.queue.requests[index];
                if !request.reads() && !request.spans.iter().any(|span| span.is_shared()) {
                    at.queue.complete_eagerly(cx.client, index);
                }
            }
        }
    }

    fn copy_token(&self, index: usize) -> CopyToken {
        let fragment = self.first_fragment.wrapping_add(index as u32);
        CopyToken { qp: self.handle, inbound: false, fragment }
    }

    /// Marks the request at `index` as the one that failed, unless an earlier one has.
    fn fail(&mut self, queue: &mut SendQueue, index: usize, fault: Fault) {
        if self.fault.as_ref().is_some_and(|(number, _)| queue.index(*number) <= index) {
            return;
        }
        let number = queue.number(index);
        if let Some(request) = queue.requests.get_mut(index) {
            (request.status, request.value) = (fault.status, fault.vendor_error.into());
            self.fault = Some((number, fault));
        }
    }

    /// The oldest request on the wire has failed. Returns false if there is none.
    pub fn fail_undelivered(&mut self, queue: &mut SendQueue, fault: &Fault) -> bool {
        if !self.awaits_peer() && !self.reservation.is_pending() {
            return false;
        }
        self.fail(queue, queue.index(self.fragments[self.delivered].request), fault.clone());
        true
    }

    /// The oldest `count` fragments on the wire are at the target. The last found `value` there.
    #[inline]
    pub fn deliver(&mut self, queue: &mut SendQueue, count: usize, value: Option<u64>) {
        self.delivered = self.transmitted.min(self.delivered + count);
        if let (Some(value), Some(last)) = (value, self.delivered.checked_sub(1)) {
            let index = queue.index(self.fragments[last].request);
            if matches!(queue.requests[index].wire_op(), Op::Atomic(..)) {
                queue.requests[index].value = value;
            }
        }
    }

    /// A reservation has used up a receive of the peer's.
    pub fn reserved(&mut self, now: Instant) {
        self.reservation.taken(now);
    }

    /// The send on the bypass is at the target.
    pub fn deliver_reserved(&mut self, queue: &mut SendQueue) {
        self.reservation = Reservation::None;
        self.deliver(queue, 1, None);
    }

    /// Takes the peer's WC entry in `slot`.
    pub fn answered(
        &mut self,
        queue: &mut SendQueue,
        slot: u16,
        entry: &WcEntry,
    ) -> Result<(), Fault> {
        let end = u32::from(self.route.ring.map_or(0, |ring| ring.info().end));
        let in_order = slot == self.wc_tail.wrapping_add(1) & self.route.wc_end;
        self.wc_tail = slot;
        if self.fault.as_ref().is_some_and(|(_, fault)| fault.stage == Stage::PeerProxyIn) {
            return Ok(());
        }
        // Fragment n is in slot n + 1, so the count of those answered is the last slot answered.
        let answered = self.first_fragment.wrapping_add(self.delivered as u32);
        let count = (entry.slot.get().wrapping_sub(answered) & end) as usize;
        if !in_order
            || entry.slot.get() > end
            || count == 0
            || self.delivered + count > self.transmitted
        {
            let detail = format!("WC slot {slot} answers WR slot {}, out of turn", entry.slot);
            return Err(Fault::new(Stage::ReadingAnswer, Status::BAD_RESPONSE, detail));
        }
        if entry.status.get() == 0 {
            self.deliver(queue, count, Some(entry.value.get()));
        } else {
            self.deliver(queue, count - 1, None);
            let status = u8::try_from(entry.status.get()).map_or(Status::GENERAL, Status);
            let detail = if status == Status::FLUSHED { "the peer is disconnecting" } else { "" };
            let fault = Fault::new(Stage::PeerProxyIn, status, detail);
            self.fail_undelivered(
                queue,
                &Fault { vendor_error: entry.vendor_error.get(), ..fault },
            );
        }
        Ok(())
    }

    pub fn copied(&mut self, queue: &mut SendQueue, token: CopyToken, result: Result<(), i32>) {
        let index = token.index(self.first_fragment);
        let Some(fragment) = self.fragments.get_mut(index).filter(|f| f.copies > 0) else { return };
        fragment.copies -= 1;
        self.copies -= 1;
        self.landing_copies -= u32::from(index < self.landed);
        if let Err(errno) = result {
            let fault = Fault::new(Stage::Copying, Status::GENERAL, "");
            let request = queue.index(fragment.request);
            self.fail(queue, request, Fault { vendor_error: errno.unsigned_abs(), ..fault });
        }
    }

    /// Lands and retires what has been delivered.
    #[inline]
    pub fn settle<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        queue: &mut SendQueue,
        traffic: &mut Traffic,
    ) {
        if self.staged_reads == 0 {
            self.landed = self.delivered;
        }
        while self.landed < self.delivered && self.land(cx, queue) {
            self.landed += 1;
        }
        while self.landed > 0 && self.fragments[0].copies == 0 && queue.requests[0].status.is_ok() {
            let Some(fragment) = self.fragments.pop_front() else { return };
            let reads = queue.requests[0].reads();
            self.release(cx, &fragment);
            if reads {
                self.reads -= 1;
                self.staged_reads -= u32::from(fragment.lease.is_some());
            }
            traffic.moved(&mut cx.client.channel.counters, cx.env.now, reads, fragment.len.into());
            self.first_fragment = self.first_fragment.wrapping_add(1);
            self.transmitted -= 1;
            self.delivered -= 1;
            self.landed -= 1;
            if fragment.last {
                queue.retire(cx.client);
                self.splitting -= 1;
            }
        }
    }

    /// Gives back what a fragment holds.
    #[inline(always)]
    fn release<P: Platform>(&mut self, cx: &mut Context<P>, fragment: &Fragment) {
        if let Some(window) = fragment.window {
            cx.env.fabric.deregister(window.id);
        }
        if let Some(lease) = fragment.lease {
            cx.client.staging.give_back(cx.env.now, &mut self.share, lease);
        }
        match fragment.transfer {
            Transfer::Eager => self.eager.give_back(fragment.eager_offset, fragment.len),
            Transfer::ByPeer => self.by_peer -= 1,
            Transfer::Verb | Transfer::Inline => {}
        }
        self.pacer.finished(cx, fragment.len);
    }

    /// Starts the copy of a staged result to the client. False if it must wait for earlier ones.
    fn land<P: Platform>(&mut self, cx: &mut Context<P>, queue: &SendQueue) -> bool {
        let fragment = self.fragments[self.landed];
        let request = &queue.requests[queue.index(fragment.request)];
        let Some(lease) = fragment.lease.filter(|_| request.reads()) else { return true };
        let Some(span) = parts(&request.spans, fragment.offset, lease.len).next() else {
            return true;
        };
        if self.landing_copies > 0
            && (span.is_shared() || !cx.client.channel.link.copies_in_order())
        {
            return false;
        }
        if matches!(request.op, Op::Atomic(..)) {
            cx.client.staging.memory(lease).place(lease.offset, &request.value.to_ne_bytes());
        }
        let kind = if fragment.last { CopyKind::PlaceLast } else { CopyKind::Place };
        if cx.transfer(kind, span, lease, self.copy_token(self.landed)) {
            self.fragments[self.landed].copies = 1;
            self.copies += 1;
            self.landing_copies += 1;
        }
        true
    }

    /// For each request that has gone out whole, how many fragments had gone out with its last.
    pub fn request_ends(&self) -> Vec<u32> {
        let sent = self.fragments.iter().take(self.transmitted).zip(1..);
        sent.filter(|(fragment, _)| fragment.last)
            .map(|(_, count)| self.first_fragment.wrapping_add(count))
            .collect()
    }

    /// Where the oldest unfinished request was going, for the log. Never its payload.
    pub fn describe(&self, queue: &SendQueue) -> String {
        let counts = format!(
            "{} requests and {} segments outstanding, {} on the wire",
            queue.requests.len(),
            self.fragments.len(),
            self.transmitted - self.delivered
        );
        let ring = self.route.ring.map_or("none".into(), |ring| {
            let slot = self.first_fragment.wrapping_add(self.delivered as u32 + 1);
            format!("{:x?}, slot {}", ring.info(), slot & u32::from(ring.info().end))
        });
        match queue.requests.front() {
            Some(request) => format!("{counts}; peer's WR ring {ring}; {request}"),
            None => format!("{counts}; peer's WR ring {ring}"),
        }
    }

    /// Discards what is left. Neither the fabric nor a copy may still be using it.
    pub fn close<P: Platform>(mut self, cx: &mut Context<P>) {
        for fragment in std::mem::take(&mut self.fragments) {
            self.release(cx, &fragment);
        }
        self.pacer.close(cx);
    }
}
