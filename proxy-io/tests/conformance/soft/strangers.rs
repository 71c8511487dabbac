//! A scripted dialer on the TCP port, which keeps to the protocol only as far as it is told to.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use mcm_proto::{Dialect, QpAddr};
use mix_proto::model::{Access, Atomic, Op, Remote, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Path, Payload, QpId, Receives, Registration};
use proxy_io::fabric::tcp::handshake::{self, Ends, Initiator, Reply};
use proxy_io::gateway::Keys;
use soft_proto::frame::{Ack, Frame, Header, Request};
use zerocopy::{FromZeros, IntoBytes};

use super::{TCP, settled};
use proxy_io::fabric::conformance::rig::{A, B, Rig, Subject};

/// The number that the scripted queue pair goes by.
const SCRIPTED: u32 = 77;

fn dial(rig: &Rig) -> TcpStream {
    let stream = TcpStream::connect(rig.controls[B].network.listen()).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// A scripted listener, which a new queue pair of A is dialing.
fn be_dialed(rig: &mut Rig) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut path = path(rig, B, SCRIPTED);
    path.route.qpn = listener.local_addr().unwrap().port().into();
    let (qp, _) = rig.a().create_qp(1, Receives::Own(1));
    rig.a().fabric.connect_qp(qp, &path).unwrap();
    listener
}

fn greet(rig: &mut Rig, from: u32, to: u32) -> TcpStream {
    let mut stream = dial(rig);
    let ends = Ends { dialer: stream.local_addr().unwrap(), listener: stream.peer_addr().unwrap() };
    let request = handshake::Request { from, to, tenant: String::new() };
    let (initiator, opening) = Initiator::new(&Keys::public(), true, &request, ends);
    stream.write_all(opening.as_bytes()).unwrap();
    let mut reply = Reply::new_zeroed();
    rig.until(|_| stream.read_exact(reply.as_mut_bytes()).ok());
    stream.write_all(&initiator.finish(&reply).unwrap().0).unwrap();
    stream
}

fn is_closed(stream: &mut TcpStream) -> bool {
    match stream.read(&mut [0; 4096]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    }
}

fn path(rig: &Rig, to: usize, qpn: u32) -> Path {
    let route = rig.sides[to].port.route(Dialect::Mcm);
    let (remote, local_gid) = (QpAddr { qpn, ..route }, route.gid);
    Path {
        tenant: String::new(),
        remote,
        route,
        local_gid,
        active: to == B,
        mtu: 5,
        reads_in: 4,
        reads_out: 4,
    }
}

/// A queue pair of `B` that waits for the scripted one.
fn awaiting(rig: &mut Rig) -> (QpId, u32) {
    let (qp, path) = (rig.b().create_qp(9, Receives::Own(8)), path(rig, A, SCRIPTED));
    rig.b().fabric.connect_qp(qp.0, &path).unwrap();
    qp
}

fn bytes_of(frames: &[(Frame, u32)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(frame, len) in frames {
        Header { frame, len, lent: false }.put(&mut bytes);
        bytes.resize(bytes.len() + len as usize, 0xee);
    }
    bytes
}

fn request(op: Op, total: u32) -> Frame {
    Frame::Request(Request { op, total, quiet: false, solicited: false })
}

#[test]
fn a_stream_needs_both_numbers_and_may_come_a_byte_at_a_time() {
    let mut rig = Rig::new(TCP);
    let (target, (_, number)) = (rig.b().area(4096), awaiting(&mut rig));
    for (from, to) in [(SCRIPTED + 1, number), (SCRIPTED, number ^ 1), (SCRIPTED, u32::MAX)] {
        let mut stream = greet(&mut rig, from, to);
        rig.until(|_| is_closed(&mut stream).then_some(()));
    }
    let mut stream = greet(&mut rig, SCRIPTED, number);
    for byte in bytes_of(&[(request(Op::Write(target.at(1)), 3), 2), (Frame::More, 1)]) {
        stream.write_all(&[byte]).unwrap();
        rig.step();
    }
    rig.until(|_| (target.bytes(0, 5) == [0, 0xee, 0xee, 0xee, 0]).then_some(()));
    let mut second = greet(&mut rig, SCRIPTED, number);
    rig.until(|_| is_closed(&mut second).then_some(()));
    assert_eq!(rig.b().events.front(), None);
}

#[test]
fn each_breach_of_the_protocol_is_named_and_ends_only_its_queue_pair() {
    let mut rig = Rig::new(TCP);
    let ((bystander, _), area) = (settled(&mut rig), rig.b().area(4096));
    let (write, read) = (Op::Write(area.at(0)), Op::Read(area.at(0)));
    let ack = |ack| bytes_of(&[(Frame::Ack(ack), 0)]);
    let cases = [
        (vec![0, 0, 0, 0], "unknown kind"),
        (vec![0x0f, 1, 0, 1], "too long"),
        (vec![0x0f, 4, 0, 0, 0x0f, 0, 0, 0], "inside another"),
        (vec![0x0f, 4, 0, 0, 0x07, 1, 0, 0], "in the middle of a frame"),
        (bytes_of(&[(request(Op::Send, 0), 0)]), "no credit"),
        (bytes_of(&[(Frame::More, 1)]), "no message"),
        (bytes_of(&[(request(write, 2), 1), (Frame::More, 2)]), "no message"),
        (bytes_of(&[(request(write, 2), 1), (request(write, 1), 1)]), "in the middle"),
        (bytes_of(&[(Frame::Response, 1)]), "no read"),
        (bytes_of(&[(Frame::Found(1), 0)]), "no atomic"),
        (bytes_of(&[(Frame::Rewind, 0)]), "a rewind to no message"),
        (bytes_of(&[(Frame::Want { count: 1, rewound: true }, 0)]), "no rewind"),
        (ack(Ack { done: 1, ..Ack::default() }), "more than it was sent"),
        (ack(Ack { returned: 1, ..Ack::default() }), "more than it was lent"),
        (bytes_of(&[(request(read, 8), 0); 257]), "too many reads"),
    ];
    for (bytes, named) in cases {
        let (qp, number) = awaiting(&mut rig);
        let mut stream = greet(&mut rig, SCRIPTED, number);
        stream.write_all(&bytes).unwrap();
        match rig.next(B) {
            Event::Stopped { qp: 9, status: Status::BAD_RESPONSE, cause, .. }
                if cause.contains(named) => {}
            other => panic!("{named}: {other:?}"),
        }
        rig.b().fabric.destroy_qp(qp);
    }
    rig.a().post(bystander, write, Payload::Inline(&[1]));
    rig.expect_done(A, 1);
}

#[test]
fn random_frames_touch_nothing_outside_the_region() {
    let mut rig = Rig::new(TCP);
    let whole = rig.b().registration(3 * 4096, Access::all());
    let area = rig.b().register(Registration { offset: 4096, len: 4096, ..whole });
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let (qp, number) = awaiting(&mut rig);
        rig.b().fabric.post_receive(qp, 0, &[area.sge(4000, 96), area.sge(0, 300)]);
        rig.b().post(qp, Op::Read(Remote::default()), Payload::Sges(&[area.sge(3796, 300)]));
        let mut stream = greet(&mut rig, SCRIPTED, number);
        rig.until(|_| stream.peek(&mut [0]).ok());
        let mut frame = || {
            let addr = area.addr + (random.u64(..4400) & !(7 * random.u64(..2))) - 64;
            let (at, len) = (Remote { addr, ..area.at(0) }, random.u32(..400));
            let total = len + random.u32(..2) * random.u32(..400);
            match random.u8(..16) {
                0 => (request(Op::Send, total), len),
                1 => (request(Op::WriteImm(at, [1; 4]), total), len),
                2 => (request(Op::Write(at), total), len),
                3..=5 => (request(Op::Read(at), total), 0),
                6 => (request(Op::Atomic(at, Atomic::FetchAdd(1)), 0), 0),
                7 => (Frame::More, len),
                8 => (Frame::Response, len),
                9 => (Frame::Want { count: len, rewound: false }, 0),
                _ => (request(Op::Write(at), len), len),
            }
        };
        let mut bytes = bytes_of(&std::array::from_fn::<_, 12, _>(|_| frame()));
        let damaged = random.usize(..bytes.len());
        bytes[damaged] = random.u8(..);
        stream.write_all(&bytes).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        rig.until(|rig| rig.b().events.pop_front().filter(|e| matches!(e, Event::Stopped { .. })));
        rig.b().fabric.destroy_qp(qp);
    }
    let mut memory = vec![0; 3 * 4096];
    area.memory.read(0, &mut memory);
    let touched = memory.chunks(4096).map(|page| page.iter().any(|byte| *byte != 0));
    assert_eq!(touched.collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn silent_streams_make_way_for_a_real_one_and_time_out() {
    let mut rig = Rig::new(Subject {
        open: &|options, registry| {
            let options = proxy_io::fabric::Options { half_open_limit: 4, ..options.clone() };
            proxy_io::fabric::tcp::open(&options, registry)
        },
        ..TCP
    });
    let mut silent: Vec<_> = (0..6).map(|_| dial(&rig)).collect();
    settled(&mut rig);
    assert!(silent[..3].iter_mut().all(is_closed));
    let later = Instant::now() + Duration::from_secs(11);
    rig.controls[B].network.poll(later, &mut Vec::new());
    rig.until(|_| silent.iter_mut().all(is_closed).then_some(()));
}

#[test]
fn a_dialer_that_is_dropped_tries_again_and_one_that_is_refused_says_so() {
    let mut rig = Rig::new(TCP);
    let listener = be_dialed(&mut rig);
    drop(rig.until(|_| listener.accept().ok()));
    let (mut stream, _) = rig.until(|_| listener.accept().ok());
    stream.write_all(&[b'x'; size_of::<Reply>()]).unwrap();
    match rig.next(A) {
        Event::Stopped { cause, .. } if cause.contains("does not speak") => {}
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_daemon_of_version_1_is_refused_by_name_whichever_dials() {
    let mut rig = Rig::new(TCP);
    let mut stream = dial(&rig);
    stream.write_all(&[&b"MPXYDTCP\x01\x01"[..], &[0; 30]].concat()).unwrap();
    let mut challenge = [0; 64];
    rig.until(|_| stream.read_exact(&mut challenge).ok());
    // It says that we cannot speak its version when it finds another here.
    assert_eq!(challenge[..9], *b"MPXYDTCP\x02");

    let listener = be_dialed(&mut rig);
    let (mut stream, _) = rig.until(|_| listener.accept().ok());
    stream.set_nonblocking(true).unwrap();
    rig.until(|_| stream.read_exact(&mut [0; 40]).ok());
    stream.write_all(&[&b"MPXYDTCP"[..], &[0; 56]].concat()).unwrap();
    drop(stream);
    match rig.next(A) {
        Event::Stopped { cause, .. } if cause.contains("another release") => {}
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_a_tcp_stream_costs_a_descriptor() {
    for (subject, descriptors) in super::BOTH.into_iter().zip([1, 0]) {
        let mut rig = Rig::new(subject);
        for (own, other) in [(A, B), (B, A)] {
            let (qp, path) = (rig.sides[own].create_qp(1, Receives::Own(1)), path(&rig, other, 5));
            assert_eq!(rig.sides[own].fabric.qp_cost(qp.0, &path).descriptors, descriptors);
        }
    }
}
