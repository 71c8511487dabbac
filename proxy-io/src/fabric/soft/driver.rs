//! The software fabric in a worker's event loop: passes, rest and timers.

use std::time::{Duration, Instant};

use super::qp::{End, Phase};
use super::turns::Turn;
use super::wire::Wire;
use super::{FIRST_QP_TOKEN, LONG_TURN, SoftFabric, TURN};
use crate::FabricDriver;

/// New streams, and rings of loopback pipes, that one pass takes from the mailbox.
const MAIL_PER_PASS: usize = 256;
/// A queue pair that moves more than this in a turn is a bulk stream.
const SMALL_TURN: usize = 16 << 10;
/// How long a turn says something about those to come.
const LATELY: Duration = Duration::from_millis(100);

impl SoftFabric {
    /// Gives turns at receiving.
    pub(super) fn receive_pass(&mut self) {
        self.mailbox.stir();
        if !self.mailbox.is_empty() {
            self.read_mail();
        }
        if self.readers.is_empty() {
            return;
        }
        self.clock();
        let mut pass = self.readers.begin();
        while let Some(slot) = self.readers.next(&mut pass) {
            let turn = self.receive_turn(slot);
            pass.moved += turn.moved;
            if turn.unfinished {
                self.readers.unfinished(slot);
            }
        }
        self.moved |= pass.moved > 0;
    }

    fn read_mail(&mut self) {
        self.moved = true;
        for _ in 0..MAIL_PER_PASS {
            let Some(offer) = self.mailbox.next_offer() else { break };
            self.handle_offer(offer);
        }
        for _ in 0..MAIL_PER_PASS {
            let Some(slot) = self.mailbox.next_bell() else { break };
            if let Some(Wire::Loopback(pipe)) = self.qps.get(slot).and_then(|qp| qp.wire.as_ref()) {
                pipe.answer();
                self.mark_ready(slot, true, true);
            }
        }
    }

    /// Notes that a queue pair's wire may have something to read, or room to write.
    pub(super) fn mark_ready(&mut self, slot: usize, readable: bool, writable: bool) {
        let Some(qp) = self.qps.get_mut(slot) else { return };
        if readable {
            qp.input.readable = true;
            self.readers.ready(slot);
        }
        if writable && !qp.output.writable {
            qp.output.writable = true;
            self.writers.ready(slot);
        }
    }

    pub(super) fn receive_turn(&mut self, slot: usize) -> Turn {
        let Some(qp) = self.qps.get_mut(slot) else { return Turn::default() };
        match qp.phase {
            Phase::Open => {}
            Phase::Dialing(_) => return self.dial_turn(slot),
            Phase::Stopped(_) => return self.closing_turn(slot),
            Phase::Created(_) | Phase::Awaiting(_) => return Turn::default(),
        }
        let turn = match qp.receive(&mut self.cx, &mut self.scratch) {
            Ok(turn) if turn.moved == 0 => return turn,
            Ok(turn) => turn,
            Err(end) => {
                self.stop(slot, end);
                return Turn::default();
            }
        };
        let (refusing, responder) = (qp.responder.is_refusing(), &mut qp.responder);
        if let Some(srq) = responder.srq().filter(|_| responder.wanted > 0 && !responder.in_line) {
            responder.in_line = true;
            self.cx.srqs[srq.0 as usize].waiting.push_back(slot);
            self.share(srq);
        }
        if refusing && self.qps[slot].deadline.is_none() {
            self.set_deadline(slot, Some(self.site.peer_timeout));
        }
        self.writers.ready(slot);
        self.note_traffic(slot, turn.moved);
        turn
    }

    /// Notes that a queue pair has moved bytes, and sets the length of the next turns.
    fn note_traffic(&mut self, slot: usize, moved: usize) {
        self.watched.push(slot);
        let (now, qp) = (self.cx.now, &mut self.qps[slot]);
        if moved > SMALL_TURN {
            let first = qp.bulk_until.replace(now + LATELY).is_none();
            if first && let Some(Wire::Tcp(socket)) = &qp.wire {
                socket.widen();
            }
        } else if qp.bulk_until.is_none_or(|until| until < now) {
            self.short_turns_until = now + LATELY;
        }
        self.cx.turn = if now < self.short_turns_until { TURN } else { LONG_TURN };
    }

    /// Gives turns at sending.
    pub(super) fn send_pass(&mut self) {
        self.release_acks(false);
        let mut pass = self.writers.begin();
        while let Some(slot) = self.writers.next(&mut pass) {
            pass.moved += self.send_turn(slot, false);
        }
    }

    /// Sends the held acknowledgements whose time has come.
    fn release_acks(&mut self, resting: bool) {
        for _ in 0..self.holding.len() {
            let Some(slot) = self.holding.pop() else { break };
            if !self.writers.contains(slot) {
                self.send_turn(slot, resting);
            }
        }
    }

    /// Returns how many bytes left.
    pub(super) fn send_turn(&mut self, slot: usize, resting: bool) -> usize {
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.wire.is_some()) else { return 0 };
        let turn = match qp.transmit(&mut self.cx, resting) {
            Ok(turn) => turn,
            Err(end) => {
                self.stop(slot, end);
                return 0;
            }
        };
        if qp.is_stopped() && qp.output.is_empty() && qp.output.close.is_none() {
            let nothing_lent = qp.output.loans().is_empty();
            qp.wire.iter_mut().for_each(|wire| wire.finish(nothing_lent));
        } else if qp.acks.is_held() && qp.output.is_empty() && qp.output.failure.is_none() {
            self.holding.push(slot);
        }
        if qp.output.failure.is_some() {
            self.mark_ready(slot, true, false);
        }
        if turn.unfinished {
            self.writers.unfinished(slot);
        }
        if turn.moved > 0 {
            // Whatever caused a small message was reported as work already.
            self.moved |= turn.moved > SMALL_TURN;
            self.note_traffic(slot, turn.moved);
        }
        turn.moved
    }

    /// Reads past what a peer still sends to a stopped queue pair, until it closes too.
    fn closing_turn(&mut self, slot: usize) -> Turn {
        let qp = &mut self.qps[slot];
        let Some(wire) = &mut qp.wire else { return Turn::default() };
        let mut moved = 0;
        while moved < TURN {
            match wire.receive(None, &mut self.scratch) {
                Ok((len @ 1.., _)) => moved += len,
                Err(error)
                    if error.kind() == std::io::ErrorKind::WouldBlock
                        && qp.output.failure.is_none() =>
                {
                    return Turn { moved, unfinished: false };
                }
                _ => {
                    self.hang_up(slot);
                    return Turn { moved, unfinished: false };
                }
            }
        }
        Turn { moved, unfinished: true }
    }

    fn sweep_period(&self) -> Duration {
        (self.site.peer_timeout / 10).clamp(Duration::from_millis(20), Duration::from_secs(1))
    }

    /// Looks at the queue pairs that had traffic lately. One whose peer does not answer stops, and
    /// one that has gone idle gives its buffers back and is left to the kernel's keep-alive.
    fn sweep(&mut self) {
        let limit = self.site.peer_timeout.saturating_sub(2 * self.sweep_period());
        for _ in 0..self.watched.len() {
            let Some(slot) = self.watched.pop() else { break };
            let Some(qp) = self.qps.get_mut(slot) else { continue };
            let (heard, spoke) = (std::mem::take(&mut qp.heard), std::mem::take(&mut qp.spoke));
            match qp.wire.as_ref().filter(|_| !heard).and_then(Wire::silence) {
                Some(silence) if silence > limit && !qp.is_stopped() => {
                    let seconds = silence.as_secs_f32();
                    self.stop(
                        slot,
                        End::lost(format!("the peer has not answered for {seconds:.1} s")),
                    );
                }
                None if !heard && !spoke => qp.trim(),
                _ => self.watched.push(slot),
            }
        }
    }

    /// Resets the streams that have kept a deregistered region's pages for too long.
    fn recall_loans(&mut self, now: Instant) {
        while let Some(&(deadline, region, key)) = self.retiring.front() {
            let lent = self.cx.regions.key_of(region) == Some(key);
            if lent && deadline > now {
                return;
            }
            self.retiring.pop_front();
            if !lent {
                continue;
            }
            let holders = self.qps.iter().filter(|(_, qp)| qp.output.loans().contains(&region));
            for slot in holders.map(|(slot, _)| slot).collect::<Vec<_>>() {
                self.stop(slot, End::lost("the peer does not take the data that it asked for"));
                self.hang_up(slot);
            }
        }
    }
}

impl FabricDriver for SoftFabric {
    fn ready(&mut self, event: &mio::event::Event) {
        let Some(slot) = event.token().0.checked_sub(FIRST_QP_TOKEN) else { return };
        let Some(qp) = self.qps.get_mut(slot) else { return };
        let ended = event.is_error() || event.is_read_closed();
        if let (true, Some(Wire::Tcp(socket))) = (ended, &mut qp.wire) {
            socket.note_end();
        }
        let dialing = matches!(qp.phase, Phase::Dialing(_));
        self.mark_ready(
            slot,
            event.is_readable() || ended || dialing,
            event.is_writable() || ended,
        );
    }

    fn rest(&mut self) -> bool {
        self.release_acks(true);
        !std::mem::take(&mut self.retimed)
            && self.readers.is_empty()
            && self.writers.is_empty()
            && self.cx.events.is_empty()
            && self.mailbox.rest()
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.cx.now = self.cx.now.max(now);
        while let Some(&(deadline, slot)) = self.deadlines.first()
            && deadline <= now
        {
            self.set_deadline(slot, None);
            self.expire(slot);
        }
        self.recall_loans(now);
        if self.next_sweep.take_if(|due| *due <= now).is_some() {
            self.sweep();
        }
        if self.next_sweep.is_none() && !self.watched.is_empty() {
            self.next_sweep = Some(now + self.sweep_period());
        }
        self.retimed = false;
        let deadline = self.deadlines.first().map(|(deadline, _)| *deadline);
        let recall = self.retiring.front().map(|(deadline, ..)| *deadline);
        let news = (!self.cx.events.is_empty()).then_some(now);
        [deadline, recall, self.next_sweep, news].into_iter().flatten().min()
    }
}
