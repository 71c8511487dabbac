//! What an engine reports about its connection: bytes, stalls, and the fault that ends it.

use mix_proto::model::Status;

use crate::status::Counters;

/// Why work waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    Rtu,
    Receive,
    Staging,
    SendQueue,
    PeerRing,
    Reads,
}

impl Stall {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Rtu => "awaiting the RTU",
            Self::Receive => "no receive posted",
            Self::Staging => "staging full",
            Self::SendQueue => "send queue full",
            Self::PeerRing => "peer's ring full",
            Self::Reads => "too many reads pending",
        }
    }
}

/// One connection's figures.
#[derive(Debug, Default)]
pub struct Traffic {
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub stalls: u64,
    pub last_stall: Option<Stall>,
    /// Rises whenever a piece is finished.
    pub progress: u64,
    stalled_at: Option<u64>,
}

impl Traffic {
    /// Counts a stall, once for as long as nothing moves.
    pub fn stall(&mut self, counters: &mut Counters, stall: Stall) {
        self.last_stall = Some(stall);
        if self.stalled_at.replace(self.progress) != Some(self.progress) {
            self.stalls += 1;
            counters.stalls += 1;
        }
    }

    #[inline]
    pub fn moved(&mut self, counters: &mut Counters, inbound: bool, bytes: u64) {
        self.progress += 1;
        if inbound {
            self.bytes_in += bytes;
            counters.bytes_in += bytes;
        } else {
            self.bytes_out += bytes;
            counters.bytes_out += bytes;
        }
    }
}

/// What ends a connection.
#[derive(Clone, Debug)]
pub struct Fault {
    /// Where it happened.
    pub stage: &'static str,
    /// `FLUSHED` if the peer is merely leaving.
    pub status: Status,
    pub vendor_error: u32,
    /// More about it, or nothing.
    pub detail: String,
}

impl Fault {
    pub fn new(stage: &'static str, status: Status, detail: impl Into<String>) -> Self {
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
