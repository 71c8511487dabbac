//! Adoption, seen from the program and from a second mapping that stands in for the daemon.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mix_client::adopt::Adoption;
use mix_shm::Mapping;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

const PAGE: usize = 4096;

/// Adopted heap pages hold other tests' data too, and some tests count on free addresses.
fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn adopt<T>(at: *const T, len: usize) -> std::io::Result<Adoption> {
    // SAFETY: each test keeps its memory mapped while pages move.
    unsafe { Adoption::new(at as *mut u8, len) }
}

/// The daemon's side of an adoption.
struct View(Mapping, u64);

impl View {
    fn of(adoption: &Adoption) -> Self {
        Self(Mapping::shared(vec![adoption.piece().unwrap()]).unwrap(), adoption.offset())
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.0.word(self.1 + 8 * index as u64)
    }
}

fn words(count: usize) -> Vec<AtomicU64> {
    (0..count as u64).map(AtomicU64::new).collect()
}

fn round_trip(words: &[AtomicU64]) {
    let last = words.len() - 1;
    words.iter().zip(100..).for_each(|(word, value)| word.store(value, SeqCst));
    let adoption = adopt(words.as_ptr(), size_of_val(words)).unwrap();
    let view = View::of(&adoption);
    assert!((0..=last).all(|index| view.word(index).load(SeqCst) == 100 + index as u64));
    view.word(last).store(1, SeqCst);
    words[0].store(2, SeqCst);
    assert_eq!((words[last].load(SeqCst), view.word(0).load(SeqCst)), (1, 2));
    drop(adoption);
    view.word(last).store(3, SeqCst);
    assert_eq!((words[0].load(SeqCst), words[last].load(SeqCst)), (2, 1));
    assert!((1..last).all(|index| words[index].load(SeqCst) == 100 + index as u64));
}

/// Runs `body` in a forked child.
fn in_child(body: impl FnOnce() -> bool) -> WaitStatus {
    // SAFETY: the child runs only `body`, and glibc keeps its allocator usable there.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => waitpid(child, None).unwrap(),
        ForkResult::Child => {
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            // SAFETY: it ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!passed.unwrap_or(false))) }
        }
    }
}

fn assert_passes_in_child(body: impl FnOnce() -> bool) {
    let status = in_child(body);
    assert!(matches!(status, WaitStatus::Exited(_, 0)), "{status:?}");
}

fn map(at: usize, len: usize, protection: i32, flags: i32) -> *mut AtomicU64 {
    // SAFETY: a fixed address is only ever one that the test mapped itself.
    let at = unsafe { libc::mmap(at as _, len, protection, flags | libc::MAP_ANONYMOUS, -1, 0) };
    assert_ne!(at, libc::MAP_FAILED);
    at.cast()
}

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

#[test]
fn heap_static_and_stack_memory_move_out_and_back() {
    static ZEROED: [AtomicU64; 2000] = [const { AtomicU64::new(0) }; 2000];
    static INITIALISED: [AtomicU64; 2000] = [const { AtomicU64::new(7) }; 2000];
    let _alone = alone();
    round_trip(&words(3));
    round_trip(&words(700_000));
    round_trip(&ZEROED);
    round_trip(&INITIALISED);
    round_trip(&[const { AtomicU64::new(0) }; 3]);
    round_trip(&[const { AtomicU64::new(0) }; 2000]);
}

#[test]
fn thread_local_memory_moves_too() {
    thread_local!(static LOCAL: [AtomicU64; 4] = const { [const { AtomicU64::new(0) }; 4] });
    let _alone = alone();
    LOCAL.with(|words| round_trip(words));
}

#[test]
fn a_page_stays_shared_until_its_last_adoption_ends() {
    let _alone = alone();
    let words = words(4096);
    let first = adopt(&words[0], 8 * 2500).unwrap();
    let second = adopt(&words[1500], 8 * 2500).unwrap();
    let (one, two) = (View::of(&first), View::of(&second));
    one.word(2000).store(1, SeqCst);
    assert_eq!((two.word(500).load(SeqCst), words[2000].load(SeqCst)), (1, 1));
    drop(first);
    two.word(0).store(2, SeqCst);
    one.word(0).store(3, SeqCst);
    assert_eq!((words[1500].load(SeqCst), words[0].load(SeqCst)), (2, 0));
}

/// Adds one, and says so.
fn increment(word: &AtomicU64) -> u64 {
    word.fetch_add(1, SeqCst);
    1
}

fn count_while_moving(words: &[AtomicU64]) -> bool {
    let stop = AtomicBool::new(false);
    let before: u64 = words.iter().map(|word| word.load(SeqCst)).sum();
    let added: u64 = std::thread::scope(|scope| {
        let count = || {
            let each = words.iter().step_by(61).cycle().take_while(|_| !stop.load(SeqCst));
            each.map(increment).sum::<u64>()
        };
        let writers = [scope.spawn(count), scope.spawn(count)];
        for _ in 0..40 {
            let seen = words[0].load(SeqCst);
            drop(adopt(words.as_ptr(), size_of_val(words)).unwrap());
            while words[0].load(SeqCst) == seen {
                std::thread::yield_now();
            }
        }
        stop.store(true, SeqCst);
        writers.map(|writer| writer.join().unwrap()).iter().sum()
    });
    words.iter().map(|word| word.load(SeqCst)).sum::<u64>() == before + added
}

#[test]
fn no_write_of_another_thread_is_lost() {
    let _alone = alone();
    assert!(count_while_moving(&words(30_000)));
}

/// Makes `userfaultfd` fail in this process, as container runtimes do.
fn forbid_userfaultfd() {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_userfaultfd as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the program is valid, and the kernel copies it.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}

#[test]
fn no_write_is_lost_without_userfaultfd() {
    let _alone = alone();
    assert_passes_in_child(|| {
        forbid_userfaultfd();
        round_trip(&[const { AtomicU64::new(0) }; 3]);
        count_while_moving(&words(30_000))
    });
}

#[test]
fn a_real_fault_still_ends_the_program() {
    let _alone = alone();
    let status = in_child(|| {
        nix::sys::prctl::set_dumpable(false).unwrap();
        forbid_userfaultfd();
        round_trip(&words(3));
        // SAFETY: the store is meant to fault, in a child that does nothing else.
        unsafe { (*map(0, PAGE, libc::PROT_READ, libc::MAP_PRIVATE)).store(1, SeqCst) };
        true
    });
    assert!(matches!(status, WaitStatus::Signaled(_, Signal::SIGSEGV, _)), "{status:?}");
}

#[test]
fn a_forked_child_has_a_copy_of_its_own() {
    let _alone = alone();
    let (heap, stack) = (words(3000), [const { AtomicU64::new(5) }; 3]);
    let adoptions = [adopt(&heap[0], 8 * 3000).unwrap(), adopt(&stack[0], 8 * 3).unwrap()];
    let views = adoptions.each_ref().map(View::of);
    let intact = || {
        heap.iter().zip(0..).all(|(word, value)| word.load(SeqCst) == value)
            && stack.iter().all(|word| word.load(SeqCst) == 5)
    };
    assert_passes_in_child(|| {
        let inherited = intact();
        heap.iter().chain(&stack).for_each(|word| word.store(0, SeqCst));
        round_trip(&heap);
        inherited && adoptions[0].piece().is_err()
    });
    assert!(intact());
    for (view, word, index) in [(0, &heap[0], 0), (0, &heap[1500], 1500), (1, &stack[2], 2)] {
        views[view].word(index).store(77, SeqCst);
        assert_eq!(word.load(SeqCst), 77);
    }
}

#[test]
fn a_fork_loses_no_write_of_the_peer_or_of_another_thread() {
    let _alone = alone();
    let words = [0, 0].map(AtomicU64::new).into_iter().collect::<Vec<_>>();
    let adoption = adopt(&words[0], 16).unwrap();
    let (view, stop) = (View::of(&adoption), AtomicBool::new(false));
    let count = |word: &AtomicU64| {
        std::iter::repeat(word).take_while(|_| !stop.load(SeqCst)).map(increment).sum::<u64>()
    };
    let added = std::thread::scope(|scope| {
        let writers = [scope.spawn(|| count(view.word(0))), scope.spawn(|| count(&words[1]))];
        (0..20).for_each(|_| assert_passes_in_child(|| true));
        stop.store(true, SeqCst);
        writers.map(|writer| writer.join().unwrap())
    });
    assert_eq!([words[0].load(SeqCst), view.word(1).load(SeqCst)], added);
}

#[test]
fn memory_that_cannot_be_adopted_is_refused_with_the_reason() {
    let _alone = alone();
    let cases = [
        (map(0, PAGE, libc::PROT_READ, libc::MAP_PRIVATE), PAGE, "not writable"),
        (map(0, PAGE, READ_WRITE, libc::MAP_SHARED), PAGE, "shared mapping"),
        (PAGE as *mut AtomicU64, PAGE, "not mapped"),
        (PAGE as *mut AtomicU64, 0, "empty"),
        (PAGE as *mut AtomicU64, usize::MAX, "impossible"),
    ];
    for (at, len, reason) in cases {
        let error = adopt(at, len).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn memory_mapped_anew_under_an_adoption_is_not_mistaken_for_the_old() {
    let _alone = alone();
    let at = map(0, 2 * PAGE, READ_WRITE, libc::MAP_PRIVATE);
    let old = adopt(at, 2 * PAGE).unwrap();
    map(at as usize, 2 * PAGE, READ_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED);
    // SAFETY: the pages stay mapped for good.
    let words = unsafe { std::slice::from_raw_parts(at, 2 * PAGE / 8) };
    words[0].store(9, SeqCst);
    words[PAGE / 8].store(8, SeqCst);
    let new = adopt(at, PAGE).unwrap();
    assert_eq!(View::of(&new).word(0).load(SeqCst), 9);
    drop((old, new));
    assert_eq!((words[0].load(SeqCst), words[PAGE / 8].load(SeqCst)), (9, 8));
}

#[test]
fn realloc_of_an_adopted_block_keeps_its_contents() {
    let _alone = alone();
    let mut block = vec![7u8; 33 << 20];
    let adoption = adopt(block.as_ptr(), block.len()).unwrap();
    block.reserve(40 << 20);
    drop(adoption);
    assert!(block.iter().step_by(PAGE).all(|byte| *byte == 7));
}

#[test]
fn moving_back_frees_the_shared_pages() {
    let _alone = alone();
    let words = words(100_000);
    let adoption = adopt(&words[0], 8 * words.len()).unwrap();
    let piece = adoption.piece().unwrap();
    let blocks = || nix::sys::stat::fstat(&piece.fd).unwrap().st_blocks;
    assert!(blocks() > 0);
    drop(adoption);
    assert_eq!(blocks(), 0);
}

/// Maps two pages of a new file over `at`, shared.
fn map_file_over(at: *mut AtomicU64) -> std::fs::File {
    use std::os::fd::AsRawFd;
    let file = std::fs::File::from(mix_shm::sealed_memfd(c"theirs", 2 * PAGE as u64).unwrap());
    let flags = libc::MAP_SHARED | libc::MAP_FIXED;
    // SAFETY: the caller has mapped these pages for itself.
    let mapped = unsafe { libc::mmap(at.cast(), 2 * PAGE, READ_WRITE, flags, file.as_raw_fd(), 0) };
    assert_eq!(mapped, at.cast());
    file
}

#[test]
fn a_shared_mapping_that_replaced_adopted_pages_stays_shared() {
    use std::os::unix::fs::FileExt;
    let _alone = alone();
    let first = map(0, 4 * PAGE, READ_WRITE, libc::MAP_PRIVATE);
    // SAFETY: the four pages stay mapped, in one way or another.
    let [kept, theirs] = [0, 2].map(|page| unsafe { &*first.byte_add(page * PAGE) });
    kept.store(5, SeqCst);
    // It ends in the middle of a page, which a fork treats in a way of its own.
    let adoption = adopt(first, 2 * PAGE + 8).unwrap();
    let view = View::of(&adoption);
    let file = map_file_over(first.wrapping_byte_add(2 * PAGE));
    let in_file = || {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, 0).unwrap();
        u64::from_ne_bytes(bytes)
    };

    assert_eq!(adopt(theirs, 8).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_passes_in_child(|| theirs.swap(1, SeqCst) == 0 && kept.swap(6, SeqCst) == 5);
    assert_eq!((in_file(), theirs.swap(2, SeqCst), in_file()), (1, 1, 2));
    drop(adoption);
    theirs.store(3, SeqCst);
    assert_eq!(in_file(), 3);
    view.word(0).store(7, SeqCst);
    assert_eq!(kept.load(SeqCst), 5, "the pages that were still adopted did not move back");
}
