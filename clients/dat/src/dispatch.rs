//! Sorting the library's one queue into EVDs, and waiting for that to bring something.

use std::time::{Duration, Instant};

use mix_client::raw::{Client, Event, Item};
use mix_client::{ErrorKind, adopt};
use parking_lot::MutexGuard;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{AsyncData, EventData};
use crate::error::{Code, Result, report};
use crate::ia::{Ia, State};

const BATCH: usize = 64;

/// The threads that sleep in the library. Each also watches a queue of its own, its bell, since
/// another thread may take the item that it waits for.
#[derive(Default)]
pub struct Waiters {
    asleep: Vec<Waiter>,
    spare_bells: Vec<u32>,
}

struct Waiter {
    on: Handle,
    bell: u32,
    rung: bool,
}

impl Waiters {
    pub fn has(&self, on: Handle) -> bool {
        self.asleep.iter().any(|waiter| waiter.on == on)
    }

    pub fn wake(&mut self, client: &Client, on: Handle) {
        self.ring(client, |waiter| waiter.on == on);
    }

    pub fn wake_all(&mut self, client: &Client) {
        self.ring(client, |_| true);
    }

    fn ring(&mut self, client: &Client, wanted: impl Fn(&Waiter) -> bool) {
        for waiter in self.asleep.iter_mut().filter(|waiter| !waiter.rung && wanted(waiter)) {
            waiter.rung = client.notify(waiter.bell, 0).is_ok();
        }
    }
}

/// A DAT timeout, which counts microseconds.
pub fn duration(timeout: u32) -> Option<Duration> {
    (timeout != TIMEOUT_INFINITE).then(|| Duration::from_micros(timeout.into()))
}

impl Ia {
    /// Turns all that has arrived into DAT events.
    pub fn dispatch(&self, state: &mut State) {
        let mut items = std::mem::take(&mut state.items);
        while !state.over {
            let taken = self.client.take(self.queue, &mut items, BATCH, Some(Duration::ZERO));
            adopt::wait_for_fork();
            for item in items.drain(..) {
                // It fails only for an object that the consumer has freed meanwhile.
                let _ = match item {
                    Item::Completion(completion) => self.completed(state, &completion),
                    Item::Event(event) => self.happened(state, *event),
                    _ => Ok(()),
                };
            }
            match taken {
                Ok(BATCH) => {}
                Ok(_) => break,
                Err(error) => {
                    report(error);
                    self.raise(state, ASYNC_ERROR_IA_CATASTROPHIC, None, IA_CATASTROPHIC_ERROR);
                    state.over = true;
                    state.waiters.wake_all(&self.client);
                }
            }
        }
        state.items = items;
    }

    fn happened(&self, state: &mut State, event: Event) -> Result {
        match event {
            Event::Request { listener, request, peer } => {
                self.requested(state, listener, request, &peer)
            }
            Event::Established { qp, peer } => self.established(state, qp, &peer),
            Event::Failed { qp, error, .. } => self.failed(state, qp, &error),
            Event::Disconnected { qp, error } => self.disconnected(state, qp, error),
            Event::Port { active: false } => {
                self.raise(state, ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, None, IA_OTHER_ERROR);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Posts an asynchronous event about `object`, or else about the IA.
    pub fn raise(&self, state: &mut State, number: u32, object: Option<Handle>, reason: u32) {
        let dat_handle = object.unwrap_or_else(|| self.consumer_handle());
        let data = EventData { error: AsyncData { dat_handle, reason } };
        // Many programs never read these, and nothing else bounds them.
        if state.has_room(state.async_evd).is_ok() {
            self.deliver(state, state.async_evd, crate::evd::event(number, data));
        }
    }

    /// Dispatches and sleeps until `ready` gives something; `None` if time runs out first.
    /// Whatever may change its answer must wake the waiters `on` that handle.
    pub fn wait<T>(
        &self,
        state: &mut MutexGuard<State>,
        on: Handle,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(found) = ready(state)? {
            return Ok(Some(found));
        }
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        loop {
            self.dispatch(state);
            if let Some(found) = ready(state)? {
                return Ok(Some(found));
            }
            if state.over {
                return Err(Code::new(ABORT, 0));
            }
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => return Ok(None),
                left => self.sleep(state, on, left)?,
            }
        }
    }

    fn sleep(&self, state: &mut MutexGuard<State>, on: Handle, limit: Option<Duration>) -> Result {
        let spare = state.waiters.spare_bells.pop();
        let bell = spare.map_or_else(|| self.client.create_queue(), Ok)?;
        state.waiters.asleep.push(Waiter { on, bell, rung: false });
        let woken =
            MutexGuard::unlocked(state, || self.client.wait_any(&[self.queue, bell], 1, limit));
        if state.waiters.asleep.extract_if(.., |waiter| waiter.bell == bell).any(|us| us.rung) {
            let _ = self.client.poll(bell);
        }
        state.waiters.spare_bells.push(bell);
        match woken {
            Err(error) if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::DaemonGone) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }
}
