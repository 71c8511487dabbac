//! Tells a connection that is moving from one that is stuck.

use std::time::{Duration, Instant};

use crate::env::{Env, Platform};
use crate::qp::DataPath;

/// Any byte that moves is progress, and so is waiting for a rate.
#[derive(Clone, Copy, Debug)]
pub struct ProgressWatch {
    pub began: Instant,
    moved_at: Instant,
    fragments: u64,
    fabric: u64,
}

impl ProgressWatch {
    pub fn new<P: Platform>(env: &mut Env<P>, path: &DataPath<P::Memory>) -> Self {
        let (fragments, fabric) = (path.traffic.progress, path.fabric_progress(env));
        Self { began: env.now, moved_at: env.now, fragments, fabric }
    }

    /// When no fragment will have finished for `time`, unless that is so already.
    pub fn quiet_at<M>(&self, now: Instant, path: &DataPath<M>, time: Duration) -> Option<Instant> {
        Some(self.began.max(path.traffic.moved_at) + time).filter(|at| now < *at)
    }

    /// When to look again, or `None` if nothing has moved for `patience`.
    pub fn deadline<P: Platform>(
        &mut self,
        env: &mut Env<P>,
        path: &DataPath<P::Memory>,
        patience: Duration,
    ) -> Option<Instant> {
        let mut moved =
            std::mem::replace(&mut self.fragments, path.traffic.progress) != self.fragments;
        // Asking the fabric may cost a system call, so that waits until it matters.
        if !moved && self.moved_at + patience <= env.now {
            moved = std::mem::replace(&mut self.fabric, path.fabric_progress(env)) != self.fabric;
            // Asking a peer again and again for a receive would keep a drain going for ever.
            moved &= !path.engines().is_some_and(|engines| engines.outbound.only_asks_for_credit());
        }
        if moved || path.is_paced(env.now) {
            self.moved_at = env.now;
        }
        Some(self.moved_at + patience).filter(|deadline| env.now < *deadline)
    }
}
