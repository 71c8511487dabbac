//! Connecting, accepting, rejecting and disconnecting.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::time::Duration;

use mix_client::{ConnectOptions, Target};
use mix_proto::Gid;
use verbs_sys::*;
use zerocopy::IntoBytes;

use super::event::complete;
use super::header::{Addressing, Header, Room};
use super::id::{Id, Locked, Phase};
use crate::export::{INVALID, Result, array, minus_one, require};
use crate::query::{self, MAX_READS};

/// How long the peer's program may take to answer. It is about what Linux allows on RoCE.
const PATIENCE: Duration = Duration::from_secs(120);

/// # Safety
/// `data` is null, or has `len` bytes.
unsafe fn private<'a>(data: *const c_void, len: u8, room: usize) -> Result<&'a [u8]> {
    let len = if data.is_null() { 0 } else { len.into() };
    // SAFETY: as the caller promises.
    require(len <= room).map(|()| unsafe { array(data.cast(), len) })
}

impl Locked<'_> {
    fn qp(&self) -> Option<&ibv_qp> {
        // SAFETY: the program keeps the queue pair that is in an id.
        unsafe { self.c.qp.as_ref() }
    }

    /// Takes note of the peer's request or reply.
    pub fn learn(&mut self, peer: Header) {
        let terms = peer.terms();
        self.state.peer = Some(peer);
        self.state.responder_resources = terms.responder_resources.min(MAX_READS);
        self.state.initiator_depth = terms.initiator_depth.min(MAX_READS);
        self.public().route.addr.addr.dgid = peer.daemon();
    }

    /// Settles our side's terms. `most` is what the depths are where the program leaves them open.
    fn header(&mut self, given: Option<&rdma_conn_param>, most: [u8; 2]) -> Result<Header> {
        let open = rdma_conn_param {
            responder_resources: RDMA_MAX_RESP_RES,
            initiator_depth: RDMA_MAX_RESP_RES,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        };
        require(given.is_some() || self.qp().is_some() || self.is_datagram())?;
        let mut terms = *given.unwrap_or(&open);
        for (depth, most) in
            [&mut terms.responder_resources, &mut terms.initiator_depth].into_iter().zip(most)
        {
            if *depth == RDMA_MAX_RESP_RES {
                *depth = most;
            }
            require(*depth <= MAX_READS || self.is_datagram())?;
        }
        if let Some(qp) = self.qp() {
            (terms.qp_num, terms.srq) = (qp.qp_num, (!qp.srq.is_null()).into());
        }
        self.state.responder_resources = terms.responder_resources;
        self.state.initiator_depth = terms.initiator_depth;
        Ok(Header::new(self.c.ps, &terms, query::gid(self.manager.context().info())))
    }

    fn add_connection(&mut self) -> Result<u32> {
        let handle = self.manager.add_connection(&self.route, self.qp().map(|qp| qp.handle))?;
        Ok(*self.state.connection.insert(handle))
    }

    fn connect(&mut self, given: Option<&rdma_conn_param>, private: &[u8]) -> Result<()> {
        let state = &self.state;
        let (Phase::RouteResolved, Some(source), Some(destination)) =
            (state.phase, state.source, state.destination)
        else {
            return Err(INVALID);
        };
        let header = self.header(given, [MAX_READS; 2])?;
        let message =
            [header.as_bytes(), Addressing::new(source, destination).as_bytes(), private].concat();
        // Port 0 is the one that our own daemon listens on.
        let daemon = Target::Ip(SocketAddr::new(Gid(self.c.route.addr.addr.dgid.raw).ip(), 0));
        let (client, handle) = (self.manager.client(), self.add_connection()?);
        let options = ConnectOptions::default().private(&message).timeout(PATIENCE);
        client
            .connect(handle, daemon, destination.port(), &options)
            .inspect_err(|_| self.hang_up())?;
        self.state.retry_count = header.terms().retry_count;
        self.state.phase = Phase::Connecting;
        Ok(())
    }

    /// Returns the event that the reply is for the program.
    pub fn handle_reply(&mut self, peer: Header) -> Result<u32> {
        self.learn(peer);
        self.state.phase = Phase::Responded;
        if self.is_datagram() {
            // That was only a question for a queue pair's number, and has no end to report.
            self.establish()?;
            self.state.phase = Phase::Disconnected;
        } else if self.qp().is_none() {
            return Ok(RDMA_CM_EVENT_CONNECT_RESPONSE);
        } else {
            self.move_qp(&[IBV_QPS_RTR, IBV_QPS_RTS])?;
            self.establish()?;
        }
        Ok(RDMA_CM_EVENT_ESTABLISHED)
    }

    fn establish(&mut self) -> Result<()> {
        let (Phase::Responded, Some(handle)) = (self.state.phase, self.state.connection) else {
            return Err(INVALID);
        };
        self.manager.client().ready(handle)?;
        self.state.phase = Phase::Connected;
        Ok(())
    }

    fn accept(&mut self, given: Option<&rdma_conn_param>, private: &[u8]) -> Result<()> {
        let Phase::Requested(request) = self.state.phase else { return Err(INVALID) };
        let header =
            self.header(given, [self.state.responder_resources, self.state.initiator_depth])?;
        if !self.is_datagram() {
            self.move_qp(&[IBV_QPS_RTR, IBV_QPS_RTS])?;
        }
        let handle = self.add_connection()?;
        self.state.phase = if self.is_datagram() { Phase::Disconnected } else { Phase::Accepting };
        let message = [header.as_bytes(), private].concat();
        Ok(self.manager.client().accept(request, handle, &message).inspect_err(|_| self.fail())?)
    }

    /// Gives up a connection that has not come about.
    pub fn fail(&mut self) {
        self.hang_up();
        self.state.phase = Phase::Failed;
        if !self.is_datagram() {
            let _ = self.move_qp(&[IBV_QPS_ERR]);
        }
    }

    /// Returns whether an event is still to come.
    fn disconnect(&mut self) -> Result<bool> {
        require(!self.is_datagram() && !self.c.verbs.is_null())?;
        self.move_qp(&[IBV_QPS_ERR])?;
        let (phase, handle) = (self.state.phase, self.state.connection.ok_or(INVALID)?);
        require(matches!(phase, Phase::Accepting | Phase::Connected | Phase::Disconnected))?;
        self.manager.client().disconnect(handle, false)?;
        Ok(phase != Phase::Disconnected)
    }
}

export! {
    "RDMACM_1.0" fn rdma_connect(id: *mut Id, given: Option<&rdma_conn_param>) -> c_int {
        minus_one(|| {
            let terms = given.copied().unwrap_or_default();
            let room = Room::of((*id).c.ps).request;
            Id::lock(id).connect(given, private(terms.private_data, terms.private_data_len, room)?)?;
            complete(id)
        })
    }

    "RDMACM_1.2" fn rdma_establish(id: *mut Id) -> c_int {
        minus_one(|| Id::lock(id).establish())
    }

    "RDMACM_1.0" fn rdma_accept(id: *mut Id, given: Option<&rdma_conn_param>) -> c_int {
        minus_one(|| {
            let terms = given.copied().unwrap_or_default();
            let room = Room::of((*id).c.ps).reply;
            Id::lock(id).accept(given, private(terms.private_data, terms.private_data_len, room)?)?;
            if (*id).is_datagram() { Ok(()) } else { complete(id) }
        })
    }

    "RDMACM_1.0" fn rdma_reject(id: *mut Id, data: *const c_void, len: u8) -> c_int {
        minus_one(|| {
            let mut id = Id::lock(id);
            let private = private(data, len, Room::of(id.c.ps).reject)?;
            match id.state.phase {
                Phase::Requested(request) => {
                    id.state.phase = Phase::Failed;
                    // A request that its sender has withdrawn is as good as rejected.
                    let _ = id.manager.client().reject(request, true, private);
                }
                Phase::Responded => id.fail(),
                _ => return Err(INVALID),
            }
            Ok(())
        })
    }

    "RDMACM_1.3" fn rdma_reject_ece(id: *mut Id, data: *const c_void, len: u8) -> c_int {
        rdma_reject(id, data, len)
    }

    "RDMACM_1.0" fn rdma_disconnect(id: *mut Id) -> c_int {
        minus_one(|| {
            let awaited = Id::lock(id).disconnect()?;
            if awaited { complete(id) } else { Ok(()) }
        })
    }
}
