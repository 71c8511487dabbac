//! How a queue pair gets its stream, and how it ends.

use std::mem::{replace, take};
use std::time::Duration;

use mio::Token;
use mix_proto::model::Status;
use proxy_core::fabric::{Event, Path};

use super::mailbox::Offer;
use super::qp::{End, Parting, Phase};
use super::turns::Turn;
use super::wire::Wire;
use super::{FIRST_QP_TOKEN, SoftFabric};
use crate::fabric::loopback::Pipe;
use crate::fabric::tcp::{Dial, Progress};

/// Streams that may wait for a queue pair to be connected.
const EARLY_OFFERS: usize = 4;
/// How long a stopping queue pair waits for its loans before it resets the stream.
const LOAN_GRACE: Duration = Duration::from_secs(1);
/// A peer that stops on purpose also disconnects, by a datagram that may come after the end of the
/// stream. This is how long that has to arrive before the stop is reported as a failure.
const DISCONNECT_GRACE: Duration = Duration::from_millis(500);
/// The turns that a queue pair takes at reading acknowledgements before it stops.
const LAST_TURNS: usize = 4;

fn on_request() -> Box<End> {
    End::new(Status::FLUSHED, "the queue pair was stopped", Parting::Tell(Status::SUCCESS))
}

impl SoftFabric {
    pub(super) fn set_deadline(&mut self, slot: usize, after: Option<Duration>) {
        let deadline = after.map(|after| self.clock() + after);
        if let Some(old) = replace(&mut self.qps[slot].deadline, deadline) {
            self.deadlines.remove(&(old, slot));
        }
        self.retimed |= deadline.is_some();
        self.deadlines.extend(deadline.map(|deadline| (deadline, slot)));
    }

    pub(super) fn connect(&mut self, slot: usize, path: &Path) -> Result<(), String> {
        let qp = self.qps.get_mut(slot).ok_or("there is no such queue pair")?;
        let Phase::Created(early) = &mut qp.phase else {
            return Err("the queue pair has been connected or stopped before".into());
        };
        let (ours, theirs) = (qp.number, path.remote.qpn);
        if !path.active {
            let early = take(early);
            qp.phase = Phase::Awaiting(theirs);
            self.set_deadline(slot, Some(self.site.peer_timeout));
            early.into_iter().for_each(|offer| self.handle_offer(offer));
            return Ok(());
        }
        let address = self.site.address_of(path)?;
        if self.site.is_ours(address) {
            let owner = self.site.directory.owner_of(theirs);
            let owner =
                owner.ok_or_else(|| format!("this daemon has no queue pair {theirs:#x}"))?;
            let (near, far) = Pipe::pair(self.mailbox.clone(), owner.clone());
            owner.offer(Offer { wire: Wire::Loopback(far), from: ours, to: theirs });
            self.open(slot, Wire::Loopback(near));
            return Ok(());
        }
        let mut dial = Dial::new(address, ours, theirs, self.cx.now.max(std::time::Instant::now()));
        dial.start(&self.site, &self.registry, Token(FIRST_QP_TOKEN + slot))?;
        qp.phase = Phase::Dialing(Box::new(dial));
        self.set_deadline(slot, Some(self.site.peer_timeout));
        Ok(())
    }

    /// Takes a stream if it joins the two queue pairs that were agreed on, and closes it otherwise.
    pub(super) fn handle_offer(&mut self, offer: Offer) {
        let Some(&slot) = self.by_number.get(&offer.to) else { return };
        match &mut self.qps[slot].phase {
            Phase::Created(early) if early.len() < EARLY_OFFERS => early.push(offer),
            Phase::Awaiting(number) if *number == offer.from => {
                if let Wire::Tcp(socket) = &offer.wire
                    && let Err(error) =
                        socket.register(&self.registry, Token(FIRST_QP_TOKEN + slot))
                {
                    return self.stop(slot, End::lost(format!("cannot watch the stream: {error}")));
                }
                self.open(slot, offer.wire);
            }
            _ => {}
        }
    }

    fn open(&mut self, slot: usize, wire: Wire) {
        if let Wire::Loopback(pipe) = &wire {
            pipe.attach(slot);
        }
        let qp = &mut self.qps[slot];
        qp.output.lend_from = wire.lend_from();
        (qp.wire, qp.phase) = (Some(wire), Phase::Open);
        self.set_deadline(slot, None);
        self.mark_ready(slot, true, true);
        self.writers.ready(slot);
    }

    pub(super) fn dial_turn(&mut self, slot: usize) -> Turn {
        let Phase::Dialing(dial) = &mut self.qps[slot].phase else { return Turn::default() };
        match dial.advance(&self.site) {
            Progress::Waiting => {}
            Progress::Retry(after) => self.set_deadline(slot, Some(after)),
            Progress::Done(socket) => self.open(slot, Wire::Tcp(socket)),
            Progress::Failed(cause) => self.stop(slot, End::lost(cause)),
        }
        self.moved = true;
        Turn::default()
    }

    /// The time of a queue pair's present phase is up.
    pub(super) fn expire(&mut self, slot: usize) {
        let qp = &mut self.qps[slot];
        let cause = match &mut qp.phase {
            Phase::Stopped(_) => return self.hang_up(slot),
            Phase::Dialing(dial) => {
                let token = Token(FIRST_QP_TOKEN + slot);
                match dial.again(&self.site, &self.registry, token, self.cx.now) {
                    Ok(left) => return self.set_deadline(slot, Some(left)),
                    Err(cause) => cause,
                }
            }
            Phase::Open => "the peer does not take the responses that it asked for".into(),
            Phase::Created(_) | Phase::Awaiting(_) => format!(
                "the peer opened no stream within {:?}; is TCP port {} open to it?",
                self.site.peer_timeout,
                self.site.listen.port()
            ),
        };
        self.stop(slot, End::lost(cause));
    }

    /// Stops a queue pair for its owner, after reading the acknowledgements that have come.
    pub(super) fn stop_on_request(&mut self, slot: usize) {
        let Some(qp) = self.qps.get_mut(slot) else { return };
        if matches!(qp.phase, Phase::Open) {
            if !qp.responder.is_refusing() {
                qp.refuse(&mut self.cx, on_request());
            }
            qp.input.readable = qp.requester.has_outstanding();
            for _ in 0..LAST_TURNS {
                if !self.receive_turn(slot).unfinished {
                    break;
                }
            }
            // This sends the responses that fit, and stops with the refusal if that was all.
            self.send_turn(slot, true);
        }
        self.stop(slot, on_request());
        if let Phase::Stopped(Some(end)) = &mut self.qps[slot].phase
            && end.parting == Parting::PeerLeft
        {
            *end = on_request();
            self.hang_up(slot);
        }
    }

    /// Ends all work of a queue pair, and begins to close its stream.
    pub(super) fn stop(&mut self, slot: usize, end: Box<End>) {
        let qp = &mut self.qps[slot];
        if qp.is_stopped() {
            return;
        }
        let parting = end.parting;
        qp.phase = Phase::Stopped(Some(end));
        qp.requester.abandon();
        qp.abandon_responses(&mut self.cx);
        let promised = take(&mut qp.acks.owed.credits).saturating_add(take(&mut qp.acks.granted));
        if let Some(id) = qp.responder.srq() {
            let srq = &mut self.cx.srqs[id.0 as usize];
            srq.promised -= promised;
            if qp.responder.in_line {
                srq.waiting.retain(|waiting| *waiting != slot);
            }
            self.share(id);
        }

        let qp = &mut self.qps[slot];
        match parting {
            Parting::Tell(status) if qp.wire.is_some() => {
                qp.output.close = Some(status);
                let lent = !qp.output.loans().is_empty();
                self.set_deadline(
                    slot,
                    Some(if lent { LOAN_GRACE } else { self.site.peer_timeout }),
                );
                self.send_turn(slot, true);
                self.mark_ready(slot, true, false);
                if !lent {
                    self.report(slot);
                }
            }
            Parting::PeerLeft => {
                qp.wire = None;
                qp.output.abandon(&mut self.cx);
                self.set_deadline(slot, Some(DISCONNECT_GRACE.min(self.site.peer_timeout / 2)));
            }
            _ => self.hang_up(slot),
        }
    }

    /// Gives a stopped queue pair's last event, if that is still to do.
    fn report(&mut self, slot: usize) {
        let qp = &mut self.qps[slot];
        let Phase::Stopped(end) = &mut qp.phase else { return };
        if let Some(End { status, cause, .. }) =
            end.take().filter(|_| !qp.destroyed).map(|end| *end)
        {
            self.cx.events.push(Event::Stopped { qp: qp.token, status, vendor_error: 0, cause });
        }
    }

    /// Closes a stopped queue pair's stream now, which ends its loans.
    pub(super) fn hang_up(&mut self, slot: usize) {
        let Some(qp) = self.qps.get_mut(slot) else { return };
        qp.wire = None;
        qp.output.abandon(&mut self.cx);
        self.set_deadline(slot, None);
        self.report(slot);
        if self.qps[slot].destroyed {
            self.qps.remove(slot);
        }
    }

    /// Lets go of a queue pair. Its slot stays taken while its stream delivers the last frames.
    pub(super) fn destroy(&mut self, slot: usize) {
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| !qp.destroyed) else { return };
        qp.destroyed = true;
        self.by_number.remove(&qp.number);
        let token = qp.token;
        self.cx.events.retain(|event| match event {
            Event::Done { qp, .. }
            | Event::AtomicDone { qp, .. }
            | Event::Received { qp, .. }
            | Event::Immediate { qp, .. }
            | Event::Stopped { qp, .. } => *qp != token,
            Event::Registered { .. } | Event::Deregistered { .. } => true,
        });
        self.stop(slot, on_request());
        if self.qps.get(slot).is_some_and(|qp| qp.wire.is_none() || !qp.output.loans().is_empty()) {
            self.hang_up(slot);
        }
    }
}
