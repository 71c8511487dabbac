//! Why a connection has ended: of all that goes wrong on its way down, its client hears one cause.

use mcm_proto::{ConnectError, DisconnectReason, limited};
use mix_proto::model::{Error, ErrorCode};
use saved_state as saved;

use super::peers::departure;
use crate::context::Context;
use crate::env::Platform;
use crate::handover::Saves;
use crate::qp::QueuePair;
use crate::traffic::{Fault, Stage};

/// How a connection has ended.
pub enum Ending {
    /// The peer rejected the handshake, with this message if it sent one, or did not answer.
    Refused(ConnectError, Option<Box<[u8; 256]>>),
    /// Our own side could not be set up, or its fabric broke before the handshake was over.
    SetupFailed(ConnectError),
    /// Our client asked for it. Its work may have been cut short if it asked for that too.
    Asked,
    /// The peer's program asked for it, or failed a request of its own. The error says how, unless
    /// that was in order.
    PeerLeft(Option<Error>),
    Broken(Error),
}

impl Ending {
    /// What our own client is told of an end for our own `reason`.
    pub fn ours(reason: DisconnectReason) -> Self {
        match reason {
            DisconnectReason::Stopping => {
                Self::Broken(Error::new(ErrorCode::ShuttingDown, "the daemon is stopping"))
            }
            _ => Self::Asked,
        }
    }

    /// The same for the `reason` that `peer` has given.
    pub fn theirs(reason: DisconnectReason, peer: &str) -> Self {
        match (reason, departure(reason, peer)) {
            (DisconnectReason::Died | DisconnectReason::Stopping, Some(error)) => {
                Self::Broken(error)
            }
            (_, error) => Self::PeerLeft(error),
        }
    }
}

/// The cause that a connection will report, so far.
#[derive(Default)]
pub struct EndCause {
    ending: Option<Box<Ending>>,
    sealed: bool,
}

impl EndCause {
    /// Keeps `ending` unless an earlier one says as much. Any fault outranks an orderly end.
    pub fn note(&mut self, ending: Ending) {
        let outranks = match self.ending.as_deref() {
            None => true,
            Some(Ending::PeerLeft(None)) => !matches!(ending, Ending::PeerLeft(None)),
            Some(Ending::Asked) => matches!(ending, Ending::Broken(_)),
            Some(_) => false,
        };
        if outranks && !self.sealed {
            self.ending = Some(Box::new(ending));
        }
    }

    /// Logs a fault, and keeps it as the cause of the end.
    pub fn report<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        qp: &QueuePair<P::Memory>,
        fault: &Fault,
        by_number: bool,
    ) {
        let (Some(path), false) =
            (&qp.path, matches!(self.ending.as_deref(), Some(Ending::Broken(_))))
        else {
            return;
        };
        let (client, env) = (&cx.client.identity, &mut *cx.env);
        let text = format!("the connection with {} failed in {fault}", path.peer);
        limited!(
            env.log.failure,
            env.now,
            error,
            "client {} ({:?}): {text}; vendor error {:#x}; {}",
            client.id,
            client.name,
            fault.vendor_error,
            path.describe(&qp.queues.sends)
        );
        if !self.sealed {
            cx.client.channel.counters.connections_broken += u64::from(path.is_open());
            // By number, a failed request is the queue pair's own affair, and no loss of the peer.
            let lost =
                matches!(fault.stage, Stage::Fabric | Stage::AwaitingPeer | Stage::Relinking);
            let code = if by_number && !lost { ErrorCode::Aborted } else { ErrorCode::Broken };
            self.ending = Some(Box::new(Ending::Broken(Error::new(code, text))));
        }
    }

    /// The end has cut `count` requests short, so it was not in order, whatever the `peer` meant.
    pub fn cut_short(&mut self, count: usize, peer: &str) {
        if let (Some(Ending::PeerLeft(error @ None)), 1..) = (self.ending.as_deref_mut(), count) {
            let text = format!("{peer} disconnected before {count} requests were carried out");
            *error = Some(Error::new(ErrorCode::Aborted, text));
        }
    }

    /// The connection is stopping. What fails from now on follows from that, and is no cause.
    pub fn seal(&mut self) {
        self.sealed = true;
    }

    pub fn take(&mut self) -> Ending {
        self.ending.take().map_or(Ending::Asked, |ending| *ending)
    }

    pub fn save(&self) -> Option<saved::Ending> {
        match self.ending.as_deref()? {
            // A handshake that has failed is stopping, and so is never saved.
            Ending::Refused(..) | Ending::SetupFailed(_) => None,
            Ending::Asked => Some(saved::Ending::Asked),
            Ending::PeerLeft(error) => {
                Some(saved::Ending::PeerLeft(error.as_ref().map(Error::save)))
            }
            Ending::Broken(error) => Some(saved::Ending::Broken(error.save())),
        }
    }

    pub fn restore(saved: Option<saved::Ending>) -> Self {
        let ending = saved.map(|saved| match saved {
            saved::Ending::Asked => Ending::Asked,
            saved::Ending::PeerLeft(error) => Ending::PeerLeft(error.map(Error::restore)),
            saved::Ending::Broken(error) => Ending::Broken(Error::restore(error)),
        });
        Self { ending: ending.map(Box::new), sealed: false }
    }
}
