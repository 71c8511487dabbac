//! A pretend link: queues each way, and a copy engine that the simulation steps.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use mcm_proto::QpAddr;
use mix_proto::model::{
    Completion, CopyJob, CopyKind, Data, Datagram, Error, Event, Op, Post, Receive, ReceiveQueue,
    Reply, Request, Segment,
};
use proxy_core::{Incoming, Link, Memory};

use crate::memory::Bytes;

/// What a notice takes in a backlog.
pub const NOTICE_BYTES: usize = 32;

/// A work request that owns its data.
#[derive(Clone, Debug)]
pub struct Work {
    pub id: u64,
    pub op: Op,
    pub inline: Option<Vec<u8>>,
    pub segments: Vec<Segment>,
    pub signaled: bool,
    pub fence: bool,
    pub solicited: bool,
}

impl Work {
    pub fn new(id: u64, op: Op, segments: &[Segment]) -> Self {
        Self {
            id,
            op,
            inline: None,
            segments: segments.to_vec(),
            signaled: true,
            fence: false,
            solicited: false,
        }
    }

    pub fn inline(id: u64, op: Op, bytes: &[u8]) -> Self {
        Self { inline: Some(bytes.to_vec()), ..Self::new(id, op, &[]) }
    }
}

/// A [`Datagram`] that owns its data.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub qp: u32,
    pub peer: QpAddr,
    pub qkey: u32,
    pub immediate: Option<[u8; 4]>,
    pub solicited: bool,
    pub bytes: Vec<u8>,
}

impl From<&Datagram<'_>> for Packet {
    fn from(&Datagram { qp, peer, qkey, immediate, solicited, bytes }: &Datagram<'_>) -> Self {
        Self { qp, peer, qkey, immediate, solicited, bytes: bytes.to_vec() }
    }
}

#[derive(Clone, Debug)]
pub enum Submission {
    Post(u32, Work),
    Receive(ReceiveQueue, u64, Vec<Segment>),
    Datagram(Packet),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Heard {
    Reply(Result<Reply, Error>),
    Event(Event),
    Completion(Completion),
    Datagram(Packet),
}

/// What the client and the daemon share.
pub struct Channel {
    pub work: VecDeque<Submission>,
    pub requests: VecDeque<Request<Bytes>>,
    pub heard: VecDeque<Heard>,
    /// The client's ordinary memory; a window address is an offset in it.
    pub window: Bytes,
    /// How much of it is registered.
    pub window_used: u64,
    staging: Bytes,
    pub copies: VecDeque<(u64, CopyJob)>,
    copied: VecDeque<(u64, Result<(), i32>)>,
    pub copies_started: usize,
    pub in_order: bool,
    /// The copy engine is stuck, as in a page fault.
    pub frozen: bool,
    pub congested: bool,
    /// What the client has not taken from `heard` counts as the daemon's backlog.
    pub keeps_unread: bool,
    pub dead: bool,
    /// The daemon has let go of the link.
    pub closed: bool,
    resting: bool,
    pub doorbell: bool,
}

impl Channel {
    pub fn new(window: u64, staging: u64) -> Self {
        let (work, requests, heard, copies, copied) = Default::default();
        Self {
            work,
            requests,
            heard,
            window: Bytes::new(window),
            window_used: 0,
            staging: Bytes::new(staging),
            copies,
            copied,
            copies_started: 0,
            in_order: true,
            frozen: false,
            congested: false,
            keeps_unread: false,
            dead: false,
            closed: false,
            resting: false,
            doorbell: false,
        }
    }

    /// Wakes the daemon if it has asked for that.
    pub fn ring(&mut self) {
        self.doorbell |= std::mem::take(&mut self.resting);
    }

    /// Finishes the copy at `index`, or fails it.
    pub fn copy(&mut self, index: usize, fail: bool) {
        let (token, CopyJob { kind, window, staging, len }) = self.copies.remove(index).unwrap();
        let valid = !fail && window.saturating_add(len.into()) <= self.window.size();
        match kind {
            _ if !valid => {}
            CopyKind::Fetch => self.staging.place_from(staging, &self.window, window, len as usize),
            CopyKind::Place | CopyKind::PlaceLast => {
                self.window.place_from(window, &self.staging, staging, len as usize);
            }
            CopyKind::Atomic(atomic) => {
                self.staging.place(staging, &self.window.atomic(window, atomic).to_ne_bytes());
            }
        }
        self.copied.push_back((token, if valid { Ok(()) } else { Err(14) }));
        self.ring();
    }
}

/// The token of a copy that an earlier process began.
const INHERITED: u64 = u64::MAX;

pub struct SimLink {
    channel: Rc<RefCell<Channel>>,
    staging: Bytes,
    current: Option<Submission>,
    pub replying: bool,
    unsent: Vec<Heard>,
    /// What the client stores at these window addresses as it reads `unsent`.
    deliveries: Vec<(u64, Vec<u8>)>,
}

impl SimLink {
    pub fn new(channel: &Rc<RefCell<Channel>>) -> Self {
        let staging = channel.borrow().staging.clone();
        Self {
            channel: channel.clone(),
            staging,
            current: None,
            replying: false,
            unsent: Vec::new(),
            deliveries: Vec::new(),
        }
    }
}

impl SimLink {
    /// That of a process which has replaced another.
    pub fn inherit(shared: &Rc<RefCell<Channel>>, replying: bool) -> Self {
        let mut link = Self::new(shared);
        let channel = &mut *shared.borrow_mut();
        channel.copies.iter_mut().for_each(|(token, _)| *token = INHERITED);
        channel.copied.iter_mut().for_each(|(token, _)| *token = INHERITED);
        (link.replying, channel.closed) = (replying, false);
        link
    }
}

impl Drop for SimLink {
    fn drop(&mut self) {
        self.channel.borrow_mut().closed = true;
    }
}

impl Link for SimLink {
    type Memory = Bytes;

    fn next(&mut self) -> Option<Incoming<'_, Bytes>> {
        let mut channel = self.channel.borrow_mut();
        if channel.dead {
            return Some(Incoming::Closed(None));
        }
        self.current = channel.work.pop_front();
        Some(match &self.current {
            Some(Submission::Post(qp, work)) => Incoming::Post(Post {
                qp: *qp,
                id: work.id,
                op: work.op,
                data: work.inline.as_deref().map_or(Data::Segments(&work.segments), Data::Inline),
                signaled: work.signaled,
                fence: work.fence,
                solicited: work.solicited,
            }),
            Some(Submission::Receive(queue, id, segments)) => {
                Incoming::Receive(Receive { queue: *queue, id: *id, segments })
            }
            Some(Submission::Datagram(packet)) => {
                let Packet { qp, peer, qkey, immediate, solicited, ref bytes } = *packet;
                Incoming::Datagram(Datagram { qp, peer, qkey, immediate, solicited, bytes })
            }
            None if self.replying => return None,
            None => {
                let request = channel.requests.pop_front()?;
                self.replying = true;
                Incoming::Request(request)
            }
        })
    }

    fn hung_up(&self) -> bool {
        self.channel.borrow().dead
    }

    fn reply(&mut self, reply: Result<Reply, Error>) {
        assert!(std::mem::take(&mut self.replying), "a reply without a request");
        self.unsent.push(Heard::Reply(reply));
    }

    fn event(&mut self, event: Event) {
        self.unsent.push(Heard::Event(event));
    }

    fn complete(&mut self, completion: &Completion) {
        self.unsent.push(Heard::Completion(*completion));
    }

    fn deliver(
        &mut self,
        completion: &Completion,
        window: u64,
        (memory, offset): (&Self::Memory, u64),
    ) {
        let mut bytes = vec![0; completion.len as usize];
        memory.read(offset, &mut bytes);
        self.deliveries.push((window, bytes));
        self.complete(completion);
    }

    fn datagram(&mut self, datagram: &Datagram<'_>) {
        self.unsent.push(Heard::Datagram(datagram.into()));
    }

    fn backlog(&self) -> usize {
        let channel = self.channel.borrow();
        if channel.keeps_unread { channel.heard.len() * NOTICE_BYTES } else { 0 }
    }

    fn congested(&self) -> bool {
        self.channel.borrow().congested
    }

    fn staging(&self) -> &Bytes {
        &self.staging
    }

    fn copy(&mut self, token: u64, job: &CopyJob) {
        assert!(job.len > 0, "an empty copy");
        let channel = &mut *self.channel.borrow_mut();
        channel.copies.push_back((token, *job));
        channel.copies_started += 1;
    }

    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        let channel = &mut *self.channel.borrow_mut();
        while let Some((_, result)) = channel.copied.pop_front_if(|(token, _)| *token == INHERITED)
        {
            channel.dead |= result.is_err();
        }
        channel.copied.pop_front()
    }

    fn has_inherited_copies(&self) -> bool {
        let channel = self.channel.borrow();
        channel.copies.iter().any(|(token, _)| *token == INHERITED)
            || channel.copied.iter().any(|(token, _)| *token == INHERITED)
    }

    fn copies_in_order(&self) -> bool {
        self.channel.borrow().in_order
    }

    fn flush(&mut self) -> bool {
        let queued = !self.unsent.is_empty();
        let channel = &mut *self.channel.borrow_mut();
        for (window, bytes) in self.deliveries.drain(..) {
            channel.window.place(window, &bytes);
        }
        channel.heard.extend(self.unsent.drain(..));
        queued
    }

    fn rest(&mut self) -> bool {
        let channel = &mut *self.channel.borrow_mut();
        channel.resting = true;
        let no_request = self.replying || channel.requests.is_empty();
        no_request && channel.work.is_empty() && channel.copied.is_empty() && !channel.dead
    }

    fn resume(&mut self) {
        self.channel.borrow_mut().resting = false;
    }
}
