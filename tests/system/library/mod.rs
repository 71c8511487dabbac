//! The client library, through real daemons.

mod counting;
mod lifecycle;
mod model;
mod one_sided;
mod operations;
mod protection;
mod queues;
mod raw_layer;
mod steady;
mod transfer;

use std::sync::atomic::{AtomicU16, Ordering};

use mix_client::*;

use crate::harness::{Daemon, patience};

const LANDINGS: [Landing; 2] = [Landing::Staged, Landing::Direct];

/// Each kind of domain with each kind of memory that peers can reach in it.
const TARGETS: [(Landing, MemoryKind); 3] = [
    (Landing::Staged, MemoryKind::Ordinary),
    (Landing::Staged, MemoryKind::Shared),
    (Landing::Direct, MemoryKind::Shared),
];

fn options(daemon: &Daemon) -> OpenOptions {
    OpenOptions::default().socket(daemon.socket())
}

/// A domain of a new client.
fn domain(daemon: &Daemon, landing: Landing) -> Domain {
    Client::open_with(&options(daemon)).unwrap().domain(landing).unwrap()
}

fn new_service() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(100);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn patient() -> ConnectOptions {
    ConnectOptions::default().timeout(patience())
}

/// Connects `active` to `passive`, which belongs to `far`.
fn join(active: &Connection, far: &Domain, passive: &Connection) {
    let service = new_service();
    let listener = far.listen(service, &ListenOptions::default()).unwrap();
    active.start_connect(far.client().info().listen, service, &patient()).unwrap();
    listener.wait(patience()).unwrap().accept(passive, &[]).unwrap();
    active.wait_connected(patience()).unwrap();
}

/// The two ends of a new connection.
fn connect(near: &Domain, far: &Domain) -> (Connection, Connection) {
    let [active, passive] =
        [near, far].map(|domain| domain.connection(&Default::default()).unwrap());
    join(&active, far, &passive);
    (active, passive)
}

/// Posts one request and waits for its end.
#[track_caller]
fn finish(connection: &Connection, work: Work<'_>) -> Completion {
    connection.post(work).unwrap();
    connection.wait(patience()).unwrap()
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes);
    bytes
}
