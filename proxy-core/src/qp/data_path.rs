//! What moves a queue pair's data for the life of one connection: the transport and the engines.

use std::time::Instant;

use mcm_proto::ring::{BadRing, Doorbell, PeerRing};
use mcm_proto::{RingInfo, limited};
use mix_proto::model::{CompletionFlags, QpAttributes, Status};

use saved_state::Placing;

use super::transport::{QpConfig, Routes, Transport};
use crate::context::{Context, CopyToken};
use crate::domain::Landing;
use crate::env::{Env, Platform};
use crate::fabric::{Event, Executed, Fabric};
use crate::fabric_qp::{Poster, Role};
use crate::mailbox::{Arrival, MailboxReceiver, MailboxSender};
use crate::memory::Memory;
use crate::proxy_in::{Inbound, ProxyIn, Serving};
use crate::proxy_out::{Outbound, ProxyOut};
use crate::receive_queue::ReceiveQueue;
use crate::rings;
use crate::send_queue::SendQueue;
use crate::staging::Share;
use crate::traffic::{Fault, Stage, Stall, Traffic};

/// A queue pair's work, which outlives its connections.
pub struct Queues {
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
}

pub struct Engines {
    pub outbound: ProxyOut,
    /// With staged landing.
    pub inbound: Option<ProxyIn>,
}

/// How far the handshake has come. The engines exist only behind the RTU, so nothing can move
/// before it.
pub enum Gate {
    /// The fabric's queue pairs have no peer.
    Offered,
    /// They are connected. What arrives is counted, and waits.
    Paired(Routes),
    /// The RTU has been sent or received. It never closes again.
    Open(Routes, Box<Engines>),
}

/// What ends a connection, as the engines see it.
pub enum Failure {
    /// Our own request or receive failed, or the peer broke the protocol. Nothing more can move.
    Fatal(Fault),
    /// We have refused a request of the peer's. Our own can still finish.
    Refused(Fault),
}

/// How far both directions had got when the fabric stopped.
pub struct Outcome {
    pub executed: Executed,
    /// The status with which we refused the peer's next fragment.
    pub refusal: Option<Status>,
    pub placing: Placing,
    /// See [`ProxyOut::request_ends`]. `None` if the gate never opened.
    pub request_ends: Option<Vec<u32>>,
}

pub struct DataPath<M> {
    pub transport: Transport<M>,
    pub gate: Gate,
    /// The client has been told of the connection. Between two transports the gate does not show
    /// that.
    pub established: bool,
    /// How logs name the peer.
    pub peer: String,
    pub traffic: Traffic,
    /// Entries that have arrived in our WR ring.
    arrived: u32,
    mailbox: MailboxReceiver,
    /// The bypass has a receive.
    bypass_busy: bool,
    /// Something has overtaken the RTU.
    paused: bool,
    /// A fault that the engines have not seen.
    fault: Option<Fault>,
    /// When the fabric lost the peer, and how.
    pub lost: Option<(Instant, Fault)>,
}

fn deregistered() -> Fault {
    Fault::new(Stage::CheckingReceive, Status::LOCAL_PROTECTION, "its region has been deregistered")
}

impl<M: Memory> DataPath<M> {
    pub fn new(transport: Transport<M>, peer: String, now: Instant) -> Self {
        let (established, arrived, mailbox, paused, fault, lost) = Default::default();
        let (gate, traffic) = (Gate::Offered, Traffic::new(now));
        Self {
            transport,
            gate,
            established,
            peer,
            traffic,
            arrived,
            mailbox,
            bypass_busy: false,
            paused,
            fault,
            lost,
        }
    }

    pub fn routes(&self) -> Option<&Routes> {
        match &self.gate {
            Gate::Offered => None,
            Gate::Paired(routes) | Gate::Open(routes, _) => Some(routes),
        }
    }

    pub fn engines(&self) -> Option<&Engines> {
        if let Gate::Open(_, engines) = &self.gate { Some(engines) } else { None }
    }

    pub fn proxy_in(&self) -> Option<&ProxyIn> {
        self.engines()?.inbound.as_ref()
    }

    pub fn is_open(&self) -> bool {
        self.engines().is_some()
    }

    /// Entries that have arrived and are not finished.
    pub fn backlog(&self) -> u32 {
        self.arrived.wrapping_sub(self.proxy_in().map_or(0, |inbound| inbound.retired))
    }

    pub fn is_placing(&self) -> bool {
        self.proxy_in().is_some_and(ProxyIn::is_copying)
    }

    /// Opens the gate. This is the only place that does. `in_rtu` is what a received RTU held.
    pub fn open<P: Platform>(
        &mut self,
        env: &mut Env<P>,
        config: &QpConfig,
        in_rtu: Option<RingInfo>,
    ) -> Result<(), BadRing> {
        let Gate::Paired(routes) = self.gate else { return Ok(()) };
        // Any other RTU holds an echo of our own ring.
        let wc_ring = || PeerRing::wc(if routes.wc_ring_in_rtu { in_rtu } else { routes.wc_ring });
        let (QpConfig { handle, domain, .. }, serial) = (*config, env.next_serial());
        let share = |inbound| Share::new(serial, domain.fabric, inbound);
        let inbound = (domain.landing == Landing::Staged).then(wc_ring).transpose()?;
        let inbound = inbound.map(|ring| {
            ProxyIn::new(handle, domain.handle, share(true), ring, routes.route.extended)
        });
        let mailbox = routes.route.mailbox.then(wc_ring).transpose()?;
        let mailbox = mailbox.map(|ring| MailboxSender::new(rings::behind(ring.info())));
        let outbound = ProxyOut::new(handle, routes.route, share(false), mailbox);
        self.gate = Gate::Open(routes, Box::new(Engines { outbound, inbound }));
        Ok(())
    }

    /// Does all that can be done now. Our own requests go only if we `may_send`.
    #[inline]
    pub fn run<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        queues: &mut Queues,
        (config, attributes): (&QpConfig, &QpAttributes),
        may_send: bool,
    ) -> Result<(), Failure> {
        if config.domain.landing == Landing::Direct {
            self.serve_direct_landing(cx, &mut queues.receives);
        }
        let Gate::Open(routes, engines) = &mut self.gate else { return Ok(()) };
        let Transport { qps, bypass, rings } = &mut self.transport;
        let (Queues { sends, receives }, traffic) = (queues, &mut self.traffic);
        let mut refused = Ok(());
        if let (Some(inbound), Some(rings), Some(role)) =
            (&mut engines.inbound, &*rings, routes.inbound)
            && let Some(qp) = &mut qps[role as usize]
        {
            let (arrived, awaits_peer) = (self.arrived, engines.outbound.awaits_peer());
            refused = inbound.run(
                cx,
                &mut Inbound { rings, arrived, qp, receives, attributes, traffic, awaits_peer },
            );
        }
        if let Some(qp) = qps[routes.out as usize].as_mut().filter(|_| may_send) {
            let (rings, rnr_retry) = (rings.as_ref(), attributes.rnr_retry);
            let bypass = bypass.as_deref_mut();
            let at = &mut Outbound { queue: sends, qp, rings, bypass, traffic, rnr_retry };
            engines.outbound.run(cx, at).map_err(Failure::Fatal)?;
        }
        match self.fault.take() {
            Some(fault) => Err(Failure::Fatal(fault)),
            None => refused.map_err(Failure::Refused),
        }
    }

    /// Keeps the fabric supplied with receives, and reports those that it has filled.
    #[inline]
    fn serve_direct_landing<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        receives: &mut ReceiveQueue,
    ) {
        let (Some(routes), Some(qp)) = (self.routes(), &self.transport.qps[Role::Rx as usize])
        else {
            return;
        };
        let mailbox = self.transport.rings.as_ref().filter(|_| routes.serves_mailbox);
        if !receives.hand_over(cx, qp.id) {
            self.fault.get_or_insert(deregistered());
        }
        if let Some(rings) = mailbox {
            self.mailbox.offer(rings, receives.available(&mut cx.client.srqs));
            if let Err(fault) = self.grant_reservation(cx, receives) {
                self.fault.get_or_insert(fault);
            }
        }
        while self.is_open() && receives.claimed.front().is_some_and(|front| !front.reserved) {
            receives.complete_oldest(cx.client);
        }
    }

    /// Posts the next reserved receive on the bypass, and tells the peer.
    fn grant_reservation<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        receives: &mut ReceiveQueue,
    ) -> Result<(), Fault> {
        let Transport { bypass: Some(bypass), rings: Some(rings), .. } = &mut self.transport else {
            return Ok(());
        };
        let Some(receive) = receives.reserved().filter(|_| !self.bypass_busy) else {
            return Ok(());
        };
        if !receive.spans.iter().all(|span| cx.client.regions.is_live(*span)) {
            receive.status = Status::LOCAL_PROTECTION;
            return Err(deregistered());
        }
        let qp = bypass.connect(cx, receive.immediate.map_or(0, u32::from_le_bytes))?;
        cx.env.fabric.post_receive(qp.id, 0, &receive.sges());
        self.mailbox.grant(rings, qp.qpn);
        self.bypass_busy = true;
        Ok(())
    }

    #[inline]
    pub fn fabric_event<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        queues: &mut Queues,
        role: Role,
        event: Event,
    ) {
        let (count, value) = match event {
            Event::Done { count, .. } => (count, None),
            Event::AtomicDone { value, .. } => (1, Some(value)),
            Event::Immediate { data, .. } => {
                return self.doorbell(cx, &mut queues.sends, role, data);
            }
            Event::Received { id, status, len, immediate, flags, .. } => {
                return self.received(
                    cx,
                    &mut queues.receives,
                    (role, id, status, len),
                    immediate,
                    flags,
                );
            }
            Event::Stopped { status, vendor_error, cause, .. } => {
                let fault = Fault { vendor_error, ..Fault::new(Stage::Fabric, status, cause) };
                return self.stopped(cx.env.now, &mut queues.sends, role, fault);
            }
            Event::Opened { .. } | Event::Registered { .. } | Event::Deregistered { .. } => return,
        };
        let (Some(qp), Gate::Open(_, engines)) = (self.transport.qp_mut(role), &mut self.gate)
        else {
            return;
        };
        let (Engines { outbound, inbound }, mut answered) = (&mut **engines, false);
        qp.done(count, |poster, count| match poster {
            Poster::Direct => outbound.deliver(&mut queues.sends, count as usize, value),
            Poster::Prelude => {}
            Poster::CreditQuery => answered = true,
            Poster::Reservation => outbound.reserved(cx.env.now),
            Poster::Bypass => outbound.deliver_reserved(&mut queues.sends),
            Poster::ProxyIn => {
                if let Some(inbound) = inbound {
                    inbound.fabric_done(count);
                }
            }
        });
        if answered
            && let (Some(mailbox), Some(rings)) = (&mut outbound.mailbox, &self.transport.rings)
        {
            mailbox.answered(rings);
        }
    }

    /// Direct landing: the fabric has used up a receive.
    #[inline]
    fn received<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        receives: &mut ReceiveQueue,
        (role, id, mut status, len): (Role, u64, Status, u32),
        immediate: Option<[u8; 4]>,
        flags: CompletionFlags,
    ) {
        let (mut whole, mut reserved) = (len, false);
        if status.is_ok() {
            let serves_mailbox = self.routes().is_some_and(|routes| routes.serves_mailbox);
            // A message on the bypass was counted when it reserved its receive.
            let counts = serves_mailbox && role != Role::Bypass;
            if let Some(rings) = self.transport.rings.as_ref().filter(|_| counts) {
                match self.mailbox.arrived(rings, len) {
                    Ok(Arrival::Message(len)) => whole = len,
                    // That is how the receive ends, unless the message comes.
                    Ok(Arrival::Reservation) => (status, reserved) = (Status::FLUSHED, true),
                    Err(fault) => status = self.fault.insert(fault).status,
                }
            }
            // The adapter has not shown us the earlier fragments of a write with immediate.
            self.traffic.moved(&mut cx.client.channel.counters, cx.env.now, true, whole.into());
        } else if status != Status::FLUSHED {
            self.fault = Some(Fault::new(Stage::Receiving, status, format!("{len} bytes came")));
        }
        let receive = if role == Role::Bypass {
            self.bypass_busy = false;
            receives.reserved()
        } else {
            receives.landed(&mut cx.client.srqs, id)
        };
        if let Some(receive) = receive {
            (receive.status, receive.len, receive.reserved) = (status, whole, reserved);
            (receive.immediate, receive.flags) = (immediate, flags);
        }
        if !self.is_open() {
            self.pause(cx);
        }
    }

    fn stopped(&mut self, now: Instant, sends: &mut SendQueue, role: Role, fault: Fault) {
        let Some(qp) = self.transport.qp_mut(role) else { return };
        qp.stopped = true;
        let peer_lost = matches!(fault.status, Status::FLUSHED | Status::RETRIES_EXCEEDED);
        let (Gate::Open(routes, engines), false) = (&mut self.gate, peer_lost) else {
            self.lost.get_or_insert((now, fault));
            return;
        };
        // An access error of proxy-in's read is not the fault of any request of ours.
        let ours = match qp.oldest() {
            Some(Poster::ProxyIn) => false,
            Some(Poster::Bypass) => true,
            _ => routes.out == role,
        };
        if !(ours && engines.outbound.fail_undelivered(sends, &fault)) {
            self.fault.get_or_insert(fault);
        }
    }

    /// The peer has written an entry into one of our rings.
    #[inline]
    fn doorbell<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        sends: &mut SendQueue,
        role: Role,
        data: [u8; 4],
    ) {
        let (Some(rings), Some(routes)) = (&self.transport.rings, self.routes()) else { return };
        let takes_entries = rings.has_wr && routes.inbound == Some(role);
        let takes_answers = routes.route.ring.is_some() && routes.out == role;
        let result = match Doorbell::from_bytes(data) {
            _ if self.fault.is_some() => Ok(()),
            Some(Doorbell::Wr(slot)) if takes_entries && slot <= rings.end => {
                cx.client.channel.counters.ring_entries_in += 1;
                self.arrive(cx.env.now, slot, rings.end)
            }
            Some(Doorbell::Wc(slot)) if takes_answers && slot <= rings.end => {
                match &mut self.gate {
                    Gate::Open(_, engines) => {
                        engines.outbound.answered(sends, slot, &rings.wc(slot))
                    }
                    _ => Err(Fault::new(
                        Stage::ReadingAnswer,
                        Status::BAD_RESPONSE,
                        "nothing has been sent",
                    )),
                }
            }
            _ => {
                let (env, peer) = (&mut *cx.env, &self.peer);
                return limited!(
                    env.log.stray,
                    env.now,
                    warn,
                    "ignored ring immediate {data:02x?} from {peer}"
                );
            }
        };
        if let Err(fault) = result {
            self.fault = Some(fault);
        }
        if !self.is_open() {
            self.pause(cx);
        }
    }

    /// Notes the entry in `slot` of a WR ring with `end + 1` slots.
    #[inline]
    fn arrive(&mut self, now: Instant, slot: u16, end: u16) -> Result<(), Fault> {
        // Entry n, from 0, goes in slot n + 1, and one slot always stays free.
        let (expected, backlog) = (self.arrived.wrapping_add(1) as u16 & end, self.backlog());
        if slot != expected || backlog >= end.into() {
            let detail =
                format!("the peer wrote WR slot {slot} out of turn; the next is {expected}");
            return Err(Fault::new(Stage::ProxyIn, Status::BAD_RESPONSE, detail));
        }
        if backlog == 0 {
            self.traffic.moved_at = now;
        }
        self.arrived = self.arrived.wrapping_add(1);
        Ok(())
    }

    /// Counts inbound work that has overtaken the RTU, once for a connection.
    fn pause<P: Platform>(&mut self, cx: &mut Context<P>) {
        if !std::mem::replace(&mut self.paused, true) {
            cx.client.channel.counters.paused_before_rtu += 1;
            self.traffic.stall(&mut cx.client.channel.counters, Stall::Rtu);
            let (env, peer) = (&mut *cx.env, &self.peer);
            limited!(
                env.log.pause,
                env.now,
                warn,
                "data from {peer} came before its RTU, and waits for it"
            );
        }
    }

    #[inline]
    pub fn copied(&mut self, sends: &mut SendQueue, token: CopyToken, result: Result<(), i32>) {
        let Gate::Open(_, engines) = &mut self.gate else { return };
        match &mut engines.inbound {
            Some(inbound) if token.inbound => inbound.copied(token, result),
            _ => engines.outbound.copied(sends, token, result),
        }
    }

    pub fn restrict(&mut self, serving: Serving) {
        if let Gate::Open(_, engines) = &mut self.gate
            && let Some(inbound) = &mut engines.inbound
        {
            inbound.restrict(serving);
        }
    }

    /// Gives the oldest request on the wire, if there is one, the blame for `fault`.
    pub fn fail_undelivered(&mut self, sends: &mut SendQueue, fault: &Fault) {
        if let Gate::Open(_, engines) = &mut self.gate {
            engines.outbound.fail_undelivered(sends, fault);
        }
    }

    /// A number that changes whenever a byte has moved, also within one long fabric request.
    pub fn fabric_progress<P: Platform>(&self, env: &mut Env<P>) -> u64 {
        let qps = self.transport.all_qps();
        qps.fold(0, |sum, qp| sum.wrapping_add(env.fabric.progress(qp.id)))
    }

    /// Whether work waits for nothing but a rate.
    pub fn is_paced(&self, now: Instant) -> bool {
        let outbound = self.engines().is_some_and(|engines| engines.outbound.pacer.is_waiting(now));
        outbound || self.proxy_in().is_some_and(|inbound| inbound.pacer.is_waiting(now))
    }

    /// Has the fabric stop. Call [`Self::settle`] from then on, and no longer [`Self::run`].
    pub fn stop<P: Platform>(&mut self, env: &mut Env<P>) {
        for qp in self.transport.all_qps().filter(|qp| !qp.stopped) {
            env.fabric.stop_qp(qp.id);
        }
    }

    /// Completes what had succeeded. True once neither the fabric nor a copy uses client memory.
    pub fn settle<P: Platform>(&mut self, cx: &mut Context<P>, sends: &mut SendQueue) -> bool {
        if !self.is_stopped() {
            return false;
        }
        let Gate::Open(_, engines) = &mut self.gate else { return true };
        engines.outbound.settle(cx, sends, &mut self.traffic);
        !engines.outbound.is_copying() && !self.is_placing()
    }

    fn is_stopped(&self) -> bool {
        self.transport.all_qps().all(|qp| qp.stopped)
    }

    /// In place of [`Self::settle`], for a connection that goes on over another transport: what has
    /// arrived is carried out too. Receives complete only if it is `established`.
    pub fn settle_both_ways<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        queues: &mut Queues,
        (config, attributes): (&QpConfig, &QpAttributes),
        established: bool,
    ) -> Result<bool, Failure> {
        if !self.is_stopped() {
            return Ok(false);
        }
        let (receives, mut refused) = (&mut queues.receives, None);
        if config.domain.landing == Landing::Direct {
            receives.repost_interrupted(cx);
            while established && !receives.claimed.is_empty() {
                receives.complete_oldest(cx.client);
            }
        }
        if let (Gate::Open(routes, engines), Some(rings)) = (&mut self.gate, &self.transport.rings)
            && let (Some(inbound), Some(role)) = (&mut engines.inbound, routes.inbound)
            && let Some(qp) = &mut self.transport.qps[role as usize]
        {
            let (arrived, traffic) = (self.arrived, &mut self.traffic);
            inbound.finish(
                cx,
                &mut Inbound {
                    rings,
                    arrived,
                    qp,
                    receives,
                    attributes,
                    traffic,
                    awaits_peer: false,
                },
            );
            refused = inbound.take_refusal();
        }
        let settled = self.settle(cx, &mut queues.sends);
        match self.fault.take().map(Failure::Fatal).or(refused.map(Failure::Refused)) {
            Some(failure) => Err(failure),
            None => Ok(settled),
        }
    }

    /// How far we have got with the peer's fragments, and the status with which we refused the
    /// next.
    pub fn executed<P: Platform>(
        &self,
        env: &Env<P>,
        config: &QpConfig,
    ) -> (Executed, Option<Status>) {
        match (self.proxy_in(), config.domain.landing, &self.transport.qps[Role::Rx as usize]) {
            (Some(inbound), ..) => inbound.executed(),
            (None, Landing::Direct, Some(qp)) => (env.fabric.executed(qp.id), None),
            _ => Default::default(),
        }
    }

    /// Once the fabric has stopped. While copies still run, it is known only if they need nothing
    /// of this process.
    pub fn outcome<P: Platform>(&self, cx: &Context<P>, config: &QpConfig) -> Option<Outcome> {
        let (executed, refusal) = self.executed(cx.env, config);
        let placing =
            self.proxy_in().map_or(Some(Placing::default()), |inbound| inbound.placing(cx))?;
        let request_ends = self.engines().map(|engines| engines.outbound.request_ends());
        self.is_stopped().then_some(Outcome { executed, refusal, placing, request_ends })
    }

    /// Frees its transport and its engines, and keeps its figures for the next.
    pub fn drop_transport<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        config: &QpConfig,
    ) {
        let (bytes_in, bytes_out) = self.unaided_bytes(cx.env, config);
        let mut old =
            std::mem::replace(self, Self::between_transports(self.peer.clone(), cx.env.now));
        std::mem::swap(&mut self.traffic, &mut old.traffic);
        self.established = old.established;
        self.traffic.bytes_in += bytes_in;
        self.traffic.bytes_out += bytes_out;
        old.close(cx, config);
    }

    /// One that has [dropped its transport](Self::drop_transport). Data that overtakes the next
    /// opening is worth no warning.
    pub fn between_transports(peer: String, now: Instant) -> Self {
        Self { paused: true, ..Self::new(Transport::NONE, peer, now) }
    }

    /// Bytes in and out that the fabric has moved on its own.
    pub fn unaided_bytes<P: Platform>(&self, env: &Env<P>, config: &QpConfig) -> (u64, u64) {
        let qp = self.transport.qps[Role::Rx as usize].as_ref();
        let qp = qp.filter(|_| config.domain.landing == Landing::Direct);
        qp.map_or((0, 0), |qp| env.fabric.unaided_bytes(qp.id))
    }

    /// Why work that is outstanding does not move, as far as this side can tell.
    pub fn why_stalled(&self) -> &'static str {
        if matches!(self.gate, Gate::Offered) {
            return "the peer has not replied: its program has not accepted, or UDP is dropped";
        }
        let Some(Engines { outbound, .. }) = self.engines() else { return Stall::Rtu.reason() };
        match self.traffic.current_stall() {
            _ if outbound.is_copying() || self.is_placing() => {
                "the client does not copy: it is stopped, or starved"
            }
            Some(
                stall @ (Stall::Receive | Stall::PeerReceive | Stall::Rate | Stall::TenantShare),
            ) => stall.reason(),
            _ if outbound.awaits_peer() => {
                "the peer does not take it: it has no receive posted, or is stopped"
            }
            _ if self.backlog() > 0 => "the peer's daemon does not send its data",
            stall => stall.map_or("", Stall::reason),
        }
    }

    /// What is outstanding, for the log.
    pub fn describe(&self, sends: &SendQueue) -> String {
        let posted: u32 = self.transport.all_qps().map(|qp| qp.outstanding()).sum();
        let outbound = self.engines().map(|engines| engines.outbound.describe(sends));
        let inbound = self.proxy_in().map_or("no proxy-in".into(), ProxyIn::describe);
        format!("{posted} fabric requests outstanding; {}; {inbound}", outbound.unwrap_or_default())
    }

    /// Frees all that it holds.
    pub fn close<P: Platform<Memory = M>>(self, cx: &mut Context<P>, config: &QpConfig) {
        let (bytes_in, bytes_out) = self.unaided_bytes(cx.env, config);
        cx.client.channel.counters.bytes_in += bytes_in;
        cx.client.channel.counters.bytes_out += bytes_out;
        // The fabric first, so that it no longer touches what the engines give back.
        self.transport.destroy(cx.env);
        if let Gate::Open(_, engines) = self.gate {
            engines.outbound.close(cx);
            if let Some(inbound) = engines.inbound {
                inbound.close(cx);
            }
        }
    }
}
