//! Tenants: kept apart, limited as a whole, seen alone, and changed by SIGHUP.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::{Duration, Instant};

use mix_client::{
    Access, Client, ConnectOptions, Connection, ConnectionOptions, Domain, ErrorKind, Landing,
    MemoryKind, OpenOptions, Region, Work,
};
use serde_json::Value;

use crate::harness::*;
use crate::limits::three_fit;

const TWO: &str = "tenant.red.socket_path $DIR/red\ntenant.blue.socket_path $DIR/blue\n";
const MAIN: &str = "mpxyd.sock";

fn start(more: &str) -> Daemon {
    Daemon::builder().file(&format!("{TWO}{more}")).start()
}

fn attach(daemon: &Daemon, socket: &str) -> mix_client::Result<Client> {
    crate::lifecycle::attach(&daemon.folder().path(socket))
}

fn tool(daemon: &Daemon, socket: &str, name: &str) -> Command {
    let mut command = mpxyd();
    command.args([name, "--socket"]).arg(daemon.folder().path(socket));
    command
}

fn status(daemon: &Daemon, socket: &str) -> Value {
    run(tool(daemon, socket, "status").arg("--json")).json()
}

fn recv(daemon: &Daemon, socket: &str, service: u16) -> Process {
    let mut command = tool(daemon, socket, "recv");
    let mut receiver = Process::spawn(command.args(["--service", &service.to_string(), "-"]));
    receiver.wait_for_text("listening");
    receiver
}

fn send(from: &Daemon, socket: &str, to: &Daemon, service: u16, text: &str) -> Process {
    let file = from.folder().path(&format!("{socket}-{service}.txt"));
    fs::write(&file, text).unwrap();
    let mut command = tool(from, socket, "send");
    command.args(["--to", &to.listen().to_string(), "--service", &service.to_string()]);
    Process::spawn(command.args(["--timeout", "600"]).arg(file))
}

/// Two ends of a connection of one tenant.
pub fn connect(from: &Daemon, to: &Daemon, socket: &str) -> [Connection; 2] {
    let [near, far] =
        [from, to].map(|at| attach(at, socket).unwrap().domain(Landing::Staged).unwrap());
    let listener = far.listen(7, &Default::default()).unwrap();
    let [active, passive] = [&near, &far].map(|end| end.connection(&Default::default()).unwrap());
    active.start_connect(to.listen(), 7, &Default::default()).unwrap();
    listener.wait(patience()).unwrap().accept(&passive, &[]).unwrap();
    active.wait_connected(patience()).unwrap();
    [active, passive]
}

#[track_caller]
fn assert_works([active, passive]: &[Connection; 2]) {
    passive.receive(0, ()).unwrap();
    active.post(Work::send(())).unwrap();
    for end in [active, passive] {
        end.wait(patience()).unwrap().ok().unwrap();
    }
}

#[test]
fn each_tenant_has_its_own_services_and_reaches_only_itself() {
    let (near, far) = (start(""), start(""));
    for from in [&near, &far] {
        let red = recv(&far, "red", 1);
        for stranger in ["blue", MAIN] {
            send(from, stranger, &far, 1, "wrong").finish().fails_with("listen");
        }
        let receivers =
            [("red", red), ("blue", recv(&far, "blue", 1)), (MAIN, recv(&far, MAIN, 1))];
        for (tenant, receiver) in receivers.into_iter().rev() {
            send(from, tenant, &far, 1, tenant).finish().succeeds();
            assert_eq!(receiver.finish().succeeds().stdout, tenant);
        }
    }
}

#[test]
fn a_tenants_socket_lets_in_only_its_group() {
    if !need_root() {
        return;
    }
    let (member, other) = (60_011, 60_012);
    let daemon = start(&format!("socket_mode 0666\ntenant.red.socket_group {member}"));
    let ask = |uid, socket| run(daemon.tool_of(uid, socket, "status").arg("--json"));
    assert_eq!(ask(member, "red").json()["tenants"][0]["name"], "red");
    ask(other, "red").fails_with("no right");
    // The main socket's mode is not a tenant's.
    ask(member, "blue").fails_with("no right");
    ask(other, MAIN).succeeds();
}

#[test]
fn a_tenant_with_a_key_of_its_own_needs_that_key_and_sighup_reads_it_again() {
    let keys = Scratch::new();
    let [shared, one, other] = ["shared", "one", "other"].map(|name| {
        run(mpxyd().arg("keygen").arg(keys.path(name))).succeeds();
        keys.path(name).display().to_string()
    });
    let settings = |red: &str| format!("key_file {shared}\ntenant.red.key_file {red}");
    let (mut near, far) = (start(&settings(&one)), start(&settings(&other)));
    let (blue, receiver) = (connect(&near, &far, "blue"), recv(&far, "red", 1));
    send(&near, "red", &far, 1, "wrong").finish().fails_with("key");

    near.reload(&format!("{TWO}{}", settings(&other)));
    send(&near, "red", &far, 1, "right").finish().succeeds();
    assert_eq!(receiver.finish().succeeds().stdout, "right");
    assert_works(&blue);
}

#[test]
fn limits_cover_all_of_a_tenants_processes_and_no_others() {
    let daemon = start("tenant.red.max_clients 3\ntenant.blue.max_pinned_total 3M");
    let mebibyte = |socket| {
        let domain = attach(&daemon, socket)?.domain(Landing::Staged)?;
        domain.region(1 << 20, MemoryKind::Shared, Access::REMOTE_WRITE)
    };
    let _others = [(); 4].map(|()| mebibyte(MAIN).unwrap());
    three_fit("tenant.red.max_clients", || attach(&daemon, "red"));
    three_fit("per tenant", || mebibyte("blue"));
}

#[test]
fn a_rate_covers_all_of_a_tenants_processes_until_sighup_lifts_it() {
    let (mut near, far) = (start("tenant.red.max_bytes_per_second 1M"), start(""));
    let text = "x".repeat(8 << 20);
    let receivers = [1, 2, 3].map(|service| recv(&far, "red", service));
    let began = Instant::now();
    let senders = [1, 2, 3].map(|service| send(&near, "red", &far, service, &text));
    let receiver = recv(&far, "blue", 1);
    send(&near, "blue", &far, 1, &text).finish().succeeds();
    receiver.finish().succeeds();

    let sent = wait_for("5 MiB from red", || {
        status(&near, "red")["counters"]["bytes_out"].as_u64().filter(|sent| *sent >= 5 << 20)
    });
    // Each sender may be one piece of half a MiB ahead, and all of them a tenth of a second.
    let least = Duration::from_secs_f64(sent as f64 / f64::from(1 << 20) - 1.6);
    assert!(began.elapsed() >= least, "{sent} bytes in {:?}", began.elapsed());

    near.reload(TWO);
    for (sender, receiver) in senders.into_iter().zip(receivers) {
        sender.finish().succeeds();
        assert!(receiver.finish().succeeds().stdout == text);
    }
}

#[test]
fn through_its_socket_a_tenant_sees_only_itself_and_drains_nothing() {
    let daemon = start("metrics_listen 127.0.0.1:0");
    let receiver = recv(&daemon, "blue", 1);
    send(&daemon, "blue", &daemon, 1, &"x".repeat(5000)).finish().succeeds();
    receiver.finish().succeeds();
    daemon.wait_for_clients(0);
    let _clients = (connect(&daemon, &daemon, "red"), attach(&daemon, "blue"), daemon.attach());

    let names = |list: &Value, field: &str| -> Vec<String> {
        list.as_array().unwrap().iter().map(|one| one[field].as_str().unwrap().into()).collect()
    };
    let (red, all) = (status(&daemon, "red"), daemon.status());
    assert_eq!(names(&all["clients"], "tenant"), ["red", "red", "blue", "default"]);
    assert_eq!(names(&red["clients"], "tenant"), ["red", "red"]);
    assert_eq!(names(&red["connections"], "peer_tenant"), ["red", "red"]);
    assert!(red["counters"]["bytes_out"] == 0 && red["hidden_clients"] == 0);
    assert!(!red.to_string().contains("blue"), "{red}");
    let blue = status(&daemon, "blue");
    assert!(
        blue["counters"]["bytes_out"].as_u64() >= Some(5000) && blue["connections"][0].is_null()
    );

    let metrics = crate::visibility::get(&daemon, "/metrics");
    for sample in [
        r#"mpxyd_clients{tenant="red"} 2"#,
        r#"mpxyd_clients{tenant="default"} 1"#,
        r#"mpxyd_connections{tenant="blue"} 0"#,
        r#"mpxyd_bytes_out_total{tenant="red"} 0"#,
        r#"mpxyd_request_latency_seconds_count{tenant="red"} 0"#,
        &format!(r#"mpxyd_bytes_out_total{{tenant="blue"}} {}"#, blue["counters"]["bytes_out"]),
    ] {
        assert!(metrics.lines().any(|line| line == sample), "no {sample} in\n{metrics}");
    }

    let timed = r#"mpxyd_request_latency_seconds_count{tenant="blue"} "#;
    assert_ne!(metrics.lines().find_map(|line| line.strip_prefix(timed)).unwrap(), "0");

    run(&mut tool(&daemon, "red", "drain")).fails_with("the main socket");
    assert_eq!(daemon.status()["state"], "running");
}

#[test]
fn sighup_adds_moves_and_removes_tenants_and_drops_nothing_of_one_that_stays() {
    let (mut near, far) = (start(""), start(""));
    let [red, blue, main] = ["red", "blue", MAIN].map(|socket| connect(&near, &far, socket));
    let said = near.reload(
        "tenant.red.socket_path $DIR/new/red\ntenant.red.max_clients 2\n\
         tenant.green.socket_path $DIR/blue\ntenant.green.socket_mode 0606\nmcm_depth 99",
    );
    assert!(said.contains("only a restart changes mcm_depth"), "{said}");

    let end = blue[0].wait(patience()).unwrap_err();
    assert!(end.to_string().contains("tenant was removed"), "{end}");
    assert!(matches!(
        blue[1].wait(patience()).unwrap_err().kind(),
        ErrorKind::Broken | ErrorKind::Disconnected
    ));
    assert_works(&red);
    assert_works(&main);

    assert!(!near.folder().path("red").exists());
    let _second = attach(&near, "new/red").unwrap();
    assert_eq!(attach(&near, "new/red").unwrap_err().kind(), ErrorKind::Limit);
    let green = attach(&near, "blue").unwrap();
    assert_eq!(green.info().principal.as_ref().unwrap().tenant, "green");
    assert_eq!(near.folder().path("blue").metadata().unwrap().mode() & 0o777, 0o606);
}

#[test]
fn a_bad_file_changes_nothing_and_says_why() {
    let mut daemon = start("");
    let blue = connect(&daemon, &daemon, "blue");
    let before = (daemon.status()["tenants"].clone(), daemon.folder().names());
    let good = "max_clients 1\ntenant.red.socket_path $DIR/red\ntenant.red.socket_mode 0666\n\
                tenant.green.socket_path $DIR/green\n";
    for (bad, why) in [
        ("tenant.red.max_bytes_per_secnd 1", "the nearest is tenant.red.max_bytes_per_second"),
        ("tenant.red.key_file $DIR/absent", "tenant.red.key_file"),
        ("tenant.red.socket_group no-such-group-here", "no such group"),
        ("tenant.zinc.socket_path $DIR/mpxyd.conf", "is not a socket"),
        ("tenant.zinc.socket_path $DIR/mpxyd.sock", "the same socket"),
    ] {
        let said = daemon.reload(&format!("{good}{bad}"));
        assert!(said.contains("stay as they were") && said.contains(why), "{said}");
        assert_eq!((daemon.status()["tenants"].clone(), daemon.folder().names()), before);
        assert_eq!(daemon.folder().path("red").metadata().unwrap().mode() & 0o777, 0o600);
    }
    attach(&daemon, "blue").unwrap();
    assert_works(&blue);
}

#[test]
fn a_rate_covers_what_peers_read_from_a_tenants_memory() {
    const RATE: f64 = (256 << 10) as f64;
    let (near, far) = (start(""), start("tenant.red.max_bytes_per_second 256K"));
    let read_rate = |socket, landing: &str| {
        let mut target = Process::spawn(tool(&far, socket, "bench").arg("--serve"));
        target.wait_for_text("listening");
        let words = format!(
            "--to {} --op read --size 16K --depth 2 --seconds 0.5 --json {landing}",
            far.listen()
        );
        let report = run(tool(&near, socket, "bench").args(words.split_whitespace())).json();
        drop(target);
        far.wait_for_clients(0);
        report["bytes_per_second"].as_f64().unwrap()
    };
    // On an adapter, red cannot have a direct domain read.
    let landings: &[_] = if fabric() == "tcp" { &["--staged", ""] } else { &["--staged"] };
    for landing in landings {
        let rate = read_rate("red", landing);
        assert!(rate > 0.0 && rate < 1.5 * RATE, "{rate} {landing}");
        wait_until("a faster read from blue", || read_rate("blue", landing) > 1.5 * RATE);
    }
}

/// A client that has posted more writes than the test lasts. It need not run again, so its share
/// does not depend on how the machine schedules it.
struct Flood {
    ends: [Connection; 2],
    regions: [Region; 2],
}

impl Flood {
    const DEPTH: u32 = 16384;
    const SIZE: usize = 1 << 20;

    fn connect(daemons: [&Daemon; 2], socket: &str, landing: Landing) -> Self {
        let [near, far] = daemons.map(|at| attach(at, socket).unwrap().domain(landing).unwrap());
        let options = ConnectionOptions::default().depths(Self::DEPTH, 1);
        let ends = [&near, &far].map(|end| end.connection(&options).unwrap());
        let listener = far.listen(7, &Default::default()).unwrap();
        let patient = ConnectOptions::default().timeout(patience());
        ends[0].start_connect(daemons[1].listen(), 7, &patient).unwrap();
        listener.wait(patience()).unwrap().accept(&ends[1], &[]).unwrap();
        ends[0].wait_connected(patience()).unwrap();
        let region = |end: Domain| end.region(Self::SIZE, MemoryKind::Shared, Access::REMOTE_WRITE);
        Self { ends, regions: [near, far].map(|end| region(end).unwrap()) }
    }

    fn start(&self, writes: u32) {
        let ([source, target], mut batch) = (&self.regions, self.ends[0].batch());
        for _ in 0..writes {
            let write = Work::write(source.slice(0..Self::SIZE), target.remote(0));
            batch.post(write.unsignaled()).unwrap();
        }
    }
}

/// The part of all bytes that one client of red moves beside 64 of the tenant `crowd`, and how many
/// of those have moved nothing meanwhile.
fn share_beside(crowd: &str, landing: Landing) -> (f64, usize) {
    const INTERVAL: u64 = 96 << 20;
    let (near, far) = (start(""), start(""));
    let connect = |socket| Flood::connect([&near, &far], socket, landing);
    let (one, many) = (connect("red"), [crowd; 64].map(connect));
    one.start(Flood::DEPTH);
    for flood in &many {
        flood.start(1024);
    }
    let mut goal = 0;
    let marks = [(); 5].map(|()| {
        wait_for("the writes to move", || {
            let bytes_out = |client: &Value| client["bytes_out"].as_u64().unwrap();
            let each: Vec<_> = near.clients().iter().map(bytes_out).collect();
            let all: u64 = each.iter().sum();
            (all >= goal).then(|| goal = all + INTERVAL).map(|()| (each, all))
        })
    });
    drop((near, far));
    // The first interval lets it settle. Of the others, a pause of the machine may spoil one.
    let mut shares = [1, 2, 3].map(|at| {
        let [(before, all_before), (after, all_after)] = [&marks[at], &marks[at + 1]];
        (after[0] - before[0]) as f64 / (all_after - all_before) as f64
    });
    shares.sort_by(f64::total_cmp);
    let starved = marks[0].0.iter().zip(&marks[4].0).filter(|(before, after)| before == after);
    (shares[1], starved.count())
}

#[test]
fn a_tenant_with_one_client_gets_as_much_bandwidth_as_one_with_64() {
    for landing in [Landing::Direct, Landing::Staged] {
        let (share, starved) = share_beside("blue", landing);
        assert!((0.3..0.7).contains(&share) && starved == 0, "{landing:?}: {share}, {starved}");
    }
    // Within one tenant it is one of 65.
    let (share, _) = share_beside("red", Landing::Direct);
    assert!(share < 0.15, "{share}");
}

#[test]
fn a_rate_on_an_adapter_keeps_readable_memory_out_of_direct_domains() {
    let daemon =
        start("tenant.red.max_bytes_per_second 1M\ntenant.blue.max_operations_per_second 99");
    let register = |socket, landing, access| {
        let domain = attach(&daemon, socket).unwrap().domain(landing).unwrap();
        domain.region(4096, MemoryKind::Shared, access).map(drop)
    };
    register("blue", Landing::Direct, Access::REMOTE_READ).unwrap();
    register("red", Landing::Staged, Access::REMOTE_READ).unwrap();
    register("red", Landing::Direct, Access::REMOTE_WRITE).unwrap();
    let readable = register("red", Landing::Direct, Access::REMOTE_READ);
    if fabric() == "tcp" {
        return readable.unwrap();
    }
    let refusal = readable.unwrap_err().to_string();
    assert!(refusal.contains("max_bytes_per_second") && refusal.contains("staged"), "{refusal}");
}

#[test]
fn a_rate_covers_what_peers_read_from_an_exposure() {
    use mix_client::transfer::{Block, Endpoint, Memory, PeerUser};
    const LEN: usize = 1 << 20;
    let daemons = [start(""), start("tenant.red.max_bytes_per_second 512K")];
    let [reader, owner] = daemons.each_ref().map(|daemon| {
        Endpoint::open(&OpenOptions::default().socket(daemon.folder().path("red"))).unwrap()
    });
    let listener = owner.listen(1, &PeerUser::Same).unwrap();
    let active = reader.connect(daemons[1].listen(), 1, &PeerUser::Same, patience()).unwrap();
    active.established().wait(patience()).unwrap();
    let _passive = listener.accept(patience()).unwrap();
    let [source, copy] = [(); 2].map(|()| Memory::shared(LEN).unwrap());
    source.write(0, &pattern(1, LEN));
    let exposure = owner.expose(&source, false).unwrap();

    // Last block first, so that they are not joined into one request.
    let starts = (0..LEN as u64).step_by(1 << 16).collect::<Vec<_>>().into_iter().rev();
    let blocks: Vec<_> = starts.map(|at| Block { local: at, remote: at, len: 1 << 16 }).collect();
    let began = Instant::now();
    active.read(copy.clone(), &exposure.token(), &blocks, None).unwrap().wait(patience()).unwrap();
    assert!(began.elapsed() > Duration::from_millis(1500), "{:?}", began.elapsed());
    assert!(copy.to_vec() == source.to_vec());
}
