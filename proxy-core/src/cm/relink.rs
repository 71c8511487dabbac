//! Replacing a connection's transport, so that the connection can outlive a process.
//!
//! Nothing is drained, since that would wait for receives, rates and stopped programs. Both sides
//! stop the fabric, and tell each other how many fragments they have carried out. A request that
//! ends within that count is done, and any other starts again from its first byte. Then they make
//! a new transport in three steps, like those of the handshake.
//!
//! ```text
//! Linked ─▶ Asking ─▶ Stopping ─▶ Unlinked ─┬▶ Offered ─┬▶ Linked      the side that sent the REQ
//!    └── the peer asks ──▲                  └▶ Paired ──┘              the other
//! ```
//!
//! A side that is held for an upgrade stays in `Unlinked`. From any phase, a higher epoch starts
//! over.

use std::time::{Duration, Instant};

use mcm_proto::{Command, Dialect, Offer, Owner, Peer, RelinkStep, RingInfo, Statement};
use mix_proto::model::Status;
use saved_state::{self as saved, Placing};

use crate::context::Context;
use crate::domain::Landing;
use crate::env::Platform;
use crate::fabric::Executed;
use crate::handover::Cause;
use crate::link::Link;
use crate::memory::Memory;
use crate::proxy_in::Serving;
use crate::qp::{Failure, LocalEnd, Needs, Outcome, QueuePair};
use crate::traffic::{Fault, Stage};

/// The first wait before a statement is repeated, and the longest.
const REPEAT: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(1));
/// Both grow by as much again for every so many connections of the worker, and at most so many
/// times: repeats that come faster than a slow peer answers would only slow it further.
const CROWD: (usize, usize) = (25, 8);
/// How long a peer may be silent, whatever `peer_timeout_ms` says: longer than a handover may take.
pub const LEAST_PATIENCE: Duration = Duration::from_secs(30);
/// How long an upgrade waits for a client's copies, before it leaves them to the next process.
const COPY_PATIENCE: Duration = Duration::from_millis(200);

type Qp<P> = QueuePair<<P as Platform>::Memory>;

enum Phase {
    Linked,
    /// The transport still runs: the peer would take its end for our death.
    Asking,
    /// The fabric is stopping, since then, and what has arrived is being placed.
    Stopping(Instant),
    /// The same, for copies that an earlier process began.
    Placing(Placing),
    Unlinked,
    Offered(Box<Offer>),
    /// With the peer's WC ring.
    Paired(Box<Offer>, Option<RingInfo>),
}

/// What a relink needs to know of its connection.
#[derive(Clone, Copy)]
pub struct Side {
    pub owner: Owner,
    pub active: bool,
    pub to_itself: bool,
    /// The handshake is over. No new transport is made before that.
    pub established: bool,
}

/// One connection's transports, from the first time that one is replaced.
pub struct Relink {
    phase: Phase,
    /// The number of the newest transport, made or not, and of the last that was opened.
    epoch: u32,
    linked: u32,
    /// The peer relies on no transport of ours.
    warned: bool,
    /// How far we have got with the peer's fragments, over all transports.
    executed: Executed,
    refusal: Option<Status>,
    /// The peer's count of ours when the last transport was opened.
    base: u32,
    /// Until the peer has said how far it got since: the count at which each request ends.
    in_doubt: Option<Vec<u32>>,
    /// The peer's latest statement, and its offer for this epoch.
    theirs: Option<Statement>,
    peer: Option<Box<Peer>>,
    heard_at: Instant,
    /// When it last left `Linked`.
    pub began: Instant,
    /// When to make our statement, and how long to wait after that.
    repeat: (Instant, Duration),
}

fn failed(detail: impl ToString) -> Failure {
    Failure::Fatal(Fault::new(Stage::Relinking, Status::RETRIES_EXCEEDED, detail.to_string()))
}

impl Relink {
    /// For a connection on its first transport. The peer is `warned` if it cannot be using that.
    pub fn new(now: Instant, warned: bool) -> Self {
        let (executed, refusal, in_doubt, theirs, peer) = Default::default();
        let (phase, repeat) = (Phase::Linked, (now, REPEAT.0));
        Self {
            phase,
            epoch: 0,
            linked: 0,
            warned,
            executed,
            refusal,
            base: 0,
            in_doubt,
            theirs,
            peer,
            heard_at: now,
            began: now,
            repeat,
        }
    }

    /// Whether the connection has no transport that runs.
    #[inline]
    pub fn is_paused(&self) -> bool {
        !matches!(self.phase, Phase::Linked | Phase::Asking)
    }

    #[inline]
    pub fn is_linked(&self) -> bool {
        matches!(self.phase, Phase::Linked)
    }

    /// Whether the old transport is gone, and all that came over it has been carried out.
    pub fn is_unlinked(&self) -> bool {
        matches!(self.phase, Phase::Unlinked | Phase::Offered(_) | Phase::Paired(..))
    }

    fn step(&self) -> RelinkStep {
        match self.phase {
            Phase::Asking | Phase::Stopping(_) | Phase::Placing(_) => RelinkStep::Stopping,
            Phase::Unlinked => RelinkStep::Unlinked,
            Phase::Offered(_) => RelinkStep::Offered,
            Phase::Paired(..) => RelinkStep::Paired,
            Phase::Linked => RelinkStep::Open,
        }
    }

    fn enter(&mut self, now: Instant, phase: Phase) {
        if self.is_linked() {
            self.began = now;
        }
        (self.phase, self.repeat) = (phase, (now, REPEAT.0));
    }

    /// The peer's step towards the newest transport, if it has heard of that.
    fn their_step(&self) -> Option<RelinkStep> {
        self.theirs.as_ref().filter(|theirs| theirs.epoch == self.epoch).map(|theirs| theirs.step)
    }

    /// Takes the peer's statement.
    pub fn hear<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        side: Side,
        theirs: Statement,
        peer: Option<Peer>,
    ) {
        let place = |statement: &Statement| (statement.epoch, statement.step);
        self.heard_at = cx.env.now;
        if self.theirs.as_ref().is_some_and(|known| place(known) > place(&theirs)) {
            return;
        }
        if theirs.epoch > self.epoch {
            (self.epoch, self.peer) = (theirs.epoch, None);
            self.stop(cx, qp);
        } else if place(&theirs) < (self.epoch, self.step()) && self.has_missed(&theirs) {
            self.announce(cx, side);
        }
        if theirs.epoch == self.epoch && !self.is_linked() {
            self.warned |= !matches!(self.phase, Phase::Paired(..));
            if let Some(peer) =
                peer.filter(|_| matches!(theirs.step, RelinkStep::Offered | RelinkStep::Paired))
            {
                self.peer = Some(Box::new(peer));
            }
        }
        self.theirs = Some(theirs);
    }

    /// Whether a peer that is behind has missed our statement, as against crossing it: it
    /// repeats itself, as a new process does too.
    fn has_missed(&self, theirs: &Statement) -> bool {
        self.theirs
            .as_ref()
            .is_some_and(|known| (known.epoch, known.step) == (theirs.epoch, theirs.step))
    }

    /// Goes on without the peer's answer.
    pub fn insist(&mut self) {
        self.warned = true;
    }

    /// Has the peer told again at once, and starts the wait for its answer anew.
    pub fn prompt(&mut self, now: Instant) {
        (self.repeat, self.heard_at) = ((now, REPEAT.0), now);
    }

    /// The connection is ending. The peer may have cut its side and lost our answers, so the DREQ
    /// must say how far we got.
    pub fn conclude<P: Platform>(&mut self, cx: &mut Context<P>, qp: &Qp<P>, side: Side) {
        if let Some(path) = qp.path.as_ref().filter(|_| !self.is_linked() && !side.to_itself) {
            let (executed, refusal) = path.executed(cx.env, &qp.config);
            self.record(Outcome {
                executed,
                refusal,
                placing: Placing::default(),
                request_ends: None,
            });
            self.phase = Phase::Unlinked;
            self.announce(cx, side);
        }
    }

    /// Gives up the transport that it has, made or half made.
    fn begin_epoch(&mut self, now: Instant) {
        (self.epoch, self.peer, self.heard_at) = (self.epoch + 1, None, now);
        self.enter(now, Phase::Asking);
    }

    fn stop<P: Platform>(&mut self, cx: &mut Context<P>, qp: &mut Qp<P>) {
        match (&self.phase, &mut qp.path) {
            (Phase::Stopping(_) | Phase::Placing(_) | Phase::Unlinked, _) | (_, None) => {
                self.repeat = (cx.env.now, REPEAT.0)
            }
            (_, Some(path)) => {
                path.stop(cx.env);
                self.enter(cx.env.now, Phase::Stopping(cx.env.now));
            }
        }
    }

    fn announce<P: Platform>(&self, cx: &mut Context<P>, side: Side) {
        let step = self.step();
        let atomics =
            if self.is_unlinked() { self.executed.atomics.clone().into() } else { Vec::new() };
        let (epoch, executed, refusal) =
            (self.epoch, self.executed.count, self.refusal.map(|status| status.0));
        let statement = Statement { epoch, step, executed, atomics, refusal };
        let offer = match &self.phase {
            Phase::Offered(offer) | Phase::Paired(offer, _) => Some(Offer::clone(offer)),
            _ => None,
        };
        cx.env.command(Command::Relink { owner: side.owner, statement, offer });
    }

    /// Does all that can be done now, and returns when to look again.
    pub fn drive<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        side: Side,
    ) -> Result<Option<Instant>, Failure> {
        let (now, was_linked) = (cx.env.now, self.is_linked());
        while self.advance(cx, qp, side)? {}
        if side.to_itself || (was_linked && self.is_linked()) {
            return Ok(None);
        }
        let (due, wait) = self.repeat;
        if due <= now {
            self.announce(cx, side);
            let crowding = CROWD.1.min(1 + cx.env.owners.len() / CROWD.0) as u32;
            self.repeat = (now + wait * crowding, REPEAT.1.min(wait * 2));
        }
        // A handshake has timers of its own, and its next message takes the statement along.
        if self.is_linked() || (self.warned && !side.established) {
            return Ok(None);
        }
        let patience = cx.env.settings.peer_timeout.max(LEAST_PATIENCE);
        if self.is_paused() && side.established && now >= self.heard_at + patience {
            return Err(failed(format_args!(
                "the peer's daemon has not answered for {} s",
                patience.as_secs()
            )));
        }
        Ok(Some(self.repeat.0))
    }

    /// Moves on by one phase, if it can.
    fn advance<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        side: Side,
    ) -> Result<bool, Failure> {
        let Some(path) = &mut qp.path else { return Ok(false) };
        let (now, lost) = (cx.env.now, path.lost.is_some() || qp.queues.receives.was_interrupted());
        match &self.phase {
            Phase::Linked if cx.is_held() => self.begin_epoch(now),
            Phase::Offered(_) | Phase::Paired(..) if cx.is_held() || lost => self.begin_epoch(now),
            Phase::Asking if self.warned || lost || side.to_itself => {
                self.warned |= side.to_itself;
                self.stop(cx, qp);
            }
            Phase::Stopping(_) => {
                let parts = (&qp.config, &qp.attributes);
                let settled = path.settle_both_ways(cx, &mut qp.queues, parts, side.established)?;
                let Some(outcome) = path.outcome(cx, &qp.config).filter(|_| settled) else {
                    return Ok(false);
                };
                qp.drop_transport(cx);
                self.phase = Phase::Placing(self.record(outcome));
            }
            Phase::Placing(placing) if !cx.client.settling => {
                self.finish_placing(cx, qp, placing.clone());
                self.enter(now, Phase::Unlinked);
            }
            Phase::Unlinked => {
                self.resolve_doubt(cx, qp, side)?;
                return Ok(side.established && !cx.is_held() && self.build(cx, qp, side)?);
            }
            Phase::Offered(_) => {
                self.resolve_doubt(cx, qp, side)?;
                let Some(peer) = self.peer.take() else { return Ok(false) };
                pair(cx, qp, &peer, true)?;
                self.open(cx, qp, None)?;
            }
            &Phase::Paired(_, wc_ring) if self.their_step() == Some(RelinkStep::Open) => {
                self.open(cx, qp, wc_ring)?
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Adds the last transport's part to both counts.
    fn record(&mut self, outcome: Outcome) -> Placing {
        let Outcome { executed, refusal, placing, request_ends } = outcome;
        self.executed.append(executed);
        self.refusal = self.refusal.or(refusal);
        if let Some(ends) = request_ends {
            self.in_doubt = Some(ends.into_iter().map(|end| self.base.wrapping_add(end)).collect());
        }
        placing
    }

    /// The copies have ended. A message that had only begun gives its receive back.
    fn finish_placing<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        placing: Placing,
    ) {
        let found = placing.atomics.iter().map(|offset| {
            let mut value = [0; 8];
            cx.client.channel.link.staging().read(*offset, &mut value);
            u64::from_ne_bytes(value)
        });
        self.executed.append(Executed { count: placing.fragments, atomics: found.collect() });
        let receives = &mut qp.queues.receives;
        (0..placing.receives).for_each(|_| receives.complete_oldest(cx.client));
        if qp.config.domain.landing == Landing::Staged && self.refusal.is_none() {
            // One that a later entry had failed will be failed again.
            receives.claimed.iter_mut().for_each(|receive| receive.status = Status::SUCCESS);
            receives.unclaim(&mut cx.client.srqs);
        }
    }

    /// Learns which of our requests the peer has carried out, if it has said so.
    fn resolve_doubt<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        side: Side,
    ) -> Result<(), Failure> {
        let is_final =
            |theirs: &&Statement| theirs.epoch > self.linked && theirs.step >= RelinkStep::Unlinked;
        let (count, values, refusal) = match self.theirs.as_ref().filter(is_final) {
            _ if side.to_itself => {
                (self.executed.count, &*self.executed.atomics.make_contiguous(), self.refusal)
            }
            Some(theirs) => (theirs.executed, &theirs.atomics[..], theirs.refusal.map(Status)),
            None => return Ok(()),
        };
        let Some(ends) = self.in_doubt.take() else { return Ok(()) };
        self.base = count;
        let done =
            ends.iter().take_while(|end| count.wrapping_sub(**end).cast_signed() >= 0).count();
        let sends = &mut qp.queues.sends;
        if !sends.note_executed(cx.client, done, values) {
            return Err(failed("the peer does not say what an atomic found"));
        }
        // A flush says only that the peer is leaving, and it will say that again.
        if let (Some(request), Some(status)) =
            (sends.requests.get_mut(done), refusal.filter(|status| *status != Status::FLUSHED))
        {
            request.status = status;
        }
        sends.retire_executed(cx.client);
        Ok(())
    }

    /// Makes our end of the new transport, if it is our turn.
    fn build<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        side: Side,
    ) -> Result<bool, Failure> {
        let now = cx.env.now;
        if side.to_itself {
            qp.pair_with_itself(cx).map_err(failed)?;
            self.open(cx, qp, None)?;
        } else if side.active {
            // A peer that is still stopping may hand over first. Its next process would then say
            // something new, and we would not take that for a sign that it has missed our offer.
            if self.their_step() == Some(RelinkStep::Stopping) {
                return Ok(false);
            }
            let Some(offer) = self.prepare(cx, qp)? else { return Ok(false) };
            self.enter(now, Phase::Offered(offer));
        } else {
            let offer = if self.peer.is_some() { self.prepare(cx, qp)? } else { None };
            let Some((mut offer, peer)) = offer.and_then(|offer| Some((offer, self.peer.take()?)))
            else {
                return Ok(false);
            };
            offer.mtu = pair(cx, qp, &peer, false)?;
            self.warned = false;
            self.enter(now, Phase::Paired(offer, peer.offer.wc_ring));
        }
        Ok(true)
    }

    /// Others may have taken what the old transport held, so a shortage is waited out.
    fn prepare<P: Platform>(
        &self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
    ) -> Result<Option<Box<Offer>>, Failure> {
        match prepare(cx, qp, self.peer.as_deref()) {
            Err(_) if cx.env.now < self.began + LEAST_PATIENCE => Ok(None),
            prepared => prepared.map(Some),
        }
    }

    fn open<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut Qp<P>,
        wc_ring: Option<RingInfo>,
    ) -> Result<(), Failure> {
        if let Some(path) = &mut qp.path {
            path.open(cx.env, &qp.config, wc_ring).map_err(failed)?;
            path.restrict(if self.refusal.is_some() { Serving::None } else { Serving::All });
            path.traffic.moved_at = cx.env.now;
        }
        (self.linked, self.warned) = (self.epoch, false);
        self.enter(cx.env.now, Phase::Linked);
        Ok(())
    }

    /// What keeps it from being saved, for a connection with `peer`.
    pub fn obstacle<P: Platform>(
        &self,
        cx: &Context<P>,
        qp: &Qp<P>,
        peer: String,
    ) -> Option<Cause> {
        match self.phase {
            _ if !self.warned => Some(Cause::SilentPeer(peer)),
            Phase::Unlinked | Phase::Placing(_) => None,
            Phase::Stopping(since)
                if since + COPY_PATIENCE <= cx.env.now && Self::outcome(cx, qp).is_some() =>
            {
                None
            }
            _ => Some(Cause::Copying(peer)),
        }
    }

    fn outcome<P: Platform>(cx: &Context<P>, qp: &Qp<P>) -> Option<Outcome> {
        qp.path.as_ref()?.outcome(cx, &qp.config)
    }

    /// It has no [obstacle](Self::obstacle).
    pub fn save<P: Platform>(&self, cx: &Context<P>, qp: &Qp<P>) -> saved::Relink {
        let (executed, in_doubt) = (self.executed.clone(), self.in_doubt.clone());
        let mut copy = Self {
            executed,
            in_doubt,
            refusal: self.refusal,
            base: self.base,
            ..Self::new(cx.env.now, true)
        };
        let placing = match &self.phase {
            Phase::Stopping(_) => Self::outcome(cx, qp).map(|outcome| copy.record(outcome)),
            Phase::Placing(placing) => Some(placing.clone()),
            _ => None,
        };
        saved::Relink {
            epoch: self.epoch,
            linked: self.linked,
            executed: copy.executed.count,
            atomics: copy.executed.atomics.into(),
            refusal: copy.refusal.map(|status| status.0),
            base: copy.base,
            in_doubt: copy.in_doubt,
            placing,
        }
    }

    pub fn restore(now: Instant, saved: saved::Relink) -> Self {
        let saved::Relink { epoch, linked, executed, atomics, refusal, base, in_doubt, placing } =
            saved;
        let (executed, refusal) =
            (Executed { count: executed, atomics: atomics.into() }, refusal.map(Status));
        let phase = placing.map_or(Phase::Unlinked, Phase::Placing);
        Self { phase, epoch, linked, executed, refusal, base, in_doubt, ..Self::new(now, true) }
    }
}

fn needs<P: Platform>(cx: &Context<P>, qp: &Qp<P>, peer: Option<&Peer>) -> Needs {
    Needs::of(cx.env, qp.config.domain.landing, Dialect::Mcm, peer.map(|peer| &peer.offer))
}

/// Makes a transport, in answer to the offer of `peer` or else ahead of it.
fn prepare<P: Platform>(
    cx: &mut Context<P>,
    qp: &mut Qp<P>,
    peer: Option<&Peer>,
) -> Result<Box<Offer>, Failure> {
    let (config, needs) = (qp.config, needs(cx, qp, peer));
    let port = cx.env.active_port(config.port).map_err(failed)?;
    let gid = peer.map_or(port.gid, |peer| port.gid_towards(peer.offer.tx.gid));
    let end = LocalEnd { port: &port, gid, active: peer.is_none() };
    let path = qp.prepare(cx, needs, String::new()).map_err(failed)?;
    Ok(Box::new(path.transport.offer(cx, &config, Dialect::Mcm, end)))
}

/// Connects it to the peer's, and returns the agreed MTU.
fn pair<P: Platform>(
    cx: &mut Context<P>,
    qp: &mut Qp<P>,
    peer: &Peer,
    active: bool,
) -> Result<u8, Failure> {
    let port = cx.env.active_port(qp.config.port).map_err(failed)?;
    let gid = if active { port.gid } else { port.gid_towards(peer.offer.tx.gid) };
    qp.pair(cx, peer, needs(cx, qp, Some(peer)), LocalEnd { port: &port, gid, active })
        .map_err(|error| failed(error.cause))
}
