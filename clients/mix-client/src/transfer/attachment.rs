//! An endpoint's client, and the thread that makes its calls to the daemon.

use std::sync::mpsc;

use super::error::{Error, Result};
use crate::{ErrorKind, Landing, MemoryKind, OpenOptions, raw};

type Errand = Box<dyn FnOnce(&raw::Client) + Send>;

pub(super) struct Attachment {
    pub client: raw::Client,
    /// Where everything reports.
    pub queue: u32,
    direct: u32,
    staged: u32,
    errands: mpsc::Sender<Errand>,
    process: u32,
}

impl Attachment {
    pub fn open(options: &OpenOptions) -> Result<Self> {
        let client = raw::Client::open(options)?;
        let queue = client.create_queue()?;
        let direct = client.create_domain(Landing::Direct)?;
        let staged = client.create_domain(Landing::Staged)?;
        let (errands, inbox) = mpsc::channel::<Errand>();
        let theirs = client.clone();
        spawn("mpxy-errands", move || inbox.into_iter().for_each(|errand| errand(&theirs)))?;
        Ok(Self { client, queue, direct, staged, errands, process: std::process::id() })
    }

    /// The domain of the connections whose data lands in this kind of memory.
    pub fn domain(&self, target: MemoryKind) -> u32 {
        match target {
            MemoryKind::Shared => self.direct,
            MemoryKind::Ordinary => self.staged,
        }
    }

    /// Comes before taking any lock: in a forked child, its holder may not exist.
    pub fn check_process(&self) -> Result<()> {
        if std::process::id() == self.process {
            return Ok(());
        }
        let why = "this belongs to the parent process: connect or listen anew after fork";
        Err(Error::of_kind(ErrorKind::Forked, why))
    }

    /// Runs `errand` on the errand thread, after the earlier ones. A forked child leaks it.
    pub fn later(&self, errand: impl FnOnce(&raw::Client) + Send + 'static) {
        if self.check_process().is_ok() {
            // An errand may own memory that is still in use.
            std::mem::forget(self.errands.send(Box::new(errand)));
        } else {
            std::mem::forget(errand);
        }
    }

    /// The same, and waits for its result.
    pub fn call<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&raw::Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.check_process()?;
        let (result, answer) = mpsc::channel();
        self.later(move |client| drop(result.send(errand(client))));
        answer.recv().map_err(|error| Error::resources("reach the errand thread", error))?
    }
}

/// Starts a thread that takes no signals, and ends by itself.
pub(super) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = mix_shm::spawn_helper(name, run);
    thread.map(drop).map_err(|error| Error::resources("start a thread", error))
}

pub(super) fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::resources("get random bytes", error))
}
