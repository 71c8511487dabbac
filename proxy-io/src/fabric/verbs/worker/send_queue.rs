//! The send queue of one queue pair: batching, selective signalling, and counting completions.

use std::collections::VecDeque;
use std::io;

use arrayvec::ArrayVec;
use mix_proto::model::{Op, Remote, Status};
use proxy_core::fabric::Event;

use super::bounce::{Bounce, Slot};
use super::ids::{INDEX_MASK, Key, Source};
use crate::fabric::verbs::sys::{Chain, Completion, QpSize, QueuePair, SendData, SendRequest};

/// A request is signalled once this much has moved since the last one, so that the caller can
/// refill its pipeline before the batch has ended.
const SIGNAL_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A write or a read, which never waits for the peer's program.
    OneSided,
    /// It uses up a receive.
    Message,
    Atomic,
    /// An empty write of our own, which the caller hears nothing of.
    Probe,
    /// A probe in place of a misaligned atomic. Some drivers refuse to post those, which would fail
    /// the requests before it too.
    Misaligned,
}

struct Queued {
    request: SendRequest,
    lazy: bool,
    role: Role,
}

struct Posted {
    role: Role,
    slot: Option<Slot>,
    signaled: bool,
}

/// The requests of one queue pair.
pub struct SendQueue {
    key: Key,
    /// The most that the caller, or else the adapter, has outstanding.
    depth: usize,
    /// The entries of the adapter's queue. It has none to spare for probes, since one more than a
    /// power of two doubles its memory, so what does not fit waits in `queued`.
    capacity: usize,
    /// Whether a failure shows that the requests before it have succeeded.
    exact_blame: bool,
    signal_rate: u32,
    inline_size: usize,
    /// Not yet posted.
    queued: Vec<Queued>,
    inline: Vec<u8>,
    /// Posted, and not known to be complete.
    posted: VecDeque<Posted>,
    /// The number of the first in `posted`.
    oldest: u32,
    /// How many at the end of `posted` are not signalled.
    silent: u32,
    /// Whether a request is bound to fail, so that none after it may be sent.
    sealed: bool,
    /// Whether a request has failed, after which completions say nothing new.
    failed: bool,
    /// Changes with each completion of the caller's.
    progress: u64,
}

impl SendQueue {
    /// An empty queue. Without `exact_blame` every request is signalled, so that each has a
    /// completion of its own.
    pub fn new(key: Key, depth: u32, size: QpSize, signal_rate: u32, exact_blame: bool) -> Self {
        let depth = depth.min(size.sends);
        Self {
            key,
            depth: depth as usize,
            capacity: size.sends as usize,
            exact_blame,
            signal_rate: if exact_blame { signal_rate.min(depth / 2).max(1) } else { 1 },
            inline_size: size.inline as usize,
            queued: Vec::new(),
            inline: Vec::new(),
            posted: VecDeque::new(),
            oldest: 0,
            silent: 0,
            sealed: false,
            failed: false,
            progress: 0,
        }
    }

    /// Whether requests wait for [`Self::flush`].
    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Whether a completion is sure to come.
    pub fn awaits_completion(&self) -> bool {
        self.posted.len() > self.silent as usize
    }

    /// A number that changes while the caller's requests move. The adapter shows nothing of a long
    /// write or read, but fails one that stands still, so one that is outstanding counts as moving.
    pub fn progress(&mut self) -> u64 {
        let next =
            self.posted.iter().find(|posted| posted.signaled || posted.role == Role::Message);
        self.progress += u64::from(next.is_some_and(|posted| posted.role == Role::OneSided));
        self.progress
    }

    /// Keeps a copy of inline data until it is posted.
    #[inline]
    pub fn stash(&mut self, bytes: &[u8]) -> SendData {
        if bytes.is_empty() {
            return SendData::Sges(ArrayVec::new());
        }
        self.inline.extend_from_slice(bytes);
        SendData::Inline(self.inline.len() - bytes.len()..self.inline.len())
    }

    /// Queues a request of the caller's.
    #[inline]
    pub fn push(&mut self, op: Op, data: SendData, solicited: bool, lazy: bool) {
        let role = match op {
            _ if self.sealed => return,
            Op::Atomic(at, _) if !at.addr.is_multiple_of(8) => {
                self.sealed = true;
                return self.push_empty_write(Role::Misaligned);
            }
            Op::Atomic(..) => Role::Atomic,
            Op::Write(_) | Op::Read(_) => Role::OneSided,
            Op::Send | Op::SendImm(_) | Op::WriteImm(..) => Role::Message,
        };
        let request = SendRequest { id: 0, op, data, signaled: false, solicited };
        self.queued.push(Queued { request, lazy, role });
    }

    /// Queues an empty write, which any peer acknowledges without looking at key or address.
    pub fn push_probe(&mut self) {
        self.push_empty_write(Role::Probe);
    }

    fn push_empty_write(&mut self, role: Role) {
        let (op, data) = (Op::Write(Remote::default()), self.stash(&[]));
        let request = SendRequest { id: 0, op, data, signaled: false, solicited: false };
        self.queued.push(Queued { request, lazy: false, role });
    }

    /// Forgets what has not been posted. If the newest posted request is unsignalled, posts a probe,
    /// whose failure shows how many had succeeded. There is room: see `pressed` below.
    pub fn close(&mut self, pair: &QueuePair) -> io::Result<()> {
        self.drop_queued();
        if self.silent == 0 || self.failed {
            return Ok(());
        }
        let (op, data) = (Op::Write(Remote::default()), self.stash(&[]));
        let id = self.next_id();
        self.posted.push_back(Posted { role: Role::Probe, slot: None, signaled: true });
        self.silent = 0;
        let request = SendRequest { id, op, data, signaled: true, solicited: false };
        pair.post(&mut Chain::default(), [&request].into_iter(), &[])
    }

    /// Forgets what has not been posted.
    pub fn drop_queued(&mut self) {
        self.queued.clear();
        self.inline.clear();
    }

    fn next_id(&self) -> u64 {
        self.key.request_id(Source::Send, self.oldest.wrapping_add(self.posted.len() as u32))
    }

    /// Posts what is queued as one chain. Some stays queued if entries or bounce slots run out.
    pub fn flush(
        &mut self,
        pair: &QueuePair,
        bounce: &mut Bounce,
        chain: &mut Chain,
    ) -> io::Result<()> {
        let count = self.prepare(bounce);
        self.choose_signals(count);
        let requests = self.queued[..count].iter().map(|queued| &queued.request);
        let result = pair.post(chain, requests, &self.inline);
        self.queued.drain(..count);
        if self.queued.is_empty() {
            self.inline.clear();
        }
        result
    }

    /// Numbers queued requests and gives them the slots they need. Returns how many are ready.
    fn prepare(&mut self, bounce: &mut Bounce) -> usize {
        let fit = self.queued.len().min(self.capacity - self.posted.len());
        for count in 0..fit {
            let id = self.next_id();
            let Queued { request, role, .. } = &mut self.queued[count];
            let bounced = match &request.data {
                _ if *role == Role::Atomic => Some(&[0; 8][..]),
                SendData::Inline(range) if range.len() > self.inline_size => {
                    Some(&self.inline[range.clone()])
                }
                _ => None,
            };
            let mut slot = None;
            if let Some(bytes) = bounced {
                let Some((taken, sge)) = bounce.take(bytes) else { return count };
                (slot, request.data) = (Some(taken), SendData::Sges([sge].into_iter().collect()));
            }
            request.id = id;
            self.posted.push_back(Posted { role: *role, slot, signaled: false });
        }
        fit
    }

    /// Picks the requests that ask for a completion, among the first `count` queued.
    fn choose_signals(&mut self, count: usize) {
        // Entries come back only with a completion, so a queue that is half full ends with one.
        let pressed = count < self.queued.len() || self.posted.len() * 2 >= self.depth;
        let first = self.posted.len() - count;
        let (mut bytes, mut awaited) = (0, false);
        for index in 0..count {
            // A request that needs a receive can wait for ever, and would hide those before it.
            let last = index + 1 == count;
            let next_may_block = last || self.queued[index + 1].request.needs_receive();
            let Queued { request, lazy, .. } = &mut self.queued[index];
            if let SendData::Sges(sges) = &request.data {
                bytes += sges.iter().map(|sge| u64::from(sge.length)).sum::<u64>();
            }
            // Other queue pairs may be waiting for a bounce slot.
            awaited |= !*lazy || self.posted[first + index].slot.is_some();
            self.silent += 1;
            request.signaled = self.silent >= self.signal_rate
                || awaited && (next_may_block || bytes >= SIGNAL_BYTES)
                || last && pressed;
            if request.signaled {
                self.posted[first + index].signaled = true;
                (self.silent, bytes, awaited) = (0, 0, false);
            }
        }
    }

    /// Reports the requests that a completion shows to have succeeded: a queue completes in order.
    /// Gives the status of the first failure, once.
    #[inline]
    pub fn complete(
        &mut self,
        number: u32,
        completion: &Completion,
        qp: u64,
        bounce: &mut Bounce,
        events: &mut Vec<Event>,
    ) -> Result<(), Status> {
        if self.failed {
            return Ok(());
        }
        let status = completion.status();
        // Numbers wrap, so one that has completed already comes out far beyond what is posted.
        let before = (number.wrapping_sub(self.oldest) & INDEX_MASK) as usize;
        let count = match status.is_ok() {
            _ if before >= self.posted.len() => 0,
            true => before + 1,
            false if self.exact_blame => before,
            false => 0,
        };
        self.oldest = self.oldest.wrapping_add(count as u32);
        for _ in 0..count {
            let Some(Posted { role, slot, .. }) = self.posted.pop_front() else { break };
            match (role, slot, events.last_mut()) {
                (Role::Probe, ..) => continue,
                (Role::Misaligned, ..) => {
                    self.failed = true;
                    return Err(Status::REMOTE_INVALID_REQUEST);
                }
                (Role::Atomic, Some(slot), _) => {
                    events.push(Event::AtomicDone { qp, value: bounce.word(slot) });
                }
                (.., Some(Event::Done { qp: same, count })) if *same == qp => *count += 1,
                _ => events.push(Event::Done { qp, count: 1 }),
            }
            self.progress += 1;
            if let Some(slot) = slot {
                bounce.give_back(slot);
            }
        }
        self.failed = !status.is_ok();
        if self.failed { Err(status) } else { Ok(()) }
    }

    /// Frees the slots of a queue pair that has been destroyed.
    pub fn abandon(&mut self, bounce: &mut Bounce) {
        for slot in self.posted.drain(..).filter_map(|posted| posted.slot) {
            bounce.give_back(slot);
        }
    }
}
