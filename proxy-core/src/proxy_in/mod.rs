//! Proxy-in: serves the entries that a peer writes into our WR ring.
//!
//! Entries are split into fragments, each with one destination. A fragment is pulled from the peer,
//! placed in the client, pushed back if it is a read, and then retired: its receive completes and
//! the peer gets its answer. Every stage keeps ring order. A read's answer follows its data on one
//! queue pair, so it need not wait for that to be acknowledged.
//!
//! Nothing moves before the RTU. Until then an entry is only counted, and stays in the ring:
//! [`ProxyIn`] does not exist, since it cannot be made without the peer's WC ring.

mod answers;
mod checker;
mod fragment;

use std::collections::VecDeque;

use mcm_proto::ring::{Flags, PeerRing, WcEntry};
use mix_proto::model::{Access, CopyKind, MAX_CARRIED, Op, QpAttributes, Remote, Status};
use saved_state::Placing;
use zerocopy::IntoBytes;

use self::answers::AnswerRing;
use self::checker::{Checker, Entry, Target, refuse};
use self::fragment::{Action, Fragment};
use crate::context::{Context, CopyToken};
use crate::env::Platform;
use crate::fabric::{Executed, Payload, Work};
use crate::fabric_qp::{FabricQp, Poster};
use crate::link::Link;
use crate::memory::Memory;
use crate::pacer::Pacer;
use crate::receive_queue::ReceiveQueue;
use crate::regions::Span;
use crate::rings::Rings;
use crate::staging::{Need, Share, Shortage};
use crate::traffic::{Blocked, Fault, Stage, Stall, Traffic};

/// Fragments in the pipeline. Few enough that a pass over them stays in the cache.
const PIPELINE: usize = 128;
/// More entries than this at once are a stream, whose sender needs its answers.
const FEW: u32 = 4;

/// The parts of the queue pair that proxy-in works with.
pub struct Inbound<'a, P: Platform> {
    pub rings: &'a Rings<P::Memory>,
    /// Entries that have arrived. Entry n, from 0, is in slot n + 1.
    pub arrived: u32,
    pub qp: &'a mut FabricQp,
    pub receives: &'a mut ReceiveQueue,
    pub attributes: &'a QpAttributes,
    pub traffic: &'a mut Traffic,
    /// The peer owes us an answer itself, so this is no ping-pong.
    pub awaits_peer: bool,
}

/// Which new entries are served. The others are answered as flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Serving {
    All,
    /// Those up to the first that finds no receive: the client is leaving, and posts no more.
    WithoutWaiting,
    None,
    /// Nor is anything more placed, since a copy has failed.
    Halted,
}

pub struct ProxyIn {
    handle: u32,
    /// The peer is one of ours.
    extended: bool,
    checker: Checker,
    answers: AnswerRing,
    /// Entries that have been taken from the ring, and that are finished.
    taken: u32,
    pub retired: u32,
    current: Option<Entry>,
    fragments: VecDeque<Fragment>,
    /// Reads that have been answered, and whose memory the fabric still uses.
    leaving: VecDeque<Fragment>,
    /// The number of the front fragment.
    first_fragment: u32,
    placed: usize,
    pushed: usize,
    /// Fragments that are not pulled straight into place.
    indirect: u32,
    copies: u32,
    /// Messages that count as placed, but reach the client only as they retire.
    undelivered: u32,
    /// Our fabric requests so far, and how many of them are done.
    posted: u64,
    done: u64,
    /// The values of `posted` after each read that is on the wire.
    pulls: VecDeque<u64>,
    share: Share,
    pub pacer: Pacer,
    serving: Serving,
    /// The status of the entry being retired, once a fragment has failed.
    failed: Option<Status>,
    /// How many entries had succeeded before the first that did not, and its status.
    refusal: Option<(u32, Status)>,
    /// What its last atomics found. The count is not kept.
    history: Executed,
    /// The first fault, until and after the peer has been told.
    fault: Option<Fault>,
    answered_fault: Option<Fault>,
}

impl ProxyIn {
    pub fn new(handle: u32, domain: u32, share: Share, wc_ring: PeerRing, extended: bool) -> Self {
        Self {
            handle,
            extended,
            checker: Checker::new(domain, extended),
            answers: AnswerRing::new(wc_ring),
            taken: 0,
            retired: 0,
            current: None,
            fragments: VecDeque::new(),
            leaving: VecDeque::new(),
            first_fragment: 0,
            placed: 0,
            pushed: 0,
            indirect: 0,
            copies: 0,
            undelivered: 0,
            posted: 0,
            done: 0,
            pulls: VecDeque::new(),
            share,
            pacer: Pacer::default(),
            serving: Serving::All,
            failed: None,
            refusal: None,
            history: Executed::default(),
            fault: None,
            answered_fault: None,
        }
    }

    /// Serves less from now on, never more.
    pub fn restrict(&mut self, serving: Serving) {
        self.serving = self.serving.max(serving);
    }

    /// Whether it uses no client memory, and will use none without a new entry or receive.
    pub fn is_idle(&self) -> bool {
        self.leaving.is_empty()
            && self.fragments.iter().all(|f| f.action.span().is_none() && !f.receives)
    }

    /// Whether a peer that cannot wait for its answers has them all.
    pub fn has_answered(&self) -> bool {
        self.extended || self.done == self.posted
    }

    pub fn visits(&self, region: u32) -> bool {
        let fragments = self.leaving.iter().chain(&self.fragments);
        fragments.filter_map(|f| f.action.span()).any(|span| span.region == region)
    }

    pub fn is_copying(&self) -> bool {
        self.copies > 0
    }

    /// Does all that can be done now. A fault is returned once, after the peer has been told.
    #[inline]
    pub fn run<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Inbound<P>,
    ) -> Result<(), Fault> {
        while let Some(fragment) = self.leaving.pop_front_if(|f| f.after <= self.done) {
            self.release(cx, &fragment);
        }
        if self.retired == at.arrived {
            return Ok(());
        }
        loop {
            self.split(cx, at);
            self.place(cx, at.rings);
            self.push(cx, at);
            if !self.retire(cx, at) {
                return self.answered_fault.take().map_or(Ok(()), Err);
            }
        }
    }

    #[inline]
    fn split<P: Platform>(&mut self, cx: &mut Context<P>, at: &mut Inbound<P>) {
        let mut current = self.current.take();
        while self.fragments.len() < PIPELINE && (current.is_some() || self.taken != at.arrived) {
            let entry = current.get_or_insert_with(|| {
                self.taken = self.taken.wrapping_add(1);
                let slot = self.taken as u16 & at.rings.end;
                let wr = at.rings.wr(slot);
                self.answers.note_tail(wr.wc_tail.get());
                Entry { wr, slot, done: 0, started: false }
            });
            let fragment = if self.serving >= Serving::None {
                at.receives.leave_line(&mut cx.client.srqs);
                Fragment { receives: false, ..Fragment::new(entry, Status::FLUSHED) }
            } else {
                match self.next_fragment(cx, at, entry) {
                    Ok(fragment) => fragment,
                    Err(Blocked::Busy) => break,
                    Err(Blocked::Stalled(Stall::Receive, _))
                        if self.serving == Serving::WithoutWaiting
                            && at.receives.is_exhausted(&cx.client.srqs) =>
                    {
                        self.serving = Serving::None;
                        continue;
                    }
                    Err(Blocked::Stalled(stall, retry)) => {
                        at.traffic.stall_until(&mut cx.client.channel.counters, stall, retry);
                        break;
                    }
                    Err(Blocked::Failed(fault)) => {
                        at.receives.leave_line(&mut cx.client.srqs);
                        self.refuse_entry(entry, fault)
                    }
                }
            };
            if fragment.ends_entry {
                current = None;
            }
            if let Some(span) = fragment.action.span() {
                cx.client.regions.count_visit(span, 1);
            }
            self.indirect += u32::from(!matches!(fragment.action, Action::Pull(_)));
            self.fragments.push_back(fragment);
        }
        self.current = current;
    }

    #[cold]
    fn refuse_entry(&mut self, entry: &Entry, fault: Fault) -> Fragment {
        // An original peer knows only one way to be refused.
        let status = if self.extended { fault.status } else { Status::REMOTE_ACCESS };
        // A sender that runs out of patience fails alone, as on an adapter.
        if status != Status::RNR_RETRIES_EXCEEDED {
            self.fault =
                Some(Fault::new(fault.stage, status, format!("{}; {entry}", fault.detail)));
        }
        self.restrict(Serving::None);
        Fragment::new(entry, status)
    }

    #[inline(always)]
    fn next_fragment<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Inbound<P>,
        entry: &mut Entry,
    ) -> Result<Fragment, Blocked> {
        let target = self.checker.next_target(cx, at.receives, at.attributes, entry)?;
        let mut fragment = Fragment::new(entry, Status::SUCCESS);
        fragment.action = match target {
            Target::Nothing => Action::Nothing,
            Target::Atomic(span, atomic) => {
                Action::Atomic(self.stage(cx, span, &mut fragment)?, atomic)
            }
            Target::Read(span) => {
                self.pacer.admit_inbound(cx, span.len, true)?;
                Action::Push(self.stage(cx, span, &mut fragment)?, entry.peer_memory().0)
            }
            Target::Write(span) if entry.wr.flags().intersects(Flags::INLINE | Flags::EAGER) => {
                self.take_from_rings(cx, at, entry, span, &mut fragment)?
            }
            Target::Write(span) => self.pull(cx, at, entry.peer_memory().0, span, &mut fragment)?,
        };
        if let (Target::Read(_) | Target::Write(_), Some(span)) = (target, fragment.action.span()) {
            self.pacer.used(span.len);
            entry.done += span.len;
            fragment.ends_entry = entry.done == fragment.answer.len.get();
            if let Some(receive) = at.receives.claimed.back_mut().filter(|_| entry.is_send()) {
                receive.len += span.len;
            }
        }
        fragment.last = fragment.ends_entry && entry.wr.flags().contains(Flags::LAST);
        Ok(fragment)
    }

    /// Gives a fragment staging if its memory is ordinary, and returns as much of `span` as fits.
    #[inline]
    fn stage<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        span: Span,
        fragment: &mut Fragment,
    ) -> Result<Span, Blocked> {
        if span.is_shared() {
            return Ok(span);
        }
        let need = Need { len: span.len, whole: false, grant: Access::empty() };
        match cx.client.staging.take(cx.env, &mut self.share, need) {
            Ok(lease) => Ok(Span { len: fragment.lease.insert(lease).len, ..span }),
            Err(Shortage::Busy) => Err(Blocked::Stalled(Stall::Staging, None)),
            Err(Shortage::Until(at)) => Err(Blocked::Stalled(Stall::Staging, Some(at))),
            Err(Shortage::Refused(error)) => refuse(Status::REMOTE_OPERATION, error.message),
        }
    }

    /// Plans for data that came with its entry, inside it or in the eager buffer.
    #[inline]
    fn take_from_rings<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &Inbound<P>,
        entry: &Entry,
        span: Span,
        fragment: &mut Fragment,
    ) -> Result<Action, Blocked> {
        let flags = entry.wr.flags();
        let offset = match flags.contains(Flags::INLINE) {
            true => Some(at.rings.inline_offset(entry.slot) + u64::from(entry.done)),
            false => at.rings.eager_offset(entry.peer_memory().0.addr, span.len),
        };
        let Some(offset) = offset else {
            return refuse(Status::REMOTE_INVALID_REQUEST, "its data is not in the eager buffer");
        };
        if span.is_shared() {
            return Ok(Action::Store(span, offset));
        }
        let whole_send = entry.is_send()
            && flags.contains(Flags::FIRST | Flags::LAST)
            && span.len == fragment.answer.len.get()
            && span.len as usize <= MAX_CARRIED;
        if whole_send && cx.client.takes_deliveries && cx.client.channel.link.can_deliver() {
            return Ok(Action::Carry(span, offset));
        }
        let span = self.stage(cx, span, fragment)?;
        if let Some(lease) = fragment.lease {
            let staged = cx.client.staging.memory(lease);
            staged.place_from(lease.offset, &at.rings.memory, offset, span.len as usize);
        }
        Ok(Action::Place(span))
    }

    /// Starts to read a fragment's data from the peer.
    #[inline]
    fn pull<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        at: &mut Inbound<P>,
        source: Remote,
        span: Span,
        fragment: &mut Fragment,
    ) -> Result<Action, Blocked> {
        if self.pulls.len() >= cx.env.settings.max_pending_reads.max(1) as usize {
            return Err(Blocked::Stalled(Stall::Reads, None));
        }
        if !at.qp.has_room(1) {
            return Err(Blocked::Stalled(Stall::SendQueue, None));
        }
        if span.is_shared() && self.indirect > 0 {
            // The fabric would place it ahead of earlier fragments that we place ourselves.
            return Err(Blocked::Busy);
        }
        self.pacer.admit_inbound(cx, span.len, false)?;
        let span = self.stage(cx, span, fragment)?;
        let sge = fragment.lease.map(|lease| cx.client.staging.sge(lease)).or(span.sge());
        fragment.after = self.post(cx, at.qp, Op::Read(source), Payload::Sges(sge.as_slice()));
        self.pulls.push_back(fragment.after);
        Ok(if span.is_shared() { Action::Pull(span) } else { Action::Place(span) })
    }

    /// Places every fragment whose data is here and whose turn has come.
    ///
    /// Programs poll a write's last byte, so it must not show before anything earlier. What we
    /// store ourselves waits for all running copies. On a link whose copies can overtake each
    /// other, only the middle fragments of one request overlap.
    #[inline]
    fn place<P: Platform>(&mut self, cx: &mut Context<P>, rings: &Rings<P::Memory>) {
        let in_order = cx.client.channel.link.copies_in_order();
        while let Some(fragment) = self.fragments.get(self.placed).filter(|f| f.after <= self.done)
        {
            let middle =
                matches!(fragment.action, Action::Place(_)) && !fragment.first && !fragment.last;
            let follows_its_own =
                || self.placed.checked_sub(1).is_none_or(|at| !self.fragments[at].last);
            let may_overlap =
                fragment.lease.is_some() && (in_order || (middle && follows_its_own()));
            let carried = matches!(fragment.action, Action::Carry(..));
            if (self.copies > 0 && !may_overlap) || (self.undelivered > 0 && !carried) {
                return;
            }
            self.undelivered += u32::from(carried);
            let number = self.first_fragment.wrapping_add(self.placed as u32);
            let token = CopyToken { qp: self.handle, inbound: true, fragment: number };
            let fragment = &mut self.fragments[self.placed];
            self.placed += 1;
            if self.serving == Serving::Halted {
                fragment.status = Status::FLUSHED;
                continue;
            }
            let kind = match fragment.action {
                Action::Place(_) if fragment.last => CopyKind::PlaceLast,
                Action::Place(_) => CopyKind::Place,
                Action::Push(..) => CopyKind::Fetch,
                Action::Atomic(span, atomic) => {
                    if let Some((memory, offset)) = cx.client.regions.memory(span) {
                        fragment.answer.value = memory.atomic(offset, atomic).into();
                    }
                    CopyKind::Atomic(atomic)
                }
                Action::Store(span, from) => {
                    if let Some((memory, offset)) = cx.client.regions.memory(span) {
                        memory.place_from(offset, &rings.memory, from, span.len as usize);
                    }
                    continue;
                }
                Action::Nothing | Action::Pull(_) | Action::Carry(..) => continue,
            };
            if let (Some(lease), Some(span)) = (fragment.lease, fragment.action.span()) {
                fragment.copying = cx.transfer(kind, span, lease, token);
                self.copies += u32::from(fragment.copying);
            }
        }
    }

    /// Writes the data of reads to the peer.
    #[inline]
    fn push<P: Platform>(&mut self, cx: &mut Context<P>, at: &mut Inbound<P>) {
        while self.pushed < self.placed {
            let fragment = &self.fragments[self.pushed];
            if let (Action::Push(span, target), Status::SUCCESS) =
                (fragment.action, fragment.status)
            {
                if fragment.copying {
                    return;
                }
                if !at.qp.has_room(1) {
                    return at.traffic.stall(&mut cx.client.channel.counters, Stall::SendQueue);
                }
                let sge = fragment.lease.map(|lease| cx.client.staging.sge(lease)).or(span.sge());
                self.fragments[self.pushed].after =
                    self.post(cx, at.qp, Op::Write(target), Payload::Sges(sge.as_slice()));
            }
            self.pushed += 1;
        }
    }

    /// Finishes the fragments at the front, and returns whether there were any.
    #[inline]
    fn retire<P: Platform>(&mut self, cx: &mut Context<P>, at: &mut Inbound<P>) -> bool {
        let (before, retired) = (self.first_fragment, self.retired);
        // Our own peers take one WC entry for a whole run of plain successes.
        let mut run = None;
        while let Some(fragment) = self.fragments.front().filter(|_| self.pushed > 0) {
            let inbound = !matches!(fragment.action, Action::Push(..));
            if fragment.copying || (inbound && fragment.after > self.done) {
                break;
            }
            let status = self.failed.unwrap_or(fragment.status);
            let first_failure =
                !status.is_ok() && (status != Status::FLUSHED || self.failed.is_none());
            let wanted = Flags::from_bits_truncate(fragment.answer.flags.get()).wants_answer();
            let due = fragment.ends_entry && (wanted || first_failure);
            if due && (self.answers.is_full() || !at.qp.has_room(1)) {
                let stall = if self.answers.is_full() { Stall::PeerRing } else { Stall::SendQueue };
                at.traffic.stall(&mut cx.client.channel.counters, stall);
                break;
            }
            let (mut answer, ends_entry) = (fragment.answer_with_value(cx), fragment.ends_entry);
            let atomic = matches!(fragment.action, Action::Atomic(..));
            if status.is_ok() {
                Self::succeed(cx, at, fragment);
                if atomic {
                    self.history.found(answer.value.get());
                }
            } else {
                self.refusal.get_or_insert((self.retired, status));
                if first_failure
                    && status != Status::FLUSHED
                    && fragment.receives
                    && let Some(receive) =
                        at.receives.claimed.front_mut().filter(|r| r.status.is_ok())
                {
                    receive.status = Status::LOCAL_PROTECTION;
                }
                self.failed = Some(if ends_entry { Status::FLUSHED } else { status });
            }
            self.drop_front(cx);
            self.retired = self.retired.wrapping_add(ends_entry.into());
            if due && self.extended && status.is_ok() && !atomic {
                run = Some((answer, inbound));
            } else if due {
                run = None;
                answer.status = u32::from(status.0).into();
                self.answer(cx, at.qp, &answer, false);
                if !status.is_ok() && self.answered_fault.is_none() {
                    self.answered_fault = self.fault.take();
                }
            }
        }
        if let Some((answer, inbound)) = run {
            let lone = self.retired == at.arrived && self.retired.wrapping_sub(retired) <= FEW;
            let reply_likely = inbound && lone && !at.awaits_peer;
            self.answer(cx, at.qp, &answer, reply_likely);
        }
        self.first_fragment != before
    }

    /// Counts a fragment that has done its work, and completes its receive if it is the last.
    #[inline(always)]
    fn succeed<P: Platform>(cx: &mut Context<P>, at: &mut Inbound<P>, fragment: &Fragment) {
        let (inbound, bytes) = match fragment.action {
            Action::Push(span, _) => (false, span.len),
            Action::Atomic(..) => (true, 0),
            action => (true, action.span().map_or(0, |span| span.len)),
        };
        at.traffic.moved(&mut cx.client.channel.counters, cx.env.now, inbound, bytes.into());
        if let Action::Carry(span, from) = fragment.action {
            at.receives.deliver_oldest(cx.client, span.at, (&at.rings.memory, from));
        } else if fragment.receives && fragment.last {
            at.receives.complete_oldest(cx.client);
        }
    }

    #[inline]
    fn answer<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut FabricQp,
        entry: &WcEntry,
        reply_likely: bool,
    ) {
        let op = self.answers.next_slot();
        let (payload, lazy) = (Payload::Inline(entry.as_bytes()), self.extended);
        let (fabric, work) = (&mut *cx.env.fabric, Work { op, payload, solicited: false, lazy });
        if reply_likely {
            qp.post_answer(fabric, &work);
        } else {
            qp.post(fabric, Poster::ProxyIn, &work);
        }
        self.posted += 1;
    }

    /// Posts a request, and returns how many must be done for it to be.
    #[inline]
    fn post<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut FabricQp,
        op: Op,
        payload: Payload,
    ) -> u64 {
        qp.post(
            &mut *cx.env.fabric,
            Poster::ProxyIn,
            &Work { op, payload, solicited: false, lazy: false },
        );
        self.posted += 1;
        self.posted
    }

    #[inline(always)]
    fn drop_front<P: Platform>(&mut self, cx: &mut Context<P>) {
        let Some(fragment) = self.fragments.pop_front() else { return };
        self.indirect -= u32::from(!matches!(fragment.action, Action::Pull(_)));
        self.undelivered -=
            u32::from(self.placed > 0 && matches!(fragment.action, Action::Carry(..)));
        self.first_fragment = self.first_fragment.wrapping_add(1);
        self.placed = self.placed.saturating_sub(1);
        self.pushed = self.pushed.saturating_sub(1);
        if fragment.after > self.done {
            self.leaving.push_back(fragment);
        } else {
            self.release(cx, &fragment);
        }
    }

    /// Gives back what a fragment holds.
    #[inline]
    fn release<P: Platform>(&mut self, cx: &mut Context<P>, fragment: &Fragment) {
        if let Some(lease) = fragment.lease {
            cx.client.staging.give_back(cx.env.now, &mut self.share, lease);
        }
        if let Some(span) = fragment.action.span() {
            cx.client.regions.count_visit(span, -1);
            self.pacer.finished(cx, span.len);
        }
    }

    #[inline]
    pub fn fabric_done(&mut self, count: u32) {
        self.done += u64::from(count);
        while self.pulls.pop_front_if(|after| *after <= self.done).is_some() {}
    }

    pub fn copied(&mut self, token: CopyToken, result: Result<(), i32>) {
        let index = token.index(self.first_fragment);
        let Some(fragment) = self.fragments.get_mut(index).filter(|f| f.copying) else { return };
        fragment.copying = false;
        self.copies -= 1;
        if let Err(errno) = result {
            fragment.status = Status::REMOTE_ACCESS;
            fragment.answer.vendor_error = errno.unsigned_abs().into();
            let fault = Fault::new(Stage::CopyingForPeer, fragment.status, "");
            self.fault.get_or_insert(Fault { vendor_error: errno.unsigned_abs(), ..fault });
            self.serving = Serving::Halted;
        }
    }

    /// Once the fabric has stopped: places what is here, and retires that without an answer. A read
    /// retires with its data unsent, since the peer repeats every read that it has not seen end.
    pub fn finish<P: Platform>(&mut self, cx: &mut Context<P>, at: &mut Inbound<P>) {
        loop {
            self.place(cx, at.rings);
            let done = |fragment: &&Fragment| {
                self.placed > 0 && !fragment.copying && self.refusal.is_none()
            };
            let Some(fragment) = self.fragments.front().filter(done) else { return };
            if !fragment.status.is_ok() {
                self.refusal = Some((self.retired, fragment.status));
                return;
            }
            Self::succeed(cx, at, fragment);
            if let Action::Atomic(..) = fragment.action {
                self.history.found(fragment.answer_with_value(cx).value.get());
            }
            self.retired = self.retired.wrapping_add(fragment.ends_entry.into());
            self.drop_front(cx);
        }
    }

    /// After that, how far it has got, and the status with which it refused the next entry.
    pub fn executed(&self) -> (Executed, Option<Status>) {
        let count = self.refusal.map_or(self.retired, |(count, _)| count);
        (Executed { count, ..self.history.clone() }, self.refusal.map(|(_, status)| status))
    }

    /// The cause of that refusal, unless it has been returned already.
    pub fn take_refusal(&mut self) -> Option<Fault> {
        self.fault.take().filter(|_| self.refusal.is_some())
    }

    /// What more it will have executed when its copies end, if that needs nothing of this process.
    pub fn placing<P: Platform>(&self, cx: &Context<P>) -> Option<Placing> {
        let mut placing = Placing::default();
        for fragment in self.fragments.iter().take(self.placed).filter(|_| self.refusal.is_none()) {
            let lease = fragment
                .lease
                .filter(|lease| cx.client.staging.is_in_area(*lease) && fragment.status.is_ok())?;
            placing.fragments += u32::from(fragment.ends_entry);
            placing.receives += u32::from(fragment.receives && fragment.last);
            placing
                .atomics
                .extend(matches!(fragment.action, Action::Atomic(..)).then_some(lease.offset));
        }
        Some(placing)
    }

    /// Its state, for the log.
    pub fn describe(&self) -> String {
        let (fragments, pulls) = (self.fragments.len(), self.pulls.len());
        format!(
            "{fragments} inbound segments and {pulls} reads outstanding; peer's WC ring {}",
            self.answers
        )
    }

    /// Discards what is left. Neither the fabric nor a copy may still be using it.
    pub fn close<P: Platform>(mut self, cx: &mut Context<P>) {
        for fragment in
            std::mem::take(&mut self.leaving).iter().chain(&std::mem::take(&mut self.fragments))
        {
            self.release(cx, fragment);
        }
        self.pacer.close(cx);
    }
}
