//! When a worker keeps its core, when it lets others run, and when it sleeps.

use std::time::{Duration, Instant};

const SHORTEST_SPIN: Duration = Duration::from_micros(25);
const LONGEST_SPIN: Duration = Duration::from_micros(400);

/// Work for this long earns the threads that wait for our core a turn.
const LONGEST_RUN: Duration = Duration::from_micros(50);
/// A thread that keeps the core for this long is no client that polls, but a computation.
const HOGGED: Duration = Duration::from_micros(900);
/// How long we then keep our time slices to ourselves: at first, and if it goes on.
const SHORTEST_BACKOFF: Duration = Duration::from_millis(2);
const LONGEST_BACKOFF: Duration = Duration::from_millis(200);

/// A pass that takes longer than this moved a stream, not a message that awaits an answer.
const SHORT_PASS: Duration = Duration::from_micros(30);
/// So do the short passes this soon after it, while clients copy for it on any core.
const STREAM_PAUSE: Duration = Duration::from_micros(200);
/// How long the core is held for an answer. A peer holds a bare acknowledgement for longer, or that
/// would pass for the answer.
const HOLD: Duration = Duration::from_micros(50);
/// Where holding never pays, it is tried once in this many times.
const RAREST_HOLD: u32 = 512;

/// Passes in a row that may go without asking the kernel for events. The worker's other
/// descriptors wait that long: about 4 µs if the passes are idle, and longer if they work or yield.
const MOST_UNASKED: u32 = 8;

/// What a worker does after a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Another pass, at this time, which looks straight for an answer from there. That saves the
    /// system call that would only say where to look.
    Expect(Answerer, Instant),
    /// It asks the kernel for events.
    Ask,
    /// The same after a yield: whoever it waits for may need this core.
    Yield,
    /// It waits for events, if it can arm its wake-ups, and yields otherwise.
    Sleep,
}

/// A worker's ways of waiting, together.
#[derive(Debug)]
pub struct Pacing {
    spinning: SpinPolicy,
    yielding: YieldPolicy,
    holding: HoldPolicy,
    /// Passes since it last asked the kernel for events.
    unasked: u32,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        let (spinning, yielding) = (SpinPolicy::new(now), YieldPolicy::new(now));
        Self { spinning, yielding, holding: HoldPolicy::default(), unasked: 0 }
    }

    /// Follows a pass that had work. It yields first, if that is due.
    #[inline]
    pub fn worked(&mut self, answerer: Answerer, began: Instant) -> Next {
        self.spinning.worked(began);
        let mut now = Instant::now();
        let handing_over = self.holding.worked(answerer, began, now);
        let streaming = self.holding.is_streaming(now);
        if (handing_over || self.yielding.is_due(now)) && !self.yielding.is_hogged(now) {
            now = self.yielding.yield_core(now);
        }
        if streaming { Next::Ask } else { self.expect(answerer, now) }
    }

    /// Follows a pass that had none.
    #[inline]
    pub fn idled(&mut self, began: Instant) -> Next {
        match self.holding.holds(began) {
            Some(answerer) => self.expect(answerer, Instant::now()),
            // That pass cannot have seen all that there is to do.
            None if self.unasked > 0 => Next::Ask,
            None if self.spinning.keeps_polling(began) && !self.yielding.is_hogged(began) => {
                Next::Yield
            }
            None => Next::Sleep,
        }
    }

    #[inline]
    fn expect(&mut self, answerer: Answerer, now: Instant) -> Next {
        self.unasked += 1;
        if self.unasked > MOST_UNASKED { Next::Ask } else { Next::Expect(answerer, now) }
    }

    pub fn yield_core(&mut self, now: Instant) {
        self.yielding.yield_core(now);
    }

    /// Notes that the kernel has given its events.
    pub fn asked(&mut self, slept: bool) {
        self.unasked = 0;
        self.spinning.slept |= slept;
    }
}

/// Decides how long to poll after the last work. It lengthens that time when work came just after
/// it ran out, and shortens it when polling on would have been in vain.
#[derive(Debug)]
struct SpinPolicy {
    spin: Duration,
    last_work: Instant,
    slept: bool,
}

impl SpinPolicy {
    fn new(now: Instant) -> Self {
        Self { spin: SHORTEST_SPIN, last_work: now, slept: false }
    }

    fn worked(&mut self, now: Instant) {
        if std::mem::take(&mut self.slept) {
            let near_miss = now - self.last_work <= LONGEST_SPIN;
            let spin = if near_miss { self.spin * 2 } else { self.spin / 2 };
            self.spin = spin.clamp(SHORTEST_SPIN, LONGEST_SPIN);
        }
        self.last_work = now;
    }

    fn keeps_polling(&self, now: Instant) -> bool {
        now - self.last_work < self.spin
    }
}

/// Shares the core with threads that poll, which would otherwise wait a whole time slice for each
/// message. A computation gets no yields: it would keep the core for milliseconds, whereas a
/// worker that sleeps preempts it.
#[derive(Debug)]
struct YieldPolicy {
    last_yield: Instant,
    hogged_until: Instant,
    backoff: Duration,
}

impl YieldPolicy {
    fn new(now: Instant) -> Self {
        Self { last_yield: now, hogged_until: now, backoff: Duration::ZERO }
    }

    /// Whether a computation had the core lately.
    fn is_hogged(&self, now: Instant) -> bool {
        now < self.hogged_until
    }

    /// Whether others have waited long enough for a busy worker.
    fn is_due(&self, now: Instant) -> bool {
        now >= self.last_yield + LONGEST_RUN
    }

    /// Returns when it had the core back.
    #[inline]
    fn yield_core(&mut self, now: Instant) -> Instant {
        std::thread::yield_now();
        self.note(now, Instant::now());
        self.last_yield
    }

    fn note(&mut self, yielded: Instant, back: Instant) {
        self.last_yield = back;
        if back > yielded + HOGGED {
            // Once may be an interrupt, or a hypervisor's doing.
            let again = yielded < self.hogged_until + SHORTEST_BACKOFF;
            let backoff = if again { self.backoff * 4 } else { Duration::ZERO };
            self.backoff = backoff.clamp(SHORTEST_BACKOFF, LONGEST_BACKOFF);
            self.hogged_until = back + self.backoff;
        }
    }
}

/// Who is likely to answer what a pass has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answerer {
    /// It sent something, and told no client anything.
    Peer,
    /// It gave a client a completion or a copy job, or only placed a write.
    Client,
}

/// What holding the core has lately come to, for one kind of [`Answerer`].
#[derive(Clone, Copy, Debug, Default)]
struct HoldBackoff {
    /// Chances to let go by before the next try.
    skip: u32,
    /// The same, as it was after the last hold in vain.
    penalty: u32,
}

/// Decides whether to hold the core for the answer to a message, or to hand it over at once.
///
/// If whoever answers runs on another core, a yield only makes us late. If they share ours, they
/// cannot answer until we yield. The outcome of holding tells which it is.
#[derive(Debug, Default)]
struct HoldPolicy {
    backoffs: [HoldBackoff; 2],
    holding: Option<(Answerer, Instant)>,
    streaming_until: Option<Instant>,
}

impl HoldPolicy {
    /// Notes a pass that had work. Returns whether to hand the core over now.
    fn worked(&mut self, answerer: Answerer, began: Instant, now: Instant) -> bool {
        if let Some((paid, _)) = self.holding.take() {
            self.backoffs[paid as usize].penalty /= 2;
        }
        if now > began + SHORT_PASS {
            self.streaming_until = Some(now + STREAM_PAUSE);
        }
        if self.is_streaming(now) {
            return false;
        }
        let backoff = &mut self.backoffs[answerer as usize];
        match backoff.skip.checked_sub(1) {
            Some(skip) => backoff.skip = skip,
            None => self.holding = Some((answerer, now + HOLD)),
        }
        self.holding.is_none()
    }

    fn is_streaming(&self, now: Instant) -> bool {
        self.streaming_until.is_some_and(|until| now < until)
    }

    /// For whom to poll on without a yield, after a pass that had no work.
    fn holds(&mut self, now: Instant) -> Option<Answerer> {
        if let Some((in_vain, _)) = self.holding.take_if(|(_, until)| now >= *until) {
            let backoff = &mut self.backoffs[in_vain as usize];
            backoff.penalty = (backoff.penalty * 2 + 1).min(RAREST_HOLD);
            backoff.skip = backoff.penalty;
        }
        self.holding.map(|(answerer, _)| answerer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spin_after_naps_of(nap: Duration, mut policy: SpinPolicy) -> SpinPolicy {
        for _ in 0..10 {
            policy.slept = true;
            policy.worked(policy.last_work + nap);
        }
        policy
    }

    #[test]
    fn polling_lengthens_for_quick_traffic_and_shortens_for_slow() {
        let quick = spin_after_naps_of(LONGEST_SPIN / 2, SpinPolicy::new(Instant::now()));
        assert!(quick.keeps_polling(quick.last_work + LONGEST_SPIN / 2));
        let slow = spin_after_naps_of(LONGEST_SPIN * 2, quick);
        assert!(!slow.keeps_polling(slow.last_work + SHORTEST_SPIN));
    }

    #[test]
    fn a_worker_yields_to_pollers_but_not_to_computations() {
        let now = Instant::now();
        let mut yielding = YieldPolicy::new(now);
        let back = now + HOGGED / 10;
        yielding.note(now, back);
        assert!(!yielding.is_hogged(back) && !yielding.is_due(back));
        assert!(yielding.is_due(back + LONGEST_RUN));

        let mut backoff_after = |pause| {
            let yielded = yielding.hogged_until + pause;
            let back = yielded + HOGGED * 3;
            yielding.note(yielded, back);
            assert!(yielding.is_hogged(back));
            (yielding.hogged_until - back).as_millis()
        };
        assert_eq!([Duration::ZERO; 6].map(&mut backoff_after), [2, 8, 32, 128, 200, 200]);
        assert_eq!(backoff_after(LONGEST_BACKOFF), 2);
    }

    /// Plays a ping-pong in which `shares` needs our core. Returns how
    /// often the core was held for the peer, and for the client.
    fn holds_in(policy: &mut HoldPolicy, rounds: u32, shares: Answerer) -> [u32; 2] {
        let (mut now, mut held) = (Instant::now(), [0; 2]);
        for answerer in (0..rounds).flat_map(|_| [Answerer::Peer, Answerer::Client]) {
            let holding = !policy.worked(answerer, now, now);
            held[answerer as usize] += u32::from(holding);
            now += if answerer == shares { HOLD } else { HOLD / 2 };
            assert_eq!(policy.holds(now).is_some(), holding && answerer != shares);
        }
        held
    }

    #[test]
    fn the_core_is_held_only_for_answers_from_other_cores_and_follows_a_move() {
        let mut policy = HoldPolicy::default();
        let [peer, client] = holds_in(&mut policy, 10_000, Answerer::Client);
        assert!(peer == 10_000 && client < 50, "{peer} {client}");
        let [peer, client] = holds_in(&mut policy, 10_000, Answerer::Peer);
        assert!(peer < 50 && client >= 10_000 - RAREST_HOLD, "{peer} {client}");
    }

    #[test]
    fn a_stream_is_neither_held_for_nor_handed_over() {
        let (mut policy, now) = (HoldPolicy::default(), Instant::now());
        let done = now + SHORT_PASS * 2;
        assert!(!policy.worked(Answerer::Peer, now, done) && policy.holds(done).is_none());
    }

    #[test]
    fn no_exchange_keeps_a_worker_from_its_events_or_lets_it_sleep_on_them() {
        // A pass that begins ahead of the clock is short, however slow this test runs.
        let later = Instant::now() + Duration::from_secs(3600);
        let mut pacing = Pacing::new(later);
        let is_expecting = |next| matches!(next, Next::Expect(Answerer::Peer, _));
        let passes = (0..100).take_while(|_| is_expecting(pacing.worked(Answerer::Peer, later)));
        assert_eq!(passes.count(), MOST_UNASKED as usize);

        pacing.asked(false);
        assert!(is_expecting(pacing.worked(Answerer::Peer, later)));
        assert_eq!(pacing.idled(later + LONGEST_SPIN), Next::Ask);
        pacing.asked(false);
        assert_eq!(pacing.idled(later), Next::Yield);
        assert_eq!(pacing.idled(later + LONGEST_SPIN), Next::Sleep);
    }
}
