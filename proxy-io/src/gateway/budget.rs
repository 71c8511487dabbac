//! A bound on the work that anyone can cause, from any source address.

use std::time::Instant;

const PER_SECOND: u32 = 1000;

/// Allows something a thousand times a second.
#[derive(Default)]
pub struct Budget {
    since: Option<Instant>,
    spent: u32,
}

impl Budget {
    /// Whether it may happen once more.
    pub fn allow(&mut self, now: Instant) -> bool {
        if self.since.is_none_or(|since| now.saturating_duration_since(since).as_secs() > 0) {
            *self = Self { since: Some(now), spent: 0 };
        }
        self.spent = self.spent.saturating_add(1);
        self.spent <= PER_SECOND
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_allows_a_thousand_a_second() {
        let (mut budget, now) = (Budget::default(), Instant::now());
        assert_eq!((0..5000).filter(|_| budget.allow(now)).count(), 1000);
        assert!(budget.allow(now + Duration::from_secs(1)));
    }
}
