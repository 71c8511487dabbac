//! The verbs model, as one worker sees it.

use std::collections::VecDeque;

use mcm_proto::{ATOMICS_IN_DOUBT, Gid, PortId, QpAddr, Route};
use mix_proto::model::{Access, CompletionFlags, Error, ErrorCode, Op, PathOptions, Status};

use crate::budget::Budget;
use crate::memory::Memory;

/// The most pieces of local memory in one request or receive.
pub const MAX_SGES: usize = mix_proto::model::MAX_DIRECT_SEGMENTS;

/// A protection domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DomainId(pub u32);
/// Registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionId(pub u32);
/// A reliable queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpId(pub u32);
/// A shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub u32);

/// Memory to register.
#[derive(Clone, Debug)]
pub struct Registration<M> {
    /// The domain whose queue pairs may use it.
    pub domain: DomainId,
    /// The fabric keeps this until it no longer touches the memory.
    pub memory: M,
    /// The first byte, within `memory`.
    pub offset: u64,
    /// Bytes; never 0.
    pub len: u64,
    /// What peers call the first byte. Equal to `offset` modulo the page size.
    pub addr: u64,
    /// The rights. Remote write and atomics come with local write.
    pub access: Access,
}

/// A registration in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registered {
    /// For local use.
    pub id: RegionId,
    /// For peers; never 0.
    pub key: u32,
}

/// Local registered memory, checked by the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    /// The registration.
    pub region: RegionId,
    /// Bytes; never 0.
    pub len: u32,
    /// From the registration's first byte.
    pub offset: u64,
}

/// Where a queue pair's receives come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    /// Its own queue, of this depth.
    Own(u32),
    /// A shared queue.
    Shared(SrqId),
    /// It takes only writes with immediate, each reported as [`Event::Immediate`]. The fabric
    /// keeps this many empty receives posted by itself.
    Immediates(u32),
}

/// A queue pair to create.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// Names it in events.
    pub token: u64,
    /// Its domain.
    pub domain: DomainId,
    /// The caller never has more requests outstanding than this.
    pub send_depth: u32,
    /// Its receives.
    pub receives: Receives,
    /// The partition and, later, the path.
    pub options: PathOptions,
}

/// The way to a peer's queue pair. Both PSNs are 1.
#[derive(Clone, Debug)]
pub struct Path {
    /// Whose connection it is; empty for the default tenant.
    pub tenant: String,
    /// The peer's queue pair. Its GID may be zero; `route` then supplies it.
    pub remote: QpAddr,
    /// The peer's connection service.
    pub route: Route,
    /// The GID to send from.
    pub local_gid: Gid,
    /// True on the side that sent the REQ, which connects second.
    pub active: bool,
    /// The agreed MTU code.
    pub mtu: u8,
    /// Reads and atomics to accept at once.
    pub reads_in: u8,
    /// Reads and atomics to have on the wire; the fabric queues more.
    pub reads_out: u8,
}

/// Why a queue pair would not connect.
#[derive(Clone, Debug)]
pub struct PathError {
    /// Moving to RTR or to RTS.
    pub phase: mcm_proto::Phase,
    /// The system's words, and the attributes at fault.
    pub cause: String,
}

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// At most 256 bytes, copied during the call, whether or not the device can inline. Empty for
    /// atomics and for requests without data.
    Inline(&'a [u8]),
    /// One to four pieces.
    Sges(&'a [Sge]),
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    /// What to do. Without data, the remote key and address are not checked.
    pub op: Op,
    /// With what.
    pub payload: Payload<'a>,
    /// The verbs flag.
    pub solicited: bool,
    /// Nobody waits for it: its completion may be held back until a later request that is not lazy
    /// completes, or half the send queue is outstanding. It is still sent at once.
    pub lazy: bool,
}

/// What the fabric reports. `qp` is the queue pair's token; its events keep their order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Event {
    /// The oldest `count` outstanding requests, none an atomic, have succeeded at the target.
    Done { qp: u64, count: u32 },
    /// The oldest outstanding request, an atomic, has succeeded and found `value`.
    AtomicDone { qp: u64, value: u64 },
    /// A receive is used up: by a write if `immediate` is set and `flags` lacks `IMMEDIATE`, else
    /// by a send. `len` is the message's length in both cases.
    Received {
        qp: u64,
        id: u64,
        status: Status,
        len: u32,
        immediate: Option<[u8; 4]>,
        flags: CompletionFlags,
    },
    /// A write with immediate has landed; see [`Receives::Immediates`].
    Immediate { qp: u64, data: [u8; 4] },
    /// Its stream has opened; see [`Fabric::await_open`].
    Opened { qp: u64 },
    /// The queue pair's last event: it is dead, and touches no memory any more. `status` belongs
    /// to the oldest outstanding request, if there is one; it is `FLUSHED` if that request was not
    /// at fault. Other requests and its own receives get no event. A receive that it had taken
    /// from a shared queue was reported before.
    Stopped { qp: u64, status: Status, vendor_error: u32, cause: String },
    /// Ends [`Fabric::begin_register`].
    Registered { token: u64, result: Result<Registered, Error> },
    /// Ends [`Fabric::begin_deregister`].
    Deregistered { token: u64 },
}

/// What a connected queue pair takes from the daemon's budgets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct QpCost {
    pub descriptors: u64,
    pub mappings: u64,
    pub adapter_queues: u64,
    /// Bytes.
    pub memory: u64,
}

/// What the fabric knows about the stream under a queue pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamStatus {
    /// The smoothed round-trip time, in microseconds.
    pub rtt_us: u32,
    /// Segments sent again, in all.
    pub retransmissions: u32,
    /// Why it does not move now, if the fabric can tell.
    pub stall: Option<&'static str>,
}

/// How far one side has got with the other's requests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Executed {
    /// How many it has carried out. It wraps.
    pub count: u32,
    /// What the last atomics among them found, oldest first.
    pub atomics: VecDeque<u64>,
}

impl Executed {
    /// Remembers what an atomic found, in case its answer is lost.
    pub fn found(&mut self, value: u64) {
        if self.atomics.len() == ATOMICS_IN_DOUBT {
            self.atomics.pop_front();
        }
        self.atomics.push_back(value);
    }

    /// Adds what was carried out next.
    pub fn append(&mut self, later: Self) {
        self.count = self.count.wrapping_add(later.count);
        later.atomics.into_iter().for_each(|value| self.found(value));
    }
}

/// A fabric. No call blocks on a peer.
///
/// A queue pair carries its requests out in order, except that a read may see a later write. The
/// last byte of a write, send or read is stored last if the port's limits say `in_order`. A send
/// without a receive waits for one. A peer that vanishes stops the queue pair within the configured
/// time, even an idle one.
pub trait Fabric {
    /// The memory that it registers.
    type Memory: Memory;

    /// Zeroed private memory, which costs nothing until it is touched or registered.
    fn allocate(&mut self, len: u64) -> Result<Self::Memory, Error>;

    /// The address to register a byte under wherever the caller may choose, if the fabric cares.
    /// An adapter needs a second registration for memory that peers know by any other.
    fn own_address(&self, _memory: &Self::Memory, _offset: u64) -> Option<u64> {
        None
    }
    /// Whether [`Self::register`] and [`Self::deregister`] cost so little that each segment of a
    /// transfer can have a registration of its own.
    fn registers_cheaply(&self) -> bool {
        true
    }

    /// Creates a protection domain.
    fn create_domain(&mut self, port: PortId) -> Result<DomainId, Error>;
    /// Destroys one whose queues are destroyed and whose regions are, or are being, deregistered.
    fn destroy_domain(&mut self, domain: DomainId);

    /// Registers the daemon's own small buffers, at once.
    fn register(&mut self, what: Registration<Self::Memory>) -> Result<Registered, Error>;
    /// Whether it has [`Self::register_as`] and [`Self::executed`], without which a direct domain
    /// cannot outlive the process.
    fn can_hand_over(&self) -> bool {
        false
    }

    /// Says that nobody looks at a region's bytes before a completion tells of them. They may then
    /// show in any order, which lets many requests land in one step.
    fn relax_order(&mut self, _region: RegionId) {}

    /// Registers memory under the key that peers know from an earlier process.
    fn register_as(
        &mut self,
        _what: Registration<Self::Memory>,
        _key: u32,
    ) -> Result<Registered, Error> {
        Err(Error::new(ErrorCode::Unsupported, "an adapter chooses its own keys"))
    }

    /// The peer's requests that a stopped queue pair has carried out. A read counts once it is
    /// accepted.
    fn executed(&self, _qp: QpId) -> Executed {
        Executed::default()
    }

    /// Ends a registration that no local request names. Its key fails from now on.
    fn deregister(&mut self, region: RegionId);
    /// Registers memory of any size without holding up the caller.
    fn begin_register(&mut self, token: u64, what: Registration<Self::Memory>);
    /// The same for deregistering. After its event, nothing touches the memory. Posted receives
    /// may still name it: each fails with `LOCAL_PROTECTION` if a send comes to use it. In that
    /// case the fabric may put blank pages in place of the region's, in this mapping of them.
    fn begin_deregister(&mut self, token: u64, region: RegionId);

    /// Creates a shared receive queue.
    fn create_srq(&mut self, domain: DomainId, depth: u32) -> Result<SrqId, Error>;
    /// Destroys one that no queue pair uses. Its receives get no event.
    fn destroy_srq(&mut self, srq: SrqId);
    /// Posts a receive to it, within its depth.
    fn post_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error>;
    /// The same for one that it has had, which is to be used next. Only a fabric that
    /// [can hand over](Self::can_hand_over) is asked.
    fn return_to_srq(&mut self, _srq: SrqId, _id: u64, _sges: &[Sge]) -> Result<(), Error> {
        Err(Error::new(ErrorCode::Unsupported, "the fabric takes no receive back"))
    }

    /// Creates a queue pair that can take receives, and returns its number too.
    fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, u32), Error>;
    /// Makes it ready to receive and send.
    fn connect_qp(&mut self, qp: QpId, path: &Path) -> Result<(), PathError>;
    /// Whether a connected queue pair has its TCP stream, or needs none. If not, [`Event::Opened`]
    /// or [`Event::Stopped`] follows.
    fn await_open(&mut self, _qp: QpId) -> bool {
        true
    }
    /// Queues a request. If that fails, the queue pair stops. A stopping one ignores it.
    fn post(&mut self, qp: QpId, work: &Work<'_>);
    /// The same for a request that only confirms a message of the peer's. Where packets are dear, it
    /// may wait some microseconds for the next request, though not while the worker sleeps.
    fn post_answer(&mut self, qp: QpId, work: &Work<'_>) {
        self.post(qp, work);
    }
    /// Posts a receive within the depth, likewise.
    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]);
    /// Stops it in any state. What has already succeeded is still reported, here and to the peer;
    /// then comes [`Event::Stopped`], without waiting for the peer.
    fn stop_qp(&mut self, qp: QpId);
    /// Destroys it in any state. It touches no memory and gives no event after this call.
    fn destroy_qp(&mut self, qp: QpId);

    /// Payload bytes that peers have written to, and read from, this queue pair's side without
    /// using a receive, where the fabric can tell.
    fn unaided_bytes(&self, _qp: QpId) -> (u64, u64) {
        (0, 0)
    }

    /// A number that changes whenever a byte of this queue pair has moved, in either direction, or
    /// waits only for its turn on this worker. Asked seldom, so it may cost a system call.
    fn progress(&mut self, _qp: QpId) -> u64 {
        0
    }
    /// What `qp` will hold once it is connected along `path`. Asked before `connect_qp`.
    fn qp_cost(&self, _qp: QpId, _path: &Path) -> QpCost {
        QpCost::default()
    }
    /// Has what peers read unaided through `qp` count against the rates of `budget`, and wait for
    /// them, where the fabric can.
    fn pace_reads(&mut self, _qp: QpId, _budget: Budget) {}
    /// Whether [`Self::pace_reads`] has any effect. An adapter serves reads with no word to us.
    fn paces_reads(&self) -> bool {
        true
    }
    /// For `status`; `None` where there is no stream.
    fn stream_status(&self, _qp: QpId) -> Option<StreamStatus> {
        None
    }

    /// Sends what was queued. Called after each pass, so that one pass makes one batch.
    fn flush(&mut self);
    /// Does a bounded amount of work, and appends its events. Returns whether anything moved,
    /// which includes what peers did unaided.
    fn poll(&mut self, events: &mut Vec<Event>) -> bool;
}
