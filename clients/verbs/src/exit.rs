//! Leaving in order.
//!
//! The daemon cannot tell a program that exits from one that is killed, and would fail its peers'
//! queue pairs and flush their receives. Many programs exit, or close the device, with their queue
//! pairs connected, and their peers expect to hear nothing of it.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use mix_client::raw::Client;
use mix_proto::model::{QpAttributes, QpState};
use parking_lot::Mutex;

/// `exit` may be called from a signal handler, with one of our locks held.
const PATIENCE: Duration = Duration::from_secs(2);

/// With the process that each belongs to, since a forked child inherits them.
static ALL: Mutex<Vec<(u32, Weak<LiveQps>)>> = Mutex::new(Vec::new());

/// A context's reliable queue pairs.
pub struct LiveQps {
    client: Client,
    pub handles: Mutex<HashSet<u32>>,
}

impl LiveQps {
    pub fn new(client: Client) -> Arc<Self> {
        let new = Arc::new(Self { client, handles: Mutex::default() });
        let mut all = ALL.lock();
        all.retain(|(_, qps)| qps.strong_count() > 0);
        all.push((std::process::id(), Arc::downgrade(&new)));
        new
    }

    pub fn disconnect(&self) {
        for handle in std::mem::take(&mut *self.handles.lock()) {
            // Threads that still poll are not to see flushes either.
            let _ = self.client.discard_completions(handle);
            let _ = self.client.modify_qp(handle, QpState::Error, &QpAttributes::default());
        }
    }
}

/// Notes that the program has polled a queue whose daemon is gone.
///
/// libfabric can take that for a passing fault and try for ever, and the job would hold its nodes.
/// No MPI recovers from it, so a rank that keeps polling is ended. Other programs may have more to
/// serve than this device.
#[cold]
pub fn end_stuck_rank() {
    const GRACE: Duration = Duration::from_secs(5);
    static SINCE: OnceLock<Instant> = OnceLock::new();
    let is_rank = || ["PMIX_RANK", "PMI_RANK"].iter().any(|name| std::env::var_os(name).is_some());
    if SINCE.get_or_init(Instant::now).elapsed() > GRACE && is_rank() {
        crate::export::tell(
            &"ending this MPI rank, which goes on waiting for a daemon that is gone",
        );
        // SAFETY: it has no preconditions. Exit handlers would wait for the device too.
        unsafe { libc::_exit(1) };
    }
}

/// Runs after the program's `atexit` handlers, and the destructors of libraries that use this one.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    crate::report::write();
    let Some(all) = ALL.try_lock() else { return };
    let ours = all.iter().filter(|(process, _)| *process == std::process::id());
    let live: Vec<_> = ours.filter_map(|(_, qps)| qps.upgrade()).collect();
    if live.iter().any(|qps| qps.handles.try_lock().is_none_or(|handles| !handles.is_empty())) {
        let (working, done) = mpsc::channel::<()>();
        let _ = mix_shm::spawn_helper("mpxy-exit", move || {
            live.iter().for_each(|qps| qps.disconnect());
            drop(working);
        });
        let _ = done.recv_timeout(PATIENCE);
    }
}
