//! The two transports, as one byte stream.

use std::io;
use std::time::Duration;

use super::regions::Span;
use crate::fabric::loopback::Pipe;
use crate::fabric::tcp::Socket;

/// An ordered, reliable stream to the peer's queue pair. No call blocks. Dropping it takes back
/// what it was lent, unless [`Wire::finish`] said that nothing is.
pub(crate) enum Wire {
    Tcp(Socket),
    Loopback(Pipe),
}

impl Wire {
    /// The least payload that is cheaper to lend than to copy.
    pub fn lend_from(&self) -> u32 {
        match self {
            Self::Tcp(_) => 32 << 10,
            Self::Loopback(_) => 1 << 10,
        }
    }

    /// Sends `bytes` and then `lent`, which the wire may go on reading until the peer has taken
    /// it. Returns how much of both it took.
    pub fn send(&mut self, bytes: &[u8], lent: Option<Span<'_>>) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => socket.send(bytes, lent),
            Self::Loopback(pipe) => pipe.send(bytes, lent),
        }
    }

    /// Fills `direct` and then `scratch`. Returns how much came, which is 0 at the end of the
    /// stream, and whether that was all until the next wake-up.
    pub fn receive(
        &mut self,
        direct: Option<Span<'_>>,
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        match self {
            Self::Tcp(socket) => socket.receive(direct, scratch),
            Self::Loopback(pipe) => pipe.receive(direct, scratch),
        }
    }

    /// Whether the peer has taken its loans back by force. A pipe refuses to read those itself.
    pub fn is_broken(&self) -> bool {
        matches!(self, Self::Tcp(socket) if socket.is_reset())
    }

    /// The same, as far as is known without a system call.
    pub fn is_known_broken(&self) -> bool {
        matches!(self, Self::Tcp(socket) if socket.has_failed())
    }

    /// Ends our direction. With `nothing_lent`, what was sent is delivered even after a drop.
    pub fn finish(&mut self, nothing_lent: bool) {
        match self {
            Self::Tcp(socket) => socket.finish(nothing_lent),
            Self::Loopback(pipe) => pipe.finish(),
        }
    }

    /// While the peer's host has not confirmed all that was sent, for how long it has failed to
    /// answer. That is zero for a peer that is merely slow.
    pub fn silence(&self) -> Option<Duration> {
        match self {
            Self::Tcp(socket) => socket.silence(),
            Self::Loopback(_) => None,
        }
    }

    /// Gives back the room that past traffic took.
    pub fn trim(&mut self) {
        if let Self::Loopback(pipe) = self {
            pipe.trim();
        }
    }
}
