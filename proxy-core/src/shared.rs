//! What the workers of one daemon share, apart from the budgets.

use crate::fair_share::FairShare;
use crate::locked_memory::LockedMemory;
use crate::settings::Settings;

/// The daemon's accounts of the memory that staging locks, and of its tenants' bandwidth.
#[derive(Debug)]
pub struct Shared {
    pub(crate) locked: LockedMemory,
    pub(crate) fair_share: FairShare,
}

impl Shared {
    /// Empty accounts.
    pub fn new(settings: &Settings) -> Self {
        Self {
            locked: LockedMemory::new(settings.staging_budget),
            fair_share: FairShare::default(),
        }
    }

    /// Bytes of staging that are registered now, the connections' own minimum aside.
    pub fn staging_bytes(&self) -> u64 {
        self.locked.held()
    }
}
