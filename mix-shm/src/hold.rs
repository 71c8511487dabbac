//! Whether a thread that waits keeps its core, after a yield that has brought it nothing.
//!
//! Two pollers that yield to each other are each away when half their messages come. One whose
//! answer is nearly due had better stay, unless that answer has to come from the other. Only the
//! outcome tells which it is.

use std::time::{Duration, Instant};

/// A yield that returns sooner found nobody else who wanted the core.
pub const UNCONTESTED: Duration = Duration::from_nanos(800);
/// Waits that take longer are not worth a hold: a switch is a small part of them.
const LONGEST_NS: u32 = 80_000;
/// Where holding never pays, it is tried once in this many times.
const RAREST: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Nobody else has had the core in this wait.
    Alone,
    Sharing,
    Holding,
    /// This wait has had its chance.
    Over,
}

/// One thread's.
#[derive(Debug)]
pub struct Hold {
    phase: Phase,
    began: Option<Instant>,
    /// How long the present wait has lasted, and a moving average of those before.
    waited_ns: u32,
    usual_ns: u32,
    /// Chances to let go by before the next try, and the same as it was after the last failure.
    skip: u32,
    penalty: u32,
}

/// Cut short, so that one long wait is soon forgotten.
#[inline]
fn nanos(time: Duration) -> u32 {
    time.as_nanos().min((2 * LONGEST_NS).into()) as u32
}

impl Hold {
    pub const fn new() -> Self {
        let (phase, usual_ns) = (Phase::Alone, LONGEST_NS);
        Self { phase, began: None, waited_ns: 0, usual_ns, skip: 0, penalty: 0 }
    }

    /// The thread has found nothing. Whether it looks again in place of a yield.
    #[inline]
    pub fn keeps_core(&mut self, now: Instant) -> bool {
        self.waited_ns = self.began.map_or(0, |began| nanos(now - began));
        self.began.get_or_insert(now);
        // In a ping-pong between the two, the other has had its turn by half time.
        let nearly_due = self.usual_ns < LONGEST_NS && self.waited_ns >= self.usual_ns / 8 * 5;
        self.phase = match self.phase {
            Phase::Sharing if nearly_due && self.skip == 0 => Phase::Holding,
            Phase::Sharing if nearly_due => {
                self.skip -= 1;
                Phase::Over
            }
            Phase::Holding if self.waited_ns >= self.usual_ns / 2 * 3 => {
                // A failure costs many times what a success gains, and so weighs more.
                self.penalty = (self.penalty * 4 + 3).min(RAREST);
                self.skip = self.penalty;
                Phase::Over
            }
            unchanged => unchanged,
        };
        self.phase == Phase::Holding
    }

    /// It has yielded instead, which `took` that long.
    #[inline]
    pub fn yielded(&mut self, took: Duration) {
        self.waited_ns += nanos(took);
        if self.phase == Phase::Alone && took >= UNCONTESTED {
            self.phase = Phase::Sharing;
        }
    }

    /// The thread has something to do.
    #[inline]
    pub fn answered(&mut self) {
        if self.began.take().is_some() {
            self.usual_ns = (self.usual_ns * 7 + self.waited_ns) / 8;
            if std::mem::replace(&mut self.phase, Phase::Alone) == Phase::Holding {
                self.penalty -= self.penalty.div_ceil(4);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: Duration = Duration::from_micros(30);
    const SWITCH: Duration = Duration::from_micros(5);

    /// Plays 10,000 waits of `length`, in which each yield takes `away`. Counts those that hold. A
    /// hold that does not pay keeps the answer off for as long as it lasts.
    fn holds(hold: &mut Hold, length: Duration, away: Duration, pays: fn(u32) -> bool) -> u32 {
        let (mut now, mut holds) = (Instant::now(), 0);
        for _ in 0..10_000 {
            let (began, mut held) = (now, false);
            loop {
                let keeps = hold.keeps_core(now);
                assert!(!keeps || now - began < 2 * LONGEST_NS * Duration::from_nanos(1));
                assert!(!keeps || now - began > length / 2, "the other has not had its turn");
                holds += u32::from(keeps && !std::mem::replace(&mut held, true));
                if !keeps {
                    hold.yielded(away);
                }
                now += if keeps { UNCONTESTED } else { away };
                if now >= began + length && (!keeps || pays(holds)) {
                    break;
                }
            }
            hold.answered();
        }
        holds
    }

    #[test]
    fn the_core_is_kept_from_another_poller_only_while_that_nearly_always_pays() {
        let mut hold = Hold::new();
        assert!(holds(&mut hold, ROUND_TRIP, SWITCH, |_| true) > 9_900);
        assert!(holds(&mut hold, ROUND_TRIP, SWITCH, |_| false) < 20);
        assert!(holds(&mut hold, ROUND_TRIP, SWITCH, |count| count % 4 > 0) < 100);
        assert!(holds(&mut hold, ROUND_TRIP, SWITCH, |_| true) >= 10_000 - RAREST);
    }

    #[test]
    fn a_core_of_ones_own_and_a_long_wait_need_no_hold() {
        assert_eq!(holds(&mut Hold::new(), ROUND_TRIP, UNCONTESTED / 2, |_| true), 0);
        assert_eq!(holds(&mut Hold::new(), ROUND_TRIP * 4, SWITCH, |_| true), 0);
    }
}
