//! Puts the messages of a client's three channels back in the order in which it sent them.
//!
//! The channels are independent, so a QP_FREE or CM_DISC on `op` can overtake SENDs in the ring
//! and an RTU on `ev`. Whatever was sent before a message has arrived by the time that it has, so
//! the other two are drained after a request is found on `op`, and before it is acted on.

use mix_proto::v5::{FromClient, Header, MAX_MESSAGE, Malformed, Op, Work, ring};

use crate::transport::{Channel, Transport};

/// Read but not yet taken.
struct Stream {
    channel: Channel,
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Stream {
    fn new(channel: Channel, capacity: usize) -> Self {
        Self { channel, bytes: vec![0; capacity].into(), start: 0, end: 0 }
    }

    /// The next message's op and size, once all of it is here.
    fn peek(&mut self, transport: &mut impl Transport) -> Result<Option<(Op, usize)>, Malformed> {
        loop {
            if let Some(frame) = FromClient::frame(&self.bytes[self.start..self.end])? {
                return Ok(Some(frame));
            }
            if self.start != 0 {
                self.bytes.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            match transport.read(self.channel, &mut self.bytes[self.end..]) {
                0 => return Ok(None),
                got => self.end += got,
            }
        }
    }

    fn take(&mut self, size: usize, into: &mut [u8; MAX_MESSAGE]) {
        into[..size].copy_from_slice(&self.bytes[self.start..][..size]);
        self.start += size;
    }
}

pub struct Inbox {
    op: Stream,
    ev: Stream,
    /// A private copy of the last message.
    current: [u8; MAX_MESSAGE],
    /// Set while a request waits on `op`: how many ring slots may still be older than it.
    draining: Option<usize>,
    /// `op` and the ring take turns, so that neither starves the other.
    ring_first: bool,
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            op: Stream::new(Channel::Op, 8192),
            ev: Stream::new(Channel::Ev, 1024),
            current: [0; MAX_MESSAGE],
            draining: None,
            ring_first: false,
        }
    }
}

impl Inbox {
    /// The next message. Only work is taken unless `may_ask`.
    pub fn next(
        &mut self,
        transport: &mut impl Transport,
        may_ask: bool,
    ) -> Result<Option<FromClient>, Malformed> {
        if !self.fetch(transport, may_ask)? {
            return Ok(None);
        }
        Ok(FromClient::decode(&self.current)?.map(|(message, _)| message))
    }

    /// The version that the last message states.
    pub fn version(&self) -> u8 {
        self.current[std::mem::offset_of!(Header, ver)]
    }

    /// What follows the last message, if it was an inline SEND.
    pub fn inline(&self) -> &[u8] {
        &self.current[size_of::<Work>()..]
    }

    fn fetch(&mut self, transport: &mut impl Transport, may_ask: bool) -> Result<bool, Malformed> {
        self.ring_first ^= true;
        let size = match self.op.peek(transport)? {
            Some((Op::Send | Op::Receive, size)) => {
                if self.ring_first && self.fetch_from_ring(transport)? {
                    return Ok(true);
                }
                // An RTU must not wait behind the work that waits for it.
                if !(may_ask && self.fetch_from_ev(transport)?) {
                    self.op.take(size, &mut self.current);
                }
                return Ok(true);
            }
            Some((_, size)) if may_ask => size,
            _ => {
                return Ok((may_ask && self.fetch_from_ev(transport)?)
                    || self.fetch_from_ring(transport)?);
            }
        };
        let slots = self.draining.unwrap_or_else(|| {
            transport.recheck(Channel::Ev);
            ring::SLOTS
        });
        self.draining = Some(slots);
        if self.fetch_from_ev(transport)? {
            return Ok(true);
        }
        if slots > 0 && self.fetch_from_ring(transport)? {
            self.draining = Some(slots - 1);
            return Ok(true);
        }
        self.draining = None;
        self.op.take(size, &mut self.current);
        Ok(true)
    }

    fn fetch_from_ev(&mut self, transport: &mut impl Transport) -> Result<bool, Malformed> {
        let Some((_, size)) = self.ev.peek(transport)? else { return Ok(false) };
        self.ev.take(size, &mut self.current);
        Ok(true)
    }

    fn fetch_from_ring(&mut self, transport: &mut impl Transport) -> Result<bool, Malformed> {
        if !transport.take_from_ring(&mut self.current) {
            return Ok(false);
        }
        match FromClient::frame(&self.current)? {
            Some((Op::Send, _)) => Ok(true),
            _ => Err(Malformed::Op(self.current[std::mem::offset_of!(Header, op)])),
        }
    }
}
