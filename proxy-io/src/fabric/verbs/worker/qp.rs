//! The life of a reliable queue pair: created, connected, probed, stopped.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcm_proto::Phase;
use mix_proto::model::{PathOptions, Status};
use proxy_core::fabric::{Event, PathError, Payload, QpCost, QpSpec, Receives, Sge, Work};

use super::adapter::{Adapter, Reservation};
use super::bounce::Bounce;
use super::ids::{Key, Source};
use super::regions::{PostedReceive, RegionTable};
use super::send_queue::SendQueue;
use super::srq::Srq;
use crate::fabric::verbs::port::{Port, mtu_bytes};
use crate::fabric::verbs::sys::{
    self, Chain, Completion, DeviceFault, PathAttributes, QpAttributes, QpFault, QpSize, QueuePair,
    SendData, Transport, gone,
};

/// How long a stopping queue pair waits for its send queue to be flushed, which takes microseconds
/// unless the device has failed.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
/// How long it waits to hear that it holds no shared receive. Not every driver ever says so.
const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(20);
/// Bytes of a completion queue's entry.
const COMPLETION_SIZE: u64 = 64;

/// Why a queue pair stops.
#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("it was stopped on this side")]
    Asked,
    /// All that is known so far is that the adapter is flushing it.
    #[error("the adapter stopped the queue pair, most likely for a request of the peer's")]
    Flushed,
    #[error("{0}")]
    Adapter(QpFault),
    #[error("{status}")]
    RequestFailed { status: Status, vendor_error: u32 },
    #[error("a receive failed: {0}")]
    ReceiveFailed(Status),
    #[error("the adapter refused a request: {0}")]
    RequestRefused(io::Error),
    #[error("the adapter refused a receive: {0}")]
    ReceiveRefused(io::Error),
    #[error("a request names memory that is not registered")]
    NotRegistered,
    #[error("the peer sent a message where only ring entries are taken")]
    UnexpectedSend,
    #[error("the port's MTU was lowered to {now}, and the connection uses {used}")]
    MtuLowered { now: u32, used: u32 },
    #[error("{0} is gone: {1}")]
    DeviceGone(String, DeviceFault),
}

struct Ending {
    cause: Cause,
    /// Whether no more requests can turn out to have succeeded.
    sends_settled: bool,
    /// Whether it can take no more receives from a shared queue.
    receives_settled: bool,
    since: Instant,
}

enum State {
    Idle(QueuePair),
    Connected {
        pair: QueuePair,
        mtu: u8,
    },
    /// In the error state, while its last completions come in.
    Stopping(QueuePair, Ending),
    /// Destroyed at the adapter. Its cause is still to be reported.
    Destroyed(Option<Cause>),
}

/// Where a queue pair's completions go.
#[derive(Clone, Copy)]
pub struct Placement {
    pub adapter: usize,
    pub cq: usize,
    pub reservation: Reservation,
}

/// A reliable queue pair.
pub struct Qp {
    state: State,
    pub key: Key,
    pub token: u64,
    pub number: u32,
    pub domain: usize,
    pub options: PathOptions,
    /// `None` once all that it held has been given back, so that only its slot remains.
    pub placement: Option<Placement>,
    pub cost: QpCost,
    sends: SendQueue,
    receives: Receives,
    /// Its own receives, which complete in order.
    posted_receives: VecDeque<PostedReceive>,
    received: u64,
    /// Whether the peer has shown a sign of life since the last round of probes.
    heard: bool,
}

/// Creates the adapter's queue pair, ready to take receives.
fn create(
    domain: &Arc<sys::Domain>,
    wanted: QpAttributes<'_>,
    port: u8,
    pkey_index: u16,
) -> io::Result<QueuePair> {
    let pair = match QueuePair::new(domain, &wanted) {
        // mlx5 limits a queue's bytes, so a very deep one may fit only with smaller entries.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput && wanted.size.inline > 0 => {
            let size = QpSize { inline: 0, ..wanted.size };
            QueuePair::new(domain, &QpAttributes { size, ..wanted })
        }
        result => result,
    }?;
    let (asked, granted) = (wanted.size.receives, pair.size.receives);
    if granted < asked {
        let message = format!("{} grants {granted} of {asked} receives", domain.context.name);
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    pair.bind(port, pkey_index)?;
    Ok(pair)
}

impl Qp {
    /// Creates one, with room in a completion queue of the adapter at `index`.
    pub fn new(
        key: Key,
        spec: &QpSpec,
        (port, domain): (&Port, &Arc<sys::Domain>),
        (index, adapter): (usize, &mut Adapter),
        srq: Option<&Srq>,
        signal_rate: u32,
    ) -> io::Result<Self> {
        let context = &domain.context;
        let (receives, receive_sges) = match spec.receives {
            Receives::Own(depth) => (depth.max(1), context.max_sges),
            Receives::Immediates(depth) => (depth.max(1), 1),
            Receives::Shared(_) => (0, 0),
        };
        // Drivers round each queue up to a power of two, so one spare entry could double it.
        let sends = context.queue_size(spec.send_depth.min(context.limits.max_qp_wr).max(2));
        let size = QpSize {
            sends,
            send_sges: context.max_sges,
            receives: if srq.is_some() { 0 } else { context.queue_size(receives) },
            receive_sges,
            inline: port.inline_size,
        };
        let shared = srq.map(|srq| srq.queue.as_ref().ok_or_else(gone)).transpose()?;
        let reservation = Reservation {
            own: sends.saturating_add(receives),
            shared: srq.map(|srq| (srq.key.slot(), srq.depth)),
        };
        let cq = adapter.reserve(reservation)?;
        let (transport, completions) = (Transport::Reliable, &adapter.cqs[cq].queue);
        let wanted = QpAttributes { transport, key: key.0, completions, shared, size };
        let pair = create(domain, wanted, port.info.number, port.pkey_index_for(&spec.options))
            .and_then(|pair| {
                if let Receives::Immediates(_) = spec.receives {
                    let id = key.request_id(Source::Receive, 0);
                    (0..receives).try_for_each(|_| pair.post_receive(id, &[]))?;
                }
                Ok(pair)
            })
            .inspect_err(|_| adapter.release(cq, reservation))?;
        if srq.is_some() {
            adapter.sharing.insert(pair.number, key);
        }
        let memory = pair.size.bytes() + u64::from(reservation.own) * COMPLETION_SIZE;
        Ok(Self {
            key,
            token: spec.token,
            number: pair.number,
            domain: spec.domain.0 as usize,
            options: spec.options,
            placement: Some(Placement { adapter: index, cq, reservation }),
            cost: QpCost { adapter_queues: 1, mappings: 2, memory, ..QpCost::default() },
            sends: SendQueue::new(
                key,
                spec.send_depth,
                pair.size,
                signal_rate,
                context.blames_exactly(),
            ),
            receives: spec.receives,
            posted_receives: VecDeque::new(),
            received: 0,
            heard: true,
            state: State::Idle(pair),
        })
    }

    /// The adapter's queue pair, unless it is ending.
    #[inline]
    fn open_pair(&self) -> Option<&QueuePair> {
        match &self.state {
            State::Idle(pair) | State::Connected { pair, .. } => Some(pair),
            State::Stopping(..) | State::Destroyed(_) => None,
        }
    }

    /// Whether it is ready to send.
    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected { .. })
    }

    /// Whether [`Self::flush`] has something to post.
    #[inline]
    pub fn is_dirty(&self) -> bool {
        self.is_connected() && self.sends.has_queued()
    }

    /// Whether it waits for [`Self::finish_time`].
    #[inline]
    pub fn is_stopping(&self) -> bool {
        matches!(self.state, State::Stopping(..))
    }

    /// A number that changes while it moves data.
    pub fn progress(&mut self) -> u64 {
        self.sends.progress() + self.received
    }

    /// Makes it ready to receive and send.
    pub fn connect(&mut self, port: &Port, path: &PathAttributes) -> Result<(), PathError> {
        let State::Idle(pair) = &self.state else {
            let cause = "the queue pair has stopped".into();
            return Err(PathError { phase: Phase::MovingToRtr, cause });
        };
        let PathAttributes { to, qpn, mtu, reads_in, reads_out, timers } = path;
        let (device, number) = (&port.info.device, port.info.number);
        pair.ready_to_receive(path).map_err(|error| PathError {
            phase: Phase::MovingToRtr,
            cause: format!(
                "{device} port {number}: {error} (to {to}, queue pair {qpn:#x}, MTU {}, {reads_in} \
                 reads in)",
                mtu_bytes(*mtu),
            ),
        })?;
        pair.ready_to_send(path).map_err(|error| PathError {
            phase: Phase::MovingToRts,
            cause: format!(
                "{device}: {error} (ACK timer {}, {reads_out} reads out)",
                timers.ack_timer
            ),
        })?;
        if let State::Idle(pair) = std::mem::replace(&mut self.state, State::Destroyed(None)) {
            self.state = State::Connected { pair, mtu: *mtu };
        }
        Ok(())
    }

    /// Stops it if its packets no longer fit the port, which would drop them without a word.
    pub fn follow(&mut self, port: &Port) {
        if let State::Connected { mtu, .. } = self.state
            && port.info.active
            && mtu > port.info.mtu
        {
            self.stop(Cause::MtuLowered { now: mtu_bytes(port.info.mtu), used: mtu_bytes(mtu) });
        }
    }

    /// Queues a request.
    #[inline]
    pub fn post(&mut self, work: &Work<'_>, regions: &RegionTable) {
        if self.open_pair().is_none() {
            return;
        }
        let data = match work.payload {
            Payload::Inline(bytes) => Some(self.sends.stash(bytes)),
            Payload::Sges(sges) => regions.translate(sges).map(SendData::Sges),
        };
        match data {
            Some(data) => self.sends.push(work.op, data, work.solicited, work.lazy),
            None => self.stop(Cause::NotRegistered),
        }
    }

    /// Posts a receive.
    #[inline]
    pub fn post_receive(&mut self, id: u64, sges: &[Sge], regions: &mut RegionTable) {
        let Some(pair) = self.open_pair() else { return };
        let Some(list) = regions.translate(sges) else { return self.stop(Cause::NotRegistered) };
        match pair.post_receive(self.key.request_id(Source::Receive, 0), &list) {
            Ok(()) => self.posted_receives.push_back(regions.hold(id, sges)),
            Err(error) => self.stop(Cause::ReceiveRefused(error)),
        }
    }

    /// Posts what it has queued, as far as there is room.
    pub fn flush(&mut self, bounce: &mut Bounce, chain: &mut Chain) {
        let State::Connected { pair, .. } = &self.state else { return };
        if let Err(error) = self.sends.flush(pair, bounce, chain) {
            // It is unknown how many were posted, so nothing may be posted or awaited after them.
            self.end(Cause::RequestRefused(error), true);
        }
    }

    /// Queues an empty write if the connection has been silent since the last call.
    pub fn probe(&mut self) {
        let busy = self.sends.awaits_completion() || self.sends.has_queued();
        if !std::mem::take(&mut self.heard) && !busy && self.is_connected() {
            self.sends.push_probe();
        }
    }

    /// Takes a completion of its send queue.
    #[inline]
    pub fn sent(
        &mut self,
        number: u32,
        completion: &Completion,
        bounce: &mut Bounce,
        events: &mut Vec<Event>,
    ) {
        self.heard = true;
        match self.sends.complete(number, completion, self.token, bounce, events) {
            Ok(()) => {}
            Err(Status::FLUSHED) => self.end(Cause::Flushed, true),
            Err(status) => {
                let vendor_error = completion.0.vendor_err;
                self.end(Cause::RequestFailed { status, vendor_error }, true);
            }
        }
    }

    /// Takes a completion of its own receive queue.
    #[inline]
    pub fn received(
        &mut self,
        completion: &Completion,
        regions: &mut RegionTable,
        events: &mut Vec<Event>,
    ) {
        if completion.status() == Status::FLUSHED {
            self.stop(Cause::Flushed);
        } else if !matches!(self.receives, Receives::Immediates(_)) {
            if let Some(receive) = self.posted_receives.pop_front() {
                self.used_up(receive, completion, regions, events);
            }
        } else if let Some(data) = completion.immediate().filter(|_| completion.is_write()) {
            (self.heard, self.received) = (true, self.received + 1);
            events.push(Event::Immediate { qp: self.token, data });
            let restock = |pair: &QueuePair| pair.post_receive(completion.0.wr_id, &[]);
            if let Some(Err(error)) = self.open_pair().map(restock) {
                self.stop(Cause::ReceiveRefused(error));
            }
        } else {
            self.stop(Cause::UnexpectedSend);
        }
    }

    /// Reports a receive, of its own or from a shared queue.
    #[inline]
    pub fn used_up(
        &mut self,
        receive: PostedReceive,
        completion: &Completion,
        regions: &mut RegionTable,
        events: &mut Vec<Event>,
    ) {
        (self.heard, self.received) = (true, self.received + 1);
        let status = regions.complete(receive, self.token, completion, events);
        if !status.is_ok() {
            self.stop(Cause::ReceiveFailed(status));
        }
    }

    /// Notes that it will take no more receives from its shared queue.
    pub fn took_last_receive(&mut self) {
        self.stop(Cause::Flushed);
        if let State::Stopping(_, ending) = &mut self.state {
            ending.receives_settled = true;
        }
    }

    /// Moves it to the error state, unless it is ending already.
    pub fn stop(&mut self, cause: Cause) {
        self.end(cause, false);
    }

    #[cold]
    fn end(&mut self, cause: Cause, mut sends_settled: bool) {
        self.state = match std::mem::replace(&mut self.state, State::Destroyed(None)) {
            State::Idle(pair) | State::Connected { pair, .. } => {
                self.sends.drop_queued();
                sends_settled = sends_settled || self.sends.close(&pair).is_err();
                sends_settled |= pair.fail().is_err();
                let receives_settled = !matches!(self.receives, Receives::Shared(_));
                let since = Instant::now();
                State::Stopping(pair, Ending { cause, sends_settled, receives_settled, since })
            }
            State::Stopping(pair, mut ending) => {
                // The first cause stands, unless a later one knows more.
                if let (_, Cause::RequestFailed { .. }) | (Cause::Flushed, Cause::Adapter(_)) =
                    (&ending.cause, &cause)
                {
                    ending.cause = cause;
                }
                ending.sends_settled |= sends_settled;
                State::Stopping(pair, ending)
            }
            State::Destroyed(Some(_)) if matches!(cause, Cause::RequestFailed { .. }) => {
                State::Destroyed(Some(cause))
            }
            destroyed @ State::Destroyed(_) => destroyed,
        };
    }

    /// When a stopping queue pair has no more to say.
    pub fn finish_time(&self) -> Option<Instant> {
        let State::Stopping(_, ending) = &self.state else { return None };
        Some(if !ending.sends_settled && self.sends.awaits_completion() {
            ending.since + FLUSH_PATIENCE
        } else if !ending.receives_settled {
            ending.since + LAST_RECEIVE_PATIENCE
        } else {
            ending.since
        })
    }

    /// Destroys the adapter's queue pair, which is the one sure way to keep it from memory.
    pub fn destroy(&mut self) {
        if let State::Stopping(_, ending) =
            std::mem::replace(&mut self.state, State::Destroyed(None))
        {
            self.state = State::Destroyed(Some(ending.cause));
        }
    }

    /// Gives back what its requests and receives held, once it is destroyed. Returns its last
    /// event, if it had been stopped.
    pub fn release(
        &mut self,
        bounce: Option<&mut Bounce>,
        regions: &mut RegionTable,
    ) -> Option<Event> {
        if let Some(bounce) = bounce {
            self.sends.abandon(bounce);
        }
        for receive in self.posted_receives.drain(..) {
            regions.release(receive);
        }
        let State::Destroyed(cause) = &mut self.state else { return None };
        let cause = cause.take()?;
        let (status, vendor_error) = match cause {
            Cause::RequestFailed { status, vendor_error } => (status, vendor_error),
            _ => (Status::FLUSHED, 0),
        };
        Some(Event::Stopped { qp: self.token, status, vendor_error, cause: cause.to_string() })
    }
}
