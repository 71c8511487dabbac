//! Credits. Each stands for a posted receive, and a send or a write with immediate uses one up. So
//! a message waits for its receive at the sender, where it holds up nothing that goes the other way.

use std::collections::VecDeque;
use std::mem::take;

use mix_proto::model::{Op, Status};
use proxy_core::fabric::{Receives, SrqId};

use crate::frame::{Ack, Frame};
use crate::idle;
use crate::shared_queue::{Receive, SharedQueue, SharedQueues};
use crate::stop::{Step, Stop};

/// Credits for a queue pair that never runs out of receives.
const ENDLESS: u32 = 1 << 30;

#[inline]
pub fn needs_credit(op: &Op) -> bool {
    matches!(op, Op::Send | Op::SendImm(_) | Op::WriteImm(..))
}

/// The sender's account.
#[derive(Default)]
pub struct SendCredits {
    held: u32,
    /// The peer's receives are shared, so it gives credits only on request.
    must_ask: bool,
    /// Requests that need a credit and have not asked for one.
    unasked: u32,
    /// A Want is due even if it asks for nothing, since the peer answers one with what it owes.
    prompting: bool,
    /// The next Want is the first since a Rewind.
    rewound: bool,
}

impl SendCredits {
    #[inline]
    pub fn must_ask(&self) -> bool {
        self.must_ask
    }

    /// A request has been posted.
    #[inline]
    pub fn expect(&mut self, op: &Op) {
        self.unasked = self.unasked.saturating_add(needs_credit(op).into());
    }

    #[inline]
    pub fn allow(&self, op: &Op) -> bool {
        self.held > 0 || !needs_credit(op)
    }

    #[inline]
    pub fn spend(&mut self, op: &Op) {
        self.held -= u32::from(needs_credit(op));
    }

    pub fn handle_ack(&mut self, ack: &Ack) {
        self.held = self.held.saturating_add(ack.credits);
        self.must_ask |= ack.ask;
    }

    /// The peer has cancelled our credits and wishes, and we need `wanted` new ones.
    pub fn rewind(&mut self, wanted: u32) {
        (self.held, self.unasked, self.rewound) = (0, wanted, true);
    }

    pub fn prompt(&mut self) {
        self.prompting = true;
    }

    /// The Want to send now.
    #[inline]
    pub fn take_want(&mut self) -> Option<Frame> {
        let count = if self.must_ask { take(&mut self.unasked) } else { 0 };
        let due = take(&mut self.prompting) || count > 0;
        due.then(|| Frame::Want { count, rewound: take(&mut self.rewound) })
    }
}

enum Source {
    Own {
        depth: u32,
        receives: VecDeque<Receive>,
    },
    /// The queue, and the slot that it knows our queue pair by.
    Shared(SrqId, usize),
    /// See [`Receives::Immediates`].
    Endless,
}

/// What a message gets for its credit.
pub enum Taken {
    Receive(Receive),
    /// The queue pair takes only writes with immediate, which need no receive.
    Unneeded,
    /// The shared queue is empty, since the promise behind the credit had lapsed.
    Nothing,
}

/// The receiver's account, and the receives behind it.
pub struct ReceiveCredits {
    source: Source,
    /// Credits that the peer has not been told of.
    owed: u32,
    /// Credits that it has been told of and has not used.
    granted: u32,
    /// It has not been told that it must ask for them.
    announce: bool,
}

impl ReceiveCredits {
    pub fn new(receives: Receives, slot: usize) -> Self {
        let (source, owed) = match receives {
            Receives::Own(depth) => (Source::Own { depth, receives: VecDeque::new() }, 0),
            Receives::Shared(srq) => (Source::Shared(srq, slot), 0),
            Receives::Immediates(_) => (Source::Endless, ENDLESS),
        };
        Self { announce: matches!(source, Source::Shared(..)), source, owed, granted: 0 }
    }

    /// Our shared queue, if we have one, and our slot.
    #[inline]
    pub fn shared<'a>(&self, queues: &'a mut SharedQueues) -> Option<(&'a mut SharedQueue, usize)> {
        match self.source {
            Source::Shared(srq, slot) => Some((queues.change(srq)?, slot)),
            _ => None,
        }
    }

    #[inline]
    pub fn post(&mut self, receive: Receive) -> Step {
        match &mut self.source {
            Source::Own { depth, receives } if receives.len() < *depth as usize => {
                receives.push_back(receive);
                self.owed += 1;
                Ok(())
            }
            _ => {
                let cause = "a receive does not fit the queue pair's receive queue";
                Err(Stop::local(Status::FLUSHED, cause))
            }
        }
    }

    /// The shared queue has promised the peer a receive.
    pub fn promise(&mut self) {
        self.owed += 1;
    }

    /// Uses up one of the peer's credits.
    #[inline]
    pub fn take(&mut self, queues: &mut SharedQueues) -> Step<Taken> {
        let granted = self.granted.checked_sub(1);
        self.granted =
            granted.ok_or_else(|| Stop::broken_protocol("a message that it had no credit for"))?;
        let receive = match &mut self.source {
            Source::Own { receives, .. } => receives.pop_front(),
            Source::Shared(srq, slot) => queues.change(*srq).and_then(|queue| queue.take(*slot)),
            Source::Endless => {
                self.owed += 1;
                return Ok(Taken::Unneeded);
            }
        };
        Ok(receive.map_or(Taken::Nothing, Taken::Receive))
    }

    /// The same, only if the peer has one and it stands for no receive. Returns whether it did.
    #[inline]
    pub fn take_without_receive(&mut self) -> bool {
        let possible = matches!(self.source, Source::Endless) && self.granted > 0;
        self.granted -= u32::from(possible);
        self.owed += u32::from(possible);
        possible
    }

    /// Whether the peer cannot ask for credits until it hears from us.
    #[inline]
    pub fn must_announce(&self) -> bool {
        self.announce
    }

    /// Whether it is worth a packet to tell the peer: that would double what it holds.
    #[inline]
    pub fn are_needed(&self) -> bool {
        self.owed > 0 && self.owed >= self.granted
    }

    /// Adds what the peer has not been told to an acknowledgement.
    #[inline]
    pub fn grant(&mut self, ack: &mut Ack) {
        (ack.credits, ack.ask) = (take(&mut self.owed), take(&mut self.announce));
        self.granted = self.granted.saturating_add(ack.credits);
    }

    /// Cancels the peer's credits and wishes, and drops the queue pair's own receives.
    pub fn cancel(&mut self, queues: &mut SharedQueues) {
        (self.owed, self.granted) = (0, 0);
        if let Some((queue, slot)) = self.shared(queues) {
            queue.forget(slot);
        } else if let Source::Own { receives, .. } = &mut self.source {
            *receives = VecDeque::new();
        }
    }

    pub fn trim(&mut self) {
        if let Source::Own { receives, .. } = &mut self.source {
            idle::trim(receives);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::regions::Sges;

    #[test]
    fn spare_credits_only_ride_along() {
        let (mut credits, mut ack) = (ReceiveCredits::new(Receives::Own(16), 0), Ack::default());
        let post = |credits: &mut ReceiveCredits, count| {
            (0..count).all(|id| credits.post(Receive { id, sges: Sges::new() }).is_ok())
        };
        assert!(post(&mut credits, 8) && credits.are_needed());
        credits.grant(&mut ack);
        assert!(post(&mut credits, 7) && !credits.are_needed());
        assert!(post(&mut credits, 1) && credits.are_needed());
        credits.grant(&mut ack);
        assert_eq!(ack, Ack { credits: 8, ..Ack::default() });
        assert!(!post(&mut credits, 1));
    }
}
