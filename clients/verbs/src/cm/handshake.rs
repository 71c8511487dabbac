//! The steps of a connection, from the request to its end.

use std::net::SocketAddr;
use std::time::Duration;

use mix_client::{ConnectOptions, Target};
use mix_proto::Gid;
use verbs_sys::*;
use zerocopy::IntoBytes;

use super::header::{Addressing, Header};
use super::id::{Id, Locked, Phase};
use super::manager::Call;
use super::queues::move_qp;
use crate::export::{INVALID, Result, require};
use crate::query::{self, MAX_READS};

/// How long the peer's program may take to answer. It is about what Linux allows on RoCE.
const PATIENCE: Duration = Duration::from_secs(120);

fn qp(id: &Id) -> Option<&ibv_qp> {
    // SAFETY: the program keeps the queue pair that is in an id.
    unsafe { id.c.qp.as_ref() }
}

/// Takes note of the peer's request or reply.
pub fn learn(id: &mut Locked<'_>, peer: Header) {
    let terms = peer.terms();
    id.state.peer = Some(peer);
    id.state.responder_resources = terms.responder_resources.min(MAX_READS);
    id.state.initiator_depth = terms.initiator_depth.min(MAX_READS);
    id.public().route.addr.addr.dgid = peer.daemon();
}

/// Settles our side's terms. `most` is what the depths are where the program leaves them open.
fn header(id: &mut Locked<'_>, given: Option<&rdma_conn_param>, most: [u8; 2]) -> Result<Header> {
    let open = rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_RESP_RES,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    };
    require(given.is_some() || qp(id).is_some() || id.is_datagram())?;
    let mut terms = *given.unwrap_or(&open);
    for (depth, most) in
        [&mut terms.responder_resources, &mut terms.initiator_depth].into_iter().zip(most)
    {
        if *depth == RDMA_MAX_RESP_RES {
            *depth = most;
        }
        require(*depth <= MAX_READS || id.is_datagram())?;
    }
    if let Some(qp) = qp(id) {
        (terms.qp_num, terms.srq) = (qp.qp_num, (!qp.srq.is_null()).into());
    }
    id.state.responder_resources = terms.responder_resources;
    id.state.initiator_depth = terms.initiator_depth;
    Ok(Header::new(id.c.ps, &terms, query::gid(id.manager.context().info())))
}

fn add_connection(id: &mut Locked<'_>) -> Result<u32> {
    let handle = id.manager.add_connection(&id.route, qp(id).map(|qp| qp.handle))?;
    Ok(*id.state.connection.insert(handle))
}

pub fn connect(id: &mut Locked<'_>, given: Option<&rdma_conn_param>, private: &[u8]) -> Result<()> {
    let state = &id.state;
    let (Phase::RouteResolved, Some(source), Some(destination)) =
        (state.phase, state.source, state.destination)
    else {
        return Err(INVALID);
    };
    let header = header(id, given, [MAX_READS; 2])?;
    let message =
        [header.as_bytes(), Addressing::new(source, destination).as_bytes(), private].concat();
    // Port 0 is the one that our own daemon listens on.
    let daemon = Target::Ip(SocketAddr::new(Gid(id.c.route.addr.addr.dgid.raw).ip(), 0));
    let handle = add_connection(id)?;
    let options = ConnectOptions::default().private(&message).timeout(PATIENCE);
    id.manager
        .connect(handle, &Call { daemon, port: destination.port(), options })
        .inspect_err(|_| id.hang_up())?;
    id.state.retry_count = header.terms().retry_count;
    id.state.phase = Phase::Connecting;
    Ok(())
}

/// Returns the event that the reply is for the program.
pub fn handle_reply(id: &mut Locked<'_>, peer: Header) -> Result<u32> {
    learn(id, peer);
    id.state.phase = Phase::Responded;
    if id.is_datagram() {
        // That was only a question for a queue pair's number, and has no end to report.
        establish(id)?;
        id.state.phase = Phase::Disconnected;
    } else if qp(id).is_none() {
        return Ok(RDMA_CM_EVENT_CONNECT_RESPONSE);
    } else {
        move_qp(id, &[IBV_QPS_RTR, IBV_QPS_RTS])?;
        establish(id)?;
    }
    Ok(RDMA_CM_EVENT_ESTABLISHED)
}

pub fn establish(id: &mut Locked<'_>) -> Result<()> {
    let (Phase::Responded, Some(handle)) = (id.state.phase, id.state.connection) else {
        return Err(INVALID);
    };
    id.manager.client().ready(handle)?;
    id.state.phase = Phase::Connected;
    Ok(())
}

pub fn accept(id: &mut Locked<'_>, given: Option<&rdma_conn_param>, private: &[u8]) -> Result<()> {
    let Phase::Requested(request) = id.state.phase else { return Err(INVALID) };
    let header = header(id, given, [id.state.responder_resources, id.state.initiator_depth])?;
    if !id.is_datagram() {
        move_qp(id, &[IBV_QPS_RTR, IBV_QPS_RTS])?;
    }
    let handle = add_connection(id)?;
    id.state.phase = if id.is_datagram() { Phase::Disconnected } else { Phase::Accepting };
    let message = [header.as_bytes(), private].concat();
    Ok(id.manager.client().accept(request, handle, &message).inspect_err(|_| fail(id))?)
}

/// Gives up a connection that has not come about.
pub fn fail(id: &mut Locked<'_>) {
    id.hang_up();
    id.state.phase = Phase::Failed;
    if !id.is_datagram() {
        let _ = move_qp(id, &[IBV_QPS_ERR]);
    }
}

/// Returns whether an event is still to come.
pub fn disconnect(id: &mut Locked<'_>) -> Result<bool> {
    require(!id.is_datagram() && !id.c.verbs.is_null())?;
    move_qp(id, &[IBV_QPS_ERR])?;
    let (phase, handle) = (id.state.phase, id.state.connection.ok_or(INVALID)?);
    require(matches!(phase, Phase::Accepting | Phase::Connected | Phase::Disconnected))?;
    id.manager.client().disconnect(handle, false)?;
    Ok(phase != Phase::Disconnected)
}
