//! A worker's queue pairs, with lists of the few that need attention.

use std::time::Instant;

use slab::Slab;

use super::ids::Key;
use super::qp::Qp;

/// Every change to a queue pair goes through here, so that the lists stay true.
#[derive(Default)]
pub struct QpTable {
    qps: Slab<Qp>,
    /// Those with requests to post.
    dirty: Vec<Key>,
    stopping: Vec<Key>,
}

impl QpTable {
    /// The slot that the next one gets.
    pub fn vacant_slot(&self) -> usize {
        self.qps.vacant_key()
    }

    /// Adds one, whose key names the vacant slot.
    pub fn insert(&mut self, qp: Qp) {
        self.qps.insert(qp);
    }

    /// Frees a slot.
    pub fn remove(&mut self, slot: usize) -> Qp {
        self.qps.remove(slot)
    }

    /// The one in a slot.
    #[inline]
    pub fn at(&self, slot: usize) -> &Qp {
        &self.qps[slot]
    }

    /// The keys of those that `chosen` accepts.
    pub fn keys(&self, chosen: impl Fn(&Qp) -> bool) -> Vec<Key> {
        self.qps.iter().filter(|(_, qp)| chosen(qp)).map(|(_, qp)| qp.key).collect()
    }

    /// Changes the one in a slot.
    #[inline]
    pub fn update_at<T>(&mut self, slot: usize, change: impl FnOnce(&mut Qp) -> T) -> T {
        let qp = &mut self.qps[slot];
        let (was_dirty, was_stopping) = (qp.is_dirty(), qp.is_stopping());
        let result = change(qp);
        if !was_dirty && qp.is_dirty() {
            self.dirty.push(qp.key);
        }
        if !was_stopping && qp.is_stopping() {
            self.stopping.push(qp.key);
        }
        result
    }

    /// Changes the one with this key, unless it has given everything back. Completions and events
    /// can outlive their queue pair.
    #[inline]
    pub fn update<T>(&mut self, key: Key, change: impl FnOnce(&mut Qp) -> T) -> Option<T> {
        self.live(key)?;
        Some(self.update_at(key.slot(), change))
    }

    /// The one with this key, likewise.
    #[inline]
    pub fn live(&self, key: Key) -> Option<&Qp> {
        self.qps.get(key.slot()).filter(|qp| qp.key == key && qp.placement.is_some())
    }

    /// Calls `flush` on each that has requests to post.
    #[inline]
    pub fn flush(&mut self, mut flush: impl FnMut(&mut Qp)) {
        if self.dirty.is_empty() {
            return;
        }
        let mut dirty = std::mem::take(&mut self.dirty);
        dirty.retain(|key| {
            let still_dirty = self.update(*key, |qp| {
                flush(qp);
                qp.is_dirty()
            });
            still_dirty == Some(true)
        });
        self.dirty = dirty;
    }

    /// When the next stopping one can be destroyed.
    #[inline]
    pub fn next_finish(&self) -> Option<Instant> {
        self.stopping.iter().filter_map(|key| self.live(*key)?.finish_time()).min()
    }

    /// Takes the stopping ones that have nothing more to say.
    #[inline]
    pub fn take_finished(&mut self) -> Vec<Key> {
        if self.stopping.is_empty() {
            return Vec::new();
        }
        let now = Instant::now();
        let waits =
            |key: &Key| self.live(*key).and_then(Qp::finish_time).is_some_and(|time| time > now);
        let (waiting, finished) = self.stopping.iter().copied().partition(waits);
        self.stopping = waiting;
        finished
    }
}
