//! Checks a peer's WR entries, and finds the client memory that each is for.

use std::time::{Duration, Instant};

use mcm_proto::ring::{Flags, SOLICITED, WrEntry, opcode};
use mix_proto::model::{Access, Atomic, CompletionFlags, QpAttributes, Remote, Status};

use crate::context::Context;
use crate::env::Platform;
use crate::fabric::Fabric;
use crate::receive_queue::ReceiveQueue;
use crate::regions::{Span, parts};
use crate::traffic::{Blocked, Fault, Stage, Stall};

/// A program that posts its receive in time for an adapter may not do so for us, since we share
/// its processors. So a send that gives up at all waits at least this long.
const LEAST_RNR_WAIT: Duration = Duration::from_millis(500);

/// An entry of our WR ring, being split into fragments.
pub struct Entry {
    pub wr: WrEntry,
    pub slot: u16,
    /// Bytes that are in fragments already.
    pub done: u32,
    /// It has been checked, and has its receive if it needs one.
    pub started: bool,
}

/// What an entry asks for next.
#[derive(Clone, Copy)]
pub enum Target {
    Nothing,
    Write(Span),
    Read(Span),
    Atomic(Span, Atomic),
}

impl Entry {
    #[inline]
    pub fn is_send(&self) -> bool {
        matches!(self.wr.opcode.get(), opcode::SEND | opcode::SEND_IMM)
    }

    #[inline]
    pub fn uses_receive(&self) -> bool {
        self.is_send() || self.wr.opcode.get() == opcode::WRITE_IMM
    }

    /// The peer's memory for the next bytes, and how many of them are contiguous.
    #[inline]
    pub fn peer_memory(&self) -> (Remote, u32) {
        let mut skip = self.done;
        for sge in self.wr.used_sges().unwrap_or_default() {
            if skip < sge.len.get() {
                let addr = sge.addr.get().wrapping_add(skip.into());
                return (Remote { addr, key: sge.key.get() }, sge.len.get() - skip);
            }
            skip -= sge.len.get();
        }
        (Remote::default(), 0)
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "WR slot {}, opcode {}, {} bytes, source {:#x}, destination {:#x} with key {:#x}",
            self.slot,
            self.wr.opcode,
            self.wr.payload_len().unwrap_or(0),
            self.peer_memory().0.addr,
            self.wr.remote_addr.get(),
            self.wr.remote_key.get()
        )
    }
}

/// A request that has begun and not ended.
#[derive(Clone, Copy)]
struct Unfinished {
    send: bool,
    len: u32,
}

pub struct Checker {
    domain: u32,
    /// The peer is one of ours.
    extended: bool,
    unfinished: Option<Unfinished>,
    /// When the entry that waits for a receive gives up.
    rnr_deadline: Option<Instant>,
}

pub fn refuse<T>(status: Status, why: impl Into<String>) -> Result<T, Blocked> {
    Err(Blocked::Failed(Fault::new(Stage::RefusingPeer, status, why)))
}

/// The wait that a verbs RNR timer code stands for: 10 µs for 1, growing by turns by a half and a
/// third, up to 655 ms for 0.
fn rnr_delay(code: u8) -> Duration {
    let steps = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u32::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10) * steps
}

impl Checker {
    pub fn new(domain: u32, extended: bool) -> Self {
        Self { domain, extended, unfinished: None, rnr_deadline: None }
    }

    /// What the entry's next fragment does, and with which memory.
    #[inline]
    pub fn next_target<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        receives: &mut ReceiveQueue,
        attributes: &QpAttributes,
        entry: &mut Entry,
    ) -> Result<Target, Blocked> {
        if !entry.started {
            self.start(cx, receives, attributes, entry)?;
        }
        let streams = self.extended && cx.env.fabric.registers_cheaply() && !cx.client.paced;
        let settings = &cx.env.settings;
        let step = if streams { settings.stream_segment_size() } else { settings.segment_size };
        let most = entry.peer_memory().1.min(step);
        let [first, second] = entry.wr.operands.map(|operand| operand.get());
        let mut find = |len, need| {
            let addr = entry.wr.remote_addr.get().saturating_add(entry.done.into());
            let remote = Remote { addr, key: entry.wr.remote_key.get() };
            if !attributes.access.contains(need) {
                return refuse(Status::REMOTE_ACCESS, "the queue pair does not allow that");
            }
            match cx.client.regions.find(self.domain, remote, self.extent(entry), len, need) {
                Some(span) => Ok(span),
                None => refuse(Status::REMOTE_ACCESS, "no region has that key, range and right"),
            }
        };
        let atomic = match entry.wr.opcode.get() {
            opcode::FETCH_ADD => Atomic::FetchAdd(first),
            opcode::COMPARE_SWAP => Atomic::CompareSwap { expected: first, new: second },
            _ if most == 0 => return Ok(Target::Nothing),
            opcode::READ => return find(most, Access::REMOTE_READ).map(Target::Read),
            opcode::WRITE | opcode::WRITE_IMM => {
                return find(most, Access::REMOTE_WRITE).map(Target::Write);
            }
            _ => return Self::receive_target(cx, receives, most),
        };
        if !entry.wr.remote_addr.get().is_multiple_of(8) {
            return refuse(Status::REMOTE_INVALID_REQUEST, "the address is not a multiple of 8");
        }
        Ok(Target::Atomic(find(8, Access::REMOTE_ATOMIC)?, atomic))
    }

    /// The next at most `most` bytes of the newest claimed receive.
    #[inline]
    fn receive_target<P: Platform>(
        cx: &Context<P>,
        receives: &mut ReceiveQueue,
        most: u32,
    ) -> Result<Target, Blocked> {
        let receive = receives.claimed.back_mut();
        let next =
            receive.and_then(|r| Some((parts(&r.spans, r.len, most).next()?, &mut r.status)));
        match next {
            Some((span, _)) if cx.client.regions.is_live(span) => Ok(Target::Write(span)),
            Some((_, status)) => {
                *status = Status::LOCAL_PROTECTION;
                refuse(Status::REMOTE_OPERATION, "the receive's region has been deregistered")
            }
            None => refuse(Status::REMOTE_INVALID_REQUEST, "the receive is full"),
        }
    }

    /// Checks an entry against the request that it continues, and claims its receive.
    #[inline]
    fn start<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        receives: &mut ReceiveQueue,
        attributes: &QpAttributes,
        entry: &mut Entry,
    ) -> Result<(), Blocked> {
        let (invalid, code, flags) =
            (Status::REMOTE_INVALID_REQUEST, entry.wr.opcode.get(), entry.wr.flags());
        if code > if self.extended { opcode::FETCH_ADD } else { opcode::SEND } {
            return refuse(invalid, "the opcode is not supported");
        }
        let Some(len) = entry.wr.payload_len() else {
            return refuse(invalid, "its lengths do not fit the entry");
        };
        let send = entry.is_send();
        let continued = self.unfinished.filter(|_| !flags.contains(Flags::FIRST));
        if self.unfinished.is_some_and(|open| open.send && continued.is_none())
            || continued.is_some_and(|open| open.send != send)
        {
            return refuse(invalid, "it interrupts another request");
        }
        if code == opcode::WRITE_IMM && !flags.contains(Flags::LAST) {
            // A host repeats the opcode in every segment.
            entry.wr.opcode = opcode::WRITE.into();
        }
        let Some(total) = continued.map_or(0, |open| open.len).checked_add(len) else {
            return refuse(invalid, "the request is longer than 4 GiB");
        };
        if entry.uses_receive() && !(send && continued.is_some()) {
            if !receives.claim(&mut cx.client.srqs) {
                return self.await_receive(cx, receives, attributes, entry);
            }
            self.rnr_deadline = None;
        }
        entry.started = true;
        self.unfinished = (!flags.contains(Flags::LAST)).then_some(Unfinished { send, len: total });
        let extent = self.extent(entry).max(total.into());
        let Some(receive) = receives.claimed.back_mut().filter(|_| entry.uses_receive()) else {
            return Ok(());
        };
        receive.flags.set(CompletionFlags::SOLICITED, entry.wr.send_flags.get() & SOLICITED != 0);
        receive.flags.set(CompletionFlags::IMMEDIATE, code == opcode::SEND_IMM);
        receive.immediate = (code != opcode::SEND).then(|| entry.wr.immediate());
        if !send {
            receive.len = total;
        } else if receive.unusable && extent > 0 {
            // An adapter looks at the key only to store a byte, and programs lean on that.
            receive.status = Status::LOCAL_PROTECTION;
            return refuse(
                Status::REMOTE_OPERATION,
                "the receive's memory is in no region that allows it",
            );
        } else if extent > receive.capacity.into() {
            receive.status = Status::LOCAL_LENGTH;
            return refuse(invalid, format!("the receive holds only {} bytes", receive.capacity));
        }
        Ok(())
    }

    #[cold]
    fn await_receive<P: Platform>(
        &mut self,
        cx: &Context<P>,
        receives: &ReceiveQueue,
        attributes: &QpAttributes,
        entry: &Entry,
    ) -> Result<(), Blocked> {
        let tries = if self.extended { entry.wr.rnr_tries.get() } else { 0 };
        if tries == 0 || !receives.is_exhausted(&cx.client.srqs) {
            return Err(Blocked::Stalled(Stall::Receive, None));
        }
        let wait = (rnr_delay(attributes.rnr_timer) * (tries.min(7) - 1)).max(LEAST_RNR_WAIT);
        match *self.rnr_deadline.get_or_insert(cx.env.now + wait) {
            deadline if cx.env.now < deadline => {
                Err(Blocked::Stalled(Stall::Receive, Some(deadline)))
            }
            _ => refuse(Status::RNR_RETRIES_EXCEEDED, "no receive was posted in time"),
        }
    }

    /// The length of the whole request if the entry states it, else the entry's own, so that what
    /// does not fit is refused before any of it lands.
    #[inline]
    fn extent(&self, entry: &Entry) -> u64 {
        let stated = if self.extended { entry.wr.total_len.get() } else { 0 };
        if entry.done == 0 { stated.max(entry.wr.payload_len().unwrap_or(0).into()) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_timer_codes_are_those_of_infiniband() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 491_520]);
    }
}
