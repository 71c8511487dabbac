//! What the engines report about their connection: bytes, stalls, and the fault that ends it.

use std::time::Instant;

use mix_proto::model::Status;

use crate::status::{Counters, Histogram};

/// Why work waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    Rtu,
    Receive,
    PeerReceive,
    Staging,
    SendQueue,
    PeerRing,
    Reads,
    Rate,
    TenantShare,
}

impl Stall {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Rtu => "awaiting the RTU",
            Self::Receive => "no receive posted",
            Self::PeerReceive => "the peer has no receive posted",
            Self::Staging => "staging full",
            Self::SendQueue => "send queue full",
            Self::PeerRing => "peer's ring full",
            Self::Reads => "too many reads pending",
            Self::Rate => "rate limit",
            Self::TenantShare => "other tenants' turn",
        }
    }
}

/// Times a sample of one connection's requests, one at a time, by the clock of the worker's pass.
#[derive(Debug, Default)]
pub struct Stopwatch {
    /// The number of the request that is timed, and when it was taken in.
    running: Option<(u32, Instant)>,
    /// Requests to let pass before the next is timed.
    skip: u8,
}

impl Stopwatch {
    /// At most one request in so many is timed.
    const PERIOD: u8 = 16;

    /// The request with this number has been taken in.
    #[inline]
    pub fn posted(&mut self, number: u32, now: Instant) {
        if self.skip > 0 {
            self.skip -= 1;
        } else if self.running.is_none() {
            (self.running, self.skip) = (Some((number, now)), Self::PERIOD - 1);
        }
    }

    /// All requests before the one with this number have succeeded.
    #[inline]
    pub fn reached(&mut self, number: u32, now: Instant, latency: &mut Histogram) {
        let passed = |(timed, _): &mut (u32, _)| number.wrapping_sub(*timed).cast_signed() > 0;
        if let Some((_, began)) = self.running.take_if(passed) {
            latency.record(now.saturating_duration_since(began));
        }
    }
}

/// One connection's figures.
#[derive(Debug)]
pub struct Traffic {
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub stalls: u64,
    pub last_stall: Option<Stall>,
    /// Rises whenever a fragment is finished.
    pub progress: u64,
    /// When that was last so, or when work came after a rest.
    pub moved_at: Instant,
    /// When an engine wants to run again, even if nothing happens.
    pub retry_at: Option<Instant>,
    pub stopwatch: Stopwatch,
    /// The value of `progress` at the last stall.
    stalled_at: Option<u64>,
}

impl Traffic {
    pub fn new(now: Instant) -> Self {
        let (last_stall, retry_at, stalled_at) = Default::default();
        let (bytes_in, bytes_out, stalls, progress) = Default::default();
        Self {
            bytes_in,
            bytes_out,
            stalls,
            last_stall,
            progress,
            moved_at: now,
            retry_at,
            stopwatch: Stopwatch::default(),
            stalled_at,
        }
    }

    /// Counts a stall, once for as long as nothing moves.
    pub fn stall(&mut self, counters: &mut Counters, stall: Stall) {
        self.last_stall = Some(stall);
        if self.stalled_at.replace(self.progress) != Some(self.progress) {
            self.stalls += 1;
            counters.stalls += 1;
        }
    }

    /// The stall that nothing has moved since.
    pub fn current_stall(&self) -> Option<Stall> {
        self.last_stall.filter(|_| self.stalled_at == Some(self.progress))
    }

    /// The same, and has the engines run again at `retry`.
    pub fn stall_until(&mut self, counters: &mut Counters, stall: Stall, retry: Option<Instant>) {
        self.stall(counters, stall);
        self.run_again(retry);
    }

    #[inline]
    pub fn run_again(&mut self, at: Option<Instant>) {
        self.retry_at = self.retry_at.into_iter().chain(at).min();
    }

    #[inline]
    pub fn moved(&mut self, counters: &mut Counters, now: Instant, inbound: bool, bytes: u64) {
        (self.progress, self.moved_at) = (self.progress + 1, now);
        if inbound {
            self.bytes_in += bytes;
            counters.bytes_in += bytes;
        } else {
            self.bytes_out += bytes;
            counters.bytes_out += bytes;
        }
    }
}

/// Why an engine cannot make its next fragment.
pub enum Blocked {
    /// Something of its own must finish first.
    Busy,
    /// It is driven again when that changes, or at the time given.
    Stalled(Stall, Option<Instant>),
    Failed(Fault),
}

/// What was being done when a connection failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    TakingRequest,
    CheckingRequest,
    CheckingReceive,
    StagingRequest,
    Copying,
    Fabric,
    ReadingAnswer,
    PeerProxyIn,
    ProxyIn,
    RefusingPeer,
    CopyingForPeer,
    Receiving,
    Deregistering,
    AwaitingPeer,
    Draining,
    Relinking,
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::TakingRequest => "taking the request",
            Self::CheckingRequest => "checking the request",
            Self::CheckingReceive => "checking a receive",
            Self::StagingRequest => "staging the request",
            Self::Copying => "copying the client's memory",
            Self::Fabric => "the fabric",
            Self::ReadingAnswer => "reading the peer's WC entry",
            Self::PeerProxyIn => "the peer's proxy-in",
            Self::ProxyIn => "proxy-in",
            Self::RefusingPeer => "proxy-in, refusing the peer's request",
            Self::CopyingForPeer => "proxy-in, copying the client's memory",
            Self::Receiving => "receiving",
            Self::Deregistering => "deregistering a region",
            Self::AwaitingPeer => "reaching the peer's queue pair",
            Self::Draining => "draining",
            Self::Relinking => "resuming after an upgrade",
        })
    }
}

/// What ends a connection.
#[derive(Clone, Debug)]
pub struct Fault {
    pub stage: Stage,
    /// `FLUSHED` if no request is to blame.
    pub status: Status,
    pub vendor_error: u32,
    /// More about it, or nothing.
    pub detail: String,
}

impl Fault {
    pub fn new(stage: Stage, status: Status, detail: impl Into<String>) -> Self {
        Self { stage, status, vendor_error: 0, detail: detail.into() }
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.status, self.detail.as_str()) {
            (Status::FLUSHED, detail) => write!(f, "{}: {detail}", self.stage),
            (status, "") => write!(f, "{}: {status}", self.stage),
            (status, detail) => write!(f, "{}: {status}: {detail}", self.stage),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_stopwatch_times_one_request_in_a_period_as_numbers_wrap_around() {
        let (mut stopwatch, mut latency) = (Stopwatch::default(), Histogram::default());
        let (start, each) = (Instant::now(), Duration::from_micros(100));
        for step in 0..64 {
            let (number, now) = ((u32::MAX - 16).wrapping_add(step), start + each * step);
            stopwatch.posted(number, now);
            stopwatch.reached(number, now + each / 2, &mut latency);
            stopwatch.reached(number.wrapping_add(1), now + each, &mut latency);
        }
        assert_eq!(latency.sum(), 4 * each);
    }
}
