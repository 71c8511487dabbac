//! A reliable queue pair: its number, its state, its queues, and the data path while it has one.
//!
//! It knows nothing of handshakes. A [`Connection`](crate::cm::Connection) drives it through
//! [`QueuePair::prepare`], [`QueuePair::pair`] and [`DataPath::open`].

mod data_path;
mod transport;

use mcm_proto::{Dialect, Peer, PortId};
use mix_proto::model::{
    Access, Error, ErrorCode, MAX_DIRECT_SEGMENTS, PathOptions, Post, QpAttributes, QpState,
    Receive, Status,
};

pub use self::data_path::{DataPath, Failure, Outcome};
use self::data_path::{Gate, Queues};
use self::transport::Transport;
pub use self::transport::{LocalEnd, Needs, QpConfig, peer_serves};
use crate::budget::{Receipt, Resource};
use crate::carried::LongBuffer;
use crate::context::Context;
use crate::domain::{Domain, Landing};
use crate::env::{Env, Platform};
use crate::fabric::PathError;
use crate::handover::Saves;
use crate::memory::Memory;
use crate::posted_receive::PostedReceive;
use crate::receive_queue::ReceiveQueue;
use crate::regions::RegionTable;
use crate::send_queue::SendQueue;
use crate::traffic::{Fault, Stage};

pub struct QueuePair<M> {
    pub config: QpConfig,
    pub number: u32,
    pub state: QpState,
    pub attributes: QpAttributes,
    pub queues: Queues,
    pub path: Option<Box<DataPath<M>>>,
    /// Its connection is ending, so what is posted now comes too late.
    pub draining: bool,
    /// Its program moves it through its states, and expects a bad receive to fail as on an
    /// adapter: only when a send comes to use it.
    pub follows_verbs: bool,
    /// What it holds of the daemon's memory, which grows with its queues.
    memory: Receipt,
}

impl<M: Memory> QueuePair<M> {
    /// What one holds before its queues grow, its connection's record and engines included.
    pub const FOOTPRINT: u64 = 4096;

    pub fn new(
        config: QpConfig,
        number: u32,
        sends: SendQueue,
        receives: ReceiveQueue,
        memory: Receipt,
    ) -> Self {
        let (attributes, queues) = (QpAttributes::default(), Queues { sends, receives });
        Self {
            config,
            number,
            state: QpState::Init,
            attributes,
            queues,
            path: None,
            draining: false,
            follows_verbs: false,
            memory,
        }
    }

    #[inline]
    fn is_late(&self) -> bool {
        self.draining || self.state == QpState::Error
    }

    /// Queues a request. An error ends the connection.
    #[inline]
    pub fn post<P: Platform>(
        &mut self,
        env: &Env<P>,
        regions: &mut RegionTable<M>,
        long_buffer: &mut LongBuffer,
        post: &Post,
    ) -> Result<(), Fault> {
        if let Some(path) = &mut self.path {
            let sends = &self.queues.sends;
            if sends.requests.is_empty() {
                path.traffic.moved_at = env.now;
            }
            path.traffic.stopwatch.posted(sends.number(sends.requests.len()), env.now);
        }
        let (domain, late) = (self.config.domain.handle, self.is_late());
        self.queues.sends.push(regions, long_buffer, domain, env.settings.max_message, post, late);
        self.charge()
    }

    /// Queues a receive, likewise.
    #[inline]
    pub fn post_receive(
        &mut self,
        regions: &mut RegionTable<M>,
        receive: &Receive,
    ) -> Result<(), Fault> {
        let (domain, late, receives) =
            (self.config.domain, self.is_late(), &mut self.queues.receives);
        let direct = (domain.landing == Landing::Direct).then_some(MAX_DIRECT_SEGMENTS);
        let mut posted = PostedReceive::new(regions, domain.handle, direct, receive);
        let mut why = match posted.status {
            Status::LOCAL_OPERATION => "it has too many segments for this domain",
            _ => "its memory is not in a region that this domain can receive into",
        };
        if receives.srq.is_some() || domain.landing == Landing::External {
            (posted.status, why) =
                (Status::LOCAL_OPERATION, "the queue pair has no receive queue of its own");
        } else if receives.len() >= receives.depth as usize && !late {
            (posted.status, why) = (Status::LOCAL_OPERATION, "the receive queue is full");
        }
        if self.follows_verbs && posted.status == Status::LOCAL_PROTECTION {
            (posted.status, posted.unusable) = (Status::SUCCESS, true);
        }
        let status = posted.status;
        receives.push(posted);
        if !status.is_ok() {
            return Err(Fault::new(Stage::CheckingReceive, status, why));
        }
        self.charge()
    }

    /// Pays for the queues' growth. They grow by doubling, so this seldom takes a lock.
    #[inline]
    fn charge(&mut self) -> Result<(), Fault> {
        let heap = (self.queues.sends.heap_bytes() + self.queues.receives.heap_bytes()) as u64;
        match (Self::FOOTPRINT + heap).saturating_sub(self.memory.amount()) {
            0 => Ok(()),
            more => self
                .memory
                .grow(more)
                .map_err(|error| Fault::new(Stage::TakingRequest, Status::GENERAL, error.message)),
        }
    }

    /// Whether its client has gone so far past a queue's depth that it must wait. One that keeps to
    /// the depth never has, even with eager completion, which lets it run `tx_depth` ahead.
    #[inline]
    pub fn is_overfull<P: Platform>(&self, env: &Env<P>) -> bool {
        let Queues { sends, receives } = &self.queues;
        sends.requests.len() > (sends.depth + env.settings.tx_depth) as usize
            || receives.len() > 2 * receives.depth as usize + 16
    }

    /// Creates the fabric's queue pairs and the rings, for a connection with the named `peer`. It
    /// has no data path, or one that has lost its transport.
    pub fn prepare<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        needs: Needs,
        peer: String,
    ) -> Result<&DataPath<M>, Error> {
        let transport = Transport::create(cx, &self.config, &self.queues.receives, needs)?;
        let path = self
            .path
            .get_or_insert_with(|| Box::new(DataPath::new(Transport::NONE, peer, cx.env.now)));
        path.transport = transport;
        Ok(path)
    }

    /// Connects them to the peer's, and returns the agreed MTU.
    pub fn pair<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
        peer: &Peer,
        needs: Needs,
        end: LocalEnd,
    ) -> Result<u8, PathError> {
        let path = self.path.as_mut().expect("it is prepared before it is paired");
        let routes =
            path.transport.pair(cx, &self.config, &mut self.queues.receives, (peer, needs), end)?;
        path.gate = Gate::Paired(routes);
        path.peer.clone_from(&peer.name);
        Ok(routes.mtu)
    }

    /// Does both for a staged queue pair that is its own peer, and returns that.
    pub fn pair_with_itself<P: Platform<Memory = M>>(
        &mut self,
        cx: &mut Context<P>,
    ) -> Result<Peer, Error> {
        let (config, dialect) = (self.config, Dialect::Mcm);
        let (port, name) = (cx.env.active_port(config.port)?, "itself".to_owned());
        let end = LocalEnd { port: &port, gid: port.gid, active: true };
        let offer = self
            .prepare(cx, Needs::ITSELF, name.clone())?
            .transport
            .offer(cx, &config, dialect, end);
        let peer =
            Peer { dialect, route: port.route(dialect), service: 0, name, offer, image: None };
        let refused = |error: PathError| {
            Error::new(
                ErrorCode::Broken,
                format!("cannot connect the queue pair to itself: {}", error.cause),
            )
        };
        self.pair(cx, &peer, Needs::ITSELF, end).map_err(refused)?;
        Ok(peer)
    }

    /// Moves all the data that can move now.
    #[inline]
    pub fn run<P: Platform<Memory = M>>(&mut self, cx: &mut Context<P>) -> Result<(), Failure> {
        let Some(path) = &mut self.path else { return Ok(()) };
        let may_send = self.state == QpState::ReadyToSend;
        let result = path.run(cx, &mut self.queues, (&self.config, &self.attributes), may_send);
        let latency = &mut cx.client.channel.counters.latency;
        path.traffic.stopwatch.reached(self.queues.sends.number(0), cx.env.now, latency);
        result
    }

    /// Frees the data path. Unfinished work stays queued.
    pub fn release<P: Platform<Memory = M>>(&mut self, cx: &mut Context<P>) {
        let Some(path) = self.path.take() else { return };
        let receives = &mut self.queues.receives;
        // The peer has been told that these arrived.
        while self.config.domain.landing == Landing::Direct
            && (path.is_open() || path.established)
            && !receives.claimed.is_empty()
        {
            receives.complete_oldest(cx.client);
        }
        receives.take_back();
        self.queues.sends.rewind();
        path.close(cx, &self.config);
        self.draining = false;
    }

    /// Frees the transport of a settled data path, so that its work can start again on another.
    pub fn drop_transport<P: Platform<Memory = M>>(&mut self, cx: &mut Context<P>) {
        if let Some(path) = &mut self.path {
            path.drop_transport(cx, &self.config);
        }
        self.queues.sends.rewind();
        self.queues.receives.take_back();
        self.queues.receives.leave_line(&mut cx.client.srqs);
    }

    pub fn save(&self) -> saved_state::QueuePair {
        let Self {
            config,
            number,
            state,
            attributes,
            ref queues,
            path: _,
            draining,
            follows_verbs,
            memory: _,
        } = *self;
        let QpAttributes { peer, access, rnr_retry, rnr_timer } = attributes;
        saved_state::QueuePair {
            domain: config.domain.handle,
            port: config.port.0,
            path: config.path.save(),
            number,
            state: state.save(),
            peer: peer.into(),
            access: access.bits(),
            rnr_retry,
            rnr_timer,
            draining,
            follows_verbs,
            sends: queues.sends.save(),
            receives: queues.receives.save(),
        }
    }

    /// Makes one that has no data path.
    pub fn restore<P: Platform<Memory = M>>(
        cx: &mut Context<P>,
        handle: u32,
        domain: Domain,
        saved: saved_state::QueuePair,
    ) -> Result<Self, Error> {
        let saved_state::QueuePair {
            number, rnr_retry, rnr_timer, draining, follows_verbs, ..
        } = saved;
        let (port, path) = (PortId(saved.port), PathOptions::restore(saved.path));
        let config = QpConfig { handle, domain, port, path, external: None };
        let sends = SendQueue::restore(handle, &mut cx.client.regions, saved.sends);
        let receives = ReceiveQueue::restore(handle, &mut cx.client.regions, saved.receives);
        let (peer, access) = (saved.peer.into(), Access::from_bits_truncate(saved.access));
        let memory = cx.client.identity.budget.nothing(Resource::Memory);
        let mut qp = Self {
            state: QpState::restore(saved.state),
            attributes: QpAttributes { peer, access, rnr_retry, rnr_timer },
            draining,
            follows_verbs,
            ..Self::new(config, number, sends, receives, memory)
        };
        qp.charge().map_err(|fault| Error::new(ErrorCode::Limit, fault.detail))?;
        Ok(qp)
    }

    /// Moves to the error state, and ends all work. It has no data path.
    pub fn flush<P: Platform<Memory = M>>(&mut self, cx: &mut Context<P>) {
        self.state = QpState::Error;
        self.queues.sends.flush(cx.client);
        self.queues.receives.flush(cx.client);
    }
}
