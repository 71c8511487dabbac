//! Feeds systemd's watchdog, but only while every worker answers.

use std::time::{Duration, Instant};

/// Asks the workers for a sign of life three times in each of systemd's periods.
#[derive(Debug)]
pub struct Watchdog {
    interval: Duration,
    next: Instant,
    silent: usize,
}

impl Watchdog {
    /// The watchdog that systemd asks for, if any.
    pub fn from_environment(now: Instant) -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
        // After an upgrade it names no process, which libsystemd too takes for this one.
        let ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let micros = number("WATCHDOG_USEC").filter(|micros| ours && *micros > 0)?;
        Some(Self::new(now, Duration::from_micros(micros)))
    }

    fn new(now: Instant, period: Duration) -> Self {
        Self { interval: period / 3, next: now, silent: 0 }
    }

    /// When `begin` is next due.
    pub fn deadline(&self) -> Option<Instant> {
        (self.silent == 0).then_some(self.next)
    }

    /// Whether a round begins now. If so, the caller pings each of the `workers`.
    pub fn begin(&mut self, now: Instant, workers: usize) -> bool {
        let due = self.deadline().is_some_and(|due| due <= now);
        if due {
            (self.next, self.silent) = (now + self.interval, workers);
        }
        due
    }

    /// A worker answered. True if it was the last, so that the watchdog may be fed.
    pub fn answered(&mut self) -> bool {
        self.silent -= 1;
        self.silent == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stuck_worker_starves_the_watchdog() {
        let (start, period) = (Instant::now(), Duration::from_secs(3));
        let mut watchdog = Watchdog::new(start, period);
        assert!(watchdog.begin(start, 2));
        assert!(!watchdog.answered());
        assert!(!watchdog.begin(start + 10 * period, 2), "the live worker must not count twice");
        assert!(watchdog.answered());
        assert!(!watchdog.begin(start, 2) && watchdog.begin(start + period / 3, 2));
    }
}
