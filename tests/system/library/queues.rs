//! Depths, buffers, shared queues, threads and descriptors.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};

use super::*;

pub(super) fn readable(fd: BorrowedFd<'_>, timeout: Duration) -> bool {
    ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], Some(timeout.into()), None).unwrap() == 1
}

fn staged_pair(daemon: &Daemon) -> [Domain; 2] {
    [(); 2].map(|()| domain(daemon, Landing::Staged))
}

#[test]
fn a_refused_post_says_why_and_returns_its_buffer() {
    let daemon = Daemon::start();
    let [near, far] = staged_pair(&daemon);
    let connection = near.connection(&ConnectionOptions::default().depths(2, 1)).unwrap();
    let most = near.client().info().max_message as usize;
    let long = near.buffer(most + 1, MemoryKind::Shared).unwrap();
    let refused = connection.post(Work::send(long)).unwrap_err();
    assert_eq!((refused.error.kind(), refused.buffers[0].len()), (ErrorKind::TooLong, most + 1));
    assert!(refused.to_string().contains("max_message_mb"), "{refused}");
    assert_eq!(
        connection.post(Work::send(&[0; 257])).unwrap_err().error.kind(),
        ErrorKind::TooLong
    );
    let many = near.buffer(17, MemoryKind::Shared).unwrap().into_chunks(1);
    assert_eq!(connection.post(Work::send(many)).unwrap_err().buffers.len(), 17);

    // These wait for the connection.
    connection.post(Work::send(b"one")).unwrap();
    connection.post(Work::send(b"two")).unwrap();
    connection.receive(0, ()).unwrap();
    assert_eq!(connection.post(Work::send(())).unwrap_err().error.kind(), ErrorKind::QueueFull);
    assert_eq!(connection.receive(0, ()).unwrap_err().error.kind(), ErrorKind::QueueFull);
    assert_eq!(connection.wait(Duration::from_millis(5)).unwrap_err().kind(), ErrorKind::TimedOut);

    let passive = far.connection(&Default::default()).unwrap();
    let mut parts = far.register(vec![b'.'; 8]).unwrap().into_chunks(2);
    passive.receive(1, parts.split_off(2)).unwrap();
    passive.receive(2, parts).unwrap();
    join(&connection, &far, &passive);
    for (id, first, second) in [(1, b"on", b"e."), (2, b"tw", b"o.")] {
        let done = passive.wait(patience()).unwrap().ok().unwrap();
        assert_eq!(
            (done.id, done.len, done.data(), &*done.more_buffers[0]),
            (id, 3, &first[..], &second[..])
        );
    }
    connection.wait(patience()).unwrap().ok().unwrap();
    connection.post(Work::send(())).unwrap();
}

#[test]
fn unsignaled_requests_free_their_own_slots() {
    let daemon = Daemon::start();
    let [near, far] = staged_pair(&daemon);
    let target = far.region(1000, MemoryKind::Shared, Access::REMOTE_WRITE).unwrap();
    let connection = near.connection(&ConnectionOptions::default().depths(8, 1)).unwrap();
    let passive = far.connection(&Default::default()).unwrap();
    join(&connection, &far, &passive);
    for offset in 0..1000 {
        let post = || connection.post(Work::write(&[1], target.remote(offset)).unsignaled());
        crate::harness::wait_until("a free slot", || post().is_ok());
    }
    connection.disconnect().unwrap();
    assert_eq!(connection.poll().unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(contents(&target), [1; 1000]);
}

#[test]
fn more_requests_than_the_rings_hold_complete_in_order() {
    let daemon = Daemon::start();
    let [near, far] = staged_pair(&daemon);
    let depth = near.client().info().max_send_depth.min(12_000);
    let target = far.region(256, MemoryKind::Shared, Access::REMOTE_WRITE).unwrap();
    let connection = near.connection(&ConnectionOptions::default().depths(depth, 1)).unwrap();
    let passive = far.connection(&Default::default()).unwrap();
    join(&connection, &far, &passive);
    let mut batch = connection.batch();
    for id in 0..depth {
        batch.post(Work::write(&[id as u8; 200], target.remote(0)).id(id.into())).unwrap();
    }
    drop(batch);
    // The daemon's notices have overflowed by now, and a request must still get its reply.
    crate::harness::wait_until("the writes", || daemon.counter("requests") >= depth.into());
    near.client().query().unwrap();
    let mut done = Vec::new();
    while done.len() < depth as usize {
        assert_ne!(connection.take(&mut done, 100, patience()).unwrap(), 0);
    }
    assert!(done.iter().zip(0..).all(|(done, id)| done.id == id && done.status.is_ok()));
}

#[test]
fn connections_share_a_pool_of_receives_and_a_queue() {
    let (near, far) = Daemon::pair();
    for (landing, kind) in TARGETS {
        let server = domain(&far, landing);
        let queue = server.client().queue().unwrap();
        let pool = server.shared_receives(4, &queue).unwrap();
        for buffer in server.buffer(4 * 8, kind).unwrap().into_chunks(8) {
            pool.receive(0, buffer).unwrap();
        }
        let pairs = [&near, &far, &near].map(|daemon| {
            let active = domain(daemon, landing).connection(&Default::default()).unwrap();
            let passive =
                server.connection(&ConnectionOptions::default().shared_receives(&pool)).unwrap();
            join(&active, &server, &passive);
            (0..20).for_each(|i| active.post(Work::send(&[i])).unwrap());
            (active, passive)
        });
        assert_eq!(pairs[0].1.poll().unwrap_err().kind(), ErrorKind::Invalid);
        let mut next = [0; 3];
        while next != [20; 3] {
            let Event::Completed(done) = queue.wait(patience()).unwrap() else { continue };
            let from =
                pairs.iter().position(|(_, passive)| passive.id() == done.connection).unwrap();
            assert_eq!((done.status, done.data()), (Status::SUCCESS, &[next[from]][..]));
            next[from] += 1;
            pool.receive(0, done.buffer.unwrap()).unwrap();
        }
        drop((pairs, pool));
        let flushed =
            |event: &Event| matches!(event, Event::Completed(done) if done.buffer.is_some());
        assert_eq!(std::iter::from_fn(|| queue.poll().unwrap()).filter(flushed).count(), 4);
    }
}

/// On verbs under a finite memlock limit, each long one reserves its receive.
#[test]
fn long_and_short_sends_race_for_a_direct_domains_shared_receives() {
    const LENGTHS: [usize; 6] = [100_000, 100_000, 8, 20_000, 1000, 100_000];
    let (near, far) = Daemon::pair();
    let server = domain(&far, Landing::Direct);
    let queue = server.client().queue().unwrap();
    let pool = server.shared_receives(1, &queue).unwrap();
    let pairs = [Landing::Staged, Landing::Direct, Landing::Staged].map(|landing| {
        let sender = domain(&near, landing);
        let active = sender.connection(&Default::default()).unwrap();
        let passive =
            server.connection(&ConnectionOptions::default().shared_receives(&pool)).unwrap();
        join(&active, &server, &passive);
        for (nth, len) in (0..).zip(LENGTHS) {
            let mut buffer = sender.buffer(len, MemoryKind::Ordinary).unwrap();
            buffer.fill(nth);
            active.post(Work::send(buffer)).unwrap();
        }
        (active, passive)
    });
    pool.receive(0, server.buffer(LENGTHS[0], MemoryKind::Shared).unwrap()).unwrap();
    let mut next = [0; 3];
    while next != [LENGTHS.len(); 3] {
        let Event::Completed(done) = queue.wait(patience()).unwrap() else { continue };
        let from = pairs.iter().position(|(_, passive)| passive.id() == done.connection).unwrap();
        assert_eq!(done.status, Status::SUCCESS);
        assert!(done.data() == vec![next[from] as u8; LENGTHS[next[from]]], "{from}: {next:?}");
        next[from] += 1;
        pool.receive(0, done.buffer.unwrap()).unwrap();
    }
    for (active, _) in &pairs {
        LENGTHS.iter().for_each(|_| drop(active.wait(patience()).unwrap().ok().unwrap()));
    }
}

#[test]
fn threads_that_share_a_client_each_get_their_own_completions() {
    let (near, far) = Daemon::pair();
    let (near, far) = (domain(&near, Landing::Staged), domain(&far, Landing::Staged));
    let play = |domain: &Domain, connection: Connection, serves: bool| {
        let mut buffer = domain.buffer(1000, MemoryKind::Ordinary).unwrap();
        for round in 0..200 {
            if (round % 2 == 0) == serves {
                buffer.fill(round);
                connection.post(Work::send(buffer)).unwrap();
            } else {
                connection.receive(0, buffer).unwrap();
            }
            buffer = connection.wait(patience()).unwrap().ok().unwrap().buffer.unwrap();
            assert_eq!(*buffer, [round; 1000]);
        }
        connection.disconnect().unwrap();
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let (active, passive) = connect(&near, &far);
                scope.spawn(|| play(&far, passive, false));
                play(&near, active, true);
            });
        }
    });
}

#[test]
fn a_descriptor_is_readable_just_while_there_is_something_to_take() {
    let daemon = Daemon::start();
    let [near, far] = staged_pair(&daemon);
    let (active, passive) = connect(&near, &far);
    let descriptor = passive.descriptor().unwrap();
    for round in 0..20 {
        passive.receive(round, far.buffer(4000, MemoryKind::Ordinary).unwrap()).unwrap();
        assert!(passive.poll().unwrap().is_none());
        assert!(!readable(descriptor, Duration::ZERO));
        active.post(Work::send(near.register(vec![7; 4000]).unwrap())).unwrap();
        assert!(readable(descriptor, patience()));
        assert_eq!(passive.poll().unwrap().unwrap().data(), [7; 4000]);
    }
    active.disconnect().unwrap();
    assert!(readable(descriptor, patience()));
    assert_eq!(passive.poll().unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_region_dropped_in_flight_outlives_its_requests() {
    let daemon = Daemon::start();
    let [near, far] = staged_pair(&daemon);
    let (active, passive) = connect(&near, &far);
    let region = near.region(100_000, MemoryKind::Ordinary, Access::empty()).unwrap();
    region.write(0, &[9; 100_000]);
    active.post(Work::send(region.slice(0..100_000))).unwrap();
    assert_eq!(region.deregister().unwrap_err().kind(), ErrorKind::Busy);
    drop(region);
    let buffer = far.buffer(100_000, MemoryKind::Shared).unwrap();
    passive.receive(0, buffer).unwrap();
    assert!(passive.wait(patience()).unwrap().data() == [9; 100_000]);
    drop(active);
    assert!(daemon.clients().iter().all(|client| client["regions"] == 0));
}

#[test]
fn a_notification_wakes_a_waiter_of_the_raw_layer() {
    let daemon = Daemon::start();
    let client = raw::Client::open(&options(&daemon)).unwrap();
    let queues = [(); 2].map(|()| client.create_queue().unwrap());
    std::thread::scope(|scope| {
        let one = scope.spawn(|| client.wait(queues[0], Some(patience())));
        let any = scope.spawn(|| client.wait_any(&queues[1..], 2, Some(patience())));
        for queue in [queues[1], queues[0], queues[1]] {
            // The waiters have usually gone to sleep by then; either way they must wake.
            std::thread::sleep(Duration::from_millis(10));
            client.notify(queue, 7).unwrap();
        }
        assert!(matches!(one.join().unwrap(), Ok(raw::Item::User(7))));
        assert_eq!(any.join().unwrap(), Ok(queues[1]));
    });
    assert_eq!(client.queue_len(queues[1]), Ok(2));
    let listener = client.listen(None, 9, &ListenOptions::default(), queues[0]).unwrap();
    assert_eq!(client.destroy_queue(queues[0]).unwrap_err().kind(), ErrorKind::Busy);
    client.unlisten(listener).unwrap();
    client.destroy_queue(queues[0]).unwrap();
}

#[test]
fn a_sleeper_that_was_passed_over_is_woken_whether_or_not_the_other_thread_goes_on() {
    let daemon = Daemon::start();
    let [near, far] = staged_pair(&daemon);
    for goes_on in [true, false] {
        let ((busy, busy_end), (rare, rare_end)) = (connect(&near, &far), connect(&near, &far));
        let exchange = || {
            busy_end.receive(0, ()).unwrap();
            finish(&busy, Work::send(())).ok().unwrap();
            busy_end.wait(patience()).unwrap().ok().unwrap();
        };
        rare_end.receive(7, ()).unwrap();
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| rare_end.wait(patience()));
            (0..500).for_each(|_| exchange());
            let sent = std::time::Instant::now();
            finish(&rare, Work::send(())).ok().unwrap();
            while goes_on && !sleeper.is_finished() {
                exchange();
            }
            assert_eq!(sleeper.join().unwrap().unwrap().id, 7);
            assert!(sent.elapsed() < patience() / 2, "only its timeout woke it");
        });
    }
}
