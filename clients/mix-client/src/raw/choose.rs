//! Choosing among the addresses of a host name.
//!
//! A failed handshake flushes what was posted for it, so a queue pair cannot simply try one address
//! after another. Bare ids ask in its place, all at once.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use mix_proto::model::Request;
use mix_proto::{Dialect, Outcome, Target};

use super::lifecycle;
use super::owner::Owner;
use super::qp::QpState;
use super::session::Session;
use super::wakeups::Topics;
use crate::error::{Error, Result};

/// The most addresses that are asked, and how long they get to answer.
const MOST: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(3);

/// Of the service numbers of ids, which follow those of TCP. A daemon answers that nobody listens.
const UNUSED_SERVICE: u16 = 1;

/// The one of `targets` to connect to: the first at which a daemon answers, or else the first.
pub(super) fn resolve(owner: &Owner, mut targets: Vec<Target>) -> Result<Target> {
    keep_reachable(&mut targets, owner.info.listen);
    let first = *targets.first().ok_or_else(|| Error::invalid("the target has no address"))?;
    if targets.len() == 1 {
        return Ok(first);
    }
    let queue = owner.queues.create()?;
    let answered = first_to_answer(&owner.session, &targets, queue);
    owner.queues.destroy(queue)?;
    Ok(answered.unwrap_or(first))
}

/// Leaves those of `targets` that a daemon at `listen` can send to, if there are any.
fn keep_reachable(targets: &mut Vec<Target>, listen: SocketAddr) {
    let reachable = |target: &Target| match target {
        Target::Ip(addr) => {
            listen.ip() == Ipv6Addr::UNSPECIFIED || addr.is_ipv4() == listen.is_ipv4()
        }
        _ => true,
    };
    if targets.iter().any(reachable) {
        targets.retain(reachable);
    }
}

/// The first of `targets` at which a daemon answers. The ids' events go to `queue`.
fn first_to_answer(session: &Session, targets: &[Target], queue: u32) -> Option<Target> {
    let ask = |&target: &Target| {
        let qp = lifecycle::create_id(session, queue).ok()?;
        let (dialect, private, timeout) = (Dialect::Mcm, Default::default(), Some(TIMEOUT));
        let request =
            Request::Connect { qp, dialect, target, service: UNUSED_SERVICE, private, timeout };
        let _ = lifecycle::handshake(session, qp, &request);
        Some((qp, target))
    };
    let asked: Vec<_> = targets.iter().take(MOST).filter_map(ask).collect();
    let answer = || {
        let mut pending = false;
        for (id, target) in &asked {
            match &session.objects.qps.read(*id)?.state {
                QpState::Connecting => pending = true,
                QpState::Ended(error)
                    if error
                        .connect_error()
                        .is_some_and(|it| it.outcome == Outcome::NonPeerRejected) =>
                {
                    return Some(Some(*target));
                }
                _ => {}
            }
        }
        (!pending).then_some(None)
    };
    let chosen = session.wait_until(Topics::CONNECTIONS, Some(TIMEOUT), answer);
    asked.iter().for_each(|(id, _)| _ = lifecycle::destroy_qp(session, *id));
    chosen.ok().flatten().flatten()
}
