//! One side of a random connection: what it posts, and what it expects to come of it.

use std::collections::VecDeque;

use fastrand::Rng;
use mcm_proto::Kind;
use mix_proto::model::{
    Access, Atomic, CompletionFlags, MAX_CARRIED, MAX_DIRECT_SEGMENTS, MAX_SEGMENTS, Op,
    ReceiveQueue, Request, Segment,
};

use crate::endpoint::{Area, Client, pattern};
use crate::link::{Submission, Work};
use crate::memory::apply;
use crate::random::cluster::{MAX_MESSAGE, pick};
use crate::world::World;

const LOCAL: u64 = 64 << 10;
/// The first part of a target, where requests overlap. The rest is written once.
const CHURN: u64 = 24 << 10;
const TARGET: u64 = CHURN + (40 << 10);
/// The ordinary memory that one side needs at most.
pub const ORDINARY: u64 = 2 * LOCAL + TARGET;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    New,
    Connecting,
    Accepting,
    Up,
    /// It was joined by number, and its peer has gone.
    Deserted,
    Leaving,
    Ended,
}

/// A request that has not ended.
pub struct Sent {
    pub work: Work,
    pub len: u32,
    /// What a read must find, or an atomic.
    pub expected: Vec<u8>,
    /// It must fail.
    pub doomed: bool,
}

/// What must arrive in a receive.
pub struct Message {
    pub data: Vec<u8>,
    pub len: u32,
    pub immediate: Option<[u8; 4]>,
    /// It is a write, which only uses the receive up.
    pub write: bool,
    pub flags: CompletionFlags,
}

/// A write to a part of the target that nothing else touches.
pub struct Probe {
    pub id: u64,
    pub offset: u64,
    pub data: Vec<u8>,
}

pub struct Side {
    pub client: Client,
    pub qp: u32,
    pub number: u32,
    srq: Option<u32>,
    pub state: State,
    pub ready_to_send: bool,
    /// The peer's daemon is known to be ours.
    pub extended: bool,
    pub established: bool,
    pub peer_serves_reads: bool,
    /// For sources and the results of reads: one shared, one ordinary.
    local: [Area; 2],
    inbox: Area,
    /// How much of the two above, of the inbox and of the target is given out.
    used: [u64; 4],
    pub target: Area,
    /// What the target holds once all that the peer has posted is done.
    pub model: Vec<u8>,
    to_post: u32,
    pub last_id: u64,
    /// The last request that the daemon had taken when the end could first have begun.
    pub accepted: Option<u64>,
    /// One of those has failed.
    pub cut_short: bool,
    /// It has asked for an abrupt end.
    pub abrupt: bool,
    reading: bool,
    pub sent: VecDeque<Sent>,
    pub receives: VecDeque<(u64, Vec<Segment>)>,
    /// What the peer has posted for us, and of that, the capacities not yet posted as receives.
    pub messages: VecDeque<Message>,
    owed: VecDeque<u32>,
    /// The peer's writes that have not shown yet.
    pub probes: VecDeque<Probe>,
    pub failed: bool,
    pub receive_failed: bool,
    /// Messages that it was told have arrived, and those that have arrived here.
    pub delivered: u32,
    pub received: u32,
    pub sabotage: bool,
    pub revoking: Vec<u32>,
    /// Regions as they were when their deregistration returned.
    pub frozen: Vec<(Area, Vec<u8>)>,
}

fn length(rng: &mut Rng) -> u32 {
    match rng.u8(..8) {
        0 | 1 => pick(rng, &[0, 1, 8, 32, 33, 95, 96, 97, 256, 257]),
        2 => pick(rng, &[4095, 4096, 4097, 8192, 8193, 12_000]),
        3 => rng.u32(..=MAX_MESSAGE),
        _ => {
            let most = 1 << rng.u32(1..12);
            rng.u32(..most)
        }
    }
}

/// Cuts `len` into one to `most` lengths, some of which may be 0.
fn split(rng: &mut Rng, mut len: u32, most: usize) -> Vec<u32> {
    let mut lengths: Vec<u32> = (1..most.min(pick(rng, &[1, 1, 1, 2, 2, 4, 5, MAX_SEGMENTS])))
        .map(|_| {
            let share = pick(rng, &[1, 8]);
            let part = rng.u32(..=len / share);
            len -= part;
            part
        })
        .collect();
    lengths.push(len);
    lengths
}

impl Side {
    pub fn new(world: &mut World, client: Client, extended: bool) -> Self {
        let mut rng = world.rng.fork();
        let direct = client.kind == Kind::Host;
        let rights = pick(&mut rng, &[Access::all(), Access::LOCAL_WRITE]);
        let local = [
            client.try_register(world, true, LOCAL, rights).unwrap(),
            client.register(world, false, LOCAL),
        ];
        let inbox = client.register(world, direct || rng.bool(), LOCAL);
        let target = client.register(world, direct || rng.bool(), TARGET);
        for area in local.iter().chain([&inbox, &target]).filter(|_| rng.bool()) {
            world.request(client.id, Request::RelaxOrder { region: area.region }).unwrap();
        }
        let srq = (rng.u8(..4) == 0).then(|| {
            world.handle(client.id, Request::CreateSrq { domain: client.domain, depth: 256 })
        });
        let (domain, depth) = (client.domain, 1024);
        let (qp, number) = world.numbered(
            client.id,
            Request::CreateQp {
                domain,
                send_depth: depth,
                receive_depth: depth,
                srq,
                card_qp: None,
            },
        );
        let (sent, receives, messages, owed, probes) = Default::default();
        Self {
            client,
            qp,
            number,
            ready_to_send: false,
            extended,
            srq,
            state: State::New,
            established: false,
            peer_serves_reads: false,
            local,
            inbox,
            used: [0, 0, 0, CHURN],
            target,
            model: vec![0; TARGET as usize],
            to_post: pick(&mut rng, &[0, 1, 3, 10, 30]),
            // No two sides of a client have an id in common.
            last_id: u64::from(qp) << 32,
            accepted: None,
            cut_short: false,
            abrupt: false,
            reading: false,
            sent,
            receives,
            messages,
            owed,
            probes,
            failed: false,
            receive_failed: false,
            delivered: 0,
            received: 0,
            sabotage: false,
            revoking: Vec::new(),
            frozen: Vec::new(),
        }
    }

    /// Whether all that it has posted has ended. A shared queue keeps what no message claimed.
    pub fn is_settled(&self) -> bool {
        self.sent.iter().all(|sent| !sent.work.signaled)
            && (self.receives.is_empty() || self.srq.is_some())
    }

    /// Whether it has said and heard all that it will.
    pub fn is_finished(&self) -> bool {
        self.established && self.to_post == 0 && self.sent.is_empty() && self.messages.is_empty()
    }

    /// The daemon has let go of a region, so nothing may write it or read it any more.
    pub fn revoked(&mut self, region: u32) {
        if let Some(source) = self.local.iter().find(|area| area.region == region) {
            source.put(0, &vec![0xee; LOCAL as usize]);
        }
        let mut areas = self.local.iter().chain([&self.inbox, &self.target]);
        let area = areas.find(|area| area.region == region).unwrap();
        self.frozen.push((area.clone(), area.get(0, area.len as u32)));
    }

    /// The two for sources and results, and then the inbox.
    pub fn own_area(&self, which: usize) -> &Area {
        self.local.get(which).unwrap_or(&self.inbox)
    }

    fn area(&self, segment: &Segment) -> &Area {
        self.local.iter().find(|area| area.region == segment.region).unwrap_or(&self.inbox)
    }

    pub fn gather(&self, segments: &[Segment]) -> Vec<u8> {
        let part = |segment: &Segment| self.area(segment).get(segment.offset, segment.len);
        segments.iter().map(part).collect::<Vec<_>>().concat()
    }

    pub fn scatter(&self, segments: &[Segment], mut data: &[u8]) {
        for segment in segments {
            let (part, rest) = data.split_at(segment.len as usize);
            if self.frozen.iter().all(|(area, _)| area.region != segment.region) {
                self.area(segment).put(segment.offset, part);
            }
            data = rest;
        }
    }

    /// Fresh memory in one of the first three areas.
    fn fresh(&mut self, which: usize, len: u32) -> Segment {
        let offset = self.used[which] + 1;
        self.used[which] = offset + u64::from(len);
        self.own_area(which).segment(offset, len)
    }

    /// Posts a request or a receive, if it has one to post.
    pub fn post(&mut self, world: &mut World, peer: &mut Side) -> bool {
        let rng = &mut world.rng;
        let may_send = self.to_post > 0 && matches!(self.state, State::Connecting | State::Up);
        let submission = match self
            .owed
            .front()
            .filter(|_| self.state != State::Ended && (!may_send || rng.bool()))
        {
            Some(&capacity) => {
                self.owed.pop_front();
                let most =
                    if self.client.kind == Kind::Host { MAX_DIRECT_SEGMENTS } else { MAX_SEGMENTS };
                let segments: Vec<_> =
                    split(rng, capacity, most).into_iter().map(|len| self.fresh(2, len)).collect();
                self.last_id += 1;
                self.receives.push_back((self.last_id, segments.clone()));
                let queue = self.srq.map_or(ReceiveQueue::Qp(self.qp), ReceiveQueue::Shared);
                Submission::Receive(queue, self.last_id, segments)
            }
            None if may_send => Submission::Post(self.qp, self.request(rng, peer)),
            None => return false,
        };
        world.submit(self.client.id, submission);
        true
    }

    fn request(&mut self, rng: &mut Rng, peer: &mut Side) -> Work {
        self.to_post -= 1;
        self.last_id += 1;
        // Each later request needs a few bytes for the gaps between its segments.
        let room = (LOCAL - 1024).saturating_sub(self.used[0].max(self.used[1]).max(
            peer.used[2]
                + peer.owed.iter().map(|len| u64::from(*len) + MAX_SEGMENTS as u64).sum::<u64>(),
        ));
        let len = length(rng).min(room as u32);
        let (id, doomed) = (self.last_id, std::mem::take(&mut self.sabotage));
        let (mut data, mut expected) = (pattern(rng.u64(..), len as usize), Vec::new());
        let mut offset = rng.u64(..=CHURN - u64::from(len));
        let (immediate, solicited) = (rng.u32(..).to_le_bytes(), rng.bool());
        let mut flags = CompletionFlags::empty();
        flags.set(CompletionFlags::SOLICITED, solicited);
        let op = match rng.u8(..if self.peer_serves_reads { 9 } else { 6 }) {
            _ if doomed => {
                data = pattern(1, 16);
                let key = peer.target.key ^ u32::from(rng.bool()) << 30;
                let at = peer.target.remote(if key == peer.target.key { TARGET - 15 } else { 0 });
                Op::Write(mix_proto::model::Remote { key, ..at })
            }
            0 | 1 => {
                let immediate = (self.extended && rng.bool()).then_some(immediate);
                flags.set(CompletionFlags::IMMEDIATE, immediate.is_some());
                peer.messages.push_back(Message {
                    data: data.clone(),
                    len,
                    immediate,
                    write: false,
                    flags,
                });
                peer.owed.push_back(len + rng.u32(..3));
                immediate.map_or(Op::Send, Op::SendImm)
            }
            kind @ 2..6 => {
                if len > 0 && peer.used[3] + u64::from(len) <= TARGET && rng.bool() {
                    offset = peer.used[3];
                    peer.used[3] += u64::from(len);
                    peer.probes.push_back(Probe { id, offset, data: data.clone() });
                }
                peer.model[offset as usize..][..data.len()].copy_from_slice(&data);
                let at = peer.target.remote(offset);
                if kind == 2 {
                    peer.messages.push_back(Message {
                        data: Vec::new(),
                        len,
                        immediate: Some(immediate),
                        write: true,
                        flags,
                    });
                    peer.owed.push_back(0);
                }
                if kind == 2 { Op::WriteImm(at, immediate) } else { Op::Write(at) }
            }
            6 | 7 => {
                expected = peer.model[offset as usize..][..len as usize].to_vec();
                Op::Read(peer.target.remote(offset))
            }
            _ => {
                offset = rng.u64(..CHURN / 8) * 8;
                let word = &mut peer.model[offset as usize..][..8];
                (expected, data) = (word.to_vec(), Vec::new());
                let (old, new) = (u64::from_ne_bytes(word.try_into().unwrap()), rng.u64(..));
                let expected = old ^ u64::from(rng.bool());
                let atomic =
                    pick(rng, &[Atomic::FetchAdd(new), Atomic::CompareSwap { expected, new }]);
                word.copy_from_slice(&apply(atomic, old).to_ne_bytes());
                Op::Atomic(peer.target.remote(offset), atomic)
            }
        };
        let read = matches!(op, Op::Read(_));
        let mut work = if matches!(op, Op::Atomic(..)) {
            let result = rng.bool().then(|| self.fresh(rng.usize(..2), 8));
            Work::new(id, op, result.as_slice())
        } else if data.len() <= MAX_CARRIED && !read && rng.bool() {
            Work::inline(id, op, &data)
        } else {
            let one = rng.bool().then(|| rng.usize(..2));
            let lengths = split(rng, data.len() as u32, MAX_SEGMENTS).into_iter();
            let segments: Vec<_> =
                lengths.map(|len| self.fresh(one.unwrap_or(rng.usize(..2)), len)).collect();
            self.scatter(&segments, &data);
            Work::new(id, op, &segments)
        };
        work.solicited = solicited;
        work.signaled = self.to_post == 0 || read || rng.u8(..4) > 0;
        // Without a fence, a read may see what a later request stores.
        work.fence = std::mem::replace(&mut self.reading, read) && !read;
        self.sent.push_back(Sent { work: work.clone(), len: data.len() as u32, expected, doomed });
        work
    }
}

impl std::fmt::Display for Side {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { client, qp, state, to_post, .. } = self;
        let (sent, receives, messages) =
            (self.sent.len(), self.receives.len(), self.messages.len());
        write!(
            f,
            "{client:?} qp {qp}: {state:?}, {to_post} to post, {sent} sent, {receives} receives for {messages} messages"
        )
    }
}
