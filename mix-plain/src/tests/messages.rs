//! Ordering, completions, bounds and bad input.

use mix_proto::model::ErrorCode;
use mix_proto::v5::{flag, status};

use super::*;

fn mfo() -> Bench {
    Bench::opened(Version::V5, Kind::FullOffload)
}

fn wr_ids(batch: &v5::Completions) -> Vec<u64> {
    batch.wc[..batch.wc_cnt.get() as usize].iter().map(|wc| wc.wr_id.get()).collect()
}

#[test]
fn sends_in_the_ring_come_before_a_request_that_overtook_them() {
    let mut bench = mfo();
    for id in 1..=7 {
        let send = bench.work(Op::Send, id);
        bench.wires().ring.push_back(send.as_bytes().into());
    }
    bench.send(Channel::Op, &bench.header(Op::QpFree, 1));
    let seen = bench.run();
    assert!(seen[..7].iter().zip(1..).all(|(s, n)| matches!(s, Seen::Post { id, .. } if *id == n)));
    assert_eq!(seen[7..], [Seen::Request(Request::DestroyQp { qp: 1 })]);
}

#[test]
fn a_ring_that_is_never_empty_does_not_starve_op() {
    let mut bench = mfo();
    let send = bench.work(Op::Send, 1).as_bytes().to_vec();
    bench.wires().ring.extend(std::iter::repeat_n(send, 100));
    bench.send(Channel::Op, &bench.work(Op::Receive, 2));
    bench.send(Channel::Op, &bench.header(Op::QueryPort, 1));
    assert!(bench.run()[..12].contains(&Seen::Request(Request::Query)));
}

#[test]
fn work_flows_while_a_request_is_with_the_core_and_the_next_request_waits() {
    let mut bench = mfo();
    bench.send(Channel::Op, &bench.header(Op::QueryPort, 1));
    bench.send(Channel::Op, &bench.work(Op::Receive, 5));
    bench.send(Channel::Op, &bench.header(Op::QueryDevice, 0));
    assert_eq!(bench.step(), Some(Seen::Request(Request::Query)));
    assert_eq!(bench.step(), Some(Seen::Receive { id: 5, len: 0 }));
    assert!(bench.step().is_none() && bench.session.rest() && bench.is_silent(Channel::Op));
    bench.session.reply(Err(Error::new(ErrorCode::NoDevice, "gone")));
    assert!(!bench.session.rest());
    bench.run();
    let (first, second): (Header, Header) = (bench.take(Channel::Op), bench.take(Channel::Op));
    assert_eq!((first.op, first.status), (Op::QueryPort as u8, status::FAULT));
    assert_eq!((second.op, second.status), (Op::QueryDevice as u8, status::SUCCESS));
}

#[test]
fn freeing_a_queue_pair_flushes_its_receives_first_and_names_no_send() {
    let mut bench = mfo();
    bench.wires().ev_full = true;
    bench.send(Channel::Op, &bench.header(Op::QpFree, 1));
    assert_eq!(bench.step(), Some(Seen::Request(Request::DestroyQp { qp: 1 })));
    bench.complete(1, Opcode::Write, Status::FLUSHED);
    (2..8).for_each(|id| bench.complete(id, Opcode::Receive, Status::FLUSHED));
    bench.session.reply(Ok(Reply::Done));
    assert!(bench.is_silent(Channel::Op));
    bench.wires().ev_full = false;
    assert_eq!(bench.take::<Header>(Channel::Op).status, status::SUCCESS);
    assert_eq!(wr_ids(&bench.take(Ev)), [2, 3, 4, 5]);
    assert_eq!(wr_ids(&bench.take(Ev)), [6, 7]);
    bench.complete(9, Opcode::Receive, Status::FLUSHED);
    assert!(bench.is_silent(Ev));
}

#[test]
fn a_resized_queue_keeps_its_queue_pairs_and_a_freed_one_is_never_named() {
    let mut bench = mfo();
    let larger = bench.create_cq(0xc2);
    assert_eq!(bench.call::<Header>(&bench.header(Op::CqFree, 1)).status, status::SUCCESS);
    bench.complete(1, Opcode::Receive, Status::SUCCESS);
    assert_eq!(bench.take::<v5::Completions>(Ev).cq_ctx, 0xc2);
    bench.call::<Header>(&bench.header(Op::CqFree, larger));
    bench.complete(2, Opcode::Receive, Status::SUCCESS);
    assert!(bench.is_silent(Ev));
}

#[test]
fn unknown_ids_are_refused_and_the_client_lives_on() {
    let mut bench = mfo();
    for op in [Op::CqFree, Op::QpFree, Op::ListenFree] {
        assert_eq!(bench.call::<Header>(&bench.header(op, 9)).status, status::INVALID);
    }
    let mr = v5::Mr { hdr: bench.header(Op::MrFree, 0), mr_id: 9.into(), ..Default::default() };
    assert_eq!(bench.call::<Header>(&mr).status, status::INVALID);
    let pz = v5::Pz { hdr: bench.header(Op::PzFree, 0), ..Default::default() };
    assert_eq!(bench.call::<Header>(&pz).status, status::INVALID);
    assert_eq!(bench.create_qp(9).hdr.status, 22);
    bench.refusal = Some(Error::new(ErrorCode::Limit, "too many"));
    assert_eq!(bench.create_qp(1).hdr.status, 12);
    assert_eq!(bench.create_qp(0).qp_t.qp_id, 2);
}

#[test]
fn what_only_the_session_keeps_is_bounded() {
    let mut bench = Bench { max_qps: 2, max_regions: 1 + 3, ..Bench::new(Settings::default(), 1) };
    bench.open(Kind::SameSocket);
    let pz = v5::Pz { hdr: bench.header(Op::PzCreate, 0), ..Default::default() };
    let mr = v5::Mr { hdr: bench.header(Op::MrCreate, 0), ..Default::default() };
    assert_eq!((0..9).filter(|_| bench.call::<Header>(&pz).status == 0).count(), 2);
    assert_eq!((0..9).filter(|_| bench.call::<Header>(&mr).status == 0).count(), 3);
    assert_eq!((0..9).filter(|_| bench.create_cq(1) != 0).count(), 5);
}

#[test]
fn a_client_that_reads_no_events_is_held_back() {
    let mut bench = mfo();
    bench.wires().ev_full = true;
    (0..100_000).for_each(|id| bench.complete(id, Opcode::Send, Status::SUCCESS));
    assert!(bench.session.congested() && bench.session.rest());
    bench.wires().ev_full = false;
    bench.session.flush();
    assert!(!bench.session.congested());
    assert_eq!(bench.wires().to_client[Ev as usize].len(), 25_000 * 208);
}

#[test]
fn a_client_that_breaks_the_protocol_is_dropped_with_the_reason() {
    type Spoil = fn(&mut v5::Work);
    let cases: [(Spoil, &str); 6] = [
        (|work| work.qp_id = 9.into(), "queue pair 9"),
        (|work| work.wr.num_sge = 5.into(), "5 segments"),
        (|work| work.wr.opcode = 4.into(), "opcode 4"),
        (|work| (work.hdr.flags, work.len) = (flag::INLINE, 257.into()), "257 bytes inline"),
        (|work| work.hdr.ver = 4, "version 4"),
        (|work| work.hdr.op = 26, "op 26"),
    ];
    for (through_ring, (spoil, reason)) in
        [false, true].into_iter().flat_map(|r| cases.map(|c| (r, c)))
    {
        let mut bench = mfo();
        let mut work = bench.work(Op::Send, 1);
        spoil(&mut work);
        match through_ring {
            true => bench.wires().ring.push_back(work.as_bytes().into()),
            false => bench.send(Channel::Op, &work),
        }
        let seen = bench.run();
        assert!(matches!(&seen[..], [Seen::Closed(Some(why))] if why.contains(reason)), "{seen:?}");
    }
    let mut bench = Bench::opened(Version::V5, Kind::SameSocket);
    bench.send(Channel::Op, &bench.work(Op::Receive, 1));
    assert!(matches!(&bench.run()[..], [Seen::Closed(Some(_))]));
}

#[test]
fn a_failed_open_is_answered_before_the_link_ends() {
    let mut bench = Bench::new(Settings::default(), 1);
    bench.refusal = Some(Error::new(ErrorCode::NoDevice, "no device mlx9"));
    bench.send(Channel::Op, &v5::Open { hdr: bench.header(Op::Open, 0), ..Default::default() });
    assert!(matches!(&bench.run()[1], Seen::Closed(Some(why)) if why.contains("mlx9")));
    assert_eq!(bench.take::<Header>(Channel::Op).status, status::NO_DEVICE);
}

#[test]
fn what_was_sent_before_a_hang_up_is_still_served() {
    let mut bench = mfo();
    bench.send(Channel::Op, &bench.work(Op::Send, 1));
    bench.wires().hung_up = true;
    assert!(matches!(&bench.run()[..], [Seen::Post { .. }, Seen::Closed(None)]));
}

#[test]
fn the_mtu_is_the_clients_the_ports_or_2048() {
    for (flags, asked, expected) in
        [(flag::SET, 4, 5), (0, 4, 4), (flag::MTU, 4, 4), (0, 2, 2), (0, 9, 5)]
    {
        let mut bench = Bench::new(Settings::default(), 1);
        let mut open = v5::Open { hdr: bench.header(Op::Open, 0), ..Default::default() };
        (open.hdr.flags, open.dev_attr.mtu) = (flag::REQUEST | flags, asked);
        assert_eq!(bench.call::<v5::Open>(&open).dev_attr.mtu, expected);
    }
}

#[test]
fn over_ibscif_the_card_keeps_its_own_address() {
    let mut bench = Bench::new(Settings::default(), 2);
    (bench.port.device, bench.port.mcm_qpn) = ("scif0".into(), 77);
    let card = mcm_proto::QpAddr { lid: 1002, gid: mcm_proto::Gid([9; 16]), qpn: 0 };
    let dev_addr = Addr { qp: card, ..Addr::default() }.into();
    let open = v5::Open { hdr: bench.header(Op::Open, 0), dev_addr, ..Default::default() };
    assert_eq!(
        bench.call::<v5::Open>(&open).dev_addr.get().qp,
        mcm_proto::QpAddr { qpn: 77, ..card }
    );
    bench.send(Channel::Op, &v5::Qp { hdr: bench.header(Op::QpCreate, 0), ..Default::default() });
    let seen = bench.run();
    assert!(
        matches!(seen[0], Seen::Request(Request::CreateQp { card_qp: Some(qp), .. }) if qp == card)
    );
}

#[test]
fn random_messages_cause_no_panic_and_only_whole_answers() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..200 {
        let mut bench = mfo();
        for _ in 0..40 {
            let mut bytes: Vec<u8> =
                (0..MAX_MESSAGE).map(|_| u8::from(random.u8(..8) == 0)).collect();
            (bytes[0], bytes[1]) = (5, random.u8(4..36));
            if let Ok(Some((_, size))) = v5::FromClient::frame(&bytes) {
                bench.send(if random.bool() { Ev } else { Channel::Op }, &bytes[..size]);
            }
            bench.run();
        }
        for (channel, flags) in [(Channel::Op, flag::REPLY), (Ev, flag::REQUEST)] {
            while !bench.is_silent(channel) {
                assert_eq!(bench.take::<Header>(channel).flags, flags);
            }
        }
    }
}
