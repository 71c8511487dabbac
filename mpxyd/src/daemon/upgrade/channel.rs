//! The socket between the two processes: lines of JSON, and descriptors.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use mix_proto::ext::MAX_PIECES;
use mix_shm::{Received, send_all, wait_readable};
use proxy_io::handover::{Incoming, Outgoing};
use saved_state::Descriptor;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// One end. Every wait ends at `deadline`, with `TimedOut`.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    pub deadline: Instant,
    /// What has been read and not yet taken.
    bytes: Vec<u8>,
    descriptors: Vec<std::os::fd::OwnedFd>,
}

impl Channel {
    pub fn new(stream: UnixStream, deadline: Instant) -> Self {
        Self { stream, deadline, bytes: Vec::new(), descriptors: Vec::new() }
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    fn send_with(&mut self, message: &impl Serialize, fds: &[Descriptor]) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let (first, mut rest) = line.split_at(1);
        self.write(|stream| send_all(stream, first, fds))?;
        while !rest.is_empty() {
            rest = &rest[self.write(|mut stream| stream.write(rest))?..];
        }
        Ok(())
    }

    fn write<T>(&self, write: impl Fn(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        loop {
            let left =
                self.deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
            self.stream.set_write_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
            match write(&self.stream) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
    }

    /// The next line. The other end's closing is `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let (mut searched, mut chunk) = (0, vec![0; 64 << 10]);
        loop {
            if let Some(at) = self.bytes[searched..].iter().position(|byte| *byte == b'\n') {
                let rest = self.bytes.split_off(searched + at + 1);
                let line = std::mem::replace(&mut self.bytes, rest);
                return serde_json::from_slice(&line)
                    .map_err(|error| io::Error::new(ErrorKind::InvalidData, error));
            }
            searched = self.bytes.len();
            wait_readable(&self.stream, self.deadline)?;
            let mut received = Received::default();
            match received.read(&self.stream, &mut chunk)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                _ if received.lost => {
                    return Err(io::Error::other(
                        "it cannot open that many descriptors (`ulimit -n`)",
                    ));
                }
                len => self.bytes.extend_from_slice(&chunk[..len]),
            }
            self.descriptors.append(&mut received.fds);
        }
    }

    /// Sends them in batches, each with a line of their names. An empty one is the last.
    pub fn send_descriptors(&mut self, descriptors: &Outgoing) -> io::Result<()> {
        let all: Vec<_> = descriptors.0.iter().copied().collect();
        all.chunks(MAX_PIECES).chain([&[][..]]).try_for_each(|batch| self.send_with(&batch, batch))
    }

    pub fn receive_descriptors(&mut self) -> io::Result<Incoming> {
        let mut names = Vec::new();
        loop {
            match self.receive::<Vec<Descriptor>>()? {
                batch if batch.is_empty() => {
                    return Ok(Incoming(
                        names.into_iter().zip(self.descriptors.drain(..)).collect(),
                    ));
                }
                batch => names.extend(batch),
            }
        }
    }
}
