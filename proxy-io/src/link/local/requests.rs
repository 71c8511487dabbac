//! Reading a ring client's requests, and their descriptors, from the op stream.

use std::io::ErrorKind;

use mix_proto::ext::{Header, Malformed, decode_request};
use mix_proto::model::{Error, Request};
use proxy_core::Budget;

use super::shared_memory::SharedMemoryMapper;
use super::socket::{ClientSocket, Dropped, Passed};
use crate::Mem;

#[derive(Debug)]
pub(super) struct Requests {
    pub(super) op: ClientSocket,
    /// Whether the socket may hold something.
    pub(super) readable: bool,
    /// What has been read of the next request, and what came with it.
    pub(super) message: Vec<u8>,
    pub(super) passed: Passed,
    pub(super) mapper: SharedMemoryMapper,
}

/// A whole request, or the answer to one that cannot be served.
pub(super) type Parsed = Result<Request<Mem>, Error>;

impl Requests {
    pub(super) fn new(op: ClientSocket, budget: Budget) -> Self {
        let (message, passed) = Default::default();
        Self { op, readable: true, message, passed, mapper: SharedMemoryMapper::new(budget) }
    }

    /// Reads up to the end of one request, and says whether it is whole. An error ends the link: a
    /// hang-up, or a fault.
    pub(super) fn read(&mut self) -> Result<bool, Option<Malformed>> {
        loop {
            let filled = self.message.len();
            let header = self.message.first_chunk().map(Header::from_bytes).transpose()?;
            let wanted = Header::LEN + header.map_or(0, |header| header.len);
            if header.is_some() && filled == wanted {
                return Ok(true);
            }
            self.message.resize(wanted, 0);
            match self.op.receive(&mut self.message[filled..], &mut self.passed) {
                Ok(len @ 1..) => self.message.truncate(filled + len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.message.truncate(filled);
                    self.readable = false;
                    // Descriptors may not be parked with us on a message that never ends.
                    if !std::mem::take(&mut self.passed.memfds).is_empty() {
                        self.passed.dropped = Some(Dropped::NoRoom);
                    }
                    return Ok(false);
                }
                _ => return Err(None),
            }
        }
    }

    /// Takes the request that is whole.
    pub(super) fn take(&mut self) -> Parsed {
        let (header, body) = self.message.split_first_chunk().expect("it is whole");
        let op = Header::from_bytes(header).expect("it was checked as it was read").op;
        let (request, passed) = (decode_request(op, body), std::mem::take(&mut self.passed));
        self.message.clear();
        request?.map_memory(|pieces| self.mapper.map(&pieces, passed))
    }
}
