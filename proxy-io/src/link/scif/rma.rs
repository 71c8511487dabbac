//! Copies between a card and staging, by DMA.
//!
//! Transfers finish in any order and report nothing. A fence signal stores a number once all that
//! were started before it are done, so one signal a pass completes a whole batch.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering;

use mix_proto::model::{CopyJob, CopyKind};
use mix_shm::{Mapping, PAGE};

use super::library::{Endpoint, RMA_AT_ONCE, RMA_ORDERED};
use crate::Mem;

/// Staging is made a window, and so pinned, in pieces of this size as each is first used.
const PIECE: u64 = 128 << 10;
/// Our window addresses: the signals' page, then staging.
const SIGNALS: i64 = 1 << 32;
const STAGING: i64 = SIGNALS + PAGE as i64;
/// Signals outstanding at once. Each has a cache line of its own.
const FENCES: usize = 64;
/// Below this many bytes the processor is quicker than the DMA engine.
const SMALL: u32 = 256;

struct Fence {
    number: u64,
    /// The copies that it is the first to cover.
    copies: usize,
}

impl Fence {
    fn offset(&self) -> u64 {
        self.number % FENCES as u64 * 64
    }
}

pub struct Rma {
    /// First, so that it is closed before the memory behind its windows is unmapped.
    tx: Endpoint,
    staging: Mem,
    /// Which pieces of staging are windows.
    registered: Vec<bool>,
    signals: Mapping,
    signals_registered: bool,
    /// Tokens in the order started. The last `unfenced` have no signal yet.
    started: VecDeque<u64>,
    unfenced: usize,
    fences: VecDeque<Fence>,
    last_fence: u64,
    finished: VecDeque<(u64, Result<(), i32>)>,
}

impl Rma {
    pub fn new(tx: Endpoint, staging_size: u64) -> io::Result<Self> {
        let mut staging = Mapping::private(staging_size)?;
        // A window names physical pages. One given back would leave it pointing at the old page.
        staging.keep_pages();
        Ok(Self {
            tx,
            staging: staging.into(),
            registered: vec![false; staging_size.div_ceil(PIECE) as usize],
            signals: Mapping::private(PAGE)?,
            signals_registered: false,
            started: VecDeque::new(),
            unfenced: 0,
            fences: VecDeque::new(),
            last_fence: 0,
            finished: VecDeque::new(),
        })
    }

    pub fn staging(&self) -> &Mem {
        &self.staging
    }

    pub fn is_idle(&self) -> bool {
        self.started.is_empty() && self.finished.is_empty()
    }

    pub fn copy(&mut self, token: u64, job: &CopyJob) {
        match self.start(job) {
            Ok(()) if job.len < SMALL => self.finished.push_back((token, Ok(()))),
            Ok(()) => {
                self.started.push_back(token);
                self.unfenced += 1;
            }
            Err(error) => self.finished.push_back((token, Err(number(&error)))),
        }
    }

    fn start(&mut self, job: &CopyJob) -> io::Result<()> {
        let (to_card, flags) = match job.kind {
            CopyKind::Fetch => (false, 0),
            CopyKind::Place => (true, 0),
            CopyKind::PlaceLast => (true, RMA_ORDERED),
            CopyKind::Atomic(_) => return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
        };
        let end = job.staging + u64::from(job.len);
        for piece in job.staging / PIECE..end.div_ceil(PIECE) {
            self.register(piece)?;
        }
        let flags = flags | if job.len < SMALL { RMA_AT_ONCE } else { 0 };
        let (ours, theirs) = (STAGING + job.staging as i64, job.window.cast_signed());
        self.tx.transfer(to_card, ours, theirs, job.len as usize, flags)
    }

    fn register(&mut self, piece: u64) -> io::Result<()> {
        if self.registered[piece as usize] {
            return Ok(());
        }
        if !self.signals_registered {
            // SAFETY: `tx` is closed before the mapping is dropped.
            unsafe { self.tx.register(&self.signals, 0, PAGE as usize, Some(SIGNALS)) }?;
            self.signals_registered = true;
        }
        let (memory, start) = (&self.staging.0, piece * PIECE);
        let len = PIECE.min(memory.size() - start) as usize;
        // SAFETY: as above. Neighbouring windows are contiguous, so a transfer may span them.
        unsafe { self.tx.register(memory, start, len, Some(STAGING + start as i64)) }?;
        self.registered[piece as usize] = true;
        Ok(())
    }

    /// Asks for a signal behind the copies that have none.
    pub fn fence(&mut self) {
        if self.unfenced == 0 || self.fences.len() == FENCES {
            return;
        }
        let fence = Fence { number: self.last_fence + 1, copies: self.unfenced };
        match self.tx.signal(SIGNALS + fence.offset() as i64, fence.number) {
            Ok(()) => {
                (self.last_fence, self.unfenced) = (fence.number, 0);
                self.fences.push_back(fence);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.fail_all(number(&error)),
        }
    }

    /// A finished copy. Once the card has `hung_up`, no signal can be counted on.
    pub fn copied(&mut self, hung_up: bool) -> Option<(u64, Result<(), i32>)> {
        while let Some(fence) = self.fences.front()
            && self.signals.word(fence.offset()).load(Ordering::Acquire) == fence.number
        {
            self.finished.extend(self.started.drain(..fence.copies).map(|token| (token, Ok(()))));
            self.fences.pop_front();
        }
        if hung_up {
            self.fail_all(libc::ECONNRESET);
        }
        self.finished.pop_front()
    }

    fn fail_all(&mut self, error: i32) {
        self.finished.extend(self.started.drain(..).map(|token| (token, Err(error))));
        self.fences.clear();
        self.unfenced = 0;
    }
}

fn number(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}
