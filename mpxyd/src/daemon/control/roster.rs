//! Who is attached, and with which worker.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mix_proto::model::{Error, ErrorCode};
use proxy_io::link::local::Leftovers;

/// How often to look at what former clients have left.
const SWEEP: Duration = Duration::from_millis(200);

/// The attached clients.
#[derive(Debug)]
pub struct Roster {
    per_user_limit: u32,
    last_id: u64,
    /// Each client's user and worker.
    clients: HashMap<u64, (u32, usize)>,
    per_user: HashMap<u32, u32>,
    per_worker: Vec<usize>,
    leftovers: Leftovers,
    next_sweep: Option<Instant>,
}

impl Roster {
    pub fn new(workers: usize, per_user_limit: u32) -> Self {
        let (clients, per_user, leftovers, next_sweep) = Default::default();
        let per_worker = vec![0; workers];
        Self { per_user_limit, last_id: 0, clients, per_user, per_worker, leftovers, next_sweep }
    }

    /// The clients that are attached now.
    pub fn count(&self) -> usize {
        self.clients.len()
    }

    /// The clients that ever attached.
    pub fn total(&self) -> u64 {
        self.last_id
    }

    /// Whether this user may attach one more.
    pub fn check(&self, uid: u32) -> Result<(), Error> {
        let limit = self.per_user_limit;
        let (attached, unread) =
            (self.per_user.get(&uid).unwrap_or(&0), self.leftovers.unread(uid));
        if *attached as usize + unread >= limit as usize {
            let mut why =
                format!("user {uid} has {limit} clients, the limit (max_clients_per_user)");
            if unread > 0 {
                why +=
                    &format!("; {unread} of them have ended, but not read or closed their socket");
            }
            return Err(Error::new(ErrorCode::Limit, why));
        }
        Ok(())
    }

    /// Enters a client, and returns its number and the worker that has the fewest.
    pub fn add(&mut self, uid: u32) -> (u64, usize) {
        let worker = (0..self.per_worker.len()).min_by_key(|w| self.per_worker[*w]).unwrap_or(0);
        self.last_id += 1;
        self.clients.insert(self.last_id, (uid, worker));
        *self.per_user.entry(uid).or_default() += 1;
        self.per_worker[worker] += 1;
        (self.last_id, worker)
    }

    /// What clients leave behind.
    pub fn leftovers(&self) -> &Leftovers {
        &self.leftovers
    }

    /// Lets go of what is no longer left. Returns when to call it next.
    pub fn sweep(&mut self, now: Instant) -> Option<Instant> {
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.next_sweep = self.leftovers.sweep().then_some(now + SWEEP);
        }
        self.next_sweep
    }

    /// Strikes one out.
    pub fn remove(&mut self, now: Instant, id: u64) {
        self.next_sweep.get_or_insert(now + SWEEP);
        let Some((uid, worker)) = self.clients.remove(&id) else { return };
        self.per_worker[worker] -= 1;
        if let Some(count @ 2..) = self.per_user.remove(&uid) {
            self.per_user.insert(uid, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_are_spread_over_workers_and_limited_by_user() {
        let mut roster = Roster::new(2, 2);
        assert_eq!([7, 7, 8].map(|uid| roster.add(uid)), [(1, 0), (2, 1), (3, 0)]);
        assert!(roster.check(7).is_err() && roster.check(8).is_ok());
        roster.remove(Instant::now(), 2);
        assert!(roster.check(7).is_ok());
        assert_eq!(roster.add(7), (4, 1));
        assert!(roster.check(7).is_err());
    }
}
