//! The eighteen failures that the original daemon met in the field. The sixteenth, malformed wire
//! fields, is with the vectors.

use std::time::Duration;

use mcm_proto::ring::{Flags, opcode};
use mcm_proto::{Dialect, Kind, Op, Outcome};
use mix_proto::model::{Event, Op as Verb, Opcode, PathOptions, Request, Status};
use mpxy_sim::endpoint::{Client, Setup, pattern};
use mpxy_sim::host::Host;
use mpxy_sim::link::{Heard, Work};
use mpxy_sim::world::World;
use proxy_core::Settings;

use crate::{Card, End, MIB, SERVICE, cards, endings, logged};

fn small_pool() -> Settings {
    Settings { pool_size: 32 << 10, segment_size: 4096, ..Settings::default() }
}

#[test]
fn f01_data_before_the_rtu() {
    let mut card = Card::awaiting_rtu(1);
    card.host.post(opcode::WRITE, card.area.remote(0), &pattern(1, 70_000));
    card.world.run_for(Duration::from_secs(3));
    assert_eq!(card.answers(), [0; 0]);
    card.rtu();
    assert_eq!(card.answers(), [0]);
    assert!(card.host.is_healthy(&card.world) && card.area.holds(0, &pattern(1, 70_000)));
}

/// Also the ordering rules O1 to O5.
#[test]
fn f02_copies_that_finish_out_of_order_never_show_stale_data() {
    const LEN: u32 = 20_000;
    for seed in 0..20 {
        let mut world = World::new(seed, &[small_pool(), small_pool()]);
        let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload); 2]);
        [&a, &b].into_iter().for_each(|end| world.channel(end.client.id).in_order = false);
        world.weights = [1, 20, 20, 20, 20, 20, 20, 20];
        let at = |n: u64| n * u64::from(LEN);
        let all: Vec<u8> = (0..6)
            .flat_map(|n| a.post(&world, n, Verb::Write(b.area.remote(at(n))), at(n), LEN))
            .collect();
        while world.step(world.now) {
            let shown = (1..=6).rev().find(|n| !b.area.holds(at(*n) - 1, &[0])).unwrap_or(0);
            assert!(b.area.holds(0, &all[..at(shown) as usize]), "a last byte showed early");
            assert!(
                world.channel(a.client.id).heard.len() as u64 <= shown,
                "a completion came early"
            );
        }
        assert_eq!(
            endings(&a.client.heard(&world)),
            (0..6).map(|n| (n, Status::SUCCESS)).collect::<Vec<_>>()
        );
    }
}

#[test]
fn f03_small_and_empty_writes_keep_their_turn() {
    // A pool this small keeps every fragment at the segment size.
    let (mut world, a, b) = cards(&Settings { pool_size: MIB.into(), ..Settings::default() });
    let mut expected = a.post(&world, 0, Verb::Write(b.area.remote(0)), 0, MIB);
    for (id, len) in (1..).zip([97, 96, 95, 1, 0]) {
        let data =
            a.post(&world, id, Verb::Write(b.area.remote(0)), u64::from(MIB) + id * 100, len);
        expected[..data.len()].copy_from_slice(&data);
    }
    (0..6).for_each(|id| _ = a.succeeds(&mut world, id));
    assert!(b.area.holds(0, &expected));
    assert_eq!(world.channel(b.client.id).copies_started, 8 + 4);
}

#[test]
fn f04_a_full_pool_waits_and_overwrites_nothing() {
    let (mut world, a, b) = cards(&small_pool());
    let lengths = (0..60).map(|n| 4096 - 63 + n * 2);
    let sent: Vec<_> = (0..)
        .zip(lengths)
        .map(|(id, len)| a.post(&world, id, Verb::Send, id * 8192, len))
        .collect();
    world.settle();
    assert_eq!(world.snapshot(0).connections[0].stall_reason, "staging full");
    assert!(world.snapshot(0).clients[0].staging_bytes <= 32 << 10);
    for (id, data) in (0..).zip(sent) {
        b.receive(&world, id, 0, 8192);
        assert_eq!(b.succeeds(&mut world, id).len as usize, data.len());
        assert!(b.area.holds(0, &data));
    }
}

#[test]
fn f05_connections_that_finish_newest_first_give_the_whole_pool_back() {
    let settings = Settings { pool_size: 128 << 10, ..small_pool() };
    let (mut world, a, b) = cards(&settings);
    let qps: Vec<_> = (0..24).map(|_| a.client.join(&mut world, &b.client)).collect();
    for (id, (qp, _)) in (0..).zip(&qps) {
        End { qp: *qp, area: a.area.clone(), ..a }.post(&world, id, Verb::Send, id * 4096, 4096);
    }
    for (id, (_, qp)) in qps.iter().enumerate().rev() {
        b.client.receive(&world, *qp, 0, &[b.area.segment(0, 4096)]);
        a.succeeds(&mut world, id as u64);
        assert!(b.area.holds(0, &pattern(id as u64, 4096)));
    }
    world.run_for(Duration::from_secs(1));
    assert_eq!(world.daemons[0].shared.staging_bytes(), 0);
}

#[test]
fn f06_running_out_of_slots_or_space_is_back_pressure() {
    let (mut world, a, b) = cards(&Settings { tx_depth: 8, ring_slots: 8, ..small_pool() });
    world.channel(b.client.id).frozen = true;
    // Three times the depth that the queue pair was made with.
    for id in 0..3000 {
        let op = Verb::Write(b.area.remote(0));
        let work = if id % 100 == 0 {
            Work::new(id, op, &[a.area.segment(0, 100_000)])
        } else {
            Work::inline(id, op, &[7; 200])
        };
        a.client.post(&world, a.qp, work);
    }
    world.run_for(Duration::from_secs(5));
    assert!(!world.channel(a.client.id).work.is_empty(), "the daemon took it all");
    world.channel(b.client.id).frozen = false;
    (0..3000).for_each(|id| _ = a.succeeds(&mut world, id));
}

/// Streams entries that ask for an answer only now and then, as a host does.
fn stream(card: &mut Card, count: u64, every: u64, mut each: impl FnMut(&mut Card)) {
    let (mut sent, mut credit) = (0, 511);
    while sent < count || credit < 511 {
        for _ in 0..credit.min(count - sent) {
            sent += 1;
            let mut entry =
                card.host.entry(opcode::WRITE, card.area.remote(sent * 100), &pattern(sent, 100));
            if sent % every != 0 {
                entry.flags = (entry.flags() - Flags::ANSWER - Flags::SIGNALED).bits().into();
            }
            card.host.write(entry);
            credit -= 1;
        }
        assert!(card.world.step(card.world.now + Duration::from_secs(1)), "credit stopped coming");
        each(card);
        for answer in card.host.poll().1 {
            assert_eq!((answer.status.get(), answer.wr_tail), (0, answer.slot));
            credit += every;
        }
    }
    assert!((1..=count).all(|n| card.area.holds(n * 100, &pattern(n, 100))));
}

#[test]
fn f07_a_host_streams_many_rings_full_at_a_slow_proxy_in() {
    let mut card = Card::connected(7);
    card.world.weights = [1, 9, 9, 9, 9, 9, 9, 9];
    stream(&mut card, 2000, 5, |card| assert!(card.host.is_healthy(&card.world)));
}

#[test]
fn f08_a_slot_is_overwritten_the_moment_it_is_answered() {
    let mut card = Card::connected(8);
    // Local completions lag far behind what the peer sees.
    card.world.weights = [9, 9, 9, 9, 9, 9, 1, 9];
    stream(&mut card, 1200, 1, |_| {});
}

#[test]
fn f09_f10_one_write_with_immediate_is_one_completion_on_each_side() {
    for (eager_completion, kind) in [false, true]
        .into_iter()
        .flat_map(|eager| [(eager, Kind::FullOffload), (eager, Kind::Host)])
    {
        let settings = Settings { eager_completion, ..Settings::default() };
        let mut world = World::new(9, &[settings.clone(), settings]);
        let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload), Setup::of(kind)]);
        (1..=2).for_each(|id| b.receive(&world, id, 0, 0));
        let data = a.post(&world, 9, Verb::WriteImm(b.area.remote(16), [1, 2, 3, 4]), 16, MIB);
        let (sent, got) = (a.succeeds(&mut world, 9), b.succeeds(&mut world, 1));
        assert_eq!((sent.qp, sent.opcode, sent.len), (a.qp, Opcode::WriteImm, MIB));
        assert_eq!(
            (got.qp, got.opcode, got.len, got.value),
            (b.qp, Opcode::ReceiveImm, MIB, 0x0403_0201)
        );
        world.settle();
        assert!(b.area.holds(16, &data));
        assert_eq!((a.client.heard(&world), b.client.heard(&world)), (vec![], vec![]));
    }
}

#[test]
fn f10_eager_completion_comes_before_delivery_and_the_default_after() {
    for eager_completion in [false, true] {
        let (mut world, a, b) = cards(&Settings { eager_completion, ..Settings::default() });
        a.post(&world, 1, Verb::Send, 0, 1000);
        world.settle();
        assert_eq!(world.channel(a.client.id).heard.len(), usize::from(eager_completion));
        b.receive(&world, 2, 0, 4000);
        let (sent, got) = (a.succeeds(&mut world, 1), b.succeeds(&mut world, 2));
        assert_eq!(
            [(sent.opcode, sent.len), (got.opcode, got.len)],
            [(Opcode::Send, 1000), (Opcode::Receive, 1000)]
        );
    }
}

#[test]
fn f11_a_disconnect_in_mid_transfer_drains_and_then_flushes() {
    let (mut world, a, b) = cards(&Settings { eager_completion: true, ..Settings::default() });
    (1..=3).for_each(|id| b.receive(&world, id, 0, 3 * MIB));
    let data = a.post(&world, 9, Verb::Send, 0, 3 * MIB);
    world.request(a.client.id, Request::Disconnect { qp: a.qp, abrupt: false }).unwrap();
    world.settle();
    let heard = b.client.heard(&world);
    assert_eq!(endings(&heard), [(1, Status::SUCCESS), (2, Status::FLUSHED), (3, Status::FLUSHED)]);
    assert_eq!(heard[3], Heard::Event(Event::Disconnected { qp: b.qp, error: None }));
    assert!(b.area.holds(0, &data));
    world.request(b.client.id, Request::DestroyQp { qp: b.qp }).unwrap();
}

#[test]
fn f12_a_queue_pair_or_client_goes_with_work_in_flight() {
    for seed in 0..12 {
        let mut world = World::new(seed, &[small_pool(), small_pool()]);
        let setups = [Setup::of(Kind::FullOffload); 2];
        let ((a, b), (c, d)) = (End::pair(&mut world, setups), End::pair(&mut world, setups));
        let log = logged(|| {
            for id in 0..20 {
                a.receive(&world, 100 + id, 1 << 20, 9000);
                b.post(&world, id, Verb::Send, 0, 9000);
                a.post(&world, id, Verb::Write(b.area.remote(1 << 20)), 0, 9000);
            }
            let data = c.post(&world, 1, Verb::Write(d.area.remote(0)), 0, MIB);
            (0..100 * seed).for_each(|_| _ = world.step(world.now));
            if seed % 2 == 0 {
                world.kill_client(a.client.id);
            } else {
                world.request(a.client.id, Request::DestroyQp { qp: a.qp }).unwrap();
                assert_eq!(endings(&a.client.heard(&world)).len(), 40);
            }
            c.succeeds(&mut world, 1);
            world.run_for(Duration::from_secs(5));
            assert!(d.area.holds(0, &data));
            assert_eq!(endings(&b.client.heard(&world)).len(), 20);
            assert!(seed % 2 == 0 || a.client.heard(&world).is_empty());
        });
        assert!(log.contains("is disconnected"), "{log}");
        world.close_and_check_for_leaks();
    }
}

#[test]
fn f13_an_idle_daemon_wakes_for_one_write_and_sleeps_again() {
    let (mut world, a, b) = cards(&Settings::default());
    for id in 0..2 {
        world.run_for(Duration::from_secs(1));
        let passes = world.passes(0) + world.passes(1);
        world.run_for(Duration::from_secs(3600));
        assert_eq!(world.passes(0) + world.passes(1), passes);
        a.post(&world, id, Verb::Write(b.area.remote(0)), 0, 8);
        a.succeeds(&mut world, id);
    }
    world.close_and_check_for_leaks();
}

/// The verbs suite runs the rings with inlining off. Here, the peer's ring has no room for data.
#[test]
fn f14_a_peer_whose_ring_takes_no_inline_data() {
    let mut world = World::new(14, &[Settings::default(), Settings::default()]);
    world.net.borrow_mut().journal = Some(Vec::new());
    world.weather.plain = true;
    let (a, b) = (
        Client::open(&mut world, 0, Setup::of(Kind::FullOffload)),
        Client::open(&mut world, 1, Setup::of(Kind::FullOffload)),
    );
    let areas = (a.register(&mut world, false, 64), b.register(&mut world, false, 64));
    let qps = (a.create_qp(&mut world, None, None), b.create_qp(&mut world, None, None));
    b.listen(&mut world, Dialect::Mcm, SERVICE);
    world.weather.withhold = Some(Op::Rep);
    a.connect(&world, qps.0, Dialect::Mcm, 1, SERVICE);
    b.accept(&mut world, qps.1).unwrap();
    world.settle();
    // Slot 1 of this ring is where slot 1 of the real one is.
    let mut reply = world.withheld.pop().unwrap();
    let mut message = mcm_proto::mcm::Message::from_bytes(&reply.bytes).unwrap();
    (message.wr.addr, message.wr.sz) = (message.wr.addr + 96, 160.into());
    reply.bytes = message.to_bytes().to_vec();
    world.datagrams.push(reply);
    a.post(&world, qps.0, Work::inline(1, Verb::Write(areas.1.remote(0)), b"small"));
    assert_eq!(a.completion(&mut world).status, Status::SUCCESS);
    assert!(areas.1.holds(0, b"small"));
    assert_eq!(world.net.borrow().journal.as_ref().unwrap()[0].inline.len(), 160);
}

#[test]
fn f15_both_ends_agree_on_the_mtu() {
    let with = |mtu| Setup {
        path: PathOptions { mtu, ..PathOptions::default() },
        ..Setup::of(Kind::FullOffload)
    };
    let mut world = World::new(15, &[Settings::default(), Settings::default()]);
    let newest = |world: &World| {
        world.net.borrow().qps.values().rev().find_map(|qp| qp.path.as_ref()).unwrap().mtu
    };
    for (active, passive, agreed) in [(5, 4, 4), (3, 5, 3), (0, 0, 5)] {
        // The pretend adapter refuses traffic between ends that disagree.
        let (a, b) = End::pair(&mut world, [with(active), with(passive)]);
        a.post(&world, 1, Verb::Write(b.area.remote(0)), 0, 1000);
        a.succeeds(&mut world, 1);
        assert_eq!(newest(&world), agreed);
    }
    for (service, own, stated, agreed) in [(20, 5, 0, 4), (21, 3, 0, 3), (22, 5, 2, 2)] {
        let client = Client::open(&mut world, 0, with(own));
        let qp = client.create_qp(&mut world, None, None);
        client.listen(&mut world, Dialect::Mcm, service);
        let mut host = Host::connect(&mut world, service, stated);
        client.accept(&mut world, qp).unwrap();
        assert_eq!(host.take_reply(&mut world).mtu, agreed);
    }
}

#[test]
fn f17_a_failed_accept_and_a_reject_are_heard_promptly() {
    for fails in [true, false] {
        let mut world = World::new(17, &[Settings::default(), Settings::default()]);
        let (a, b) = (
            Client::open(&mut world, 0, Setup::of(Kind::FullOffload)),
            Client::open(&mut world, 1, Setup::of(Kind::SameSocket)),
        );
        let card_qp = Some(mcm_proto::QpAddr { lid: 0x77, qpn: 0x99, ..Default::default() });
        let qps = (a.create_qp(&mut world, None, None), b.create_qp(&mut world, None, card_qp));
        b.listen(&mut world, Dialect::Mcm, SERVICE);
        a.connect(&world, qps.0, Dialect::Mcm, 1, SERVICE);
        let start = world.now;
        if fails {
            world.net.borrow_mut().paths_fail = true;
            let error = b.accept(&mut world, qps.1).unwrap_err();
            assert!(error.message.contains("moving to RTR: no route"), "{error}");
        } else {
            let Event::Request { request, .. } = b.event(&mut world) else { panic!() };
            world.ask(
                b.id,
                Request::Reject { request, user: true, private: b"no"[..].try_into().unwrap() },
            );
        }
        let Event::Failed { error, .. } = a.event(&mut world) else { panic!() };
        let expected = if fails {
            (Outcome::NonPeerRejected, &b""[..])
        } else {
            (Outcome::PeerRejected, &b"no"[..])
        };
        assert_eq!((error.outcome, &error.private[..]), expected);
        assert!(world.now - start < Duration::from_millis(10));
        world.close_and_check_for_leaks();
    }
}

/// The choice of kind and of CPUs is tested with plain MIX and with the daemon's affinity.
#[test]
fn f18_hundreds_of_clients_come_and_go() {
    let mut world = World::new(
        18,
        &[small_pool(), small_pool()].map(|s| Settings { max_message: 4096, ring_slots: 4, ..s }),
    );
    let setup = Setup { window: 8, ..Setup::of(Kind::FullOffload) };
    let server = Client::open(&mut world, 1, setup);
    for _ in 0..200 {
        Client::open(&mut world, 0, setup).join(&mut world, &server);
    }
    assert_eq!(world.snapshot(1).connections.len(), 200);
    world.close_and_check_for_leaks();
}
