//! Many clients and connections on the `tcp` fabric.

use std::io::Write;
use std::time::{Duration, Instant};

use mix_client::{
    Access, ConnectOptions, Connection, ConnectionOptions, Domain, Event, Landing, ListenOptions,
    Listener, MemoryKind, Queue, Region, Work,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::harness::{Builder, Daemon, is_long, patience, pattern, scaled, skip, wait_until};

const SERVICE: u16 = 1;
const PER_CLIENT: usize = 10;
const MESSAGE: usize = 64;

fn on_tcp() -> Builder {
    Daemon::builder().set("fabric", "tcp")
}

/// Whether this process and its daemons may have so many descriptors each.
fn may_open(descriptors: usize) -> bool {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let enough = most >= descriptors as u64;
    if !enough {
        skip(&format!("it needs {descriptors} file descriptors"));
    }
    enough
}

/// A client whose connections all report to one queue.
struct Member {
    domain: Domain,
    queue: Queue,
    region: Region,
    connections: Vec<Connection>,
}

impl Member {
    fn new(daemon: &Daemon, landing: Landing, bytes: usize) -> Self {
        let client = daemon.attach().unwrap();
        let domain = client.domain(landing).unwrap();
        let kind =
            if landing == Landing::Direct { MemoryKind::Shared } else { MemoryKind::Ordinary };
        let region = domain.region(bytes, kind, Access::LOCAL_WRITE).unwrap();
        Self { domain, queue: client.queue().unwrap(), region, connections: Vec::new() }
    }

    fn listen(&self, service: u16, backlog: usize) -> Listener {
        self.domain.listen(service, &ListenOptions::default().backlog(backlog as u32)).unwrap()
    }

    fn add(&mut self) -> &Connection {
        let options = ConnectionOptions::default().queue(&self.queue);
        self.connections.push(self.domain.connection(&options).unwrap());
        self.connections.last().unwrap()
    }

    fn dial(&mut self, daemon: &Daemon, service: u16, private: &[u8]) {
        let options = ConnectOptions::default().timeout(patience()).private(private);
        self.add().start_connect(daemon.listen(), service, &options).unwrap();
    }

    fn expect_established(&self, count: usize) {
        for _ in 0..count {
            match self.queue.wait(patience()).unwrap() {
                Event::Established { .. } => {}
                other => panic!("{other:?}"),
            }
        }
    }

    fn expect_completed(&self, count: usize) {
        for _ in 0..count {
            match self.queue.wait(patience()).unwrap() {
                Event::Completed(completion) => drop(completion.ok().unwrap()),
                other => panic!("{other:?}"),
            }
        }
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.read(offset, &mut bytes);
        bytes
    }
}

/// Has `clients` clients of one daemon make ten connections each, all at once, to one listener on
/// another, and send a message on each. Checks the memory bounds, and returns the daemons'
/// processor time for each connection.
fn crowd(landing: Landing, clients: usize) -> Duration {
    let (hub, far, total) = (on_tcp().start(), on_tcp().start(), clients * PER_CLIENT);
    // The first transfer pages the program in.
    hub.transfer(&far, 2, &[], 1000);
    let mut server = Member::new(&far, landing, total * MESSAGE);
    let listener = server.listen(SERVICE, total);
    let empty = hub.resident_bytes();
    let mut members: Vec<_> =
        (0..clients).map(|_| Member::new(&hub, landing, PER_CLIENT * MESSAGE)).collect();
    let attached = [&hub, &far].map(|daemon| daemon.resident_bytes());

    let (began, used) = (Instant::now(), hub.cpu_time() + far.cpu_time());
    for number in 0..total {
        members[number / PER_CLIENT].dial(&far, SERVICE, &number.to_le_bytes());
    }
    let mut numbers = Vec::new();
    for _ in 0..total {
        let incoming = listener.wait(patience()).unwrap();
        numbers.push(usize::from_le_bytes(incoming.peer().private[..].try_into().unwrap()));
        incoming.start_accept(server.add(), &[]).unwrap();
    }
    server.expect_established(total);
    members.iter().for_each(|member| member.expect_established(PER_CLIENT));
    let slot = |number: usize| number * MESSAGE..(number + 1) * MESSAGE;
    for (connection, &number) in server.connections.iter().zip(&numbers) {
        connection.receive(0, server.region.slice(slot(number))).unwrap();
    }
    let sent = pattern(1, total * MESSAGE);
    for (member, bytes) in members.iter().zip(sent.chunks(PER_CLIENT * MESSAGE)) {
        member.region.write(0, bytes);
        for (index, connection) in member.connections.iter().enumerate() {
            connection.post(Work::send(member.region.slice(slot(index)))).unwrap();
        }
    }
    server.expect_completed(total);
    members.iter().for_each(|member| member.expect_completed(PER_CLIENT));
    let time = began.elapsed() / total as u32;
    let used = (hub.cpu_time() + far.cpu_time() - used) / total as u32;
    assert!(server.bytes(0, sent.len()) == sent);

    let per_client = attached[0].saturating_sub(empty) / clients as u64;
    let per_connection = || {
        [(&hub, attached[0]), (&far, attached[1])]
            .map(|(daemon, before)| daemon.resident_bytes().saturating_sub(before) / total as u64)
    };
    let report = || {
        let per_connection = per_connection();
        let _ = writeln!(
            std::io::stderr(),
            "{landing:?}, {clients} clients, {total} connections: {per_client} bytes a client, \
             {per_connection:?} a connection; {time:?} each, {used:?} of it in the daemons"
        );
    };
    if is_long() {
        report();
    }
    assert!(per_client < 256 << 10, "{per_client} bytes a client");
    wait_until("under 32 KiB a connection", || {
        per_connection().iter().all(|each| *each < 32 << 10)
    });
    assert_eq!((hub.clients().len(), hub.connections().len()), (clients, total));
    used
}

fn a_crowd_connects_to_one_listener(landing: Landing) {
    let clients = scaled(30, 1000);
    if !may_open(clients * (PER_CLIENT + 6)) {
        return;
    }
    let many = crowd(landing, clients);
    if is_long() {
        let few = crowd(landing, clients / 10);
        assert!(many <= few * 3 / 2, "{many:?} a connection, but {few:?} with a tenth of them");
    }
}

#[test]
fn a_crowd_of_staged_clients_connects_to_one_listener() {
    a_crowd_connects_to_one_listener(Landing::Staged);
}

#[test]
fn a_crowd_of_direct_clients_connects_to_one_listener() {
    a_crowd_connects_to_one_listener(Landing::Direct);
}

#[test]
fn all_to_all_through_a_small_pool() {
    // Each client sends several times its pool at once, and takes as much in.
    let (count, len) = scaled((12, 300_000), (64, 150_000));
    if !may_open(count * (count + 6)) {
        return;
    }
    let daemons = [(); 2].map(|()| on_tcp().set("buffer_pool_mb", 1).start());
    let mut members: Vec<_> = (0..count)
        .map(|me| Member::new(&daemons[me % 2], Landing::Staged, 2 * count * len))
        .collect();
    let service = |member: usize| 100 + member as u16;
    let listeners: Vec<_> = (0..count).map(|me| members[me].listen(service(me), count)).collect();

    // Each dials those before it and accepts those after it.
    let mut peers = vec![Vec::new(); count];
    for (me, member) in members.iter_mut().enumerate() {
        for other in 0..me {
            member.dial(&daemons[other % 2], service(other), &[me as u8]);
            peers[me].push(other);
        }
    }
    for (me, member) in members.iter_mut().enumerate() {
        for _ in me + 1..count {
            let incoming = listeners[me].wait(patience()).unwrap();
            peers[me].push(incoming.peer().private[0].into());
            incoming.start_accept(member.add(), &[]).unwrap();
        }
    }
    members.iter().for_each(|member| member.expect_established(count - 1));

    let noise = pattern(3, len + count * count);
    let message = |from: usize, to: usize| &noise[from * count + to..][..len];
    let slot = |index: usize| index * len..(index + 1) * len;
    // All sends are posted before any receive, so that every pool fills.
    for (me, member) in members.iter().enumerate() {
        for (connection, &other) in member.connections.iter().zip(&peers[me]) {
            member.region.write(slot(other).start, message(me, other));
            connection.post(Work::send(member.region.slice(slot(other)))).unwrap();
        }
    }
    for (me, member) in members.iter().enumerate() {
        for (connection, &other) in member.connections.iter().zip(&peers[me]) {
            connection.receive(0, member.region.slice(slot(count + other))).unwrap();
        }
    }
    for (me, member) in members.iter().enumerate() {
        member.expect_completed(2 * (count - 1));
        for &other in &peers[me] {
            assert!(member.bytes(slot(count + other).start, len) == message(other, me));
        }
    }
}
