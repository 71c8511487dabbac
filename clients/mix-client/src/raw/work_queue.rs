//! The requests and receives that are outstanding. A slot is in use from the post until the program
//! has taken the completion.

use std::collections::VecDeque;

use mix_proto::model::Opcode;
use slab::Slab;

use super::records::LongTurn;

/// Bytes that a queue's outstanding requests may have carried. A stream that goes beyond moves
/// faster by copy jobs, which the rings' size does not limit.
const CARRIED_BYTES: u32 = 64 << 10;

/// A request on a send queue. The daemon knows it by its position.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub id: u64,
    pub tag: u32,
    pub opcode: Opcode,
    pub signaled: bool,
    /// What it counts against [`CARRIED_BYTES`].
    pub carried: u16,
}

/// The requests since the last one that the daemon will report.
#[derive(Default)]
struct Silent {
    count: u32,
    carried: u32,
}

#[derive(Default)]
pub(super) struct SendQueue {
    depth: u32,
    /// Requests not known to have ended; the first has position `retired`.
    sent: VecDeque<Sent>,
    retired: u64,
    silent: Silent,
    /// Bytes that all of `sent` carried.
    carried: u32,
    /// Completions that the program has yet to take.
    pub untaken: u32,
    /// The first request of this connection that failed. Every later one is reported as flushed.
    pub first_failed: Option<u64>,
    /// The position before which an orderly disconnect was to finish all requests.
    pub drain_to: Option<u64>,
    /// The position of the request that has the client's turn to carry a long payload.
    long: Option<(u64, LongTurn)>,
}

impl SendQueue {
    pub fn new(depth: u32) -> Self {
        Self { depth, ..Self::default() }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.sent.len() as u32 + self.untaken >= self.depth
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.sent.len()
    }

    #[inline]
    pub fn can_carry(&self, len: usize) -> bool {
        self.carried as usize + len <= CARRIED_BYTES as usize
    }

    #[inline]
    pub fn next_position(&self) -> u64 {
        self.retired + self.sent.len() as u64
    }

    /// Whether the daemon is to report the next request. A report now and then frees the slots of
    /// unsignaled ones, and what they carried.
    #[inline]
    pub fn must_report(&self, signaled: bool) -> bool {
        signaled || self.silent.count >= self.depth / 4 || self.silent.carried >= CARRIED_BYTES / 4
    }

    #[inline(always)]
    pub fn push(&mut self, sent: Sent) {
        let carried = u32::from(sent.carried);
        self.silent = match self.must_report(sent.signaled) {
            true => Silent::default(),
            false => {
                Silent { count: self.silent.count + 1, carried: self.silent.carried + carried }
            }
        };
        self.carried += carried;
        self.sent.push_back(sent);
    }

    /// The same for one that the daemon will report in any case, and that keeps `turn` until then.
    pub fn push_long(&mut self, sent: Sent, turn: LongTurn) {
        (self.long, self.silent) = (Some((self.next_position(), turn)), Silent::default());
        self.sent.push_back(sent);
    }

    /// Ends the request at `position`. Those before it were unsignaled, and have succeeded.
    #[inline]
    pub fn retire(&mut self, position: u64) -> Option<Sent> {
        let index = position.wrapping_sub(self.retired) as usize;
        let sent = *self.sent.get(index)?;
        let ended = self.sent.drain(..=index);
        if self.carried > 0 {
            self.carried -= ended.map(|sent| u32::from(sent.carried)).sum::<u32>();
        }
        self.retired = position + 1;
        self.long.take_if(|(long, _)| *long <= position);
        Some(sent)
    }

    /// Forgets the unsignaled requests that are left once the daemon has flushed the queue.
    pub fn clear(&mut self) {
        self.retired = self.next_position();
        self.sent.clear();
        (self.long, self.carried) = (None, 0);
    }

    /// The position and kind of each outstanding request.
    pub fn outstanding(&self) -> Vec<(u64, Opcode)> {
        (self.retired..).zip(self.sent.iter().map(|sent| sent.opcode)).collect()
    }

    pub fn awaits_completion(&self) -> bool {
        self.sent.iter().any(|sent| sent.signaled || self.first_failed.is_some())
    }

    /// Whether an orderly disconnect has left work undone that it was to finish.
    pub fn is_cut_short(&self) -> bool {
        self.first_failed.zip(self.drain_to).is_some_and(|(failed, end)| failed < end)
    }
}

/// A posted receive.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub id: u64,
    pub tag: u32,
}

/// Receives by key, since those of a shared queue complete in any order.
#[derive(Default)]
pub(super) struct Receives {
    depth: u32,
    /// Each with its place in the order of posting.
    posted: Slab<(u64, Posted)>,
    ever: u64,
    /// Receives whose completions the program has yet to take, arrived or not.
    pub used: u32,
}

impl Receives {
    pub fn new(depth: u32) -> Self {
        Self { depth, ..Self::default() }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.used >= self.depth
    }

    #[inline]
    pub fn next_key(&self) -> u32 {
        self.posted.vacant_key() as u32
    }

    #[inline]
    pub fn push(&mut self, posted: Posted) {
        (self.used, self.ever) = (self.used + 1, self.ever + 1);
        self.posted.insert((self.ever, posted));
    }

    #[inline]
    pub fn remove(&mut self, key: u32) -> Option<Posted> {
        self.posted.try_remove(key as usize).map(|(_, posted)| posted)
    }

    /// The keys of those that have not completed, oldest first.
    pub fn outstanding(&self) -> Vec<u32> {
        let mut keys: Vec<_> = self.posted.iter().map(|(key, (order, _))| (*order, key)).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, key)| key as u32).collect()
    }
}

/// The id by which the daemon knows a receive: its shared queue or 0, and its key there.
#[inline]
pub(super) fn receive_id(srq: u32, key: u32) -> u64 {
    u64::from(srq) << 32 | u64::from(key)
}

#[inline]
pub(super) fn split_receive_id(id: u64) -> (u32, u32) {
    ((id >> 32) as u32, id as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsignaled_ping_pong_goes_on_carrying_and_a_stream_stops() {
        let mut queue = SendQueue::new(4096);
        let sent = Sent { id: 0, tag: 0, opcode: Opcode::Send, signaled: false, carried: 8192 };
        for position in 0..1000 {
            assert!(queue.can_carry(8192), "{position}");
            let reported = queue.must_report(false);
            queue.push(sent);
            if reported {
                queue.retire(position).unwrap();
            }
        }
        queue.clear();
        let stream = std::iter::from_fn(|| queue.can_carry(8192).then(|| queue.push(sent)));
        assert_eq!(stream.count(), 8);
    }
}
