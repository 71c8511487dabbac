//! The descriptors that a client passes, or leaves unread, cost the others nothing.

use std::io::{IoSlice, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mix_client::raw::{self, SharedPiece};
use mix_client::{Access, ErrorKind, Landing, MemoryKind, OpenOptions};
use mix_proto::ext::{Hello, Role, VERSION};
use mix_shm::{Attachment, dial};
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use socket2::SockRef;

use crate::harness::{Bystander, Daemon, patience, wait_for, wait_until};

/// A stream whose last close waits for an hour, or until the other end is dropped.
fn lingering() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    SockRef::from(&listener).set_recv_buffer_size(1).unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let other_end = listener.accept().unwrap().0;
    SockRef::from(&stream).set_send_buffer_size(32 << 10).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 4096]).is_ok() {}
    SockRef::from(&stream).set_linger(Some(Duration::from_secs(3600))).unwrap();
    (stream, other_end)
}

/// Sends `bytes` with the only reference to a lingering stream, and returns its other end.
fn pass(socket: &UnixStream, bytes: &[u8], flags: MsgFlags) -> TcpStream {
    let (stream, other_end) = lingering();
    let (bytes, fds) = ([IoSlice::new(bytes)], [stream.as_raw_fd()]);
    sendmsg::<()>(socket.as_raw_fd(), &bytes, &[ControlMessage::ScmRights(&fds)], flags, None)
        .unwrap();
    other_end
}

#[test]
fn a_file_whose_close_blocks_stalls_nobody() {
    let [near, mut far] = [(); 2].map(|()| Daemon::builder().set("workers", 1).start());
    let bystander = Bystander::start(&near, &far, 1, "ordinary");
    let descriptors = far.descriptors();
    let hello = |role| Hello { version: VERSION, role, name: "rogue".into() }.to_bytes().to_vec();
    for flags in [MsgFlags::empty(), MsgFlags::MSG_OOB] {
        let attached = [Role::Rings, Role::Plain]
            .map(|role| Attachment::open(Some(far.socket()), role, "rogue").unwrap());
        // While the daemon is stopped, we close our copies first.
        far.signal(Signal::SIGSTOP);
        let (mut newcomers, mut other_ends) = (Vec::new(), Vec::new());
        for bytes in [
            vec![b'M'],
            vec![0xff; 2 * Hello::LEN],
            hello(Role::Rings),
            [hello(Role::Admin), b"status\n".into()].concat(),
        ] {
            let socket = UnixStream::connect(far.socket()).unwrap();
            let (last, first) = bytes.split_last().unwrap();
            (&socket).write_all(first).unwrap();
            other_ends.push(pass(&socket, &[*last], flags));
            newcomers.push(socket);
        }
        for Attachment { op, ev, engine, .. } in &attached {
            other_ends.extend([op, ev, engine.tx()].map(|socket| pass(socket, &[0], flags)));
        }
        far.signal(Signal::SIGCONT);
        bystander.advance();
        near.transfer(&far, 2, &[], 100_000);

        drop((attached, newcomers));
        far.wait_for_clients(1);
        bystander.advance();
        wait_until("the descriptors to be closed", || far.descriptors() <= descriptors);
    }
    bystander.finish();
}

#[test]
fn a_user_whose_files_do_not_close_may_pass_no_more() {
    let mut daemon = Daemon::start();
    let rogue = Attachment::open(Some(daemon.socket()), Role::Rings, "rogue").unwrap();
    let client = raw::Client::open(&OpenOptions::default().socket(daemon.socket())).unwrap();
    let domain = client.create_domain(Landing::Staged).unwrap();
    let device = std::fs::File::open("/dev/zero").unwrap();
    let register_device = || {
        let pieces = [SharedPiece { fd: device.as_fd(), offset: 0, len: 4096 }];
        client.register_shared(domain, 4096, 4096, Access::all(), &pieces, 0).unwrap_err()
    };
    assert_eq!(register_device().kind(), ErrorKind::UnservableMemory);

    daemon.signal(Signal::SIGSTOP);
    let query = mix_proto::ext::encode_request(&mix_proto::model::Request::Query).unwrap();
    let other_ends: Vec<_> = (0..70).map(|_| pass(&rogue.op, &query, MsgFlags::empty())).collect();
    daemon.signal(Signal::SIGCONT);
    wait_until("a refusal", || register_device().kind() == ErrorKind::Limit);
    let other = daemon.attach().unwrap().domain(Landing::Staged).unwrap();
    other.region(4096, MemoryKind::Ordinary, Access::empty()).unwrap();

    drop(other_ends);
    wait_for("the files to close", || other.region(4096, MemoryKind::Shared, Access::empty()).ok());
}

#[test]
fn a_client_that_leaves_its_welcome_unread_still_counts_as_one() {
    let daemon = Daemon::builder().set("max_clients_per_user", 3).start();
    daemon.status();
    let descriptors = daemon.descriptors();
    let leave_unread = |role| {
        let (socket, _) = dial(Some(daemon.socket()), role, "rogue").unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        SockRef::from(&socket).peek(&mut [std::mem::MaybeUninit::uninit()]).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        daemon.wait_for_clients(0);
        socket
    };
    let mut sockets = Vec::from([Role::Rings, Role::Plain, Role::Rings].map(leave_unread));
    let refusal = daemon.attach().expect_err("a fourth client got in");
    assert_eq!(refusal.kind(), ErrorKind::Limit);
    assert!(refusal.to_string().contains("3 of them have ended"), "{refusal}");

    sockets.pop();
    let domain = wait_for("room", || daemon.attach().ok()).domain(Landing::Staged).unwrap();
    // It has the slot of those that left, and is not taken for them when they close.
    drop(sockets);
    domain.region(4096, MemoryKind::Shared, Access::empty()).unwrap();
    drop(domain);
    wait_until("the descriptors to be closed", || daemon.descriptors() <= descriptors);
}
