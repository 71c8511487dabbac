//! One daemon: its connection service and its workers, and how they are saved and restored.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mcm_proto::{Command, KeyPolicy, Notice, Owner, PortInfo, Service, ServiceSettings};
use proxy_core::handover::{Export, Imported};
use proxy_core::{Budget, Caps, Identity, Level, Limits, Output, Settings, Shared, Worker};
use saved_state as saved;

use crate::address::port_of;
use crate::fabric::SimFabric;
use crate::link::{Channel, SimLink};
use crate::medium::{Driver, Pipes};
use crate::memory::Bytes;
use crate::net::Net;
use crate::upgrade::Upgrade;

/// How long a daemon may be held before its upgrade is given up.
const PATIENCE: Duration = Duration::from_secs(10);
pub(crate) const WORKERS: usize = 2;

pub struct Thread {
    pub worker: Worker<dyn Driver, SimLink>,
    /// When its fabric next needs a pass.
    pub(crate) fabric_due: Option<Instant>,
    pub(crate) asleep: bool,
    pub(crate) commands: VecDeque<Command>,
    pub(crate) notices: VecDeque<(Owner, Notice)>,
    /// How often it has run.
    pub passes: u64,
}

impl Thread {
    /// Queues what the worker has for the connection service.
    pub(crate) fn collect_commands(&mut self) {
        while let Some(output) = self.worker.poll_output() {
            if let Output::Cm(command) = output {
                self.commands.push_back(command);
            }
        }
    }
}

/// Where a client is attached.
pub struct Attached {
    pub daemon: usize,
    pub(crate) thread: usize,
    pub(crate) slot: usize,
    pub channel: Rc<RefCell<Channel>>,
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

/// What a process leaves to the next.
pub(crate) struct Handover {
    json: String,
    memories: Memories,
}

pub struct Daemon {
    machine: usize,
    pub port: PortInfo,
    pub settings: Arc<Settings>,
    pub shared: Arc<Shared>,
    pub service: Service,
    pub threads: Vec<Thread>,
    pub budget: Budget,
    /// What clients that attach from now on get.
    pub client_caps: Caps,
    pub client_limits: Limits,
    pub alive: bool,
    /// None of its threads runs, as after SIGSTOP. Its adapter and its sockets go on.
    pub stopped: bool,
    /// It has been shut down.
    pub stopping: bool,
    pub upgrade: Option<Upgrade>,
}

impl Daemon {
    /// One whose process has not started.
    pub(crate) fn new(machine: usize, settings: &Settings) -> Self {
        Self {
            machine,
            port: port_of(machine),
            settings: Arc::new(Settings { workers: WORKERS as u16, ..settings.clone() }),
            shared: Arc::new(Shared::new(settings)),
            service: Service::new(ServiceSettings::default(), 0),
            threads: Vec::new(),
            budget: Budget::default(),
            client_caps: Caps::NONE,
            client_limits: Limits::default(),
            alive: true,
            stopped: false,
            stopping: false,
            upgrade: None,
        }
    }

    /// Starts a new connection service and new workers: on `pipes` if given, else on the adapter.
    pub(crate) fn start_process(
        &mut self,
        now: Instant,
        rng: &mut Rng,
        net: &Rc<RefCell<Net>>,
        pipes: Option<&Pipes>,
    ) {
        let (machine, workers) = (self.machine, WORKERS as u16);
        let Self { port, settings, shared, service, threads, .. } = self;
        *service =
            Service::new(ServiceSettings { workers, ..ServiceSettings::default() }, rng.u64(..));
        service.set_key_policy(KeyPolicy { keyed: false, allow_unauthenticated: true });
        service.set_ports(vec![port.clone()]);
        let thread = |index| {
            let fabric: Box<dyn Driver> = match pipes {
                Some(pipes) => Box::new(pipes.network.fabric(
                    machine as u16 * workers + index,
                    settings.peer_timeout,
                    now,
                )),
                None => Box::new(SimFabric::new(net, machine)),
            };
            let mut worker =
                Worker::new(now, index, settings.clone(), shared.clone(), fabric, rng.u64(..));
            worker.set_ports(vec![port.clone()]);
            let (commands, notices) = Default::default();
            Thread { worker, fabric_due: None, asleep: true, commands, notices, passes: 0 }
        };
        *threads = (0..workers).map(thread).collect();
    }

    /// Drops the workers, and all that they have on the adapter.
    pub(crate) fn end_process(&mut self, net: &RefCell<Net>) {
        self.threads.clear();
        net.borrow_mut().end_process(self.machine);
        self.shared = Arc::new(Shared::new(&self.settings));
    }

    /// Whether it has something that no upgrade can carry over.
    pub(crate) fn has_lasting_obstacle(&mut self, now: Instant) -> bool {
        let mut obstacles = self.threads.iter_mut().flat_map(|thread| thread.worker.obstacles(now));
        obstacles.any(|obstacle| obstacle.cause.lasts())
    }

    /// Begins an upgrade, unless it is busy or has a lasting obstacle. Returns whether it has.
    pub(crate) fn hold(&mut self, now: Instant) -> bool {
        let busy = !self.alive || self.stopped || self.stopping || self.upgrade.is_some();
        if busy || self.has_lasting_obstacle(now) {
            return false;
        }
        self.upgrade = Some(Upgrade::Held(now + PATIENCE));
        for thread in &mut self.threads {
            thread.worker.hold();
            thread.asleep = false;
        }
        true
    }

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

    pub(crate) fn release(&mut self, now: Instant) {
        (self.upgrade, self.stopped) = (None, false);
        for thread in &mut self.threads {
            thread.worker.release(now);
            thread.asleep = false;
        }
    }

    /// Gives each held worker a last pass, and saves them all unless that has left an obstacle.
    pub(crate) fn save(&mut self, now: Instant) -> Option<Handover> {
        for thread in &mut self.threads {
            thread.worker.run(now);
            thread.asleep = false;
            thread.collect_commands();
        }
        if !self.is_clear(now) {
            return None;
        }
        let mut memories = Memories::default();
        let workers: Vec<_> =
            self.threads.iter_mut().map(|thread| thread.worker.save(&mut memories)).collect();
        let json = serde_json::to_string(&(self.service.save(now), workers)).unwrap();
        Some(Handover { json, memories })
    }

    /// The reverse, in a process that has just started. `clients` are those of all daemons, by id.
    pub(crate) fn restore(&mut self, now: Instant, handover: Handover, clients: &mut [Attached]) {
        let Handover { json, memories } = handover;
        let (service, workers): (saved::Service, Vec<saved::Worker>) =
            serde_json::from_str(&json).unwrap();
        // What is held stays held, even where a cap has been lowered.
        let caps = self.budget.caps();
        self.budget.set_caps(Caps::NONE);
        self.service.restore(now, service).unwrap();
        for (thread, worker) in self.threads.iter_mut().zip(workers) {
            let import = |(slot, client): (usize, &saved::Client)| {
                let attached = &mut clients[client.id as usize];
                attached.slot = slot;
                let identity = Identity {
                    id: client.id,
                    principal: client.principal.clone().into(),
                    budget: self.budget.child(Level::Client, self.client_caps),
                    limits: self.client_limits.clone(),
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
        self.budget.set_caps(caps);
    }
}
