//! A transport in memory, for tests and the simulation. Its bytes move only when it is told.
//!
//! It behaves as TCP with `sendfile` does. A lent payload is read from its sender's memory only
//! when the receiver takes it. A stream that is dropped with loans out is reset: what is in flight
//! is lost, and what had arrived can still be read.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mix_proto::model::Error;
use proxy_core::Memory;
use proxy_core::fabric::{Path, QpCost, QpId};

use crate::fabric::{Config, SoftFabric, worker_of};
use crate::transport::{Offer, Readiness, Span, Stream, Transport, TransportEvent, first_spans};

/// One direction of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneId(u64);

impl LaneId {
    /// The other direction.
    #[must_use]
    pub fn reverse(self) -> Self {
        Self(self.0 ^ 1)
    }
}

enum Chunk<M> {
    Bytes(Vec<u8>),
    Lent { memory: M, offset: u64, len: usize },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    None,
    /// The writer has finished, which the reader learns after the last byte.
    InFlight,
    Arrived,
    Reset,
}

struct Lane<M> {
    chunks: VecDeque<Chunk<M>>,
    /// Bytes written, delivered and read since the start, and read of the first chunk.
    written: u64,
    delivered: u64,
    read: u64,
    read_of_first: usize,
    end: End,
    /// The worker at the reading end, and the queue pair that watches it there.
    worker: u16,
    reader: Option<QpId>,
    reader_gone: bool,
    /// The writer found it full.
    blocked: bool,
}

impl<M: Memory> Lane<M> {
    fn new(worker: u16) -> Self {
        Self {
            chunks: VecDeque::new(),
            written: 0,
            delivered: 0,
            read: 0,
            read_of_first: 0,
            end: End::None,
            worker,
            reader: None,
            reader_gone: false,
            blocked: false,
        }
    }

    /// Fills `into` with bytes that have been delivered.
    fn read(&mut self, mut into: &mut [u8]) {
        self.read += into.len() as u64;
        while !into.is_empty() {
            let (chunk, at) = (&self.chunks[0], self.read_of_first);
            let size = match chunk {
                Chunk::Bytes(bytes) => bytes.len(),
                Chunk::Lent { len, .. } => *len,
            };
            let (part, rest) = into.split_at_mut(into.len().min(size - at));
            match chunk {
                Chunk::Bytes(bytes) => part.copy_from_slice(&bytes[at..][..part.len()]),
                Chunk::Lent { memory, offset, .. } => memory.read(offset + at as u64, part),
            }
            self.read_of_first += part.len();
            if self.read_of_first == size {
                self.chunks.pop_front();
                self.read_of_first = 0;
            }
            into = rest;
        }
    }
}

/// A [`TransportEvent`] whose stream is still only the lane that it reads.
enum Mail {
    Offered { incoming: LaneId, from: u32, to: u32, tenant: String },
    Dialed(QpId, Option<LaneId>),
    Ready(QpId),
}

struct Shared<M> {
    lanes: BTreeMap<LaneId, Lane<M>>,
    next_lane: u64,
    /// By worker.
    mail: BTreeMap<u16, VecDeque<Mail>>,
    random: fastrand::Rng,
    allocate: fn(u64) -> M,
    window: usize,
    lend_threshold: u32,
    reads: u64,
}

impl<M> Shared<M> {
    fn lane(&mut self, id: LaneId) -> &mut Lane<M> {
        self.lanes.get_mut(&id).expect("a lane lasts as long as either end")
    }

    /// Has the queue pair that reads `id` look at both directions.
    fn wake(&mut self, id: LaneId) {
        if let Some(&Lane { worker, reader: Some(qp), .. }) = self.lanes.get(&id)
            && let Some(mail) = self.mail.get_mut(&worker)
        {
            mail.push_back(Mail::Ready(qp));
        }
    }

    fn reset(&mut self, id: LaneId) {
        for id in [id, id.reverse()] {
            if let Some(lane) = self.lanes.get_mut(&id) {
                (lane.end, lane.written) = (End::Reset, lane.delivered);
            }
            self.wake(id);
        }
    }

    /// Drops the end that reads `incoming`.
    fn close(&mut self, incoming: LaneId, reset: bool) {
        let lane = self.lane(incoming);
        (lane.reader, lane.reader_gone) = (None, true);
        // As in TCP, closing with unread bytes resets the stream.
        if reset || lane.read < lane.delivered {
            self.reset(incoming);
        }
        let outgoing = self.lane(incoming.reverse());
        if outgoing.reader_gone {
            self.lanes.remove(&incoming);
            self.lanes.remove(&incoming.reverse());
        } else if outgoing.end == End::None {
            outgoing.end = End::InFlight;
        }
    }
}

/// All the streams between any number of workers. Clones share them.
pub struct Network<M>(Rc<RefCell<Shared<M>>>);

impl<M> Clone for Network<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Memory> Network<M> {
    /// `seed` decides keys and numbers. `allocate` gives zeroed memory.
    pub fn new(seed: u64, allocate: fn(u64) -> M) -> Self {
        Self(Rc::new(RefCell::new(Shared {
            lanes: BTreeMap::new(),
            next_lane: 0,
            mail: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
            allocate,
            window: 64 << 10,
            lend_threshold: 1 << 10,
            reads: 0,
        })))
    }

    /// Sets how many unread bytes a lane holds, and the least payload that new streams are lent.
    /// Neither may be 0.
    pub fn tune(&self, window: usize, lend_threshold: u32) {
        let shared = &mut *self.0.borrow_mut();
        (shared.window, shared.lend_threshold) = (window, lend_threshold);
    }

    /// A worker's fabric. Streams find it by `worker` alone, so that must be unique in the network.
    /// Dropping it is a crash.
    pub fn fabric(&self, worker: u16, peer_timeout: Duration, now: Instant) -> SoftFabric<Port<M>> {
        let config = Config { worker, peer_timeout, listen_port: 7468 };
        SoftFabric::new(self.port(worker), config, now)
    }

    /// A worker's transport by itself, for a test that plays a peer.
    pub fn port(&self, worker: u16) -> Port<M> {
        let taken = self.0.borrow_mut().mail.insert(worker, VecDeque::new()).is_some();
        assert!(!taken, "there is a worker {worker} already");
        Port { network: self.clone(), worker }
    }

    /// The lanes that have something to deliver, oldest first.
    pub fn in_flight(&self) -> Vec<LaneId> {
        let busy = |lane: &Lane<M>| lane.delivered < lane.written || lane.end == End::InFlight;
        self.0.borrow().lanes.iter().filter(|(_, lane)| busy(lane)).map(|(id, _)| *id).collect()
    }

    /// The workers that a lane leads from and to, unless it is gone.
    pub fn ends(&self, id: LaneId) -> Option<(u16, u16)> {
        let lanes = &self.0.borrow().lanes;
        Some((lanes.get(&id.reverse())?.worker, lanes.get(&id)?.worker))
    }

    /// Lets at most `limit` bytes of a lane arrive, and its end if they were the last.
    pub fn deliver(&self, id: LaneId, limit: usize) {
        let shared = &mut *self.0.borrow_mut();
        let Some(lane) = shared.lanes.get_mut(&id) else { return };
        if lane.reader_gone {
            return shared.reset(id);
        }
        lane.delivered = lane.written.min(lane.delivered.saturating_add(limit as u64));
        if lane.end == End::InFlight && lane.delivered == lane.written {
            lane.end = End::Arrived;
        }
        shared.wake(id);
    }

    /// Lets everything arrive. Returns whether there was anything.
    pub fn deliver_all(&self) -> bool {
        let lanes = self.in_flight();
        for id in &lanes {
            self.deliver(*id, usize::MAX);
        }
        !lanes.is_empty()
    }

    /// Breaks a lane's stream in both directions.
    pub fn reset(&self, id: LaneId) {
        self.0.borrow_mut().reset(id);
    }

    /// How often a stream has been asked for bytes, which on a socket is a system call.
    pub fn reads(&self) -> u64 {
        self.0.borrow().reads
    }

    /// How many streams have an end that is not closed.
    pub fn open_streams(&self) -> usize {
        self.0.borrow().lanes.len() / 2
    }
}

/// One worker's [`Transport`].
pub struct Port<M> {
    network: Network<M>,
    worker: u16,
}

impl<M> Port<M> {
    /// Whether it has an event for its fabric's next poll, as would wake a real worker.
    pub fn has_event(&self) -> bool {
        !self.network.0.borrow().mail[&self.worker].is_empty()
    }
}

impl<M: Memory> Transport for Port<M> {
    type Memory = M;
    type Stream = Pipe<M>;

    fn allocate(&mut self, len: u64) -> Result<M, Error> {
        let allocate = self.network.0.borrow().allocate;
        Ok(allocate(len))
    }

    fn random(&mut self) -> Result<u32, Error> {
        Ok(self.network.0.borrow_mut().random.u32(..))
    }

    fn cost(&self, _path: &Path) -> QpCost {
        QpCost { descriptors: 1, ..QpCost::default() }
    }

    fn dial(&mut self, qp: QpId, from: u32, path: &Path) -> Result<(), String> {
        let shared = &mut *self.network.0.borrow_mut();
        let (to, tenant, ours) = (path.remote.qpn, path.tenant.clone(), LaneId(shared.next_lane));
        shared.next_lane += 2;
        let opened = shared.mail.get_mut(&worker_of(to)).map(|mail| {
            mail.push_back(Mail::Offered { incoming: ours.reverse(), from, to, tenant });
            shared.lanes.insert(ours, Lane::new(self.worker));
            shared.lanes.insert(ours.reverse(), Lane::new(worker_of(to)));
            ours
        });
        shared.mail.entry(self.worker).or_default().push_back(Mail::Dialed(qp, opened));
        Ok(())
    }

    fn cancel_dial(&mut self, qp: QpId) {
        let shared = &mut *self.network.0.borrow_mut();
        let mail = shared.mail.entry(self.worker).or_default();
        let at = mail.iter().position(|mail| matches!(mail, Mail::Dialed(id, _) if *id == qp));
        if let Some(Mail::Dialed(_, Some(incoming))) = at.and_then(|at| mail.remove(at)) {
            shared.close(incoming, false);
        }
    }

    fn watch(&mut self, qp: QpId, stream: &mut Pipe<M>) -> io::Result<()> {
        self.network.0.borrow_mut().lane(stream.incoming).reader = Some(qp);
        Ok(())
    }

    fn poll_event(&mut self) -> Option<TransportEvent<Pipe<M>>> {
        let mail = self.network.0.borrow_mut().mail.get_mut(&self.worker)?.pop_front()?;
        let pipe = |incoming| Pipe { network: self.network.clone(), incoming, resets: false };
        Some(match mail {
            Mail::Offered { incoming, from, to, tenant } => {
                TransportEvent::Offered(Offer { stream: pipe(incoming), from, to, tenant })
            }
            Mail::Dialed(qp, incoming) => {
                let refused = || "cannot open a stream: there is no such worker".into();
                TransportEvent::Dialed(qp, incoming.map(pipe).ok_or_else(refused))
            }
            Mail::Ready(qp) => TransportEvent::Ready(qp, Readiness::BOTH),
        })
    }
}

impl<M> Drop for Port<M> {
    fn drop(&mut self) {
        let shared = &mut *self.network.0.borrow_mut();
        for mail in shared.mail.remove(&self.worker).unwrap_or_default() {
            if let Mail::Offered { incoming, .. } | Mail::Dialed(_, Some(incoming)) = mail {
                shared.close(incoming, true);
            }
        }
    }
}

/// One end of a stream.
pub struct Pipe<M> {
    network: Network<M>,
    incoming: LaneId,
    /// It has been lent memory, so dropping it resets the stream.
    resets: bool,
}

impl<M: Memory> Stream for Pipe<M> {
    type Memory = M;

    fn lend_threshold(&self) -> u32 {
        self.network.0.borrow().lend_threshold
    }

    fn send(&mut self, bytes: &[u8], lent: &[Span<'_, M>]) -> io::Result<usize> {
        let shared = &mut *self.network.0.borrow_mut();
        let window = shared.window;
        let lane = shared.lane(self.incoming.reverse());
        if lane.end != End::None {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let room = window.saturating_sub((lane.written - lane.read) as usize);
        if room == 0 {
            lane.blocked = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let mut taken = bytes.len().min(room);
        if taken > 0 {
            lane.chunks.push_back(Chunk::Bytes(bytes[..taken].to_vec()));
        }
        for Span { memory, offset, len } in first_spans(lent.iter().copied(), room - taken) {
            lane.chunks.push_back(Chunk::Lent { memory: memory.clone(), offset, len });
            self.resets = true;
            taken += len;
        }
        lane.written += taken as u64;
        Ok(taken)
    }

    fn scatters(&self) -> bool {
        true
    }

    fn receive(&mut self, direct: &[Span<'_, M>], scratch: &mut [u8]) -> io::Result<(usize, bool)> {
        let shared = &mut *self.network.0.borrow_mut();
        shared.reads += 1;
        let lane = shared.lane(self.incoming);
        let (unread, end) = ((lane.delivered - lane.read) as usize, lane.end);
        match end {
            _ if unread > 0 => {}
            End::Arrived => return Ok((0, true)),
            End::Reset => return Err(io::ErrorKind::ConnectionReset.into()),
            End::None | End::InFlight => return Err(io::ErrorKind::WouldBlock.into()),
        }
        let mut len = 0;
        for span in direct {
            let mut bytes = vec![0; span.len.min(unread - len)];
            lane.read(&mut bytes);
            span.memory.place(span.offset, &bytes);
            len += bytes.len();
        }
        let rest = scratch.len().min(unread - len);
        lane.read(&mut scratch[..rest]);
        if std::mem::take(&mut lane.blocked) {
            shared.wake(self.incoming.reverse());
        }
        Ok((len + rest, len + rest == unread && matches!(end, End::None | End::InFlight)))
    }

    fn finish(&mut self, nothing_lent: bool) {
        self.resets &= !nothing_lent;
        let shared = &mut *self.network.0.borrow_mut();
        let lane = shared.lane(self.incoming.reverse());
        if lane.end == End::None {
            lane.end = End::InFlight;
        }
    }

    fn is_reset(&self) -> bool {
        self.network.0.borrow().lanes[&self.incoming].end == End::Reset
    }

    fn is_known_reset(&self) -> bool {
        self.is_reset()
    }

    fn progress(&self) -> u64 {
        self.network.0.borrow().lanes[&self.incoming.reverse()].delivered
    }
}

impl<M> Drop for Pipe<M> {
    fn drop(&mut self) {
        self.network.0.borrow_mut().close(self.incoming, self.resets);
    }
}
