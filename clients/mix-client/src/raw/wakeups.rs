//! Waking the threads of this process that wait for the client.
//!
//! One waiter at a time leads: it sleeps on the daemon's doorbell. The others follow: they sleep on
//! a futex, and are woken by topic.

use std::ops::{BitOr, BitOrAssign};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use nix::sys::eventfd::EventFd;
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};

use crate::error::{Error, Result};

/// What a thread waits for, or what has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Topics(u32);

impl Topics {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u32::MAX);
    pub const REPLY: Self = Self(1 << 27);
    pub const CONNECTIONS: Self = Self(1 << 28);
    /// Room in the submission ring.
    pub const ROOM: Self = Self(1 << 29);
    /// A queue needs the event thread.
    pub const DEMAND: Self = Self(1 << 30);
    const NO_LEADER: Self = Self(1 << 31);

    /// Queues share the lower bits, which costs no more than a needless look.
    #[inline]
    pub fn queue(handle: u32) -> Self {
        Self(1 << (handle % 27))
    }
}

impl BitOr for Topics {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Topics {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

pub(super) fn event_fd() -> Result<EventFd> {
    mix_shm::event_fd().map_err(|error| Error::resources("create an eventfd", error))
}

/// A follower's registration. Take it, look once more, and then sleep with it.
pub(super) struct Ticket {
    epoch: u32,
    topics: Topics,
}

pub(super) struct Wakeups {
    /// The futex. It changes with each wake-up, so one between a ticket and its sleep is not lost.
    epoch: AtomicU32,
    /// The topics for which a follower may be asleep.
    wanted: AtomicU32,
    /// The leader's topics; 0 while there is none.
    leader: AtomicU32,
    /// Wakes the leader, for causes within this process.
    kick: EventFd,
}

impl Wakeups {
    pub fn new() -> Result<Self> {
        let [epoch, wanted, leader] = Default::default();
        Ok(Self { epoch, wanted, leader, kick: event_fd()? })
    }

    /// Makes this thread the leader, if there is none.
    pub fn try_lead(&self, topics: Topics) -> bool {
        self.leader.compare_exchange(0, (topics | Topics::NO_LEADER).0, SeqCst, SeqCst).is_ok()
    }

    pub fn resign(&self) {
        self.leader.store(0, SeqCst);
        self.wake_followers(Topics::NO_LEADER);
    }

    /// A ticket that is also woken when the leader resigns.
    pub fn follow(&self, topics: Topics) -> Ticket {
        self.ticket(topics | Topics::NO_LEADER)
    }

    pub fn ticket(&self, topics: Topics) -> Ticket {
        let epoch = self.epoch.load(SeqCst);
        self.wanted.fetch_or(topics.0, SeqCst);
        Ticket { epoch, topics }
    }

    /// It may return early.
    pub fn sleep(&self, ticket: Ticket, deadline: Option<Instant>) {
        let until = deadline.and_then(|deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            let now = std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).ok()?);
            now.checked_add(left).map(TimeSpec::from)
        });
        let until = until.as_ref().map_or(std::ptr::null(), |until| until.as_ref());
        self.futex(libc::FUTEX_WAIT_BITSET, ticket.epoch, until, ticket.topics);
    }

    /// For what the daemon has caused, which has woken the leader by the doorbell.
    #[inline]
    pub fn wake_followers(&self, topics: Topics) {
        if self.wanted.load(SeqCst) & topics.0 != 0 {
            self.wanted.fetch_and(!topics.0, SeqCst);
            self.epoch.fetch_add(1, SeqCst);
            self.futex(libc::FUTEX_WAKE_BITSET, i32::MAX as u32, std::ptr::null(), topics);
        }
    }

    /// For what this process has caused.
    pub fn wake(&self, topics: Topics) {
        self.wake_followers(topics);
        if self.leader.load(SeqCst) & topics.0 != 0 {
            let _ = self.kick.write(1);
        }
    }

    /// Readable when the leader must look again, until [`Self::clear_kick`].
    pub fn kick(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    pub fn clear_kick(&self) {
        let _ = self.kick.read();
    }

    fn futex(&self, op: i32, value: u32, until: *const libc::timespec, topics: Topics) {
        let (word, op) = (self.epoch.as_ptr(), op | libc::FUTEX_PRIVATE_FLAG);
        // SAFETY: waiting and waking only read the word and the time.
        unsafe { libc::syscall(libc::SYS_futex, word, op, value, until, 0usize, topics.0) };
    }
}
