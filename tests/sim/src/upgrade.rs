//! Upgrades: a daemon is held, saved, written as JSON, and then replaced by what is restored from
//! that, or else let go again.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proxy_core::handover::{Export, Imported};
use proxy_core::{Caps, Identity, Level, Output, Shared};
use saved_state as saved;

use crate::link::SimLink;
use crate::memory::Bytes;
use crate::net::OUTLASTS_WEATHER;
use crate::world::{Daemon, Thread, World};

/// How long a daemon may be held before its upgrade is given up.
const PATIENCE: Duration = Duration::from_secs(10);

thread_local! {
    static EVERYWHERE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `workload`, and has the daemons of every world that it makes upgraded at random moments.
pub fn at_random<T>(workload: impl FnOnce() -> T) -> T {
    EVERYWHERE.set(true);
    let result = workload();
    EVERYWHERE.set(false);
    result
}

/// Where one daemon's upgrade stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upgrade {
    /// It is given up at this time.
    Held(Instant),
    /// Neither process runs until then.
    Frozen(Instant),
}

/// When upgrades begin by themselves, and how they have gone.
pub struct Upgrades {
    rng: fastrand::Rng,
    /// The chance of one, in each step, is one in this many.
    rarity: u32,
    pub left: u32,
    /// Of ten that get as far as the new process, how many that fails.
    pub failing: u8,
    pub done: u64,
}

impl Upgrades {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let (left, failing) = if EVERYWHERE.get() { (rng.u32(1..12), 2) } else { (0, 0) };
        Self { rarity: 8 << rng.u32(..7), rng, left, failing, done: 0 }
    }
}

/// Shared memory is named by its place in this list, and a link by its client.
#[derive(Default)]
struct Memories(Vec<Bytes>);

impl Export<Bytes, SimLink> for Memories {
    fn link(&mut self, link: &SimLink) -> saved::Link {
        saved::Link { answering: link.replying, ..saved::Link::default() }
    }

    fn memory(&mut self, memory: &Bytes) -> Vec<saved::Piece> {
        self.0.push(memory.clone());
        vec![saved::Piece { memfd: self.0.len() as i32 - 1, offset: 0, len: 0 }]
    }
}

impl Daemon {
    /// Whether it can be saved, and when to look again if not.
    pub(crate) fn upgrade_due(&mut self, now: Instant) -> Option<Instant> {
        match self.upgrade? {
            Upgrade::Held(_) if self.is_clear(now) => Some(now),
            Upgrade::Held(at) | Upgrade::Frozen(at) => Some(at),
        }
    }

    fn is_clear(&mut self, now: Instant) -> bool {
        self.threads.iter_mut().all(|thread| {
            thread.commands.is_empty()
                && thread.notices.is_empty()
                && thread.worker.obstacles(now).is_empty()
        })
    }

    fn release(&mut self, now: Instant) {
        (self.upgrade, self.stopped) = (None, false);
        for thread in &mut self.threads {
            thread.worker.release(now);
            thread.asleep = false;
        }
    }
}

impl World {
    /// Begins to upgrade a daemon. Returns false if it has what cannot be carried over.
    pub fn upgrade(&mut self, index: usize) -> bool {
        let (now, daemon) = (self.now, &mut self.daemons[index]);
        let mut obstacles =
            daemon.threads.iter_mut().flat_map(|thread| thread.worker.obstacles(now));
        let busy = !daemon.alive || daemon.stopped || daemon.stopping || daemon.upgrade.is_some();
        if busy || obstacles.any(|obstacle| obstacle.cause.lasts()) {
            return false;
        }
        // A peer may accept a request whose transport is gone, and hears of that only with the RTU.
        self.net.borrow_mut().unused_timeout = Some(OUTLASTS_WEATHER);
        daemon.upgrade = Some(Upgrade::Held(now + PATIENCE));
        for thread in &mut daemon.threads {
            thread.worker.hold();
            thread.asleep = false;
        }
        true
    }

    /// Ends a daemon's upgrade at once, if it has one.
    pub(crate) fn cancel_upgrade(&mut self, index: usize) {
        if self.daemons[index].upgrade.is_some() {
            self.daemons[index].release(self.now);
        }
    }

    /// Now and then upgrades a daemon, or all at once.
    pub(crate) fn upgrade_by_chance(&mut self) {
        let Upgrades { rng, rarity, left, .. } = &mut self.upgrades;
        if *left > 0 && rng.u32(..*rarity) == 0 {
            let (one, all) = (rng.usize(..self.daemons.len()), rng.u8(..4) == 0);
            *left -= 1;
            if self.has_fixed_peers() {
                return;
            }
            (0..self.daemons.len())
                .filter(|index| all || *index == one)
                .for_each(|index| _ = self.upgrade(index));
        }
    }

    /// Whether a connect might meet a peer that cannot pause, and so fail, or the limit on locked memory
    /// has been set to just what is in use.
    fn has_fixed_peers(&mut self) -> bool {
        let (now, limited) = (self.now, self.net.borrow().memlock.is_some());
        let mut threads = self.daemons.iter_mut().flat_map(|daemon| &mut daemon.threads);
        let lasts =
            |thread: &mut Thread| thread.worker.obstacles(now).iter().any(|it| it.cause.lasts());
        limited
            || self.weather.plain
            || threads.any(lasts)
            || self.daemons.iter().any(|daemon| daemon.settings.eager_completion)
    }

    pub(crate) fn advance_upgrade(&mut self, index: usize) {
        let (now, daemon) = (self.now, &mut self.daemons[index]);
        match daemon.upgrade {
            Some(Upgrade::Held(until)) if now < until => {}
            _ => return daemon.release(now),
        }
        for thread in &mut daemon.threads {
            thread.worker.run(now);
            thread.asleep = false;
            while let Some(output) = thread.worker.poll_output() {
                if let Output::Cm(command) = output {
                    thread.commands.push_back(command);
                }
            }
        }
        if !daemon.is_clear(now) {
            return;
        }
        let mut memories = Memories::default();
        let workers: Vec<_> =
            daemon.threads.iter_mut().map(|thread| thread.worker.save(&mut memories)).collect();
        let state = serde_json::to_string(&(daemon.service.save(now), workers)).unwrap();
        let Upgrades { rng, failing, done, .. } = &mut self.upgrades;
        let pause = Duration::from_micros(1 << rng.u32(..21));
        (daemon.upgrade, daemon.stopped) = (Some(Upgrade::Frozen(now + pause)), true);
        if rng.u8(..10) >= *failing {
            *done += 1;
            self.replace(index, &state, &memories);
        }
    }

    fn replace(&mut self, index: usize, state: &str, memories: &Memories) {
        let (service, workers): (saved::Service, Vec<saved::Worker>) =
            serde_json::from_str(state).unwrap();
        self.daemons[index].threads.clear();
        self.net.borrow_mut().end_process(index);
        self.daemons[index].shared = Arc::new(Shared::new(&self.daemons[index].settings));
        self.start_process(index);
        let daemon = &mut self.daemons[index];
        // What is held stays held, even where a cap has been lowered.
        let caps = daemon.budget.caps();
        daemon.budget.set_caps(Caps::NONE);
        daemon.service.restore(self.now, service).unwrap();
        for (thread, worker) in daemon.threads.iter_mut().zip(workers) {
            let import = |(slot, client): (usize, &saved::Client)| {
                let attached = &mut self.clients[client.id as usize];
                attached.slot = slot;
                let identity = Identity {
                    id: client.id,
                    principal: client.principal.clone().into(),
                    budget: daemon.budget.child(Level::Client, daemon.client_caps),
                    limits: daemon.client_limits.clone(),
                    ..Identity::default()
                };
                let shared =
                    client.regions.entries.iter().filter_map(|(_, region)| match &region.store {
                        saved::Store::Shared { pieces, .. } => {
                            Some(memories.0[pieces[0].memfd as usize].clone())
                        }
                        saved::Store::Ordinary { .. } => None,
                    });
                let link = Box::new(SimLink::inherit(&attached.channel, client.link.answering));
                Imported { identity, link, memories: shared.collect() }
            };
            let imported = worker.clients.iter().enumerate().map(import).collect();
            thread.worker.restore(worker, imported).unwrap();
        }
        daemon.budget.set_caps(caps);
        self.act(index);
    }
}
