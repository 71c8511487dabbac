//! Keyed daemons whose streams pass through a relay, which reads them and may alter them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use mix_proto::model::{Atomic, Op, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Payload};
use proxy_io::fabric::conformance::rig::{A, B, Rig, Subject, pattern};
use proxy_io::fabric::tcp::handshake::{Confirmation, Opening};
use proxy_io::fabric::{Options, tcp};
use proxy_io::gateway::{Keyring, Keys};

use super::settled;

/// What a relay does with the dialer's record that holds [`MARKED`] bytes of payload.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    None,
    /// It changes one bit of this byte.
    Flip(usize),
    /// It sends the record before in its place.
    Replay,
    /// It ends the stream after this many of its bytes.
    Truncate(usize),
}

const MARKED: usize = 1000;

/// All that has passed a relay, both ways.
type Capture = Arc<Mutex<Vec<u8>>>;

fn pass_on(mut from: &TcpStream, mut to: &TcpStream, capture: &Capture) -> io::Result<()> {
    let mut bytes = [0; 50_000];
    while let len @ 1.. = from.read(&mut bytes)? {
        capture.lock().unwrap().extend_from_slice(&bytes[..len]);
        to.write_all(&bytes[..len])?;
    }
    to.shutdown(Shutdown::Write)
}

fn tamper(mut from: &TcpStream, mut to: &TcpStream, harm: Harm) -> io::Result<()> {
    let mut read = |len| {
        let mut bytes = vec![0; len];
        from.read_exact(&mut bytes).map(|()| bytes)
    };
    to.write_all(&read(size_of::<Opening>())?)?;
    to.write_all(&read(size_of::<Confirmation>())?)?;
    let mut previous = Vec::new();
    loop {
        let mut record = read(4)?;
        record.extend(read(u16::from_le_bytes([record[0], record[1]]).into())?);
        match harm {
            _ if record.len() < MARKED => {}
            Harm::None => {}
            Harm::Flip(at) => record[at] ^= 0x10,
            Harm::Replay => record.clone_from(&previous),
            Harm::Truncate(len) => {
                to.write_all(&record[..len])?;
                return to.shutdown(Shutdown::Write);
            }
        }
        to.write_all(&record)?;
        previous = record;
    }
}

/// Relays one stream to `target`. Its threads end with that stream.
fn relay(target: SocketAddr, harm: Option<Harm>) -> (u16, Capture) {
    let (listener, capture) = (TcpListener::bind("127.0.0.1:0").unwrap(), Capture::default());
    let result = (listener.local_addr().unwrap().port(), capture.clone());
    thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(target).unwrap());
        near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
        thread::scope(|scope| {
            // A reset is passed on too, as an end.
            scope.spawn(|| {
                pass_on(&far, &near, &capture).or_else(|_| near.shutdown(Shutdown::Both))
            });
            let _ = match harm {
                Some(harm) => tamper(&near, &far, harm),
                None => pass_on(&near, &far, &capture),
            };
        });
    });
    result
}

/// Two daemons with one key and these `encryption` settings, and a relay in front of `B`.
fn relayed(encrypt: [bool; 2], harm: Option<Harm>) -> (Rig, Capture) {
    let (keys, opened) = (Keyring::new(Keys::generate().unwrap()), std::cell::Cell::new(0));
    let open = |options: &Options, registry: &mio::Registry| {
        let encrypt = encrypt[opened.replace(opened.get() + 1)];
        tcp::open(&Options { keys: keys.clone(), encrypt, ..options.clone() }, registry)
    };
    let mut rig = Rig::new(Subject { open: &open, one_daemon: false });
    let (port, capture) = relay(rig.controls[B].network.listen(), harm);
    rig.b().port.mcm_qpn = port.into();
    (rig, capture)
}

#[test]
fn every_operation_passes_and_a_capture_holds_no_payload_unless_encryption_is_off() {
    const LEN: u32 = 3 << 20;
    for encrypt in [true, false] {
        let (mut rig, capture) = relayed([encrypt; 2], None);
        let (a, b) = settled(&mut rig);
        let [near, far] = [A, B].map(|side| rig.sides[side].area(3 * u64::from(LEN)));
        let [written, read, sent] = [1, 2, 3].map(|seed| pattern(seed, LEN as usize));
        let at = |index: u64| index * u64::from(LEN);
        near.memory.place(at(0), &written);
        far.memory.place(at(1), &read);
        near.memory.place(at(2), &sent);
        rig.b().fabric.post_receive(b, 7, &[far.sge(at(2), LEN)]);
        let inline = b"a small secret of 32 bytes, sent";
        rig.a().post(a, Op::Write(far.at(at(0))), Payload::Inline(inline));
        rig.a().post(a, Op::Write(far.at(at(0))), Payload::Sges(&[near.sge(at(0), LEN)]));
        rig.a().post(a, Op::Read(far.at(at(1))), Payload::Sges(&[near.sge(at(1), LEN)]));
        rig.a().post(a, Op::Send, Payload::Sges(&[near.sge(at(2), LEN)]));
        rig.expect_done(A, 4);
        assert_eq!(rig.expect_receive(B), (7, LEN, None));
        let all = [&written[..], &read, &sent].concat();
        assert!(near.bytes(0, all.len()) == all && far.bytes(0, all.len()) == all);
        rig.a().post(a, Op::Atomic(far.at(0), Atomic::FetchAdd(1)), Payload::Inline(&[]));
        let value = u64::from_ne_bytes(*written.first_chunk().unwrap());
        assert_eq!(rig.next(A), Event::AtomicDone { qp: 1, value });
        rig.a().fabric.stop_qp(a);
        match rig.next(B) {
            Event::Stopped { cause, .. } if cause == "the peer stopped its queue pair" => {}
            other => panic!("{other:?}"),
        }

        let capture = capture.lock().unwrap();
        assert!(capture.len() > all.len());
        for payload in [&inline[..], &written[..32], &read[..32], &sent[..32]] {
            assert_eq!(memchr::memmem::find(&capture, payload).is_some(), !encrypt);
        }
    }
}

#[test]
fn a_flipped_replayed_or_truncated_record_ends_the_connection_with_nothing_wrong_placed() {
    let flips = [0, 1, 3, 4, 12, 500, MARKED + 30].map(Harm::Flip);
    let others =
        [Harm::None, Harm::Replay, Harm::Truncate(0), Harm::Truncate(2), Harm::Truncate(900)];
    for harm in flips.into_iter().chain(others) {
        let (mut rig, _) = relayed([true; 2], Some(harm));
        let (a, _) = settled(&mut rig);
        let (source, target) = (rig.a().area(4096), rig.b().area(4096));
        source.memory.place(0, &pattern(9, MARKED));
        // This would be applied twice, were its record accepted again.
        rig.a().post(a, Op::Atomic(target.at(0), Atomic::FetchAdd(1)), Payload::Inline(&[]));
        assert_eq!(rig.next(A), Event::AtomicDone { qp: 1, value: 0 });
        rig.a().post(a, Op::Write(target.at(8)), Payload::Sges(&[source.sge(0, MARKED as u32)]));
        let mut expected = 1u64.to_ne_bytes().to_vec();
        if harm == Harm::None {
            rig.expect_done(A, 1);
            expected.extend(pattern(9, MARKED));
        } else {
            let named = match harm {
                Harm::Truncate(0) => "closed the stream without a word",
                Harm::Truncate(_) => "cut off in the middle of a record",
                _ => "not authentic",
            };
            match rig.next(B) {
                Event::Stopped { cause, .. } if cause.contains(named) => {}
                other => panic!("{harm:?}: {other:?}"),
            }
            assert_eq!(rig.expect_stop(A), Status::RETRIES_EXCEEDED, "{harm:?}");
        }
        expected.resize(4096, 0);
        assert!(target.bytes(0, 4096) == expected, "{harm:?}");
    }
}

#[test]
fn daemons_that_differ_over_encryption_open_no_stream_and_name_the_setting() {
    for (encrypt, named) in
        [([true, false], "`encryption off`"), ([false, true], "`encryption on`")]
    {
        let (mut rig, _) = relayed(encrypt, None);
        rig.connect();
        match rig.next(A) {
            Event::Stopped { cause, .. } if cause.contains(named) => {}
            other => panic!("{other:?}"),
        }
    }
}
