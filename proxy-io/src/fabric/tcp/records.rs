//! An encrypted stream's records: each a length, then one Noise transport message.
//!
//! A record is decrypted into a buffer of ours, and only an authentic one is passed on. Their
//! nonces count up, so one that is replayed, dropped or moved is not authentic either.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::ops::Range;

use proxy_core::Memory;
use snow::TransportState;
use soft_proto::Span;

/// The length and its complement, so that a damaged length is not waited for.
const HEADER: usize = 4;
const TAG: usize = 16;
/// The most bytes that one record carries, as Noise has it.
const MAX_PLAIN: usize = u16::MAX as usize - TAG;
/// Bytes for one system call. More would leave the processor's cache before they are used.
const BATCH: usize = 4 * (HEADER + MAX_PLAIN + TAG);
/// What a read begins with, and an idle stream keeps.
const SMALL: usize = 1 << 10;
/// Records under one key: at most 4 GiB, far within the limits of AES-GCM.
const REKEY_EVERY: u64 = 1 << 16;

thread_local! {
    /// Others can change lent memory, so it is copied before the cipher gets it as a slice.
    static GATHERED: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_PLAIN]);
}

/// Bytes that wait for their next step. It keeps its length, so that it is zeroed only once.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    waiting: Range<usize>,
}

impl Buffer {
    fn waiting(&self) -> &[u8] {
        &self.bytes[self.waiting.clone()]
    }

    /// At least `len` bytes after those that wait.
    fn room(&mut self, len: usize) -> &mut [u8] {
        let end = self.waiting.end;
        if self.bytes.len() < end + len {
            self.bytes.resize(end + len, 0);
        }
        &mut self.bytes[end..]
    }

    fn consume(&mut self, len: usize) {
        self.waiting.start += len;
        if self.waiting.is_empty() {
            self.waiting = 0..0;
        }
    }

    fn move_to_front(&mut self) {
        self.bytes.copy_within(self.waiting.clone(), 0);
        self.waiting = 0..self.waiting.len();
    }

    fn trim(&mut self) {
        self.bytes.truncate(self.waiting.end.max(SMALL));
        self.bytes.shrink_to_fit();
    }
}

fn forged() -> io::Error {
    let why = "a record is not authentic: it was altered, replayed or dropped on the way";
    io::Error::new(io::ErrorKind::InvalidData, why)
}

/// Both directions of an encrypted stream. The socket that it is given may refuse with `WouldBlock`.
pub struct Records {
    cipher: TransportState,
    /// Records to write, records that have been read, and the plaintext of the last one opened.
    sealed: Buffer,
    arrived: Buffer,
    opened: Buffer,
    /// The last read filled `arrived`, so it is worth enlarging.
    cramped: bool,
    /// Bytes read in all.
    read: u64,
}

impl Records {
    /// Takes over from the handshake.
    pub fn new(cipher: TransportState) -> Self {
        let (sealed, arrived, opened) = Default::default();
        Self { cipher, sealed, arrived, opened, cramped: false, read: 0 }
    }

    fn seal(&mut self, plain: &[u8]) -> io::Result<()> {
        let len = (plain.len() + TAG) as u16;
        let (header, body) = self.sealed.room(HEADER + usize::from(len)).split_at_mut(HEADER);
        header.copy_from_slice([len, !len].map(u16::to_le_bytes).as_flattened());
        self.cipher.write_message(plain, body).map_err(|e| io::Error::other(e.to_string()))?;
        self.sealed.waiting.end += HEADER + usize::from(len);
        if self.cipher.sending_nonce().is_multiple_of(REKEY_EVERY) {
            self.cipher.rekey_outgoing();
        }
        Ok(())
    }

    /// Makes records, after writing the earlier ones if they leave no room. The caller writes the
    /// last with a `flush`.
    pub fn send<M: Memory>(
        &mut self,
        socket: &mut impl Write,
        mut bytes: &[u8],
        mut lent: Option<Span<'_, M>>,
    ) -> io::Result<usize> {
        let has_room = |sealed: &Buffer| sealed.waiting.end + HEADER + MAX_PLAIN + TAG <= BATCH;
        if !has_room(&self.sealed) {
            self.flush(socket)?;
        }
        let mut taken = 0;
        while has_room(&self.sealed) {
            let (head, rest) = bytes.split_at(bytes.len().min(MAX_PLAIN));
            bytes = rest;
            match lent.as_mut().filter(|span| span.len > 0 && head.len() < MAX_PLAIN) {
                None if head.is_empty() => break,
                None => self.seal(head)?,
                Some(span) => GATHERED.with_borrow_mut(|plain| {
                    let len = span.len.min(MAX_PLAIN - head.len());
                    plain[..head.len()].copy_from_slice(head);
                    span.memory.read(span.offset, &mut plain[head.len()..][..len]);
                    (span.offset, span.len) = (span.offset + len as u64, span.len - len);
                    taken += len;
                    self.seal(&plain[..head.len() + len])
                })?,
            }
            taken += head.len();
        }
        Ok(taken)
    }

    /// Writes the records that have been made.
    pub fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while !self.sealed.waiting.is_empty() {
            match socket.write(self.sealed.waiting())? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                len => self.sealed.consume(len),
            }
        }
        Ok(())
    }

    /// Opens the next record if all of it has arrived, and says whether it had. A bad one stays
    /// where it is, so that nothing after it is ever opened.
    fn open(&mut self) -> io::Result<bool> {
        let Some((&[a, b, c, d], rest)) = self.arrived.waiting().split_first_chunk() else {
            return Ok(false);
        };
        let len = u16::from_le_bytes([a, b]);
        if len != !u16::from_le_bytes([c, d]) {
            return Err(forged());
        }
        let Some(record) = rest.get(..len.into()) else { return Ok(false) };
        // With room for the tag too, ring decrypts in place without allocating.
        let room = self.opened.room(record.len());
        self.opened.waiting.end += self.cipher.read_message(record, room).map_err(|_| forged())?;
        self.arrived.consume(HEADER + record.len());
        if self.cipher.receiving_nonce().is_multiple_of(REKEY_EVERY) {
            self.cipher.rekey_incoming();
        }
        Ok(true)
    }

    /// Reads once. Returns how much came, and whether there was room for more.
    fn read(&mut self, socket: &mut impl Read) -> io::Result<(usize, bool)> {
        let size = self.arrived.bytes.len();
        let size = if self.cramped { (4 * size).min(BATCH) } else { size }.max(SMALL);
        // Less than one record waits. It is moved only if its end might not fit.
        if self.arrived.waiting.start + HEADER + MAX_PLAIN + TAG > size {
            self.arrived.move_to_front();
        }
        let room = self.arrived.room(size.saturating_sub(self.arrived.waiting.end).max(SMALL));
        let len = socket.read(room)?;
        self.cramped = len == room.len();
        self.arrived.waiting.end += len;
        self.read += len as u64;
        Ok((len, !self.cramped))
    }

    /// See [`soft_proto::Stream::receive`]. What came before an error is given first.
    pub fn receive<M: Memory>(
        &mut self,
        socket: &mut impl Read,
        direct: Option<Span<'_, M>>,
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        let direct_len = direct.map_or(0, |span| span.len);
        let (mut done, mut drained) = (0, false);
        while done < direct_len + scratch.len() {
            let plain = self.opened.waiting();
            if !plain.is_empty() {
                let len = match direct.filter(|_| done < direct_len) {
                    Some(span) => {
                        let len = plain.len().min(direct_len - done);
                        span.memory.place(span.offset + done as u64, &plain[..len]);
                        len
                    }
                    None => (&mut scratch[done - direct_len..]).write(plain)?,
                };
                self.opened.consume(len);
                done += len;
                continue;
            }
            match self.open() {
                Ok(true) => continue,
                // The socket tells of an error only once, so it is read only with nothing to give.
                Ok(false) if done > 0 => return Ok((done, drained)),
                Ok(false) => {}
                Err(_) if done > 0 => break,
                Err(error) => return Err(error),
            }
            match self.read(socket)? {
                (0, _) if self.arrived.waiting.is_empty() => return Ok((0, true)),
                (0, _) => {
                    let why = "it was cut off in the middle of a record";
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, why));
                }
                (_, short) => drained = short,
            }
        }
        Ok((done, false))
    }

    /// Bytes that have come, including those of a record that is not whole yet.
    pub fn bytes_read(&self) -> u64 {
        self.read
    }

    /// Gives back the room that past traffic took.
    pub fn trim(&mut self) {
        self.cramped = false;
        for buffer in [&mut self.sealed, &mut self.arrived, &mut self.opened] {
            buffer.trim();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mem;
    use crate::fabric::tcp::handshake::{Ends, Initiator, Request, Responder};
    use crate::gateway::Keys;

    const NOTHING: Option<Span<'_, Mem>> = None;

    fn pair() -> (Records, Records) {
        let (keys, address) = (Keys::generate().unwrap(), |text: &str| text.parse().unwrap());
        let ends = Ends { dialer: address("10.0.0.1:1"), listener: address("10.0.0.2:2") };
        let (initiator, opening) = Initiator::new(&keys, true, &Request::default(), ends);
        let (reply, responder) = Responder::new(&keys.into(), true, &opening, ends);
        let (confirmation, near) = initiator.finish(&reply).unwrap();
        let (_, far) = responder.unwrap().finish(&confirmation).unwrap();
        (Records::new(near.unwrap()), Records::new(far.unwrap()))
    }

    fn seal(records: &mut Records, mut bytes: &[u8]) -> Vec<u8> {
        let mut wire = Vec::new();
        while !bytes.is_empty() {
            bytes = &bytes[records.send(&mut wire, bytes, NOTHING).unwrap()..];
        }
        records.flush(&mut wire).unwrap();
        wire
    }

    /// What comes out of `wire`, and whether it ends well.
    fn open(records: &mut Records, mut wire: &[u8]) -> (Vec<u8>, bool) {
        let (mut plain, mut scratch) = (Vec::new(), [0; 5000]);
        loop {
            match records.receive(&mut wire, NOTHING, &mut scratch) {
                Ok((len @ 1.., _)) => plain.extend(&scratch[..len]),
                end => return (plain, end.is_ok()),
            }
        }
    }

    #[test]
    fn messages_of_any_size_pass_and_so_do_those_after_a_change_of_key() {
        let (mut near, mut far) = pair();
        let sizes = [1, MAX_PLAIN - 1, MAX_PLAIN, MAX_PLAIN + 1, BATCH, 3 * BATCH];
        for size in sizes.into_iter().chain(std::iter::repeat_n(2, REKEY_EVERY as usize)) {
            let plain: Vec<_> = (0..251).cycle().take(size).collect();
            assert!(open(&mut far, &seal(&mut near, &plain)) == (plain, true), "{size} bytes");
        }
    }

    #[test]
    fn part_of_a_record_gives_nothing_yet_but_is_progress() {
        struct Dry;
        impl Read for Dry {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
        let (mut near, mut far) = pair();
        let wire = seal(&mut near, &[5; 3000]);
        let error = far.receive(&mut wire[..2000].chain(Dry), NOTHING, &mut [0; 8]).unwrap_err();
        assert_eq!((error.kind(), far.bytes_read()), (io::ErrorKind::WouldBlock, 2000));
        far.trim();
        assert!(open(&mut far, &wire[2000..]) == (vec![5; 3000], true));
    }

    #[test]
    fn nothing_passes_from_a_damaged_record_on() {
        const RECORD: usize = HEADER + 3 + TAG;
        let through = |damage: &dyn Fn(&mut Vec<u8>)| {
            let (mut near, mut far) = pair();
            let mut wire = [b"one", b"two", b"six"].map(|plain| seal(&mut near, plain)).concat();
            damage(&mut wire);
            open(&mut far, &wire)
        };
        assert_eq!(through(&|_| {}), (b"onetwosix".to_vec(), true));
        let first_only = (b"one".to_vec(), false);
        for at in RECORD..2 * RECORD {
            assert_eq!(through(&|wire| wire[at] ^= 0x40), first_only);
            assert!(at == RECORD || through(&|wire| wire.truncate(at)) == first_only);
        }
        assert_eq!(through(&|wire| wire.copy_within(..RECORD, RECORD)), first_only);
        assert_eq!(through(&|wire| drop(wire.drain(RECORD..2 * RECORD))), first_only);
    }
}
