//! Cutting short the waits that the kernel makes on another process's behalf.

use std::sync::Once;
use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// Ignored by default, and of no other use to the daemon.
const SIGNAL: Signal = Signal::SIGURG;
const FIRST: Duration = Duration::from_micros(50);
/// Long enough that even an emulated CPU gets work done between two signals.
const THEN_EVERY: Duration = Duration::from_millis(2);

extern "C" fn ignore(_: libc::c_int) {}

/// Runs `work` under a stream of signals.
///
/// Whoever drops the last reference to a file waits for its release, and a socket with `SO_LINGER`
/// or a terminal makes that wait as long as its owner likes. A signal ends such a wait.
#[cold]
pub(super) fn without_lingering<T>(work: impl FnOnce() -> T) -> T {
    // If the system has no timer to spare, the work is still better done than not.
    let _timer = start_signals();
    work()
}

fn start_signals() -> nix::Result<Timer> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        let handler = SigHandler::Handler(ignore);
        let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
        // SAFETY: the handler does nothing.
        let _ = unsafe { sigaction(SIGNAL, &action) };
    });
    SigSet::from(SIGNAL).thread_unblock()?;
    let thread_id = nix::unistd::gettid().as_raw();
    let event =
        SigEvent::new(SigevNotify::SigevThreadId { signal: SIGNAL, thread_id, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    let times = Expiration::IntervalDelayed(FIRST.into(), THEN_EVERY.into());
    timer.set(times, TimerSetTimeFlags::empty())?;
    Ok(timer)
}
