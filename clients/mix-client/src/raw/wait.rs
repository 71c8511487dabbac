//! Looking at the rings, and waiting.
//!
//! Whoever looks sorts all the notices there are. Of the threads that wait, one at a time leads: it
//! sleeps on the daemon's doorbell, and the others sleep on a condition variable.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mix_shm::{Spin, silence_bell};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::link::Link;
use super::state::State;
use crate::Result;

/// How often a program that only polls has the socket checked for a dead daemon.
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// The turn to sleep on the doorbell. It must be dropped without the lock.
struct Lead<'a>(&'a Link);

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        let link = self.0;
        link.asleep.disarm();
        link.state.lock().led = false;
        link.changed.notify_all();
        link.attachment.engine.catch_up();
    }
}

impl Link {
    /// Publishes what was posted, and sorts what has arrived.
    #[inline]
    pub(super) fn pump(&self, state: &mut State) {
        if state.gone.is_some() {
            return;
        }
        match state.read_notices() {
            Ok(false) => {}
            Ok(true) => drop(self.changed.notify_all()),
            Err(fault) => self.give_up(state, &format!("it broke the protocol ({fault})")),
        }
        if state.submissions.publish() | state.notices.release() {
            self.attachment.engine.wake_daemon();
        }
    }

    /// Wakes every waiter, for a change that the daemon did not cause.
    pub(super) fn wake_all(&self, state: &State) {
        self.changed.notify_all();
        if state.led {
            let _ = self.kick.write(1);
        }
    }

    #[cold]
    pub(super) fn hung_up(&self, state: &mut State) {
        self.pump(state);
        self.give_up(state, "it has exited, or dropped this client (see its log)");
    }

    /// Checks for a hang-up, and leaves the doorbell's bytes to the leader.
    pub(super) fn probe(&self, state: &mut State) {
        let mut fds = [PollFd::new(self.attachment.ev.as_fd(), PollFlags::empty())];
        if ppoll(&mut fds, Some(Duration::ZERO.into()), None) == Ok(1) {
            self.hung_up(state);
        }
    }

    /// Waits until `ready` gives something; `None` on timeout. Fails if the daemon is gone first.
    #[inline]
    pub(super) fn wait_until<T>(
        &self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        self.check_process()?;
        self.attachment.engine.attend();
        let mut state = self.state.lock();
        self.pump(&mut state);
        if let Some(value) = ready(&mut state) {
            return Ok(Some(value));
        }
        let now = Instant::now();
        if state.gone.is_none() && now >= state.next_probe {
            state.next_probe = now + PROBE_INTERVAL;
            self.probe(&mut state);
        }
        if state.gone.is_some() {
            return ready(&mut state)
                .map_or_else(|| state.alive().map(|()| None), |value| Ok(Some(value)));
        }
        if timeout == Some(Duration::ZERO) {
            return Ok(None);
        }
        let mut spin = state.patience.begin(now);
        drop(state);
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        self.block(Some(&mut spin), deadline, ready)
    }

    /// The watcher thread: waits until the link ends.
    pub(super) fn watch(&self) {
        let _ = self.block(None, None, |_| None::<()>);
    }

    fn block<T>(
        &self,
        mut spin: Option<&mut Spin>,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut lead = None;
        loop {
            let copied = self.attachment.engine.attend();
            let spinning = lead.is_none()
                && spin.as_mut().is_some_and(|spin| {
                    if copied {
                        spin.restart();
                    }
                    spin.pause()
                });
            let mut state = self.state.lock();
            self.pump(&mut state);
            let value = ready(&mut state);
            let now = || spin.as_ref().map_or_else(Instant::now, |spin| spin.now());
            if value.is_some() || deadline.is_some_and(|deadline| now() >= deadline) {
                spin.into_iter().for_each(|spin| state.patience.learn(spin));
                return Ok(value);
            }
            state.alive()?;
            if spinning {
                continue;
            } else if lead.is_some() {
                drop(state);
                self.sleep(deadline);
                lead = None;
            } else if !state.led {
                // Arm, and look once more before sleeping.
                state.led = true;
                self.asleep.arm();
                lead = Some(Lead(self));
            } else if let Some(deadline) = deadline {
                self.changed.wait_until(&mut state, deadline);
            } else {
                self.changed.wait(&mut state);
            }
            spin.as_mut().map(|spin| spin.tick());
        }
    }

    fn sleep(&self, deadline: Option<Instant>) {
        let ev = &self.attachment.ev;
        let mut fds = [ev.as_fd(), self.kick.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if ppoll(&mut fds, timeout.map(Into::into), None).is_err() {
            return;
        }
        let [rung, kicked] = fds.map(|fd| fd.any().unwrap_or(true));
        if kicked {
            let _ = self.kick.read();
        }
        if rung && !silence_bell(ev) {
            self.hung_up(&mut self.state.lock());
        }
    }
}
