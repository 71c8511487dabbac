//! Learning from the kernel that memory was unmapped, by a call that we could not stand in for.
//!
//! A `userfaultfd` holds the thread that unmaps until we have read the event. We ask for no faults,
//! so it needs no rights. Many containers forbid it all the same, and we then do without.

use std::ffi::c_int;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use linux_raw_sys::general::procmap_query_flags::PROCMAP_QUERY_COVERING_OR_NEXT_VMA;
use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_UNMAP,
    UFFD_FEATURE_WP_ASYNC, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::IntoBytes;

use super::watch;

/// Without the first, `mremap` unregisters the mapping that the moved pages join. With the last,
/// mappings of every kind can be registered.
const FEATURES: u32 = UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_WP_ASYNC;
const PROCMAP_QUERY: u32 = 0xc068_6611;

/// Null until the first region, and again in a forked child, which must not use its parent's.
static MONITOR: AtomicPtr<Mutex<State>> = AtomicPtr::new(std::ptr::null_mut());
static IS_DISPLACED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
enum State {
    #[default]
    Untried,
    Running(Monitor),
    Unavailable,
}

struct Monitor {
    events: Arc<File>,
    maps: File,
}

/// Each of these requests takes a structure of whole words, whose size is part of its number.
fn ioctl<const N: usize>(
    file: &File,
    request: u32,
    mut words: [usize; N],
) -> nix::Result<[usize; N]> {
    assert_eq!(request as usize >> 16 & 0x3fff, size_of_val(&words));
    // SAFETY: the kernel reads and writes only `words`, in which we pass no pointer.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request.into(), words.as_mut_ptr()) })?;
    Ok(words)
}

impl Monitor {
    fn start(userfaultfd: fn(c_int) -> c_int) -> Option<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as c_int;
        // SAFETY: the descriptor is new.
        let events = unsafe { OwnedFd::from_raw_fd(Errno::result(userfaultfd(flags)).ok()?) };
        let maps = File::open("/proc/self/maps").ok()?.into();
        let [events, maps] = [events, maps].map(|fd| mix_shm::above_stdio(fd).map(File::from).ok());
        let (events, maps) = (events?, maps?);
        ioctl(&events, UFFDIO_API, [UFFD_API as usize, FEATURES as usize, 0]).ok()?;
        let monitor = Self { events: Arc::new(events), maps };
        // It needs Linux 6.11.
        monitor.mappings(0..usize::MAX).next()?;
        let (events, (started, has_started)) = (monitor.events.clone(), std::sync::mpsc::channel());
        let run = move || {
            mix_shm::preempt_when_woken();
            // From here on it frees nothing: it would wait for itself if that unmapped memory.
            drop(started);
            serve(&events);
        };
        mix_shm::spawn_helper("mpxy-unmaps", run).ok()?;
        let _: Result<(), _> = has_started.recv();
        Some(monitor)
    }

    /// The mappings that hold any of `range`, whole. Registering a part would cut one in two, and
    /// the program could no longer `mremap` it.
    fn mappings(&self, mut range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let mut query = [0; 13];
            (query[0], query[1], query[2]) =
                (size_of_val(&query), PROCMAP_QUERY_COVERING_OR_NEXT_VMA as usize, range.start);
            let [_, _, _, start, end, ..] = ioctl(&self.maps, PROCMAP_QUERY, query).ok()?;
            range.start = end;
            (start < range.end).then_some(start..end)
        })
    }
}

fn serve(mut events: &File) {
    loop {
        let mut waiting = [PollFd::new(events.as_fd(), PollFlags::POLLIN)];
        if poll(&mut waiting, PollTimeout::NONE).is_ok()
            && waiting[0].revents() != Some(PollFlags::POLLIN)
        {
            // The program has closed it.
            return;
        }
        // Reading lets the program go on, and map something else there.
        watch::lose_while_paused(|| {
            let mut message = [0usize; 4];
            events.read(message.as_mut_bytes()).ok().filter(|len| *len > 0)?;
            (u32::from(message.as_bytes()[0]) == UFFD_EVENT_UNMAP).then_some(message[1]..message[2])
        });
    }
}

fn state() -> Option<MutexGuard<'static, State>> {
    // SAFETY: it is never freed.
    let state = unsafe { MONITOR.load(SeqCst).as_ref() }?;
    Some(state.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Has the kernel report the unmapping of `range`, if it will. Call it before the range is watched.
pub fn follow(range: Range<usize>, userfaultfd: fn(c_int) -> c_int) {
    extern "C" fn in_child() {
        MONITOR.store(std::ptr::null_mut(), SeqCst);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handler only stores a word.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    if MONITOR.load(SeqCst).is_null() {
        let new = Box::into_raw(Box::default());
        let _ = MONITOR.compare_exchange(std::ptr::null_mut(), new, SeqCst, SeqCst);
    }
    let Some(mut state) = state().filter(|_| !IS_DISPLACED.load(SeqCst)) else { return };
    if let State::Untried = *state {
        *state = Monitor::start(userfaultfd).map_or(State::Unavailable, State::Running);
    }
    let State::Running(monitor) = &*state else { return };
    for mapping in monitor.mappings(range) {
        // This mode raises no fault, since we protect no page.
        let words = [mapping.start, mapping.len(), UFFDIO_REGISTER_MODE_WP as usize, 0];
        let _ = ioctl(&monitor.events, UFFDIO_REGISTER, words);
    }
    // An event that is still on its way may be about earlier memory at this address. While there
    // is one, the kernel refuses this call with `EAGAIN` before it looks at the empty range.
    while ioctl(&monitor.events, UFFDIO_WRITEPROTECT, [0; 3]) == Err(Errno::EAGAIN) {
        std::thread::yield_now();
    }
}

/// Gives every mapping up for good. One can have only one `userfaultfd`, and the program, or
/// libfabric, is about to make its own.
pub fn give_way() {
    if !IS_DISPLACED.swap(true, SeqCst)
        && let Some(state) = state()
        && let State::Running(monitor) = &*state
    {
        for mapping in monitor.mappings(0..usize::MAX) {
            let _ = ioctl(&monitor.events, UFFDIO_UNREGISTER, [mapping.start, mapping.len()]);
        }
    }
}
