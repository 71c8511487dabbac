//! Past a limit comes a quick refusal that names it, and service resumes below it.

use std::time::{Duration, Instant};

use mix_client::{
    Access, ConnectOptions, ConnectionOptions, Domain, Error, ErrorKind, Landing, ListenOptions,
    MemoryKind, Region, Result,
};
use nix::sys::resource::Resource;

use crate::harness::{Bystander, Daemon, Process, patience, run, wait_for, wait_until};
use crate::service::connect;

fn domain(daemon: &Daemon) -> Domain {
    daemon.attach().unwrap().domain(Landing::Staged).unwrap()
}

fn mebibyte(domain: &Domain) -> Result<Region> {
    domain.region(1 << 20, MemoryKind::Shared, Access::REMOTE_WRITE)
}

/// Where three things fit, the fourth is refused, with `words`, until one of them is gone.
#[track_caller]
pub fn three_fit<T>(words: &str, mut make: impl FnMut() -> Result<T>) {
    let mut held: Vec<_> = (0..3).map(|_| make().unwrap()).collect();
    let refusal: Error = make().err().unwrap_or_else(|| panic!("a fourth got past {words:?}"));
    assert_eq!(refusal.kind(), ErrorKind::Limit, "{refusal}");
    assert!(refusal.to_string().contains(words), "{refusal}");
    held.pop();
    wait_for("room", || make().ok());
}

#[test]
fn clients_of_one_user_and_of_all() {
    for key in ["max_clients_per_user", "max_clients"] {
        let daemon = Daemon::builder().set(key, 3).start();
        three_fit(&format!("({key})"), || daemon.attach());
    }
}

#[test]
fn pinned_memory_of_one_user_and_of_all() {
    for (key, words) in [("max_pinned_per_user", "per user"), ("max_pinned_total", "in all")] {
        let daemon = Daemon::builder().set(key, "3M").start();
        three_fit(words, || mebibyte(&domain(&daemon)));
    }
}

#[test]
fn memory_and_regions_of_one_client() {
    for (key, value, words) in [
        ("max_memory_per_client", "3M", "max_memory_per_client"),
        ("max_regions_per_client", "3", "regions per client"),
    ] {
        let daemon = Daemon::builder().set(key, value).start();
        let (greedy, other) = (domain(&daemon), domain(&daemon));
        let _others = [(); 3].map(|()| mebibyte(&other).unwrap());
        three_fit(words, || mebibyte(&greedy));
        assert!(daemon.counter("refusals") > 0);
    }
}

#[test]
fn queue_pairs_of_one_client() {
    let daemon = Daemon::builder().set("max_qps_per_client", 3).start();
    let domain = domain(&daemon);
    three_fit("queue pairs per client", || domain.connection(&ConnectionOptions::default()));
}

#[test]
fn pending_requests_of_one_client() {
    let daemon = Daemon::builder().set("max_requests_per_client", 16).start();
    let other = Daemon::start();
    let [(_, connection), _peer] = connect(&daemon, &other);
    for id in 0..16 {
        connection.receive(id, ()).unwrap();
    }
    wait_until("16 pending requests", || daemon.clients()[0]["pending_requests"] == 16);
    assert!(connection.poll().unwrap().is_none());
    connection.receive(16, ()).unwrap();
    for id in 0..=16 {
        let completion = connection.wait(patience()).unwrap();
        assert!(completion.id == id && !completion.status.is_ok());
    }
    let refusal = connection.wait(patience()).unwrap_err().to_string();
    assert!(refusal.contains("limit of 16 pending requests"), "{refusal}");
    daemon.transfer(&other, 1, &[], 0);
}

#[test]
fn half_open_connections() {
    let (near, far) = (Daemon::start(), Daemon::builder().set("max_half_open", 3).start());
    let listener = domain(&far).listen(1, &ListenOptions::default()).unwrap();
    let domain = domain(&near);
    let start = || {
        let connection = domain.connection(&ConnectionOptions::default()).unwrap();
        connection
            .start_connect(far.listen(), 1, &ConnectOptions::default().timeout(None))
            .unwrap();
        connection
    };
    let mut unanswered = Vec::from([(); 3].map(|()| (start(), listener.wait(patience()).unwrap())));
    let refusal = start().wait_connected(patience()).unwrap_err();
    assert_eq!(refusal.connect_error().unwrap().outcome, mix_client::Outcome::NonPeerRejected);
    wait_until("the cause in the log", || far.log().contains("max_half_open"));
    unanswered.clear();
    let _again = wait_for("room", || {
        let connection = start();
        let incoming = listener.wait(Duration::from_millis(200)).ok()?;
        Some((connection, incoming))
    });
}

#[test]
fn a_byte_rate_slows_a_client_down_and_loses_nothing() {
    let (near, far) =
        (Daemon::builder().set("max_bytes_per_second", "4M").start(), Daemon::start());
    let began = Instant::now();
    near.transfer(&far, 1, &[], 10 << 20);
    // A second's worth may pass as a burst.
    assert!(began.elapsed() > Duration::from_millis(1250), "{:?}", began.elapsed());
}

#[test]
fn an_operation_rate_slows_a_client_down_and_loses_nothing() {
    let near = Daemon::builder().set("max_operations_per_second", 500).start();
    let far = Daemon::start();
    let mut server = Process::spawn(far.tool("bench").arg("--serve"));
    server.wait_for_text("listening");
    let words = format!("--to {} --op send --size 8 --depth 16 --seconds 1 --json", far.listen());
    let report = run(near.tool("bench").args(words.split(' '))).json();
    let (messages, seconds) =
        (report["messages"].as_f64().unwrap(), report["seconds"].as_f64().unwrap());
    assert!(messages > 0.0 && messages <= 500.0 * (seconds + 1.0) + 16.0, "{report}");
}

#[test]
fn out_of_descriptors_newcomers_are_refused_and_the_daemon_recovers() {
    let near = Daemon::start();
    let far = Daemon::builder().limit(Resource::RLIMIT_NOFILE, 64).start();
    let bystander = Bystander::start(&near, &far, 1, "ordinary");
    let mut crowd = Vec::new();
    let mut refusals = 0;
    while refusals < 5 {
        match far.attach() {
            Ok(client) => crowd.push(client),
            Err(refusal) => {
                assert_eq!(refusal.kind(), ErrorKind::NoResources, "{refusal}");
                refusals += 1;
            }
        }
        assert!(crowd.len() < 64);
    }
    bystander.advance();
    assert!(!crowd.is_empty());
    crowd.clear();
    wait_until("free descriptors", || far.descriptors() < 48);
    near.transfer(&far, 2, &[], 1 << 20);
    bystander.finish();
}
