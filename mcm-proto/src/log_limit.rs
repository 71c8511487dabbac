//! A rate limit for log lines that outsiders can cause.

use std::time::{Duration, Instant};

const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(5);

/// Lets ten lines through in five seconds, and counts the rest.
#[derive(Clone, Debug, Default)]
pub struct LogLimit {
    since: Option<Instant>,
    passed: u32,
    suppressed: u64,
}

impl LogLimit {
    /// If a line may be written now, how many were held back before it.
    pub fn allow(&mut self, now: Instant) -> Option<u64> {
        if self.since.is_none_or(|since| now.saturating_duration_since(since) >= PERIOD) {
            self.since = Some(now);
            self.passed = 0;
        }
        if self.passed == BURST {
            self.suppressed += 1;
            return None;
        }
        self.passed += 1;
        Some(std::mem::take(&mut self.suppressed))
    }
}

/// Logs as a `tracing` macro does, if a [`LogLimit`] allows it: `limited!(limit, now, warn, "...")`.
#[macro_export]
macro_rules! limited {
    ($limit:expr, $now:expr, $level:ident, target: $target:expr, $($text:tt)*) => {
        match $limit.allow($now) {
            Some(0) => ::tracing::$level!(target: $target, $($text)*),
            Some(held) => ::tracing::$level!(
                target: $target, "{} ({held} such lines were left out)", format_args!($($text)*)
            ),
            None => {}
        }
    };
    ($limit:expr, $now:expr, $level:ident, $($text:tt)*) => {
        $crate::limited!($limit, $now, $level, target: module_path!(), $($text)*)
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted() {
        let (mut limit, now) = (LogLimit::default(), Instant::now());
        assert_eq!((0..100).filter_map(|_| limit.allow(now)).count(), 10);
        assert_eq!(limit.allow(now + PERIOD), Some(90));
    }
}
