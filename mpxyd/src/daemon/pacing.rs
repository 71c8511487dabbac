//! When a worker keeps its core, when it lets others run, and when it sleeps.

use std::time::{Duration, Instant};

const SHORTEST_SPIN: Duration = Duration::from_micros(25);
const LONGEST_SPIN: Duration = Duration::from_micros(400);

/// Work for this long earns the threads that wait for our core a turn.
const LONGEST_RUN: Duration = Duration::from_micros(50);
/// A thread that keeps the core for this long is no client that polls, but a computation.
const HOGGED: Duration = Duration::from_micros(900);
/// How long we then keep our time slices to ourselves: at first, and if it goes on.
const SHORTEST_RESPITE: Duration = Duration::from_millis(2);
const LONGEST_RESPITE: Duration = Duration::from_millis(200);

/// A pass that takes longer than this moved a stream, not a message that awaits an answer.
const SHORT_PASS: Duration = Duration::from_micros(30);
/// How long the core is held for an answer.
const HOLD: Duration = Duration::from_micros(50);
/// Where holding never pays, it is tried once in this many times.
const RAREST_HOLD: u32 = 512;

/// Decides how long to poll after the last work. It lengthens that time when work came just after
/// it ran out, and shortens it when polling on would have been in vain.
#[derive(Debug)]
pub struct Pacer {
    spin: Duration,
    last_work: Instant,
    pub slept: bool,
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self { spin: SHORTEST_SPIN, last_work: now, slept: false }
    }

    pub fn worked(&mut self, now: Instant) {
        if std::mem::take(&mut self.slept) {
            let near_miss = now - self.last_work <= LONGEST_SPIN;
            let spin = if near_miss { self.spin * 2 } else { self.spin / 2 };
            self.spin = spin.clamp(SHORTEST_SPIN, LONGEST_SPIN);
        }
        self.last_work = now;
    }

    pub fn keeps_polling(&self, now: Instant) -> bool {
        now - self.last_work < self.spin
    }
}

/// Shares the core with threads that poll, which would otherwise wait a whole time slice for each
/// message. A computation gets no yields: it would keep the core for milliseconds, whereas a
/// worker that sleeps preempts it.
#[derive(Debug)]
pub struct Courtesy {
    last_yield: Instant,
    hogged_until: Instant,
    respite: Duration,
}

impl Courtesy {
    pub fn new(now: Instant) -> Self {
        Self { last_yield: now, hogged_until: now, respite: Duration::ZERO }
    }

    /// Whether a computation had the core lately.
    pub fn is_hogged(&self, now: Instant) -> bool {
        now < self.hogged_until
    }

    /// Whether others have waited long enough for a busy worker.
    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.last_yield + LONGEST_RUN
    }

    pub fn give_way(&mut self, now: Instant) {
        std::thread::yield_now();
        self.note(now, Instant::now());
    }

    fn note(&mut self, yielded: Instant, back: Instant) {
        self.last_yield = back;
        if back - yielded > HOGGED {
            // Once may be an interrupt, or a hypervisor's doing.
            let again = yielded < self.hogged_until + SHORTEST_RESPITE;
            let respite = if again { self.respite * 4 } else { Duration::ZERO };
            self.respite = respite.clamp(SHORTEST_RESPITE, LONGEST_RESPITE);
            self.hogged_until = back + self.respite;
        }
    }
}

/// How a pass came by its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// It polled: mostly a client's request, whose answer will come from a peer.
    Ring,
    /// A descriptor was ready: mostly a peer's message, whose answer will come from a client.
    Socket,
}

/// What holding the core has lately come to, after work from one [`Source`].
#[derive(Clone, Copy, Debug, Default)]
struct Habit {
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
pub struct Handover {
    habits: [Habit; 2],
    holding: Option<(Source, Instant)>,
}

impl Handover {
    /// Notes a pass that had work. Returns whether to hand the core over now.
    pub fn worked(&mut self, source: Source, began: Instant, now: Instant) -> bool {
        if let Some((paid, _)) = self.holding.take() {
            self.habits[paid as usize].penalty /= 2;
        }
        let habit = &mut self.habits[source as usize];
        if now - began > SHORT_PASS {
            return false;
        }
        match habit.skip.checked_sub(1) {
            Some(skip) => habit.skip = skip,
            None => self.holding = Some((source, now + HOLD)),
        }
        self.holding.is_none()
    }

    /// Whether to poll on without a yield, after a pass that had no work.
    pub fn holds(&mut self, now: Instant) -> bool {
        if let Some((in_vain, _)) = self.holding.take_if(|(_, until)| now >= *until) {
            let habit = &mut self.habits[in_vain as usize];
            habit.penalty = (habit.penalty * 2 + 1).min(RAREST_HOLD);
            habit.skip = habit.penalty;
        }
        self.holding.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spin_after_naps_of(nap: Duration, mut pacer: Pacer) -> Pacer {
        for _ in 0..10 {
            pacer.slept = true;
            pacer.worked(pacer.last_work + nap);
        }
        pacer
    }

    #[test]
    fn polling_lengthens_for_quick_traffic_and_shortens_for_slow() {
        let quick = spin_after_naps_of(LONGEST_SPIN / 2, Pacer::new(Instant::now()));
        assert!(quick.keeps_polling(quick.last_work + LONGEST_SPIN / 2));
        let slow = spin_after_naps_of(LONGEST_SPIN * 2, quick);
        assert!(!slow.keeps_polling(slow.last_work + SHORTEST_SPIN));
    }

    #[test]
    fn a_worker_yields_to_pollers_but_not_to_computations() {
        let now = Instant::now();
        let mut courtesy = Courtesy::new(now);
        let back = now + HOGGED / 10;
        courtesy.note(now, back);
        assert!(!courtesy.is_hogged(back) && !courtesy.is_due(back));
        assert!(courtesy.is_due(back + LONGEST_RUN));

        let mut respite_after = |pause| {
            let yielded = courtesy.hogged_until + pause;
            let back = yielded + HOGGED * 3;
            courtesy.note(yielded, back);
            assert!(courtesy.is_hogged(back));
            (courtesy.hogged_until - back).as_millis()
        };
        assert_eq!([Duration::ZERO; 6].map(&mut respite_after), [2, 8, 32, 128, 200, 200]);
        assert_eq!(respite_after(LONGEST_RESPITE), 2);
    }

    /// Plays a ping-pong in which the answer to work from `shares` needs our core. Returns how
    /// often the core was held after work from a ring, and from a socket.
    fn holds_in(handover: &mut Handover, rounds: u32, shares: Source) -> [u32; 2] {
        let (mut now, mut held) = (Instant::now(), [0; 2]);
        for source in (0..rounds).flat_map(|_| [Source::Ring, Source::Socket]) {
            let holding = !handover.worked(source, now, now);
            held[source as usize] += u32::from(holding);
            now += if source == shares { HOLD } else { HOLD / 2 };
            assert_eq!(handover.holds(now), holding && source != shares);
        }
        held
    }

    #[test]
    fn the_core_is_held_only_for_answers_from_other_cores_and_follows_a_move() {
        let mut handover = Handover::default();
        let [ring, socket] = holds_in(&mut handover, 10_000, Source::Socket);
        assert!(ring == 10_000 && socket < 50, "{ring} {socket}");
        let [ring, socket] = holds_in(&mut handover, 10_000, Source::Ring);
        assert!(ring < 50 && socket >= 10_000 - RAREST_HOLD, "{ring} {socket}");
    }

    #[test]
    fn a_stream_is_neither_held_for_nor_handed_over() {
        let (mut handover, now) = (Handover::default(), Instant::now());
        let done = now + SHORT_PASS * 2;
        assert!(!handover.worked(Source::Ring, now, done) && !handover.holds(done));
    }
}
