//! A connection that does not move says why, and since when. `streams` has the network's reasons.

use std::io::Write;
use std::time::Instant;

use mix_client::{Access, ConnectOptions, Connection, Domain, Landing, MemoryKind, Work};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

/// Waits until a connection of `daemon` has stood still for `reason`, and returns its status.
#[track_caller]
pub fn stalled(daemon: &Daemon, reason: &str) -> Value {
    let gives = |status: &Value| {
        status["stall_reason"].as_str().unwrap().contains(reason) && status["stalled_ms"] != 0
    };
    wait_for(reason, || daemon.connections().into_iter().find(gives))
}

fn connect(daemons: [&Daemon; 2], landing: Landing) -> ([Domain; 2], [Connection; 2]) {
    let domains = daemons.map(|daemon| daemon.attach().unwrap().domain(landing).unwrap());
    let ends = domains.each_ref().map(|domain| domain.connection(&Default::default()).unwrap());
    let listener = domains[1].listen(1, &Default::default()).unwrap();
    let patient = ConnectOptions::default().timeout(patience());
    ends[0].start_connect(daemons[1].listen(), 1, &patient).unwrap();
    listener.wait(patience()).unwrap().accept(&ends[1], &[]).unwrap();
    ends[0].wait_connected(patience()).unwrap();
    (domains, ends)
}

#[test]
fn a_stopped_receiver_is_named_at_both_ends() {
    let ((near, far), folder) = (Daemon::pair(), Scratch::new());
    let (data, target) = (pattern(1, 60_000), folder.path("target"));
    let mut receiver = far.recv(1, &["--memory", "ordinary"], &target);
    let mut sender = Process::spawn_with(near.send(&far, 1).arg("-"), None, None);
    let mut input = sender.take_stdin();
    input.write_all(&data[..30_000]).unwrap();
    wait_until("the first bytes", || far.counter("bytes_in") >= 30_000);

    receiver.signal(Signal::SIGSTOP);
    input.write_all(&data[30_000..]).unwrap();
    drop(input);
    stalled(&far, "the client does not copy: it is stopped");
    stalled(&near, "or is stopped");
    receiver.signal(Signal::SIGCONT);
    sender.finish().succeeds();
    receiver.finish().succeeds();
    assert!(std::fs::read(&target).unwrap() == data);
}

#[test]
fn a_missing_receive_is_named_with_the_time_since_the_send() {
    for landing in [Landing::Staged, Landing::Direct] {
        let (near, far) = Daemon::pair();
        let (_domains, [sender, receiver]) = connect([&near, &far], landing);
        let began = Instant::now();
        sender.post(Work::send(())).unwrap();
        let since = stalled(&near, "no receive")["stalled_ms"].as_u64().unwrap();
        assert!(u128::from(since) <= began.elapsed().as_millis());
        wait_until("the time to grow", || {
            near.connections()[0]["stalled_ms"].as_u64() > Some(since)
        });
        if landing == Landing::Staged {
            stalled(&far, "no receive posted");
        }
        receiver.receive(0, ()).unwrap();
        sender.wait(patience()).unwrap().ok().unwrap();
        assert_eq!(near.connections()[0]["stalled_ms"], 0);
    }
}

#[test]
fn a_rate_limit_is_named_where_it_holds_back_writes_or_reads() {
    const LEN: usize = 1 << 20;
    // On an adapter, a direct domain under a rate has no memory that peers may read.
    let direct = (fabric() == "tcp").then_some((Landing::Direct, true));
    for (landing, reads) in
        [(Landing::Staged, false), (Landing::Staged, true)].into_iter().chain(direct)
    {
        let limited = Daemon::builder().set("max_bytes_per_second", 100).start();
        let free = Daemon::start();
        let (domains, ends) = connect([&limited, &free], landing);
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::LOCAL_WRITE;
        let [ours, theirs] = domains.map(|d| d.region(LEN, MemoryKind::Shared, access).unwrap());
        if reads {
            for _ in 0..2 {
                ends[1].post(Work::read(theirs.slice(0..LEN), ours.remote(0))).unwrap();
            }
        } else {
            ends[0].post(Work::write(ours.slice(0..LEN), theirs.remote(0))).unwrap();
        }
        if landing == Landing::Staged {
            stalled(&limited, "rate limit");
        } else {
            // The fabric serves these reads unaided, so only the reader knows since when it waits.
            let reason = || limited.connections()[0]["stall_reason"].to_string();
            wait_until("the reason", || {
                reason().contains("a rate limit holds back what the peer reads")
            });
        }
        drop((limited, free));
    }
}
