//! What operators and users can see: `status` and the metrics.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use mix_client::{Client, OpenOptions, Work};
use serde_json::Value;

use crate::harness::*;
use crate::service::connect;

/// The whole answer to a request at the daemon's `metrics_listen`.
pub fn get(daemon: &Daemon, path: &str) -> String {
    let status = daemon.status();
    let mut stream = TcpStream::connect(status["metrics_listen"].as_str().unwrap()).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: here\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn a_draining_daemon_is_healthy_but_not_ready() {
    let daemon = Daemon::builder().set("metrics_listen", "localhost:0").start();
    let codes = || ["/healthz", "/readyz"].map(|path| get(&daemon, path)[9..12].to_owned());
    assert_eq!(codes(), ["200", "200"]);
    run(&mut daemon.tool("drain")).succeeds();
    assert_eq!(codes(), ["200", "503"]);
    assert!(get(&daemon, "/readyz").contains("draining"));
    run(daemon.tool("drain").arg("--cancel")).succeeds();
    assert_eq!(codes(), ["200", "200"]);
}

#[test]
fn status_shows_the_daemon_its_clients_and_their_connections() {
    let (near, far) = Daemon::pair();
    near.transfer(&far, 1, &[], 100_000);
    near.wait_for_clients(0);
    let _ends = connect(&near, &far);

    let status = near.status();
    assert_eq!((&status["format"], &status["workers"]), (&1.into(), &2.into()));
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
    for address in ["mcm_address", "ucm_address"] {
        assert!(
            mcm_proto::Addr::from_text(status["ports"][0][address].as_str().unwrap()).is_some()
        );
    }
    let (client, connection) = (&status["clients"][0], &status["connections"][0]);
    assert_eq!(client["pid"], std::process::id());
    assert_eq!(client["uid"], nix::unistd::geteuid().as_raw());
    assert_eq!(connection["client"], client["id"]);
    assert_eq!(
        (&connection["dialect"], &connection["state"]),
        (&"mcm".into(), &"connected".into())
    );
    assert!(near.counter("bytes_out") >= 100_000);
    assert!(
        ["bytes_in", "cm_retries", "paused_before_rtu"]
            .iter()
            .all(|name| status["counters"][name].is_u64())
    );

    let text = run(&mut near.tool("status")).succeeds().stdout;
    for expected in [&near.listen().to_string(), connection["peer"].as_str().unwrap(), "bytes_out"]
    {
        assert!(text.contains(expected), "no {expected} in\n{text}");
    }
}

#[test]
fn watch_shows_rates_and_ends_with_the_daemon() {
    let mut daemon = Daemon::start();
    let _client = crate::lifecycle::attach(daemon.socket()).unwrap();
    let mut text = Process::spawn(daemon.tool("status").args(["--watch", "0.02"]));
    let json = Process::spawn(daemon.tool("status").args(["--json", "--watch", "0.02"]));
    text.wait_for_text("(0 B/s)");
    wait_until("two objects", || json.stdout().matches('\n').count() >= 2);
    daemon.stop();
    text.finish().fails_with(&daemon.socket().display().to_string());
    for line in json.finish().stdout.lines() {
        assert_eq!(serde_json::from_str::<Value>(line).unwrap()["pid"], daemon.pid());
    }
}

#[test]
fn a_clients_name_is_escaped_wherever_it_shows() {
    let name = "a\"\n\x1b[2J";
    let daemon = Daemon::builder().set("log_level", "0xff").start();
    let options = OpenOptions::default().socket(daemon.socket()).name(name);
    let _client = Client::open_with(&options).unwrap();
    assert_eq!(daemon.clients()[0]["name"], name);
    for text in [run(&mut daemon.tool("status")).succeeds().stdout, daemon.log()] {
        assert!(text.contains(r#"a\"\n\u{1b}[2J"#) && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn only_root_and_the_daemons_user_see_other_users_or_drain() {
    if !need_root() {
        return;
    }
    let (operator, guest) = (60001, 60002);
    let daemon = Daemon::builder().user(operator).set("socket_mode", "0666").start();
    let tool_of = |uid, name| daemon.tool_of(uid, "mpxyd.sock", name);
    let _roots = connect(&daemon, &daemon);
    let mut guests = Process::spawn(tool_of(guest, "recv").args(["--service", "9", "-"]));
    guests.wait_for_text("listening");

    let seen_by = |uid| {
        let status = run(tool_of(uid, "status").arg("--json")).json();
        let count = |name: &str| status[name].as_array().unwrap().len();
        (count("clients"), count("connections"), status["hidden_clients"].as_u64().unwrap())
    };
    assert_eq!([0, operator, guest].map(seen_by), [(3, 2, 0), (3, 2, 0), (1, 0, 2)]);
    run(&mut tool_of(guest, "drain")).fails_with("only root and the daemon's user");
    assert_eq!(daemon.status()["state"], "running");
}

#[test]
fn metrics_are_off_by_default_and_agree_with_the_status() {
    let (daemon, peer) =
        (Daemon::builder().set("metrics_listen", "127.0.0.1:0").start(), Daemon::start());
    assert!(peer.status()["metrics_listen"].is_null());
    let address = daemon.status()["metrics_listen"].as_str().unwrap().to_owned();
    let get = |path| get(&daemon, path);
    daemon.transfer(&peer, 1, &[], 100_000);
    daemon.wait_for_clients(0);
    let _ends = connect(&daemon, &peer);
    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();

    let (answer, status) = (get("/metrics"), daemon.status());
    assert!(answer.starts_with("HTTP/1.1 200 OK\r\n") && answer.ends_with("# EOF\n"));
    let sent = format!("mpxyd_bytes_out_total {}", status["counters"]["bytes_out"]);
    for sample in [&sent, "mpxyd_clients 1", "mpxyd_connections 1", "mpxyd_draining 0"] {
        assert!(answer.lines().any(|line| line == sample), "no {sample} in\n{answer}");
    }
    for name in status["counters"].as_object().unwrap().keys() {
        assert_eq!(answer.matches(&format!("\nmpxyd_{name}_total ")).count(), 1, "{name}");
    }
    assert!(get("/other").starts_with("HTTP/1.1 404"));
}

#[test]
fn the_latency_histogram_holds_the_time_that_a_send_waited_for_its_receive() {
    const HELD: Duration = Duration::from_millis(300);
    let daemon = Daemon::builder().set("metrics_listen", "127.0.0.1:0").start();
    let sample = |name: &str| -> f64 {
        let (answer, name) =
            (get(&daemon, "/metrics"), format!("mpxyd_request_latency_seconds_{name} "));
        let value = answer.lines().find_map(|line| line.strip_prefix(&name));
        value.unwrap_or_else(|| panic!("no {name} in\n{answer}")).parse().unwrap()
    };
    let [active, passive] = crate::tenants::connect(&daemon, &daemon, "mpxyd.sock");
    let began = Instant::now();
    active.post(Work::send(())).unwrap();
    wait_until("the send's intake", || daemon.clients().iter().any(|c| c["pending_requests"] == 1));
    std::thread::sleep(HELD);
    assert_eq!(sample("count"), 0.0);
    passive.receive(0, ()).unwrap();
    active.wait(patience()).unwrap().ok().unwrap();
    assert!((HELD..began.elapsed()).contains(&Duration::from_secs_f64(sample("sum"))));
    assert_eq!([r#"bucket{le="0.262144"}"#, r#"bucket{le="+Inf"}"#].map(sample), [0.0, 1.0]);

    for _ in 0..32 {
        passive.receive(0, ()).unwrap();
        active.post(Work::send(())).unwrap();
        active.wait(patience()).unwrap().ok().unwrap();
    }
    drop((active, passive));
    daemon.wait_for_clients(0);
    assert_eq!(sample("count"), 3.0);
}
