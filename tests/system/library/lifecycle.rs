//! Finding the daemon, handshakes, the daemon's death, `fork`, and what a client costs.

use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::queues::readable;
use super::*;
use crate::harness::{Process, Scratch, respawn, role, run, wait_until};

#[test]
fn a_missing_daemon_is_named_and_the_environment_finds_one() {
    if role().is_some() {
        return println!("found {}", Client::open().unwrap().socket().display());
    }
    let folder = Scratch::new();
    let socket = folder.path("nobody.sock");
    let error = Client::open_with(&OpenOptions::default().socket(&socket)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoDaemon);
    assert!(error.to_string().contains(&format!("no daemon at {}", socket.display())), "{error}");

    let daemon = Daemon::start();
    let found = run(respawn("client").env("MPXYD_SOCKET", daemon.socket())).succeeds();
    assert!(found.stdout.contains(&format!("found {}", daemon.socket().display())));
    let _named = Client::open_with(&options(&daemon).name("tester")).unwrap();
    assert!(daemon.clients().iter().any(|client| client["name"] == "tester"));
}

#[test]
fn handshakes_carry_private_data_and_failures_say_why() {
    let (near, far) = Daemon::pair();
    let (client, server) = (domain(&near, Landing::Staged), domain(&far, Landing::Direct));
    let connection = client.connection(&Default::default()).unwrap();
    let outcome =
        |error: Error| error.connect_error().map(|error| (error.outcome, error.private.to_vec()));
    let start = || connection.start_connect(far.listen(), 7, &patient().private(&[1; 64])).unwrap();
    let failure = || outcome(connection.wait_connected(patience()).unwrap_err());

    start();
    assert_eq!(failure(), Some((Outcome::NonPeerRejected, vec![])));
    let listener = server.listen(7, &ListenOptions::default()).unwrap();
    assert_eq!(server.listen(7, &ListenOptions::default()).unwrap_err().kind(), ErrorKind::InUse);
    start();
    listener.wait(patience()).unwrap().reject(b"not now").unwrap();
    assert_eq!(failure(), Some((Outcome::PeerRejected, b"not now".to_vec())));
    start();
    drop(listener.wait(patience()).unwrap());
    assert_eq!(failure(), Some((Outcome::NonPeerRejected, vec![])));

    for _ in 0..2 {
        start();
        assert!(readable(listener.descriptor().unwrap(), patience()));
        let (incoming, passive) =
            (listener.poll().unwrap().unwrap(), server.connection(&Default::default()).unwrap());
        assert_eq!(*incoming.peer().private, [1; 64]);
        incoming.accept(&passive, &[2; 64]).unwrap();
        assert_eq!(*connection.wait_connected(patience()).unwrap().private, [2; 64]);
        passive.disconnect().unwrap();
        assert_eq!(connection.wait(patience()).unwrap_err().kind(), ErrorKind::Disconnected);
    }

    let long = connection.connect(far.listen(), 7, &patient().private(&[0; 65])).unwrap_err();
    assert_eq!(long.kind(), ErrorKind::Invalid, "{long}");
    let unanswered =
        connection.connect(far.listen(), 7, &patient().timeout(Duration::from_millis(50)));
    assert_eq!(outcome(unanswered.unwrap_err()), Some((Outcome::TimedOut, vec![])));
}

#[test]
fn when_the_daemon_dies_everything_is_flushed_and_every_waiter_told() {
    let (mut near, far) = Daemon::pair();
    let (ours, theirs) = (domain(&near, Landing::Staged), domain(&far, Landing::Staged));
    let [(busy, _a), (idle, _b)] = [(); 2].map(|()| connect(&ours, &theirs));
    let listener = ours.listen(7, &ListenOptions::default()).unwrap();
    // One client that only ever polls, and one that only watches its descriptor.
    let [polled, watched] =
        [(); 2].map(|()| domain(&near, Landing::Direct).client().queue().unwrap());
    let descriptor = watched.descriptor().unwrap();
    for (id, buffer) in
        (0..).zip(ours.buffer(4000, MemoryKind::Ordinary).unwrap().into_chunks(1000))
    {
        if id < 2 { busy.post(Work::send(buffer).id(id)) } else { busy.receive(id, buffer) }
            .unwrap();
    }
    let gone = |error: Error| {
        assert_eq!(error.kind(), ErrorKind::DaemonGone);
        assert!(error.to_string().contains(ours.client().socket().to_str().unwrap()), "{error}");
    };
    std::thread::scope(|scope| {
        scope.spawn(|| gone(idle.wait(patience()).unwrap_err()));
        scope.spawn(|| gone(listener.wait(patience()).unwrap_err()));
        near.signal(Signal::SIGSTOP);
        scope.spawn(|| gone(ours.client().query().unwrap_err()));
        std::thread::sleep(Duration::from_millis(20));
        near.kill();
    });
    for id in 0..4 {
        let done = busy.poll().unwrap().unwrap();
        assert_eq!((done.id, done.status, done.buffer.unwrap().len()), (id, Status::FLUSHED, 1000));
    }
    gone(busy.poll().unwrap_err());
    gone(busy.post(Work::send(())).unwrap_err().error);
    wait_until("the polling client's error", || polled.poll().map_err(gone).is_err());
    assert!(readable(descriptor, patience()));

    near.restart();
    connect(&domain(&near, Landing::Staged), &theirs);
}

#[test]
fn a_buffer_that_a_lost_daemon_had_comes_back_out_of_its_reach() {
    let mut daemon = Daemon::start();
    let domain = domain(&daemon, Landing::Direct);
    let (connection, _peer) = connect(&domain, &domain);
    let mut lent = domain.buffer(2000, MemoryKind::Shared).unwrap();
    lent.fill(7);
    let _keeps_it_mapped = lent.split_off(1000);
    let shared = lent.as_mut_ptr();
    connection.receive(0, lent).unwrap();
    daemon.kill();
    let done = connection.wait(patience()).unwrap();
    assert_eq!(done.status, Status::FLUSHED);
    // As a daemon would that was only stuck, and now places a message.
    // SAFETY: the bytes are still mapped, and nothing has a reference to them.
    unsafe { shared.write_bytes(0xee, 1000) };
    assert_eq!(*done.buffer.unwrap(), [7; 1000]);
}

#[test]
fn a_forked_child_is_refused_and_leaves_its_parent_alone() {
    if let Some(socket) = role() {
        let client = Client::open_with(&OpenOptions::default().socket(&socket)).unwrap();
        let domain = client.domain(Landing::Staged).unwrap();
        let (active, passive) = connect(&domain, &domain);
        let buffer = domain.buffer(8, MemoryKind::Ordinary).unwrap();
        passive.descriptor().unwrap();
        // SAFETY: the other threads are the library's and the test runner's, which only waits.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            let kinds = [
                active.post(Work::send(())).map_err(Error::from),
                active.poll().map(drop),
                client.query().map(drop),
            ];
            let refused =
                kinds.into_iter().all(|kind| kind.is_err_and(|e| e.kind() == ErrorKind::Forked));
            let own = Client::open_with(&OpenOptions::default().socket(&socket));
            drop((active, passive, buffer, domain, client));
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(i32::from(!refused || own.and_then(|own| own.query()).is_err())) }
        };
        assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
        passive.receive(0, buffer).unwrap();
        finish(&active, Work::send(b"still up")).ok().unwrap();
        return assert_eq!(passive.wait(patience()).unwrap().data(), b"still up");
    }
    let daemon = Daemon::start();
    run(&mut respawn(daemon.socket().to_str().unwrap())).succeeds();
    daemon.wait_for_clients(0);
}

#[test]
fn a_child_does_not_keep_its_dead_parent_attached() {
    if let Some(socket) = role() {
        let _client = Client::open_with(&OpenOptions::default().socket(&socket)).unwrap();
        // SAFETY: the child only reads, until the test closes its input, and both only exit.
        unsafe {
            if fork().unwrap().is_child() {
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            }
            libc::_exit(0)
        }
    }
    let daemon = Daemon::start();
    let mut parent =
        Process::spawn_with(&mut respawn(daemon.socket().to_str().unwrap()), None, None);
    let _keeps_the_child_alive = parent.take_stdin();
    assert!(parent.wait().success());
    daemon.wait_for_clients(0);
}

#[test]
fn regions_keep_at_most_an_eighth_of_the_daemons_descriptors_and_give_them_back() {
    let daemon = Daemon::builder().limit(nix::sys::resource::Resource::RLIMIT_NOFILE, 256).start();
    let domain = domain(&daemon, Landing::Direct);
    let before = daemon.descriptors();
    let region = |_| domain.region(4096, MemoryKind::Shared, Access::empty()).unwrap();
    let regions: Vec<_> = (0..300).map(region).collect();
    assert!((before + 16..=before + 32).contains(&daemon.descriptors()));
    drop(regions);
    wait_until("the memfds to close", || daemon.descriptors() <= before);
}

#[test]
fn an_idle_client_costs_the_daemon_little_memory() {
    let daemon = Daemon::start();
    let chat = |_| {
        let domain = domain(&daemon, Landing::Staged);
        let (active, passive) = connect(&domain, &domain);
        passive.receive(0, domain.buffer(8, MemoryKind::Ordinary).unwrap()).unwrap();
        finish(&active, Work::send(b"hello")).ok().unwrap();
        (active, passive)
    };
    let _warm: Vec<_> = (0..4).map(chat).collect();
    let before = daemon.resident_bytes();
    let clients: Vec<_> = (0..50).map(chat).collect();
    let each = daemon.resident_bytes().saturating_sub(before) / clients.len() as u64;
    println!("{each} bytes for a client with two queue pairs");
    assert!(each < 192 << 10, "{each} bytes for a client with two queue pairs");
}

#[test]
fn a_disconnect_fails_if_the_peer_left_before_what_was_posted() {
    let daemon = Daemon::start();
    let [near, far] = [(); 2].map(|()| domain(&daemon, Landing::Staged));
    for posts in [false, true] {
        let (active, passive) = connect(&near, &far);
        passive.receive(0, ()).unwrap();
        // Until the batch ends, the daemon knows nothing of the request.
        let mut batch = active.batch();
        if posts {
            batch.post(Work::send(()).unsignaled()).unwrap();
        }
        passive.disconnect().unwrap();
        drop(batch);
        assert_eq!(
            active.disconnect().map_err(|error| error.is_abort()).err(),
            posts.then_some(true)
        );
    }
}
