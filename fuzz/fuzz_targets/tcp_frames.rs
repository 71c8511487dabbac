//! A stranger on the `tcp` fabric's port, over loopback: arbitrary frames on an open stream, and
//! arbitrary handshakes and datagrams. Nothing may panic, or touch memory outside the one region.
#![no_main]

#[allow(dead_code)]
#[path = "../../proxy-io/tests/conformance/rig.rs"]
mod rig;

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use mcm_proto::{Dialect, QpAddr};
use mix_proto::model::{Access, Atomic, Op, Remote};
use mpxy_fuzz::steps;
use proxy_core::Memory;
use proxy_core::fabric::{Event, Path, Payload, Receives, Registration};
use proxy_io::fabric::tcp::frame::{Header, MAX_HEADER};
use proxy_io::fabric::tcp::handshake::{Challenge, Hello};
use rig::{A, B, Rig, Subject};
use zerocopy::{FromZeros, IntoBytes};

const PAGE: usize = 4096;
/// Large enough for a read to be lent.
const REGION: usize = 9 * PAGE;
/// Stands for the region's key, which is random.
const KEY: &[u8; 4] = b"KEY!";
const OUR_NUMBER: u32 = 77;

thread_local! {
    static RIG: RefCell<(Rig, rig::Area)> = RefCell::new({
        let open = proxy_io::fabric::tcp::open;
        let mut rig = Rig::new(Subject { open, one_daemon: false, inline_size: 256 });
        let whole = rig.b().registration((REGION + 2 * PAGE) as u64, Access::all());
        let (offset, len) = (PAGE as u64, REGION as u64);
        let area = rig.b().register(Registration { offset, len, addr: 0, ..whole });
        (rig, area)
    });
}

/// What parses is written back the same, and no prefix of it parses.
fn check_header(bytes: &[u8]) {
    match Header::parse(bytes) {
        Ok(Some((header, size))) => {
            let mut again = Vec::new();
            header.put(&mut again);
            assert_eq!(Header::parse(&again), Ok(Some((header, again.len()))));
            assert!((0..size).all(|len| Header::parse(&bytes[..len]) == Ok(None)));
        }
        Ok(None) => assert!(bytes.len() < MAX_HEADER),
        Err(_) => {}
    }
}

fn step(rig: &mut Rig) {
    rig.step_controls();
    rig.b().step(Duration::ZERO);
}

/// Closing it leaves no port in TIME_WAIT.
fn dial(rig: &Rig) -> TcpStream {
    let stream = TcpStream::connect(rig.controls[B].network.listen()).unwrap();
    stream.set_nonblocking(true).and(stream.set_nodelay(true)).unwrap();
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
    stream
}

fn until(rig: &mut Rig, mut done: impl FnMut(&mut Rig) -> bool) {
    let deadline = Instant::now() + rig::PATIENCE;
    while !done(rig) {
        assert!(Instant::now() < deadline, "it hangs");
        step(rig);
    }
}

fn run(rig: &mut Rig, area: &rig::Area, input: &[u8]) {
    let (qp, number) = rig.b().create_qp(9, Receives::Own(8));
    let route = rig.sides[A].port.route(Dialect::Mcm);
    let (remote, local_gid) = (QpAddr { qpn: OUR_NUMBER, ..route }, route.gid);
    let path = Path { tenant: String::new(), remote, route, local_gid, active: false, mtu: 5, reads_in: 4, reads_out: 4 };
    rig.b().fabric.connect_qp(qp, &path).unwrap();
    let (mut stream, hello) = (dial(rig), Hello::new(OUR_NUMBER, number, None).unwrap());
    stream.write_all(hello.as_bytes()).unwrap();
    let mut challenge = Challenge::new_zeroed();
    until(rig, |_| stream.read_exact(challenge.as_mut_bytes()).is_ok());
    stream.write_all(&challenge.answer(&hello, None)).unwrap();
    let (end, theirs) = (REGION as u64, Remote::default());
    rig.b().fabric.post_receive(qp, 0, &[area.sge(end - 96, 96), area.sge(0, 300)]);
    rig.b().post(qp, Op::Write(theirs), Payload::Inline(&[1]));
    until(rig, |_| stream.peek(&mut [0]).is_ok());

    for (kind, bytes) in steps(input).take(8) {
        check_header(bytes);
        let len = 1 << (kind >> 4);
        let sges = [area.sge(end - u64::from(len), len)];
        match kind % 16 {
            0..8 => {
                let mut bytes = bytes.to_vec();
                for at in 0..bytes.len() {
                    if bytes[at..].starts_with(KEY) {
                        bytes[at..][..4].copy_from_slice(&area.registered.key.to_le_bytes());
                    }
                }
                let _ = stream.write_all(&bytes);
            }
            8 => rig.b().post(qp, Op::Read(theirs), Payload::Sges(&sges)),
            9 => rig.b().post(qp, Op::Send, Payload::Sges(&sges)),
            10 => rig.b().post(qp, Op::Write(theirs), Payload::Sges(&sges)),
            11 => rig.b().post(qp, Op::Atomic(theirs, Atomic::FetchAdd(1)), Payload::Inline(&[])),
            12 | 13 => {
                let mut stranger = dial(rig);
                stranger.write_all(bytes).unwrap();
                (0..3).for_each(|_| step(rig));
            }
            _ => {
                let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
                socket.send_to(bytes, rig.controls[B].network.listen()).unwrap();
            }
        }
        step(rig);
    }
    drop(stream);
    rig.b().fabric.stop_qp(qp);
    until(rig, |rig| rig.b().news.drain(..).any(|event| matches!(event, Event::Stopped { .. })));
    rig.b().fabric.destroy_qp(qp);
    rig.controls[B].news.clear();
    for outside in [0, PAGE + REGION] {
        let mut page = [0; PAGE];
        area.memory.read(outside as u64, &mut page);
        assert!(page == [0; PAGE], "memory outside the region was written");
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| RIG.with_borrow_mut(|(rig, area)| run(rig, area, input)));
