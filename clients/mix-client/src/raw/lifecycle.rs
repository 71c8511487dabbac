//! Creating, modifying and destroying what the daemon and the library both keep a record of.

use std::time::Duration;

use mix_proto::PrivateData;
use mix_proto::ext::WireRequest;
use mix_proto::model::{self, ErrorCode, PeerInfo, QpAttributes, QpState as VerbsState, Request};

use super::objects::{Listener, Srq, unknown};
use super::post::Poster;
use super::qp::{Driver, Qp, QpOptions, QpState, Transport};
use super::session::{Session, Turn};
use super::wakeups::Topics;
use super::work_queue::Receives;
use crate::error::{Error, ErrorKind, Result, timed_out};

pub(super) fn private_data(bytes: &[u8]) -> Result<PrivateData> {
    bytes.try_into().map_err(|_| {
        Error::invalid(format!(
            "{} bytes of private data: mcm carries 64, scm and ucm 68, and bare ids 224",
            bytes.len()
        ))
    })
}

pub(super) fn destroy_domain(session: &Session, domain: u32) -> Result<()> {
    let (turn, objects) = (session.turn()?, &session.objects);
    // The daemon does not know which domain a datagram queue pair is in.
    let mut qps = objects.qps.handles().into_iter().filter_map(|qp| objects.qps.read(qp));
    if qps.any(|qp| qp.domain == domain && matches!(qp.transport, Transport::Datagram(_))) {
        return Err(Error::new(ErrorKind::Busy, "the domain still has a datagram queue pair"));
    }
    turn.free(&Request::DestroyDomain { domain })?;
    objects.domains.remove(domain);
    Ok(())
}

pub(super) fn create_srq(
    session: &Session,
    domain: u32,
    depth: u32,
    queue: u32,
    for_verbs: bool,
) -> Result<u32> {
    let turn = session.turn()?;
    session.objects.hold_queues(&[queue])?;
    let receives = Receives::new(depth.max(1));
    let (request, held) = if for_verbs {
        (Request::CreateVerbsSrq { domain, depth }, Some(Default::default()))
    } else {
        (Request::CreateSrq { domain, depth }, None)
    };
    let srq = Srq { domain, queue, context: 0, receives, held, users: 0, closed_to_work: false };
    let created = turn.create(&request, |objects, handle, _| objects.srqs.insert(handle, srq));
    Ok(created.inspect_err(|_| session.objects.release_queues(&[queue]))?.0)
}

pub(super) fn destroy_srq(session: &Session, handle: u32) -> Result<()> {
    let (turn, objects) = (session.turn()?, &session.objects);
    let mut srq = objects.srq(handle)?;
    if srq.users > 0 {
        return Err(Error::new(
            ErrorKind::Busy,
            "a queue pair still uses the shared receive queue",
        ));
    }
    srq.closed_to_work = true;
    let queue = srq.queue;
    drop(srq);
    if let Err(error) = turn.free(&Request::DestroySrq { srq: handle }) {
        objects.srq(handle)?.closed_to_work = false;
        return Err(error);
    }
    let topics = objects.flush_shared(handle);
    objects.srqs.remove(handle);
    session.wakeups.wake(topics);
    objects.release_queues(&[queue]);
    Ok(())
}

/// Readies a shared receive queue for one more queue pair. The caller has the turn.
fn share(poster: Poster<'_>, handle: u32, domain: u32, datagram: bool) -> Result<()> {
    let srq = poster.session.objects.srq(handle)?;
    if srq.domain != domain {
        return Err(Error::invalid("the shared receive queue is of another domain"));
    }
    match (datagram, srq.held.is_some()) {
        (true, true) | (false, false) => Ok(()),
        (false, true) if srq.users == 0 => {
            drop(srq);
            poster.hand_over(handle)
        }
        _ => {
            let why = "a shared receive queue serves either datagram or reliable queue pairs";
            Err(Error::new(ErrorKind::Unsupported, why))
        }
    }
}

pub(super) fn create_qp(
    poster: Poster<'_>,
    domain: u32,
    options: &QpOptions,
    transport: Transport,
    driver: Driver,
) -> Result<u32> {
    let turn = poster.session.turn()?;
    if let Some(srq) = options.srq {
        share(poster, srq, domain, matches!(transport, Transport::Datagram(_)))?;
    }
    add_qp(poster.session, &turn, domain, options, transport, driver)
}

fn add_qp(
    session: &Session,
    turn: &Turn<'_>,
    domain: u32,
    options: &QpOptions,
    transport: Transport,
    driver: Driver,
) -> Result<u32> {
    let objects = &session.objects;
    let (send_depth, receive_depth) = (options.send_depth.max(1), options.receive_depth.max(1));
    let options = QpOptions { send_depth, receive_depth, ..*options };
    let request = match (&transport, options.srq) {
        (Transport::Reliable, srq) => {
            Request::CreateQp { domain, send_depth, receive_depth, srq, card_qp: None }
        }
        (Transport::Datagram(_), _) => {
            objects.domains.read(domain).map(drop).ok_or_else(|| unknown("domain", domain))?;
            Request::CreateDatagramQp
        }
        (Transport::None, _) => Request::CreateId,
    };
    objects.hold_queues(&options.queues())?;
    let qp = Qp::new(domain, options, transport, driver);
    let created = turn.create(&request, move |objects, handle, number| {
        objects.qps.insert(handle, Qp { handle, number, ..qp });
        if let Some(mut srq) = options.srq.and_then(|srq| objects.srqs.lock(srq)) {
            srq.users += 1;
        }
    });
    Ok(created.inspect_err(|_| objects.release_queues(&options.queues()))?.0)
}

pub(super) fn create_id(session: &Session, queue: u32) -> Result<u32> {
    let [send_queue, receive_queue, event_queue] = [queue; 3];
    let options = QpOptions { send_queue, receive_queue, event_queue, ..QpOptions::default() };
    add_qp(session, &session.turn()?, 0, &options, Transport::None, Driver::Handshake)
}

pub(super) fn destroy_qp(session: &Session, handle: u32) -> Result<()> {
    let (turn, objects) = (session.turn()?, &session.objects);
    // What was posted before this is flushed before the reply, and nothing can be posted after it.
    objects.qp(handle)?.closed_to_work = true;
    if let Err(error) = turn.free(&Request::DestroyQp { qp: handle }) {
        objects.qp(handle)?.closed_to_work = false;
        return Err(error);
    }
    let mut qp = objects.qps.remove(handle).ok_or_else(|| unknown("queue pair", handle))?;
    let topics = objects.flush_receives(&mut qp);
    objects.release_queues(&qp.options.queues());
    if let Some(mut srq) = qp.options.srq.and_then(|srq| objects.srqs.lock(srq)) {
        srq.users -= 1;
    }
    session.wakeups.wake(topics | Topics::CONNECTIONS);
    Ok(())
}

pub(super) fn modify_qp(
    session: &Session,
    handle: u32,
    state: VerbsState,
    attributes: QpAttributes,
) -> Result<()> {
    let (turn, objects) = (session.turn()?, &session.objects);
    session.catch_up();
    let mut qp = objects.qp(handle)?;
    qp.check_transition(state)?;
    let (before, reset) = (qp.handshakes, state == VerbsState::Reset);
    let datagram = matches!(qp.transport, Transport::Datagram(_));
    qp.closed_to_work = reset;
    drop(qp);
    if reset {
        objects.discard_completions(handle)?;
    }
    let outcome = if datagram {
        let mut qp = objects.qp(handle)?;
        qp.enter(state, before);
        if let VerbsState::Reset | VerbsState::Error = state {
            session.wakeups.wake(objects.flush_receives(&mut qp));
        }
        Ok(())
    } else {
        let request = Request::ModifyQp { qp: handle, state, attributes };
        let called = turn.call(&request, &[], move |objects, _| {
            if let Some(mut qp) = objects.qps.lock(handle) {
                qp.enter(state, before);
            }
        });
        called.map(drop)
    };
    if reset {
        let mut qp = objects.qp(handle)?;
        (qp.closed_to_work, qp.discarding) = (false, false);
    }
    outcome
}

/// Returns the listener, and the service number if the daemon states one.
pub(super) fn listen(
    session: &Session,
    request: &WireRequest,
    queue: u32,
    hears_of_draining: bool,
) -> Result<(u32, u32)> {
    let turn = session.turn()?;
    session.objects.hold_queues(&[queue])?;
    let created = turn.create(request, move |objects, handle, _| {
        objects.listeners.insert(handle, Listener { queue, context: 0, hears_of_draining });
    });
    created.inspect_err(|_| session.objects.release_queues(&[queue]))
}

pub(super) fn unlisten(session: &Session, listener: u32) -> Result<()> {
    let turn = session.turn()?;
    turn.free(&Request::Unlisten { listener })?;
    if let Some(listener) = session.objects.listeners.remove(listener) {
        session.objects.release_queues(&[listener.queue]);
    }
    Ok(())
}

/// Makes a request that starts a handshake on `qp`.
pub(super) fn handshake(session: &Session, qp: u32, request: &WireRequest) -> Result<()> {
    let turn = session.turn()?;
    session.catch_up();
    let before = session.objects.qp(qp)?.handshakes;
    if let Request::Accept { request, .. } = request {
        session.objects.requests.remove(*request);
    }
    let started = turn.call(request, &[], move |objects, _| {
        if let Some(mut qp) = objects.qps.lock(qp) {
            qp.begin_handshake(before);
        }
    });
    started.map(drop)
}

/// Waits for the handshake on `qp`. It succeeds even if the connection has ended since.
pub(super) fn wait_connected(
    session: &Session,
    qp: u32,
    timeout: Option<Duration>,
) -> Result<PeerInfo> {
    wait_for(session, qp, timeout, |qp| match (&qp.state, &qp.last_peer) {
        (QpState::Connecting, _) => None,
        (QpState::Idle, _) => Some(Err(Error::invalid("connect or accept first"))),
        (QpState::Connected(peer), _) | (_, Some(peer)) => Some(Ok(PeerInfo::clone(peer))),
        (QpState::Ended(error), None) => Some(Err(error.clone())),
    })
}

pub(super) fn disconnect(session: &Session, qp: u32, abrupt: bool) -> Result<()> {
    if let Ok(mut qp) = session.objects()?.qp(qp) {
        qp.sends.drain_to = (!abrupt).then(|| qp.sends.next_position());
    }
    session.request(&Request::Disconnect { qp, abrupt })?;
    // If it had ended already, the flushes follow the reply, and another thread may be sorting them.
    session.catch_up();
    Ok(())
}

/// Waits until `qp` has neither a connection nor a handshake.
pub(super) fn wait_disconnected(
    session: &Session,
    qp: u32,
    timeout: Option<Duration>,
) -> Result<()> {
    wait_for(session, qp, timeout, |qp| match &qp.state {
        QpState::Connecting | QpState::Connected(_) => None,
        QpState::Ended(error) if error.kind() != ErrorKind::Disconnected => {
            Some(Err(error.clone()))
        }
        // The peer may have left, in order, before the daemon saw the last requests.
        QpState::Ended(_) if qp.sends.is_cut_short() => {
            let why = "the peer disconnected before all requests were carried out";
            Some(Err(model::Error::new(ErrorCode::Aborted, why).into()))
        }
        QpState::Idle | QpState::Ended(_) => Some(Ok(())),
    })
}

fn wait_for<T>(
    session: &Session,
    qp: u32,
    timeout: Option<Duration>,
    ready: impl Fn(&Qp) -> Option<Result<T>>,
) -> Result<T> {
    let objects = session.objects()?;
    let ready = || objects.qp(qp).map_or_else(|error| Some(Err(error)), |qp| ready(&qp));
    session.wait_until(Topics::CONNECTIONS, timeout, ready)?.ok_or_else(timed_out)?
}
