//! The two kinds of stream, as one type.

use std::io;
use std::time::Duration;

use proxy_core::fabric::StreamStatus;
use soft_proto::{Readiness, Span, Stream};

use super::loopback::Pipe;
use super::socket::TcpStream;
use crate::Mem;

pub enum AnyStream {
    Tcp(TcpStream),
    Loopback(Pipe),
}

macro_rules! either {
    ($any:expr, $stream:ident => $call:expr) => {
        match $any {
            AnyStream::Tcp($stream) => $call,
            AnyStream::Loopback($stream) => $call,
        }
    };
}

impl Stream for AnyStream {
    type Memory = Mem;

    fn lend_threshold(&self) -> u32 {
        either!(self, stream => stream.lend_threshold())
    }

    fn send(&mut self, bytes: &[u8], lent: &[Span<'_, Mem>]) -> io::Result<usize> {
        either!(self, stream => stream.send(bytes, lent))
    }

    #[inline]
    fn flush(&mut self) -> io::Result<()> {
        either!(self, stream => stream.flush())
    }

    fn is_polled(&self) -> bool {
        either!(self, stream => stream.is_polled())
    }

    fn scatters(&self) -> bool {
        either!(self, stream => stream.scatters())
    }

    fn receive(
        &mut self,
        direct: &[Span<'_, Mem>],
        scratch: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        either!(self, stream => stream.receive(direct, scratch))
    }

    fn finish(&mut self, nothing_lent: bool) {
        either!(self, stream => stream.finish(nothing_lent))
    }

    fn notify(&mut self, readiness: Readiness) {
        either!(self, stream => stream.notify(readiness))
    }

    fn is_reset(&self) -> bool {
        either!(self, stream => stream.is_reset())
    }

    fn is_known_reset(&self) -> bool {
        either!(self, stream => stream.is_known_reset())
    }

    fn progress(&self) -> u64 {
        either!(self, stream => stream.progress())
    }

    fn silence(&self) -> Option<Duration> {
        either!(self, stream => stream.silence())
    }

    fn status(&self) -> StreamStatus {
        either!(self, stream => stream.status())
    }

    fn expect_bulk(&mut self) {
        either!(self, stream => stream.expect_bulk())
    }

    fn trim(&mut self) {
        either!(self, stream => stream.trim())
    }
}
