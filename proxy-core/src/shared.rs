//! What the workers of one daemon share, apart from the budgets.

use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use crate::fair_share::FairShare;
use crate::settings::Settings;

/// What staging is for. Each kind has its own part of the locked memory, so none starves another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StagingKind {
    /// Proxy-out's fragments.
    Outbound,
    /// Proxy-in's.
    Inbound,
    /// Messages that cannot be fragmented.
    Whole,
}

/// The daemon's account of the memory that staging locks, which a steady stream never touches, and
/// of its tenants' bandwidth.
#[derive(Debug)]
pub struct Shared {
    staging_budget: Option<u64>,
    staged: Mutex<[u64; 3]>,
    /// Rises whenever a connection with nothing is refused, which asks others to make room.
    demands: AtomicU32,
    pub(crate) fair_share: FairShare,
}

impl Shared {
    /// An empty account.
    pub fn new(settings: &Settings) -> Self {
        let (staged, demands, fair_share) = Default::default();
        Self { staging_budget: settings.staging_budget, staged, demands, fair_share }
    }

    /// Bytes of staging that are registered now, the connections' own minimum aside.
    pub fn staging_bytes(&self) -> u64 {
        self.staged.lock().iter().sum()
    }

    /// Charges staging. The first extent of a kind is always granted, whatever its size.
    pub(crate) fn stage(&self, kind: StagingKind, len: u64) -> bool {
        let used = &mut self.staged.lock()[kind as usize];
        let part = if kind == StagingKind::Whole { 2 } else { 4 };
        let granted = *used == 0 || self.staging_budget.is_none_or(|all| *used + len <= all / part);
        *used += if granted { len } else { 0 };
        granted
    }

    pub(crate) fn unstage(&self, kind: StagingKind, len: u64) {
        self.staged.lock()[kind as usize] -= len;
    }

    pub(crate) fn demand_staging(&self) -> u32 {
        self.demands.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }

    pub(crate) fn staging_demands(&self) -> u32 {
        self.demands.load(Ordering::Relaxed)
    }
}
