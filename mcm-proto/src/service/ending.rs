//! How handshakes and connections end: who is told, what the peer is sent, what lingers.

use std::time::{Duration, Instant};

use super::Service;
use super::counters::Count;
use super::fault::Fault;
use super::record::{Record, State};
use crate::{Action, DisconnectReason, Notice, Op, Outcome, Phase, RequestId, RingInfo};

/// How long a closed connection is remembered if its peer may reuse the port at once. A REQ that
/// is mistaken for a repeat in this time succeeds when it is sent again.
const SHORT_TIME_WAIT: Duration = Duration::from_secs(1);
/// The same for a rejected request: long enough for such a peer to repeat its REQ once.
const SHORT_REJECTED: Duration = Duration::from_secs(7);

impl Service {
    pub(super) fn establish(&mut self, record: &mut Record, wc_ring: Option<RingInfo>) {
        tracing::debug!(target: "cm", "connected with {}", record.name);
        self.counters.add(Count::Established);
        record.deadline = None;
        record.enter(State::Connected, None);
        self.tell(record.owner, Notice::Established { wc_ring });
    }

    /// Logs a failed handshake, and tells whoever knows of it. They hear nothing after this.
    pub(super) fn report(
        &mut self,
        now: Instant,
        record: &mut Record,
        phase: Phase,
        fault: Fault,
        image: Option<Box<[u8; 256]>>,
    ) {
        let error = fault.into_error(phase, record.name.clone());
        if error.outcome == Outcome::PeerRejected {
            tracing::debug!(target: "cm", "{error}");
        } else {
            self.counters.add(Count::Failures);
            super::warn(&mut self.failure_log, now, format_args!("{error}"));
        }
        self.withdraw(record);
        self.tell(record.owner.take(), Notice::Failed { error, image });
    }

    /// Takes a request back from its listener.
    pub(super) fn withdraw(&mut self, record: &Record) {
        let listener = record
            .listener
            .filter(|owner| record.is_numbered() || self.listeners.of(*owner).is_some());
        if record.state == State::Requested {
            self.tell(listener, Notice::Withdrawn { request: RequestId(record.id) });
        }
    }

    /// Ends a handshake that the peer still believes in.
    pub(super) fn fail(&mut self, now: Instant, record: &mut Record, fault: Fault) {
        record.extension.reason = DisconnectReason::Broken;
        self.report(now, record, record.phase(), fault, None);
        self.abandon(now, record);
    }

    /// Ends a handshake that the peer has left already.
    pub(super) fn fail_quietly(&mut self, now: Instant, record: &mut Record, fault: Fault) {
        self.report(now, record, record.phase(), fault, None);
        let next = if record.active { State::Gone } else { State::Rejected(Op::RejCm) };
        self.close(now, record, next);
    }

    /// Tells the peer that the handshake is off. For SCM, closing the socket mostly says so.
    pub(super) fn abandon(&mut self, now: Instant, record: &mut Record) {
        let by_datagram = record.key().is_some();
        match record.state {
            State::Resolving => self.actions.push_back(Action::CancelResolve { token: record.id }),
            State::AwaitingReply | State::Replied if by_datagram && record.sends > 0 => {
                self.send(record, Op::RejCm);
            }
            State::Requested => self.send(record, Op::RejCm),
            // The peer takes the first if our REP was lost, and the second if its RTU was.
            State::AwaitingRtu if by_datagram => {
                self.send(record, Op::RejCm);
                self.send(record, Op::Dreq);
            }
            _ => {}
        }
        let next = if record.active { State::Gone } else { State::Rejected(Op::RejCm) };
        self.close(now, record, next);
    }

    /// The peer is leaving a connection: its owner drains, and then disconnects.
    pub(super) fn peer_leaves(
        &mut self,
        now: Instant,
        record: &mut Record,
        reason: DisconnectReason,
    ) {
        record.enter(State::PeerLeaving, Some(now + self.settings.answer_timeout));
        self.tell(record.owner, Notice::DisconnectRequested(reason));
    }

    /// Ends a connection that was established.
    pub(super) fn finish(&mut self, now: Instant, record: &mut Record) {
        tracing::debug!(target: "cm", "disconnected from {}", record.name);
        self.tell(record.owner.take(), Notice::Disconnected);
        self.close(now, record, State::TimeWait);
    }

    /// Frees what the record holds. It lingers in state `next` only if datagrams can still come.
    pub(super) fn close(&mut self, now: Instant, record: &mut Record, next: State) {
        self.hang_up(record);
        (record.owner, record.listener, record.deadline) = (None, None, None);
        let mut linger = self.settings.linger;
        if record.dialect.reuses_ports() && !record.sibling {
            linger =
                linger.min(if next == State::TimeWait { SHORT_TIME_WAIT } else { SHORT_REJECTED });
        }
        record.enter(if record.key().is_some() { next } else { State::Gone }, Some(now + linger));
    }
}
