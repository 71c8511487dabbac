//! What a side owes its peer, and when that is worth a packet of its own.
//!
//! An acknowledgement rides on any frame that leaves. A bare one costs as much as a message, so in
//! a ping-pong it would double the latency. When the last few messages were each answered quickly,
//! the next acknowledgement waits a moment for the answer.

use std::collections::VecDeque;
use std::mem::take;
use std::time::{Duration, Instant};

use crate::frame::{Ack, MAX_LOANS};
use crate::idle;

/// A reply within this time is quick.
const QUICK: Duration = Duration::from_micros(80);
/// Returned loans that are told at once, so that the lender's window stays open.
const MANY_LOANS: u32 = MAX_LOANS as u32 / 4;
/// More requests than this at once are a stream, whose sender needs its acknowledgements.
const FEW_REQUESTS: u32 = 4;
/// Quick replies in a row before holding begins: at first, and after holds in vain.
const PROOF: std::ops::RangeInclusive<u16> = 2..=64;

/// Why an acknowledgement waits.
#[derive(Clone, Copy)]
enum Hold {
    /// It was asked for, but a reply that it can ride on is likely.
    PingPong,
    /// For the rest of a train.
    Train,
    /// It would only return loans, which nothing but deregistering and stopping waits for.
    Loans,
}

impl Hold {
    /// The longest that it waits.
    const fn limit(self) -> Duration {
        match self {
            Self::PingPong => QUICK,
            Self::Train => Duration::from_micros(300),
            Self::Loans => Duration::from_millis(1),
        }
    }
}

/// What else bears on whether an acknowledgement should leave by itself.
#[derive(Clone, Copy, Default)]
pub struct Urgency {
    /// The peer needs the credits that it would carry.
    pub credits: bool,
    /// We wait for one ourselves, as the peer may: then this is no ping-pong.
    pub waiting: bool,
    /// The worker is about to sleep, and so holds nothing.
    pub resting: bool,
    /// More requests of the same train are about to end.
    pub mid_train: bool,
}

#[derive(Default)]
pub struct Acks {
    /// Sends and writes carried out since the last request that needs a response.
    done: u32,
    /// For each response that has not left, the sends and writes before it. Requests complete in
    /// order, so only the first count may be told.
    before_responses: VecDeque<u32>,
    /// Lent frames that we have finished with.
    returned: u32,
    /// The peer waits for `done`.
    asked: bool,
    /// One is due even if it says nothing.
    forced: bool,
    /// When the last message came that no request of ours has followed.
    heard: Option<Instant>,
    held_until: Option<Instant>,
    quick_replies: u16,
    /// Quick replies needed beyond the least.
    doubt: u16,
}

impl Acks {
    /// A send or write has been carried out.
    #[inline]
    pub fn carried_out(&mut self, quiet: bool, now: Instant) {
        self.done = self.done.saturating_add(1);
        if !quiet {
            self.ask(now);
        }
    }

    /// The peer waits to hear of a message.
    #[inline]
    pub fn ask(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.asked, true) {
            self.heard = Some(now);
        }
    }

    pub fn loan_returned(&mut self) {
        self.returned = self.returned.saturating_add(1);
    }

    /// Makes one leave at the next turn.
    pub fn force(&mut self) {
        self.forced = true;
    }

    /// The peer wants to hear of its quiet requests after all.
    pub fn prompted(&mut self) {
        self.asked |= self.done > 0;
    }

    pub fn response_queued(&mut self) {
        self.asked = false;
        self.before_responses.push_back(take(&mut self.done));
    }

    /// The oldest response has left, after an acknowledgement.
    pub fn response_sent(&mut self) {
        self.before_responses.pop_front();
    }

    /// The queued responses will never leave, so what followed them cannot be acknowledged.
    pub fn responses_dropped(&mut self) {
        self.done = take(&mut self.before_responses).pop_front().unwrap_or(self.done);
    }

    /// A request of ours is leaving.
    #[inline]
    pub fn requesting(&mut self, now: Instant) {
        let Some(heard) = self.heard.take() else { return };
        let quick = now.saturating_duration_since(heard) < QUICK;
        self.quick_replies = if quick { self.quick_replies.saturating_add(1) } else { 0 };
        if self.quick_replies > PROOF.start() + self.doubt + 8 {
            self.doubt = 0;
        }
    }

    /// Adds what is owed to `ack`, which has its credits. Returns whether it is worth sending.
    #[inline]
    pub fn take(&mut self, ack: &mut Ack) -> bool {
        ack.done = match self.before_responses.front_mut() {
            Some(before) => take(before),
            None => {
                self.asked = false;
                take(&mut self.done)
            }
        };
        ack.returned = take(&mut self.returned);
        let worth = take(&mut self.forced) || *ack != Ack::default();
        if worth {
            self.held_until = None;
        }
        worth
    }

    /// Whether something that is owed waits for a ride or for its time.
    pub fn is_held(&self) -> bool {
        self.held_until.is_some()
    }

    /// Whether to send an acknowledgement now, with nothing for it to ride on.
    pub fn is_due(&mut self, now: Instant, urgency: Urgency) -> bool {
        if self.forced || self.returned >= MANY_LOANS {
            return true;
        }
        let needed = self.asked || urgency.credits;
        if !needed && self.returned == 0 {
            self.held_until = None;
            return false;
        }
        let ping_pong = self.quick_replies >= PROOF.start() + self.doubt
            && self.heard.is_some()
            && self.done <= FEW_REQUESTS
            && !urgency.waiting;
        let hold = match needed {
            _ if urgency.resting => return true,
            false => Hold::Loans,
            true if urgency.mid_train => Hold::Train,
            true if ping_pong => Hold::PingPong,
            true => return true,
        };
        let limit = now + hold.limit();
        let until = self.held_until.map_or(limit, |until| until.min(limit));
        self.held_until = Some(until);
        if now >= until && matches!(hold, Hold::PingPong) {
            // No reply came in time, so the next hold takes more proof.
            self.quick_replies = 0;
            self.doubt = (self.doubt * 2 + 1).min(PROOF.end() - PROOF.start());
        }
        now >= until
    }

    pub fn trim(&mut self) {
        idle::trim(&mut self.before_responses);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOLD: Duration = Hold::PingPong.limit();
    const TRAIN_HOLD: Duration = Hold::Train.limit();
    const CALM: Urgency =
        Urgency { credits: false, waiting: false, resting: false, mid_train: false };

    fn done(acks: &mut Acks) -> u32 {
        let mut ack = Ack::default();
        acks.take(&mut ack);
        ack.done
    }

    /// One message in and a reply after `delay`. Returns whether a bare acknowledgement left.
    fn exchange(acks: &mut Acks, now: &mut Instant, delay: Duration) -> bool {
        acks.carried_out(false, *now);
        let at_once = acks.is_due(*now, CALM);
        *now += delay;
        let bare = at_once || acks.is_due(*now, CALM);
        acks.requesting(*now);
        assert_eq!(done(acks), 1);
        bare
    }

    fn in_ping_pong(now: &mut Instant) -> Acks {
        let mut acks = Acks::default();
        let bare: Vec<_> = (0..4).map(|_| exchange(&mut acks, now, HOLD / 5)).collect();
        assert_eq!(bare, [true, true, false, false]);
        acks
    }

    #[test]
    fn a_late_reply_ends_the_holding_for_longer_each_time() {
        let now = &mut Instant::now();
        let mut acks = in_ping_pong(now);
        for bare in [3, 5, 9] {
            assert!(exchange(&mut acks, now, HOLD));
            assert_eq!((0..).take_while(|_| exchange(&mut acks, now, HOLD / 5)).count(), bare);
        }
    }

    #[test]
    fn nothing_is_held_when_resting_waiting_or_streaming() {
        let now = &mut Instant::now();
        let mut acks = in_ping_pong(now);
        acks.carried_out(false, *now);
        assert!(!acks.is_due(*now, CALM));
        assert!(acks.is_due(*now, Urgency { waiting: true, ..CALM }));
        assert!(acks.is_due(*now, Urgency { resting: true, ..CALM }));
        (0..FEW_REQUESTS).for_each(|_| acks.carried_out(false, *now));
        assert!(acks.is_due(*now, CALM));
    }

    #[test]
    fn one_waits_for_the_end_of_a_train_but_not_for_long() {
        let (mut acks, now) = (Acks::default(), Instant::now());
        let mid_train = Urgency { mid_train: true, ..CALM };
        acks.carried_out(false, now);
        assert!(!acks.is_due(now, mid_train));
        assert!(acks.is_due(now, CALM) && acks.is_due(now + TRAIN_HOLD, mid_train));
    }

    #[test]
    fn quiet_work_only_rides_along() {
        let (mut acks, now) = (Acks::default(), Instant::now());
        acks.carried_out(true, now);
        assert!(!acks.is_due(now, Urgency { resting: true, ..CALM }));
        assert!(acks.is_due(now, Urgency { credits: true, ..CALM }));
        assert_eq!(done(&mut acks), 1);
    }

    #[test]
    fn nothing_is_acknowledged_ahead_of_an_earlier_response() {
        let (mut acks, now) = (Acks::default(), Instant::now());
        for count in [1, 2] {
            (0..count).for_each(|_| acks.carried_out(false, now));
            acks.response_queued();
        }
        (0..3).for_each(|_| acks.carried_out(false, now));
        assert_eq!([done(&mut acks), done(&mut acks)], [1, 0]);
        acks.response_sent();
        acks.responses_dropped();
        assert_eq!([done(&mut acks), done(&mut acks)], [2, 0]);
    }
}
