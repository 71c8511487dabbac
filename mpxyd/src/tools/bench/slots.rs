//! The messages of a bench, and how they are checked.
//!
//! Message number `n` uses slot `n % slots`. Its body is that slot's own random pattern, and its
//! first and last 8 bytes are a stamp made from `n`. Stamps are cheap to check on every message.
//! Bodies are compared on one lap of the slots in [`LAPS_PER_CHECK`], and then wiped, so that old
//! bytes cannot pass the next check.

use std::ops::Range;

use anyhow::{Result, ensure};
use mix_client::{Access, Domain, Region, Remote, Slice};

use super::plan::Plan;

/// How seldom bodies are compared. It keeps the check to about 1% of the work.
pub const LAPS_PER_CHECK: u64 = 256;
/// How much is compared at once; small enough to stay in the cache.
const STEP: usize = 32 << 10;

/// The stamp of message `number`. No byte is 0, and each differs from the last message's.
pub fn stamp(number: u64) -> [u8; 8] {
    let spread = (number as u32 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) & 0x3f3f_3f3f_3f3f_3f3f;
    (spread | 0x4040_4040_4040_4040 << (number & 1)).to_le_bytes()
}

/// Registered memory with one slot for each message in flight.
pub struct Slots {
    region: Region,
    size: usize,
    count: u64,
    /// Slot `i`'s body starts at byte `i`.
    pattern: Vec<u8>,
    scratch: Vec<u8>,
}

impl Slots {
    /// Empty slots that the peer may use as `access` says.
    pub fn new(domain: &Domain, plan: &Plan, access: Access) -> Result<Self> {
        let region = domain.region(plan.size * plan.slots, plan.memory.into(), access)?;
        // A prime period, so that no shift by whole pages or segments goes unseen.
        let mut period = vec![0; 65_521.min(plan.size + plan.slots)];
        fastrand::Rng::with_seed(0x6d70_7879).fill(&mut period);
        let pattern = period.repeat((plan.size + plan.slots).div_ceil(period.len()));
        Ok(Self {
            region,
            size: plan.size,
            count: plan.slots as u64,
            pattern,
            scratch: vec![0; STEP],
        })
    }

    /// Where the peer finds slot 0.
    pub fn place(&self) -> Remote {
        self.region.remote(0)
    }

    /// Where message `number` goes among the peer's slots, which start at `base`.
    pub fn at(&self, base: Remote, number: u64) -> Remote {
        Remote { addr: base.addr.wrapping_add(self.offset(number) as u64), ..base }
    }

    /// Message `number`'s slot, to post.
    pub fn slice(&self, number: u64) -> Slice<'_> {
        self.region.slice(self.offset(number)..self.offset(number) + self.size)
    }

    /// Whether message `number` is on a lap whose bodies are compared.
    pub fn is_checked_in_full(&self, number: u64) -> bool {
        number & (LAPS_PER_CHECK * self.count - 1) < self.count
    }

    /// Makes each slot hold the message of its own number.
    pub fn fill(&self) {
        for number in 0..self.count {
            self.region
                .write(self.offset(number), &self.pattern[self.index(number)..][..self.size]);
            self.restamp(number);
        }
    }

    /// Turns a filled slot into message `number`.
    pub fn restamp(&self, number: u64) {
        self.mark(number, stamp(number));
    }

    /// Clears the stamps in message `number`'s slot.
    pub fn unstamp(&self, number: u64) {
        self.mark(number, [0; 8]);
    }

    /// Writes message `number` into `message`, which has its size.
    pub fn compose(&self, number: u64, message: &mut [u8]) {
        let (stamp, (head, body, tail)) = (stamp(number), self.parts());
        if !body.is_empty() {
            message[body.clone()].copy_from_slice(&self.pattern[self.index(number)..][body]);
        }
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            message[part.clone()].copy_from_slice(&stamp[..part.len()]);
        }
    }

    /// Whether the last byte of message `number` has landed.
    pub fn has_landed(&self, number: u64) -> bool {
        let (head, _, tail) = self.parts();
        let last = if tail.is_empty() { head } else { tail };
        self.region.byte(self.offset(number) + self.size - 1) == stamp(number)[last.len() - 1]
    }

    /// Requires that message `number`'s slot holds the stamps of message `expected`.
    pub fn check_stamps(&self, number: u64, expected: u64) -> Result<()> {
        let (stamp, (head, _, tail)) = (stamp(expected), self.parts());
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            let mut found = stamp;
            self.region.read(self.offset(number) + part.start, &mut found[..part.len()]);
            ensure!(found == stamp, "wrong data at byte {} of message {number}", part.start);
        }
        Ok(())
    }

    /// Requires that the slot holds message `number`'s body, and wipes it.
    pub fn check_body(&mut self, number: u64) -> Result<()> {
        let (offset, index, body) = (self.offset(number), self.index(number), self.parts().1);
        for start in body.clone().step_by(STEP) {
            let found = &mut self.scratch[..STEP.min(body.end - start)];
            self.region.read(offset + start, found);
            let right = *found == self.pattern[index + start..][..found.len()];
            ensure!(right, "wrong data after byte {start} of message {number}");
            found.fill(0);
            self.region.write(offset + start, found);
        }
        Ok(())
    }

    /// Checks message `number`'s slot for the stamps of `expected`, and its body if that is due.
    pub fn check(&mut self, number: u64, expected: u64) -> Result<()> {
        self.check_stamps(number, expected)?;
        if self.is_checked_in_full(number) { self.check_body(number) } else { Ok(()) }
    }

    fn mark(&self, number: u64, stamp: [u8; 8]) {
        let (head, _, tail) = self.parts();
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            self.region.write(self.offset(number) + part.start, &stamp[..part.len()]);
        }
    }

    /// The first stamp, the body and the last stamp. Short messages lack the later ones.
    fn parts(&self) -> (Range<usize>, Range<usize>, Range<usize>) {
        let head = self.size.min(8);
        let tail = self.size.saturating_sub(8).max(head);
        (0..head, head..tail, tail..self.size)
    }

    fn index(&self, number: u64) -> usize {
        (number & (self.count - 1)) as usize
    }

    fn offset(&self, number: u64) -> usize {
        self.index(number) * self.size
    }
}
