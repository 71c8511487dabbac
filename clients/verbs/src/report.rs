//! `mpxyd run --report`: what a process moved, told as it ends.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

/// With the process that it belongs to, since a forked child inherits it.
static TRAFFIC: Mutex<Option<(u32, Arc<Traffic>)>> = Mutex::new(None);

#[derive(Default)]
pub struct Tally {
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    pub fn add(&self, bytes: u64) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    fn read(&self) -> [u64; 2] {
        [&self.requests, &self.bytes].map(|count| count.load(Relaxed))
    }
}

#[derive(Default)]
pub struct Traffic {
    /// Sends, writes, reads and atomics.
    pub posted: Tally,
    pub received: Tally,
}

impl Traffic {
    /// Where to count, if the user asked for a report.
    pub fn of_process() -> Option<Arc<Self>> {
        std::env::var_os("MPXYD_REPORT").filter(|value| !value.is_empty() && value != "0")?;

        let (mut traffic, process) = (TRAFFIC.lock(), std::process::id());
        traffic.take_if(|(owner, _)| *owner != process);
        Some(traffic.get_or_insert_with(|| (process, Arc::default())).1.clone())
    }
}

pub fn write() {
    let Some((process, traffic)) = TRAFFIC.try_lock().and_then(|traffic| traffic.clone()) else {
        return;
    };
    if process == std::process::id() {
        let program = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
        let program = program.file_name().unwrap_or_default().to_string_lossy();
        let ([requests, out], [messages, came]) = (traffic.posted.read(), traffic.received.read());
        let line = format!(
            "mpxyd: {}[{process}] posted {out} bytes in {requests} requests, and received {came} \
             bytes in {messages} messages\n",
            program.escape_debug()
        );
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}
