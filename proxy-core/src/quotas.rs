//! What the workers share: memory quotas. None of it is touched in a steady stream.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use mix_proto::model::{Error, ErrorCode};
use parking_lot::Mutex;

use crate::staging::Side;
use crate::{Limits, Settings};

/// The daemon's account of registered memory.
#[derive(Debug)]
pub struct Quotas {
    limits: Limits,
    /// Each side of staging gets half of the budget, so that neither can starve the other.
    side_budget: Option<u64>,
    used: Mutex<Used>,
    starving: [AtomicU32; 2],
}

#[derive(Debug, Default)]
struct Used {
    by_user: HashMap<u32, u64>,
    total: u64,
    staging: [u64; 2],
}

impl Quotas {
    /// An empty account.
    pub fn new(settings: &Settings) -> Self {
        Self {
            limits: settings.limits.clone(),
            side_budget: settings.staging_budget.map(|budget| budget / 2),
            used: Mutex::default(),
            starving: Default::default(),
        }
    }

    /// Bytes of shared memory and staging that are registered now.
    pub fn registered_bytes(&self) -> u64 {
        let used = self.used.lock();
        used.total + used.staging.iter().sum::<u64>()
    }

    /// Charges `len` bytes to a user whose client already holds `held`.
    pub(crate) fn pin(&self, uid: u32, held: u64, len: u64) -> Result<(), Error> {
        let mut used = self.used.lock();
        let by_user = used.by_user.get(&uid).copied().unwrap_or(0);
        for (who, held, limit) in [
            ("per client", held, self.limits.memory_per_client),
            ("per user", by_user, self.limits.pinned_per_user),
            ("in all", used.total, self.limits.pinned_total),
        ] {
            if held.saturating_add(len) > limit {
                let text = format!(
                    "cannot register {len} more bytes: {held} are registered, and the daemon's \
                     limit on shared memory {who} is {limit}"
                );
                return Err(Error::new(ErrorCode::Limit, text));
            }
        }
        used.by_user.insert(uid, by_user + len);
        used.total += len;
        Ok(())
    }

    pub(crate) fn unpin(&self, uid: u32, len: u64) {
        let mut used = self.used.lock();
        used.total -= len;
        if let Some(rest) = used.by_user.remove(&uid).map(|held| held - len).filter(|n| *n > 0) {
            used.by_user.insert(uid, rest);
        }
    }

    /// Charges staging. A connection that already has some gets more only from the first half.
    pub(crate) fn stage(&self, side: Side, len: u64, first: bool) -> bool {
        let used = &mut self.used.lock().staging[side as usize];
        let room = self.side_budget.map_or(u64::MAX, |all| if first { all } else { all / 2 });
        let granted = *used == 0 || *used + len <= room;
        *used += if granted { len } else { 0 };
        granted
    }

    /// Undoes `stage`, and returns what is still in use on that side.
    pub(crate) fn unstage(&self, side: Side, len: u64) -> u64 {
        let used = &mut self.used.lock().staging[side as usize];
        *used -= len;
        *used
    }

    /// Whether some client waits for staging that others hold.
    pub(crate) fn is_contended(&self, side: Side) -> bool {
        self.starving[side as usize].load(Ordering::Relaxed) > 0
    }

    pub(crate) fn set_starving(&self, side: Side, starving: bool) {
        let count = &self.starving[side as usize];
        count.fetch_add(if starving { 1 } else { u32::MAX }, Ordering::Relaxed);
    }
}

/// Paces one client. It may run a tenth of a second ahead of its rate.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    paid_until: Option<Instant>,
}

impl Pace {
    const BURST: Duration = Duration::from_millis(100);

    #[inline]
    pub fn spend(&mut self, now: Instant, amount: u64, per_second: u64) {
        if per_second > 0 {
            let from = self.paid_until.map_or(now, |until| until.max(now));
            self.paid_until =
                Some(from + Duration::from_secs_f64(amount as f64 / per_second as f64));
        }
    }

    /// When the client may go on, if not now.
    #[inline]
    pub fn wait(&self, now: Instant) -> Option<Instant> {
        self.paid_until.filter(|until| *until > now + Self::BURST).map(|until| until - Self::BURST)
    }
}
