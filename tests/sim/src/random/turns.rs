//! Senders to one shared receive queue take turns, and one that stops does not strand the queue.

use std::time::Duration;

use fastrand::Rng;
use mix_proto::model::{Op, ReceiveQueue, Request};
use proxy_core::Caps;

use super::cluster::{self, DIRECT, STAGED, pick};
use super::tally::Tally;
use crate::endpoint::{Area, Client, pattern};
use crate::link::{Heard, Submission, Work};
use crate::world::World;

const LONGEST: u32 = 5000;
const DEPTH: u32 = 3;
/// The daemon that may be stopped. It has the first sender alone.
const FAR: usize = 2;

struct Sender {
    /// The server's queue pair for it.
    served_by: u32,
    data: Vec<u8>,
    waiting: usize,
    /// Messages of others that were received since its last.
    passed_over: usize,
}

struct Server {
    client: Client,
    srq: u32,
    inbox: Area,
    /// The slots of the inbox that are not posted.
    free: Vec<u64>,
}

impl Server {
    fn post(&mut self, world: &World, count: usize) {
        for slot in self.free.drain(..count.min(self.free.len())) {
            let segments = vec![self.inbox.segment(slot * u64::from(LONGEST), LONGEST)];
            let receive = Submission::Receive(ReceiveQueue::Shared(self.srq), slot, segments);
            world.submit(self.client.id, receive);
        }
    }

    /// Checks the messages that have arrived, and lists their senders.
    fn collect(&mut self, world: &World, senders: &[Sender]) -> Vec<usize> {
        let mut order = Vec::new();
        for heard in self.client.heard(world) {
            let Heard::Completion(done) = heard else { continue };
            self.free.push(done.id);
            if done.status.is_ok() {
                let from = senders.iter().position(|sender| sender.served_by == done.qp).unwrap();
                let message = self.inbox.get(done.id * u64::from(LONGEST), done.len);
                assert!(message == senders[from].data, "a message's data is wrong");
                order.push(from);
            }
        }
        order
    }
}

pub fn run(rng: &mut Rng) -> Tally {
    let (medium, stops) = (cluster::medium(rng), rng.u8(..4) == 0);
    let world = &mut cluster::daemons(rng, medium, FAR + 1, |_| {});
    // One that waits for its rate is not waiting for its turn.
    world.daemons.iter_mut().for_each(|daemon| daemon.client_caps = Caps::NONE);
    // In a direct domain the turns are the fabric's to give, and the pretend adapter is not ours.
    let kind = if world.is_soft() && rng.bool() { DIRECT } else { STAGED };
    let client = cluster::client(world, 0, kind, (DEPTH * LONGEST).into());
    let srq = world.handle(client.id, Request::CreateSrq { domain: client.domain, depth: DEPTH });
    let inbox = client.register(world, kind == DIRECT || rng.bool(), (DEPTH * LONGEST).into());
    let mut server = Server { client, srq, inbox, free: (0..DEPTH.into()).collect() };

    let (count, batch) = (rng.usize(2..=4), rng.usize(1..=2));
    let most_passed_over = 2 * count * batch;
    let mut senders = Vec::new();
    for index in 0..count {
        let daemon = if index == 0 { FAR } else { rng.usize(..FAR) };
        let client = cluster::client(world, daemon, cluster::kind(rng), LONGEST.into());
        let qps =
            (client.create_qp(world, None, None), server.client.create_qp(world, Some(srq), None));
        client.join_qps(world, &server.client, qps);
        let data = pattern(rng.u64(..), pick(rng, &[8, 64, 1000, LONGEST as usize]));
        let source = client.register(world, rng.bool(), LONGEST.into());
        source.put(0, &data);
        // Enough that one which is always served first would show.
        let waiting = most_passed_over + 2;
        let send = Work::new(0, Op::Send, &[source.segment(0, data.len() as u32)]);
        (0..waiting).for_each(|_| client.post(world, qps.0, send.clone()));
        senders.push(Sender { served_by: qps.1, data, waiting, passed_over: 0 });
    }
    world.settle();

    if stops {
        world.daemons[FAR].stopped = true;
        let peer_timeout = world.daemons[0].settings.peer_timeout;
        let (deadline, mut served) = (world.now + 2 * peer_timeout, 0);
        // More than the queue holds, so the stopped peer has had the chance to take every receive.
        while served <= 2 * DEPTH as usize && senders[1..].iter().any(|sender| sender.waiting > 0) {
            assert!(
                world.now < deadline,
                "a stopped peer strands the shared queue\n{}",
                world.describe()
            );
            server.post(world, DEPTH as usize);
            world.run_for(Duration::from_secs(1));
            for from in server.collect(world, &senders).into_iter().filter(|from| *from > 0) {
                senders[from].waiting -= 1;
                served += 1;
            }
        }
        world.daemons[FAR].stopped = false;
        return Tally::close(world);
    }

    let mut order = Vec::new();
    while order.len() < 2 * most_passed_over {
        server.post(world, batch);
        world.settle();
        let arrived = server.collect(world, &senders);
        assert_eq!(
            arrived.len(),
            batch,
            "a receive lies unused while senders wait\n{}",
            world.describe()
        );
        for from in arrived {
            order.push(from);
            senders.iter_mut().for_each(|sender| sender.passed_over += 1);
            senders[from].waiting -= 1;
            senders[from].passed_over = 0;
            assert!(
                senders
                    .iter()
                    .all(|sender| sender.waiting == 0 || sender.passed_over <= most_passed_over),
                "{count} senders do not take turns: {order:?}"
            );
        }
    }
    Tally::close(world)
}
