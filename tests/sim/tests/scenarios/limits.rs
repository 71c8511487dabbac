//! Budgets, rates, locked memory, and what shared memory saves.

use std::time::Duration;

use mcm_proto::{Dialect, Kind};
use mix_proto::model::{Access, ErrorCode, Event, Op, ReceiveQueue, Request, Status};
use mpxy_sim::endpoint::{Client, Setup, pattern};
use mpxy_sim::link::{Heard, NOTICE_BYTES, Submission, Work};
use mpxy_sim::world::{Daemon, World};
use proxy_core::{Caps, Level, Limits, Resource, Settings};

use crate::{End, MIB, SERVICE, cards, endings};

/// Two connected clients, the first on a daemon that `limit` has changed.
fn limited(limit: impl FnOnce(&mut Daemon)) -> (World, End, End) {
    let mut world = World::new(1, &[Settings::default(), Settings::default()]);
    limit(&mut world.daemons[0]);
    let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload); 2]);
    (world, a, b)
}

#[test]
fn shared_memory_is_never_staged() {
    for kinds in [
        [Kind::FullOffload; 2],
        [Kind::Host; 2],
        [Kind::Host, Kind::FullOffload],
        [Kind::FullOffload, Kind::Host],
    ] {
        let mut world = World::new(1, &[Settings::default(), Settings::default()]);
        let (mut a, mut b) = End::pair(&mut world, kinds.map(Setup::of));
        [&mut a, &mut b]
            .into_iter()
            .for_each(|end| end.area = end.client.register(&mut world, true, 4 << 20));
        b.receive(&world, 1, 0, MIB);
        let sent = a.post(&world, 1, Op::Send, 0, MIB);
        let written = a.post(&world, 2, Op::Write(b.area.remote(2 << 20)), 2 << 20, MIB);
        (1..=2).for_each(|id| _ = a.succeeds(&mut world, id));
        assert!(b.area.holds(0, &sent) && b.area.holds(2 << 20, &written));
        assert_eq!(world.counters(0).bytes_staged + world.counters(1).bytes_staged, 0);
        assert_eq!(world.counters(0).ring_entries_out == 0, kinds[1] == Kind::Host);
    }
}

#[test]
fn each_memory_limit_refuses_and_recovers() {
    const TIGHT: Caps = Caps::NONE.with(Resource::Pinned, 10_000);
    let cases: [(fn(&mut Daemon), _); 4] = [
        (|daemon| daemon.client_caps = TIGHT, "per client is 10000"),
        (|daemon| daemon.budget = daemon.budget.child(Level::User, TIGHT), "per user is 10000"),
        (|daemon| daemon.budget.set_caps(TIGHT), "in all is 10000"),
        (|daemon| daemon.client_limits.regions_per_client = 1, "1 regions per client"),
    ];
    for (limit, words) in cases {
        let mut world = World::new(1, &[Settings::default()]);
        limit(&mut world.daemons[0]);
        let client = Client::open(&mut world, 0, Setup::of(Kind::Host));
        let first = client.register(&mut world, true, 8192);
        let error = client.try_register(&mut world, true, 8192, Access::all()).err().unwrap();
        assert!(error.code == ErrorCode::Limit && error.message.contains(words), "{error}");
        world
            .request(client.id, Request::Deregister { region: first.region, force: false })
            .unwrap();
        client.register(&mut world, true, 8192);
        assert_eq!(world.counters(0).refusals, 1);
    }
}

#[test]
fn too_many_pending_requests_end_the_connection_with_the_reason() {
    let (mut world, a, _) = limited(|daemon| {
        daemon.client_limits = Limits { requests_per_client: 10, ..Limits::default() }
    });
    (0..11).for_each(|id| a.client.post(&world, a.qp, Work::inline(id, Op::Send, b"x")));
    let Event::Disconnected { error: Some(error), .. } = a.client.event(&mut world) else {
        panic!()
    };
    assert!(error.message.contains("limit of 10 pending requests"), "{error}");
    assert_eq!(endings(&a.client.heard(&world)).len(), 11);
}

#[test]
fn rates_slow_a_client_down() {
    for caps in [Caps::NONE.with_rates(100_000, 0), Caps::NONE.with_rates(0, 100)] {
        let (mut world, a, b) = limited(|daemon| daemon.client_caps = caps);
        let start = world.now;
        (0..200).for_each(|id| drop(a.post(&world, id, Op::Write(b.area.remote(0)), 0, 1000)));
        (0..200).for_each(|id| _ = a.succeeds(&mut world, id));
        assert!((1850..2000).contains(&(world.now - start).as_millis()), "{:?}", world.now - start);
    }
}

#[test]
fn many_clients_share_a_small_locked_memory_limit() {
    let settings = Settings {
        staging_budget: Some(512 << 10),
        ring_slots: 16,
        pool_size: 1 << 20,
        max_message: MIB,
        ..Settings::default()
    };
    let mut world = World::new(1, &[settings.clone(), settings]);
    world.net.borrow_mut().memlock = Some(600 << 10);
    let pairs: Vec<_> =
        (0..6).map(|_| End::pair(&mut world, [Setup::of(Kind::FullOffload); 2])).collect();
    let both_ways = || pairs.iter().flat_map(|(a, b)| [(a, b), (b, a)]);
    both_ways().for_each(|(from, to)| {
        drop(from.post(&world, 1, Op::Write(to.area.remote(2 << 20)), 0, MIB))
    });
    for (from, to) in both_ways() {
        from.succeeds(&mut world, 1);
        assert!(to.area.holds(2 << 20, &pattern(1, MIB as usize)));
    }
    world.close_and_check_for_leaks();
}

#[test]
fn what_cannot_be_staged_whole_is_split_or_fails_with_the_cause() {
    let locking = Settings { staging_budget: Some(512 << 10), ..Settings::default() };
    let mut world = World::new(1, &[locking, Settings::default()]);
    let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload), Setup::of(Kind::Host)]);
    world.net.borrow_mut().memlock = Some(1 << 20);
    (1..=2).for_each(|id| b.receive(&world, id, 0, 2 * MIB));
    let data = a.post(&world, 1, Op::WriteImm(b.area.remote(0), [0; 4]), 0, 2 * MIB);
    a.succeeds(&mut world, 1);
    assert!(b.area.holds(0, &data));
    a.post(&world, 2, Op::Send, 0, 2 * MIB);
    assert_eq!(a.client.completion(&mut world).status, Status::GENERAL);
    let Event::Disconnected { error: Some(error), .. } = a.client.event(&mut world) else {
        panic!()
    };
    assert!(error.message.contains("memlock"), "{error}");
}

/// Why whole messages do not move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stuck {
    SenderStopped,
    AtStockPeer,
    AtSharedQueue,
}

#[test]
fn whole_messages_that_are_stuck_hold_up_none_that_has_a_receive() {
    const LEN: u32 = 200_000;
    const SENDERS: u64 = 20;
    for why in [Stuck::SenderStopped, Stuck::AtStockPeer, Stuck::AtSharedQueue] {
        // There is room to lock one message, and one more for each kind.
        let locking = Settings { staging_budget: Some(512 << 10), ..Settings::default() };
        let world = &mut World::new(1, &[locking, Settings::default()]);
        let kinds = [Kind::FullOffload, Kind::Host].map(Setup::of);
        let ((ready, peer), (sender, server)) = (End::pair(world, kinds), End::pair(world, kinds));
        let create = Request::CreateSrq { domain: server.client.domain, depth: 64 };
        let srq = (why == Stuck::AtSharedQueue).then(|| world.handle(server.client.id, create));
        world.weather.plain = why == Stuck::AtStockPeer;
        let mut queues = Vec::new();
        for _ in 0..SENDERS {
            let ours = sender.client.create_qp(world, None, None);
            let theirs = server.client.create_qp(world, srq, None);
            sender.client.join_qps(world, &server.client, (ours, theirs));
            queues.push((ours, srq.map_or(ReceiveQueue::Qp(theirs), ReceiveQueue::Shared)));
        }
        let post_receives = |world: &World, ids: std::ops::Range<u64>| {
            for id in ids {
                let into = vec![server.area.segment(id * u64::from(LEN), LEN)];
                world
                    .submit(server.client.id, Submission::Receive(queues[id as usize].1, id, into));
            }
        };
        // Every sender counts on a shared queue's one receive.
        let early = if why == Stuck::SenderStopped { SENDERS } else { srq.map_or(0, |_| 1) };
        post_receives(world, 0..early);
        let data = pattern(9, LEN as usize);
        sender.area.put(0, &data);
        for (qp, _) in &queues {
            sender.client.post(world, *qp, Work::new(0, Op::Send, &[sender.area.segment(0, LEN)]));
        }
        world.channel(sender.client.id).frozen = why == Stuck::SenderStopped;
        world.run_for(Duration::from_millis(50));
        if why != Stuck::AtSharedQueue {
            assert!(world.daemons[0].shared.staging_bytes() >= LEN.into(), "{why:?} holds nothing");
        }

        let start = world.now;
        for id in 0..10 {
            peer.receive(world, id, 0, LEN);
            let sent = ready.post(world, id, Op::Send, 0, LEN);
            ready.succeeds(world, id);
            assert!(peer.area.holds(0, &sent));
            assert!(world.daemons[0].shared.staging_bytes() <= 512 << 10);
        }
        assert!(world.now - start < Duration::from_millis(300), "{why:?}: {:?}", world.now - start);

        world.set_client_stopped(sender.client.id, false);
        post_receives(world, early..SENDERS);
        for id in 0..SENDERS {
            sender.succeeds(world, 0);
            assert_eq!(server.client.completion(world).len, LEN, "{why:?}: message {id}");
        }
        assert!((0..SENDERS).all(|id| server.area.holds(id * u64::from(LEN), &data)));
        world.close_and_check_for_leaks();
    }
}

#[test]
fn a_send_that_a_stock_peer_never_takes_gives_its_locked_memory_up_only_when_another_needs_it() {
    const LEN: u32 = 200_000;
    let locking = Settings { staging_budget: Some(512 << 10), ..Settings::default() };
    let timeout = locking.peer_timeout;
    let world = &mut World::new(1, &[locking, Settings::default()]);
    world.weather.plain = true;
    let kinds = [Kind::FullOffload, Kind::Host].map(Setup::of);
    let ((stuck, _), (ready, peer)) = (End::pair(world, kinds), End::pair(world, kinds));
    stuck.post(world, 1, Op::Send, 0, LEN);
    world.run_for(4 * timeout);
    assert!(world.channel(stuck.client.id).heard.is_empty());

    peer.receive(world, 2, 0, LEN);
    let sent = ready.post(world, 2, Op::Send, 0, LEN);
    world.run_for(timeout - Duration::from_secs(1));
    assert!(world.channel(stuck.client.id).heard.is_empty());
    world.run_for(Duration::from_secs(3));
    assert!(peer.area.holds(0, &sent));
    ready.succeeds(world, 2);
    assert_eq!(stuck.client.completion(world).status, Status::RNR_RETRIES_EXCEEDED);
    let Event::Disconnected { error: Some(error), .. } = stuck.client.event(world) else {
        panic!()
    };
    assert!(error.message.contains("memlock"), "{error}");
    world.close_and_check_for_leaks();
}

#[test]
fn sends_that_are_stuck_at_stock_peers_leave_other_work_most_of_the_memlock_limit() {
    const LIMIT: u32 = 4 * MIB;
    let locking = Settings {
        staging_budget: Some(u64::from(LIMIT) / 2),
        ring_slots: 16,
        ..Settings::default()
    };
    let world = &mut World::new(1, &[locking, Settings::default()]);
    let kinds = [Kind::FullOffload, Kind::Host].map(Setup::of);
    let ours = [(); 2].map(|()| End::pair(world, kinds));
    world.weather.plain = true;
    let [(greedy, _), (short, stock)] = [(); 2].map(|()| End::pair(world, kinds));
    let stuck = [(); 6].map(|()| End::pair(world, kinds).0);
    let idle = world.net.borrow().registered_bytes(0);
    world.net.borrow_mut().memlock = Some(idle + u64::from(LIMIT));

    // The system would lock this one, and then little else.
    greedy.post(world, 1, Op::Send, 0, LIMIT - MIB / 4);
    world.run_for(Duration::from_secs(1));
    for end in &stuck {
        (1..=2).for_each(|id| drop(end.post(world, id, Op::Send, 0, LIMIT / 4)));
    }
    world.run_for(Duration::from_secs(1));
    assert_eq!(world.daemons[0].shared.staging_bytes(), u64::from(LIMIT) / 4);
    assert_eq!(greedy.client.completion(world).status, Status::GENERAL);
    let Event::Disconnected { error: Some(error), .. } = greedy.client.event(world) else {
        panic!()
    };
    assert!(error.message.contains("a quarter of the daemon's memlock limit"), "{error}");

    let start = world.now;
    short.client.register(world, true, u64::from(LIMIT) / 4);
    let senders = ours.iter().map(|(from, to)| (from, to, MIB / 2));
    for (from, to, len) in senders.chain([(&short, &stock, 16 << 10)]).cycle().take(9) {
        to.receive(world, 1, 0, len);
        let sent = from.post(world, 1, Op::Send, 0, len);
        from.succeeds(world, 1);
        let written = from.post(world, 2, Op::Write(to.area.remote(MIB.into())), 0, 3 * MIB);
        from.succeeds(world, 2);
        assert!(to.area.holds(0, &sent) && to.area.holds(MIB.into(), &written));
    }
    assert!(world.now - start < Duration::from_millis(100), "{:?}", world.now - start);
    assert!(stuck.iter().all(|end| world.channel(end.client.id).heard.is_empty()));
    world.close_and_check_for_leaks();
}

/// A sender and a server, just as a send of `len` bytes has used up a shared queue's one receive.
fn reserving(len: u32) -> (World, End, End) {
    let locking = Settings { staging_budget: Some(512 << 10), ..Settings::default() };
    let mut world = World::new(1, &[locking, Settings::default()]);
    let (mut sender, server) =
        End::pair(&mut world, [Kind::FullOffload, Kind::Host].map(Setup::of));
    let create = Request::CreateSrq { domain: server.client.domain, depth: 1 };
    let srq = world.handle(server.client.id, create);
    sender.qp = sender.client.create_qp(&mut world, None, None);
    let theirs = server.client.create_qp(&mut world, Some(srq), None);
    sender.client.join_qps(&mut world, &server.client, (sender.qp, theirs));
    let into = vec![server.area.segment(0, len)];
    world.submit(server.client.id, Submission::Receive(ReceiveQueue::Shared(srq), 7, into));
    world.settle();
    sender.post(&world, 1, Op::Send, 0, len);
    while world.net.borrow().srqs.values().any(|(_, receives)| !receives.is_empty()) {
        world.run_steps(1);
    }
    (world, sender, server)
}

#[test]
fn a_send_is_unlocked_until_the_peers_daemon_grants_its_reservation() {
    const LEN: u32 = 200_000;
    let (mut world, sender, server) = reserving(LEN);
    world.daemons[1].stopped = true;
    world.run_for(Duration::from_millis(10));
    assert_eq!(world.daemons[0].shared.staging_bytes(), 0);
    world.daemons[1].stopped = false;
    sender.succeeds(&mut world, 1);
    assert_eq!(server.client.completion(&mut world).len, LEN);
    assert!(server.area.holds(0, &pattern(1, LEN as usize)));
    world.close_and_check_for_leaks();
}

#[test]
fn a_daemon_that_stops_after_reserving_a_shared_receive_loses_its_connection() {
    let (mut world, _, server) = reserving(200_000);
    let (world, timeout) = (&mut world, Settings::default().peer_timeout);
    world.daemons[0].stopped = true;
    world.run_for(timeout - Duration::from_secs(1));
    assert!(world.channel(server.client.id).heard.is_empty());
    world.run_for(Duration::from_secs(2));
    let done = server.client.completion(world);
    assert_eq!((done.id, done.status), (7, Status::FLUSHED));
    world.daemons[0].stopped = false;
    world.close_and_check_for_leaks();
}

#[test]
fn a_client_that_does_not_read_is_not_read_from_and_costs_little() {
    let (mut world, a, b) = cards(&Settings::default());
    world.channel(a.client.id).congested = true;
    a.post(&world, 1, Op::Write(b.area.remote(0)), 0, 8);
    let passes = world.passes(0);
    world.run_for(Duration::from_secs(1));
    assert!(b.area.is_untouched() && world.passes(0) - passes < 200);
    world.channel(a.client.id).congested = false;
    a.succeeds(&mut world, 1);
}

#[test]
fn notices_that_a_client_does_not_read_count_as_its_memory_and_none_is_lost() {
    const POSTS: u64 = 8192;
    const ROOM: u64 = 32 << 10;
    let (mut world, a, _) = cards(&Settings::default());
    let budget = world.daemons[0].budget.clone();
    let before = budget.held(Resource::Memory);
    budget.set_caps(Caps::NONE.with(Resource::Memory, before + ROOM));
    world.channel(a.client.id).keeps_unread = true;
    // Work for no queue pair ends at once, and holds nothing but its completion.
    (0..POSTS).for_each(|id| a.client.post(&world, 1, Work::inline(id, Op::Send, b"x")));
    world.run_for(Duration::from_secs(1));
    let kept = (world.channel(a.client.id).heard.len() * NOTICE_BYTES) as u64;
    let charged = budget.held(Resource::Memory) - before;
    assert!(0 < kept && kept <= charged && charged <= 2 * ROOM, "{kept} kept, {charged} charged");

    for id in 0..POSTS {
        assert_eq!(a.client.completion(&mut world).id, id);
    }
    world.request(a.client.id, Request::Query).unwrap();
    world.request(a.client.id, Request::Query).unwrap();
    assert!(budget.held(Resource::Memory) <= before + NOTICE_BYTES as u64);
}

#[test]
fn a_drain_gives_up_on_a_send_that_waits_to_be_staged_for_a_receive() {
    let locking = Settings { staging_budget: Some(512 << 10), ..Settings::default() };
    let mut world = World::new(1, &[locking, Settings::default()]);
    let (a, _) = End::pair(&mut world, [Setup::of(Kind::FullOffload), Setup::of(Kind::Host)]);
    a.post(&world, 1, Op::Send, 0, 100_000);
    let start = world.now;
    world.ask(a.client.id, Request::Disconnect { qp: a.qp, abrupt: false });
    let event = a.client.event(&mut world);
    assert!(matches!(event, Event::Disconnected { error: Some(_), .. }), "{event:?}");
    assert!(world.now - start < 3 * Settings::default().drain_timeout);
}

#[test]
fn a_daemon_that_stops_drains_first() {
    let (mut world, a, b) = cards(&Settings::default());
    let data = a.post(&world, 1, Op::Write(b.area.remote(0)), 0, 3 * MIB);
    while world.channel(a.client.id).copies_started == 0 {
        world.step(world.now);
    }
    world.shut_down(0);
    world.settle();
    let heard = a.client.heard(&world);
    assert!(
        endings(&heard) == [(1, Status::SUCCESS)]
            && matches!(heard[2], Heard::Event(Event::Closing(_)))
    );
    assert!(b.area.holds(0, &data) && world.channel(a.client.id).closed);
    let Event::Disconnected { error: Some(error), .. } = b.client.event(&mut world) else {
        panic!()
    };
    assert!(error.message.contains("the peer's daemon is stopping"), "{error}");
}

#[test]
fn staging_counts_as_the_daemons_memory_until_it_is_given_back() {
    let (mut world, a, b) = cards(&Settings::default());
    let held = |world: &World| world.daemons[0].budget.held(Resource::Memory);
    a.post(&world, 1, Op::Write(b.area.remote(0)), 0, MIB);
    a.succeeds(&mut world, 1);
    let (busy, staging) = (held(&world), world.snapshot(0).clients[0].staging_bytes);
    world.run_for(Duration::from_secs(1));
    assert!(staging > 0 && busy - held(&world) == staging, "{busy}, {staging}");
}

#[test]
fn clients_that_want_more_staging_than_the_daemon_has_memory_all_finish() {
    let settings = Settings { ring_slots: 16, ..Settings::default() };
    let mut world = World::new(1, &[settings.clone(), settings]);
    let pairs: Vec<_> =
        (0..8).map(|_| End::pair(&mut world, [Setup::of(Kind::FullOffload); 2])).collect();
    for daemon in &world.daemons {
        let room = daemon.budget.held(Resource::Memory) + (512 << 10);
        daemon.budget.set_caps(Caps::NONE.with(Resource::Memory, room));
    }
    for (from, to) in &pairs {
        from.post(&world, 1, Op::Write(to.area.remote(0)), 0, MIB);
    }
    for (from, to) in &pairs {
        from.succeeds(&mut world, 1);
        assert!(to.area.holds(0, &pattern(1, MIB as usize)));
    }
    world.close_and_check_for_leaks();
}

#[test]
fn a_service_is_free_for_any_worker_once_unlisten_is_answered() {
    let mut world = World::new(1, &[Settings::default()]);
    let clients = [(); 8].map(|()| Client::open(&mut world, 0, Setup::of(Kind::Host)));
    for client in clients.iter().cycle().take(200) {
        let listener = client.listen(&mut world, Dialect::Mcm, SERVICE);
        world.request(client.id, Request::Unlisten { listener }).unwrap();
    }
    let workers: Vec<_> = world.snapshot(0).clients.iter().map(|client| client.worker).collect();
    assert!(workers.contains(&0) && workers.contains(&1));
    world.close_and_check_for_leaks();
}
