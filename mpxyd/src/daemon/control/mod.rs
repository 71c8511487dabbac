//! The control thread. It admits clients, runs the connection service, answers questions and takes
//! signals, and never waits for anything but its event loop.

mod acceptor;
mod admin_server;
mod admission;
mod answers;
mod cards;
mod clients;
mod collector;
mod connections;
mod handover;
mod pending;
mod tokens;
mod upgrade;
mod user_names;
mod watchdog;
mod workers;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use mio::event::Event;
use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use mix_proto::model::{Error, ErrorCode};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use proxy_core::status::Snapshot;
use proxy_io::Network;
use proxy_io::handover::{BoundSockets, Outgoing};
use proxy_io::link::local::{Hello, Role};
use sd_notify::NotifyState;
use tracing::{info, warn};

use self::acceptor::{Acceptor, Newcomer, greeting_capacity, out_of_descriptors};
use self::admin_server::{AdminServer, Asker, MAX_SESSIONS, Question};
use self::admission::Admission;
use self::answers::Request;
use self::cards::Cards;
use self::clients::{ClientRegistry, tenant_removed};
use self::collector::StatusCollector;
use self::connections::Connections;
use self::upgrade::{Next, Upgrade};
use self::watchdog::Watchdog;
use self::workers::Workers;
use super::fabric;
use super::mail::{self, Inbox, Order, Outbox, Report};
use super::process::log::Log;
use super::process::socket::{self, Listener};
use super::process::{self, notify};
use super::reload::{Reloaded, Reloader};
use super::upgrade::{Inheritance, Program, Successor, Supervision, introduce, keeper};
use crate::admin::{Census, Upgraded};
use crate::config::{Config, HostLimits};
use crate::status::{self, Overview, Status, TenantStatus};

/// How long a stop waits for peers to answer, beyond `drain_timeout_ms`.
pub const STOP_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    Draining,
    /// Until the last client is closed, or at most until then.
    Stopping(Instant),
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Draining => "draining",
            Self::Stopping(_) => "stopping",
        }
    }
}

/// What the control thread is given of its process.
pub struct Process {
    pub signals: SignalFd,
    pub reloader: Reloader,
    pub log: Log,
    pub program: Program,
    pub supervision: Supervision,
    /// Systemd has made the main socket.
    pub socket_activated: bool,
}

/// The control thread's state.
pub struct Control {
    poll: Poll,
    process: Process,
    reports: Inbox<Report>,
    /// The way into `reports`, for threads that do what may block.
    outbox: Outbox<Report>,
    /// The settings in effect.
    config: Config,
    connections: Connections,
    workers: Workers,
    acceptor: Acceptor,
    cards: Cards,
    admission: Admission,
    admin: AdminServer,
    collector: StatusCollector,
    watchdog: Option<Watchdog>,
    upgrade: Option<Upgrade>,
    state: State,
    started: Instant,
}

impl Control {
    /// Opens the fabric and the metrics port, and starts the workers. With an `inheritance` it has
    /// that one's clients, but leaves them alone until it is [run](Self::run).
    pub fn start(
        config: &Config,
        process: Process,
        sockets: Vec<Listener>,
        mut inheritance: Option<Inheritance>,
    ) -> anyhow::Result<Self> {
        let (poll, started) = (Poll::new()?, Instant::now());
        let registry = poll.registry();
        let mut source = SourceFd(&process.signals.as_raw_fd());
        registry.register(&mut source, tokens::SIGNALS, Interest::READABLE)?;
        if let Supervision::Kept(lifeline) = &process.supervision {
            registry.register(
                &mut SourceFd(&lifeline.as_raw_fd()),
                tokens::KEEPER,
                Interest::READABLE,
            )?;
        }
        let (mut bound, mut metrics) = (None, None);
        if let Some(Inheritance { state, descriptors, .. }) = &mut inheritance {
            let tcp = state.tcp.map(|tcp| descriptors.take(tcp)).transpose()?;
            bound = Some(BoundSockets { udp: descriptors.take(state.udp)?, tcp });
            let same = state.metrics.filter(|(address, _)| config.metrics_listen == Some(*address));
            metrics = same.map(|(_, socket)| descriptors.take(socket).map(TcpListener::from));
        }
        let mut network = fabric::open(config, bound, registry)?;
        let metrics = metrics.or_else(|| config.metrics_listen.map(TcpListener::bind)).transpose();
        let admin = metrics
            .and_then(|metrics| AdminServer::new(metrics, registry))
            .context("cannot use metrics_listen")?;
        let mut settings =
            config.core_settings(network.listen(), fabric::staging_budget(&*network));
        process::fit_file_size_limit(&mut settings)?;
        let settings = Arc::new(settings);
        let (outbox, reports) = mail::channel(registry, tokens::MAIL)?;
        let workers = Workers::start(config, &settings, &mut *network, &outbox)
            .context("cannot start the workers")?;
        let cards = Cards::new(config, &settings, &*network);
        let connections = Connections::new(config, network, registry)?;
        let mut acceptor = Acceptor::new(config.hello_timeout());
        sockets.into_iter().try_for_each(|socket| acceptor.add(socket, registry))?;

        // Last, when all of the daemon's own descriptors are open. Those that no client is charged
        // for are kept back: newcomers, admin sessions, and memfds on their way to being mapped.
        let uncharged = greeting_capacity() + 2 * MAX_SESSIONS.min(greeting_capacity() / 4);
        // The clients' that have been inherited are open too, and will be charged to them.
        let inherited =
            inheritance.as_ref().map_or(0, |inheritance| inheritance.descriptors.0.len());
        let mut host = HostLimits::measure(uncharged as u64);
        host.descriptors += inherited as u64;
        let clients = ClientRegistry::new(workers.count(), config, host);
        let mut control = Self {
            admission: Admission::new(clients, settings, cards.profile.clone(), outbox.another()),
            collector: StatusCollector::default(),
            watchdog: Watchdog::from_environment(started),
            config: config.clone(),
            upgrade: None,
            state: State::Running,
            poll,
            process,
            reports,
            outbox,
            connections,
            workers,
            acceptor,
            cards,
            admin,
            started,
        };
        if let Some(Inheritance { state, mut descriptors, .. }) = inheritance {
            if state.draining {
                control.state = State::Draining;
            }
            control.handover_parts().restore(state, &mut descriptors)?;
        }
        Ok(control)
    }

    /// The process that this one replaces has ended, and has left these sockets.
    pub fn take_over(&mut self, kept: Vec<saved_state::ClientSocket>) {
        if let Err(error) = socket::adopt(&self.config, kept, self.acceptor.listeners()) {
            warn!("{error:#}");
        }
        self.workers.tell_all(|| Order::Release);
        if self.state == State::Draining {
            self.workers.tell_all(|| Order::Drain);
        }
        self.workers.flush();
    }

    /// `running` or `draining`.
    pub fn state(&self) -> &'static str {
        self.state.name()
    }

    /// The fabric.
    pub fn network(&self) -> &dyn Network {
        &*self.connections.network
    }

    fn clients(&self) -> usize {
        self.admission.clients.count()
    }

    /// Serves until a signal stops it.
    pub fn run(mut self) -> io::Result<()> {
        self.cards.listen(&self.config, self.poll.registry());
        let mut events = Events::with_capacity(256);
        loop {
            let now = Instant::now();
            for event in &events {
                self.dispatch(now, event);
            }
            let due = self.advance(now);
            if matches!(self.state, State::Stopping(end) if self.clients() == 0 || now >= end) {
                self.finish(now);
                return Ok(());
            }
            let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
    }

    fn dispatch(&mut self, now: Instant, event: &Event) {
        match event.token() {
            tokens::MAIL => self.reports.take().for_each(|report| self.note(now, report)),
            tokens::SIGNALS => drop(self.take_signals(now)),
            tokens::KEEPER => {
                warn!("the process that stood in for this one was killed");
                self.process.log.flush();
                std::process::exit(1);
            }
            tokens::SCIF => self.cards.ready(),
            token
                if tokens::CLIENT_SOCKETS.contains(&token.0)
                    || tokens::GREETINGS.contains(&token.0) =>
            {
                self.acceptor.ready(now, self.poll.registry(), token);
            }
            token if token == tokens::METRICS || tokens::SESSIONS.contains(&token.0) => {
                self.admin.ready(now, token);
            }
            _ => self.connections.ready(event),
        }
    }

    /// Returns whether there were any.
    fn take_signals(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Ok(Some(signal)) = self.process.signals.read_signal() {
            if Signal::try_from(signal.ssi_signo.cast_signed()) == Ok(Signal::SIGHUP) {
                self.process.log.reopen();
                self.process.reloader.request();
            } else {
                self.stop(now);
            }
            any = true;
        }
        any
    }

    fn note(&mut self, now: Instant, report: Report) {
        match report {
            Report::Cm(command) => self.connections.service.handle_command(now, command),
            Report::Detached(client) => self.admission.clients.remove(now, client),
            Report::Snapshot(part) => {
                if let Some((snapshot, questions)) = self.collector.add(now, *part) {
                    self.publish(now, snapshot, questions);
                }
            }
            Report::Alive => {
                if self.watchdog.as_mut().is_some_and(Watchdog::answered) {
                    notify(&[NotifyState::Watchdog]);
                }
            }
            Report::UserName(uid, name) => self.admission.named(now, uid, &name, &mut self.workers),
            Report::Started(Ok(successor)) => {
                if let Some(upgrade) = &mut self.upgrade {
                    upgrade.started(now, successor);
                }
            }
            Report::Started(Err(error)) => self.abandon_upgrade(&error),
            Report::Obstacles { round, obstacles } => {
                if let Some(upgrade) = &mut self.upgrade {
                    upgrade.answered(round, obstacles);
                }
            }
            // They are waited for, so this one has come too late.
            Report::Saved(..) | Report::Restored(_) => {}
            Report::Reloaded(outcome) => {
                self.process.reloader.finished();
                match outcome {
                    Ok(reloaded) => self.reconfigure(*reloaded),
                    Err(error) => warn!("the settings stay as they were: {error:#}"),
                }
            }
        }
    }

    /// Does what the events and the clock have made due. Returns when more will be.
    fn advance(&mut self, now: Instant) -> Option<Instant> {
        let keep_out = self.upgrade.as_ref().is_some_and(Upgrade::keeps_out);
        (self.acceptor.paused, self.admin.paused) = (keep_out, keep_out);
        for arrival in self.acceptor.poll(now, self.poll.registry()) {
            self.greet(now, arrival);
        }
        for arrival in self.cards.poll(now, self.poll.registry()) {
            let open = self.takes_clients();
            self.admission.card(now, open, arrival, &mut self.workers);
        }
        for question in self.admin.poll(now, self.poll.registry()) {
            self.consider(question);
        }
        if self.process.reloader.is_due() && self.upgrade.is_none() {
            let outbox = self.outbox.another();
            let done = |outcome| outbox.deliver(Report::Reloaded(outcome));
            self.process.reloader.begin(&self.config, self.acceptor.paths(), done);
        }
        let connections_due = self.connections.poll(now, &mut self.workers);
        if self.collector.begin(now, self.workers.count()) {
            self.workers.tell_all(|| Order::Snapshot);
        }
        if self.watchdog.as_mut().is_some_and(|dog| dog.begin(now, self.workers.count())) {
            self.workers.tell_all(|| Order::Ping);
        }
        let upgrade_due = self.advance_upgrade(now);
        self.workers.flush();
        self.acceptor.refill();
        let due = [
            connections_due,
            upgrade_due,
            self.admission.clients.sweep(now),
            self.acceptor.deadline(),
            self.cards.deadline(),
            self.admin.deadline(),
            self.collector.deadline(),
            self.watchdog.as_ref().and_then(Watchdog::deadline),
            if let State::Stopping(end) = self.state { Some(end) } else { None },
        ];
        due.into_iter().flatten().min()
    }

    fn greet(&mut self, now: Instant, arrival: (Newcomer, Hello)) {
        if arrival.1.role == Role::Admin {
            let Newcomer { greeting, uid, tenant, .. } = arrival.0;
            let (asker, stream) = (Asker::Admin { uid, tenant }, Box::new(greeting.into_admin()));
            return self.admin.open(now, self.poll.registry(), asker, stream);
        }
        let open = self.takes_clients();
        self.admission.local(now, open, arrival, &mut self.workers);
    }

    /// Gets ready for a new client, or says why the daemon takes none now.
    fn takes_clients(&mut self) -> Result<(), Error> {
        if self.state != State::Running {
            let why = format!("the daemon is {}, and takes no new clients", self.state.name());
            return Err(Error::new(ErrorCode::ShuttingDown, why));
        }
        self.admission.clients.fit_adapters(&self.config, &self.connections.network.ports());
        if self.acceptor.refill() { Ok(()) } else { Err(out_of_descriptors()) }
    }

    /// Answers a question, or queues it until the workers have reported.
    fn consider(&mut self, question: Question) {
        let answer = match (answers::understand(&question), self.state) {
            (Err(refusal), _) => refusal,
            (Ok(Request::Report | Request::Probe { .. }), _) => {
                return self.collector.ask(question, |earlier| self.admin.is_open(earlier.token));
            }
            (Ok(Request::Upgrade { force, timeout }), _) => {
                match self.begin_upgrade(question.token, force, timeout) {
                    Ok(()) => return,
                    Err(why) => answers::refusal(&format!("{why:#}")),
                }
            }
            (Ok(Request::Settings), _) => answers::ok(self.config.changed_lines()),
            (Ok(Request::Resume), State::Stopping(_)) => answers::refusal("it is stopping"),
            (Ok(request), state) => {
                match (request, state) {
                    (Request::Drain, State::Running) => self.enter(State::Draining),
                    (Request::Resume, State::Draining) => self.enter(State::Running),
                    _ => {}
                }
                answers::ok(Census {
                    draining: self.state != State::Running,
                    clients: self.clients(),
                })
            }
        };
        self.admin.answer(question.token, answer);
    }

    /// Starts the program anew, on a thread of its own, for the command in session `asker`.
    fn begin_upgrade(
        &mut self,
        asker: mio::Token,
        force: bool,
        timeout: Duration,
    ) -> anyhow::Result<()> {
        let Process { reloader, program, supervision, socket_activated, .. } = &self.process;
        ensure!(!matches!(self.state, State::Stopping(_)), "it is stopping");
        ensure!(self.upgrade.is_none(), "another upgrade is under way");
        ensure!(!reloader.is_running(), "it is reading its settings; try again");
        let (keys, on_verbs) = (
            self.connections.network.gateway().keyring().current(),
            self.connections.network.name() == "verbs",
        );
        let introduction = saved_state::Introduction {
            under_systemd: matches!(supervision, Supervision::Systemd),
            socket_activated: *socket_activated,
            ..introduce(&self.config, &keys, on_verbs, self.workers.count() as u16)
        };
        let (source, program, outbox) =
            (reloader.source.clone(), program.clone(), self.outbox.another());
        let own_group = matches!(supervision, Supervision::Foreground);
        let start = move || {
            source.check().context("the settings cannot be read again")?;
            Successor::start(&program, own_group, &introduction, timeout).map(Box::new)
        };
        let asker = self.admin.take(asker).context("the command has gone")?;
        std::thread::Builder::new()
            .name("upgrade".into())
            .spawn(move || outbox.deliver(Report::Started(start())))?;
        self.upgrade = Some(Upgrade::new(Instant::now(), asker, force, timeout));
        Ok(())
    }

    /// Takes an upgrade further, perhaps to the end of this process. Returns when to go on.
    fn advance_upgrade(&mut self, now: Instant) -> Option<Instant> {
        let doorway_clear = self.acceptor.is_idle()
            && self.admin.is_idle()
            && self.admission.clients.all_assigned();
        let outcome = match self.upgrade.as_mut()?.poll(now, doorway_clear, &mut self.workers) {
            Next::Wait(due) => return due,
            Next::Save => self.hand_over(now),
            Next::Fail(why) => Err(why),
        };
        match outcome {
            Ok(()) => self.workers.tell_all(|| Order::Hold),
            Err(why) => self.abandon_upgrade(&why),
        }
        Some(now)
    }

    fn handover_parts(&mut self) -> handover::Parts<'_> {
        let Self { config, acceptor, admin, admission, connections, workers, reports, .. } = self;
        let clients = &mut admission.clients;
        handover::Parts { config, acceptor, admin, clients, connections, workers, reports }
    }

    /// Freezes and saves the held workers. `None` if one has obstacles again.
    ///
    /// The workers and the connection service must be saved with no message between them on its way.
    /// Nothing comes in from the network meanwhile, so a few rounds bring that about.
    fn save_workers(
        &mut self,
        deadline: Instant,
    ) -> anyhow::Result<Option<(Vec<saved_state::Worker>, Outgoing)>> {
        loop {
            self.workers.tell_all(|| Order::Save);
            self.workers.flush();
            let mut parts = Vec::new();
            while parts.len() < self.workers.count() {
                for report in
                    self.reports.wait(Some(deadline)).context("a worker does not answer")?
                {
                    match report {
                        Report::Saved(index, part) => parts.push((index, part)),
                        report => self.note(Instant::now(), report),
                    }
                }
            }
            self.connections.flush(Instant::now(), &mut self.workers);
            if self.workers.is_quiet() {
                parts.sort_by_key(|(index, _)| *index);
                let (mut workers, mut descriptors) = (Vec::new(), Outgoing::default());
                for (_, part) in parts {
                    let Some((worker, theirs)) = part else { return Ok(None) };
                    workers.push(*worker);
                    descriptors.0.extend(theirs.0);
                }
                return Ok(Some((workers, descriptors)));
            }
        }
    }

    /// Gives everything to the new process, and ends this one. Returns `Ok` if that is too early.
    fn hand_over(&mut self, now: Instant) -> anyhow::Result<()> {
        let timeout = self.upgrade.as_ref().map_or(Duration::ZERO, |upgrade| upgrade.timeout);
        let Some((workers, mut descriptors)) = self.save_workers(now + timeout)? else {
            return Ok(());
        };
        let draining = self.state == State::Draining;
        let mut state = self.handover_parts().save(draining, workers, &mut descriptors);
        let (ours, theirs): (OwnedFd, OwnedFd) =
            UnixStream::pair().map(|(a, b)| (a.into(), b.into()))?;
        state.keeper = match &self.process.supervision {
            Supervision::Detached | Supervision::Systemd => None,
            Supervision::Foreground => Some(descriptors.add(&theirs)),
            Supervision::Kept(lifeline) => Some(descriptors.add(lifeline)),
        };
        let successor = self.upgrade.as_mut().and_then(|upgrade| upgrade.successor.take());
        let mut successor = successor.context("the new process is gone")?;
        successor.hand_over(&state, &descriptors)?;
        // It would be lost with this process.
        let signalled = self.take_signals(Instant::now()) || self.process.reloader.is_due();
        ensure!(!signalled, "a signal came meanwhile; try again");

        let pid = successor.pid();
        info!(target: "life", "handing {} clients over to mpxyd {}, process {pid}", self.clients(), successor.release);
        self.process.log.flush();
        successor.go()?;
        if let Some(upgrade) = &mut self.upgrade {
            let pause_ms = upgrade.held_at.map_or(0, |at| at.elapsed().as_millis() as u64);
            let (version, clients) = (successor.release.clone(), self.admission.clients.count());
            upgrade.answer(&answers::ok(Upgraded { version, pid, clients, pause_ms }));
        }
        // Nothing may be dropped from here on: that would shut the clients' sockets down.
        match self.process.supervision {
            Supervision::Foreground => {
                let error = keeper::become_keeper(pid, &ours, &self.process.program.path);
                eprintln!("mpxyd: cannot stand in for the new process, which ends too: {error}");
                std::process::exit(1);
            }
            Supervision::Systemd => notify(&[NotifyState::MainPid(pid)]),
            Supervision::Detached | Supervision::Kept(_) => {}
        }
        std::process::exit(0)
    }

    /// Kills the new process, if there is one, and carries on.
    fn abandon_upgrade(&mut self, why: &anyhow::Error) {
        let Some(mut upgrade) = self.upgrade.take() else { return };
        warn!("the upgrade is off, and this process carries on: {why:#}");
        self.workers.tell_all(|| Order::Release);
        self.workers.flush();
        upgrade.successor = None;
        upgrade.answer(&answers::refusal(&format!("{why:#}")));
    }

    /// Answers those who waited for the workers.
    fn publish(&mut self, now: Instant, snapshot: Snapshot, questions: Vec<Question>) {
        let overview = self.overview(now, snapshot);
        for question in questions {
            let answer = match answers::understand(&question) {
                Ok(Request::Probe { ready: false }) => answers::probe(None),
                Ok(Request::Probe { ready: true }) => {
                    answers::probe(self.why_not_ready().as_deref())
                }
                _ => answers::report(&overview, &question.asker),
            };
            self.admin.answer(question.token, answer);
        }
    }

    fn why_not_ready(&mut self) -> Option<String> {
        let no_port = !self.network().ports().iter().any(|port| port.active);
        let refusal = self.takes_clients().err().map(|refusal| refusal.message);
        refusal.or_else(|| no_port.then(|| "no port is active".into()))
    }

    fn overview(&self, now: Instant, snapshot: Snapshot) -> Overview {
        let (network, clients) = (self.network(), &self.admission.clients);
        let status = Status {
            format: status::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_ms: (now - self.started).as_millis() as u64,
            state: self.state.name().into(),
            fabric: network.name().into(),
            listen: network.listen().to_string(),
            metrics_listen: self.admin.metrics_address().map(|address| address.to_string()),
            workers: self.workers.count() as u16,
            ports: network.ports().iter().map(Into::into).collect(),
            resources: status::resources(clients.budget(None)),
            tenants: (self.config.tenant_sockets().chain([self.config.main_socket()]))
                .map(|socket| TenantStatus::new(&socket, clients.budget(Some(&socket.tenant))))
                .collect(),
            ..Status::default()
        };
        let mut counters = vec![
            ("clients_attached", "Clients that attached", clients.attached),
            ("clients_refused", "Clients that were not let in", self.admission.refusals),
            (
                "bad_hellos",
                "Local connections dropped before a valid Hello",
                self.acceptor.bad_hellos,
            ),
            (
                "log_lines_dropped",
                "Log lines that could not be written in time",
                self.process.log.dropped(),
            ),
        ];
        counters.extend(self.connections.service.counters());
        counters.extend(network.counters());
        Overview::new(status, snapshot, counters)
    }

    /// Puts reloaded settings into effect. All that can fail has been done.
    fn reconfigure(&mut self, Reloaded { config, keys, sockets }: Reloaded) {
        self.process.log.set_bits(config.log_bits());
        self.connections.network.gateway().keyring().replace(keys);
        self.acceptor.keep_only(&config.tenant_sockets().collect::<Vec<_>>());
        for socket in sockets {
            let path = socket.path.clone();
            if let Err(error) = self.acceptor.add(socket, self.poll.registry()) {
                warn!("cannot watch {}: {error}", path.display());
            }
        }
        self.admission.clients.configure(&config);
        for (tenant, limits) in self.admission.clients.tenants() {
            self.workers.tell_all(|| match limits {
                Some(limits) => Order::Limits(tenant.into(), limits.clone()),
                None => Order::DismissTenant(tenant.into(), tenant_removed()),
            });
        }
        info!(
            target: "life",
            "read the settings again; log_level is {:#x}; not the default: {}",
            config.log_bits(),
            config.changes()
        );
        self.config = config;
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.workers.tell_all(|| match state {
            State::Running => Order::Resume,
            State::Draining => Order::Drain,
            State::Stopping(_) => Order::ShutDown,
        });
        info!(target: "life", "{}, with {} clients", state.name(), self.clients());
        notify(&[NotifyState::Status(state.name())]);
    }

    /// The first signal drains and disconnects; the second ends the wait for that.
    fn stop(&mut self, now: Instant) {
        if let State::Stopping(end) = &mut self.state {
            *end = now;
            return;
        }
        self.abandon_upgrade(&anyhow!("the daemon is stopping"));
        notify(&[NotifyState::Stopping]);
        let drain = Duration::from_millis(self.config.drain_timeout_ms.into());
        self.enter(State::Stopping(now + drain + STOP_GRACE));
    }

    fn finish(self, now: Instant) {
        if self.clients() > 0 {
            warn!("{} clients had not finished disconnecting", self.clients());
        }
        if !self.workers.stop(now + STOP_GRACE) {
            warn!("a worker did not stop");
        }
    }
}
