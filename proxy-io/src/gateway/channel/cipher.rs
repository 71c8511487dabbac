//! The Data frames of one session: sealing, opening, replays, and messages that take several.
//!
//! After the header come a counter, which is the nonce, and the sealed rest: the piece's number,
//! the number of pieces, and the piece. The header is the associated data.

use std::collections::VecDeque;

use snow::StatelessTransportState;
use zerocopy::IntoBytes;

use super::frame::Header;
use super::handshake::TAG;

const COUNTER: usize = 4;
const PLACE: usize = 2;
/// The bytes of a frame that are not of the message.
pub const OVERHEAD: usize = Header::LEN + COUNTER + PLACE + TAG;
/// How many later frames may overtake one.
const REORDERING: usize = 256;
/// Bounds what a peer can make a session hold.
const MAX_PIECED: usize = 2048;

/// The highest counters that have been seen, ascending.
#[derive(Default)]
struct Seen(VecDeque<u32>);

impl Seen {
    /// Notes a counter, and says whether it is new.
    fn is_new(&mut self, counter: u32) -> bool {
        let full = self.0.len() == REORDERING;
        match self.0.binary_search(&counter) {
            Ok(_) => return false,
            Err(0) if full => return false,
            Err(place) => self.0.insert(place, counter),
        }
        if full {
            self.0.pop_front();
        }
        true
    }
}

/// A frame that was altered, or has been seen before.
#[derive(Debug, PartialEq, Eq)]
pub struct Rejected;

/// Both directions of a session.
pub struct Cipher {
    transport: StatelessTransportState,
    /// The header of what we send.
    header: Header,
    sent: u32,
    seen: Seen,
    /// The start of a message, and the counter of the frame that goes on with it.
    partial: Option<(u32, Vec<u8>)>,
}

impl Cipher {
    pub fn new(transport: StatelessTransportState, header: Header) -> Self {
        Self { transport, header, sent: 0, seen: Seen::default(), partial: None }
    }

    /// Whether the counters are nearly used up.
    pub fn is_spent(&self) -> bool {
        self.sent > u32::MAX / 2
    }

    /// The frames of a message, each of at most `max_frame` bytes.
    pub fn seal(&mut self, message: &[u8], max_frame: usize) -> Option<Vec<Vec<u8>>> {
        let pieces = message.chunks(max_frame - OVERHEAD);
        let count = u8::try_from(pieces.len()).ok()?;
        let seal = |(piece, number): (&[u8], u8)| {
            let counter = self.sent;
            self.sent = counter.checked_add(1)?;
            let (header, plain) = (self.header.as_bytes(), [&[number, count], piece].concat());
            let mut frame = [header, &counter.to_be_bytes()].concat();
            frame.resize(OVERHEAD + piece.len(), 0);
            let sealed = &mut frame[Header::LEN + COUNTER..];
            self.transport
                .write_message_with_additional_data(counter.into(), header, &plain, sealed)
                .ok()?;
            Some(frame)
        };
        pieces.zip(0..).map(seal).collect()
    }

    /// Takes a frame, and returns the message that it completes. A message whose pieces do not come
    /// in order is lost, like any other datagram.
    pub fn open(&mut self, header: &Header, body: &[u8]) -> Result<Option<Vec<u8>>, Rejected> {
        let (counter, sealed) = body.split_first_chunk().ok_or(Rejected)?;
        let (counter, mut plain) = (u32::from_be_bytes(*counter), vec![0; sealed.len()]);
        let read = self.transport.read_message_with_additional_data(
            counter.into(),
            header.as_bytes(),
            sealed,
            &mut plain,
        );
        let [number, count, piece @ ..] = &plain[..read.map_err(|_| Rejected)?] else {
            return Err(Rejected);
        };
        if !self.seen.is_new(counter) {
            return Err(Rejected);
        }
        let mut message = match self.partial.take() {
            _ if *number == 0 => Vec::new(),
            Some((next, start)) if next == counter => start,
            _ => return Ok(None),
        };
        message.extend_from_slice(piece);
        if number.saturating_add(1) >= *count {
            return Ok(Some(message));
        }
        self.partial = (message.len() <= MAX_PIECED).then(|| (counter.wrapping_add(1), message));
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_counts_once_in_any_order() {
        let mut seen = Seen::default();
        let mut is_new = |counter| seen.is_new(counter);
        assert!(is_new(5) && is_new(3) && is_new(4) && !is_new(3) && !is_new(5));
        assert!((100..1000).all(&mut is_new));
        assert!(!is_new(5) && !is_new(100) && !is_new(999));
    }
}
