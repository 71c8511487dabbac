//! The pause until the RTU: the twelve invariants of `docs/architecture.md`.

use std::time::Duration;

use mcm_proto::ring::opcode::{SEND, WRITE, WRITE_IMM};
use mcm_proto::{Kind, Op, RingInfo};
use mix_proto::model::{Event, Op as Verb, Remote, Request, Status};
use mpxy_sim::endpoint::{Client, Setup, pattern};
use mpxy_sim::host::Host;
use mpxy_sim::link::Heard;

use crate::{Card, End, MIB, SERVICE, endings, logged};

impl Card {
    /// The daemon has posted nothing, copied nothing and completed nothing successfully.
    fn assert_nothing_moved(&mut self) {
        self.world.settle();
        let net = self.world.net.borrow();
        assert!(
            net.journal.iter().flatten().all(|work| work.machine != 0),
            "the daemon used the fabric"
        );
        let channel = self.world.channel(self.client.id);
        assert_eq!(channel.copies_started, 0);
        assert!(self.area.is_untouched());
        let heard: Vec<_> = channel.heard.iter().cloned().collect();
        assert!(endings(&heard).iter().all(|(_, status)| *status == Status::FLUSHED));
        assert!(
            !heard.iter().any(|heard| matches!(heard, Heard::Event(Event::Established { .. })))
        );
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        self.host.post(WRITE, self.area.remote(offset), data);
    }
}

#[test]
fn p1_nothing_moves_while_the_gate_is_closed() {
    let mut card = Card::awaiting_rtu(1);
    card.receive(1, 0, 5000);
    card.receive(2, 0, 0);
    card.host.post(SEND, Remote::default(), &pattern(1, 5000));
    card.host.post(WRITE_IMM, card.area.remote(8192), &pattern(2, 5000));
    card.assert_nothing_moved();
    assert_eq!(card.client.heard(&card.world), []);
    card.rtu();
    assert_eq!(card.answers(), [0, 0]);
    assert!(card.area.holds(0, &pattern(1, 5000)) && card.area.holds(8192, &pattern(2, 5000)));
}

#[test]
fn p2_nor_do_inline_empty_or_invalid_entries() {
    for (opcode, key, len, status) in
        [(WRITE, 0, 20, 0), (WRITE, 0, 0, 0), (WRITE, 1, 20, 10), (9, 0, 20, 10)]
    {
        let mut card = Card::awaiting_rtu(2);
        let target = Remote { key: card.area.key ^ key, ..card.area.remote(0) };
        card.host.post(opcode, target, &pattern(1, len));
        card.assert_nothing_moved();
        card.rtu();
        assert_eq!(card.answers(), [status]);
    }
}

#[test]
fn p3_a_full_ring_of_early_entries_is_kept() {
    let mut card = Card::awaiting_rtu(3);
    (0..511).for_each(|n| card.write(n * 200, &pattern(n, 200)));
    card.assert_nothing_moved();
    assert_eq!(card.host.poll().0, 511);
    card.rtu();
    assert_eq!(card.answers(), [0; 511]);
    assert!((0..511).all(|n| card.area.holds(n * 200, &pattern(n, 200))));
}

#[test]
fn p4_every_answer_uses_the_ring_of_the_rtu() {
    for seed in 0..20 {
        let mut card = Card::awaiting_rtu(seed);
        (0..10).for_each(|n| card.write(n, &[1]));
        card.rtu();
        let ring = card.host.wc_ring();
        let journal = card.world.net.borrow().journal.clone().unwrap();
        let targets: Vec<_> =
            journal.iter().filter(|work| work.machine == 0).map(|work| work.op).collect();
        let slot = |n: u8| {
            Verb::WriteImm(
                Remote { addr: ring.addr + u64::from(n) * 128, key: ring.key },
                [0, 2, 0, n],
            )
        };
        assert_eq!(targets, (1..=10).map(slot).collect::<Vec<_>>());
    }
}

#[test]
fn p5_only_its_own_valid_rtu_opens_it() {
    let others: [fn(&mut Card); 9] = [
        |card| card.write(0, &[1]),
        |card| card.host.send(&mut card.world, Op::Req),
        |card| card.host.send(&mut card.world, Op::Rep),
        |card| card.host.send(&mut card.world, Op::RejUser),
        |card| card.host.send(&mut card.world, Op::Dreq),
        |card| card.host.send(&mut card.world, Op::Drep),
        |card| card.world.run_for(Duration::from_secs(10)),
        |card| {
            let other = Client::open(&mut card.world, 0, Setup::of(Kind::FullOffload));
            other.register(&mut card.world, false, 8);
            let qp = other.create_qp(&mut card.world, None, None);
            other.listen(&mut card.world, mcm_proto::Dialect::Mcm, SERVICE + 1);
            let mut host = Host::connect(&mut card.world, SERVICE + 1, 5);
            other.accept(&mut card.world, qp).unwrap();
            host.take_reply(&mut card.world);
            host.send(&mut card.world, Op::Rtu);
            assert!(matches!(other.event(&mut card.world), Event::Established { .. }));
        },
        |card| {
            card.host.message.wc = RingInfo { stride: 64, ..card.host.wc_ring() }.into();
            card.rtu();
            let Event::Failed { error, .. } = card.client.event(&mut card.world) else { panic!() };
            assert!(error.to_string().contains("WC ring has slots too small"), "{error}");
        },
    ];
    for other in others {
        let mut card = Card::awaiting_rtu(5);
        card.write(0, &pattern(1, 1000));
        card.world.settle();
        other(&mut card);
        card.assert_nothing_moved();
    }
}

#[test]
fn p6_opening_resumes_work_unprompted() {
    let mut card = Card::awaiting_rtu(6);
    card.write(0, &pattern(1, 1000));
    card.world.run_for(Duration::from_secs(1));
    card.rtu();
    assert!(card.area.holds(0, &pattern(1, 1000)));
}

#[test]
fn p7_waiting_entries_run_once_and_in_order() {
    for seed in 0..10 {
        let mut card = Card::awaiting_rtu(seed);
        card.world.channel(card.client.id).in_order = false;
        [300_000, 50, 9000].into_iter().for_each(|len| card.write(0, &pattern(len as u64, len)));
        card.world.settle();
        card.host.send(&mut card.world, Op::Rtu);
        card.write(0, &pattern(1, 20));
        assert_eq!(card.answers(), [0; 4]);
        let mut expected = pattern(300_000, 300_000);
        expected[..9000].copy_from_slice(&pattern(9000, 9000));
        expected[..20].copy_from_slice(&pattern(1, 20));
        assert!(card.area.holds(0, &expected));
    }
}

#[test]
fn p8_the_client_hears_of_the_rtu_before_any_receive() {
    let mut card = Card::awaiting_rtu(8);
    card.receive(1, 0, 100);
    card.host.post(SEND, Remote::default(), b"early");
    card.world.settle();
    card.rtu();
    let heard = card.client.heard(&card.world);
    assert!(matches!(heard[0], Heard::Event(Event::Established { .. })));
    assert_eq!(endings(&heard), [(1, Status::SUCCESS)]);
}

#[test]
fn p9_the_reply_is_resent_and_a_second_rtu_changes_nothing() {
    let mut card = Card::awaiting_rtu(9);
    card.write(0, &[1]);
    card.world.run_for(Duration::from_secs(8));
    assert_eq!(card.host.messages(&mut card.world, Op::Rep).len(), 2);
    card.rtu();
    card.host.message.wc = RingInfo { addr: 0x9000, key: 77, ..card.host.wc_ring() }.into();
    card.rtu();
    card.write(1, &[2]);
    assert_eq!(card.answers(), [0, 0]);
    assert!(card.host.is_healthy(&card.world));
}

#[test]
fn p10_it_stays_open_through_a_disconnect() {
    let mut card = Card::awaiting_rtu(10);
    card.write(0, &pattern(1, MIB as usize));
    card.world.settle();
    card.host.send(&mut card.world, Op::Rtu);
    while card.world.rtus.is_empty() {
        card.world.step(card.world.now);
    }
    card.host.send(&mut card.world, Op::Dreq);
    assert_eq!(card.answers(), [0]);
    assert!(card.area.holds(0, &pattern(1, MIB as usize)));
    assert_eq!(card.host.messages(&mut card.world, Op::Drep).len(), 1);
}

#[test]
fn p11_an_end_behind_a_closed_gate_flushes_and_leaks_nothing() {
    let ends: [fn(&mut Card); 3] = [
        |card| card.world.run_for(Duration::from_secs(3000)),
        |card| {
            drop(card.world.request(card.client.id, Request::DestroyQp { qp: card.qp }).unwrap())
        },
        |card| card.world.kill_client(card.client.id),
    ];
    for (number, end) in ends.into_iter().enumerate() {
        let mut card = Card::awaiting_rtu(11);
        card.receive(1, 0, 1000);
        card.host.post(SEND, Remote::default(), &pattern(1, 1000));
        card.world.settle();
        end(&mut card);
        card.assert_nothing_moved();
        if number < 2 {
            assert_eq!(endings(&card.client.heard(&card.world)), [(1, Status::FLUSHED)]);
        }
        assert_eq!(card.world.snapshot(0).connections, []);
        card.world.close_and_check_for_leaks();
    }
}

#[test]
fn p12_a_paused_connection_costs_nothing() {
    let mut card = Card::awaiting_rtu(12);
    (0..100).for_each(|n| card.write(n, &pattern(n, 10_000)));
    card.world.settle();
    let passes = card.world.passes(0);
    card.world.run_for(Duration::from_secs(60));
    assert_eq!(card.world.passes(0), passes, "a worker ran");
    assert_eq!(card.world.snapshot(0).clients[0].staging_bytes, 0);

    let (a, b) = End::pair(&mut card.world, [Setup::of(Kind::FullOffload); 2]);
    let (start, data) =
        (card.world.now, b.post(&card.world, 1, Verb::Write(a.area.remote(0)), 0, MIB));
    b.succeeds(&mut card.world, 1);
    assert!(a.area.holds(0, &data) && card.world.now - start < Duration::from_millis(10));
}

#[test]
fn a_pause_is_counted_and_warned_of_once() {
    let mut card = Card::awaiting_rtu(13);
    let log = logged(|| {
        (0..50).for_each(|n| card.write(n, &[1]));
        card.world.settle();
    });
    assert_eq!(log.matches("came before its RTU").count(), 1, "{log}");
    let snapshot = card.world.snapshot(0);
    assert_eq!(
        (snapshot.counters.paused_before_rtu, snapshot.connections[0].stall_reason.as_str()),
        (1, "awaiting the RTU")
    );
}
