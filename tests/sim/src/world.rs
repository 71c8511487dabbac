//! The daemons and their clients, the clock, and the choice of what happens next.

use std::cell::{RefCell, RefMut};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mcm_proto::{Action, Dialect, PortId, Principal, Route, Target};
use mix_proto::model::{Error, Reply, Request, Status};
use proxy_core::status::{Counters, Snapshot};
use proxy_core::{Identity, Level, Resource, Settings};
use soft_proto::pipes::LaneId;

pub use crate::address::{address_of, port_of, target_of};
use crate::daemon::WORKERS;
pub use crate::daemon::{Attached, Daemon, Thread};
pub use crate::datagram::{Datagram, Weather};
use crate::link::{Channel, Heard, SimLink, Submission};
use crate::medium::{Medium, Pipes};
use crate::memory::Bytes;
use crate::net::{self, Net, OUTLASTS_WEATHER};
use crate::upgrade::{Upgrade, Upgrades};

#[derive(Clone, Copy, Debug)]
enum Step {
    Run(usize, usize),
    Command(usize, usize),
    Notice(usize, usize),
    Timer(usize),
    Datagram(usize),
    Copy(usize),
    Net(net::Step),
    Deliver(LaneId),
    Upgrade(usize),
}

pub struct World {
    pub now: Instant,
    pub rng: fastrand::Rng,
    pub net: Rc<RefCell<Net>>,
    /// Set on the software fabric.
    pipes: Option<Pipes>,
    pub daemons: Vec<Daemon>,
    pub clients: Vec<Attached>,
    pub weather: Weather,
    pub datagrams: Vec<Datagram>,
    /// Those withheld, and those to machines that have no daemon.
    pub withheld: Vec<Datagram>,
    /// The services whose daemons have been handed an RTU.
    pub rtus: Vec<u16>,
    /// The chance of each kind of step. Lopsided ones fill queues that even ones never would.
    pub weights: [u32; 8],
    pub steps_taken: u64,
    pub upgrades: Upgrades,
    steps: Vec<(Step, u32)>,
}

impl World {
    /// One daemon for each of `settings`, on the pretend adapter.
    pub fn new(seed: u64, settings: &[Settings]) -> Self {
        Self::on(Medium::Adapter, seed, settings)
    }

    pub fn on(medium: Medium, seed: u64, settings: &[Settings]) -> Self {
        let (now, net, mut rng) = (Instant::now(), Rc::default(), fastrand::Rng::with_seed(seed));
        let pipes = (medium == Medium::Soft).then(|| Pipes::new(&mut rng));
        let daemon = |(machine, settings)| Daemon::new(machine, settings);
        let daemons = settings.iter().enumerate().map(daemon).collect();
        let (clients, weather, datagrams, withheld, rtus, steps) = Default::default();
        let mut world = Self {
            upgrades: Upgrades::new(seed),
            now,
            rng,
            net,
            pipes,
            daemons,
            clients,
            weather,
            datagrams,
            withheld,
            rtus,
            weights: [1; 8],
            steps_taken: 0,
            steps,
        };
        for daemon in &mut world.daemons {
            daemon.start_process(now, &mut world.rng, &world.net, world.pipes.as_ref());
        }
        world
    }

    /// Attaches a client that has `window` bytes of ordinary memory.
    pub fn attach(&mut self, daemon: usize, window: u64, tenant: &str) -> usize {
        let id = self.clients.len();
        let staging = self.daemons[daemon].settings.staging_size();
        let (channel, thread) =
            (Rc::new(RefCell::new(Channel::new(window, staging))), self.rng.usize(..WORKERS));
        let identity = Identity {
            id: id as u64,
            name: "sim".into(),
            link: "local",
            principal: Principal { tenant: tenant.into(), local: true, ..Principal::default() },
            budget: self.daemons[daemon]
                .budget
                .child(Level::Client, self.daemons[daemon].client_caps),
            limits: self.daemons[daemon].client_limits.clone(),
            ..Identity::default()
        };
        let at = &mut self.daemons[daemon].threads[thread];
        let slot = at.worker.attach(self.now, identity, Box::new(SimLink::new(&channel)));
        at.asleep = false;
        self.clients.push(Attached { daemon, thread, slot, channel });
        id
    }

    pub fn channel(&self, client: usize) -> RefMut<'_, Channel> {
        self.clients[client].channel.borrow_mut()
    }

    pub fn ask(&self, client: usize, request: Request<Bytes>) {
        let mut channel = self.channel(client);
        channel.requests.push_back(request);
        channel.ring();
    }

    pub fn submit(&self, client: usize, submission: Submission) {
        let mut channel = self.channel(client);
        channel.work.push_back(submission);
        channel.ring();
    }

    /// Runs until the client has heard something that `pick` takes, and removes that alone.
    pub fn wait<T>(&mut self, client: usize, pick: impl Fn(&Heard) -> Option<T>) -> T {
        let until = self.now + Duration::from_secs(10_000);
        for _ in 0..5_000_000 {
            let found = self
                .channel(client)
                .heard
                .iter()
                .enumerate()
                .find_map(|(at, heard)| Some((at, pick(heard)?)));
            if let Some((at, value)) = found {
                self.channel(client).heard.remove(at);
                return value;
            }
            if !self.step(until) {
                break;
            }
        }
        panic!("client {client} waits for ever; it has heard {:?}", self.channel(client).heard);
    }

    pub fn reply(&mut self, client: usize) -> Result<Reply, Error> {
        self.wait(
            client,
            |heard| if let Heard::Reply(reply) = heard { Some(reply.clone()) } else { None },
        )
    }

    pub fn request(&mut self, client: usize, request: Request<Bytes>) -> Result<Reply, Error> {
        self.ask(client, request);
        self.reply(client)
    }

    pub fn handle(&mut self, client: usize, request: Request<Bytes>) -> u32 {
        match self.request(client, request) {
            Ok(Reply::Handle(handle) | Reply::Numbered { handle, .. }) => handle,
            other => panic!("expected a handle, got {other:?}"),
        }
    }

    /// The handle and the number of what `request` makes.
    pub fn numbered(&mut self, client: usize, request: Request<Bytes>) -> (u32, u32) {
        match self.request(client, request) {
            Ok(Reply::Numbered { handle, number }) => (handle, number),
            other => panic!("expected a number, got {other:?}"),
        }
    }

    pub fn kill_client(&mut self, client: usize) {
        let mut channel = self.channel(client);
        (channel.dead, channel.doorbell) = (true, true);
    }

    /// Stops a client as SIGSTOP does, or lets it go on: it makes no copy and reads nothing.
    pub fn set_client_stopped(&mut self, client: usize, stopped: bool) {
        let mut channel = self.channel(client);
        (channel.frozen, channel.congested) = (stopped, stopped);
        channel.ring();
    }

    pub fn is_soft(&self) -> bool {
        self.pipes.is_some()
    }

    /// Bytes a second that each connection carries in each direction; `None` for no limit.
    pub fn link_rate(&self) -> Option<u64> {
        self.net.borrow().rate
    }

    pub fn set_link_rate(&mut self, rate: Option<u64>) {
        self.net.borrow_mut().rate = rate;
    }

    /// The machine falls silent.
    pub fn kill_daemon(&mut self, daemon: usize) {
        self.daemons[daemon].alive = false;
        if self.is_soft() {
            // Its kernel closes its streams.
            self.daemons[daemon].threads.clear();
        }
        let net = &mut *self.net.borrow_mut();
        for qp in net.qps.values_mut().filter(|qp| net.seats[qp.fabric].machine == daemon) {
            qp.stopped = true;
        }
        net.changed = true;
        for client in self.clients.iter().filter(|client| client.daemon == daemon) {
            client.channel.borrow_mut().dead = true;
        }
    }

    /// Breaks one of the fabric's queue pairs or streams at a daemon, if it has any.
    pub fn break_one(&mut self, daemon: usize) {
        if let Some(pipes) = &self.pipes {
            let first = (daemon * WORKERS) as u16;
            return pipes.reset_one(&mut self.rng, first..first + WORKERS as u16);
        }
        let net = &mut *self.net.borrow_mut();
        let here = net.qps.iter().filter(|(_, qp)| net.seats[qp.fabric].machine == daemon);
        if let Some(qpn) = self.rng.choice(here.map(|(qpn, _)| *qpn).collect::<Vec<_>>()) {
            let statuses = [Status::GENERAL, Status::RETRIES_EXCEEDED, Status::FLUSHED];
            net.stop(qpn, statuses[self.rng.usize(..statuses.len())]);
        }
    }

    pub fn shut_down(&mut self, daemon: usize) {
        if self.daemons[daemon].upgrade.is_some() {
            self.daemons[daemon].release(self.now);
        }
        self.daemons[daemon].stopping = true;
        for thread in &mut self.daemons[daemon].threads {
            thread.worker.shut_down(self.now);
            thread.asleep = false;
        }
    }

    /// Begins to upgrade a daemon. Returns false if it has what cannot be carried over.
    pub fn upgrade(&mut self, daemon: usize) -> bool {
        let held = self.daemons[daemon].hold(self.now);
        if held {
            // A peer may accept a request whose transport is gone, and learns that from the RTU.
            self.net.borrow_mut().unused_timeout = Some(OUTLASTS_WEATHER);
        }
        held
    }

    fn upgrade_by_chance(&mut self) {
        if let Some(daemons) = self.upgrades.pick(self.daemons.len())
            && !self.has_fixed_peers()
        {
            for daemon in daemons {
                self.upgrade(daemon);
            }
        }
    }

    /// Whether a connect might meet a peer that cannot pause, and so fail, or the limit on locked
    /// memory has been set to just what is in use.
    fn has_fixed_peers(&mut self) -> bool {
        let limited = self.net.borrow().memlock.is_some();
        limited
            || self.weather.plain
            || self.daemons.iter_mut().any(|daemon| daemon.has_lasting_obstacle(self.now))
            || self.daemons.iter().any(|daemon| daemon.settings.eager_completion)
    }

    fn advance_upgrade(&mut self, index: usize) {
        let (now, daemon) = (self.now, &mut self.daemons[index]);
        match daemon.upgrade {
            Some(Upgrade::Held(until)) if now < until => {}
            _ => return daemon.release(now),
        }
        let Some(handover) = daemon.save(now) else { return };
        (daemon.upgrade, daemon.stopped) =
            (Some(Upgrade::Frozen(now + self.upgrades.pause())), true);
        if self.upgrades.succeeds() {
            daemon.end_process(&self.net);
            daemon.start_process(now, &mut self.rng, &self.net, self.pipes.as_ref());
            daemon.restore(now, handover, &mut self.clients);
            self.act(index);
        }
    }

    pub fn snapshot(&self, daemon: usize) -> Snapshot {
        let mut all = Snapshot::default();
        for one in
            self.daemons[daemon].threads.iter().map(|thread| thread.worker.snapshot(self.now))
        {
            all.clients.extend(one.clients);
            all.connections.extend(one.connections);
            all.counters += one.counters;
        }
        all
    }

    /// What the daemons say about their connections, and how they are set up.
    pub fn describe(&self) -> String {
        let all = (0..self.daemons.len()).flat_map(|daemon| self.snapshot(daemon).connections);
        let settings = self.daemons.iter().map(|daemon| format!("{:?}\n", daemon.settings));
        let medium = format!("software fabric: {}, {:?}\n", self.is_soft(), self.weather);
        all.map(|connection| format!("{connection:?}\n")).chain(settings).chain([medium]).collect()
    }

    pub fn counters(&self, daemon: usize) -> Counters {
        self.snapshot(daemon).counters
    }

    pub fn passes(&self, daemon: usize) -> u64 {
        self.daemons[daemon].threads.iter().map(|thread| thread.passes).sum()
    }

    /// Lists what can happen now, and returns when more can.
    fn list(&mut self) -> Option<Instant> {
        let (now, steps, weights) = (self.now, &mut self.steps, self.weights);
        let mut next = None::<Instant>;
        let mut due = |at: Option<Instant>| {
            next = next.into_iter().chain(at.filter(|at| *at > now)).min();
            at.is_some_and(|at| at <= now)
        };
        steps.clear();
        for (index, client) in self.clients.iter().enumerate() {
            let rung = std::mem::take(&mut client.channel.borrow_mut().doorbell);
            if rung && !client.channel.borrow().closed {
                let thread = &mut self.daemons[client.daemon].threads[client.thread];
                thread.worker.wake(client.slot);
                thread.asleep = false;
            }
            let channel = client.channel.borrow();
            if !channel.copies.is_empty() && !channel.frozen && !channel.dead {
                steps.push((Step::Copy(index), weights[0]));
            }
        }
        for (index, daemon) in self.daemons.iter_mut().enumerate() {
            if daemon.alive && due(daemon.upgrade_due(now)) {
                steps.push((Step::Upgrade(index), weights[1]));
            }
            if !daemon.alive || daemon.stopped {
                continue;
            }
            if due(daemon.service.poll_deadline()) {
                steps.push((Step::Timer(index), weights[1]));
            }
            for (number, thread) in daemon.threads.iter_mut().enumerate() {
                if due(thread.worker.poll_deadline())
                    || !thread.asleep
                    || due(thread.fabric_due)
                    || thread.worker.fabric_mut().has_event()
                {
                    steps.push((Step::Run(index, number), weights[2 + index % 2]));
                }
                if !thread.commands.is_empty() {
                    steps.push((Step::Command(index, number), weights[1]));
                }
                if !thread.notices.is_empty() {
                    steps.push((Step::Notice(index, number), weights[4]));
                }
            }
        }
        for (index, datagram) in self.datagrams.iter().enumerate() {
            let machine = usize::from(datagram.to).wrapping_sub(1);
            let stopped = self.daemons.get(machine).is_some_and(|daemon| daemon.stopped);
            if !stopped && due(Some(datagram.due)) {
                steps.push((Step::Datagram(index), weights[5]));
            }
        }
        let weight = |step| weights[6 + usize::from(matches!(step, net::Step::Execute(_)))];
        for (lane, free_at) in self.pipes.iter().flat_map(Pipes::in_flight) {
            if free_at.is_none() || due(free_at) {
                steps.push((Step::Deliver(lane), weights[7]));
            }
        }
        due(self.net.borrow_mut().steps(now, |step| steps.push((Step::Net(step), weight(step)))));
        next
    }

    /// Lets one thing happen, moving the clock on if it must, but not past `until`. Returns false
    /// if nothing can.
    pub fn step(&mut self, until: Instant) -> bool {
        loop {
            match self.list() {
                _ if !self.steps.is_empty() => break,
                Some(next) if next <= until => self.now = next,
                _ => return false,
            }
        }
        self.now += Duration::from_micros(self.rng.u64(1..8));
        let mut pick = self.rng.u32(..self.steps.iter().map(|(_, weight)| weight).sum::<u32>());
        let chosen = self
            .steps
            .iter()
            .find(|(_, weight)| pick.checked_sub(*weight).map(|rest| pick = rest).is_none());
        self.take(chosen.unwrap().0);
        self.steps_taken += 1;
        self.upgrade_by_chance();
        true
    }

    /// Runs for a span of virtual time.
    pub fn run_for(&mut self, span: Duration) {
        let until = self.now + span;
        let steps = (0..5_000_000).take_while(|_| self.step(until)).count();
        assert!(steps < 5_000_000, "something spins");
        self.now = self.now.max(until);
    }

    /// Lets up to `count` things happen, and waits for no long timer.
    pub fn run_steps(&mut self, count: usize) {
        let until = self.now + Duration::from_millis(100);
        (0..count).all(|_| self.step(until));
    }

    /// Runs until only long timers are left.
    pub fn settle(&mut self) {
        self.run_for(Duration::from_millis(100));
    }

    fn take(&mut self, step: Step) {
        let now = self.now;
        match step {
            Step::Run(daemon, number) => {
                let thread = &mut self.daemons[daemon].threads[number];
                thread.passes += 1;
                thread.fabric_due = thread.worker.fabric_mut().tick(now);
                thread.asleep = !thread.worker.run(now)
                    && thread.worker.rest()
                    && thread.worker.fabric_mut().rest();
                thread.collect_commands();
            }
            Step::Command(daemon, number) => {
                let Daemon { service, threads, .. } = &mut self.daemons[daemon];
                service.handle_command(now, threads[number].commands.pop_front().unwrap());
                self.act(daemon);
            }
            Step::Notice(daemon, number) => {
                let thread = &mut self.daemons[daemon].threads[number];
                let (owner, notice) = thread.notices.pop_front().unwrap();
                thread.worker.handle_notice(now, owner, notice);
                thread.asleep = false;
            }
            Step::Timer(daemon) => {
                self.daemons[daemon].service.handle_timeout(now);
                self.act(daemon);
            }
            Step::Datagram(index) => {
                let datagram = self.datagrams.swap_remove(index);
                let machine = usize::from(datagram.to).wrapping_sub(1);
                let Some(daemon) = self.daemons.get_mut(machine).filter(|daemon| daemon.alive)
                else {
                    return self.withheld.push(datagram);
                };
                self.rtus.extend(datagram.is(mcm_proto::Op::Rtu).then(|| datagram.service()));
                let (service, Datagram { dialect, bytes, .. }) = (&mut daemon.service, &datagram);
                match &datagram.extension {
                    Some(more) => {
                        service.handle_extended(now, PortId(0), *dialect, None, bytes, more)
                    }
                    None => service.handle_datagram(now, PortId(0), *dialect, None, bytes),
                }
                self.act(machine);
            }
            Step::Copy(client) => {
                let channel = &mut *self.clients[client].channel.borrow_mut();
                let index =
                    if channel.in_order { 0 } else { self.rng.usize(..channel.copies.len()) };
                channel.copy(index, false);
            }
            Step::Upgrade(daemon) => self.advance_upgrade(daemon),
            Step::Net(step) => self.net.borrow_mut().take(step),
            Step::Deliver(lane) => {
                let rate = self.link_rate();
                self.pipes.as_mut().expect("a lane is a pipe's").deliver(
                    &mut self.rng,
                    now,
                    lane,
                    rate,
                );
            }
        }
    }

    fn act(&mut self, index: usize) {
        while let Some(action) = self.daemons[index].service.poll_action() {
            let daemon = &mut self.daemons[index];
            match action {
                Action::Notice { owner, notice } => {
                    daemon.threads[usize::from(owner.worker)].notices.push_back((owner, notice));
                }
                Action::Send { dialect, to, bytes, extension, reach, .. } => {
                    let extension = (reach != mcm_proto::Reach::Bare).then_some(extension);
                    self.send_extended(dialect, to, &bytes, extension);
                }
                Action::Resolve { token, dialect, target: Target::Raw(addr), .. } => {
                    // A LID alone stands for the daemon that has it.
                    let daemon_at =
                        || port_of(usize::from(addr.qp.lid).wrapping_sub(1) % 64).route(dialect);
                    let route = if addr.qp.qpn == 0 { daemon_at() } else { addr.qp };
                    daemon.service.handle_resolved(self.now, token, Ok(route));
                }
                Action::Resolve { token, dialect, target: Target::Ip(address), .. } => {
                    // An address that no machine has leads to a LID that none has.
                    let machine = match address.ip() {
                        IpAddr::V6(ip) => usize::from(ip.octets()[0].wrapping_sub(1) % 64),
                        IpAddr::V4(_) => 63,
                    };
                    daemon.service.handle_resolved(
                        self.now,
                        token,
                        Ok(port_of(machine).route(dialect)),
                    );
                }
                Action::CancelResolve { .. } => {}
                other => panic!("the simulation has no sockets: {other:?}"),
            }
        }
    }

    pub fn send(&mut self, dialect: Dialect, to: Route, bytes: &[u8]) {
        self.send_extended(dialect, to, bytes, None);
    }

    fn send_extended(
        &mut self,
        dialect: Dialect,
        to: Route,
        bytes: &[u8],
        extension: Option<mcm_proto::Extension>,
    ) {
        let mut datagram =
            Datagram { due: self.now, dialect, to: to.lid, bytes: bytes.to_vec(), extension };
        let Weather { lost, repeated, delayed, plain, withhold } = self.weather;
        if plain && dialect == Dialect::Mcm {
            datagram.bytes[28..31].fill(0);
            datagram.extension = None;
        }
        if withhold.is_some_and(|op| datagram.is(op)) {
            return self.withheld.push(datagram);
        }
        let copies = u8::from(self.rng.u8(..100) >= lost) + u8::from(self.rng.u8(..100) < repeated);
        for _ in 0..copies {
            let late = if self.rng.u8(..100) < delayed { 1 << self.rng.u32(..22) } else { 0 };
            self.datagrams
                .push(Datagram { due: self.now + Duration::from_micros(late), ..datagram.clone() });
        }
    }

    /// Closes every client, and checks that nothing at all is left in the daemons that live.
    pub fn close_and_check_for_leaks(&mut self) {
        self.weather = Weather { plain: self.weather.plain, ..Weather::default() };
        (0..self.clients.len()).for_each(|client| self.kill_client(client));
        self.run_for(Duration::from_secs(100_000));
        let streams = self.pipes.as_ref().map_or(0, |pipes| pipes.network.open_streams());
        assert_eq!(streams, 0, "streams have leaked");
        for (index, daemon) in self.daemons.iter().enumerate().filter(|(_, daemon)| daemon.alive) {
            assert_eq!(self.net.borrow().objects(index), 0, "fabric objects have leaked");
            assert_eq!(daemon.shared.staging_bytes(), 0, "memory has leaked");
            for resource in Resource::ALL {
                assert_eq!(daemon.budget.held(resource), 0, "{} have leaked", resource.unit());
            }
            assert_eq!(
                daemon.service.connections() + daemon.service.lingering(),
                0,
                "records have leaked"
            );
            for Thread { worker, .. } in &daemon.threads {
                assert_eq!(
                    (worker.client_count(), worker.poll_deadline()),
                    (0, None),
                    "a client has leaked"
                );
            }
        }
    }
}
