//! Replies and events that a client has yet to read.

use std::collections::VecDeque;

use mix_proto::v5::{Completions, Header, Op, Version, Wc, status};
use zerocopy::{Immutable, IntoBytes};

use crate::transport::{Channel, Transport};

/// The backlog at which no more is taken from a client. It is generous, because the thread that
/// reads a client's events also writes to `op`, and must not find that blocked.
const CONGESTED: usize = 4 << 20;
/// What an empty queue keeps of its memory.
const KEPT: usize = 64 << 10;

#[derive(Default)]
pub struct Outbox {
    op: VecDeque<u8>,
    ev: VecDeque<u8>,
    /// The last event, while there is room in it.
    batch: Option<Completions>,
    /// Bytes of `ev` that must be written before any more of `op`.
    events_first: usize,
}

impl Outbox {
    pub fn reply(&mut self, message: &(impl IntoBytes + Immutable + ?Sized)) {
        self.op.extend(message.as_bytes());
    }

    /// Reports that an object is freed. The client follows the pointers in events unchecked, so
    /// those that may name the object leave first.
    pub fn reply_after_events(&mut self, request: Header) {
        self.close_batch();
        self.events_first = self.ev.len();
        self.reply(&request.reply(status::SUCCESS));
    }

    pub fn event(&mut self, message: &[u8]) {
        self.close_batch();
        self.ev.extend(message);
    }

    pub fn complete(&mut self, version: Version, cq: u32, context: u64, wc: Wc) {
        if self.batch.as_ref().is_some_and(|batch| batch.cq_id != cq || batch.wc_cnt == 4) {
            self.close_batch();
        }
        let batch = self.batch.get_or_insert_with(|| Completions {
            hdr: Header::request(version, Op::DtoEvent),
            cq_ctx: context.into(),
            cq_id: cq.into(),
            ..Completions::default()
        });
        batch.wc[batch.wc_cnt.get() as usize] = wc;
        batch.wc_cnt += 1;
    }

    fn close_batch(&mut self) {
        if let Some(batch) = self.batch.take() {
            self.ev.extend(batch.as_bytes());
        }
    }

    pub fn backlog(&self) -> usize {
        self.op.len() + self.ev.len()
    }

    pub fn is_empty(&self) -> bool {
        self.backlog() == 0 && self.batch.is_none()
    }

    pub fn congested(&self) -> bool {
        self.backlog() > CONGESTED
    }

    pub fn flush(&mut self, transport: &mut impl Transport) {
        self.close_batch();
        let written = write(transport, Channel::Ev, &mut self.ev);
        self.events_first = self.events_first.saturating_sub(written);
        if self.events_first == 0 {
            write(transport, Channel::Op, &mut self.op);
        }
    }
}

fn write(transport: &mut impl Transport, channel: Channel, queue: &mut VecDeque<u8>) -> usize {
    let before = queue.len();
    while !queue.is_empty() {
        match transport.write(channel, queue.as_slices().0) {
            0 => return before - queue.len(),
            written => drop(queue.drain(..written)),
        }
    }
    queue.shrink_to(KEPT);
    before
}
