//! A plain client's `op` and `ev` streams, which are touched only when they may be ready.

use std::io::{self, ErrorKind, Read, Write};

use mio::event::{Event, Source};
use mio::{Interest, Registry, Token};
use mix_plain::Channel;

/// The tokens that they take.
pub const TOKENS: usize = 2;

struct End<S> {
    stream: S,
    readable: bool,
    writable: bool,
}

/// Two non-blocking streams.
pub struct Streams<S> {
    ends: [End<S>; TOKENS],
    hung_up: bool,
}

impl<S: Read + Write + Source> Streams<S> {
    pub fn new(op: S, ev: S) -> Self {
        let ends = [op, ev].map(|stream| End { stream, readable: true, writable: true });
        Self { ends, hung_up: false }
    }

    pub fn get(&self, channel: Channel) -> &S {
        &self.ends[channel as usize].stream
    }

    pub fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()> {
        self.ends.iter_mut().zip(first.0..).try_for_each(|(end, token)| {
            let interest = Interest::READABLE | Interest::WRITABLE;
            registry.register(&mut end.stream, Token(token), interest)
        })
    }

    /// Notes an event, if `index` is one of theirs.
    pub fn ready(&mut self, index: usize, event: &Event) -> bool {
        let Some(end) = self.ends.get_mut(index) else { return false };
        end.readable |= event.is_readable();
        end.writable |= event.is_writable();
        if event.is_read_closed() || event.is_write_closed() || event.is_error() {
            self.hang_up();
        }
        true
    }

    /// What the client sent before it left is still read.
    fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.hung_up, true) {
            self.ends.iter_mut().for_each(|end| end.readable = true);
        }
    }

    pub fn hung_up(&self) -> bool {
        self.hung_up
    }

    pub fn recheck(&mut self, channel: Channel) {
        self.ends[channel as usize].readable = true;
    }

    pub fn read(&mut self, channel: Channel, into: &mut [u8]) -> usize {
        let end = &mut self.ends[channel as usize];
        if !end.readable {
            return 0;
        }
        let got = outcome(|| end.stream.read(into));
        // A short read has emptied it, and whatever comes next raises a new event.
        end.readable = got == Some(into.len());
        got.unwrap_or_else(|| {
            self.hang_up();
            0
        })
    }

    /// What is written after a hang-up is thrown away.
    pub fn write(&mut self, channel: Channel, bytes: &[u8]) -> usize {
        let end = &mut self.ends[channel as usize];
        if !end.writable && !self.hung_up {
            return 0;
        }
        match outcome(|| end.stream.write(bytes)) {
            Some(0) if !self.hung_up => {
                end.writable = false;
                0
            }
            Some(written @ 1..) => written,
            _ => {
                self.hang_up();
                bytes.len()
            }
        }
    }
}

/// The bytes that `call` moved, 0 if it would block, or `None` if the stream has ended.
fn outcome(mut call: impl FnMut() -> io::Result<usize>) -> Option<usize> {
    loop {
        match call() {
            Ok(moved @ 1..) => return Some(moved),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(0),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => return None,
        }
    }
}
