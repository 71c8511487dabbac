//! Whatever finite thing one client hoards, the daemon lives and has room for another.

use std::time::Instant;

use mix_client::{
    Access, ConnectOptions, Connection, ConnectionOptions, Domain, Error, ErrorKind, Event,
    Landing, ListenOptions, Listener, MemoryKind, Region, Result, Work,
};
use nix::sys::resource::Resource;

use crate::harness::*;

fn domain(daemon: &Daemon) -> Domain {
    daemon.attach().unwrap().domain(Landing::Staged).unwrap()
}

fn page(domain: &Domain) -> Result<Region> {
    domain.region(4096, MemoryKind::Shared, Access::REMOTE_WRITE)
}

fn held(daemon: &Daemon, resource: &str) -> u64 {
    daemon.status()["resources"][resource]["held"].as_u64().unwrap()
}

/// A client that accepts whatever comes.
struct Server {
    domain: Domain,
    listener: Listener,
    target: Region,
    address: std::net::SocketAddr,
    service: u16,
}

impl Server {
    fn new(daemon: &Daemon, service: u16) -> Self {
        let domain = domain(daemon);
        let listener = domain.listen(service, &ListenOptions::default()).unwrap();
        Self { target: page(&domain).unwrap(), domain, listener, address: daemon.listen(), service }
    }

    /// Connects from `from`. A connection that is said to be established must carry a write.
    fn join(&self, from: &Domain) -> Result<[Connection; 2]> {
        let options = ConnectionOptions::default().depths(1, 1);
        let (active, passive) = (from.connection(&options)?, self.domain.connection(&options)?);
        let patient = ConnectOptions::default().timeout(patience());
        active.start_connect(self.address, self.service, &patient)?;
        let incoming = loop {
            match self.listener.wait(std::time::Duration::from_millis(20)) {
                Ok(incoming) => break incoming,
                Err(_) => drop(active.poll()?),
            }
        };
        if let Err(refusal) = incoming.accept(&passive, &[]) {
            let ours = active.wait_connected(patience()).expect_err("established at one end only");
            // Only the end that ran out knows of what.
            return Err(if ours.to_string().contains("cannot take") { ours } else { refusal });
        }
        active.wait_connected(patience())?;
        active.post(Work::write(b"alive", self.target.remote(0))).unwrap();
        active.wait(patience()).unwrap().ok().unwrap();
        Ok([active, passive])
    }
}

/// Makes things until one is refused.
fn hoard<T>(most: usize, mut make: impl FnMut() -> Result<T>) -> (Vec<T>, Error) {
    let mut all = Vec::new();
    loop {
        match make() {
            Ok(one) => all.push(one),
            Err(refusal) => return (all, refusal),
        }
        assert!(all.len() <= most, "nothing was refused");
    }
}

#[test]
fn at_either_end_a_hog_of_descriptors_leaves_room_and_what_is_established_works() {
    for short_is_active in [true, false] {
        let tcp = || Daemon::builder().set("fabric", "tcp");
        let (short, ample) = (tcp().limit(Resource::RLIMIT_NOFILE, 128).start(), tcp().start());
        let (from, to) = if short_is_active { (&short, &ample) } else { (&ample, &short) };
        let (server, hog) = (Server::new(to, 1), domain(from));
        let before = held(&short, "descriptors");
        let (connections, refusal) = hoard(128, || server.join(&hog));
        assert!(connections.len() >= 20, "only {} before {refusal}", connections.len());
        assert!(refusal.to_string().contains("descriptors"), "{refusal}");
        // No descriptor is held that was not counted.
        let limit = short.status()["resources"]["descriptors"]["limit"].as_u64().unwrap();
        assert!(short.descriptors() as u64 <= 128 - limit + held(&short, "descriptors"));

        Server::new(to, 2).join(&domain(from)).unwrap();
        drop(connections);
        wait_until("the descriptors to come back", || held(&short, "descriptors") == before);
        server.join(&hog).unwrap();
    }
}

#[test]
fn connections_cost_no_mapping_each_and_regions_are_counted() {
    const COUNT: usize = 200;
    let daemon = Daemon::builder().set("fabric", "tcp").start();
    let (server, client) = (Server::new(&daemon, 1), domain(&daemon));
    let _warm = server.join(&client).unwrap();
    let (mappings, counted) = (daemon.mappings(), held(&daemon, "mappings"));
    // A shared region between two rings keeps the kernel from merging their mappings.
    let all: Vec<_> =
        (0..COUNT).map(|_| (server.join(&client).unwrap(), page(&client).unwrap())).collect();
    assert_eq!(held(&daemon, "mappings"), counted + COUNT as u64);
    assert!(daemon.mappings() < mappings + COUNT + COUNT / 4, "{}", daemon.mappings() - mappings);
    drop(all);
    wait_until("the mappings to come back", || held(&daemon, "mappings") == counted);
}

#[test]
fn hogs_of_mappings_are_refused_before_the_kernel_would() {
    if !need_root() || !need_programs(&["unshare", "mount"]) {
        return;
    }
    // The daemon is told of a small `vm.max_map_count`, which is the same for the whole host.
    let folder = Scratch::new();
    std::fs::write(folder.path("count"), "1000\n").unwrap();
    let script = format!(
        r#"mount --bind {} /proc/sys/vm/max_map_count && exec "$@""#,
        folder.path("count").display()
    );
    let confined = move |command: &mut std::process::Command| {
        let mut outer = std::process::Command::new("unshare");
        outer.args(["--mount", "sh", "-c", &script, "sh"]);
        outer.arg(command.get_program()).args(command.get_args());
        *command = outer;
    };
    let daemon = Daemon::builder().set("socket_mode", "0666").prepare(confined).start();
    let hogs = [(); 3].map(|()| domain(&daemon));
    let hoards = hogs.each_ref().map(|hog| hoard(1000, || page(hog)));
    for (_, refusal) in &hoards {
        assert_eq!(refusal.kind(), ErrorKind::Limit);
        assert!(refusal.to_string().contains("vm.max_map_count"), "{refusal}");
    }
    assert!(hoards[0].0.len() > 500 && daemon.mappings() < 1000, "{}", daemon.mappings());
    let mut other_user = daemon.tool_of(65534, "mpxyd.sock", "recv");
    Process::spawn(other_user.args(["--service", "1", "-"])).wait_for_text("listening");
}

#[test]
fn a_hog_of_the_daemons_memory_leaves_room() {
    let daemon = Daemon::builder().set("max_daemon_memory", "32M").start();
    let (server, hog) = (Server::new(&daemon, 1), domain(&daemon));
    let (connections, refusal) = hoard(10_000, || server.join(&hog));
    assert!(refusal.to_string().contains("max_daemon_memory"), "{refusal}");
    assert!(connections.len() > 10 && held(&daemon, "daemon_bytes") <= 32 << 20);
    Server::new(&daemon, 2).join(&domain(&daemon)).unwrap();
    drop((connections, server, hog));
    wait_until("the memory to come back", || held(&daemon, "daemon_bytes") == 0);
}

#[test]
fn local_ranks_talk_all_to_all_under_the_default_settings() {
    const LEN: usize = 64;
    let ranks: usize = scaled(32, 256);
    // Fewer descriptors than connections, as on a host with the usual limit and 256 ranks.
    let daemon = Daemon::builder().set("fabric", "tcp").set("workers", "auto");
    let daemon = daemon.limit(Resource::RLIMIT_NOFILE, 16 * ranks as u64).start();
    let (_, most) = nix::sys::resource::getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    nix::sys::resource::setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let began = Instant::now();
    let members = Vec::from_iter((0..ranks).map(|rank| {
        let domain = domain(&daemon);
        let listener = domain.listen(1 + rank as u16, &ListenOptions::default()).unwrap();
        let region =
            domain.region(2 * ranks * LEN, MemoryKind::Shared, Access::LOCAL_WRITE).unwrap();
        (domain.client().queue().unwrap(), domain, listener, region)
    }));
    let slot = |index: usize| index * LEN..(index + 1) * LEN;
    let message = |from: usize, to: usize| pattern((from * ranks + to) as u64, LEN);
    let mut connections = Vec::new();
    for me in 0..ranks {
        for other in 0..me {
            let ends = [(me, other), (other, me)].map(|(own, peer)| {
                let (queue, domain, _, region) = &members[own];
                let connection =
                    domain.connection(&ConnectionOptions::default().queue(queue)).unwrap();
                connection.receive(0, region.slice(slot(ranks + peer))).unwrap();
                (connection, own, peer)
            });
            let options = ConnectOptions::default().timeout(patience());
            ends[0].0.start_connect(daemon.listen(), 1 + other as u16, &options).unwrap();
            connections.extend(ends);
        }
        let passive = connections[connections.len() - 2 * me..].iter().skip(1).step_by(2);
        for (connection, other, _) in passive {
            members[*other].2.wait(patience()).unwrap().start_accept(connection, &[]).unwrap();
        }
        if is_long() && me % 32 == 31 {
            eprintln!("{} ranks are connected after {:?}", me + 1, began.elapsed());
        }
    }
    let expect = |count, wanted: fn(Event) -> bool| {
        for (queue, ..) in &members {
            assert!((0..count).all(|_| wanted(queue.wait(patience()).unwrap())));
        }
    };
    expect(ranks - 1, |event| matches!(event, Event::Established { .. }));
    for (connection, own, peer) in &connections {
        let region = &members[*own].3;
        region.write(slot(*peer).start, &message(*own, *peer));
        connection.post(Work::send(region.slice(slot(*peer)))).unwrap();
    }
    expect(2 * (ranks - 1), |event| matches!(event, Event::Completed(done) if done.status.is_ok()));
    for (_, own, peer) in &connections {
        let mut found = [0; LEN];
        members[*own].3.read(slot(ranks + peer).start, &mut found);
        assert!(found[..] == message(*peer, *own));
    }
    assert!(daemon.mappings() < 200 + 8 * ranks, "{} mappings", daemon.mappings());
    if is_long() {
        let (resident, mappings) = (daemon.resident_bytes() >> 20, daemon.mappings());
        eprintln!(
            "{ranks} ranks: {:?}, {resident} MiB resident, {mappings} mappings, {}",
            began.elapsed(),
            daemon.status()["resources"]
        );
    }
}
