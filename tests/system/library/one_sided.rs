//! Writes and atomics in which the target takes no part.

use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use super::*;
use crate::harness::{fabric, scaled};

#[test]
fn a_reader_that_polls_the_last_byte_never_sees_stale_data() {
    let (near, far) = Daemon::pair();
    // On verbs, the order within a direct write is the adapter's, and Soft-RoCE does not keep it.
    let ours = |(landing, _): &(Landing, _)| *landing == Landing::Staged || fabric() == "tcp";
    for daemon in [&near, &far] {
        for (landing, kind) in TARGETS.into_iter().filter(ours) {
            let (writer, reader) = (domain(&near, landing), domain(daemon, landing));
            let (connection, _passive) = connect(&writer, &reader);
            let source = writer.region(300_000, kind, Access::empty()).unwrap();
            let target = reader.region(300_000, kind, Access::REMOTE_WRITE).unwrap();
            for round in 0..scaled(100, 20_000) {
                let len = [4096, 4096, 63, 4096, 1001, 4096, 40_000, 4096, 300_000][round % 9];
                let bytes = vec![(round % 255 + 1) as u8; len];
                let (mut seen, deadline) = (vec![0; len], Instant::now() + patience());
                source.write(0, &bytes);
                target.write(0, &seen);
                connection.post(Work::write(source.slice(0..len), target.remote(0))).unwrap();
                // Neither side calls the library meanwhile.
                while (0..200).all(|_| target.byte(len - 1) == 0) {
                    assert!(Instant::now() < deadline, "the write never landed");
                    std::thread::yield_now();
                }
                target.read(0, &mut seen);
                assert!(seen == bytes, "stale data: {landing:?}, {kind:?}, round {round}");
                connection.wait(patience()).unwrap().ok().unwrap();
            }
        }
    }
}

#[test]
fn eight_clients_on_one_counter_lose_no_increment() {
    let (near, far) = Daemon::pair();
    let each = scaled(512, 100_000);
    for (landing, kind) in TARGETS {
        let owner = domain(&far, landing);
        let counter = owner.region(8, kind, Access::REMOTE_ATOMIC).unwrap();
        // Both kinds of domain, from the other daemon and from the counter's own.
        let pairs: Vec<_> = (0..8)
            .map(|i| connect(&domain([&near, &far][i % 2], LANDINGS[i / 4]), &owner))
            .collect();
        let add = |connection: &Connection| -> Vec<u64> {
            let one = || connection.post(Work::fetch_add(counter.remote(0), 1)).unwrap();
            (0..32).for_each(|_| one());
            let next = |done| {
                let ticket = connection.wait(patience()).unwrap().ok().unwrap().value;
                (done + 32 < each).then(one);
                ticket
            };
            (0..each).map(next).collect()
        };
        let mut tickets: Vec<u64> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                pairs.iter().map(|(active, _)| scope.spawn(|| add(active))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        tickets.sort_unstable();
        assert!(
            tickets.into_iter().eq(0..8 * each),
            "{landing:?}, {kind:?}: tickets lost or doubled"
        );
        assert_eq!(counter.word(0).load(Acquire), 8 * each);
    }
}

#[test]
fn copies_that_race_threads_and_peers_give_only_bytes_that_were_written() {
    const LEN: usize = 20_001;
    let daemon = Daemon::start();
    for (landing, kind) in TARGETS {
        let domain = domain(&daemon, landing);
        let (connection, _passive) = connect(&domain, &domain);
        let source = domain.region(LEN, kind, Access::empty()).unwrap();
        let target = domain.region(LEN, kind, Access::REMOTE_WRITE).unwrap();
        source.write(0, &[0x0f; LEN]);
        target.write(0, &[0xf0; LEN]);
        std::thread::scope(|scope| {
            let peer = scope.spawn(|| {
                for _ in 0..20 {
                    let write = Work::write(source.slice(0..LEN), target.remote(0));
                    finish(&connection, write).ok().unwrap();
                }
            });
            let mut seen = vec![0; LEN];
            while !peer.is_finished() {
                target.write(0, &[0xf0; LEN]);
                std::thread::yield_now();
                target.read(0, &mut seen);
                assert!(
                    seen.iter().all(|byte| matches!(byte, 0x0f | 0xf0)),
                    "{landing:?} {kind:?}"
                );
            }
        });
    }
}

#[test]
fn a_write_with_immediate_counts_once_in_bytes_in() {
    const LEN: usize = 300_003;
    let (near, far) = Daemon::pair();
    for (landing, kind) in TARGETS {
        let (writer, reader) = (domain(&near, Landing::Staged), domain(&far, landing));
        let (connection, passive) = connect(&writer, &reader);
        let source = writer.region(LEN, MemoryKind::Ordinary, Access::empty()).unwrap();
        let target = reader.region(LEN, kind, Access::REMOTE_WRITE).unwrap();
        let before = far.counter("bytes_in");
        passive.receive(0, ()).unwrap();
        let write = Work::write_imm(source.slice(0..LEN), target.remote(0), 1);
        finish(&connection, write).ok().unwrap();
        assert_eq!(passive.wait(patience()).unwrap().ok().unwrap().len, LEN);
        assert_eq!(far.counter("bytes_in") - before, LEN as u64, "{landing:?} {kind:?}");
    }
}
