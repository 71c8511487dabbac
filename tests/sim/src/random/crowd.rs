//! Many connections that send one message each to a direct shared receive queue.

use fastrand::Rng;
use mix_proto::model::{Op, ReceiveQueue, Request};

use super::cluster::{self, DIRECT, MAX_MESSAGE, pick};
use crate::endpoint::{Area, Client, pattern};
use crate::link::{Heard, Submission, Work};
use crate::world::World;

/// Its requests have this id, and no others of their client do.
const ID: u64 = u64::MAX;

struct Message {
    /// The sender's queue pair, and the server's.
    qps: (u32, u32),
    source: Area,
    data: Vec<u8>,
}

pub struct Crowd {
    sender: Client,
    server: Client,
    srq: u32,
    inbox: Area,
    messages: Vec<Message>,
    /// Receives posted so far.
    posted: usize,
}

impl Crowd {
    /// Connects `sender` `count` times to a new client of `daemon`.
    pub fn new(
        rng: &mut Rng,
        world: &mut World,
        sender: Client,
        daemon: usize,
        count: u32,
    ) -> Self {
        let server = cluster::client(world, daemon, DIRECT, 0);
        let create = Request::CreateSrq { domain: server.domain, depth: count };
        let srq = world.handle(server.id, create);
        let inbox = server.register(world, true, (count * MAX_MESSAGE).into());
        let messages = (0..count).map(|_| {
            let qps =
                (sender.create_qp(world, None, None), server.create_qp(world, Some(srq), None));
            sender.join_qps(world, &server, qps);
            // Short ones take the receives that long ones have counted on.
            let len = pick(rng, &[200, MAX_MESSAGE, MAX_MESSAGE, MAX_MESSAGE]);
            let source = sender.register(world, false, len.into());
            Message { qps, source, data: pattern(rng.u64(..), len as usize) }
        });
        Self { sender, server, srq, inbox, messages: messages.collect(), posted: 0 }
    }

    pub fn post(&self, world: &World) {
        for Message { qps, source, data } in &self.messages {
            source.put(0, data);
            let segment = source.segment(0, data.len() as u32);
            self.sender.post(world, qps.0, Work::new(ID, Op::Send, &[segment]));
        }
    }

    /// Posts receives for all messages but `missing`.
    pub fn post_receives(&mut self, world: &World, missing: usize) {
        while self.posted + missing < self.messages.len() {
            let slot = self.posted as u64;
            let into = vec![self.inbox.segment(slot * u64::from(MAX_MESSAGE), MAX_MESSAGE)];
            let receive = Submission::Receive(ReceiveQueue::Shared(self.srq), slot, into);
            world.submit(self.server.id, receive);
            self.posted += 1;
        }
    }

    /// Checks what has arrived, and returns whether every message has.
    pub fn has_succeeded(&self, world: &World) -> bool {
        let mut received = 0;
        for heard in &world.channel(self.server.id).heard {
            let Heard::Completion(done) = heard else { continue };
            let from = self.messages.iter().find(|message| message.qps.1 == done.qp);
            if let Some(message) = from.filter(|_| done.status.is_ok()) {
                let data = self.inbox.get(done.id * u64::from(MAX_MESSAGE), done.len);
                assert!(data == message.data, "a message's data is wrong");
                received += 1;
            }
        }
        let succeeded = |heard: &&Heard| match heard {
            Heard::Completion(done) => done.id == ID && done.status.is_ok(),
            _ => false,
        };
        let sent = world.channel(self.sender.id).heard.iter().filter(succeeded).count();
        (sent, received) == (self.messages.len(), self.messages.len())
    }
}
