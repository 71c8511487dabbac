//! A connection whose traffic is planned beforehand, and checked as it completes.

use fastrand::Rng;
use mix_proto::model::{Completion, Error, Event, Op, Opcode, ReceiveQueue, Request, Status};

use super::cluster::{DIRECT, MAX_MESSAGE, pick};
use crate::endpoint::{Area, Client, pattern};
use crate::link::{Heard, Submission, Work};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    WriteImm,
    Write,
    Read,
}

impl Verb {
    pub const MESSAGES: &[Self] = &[Self::Send, Self::Send, Self::WriteImm];
    /// What an original peer serves.
    pub const ORIGINAL: &[Self] = &[Self::Send, Self::WriteImm, Self::Write];
    pub const ALL: &[Self] = &[Self::Send, Self::WriteImm, Self::Write, Self::Read];
}

/// One request. It has the same offset in its own end's memory and in the peer's.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub verb: Verb,
    pub len: u32,
    offset: u64,
}

impl Transfer {
    pub fn uses_receive(&self) -> bool {
        matches!(self.verb, Verb::Send | Verb::WriteImm)
    }
}

/// What one end will post, and between which kinds of memory.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub transfers: Vec<Transfer>,
    pub shared_source: bool,
    /// A direct domain's target is shared in any case.
    pub shared_target: bool,
}

impl Plan {
    /// Mostly long requests from ordinary memory, since those need staging.
    pub fn random(rng: &mut Rng, verbs: &[Verb], count: usize) -> Self {
        let (shared_source, shared_target) = (rng.u8(..4) == 0, rng.u8(..3) == 0);
        let mut plan = Self { transfers: Vec::new(), shared_source, shared_target };
        for _ in 0..count {
            let any = rng.u32(1..MAX_MESSAGE);
            plan.push(pick(rng, verbs), pick(rng, &[200, 4097, any, MAX_MESSAGE]));
        }
        plan
    }

    pub fn push(&mut self, verb: Verb, len: u32) {
        self.transfers.push(Transfer { verb, len, offset: self.size() });
    }

    /// Whether it has a message that is locked whole, from the daemon's budget, for an original
    /// peer.
    pub fn locks_a_message(&self) -> bool {
        let long = |transfer: &Transfer| transfer.uses_receive() && transfer.len > 16 << 10;
        self.transfers.iter().any(long)
    }

    fn size(&self) -> u64 {
        self.transfers.last().map_or(0, |last| last.offset + u64::from(last.len))
    }
}

pub struct End {
    pub client: Client,
    pub qp: u32,
    receives: ReceiveQueue,
    pub plan: Plan,
    /// Its own memory for the plan, and the peer's.
    local: Area,
    remote: Area,
    /// How its requests ended, in order.
    pub statuses: Vec<Status>,
    /// The peer's messages that have arrived.
    received: usize,
    /// What `Disconnected` said.
    pub ended: Option<Result<(), Error>>,
}

impl End {
    fn new(world: &mut World, client: Client, peer: Client, qp: u32, plan: Plan) -> Self {
        let size = plan.size().max(1);
        let local = client.register(world, plan.shared_source, size);
        let remote = peer.register(world, plan.shared_target || peer.kind == DIRECT, size);
        let (receives, statuses) = (ReceiveQueue::Qp(qp), Vec::new());
        Self { client, qp, receives, plan, local, remote, statuses, received: 0, ended: None }
    }

    fn data(&self, transfer: &Transfer) -> Vec<u8> {
        pattern(u64::from(self.qp) << 32 | transfer.offset, transfer.len as usize)
    }

    /// Where a transfer's data starts, and where it goes.
    fn areas(&self, transfer: &Transfer) -> (&Area, &Area) {
        match transfer.verb {
            Verb::Read => (&self.remote, &self.local),
            _ => (&self.local, &self.remote),
        }
    }

    fn has_arrived(&self, transfer: &Transfer) -> bool {
        self.areas(transfer).1.holds(transfer.offset, &self.data(transfer))
    }

    fn messages(&self) -> impl Iterator<Item = &Transfer> {
        self.plan.transfers.iter().filter(|transfer| transfer.uses_receive())
    }

    /// Posts the whole plan.
    pub fn post(&self, world: &World) {
        for (id, transfer) in (0..).zip(&self.plan.transfers) {
            self.areas(transfer).0.put(transfer.offset, &self.data(transfer));
            let at = self.remote.remote(transfer.offset);
            let op = match transfer.verb {
                Verb::Send => Op::Send,
                Verb::WriteImm => Op::WriteImm(at, *b"imm!"),
                Verb::Write => Op::Write(at),
                Verb::Read => Op::Read(at),
            };
            let segment = self.local.segment(transfer.offset, transfer.len);
            self.client.post(world, self.qp, Work::new(id, op, &[segment]));
        }
    }

    /// Whether all its requests have succeeded, and their data is in place.
    pub fn has_succeeded(&self) -> bool {
        self.statuses.len() == self.plan.transfers.len()
            && self.statuses.iter().all(|status| status.is_ok())
            && self.plan.transfers.iter().all(|transfer| self.has_arrived(transfer))
    }
}

/// The first end is the active one.
pub struct Connection {
    pub ends: [End; 2],
}

impl Connection {
    pub fn new(world: &mut World, [a, b]: [Client; 2], [from_a, from_b]: [Plan; 2]) -> Self {
        let qps = a.join(world, &b);
        Self { ends: [End::new(world, a, b, qps.0, from_a), End::new(world, b, a, qps.1, from_b)] }
    }

    /// The same, with each end the only user of a shared receive queue.
    pub fn with_shared_queues(world: &mut World, clients: [Client; 2], plans: [Plan; 2]) -> Self {
        let ([a, b], [from_a, from_b]) = (clients, plans);
        let mut end = |client: Client, peer, plan| {
            let srq =
                world.handle(client.id, Request::CreateSrq { domain: client.domain, depth: 8 });
            let qp = client.create_qp(world, Some(srq), None);
            End { receives: ReceiveQueue::Shared(srq), ..End::new(world, client, peer, qp, plan) }
        };
        let ends = [end(a, b, from_a), end(b, a, from_b)];
        a.join_qps(world, &b, (ends[0].qp, ends[1].qp));
        Self { ends }
    }

    pub fn post(&self, world: &World) {
        self.ends.iter().for_each(|end| end.post(world));
    }

    /// Has one end post a receive for each of the other's messages.
    pub fn post_receives(&self, world: &World, which: usize) {
        let (end, peer) = (&self.ends[which], &self.ends[1 - which]);
        for (id, message) in (0..).zip(peer.messages()) {
            let len = if message.verb == Verb::Send { message.len } else { 0 };
            let into = vec![peer.remote.segment(message.offset, len)];
            world.submit(end.client.id, Submission::Receive(end.receives, id, into));
        }
    }

    /// Whether both plans have been carried out, and all messages received.
    pub fn has_succeeded(&self) -> bool {
        let [a, b] = &self.ends;
        [(a, b), (b, a)]
            .iter()
            .all(|(end, peer)| end.has_succeeded() && peer.received == end.messages().count())
    }

    /// Whether an end has been told that it ended in an error.
    pub fn has_failed(&self) -> bool {
        self.ends.iter().any(|end| matches!(end.ended, Some(Err(_))))
    }

    /// Takes and checks what the clients have heard about this connection.
    pub fn collect(&mut self, world: &World) {
        for which in 0..2 {
            let End { client, qp, .. } = self.ends[which];
            let all = std::mem::take(&mut world.channel(client.id).heard);
            for heard in all {
                match heard {
                    Heard::Completion(done) if done.qp == qp => self.completed(which, &done),
                    Heard::Event(Event::Disconnected { qp: ended, error }) if ended == qp => {
                        let earlier = self.ends[which].ended.replace(error.map_or(Ok(()), Err));
                        assert_eq!(earlier, None, "a connection ended twice");
                    }
                    other => world.channel(client.id).heard.push_back(other),
                }
            }
        }
    }

    fn completed(&mut self, which: usize, done: &Completion) {
        let [end, peer] = self.ends.get_disjoint_mut([which, 1 - which]).unwrap();
        if !matches!(done.opcode, Opcode::Receive | Opcode::ReceiveImm) {
            assert_eq!(done.id, end.statuses.len() as u64, "requests ended out of order");
            end.statuses.push(done.status);
        } else if done.status.is_ok() {
            assert_eq!(done.id, end.received as u64, "receives ended out of order");
            let message = peer.messages().nth(end.received).expect("a message that nobody sent");
            assert_eq!(done.len, message.len, "a message's length is wrong: {message:?}");
            assert!(peer.has_arrived(message), "a message's data is wrong: {message:?}");
            end.received += 1;
        }
    }
}

impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for End { client, qp, plan, statuses, received, ended, .. } in &self.ends {
            writeln!(f, "  {client:?} qp {qp}: {plan:?}")?;
            writeln!(f, "    {statuses:?}, {received} received, ended: {ended:?}")?;
        }
        Ok(())
    }
}
