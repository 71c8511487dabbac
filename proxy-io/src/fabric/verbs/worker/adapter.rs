//! A device as one worker holds it, with completion queues that cannot overflow.
//!
//! Queue pairs share completion queues, so that polling costs the same with a thousand idle
//! connections as with none. Each reserves room for all that it can have outstanding.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use slab::Slab;

use super::ids::Key;
use crate::fabric::verbs::port::Port;
use crate::fabric::verbs::sys::{Channel, CompletionQueue, Context};

const FIRST_CAPACITY: u32 = 4095;
const LARGEST_CAPACITY: u32 = (1 << 18) - 1;

/// A completion queue and its bookkeeping.
pub struct PooledCq {
    pub queue: Arc<CompletionQueue>,
    pub armed: bool,
    capacity: u32,
    free: u32,
    /// Room of destroyed queue pairs, whose completions may still be in the queue.
    draining: u32,
    /// For each shared receive queue, how many queue pairs here use it. It is reserved for once.
    shared: HashMap<usize, u32>,
    users: u32,
}

impl PooledCq {
    /// Notes that the queue was found empty.
    #[inline]
    pub fn drained(&mut self) {
        self.free += std::mem::take(&mut self.draining);
    }
}

/// What a queue pair needs of a completion queue.
#[derive(Clone, Copy)]
pub struct Reservation {
    /// For its own requests and receives.
    pub own: u32,
    /// Its shared receive queue, and the depth of that.
    pub shared: Option<(usize, u32)>,
}

impl Reservation {
    fn within(&self, cq: Option<&PooledCq>) -> u32 {
        let new = |shared: &(usize, u32)| cq.is_none_or(|cq| !cq.shared.contains_key(&shared.0));
        self.own.saturating_add(self.shared.filter(new).map_or(0, |shared| shared.1))
    }
}

/// An open device.
pub struct Adapter {
    pub cqs: Slab<PooledCq>,
    pub channel: Arc<Channel>,
    /// Names this opening among the worker's.
    pub serial: u64,
    /// The [`Port::serial`] of its ports.
    pub port_serial: u64,
    /// Our keys of the queue pairs that use shared receive queues, by their numbers.
    pub sharing: HashMap<u32, Key>,
}

impl Adapter {
    /// Opens a device. Wake-ups come under `token`, and asynchronous events under the next.
    pub fn open(port: &Port, serial: u64, registry: &Registry, token: Token) -> io::Result<Self> {
        let channel = Channel::new(&Context::open(&port.info.device)?)?;
        for (fd, token) in [(channel.fd(), token), (channel.context.event_fd(), Token(token.0 + 1))]
        {
            registry.register(&mut SourceFd(&fd), token, Interest::READABLE)?;
        }
        Ok(Self {
            cqs: Slab::new(),
            channel,
            serial,
            port_serial: port.serial,
            sharing: HashMap::new(),
        })
    }

    /// Takes its descriptors out of the event loop. A side thread may keep them open a while.
    pub fn deregister(&self, registry: &Registry) {
        for fd in [self.channel.fd(), self.channel.context.event_fd()] {
            let _ = registry.deregister(&mut SourceFd(&fd));
        }
    }

    /// Finds or creates a completion queue with room, and returns its index.
    pub fn reserve(&mut self, need: Reservation) -> io::Result<usize> {
        let roomy = self.cqs.iter().find(|(_, cq)| need.within(Some(cq)) <= cq.free);
        let index = match roomy {
            Some((index, _)) => index,
            None => self.add_cq(need.within(None))?,
        };
        let cq = &mut self.cqs[index];
        cq.free -= need.within(Some(cq));
        cq.users += 1;
        if let Some((shared, _)) = need.shared {
            *cq.shared.entry(shared).or_default() += 1;
        }
        Ok(index)
    }

    fn add_cq(&mut self, need: u32) -> io::Result<usize> {
        let context = &self.channel.context;
        if need > context.max_completions {
            let message = format!(
                "the queues are too deep for {}: {need} entries in all, of at most {}",
                context.name, context.max_completions
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // Each is as large as all before it, so there are few. Drivers round up to 2^n - 1.
        let so_far = self.cqs.iter().fold(0u32, |sum, (_, cq)| sum.saturating_add(cq.capacity + 1));
        let wanted = so_far.saturating_sub(1).clamp(FIRST_CAPACITY, LARGEST_CAPACITY);
        let create = |capacity| {
            CompletionQueue::new(&self.channel, capacity, self.cqs.vacant_key())
                .map(|queue| (queue, capacity))
        };
        let (queue, capacity) =
            create(wanted.clamp(need, context.max_completions)).or_else(|_| create(need))?;
        let shared = HashMap::new();
        let cq = PooledCq {
            queue,
            armed: false,
            capacity,
            free: capacity,
            draining: 0,
            shared,
            users: 0,
        };
        Ok(self.cqs.insert(cq))
    }

    /// Undoes `reserve` for a queue pair that has been destroyed.
    pub fn release(&mut self, index: usize, need: Reservation) {
        let cq = &mut self.cqs[index];
        if let Some((shared, _)) = need.shared {
            cq.shared.entry(shared).and_modify(|users| *users -= 1);
            cq.shared.retain(|_, users| *users > 0);
        }
        cq.draining += need.within(Some(cq));
        cq.users -= 1;
        if cq.users == 0 && index > 0 {
            self.cqs.remove(index);
        }
    }

    /// Takes the channel's wake-ups. Only an armed queue can have one, which saves a last read.
    pub fn take_wake_ups(&mut self) {
        while self.cqs.iter().any(|(_, cq)| cq.armed) {
            let Some(index) = self.channel.next_wake_up() else { break };
            if let Some(cq) = self.cqs.get_mut(index) {
                cq.armed = false;
            }
        }
    }
}
