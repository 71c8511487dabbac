//! A bounded table of connections that must finish in time.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use mio::Token;

struct Entry<T> {
    item: T,
    user: Option<u32>,
    deadline: Instant,
}

/// Connections by token. Tokens rise and are never used twice, so the first is the oldest.
pub struct PendingTable<T> {
    entries: BTreeMap<Token, Entry<T>>,
    per_user: HashMap<Option<u32>, usize>,
    next: usize,
    capacity: usize,
    timeout: Duration,
}

impl<T> PendingTable<T> {
    /// A table whose tokens start at `first`.
    pub fn new(first: usize, capacity: usize, timeout: Duration) -> Self {
        let (entries, per_user) = Default::default();
        Self { entries, per_user, next: first, capacity, timeout }
    }

    /// Adds a connection of `user`. If the table is full, another is dropped to make room.
    pub fn insert(&mut self, now: Instant, user: Option<u32>, item: T) -> (Token, &mut T) {
        if self.entries.len() >= self.capacity {
            self.evict();
        }
        let token = Token(self.next);
        self.next += 1;
        *self.per_user.entry(user).or_default() += 1;
        let entry = Entry { item, user, deadline: now + self.timeout };
        (token, &mut self.entries.entry(token).or_insert(entry).item)
    }

    /// Takes out the oldest of the user who has the most, so that a flood displaces only itself.
    pub fn evict(&mut self) -> Option<T> {
        let most = self.per_user.values().max()?;
        let (token, _) =
            self.entries.iter().find(|(_, e)| self.per_user.get(&e.user) == Some(most))?;
        self.remove(*token)
    }

    pub fn get_mut(&mut self, token: Token) -> Option<&mut T> {
        self.entries.get_mut(&token).map(|entry| &mut entry.item)
    }

    pub fn remove(&mut self, token: Token) -> Option<T> {
        let Entry { item, user, .. } = self.entries.remove(&token)?;
        if let Some(count @ 2..) = self.per_user.remove(&user) {
            self.per_user.insert(user, count - 1);
        }
        Some(item)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// When the oldest runs out of time.
    pub fn deadline(&self) -> Option<Instant> {
        self.entries.first_key_value().map(|(_, entry)| entry.deadline)
    }

    /// Takes out one that has run out of time.
    pub fn pop_expired(&mut self, now: Instant) -> Option<T> {
        let (token, _) = self.entries.first_key_value().filter(|(_, e)| e.deadline <= now)?;
        self.remove(*token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_displaces_only_its_own_user_and_the_rest_time_out() {
        let (now, timeout) = (Instant::now(), Duration::from_secs(1));
        let mut table = PendingTable::new(0, 4, timeout);
        for item in 0..100 {
            table.insert(now, Some(u32::from(item > 0)), item);
        }
        assert_eq!((table.deadline(), table.pop_expired(now)), (Some(now + timeout), None));
        let left = Vec::from_iter(std::iter::from_fn(|| table.pop_expired(now + timeout)));
        assert_eq!(left, [0, 97, 98, 99]);
    }
}
