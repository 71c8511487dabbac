//! Clients and peers are killed at random moments, and the daemon is none the worse.

use std::time::Duration;

use crate::harness::{Bystander, Daemon, MEMORIES, Process, scaled, wait_until};

/// What the allocator may keep of memory that was freed. One client's staging is more.
const MEMORY_SLACK: u64 = 3 << 20;

/// What a daemon holds.
struct Usage {
    clients: usize,
    descriptors: usize,
    mappings: usize,
    resident: u64,
}

impl Usage {
    /// The least that the daemon has held over a short while; a status request holds a little.
    fn of(daemon: &Daemon, clients: usize) -> Self {
        daemon.wait_for_clients(clients);
        wait_until("the old connections to go", || daemon.connections().len() == clients);
        let look = |_| {
            std::thread::sleep(Duration::from_millis(10));
            daemon.descriptors()
        };
        let descriptors = (0..5).map(look).min().unwrap();
        Self {
            clients,
            descriptors,
            mappings: daemon.mappings(),
            resident: daemon.resident_bytes(),
        }
    }

    #[track_caller]
    fn regained_by(&self, daemon: &Daemon) {
        Self::of(daemon, self.clients);
        wait_until("the descriptors to return", || daemon.descriptors() <= self.descriptors);
        let (mappings, resident) = (daemon.mappings(), daemon.resident_bytes());
        println!("descriptors {} -> {}", self.descriptors, daemon.descriptors());
        println!("mappings {} -> {mappings}, bytes {} -> {resident}", self.mappings, self.resident);
        assert!(mappings <= self.mappings + 8 && resident <= self.resident + MEMORY_SLACK);
    }
}

/// Starts a transfer that never ends, and returns at a random moment: while its sender attaches,
/// connects or streams.
fn endless(from: &Daemon, to: &Daemon, service: u16, random: &mut fastrand::Rng) -> [Process; 2] {
    let mut memory = || ["--memory", MEMORIES[random.usize(..2)]];
    let receiver = to.recv(service, &memory(), "/dev/null".as_ref());
    let mut sender = Process::spawn(from.send(to, service).args(memory()).arg("/dev/zero"));
    if random.bool() {
        sender.wait_for_text("connected");
    }
    std::thread::sleep(Duration::from_micros(random.u64(..12_000)));
    [sender, receiver]
}

/// Kills the process unless it has connected, in which case it must fail by itself.
fn survives_to_fail(mut process: Process) {
    if process.stderr().contains("connected to") {
        process.finish().fails_with("lost the");
    } else {
        process.kill();
    }
}

/// Two daemons that have carried both kinds of transfer, and a bystander of each kind.
fn warmed_up() -> (Daemon, Daemon, [Bystander; 2]) {
    let start =
        || Daemon::builder().set("cm_disconnect_timeout_ms", 20).set("mcm_rep_timeout_ms", 100);
    let [near, far] = [start(), start()].map(|daemon| daemon.set("mcm_retry_count", 6).start());
    let bystanders = [(1, "shared"), (2, "ordinary")].map(|(service, memory)| {
        far.transfer(&near, 3, &["--memory", memory], 4 << 20);
        near.transfer(&far, 3, &["--memory", memory], 4 << 20);
        Bystander::start(&near, &far, service, memory)
    });
    // Until they have been round their rings, bystanders touch new pages.
    wait_until("a lap of the bystanders", || bystanders.iter().all(|one| one.blocks() > 20));
    (near, far, bystanders)
}

#[test]
fn killed_clients_cost_a_bystander_and_the_daemons_nothing() {
    let (near, far, bystanders) = warmed_up();
    let before = [&near, &far].map(|daemon| Usage::of(daemon, 2));
    let mut random = fastrand::Rng::with_seed(1);
    let mut survivors = Vec::new();
    for round in 0..scaled(40, 1000) {
        let (from, to) = if random.bool() { (&near, &far) } else { (&far, &near) };
        let mut ends = endless(from, to, 100 + round, &mut random);
        random.shuffle(&mut ends);
        let [mut victim, survivor] = ends;
        victim.kill();
        survivors.push(survivor);
        if survivors.len() > 8 {
            survives_to_fail(survivors.remove(0));
        }
    }
    survivors.into_iter().for_each(survives_to_fail);
    before[0].regained_by(&near);
    before[1].regained_by(&far);
    bystanders.into_iter().for_each(Bystander::finish);
}

#[test]
fn killed_peer_daemons_cost_a_bystander_and_the_daemon_nothing() {
    let (near, _far, bystanders) = warmed_up();
    let mut peer = Daemon::start();
    let before = Usage::of(&near, 2);
    let mut random = fastrand::Rng::with_seed(2);
    for round in 0..scaled(8, 100) {
        let [sender, their_receiver] = endless(&near, &peer, 100 + round, &mut random);
        let [their_sender, receiver] = endless(&peer, &near, 100 + round, &mut random);
        peer.kill();
        drop((their_receiver, their_sender));
        peer.restart();
        survives_to_fail(sender);
        survives_to_fail(receiver);
    }
    near.transfer(&peer, 3, &[], 1 << 20);
    before.regained_by(&near);
    bystanders.into_iter().for_each(Bystander::finish);
}
