//! Programs that check every byte, completion and atomic, for as long as they are told to go on.

use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::thread::Scope;

use mix_client::*;

use crate::harness::{Daemon, fabric, patience, wait_until};

/// Lengths that travel in an entry, in the eager buffer, in one fragment, and in several.
const LENGTHS: [usize; 5] = [8, 90, 3000, 40_000, 300_000];
const MOST: usize = 300_000;
/// The sends, and the atomics, of one round.
const SENDS: usize = 4;
const ATOMICS: u64 = 70;

pub fn domain(daemon: &Daemon, landing: Landing) -> Domain {
    daemon.attach().unwrap().domain(landing).unwrap()
}

fn new_service() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(100);
    NEXT.fetch_add(1, SeqCst)
}

pub fn listen(domain: &Domain) -> (Listener, u16) {
    let service = new_service();
    (domain.listen(service, &ListenOptions::default()).unwrap(), service)
}

/// Connects `active` to `passive`, which belongs to `far`.
pub fn join(active: &Connection, far: &Domain, passive: &Connection) {
    let (listener, service) = listen(far);
    let options = ConnectOptions::default().timeout(patience());
    active.start_connect(far.client().info().listen, service, &options).unwrap();
    listener.wait(patience()).unwrap().accept(passive, &[]).unwrap();
    active.wait_connected(patience()).unwrap();
}

pub fn connect(near: &Domain, far: &Domain) -> [Connection; 2] {
    let [active, passive] =
        [near, far].map(|domain| domain.connection(&Default::default()).unwrap());
    join(&active, far, &passive);
    [active, passive]
}

fn pair(near: &Domain, far: &Domain) -> [Connection; 2] {
    let [one, other] = [near, far].map(|domain| domain.connection(&Default::default()).unwrap());
    one.pair(other.address().unwrap()).unwrap();
    other.pair(one.address().unwrap()).unwrap();
    [one, other]
}

#[track_caller]
pub fn next(connection: &Connection) -> Completion {
    connection.wait(patience()).unwrap().ok().unwrap()
}

/// One message arrives whole.
#[track_caller]
pub fn exchange(from: &Connection, (far, to): (&Domain, &Connection), text: &[u8]) {
    to.receive(1, far.buffer(text.len(), MemoryKind::Ordinary).unwrap()).unwrap();
    from.post(Work::send(text)).unwrap();
    assert_eq!(next(to).data(), text);
    next(from);
}

fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn holds(region: &Region, offset: usize, expected: &[u8]) -> bool {
    let mut found = vec![0; expected.len()];
    region.read(offset, &mut found);
    found == expected
}

/// Where a stream's receives are posted, and where they complete.
enum Receiver {
    Own,
    Shared(SharedReceives, Queue),
}

/// Writes, reads, atomics and sends from one end of a connection to the other.
struct Stream {
    ends: [Connection; 2],
    receiver: Receiver,
    /// Each has a part for the write, for the read, and for each send.
    local: Region,
    remote: Region,
    counter: Region,
}

impl Stream {
    fn new(
        [near, far]: [&Domain; 2],
        ends: [Connection; 2],
        receiver: Receiver,
        kind: MemoryKind,
    ) -> Self {
        let region = |domain: &Domain, len| domain.region(len, kind, Access::all()).unwrap();
        let (local, remote) = (region(near, (2 + SENDS) * MOST), region(far, (2 + SENDS) * MOST));
        Self { ends, receiver, local, remote, counter: region(far, 8) }
    }

    fn round(&self, round: u64) {
        let (Self { local, remote, .. }, [from, to]) = (self, &self.ends);
        let data: Vec<_> = (0..2 + SENDS)
            .map(|part| bytes(round << 8 | part as u64, LENGTHS[fastrand::usize(..LENGTHS.len())]))
            .collect();
        let range = |part: usize| part * MOST..part * MOST + data[part].len();
        for (part, bytes) in data.iter().enumerate() {
            (if part == 1 { remote } else { local }).write(part * MOST, bytes);
        }
        let mut work = vec![
            Work::write(local.slice(range(0)), remote.remote(0)),
            Work::read(local.slice(range(1)), remote.remote(MOST)),
        ];
        work.extend((0..ATOMICS).map(|_| Work::fetch_add(self.counter.remote(0), 1)));
        work.extend((2..2 + SENDS).map(|part| Work::send(local.slice(range(part)))));
        let count = work.len() as u64;
        work.into_iter().zip(0..).for_each(|(work, id)| from.post(work.id(id)).unwrap());
        // One receive at a time, so that sends wait for theirs.
        for (part, bytes) in data.iter().enumerate().skip(2) {
            let done = self.receive(to, part as u64, remote.slice(part * MOST..(part + 1) * MOST));
            assert_eq!((done.id, done.len), (part as u64, bytes.len()));
            assert!(holds(remote, part * MOST, bytes), "a message is wrong");
            if part == 2 {
                assert!(holds(remote, 0, &data[0]), "a write is lost");
                remote.write(0, &[0; 8]);
            }
        }
        for id in 0..count {
            let done = next(from);
            assert_eq!(done.id, id, "a completion is lost or repeated");
            if (2..2 + ATOMICS).contains(&id) {
                assert_eq!(done.value, round * ATOMICS + id - 2, "an atomic is lost or repeated");
            }
        }
        assert!(holds(local, MOST, &data[1]), "a read is wrong");
        assert!(holds(remote, 0, &[0; 8]), "a write has landed twice");
    }

    fn receive(&self, to: &Connection, id: u64, into: Slice<'_>) -> Completion {
        let Receiver::Shared(receives, queue) = &self.receiver else {
            to.receive(id, into).unwrap();
            return next(to);
        };
        receives.receive(id, into).unwrap();
        loop {
            match queue.wait(patience()).unwrap() {
                Event::Completed(done) => return done.ok().unwrap(),
                Event::Established { .. } => {}
                other => panic!("{other:?}"),
            }
        }
    }
}

/// The threads of the programs, and how many rounds each has done.
#[derive(Default)]
pub struct Traffic {
    stop: AtomicBool,
    rounds: std::sync::Mutex<Vec<std::sync::Arc<AtomicU64>>>,
    failed: AtomicBool,
}

/// Tells the others when its thread panics, and so stops them.
struct Alarm<'a>(&'a Traffic);

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.0.failed.fetch_or(std::thread::panicking(), SeqCst);
        self.0.stop.store(true, SeqCst);
    }
}

impl Traffic {
    /// Calls `during` while every kind of program runs between the daemons, which share a port.
    pub fn run(daemons: [&Daemon; 2], during: impl FnOnce(&Self)) {
        let traffic = Self::default();
        std::thread::scope(|scope| {
            let _alarm = Alarm(&traffic);
            traffic.start(scope, daemons);
            traffic.wait_for_a_round();
            during(&traffic);
            traffic.wait_for_a_round();
        });
    }

    /// Waits until every program has got on.
    pub fn wait_for_a_round(&self) {
        for rounds in self.rounds.lock().unwrap().iter() {
            let before = rounds.load(SeqCst);
            wait_until("a round of traffic", || {
                rounds.load(SeqCst) > before || self.failed.load(SeqCst)
            });
        }
        assert!(!self.failed.load(SeqCst), "a program has failed");
    }

    fn spawn<'a>(
        &'a self,
        scope: &'a Scope<'a, '_>,
        name: String,
        round: impl Fn(u64) + Send + 'a,
    ) {
        let rounds = std::sync::Arc::new(AtomicU64::new(0));
        self.rounds.lock().unwrap().push(rounds.clone());
        let work = move || {
            let _alarm = Alarm(self);
            while !self.stop.load(SeqCst) {
                round(rounds.load(SeqCst));
                rounds.fetch_add(1, SeqCst);
            }
        };
        std::thread::Builder::new().name(name).spawn_scoped(scope, work).unwrap();
    }

    fn start<'a>(&'a self, scope: &'a Scope<'a, '_>, [a, b]: [&Daemon; 2]) {
        use Landing::{Direct, Staged};
        use MemoryKind::{Ordinary, Shared};
        let streams = [
            ("listener", (a, Staged), (b, Staged), Ordinary),
            ("number", (b, Staged), (a, Staged), Shared),
            ("number", (a, Staged), (a, Staged), Ordinary),
            ("shared queue", (b, Staged), (a, Staged), Ordinary),
            ("listener", (a, Direct), (b, Direct), Shared),
            ("listener", (a, Direct), (b, Staged), Shared),
            ("shared queue", (a, Staged), (b, Direct), Shared),
        ];
        for (way, near, far, kind) in streams {
            let name = format!("{way}, {:?} to {:?}, {kind:?}", near.1, far.1);
            if fabric() != "tcp" && [near.1, far.1].contains(&Direct) {
                continue;
            }
            let [near, far] = [near, far].map(|(daemon, landing)| domain(daemon, landing));
            let (ends, receiver) = match way {
                "number" if super::share_a_port(&near, &far) => (pair(&near, &far), Receiver::Own),
                "shared queue" => {
                    let queue = far.client().queue().unwrap();
                    let receives = far.shared_receives(4, &queue).unwrap();
                    let passive =
                        far.connection(&ConnectionOptions::default().shared_receives(&receives));
                    let ends = [near.connection(&Default::default()).unwrap(), passive.unwrap()];
                    join(&ends[0], &far, &ends[1]);
                    (ends, Receiver::Shared(receives, queue))
                }
                _ => (connect(&near, &far), Receiver::Own),
            };
            let stream = Stream::new([&near, &far], ends, receiver, kind);
            self.spawn(scope, name, move |round| stream.round(round));
        }
        let [near, far] = [a, b].map(|daemon| domain(daemon, Staged));
        let by_number = super::share_a_port(&near, &far);
        self.spawn(scope, "connects".into(), move |round| {
            let [one, other] =
                if by_number && round % 2 == 1 { pair(&near, &far) } else { connect(&near, &far) };
            exchange(&one, (&far, &other), &round.to_ne_bytes());
            one.disconnect().unwrap();
        });
        let domains = [a, if by_number { b } else { a }].map(|daemon| domain(daemon, Staged));
        let ends = domains
            .each_ref()
            .map(|domain| domain.datagram_endpoint(7, &Default::default()).unwrap());
        self.spawn(scope, "datagrams".into(), move |round| {
            let (from, to) = (round as usize % 2, 1 - round as usize % 2);
            ends[to]
                .receive(0, domains[to].buffer(DatagramEndpoint::HEADER + 8, Ordinary).unwrap())
                .unwrap();
            let destination = Destination { peer: ends[to].address().unwrap(), qkey: 7 };
            ends[from].post(Work::send(&round.to_ne_bytes()), &destination).unwrap();
            ends[from].wait(patience()).unwrap().ok().unwrap();
            assert_eq!(
                ends[to].wait(patience()).unwrap().ok().unwrap().data(),
                round.to_ne_bytes()
            );
        });
    }
}
