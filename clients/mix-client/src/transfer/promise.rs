//! An outcome that is set once.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use super::error::Result;

#[derive(Clone, Default)]
pub(super) struct Promise(Arc<Shared>);

#[derive(Default)]
struct Shared {
    outcome: OnceLock<Result<()>>,
    wakers: Mutex<Vec<Waker>>,
}

impl Promise {
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.0.outcome.get()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The first outcome counts. Tasks are woken here, and threads by the engine.
    pub fn settle(&self, outcome: Result<()>) {
        if self.0.outcome.set(outcome).is_ok() {
            let wakers = std::mem::take(&mut *lock(&self.0.wakers));
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    /// Look at the outcome again after this: it may have been set just before.
    pub fn watch(&self, waker: &Waker) {
        let mut wakers = lock(&self.0.wakers);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

/// This module's locks are the standard library's, which share no state that `fork` could freeze.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
