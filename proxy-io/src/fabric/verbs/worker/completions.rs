//! Turning completions and asynchronous events into the core's events.

use mix_proto::model::Status;
use proxy_core::fabric::{Event, Receives};

use super::ids::{Key, Source};
use super::{VerbsFabric, live};
use crate::fabric::verbs::sys::{AsyncEvent, Completion};

/// Completions taken from a queue at once.
pub const BATCH: usize = 64;
/// More batches than any completion queue holds, in case others fill it as fast as we empty it.
const MAX_BATCHES: usize = 1 << 13;

const FLUSHED: &str = "the adapter stopped the queue pair, most likely for a request of the peer's";

impl VerbsFabric {
    /// Takes a batch from every completion queue, and says whether there was anything.
    pub(super) fn poll_lanes(&mut self) -> bool {
        let mut room = std::mem::take(&mut self.room);
        let mut moved = false;
        for adapter in 0..self.adapters.capacity() {
            for lane in 0..self.adapters.get(adapter).map_or(0, |open| open.lanes.capacity()) {
                moved |= self.poll_lane(adapter, lane, &mut room) > 0;
            }
        }
        self.room = room;
        moved
    }

    /// Takes all that a completion queue holds.
    pub(super) fn empty_lane(&mut self, adapter: usize, lane: usize) {
        let mut room = [Completion::default(); BATCH];
        for _ in 0..MAX_BATCHES {
            if self.poll_lane(adapter, lane, &mut room) < BATCH {
                break;
            }
        }
    }

    #[inline]
    fn poll_lane(&mut self, adapter: usize, lane: usize, room: &mut [Completion]) -> usize {
        let Some(lane) = self.adapters[adapter].lanes.get_mut(lane) else { return 0 };
        let batch = lane.queue.poll(room);
        if batch.len() < BATCH {
            lane.drained();
        }
        for completion in batch {
            match Key::split(completion.0.wr_id) {
                (key, Source::Send, number) => self.sent(key, number, completion),
                (key, Source::Receive, _) => self.received(key, completion),
                (key, Source::Shared, index) => {
                    self.received_shared(adapter, key, index, completion)
                }
            }
        }
        batch.len()
    }

    #[inline]
    fn sent(&mut self, key: Key, number: u32, completion: &Completion) {
        let Some(queue) = live(&mut self.queues, key) else { return };
        let Some(bounce) = &mut self.domains[queue.domain].bounce else { return };
        if queue.send_failed {
            return;
        }
        let status = completion.status();
        queue.heard = true;
        let misaligned =
            queue.sends.complete(number, status.is_ok(), queue.token, bounce, &mut self.news);
        let status = if misaligned { Status::REMOTE_INVALID_REQUEST } else { status };
        if !status.is_ok() {
            (queue.send_failed, queue.connected) = (true, false);
            let Some(ending) = self.begin_stop(key, FLUSHED) else { return };
            ending.sends_settled = true;
            if status != Status::FLUSHED {
                (ending.status, ending.vendor_error) = (status, completion.0.vendor_err);
                ending.cause = status.to_string();
            }
        }
    }

    #[inline]
    fn received(&mut self, key: Key, completion: &Completion) {
        let Some(queue) = live(&mut self.queues, key) else { return };
        queue.heard = true;
        if completion.status() == Status::FLUSHED {
            self.begin_stop(key, FLUSHED);
        } else if !matches!(queue.receives, Receives::Immediates(_)) {
            if let Some(id) = queue.receive_ids.pop_front() {
                self.report_receive(key, id, completion);
            }
        } else if let Some(data) = completion.immediate() {
            self.news.push(Event::Immediate { qp: queue.token, data });
            let pair = queue.pair.as_ref().filter(|_| queue.ending.is_none());
            if let Some(Err(error)) = pair.map(|pair| pair.post_receive(completion.0.wr_id, &[])) {
                self.begin_stop(key, &format!("the adapter refused a receive: {error}"));
            }
        } else {
            self.begin_stop(key, "the peer sent a message where only ring entries are taken");
        }
    }

    fn received_shared(&mut self, adapter: usize, key: Key, index: u32, completion: &Completion) {
        let shared = self.shared.get_mut(key.slot()).filter(|shared| shared.key == key);
        let id = shared.and_then(|shared| shared.ids.try_remove(index as usize));
        let taker = self.adapters[adapter].sharing.get(&completion.0.qp_num);
        if let Some((id, taker)) = id.zip(taker) {
            self.report_receive(Key(*taker), id, completion);
        }
    }

    #[inline]
    fn report_receive(&mut self, key: Key, id: u64, completion: &Completion) {
        let Some(queue) = live(&mut self.queues, key) else { return };
        let (status, immediate) = (completion.status(), completion.immediate());
        let len = if status.is_ok() { completion.0.byte_len } else { 0 };
        queue.heard = true;
        self.news.push(Event::Received {
            qp: queue.token,
            id,
            status,
            len,
            immediate,
            flags: Default::default(),
        });
        if !status.is_ok() {
            self.begin_stop(key, &format!("a receive failed: {status}"));
        }
    }

    /// Takes a device's asynchronous events.
    pub(super) fn read_events(&mut self, adapter: usize) {
        while let Some(event) =
            self.adapters.get(adapter).and_then(|open| open.channel.context.next_event())
        {
            match event {
                AsyncEvent::QpFailed(key, cause) => {
                    // A flushed receive may have come first, and knows less.
                    let ending = self.begin_stop(Key(key), cause);
                    if let Some(ending) = ending.filter(|ending| ending.cause == FLUSHED) {
                        ending.cause = cause.into();
                    }
                }
                AsyncEvent::LastReceive(key) => {
                    if let Some(ending) = self.begin_stop(Key(key), FLUSHED) {
                        ending.receives_settled = true;
                    }
                }
                AsyncEvent::Fatal(cause) => self.close_adapter(adapter, cause),
                AsyncEvent::Other => {}
            }
        }
    }

    /// Destroys all that was made on a device, and closes it. The handles stay valid, and dead.
    pub(super) fn close_adapter(&mut self, adapter: usize, cause: &str) {
        let open = &self.adapters[adapter];
        let (cause, serial) =
            (format!("{} is gone: {cause}", open.channel.context.name), open.serial);
        let doomed =
            self.queues.iter().filter(|(_, queue)| !queue.released && queue.adapter == adapter);
        for key in doomed.map(|(_, queue)| queue.key).collect::<Vec<_>>() {
            self.begin_stop(key, &cause);
            self.finish_stop(key);
        }
        for (_, shared) in self.shared.iter_mut().filter(|(_, shared)| shared.serial == serial) {
            shared.queue = None;
        }
        for (_, region) in self.regions.iter_mut().filter(|(_, region)| region.serial == serial) {
            region.region = None;
        }
        for (_, domain) in self.domains.iter_mut().filter(|(_, domain)| domain.serial == serial) {
            domain.bounce = None;
        }
        self.adapters.remove(adapter).deregister(&self.registry);
    }
}
