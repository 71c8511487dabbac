//! Collects the workers' snapshots for those who asked for the status or the metrics.

use std::time::{Duration, Instant};

use proxy_core::status::Snapshot;

use super::admin_server::Question;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One round runs at a time, and serves all who asked before it began. The next waits as long as
/// the last one took, so that no number of askers can keep the workers from their clients.
#[derive(Debug, Default)]
pub struct StatusCollector {
    next: Vec<Question>,
    not_before: Option<Instant>,
    current: Vec<Question>,
    began: Option<Instant>,
    missing: usize,
    total: Snapshot,
}

impl StatusCollector {
    /// Queues a question, and forgets those that no longer `matter`.
    pub fn ask(&mut self, question: Question, matter: impl FnMut(&Question) -> bool) {
        self.next.retain(matter);
        self.next.push(question);
    }

    /// When `begin` is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.not_before.filter(|_| self.began.is_none() && !self.next.is_empty())
    }

    /// Whether a round begins now. If so, the caller asks each of the `workers`.
    pub fn begin(&mut self, now: Instant, workers: usize) -> bool {
        if self.began.is_some() || self.next.is_empty() || self.not_before > Some(now) {
            return false;
        }
        (self.current, self.began, self.missing) =
            (std::mem::take(&mut self.next), Some(now), workers);
        true
    }

    /// Adds a worker's part. With the last one, returns the whole and who waits for it.
    pub fn add(&mut self, now: Instant, part: Snapshot) -> Option<(Snapshot, Vec<Question>)> {
        self.total.clients.extend(part.clients);
        self.total.connections.extend(part.connections);
        self.total.counters += part.counters;
        for (tenant, counters) in part.tenants {
            *self.total.tenants.entry(tenant).or_default() += counters;
        }
        self.missing -= 1;
        let began = self.began.take_if(|_| self.missing == 0)?;
        self.not_before = Some(now + (now - began).min(LONGEST_PAUSE));
        Some((std::mem::take(&mut self.total), std::mem::take(&mut self.current)))
    }
}
