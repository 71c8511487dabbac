//! The addresses that hosts really have, and the networks that stand between them.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use mix_client::Addr;

use crate::harness::{
    Daemon, Netns, Output, Process, Scratch, assert_same_file, mpxyd, patience, run, wait_until,
};

const PORT: u16 = 7468;

fn start(host: &Netns, listen: &str) -> Daemon {
    Daemon::builder().on(host).set("listen", listen).start()
}

fn published(daemon: &Daemon) -> IpAddr {
    let status = daemon.status();
    Addr::from_text(status["ports"][0]["mcm_address"].as_str().unwrap()).unwrap().qp.gid.ip()
}

#[test]
fn link_local_addresses_work_with_and_without_a_wildcard() {
    let Some((a, b)) = Netns::pair() else { return };
    for (host, number) in [(&a, 1), (&b, 2)] {
        // Another link comes first in the routing table, so an address alone leads nowhere.
        host.run_ip("link add other0 type veth peer name other1");
        host.run_ip("link set other0 up");
        host.run_ip("link set other1 up");
        host.run_ip("-6 route add fe80::/64 dev other0 metric 1");
        host.run_ip(&format!("addr add fe80::{number}/64 dev eth0 nodad"));
    }
    let scoped = [1, 2].map(|number| format!("[fe80::{number}%eth0]:{PORT}"));
    let any = format!("[::]:{PORT}");
    let folder = Scratch::new();
    let (source, target) = (folder.file("source", 300_000), folder.path("target"));
    for (ours, theirs) in [(&any, &any), (&scoped[0], &scoped[1])] {
        let daemon = |host, listen| {
            Daemon::builder().on(host).set("listen", listen).set("allow_scm", 1).start()
        };
        let (near, far) = (daemon(&a, ours), daemon(&b, theirs));
        for (to, dialect) in
            [("fe80::2%eth0", "mcm"), ("[fe80::2%eth0]:7468", "ucm"), ("fe80::2%eth0", "scm")]
        {
            let receiver = far.recv(1, &["--cm", dialect], &target);
            let mut send = near.tool("send");
            send.args(["--to", to, "--service", "1", "--cm", dialect]).arg(&source);
            run(a.place(&mut send)).succeeds();
            receiver.finish().succeeds();
            assert_same_file(&source, &target);
            std::fs::remove_file(&target).unwrap();
        }
        if ours == &any {
            let mut send = near.tool("send");
            run(send.args(["--to", "fe80::2", "--service", "1", "/dev/null"]))
                .fails_with("fe80::2%eth0");
        }
    }
}

#[test]
fn a_wildcard_publishes_the_address_of_the_default_route_as_it_changes() {
    let Some(host) = Netns::new() else { return };
    let daemon = start(&host, "0.0.0.0:0");
    assert_eq!(published(&daemon).to_string(), "127.0.0.1");
    let after = |steps: &[&str], expected: &str| {
        for step in steps {
            host.run_ip(step);
        }
        wait_until(expected, || published(&daemon).to_string() == expected);
        assert_eq!(published(&start(&host, "0.0.0.0:0")).to_string(), expected);
    };
    let link = |name: &str, address: &str, carrier: bool| {
        host.run_ip(&format!("link add {name} type veth peer name {name}p"));
        host.run_ip(&format!("addr add {address}/24 dev {name}"));
        host.run_ip(&format!("link set {name} up"));
        host.run_ip(&format!("link set {name}p {}", if carrier { "up" } else { "down" }));
    };
    link("docker0", "172.17.0.1", false);
    link("eth0", "10.0.0.5", true);
    after(&[], "10.0.0.5");
    link("eth1", "10.0.1.5", true);
    after(&["route add default via 10.0.1.1"], "10.0.1.5");
    after(
        &["addr flush dev eth1", "addr add 10.0.2.6/24 dev eth1", "route add default via 10.0.2.1"],
        "10.0.2.6",
    );
}

/// Two hosts with a daemon on the second, and the settings of one on the first.
struct Path {
    near: Netns,
    far: Netns,
    folder: Scratch,
    _daemon: Daemon,
}

impl Path {
    fn new() -> Option<Self> {
        let ((near, far), folder) = (Netns::pair()?, Scratch::new());
        for name in ["key", "other"] {
            run(mpxyd().arg("keygen").arg(folder.path(name))).succeeds();
        }
        let daemon = Daemon::builder().on(&far).set("listen", SocketAddr::new(far.ip(), PORT));
        let _daemon = daemon.set("key_file", folder.path("key").display()).start();
        Some(Self { near, far, folder, _daemon })
    }

    fn doctor(&self, key: &str) -> Output {
        self.doctor_with(key, "tcp", PORT)
    }

    fn doctor_with(&self, key: &str, fabric: &str, port: u16) -> Output {
        let mut doctor = mpxyd();
        doctor.args(["doctor", "--to", &format!("192.0.2.2:{port}"), "-O", "/dev/null"]);
        doctor.args(["--set", &format!("fabric={fabric}")]);
        doctor.args(["--set", "listen=192.0.2.1:0", "--set"]);
        doctor.arg(format!("key_file={}", self.folder.path(key).display()));
        doctor.arg("--socket").arg(self.folder.path("none.sock"));
        Process::spawn(self.near.place(&mut doctor)).finish()
    }

    /// Checks that the doctor exits with 1, and that its one failure holds all of `parts`.
    #[track_caller]
    fn diagnoses(&self, key: &str, parts: &[&str]) {
        let Output { status, stdout, .. } = self.doctor(key);
        let failures: Vec<_> = stdout.split("\nFAIL").skip(1).collect();
        assert_eq!((status.code(), failures.len()), (Some(1), 1), "{stdout}");
        assert!(parts.iter().all(|part| failures[0].contains(part)), "{stdout}");
    }
}

#[test]
fn the_doctor_passes_a_good_path_and_names_another_key() {
    let Some(path) = Path::new() else { return };
    let report = path.doctor("key").succeeds().stdout;
    assert!(report.contains("1472 bytes from 192.0.2.2:7468 arrives"), "{report}");
    path.diagnoses("other", &["key mismatch"]);
}

#[test]
fn the_doctor_names_another_fabric() {
    let Some(path) = Path::new() else { return };
    let report = path.doctor_with("key", "verbs", PORT).fails_with("mending").stdout;
    let finding = "FAIL  peer: fabric mismatch: the daemon at 192.0.2.2:7468 uses tcp";
    assert!(report.contains("ok    UDP") && report.contains(finding), "{report}");
}

#[test]
fn the_doctor_names_the_last_release() {
    let Some(path) = Path::new() else { return };
    let address = SocketAddr::new(path.far.ip(), PORT + 1);
    let (socket, _streams) =
        path.far.enter(|| (UdpSocket::bind(address).unwrap(), TcpListener::bind(address).unwrap()));
    // As 0.1.0 does, it ignores all but a datagram in its own format, and refuses that: the kind is
    // 6, and the caller's number goes back in the field for the addressee's.
    socket.set_read_timeout(Some(patience())).unwrap();
    let old = std::thread::spawn(move || {
        let mut bytes = [0; 2048];
        loop {
            let (len, from) = socket.recv_from(&mut bytes).unwrap();
            if bytes[..len].ends_with(b"\x01mpxy") {
                (bytes[0], bytes[2]) = (6, 1);
                bytes.copy_within(16..24, 28);
                return socket.send_to(&bytes[..len], from).unwrap();
            }
        }
    });
    let report = path.doctor_with("key", "tcp", address.port()).fails_with("1 problem").stdout;
    assert!(
        report.contains("FAIL  peer: version mismatch") && report.contains("0.1.0"),
        "{report}"
    );
    old.join().unwrap();
}

#[test]
fn blocked_udp_is_named_by_the_doctor_and_by_a_connect() {
    let Some(path) = Path::new() else { return };
    path.far.drop_input("udp dport 7468");
    path.diagnoses("key", &["UDP: no answer", "TCP gets through"]);
    let daemon = start(&path.near, "192.0.2.1:7468");
    let send = |timeout| {
        let options = ["--to", "192.0.2.2", "--service", "1", "--timeout", timeout, "/dev/null"];
        run(daemon.tool("send").args(options))
    };
    let error = send("0.3").fails_with("UDP port 7468 may be blocked").stderr;
    assert!(!error.contains("resolv"), "{error}");

    // A port that is mapped for TCP alone is closed for UDP.
    path.far.heal();
    path.far.nft("add table inet test; add chain inet test input { type filter hook input priority 0; }; add rule inet test input udp dport 7468 reject");
    path.diagnoses("key", &["UDP connection refused", "TCP gets through"]);
    send("600").fails_with("mapped for UDP");
}

#[test]
fn the_doctor_names_blocked_tcp() {
    let Some(path) = Path::new() else { return };
    path.far.drop_input("tcp dport 7468");
    path.diagnoses("key", &["TCP: cannot connect", "TCP port 7468"]);
}

#[test]
fn the_doctor_names_the_way_in_which_large_packets_are_lost() {
    let Some(path) = Path::new() else { return };
    for (host, way) in [(&path.far, "bytes to"), (&path.near, "bytes from")] {
        host.drop_input("iif eth0 meta length > 1492");
        path.diagnoses("key", &["MTU", way]);
        host.heal();
    }
}
