//! The receiving side of a train: frames that come ahead of their lent payloads, so that the targets
//! of many are known for one read.

use crate::frame::Header;
use crate::idle;
use crate::stop::{Step, Stop};

/// The frames of the last train, which may still be arriving.
#[derive(Default)]
pub struct Train {
    bytes: Vec<u8>,
    /// Bytes of it that are still to come, and those that have been dealt with.
    missing: usize,
    taken: usize,
    lent_taken: u32,
}

/// Splits the first frame off `bytes`, with its payload unless that is lent.
fn split_frame<'a>(bytes: &mut &'a [u8]) -> Step<(Header, &'a [u8])> {
    let truncated = || Stop::broken_protocol("a train that ends in the middle of a frame");
    let parsed = Header::parse(bytes).map_err(|bad| Stop::broken_protocol(bad.0))?;
    let (header, size) = parsed.ok_or_else(truncated)?;
    let copied = if header.lent { 0 } else { header.len as usize };
    let payload;
    (payload, *bytes) = bytes[size..].split_at_checked(copied).ok_or_else(truncated)?;
    Ok((header, payload))
}

impl Train {
    /// Makes way for one of `len` bytes.
    pub fn expect(&mut self, len: u32) {
        self.bytes.clear();
        (self.missing, self.taken, self.lent_taken) = (len as usize, 0, 0);
    }

    #[inline]
    pub fn missing(&self) -> usize {
        self.missing
    }

    /// How many of the frames that have been taken were lent.
    #[inline]
    pub fn lent_taken(&self) -> u32 {
        self.lent_taken
    }

    /// Takes what it lacks from the front of `bytes`.
    pub fn gather(&mut self, bytes: &mut &[u8]) {
        let ours;
        (ours, *bytes) = bytes.split_at(self.missing.min(bytes.len()));
        self.bytes.extend_from_slice(ours);
        self.missing -= ours.len();
    }

    /// Takes its next frame, once all have come.
    #[inline]
    pub fn next_frame(&mut self) -> Step<Option<(Header, &[u8])>> {
        if self.missing > 0 || self.taken == self.bytes.len() {
            return Ok(None);
        }
        let mut rest = &self.bytes[self.taken..];
        let frame = split_frame(&mut rest)?;
        self.taken = self.bytes.len() - rest.len();
        self.lent_taken += u32::from(frame.0.lent);
        Ok(Some(frame))
    }

    /// The frames that have not been taken, up to any bad one.
    pub fn upcoming(&self) -> impl Iterator<Item = Header> {
        let mut rest = &self.bytes[self.taken..];
        std::iter::from_fn(move || {
            let frame = (!rest.is_empty()).then(|| split_frame(&mut rest))?;
            frame.ok().map(|(header, _)| header)
        })
    }

    pub fn trim(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.shrink_to(idle::ROOM);
    }
}
