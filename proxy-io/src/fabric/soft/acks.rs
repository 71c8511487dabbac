//! What a side owes its peer, and when that is worth a packet of its own.
//!
//! An acknowledgement rides on any frame that leaves. A bare one costs as much as a message, so in
//! a ping-pong it would double the latency. When the last few messages were each answered quickly,
//! the next acknowledgement waits a moment for the answer.

use std::mem::take;
use std::time::{Duration, Instant};

use super::frame::Ack;

/// The longest that an acknowledgement which was asked for waits for a reply to ride on.
const HOLD: Duration = Duration::from_micros(50);
/// The longest that returned loans wait. Only deregistering and stopping wait for them in turn.
const LOAN_HOLD: Duration = Duration::from_millis(1);
/// Returned loans that are told at once, so that the lender's window stays open.
const MANY_LOANS: u32 = super::MAX_LOANS as u32 / 4;
/// More requests than this at once are a stream, whose sender needs its acknowledgements.
const FEW_REQUESTS: u32 = 4;
/// Quick replies in a row before holding begins: at first, and after holds in vain.
const PROOF: std::ops::RangeInclusive<u16> = 2..=64;

#[derive(Default)]
pub(super) struct Acks {
    /// What the next acknowledgement will say.
    pub owed: Ack,
    /// Credits that the peer has been told of and has not used.
    pub granted: u32,
    /// The peer waits for `owed.done`.
    asked: bool,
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
        self.owed.done = self.owed.done.saturating_add(1);
        if !quiet && !self.asked {
            self.asked = true;
            self.heard = Some(now);
        }
    }

    /// A request of ours is leaving.
    #[inline]
    pub fn requesting(&mut self, now: Instant) {
        let Some(heard) = self.heard.take() else { return };
        let quick = now.saturating_duration_since(heard) < HOLD;
        self.quick_replies = if quick { self.quick_replies.saturating_add(1) } else { 0 };
        if self.quick_replies > PROOF.start() + self.doubt + 8 {
            self.doubt = 0;
        }
    }

    /// Takes the requests carried out so far, to be acknowledged just before a response.
    pub fn take_done(&mut self) -> u32 {
        self.asked = false;
        take(&mut self.owed.done)
    }

    /// Takes what is owed. While responses wait, `before` the first are all that may be reported.
    #[inline]
    pub fn take(&mut self, before: Option<&mut u32>) -> Option<Ack> {
        let done = match before {
            Some(before) => take(before),
            None => self.take_done(),
        };
        let Ack { credits, returned, ask, .. } = self.owed;
        if done | credits | returned == 0 && !ask {
            return None;
        }
        self.owed = Ack { done: self.owed.done, ..Ack::default() };
        self.granted = self.granted.saturating_add(credits);
        self.held_until = None;
        Some(Ack { done, credits, returned, ask })
    }

    /// Whether something that is owed waits for a ride or for its time.
    pub fn is_held(&self) -> bool {
        self.held_until.is_some()
    }

    /// Whether to send an acknowledgement now, with nothing for it to ride on. `waiting` says that
    /// we wait for one ourselves, as the peer may: then this is no ping-pong. A side that is
    /// `resting` holds nothing.
    pub fn is_due(&mut self, now: Instant, waiting: bool, resting: bool) -> bool {
        let owed = self.owed;
        if owed.ask || owed.returned >= MANY_LOANS {
            return true;
        }
        let needed = self.asked || (owed.credits > 0 && owed.credits >= self.granted);
        if !needed && owed.returned == 0 {
            self.held_until = None;
            return false;
        }
        let ping_pong = self.quick_replies >= PROOF.start() + self.doubt
            && self.heard.is_some()
            && owed.done <= FEW_REQUESTS
            && !waiting;
        if resting || (needed && !ping_pong) {
            return true;
        }
        let limit = now + if needed { HOLD } else { LOAN_HOLD };
        let until = self.held_until.map_or(limit, |until| until.min(limit));
        self.held_until = Some(until);
        if now >= until && needed {
            self.quick_replies = 0;
            self.doubt = (self.doubt * 2 + 1).min(PROOF.end() - PROOF.start());
        }
        now >= until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One message in and a reply after `delay`. Returns whether a bare acknowledgement left.
    fn exchange(acks: &mut Acks, now: &mut Instant, delay: Duration) -> bool {
        acks.carried_out(false, *now);
        let at_once = acks.is_due(*now, false, false);
        *now += delay;
        let bare = at_once || acks.is_due(*now, false, false);
        acks.requesting(*now);
        assert_eq!(acks.take(None).unwrap().done, 1);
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
        assert!(!acks.is_due(*now, false, false));
        assert!(acks.is_due(*now, true, false) && acks.is_due(*now, false, true));
        (0..FEW_REQUESTS).for_each(|_| acks.carried_out(false, *now));
        assert!(acks.is_due(*now, false, false));
    }

    #[test]
    fn quiet_work_and_spare_credits_only_ride_along() {
        let (mut acks, now) = (Acks { granted: 8, ..Acks::default() }, Instant::now());
        acks.carried_out(true, now);
        acks.owed.credits = 7;
        assert!(!acks.is_due(now, false, true));
        acks.owed.credits = 8;
        assert!(acks.is_due(now, false, false));
        assert_eq!(acks.take(None), Some(Ack { done: 1, credits: 8, ..Ack::default() }));
    }
}
