//! The steps between an established connection and a stopped one, and how long each may take.

use std::time::{Duration, Instant};

use mcm_proto::{Dialect, DisconnectReason};

use super::drain::ProgressWatch;
use super::peers::is_extended;
use super::relink::LEAST_PATIENCE;
use crate::context::Context;
use crate::env::{Env, Platform};
use crate::proxy_in::Serving;
use crate::qp::{DataPath, QueuePair};

/// How long our requests get once a peer that serves no more has said that it is leaving.
const LAST_ACKNOWLEDGEMENTS: Duration = Duration::from_millis(500);
/// An original peer sends its DREQ without draining, so entries may still be on their way.
const STRAGGLERS: Duration = Duration::from_millis(50);
/// A peer that leaves on purpose may close its queue pair before its DREQ reaches us.
const FAREWELL: Duration = Duration::from_millis(250);
/// The same where mistaking that for a death would flush receives: time for a second DREQ.
const FAREWELL_BY_NUMBER: Duration = Duration::from_millis(1500);
/// An adapter would have sent what a program posts just before it destroys its queue pair.
const LAST_REQUESTS: Duration = Duration::from_millis(50);
/// How long it may wait for an upgrade to end first.
const LAST_REQUESTS_PAUSED: Duration = Duration::from_secs(5);
/// The connection service stops waiting for a DREP at some time after this.
const PROMPT_DREP: Duration = Duration::from_secs(2);

/// How long after the fabric has lost the peer its DREQ may still explain that.
pub fn farewell(by_number: bool, drained: bool) -> Duration {
    if by_number && drained { FAREWELL_BY_NUMBER } else { FAREWELL }
}

pub enum Teardown {
    /// Finishing our work before the DREQ.
    Draining { reason: DisconnectReason, watch: ProgressWatch },
    /// The DREQ is out. The peer is served until it has drained too.
    Leaving { watch: ProgressWatch },
    /// The peer's DREQ is in. Finishing our work and its own before the DREP.
    PeerLeaving { peer_serves: bool, watch: ProgressWatch },
    /// An abrupt end by number, which gives work that is nearly done until then.
    Closing { until: Instant },
}

impl Teardown {
    pub fn closing(now: Instant) -> Self {
        Self::Closing { until: now + LAST_REQUESTS }
    }

    /// Whether our DREQ has been out for so long that the connection service may have given it up.
    pub fn is_drep_overdue(&self, now: Instant) -> bool {
        matches!(self, Self::Leaving { watch } if watch.began + PROMPT_DREP <= now)
    }

    /// Whether either side has sent its DREQ or is closing, so that to lose the peer is no fault.
    pub fn expects_loss(&self) -> bool {
        !matches!(self, Self::Draining { .. })
    }

    /// When to look again, or `None` if this step is over.
    pub fn deadline<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &mut QueuePair<P::Memory>,
        dialect: Dialect,
    ) -> Option<Instant> {
        let path = qp.path.as_deref()?;
        let (now, patience) = (cx.env.now, cx.env.settings.drain_timeout);
        let drained = qp.queues.sends.is_drained();
        match (self, &path.lost) {
            (Self::Closing { until }, _) => {
                Some(*until).filter(|until| now < *until && (!drained || path.is_placing()))
            }
            (Self::Draining { .. }, _) if drained => None,
            (Self::Draining { watch, .. }, _) => watch.deadline(cx.env, path, patience),
            (Self::Leaving { .. } | Self::PeerLeaving { .. }, Some((at, _))) => {
                Some(*at + FAREWELL).filter(|until| now < *until && path.is_placing())
            }
            (Self::Leaving { watch }, None) => {
                // Plain clients spin until their receives are flushed: do not await the DREP.
                if cx.client.plain && path.proxy_in().is_some_and(|inbound| inbound.is_idle()) {
                    qp.queues.receives.flush(cx.client);
                }
                watch.deadline(cx.env, path, patience)
            }
            (&mut Self::PeerLeaving { peer_serves, ref mut watch }, None) => {
                let (extended, brief) = (is_extended(path), patience.min(LAST_ACKNOWLEDGEMENTS));
                let answering = path
                    .proxy_in()
                    .is_some_and(|inbound| path.backlog() > 0 || !inbound.has_answered());
                if drained && !answering {
                    let original = !extended && dialect == Dialect::Mcm;
                    watch.quiet_at(now, path, STRAGGLERS).filter(|_| original)
                } else if peer_serves || (answering && !extended) {
                    watch.deadline(cx.env, path, patience)
                } else if extended {
                    watch.quiet_at(now, path, brief)
                } else {
                    watch.deadline(cx.env, path, brief)
                }
            }
        }
    }

    /// Whether to stop without waiting for the next transport, when a pause has lasted for `age`.
    pub fn ends_in_pause(&self, is_unlinked: bool, drained: bool, age: Duration) -> bool {
        // With nothing left to send it needs no new transport: its DREQ or DREP says what arrived.
        match *self {
            Self::PeerLeaving { peer_serves, .. } if is_unlinked && (drained || !peer_serves) => {
                true
            }
            Self::Closing { .. } => (is_unlinked && drained) || age >= LAST_REQUESTS_PAUSED,
            _ => age >= LEAST_PATIENCE,
        }
    }

    /// Goes on with a new transport. The pause does not count against it.
    pub fn resume<P: Platform>(&mut self, env: &mut Env<P>, path: &mut DataPath<P::Memory>) {
        if let Self::Leaving { .. } = self {
            path.restrict(Serving::WithoutWaiting);
        }
        match self {
            Self::Draining { watch, .. }
            | Self::Leaving { watch }
            | Self::PeerLeaving { watch, .. } => *watch = ProgressWatch::new(env, path),
            Self::Closing { until } => *until = env.now + LAST_REQUESTS,
        }
    }
}
