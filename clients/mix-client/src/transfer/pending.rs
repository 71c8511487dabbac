//! The handle to wait on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::engine::Engine;
use super::error::{Error, Result};
use super::promise::Promise;
use crate::ErrorKind;

/// Something that will end once: a transfer, a handshake, an arrival.
///
/// Any number of threads may wait for it, and it is a future for any runtime. Neither a timeout
/// nor dropping it stops the work, which keeps its memory alive by itself.
#[derive(Clone)]
#[must_use = "only this tells whether it succeeded"]
pub struct Pending {
    engine: Arc<Engine>,
    pub(super) promise: Promise,
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pending").field(&self.outcome()).finish()
    }
}

impl Pending {
    pub(super) fn new(engine: &Arc<Engine>, promise: Promise) -> Self {
        Self { engine: engine.clone(), promise }
    }

    /// How it ended, if it has. In a forked child, what had not ended has failed.
    pub fn outcome(&self) -> Option<Result<()>> {
        let forked = || self.engine.attachment.check_process().err().map(Err);
        self.promise.outcome().cloned().or_else(forked)
    }

    /// Its outcome, or `TimedOut`.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.wait_for(timeout).unwrap_or_else(|| Err(timed_out()))
    }

    /// Its outcome, or `None` if time runs out first.
    pub fn wait_for(&self, timeout: impl Into<Option<Duration>>) -> Option<Result<()>> {
        self.outcome().or_else(|| {
            self.engine.wait(timeout.into(), || self.promise.outcome().is_some());
            self.outcome()
        })
    }
}

impl Future for Pending {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = self.outcome().or_else(|| {
            self.promise.watch(context.waker());
            self.outcome()
        });
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

fn timed_out() -> Error {
    Error::of_kind(ErrorKind::TimedOut, "it had not ended before the timeout")
}

/// Calls `take` until it gives something, and waits for `arrival` in between.
pub(super) fn next<T>(
    timeout: Option<Duration>,
    take: impl Fn() -> Result<Option<T>>,
    arrival: impl Fn() -> Result<Pending>,
) -> Result<T> {
    let began = std::time::Instant::now();
    loop {
        if let Some(value) = take()? {
            return Ok(value);
        }
        arrival()?.wait(timeout.map(|timeout| timeout.saturating_sub(began.elapsed())))?;
    }
}
