//! Counts what a thread asks of the allocator and of the kernel while it posts and polls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::*;
use crate::harness::skip;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

static YIELDS: AtomicU64 = AtomicU64::new(0);
static EMPTY_POLLS: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Counts every later system call of this thread, by a seccomp filter that reports each to another
/// thread, which lets it go on. Reading the clock is left out: where it is a call at all, that is
/// the machine's choice. Yields are counted apart.
fn count_system_calls() -> std::io::Result<Arc<AtomicU64>> {
    let (count, reports) =
        (Arc::new(AtomicU64::new(0)), Arc::new(OnceLock::<Option<OwnedFd>>::new()));
    let (counter, source) = (count.clone(), reports.clone());
    std::thread::spawn(move || {
        // The other thread can make no call to wake us, since we would have to let that through.
        let fd = crate::harness::wait_for("the filter", || source.get()).as_ref()?.as_raw_fd();
        let mut ready = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: each call is given the structure that it is defined with, a report zeroed.
        unsafe {
            while libc::poll(&mut ready, 1, -1) < 0 || ready.revents & libc::POLLHUP == 0 {
                let mut report: libc::seccomp_notif = std::mem::zeroed();
                if libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut report) == 0 {
                    match i64::from(report.data.nr) {
                        libc::SYS_clock_gettime => 0,
                        libc::SYS_sched_yield => YIELDS.fetch_add(1, SeqCst),
                        _ => counter.fetch_add(1, SeqCst),
                    };
                    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                    let answer =
                        libc::seccomp_notif_resp { id: report.id, val: 0, error: 0, flags };
                    libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer);
                }
            }
        }
        Some(())
    });
    nix::sys::prctl::set_no_new_privs()?;
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut rule = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &raw mut rule };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program is valid, and the descriptor that comes back is new.
    let fd = unsafe {
        let fd = libc::syscall(libc::SYS_seccomp, mode, flags, &program);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32))
    };
    let error = std::io::Error::last_os_error();
    reports.get_or_init(|| fd).as_ref().map(|_| count).ok_or(error)
}

const WINDOW: u64 = 1024;
const WINDOWS: u64 = 20;

#[test]
fn posting_and_polling_allocate_nothing_and_make_no_call_per_request() {
    // A daemon that polls is always awake.
    let daemon = Daemon::builder().set("mcm_op_poll", 1).set("workers", 1).start();
    let (near, far) = (domain(&daemon, Landing::Direct), domain(&daemon, Landing::Direct));
    let depths = ConnectionOptions::default().depths(WINDOW as u32, 1);
    let [connection, passive] = [&near, &far].map(|domain| domain.connection(&depths).unwrap());
    let target = far.region(4096, MemoryKind::Shared, Access::all()).unwrap();
    let [shared, ordinary] = [MemoryKind::Shared, MemoryKind::Ordinary]
        .map(|kind| near.region(8, kind, Access::empty()).unwrap());
    let mut buffers = near.buffer(8 * WINDOW as usize, MemoryKind::Shared).unwrap().into_chunks(8);
    let post = |buffers: &mut Vec<Buffer>| {
        for id in 0..WINDOW {
            let work = match id % 6 {
                0 => Work::write(shared.slice(0..8), target.remote(0)),
                1 => Work::write(ordinary.slice(0..8), target.remote(0)),
                2 => Work::write(b"inline", target.remote(0)),
                3 => Work::write(buffers.pop().unwrap(), target.remote(0)),
                4 => Work::read(buffers.pop().unwrap(), target.remote(0)),
                _ => Work::fetch_add(target.remote(8), 1),
            };
            connection.post(work.id(id)).unwrap();
        }
    };
    // Reading the environment can allocate, so it stays out of what is counted.
    let patience = patience();
    let collect = |buffers: &mut Vec<Buffer>| {
        let deadline = Instant::now() + patience;
        for id in 0..WINDOW {
            let done = std::iter::repeat_with(|| connection.poll().unwrap())
                .inspect(|done| _ = EMPTY_POLLS.fetch_add(done.is_none().into(), SeqCst))
                .find(|done| done.is_some() || Instant::now() > deadline);
            let done = done.flatten().unwrap().ok().unwrap();
            assert_eq!(done.id, id);
            buffers.extend(done.buffer);
        }
    };

    // Let every queue grow to its depth once.
    post(&mut buffers);
    join(&connection, &far, &passive);
    crate::harness::wait_until("the first window", || daemon.counter("requests") >= WINDOW);
    near.client().query().unwrap();
    collect(&mut buffers);

    let measure = || {
        let calls = match count_system_calls() {
            Ok(calls) => calls,
            Err(error) => {
                return skip(&format!("it needs seccomp with user notification: {error}"));
            }
        };
        let counts = || (calls.load(SeqCst), ALLOCATIONS.get());
        let before = counts();
        std::hint::black_box((nix::unistd::getppid(), Box::new(0u8)));
        assert!(counts().0 > before.0 && counts().1 > before.1, "the counters do not count");

        EMPTY_POLLS.store(0, SeqCst);
        let (before, start) = (counts(), Instant::now());
        for _ in 0..WINDOWS {
            post(&mut buffers);
            collect(&mut buffers);
        }
        let (calls, allocations) = (counts().0 - before.0, counts().1 - before.1);
        // What calls there are go with time, not with requests: a look for a dead daemon every
        // 20 ms, and a doorbell each time that the scheduler kept us away for 2 ms.
        let elapsed = start.elapsed().as_millis() as u64;
        println!("{} requests in {elapsed} ms: {calls} system calls", WINDOW * WINDOWS);
        assert_eq!(allocations, 0);
        assert!(calls <= elapsed / 20 + elapsed / 2 + 4, "{calls} system calls in {elapsed} ms");
        assert!(YIELDS.load(SeqCst) <= EMPTY_POLLS.load(SeqCst), "only an empty poll may yield");

        let yields = YIELDS.load(SeqCst);
        (0..100).for_each(|_| assert!(connection.poll().unwrap().is_none()));
        assert!(YIELDS.load(SeqCst) > yields, "a thread that spins keeps the core");
    };
    std::thread::scope(|scope| drop(scope.spawn(measure)));
}
