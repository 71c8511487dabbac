//! The daemon's account of the memory that staging locks. A steady stream never touches it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How soon to ask again for memory that others hold, and how seldom once nothing comes back.
pub const RETRY: Duration = Duration::from_millis(1);
const SLOWEST_RETRY: Duration = Duration::from_millis(100);
/// A message that has waited this long is served before those that came later.
const OVERDUE: Duration = Duration::from_millis(20);

/// The time that one reclaimed message's memory gets to come back, before the next is given up.
pub const RECLAIM_PERIOD: Duration = Duration::from_secs(1);

/// What staging is for. Each kind has room of its own, and can always lock one extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StagingKind {
    /// Proxy-out's fragments.
    Outbound,
    /// Proxy-in's.
    Inbound,
    /// Messages that cannot be fragmented, and that the peer has a receive for. Once posted they
    /// finish, whatever the peer's program and daemon do.
    Whole,
    /// Those for a stock peer, which may have no receive. A posted send cannot be taken back, so
    /// they keep their memory until the peer takes them, or [`LockedMemory::reclaims`] it.
    Unassured,
}

impl StagingKind {
    #[inline]
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Whole | Self::Unassured)
    }
}

/// Who asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// An engine that holds nothing.
    First,
    /// One that would fill its pipeline.
    Further,
    /// A message that is ready to go, and has been since then.
    Ready(Instant),
}

#[derive(Clone, Copy, Debug, Default)]
struct Part {
    held: u64,
    granted_at: Option<Instant>,
    reclaimed_at: Option<Instant>,
    /// Since when the oldest overdue message has waited. Its turn lapses at the second time
    /// unless it asks again, so one that is gone need not say so.
    turn: Option<(Instant, Instant)>,
}

#[derive(Debug)]
pub struct LockedMemory {
    budget: Option<u64>,
    parts: Mutex<[Part; 4]>,
    /// Rises whenever a connection with nothing is refused, which asks others to make room.
    demands: AtomicU32,
}

impl LockedMemory {
    pub fn new(budget: Option<u64>) -> Self {
        Self { budget, parts: Mutex::default(), demands: AtomicU32::new(0) }
    }

    /// Bytes that are held, the connections' own minimum aside.
    pub fn held(&self) -> u64 {
        self.parts.lock().iter().map(|part| part.held).sum()
    }

    /// The longest message of this kind, if there is a limit. One that may never move must not
    /// reach beyond its kind's room, into what the system would let other work lock.
    pub fn longest(&self, kind: StagingKind) -> Option<u64> {
        self.budget.filter(|_| kind == StagingKind::Unassured).map(|budget| budget / 2)
    }

    /// Charges `len` bytes, or says when to ask again.
    pub fn take(
        &self,
        now: Instant,
        kind: StagingKind,
        len: u64,
        claim: Claim,
    ) -> Result<(), Instant> {
        use StagingKind::{Inbound, Outbound, Unassured, Whole};
        let part = &mut self.parts.lock()[kind as usize];
        let fits = self.budget.is_none_or(|budget| match (kind, claim) {
            (Outbound | Inbound, _) => part.held + len <= budget / 4,
            // One connection that is stuck leaves room for the next.
            (Unassured, Claim::Further) => part.held + len <= budget / 4,
            (Whole | Unassured, _) => part.held + len <= budget / 2,
        });
        let since = if let Claim::Ready(since) = claim { since } else { now };
        let in_turn = part.turn.is_none_or(|(oldest, lapses)| since <= oldest || lapses < now);
        if in_turn && (fits || part.held == 0) {
            *part = Part { held: part.held + len, granted_at: Some(now), turn: None, ..*part };
            return Ok(());
        }
        // Not by its own wait alone, or a long line that moves would be served ever more slowly.
        let still =
            now.saturating_duration_since(part.granted_at.map_or(since, |at| at.max(since)));
        let again = now + (still / 8).clamp(RETRY, SLOWEST_RETRY);
        if in_turn && since + OVERDUE <= now {
            part.turn = Some((since, again + OVERDUE));
        }
        Err(again)
    }

    /// Whether the caller, whose unassured messages do not move, must give up their memory: another
    /// has waited for `patience`, and none has been served meanwhile.
    pub fn reclaims(&self, now: Instant, patience: Duration) -> bool {
        let part = &mut self.parts.lock()[StagingKind::Unassured as usize];
        let long_ago = |at: Option<Instant>, span| at.is_none_or(|at| at + span <= now);
        let due = part.turn.is_some_and(|(since, lapses)| since + patience <= now && now <= lapses)
            && long_ago(part.granted_at, patience)
            && long_ago(part.reclaimed_at, RECLAIM_PERIOD);
        if due {
            part.reclaimed_at = Some(now);
        }
        due
    }

    pub fn give_back(&self, kind: StagingKind, len: u64) {
        self.parts.lock()[kind as usize].held -= len;
    }

    /// Asks every client to give back what it does not use. Returns the new count of demands.
    pub fn demand(&self) -> u32 {
        self.demands.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }

    pub fn demands(&self) -> u32 {
        self.demands.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::StagingKind::{Unassured, Whole};
    use super::*;

    #[test]
    fn an_overdue_message_goes_before_a_stream_until_it_stops_asking() {
        let (locked, start) = (LockedMemory::new(Some(200)), Instant::now());
        let (waiting, now) = (Claim::Ready(start), start + OVERDUE);
        locked.take(start, Whole, 100, Claim::First).unwrap();
        locked.take(now, Whole, 100, waiting).unwrap_err();
        locked.give_back(Whole, 100);
        locked.take(now, Whole, 100, Claim::First).unwrap_err();
        locked.take(now, Whole, 100, waiting).unwrap();

        let again = locked.take(now, Whole, 100, waiting).unwrap_err();
        locked.give_back(Whole, 100);
        locked.take(again + 2 * OVERDUE, Whole, 100, Claim::First).unwrap();
    }

    #[test]
    fn sends_that_may_be_stuck_leave_room_for_other_connections() {
        let (locked, now) = (LockedMemory::new(Some(400)), Instant::now());
        let granted =
            |kind, claim| std::iter::from_fn(|| locked.take(now, kind, 50, claim).ok()).count();
        assert_eq!(granted(Unassured, Claim::Further), 2);
        assert_eq!(granted(Unassured, Claim::First), 2);
        assert_eq!(granted(Whole, Claim::First), 4);
    }
}
