//! Creating, modifying and destroying what the daemon and the library both keep a record of.

use mix_proto::PrivateData;
use mix_proto::ext::WireRequest;
use mix_proto::model::{QpAttributes, QpState as VerbsState, Request};

use super::objects::{Listener, Srq, unknown};
use super::qp::{Driver, Qp, QpOptions, Transport};
use super::session::Session;
use super::wakeups::Topics;
use super::work_queue::Receives;
use crate::error::{Error, ErrorKind, Result};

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

pub(super) fn create_srq(session: &Session, domain: u32, depth: u32, queue: u32) -> Result<u32> {
    let turn = session.turn()?;
    session.objects.hold_queues(&[queue])?;
    let receives = Receives::new(depth.max(1));
    let srq = Srq { queue, context: 0, receives, users: 0, closed_to_work: false };
    let request = Request::CreateSrq { domain, depth };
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
    objects.srqs.remove(handle);
    objects.release_queues(&[queue]);
    Ok(())
}

pub(super) fn create_qp(
    session: &Session,
    domain: u32,
    options: &QpOptions,
    transport: Transport,
    driver: Driver,
) -> Result<u32> {
    let (turn, objects) = (session.turn()?, &session.objects);
    let (send_depth, receive_depth) = (options.send_depth.max(1), options.receive_depth.max(1));
    let options = QpOptions { send_depth, receive_depth, ..*options };
    let request = match (&transport, options.srq) {
        (Transport::Reliable, srq) => {
            Request::CreateQp { domain, send_depth, receive_depth, srq, card_qp: None }
        }
        (Transport::Datagram(_), Some(_)) => {
            let why = "a datagram queue pair cannot use a shared receive queue";
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        (Transport::Datagram(_), None) => {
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
    create_qp(session, 0, &options, Transport::None, Driver::Handshake)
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
