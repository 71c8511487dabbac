//! What is refused, of peers and of clients, and what is said about it.

use mcm_proto::ring::{Doorbell, Flags, WrEntry, opcode};
use mcm_proto::{Dialect, Kind};
use mix_proto::model::{Access, Atomic, ErrorCode, Event, Op, Remote, Request, Segment, Status};
use mpxy_sim::endpoint::{Setup, pattern};
use mpxy_sim::link::Work;
use mpxy_sim::world::World;
use proxy_core::Settings;

use crate::{Card, End, MIB, cards, endings, logged};

#[test]
fn a_bad_entry_is_answered_once_and_later_ones_are_flushed() {
    let spoilers: [fn(&mut WrEntry); 7] = [
        |entry| entry.opcode = opcode::READ.into(),
        |entry| entry.remote_key ^= 1,
        |entry| entry.remote_addr = (u64::MAX - 10).into(),
        |entry| entry.sges[0].len = u32::MAX.into(),
        |entry| entry.sges[0].addr = u64::MAX.into(),
        |entry| entry.flags |= Flags::INLINE.bits(),
        |entry| {
            (entry.flags, entry.sge_count) =
                ((entry.flags() - Flags::DIRECT).bits().into(), 5.into())
        },
    ];
    for spoil in spoilers {
        let mut card = Card::awaiting_rtu(1);
        card.host.post(opcode::WRITE, card.area.remote(0), &[1]);
        let mut entry = card.host.entry(opcode::WRITE, card.area.remote(1), &[2; 200]);
        spoil(&mut entry);
        card.host.write(entry);
        card.host.post(opcode::WRITE, card.area.remote(1), &[3]);
        card.rtu();
        assert_eq!(card.answers(), [0, 10, 5]);
        assert!(card.area.holds(0, &[1, 0, 0]));
        assert_eq!(card.host.messages(&mut card.world, mcm_proto::Op::Dreq).len(), 1);
    }
}

#[test]
fn a_stray_immediate_is_ignored_and_a_slot_out_of_turn_ends_the_connection() {
    let mut card = Card::connected(2);
    let entry = card.host.entry(opcode::WRITE, card.area.remote(0), &[1]);
    [[0, 3, 0, 1], Doorbell::Wr(512).to_bytes(), Doorbell::Wc(1).to_bytes()]
        .into_iter()
        .for_each(|data| card.host.ring(9, data, &entry));
    card.host.write(entry);
    assert_eq!(card.answers(), [0]);
    card.host.ring(7, Doorbell::Wr(7).to_bytes(), &entry);
    let Event::Disconnected { error: Some(error), .. } = card.client.event(&mut card.world) else {
        panic!()
    };
    assert!(error.message.contains("slot 7 out of turn"), "{error}");
}

#[test]
fn a_hosts_long_send_of_several_entries_fills_one_receive() {
    let mut card = Card::connected(3);
    let data = pattern(1, 2 * MIB as usize);
    for (part, other_end) in
        data.chunks(MIB as usize).zip([Flags::LAST | Flags::ANSWER, Flags::FIRST])
    {
        let mut entry = card.host.entry(opcode::SEND, Remote::default(), part);
        entry.flags = (entry.flags() - other_end).bits().into();
        card.host.write(entry);
    }
    assert_eq!(card.answers(), [0; 0]);
    card.receive(1, 0, 3 * MIB);
    assert_eq!(card.client.completion(&mut card.world).len, 2 * MIB);
    assert!(card.area.holds(0, &data));
    assert_eq!(card.answers(), [0]);
}

#[test]
fn a_failed_completion_is_logged_in_full_but_without_payload() {
    let (mut world, a, b) = cards(&Settings::default());
    let log = logged(|| {
        let target = Remote { key: 0xbad, ..b.area.remote(0x40) };
        a.client.post(&world, a.qp, Work::inline(1, Op::Write(target), b"the secret"));
        a.post(&world, 2, Op::Send, 0, 10);
        world.settle();
    });
    assert_eq!(
        endings(&a.client.heard(&world)),
        [(1, Status::REMOTE_ACCESS), (2, Status::FLUSHED)]
    );
    let errors: Vec<_> = log.lines().filter(|line| line.contains("ERROR")).collect();
    assert_eq!(errors.len(), 2, "one on each side, and none for the flush: {log}");
    for part in [
        "the peer's proxy-in",
        "(status 10)",
        "vendor error 0x0",
        "2 requests and",
        "WR ring RingInfo",
        "slot 1",
        "source inline",
        "destination 0x70000040 with key 0xbad",
    ] {
        assert!(errors[1].contains(part), "{part} is not in {}", errors[1]);
    }
    assert!(!log.contains("secret") && !log.contains("115, 101, 99"));
}

#[test]
fn the_same_mistake_gives_the_same_error_in_every_kind_of_domain() {
    type Mistake = fn(&End, &End) -> Work;
    let mistakes: [(Mistake, Status); 7] = [
        (
            |a, b| {
                Work::new(
                    1,
                    Op::Write(b.area.remote(b.area.len - 299_999)),
                    &[a.area.segment(0, 300_000)],
                )
            },
            Status::REMOTE_ACCESS,
        ),
        (
            |a, b| Work::new(1, Op::Read(b.area.remote(b.area.len)), &[a.area.segment(0, 1)]),
            Status::REMOTE_ACCESS,
        ),
        (
            |_, b| Work::new(1, Op::Atomic(b.area.remote(4), Atomic::FetchAdd(1)), &[]),
            Status::REMOTE_INVALID_REQUEST,
        ),
        (
            |a, _| Work::new(1, Op::Send, &[a.area.segment(0, 300_001)]),
            Status::REMOTE_INVALID_REQUEST,
        ),
        (|a, _| Work::new(1, Op::Send, &[a.area.segment(a.area.len, 1)]), Status::LOCAL_PROTECTION),
        (
            |_, _| Work::new(1, Op::Send, &[Segment { region: 77, offset: 0, len: 1 }]),
            Status::LOCAL_PROTECTION,
        ),
        (|a, _| Work::new(1, Op::Send, &[a.area.segment(0, MIB); 2]), Status::LOCAL_LENGTH),
    ];
    for (kind, (mistake, status)) in
        [Kind::Host, Kind::FullOffload].into_iter().flat_map(|kind| mistakes.map(|m| (kind, m)))
    {
        let settings = Settings { max_message: MIB, pool_size: MIB.into(), ..Settings::default() };
        let mut world = World::new(4, &[settings.clone(), settings]);
        let (a, b) = End::pair(&mut world, [Setup::of(kind); 2]);
        a.area.put(0, &pattern(1, 300_001));
        b.receive(&world, 5, 0, 300_000);
        a.client.post(&world, a.qp, mistake(&a, &b));
        assert_eq!(a.client.completion(&mut world).status, status, "{kind:?}");
        assert!(matches!(a.client.event(&mut world), Event::Disconnected { error: Some(_), .. }));
        assert!(!b.client.completion(&mut world).status.is_ok() && b.area.is_untouched());
    }
}

#[test]
fn rights_and_domains_bind_in_a_staged_domain() {
    for access in [Access::REMOTE_READ, Access::all()] {
        let (mut world, a, mut b) = cards(&Settings::default());
        if access == Access::all() {
            b.client.domain =
                world.handle(b.client.id, Request::CreateDomain { kind: Kind::FullOffload });
        }
        let area = b.client.try_register(&mut world, true, 4096, access).unwrap();
        a.post(&world, 1, Op::Write(area.remote(0)), 0, 8);
        assert_eq!(a.client.completion(&mut world).status, Status::REMOTE_ACCESS);
        assert!(area.is_untouched());
    }
}

#[test]
fn an_original_peer_is_not_asked_for_a_read() {
    let mut world = World::new(5, &[Settings::default(), Settings::default()]);
    world.weather.plain = true;
    let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload); 2]);
    a.client.post(&world, a.qp, Work::new(1, Op::Read(b.area.remote(0)), &[a.area.segment(0, 8)]));
    assert_eq!(a.client.completion(&mut world).status, Status::LOCAL_OPERATION);
    assert_eq!(world.counters(1).ring_entries_in, 0);
}

#[test]
fn a_staged_domain_is_told_that_stock_peers_need_a_direct_one() {
    let (mut world, a, _) = cards(&Settings::default());
    let listen = Request::Listen {
        dialect: Dialect::Scm,
        service: 1,
        backlog: 1,
        domain: Some(a.client.domain),
    };
    let qp = a.client.create_qp(&mut world, None, None);
    a.client.connect(&world, qp, Dialect::Ucm, 1, 1);
    for error in
        [world.reply(a.client.id).unwrap_err(), world.request(a.client.id, listen).unwrap_err()]
    {
        assert!(
            error.code == ErrorCode::Unsupported && error.message.contains("direct domain"),
            "{error}"
        );
    }
}

#[test]
fn deregistration_waits_for_a_peers_write_and_refuses_while_posted() {
    let (mut world, a, b) = cards(&Settings::default());
    a.receive(&world, 9, 0, 8);
    assert_eq!(
        world
            .request(a.client.id, Request::Deregister { region: a.area.region, force: false })
            .unwrap_err()
            .code,
        ErrorCode::Busy
    );
    world.channel(b.client.id).frozen = true;
    a.post(&world, 1, Op::Write(b.area.remote(0)), 0, 1000);
    world.settle();
    world.ask(b.client.id, Request::Deregister { region: b.area.region, force: false });
    world.settle();
    assert_eq!(b.client.heard(&world), []);
    world.channel(b.client.id).frozen = false;
    world.reply(b.client.id).unwrap();
    a.succeeds(&mut world, 1);
    a.post(&world, 2, Op::Write(b.area.remote(0)), 0, 1000);
    assert_eq!(a.client.completion(&mut world).status, Status::REMOTE_ACCESS);
}

#[test]
fn a_peer_cannot_hold_a_deregistration_up_for_ever() {
    let mut card = Card::awaiting_rtu(6);
    // Its WC ring has room for one answer, and it never says that it has read that.
    card.host.message.wc = mcm_proto::RingInfo { end: 1, ..card.host.wc_ring() }.into();
    card.rtu();
    (0..2).for_each(|_| card.host.post(opcode::WRITE, card.area.remote(0), &[1]));
    card.world.settle();
    let start = card.world.now;
    card.world
        .request(card.client.id, Request::Deregister { region: card.area.region, force: false })
        .unwrap();
    assert_eq!((card.world.now - start).as_secs(), 10);
    assert_eq!(card.world.counters(0).connections_broken, 1);
}
