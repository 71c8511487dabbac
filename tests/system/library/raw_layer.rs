//! What the raw layer offers to front ends: the states of verbs, notifiers, accessors and contexts.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mix_client::raw::{
    Arm, Data, Item, Object, Op, Post, Receive, ReceiveQueue, Segment, VerbsState,
};
use nix::sys::signal::Signal;

use super::*;
use crate::harness::wait_until;

/// A queue pair that keeps the rules of verbs, with a queue for its completions.
struct Rig {
    client: raw::Client,
    domain: u32,
    queue: u32,
    qp: u32,
}

impl Rig {
    fn new(client: &raw::Client) -> Self {
        let domain = client.create_domain(Landing::Staged).unwrap();
        let [queue, event_queue] = [(); 2].map(|()| client.create_queue().unwrap());
        let (send_queue, receive_queue, srq) = (queue, queue, None);
        let options = raw::QpOptions {
            send_depth: 2,
            receive_depth: 2,
            srq,
            send_queue,
            receive_queue,
            event_queue,
        };
        let qp = client.create_verbs_qp(domain, &options, false).unwrap();
        Self { client: client.clone(), domain, queue, qp }
    }

    /// One that is connected to itself.
    fn looped(client: &raw::Client) -> Self {
        let rig = Self::new(client);
        client.make_ready(rig.qp, &rig.to_itself()).unwrap();
        rig
    }

    fn to_itself(&self) -> QpAttributes {
        QpAttributes { peer: self.client.qp_address(self.qp).unwrap(), ..Default::default() }
    }

    fn post(&self, op: Op, data: Data<'_>, solicited: bool) -> Result<()> {
        self.client.post(&Post {
            qp: self.qp,
            id: 0,
            op,
            data,
            signaled: true,
            fence: false,
            solicited,
        })
    }

    fn send(&self, solicited: bool) -> Result<()> {
        self.post(Op::Send, Data::Segments(&[]), solicited)
    }

    fn receive(&self, segments: &[Segment]) -> Result<()> {
        self.client.post_receive(&Receive { queue: ReceiveQueue::Qp(self.qp), id: 0, segments })
    }

    fn status(&self) -> Status {
        match self.client.wait(self.queue, Some(patience())).unwrap() {
            Item::Completion(done) => done.status,
            other => panic!("{other:?}"),
        }
    }
}

fn open(daemon: &Daemon) -> raw::Client {
    raw::Client::open(&options(daemon)).unwrap()
}

#[test]
fn a_verbs_queue_pair_keeps_its_rules_and_a_reset_leaves_nothing_behind() {
    let daemon = Daemon::start();
    let rig = Rig::new(&open(&daemon));
    let modify = |state| rig.client.modify_qp(rig.qp, state, &rig.to_itself());
    let refused = |result: Result<()>| assert_eq!(result.unwrap_err().kind(), ErrorKind::Invalid);
    for _ in 0..2 {
        refused(rig.receive(&[]));
        refused(modify(VerbsState::ReadyToReceive));
        modify(VerbsState::Init).unwrap();
        (0..2).for_each(|_| rig.receive(&[]).unwrap());
        modify(VerbsState::ReadyToReceive).unwrap();
        refused(rig.send(false));
        modify(VerbsState::ReadyToSend).unwrap();
        rig.send(false).unwrap();
        assert_eq!([rig.status(), rig.status()], [Status::SUCCESS; 2]);

        let nowhere = Op::Write(Remote { addr: 8, key: 1 });
        rig.post(nowhere, Data::Inline(b"x"), false).unwrap();
        rig.client.wait_any(&[rig.queue], 2, Some(patience())).unwrap();
        assert_eq!(rig.client.verbs_state(rig.qp), Ok(VerbsState::Error));
        rig.send(false).unwrap();
        modify(VerbsState::Reset).unwrap();
        assert_eq!(rig.client.queue_len(rig.queue), Ok(0));
    }
}

#[test]
fn an_armed_queue_fires_once_with_no_call_and_entries_carry_their_context() {
    let daemon = Daemon::start();
    let rig = Rig::looped(&open(&daemon));
    let (client, (fired, firings)) = (&rig.client, mpsc::channel());
    assert_eq!(client.arm(rig.queue, Arm::Next).unwrap_err().kind(), ErrorKind::Invalid);
    client.set_context(Object::Qp(rig.qp), 77).unwrap();
    let notifier = move |entry: &raw::Entry| fired.send((entry.context, entry.qp_number)).unwrap();
    client.set_notifier(rig.queue, Some(Box::new(notifier))).unwrap();
    let expected = (77, client.qp_number(rig.qp).unwrap());
    for (arm, solicited, fires) in [
        (None, true, false),
        (Some(Arm::Next), false, true),
        (None, true, false),
        (Some(Arm::Solicited), false, false),
        (None, true, true),
    ] {
        if let Some(arm) = arm {
            client.arm(rig.queue, arm).unwrap();
        }
        rig.receive(&[]).and_then(|()| rig.send(solicited)).unwrap();
        if fires {
            assert_eq!(firings.recv_timeout(patience()), Ok(expected));
        }
        assert_eq!([rig.status(), rig.status()], [Status::SUCCESS; 2]);
        assert!(firings.try_recv().is_err(), "{arm:?} {solicited}");
    }
}

/// Copies as usual until it is told that its memory is gone.
#[derive(Debug, Default)]
struct Revocable(AtomicBool);

impl raw::Accessor for Revocable {
    unsafe fn read(&self, from: *const u8, to: *mut u8, len: usize) -> Result<(), i32> {
        // SAFETY: the caller's promise.
        unsafe { self.write(to, from, len) }
    }

    unsafe fn write(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), i32> {
        if self.0.load(Ordering::SeqCst) {
            return Err(libc::EFAULT);
        }
        // SAFETY: the caller's promise, and the test keeps its memory.
        unsafe { mix_shm::place(to, from, len) };
        Ok(())
    }

    unsafe fn atomic(&self, _: *mut u64, _: raw::Atomic) -> Result<u64, i32> {
        Err(libc::EFAULT)
    }
}

#[test]
fn every_access_to_a_region_goes_through_its_accessor_and_counts_from_its_iova() {
    const IOVA: u64 = 0x7000_0000;
    let daemon = Daemon::start();
    let client = open(&daemon);
    // Carried in the rings, and by copy jobs.
    for (len, failing) in [8, 20_000, 70_000]
        .into_iter()
        .flat_map(|len| ["source", "write", "receive"].map(|it| (len, it)))
    {
        let (rig, accessor) = (Rig::looped(&client), Arc::new(Revocable::default()));
        let memory = raw::Mapping::private(4 * u64::from(len)).unwrap();
        let register = |half: u64, access, guarded: bool| {
            let accessor = guarded.then(|| accessor.clone() as Arc<dyn raw::Accessor>);
            let options = raw::RegionOptions { access, iova: Some(IOVA), accessor };
            let size = 2 * len as usize;
            // SAFETY: the regions are revoked before the memory goes.
            unsafe {
                client.register_with(
                    rig.domain,
                    memory.at(half * size as u64, size),
                    size,
                    &options,
                )
            }
            .unwrap()
        };
        let rights = if failing == "receive" { Access::LOCAL_WRITE } else { Access::all() };
        let (from, to) = (
            register(0, Access::empty(), failing == "source"),
            register(1, rights, failing != "source"),
        );
        let [source, landing] =
            [from, to].map(|it| [client.segment(it.region, IOVA + u64::from(len), len)]);
        let transfer = |byte| {
            memory.place(len.into(), &vec![byte; len as usize]);
            let op = match failing {
                "receive" => rig.receive(&landing).map(|()| Op::Send).unwrap(),
                _ => Op::Write(Remote { addr: IOVA + u64::from(len), key: to.key }),
            };
            rig.post(op, Data::Segments(&source), false).unwrap();
            let statuses: Vec<_> =
                (0..=usize::from(op == Op::Send)).map(|_| rig.status()).collect();
            let mut landed = vec![0; len as usize];
            memory.read(3 * u64::from(len), &mut landed);
            (statuses.iter().all(|status| status.is_ok()), landed == vec![1; len as usize])
        };
        assert_eq!(transfer(1), (true, true), "{failing} {len}");
        accessor.0.store(true, Ordering::SeqCst);
        assert_eq!(transfer(2), (false, true), "{failing} {len}");
        [from, to].iter().for_each(|it| client.revoke(it.region).unwrap());
    }
}

/// An accessor runs under its queue pair's lock, which lets a test hold that for as long as it likes.
#[derive(Debug)]
struct Stuck(std::sync::Barrier);

impl raw::Accessor for Stuck {
    unsafe fn read(&self, _: *const u8, _: *mut u8, _: usize) -> Result<(), i32> {
        (0..2).for_each(|_| _ = self.0.wait());
        Err(libc::EFAULT)
    }

    unsafe fn write(&self, _: *mut u8, _: *const u8, _: usize) -> Result<(), i32> {
        Err(libc::EFAULT)
    }

    unsafe fn atomic(&self, _: *mut u64, _: raw::Atomic) -> Result<u64, i32> {
        Err(libc::EFAULT)
    }
}

#[test]
fn a_thread_that_is_stuck_in_a_post_holds_up_no_other_queue() {
    let daemon = Daemon::start();
    let client = open(&daemon);
    // The first has no peer, so the daemon has nothing to say about it and nothing to fetch.
    let (stuck, free) = (Rig::new(&client), Rig::looped(&client));
    let [send_queue, receive_queue, event_queue] = [stuck.queue; 3];
    let options = raw::QpOptions { send_queue, receive_queue, event_queue, ..Default::default() };
    let qp = client.create_verbs_qp(stuck.domain, &options, true).unwrap();
    client.make_ready(qp, &Default::default()).unwrap();
    let accessor = Arc::new(Stuck(std::sync::Barrier::new(2)));
    let options = raw::RegionOptions { accessor: Some(accessor.clone()), ..Default::default() };
    // SAFETY: the accessor touches nothing.
    let region =
        unsafe { client.register_with(stuck.domain, 4096 as _, 8, &options) }.unwrap().region;
    let to = Destination { peer: client.qp_address(qp).unwrap(), qkey: 0 };
    let (done, progress) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (op, data) = (Op::Send, Data::Segments(&[Segment { region, len: 8, offset: 0 }]));
            let post = Post { qp, id: 0, op, data, signaled: true, fence: false, solicited: false };
            client.post_datagram(&post, &to).unwrap();
        });
        accessor.0.wait();
        scope.spawn(|| {
            for _ in 0..100 {
                free.receive(&[]).and_then(|()| free.send(false)).unwrap();
                assert_eq!([free.status(), free.status()], [Status::SUCCESS; 2]);
            }
            done.send(()).unwrap();
        });
        let finished = progress.recv_timeout(patience());
        accessor.0.wait();
        finished.unwrap();
    });
    assert_eq!(stuck.status(), Status::LOCAL_PROTECTION);
}

#[test]
fn a_small_or_lone_send_from_ordinary_memory_is_copied_by_its_post_unless_it_is_fenced() {
    let daemon = Daemon::start();
    let [near, far] = [(); 2].map(|()| domain(&daemon, Landing::Staged));
    let (active, passive) = connect(&near, &far);
    let source = near.region(65_537, MemoryKind::Ordinary, Access::empty()).unwrap();
    // Of two long ones, the second finds the first outstanding.
    for (len, fenced, expected) in [
        (8192, false, [1, 1]),
        (8193, false, [1, 2]),
        (65_536, false, [1, 2]),
        (65_537, false, [2, 2]),
        (8, true, [2, 2]),
        (20_000, false, [1, 2]),
    ] {
        source.write(0, &[1; 65_537]);
        // Until the batch ends, the daemon knows nothing of the requests.
        let mut batch = active.batch();
        for last in [false, true] {
            passive.receive(0, far.buffer(len, MemoryKind::Ordinary).unwrap()).unwrap();
            let work = Work::send(source.slice(0..len)).id(last.into());
            let work = if last { work } else { work.unsignaled() };
            batch.post(if fenced { work.fence() } else { work }).unwrap();
        }
        source.write(0, &[2; 65_537]);
        drop(batch);
        for expected in expected {
            assert!(passive.wait(patience()).unwrap().data() == vec![expected; len], "{len}");
        }
        assert_eq!(active.wait(patience()).unwrap().ok().unwrap().id, 1);
    }
}

#[test]
fn a_buffer_that_a_lost_daemon_may_still_write_comes_back_as_a_copy() {
    let mut daemon = Daemon::start();
    let domain = domain(&daemon, Landing::Direct);
    let connection = domain.connection(&Default::default()).unwrap();
    let mut buffer = domain.buffer(16, MemoryKind::Shared).unwrap().split_off(8);
    buffer.fill(5);
    let shared = buffer.as_ptr();
    connection.receive(1, buffer).unwrap();
    daemon.signal(Signal::SIGSTOP);
    assert_eq!(connection.wait(Duration::from_millis(30)).unwrap_err().kind(), ErrorKind::TimedOut);
    daemon.kill();
    wait_until("the loss", || domain.client().query().is_err());
    let buffer = connection.wait(patience()).unwrap().buffer.unwrap();
    assert_eq!(*buffer, [5; 8]);
    assert_ne!(buffer.as_ptr(), shared);
}
