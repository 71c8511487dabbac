//! Recorded runs of uDAPL's provider against its own daemon. Given what the client sent, and what
//! happened on the fabric, we must say what that daemon said, in every field that a client reads.

use mcm_proto::mcm::Message;
use mix_proto::model::Event;

use super::*;

/// Compares the named fields.
macro_rules! same {
    ($type:ty, $ours:expr, $theirs:expr; $($($field:ident).+),*) => {{
        let (ours, theirs): ($type, $type) = (read($ours), read($theirs));
        $(assert_eq!(ours.$($field).+, theirs.$($field).+, "{} of op {}", stringify!($($field).+), $theirs[1]);)*
    }};
}

/// Makes the core report what the recorded event reports.
fn cause(bench: &mut Bench, op: Op, recorded: &[u8]) {
    let msg = read::<v5::Cm>(recorded).msg;
    let peer = |msg: Message| peer(Some(msg.to_bytes()), msg.private());
    let event = match op {
        Op::CmRequest => {
            Event::Request { listener: LISTENER, request: 7, peer: peer(msg.turned_around()) }
        }
        Op::CmReply => Event::Replied { qp: 1, peer: peer(msg) },
        Op::CmRtu => Event::Established { qp: 1, peer: peer(msg) },
        Op::CmEvent => Event::Disconnected { qp: 1, error: None },
        _ => {
            let batch: v5::Completions = read(recorded);
            for wc in &batch.wc[..batch.wc_cnt.get() as usize] {
                let opcode = match (wc.opcode.get(), wc.wc_flags.get()) {
                    (0, _) => Opcode::Send,
                    (1, 2) => Opcode::WriteImm,
                    (1, _) => Opcode::Write,
                    (128, _) => Opcode::Receive,
                    (129, _) => Opcode::ReceiveImm,
                    other => panic!("{other:?}"),
                };
                let (id, value) = (wc.wr_id.get(), u32::from_le_bytes(wc.imm_data).into());
                let (len, status) = (wc.byte_len.get(), Status(wc.status.get() as u8));
                bench.session.complete(&Completion {
                    id,
                    value,
                    qp: 1,
                    len,
                    opcode,
                    status,
                    flags: Default::default(),
                });
            }
            return;
        }
    };
    bench.session.event(event);
}

fn compare(channel: Channel, op: Op, ours: &[u8], theirs: &[u8]) {
    same!(Header, ours, theirs; ver, op, flags);
    if channel == Channel::Op {
        same!(Header, ours, theirs; status);
    }
    match op {
        Op::Open => {
            same!(v5::Open, ours, theirs; name, port, dev_attr);
            let [ours, theirs] = [ours, theirs].map(|open| read::<v5::Open>(open).dev_addr.get());
            assert_eq!(Addr { family: theirs.family, ..ours }, theirs);
        }
        Op::ProviderAttributes => same!(v5::Attributes, ours, theirs;
            attr.max_msg_sz, attr.max_tx_dtos, attr.max_rx_dtos, attr.max_tx_pool, attr.cm_retry,
            attr.cm_rep_time_ms, attr.cm_rtu_time_ms, attr.dev_attr),
        Op::QueryDevice => same!(v5::DeviceAttributes, ours, theirs; max_qp_rd_atom, phys_port_cnt),
        Op::QueryPort => same!(v5::PortAttributes, ours, theirs; lid, state, active_mtu),
        Op::PzCreate | Op::PzFree => same!(v5::Pz, ours, theirs; ctx),
        Op::MrCreate => same!(v5::Mr, ours, theirs; mr_id),
        Op::CqCreate => same!(v5::Cq, ours, theirs; cq_id),
        Op::QpCreate => same!(v5::Qp, ours, theirs; qp_t.qp_id, m_inline),
        Op::CmRequest if channel == Channel::Op => same!(v5::Cm, ours, theirs; cm_id),
        Op::CmRequest | Op::CmReply => {
            same!(v5::Cm, ours, theirs; msg.ver, msg.op, msg.sport, msg.dport, msg.sqpn, msg.dqpn,
                msg.mtu, msg.saddr1, msg.saddr2, msg.daddr1, msg.daddr2, msg.wr, msg.wc);
            let [a, b] = [ours, theirs].map(|cm| read::<v5::Cm>(cm).msg.private());
            assert_eq!(a, b);
            match op {
                Op::CmRequest => same!(v5::Cm, ours, theirs; sp_ctx, cm_id),
                _ => same!(v5::Cm, ours, theirs; cm_ctx),
            }
        }
        Op::CmRtu => same!(v5::Cm, ours, theirs; cm_ctx),
        Op::CmEvent => same!(v5::CmEvent, ours, theirs; cm_ctx, event),
        Op::DtoEvent => {
            same!(v5::Completions, ours, theirs; cq_ctx, wc_cnt);
            let [ours, theirs] = [ours, theirs].map(read::<v5::Completions>);
            for (a, b) in ours.wc.iter().zip(&theirs.wc).take(ours.wc_cnt.get() as usize) {
                let read = |wc: &v5::Wc| (wc.wr_id, wc.status, wc.opcode, wc.wc_flags);
                assert_eq!(read(a), read(b));
                assert!(a.opcode != 129 || a.imm_data == b.imm_data);
            }
        }
        _ => {}
    }
}

/// Checks what the core makes of a client's message.
fn check_meaning(op: Op, bytes: &[u8], seen: &[Seen]) {
    let (work, cm) = (read::<v5::Work>(bytes), read::<v5::Cm>(bytes));
    let fits = match (op, seen) {
        (Op::Send, [Seen::Post { id, len, signaled, .. }]) => {
            work.wr.wr_id == *id && work.len == *len && *signaled == (work.wr.send_flags & 2 != 0)
        }
        (Op::Receive, [Seen::Receive { id, len }]) => work.wr.wr_id == *id && work.len == *len,
        (Op::CmRequest, [Seen::Request(Request::Connect { target, service, private, .. })]) => {
            let mcm_proto::Target::Raw(target) = target else { panic!() };
            (target.qp.lid, target.qp.qpn) == (1, cm.msg.dqpn.get())
                && (*service, private) == (cm.msg.dport.get(), &cm.msg.private())
        }
        (Op::CmAccept, [Seen::Request(Request::Accept { request: 7, qp: 1, card_qp, .. })]) => {
            let own = cm.msg.saddr1.get();
            *card_qp == (own.ep_map == Kind::SameSocket as u8).then_some(own.qp)
        }
        (Op::CmRtu, [Seen::Request(Request::Ready { qp: 1 })]) => true,
        (Op::Send | Op::Receive | Op::CmRequest | Op::CmAccept | Op::CmRtu, _) => false,
        _ => !seen.iter().any(|seen| matches!(seen, Seen::Closed(_))),
    };
    assert!(fits, "{op:?} became {seen:?}");
}

/// Replays one process of a run, and returns how many of the daemon's messages were compared.
fn replay(transcript: &str, process: &str) -> usize {
    let rows = transcript.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    let rows: Vec<_> = rows
        .filter(|row| row[2].starts_with(process) && row[4].starts_with("MIX_"))
        .map(|row| (row[2].ends_with(".ev"), row[3] == "to-daemon", hex::decode(row[5]).unwrap()))
        .collect();
    let Some((_, _, opened)) = rows.get(1) else { return 0 };
    let opened: v5::Open = read(opened);
    let (address, reads) = (opened.dev_addr.get(), opened.dev_attr.rd_atom_in);
    // The recording gave MSS node 1, MXS node 2 and MFO node 3.
    let mut bench = Bench::new(Settings::default(), u16::from(address.ep_map) - 1);
    let mmap = |row: &&(_, bool, Vec<u8>)| !row.1 && row.2[1] == Op::MmapAlloc as u8;
    bench.wires().offers_ring = rows.iter().find(mmap).unwrap().2[3] == 0;
    (bench.port.gid, bench.port.mcm_qpn) = (address.qp.gid, address.qp.qpn);
    (bench.port.limits.max_reads_in, bench.port.limits.max_reads_out) = (reads, reads);

    let mut compared = 0;
    for (on_ev, to_daemon, mut bytes) in rows {
        let (channel, op) =
            (if on_ev { Ev } else { Channel::Op }, Op::from_wire(bytes[1]).unwrap());
        if to_daemon {
            if op == Op::PzFree {
                // The recorded handle is a pointer. Our other ids are the recorded ones.
                bytes = v5::Pz { ib_pd: 1.into(), ..read(&bytes) }.as_bytes().into();
            }
            bench.send(channel, &bytes[..]);
            // Receives are flushed between a QP_FREE and its reply.
            let seen = if op == Op::QpFree { Vec::from_iter(bench.step()) } else { bench.run() };
            check_meaning(op, &bytes, &seen);
            continue;
        }
        if on_ev {
            cause(&mut bench, op, &bytes);
        } else if op == Op::QpFree {
            bench.session.reply(Ok(Reply::Done));
        }
        compare(channel, op, &bench.take::<[u8; 512]>(channel), &bytes);
        compared += 1;
    }
    assert!(bench.is_silent(Channel::Op) && bench.is_silent(Ev));
    compared
}

#[test]
fn every_recorded_run_gets_the_recorded_answers() {
    let runs =
        "hst-mfo mfo-hst mfo-mfo mfo-mfo-inline mfo-mfo-mmap mfo-mfo-segments mss-mss mxs-mss";
    for run in runs.split(' ') {
        let path =
            format!("{}/../tests/vectors/mix-transcript-{run}.tsv", env!("CARGO_MANIFEST_DIR"));
        let transcript = std::fs::read_to_string(path).unwrap();
        println!("replaying {run}");
        assert!(replay(&transcript, "server") + replay(&transcript, "client") > 25);
    }
}
