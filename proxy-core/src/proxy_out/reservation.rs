//! How a long send gets a receive of the peer's shared queue to itself; see [`crate::bypass`].

use std::time::{Duration, Instant};

use crate::bypass::Bypass;
use crate::context::Context;
use crate::env::Platform;
use crate::fabric_qp::FabricQp;
use crate::mailbox::{Backoff, MailboxSender};
use crate::rings::Rings;
use crate::staging::Lease;
use crate::traffic::{Blocked, Stall};

/// Staging that was locked to begin with stays so this long, which spares a stream the cost of
/// registering each message.
const GRACE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Default)]
pub enum Reservation {
    #[default]
    None,
    /// Since then a write without data has been waiting for a receive.
    Asked(Instant),
    /// It has used one up, which the peer's daemon has yet to post on the bypass.
    Taken(Instant, Backoff),
    /// The send is on the bypass. Nothing else is posted meanwhile, since it could overtake.
    InUse,
}

impl Reservation {
    /// Whether a send waits for the peer to reserve a receive.
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Asked(_) | Self::Taken(..))
    }

    /// The write without data has finished.
    pub fn taken(&mut self, now: Instant) {
        if let Self::Asked(since) = *self {
            *self = Self::Taken(since, Backoff::new(now));
        }
    }

    /// Takes the next step for the message in `lease`. It succeeds once a receive is certain, and
    /// the bypass is connected. `qp` has room for two requests.
    #[cold]
    pub fn advance<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        mailbox: &mut MailboxSender,
        (qp, rings, bypass): (&mut FabricQp, &Rings<P::Memory>, &mut Bypass),
        lease: Lease,
    ) -> Result<(), Blocked> {
        let now = cx.env.now;
        let (since, ask_again) = match self {
            Self::None => {
                let ours = bypass.open(cx).map_err(Blocked::Failed)?.qpn;
                mailbox.reserve(&mut *cx.env.fabric, qp, ours);
                *self = Self::Asked(now);
                (now, None)
            }
            Self::Asked(since) => (*since, None),
            Self::Taken(since, backoff) => match mailbox.granted() {
                Some(theirs) => {
                    return bypass.connect(cx, theirs).map(drop).map_err(Blocked::Failed);
                }
                None => {
                    if backoff.is_due(now) {
                        mailbox.ask(&mut *cx.env.fabric, qp, rings);
                    }
                    (*since, Some(backoff.next))
                }
            },
            Self::InUse => return Err(Blocked::Busy),
        };
        let unlock_at = Some(since + GRACE).filter(|at| now < *at);
        if unlock_at.is_none() {
            cx.client.staging.unlock(cx.env, lease);
        }
        Err(Blocked::Stalled(Stall::PeerReceive, ask_again.into_iter().chain(unlock_at).min()))
    }
}
