//! Connecting by number: two queue pairs that name each other, with no listener.
//!
//! The one with the lower name sends an ordinary REQ, which its program never sees. The other holds
//! that request until its own program has named the sender.

use std::time::{Duration, Instant};

use mcm_proto::{
    Command, Dialect, Peer, PrivateData, Purpose, QpAddr, Refusal, RequestId, restore_request,
    save_request,
};
use mix_proto::model::{Error, ErrorCode};
use saved_state as saved;

use super::connection::Connection;
use super::handshake::Dial;
use super::peers::HostName;
use crate::context::Context;
use crate::env::{Env, Platform};
use crate::handover::{Saves, damaged};
use crate::qp::QueuePair;

/// Requests that one queue pair holds. Only one can be its peer's, and the newest is likeliest.
const HELD: usize = 4;
/// A handshake that failed after this long was not refused, but outlasted.
const OUTLASTED: Duration = Duration::from_secs(5);

#[derive(Default)]
enum State {
    /// Its program has named no peer.
    #[default]
    Unnamed,
    /// It has, and the handshake is to come or under way.
    Named { peer: QpAddr, since: Instant },
    /// The peer does not exist, or has left, for this cause.
    Alone(Error),
}

#[derive(Default)]
pub struct Rendezvous {
    state: State,
    held: Vec<(RequestId, Peer)>,
    /// When requests that wait for the handshake give up.
    give_up: Option<Instant>,
}

fn reject<P: Platform>(env: &mut Env<P>, request: RequestId) {
    env.command(Command::Reject { request, refusal: Refusal::Provider });
}

impl Rendezvous {
    /// Whether the queue pair's program has named a peer.
    #[inline]
    pub fn is_named(&self) -> bool {
        !matches!(self.state, State::Unnamed)
    }

    pub fn name(&mut self, peer: QpAddr, now: Instant) {
        (self.state, self.give_up) = (State::Named { peer, since: now }, None);
    }

    pub fn forget_peer(&mut self) {
        self.state = State::Unnamed;
    }

    /// Keeps a request until the queue pair names its sender.
    pub fn hold<P: Platform>(&mut self, env: &mut Env<P>, request: RequestId, peer: Peer) {
        if self.held.len() == HELD {
            reject(env, self.held.remove(0).0);
        }
        self.held.push((request, peer));
    }

    pub fn reject_all<P: Platform>(&mut self, env: &mut Env<P>) {
        for (request, _) in self.held.drain(..) {
            reject(env, request);
        }
    }

    /// Starts or accepts the handshake, if it is time to. The queue pair has no connection.
    pub fn meet<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut QueuePair<P::Memory>,
    ) -> Result<Option<Connection>, Error> {
        let State::Named { peer, since } = &mut self.state else { return Ok(None) };
        let (peer, host) = (*peer, HostName::of(&cx.env.active_port(qp.config.port)?));
        if peer.qpn == qp.number && host.has(peer) {
            return Connection::to_itself(cx, qp).map(Some);
        }
        let lower_host = if peer.gid.is_zero() { host.lid < peer.lid } else { host.gid < peer.gid };
        if qp.number < peer.qpn || (qp.number == peer.qpn && lower_host) {
            *since = cx.env.now;
            let dial = Dial {
                dialect: Dialect::Mcm,
                target: HostName::target(peer),
                service: 0,
                purpose: Purpose::Pair { from: qp.number, to: peer.qpn },
                private: host.to_private(),
                timeout: None,
            };
            return Connection::connect(cx, qp, dial).map(Some);
        }
        let is_peer = |(_, from): &(_, Peer)| {
            let by_route = !peer.gid.is_zero() && from.route.gid == peer.gid;
            from.offer.purpose == Purpose::Pair { from: peer.qpn, to: qp.number }
                && (by_route || HostName::stated_by(from).is_some_and(|host| host.has(peer)))
        };
        let Some(index) = self.held.iter().rposition(is_peer) else { return Ok(None) };
        let (request, from) = self.held.remove(index);
        let accepted = Connection::accept(cx, qp, (request, &from), PrivateData::new());
        accepted.inspect_err(|_| reject(cx.env, request)).map(Some)
    }

    /// A handshake has failed. The side that waits goes on waiting, since the request may have been
    /// an old one; the side that calls tries again unless it was refused.
    pub fn handshake_failed(&mut self, now: Instant, we_called: bool, cause: String) {
        if matches!(self.state, State::Named { since, .. } if we_called && now < since + OUTLASTED)
        {
            self.state = State::Alone(Error::new(ErrorCode::Broken, cause));
        }
    }

    pub fn peer_left(&mut self, cause: Error) {
        self.state = State::Alone(cause);
    }

    pub fn save(&self, now: Instant) -> (saved::Rendezvous, Vec<saved::Request>) {
        let state = match &self.state {
            State::Unnamed => saved::Rendezvous::Unnamed,
            &State::Named { peer, since } => saved::Rendezvous::Named {
                peer: peer.into(),
                age_ms: (now - since).as_millis() as u64,
            },
            State::Alone(cause) => saved::Rendezvous::Alone(cause.save()),
        };
        (state, self.held.iter().map(|(request, peer)| save_request(*request, peer)).collect())
    }

    pub fn restore(
        now: Instant,
        state: saved::Rendezvous,
        held: Vec<saved::Request>,
    ) -> Result<Self, Error> {
        let state = match state {
            saved::Rendezvous::Unnamed => State::Unnamed,
            saved::Rendezvous::Named { peer, age_ms } => {
                let since = now.checked_sub(Duration::from_millis(age_ms)).unwrap_or(now);
                State::Named { peer: peer.into(), since }
            }
            saved::Rendezvous::Alone(cause) => State::Alone(Error::restore(cause)),
        };
        let held =
            held.into_iter().map(restore_request).collect::<Option<_>>().ok_or_else(damaged)?;
        Ok(Self { state, held, give_up: None })
    }

    /// Requests wait for the peer. Returns until when they may, or why they never reach it.
    pub fn patience<P: Platform>(&mut self, env: &Env<P>) -> Result<Instant, Error> {
        let (give_up, timeout) = (&mut self.give_up, env.settings.peer_timeout);
        match &self.state {
            State::Alone(cause) => Err(cause.clone()),
            State::Named { peer, .. } if *give_up.get_or_insert(env.now + timeout) <= env.now => {
                let host = if peer.gid.is_zero() {
                    format!("lid {}", peer.lid)
                } else {
                    peer.gid.ip().to_string()
                };
                let text = format!(
                    "queue pair {:#x} at {host} did not become ready to receive from this one within {} ms (peer_timeout_ms)",
                    peer.qpn,
                    timeout.as_millis()
                );
                Err(Error::new(ErrorCode::Broken, text))
            }
            _ => Ok(give_up.unwrap_or(env.now + timeout)),
        }
    }
}
