//! Resending, pacing, and what happens when a wait ends.

use std::time::{Duration, Instant};

use super::Service;
use super::fault::Fault;
use super::record::{Host, Pace, Record, State};
use crate::{Dialect, DisconnectReason, Notice, Op, Retries};

/// How long an unanswered REQ or DREQ keeps its place in the window. It bounds the delay that a
/// slow listener causes those behind it.
const FRESH: Duration = Duration::from_millis(50);
/// How often a request that is known to wait at the peer is repeated, to show that both ends live.
const REMINDER: Duration = Duration::from_secs(30);
/// No wait is shorter than the first or longer than the second, whatever the settings say.
const WAITS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(86_400));

impl Service {
    /// Does what is due by `now`. It may be called at any time.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.table.timers.first().filter(|(at, _)| *at <= now) {
            self.update(now, Some(id), |this, record| this.wake(now, record));
        }
    }

    /// Enters a state in which a datagram is sent until it is answered. A REQ or DREQ waits for
    /// room in the window first, so that a burst of them overruns no receive queue.
    pub(super) fn await_answer(&mut self, now: Instant, record: &mut Record, state: State) {
        record.enter(state, None);
        record.sends = 0;
        let paced = record.key().filter(|_| state != State::AwaitingRtu);
        match paced {
            Some(key) if self.window_is_full(key.host) => record.pace = Pace::Queued,
            Some(_) => self.send_fresh(now, record),
            None => self.transmit(now, record),
        }
    }

    /// The peer has the REQ, and answers when its queue pair is ready. That may take any time, so
    /// the request leaves the window, and only tries that go without a receipt are counted.
    pub(super) fn await_long(&mut self, now: Instant, record: &mut Record) {
        let wait = self.jittered(REMINDER.min(self.settings.answer_timeout / 4));
        record.enter(State::AwaitingReply, Some(now + wait));
        record.sends = 1;
    }

    fn window_is_full(&self, host: Host) -> bool {
        self.table.fresh.get(&host).is_some_and(|fresh| *fresh >= self.settings.window)
    }

    fn send_fresh(&mut self, now: Instant, record: &mut Record) {
        record.pace = Pace::Fresh(now + FRESH);
        self.transmit(now, record);
    }

    /// Sends what is queued for `host` while there is room, taking its services in turn.
    pub(super) fn fill_window(&mut self, now: Instant, host: Host) {
        while !self.window_is_full(host) {
            let from =
                |service| self.table.queued.range((host, service, 0)..=(host, !0, !0)).next();
            let turn = self.turns.get(&host).map_or(0, |last| last.wrapping_add(1));
            let next = from(turn).or_else(|| from(0)).copied();
            let Some(mut record) = next.and_then(|(_, _, id)| self.table.take(id)) else {
                self.turns.remove(&host);
                return;
            };
            self.turns.insert(host, record.service);
            self.send_fresh(now, &mut record);
            self.keep(record);
        }
    }

    fn retries(&self, dialect: Dialect) -> &Retries {
        if dialect == Dialect::Ucm { &self.settings.ucm } else { &self.settings.mcm }
    }

    /// The first wait for an answer to `op`, the longest, and how often it is sent.
    fn schedule(&self, record: &Record, op: Op) -> (Duration, Duration, u32) {
        let retries = self.retries(record.dialect);
        let (first, sends) = match op {
            Op::Req => (retries.request, retries.sends),
            Op::Rep => (retries.reply, retries.sends),
            _ => (retries.disconnect, retries.disconnect_sends),
        };
        let whole = doubled(first, record.dialect.doublings(sends.saturating_add(1)));
        match record.deadline {
            // The deadline would cut the tries short: fit a dozen in, and let it decide.
            Some((_, wait)) if op == Op::Req && wait < whole => {
                (first.min(wait / 32), wait / 8, u32::MAX)
            }
            _ => (first, WAITS.1, sends),
        }
    }

    /// Sends the outstanding message, for the first time or again.
    fn transmit(&mut self, now: Instant, record: &mut Record) {
        let Some(op) = record.state.outstanding() else { return };
        let (first, longest, sends) = self.schedule(record, op);
        match record.sends {
            0 => self.send(record, op),
            _ => self.resend(record, op),
        }
        record.sends += 1;
        if op == Op::Dreq && record.sends >= sends && !record.dialect.awaits_last_dreq() {
            return self.finish(now, record);
        }
        let wait = doubled(first, record.dialect.doublings(record.sends)).min(longest);
        record.timer = Some(now + self.jittered(wait));
    }

    /// `wait`, give or take an eighth, so that senders that began together drift apart.
    pub(super) fn jittered(&mut self, wait: Duration) -> Duration {
        wait.clamp(WAITS.0, WAITS.1) * self.rng.u32(896..=1152) / 1024
    }

    fn wake(&mut self, now: Instant, record: &mut Record) {
        if matches!(record.pace, Pace::Fresh(until) if until <= now) {
            record.pace = Pace::Outside;
        }
        if let Some((_, wait)) = record.deadline.take_if(|(at, _)| *at <= now) {
            match record.state {
                State::AwaitingDrep => self.tell(record.owner.take(), Notice::Disconnected),
                _ => self.fail(now, record, Fault::Deadline(wait)),
            }
        } else if record.timer.take_if(|at| *at <= now).is_some() {
            self.expire(now, record);
        }
    }

    /// The state's own wait is over.
    fn expire(&mut self, now: Instant, record: &mut Record) {
        let (step, answer) = (self.settings.step_timeout, self.settings.answer_timeout);
        let resent = record.state.outstanding().filter(|_| record.key().is_some());
        if resent.is_some_and(|op| record.sends < self.schedule(record, op).2) {
            return self.transmit(now, record);
        }
        let silent = record.call().is_some_and(|call| call.inbox.is_empty());
        let fault = match record.state {
            State::Dialing => return self.dial_expired(now, record),
            State::PeerLeaving => return self.disconnect(now, record, DisconnectReason::Broken),
            State::AwaitingDrep => return self.finish(now, record),
            State::Rejected(_) | State::TimeWait | State::Gone => {
                return record.enter(State::Gone, None);
            }
            State::Connected => return,
            State::Resolving => Fault::Unreachable(format!("no answer within {step:.1?}")),
            State::Replied | State::Requested => Fault::LocalSilence(answer),
            State::AwaitingReply if resent.is_some() => Fault::NoReply(record.sends),
            State::AwaitingRtu if resent.is_some() => Fault::NoRtu(record.sends),
            State::AwaitingReply if silent => Fault::Deadline(answer),
            State::AwaitingReply | State::AwaitingRequest | State::AwaitingRtu => {
                Fault::Deadline(step)
            }
        };
        self.fail(now, record, fault);
    }
}

fn doubled(wait: Duration, times: u32) -> Duration {
    wait.saturating_mul(2u32.saturating_pow(times))
}
