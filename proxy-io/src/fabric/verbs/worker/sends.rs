//! The send queue of one queue pair: batching, selective signalling, and counting completions.

use std::collections::VecDeque;
use std::io;

use arrayvec::ArrayVec;
use mix_proto::model::{Op, Remote};
use proxy_core::fabric::Event;

use super::bounce::{Bounce, Slot};
use super::ids::{INDEX_MASK, Key, Source};
use crate::fabric::verbs::sys::{Chain, QueuePair, SendData, SendRequest};

/// Entries beyond the caller's depth: one for a probe, and one to close the queue with.
pub const EXTRA_DEPTH: u32 = 2;
/// A request is signalled once this much has moved since the last one, so that the caller can
/// refill its pipeline before the batch has ended.
const SIGNAL_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Plain,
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

/// The requests of one queue pair.
pub struct Sends {
    key: Key,
    depth: usize,
    signal_rate: u32,
    inline_size: usize,
    /// Not yet posted.
    queued: Vec<Queued>,
    inline: Vec<u8>,
    /// Posted, and not known to be complete.
    posted: VecDeque<(Role, Option<Slot>)>,
    /// The number of the first in `posted`.
    oldest: u32,
    /// How many at the end of `posted` are not signalled.
    silent: u32,
    /// Whether a request is bound to fail, so that none after it may be sent.
    sealed: bool,
}

impl Sends {
    /// An empty queue.
    pub fn new(key: Key, depth: u32, signal_rate: u32, inline_size: u32) -> Self {
        Self {
            key,
            depth: depth as usize,
            signal_rate: signal_rate.min(depth / 2).max(1),
            inline_size: inline_size as usize,
            queued: Vec::new(),
            inline: Vec::new(),
            posted: VecDeque::new(),
            oldest: 0,
            silent: 0,
            sealed: false,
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

    /// Whether the fate of the newest posted request would go unreported.
    pub fn ends_in_silence(&self) -> bool {
        self.silent > 0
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
            _ => Role::Plain,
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

    /// Forgets what has not been posted.
    pub fn drop_queued(&mut self) {
        self.queued.clear();
        self.inline.clear();
    }

    /// Posts what is queued as one chain. Some stays queued if the bounce slots run out.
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
        for (count, Queued { request, role, .. }) in self.queued.iter_mut().enumerate() {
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
            let number = self.oldest.wrapping_add(self.posted.len() as u32);
            request.id = self.key.request_id(Source::Send, number);
            self.posted.push_back((*role, slot));
        }
        self.queued.len()
    }

    /// Picks the requests that ask for a completion, among the first `count` queued.
    fn choose_signals(&mut self, count: usize) {
        let pressed = count < self.queued.len() || self.posted.len() * 2 >= self.depth;
        let first = self.posted.len() - count;
        let (mut bytes, mut awaited) = (0, false);
        for index in 0..count {
            // A request that needs a receive can wait for ever, and would hide those before it.
            let last = index + 1 == count;
            let next_may_block =
                last || matches!(self.queued[index + 1].request.op, Op::Send | Op::WriteImm(..));
            let Queued { request, lazy, .. } = &mut self.queued[index];
            if let SendData::Sges(sges) = &request.data {
                bytes += sges.iter().map(|sge| u64::from(sge.length)).sum::<u64>();
            }
            // Other queue pairs may be waiting for a bounce slot.
            awaited |= !*lazy || self.posted[first + index].1.is_some();
            self.silent += 1;
            request.signaled = self.silent >= self.signal_rate
                || awaited && (next_may_block || bytes >= SIGNAL_BYTES)
                || last && pressed;
            if request.signaled {
                (self.silent, bytes, awaited) = (0, 0, false);
            }
        }
    }

    /// Reports the requests before the one with this `number` as done, and that one if `through`.
    /// A queue completes in order, and every failed request gets a completion. Returns true if it
    /// came to a misaligned atomic.
    #[inline]
    pub fn complete(
        &mut self,
        number: u32,
        through: bool,
        qp: u64,
        bounce: &mut Bounce,
        events: &mut Vec<Event>,
    ) -> bool {
        let count = (number.wrapping_sub(self.oldest) & INDEX_MASK) as usize + usize::from(through);
        if count > self.posted.len() {
            return false;
        }
        self.oldest = self.oldest.wrapping_add(count as u32);
        for (role, slot) in self.posted.drain(..count) {
            match (role, slot, events.last_mut()) {
                (Role::Probe, ..) => {}
                (Role::Misaligned, ..) => return true,
                (Role::Atomic, Some(slot), _) => {
                    events.push(Event::AtomicDone { qp, value: bounce.word(slot) });
                }
                (.., Some(Event::Done { qp: same, count })) if *same == qp => *count += 1,
                _ => events.push(Event::Done { qp, count: 1 }),
            }
            if let Some(slot) = slot {
                bounce.give_back(slot);
            }
        }
        false
    }

    /// Frees the slots of a queue pair that has been destroyed.
    pub fn abandon(&mut self, bounce: &mut Bounce) {
        self.posted.drain(..).filter_map(|posted| posted.1).for_each(|slot| bounce.give_back(slot));
    }
}
