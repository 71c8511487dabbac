//! What plain clients do, and what can go wrong for them.

use std::time::Instant;

use mcm_proto::Kind::{self, CrossSocket, FullOffload};
use mix_proto::v5::verbs::{WC_WITH_IMM, WR_SEND, WR_WRITE, WR_WRITE_IMM};
use mix_proto::v5::{self, Op, event, status};
use mix_shm::Mapping;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::client::{CONNECTION, Client, header, read};
use super::library::Endpoint;
use super::{Host, Way, World, set_variable};
use crate::harness::{fabric, patience, pattern, wait_until};

const SERVICE: u16 = 45248;
const FLUSHED: u32 = 5;
const MIB: usize = 1 << 20;

fn pair(hosts: [&Host; 2], kinds: [Kind; 2]) -> [Client; 2] {
    let [mut active, mut passive] = [0, 1].map(|side| Client::open(hosts[side], kinds[side]));
    passive.call(&Client::listen_message(SERVICE));
    active.connect(&mut passive, SERVICE);
    passive.call(&header(Op::ListenFree, SERVICE.into()));
    [active, passive]
}

fn both(first: &mut Client, second: &mut Client, step: impl FnMut(&mut Client)) {
    [first, second].into_iter().for_each(step);
}

/// Posts every operation at every size before it looks at any result.
fn exercise(from: &mut Client, to: &mut Client) {
    let sizes = [0, 1, 95, 96, 256, 257, 4097, 128 << 10, 300_001];
    let total = 3 * sizes.iter().map(|size| size + 7).sum::<usize>();
    let (source, target, data) = (from.window(total), to.region(total), pattern(7, total));
    source.memory.place(0, &data);
    let mut requests = Vec::new();
    let mut offset = 0;
    for (len, opcode) in
        sizes.into_iter().flat_map(|len| [WR_SEND, WR_WRITE, WR_WRITE_IMM].map(|op| (len, op)))
    {
        let id = requests.len() as u64 + 1;
        let cut = |first: usize| [(offset, first), (offset + first as u64, len - first)];
        match opcode {
            WR_SEND => to.receive(id, &target, &cut(len / 2)),
            WR_WRITE_IMM => to.receive(id, &target, &[]),
            _ => {}
        }
        from.post((id, opcode), &source, &cut(len / 3), Some((&target, offset)));
        requests.push((id, opcode, offset, len));
        offset += len as u64 + 7;
    }
    for (id, opcode, offset, len) in requests {
        let sent = from.completed(id, 0);
        let flags = if opcode == WR_WRITE_IMM { WC_WITH_IMM } else { 0 };
        assert_eq!((sent.opcode.get(), sent.wc_flags.get()), (u32::from(opcode != WR_SEND), flags));
        if opcode != WR_WRITE {
            let got = to.completed(id, 0);
            let (kind, immediate) = if opcode == WR_SEND { (128, 0) } else { (129, id as u32) };
            assert_eq!((got.opcode.get(), got.byte_len.get() as usize), (kind, len));
            assert_eq!(got.imm_data, immediate.to_be_bytes());
        }
        let expected = [&data[offset as usize..][..len], &[0; 7]].concat();
        assert!(target.bytes(offset, len + 7) == expected, "request {id} of {len} bytes");
    }
}

pub fn all_operations_cross_two_daemons(world: &World) {
    // A pool this small is given back and used again.
    let (a, b) = (world.host_with(&[("buffer_pool_mb", "1")]), world.host());
    for (hosts, kinds) in [
        ([&a, &b], [FullOffload, CrossSocket]),
        ([&a, &b], [CrossSocket, FullOffload]),
        ([&a, &a], [FullOffload, FullOffload]),
    ] {
        let [mut active, mut passive] = pair(hosts, kinds);
        assert_eq!(active.has_ring(), world.way == Way::CardWithRing);
        exercise(&mut active, &mut passive);
        exercise(&mut passive, &mut active);
        let link = if world.way == Way::Shim { "local" } else { "scif" };
        assert_eq!(a.daemon.clients().last().unwrap()["link"], link);
    }
    a.daemon.wait_for_clients(0);
    assert_eq!(a.daemon.counter("clients_dropped"), 0);
}

pub fn connections_end_in_events_that_the_client_knows(world: &World) {
    let (a, mut b) = (world.host(), world.host());
    let (mut active, mut passive) = (Client::open(&a, FullOffload), Client::open(&b, FullOffload));
    let (source, target) = (active.window(MIB), passive.region(MIB));

    active.request(passive.address, SERVICE);
    assert_eq!(active.event::<v5::Cm>(Op::CmReject).cm_ctx, CONNECTION);

    passive.call(&Client::listen_message(SERVICE));
    passive.send(&Client::listen_message(SERVICE));
    assert_eq!(passive.reply()[3], status::IN_USE);
    active.request(passive.address, SERVICE);
    let mut reject = v5::Cm { hdr: header(Op::CmReject, 0), ..passive.asked() };
    reject.msg.op = (mcm_proto::Op::RejUser as u16).into();
    reject.msg.set_private(b"not now");
    passive.ev.send(reject.as_bytes()).unwrap();
    assert_eq!(&active.event::<v5::Cm>(Op::CmRejectUser).msg.private()[..], b"not now");

    // What is posted before a disconnect arrives, and spare receives come back.
    active.connect(&mut passive, SERVICE);
    (1..=21).for_each(|id| passive.receive(id, &target, &[(0, MIB)]));
    (1..=20).for_each(|id| active.post((id, WR_SEND), &source, &[(0, 20_000)], None));
    active.disconnect();
    (1..=20).for_each(|id| both(&mut active, &mut passive, |side| _ = side.completed(id, 0)));
    assert_eq!(passive.completed(21, FLUSHED).opcode, 128);
    both(&mut active, &mut passive, |side| side.ended(event::DISCONNECTED));

    // The accepting side names no `cm_id`.
    both(&mut active, &mut passive, Client::create_qp);
    active.connect(&mut passive, SERVICE);
    passive.disconnect();
    both(&mut active, &mut passive, |side| side.ended(event::DISCONNECTED));

    // Freeing a queue pair flushes its receives, and tells the peer.
    both(&mut active, &mut passive, Client::create_qp);
    active.connect(&mut passive, SERVICE);
    passive.receive(1, &target, &[(0, 8)]);
    passive.call(&header(Op::QpFree, passive.qp));
    passive.completed(1, FLUSHED);
    active.ended(event::DISCONNECTED);

    // A dead daemon is a hang-up for its client, and on `tcp` a disconnect for the peer.
    both(&mut active, &mut passive, Client::create_qp);
    active.connect(&mut passive, SERVICE);
    b.daemon.kill();
    wait_until("the hang-up", || passive.ev.wait() & libc::POLLHUP != 0);
    assert_eq!(passive.op.send(&[0; 8]), Err(Errno::ECONNRESET));
    if fabric() == "tcp" {
        active.ended(event::DISCONNECTED);
    }
}

pub fn a_bad_window_fails_its_request_only(world: &World) {
    let host = world.host();
    let [mut active, mut passive] = pair([&host; 2], [FullOffload; 2]);
    let (source, target) = (active.window(8192), passive.region(8192));
    active.tx.unregister(source.window as i64, 8192).unwrap();
    active.post((1, WR_WRITE), &source, &[(0, 8192)], Some((&target, 0)));
    assert!(![0, FLUSHED].contains(&active.find_completion(1).1.status.get()));
    both(&mut active, &mut passive, |side| side.ended(event::DISCONNECTED));

    passive.call(&Client::listen_message(SERVICE));
    both(&mut active, &mut passive, Client::create_qp);
    active.connect(&mut passive, SERVICE);
    let source = active.window(8192);
    source.memory.place(0, &[1; 8192]);
    active.post((2, WR_WRITE), &source, &[(0, 8192)], Some((&target, 1)));
    active.completed(2, 10);
    assert_eq!(target.bytes(0, 8192), [0; 8192]);
}

pub fn the_last_byte_of_a_write_lands_last(world: &World) {
    let host = world.host();
    let [mut active, passive] = pair([&host; 2], [FullOffload; 2]);
    let (len, count) = (256 << 10, 32);
    let (source, target) = (active.window(len * count), passive.region(len * count));
    let data: Vec<u8> = pattern(3, len * count).iter().map(|byte| byte | 1).collect();
    source.memory.place(0, &data);
    for index in 0..count {
        let offset = (index * len) as u64;
        active.post((offset + 1, WR_WRITE), &source, &[(offset, len)], Some((&target, offset)));
    }
    let deadline = Instant::now() + patience();
    for start in (0..count).map(|index| index * len) {
        while target.bytes((start + len - 1) as u64, 1) == [0] {
            assert!(Instant::now() < deadline, "the write at {start} never came");
            std::thread::yield_now();
        }
        assert!(target.bytes(start as u64, len) == data[start..][..len], "stale data at {start}");
    }
}

pub fn a_silent_or_broken_client_holds_nobody_up(world: &World) {
    let patient = world.host_with(&[("hello_timeout_ms", "3600000")]);
    let mut hasty = world.host_with(&[("hello_timeout_ms", "100")]);
    let begin = |host: &Host, bytes: &[u8]| {
        let op = Endpoint::open(host.scif);
        op.connect(host.scif_port).unwrap();
        // The hasty daemon may have given up already.
        let _ = op.send(bytes);
        op
    };
    let never_accepts = Endpoint::open(world.scif);
    let port = never_accepts.listen().to_le_bytes();
    let stuck = [&[][..], &port[..2], &port].map(|bytes| begin(&patient, bytes));
    let mut bystander = Client::open(&patient, FullOffload);
    assert!(stuck.iter().all(|op| op.poll(0) == 0));

    let no_listener = 60000u32.to_le_bytes();
    for op in
        [begin(&hasty, &port[..2]), begin(&patient, &[0xff; 4]), begin(&patient, &no_listener)]
    {
        assert_eq!(op.receive(&mut [0]), Err(Errno::ECONNRESET));
    }
    hasty.daemon.wait_for_text("did not finish connecting");

    let rude = Client::open(&patient, FullOffload);
    rude.send(&[5u8, 99, 1, 0, 0, 0, 0, 0]);
    assert_eq!(rude.op.receive(&mut [0]), Err(Errno::ECONNRESET));
    wait_until("the reason in the log", || patient.daemon.log().contains("op 99"));
    bystander.create_qp();
}

pub fn version_4_is_served_where_it_has_an_adapter(world: &World) {
    let mut host = world.host();
    let client = Client::dial(&host);
    let mut open = Client::open_message(CrossSocket);
    open.hdr.ver = 4;
    client.send(&open);
    let reply: v5::Open = read(&client.reply());
    assert_eq!(reply.hdr.ver, 4);
    if fabric() == "tcp" {
        assert_eq!(reply.hdr.status, status::NO_DEVICE);
        return host.daemon.wait_for_text("version 4");
    }
    assert_eq!((reply.hdr.status, reply.dev_addr.get().ep_map), (0, Kind::SameSocket as u8));
    let hdr = v5::Header { ver: 4, ..header(Op::MrCreate, 0) };
    assert_ne!(client.call(&v5::OldMr { hdr, ..Default::default() }).mr_id, 0);
    // The version belongs to the client, not to its card.
    Client::open(&host, FullOffload);
}

pub fn a_client_can_go_back_from_the_ring_to_the_stream(world: &World) {
    let host = world.host();
    let [mut active, mut passive] = pair([&host; 2], [FullOffload; 2]);
    active.give_ring_up();
    active.send(&v5::Mmap { hdr: header(Op::MmapAlloc, 0), addr: 4096.into() });
    assert_eq!(active.reply()[3], status::INVALID);
    exercise(&mut active, &mut passive);
}

pub fn the_library_keeps_libscifs_promises(world: &World) {
    set_variable("MPXYD_SOCKET", world.folder.path("absent.sock"));
    assert_eq!(Endpoint::open(world.scif).connect(68), Err(Errno::ECONNREFUSED));
    assert_eq!(Endpoint::open(world.scif).send(b"x"), Err(Errno::ENOTCONN));

    // This daemon has found the same library, and must not take it for a card's.
    let host = world.host_with(&[("mcm_op_poll", "1")]);
    assert_eq!(host.daemon.log().lines().filter(|line| line.contains("SCIF")).count(), 1);
    assert!(host.daemon.log().contains("the SCIF link is off: this is SCIF node 1"));

    // SAFETY: nothing here reads standard input.
    unsafe { libc::close(0) };
    let client = Client::open(&host, FullOffload);
    assert!(client.op.epd > 0 && client.ev.epd > 0 && client.tx.epd > 0);
    assert_eq!((client.ev.poll(0), client.has_ring()), (0, false));
    assert_eq!(client.op.map_page(1 << 62), Err(Errno::ENXIO));

    let memory = Mapping::private(3 * 4096).unwrap();
    let start = memory.at(0, 0);
    let windows = [8192, 8192].map(|len| client.tx.register(start, len).unwrap());
    assert!(windows[0] != windows[1] && windows.iter().all(|at| *at > 0 && at % 4096 == 0));
    assert_eq!(client.tx.unregister(windows[0], 4096), Err(Errno::EINVAL));
    assert_eq!(windows.map(|at| client.tx.unregister(at, 8192)), [Ok(0); 2]);
    assert_eq!(client.tx.unregister(windows[0], 8192), Err(Errno::ENXIO));
    assert_eq!(client.tx.register(memory.at(1, 0), 4096), Err(Errno::EINVAL));
    assert_eq!(
        client.tx.register(std::ptr::without_provenance_mut(4096), 4096),
        Err(Errno::EFAULT)
    );

    // Two threads' messages do not mingle, even when the daemon is slow to read them.
    let nothing = header(Op::QpModify, 0).as_bytes().repeat(40_001);
    std::thread::scope(|scope| {
        let (op, flood) = (&client.op, &nothing);
        for _ in 0..2 {
            scope.spawn(move || assert_eq!(op.send(flood), Ok(flood.len() as i32)));
        }
        scope.spawn(move || {
            let junk = v5::Cm { hdr: header(Op::CmDisconnect, 0), ..read(&[0xff; 288]) };
            op.send(&junk.as_bytes().repeat(2000)).unwrap();
        });
    });
    client.call(&Client::listen_message(SERVICE));
}
