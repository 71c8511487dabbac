//! A checked transfer that runs on while a test does harm elsewhere.

use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Daemon, Process, pattern, wait_until};

/// Small enough for a pipe, so that one thread can both feed and read.
const BLOCK: usize = 60_000;

/// `mpxyd send -` and `mpxyd recv -`, with every byte compared as it comes out.
pub struct Bystander {
    sender: Process,
    receiver: Process,
    blocks: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    pump: JoinHandle<()>,
}

impl Bystander {
    /// Starts a transfer between two kinds of `memory`, and waits until data flows.
    #[track_caller]
    pub fn start(from: &Daemon, to: &Daemon, service: u16, memory: &str) -> Self {
        let options = ["--memory", memory, "-"];
        let mut recv = to.tool("recv");
        recv.args(["--service", &service.to_string()]).args(options);
        let mut receiver =
            Process::spawn_with(&mut recv, Some(Stdio::null()), Some(Stdio::piped()));
        receiver.wait_for_text("listening");
        let mut sender = Process::spawn_with(from.send(to, service).args(options), None, None);
        let (mut input, mut output) = (sender.take_stdin(), receiver.take_stdout());
        let (blocks, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
        let (count, stopped) = (blocks.clone(), stop.clone());
        let pump = thread::spawn(move || {
            let mut found = vec![0; BLOCK];
            while !stopped.load(Ordering::Relaxed) {
                let block = pattern(count.load(Ordering::Relaxed), BLOCK);
                if input.write_all(&block).and_then(|()| output.read_exact(&mut found)).is_err() {
                    return;
                }
                assert!(found == block, "the bystander got a wrong byte");
                count.fetch_add(1, Ordering::Relaxed);
                thread::sleep(Duration::from_millis(2));
            }
        });
        let bystander = Self { sender, receiver, blocks, stop, pump };
        bystander.advance();
        bystander
    }

    /// How many blocks have arrived.
    pub fn blocks(&self) -> u64 {
        self.blocks.load(Ordering::Relaxed)
    }

    /// Waits until data that is sent after this call has arrived.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.blocks() + 3;
        wait_until("the bystander's progress", || {
            assert!(!self.pump.is_finished(), "the bystander's transfer broke");
            self.blocks() >= goal
        });
    }

    /// Ends the transfer, and requires that both ends succeed.
    #[track_caller]
    pub fn finish(self) {
        self.advance();
        self.stop.store(true, Ordering::Relaxed);
        self.sender.finish().succeeds();
        self.receiver.finish().succeeds();
        self.pump.join().unwrap();
    }

    /// The sender and the receiver, for a test that expects them to fail.
    pub fn into_ends(self) -> (Process, Process) {
        (self.sender, self.receiver)
    }
}
