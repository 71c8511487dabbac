//! The life of a reliable queue pair: created, connected, probed, stopped.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use mcm_proto::{Phase, QpAddr};
use mix_proto::model::{MAX_DIRECT_SEGMENTS, PathOptions, Status};
use proxy_core::fabric::{Event, Path, PathError, QpSpec, Receives};

use super::adapter::Need;
use super::ids::{Key, MAX_SLOTS, Source};
use super::sends::{EXTRA_DEPTH, Sends};
use super::{VerbsFabric, gone, live};
use crate::fabric::verbs::sys::{Link, QueuePair, Shape, Transport};

/// How long a stopping queue pair waits for its send queue to be flushed, which takes microseconds
/// unless the device has failed.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
/// How long it waits to hear that it holds no shared receive. Not every driver ever says so.
const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(20);

/// How a queue pair is ending.
pub struct Ending {
    pub status: Status,
    pub vendor_error: u32,
    pub cause: String,
    /// Whether no more requests can turn out to have succeeded.
    pub sends_settled: bool,
    /// Whether it can take no more receives from a shared queue.
    pub receives_settled: bool,
    since: Instant,
}

/// A reliable queue pair.
pub struct Queue {
    /// `None` once it has stopped.
    pub pair: Option<QueuePair>,
    pub key: Key,
    pub token: u64,
    pub sends: Sends,
    pub receives: Receives,
    /// The ids of its own receives, which complete in order.
    pub receive_ids: VecDeque<u64>,
    pub domain: usize,
    pub adapter: usize,
    pub lane: usize,
    need: Need,
    options: PathOptions,
    pub connected: bool,
    /// Whether the peer has shown a sign of life since the last round of probes.
    pub heard: bool,
    /// Whether a request has failed, after which completions say nothing new.
    pub send_failed: bool,
    pub ending: Option<Ending>,
    /// Whether all that it held has been given back, so that only its slot remains.
    pub released: bool,
}

impl Queue {
    /// When a stopping queue pair can be destroyed.
    fn finish_time(&self) -> Option<Instant> {
        let ending = self.ending.as_ref()?;
        Some(if !ending.sends_settled && self.sends.awaits_completion() {
            ending.since + FLUSH_PATIENCE
        } else if !ending.receives_settled {
            ending.since + LAST_RECEIVE_PATIENCE
        } else {
            ending.since
        })
    }
}

/// Soft-RoCE takes 7 retries to mean for ever.
const MAX_RETRIES: u8 = 6;

/// The client's ACK timer, cut so that all retries fit in a third of `peer_timeout`. Adapters may
/// take twice as long as they are told to, and the last third is for the probe to be sent.
fn ack_timer(options: &PathOptions, peer_timeout: Duration) -> u8 {
    let one_try =
        peer_timeout.as_nanos() / 3 / (u128::from(options.ack_retry.min(MAX_RETRIES)) + 1);
    let longest = (one_try / 4096).max(2).ilog2().min(31) as u8;
    // 0 means for ever.
    if options.ack_timer == 0 { longest } else { options.ack_timer.min(longest) }
}

impl VerbsFabric {
    pub(super) fn create_queue(&mut self, spec: &QpSpec) -> io::Result<(usize, u32)> {
        let key = self.new_key(self.queues.vacant_key())?;
        let domain = &self.domains[spec.domain.0 as usize];
        let bounce = domain.bounce.as_ref().ok_or_else(gone)?;
        let (receive_depth, receive_sges, shared) = match spec.receives {
            Receives::Own(depth) => (depth.max(1), MAX_DIRECT_SEGMENTS as u32, None),
            Receives::Immediates(depth) => (depth.max(1), 1, None),
            Receives::Shared(id) => (0, 0, Some((id.0 as usize, &self.shared[id.0 as usize]))),
        };
        let shared_queue =
            shared.map(|shared| shared.1.queue.as_ref().ok_or_else(gone)).transpose()?;
        let send_depth = spec.send_depth.saturating_add(EXTRA_DEPTH);
        let need = Need {
            own: send_depth.saturating_add(receive_depth),
            shared: shared.map(|(index, shared)| (index, shared.depth)),
        };
        let adapter = &mut self.adapters[domain.adapter];
        let lane = adapter.reserve(need)?;
        let mut shape = Shape {
            transport: Transport::Reliable,
            key: key.0,
            port: domain.port.info.number,
            pkey_index: spec.options.pkey_index.into(),
            completions: &adapter.lanes[lane].queue,
            shared: shared_queue,
            send_depth,
            send_sges: MAX_DIRECT_SEGMENTS as u32,
            receive_depth,
            receive_sges,
            inline_size: adapter.inline_size,
        };
        // Devices do not say how much they can inline. They only refuse.
        let created = loop {
            match QueuePair::new(&bounce.domain, &shape) {
                Err(_) if shape.inline_size > 0 => {
                    shape.inline_size =
                        if shape.inline_size > 32 { shape.inline_size / 2 } else { 0 };
                }
                result => break result,
            }
        };
        let inline_size = shape.inline_size;
        let stocked = created.and_then(|pair| {
            if let Receives::Immediates(_) = spec.receives {
                let id = key.request_id(Source::Receive, 0);
                (0..receive_depth).try_for_each(|_| pair.post_receive(id, &[]))?;
            }
            Ok(pair)
        });
        let pair = stocked.inspect_err(|_| adapter.release(lane, need))?;
        if std::mem::replace(&mut adapter.inline_size, inline_size) != inline_size {
            let device = &domain.port.info.device;
            tracing::info!("{device} takes {inline_size} bytes inline; longer data is copied");
        }
        let number = pair.number;
        if shared.is_some() {
            adapter.sharing.insert(number, key.0);
        }
        let slot = self.queues.insert(Queue {
            pair: Some(pair),
            key,
            token: spec.token,
            sends: Sends::new(key, spec.send_depth, self.options.signal_rate, inline_size),
            receives: spec.receives,
            receive_ids: VecDeque::new(),
            domain: spec.domain.0 as usize,
            adapter: domain.adapter,
            lane,
            need,
            options: spec.options,
            connected: false,
            heard: true,
            send_failed: false,
            ending: None,
            released: false,
        });
        Ok((slot, number))
    }

    pub(super) fn new_key(&mut self, slot: usize) -> io::Result<Key> {
        if slot >= MAX_SLOTS {
            return Err(io::Error::other(format!("a worker has at most {MAX_SLOTS} queues")));
        }
        self.generation = self.generation.wrapping_add(1);
        Ok(Key::new(slot, self.generation))
    }

    pub(super) fn connect_queue(&mut self, slot: usize, path: &Path) -> Result<(), PathError> {
        let early = |cause| PathError { phase: Phase::MovingToRtr, cause };
        let queue = &mut self.queues[slot];
        let pair = queue.pair.as_ref().filter(|_| queue.ending.is_none());
        let pair = pair.ok_or_else(|| early("the queue pair has stopped".into()))?;
        // GID indexes change when addresses do.
        let known = &self.domains[queue.domain].port;
        let current = self.table.read().get(&known.info.id).cloned();
        let port = current.filter(|port| port.serial == known.serial).unwrap_or(known.clone());
        let remote = QpAddr {
            lid: if path.remote.lid == 0 { path.route.lid } else { path.remote.lid },
            gid: if path.remote.gid.is_zero() { path.route.gid } else { path.remote.gid },
            qpn: path.remote.qpn,
        };
        let remote = port.complete(remote, &self.options.lids).map_err(early)?;
        let (info, ack_timer) = (&port.info, ack_timer(&queue.options, self.options.peer_timeout));
        let link = Link {
            to: port.destination(remote, path.local_gid, &queue.options),
            qpn: remote.qpn,
            mtu: if path.mtu == 0 { info.mtu } else { path.mtu.min(info.mtu) },
            reads_in: path.reads_in.max(1).min(info.limits.max_reads_in),
            reads_out: path.reads_out.max(1).min(info.limits.max_reads_out),
            timers: PathOptions {
                ack_timer,
                ack_retry: queue.options.ack_retry.min(MAX_RETRIES),
                ..queue.options
            },
        };
        let Link { to, qpn, mtu, reads_in, reads_out, .. } = &link;
        pair.ready_to_receive(&link).map_err(|error| {
            early(format!(
                "{} port {}: {error} (to {to}, queue pair {qpn:#x}, MTU {}, {reads_in} reads in)",
                info.device,
                info.number,
                128 << mtu.min(&5),
            ))
        })?;
        pair.ready_to_send(&link).map_err(|error| PathError {
            phase: Phase::MovingToRts,
            cause: format!(
                "{}: {error} (ACK timer {ack_timer}, {reads_out} reads out)",
                info.device
            ),
        })?;
        queue.connected = true;
        if queue.sends.has_queued() {
            self.dirty.push(queue.key);
        }
        self.next_probes.get_or_insert_with(|| Instant::now() + self.options.peer_timeout / 6);
        Ok(())
    }

    /// Posts what a queue pair has queued, and says whether some of it still waits.
    pub(super) fn flush_queue(&mut self, key: Key) -> bool {
        let Some(queue) = live(&mut self.queues, key).filter(|queue| queue.connected) else {
            return false;
        };
        let (Some(pair), Some(bounce)) = (&queue.pair, &mut self.domains[queue.domain].bounce)
        else {
            return false;
        };
        let Err(error) = queue.sends.flush(pair, bounce, &mut self.chain) else {
            return queue.sends.has_queued();
        };
        // It is unknown how many were posted, so nothing may be posted or awaited after them.
        queue.connected = false;
        let cause = format!("the adapter refused a request: {error}");
        if let Some(ending) = self.begin_stop(key, &cause) {
            ending.sends_settled = true;
        }
        false
    }

    /// Sends an empty write on each connection that has been silent for a whole round.
    pub(super) fn probe(&mut self, now: Instant) {
        self.next_probes = None;
        for (_, queue) in self.queues.iter_mut().filter(|(_, queue)| queue.connected) {
            self.next_probes = Some(now + self.options.peer_timeout / 6);
            let busy = queue.sends.awaits_completion() || queue.sends.has_queued();
            if !std::mem::take(&mut queue.heard) && !busy {
                queue.sends.push_probe();
                self.dirty.push(queue.key);
            }
        }
        self.flush_all();
    }

    /// Moves a queue pair to the error state, unless it is ending already.
    pub(super) fn begin_stop(&mut self, key: Key, cause: &str) -> Option<&mut Ending> {
        let queue = live(&mut self.queues, key)?;
        if let (Some(pair), None) = (&queue.pair, &queue.ending) {
            queue.sends.drop_queued();
            let mut sends_settled = false;
            // The first failed completion shows how many unsignalled requests had succeeded.
            if let Some(bounce) = &mut self.domains[queue.domain].bounce
                && std::mem::take(&mut queue.connected)
                && queue.sends.ends_in_silence()
            {
                queue.sends.push_probe();
                sends_settled = queue.sends.flush(pair, bounce, &mut self.chain).is_err();
            }
            sends_settled |= pair.fail().is_err();
            queue.ending = Some(Ending {
                status: Status::FLUSHED,
                vendor_error: 0,
                cause: cause.into(),
                sends_settled,
                receives_settled: !matches!(queue.receives, Receives::Shared(_)),
                since: Instant::now(),
            });
            self.stopping.push(key);
        }
        queue.ending.as_mut()
    }

    /// When the next stopping queue pair can be destroyed.
    pub(super) fn next_finish(&self) -> Option<Instant> {
        self.stopping.iter().filter_map(|key| self.queues.get(key.slot())?.finish_time()).min()
    }

    /// Destroys the stopping queue pairs that have nothing more to say, and reports them.
    pub(super) fn finish_stops(&mut self) {
        let now = Instant::now();
        for key in std::mem::take(&mut self.stopping) {
            let Some(queue) = live(&mut self.queues, key) else { continue };
            if queue.finish_time().is_some_and(|time| time > now) {
                self.stopping.push(key);
            } else {
                self.finish_stop(key);
            }
        }
    }

    /// Destroys a stopping queue pair, which is the one sure way to keep it from memory.
    pub(super) fn finish_stop(&mut self, key: Key) {
        let Some(queue) = live(&mut self.queues, key) else { return };
        let (adapter, lane) = (queue.adapter, queue.lane);
        // Some drivers discard completions along with the queue pair, and others add some.
        self.empty_lane(adapter, lane);
        let number = self.queues[key.slot()].pair.take().map(|pair| pair.number);
        self.empty_lane(adapter, lane);
        self.release_queue(key.slot(), number);
        let queue = &mut self.queues[key.slot()];
        if let Some(Ending { status, vendor_error, cause, .. }) = queue.ending.take() {
            self.news.push(Event::Stopped { qp: queue.token, status, vendor_error, cause });
        }
    }

    /// Gives back what a queue pair with this `number` held, once it is destroyed.
    pub(super) fn release_queue(&mut self, slot: usize, number: Option<u32>) {
        let (queue, Some(number)) = (&mut self.queues[slot], number) else { return };
        let adapter = &mut self.adapters[queue.adapter];
        adapter.release(queue.lane, queue.need);
        adapter.sharing.remove(&number);
        if let Some(bounce) = &mut self.domains[queue.domain].bounce {
            queue.sends.abandon(bounce);
        }
        queue.released = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_end_well_within_the_peer_timeout() {
        let timer = |ack_timer, seconds| {
            let options = PathOptions { ack_timer, ..PathOptions::default() };
            super::ack_timer(&options, Duration::from_secs(seconds))
        };
        // 7 tries of 4.096 µs × 2^18 take 7.5 s, which outlasts a short partition.
        assert_eq!([timer(20, 30), timer(0, 30), timer(14, 30)], [18, 18, 14]);
        assert_eq!([timer(20, 600), timer(20, 0)], [20, 1]);
    }
}
