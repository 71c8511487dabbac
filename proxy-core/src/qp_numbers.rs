//! The numbers of one worker's queue pairs.

use std::collections::HashMap;

use mix_proto::model::{Error, ErrorCode};

/// Verbs reserves the lowest numbers, and the highest for multicast.
const FIRST: u32 = 256;
const END: u32 = (1 << 24) - 1;

/// Worker `i` of `n` gives out the numbers that are `i` modulo `n`, so the connection service finds
/// a number's worker with no table. They rise from a random start, so that one comes back as late
/// as can be, and two daemons seldom hold the same.
pub struct QpNumbers<T> {
    first: u32,
    step: u32,
    count: u32,
    /// The next number is `first + next * step`.
    next: u32,
    used: HashMap<u32, T>,
}

impl<T: Copy> QpNumbers<T> {
    pub fn new(worker: u16, workers: u16, random: u32) -> Self {
        let step = u32::from(workers.max(1));
        let first = FIRST.next_multiple_of(step) + u32::from(worker);
        let count = (END - first) / step;
        Self { first, step, count, next: random % count, used: HashMap::new() }
    }

    pub fn assign(&mut self, holder: T) -> Result<u32, Error> {
        if self.used.len() >= self.count as usize {
            return Err(Error::new(ErrorCode::NoResources, "every queue pair number is in use"));
        }
        loop {
            let number = self.first + self.next * self.step;
            self.next = (self.next + 1) % self.count;
            if let std::collections::hash_map::Entry::Vacant(free) = self.used.entry(number) {
                free.insert(holder);
                return Ok(number);
            }
        }
    }

    /// Gives `holder` the number that it had in an earlier process.
    pub fn reassign(&mut self, number: u32, holder: T) {
        self.used.insert(number, holder);
    }

    /// How far the numbers have risen.
    pub fn position(&self) -> u32 {
        self.next
    }

    pub fn set_position(&mut self, position: u32) {
        self.next = position % self.count;
    }

    pub fn holder(&self, number: u32) -> Option<T> {
        self.used.get(&number).copied()
    }

    pub fn free(&mut self, number: u32) {
        self.used.remove(&number);
    }
}

#[cfg(test)]
mod tests {
    use mcm_proto::Owner;

    use super::*;

    #[test]
    fn numbers_fit_24_bits_lead_to_their_worker_and_run_out_cleanly() {
        let mut numbers = QpNumbers::new(254, 255, u32::MAX);
        let all: Vec<_> = std::iter::from_fn(|| numbers.assign(()).ok()).collect();
        assert!(all.len() > 65_000);
        for &number in &all {
            assert!((FIRST..END).contains(&number));
            assert_eq!(Owner::of_number(number, 255).worker, 254);
        }
        numbers.free(all[7]);
        assert_eq!(numbers.assign(()), Ok(all[7]));
    }
}
